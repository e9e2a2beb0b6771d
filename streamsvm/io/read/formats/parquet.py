"""The reader for Parquet files, which decodes one batch of rows at a time."""

import datetime
import decimal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from streamsvm.extras import import_optional
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.adapters import select_record_adapter
from streamsvm.io.read.cells import normalize_cell
from streamsvm.io.read.diagnostics import (
    MAX_FEATURES,
    MAX_HEAD_ROWS,
    MAX_LINE_CHARACTERS,
    MAX_ROW_GROUP_BYTES,
    ReadDiagnostics,
    UnreadableSourceError,
    check_feature_count,
    quote_value,
)
from streamsvm.io.read.lines import (
    check_seekable,
    estimate_text_length,
    parse_lines,
    parse_valid_lines,
    read_head,
)
from streamsvm.io.read.records import infer_record_schema
from streamsvm.io.read.schema import Record, RecordStream, load_learned_schema, match_learned_names

_BUFFER_BYTES = 2**16
_MAX_BATCH_VALUES = 2**18
_MAX_BATCH_BYTES = 2**28  # A bound for the worst case, in which every cell repeats one long dictionary entry.
_MIN_BYTES_PER_VALUE = 4  # In memory. In the file, a run of equal values takes almost no space.
_SCALAR_TYPES = frozenset(
    {float, int, bool, str, type(None), datetime.datetime, datetime.date, datetime.time}
)


def read_parquet(binary_stream: Any, options: ReadOptions, diagnostics: ReadDiagnostics) -> RecordStream:
    """Return the schema and the records of a Parquet file."""
    parquet = import_optional("pyarrow.parquet", "parquet")
    check_seekable(binary_stream, "Parquet")
    with _translate_arrow_errors():
        file = parquet.ParquetFile(
            binary_stream, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        file_names = file.schema_arrow.names
    check_feature_count(len(file_names))
    names = match_learned_names(list(map(normalize_cell, file_names)), options)
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {quote_value(name)}")
    flatten = select_record_adapter(load_learned_schema(options)).flatten

    def to_record(row: tuple[Any, ...]) -> Record:
        if _SCALAR_TYPES.issuperset(map(type, row)):
            return dict(zip(names, row, strict=True))
        return flatten(dict(zip(names, map(_convert_value, row), strict=True)))

    remaining_rows = _iter_rows(file)
    head_rows = read_head(remaining_rows, estimate_text_length)
    if not (head := parse_valid_lines(head_rows, to_record)):
        list(parse_lines(head_rows, to_record, diagnostics))
        raise ValueError("the source has no rows")
    is_table = not any(field.type.num_fields for field in file.schema_arrow)
    schema, convert = infer_record_schema(head, options, diagnostics, is_table=is_table)
    records = parse_lines(chain(head_rows, remaining_rows), lambda row: convert(to_record(row)), diagnostics)
    return RecordStream(schema, records, file.metadata.num_rows)


@contextmanager
def _translate_arrow_errors() -> Iterator[None]:
    """Convert the errors that PyArrow raises for a corrupt file to `UnreadableSourceError`."""
    import pyarrow

    try:
        yield
    except UnreadableSourceError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, LookupError) as error:
        raise UnreadableSourceError(f"the Parquet file is truncated or corrupt: {error}") from None


def _iter_rows(file: Any) -> Iterator[tuple[Any, ...]]:
    """Yield each row as a tuple of Python values, after checking the sizes of all row groups."""
    with _translate_arrow_errors():
        batch_sizes = [
            _compute_batch_size(file.metadata.row_group(group_index))
            for group_index in range(file.num_row_groups)
        ]
        row_count = 0
        for group_index, batch_size in enumerate(batch_sizes):
            for batch in file.iter_batches(batch_size, row_groups=[group_index], use_threads=False):
                _check_row_sizes(batch)
                row_count += batch.num_rows
                yield from zip(*map(_convert_column, batch.columns), strict=True)
        if row_count != file.metadata.num_rows:
            raise ValueError(f"it has {row_count:,} rows, and its footer says {file.metadata.num_rows:,}")


def _compute_batch_size(row_group: Any) -> int:
    """Return the number of rows of `row_group` to read per batch. Raise if its metadata exceeds a limit."""
    chunks = [row_group.column(index) for index in range(row_group.num_columns)]
    n_values = sum(chunk.num_values for chunk in chunks)
    group_bytes = sum(
        max(chunk.total_uncompressed_size, _MIN_BYTES_PER_VALUE * chunk.num_values) for chunk in chunks
    )
    n_rows = max(1, row_group.num_rows)
    if group_bytes > MAX_ROW_GROUP_BYTES:
        raise UnreadableSourceError(
            f"a row group of {group_bytes:,} bytes is over the limit of {MAX_ROW_GROUP_BYTES:,}: "
            "write the file with a smaller row_group_size"
        )
    if group_bytes > MAX_LINE_CHARACTERS * n_rows or n_values > MAX_FEATURES * n_rows:
        raise _build_row_size_error()
    string_bytes = sum(
        chunk.total_uncompressed_size for chunk in chunks if chunk.physical_type == "BYTE_ARRAY"
    )
    max_rows = min(_MAX_BATCH_VALUES * n_rows // max(1, n_values), _MAX_BATCH_BYTES // max(1, string_bytes))
    return int(max(1, min(MAX_HEAD_ROWS, max_rows)))


def _check_row_sizes(batch: Any) -> None:
    """Reject an oversized row before its values become Python objects, which are several times larger."""
    if batch.nbytes <= MAX_LINE_CHARACTERS:
        return
    for index in range(batch.num_rows):
        if batch.take([index]).nbytes > MAX_LINE_CHARACTERS + _count_dictionary_bytes(batch):
            raise _build_row_size_error()


def _count_dictionary_bytes(batch: Any) -> int:
    return sum(column.dictionary.nbytes for column in batch.columns if hasattr(column, "dictionary"))


def _build_row_size_error() -> UnreadableSourceError:
    return UnreadableSourceError(
        f"a row is over the limit of {MAX_LINE_CHARACTERS:,} bytes or {MAX_FEATURES:,} values"
    )


def _convert_column(column: Any) -> list[Any]:
    """Convert an Arrow column to a list of Python values."""
    import pyarrow

    arrow_type = column.type
    if getattr(arrow_type, "unit", None) == "ns":  # Python's time types have only microsecond resolution.
        if pyarrow.types.is_timestamp(arrow_type):
            microsecond_type = pyarrow.timestamp("us", arrow_type.tz)
        else:
            microsecond_type = (
                pyarrow.duration("us") if pyarrow.types.is_duration(arrow_type) else pyarrow.time64("us")
            )
        column = column.cast(microsecond_type, safe=False)
    return column.to_pylist(maps_as_pydicts="strict")  # type: ignore[no-any-return]


def _convert_value(value: Any) -> Any:
    """Convert a value recursively to the types that records support."""
    if type(value) in _SCALAR_TYPES or isinstance(value, datetime.date | datetime.timedelta):
        return value
    if type(value) is list:
        return list(map(_convert_value, value))
    if type(value) is dict:
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, decimal.Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    # Some writers store strings as binary columns.
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
