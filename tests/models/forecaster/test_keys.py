"""Tests of a forecaster of several series, and of `forecast_many`."""

import datetime
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

from streamsvm import AutoForecaster, FeatureWarning, InvalidSampleError
from streamsvm.models.forecaster.refit import SeriesRefitter
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
    round_trip_pickle,
    serialize_checkpoint,
)
from tests.models.forecaster.series import FIRST_DAY, make_trained_forecaster

LEVELS = {"north": 60.0, "south": 4000.0, "west": 300.0, "east": 15.0}
WEEKLY_FACTORS = np.array([0.8, 0.9, 0.9, 1.0, 1.3, 1.6, 0.5])


def make_store_table(n_days, levels=LEVELS, seed=0):
    """Return daily sales with a shared weekly season, promotions of 50% and 3% noise, sorted by day."""
    rng = np.random.default_rng(seed)
    days = pd.date_range(FIRST_DAY, periods=n_days)
    table = pd.MultiIndex.from_product([days, levels], names=["day", "store"]).to_frame(index=False)
    table["promotion"] = (rng.random(len(table)) < 0.15).astype(int)
    expected = (
        table.store.map(levels) * WEEKLY_FACTORS[table.day.dt.day_of_week] * (1 + 0.5 * table.promotion)
    )
    return table.assign(sales=expected * rng.normal(1, 0.03, len(table)))


def fit_table(table, **params):
    model = AutoForecaster(by="store", **params)
    model.learn_many(table.sales, table.drop(columns="sales"))
    return model


def stream_table(model, table):
    return make_trained_forecaster(table.sales, table.drop(columns="sales").to_dict("records"), model)


def compute_relative_error(forecasts, future):
    merged = pd.DataFrame(forecasts).merge(future, on=["store", "day"], validate="1:1")
    assert len(merged) == len(future)
    return (merged.prediction / merged.sales - 1).abs().mean()


TABLE = make_store_table(49)
HISTORY, FUTURE = TABLE[:140], TABLE[140:]
KNOWN_FEATURES = FUTURE.drop(columns="sales")


@pytest.fixture(scope="module")
def model():
    return fit_table(HISTORY)


def test_forecast_many_gives_each_series_its_level_season_and_known_effects(model):
    forecasts = model.forecast_many(14, KNOWN_FEATURES.sample(frac=1, random_state=0))
    assert list(forecasts.columns) == ["store", "day", "prediction", "low", "high"]
    assert forecasts.day.dtype == HISTORY.day.dtype
    assert compute_relative_error(forecasts, FUTURE) < 0.04
    assert compute_relative_error(model.forecast_many(14), FUTURE) > 0.06
    assert (model.seasons, model.time_index, model.columns["store"]) == ((7,), "day", "key")


def test_forecasts_do_not_depend_on_row_order(model):
    expected = model.forecast_many(14, KNOWN_FEATURES).prediction.to_numpy()
    shuffled = fit_table(HISTORY.sample(frac=1, random_state=0))
    assert shuffled.forecast_many(14, KNOWN_FEATURES).prediction.to_numpy() == pytest.approx(
        expected,
        rel=0.05,  # About the noise of the data. The SVR's tuning draws its samples by arrival.
    )


def test_all_interfaces_give_the_same_forecast(model):
    expected = (
        model.forecast_many(14, KNOWN_FEATURES).sort_values(["day", "store"]).set_index(["day", "store"])
    )
    expected = expected.loc[list(zip(FUTURE.day, FUTURE.store, strict=True))].to_numpy()
    rows = KNOWN_FEATURES.to_dict("records")
    assert model.forecast(len(rows), rows) == pytest.approx(expected[:, 0])
    view = round_trip_checkpoint(model).row_by_row()
    assert np.array([view.predict_interval_one(x) for x in rows]) == pytest.approx(expected)
    explanation = model.explain_one(rows[1])
    assert explanation.baseline + sum(explanation.values()) == pytest.approx(expected[1, 0])


def test_new_series_gains_season_and_effects_from_the_others(model):
    table = make_store_table(42, {"new": 1000.0}, seed=1)
    shared = stream_table(round_trip_pickle(model), table[32:35])
    forecasts = shared.forecast_many(7, table[35:].drop(columns="sales"))
    assert compute_relative_error(forecasts, table[35:]) < 0.1
    assert (table.sales[32:35].mean() / table.sales[35:] - 1).abs().mean() > 0.25


def test_streamed_model_continues_identically_after_a_checkpoint():
    model = stream_table(AutoForecaster(by=["store"]), HISTORY[:110])
    copy = round_trip_checkpoint(model)
    assert copy.by == ["store"]
    first, second = (
        stream_table(each, HISTORY[110:]).forecast_many(14, KNOWN_FEATURES) for each in (model, copy)
    )
    assert first.prediction.to_numpy() == pytest.approx(second.prediction.to_numpy(), rel=1e-4)
    assert compute_relative_error(first, FUTURE) < 0.05


def test_idle_series_leaves_with_its_samples():
    model = fit_table(HISTORY[:24], window=24)
    stream_table(model, HISTORY[24:56].query("store != 'south'"))
    assert set(model.forecast_many(1).store) == {"north", "west", "east"}
    assert b"south" not in serialize_checkpoint(model)


def test_small_window_keeps_the_latest_steps_of_every_series():
    model = fit_table(HISTORY.sort_values("store", kind="stable"), window=60)
    expected = fit_table(HISTORY[-60:]).forecast_many(3).prediction.to_numpy()
    assert model.n_samples == 60
    # The samples arrive in another order, and the tuning amplifies the different rounding errors.
    assert model.forecast_many(3).prediction.to_numpy() == pytest.approx(expected, rel=0.05)


def test_forecaster_is_independent_of_erased_sample_and_its_key():
    def train_and_erase(store, sales):
        model = fit_table(HISTORY[:60])
        model.learn_one(
            sales, {"day": FIRST_DAY + datetime.timedelta(3), "store": store, "promotion": 1}, id="x"
        )
        assert stream_table(model, HISTORY[60:80]).forget("x")
        return model

    first, second = train_and_erase("secret", 1e6), train_and_erase("north", 3.0)
    assert b"secret" not in serialize_checkpoint(first)
    assert_checkpoints_equivalent(first, second)
    pd.testing.assert_frame_equal(first.forecast_many(3), second.forecast_many(3))


@pytest.mark.parametrize("store", ["north", "new"])
def test_failed_update_leaves_all_series_unchanged(model, monkeypatch, store):
    model = round_trip_pickle(model)
    expected = model.forecast_many(2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SeriesRefitter, "refit_series", lambda *arguments: 1 / 0)
        model.learn_one(1e6, {"day": FIRST_DAY, "store": store, "promotion": 0})
    pd.testing.assert_frame_equal(model.forecast_many(2), expected)


def test_series_without_dates_keep_their_phase_across_missing_targets():
    pattern = [5.0, 20.0, 9.0, 40.0]
    rows = [
        (None if (key, step) == (7, 30) else key * pattern[step % 4], {"id": key})
        for step in range(41)
        for key in (7, 2.0)
    ]
    model = AutoForecaster(by="id")
    model.learn_many(*map(list, zip(*rows[:50], strict=True)))
    forecasts = make_trained_forecaster(*zip(*rows[50:], strict=True), model).forecast_many(2)
    assert [(row["id"], row["step"]) for row in forecasts] == [(2, 1), (2, 2), (7, 1), (7, 2)]
    assert [row["prediction"] for row in forecasts] == pytest.approx([40, 18, 140, 63], rel=0.02)
    assert model.forecast(1, [{"id": "7"}]) == [forecasts[2]["prediction"]]


def test_intervals_scale_with_the_series_widen_and_cover():
    rng = np.random.default_rng(0)
    scales = np.geomspace(0.01, 100, 40)
    walks = rng.normal(size=(40, 52)).cumsum(axis=1) * scales[:, None]
    model = AutoForecaster(by=0)
    model.learn_many(walks[:, :40].ravel(), np.repeat(np.arange(40), 40)[:, None])
    low, high = (
        np.reshape([row[name] for row in model.forecast_many(12)], (40, 12)) for name in ("low", "high")
    )
    assert 0.82 < ((low <= walks[:, 40:]) & (walks[:, 40:] <= high)).mean() < 0.97
    expected_widths = 2 * 1.645 * scales[:, None] * np.sqrt(np.arange(1, 13))
    assert np.median((high - low) / expected_widths, axis=0) == pytest.approx(np.ones(12), abs=0.35)


def test_forecast_many_keeps_the_library_and_the_type_of_the_times():
    months = [datetime.date(2020 + month // 12, month % 12 + 1, 1) for month in range(10)]
    model = AutoForecaster()
    model.learn_many(np.arange(8.0), pl.DataFrame({"month": months[:8]}))
    assert round_trip_checkpoint(model).forecast_many(2)["month"].to_list() == months[8:]

    hours = pd.date_range("2024-03-30 12:00", periods=18, freq="h", tz=zoneinfo.ZoneInfo("Europe/Paris"))
    model = AutoForecaster()
    model.learn_many(np.arange(12.0), pd.DataFrame({"hour": hours[:12]}))
    pd.testing.assert_series_equal(model.forecast_many(6).hour, pd.Series(hours[12:], name="hour"))

    model = AutoForecaster(time_feature="year")
    model.learn_many(np.arange(8.0), [{"year": year} for year in range(2007, 1999, -1)])
    assert [row["year"] for row in model.forecast_many(2)] == [2008, 2009]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.forecast(3), "use forecast_many"),
        (lambda model: model.forecast_many(3, level=90), "level must be .* not 90"),
        (lambda model: model.forecast_many(3, [{"store": "mars"}]), "unknown series.*mars"),
        (lambda model: model.forecast_many(3, [{"promo": 1}]), "not learned.*promo"),
        (lambda model: model.forecast_many(3, [{"day": "2021-02-08 12:00"}]), "between the steps"),
        (
            lambda model: model.learn_many([1.0], pd.DataFrame({"day": [FIRST_DAY], "promotion": [0]})),
            "'store'",
        ),
        (lambda model: model.mutate({"by": "day"}), "by cannot change"),
        (lambda model: AutoForecaster(by=["store", "store"]), "by must be"),
    ],
)
def test_invalid_argument_is_named(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


def test_row_without_key_is_rejected(model):
    with pytest.raises(InvalidSampleError, match="'store' identifies the series"):
        model.learn_one(1.0, {"day": FIRST_DAY, "store": None})
    assert model.n_samples == len(HISTORY)


def test_long_table_without_by_warns():
    with pytest.warns(FeatureWarning, match=r"give by=\['store'\]"):
        AutoForecaster().learn_many(HISTORY.sales[:12], HISTORY[:12].drop(columns="sales"))
