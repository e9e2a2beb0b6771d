"""Restore partition tasks from their stored state, or create them from the initial model."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from streamsvm.streaming.consumer.config import ProcessorConfig
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.consumer.replies import logger
from streamsvm.streaming.kafka.clients import (
    ClusterAdmin,
    TopicMetadata,
    TopicPartition,
    list_topic_partitions,
)
from streamsvm.streaming.kafka.config import ConsumerConfig
from streamsvm.streaming.kafka.fetcher import RecordQueue
from streamsvm.streaming.kafka.scope import check_stored_scope, get_stored_scope
from streamsvm.streaming.kafka.state.base import StateStore, StoredTaskState
from streamsvm.streaming.kafka.state.changelog_records import replay_journal
from streamsvm.streaming.kafka.task import PartitionTask
from streamsvm.streaming.kafka.topic_task import TopicTask


def _fetch_end_offsets(cluster: ClusterAdmin, topic: str) -> dict[str, int]:
    """Fetch the high watermark of each partition that `topic` has now, by source."""
    high_watermarks = cluster.fetch_high_watermarks(
        list_topic_partitions(cluster.fetch_topic_metadata([topic]))
    )
    return {str(topic_partition): offset for topic_partition, offset in high_watermarks.items()}


class TaskRestorer:
    """Restores the tasks of one assignment.

    The constructor fetches all offsets, so that a broker timeout cannot leave a task partly restored. The
    offsets become stale, so an instance must not be reused.

    Parameters
    ----------
    processor_config, config
        The configuration of the processors, and of the consumer.
    topic_metadata
        The metadata of the input topics, by name.
    cluster
        Fetches the offsets.
    store
        Provides the erasure watermarks and the reply sinks.
    """

    def __init__(
        self,
        processor_config: ProcessorConfig,
        config: ConsumerConfig,
        topic_metadata: Mapping[str, TopicMetadata],
        cluster: ClusterAdmin,
        store: StateStore,
    ) -> None:
        self._processor_config = processor_config
        self._config = config
        self._cluster = cluster
        self._store = store
        self._partition_count = topic_metadata[config.event_topic].n_partitions
        self._topic_ids = {name: metadata.id for name, metadata in topic_metadata.items()}
        self.topic_partitions = list_topic_partitions(topic_metadata)
        self._start_offsets = cluster.fetch_start_offsets(self.topic_partitions)
        self._last_stable_offsets = cluster.fetch_last_stable_offsets(self.topic_partitions)
        self._high_watermarks = cluster.fetch_high_watermarks(self.topic_partitions)
        self._committed_offsets = cluster.fetch_committed_offsets(self.topic_partitions)
        watermarks = store.read_watermarks().values()
        self._initial_partition_count = min(
            (watermark.initial_partition_count for watermark in watermarks), default=self._partition_count
        )
        self._acknowledged_offsets = {
            name: offset
            for watermark in watermarks
            for name, offset in watermark.acknowledged_offsets.items()
        }

    def restore_task(self, partition: int, stored: StoredTaskState | None) -> PartitionTask:
        """Build the task of `partition` from `stored`, or from the initial model if `stored` is None."""
        config = self._config
        queues = [
            RecordQueue(topic_partition, True, config.label_delay)
            if topic_partition.topic == config.label_topic
            else RecordQueue(topic_partition)
            for topic in config.input_topics
            for topic_partition in self.topic_partitions
            if topic_partition.topic == topic
            and (config.has_topic_scope or topic_partition.partition == partition)
        ]
        task = (
            self._create_task(partition, queues)
            if stored is None
            else self._resume_task(partition, queues, stored)
        )
        if isinstance(task, TopicTask):
            task.resume_erasures({str(key): offset for key, offset in self._high_watermarks.items()})
        else:
            self._track_other_partitions(task, is_new=stored is None)
        # Store the start offsets, so that a restart does not skip further, and publish a watermark.
        task.processor.needs_checkpoint = True
        return task

    def _skips_old_messages(self, partition: int) -> bool:
        """Return whether `partition` starts at its end. One added after the group's start never does."""
        return self._config.start_at_end and partition < self._initial_partition_count

    def _create_task(self, partition: int, queues: list[RecordQueue]) -> PartitionTask:
        """Create a task with a copy of the initial model."""
        initial_state = self._processor_config.initial_state
        processor_config = replace(
            self._processor_config,
            initial_state=initial_state._replace(model=copy.deepcopy(initial_state.model)),
        )
        processor = processor_config.build_processor(self._store.replies)
        if self._skips_old_messages(partition):
            processor.next_offsets |= {
                queue.name: self._last_stable_offsets[queue.topic_partition] for queue in queues
            }
        kafka_state = {"topic_ids": self._topic_ids, "first_count": self._initial_partition_count}
        return self._build_task(partition, processor, queues, kafka_state)

    def _build_task(
        self, partition: int, processor: MessageProcessor, queues: list[RecordQueue], state: Mapping[str, Any]
    ) -> PartitionTask:
        """Build a task of the configured scope, from the "kafka" section of its checkpoint in `state`."""
        interval = self._processor_config.checkpoint_every
        if self._config.has_topic_scope:
            fetch_end_offsets = partial(_fetch_end_offsets, self._cluster, self._config.event_topic)
            return TopicTask(processor, queues, interval, state, fetch_end_offsets)
        return PartitionTask(partition, processor, queues, interval, state)

    def _resume_task(
        self, partition: int, queues: list[RecordQueue], stored: StoredTaskState
    ) -> PartitionTask:
        """Load a task's checkpoint, replay its journal, and validate its topic ids and offsets."""
        processor, extra = self._processor_config.restore_processor(stored.checkpoint, self._store.replies)
        check_stored_scope(stored.checkpoint, get_stored_scope(extra), self._config.model_scope)
        with self._store.suppress_replies():
            replay_journal(stored.journal, processor, queues)
        # A checkpoint that the `consume` function wrote has no "kafka" section.
        kafka_state = {"topic_ids": {}, "first_count": self._initial_partition_count} | extra.get("kafka", {})
        task = self._build_task(partition, processor, queues, kafka_state)
        for queue in queues:
            self._check_topic_id(task, queue, stored)
            self._check_offset(task, queue)
        processor.acknowledger.abandon_erasures(
            [queue.name for queue in queues if self._is_same_topic(task, queue)]
        )
        task.topic_ids = self._topic_ids
        return task

    def _is_same_topic(self, task: PartitionTask, queue: RecordQueue) -> bool:
        """Return False if the topic of `queue` has been recreated since the checkpoint of `task`."""
        topic = queue.topic_partition.topic
        return task.topic_ids.get(topic, self._topic_ids[topic]) == self._topic_ids[topic]

    def _check_topic_id(self, task: PartitionTask, queue: RecordQueue, stored: StoredTaskState) -> None:
        """Raise OSError if the topic of `queue` was recreated. With `allow_gaps`, read it from its start."""
        topic = queue.topic_partition.topic
        if self._is_same_topic(task, queue):
            return
        if not self._config.allow_gaps:
            raise OSError(
                f"the topic {topic} has been deleted and recreated since {stored.checkpoint} read it, "
                "so messages may be lost (--allow-gaps reads the new topic from its start)"
            )
        logger.warning("%s is a new topic, and is read from its start", queue.name)
        task.processor.reset_source_offset(queue.name, self._start_offsets[queue.topic_partition])
        for topic_partition in self.topic_partitions:
            if topic_partition.topic == topic and str(topic_partition) in task.propagator.erasure_logs:
                task.propagator.track_source(str(topic_partition), 0)

    def _check_offset(self, task: PartitionTask, queue: RecordQueue) -> None:
        """Compare the stored offset with the partition's range, and with `allow_gaps` reset an invalid one.

        Without `allow_gaps`, the first fetch reports an invalid offset.
        """
        processor, start_offset = task.processor, self._start_offsets[queue.topic_partition]
        offset = processor.next_offsets.get(queue.name)
        if offset is None:
            return
        if start_offset <= offset <= self._high_watermarks[queue.topic_partition]:
            # Retention may have removed an unconfirmed erasure.
            processor.skip_to_offset(queue.name, start_offset)
        elif self._config.allow_gaps:
            logger.warning("%s skips from offset %d to %d", queue.name, offset, start_offset)
            processor.reset_source_offset(queue.name, start_offset)

    def _track_other_partitions(self, task: PartitionTask, is_new: bool) -> None:
        """Register every source whose erasures `task` must apply."""
        task.other_partitions = [
            partition for partition in range(self._partition_count) if partition != task.partition
        ]
        processor = task.processor
        processor.has_other_partitions = bool(task.other_partitions)
        for topic_partition in self.topic_partitions:
            # This includes the task's own label partition, which only timestamps order against its events.
            if (
                topic_partition != task.queues[0].topic_partition
                and str(topic_partition) not in task.propagator.erasure_logs
            ):
                task.propagator.track_source(
                    str(topic_partition),
                    self._get_erasure_start_offset(topic_partition, task.partition, is_new),
                )

    def _get_erasure_start_offset(self, topic_partition: TopicPartition, partition: int, is_new: bool) -> int:
        """Return the offset from which the erasures of `topic_partition` apply to `partition`."""
        if not is_new:
            # The task has not tracked this source. The group never commits past an unacknowledged erasure.
            return self._committed_offsets[topic_partition]
        if self._skips_old_messages(partition) and self._skips_old_messages(topic_partition.partition):
            return self._acknowledged_offsets.get(
                str(topic_partition), self._last_stable_offsets[topic_partition]
            )
        return 0
