"""AutoSVC ranks the samples of a minority class that overlaps the majority class."""

import copy
import pickle

import numpy as np
import pytest

from streamsvm import AutoSVC
from streamsvm.models.auto.backend import EnsembleBackend
from streamsvm.models.base import run_transaction
from tests.oracle import learn_rows
from tests.payments import compute_expected_roc_auc, compute_fraud_probabilities, make_payments

QUERIES, _ = make_payments(2500, seed=9)  # The predictions of a batch of this size are not cached.


def has_balanced_classes(model):
    return run_transaction(model, lambda state: state.backend.ensemble.members[0].settings.balanced)


def predict_fraud_probabilities(model, payments):
    return np.asarray(model.predict_proba_many(payments))[:, list(model.classes).index("fraud")]


def learn_payments(model, payments, labels):
    for payment, label in zip(payments, labels, strict=True):
        model.learn_one(payment, label)
    return model


def assert_ranked_and_calibrated(model):
    probabilities = predict_fraud_probabilities(model, QUERIES)
    assert compute_expected_roc_auc(QUERIES, probabilities) > 0.83  # The optimum is 0.87.
    assert probabilities.mean() == pytest.approx(compute_fraud_probabilities(QUERIES).mean(), rel=0.3)


def test_stream_ranks_overlapping_minority_class():
    assert_ranked_and_calibrated(learn_payments(AutoSVC(), *make_payments(1000, seed=0)))


def test_batch_fit_ranks_overlapping_minority_class_before_and_after_erasure():
    model = AutoSVC()
    model.learn_many(*make_payments(1000, seed=0))
    assert_ranked_and_calibrated(model)
    model.forget(0)
    assert_ranked_and_calibrated(model)


@pytest.mark.parametrize("learn", [learn_rows, AutoSVC.learn_many])
def test_separable_minority_class_is_not_balanced(learn):
    X = np.random.default_rng(0).normal(size=(600, 2))
    learn(model := AutoSVC(), X, X[:, 0] > 1.1)
    assert not has_balanced_classes(model)


def make_payments_with_falling_fraud_rate(fraud_end):
    """Return 600 payments that have no fraud from the index `fraud_end` on, so that it becomes rare."""
    payments, labels = make_payments(600, seed=0)
    return payments, labels[:fraud_end] + ["ok"] * (600 - fraud_end)


def test_predictions_cached_before_balancing_do_not_affect_calibration():
    payments, labels = make_payments_with_falling_fraud_rate(300)
    model = learn_payments(AutoSVC(), payments[:300], labels[:300])
    reference = copy.deepcopy(model)
    model.predict_many(payments[560:])
    assert not has_balanced_classes(model)
    actual, expected = (
        predict_fraud_probabilities(learn_payments(each, payments[300:], labels[300:]), QUERIES)
        for each in (model, reference)
    )
    assert has_balanced_classes(model)
    assert actual == pytest.approx(expected, abs=1e-4)


def test_interrupted_balancing_keeps_cached_predictions(monkeypatch):
    payments, labels = make_payments_with_falling_fraud_rate(150)
    model = learn_payments(AutoSVC(), payments[:100], labels[:100])
    model.predict_many(QUERIES[:50])
    reference = pickle.loads(pickle.dumps(model))

    def raise_interrupt(backend, rows, arrivals):
        assert backend.ensemble.members[0].settings.balanced
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EnsembleBackend, "_replay_rows", raise_interrupt)
        model.learn_many(payments[100:], labels[100:])
    actual, expected = (
        predict_fraud_probabilities(learn_payments(each, QUERIES[:50], ["fraud", "ok"] * 25), QUERIES)
        for each in (model, reference)
    )
    assert actual == pytest.approx(expected, abs=1e-4)
