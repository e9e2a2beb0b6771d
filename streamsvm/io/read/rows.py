"""Splitting of records into the arguments of `learn_one`, and merging of the spellings of a label."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from streamsvm.errors import InvalidSampleError
from streamsvm.io.read.cells import BOOLEAN_LITERALS, format_cell, parse_date_cell
from streamsvm.io.read.diagnostics import ReadDiagnostics, quote_value
from streamsvm.io.read.schema import Record, RecordStream, Schema
from streamsvm.preprocessing.dates import DateOrder
from streamsvm.preprocessing.labels import INTEGER_PATTERN, MAX_CLASSES, normalize_label

# The features, the target or None, the keyword arguments for `learn_one` (w, id, owner, t), and the line
# number. A named tuple would add about 10% to the time to read a row.
Row = tuple[Record, Any, Mapping[str, Any], int]

_NO_KEYWORDS: Mapping[str, Any] = {}
_INTEGER_ID_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,30}")
_MAX_CACHED_SPELLINGS = 16 * MAX_CLASSES


def compute_label_key(label: Any) -> str:
    """Return a key that is equal for all spellings of `label`.

    Examples
    --------
    >>> [compute_label_key(label) for label in (True, "TRUE", 1, "1.0", "High.", "007")]
    ['true', 'true', '1', '1', 'high', '007']
    """
    return normalize_label(format_cell(label))


class LabelNormalizer:
    """A mapping from each label to the first spelling of its class.

    Parameters
    ----------
    classes
        The known classes. New classes are appended to this list, up to `MAX_CLASSES`.
    warn
        Receives a message when a label is merged with a different spelling, except for booleans and integers.
    """

    def __init__(self, classes: list[Any], warn: Callable[[str], object]) -> None:
        self._classes = classes
        self._warn = warn
        self._class_by_spelling = {label: label for label in classes}
        self._class_by_key = {compute_label_key(label): label for label in reversed(classes)}

    def find_class(self, label: Any) -> Any:
        """Return the class of `label`, or `label` itself if it is new, without registering it."""
        if label in self._class_by_spelling:
            return self._class_by_spelling[label]
        return self._class_by_key.get(compute_label_key(label), label)

    def normalize_label(self, label: Any) -> Any:
        """Return the class of `label`, and register it if it is new."""
        try:
            return self._class_by_spelling[label]
        except KeyError:
            pass
        if label is None:
            return None
        key = compute_label_key(label)
        if key not in self._class_by_key:
            if len(self._classes) >= MAX_CLASSES:
                return label
            self._class_by_key[key] = label
            self._classes.append(label)
        class_label = self._class_by_key[key]
        if len(self._class_by_spelling) < _MAX_CACHED_SPELLINGS:
            self._class_by_spelling[label] = class_label
            if class_label != label and key not in BOOLEAN_LITERALS and not INTEGER_PATTERN.fullmatch(key):
                self._warn(
                    f"the label {quote_value(label)} is merged with {quote_value(class_label)}; "
                    "pass --categorical for the target to keep them distinct"
                )
        return class_label


def has_equivalent_labels(labels: Iterable[Any]) -> bool:
    """Return whether two distinct `labels` are spellings of the same class."""
    distinct = set(labels)
    return len(set(map(compute_label_key, distinct))) < len(distinct)


def split_record(record: Record, schema: Schema, line: int = 0) -> Row:
    """Remove the columns that have a role from `record`, and return the row whose features are the rest.

    Raises
    ------
    InvalidSampleError
        If the id, the time or the weight is missing or invalid.
    """
    target = record.pop(schema.target, None)  # type: ignore[arg-type]
    if type(target) is float:
        # 1, 1.0 and +1 are one class.
        if target.is_integer():
            target = int(target)
        elif math.isnan(target):
            target = None
    if schema.id is None and schema.time is None and schema.weight is None and schema.owner is None:
        return record, target, _NO_KEYWORDS, line
    keywords = {}
    if schema.id is not None:
        keywords["id"] = parse_id(record.pop(schema.id, None))
    if schema.owner is not None and (owner := record.pop(schema.owner, None)) is not None:
        keywords["owner"] = parse_id(owner)
    if schema.time is not None:
        keywords["t"] = _parse_time(record.pop(schema.time, None), schema.date_order)
    if schema.weight is not None:
        weight = record.pop(schema.weight, None)
        # A row without a label is not learned, so it needs no weight.
        if weight is not None or target is not None:
            keywords["w"] = _parse_weight(weight)
    return record, target, keywords, line


def split_records(record_stream: RecordStream, diagnostics: ReadDiagnostics) -> Iterator[Row]:
    """Yield each record as a row with a normalized label, and report invalid ones to `diagnostics`."""
    schema = record_stream.schema
    target = schema.target or ""
    has_non_numeric_labels = schema.classes or schema.column_types.get(target, "number") != "number"
    normalizes_labels = (
        has_non_numeric_labels and target not in schema.declared_types and not schema.is_regression
    )
    normalizer = LabelNormalizer(schema.classes, diagnostics.warnings.append)
    for record, line in record_stream.records:
        if normalizes_labels and target in record:
            record[target] = normalizer.normalize_label(record[target])
        try:
            row = split_record(record, schema, line)
        except ValueError as error:
            diagnostics.reject_row(line, error)
        else:
            yield row


def parse_id(value: Any) -> Any:
    """Convert an id or an owner to an int if it is a plain integer: "7" is 7, but "007" is text."""
    if value is None:
        raise InvalidSampleError("the id is missing")
    return int(value) if isinstance(value, str) and _INTEGER_ID_PATTERN.fullmatch(value) else value


def _parse_time(value: Any, order: DateOrder | None) -> Any:
    """Parse a string in the time column as a datetime, and return any other non-missing value unchanged."""
    if value is None:
        raise InvalidSampleError("the time is missing")
    if not isinstance(value, str):
        return value
    try:
        return datetime.fromisoformat(value)
    except ValueError:
        try:
            timestamp = parse_date_cell(value, order)
        except ValueError as error:
            raise InvalidSampleError(str(error)) from None
    if not isinstance(timestamp, datetime):
        raise InvalidSampleError(
            f"the time {quote_value(value)} is neither a number nor a date, such as 2024-01-31 09:30:00"
        )
    return timestamp


def _parse_weight(value: Any) -> float:
    """Return a sample weight as a nonnegative float."""
    if not isinstance(value, int | float) or not value >= 0:
        raise InvalidSampleError(
            f"the weight must be a number that is not negative, not {quote_value(value)}"
        )
    return float(value)
