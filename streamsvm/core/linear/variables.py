"""The variables of a linear problem, or a subset of them, with the current primal point.

Unlike in `DualProblem`, each sample is one variable. Its *cost* is C times its weights, and has the sign of
its class. A classifier's β lies between 0 and the cost. A regressor's β lies between -cost and cost.
"""

import math
from typing import NamedTuple

import numpy as np

from streamsvm.core.dual.formulation import Formulation
from streamsvm.core.dual.losses import (
    HINGE,
    compute_corner_margin,
    compute_loss_derivatives,
    compute_optimal_margin,
)
from streamsvm.core.dual.optimality import compute_midpoint_bias
from streamsvm.core.native.jit import compiled, inlined
from streamsvm.core.native.record import Floats, Int32Array, Ints, Record
from streamsvm.core.store.products import SampleOperator


class LinearOptimalityStats(NamedTuple):
    """The KKT statistics of `LinearVariables` at their current point."""

    gap: float  # The KKT gap, as in `OptimalityStats`.
    bias_shift: float  # The change that would center the bias in its optimal interval.
    n_free: int
    # By variable: how far its decision value can move without a violation. It is negative for a violator.
    slack: Floats


class LinearVariables(Record):
    """The multipliers being optimized, with a primal point and their decision values at that point.

    The problem's other variables are fixed, and contribute only through `dual_sums`.

    Parameters
    ----------
    formulation
        The SVM type and its loss.
    sample_operator
        Computes products with the scaled samples z.
    slots : shape (n_variables,)
        The slot of each variable's sample.
    cost : shape (n_variables,)
        The signed, nonzero bound of each multiplier.
    beta : shape (n_variables,)
        The initial multipliers. The array is not copied.
    """

    formulation: Formulation
    corner_margin: float  # The margin at which a classifier's loss has its corner.
    slots: Int32Array
    cost: Floats
    beta: Floats
    decision_values: Floats  # z·w + bias, minus the target for a regressor.

    def __init__(
        self,
        formulation: Formulation,
        sample_operator: SampleOperator,
        slots: Int32Array,
        cost: Floats,
        beta: Floats,
    ) -> None:
        super().__init__(
            formulation=formulation,
            corner_margin=compute_corner_margin(formulation.loss),
            slots=slots,
            cost=cost,
            beta=beta,
        )
        self.sample_operator = sample_operator
        self.target_offset = 0.0  # Subtracted from a regressor's targets and bias.
        self.primal_point = np.zeros(len(sample_operator.offset) + 1)  # w by column, then the bias.
        # Σ β·z by column, then Σ β. At the optimum, these equal w and 0.
        self.dual_sums = np.zeros_like(self.primal_point)

    def __len__(self) -> int:
        return len(self.slots)

    def select_variables(self, indices: Ints) -> LinearVariables:
        """Return a copy of the variables at `indices`, at the same point but without decision values."""
        subset = LinearVariables(
            self.formulation,
            self.sample_operator,
            self.slots[indices],
            self.cost[indices],
            self.beta[indices],
        )
        subset.target_offset = self.target_offset
        subset.primal_point = self.primal_point.copy()
        subset.dual_sums = self.dual_sums.copy()
        return subset

    def compute_targets(self) -> Floats:
        """Return a regressor's targets minus `target_offset`."""
        return np.asarray(self.sample_operator.samples.target[self.slots] - self.target_offset)

    def set_primal_point(self, point: Floats) -> None:
        """Set w and the bias to a copy of `point`, and recompute the decision values."""
        self.primal_point = point.copy()
        values = self.sample_operator.multiply_vector(self.slots, point[:-1])
        values += point[-1]
        if self.formulation.is_regression:
            values -= self.compute_targets()
        self.decision_values = values

    def recompute_sums(self) -> None:
        """Recompute `dual_sums` from `beta`. These must be all of the problem's variables."""
        self.dual_sums = self.sample_operator.compute_weighted_sum(self.slots, self.beta)

    def recompute_weights(self) -> None:
        """Set w to Σ β·z, and keep the bias. These must be all of the problem's variables."""
        self.recompute_sums()
        self.set_primal_point(np.append(self.dual_sums[:-1], self.primal_point[-1]))

    def compute_stats(self) -> LinearOptimalityStats:
        """Return the KKT statistics for the current `decision_values`."""
        slack = np.empty(len(self))
        return LinearOptimalityStats(*_compute_stats(self, slack), slack)

    def can_satisfy_constraint(self) -> bool:
        """Return whether these variables can make Σ β zero with their sum strictly inside its range."""
        max_sum = np.maximum(self.cost, 0.0).sum()
        min_sum = -max_sum if self.formulation.is_regression else np.minimum(self.cost, 0.0).sum()
        return bool(min_sum < self.beta.sum() - self.dual_sums[-1] < max_sum)


@inlined
def compute_proximal_multiplier(
    variables: LinearVariables,
    cost: float,
    center: float,
    value: float,
    value_change: float,
    inverse_width: float,
) -> tuple[float, float]:
    """Return the optimal multiplier for a decision value, under a proximal term.

    The proximal term penalizes the distance of β / `cost` from `center`. Its effect is to smooth the corner
    of the loss.

    Parameters
    ----------
    cost
        The variable's signed bound.
    center
        The proximal center, as a fraction of `cost`.
    value, value_change
        The decision value is their sum. They are passed separately, because a small smoothing width would
        amplify the rounding error of the sum.
    inverse_width
        1 / the smoothing width.

    Returns
    -------
    beta
        The multiplier.
    curvature
        -dβ/d`value`, which is the second derivative of the smoothed loss.
    """
    formulation = variables.formulation
    if formulation.is_regression:
        positive_fraction = center - ((value + formulation.epsilon) + value_change) * inverse_width
        negative_fraction = center - ((value - formulation.epsilon) + value_change) * inverse_width
        fraction = max(positive_fraction, 0.0) + min(negative_fraction, 0.0)
        is_free = (abs(fraction) < 1.0) & ((positive_fraction > 0.0) | (negative_fraction < 0.0))
        return cost * min(max(fraction, -1.0), 1.0), cost * inverse_width * is_free
    sign = math.copysign(1.0, cost)
    fraction = max(
        center - ((sign * value - variables.corner_margin) + sign * value_change) * inverse_width, 0.0
    )
    max_fraction, slope = (
        (1.0, 0.0)
        if formulation.loss.kind == HINGE
        else compute_loss_derivatives(formulation.loss, sign * (value + value_change))
    )
    return cost * min(fraction, max_fraction), abs(cost) * (
        slope if fraction >= max_fraction else inverse_width * (fraction > 0.0)
    )


@inlined
def compute_dual_slopes(
    variables: LinearVariables, cost: float, beta: float, value: float
) -> tuple[float, float]:
    """Return the right and left derivatives of the dual objective at `beta`.

    The derivative in a direction that the box forbids is infinite.
    """
    formulation = variables.formulation
    if formulation.is_regression:
        right_slope = value + (formulation.epsilon if beta >= 0.0 else -formulation.epsilon)
        left_slope = value - (formulation.epsilon if beta <= 0.0 else -formulation.epsilon)
        return (right_slope if beta < cost else math.inf), (left_slope if beta > -cost else -math.inf)
    margin = (
        1.0 if formulation.loss.kind == HINGE else compute_optimal_margin(formulation.loss, beta / cost)[0]
    )
    slope = value - math.copysign(1.0, cost) * margin
    return (slope if beta < max(cost, 0.0) else math.inf), (slope if beta > min(cost, 0.0) else -math.inf)


@compiled
def _compute_stats(variables: LinearVariables, slack: Floats) -> tuple[float, float, int]:
    """Fill `slack`, and return the other fields of `LinearOptimalityStats`."""
    cost = variables.cost
    beta = variables.beta
    values = variables.decision_values
    min_right_slope = math.inf
    max_left_slope = -math.inf
    n_free = 0
    for index in range(len(slack)):
        right_slope, left_slope = compute_dual_slopes(variables, cost[index], beta[index], values[index])
        slack[index] = min(right_slope, -left_slope)
        min_right_slope = min(min_right_slope, right_slope)
        max_left_slope = max(max_left_slope, left_slope)
        n_free += (beta[index] != 0.0) & (abs(beta[index]) != abs(cost[index]))
    return max_left_slope - min_right_slope, compute_midpoint_bias(min_right_slope, max_left_slope), n_free
