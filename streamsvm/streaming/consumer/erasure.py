"""Erase samples from a model and from the consumer's derived state, and acknowledge the erasures."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from river import base

from streamsvm.errors import InvalidSampleError
from streamsvm.io.read.rows import split_record
from streamsvm.io.read.schema import Record, Schema
from streamsvm.models.base import Model, forget_timed_samples, get_quantity_features, read_held_samples
from streamsvm.models.state.period import Period
from streamsvm.preprocessing.scalars import to_builtin, to_seconds
from streamsvm.streaming.consumer.decoder import MessageDecoder
from streamsvm.streaming.consumer.payloads import DECODING_ERRORS, OPERATION_FIELD, InvalidMessageError
from streamsvm.streaming.consumer.replies import DeadLetterWriter, Reply, ReplySinks, make_reply
from streamsvm.streaming.consumer.tombstones import REQUIRES_MATCH_FIELD, UNMATCHED_KEY_MESSAGE
from streamsvm.streaming.evaluation.alerts import QuantileAlerter
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.evaluation.pending_labels import IndexedPendingLabelBuffer, PendingSample

PERIOD_FIELDS = ("from", "to")
_MAX_TIMESTAMP_SECONDS = 3e11  # After the year 9999, but in 1979 if the unit is milliseconds.


def check_period_fields(record: Record) -> None:
    """Raise InvalidMessageError if the period erasure `record` has a value in a field other than its bounds.

    That field may be a misspelled id or owner, in which case the period would erase unrelated samples. Zero
    values are accepted, because Protobuf decodes an unset field to one.
    """
    if any(value for name, value in record.items() if name not in (OPERATION_FIELD, *PERIOD_FIELDS)):
        raise InvalidMessageError(
            'it has neither the --id nor the --owner field, and a period allows only "_op", "from" and "to"'
        )


def parse_period(bounds: Record, schema: Schema, uses_message_timestamp: bool) -> Period:
    """Parse an erasure's `bounds`, by field name, like the time field of an event of `schema`."""
    time_schema = Schema(time="t", date_order=schema.date_order)
    times = []
    for name in PERIOD_FIELDS:
        value = bounds.get(name)
        try:
            _, _, keywords, _ = split_record({"t": None if type(value) is bool else value}, time_schema)
            times.append(to_seconds(keywords["t"]))
        except DECODING_ERRORS:
            raise InvalidMessageError(f'"{name}" must be a date or a finite number', value) from None
    period = Period(*times)
    if period.start > period.end:
        raise InvalidMessageError('"from" is after "to"')
    if uses_message_timestamp and period.end > _MAX_TIMESTAMP_SECONDS:
        raise InvalidMessageError('"from" and "to" must be dates or Unix seconds, not milliseconds')
    return period


def get_sample_time(model: Any, x: Record, keywords: Mapping[str, Any], default: float) -> float:
    """Return the time with which `model` learns the event `x`, or `default` if it has no valid one."""
    try:
        return to_seconds(keywords.get("t", x.get(model.time_feature, default)))
    except InvalidSampleError, TypeError:
        return default


def _read_samples_and_targets(model: Model, n_latest: int | None) -> tuple[list[dict[Any, Any]], list[Any]]:
    """Return the samples of `read_held_samples`, and those targets that messages and metrics support."""
    samples, targets = read_held_samples(model, n_latest)
    if isinstance(model, base.AnomalyDetector):
        return samples, []
    if not isinstance(model, base.Classifier):
        return samples, targets
    # A model that was trained in Python may have labels of other types.
    builtin_labels = {
        label: builtin_label
        for label in set(targets)
        if isinstance(builtin_label := to_builtin(label), str | int | float)
    }
    return samples, [builtin_labels[label] for label in targets if label in builtin_labels]


def erase_samples(
    model: Any,
    pending_samples: IndexedPendingLabelBuffer,
    id: Any = None,
    owner: Any = None,
    period: Period | None = None,
) -> bool:
    """Remove the held and pending samples of `id`, `owner` and `period`. Return whether there were any."""
    found = False
    if period is not None:
        found |= forget_timed_samples(model, period) > 0
        samples = [
            sample
            for sample in pending_samples
            if period.contains_time(get_sample_time(model, sample.x, sample.keywords, sample.arrival_time))
        ]
        found |= _remove_pending_samples(pending_samples, samples)
    if owner is not None:
        found |= bool(model.forget(owner=owner))
        found |= _remove_pending_samples(pending_samples, pending_samples.find_by_owner(owner))
    if id is not None:
        found |= bool(model.forget(id))
        found |= _remove_pending_samples(pending_samples, pending_samples.find_by_id(id))
    return found


def _remove_pending_samples(pending_samples: IndexedPendingLabelBuffer, samples: list[PendingSample]) -> bool:
    """Remove `samples` from `pending_samples`, and return whether there were any."""
    for sample in samples:
        pending_samples.remove(sample)
    return bool(samples)


def rebuild_derived_state(
    evaluator: PrequentialEvaluator, decoder: MessageDecoder, pending_samples: IndexedPendingLabelBuffer
) -> None:
    """Rebuild the metrics, thresholds and schema from the remaining samples. Only counts are preserved."""
    pending_samples.rebuild_derived_state()
    decoder.restart_type_sampling()
    if not isinstance(evaluator.model, Model):  # Its samples are inaccessible, and it cannot be checkpointed.
        evaluator.metrics.rebuild_state([])
        evaluator.task_output.rebuild_state([], [])
        return
    samples, targets = _read_samples_and_targets(evaluator.model, evaluator.task_output.n_rebuild_samples)
    pending_features = [sample.x for sample in pending_samples]
    pending_labels = [sample.label for sample in pending_samples if sample.label is not None]
    # A quantity such as "5 kg" is held as a number, but its messages have a string.
    quantity_example = dict.fromkeys(get_quantity_features(evaluator.model), "")
    decoder.rebuild_schema(
        [*samples, *pending_features, quantity_example],
        targets + pending_labels,
        evaluator.model.time_feature,
    )
    if not isinstance(evaluator.metrics, QuantileAlerter):
        evaluator.rebuild_baselines(samples, targets)
    evaluator.task_output.rebuild_state(targets, samples + pending_features)


class RemoteErasureResult(NamedTuple):
    """The result of an erasure in the other partitions.

    Attributes
    ----------
    is_found
        Whether any of them removed a sample.
    failed_partition
        A partition that could not read the erasure, if any.
    """

    is_found: bool = False
    failed_partition: int | None = None


class ErasureAcknowledger:
    """Defers the acknowledgement of each erasure until checkpoints of all partitions include the erasure.

    An erasure is *queued* while its acknowledgement, with the erased id or owner, is in memory. A checkpoint
    must not contain those identifiers, so it stores only the position. After a restart the erasure is
    *unconfirmed* until its message is read again, and then it is queued again.

    Parameters
    ----------
    replies
        The destination of the acknowledgements.
    dead_letters
        Reports the erasures that could not be completed.
    """

    def __init__(self, replies: ReplySinks, dead_letters: DeadLetterWriter) -> None:
        self._replies = replies
        self._dead_letters = dead_letters
        self._queued: list[Reply] = []
        # Whether each unconfirmed erasure found a sample, by source and offset.
        self._unconfirmed: dict[tuple[str, int], bool] = {}

    @property
    def n_unacknowledged(self) -> int:
        """The number of queued and unconfirmed erasures."""
        return len(self._queued) + len(self._unconfirmed)

    def queue_erasure(self, source: str, offset: int, identifiers: Mapping[str, Any], found: bool) -> None:
        """Queue the acknowledgement of an erasure that has been applied to this partition.

        Parameters
        ----------
        source, offset
            The position of the erasure's message.
        identifiers
            Its "id", its "owner" or both, or else its "from" and "to", as the sender wrote them.
        found
            Whether it removed a sample in this partition.
        """
        self._queued.append(
            {**make_reply(source, offset, None), **identifiers, "erased": True, "found": found}
        )

    def is_unconfirmed(self, source: str, offset: int) -> bool:
        """Return whether the message at `offset` of `source` is an unconfirmed erasure."""
        return (source, offset) in self._unconfirmed

    def requeue_erasure(self, source: str, offset: int, identifiers: Mapping[str, Any]) -> None:
        """Queue the unconfirmed erasure at `offset` of `source`, with the `identifiers` from its message."""
        self.queue_erasure(source, offset, identifiers, self._unconfirmed.pop((source, offset)))

    def requeue_skipped_erasures(self, source: str, end_offset: int) -> bool:
        """Queue, without identifiers, the unconfirmed erasures whose messages no longer exist.

        Parameters
        ----------
        source
            The name of the source.
        end_offset
            The offset before which `source` has no more messages.

        Returns
        -------
        bool
            Whether any erasure was queued.
        """
        offsets = [offset for name, offset in self._unconfirmed if name == source and offset < end_offset]
        for offset in offsets:
            self.requeue_erasure(source, offset, {})
        return bool(offsets)

    def abandon_erasures(self, readable_sources: Collection[str]) -> None:
        """Replace each unacknowledged erasure from outside `readable_sources` by a dead letter."""
        for source, offset in self._get_unacknowledged():
            if source not in readable_sources:
                cause = "its topic was recreated or unsubscribed before all partitions read it; send it again"
                self._dead_letters.reject_erasure(source, offset, cause)
        self._queued = [reply for reply in self._queued if reply["source"] in readable_sources]
        self._unconfirmed = {
            key: found for key, found in self._unconfirmed.items() if key[0] in readable_sources
        }

    def acknowledge_erasures(
        self,
        get_remote_result: Callable[[str, int], RemoteErasureResult | None] = lambda source, offset: (
            RemoteErasureResult()
        ),
    ) -> bool:
        """Send and flush the queued acknowledgements. This partition's checkpoint must include the erasures.

        Parameters
        ----------
        get_remote_result
            Maps an erasure's source and offset to its result in the other partitions, or to None if one of
            them has not stored it yet. Such an erasure stays queued. The default is for a single partition.

        Returns
        -------
        bool
            Whether any erasure left the queue, with an acknowledgement or with a dead letter.
        """
        remaining = []
        for reply in self._queued:
            remote_result = get_remote_result(reply["source"], reply["offset"])
            if remote_result is None:
                remaining.append(reply)
            elif remote_result.failed_partition is not None:
                cause = f"partition {remote_result.failed_partition} could not read it; send it again"
                self._dead_letters.reject_erasure(reply["source"], reply["offset"], cause)
            elif REQUIRES_MATCH_FIELD in reply and not (reply["found"] or remote_result.is_found):
                self._dead_letters.reject_erasure(reply["source"], reply["offset"], UNMATCHED_KEY_MESSAGE)
            elif self._replies.send_output is not None:
                fields = {name: value for name, value in reply.items() if name != REQUIRES_MATCH_FIELD}
                self._replies.send_output(fields | {"found": reply["found"] or remote_result.is_found})
        has_replied = len(remaining) < len(self._queued)
        if has_replied:
            self._replies.flush()
            self._queued = remaining
        return has_replied

    def list_offsets(self, source: str) -> list[int]:
        """Return the offsets of the queued and unconfirmed erasures of `source`."""
        return [offset for name, offset in self._get_unacknowledged() if name == source]

    def _get_unacknowledged(self) -> dict[tuple[str, int], bool]:
        """Return whether each queued or unconfirmed erasure found a sample, by source and offset."""
        queued = {(reply["source"], reply["offset"]): reply["found"] for reply in self._queued}
        return self._unconfirmed | queued

    def to_state(self) -> list[list[Any]]:
        """Return each unacknowledged erasure's source and offset, and whether it found a sample."""
        return [[source, offset, found] for (source, offset), found in self._get_unacknowledged().items()]

    @classmethod
    def from_state(
        cls, state: Iterable[Sequence[Any]], replies: ReplySinks, dead_letters: DeadLetterWriter
    ) -> Self:
        """Build an acknowledger for which every erasure in `state`, from `to_state`, is unconfirmed."""
        acknowledger = cls(replies, dead_letters)
        acknowledger._unconfirmed = {(source, offset): found for source, offset, found in state}
        return acknowledger
