"""Debezium's change events, the keys of tombstones, and dates whose order the consumer infers."""

import base64
import datetime
import json

import pytest

from streamsvm import SVC
from streamsvm.streaming.consuming import Message, consume
from tests.consumers import assert_same_model, make_events, remove_label


def make_change_event(operation, before=None, after=None):
    source = {"connector": "postgresql", "table": "payments", "ts_ms": 1_700_000_000_000}
    return {"before": before, "after": after, "source": source, "op": operation, "ts_ms": 1_700_000_000_123}


def wrap_payload(payload, fields=()):
    return {"schema": {"type": "struct", "fields": list(fields)}, "payload": payload}


def make_model():
    """Return a model whose solution depends only on its samples, and not on their history."""
    return SVC(gamma=0.5)


def run_consumer(messages, model=None, **options):
    replies, dead_letters = [], []
    options = {"target": "y", "id": "id"} | options
    model = make_model() if model is None else model
    processor = consume(
        messages, model, on_output=replies.append, on_dead_letter=dead_letters.append, **options
    )
    return processor, replies, dead_letters


def train_reference(rows):
    model = make_model()
    for row in rows:
        model.learn_one({"a": row["a"], "b": row["b"]}, row["y"], id=row["id"])
    return model


@pytest.mark.parametrize("encode", [dict, wrap_payload])
def test_change_events_leave_model_of_final_table(encode):
    rows = make_events(30)
    moved, relabelled = rows[3] | {"a": 0.25}, rows[4] | {"y": "in" if rows[4]["y"] == "out" else "out"}
    changes = [make_change_event("rc"[index % 2], after=row) for index, row in enumerate(rows)]
    changes += [
        make_change_event("u", None, moved),
        make_change_event("u", rows[4], relabelled),
        make_change_event("r", None, rows[29]),  # A repeated snapshot.
        make_change_event("d", rows[5]),
    ]
    tombstone = Message(None, key=json.dumps(encode({"id": "e5"})).encode())
    processor, replies, dead_letters = run_consumer([*map(encode, changes), tombstone])
    assert_same_model(processor.model, train_reference([*rows[:3], relabelled, *rows[6:29], moved, rows[29]]))
    assert not dead_letters and processor.counts.corrections == 1
    assert [reply["found"] for reply in replies[-2:]] == [True, False]
    assert replies[-2].keys() == {"key", "source", "offset", "id", "erased", "found"}


def test_update_labels_or_replaces_pending_sample():
    first, second = make_events(2)
    changes = [make_change_event("c", after=row | {"y": None}) for row in (first, second)]
    changes += [make_change_event("u", after=row) for row in (first, second | {"a": 5.0})]
    processor, replies, dead_letters = run_consumer(changes)
    assert_same_model(processor.model, train_reference([first, second | {"a": 5.0}]))
    assert (len(replies), processor.counts.labels, len(processor.pending_samples)) == (3, 1, 0)
    assert not dead_letters


def test_invalid_update_keeps_earlier_version():
    rows = make_events(55)
    changes = [make_change_event("c", after=row) for row in rows]
    processor, _, [_] = run_consumer([*changes, make_change_event("u", after=rows[0] | {"a": "oops"})])
    assert_same_model(processor.model, train_reference(rows))


def test_update_of_id_replaces_sample_of_previous_id():
    [row] = make_events(1)
    changes = [make_change_event("c", after=row), make_change_event("u", row, row | {"id": 7})]
    assert run_consumer(changes)[0].model.held_ids() == [7]


@pytest.mark.parametrize("prefix", ["", "after."])
def test_delete_erases_one_row_of_its_owner(prefix):
    rows = [row | {"customer": "ann"} for row in make_events(3)]
    changes = [*(make_change_event("c", after=row) for row in rows), make_change_event("d", rows[0])]
    roles = {"target": f"{prefix}y", "id": f"{prefix}id", "owner": f"{prefix}customer"}
    processor, replies, dead_letters = run_consumer([*changes, Message(None, key=b'{"id": "e1"}')], **roles)
    assert processor.model.held_ids() == ["e2"] and not dead_letters and "ann" not in json.dumps(replies)
    assert processor.model.columns.keys() == {f"{prefix}a", f"{prefix}b"}


@pytest.mark.parametrize(
    ("message", "id_field", "reason"),
    [
        (make_change_event("d", {"id": 1, "name": "alice"}), None, "--id"),
        (make_change_event("d", {"name": "alice"}), "id", "primary key"),
        (json.dumps(make_change_event("d", {"id": 1, "name": "alice"}))[:-1], "id", "well-formed"),
        (make_change_event("t"), "id", "truncate"),
        (Message(None, key=b'{"name": "alice"}'), "id", "--id or --owner field"),
        (Message(None, key=b"Struct{name=alice}"), "id", "--id or --owner field"),
    ],
)
def test_failed_delete_is_reported_without_its_row(caplog, message, id_field, reason):
    _, replies, [dead_letter] = run_consumer([message], id=id_field)
    assert reason in dead_letter["reason"] and not replies
    assert "alice" not in json.dumps(dead_letter) + caplog.text


def test_connect_schema_decodes_decimals_and_dates():
    fields = [
        {"field": "price", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}},
        {"field": "at", "name": "io.debezium.time.MicroTimestamp"},
        {"field": "day", "name": "io.debezium.time.Date"},
    ]
    price = base64.b64encode((-1250).to_bytes(2, signed=True)).decode()
    row = {"id": 1, "price": price, "at": 86_400 * 10**6, "day": 31}
    message = wrap_payload(make_change_event("c", after=row), [{"field": "after", "fields": fields}])
    [sample] = run_consumer([message])[0].pending_samples
    assert sample.x == {"price": -12.5, "at": "1970-01-02T00:00:00+00:00", "day": "1970-02-01"}


def test_event_with_field_named_op_is_not_change_event():
    event = {"id": 1, "op": "d", "before": 1.0, "after": {"size": 2.0}}
    [sample] = run_consumer([event])[0].pending_samples
    assert sample.x == {"op": "d", "before": 1.0, "after.size": 2.0}


@pytest.mark.parametrize(
    "id",
    ["Struct{id=1}", "Struct{a=1,b=2}", '{"a": 1}', "{a:b}", '"x"', '"a"b"', "a\tb", "a\u200db", "a\x01b"],
)
def test_tombstone_erases_any_id_by_its_text(id):
    events = [event | {"id": name} for event, name in zip(make_events(2), [id, "other"], strict=True)]
    processor, replies, dead_letters = run_consumer([*events, Message(None, key=id.encode())])
    assert processor.model.held_ids() == ["other"] and not dead_letters
    assert replies[-1].keys() == {"key", "source", "offset", "id", "erased", "found"} and replies[-1]["found"]


@pytest.mark.parametrize(
    "key", ["Struct{id=1}", "Struct{shop=a,b,id=1}", '{\n"id": 1}', '{"schema":{"type":"int32"},"payload":1}']
)
def test_tombstone_erases_id_in_connect_key(key):
    events = [event | {"id": index} for index, event in enumerate(make_events(2))]
    assert run_consumer([*events, Message(None, key=key.encode())])[0].model.held_ids() == [0]


@pytest.mark.parametrize("pattern", ["%d/%m/%Y", "%m/%d/%Y"])
def test_first_unambiguous_date_sets_order_across_restart(tmp_path, caplog, pattern):
    dates = [datetime.datetime(2024, 2, 1), datetime.datetime(2024, 1, 31), datetime.datetime(2024, 2, 3)]
    events = [
        remove_label(event) | {"at": f"{date:{pattern}}"}
        for event, date in zip(make_events(3), dates, strict=True)
    ]
    run_consumer(events[:2], SVC(), checkpoint=tmp_path / "model.svm")
    processor, _, _ = run_consumer(events[2:], SVC(), checkpoint=tmp_path / "model.svm")
    assert [sample.x["at"] for sample in processor.pending_samples] == [None, dates[1].isoformat(), dates[2]]
    assert caplog.text.count("--date-order day-first") == 1


@pytest.mark.parametrize("flag", ["true", True])
def test_extracted_delete_erases_only_its_row(flag):
    rows = [
        {"payment": id, "customer": "ann", "amount": id, "fraud": id > 1, "__deleted": "false"}
        for id in (1, 2)
    ]
    messages = [*rows, rows[0] | {"__deleted": flag}]
    model = consume(messages, SVC(), target="fraud", id="payment", owner="customer").model
    assert model.held_ids() == [2]
    assert list(model.columns) == ["amount"]
