"""Register the logical types that fastavro lacks: nanosecond timestamps, and those of Debezium."""

import json
from typing import Any

from streamsvm.extras import import_optional
from streamsvm.streaming.consumer.connect_types import (
    LOGICAL_TYPE_CONVERTERS,
    convert_logical_type,
    convert_unix_nanoseconds,
)

avro_reader = import_optional("fastavro.read", "registry")


def register_logical_readers() -> None:
    """Add the readers to fastavro's global table, without replacing any."""
    readers = {
        "long-timestamp-nanos": lambda value, *_: convert_unix_nanoseconds(value),
        "long-local-timestamp-nanos": lambda value, *_: convert_unix_nanoseconds(value).replace(tzinfo=None),
    }
    for name in LOGICAL_TYPE_CONVERTERS:
        for avro_type in ("int", "long", "record"):
            readers[f"{avro_type}-{name}"] = lambda value, *_, name=name: convert_logical_type(name, value)
    for key, reader in readers.items():
        avro_reader.LOGICAL_READERS.setdefault(key, reader)


def declare_connect_types(schema_text: str) -> str:
    """Return the Avro schema `schema_text`, with each known "connect.name" as a logical type."""

    def declare_type(node: dict[str, Any]) -> dict[str, Any]:
        name = node.get("connect.name")
        is_known = isinstance(name, str) and name in LOGICAL_TYPE_CONVERTERS
        return {"logicalType": name} | node if is_known else node

    if "connect.name" not in schema_text:
        return schema_text
    return json.dumps(json.loads(schema_text, object_hook=declare_type))
