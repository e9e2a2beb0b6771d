"""Sequential minimal optimization (Platt, 1998), with the pair selection of Fan, Chen and Lin (2005).

Each step raises one multiplier (`up`) and lowers another of its group (`down`) by the same amount, so the
group's sum is preserved. SMO and the decomposition methods therefore need a feasible starting point, which
`restore_feasibility` provides. The incremental solver needs none.
"""

import math

from streamsvm.core.dual.active_set import (
    drop_gram_rows,
    extend_active_set,
    load_gram_row,
    shrink_active_set,
    unpin_gram_rows,
)
from streamsvm.core.dual.gradient import apply_gram_updates, update_target
from streamsvm.core.dual.losses import HINGE, compute_optimal_margin
from streamsvm.core.dual.optimality import (
    compute_multiplier_error,
    compute_optimality_stats,
    find_steepest_variable,
    is_feasible,
)
from streamsvm.core.dual.problem import DualProblem, get_group, is_free
from streamsvm.core.dual.rules import is_flat_at_zero
from streamsvm.core.kernel.cache import KernelCache
from streamsvm.core.native.arrays import EMPTY_FLOATS, allocate_zeros
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Record
from streamsvm.core.native.simd import (
    LANES,
    full,
    get_lane_indices,
    load,
    maximum,
    reduce_max,
    reduce_min,
    store,
    where,
)
from streamsvm.core.native.status import DONE, MAX_WORK_PER_CALL, NEED_GRAM_CAPACITY
from streamsvm.core.solvers.cost_model import MAX_INCREMENTAL_CHANGES, estimate_smo_step_work
from streamsvm.core.solvers.progress import SolveProgress

_ALL_SIGNS = 0.0  # The `sign` that selects every variable, in a problem with one group.
_MAX_GREEDY_SELECTIONS = 32  # Each scans all variables, so any remaining residual is assigned in index order.
_ACTIVE_GAP_FRACTION = 0.25  # The minimum width of the active set, as a fraction of the KKT gap.
_ROUND_GAP_FRACTION = 0.03  # A round on a partial active set stops at this fraction of the KKT gap.
_SMO_GOAL_FRACTION = 0.8  # Every round stops at this fraction of the KKT tolerance.
_SHRINK_SLACK = 64  # Active variables beyond twice the free ones, above which the active set is shrunk.
_MAX_SMO_WORK = 2.0 * MAX_WORK_PER_CALL  # The work at which `run_smo` returns early.

# The substitute for a curvature of zero: a fraction of the mean of Kᵢᵢ, plus an absolute minimum.
_MIN_RELATIVE_CURVATURE = 1e-15
_MIN_ABSOLUTE_CURVATURE = 1e-100

# Newton's method for one pair under a smooth loss. The gradient difference must meet both tolerances.
_MAX_NEWTON_STEPS = 100
_NEWTON_RELATIVE_TOLERANCE = 0.05
_NEWTON_ABSOLUTE_TOLERANCE = 0.1


class SMOState(Record):
    """SMO's working arrays, indexed by the variables of the active set."""

    gradient: Floats  # A working copy of the problem's gradient, which each step updates.
    rise_penalty: Floats  # +inf at the upper bound, which excludes the variable from the search; else 0.
    fall_penalty: Floats  # -inf at the lower bound; else 0.

    def __init__(self) -> None:
        super().__init__(gradient=EMPTY_FLOATS)

    def reserve_variables(self, n_variables: int) -> None:
        """Ensure capacity for `n_variables` variables. The arrays' contents are not preserved."""
        if n_variables > len(self.gradient):
            self.gradient, self.rise_penalty, self.fall_penalty = allocate_zeros(3, n_variables)


@inner
def _initialize_interior_point(problem: DualProblem) -> None:
    """Start strictly inside every box, because most smooth losses have an infinite slope at β = 0."""
    positive_total = negative_total = 0.0
    for variable in range(problem.size):
        positive_total += problem.high[variable]
        negative_total -= problem.low[variable]
    if positive_total > 0.0 and negative_total > 0.0:
        side_sum = 0.5 * min(positive_total, negative_total)
        for variable in range(problem.size):
            problem.beta[variable] = (
                problem.high[variable] * side_sum / positive_total
                + problem.low[variable] * side_sum / negative_total
            )


@inner
def _restore_group_sum(problem: DualProblem, group: int) -> None:
    """Move multipliers of `group` within their boxes until its equality constraint holds.

    The steepest variables move first (while `index` is negative), and then the others in index order.
    """
    beta = problem.beta
    residual = problem.stats.constraint_residual[group]
    for index in range(-_MAX_GREEDY_SELECTIONS, problem.size):
        variable = (
            index if index >= 0 else find_steepest_variable(problem, group, math.copysign(1.0, residual))
        )
        if variable < 0 or abs(residual) <= compute_multiplier_error(problem):
            return
        if get_group(problem, variable) == group:
            old_beta = beta[variable]
            beta[variable] = min(max(old_beta + residual, problem.low[variable]), problem.high[variable])
            residual = 0.0 if is_free(problem, variable) else residual - (beta[variable] - old_beta)


@compiled
def restore_feasibility(problem: DualProblem) -> None:
    """Clip each multiplier to its box, and restore each group's sum greedily. The gradient becomes stale."""
    is_smooth = problem.loss.kind != HINGE
    if problem.stats.beta_l1_norm == 0.0 and not is_flat_at_zero(problem.loss):
        _initialize_interior_point(problem)
    beta = problem.beta
    for variable in range(problem.size):
        beta[variable] = min(max(beta[variable], problem.low[variable]), problem.high[variable])
    compute_optimality_stats(problem)
    for group in range(problem.n_groups):
        _restore_group_sum(problem, group)
    if is_smooth:
        for variable in range(problem.size):
            update_target(problem, variable)
    problem.is_gradient_stale = True


@inner
def _update_and_select_first(
    problem: DualProblem, smo: SMOState, up_row: Floats, down_row: Floats, step: float, sign: float
) -> tuple[int, float]:
    """Apply the last step to the gradient, and select the first variable of the next pair in the same pass.

    Return the variable of sign `sign` that can rise and has the smallest gradient, and that group's KKT gap.
    """
    gradient = smo.gradient
    rise_penalty = smo.rise_penalty
    fall_penalty = smo.fall_penalty
    signs = problem.sign
    min_gradients = full(math.inf)
    max_gradients = full(-math.inf)
    best_indices = full(0.0)
    indices = get_lane_indices()
    for start in range(0, problem.n_active, LANES):
        values = load(gradient, start) + (load(up_row, start) - load(down_row, start)) * step
        store(gradient, start, values)
        if sign != _ALL_SIGNS:
            values = where(load(signs, start) * sign > 0.0, values, math.nan)
        candidates = values + load(rise_penalty, start)
        is_better = candidates < min_gradients
        min_gradients = where(is_better, candidates, min_gradients)
        best_indices = where(is_better, indices, best_indices)
        max_gradients = maximum(values + load(fall_penalty, start), max_gradients)
        indices += LANES
    min_gradient = reduce_min(min_gradients)
    return int(reduce_min(where(min_gradients == min_gradient, best_indices, len(signs)))), reduce_max(
        max_gradients
    ) - min_gradient


@inner
def _select_second(problem: DualProblem, smo: SMOState, up: int, up_row: Floats, sign: float) -> int:
    """Return the variable to lower that gives the largest second-order gain together with `up`, or -1."""
    gradient = smo.gradient
    fall_penalty = smo.fall_penalty
    diagonal = problem.diagonal
    signs = problem.sign
    up_gradient = gradient[up]
    up_diagonal = diagonal[up]
    min_curvature = _compute_min_curvature(problem)
    best_gains = full(0.0)
    best_indices = full(-1.0)
    indices = get_lane_indices()
    for start in range(0, problem.n_active, LANES):
        slope = maximum(load(gradient, start) + load(fall_penalty, start) - up_gradient, 0.0)
        if sign != _ALL_SIGNS:
            slope = where(load(signs, start) * sign > 0.0, slope, 0.0)
        gain = (
            slope
            * slope
            / maximum(load(diagonal, start) + up_diagonal - load(up_row, start) * 2.0, min_curvature)
        )
        is_better = gain > best_gains
        best_gains = where(is_better, gain, best_gains)
        best_indices = where(is_better, indices, best_indices)
        indices += LANES
    return int(reduce_max(where(best_gains == reduce_max(best_gains), best_indices, -1.0)))


@inner
def _compute_min_curvature(problem: DualProblem) -> float:
    """Return the positive value that replaces a curvature of zero."""
    return _MIN_RELATIVE_CURVATURE * problem.stats.mean_diagonal + _MIN_ABSOLUTE_CURVATURE


@inner
def _compute_smooth_step(
    problem: DualProblem, up: int, down: int, initial_difference: float, curvature: float, max_step: float
) -> float:
    """Return the step, at most `max_step`, that equalizes the pair's gradients under a smooth loss.

    This is Newton's method, safeguarded by bisection. `initial_difference` is the gradient of `up` minus that
    of `down`, and is negative. `curvature` is the kernel's part of the second derivative.
    """
    up_bound = problem.low[up] + problem.high[up]
    down_bound = problem.low[down] + problem.high[down]
    kernel_difference = initial_difference + problem.target[up] - problem.target[down]
    slope = curvature + problem.diagonal[up] - problem.sqrt_diagonal[up] ** 2
    slope += problem.diagonal[down] - problem.sqrt_diagonal[down] ** 2
    difference = initial_difference
    step = lower = 0.0
    upper = math.inf
    for _ in range(_MAX_NEWTON_STEPS):
        step = min(step - difference / slope, max_step)
        if not lower < step < upper:
            step = 0.5 * (lower + min(upper, max_step))
        up_margin, up_slope = compute_optimal_margin(problem.loss, (problem.beta[up] + step) / up_bound)
        down_margin, down_slope = compute_optimal_margin(
            problem.loss, (problem.beta[down] - step) / down_bound
        )
        difference = (
            kernel_difference
            + step * curvature
            - problem.sign[up] * up_margin
            + problem.sign[down] * down_margin
        )
        tolerance = min(-_NEWTON_RELATIVE_TOLERANCE * initial_difference, _NEWTON_ABSOLUTE_TOLERANCE)
        if abs(difference) <= tolerance or (step == max_step and difference < 0.0):
            break
        if difference < 0.0:
            lower = step
        else:
            upper = step
        slope = curvature + up_slope / abs(up_bound) + down_slope / abs(down_bound)
    return step


@inner
def _set_penalties(problem: DualProblem, smo: SMOState, variable: int) -> None:
    """Record in `smo` whether `variable` is at its upper or lower bound."""
    smo.rise_penalty[variable] = 0.0 if problem.beta[variable] < problem.high[variable] else math.inf
    smo.fall_penalty[variable] = 0.0 if problem.beta[variable] > problem.low[variable] else -math.inf


@inner
def _update_pair(problem: DualProblem, smo: SMOState, up: int, down: int, kernel_value: float) -> float:
    """Raise `up` and lower `down` by the best step that their boxes allow, and return that step."""
    beta = problem.beta
    max_up_step = problem.high[up] - beta[up]
    max_down_step = beta[down] - problem.low[down]
    curvature = problem.sqrt_diagonal[up] ** 2 + problem.sqrt_diagonal[down] ** 2 - 2.0 * kernel_value
    curvature = max(curvature, _compute_min_curvature(problem))
    difference = smo.gradient[up] - smo.gradient[down]
    if problem.loss.kind == HINGE:
        step = min(-difference / curvature, max_up_step, max_down_step)
    else:
        step = _compute_smooth_step(problem, up, down, difference, curvature, min(max_up_step, max_down_step))
    beta[up] = problem.high[up] if step == max_up_step else beta[up] + step
    beta[down] = problem.low[down] if step == max_down_step else beta[down] - step
    for variable in (up, down):
        _set_penalties(problem, smo, variable)
        smo.gradient[variable] -= update_target(problem, variable)
    return float(step)


@compiled
def run_smo(
    problem: DualProblem, smo: SMOState, cache: KernelCache, progress: SolveProgress, target_gap: float
) -> int:
    """Run SMO on the active set until it reaches `target_gap`, the step limit or the work limit.

    Parameters
    ----------
    problem
        Feasible, with a current gradient. Its `beta` is updated; its `gradient` is not updated for the steps.
    smo
        The working arrays. On return, `smo.gradient` is the new gradient of the active set.
    cache
        Provides missing Gram rows, and accumulates the work.
    progress
        Each pair update is deducted from its `n_steps_left`.
    target_gap
        The KKT gap to reach in each group.

    Returns
    -------
    int
        NEED_GRAM_CAPACITY if no Gram row is free. Otherwise DONE, also if a limit was reached.

    References
    ----------
    J. Platt, "Sequential minimal optimization: a fast algorithm for training support vector machines", 1998.

    R.-E. Fan, P.-H. Chen and C.-J. Lin, "Working set selection using second order information for training
    support vector machines", JMLR 6, 2005.
    """
    end = (problem.n_active + LANES - 1) & -LANES
    for variable in range(end):
        smo.gradient[variable] = problem.gradient[variable]
        _set_penalties(problem, smo, variable)
    for variable in range(problem.n_active, end):
        smo.rise_penalty[variable] = math.inf
        smo.fall_penalty[variable] = -math.inf
    rows = problem.gram.values
    up_row = down_row = problem.sqrt_diagonal  # The first step is 0, so any finite values will do.
    status = DONE
    step = 0.0
    n_converged_groups = 0  # Consecutive groups in which no pair could move.
    sign = 1.0 if problem.n_groups == 2 else _ALL_SIGNS
    while (
        n_converged_groups < problem.n_groups and progress.n_steps_left > 0.0 and cache.work < _MAX_SMO_WORK
    ):
        sign = -sign  # Two groups alternate.
        up, gap = _update_and_select_first(problem, smo, up_row, down_row, step, sign)
        step = 0.0
        n_converged_groups += 1
        if not gap > target_gap:
            continue
        up_row_index = load_gram_row(problem, cache, up)
        down = _select_second(problem, smo, up, rows[up_row_index], sign) if up_row_index >= 0 else up
        if down < 0:
            continue
        down_row_index = load_gram_row(problem, cache, down)
        if down_row_index < 0:
            status = NEED_GRAM_CAPACITY
            break
        up_row = rows[up_row_index]
        down_row = rows[down_row_index]
        step = _update_pair(problem, smo, up, down, up_row[down])
        n_converged_groups = 0
        progress.n_steps_left -= 1.0
        progress.n_steps += 1
        cache.work += estimate_smo_step_work(problem.n_active)
    _update_and_select_first(problem, smo, up_row, down_row, step, sign)
    return status


@inner
def is_hinge_batch(problem: DualProblem, progress: SolveProgress) -> bool:
    """Return whether this is a batch update under the hinge loss.

    Most Gram rows then belong to variables that have since reached a bound, so they are worth dropping.
    """
    return progress.n_changes > MAX_INCREMENTAL_CHANGES and problem.loss.kind == HINGE


@inner
def run_smo_round(
    problem: DualProblem, smo: SMOState, cache: KernelCache, progress: SolveProgress, width: float
) -> int:
    """Select the active set, run SMO on it, and update the gradients of all variables.

    If the point is infeasible, the round only restores feasibility.

    Parameters
    ----------
    problem
        The binary problem, with a current gradient and current `stats`.
    smo
        The working arrays, with capacity for all variables.
    cache
        The kernel row cache.
    progress
        The counters and the step limit of the current attempt.
    width
        The active set includes all violators, and at least the variables with |residual| ≤ `width`.

    Returns
    -------
    int
        DONE or NEED_GRAM_CAPACITY. The caller tests optimality.
    """
    stats = problem.stats
    unpin_gram_rows(problem)
    if not is_feasible(problem) or (stats.beta_l1_norm == 0.0 and progress.n_rounds == 1):
        restore_feasibility(problem)
        return DONE
    is_mostly_free = 2 * stats.n_free > problem.size  # A partial active set would then save little.
    active_width = math.inf if is_mostly_free else max(_ACTIVE_GAP_FRACTION * stats.gap, width)
    # Each swap touches every Gram row, so the set shrinks only if it is far too large, or there are no rows.
    if problem.n_active > 2 * stats.n_free + _SHRINK_SLACK or problem.gram.extent == 0:
        if is_hinge_batch(problem, progress):
            drop_gram_rows(problem)
        shrink_active_set(problem, active_width)
    extend_active_set(problem, active_width, with_violators=True)
    target_gap = _ROUND_GAP_FRACTION * stats.gap if stats.gap > width and not is_mostly_free else 0.0
    status = run_smo(problem, smo, cache, progress, max(target_gap, _SMO_GOAL_FRACTION * problem.tolerance))
    apply_gram_updates(problem, cache)
    return status
