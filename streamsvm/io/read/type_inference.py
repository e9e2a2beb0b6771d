"""Inference of the column types, the decimal separator and the date order from the first rows."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Literal

from streamsvm.io.read.cells import (
    BOOLEAN_LITERALS,
    DATE_ORDER_HINT,
    CellParser,
    convert_serial_date,
    is_numeric_cell,
    normalize_cell,
)
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.preprocessing.dates import DateOrder, list_date_orders, parse_timestamp
from streamsvm.preprocessing.labels import normalize_word
from streamsvm.preprocessing.numbers import parse_number
from streamsvm.preprocessing.quantities import infer_unit
from streamsvm.preprocessing.text import is_free_text

# "text" is any strings, which the model parses as categories, free text or vectors.
# "either" is a column with no value in the first rows: each later cell is parsed as a number or as text.
ColumnType = Literal["number", "date", "boolean", "text", "either"]
CellCounts = Counter[str]

_MAX_OUTLIER_FRACTION = 0.02
_MAX_NUMERIC_CATEGORIES = 20
_ID_NAME_PATTERN = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|index|unnamed: 0|__index_level_0__|)|.*[a-z]I[dD]")
# These names are ambiguous ("userid", "paid", "number"), so they also need consecutive values.
_COUNTER_NAME_PATTERN = re.compile(
    r"(?i:.*id|#|idx|key|(.*[\W_])?(no|nr|num|number)\.?"
    r"|(row|line|record|serial|seq|case|obs|sl|sr)(no|nr|num|number|names)?)"
)
# "year_to_date" names an amount.
_DATE_NAME_PATTERN = re.compile(
    r"(?i:(?<![a-z])(?<!to.)date(?:time)?)(?![a-z])|(?<=[a-z])(?<!To)Date(?![a-z])"
)
_NUMBER_WITH_UNIT_PATTERN = re.compile(r"[-+]?\d[\d.,]* ?[^\d\s]{1,5}|[A-Z]{3} [\d.,]+")


def detect_decimal_separator(
    cell_counts: Mapping[str, CellCounts], ambiguous_separators: str = ","
) -> str | None:
    """Infer the decimal separator from the columns whose distinct cells are mostly numbers.

    Parameters
    ----------
    cell_counts
        For each column, the count of each distinct cell in the first rows.
    ambiguous_separators
        The characters that could be either a decimal or a thousands separator in this source.

    Returns
    -------
    str or None
        "." or ",", or None if no cell determines it or none contains one of `ambiguous_separators`.

    Raises
    ------
    ValueError
        If both separators occur, or if a number is ambiguous and no other cell determines the separator.
    """
    if not any(
        separator in cell
        for counts in cell_counts.values()
        for cell in counts
        for separator in ambiguous_separators
    ):
        return None
    evidence: dict[str, str] = {}
    ambiguous_example = None
    for name, counts in cell_counts.items():
        values_by_cell = {
            cell: (parse_number(cell, "."), parse_number(cell, ",")) for cell in counts if cell.strip()
        }
        if 2 * sum(values != (None, None) for values in values_by_cell.values()) <= len(values_by_cell):
            continue
        for cell, (with_point, with_comma) in values_by_cell.items():
            if with_point == with_comma:
                continue
            example = f"{quote_value(cell)} in column {quote_value(name)}"
            if with_point is None or with_comma is None:
                evidence.setdefault("," if with_point is None else ".", example)
            elif any(separator in cell for separator in ambiguous_separators):
                ambiguous_example = ambiguous_example or example
    if len(evidence) == 2:
        cause = f"{evidence['.']} has a decimal point, but {evidence[',']} has a decimal comma"
    elif ambiguous_example and not evidence:
        cause = f"{ambiguous_example} may have a decimal or a thousands separator"
    else:
        return next(iter(evidence), None)
    raise ValueError(f"{cause}: pass --decimal . or --decimal ,")


def infer_column_type(
    type_counts: Mapping[ColumnType, int], sample_size: int, max_outliers: float
) -> ColumnType | None:
    """Return the type that a column has in all but a few rows of a sample.

    Files, a topic's first events and the samples that remain after an erasure all use this rule.

    Parameters
    ----------
    type_counts
        For each candidate type, the number of sampled rows in which the column has that type.
    sample_size
        The number of sampled rows.
    max_outliers
        The maximum number of sampled rows in which the column may lack the type.

    Returns
    -------
    str or None
        The type of more than half of the rows, or None if there is none or it has too many outliers.

    Examples
    --------
    >>> infer_column_type({"number": 40, "text": 3}, sample_size=50, max_outliers=10)
    'number'
    >>> infer_column_type({"number": 39, "text": 3}, sample_size=50, max_outliers=10) is None
    True
    """
    for column_type, count in type_counts.items():
        if 2 * count > sample_size and sample_size - count <= max_outliers:
            return column_type
    return None


def infer_type_from_cells(counts: CellCounts, cell_parser: CellParser) -> ColumnType:
    """Return "number", "text", or "either" if all cells are missing.

    A numeric column may have a few words. Their rows are reported as invalid when they are parsed.
    """
    non_missing = [cell for cell in counts if not cell_parser.is_missing(cell)]
    if not non_missing:
        return "either"
    words = [cell for cell in non_missing if not is_numeric_cell(cell)]
    word_count = sum(counts[cell] for cell in words)
    value_count = sum(counts[cell] for cell in non_missing)
    if _infer_file_column_type({"number": value_count - word_count}, value_count):
        return "number"
    is_numeric_with_markers = len(words) <= 3 and len(non_missing) - len(words) > _MAX_NUMERIC_CATEGORIES
    return "number" if is_numeric_with_markers else "text"


def _infer_file_column_type(type_counts: Mapping[ColumnType, int], value_count: int) -> ColumnType | None:
    """Infer a type from a file's `value_count` non-missing cells, of which 2%, or one, may be outliers."""
    return infer_column_type(type_counts, value_count, max(1, _MAX_OUTLIER_FRACTION * value_count))


def _is_date_cell(cell: str) -> bool:
    return bool(list_date_orders(cell)) or parse_timestamp(cell) is not None


def infer_non_numeric_type(counts: CellCounts, cell_parser: CellParser) -> ColumnType:
    """Return "boolean", "date" or "text" for a column that is not numeric."""
    non_missing = Counter({cell: count for cell, count in counts.items() if not cell_parser.is_missing(cell)})
    if all(cell.strip().casefold() in BOOLEAN_LITERALS for cell in non_missing):
        return "boolean"
    date_count = sum(count for cell, count in non_missing.items() if _is_date_cell(normalize_cell(cell)))
    return _infer_file_column_type({"date": date_count}, non_missing.total()) or "text"


def has_numeric_categories(counts: CellCounts, cell_parser: CellParser) -> bool:
    """Return whether a text column has categories that a model would parse as numbers or dates."""
    n_numeric = 0
    n_text = 0
    for cell, count in counts.items():
        if cell_parser.is_missing(cell):
            continue
        if is_numeric_cell(cell) or _is_date_cell(cell):
            n_numeric += count
        elif is_free_text(cell) or cell.lstrip().startswith("["):
            n_text += count
    return n_numeric > n_text


def detect_date_order(cell_counts: Mapping[str, CellCounts]) -> DateOrder | None:
    """Infer the order of day and month, or return None if no date depends on it.

    Raises
    ------
    ValueError
        If both orders occur, or if every such date is ambiguous.
    """
    evidence: dict[DateOrder, str] = {}
    ambiguous_example = None
    for name, counts in cell_counts.items():
        for cell in counts:
            if valid_orders := list_date_orders(cell):
                example = f"{quote_value(cell)} in column {quote_value(name)}"
                ambiguous_example = ambiguous_example or example
                if len(valid_orders) == 1:
                    evidence.setdefault(valid_orders[0], example)
    if len(evidence) == 2:
        cause = f"{evidence['day-first']} has the day first, but {evidence['month-first']} the month"
    elif ambiguous_example and not evidence:
        cause = f"{ambiguous_example} may have the day or the month first"
    else:
        return next(iter(evidence), None)
    raise ValueError(f"{cause}: {DATE_ORDER_HINT}, or --categorical if it is not a date")


def has_date_name(name: str) -> bool:
    """Return whether the column `name` has the word "date", as "order_date" and "OrderDate" do."""
    return _DATE_NAME_PATTERN.search(name) is not None


def is_serial_date_column(name: str, counts: CellCounts, cell_parser: CellParser) -> bool:
    """Return whether a numeric column is named like a date, and has only spreadsheet serial numbers."""
    return has_date_name(name) and all(
        cell_parser.is_missing(cell) or convert_serial_date(parse_number(cell, cell_parser.decimal_separator))
        for cell in counts
    )


def is_row_id_column(name: str, counts: CellCounts) -> bool:
    """Return whether a column is named like an id, and contains integers that rarely repeat."""
    has_id_name = _ID_NAME_PATTERN.fullmatch(name) is not None
    if not (has_id_name or _COUNTER_NAME_PATTERN.fullmatch(name)) or len(counts) <= max(
        1, 0.9 * counts.total()
    ):
        return False
    values = [parse_number(cell, ".") or 0.0 for cell in counts]
    is_consecutive = all(current - previous == 1 for previous, current in pairwise(values))
    return all(value.is_integer() for value in values) and (has_id_name or is_consecutive)


def check_text_column(name: str, counts: CellCounts, is_target: bool) -> Iterator[str]:
    """Yield warnings about a text column that has mixed units, or two spellings of one category."""
    cells_with_unit = [cell for cell in counts if _NUMBER_WITH_UNIT_PATTERN.fullmatch(cell.strip())]
    if len(cells_with_unit) > max(5, 0.9 * len(counts)) and (is_target or infer_unit(counts) is None):
        yield (
            f"column {quote_value(name)} is read as categories, "
            f"as {quote_value(cells_with_unit[0])} is not a plain number"
        )
    if len(counts) > 0.9 * counts.total() or is_target:
        return
    spellings: dict[str, str] = {}
    for cell in map(normalize_cell, counts):
        normalized = normalize_word(cell)
        first_spelling = spellings.setdefault(normalized, cell)
        if first_spelling != cell and not is_free_text(cell):
            yield (
                f"column {quote_value(name)} has both {quote_value(first_spelling)} and {quote_value(cell)}, "
                "which are different categories"
            )
            return
