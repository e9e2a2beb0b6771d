"""The reader for the LIBSVM and SVMlight format: `label index:value index:value # comment`."""

from dataclasses import replace
from math import isfinite

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.cells import CellParser
from streamsvm.io.read.diagnostics import MAX_FEATURES, ReadDiagnostics, check_feature_count, quote_value
from streamsvm.io.read.lines import LineStream, parse_lines
from streamsvm.io.read.schema import (
    COLUMN_ROLES,
    Record,
    RecordStream,
    build_initial_schema,
    load_learned_schema,
)

_LABEL_COLUMN = "label"


def read_libsvm(lines: LineStream, options: ReadOptions, diagnostics: ReadDiagnostics) -> RecordStream:
    """Return the schema and the records of a LIBSVM file. A feature's name is its index, as a string."""
    if options.target not in (None, _LABEL_COLUMN):
        diagnostics.warnings.append("--target is not used: the label of a LIBSVM line is its first field")
    for option in (*COLUMN_ROLES[1:], "categorical", "text"):
        if getattr(options, option):
            raise ValueError(f"--{option} does not apply to LIBSVM files, which have no named columns")
    ignored_features = [_parse_feature_index(name) for name in options.ignore]
    ignored_features += load_learned_schema(options).ignored_columns
    schema = replace(build_initial_schema(options), target=_LABEL_COLUMN, ignored_columns=ignored_features)
    parser = _LineParser(ignored_features, CellParser(missing=schema.missing_markers))
    return RecordStream(schema, parse_lines(lines.all_lines, parser.parse_line, diagnostics))


def _parse_feature_index(text: str) -> str:
    """Return the feature name for an index: its digits without leading zeros."""
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{quote_value(text)} is not a feature index")
    return text.lstrip("0") or "0"


class _LineParser:
    """A parser of LIBSVM lines, with caches for the indices and the `index:1` fields that it has seen."""

    def __init__(self, ignored_features: list[str], cell_parser: CellParser) -> None:
        self._ignored_features = ignored_features
        self._cell_parser = cell_parser
        # Each cache is limited to MAX_FEATURES entries.
        self._index_cache: dict[str, str] = {}
        self._binary_feature_cache: dict[str, tuple[str, float]] = {}

    def parse_line(self, line: str) -> Record | None:
        """Return the features and the label of `line`, or None for a blank or comment line."""
        fields = line.partition("#")[0].split()
        if not fields:
            return None
        label = None if ":" in fields[0] else self._parse_label(fields.pop(0))
        if fields and fields[0].startswith("qid:"):
            del fields[0]
        try:
            record: Record = dict(map(self._binary_feature_cache.__getitem__, fields))
        except KeyError:
            record = self._parse_features(fields)
        if len(record) != len(fields):
            raise ValueError("a feature index appears twice")
        for index in self._ignored_features:
            record.pop(index, None)
        record[_LABEL_COLUMN] = label
        return record

    def _parse_label(self, field: str) -> float | str | None:
        """Parse a label as a number, a string or a missing value. Reject multiple labels."""
        try:
            if isfinite(label := float(field)) and not self._cell_parser.custom_missing_markers:
                return label
        except ValueError:
            if "," in field:
                raise ValueError(f"{quote_value(field)} has a comma: a line takes one label") from None
        return self._cell_parser.parse_number_or_text(field)

    def _parse_features(self, fields: list[str]) -> Record:
        """Parse `index:value` fields. Use the slower cell parser for non-finite values and custom markers."""
        check_feature_count(len(fields))
        indices = self._index_cache
        record: Record = {}
        for field in fields:
            index, _, text = field.partition(":")
            try:
                value = record[indices[index]] = float(text)
            except KeyError, ValueError:
                name, value = self._parse_uncached_feature(field)
                record[name] = value
            if text == "1" and len(self._binary_feature_cache) < MAX_FEATURES and index in indices:
                self._binary_feature_cache[field] = indices[index], value
        if not isfinite(sum(record.values())) or self._cell_parser.custom_missing_markers:
            return {
                _parse_feature_index(index): self._cell_parser.parse_number(text)
                for index, _, text in (field.partition(":") for field in fields)
            }
        return record

    def _parse_uncached_feature(self, field: str) -> tuple[str, float]:
        """Return the name and value (NaN if missing) of an `index:value` field, and cache its index."""
        index, _, text = field.partition(":")
        try:
            name = _parse_feature_index(index)
            value = float("nan" if text and self._cell_parser.is_missing(text) else text)
        except ValueError:
            raise ValueError(f"expected index:number, found {quote_value(field)}") from None
        if len(self._index_cache) < MAX_FEATURES and name == index and len(index) < 20:
            self._index_cache[index] = name
        return name, value
