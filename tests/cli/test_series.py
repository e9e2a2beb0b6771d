"""The commands on a long table of several series."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import streamsvm
from streamsvm import AutoForecaster
from streamsvm.streaming.consuming import Message, consume
from tests.models.forecaster.test_commands import invoke_cli, run_command

LEVELS = {"007": 60, "7": 400, "=1+1": 4000}
DAYS = pd.date_range("2024-01-01", periods=44)


def make_table():
    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product([DAYS, LEVELS], names=["day", "store"]).to_frame(index=False)
    table["promotion"] = (rng.random(len(table)) < 0.25).astype(int)
    factors = (1 + 0.5 * table["promotion"]) * rng.normal(1, 0.03, len(table))
    return table.assign(sales=(table["store"].map(LEVELS) * factors).round(2))


TABLE = make_table()
HISTORY, FUTURE = TABLE[:120], TABLE[120:]


def read_csv(text):
    return pd.read_csv(io.StringIO(text), dtype={"store": str})


def write_csv(table, path):
    table.to_csv(path, index=False)
    return path


def run_json(command, table, directory, *options):
    path = write_csv(table, directory / "table.csv")
    return json.loads(run_command(command, path, "--target", "sales", "--json", *options))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return the result, the checkpoint and the predictions of `run` on the history, newest row first."""
    directory = tmp_path_factory.mktemp("series")
    checkpoint, predictions = directory / "model.svm", directory / "predictions.csv"
    result = run_json(
        "run", HISTORY[::-1], directory, "--checkpoint", checkpoint, "--predictions", predictions
    )
    return result, checkpoint, pd.read_csv(predictions)


def test_run_reports_keys_and_baselines_of_each_series(trained):
    result, checkpoint, predictions = trained
    assert (result["model"], result["by"], result["columns"]["store"]) == ("autoforecaster", ["store"], "key")
    assert result["selection"].startswith("'day' and 'store' identify each row of 3 series")
    sales = HISTORY.groupby("store")["sales"]
    assert result["no_change_mae"] == pytest.approx((HISTORY["sales"] - sales.shift().fillna(0)).abs().mean())
    means = sales.transform(lambda values: values.expanding().mean().shift().fillna(0))
    assert result["mean_mae"] == pytest.approx((HISTORY["sales"] - means).abs().mean())
    assert predictions["target"].tolist() == HISTORY["sales"][::-1].tolist()
    assert result["mae"] == pytest.approx((predictions["prediction"] - predictions["target"]).abs().mean())
    assert json.loads(run_command("inspect", checkpoint, "--json"))["by"] == ["store"]


def test_run_predictions_are_independent_of_other_series_on_same_day(tmp_path):
    predictions = []
    for factor in (1, 3):
        table = HISTORY[:75].copy()
        table.loc[72:73, "sales"] *= factor
        run_json("run", table, tmp_path, "--predictions", tmp_path / "predictions.csv")
        predictions.append(pd.read_csv(tmp_path / "predictions.csv").drop(columns="target"))
    pd.testing.assert_frame_equal(*predictions)


def test_predict_gives_each_key_and_date_its_forecast_in_any_row_order(trained, tmp_path):
    future = FUTURE.drop(columns="sales")
    expected = read_csv(run_command("predict", trained[1], write_csv(future, tmp_path / "future.csv")))
    expected.index = future.index
    assert expected["prediction"].tolist() == pytest.approx(FUTURE["sales"].tolist(), rel=0.2)
    widths = (expected["high"] - expected["low"]).groupby(future["store"]).mean()
    assert widths["=1+1"] > 10 * widths["007"] > 0
    shuffled = future.sample(frac=1, random_state=0)
    actual = read_csv(run_command("predict", trained[1], write_csv(shuffled, tmp_path / "future.csv")))
    columns = ["prediction", "low", "high"]
    np.testing.assert_allclose(actual[columns], expected.loc[shuffled.index, columns], rtol=1e-6)


def test_predict_rejects_past_row_and_warns_about_unknown_key(trained, tmp_path):
    result = invoke_cli("predict", trained[1], write_csv(HISTORY[-1:], tmp_path / "past.csv"))
    assert "in column 'day' is not after the last row" in result.stderr
    result = invoke_cli("predict", trained[1], write_csv(FUTURE.assign(store="07"), tmp_path / "new.csv"))
    assert result.exit_code == 0
    assert "no sample of the series '07'" in result.stderr


def test_forecast_matches_forecast_many(trained, tmp_path):
    features = write_csv(FUTURE.drop(columns="sales"), tmp_path / "plan.csv")
    output = tmp_path / "forecast.csv"
    run_command(
        "forecast", trained[1], "--horizon", 4, "--level", 0.5, "--features", features, "--output", output
    )
    actual = read_csv(output.read_text())
    expected = pd.DataFrame(streamsvm.load(trained[1]).forecast_many(4, FUTURE.drop(columns="sales"), 0.5))
    assert list(actual) == ["store", "day", "prediction", "low", "high"]
    assert actual["store"].tolist() == expected["store"].replace("=1+1", "'=1+1").tolist()
    assert actual["day"].tolist() == 3 * DAYS[40:].strftime("%Y-%m-%d").tolist()
    np.testing.assert_allclose(actual.iloc[:, 2:], expected.iloc[:, 2:])


def test_forecast_names_time_column_and_reads_partial_features(tmp_path):
    checkpoint = tmp_path / "model.svm"
    run_json("fit", HISTORY, tmp_path, "--time", "day", "--holdout", 0, "--checkpoint", checkpoint)
    features = write_csv(FUTURE[["store", "day"]], tmp_path / "plan.csv")
    for options in ([], ["--features", features]):
        forecasts = read_csv(run_command("forecast", checkpoint, "--horizon", 4, *options))
        assert forecasts["day"].tolist() == 3 * DAYS[40:].strftime("%Y-%m-%d").tolist()


def test_forecast_reads_checkpoint_from_python(tmp_path):
    model = AutoForecaster(by="store")
    model.learn_many(HISTORY["sales"], HISTORY[["store", "day"]])
    streamsvm.save(model, tmp_path / "model.svm")
    forecasts = read_csv(run_command("forecast", tmp_path / "model.svm", "--horizon", 1))
    predictions = read_csv(
        run_command("predict", tmp_path / "model.svm", write_csv(FUTURE[:2], tmp_path / "future.csv"))
    )
    expected = forecasts.set_index("store").loc[["007", "7"], "prediction"]
    assert predictions["prediction"].tolist() == pytest.approx(expected.tolist())


def test_numeric_time_of_given_keys_orders_forecasts(tmp_path):
    table = HISTORY.assign(year=1980 + HISTORY.index // 3).drop(columns="day")
    run_json(
        "fit", table[::-1], tmp_path, "--by", "store", "--holdout", 0, "--checkpoint", tmp_path / "m.svm"
    )
    forecasts = read_csv(run_command("forecast", tmp_path / "m.svm", "--horizon", 2))
    assert forecasts["year"].tolist() == 3 * [2020, 2021]


def test_predict_orders_rows_by_date_and_hour(tmp_path):
    steps = np.arange(66)
    table = pd.DataFrame({"day": DAYS[steps // 6], "hour": 4 * (steps % 6), "sales": steps + steps % 6 * 9.5})
    run_json("fit", table[:56], tmp_path, "--holdout", 0, "--checkpoint", tmp_path / "m.svm")
    expected, actual = (
        read_csv(run_command("predict", tmp_path / "m.svm", write_csv(rows, tmp_path / "future.csv")))
        for rows in (table[56:], table[56:][::-1])
    )
    assert actual["prediction"][::-1].tolist() == expected["prediction"].tolist()
    result = invoke_cli("predict", tmp_path / "m.svm", write_csv(table[55:], tmp_path / "past.csv"))
    assert "line 2: " in result.stderr


def test_run_from_checkpoint_continues_each_series(trained, tmp_path):
    result = run_json("run", FUTURE[::-1], tmp_path, "--from", trained[1])
    assert result["n_samples"] == len(TABLE)
    assert result["no_change_mae"] == pytest.approx(TABLE.groupby("store")["sales"].diff()[120:].abs().mean())


def test_fit_holds_out_last_steps_of_each_series(tmp_path):
    table = HISTORY[(HISTORY["store"] != "7") | (HISTORY["day"] < DAYS[20])]
    result = run_json("fit", table.sample(frac=1, random_state=0), tmp_path, "--by", "store")
    changes = table.groupby("store")["sales"].diff().abs()
    held_out = changes[table.groupby("store")["day"].rank(pct=True) > 0.8]
    assert (result["holdout"], result["held_out_rows"]) == ("last rows", 8 + 8 + 4)
    assert result["no_change_mae"] == pytest.approx(held_out.mean())


def test_fit_gives_detector_keys_and_holds_out_last_rows(tmp_path):
    path = write_csv(HISTORY[:30][::-1], tmp_path / "table.csv")
    result = json.loads(run_command("fit", path, "--model", "autodetector", "--json"))
    assert (result["by"], result["holdout"], result["held_out_rows"]) == (["store"], "last rows", 6)


def test_compare_scores_no_change_baseline_of_each_series(tmp_path):
    result = run_json("compare", HISTORY[::-1], tmp_path, "--baseline", "none", "--refit-every", 50)
    changes = HISTORY.groupby("store")["sales"].diff().abs()
    assert result["by"] == ["store"]
    assert result["outcomes"]["no change"]["score"] == pytest.approx(changes[result["warm_up"] :].mean())
    assert result["outcomes"]["batch refit"]["score"] < 2 * changes.mean()


def test_intervals_of_nonnegative_series_are_nonnegative(tmp_path):
    sales = np.random.default_rng(0).poisson(np.array([40, 45, 50, 55, 70, 0, 0])[DAYS.day_of_week])
    table = pd.DataFrame({"day": DAYS, "sales": sales})
    run_json(
        "run", table, tmp_path, "--predictions", tmp_path / "predictions.csv", "--model", "autoforecaster"
    )
    assert pd.read_csv(tmp_path / "predictions.csv")["low"].min() >= 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--by", "shop"], "--by: there is no column 'shop'"),
        (["fit", "--by", "store", "--model", "autosvr"], "--by applies to autoforecaster and autodetector"),
        (["run", "--by", "store", "--id", "store"], "given to both --id and --by"),
        (["run", "--by", "store,"], "expected column names"),
        (["run", "--by", "promotion", "--target", "store"], "--by needs a numeric target"),
        (["compare", "--by", "store", "--solvers"], "excludes --solvers"),
    ],
)
def test_invalid_by_is_reported(tmp_path, arguments, message):
    command, *options = arguments
    result = invoke_cli(command, write_csv(HISTORY, tmp_path / "table.csv"), "--target", "sales", *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_forecast_rejects_other_models(tmp_path):
    streamsvm.save(streamsvm.SVR(), tmp_path / "model.svm")
    assert "needs an autoforecaster" in invoke_cli("forecast", tmp_path / "model.svm", "--horizon", 1).stderr


def make_messages(table):
    """Return an event for each row of `table`, with its label after the next day's event of its store."""
    records = table.assign(day=table["day"].dt.strftime("%Y-%m-%d"), id=table.index).to_dict("records")
    labels = [{"id": record["id"], "sales": record.pop("sales")} for record in records]
    pairs = zip(records[3:], labels, strict=False)
    return [*records[:3], *(message for pair in pairs for message in pair), *labels[-3:]]


def test_consumer_with_keys_and_delayed_labels_resumes_exactly(tmp_path):
    messages = [Message(value, offset) for offset, value in enumerate(make_messages(HISTORY[:75]))]
    expected, actual = [], []
    options = {"target": "sales", "id": "id"}
    reference = consume(messages, AutoForecaster(by="store"), on_output=expected.append, **options)
    for end in (110, None):
        processor = consume(
            messages[:end],
            AutoForecaster(by="store"),
            checkpoint=tmp_path / "state.svm",
            on_output=actual.append,
            **options,
        )
    pd.testing.assert_frame_equal(pd.DataFrame(actual), pd.DataFrame(expected), rtol=1e-4)
    assert processor.summary()["mae"] == pytest.approx(reference.summary()["mae"], rel=1e-4)
    assert processor.summary()["no_change_mae"] == reference.summary()["no_change_mae"]
    assert [reply["prediction"] for reply in actual[-3:]] == pytest.approx(
        list(HISTORY["sales"][72:75]), rel=0.5
    )
    assert {row["store"] for row in processor.model.forecast_many(1)} == set(LEVELS)


def test_consumer_state_is_independent_of_erased_series():
    def consume_and_erase(store, sales):
        extra_event = {"id": "x", "store": store, "day": "2024-01-11", "promotion": 0, "sales": sales}
        messages = [*make_messages(HISTORY[:30]), extra_event, {"_op": "forget", "id": "x"}]
        processor = consume(messages, AutoForecaster(by="store"), target="sales", id="id")
        processor.rebuild_derived_state()
        return processor.evaluator.to_state()

    state = consume_and_erase("secret", 987.0)
    assert state == consume_and_erase("7", 1.0)
    assert {key[0]: last for key, last, *_ in state["scores"]["series"]} == dict(
        HISTORY[27:30][["store", "sales"]].itertuples(index=False)
    )
