"""Updates of the gradient after the multipliers have changed.

The compiled functions use one kernel row per changed multiplier. `update_gradient_by_tiles` is faster when
many have changed.
"""

import numpy as np

from streamsvm.core.dual.active_set import drop_gram_rows
from streamsvm.core.dual.losses import HINGE, compute_optimal_margin
from streamsvm.core.dual.optimality import compute_sum_tolerance
from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.dual.rules import can_snap, is_flat_at_zero
from streamsvm.core.kernel.cache import KernelCache, fetch_row
from streamsvm.core.kernel.subsets import SampleSubset
from streamsvm.core.native.arrays import EPSILON, add_rows, gather_dot
from streamsvm.core.native.jit import compiled, inlined, inner
from streamsvm.core.native.record import Floats
from streamsvm.core.native.simd import LANES, count_trailing_zeros, load, to_bitmask
from streamsvm.core.native.status import MAX_WORK_PER_CALL

# Near a bound, a smooth loss has far more curvature than over a full step. Without this cap, SMO would
# underestimate the variable's gain and not select it.
_MAX_LOSS_CURVATURE = 1e3
_GRAM_VALUE_NS = 0.1  # The work of adding one value of a Gram row to the gradient.
_TILED_ERROR_FRACTION = 0.1  # The rounding error charged for an update by tiles, relative to one by rows.


@inner
def update_target(problem: DualProblem, variable: int) -> float:
    """Under a smooth loss, set the target of `variable` to match its multiplier, and return the change.

    The variable's gradient and curvature are updated too. Under the hinge loss, nothing changes.
    """
    bound = problem.high[variable] + problem.low[variable]
    if problem.loss.kind == HINGE or bound == 0.0:
        return 0.0
    margin, slope = compute_optimal_margin(problem.loss, problem.beta[variable] / bound)
    change = float(problem.sign[variable] * margin - problem.target[variable])
    problem.target[variable] = problem.sign[variable] * margin
    problem.gradient[variable] -= change
    loss_curvature = min(slope, _MAX_LOSS_CURVATURE) / abs(bound)
    problem.diagonal[variable] = problem.sqrt_diagonal[variable] ** 2 + loss_curvature
    return change


@inlined
def _snap_multiplier(problem: DualProblem, variable: int) -> None:
    """Set a multiplier that is within rounding error of a bound to that bound.

    Otherwise it would count as free, and determine the bias.
    """
    beta = problem.beta[variable]
    low = problem.low[variable]
    high = problem.high[variable]
    bound = low if beta - low < high - beta else high
    distance = abs(beta - bound)
    is_flat = is_flat_at_zero(problem.loss) or bound != 0.0
    # The entire rounding error of a group's sum may have accumulated in this one multiplier.
    if distance <= compute_sum_tolerance(problem) and is_flat:
        effect = distance * problem.sqrt_diagonal[variable] * problem.stats.max_sqrt_diagonal
        if can_snap(distance, high - low, effect, problem.tolerance):
            problem.beta[variable] = bound


@compiled
def snap_to_bounds(problem: DualProblem) -> None:
    """Snap the free multipliers of a feasible point to nearby bounds, and flag the gradient if any moves."""
    for start in range(0, problem.size, LANES):
        beta = load(problem.beta, start)
        free_bitmask = to_bitmask((beta > load(problem.low, start)) & (beta < load(problem.high, start)))
        while free_bitmask:
            variable = start + count_trailing_zeros(free_bitmask)
            free_bitmask &= free_bitmask - 1
            _snap_multiplier(problem, variable)
            problem.is_gradient_stale |= problem.beta[variable] != problem.synced_beta[variable]


@inlined
def sync_multiplier(problem: DualProblem, variable: int) -> float:
    """Mark `variable` as synced, and return its change in β, which the caller applies to the gradient."""
    _snap_multiplier(problem, variable)
    change = float(problem.beta[variable] - problem.synced_beta[variable])
    problem.synced_beta[variable] = problem.beta[variable]
    problem.has_moved = True
    problem.accumulated_error += (
        EPSILON * abs(change) * problem.sqrt_diagonal[variable] * problem.stats.max_sqrt_diagonal
    )
    return change


@inner
def apply_gram_updates(problem: DualProblem, cache: KernelCache) -> None:
    """Update every gradient for the changed multipliers that have Gram rows."""
    gram = problem.gram
    rows = gram.row_buffer
    changes = gram.factor_buffer
    count = n_positive = 0
    for row in range(gram.extent):
        variable = gram.row_to_variable[row]
        if variable >= 0 and problem.beta[variable] != problem.synced_beta[variable]:
            rows[count] = row
            changes[count] = sync_multiplier(problem, variable)
            if problem.is_balanced and problem.sign[variable] > 0.0:  # List the positive variables first.
                rows[count], rows[n_positive] = rows[n_positive], rows[count]
                changes[count], changes[n_positive] = changes[n_positive], changes[count]
                n_positive += 1
            count += 1
    add_rows(problem.gradient, gram.values, rows, changes, count, problem.size)
    add_rows(problem.positive_part, gram.values, rows, changes, n_positive, problem.size)
    problem.accumulated_error += EPSILON * problem.stats.max_margin_target
    cache.work += _GRAM_VALUE_NS * count * problem.size


@inner
def update_gradient(problem: DualProblem, cache: KernelCache) -> None:
    """Update every gradient for all changed multipliers, fetching kernel rows as needed.

    At the work limit it returns early, and leaves `is_gradient_stale` set.
    """
    apply_gram_updates(problem, cache)
    gradient = problem.gradient
    slots = problem.slot
    for start in range(0, problem.size, LANES):
        moved_bitmask = to_bitmask(load(problem.beta, start) != load(problem.synced_beta, start))
        while moved_bitmask:
            if cache.work > MAX_WORK_PER_CALL:
                return
            variable = start + count_trailing_zeros(moved_bitmask)
            moved_bitmask &= moved_bitmask - 1
            kernel_row = cache.rows[fetch_row(cache, slots[variable])]
            change = sync_multiplier(problem, variable)
            for other in range(problem.size):
                gradient[other] += change * kernel_row[np.uint64(slots[other])]
            if problem.is_balanced and problem.sign[variable] > 0.0:
                for other in range(problem.size):
                    problem.positive_part[other] += change * kernel_row[np.uint64(slots[other])]
            cache.work += problem.size
    problem.is_gradient_stale = False


@inner
def evaluate_gradient(problem: DualProblem, kernel_row: Floats, variable: int) -> None:
    """Compute the gradient of `variable` from its `kernel_row`, which is indexed by slot."""
    slots = problem.slot
    if problem.has_moved:
        product = gather_dot(kernel_row, slots, problem.synced_beta, problem.n_evaluated)
    else:
        optimum = problem.optimum
        product = gather_dot(kernel_row, optimum.slots, optimum.beta, optimum.n_support)
    problem.gradient[variable] = product - problem.target[variable]
    if problem.is_balanced:
        positive_part = 0.0
        for other in range(problem.n_evaluated):
            positive_part += max(problem.synced_beta[other], 0.0) * kernel_row[np.uint64(slots[other])]
        problem.positive_part[variable] = positive_part


@inner
def evaluate_next_variable(problem: DualProblem, cache: KernelCache) -> None:
    """Compute the gradient of the first unevaluated variable, and its entry in every Gram row."""
    variable = problem.n_evaluated
    slots = problem.slot
    kernel_row = cache.rows[fetch_row(cache, slots[variable])]
    evaluate_gradient(problem, kernel_row, variable)
    values = problem.gram.values
    row_to_variable = problem.gram.row_to_variable
    for row in range(problem.gram.extent):
        values[row, variable] = kernel_row[slots[max(row_to_variable[row], 0)]]
    problem.n_evaluated += 1
    cache.work += problem.size


@compiled
def reset_gradient(problem: DualProblem) -> None:
    """Reset the gradient to that of β = 0 and mark it stale, so that it is recomputed without past errors."""
    for variable in range(problem.size):
        problem.gradient[variable] = -problem.target[variable]
        problem.synced_beta[variable] = problem.positive_part[variable] = 0.0
    problem.n_evaluated = problem.size
    problem.is_gradient_stale = True
    problem.is_low_precision = False
    # The errors of the recomputation are covered by `min_rounding_error`, so they must not accumulate here.
    # The dispatcher raises this to 0 once the gradient is current.
    problem.accumulated_error = -np.inf


def update_gradient_by_tiles(problem: DualProblem, subset: SampleSubset) -> None:
    """Evaluate the new variables, and apply all changes of β. `subset` has the sample of each variable."""
    size = problem.size
    n_evaluated = problem.n_evaluated
    if n_evaluated < size:
        drop_gram_rows(problem)
    if problem.is_balanced:
        reset_gradient(problem)
    elif n_evaluated < size:
        support = np.flatnonzero(problem.synced_beta[:size])
        products = subset[support].compute_product(
            problem.synced_beta[support], subset[np.arange(n_evaluated, size)]
        )
        problem.gradient[n_evaluated:size] = products - problem.target[n_evaluated:size]
    change = problem.beta[:size] - problem.synced_beta[:size]
    if problem.is_balanced:
        add_to_gradient(problem, subset, np.maximum(change, 0.0))
        problem.positive_part[:size] = problem.gradient[:size] + problem.target[:size]
        change = np.minimum(change, 0.0)
    add_to_gradient(problem, subset, change)
    mark_gradient_synced(problem)


def add_to_gradient(problem: DualProblem, subset: SampleSubset, change: Floats) -> None:
    """Add K · `change` to the gradient. `subset` has the sample of each variable."""
    if len(moved := np.flatnonzero(change)):
        problem.gradient[: problem.size] += subset.multiply_columns(moved, change[moved])


def mark_gradient_synced(problem: DualProblem) -> None:
    """Record that the gradient matches β after an update by tiles, and add that update's rounding error."""
    size = problem.size
    weighted_change = np.abs(problem.beta[:size] - problem.synced_beta[:size]) @ problem.sqrt_diagonal[:size]
    max_sqrt_diagonal = problem.sqrt_diagonal[:size].max(initial=0.0)
    problem.accumulated_error += float(_TILED_ERROR_FRACTION * EPSILON * weighted_change * max_sqrt_diagonal)
    problem.synced_beta[:size] = problem.beta[:size]
    problem.n_evaluated = size
    problem.is_gradient_stale = False
    problem.has_moved = True
