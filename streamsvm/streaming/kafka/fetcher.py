"""Fetch assigned partitions in batches, and merge their events and labels by timestamp."""

import heapq
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamsvm.streaming.consumer.timestamps import clamp_to_current_time
from streamsvm.streaming.kafka.clients import (
    BrokerTimeoutError,
    ClusterAdmin,
    TopicPartition,
    close_with_timeout,
    kafka,
)

_TIMESTAMP_OUTLIER_SECONDS = 60

FETCH_BATCH_SIZE = 250
_POLL_TIMEOUT_SECONDS = 0.02
MAX_QUEUED_RECORDS = 10_000


class QueuedRecord(NamedTuple):
    """A fetched message.

    Attributes
    ----------
    merge_timestamp
        The timestamp plus the queue's `merge_delay`. It orders the records of different queues.
    idle_deadline
        The monotonic time until which the record waits if no event is queued.
    """

    merge_timestamp: float
    idle_deadline: float
    offset: int
    value: Any
    timestamp: float
    key: bytes | None

    def redact(self, value: bytes) -> QueuedRecord:
        """Return this record with `value` as its value, and without its key."""
        return self._replace(value=value, key=None)


@dataclass(eq=False)
class RecordQueue:
    """The records of one topic partition that have been fetched and not yet handled."""

    topic_partition: TopicPartition
    is_label_topic: bool = False
    # Seconds added to each timestamp for the merge, to tolerate clock skew and slow producers.
    merge_delay: float = 0.0
    next_fetch_offset: int = 0
    is_at_end: bool = False
    is_paused: bool = False
    records: deque[QueuedRecord] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.name = str(self.topic_partition)
        self._max_timestamp = math.inf
        self._timestamp_outlier: tuple[int, Any, float, bytes | None] | None = None

    def add_record(self, offset: int, value: Any, timestamp: float, key: bytes | None = None) -> None:
        """Append a record, unless its `offset` has already been fetched.

        A record whose timestamp jumps forward by over `_TIMESTAMP_OUTLIER_SECONDS` is held until the next
        record shows whether it is an outlier.
        """
        if offset < self.next_fetch_offset:
            return
        self.next_fetch_offset = offset + 1
        self.is_at_end = False
        if self._timestamp_outlier is not None:
            self._resolve_timestamp_outlier(timestamp)
        if timestamp > self._max_timestamp + _TIMESTAMP_OUTLIER_SECONDS:
            self._timestamp_outlier = offset, value, timestamp, key
        else:
            self._append_record(offset, value, timestamp, key)

    def mark_end(self, offset: int) -> None:
        """Record that the partition ends at `offset`, and append any held record."""
        self._resolve_timestamp_outlier(math.inf)
        self.next_fetch_offset = max(self.next_fetch_offset, offset)
        self.is_at_end = True

    def _resolve_timestamp_outlier(self, next_timestamp: float) -> None:
        """Append the held record, if any. Replace its timestamp if `next_timestamp` is much earlier."""
        if self._timestamp_outlier is not None:
            offset, value, timestamp, key = self._timestamp_outlier
            self._timestamp_outlier = None
            is_outlier = next_timestamp < timestamp - _TIMESTAMP_OUTLIER_SECONDS
            self._append_record(
                offset, value, max(next_timestamp, self._max_timestamp) if is_outlier else timestamp, key
            )

    def _append_record(self, offset: int, value: Any, timestamp: float, key: bytes | None) -> None:
        """Append a record, with its timestamp limited to the current time."""
        timestamp = clamp_to_current_time(timestamp)
        if timestamp > self._max_timestamp or self._max_timestamp == math.inf:
            self._max_timestamp = timestamp
        idle_deadline = time.monotonic() + self.merge_delay
        self.records.append(
            QueuedRecord(timestamp + self.merge_delay, idle_deadline, offset, value, timestamp, key)
        )

    @property
    def is_drained(self) -> bool:
        """Whether every fetched record has been removed."""
        return not self.records and self._timestamp_outlier is None


def merge_by_timestamp(
    queues: Sequence[RecordQueue], has_unfetched_records: Callable[[RecordQueue], bool]
) -> Iterator[tuple[RecordQueue, QueuedRecord]]:
    """Remove and yield the records of `queues` in order of merge timestamp, each with its queue.

    Ties go to the earlier queue. The merge passes an empty queue only if the broker has no more records for
    it. While no event is queued, a label also waits for its `idle_deadline`.
    """
    if len(queues) == 1:
        [queue] = queues
        while queue.records:
            yield queue, queue.records.popleft()
        return
    heads = [(queue.records[0].merge_timestamp, index) for index, queue in enumerate(queues) if queue.records]
    heapq.heapify(heads)
    # Check the queues that are not at their end first, because that needs no request.
    unchecked_queues = sorted(
        (queue for queue in queues if not queue.records), key=lambda queue: queue.is_at_end
    )
    event_queue_count = sum(not queues[index].is_label_topic for _, index in heads)
    now = time.monotonic()
    while heads:
        index = heads[0][1]
        queue = queues[index]
        records = queue.records
        if not event_queue_count and records[0].idle_deadline > now:
            return
        if unchecked_queues:
            if any(map(has_unfetched_records, unchecked_queues)):
                return
            unchecked_queues.clear()
        yield queue, records.popleft()
        if records:
            heapq.heapreplace(heads, (records[0].merge_timestamp, index))
        else:
            heapq.heappop(heads)
            unchecked_queues.append(queue)
            event_queue_count -= not queue.is_label_topic


def poll_messages(reader: Any, max_count: int) -> list[Any]:
    """Return up to `max_count` available messages, or wait briefly for one.

    `consume` with a timeout would delay a single message until the batch was full or the timeout expired.
    """
    if batch := reader.consume(max_count, 0):
        return batch  # type: ignore[no-any-return]
    message = reader.poll(_POLL_TIMEOUT_SECONDS)
    return [] if message is None else [message]


class Fetcher:
    """Fetches manually assigned partitions.

    Parameters
    ----------
    reader
        The `confluent_kafka.Consumer`, which this object closes.
    cluster
        Fetches the last stable offsets.

    Attributes
    ----------
    queues
        The assigned queues, by topic and partition.
    """

    def __init__(self, reader: Any, cluster: ClusterAdmin) -> None:
        self._reader = reader
        self._cluster = cluster
        self.queues: dict[tuple[str, int], RecordQueue] = {}
        self._last_stable_offsets: dict[TopicPartition, int] | None = None

    def assign_queue(self, queue: RecordQueue, offset: int | None) -> None:
        """Start fetching the partition of `queue` at `offset`, or at its beginning if `offset` is None."""
        queue.next_fetch_offset = offset or 0
        self._reader.incremental_assign(
            [queue.topic_partition.to_client_partition(kafka.OFFSET_BEGINNING if offset is None else offset)]
        )
        self.queues[queue.topic_partition] = queue

    def unassign_queue(self, queue: RecordQueue) -> None:
        """Stop fetching the partition of `queue`, if it is assigned."""
        if self.queues.pop(queue.topic_partition, None) is not None:
            if queue.is_paused:  # Otherwise the pause would persist into the next assignment.
                self._reader.resume([queue.topic_partition.to_client_partition()])
            self._reader.incremental_unassign([queue.topic_partition.to_client_partition()])

    def fetch_batch(self) -> list[Any]:
        """Return the next messages and error events, up to `FETCH_BATCH_SIZE`."""
        self._last_stable_offsets = None
        return poll_messages(self._reader, FETCH_BATCH_SIZE)

    def apply_backpressure(self, queues: Iterable[RecordQueue]) -> None:
        """Pause each queue with over `MAX_QUEUED_RECORDS` records, and resume it at half that length."""
        for queue in queues:
            if not queue.is_paused and len(queue.records) > MAX_QUEUED_RECORDS:
                self._reader.pause([queue.topic_partition.to_client_partition()])
                queue.is_paused = True
            elif queue.is_paused and len(queue.records) <= MAX_QUEUED_RECORDS // 2:
                # Reassigning sets the offset explicitly. With `resume` alone, the client would choose it.
                self.unassign_queue(queue)
                self.assign_queue(queue, queue.next_fetch_offset)
                queue.is_paused = queue.is_at_end = False

    def has_unfetched_records(self, queue: RecordQueue) -> bool:
        """Return False only if the broker has confirmed, since the last fetch, that `queue` is at its end."""
        if not queue.is_at_end:
            return True
        if self._last_stable_offsets is None:
            try:
                self._last_stable_offsets = self._cluster.fetch_last_stable_offsets(
                    assigned_queue.topic_partition for assigned_queue in self.queues.values()
                )
            except BrokerTimeoutError:
                self._last_stable_offsets = {}
        return (
            queue.topic_partition not in self._last_stable_offsets
            or self._last_stable_offsets[queue.topic_partition] > queue.next_fetch_offset
        )

    def get_lag(self, queue: RecordQueue, next_offset: int | None) -> int | None:
        """Return the number of unhandled records of `queue` as of the last fetch, or None if unknown."""
        if queue.is_at_end:
            return len(queue.records)
        high_watermark: int = self._reader.get_watermark_offsets(
            queue.topic_partition.to_client_partition(), cached=True
        )[1]
        return None if high_watermark < 0 or next_offset is None else max(0, high_watermark - next_offset)

    def close(self) -> None:
        """Close the reader."""
        close_with_timeout(self._reader)
