"""Decide when a message processor needs a checkpoint, and serialize it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from streamsvm.io import checkpoint
from streamsvm.streaming.consumer.fencing import FencingLock
from streamsvm.streaming.consumer.processor import MessageProcessor

_MAX_PAUSE_SECONDS = 10.0  # A longer checkpoint has probably waited for a broker.


class CheckpointedProcessor:
    """A message processor with a checkpoint timer.

    Parameters
    ----------
    processor
        A processor that is new, or unchanged since its last checkpoint.
    checkpoint_interval
        The seconds between checkpoints.

    Attributes
    ----------
    last_save_time
        The Unix time at which the checkpoint was last known to be current.
    """

    def __init__(self, processor: MessageProcessor, checkpoint_interval: float) -> None:
        self.processor = processor
        self._checkpoint_interval = checkpoint_interval
        self.mark_saved()

    def _get_progress(self) -> object:
        """Return a value that changes whenever a message is handled or an erasure is acknowledged."""
        return dict(self.processor.next_offsets), self.processor.acknowledger.n_unacknowledged

    @property
    def has_changed(self) -> bool:
        """Whether the state differs from the last checkpoint."""
        return self.processor.needs_checkpoint or self._get_progress() != self._saved_progress

    @property
    def is_checkpoint_due(self) -> bool:
        """Whether the interval has elapsed, or the processor requests an immediate checkpoint."""
        return self.processor.needs_checkpoint or time.monotonic() >= self._checkpoint_deadline

    def serialize_checkpoint(self) -> list[Any]:
        """Complete any erasures, and return the checkpoint as buffers to be concatenated."""
        self.processor.rebuild_derived_state()
        return checkpoint.serialize_checkpoint(self.processor.model, self._build_extra_state())

    def _build_extra_state(self) -> dict[str, Any]:
        """Return the state that the checkpoint stores besides the model."""
        processor = self.processor
        return {
            "layout": processor.decoder.schema.to_state(),
            "loop": processor.evaluator.to_state(),
            "consumer": processor.to_state(),
        }

    def mark_saved(self) -> None:
        """Record that the checkpoint is current, and restart the timer."""
        self.processor.needs_checkpoint = False
        self._saved_progress = self._get_progress()
        self.last_save_time = time.time()
        self._checkpoint_deadline = time.monotonic() + self._checkpoint_interval

    def save_to_file(self, lock: FencingLock | None) -> bool:
        """Flush the replies and write the checkpoint if the state has changed, and return whether it had.

        If `lock` is None, no file is written.
        """
        has_changed = self.has_changed
        if has_changed:
            # A restart skips the messages that the checkpoint covers, so deliver their replies first.
            self.processor.reply_sinks.flush()
            if lock is not None:
                lock.write(self.serialize_checkpoint())
        self.mark_saved()
        return has_changed


class CheckpointScheduler:
    """Spaces the periodic checkpoints of several processors, so that they take at most half of the time.

    Otherwise many large models would be due again as soon as the last of them was saved.
    """

    def __init__(self) -> None:
        self._next_start_time = 0.0

    def select_due[T: CheckpointedProcessor](self, processors: Iterable[T]) -> list[T]:
        """Return the `processors` that request a checkpoint, and the changed one that is most overdue.

        Due processors without changes are included, because saving one only restarts its timer.
        """
        is_paused = time.monotonic() < self._next_start_time
        selected = []
        for candidate in sorted(processors, key=lambda candidate: candidate.last_save_time):
            if candidate.processor.needs_checkpoint:
                selected.append(candidate)
            elif candidate.is_checkpoint_due and not (is_paused and candidate.has_changed):
                selected.append(candidate)
                is_paused |= candidate.has_changed
        return selected

    @contextmanager
    def time_checkpoint(self) -> Iterator[None]:
        """Pause periodic checkpoints after the `with` block, for as long as that block took."""
        start_time = time.monotonic()
        yield
        end_time = time.monotonic()
        pause_seconds = min(end_time - start_time, _MAX_PAUSE_SECONDS)
        self._next_start_time = max(self._next_start_time, end_time + pause_seconds)
