"""The position of rows relative to the samples of a trained forecaster."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from streamsvm.errors import InvalidSampleError
from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS, ReadDiagnostics, format_names, quote_value
from streamsvm.io.read.rows import Row
from streamsvm.io.source import Source
from streamsvm.models.base import read_held_samples
from streamsvm.models.forecaster.model_state import SAMPLE_TIME_NAME
from streamsvm.streaming.introspection import get_model_keys
from streamsvm.streaming.time_order import (
    TIME_ROLE,
    get_row_key,
    get_row_time,
    group_row_indices,
    list_time_columns,
    read_time_part,
)

_MIN_INCREASING_FRACTION = 0.9


class FutureRowValidator:
    """Detects rows that are not later than the last sample of their series.

    Parameters
    ----------
    forecaster
        The trained model.
    time_column
        The name of the column that provides `t`, for messages.

    Attributes
    ----------
    time_names
        The features that order the samples although the model has no time index, such as a date and an hour.
        Such a model takes rows as consecutive steps, so they must be sorted by these features.
    """

    def __init__(self, forecaster: Any, time_column: str | None) -> None:
        self._forecaster, self._time_column = forecaster, time_column
        self._key_features = get_model_keys(forecaster)
        rows: list[Row] = [(x, None, {}, 0) for x in read_held_samples(forecaster)[0]]
        series = [[rows[index] for index in group] for group in group_row_indices(rows, self._key_features)]
        self._last_rows = {get_row_key(group[-1][0], self._key_features): group[-1] for group in series}
        self.time_names: tuple[Any, ...] = ()
        self._has_repeated_times = False
        for time_columns in list_time_columns(rows[-MAX_HEAD_ROWS:]) if forecaster.time_index is None else ():
            pairs = [
                pair
                for group in series
                for pair in pairwise(_read_time(row, time_columns.names) for row in group)
            ]
            min_count = _MIN_INCREASING_FRACTION * len(pairs)
            n_increases = sum(earlier < later for earlier, later in pairs)
            n_repeats = sum(earlier == later for earlier, later in pairs)
            if time_columns.is_explicit and n_increases and n_increases + n_repeats >= min_count:
                self.time_names, self._has_repeated_times = time_columns.names, n_increases < min_count
                break

    @property
    def sort_names(self) -> tuple[Any, ...]:
        """The columns by which to sort the rows, because a forecast depends on the steps before it."""
        if (name := self._forecaster.time_index) is None:
            return self.time_names
        return (TIME_ROLE if name == SAMPLE_TIME_NAME and self._time_column is not None else name,)

    def find_violation(self, row: Row) -> str | None:
        """Return a message if `row` is not later than the last sample of its series, and otherwise None."""
        try:
            if not self._is_past(row):
                return None
        except InvalidSampleError:  # The prediction rejects the row, and reports its line number.
            return None
        name = self.time_names[0] if self.time_names else self._forecaster.time_index
        column = quote_value(name if name in row[0] else self._time_column)
        scope = " of that series" if self._key_features else ""
        time = get_row_time(row, name)
        return f"{time} in column {column} is not after the last row that the model learned{scope}"

    def _is_past(self, row: Row) -> bool:
        if not self.time_names:
            return bool(self._forecaster.row_by_row().is_past(row[0], row[2].get("t")))
        last_row = self._last_rows.get(get_row_key(row[0], self._key_features))
        if last_row is None or math.isnan(read_time_part(row, self.time_names[0])):
            return False
        time, last_time = _read_time(row, self.time_names), _read_time(last_row, self.time_names)
        return time < last_time or (time == last_time and not self._has_repeated_times)

    def filter_rows(self, rows: Iterable[Row], diagnostics: ReadDiagnostics) -> Iterator[Row]:
        """Yield the `rows` that follow the last sample of their series, and report the others.

        The first row of a series that the model has no sample of adds a warning to `diagnostics`.
        """
        should_warn = bool(self._key_features)
        for row in rows:
            with contextlib.suppress(InvalidSampleError):  # The prediction rejects such a row.
                if should_warn and (key := get_row_key(row[0], self._key_features)) not in self._last_rows:
                    diagnostics.warnings.append(
                        f"{diagnostics.position_unit} {row[3]}: the model has no sample of the series "
                        f"{format_names(key)}, so its forecast is not based on a history"
                    )
                    should_warn = False
            if violation := self.find_violation(row):
                diagnostics.reject_row(
                    row[3], f"{violation}, and a forecaster predicts only the steps after that"
                )
            else:
                yield row


def _read_time(row: Row, names: Iterable[Any]) -> list[float]:
    """Return the parts of the time of `row`. A missing part is 0, because a held sample omits its zeros."""
    return [0.0 if math.isnan(part := read_time_part(row, name)) else part for name in names]


def check_past_rows(forecaster: Any, source: Source) -> list[str]:
    """Return a warning if one of the first rows of `source` is not after the last sample of its series."""
    if not forecaster.n_samples:
        return []
    validator = FutureRowValidator(forecaster, source.schema.time)
    effect = "is treated as the next step" if validator.time_names else "replaces any value for its time"
    for row in source.head_rows:
        if violation := validator.find_violation(row):
            return [f"{source.diagnostics.position_unit} {row[3]}: {violation}; such a row {effect}"]
    return []
