"""The rule that gives each value its feature type: number, category, date, text or vector.

Each value is parsed independently of all other rows, except that a model chooses between category and text
for a whole feature (`encoding_rules`). A list of numbers is a vector, and a list of strings is a set of tags,
which are encoded like the words of a text.
"""

import ast
import datetime
import math
from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np

from streamsvm.preprocessing.dates import (
    DateOrder,
    Timestamp,
    datetime_to_years,
    encode_cycles,
    parse_timestamp,
)
from streamsvm.preprocessing.frames import column_to_list, convert_period, format_interval, unwrap_scalar
from streamsvm.preprocessing.numbers import MISSING_VALUE_MARKERS, is_missing, parse_number
from streamsvm.preprocessing.text import is_free_text, tokenize_text

# The types that the `kinds` parameter can declare, for features whose values are ambiguous.
DeclaredType = Literal["category", "text", "day-first", "month-first"]
DECLARABLE_TYPES: tuple[DeclaredType, ...] = get_args(DeclaredType)
_DATE_ORDERS: dict[str | None, DateOrder] = {"day-first": "day-first", "month-first": "month-first"}

# A parsed value: a number or NaN, a category, a date or time, the words of a text, or a vector.
FeatureValue = float | str | Timestamp | set[str] | list[float]
_FEATURE_TYPES = {float: "number", str: "category", set: "text", list: "vector"}

_JSON_NULL = "null"
# The scalar types that need no conversion from a data frame library.
_STANDARD_TYPES = (float, int, type(None), datetime.date, datetime.time, datetime.timedelta, np.generic)


def parse_list(text: str) -> list[Any] | None:
    """Parse a list of numbers or strings in JSON, Python or NumPy syntax. Return None for other text.

    Examples
    --------
    >>> parse_list("[0.5, -1]"), parse_list("[0.5 -1. ]"), parse_list("['red', 'big']"), parse_list("[sic]")
    ([0.5, -1.0], [0.5, -1.0], ['red', 'big'], None)
    """
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    items = text.replace("[", " ").replace("]", " ").replace(",", " ").split()
    try:
        return [math.nan if item in (_JSON_NULL, "None") else float(item) for item in items]
    except ValueError:
        if "..." in items and "'" not in text and '"' not in text and any(map(str.isdigit, items[0])):
            raise ValueError("the vector was truncated with '...' when it was written") from None
    try:
        tags = ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None
    return tags if isinstance(tags, list) and all(isinstance(tag, str) for tag in tags) else None


def convert_list(items: Any) -> list[float] | set[str]:
    """Convert `items` to a vector, with NaN for missing values, or to a set of tags.

    A matrix is flattened in row-major order.
    """
    if len(items) and all(isinstance(item, str) for item in items):
        return set(map(str.__str__, items))
    try:
        array = np.asarray(items)
        if array.dtype.kind == "O":
            array = np.array([math.nan if is_missing(item) else item for item in array.flat])
        if array.dtype.kind in "biuf":
            return array.astype(float, copy=False).ravel().tolist()  # type: ignore[no-any-return]
    except ValueError:
        pass
    raise TypeError("a list must contain only numbers, in rows of equal length, or only strings")


def parse_value(
    value: Any, declared_type: DeclaredType | None = None, detects_text: bool = True
) -> FeatureValue:
    """Convert a raw feature value to the Python type that represents its feature type.

    Parameters
    ----------
    value
        A number, string, bool, date, time, duration, list, array or None, or a pandas period or interval.
    declared_type
        The feature's entry in `kinds`, if any.
    detects_text
        Whether an undeclared string of several words is a text. If False, it is returned as a category.

    Returns
    -------
    FeatureValue
        A float for a number, a duration in seconds or a missing value (NaN); a str for a category; a datetime
        or time; a set for the words of a text; or a list for a vector.

    Raises
    ------
    TypeError
        If the type of `value` is not supported.
    ValueError
        If a string is not a date in the declared order, or is a truncated vector.

    Examples
    --------
    >>> parse_value("1.5"), parse_value("red"), parse_value("[1, 2]"), parse_value(7, "category")
    (1.5, 'red', [1.0, 2.0], '7')
    """
    if isinstance(value, str):
        return _parse_string_value(str.__str__(value), declared_type, detects_text)
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return convert_list(value)
    if not isinstance(value, _STANDARD_TYPES):
        if (python_value := convert_period(unwrap_scalar(value))) is not value:
            return parse_value(python_value, declared_type, detects_text)
        if (category := format_interval(value)) is not None:
            return category
        if (items := column_to_list(value)) is not None:
            return convert_list(items)
    if is_missing(value):
        return math.nan
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if isinstance(value, datetime.datetime | datetime.time):
        return value
    if isinstance(value, datetime.date):
        return datetime.datetime(value.year, value.month, value.day)
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return _parse_numeric_value(value, declared_type)


def _parse_numeric_value(value: Any, declared_type: DeclaredType | None) -> FeatureValue:
    """Convert a number to a float, or parse its digits if it is declared as a category or a text."""
    if isinstance(value, bytes) or not hasattr(value, "__float__"):
        raise TypeError(
            "the value must be a number, a string, a bool, a date, a list or None, "
            f"not {type(value).__name__}"
        )
    try:
        number = float(value)
    except OverflowError:
        return math.inf
    if declared_type in ("category", "text") and not isinstance(value, bool | np.bool_):
        return _parse_string_value(str(int(value)) if number.is_integer() else repr(number), declared_type)
    return number


def _parse_string_value(
    text: str, declared_type: DeclaredType | None, detects_text: bool = True
) -> FeatureValue:
    """Parse `text` as its declared type, or else as the first type that it matches."""
    if declared_type == "category":
        return text
    if text.strip() in MISSING_VALUE_MARKERS:
        return math.nan
    if declared_type == "text":
        return tokenize_text(text)
    if not text[0].isalpha() and (number := parse_number(text, ".")) is not None and math.isfinite(number):
        return number
    if (timestamp := parse_timestamp(text, _DATE_ORDERS.get(declared_type))) is not None:
        return timestamp
    if declared_type is not None:
        raise ValueError(f"{text[:60]!r} is not a {declared_type} date")
    if (items := parse_list(text)) is not None:
        return convert_list(items)
    return tokenize_text(text) if detects_text and is_free_text(text) else text


def get_feature_type(value: FeatureValue) -> str:
    """Return the feature type of a parsed value: "number", "category", "date", "text" or "vector"."""
    return _FEATURE_TYPES.get(type(value), "date")


def compute_word_weight(words: set[str]) -> float:
    """Return the value of each of `words` that gives the text a Euclidean norm of 1, as a category has."""
    return 1 / math.sqrt(len(words) or 1)


def encode_as_numbers(
    x: Mapping[Any, Any], kinds: Mapping[Any, DeclaredType] | None = None
) -> dict[Any, float]:
    """Encode `x` as the numbers that a streamsvm model uses, for other models that accept only numbers.

    Parameters
    ----------
    x
        The feature values, by name.
    kinds
        The declared feature types, by name.

    Returns
    -------
    dict
        A value for each number, category and component, by a name that is derived from its feature.

    Examples
    --------
    >>> encode_as_numbers({"size": "3", "shop": "north", "point": [1, 2], "age": None})
    {'size': 3.0, 'shop=north': 1.0, 'point.0': 1.0, 'point.1': 2.0, 'age': nan}
    """
    numbers: dict[Any, float] = {}
    for name, raw_value in x.items():
        value = parse_value(raw_value, (kinds or {}).get(name))
        if isinstance(value, float):
            numbers[name] = value
        elif isinstance(value, str):
            numbers[f"{name}={value}"] = 1.0
        elif isinstance(value, set):
            numbers |= dict.fromkeys((f"{name}:{word}" for word in sorted(value)), compute_word_weight(value))
        elif isinstance(value, list):
            numbers |= {f"{name}.{index}": entry for index, entry in enumerate(value)}
        else:
            numbers |= {f"{name}.{term}": term_value for term, term_value in encode_cycles(value).items()}
            if isinstance(value, datetime.datetime):
                numbers[name] = datetime_to_years(value)
    return numbers
