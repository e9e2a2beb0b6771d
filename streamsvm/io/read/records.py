"""Schema inference and conversion for records whose values are already typed, from JSON, Parquet or River."""

import datetime
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from sys import float_info
from typing import Any

from streamsvm.errors import InvalidFieldError
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.adapters import select_record_adapter
from streamsvm.io.read.cells import CellParser, convert_serial_date, format_cell
from streamsvm.io.read.diagnostics import ReadDiagnostics, format_names, quote_value
from streamsvm.io.read.feature_limit import MAX_UNCHECKED_CHARACTERS, check_expanded_feature_count
from streamsvm.io.read.schema import (
    Record,
    Schema,
    assign_column_types,
    assign_roles,
    convert_cell,
    ignore_unknown_features,
    load_learned_schema,
    restrict_to_learned_features,
)
from streamsvm.io.read.type_inference import CellCounts, detect_decimal_separator, has_date_name
from streamsvm.preprocessing.feature_types import convert_list

_NUMBER_TYPES = frozenset({float, int})


def infer_record_schema(
    head: Iterable[Record],
    options: ReadOptions,
    diagnostics: ReadDiagnostics,
    default_target: str | None = None,
    is_table: bool = False,
) -> tuple[Schema, Callable[[Record], Record]]:
    """Infer a schema from the first records.

    Parameters
    ----------
    head
        The first records, flattened.
    options
        The options for reading the source.
    diagnostics
        Receives the warnings.
    default_target
        The target column, if neither `options` nor the learned schema names one.
    is_table
        Whether all records have the same fields, so that `head` shows every column.

    Returns
    -------
    schema
        The role and type of each column.
    convert
        The result of `build_record_converter` for that schema.
    """
    cell_counts: defaultdict[str, CellCounts] = defaultdict(Counter)
    string_counts: defaultdict[str, CellCounts] = defaultdict(Counter)
    for record in head:
        for name, value in record.items():
            cell = "[]" if type(value) is list else format_cell(value)
            cell_counts[name][cell] += 1
            if isinstance(value, str):
                string_counts[name][cell] += 1
    learned_schema = load_learned_schema(options)
    if learned_schema.owner is not None and not is_table:
        # The owner may be absent from the whole head, and must not become a feature of later rows.
        cell_counts.setdefault(learned_schema.owner, Counter())
    schema = assign_roles(list(cell_counts), options, default_target)
    cell_parser = CellParser(
        options.decimal or detect_decimal_separator(string_counts), schema.missing_markers
    )
    assign_column_types(schema, cell_counts, cell_parser, options, diagnostics)
    if is_table:
        restrict_to_learned_features(schema, options, diagnostics)
        return schema, build_record_converter(schema, cell_parser)
    # A model from Python has no roles, so a target or an id would be a feature. Sparse rows bring new names.
    if (model_features := learned_schema.model_features) and 2 * sum(model_features.values()) >= len(
        model_features
    ):
        ignore_unknown_features(schema, model_features, diagnostics)
    required_names = [name for name, is_required in learned_schema.learned_features.items() if is_required]
    if absent_names := [name for name in required_names if name not in cell_counts]:
        diagnostics.warnings.append(
            f"the first rows lack fields that the model learned from: {format_names(absent_names)}"
        )
    return schema, build_record_converter(schema, cell_parser)


def build_record_converter(schema: Schema, cell_parser: CellParser) -> Callable[[Record], Record]:
    """Return a function that converts each value of a record to its column's type, in place.

    That function removes ignored columns, returns the record, and raises ValueError for an invalid value.
    """
    converters = {
        name: schema.build_converter(name, cell_parser)
        for name in [*schema.column_types, *schema.roles_by_column]
    }
    convert_unknown_field = schema.build_converter(None, cell_parser)
    roles = schema.roles_by_column
    string_fields = get_string_fields(schema)
    date_fields = {name for name, column_type in schema.column_types.items() if column_type == "date"}
    adapter = select_record_adapter(schema)
    format_number = adapter.format_number
    missing_numbers = cell_parser.missing_numbers

    def convert_record(record: Record) -> Record:
        for name in schema.ignored_columns:
            record.pop(name, None)
        size = len(record)
        for name, value in record.items():
            value_type = type(value)
            if value_type is str:
                size += len(value)
                record[name] = convert_cell(name, converters.get(name, convert_unknown_field), value)
            elif value_type in _NUMBER_TYPES:
                if value != value or value in missing_numbers:
                    record[name] = None
                elif name in string_fields:
                    record[name] = format_number(value)
                elif abs(value) > float_info.max:
                    raise ValueError(
                        f"column {quote_value(name)}: {quote_value(value)} is not a finite number"
                    )
                elif name in date_fields:
                    record[name] = _convert_numeric_date(name, value)
            elif value is None:
                continue
            elif value_type is list:
                if name in roles:
                    raise ValueError(
                        f"column {quote_value(name)}: the {roles[name]} must be one value, not a list"
                    )
                record[name] = _validate_list(name, value)
                size += len(record[name])
            elif name in string_fields and not (value_type is bool and adapter.preserves_booleans):
                record[name] = format_cell(value)
            elif isinstance(value, datetime.timedelta):
                record[name] = value.total_seconds()
        if size > MAX_UNCHECKED_CHARACTERS:
            check_expanded_feature_count(record, schema)
        return record

    return convert_record


def get_string_fields(schema: Schema) -> set[str]:
    """Return the fields in which a number is converted to a string: text roles and declared features."""
    return {name for name in schema.roles_by_column if schema.column_types.get(name) == "text"} | set(
        schema.declared_types
    )


def _convert_numeric_date(name: str, number: float) -> datetime.datetime:
    """Convert a `number` in the date column `name`, or raise ValueError unless it is a serial date."""
    if not has_date_name(name) or (timestamp := convert_serial_date(number)) is None:
        raise InvalidFieldError(
            f"column {quote_value(name)}: {quote_value(number)} is not a date or a time", name
        )
    return timestamp


def _validate_list(name: str, items: Sequence[Any]) -> Sequence[Any]:
    """Return a list of tags, or a finite vector with None for NaN, so that a pending sample is valid JSON."""
    if _NUMBER_TYPES.issuperset(map(type, items)) and math.isfinite(sum(items)):
        return items
    try:
        entries = convert_list(items)
    except TypeError as error:
        raise InvalidFieldError(f"column {quote_value(name)}: {error}", name) from None
    if isinstance(entries, set):
        return items
    if any(map(math.isinf, entries)):
        raise ValueError(f"column {quote_value(name)}: {quote_value(items)} has a number that is not finite")
    return [None if math.isnan(entry) else entry for entry in entries]
