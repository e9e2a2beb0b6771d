"""The reader for one sheet of an Excel workbook, which is streamed as a table."""

import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from streamsvm.extras import import_optional
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.cells import format_cell, is_numeric_cell
from streamsvm.io.read.diagnostics import (
    MAX_COMPRESSION_RATIO,
    MAX_LINE_CHARACTERS,
    MAX_SHEET_BYTES,
    MAX_SHEET_ROWS,
    MAX_WORKBOOK_BYTES,
    ReadDiagnostics,
    UnreadableSourceError,
    format_names,
    quote_value,
)
from streamsvm.io.read.formats.table import HeadRow, infer_table_structure, iter_table_records
from streamsvm.io.read.lines import check_seekable, estimate_text_length, read_head
from streamsvm.io.read.schema import (
    RecordStream,
    collect_expected_names,
    count_expected_names,
    normalize_column_name,
)
from streamsvm.io.read.type_inference import CellCounts, detect_decimal_separator

SheetRow = tuple[list[Any], int]

_RANKING_ROW_COUNT = 40
_SHEET_PATH_PREFIX = "xl/worksheets/"
_UNREAD_PATH_PREFIXES = ("xl/media/", "xl/embeddings/", "xl/pivotCache/", "xl/calcChain")


def read_xlsx(binary_stream: Any, options: ReadOptions, diagnostics: ReadDiagnostics) -> RecordStream:
    """Return the schema and the records of a workbook's sheet."""
    openpyxl = import_optional("openpyxl", "xlsx")
    check_seekable(binary_stream, "a workbook")
    # openpyxl warns about unsupported styles and extensions, which matter only for writing the workbook.
    with _translate_openpyxl_errors(), warnings.catch_warnings(action="ignore"):
        _check_uncompressed_sizes(binary_stream)
        workbook = openpyxl.load_workbook(binary_stream, read_only=True, data_only=True, keep_links=False)
    sheet = _select_sheet(workbook.worksheets, options, diagnostics)
    remaining_rows = _iter_nonempty_rows(sheet)
    head_rows = read_head(remaining_rows, lambda row: estimate_text_length(row[0]))
    if not head_rows:
        raise ValueError(f"the sheet {quote_value(sheet.title)} is empty; see --sheet")
    margin = min(
        next(index for index, value in enumerate(values) if value is not None) for values, _ in head_rows
    )
    head_rows = list(_strip_left_margin(head_rows, margin, diagnostics))
    remaining_rows = _strip_left_margin(remaining_rows, margin, diagnostics)
    decimal = options.decimal or detect_decimal_separator(_count_numeric_strings(head_rows)) or "."
    width = _compute_table_width(head_rows)

    def format_row(values: list[Any]) -> list[str]:
        cells = [
            format_cell(value).replace(".", decimal) if type(value) is float else format_cell(value)
            for value in values
        ]
        return cells + [""] * (width - len(cells))

    head = [HeadRow(format_row(values), row_number, row_number) for values, row_number in head_rows]
    table = infer_table_structure(head, replace(options, decimal=decimal), diagnostics)
    rows = (
        # A single cell is not padded, so that a note below the table is recognized.
        (format_row(values)[: 1 if len(values) == 1 else None], row_number)
        for values, row_number in chain(head_rows, remaining_rows)
        if row_number > table.preamble_line_count
    )
    return RecordStream(table.schema, iter_table_records(rows, table, diagnostics))


@contextmanager
def _translate_openpyxl_errors() -> Iterator[None]:
    """Convert any error from a corrupt workbook to `UnreadableSourceError`."""
    try:
        yield
    except UnreadableSourceError:
        raise
    except Exception as error:  # openpyxl propagates every exception of its parsers.
        raise UnreadableSourceError(
            f"the file is truncated, corrupt or not an xlsx workbook: {error}"
        ) from None


def _check_uncompressed_sizes(binary_stream: Any) -> None:
    """Check the sizes in the archive's directory against the limits. `zipfile` never exceeds those sizes."""
    with zipfile.ZipFile(binary_stream) as archive:
        members = archive.infolist()
    total_size = sum(member.file_size for member in members)
    total_compressed = sum(member.compress_size for member in members)
    largest = max(members, key=lambda member: member.file_size)
    for uncompressed, compressed in (
        (total_size, total_compressed),
        (largest.file_size, largest.compress_size),
    ):
        if uncompressed > max(MAX_LINE_CHARACTERS, MAX_COMPRESSION_RATIO * compressed):
            raise UnreadableSourceError(
                f"{compressed:,} bytes of the workbook decompress to {uncompressed:,}, "
                f"over the limit of {MAX_COMPRESSION_RATIO} times"
            )
    in_memory_size = sum(
        member.file_size
        for member in members
        if not member.filename.startswith((_SHEET_PATH_PREFIX, *_UNREAD_PATH_PREFIXES))
    )
    if largest.file_size > MAX_SHEET_BYTES or in_memory_size > MAX_WORKBOOK_BYTES:
        raise UnreadableSourceError(
            f"the workbook decompresses to {total_size:,} bytes, "
            f"over the limit of {MAX_SHEET_BYTES:,} for a sheet "
            f"or {MAX_WORKBOOK_BYTES:,} for its strings and styles: save the sheet as CSV"
        )


def _select_sheet(sheets: list[Any], options: ReadOptions, diagnostics: ReadDiagnostics) -> Any:
    """Return the sheet with the name or position `options.sheet`, or else the one that has the table."""
    requested_name = options.sheet
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    titles = format_names([sheet.title for sheet in visible])
    if requested_name is None:
        if not visible:
            raise ValueError("the workbook has no visible sheet; see --sheet")
        if len(visible) == 1:
            return visible[0]
        sheet = _find_table_sheet(visible, collect_expected_names(options))
        description = "the first" if sheet is visible[0] else quote_value(sheet.title)
        diagnostics.warnings.append(f"of the sheets {titles}, only {description} is read; see --sheet")
        return sheet
    sheets_by_name = {str(position): sheet for position, sheet in enumerate(visible, 1)}
    sheets_by_name |= {normalize_column_name(sheet.title): sheet for sheet in sheets}
    sheets_by_name |= {sheet.title: sheet for sheet in sheets}
    if (
        selected := sheets_by_name.get(
            requested_name, sheets_by_name.get(normalize_column_name(requested_name))
        )
    ) is None:
        raise ValueError(f"--sheet: there is no sheet {quote_value(requested_name)}; the sheets are {titles}")
    return selected


def _find_table_sheet(sheets: list[Any], expected_names: set[str]) -> Any:
    """Return the sheet of the highest rank. The first sheet wins a tie, and any other tie is an error."""
    ranks = [_rank_sheet(sheet, expected_names) for sheet in sheets]
    max_rank = max(ranks)
    candidates = [sheet for sheet, rank in zip(sheets, ranks, strict=True) if rank == max_rank]
    if len(candidates) > 1 and candidates[0] is not sheets[0]:
        titles = format_names([sheet.title for sheet in candidates])
        raise ValueError(f"the sheets {titles} each have a table: select one with --sheet")
    return candidates[0]


def _rank_sheet(sheet: Any, expected_names: set[str]) -> tuple[int, ...]:
    """Return a sort key that is higher for the table with `expected_names` than for a sheet of notes."""
    rows = [values for values, _ in islice(_iter_nonempty_rows(sheet), _RANKING_ROW_COUNT)]
    if not rows:
        return ()
    if match_count := max(count_expected_names(values, expected_names) for values in rows):
        # A data dictionary has the names too, but below its own header.
        header = max(rows, key=len)
        return match_count, count_expected_names(header, expected_names)
    numeric_row_count = sum(any(not isinstance(value, str | None) for value in values) for values in rows)
    multi_cell_row_count = sum(len(values) - values.count(None) > 1 for values in rows)
    is_long_table = multi_cell_row_count == _RANKING_ROW_COUNT  # Longer than notes, even if it is all text.
    return 0, is_long_table or 2 * numeric_row_count >= len(rows), multi_cell_row_count > 1


def _iter_nonempty_rows(sheet: Any) -> Iterator[SheetRow]:
    """Yield the values of each non-empty row, without trailing empty cells, and its row number."""
    # The declared dimensions may be too small, which would drop rows, or may span the entire grid.
    sheet.reset_dimensions()
    with _translate_openpyxl_errors():
        for row_number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            if row_number > MAX_SHEET_ROWS:
                raise UnreadableSourceError(f"the sheet is over the limit of {MAX_SHEET_ROWS:,} rows")
            if row.count(None) == len(row):
                continue
            values = list(row)
            while values and (values[-1] is None or not str(values[-1]).strip()):
                values.pop()
            if estimate_text_length(values) > MAX_LINE_CHARACTERS:
                raise UnreadableSourceError(
                    f"row {row_number} is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                )
            if values:
                yield values, row_number


def _strip_left_margin(
    rows: Iterable[SheetRow], margin: int, diagnostics: ReadDiagnostics
) -> Iterator[SheetRow]:
    """Remove the first `margin` cells of each row, and reject a row that has a value in one of them."""
    for values, row_number in rows:
        if values[:margin].count(None) < margin:
            diagnostics.reject_row(
                row_number, f"a cell is to the left of the table, in {quote_value(values)}"
            )
        else:
            yield values[margin:], row_number


def _compute_table_width(rows: list[SheetRow]) -> int:
    """Return the number of columns of the table.

    Rows lack their trailing empty cells, so they can be narrower. A cell beyond the header belongs to no
    column, unless several rows have that width.
    """
    widths = Counter(len(values) for values, _ in rows)
    modal_width = max(widths, key=lambda width: (widths[width], width))
    first_full_width = next(len(values) for values, _ in rows if len(values) >= modal_width)
    return max(
        first_full_width, *(width for width, count in widths.items() if count > 1 or width == modal_width)
    )


def _count_numeric_strings(rows: list[SheetRow]) -> dict[str, CellCounts]:
    """Count the numeric strings in mostly numeric columns. No other cell has a decimal separator."""
    cell_counts: defaultdict[str, CellCounts] = defaultdict(Counter)
    numeric_surplus: Counter[str] = Counter()
    for values, _ in rows:
        for position, value in enumerate(values, 1):
            if isinstance(value, str) and is_numeric_cell(value):
                cell_counts[str(position)][value] += 1
                numeric_surplus[str(position)] += 1
            elif value is not None:
                numeric_surplus[str(position)] += -1 if isinstance(value, str) else 1
    return {position: counts for position, counts in cell_counts.items() if numeric_surplus[position] >= 0}
