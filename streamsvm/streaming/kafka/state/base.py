"""The interface of a state store."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from streamsvm.io.checkpoint.container import CheckpointSource
from streamsvm.streaming.consumer.replies import ReplySinks
from streamsvm.streaming.kafka.erasure import ErasureWatermark
from streamsvm.streaming.kafka.task import PartitionTask


class StoredTaskState(NamedTuple):
    """A checkpoint, and the journal of the messages that were handled after it."""

    checkpoint: CheckpointSource
    journal: bytes = b""


class StateStore(Protocol):
    """Stores the state of partition tasks, and coordinates it with their replies and offsets.

    Attributes
    ----------
    replies
        The sinks to which the tasks must send their replies.
    """

    replies: ReplySinks

    def find_any_checkpoint(self) -> CheckpointSource | None:
        """Return the checkpoint of any partition, or None. This is read-only, and may precede `start`."""

    def start(self, group_member: Any) -> None:
        """Prepare the store for writing. `group_member` is the consumer that joins the group."""

    def restore(self, partitions: list[int], n_partitions: int) -> dict[int, StoredTaskState | None]:
        """Fence the previous owners of `partitions`, and read their stored state.

        Parameters
        ----------
        partitions
            The newly assigned partitions.
        n_partitions
            The partition count of the event topic.

        Returns
        -------
        dict
            The state of each of `partitions`, or None for one that has none.
        """

    def read_watermarks(self) -> dict[int, ErasureWatermark]:
        """Return the erasure watermark of each partition that has stored one."""

    def suppress_replies(self) -> AbstractContextManager[None]:
        """Return a context manager that discards the replies of a journal replay."""

    def has_capacity(self) -> bool:
        """Return whether more messages may be handled now."""

    def commit(self, tasks: Collection[PartitionTask], force: bool = False) -> None:
        """Store the state of the tasks that are due, and acknowledge the erasures that are complete.

        Parameters
        ----------
        tasks
            All open tasks.
        force
            If True, checkpoint every changed task and wait for the writes.

        Raises
        ------
        FencedError
            If the write was rejected, so that the tasks must be restored.
        """

    def release_partitions(self, partitions: list[int]) -> None:
        """Give up `partitions` without storing their state."""

    def prepare_shutdown(self) -> None:
        """Finish the removal of erased samples, after the last commit of a clean shutdown."""

    def close(self) -> None:
        """Release the store's clients and locks."""
