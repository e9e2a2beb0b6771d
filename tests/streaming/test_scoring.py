"""Scores, decision thresholds, intervals and explanations in the evaluator, consumer and commands."""

import csv
import json
import math
import random

import numpy as np
import pytest
from river import base, dummy, linear_model, stats
from sklearn import metrics

import streamsvm
from streamsvm.io import checkpoint
from streamsvm.streaming.consuming import Message, consume
from streamsvm.streaming.evaluation.alerts import AlertBudget
from streamsvm.streaming.evaluation.classification import select_positive_class
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.introspection import get_model_status
from streamsvm.streaming.kafka.summary import aggregate_summaries
from tests.cli.test_cli import invoke_command, run_json_command
from tests.consumers import approximate_floats, make_label_message, make_model, remove_label


class OracleClassifier(base.Classifier):
    """A classifier whose fraud probability is the feature `p`."""

    def learn_one(self, x, y):
        pass

    def predict_proba_one(self, x):
        return {"fraud": x["p"], "ok": 1 - x["p"]}


def make_payments(count, seed=0):
    """Return labelled events. About 10% are frauds, which have a large value of `a`."""
    rng = random.Random(seed)
    events = []
    for index in range(count):
        a = round(rng.gauss(0, 1), 4)
        label = "fraud" if a + rng.gauss(0, 0.4) > 1.4 else "ok"
        events.append({"id": f"p{index}", "a": a, "b": round(rng.gauss(0, 1), 4), "y": label})
    return events


def delay_labels(events, delay):
    for index, event in enumerate(events):
        yield remove_label(event)
        if index >= delay:
            yield make_label_message(events[index - delay])


def run_consumer(messages, model=None, **options):
    replies = []
    processor = consume(
        messages, model or make_model(), target="y", id="id", on_output=replies.append, **options
    )
    return processor, replies


def read_rows(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{event['a']},{event['b']},{event['y']}\n" for event in make_payments(600)]
    (tmp_path / "rows.csv").write_text("a,b,y\n" + "".join(lines))
    return tmp_path


RUN_ARGUMENTS = ("run", "rows.csv", "--target", "y", "--model", "svc", "--param", "window=200")

# Ranking metrics.


@pytest.mark.parametrize("decimals", [1, 12], ids=["ties", "distinct"])
def test_binary_scores_match_sklearn(decimals):
    rng = np.random.default_rng(0)
    probabilities = (0.1 + 0.8 * rng.beta(0.5, 4, 20_000)).round(decimals)
    labels = np.where(rng.random(len(probabilities)) < probabilities, "fraud", "ok").tolist()
    evaluator = PrequentialEvaluator(OracleClassifier())
    evaluator.process_rows([({"p": 0.1}, "ok", {}, 0)] * 20 + [({"p": 0.9}, "fraud", {}, 0)])
    evaluator.reset_metrics()
    predictions = []
    rows = [
        ({"p": probability}, y, {}, 0) for probability, y in zip(probabilities.tolist(), labels, strict=True)
    ]
    evaluator.process_rows(rows, lambda row, prediction: predictions.append(prediction == "fraud"))
    summary = evaluator.get_summary()
    is_fraud = np.array(labels) == "fraud"
    assert summary["positive"] == "fraud"
    assert summary["roc_auc"] == pytest.approx(metrics.roc_auc_score(is_fraud, probabilities), abs=3e-4)
    assert summary["pr_auc"] == pytest.approx(
        metrics.average_precision_score(is_fraud, probabilities), abs=5e-4
    )
    assert summary["log_loss"] == pytest.approx(metrics.log_loss(is_fraud, probabilities))
    assert summary["precision"] == pytest.approx(metrics.precision_score(is_fraud, predictions))
    assert summary["f1"] == pytest.approx(metrics.f1_score(is_fraud, predictions))
    assert len(json.dumps(evaluator.to_state())) < 30_000


def test_aggregate_summaries_pools_rows_of_all_partitions():
    processors = []
    scored = []
    is_true_positive = []
    for seed in (0, 1):
        events = make_payments(300, seed)
        processor, replies = run_consumer(events, threshold=0.3, positive="fraud")
        processors.append(processor)
        pairs = list(zip(events, replies, strict=True))
        is_true_positive += [
            event["y"] == "fraud" for event, reply in pairs if reply["prediction"] == "fraud"
        ]
        scored += [
            (event["y"] == "fraud", reply["score"], reply["alert"])
            for event, reply in pairs
            if reply["score"] is not None
        ]
    aggregate = aggregate_summaries(
        processors, [item.summary() | get_model_status(item.model) for item in processors]
    )
    is_fraud, scores, alerts = zip(*scored, strict=True)
    assert aggregate["roc_auc"] == pytest.approx(metrics.roc_auc_score(is_fraud, scores), abs=1e-3)
    assert aggregate["precision"] == pytest.approx(np.mean(is_true_positive))
    assert (aggregate["alerts"], aggregate["alert_rate"]) == (sum(alerts), np.mean(alerts))


@pytest.mark.parametrize(
    ("counts", "name", "positive"),
    [
        ({"ok": 500, "fraud": 3}, None, "fraud"),
        ({"ham": 500, "spam": 70}, None, "spam"),
        ({False: 3, True: 500}, None, True),
        ({1: 500, -1: 3}, None, 1),
        ({"Yes": 500, "No": 3}, None, "Yes"),
        ({1: 500, 2: 3}, None, 2),
        ({False: 3, True: 500}, "false", False),
        ({0: 3, 1: 500}, "0", 0),
        ({"a": 1, "b": 1, "c": 1}, None, None),
    ],
)
def test_select_positive_class_prefers_named_conventional_or_rare_class(counts, name, positive):
    actual = select_positive_class(counts, name)
    assert (actual, type(actual)) == (positive, type(positive))


# Replies.


@pytest.mark.parametrize("make_model", [make_model, streamsvm.AutoSVC])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_reply_matches_model_prediction_and_probabilities(make_model, n_classes):
    events = [
        event | {"y": "other"} if n_classes == 3 and event["b"] > 1 else event for event in make_payments(200)
    ]
    query = {"a": 1.6, "b": -0.5}
    processor, replies = run_consumer([*events, query | {"id": "q"}], make_model())
    reply = replies[-1]
    assert reply["prediction"] == processor.model.predict_one(query)
    assert reply["probabilities"] == processor.model.predict_proba_one(query)
    assert reply["score_class"] == ("fraud" if n_classes == 2 else reply["prediction"])
    assert reply["score"] == reply["probabilities"][reply["score_class"]]
    assert replies[1]["score"] is None
    assert ("roc_auc" in processor.summary()) == (n_classes == 2)


def test_reasons_explain_positive_class_before_row_is_learned():
    events = make_payments(120)
    model = run_consumer(events)[0].model
    x = {"a": 2.0, "b": 0.1}
    expected = model.explain_one(x, "fraud")
    [reply] = run_consumer([x | {"id": "q", "y": "ok"}], model, explain=True)[1]
    assert reply["reasons"] == pytest.approx(dict(expected), rel=1e-3)
    assert reply["reasons"]["a"] > 0
    assert run_consumer(events[:1], explain=True)[1][0]["reasons"] == {}


# Decision thresholds and alert rates.


@pytest.mark.parametrize("alert_rate", [0.002, 0.01, 0.3])
@pytest.mark.parametrize("pattern", ["steady", "jumps", "rising", "falling", "tied"])
def test_alert_budget_holds_rate_for_nonstationary_scores(pattern, alert_rate):
    steps = np.arange(round(300 / min(alert_rate, 0.01)))
    noise = np.random.default_rng(0).normal(size=len(steps))
    scores = {
        "steady": noise,
        "jumps": noise + 5 * (steps * 7 // len(steps) % 2),
        "rising": steps + 0.0,
        "falling": noise - 30 * steps / len(steps),
        "tied": (noise > 3.5) + 0.0,
    }[pattern]
    budget = AlertBudget(alert_rate)
    alerts = []
    for score in scores.tolist():
        alerts.append(budget.is_alert(score))
        budget.record_score(score, alerts[-1])
    assert np.mean(alerts) == pytest.approx(alert_rate, rel=0.15)
    if pattern == "steady":
        assert np.mean(scores[alerts] > np.quantile(scores, 1 - alert_rate)) > 0.8


@pytest.mark.parametrize("erasure_interval", [None, 150])
def test_alert_rate_holds_with_delayed_labels_and_erasures(erasure_interval):
    events = make_payments(2000)
    messages = []
    for index, message in enumerate(delay_labels(events, 200), 1):
        messages.append(message)
        if erasure_interval and index % erasure_interval == 0:
            messages.append({"_op": "forget", "id": "unknown"})
    processor, replies = run_consumer(messages, streamsvm.SVC(window=200), alert_rate=0.05)
    alerted_ids = {reply["id"] for reply in replies if reply.get("alert")}
    assert processor.summary()["alert_rate"] == pytest.approx(0.05, rel=0.25)
    assert np.mean([event["y"] == "fraud" for event in events if event["id"] in alerted_ids]) > 0.6


def test_third_class_becomes_dead_letter_when_threshold_is_set():
    dead_letters = []
    events = make_payments(60)
    processor, _ = run_consumer(
        [*events, events[0] | {"y": "frod"}], threshold=0.2, on_dead_letter=dead_letters.append
    )
    assert "are for two classes" in dead_letters[0]["reason"]
    assert (processor.model.classes, processor.summary()["rows"]) == (["fraud", "ok"], 60)


def test_threshold_determines_alerts_and_is_saved_for_predict(working_directory):
    result = run_json_command(
        *RUN_ARGUMENTS, "--threshold", 0.2, "--predictions", "p.csv", "--checkpoint", "m.svm"
    )
    prediction_rows = read_rows((working_directory / "p.csv").read_text())
    assert ",".join(prediction_rows[0]) == "line,target,prediction,score,score_class,probabilities,alert"
    assert (result["positive"], result["threshold"]) == ("fraud", 0.2)
    assert result["alerts"] == sum(row["alert"] == "1" for row in prediction_rows)
    for options, threshold in (([], 0.2), (["--threshold", 0.9], 0.9)):
        for row in [*read_rows(invoke_command("predict", "m.svm", "rows.csv", *options).stdout)]:
            assert float(row["score"]) == json.loads(row["probabilities"])["fraud"]
            assert (
                (row["alert"] == "1") == (row["prediction"] == "fraud") == (float(row["score"]) >= threshold)
            )
    rate_limited_rows = read_rows(invoke_command("predict", "m.svm", "rows.csv", "--alert-rate", 0.05).stdout)
    assert sum(row["alert"] == "1" for row in rate_limited_rows) == pytest.approx(30, abs=8)


def test_predict_alert_rate_starts_from_scores_in_checkpoint(working_directory):
    run_json_command(*RUN_ARGUMENTS, "--checkpoint", "m.svm")
    scores = [float(row["score"]) for row in read_rows(invoke_command("predict", "m.svm", "rows.csv").stdout)]
    header, *lines = (working_directory / "rows.csv").read_text().splitlines()
    (working_directory / "two.csv").write_text(
        "\n".join([header, lines[np.argmax(scores)], lines[np.argmin(scores)]])
    )
    prediction_rows = read_rows(invoke_command("predict", "m.svm", "two.csv", "--alert-rate", 0.05).stdout)
    assert [row["alert"] for row in prediction_rows] == ["1", "0"]


def test_run_warns_about_class_with_zero_recall(working_directory):
    underfit_arguments = (*RUN_ARGUMENTS, "--param", "C=0.001")
    assert "no row of the class 'fraud' was predicted correctly" in invoke_command(*underfit_arguments).stderr
    assert (
        invoke_command(*underfit_arguments, "--alert-rate", 0.1).stderr
        == invoke_command(*RUN_ARGUMENTS).stderr
        == ""
    )


def test_run_with_label_delay_matches_consumer_scores(working_directory):
    result = run_json_command(*RUN_ARGUMENTS, "--label-delay", 100)
    events = make_payments(600)
    messages = [*delay_labels(events, 100), *map(make_label_message, events[-100:])]
    expected = run_consumer(messages, streamsvm.SVC(window=200, standardize=True))[0].summary()
    for name in ("rows", "accuracy", "roc_auc", "log_loss"):
        assert result[name] == pytest.approx(expected[name])
    assert result["log_loss"] != pytest.approx(run_json_command(*RUN_ARGUMENTS)["log_loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--threshold", 0.2, "--alert-rate", 0.1], "not both"),
        (["--threshold", 20], "probability from 0 to 1"),
        (["--threshold", "nan"], "probability from 0 to 1"),
        (["--alert-rate", 1], "below 1"),
        (["--positive", "frod"], "the positive class is 'frod', but the classes are 'fraud', 'ok'"),
        (["--explain"], "requires --predictions"),
        (["--quantile", 0.9], "apply to a detector"),
        (["--model", "oneclasssvm", "--alert-rate", 0.1], "apply to a classifier"),
    ],
)
def test_invalid_decision_option_prints_one_line(working_directory, options, message):
    result = invoke_command(*RUN_ARGUMENTS, *options)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


# Prediction intervals.


@pytest.mark.parametrize("delay", [0, 300])
def test_interval_coverage_holds_in_low_and_high_variance_regimes(delay):
    is_volatile = np.arange(24_000) // 3000 % 2 == 1
    targets = np.random.default_rng(0).standard_t(3, len(is_volatile)) * np.where(is_volatile, 30, 1)
    evaluator = PrequentialEvaluator(dummy.StatisticRegressor(stats.Mean()))
    actual = []
    rows = [({}, y, {}, 0) for y in targets.tolist()]
    evaluator.process_rows(
        rows, write=lambda row, fields: actual.append((fields["low"], fields["high"])), label_delay=delay
    )
    low, high = np.array(actual, dtype=float).T
    is_covered = (low <= targets) & (targets <= high)
    is_steady_state = np.arange(len(targets)) % 3000 > 1000
    assert evaluator.get_summary()["interval_coverage"] == pytest.approx(is_covered[~np.isnan(low)].mean())
    # An interval cannot reflect a change in variance until the labels after the change have arrived.
    is_after_delay = np.arange(len(targets)) % 3000 >= delay
    assert is_covered[is_after_delay].mean() == pytest.approx(0.9, abs=0.03)
    for is_in_regime in (is_volatile, ~is_volatile):
        assert is_covered[is_in_regime & is_steady_state].mean() == pytest.approx(0.9, abs=0.02)


def test_model_saved_from_python_gives_intervals_from_first_row(working_directory):
    rng = np.random.default_rng(0)
    inputs = rng.uniform(-2, 2, 700)
    targets = inputs + rng.normal(0, 0.5, 700)
    model = streamsvm.SVR()
    model.learn_many([{"a": a} for a in inputs[:300].tolist()], targets[:300])
    streamsvm.save(model, "m.svm")
    text = "a\n" + "\n".join(map(str, inputs[300:]))
    rows = read_rows(invoke_command("predict", "m.svm", "-", "--explain", input=text[:200]).stdout)
    assert list(json.loads(rows[0]["reasons"])) == ["a"]
    rows = read_rows(invoke_command("predict", "m.svm", "-", input=text).stdout)
    is_covered = [
        float(row["low"]) <= y <= float(row["high"]) for row, y in zip(rows, targets[300:], strict=True)
    ]
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.05)


def test_explain_rejects_river_model_without_explanations():
    with pytest.raises(ValueError, match="needs explain_one"):
        run_consumer([], linear_model.LinearRegression(), explain=True)


# Checkpoints and erasure.

CASES = {
    "alert rate": (make_model, {"alert_rate": 0.1}, lambda event: event["y"]),
    "self-tuning": (streamsvm.AutoSVC, {"alert_rate": 0.1}, lambda event: event["y"]),
    "intervals": (lambda: streamsvm.SVR(window=60), {}, lambda event: math.sin(3 * event["a"]) + event["b"]),
}


@pytest.mark.parametrize("case", CASES)
def test_replay_with_saved_settings_gives_same_replies(tmp_path, case):
    make_model, settings, get_target = CASES[case]
    values = list(delay_labels([event | {"y": get_target(event)} for event in make_payments(200)], 20))
    values.insert(250, {"_op": "forget", "id": "p100"})
    messages = [Message(value, offset, 1.0) for offset, value in enumerate(values)]
    reference, expected = run_consumer(messages, make_model(), **settings)
    replies = run_consumer(messages[:30], make_model(), checkpoint=tmp_path / "m.svm", **settings)[1]
    for stop in (170, 251, 253, len(messages)):
        processor, new_replies = run_consumer(messages[:stop], make_model(), checkpoint=tmp_path / "m.svm")
        replies += new_replies
    assert replies == approximate_floats(expected)
    assert processor.summary() == approximate_floats(reference.summary())


@pytest.mark.parametrize("case", CASES)
def test_replies_and_saved_state_are_independent_of_erased_data(tmp_path, case):
    make_model, settings, get_target = CASES[case]
    events = [event | {"y": get_target(event)} for event in make_payments(260)]
    outcomes = []
    for index, (a, y) in enumerate(
        [(3.0, events[0]["y"]), (-2.0, max(events, key=lambda event: event["a"])["y"])]
    ):
        path = tmp_path / f"{index}.svm"
        secret_events = [{"id": "secret", "a": a, "b": 0.5, "y": y}] * 10
        history = [
            *events[:150],
            *secret_events,
            *delay_labels(events[150:200], 10),
            {"_op": "forget", "id": "secret"},
        ]
        run_consumer(history, make_model(), checkpoint=path, **settings)
        saved_state = checkpoint.read_checkpoint(path)[1]["loop"]["answers"]
        del saved_state["totals"]  # Alert counts may depend on the erased samples.
        later_replies = run_consumer(
            [*map(make_label_message, events[190:200]), *events[200:]], make_model(), checkpoint=path
        )[1]
        outcomes.append([saved_state, later_replies])
    assert outcomes[0] == approximate_floats(outcomes[1])


@pytest.mark.parametrize("case", ["alert rate", "intervals"])
def test_consumer_resumes_from_checkpoint_without_output_state(tmp_path, case):
    make_model, settings, get_target = CASES[case]
    events = [event | {"y": get_target(event)} for event in make_payments(120)]
    path = tmp_path / "m.svm"
    initial_n_scored = run_consumer([*events[:80], remove_label(events[80])], make_model(), checkpoint=path)[
        0
    ].n_scored
    model, extra = checkpoint.read_checkpoint(path)
    del extra["loop"]["answers"]
    del extra["consumer"]["keeps_answers"]
    [pending_sample] = extra["consumer"]["waiting"]
    pending_sample[2] = pending_sample[2][0]
    checkpoint.write_checkpoint(model, path, extra)
    processor, replies = run_consumer(
        [make_label_message(events[80]), *events[81:]], make_model(), checkpoint=path, **settings
    )
    assert processor.n_scored == initial_n_scored + 40
    assert None not in replies[0].values()
