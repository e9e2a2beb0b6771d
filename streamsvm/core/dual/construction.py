"""Construction of a dual problem from the held samples, and its update when samples are added or removed."""

import numpy as np

from streamsvm.core.dual.active_set import drop_gram_rows
from streamsvm.core.dual.formulation import (
    Formulation,
    add_sample,
    compute_regression_target,
    compute_side_factors,
    set_constraints,
)
from streamsvm.core.dual.gradient import reset_gradient, update_target
from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.dual.rules import AT_BOUND_FRACTION, compute_rescale_ratios
from streamsvm.core.native.arrays import EPSILON, fill_zeros
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Ints
from streamsvm.core.native.simd import LANES, load, store, where
from streamsvm.core.settings import NU_SVC, NU_SVR
from streamsvm.core.store.samples import SOLVED, SampleStore

_MAX_BIAS_RATIO = 1e3  # A bias this many times larger than the relevant values loses too much precision.
_RESCALE_ERROR_FRACTION = 0.01  # The error that a rescaling adds, relative to that of a new gradient.


@inner
def _warm_start_multipliers(problem: DualProblem, formulation: Formulation) -> None:
    """Initialize the multipliers from `problem.optimum`, snapping those within rounding error of a bound."""
    optimum = problem.optimum
    beta_by_slot = formulation.slot_buffer
    for entry in range(optimum.n_support):
        beta_by_slot[2 * optimum.slots[entry] + (optimum.beta[entry] < 0.0)] = optimum.beta[entry]
    for variable in range(problem.size):
        beta = beta_by_slot[2 * problem.slot[variable] + (problem.sign[variable] < 0.0)]
        bound = problem.low[variable] + problem.high[variable]
        problem.beta[variable] = bound if beta / bound > AT_BOUND_FRACTION else beta
        update_target(problem, variable)
    for entry in range(optimum.n_support):
        beta_by_slot[2 * optimum.slots[entry] + (optimum.beta[entry] < 0.0)] = 0.0


@inner
def remove_all_variables(problem: DualProblem) -> None:
    """Remove all variables and Gram rows from `problem`. Its `optimum` is preserved."""
    drop_gram_rows(problem)
    for row in range(len(problem.table)):
        fill_zeros(problem.table[row], problem.size)
    problem.size = problem.n_active = 0


@inner
def build_problem(
    problem: DualProblem, formulation: Formulation, samples: SampleStore, slots: Ints, more_slots: Ints
) -> None:
    """Build `problem` from scratch, warm-started from its `optimum`.

    Parameters
    ----------
    problem
        Must have capacity for all the variables. On return its gradient is stale.
    formulation
        The SVM type and its hyperparameters.
    samples
        The sample store.
    slots, more_slots : shape (n_slots,), (n_more_slots,)
        The slots of the samples, in two arrays because compiled code cannot allocate their concatenation.
        Samples of classes that are not in the problem are skipped.
    """
    remove_all_variables(problem)
    problem.n_groups = 2 if formulation.kind in (NU_SVC, NU_SVR) else 1
    problem.is_balanced = formulation.is_balanced
    if formulation.is_balanced:
        problem.side_factors[0], problem.side_factors[1] = compute_side_factors(
            problem.positive_class, problem.negative_class, formulation
        )
    for slot_group in (slots, more_slots):
        for slot in slot_group:
            add_sample(problem, formulation, samples, slot)
    set_constraints(problem, formulation)
    _warm_start_multipliers(problem, formulation)
    reset_gradient(problem)
    problem.is_built = problem.has_moved = True
    problem.n_added = problem.size


@inner
def is_target_offset_stale(problem: DualProblem) -> bool:
    """Return whether a regression's intercept is so far from `target_offset` that precision is lost."""
    bias = 0.5 * (problem.bias[0] + problem.bias[1])
    intercept = bias + problem.target_offset
    has_drifted = abs(bias) > _MAX_BIAS_RATIO * max(problem.stats.max_target - abs(bias), 1.0)
    is_offset_outlier = abs(bias) > _MAX_BIAS_RATIO * max(abs(intercept), problem.stats.kernel_sum_bound, 1.0)
    return bool((has_drifted or is_offset_outlier) and intercept != problem.target_offset)


@inner
def update_target_offset(problem: DualProblem, formulation: Formulation, samples: SampleStore) -> None:
    """Set a regression's `target_offset` to its intercept, and recompute the variables' targets."""
    problem.target_offset += 0.5 * (problem.bias[0] + problem.bias[1])
    for variable in range(problem.size):
        y = samples.target[problem.slot[variable]]
        problem.target[variable] = compute_regression_target(problem, formulation, y, problem.sign[variable])
    reset_gradient(problem)


@inner
def _rescale_class_weights(problem: DualProblem, formulation: Formulation) -> None:
    """Rescale each side's boxes and multipliers to the current balanced class weights.

    The gradient is updated from `positive_part`, without any kernel row.
    """
    positive_factor, negative_factor = compute_side_factors(
        problem.positive_class, problem.negative_class, formulation
    )
    positive_ratio, negative_ratio = compute_rescale_ratios(
        problem.side_factors, positive_factor, negative_factor
    )
    if positive_ratio == 1.0 and negative_ratio == 1.0:
        return
    for start in range(0, problem.size, LANES):
        ratio = where(load(problem.sign, start) > 0.0, positive_ratio, negative_ratio)
        for values in (problem.beta, problem.synced_beta, problem.low, problem.high):
            store(values, start, load(values, start) * ratio)
        target = load(problem.target, start)
        positive_part = load(problem.positive_part, start)
        negative_part = load(problem.gradient, start) + target - positive_part
        store(
            problem.gradient, start, positive_part * positive_ratio + negative_part * negative_ratio - target
        )
        store(problem.positive_part, start, positive_part * positive_ratio)
    stats = problem.stats
    problem.accumulated_error = (
        problem.accumulated_error * max(positive_ratio, negative_ratio)
        + EPSILON * stats.max_margin_target
        + _RESCALE_ERROR_FRACTION * stats.min_rounding_error
    )
    problem.rescale_fractions[0] = 1.0 - 1.0 / positive_ratio
    problem.rescale_fractions[1] = 1.0 - 1.0 / negative_ratio
    problem.side_factors[0] = positive_factor
    problem.side_factors[1] = negative_factor
    problem.has_moved = True


@inner
def close_boxes(problem: DualProblem, samples: SampleStore, n_removed: int, last_removed_slot: int) -> None:
    """Set the boxes of removed or changed samples to [0, 0]. A solver then brings their β to 0.

    `n_removed` is the number of such samples. If it is 1, `last_removed_slot` is that sample's slot.
    """
    slots = problem.slot
    low = problem.low
    high = problem.high
    if n_removed == 1:  # The common case, in a loop that vectorizes.
        for variable in range(problem.size):
            if slots[variable] == last_removed_slot:
                low[variable] = high[variable] = 0.0
    elif n_removed:
        state = samples.state
        for variable in range(problem.size):
            if state[np.uint64(slots[variable])] != SOLVED:
                low[variable] = high[variable] = 0.0


@inner
def add_new_samples(
    problem: DualProblem, formulation: Formulation, samples: SampleStore, new_slots: Ints
) -> None:
    """Add the variables of the samples in `new_slots` to a built problem, and update its constraints."""
    if formulation.is_balanced:
        _rescale_class_weights(problem, formulation)
    old_size = problem.size
    for slot in new_slots:
        add_sample(problem, formulation, samples, slot)
    problem.n_added = problem.size - old_size
    set_constraints(problem, formulation)
