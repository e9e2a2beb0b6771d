"""The time columns of a table, and the order and the steps that they give its rows."""

import calendar
import contextlib
import datetime
import math
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import Floats, Ints
from streamsvm.errors import InvalidSampleError
from streamsvm.io.read.rows import Row
from streamsvm.preprocessing.numbers import is_missing
from streamsvm.preprocessing.scalars import to_seconds
from streamsvm.preprocessing.series_keys import normalize_key, read_key

TIME_ROLE = None  # In place of a feature's name: the time `t`, which `--time` provides.

_MIN_PRESENT_FRACTION = 0.9
# The names of columns that hold a part of a time, from the most significant part to the least.
_DAY_PART_PATTERNS = (
    "year|yr",
    "quarter|qtr",
    "month|mnth",
    "week",
    "(ordinal|unix)?(date|day|time|timestamp|epoch|step|timestep|t|ds)(number|no|index|of(month|year))?",
)
_CLOCK_PART_PATTERNS = ("hour|hr|hourofday|period", "minute", "second")
_PART_PATTERNS = tuple(map(re.compile, (*_DAY_PART_PATTERNS, *_CLOCK_PART_PATTERNS)))
_MONTH_NUMBERS = {month.name[:3]: month.value for month in calendar.Month}
_DIGITS_PATTERN = re.compile(r"[0-9]{1,15}")


class TimeColumns(NamedTuple):
    """The columns that together give the time of a row.

    Attributes
    ----------
    names
        The features, or `TIME_ROLE`, from the most significant to the least.
    is_explicit
        Whether the first column holds dates or is `TIME_ROLE`. Otherwise only its name suggests a time.
    is_cyclic
        Whether the first column starts again, as a month without a year does, so that it gives no order.
    """

    names: tuple[Any, ...]
    is_explicit: bool
    is_cyclic: bool = False


def collect_dense_columns(rows: Sequence[Row]) -> dict[Any, list[Any]]:
    """Return the non-missing values of each feature that nearly all `rows` have."""
    columns: dict[Any, list[Any]] = {}
    for x, *_ in rows:
        for name, value in x.items():
            if isinstance(value, Hashable) and not is_missing(value):
                columns.setdefault(name, []).append(value)
    min_count = _MIN_PRESENT_FRACTION * len(rows)
    return {name: values for name, values in columns.items() if len(values) >= min_count}


def list_time_columns(rows: Sequence[Row]) -> list[TimeColumns]:
    """Return each way to read the time of `rows`, in order of preference.

    >>> list_time_columns([({"hour": 3, "day": datetime.date(2024, 1, 31), "size": 2}, 0.0, {}, 1)])
    [TimeColumns(names=('day', 'hour'), is_explicit=True, is_cyclic=False)]
    """
    dates: list[Any] = []
    part_ranks: dict[Any, int] = {}
    for name, values in collect_dense_columns(rows).items():
        if all(isinstance(value, datetime.date) for value in values):
            dates.append(name)
        elif all(isinstance(value, datetime.time) for value in values) or (
            str(name).lower() == "time" and all(_is_clock_text(value) for value in values)
        ):
            part_ranks[name] = len(_DAY_PART_PATTERNS)
        elif (rank := _get_part_rank(name)) is not None and not math.isnan(_convert_time_part(values[0])):
            part_ranks[name] = rank
    parts = sorted(part_ranks, key=part_ranks.__getitem__)
    clock_parts = [name for name in parts if part_ranks[name] >= len(_DAY_PART_PATTERNS)]
    if rows and "t" in rows[0][2]:
        dates = [TIME_ROLE]
    if dates:
        return [TimeColumns((name, *clock_parts), is_explicit=True) for name in dates]
    if not parts:
        return []
    is_cyclic = part_ranks[parts[0]] not in (0, len(_DAY_PART_PATTERNS) - 1)  # Neither a year nor a counter.
    return [TimeColumns(tuple(parts), is_explicit=False, is_cyclic=is_cyclic)]


def _is_clock_text(value: Any) -> bool:
    return isinstance(value, str) and not math.isnan(_convert_time_part(value))


def _get_part_rank(name: Any) -> int | None:
    """Return the index of the pattern in `_PART_PATTERNS` that the column `name` matches, if any."""
    letters = re.sub(r"[\W_]", "", str(name)).lower()
    return next((rank for rank, pattern in enumerate(_PART_PATTERNS) if pattern.fullmatch(letters)), None)


def _convert_time_part(value: Any) -> float:
    """Convert a date, a time of day, a number, or text such as "May", "Q3" or "18.30" to a number or NaN."""
    if isinstance(value, datetime.time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return to_seconds(value)
    if not isinstance(value, str):
        return math.nan
    if 1 <= len(numbers := _DIGITS_PATTERN.findall(value)) <= 3:  # Hours, minutes and seconds.
        return sum(float(number) / 60**index for index, number in enumerate(numbers))
    return _MONTH_NUMBERS.get(value[:3].upper(), math.nan)


def read_time_part(row: Row, name: Any) -> float:
    """Return the number for the feature `name` of `row`, or for `TIME_ROLE`. It is NaN if invalid."""
    value = row[2].get("t") if name is TIME_ROLE else row[0].get(name)
    return math.nan if value is None else _convert_time_part(value)


def rank_times(parts: Sequence[Floats]) -> Ints:
    """Return each row's index among the sorted distinct times, given the `parts` of its time.

    A missing part is that of the previous row, so that such a row keeps its position.
    """
    ranks = np.zeros(len(parts[0]), dtype=np.int64)
    for part in parts:
        source_indices = np.maximum.accumulate(np.where(np.isnan(part), 0, np.arange(len(part))))
        distinct, part_ranks = np.unique(
            np.nan_to_num(part[source_indices], nan=-np.inf), return_inverse=True
        )
        ranks = np.unique(ranks * len(distinct) + part_ranks, return_inverse=True)[1]
    return ranks


def sort_rows(rows: Iterable[Row], time_names: Sequence[Any]) -> list[Row]:
    """Return `rows` in stable order of the time in the columns `time_names`."""
    rows = list(rows)
    ranks = rank_times([np.array([read_time_part(row, name) for row in rows]) for name in time_names])
    return [rows[index] for index in np.argsort(ranks, kind="stable")]


def get_row_key(x: Any, key_features: Sequence[Any]) -> tuple[str, ...]:
    """Return the normalized key of the features `x`, or raise InvalidSampleError if they lack one."""
    return normalize_key(read_key(x, key_features))


def group_row_indices(rows: Sequence[Row], key_features: Sequence[Any]) -> list[list[int]]:
    """Return the indices of the `rows` of each series. The rows without a valid key form one more group."""
    groups: dict[tuple[str, ...] | None, list[int]] = {}
    for index, (x, *_) in enumerate(rows):
        try:
            key = get_row_key(x, key_features)
        except InvalidSampleError:
            key = None
        groups.setdefault(key, []).append(index)
    return list(groups.values())


class StepTracker:
    """Finds the boundaries of the time steps in the rows of several series.

    A step ends when the time changes, or when one of its keys recurs.

    Parameters
    ----------
    forecaster
        The model, whose `time_index` names the time.
    key_features
        The features that identify a series.
    """

    def __init__(self, forecaster: Any, key_features: Sequence[Any]) -> None:
        self._forecaster, self._key_features = forecaster, key_features
        self._keys: set[tuple[str, ...]] = set()
        self._time_index: Any = None
        self._time: Any = None

    def add_row(self, row: Row) -> bool:
        """Record the next `row`, and return whether it starts a step. A row without a key does not."""
        try:
            key = get_row_key(row[0], self._key_features)
        except InvalidSampleError:
            return False
        starts_step = not self._keys or key in self._keys or get_row_time(row, self._time_index) != self._time
        if starts_step:
            self._keys.clear()
            self._time_index = self._forecaster.time_index
            self._time = get_row_time(row, self._time_index)
        self._keys.add(key)
        return starts_step


def get_row_time(row: Row, time_index: Any) -> Any:
    """Return the value of the feature `time_index` in `row`, or else the row's time `t`, or None."""
    return row[0].get(time_index, row[2].get("t"))
