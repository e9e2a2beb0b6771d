"""The extrapolation of features that a forecast's rows omit."""

import datetime
import itertools
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from dateutil.relativedelta import relativedelta

from streamsvm.models.forecaster.config import ExtrapolationConfig

_DEFAULT_CONFIG = ExtrapolationConfig()

_SATURDAY = 5
_DAY = datetime.timedelta(days=1)
_MIN_DAYS_PER_MONTH = 28
_MIN_MONTH_DURATION = datetime.timedelta(days=_MIN_DAYS_PER_MONTH)
_MEAN_MONTH_DURATION = datetime.timedelta(days=365.25 / 12)


def extrapolate_features(
    samples: Sequence[dict[Any, Any]], seasons: tuple[int, ...], config: ExtrapolationConfig = _DEFAULT_CONFIG
) -> dict[Any, Iterator[Any]]:
    """Return an infinite iterator of future values for each feature that most of `samples` have."""
    counts = Counter(itertools.chain.from_iterable(samples))
    return {
        name: _extrapolate_values([sample.get(name, 0.0) for sample in samples], seasons, config)
        for name, count in counts.items()
        if count > config.min_present_fraction * len(samples)
    }


def _extrapolate_values(
    values: list[Any], seasons: tuple[int, ...], config: ExtrapolationConfig
) -> Iterator[Any]:
    """Return the future `values`: dates and counters continue, seasonal ones repeat, others stay constant."""
    present_values = [value for value in values if value is not None]
    if len(present_values) > 1 and all(isinstance(value, datetime.datetime) for value in present_values):
        return extrapolate_dates(present_values, datetime.timedelta(), config)
    if len(values) > 2 and all(type(value) is float for value in values):
        intervals = [later - earlier for earlier, later in itertools.pairwise(values)]
        stride = statistics.median(intervals)
        if stride and min(interval * stride for interval in intervals) > 0:
            return itertools.count(values[-1] + stride, stride)
    lag = max((1, *seasons), key=lambda lag: _compute_repeated_fraction(values, lag))
    if lag > 1 and _compute_repeated_fraction(values, lag) >= config.min_repeated_fraction:
        return itertools.cycle(values[-lag:])
    return itertools.repeat(present_values[-1] if present_values else None)


def _compute_repeated_fraction(values: list[Any], lag: int) -> float:
    """Return the fraction of `values` that equal the value `lag` positions earlier."""
    repeats = [earlier == later for earlier, later in zip(values, values[lag:], strict=False)]
    return sum(repeats) / max(len(repeats), 1)


def _round_to_millisecond(date: datetime.datetime) -> datetime.datetime:
    """Round `date`, which was stored as a float of years: an error of 1 µs at midnight changes the day."""
    rounded_part = datetime.timedelta(milliseconds=round(date.microsecond / 1000))
    return min(date.replace(microsecond=0), datetime.datetime.max - rounded_part) + rounded_part


def extrapolate_dates(
    dates: list[datetime.datetime], stride: datetime.timedelta, config: ExtrapolationConfig
) -> Iterator[datetime.datetime]:
    """Yield the dates that follow `dates`, in the last one's time zone. A `stride` of 0 is inferred.

    Raises
    ------
    ValueError
        When the next date would be after the year 9999.
    """
    time_zone = dates[-1].tzinfo
    # Steps such as days and months are regular in local time, even if the UTC offset changes.
    local_dates = [_round_to_millisecond(date.replace(tzinfo=None)) for date in dates]
    intervals = [later - earlier for earlier, later in itertools.pairwise(local_dates)]
    stride = stride or statistics.median_low(intervals or [_DAY])
    last_offset = dates[-1].utcoffset()
    try:
        for date in _extrapolate_local_dates(local_dates, stride, config):
            if last_offset is None or stride >= _DAY:
                yield date.replace(tzinfo=time_zone)
            else:
                yield date.replace(tzinfo=datetime.timezone(last_offset)).astimezone(time_zone)
    except OverflowError, ValueError:
        raise ValueError(
            f"the dates after {local_dates[-1]} cannot be continued for this horizon: the calendar ends in "
            f"the year {datetime.MAXYEAR}"
        ) from None


def _extrapolate_local_dates(
    dates: list[datetime.datetime], stride: datetime.timedelta, config: ExtrapolationConfig
) -> Iterator[datetime.datetime]:
    """Return the dates that follow `dates`: in calendar months, in business days, or at a fixed interval."""
    last = dates[-1]
    if (
        stride >= _MIN_MONTH_DURATION
        and len({date.day for date in dates if date.day < _MIN_DAYS_PER_MONTH}) <= 1
    ):
        months = round(stride / _MEAN_MONTH_DURATION)
        day = max(date.day for date in dates)  # In a shorter month, relativedelta uses the last day.
        return (last + relativedelta(months=months * step, day=day) for step in itertools.count(1))
    future_dates = (last + stride * step for step in itertools.count(1))
    if stride and last - dates[0] >= config.min_business_day_span and all(map(is_business_day, dates)):
        return filter(is_business_day, future_dates)
    return future_dates


def is_business_day(date: datetime.datetime) -> bool:
    """Return whether `date` is from Monday to Friday."""
    return date.weekday() < _SATURDAY
