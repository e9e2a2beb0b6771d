"""The comparison of online learning with batch refits: `compare_refits`, its command and its report."""

import datetime
import json
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import log_loss, roc_auc_score

from streamsvm import SVC, SVR, AutoForecaster, OneClassSVM
from streamsvm.cli import main
from streamsvm.report import write_report
from streamsvm.streaming.comparison import compare_refits
from streamsvm.streaming.comparison.batch_models import build_feature_matrix
from streamsvm.streaming.comparison.schedule import build_schedule, parse_refit_interval
from tests.streaming.test_compare import MARKUP, THREE_CLASS_TABLE, ParsedPage, make_drifting_stream

START_TIME = datetime.datetime(2024, 1, 1)


def invoke_compare(*options, table=THREE_CLASS_TABLE):
    arguments = ["compare", "-", "--target", "y", *map(str, options)]
    return CliRunner().invoke(main, arguments, input=table, catch_exceptions=False)


def run_json_compare(*options, table=THREE_CLASS_TABLE):
    return json.loads(invoke_compare(*options, "--json", table=table).stdout)


def make_timed_rows(count, hours, **time_fields):
    times = [START_TIME.replace(**time_fields) + datetime.timedelta(hours=hours * i) for i in range(count)]
    return [({"when": time}, 0.0, {}, 0) for time in times]


@pytest.mark.parametrize("delay", [0, 15])
def test_models_learn_only_labels_that_have_arrived(delay):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=500), "kind": pd.Categorical(list("pqr" * 167)[:500])})
    labels = (frame["a"] + (frame["kind"] == "q") + rng.normal(size=500) > 0).tolist()
    samples = frame.to_dict("records")
    template = SVC(gamma=0.5, window=None)
    result = compare_refits(
        zip(samples, labels, strict=True), template, refit_every=200, label_delay=delay, metric="log_loss"
    )

    start = 100 + delay
    probabilities = {"svc": [], "batch refit": [], "lightgbm": []}
    online = template.clone()
    for index, x in enumerate(samples):
        if index >= start:
            probabilities["svc"].append(online.predict_proba_one(x)[True])
        if index >= delay:
            online.learn_one(samples[index - delay], labels[index - delay])
    for first in range(start, 500, 200):
        count, test_rows = first - delay, slice(first, first + 200)
        batch = template.clone()
        batch.learn_many(samples[:count], labels[:count])
        probabilities["batch refit"] += [batch.predict_proba_one(x)[True] for x in samples[test_rows]]
        booster = lightgbm.LGBMClassifier(min_child_samples=count // 20, n_jobs=1, verbose=-1)
        booster.fit(frame[:count], labels[:count])
        probabilities["lightgbm"] += booster.predict_proba(frame[test_rows])[:, 1].tolist()

    expected = {name: log_loss(labels[start:], values) for name, values in probabilities.items()}
    assert {name: result.outcomes[name].score for name in expected} == pytest.approx(expected, rel=1e-3)
    assert result.differences["lightgbm"].value == pytest.approx(
        expected["svc"] - expected["lightgbm"], abs=1e-3
    )
    assert result.outcomes["no change"].scores["accuracy"] == pytest.approx(
        np.mean(np.equal(labels[start:], labels[start - delay - 1 : -delay - 1]))
    )


@pytest.mark.parametrize("metric", ["accuracy", "log_loss"])
def test_online_model_is_significantly_better_under_drift(metric):
    stream = make_drifting_stream(600)[230:]  # The drift is at the end of the warm-up.
    result = compare_refits(stream, SVC(C=10, window=50), refit_every=999, lightgbm=False, metric=metric)
    assert result.differences["batch refit"].significance == "better"
    assert str(result).startswith("With refits every 999 rows, online svc is significantly better than its")


def test_refit_after_every_row_equals_online_model():
    stream = [(x, x["a"] ** 2) for x, _ in make_drifting_stream(40)]
    difference = compare_refits(stream, SVR(gamma=0.5), refit_every=1, lightgbm=False).differences
    assert difference["batch refit"].interval == pytest.approx((0, 0), abs=1e-3)


def test_detector_is_scored_on_labels_that_it_does_not_learn():
    stream = [(x, abs(x["a"]) > 1.3) for x, _ in make_drifting_stream(200)]
    result = compare_refits(stream, OneClassSVM(), refit_every=1000)
    detector = OneClassSVM()
    detector.learn_many([x for x, _ in stream[:40]])
    expected = roc_auc_score([y for _, y in stream[40:]], [detector.score_one(x) for x, _ in stream[40:]])
    assert (result.metric, list(result.outcomes)) == ("roc_auc", ["oneclasssvm", "batch refit"])
    assert result.outcomes["batch refit"].score == pytest.approx(expected)


def test_batch_forecaster_skips_steps_of_pending_and_missing_labels():
    stream = [({}, None if step % 50 == 49 else float(step % 7)) for step in range(240)]
    result = compare_refits(stream, AutoForecaster(), refit_every=100, label_delay=3)
    assert result.outcomes["batch refit"].score < 0.3
    assert result.warnings[0].startswith("lightgbm is left out after ValueError: LightGBM needs at least one")


def test_table_sorted_by_class_gives_warning():
    stream = sorted(make_drifting_stream(100), key=lambda sample: sample[1])
    assert "grouped by class" in compare_refits(stream, SVC(), refit_every=50).warnings[0]


def test_lightgbm_features_are_category_codes_and_date_numbers():
    samples = [
        {"shop": "north", "when": "2024-03-05 06:30", "size": 2},
        {"shop": "far to the south", "size": None},
    ]
    matrix, category_columns = build_feature_matrix([(x, 0, {}, 0) for x in samples], {})
    seconds = datetime.datetime(2024, 3, 5, 6, 30, tzinfo=datetime.UTC).timestamp()
    np.testing.assert_equal(matrix.toarray(), [[1, 6.5, seconds, 3, 5, 2, 2], [2, 0, 0, 0, 0, 0, np.nan]])
    assert category_columns == [0]


@pytest.mark.parametrize("zone", [None, datetime.timezone(datetime.timedelta(hours=9))])
def test_default_schedule_refits_at_local_midnight(zone):
    schedule = build_schedule(make_timed_rows(100, 1, tzinfo=zone), 20, None)
    assert (schedule.indices, schedule.interval) == ([20, 24, 48, 72, 96], "nightly")


def test_schedule_ignores_outlier_and_missing_times():
    rows = make_timed_rows(100, 1)
    rows[0][0]["when"] = rows[60][0]["when"] = None
    rows[35][0]["when"] = datetime.datetime(2099, 1, 1)
    assert build_schedule(rows, 20, None).indices == [20, 24, 48, 72, 96]


def test_default_schedule_is_bounded_and_requested_schedule_is_not():
    rows = make_timed_rows(500, 24)
    schedule = build_schedule(rows, 100, None)
    assert (schedule.indices, schedule.interval) == (list(range(100, 500, 14)), "every 14 days")
    assert "would take 400 fits" in schedule.reason
    assert len(build_schedule(rows, 100, parse_refit_interval("nightly")).indices) == 400


def test_schedule_reads_unix_seconds_from_time_keyword():
    rows = [({}, 0.0, {"t": 86_400 * 20_000 + 3600 * index}, 0) for index in range(30)]
    assert build_schedule(rows, 10, parse_refit_interval("12h")).indices == [10, 12, 24]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(make_timed_rows(100, -24), "chronological order"), (make_timed_rows(100, 0.1), "fewer than 3 days")],
)
def test_default_schedule_counts_rows_without_usable_times(rows, cause):
    schedule = build_schedule(rows, 20, None)
    assert schedule.interval == "every 3 rows"
    assert cause in schedule.reason


def test_command_opens_with_conclusion_and_keeps_released_keys():
    result = run_json_compare("--update-every", 40, "--label-delay", 5)
    assert list(result) == [
        *("conclusion", "target", "skipped", "model", "params", "task", "metric", "rows", "is_cut_short"),
        *("warm_up", "update_every", "outcomes", "warnings", "positive", "label_delay", "schedule"),
    ]
    assert list(result["outcomes"]) == ["autosvc", "batch refit", "lightgbm", "no change", "majority"]
    assert result["schedule"] == {"interval": "every 40 rows", "fits": 2, "reason": ""}
    for name, baseline in result["conclusion"]["baselines"].items():
        expected = result["outcomes"]["autosvc"]["score"] - result["outcomes"][name]["score"]
        assert baseline["low"] < baseline["difference"] == pytest.approx(expected)
        assert baseline["is_significant"] == (not baseline["low"] <= 0 <= baseline["high"])
        assert min(baseline["seconds"], baseline["memory_bytes"]) > 0


@pytest.mark.parametrize(
    ("options", "expected_outcome"),
    [
        (["--model", "svc"], "osuna"),
        (["--param", "gamma=0.5", "--param", "standardize=false"], "osuna"),
        (["--model", "svc", "--refit-every", 20], "lightgbm"),
    ],
)
def test_plain_svm_selects_solver_comparison_unless_refit_option_is_given(options, expected_outcome):
    assert expected_outcome in run_json_compare(*options, "--limit", 30)["outcomes"]


def test_missing_lightgbm_is_error_only_if_required(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    result = run_json_compare("--model", "svc", "--refit-every", 50)
    assert (list(result["conclusion"]["baselines"]), result["warnings"]) == (["batch refit"], [])
    assert 'part of the "lightgbm" extra' in invoke_compare("--baseline", "lightgbm").stderr


def test_invalid_row_stops_command_or_is_skipped_by_every_model():
    table = THREE_CLASS_TABLE.replace("\n", "\n1e200,p,a\n", 1)
    options = ["--model", "svc", "--refit-every", 50, "--label-delay", 5]
    assert "line 2" in invoke_compare(*options, table=table).stderr
    result, expected = run_json_compare(*options, "--skip-bad-rows", table=table), run_json_compare(*options)
    assert (result["rows"], result["skipped"]) == (100, 1)
    for name, outcome in result["outcomes"].items():
        assert outcome["curves"] == expected["outcomes"][name]["curves"]


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--label-delay", 75], "only 5 of 100 remain after the warm-up and label_delay=75"),
        (["--refit-every", "nightly"], "cannot refit nightly, because no time or date column"),
        (["--refit-every", "0d"], "refit_every must be a positive number of rows"),
        (["--refit-every", 5, "--update-every", 5], "give only one"),
        (["--solvers", "--label-delay", 5], "--label-delay applies to the comparison with refits"),
        (["--model", "autodetector"], "a target with 2 classes"),
        (["--baseline", "xgboost"], "'xgboost' is not one of"),
    ],
)
def test_usage_error_prints_one_line(options, expected_error):
    result = invoke_compare(*options)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert expected_error in result.stderr


def test_report_opens_with_conclusion_and_escapes_markup(tmp_path):
    stream = [
        (x | {MARKUP: START_TIME + datetime.timedelta(hours=index)}, MARKUP if y else "plain")
        for index, (x, y) in enumerate(make_drifting_stream(80))
    ]
    result = compare_refits(stream, SVC())
    write_report(result, tmp_path / "r.html", source="<b>.csv", target=MARKUP)
    page = ParsedPage(tmp_path / "r.html")
    assert page.text.index(result.describe_conclusion()) < page.text.index("confidence interval")
    assert page.tags.index("section") < page.tags.index("table")
    assert not {"script", "b", "link"} & set(page.tags)
    assert len(page.links) == 4
