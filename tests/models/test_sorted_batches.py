"""The probabilities and intervals of plain models do not depend on the order of a batch's rows."""

import numpy as np
import pytest
from sklearn import svm
from sklearn.metrics import log_loss

from streamsvm import SVC, SVR, from_sklearn
from streamsvm import sklearn as adapters
from tests.guarantees.checkpoints import round_trip_checkpoint


def make_classification_table(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    return X, (1.5 * X[:, 0] + rng.logistic(size=row_count) > 1).astype(int)


def compute_log_loss(model):
    X, y = make_classification_table(1000, seed=1)
    return log_loss(y, model.predict_proba_many(X))


def train_classifier(X, y, **params):
    model = SVC(**params)
    model.learn_many(X, y)
    return model


@pytest.mark.parametrize("row_count", [200, 600])
@pytest.mark.parametrize("get_sort_key", [lambda X, y: y, lambda X, y: -y, lambda X, y: X[:, 0]])
def test_log_loss_of_sorted_batch_matches_shuffled_batch(get_sort_key, row_count):
    X, y = make_classification_table(row_count, seed=0)
    order = np.argsort(get_sort_key(X, y), kind="stable")
    model = train_classifier(X[order], y[order])
    loaded_model = round_trip_checkpoint(model)
    assert compute_log_loss(model) < 1.05 * compute_log_loss(train_classifier(X, y))
    assert compute_log_loss(loaded_model) == pytest.approx(compute_log_loss(model), abs=1e-4)


def test_shuffled_batch_is_calibrated_like_single_rows():
    X, y = make_classification_table(100, seed=0)
    model = SVC()
    for row, label in zip(X.tolist(), y.tolist(), strict=True):
        model.learn_one(dict(enumerate(row)), label)
    assert compute_log_loss(train_classifier(X, y)) == pytest.approx(compute_log_loss(model), abs=1e-4)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda X, y: from_sklearn(svm.SVC(C=0.02).fit(X, y), X, y),
        lambda X, y: adapters.SVC(C=0.02).fit(X, y).model_,
    ],
)
def test_model_from_uncalibrated_fit_has_calibrated_probabilities(build_model):
    X, y = make_classification_table(600, seed=0)
    assert build_model(X, y).predict_proba_many(X)[:, 1].mean() == pytest.approx(y.mean(), abs=0.05)


def test_interval_covers_targets_after_large_sorted_batch():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6500, 2))
    y = np.exp(0.5 * X[:, 0] + 0.4 * rng.normal(size=len(X)))
    order = np.argsort(-y[:6000])
    model = SVR(kernel="linear")
    model.learn_many(X[order], y[order])
    is_covered = [
        target in model.predict_one(dict(enumerate(row)), with_interval=True, confidence_level=0.9)
        for row, target in zip(X[6000:].tolist(), y[6000:].tolist(), strict=True)
    ]
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.04)
