"""Opening of a file, standard input or a River data set as a stream of rows.

The format is detected mainly from the contents, because LIBSVM files have arbitrary extensions or none.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.archives import ZIP_SIGNATURE, open_zip_member
from streamsvm.io.read.diagnostics import ReadDiagnostics, format_names
from streamsvm.io.read.formats.arff import read_arff
from streamsvm.io.read.formats.delimited import read_delimited
from streamsvm.io.read.formats.json import read_json_array, read_jsonl
from streamsvm.io.read.formats.json_document import find_wrapped_records
from streamsvm.io.read.formats.json_scanner import JsonScanner, iter_array_elements
from streamsvm.io.read.formats.libsvm import read_libsvm
from streamsvm.io.read.formats.parquet import read_parquet
from streamsvm.io.read.formats.river_datasets import load_river_dataset, read_river_dataset
from streamsvm.io.read.formats.xlsx import read_xlsx
from streamsvm.io.read.lines import (
    estimate_text_length,
    open_binary_stream,
    open_line_stream,
    open_text_stream,
    peek_bytes,
    read_head,
)
from streamsvm.io.read.rows import Row, split_records
from streamsvm.io.read.schema import RecordStream, load_learned_schema

_LIBSVM_LABEL_PATTERN = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?|[\d,]+"
_LIBSVM_LINE_PATTERN = re.compile(
    rf"(?:(?:{_LIBSVM_LABEL_PATTERN})\s+)?(?:qid:\S+|\d+:[^\s:,;]+)(?:\s+\d+:[^\s:;]+)*\s*(?:#.*)?"
)
_JSON_LINE_PATTERN = re.compile(r"""\{\s*(["'}]|$)""")
_DETECTION_LINE_COUNT = 20
_JSON_ARRAY_PATTERN = re.compile(r"\s*\[\s*(\{|\]\s*$|$)")
# Parquet's signature includes the first byte of a page header, because a CSV column may be named PAR1.
_FORMAT_SIGNATURES = {b"PAR1\x15": "parquet", ZIP_SIGNATURE: "xlsx"}
_OLE2_SIGNATURE = b"\xd0\xcf\x11\xe0"
_UNSUPPORTED_ARCHIVE_PATTERN = re.compile(
    rb"(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<tar>.{256}\x00ustar)",
    re.DOTALL,
)

_BINARY_READERS = {"parquet": read_parquet, "xlsx": read_xlsx}
_LINE_READERS = {"csv": read_delimited, "jsonl": read_jsonl, "libsvm": read_libsvm, "arff": read_arff}
_RIVER_PREFIX = "river:"


def _detect_binary_format(prefix: bytes) -> str | None:
    """Return the binary format whose signature begins the file's `prefix`, or None."""
    if prefix.startswith(_OLE2_SIGNATURE):
        raise ValueError("the file is an old xls workbook, or has a password: save it as plain xlsx or CSV")
    if match := _UNSUPPORTED_ARCHIVE_PATTERN.match(prefix):
        raise ValueError(
            f"the file has the {match.lastgroup} format: extract it, or compress it as gzip or zip"
        )
    return next(
        (format for signature, format in _FORMAT_SIGNATURES.items() if prefix.startswith(signature)), None
    )


def _is_json_array(prefix: str, path: str) -> bool:
    """Return whether a file is a JSON array, from only a `prefix`, since the array may be one long line."""
    has_json_extension = path.lower().removesuffix(".gz").endswith(".json")
    return bool(_JSON_ARRAY_PATTERN.match(prefix)) or (has_json_extension and prefix.lstrip().startswith("["))


def _may_wrap_records(prefix: str, path: str) -> bool:
    """Return whether a file starts with a JSON object, and its extension does not declare JSON Lines."""
    has_jsonl_extension = path.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    return not has_jsonl_extension and _JSON_LINE_PATTERN.match(prefix.lstrip()) is not None


def _detect_text_format(head: Sequence[str], path: str) -> str:
    """Return "arff", "jsonl", "libsvm" or "csv" for a file whose first lines are `head`."""
    lines = [line for line in map(str.strip, head) if line and not line.startswith(("%", "#"))]
    lines = lines[:_DETECTION_LINE_COUNT]
    if any(line.lower().startswith(("@relation", "@attribute")) for line in lines[:2]):
        return "arff"
    if any(map(_JSON_LINE_PATTERN.match, lines[:2])):
        return "jsonl"
    # The extension takes priority here, because a number followed by a time of day matches a LIBSVM line.
    if path.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return "csv"
    multi_field_lines = [line for line in lines if len(line.partition("#")[0].split(maxsplit=1)) > 1]
    n_libsvm_lines = sum(_LIBSVM_LINE_PATTERN.fullmatch(line) is not None for line in multi_field_lines)
    return "libsvm" if n_libsvm_lines and 2 * n_libsvm_lines >= len(multi_field_lines) else "csv"


class Source:
    """A stream of rows that can be iterated once. `open_source` creates it.

    Each row is a tuple `(x, y, keywords, line)`: the features, the target or None, the keyword arguments for
    `learn_one`, and the line or row number in the source.

    Parameters
    ----------
    format
        One of `FORMATS`, or "river".
    record_stream
        The result of that format's reader.
    diagnostics
        The collector of warnings and invalid rows.

    Attributes
    ----------
    schema : Schema
        The role and type of each column.
    row_count : int or None
        The total number of rows, if the source declares it.
    head_rows : list
        The first rows, at most 1,000. Iteration yields them too.
    head_targets : list
        The non-missing targets of `head_rows`.
    buffered_rows : list
        The rows that `unread_rows` has received.
    reread_rows : callable or None
        Returns an iterator over the valid rows in a separate pass. It is None unless the source is a regular
        file.
    """

    def __init__(self, format: str, record_stream: RecordStream, diagnostics: ReadDiagnostics) -> None:
        self.format = format
        self.schema = record_stream.schema
        self.diagnostics = diagnostics
        self.row_count = record_stream.row_count
        remaining_rows = split_records(record_stream, diagnostics)
        head = read_head(remaining_rows, lambda row: estimate_text_length(row[0].values()))
        if not head:
            skipped = (
                f" except {diagnostics.n_skipped:,} invalid ones; {diagnostics.warnings[-1]}"
                if diagnostics.n_skipped
                else ""
            )
            raise ValueError(f"the source has no rows{skipped}")
        self.head_targets: list[Any] = [y for _, y, _, _ in head if y is not None]
        self.head_rows: list[Row] = head
        self.reread_rows: Callable[[], Iterator[Row]] | None = None
        self.buffered_rows: list[Row] = []
        self._rows = chain(head, remaining_rows)

    def __iter__(self) -> Iterator[Row]:
        return self._rows

    def unread_rows(self, rows: list[Row]) -> None:
        """Make iteration start again with `rows`, which are all that it has yielded."""
        self.buffered_rows = rows
        self._rows = chain(rows, self._rows)

    @property
    def is_table(self) -> bool:
        """Whether the values are in raw units. LIBSVM files, the exception, are sparse and usually scaled."""
        return self.format != "libsvm"

    @property
    def has_features(self) -> bool:
        """Whether at least one column is a feature. It is always true of a LIBSVM file."""
        return bool(self.schema.feature_names) or not self.is_table

    def require_features(self) -> None:
        """Check that the source has a feature.

        Raises
        ------
        ValueError
            If every column has a role or is ignored.
        """
        if not self.has_features:
            raise ValueError(
                "the source has no column left to serve as a feature; see --delimiter and --format"
            )

    def require_target(self) -> None:
        """Check that the source has a target column.

        Raises
        ------
        ValueError
            If it has none. The message lists the columns.
        """
        if self.schema.target is None:
            names = format_names(list(self.schema.column_types))
            raise ValueError(f"name the column to predict with --target; the columns are {names}")


@contextmanager
def open_source(
    name: str, options: ReadOptions | None = None, *, needs_features: bool = True
) -> Iterator[Source]:
    """Open a source of rows, as a context manager.

    Parameters
    ----------
    name
        A file path, `-` for standard input, or `river:NAME` for one of River's data sets.
    options
        How to read the source. By default, the format and the column types are inferred.
    needs_features
        Whether a source without features is an error. It is never one if `options.learned` is the schema of a
        time series without features.

    Yields
    ------
    Source
        The rows. They can be read until the context exits.

    Raises
    ------
    ValueError
        If the source is empty, conflicts with `options`, or has an invalid row that is not skipped.
    OSError
        If the file cannot be opened or is corrupt.

    Examples
    --------
    >>> with open_source("river:Bananas") as source:
    ...     next(iter(source))
    ({'1': 1.617466, '2': -0.919233}, False, {}, 1)
    """
    options = options or ReadOptions()
    diagnostics = ReadDiagnostics(options.skip_bad_rows)
    learned_schema = load_learned_schema(options)
    is_univariate_series = (
        learned_schema.is_regression
        and learned_schema.target is not None
        and not learned_schema.feature_names
    )
    with ExitStack() as stack:
        if name.startswith(_RIVER_PREFIX):
            dataset = load_river_dataset(name.removeprefix(_RIVER_PREFIX))
            source = Source("river", read_river_dataset(dataset, options, diagnostics), diagnostics)
        else:
            source = Source(*_read_file(name, options, diagnostics, stack), diagnostics)
            if name != "-" and os.path.isfile(name):
                source.reread_rows = partial(_reread_rows, name, options)
        if needs_features and not is_univariate_series:
            source.require_features()
        yield source


def _reread_rows(path: str, options: ReadOptions) -> Iterator[Row]:
    """Open `path` again, and yield its valid rows."""
    with open_source(path, replace(options, skip_bad_rows=True), needs_features=False) as source:
        yield from source


def _read_file(
    path: str, options: ReadOptions, diagnostics: ReadDiagnostics, stack: ExitStack
) -> tuple[str, RecordStream]:
    """Open `path` until `stack` closes, and return its format and its records."""
    binary_stream = open_binary_stream(path, stack)
    prefix = peek_bytes(binary_stream)
    if prefix.startswith(ZIP_SIGNATURE) and (member := open_zip_member(binary_stream, stack)):
        binary_stream, path = member
        prefix = peek_bytes(binary_stream)
    format = options.format or _detect_binary_format(prefix)
    if options.sheet is not None and format != "xlsx":
        raise ValueError(f"--sheet applies only to xlsx workbooks, and {path} is not one")
    if format in _BINARY_READERS:
        diagnostics.position_unit = "row"
        return format, _BINARY_READERS[format](binary_stream, options, diagnostics)
    text_stream = open_text_stream(binary_stream, options.encoding, stack)
    text_prefix = prefix.decode(text_stream.encoding, "ignore")
    elements, lookahead = None, ""
    if format in (None, "json") and _may_wrap_records(text_prefix, path):
        elements, lookahead = find_wrapped_records(text_stream, options)
    if elements is None and (format == "json" or (not format and _is_json_array(text_prefix, path))):
        elements = iter_array_elements(JsonScanner(text_stream, lookahead))
    if elements is not None:
        diagnostics.position_unit = "row"
        return "json", read_json_array(elements, options, diagnostics)
    lines = open_line_stream(text_stream, lookahead)
    if not any(map(str.strip, lines.head)):
        raise ValueError("the source is empty")
    format = format or _detect_text_format(lines.head, path)
    return format, _LINE_READERS[format](lines, options, diagnostics)
