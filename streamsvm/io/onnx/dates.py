"""The encoding of Unix seconds as a date's calendar terms.

The terms come from tables that `encode_cycles` fills. A runtime's own sine could differ in its last bit, and
a learned warp can have a step between two terms that differ only by rounding, such as cos(x) and cos(2π - x).
"""

import datetime
import functools
import itertools
import math
from collections.abc import Iterable

import numpy as np

from streamsvm.core import Floats
from streamsvm.io.onnx.graph import INT64, Graph, Tensor
from streamsvm.models.prediction_function.features import InputFeature
from streamsvm.preprocessing.dates import Timestamp, encode_cycles

_NOT_A_TIME = -(2.0**63)  # What NumPy's NaT becomes when it is cast to a double.
_SECONDS_PER_DAY = 86_400.0
_SECONDS_PER_YEAR = 365.25 * _SECONDS_PER_DAY
_ORIGIN_SECONDS = datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC).timestamp()
_DAYS_BEFORE_EPOCH = datetime.date(1970, 1, 1).toordinal() - 1.0  # From Monday, 1 January of the year 1.
_DAYS_IN_400_YEARS, _DAYS_IN_100_YEARS, _DAYS_IN_4_YEARS, _DAYS_IN_YEAR = 146_097.0, 36_524.0, 1461.0, 365.0


def _divide(dividend: Tensor, divisor: float, max_quotient: float | None = None) -> tuple[Tensor, Tensor]:
    """Return the quotient, rounded down and limited to `max_quotient`, and the remainder."""
    quotient = (dividend / divisor).apply("Floor")
    if max_quotient is not None:
        quotient = quotient.apply("Min", max_quotient)
    return quotient, dividend - quotient * divisor


def _compute_year_table_index(days: Tensor) -> Tensor:
    """Return the day of the year from 0, plus 365 in a leap year. `days` counts from the year 1."""
    _, days = _divide(days, _DAYS_IN_400_YEARS)
    century, days = _divide(days, _DAYS_IN_100_YEARS, max_quotient=3.0)
    leap_cycle, days = _divide(days, _DAYS_IN_4_YEARS)
    year, days = _divide(days, _DAYS_IN_YEAR, max_quotient=3.0)
    # The last year of a century is a leap year only in the last of the four centuries.
    has_leap_year = leap_cycle.apply("Less", 24.0).apply("Or", century.apply("Equal", 3.0))
    return days + year.apply("Equal", 3.0).apply("And", has_leap_year).select(_DAYS_IN_YEAR, 0.0)


def _list_timestamps(cycle: str) -> Iterable[Timestamp]:
    """Return a timestamp for each step of the "day", "week" or "year" cycle."""
    if cycle == "day":
        return itertools.starmap(datetime.time, itertools.product(range(24), range(60), range(60)))
    # This Monday starts a common year, which a leap year follows.
    start = datetime.datetime(2007, 1, 1)
    return (start + datetime.timedelta(days) for days in range(7 if cycle == "week" else 365 + 366))


@functools.cache
def _tabulate_terms(cycle: str) -> dict[str, Floats]:
    """Return each term of `cycle` at each of its steps."""
    steps = list(map(encode_cycles, _list_timestamps(cycle)))
    return {term: np.array([step[term] for step in steps]) for term in steps[0] if term.startswith(cycle)}


class DateEncoder:
    """Encodes the date features of `graph`, which share its tables."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._tables: dict[str, Tensor] = {}

    def _get_table(self, cycle: str, term: str) -> Tensor:
        """Return the table of `term`, after adding it to the graph if necessary."""
        if term not in self._tables:
            self._tables[term] = self._graph.add_constant(_tabulate_terms(cycle)[term])
        return self._tables[term]

    def encode_date(self, feature: InputFeature, seconds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value of the feature's own column, and a column for each of its calendar terms."""
        seconds = seconds.add_axis(1)
        seconds = seconds.apply("Equal", _NOT_A_TIME).select(math.nan, seconds)
        is_missing = seconds.apply("IsNaN")
        (utc_offset,) = feature.utc_offsets or (0.0,)
        local_seconds = is_missing.select(0.0, seconds).apply("Floor") + utc_offset
        days, second_of_day = _divide(local_seconds, _SECONDS_PER_DAY)
        steps = {"day": second_of_day}
        if feature.has_date:
            days += _DAYS_BEFORE_EPOCH
            steps |= {"week": _divide(days, 7.0)[1], "year": _compute_year_table_index(days)}
            value = (seconds - _ORIGIN_SECONDS) / _SECONDS_PER_YEAR
        else:
            value = is_missing.select(math.nan, 0.0)
        cycles = {term: term.split()[0] for term in feature.child_columns}
        terms = [
            self._get_table(cycle, term).take(steps[cycle].cast(INT64)) for term, cycle in cycles.items()
        ]
        return value, is_missing.select(0.0, self._graph.concatenate(terms, axis=1))
