"""Parsing of one cell's text as a number, a date, a boolean, a string or a missing value."""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from streamsvm.io.read.diagnostics import quote_value
from streamsvm.preprocessing.dates import DateOrder, Timestamp, list_date_orders, parse_timestamp
from streamsvm.preprocessing.numbers import MISSING_VALUE_MARKERS, parse_number

# In a text column, "none" and "-" are ordinary categories. In a numeric column they are missing values.
_MISSING_NUMBER_MARKERS = frozenset(text.casefold() for text in MISSING_VALUE_MARKERS) | {
    "none",
    "-",
    "--",
    "–",
    "—",
    ".",
}
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(DIV/0!|VALUE!|REF!|NUM!|NULL!|NAME\?)")
# An integer that was written as a float. 1.000 may have a thousands separator, and 12E3 may be a code.
_FLOAT_CODE_PATTERN = re.compile(
    r"(?!-?\d{1,3}[.,]000$)(?P<integer>-?(?:0|[1-9]\d*))[.,]0+|-?\d(?:\.\d+)?[eE]\+\d\d", re.ASCII
)
# Spreadsheets store a date as the days since this origin. The range covers the years 1990 to 2049.
_SERIAL_DATE_ORIGIN = datetime.datetime(1899, 12, 30)
_SERIAL_DATE_RANGE = (32_874, 54_789)
DATE_ORDER_HINT = "pass --date-order day-first or --date-order month-first"
BOOLEAN_LITERALS = {"true": True, "false": False}


def normalize_cell(cell: str) -> str:
    """Remove invisible differences from `cell`: outer whitespace, no-break spaces and decomposed accents."""
    cell = cell.strip()
    return cell if cell.isascii() else unicodedata.normalize("NFC", cell).replace("\xa0", " ")


def normalize_code(code: str) -> str:
    """Return the digits of an integer `code` that is written as a float, and any other `code` unchanged.

    Examples
    --------
    >>> [normalize_code(code) for code in ("10115.0", "1e+05", "007", "1.10", "12E3")]
    ['10115', '100000', '007', '1.10', '12E3']
    """
    if not (match := _FLOAT_CODE_PATTERN.fullmatch(code)):
        return code
    return match["integer"] or (str(int(float(code))) if float(code).is_integer() else code)


def is_numeric_cell(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal separator."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def format_cell(value: Any) -> str:
    """Format a typed value as the text of a table cell.

    Examples
    --------
    >>> format_cell(7.0), format_cell(None), format_cell(datetime.datetime(2024, 1, 31))
    ('7', '', '2024-01-31')
    """
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime.timedelta):
        return format_cell(value.total_seconds())
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def parse_date_cell(text: str, order: DateOrder | None) -> Timestamp | None:
    """Parse `text` as `parse_timestamp` does, but raise ValueError if it needs a different `order`."""
    valid_orders = list_date_orders(text)
    if valid_orders and order is None:
        raise ValueError(f"{quote_value(text)} needs the order of day and month: {DATE_ORDER_HINT}")
    if valid_orders and order not in valid_orders:
        raise ValueError(
            f"{quote_value(text)} is not {order}, the date order of this source; see --date-order"
        )
    return parse_timestamp(text, order)


def convert_serial_date(number: float | None) -> datetime.datetime | None:
    """Convert a spreadsheet's serial `number` to a datetime, or return None if it is out of range.

    Examples
    --------
    >>> convert_serial_date(45292.5), convert_serial_date(2024)
    (datetime.datetime(2024, 1, 1, 12, 0), None)
    """
    if number is None or not _SERIAL_DATE_RANGE[0] <= number < _SERIAL_DATE_RANGE[1]:
        return None
    return _SERIAL_DATE_ORIGIN + datetime.timedelta(seconds=round(86_400 * number))


class CellParser:
    """A parser of the cells of one source. Each `parse_*` method returns None for a missing value.

    Parameters
    ----------
    decimal
        The decimal separator. If it is None, "." is assumed, and a number such as 1,250 is an error.
    missing
        Markers for missing values, in addition to `MISSING_VALUE_MARKERS`.

    Attributes
    ----------
    is_decimal_separator_known
        Whether `decimal` was given.
    missing_numbers
        The numeric values of the markers in `missing`.
    """

    def __init__(self, decimal: str | None = None, missing: Iterable[str] = ()) -> None:
        self.decimal_separator = decimal or "."
        self.is_decimal_separator_known = decimal is not None
        self.custom_missing_markers = frozenset(missing)
        self._missing_markers = MISSING_VALUE_MARKERS | self.custom_missing_markers
        marker_values = (
            (parse_number(marker, self.decimal_separator), parse_number(marker, "."))
            for marker in self.custom_missing_markers
        )
        self.missing_numbers = {
            localized if localized is not None else with_point for localized, with_point in marker_values
        } - {None}

    def _is_missing_number(self, cell: str) -> bool:
        """Return whether `cell` equals a numeric marker, so that the marker -999 also matches -999.0."""
        return parse_number(cell, self.decimal_separator) in self.missing_numbers

    def is_missing(self, cell: str) -> bool:
        """Return whether `cell` is a missing value in a numeric or date column."""
        cell = cell.strip()
        return (
            cell in self._missing_markers
            or cell.casefold() in _MISSING_NUMBER_MARKERS
            or (cell[0] == "#" and _SPREADSHEET_ERROR_PATTERN.fullmatch(cell) is not None)
            or (bool(self.missing_numbers) and self._is_missing_number(cell))
        )

    def parse_text(self, cell: str) -> str | None:
        """Return the normalized text of `cell`."""
        cell = normalize_cell(cell)
        is_missing = cell in self._missing_markers or (self.missing_numbers and self._is_missing_number(cell))
        return None if is_missing else cell

    def parse_code(self, cell: str) -> str | None:
        """Return the normalized text of a category or an owner, in which 10115.0 is 10115."""
        text = self.parse_text(cell)
        return text if text is None or text.isalnum() else normalize_code(text)

    def parse_boolean(self, cell: str) -> bool | float | str | None:
        """Parse "true" or "false" in any case, and any other cell as `parse_number_or_text` does."""
        value = self.parse_number_or_text(cell)
        return BOOLEAN_LITERALS.get(value.casefold(), value) if isinstance(value, str) else value

    def parse_date(
        self, cell: str, order: DateOrder | None = None, accepts_serial: bool = False
    ) -> Timestamp | None:
        """Parse a date or a time with the given `order` of day and month, or raise ValueError.

        If `accepts_serial` is true, a spreadsheet's serial number is a date too.
        """
        if self.is_missing(cell):
            return None
        timestamp = parse_date_cell(normalize_cell(cell), order)
        if timestamp is None and accepts_serial:
            timestamp = convert_serial_date(parse_number(cell, self.decimal_separator))
        if timestamp is None:
            raise ValueError(f"{quote_value(cell)} is not a date or a time; see --missing and --categorical")
        return timestamp

    def parse_number(self, cell: str) -> float | None:
        """Parse a finite number, or raise ValueError."""
        if self.is_missing(cell):
            return None
        try:
            value: float | None = float(
                cell if self.decimal_separator == "." else _convert_decimal_comma(cell)
            )
        except ValueError:
            value = parse_number(cell, self.decimal_separator)
            if value and not self.is_decimal_separator_known and "," in cell and parse_number(cell, ","):
                raise ValueError(
                    f"{quote_value(cell)} may have a decimal or a thousands separator; see --decimal"
                ) from None
        if value is None:
            raise ValueError(
                f"{quote_value(cell)} is not a number with the decimal separator {self.decimal_separator!r}; "
                "see --missing, --categorical and --decimal"
            )
        if not math.isfinite(value):
            raise ValueError(f"{quote_value(cell)} is not a finite number")
        return value

    def parse_number_or_text(self, cell: str) -> float | str | None:
        """Parse `cell` as a number if it is one, and otherwise as text."""
        return (
            self.parse_text(cell)
            if parse_number(cell, self.decimal_separator) is None
            else self.parse_number(cell)
        )


def _convert_decimal_comma(cell: str) -> str:
    """Convert a decimal comma for `float`, and make `float` reject a point, which then groups digits."""
    return cell.replace(".", " . ").replace(",", ".")
