"""The active set, and the rows of the Gram matrix K that its variables use.

A solver tracks only the variables of the active set during a round, and checks all others afterwards.

The kernel cache orders a row by slot. A Gram row is a copy ordered by variable, so that the solvers' loops
read memory sequentially.
"""

import numpy as np

from streamsvm.core.dual.optimality import compute_residual, find_violators, load_residuals
from streamsvm.core.dual.problem import DualProblem, is_in_box, swap_variables
from streamsvm.core.kernel.cache import KernelCache, fetch_row
from streamsvm.core.native.arrays import fill_zeros, resize_array
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.simd import LANES, absolute, count_trailing_zeros, load, to_bitmask

_COPY_VALUE_NS = 0.5  # The work of copying one kernel value from the cache into a Gram row.
# A swap touches every Gram row, so a variable leaves the active set only beyond this multiple of its width.
_HYSTERESIS = 2.0


def reserve_gram_rows(problem: DualProblem, capacity: int) -> None:
    """Resize the Gram matrix to `capacity` rows. Rows in use are preserved, unless the capacity shrinks."""
    gram = problem.gram
    if capacity < len(gram.row_to_variable):
        drop_gram_rows(problem)
    gram.values = resize_array(gram.values[: gram.extent], capacity, len(problem.slot))
    gram.row_to_variable = resize_array(gram.row_to_variable[: gram.extent], capacity, fill=-1)
    gram.row_buffer = np.zeros(capacity, dtype=np.int64)
    gram.factor_buffer = np.zeros(capacity)


@inner
def load_gram_row(problem: DualProblem, cache: KernelCache, variable: int) -> int:
    """Return the index of the Gram row of `variable`, filling a free one if needed, or -1 if none is free."""
    gram = problem.gram
    if gram.variable_to_row[variable] >= 0:
        return int(gram.variable_to_row[variable])
    row_to_variable = gram.row_to_variable
    row = 0
    while row < gram.extent and row_to_variable[row] >= 0:
        row += 1
    if row == len(row_to_variable):
        return -1
    slots = problem.slot
    kernel_row = cache.rows[fetch_row(cache, slots[variable])]
    gram_row = gram.values[row]
    for other in range(problem.size):
        gram_row[other] = kernel_row[np.uint64(slots[other])]
    row_to_variable[row] = variable
    gram.variable_to_row[variable] = row
    gram.extent = max(gram.extent, row + 1)
    cache.work += _COPY_VALUE_NS * problem.size
    return row


@inner
def drop_gram_row(problem: DualProblem, variable: int) -> None:
    """Free the Gram row of `variable`, if it has one."""
    gram = problem.gram
    if gram.variable_to_row[variable] < 0:
        return
    gram.row_to_variable[gram.variable_to_row[variable]] = -1
    gram.variable_to_row[variable] = -1
    while gram.extent and gram.row_to_variable[gram.extent - 1] < 0:
        gram.extent -= 1


@inner
def unpin_gram_rows(problem: DualProblem) -> None:
    """Unpin all variables. The solver that pinned them then rebuilds its margin set from scratch."""
    if problem.gram.n_pinned:
        fill_zeros(problem.is_pinned, problem.size)
        problem.gram.n_pinned = 0


@compiled
def drop_gram_rows(problem: DualProblem) -> None:
    """Unpin all variables, and free all Gram rows."""
    unpin_gram_rows(problem)
    gram = problem.gram
    while gram.extent:
        drop_gram_row(problem, gram.row_to_variable[gram.extent - 1])


@inner
def activate_variable(problem: DualProblem, variable: int) -> int:
    """Move `variable` into the active set, and return its new index."""
    if variable < problem.n_active:
        return variable
    swap_variables(problem, variable, problem.n_active)
    problem.n_active += 1
    return problem.n_active - 1


@inner
def deactivate_variable(problem: DualProblem, variable: int) -> int:
    """Move `variable` out of the active set, and return its new index."""
    if variable >= problem.n_active:
        return variable
    problem.n_active -= 1
    swap_variables(problem, variable, problem.n_active)
    return problem.n_active


@inner
def shrink_active_set(problem: DualProblem, width: float) -> None:
    """Deactivate the pinned variables, and the optimal ones whose |residual| is well above `width`."""
    for variable in range(problem.n_active - 1, -1, -1):
        residual = compute_residual(problem, variable)
        if problem.is_pinned[variable]:
            deactivate_variable(problem, variable)
        elif abs(residual) > _HYSTERESIS * width:
            beta = problem.beta[variable]
            is_violator = beta < problem.high[variable] if residual < 0.0 else beta > problem.low[variable]
            # A variable outside its box may already be moving, and must keep its Gram row.
            if not is_violator and is_in_box(problem, variable) and beta == problem.synced_beta[variable]:
                drop_gram_row(problem, variable)
                deactivate_variable(problem, variable)


@inner
def extend_active_set(problem: DualProblem, width: float, with_violators: bool) -> None:
    """Activate the unpinned variables with |residual| ≤ `width` and, if `with_violators`, all violators."""
    for start in range(problem.n_active & -LANES, problem.size, LANES):
        is_selected = absolute(load_residuals(problem, start)) <= width
        if with_violators:
            is_selected = is_selected | find_violators(problem, start, 0.0)
        can_move = load(problem.low, start) < load(problem.high, start)
        bitmask = to_bitmask(is_selected & can_move & (load(problem.is_pinned, start) == 0.0))
        while bitmask:
            activate_variable(problem, start + count_trailing_zeros(bitmask))
            bitmask &= bitmask - 1
