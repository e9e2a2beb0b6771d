"""`forget_between` erases exactly the samples of a period, whether they are held or evicted."""

import datetime

import numpy as np
import pandas as pd
import pytest
from sklearn import svm

import streamsvm
from streamsvm import SVC, AutoForecaster, AutoSVC
from streamsvm import sklearn as adapters
from tests.guarantees.checkpoints import assert_checkpoints_equivalent
from tests.guarantees.observations import assert_models_equivalent
from tests.guarantees.streams import draw_samples, learn_sample
from tests.payments import compute_expected_roc_auc, make_payments

MODEL_NAMES = ["SVC", "NuSVC", "SVR", "OneClassSVM", "AutoSVC", "AutoSVR", "AutoDetector"]
START = datetime.datetime(2026, 3, 1)


@pytest.mark.parametrize("is_held", [True, False])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_is_independent_of_erased_period(name, is_held):
    start = 70 if is_held else 5
    models = []
    for seed in (1, 2):
        model = getattr(streamsvm, name)(window=50)
        samples = draw_samples(model, 90)
        samples[start : start + 10] = draw_samples(model, 10, seed)
        for index, sample in enumerate(samples):
            learn_sample(model, sample, t=index)
        remaining_ids = [id for id in model.held_ids() if not start <= id < start + 10]
        n_samples = model.n_samples
        assert model.forget_between(start, start + 10) == n_samples - len(remaining_ids)
        assert model.held_ids() == remaining_ids and (len(remaining_ids) < n_samples) == is_held
        models.append(model)
    assert_models_equivalent(*models)
    assert_checkpoints_equivalent(*models)


@pytest.mark.parametrize(
    "convert_bound",
    [datetime.datetime.date, str, pd.Timestamp, np.datetime64, lambda day: pd.Timestamp(day).timestamp()],
)
def test_forget_between_includes_start_and_excludes_end(convert_bound):
    model = SVC(time_feature="time")
    for hour in range(72):
        model.learn_one({"a": hour % 5, "time": START + datetime.timedelta(hours=hour)}, hour % 2)
    bounds = (convert_bound(START + datetime.timedelta(days)) for days in (1, 2))
    assert model.forget_between(*bounds) == 24
    assert model.held_ids() == [*range(24), *range(48, 72)]


@pytest.mark.parametrize(
    ("t", "bounds", "message"),
    [
        (None, (0, 5), "learned without one"),
        (3, (5, 1), "start=5 is after end=1"),
        (3, ("soon", 5), "start must be a finite number or a date, not 'soon'"),
        (3, (1, None), "end must be"),
        (3, (1, float("nan")), "end must be"),
    ],
)
def test_forget_between_rejects_invalid_call_and_keeps_samples(t, bounds, message):
    model = SVC()
    assert model.forget_between(0, 5) == 0
    model.learn_one({"a": 1.0}, True, t=t)
    with pytest.raises(ValueError, match=message):
        model.forget_between(*bounds)
    assert model.n_samples == 1


def test_forecaster_erases_period_of_its_date_feature():
    dates = pd.date_range(START, periods=80)
    forecasts = []
    for offset in (0.0, 50.0):
        targets = np.sin(np.arange(80.0)) + offset * ((dates >= "2026-03-21") & (dates < "2026-03-26"))
        model = AutoForecaster()
        model.learn_many(targets, pd.DataFrame({"date": dates}))
        assert model.forget_between("2026-03-21", "2026-03-23") == 2
        assert model.forget_between("2026-03-23", "2026-03-26") == 3
        assert model.held_ids() == [*range(20), *range(25, 80)]
        forecasts.append(model.forecast(3))
    assert forecasts[0] == pytest.approx(forecasts[1], abs=1e-4)


def test_adapter_matches_scikit_learn_fit_without_period():
    X = np.random.default_rng(0).normal(size=(60, 2)) * np.linspace(1, 4, 60)[:, None]
    y = X[:, 0] > X[:, 1]
    adapter = adapters.SVC(tol=1e-7).fit(X[:40], y[:40])
    for index in range(40, 60):
        adapter.model_.learn_one(dict(enumerate(X[index])), y[index], t=index)
    assert adapter.forget_between(50, 60) == 10
    expected = svm.SVC(tol=1e-7).fit(X[:50], y[:50]).decision_function(X)
    assert adapter.decision_function(X) == pytest.approx(expected, abs=1e-4)


def test_score_recovers_after_erasing_day_of_inverted_labels():
    payments, labels = make_payments(2000, seed=0)
    queries, _ = make_payments(1000, seed=1)
    times = pd.date_range(START, periods=2000, freq="216s")  # 400 payments a day.
    model = AutoSVC()

    def compute_score():
        return compute_expected_roc_auc(queries, model.predict_proba_many(pd.DataFrame(queries))["fraud"])

    model.learn_many(pd.DataFrame(payments[:1600]), labels[:1600], t=times[:1600])
    initial_score = compute_score()
    for x, y, t in zip(payments[1600:], labels[1600:], times[1600:], strict=True):
        model.learn_one(x, "ok" if y == "fraud" else "fraud", t=t)
    assert compute_score() < initial_score - 0.1
    assert model.forget_between("2026-03-05", "2026-03-06") == 400
    assert compute_score() == pytest.approx(initial_score, abs=0.01)
