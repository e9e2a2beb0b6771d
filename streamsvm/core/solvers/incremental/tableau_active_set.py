"""The active set of the tableau path, and the gradient update after each round.

The active variables are those with a row in the tableau. Their gradients are updated in float64, and those of
the inactive variables from float32 kernel values.

A kernel value has the same float32 rounding error at every use. The errors from one multiplier's changes
therefore cancel except for its net change, and their bound does not grow with the number of updates.
"""

from typing import Any

import numpy as np

from streamsvm.core.dual.active_set import drop_gram_rows
from streamsvm.core.dual.gradient import evaluate_gradient, sync_multiplier
from streamsvm.core.dual.optimality import compute_residual, load_residuals
from streamsvm.core.dual.problem import DualProblem, get_group, is_free
from streamsvm.core.kernel.cache import KernelCache, drop_row, fetch_row
from streamsvm.core.native.arrays import EPSILON, FLOAT32_EPSILON, add_rows, fill_zeros, find_value
from streamsvm.core.native.jit import inlined, inner
from streamsvm.core.native.record import Floats, Ints
from streamsvm.core.native.simd import (
    LANES,
    absolute,
    count_trailing_zeros,
    full,
    load,
    reduce_sum,
    to_bitmask,
    where,
)
from streamsvm.core.native.status import BUSY, DONE, MAX_WORK_PER_CALL, NEED_TABLEAU_CAPACITY
from streamsvm.core.solvers.cost_model import FLOAT32_GRADIENT_WORK_NS, estimate_pivot_work
from streamsvm.core.solvers.incremental import symmetric_matrix
from streamsvm.core.solvers.incremental.tableau import (
    N_BIASES,
    NO_VARIABLE,
    ROW_BATCH_SIZE,
    Tableau,
    allocate_row,
    clear_tableau,
    fill_rows,
    get_matrix_order,
    load_row,
    pivot_row,
    release_row,
)

# `problem.tableau_row` holds a variable's row, or one of these markers. The markers cannot be confused with a
# variable's row, because rows 0 and 1 belong to the biases.
NEW_VARIABLE, INACTIVE_VARIABLE = 0.0, 1.0

_MIN_INITIAL_PIVOT = 1e-7  # As a fraction of the variable's diagonal entry.
_WIDTH_DECAY = 0.7  # The factor on the active set's width while it needs too many rows.
# The ratio of the width at which a row is released to the width at which it is added. Adding a row costs a
# pass over the matrix.
_HYSTERESIS = 2.0


@inlined
def compute_rescale_shift(problem: DualProblem, variable: int) -> float:
    """Return what the last change of the balanced class weights added to the gradient of `variable`.

    A round applies this shift gradually along the path.
    """
    if not problem.is_balanced:
        return 0.0
    positive_part = problem.positive_part[variable]
    negative_part = problem.gradient[variable] + problem.target[variable] - positive_part
    return float(positive_part * problem.rescale_fractions[0] + negative_part * problem.rescale_fractions[1])


@inlined
def compute_initial_residual(problem: DualProblem, variable: int) -> float:
    """Return the residual of `variable` at the start of the path, before the rescale shift."""
    return compute_residual(problem, variable) - compute_rescale_shift(problem, variable)


@inlined
def _is_near_margin(problem: DualProblem, start: int, width: float) -> Any:
    """Return the mask of the variables that are not at a bound or start within `width` of a violation.

    The mask covers one SIMD vector of variables from `start`.
    """
    residual = load_residuals(problem, start)
    if problem.is_balanced:
        positive_part = load(problem.positive_part, start)
        negative_part = load(problem.gradient, start) + load(problem.target, start) - positive_part
        residual -= (
            positive_part * problem.rescale_fractions[0] + negative_part * problem.rescale_fractions[1]
        )
    beta = load(problem.beta, start)
    can_decrease = beta != load(problem.low, start)
    can_increase = beta != load(problem.high, start)
    return (
        (can_decrease & can_increase)
        | (can_increase & (residual < width))
        | (can_decrease & (residual > -width))
    )


@inner
def limit_active_width(problem: DualProblem, width: float, min_width: float, max_rows: int) -> float:
    """Return `width`, reduced until at most `max_rows` rows are needed, but not below `min_width`."""
    while width > min_width:
        count = full(0.0)
        for start in range(0, problem.size, LANES):
            count += where(_is_near_margin(problem, start, _HYSTERESIS * width), 1.0, 0.0)
        if reduce_sum(count) <= max_rows:
            break
        width *= _WIDTH_DECAY
    return max(width, min_width)


@inner
def initialize_tableau(problem: DualProblem, tableau: Tableau) -> None:
    """Clear `tableau`, drop the Gram rows of `problem`, and mark all variables as inactive."""
    drop_gram_rows(problem)
    clear_tableau(tableau)
    tableau.max_kernel_sum_bound = 0.0
    for variable in range(problem.size):
        problem.tableau_row[variable] = INACTIVE_VARIABLE
    problem.gram.n_pinned = 1  # Counts the biases, which marks the tableau as kept between updates.


@inner
def pivot_variable(problem: DualProblem, tableau: Tableau, index: int) -> None:
    """Call `pivot_row`, and pin the row's variable if it is now basic, as the Cholesky path does."""
    pivot_row(tableau, index)
    problem.is_pinned[tableau.row_to_variable[index]] = tableau.is_basic[index]
    problem.gram.n_pinned += 1 if tableau.is_basic[index] else -1


@inner
def sync_variables(problem: DualProblem, tableau: Tableau, cache: KernelCache) -> None:
    """Update the tableau for the variables that were swapped, removed or added since the last round."""
    row_to_variable = tableau.row_to_variable
    for index in range(tableau.extent - 1, N_BIASES - 1, -1):
        if (
            row_to_variable[index] != NO_VARIABLE
            and problem.tableau_row[np.uint64(row_to_variable[index])] != index
        ):
            row_to_variable[index] = find_value(problem.tableau_row, float(index), 0, problem.size)
            if row_to_variable[index] == problem.size:
                release_row(tableau, index)
    variable = find_value(problem.tableau_row, NEW_VARIABLE, 0, problem.size)
    while variable < problem.size:
        problem.tableau_row[variable] = INACTIVE_VARIABLE
        if tableau.has_kernel:
            slot = problem.slot[variable]
            kernel_row = cache.rows[fetch_row(cache, slot)]
            float32_rows = tableau.float32_rows
            row_to_slot = tableau.row_to_slot
            for index in range(np.uint64(N_BIASES), np.uint64(tableau.extent)):
                float32_rows[index, np.uint64(slot)] = kernel_row[np.uint64(row_to_slot[index])]
        variable = find_value(problem.tableau_row, NEW_VARIABLE, variable + 1, problem.size)


@inner
def _read_kernel_row(
    problem: DualProblem, tableau: Tableau, cache: KernelCache, index: int, entries: Floats
) -> None:
    """Write row `index` of B to `entries`.

    The fetched kernel row also fills the tableau's stored kernel values, and makes the variable's gradient
    exact.
    """
    was_cached = cache.slot_to_row[tableau.row_to_slot[index]] >= 0
    kernel_row = cache.rows[fetch_row(cache, tableau.row_to_slot[index])]
    row_to_slot = tableau.row_to_slot
    is_used = tableau.is_used
    for other in range(np.uint64(get_matrix_order(tableau))):
        entries[other] = kernel_row[np.uint64(row_to_slot[other])] if is_used[other] else 0.0
    entries[0] = entries[1] = 0.0
    if tableau.has_kernel:
        symmetric_matrix.write_row(tableau.kernel_block, get_matrix_order(tableau), index, entries)
        float32_row = tableau.float32_rows[index]
        for slot in range(cache.samples.extent):
            float32_row[slot] = kernel_row[slot]
    if problem.is_low_precision:
        evaluate_gradient(problem, kernel_row, tableau.row_to_variable[index])
    entries[tableau.row_to_group[index]] = 1.0
    # A new tableau reads thousands of kernel rows once each. Dropping them reuses one cache row, and avoids
    # the page faults of untouched memory.
    if not was_cached and tableau.n_pivots <= tableau.n_rows:
        drop_row(cache, tableau.row_to_slot[index])
    cache.work += problem.size + 2.0 * estimate_pivot_work(tableau.extent)


@inner
def _fill_allocated_rows(problem: DualProblem, tableau: Tableau, cache: KernelCache, indices: Ints) -> None:
    """Compute the newly allocated tableau rows `indices` from their kernel rows."""
    for k in range(len(indices)):
        _read_kernel_row(problem, tableau, cache, indices[k], tableau.kernel_rows[k])
    if len(indices):
        fill_rows(tableau, indices)


@inner
def add_active_variables(
    problem: DualProblem, tableau: Tableau, cache: KernelCache, width: float, allocated_rows: Ints
) -> int:
    """Add rows for the inactive variables that are not at a bound or are within `width` of a violation.

    `allocated_rows` is scratch space for `ROW_BATCH_SIZE` indices. Return `DONE`, `BUSY` or
    `NEED_TABLEAU_CAPACITY`.
    """
    count = 0
    status = DONE
    for start in range(0, problem.size, LANES):
        mask = to_bitmask(
            _is_near_margin(problem, start, width) & (load(problem.tableau_row, start) == INACTIVE_VARIABLE)
        )
        while mask and status == DONE:
            variable = start + count_trailing_zeros(mask)
            mask &= mask - 1
            index = allocate_row(tableau)
            if index < 0:
                status = NEED_TABLEAU_CAPACITY
                break
            problem.tableau_row[variable] = index
            tableau.row_to_variable[index] = variable
            tableau.row_to_slot[index] = problem.slot[variable]
            tableau.row_to_group[index] = get_group(problem, variable)
            allocated_rows[count] = index
            count += 1
            if count == ROW_BATCH_SIZE:
                _fill_allocated_rows(problem, tableau, cache, allocated_rows[:count])
                count = 0
                status = BUSY if cache.work > MAX_WORK_PER_CALL else DONE
    _fill_allocated_rows(problem, tableau, cache, allocated_rows[:count])
    return status


@inner
def shrink_tableau(problem: DualProblem, tableau: Tableau, width: float) -> None:
    """Release the rows of the variables that are optimal at a bound, with residuals well beyond `width`."""
    for index in range(tableau.extent - 1, N_BIASES - 1, -1):
        variable = tableau.row_to_variable[index]
        if variable != NO_VARIABLE and not tableau.is_basic[index]:
            residual = compute_initial_residual(problem, variable)
            bound = problem.low[variable] if residual > 0.0 else problem.high[variable]
            if abs(residual) > _HYSTERESIS * width and problem.beta[variable] == bound:
                problem.tableau_row[variable] = INACTIVE_VARIABLE
                release_row(tableau, index)


@inner
def pivot_free_variables(problem: DualProblem, tableau: Tableau, cache: KernelCache) -> int:
    """Make the free variables basic, and return `DONE` or `BUSY`.

    A linearly dependent variable stays nonbasic. A group's bias becomes basic after the group's first
    variable.
    """
    for index in range(N_BIASES, tableau.extent):
        variable = tableau.row_to_variable[index]
        if variable == NO_VARIABLE or tableau.is_basic[index] or not is_free(problem, variable):
            continue
        if cache.work > MAX_WORK_PER_CALL:
            return BUSY
        load_row(tableau, index)
        cache.work += estimate_pivot_work(tableau.extent)
        if tableau.row_buffer[index] > _MIN_INITIAL_PIVOT * problem.diagonal[variable]:
            pivot_variable(problem, tableau, index)
            group = tableau.row_to_group[index]
            if not tableau.is_basic[group]:
                load_row(tableau, group)
                pivot_row(tableau, group)
    tableau.is_built = True
    return DONE


@inlined
def compute_inactive_error_bound(problem: DualProblem, tableau: Tableau) -> float:
    """Return a bound on the float32 error of an inactive variable's gradient."""
    return FLOAT32_EPSILON * max(tableau.max_kernel_sum_bound, problem.stats.kernel_sum_bound)


@inner
def _add_gradient_changes(
    problem: DualProblem, tableau: Tableau, changes: Floats, sign: float, slot_buffer: Floats, n_slots: int
) -> None:
    """Add K·`changes` to the gradient, using only the changes of variables with `sign`, or all if it is 0."""
    order = get_matrix_order(tableau)
    selected_changes = tableau.inputs[0]
    factors = tableau.row_buffer
    selected_rows = tableau.index_buffer
    count = 0
    for index in range(order):
        is_selected = changes[index] != 0.0 and problem.sign[tableau.row_to_variable[index]] * sign >= 0.0
        selected_changes[index] = changes[index] if is_selected else 0.0
        selected_rows[count] = index
        factors[count] = changes[index]
        count += is_selected
    fill_zeros(slot_buffer, n_slots)
    add_rows(slot_buffer, tableau.float32_rows, selected_rows, factors, count, n_slots)
    symmetric_matrix.multiply_vectors(tableau.kernel_block, order, tableau.inputs, 1, tableau.outputs)
    for index in range(N_BIASES, tableau.extent):
        if tableau.is_used[index]:
            slot_buffer[np.uint64(tableau.row_to_slot[index])] = tableau.outputs[0, index]
    slot = problem.slot
    gradient = problem.gradient
    for variable in range(problem.size):
        gradient[variable] += slot_buffer[np.uint64(slot[variable])]
    if sign > 0.0:
        for variable in range(problem.size):
            problem.positive_part[variable] += slot_buffer[np.uint64(slot[variable])]


@inner
def update_tableau_gradient(
    problem: DualProblem, tableau: Tableau, cache: KernelCache, changes: Floats, slot_buffer: Floats
) -> None:
    """Update the gradient for the multipliers that changed in a round, from the stored kernel values.

    `changes` (by tableau row) and `slot_buffer` (by slot) are scratch arrays.
    """
    fill_zeros(changes, get_matrix_order(tableau))
    change_l1_norm = 0.0
    for index in range(N_BIASES, tableau.extent):
        variable = tableau.row_to_variable[index]
        if variable != NO_VARIABLE and problem.beta[variable] != problem.synced_beta[variable]:
            changes[index] = sync_multiplier(problem, variable)
            change_l1_norm += abs(changes[index])
    stats = problem.stats
    tableau.max_kernel_sum_bound = max(
        tableau.max_kernel_sum_bound, stats.kernel_sum_bound + change_l1_norm * stats.max_sqrt_diagonal**2
    )
    remaining_sign = -1.0 if problem.is_balanced else 0.0
    if problem.is_balanced:  # The positive variables also contribute to `positive_part`.
        _add_gradient_changes(problem, tableau, changes, 1.0, slot_buffer, cache.samples.extent)
    _add_gradient_changes(problem, tableau, changes, remaining_sign, slot_buffer, cache.samples.extent)
    problem.is_low_precision = True
    problem.accumulated_error += EPSILON * stats.max_margin_target
    cache.work += FLOAT32_GRADIENT_WORK_NS * tableau.n_rows * (cache.samples.extent + tableau.n_rows)


@inner
def refine_uncertain_gradients(problem: DualProblem, tableau: Tableau, cache: KernelCache) -> None:
    """Recompute in float64 each inactive variable's gradient whose residual has an uncertain sign."""
    error_bound = compute_inactive_error_bound(problem, tableau) + 2.0 * problem.tolerance
    for start in range(0, problem.size, LANES):
        mask = to_bitmask(
            (absolute(load_residuals(problem, start)) <= error_bound)
            & (load(problem.tableau_row, start) == INACTIVE_VARIABLE)
        )
        while mask:
            variable = start + count_trailing_zeros(mask)
            mask &= mask - 1
            evaluate_gradient(problem, cache.rows[fetch_row(cache, problem.slot[variable])], variable)
