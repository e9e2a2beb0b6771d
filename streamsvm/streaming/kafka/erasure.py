"""Propagate each erasure from the partition that received it to all other partitions.

Each consumer scans all partitions for erasures (`ErasureScanner`). A task applies the other partitions'
erasures at points that depend only on timestamps and on stored offsets, so that a replay produces the same
model (`ErasurePropagator`). It stores an `ErasureWatermark` with each checkpoint. The partition that received
an erasure acknowledges it once all watermarks cover it.
"""

import bisect
import itertools
import json
import math
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from streamsvm.migrations.consumer import migrate_propagator_state
from streamsvm.streaming.consumer.erasure import RemoteErasureResult
from streamsvm.streaming.consumer.erasure_index import ErasureIndex
from streamsvm.streaming.consumer.processor import MessageProcessor

# Keeps a watermark within one Kafka message. Further erasures are included as earlier ones are pruned.
_MAX_WATERMARK_ERASURES = 50_000


@dataclass(frozen=True)
class ErasureWatermark:
    """The erasures that a partition's stored state includes, in a form that other partitions can read.

    Erasures are identified by source and offset, so the watermark contains no id or owner.
    """

    topic_ids: dict[str, str]
    # The topic's partition count when the group first read it.
    initial_partition_count: int
    # For each other source, the offset before which every erasure is complete.
    applied_offsets: dict[str, int]
    # For each other source, by offset, whether each complete erasure found a sample. An entry is pruned after
    # its acknowledgement.
    erasure_results: dict[str, dict[int, bool]]
    # For each of the partition's own sources, the offset before which every erasure is acknowledged.
    acknowledged_offsets: dict[str, int]

    def to_state(self) -> dict[str, Any]:
        """Return the JSON object that a watermark file or record stores."""
        return {
            "topic_ids": self.topic_ids,
            "first_count": self.initial_partition_count,
            "done_to": self.applied_offsets,
            "erased": self.erasure_results,
            "acknowledged_to": self.acknowledged_offsets,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build a watermark from the result of `to_state`, after a round trip through JSON."""
        erasure_results = parse_offset_keys(state["erased"])
        return cls(
            state["topic_ids"],
            state["first_count"],
            state["done_to"],
            erasure_results,
            state["acknowledged_to"],
        )

    def to_bytes(self) -> bytes:
        """Return `to_state` as compressed JSON."""
        return zlib.compress(json.dumps(self.to_state()).encode())

    @classmethod
    def from_bytes(cls, data: bytes, name: object) -> Self:
        """Parse the result of `to_bytes`. Error messages refer to `data` as `name`."""
        try:
            return cls.from_state(json.loads(zlib.decompress(data)))
        except zlib.error, ValueError, TypeError, KeyError:
            raise ValueError(f"{name} is not an erasure watermark, or is damaged") from None


def parse_offset_keys(erasure_results: Mapping[str, Mapping[str, bool]]) -> dict[str, dict[int, bool]]:
    """Convert the offsets in `erasure_results`, which JSON stores as string keys, back to integers."""
    return {
        name: {int(offset): found for offset, found in results.items()}
        for name, results in erasure_results.items()
    }


def get_remote_erasure_result(
    watermarks: Mapping[int, ErasureWatermark], partitions: Iterable[int], source: str, offset: int
) -> RemoteErasureResult | None:
    """Return the result in `partitions` of the erasure at `offset` of `source`.

    The result is None until all their `watermarks` cover the erasure.
    """
    found = False
    failed_partition = None
    for partition in partitions:
        watermark = watermarks.get(partition)
        if watermark is None or watermark.applied_offsets.get(source, 0) <= offset:
            return None
        erasure_results = watermark.erasure_results.get(source, {})
        if offset in erasure_results:
            found |= erasure_results[offset]
        else:  # Retention or compaction removed the message before this partition read it.
            failed_partition = partition
    return RemoteErasureResult(found, failed_partition)


class RemoteErasure(NamedTuple):
    """An erasure that the scanner found in another source."""

    offset: int
    value: Any
    # The erasure is applied before the first record whose merge timestamp is at least this.
    merge_timestamp: float
    # Each source's high watermark when the erasure was first found. All messages sent earlier are below it.
    end_offsets: Mapping[str, int]


@dataclass
class _ErasureLog:
    """The erasures of one other source, in offset order."""

    scanned_offset: int
    # By offset, whether a sample was found. Kept until the erasure has been acknowledged.
    erasure_results: dict[int, bool] = field(default_factory=dict)
    queued: deque[RemoteErasure] = field(default_factory=deque)
    # Applied, but an event that was sent earlier may still be unread.
    active: deque[RemoteErasure] = field(default_factory=deque)
    # The offsets of the active erasures that have matched an event since they were applied.
    repeat_offsets: set[int] = field(default_factory=set)
    # The result of `list_end_offsets` in the restored checkpoint.
    stored_end_offsets: list[list[Any]] = field(default_factory=list)

    @property
    def applied_offset(self) -> int:
        """The offset before which every erasure of the source is complete."""
        incomplete = self.active or self.queued
        return incomplete[0].offset if incomplete else self.scanned_offset

    def list_end_offsets(self) -> list[list[Any]]:
        """Return the last offset and the `end_offsets` of each run of incomplete erasures that share them."""
        runs = itertools.groupby((*self.active, *self.queued), lambda erasure: erasure.end_offsets)
        return [
            *([max(erasure.offset for erasure in run), dict(end_offsets)] for end_offsets, run in runs),
            *(run for run in self.stored_end_offsets if run[0] >= self.scanned_offset),
        ]

    def restore_end_offsets(self, erasure: RemoteErasure) -> RemoteErasure:
        """Return `erasure` with the `end_offsets` that the restored checkpoint has for it, if any."""
        index = bisect.bisect_left(self.stored_end_offsets, erasure.offset, key=lambda run: run[0])
        if index == len(self.stored_end_offsets):
            return erasure
        _, stored = self.stored_end_offsets[index]
        # A partition that has been truncated or recreated may never reach the stored offset.
        return erasure._replace(
            end_offsets={name: min(end, stored.get(name, end)) for name, end in erasure.end_offsets.items()}
        )


class ErasurePropagator:
    """Applies the erasures of other sources to one partition's processor.

    An erasure is *queued* until its merge timestamp is reached, and is then applied. It stays *active* until
    the partition has read up to its `end_offsets`. If it has matched an event below them in the meantime,
    whatever that event's timestamp, it is applied again there. Then it is *complete*.

    Each application forces a checkpoint, which stores `end_offsets`, so a replay uses the same ones.

    Parameters
    ----------
    processor
        The partition's processor.

    Attributes
    ----------
    erasure_logs
        The erasures by source.
    next_queued_timestamp
        The merge timestamp of the next queued erasure, or infinity if there is none.
    has_active_erasures
        Whether `match_last_event` must be called after each record.
    has_repeat_erasures
        Whether `complete_passed_erasures` must be called before each record.
    """

    def __init__(self, processor: MessageProcessor) -> None:
        self._processor = processor
        self.erasure_logs: dict[str, _ErasureLog] = {}
        self.next_queued_timestamp = math.inf
        self.has_active_erasures = False
        self.has_repeat_erasures = False
        self._active_index: ErasureIndex[tuple[_ErasureLog, RemoteErasure]] = ErasureIndex(processor)

    def track_source(self, source: str, offset: int) -> None:
        """Start a new log for `source`, whose erasures apply from `offset` on."""
        self.erasure_logs[source] = _ErasureLog(offset)

    def add_erasures(self, source: str, erasures: list[RemoteErasure], scanned_offset: int) -> None:
        """Add the new `erasures` of `source`, which has been scanned up to `scanned_offset`."""
        log = self.erasure_logs[source]
        for erasure in erasures:
            if erasure.offset < log.scanned_offset or not self._processor.extract_selectors(erasure.value):
                continue
            erasure = log.restore_end_offsets(erasure)
            if erasure.offset in log.erasure_results:  # It was applied before the checkpoint.
                self._activate_erasure(log, erasure)
            else:
                log.queued.append(erasure)
        log.scanned_offset = max(log.scanned_offset, scanned_offset)
        if log.repeat_offsets:
            # An erasure fails if retention or compaction has removed it before its repeat.
            for offset in log.repeat_offsets.difference(erasure.offset for erasure in log.active):
                if offset < log.scanned_offset:
                    log.repeat_offsets.remove(offset)
                    del log.erasure_results[offset]
            self._update_flags()
        if log.queued:
            self.next_queued_timestamp = min(self.next_queued_timestamp, log.queued[0].merge_timestamp)

    def apply_due_erasures(self, merge_timestamp: float) -> None:
        """Apply the queued erasures up to `merge_timestamp`.

        They share one rebuild of the model, because nothing is predicted between them.
        """
        for log in self.erasure_logs.values():
            while log.queued and log.queued[0].merge_timestamp <= merge_timestamp:
                erasure = log.queued.popleft()
                self._activate_erasure(log, erasure)
                log.erasure_results[erasure.offset] = self._apply_erasure(erasure)
        timestamps = (log.queued[0].merge_timestamp for log in self.erasure_logs.values() if log.queued)
        self.next_queued_timestamp = min(timestamps, default=math.inf)

    def _apply_erasure(self, erasure: RemoteErasure) -> bool:
        """Remove the samples that `erasure` selects, and return whether there were any."""
        return self._processor.erase_samples(self._processor.extract_selectors(erasure.value))

    def _activate_erasure(self, log: _ErasureLog, erasure: RemoteErasure) -> None:
        """Mark `erasure` as active."""
        log.active.append(erasure)
        self._active_index.add_erasure(id(erasure), (log, erasure), erasure.value)
        self.has_active_erasures = True

    def match_last_event(self, source: str, offset: int) -> None:
        """Schedule a repeat of each active erasure that covers the just handled `offset` of `source`.

        One repeat erases any number of events with one rebuild of the model.
        """
        for _, entries in self._active_index.match_last_event():
            for log, erasure in entries:
                if offset < erasure.end_offsets[source] and erasure.offset not in log.repeat_offsets:
                    log.repeat_offsets.add(erasure.offset)
                    # The replay of a journal does not match events.
                    self.has_repeat_erasures = self._processor.needs_checkpoint = True

    def complete_passed_erasures(self, next_offsets: Mapping[str, int]) -> None:
        """Complete the active erasures whose `end_offsets` the partition's `next_offsets` have reached."""
        for log in self.erasure_logs.values():
            while log.active and all(
                log.active[0].end_offsets[name] <= next_offset for name, next_offset in next_offsets.items()
            ):
                erasure = log.active.popleft()
                self._active_index.remove_erasure(id(erasure))
                if erasure.offset in log.repeat_offsets:
                    log.repeat_offsets.remove(erasure.offset)
                    log.erasure_results[erasure.offset] |= self._apply_erasure(erasure)
                self._processor.needs_checkpoint = True  # The acknowledgement waits for the watermark.
                self._update_flags()

    def _update_flags(self) -> None:
        self.has_active_erasures = any(log.active for log in self.erasure_logs.values())
        self.has_repeat_erasures = any(log.repeat_offsets for log in self.erasure_logs.values())

    def prune_acknowledged(self, acknowledged_offsets: Mapping[str, int]) -> None:
        """Discard the results of the complete erasures before `acknowledged_offsets`, which is by source."""
        for name, log in self.erasure_logs.items():
            first_offset = min(acknowledged_offsets.get(name, 0), log.applied_offset)
            log.erasure_results = {
                offset: found for offset, found in log.erasure_results.items() if offset >= first_offset
            }

    @property
    def is_idle(self) -> bool:
        """Whether no erasure is queued or active."""
        return self.next_queued_timestamp == math.inf and not self.has_active_erasures

    def get_progress(self) -> list[tuple[int, int]]:
        """Return a value that changes whenever the result of `to_state` needs a new checkpoint."""
        return [(log.applied_offset, len(log.erasure_results)) for log in self.erasure_logs.values()]

    def get_watermark_fields(self) -> tuple[dict[str, int], dict[str, dict[int, bool]]]:
        """Return the watermark's `applied_offsets` and `erasure_results`, limited in size."""
        max_per_source = _MAX_WATERMARK_ERASURES // max(len(self.erasure_logs), 1)
        applied_offsets = {}
        erasure_results = {}
        for name, log in self.erasure_logs.items():
            completed_offsets = sorted(
                offset for offset in log.erasure_results if offset < log.applied_offset
            )
            applied_offsets[name] = (
                completed_offsets[max_per_source]
                if len(completed_offsets) > max_per_source
                else log.applied_offset
            )
            erasure_results[name] = {
                offset: log.erasure_results[offset] for offset in completed_offsets[:max_per_source]
            }
        return applied_offsets, erasure_results

    def to_state(self) -> dict[str, Any]:
        """Return the offsets to checkpoint. Incomplete erasures are scanned again, so no id is stored."""
        return {
            "done_to": {name: log.applied_offset for name, log in self.erasure_logs.items()},
            "applied": {name: log.erasure_results for name, log in self.erasure_logs.items()},
            "end_offsets": {name: log.list_end_offsets() for name, log in self.erasure_logs.items()},
            "repeats": {name: sorted(log.repeat_offsets) for name, log in self.erasure_logs.items()},
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], processor: MessageProcessor) -> Self:
        """Build a propagator for `processor` from the result of `to_state`."""
        propagator = cls(processor)
        state = migrate_propagator_state(state)
        applied = parse_offset_keys(state["applied"])
        propagator.erasure_logs = {
            name: _ErasureLog(
                start,
                applied[name],
                repeat_offsets=set(state["repeats"][name]),
                stored_end_offsets=state["end_offsets"][name],
            )
            for name, start in state["done_to"].items()
        }
        return propagator
