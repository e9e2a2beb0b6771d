"""The unit of work for one partition, like a Kafka Streams task."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from streamsvm.streaming.consumer.checkpointing import CheckpointedProcessor
from streamsvm.streaming.consumer.erasure import RemoteErasureResult
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.kafka.clients import TopicPartition
from streamsvm.streaming.kafka.erasure import ErasurePropagator, ErasureWatermark, get_remote_erasure_result
from streamsvm.streaming.kafka.fetcher import QueuedRecord, RecordQueue, merge_by_timestamp


class PartitionTask(CheckpointedProcessor):
    """One partition's processor, its record queues, and the erasures that it receives from other partitions.

    Parameters
    ----------
    partition
        The partition's number.
    processor
        Its message processor.
    queues
        The queue of the event topic, followed by that of the label topic if there is one.
    checkpoint_interval
        The seconds between checkpoints.
    state
        The "kafka" section of its checkpoint. For a new task, it has no "relay" entry.
    """

    def __init__(
        self,
        partition: int,
        processor: MessageProcessor,
        queues: list[RecordQueue],
        checkpoint_interval: float,
        state: Mapping[str, Any],
    ) -> None:
        self.partition = partition
        self.queues = queues
        self.propagator = (
            ErasurePropagator.from_state(state["relay"], processor)
            if "relay" in state
            else ErasurePropagator(processor)
        )
        self.topic_ids: dict[str, str] = state["topic_ids"]
        self.initial_partition_count: int = state["first_count"]
        self.other_partitions: list[int] = []
        # The records handled since the last journal write, or None if the store has no journal.
        self.unjournaled_records: list[tuple[RecordQueue, QueuedRecord]] | None = None
        super().__init__(processor, checkpoint_interval)

    def _get_progress(self) -> object:
        return super()._get_progress(), self.propagator.get_progress()

    def _build_extra_state(self) -> dict[str, Any]:
        kafka_state = {
            "topic_ids": self.topic_ids,
            "first_count": self.initial_partition_count,
            "relay": self.propagator.to_state(),
        }
        return super()._build_extra_state() | {"kafka": kafka_state}

    def process_records(
        self, has_unfetched_records: Callable[[RecordQueue], bool], idle_until: float, deadline: float
    ) -> int:
        """Handle the queued records that can be ordered, and the erasures that are due between them.

        Parameters
        ----------
        has_unfetched_records
            Returns whether the broker may have more records for a queue.
        idle_until
            Erasures with a merge timestamp up to this are applied without waiting for a later record.
        deadline
            The monotonic time after which the remaining records stay queued. The first is always handled.

        Returns
        -------
        int
            The number of records handled, excluding duplicates.
        """
        propagator, processor = self.propagator, self.processor
        handled = []
        for queue, record in merge_by_timestamp(self.queues, has_unfetched_records):
            merge_timestamp, _, offset, value, timestamp, key = record
            # A restart reads the messages after an unacknowledged erasure again.
            is_new = offset >= processor.next_offsets.get(queue.name, 0)
            if is_new and propagator.has_repeat_erasures:
                propagator.complete_passed_erasures(self._get_next_offsets() | {queue.name: offset})
            if is_new and merge_timestamp >= propagator.next_queued_timestamp:
                propagator.apply_due_erasures(merge_timestamp)
            redacted_value = processor.handle_message(
                queue.name, offset, value, timestamp, queue.is_label_topic, key
            )
            if is_new:
                handled.append((queue, record if redacted_value is None else record.redact(redacted_value)))
                if propagator.has_active_erasures:
                    propagator.match_last_event(queue.name, offset)
            if time.monotonic() > deadline:
                break
        self._record_progress(handled)
        if not propagator.is_idle:
            if propagator.next_queued_timestamp <= idle_until:
                self._apply_erasures_when_idle(has_unfetched_records, idle_until)
            propagator.complete_passed_erasures(self._get_next_offsets())
        return len(handled)

    def _get_next_offsets(self) -> dict[str, int]:
        """Return the offset of each queue's next record, which may follow offsets that have no message."""
        next_offsets = self.processor.next_offsets
        return {
            queue.name: max(next_offsets.get(queue.name, 0), queue.records[0].offset if queue.records else 0)
            for queue in self.queues
        }

    def _record_progress(self, handled: list[tuple[RecordQueue, QueuedRecord]]) -> None:
        """Keep the `handled` records for the journal, and skip the offsets that have no message."""
        if self.unjournaled_records is not None:
            self.unjournaled_records += handled
        for queue in self.queues:
            if queue.is_drained and (queue.is_at_end or queue.next_fetch_offset):
                self.processor.skip_to_offset(queue.name, queue.next_fetch_offset)

    def _apply_erasures_when_idle(
        self, has_unfetched_records: Callable[[RecordQueue], bool], merge_timestamp: float
    ) -> None:
        """Apply the erasures up to `merge_timestamp` that no queued or unfetched record can precede."""
        if not any(not queue.records and has_unfetched_records(queue) for queue in self.queues):
            self.propagator.apply_due_erasures(
                min(
                    [
                        merge_timestamp,
                        *(queue.records[0].merge_timestamp for queue in self.queues if queue.records),
                    ]
                )
            )

    @property
    def is_finished(self) -> bool:
        """Whether the task has nothing left to read, erase or acknowledge."""
        is_read = all(queue.is_at_end and queue.is_drained for queue in self.queues)
        return is_read and self.propagator.is_idle and not self.processor.acknowledger.n_unacknowledged

    def get_resume_offsets(self) -> dict[TopicPartition, int]:
        """Return the offsets from which the next owner of this partition would read."""
        offsets = {
            queue.topic_partition: self.processor.get_resume_offset(queue.name) for queue in self.queues
        }
        return {topic_partition: offset for topic_partition, offset in offsets.items() if offset is not None}

    def build_watermark(self) -> ErasureWatermark:
        """Build the erasure watermark. It must not be stored before the checkpoint of the same state."""
        acknowledged_offsets = {
            str(topic_partition): offset for topic_partition, offset in self.get_resume_offsets().items()
        }
        return ErasureWatermark(
            self.topic_ids,
            self.initial_partition_count,
            *self.propagator.get_watermark_fields(),
            acknowledged_offsets,
        )

    def acknowledge_erasures(self, watermarks: Mapping[int, ErasureWatermark]) -> bool:
        """Acknowledge the erasures that all partitions' `watermarks` cover. Return whether there were any."""
        current_watermarks = self._select_current_watermarks(watermarks)

        def get_remote_result(source: str, offset: int) -> RemoteErasureResult | None:
            partitions = (
                [*self.other_partitions, self.partition]
                if source in self.propagator.erasure_logs
                else self.other_partitions
            )
            return get_remote_erasure_result(current_watermarks, partitions, source, offset)

        return self.processor.acknowledger.acknowledge_erasures(get_remote_result)

    def prune_acknowledged(self, watermarks: Mapping[int, ErasureWatermark]) -> None:
        """Discard the results of other partitions' erasures that `watermarks` show to be acknowledged."""
        offset_maps = (
            watermark.acknowledged_offsets
            for watermark in self._select_current_watermarks(watermarks).values()
        )
        self.propagator.prune_acknowledged(
            {name: offset for offsets in offset_maps for name, offset in offsets.items()}
        )

    def _select_current_watermarks(
        self, watermarks: Mapping[int, ErasureWatermark]
    ) -> dict[int, ErasureWatermark]:
        """Return the `watermarks` with this task's topic ids. The others refer to a since deleted topic."""
        return {
            partition: watermark
            for partition, watermark in watermarks.items()
            if watermark.topic_ids == self.topic_ids
        }
