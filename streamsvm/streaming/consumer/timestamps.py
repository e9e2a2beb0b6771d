"""Validate timestamps, so that one wrong time cannot evict or expire all other samples."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from streamsvm.errors import InvalidSampleError

_MIN_UNIX_TIME = 1e8  # In 1973. A smaller value is assumed not to be a Unix time.
_SECONDS_PER_DAY = 86_400
_SECONDS_PER_YEAR = 365 * _SECONDS_PER_DAY


def get_message_timestamp(message: Any) -> float:
    """Return the timestamp of a Kafka message in seconds, or the current time if it has none."""
    milliseconds: int = message.timestamp()[1]
    return milliseconds / 1000 if milliseconds >= 0 else time.time()


def clamp_to_current_time(timestamp: float) -> float:
    """Return the earlier of `timestamp` and the current time."""
    now = time.time()
    return timestamp if timestamp < now else now


@dataclass
class TimestampValidator:
    """Rejects a timestamp whose magnitude is inconsistent with the previous one.

    Its state is too coarse to reveal the time of an erased sample.

    Attributes
    ----------
    digit_count
        The number of digits of the previous timestamp, or 0 if that cannot be a Unix time.
    is_past
        Whether the previous timestamp was a Unix time at most one day in the future.
    """

    digit_count: int = 0
    is_past: bool = False

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build a validator from the result of `to_state`."""
        return cls(digit_count=state["digits"], is_past=state["is_past"])

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain data, under the keys that checkpoints store."""
        return {"digits": self.digit_count, "is_past": self.is_past}

    def check_timestamp(self, seconds: float) -> None:
        """Raise InvalidSampleError if `seconds` appears to have another unit, or jumps over a year ahead."""
        if (
            self.digit_count
            and seconds >= _MIN_UNIX_TIME
            and abs(_count_digits(seconds) - self.digit_count) > 1
        ):
            raise InvalidSampleError(
                f"the time {seconds:.0f} has {_count_digits(seconds)} digits, and earlier ones have "
                f"{self.digit_count}: use one unit, such as seconds or milliseconds"
            )
        if self.is_past and seconds > time.time() + _SECONDS_PER_YEAR:
            raise InvalidSampleError(
                f"the time {seconds:.0f} is over a year ahead, and earlier ones are past"
            )

    def record_timestamp(self, seconds: float) -> None:
        """Record the magnitude of `seconds`, the timestamp of an accepted event."""
        self.digit_count = _count_digits(seconds) if seconds >= _MIN_UNIX_TIME else 0
        self.is_past = _MIN_UNIX_TIME <= seconds <= time.time() + _SECONDS_PER_DAY


def _count_digits(seconds: float) -> int:
    return int(math.log10(seconds)) + 1
