"""The default models are as accurate on a sorted or grouped table as on the shuffled one."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.metrics import log_loss, mean_absolute_error, roc_auc_score

import streamsvm
from streamsvm import AutoSVC, AutoSVR
from streamsvm.cli import main
from streamsvm.models.auto.estimators import are_rows_ordered
from streamsvm.models.base import read_held_samples
from streamsvm.streaming import ordered_tables


def make_table(row_count, is_classification, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "c"])
    table["group"] = rng.choice(list("pqrstu"), row_count)
    signal = 2 * table["a"] + np.sin(2 * table["b"]) + table["group"].isin(["p", "u"])
    target = signal + rng.normal(0, 0.7, row_count)
    return table.assign(y=np.where(target > 1, "yes", "no") if is_classification else target)


def measure_loss(model, is_classification):
    table = make_table(1500, is_classification, seed=1)
    X = table.drop(columns="y")
    if is_classification:
        return log_loss(table["y"], model.predict_proba_many(X)[["no", "yes"]])
    return mean_absolute_error(table["y"], model.predict_many(X))


def fit_table(table, is_classification, **keywords):
    model = AutoSVC() if is_classification else AutoSVR()
    model.learn_many(table.drop(columns="y"), table["y"], **keywords)
    return model


def run_table(table, directory, *arguments):
    table.to_csv(directory / "table.csv", index=False)
    checkpoint = directory / "model.svm"
    options = ["--target", "y", "--checkpoint", str(checkpoint), "--json", *arguments]
    result = CliRunner().invoke(main, ["run", str(directory / "table.csv"), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return streamsvm.load(checkpoint), result


@pytest.mark.parametrize("is_classification", [True, False])
@pytest.mark.parametrize("row_count", [300, 800])
def test_sorted_batch_is_as_accurate_as_shuffled(row_count, is_classification):
    def measure_mean_loss(tables):  # One fit's loss varies by about 5% with the tuning's random draws.
        return np.mean(
            [measure_loss(fit_table(table, is_classification), is_classification) for table in tables]
        )

    tables = [make_table(row_count, is_classification, seed) for seed in (0, 2, 3)]
    expected = measure_mean_loss(tables)
    for key in ("y", "a", "group"):
        assert measure_mean_loss(table.sort_values(key) for table in tables) < 1.1 * expected, key


def test_erasure_after_sorted_batch_keeps_accuracy():
    model = fit_table(make_table(600, False).sort_values("y"), False)
    expected = measure_loss(model, False)
    assert model.forget(7)
    assert measure_loss(model, False) < 1.1 * expected


def test_timed_batch_follows_a_level_shift():
    table = make_table(800, False)
    table.loc[650:, "y"] += 20
    model = fit_table(table, False, t=np.arange(800))
    queries = make_table(200, False, seed=1)
    assert np.mean(model.predict_many(queries.drop(columns="y")) - queries["y"]) > 15


def test_random_order_is_not_reported():
    rng = np.random.default_rng(0)
    for row_count in (20, 60, 300, 3000):
        X = np.hstack(
            [rng.normal(size=(row_count, 10)), rng.random((row_count, 40)) < np.geomspace(0.005, 0.5, 40)]
        )
        y = rng.random(row_count) < 0.3
        assert not are_rows_ordered(AutoSVC(), X, y)
        assert are_rows_ordered(AutoSVC(), X[np.argsort(X[:, 3])], y)


@pytest.mark.parametrize(("is_classification", "key"), [(True, "y"), (False, "y"), (False, "a")])
def test_run_saves_an_accurate_model_of_a_sorted_file(tmp_path, is_classification, key):
    table = make_table(700, is_classification)
    shuffled_model, result = run_table(table, tmp_path)
    assert "sorted" not in result.stderr
    model, result = run_table(table.sort_values(key), tmp_path)
    assert "refitted on 700 rows" in result.stderr
    assert measure_loss(model, is_classification) < 1.1 * measure_loss(shuffled_model, is_classification)


def test_refit_of_a_long_file_holds_every_row(tmp_path, monkeypatch):
    monkeypatch.setattr(ordered_tables, "DEFAULT_PARTITIONED_WINDOW", 150)
    table = make_table(300, False).sort_values("y", ignore_index=True)
    table["user"] = [f"user{index}" for index in table.index]
    model, _ = run_table(table, tmp_path, "--owner", "user")
    arrivals = model.held_ids()
    assert arrivals == list(range(300))
    assert read_held_samples(model)[1] == pytest.approx(table["y"][arrivals].tolist())
    assert model.forget(arrivals[-1])
    assert model.forget(owner=f"user{arrivals[0]}")
    assert measure_loss(model, False) < 0.8
    model.learn_one({"a": 0.0, "b": 0.0, "c": 0.0, "group": "p"}, 1.0)
    assert model.held_ids() == [*arrivals[1:-1], 300]


def test_run_keeps_the_model_of_a_drifting_stream(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=1500), "season": np.sin(np.arange(1500) / 5)})
    table["y"] = np.where((table["a"] > 0) == (table.index < 1000), "yes", "no")
    model, result = run_table(table, tmp_path)
    assert "sorted" not in result.stderr
    assert model.predict_one({"a": 1.0, "season": 0.0}) == "no"


@pytest.mark.parametrize("key", ["city", "date"])
def test_long_table_selects_a_regressor(tmp_path, key):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"city": f"city {city}", "date": 2000 + month / 12, "y": 50.0 * city + month + rng.normal()}
        for city in range(5)
        for month in range(40)
    )
    _, result = run_table(table.sort_values(key, kind="stable"), tmp_path)
    assert json.loads(result.stdout)["model"] == "autosvr"


@pytest.mark.parametrize("outlier_index", [0, 3, 300])
def test_outlier_target_has_no_lasting_effect(outlier_index):
    table = make_table(800, False)
    rows = table.drop(columns="y").to_dict("records")
    errors = []
    for targets in (table["y"], table["y"].mask(table.index == outlier_index, 1e6)):
        model = AutoSVR()
        for x, y in zip(rows, targets, strict=True):
            model.learn_one(x, y)
        errors.append(measure_loss(model, False))
    assert errors[1] < 1.1 * errors[0]


@pytest.mark.parametrize("erases_first", [False, True])
def test_relabel_recovers_from_inverted_labels(erases_first):
    table, queries = make_table(900, True), make_table(1500, True, seed=1)
    rows = table.drop(columns="y").to_dict("records")
    labels = (table["y"] == "yes").tolist()
    reference, corrected = AutoSVC(), AutoSVC()
    for index, (x, y) in enumerate(zip(rows, labels, strict=True)):
        reference.learn_one(x, y)
        corrected.learn_one(x, y != (index >= 650))
    assert not erases_first or corrected.forget(0)
    assert all(corrected.relabel(index, labels[index]) for index in range(650, 900))
    expected, actual = (
        model.predict_proba_many(queries.drop(columns="y"))[True] for model in (reference, corrected)
    )
    assert roc_auc_score(queries["y"], actual) > roc_auc_score(queries["y"], expected) - 0.01
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.04)
    assert corrected.n_samples == 900 - erases_first
