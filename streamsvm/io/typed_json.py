"""A JSON encoding of labels, ids and parameters that preserves their Python types."""

import datetime
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamsvm.io.read.diagnostics import quote_value
from streamsvm.preprocessing.scalars import to_builtin

_JSON_TYPES = (str, int, bool, type(None))
_NUMPY_SCALAR_TYPES = (np.integer, np.float16, np.float32, np.float64, np.bool_, np.str_)


def encode_value(value: Any, description: str) -> Any:
    """Convert `value` to a JSON-serializable value that `decode_value` restores.

    A tuple becomes a list. A mapping, a timedelta or a non-finite float becomes an object with one key, which
    identifies the type. An instance of a subclass of str, int, float or tuple, such as an enum member, is
    stored as that type. Any other non-JSON type raises a TypeError that refers to the value as `description`.
    """
    if type(value) in _JSON_TYPES:
        return value
    if isinstance(value, _NUMPY_SCALAR_TYPES) and not isinstance(value, np.timedelta64):
        return encode_value(value.item(), description)
    if type(value) is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, str | int | float):
        return encode_value(to_builtin(value), description)
    if isinstance(value, tuple):
        return [encode_value(item, description) for item in value]
    if isinstance(value, Mapping):
        return {"dict": [encode_value(item, description) for item in value.items()]}
    if isinstance(value, datetime.timedelta):
        return {"microseconds": value // datetime.timedelta(microseconds=1)}
    raise TypeError(
        f"a checkpoint cannot store {description} of type {type(value).__name__}, "
        f"such as {quote_value(value)}; "
        "the supported types are str, int, float, bool and tuples of them"
    )


def decode_value(value: Any) -> Any:
    """Restore a value from the result of `encode_value`."""
    if isinstance(value, list):
        return tuple(map(decode_value, value))
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return dict(map(decode_value, value["dict"]))
    if "float" in value:
        return float(value["float"])
    return datetime.timedelta(microseconds=value["microseconds"])
