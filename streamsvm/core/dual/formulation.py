"""The mapping from samples to dual variables for each SVM type: targets, boxes and equality constraints."""

import numpy as np

from streamsvm.core.dual.gradient import update_target
from streamsvm.core.dual.losses import Loss
from streamsvm.core.dual.optimality import compute_half_width
from streamsvm.core.dual.problem import NO_CLASS, DualProblem, clear_variable
from streamsvm.core.dual.rules import get_side_factor
from streamsvm.core.native.arrays import EPSILON
from streamsvm.core.native.jit import compiled, inlined, inner
from streamsvm.core.native.record import Floats, Ints, Record
from streamsvm.core.native.simd import LANES, full, load, reduce_sum
from streamsvm.core.settings import C_SVC, ENCLOSING_BALL, EPSILON_SVR, NU_SVC, ONE_CLASS
from streamsvm.core.store.samples import SampleStore

# A hard margin is a box so wide that only inseparable data reaches it. This limits ‖w‖² times the mean Kᵢᵢ.
HARD_MARGIN_LIMIT = 1e9
_MIN_NU_MARGIN = 1e-4  # The smallest residual scale of ν-SVC, as a fraction of min(Σ|β| · mean Kᵢᵢ, 1).
# Targets within this fraction of `target_offset` count as equal to it.
_OFFSET_RELATIVE_ERROR = 1e3 * EPSILON


class Formulation(Record):
    """The type of an SVM, its hyperparameters and its class weights."""

    kind: int  # The SVM type, such as `settings.C_SVC`.
    is_classification: bool
    is_regression: bool
    C: float
    nu: float
    epsilon: float
    loss: Loss
    is_hard_margin: bool
    is_balanced: bool
    # Indexed by class code. A model that is not a classifier has one class.
    class_weight: Floats
    class_total_weight: Floats  # The total weight of the held samples.
    class_count: Ints
    slot_buffer: Floats  # Scratch space with two entries per slot. It is all zeros between calls.


@inlined
def set_box(problem: DualProblem, variable: int, signed_bound: float) -> None:
    """Set the box of `variable` to the interval between 0 and `signed_bound`."""
    problem.low[variable] = min(signed_bound, 0.0)
    problem.high[variable] = max(signed_bound, 0.0)


@inner
def add_variable(
    problem: DualProblem, samples: SampleStore, slot: int, sign: float, target: float, bound: float
) -> None:
    """Append a variable with β = 0 for the sample in `slot`.

    Its box extends from 0 to `sign` · `bound`, times the balanced class weight of its side.
    """
    variable = problem.size
    clear_variable(problem, variable)
    set_box(problem, variable, sign * (bound * get_side_factor(problem.side_factors, sign)))
    problem.slot[variable] = slot
    problem.sign[variable] = sign
    problem.target[variable] = target
    problem.diagonal[variable] = samples.diagonal[slot]
    problem.sqrt_diagonal[variable] = np.sqrt(samples.diagonal[slot])
    problem.size += 1
    update_target(problem, variable)


@inner
def compute_regression_target(problem: DualProblem, formulation: Formulation, y: float, sign: float) -> float:
    """Return the target of a regression sample's variable with `sign`, given the sample's target `y`."""
    return (y - problem.target_offset) - sign * formulation.epsilon


@inner
def get_class_sign(positive: int, negative: int, code: float) -> float:
    """Return the sign of class `code` in the problem of `positive` against `negative`, or 0 if not in it."""
    return 1.0 if code == positive else -1.0 if code == negative or negative == NO_CLASS else 0.0


@inlined
def compute_signed_weight(
    formulation: Formulation, samples: SampleStore, positive: int, negative: int, slot: int
) -> float:
    """Return the factor on C that gives the box of the sample in `slot`, before balanced class weights.

    For a classifier it is the sample's weight times its class's weight and sign in the problem of the class
    codes `positive` and `negative`. It is 0 if the sample is not in that problem. For other models it is
    the sample's weight.
    """
    weight = float(samples.weight[slot])
    if formulation.is_classification:
        code = samples.target[slot]
        weight *= get_class_sign(positive, negative, code) * formulation.class_weight[int(code)]
    return weight


@inner
def add_sample(problem: DualProblem, formulation: Formulation, samples: SampleStore, slot: int) -> None:
    """Append the variables of the sample in `slot`, if it belongs to `problem`."""
    weight = compute_signed_weight(formulation, samples, problem.positive_class, problem.negative_class, slot)
    y = samples.target[slot]
    if formulation.is_classification:
        if weight != 0.0:
            sign = 1.0 if weight > 0.0 else -1.0
            target = sign if formulation.kind == C_SVC else 0.0
            add_variable(problem, samples, slot, sign, target, formulation.C * abs(weight))
    elif formulation.is_regression:
        if problem.size == 0:
            problem.target_offset = problem.optimum.intercept if problem.optimum.intercept else y
        for sign in (1.0, -1.0):
            add_variable(
                problem,
                samples,
                slot,
                sign,
                compute_regression_target(problem, formulation, y, sign),
                formulation.C * weight,
            )
    else:
        target = 0.5 * samples.diagonal[slot] if formulation.kind == ENCLOSING_BALL else 0.0
        add_variable(problem, samples, slot, 1.0, target, weight)


@inner
def _set_constraint_rhs(problem: DualProblem, formulation: Formulation) -> None:
    """Set the sum that each group must have. If the boxes make ν infeasible, use the largest feasible ν."""
    high_sums = low_sums = full(0.0)
    for start in range(0, problem.size, LANES):
        high_sums += load(problem.high, start)
        low_sums -= load(problem.low, start)
    positive_capacity = reduce_sum(high_sums)
    negative_capacity = reduce_sum(low_sums)
    if formulation.kind == ONE_CLASS:
        problem.constraint_rhs[0] = formulation.nu * positive_capacity
    elif formulation.kind == ENCLOSING_BALL:
        problem.constraint_rhs[0] = min(positive_capacity, 1.0)
    else:
        requested_sum = (
            formulation.nu
            * (positive_capacity + negative_capacity)
            / (2.0 if formulation.kind == NU_SVC else 4.0)
        )
        feasible_sum = min(requested_sum, positive_capacity, negative_capacity)
        problem.constraint_rhs[0] = feasible_sum
        problem.constraint_rhs[1] = -feasible_sum
        problem.nu = (
            formulation.nu * feasible_sum / requested_sum if feasible_sum < requested_sum else formulation.nu
        )


@inner
def _set_hard_margin_boxes(problem: DualProblem) -> None:
    """Set every open box to the hard-margin width, HARD_MARGIN_LIMIT / mean Kᵢᵢ."""
    diagonal_sum = 0.0
    for variable in range(problem.size):
        diagonal_sum += problem.diagonal[variable]
    bound = HARD_MARGIN_LIMIT * (problem.size / diagonal_sum if diagonal_sum > 0.0 else 1.0)
    for variable in range(problem.size):
        problem.high[variable] = bound if problem.high[variable] > 0.0 else 0.0
        problem.low[variable] = -bound if problem.low[variable] < 0.0 else 0.0


@inner
def set_constraints(problem: DualProblem, formulation: Formulation) -> None:
    """Set the constraints that depend on all variables: hard-margin boxes and the groups' sums."""
    if formulation.is_hard_margin:
        _set_hard_margin_boxes(problem)
    if formulation.kind != C_SVC and formulation.kind != EPSILON_SVR:
        _set_constraint_rhs(problem, formulation)


@inner
def compute_mean_class_weight(formulation: Formulation) -> float:
    """Return the total sample weight divided by the number of classes that have samples."""
    total_weight = 0.0
    n_classes = 0
    for class_total in formulation.class_total_weight:
        total_weight += class_total
        n_classes += class_total > 0.0
    return total_weight / max(n_classes, 1)


@compiled
def compute_side_factors(
    positive_code: int, negative_code: int, formulation: Formulation
) -> tuple[float, float]:
    """Return the balanced class weights of the positive and the negative side of a binary problem.

    Each is total weight / (number of classes × the side's weight), as scikit-learn's
    `class_weight="balanced"`. A one-vs-rest problem counts as two classes. An empty side gets 1.
    """
    positive_weight = formulation.class_total_weight[positive_code]
    if negative_code != NO_CLASS:
        negative_weight = formulation.class_total_weight[negative_code]
        mean_weight = compute_mean_class_weight(formulation)
    else:
        negative_weight = 0.0
        for code in range(len(formulation.class_total_weight)):
            negative_weight += formulation.class_total_weight[code] if code != positive_code else 0.0
        mean_weight = 0.5 * (positive_weight + negative_weight)
    return (mean_weight / positive_weight if positive_weight > 0.0 else 1.0), (
        mean_weight / negative_weight if negative_weight > 0.0 else 1.0
    )


@inner
def compute_residual_scale(problem: DualProblem, formulation: Formulation) -> float:
    """Return the magnitude of the residuals that affect the model, such as a classifier's margin."""
    stats = problem.stats
    if formulation.kind == NU_SVC and stats.beta_l1_norm > 0.0:  # While β = 0, the margin ρ is unknown.
        return max(
            compute_half_width(problem), _MIN_NU_MARGIN * min(stats.beta_l1_norm * stats.mean_diagonal, 1.0)
        )
    if formulation.is_classification:
        return 1.0
    scale = stats.max_target if formulation.is_regression else problem.constraint_rhs[0] * stats.mean_diagonal
    return validate_residual_scale(scale, problem.target_offset)


@compiled
def validate_residual_scale(scale: float, target_offset: float) -> float:
    """Return `scale`, or 1 if it is only the rounding error of `target_offset`, as with constant targets."""
    return scale if scale > _OFFSET_RELATIVE_ERROR * abs(target_offset) else 1.0
