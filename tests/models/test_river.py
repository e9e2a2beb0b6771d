"""Tests of the models' compatibility with River, and of typical use from River code."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from river import (
    anomaly,
    checks,
    datasets,
    drift,
    ensemble,
    evaluate,
    metrics,
    model_selection,
    preprocessing,
)

from streamsvm import SVC, AutoSVC, LargeMarginClassifier, NuSVC, OneClassSVM
from streamsvm.models.catalog import MODELS
from tests.cases import mark_long
from tests.oracle import assert_optimal, convert_to_dicts, learn_rows, make_blobs

CLASSIFIERS = [SVC, NuSVC, LargeMarginClassifier, AutoSVC]


def run_river_checks(model, monkeypatch, is_memory_check):
    """Run River's memory growth check, whose streams are 10 times as long, or all of its other checks."""
    monkeypatch.setattr(datasets, "CreditCard", datasets.Shuttle)  # CreditCard needs a download.
    assert not model._unit_test_skips()
    for check in checks.yield_checks(model):
        if (check.__name__ == checks.common.check_bounded_memory_growth.__name__) == is_memory_check:
            check(model.clone())


@pytest.mark.parametrize("name", MODELS)
def test_model_passes_river_estimator_checks(name, monkeypatch):
    run_river_checks(MODELS[name](), monkeypatch, is_memory_check=False)


@pytest.mark.parametrize("name", [name if name in ("svc", "autosvr") else mark_long(name) for name in MODELS])
def test_model_passes_river_memory_growth_check(name, monkeypatch):
    run_river_checks(MODELS[name](), monkeypatch, is_memory_check=True)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: preprocessing.StandardScaler() | SVC(),
        lambda: ensemble.BaggingClassifier(SVC(), n_models=3, seed=0),
        lambda: ensemble.AdaBoostClassifier(SVC(), n_models=3, seed=0),
        lambda: model_selection.SuccessiveHalvingClassifier(
            [SVC(C=1e-4), SVC()], metrics.Accuracy(), budget=600
        ),
        lambda: drift.DriftRetrainingClassifier(SVC(), drift.binary.DDM()),
    ],
)
@pytest.mark.parametrize("delay", [None, 5])
def test_svc_works_in_river_wrappers_under_progressive_validation(make_model, delay):
    score = evaluate.progressive_val_score(
        datasets.Phishing().take(500), make_model(), metrics.Accuracy(), delay=delay
    )
    assert score.get() > 0.8


def test_drift_retraining_classifier_replaces_stale_model():
    X, y = make_blobs(0, 1500, spread=0.4)
    y[900:] = 1 - y[900:]
    wrapped = learn_rows_without_weights(drift.DriftRetrainingClassifier(SVC(), drift.binary.DDM()), X, y)
    assert wrapped.model.n_samples < 900
    assert (wrapped.model.predict_many(X[-100:]) == y[-100:]).mean() > 0.9


def learn_rows_without_weights(model, X, y):
    for x, label in zip(convert_to_dicts(X), y.tolist(), strict=True):
        model.learn_one(x, label)
    return model


def test_pipeline_forwards_ids_and_times():
    pipeline = preprocessing.StandardScaler() | SVC(max_age=5)
    for step, (x, y) in enumerate(datasets.Phishing().take(20)):
        pipeline.learn_one(x, y, id=f"row {step}", t=step)
    assert pipeline["SVC"].held_ids() == [f"row {step}" for step in range(14, 20)]


def test_quantile_filter_flags_outlier():
    detector = anomaly.QuantileFilter(OneClassSVM(nu=0.1), q=0.95, protect_anomaly_detector=False)
    for x in convert_to_dicts(np.random.default_rng(0).normal(size=(500, 2))):
        detector.learn_one(x)
    assert detector.classify(detector.score_one({0: 6.0, 1: 6.0}))
    assert not detector.classify(detector.score_one({0: 0.0, 1: 0.0}))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "autoforecaster"])
def test_empty_or_nearly_empty_model_predicts_and_pickles(name):
    model, x = MODELS[name](), {"a": 1.0}
    is_detector = hasattr(model, "score_one")
    predict = "score_one" if is_detector else "predict_one"
    assert getattr(model, predict)(x) == (None if MODELS[name] in CLASSIFIERS else 0.0)
    for value in (1, 0, 1):
        assert getattr(pickle.loads(pickle.dumps(model)), predict)(x) == getattr(model, predict)(x)
        assert model.certificate().kkt_violation < 1e-6
        model.learn_one({"a": value}, *([] if is_detector else [value]))


@pytest.mark.parametrize("model_class", CLASSIFIERS)
@pytest.mark.parametrize("labels", [(0, "a"), (False, True), ("", "x"), (1, 0), (("a", 1), 2.5)])
def test_classifier_returns_original_label_objects(model_class, labels):
    model, samples = model_class(), [{"a": 0.0}, {"a": 1.0}]
    for x, label in zip(samples, labels, strict=True):
        model.learn_one(x, label)
    for x, label in zip(samples, labels, strict=True):
        assert model.predict_one(x) is label
        assert model.predict_proba_one(x)[label] > 0.5


def test_classifier_handles_class_that_is_added_evicted_and_added_again():
    X, y = make_blobs(1, 18_000, n_classes=3, spread=0.1)
    two_class_rows = np.flatnonzero(y < 2)[:10_000]
    model = learn_rows(SVC(window=100), X[two_class_rows], y[two_class_rows])
    for _ in range(2):
        learn_rows(model, X[:30], y[:30])
        assert (model.predict_many(X[:300]) == y[:300]).all()
        learn_rows(model, X[two_class_rows[:100]], y[two_class_rows[:100]])
        assert model.predict_proba_one(convert_to_dicts(X[:1])[0])[2] == 0.0


def test_model_is_unaffected_by_mutation_of_input_dict():
    X, y = make_blobs(2, 60)
    model, x = SVC(), {}
    for values, label in zip(convert_to_dicts(X), y.tolist(), strict=True):
        model.predict_one(x)
        x.update(values)
        model.learn_one(x, label)
        x[0] = 99.0
    assert_optimal(model, X, y)


def test_model_shared_by_two_threads_stays_optimal():
    X, y = make_blobs(3, 400)
    model, samples = SVC(window=100), convert_to_dicts(X)

    def process_row(row):
        model.predict_proba_one(samples[row])
        model.learn_one(samples[row], y[row].item(), id=row)
        model.forget(row - 7 if row % 5 == 0 else -1)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(process_row, range(len(y))))
    assert_optimal(model, X, y)


def test_model_continues_training_in_forked_child():
    X, y = make_blobs(4, 3000)
    model = SVC(n_jobs=2, solver="osuna", window=1500)
    model.learn_many(X[:1500], y[:1500])

    def continue_training():
        model.learn_many(X[1500:], y[1500:])
        assert_optimal(model, X, y)

    child = multiprocessing.get_context("fork").Process(target=continue_training)
    child.start()
    child.join(300)
    assert child.exitcode == 0


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_data_frame_input_matches_dict_input(frame_class, n_classes):
    X, y = make_blobs(5, 700, n_classes)
    columns = {"a": X[:, 0], "b": X[:, 1], "kind": ["low" if v < 0 else "high" for v in X[:, 2]]}
    samples = pd.DataFrame(columns).to_dict("records")
    batch_model, streamed_model = SVC(window=500, standardize=True), SVC(window=500, standardize=True)
    batch_model.learn_many(frame_class(columns), y)
    for x, label in zip(samples, y.tolist(), strict=True):
        streamed_model.learn_one(x, label)
    assert list(batch_model.predict_many(frame_class(columns))) == [
        streamed_model.predict_one(x) for x in samples
    ]
    expected = pd.DataFrame([streamed_model.decision_one(x) for x in samples]).squeeze()
    np.testing.assert_allclose(
        batch_model.decision_many(frame_class(columns)).to_numpy(), expected, atol=1e-4
    )
    expected = pd.DataFrame([batch_model.predict_proba_one(x) for x in samples])
    np.testing.assert_allclose(
        batch_model.predict_proba_many(frame_class(columns)).to_numpy(), expected, atol=1e-9
    )
