"""A half-open range of sample times."""

from typing import Any, NamedTuple, Self

from streamsvm.errors import InvalidSampleError
from streamsvm.preprocessing.scalars import to_seconds


class Period(NamedTuple):
    """The times `t` with `start <= t < end`, in the unit of `to_seconds`."""

    start: float
    end: float

    @classmethod
    def from_bounds(cls, start: Any, end: Any) -> Self:
        """Build a period from two numbers, dates or date strings. Raise ValueError if they are invalid."""
        period = cls(_convert_bound("start", start), _convert_bound("end", end))
        if period.start > period.end:
            raise ValueError(f"start={start!r} is after end={end!r}")
        return period

    def contains_time(self, time: Any) -> Any:
        """Return whether `time`, a number or an array, is in the period. NaN is not."""
        return (self.start <= time) & (time < self.end)


def _convert_bound(name: str, value: Any) -> float:
    """Convert `value`, the bound called `name`, with `to_seconds`."""
    try:
        return to_seconds(value)
    except InvalidSampleError, TypeError:
        raise ValueError(f"{name} must be a finite number or a date, not {value!r}") from None
