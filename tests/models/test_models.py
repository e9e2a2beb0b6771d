"""Tests of each SVM type against scikit-learn or cvxpy, and of the diagnostics against brute force."""

import math
import pickle

import cvxpy as cp
import numba
import numpy as np
import pytest
from sklearn import svm

from streamsvm import SVC, SVR, LargeMarginClassifier, NuSVC, NuSVR, OneClassSVM
from tests.cases import combine_parameters
from tests.internals import get_svm_state
from tests.oracle import (
    assert_optimal,
    build_held_duals,
    compute_gram_matrix,
    convert_to_dicts,
    learn_rows,
    make_blobs,
    make_sine_regression,
)

SOLVERS = ["auto", "incremental", "smo", "chunking", "osuna"]
HINGE_MODELS = [SVC, NuSVC, SVR, NuSVR, OneClassSVM]


def make_data(model_class, seed, count):
    if model_class is OneClassSVM:
        return make_blobs(seed, count)[0], None
    return (
        make_sine_regression(seed, count)
        if model_class in (SVR, NuSVR)
        else make_blobs(seed, count, spread=1.5)
    )


def compute_sklearn_decision_values(model_class, X, y, **params):
    fitted = getattr(svm, model_class.__name__)(tol=1e-8, **params).fit(X, y)
    return getattr(fitted, "decision_function", fitted.predict)(X)


@pytest.mark.parametrize(
    ("model_class", "solver", "update_every"),
    combine_parameters(HINGE_MODELS, SOLVERS, [1, 7, 500], stride=3),
)
def test_model_matches_sklearn_for_every_solver_and_update_interval(model_class, solver, update_every):
    X, y = make_data(model_class, 0, 160)
    model = model_class(gamma=0.4, window=120, solver=solver, update_every=update_every, working_set_size=16)
    objective = learn_rows(model, X, y).certificate().objective
    expected = compute_sklearn_decision_values(model_class, X[40:], None if y is None else y[40:], gamma=0.4)
    np.testing.assert_allclose(model.decision_many(X[40:]), expected, atol=1e-4)
    assert objective == pytest.approx(build_held_duals(model, X, y)[0].solve_with_cvxpy(), rel=1e-6)


@pytest.mark.parametrize(
    ("model_class", "solver_setup", "kernel_setup"),
    combine_parameters(
        HINGE_MODELS,
        [("auto", 1), ("chunking", 1), ("osuna", 2)],
        [("rbf", 3), ("rbf", 70), ("poly", 5)],
        stride=3,
    ),
)
def test_learn_many_is_optimal_on_large_batch(model_class, solver_setup, kernel_setup):
    (solver, n_jobs), (kernel, n_features) = solver_setup, kernel_setup
    X, y = make_sine_regression(1, 1500, n_features)
    y = y > 0 if model_class in (SVC, NuSVC) else y
    model = model_class(kernel=kernel, window=None, solver=solver, n_jobs=n_jobs, working_set_size=128)
    model.learn_many(X, *([] if model_class is OneClassSVM else [y]))
    assert_optimal(model, X, y)


@pytest.mark.parametrize("model_class", [*HINGE_MODELS, LargeMarginClassifier])
def test_forget_matches_model_trained_without_sample(model_class):
    X, y = make_data(model_class, 2, 80)
    model, is_kept = learn_rows(model_class(gamma=0.4, update_every=9), X, y), np.arange(80) % 3 > 0
    assert all(model.forget(id) for id in np.flatnonzero(~is_kept).tolist())
    assert not model.forget(0)
    reference = learn_rows(model_class(gamma=0.4), X[is_kept], None if y is None else y[is_kept])
    reference.flush()
    np.testing.assert_allclose(model.decision_many(X), reference.decision_many(X), atol=1e-4)


def test_forget_erases_all_samples_with_same_id():
    X, y = make_blobs(3, 30)
    model = SVC()
    model.learn_many(X, y, ids=["ann", "bo", ("cy", 1)] * 10)
    assert model.forget("bo")
    assert model.held_ids() == ["ann", ("cy", 1)] * 10


def test_certificate_detects_incorrect_multipliers():
    model = learn_rows(SVC(), *make_blobs(4, 60))
    get_svm_state(model).solutions.beta[:] *= 0.9
    assert model.certificate().kkt_violation > 0.01
    assert model.certificate().duality_gap > 0.01


@pytest.mark.parametrize("model_class", [NuSVC, NuSVR, OneClassSVM])
@pytest.mark.parametrize("nu", [0.2, 0.7])
def test_nu_bounds_fractions_of_margin_errors_and_support_vectors(model_class, nu):
    X, y = make_data(model_class, 5, 200)
    model = learn_rows(model_class(nu=nu, gamma=1.0), X, y)
    values = model.decision_many(X)
    if model_class is NuSVR:
        slack = np.abs(values - y) - model.epsilon_
    else:
        slack = -values if y is None else 1 - (2 * y - 1) * values
    assert (slack > 1e-4).mean() <= nu <= model.n_support / 200


def test_infeasible_nu_is_clipped_to_largest_feasible_value():
    X, y = make_blobs(6, 100)[0], np.arange(100) % 10 == 0
    model = learn_rows(NuSVC(nu=0.5), X, y)
    assert model.nu_ == pytest.approx(0.2)
    assert_optimal(model, X, y)


def test_svr_predicts_midrange_when_all_targets_are_inside_tube():
    model = learn_rows(SVR(epsilon=1.0), make_blobs(7, 4)[0], [3.0, 3.1, 3.2, 4.0])
    assert (model.n_support, model.predict_one({0: 5.0})) == (0, pytest.approx(3.5))


def test_one_class_svm_with_tiny_nu_has_no_training_outliers():
    X = make_blobs(8, 300)[0]
    assert (learn_rows(OneClassSVM(nu=1e-4), X).score_many(X) <= 1e-6).all()


def test_one_class_score_scale_is_stable_while_window_fills():
    X, model, distant_scores = make_blobs(9, 2000)[0], OneClassSVM(gamma=0.2), []
    for rows in np.split(X, [100, 500]):
        distant_scores.append(learn_rows(model, rows).score_one({0: 30.0}))
    assert max(distant_scores) < 1.3 * min(distant_scores)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_hard_margin_matches_cvxpy_and_rejects_inseparable_sample(solver, kernel):
    X = np.random.default_rng(10).normal(size=(60, 3))
    y = X[:, 0] > X[:, 1]
    model = learn_rows(SVC(C=math.inf, kernel=kernel, solver=solver), X, y)
    assert model.certificate().objective == pytest.approx(
        build_held_duals(model, X, y)[0].solve_with_cvxpy(), rel=1e-5
    )
    before = model.decision_many(X)
    with pytest.raises(ValueError, match="not separable"):
        model.learn_one(convert_to_dicts(X)[0], not y[0])
    assert model.held_ids() == list(range(60))
    np.testing.assert_allclose(model.decision_many(X), before, atol=1e-9)


def test_ovo_ovr_and_dag_match_sklearn_binary_models():
    X, y = make_blobs(11, 200, n_classes=4, spread=1.5)
    ovo, ovr, dag = (learn_rows(SVC(gamma=0.3, multiclass=scheme), X, y) for scheme in ("ovo", "ovr", "dag"))
    reference = svm.SVC(gamma=0.3, tol=1e-8).fit(X, y)
    np.testing.assert_array_equal(ovo.predict_many(X), reference.predict(X))
    np.testing.assert_allclose(ovo.decision_many(X), reference.decision_function(X), atol=1e-4)
    expected_ovr = np.transpose(
        [compute_sklearn_decision_values(SVC, X, y == label, gamma=0.3) for label in range(4)]
    )
    np.testing.assert_allclose(ovr.decision_many(X), expected_ovr, atol=1e-4)
    pairs = [(a, b) for a in range(4) for b in range(a + 1, 4)]
    pairwise_values = reference.set_params(decision_function_shape="ovo").decision_function(X)
    for values, predicted in zip(pairwise_values, dag.predict_many(X), strict=True):
        first, last = 0, 3
        while first < last:
            first, last = (first, last - 1) if values[pairs.index((first, last))] > 0 else (first + 1, last)
        assert predicted == first


def build_cvxpy_loss(model, margins):
    if model.loss == "logistic":
        return cp.logistic(-margins)
    # Each loss is a convex tail, extended with a slope of -1 to smaller margins through `slack`.
    slack = cp.Variable(margins.size, nonneg=True)
    if model.loss == "lum":
        a, c = model.a, model.c
        return slack + a**a * cp.power((1 + c) * (margins + slack) - c + a, -a) / (1 + c)
    return cp.pos(slack + cp.inv_pos(margins + slack) - (model.theta if model.loss == "flame" else 0))


@pytest.mark.parametrize("loss", ["dwd", "flame", "logistic", "lum"])
@pytest.mark.parametrize("seed", range(5))
def test_smooth_loss_matches_cvxpy_after_mixed_updates(loss, seed):
    rng, (X, y) = np.random.default_rng(seed), make_blobs(seed, 70)
    w, kernel = rng.choice([0.5, 1.0, 2.0], 70), ["rbf", "linear", "poly", "laplacian"][seed % 4]
    model = LargeMarginClassifier(
        loss=loss, kernel=kernel, window=50, a=2.0, c=0.5, solver=SOLVERS[seed], working_set_size=16
    )
    learn_rows(model, X[:60], y[:60], w)
    y[30] = 1 - y[30]
    assert model.forget(25) and model.relabel(30, y[30].item())
    model.mutate({"C": 10 ** rng.uniform(-2, 2)})
    model.learn_many(X[60:], y[60:], w[60:])
    held_ids = model.held_ids()
    values, vectors = np.linalg.eigh(compute_gram_matrix(model, X[held_ids], X[held_ids]))
    features, weights, bias = vectors * np.sqrt(values.clip(0)), cp.Variable(len(held_ids)), cp.Variable()
    losses = build_cvxpy_loss(model, cp.multiply(2 * y[held_ids] - 1, features @ weights + bias))
    optimal_objective = cp.Problem(
        cp.Minimize(0.5 * cp.sum_squares(weights) + model.C * w[held_ids] @ losses)
    ).solve(cp.CLARABEL)
    certificate = model.certificate()
    assert -certificate.objective == pytest.approx(optimal_objective, rel=1e-5)
    assert certificate.duality_gap < 1e-5 * optimal_objective
    np.testing.assert_allclose(
        model.decision_many(X[held_ids]), features @ weights.value + bias.value, atol=5e-3
    )


def compute_rbf_kernel(a, b):
    return np.exp(-0.3 * ((a - b) ** 2).sum())


@pytest.mark.parametrize("function", [compute_rbf_kernel, numba.njit(compute_rbf_kernel)])
@pytest.mark.parametrize("solver", ["auto", "osuna"])
def test_callable_rbf_kernel_matches_built_in_kernel(function, solver):
    X, y = make_blobs(12, 60, n_classes=3)
    custom, built_in = SVC(kernel=function, window=40, solver=solver), SVC(gamma=0.3, window=40)
    assert learn_rows(custom, X, y).certificate().kkt_violation < 1e-6
    np.testing.assert_allclose(
        custom.decision_many(X), learn_rows(built_in, X, y).decision_many(X), atol=1e-5
    )


@pytest.mark.parametrize(
    ("invalid_value", "message"),
    [(math.nan, "returned nan"), (5.0, "not positive semi-definite"), (-0.99, "not positive semi-definite")],
)
def test_invalid_callable_kernel_raises_and_leaves_model_unchanged(invalid_value, message):
    def kernel(a, b):
        return invalid_value if (a[0] > 50) != (b[0] > 50) else compute_rbf_kernel(a, b)

    X, y = make_blobs(13, 30)
    model = learn_rows(SVC(kernel=kernel), X, y)
    before = model.decision_many(X)
    with pytest.raises(ValueError, match=message):
        model.learn_one({0: 60.0, 1: 0.0, 2: 0.0}, 1)
    assert model.n_samples == 30
    np.testing.assert_allclose(model.decision_many(X), before, atol=1e-9)


@pytest.mark.parametrize(("gamma", "quantile"), [("q1", 0.25), ("median", 0.5), ("q3", 0.75)])
def test_gamma_estimate_tracks_quantile_of_squared_distances(gamma, quantile):
    X, y = make_blobs(14, 150)
    distances = ((X[:, None] - X) ** 2).sum(axis=2)[np.triu_indices(150, 1)]
    assert 0.6 < learn_rows(SVC(gamma=gamma), X, y).gamma_ * np.quantile(distances, quantile) < 1.6


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("model_class", [SVC, NuSVC])
def test_classifier_leave_one_out_error_matches_brute_force(model_class, n_classes):
    X, y = make_blobs(15, 60, n_classes, spread=1.5)
    model, reference = (
        learn_rows(model_class(gamma=0.5), X, y),
        getattr(svm, model_class.__name__)(gamma=0.5, tol=1e-8),
    )
    before = pickle.dumps(model)
    is_error = [
        reference.fit(np.delete(X, i, 0), np.delete(y, i)).predict(X[[i]])[0] != y[i] for i in range(60)
    ]
    assert model.leave_one_out_error() == np.mean(is_error) > 0
    assert pickle.dumps(model) == before


def test_regressor_leave_one_out_error_matches_brute_force():
    (X, y), reference = make_sine_regression(16, 40), svm.SVR(gamma=0.5, tol=1e-8)
    errors = [reference.fit(np.delete(X, i, 0), np.delete(y, i)).predict(X[[i]])[0] - y[i] for i in range(40)]
    assert learn_rows(SVR(gamma=0.5), X, y).leave_one_out_error() == pytest.approx(
        np.abs(errors).mean(), abs=1e-5
    )


def test_linear_weights_margin_and_radius_margin_bound_match_reference():
    X, y = make_blobs(17, 80)
    model, reference = (
        learn_rows(SVC(kernel="linear"), X + 5, y),
        svm.SVC(kernel="linear", tol=1e-9).fit(X + 5, y),
    )
    assert model.weights == pytest.approx(dict(enumerate(reference.coef_[0])), abs=1e-3)
    assert model.intercept == pytest.approx(reference.intercept_[0], abs=1e-2)
    assert model.margin == pytest.approx(1 / np.linalg.norm(reference.coef_), rel=1e-3)
    centre = cp.Variable((1, 3))
    radius = cp.Problem(cp.Minimize(cp.max(cp.norm(X - centre, axis=1)))).solve()
    assert model.radius_margin_bound() == pytest.approx((radius / model.margin) ** 2, rel=1e-4)


def test_debug_one_terms_sum_to_decision_value():
    X, y = make_blobs(18, 50)
    model, x = learn_rows(SVC(), X, y), convert_to_dicts(X)[0]
    _, _, *rows = model.debug_one(x, n_rows=4).splitlines()
    assert {int(row.split()[0]) for row in rows[:4]} <= set(model.support().ids)
    assert sum(float(row.split()[-1]) for row in rows) == pytest.approx(model.decision_one(x), abs=1e-3)
