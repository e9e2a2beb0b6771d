"""Decode Avro, Protobuf and JSON Schema messages with confluent-kafka's Schema Registry deserializers."""

import functools
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple

from streamsvm.extras import import_optional
from streamsvm.streaming.consumer.debezium import DELETED_FIELD
from streamsvm.streaming.consumer.payloads import OPERATION_FIELD, REGISTRY_HEADER_BYTES, has_registry_header
from streamsvm.streaming.consumer.replies import logger
from streamsvm.streaming.kafka.avro_types import declare_connect_types, register_logical_readers
from streamsvm.streaming.kafka.clients import ClientFactory
from streamsvm.streaming.kafka.protobuf import ProtobufSchemaDecoder
from streamsvm.streaming.kafka.serdes import DecodingInterruptedError, may_contain_erasure_keyword

registry = import_optional("confluent_kafka.schema_registry", "registry")
avro = import_optional("confluent_kafka.schema_registry.avro", "registry")
json_schema = import_optional("confluent_kafka.schema_registry.json_schema", "registry")

_NOT_FOUND_ERROR_CODES = range(40401, 40404)  # The registry's codes for a subject, a version and a schema.
_ACCESS_DENIED_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
# A proxy answers 404 while the registry behind it restarts.
_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.NOT_FOUND, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_MAX_SCHEMA_ID = 2**31 - 1  # The registry's ids are Java integers.
# Debezium's operation "d", with the length prefix of Protobuf or of Avro.
_BINARY_DELETE_PATTERN = re.compile(rb"[\x01\x02]d")
_GUID_MAGIC_BYTE = b"\1"
_GUID_HEADER_BYTES = 17
_ENVELOPE_FIELDS = ("op", "before", "after")
_RETRY_INTERVAL_SECONDS = 1.0
_DEFAULT_SETTINGS = {"timeout": 5.0, "max.retries": 0}
_NUMERIC_SETTINGS = ("timeout", "cache.capacity", "max.retries", "retries.wait.ms", "retries.max.wait.ms")
# Decoding needs only the writer's schema, which is found by id.
_NO_SUBJECT_LOOKUP_SETTINGS = {"subject.name.strategy": lambda context, name: None}


class RejectedRequestError(OSError):
    """The registry rejects a request for a reason that neither a retry nor another message would change."""


class _WriterSchema(NamedTuple):
    """A schema's decoding function, and whether its messages can be commands or Debezium's change events."""

    decode: Callable[[bytes], Any]
    has_operation: bool
    is_envelope: bool


@functools.lru_cache(maxsize=1024)  # A deserializer requests the schema for each message.
def _declare_logical_types(schema: Any) -> Any:
    """Return `schema`, with the types of Kafka Connect as logical types if it is an Avro schema."""
    if (schema.schema_type or "AVRO") != "AVRO" or "connect.name" not in schema.schema_str:
        return schema
    return registry.Schema(declare_connect_types(schema.schema_str), "AVRO", schema.references)


class _RetryingRegistryClient(registry.SchemaRegistryClient):  # type: ignore[name-defined]
    """A registry client that retries every failure except an unknown schema and a rejected request."""

    def __init__(self, settings: dict[str, Any], clients: ClientFactory, stop_event: threading.Event) -> None:
        super().__init__(settings)
        self._clients = clients
        self._stop_event = stop_event

    def get_schema(self, *args: Any, **kwargs: Any) -> Any:
        """Fetch a schema by its id, with retries."""
        return _declare_logical_types(self._call_with_retries(super().get_schema, args, kwargs))

    def get_schema_by_guid(self, *args: Any, **kwargs: Any) -> Any:
        """Fetch a schema by its GUID, with retries."""
        return _declare_logical_types(self._call_with_retries(super().get_schema_by_guid, args, kwargs))

    def get_version(self, *args: Any, **kwargs: Any) -> Any:
        """Fetch a schema that another schema references, with retries."""
        return self._call_with_retries(super().get_version, args, kwargs)

    def _call_with_retries(
        self, request: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call `request` until it succeeds, fails permanently, or a shutdown is requested."""
        attempt = 0
        while True:
            attempt += 1
            try:
                return request(*args, **kwargs)
            except Exception as error:
                cause = self._clients.redact_secrets(str(error))[:300]
                error_code, status = getattr(error, "error_code", None), getattr(error, "http_status_code", 0)
                if error_code in _NOT_FOUND_ERROR_CODES:
                    raise ValueError(f"the schema registry lacks the message's schema: {cause}") from None
                if status in _ACCESS_DENIED_STATUSES:
                    raise PermissionError(f"the schema registry denies access: {cause}") from None
                # The registry's own code 404 means that it has no such endpoint.
                if error_code == HTTPStatus.NOT_FOUND or (
                    400 <= status < 500 and status not in _TRANSIENT_CLIENT_STATUSES
                ):
                    raise RejectedRequestError(
                        f"the schema registry rejects the request; check --schema-registry: {cause}"
                    ) from None
            if attempt & (attempt - 1) == 0:  # Log only when `attempt` is a power of two.
                logger.warning("waiting for the schema registry: %s", cause)
            if self._stop_event.wait(_RETRY_INTERVAL_SECONDS):
                raise DecodingInterruptedError


class SchemaRegistryFormat:
    """Avro, Protobuf and JSON Schema messages, with the schema id in a prefix or in a record header.

    A message without a schema id is parsed as JSON, so that an erasure can be sent manually.

    Parameters
    ----------
    url
        The registry's URL.
    clients
        Provides the registry's settings, and redacts secrets from messages.
    stop_event
        Interrupts the retries when it is set.
    """

    def __init__(self, url: str, clients: ClientFactory, stop_event: threading.Event) -> None:
        user_settings = {**clients.registry_settings, "url": url}
        clients.register_url_passwords(url)
        try:
            settings = (
                _DEFAULT_SETTINGS
                | user_settings
                | {key: float(user_settings[key]) for key in user_settings.keys() & _NUMERIC_SETTINGS}
            )
            self._client = _RetryingRegistryClient(settings, clients, stop_event)
        except (ValueError, TypeError, OSError) as error:
            raise ValueError(
                f"the schema registry's settings are invalid: {clients.redact_secrets(str(error))}"
            ) from None
        register_logical_readers()
        self._deserializers: Mapping[str, Callable[[bytes], Any]] = {
            "AVRO": avro.AvroDeserializer(self._client, conf=_NO_SUBJECT_LOOKUP_SETTINGS),
            # Validation would fetch any URL that a schema references. The decoder checks each field later.
            "JSON": json_schema.JSONDeserializer(
                None,
                schema_registry_client=self._client,
                conf=_NO_SUBJECT_LOOKUP_SETTINGS | {"validate": False},
            ),
        }
        self._schemas: dict[bytes, _WriterSchema] = {}  # By the magic byte and the id or the GUID.

    def extract_encoded(self, message: Any, data: bytes, is_key: bool) -> bytes | None:
        header_name = "__key_schema_id" if is_key else "__value_schema_id"
        for name, schema_id in reversed(message.headers() or ()):
            if name == header_name and schema_id:
                # The header has the layout of a prefix. If it is truncated, `data` must not complete it.
                is_complete = len(schema_id) >= _get_prefix_size(schema_id)
                return bytes(schema_id) + data if is_complete else bytes(schema_id)
        return data if has_registry_header(data) else None

    def _get_schema(self, value: bytes) -> _WriterSchema:
        """Return the schema that the prefix of `value` identifies, fetching it on first use."""
        prefix = value[: _get_prefix_size(value)]
        if prefix not in self._schemas:
            self._schemas[prefix] = self._load_schema(prefix)
        return self._schemas[prefix]

    def _fetch_schema(self, prefix: bytes, schema_format: str | None = None) -> Any:
        """Fetch the schema whose id or GUID follows the magic byte in `prefix`."""
        if prefix[:1] == _GUID_MAGIC_BYTE and len(prefix) == _GUID_HEADER_BYTES:
            return self._client.get_schema_by_guid(str(uuid.UUID(bytes=prefix[1:])), schema_format)
        if prefix[0] != 0 or len(prefix) != REGISTRY_HEADER_BYTES:
            raise ValueError("the message's schema id header has neither an id nor a GUID")
        if (schema_id := int.from_bytes(prefix[1:])) > _MAX_SCHEMA_ID:
            raise ValueError(f"the message's schema id is {schema_id}, over the limit of {_MAX_SCHEMA_ID}")
        return self._client.get_schema(schema_id, None, schema_format)

    def _load_schema(self, prefix: bytes) -> _WriterSchema:
        """Fetch the schema of `prefix`, and select its deserializer."""
        schema = self._fetch_schema(prefix)
        schema_type = schema.schema_type or "AVRO"
        if schema_type == "PROTOBUF":
            with _report_as_invalid("the message's PROTOBUF schema cannot be loaded"):
                decoder = ProtobufSchemaDecoder(self._fetch_schema(prefix, "serialized"), self._client)
            names = decoder.field_names
            return _WriterSchema(decoder, OPERATION_FIELD in names, names.issuperset(_ENVELOPE_FIELDS))
        if schema_type not in self._deserializers:
            raise ValueError(
                f"the message's schema is {schema_type}, not Avro, Protobuf or JSON Schema: give --decoder"
            )
        # With an Avro enum, "forget" is not in the message. With a reference, the field is not in the schema.
        has_operation = any(name in schema.schema_str for name in (OPERATION_FIELD, DELETED_FIELD)) or bool(
            schema.references
        )
        is_envelope = all(f'"{name}"' in schema.schema_str for name in _ENVELOPE_FIELDS)
        return _WriterSchema(self._deserializers[schema_type], has_operation, is_envelope)

    def may_be_erasure(self, value: bytes) -> bool:
        try:
            schema = self._get_schema(value)
        except ValueError:
            return False
        return schema.has_operation or schema.is_envelope or may_contain_erasure_keyword(value)

    def is_change_event(self, value: bytes) -> bool:
        try:
            return self._get_schema(value).is_envelope
        except ValueError:
            return _BINARY_DELETE_PATTERN.search(value, _get_prefix_size(value)) is not None

    def decode(self, value: bytes) -> Any:
        schema = self._get_schema(value)
        with _report_as_invalid("the message does not match its schema"):
            return schema.decode(value)


def _get_prefix_size(value: bytes) -> int:
    """Return the number of bytes of the magic byte, and of the id or the GUID, at the start of `value`."""
    return _GUID_HEADER_BYTES if value[:1] == _GUID_MAGIC_BYTE else REGISTRY_HEADER_BYTES


@contextmanager
def _report_as_invalid(description: str) -> Iterator[None]:
    """Raise an error of the `with` block as ValueError with `description`, unless it stops the consumer."""
    try:
        yield
    except DecodingInterruptedError, PermissionError, RejectedRequestError:
        raise
    except Exception as error:
        raise ValueError(f"{description}: {error!r}") from None
