"""A state store with one checkpoint file for each partition. Replies are delivered at least once."""

import glob
import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from streamsvm.streaming.consumer.checkpointing import CheckpointScheduler
from streamsvm.streaming.consumer.fencing import FencingLock
from streamsvm.streaming.consumer.replies import ReplySinks
from streamsvm.streaming.kafka.clients import ClientFactory
from streamsvm.streaming.kafka.config import ConsumerConfig
from streamsvm.streaming.kafka.erasure import ErasureWatermark
from streamsvm.streaming.kafka.state.base import StoredTaskState
from streamsvm.streaming.kafka.state.producer import ReplyProducer
from streamsvm.streaming.kafka.task import PartitionTask

_WATERMARK_SUFFIX = ".receipt"


class FileStateStore:
    """A `StateStore` in a directory.

    The offsets in the checkpoints are authoritative. They are also committed to the group, so that monitoring
    tools can compute the lag.

    Parameters
    ----------
    directory
        The state directory, which `start` creates if necessary.
    clients
        Creates the producer of the replies.
    config
        The consumer's topics.
    lock_timeout
        The seconds to wait for another process to release a checkpoint file.
    is_stopping
        Returns whether a shutdown has been requested.
    """

    def __init__(
        self,
        directory: Path,
        clients: ClientFactory,
        config: ConsumerConfig,
        lock_timeout: float,
        is_stopping: Callable[[], bool],
    ) -> None:
        if directory.exists() and not directory.is_dir():
            raise ValueError(f"--state {directory} is not a directory")
        self._directory = directory
        self._clients = clients
        self._config = config
        self._lock_timeout = lock_timeout
        self._locks: dict[int, FencingLock] = {}
        self._scheduler = CheckpointScheduler()
        self._reply_producer = producer = ReplyProducer(clients, is_stopping)
        self.replies = ReplySinks(
            producer.make_sender(config.output_topic),
            producer.make_sender(config.dead_letter_topic),
            producer.flush,
        )

    def _get_checkpoint_path(self, partition: int) -> Path:
        return self._directory / f"{self._config.event_topic}-{partition}.svm"

    def _list_stored_partitions(self) -> list[int]:
        """Return the partitions that have a checkpoint file."""
        name_pattern = re.compile(rf"{re.escape(self._config.event_topic)}-(\d+)\.svm")
        files = self._directory.glob(f"{glob.escape(self._config.event_topic)}-*.svm")
        return [int(match[1]) for file in files if (match := name_pattern.fullmatch(file.name))]

    def _get_watermark_path(self, partition: int) -> Path:
        return Path(f"{self._get_checkpoint_path(partition).resolve()}{_WATERMARK_SUFFIX}")

    def find_any_checkpoint(self) -> Path | None:
        return min(map(self._get_checkpoint_path, self._list_stored_partitions()), default=None)

    def start(self, group_member: Any) -> None:
        self._group_member = group_member
        self._directory.mkdir(parents=True, exist_ok=True)

    def restore(self, partitions: list[int], n_partitions: int) -> dict[int, StoredTaskState | None]:
        states: dict[int, StoredTaskState | None] = {}
        for partition in partitions:
            file = self._get_checkpoint_path(partition)
            self._locks[partition] = FencingLock(file, self._lock_timeout, self._clients.group)
            states[partition] = StoredTaskState(file) if file.exists() else None
            # The watermark may be newer than a checkpoint that was restored from a backup, or deleted.
            self._get_watermark_path(partition).unlink(missing_ok=True)
        return states

    def read_watermarks(self) -> dict[int, ErasureWatermark]:
        watermarks = {}
        for partition in self._list_stored_partitions():
            with suppress(FileNotFoundError):
                file = self._get_watermark_path(partition)
                watermarks[partition] = ErasureWatermark.from_bytes(file.read_bytes(), file)
        return watermarks

    def suppress_replies(self) -> AbstractContextManager[None]:
        return nullcontext()  # There is no journal to replay.

    def has_capacity(self) -> bool:
        return True  # Sending a reply blocks while the producer's queue is full.

    def commit(self, tasks: Collection[PartitionTask], force: bool = False) -> None:
        self._reply_producer.raise_if_failed()
        get_watermarks = cache(self.read_watermarks)
        for task in tasks if force else self._scheduler.select_due(tasks):
            with self._scheduler.time_checkpoint():
                self._save_task(task, get_watermarks())
        for task in tasks:
            has_erasures = task.processor.acknowledger.n_unacknowledged
            if has_erasures and task.acknowledge_erasures(get_watermarks()):
                # Save again, so that a restart does not repeat the acknowledgements.
                self._save_task(task, get_watermarks())
            if force:
                self._commit_offsets(task)

    def _save_task(self, task: PartitionTask, watermarks: dict[int, ErasureWatermark]) -> None:
        """Write the checkpoint and the watermark of `task` if it has changed, and update `watermarks`."""
        lock = self._locks[task.partition]
        task.prune_acknowledged(watermarks)
        if task.save_to_file(lock):
            watermarks[task.partition] = task.build_watermark()
            lock.write([watermarks[task.partition].to_bytes()], _WATERMARK_SUFFIX)
            self._commit_offsets(task)

    def _commit_offsets(self, task: PartitionTask) -> None:
        """Commit the resume offsets of `task` to the group, asynchronously."""
        if offsets := [
            topic_partition.to_client_partition(offset)
            for topic_partition, offset in task.get_resume_offsets().items()
        ]:
            self._group_member.commit(offsets=offsets, asynchronous=True)

    def release_partitions(self, partitions: list[int]) -> None:
        for partition in self._locks.keys() & partitions:
            self._locks.pop(partition).release()

    def prepare_shutdown(self) -> None:
        pass  # Each checkpoint replaces the previous file.

    def close(self) -> None:
        self.release_partitions(list(self._locks))
        self._reply_producer.close()
