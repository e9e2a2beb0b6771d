"""Decode Protobuf messages with classes that are built from the registry's descriptors."""

import datetime
import io
from collections.abc import Callable, Mapping
from typing import Any

from streamsvm.extras import import_optional
from streamsvm.streaming.consumer.connect_types import convert_unix_nanoseconds, convert_unscaled_decimal
from streamsvm.streaming.consumer.decoder import OPERATIONS
from streamsvm.streaming.consumer.payloads import OPERATION_FIELD

confluent_protobuf = import_optional("confluent_kafka.schema_registry.protobuf", "registry")
confluent_serde = import_optional("confluent_kafka.schema_registry.serde", "registry")
descriptor_pool = import_optional("google.protobuf.descriptor_pool", "registry")
json_format = import_optional("google.protobuf.json_format", "registry")
message_factory = import_optional("google.protobuf.message_factory", "registry")

_WRAPPERS_FILE = "google/protobuf/wrappers.proto"


def _convert_date(date: Any) -> datetime.date | None:
    """Convert a `google.type.Date`. A partial date has zeros, and is missing if its year is 0."""
    return datetime.date(date.year, date.month or 1, date.day or 1) if date.year else None


# The converter of each message type that represents one value, by the type's name.
_WELL_KNOWN_TYPE_CONVERTERS: Mapping[str, Callable[[Any], Any]] = {
    "google.protobuf.Timestamp": lambda time: convert_unix_nanoseconds(time.seconds * 10**9 + time.nanos),
    "google.protobuf.Duration": lambda duration: duration.seconds + duration.nanos / 1e9,
    "google.protobuf.Struct": json_format.MessageToDict,
    "google.protobuf.Value": json_format.MessageToDict,
    "google.protobuf.ListValue": json_format.MessageToDict,
    "google.type.Date": _convert_date,
    "google.type.TimeOfDay": lambda time: datetime.time(
        time.hours % 24, time.minutes, min(time.seconds, 59), time.nanos // 1000
    ),
    "confluent.type.Decimal": lambda decimal: convert_unscaled_decimal(decimal.value, decimal.scale),
}


class ProtobufSchemaDecoder:
    """Decodes the messages of one Protobuf schema, which can define several message types.

    Parameters
    ----------
    schema
        The schema, in the registry's "serialized" format.
    client
        The registry client, which fetches the schemas that `schema` references.

    Attributes
    ----------
    field_names
        The names of the fields of all message types of the schema.
    """

    def __init__(self, schema: Any, client: Any) -> None:
        # `ProtobufDeserializer` needs a message class, and has no public method that builds one.
        self._pool = descriptor_pool.DescriptorPool()
        confluent_protobuf._init_pool(self._pool)
        confluent_protobuf._resolve_named_schema(schema, client, self._pool)
        self._file = confluent_protobuf._str_to_proto("default", schema.schema_str)
        self._pool.Add(self._file)
        self._deserializers: dict[tuple[int, ...], Callable[[bytes], Any]] = {}  # By message indexes.
        self.field_names = _collect_field_names(self._file.message_type)

    def __call__(self, value: bytes) -> Any:
        """Decode `value`, which is in Schema Registry's wire format."""
        schema_id = confluent_serde.SchemaId("PROTOBUF")
        schema_id.from_bytes(io.BytesIO(value))
        indexes = tuple(schema_id.message_indexes)
        if indexes not in self._deserializers:
            message_class = message_factory.GetMessageClass(self._find_descriptor(indexes))
            self._deserializers[indexes] = confluent_protobuf.ProtobufDeserializer(message_class)
        return _convert_message(self._deserializers[indexes](value))

    def _find_descriptor(self, indexes: tuple[int, ...]) -> Any:
        """Return the descriptor of the message type at the path `indexes` through the nested types."""
        names, message_types = [self._file.package], self._file.message_type
        for index in indexes:
            if not 0 <= index < len(message_types):
                raise ValueError(f"the schema has no message type at the indexes {list(indexes)}")
            names.append(message_types[index].name)
            message_types = message_types[index].nested_type
        return self._pool.FindMessageTypeByName(".".join(filter(None, names)))


def _collect_field_names(message_types: Any) -> set[str]:
    """Return the field names of `message_types` and of their nested types."""
    names: set[str] = set()
    for message_type in message_types:
        names |= {field.name for field in message_type.field} | _collect_field_names(message_type.nested_type)
    return names


def _convert_message(message: Any) -> Any:
    """Convert `message` to a dict, or to one value if it has a well-known type.

    Unlike `MessageToDict`, this keeps 64-bit integers as numbers. A field without presence is never
    missing, because proto3 does not write a zero.
    """
    descriptor = message.DESCRIPTOR
    if converter := _WELL_KNOWN_TYPE_CONVERTERS.get(descriptor.full_name):
        return converter(message)
    if descriptor.file.name == _WRAPPERS_FILE:
        return message.value
    record = {}
    for field in descriptor.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if not field.is_repeated:
            converted = _convert_value(field, value)
            # An event leaves the operation at its zero value.
            if value or field.name != OPERATION_FIELD or converted in OPERATIONS:
                record[field.name] = converted
        elif isinstance(value, Mapping):
            value_field = field.message_type.fields_by_name["value"]
            # The order of a map's entries differs between processes.
            record[field.name] = {str(key): _convert_value(value_field, value[key]) for key in sorted(value)}
        elif value:
            record[field.name] = [_convert_value(field, item) for item in value]
    return record


def _convert_value(field: Any, value: Any) -> Any:
    """Convert one `value` of `field`. An enum's number becomes its name, so that it is a category."""
    if field.message_type is not None:
        return _convert_message(value)
    if field.enum_type is not None:
        enum_value = field.enum_type.values_by_number.get(value)
        return f"{field.enum_type.name}({value})" if enum_value is None else enum_value.name
    return value
