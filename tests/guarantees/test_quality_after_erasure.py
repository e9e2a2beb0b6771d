"""Tests that a model keeps its accuracy when an erasure makes it tune and calibrate again."""

import numpy as np
import pytest

from streamsvm import SVC, AutoSVC
from tests.oracle import learn_rows, make_blobs


def compute_accuracy(model, X, y):
    return (model.predict_many(X) == y).mean()


def make_rare_class_data(seed, count):
    rng = np.random.default_rng(seed)
    y = rng.random(count) < 0.003
    return rng.normal(size=(count, 4)) + 1.2 * y[:, None], y


def test_autosvc_keeps_rare_class_recall_after_erasure():
    model = learn_rows(AutoSVC(window=2000, class_weight="balanced"), *make_rare_class_data(0, 15_000))
    model.forget(0)
    learn_rows(model, *make_rare_class_data(1, 1500))
    X, y = make_rare_class_data(2, 50_000)
    assert compute_accuracy(model, X[y], y[y]) > 0.7


@pytest.mark.parametrize("make_model", [lambda: AutoSVC(window=2000), lambda: SVC(evict="sparing")])
def test_probabilities_after_erasure_match_class_frequency_of_stream(make_model):
    model = learn_rows(make_model(), *make_rare_class_data(0, 15_000))
    model.forget(0)
    X, y = make_rare_class_data(2, 50_000)
    assert 0.4 < model.predict_proba_many(X)[:, 1].mean() / y.mean() < 2.5


def test_autosvc_keeps_checkerboard_accuracy_after_erasure():
    X = np.random.default_rng(0).uniform(0, 5, size=(4000, 2))
    y = X.astype(int).sum(axis=1) % 2
    model = learn_rows(AutoSVC(), X[:2000], y[:2000])
    model.forget(0)
    assert compute_accuracy(model, X[2000:], y[2000:]) > 0.88


def test_erasure_does_not_restore_concept_from_before_drift():
    X, y = make_blobs(0, 3000, spread=0.2)
    y[1700:] = 1 - y[1700:]
    model = learn_rows(AutoSVC(), X[:2000], y[:2000])
    model.forget(0)
    assert compute_accuracy(model, X[2000:], y[2000:]) > 0.9


@pytest.mark.parametrize("count", [300, 2000, 2500])
def test_autosvc_does_not_treat_class_sorted_batch_as_drift(count):
    X, y = make_blobs(1, count, n_classes=3, spread=0.2)
    order = np.argsort(y)
    model = AutoSVC()
    model.learn_many(X[order], y[order])
    assert compute_accuracy(model, X, y) > 0.9
    model.forget(0)
    assert compute_accuracy(model, X, y) > 0.9


def test_small_class_sorted_batch_preserves_drift_adaptation():
    X, y = make_blobs(0, 3000, spread=0.2)
    y[2000:] = 1 - y[2000:]
    model = learn_rows(AutoSVC(), X[:2300], y[:2300])
    order = 2300 + np.argsort(y[2300:2400])
    model.learn_many(X[order], y[order])
    assert compute_accuracy(model, X[2400:], y[2400:]) > 0.8
