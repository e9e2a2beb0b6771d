"""The held samples of one series in time order, the common scale of all series, and the test for outliers."""

from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import MAX_ABS_VALUE, Floats, Ints, Matrix
from streamsvm.models.forecaster.config import OutlierConfig
from streamsvm.models.forecaster.timeline import forward_fill

_MAX_LOG_VALUE = float(np.arcsinh(MAX_ABS_VALUE))


class History(NamedTuple):
    """One sample for each observed step of a series. All fields have one entry or row for each."""

    indices: Ints  # The samples' indices in the table that they were read from.
    steps: Ints  # Increasing, and starting at 0.
    times: Floats  # In years, or NaN.
    targets: Floats
    weights: Floats
    exogenous_values: Matrix
    effects: Floats  # The features' effect on the target, on the series' `ValueScale`.

    def select_samples(self, mask: Any) -> History:
        """Return the history of the samples in `mask`, of which there must be at least one."""
        selected = History(*(field[mask] for field in self))
        return selected._replace(steps=selected.steps - selected.steps[0])

    def compute_exogenous_differences(self) -> Matrix:
        """Return each exogenous value's difference from the last known one before it."""
        filled_values = forward_fill(self.exogenous_values)
        return self.exogenous_values - np.vstack((filled_values[:1], filled_values[:-1]))

    def get_last_exogenous_values(self) -> Floats:
        """Return the last known value of each exogenous feature."""
        return np.array(forward_fill(self.exogenous_values)[-1])

    def interpolate_values(self, values: Floats, max_steps: int) -> Floats:
        """Return a value for each of up to `max_steps` last steps, from the `values` of the samples."""
        n_steps = self.steps[-1] + 1
        return np.interp(np.arange(max(n_steps - max_steps, 0), n_steps), self.steps, values)


class ValueScale(NamedTuple):
    """A map from a series' targets to values without a unit, on which series can share what they learn.

    A logarithmic scale makes seasons and effects proportional to the level. It is an asinh, so that it is
    defined for every target.
    """

    size: float
    is_logarithmic: bool

    def to_values(self, targets: Any) -> Any:
        """Return the values of `targets`."""
        return self.ratios_to_values(np.clip(targets / self.size, -MAX_ABS_VALUE, MAX_ABS_VALUE))

    def to_targets(self, values: Any) -> Any:
        """Return the targets of `values`, clipped to the allowed range."""
        return np.clip(self.size * self.values_to_ratios(values), -MAX_ABS_VALUE, MAX_ABS_VALUE)

    def ratios_to_values(self, ratios: Any) -> Any:
        """Return the values of targets that are given as multiples of `size`."""
        return np.arcsinh(ratios) if self.is_logarithmic else ratios

    def values_to_ratios(self, values: Any) -> Any:
        """Return the targets of `values` as multiples of `size`."""
        return np.sinh(np.clip(values, -_MAX_LOG_VALUE, _MAX_LOG_VALUE)) if self.is_logarithmic else values


def compute_outlier_limit(values: Floats, config: OutlierConfig) -> float:
    """Return the change between consecutive `values` that is far larger than all but the few largest."""
    if len(values) < config.min_samples:
        return np.inf
    rank = 2 * config.max_count + 1  # An outlier causes two large changes.
    change = float(np.partition(np.abs(np.diff(values)), -rank)[-rank])
    return config.change_factor * change if change else np.inf


def find_outliers(values: Floats, steps: Ints, season: int, config: OutlierConfig) -> Any:
    """Return a mask of the spikes of one or two steps in `values`, unless they recur after a `season`.

    A jump at the last step may be a change of level. It is an outlier only if it is as large as that
    level, and leaves the range of the other values.

    >>> values = np.arange(20.0)
    >>> values[[5, 19]] = 100
    >>> np.flatnonzero(find_outliers(values, np.arange(20), 12, OutlierConfig())).tolist()
    [5, 19]
    """
    limit = compute_outlier_limit(values, config)
    if limit == np.inf:
        return np.zeros(len(values), dtype=bool)
    padded = np.pad(values, 1, mode="reflect")
    rise = values - padded[:-2]
    is_outlier = _exceeds_neighbors(np.array([rise, values - padded[2:]]), limit)
    pairs = np.array([values[1:-2], values[2:-1]])
    is_pair = _exceeds_neighbors(np.vstack((pairs - values[:-3], pairs - values[3:])), limit)
    is_outlier[1:-2] |= is_pair
    is_outlier[2:-1] |= is_pair
    # The neighbor of a spike at either end differs from its only other value too.
    is_outlier[[0, -1]] &= ~is_outlier[[1, -2]]
    is_outlier[-1] &= abs(rise[-1]) >= config.min_last_change_fraction * abs(values[-2])
    is_outlier[-1] &= not values[:-1].min() < values[-1] < values[:-1].max()
    outlier_steps = steps[is_outlier]
    distances = np.abs(outlier_steps[:, None] - outlier_steps)
    is_outlier[is_outlier] = ~((distances == season) & (season > 1)).any(axis=1)
    return is_outlier


def _exceeds_neighbors(differences: Matrix, limit: float) -> Any:
    """Return whether all `differences` in each column exceed `limit`, in one direction."""
    return (differences.min(axis=0) > limit) | (differences.max(axis=0) < -limit)
