"""Parse the keys and the values of messages, and encode payloads and replies as JSON."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

from streamsvm.errors import InvalidSampleError
from streamsvm.extras import import_optional
from streamsvm.io.read.adapters import flatten_record
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.io.read.formats.json import parse_json_object
from streamsvm.io.read.schema import Record
from streamsvm.streaming.consumer.connect_types import decode_connect_value, has_connect_wrapper

orjson = import_optional("orjson", "kafka")

OPERATION_FIELD = "_op"
# What a parser can raise for arbitrary bytes. Never catch these around a call to a model.
DECODING_ERRORS = (ValueError, TypeError, ArithmeticError, RecursionError)
MAX_MESSAGE_BYTES = 2**20
REGISTRY_HEADER_BYTES = 5  # Schema Registry's wire format: a zero byte, and a 4-byte schema id.

_OPERATION_PATTERN = re.compile(rb"\b_op\b\W*(\w*)")
_STRUCT_PATTERN = re.compile(r"Struct\{(\w+=.*)\}", re.DOTALL)  # From Kafka Connect's StringConverter.
_STRUCT_SEPARATOR_PATTERN = re.compile(r",(?=\w+=)")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0e-\x1f]")
_DELETE_PATTERN = re.compile(rb'"op"\s*:\s*"d"|"__deleted"\s*:\s*"?true')


@dataclass(frozen=True)
class Tombstone:
    """A message with a key and no value, which requests an erasure."""

    key: bytes


@dataclass(frozen=True)
class UnreadableMessage:
    """A message that could not be converted to JSON, and the reason."""

    reason: str
    raw_value: bytes = b""


class InvalidMessageError(InvalidSampleError):
    """An error whose text is also available without the message's contents.

    Parameters
    ----------
    cause
        The description. It must not quote the message, because it is stored as `redacted_message` for the
        dead letter of an erasure.
    *invalid_values
        The offending values, which only the full text quotes.
    """

    def __init__(self, cause: str, *invalid_values: Any) -> None:
        super().__init__(", not ".join([cause, *map(quote_value, invalid_values)]))
        self.redacted_message = cause


def has_registry_header(value: bytes) -> bool:
    """Return whether `value` is in Schema Registry's wire format."""
    return value[:1] == b"\0" and len(value) > REGISTRY_HEADER_BYTES


def has_delete_operation(value: bytes) -> bool:
    """Return whether the JSON `value` contains the operation of Debezium's delete event."""
    return (b'"d"' in value or b'"__deleted"' in value) and _DELETE_PATTERN.search(value) is not None


def check_message_size(value: bytes) -> None:
    """Raise InvalidMessageError if `value` is longer than `MAX_MESSAGE_BYTES`."""
    if len(value) > MAX_MESSAGE_BYTES:
        raise InvalidMessageError(
            f"the message has {len(value):,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}"
        )


def unwrap_connect_payload(message: Record) -> Any:
    """Return the payload of a `message` with Kafka Connect's wrapper, with dates and decimals decoded."""
    return decode_connect_value(message["payload"], message["schema"], _convert_to_json_type)


def parse_nested_json(value: bytes, flatten: Callable[[Record], Record] = flatten_record) -> Record:
    """Parse `value` like a line of a JSON Lines file, with nested fields, NaN and detailed errors."""
    if has_registry_header(value):
        raise InvalidMessageError(
            "the message starts with a zero byte, as Schema Registry's do: give --schema-registry"
        )
    try:
        record = parse_json_object(value.decode("utf-8-sig"), flatten)
    except UnicodeDecodeError as error:
        raise InvalidMessageError(f"the message is not UTF-8 text, at byte {error.start + 1}") from None
    if record is None:
        raise ValueError("the message is empty")
    return record


def decode_key_text(key: bytes) -> str:
    """Return a message's `key` as text. Raise InvalidMessageError if it is not UTF-8, or has a schema id."""
    with suppress(UnicodeDecodeError):
        if not has_registry_header(key):
            return key.decode()
    raise InvalidMessageError(
        "the tombstone's key is not text; one from Schema Registry needs --schema-registry"
    )


def parse_key(key: bytes) -> str | Record:
    """Return the text of a message's `key`, or its fields. A malformed or binary key has no fields.

    >>> parse_key(b"ann"), parse_key(b'"ann"'), parse_key(b'{"payment": 7}'), parse_key(b"Struct{id=1}")
    ('ann', 'ann', {'payment': 7}, {'id': '1'})
    """
    text = decode_key_text(key)
    stripped = text.strip()
    try:
        if stripped.startswith("{") and ":" in stripped:
            record = parse_nested_json(key, lambda record: record)
            payload = unwrap_connect_payload(record) if has_connect_wrapper(record) else record
            if type(payload) in (int, str):
                return str(payload)
            return flatten_record(payload) if type(payload) is dict else {}
        if len(stripped) > 1 and stripped[0] == stripped[-1] == '"':
            return str(json.loads(stripped))
    except DECODING_ERRORS:
        return {}
    if match := _STRUCT_PATTERN.fullmatch(stripped):
        return dict(field.split("=", 1) for field in _STRUCT_SEPARATOR_PATTERN.split(match[1]))
    return {} if _CONTROL_CHARACTER_PATTERN.search(text) else text


def may_be_erasure(value: Any, raw: bytes) -> bool:
    """Return whether the rejected message `value`, encoded as `raw`, may have been intended as an erasure.

    An unknown operation counts as one.
    """
    if isinstance(value, Tombstone) or (raw[:1] == b"\0" and b"forget" in raw) or has_delete_operation(raw):
        return True
    return any(name not in (b"label", b"relabel") for name in _OPERATION_PATTERN.findall(raw))


def encode_payload(value: Any) -> bytes:
    """Encode a message's `value` as bytes. Text is encoded as UTF-8, and other objects as JSON."""
    if value is None or isinstance(value, Tombstone):
        return b""
    if isinstance(value, UnreadableMessage):
        return value.raw_value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return (value if isinstance(value, str) else json.dumps(value, default=_convert_to_json_type)).encode()


def _convert_to_json_type(value: Any) -> Any:
    """Convert a `value` that `json.dumps` does not support to one that it does."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, bytes):
        return value.hex()
    for method in ("isoformat", "tolist"):  # Dates, and NumPy's values.
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"a message cannot hold a {type(value).__name__}")


def encode_reply(reply: Mapping[str, Any]) -> bytes:
    """Encode `reply` as JSON."""
    try:
        return orjson.dumps(reply)  # type: ignore[no-any-return]
    except TypeError:  # orjson rejects integers of over 64 bits, and unpaired surrogates.
        return encode_payload(reply)
