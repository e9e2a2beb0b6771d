"""Smooth large-margin losses L, in their dual form.

With α = |β| / (C·w), a sample is optimal when its margin u = y·f(x) equals h(α), where h inverts -L'. So a
smooth loss gives the hinge problem with a target that depends on the multiplier.
"""

import math

import numpy as np

from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Floats, Record

HINGE, LOGISTIC, FLAME, LUM = range(4)
LOSSES = {"logistic": LOGISTIC, "dwd": FLAME, "flame": FLAME, "lum": LUM}  # DWD is FLAME with θ = 0.

# h is infinite at α = 0, and for the logistic loss at α = 1. Clipping it changes a loss by less than 1e-6.
_MAX_MARGIN = 1e6
_LOGISTIC_MARGIN_RANGE = -18.0, 36.0


class Loss(Record):
    """A loss function and its shape parameters."""

    kind: int  # HINGE, LOGISTIC, FLAME or LUM.
    theta: float  # The parameter of FLAME.
    a: float  # `a` and `c` are the parameters of LUM.
    c: float


@inner
def compute_optimal_margin(loss: Loss, alpha: float) -> tuple[float, float]:
    """Return h(α), the margin at which `alpha` is optimal under a smooth loss, and its slope -h'(α)."""
    alpha = min(max(alpha, 1e-300), 1.0)
    min_margin = -math.inf
    max_margin = _MAX_MARGIN
    if loss.kind == LOGISTIC:
        min_margin, max_margin = _LOGISTIC_MARGIN_RANGE
        margin = math.log((1.0 - alpha) / alpha)
        slope = 1.0 / (alpha * (1.0 - alpha))
    elif loss.kind == FLAME:
        max_margin = min(max_margin, 1.0 / loss.theta)
        margin = 1.0 / math.sqrt(alpha)
        slope = 0.5 * margin / alpha
    else:
        power = loss.a * alpha ** (-1.0 / (loss.a + 1.0)) / (1.0 + loss.c)
        margin = power + (loss.c - loss.a) / (1.0 + loss.c)
        slope = power / ((loss.a + 1.0) * alpha)
    if min_margin < margin < max_margin:
        return margin, slope
    return min(max(margin, min_margin), max_margin), 0.0


def compute_corner_margin(loss: Loss) -> float:
    """Return the margin at and above which α is 0."""
    if loss.kind in (HINGE, LOGISTIC):
        return 1.0 if loss.kind == HINGE else _LOGISTIC_MARGIN_RANGE[1]
    return min(1 / loss.theta, _MAX_MARGIN) if loss.theta else _MAX_MARGIN


@inner
def compute_loss_derivatives(loss: Loss, margin: float) -> tuple[float, float]:
    """Return -L'(u), which is the optimal α, and L''(u), for a `margin` u below the corner margin."""
    if loss.kind == LOGISTIC:
        alpha = 1.0 / (1.0 + math.exp(margin)) if margin > _LOGISTIC_MARGIN_RANGE[0] else 1.0
        return alpha, alpha * (1.0 - alpha)
    if loss.kind == FLAME:
        return (1.0 / margin**2, 2.0 / margin**3) if margin > 1.0 else (1.0, 0.0)
    excess = (1.0 + loss.c) * margin - loss.c
    if excess <= 0.0:
        return 1.0, 0.0
    alpha = (loss.a / (excess + loss.a)) ** (loss.a + 1.0)
    return alpha, alpha * (loss.a + 1.0) * (1.0 + loss.c) / (excess + loss.a)


def compute_losses(loss: Loss, margins: Floats) -> Floats:
    """Return the smooth loss L(u) of each margin u in `margins`."""
    if loss.kind == LOGISTIC:
        return np.logaddexp(0.0, -margins)
    if loss.kind == FLAME:
        return np.maximum(np.where(margins < 1, 2 - margins, 1 / np.maximum(margins, 1)) - loss.theta, 0.0)
    excess = (1 + loss.c) * margins - loss.c
    tail = (loss.a / (np.maximum(excess, 0) + loss.a)) ** loss.a / (1 + loss.c)
    return np.where(excess < 0, 1 - margins, tail)
