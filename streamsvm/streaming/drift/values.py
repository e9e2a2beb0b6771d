"""The types, magnitudes and categories of one feature's values, for raw rows and for held samples alike."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import Floats
from streamsvm.preprocessing.dates import list_date_orders
from streamsvm.preprocessing.feature_types import DeclaredType, parse_value
from streamsvm.preprocessing.quantities import parse_quantity

NUMERIC_TYPES = frozenset({float, int, bool, type(None)})


def classify_value(value: Any, declared_type: DeclaredType | None) -> tuple[str | None, float, str | None]:
    """Return the type of `value`, its number or a vector's norm or else NaN, and its category if any.

    A missing value has the type None. Categories, texts and tags share the type "string", because a model
    can infer either type for the same strings.

    Examples
    --------
    >>> classify_value("5 kg", None), classify_value("red", None), classify_value([3, 4], None)
    (('number', 5.0, None), ('string', nan, 'red'), ('vector of length 2', 5.0, None))
    """
    if declared_type == "text" and type(value) is str:  # Tokenizing it would be slow.
        return "string", math.nan, None
    try:
        parsed = parse_value(value, declared_type, detects_text=False)
    except TypeError, ValueError, OverflowError:
        return "invalid", math.nan, None
    if isinstance(parsed, float):
        return None if math.isnan(parsed) else "number", parsed, None
    if isinstance(parsed, list):
        return f"vector of length {len(parsed)}" if parsed else None, math.hypot(*parsed), None
    if isinstance(parsed, set):
        return "string", math.nan, None
    if not isinstance(parsed, str):
        return "date", math.nan, None
    if declared_type is None:  # A model may hold these strings as dates or as numbers.
        if list_date_orders(parsed):
            return "date", math.nan, None
        if (quantity := parse_quantity(parsed)) is not None:
            return "number", quantity[0], None
    return "string", math.nan, parsed


class FeatureValues(NamedTuple):
    """The results of `classify_value` for one feature in a sequence of rows.

    Attributes
    ----------
    is_present : shape (n_rows,)
        Whether each row has a value.
    numbers : shape (n_rows,)
        Each row's number, or NaN.
    types, categories
        The type of each nonzero value and each category, by row index. A model does not store zeros.
    """

    is_present: NDArray[np.bool_]
    numbers: Floats
    types: dict[int, str]
    categories: dict[int, str]

    @classmethod
    def parse(cls, values: Sequence[Any], declared_type: DeclaredType | None) -> Self:
        """Classify the raw `values`, in which None is a missing value."""
        if declared_type is None and NUMERIC_TYPES.issuperset(map(type, values)):
            numbers = np.array(values, dtype=float)
            types = dict.fromkeys(np.flatnonzero(np.abs(numbers) > 0).tolist(), "number")
            return cls(~np.isnan(numbers), numbers, types, {})
        parsed = cls(np.zeros(len(values), dtype=bool), np.full(len(values), math.nan), {}, {})
        for index, value in enumerate(values):
            if value is None:
                continue
            value_type, number, category = classify_value(value, declared_type)
            if value_type is not None:
                parsed.is_present[index], parsed.numbers[index] = True, number
                if number:
                    parsed.types[index] = value_type
                if category is not None:
                    parsed.categories[index] = category
        return parsed
