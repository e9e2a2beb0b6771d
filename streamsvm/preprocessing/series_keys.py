"""The keys that identify the series of a stream: the values of the features that the parameter `by` names."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from streamsvm.errors import InvalidSampleError
from streamsvm.preprocessing.feature_types import parse_value
from streamsvm.preprocessing.frames import unwrap_scalar
from streamsvm.preprocessing.numbers import is_missing
from streamsvm.preprocessing.scalars import to_builtin

SeriesKey = tuple[str | int | float, ...]  # One value for each key feature. It is empty without `by`.
_KEY_VALUE_TYPES = (str, int, float)


def get_key_features(by: Any) -> tuple[Hashable, ...]:
    """Return the feature names in the parameter `by`.

    >>> get_key_features(None), get_key_features("store"), get_key_features(["host", "metric"])
    ((), ('store',), ('host', 'metric'))
    """
    if by is None:
        return ()
    return tuple(by) if isinstance(by, list | tuple) else (by,)


def read_key(x: Mapping[Any, Any], key_features: Sequence[Hashable]) -> SeriesKey:
    """Return the key of the row `x`, with its values as built-in types.

    Raises
    ------
    InvalidSampleError
        If a value is missing, or is neither a string nor a number.
    """
    return tuple([convert_key_value(name, x.get(name)) for name in key_features])


def convert_key_value(name: Hashable, value: Any) -> str | int | float:
    """Validate the `value` of the key feature `name`, and return it as a built-in type."""
    if type(value) is int or (type(value) is str and value):
        return value
    value = unwrap_scalar(value)
    if is_missing(value) or (isinstance(value, str) and not value):
        raise InvalidSampleError(f"feature {name!r} identifies the series, so it must not be missing")
    value = to_builtin(value.item() if isinstance(value, np.generic) else value)
    if not isinstance(value, _KEY_VALUE_TYPES):
        raise InvalidSampleError(
            f"feature {name!r} identifies the series, so it must be a string or a number, "
            f"not {type(value).__name__}"
        )
    return value


def normalize_key(key: SeriesKey) -> tuple[str, ...]:
    """Return a value that is equal for all spellings of `key`, by the rule for categories.

    >>> normalize_key((17, "north")) == normalize_key((17.0, "north")) == normalize_key(("17", "north"))
    True
    """
    return tuple([value if type(value) is str else str(parse_value(value, "category")) for value in key])
