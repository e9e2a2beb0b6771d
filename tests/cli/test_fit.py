"""The `fit` command: its holdout, its scores and its checkpoint."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import streamsvm
from streamsvm.streaming import batch_training
from streamsvm.streaming.holdout import split_rows
from tests.cli.test_cli import SVC_OPTIONS, invoke_command, make_table, read_csv_column, run_json_command

SVR_OPTIONS = ("--target", "y", "--model", "svr")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("table.csv").write_text(make_table())


def make_regression_frame(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "y": 2 * x + rng.normal(0, 0.3, row_count)})


def test_fit_checkpoint_matches_learn_many_and_serves_other_commands():
    result = run_json_command("fit", "table.csv", *SVC_OPTIONS, "--checkpoint", "model.svm")
    assert (result["holdout"], result["held_out_rows"], result["n_samples"]) == ("stratified", 40, 200)
    frame = pd.read_csv("table.csv")
    labels = frame.pop("label")
    assert result["majority_accuracy"] == round(0.2 * labels.value_counts().max()) / 40
    assert result["accuracy"] > 0.9
    assert "no_change_accuracy" not in result
    expected = streamsvm.SVC(standardize=True)
    expected.learn_many(frame, labels)
    np.testing.assert_allclose(
        streamsvm.load("model.svm").decision_many(frame), expected.decision_many(frame), atol=1e-4
    )
    assert len(read_csv_column(invoke_command("predict", "model.svm", "table.csv").stdout, "score")) == 200
    assert run_json_command("inspect", "model.svm")["accuracy"] == result["accuracy"]
    assert run_json_command("run", "table.csv", "--from", "model.svm", "--limit", 5)["n_samples"] == 205
    run_json_command("export", "model.svm", "model.txt", "--number-labels")


def test_fit_on_table_sorted_by_target_predicts_its_whole_range():
    make_regression_frame(500).sort_values("y").to_csv("sorted.csv", index=False)
    result = run_json_command("fit", "sorted.csv", "--target", "y", "--model", "autosvr")
    assert result["mae"] < 0.3  # The noise alone has a mean absolute value of 0.24.


def test_fit_scores_exclude_training_rows_and_depend_only_on_seed():
    rng = np.random.default_rng(0)
    pd.DataFrame(
        {"x": rng.normal(size=200), "z": rng.normal(size=200), "label": rng.integers(2, size=200)}
    ).to_csv("noise.csv", index=False)
    arguments = ("fit", "noise.csv", *SVC_OPTIONS, "--param", "gamma=1000", "--param", "C=100", "--seed")
    first, repeated, other = (run_json_command(*arguments, seed) for seed in (0, 0, 1))
    assert first["accuracy"] < 0.75
    assert first["log_loss"] == repeated["log_loss"] != other["log_loss"]


def test_fit_sorts_by_time_and_stores_ids_owners_and_weights():
    frame = make_regression_frame(50).assign(time=range(50), id=range(100, 150), owner=["a", "b"] * 25, w=2.0)
    frame.loc[0, "w"] = 0
    frame[::-1].to_csv("timed.csv", index=False)
    roles = ("--time", "time", "--id", "id", "--owner", "owner", "--weight", "w")
    result = run_json_command("fit", "timed.csv", *SVR_OPTIONS, *roles, "--checkpoint", "model.svm")
    assert (result["holdout"], result["held_out_rows"]) == ("last rows", 10)
    assert result["mean_mae"] == pytest.approx((frame.y[40:] - frame.y[:40].mean()).abs().mean())
    assert result["no_change_mae"] == pytest.approx(frame.y.diff()[40:].abs().mean())
    model = streamsvm.load("model.svm")
    assert model.held_ids() == list(range(101, 150))
    assert model.forget(owner="b")
    assert model.n_samples == 24


def test_fit_saves_intervals_that_cover_new_rows():
    make_regression_frame(500).to_csv("train.csv", index=False)
    frame = make_regression_frame(500, seed=1)
    frame.to_csv("new.csv", index=False)
    assert (
        run_json_command("fit", "train.csv", *SVR_OPTIONS, "--checkpoint", "model.svm")["holdout"] == "random"
    )
    invoke_command("predict", "model.svm", "new.csv", "--predictions", "predictions.csv")
    predictions = pd.read_csv("predictions.csv")
    assert frame.y.between(predictions.low, predictions.high).mean() == pytest.approx(0.9, abs=0.06)


def test_fit_series_preserves_gaps_and_can_forecast_trailing_rows():
    expected = np.tile([10.5, 20.5, 40.5, 15.5], 21)
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=84), "y": expected})
    frame.loc[[30, 70, 81, 82, 83], "y"] = None
    frame.to_csv("series.csv", index=False)
    frame[81:].to_csv("future.csv", index=False)
    options = ("--target", "y", "--model", "autoforecaster", "--checkpoint", "model.svm")
    result = run_json_command("fit", "series.csv", *options)
    assert (result["holdout"], result["unlabelled"]) == ("last rows", 5)
    assert result["mae"] < 0.2 * result["no_change_mae"]
    forecasts = read_csv_column(invoke_command("predict", "model.svm", "future.csv").stdout, "prediction")
    np.testing.assert_allclose(list(map(float, forecasts)), expected[81:], atol=2)


@pytest.mark.parametrize("model_name", ["autodetector", "oneclasssvm"])
def test_fit_detector_needs_no_warm_up(model_name):
    rng = np.random.default_rng(0)
    pd.DataFrame(rng.normal(size=(200, 3)), columns=list("abc")).to_csv("normal.csv", index=False)
    new_rows = np.vstack([rng.normal(size=(300, 3)), [9, 9, 9]])
    pd.DataFrame(new_rows, columns=list("abc")).to_csv("new.csv", index=False)
    run_json_command("fit", "normal.csv", "--model", model_name, "--checkpoint", "model.svm")
    labels = read_csv_column(invoke_command("predict", "model.svm", "new.csv").stdout, "prediction")
    assert labels[-1] == "anomaly"
    assert labels.count("anomaly") < 15


def test_fit_detector_roc_auc_matches_scikit_learn():
    frame = make_regression_frame(100).assign(time=range(100), label=[0, 0, 0, 1] * 25)
    frame["y"] += 2 * frame.label
    frame.to_csv("labelled.csv", index=False)
    result = run_json_command(
        "fit", "labelled.csv", "--model", "oneclasssvm", "--target", "label", "--time", "time"
    )
    model = streamsvm.OneClassSVM(standardize=True)
    model.learn_many(frame[["x", "y"]][:80])
    assert result["roc_auc"] == pytest.approx(
        roc_auc_score(frame.label[80:], model.score_many(frame[["x", "y"]][80:]))
    )
    assert result["random_pr_auc"] == 0.25


def test_fit_learns_singleton_class_and_counts_unlabelled_rows_from_standard_input():
    outcome = invoke_command(
        "fit", "-", *SVC_OPTIONS, "--json", input=make_table(40) + "5,0,50,rare\n1,0,10,\n"
    )
    result = json.loads(outcome.stdout)
    assert (result["rows"], result["unlabelled"], result["n_samples"]) == (42, 1, 41)
    assert result["recall"]["rare"] is None
    assert "'rare'" in outcome.stderr


@pytest.mark.parametrize("row_count", [1, 3, 9])
def test_fit_saves_tiny_table_without_scores(row_count):
    outcome = invoke_command(
        "fit", "table.csv", *SVC_OPTIONS, "--limit", row_count, "--checkpoint", "model.svm"
    )
    assert "no held-out scores" in outcome.stderr
    assert "accuracy" not in outcome.stdout
    assert streamsvm.load("model.svm").n_samples == row_count


def test_fit_infers_task_from_all_targets():
    targets = [1] * 500 + [2] * 500 + list(range(3, 300, 3))
    table = "x,y\n" + "".join(f"{y},{y}\n" for y in targets)
    outcome = invoke_command("fit", "-", "--target", "y", "--param", "unknown=1", input=table)
    assert "autosvr has no parameter" in outcome.stderr


def test_fit_reports_or_skips_row_that_model_rejects():
    frame = make_regression_frame(30)
    frame.loc[7, "y"] = 1e300
    frame.to_csv("invalid.csv", index=False)
    outcome = invoke_command("fit", "invalid.csv", *SVR_OPTIONS)
    assert outcome.exit_code == 2
    assert "line 9: " in outcome.stderr
    result = run_json_command("fit", "invalid.csv", *SVR_OPTIONS, "--skip-bad-rows")
    assert (result["rows"], result["skipped"], result["n_samples"]) == (29, 1, 29)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--holdout", "1"), "--holdout must be"),
        (("--holdout", "nan"), "--holdout must be"),
        (("--checkpoint", "missing/model.svm"), "directory does not exist"),
        ((), "the target is missing in all 2 rows"),
    ],
)
def test_fit_rejects_invalid_input(options, message):
    outcome = invoke_command("fit", "-", *SVC_OPTIONS, *options, input="x,label\n1,\n2,\n")
    assert outcome.exit_code == 2
    assert message in outcome.stderr


def test_fit_interrupt_leaves_checkpoint_unchanged(monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(batch_training, "train_clone", raise_interrupt)
    Path("model.svm").write_text("previous")
    assert invoke_command("fit", "table.csv", *SVC_OPTIONS, "--checkpoint", "model.svm").exit_code == 130
    assert Path("model.svm").read_text() == "previous"


def test_split_rows_partitions_each_class():
    rows = [({}, y, {}, line) for line, y in enumerate("a" * 50 + "b" * 10 + "cc" + "d")]
    split = split_rows(streamsvm.SVC(), rows, 0.2, seed=0)
    assert "".join(sorted(row[1] for row in split.held_out_rows)) == "a" * 10 + "bbc"
    assert sorted(row[3] for row in [*split.training_rows, *split.held_out_rows]) == list(range(63))
