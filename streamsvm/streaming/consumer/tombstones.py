"""Convert a tombstone to an erasure of the id or the owner that its key names."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from streamsvm.io.read.rows import parse_id
from streamsvm.io.read.schema import Record, Schema
from streamsvm.streaming.consumer.debezium import find_row_prefix
from streamsvm.streaming.consumer.payloads import (
    DECODING_ERRORS,
    OPERATION_FIELD,
    InvalidMessageError,
    decode_key_text,
    parse_key,
)

NO_IDENTIFIER_FIELD_MESSAGE = (
    "erasures and tombstones need an id or an owner: name a field with --id or --owner"
)
# An id or an owner can itself look like JSON, so a tombstone also erases the verbatim text of such a key.
VERBATIM_ROLES = {"id": "verbatim_id", "owner": "verbatim_owner"}
# Marks an acknowledgement whose key has only its verbatim reading, which only a matching sample confirms.
REQUIRES_MATCH_FIELD = "requires_match"
UNMATCHED_KEY_MESSAGE = (
    "the tombstone's key is neither text nor an object with the --id or --owner field, "
    "and no sample has the whole key as its id or owner"
)


class TombstoneRouter:
    """Decides whether a topic's keys are ids or owners, and converts its tombstones to erasure commands.

    Parameters
    ----------
    schema
        The topic's schema.

    Attributes
    ----------
    identifier_fields
        The name of each field that an erasure can use, by its role: "id" or "owner".
    key_role
        The role of the messages' keys. If the schema has both roles, it is None until an event's key matches
        exactly one of them.
    """

    def __init__(self, schema: Schema) -> None:
        fields = {"id": schema.id, "owner": schema.owner}
        self.identifier_fields = {role: name for role, name in fields.items() if name}
        self.key_role = None if self._has_both_roles else next(iter(self.identifier_fields), "id")

    @property
    def _has_both_roles(self) -> bool:
        return len(self.identifier_fields) > 1

    @property
    def inferred_key_role(self) -> str | None:
        """The `key_role` if it was inferred from events, and None if the schema determines it."""
        return self.key_role if self._has_both_roles else None

    def infer_key_role(self, key: bytes, keywords: Mapping[str, Any]) -> None:
        """Set `key_role` if an event's key equals either its id or its owner, but not both.

        Parameters
        ----------
        key
            The event's key. An unreadable key is ignored.
        keywords
            The event's keyword arguments for `learn_one`.
        """
        with suppress(*DECODING_ERRORS):
            identifier = parse_id(parse_key(key))
            roles = [role for role in self.identifier_fields if keywords.get(role) == identifier]
            if len(roles) == 1:
                self.key_role = roles[0]

    def build_erasure_command(self, key: bytes) -> Record:
        """Build the erasure command that is equivalent to a tombstone.

        Parameters
        ----------
        key
            The tombstone's key: text, a JSON string, a JSON object or Kafka Connect's `Struct{...}`.

        Returns
        -------
        dict
            A "forget" command with the id field, the owner field, both or neither.
        """
        fields = self.identifier_fields
        if not fields:
            raise InvalidMessageError(NO_IDENTIFIER_FIELD_MESSAGE)
        parsed_key = parse_key(key)
        if not isinstance(parsed_key, str):
            # A key with both fields identifies one sample, and not all samples of its owner.
            prefix = find_row_prefix(fields.values())
            for name in fields.values():
                # A change event's key has the row's columns without their path.
                for key_name in (name, name.removeprefix(prefix)):
                    if key_name in parsed_key:
                        return {OPERATION_FIELD: "forget", name: parsed_key[key_name]}
            return {OPERATION_FIELD: "forget"}
        return {OPERATION_FIELD: "forget", **dict.fromkeys(self._list_key_fields(), parsed_key)}

    def build_verbatim_fields(self, key: bytes) -> Record:
        """Return the identifier fields with the whole text of `key`, or none if it is plain text."""
        text = decode_key_text(key)
        return {} if parse_key(key) == text else dict.fromkeys(self._list_key_fields(), text)

    def _list_key_fields(self) -> list[str]:
        """Return the fields that a text key can be the value of."""
        # While `key_role` is unknown, a wrong guess would acknowledge an erasure that left the samples held.
        return [name for role, name in self.identifier_fields.items() if self.key_role in (None, role)]
