"""Parsing of formatted numbers, and detection of missing values."""

import math
import re
import unicodedata
from typing import Any

MISSING_VALUE_MARKERS = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"}
)
_CURRENCY = re.compile(r"(?:^|(?<=^[-+(]))[$€£¥₹] ?| ?[$€£¥₹](?=\)?$)")
_MAX_NUMBER_LENGTH = 400  # Characters. Without an exponent, the largest float has 309 digits.


def _compile_number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    """Compile a pattern for numbers with the given `decimal` and digit `grouping` separators."""
    integer_part = rf"(?:[1-9]\d{{0,2}}(?:[{grouping} '’]\d{{2,3}})*[{grouping} '’]\d{{3}}|\d+)"
    return re.compile(rf"[-+]?(?:{integer_part}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?")


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_SEPARATOR_TRANSLATIONS = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}
_UNFORMATTED_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, or pandas' NA or NaT."""
    if value is None or type(value).__name__ == "NAType":
        return True
    is_unequal_to_itself = value != value
    return getattr(is_unequal_to_itself, "ndim", 0) == 0 and bool(is_unequal_to_itself)


def parse_number(cell: str, decimal_separator: str) -> float | None:
    """Parse a number in a spreadsheet format: with digit grouping, a currency, a percent sign or parentheses.

    Parameters
    ----------
    cell
        The string to parse.
    decimal_separator
        "." or ",".

    Returns
    -------
    float or None
        None if `cell` is not a number with that separator.

    Examples
    --------
    >>> parse_number("$1,234.50", "."), parse_number("1.234,5", ",")
    (1234.5, 1234.5)
    >>> parse_number("(12%)", "."), parse_number("1,5", ".")
    (-0.12, None)
    """
    if len(cell) > _MAX_NUMBER_LENGTH:
        return None
    if decimal_separator == "." and _UNFORMATTED_NUMBER.fullmatch(cell):
        return float(cell)
    text = _CURRENCY.sub("", unicodedata.normalize("NFKC", cell).strip().replace("−", "-"), 1)
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    if text.lstrip("+-").casefold() in ("inf", "infinity"):
        return -math.inf if text.startswith("-") else math.inf
    digits = text.removesuffix("%").rstrip()
    if not _NUMBER_PATTERNS[decimal_separator].fullmatch(digits):
        return None
    value = float(digits.translate(_SEPARATOR_TRANSLATIONS[decimal_separator]))
    return value / 100 if text.endswith("%") else value
