"""A block bootstrap confidence interval for a statistic of serially dependent rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from streamsvm.core import Floats

CONFIDENCE_LEVEL = 0.95

_REPLICATE_COUNT = 1000
_MAX_UNDEFINED_FRACTION = 0.05
# A few long blocks contain nearly all of the autocorrelation, and widen the interval by only 7% if it is 0.
_MAX_BLOCK_COUNT = 20
_MIN_BLOCK_COUNT = 5
_DEGREES_OF_FREEDOM_PER_BLOCK = 1.5  # Overlapping blocks have 2/3 of the variance of disjoint ones.


class ConfidenceInterval(NamedTuple):
    """The limits of an interval at `CONFIDENCE_LEVEL`."""

    low: float
    high: float


def select_block_length(row_count: int, dependence_length: int = 1) -> int:
    """Return a block length for `row_count` rows, of which `dependence_length` are known to be correlated.

    >>> select_block_length(2000), select_block_length(2000, 250), select_block_length(2000, 1000)
    (100, 250, 400)
    """
    length = max(row_count // _MAX_BLOCK_COUNT, dependence_length)
    return max(min(length, row_count // _MIN_BLOCK_COUNT), 1)


def compute_bootstrap_interval(
    compute_statistic: Callable[[Floats], float | None], row_count: int, block_length: int
) -> ConfidenceInterval | None:
    """Compute a Student's t interval from the standard error of a circular block bootstrap.

    Percentiles of the replicates would give too narrow an interval, because there are few blocks.

    Parameters
    ----------
    compute_statistic
        Maps the number of times that each row is drawn, shape (row_count,), to the statistic, or to None if
        it is undefined on those rows.
    row_count
        The number of rows.
    block_length
        The number of consecutive rows in a block. It must be less than `row_count`.

    Returns
    -------
    ConfidenceInterval or None
        The interval, or None if the statistic is undefined on the rows or on over 5% of the replicates.
    """
    if (estimate := compute_statistic(np.ones(row_count))) is None:
        return None
    generator = np.random.default_rng(0)
    offsets = np.arange(block_length)
    replicates = []
    for starts in generator.integers(row_count, size=(_REPLICATE_COUNT, math.ceil(row_count / block_length))):
        indices = (starts[:, None] + offsets).ravel()[:row_count] % row_count
        if (value := compute_statistic(np.bincount(indices, minlength=row_count).astype(float))) is not None:
            replicates.append(value)
    if len(replicates) < (1 - _MAX_UNDEFINED_FRACTION) * _REPLICATE_COUNT:
        return None
    block_count = row_count / block_length
    standard_error = np.std(replicates) * math.sqrt(block_count / (block_count - 1))
    quantile = stdtrit(_DEGREES_OF_FREEDOM_PER_BLOCK * (block_count - 1), (1 + CONFIDENCE_LEVEL) / 2)
    half_width = float(quantile * standard_error)
    return ConfidenceInterval(estimate - half_width, estimate + half_width)
