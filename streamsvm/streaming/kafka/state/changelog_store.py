"""A state store in a compacted changelog topic, committed in one transaction with replies and offsets."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from streamsvm.io.checkpoint.container import InMemoryCheckpoint
from streamsvm.streaming.consumer.checkpointing import CheckpointScheduler
from streamsvm.streaming.consumer.fencing import FencedError
from streamsvm.streaming.consumer.payloads import encode_reply
from streamsvm.streaming.consumer.replies import ReplyCallback, ReplySinks, logger
from streamsvm.streaming.kafka.broker_errors import ErrorTimer
from streamsvm.streaming.kafka.clients import (
    BrokerTimeoutError,
    ClientFactory,
    ClusterAdmin,
    ShutdownDeadline,
    TopicPartition,
    call_with_retries,
    close_with_timeout,
    kafka,
)
from streamsvm.streaming.kafka.config import ConsumerConfig
from streamsvm.streaming.kafka.erasure import ErasureWatermark
from streamsvm.streaming.kafka.state.base import StoredTaskState
from streamsvm.streaming.kafka.state.changelog_manifest import ChangelogManifest, ChangelogRecord
from streamsvm.streaming.kafka.state.changelog_records import (
    SEGMENT_ROLL_KEY,
    WATERMARK_PARTITION,
    encode_journal,
    read_changelog_checkpoint,
    read_task_states,
    read_until_offsets,
    to_changelog_partition,
)
from streamsvm.streaming.kafka.state.changelog_topic import ChangelogTopicAdmin
from streamsvm.streaming.kafka.state.producer import ANY_PARTITION, ProducerRecord, TransactionalProducer
from streamsvm.streaming.kafka.task import PartitionTask

_TRANSACTION_POLL_SECONDS = 0.05
_MAX_RUN_AHEAD_SECONDS = 1.0  # How long processing may continue while a transaction is in progress.
# At low lag, commit more often: reply latency then matters more than the cost of a transaction.
_LOW_LAG_INTERVAL_FRACTION = 0.25
_LOW_LAG_SECONDS = 0.5
_WATERMARK_BATCH_SIZE = 1000
_HANGING_TRANSACTION_SECONDS = 20 * 60  # By default, brokers abort any transaction after 15 minutes.


class ChangelogStateStore:
    """A `StateStore` that writes periodic checkpoints, and a journal of messages in the other transactions.

    Parameters
    ----------
    topic
        The name of the changelog topic.
    clients, cluster
        Create the clients, and fetch metadata and offsets.
    config
        The consumer's topics and intervals.
    is_stopping
        Returns whether a shutdown has been requested.
    """

    def __init__(
        self,
        topic: str,
        clients: ClientFactory,
        cluster: ClusterAdmin,
        config: ConsumerConfig,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._topic = topic
        self._clients = clients
        self._cluster = cluster
        self._config = config
        self._shutdown_deadline = ShutdownDeadline(is_stopping)
        self._topic_admin = ChangelogTopicAdmin(clients, cluster, topic, config.connect_timeout)
        self._producer = TransactionalProducer(clients, config.produced_topics)
        self._pending_records: list[ProducerRecord] = []
        self.replies = ReplySinks(
            self._make_sender(config.output_topic), self._make_sender(config.dead_letter_topic)
        )
        self._scheduler = CheckpointScheduler()
        self._open_transaction_timer = ErrorTimer(
            max(_HANGING_TRANSACTION_SECONDS, 2 * clients.transaction_timeout_ms / 1000)
        )
        # By partition, as of the last transaction.
        self._manifests: dict[int, ChangelogManifest] = {}
        self._committed_offsets: dict[int, dict[TopicPartition, int]] = {}
        self._last_write_times: dict[int, float] = {}
        self._watermark_key_prefix = f"{clients.group}/{config.event_topic}/".encode()
        self._watermark_reader: Any = None
        self._watermarks: dict[int, ErasureWatermark] = {}
        self._has_erasures = False  # Whether the topic's active segments may contain an erased sample.

    def _make_sender(self, topic: str | None) -> ReplyCallback | None:
        """Return a callback that adds a reply to the next transaction, or None if `topic` is None."""
        if topic is None:
            return None
        return lambda reply: self._pending_records.append(
            (topic, encode_reply(reply), reply["key"], ANY_PARTITION)
        )

    def find_any_checkpoint(self) -> InMemoryCheckpoint | None:
        if not self._topic_admin.exists():
            return None
        return call_with_retries(self._read_first_checkpoint, self._config.connect_timeout)

    def _read_first_checkpoint(self) -> InMemoryCheckpoint | None:
        """Read the checkpoint of the lowest partition that has one."""
        self._load_all_watermarks()
        if not self._watermarks:
            return None
        return read_changelog_checkpoint(self._clients, self._cluster, self._topic, min(self._watermarks))

    def start(self, group_member: Any) -> None:
        self._group_member = group_member
        call_with_retries(self._ensure_topic, self._config.connect_timeout)
        self._producer.start()
        if not self._producer.wait_until_idle(self._config.connect_timeout):
            raise OSError(f"the transaction coordinator at {self._clients.brokers} does not respond")

    def _ensure_topic(self) -> None:
        """Create or adjust the topic to match the event topic."""
        event_topic = self._config.event_topic
        partition_count = self._cluster.fetch_topic_metadata([event_topic])[event_topic].n_partitions
        n_replicas = self._config.state_replicas or self._cluster.fetch_replica_count(event_topic)
        # Half of `erase_within` is for the record to be superseded in a closed segment. The rest is a margin.
        self._topic_admin.ensure_topic(
            to_changelog_partition(partition_count), n_replicas, self._config.erase_within / 2
        )
        self._topic_admin.check_replication(n_replicas, is_required=self._config.state_replicas is not None)

    def restore(self, partitions: list[int], n_partitions: int) -> dict[int, StoredTaskState | None]:
        """Read the state of `partitions`, after any open transaction of a previous owner has ended.

        The broker rejects that owner's later transactions.
        """
        self._topic_admin.ensure_partitions(to_changelog_partition(n_partitions))
        changelog_partitions = {
            TopicPartition(self._topic, to_changelog_partition(partition)): partition
            for partition in partitions
        }
        states: dict[int, StoredTaskState | None] = {}
        end_offsets = self._cluster.fetch_high_watermarks(changelog_partitions)
        try:
            stored_states = read_task_states(self._clients, end_offsets)
        except BrokerTimeoutError:
            self._check_open_transactions(end_offsets)
            raise
        for topic_partition, state in stored_states.items():
            partition = changelog_partitions[topic_partition]
            self._manifests[partition], states[partition] = state
        return states

    def _check_open_transactions(self, end_offsets: Mapping[TopicPartition, int]) -> None:
        """Raise OSError if a transaction below `end_offsets` has outlasted every transaction timeout."""
        for topic_partition, offset in self._cluster.fetch_last_stable_offsets(end_offsets).items():
            if offset < end_offsets[topic_partition] and self._open_transaction_timer.record_error(
                (topic_partition, offset)
            ):
                raise OSError(
                    f"{topic_partition} has a hanging transaction at offset {offset}, which the broker does "
                    "not end: inspect it with kafka-transactions.sh"
                )

    def _load_all_watermarks(self) -> None:
        """Read the watermark partition from its beginning to its last stable offset."""
        topic_partition = TopicPartition(self._topic, WATERMARK_PARTITION)
        end_offsets = self._cluster.fetch_last_stable_offsets([topic_partition])
        self._watermark_reader = self._watermark_reader or self._clients.create_reader(allow_gaps=True)
        self._watermark_reader.assign([topic_partition.to_client_partition(kafka.OFFSET_BEGINNING)])
        try:
            self._update_watermarks(read_until_offsets(self._watermark_reader, self._clients, end_offsets))
        except BaseException:
            close_with_timeout(self._watermark_reader)
            self._watermark_reader = None
            raise

    def _update_watermarks(self, messages: Iterator[Any]) -> None:
        """Store the latest watermark of each partition in `messages`."""
        for key, value in {message.key() or b"": message.value() for message in messages}.items():
            if not key.startswith(self._watermark_key_prefix):
                raise ValueError(
                    f"the topic {self._topic} does not hold the state of the group {self._clients.group} on "
                    f"{self._config.event_topic}: each group and topic need a state topic of their own"
                )
            partition = int(key.removeprefix(self._watermark_key_prefix))
            self._watermarks[partition] = ErasureWatermark.from_bytes(
                value or b"", f"a record of {self._topic}"
            )

    def read_watermarks(self) -> dict[int, ErasureWatermark]:
        if self._watermark_reader is None:
            self._load_all_watermarks()
        batch = self._watermark_reader.consume(_WATERMARK_BATCH_SIZE, 0)
        self._update_watermarks(message for message in batch if message.error() is None)
        return self._watermarks

    @contextmanager
    def suppress_replies(self) -> Iterator[None]:
        count = len(self._pending_records)
        yield
        del self._pending_records[count:]

    def has_capacity(self) -> bool:
        is_late = time.monotonic() > self._producer.last_start_time + _MAX_RUN_AHEAD_SECONDS
        return not is_late or self._producer.wait_until_idle(_TRANSACTION_POLL_SECONDS)

    def commit(self, tasks: Collection[PartitionTask], force: bool = False) -> None:
        if force:
            self._wait_for_transaction()
            self._start_transaction(tasks, force)
            self._wait_for_transaction()
            return
        latest_timestamps = (
            task.unjournaled_records[-1][1].timestamp for task in tasks if task.unjournaled_records
        )
        is_caught_up = min(latest_timestamps, default=0.0) > time.time() - _LOW_LAG_SECONDS
        interval = self._config.commit_every * (_LOW_LAG_INTERVAL_FRACTION if is_caught_up else 1)
        if time.monotonic() >= self._producer.last_start_time + interval and self._producer.wait_until_idle():
            self._start_transaction(tasks, force)

    def _wait_for_transaction(self) -> None:
        """Block until no transaction is in progress, or until the shutdown deadline expires."""
        while not self._producer.wait_until_idle(_TRANSACTION_POLL_SECONDS):
            self._shutdown_deadline.raise_if_expired(
                "the broker did not commit the last transaction; a restart will process its messages again"
            )

    def _start_transaction(self, tasks: Collection[PartitionTask], force: bool) -> None:
        """Start a transaction with the pending replies, and each changed task's checkpoint or journal."""
        watermarks = self.read_watermarks()
        offsets = []
        due_tasks = tasks if force else self._scheduler.select_due(tasks)
        for task in tasks:
            self._has_erasures |= task.processor.counts.erasures > 0
            if task.processor.acknowledger.n_unacknowledged and task.acknowledge_erasures(watermarks):
                task.processor.needs_checkpoint = True
            is_due = task.processor.needs_checkpoint or task in due_tasks
            if is_due:
                task.prune_acknowledged(watermarks)
            resume_offsets = task.get_resume_offsets()
            if is_due and task.has_changed:
                with self._scheduler.time_checkpoint():
                    self._add_checkpoint(task)
            elif not self._add_journal(task) and resume_offsets == self._committed_offsets[task.partition]:
                if is_due:
                    task.mark_saved()
                continue
            self._committed_offsets[task.partition] = resume_offsets
            # A transaction without an offset would not be fenced.
            task_offsets = {task.queues[0].topic_partition: 0} | resume_offsets
            offsets += [
                topic_partition.to_client_partition(offset)
                for topic_partition, offset in task_offsets.items()
            ]
        if offsets:
            group_metadata = self._get_group_metadata()
            records, self._pending_records = self._pending_records, []
            self._producer.commit_async(records, offsets, group_metadata)

    def _add_checkpoint(self, task: PartitionTask) -> None:
        """Add the checkpoint and the erasure watermark of `task` to the next transaction."""
        partition = task.partition
        self._add_records(
            partition, *self._manifests[partition].replace_checkpoint(task.serialize_checkpoint())
        )
        key = self._watermark_key_prefix + str(partition).encode()
        watermark = task.build_watermark()
        self._has_erasures |= any(watermark.erasure_results.values())
        self._pending_records.append((self._topic, watermark.to_bytes(), key, WATERMARK_PARTITION))
        task.unjournaled_records = []
        task.mark_saved()

    def _add_journal(self, task: PartitionTask) -> bool:
        """Add the unjournaled records of `task` to the next transaction. Return whether anything was added.

        An empty journal is written periodically, because the broker closes a segment only on a write.
        """
        partition = task.partition
        if (
            not task.unjournaled_records
            and time.monotonic() < self._last_write_times[partition] + self._config.erase_within / 8
        ):
            return False
        self._add_records(
            partition,
            *self._manifests[partition].append_journal(encode_journal(task.unjournaled_records or ())),
        )
        task.unjournaled_records = []
        return True

    def _add_records(
        self, partition: int, manifest: ChangelogManifest, records: list[ChangelogRecord]
    ) -> None:
        """Add the changelog `records` of `partition` to the next transaction, and store `manifest`."""
        self._manifests[partition] = manifest
        self._last_write_times[partition] = time.monotonic()
        self._pending_records += [
            (self._topic, value, key, to_changelog_partition(partition)) for key, value in records
        ]

    def _get_group_metadata(self) -> Any:
        """Return the group metadata that fences a transaction. Raise FencedError if the session has ended."""
        group_metadata = self._group_member.consumer_group_metadata()
        # A member whose session has ended has no id, and the broker does not fence a request without one.
        if not self._group_member.memberid():
            raise FencedError("this consumer is no longer in its group")
        return group_metadata

    def release_partitions(self, partitions: list[int]) -> None:
        for partition in partitions:
            self._manifests.pop(partition, None)
        if not self._manifests:
            # These are replies to messages whose effect is not stored, and which will be handled again.
            self._pending_records.clear()
            with suppress(FencedError):
                self._wait_for_transaction()

    def prepare_shutdown(self) -> None:
        """Close the active segments after an erasure, because compaction skips them.

        This covers every partition, because one that is being reassigned has no owner to do so.
        """
        if not self._has_erasures:
            return
        try:
            self._topic_admin.roll_segments(self._write_roll_records)
        except OSError as error:  # The state is stored, so the shutdown has still succeeded.
            logger.warning(
                "%s; erased samples may remain in the topic %s until a consumer runs again",
                error,
                self._topic,
            )

    def _write_roll_records(self, n_partitions: int) -> None:
        """Write a record that readers ignore to each of the `n_partitions` that can contain samples."""
        records: list[ProducerRecord] = [
            (self._topic, None, SEGMENT_ROLL_KEY, partition)
            for partition in range(n_partitions)
            if partition != WATERMARK_PARTITION
        ]
        self._producer.commit_async(records, [], None)
        if not self._producer.wait_until_idle(self._config.connect_timeout):
            raise OSError(f"the brokers at {self._clients.brokers} do not respond")

    def close(self) -> None:
        self._producer.close()
        if self._watermark_reader is not None:
            close_with_timeout(self._watermark_reader)
