"""Raw rows in Python, for a model that a command trained. The oracle is the `predict` command."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import streamsvm
from tests.cli.test_cli import invoke_command, read_csv_column
from tests.guarantees.checkpoints import round_trip_checkpoint

ROW_COUNT = 260  # A frame of this size is split into numeric and other columns.


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_raw_table(date_format):
    rng = np.random.default_rng(0)
    days = rng.integers(900, size=ROW_COUNT)
    prices = rng.uniform(0, 3000, ROW_COUNT)
    return pd.DataFrame(
        {
            "code": [f"c{index}" for index in range(ROW_COUNT)],
            "day": (pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")).strftime(date_format),
            "ship_date": 44000 + days,
            " price": [f"{price:.2f}".replace(".", ",") if price > 200 else "-" for price in prices],
            "mass": [f"{mass} kg" for mass in rng.integers(30, size=ROW_COUNT)],
            "age": rng.choice([-999, 20, 30, 40], ROW_COUNT),
            "zip": rng.choice([10115.0, 20095.0, np.nan], ROW_COUNT),
            "shop": rng.choice([" north", "south ", "unknown"], ROW_COUNT),
            "paid": rng.choice(["TRUE", "false", "-"], ROW_COUNT),
            "size": rng.normal(size=ROW_COUNT).round(),
            "refund": 0,
            "target": (days / 300 + prices / 1000).round(2),
        }
    ).astype({"size": int})


def train_and_predict(command, source, *options, model_name="svr"):
    result = invoke_command(
        command, source, "--target", "target", "--model", model_name, "--checkpoint", "m.svm", *options
    )
    assert result.exit_code == 0, result.stderr
    result = invoke_command("predict", "m.svm", source)
    assert result.exit_code == 0, result.stderr
    return streamsvm.load("m.svm"), list(map(float, read_csv_column(result.stdout, "prediction")))


def train_on_raw_table(command="fit", date_format="%d/%m/%Y"):
    make_raw_table(date_format).to_csv("t.csv", sep=";", decimal=",")
    options = ["--id", "code", "--missing", "-999", "--missing", "unknown", "--categorical", "zip"]
    model, expected = train_and_predict(command, "t.csv", *options, "--param", "standardize=true")
    frame = pd.read_csv("t.csv", sep=";", dtype={"zip": str, "target": str})
    return model, frame, expected


@pytest.mark.parametrize(("command", "date_format"), [("fit", "%m/%d/%Y"), ("run", "%d.%m.%Y")])
def test_loaded_model_predicts_raw_rows_as_predict_command(command, date_format):
    model, frame, expected = train_on_raw_table(command, date_format)
    polars_frame = pl.read_csv("t.csv", separator=";")
    for restored_model in (model, round_trip_checkpoint(model), pickle.loads(pickle.dumps(model))):
        for X in (frame, frame[:30], polars_frame, frame[:30].to_dict("records")):
            assert list(restored_model.predict_many(X)) == pytest.approx(expected[: len(X)])
        assert restored_model.predict_one(frame.iloc[3]) == pytest.approx(expected[3])


def test_loaded_model_learns_raw_rows_and_accepts_zero_column_after_erasure():
    model, frame, _ = train_on_raw_table()
    expected_columns = model.columns
    model.learn_many(frame[:5], [1.0] * 5)
    model.learn_one(frame.iloc[5].to_dict(), 1.0)
    assert model.columns == expected_columns
    model = streamsvm.load("m.svm")
    assert model.forget("c0")
    assert len(round_trip_checkpoint(model).predict_many(frame.assign(refund=2.5))) == ROW_COUNT


def test_loaded_model_rejects_invalid_cell_unless_kinds_changes():
    model, frame, _ = train_on_raw_table()
    x = frame.iloc[0].to_dict() | {"day": "12/31/2020"}
    with pytest.raises(streamsvm.InvalidSampleError, match="'12/31/2020' is not day-first"):
        model.learn_one(x, 1.0)
    assert model.n_samples == ROW_COUNT
    model.kinds = {**model.kinds, "day": "month-first"}
    model.learn_one(x, 1.0)


def test_loaded_model_flattens_objects_and_pickle_omits_erased_field(tmp_path):
    rows = [
        {"box": {"width": index % 7, "day": f"{index + 1}/1/2020"}, "target": index / 7}
        for index in range(30)
    ]
    rows[0]["secret"] = 5
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    model, expected = train_and_predict("fit", "t.jsonl")
    assert list(model.predict_many(rows)) == pytest.approx(expected)
    assert list(model.predict_many(pd.DataFrame(rows[1:]))) == pytest.approx(expected[1:])
    assert model.forget(0)
    assert b"secret" not in pickle.dumps(model)


def test_loaded_forecaster_reads_raw_dates():
    days = pd.date_range("2020-01-01", periods=63)
    table = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "target": 10.5 + days.day_of_week})
    table[:60].to_csv("t.csv", index=False)
    options = ["--target", "target", "--model", "autoforecaster", "--holdout", "0", "--checkpoint", "m.svm"]
    assert invoke_command("fit", "t.csv", *options).exit_code == 0
    future_rows = table[61:].drop(columns="target")
    result = invoke_command("predict", "m.svm", "-", input=future_rows.to_csv(index=False))
    expected = list(map(float, read_csv_column(result.stdout, "prediction")))
    assert streamsvm.load("m.svm").forecast(2, future_rows) == pytest.approx(expected)
