"""The incremental path of Cauwenberghs and Poggio, on a Cholesky factor of the margin set.

As the path parameter goes from 0 to 1, each candidate's multiplier moves to its target, and each group's sum
moves to `constraint_rhs`. The margin set compensates, so that the other active variables stay optimal. The
path is linear between *events*, at which a variable enters or leaves the margin set.

Unlike in the paper, several candidates move at once, and only the active set is tracked along the path. One
traversal of the path is a *round*.
"""

import numpy as np

from streamsvm.core.dual.active_set import (
    activate_variable,
    drop_gram_rows,
    extend_active_set,
    load_gram_row,
    shrink_active_set,
    unpin_gram_rows,
)
from streamsvm.core.dual.gradient import apply_gram_updates
from streamsvm.core.dual.optimality import (
    compute_multiplier_error,
    compute_residual,
    compute_sum_tolerance,
    find_steepest_variable,
    find_violators,
)
from streamsvm.core.dual.problem import DualProblem, get_group, is_free, is_in_box
from streamsvm.core.kernel.cache import KernelCache
from streamsvm.core.kernel.kernels import CUSTOM
from streamsvm.core.native.arrays import fill_zeros
from streamsvm.core.native.jit import inner
from streamsvm.core.native.simd import LANES, count_trailing_zeros, load, store, to_bitmask
from streamsvm.core.native.status import (
    BUSY,
    DONE,
    INDEFINITE,
    MAX_WORK_PER_CALL,
    NEED_GRAM_CAPACITY,
    STALLED,
)
from streamsvm.core.solvers.cost_model import estimate_cholesky_step_work
from streamsvm.core.solvers.incremental.margin_set import (
    ADDED,
    MAX_CANDIDATES,
    MIN_CURVATURE,
    NEGATIVE_CURVATURE,
    CholeskyPathState,
    MarginSet,
    add_to_margin_set,
    clear_margin_set,
    compute_max_candidates,
    compute_sensitivities,
    get_candidate_variable,
    get_margin_variable,
    remove_from_margin_set,
    update_rhs,
)
from streamsvm.core.solvers.incremental.rules import (
    CORRECTION_FRACTION,
    VIOLATION_FRACTION,
    compute_bound_side,
    compute_crossing_slack,
    compute_exit_side,
    is_crossing,
)
from streamsvm.core.solvers.progress import SolveProgress

# The minimum squared pivot for the initial margin set, as a fraction of the diagonal entry.
_MIN_INITIAL_CURVATURE = 1e-9
_MAX_COUPLING_RATIO = 16.0  # The factor is rebuilt once λ and the mean Kᵢᵢ differ by this ratio.

# The kinds of event that end a segment.
_PATH_END, _BOUND_REACHED, _MARGIN_REACHED = range(3)


@inner
def _initialize_margin_set(
    problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, cache: KernelCache
) -> int:
    """Build the margin set from the free variables of the current solution, and return a status."""
    # Gram rows left by SMO would slow down every swap of two variables.
    if problem.gram.extent > problem.stats.n_free + MAX_CANDIDATES:
        drop_gram_rows(problem)
    for variable in range(problem.size):
        if problem.gram.variable_to_row[variable] < 0 and is_free(problem, variable):
            if cache.work > MAX_WORK_PER_CALL:
                return BUSY
            if load_gram_row(problem, cache, variable) < 0:
                return NEED_GRAM_CAPACITY
    for variable in range(problem.size):
        if is_free(problem, variable):
            add_to_margin_set(problem, margin_set, path, variable, _MIN_INITIAL_CURVATURE)
    return DONE


@inner
def _refresh_margin_set(
    problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, cache: KernelCache
) -> int:
    """Remove the margin vectors that are not free, rebuild the set if necessary, and return a status."""
    stats = problem.stats
    coupling = stats.mean_diagonal if stats.mean_diagonal > 0.0 else 1.0
    if not coupling / _MAX_COUPLING_RATIO < margin_set.coupling < coupling * _MAX_COUPLING_RATIO:
        unpin_gram_rows(problem)
        margin_set.coupling = coupling
    if problem.gram.n_pinned == 0:
        clear_margin_set(problem, margin_set)
    for position in range(margin_set.factor.size - 1, -1, -1):
        if not is_free(problem, get_margin_variable(problem, margin_set, position)):
            remove_from_margin_set(problem, margin_set, position)
    if margin_set.factor.size == 0 and stats.n_free:
        return _initialize_margin_set(problem, margin_set, path, cache)
    return DONE


@inner
def _add_candidate(
    problem: DualProblem, path: CholeskyPathState, cache: KernelCache, variable: int, target: float
) -> bool:
    """Add `variable` as a candidate that moves to `target`. Return False if no Gram row is available."""
    row = load_gram_row(problem, cache, variable)
    if row < 0:
        return False
    rate = target - problem.beta[variable]
    path.candidate_rows[path.n_candidates] = row
    path.candidate_rates[path.n_candidates] = rate
    path.candidate_targets[path.n_candidates] = target
    path.constraint_rate[get_group(problem, variable)] += rate
    path.n_candidates += 1
    return True


@inner
def _add_infeasible_candidates(
    problem: DualProblem, path: CholeskyPathState, cache: KernelCache, max_candidates: int
) -> bool:
    """Add the variables outside their boxes as candidates that move to the nearest bound.

    Removed samples are such variables. Return False if no Gram row is available.
    """
    beta = problem.beta
    low = problem.low
    high = problem.high
    for start in range(0, problem.size, LANES):
        mask = to_bitmask((load(beta, start) < load(low, start)) | (load(beta, start) > load(high, start)))
        while mask and path.n_candidates < max_candidates:
            variable = start + count_trailing_zeros(mask)
            mask &= mask - 1
            if not _add_candidate(
                problem, path, cache, variable, min(max(beta[variable], low[variable]), high[variable])
            ):
                return False
    return True


@inner
def _get_target_bound(problem: DualProblem, violator: int) -> float:
    """Return the bound towards which `violator` must move to reduce its violation."""
    return float(
        problem.high[violator] if compute_residual(problem, violator) < 0.0 else problem.low[violator]
    )


@inner
def _add_violating_candidates(
    problem: DualProblem, path: CholeskyPathState, cache: KernelCache, max_candidates: int
) -> bool:
    """Add KKT violators as candidates. Return False if no Gram row is available.

    Each moves towards its target bound, and stops early if its residual reaches zero.
    """
    for start in range(0, problem.size, LANES):
        is_violator = find_violators(problem, start, VIOLATION_FRACTION * problem.tolerance)
        mask = to_bitmask(is_violator & (load(problem.is_pinned, start) == 0.0))
        while mask and path.n_candidates < max_candidates:
            variable = start + count_trailing_zeros(mask)
            mask &= mask - 1
            bound = _get_target_bound(problem, variable)
            if is_in_box(problem, variable) and not _add_candidate(problem, path, cache, variable, bound):
                return False
    return True


@inner
def _add_max_violator(problem: DualProblem, path: CholeskyPathState, cache: KernelCache) -> bool:
    """Add the largest violator as the only candidate. Return False if no Gram row is available.

    This is for a margin set with at most one variable per group, which several candidates would drive to a
    bound immediately. Nothing is added if there already is a candidate or a constraint residual.
    """
    if path.n_candidates or max(
        abs(path.constraint_rate[0]), abs(path.constraint_rate[1])
    ) > compute_sum_tolerance(problem):
        return True
    max_violator = -1
    max_violation = VIOLATION_FRACTION * problem.tolerance
    for group in range(problem.n_groups):
        for direction in (-1.0, 1.0):
            variable = find_steepest_variable(problem, group, direction)
            if variable >= 0 and -direction * compute_residual(problem, variable) > max_violation:
                max_violator = variable
                max_violation = abs(compute_residual(problem, variable))
    return max_violator < 0 or _add_candidate(
        problem, path, cache, max_violator, _get_target_bound(problem, max_violator)
    )


@inner
def _seed_group(
    problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, cache: KernelCache, group: int
) -> int:
    """Add a first margin vector to the empty `group`, and return a status.

    Without margin vectors only the bias can move. It moves until it reaches a variable that can compensate
    for the group's `constraint_rate`.
    """
    direction = -1.0 if path.constraint_rate[group] > compute_multiplier_error(problem) else 1.0
    variable = find_steepest_variable(problem, group, direction)
    if variable < 0:
        return DONE if abs(path.constraint_rate[group]) <= compute_sum_tolerance(problem) else STALLED
    if load_gram_row(problem, cache, variable) < 0:
        return NEED_GRAM_CAPACITY
    return DONE if add_to_margin_set(problem, margin_set, path, variable, MIN_CURVATURE) == ADDED else STALLED


@inner
def _set_biases(problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState) -> None:
    """Set the biases so that the margin set's residuals have zero mean in each group.

    If accumulated rounding has left significant residuals, record them for the round to remove.
    """
    size = margin_set.factor.size
    first_group_sum = second_group_sum = max_residual = 0.0
    for position in range(size):
        variable = get_margin_variable(problem, margin_set, position)
        if get_group(problem, variable):
            second_group_sum += problem.gradient[variable]
        else:
            first_group_sum += problem.gradient[variable]
    if margin_set.group_counts[0]:
        problem.bias[0] = -first_group_sum / margin_set.group_counts[0]
    if problem.n_groups == 1:
        problem.bias[1] = problem.bias[0]
    elif margin_set.group_counts[1]:
        problem.bias[1] = -second_group_sum / margin_set.group_counts[1]
    for position in range(size):
        residual = compute_residual(problem, get_margin_variable(problem, margin_set, position))
        path.residual_correction[margin_set.gram_rows[position]] = residual
        max_residual = max(max_residual, abs(residual))
    if max_residual < CORRECTION_FRACTION * problem.tolerance:
        for position in range(size):
            path.residual_correction[margin_set.gram_rows[position]] = 0.0


@inner
def _initialize_residuals(problem: DualProblem, path: CholeskyPathState) -> None:
    """Record each active variable's residual, and the sign that it must keep."""
    slack = VIOLATION_FRACTION * problem.tolerance
    for index in range(path.n_candidates):
        activate_variable(problem, get_candidate_variable(problem, path, index))
    for variable in range(problem.n_active):
        residual = path.residual[variable] = compute_residual(problem, variable)
        side = compute_bound_side(problem.beta[variable], problem.low[variable], problem.high[variable])
        path.side[variable] = side if side * residual >= -slack else 0.0
    for index in range(path.n_candidates):
        variable = get_candidate_variable(problem, path, index)
        if is_in_box(problem, variable):
            path.side[variable] = -1.0 if path.candidate_rates[index] > 0.0 else 1.0


@inner
def prepare_round(
    problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, cache: KernelCache, width: float
) -> int:
    """Select the candidates and the active set of one round, and return a status.

    The active set holds the variables whose residuals are within `width` of zero.
    """
    path.n_candidates = 0
    for group in range(2):
        path.constraint_rate[group] = -problem.stats.constraint_residual[group]
    status = _refresh_margin_set(problem, margin_set, path, cache)
    if status != DONE:
        return status
    if problem.stats.n_infeasible and not _add_infeasible_candidates(
        problem, path, cache, compute_max_candidates(problem) // 2
    ):
        return NEED_GRAM_CAPACITY
    for group in range(problem.n_groups):
        status = (
            DONE if margin_set.group_counts[group] else _seed_group(problem, margin_set, path, cache, group)
        )
        if status != DONE:
            return status
    _set_biases(problem, margin_set, path)
    shrink_active_set(problem, width)
    extend_active_set(problem, width, with_violators=False)
    if margin_set.factor.size <= problem.n_groups:
        has_rows = _add_max_violator(problem, path, cache)
    else:
        has_rows = _add_violating_candidates(problem, path, cache, compute_max_candidates(problem))
    if not has_rows:
        return NEED_GRAM_CAPACITY
    _initialize_residuals(problem, path)
    update_rhs(problem, margin_set, path)
    return DONE


@inner
def _find_next_event(
    problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, step: float
) -> tuple[int, int, float]:
    """Return the first event within a step of length `step`.

    Returns
    -------
    event
        `_BOUND_REACHED`, `_MARGIN_REACHED`, or `_PATH_END` if neither occurs.
    event_index
        The position in the factor for `_BOUND_REACHED`, and the variable for `_MARGIN_REACHED`.
    step
        The step length to the event.
    """
    event = _PATH_END
    event_index = 0
    beta = problem.beta
    low = problem.low
    high = problem.high
    for position in range(margin_set.factor.size):
        variable = np.uint64(get_margin_variable(problem, margin_set, position))
        beta_rate = path.coefficient_sensitivities[position]
        next_beta = beta[variable] + step * beta_rate
        if next_beta > high[variable] or next_beta < low[variable]:
            distance = (high[variable] if beta_rate > 0.0 else low[variable]) - beta[variable]
            event = _BOUND_REACHED
            event_index = position
            step = min(max(distance / beta_rate, 0.0), step)
    residual = path.residual
    rate = path.margin_sensitivities
    side = path.side
    slack = compute_crossing_slack(problem)
    for start in range(0, problem.n_active, LANES):
        signed_change = load(side, start) * load(rate, start) * step
        mask = to_bitmask(is_crossing(load(side, start) * load(residual, start), signed_change, slack))
        while mask:
            crossing_variable = start + count_trailing_zeros(mask)
            mask &= mask - 1
            crossing_step = max(-residual[crossing_variable] / rate[crossing_variable], 0.0)
            if crossing_step < step:
                event = _MARGIN_REACHED
                event_index = crossing_variable
                step = crossing_step
    return event, event_index, step


@inner
def _apply_step(problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, step: float) -> None:
    """Advance the multipliers and the active residuals by `step` along the current segment."""
    beta = problem.beta
    low = problem.low
    high = problem.high
    margin_rows = margin_set.gram_rows
    beta_rates = path.coefficient_sensitivities
    row_to_variable = problem.gram.row_to_variable
    for position in range(margin_set.factor.size):
        variable = np.uint64(row_to_variable[np.uint64(margin_rows[position])])
        beta[variable] = min(max(beta[variable] + step * beta_rates[position], low[variable]), high[variable])
    for index in range(path.n_candidates):
        beta[row_to_variable[path.candidate_rows[index]]] += step * path.candidate_rates[index]
    residual = path.residual
    rate = path.margin_sensitivities
    for start in range(0, problem.n_active, LANES):
        store(residual, start, load(residual, start) + load(rate, start) * step)


@inner
def _remove_candidate(problem: DualProblem, path: CholeskyPathState, row: int) -> bool:
    """Remove the candidate with Gram row `row`. Return False if there is none."""
    for index in range(path.n_candidates):
        if path.candidate_rows[index] == row:
            last = path.n_candidates = path.n_candidates - 1
            path.candidate_rows[index] = path.candidate_rows[last]
            path.candidate_targets[index] = path.candidate_targets[last]
            path.candidate_rates[index] = path.candidate_rates[last]
            # Sum from scratch, because the rates can differ by many orders of magnitude.
            for group in range(2):
                path.constraint_rate[group] = -problem.stats.constraint_residual[group]
            for other in range(last):
                path.constraint_rate[get_group(problem, get_candidate_variable(problem, path, other))] += (
                    path.candidate_rates[other]
                )
            return True
    return False


@inner
def _move_to_bound(
    problem: DualProblem,
    margin_set: MarginSet,
    path: CholeskyPathState,
    position: int,
    n_degenerate_steps: int,
) -> bool:
    """Fix the margin vector at `position` at the bound that it has reached.

    Return False if its group has no margin vector left.
    """
    is_rising = path.coefficient_sensitivities[position] > 0.0
    variable = activate_variable(problem, remove_from_margin_set(problem, margin_set, position))
    problem.beta[variable] = problem.high[variable] if is_rising else problem.low[variable]
    path.residual[variable] = 0.0
    path.side[variable] = compute_exit_side(is_rising, n_degenerate_steps)
    return bool(margin_set.group_counts[get_group(problem, variable)])


@inner
def _add_margin_vector(
    problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, cache: KernelCache, variable: int
) -> int:
    """Move `variable`, whose residual has reached zero, into the margin set, and return a status."""
    row = load_gram_row(problem, cache, variable)
    if row < 0:
        return NEED_GRAM_CAPACITY
    was_candidate = _remove_candidate(problem, path, row)
    path.side[variable] = 0.0
    result = add_to_margin_set(problem, margin_set, path, variable, MIN_CURVATURE)
    if result == NEGATIVE_CURVATURE and cache.kernel.kind == CUSTOM:
        return INDEFINITE
    if was_candidate:
        update_rhs(problem, margin_set, path)
    return DONE


@inner
def follow_cholesky_path(
    problem: DualProblem,
    margin_set: MarginSet,
    path: CholeskyPathState,
    cache: KernelCache,
    progress: SolveProgress,
    width: float,
) -> int:
    """Follow the path for one round, moving `problem.beta` towards the optimum.

    The caller repeats rounds until the KKT gap is within tolerance: a round takes a limited number of
    candidates, can end early, and does not track inactive variables, which may be violators afterwards.

    Parameters
    ----------
    problem
        Its gradient and `stats` must be current. On return, the gradient matches the new multipliers, and
        `stats` is outdated.
    margin_set
        The margin set of `problem` and its factor, which are kept between calls.
    path
        Working arrays, with capacity for `problem`.
    cache
        The source of kernel rows. The round adds its work to `cache.work`, and ends early at the work limit.
    progress
        Each segment counts as one step. The round ends early when `n_steps_left` is used up.
    width
        The largest absolute residual of a bounded variable in the active set.

    Returns
    -------
    int
        `DONE` if the round has ended, which does not imply optimality. `BUSY` or `NEED_GRAM_CAPACITY` if the
        call must be repeated. `STALLED` if a group cannot get a margin vector. `INDEFINITE` if a custom
        kernel is not positive semidefinite.

    References
    ----------
    G. Cauwenberghs and T. Poggio, "Incremental and decremental support vector machine learning", NIPS 13,
    2001.
    """
    status = prepare_round(problem, margin_set, path, cache, width)
    remaining = 1.0
    n_degenerate_steps = 0
    while status == DONE and progress.n_steps_left > 0.0 and cache.work < 2.0 * MAX_WORK_PER_CALL:
        compute_sensitivities(problem, margin_set, path)
        event, event_index, step = _find_next_event(problem, margin_set, path, remaining)
        _apply_step(problem, margin_set, path, step)
        remaining -= step
        n_degenerate_steps = 0 if step > 0.0 else n_degenerate_steps + 1
        progress.n_steps_left -= 1.0
        progress.n_steps += 1
        cache.work += estimate_cholesky_step_work(margin_set.factor.size, problem.n_active)
        if event == _PATH_END:
            for index in range(path.n_candidates):
                problem.beta[get_candidate_variable(problem, path, index)] = path.candidate_targets[index]
            break
        if event == _MARGIN_REACHED:
            status = _add_margin_vector(problem, margin_set, path, cache, event_index)
        elif not _move_to_bound(problem, margin_set, path, event_index, n_degenerate_steps):
            break
    fill_zeros(path.side, problem.n_active)
    apply_gram_updates(problem, cache)
    return status
