"""Tests of histories that are out of order, sparse or contaminated."""

import datetime

import numpy as np
import pytest

from streamsvm import AutoForecaster
from tests.models.forecaster.series import FIRST_DAY, WEEKLY_PATTERN, compute_mae, make_trained_forecaster

STEPS = np.arange(70)
EXPECTED = 100 + 2.0 * STEPS + WEEKLY_PATTERN[STEPS % 7]
YS = (EXPECTED + np.random.default_rng(0).normal(0, 0.5, len(STEPS))).tolist()
XS = [{"day": FIRST_DAY + datetime.timedelta(days=step)} for step in STEPS.tolist()]


def fit_batch(ys, xs=None):
    model = AutoForecaster()
    model.learn_many(ys, xs)
    return model


def assert_continues_series(model):
    assert compute_mae(model.forecast(14), EXPECTED[56:]) < 2.5  # An offset of one step gives over 6.


@pytest.mark.parametrize("train", [fit_batch, make_trained_forecaster])
def test_history_with_newest_row_first_is_continued_from_its_newest_row(train):
    assert_continues_series(train(YS[55::-1], XS[55::-1]))


def test_business_days_are_ordered_by_date():
    days = [x for x in XS if x["day"].weekday() < 5]
    model = fit_batch(np.arange(40.0)[::-1], days[39::-1])
    assert model.forecast(3) == pytest.approx([40, 41, 42], abs=0.3)
    assert [row["day"] for row in model.forecast_many(6)] == [x["day"] for x in days[40:46]]


def test_late_and_repeated_dates_are_placed_on_their_steps():
    model = fit_batch([*YS[:20], *YS[21:55], YS[55] - 30], XS[:20] + XS[21:56])
    model.learn_one(YS[20], XS[20])
    model.learn_one(YS[55], XS[55])
    assert_continues_series(model)


def test_date_with_a_wrong_century_does_not_move_the_series():
    model = fit_batch(YS[:50], XS[:50])
    assert_continues_series(make_trained_forecaster(YS[50:56], [{"day": "2201-02-23"}, *XS[51:56]], model))


@pytest.mark.parametrize("outlier", [1e5, 600.0, 0.0])
@pytest.mark.parametrize("index", [52, 55])
def test_recent_outlier_does_not_affect_forecasts(index, outlier):
    ys = [*YS[:index], outlier, *YS[index + 1 : 56]]
    assert_continues_series(fit_batch(ys, XS[:56]))
    assert_continues_series(make_trained_forecaster(ys[50:], model=fit_batch(ys[:50])))


def test_level_shift_is_followed_once_a_second_value_confirms_it():
    model = make_trained_forecaster([y + 500 for y in YS[54:56]], model=fit_batch(YS[:54]))
    assert model.forecast(1)[0] == pytest.approx(EXPECTED[56] + 500, rel=0.1)


@pytest.mark.parametrize("demand_probability", [0.3, 0.08])
def test_total_of_intermittent_demand_is_about_its_mean(demand_probability):
    rng = np.random.default_rng(1)
    demand = (rng.random(400) < demand_probability) * rng.integers(1, 60, 400)
    forecasts = fit_batch(demand).forecast_many(30)
    assert sum(row["prediction"] for row in forecasts) == pytest.approx(30 * demand.mean(), rel=0.25)
    assert min(row["low"] for row in forecasts) == 0


def test_intervals_keep_the_sign_of_a_negative_series():
    forecasts = fit_batch(-np.random.default_rng(0).exponential(size=40)).forecast_many(5, level=0.99)
    assert all(row["low"] < row["prediction"] <= row["high"] <= 0 for row in forecasts)


@pytest.mark.parametrize("method", ["forecast", "forecast_many"])
def test_forecast_beyond_the_calendar_names_the_date(method):
    model = fit_batch(YS[:10], [{"day": datetime.date(9999, 12, day)} for day in range(21, 31)])
    with pytest.raises(ValueError, match="dates after 9999-12-30"):
        getattr(model, method)(5)


def test_holiday_does_not_shift_the_weekdays():
    days = [x for step, x in enumerate(XS) if x["day"].weekday() < 5 and step != 63]
    ys = [10.0 + 5 * x["day"].weekday() for x in days]
    assert fit_batch(ys, days).forecast(5) == pytest.approx([10, 15, 20, 25, 30], abs=0.5)


def test_two_adjacent_spikes_do_not_affect_forecasts():
    assert_continues_series(fit_batch([*YS[:50], 5000.0, 5000.0, *YS[52:56]], XS[:56]))


def test_duplicated_rows_are_one_step():
    assert_continues_series(fit_batch(np.repeat(YS[:56], 2), np.repeat(XS[:56], 2).tolist()))


def test_short_trend_is_continued():
    assert fit_batch([100.0, 111.0, 119.0, 130.0, 141.0, 150.0]).forecast(1)[0] == pytest.approx(160, abs=4)


def test_past_change_of_level_does_not_inflate_intervals():
    ys = 100 + 30 * (STEPS[:60] > 48) + np.random.default_rng(0).normal(0, 0.3, 60)
    last = fit_batch(ys).forecast_many(7)[-1]
    assert 85 < last["low"] < 130 < last["high"] < 190
