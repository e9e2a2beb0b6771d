"""Invalid timestamps, tombstones and invalid erasures, without a broker."""

import json
import time

import pytest

import streamsvm
from streamsvm.streaming.consuming import Message, consume
from streamsvm.streaming.evaluation.pending_labels import LateLabels
from streamsvm.streaming.kafka.clients import TopicPartition
from streamsvm.streaming.kafka.fetcher import RecordQueue
from tests.consumers import make_events, make_label_message, remove_label
from tests.streaming.test_consume import run_consumer


def test_future_timestamp_does_not_time_out_pending_samples():
    now = time.time()
    *events, outlier_event = make_events(11)
    messages = [Message(remove_label(event), timestamp=now - 5) for event in events]
    messages.append(Message(remove_label(outlier_event), timestamp=now + 3600))
    messages += [Message(make_label_message(event), timestamp=now) for event in events]
    summary = run_consumer(messages, late=LateLabels(timeout=600, default="out"))[0].summary()
    assert (summary["timed_out"], summary["labels"]) == (0, 10)


def test_record_queue_corrects_isolated_timestamp_outlier_and_keeps_persistent_jump():
    queue = RecordQueue(TopicPartition("events", 0))
    for offset, timestamp in enumerate([10, 11, 3611, 12, 5000, 5001, 9000]):
        queue.add_record(offset, b"{}", timestamp)
    assert not queue.is_drained
    queue.mark_end(7)
    assert [record.timestamp for record in queue.records] == [10, 11, 12, 12, 5000, 5001, 9000]


@pytest.mark.parametrize(
    ("unit", "factor", "reason"),
    [(1, 1000, "one unit"), (1000, 0.001, "one unit"), (1000, 1000, "one unit"), (1, 2, "over a year ahead")],
)
@pytest.mark.parametrize("role", ["time_field", "time_feature"])
def test_time_in_different_unit_becomes_dead_letter(tmp_path, unit, factor, reason, role):
    events = [event | {"t": unit * (1.7e9 + index)} for index, event in enumerate(make_events(20))]
    options = {"checkpoint": tmp_path / "m.svm", "time_field": "t" if role == "time_field" else None}
    params = {"max_age": 3600 * unit, "time_feature": "t" if role == "time_feature" else None}
    run_consumer(events[:10], streamsvm.SVC(**params), **options)
    outlier_event = events[0] | {"t": factor * events[0]["t"]}
    processor, _, [dead_letter] = run_consumer(
        [outlier_event, *events[10:]], streamsvm.SVC(**params), **options
    )
    assert reason in dead_letter["reason"] and processor.model.n_samples == 20


@pytest.mark.parametrize("key", [b"7", b'"7"', b'{"id": 7}', b'{"id": 7, "who": 8}'])
def test_tombstone_erases_id_in_key(key):
    events = [event | {"id": index, "who": 8} for index, event in enumerate(make_events(9))]
    processor, replies, _ = run_consumer([*events, Message(None, key=key)], owner="who")
    assert processor.model.held_ids() == [0, 1, 2, 3, 4, 5, 6, 8] and replies[-1]["erased"]


def test_tombstone_erases_owner_when_events_are_keyed_by_owner(tmp_path):
    events = [event | {"id": index, "who": 1 + index % 2} for index, event in enumerate(make_events(6))]
    options = {"owner": "who", "checkpoint": tmp_path / "m.svm"}
    run_consumer([Message(event, key=b"%d" % event["who"]) for event in events], **options)
    processor, [reply], _ = run_consumer([Message(None, key=b"1")], **options)
    assert processor.model.held_ids() == [1, 3, 5] and reply["owner"] == "1"


def test_text_tombstone_erases_owner_before_any_event_is_consumed():
    initial_processor, _, _ = run_consumer([event | {"who": "ann"} for event in make_events(3)], owner="who")
    processor, [reply], _ = run_consumer([Message(None, key=b"ann")], initial_processor.model, owner="who")
    assert processor.model.n_samples == 0 and reply["found"]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ('{"_op": "forget", "id": "alice"', "well-formed JSON"),
        ("{'_op': 'forget', 'id': 'alice'}", "well-formed JSON"),
        ({"_op": "forget", "id": ["alice", 1.5]}, "the id is missing"),
        ({"_op": "forget", "id": "alice" * 300}, "an id must be an integer"),
        ({"_op": "forget", "name": "alice"}, "the id is missing"),
        ({"_op": "erase alice", "id": "alice"}, "_op is one of"),
        (Message(None, key=b"\xffalice"), "key is not text"),
    ],
)
def test_invalid_erasure_is_reported_without_its_data(caplog, message, reason):
    _, replies, [dead_letter] = run_consumer([message])
    assert reason in dead_letter["reason"] and dead_letter["erased"] is False and not replies
    assert "alice" not in json.dumps(dead_letter) + caplog.text


def test_quantity_field_stays_valid_after_erasure():
    events = [{"id": index, "weight": f"{index % 9 + 1} kg", "y": index % 2} for index in range(120)]
    messages = [*events[:100], {"_op": "forget", "id": 3}, *events[100:]]
    assert consume(messages, streamsvm.SVC(), target="y", id="id").summary()["dead_letters"] == 0
