"""Convert Debezium's change events to events, replacements and erasures."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from streamsvm.io.read.adapters import flatten_record
from streamsvm.io.read.schema import Record, Schema
from streamsvm.streaming.consumer.connect_types import has_connect_wrapper
from streamsvm.streaming.consumer.payloads import OPERATION_FIELD, InvalidMessageError, unwrap_connect_payload

_ROW_OPERATIONS = ("c", "r", "u", "d")  # Create, snapshot read, update and delete.
_TRUNCATE_OPERATION = "t"
DELETED_FIELD = "__deleted"  # The transformation ExtractNewRecordState adds it to the row of a change event.
# PostgreSQL omits a large value that an update does not change.
_UNAVAILABLE_VALUE = "__debezium_unavailable_value"
_ROW_PREFIXES = ("payload.after.", "after.", "payload.")


@dataclass(frozen=True)
class RowChange:
    """The operation of a record that is the current version of a table's row.

    Attributes
    ----------
    is_update
        Whether the row was updated. Otherwise it was created, or read by a snapshot.
    previous_id
        The row's id before the update, if the change event has it.
    has_same_features
        Whether the change event shows that at most the label and ignored columns have changed.
    """

    is_update: bool = False
    previous_id: Any = None
    has_same_features: bool = False


def find_row_prefix(field_names: Iterable[str]) -> str:
    """Return the path of the row in a change event if `field_names` include that path, or else "".

    >>> find_row_prefix(["after.fraud"]), find_row_prefix(["fraud"])
    ('after.', '')
    """
    names = list(field_names)
    return next((prefix for prefix in _ROW_PREFIXES if any(name.startswith(prefix) for name in names)), "")


def convert_extracted_row(row: Record, id_field: str | None) -> Record:
    """Return the erasure for a `row` whose `DELETED_FIELD` is true, and otherwise the row without it."""
    if row.pop(DELETED_FIELD) not in (True, "true"):
        return row
    if id_field is None or row.get(id_field) is None:
        raise InvalidMessageError("the Debezium delete has no id: --id must name the table's primary key")
    return {OPERATION_FIELD: "forget", id_field: row[id_field]}


def _is_change_event(record: Record) -> bool:
    """Return whether `record` is Debezium's envelope. A converter may omit its null fields."""
    if record.get("op") not in (*_ROW_OPERATIONS, _TRUNCATE_OPERATION):
        return False
    rows = [row for name in ("before", "after") if (row := record.get(name)) is not None]
    if rows:
        return all(type(row) is dict for row in rows)
    return type(source := record.get("source")) is dict and "connector" in source


class ChangeEventAdapter:
    """Flattens a nested message. Of a change event, it keeps only the row's columns.

    Parameters
    ----------
    schema
        The topic's schema. If it names fields by their path, such as "after.fraud", so do the records.
    flatten
        Converts a nested record to one without nested objects.
    """

    def __init__(self, schema: Schema, flatten: Callable[[Record], Record]) -> None:
        self._schema = schema
        self._flatten = flatten
        self._prefix = find_row_prefix(schema.roles_by_column or [*schema.column_types])

    def flatten_message(self, message: Record) -> Record:
        """Return the fields of `message`. A change event has "forget" or a `RowChange` as its operation."""
        is_wrapped = has_connect_wrapper(message)
        payload = unwrap_connect_payload(message) if is_wrapped else message
        if type(payload) is not dict:
            return self._flatten(message)
        if _is_change_event(payload):
            return self._convert_change_event(payload)
        if is_wrapped and self._prefix == "payload.":
            return self._flatten({"payload": payload})
        return self._flatten(payload)

    def _flatten_row(self, row: Record | None) -> Record:
        """Return the columns of `row` under the names that the schema uses."""
        return {self._prefix + name: value for name, value in self._flatten(row or {}).items()}

    def _convert_change_event(self, envelope: Record) -> Record:
        """Return the erasure for a delete, and otherwise the new row with its `RowChange`."""
        schema, operation = self._schema, envelope["op"]
        if operation == _TRUNCATE_OPERATION:
            raise InvalidMessageError("a Debezium truncate names no row, so no sample is erased")
        if schema.id is None and operation in ("u", "d"):
            raise InvalidMessageError("a Debezium update or delete needs an id: name its column with --id")
        if operation == "d":
            # Only the id is used, because an owner would erase that owner's other rows too.
            id = self._flatten_row(envelope.get("before")).get(schema.id or "")
            if id is None or id == _UNAVAILABLE_VALUE:
                raise InvalidMessageError(
                    "the Debezium delete has no id in 'before': --id must name the table's primary key"
                )
            return {OPERATION_FIELD: "forget", schema.id or "": id}
        if envelope.get("after") is None:
            raise InvalidMessageError(f"the Debezium event with op={operation!r} has no row in 'after'")
        previous_row, row = (self._flatten_row(envelope.get(name)) for name in ("before", "after"))
        for name, value in row.items():
            if value == _UNAVAILABLE_VALUE:
                row[name] = None if previous_row.get(name) == value else previous_row.get(name)
        compared_names = (row.keys() | previous_row.keys()) - {schema.target, *schema.ignored_columns}
        has_same_features = all(row.get(name) == previous_row.get(name) for name in compared_names)
        if schema.time is not None and schema.time not in row:  # Such as "source.ts_ms", the commit time.
            metadata = flatten_record({name: envelope.get(name) for name in ("source", "ts_ms")})
            row[schema.time] = metadata.get(schema.time.removeprefix("payload."))
        previous_id = previous_row.get(schema.id or "")
        row[OPERATION_FIELD] = RowChange(
            operation == "u", previous_id if type(previous_id) in (int, str) else None, has_same_features
        )
        return row
