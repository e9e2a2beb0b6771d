"""The task of the topic scope, which learns one model from all partitions."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from streamsvm.streaming.consumer.erasure import RemoteErasureResult
from streamsvm.streaming.consumer.erasure_index import ErasureIndex
from streamsvm.streaming.consumer.payloads import Tombstone
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.kafka.clients import BrokerTimeoutError
from streamsvm.streaming.kafka.erasure import ErasureWatermark
from streamsvm.streaming.kafka.fetcher import QueuedRecord, RecordQueue, merge_by_timestamp
from streamsvm.streaming.kafka.task import PartitionTask

# The member that is assigned this event partition runs the task, and the state is stored under its number.
TOPIC_TASK_PARTITION = 0


@dataclass
class _ActiveErasure:
    """An applied erasure that may still match an unread event of another partition.

    Attributes
    ----------
    end_offsets
        The high watermark of each other event partition, after the erasure was read. Every event that was
        written before the erasure is below it. None until it has been fetched.
    is_found
        Whether it has erased a sample that was read after it.
    needs_repeat
        Whether it must be applied again at `end_offsets`, because an event of its period has been read.
    value
        Its message. A checkpoint must not contain it, so after a restart it is None until it is read again.
    was_complete
        Whether it was already complete in the restored state.
    """

    end_offsets: dict[str, int] | None = None
    is_found: bool = False
    needs_repeat: bool = False
    value: Any = None
    was_complete: bool = False

    def is_complete(self, next_offsets: Mapping[str, int]) -> bool:
        """Return whether `next_offsets` have reached `end_offsets`."""
        return self.end_offsets is not None and all(
            next_offsets.get(source, 0) >= end_offset for source, end_offset in self.end_offsets.items()
        )


class TopicTask(PartitionTask):
    """One processor for the records of all partitions, merged by timestamp.

    An erasure is applied at its position in the merge. Timestamps cannot show which events of other
    partitions were written before it, so it also erases matching events up to offsets that are recorded once.

    Parameters
    ----------
    processor, checkpoint_interval, state
        As for `PartitionTask`.
    queues
        The queues of all event partitions, followed by those of all label partitions.
    fetch_end_offsets
        Returns the high watermark of each event partition by source, including a partition that is newer than
        `queues`.
    """

    def __init__(
        self,
        processor: MessageProcessor,
        queues: list[RecordQueue],
        checkpoint_interval: float,
        state: Mapping[str, Any],
        fetch_end_offsets: Callable[[], dict[str, int]],
    ) -> None:
        super().__init__(TOPIC_TASK_PARTITION, processor, queues, checkpoint_interval, state)
        self._fetch_end_offsets = fetch_end_offsets
        self._erasures = {
            (source, offset): _ActiveErasure(end_offsets, is_found, needs_repeat)
            for source, offset, end_offsets, is_found, needs_repeat in state.get("active_erasures", ())
        }
        # The source and the state of each erasure in `_erasures` whose message has been read.
        self._index: ErasureIndex[tuple[str, _ActiveErasure]] = ErasureIndex(processor)
        self._repeats = [erasure for erasure in self._erasures.values() if erasure.needs_repeat]

    def _build_extra_state(self) -> dict[str, Any]:
        extra = super()._build_extra_state()
        extra["kafka"] |= {
            "model_scope": "topic",
            "active_erasures": [
                [source, offset, erasure.end_offsets, erasure.is_found, erasure.needs_repeat]
                for (source, offset), erasure in self._erasures.items()
            ],
        }
        return extra

    def resume_erasures(self, high_watermarks: Mapping[str, int]) -> None:
        """Adjust the restored erasures to `high_watermarks`, because a partition may have been truncated."""
        for erasure in self._erasures.values():
            if erasure.end_offsets is not None:
                erasure.end_offsets = {
                    source: min(end_offset, high_watermarks.get(source, 0))
                    for source, end_offset in erasure.end_offsets.items()
                }
            erasure.was_complete = not erasure.needs_repeat and erasure.is_complete(
                self.processor.next_offsets
            )
        self._discard_acknowledged_erasures()

    def process_records(
        self, has_unfetched_records: Callable[[RecordQueue], bool], idle_until: float, deadline: float
    ) -> int:
        processor, counts = self.processor, self.processor.counts
        handled = []
        if self._replay_duplicates():
            for queue, record in merge_by_timestamp(self.queues, has_unfetched_records):
                erasure_count = counts.erasures
                _, _, offset, value, timestamp, key = record
                if self._repeats:
                    self._repeat_passed_erasures(self._get_next_offsets() | {queue.name: offset})
                redacted_value = processor.handle_message(
                    queue.name, offset, value, timestamp, queue.is_label_topic, key
                )
                handled.append((queue, record if redacted_value is None else record.redact(redacted_value)))
                if counts.erasures != erasure_count:
                    self._erasures[queue.name, offset] = _ActiveErasure()
                    self._activate_erasure(queue.name, record)
                elif self._erasures and not queue.is_label_topic:
                    self._erase_covered_event(queue.name, offset)
                if time.monotonic() > deadline:
                    break
        self._record_progress(handled)
        self._record_end_offsets()
        if self._repeats:
            self._repeat_passed_erasures(self._get_next_offsets())
        return len(handled)

    def _replay_duplicates(self) -> bool:
        """Handle the records that the stored state includes, and return whether new ones may be handled.

        They may not until every unacknowledged erasure has been read again, because it could match them.
        """
        processor = self.processor
        for queue in self.queues:
            while queue.records and queue.records[0].offset < processor.next_offsets.get(queue.name, 0):
                record = queue.records.popleft()
                processor.handle_message(
                    queue.name,
                    record.offset,
                    record.value,
                    record.timestamp,
                    queue.is_label_topic,
                    record.key,
                )
                if (queue.name, record.offset) in self._erasures:
                    self._activate_erasure(queue.name, record)
        if not self._erasures:
            return True
        for queue in self.queues:
            # A queued record is new, so an erasure before it that was not read again has been deleted.
            if queue.records:
                processor.skip_to_offset(queue.name, processor.next_offsets.get(queue.name, 0))
        return not any(processor.acknowledger.is_unconfirmed(*position) for position in self._erasures)

    def _activate_erasure(self, source: str, record: QueuedRecord) -> None:
        """Store the message of the erasure in `record`, so that it can match events."""
        erasure = self._erasures[source, record.offset]
        erasure.value = (
            Tombstone(record.key) if record.value is None and record.key is not None else record.value
        )
        self._index.add_erasure((source, record.offset), (source, erasure), erasure.value)

    def _erase_covered_event(self, source: str, offset: int) -> None:
        """Erase the just handled event if it may have been written before a matching erasure."""
        for selector, entries in self._index.match_last_event():
            erasures = [
                erasure
                for erasure_source, erasure in entries
                if erasure_source != source
                and offset < (math.inf if erasure.end_offsets is None else erasure.end_offsets.get(source, 0))
            ]
            if "period" in selector:  # It can match every event of a backlog, so they share one rebuild.
                for erasure in erasures:
                    if not erasure.needs_repeat:
                        erasure.needs_repeat = self.processor.needs_checkpoint = True
                        self._repeats.append(erasure)
            elif erasures:
                is_found = self.processor.erase_samples(selector)
                for erasure in erasures:
                    erasure.is_found |= is_found

    def _repeat_passed_erasures(self, next_offsets: Mapping[str, int]) -> None:
        """Apply again each erasure that needs a repeat, if `next_offsets` have reached its end offsets."""
        for erasure in self._repeats:
            if erasure.value is not None and erasure.is_complete(next_offsets):
                erasure.is_found |= self.processor.erase_samples(
                    self.processor.extract_selectors(erasure.value)
                )
                erasure.needs_repeat = False
        self._repeats = [erasure for erasure in self._repeats if erasure.needs_repeat]

    def _record_end_offsets(self) -> None:
        """Give the new erasures their end offsets. After a timeout, the next call tries again."""
        if sources_and_erasures := [
            (source, erasure)
            for (source, _), erasure in self._erasures.items()
            if erasure.end_offsets is None
        ]:
            with suppress(BrokerTimeoutError):
                end_offsets = self._fetch_end_offsets()
                for source, erasure in sources_and_erasures:
                    erasure.end_offsets = {name: end for name, end in end_offsets.items() if name != source}
                self.processor.needs_checkpoint = True

    def acknowledge_erasures(self, watermarks: Mapping[int, ErasureWatermark]) -> bool:
        """Acknowledge the complete erasures, and return whether there were any. No watermark is needed."""
        has_replied = self.processor.acknowledger.acknowledge_erasures(self._get_erasure_result)
        if has_replied:
            self._discard_acknowledged_erasures()
        return has_replied

    def _get_erasure_result(self, source: str, offset: int) -> RemoteErasureResult | None:
        """Return the erasure's result in the other partitions, or None if it is incomplete."""
        erasure = self._erasures[source, offset]
        if erasure.value is None and not erasure.was_complete:
            # Retention or compaction removed the message, so it could not match the remaining events.
            return RemoteErasureResult(erasure.is_found, int(source.rpartition("-")[2]))
        return (
            RemoteErasureResult(erasure.is_found)
            if erasure.is_complete(self.processor.next_offsets) and not erasure.needs_repeat
            else None
        )

    def _discard_acknowledged_erasures(self) -> None:
        """Remove the erasures that the acknowledger no longer tracks."""
        positions = {
            (source, offset)
            for source in {source for source, _ in self._erasures}
            for offset in self.processor.acknowledger.list_offsets(source)
        }
        for position in self._erasures.keys() - positions:
            del self._erasures[position]
            self._index.remove_erasure(position)
        self._repeats = [erasure for erasure in self._erasures.values() if erasure.needs_repeat]
