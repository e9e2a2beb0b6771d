"""Deserialize messages of other formats to JSON, with a schema registry or a user-defined function."""

import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from streamsvm.streaming.consumer.payloads import (
    DECODING_ERRORS,
    OPERATION_FIELD,
    UnreadableMessage,
    check_message_size,
    encode_payload,
    has_delete_operation,
)


class DecodingInterruptedError(Exception):
    """A shutdown was requested while the consumer was waiting for the schema registry."""


def may_contain_erasure_keyword(value: bytes) -> bool:
    """Return whether `value` contains "forget", Debezium's delete, or a JSON escape that could hide one."""
    return b"forget" in value or b"\\u00" in value or has_delete_operation(value)


class MessageFormat(Protocol):
    """A serialization format other than plain JSON."""

    def extract_encoded(self, message: Any, data: bytes, is_key: bool) -> bytes | None:
        """Return the input of `decode` for `data`, the key or the value of `message`, or None for JSON."""

    def is_change_event(self, value: bytes) -> bool:
        """Return whether `value` is Debezium's envelope or, if its schema is unknown, may be a delete."""

    def may_be_erasure(self, value: bytes) -> bool:
        """Return False only if `value` is certainly not an erasure. This must not decode it."""

    def decode(self, value: bytes) -> Any:
        """Return the decoded `value`, or raise ValueError if it is invalid."""


class CustomFormat:
    """A format that a user-defined function decodes.

    Parameters
    ----------
    name
        `MODULE:FUNCTION`. The function takes a message's bytes, and returns a dict or JSON.
    """

    def __init__(self, name: str) -> None:
        # Like `python -m`, search the working directory, but last, so that it shadows no installed module.
        sys.path.append(str(Path.cwd()))
        try:
            self._decode_function: Callable[[bytes], Any] = pkgutil.resolve_name(name)
        except Exception as error:
            raise ValueError(f"--decoder {name} cannot be loaded as MODULE:FUNCTION: {error}") from None
        if not callable(self._decode_function):
            raise ValueError(f"--decoder {name} is not a function; write MODULE:FUNCTION")

    def extract_encoded(self, message: Any, data: bytes, is_key: bool) -> bytes | None:
        return None if is_key else data

    def is_change_event(self, value: bytes) -> bool:
        return False

    def may_be_erasure(self, value: bytes) -> bool:
        return True

    def decode(self, value: bytes) -> Any:
        try:
            return self._decode_function(value)
        except (ConnectionError, TimeoutError, MemoryError, ImportError) as error:
            # These errors come from the environment, so the message must not become a dead letter.
            raise OSError(f"the decoder cannot continue: {error!r}") from None
        except Exception as error:
            raise ValueError(f"the decoder raised {error!r}") from None


class Deserializer:
    """Converts the keys and the values of Kafka messages to JSON bytes.

    Parameters
    ----------
    format
        The messages' format. If None, they are returned unchanged.
    """

    def __init__(self, format: MessageFormat | None = None) -> None:
        self._format = format

    def deserialize_value(self, message: Any) -> bytes | UnreadableMessage | None:
        """Return the value of `message` as JSON bytes or an `UnreadableMessage`, or None if it has none."""
        value: bytes | None = message.value()
        if self._format is None or value is None:
            return value
        if (encoded := self._format.extract_encoded(message, value, is_key=False)) is None:
            return value
        try:
            check_message_size(value)
            return encode_payload(_drop_null_operation(self._format.decode(encoded)))
        except DECODING_ERRORS as error:
            # A change event may be a delete, whose row a dead letter must not quote.
            return UnreadableMessage(str(error), b"" if self._format.is_change_event(encoded) else value)

    def deserialize_key(self, message: Any) -> bytes | None:
        """Return the key of `message`, decoded if it is valid in Schema Registry's wire format."""
        key: bytes | None = message.key()
        if key is None or self._format is None:
            return key
        if (encoded := self._format.extract_encoded(message, key, is_key=True)) is None:
            return key
        try:
            return encode_payload(self._format.decode(encoded))
        except DECODING_ERRORS:
            return encoded

    def may_be_erasure(self, message: Any) -> bool:
        """Return False if `message` is certainly not an erasure, so that the scanner need not decode it."""
        value: bytes | None = message.value()
        if value is None:
            return True
        if self._format is None or (encoded := self._format.extract_encoded(message, value, False)) is None:
            return may_contain_erasure_keyword(value)
        return self._format.may_be_erasure(encoded)


def _drop_null_operation(decoded: Any) -> Any:
    """Remove a null operation field, which an event has if its schema also describes commands."""
    if isinstance(decoded, Mapping) and decoded.get(OPERATION_FIELD, "") is None:
        return {name: value for name, value in decoded.items() if name != OPERATION_FIELD}
    return decoded
