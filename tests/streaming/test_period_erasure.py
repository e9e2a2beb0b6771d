"""The consumer's erasure of a period."""

import datetime

import pytest

from streamsvm import SVC, AutoForecaster
from streamsvm.streaming.consuming import Message, consume
from tests.consumers import make_events, make_label_message, remove_label

START = datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC)
ERASURE = {"_op": "forget", "from": "2026-03-02", "to": "2026-03-03T00:00:00Z"}


def consume_messages(messages, model, **options):
    """Return the processor, its acknowledgements and its dead letters."""
    replies, dead_letters = [], []
    processor = consume(
        messages, model, target="y", on_output=replies.append, on_dead_letter=dead_letters.append, **options
    )
    return processor, [reply for reply in replies if "erased" in reply], dead_letters


@pytest.mark.parametrize("time_source", ["timestamp", "time_field", "time_feature"])
def test_period_erasure_removes_held_and_pending_samples(time_source):
    events, messages = make_events(12), []
    for index, event in enumerate(events):
        time = START + datetime.timedelta(hours=6 * index)
        value = remove_label(event) if index % 2 else event
        if time_source == "timestamp":
            messages.append(Message(value, timestamp=time.timestamp()))
        else:
            messages.append(value | {"at": time.isoformat()})
    processor, [reply], dead_letters = consume_messages(
        [*messages, ERASURE, *map(make_label_message, events[1::2])],
        SVC(time_feature="at" if time_source == "time_feature" else None),
        id="id",
        time_field="at" if time_source == "time_field" else None,
    )
    assert set(processor.model.held_ids()) == {event["id"] for event in events[:4] + events[8:]}
    assert (reply["from"], reply["to"], reply["found"]) == (ERASURE["from"], ERASURE["to"], True)
    assert processor.summary()["unmatched_labels"] == 2 and not dead_letters


@pytest.mark.parametrize(
    ("bounds", "reason"),
    [
        ({"from": 0}, '"to" must be a date or a finite number'),
        ({"from": "soon", "to": 5}, '"from" must be a date or a finite number'),
        ({"from": True, "to": 5}, '"from" must be a date or a finite number'),
        ({"from": 0, "to": [5]}, '"to" must be a date or a finite number'),
        ({"from": 5, "to": 0}, '"from" is after "to"'),
        ({"from": 1_772_323_200_000, "to": 1_772_409_600_000}, "not milliseconds"),
        ({"from": 1_772_323_200, "to": 1_772_409_600_000}, "not milliseconds"),
        ({"from": 0, "to": "9999-12-31", "customer": "ann"}, "neither the --id nor the --owner"),
        ({"from": 0, "to": "9999-12-31", "id": {"number": 7}}, "neither the --id nor the --owner"),
    ],
)
def test_invalid_period_is_dead_letter(bounds, reason):
    processor, replies, [dead_letter] = consume_messages(
        [*make_events(2), {"_op": "forget", **bounds}], SVC()
    )
    assert reason in dead_letter["reason"] and dead_letter["erased"] is False
    assert processor.model.n_samples == 2 and not replies


@pytest.mark.parametrize("has_connect_wrapper", [False, True])
def test_period_erasure_accepts_unset_fields_and_latest_date(has_connect_wrapper):
    erasure = {"_op": "forget", "from": 0, "to": "9999-12-31", "id": None, "a": 0.0, "note": ""}
    message = {"schema": {"type": "struct"}, "payload": erasure} if has_connect_wrapper else erasure
    processor, [reply], _ = consume_messages([*make_events(2), message], SVC(), id="id")
    assert processor.model.n_samples == 0 and (reply["from"], reply["to"]) == (0, "9999-12-31")


def test_erasure_with_id_ignores_fields_named_like_bounds():
    erasure = {"_op": "forget", "id": "e0", "from": "savings", "to": "checking"}
    processor, [reply], _ = consume_messages([*make_events(2), erasure], SVC(), id="id")
    assert processor.model.held_ids() == ["e1"] and "from" not in reply


def test_period_erasure_keeps_samples_that_were_learned_without_times():
    model = SVC()
    model.learn_one({"a": 1.0, "b": 1.0}, "in")
    _, [reply], _ = consume_messages([ERASURE], model)
    assert model.n_samples == 1 and not reply["found"]


def test_forecaster_needs_time_field_to_erase_period():
    events = [{"at": f"2026-03-{day:02}", "y": float(day)} for day in range(1, 6)]
    _, _, [dead_letter] = consume_messages([*events, ERASURE], AutoForecaster())
    assert "--time" in dead_letter["reason"]
    processor, _, _ = consume_messages(
        [*(event | {"a": 1} for event in events), ERASURE], AutoForecaster(), time_field="at"
    )
    assert processor.model.held_ids() == [0, 2, 3, 4]
