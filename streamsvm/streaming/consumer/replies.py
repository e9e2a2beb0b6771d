"""Replies, dead letters and message counts."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from streamsvm.streaming.consumer.payloads import (
    DECODING_ERRORS,
    InvalidMessageError,
    encode_payload,
    may_be_erasure,
)

Reply = dict[str, Any]
ReplyCallback = Callable[[Reply], object]

logger = logging.getLogger("streamsvm")

_MAX_QUOTED_BYTES = 2**16
_MAX_REASON_CHARACTERS = 1000


@dataclass(frozen=True)
class ReplySinks:
    """The destinations of a processor's replies.

    Attributes
    ----------
    send_output, send_dead_letter
        Called with each reply and each dead letter. None discards them.
    flush
        Blocks until everything that has been sent is delivered.
    """

    send_output: ReplyCallback | None = None
    send_dead_letter: ReplyCallback | None = None
    flush: Callable[[], object] = lambda: None


@dataclass(slots=True)
class MessageCounts:
    """A processor's message counts, and its counts of expired and dropped pending samples.

    Each message is an event, which the evaluator counts, or a matched or unmatched label or correction, an
    erasure or a dead letter.
    """

    messages: int = 0
    labels: int = 0
    unmatched_labels: int = 0
    corrections: int = 0
    unmatched_corrections: int = 0
    erasures: int = 0
    dead_letters: int = 0
    timed_out: int = 0
    overflowed: int = 0

    def to_state(self) -> dict[str, int]:
        """Return the counts under the keys that checkpoints and summaries use."""
        return {
            "messages": self.messages,
            "labels": self.labels,
            "unmatched_labels": self.unmatched_labels,
            "corrections": self.corrections,
            "unmatched_corrections": self.unmatched_corrections,
            "erasures": self.erasures,
            "dead_letters": self.dead_letters,
            "timed_out": self.timed_out,
            "overflowed": self.overflowed,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, int]) -> Self:
        """Build the counts from the `state` that `to_state` returned."""
        return cls(
            messages=state["messages"],
            labels=state["labels"],
            unmatched_labels=state["unmatched_labels"],
            corrections=state["corrections"],
            unmatched_corrections=state["unmatched_corrections"],
            erasures=state["erasures"],
            dead_letters=state["dead_letters"],
            timed_out=state["timed_out"],
            overflowed=state["overflowed"],
        )


class DeadLetterWriter:
    """Counts, logs and sends a dead letter for each rejected message.

    Parameters
    ----------
    send
        Receives each dead letter. If it is None, dead letters are only counted and logged.
    counts
        The processor's counts, whose `dead_letters` this object increments.
    """

    def __init__(self, send: ReplyCallback | None, counts: MessageCounts) -> None:
        self._send = send
        self._counts = counts

    def reject_message(self, source: str, offset: int, value: Any, reason: object) -> None:
        """Write the dead letter of an invalid message. It quotes the message unless that may be an erasure.

        Parameters
        ----------
        source, offset
            The position of the message.
        value
            The message's value.
        reason
            The exception that it raised, or a description.
        """
        try:
            raw = encode_payload(value)
        except DECODING_ERRORS:
            raw = ascii(value).encode()
        if may_be_erasure(value, raw):
            cause = (
                reason.redacted_message
                if isinstance(reason, InvalidMessageError)
                else "it is not one well-formed JSON object"
            )
            self.reject_erasure(source, offset, cause, len(raw))
        else:
            message = raw[:_MAX_QUOTED_BYTES].decode(errors="backslashreplace")
            self._write_dead_letter(source, offset, str(reason), {"size": len(raw), "message": message})

    def reject_erasure(self, source: str, offset: int, cause: str, size: int = 0) -> None:
        """Write the dead letter of a failed erasure, without its contents, which identify a person.

        Parameters
        ----------
        source, offset
            The position of the message.
        cause
            Why the erasure failed. It must not quote the message.
        size
            The message's size in bytes, or 0 if that is unknown.
        """
        reason = f"an erasure was not carried out: {cause}"
        self._write_dead_letter(source, offset, reason, {"size": size, "message": "", "erased": False})

    def _write_dead_letter(self, source: str, offset: int, reason: str, fields: Reply) -> None:
        """Count, log and send one dead letter, with the additional `fields`."""
        self._counts.dead_letters += 1
        count = self._counts.dead_letters
        reason = reason[:_MAX_REASON_CHARACTERS]
        is_power_of_two = count & (count - 1) == 0
        # Failed erasures are always logged, and other failures at exponentially growing intervals.
        if is_power_of_two or "erased" in fields:
            logger.warning("invalid message number %d, at offset %d of %s: %s", count, offset, source, reason)
        if self._send is not None:
            self._send(make_reply(source, offset, None) | {"reason": reason} | fields)


def make_reply(source: str, offset: int, id: Any) -> Reply:
    """Return the fields that identify the message at `offset` of `source`, with its `id` unless None."""
    reply = {"key": f"{source}-{offset}", "source": source, "offset": offset}
    if id is not None:
        reply["id"] = id
    return reply
