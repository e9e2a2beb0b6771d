"""Scan all input partitions for erasures, ahead of the tasks."""

import math
import time
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from streamsvm.streaming.consumer.decoder import MessageDecoder
from streamsvm.streaming.consumer.payloads import Tombstone
from streamsvm.streaming.consumer.timestamps import clamp_to_current_time, get_message_timestamp
from streamsvm.streaming.kafka.clients import (
    ClientFactory,
    ClusterAdmin,
    TopicPartition,
    close_with_timeout,
    is_partition_eof,
    kafka,
)
from streamsvm.streaming.kafka.config import ConsumerConfig
from streamsvm.streaming.kafka.erasure import RemoteErasure
from streamsvm.streaming.kafka.fetcher import poll_messages
from streamsvm.streaming.kafka.serdes import Deserializer
from streamsvm.streaming.kafka.task import PartitionTask

# A scan reads every source to its end. The discovery delay exceeds the maximum scan age, so an erasure is
# found before its merge timestamp is reached.
_SCAN_INTERVAL_SECONDS = 0.4
_MAX_SCAN_AGE_SECONDS = 0.8
_DISCOVERY_DELAY_SECONDS = 1.0
_SCAN_BATCH_SIZE = 10_000


class ErasureScanner:
    """Finds erasures with a reader of its own, and passes them to the tasks' propagators.

    Parameters
    ----------
    clients, cluster
        Create the reader, and fetch offsets.
    config
        Provides `label_delay` and `erase_every`.
    deserializer, decoder
        Convert a message to JSON, and recognise an erasure.
    """

    def __init__(
        self,
        clients: ClientFactory,
        cluster: ClusterAdmin,
        config: ConsumerConfig,
        deserializer: Deserializer,
        decoder: MessageDecoder,
    ) -> None:
        self._clients = clients
        self._cluster = cluster
        self._config = config
        self._deserializer = deserializer
        self._decoder = decoder
        self._reader: Any = None
        self._tasks: Collection[PartitionTask] = ()
        self._positions: dict[Any, int] = {}  # The next offset to scan, by topic partition.
        self._found_erasures: defaultdict[Any, list[tuple[int, Any, float]]] = defaultdict(list)
        self._target_offsets: dict[TopicPartition, int] | None = None  # Where the scan in progress ends.
        self._scan_start_time = -math.inf
        self._completed_scan_start_time = -math.inf

    def assign_tasks(self, tasks: Collection[PartitionTask], topic_partitions: list[TopicPartition]) -> None:
        """Restart the scan for `tasks`, from the lowest offset that any of them needs in each partition."""
        self._tasks = tasks
        self._positions = {}
        for topic_partition in topic_partitions:
            logs = filter(None, (task.propagator.erasure_logs.get(str(topic_partition)) for task in tasks))
            if offsets := [log.scanned_offset for log in logs]:
                self._positions[topic_partition] = min(offsets)
        self._found_erasures.clear()
        self._target_offsets = None
        self._scan_start_time = self._completed_scan_start_time = -math.inf
        if self._positions and self._reader is None:
            self._reader = self._clients.create_reader(allow_gaps=True)
        if self._reader is not None:
            self._reader.assign(
                [
                    topic_partition.to_client_partition(offset or kafka.OFFSET_BEGINNING)
                    for topic_partition, offset in self._positions.items()
                ]
            )

    @property
    def is_current(self) -> bool:
        """Whether the last complete scan is recent enough that the tasks know every erasure that is due."""
        return (
            not self._positions or time.monotonic() < self._completed_scan_start_time + _MAX_SCAN_AGE_SECONDS
        )

    def advance_scan(self) -> None:
        """Start a scan if one is due, or continue the current one, for up to `_SCAN_INTERVAL_SECONDS`."""
        start_time = time.monotonic()
        if self._target_offsets is None:
            if not self._positions or start_time < self._scan_start_time + _SCAN_INTERVAL_SECONDS:
                return
            self._target_offsets = self._cluster.fetch_last_stable_offsets(self._positions)
            self._scan_start_time = start_time
        while any(
            self._positions[topic_partition] < end_offset
            for topic_partition, end_offset in self._target_offsets.items()
        ):
            if time.monotonic() > start_time + _SCAN_INTERVAL_SECONDS:
                return
            self._scan_batch(poll_messages(self._reader, _SCAN_BATCH_SIZE))
        self._dispatch_erasures()
        self._target_offsets = None
        self._completed_scan_start_time = self._scan_start_time

    def _scan_batch(self, batch: list[Any]) -> None:
        """Collect the erasures in `batch`, and advance the positions."""
        positions, may_be_erasure = self._positions, self._deserializer.may_be_erasure
        for message in batch:
            topic_partition = message.topic(), message.partition()
            if message.error() is None:
                if may_be_erasure(message):
                    self._collect_erasure(topic_partition, message)
                positions[topic_partition] = message.offset() + 1
            elif is_partition_eof(message):
                positions[topic_partition] = max(positions[topic_partition], message.offset())
            else:
                self._clients.raise_if_denied(message.error(), message.topic())

    def _collect_erasure(self, topic_partition: tuple[str, int], message: Any) -> None:
        """Decode `message`, and store it if it is an erasure. The propagators validate it."""
        value: Any = self._deserializer.deserialize_value(message)
        if value is None and (key := self._deserializer.deserialize_key(message)) is not None:
            value = Tombstone(key)
        if self._decoder.is_erasure(value):
            self._found_erasures[topic_partition].append(
                (message.offset(), value, self._compute_merge_timestamp(get_message_timestamp(message)))
            )

    def _compute_merge_timestamp(self, timestamp: float) -> float:
        """Return an erasure's merge timestamp, rounded up so that nearby erasures share one rebuild."""
        merge_timestamp = (
            clamp_to_current_time(timestamp) + self._config.label_delay + _DISCOVERY_DELAY_SECONDS
        )
        interval = self._config.erase_every
        return math.ceil(merge_timestamp / interval) * interval if interval else merge_timestamp

    def _dispatch_erasures(self) -> None:
        """Pass the collected erasures and the scanned offsets to the propagator of each task."""
        own_partitions = (queue.topic_partition for task in self._tasks for queue in task.queues)
        high_watermarks = self._cluster.fetch_high_watermarks(own_partitions) if self._found_erasures else {}
        end_offsets = {
            str(topic_partition): end_offset for topic_partition, end_offset in high_watermarks.items()
        }
        for topic_partition, position in self._positions.items():
            name = str(topic_partition)
            erasures = [
                RemoteErasure(*erasure_fields, end_offsets)
                for erasure_fields in self._found_erasures.pop(topic_partition, ())
            ]
            for task in self._tasks:
                if name in task.propagator.erasure_logs:
                    task.propagator.add_erasures(name, erasures, position)

    def close(self) -> None:
        """Close the reader, if one was created."""
        if self._reader is not None:
            close_with_timeout(self._reader)
