"""The reader for Weka's ARFF format, dense and sparse.

River's reader is not used, because it drops missing values, which would then be read as 0, and it does not
support string attributes.
"""

import datetime
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.cells import CellParser, normalize_cell, normalize_code
from streamsvm.io.read.diagnostics import ReadDiagnostics, check_feature_count, format_names, quote_value
from streamsvm.io.read.feature_limit import MAX_UNCHECKED_CHARACTERS, check_expanded_feature_count
from streamsvm.io.read.lines import LineStream, parse_lines, parse_valid_lines
from streamsvm.io.read.rows import has_equivalent_labels
from streamsvm.io.read.schema import (
    Record,
    RecordStream,
    assign_column_types,
    assign_roles,
    convert_cell,
    load_learned_schema,
    match_learned_names,
    restrict_to_learned_features,
)
from streamsvm.io.read.type_inference import ColumnType

# A sparse row of a wider file gets explicit zeros only for the attributes that many of the first rows have.
_MAX_ZERO_FILLED_ATTRIBUTES = 256
_MIN_ZERO_FILLED_FRACTION = 0.4

_DATE_TOKEN_PATTERN = re.compile(r"'([^']*)'|([a-zA-Z])\2*|%")
# The keys are SimpleDateFormat tokens. A run of letters that is not listed uses the entry of its letter.
_STRPTIME_DIRECTIVES = {
    "yy": "%y",
    "y": "%Y",
    "Y": "%Y",
    "M": "%m",
    "MMM": "%b",
    "MMMM": "%B",
    "d": "%d",
    "D": "%j",
    "E": "%a",
    "EEEE": "%A",
    "H": "%H",
    "h": "%I",
    "a": "%p",
    "m": "%M",
    "s": "%S",
    "S": "%f",
    "Z": "%z",
    "X": "%z",
    "z": "%Z",
}

_QUOTED_STRING_PATTERN = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
_ATTRIBUTE_PATTERN = re.compile(
    rf"@attribute\s+({_QUOTED_STRING_PATTERN}|[^\s{{]+)\s*(?:\{{((?:{_QUOTED_STRING_PATTERN}|[^}}])*+)\}}|(\w+))",
    re.IGNORECASE,
)
_TOKEN_PATTERN = re.compile(rf"""{_QUOTED_STRING_PATTERN}|%.*|[{{}}'"]|[^\s,{{}}%]+""")
_VALUE_PATTERN = re.compile(
    rf"""\s*+((?:\d++\s++)?(?:{_QUOTED_STRING_PATTERN})|(?!['"])[^,%]*+)\s*+(,|%.*|$)"""
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_COLUMN_TYPES: dict[str, ColumnType] = {
    "numeric": "number",
    "real": "number",
    "integer": "number",
    "string": "text",
    "date": "date",
}


def _translate_date_pattern(pattern: str) -> str:
    """Convert an ARFF date format, which is a pattern of Java's SimpleDateFormat, to a `strptime` format.

    Examples
    --------
    >>> _translate_date_pattern("dd MMM yy 'at' HH:mm")
    '%d %b %y at %H:%M'
    """

    def translate_token(token: re.Match[str]) -> str:
        literal, letter = token.groups()
        if letter is None:
            return "%%" if literal is None else literal.replace("%", "%%") or "'"
        if letter not in _STRPTIME_DIRECTIVES:
            raise ValueError(
                f"the date format {quote_value(pattern)} has the letter {letter!r}, which is not supported"
            )
        return _STRPTIME_DIRECTIVES.get(token[0], _STRPTIME_DIRECTIVES[letter])

    format = _DATE_TOKEN_PATTERN.sub(translate_token, pattern)
    directives = [directive for directive in re.findall("%.", format) if directive != "%%"]
    if len(set(directives)) < len(directives):
        raise ValueError(f"the date format {quote_value(pattern)} has a field twice")
    return format


def _build_date_converter(format: str, cell_parser: CellParser) -> Callable[[str], datetime.datetime | None]:
    """Return a function that parses a cell with the `strptime` format `format`."""

    def parse_date(cell: str) -> datetime.datetime | None:
        return None if cell_parser.is_missing(cell) else datetime.datetime.strptime(cell, format)

    return parse_date


class _Attribute(NamedTuple):
    """An `@attribute` declaration. `date_format` is a `strptime` format, or empty if none is declared."""

    name: str
    column_type: ColumnType
    nominal_values: list[str]
    date_format: str = ""


def read_arff(lines: LineStream, options: ReadOptions, diagnostics: ReadDiagnostics) -> RecordStream:
    """Return the schema and the records of an ARFF file. The default target is the last attribute."""
    attributes, data_line = _read_header(lines.all_lines)
    names = match_learned_names([attribute.name for attribute in attributes], options)
    if len(set(names)) < len(names):
        raise ValueError(f"two attributes are named {quote_value(Counter(names).most_common(1)[0][0])}")
    attributes_by_name = dict(zip(names, attributes, strict=True))
    # A sparse row omits zeros, and the zero of a nominal attribute is its first value.
    nominal_zeros = {
        name: attribute.nominal_values[0]
        for name, attribute in attributes_by_name.items()
        if attribute.nominal_values
    }

    def split_line(line: str) -> dict[str, str] | None:
        return _split_row(line, names, nominal_zeros)

    head = parse_valid_lines(islice(lines.head, data_line, None), split_line)
    cell_counts = {name: Counter(row[name] for row in head if name in row) for name in names}
    learned_schema = load_learned_schema(options)
    schema = assign_roles(names, options, default_target=None if learned_schema.column_types else names[-1])
    cell_parser = CellParser(missing=schema.missing_markers)
    for name in nominal_zeros:
        # Labels are normalized to the model's spellings, unless the file declares two spellings of one label.
        is_target = name == schema.target
        is_declared_category = (
            has_equivalent_labels(attributes_by_name[name].nominal_values)
            if is_target
            else name not in learned_schema.column_types
        )
        if is_declared_category and name not in schema.ignored_columns:
            schema.declared_types.setdefault(name, "category")
    assign_column_types(
        schema,
        cell_counts,
        cell_parser,
        options,
        diagnostics,
        {name: attribute.column_type for name, attribute in attributes_by_name.items()},
    )
    restrict_to_learned_features(schema, options, diagnostics)
    converters = schema.build_converters(cell_parser)
    for name, column_type in schema.column_types.items():
        if attributes_by_name[name].nominal_values and column_type == "text":
            converters[name] = _build_nominal_converter(
                attributes_by_name[name].nominal_values, cell_parser, schema.is_code_column(name)
            )
        elif attributes_by_name[name].date_format and column_type != "text":
            converters[name] = _build_date_converter(attributes_by_name[name].date_format, cell_parser)
    zeros: Record = {schema.target: 0.0} if schema.target else {}
    # A self-tuning model reads an omitted feature as missing if most samples have it.
    is_narrow = len(names) <= _MAX_ZERO_FILLED_ATTRIBUTES
    for name, column_type in schema.column_types.items():
        is_frequent = cell_counts[name].total() > _MIN_ZERO_FILLED_FRACTION * len(head)
        if column_type == "number" and (is_narrow or is_frequent or name in options.required_features):
            zeros[name] = 0.0

    def parse_line(line: str) -> Record | None:
        if (row := split_line(line)) is None:
            return None
        record = zeros | {
            name: convert_cell(name, converters[name], cell)
            for name, cell in row.items()
            if name in converters
        }
        if len(line) > MAX_UNCHECKED_CHARACTERS:
            check_expanded_feature_count(record, schema)
        return record

    return RecordStream(
        schema, parse_lines(lines.all_lines, parse_line, diagnostics, first_line=data_line + 1)
    )


def _read_header(lines: Iterator[str]) -> tuple[list[_Attribute], int]:
    """Consume the header, and return its attributes and the line number of `@data`."""
    attributes: list[_Attribute] = []
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.lower().startswith(("%", "@relation")):
            continue
        if line.lower().startswith("@data") and attributes:
            return attributes, line_number
        try:
            attributes.append(_parse_attribute(line))
            check_feature_count(len(attributes))
        except ValueError as error:
            raise ValueError(f"line {line_number}: {error}") from None
    raise ValueError("the ARFF file has no @data line")


def _parse_attribute(line: str) -> _Attribute:
    """Parse an `@attribute NAME TYPE` line."""
    if not (match := _ATTRIBUTE_PATTERN.match(line)):
        raise ValueError(f"expected @attribute NAME TYPE or @data, found {quote_value(line)}")
    name, values, type_name = match.groups()
    if values is not None:
        return _Attribute(_unquote_value(name), "text", _parse_nominal_values(values))
    if (column_type := _COLUMN_TYPES.get(type_name.lower())) is None:
        raise ValueError(
            f"the type {quote_value(type_name)} is not nominal, "
            f"nor one of {format_names(list(_COLUMN_TYPES))}"
        )
    pattern = (
        " ".join(map(_unquote_value, _split_tokens(line[match.end() :]))) if column_type == "date" else ""
    )
    return _Attribute(_unquote_value(name), column_type, [], _translate_date_pattern(pattern))


def _parse_nominal_values(text: str) -> list[str]:
    """Return the values as Weka splits them, plus those split only at commas, for an unquoted `New York`."""
    values = _split_tokens(text)
    with suppress(ValueError):
        values += _split_values(text) if "," in text else []
    return list(dict.fromkeys(_unquote_value(value) for value in values if value.strip()))


def _split_row(line: str, names: list[str], nominal_zeros: dict[str, str]) -> dict[str, str] | None:
    """Return a dense or sparse line's cells by attribute name, or None for a blank or comment line."""
    line = line.strip()
    if not line or line.startswith("%"):
        return None
    if line.startswith("{"):
        return nominal_zeros | _parse_sparse_row(line, names)
    values: list[str] = []
    with suppress(ValueError):
        values = _split_values(line)
    if len(values) == len(names) + 1 and not values[-1].strip():  # MOA ends each row with a comma.
        values.pop()
    # Weka collapses consecutive commas. That would shift the values after an empty cell, so such a row is
    # invalid.
    if len(values) != len(names) and all(map(str.strip, values[:-1])):
        values = _split_tokens(line)
    if "{" in values:
        raise ValueError(f"instance weights in braces are not supported: {quote_value(line)}")
    if len(values) != len(names):
        raise ValueError(f"expected {len(names)} values, found {len(values)} in {quote_value(line)}")
    return dict(zip(names, map(_unquote_value, values), strict=True))


def _parse_sparse_row(line: str, names: list[str]) -> dict[str, str]:
    """Return the cells of a line of the form `{index value, ...}`, by attribute name."""
    _, *tokens = _split_tokens(line)
    if "{" in tokens:
        raise ValueError(f"instance weights in braces are not supported: {quote_value(line)}")
    if not tokens or tokens.pop() != "}":
        raise ValueError("a sparse row must end with }")
    row = {}
    for index, value in zip_longest(tokens[::2], tokens[1::2]):
        if value is None or not index.isdecimal() or int(index) >= len(names):
            raise ValueError(f"expected an index under {len(names)} and a value, found {quote_value(index)}")
        row[names[int(index)]] = _unquote_value(value)
    return row


def _split_tokens(text: str) -> list[str]:
    """Split `text` as Weka does: at commas and whitespace outside quotes, up to a comment."""
    tokens = [token for token in _TOKEN_PATTERN.findall(text) if not token.startswith("%")]
    if "'" in tokens or '"' in tokens:
        raise ValueError(f"a quote is misplaced or never closed in {quote_value(text)}")
    return tokens


def _split_values(text: str) -> list[str]:
    """Split `text` only at commas outside quotes, up to a comment."""
    if "'" not in text and '"' not in text:
        return text.partition("%")[0].split(",")
    values = []
    position = 0
    while match := _VALUE_PATTERN.match(text, position):
        values.append(match[1])
        if match[2] != ",":
            return values
        position = match.end()
    raise ValueError(f"a quote is misplaced or never closed in {quote_value(text[position:])}")


def _unquote_value(value: str) -> str:
    """Normalize `value`, and remove its quotes and backslash escapes if it is quoted."""
    value = normalize_cell(value)
    if not value.startswith(("'", '"')):
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])


def _build_nominal_converter(
    values: list[str], cell_parser: CellParser, is_code: bool
) -> Callable[[str], Any]:
    """Return a function that accepts only the declared `values` and missing values."""
    categories = {
        value: normalize_code(value) if is_code else value
        for value in set(values) - cell_parser.custom_missing_markers
    }

    def parse_nominal(cell: str) -> str | None:
        if cell in categories:
            return categories[cell]
        if cell_parser.parse_text(cell) is None:
            return None
        raise ValueError(f"{quote_value(cell)} is not among the declared values {format_names(values)}")

    return parse_nominal
