"""The consumer's processing loop, over any iterable of messages."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from streamsvm.io.options import ReadOptions
from streamsvm.preprocessing.dates import DateOrder
from streamsvm.streaming.consumer.checkpointing import CheckpointedProcessor
from streamsvm.streaming.consumer.config import ProcessorConfig, prepare_initial_model
from streamsvm.streaming.consumer.fencing import FencingLock
from streamsvm.streaming.consumer.payloads import encode_payload
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.consumer.replies import ReplyCallback, ReplySinks
from streamsvm.streaming.consumer.timestamps import get_message_timestamp
from streamsvm.streaming.evaluation.pending_labels import LateLabels


class Message(NamedTuple):
    """A message and its position in a replayable stream.

    Parameters
    ----------
    value
        A dict, or JSON text or bytes.
    offset
        The position in `source`. If None, the message follows the previous one.
    timestamp
        The Unix time in seconds. If None, the current time is used.
    source
        The name of the stream. Each source has its own offsets.
    key
        The message's key. A message with a key and the value None is a tombstone.
    """

    value: Any
    offset: int | None = None
    timestamp: float | None = None
    source: str = "messages"
    key: bytes | None = None


def consume(
    messages: Iterable[Any],
    model: Any,
    *,
    target: str | None = None,
    id: str | None = None,
    owner: str | None = None,
    time_field: str | None = None,
    weight: str | None = None,
    ignore: Iterable[str] = (),
    categorical: Iterable[str] = (),
    text: Iterable[str] = (),
    missing: Iterable[str] = (),
    date_order: DateOrder | None = None,
    late: LateLabels | None = None,
    alarm: Mapping[str, Any] | None = None,
    threshold: float | None = None,
    alert_rate: float | None = None,
    positive: Any = None,
    explain: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = ProcessorConfig.checkpoint_every,
    lock_timeout: float = ProcessorConfig.lock_timeout,
    on_output: ReplyCallback | None = None,
    on_dead_letter: ReplyCallback | None = None,
) -> MessageProcessor:
    """Predict and learn from `messages` with one model, as `streamsvm consume` does for one partition.

    Parameters
    ----------
    messages
        Dicts, JSON text or bytes, `Message` objects or confluent-kafka messages. An item that is None, as
        `Consumer.poll` returns on a timeout, only allows a checkpoint to be written.
    model
        A classifier, regressor or anomaly detector, which is trained in place.
    target, id, owner, time_field, weight
        The names of the fields that contain the label, the sample's id, its owner, its time and its weight.
    ignore, categorical, text
        The names of the fields to omit, to read as categories, and to read as free text.
    missing
        Additional strings that denote a missing value.
    date_order
        The order of day, month and year in ambiguous dates.
    late
        The limits on samples whose labels are delayed.
    alarm
        A detector's settings: any of "quantile", "warm_up" and "adapt_after".
    threshold
        For a binary classifier, the probability of the positive class at or above which a row alerts.
    alert_rate
        For a binary classifier, the fraction of rows that should alert. It excludes `threshold`.
    positive
        The positive class of a binary classifier.
    explain
        Whether replies include the largest feature contributions.
    checkpoint
        The path of the checkpoint file. If it exists, its model replaces `model`, and messages before its
        stored offsets are skipped.
    checkpoint_every
        The seconds between checkpoints.
    lock_timeout
        The seconds to wait for another process to release `checkpoint`.
    on_output, on_dead_letter
        Called with each reply, and with each dead letter.

    Returns
    -------
    MessageProcessor
        The processor after the last message. Use its `model` attribute and its `summary` method.

    Raises
    ------
    ValueError
        If a setting is invalid, or conflicts with the checkpoint.
    OSError
        If `checkpoint` is locked or cannot be written, or if a Kafka message reports an error.

    Examples
    --------
    >>> from streamsvm import SVC
    >>> from streamsvm.streaming.consuming import consume
    >>> messages = [{"id": "a", "load": 0.9}, {"id": "b", "load": 0.1}, {"id": "a", "fault": True}]
    >>> processor = consume(messages, SVC(), target="fault", id="id")
    >>> processor.model.held_ids(), processor.summary()["waiting"]
    (['a'], 1)
    """
    read_options = ReadOptions(
        target,
        id,
        time_field,
        weight,
        tuple(ignore),
        tuple(categorical),
        tuple(missing),
        owner=owner,
        text=tuple(text),
        date_order=date_order,
    )
    settings = {"threshold": threshold, "alert_rate": alert_rate, "positive": positive, "explain": explain}
    config = ProcessorConfig(
        prepare_initial_model(model, read_options),
        read_options,
        late or LateLabels(),
        {**settings, **(alarm or {})},
        checkpoint_every,
        lock_timeout,
    )
    replies = ReplySinks(on_output, on_dead_letter)
    with ExitStack() as stack:
        lock = None
        if checkpoint is not None:
            lock = FencingLock(Path(checkpoint), lock_timeout)
            stack.callback(lock.release)
        if lock is not None and lock.path.exists():
            processor, _ = config.restore_processor(lock.path, replies)
        else:
            processor = config.build_processor(replies)
        _process_messages(messages, CheckpointedProcessor(processor, checkpoint_every), lock)
    return processor


def _process_messages(
    messages: Iterable[Any], checkpointed: CheckpointedProcessor, lock: FencingLock | None
) -> None:
    """Handle each message, and write a checkpoint whenever one is due and at the end."""
    processor = checkpointed.processor

    def save_checkpoint() -> None:
        checkpointed.save_to_file(lock)
        processor.acknowledger.acknowledge_erasures()

    def save_final_checkpoint() -> None:
        processor.rebuild_derived_state()
        save_checkpoint()
        save_checkpoint()  # Records that the erasures in the previous checkpoint were acknowledged.

    for message in _iter_messages(save_final_checkpoint, messages):
        if message is not None:
            value, offset, timestamp, source, key = message
            offset = processor.next_offsets.get(source, 0) if offset is None else offset
            processor.handle_message(
                source, offset, value, time.time() if timestamp is None else timestamp, key=key
            )
        if checkpointed.is_checkpoint_due:
            save_checkpoint()


def _iter_messages(save_checkpoint: Callable[[], None], messages: Iterable[Any]) -> Iterator[Message | None]:
    """Yield each item as a `Message`, and call `save_checkpoint` when `messages` ends or raises.

    An error of the iterable occurs between two messages, where the state is consistent and can be saved.
    """
    try:
        yield from map(_convert_to_message, messages)
    except Exception, KeyboardInterrupt:
        save_checkpoint()
        raise
    save_checkpoint()


def _convert_to_message(item: Any) -> Message | None:
    """Convert `item` to a `Message`, or to None if it is a poll timeout or an end-of-partition event."""
    if item is None or isinstance(item, Message):
        return item
    if not callable(getattr(item, "offset", None)):
        return Message(item)
    if (error := item.error()) is None:
        source = f"{item.topic()}-{item.partition()}"
        key = item.key()
        return Message(
            item.value(), item.offset(), get_message_timestamp(item), source, key and encode_payload(key)
        )
    if error.name() != "_PARTITION_EOF":
        raise OSError(f"Kafka reports: {error.str()}")
    return None
