"""Tests of the forecaster through the command line and the consumer."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import streamsvm
from streamsvm import AutoForecaster
from streamsvm.cli import main
from streamsvm.streaming.consuming import consume
from tests.models.forecaster.series import compute_mae, make_daily_sales

YS, XS = make_daily_sales(214)
TABLE = pd.DataFrame(XS).assign(sales=YS)


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def run_command(*arguments):
    """Run a command, assert that it succeeds, and return its standard output."""
    result = invoke_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_on_table(table, directory, *options):
    table.to_csv(directory / "table.csv", index=False)
    return json.loads(run_command("run", directory / "table.csv", "--target", "sales", "--json", *options))


def test_run_selects_forecaster_for_series_and_accepts_autosvr_parameters(tmp_path):
    result = run_on_table(TABLE, tmp_path, "--param", "window=100", "--param", "tol=1e-5")
    assert (result["model"], result["n_samples"]) == ("autoforecaster", 100)
    assert result["mae"] < 0.35 * result["no_change_mae"]


def test_predict_advances_horizon_by_one_step_per_row(tmp_path):
    checkpoint = tmp_path / "model.svm"
    run_on_table(TABLE[:200], tmp_path, "--checkpoint", checkpoint)
    TABLE[200:].drop(columns="sales").to_csv(tmp_path / "future.csv", index=False)
    forecasts = pd.read_csv(io.StringIO(run_command("predict", checkpoint, tmp_path / "future.csv")))[
        "prediction"
    ]
    assert forecasts.tolist() == pytest.approx(streamsvm.load(checkpoint).forecast(14, XS[200:]))
    assert compute_mae(forecasts, YS[200:]) < 1.2
    assert json.loads(run_command("inspect", checkpoint, "--json"))["model"] == "autoforecaster"


def test_run_resumed_within_missing_targets_matches_uninterrupted_run(tmp_path):
    table = TABLE.drop(columns="day")[:140].copy()
    table.loc[98:101, "sales"] = np.nan
    run_on_table(table, tmp_path, "--checkpoint", tmp_path / "uninterrupted.svm")
    run_on_table(table[:100], tmp_path, "--checkpoint", tmp_path / "half.svm")
    run_on_table(
        table[100:], tmp_path, "--from", tmp_path / "half.svm", "--checkpoint", tmp_path / "resumed.svm"
    )
    uninterrupted, resumed = (
        streamsvm.load(tmp_path / name) for name in ("uninterrupted.svm", "resumed.svm")
    )
    assert uninterrupted.seasons == (7,)
    assert resumed.forecast(7) == pytest.approx(uninterrupted.forecast(7), abs=1e-3)


def test_delayed_targets_keep_their_position_in_series(tmp_path):
    result = run_on_table(TABLE, tmp_path, "--label-delay", 3, "--checkpoint", tmp_path / "model.svm")
    assert streamsvm.load(tmp_path / "model.svm").held_ids() == list(range(214))
    assert result["mae"] < 0.8 * result["no_change_mae"]


def test_row_by_row_explain_one_explains_latest_forecast():
    model = AutoForecaster()
    model.learn_many(YS[:100], XS[:100])
    view = model.row_by_row()
    for x in XS[100:103]:
        forecast = view.predict_one(x)
        assert view.explain_one(x).value == pytest.approx(forecast)


def test_consumer_state_is_independent_of_erased_target(tmp_path):
    def consume_and_erase(target):
        rows = [{"id": f"day {day}", "price": XS[day]["price"], "sales": YS[day]} for day in range(60)]
        rows[58]["sales"] = target
        path = tmp_path / f"{target}.svm"
        messages = map(json.dumps, [*rows, {"_op": "forget", "id": "day 58"}])
        processor = consume(messages, AutoForecaster(), target="sales", id="id", checkpoint=path)
        return processor.evaluator.to_state(), streamsvm.load(path).forecast(3)

    first_scores, first_forecasts = consume_and_erase(987.0)
    second_scores, second_forecasts = consume_and_erase(YS[58])
    assert first_scores == second_scores
    assert first_scores["scores"]["last"] == YS[59]
    assert first_forecasts == pytest.approx(second_forecasts, abs=1e-4)


@pytest.mark.parametrize(("columns", "options"), [(["sales"], []), (["day", "sales"], ["--time", "day"])])
def test_run_accepts_series_without_features(tmp_path, columns, options):
    checkpoint = tmp_path / "model.svm"
    result = run_on_table(TABLE[columns][:100], tmp_path, *options, "--checkpoint", checkpoint)
    assert result["model"] == "autoforecaster"
    TABLE[columns][100:107].to_csv(tmp_path / "future.csv", index=False)
    output = pd.read_csv(io.StringIO(run_command("predict", checkpoint, tmp_path / "future.csv")))
    assert output["prediction"].tolist() == pytest.approx(streamsvm.load(checkpoint).forecast(7))
    arguments = ["run", str(tmp_path / "table.csv"), "--target", "sales", "--model", "svr", *options]
    assert "no column left" in CliRunner().invoke(main, arguments).stderr


def test_previously_forecast_date_keeps_its_position_in_series(tmp_path):
    future = TABLE[100:110].assign(sales=np.nan)
    future.to_csv(tmp_path / "future.csv", index=False)
    forecasts = []
    for table in (TABLE[:100], pd.concat([TABLE[:100], future])):
        run_on_table(table, tmp_path, "--checkpoint", tmp_path / "model.svm")
        output = run_command("predict", tmp_path / "model.svm", tmp_path / "future.csv")
        forecasts.append(pd.read_csv(io.StringIO(output))["prediction"].tolist())
    assert forecasts[1] == pytest.approx(forecasts[0], abs=1e-3)


@pytest.mark.parametrize("options", [[], ["--time", "day"]])
def test_run_learns_reverse_chronological_series_in_time_order(tmp_path, options):
    predictions = []
    for table in (TABLE[:50], TABLE[:50][::-1]):
        result = run_on_table(table, tmp_path, *options, "--predictions", tmp_path / "predictions.csv")
        predictions.append(pd.read_csv(tmp_path / "predictions.csv"))
    assert result["selection"].endswith("the rows are sorted by time")
    assert predictions[1]["line"].tolist() == list(range(2, 52))
    assert predictions[1]["prediction"][::-1].tolist() == predictions[0]["prediction"].tolist()


STEPS = np.arange(240)
DAYS = pd.date_range("2024-01-01", periods=240)
IRREGULAR_TIMES = np.random.default_rng(1).exponential(size=240).cumsum()


@pytest.mark.parametrize(
    ("days", "options"),
    [
        (DAYS[:40], []),
        (DAYS[:40], ["--time", "day"]),
        (STEPS[:40], ["--time", "day"]),
        (DAYS[0] + pd.to_timedelta(IRREGULAR_TIMES[:40], "D").round("s"), []),
    ],
)
def test_past_timestamp_is_error_in_predict_and_warning_in_run(days, options, tmp_path):
    checkpoint = tmp_path / "model.svm"
    table = TABLE[:40].assign(day=days)
    run_on_table(table[:30], tmp_path, "--model", "autoforecaster", "--checkpoint", checkpoint, *options)
    table[29:].to_csv(tmp_path / "overlap.csv", index=False)
    table[30:].to_csv(tmp_path / "future.csv", index=False)

    rejected = invoke_cli("predict", checkpoint, tmp_path / "overlap.csv")
    assert rejected.exit_code != 0
    assert "in column 'day' is not after the last row" in rejected.stderr
    skipped = run_command("predict", checkpoint, tmp_path / "overlap.csv", "--skip-bad-rows")
    future = run_command("predict", checkpoint, tmp_path / "future.csv")
    assert pd.read_csv(io.StringIO(skipped))["prediction"].equals(
        pd.read_csv(io.StringIO(future))["prediction"]
    )

    for name in ("overlap.csv", "future.csv"):
        resumed = invoke_cli("run", tmp_path / name, "--from", checkpoint)
        assert resumed.exit_code == 0
        assert ("is not after" in resumed.stderr) == (name == "overlap.csv")


def test_predict_accepts_last_date_when_dates_repeat(tmp_path):
    checkpoint = tmp_path / "model.svm"
    table = TABLE[:40].assign(day=DAYS[STEPS[:40] // 4])
    run_on_table(table[:30], tmp_path, "--model", "autoforecaster", "--checkpoint", checkpoint)
    table[30:].to_csv(tmp_path / "future.csv", index=False)
    run_command("predict", checkpoint, tmp_path / "future.csv")
    assert "is not after" in invoke_cli("predict", checkpoint, tmp_path / "table.csv").stderr
