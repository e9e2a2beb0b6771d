"""Apply an ordered stream of events, delayed labels, corrections and erasures to one model."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from streamsvm.errors import InvalidFieldError, InvalidSampleError
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.io.read.rows import split_record
from streamsvm.io.read.schema import Record
from streamsvm.models.base import Model, treat_numbers_as_ids
from streamsvm.models.forecaster.estimator import AutoForecaster
from streamsvm.models.held_samples import has_held_sample
from streamsvm.preprocessing.scalars import to_seconds, validate_weight
from streamsvm.streaming.consumer import erasure
from streamsvm.streaming.consumer.debezium import RowChange
from streamsvm.streaming.consumer.decoder import OPERATIONS, MessageDecoder
from streamsvm.streaming.consumer.erasure import PERIOD_FIELDS, ErasureAcknowledger
from streamsvm.streaming.consumer.payloads import (
    OPERATION_FIELD,
    InvalidMessageError,
    Tombstone,
    encode_payload,
)
from streamsvm.streaming.consumer.replies import (
    DeadLetterWriter,
    MessageCounts,
    Reply,
    ReplySinks,
    logger,
    make_reply,
)
from streamsvm.streaming.consumer.row_versions import RowVersions
from streamsvm.streaming.consumer.task_selection import TaskSelector, parse_numeric_label
from streamsvm.streaming.consumer.timestamps import TimestampValidator, clamp_to_current_time
from streamsvm.streaming.consumer.tombstones import VERBATIM_ROLES
from streamsvm.streaming.drift.monitor import DriftMonitor
from streamsvm.streaming.evaluation.classification import ClassificationOutput
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.evaluation.pending_labels import IndexedPendingLabelBuffer, LateLabels, PendingSample

_MAX_ROLE_FIELDS = 4  # The target, the id, the time and the weight. An owner field adds one.
_PARTITIONER_HINT = (
    " in this partition. If its event is in another, give both producers the same partitioner: "
    "Java clients use murmur2, and librdkafka uses CRC32 unless partitioner=murmur2_random"
)
# A journal stores these instead of an unmatched label or correction, whose id may be an erased one. They are
# not UTF-8, so they differ from every valid message.
_UNMATCHED_LABEL = b"\xffunmatched label"
_UNMATCHED_CORRECTION = b"\xffunmatched correction"


class MessageProcessor:
    """Handles the messages of one partition with one model.

    Its state depends only on the messages and their timestamps, so a replay reproduces it.

    Parameters
    ----------
    evaluator
        The evaluator of the model.
    decoder
        Decodes the messages.
    late_label_config
        The limits on pending samples.
    replies
        The destinations of replies and dead letters.
    counts
        The message counts to continue from. By default they start at zero.

    Attributes
    ----------
    model
        The model, which is trained in place.
    pending_samples
        The samples that wait for their label, or for the labels of earlier samples.
    next_offsets
        The offset of the next message, by source.
    task_selector
        Set while the model is a provisional classifier, which numeric labels replace by a regressor.
    needs_checkpoint
        Whether a checkpoint must be written immediately, for example because the last one contains an erased
        sample.
    last_event
        The features and the `learn_one` keywords of the last message, or None if it was not a valid event.
    """

    def __init__(
        self,
        evaluator: PrequentialEvaluator,
        decoder: MessageDecoder,
        late_label_config: LateLabels,
        replies: ReplySinks,
        counts: MessageCounts | None = None,
    ) -> None:
        self.evaluator, self.model, self.decoder, self.reply_sinks = (
            evaluator,
            evaluator.model,
            decoder,
            replies,
        )
        self.counts = counts or MessageCounts()
        self._dead_letters = DeadLetterWriter(replies.send_dead_letter, self.counts)
        self.acknowledger = ErasureAcknowledger(replies, self._dead_letters)
        self.pending_samples = IndexedPendingLabelBuffer(late_label_config, _get_class_counter(evaluator))
        self.next_offsets: dict[str, int] = {}
        self.has_other_partitions = False
        self.task_selector: TaskSelector | None = None
        self.needs_checkpoint = False
        self.last_event: tuple[Record, Mapping[str, Any]] | None = None
        # Erased ids are not stored, so after the first erasure any unmatched id may be one.
        self._has_erased = False
        # Whether the metrics, the thresholds and the schema still depend on erased samples.
        self._is_derived_state_stale = False
        self._late_label_config, self._schema, self._send_output = (
            late_label_config,
            decoder.schema,
            replies.send_output,
        )
        self._max_role_fields = _MAX_ROLE_FIELDS + (self._schema.owner is not None)
        self._is_detector = evaluator.task == "detection"
        evaluator.task_output.is_detailed = replies.send_output is not None
        self._accepts_late_labels = self._schema.id is not None and not self._is_detector
        self._has_label_timeout = late_label_config.timeout is not None
        has_max_age = getattr(self.model, "max_age", None) is not None
        self._has_time_field = not (
            self._schema.time is None and getattr(self.model, "time_feature", None) is None
        )
        # A forecaster would infer its steps from the timestamps, which depend on the producer's batching.
        self._uses_message_timestamp = not self._has_time_field and (
            has_max_age or (isinstance(self.model, Model) and not isinstance(self.model, AutoForecaster))
        )
        self._uses_time_field = has_max_age and self._has_time_field
        self._timestamp_validator = TimestampValidator()
        self._drift_monitor = DriftMonitor(self.model, _log_drift)
        if self._schema.target is None and not self._is_detector:
            raise ValueError("name the field to predict with --target")
        if self._has_label_timeout and not self._accepts_late_labels:
            raise ValueError(
                f"a label timeout needs --id, and a classifier or a regressor, but id={self._schema.id!r} "
                f"and the task is {evaluator.task}"
            )
        if late_label_config.default is not None:
            evaluator.check_target(decoder.parse_label(late_label_config.default))
        if self._schema.id is not None and isinstance(self.model, Model):
            treat_numbers_as_ids(self.model)

    def handle_message(
        self,
        source: str,
        offset: int,
        value: Any,
        timestamp: float,
        is_label: bool = False,
        key: bytes | None = None,
    ) -> bytes | None:
        """Process one message. An invalid message becomes a dead letter, and any other error propagates.

        Parameters
        ----------
        source, offset
            The position of the message. An offset below `next_offsets[source]` is a duplicate, and is
            skipped.
        value
            A dict, JSON text or bytes, an `UnreadableMessage`, or None for a tombstone.
        timestamp
            The message's Unix time in seconds.
        is_label
            Whether the message is from a label topic, so that it is never an event.
        key
            The message's key.

        Returns
        -------
        bytes or None
            If the message may contain an erased id, a value without it that has the same effect in a replay.
        """
        self.last_event = None
        if value is None and key is not None:
            value = Tombstone(key)
        if offset < self.next_offsets.get(source, 0):
            self._handle_duplicate(source, offset, value)
            return None
        timestamp = clamp_to_current_time(timestamp)
        # Consecutive erasures share one rebuild of the derived state, as they share one of the model.
        if self._is_derived_state_stale and (
            self.pending_samples.has_expired(timestamp) or not self.decoder.is_erasure(value)
        ):
            self.rebuild_derived_state()
        if self._has_label_timeout:
            self._expire_pending_samples(timestamp)
        reply = redacted_value = None
        try:
            record, id = self.decoder.decode_message(value)
            if self.task_selector is not None and self._select_task(self.task_selector, record, is_label):
                record, id = self.decoder.decode_message(value)
            change = self._extract_row_change(record, is_label) if OPERATION_FIELD in record else None
            if (
                is_label
                or OPERATION_FIELD in record
                or (len(record) <= self._max_role_fields and self._is_label_message(record))
            ):
                redacted_value = self._process_command(record, value, source, offset)
            else:
                fields = self._process_event(record, source, offset, value, timestamp, key, change)
                if fields is not None:
                    reply = make_reply(source, offset, id) | fields
        except InvalidSampleError as error:
            if type(value) is bytes and value in (_UNMATCHED_LABEL, _UNMATCHED_CORRECTION):
                self._count_unmatched(is_correction=value == _UNMATCHED_CORRECTION)
            else:
                if isinstance(error, InvalidFieldError):
                    self._drift_monitor.record_invalid_field(error.field_name)
                self._dead_letters.reject_message(source, offset, value, error)
        if reply is not None:
            self._send_output(reply)  # type: ignore[misc]
        self.next_offsets[source] = offset + 1
        self.counts.messages += 1
        return redacted_value

    def _select_task(self, selector: TaskSelector, record: Record, is_label: bool) -> bool:
        """Pass any label of `record` to `selector`, and return whether a regressor has replaced the model."""
        label = record.get(self._schema.target or "")
        if label is None or self._is_unmatched_command(record, is_label):
            return False
        task = selector.select_task(label, self.model, self.pending_samples, self._schema)
        if task is not None:
            self.task_selector = None
        if task != "regression":
            return False
        self.evaluator = selector.build_regression_evaluator(self.evaluator)
        self.evaluator.task_output.is_detailed = self._send_output is not None
        self.model = self.evaluator.model
        self._drift_monitor = DriftMonitor(self.model, _log_drift)
        if self._schema.id is not None:
            treat_numbers_as_ids(self.model)
        self._schema.is_regression = True
        self.pending_samples.stop_balancing_classes()
        for sample in self.pending_samples:
            sample.label = parse_numeric_label(sample.label)
        self._is_derived_state_stale = self.needs_checkpoint = True
        self.rebuild_derived_state()
        logger.info("the labels are quantities, so the model is now autosvr")
        return True

    def _is_unmatched_command(self, record: Record, is_label: bool) -> bool:
        """Return whether `record` is a label or a correction whose id matches no sample."""
        fields = dict(record)
        operation = fields.pop(OPERATION_FIELD, None)
        if not (is_label or operation in OPERATIONS or self.decoder.has_no_features(fields)):
            return False
        id, _ = self.decoder.parse_label_command(fields)
        samples = self.pending_samples.find_by_id(id)
        if operation == "relabel" or (type(operation) is RowChange and operation.is_update):
            return not (samples or has_held_sample(self.model, id))
        return all(sample.label is not None for sample in samples)

    def _extract_row_change(self, record: Record, is_label: bool) -> RowChange | None:
        """Remove and return the `RowChange` of `record`, if any. A row of labels becomes a command."""
        if type(change := record[OPERATION_FIELD]) is not RowChange:
            return None
        del record[OPERATION_FIELD]
        if is_label or self.decoder.has_no_features(record):
            record[OPERATION_FIELD] = "relabel" if change.is_update else "label"
        return change

    def _apply_row_change(self, change: RowChange, x: Record, y: Any, keywords: Mapping[str, Any]) -> bool:
        """Relabel the samples of a changed row and return True, or remove any and return False."""
        id = keywords.get("id")
        if id is None or not (versions := RowVersions(change, id, self.model, self.pending_samples)):
            return False
        keywords = _validate_keywords(keywords)
        if y is not None and versions.differ_only_in_label(x, keywords):
            if self._label_pending_samples(id, y):
                self.counts.labels += 1
            else:
                self.counts.corrections += self._apply_correction(id, y)
            self._learn_due_samples()
            return True
        # An invalid row must leave its earlier version in place.
        self.evaluator.compute_output(x, keywords)
        if y is not None:
            self.evaluator.check_target(y)
        versions.remove_samples()
        return False

    def _is_label_message(self, record: Record) -> bool:
        """Return whether `record` has a label and no features. Raise ValueError if it has neither."""
        if not self.decoder.has_no_features(record):
            return False
        if self._schema.target not in record:
            raise InvalidSampleError("the message has neither a feature nor a label")
        return True

    def _process_event(
        self,
        record: Record,
        source: str,
        offset: int,
        value: Any,
        timestamp: float,
        key: bytes | None,
        change: RowChange | None,
    ) -> Reply | None:
        """Process an event, and return the fields of its reply, or None if there is no output."""
        x, y, keywords, _ = split_record(record, self._schema)
        row_keywords = keywords  # Without the message's timestamp, which differs between a row's versions.
        self._drift_monitor.record_row(x, keywords)
        if self._uses_message_timestamp:
            keywords = {**keywords, "t": timestamp}
        elif self._uses_time_field:
            event_time = keywords.get("t", x.get(self.model.time_feature))
            if event_time is not None:
                self._timestamp_validator.check_timestamp(to_seconds(event_time))
        if change is not None and self._apply_row_change(change, x, y, row_keywords):
            return None
        evaluator, pending_samples = self.evaluator, self.pending_samples
        is_pending = y is None and self._accepts_late_labels
        has_pending_samples = self._accepts_late_labels and len(pending_samples) > 0
        if has_pending_samples and y is not None:  # A label in the event is the fastest label of all.
            evaluator.check_target(y)
            is_pending = not pending_samples.is_due(pending_samples.event_count)
        if is_pending:
            keywords = _validate_keywords(keywords)
        output, fields = evaluator.process_row(x, y, keywords, not is_pending, self._send_output is not None)
        if has_pending_samples and y is not None:
            pending_samples.record_label_delay(pending_samples.event_count, y)
        if is_pending:
            stored_output = evaluator.task_output.trim_output(output)
            size_bytes = len(encode_payload(value))
            sample = PendingSample(
                x, dict(keywords), stored_output, timestamp, size_bytes, source, offset, label=y
            )
            if dropped_count := pending_samples.add_sample(sample):
                self._record_overflow(dropped_count)
        else:
            pending_samples.event_count += 1
        if has_pending_samples:
            self._learn_due_samples()
        if self._uses_time_field and event_time is not None:
            self._timestamp_validator.record_timestamp(to_seconds(event_time))
        if key is not None and self.decoder.tombstone_router.key_role is None:
            self.decoder.tombstone_router.infer_key_role(key, keywords)
        if self.decoder.n_samples_left:
            self.decoder.sample_field_types(x, y)
            if not self.decoder.n_samples_left and evaluator.n_unlabelled == evaluator.n_rows:
                logger.warning("no message of %s has had the field %r yet", source, self._schema.target)
        self.last_event = x, keywords
        return fields

    def _process_command(self, record: Record, value: Any, source: str, offset: int) -> bytes | None:
        """Process a delayed label, a correction or an erasure. The result is that of `handle_message`."""
        operation = record.get(OPERATION_FIELD, "label")
        if operation not in OPERATIONS:
            raise InvalidMessageError(f"{OPERATION_FIELD} is one of {', '.join(OPERATIONS)}", operation)
        if operation != "label" and not hasattr(self.model, operation):
            raise InvalidMessageError(f"a {type(self.model).__name__} cannot {operation}")
        if operation == "forget":
            self._process_erasure(record, value, source, offset)
            return None
        id, label = self.decoder.parse_label_command(record)
        if operation == "label" and self._has_erased and not self.pending_samples.find_by_id(id):
            return self._count_unmatched(is_correction=False)
        if label is None:
            raise InvalidSampleError("the label is missing")
        if operation == "relabel":
            if not self._apply_correction(id, label):  # Not an error: the sample may have been evicted.
                return self._count_unmatched(is_correction=True)
            self.counts.corrections += 1
        elif self._label_pending_samples(id, label):
            self.counts.labels += 1
        else:
            hint = _PARTITIONER_HINT if self.has_other_partitions else ""
            raise InvalidSampleError(f"no sample is waiting for a label under the id {quote_value(id)}{hint}")
        self._learn_due_samples()
        return None

    def _count_unmatched(self, is_correction: bool) -> bytes:
        """Count a label or a correction that matches no sample, and return its redacted value."""
        if is_correction:
            self.counts.unmatched_corrections += 1
            return _UNMATCHED_CORRECTION
        self.counts.unmatched_labels += 1
        return _UNMATCHED_LABEL

    def _record_overflow(self, dropped_count: int) -> None:
        """Count `dropped_count` dropped samples, and log a warning each time that the total doubles."""
        previous_count = self.counts.overflowed
        self.counts.overflowed += dropped_count
        if self.counts.overflowed.bit_length() > previous_count.bit_length():
            logger.warning(
                "the pending samples exceed %s; samples dropped without being learned: %d",
                self.pending_samples.exceeded_limit,
                self.counts.overflowed,
            )

    def _label_pending_samples(self, id: Any, label: Any, is_correction: bool = False) -> bool:
        """Apply `label` to the pending samples of `id`, and return whether there were any.

        Only a correction replaces a label that has already arrived.
        """
        pending_samples = self.pending_samples
        samples = [
            sample for sample in pending_samples.find_by_id(id) if is_correction or sample.label is None
        ]
        for sample in samples:
            self.evaluator.check_target(label)
            if sample.label is None and pending_samples.is_due(sample.index):
                self._learn_pending_sample(sample, label)
                pending_samples.record_label_delay(sample.index, label)
                pending_samples.remove(sample)
            else:
                pending_samples.set_label(sample, label)
        return bool(samples)

    def _learn_due_samples(self) -> None:
        """Learn the labelled samples that no longer wait for earlier samples, in event order."""
        while (sample := self.pending_samples.pop_due_sample()) is not None:
            self._learn_or_reject_sample(sample)

    def _learn_or_reject_sample(self, sample: PendingSample) -> None:
        """Learn `sample` with its label, or else with any default label. A rejection is a dead letter."""
        label, default = sample.label, self._late_label_config.default
        try:
            if label is None and default is not None:
                label = self.decoder.parse_label(default)
            self._learn_pending_sample(sample, label)
        except InvalidSampleError as error:
            reason = f"the {'default label' if sample.label is None else 'label'} is rejected: {error}"
            self._dead_letters.reject_message(sample.source, sample.offset, sample.x, reason)

    def _learn_pending_sample(self, sample: PendingSample, label: Any) -> None:
        """Learn `sample` with `label`. If an erasure has cleared its output, predict it again first."""
        output = sample.model_output
        if not sample.has_model_output and label is not None:
            output = self.evaluator.compute_output(sample.x, sample.keywords)
        self.evaluator.learn_row(sample.x, label, output, sample.keywords)

    def _apply_correction(self, id: Any, label: Any) -> bool:
        """Apply `label` to the held and the pending samples of `id`, and return whether there were any."""
        self.evaluator.check_target(label)
        is_held = bool(self.model.relabel(id, label))
        return self._label_pending_samples(id, label, is_correction=True) or is_held

    def _process_erasure(self, record: Record, value: Any, source: str, offset: int) -> None:
        """Apply an erasure, and queue its acknowledgement."""
        selectors = self._parse_period_erasure(value) or self.decoder.parse_erasure(record)
        if "owner" in selectors and "owner" not in inspect.signature(self.model.forget).parameters:
            raise InvalidMessageError(f"a {type(self.model).__name__} cannot forget an owner")
        raw_selectors = self._extract_raw_selectors(value)
        self.acknowledger.queue_erasure(source, offset, raw_selectors, self.erase_samples(selectors))
        self.counts.erasures += 1

    def _extract_period_bounds(self, value: Any) -> Record:
        """Return the "from" and "to" of the erasure `value`. With an id or an owner, they are not bounds."""
        if isinstance(value, Tombstone) or self.decoder.extract_identifiers(value):
            return {}
        try:
            record = self.decoder.parse_raw_record(value)
        except InvalidSampleError:
            return {}
        return {name: record[name] for name in PERIOD_FIELDS if record.get(name) is not None}

    def _parse_period_erasure(self, value: Any) -> dict[str, Any]:
        """Return the selector of the erasure `value` if that has a period, and otherwise an empty dict."""
        if not (bounds := self._extract_period_bounds(value)):
            return {}
        erasure.check_period_fields(self.decoder.parse_raw_record(value))
        if not isinstance(self.model, Model):
            raise InvalidMessageError(f"a {type(self.model).__name__} cannot forget a period")
        if not (self._has_time_field or self._uses_message_timestamp):
            raise InvalidMessageError("a forecaster can forget a period only if --time names its time field")
        return {"period": erasure.parse_period(bounds, self._schema, self._uses_message_timestamp)}

    def _extract_raw_selectors(self, value: Any) -> dict[str, Any]:
        """Return the fields of the erasure `value` that its acknowledgement repeats."""
        return self.decoder.extract_raw_identifiers(value) or self._extract_period_bounds(value)

    def extract_selectors(self, value: Any) -> dict[str, Any]:
        """Return the "id" and "owner", or the "period", of the erasure `value`. An invalid one has none."""
        try:
            return self.decoder.extract_identifiers(value) or self._parse_period_erasure(value)
        except InvalidMessageError:
            return {}

    def get_sample_time(self, x: Record, keywords: Mapping[str, Any]) -> float:
        """Return the time of the event with the features `x` and `keywords`, or NaN if it has none."""
        return erasure.get_sample_time(self.model, x, keywords, math.nan)

    def erase_samples(self, selectors: Mapping[str, Any]) -> bool:
        """Remove the samples that match a result of `extract_selectors`, and return whether any did."""
        selectors = dict(selectors)
        verbatim = {role: selectors.pop(name, None) for role, name in VERBATIM_ROLES.items()}
        found = erasure.erase_samples(self.model, self.pending_samples, **selectors)
        found |= erasure.erase_samples(self.model, self.pending_samples, **verbatim)
        self._drift_monitor.erase_rows(selectors)
        self._drift_monitor.erase_rows(verbatim)
        # Needed even if nothing was found, because an evicted sample has contributed to the metrics.
        self._is_derived_state_stale = self.needs_checkpoint = self._has_erased = True
        self.last_event = None
        return found

    def rebuild_derived_state(self) -> None:
        """Rebuild the state that depends on erased samples, if it is stale.

        Additional calls between consecutive erasures do not change the result.
        """
        if self._is_derived_state_stale:
            erasure.rebuild_derived_state(self.evaluator, self.decoder, self.pending_samples)
            self._drift_monitor.rebuild_state(self._schema.column_types)
            self._is_derived_state_stale = False

    def _handle_duplicate(self, source: str, offset: int, value: Any) -> None:
        """Queue the acknowledgement of a redelivered erasure that is unconfirmed. Ignore other duplicates."""
        if self.acknowledger.is_unconfirmed(source, offset):
            self.acknowledger.requeue_erasure(source, offset, self._extract_raw_selectors(value))
            self.needs_checkpoint = True

    def skip_to_offset(self, source: str, end_offset: int) -> None:
        """Record that `source` has no more messages before `end_offset`.

        Transaction markers and compaction leave offsets without a message.
        """
        self.next_offsets[source] = max(end_offset, self.next_offsets.get(source, 0))
        if self.acknowledger.requeue_skipped_erasures(source, end_offset):
            self.needs_checkpoint = True

    def reset_source_offset(self, source: str, offset: int) -> None:
        """Continue `source` from `offset`, even if that precedes messages that have been handled."""
        self.skip_to_offset(source, self.next_offsets.get(source, 0))
        self.next_offsets[source] = offset

    def _expire_pending_samples(self, now: float) -> None:
        """Remove the samples that are expired at the time `now`, and learn them with any default label."""
        for sample in self.pending_samples.pop_expired(now):
            self.counts.timed_out += sample.label is None
            self._learn_or_reject_sample(sample)
            self._learn_due_samples()

    def get_resume_offset(self, source: str) -> int | None:
        """Return the offset from which to read `source` after a restart, or None if it has not been read.

        Unacknowledged erasures are read again, because checkpoints do not store their identifiers.
        """
        end_offset = self.next_offsets.get(source)
        return None if end_offset is None else min([end_offset, *self.acknowledger.list_offsets(source)])

    @property
    def n_scored(self) -> int:
        """The number of rows that the metrics are computed from."""
        return self.evaluator.metrics.n_scored

    def summary(self) -> dict[str, Any]:
        """Return the metrics and the message counts so far.

        Returns
        -------
        dict
            The evaluator's metrics, the fields of `MessageCounts`, "waiting", the number of pending
            samples, and "drifted_features", the names of the features that differ from the held samples.
        """
        self.rebuild_derived_state()
        return {
            **self.evaluator.get_summary(),
            **self.counts.to_state(),
            "waiting": len(self.pending_samples),
            "drifted_features": self._drift_monitor.drifted_features,
        }

    def to_state(self) -> dict[str, Any]:
        """Return the state, without the model, the evaluator and the schema, as plain JSON values.

        It contains no erased id or owner.
        """
        return {
            "next_offsets": self.next_offsets,
            "counts": self.counts.to_state(),
            **self.pending_samples.to_state(),
            "keeps_answers": True,  # Distinguishes this format's "waiting" from that of format 1.
            "unconfirmed": self.acknowledger.to_state(),
            "has_erased": self._has_erased,
            "time_scale": self._timestamp_validator.to_state(),
            "decoder": self.decoder.to_state(),
            **({} if self.task_selector is None else {"task_label_count": self.task_selector.label_count}),
            **({"drift": drift_state} if (drift_state := self._drift_monitor.to_state()) else {}),
        }

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        evaluator: PrequentialEvaluator,
        decoder: MessageDecoder,
        late_label_config: LateLabels,
        replies: ReplySinks,
    ) -> Self:
        """Build a processor from its stored state.

        Parameters
        ----------
        state
            The result of `to_state`, in the current format.
        evaluator
            The evaluator that was stored with the state.
        decoder
            The decoder that was stored with the state.
        late_label_config
            The limits on pending samples. Stored samples that exceed them are dropped, and counted.
        replies
            The destinations of replies and dead letters.

        Returns
        -------
        Self
            A processor that continues from the stored offsets.
        """
        processor = cls(
            evaluator, decoder, late_label_config, replies, MessageCounts.from_state(state["counts"])
        )
        processor.next_offsets = dict(state["next_offsets"])
        processor.pending_samples = IndexedPendingLabelBuffer.from_state(
            state, late_label_config, _get_class_counter(evaluator)
        )
        processor._record_overflow(processor.pending_samples.enforce_limits())
        processor.acknowledger = ErasureAcknowledger.from_state(
            state["unconfirmed"], replies, processor._dead_letters
        )
        processor._timestamp_validator = TimestampValidator.from_state(state["time_scale"])
        processor._has_erased = state["has_erased"]
        processor._drift_monitor.load_state(state.get("drift", {}))
        return processor


def _log_drift(name: str, message: str) -> None:
    logger.warning("%s", message)


def _get_class_counter(evaluator: PrequentialEvaluator) -> Callable[[], Mapping[Any, int]] | None:
    """Return the function that counts the learned samples by class, or None without a classifier."""
    task_output = evaluator.task_output
    return task_output.get_class_counts if isinstance(task_output, ClassificationOutput) else None


def _validate_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the time and the weight to floats now, so that an error rejects the event, not its label."""
    converters: dict[str, Callable[[Any], Any]] = {"t": to_seconds, "w": validate_weight}
    return {
        name: converters[name](value) if name in converters else value for name, value in keywords.items()
    }
