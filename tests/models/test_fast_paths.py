"""Code that only large, wide or repetitive inputs reach, against scikit-learn or the general code."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel

from streamsvm import SVC, SVR, AutoDetector, AutoSVC, AutoSVR, LargeMarginClassifier
from streamsvm.core import sync
from streamsvm.core.linear import problem as linear_problem
from streamsvm.core.update import prediction
from tests.internals import get_svm_state


def learn_rows(model, X, y):
    for row, target in zip(X.tolist(), y.tolist(), strict=True):
        model.learn_one(dict(enumerate(row)), target)


@pytest.mark.parametrize("model_class", [SVC, SVR])
def test_linear_updates_on_equal_rows_are_exact_without_batch_solves(model_class, monkeypatch):
    rng = np.random.default_rng(0)
    X = (rng.random((6200, 4)) > 0.5).astype(float)
    y = X[:, 0] + X[:, 1] + 0.7 * rng.normal(size=len(X))
    y = (y > 1).astype(int) if model_class is SVC else y.round()
    model = model_class(kernel="linear", window=6000)
    model.learn_many(X[:6000], y[:6000])
    monkeypatch.setattr(linear_problem, "solve_batch", solve_batch := Mock(wraps=linear_problem.solve_batch))

    learn_rows(model, X[6000:], y[6000:])

    assert solve_batch.call_count <= 2
    rows, counts = np.unique(np.column_stack((X, y))[200:], axis=0, return_counts=True)
    peer = getattr(svm, model_class.__name__)(kernel="linear", tol=1e-9).fit(
        rows[:, :-1], rows[:, -1], counts
    )
    expected = getattr(peer, "decision_function", peer.predict)(X[:50])
    np.testing.assert_allclose(model.decision_many(X[:50]), expected, atol=1e-4)


@pytest.mark.parametrize(
    "params",
    [
        {"loss": "logistic"},
        {"loss": "dwd"},
        {"loss": "lum", "class_weight": "balanced"},
        {"loss": "dwd", "C": 300},
    ],
    ids=str,
)
def test_quasi_newton_updates_match_smo_in_fewer_steps(params):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1613, 3))
    y = X[:, 0] * X[:, 1] + 0.2 * rng.normal(size=len(X)) > 0.2
    models = [
        LargeMarginClassifier(window=1601, gamma=0.3, solver=solver, **params) for solver in ("auto", "smo")
    ]
    step_counts = []
    for model in models:
        model.learn_many(X[:1600], y[:1600])
        learn_rows(model, X[1600:], y[1600:])
        step_counts.append(get_svm_state(model).solvers.progress.n_steps)
        model.forget(300)
        assert model.certificate().kkt_violation <= model.tol
    np.testing.assert_allclose(*(model.decision_many(X) for model in models), atol=1e-4)
    assert step_counts[0] < step_counts[1] * (1.5 if "C" in params else 0.5)  # A large C falls back to SMO.


def test_logistic_loss_at_large_C_matches_sklearn_on_kernel_features():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    y = X[:, 0] + rng.normal(size=len(X)) > 0
    model = LargeMarginClassifier(loss="logistic", C=1e4, gamma=0.25, standardize=False)
    model.learn_many(X[:-1], y[:-1])
    learn_rows(model, X[-1:], y[-1:])

    features = np.linalg.cholesky(rbf_kernel(X, gamma=0.25) + 1e-12 * np.eye(len(X)))
    peer = LogisticRegression(alpha=1e-4, solver="newton-cholesky", tol=1e-12).fit(features, y)
    np.testing.assert_allclose(model.decision_many(X), peer.decision_function(features), atol=1e-3)
    assert model.certificate().kkt_violation <= model.tol
    assert get_svm_state(model).solvers.progress.n_attempts <= 5


@pytest.mark.parametrize(
    "params",
    [
        {"loss": "lum", "a": 1000, "c": 1000, "C": 10},
        {"loss": "lum", "a": 100, "c": 100, "C": 1e4},
        {"loss": "logistic", "C": 1e4, "tol": 1e-10},
    ],
    ids=str,
)
def test_ill_conditioned_smooth_problem_converges(params):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4))
    model = LargeMarginClassifier(**params)
    model.learn_many(X, X[:, 0] + rng.normal(size=len(X)) > 0)
    assert model.certificate().kkt_violation <= 1e-6


def test_ill_conditioned_batch_matches_smo_in_fewer_steps():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 3))
    y = X[:, 0] * X[:, 1] + 0.3 * rng.normal(size=len(X))
    models = [SVR(C=20, solver=solver) for solver in ("auto", "smo")]
    for model in models:
        model.learn_many(X, y)
        assert model.certificate().kkt_violation <= model.tol
    np.testing.assert_allclose(*(model.decision_many(X) for model in models), atol=1e-4)
    auto_steps, smo_steps = (get_svm_state(model).solutions.n_steps.item() for model in models)
    assert auto_steps < 0.6 * smo_steps


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_tiles_include_infrequent_columns(kernel, monkeypatch):
    monkeypatch.setattr(prediction, "_SPARSE_TILE_SETUP_NS", 0.0)
    rng = np.random.default_rng(0)
    X = sparse.hstack(
        (rng.normal(size=(800, 2)), sparse.random_array((800, 900), density=0.005, rng=rng))
    ).toarray()
    y = X[:, 0] + X[:, 2:400].sum(axis=1) > 1
    params = {"kernel": kernel, "gamma": 0.3, "coef0": 1.0}
    model = SVC(solver="osuna", **params)
    model.learn_many(sparse.csr_array(X[:600]), y[:600])
    expected = svm.SVC(tol=1e-9, **params).fit(X[:600], y[:600]).decision_function(X[600:])
    for queries in (X[600:], sparse.csr_array(X[600:])):
        np.testing.assert_allclose(model.decision_many(queries), expected, atol=1e-4)


def test_detector_scores_do_not_depend_on_prefetched_rows(monkeypatch):
    X = np.random.default_rng(0).normal(size=(130, 270))

    def compute_scores():
        detector = AutoDetector()
        detector.learn_many(X[:80])
        for row in X[80:120]:
            detector.learn_one(dict(enumerate(row.tolist())))
        assert detector.certificate().kkt_violation <= 1e-6
        return detector.decision_many(X[120:])

    actual = compute_scores()
    monkeypatch.setattr(sync, "prefetch_rows", prefetch_rows := Mock())
    np.testing.assert_allclose(actual, compute_scores(), atol=1e-4)
    assert prefetch_rows.called


@pytest.mark.parametrize("model_class", [AutoSVC, AutoSVR])
def test_mixed_frame_predictions_match_single_rows(model_class):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(3000, 2)), columns=["a", "b"])
    X["city"] = rng.choice(["Oslo", "Lima", "Pune", None], len(X))
    X["day"] = [f"{day}/03/2024" for day in rng.integers(1, 29, len(X))]
    X["mass"] = [f"{mass} kg" for mass in rng.integers(1, 50, len(X))]
    y = X.a * X.b + (X.city == "Lima") + 0.1 * rng.normal(size=len(X))
    model = model_class()
    model.learn_many(X[:2700], (np.digitize(y, [0, 1]) if model_class is AutoSVC else y)[:2700])
    assert any(member.kernel == "partitioned_rbf" for member in model.members)
    rows = X[2700:].to_dict("records")[::10]
    if model_class is AutoSVC:
        actual = model.predict_proba_many(X[2700:])[::10]
        expected = pd.DataFrame(map(model.predict_proba_one, rows))[actual.columns]
    else:
        actual, expected = model.predict_many(X[2700:])[::10], list(map(model.predict_one, rows))
    np.testing.assert_allclose(actual, expected, atol=1e-8)
