"""Alerts of streamsvm's detectors on streams that drift, contain faults, or start with a constant value."""

import json

import numpy as np
import pytest
from scipy.signal import lfilter

from streamsvm import AutoDetector, OneClassSVM
from streamsvm.streaming.evaluation.alerts import QuantileAlerter
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from tests.consumers import make_events, remove_label
from tests.streaming.test_consume import run_consumer

DETECTORS = {"autodetector": AutoDetector, "oneclasssvm": lambda: OneClassSVM(standardize=True)}
parametrize_detectors = pytest.mark.parametrize("name", DETECTORS)


def collect_alerts(evaluator, values):
    alerts = []
    rows = (({"value": value}, None, {}, line) for line, value in enumerate(values.tolist()))
    evaluator.process_rows(rows, lambda row, result: alerts.append(result.is_alert))
    return np.array(alerts)


def make_seasonal_series(count, seed):
    """Return AR(1) noise with a standard deviation of about 1, added to a slow sine wave of amplitude 3."""
    noise = lfilter([0.3], [1, -0.95], np.random.default_rng(seed).normal(size=count))
    return 3 * np.sin(np.arange(count) / 1400) + noise


@parametrize_detectors
@pytest.mark.parametrize("seed", range(2))
def test_detector_rarely_alerts_on_seasonal_drift_and_alerts_on_fault(name, seed):
    values = make_seasonal_series(4000, seed)
    values[3500:] += 10
    alerts = collect_alerts(PrequentialEvaluator(DETECTORS[name]()), values)
    assert alerts[250:3500].mean() < 0.04
    assert alerts[3500:3524].all()


@parametrize_detectors
def test_detector_adapts_to_bursts_after_constant_warm_up_but_not_to_fault(name):
    rng = np.random.default_rng(0)
    values = np.zeros(3000)
    for start in range(400, 2600, 50):
        values[start : start + 5] = rng.uniform(1e6, 1e8, 5)
    values[2700:] = 2e9
    alerts = collect_alerts(PrequentialEvaluator(DETECTORS[name]()), values)
    assert alerts[400]
    assert alerts[250:2700].mean() < 0.04
    assert alerts[2700:2724].all()


@parametrize_detectors
@pytest.mark.parametrize("level", [0.0, 5.0])
def test_detector_alerts_throughout_repeated_faults_of_constant_signal(name, level):
    is_fault = np.repeat([False, True, False, True], 300)
    evaluator = PrequentialEvaluator(DETECTORS[name](), QuantileAlerter(adapt_after=1000))
    assert (collect_alerts(evaluator, level + 3 * is_fault) == is_fault).all()


def test_autodetector_adapts_to_persistent_change_with_adapt_after():
    values = np.random.default_rng(0).normal(size=1800)
    values[500:] += 30
    evaluator = PrequentialEvaluator(AutoDetector(window=400), QuantileAlerter(adapt_after=100))
    alerts = collect_alerts(evaluator, values)
    assert alerts[500:590].all()
    assert alerts[600:].mean() < 0.04
    assert evaluator.model.score_one({"value": 30.0}) < 1


def test_alerts_resumed_from_json_during_drift_match_uninterrupted_run():
    values = make_seasonal_series(1500, seed=0)
    uninterrupted = PrequentialEvaluator(DETECTORS["oneclasssvm"]())
    collect_alerts(uninterrupted, values[:700])
    model = uninterrupted.model.clone(include_attributes=True)
    resumed = PrequentialEvaluator.from_state(
        json.loads(json.dumps(uninterrupted.to_state(), allow_nan=False)), model
    )
    assert (collect_alerts(resumed, values[700:]) == collect_alerts(uninterrupted, values[700:])).all()


def test_consumer_alerts_after_erasure_and_stores_no_erased_data(tmp_path):
    events = list(map(remove_label, make_events(400)))
    events[350]["secret"] = 1.0
    messages = [*events, {"_op": "forget", "id": events[350]["id"]}, {"id": "outlier", "a": 40, "b": 40}]
    _, replies, dead_letters = run_consumer(
        messages, AutoDetector(), target=None, checkpoint=tmp_path / "m.svm"
    )
    assert not dead_letters
    assert next(reply for reply in replies if reply.get("id") == "outlier")["alert"]
    assert b"secret" not in (tmp_path / "m.svm").read_bytes()
