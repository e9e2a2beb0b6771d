"""The owner role in the commands and the consumer, and the consumer's state after an erasure."""

import json

import pytest
from click.testing import CliRunner
from river import linear_model

import streamsvm
from streamsvm.cli import main
from streamsvm.io import checkpoint
from streamsvm.io.options import ReadOptions
from streamsvm.io.source import open_source
from streamsvm.streaming.consuming import Message, consume
from streamsvm.streaming.evaluation.pending_labels import LateLabels
from tests.consumers import make_events, make_label_message, make_model, remove_label

FORGET_ALICE = {"_op": "forget", "who": "alice"}


def run_consumer(messages, model=None, **options):
    """Consume `messages` with owner="who", and return the processor, its replies and its dead letters."""
    replies = []
    dead_letters = []
    roles = {"target": "y", "id": "id", "owner": "who"}
    callbacks = {"on_output": replies.append, "on_dead_letter": dead_letters.append}
    return consume(messages, model or make_model(), **(roles | callbacks | options)), replies, dead_letters


def assign_owner(events, owner):
    return [event | {"who": owner} for event in events]


def run_command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


# Files.


def test_owner_is_parsed_like_id_and_may_be_missing(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text('who,a,y\n7,1.5,in\n007,2.5,out\n,3.5,in\n"1,5",4.5,out\n')
    with open_source(str(path), ReadOptions(target="y", owner="who")) as source:
        rows = list(source)
    assert source.schema.feature_names == ["a"]
    assert [keywords for _, _, keywords, _ in rows] == [{"owner": 7}, {"owner": "007"}, {}, {"owner": "1,5"}]


def test_saved_owner_field_is_not_feature_when_absent_from_head_rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"a": 1}\n' * 5000 + '{"a": 2, "who": "alice"}\n')
    with open_source(str(path), ReadOptions(learned={"owner": "who", "kinds": {"a": "number"}})) as source:
        assert list(source)[-1][:3] == ({"a": 2}, None, {"owner": "alice"})


def test_commands_store_owners_and_exclude_them_from_features(tmp_path):
    table = tmp_path / "rows.csv"
    checkpoint_path = tmp_path / "m.svm"
    rows = [f"c{index % 4},{event['a']},{event['y']}\n" for index, event in enumerate(make_events(80))]
    table.write_text("who,a,y\n" + "".join(rows))
    run_command(
        "run", table, "--target", "y", "--owner", "who", "--model", "svc", "--checkpoint", checkpoint_path
    )
    inspect_output = json.loads(run_command("inspect", checkpoint_path, "--json"))
    assert (inspect_output["owner"], inspect_output["features"]) == ("who", ["a"])
    model = streamsvm.load(checkpoint_path)
    assert model.forget(owner="c1")
    assert model.n_samples == 60
    assert (
        json.loads(
            run_command(
                "compare", table, "--target", "y", "--owner", "who", "--refit-every", "1000", "--json"
            )
        )["skipped"]
        == 0
    )
    table.write_text("a\n0.1\n")
    assert len(run_command("predict", checkpoint_path, table).splitlines()) == 2


def test_read_options_keep_positional_order():
    assert ReadOptions("y", "id", "t", "w") == ReadOptions(target="y", id="id", time="t", weight="w")


# Messages.


@pytest.mark.parametrize("id", ["id", None])
def test_owner_erasure_is_acknowledged_after_no_file_contains_owner(tmp_path, id):
    events = make_events(30)
    path = tmp_path / "m.svm"
    observations = []
    pending_events = [
        *assign_owner([remove_label(events[20])], "alice"),
        *assign_owner([remove_label(events[21])], "bob"),
    ]
    processor, _, dead_letters = run_consumer(
        [*assign_owner(events[:10], "alice"), *events[10:20], *pending_events, FORGET_ALICE, FORGET_ALICE],
        id=id,
        checkpoint=path,
        checkpoint_every=0,
        on_output=lambda reply: observations.append((reply, path.exists() and b"alice" in path.read_bytes())),
    )
    assert [is_on_disk for _, is_on_disk in observations[-3:]] == [True, False, False]
    assert [(reply["owner"], reply["found"]) for reply, _ in observations[-2:]] == [
        ("alice", True),
        ("alice", False),
    ]
    assert processor.model.n_samples == 10
    assert len(processor.pending_samples) == (1 if id else 0)
    assert not dead_letters


def test_delayed_label_keeps_event_owner_across_restart(tmp_path):
    [event] = make_events(1)
    run_consumer(assign_owner([remove_label(event)], 2**70 + 1), checkpoint=tmp_path / "m.svm")
    processor, _, _ = run_consumer(
        assign_owner([make_label_message(event)], "ignored"), checkpoint=tmp_path / "m.svm"
    )
    assert processor.model.forget(owner=2**70 + 1)


def test_erasure_with_id_and_owner_erases_both():
    events = make_events(6)
    erasure = {"_op": "forget", "id": "e5", "who": "7"}
    processor, replies, _ = run_consumer([*assign_owner(events[:3], 7), *events[3:], erasure])
    assert processor.model.held_ids() == ["e3", "e4"]
    assert (replies[-1]["id"], replies[-1]["owner"]) == ("e5", "7")


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"_op": "forget", "who": None}, "the id or the owner is missing"),
        ({"_op": "forget", "who": 1.5}, "an owner must be an integer"),
        ({"id": 1, "a": 1, "who": True}, "an owner must be an integer"),
        ({"id": 1, "a": 1, "who": "x" * 1001}, "an owner must be an integer"),
        ({"id": 1, "a": 1, "who": {"name": "alice"}}, "an owner must be an integer"),
    ],
)
def test_invalid_owner_becomes_dead_letter(message, reason):
    processor, _, [dead_letter] = run_consumer([*make_events(5), message])
    assert reason in dead_letter["reason"]
    assert processor.model.n_samples == 5


def test_owner_acknowledgement_lost_in_crash_is_sent_on_replay(tmp_path):
    def fail_on_acknowledgement(reply):
        if "erased" in reply:
            raise ConnectionError

    messages = [
        Message(value, index)
        for index, value in enumerate([*assign_owner(make_events(5), "alice"), FORGET_ALICE])
    ]
    with pytest.raises(ConnectionError):
        run_consumer(messages, checkpoint=tmp_path / "m.svm", on_output=fail_on_acknowledgement)
    [reply] = run_consumer(messages, checkpoint=tmp_path / "m.svm")[1]
    assert (reply["owner"], reply["found"]) == ("alice", True)


def test_consumer_resumes_from_checkpoint_without_owner_role(tmp_path):
    path = tmp_path / "m.svm"
    events = make_events(8)
    run_consumer([*events[:5], remove_label(events[5])], owner=None, checkpoint=path)
    model, extra = checkpoint.read_checkpoint(path)
    del extra["layout"]["owner"]
    del extra["loop"]["scores"]["earlier_hits"]
    extra["consumer"]["waiting"][0].pop()
    checkpoint.write_checkpoint(model, path, extra)
    processor, _, _ = run_consumer(
        [make_label_message(events[5]), *assign_owner(events[6:], "alice"), FORGET_ALICE], checkpoint=path
    )
    assert processor.model.n_samples == 6
    with pytest.raises(ValueError, match="owner='who', not 'b'"):
        run_consumer([], owner="b", checkpoint=path)


def test_message_id_never_matches_arrival_number():
    model = make_model()
    for event in make_events(20):
        model.learn_one({"a": event["a"], "b": event["b"]}, event["y"])
    messages = [{"_op": "relabel", "id": 7, "y": "new"}, {"_op": "forget", "id": 7}]
    processor, [reply], _ = run_consumer(messages, model)
    assert processor.counts.unmatched_corrections == 1
    assert not reply["found"]
    assert (model.n_samples, model.classes) == (20, ["in", "out"])


def test_river_model_ignores_owner_and_rejects_erasures():
    messages = [{"id": 1, "who": "alice", "a": 1.0, "y": 2.0}, FORGET_ALICE]
    processor, _, [dead_letter] = run_consumer(messages, linear_model.LinearRegression())
    assert list(processor.model.weights) == ["a"]
    assert "cannot forget" in dead_letter["reason"]


# Consumer state after an erasure.

TASKS = {
    "classification": (make_model, {}),
    "regression": (lambda: streamsvm.SVR(window=60, standardize=True), {}),
    "detection": (lambda: streamsvm.OneClassSVM(window=60), {"target": None, "alarm": {"warm_up": 200}}),
}
HIT_COUNT_KEYS = ("earlier_hits", "no_change_hits", "majority_hits")


def make_task_events(task, count):
    events = make_events(count)
    if task == "regression":
        return [event | {"y": event["a"] * event["b"]} for event in events]
    return list(map(remove_label, events)) if task == "detection" else events


def compute_extra_after_erasure(secret_event, task, insert_index, path):
    """Insert 45 copies of `secret_event` in a stream, erase them, and return the checkpoint's `extra`."""
    make_model, options = TASKS[task]
    events = make_task_events(task, 150)
    history = [
        *events[:insert_index],
        *[secret_event] * 45,
        *events[insert_index:140],
        *map(remove_label, events[140:]),
        FORGET_ALICE,
    ]
    messages = [Message(value, timestamp=1.0) for value in history]
    _, _, dead_letters = run_consumer(messages, make_model(), checkpoint=path, **options)
    assert not dead_letters
    assert b"alice" not in path.read_bytes()
    extra = checkpoint.read_checkpoint(path)[1]
    for name in HIT_COUNT_KEYS:
        extra["loop"]["scores"].pop(name, None)
    return extra


@pytest.mark.parametrize("insert_index", [0, 140], ids=["evicted", "held"])
@pytest.mark.parametrize("task", TASKS)
def test_checkpoint_extra_is_independent_of_erased_data(tmp_path, task, insert_index):
    secret_events = [{"alices_field": "alices_value", "b": 9.5, "a": -3.0}, {"a": 0.25, "b": 0.5}]
    labels = {"classification": ["alices_label", "in"], "regression": [1234.5, -0.5]}.get(task)
    extras = []
    for index, secret_event in enumerate(secret_events):
        event = {"id": "s", "who": "alice"} | secret_event | ({"y": labels[index]} if labels else {})
        extras.append(compute_extra_after_erasure(event, task, insert_index, tmp_path / f"{index}.svm"))
    assert extras[0] == extras[1]


def test_erasure_preserves_accuracy_and_scoring_of_pending_sample():
    events = make_events(41)
    messages = [*events[:40], remove_label(events[40])]
    assert (
        run_consumer([*messages, FORGET_ALICE])[0].summary()["accuracy"]
        == run_consumer(messages)[0].summary()["accuracy"]
    )
    assert run_consumer([*messages, FORGET_ALICE, make_label_message(events[40])])[0].n_scored == 40


def test_erasure_preserves_column_types():
    events = [event | {"town": "Paris", "floor": "3"} for event in make_events(60)]
    expected_types = {"a": "number", "b": "number", "floor": "number", "town": "text", "y": "text"}
    assert run_consumer(events)[0].decoder.schema.column_types == expected_types
    processor, _, [dead_letter] = run_consumer([*events, FORGET_ALICE, events[0] | {"a": "invalid"}])
    assert processor.decoder.schema.column_types == expected_types
    assert "'invalid' is not a number" in dead_letter["reason"]


@pytest.mark.parametrize("erasure_interval", [20, 300])
@pytest.mark.parametrize("model_class", [streamsvm.OneClassSVM, streamsvm.AutoDetector])
def test_detector_keeps_sensitivity_and_low_alert_rate_across_erasures(model_class, erasure_interval):
    messages = []
    for index, event in enumerate(make_task_events("detection", 3000)):
        messages += [event, *[FORGET_ALICE] * (index % erasure_interval == 0)]
    messages += [FORGET_ALICE, {"id": "outlier", "a": 6, "b": 6}]
    processor, replies, _ = run_consumer(messages, model_class(window=300), target=None)
    assert replies[-1]["alert"]
    assert processor.summary()["alert_rate"] < 0.04


@pytest.mark.parametrize("task", TASKS)
def test_replay_is_independent_of_checkpoint_positions(tmp_path, task):
    make_model, options = TASKS[task]
    values = []
    for index, event in enumerate(make_task_events(task, 300)):
        values.append((remove_label(event) if index % 7 == 0 else event) | {"who": index % 11})
        if index % 70 == 69:
            values += [{"_op": "forget", "who": index % 11}, {"_op": "forget", "who": 3, "a": "invalid"}]
    messages = [Message(value, index, float(index)) for index, value in enumerate(values)]
    if task != "detection":
        options = {"late": LateLabels(timeout=15, default=0.5 if task == "regression" else "in")}
    reference, _, dead_letters = run_consumer(messages, make_model(), **options)
    for stop in (71, 72, 215, 230, len(messages)):
        processor, _, _ = run_consumer(
            messages[:stop], make_model(), checkpoint=tmp_path / "m.svm", **options
        )
    actual = processor.summary()
    expected = reference.summary()
    assert actual.pop("recall", None) == expected.pop("recall", None)
    assert actual.pop("drifted_features") == expected.pop("drifted_features")
    assert actual == pytest.approx(expected, abs=1e-4)
    assert processor.decoder.schema == reference.decoder.schema
    assert not dead_letters
