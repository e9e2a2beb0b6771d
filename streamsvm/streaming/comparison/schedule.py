"""The schedule of a batch model's refits: by the calendar if the rows have times, and else by row count."""

import contextlib
import datetime
import math
import re
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import median_filter

from streamsvm.core import Floats
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.io.read.rows import Row
from streamsvm.preprocessing.feature_types import parse_value
from streamsvm.preprocessing.scalars import to_seconds

RefitInterval = int | datetime.timedelta

MAX_DEFAULT_FIT_COUNT = 30
_MIN_NIGHTLY_FIT_COUNT = 3
_MIN_ORDERED_FRACTION = 0.9
_MEDIAN_FILTER_SIZE = 9
_UNIX_SECONDS_RANGE = (1e9, 1e10)  # From 2001 on. Other numbers have an unknown unit.
_DAY = datetime.timedelta(days=1)
_DURATION_UNITS = {"h": datetime.timedelta(hours=1), "d": _DAY, "w": 7 * _DAY}
_INTERVAL_PATTERN = re.compile(r"([0-9]{1,7})([hdw]?)")


class RefitSchedule(NamedTuple):
    """When a batch model is fitted.

    Attributes
    ----------
    indices
        The index of the first row that each fit predicts. The first index is the end of the warm-up.
    interval
        The interval in words, such as "nightly" or "every 100 rows".
    reason
        A sentence on how the interval was selected. It is empty if the interval is a requested row count.
    """

    indices: list[int]
    interval: str
    reason: str


def parse_refit_interval(value: RefitInterval | str) -> RefitInterval:
    """Convert `value` to a positive row count or duration, or raise ValueError.

    >>> parse_refit_interval("500"), parse_refit_interval("nightly") == parse_refit_interval("24h")
    (500, True)
    """
    interval = _DAY if value == "nightly" else value
    if isinstance(interval, str) and (match := _INTERVAL_PATTERN.fullmatch(interval)):
        interval = int(match[1]) * _DURATION_UNITS[match[2]] if match[2] else int(match[1])
    if isinstance(interval, Integral) and int(interval) > 0:
        return int(interval)
    if isinstance(interval, datetime.timedelta) and interval.total_seconds() > 0:
        return interval
    raise ValueError(
        "refit_every must be a positive number of rows, nightly, or a duration such as 6h, 7d or 2w, "
        f"not {value!r}"
    )


def build_schedule(rows: Sequence[Row], start: int, interval: RefitInterval | None) -> RefitSchedule:
    """Schedule the fits that predict `rows[start:]`.

    If `interval` is None, the fits are nightly if the rows have times. A longer interval is selected if that
    would take more than `MAX_DEFAULT_FIT_COUNT` fits.
    """
    if isinstance(interval, int):
        return _build_row_schedule(len(rows), start, interval, "")
    column, times = next(_iter_time_columns(rows), ("", None))
    if times is None:
        cause = "no time or date column is in chronological order"
        if interval is not None:
            raise ValueError(f"cannot refit {_format_duration(interval)}, because {cause}")
    else:
        schedule = _build_time_schedule(times, start, interval or _DAY, f"Times are from {column}.")
        if interval is not None or _MIN_NIGHTLY_FIT_COUNT <= len(schedule.indices) <= MAX_DEFAULT_FIT_COUNT:
            return schedule
        if len(schedule.indices) > MAX_DEFAULT_FIT_COUNT:
            day_count = (times[-1] - times[start]) / _DAY.total_seconds() + 1
            reason = (
                f"{schedule.reason} Nightly refits would take {len(schedule.indices):,} fits and may score "
                "better; --refit-every nightly runs them."
            )
            interval = math.ceil(day_count / MAX_DEFAULT_FIT_COUNT) * _DAY
            return _build_time_schedule(times, start, interval, reason)
        cause = f"the scored rows span fewer than {_MIN_NIGHTLY_FIT_COUNT} days"
    row_interval = math.ceil((len(rows) - start) / MAX_DEFAULT_FIT_COUNT)
    reason = f"The interval is in rows because {cause}; set your own with --refit-every."
    return _build_row_schedule(len(rows), start, row_interval, reason)


def _build_row_schedule(row_count: int, start: int, interval: int, reason: str) -> RefitSchedule:
    description = "after every row" if interval == 1 else f"every {interval:,} rows"
    return RefitSchedule(list(range(start, row_count, interval)), description, reason)


def _build_time_schedule(
    times: Floats, start: int, interval: datetime.timedelta, reason: str
) -> RefitSchedule:
    """Schedule a fit at `start`, and at the first row of each period, counted from the previous midnight."""
    midnight = times[start] - times[start] % _DAY.total_seconds()
    periods = (times[start:] - midnight) // interval.total_seconds()
    indices = start + np.unique(periods, return_index=True)[1]
    return RefitSchedule(indices.tolist(), _format_duration(interval), reason)


def _format_duration(interval: datetime.timedelta) -> str:
    if interval == _DAY:
        return "nightly"
    hours = interval / _DURATION_UNITS["h"]
    if hours == 1:
        return "hourly"
    return f"every {hours:,g} hours" if interval % _DAY else f"every {interval.days:,} days"


def _iter_time_columns(rows: Sequence[Row]) -> Iterator[tuple[str, Floats]]:
    """Yield the description and the running maximum, in seconds, of each column in chronological order."""
    candidates = [("the time column", [_parse_time(row[2].get("t"), accepts_numbers=True) for row in rows])]
    date_names = dict.fromkeys(
        name
        for x, *_ in rows[:: math.ceil(len(rows) / 20)]
        for name, value in x.items()
        if not math.isnan(_parse_time(value))
    )
    candidates += [
        (f"the column {quote_value(name)}", [_parse_time(x.get(name)) for x, *_ in rows])
        for name in date_names
    ]
    for description, values in candidates:
        times = np.array(values)
        has_time = ~np.isnan(times)
        # The median leaves sorted times unchanged, and keeps an outlier from fixing the running maximum.
        filtered_times = times.copy()
        filtered_times[has_time] = median_filter(times[has_time], _MEDIAN_FILTER_SIZE, mode="nearest")
        latest_times = np.fmax.accumulate(filtered_times)
        is_ordered = times // _DAY.total_seconds() == latest_times // _DAY.total_seconds()
        if is_ordered.mean() >= _MIN_ORDERED_FRACTION and np.nanmin(times) < latest_times[-1]:
            yield description, np.fmax(latest_times, np.nanmin(times))


def _parse_time(value: Any, accepts_numbers: bool = False) -> float:
    """Convert `value` to seconds in its own time zone, so that a day ends at local midnight, or to NaN."""
    with contextlib.suppress(TypeError, ValueError):
        parsed = parse_value(value)
        if isinstance(parsed, datetime.datetime):
            return to_seconds(parsed.replace(tzinfo=None))
        low, high = _UNIX_SECONDS_RANGE
        if accepts_numbers and isinstance(parsed, float) and low <= parsed < high:
            return parsed
    return math.nan
