"""Validation, conversion and sorting of scalar arguments: targets, weights, times, ids and labels."""

import datetime
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from streamsvm.core import MAX_ABS_VALUE
from streamsvm.errors import InvalidSampleError
from streamsvm.preprocessing.feature_types import parse_value
from streamsvm.preprocessing.frames import convert_period, unwrap_scalar

_EPOCH = datetime.datetime(1970, 1, 1)
MIN_WEIGHT = 1e-100


def sort_values(values: Iterable[Any]) -> list[Any]:
    """Return `values` sorted. If they are not mutually comparable, sort by type name and then repr."""
    values = list(values)
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=lambda value: (type(value).__name__, repr(value)))


def validate_finite(value: Any, description: str) -> float:
    """Return `value` as a float of magnitude at most `MAX_ABS_VALUE`. Errors refer to it as `description`."""
    if not isinstance(value, (float, int)):
        value = unwrap_scalar(value)
    if isinstance(value, (str, bytes)) or not hasattr(value, "__float__"):
        raise InvalidSampleError(f"{description} must be a number, not {value!r}")
    if not abs(value) <= MAX_ABS_VALUE:
        raise InvalidSampleError(
            f"{description} must be finite and at most {MAX_ABS_VALUE:g} in magnitude, not {value!r}"
        )
    return float(value)


def validate_weight(w: Any) -> float:
    """Return the sample weight `w` as a nonnegative float. A weight below `MIN_WEIGHT` becomes 0."""
    weight = validate_finite(w, "the weight w")
    if weight < 0:
        raise InvalidSampleError(f"the weight w must not be negative, but it is {w!r}")
    return weight if weight >= MIN_WEIGHT else 0.0


def to_seconds(t: Any) -> float:
    """Convert the time `t` to a float: a number unchanged, and a date or datetime to Unix seconds.

    A string is parsed first. A datetime without a time zone is interpreted as UTC.
    """
    if not isinstance(t, (float, int, datetime.date)) and isinstance(
        t := convert_period(unwrap_scalar(t)), str
    ):
        try:
            t = parse_value(t)
        except (TypeError, ValueError) as error:
            raise InvalidSampleError(f"the time t is invalid: {error}") from None
    if isinstance(t, np.datetime64):
        t = float((t - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
    elif isinstance(t, datetime.datetime):
        t = (t - _EPOCH).total_seconds() if t.tzinfo is None else t.timestamp()
    elif isinstance(t, datetime.date):
        t = (t - _EPOCH.date()).total_seconds()
    return validate_finite(t, "the time t, unless it is a datetime,")


def max_age_to_seconds(max_age: float | datetime.timedelta | None) -> float:
    """Convert `max_age` to the unit of `to_seconds`. None becomes infinity."""
    if max_age is None:
        return math.inf
    return max_age.total_seconds() if isinstance(max_age, datetime.timedelta) else float(max_age)


def validate_target(y: Any) -> float:
    """Return the regression target `y` as a finite float."""
    return y if type(y) is float and abs(y) <= MAX_ABS_VALUE else validate_finite(y, "the target y")


def to_builtin(value: Any) -> Any:
    """Convert an instance of a subclass of str, int, float or tuple, such as an enum member, to that type."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, tuple):
        return tuple(map(to_builtin, value))
    if isinstance(value, float):
        return float.__float__(value)
    return int.__int__(value) if isinstance(value, int) and not isinstance(value, bool) else value
