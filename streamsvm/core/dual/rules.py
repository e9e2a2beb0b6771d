"""Scalar rules and tolerances that the kernel solvers and the linear solver share.

The two keep their own loops, because their data layouts differ. The functions here are `jitable`, so compiled
loops and NumPy code apply the same definition. The rule for a sample's box is
`formulation.compute_signed_weight`.
"""

import math
from typing import Any

from streamsvm.core.dual.losses import HINGE, Loss
from streamsvm.core.native.arrays import EPSILON
from streamsvm.core.native.jit import jitable
from streamsvm.core.native.record import Floats

# A multiplier above this fraction of its bound is at the bound: a rescaled box can differ in its last digits.
AT_BOUND_FRACTION = 1.0 - 1e-12

# Limits on snapping a multiplier to a bound.
MAX_SNAP_DISTANCE = 1e-6  # As a fraction of the width of its box.
MAX_SNAP_EFFECT = 0.1  # The change in any gradient, as a fraction of the KKT tolerance.

# Limits on the residual of the equality constraint, as fractions of Σ|β|. Each solver restores the sum
# to its goal, and accepts a point up to its tolerance.
KERNEL_SUM_GOAL = 512.0 * EPSILON
KERNEL_SUM_TOLERANCE = 4.0 * KERNEL_SUM_GOAL
LINEAR_SUM_GOAL = 1e-13
LINEAR_SUM_TOLERANCE = 1e-12

# Safety factors on the rounding error of a gradient. The kernel solvers start from a worst-case bound, and
# the linear solver from a random-walk estimate.
KERNEL_ROUNDING_FACTOR = 4.0
LINEAR_ROUNDING_FACTOR = 8.0
# A problem is ill-conditioned if the rounding bound exceeds this fraction of the residual scale.
MAX_RELATIVE_ERROR = 0.01


@jitable
def is_flat_at_zero(loss: Loss) -> bool:
    """Return whether `loss` is exactly 0 beyond a corner, so that multipliers can rest at 0.

    Under the other smooth losses, even a tiny multiplier changes its variable's target.
    """
    return loss.kind == HINGE or loss.theta > 0.0


@jitable
def can_snap(distance: Any, box_width: Any, effect: float, tolerance: float) -> Any:
    """Return whether a multiplier is near enough to a bound to be set to it.

    Parameters
    ----------
    distance
        The distance from the multiplier to the bound: a float, or in Python an array.
    box_width
        The width of the multiplier's box, with the shape of `distance`.
    effect
        An upper bound on the change that snapping causes in any gradient.
    tolerance
        The KKT tolerance.

    Returns
    -------
    bool or ndarray of bool
        The result, with the shape of `distance`.
    """
    return (distance <= MAX_SNAP_DISTANCE * box_width) & (effect <= MAX_SNAP_EFFECT * tolerance)


@jitable
def get_side_factor(side_factors: Floats, signed_value: float) -> float:
    """Return the balanced class weight for the sign of `signed_value`.

    `side_factors` has shape (2,): the positive side's factor, then the negative side's.
    """
    return float(side_factors[int(math.copysign(1.0, signed_value) < 0.0)])


@jitable
def compute_rescale_ratios(side_factors: Floats, positive: float, negative: float) -> tuple[float, float]:
    """Return the ratios that take boxes and multipliers from `side_factors` to (`positive`, `negative`)."""
    return positive / side_factors[0], negative / side_factors[1]


@jitable
def compute_kkt_tolerance(tol: float, residual_scale: float, rounding_bound: float) -> float:
    """Return the KKT gap that counts as optimal.

    Parameters
    ----------
    tol
        The `tol` parameter. It is absolute, or relative to `residual_scale` if that is below 1.
    residual_scale
        The magnitude of the residuals that affect the model, such as a classifier's margin.
    rounding_bound
        The rounding error of a gradient, including its safety factor. No smaller gap can be verified.
    """
    return max(tol * min(residual_scale, 1.0), rounding_bound)
