"""Tests on batches that are large enough to use float32, cached kernel rows, shrinking and threads."""

import os
import signal
import threading

import numpy as np
import pytest

from streamsvm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from tests.cases import combine_parameters
from tests.internals import get_svm_state
from tests.oracle import (
    assert_optimal,
    compute_gram_matrix,
    convert_to_dicts,
    make_blobs,
    make_sine_regression,
)

FLOAT32_SETUPS = {
    "osuna": (4, {"solver": "osuna"}),
    "threads": (60, {"n_jobs": 2}),
    "small_cache": (60, {"cache_size": 2}),
    "poly_chunking": (6, {"kernel": "poly", "solver": "chunking"}),
}


@pytest.mark.parametrize(
    ("model_class", "setup_name"),
    combine_parameters([SVC, NuSVC, SVR, NuSVR, OneClassSVM], FLOAT32_SETUPS, stride=3),
)
def test_batch_started_in_float32_is_optimal_before_and_after_updates(model_class, setup_name):
    n_features, params = FLOAT32_SETUPS[setup_name]
    batch_size = 1900 if model_class in (SVR, NuSVR) else 3400
    X, y = make_sine_regression(0, batch_size + 20, n_features)
    y = y > 0 if model_class in (SVC, NuSVC) else y
    model = model_class(window=None, **params)
    model.learn_many(X[:batch_size], *([] if model_class is OneClassSVM else [y[:batch_size]]))
    assert_optimal(model, X, y)
    for row, x in enumerate(convert_to_dicts(X[batch_size:]), batch_size):
        model.learn_one(x, *([] if model_class is OneClassSVM else [y[row].item()]))
    model.forget(model.support().ids[0])
    assert_optimal(model, X, y)


def test_osuna_needs_no_fallback_when_free_variables_exceed_working_set():
    X, y = make_blobs(5, 700, n_features=40, spread=4.0)
    model = SVC(C=10, solver="osuna", working_set_size=256, tol=1e-9)
    model.learn_many(X[:690], y[:690])
    for x, label in zip(convert_to_dicts(X[690:]), y[690:].tolist(), strict=True):
        model.learn_one(x, label)
        assert get_svm_state(model).solvers.progress.n_attempts <= 1
    assert_optimal(model, X, y)


def test_predict_many_uses_full_precision_near_decision_boundary():
    X, y = make_blobs(1, 2000, spread=2.0)
    model = SVC(C=100, window=None)
    model.learn_many(X, y)
    values = model.decision_many(X)
    below, above = X[values < 0][:700], X[values > 0][:700]
    for _ in range(28):
        middle = (below + above) / 2
        is_above = model.decision_many(middle)[:, None] > 0
        below, above = np.where(is_above, below, middle), np.where(is_above, middle, above)
    rows = np.vstack((below, above))
    has_definite_sign = np.abs(values := model.decision_many(rows)) > 1e-10
    assert has_definite_sign.sum() > 1000 and np.abs(values).max() < 1e-6
    np.testing.assert_array_equal(model.predict_many(rows)[has_definite_sign], values[has_definite_sign] > 0)


@pytest.mark.parametrize("kernel", ["rbf", "poly", "linear", "laplacian"])
@pytest.mark.parametrize("density", [1.0, 0.3])
def test_predict_many_matches_kernel_sum_over_support_vectors(kernel, density):
    X, y = make_sine_regression(2, 1500, 90)
    X *= np.random.default_rng(0).random(X.shape) < density
    X[:300, 5] = 0  # Only the query rows have this feature.
    model = SVR(kernel=kernel, n_jobs=2)
    model.learn_many(X[:300], y[:300])
    support = model.support()
    intercepts = model.predict_many(X) - compute_gram_matrix(model, X, X[support.ids]) @ support.multipliers
    assert np.ptp(intercepts) < 1e-9


def test_predict_many_error_names_invalid_feature_in_large_batch():
    X, y = make_blobs(3, 3000)
    model = SVC()
    model.learn_many(X, y)
    X[2500, 1] = np.inf
    with pytest.raises(ValueError, match="feature 1 is inf"):
        model.predict_many(X)


def test_sigint_stops_and_rolls_back_long_learn_many():
    X, y = make_blobs(4, 200_000, n_features=10, spread=3.0)
    model = SVC(C=1000, window=None)
    model.learn_many(X[:50], y[:50])
    timer = threading.Timer(2.0, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.learn_many(X[50:], y[50:])
    assert model.held_ids() == list(range(50))
    assert_optimal(model, X, y)


def test_empty_classifier_predicts_none_for_large_batch():
    assert SVC().predict_many(np.ones((40, 3))).tolist() == [None] * 40
