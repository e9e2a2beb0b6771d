"""The placement of samples on the steps of their series.

A step is one row or, if the rows have regular times, one interval of that frequency. All times are in years.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import Floats, Ints, Matrix
from streamsvm.models.forecaster.config import TimeStepConfig
from streamsvm.preprocessing.columns import CYCLE, ColumnTable
from streamsvm.preprocessing.dates import CYCLE_LENGTH_YEARS

SECONDS_PER_YEAR = 86_400 / CYCLE_LENGTH_YEARS["day"]
_MONTH_LENGTH_YEARS = 1 / 12
_DAYS_PER_WEEK, _BUSINESS_DAYS_PER_WEEK = 7, 5
_BUSINESS_DAY_YEARS = CYCLE_LENGTH_YEARS["week"] / _BUSINESS_DAYS_PER_WEEK
_UNIX_EPOCH_WEEKDAY, _ORIGIN_WEEKDAY = 3, 5  # The first days of 1970 and 2000, counted from Monday.
_CALENDAR_TOLERANCE = 0.03  # Months differ from their mean length by up to 2%, apart from February.


class TimeIndex(NamedTuple):
    """The source of the times that order each series' samples. By default they are in order of arrival."""

    features: tuple[Hashable, ...] = ()  # The name of the date feature, or empty without one.
    uses_sample_times: bool = False  # Whether the times are the samples' `t`.
    frequency: float = 0.0  # The interval between steps, or 0 if the times are not regular.
    skips_weekends: bool = False  # Whether the times count only business days, five to a week.

    def convert_years(self, years: Any) -> Any:
        """Return the times of dates, given as `datetime_to_years` returns them."""
        if not self.skips_weekends:
            return years
        weeks, weekdays = np.divmod(self._count_days(years), _DAYS_PER_WEEK)
        # A rare weekend date lies between its Friday and its Monday.
        return (
            weeks * _BUSINESS_DAYS_PER_WEEK + np.interp(weekdays, (0, 4, 7), (0, 4, 5))
        ) * _BUSINESS_DAY_YEARS

    def has_business_days(self, years: Floats) -> bool:
        """Return whether the distinct dates `years` are on different days, none of them in a weekend."""
        years = np.unique(years[~np.isnan(years)])
        days = self._count_days(years)
        return bool(np.diff(days).all() and (days % _DAYS_PER_WEEK < _BUSINESS_DAYS_PER_WEEK).all())

    def _count_days(self, years: Any) -> Any:
        """Return the nearest whole days since a Monday."""
        return np.round(years / CYCLE_LENGTH_YEARS["day"]) + (
            _UNIX_EPOCH_WEEKDAY if self.uses_sample_times else _ORIGIN_WEEKDAY
        )

    def read_times(self, table: ColumnTable, matrix: Any, sample_times: Floats) -> Floats:
        """Return the time of each row of the sparse `matrix`, or NaN where it has none."""
        if self.uses_sample_times:
            return np.asarray(self.convert_years(sample_times / SECONDS_PER_YEAR))
        for name in self.features:
            feature = table.columns_by_name.get(name, -1)
            if (cosine := table.columns_by_key.get((feature, (CYCLE, "year cosine")))) is not None:
                years, cosines = matrix[:, [feature, cosine]].toarray().T
                return np.where(cosines != 0, self.convert_years(years), math.nan)
        return np.full(len(sample_times), math.nan)

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return {
            "clock": list(self.features),
            "uses_sample_times": self.uses_sample_times,
            "tick": self.frequency,
            "skips_weekends": self.skips_weekends,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> TimeIndex:
        """Build the time index from the result of `to_state`."""
        return cls(tuple(state["clock"]), state["uses_sample_times"], state["tick"], state["skips_weekends"])


def get_calendar_season(frequency: float, max_length: int) -> int:
    """Return the number of steps in the shortest calendar cycle that has several, or 1 if there is none.

    >>> [get_calendar_season(frequency, 750) for frequency in (1 / 8766, 1 / 365.25, 7 / 365.25, 1 / 4, 1)]
    [24, 7, 52, 4, 1]
    """
    for cycle_length in CYCLE_LENGTH_YEARS.values():
        if frequency and (season := round(cycle_length / frequency)) > 1:
            is_aligned = math.isclose(season * frequency, cycle_length, rel_tol=_CALENDAR_TOLERANCE)
            return season if is_aligned and season <= max_length else 1
    return 1


def find_time_index(
    table: ColumnTable,
    matrix: Any,
    feature_names: Sequence[Hashable],
    sample_times: Floats,
    targets: Floats,
    series_numbers: Ints,
    config: TimeStepConfig,
) -> TimeIndex:
    """Return the first candidate with a frequency, or else the first that orders the samples.

    Parameters
    ----------
    table, matrix
        The model's columns, and the samples as a sparse matrix, in order of arrival.
    feature_names
        The features to try. The samples' times come after them.
    sample_times, targets, series_numbers : shape (n_samples,)
        Each sample's `t`, its target, and a number that identifies its series.
    config
        The tuning values.
    """
    date_names = [
        name
        for name in feature_names
        if (table.columns_by_name[name], (CYCLE, "year cosine")) in table.columns_by_key
    ]
    accepted = []
    for candidate in (*(TimeIndex((name,)) for name in date_names), TimeIndex(uses_sample_times=True)):
        times = candidate.read_times(table, matrix, sample_times)
        frequency = _infer_frequency(times, targets, series_numbers, config)
        if frequency == 0 and candidate.has_business_days(times):
            business_index = candidate._replace(skips_weekends=True, frequency=_BUSINESS_DAY_YEARS)
            business_frequency = _infer_frequency(
                business_index.convert_years(times), targets, series_numbers, config
            )
            if math.isclose(business_frequency or 0.0, _BUSINESS_DAY_YEARS, rel_tol=_CALENDAR_TOLERANCE):
                candidate, frequency = business_index, _BUSINESS_DAY_YEARS
        if frequency is not None:
            accepted.append(candidate._replace(frequency=frequency))
    return max(accepted, key=lambda index: index.frequency > 0, default=TimeIndex())


def _infer_frequency(
    times: Floats, targets: Floats, series_numbers: Ints, config: TimeStepConfig
) -> float | None:
    """Return the frequency of `times`, 0 if they only order the samples, or None if they do not."""

    def compute_intervals(order: Ints) -> Floats:
        intervals = np.diff(times[order])[np.diff(series_numbers[order]) == 0]
        return np.asarray(intervals[~np.isnan(intervals)])

    arrival_order = np.argsort(series_numbers, kind="stable")
    arrival_intervals = compute_intervals(arrival_order)
    is_repeat = (np.diff(times[arrival_order]) == 0) & (np.diff(series_numbers[arrival_order]) == 0)
    if not np.diff(targets[arrival_order])[is_repeat].any():  # The rows that repeat a date are duplicates.
        arrival_intervals = arrival_intervals[arrival_intervals != 0]
    intervals = compute_intervals(np.lexsort((times, series_numbers)))
    intervals = intervals[intervals > 0]
    # A date that consecutive rows share, as beside a column of hours, is only a part of their time.
    if (
        min(len(intervals), len(arrival_intervals)) < config.min_intervals
        or np.mean(arrival_intervals == 0) > config.max_repeated_fraction
    ):
        return None
    frequency = float(np.quantile(intervals, 0.5, method="lower"))
    n_months = round(frequency / _MONTH_LENGTH_YEARS)
    if math.isclose(frequency, n_months * _MONTH_LENGTH_YEARS, rel_tol=_CALENDAR_TOLERANCE):
        frequency = n_months * _MONTH_LENGTH_YEARS
    n_steps = intervals / frequency
    regular_fraction = np.mean(np.abs(n_steps - 1) < config.interval_tolerance)
    if regular_fraction >= config.min_regular_fraction:
        return frequency
    if regular_fraction < config.min_partly_regular_fraction:
        is_monotonic = abs(np.sign(arrival_intervals).mean()) >= config.min_regular_fraction
        return 0.0 if is_monotonic else None
    # Rows that are omitted at random leave missing steps. Weekends and nights without rows do not.
    season = get_calendar_season(frequency, config.max_imputed_steps)
    known_times = times[~np.isnan(times)]
    phases = np.round((known_times - known_times[0]) / frequency) % season
    is_multiple = np.abs(n_steps - np.round(n_steps).clip(1)) < config.interval_tolerance
    has_all_phases = season > 1 and len(np.unique(phases)) == season
    return frequency if has_all_phases and is_multiple.mean() >= config.min_regular_fraction else 0.0


def count_missing_steps(row_distance: Any, year_distance: Any, frequency: float) -> Any:
    """Return the number of missing steps between two samples, elementwise.

    With a nonzero `frequency` it follows from the times, and so includes rows that never arrived.
    """
    if frequency:
        row_distance = np.where(year_distance > 0, np.round(year_distance / frequency), row_distance)
    return (np.clip(row_distance, 1, 2**40) - 1).astype(np.int64)


def assign_steps(
    times: Floats, positions: Ints, frequency: float, config: TimeStepConfig
) -> tuple[Ints, Ints]:
    """Place the samples of one series on steps.

    Parameters
    ----------
    times, positions : shape (n_samples,)
        In order of arrival: each sample's time or NaN, and its number among all rows of the series.
    frequency
        The interval between steps, or 0.
    config
        The tuning values.

    Returns
    -------
    order : shape (n_samples,)
        The indices of the samples in time order. A sample without a time follows the previous arrival.
    steps : shape (n_samples,)
        Their step numbers, starting at 0. Samples with equal times have the same step.
    """
    times = _mask_isolated_times(times, config)
    order = np.argsort(np.nan_to_num(forward_fill(times[:, None])[:, 0], nan=-math.inf), kind="stable")
    year_distances = np.diff(times[order])
    row_distances = np.where(np.abs(np.diff(order)) == 1, np.abs(np.diff(positions[order])), 1)
    n_missing = count_missing_steps(row_distances, year_distances, frequency)
    increments = (np.minimum(n_missing, config.max_imputed_steps) + 1) * (year_distances != 0)
    return order, np.concatenate(([0], np.cumsum(increments)))


def _mask_isolated_times(times: Floats, config: TimeStepConfig) -> Floats:
    """Replace a time with NaN if it is far from all others, as a typo's is, unless it is a new last time."""
    known_times = np.sort(times[~np.isnan(times)])
    if len(known_times) <= config.min_isolation_samples:
        return times
    for count in range(config.max_isolated_times, 0, -1):
        last_time, isolated_time = known_times[-count - 1], known_times[-count]
        if isolated_time - last_time > last_time - known_times[0] and times[-1] <= last_time:
            return np.where(times > last_time, math.nan, times)
        isolated_time, first_time = known_times[count - 1], known_times[count]
        if first_time - isolated_time > known_times[-1] - first_time:
            return np.where(times < first_time, math.nan, times)
    return times


def forward_fill(values: Matrix) -> Matrix:
    """Return `values` with each NaN replaced by the last value above it that is not NaN, if there is one."""
    rows = np.where(np.isnan(values), 0, np.arange(len(values))[:, None])
    return np.take_along_axis(values, np.maximum.accumulate(rows), axis=0)
