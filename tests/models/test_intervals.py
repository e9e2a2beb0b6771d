"""Tests of the regressors' prediction intervals."""

import math
import pickle

import numpy as np
import pytest
from river import conf, preprocessing

from streamsvm import SVR, AutoSVR, NuSVR


def make_noisy_stream(count, seed=0):
    rng = np.random.default_rng(seed)
    inputs = rng.uniform(-2, 2, (count, 2))
    targets = np.sin(2 * inputs[:, 0]) + inputs[:, 1] + rng.normal(0, 0.3, count)
    return [({"a": a, "b": b}, y) for (a, b), y in zip(inputs.tolist(), targets.tolist(), strict=True)]


def train_model(model, stream):
    for x, y in stream:
        model.learn_one(x, y)
    return model


@pytest.mark.parametrize("level", [0.5, 0.9])
@pytest.mark.parametrize("make_model", [SVR, NuSVR, AutoSVR, lambda: SVR(C=100, gamma=3.0, epsilon=0.01)])
def test_interval_coverage_matches_confidence_level(make_model, level):
    model = train_model(make_model(), make_noisy_stream(300))
    is_covered = [
        y in model.predict_one(x, with_interval=True, confidence_level=level)
        for x, y in make_noisy_stream(1000, 1)
    ]
    assert np.mean(is_covered) == pytest.approx(level, abs=0.07)


def test_interval_is_river_interval_centered_on_prediction():
    pipeline = train_model(preprocessing.StandardScaler() | SVR(), make_noisy_stream(60))
    x = {"a": 0.5, "b": 0.5}
    interval = pipeline.predict_one(x, with_interval=True)
    assert isinstance(interval, conf.Interval)
    assert interval.center == pytest.approx(pipeline.predict_one(x))


@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
def test_interval_is_unbounded_with_too_few_samples(model_class):
    model = model_class()
    widths = []
    for x, y in make_noisy_stream(12):
        widths.append(model.predict_one(x, with_interval=True).width)
        model.learn_one(x, y)
    assert list(map(math.isfinite, widths)) == [False] * 9 + [True] * 3
    with pytest.raises(ValueError, match="confidence_level"):
        model.predict_one(x, with_interval=True, confidence_level=90)


@pytest.mark.parametrize("index", [0, 95], ids=["evicted", "held"])
@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
def test_interval_is_independent_of_erased_sample(model_class, index):
    stream = make_noisy_stream(103)
    x = {"a": 0.5, "b": 0.5}
    intervals = []
    for secret in (50.0, -0.5):
        model = train_model(model_class(window=100 if index == 0 else 200), stream[:index])
        model.learn_one({"a": secret / 30, "b": 0.0}, secret, id="secret")
        train_model(model, stream[index:98]).predict_one(x, with_interval=True)
        train_model(model, stream[98:]).forget("secret")
        intervals.append(model.predict_one(x, with_interval=True))
    assert vars(intervals[0]) == pytest.approx(vars(intervals[1]), abs=1e-5)


@pytest.mark.parametrize("model_class", [SVR, AutoSVR])
def test_requesting_interval_does_not_change_saved_state(model_class):
    model = train_model(model_class(), make_noisy_stream(80))
    model.predict_one({"a": 1.0})
    before = pickle.dumps(model)
    model.predict_one({"a": 1.0}, with_interval=True)
    assert pickle.dumps(model) == before


def test_river_jackknife_around_svr_has_nominal_coverage():
    model = conf.RegressionJackknife(SVR(window=200), confidence_level=0.9, window_size=200)
    is_covered = []
    for x, y in make_noisy_stream(700):
        is_covered.append(y in model.predict_one(x, with_interval=True))
        model.learn_one(x, y)
    assert np.mean(is_covered[200:]) == pytest.approx(0.9, abs=0.04)
