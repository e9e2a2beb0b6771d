"""The first screening tier as a kernel problem with its own small sample store, for the incremental path.

The samples outside the tier are fixed. Their contribution to w is absorbed into the targets, and their
contribution to Σ β into `constraint_rhs`. An *entry* is a sample's index in `LinearDual`.
"""

import math

import numpy as np

from streamsvm.core.dual.construction import remove_all_variables
from streamsvm.core.dual.formulation import Formulation, add_variable, set_box
from streamsvm.core.dual.gradient import evaluate_next_variable
from streamsvm.core.dual.optimality import compute_optimality_stats, compute_sum_tolerance
from streamsvm.core.dual.optimum import record_optimum
from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.dual.rules import compute_rescale_ratios, get_side_factor
from streamsvm.core.kernel.cache import KernelCache, fetch_row, log_admission, release_slot
from streamsvm.core.kernel.kernels import set_diagonal
from streamsvm.core.native.arrays import EPSILON, fill_zeros, gather_dot
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Ints, Record
from streamsvm.core.state.linear_dual import LinearDual, set_multiplier
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import FREE, SampleStore
from streamsvm.core.store.scaling import write_scaled_row
from streamsvm.core.store.staging import REJECTED, has_capacity, reset_slots, stage_row, store_staged_row

_NO_ENTRY = -1


class ActiveSubproblem(Record):
    """A kernel problem over the active samples, and its link to the full linear problem."""

    dual: LinearDual
    samples: SampleStore  # The model's store.
    formulation: Formulation  # The model's formulation.
    dual_sums: Floats  # Σ β·z by column, then Σ β, over all samples.
    positive_sums: Floats  # The same over the positive multipliers, which have their own balanced weight.
    weighted_square_sum: float  # Σ β²‖z‖²
    squared_error: float  # The squared norm of the rounding error accumulated in `dual_sums`.

    # The kernel problem. Its values are in units of `residual_scale`. Its targets and bias are relative to
    # `target_offset`.
    problem: DualProblem
    cache: KernelCache  # Its `samples` is the small store, which holds scaled values.
    residual_scale: float
    target_offset: float
    slot_to_entry: Ints  # By slot of the small store: its entry, or _NO_ENTRY if it is free or being removed.
    synced_beta: Floats  # By slot: the multiplier that `dual_sums` includes.
    net_beta: Floats  # Scratch, by slot.
    active_sums: Floats  # Scratch, by column.
    row_buffer: SparseRows  # Scratch for one sample.


@inner
def _dot_sample(store: SampleStore, slot: int, weights: Floats) -> float:
    """Return the dot product of `weights` with the sample in `slot`."""
    start = store.start[slot]
    return gather_dot(weights, store.columns[start:], store.values[start:], store.length[slot])


@inner
def _add_scaled_sample(sums: Floats, store: SampleStore, slot: int, factor: float) -> float:
    """Add `factor`·(z, 1) to `sums`, and return the sum of squares of the updated column values."""
    square_sum = 0.0
    for entry in range(np.uint64(store.start[slot]), np.uint64(store.start[slot] + store.length[slot])):
        column = np.uint64(store.columns[entry])
        sums[column] += factor * store.values[entry]
        square_sum += sums[column] ** 2
    sums[-1] += factor
    return square_sum


@inner
def _compute_full_gradient(subproblem: ActiveSubproblem, variable: int) -> float:
    """Return the gradient of `variable` in the full problem, in the units of the kernel problem."""
    problem = subproblem.problem
    store = subproblem.cache.samples
    slot = problem.slot[variable]
    sign = problem.sign[variable]
    target = (
        store.target[slot] - sign * subproblem.formulation.epsilon
        if subproblem.formulation.is_regression
        else sign
    )
    return float((_dot_sample(store, slot, subproblem.dual_sums) - target) / subproblem.residual_scale)


@inner
def _append_entry(subproblem: ActiveSubproblem, entry: int) -> int:
    """Copy the sample of `entry` to the small store and add its variables.

    Return its slot there, or -1 if the store cannot take it.
    """
    dual = subproblem.dual
    problem = subproblem.problem
    store = subproblem.cache.samples
    subproblem.row_buffer.indptr[1] = write_scaled_row(
        subproblem.samples, dual.slots[entry], subproblem.row_buffer, 0
    )
    if (
        not has_capacity(store, subproblem.row_buffer, 0)
        or stage_row(store, subproblem.row_buffer, 0) == REJECTED
    ):
        return -1
    slot = store_staged_row(store)
    set_diagonal(subproblem.cache.kernel, store, slot)
    log_admission(subproblem.cache, slot)
    store.target[slot] = subproblem.samples.target[dual.slots[entry]] - subproblem.target_offset
    factor = get_side_factor(dual.side_factors, dual.cost[entry])
    cost = dual.cost[entry] * factor / subproblem.residual_scale
    beta = dual.beta[entry] * factor / subproblem.residual_scale
    subproblem.slot_to_entry[slot] = entry
    subproblem.synced_beta[slot] = beta
    for sign in (1.0, -1.0):
        if subproblem.formulation.is_regression or sign * cost > 0.0:
            add_variable(problem, store, slot, sign, 0.0, abs(cost))
            problem.beta[problem.size - 1] = problem.synced_beta[problem.size - 1] = beta * (
                sign * beta > 0.0
            )
    return slot


@inner
def _release_entry(subproblem: ActiveSubproblem, slot: int) -> None:
    """Free `slot` in the small store."""
    release_slot(subproblem.cache, slot)
    subproblem.cache.samples.n_held -= 1
    subproblem.slot_to_entry[slot] = _NO_ENTRY
    subproblem.synced_beta[slot] = 0.0


@inner
def _recompute_targets(subproblem: ActiveSubproblem) -> None:
    """Set every gradient from w, and set the targets and `constraint_rhs` to match the full problem."""
    problem = subproblem.problem
    store = subproblem.cache.samples
    active_sums = subproblem.active_sums
    for column in range(len(active_sums)):
        active_sums[column] = 0.0
    for variable in range(problem.size):
        if problem.beta[variable] != 0.0:
            _add_scaled_sample(active_sums, store, problem.slot[variable], problem.beta[variable])
    for variable in range(problem.size):
        problem.gradient[variable] = _compute_full_gradient(subproblem, variable)
        problem.target[variable] = (
            _dot_sample(store, problem.slot[variable], active_sums) - problem.gradient[variable]
        )
    problem.constraint_rhs[0] = active_sums[-1] - subproblem.dual_sums[-1] / subproblem.residual_scale
    problem.accumulated_error = 0.0


@compiled
def set_active_entries(subproblem: ActiveSubproblem, entries: Ints) -> bool:
    """Rebuild the kernel problem from `entries`. Return False if the small store is full."""
    problem = subproblem.problem
    store = subproblem.cache.samples
    remove_all_variables(problem)
    for slot in range(store.extent - 1, -1, -1):
        if store.state[slot] != FREE:
            _release_entry(subproblem, slot)
    reset_slots(store)
    for entry in entries:
        if _append_entry(subproblem, entry) < 0:
            return False
    _recompute_targets(subproblem)
    problem.n_evaluated = problem.size
    problem.is_gradient_stale = problem.is_low_precision = False
    problem.has_moved = True
    return True


@inner
def _activate_entry(subproblem: ActiveSubproblem, entry: int) -> int:
    """Add `entry` to the built kernel problem, without changing the gradient of any other variable.

    Return its slot in the small store, or -1 if that is full.
    """
    problem = subproblem.problem
    first_new = problem.size
    slot = _append_entry(subproblem, entry)
    if slot < 0:
        return slot
    while problem.n_evaluated < problem.size:
        evaluate_next_variable(problem, subproblem.cache)
    kernel_row = subproblem.cache.rows[fetch_row(subproblem.cache, slot)]
    beta = subproblem.synced_beta[slot]
    for variable in range(first_new if beta else 0):
        problem.target[variable] += beta * kernel_row[np.uint64(problem.slot[variable])]
    for variable in range(first_new, problem.size):
        problem.gradient[variable] = _compute_full_gradient(subproblem, variable)
        product = gather_dot(kernel_row, problem.slot, problem.synced_beta, problem.size)
        problem.target[variable] = product - problem.gradient[variable]
    problem.constraint_rhs[0] += beta
    problem.n_added += problem.size - first_new
    return slot


@compiled
def add_active_entries(subproblem: ActiveSubproblem, entries: Ints) -> bool:
    """Add `entries` to the built kernel problem. Return False if the small store is full."""
    for entry in entries:  # noqa: SIM110 - Numba cannot compile a generator here.
        if _activate_entry(subproblem, entry) < 0:
            return False
    return True


@compiled
def replace_entry(subproblem: ActiveSubproblem, entry: int, cost: float) -> bool:
    """Remove the current sample of `entry`, if any, and add its new sample unless `cost` is 0.

    The removed sample's box shrinks to 0, so the next solve drives its multiplier there. Return False if the
    small store is full.
    """
    dual = subproblem.dual
    problem = subproblem.problem
    slot = -1
    for other_slot in range(subproblem.cache.samples.extent if dual.cost[entry] else 0):
        slot = max(slot, other_slot if subproblem.slot_to_entry[other_slot] == entry else -1)
    if slot < 0 and dual.beta[entry] != 0.0:
        slot = _activate_entry(subproblem, entry)
        if slot < 0:
            return False
    if slot >= 0:
        subproblem.slot_to_entry[slot] = _NO_ENTRY
        for variable in range(problem.size):
            if problem.slot[variable] == slot:
                problem.low[variable] = problem.high[variable] = 0.0
    set_multiplier(dual, entry, 0.0)
    dual.cost[entry] = cost
    return cost == 0.0 or _activate_entry(subproblem, entry) >= 0


@compiled
def rescale_class_weights(
    subproblem: ActiveSubproblem, positive_factor: float, negative_factor: float
) -> None:
    """Rescale the boxes and multipliers of each sign to new balanced class weights."""
    dual = subproblem.dual
    problem = subproblem.problem
    positive_ratio, negative_ratio = compute_rescale_ratios(
        dual.side_factors, positive_factor, negative_factor
    )
    dual.side_factors[0] = positive_factor
    dual.side_factors[1] = negative_factor
    for column in range(len(subproblem.dual_sums)):
        subproblem.dual_sums[column] = subproblem.dual_sums[
            column
        ] * negative_ratio + subproblem.positive_sums[column] * (positive_ratio - negative_ratio)
        subproblem.positive_sums[column] *= positive_ratio
        subproblem.squared_error += (EPSILON * subproblem.dual_sums[column]) ** 2
    for variable in range(problem.size):
        slot = problem.slot[variable]
        entry = subproblem.slot_to_entry[slot]
        factor = get_side_factor(dual.side_factors, dual.cost[entry]) / subproblem.residual_scale
        set_box(problem, variable, dual.cost[entry] * factor)
        problem.beta[variable] = problem.synced_beta[variable] = subproblem.synced_beta[slot] = (
            dual.beta[entry] * factor
        )
    _recompute_targets(subproblem)


@compiled
def can_satisfy_constraint(subproblem: ActiveSubproblem) -> bool:
    """Return whether the boxes allow the sum `constraint_rhs`. This also updates `problem.stats`."""
    problem = subproblem.problem
    compute_optimality_stats(problem)
    min_sum = max_sum = 0.0
    for variable in range(problem.size):
        min_sum += problem.low[variable]
        max_sum += problem.high[variable]
    return bool(
        min_sum - compute_sum_tolerance(problem)
        <= problem.constraint_rhs[0]
        <= max_sum + compute_sum_tolerance(problem)
    )


@compiled
def apply_solution(subproblem: ActiveSubproblem, formulation: Formulation) -> float:
    """Copy the solved multipliers to `dual` and `dual_sums`, free removed samples, and return the bias.

    `formulation` is that of the kernel problem.
    """
    dual = subproblem.dual
    problem = subproblem.problem
    store = subproblem.cache.samples
    record_optimum(problem, formulation)
    net_beta = subproblem.net_beta
    fill_zeros(net_beta, store.extent)
    for variable in range(problem.size):
        net_beta[np.uint64(problem.slot[variable])] += problem.beta[variable]
    for slot in range(store.extent):
        entry = subproblem.slot_to_entry[slot]
        if net_beta[slot] != subproblem.synced_beta[slot]:
            old_beta = subproblem.synced_beta[slot] * subproblem.residual_scale
            new_beta = net_beta[slot] * subproblem.residual_scale
            square_sum = _add_scaled_sample(subproblem.dual_sums, store, slot, new_beta - old_beta)
            subproblem.squared_error += EPSILON**2 * (
                square_sum + (new_beta - old_beta) ** 2 * store.squared_norm[slot]
            )
            subproblem.weighted_square_sum += (new_beta**2 - old_beta**2) * store.squared_norm[slot]
            if subproblem.formulation.is_balanced:
                _add_scaled_sample(
                    subproblem.positive_sums, store, slot, max(new_beta, 0.0) - max(old_beta, 0.0)
                )
            subproblem.synced_beta[slot] = net_beta[slot]
            if entry != _NO_ENTRY:
                cost = dual.cost[entry]
                factor = get_side_factor(dual.side_factors, cost)
                is_at_bound = abs(new_beta) == abs(cost * factor)
                set_multiplier(
                    dual, entry, math.copysign(cost, new_beta) if is_at_bound else new_beta / factor
                )
        if entry == _NO_ENTRY and store.state[slot] != FREE:
            _release_entry(subproblem, slot)
    problem.n_added = 0
    return float(problem.optimum.intercept * subproblem.residual_scale + subproblem.target_offset)
