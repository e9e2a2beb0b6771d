"""The main loop of a consumer group member, which runs one task for each assigned partition."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from streamsvm.core import get_time_excluding_compilation
from streamsvm.streaming.consumer.config import ProcessorConfig
from streamsvm.streaming.consumer.fencing import FencedError
from streamsvm.streaming.consumer.monitoring import MetricsServer
from streamsvm.streaming.consumer.payloads import UnreadableMessage
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.consumer.replies import ReplySinks, logger
from streamsvm.streaming.consumer.timestamps import get_message_timestamp
from streamsvm.streaming.introspection import get_model_name
from streamsvm.streaming.kafka.clients import (
    BrokerTimeoutError,
    TopicPartition,
    close_with_timeout,
    is_partition_eof,
    kafka,
    list_topic_partitions,
)
from streamsvm.streaming.kafka.config import check_copartitioned, check_topics
from streamsvm.streaming.kafka.fetcher import Fetcher
from streamsvm.streaming.kafka.restoration import TaskRestorer
from streamsvm.streaming.kafka.scanner import ErasureScanner
from streamsvm.streaming.kafka.serdes import DecodingInterruptedError
from streamsvm.streaming.kafka.startup import ConsumerContext
from streamsvm.streaming.kafka.task import PartitionTask
from streamsvm.streaming.kafka.topic_task import TOPIC_TASK_PARTITION

_KafkaError = kafka.KafkaError
_UNREADABLE_MESSAGE_ERRORS = (
    _KafkaError._BAD_COMPRESSION,
    _KafkaError._BAD_MSG,
    _KafkaError._NOT_IMPLEMENTED,
)
_METADATA_REFRESH_SECONDS = 2.0
_RETRY_INTERVAL_SECONDS = 0.1
# Limits the time between polls of the group. With a large window, each erasure in a batch can take seconds.
_MAX_BATCH_SECONDS = 5.0


class ConsumerService:
    """A member of a consumer group, with one model for each assigned partition.

    One client is the group member and another fetches. A rebalance therefore takes effect only between
    batches, and a label partition is assigned together with its event partition under any assignor.

    In the topic scope, the member that is assigned `TOPIC_TASK_PARTITION` runs one task for all partitions,
    and the other members stand by. The group thus elects the active member, and fences its predecessor.

    Parameters
    ----------
    context
        The Kafka clients, the state store and the configuration.
    processor_config
        The configuration of each partition's processor.
    metrics_server
        The server to publish metrics to, if any.

    Attributes
    ----------
    tasks
        The task of each assigned partition that has been restored.
    n_processed
        The number of messages that this process has handled.
    processing_seconds
        The time from the first of them to the last, excluding compilation.
    """

    def __init__(
        self,
        context: ConsumerContext,
        processor_config: ProcessorConfig,
        metrics_server: MetricsServer | None = None,
    ) -> None:
        self._clients = context.clients
        self._cluster = context.cluster
        self._config = context.config
        self._deserializer = context.deserializer
        self._store = context.store
        self._stop_event = context.stop_event
        self._processor_config = processor_config
        self._metrics_server = metrics_server
        # Build a processor now, so that configuration errors are reported before the group is joined.
        processor = processor_config.build_processor(ReplySinks())
        accepts_labels = processor.decoder.schema.id is not None and processor.evaluator.task != "detection"
        if self._config.label_topic is not None and not accepts_labels:
            raise ValueError("a label topic needs --id, and a classifier or a regressor")
        self._scanner = ErasureScanner(
            self._clients, self._cluster, self._config, self._deserializer, processor.decoder
        )
        self.model_name = get_model_name(processor_config.initial_state.model)
        self._assigned_partitions: set[int] = set()
        self.tasks: dict[int, PartitionTask] = {}
        self._has_stable_assignment = False
        self._must_pause_member = False
        self._must_restart_scan = False
        self._has_left_group = False
        self._next_metadata_refresh_time = 0.0
        self._last_warning = ""
        self._stop_offsets: dict[TopicPartition, int] | None = None
        self.n_processed = 0
        self.processing_seconds = 0.0
        self._first_batch_time: float | None = None
        if metrics_server is not None:
            self._clients.error_listener = metrics_server.client_errors.inc

    def run(self) -> dict[int, MessageProcessor]:
        """Consume until the stop event is set, or until the end of the input if `stop_at_end` is set.

        After an exception no final state is saved, because a reply may be undelivered.

        Returns
        -------
        dict
            The processor of each partition that is assigned at the end.
        """
        clients, config = self._clients, self._config
        with ExitStack() as stack:
            check_topics(clients, config)
            self._topic_metadata = self._cluster.fetch_topic_metadata(
                config.input_topics, config.connect_timeout
            )
            self._group_member = clients.create_group_member()
            stack.callback(self._leave_group)
            self._store.start(self._group_member)
            self._fetcher = Fetcher(clients.create_reader(config.allow_gaps), self._cluster)
            stack.callback(self._fetcher.close)
            stack.callback(self._scanner.close)
            self._group_member.subscribe(
                [config.event_topic],
                on_assign=self._make_rebalance_callback(self._on_assign),
                on_revoke=self._make_rebalance_callback(self._on_revoke),
                on_lost=self._make_rebalance_callback(self._on_lost),
            )
            while not self._stop_event.is_set():
                self._run_with_recovery(self._run_iteration)
            self._run_with_recovery(self._commit_all)
            self._store.prepare_shutdown()
            return {partition: task.processor for partition, task in sorted(self.tasks.items())}

    def _run_with_recovery(self, operation: Callable[[], None]) -> None:
        """Call `operation`. Close all tasks if it is fenced, and back off if a broker times out."""
        try:
            operation()
        except FencedError as error:
            logger.warning("%s; restoring the stored state", error)
            self._close_tasks(list(self.tasks))
        except BrokerTimeoutError as error:
            if str(error) != self._last_warning:
                self._last_warning = str(error)
                logger.warning("%s; trying again", error)
            self._stop_event.wait(_RETRY_INTERVAL_SECONDS)
        except DecodingInterruptedError:
            pass

    def _commit_all(self) -> None:
        self._store.commit(self.tasks.values(), force=True)

    def _make_rebalance_callback(
        self, action: Callable[[set[int]], None]
    ) -> Callable[[Any, list[Any]], None]:
        """Adapt `action` to a confluent-kafka callback that does nothing after the group has been left."""
        return lambda _, topic_partitions: (
            None
            if self._has_left_group
            else action({topic_partition.partition for topic_partition in topic_partitions})
        )

    def _on_assign(self, partitions: set[int]) -> None:
        """Record the assigned `partitions`. The next iteration restores their tasks."""
        self._assigned_partitions |= partitions
        self._has_stable_assignment = self._must_pause_member = True
        if self._config.has_topic_scope and not self._get_task_partitions():
            logger.info("this consumer stands by, and another one reads %s", self._config.event_topic)

    def _get_task_partitions(self) -> set[int]:
        """Return the assigned partitions for which this member runs a task."""
        if self._config.has_topic_scope:
            return self._assigned_partitions & {TOPIC_TASK_PARTITION}
        return self._assigned_partitions

    def _on_revoke(self, partitions: set[int]) -> None:
        """Commit all tasks, and close those of `partitions`."""
        self._run_with_recovery(self._commit_all)
        self._assigned_partitions -= partitions
        self._close_tasks(list(partitions))
        self._has_stable_assignment = bool(self._assigned_partitions)

    def _on_lost(self, partitions: set[int]) -> None:
        """Close all tasks without a commit, because another member may already own `partitions`.

        A transaction covers all partitions, so the remaining ones must also be restored.
        """
        self._assigned_partitions -= partitions
        self._close_tasks(list(self.tasks))
        self._has_stable_assignment = False

    def _leave_group(self) -> None:
        """Close the group member, ignoring the revocation that this triggers."""
        self._has_left_group = True
        close_with_timeout(self._group_member)

    def _run_iteration(self) -> None:
        """Poll the group, commit, restore new tasks, scan for erasures, and process one batch."""
        self._poll_group()
        self._store.commit(self.tasks.values())
        if time.monotonic() >= self._next_metadata_refresh_time:
            self._refresh_topic_metadata()
        if new_partitions := sorted(self._get_task_partitions() - self.tasks.keys()):
            self._open_tasks(new_partitions)
        if self._must_restart_scan:
            self._scanner.assign_tasks(list(self.tasks.values()), list_topic_partitions(self._topic_metadata))
            self._must_restart_scan = False
        self._scanner.advance_scan()
        batch = self._process_batch() if self._scanner.is_current and self._store.has_capacity() else []
        if self._metrics_server is not None:
            self._update_metrics(self._metrics_server, batch)
        if self._config.stop_at_end and self._is_at_end():
            self._stop_event.set()

    def _poll_group(self) -> None:
        """Serve the group member's callbacks, and pause its new partitions so that it fetches nothing."""
        message = self._group_member.poll(0)
        if message is not None and message.error() is not None:
            self._handle_client_error(message.error())
        if self._must_pause_member:
            self._group_member.pause(self._group_member.assignment())
            self._must_pause_member = False

    def _refresh_topic_metadata(self) -> None:
        """Commit and close all tasks if an input topic has gained partitions or has been recreated."""
        self._next_metadata_refresh_time = time.monotonic() + _METADATA_REFRESH_SECONDS
        topic_metadata = self._cluster.fetch_topic_metadata(self._config.input_topics)
        if not self._config.has_topic_scope:
            check_copartitioned({name: metadata.n_partitions for name, metadata in topic_metadata.items()})
        elif other_partitions := self._store.read_watermarks().keys() - {TOPIC_TASK_PARTITION}:
            raise ValueError(
                f"another consumer has stored a model for partition {min(other_partitions)}: give every "
                "consumer of the group --model-scope topic, and use a new state location"
            )
        if topic_metadata != self._topic_metadata:
            self._commit_all()
            self._close_tasks(list(self.tasks))
            self._topic_metadata = topic_metadata
            self._stop_offsets = None

    def _open_tasks(self, partitions: list[int]) -> None:
        """Restore the tasks of `partitions`, which must be sorted, and start fetching their records."""
        self._refresh_topic_metadata()
        partition_count = self._topic_metadata[self._config.event_topic].n_partitions
        if partitions[-1] >= partition_count:
            raise BrokerTimeoutError(
                f"partition {partitions[-1]} of {self._config.event_topic} is assigned, "
                f"but the metadata lists only {partition_count} partitions"
            )
        restorer = TaskRestorer(
            self._processor_config, self._config, self._topic_metadata, self._cluster, self._store
        )
        for partition, stored in self._store.restore(partitions, partition_count).items():
            self.tasks[partition] = task = restorer.restore_task(partition, stored)
            for queue in task.queues:
                self._fetcher.assign_queue(queue, task.processor.get_resume_offset(queue.name))
            if self._metrics_server is not None:
                self._metrics_server.add_partition(partition, task)
        self._must_restart_scan = True
        self._commit_all()
        logger.info(
            "this consumer took the partitions %s of %s",
            ", ".join(map(str, range(partition_count) if self._config.has_topic_scope else partitions)),
            self._config.event_topic,
        )

    def _close_tasks(self, partitions: list[int]) -> None:
        """Close the tasks of `partitions` without a checkpoint."""
        for partition in self.tasks.keys() & partitions:
            for queue in self.tasks.pop(partition).queues:
                self._fetcher.unassign_queue(queue)
            if self._metrics_server is not None:
                self._metrics_server.remove_partition(partition)
        self._store.release_partitions(partitions)
        self._must_restart_scan = True

    def _process_batch(self) -> list[Any]:
        """Fetch a batch, let each task process its queues, and return the batch."""
        batch = self._fetcher.fetch_batch()
        start_time = get_time_excluding_compilation()
        self._enqueue_batch(batch)
        idle_until = math.inf if self._config.stop_at_end else time.time() - self._config.label_delay
        task_seconds = _MAX_BATCH_SECONDS / max(1, len(self.tasks))
        n_handled = sum(
            task.process_records(
                self._fetcher.has_unfetched_records, idle_until, time.monotonic() + task_seconds
            )
            for task in self.tasks.values()
        )
        self._fetcher.apply_backpressure(list(self._fetcher.queues.values()))
        if n_handled:
            self._first_batch_time = self._first_batch_time or start_time
            self.n_processed += n_handled
            self.processing_seconds = get_time_excluding_compilation() - self._first_batch_time
        return batch

    def _enqueue_batch(self, batch: list[Any]) -> None:
        """Deserialize the messages of `batch`, and add them to their queues."""
        deserializer, queues = self._deserializer, self._fetcher.queues
        has_topic_scope = self._config.has_topic_scope
        for message in batch:
            if message.error() is not None:
                self._handle_error_event(message)
                continue
            partition = message.partition()
            value = deserializer.deserialize_value(message)
            task = self.tasks[TOPIC_TASK_PARTITION if has_topic_scope else partition]
            needs_key = value is None or task.processor.decoder.tombstone_router.key_role is None
            key = deserializer.deserialize_key(message) if needs_key else None
            queues[message.topic(), partition].add_record(
                message.offset(), value, get_message_timestamp(message), key
            )

    def _handle_error_event(self, message: Any) -> None:
        """Handle an event that the client returned instead of a message, including the end of a partition."""
        error = message.error()
        if (queue := self._fetcher.queues.get((message.topic(), message.partition()))) is None:
            self._handle_client_error(error)
        elif is_partition_eof(message):
            queue.mark_end(message.offset())
        elif error.code() == _KafkaError._AUTO_OFFSET_RESET:
            raise OSError(
                f"{queue.name} does not hold offset {queue.next_fetch_offset}, "
                "where its stored state resumes: retention has deleted it, or the topic was recreated "
                "(--allow-gaps skips the lost messages)"
            )
        elif error.code() in _UNREADABLE_MESSAGE_ERRORS:
            queue.add_record(message.offset(), UnreadableMessage(self._clients.format_error(error)), 0.0)
        else:
            self._clients.raise_if_denied(error, message.topic())
            self._handle_client_error(error)

    def _handle_client_error(self, error: Any) -> None:
        """Log `error`, and raise OSError if it is fatal or an authorisation failure."""
        self._clients.raise_if_denied(error)
        self._clients.on_error(error)
        self._clients.raise_if_fatal()

    def _is_at_end(self) -> bool:
        """Return whether the whole group has reached the end of the input.

        Other members' partitions count too, because those of a failed member would be assigned to this one.
        """
        is_ready = (
            self._has_stable_assignment
            and self._get_task_partitions() == self.tasks.keys()
            and self._scanner.is_current
        )
        if not (is_ready and all(task.is_finished for task in self.tasks.values())):
            return False
        self._commit_all()
        topic_partitions = list_topic_partitions(self._topic_metadata)
        other_partitions = [
            topic_partition
            for topic_partition in topic_partitions
            if topic_partition not in self._fetcher.queues
        ]
        self._stop_offsets = self._stop_offsets or self._cluster.fetch_last_stable_offsets(topic_partitions)
        start_offsets, committed_offsets = (
            self._cluster.fetch_start_offsets(other_partitions),
            self._cluster.fetch_committed_offsets(other_partitions),
        )
        if all(
            max(start_offsets[topic_partition], committed_offsets[topic_partition])
            >= self._stop_offsets[topic_partition]
            for topic_partition in other_partitions
        ):
            return True
        self._stop_event.wait(_RETRY_INTERVAL_SECONDS)
        return False

    def _update_metrics(self, metrics_server: MetricsServer, batch: list[Any]) -> None:
        """Record the latency of `batch`, and publish the metrics if a refresh is due."""
        events = (
            message
            for message in batch
            if message.error() is None and message.topic() == self._config.event_topic
        )
        if (first_event := next(events, None)) is not None:
            metrics_server.latency.observe(max(0.0, time.time() - get_message_timestamp(first_event)))
        if metrics_server.is_refresh_due():
            metrics_server.publish(
                {partition: self._compute_lag(task) for partition, task in self.tasks.items()}
            )

    def _compute_lag(self, task: PartitionTask) -> int | None:
        """Return the number of unhandled messages of `task`, or None if it is not known yet."""
        offsets = task.processor.next_offsets
        lags = [self._fetcher.get_lag(queue, offsets.get(queue.name)) for queue in task.queues]
        return None if None in lags else sum(filter(None, lags))
