"""Header detection and row parsing for tables of text cells: delimited files and workbook sheets."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import isfinite
from operator import itemgetter
from typing import NamedTuple

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.cells import CellParser, is_numeric_cell, normalize_cell
from streamsvm.io.read.diagnostics import ReadDiagnostics, check_feature_count, quote_value
from streamsvm.io.read.feature_limit import MAX_UNCHECKED_CHARACTERS, check_expanded_feature_count
from streamsvm.io.read.schema import (
    COLUMN_ROLES,
    Record,
    Schema,
    assign_column_types,
    assign_roles,
    collect_declared_types,
    convert_cell,
    load_learned_schema,
    match_learned_names,
    normalize_column_name,
    resolve_column_name,
    restrict_to_learned_features,
)
from streamsvm.io.read.type_inference import detect_decimal_separator, infer_type_from_cells
from streamsvm.preprocessing.dates import parse_timestamp
from streamsvm.preprocessing.text import is_free_text

DETECTION_ROW_COUNT = 100
_MAX_TITLE_ROWS = 30
_TOTALS_ROW_LABELS = {
    change_case(word)
    for word in ("total", "totals", "total:", "grand total", "sum")
    for change_case in (str.lower, str.title, str.upper)
}


class HeadRow(NamedTuple):
    """One of the first rows of a table, with the range of lines that it occupies, from 1."""

    cells: list[str]
    first_line: int
    last_line: int


def is_blank_row(cells: Sequence[str]) -> bool:
    """Return whether all `cells` are empty or whitespace."""
    return not any(map(str.strip, cells))


def compute_modal_width(rows: Sequence[HeadRow]) -> int:
    """Return the most frequent number of cells in `rows`. The larger number wins a tie."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _find_table_start(rows: Sequence[HeadRow], options: ReadOptions) -> tuple[int, bool]:
    """Return the index of the table's first row, below any title, and whether that row is a header."""
    width = compute_modal_width(rows)
    top_rows = rows[:_MAX_TITLE_ROWS]
    start = next((index for index, row in enumerate(top_rows) if not _is_title_row(row.cells, width)), 0)
    if options.header is False:
        return start, False

    learned_types = load_learned_schema(options).column_types
    known_names = [*(getattr(options, role) for role in COLUMN_ROLES), *learned_types]
    positions = {str(position) for position in range(-width, width + 1)}
    expected_names = {normalize_column_name(name) for name in known_names if name and name not in positions}
    for index in [*range(start, len(top_rows)), *range(start)]:
        if _has_column_name(
            top_rows[index].cells, expected_names, rows[:DETECTION_ROW_COUNT], is_first=index <= start
        ):
            return index, True
    if options.header:
        return start, True
    if learned_types and not expected_names and not learned_types.keys() <= set(rows[start].cells):
        return start, False  # The model identifies its columns by position.
    return start, _is_header_row(rows[start].cells, [row.cells for row in rows[start + 1 :]])


def _has_column_name(
    cells: list[str], expected_names: set[str], rows: Sequence[HeadRow], is_first: bool
) -> bool:
    """Return whether `cells` has one of `expected_names` in a column where no other row has that value."""
    if not is_first and any(map(is_numeric_cell, cells)):
        return False
    other_rows = [row.cells for row in rows if len(row.cells) == len(cells) and row.cells != cells]
    return any(
        normalize_column_name(cell) in expected_names and all(row[index] != cell for row in other_rows)
        for index, cell in enumerate(cells)
    )


def _is_title_row(cells: Sequence[str], width: int) -> bool:
    """Return whether `cells` is a title or a comment above a table of `width` columns."""
    nonblank_cells = [cell for cell in cells if cell.strip()]
    if not nonblank_cells or is_numeric_cell(nonblank_cells[0]):
        return False
    if len(cells) < width:
        return len(nonblank_cells) <= 2 or nonblank_cells[0].startswith("#")
    # A spreadsheet pads a title with empty cells.
    return (
        len(nonblank_cells) <= 2
        and 2 * len(nonblank_cells) < width
        and not any(map(is_numeric_cell, nonblank_cells))
    )


def _is_header_row(first_row: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Infer whether `first_row` is a header, by comparing it with the `rows` below it."""
    cell_parser = CellParser()
    if len(first_row) > 4 and list(first_row) == [str(position) for position in range(len(first_row))]:
        return True  # pandas names the columns of an array 0, 1, 2 and so on.
    words = {cell for cell in first_row if not cell_parser.is_missing(cell) and not is_numeric_cell(cell)}
    if not words:
        return False
    width = len(first_row)
    body = [
        [*row, *[""] * (width - len(row))]
        for row in rows[:DETECTION_ROW_COUNT]
        if len(row) <= width and row != first_row
    ]
    columns = [Counter(map(normalize_cell, column)) for column in zip(*body, strict=True)]
    cells_above_numbers = [
        cell
        for cell, counts in zip(first_row, columns, strict=False)
        if infer_type_from_cells(counts, cell_parser) == "number"
    ]
    if headings := [cell for cell in cells_above_numbers if cell in words]:
        if sum(map(is_numeric_cell, cells_above_numbers)) > len(headings):
            raise ValueError(
                f"the first row has {quote_value(headings[0])} among numbers, so it may be a header or an "
                "invalid row: pass --header or --no-header"
            )
        return True
    has_repeated_cell = any(
        normalize_cell(cell) in counts
        for cell, counts in zip(first_row, columns, strict=False)
        if cell.strip()
    )
    return not has_repeated_cell and not any(map(is_numeric_cell, first_row))


class TableStructure(NamedTuple):
    """The inferred structure of a table, with the function that parses its rows."""

    schema: Schema
    header: list[str] | None
    column_count: int
    preamble_line_count: int  # The number of lines before the first data row.
    parse_row: Callable[[list[str]], Record]
    has_text_first_column: bool  # Whether a cell of the first column can resemble a note.


def infer_table_structure(
    head: Sequence[HeadRow],
    options: ReadOptions,
    diagnostics: ReadDiagnostics,
    ambiguous_separators: str = ",",
) -> TableStructure:
    """Infer the header, the column names and the schema of a table.

    Parameters
    ----------
    head
        The first non-blank rows. There must be at least one.
    options
        The options for reading the source.
    diagnostics
        Receives the warnings.
    ambiguous_separators
        The characters that could be either a decimal or a thousands separator in this source.

    Returns
    -------
    TableStructure
        The argument for `iter_table_records`.
    """
    start, has_header = _find_table_start(head, options)
    first_row = head[start]
    if start:
        diagnostics.warnings.append(
            f"the table starts at {diagnostics.position_unit} {first_row.first_line}; "
            "everything above it is skipped"
        )
    header = first_row.cells if has_header else None
    headings = header or [""] * _compute_headerless_width(head[start:])
    check_feature_count(len(headings))
    body = [row.cells for row in head[start + has_header :] if row.cells != header]
    names = match_learned_names(_build_column_names(headings, has_header, body), options)
    cell_counts = {
        name: Counter(row[index] for row in body if index < len(row)) for index, name in enumerate(names)
    }

    schema = assign_roles(names, options)
    declared_types = collect_declared_types(
        options, lambda name, option: resolve_column_name(name, names, option)
    )
    non_numeric_names = {
        schema.id,
        schema.owner,
        *schema.ignored_columns,
        *schema.declared_types,
        *declared_types,
    }
    candidate_counts = {name: counts for name, counts in cell_counts.items() if name not in non_numeric_names}
    cell_parser = CellParser(
        options.decimal or detect_decimal_separator(candidate_counts, ambiguous_separators),
        schema.missing_markers,
    )
    assign_column_types(schema, cell_counts, cell_parser, options, diagnostics)
    restrict_to_learned_features(schema, options, diagnostics)

    # Without a header or a title, start at line 1, so that a malformed first row is still reported.
    preamble_line_count = first_row.last_line if has_header else first_row.first_line - 1 if start else 0
    parse_row = _build_row_parser(names, schema, cell_parser)
    return TableStructure(
        schema, header, len(names), preamble_line_count, parse_row, _has_text_first_column(body)
    )


def _compute_headerless_width(rows: Sequence[HeadRow]) -> int:
    """Return the modal width of `rows`, or the first row's width if that is larger and occurs again."""
    first_width = len(rows[0].cells)
    is_repeated = any(len(row.cells) == first_width for row in rows[1:])
    return max(compute_modal_width(rows), first_width if is_repeated else 0)


def _is_note_cell(cell: str) -> bool:
    """Return whether `cell` resembles a footer or a comment, such as "(30 rows)" or a sentence."""
    cell = cell.strip()
    return (
        (not cell[:1].isalnum() or is_free_text(cell))
        and not CellParser().is_missing(cell)
        and not is_numeric_cell(cell)
        and parse_timestamp(cell) is None
    )


def _has_text_first_column(body: Sequence[Sequence[str]]) -> bool:
    """Return whether the first cell resembles a note in most rows of `body`, or in one with other values."""
    rows = [row for row in body if _is_note_cell(row[0])]
    return 2 * len(rows) > len(body) or not all(is_blank_row(row[1:]) for row in rows)


def _build_column_names(
    first_row: Sequence[str], has_header: bool, body: Sequence[Sequence[str]]
) -> list[str]:
    """Return the unique column names: the header's cells, or else the positions from 1."""
    width = len(first_row)
    # A trailing delimiter on every line does not add a column.
    while (
        width > 1 and not first_row[width - 1].strip() and all(is_blank_row(row[width - 1 :]) for row in body)
    ):
        width -= 1
    if not has_header:
        return [str(position) for position in range(1, width + 1)]
    # An unnamed first column is a data frame's index, and keeps the empty name that marks it as an id.
    names = [
        normalize_cell(cell) or (str(index + 1) if index else "")
        for index, cell in enumerate(first_row[:width])
    ]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} columns are named {quote_value(name)}; if there is no header, pass --no-header"
        )
    return names


def _build_row_parser(
    names: Sequence[str], schema: Schema, cell_parser: CellParser
) -> Callable[[list[str]], Record]:
    """Return a function that converts a row's cells to a record, with a fast path for unformatted numbers."""
    converters = schema.build_converters(cell_parser)
    columns = [(index, name, converters[name]) for index, name in enumerate(names) if name in converters]

    def parse_each_cell(row: list[str]) -> Record:
        return {name: convert_cell(name, convert, row[index]) for index, name, convert in columns}

    numeric_indices = {name: index for index, name, _ in columns if schema.column_types[name] == "number"}
    if len(numeric_indices) < 2 or cell_parser.decimal_separator != "." or cell_parser.custom_missing_markers:
        return parse_each_cell
    get_numeric_cells = itemgetter(*numeric_indices.values())
    other_columns = [column for column in columns if column[1] not in numeric_indices]

    def parse_unformatted_numbers(row: list[str]) -> Record:
        try:
            record: Record = dict(zip(numeric_indices, map(float, get_numeric_cells(row))))  # noqa: B905
            if isfinite(sum(record.values())):
                for index, name, convert in other_columns:
                    record[name] = convert(row[index])
                return record
        except ValueError:
            pass
        return parse_each_cell(row)

    return parse_unformatted_numbers


def iter_table_records(
    rows: Iterable[tuple[list[str], int]],
    table: TableStructure,
    diagnostics: ReadDiagnostics,
    pads_rows: bool = True,
    is_line_unterminated: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[Record, int]]:
    """Yield the record and line number of each data row, and report invalid rows to `diagnostics`.

    `rows` has the cells and the line number of each row below the header. If `pads_rows` is true, omitted
    trailing cells are missing values. Otherwise their row is invalid. `is_line_unterminated` returns whether
    the current row lacks a line break. If it is also the only short row, the file is truncated.
    """
    schema, header, width, _, parse_row, _ = table
    has_strings = any(schema.column_types[name] not in ("number", "date") for name in schema.feature_names)
    max_unchecked_length = MAX_UNCHECKED_CHARACTERS - width
    # A row that starts with "Total" is deferred, because it is data only if more rows follow.
    totals_row: tuple[Record, int] | None = None
    has_short_rows = False
    for row, line in rows:
        # Concatenated files repeat their header.
        if not row or (not row[0].strip() and is_blank_row(row)) or row == header:
            continue
        if totals_row:
            yield totals_row
            totals_row = None
        try:
            cells = row
            if len(row) != width:
                cells = _pad_row(row, table, pads_rows)
                if len(row) < width and not has_short_rows and is_line_unterminated():
                    raise ValueError(
                        f"the last line has {len(row)} of {width} cells and no line break, so the file "
                        "appears to be truncated; if the row is complete, end it with a line break"
                    )
                has_short_rows |= len(row) < width
            record = parse_row(cells)
            if has_strings and len("".join(row)) > max_unchecked_length:
                check_expanded_feature_count(record, schema)
        except ValueError as error:
            diagnostics.reject_row(line, error)
            continue
        if row[0] in _TOTALS_ROW_LABELS:
            totals_row = record, line
        else:
            yield record, line
    if totals_row:
        diagnostics.reject_row(totals_row[1], "the last row holds totals, not a sample")


def _pad_row(row: list[str], table: TableStructure, allows_short_row: bool) -> list[str]:
    """Return `row` with a cell for each column of `table`, or raise ValueError if it does not fit."""
    width = table.column_count
    is_note = len(row) == 1 and not table.has_text_first_column and _is_note_cell(row[0])
    if is_note or not is_blank_row(row[width:]) or (len(row) < width and not allows_short_row):
        raise ValueError(f"expected {width} cells, found {len(row)} in {quote_value(row)}")
    return row + [""] * (width - len(row))
