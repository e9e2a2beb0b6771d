"""Tests of the structure that the forecaster detects in a series, and of its accuracy."""

import datetime
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from river import datasets, evaluate, metrics, time_series
from scipy.signal import lfilter

from streamsvm import AutoForecaster
from streamsvm.models.forecaster.extrapolation import extrapolate_features
from streamsvm.models.forecaster.lags import N_RECENT_LAGS, compute_lags
from streamsvm.models.forecaster.seasons import find_seasons
from tests.models.forecaster.series import (
    WEEKLY_PATTERN,
    compute_mae,
    make_daily_sales,
    make_trained_forecaster,
)


@pytest.fixture(scope="module")
def sales_forecaster():
    """Return a forecaster trained on 300 days of sales, and the targets and features of the next 28 days."""
    ys, xs = make_daily_sales(328)
    return make_trained_forecaster(ys[:300], xs[:300]), ys[300:], xs[300:]


def train_on_batch(ys, xs=None):
    model = AutoForecaster()
    model.learn_many(ys, xs)
    return model


def test_forecast_captures_trend_season_and_exogenous_feature(sales_forecaster):
    model, ys, xs = sales_forecaster
    assert model.seasons == (7,)
    assert compute_mae(model.forecast(28, xs), ys) < 1.2
    assert model.certificate().kkt_violation <= 1e-6


def test_forecast_without_xs_extrapolates_dates_and_repeats_other_features(sales_forecaster):
    model, _, xs = sales_forecaster
    last_row = make_daily_sales(328)[1][299]
    expected = model.forecast(10, [last_row | {"day": x["day"]} for x in xs[:10]])
    assert model.forecast(10) == pytest.approx(expected)
    assert model.forecast(10, [{"day": x["day"]} for x in xs[:10]]) == pytest.approx(expected)


def test_forecast_uses_seasonal_phase_of_given_date(sales_forecaster):
    model, ys, xs = sales_forecaster
    assert compute_mae([model.forecast(1, [x])[0] for x in xs[:7]], ys[:7]) < 3


def test_explanation_uses_input_features_and_sums_to_forecast(sales_forecaster):
    model, _, xs = sales_forecaster
    explanation = model.explain_one(xs[0])
    assert set(explanation) == {"day", "price", "irrelevant", "(past)", "(season)"}
    assert explanation.baseline + sum(explanation.values()) == pytest.approx(model.forecast(1, xs[:1])[0])
    cheaper = model.explain_one(xs[0] | {"price": xs[0]["price"] - 1})
    assert cheaper["price"] - explanation["price"] == pytest.approx(3, abs=0.6)
    importances = model.importances
    assert set(importances) == set(explanation)
    assert sum(importances.values()) == pytest.approx(1)
    assert importances["price"] > 10 * importances["irrelevant"]
    assert model.columns == {"day": "date", "irrelevant": "number", "price": "number"}


def test_forecaster_beats_nonseasonal_holt_winters_in_river_evaluation():
    def compute_mean_error(model):
        by_step = evaluate.evaluate(datasets.AirlinePassengers(), model, metrics.MAE(), horizon=12)
        return np.mean(by_step.get())

    assert compute_mean_error(AutoForecaster()) < 0.6 * compute_mean_error(
        time_series.HoltWinters(alpha=0.3, beta=0.1)
    )


def test_forecast_captures_multiplicative_seasonality():
    steps = np.arange(170)
    ys = (
        np.exp(0.02 * steps)
        * (20 + WEEKLY_PATTERN[steps % 7])
        * np.random.default_rng(0).normal(1, 0.01, 170)
    )
    assert train_on_batch(ys[:156]).forecast(14) == pytest.approx(ys[156:], rel=0.06)


def test_forecaster_detects_daily_and_weekly_seasons_in_hourly_data():
    hours = np.arange(1200)
    ys = np.sin(hours * np.pi / 12).clip(0) * np.where(hours % 168 < 120, 10.0, 3.0)
    model = train_on_batch(ys[:1032] + np.random.default_rng(0).normal(0, 0.1, 1032))
    assert model.seasons == (24, 168)
    assert compute_mae(model.forecast(168), ys[1032:]) < 0.35


@pytest.mark.parametrize("ar_coefficient", [0.0, 0.9, 1.0])
def test_find_seasons_finds_none_in_autoregressive_noise(ar_coefficient):
    noises = np.random.default_rng(1).normal(size=(20, 1000))
    assert sum(bool(find_seasons(lfilter([1], [1, -ar_coefficient], noise))) for noise in noises) <= 1


def test_find_seasons_detects_long_period_in_noise():
    (season,) = find_seasons(
        np.sin(np.arange(2000) * math.tau / 365) + np.random.default_rng(0).normal(size=2000)
    )
    assert season == pytest.approx(365, abs=6)


@pytest.mark.parametrize("has_dates", [False, True])
def test_missing_targets_and_skipped_days_preserve_seasonal_phase(has_dates):
    ys, xs = make_daily_sales(214)
    is_missing = np.random.default_rng(0).random(200) < 0.06
    is_missing[-2:] = True
    if has_dates:
        model = make_trained_forecaster(
            *(list(itertools.compress(values, ~is_missing)) for values in (ys, xs))
        )
    else:
        xs = [{"price": x["price"]} for x in xs]
        model = make_trained_forecaster(
            [None if missing else y for y, missing in zip(ys, is_missing, strict=False)], xs[:200]
        )
    assert model.seasons == (7,)
    assert compute_mae(model.forecast(14, xs[200:]), ys[200:]) < 2.5


def test_forecaster_adapts_to_level_shift():
    ys = np.random.default_rng(0).normal(size=330) + np.where(np.arange(330) < 300, 50.0, 500.0)
    assert make_trained_forecaster(ys[300:].tolist(), model=train_on_batch(ys[:300])).forecast(
        10
    ) == pytest.approx([500] * 10, abs=5)


@pytest.mark.parametrize("outlier", [-9999.0, 1e6, 1e90])
def test_forecast_is_robust_to_outlier_target(outlier):
    ys, xs = make_daily_sales(314)
    ys[150] = outlier
    model = train_on_batch(ys[:300], xs[:300])
    assert model.seasons == (7,)
    assert compute_mae(model.forecast(14, xs[300:]), ys[300:]) < 2.5


@pytest.mark.parametrize("level", [0.0, -3.5, 1e-30, 1e60])
@pytest.mark.parametrize("count", [1, 2, 40])
def test_forecast_of_constant_series_is_constant(level, count):
    assert make_trained_forecaster([level] * count).forecast(3) == pytest.approx(
        [level] * 3, rel=1e-6, abs=1e-40
    )


def test_empty_forecaster_forecasts_zeros():
    model = AutoForecaster()
    model.learn_one(math.nan)
    assert (model.forecast(2), model.forecast(0), model.seasons) == ([0.0, 0.0], [], ())
    assert (model.importances, model.explain_one({"a": 1.0}).value) == ({}, 0.0)


def test_forecast_of_decreasing_count_is_nonnegative():
    assert min(make_trained_forecaster(list(range(40, 0, -1))).forecast(20)) == 0.0


def test_learn_many_and_forecast_accept_data_frames():
    ys, xs = make_daily_sales(214)
    model = train_on_batch(pd.Series(ys[:200]), pd.DataFrame(xs[:200]))
    assert compute_mae(model.forecast(14, pd.DataFrame(xs[200:])), ys[200:]) < 1.2


def test_compute_lags_matches_reference_implementation():
    series = np.random.default_rng(0).normal(size=130).cumsum()
    (lags,) = compute_lags(series, np.array([120]), 0, (7,))
    past = series[:120]
    expected = [past[-1], *np.diff(past)[:-4:-1], *(past[-span:].mean() - past[-1] for span in (4, 16, 96))]
    assert lags[:N_RECENT_LAGS] == pytest.approx(expected)
    changes = [past[-7 * cycle] - past[-7 * cycle - 1] for cycle in range(1, 9)]
    assert lags[N_RECENT_LAGS : N_RECENT_LAGS + 3] == pytest.approx(
        [changes[0], past[-8] - past[-1], np.mean(changes)]
    )


@pytest.mark.parametrize("frequency", ["MS", "ME", "QS", "YS", "B", "W", "15min"])
def test_extrapolated_dates_match_pandas_date_range(frequency):
    dates = pd.date_range("2020-01-31", periods=40, freq=frequency).to_pydatetime().tolist()
    extrapolated = extrapolate_features([{"at": date} for date in dates[:30]], ())
    assert list(itertools.islice(extrapolated["at"], 10)) == dates[30:]


def test_extrapolate_features_continues_counters_and_cycles():
    samples = [{"row": float(row), "shift": "abc"[row % 3], "heat": row * 7.0 % 11} for row in range(20)]
    extrapolated = extrapolate_features([*samples[:-1], samples[-1] | {"rare": 1.0}], (3,))
    assert {name: list(itertools.islice(values, 2)) for name, values in extrapolated.items()} == {
        "row": [20, 21],
        "shift": ["c", "a"],
        "heat": [1, 1],
    }


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.forecast(-1), "horizon must be an integer"),
        (lambda model: model.forecast(10**9), "horizon must be an integer"),
        (lambda model: model.forecast(2, [{}]), "a row for each of the 2 steps"),
        (lambda model: model.learn_one({"price": 1.0}, 3.0), "a sample must be a dict"),
        (lambda model: model.learn_one(math.inf), "must be finite"),
        (lambda model: model.learn_one(1.0, {"price": math.inf}), "feature 'price' is inf"),
        (lambda model: model.learn_one(1.0, {"day": datetime}), "feature 'day'"),
        (lambda model: model.learn_one(1.0, {"(past)": 1.0}), "is reserved by the forecaster"),
        (lambda model: model.learn_many([1.0, 2.0], [{"price": 1.0}, {"price": math.inf}]), "'price' is inf"),
    ],
)
def test_invalid_input_raises_and_leaves_forecaster_unchanged(sales_forecaster, call, message):
    model, _, xs = sales_forecaster
    before = model.forecast(3, xs[:3]), model.held_ids()
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)
    assert (pytest.approx(model.forecast(3, xs[:3])), model.held_ids()) == before
