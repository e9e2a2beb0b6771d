"""Synthetic time series, and helpers for the forecaster's tests."""

import datetime

import numpy as np

from streamsvm import AutoForecaster

FIRST_DAY = datetime.datetime(2021, 1, 4)
WEEKLY_PATTERN = np.array([0.0, 4.0, 1.0, 3.0, 9.0, 14.0, -8.0])


def make_daily_sales(count, seed=0, noise=0.5):
    """Return daily sales with a trend, a weekly season and a price effect, and the features of each day."""
    rng = np.random.default_rng(seed)
    days = np.arange(count)
    prices = rng.normal(size=count)
    sales = 100 + 0.2 * days + WEEKLY_PATTERN[days % 7] - 3 * prices + rng.normal(0, noise, count)
    xs = [
        {"day": FIRST_DAY + datetime.timedelta(days=day), "price": price, "irrelevant": rng.normal()}
        for day, price in enumerate(prices.tolist())
    ]
    return sales.tolist(), xs


def make_trained_forecaster(ys, xs=None, model=None):
    model = model or AutoForecaster()
    for y, x in zip(ys, xs or [None] * len(ys), strict=True):
        model.learn_one(y, x)
    return model


def compute_mae(forecasts, targets):
    return np.abs(np.subtract(forecasts, targets)).mean()
