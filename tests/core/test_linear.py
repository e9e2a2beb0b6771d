"""Tests of the linear solver, which stores the weight vector w, on more rows than the property tests use."""

import io
import math
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import streamsvm.sklearn
from streamsvm import SVC, SVR, LargeMarginClassifier, NuSVC
from streamsvm.core.linear import problem
from streamsvm.core.store.column_statistics import ColumnMoments
from streamsvm.core.store.samples import SampleStore
from streamsvm.models.state import progress
from tests.internals import get_svm_state
from tests.oracle import assert_optimal, convert_to_dicts, learn_rows, make_blobs, make_sine_regression


def get_multipliers_by_row(model, count):
    support = model.support()
    beta = np.zeros(count)
    beta[support.ids] = support.multipliers
    return beta


def assert_linear_model_optimal(model, X, y, tol=1e-6):
    """Assert the KKT conditions of a binary linear `SVC` or a linear `SVR`, without a kernel matrix.

    The model's ids must be row indices of `X`.
    """
    held_ids = model.held_ids()
    beta = get_multipliers_by_row(model, X.shape[0])[held_ids]
    X, y = X[held_ids], y[held_ids]
    values = X @ (X.T @ beta) + model.intercept
    if isinstance(model, SVR):
        upper, lower = np.full(len(y), model.C), np.full(len(y), -model.C)
        increase_gradient = values - y + np.where(beta >= 0, model.epsilon, -model.epsilon)
        decrease_gradient = values - y - np.where(beta <= 0, model.epsilon, -model.epsilon)
    else:
        sign = 2.0 * y - 1
        weights = len(y) / (2 * np.bincount(y))[y] if model.class_weight == "balanced" else 1.0
        upper, lower = (model.C * weights * limit(sign, 0) for limit in (np.maximum, np.minimum))
        increase_gradient = decrease_gradient = values - sign
    slack = 1e-9 * (upper - lower)
    assert ((lower - slack <= beta) & (beta <= upper + slack)).all()
    assert abs(beta.sum()) <= 1e-10 * np.abs(beta).sum()
    assert increase_gradient[beta < upper - slack].min() >= -tol
    assert decrease_gradient[beta > lower + slack].max() <= tol


def make_overlapping_data(count):
    return make_blobs(0, count, n_features=8, spread=2.0)


def make_unscaled_data(count):
    X, y = make_overlapping_data(count)
    return X * [0.01, 0.1, 1, 1, 1, 10, 10, 30], y


def make_rare_class_data(count):
    """Return data whose optimum has w = 0, so that every majority-class sample lies on the margin."""
    X, _ = make_overlapping_data(count)
    return X, (np.random.default_rng(1).random(count) < 0.02).astype(int)


def make_duplicated_data(count):
    X, y = make_overlapping_data(count)
    return (X > 1) * 1.0, y


@pytest.mark.parametrize(
    "make_data", [make_overlapping_data, make_unscaled_data, make_rare_class_data, make_duplicated_data]
)
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_linear_svc_is_optimal_after_batch_stream_and_erasures(make_data, class_weight):
    X, y = make_data(30_400)
    model = SVC(kernel="linear", class_weight=class_weight)
    model.learn_many(X[:30_000], y[:30_000])
    assert get_svm_state(model).has_linear_solver
    assert_linear_model_optimal(model, X, y)
    assert_linear_model_optimal(learn_rows(model, X[30_000:], y[30_000:]), X, y)
    model.forget_many(model.support().ids[:20])
    assert_linear_model_optimal(model, X, y)
    assert model.certificate().kkt_violation <= 1e-6


def test_linear_svr_is_optimal_with_target_offset_and_outliers():
    X, y = make_sine_regression(0, 20_300, 6)
    y += 1e5
    y[[5, 20_100]] = 3e38
    model = SVR(kernel="linear")
    model.learn_many(X[:20_000], y[:20_000])
    assert_linear_model_optimal(learn_rows(model, X[20_000:], y[20_000:]), X, y)


@pytest.mark.parametrize("has_large_column", [False, True])
def test_linear_svc_is_optimal_with_thousands_of_sparse_columns(has_large_column):
    rng = np.random.default_rng(0)
    X = sparse.random_array((5000, 3000), density=0.003, rng=rng, format="lil")
    X[:, [0]] = rng.lognormal(3 if has_large_column else -2, size=(5000, 1))
    X = X.tocsr()
    y = (X[:, 1:] @ rng.normal(size=2999) + rng.normal(size=5000) > 0).astype(int)
    model = SVC(kernel="linear")
    model.learn_many(X, y)
    model.forget(model.support().ids[0])
    assert_linear_model_optimal(model, X, y)


def test_multiclass_linear_svc_weights_match_sklearn():
    X, y = make_blobs(1, 4500, n_classes=4, n_features=5)
    estimator = streamsvm.sklearn.SVC(kernel="linear").fit(X, y)
    reference = svm.SVC(kernel="linear", tol=1e-7).fit(X, y)
    assert get_svm_state(estimator.model_).has_linear_solver and estimator.n_iter_.all()
    np.testing.assert_allclose(estimator.coef_, reference.coef_, atol=1e-3)
    np.testing.assert_allclose(estimator.intercept_, reference.intercept_, atol=1e-3)


def test_linear_logistic_loss_matches_logistic_regression():
    X, y = make_overlapping_data(20_003)
    model = LargeMarginClassifier(loss="logistic", kernel="linear", window=None)
    model.learn_many(X[:20_000], y[:20_000])
    learn_rows(model, X[20_000:], y[20_000:])
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    np.testing.assert_allclose(model.decision_many(X), reference.decision_function(X), atol=1e-5)


@pytest.mark.parametrize(
    "params", [{}, {"standardize": True}, {"evict": "balanced"}, {"max_age": 30_000}, {"update_every": 10}]
)
def test_updates_to_large_linear_model_do_not_scan_all_samples(params, monkeypatch):
    X, y = make_overlapping_data(30_400)
    X = X.clip(-4, 4)  # Removing a column's only extreme value would legitimately recompute its moments.
    model = SVC(kernel="linear", window=30_000, **params)
    model.learn_many(X[:30_000], y[:30_000], t=np.arange(30_000), ids=[f"row {row}" for row in range(30_000)])
    probe = convert_to_dicts(X[:1])[0]
    model.forget("row 20000")
    model.predict_one(probe)

    def fail_on_full_scan(*arguments):
        pytest.fail("the update scanned all samples")

    monkeypatch.setattr(problem, problem.solve_batch.__name__, fail_on_full_scan)
    monkeypatch.setattr(get_svm_state(model).samples, SampleStore.list_slots.__name__, fail_on_full_scan)
    monkeypatch.setattr(ColumnMoments, ColumnMoments.recompute_moments.__name__, fail_on_full_scan)
    for row, x in enumerate(convert_to_dicts(X[30_000:30_300]), 30_000):
        model.learn_one(x, y[row].item(), t=row)
    model.learn_many(X[30_300:30_310], y[30_300:30_310], t=np.arange(30_300, 30_310))
    model.flush()
    for row in range(10_000, 10_010):
        assert model.relabel(f"row {row + 100}", 1 - y[row + 100].item())
        assert model.forget(f"row {row}")
        model.predict_proba_one(probe)
    monkeypatch.undo()
    assert model.certificate().kkt_violation <= 1e-6


def test_sample_store_does_not_grow_once_window_is_full():
    X, y = make_overlapping_data(16_000)
    model = SVC(kernel="linear", window=5000)
    model.learn_many(X[:5000], y[:5000])
    assert get_svm_state(learn_rows(model, X[5000:], y[5000:])).samples.n_entries < 5010 * 8


def test_invalid_row_in_small_batch_leaves_large_model_unchanged():
    X, y = make_overlapping_data(20_050)
    model = SVC(kernel="linear")
    model.learn_many(X[:20_000], y[:20_000])
    before = model.held_ids(), model.predict_proba_many(X[:9])
    X[20_040, 3] = np.inf
    with pytest.raises(ValueError, match="feature 3 is inf"):
        model.learn_many(X[20_000:], y[20_000:])
    assert model.held_ids() == before[0]
    np.testing.assert_allclose(model.predict_proba_many(X[:9]), before[1], atol=1e-9)


def test_stored_scaling_is_independent_of_erased_samples():
    X, y = make_duplicated_data(21_000)
    X[:, :3] = make_overlapping_data(21_000)[0][:, :3]
    models = []
    for value in (0.5, 40.0):
        X[7000, 0] = X[7001, 1] = X[20_500, 2] = value
        model = SVC(kernel="linear", standardize=True, window=None)
        model.learn_many(X[:20_400], y[:20_400])
        model.forget(7000)
        learn_rows(model, X[20_400:], y[20_400:])
        for id in (20_500, 7001, 3):
            model.forget(id)
            model.predict_one({0: 1.0})
        models.append(model)
    first, second = (variant.__getstate__()["state"]["snapshots"][0]["scaling"] for variant in models)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(*(variant.predict_proba_many(X[:50]) for variant in models), atol=1e-5)


def test_erased_feature_has_zero_weight():
    X, y = make_overlapping_data(5000)
    model = SVC(kernel="linear", window=None)
    model.learn_many(X, y)
    for value in (0.3, -0.7, 1.1):
        model.learn_one({0: value, "rare": value}, 0, id="rare samples")
        model.learn_one({0: value, "rare": value / 3}, 1, id="rare samples")
    model.forget("rare samples")
    assert model.decision_one({0: 1.0, "rare": 1e90}) == model.decision_one({0: 1.0})


def test_large_linear_svc_log_loss_is_close_to_logistic_regression():
    X, y = make_overlapping_data(40_000)
    estimator = streamsvm.sklearn.SVC(kernel="linear", probability=True).fit(X[:30_000], y[:30_000])
    reference = LogisticRegression().fit(X[:30_000], y[:30_000])
    loss, reference_loss = (
        log_loss(y[30_000:], fitted.predict_proba(X[30_000:])) for fitted in (estimator, reference)
    )
    assert loss < 1.02 * reference_loss


def test_growing_model_and_its_copy_switch_to_linear_solver():
    X, y = make_overlapping_data(5300)
    model = learn_rows(SVC(kernel="linear", window=None), X[:3000], y[:3000])
    assert not get_svm_state(model).has_linear_solver
    learn_rows(model, X[3000:], y[3000:])
    for variant in (model, pickle.loads(pickle.dumps(model))):
        assert get_svm_state(variant).has_linear_solver
        assert_linear_model_optimal(variant, X, y)


@pytest.mark.parametrize("model", [SVC(solver="linear"), NuSVC(kernel="linear", solver="linear")])
def test_linear_solver_falls_back_to_kernel_solvers_for_unsupported_model(model):
    model.learn_many(*make_overlapping_data(300))
    assert not get_svm_state(model).has_linear_solver
    assert model.certificate().kkt_violation <= 1e-6


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream_class", "delay_seconds", "is_shown"),
    [(FakeTerminal, 0, True), (FakeTerminal, 600, False), (io.StringIO, 0, False)],
)
def test_progress_is_shown_only_for_long_fit_on_terminal(stream_class, delay_seconds, is_shown, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", delay_seconds)
    monkeypatch.setattr("sys.stderr", stderr := stream_class())
    SVC(kernel="linear").learn_many(*make_overlapping_data(6000))
    assert ("KKT gap" in stderr.getvalue() and "of 6,000 samples" in stderr.getvalue()) == is_shown


@pytest.mark.parametrize(("C", "scale"), [(1e20, 1), (1e10, 1e4), (1e100, 1)])
def test_huge_c_on_separable_data_matches_hard_margin(C, scale):
    X, _ = make_overlapping_data(6000)
    X, y = X * scale, X[:, 0] > X[:, 1]
    model, hard_margin_model = SVC(kernel="linear", C=C), SVC(kernel="linear", C=math.inf)
    for variant in (model, hard_margin_model):
        variant.learn_many(X, y)
    assert get_svm_state(model).has_linear_solver
    np.testing.assert_allclose(
        model.decision_many(X), hard_margin_model.decision_many(X), rtol=1e-5, atol=1e-5
    )


def test_linear_svc_rejects_ill_conditioning_outlier_without_solving(monkeypatch):
    X, y = make_overlapping_data(6000)
    model = SVC(kernel="linear")
    model.learn_many(X, y)
    monkeypatch.setattr(problem.LinearProblem, "solve", lambda *arguments: pytest.fail("solve was called"))
    with pytest.raises(ValueError, match="the problem is ill-conditioned"):
        model.learn_one({0: 1.7e12}, 0)
    monkeypatch.undo()
    assert_linear_model_optimal(model, X, y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_stalled_linear_solver_falls_back_to_kernel_solvers(n_classes, monkeypatch):
    X, y = make_blobs(0, 310, n_classes)
    model = SVC(kernel="linear", solver="linear", window=300)
    model.learn_many(X[:300], y[:300])
    solve = problem.LinearProblem.solve
    # The failing solve has already changed the multipliers when it returns None.
    outcomes = iter([True] * (n_classes - 2))
    monkeypatch.setattr(
        problem.LinearProblem, "solve", lambda *arguments: [None, solve(*arguments)][next(outcomes, False)]
    )
    learn_rows(model, X[300:], y[300:])
    assert not get_svm_state(model).has_linear_solver
    assert_optimal(model, X, y)


def test_linear_svc_is_optimal_after_unit_weight_follows_tiny_weights():
    X, y = make_overlapping_data(5001)
    model = SVC(kernel="linear")
    model.learn_many(X[:5000], y[:5000], w=1e-30)
    assert learn_rows(model, X[5000:], y[5000:]).certificate().kkt_violation <= 1e-6


def test_linear_svr_with_zero_epsilon_meets_tol_on_unscaled_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 60)) * 10.0 ** rng.integers(-2, 4, 60)
    y = 100 * rng.normal(size=60)
    model = SVR(kernel="linear", solver="linear", epsilon=0.0, C=500.0, window=10)
    for row in range(60):
        assert learn_rows(model, X[[row]], y[[row]]).certificate().kkt_violation <= 1e-6
