"""The `consume` function, without a broker."""

import errno
import json
import os
from datetime import datetime

import numpy as np
import pytest
from confluent_kafka import Message as KafkaMessage
from river import linear_model

import streamsvm
from streamsvm.io import checkpoint
from streamsvm.streaming.consuming import Message, consume
from streamsvm.streaming.evaluation import pending_labels
from streamsvm.streaming.evaluation.pending_labels import LateLabels
from streamsvm.streaming.kafka.clients import TopicPartition
from streamsvm.streaming.kafka.fetcher import RecordQueue, merge_by_timestamp
from tests.consumers import (
    approximate_floats,
    assert_same_model,
    make_events,
    make_label_message,
    make_mixed_messages,
    make_model,
    remove_label,
)


def run_consumer(messages, model=None, **options):
    """Consume `messages`, and return the processor, its replies and its dead letters."""
    replies, dead_letters = [], []
    options = {
        "target": "y",
        "id": "id",
        "on_output": replies.append,
        "on_dead_letter": dead_letters.append,
    } | options
    return consume(messages, model or make_model(), **options), replies, dead_letters


def make_reference_model(events):
    model = make_model()
    for event in events:
        model.learn_one({"a": event["a"], "b": event["b"]}, event["y"], id=event["id"])
    return model


def assign_offsets(messages):
    return [Message(value, offset) for offset, value in enumerate(messages)]


@pytest.mark.parametrize(
    "make_message",
    [
        lambda n, event: event,
        lambda n, event: json.dumps(event),
        lambda n, event: KafkaMessage("t", 0, n, value=json.dumps(event).encode()),
    ],
)
def test_each_event_is_predicted_then_learned(make_message):
    events = make_events(100)
    processor, replies, dead_letters = run_consumer(make_message(n, event) for n, event in enumerate(events))
    assert_same_model(processor.model, make_reference_model(events))
    assert [reply["id"] for reply in replies] == [event["id"] for event in events]
    assert replies[0]["prediction"] is None and not dead_letters
    assert replies[-1]["prediction"] == make_reference_model(events[:-1]).predict_one(
        {"a": events[-1]["a"], "b": events[-1]["b"]}
    )


def test_delayed_label_scores_prediction_made_on_arrival():
    events = make_events(80)
    processor, replies, _ = run_consumer(
        [*events[:40], *map(remove_label, events[40:]), *map(make_label_message, reversed(events[40:]))]
    )
    assert_same_model(processor.model, make_reference_model(events[:40] + events[:39:-1]))
    is_correct = [reply["prediction"] == event["y"] for reply, event in zip(replies, events, strict=True)]
    assert processor.summary()["accuracy"] == pytest.approx(np.mean(is_correct[1:]))


def test_label_applies_once_to_every_pending_sample_with_its_id():
    processor, _, dead_letters = run_consumer(
        [{"id": 1, "a": 1}, {"id": 1, "a": 2}, {"id": "1", "y": 0}, {"id": 1, "y": 0}]
    )
    assert processor.model.held_ids() == [1, 1]
    assert [(dead_letter["offset"], dead_letter["reason"]) for dead_letter in dead_letters] == [
        (3, "no sample is waiting for a label under the id 1")
    ]


def test_invalid_label_leaves_sample_pending():
    processor, _, dead_letters = run_consumer(
        [{"id": 1, "a": 1}, {"id": 1, "y": "high"}, {"id": 1, "y": 2.5}], streamsvm.SVR()
    )
    assert processor.model.held_ids() == [1]
    assert "needs a number" in dead_letters[0]["reason"]


def test_pending_samples_are_bounded_in_count_and_bytes(monkeypatch):
    events = make_events(10)
    messages = [*map(remove_label, events), *map(make_label_message, events)]
    processor, _, dead_letters = run_consumer(messages, late=LateLabels(max_waiting=3))
    assert processor.model.held_ids() == ["e7", "e8", "e9"]
    assert processor.summary()["overflowed"] == len(dead_letters) == 7
    monkeypatch.setattr(pending_labels, "MAX_PENDING_BYTES", 150)
    assert run_consumer(messages)[0].model.held_ids() == ["e8", "e9"]


@pytest.mark.parametrize(("default_label", "expected_ids"), [(None, []), ("out", ["e0", "e1"])])
def test_label_timeout_drops_sample_or_applies_default_label(default_label, expected_ids):
    messages = [
        Message(remove_label(event), timestamp=timestamp)
        for event, timestamp in zip(make_events(4), [0, 5, 50, 66], strict=True)
    ]
    processor, _, _ = run_consumer(messages, late=LateLabels(timeout=60, default=default_label))
    assert processor.model.held_ids() == expected_ids
    assert (processor.summary()["timed_out"], processor.summary()["waiting"]) == (2, 2)


def test_relabel_matches_model_trained_with_correct_label():
    events = make_events(40)
    corrections = [
        {"_op": "relabel", **make_label_message(events[3])},
        {"_op": "relabel", "id": "unknown", "y": "in"},
    ]
    processor, _, dead_letters = run_consumer(
        [*events[:3], events[3] | {"y": "wrong"}, *events[4:], *corrections]
    )
    assert_same_model(processor.model, make_reference_model(events))
    assert not dead_letters and (processor.counts.corrections, processor.counts.unmatched_corrections) == (
        1,
        1,
    )


def test_erasure_is_acknowledged_only_after_no_file_contains_sample(tmp_path):
    secret = {"id": "alice", "a": 0.123456789, "alices_field": "alices_value"}
    (tmp_path / ".m.svm.0badcafe.tmp").write_text("alice, from a write that was killed")
    observations = []

    def record_disk_state(reply):
        on_disk = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        observations.append((reply.get("found"), b"alice" in on_disk or b"0.123456789" in on_disk))

    messages = [
        *make_events(5),
        secret | {"y": "in"},
        secret,
        make_events(6)[5],
        *[{"_op": "forget", "id": "alice"}] * 2,
    ]
    processor, _, _ = run_consumer(
        messages, checkpoint=tmp_path / "m.svm", checkpoint_every=0, on_output=record_disk_state
    )
    assert observations[-3:] == [(None, True), (True, False), (False, False)]
    assert processor.summary()["waiting"] == 0
    assert_same_model(processor.model, make_reference_model(make_events(6)))


def test_acknowledgement_lost_in_crash_is_sent_on_replay(tmp_path):
    def fail_on_acknowledgement(reply):
        if "erased" in reply:
            raise ConnectionError

    messages = assign_offsets([*make_events(5), {"_op": "forget", "id": "e2"}])
    with pytest.raises(ConnectionError):
        run_consumer(messages, checkpoint=tmp_path / "m.svm", on_output=fail_on_acknowledgement)
    [reply] = run_consumer(messages, checkpoint=tmp_path / "m.svm")[1]
    assert (reply["id"], reply["erased"], reply["found"]) == ("e2", True, True)
    assert run_consumer(messages, checkpoint=tmp_path / "m.svm")[1] == []


def test_replay_after_restarts_matches_uninterrupted_run(tmp_path):
    messages = assign_offsets(make_mixed_messages(150, 1))
    reference, expected, _ = run_consumer(messages)
    replies = []
    for stop in (7, 60, 61, 200, len(messages)):
        processor, _, _ = run_consumer(
            messages[:stop], checkpoint=tmp_path / "m.svm", on_output=replies.append
        )
    assert_same_model(processor.model, reference.model)
    assert replies == approximate_floats(expected)
    assert processor.summary() == approximate_floats(reference.summary())
    assert processor.decoder.schema == reference.decoder.schema


def test_restart_before_erasure_preserves_estimates(tmp_path):
    messages = assign_offsets(make_mixed_messages(150, 2))
    for batch in (messages[:75], messages):
        processor, _, _ = run_consumer(
            batch, streamsvm.SVC(window=60, standardize=True), checkpoint=tmp_path / "m.svm"
        )
    assert_same_model(
        processor.model, run_consumer(messages, streamsvm.SVC(window=60, standardize=True))[0].model
    )


def test_target_absent_from_all_messages_logs_warning(caplog):
    assert run_consumer(make_events(60), target="Y", id=None)[0].summary()["unlabelled"] == 60
    assert caplog.messages == ["no message of messages has had the field 'Y' yet"]


def test_messages_without_offsets_are_checkpointed_on_source_error_and_never_skipped(tmp_path):
    def generate_then_fail():
        yield from make_events(20)[:10]
        raise ConnectionError

    with pytest.raises(ConnectionError):
        run_consumer(generate_then_fail(), checkpoint=tmp_path / "m.svm")
    assert_same_model(
        run_consumer(make_events(20)[10:], checkpoint=tmp_path / "m.svm")[0].model,
        make_reference_model(make_events(20)),
    )


INVALID_MESSAGES_BY_REASON = {
    "empty": b"",
    "UTF-8": b"\xff\xfe{}",
    "complete JSON object": '{"id": 1, "a": ',
    "found '[1, 2]'": "[1, 2]",
    "nested too deeply": '{"a":' * 100_000,
    "bytes, over the limit": {"id": 1, "a": "x" * 2**20},
    "features in one row": json.dumps({"id": 1, "v": [0] * 100_001}),
    "not a finite number": '{"id": 1, "a": 1e999, "y": "in"}',
    "must be finite": {"id": 1, "a": 1e300},
    "'invalid' is not a number": {"id": 1, "a": "invalid", "y": "in"},
    "id is missing": {"a": 1, "y": "in"},
    "an id must be an integer": {"id": 1.5, "a": 1},
    "label is over the limit": {"id": 1, "a": 1, "y": "x" * 1001},
    "label is missing": {"_op": "relabel", "id": "e59"},
    "neither a feature nor a label": {},
    "_op is one of": {"_op": "delete", "id": "e59"},
    "cannot hold a object": {"id": 1, "a": object()},
}


@pytest.mark.parametrize("reason", INVALID_MESSAGES_BY_REASON)
def test_invalid_message_becomes_dead_letter_and_leaves_model_unchanged(reason):
    events = make_events(70)
    processor, replies, [dead_letter] = run_consumer(
        [*events[:60], INVALID_MESSAGES_BY_REASON[reason], *events[60:]]
    )
    assert reason in dead_letter["reason"] and dead_letter["offset"] == 60
    assert len(json.dumps(dead_letter)) < 500_000
    assert_same_model(processor.model, make_reference_model(events))
    summary = processor.summary()
    assert (len(replies), summary["rows"], summary["dead_letters"], summary["messages"]) == (70, 70, 1, 71)


def test_checkpoint_preserves_pending_sample_with_large_id_time_and_nested_fields(tmp_path):
    options = {"checkpoint": tmp_path / "m.svm", "time_field": "t"}
    event = {"id": 2**70 + 1, "t": datetime(2024, 1, 1), "p": {"q": np.float32(2)}, "missing": float("nan")}
    assert run_consumer([event], **options)[1][0]["id"] == 2**70 + 1
    assert run_consumer([{"id": 2**70 + 1, "y": True}], **options)[0].model.held_ids() == [2**70 + 1]


def test_consume_accepts_river_model_and_excludes_id_field_from_features():
    processor, replies, _ = run_consumer(
        [{"id": 7, "a": 1.0, "y": 2.0}], linear_model.LinearRegression(), id=None
    )
    assert list(processor.model.weights) == ["a"] and replies[0]["id"] == 7


def test_max_age_uses_message_timestamp_without_time_field():
    messages = [Message(event, timestamp=10.0 * n) for n, event in enumerate(make_events(10))]
    assert run_consumer(messages, streamsvm.SVC(max_age=25))[0].model.held_ids() == ["e7", "e8", "e9"]


@pytest.mark.parametrize(
    ("model_class", "options", "new_score_keys"),
    [
        (streamsvm.SVC, {}, ["earlier_hits"]),
        (streamsvm.SVR, {}, ["earlier_targets"]),
        (streamsvm.OneClassSVM, {"target": None, "ignore": ["y"]}, ["stand_in", "flat_episodes", "watch"]),
    ],
)
def test_consumer_resumes_from_format_1_state(tmp_path, model_class, options, new_score_keys):
    path = tmp_path / "m.svm"
    stream = [event | {"y": int(event["y"] == "in")} for event in make_events(40)]
    run_consumer([*stream[:20], remove_label(stream[20])], model_class(), checkpoint=path, **options)
    model, extra = checkpoint.read_checkpoint(path)
    evaluator_state, consumer_state = extra["loop"], extra["consumer"]
    for key in new_score_keys:
        del evaluator_state["scores"][key]
    del evaluator_state["answers"], consumer_state["keeps_answers"], consumer_state["time_scale"]
    del consumer_state["counts"]["unmatched_corrections"]
    consumer_state["waiting"] = [
        [x, keywords, reply_fields[0], *position]
        for x, keywords, reply_fields, *position, _ in consumer_state["waiting"]
    ]
    checkpoint.write_checkpoint(model, path, extra)

    late_labels = [make_label_message(stream[20])] * len(consumer_state["waiting"])
    processor, _, dead_letters = run_consumer(
        [*late_labels, *stream[21:]], model_class(), checkpoint=path, **options
    )
    assert dead_letters == []
    assert (processor.summary()["rows"], processor.model.n_samples) == (40, 40)


def test_pending_buffer_removes_equal_samples_separately():
    buffer = pending_labels.IndexedPendingLabelBuffer(LateLabels(max_waiting=2))
    samples = [
        pending_labels.PendingSample({"a": 1.0}, {"id": 7}, None, 0.0, 10, "events", 0) for _ in range(3)
    ]
    assert [buffer.add_sample(sample) for sample in samples] == [0, 0, 1]
    buffer.remove(samples[2])
    assert (
        [id(sample) for sample in buffer.find_by_id(7)]
        == [id(sample) for sample in buffer]
        == [id(samples[1])]
    )


def test_detector_alerts_on_anomaly_and_does_not_learn_it():
    messages = [*map(remove_label, make_events(120)), {"id": "outlier", "a": 40, "b": 40}]
    processor, replies, _ = run_consumer(
        messages, streamsvm.OneClassSVM(), target=None, alarm={"warm_up": 100}
    )
    assert (replies[-1]["prediction"], replies[-1]["alert"]) == ("anomaly", True)
    assert "outlier" not in processor.model.held_ids()


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"model": streamsvm.SVC(window=5, standardize=True)}, "window=60, not 5"),
        ({"model": streamsvm.SVR()}, "model='svc', not 'svr'"),
        ({"target": "b"}, "target='y', not 'b'"),
        ({"id": "y"}, "id='id', not 'y'"),
    ],
)
def test_restart_with_conflicting_options_is_rejected(tmp_path, options, expected_error):
    run_consumer(make_events(5), checkpoint=tmp_path / "m.svm")
    with pytest.raises(ValueError, match=expected_error):
        run_consumer(make_events(5), checkpoint=tmp_path / "m.svm", **options)
    assert run_consumer([], checkpoint=tmp_path / "m.svm", lock_timeout=0)[0].model.n_samples == 5


def test_full_disk_prevents_acknowledgement_and_keeps_previous_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path, replies = tmp_path / "m.svm", []
    run_consumer(make_events(5), checkpoint=path)
    checkpoint_bytes = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"cannot write .*m\.svm: No space left"):
        run_consumer([{"_op": "forget", "id": "e1"}], checkpoint=path, on_output=replies.append)
    assert path.read_bytes() == checkpoint_bytes and not replies


def test_merge_holds_label_until_broker_has_no_earlier_event():
    event_queue, label_queue = (
        RecordQueue(TopicPartition("events", 0)),
        RecordQueue(TopicPartition("labels", 0), True),
    )

    def merge_queues(has_more):
        return [
            record.value for _, record in merge_by_timestamp([event_queue, label_queue], lambda _: has_more)
        ]

    label_queue.add_record(0, "label", 20.0)
    assert merge_queues(has_more=True) == []
    for offset, timestamp in enumerate([10.0, 20.0, 30.0]):
        event_queue.add_record(offset, timestamp, timestamp)
    assert merge_queues(has_more=True) == [10.0, 20.0, "label"]
    assert merge_queues(has_more=False) == [30.0]
