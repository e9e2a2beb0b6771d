"""An invalid row is rejected, and any other error from a model stops processing."""

import itertools
import math

import pytest
from click.testing import CliRunner
from river import compose, linear_model, preprocessing

import streamsvm
from streamsvm import InvalidSampleError
from streamsvm.cli import main
from streamsvm.models.state.backend import SingleEngineBackend
from streamsvm.streaming.consuming import Message, consume
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator

EVENTS = [{"id": index, "a": 1.0 + index, "b": 1.0 + index % 3, "y": index % 2} for index in range(6)]
ROWS = [({"a": event["a"], "b": event["b"]}, event["y"], {}, event["id"]) for event in EVENTS]
UNUSUAL_VALUES = [
    *(None, True, -1, 1e200, 10**400, math.inf, "", "word", "\ud800", "[1, 2, ...]", "31/01/2024"),
    *("0001-01-01T00:00+23:00", [], [1, 2], [1, "a"], [[1], [2, 3]], [10**400], {"nested": 1}),
]


def collect_dead_letters(messages, model, **options):
    dead_letters = []
    consume(messages, model, target="y", id="id", on_dead_letter=dead_letters.append, **options)
    return dead_letters


def break_updates(monkeypatch, error_type):
    def raise_error(*arguments):
        raise error_type("a bug")

    monkeypatch.setattr(SingleEngineBackend, "learn_rows", raise_error)


@pytest.mark.parametrize(
    "arguments",
    [
        {"x": [1.0]},
        {"x": {"a": object()}},
        {"x": {"a": math.inf}},
        {"x": {"a": "[1, 2, ...]"}},
        {"y": None},
        {"y": []},
        {"w": -1},
        {"w": "heavy"},
        {"t": "[1, 2, ...]"},
        {"id": []},
        {"owner": []},
    ],
)
@pytest.mark.parametrize("model_class", [streamsvm.SVC, streamsvm.SVR])
def test_invalid_sample_error_is_value_error_and_type_error(model_class, arguments):
    with pytest.raises(InvalidSampleError) as error_info:
        model_class().learn_one(**{"x": {"a": 1.0}, "y": 1} | arguments)
    assert isinstance(error_info.value, ValueError) and isinstance(error_info.value, TypeError)


def test_inseparable_sample_becomes_dead_letter():
    [dead_letter] = collect_dead_letters([*EVENTS, EVENTS[0] | {"y": 1}], streamsvm.SVC(C=math.inf))
    assert "not separable" in dead_letter["reason"]


@pytest.mark.parametrize("error_type", [TypeError, ValueError, ZeroDivisionError])
@pytest.mark.parametrize("is_pipeline", [False, True])
@pytest.mark.parametrize("label_delay", [0, 2, 100])
def test_bug_in_update_is_not_passed_to_reject(monkeypatch, error_type, is_pipeline, label_delay):
    break_updates(monkeypatch, error_type)
    model = compose.Select("a") | streamsvm.SVC() if is_pipeline else streamsvm.SVC()
    with pytest.raises(error_type, match="a bug"):
        PrequentialEvaluator(model).process_rows(ROWS, reject=pytest.fail, label_delay=label_delay)


@pytest.mark.parametrize("error_type", [TypeError, ValueError])
@pytest.mark.parametrize("messages", [EVENTS[:1], [{"id": 9, "a": 1.0}, {"id": 9, "y": 1}]])
def test_bug_in_update_stops_consumer_and_restart_learns_message(monkeypatch, tmp_path, error_type, messages):
    options = {"checkpoint": tmp_path / "model.svm", "checkpoint_every": 1e-9}
    with monkeypatch.context() as patch:
        break_updates(patch, error_type)
        with pytest.raises(error_type, match="a bug"):
            collect_dead_letters(messages, streamsvm.SVC(), **options)
    replayed = [Message(value, offset) for offset, value in enumerate(messages)]
    assert collect_dead_letters(replayed, streamsvm.SVC(), **options) == []
    assert streamsvm.load(options["checkpoint"]).n_samples == 1


@pytest.mark.parametrize("command", ["run", "compare"])
def test_command_raises_bug_despite_skip_bad_rows(monkeypatch, command):
    break_updates(monkeypatch, TypeError)
    table = "a,y\n" + "".join(f"{index / 7},{index % 2}\n" for index in range(30))
    arguments = [command, "-", "--target", "y", "--model", "svc", "--skip-bad-rows"]
    with pytest.raises(TypeError, match="a bug"):
        CliRunner().invoke(main, arguments, input=table, catch_exceptions=False)


@pytest.mark.parametrize(
    ("step", "fields"),
    [
        (preprocessing.StandardScaler, {"a": "word"}),
        (preprocessing.StandardScaler, {"a": None}),
        (lambda: compose.FuncTransformer(lambda x: {"a": math.log(x["a"])}), {"a": -1.0}),
        (lambda: compose.FuncTransformer(lambda x: {"a": 1 / x["a"]}), {"a": 0.0}),
    ],
)
def test_row_that_pipeline_step_cannot_process_becomes_dead_letter(step, fields):
    messages = [*EVENTS[:3], EVENTS[3] | fields, *EVENTS[4:]]
    assert [letter["offset"] for letter in collect_dead_letters(messages, step() | streamsvm.SVC())] == [3]


def test_label_that_river_model_cannot_learn_becomes_dead_letter():
    messages = [*EVENTS, EVENTS[0] | {"y": "word"}]
    assert len(collect_dead_letters(messages, linear_model.LogisticRegression())) == 1


def test_type_error_of_pipeline_step_on_numeric_row_stops_consumer():
    model = compose.FuncTransformer(lambda x: {"a": x["a"] + None}) | streamsvm.SVC()
    with pytest.raises(TypeError, match="NoneType"):
        collect_dead_letters(EVENTS, model)


def test_pipeline_error_keeps_its_type_without_reject_callback():
    model = compose.FuncTransformer(lambda x: {"a": x["a"] / 0}) | streamsvm.SVC()
    with pytest.raises(ZeroDivisionError):
        PrequentialEvaluator(model).process_rows(ROWS)


@pytest.mark.filterwarnings("ignore::streamsvm.FeatureWarning")
@pytest.mark.parametrize("model_name", ["SVC", "SVR", "OneClassSVM"])
@pytest.mark.parametrize("time_field", ["t", None])
def test_no_field_value_stops_consumer(model_name, time_field):
    model = getattr(streamsvm, model_name)(window=8, max_age=1e9, time_feature=None if time_field else "t")
    event = EVENTS[0] | {"t": 1, "w": 1, "owner": "ann"}
    messages = [event | {name: value} for name, value in itertools.product(event, UNUSUAL_VALUES)]
    for operation, value in itertools.product(["label", "relabel", "forget"], UNUSUAL_VALUES):
        messages += [event | {"y": None}, {"_op": operation, "id": 0, "y": value}]
        messages.append({"_op": operation, "id": value, "y": 1})
    assert collect_dead_letters(messages, model, time_field=time_field, weight="w", owner="owner")


@pytest.mark.parametrize(
    "date",
    ["0001-01-01", "0001-01-01T00:00+23:00", "9999-12-31T23:59:59.999999", "9999-12-31T23:59:59-23:00"],
)
def test_held_date_at_end_of_calendar_does_not_stop_consumer_after_erasure(date):
    messages = [EVENTS[0] | {"date": date}, EVENTS[1], {"_op": "forget", "id": 1}, EVENTS[2]]
    assert collect_dead_letters(messages, streamsvm.SVC()) == []
