"""Two-sample tests that require both statistical significance and a large effect."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import Floats, Ints

MIN_VALUE_COUNT = 8
MIN_LOG_SHIFT = math.log(10)

_MIN_SQUARED_Z_SCORE = 32.0  # A p-value of about 1e-8, because a stream is tested indefinitely.
_MIN_ODDS_RATIO = 10.0
_MIN_CLUSTERED_F_RATIO = 3.0


def has_rate_dropped(reference_rate: float, reference_total: int, rate: float, total: int) -> bool:
    """Return whether `rate`, of `total` trials, has under a tenth of the reference's odds, by a G-test.

    Examples
    --------
    >>> has_rate_dropped(0.9, 256, 0.1, 96), has_rate_dropped(0.9, 256, 0.7, 96)
    (True, False)
    """
    if reference_rate * (1 - rate) <= _MIN_ODDS_RATIO * rate * (1 - reference_rate):
        return False
    pooled_total = reference_total + total
    pooled_rate = (reference_rate * reference_total + rate * total) / pooled_total
    log_likelihood_ratio = (
        pooled_total * _compute_entropy(pooled_rate)
        - reference_total * _compute_entropy(reference_rate)
        - total * _compute_entropy(rate)
    )
    return 2 * log_likelihood_ratio > _MIN_SQUARED_Z_SCORE


def _compute_entropy(rate: float) -> float:
    return -rate * math.log(rate) - (1 - rate) * math.log(1 - rate) if 0 < rate < 1 else 0.0


def analyze_runs(values: NDArray[Any], run_indices: Ints) -> tuple[Floats, bool]:
    """Return the mean of `values` in each run, and whether the runs differ more than independent values do.

    A run is a group of consecutive samples. The test is a one-way analysis of variance.
    """
    counts = np.bincount(run_indices)
    means = np.bincount(run_indices, values) / np.maximum(counts, 1)
    residuals = values - means[run_indices]
    deviations = means - values.sum() / len(values)
    means = means[counts > 0]
    between_runs = float(counts @ deviations**2) * (len(values) - len(means))
    within_runs = float(residuals @ residuals) * (len(means) - 1)
    return means, between_runs > _MIN_CLUSTERED_F_RATIO * within_runs + 1e-9


class LogScale(NamedTuple):
    """The distribution of the logarithms of magnitudes. A change of unit shifts it, whatever its tails are.

    Attributes
    ----------
    value_count, mean, variance
        The number of logarithms, and their moments.
    min_run_mean, max_run_mean
        The range of their means over runs of consecutive samples.
    is_clustered
        Whether they are autocorrelated.
    """

    value_count: int
    mean: float
    variance: float
    min_run_mean: float
    max_run_mean: float
    is_clustered: bool

    @classmethod
    def fit(cls, values: Floats, run_indices: Ints) -> Self | None:
        """Summarize the finite, nonzero `values`, or return None if they are too few."""
        is_valid = np.isfinite(values) & (values != 0)
        logs = np.log(np.abs(values[is_valid]))
        if len(logs) < MIN_VALUE_COUNT:
            return None
        run_means, is_clustered = analyze_runs(logs, run_indices[is_valid])
        mean = float(logs.sum()) / len(logs)
        variance = float((logs - mean) @ (logs - mean)) / (len(logs) - 1)
        return cls(len(logs), mean, variance, float(run_means.min()), float(run_means.max()), is_clustered)

    def compute_shift(self, recent: LogScale) -> float:
        """Return the mean of `recent` minus this mean, or 0 if the difference is not significant."""
        shift = recent.mean - self.mean
        variance = max(self.variance, recent.variance) * (1 / self.value_count + 1 / recent.value_count)
        return shift if shift**2 > _MIN_SQUARED_Z_SCORE * variance else 0.0

    def is_in_range(self, min_log: float, max_log: float) -> bool:
        """Return whether `min_log` and `max_log` are within a factor of 10 of the range of the run means."""
        return max(max_log - self.max_run_mean, self.min_run_mean - min_log) <= MIN_LOG_SHIFT

    def to_state(self) -> list[Any]:
        """Return the constructor's arguments, in the order that checkpoints store."""
        moments = [self.value_count, self.mean, self.variance]
        return [*moments, self.min_run_mean, self.max_run_mean, self.is_clustered]
