"""Parsing of dates and times, and their encoding as positions in the daily, weekly and yearly cycles."""

import calendar
import datetime
import functools
import math
import re
from collections.abc import Mapping
from typing import Literal, get_args

Timestamp = datetime.datetime | datetime.time
DateOrder = Literal["day-first", "month-first"]
DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)

CYCLE_LENGTH_YEARS = {"day": 1 / 365.25, "week": 7 / 365.25, "year": 1.0}

_ORIGIN = datetime.datetime(2000, 1, 1)
_UTC_ORIGIN = _ORIGIN.replace(tzinfo=datetime.UTC)
_YEAR = datetime.timedelta(days=365.25)
_SECONDS_PER_DAY = 86_400
_SATURDAY = 5
_MAX_DATE_LENGTH = 50  # Characters.

_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?(?: ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))?"
_OPTIONAL_TIME = rf"(?:(?:T|,? +){_TIME})?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DIGIT = re.compile(r"\d")  # Every format has one, and most categories have none.

# dateutil parses almost any short string as a date, so it only receives strings that match these patterns.
_TIME_OF_DAY = re.compile(_TIME, re.IGNORECASE)
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_YEAR_FIRST = re.compile(rf"[12]\d{{3}}(?:[-/]\d\d|([-/.])\d\d?\1\d\d?{_OPTIONAL_TIME})", re.IGNORECASE)
_NAMED_MONTH = re.compile(
    rf"{_WEEKDAY}(?:{_DAY}[-/ ]{_MONTH},?[-/ ](?:\d\d){{1,2}}|{_MONTH}[- ](?:{_DAY},? )?\d{{4}})"
    + _OPTIONAL_TIME,
    re.IGNORECASE,
)
_YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2(?:\d\d){{1,2}}{_OPTIONAL_TIME}", re.IGNORECASE)


def parse_timestamp(text: str, order: DateOrder | None = None) -> Timestamp | None:
    """Parse a date or a time of day.

    Parameters
    ----------
    text
        The string to parse.
    order
        The order of day and month in a numeric date with the year last, such as 01/12/2017. Without it, such
        a date is not parsed.

    Returns
    -------
    datetime, time or None
        None if `text` has no supported format.

    Examples
    --------
    >>> [str(parse_timestamp(text, "day-first")) for text in ("1949-01", "01/12/2017", "5 Mar 2024 9:30 pm")]
    ['1949-01-01 00:00:00', '2017-12-01 00:00:00', '2024-03-05 21:30:00']
    """
    if len(text) > _MAX_DATE_LENGTH or not _DIGIT.search(text):
        return None
    text = text.strip()
    if _ISO.match(text):
        try:
            return datetime.datetime.fromisoformat(text)
        except ValueError:
            pass
    if _YEAR_FIRST.fullmatch(text) or _NAMED_MONTH.fullmatch(text):
        return _parse_with_dateutil(text, day_first=False)
    if order in list_date_orders(text):
        return _parse_with_dateutil(text, day_first=order == "day-first")
    if _TIME_OF_DAY.fullmatch(text) and (timestamp := _parse_with_dateutil(text, day_first=False)):
        return timestamp.time()
    return None


@functools.lru_cache(maxsize=4096)  # dateutil is slow, and a table repeats its dates.
def _parse_with_dateutil(text: str, day_first: bool) -> datetime.datetime | None:
    """Parse `text` with dateutil, or return None if it is not a valid date."""
    from dateutil import parser  # Slow to import, and most dates are in ISO 8601 form.

    try:
        timestamp = parser.parse(text, default=_ORIGIN, dayfirst=day_first)
        timestamp.utcoffset()  # Raises ValueError for an offset of a day or more, which dateutil accepts.
    except ValueError, OverflowError:
        return None
    return timestamp


def list_date_orders(text: str) -> tuple[DateOrder, ...]:
    """Return the valid orders of day and month for a numeric date with the year last, and () for other text.

    Examples
    --------
    >>> list_date_orders("01/12/2017"), list_date_orders("13.12.2017"), list_date_orders("2017-12-01")
    (('day-first', 'month-first'), ('day-first',), ())
    """
    if not (match := _YEAR_LAST.fullmatch(text.strip())):
        return ()
    first = int(match[1])
    second = int(match[3])
    day_and_month_by_order: dict[DateOrder, tuple[int, int]] = {
        "day-first": (first, second),
        "month-first": (second, first),
    }
    return tuple(
        order for order, (day, month) in day_and_month_by_order.items() if 1 <= day <= 31 and 1 <= month <= 12
    )


def encode_cycles(timestamp: Timestamp) -> dict[str, float]:
    """Return the calendar terms of `timestamp` in local time, by name.

    Each cycle is a point on the unit circle, so that 23:59 is close to 00:00. No term is ever 0, so the first
    date that a model learns allocates the columns of all terms.
    """
    cycles = _encode_cycle(
        "day", 3600 * timestamp.hour + 60 * timestamp.minute + timestamp.second, _SECONDS_PER_DAY
    )
    if isinstance(timestamp, datetime.datetime):
        weekday = timestamp.weekday()
        day_of_year = timestamp.toordinal() - datetime.date(timestamp.year, 1, 1).toordinal()
        cycles |= _encode_cycle("week", weekday, 7)
        cycles |= _encode_cycle("year", day_of_year, 365 + calendar.isleap(timestamp.year))
        cycles["week end"] = 0.5 if weekday >= _SATURDAY else -0.5
    return cycles


def _encode_cycle(cycle: str, step: int, n_steps: int) -> dict[str, float]:
    """Return the sine and cosine of the midpoint of `step`, in a cycle of `n_steps` steps."""
    angle = math.tau * (step + 0.5) / n_steps
    return {f"{cycle} sine": math.sin(angle), f"{cycle} cosine": math.cos(angle)}


def datetime_to_years(timestamp: datetime.datetime) -> float:
    """Return the years since 2000 in UTC, which is also the time zone of a naive `timestamp`.

    In seconds, a date would dominate unscaled features.
    """
    return (timestamp - (_ORIGIN if timestamp.utcoffset() is None else _UTC_ORIGIN)) / _YEAR


def decode_datetime(years: float, cycles: Mapping[str, float]) -> datetime.datetime:
    """Return the local datetime with the given `years` since 2000 and result of `encode_cycles`.

    Its UTC offset is the difference between the local and the UTC time of the week. It is naive if that is 0.
    """
    elapsed = years * _YEAR
    local_seconds = _decode_cycle(cycles, "day", _SECONDS_PER_DAY) + _SECONDS_PER_DAY * (
        _decode_cycle(cycles, "week", 7) - _ORIGIN.weekday()
    )
    offset_seconds = math.remainder(local_seconds - elapsed.total_seconds(), 7 * _SECONDS_PER_DAY)
    offset = datetime.timedelta(minutes=round(offset_seconds / 60))
    if not 0 < abs(offset.total_seconds()) < _SECONDS_PER_DAY:
        return _add_to_origin(elapsed)
    return _add_to_origin(elapsed + offset).replace(tzinfo=datetime.timezone(offset))


def _add_to_origin(elapsed: datetime.timedelta) -> datetime.datetime:
    """Return `_ORIGIN + elapsed`, clamped, because a rounding error can exceed the years 1 to 9999."""
    return _ORIGIN + min(max(elapsed, datetime.datetime.min - _ORIGIN), datetime.datetime.max - _ORIGIN)


def decode_time_of_day(cycles: Mapping[str, float]) -> datetime.time:
    """Return the time of day of a result of `encode_cycles`."""
    return (_ORIGIN + datetime.timedelta(seconds=_decode_cycle(cycles, "day", _SECONDS_PER_DAY))).time()


def _decode_cycle(cycles: Mapping[str, float], cycle: str, n_steps: int) -> int:
    """Return the step that `_encode_cycle` encoded as the terms of `cycle` in `cycles`."""
    angle = math.atan2(cycles[f"{cycle} sine"], cycles[f"{cycle} cosine"])
    return math.floor(n_steps * angle / math.tau) % n_steps
