"""The reader for CSV, TSV and other delimited text."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse, islice
from typing import Any

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.cells import is_numeric_cell
from streamsvm.io.read.diagnostics import MAX_LINE_CHARACTERS, ReadDiagnostics
from streamsvm.io.read.formats.table import (
    DETECTION_ROW_COUNT,
    HeadRow,
    compute_modal_width,
    infer_table_structure,
    is_blank_row,
    iter_table_records,
)
from streamsvm.io.read.lines import LineStream
from streamsvm.io.read.schema import RecordStream, load_learned_schema, normalize_column_name

# The first wins a tie. The comma is last, because it occurs inside cells most often.
_DELIMITERS = "\t;|,"
_EXCEL_SEPARATOR_PATTERN = re.compile(r'"?sep=(.)"?\n?')


def _create_csv_reader(lines: Iterable[str], dialect: dict[str, Any]) -> Any:
    """Return a `csv.reader` of `lines` that accepts cells up to the line length limit."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    # Without `strict`, an unclosed quote would silently merge all later rows into one cell.
    return csv.reader(lines, strict=True, skipinitialspace=True, **dialect)


def _parse_head_rows(head: Sequence[str], dialect: dict[str, Any]) -> list[HeadRow]:
    """Parse the lines of `head`, and skip blank and malformed rows."""
    reader = _create_csv_reader(head, dialect)
    rows = []
    while (first_line := reader.line_num + 1) <= len(head):
        try:
            cells = next(reader)
        except csv.Error:
            continue
        if not is_blank_row(cells):
            rows.append(HeadRow(cells, first_line, reader.line_num))
    return rows


def _detect_dialect(head: Sequence[str], delimiter: str | None) -> dict[str, Any]:
    """Return the keyword arguments for `csv.reader`.

    Unless `delimiter` or Excel's `sep=` line gives one, select the delimiter for which the most lines fit
    one table.
    """
    if delimiter is None and (hint := _EXCEL_SEPARATOR_PATTERN.fullmatch(head[0])):
        delimiter = hint[1]
    if delimiter is not None:
        return _build_dialect(head, delimiter)
    sample = head[:DETECTION_ROW_COUNT]
    n_nonblank_lines = sum(map(bool, map(str.strip, sample)))
    dialects = [_build_dialect(head, candidate) for candidate in _DELIMITERS]
    best_dialect = max(dialects, key=lambda dialect: _count_table_lines(sample, dialect))
    if 2 * _count_table_lines(sample, best_dialect) > n_nonblank_lines:
        return best_dialect
    space_dialect = _build_dialect(head, " ")
    if _count_table_lines(sample, space_dialect) > max(
        n_nonblank_lines / 2, _count_table_lines(sample, best_dialect)
    ):
        return space_dialect
    return best_dialect if _count_table_lines(sample, best_dialect) else _build_dialect(head, ",")


def _build_dialect(head: Sequence[str], delimiter: str) -> dict[str, Any]:
    """Return the keyword arguments for `csv.reader` with `delimiter`, and detect whether TSV is quoted."""
    quoted_dialect = {"delimiter": delimiter}
    if delimiter != "\t":
        return quoted_dialect
    # Spreadsheets quote the cells of tab-separated files. In most other such files, a quote is a literal.
    try:
        if any('"' in line for line in head) and list(_create_csv_reader(head, quoted_dialect)):
            return quoted_dialect
    except csv.Error:
        pass
    return {**quoted_dialect, "quoting": csv.QUOTE_NONE}


def _count_table_lines(sample: Sequence[str], dialect: dict[str, Any]) -> int:
    """Count the lines of `sample` whose rows have several cells and fit one table.

    Below a header that no row exceeds, all such rows fit, because they may omit trailing cells. Otherwise,
    those with the most frequent number of cells fit.
    """
    all_rows = _parse_head_rows(sample, dialect)
    rows = [row for row in all_rows if len(row.cells) > 1]
    has_widest_header = (
        rows
        and dialect["delimiter"] != " "
        and len(all_rows[0].cells) == max(len(row.cells) for row in rows)
        and not any(map(is_numeric_cell, all_rows[0].cells))
    )
    width = compute_modal_width(rows)
    return sum(
        row.last_line - row.first_line + 1 for row in rows if has_widest_header or len(row.cells) == width
    )


def read_delimited(lines: LineStream, options: ReadOptions, diagnostics: ReadDiagnostics) -> RecordStream:
    """Return the schema and the records of a delimited text file."""
    # In a file with a single column of free text, spaces would be detected as delimiters.
    is_single_column = [normalize_column_name(lines.head[0])] == list(
        map(normalize_column_name, load_learned_schema(options).feature_names)
    )
    dialect = _detect_dialect(lines.head, options.delimiter or ("," if is_single_column else None))
    head = _parse_head_rows(lines.head, dialect)
    if not head:
        raise ValueError("the source has no rows, or a quote on its first line is never closed")
    # Semicolons are common in locales where a point may be a thousands separator.
    table = infer_table_structure(
        head, options, diagnostics, ambiguous_separators=",." if dialect["delimiter"] == ";" else ","
    )
    last_lines: deque[str] = deque(maxlen=1)
    # `append` returns None, so this passes every line on and records it, without a Python call per line.
    body_lines = filterfalse(last_lines.append, islice(lines.all_lines, table.preamble_line_count, None))
    reader = _create_csv_reader(body_lines, dialect)
    rows = _iter_numbered_rows(reader, table.preamble_line_count, diagnostics)
    # A run of spaces cannot delimit an empty cell, so a short row does not show which cell it omits.
    pads_rows = dialect["delimiter"] != " "
    records = iter_table_records(
        rows, table, diagnostics, pads_rows, lambda: not last_lines[0].endswith("\n")
    )
    return RecordStream(table.schema, records)


def _iter_numbered_rows(
    reader: Any, preamble_line_count: int, diagnostics: ReadDiagnostics
) -> Iterator[tuple[list[str], int]]:
    """Yield each row of `reader` with its first line number, and report quoting errors to `diagnostics`."""
    line = preamble_line_count + 1
    while True:
        try:
            for row in reader:
                yield row, line
                line = preamble_line_count + reader.line_num + 1
            return
        except csv.Error as error:
            next_line = preamble_line_count + reader.line_num + 1
            diagnostics.reject_row(
                line, f"a quote is misplaced or never closed: {error}", row_count=next_line - line
            )
            line = next_line
