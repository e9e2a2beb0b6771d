"""Encode and read the records of a changelog topic, whose format docs/checkpoints.md describes.

A partition's state is a checkpoint and a journal of the messages handled after it. Both are split into
chunks, which a manifest describes.
"""

import json
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from streamsvm.io.checkpoint.container import InMemoryCheckpoint
from streamsvm.streaming.consumer.payloads import MAX_MESSAGE_BYTES
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.kafka.clients import (
    BrokerTimeoutError,
    ClientFactory,
    ClusterAdmin,
    TopicPartition,
    close_with_timeout,
    is_partition_eof,
    kafka,
)
from streamsvm.streaming.kafka.fetcher import QueuedRecord, RecordQueue, poll_messages
from streamsvm.streaming.kafka.state.base import StoredTaskState
from streamsvm.streaming.kafka.state.changelog_manifest import MANIFEST_KEY, ChangelogManifest

# The flags of a message, its offset and timestamp, and its key and value lengths.
_JOURNAL_ENTRY_HEADER = struct.Struct("<BqdII")
_LABEL_FLAG = 1  # The message is from the label topic.
_PARTITION_FLAG = 2  # Its partition follows the header. Without this flag, it is from the task's partition.
_JOURNAL_PARTITION = struct.Struct("<I")

WATERMARK_PARTITION = 0  # The changelog partition that stores all erasure watermarks.
SEGMENT_ROLL_KEY = b"roll"  # The key of a tombstone whose only purpose is to start a new log segment.
_READ_BATCH_SIZE = 100
_INITIAL_TAIL_LENGTH = 4
_TAIL_MARGIN = 8  # Offsets for the markers of aborted transactions, which a manifest does not count.
_READ_TIMEOUT_SECONDS = 5.0


def encode_journal(records: Iterable[tuple[RecordQueue, QueuedRecord]]) -> bytes:
    """Encode handled `records` as journal entries.

    They never include an erasure, because an erasure forces a checkpoint.
    """
    parts = []
    for queue, (_, _, offset, value, timestamp, key) in records:
        if type(value) is not bytes or len(value) > MAX_MESSAGE_BYTES:
            value = b""  # The message was rejected, and a replay also rejects an empty value.
        key = key or b""
        partition = queue.topic_partition.partition
        flags = _LABEL_FLAG * queue.is_label_topic | _PARTITION_FLAG * (partition > 0)
        parts += [
            _JOURNAL_ENTRY_HEADER.pack(flags, offset, timestamp, len(key), len(value)),
            _JOURNAL_PARTITION.pack(partition) if partition else b"",
            key,
            value,
        ]
    return b"".join(parts)


def replay_journal(journal: bytes, processor: MessageProcessor, queues: Sequence[RecordQueue]) -> None:
    """Pass each entry of `journal` to `processor`. `queues` provides the names of the sources."""
    position = 0
    while position < len(journal):
        flags, offset, timestamp, key_length, value_length = _JOURNAL_ENTRY_HEADER.unpack_from(
            journal, position
        )
        is_label = bool(flags & _LABEL_FLAG)
        if is_label and not queues[-1].is_label_topic:
            raise ValueError("the stored state has messages from a label topic: give --label-topic again")
        key_start = position + _JOURNAL_ENTRY_HEADER.size
        partition = queues[0].topic_partition.partition
        if flags & _PARTITION_FLAG:
            [partition] = _JOURNAL_PARTITION.unpack_from(journal, key_start)
            key_start += _JOURNAL_PARTITION.size
        source = str(TopicPartition(queues[-1 if is_label else 0].topic_partition.topic, partition))
        value_start = key_start + key_length
        position = value_start + value_length
        key = journal[key_start:value_start] or None
        processor.handle_message(source, offset, journal[value_start:position], timestamp, is_label, key)


def to_changelog_partition(partition: int) -> int:
    """Return the changelog partition that stores the state of the input `partition`."""
    return partition + 1


class _ChangelogTailReader:
    """Assembles a task's state from the last `tail_length` offsets of its changelog partition.

    Reading the whole partition would be slow, because thousands of old checkpoints may await compaction.
    """

    def __init__(self, topic_partition: TopicPartition, end_offset: int) -> None:
        self.topic_partition = topic_partition
        self.end_offset = end_offset
        self.tail_length = _INITIAL_TAIL_LENGTH
        self.name = (
            f"the state of partition {topic_partition.partition - 1} in the topic {topic_partition.topic}"
        )
        self._committed_values: dict[bytes, bytes | None] = {}
        self._pending_values: dict[bytes, bytes | None] = {}

    def restart_read(self) -> Any:
        """Discard the records read so far, and return the client partition that starts at the tail."""
        self._committed_values.clear()
        self._pending_values.clear()
        return self.topic_partition.to_client_partition(
            self.end_offset - self.tail_length
            if self.end_offset > self.tail_length
            else kafka.OFFSET_BEGINNING
        )

    def add_record(self, key: bytes, value: bytes | None) -> None:
        """Add a record. It takes effect when the manifest that ends its transaction is added."""
        if key != SEGMENT_ROLL_KEY:
            self._pending_values[key] = value
        if key == MANIFEST_KEY:
            self._committed_values |= self._pending_values
            self._pending_values.clear()

    def _parse_manifest(self) -> ChangelogManifest | None:
        """Return the last manifest that was read, or None."""
        if (value := self._committed_values.get(MANIFEST_KEY)) is None:
            return None
        return ChangelogManifest.from_state(json.loads(value), self.name)

    def assemble_state(self) -> tuple[ChangelogManifest, StoredTaskState | None] | None:
        """Return the manifest and the stored state, which is None for an empty partition.

        If chunks are missing, increase `tail_length` and return None, so that the caller reads again.
        """
        manifest = self._parse_manifest()
        if manifest is not None:
            values = {key: value for key, value in self._committed_values.items() if value}
            with suppress(KeyError):
                return manifest.assemble_state(values, self.name)
        if self.tail_length < self.end_offset:
            self.tail_length = (
                4 * self.tail_length
                if manifest is None
                else max(2 * self.tail_length, manifest.n_tail_offsets + _TAIL_MARGIN)
            )
            return None
        if self._committed_values or self._pending_values:
            raise ValueError(f"{self.name} lacks some of its records, or is not a consumer's")
        return ChangelogManifest(), None


@contextmanager
def open_reader(clients: ClientFactory) -> Iterator[Any]:
    """Provide a reader with a short fetch wait for the duration of a `with` block."""
    reader = clients.create_reader(allow_gaps=True, wait_ms=10)
    try:
        yield reader
    finally:
        close_with_timeout(reader)


def read_until_offsets(
    reader: Any, clients: ClientFactory, end_offsets: Mapping[TopicPartition, int]
) -> Iterator[Any]:
    """Yield messages until each partition reaches its offset in `end_offsets`, or a later one.

    This waits for open transactions below those offsets, and raises `BrokerTimeoutError` if nothing arrives
    for `_READ_TIMEOUT_SECONDS`.
    """
    remaining_offsets: dict[Any, int] = dict(end_offsets)
    last_message_time = time.monotonic()
    while remaining_offsets:
        for message in poll_messages(reader, _READ_BATCH_SIZE):
            if message.error() is not None and not is_partition_eof(message):
                # The client looks up its group's coordinator, which a reader never uses.
                if message.error().code() != kafka.KafkaError.GROUP_AUTHORIZATION_FAILED:
                    clients.raise_if_denied(message.error(), message.topic())
                    clients.on_error(message.error())
                    clients.raise_if_fatal()
                continue
            last_message_time = time.monotonic()
            topic_partition = message.topic(), message.partition()
            if message.error() is None:
                yield message
            elif message.offset() >= remaining_offsets.get(topic_partition, 0):
                remaining_offsets.pop(topic_partition, None)
        if remaining_offsets and time.monotonic() > last_message_time + _READ_TIMEOUT_SECONDS:
            raise BrokerTimeoutError(
                f"{min(remaining_offsets)} has a transaction open, or its broker does not respond"
            )


def read_task_states(
    clients: ClientFactory, end_offsets: Mapping[TopicPartition, int]
) -> dict[TopicPartition, tuple[ChangelogManifest, StoredTaskState | None]]:
    """Read the manifest and the stored state of each changelog partition, up to at least `end_offsets`."""
    states: dict[TopicPartition, tuple[ChangelogManifest, StoredTaskState | None]] = {}
    tail_readers = {
        topic_partition.partition: _ChangelogTailReader(topic_partition, end_offset)
        for topic_partition, end_offset in end_offsets.items()
    }
    with open_reader(clients) as reader:
        while tail_readers:
            reader.assign([tail_reader.restart_read() for tail_reader in tail_readers.values()])
            for message in read_until_offsets(
                reader,
                clients,
                {
                    tail_reader.topic_partition: tail_reader.end_offset
                    for tail_reader in tail_readers.values()
                },
            ):
                tail_readers[message.partition()].add_record(message.key(), message.value())
            for tail_reader in list(tail_readers.values()):
                if (result := tail_reader.assemble_state()) is not None:
                    states[tail_reader.topic_partition] = result
                    del tail_readers[tail_reader.topic_partition.partition]
    return states


def read_changelog_checkpoint(
    clients: ClientFactory, cluster: ClusterAdmin, topic: str, partition: int
) -> InMemoryCheckpoint:
    """Read the last checkpoint of the input `partition` from `topic`, without the journal after it."""
    topic_partition = TopicPartition(topic, to_changelog_partition(partition))
    stored = None
    if topic_partition.partition < cluster.fetch_topic_metadata([topic])[topic].n_partitions:
        _, stored = read_task_states(clients, cluster.fetch_last_stable_offsets([topic_partition]))[
            topic_partition
        ]
    if stored is None:
        raise ValueError(f"the topic {topic} has no checkpoint of partition {partition}")
    return stored.checkpoint  # type: ignore[return-value]
