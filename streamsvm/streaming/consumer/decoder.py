"""Decode a message as an event or a command."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, Self

from streamsvm.errors import InvalidSampleError
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.adapters import select_record_adapter
from streamsvm.io.read.cells import CellParser
from streamsvm.io.read.diagnostics import check_feature_count
from streamsvm.io.read.records import build_record_converter, get_string_fields
from streamsvm.io.read.rows import LabelNormalizer, parse_id, split_record
from streamsvm.io.read.schema import Record, Schema, load_learned_schema
from streamsvm.migrations.schema import migrate_decoder_state
from streamsvm.streaming.consumer.debezium import DELETED_FIELD, ChangeEventAdapter, convert_extracted_row
from streamsvm.streaming.consumer.payloads import (
    DECODING_ERRORS,
    OPERATION_FIELD,
    InvalidMessageError,
    Tombstone,
    UnreadableMessage,
    check_message_size,
    encode_payload,
    orjson,
    parse_nested_json,
)
from streamsvm.streaming.consumer.schema_inference import (
    SCHEMA_SAMPLE_SIZE,
    DateOrderDetector,
    FieldTypeSampler,
    build_topic_schema,
    rebuild_topic_schema,
)
from streamsvm.streaming.consumer.tombstones import (
    NO_IDENTIFIER_FIELD_MESSAGE,
    REQUIRES_MATCH_FIELD,
    VERBATIM_ROLES,
    TombstoneRouter,
)

logger = logging.getLogger("streamsvm")

OPERATIONS = ("label", "relabel", "forget")
# Ids, owners and labels are copied to the output, whose records must stay small enough for any broker.
MAX_REPLY_FIELD_CHARACTERS = 1000

_VERBATIM_KEY_FIELD = "_verbatim_key"
_NUMERIC_TYPES = frozenset({float, int, bool, type(None)})
_SCALAR_TYPES = _NUMERIC_TYPES | {str}


class MessageDecoder:
    """Decodes messages to records whose values have the types of the topic's schema.

    Parameters
    ----------
    options
        The roles and types of the fields, and the schema that the model learned with, if any.
    """

    def __init__(self, options: ReadOptions) -> None:
        self.schema = build_topic_schema(options)
        self.tombstone_router = TombstoneRouter(self.schema)
        # The number of events still to sample before the field types are inferred.
        self.n_samples_left = 0 if load_learned_schema(options).column_types else SCHEMA_SAMPLE_SIZE
        self._type_sampler = FieldTypeSampler(self.schema)
        self._date_order_detector = DateOrderDetector(self.schema)
        self._options = options
        self._cell_parser = CellParser(".", self.schema.missing_markers)
        self._flatten = ChangeEventAdapter(
            self.schema, select_record_adapter(self.schema).flatten
        ).flatten_message
        self._id_field = self.schema.id or "id"
        self._owner_field = self.schema.owner
        self._identifier_fields = self.tombstone_router.identifier_fields
        self._command_schema = Schema(target=self.schema.target, id=self.schema.id)
        self._rebuild_converters()

    def _rebuild_converters(self) -> None:
        """Rebuild the value converters and the label normalizer after the schema has changed."""
        self._convert_record = build_record_converter(self.schema, self._cell_parser)
        schema = self.schema
        self._converts_numbers = (
            bool(get_string_fields(schema) or schema.missing_markers)
            or "date" in schema.column_types.values()
        )
        self._label_normalizer = LabelNormalizer(schema.classes, logger.warning)
        has_classes = not schema.is_regression and schema.target not in schema.declared_types
        self._label_field = schema.target if has_classes else None

    def decode_message(self, value: Any) -> tuple[Record, Any]:
        """Decode a message, and normalize its label.

        Parameters
        ----------
        value
            A dict, JSON text or bytes, a `Tombstone` or an `UnreadableMessage`.

        Returns
        -------
        record : dict
            The flattened fields, converted to the schema's types.
        id : int, str or None
            The id as the sender wrote it.

        Raises
        ------
        InvalidSampleError
            If the message is invalid.
        """
        try:
            record, id = self._parse_message(value)
            if (
                self.schema.date_order is None
                and str in map(type, record.values())
                and self._date_order_detector.detect_order(record)
            ):
                self._rebuild_converters()
                record, id = self._parse_message(value)
            if (field := self._label_field) in record:
                record[field] = self._label_normalizer.normalize_label(record[field])
        except DECODING_ERRORS as error:
            _raise_invalid_sample(error)
        return record, id

    def _parse_message(self, value: Any) -> tuple[Record, Any]:
        """Return the record and the id as `decode_message` does, without changing the label normalizer."""
        if type(value) is not bytes:
            if isinstance(value, Tombstone):
                return self._parse_tombstone(value)
            value = self._encode_as_json(value)
        check_message_size(value)
        try:
            record = orjson.loads(value)
            has_only_numbers = _NUMERIC_TYPES.issuperset(map(type, record.values()))
            id = record.get(self._id_field)
            # orjson parses an integer of over 64 bits as a float, which would corrupt an id.
            is_flat = (has_only_numbers or _SCALAR_TYPES.issuperset(map(type, record.values()))) and (
                type(id) is not float
            )
        except ValueError, AttributeError:
            is_flat = False
        if is_flat:
            check_feature_count(len(record))
        else:
            record, has_only_numbers = parse_nested_json(value, self._flatten), False
            id = record.get(self._id_field)
        if DELETED_FIELD in record:
            record, has_only_numbers = convert_extracted_row(record, self.schema.id), False
        if id is not None and type(id) is not int:
            id = self._validate_id(id)
        if self._owner_field is not None:
            self._validate_owner(record, self._owner_field, value)
        if has_only_numbers and not self._converts_numbers:
            for name in self.schema.ignored_columns:
                record.pop(name, None)
            return record, id
        if OPERATION_FIELD in record and record[OPERATION_FIELD] == "forget":
            # An erasure's other fields are irrelevant, so their types must not cause a rejection.
            record = {name: record.get(name) for name in (OPERATION_FIELD, *self._identifier_fields.values())}
        label = self._convert_record(record).get(self.schema.target)  # type: ignore[arg-type]
        if type(label) is str and len(label) > MAX_REPLY_FIELD_CHARACTERS:
            raise ValueError(f"the label is over the limit of {MAX_REPLY_FIELD_CHARACTERS:,} characters")
        return record, id

    def _parse_tombstone(self, tombstone: Tombstone) -> tuple[Record, Any]:
        """Return the erasure for `tombstone` as `_parse_message` does, with its key's verbatim reading."""
        record, id = self._parse_message(self._encode_as_json(tombstone))
        fields = self.tombstone_router.build_verbatim_fields(tombstone.key)
        if fields and all(len(text) <= MAX_REPLY_FIELD_CHARACTERS for text in fields.values()):
            with suppress(*DECODING_ERRORS):  # For example, a model's ids are numbers.
                identifiers = self.parse_erasure(self._convert_record(fields))
                record[_VERBATIM_KEY_FIELD] = {
                    VERBATIM_ROLES[role]: text for role, text in identifiers.items()
                }
        return record, id

    def _encode_as_json(self, value: Any) -> bytes:
        """Encode `value` as JSON bytes. A tombstone becomes an erasure command."""
        if isinstance(value, UnreadableMessage):
            raise ValueError(value.reason)
        if isinstance(value, Tombstone):
            value = self.tombstone_router.build_erasure_command(value.key)
        return encode_payload(value)

    def _validate_id(self, id: Any) -> str | None:
        """Return a non-integer `id` if it is valid. Otherwise raise, or return None without an id role."""
        if type(id) is str and len(id) <= MAX_REPLY_FIELD_CHARACTERS:
            return id
        if self.schema.id is None:
            return None
        raise _build_identifier_error("an id", id)

    def _validate_owner(self, record: Record, field: str, message: bytes) -> None:
        """Raise InvalidMessageError unless `record[field]` is missing, an integer or a short string."""
        owner = record.get(field)
        if type(owner) is list or (owner is None and any(name.startswith(f"{field}.") for name in record)):
            raise InvalidMessageError("an owner must be an integer or text, not a list or an object")
        if type(owner) is float:  # It may be a missing value, or an integer of over 64 bits.
            owner = None if math.isnan(owner) else parse_nested_json(message, self._flatten)[field]
            record[field] = owner
        is_short_text = type(owner) is str and len(owner) <= MAX_REPLY_FIELD_CHARACTERS
        if not (owner is None or type(owner) is int or is_short_text):
            raise _build_identifier_error("an owner", owner)

    def has_no_features(self, record: Record) -> bool:
        """Return whether every field of `record` has a role."""
        schema = self.schema
        return record.keys() <= {schema.target, schema.id, schema.owner, schema.time, schema.weight}

    def parse_label_command(self, record: Record) -> tuple[Any, Any]:
        """Return the normalized id and the label of a delayed label or a correction."""
        if self.schema.id is None:
            raise InvalidSampleError("labels and corrections need an id: name its field with --id")
        _, label, keywords, _ = split_record(record, self._command_schema)
        return keywords["id"], label

    def parse_erasure(self, record: Record) -> dict[str, Any]:
        """Return the normalized "id", "owner" or both of the erasure `record`."""
        fields = self._identifier_fields
        if not fields:
            raise InvalidMessageError(NO_IDENTIFIER_FIELD_MESSAGE)
        identifiers = {
            role: parse_id(record[name]) for role, name in fields.items() if record.get(name) is not None
        }
        if type(verbatim_identifiers := record.get(_VERBATIM_KEY_FIELD)) is dict:
            identifiers |= verbatim_identifiers
        if not identifiers:
            raise InvalidMessageError(f"the {' or the '.join(fields)} is missing")
        return identifiers

    def extract_identifiers(self, value: Any) -> dict[str, Any]:
        """Return the identifiers of any message, as `parse_erasure` does. An invalid message has none."""
        try:
            return self.parse_erasure(self._parse_message(value)[0])
        except DECODING_ERRORS:
            return {}

    def parse_raw_record(self, value: Any) -> Record:
        """Return the flattened fields of the message `value`, without conversion to the schema's types."""
        try:
            return parse_nested_json(self._encode_as_json(value), self._flatten)
        except DECODING_ERRORS as error:
            _raise_invalid_sample(error)

    def extract_raw_identifiers(self, value: Any) -> dict[str, Any]:
        """Return the identifiers of a message as the sender wrote them, for the acknowledgement."""
        raw_record = self.parse_raw_record(value)
        identifiers = self.extract_identifiers(value)
        fields = self._identifier_fields
        if raw_identifiers := {
            role: raw_record[name] for role, name in fields.items() if role in identifiers
        }:
            return raw_identifiers
        verbatim = {role: identifiers[name] for role, name in VERBATIM_ROLES.items() if name in identifiers}
        return verbatim | {REQUIRES_MATCH_FIELD: True} if verbatim else {}

    def is_erasure(self, value: Any) -> bool:
        """Return whether the message `value` is a well-formed erasure command or a tombstone."""
        try:
            record, _ = self._parse_message(value)
        except DECODING_ERRORS:
            return False
        return record.get(OPERATION_FIELD) == "forget"

    def parse_label(self, value: Any) -> Any:
        """Convert `value` as if it were the label of a message."""
        try:
            record, _ = self._parse_message({self.schema.target: value})
        except DECODING_ERRORS as error:
            _raise_invalid_sample(error)
        label = split_record(record, Schema(target=self.schema.target))[1]
        return label if self._label_field is None else self._label_normalizer.find_class(label)

    def sample_field_types(self, x: Record, y: Any) -> None:
        """Sample an event's features `x` and target `y`. The last sampled event sets the field types."""
        self._type_sampler.add_event(x, y)
        self.n_samples_left -= 1
        if not self.n_samples_left:
            self._type_sampler.update_schema()
            self._rebuild_converters()

    def restart_type_sampling(self) -> None:
        """Start a new sample of events, because the counts may name fields of an erased sample."""
        self.n_samples_left = SCHEMA_SAMPLE_SIZE
        self._type_sampler.clear_counts()

    def rebuild_schema(self, samples: Sequence[Record], labels: Sequence[Any], time_feature: Any) -> None:
        """Infer the schema again from the remaining samples. The parameters are `rebuild_topic_schema`'s."""
        rebuild_topic_schema(self.schema, self._options, samples, labels, time_feature)
        self._rebuild_converters()

    def to_state(self) -> dict[str, Any]:
        """Return the state, except for the schema, as plain data under the keys that checkpoints store."""
        return {
            "voters_left": self.n_samples_left,
            "votes": self._type_sampler.to_state(),
            "key_role": self.tombstone_router.inferred_key_role,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], options: ReadOptions) -> Self:
        """Build a decoder from the "decoder" entry of a consumer's checkpoint of any format."""
        state = migrate_decoder_state(state)
        decoder = cls(options)
        decoder.n_samples_left = state["voters_left"]
        decoder._type_sampler = FieldTypeSampler.from_state(state["votes"], decoder.schema)
        decoder.tombstone_router.key_role = decoder.tombstone_router.key_role or state["key_role"]
        return decoder


def _raise_invalid_sample(error: Exception) -> NoReturn:
    """Raise the decoding `error` as an `InvalidSampleError`, unless it already is one."""
    if isinstance(error, InvalidSampleError):
        raise error
    raise InvalidSampleError(str(error)) from error


def _build_identifier_error(subject: str, value: Any) -> InvalidMessageError:
    """Build the error for an invalid `value` of `subject`, which is "an id" or "an owner"."""
    return InvalidMessageError(
        f"{subject} must be an integer or text of up to {MAX_REPLY_FIELD_CHARACTERS:,} characters", value
    )
