"""The incremental path of Cauwenberghs and Poggio, on a tableau.

It is the same path as in `cholesky_path`, but each event is one pivot, and a round takes any number of
candidates.
"""

import math

import numpy as np

from streamsvm.core.dual.problem import DualProblem, is_free
from streamsvm.core.kernel.cache import KernelCache
from streamsvm.core.native.arrays import EMPTY_FLOATS, allocate_zeros, fill_zeros
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Floats, Ints, Record
from streamsvm.core.native.simd import LANES, count_trailing_zeros, load, store, to_bitmask, where
from streamsvm.core.native.status import DONE, MAX_WORK_PER_CALL, NEED_TABLEAU_CAPACITY, STALLED
from streamsvm.core.solvers.cost_model import SolverCostModel, estimate_pivot_work
from streamsvm.core.solvers.incremental.rules import (
    CORRECTION_FRACTION,
    VIOLATION_FRACTION,
    compute_bound_side,
    compute_crossing_slack,
    compute_exit_side,
    is_crossing,
)
from streamsvm.core.solvers.incremental.tableau import (
    N_BIASES,
    NO_VARIABLE,
    ROW_BATCH_SIZE,
    Tableau,
    apply_tableau,
    get_matrix_order,
    load_row,
)
from streamsvm.core.solvers.incremental.tableau_active_set import (
    add_active_variables,
    compute_inactive_error_bound,
    compute_initial_residual,
    compute_rescale_shift,
    limit_active_width,
    pivot_free_variables,
    pivot_variable,
    refine_uncertain_gradients,
    shrink_tableau,
    sync_variables,
    update_tableau_gradient,
)
from streamsvm.core.solvers.progress import SolveProgress

# As a fraction of the diagonal entry. At or below it, a variable is linearly dependent on the margin set.
_MIN_PIVOT = 1e-9
# With no more margin vectors than this in a group, the tableau stalls. The Cholesky path handles that case.
_MIN_GROUP_SIZE = 2
_PATH_END = -1
# A round is inexact if it leaves a residual in the margin set above this fraction of the KKT tolerance.
_INEXACT_FRACTION = 0.5
_MAX_INEXACT_ROUNDS = 3  # In one solve. After more, the tableau is discarded.


class TableauPathState(Record):
    """The working arrays of one round, indexed by tableau row."""

    beta: Floats
    low: Floats  # The bounds of a basic variable; infinite in other rows.
    high: Floats
    residual: Floats
    side: Floats  # The sign that the residual must keep, or 0.
    independent_rates: Floats  # The rate of a basic row's residual, or of a nonbasic row's value.
    # M·independent_rates: the negated rate of a basic row's value, or the rate of a nonbasic row's residual.
    dependent_rates: Floats
    candidate_targets: Floats  # A candidate's multiplier at the end of the path.
    slot_buffer: Floats  # Scratch, by slot.
    allocated_rows: Ints  # Scratch for `add_active_variables`.
    max_margin_residual: float  # The largest absolute residual in the margin set at the start of the round.

    def __init__(self) -> None:
        super().__init__(
            beta=EMPTY_FLOATS,
            slot_buffer=EMPTY_FLOATS,
            allocated_rows=np.zeros(ROW_BATCH_SIZE, dtype=np.int64),
        )

    def reserve_capacity(self, tableau: Tableau) -> None:
        """Grow the arrays if they are too small for `tableau`. All tableaus share them."""
        if len(tableau.row_buffer) > len(self.beta):
            arrays = allocate_zeros(8, len(tableau.row_buffer))
            self.beta, self.low, self.high, self.residual = arrays[:4]
            self.side, self.independent_rates, self.dependent_rates, self.candidate_targets = arrays[4:]
        if tableau.float32_rows.shape[1] > len(self.slot_buffer):
            self.slot_buffer = allocate_zeros(tableau.float32_rows.shape[1])


@inner
def _set_biases(problem: DualProblem, tableau: Tableau) -> float:
    """Set the biases to center the margin set's residuals on zero, and return the largest magnitude."""
    max_residual = 0.0
    for group in range(problem.n_groups):
        min_gradient = math.inf
        max_gradient = -math.inf
        for index in range(N_BIASES, tableau.extent):
            if tableau.is_basic[index] and tableau.row_to_group[index] == group:
                variable = tableau.row_to_variable[index]
                gradient = problem.gradient[np.uint64(variable)] - compute_rescale_shift(problem, variable)
                min_gradient = min(min_gradient, gradient)
                max_gradient = max(max_gradient, gradient)
        # With one group, both biases are the same.
        problem.bias[group] = problem.bias[1] = -0.5 * (min_gradient + max_gradient)
        max_residual = max(max_residual, 0.5 * (max_gradient - min_gradient))
    return max_residual


@inner
def _is_margin_set_too_small(problem: DualProblem, tableau: Tableau) -> bool:
    return bool(min(tableau.group_counts[0], tableau.group_counts[problem.n_groups - 1]) <= _MIN_GROUP_SIZE)


@inner
def _update_active_width(problem: DualProblem, tableau: Tableau, cost_model: SolverCostModel) -> float:
    """Return the width of the active set, reduced if it would need too many rows.

    Each row adds to the time of every pivot, and to the memory of the tableau.
    """
    n_margin = problem.gram.n_pinned
    row_limit = cost_model.max_rows_with_kernel if tableau.has_kernel else cost_model.max_tableau_rows
    max_rows = min(n_margin + n_margin // 4 + 256, row_limit - 32)
    min_width = 2.0 * problem.tolerance + (
        compute_inactive_error_bound(problem, tableau) if tableau.has_kernel else 0.0
    )
    if not n_margin + 8 < tableau.n_rows < max_rows:
        cost_model.active_width = limit_active_width(problem, cost_model.active_width, min_width, max_rows)
    return max(cost_model.active_width, min_width)


@inner
def _update_active_set(
    problem: DualProblem,
    tableau: Tableau,
    state: TableauPathState,
    cache: KernelCache,
    cost_model: SolverCostModel,
) -> int:
    """Update the tableau's rows and its basic set to match `problem`, and return a status."""
    sync_variables(problem, tableau, cache)
    if not tableau.is_built:
        status = add_active_variables(problem, tableau, cache, -math.inf, state.allocated_rows)
        status = pivot_free_variables(problem, tableau, cache) if status == DONE else status
        if status != DONE:
            return status
    for index in range(N_BIASES, tableau.extent):
        if tableau.is_basic[index] and not is_free(problem, tableau.row_to_variable[index]):
            if _is_margin_set_too_small(problem, tableau):
                return STALLED
            load_row(tableau, index)
            pivot_variable(problem, tableau, index)
    if _is_margin_set_too_small(problem, tableau):
        return STALLED
    state.max_margin_residual = _set_biases(problem, tableau)
    width = _update_active_width(problem, tableau, cost_model)
    shrink_tableau(problem, tableau, width)
    return add_active_variables(problem, tableau, cache, width, state.allocated_rows)


@inner
def _initialize_row(problem: DualProblem, state: TableauPathState, index: int, variable: int) -> None:
    """Set the target, rate and side of the nonbasic `variable` in row `index`."""
    beta = problem.beta[variable]
    low = problem.low[variable]
    high = problem.high[variable]
    residual = state.residual[index] = compute_initial_residual(problem, variable)
    target = min(max(beta, low), high)
    side = compute_bound_side(beta, low, high)
    if target != beta or low == high:
        side = 0.0
    elif abs(residual) > VIOLATION_FRACTION * problem.tolerance and side * residual <= 0.0:
        # A violator moves towards a bound, and stops early if its residual reaches zero.
        target = high if residual < 0.0 else low
        side = math.copysign(1.0, residual)
    state.side[index] = side
    state.candidate_targets[index] = target
    state.independent_rates[index] = target - beta


@inner
def _start_round(problem: DualProblem, tableau: Tableau, state: TableauPathState) -> None:
    """Initialize the values, bounds, residuals and rates in `state` from `problem`."""
    order = get_matrix_order(tableau)
    corrects_residuals = state.max_margin_residual > CORRECTION_FRACTION * problem.tolerance
    for index in range(order):
        variable = tableau.row_to_variable[index]
        state.low[index] = -math.inf
        state.high[index] = math.inf
        state.beta[index] = state.residual[index] = state.side[index] = state.independent_rates[index] = 0.0
        if variable == NO_VARIABLE:
            continue
        state.beta[index] = problem.beta[variable]
        if tableau.is_basic[index]:
            state.low[index] = problem.low[variable]
            state.high[index] = problem.high[variable]
            if corrects_residuals:
                state.residual[index] = compute_initial_residual(problem, variable)
            state.independent_rates[index] = -state.residual[index] - compute_rescale_shift(problem, variable)
        else:
            _initialize_row(problem, state, index, variable)
    for group in range(problem.n_groups):
        state.independent_rates[group] = problem.stats.constraint_residual[group]
    _compute_dependent_rates(tableau, state)
    if problem.is_balanced:  # From here on, the rate of each residual includes its rescale shift.
        for index in range(N_BIASES, tableau.extent):
            if tableau.is_used[index]:
                rates = state.independent_rates if tableau.is_basic[index] else state.dependent_rates
                rates[index] += compute_rescale_shift(problem, tableau.row_to_variable[index])
        problem.rescale_fractions[0] = problem.rescale_fractions[1] = 0.0


@inner
def _compute_dependent_rates(tableau: Tableau, state: TableauPathState) -> None:
    """Set dependent_rates = M·independent_rates, row by row if few independent rates are nonzero."""
    order = get_matrix_order(tableau)
    n_nonzero = 0
    for index in range(order):
        n_nonzero += state.independent_rates[index] != 0.0
    fill_zeros(state.dependent_rates, order)
    if n_nonzero <= 4 + order // 64:
        for index in range(order):
            if state.independent_rates[index] != 0.0:
                load_row(tableau, index)
                _add_scaled_vector(
                    state.dependent_rates, tableau.row_buffer, state.independent_rates[index], order
                )
    else:
        fill_zeros(tableau.inputs[0], order)
        _add_scaled_vector(tableau.inputs[0], state.independent_rates, 1.0, order)
        apply_tableau(tableau, 1)
        _add_scaled_vector(state.dependent_rates, tableau.outputs[0], 1.0, order)


@inner
def _add_scaled_vector(out: Floats, values: Floats, factor: float, count: int) -> None:
    """Add `factor` times the first `count` entries of `values` to `out`."""
    for start in range(0, count, LANES):
        store(out, start, load(out, start) + load(values, start) * factor)


@inner
def _find_next_event(
    tableau: Tableau, state: TableauPathState, step: float, slack: float
) -> tuple[int, float]:
    """Return the row of the first event within a step of length `step`, and the step length to it.

    An event is a basic variable reaching a bound, or a nonbasic residual reaching zero. If there is none, the
    row is `_PATH_END`.
    """
    event_row = _PATH_END
    for start in range(0, get_matrix_order(tableau), LANES):
        change = load(state.dependent_rates, start) * step
        next_beta = load(state.beta, start) - change
        side = load(state.side, start)
        crosses = is_crossing(side * load(state.residual, start), side * change, slack)
        mask = to_bitmask(
            (next_beta > load(state.high, start)) | (next_beta < load(state.low, start)) | crosses
        )
        while mask:
            index = start + count_trailing_zeros(mask)
            mask &= mask - 1
            if tableau.is_basic[index]:
                distance = state.beta[index] - (
                    state.high[index] if state.dependent_rates[index] < 0.0 else state.low[index]
                )
            else:
                distance = -state.residual[index]
            event_step = max(distance / state.dependent_rates[index], 0.0)
            if event_step < step:
                event_row = index
                step = event_step
    return event_row, step


@inner
def _apply_step(tableau: Tableau, state: TableauPathState, step: float) -> None:
    """Advance the values and residuals by `step` along the current segment."""
    for start in range(0, get_matrix_order(tableau), LANES):
        is_basic = load(tableau.is_basic, start) > 0.0
        independent_change = load(state.independent_rates, start) * step
        dependent_change = load(state.dependent_rates, start) * step
        store(
            state.beta,
            start,
            load(state.beta, start) + where(is_basic, 0.0 - dependent_change, independent_change),
        )
        store(
            state.residual,
            start,
            load(state.residual, start) + where(is_basic, independent_change, dependent_change),
        )


@inner
def _pivot_rates(problem: DualProblem, tableau: Tableau, state: TableauPathState, index: int) -> None:
    """Pivot on the loaded row `index`, and update the rates so that its dependent rate becomes zero.

    The row's independent rate changes by the amount that achieves this, and the two rates then swap roles.
    The rate of an entering variable is negated, because M gives -dx for a basic row.
    """
    change = -state.dependent_rates[index] / tableau.row_buffer[index]
    _add_scaled_vector(state.dependent_rates, tableau.row_buffer, change, get_matrix_order(tableau))
    old_independent_rate = state.independent_rates[index] + change
    state.dependent_rates[index] = old_independent_rate if tableau.is_basic[index] else -old_independent_rate
    state.independent_rates[index] = 0.0
    pivot_variable(problem, tableau, index)


@inner
def _add_margin_vector(problem: DualProblem, tableau: Tableau, state: TableauPathState, index: int) -> None:
    """Move the variable in row `index`, whose residual has reached zero, into the margin set."""
    variable = tableau.row_to_variable[index]
    load_row(tableau, index)
    state.side[index] = 0.0
    if tableau.row_buffer[index] > _MIN_PIVOT * problem.diagonal[variable]:
        state.low[index] = problem.low[variable]
        state.high[index] = problem.high[variable]
        _pivot_rates(problem, tableau, state, index)
    else:  # It is linearly dependent on the margin set, so it stops moving and stays nonbasic.
        _add_scaled_vector(
            state.dependent_rates,
            tableau.row_buffer,
            -state.independent_rates[index],
            get_matrix_order(tableau),
        )
        state.independent_rates[index] = 0.0


@inner
def _move_to_bound(
    problem: DualProblem, tableau: Tableau, state: TableauPathState, index: int, n_degenerate_steps: int
) -> None:
    """Fix the basic variable in row `index` at the bound that it has reached, and make it nonbasic."""
    is_rising = state.dependent_rates[index] < 0.0
    state.beta[index] = state.high[index] if is_rising else state.low[index]
    state.side[index] = compute_exit_side(is_rising, n_degenerate_steps)
    state.low[index] = -math.inf
    state.high[index] = math.inf
    load_row(tableau, index)
    _pivot_rates(problem, tableau, state, index)


@inner
def _finish_round(
    problem: DualProblem, tableau: Tableau, state: TableauPathState, cache: KernelCache, has_reached_end: bool
) -> None:
    """Copy the multipliers to `problem`, and update its gradient or mark that as stale."""
    for index in range(N_BIASES, tableau.extent):
        variable = tableau.row_to_variable[index]
        if variable == NO_VARIABLE:
            continue
        beta = min(max(state.beta[index], state.low[index]), state.high[index])
        is_candidate = state.independent_rates[index] != 0.0 and not tableau.is_basic[index]
        if math.isfinite(beta):
            problem.beta[variable] = (
                state.candidate_targets[index] if is_candidate and has_reached_end else beta
            )
    if tableau.has_kernel:
        update_tableau_gradient(problem, tableau, cache, state.dependent_rates, state.slot_buffer)
        _set_biases(problem, tableau)
        refine_uncertain_gradients(problem, tableau, cache)
    else:
        problem.is_gradient_stale = True


@inner
def follow_tableau_path(
    problem: DualProblem,
    tableau: Tableau,
    state: TableauPathState,
    cache: KernelCache,
    progress: SolveProgress,
    cost_model: SolverCostModel,
) -> int:
    """Follow the path for one round, moving `problem.beta` towards the optimum.

    The caller repeats rounds until the KKT gap is within tolerance, as for `follow_cholesky_path`.

    Parameters
    ----------
    problem
        Its gradient and `stats` must be current. After a round, the gradient is updated, in float32 for the
        inactive variables. If `tableau` stores no kernel values, the gradient is marked as stale instead.
    tableau
        The tableau of `problem`, which is kept between calls. `initialize_tableau` starts a new one.
    state
        Working arrays, with capacity for `tableau`.
    cache
        The source of kernel rows. The round adds its work to `cache.work`, and ends early at the work limit.
    progress
        Each segment counts as one step. The round ends early when `n_steps_left` is used up.
    cost_model
        Holds the row limits and the width of the active set, which this function may reduce.

    Returns
    -------
    int
        `DONE` if the round has ended, which does not imply optimality. `BUSY` or `NEED_TABLEAU_CAPACITY` if
        the call must be repeated. `STALLED` if rounding errors have made the tableau inaccurate, or a group
        has too few margin vectors.

    References
    ----------
    G. Cauwenberghs and T. Poggio, "Incremental and decremental support vector machine learning", NIPS 13,
    2001.
    """
    if tableau.has_kernel and tableau.float32_rows.shape[1] != len(cache.slot_to_row):
        return NEED_TABLEAU_CAPACITY
    status = _update_active_set(problem, tableau, state, cache, cost_model)
    if status != DONE:
        return status
    # According to the tableau, the last round left the margin set's residuals at zero. Any remainder is the
    # tableau's error.
    progress.n_inexact_rounds += (
        progress.n_rounds > 1 and state.max_margin_residual > _INEXACT_FRACTION * problem.tolerance
    )
    if progress.n_inexact_rounds > _MAX_INEXACT_ROUNDS:
        return STALLED
    _start_round(problem, tableau, state)
    slack = compute_crossing_slack(problem)
    remaining = 1.0
    n_degenerate_steps = 0
    has_reached_end = False
    while not has_reached_end and status == DONE and progress.n_steps_left > 0.0:
        index, step = _find_next_event(tableau, state, remaining, slack)
        _apply_step(tableau, state, step)
        remaining -= step
        n_degenerate_steps = 0 if step > 0.0 else n_degenerate_steps + 1
        progress.n_steps_left -= 1.0
        progress.n_steps += 1
        cache.work += estimate_pivot_work(tableau.extent)
        has_reached_end = index == _PATH_END
        if has_reached_end:
            break
        if not tableau.is_basic[index]:
            _add_margin_vector(problem, tableau, state, index)
        elif _is_margin_set_too_small(problem, tableau):
            status = STALLED
        else:
            _move_to_bound(problem, tableau, state, index, n_degenerate_steps)
        if cache.work > 4.0 * MAX_WORK_PER_CALL:
            break
    _finish_round(problem, tableau, state, cache, has_reached_end)
    return status
