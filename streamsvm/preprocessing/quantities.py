"""Parsing of numbers with a unit, such as "12 kg", and inference of a feature's unit."""

import re
from collections import Counter
from collections.abc import Mapping

from streamsvm.preprocessing.numbers import parse_number

_QUANTITY = re.compile(r"([-+]?\d[\d.,]{0,20}) ?((?:[^\W\d]|°)[^\d\s]{0,6})")
_MIN_DISTINCT_QUANTITIES = 6  # Fewer values are as useful as categories, and may be codes.
_MIN_QUANTITY_FRACTION = 0.9


def parse_quantity(text: str) -> tuple[float, str] | None:
    """Return the magnitude and the unit of `text`, or None if it is not a number with a unit.

    Examples
    --------
    >>> parse_quantity("1,200.5 kg"), parse_quantity("-3°C"), parse_quantity("A4")
    ((1200.5, 'kg'), (-3.0, '°C'), None)
    """
    match = _QUANTITY.fullmatch(text.strip())
    if match is None or (magnitude := parse_number(match[1], ".")) is None:
        return None
    return magnitude, match[2]


def infer_unit(counts: Mapping[str, int]) -> str | None:
    """Return the unit that nearly all strings with these `counts` have, or None if there is none."""
    total_by_unit: Counter[str] = Counter()
    n_distinct_by_unit: Counter[str] = Counter()
    for text, count in counts.items():
        if (quantity := parse_quantity(text)) is not None:
            total_by_unit[quantity[1]] += count
            n_distinct_by_unit[quantity[1]] += 1
    for unit, total in total_by_unit.most_common(1):
        is_common = total >= _MIN_QUANTITY_FRACTION * sum(counts.values())
        if is_common and n_distinct_by_unit[unit] >= _MIN_DISTINCT_QUANTITIES:
            return unit
    return None
