"""Event rules and tolerances that the Cholesky path and the tableau path share.

Both follow the path of Cauwenberghs and Poggio (2001). Their loops are separate, because each has its own
data layout for speed. A variable's *side* is the sign that its residual must keep, or 0 if the residual is
unconstrained.
"""

from typing import Any

from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.native.jit import inlined, inner

# Fractions of the KKT tolerance.
VIOLATION_FRACTION = 0.25  # A variable that violates the KKT conditions by more becomes a candidate.
# The margin set's residuals are corrected only beyond this. Solving a nearly singular system for smaller
# ones would add more rounding error than it removes.
CORRECTION_FRACTION = 0.125
_CROSSING_FRACTION = 1e-3

_CROSSING_ROUNDING_FRACTION = 0.25  # Of the rounding error of a gradient.
_MIN_APPROACH_FRACTION = 0.5  # Of the crossing slack.

MAX_DEGENERATE_STEPS = 8  # Consecutive steps of length zero, before the anti-cycling rule applies.


@inner
def compute_crossing_slack(problem: DualProblem) -> float:
    """Return how far a residual may pass zero before that counts as an event."""
    return max(
        _CROSSING_FRACTION * problem.tolerance, _CROSSING_ROUNDING_FRACTION * problem.stats.min_rounding_error
    )


@inlined
def is_crossing(signed_residual: Any, signed_change: Any, slack: float) -> Any:
    """Return the mask of the residuals that a step takes across zero, for one SIMD vector of variables.

    A residual that already has the wrong sign counts only if the step makes it significantly worse.

    Parameters
    ----------
    signed_residual
        Each residual before the step, times its variable's side.
    signed_change
        Each residual's change over the step, times its variable's side.
    slack
        The result of `compute_crossing_slack`.
    """
    return (signed_residual + signed_change < -slack) & (signed_change < -_MIN_APPROACH_FRACTION * slack)


@inlined
def compute_bound_side(beta: float, low: float, high: float) -> float:
    """Return the side of a multiplier `beta`: 1 at `low`, -1 at `high`, and 0 at neither or both."""
    return 1.0 * (beta == low) - 1.0 * (beta == high)


@inlined
def compute_exit_side(is_rising: bool, n_degenerate_steps: int) -> float:
    """Return the side of a variable that leaves the margin set, at its upper bound if `is_rising`.

    After `MAX_DEGENERATE_STEPS` the side is 0, so the variable cannot enter again in this round and cycle.
    """
    if n_degenerate_steps >= MAX_DEGENERATE_STEPS:
        return 0.0
    return -1.0 if is_rising else 1.0
