"""The comparison of solvers: the `compare` function, the `compare` command and the HTML report."""

import datetime
import json
import math
import random
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from river import datasets, dummy, metrics, stats
from sklearn.metrics import average_precision_score, balanced_accuracy_score

from streamsvm import SVC, OneClassSVM
from streamsvm.cli import main
from streamsvm.report import write_report
from streamsvm.streaming.comparison import compare

MODES = ["incremental", "chunking", "osuna", "batch refit", "trained once"]
BASELINES = ["adaptive forest", "Hoeffding tree", "linear model", "no change", "majority"]
MARKUP = "<script>alert(1)</script>$\\nope{$"


def make_drifting_stream(count=300):
    """Return (x, y) pairs whose labelling rule is inverted at the middle of the stream."""
    rng = random.Random(0)
    xs = [{"a": rng.gauss(0, 1), "b": rng.gauss(0, 1)} for _ in range(count)]
    return [(x, (x["a"] > 0) == (index < count // 2)) for index, x in enumerate(xs)]


def make_table(compute_target, count=100, header="size,kind,y"):
    """Return a CSV table with a categorical column and missing values."""
    rng = random.Random(0)
    sizes = [rng.random() for _ in range(count)]
    lines = [
        f"{'' if index % 17 == 5 else round(size, 4)},{rng.choice('pq')},{compute_target(size)}"
        for index, size in enumerate(sizes)
    ]
    return "\n".join([header, *lines]) + "\n"


THREE_CLASS_TABLE = make_table(lambda size: "abc"[int(3 * size)])


def invoke_compare(text, *options):
    arguments = ["compare", "-", "--solvers", "--update-every", "20", *map(str, options)]
    return CliRunner().invoke(main, arguments, input=text, catch_exceptions=False)


class ParsedPage(HTMLParser):
    """The tags, links and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def comparison():
    return compare(make_drifting_stream(), SVC(C=10, window=40), update_every=25)


def test_online_modes_converge_to_batch_solution(comparison):
    outcomes = comparison.outcomes
    assert outcomes["incremental"].gap < 1e-4
    for name in ("chunking", "osuna"):
        assert outcomes[name].final_gap < 1e-4 < outcomes[name].gap
    assert outcomes["trained once"].final_gap > 1


def test_batch_refit_with_fixed_gamma_matches_batch_solution():
    outcomes = compare(
        make_drifting_stream(100), SVC(gamma=0.5, window=30), update_every=7, baselines={}
    ).outcomes
    assert outcomes["batch refit"].final_gap < 1e-4
    assert outcomes["batch refit"].n_support == outcomes["incremental"].n_support


def test_less_frequently_updated_models_score_lower_under_drift(comparison):
    score = {name: outcome.score for name, outcome in comparison.outcomes.items()}
    assert score["incremental"] > score["batch refit"] > score["trained once"]
    curve = comparison.outcomes["trained once"].curves["score"]
    assert curve[0][1] > 0.7 > 0.3 > curve[-1][1]
    assert curve[-1][0] == comparison.rows == 300


def test_score_matches_river_accuracy_after_warm_up(comparison):
    model, accuracy = SVC(C=10, window=40), metrics.Accuracy()
    for index, (x, y) in enumerate(make_drifting_stream()):
        if index >= comparison.warm_up:
            accuracy.update(y, model.predict_one(x))
        model.learn_one(x, y)
    assert comparison.outcomes["incremental"].score == pytest.approx(accuracy.get())


def test_imbalanced_stream_is_scored_by_pr_auc():
    stream = [(x, "fraud" if x["a"] + x["b"] / 2 > 1.7 else "ok") for x, _ in make_drifting_stream(400)]
    stream = [(x, y if index % 50 else "fraud") for index, (x, y) in enumerate(stream)]
    result = compare(stream, SVC(), update_every=50)
    model = SVC()
    scored = []
    for x, y in stream:
        scored.append((y, model.predict_one(x), model.predict_proba_one(x).get("fraud")))
        model.learn_one(x, y)
    labels, predictions, probabilities = zip(*scored[result.warm_up :], strict=True)
    incremental = result.outcomes["incremental"]
    assert (result.metric, result.positive) == ("pr_auc", "fraud")
    assert incremental.score == pytest.approx(
        average_precision_score(labels, probabilities, pos_label="fraud"), abs=2e-3
    )
    assert incremental.scores["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(labels, predictions)
    )
    assert incremental.curves["score"][-1] == (400, incremental.score)
    majority = result.outcomes["majority"]
    assert majority.scores["accuracy"] > 0.85 > 0.2 > majority.score
    assert None not in [outcome.score for outcome in result.outcomes.values()]


def test_compare_command_accepts_metric_and_positive_class():
    text = make_table(lambda size: "big" if size > 0.5 else "small")
    result = json.loads(
        invoke_compare(text, "--target", "y", "--metric", "f1", "--positive", "big", "--json").stdout
    )
    assert (result["metric"], result["positive"]) == ("f1", "big")
    assert result["outcomes"]["autosvc"]["score"] == result["outcomes"]["autosvc"]["scores"]["f1"] > 0.8


def test_river_baselines_accept_dates_text_and_vectors():
    start_time = datetime.datetime(2024, 1, 1)
    stream = [
        (
            {
                "when": start_time + datetime.timedelta(hours=7 * index),
                "note": f"this one is very {'good' if y else 'bad'} indeed",
                "location": [x["a"], x["b"]],
            },
            y,
        )
        for index, (x, y) in enumerate(make_drifting_stream(120))
    ]
    result = compare(stream, update_every=30)
    assert result.warnings == []
    assert result.outcomes["linear model"].score > 0.8


def test_autocorrelated_target_adds_forecaster():
    rng = random.Random(0)
    stream = [({"a": rng.random()}, step % 7 + rng.gauss(0, 0.1)) for step in range(300)]
    outcomes = compare(stream, update_every=50).outcomes
    assert outcomes["autoforecaster"].score < outcomes["no change"].score / 2


def test_every_outcome_reports_latency_and_memory(comparison):
    assert list(comparison.outcomes) == [*MODES, "autosvc", *BASELINES]
    for outcome in comparison.outcomes.values():
        assert list(outcome.latency_us) == ["mean", "p50", "p90", "p99", "p99.9", "max"]
        assert outcome.memory_bytes > 0
        assert (outcome.n_support is None) == (outcome.name in BASELINES)


def test_compare_does_not_train_input_models_and_stops_at_limit():
    model, baseline = SVC(), dummy.NoChangeClassifier()
    result = compare(
        datasets.synth.SEA(seed=0), model, limit=40, update_every=10, baselines={"custom": baseline}
    )
    assert (result.rows, result.is_cut_short) == (40, True)
    assert "custom" in result.outcomes
    assert (model.n_samples, baseline.last_class) == (0, None)


def test_weights_and_times_are_passed_to_every_mode():
    stream = [
        (x, y, {"t": index, "w": 1.0 + index % 3}) for index, (x, y) in enumerate(make_drifting_stream(80))
    ]
    outcomes = compare(stream, SVC(gamma=0.5, max_age=25), update_every=9).outcomes
    assert max(outcomes[name].final_gap for name in MODES[:4]) < 1e-4
    assert outcomes["batch refit"].n_support <= 26


def test_failing_baseline_is_dropped_with_warning():
    class FailingClassifier(dummy.NoChangeClassifier):
        def predict_one(self, x):
            raise OverflowError("too large")

    result = compare(make_drifting_stream(30), update_every=10, baselines={"failing": FailingClassifier()})
    assert "failing" not in result.outcomes
    assert result.warnings == ["failing is left out after OverflowError: too large"]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ({"stream": make_drifting_stream(5)}, "at least 20 rows"),
        ({"stream": [1, 2]}, "item 1 of the stream"),
        ({"model": OneClassSVM()}, "not OneClassSVM"),
        ({"model": SVC(evict="farthest")}, "evict='oldest'"),
        ({"update_every": 0}, "update_every must be"),
        ({"metric": "mae"}, "metrics for 2 classes are accuracy, "),
        ({"positive": "maybe"}, "the positive class is 'maybe', but"),
        ({"limit": 2.5}, "limit must be"),
        ({"baselines": {"osuna": dummy.NoChangeClassifier()}}, "cannot be named"),
        ({"baselines": {"mean": dummy.StatisticRegressor(stats.Mean())}}, "is for regression"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, expected_error):
    with pytest.raises((ValueError, TypeError), match=expected_error):
        compare(**{"stream": make_drifting_stream(30)} | arguments)


def test_compare_command_prints_table_for_multiclass_target():
    result = invoke_compare(THREE_CLASS_TABLE, "--target", "y")
    assert (result.exit_code, result.stderr) == (0, "")
    for name in MODES + BASELINES:
        assert re.search(rf"^{name} +\d+\.\d\d%", result.stdout, re.MULTILINE)


def test_compare_command_scores_regressors_in_target_units(tmp_path):
    text = make_table(lambda size: round(1e5 * math.sin(3 * size), 2))
    result = json.loads(
        invoke_compare(text, "--target", "y", "--json", "--report", tmp_path / "r.html").stdout
    )
    outcomes = result["outcomes"]
    assert (result["model"], result["metric"], result["warnings"]) == ("svr", "mae", [])
    assert outcomes["incremental"]["score"] < outcomes["no change"]["score"] / 2
    assert outcomes["osuna"]["final_gap"] < 1
    assert "MAE" in ParsedPage(tmp_path / "r.html").text


def test_invalid_row_stops_compare_command_or_is_skipped():
    text = THREE_CLASS_TABLE + "1e200,p,a\n"
    assert "line 102" in invoke_compare(text, "--target", "y").stderr
    result = json.loads(invoke_compare(text, "--target", "y", "--skip-bad-rows", "--json").stdout)
    assert (result["rows"], result["skipped"]) == (100, 1)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ([], "--target"),
        (["--target", "y", "--model", "oneclasssvm"], "not OneClassSVM"),
        (["--target", "y", "--model", "autodetector"], "not AutoDetector"),
        (["--target", "y", "--model", "svr"], "needs numbers"),
        (["--target", "y", "--metric", "roc_auc"], "metrics for 3 classes"),
        (["--target", "y", "--param", "solver=smo"], "each mode sets its own solver"),
        (["--target", "y", "--report", "no/such/directory.html"], "directory does not exist"),
    ],
)
def test_compare_usage_error_prints_one_line(options, expected_error):
    result = invoke_compare(THREE_CLASS_TABLE, *options)
    assert result.exit_code == 2
    assert expected_error in result.stderr
    assert result.stderr.count("\n") == 1


def test_report_is_self_contained_and_escapes_markup(tmp_path):
    stream = [({MARKUP: x["a"]}, MARKUP if y else "plain") for x, y in make_drifting_stream(40)]
    result = compare(stream, update_every=10, baselines={f"_{MARKUP}": dummy.NoChangeClassifier()})
    write_report(result, tmp_path / "r.html", source="<b>.csv", target=MARKUP, features=[MARKUP])
    page = ParsedPage(tmp_path / "r.html")
    assert page.text.count(MARKUP) == 6
    assert not {"script", "b", "link"} & set(page.tags)
    assert len(page.links) == 6
    assert all(link.startswith("data:image/svg+xml;base64,") for link in page.links)


def test_compare_needs_extra_only_for_report(tmp_path):
    (tmp_path / "t.csv").write_text(THREE_CLASS_TABLE)
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['sklearn', 'matplotlib', 'jinja2']));"
        "from streamsvm.cli import main;"
        f"arguments = ['compare', {str(tmp_path / 't.csv')!r}, '--target', 'y', '--limit', '30'];"
        "arguments.append('--solvers');"
        "main(arguments, standalone_mode=False);"
        f"main([*arguments, '--report', {str(tmp_path / 'r.html')!r}])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.count("final gap") == 1
    assert result.returncode == 2
    assert 'part of the "report" extra' in result.stderr
