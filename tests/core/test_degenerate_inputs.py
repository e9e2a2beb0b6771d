"""Tests on inputs that are known to make SVM solvers hang, crash or return wrong results."""

import itertools
import math
import pickle

import numpy as np
import pytest
from sklearn import svm

from streamsvm import SVC, SVR, AutoSVC, NuSVC, NuSVR, OneClassSVM
from streamsvm.core.update.driver import UpdateDriver
from tests.data import get_data_path
from tests.internals import get_svm_state
from tests.oracle import assert_optimal, convert_to_dicts, learn_rows, make_blobs, make_sine_regression

parametrize_solver = pytest.mark.parametrize("solver", ["auto", "incremental", "smo", "chunking", "osuna"])


def assert_optimal_while_streaming(model, X, y, check_interval=10):
    for row, x in enumerate(convert_to_dicts(X)):
        model.learn_one(x, y[row].item())
        if row % check_interval == 0 or row == len(y) - 1:
            assert_optimal(model, X, y)


@parametrize_solver
def test_svc_with_tiny_c_has_midpoint_intercept(solver):
    X, y = make_blobs(0, 80)
    model = SVC(C=1e-4, gamma=0.5, solver=solver)
    assert_optimal_while_streaming(model, X, y)
    assert model.n_support == 80
    expected = svm.SVC(C=1e-4, gamma=0.5, tol=1e-10).fit(X, y).decision_function(X)
    np.testing.assert_allclose(model.decision_many(X), expected, atol=1e-8)


@parametrize_solver
@pytest.mark.parametrize("model_class", [SVC, NuSVC, SVR, NuSVR])
def test_model_is_optimal_on_duplicate_points_with_conflicting_labels(model_class, solver):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(4, 2))[rng.integers(4, size=150)], rng.integers(2, size=150)
    assert_optimal_while_streaming(model_class(window=50, solver=solver), X, y)


@pytest.mark.parametrize("kernel", ["linear", "poly", "rbf", "laplacian"])
@pytest.mark.parametrize("C", [0.01, 1, 1000])
@pytest.mark.parametrize(("n_levels", "n_features"), [(5, 2), (2, 6)])
def test_svc_is_optimal_with_ties_on_integer_grid(kernel, C, n_levels, n_features):
    rng = np.random.default_rng(2)
    X = rng.integers(n_levels, size=(400, n_features)).astype(float)
    y = (X[:, 0] + rng.integers(2, size=400) > X[:, 1]).astype(int)
    assert_optimal_while_streaming(SVC(kernel=kernel, C=C, window=150), X, y)


def test_linear_svc_is_optimal_with_many_more_samples_than_features():
    X, y = make_blobs(3, 2500, n_features=2)
    assert_optimal_while_streaming(SVC(kernel="linear"), X, y, check_interval=800)


@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_svc_on_unscaled_svmguide1_is_optimal_or_raises_scaling_error(kernel):
    data = np.load(get_data_path("svmguide1.npz"))
    order = np.random.default_rng(0).permutation(len(data["y"]))[:1200]
    X, y = data["X"][order].astype(float), data["y"][order]
    assert_optimal(learn_rows(SVC(kernel=kernel, window=600), X, y), X, y)
    cubic = SVC(kernel="poly", gamma=1.0, window=600)
    with pytest.raises(ValueError, match="Scale the features"):
        learn_rows(cubic, X, y)
    assert_optimal(cubic, X, y)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear"])
@pytest.mark.parametrize("use_learn_many", [False, True])
def test_svc_is_invariant_to_unix_time_feature_offset(kernel, use_learn_many):
    X, y = make_blobs(4, 300)
    X = (X * 64).round() / 64
    shifted = X + np.array([1.7e9, 0, 0])
    models = SVC(kernel=kernel, window=200), SVC(kernel=kernel, window=200)
    for model, points in zip(models, (X, shifted), strict=True):
        model.learn_many(points, y) if use_learn_many else learn_rows(model, points, y)
    np.testing.assert_allclose(models[1].decision_many(shifted), models[0].decision_many(X), atol=1e-4)


@pytest.mark.parametrize("model_class", [SVC, NuSVC, AutoSVC])
def test_classifier_on_class_sorted_stream_predicts_held_class_and_recovers(model_class):
    X, y = make_blobs(5, 400, spread=0.1)
    X, y = X[np.argsort(y)], np.sort(y)
    model = learn_rows(model_class(window=50), X[:200], y[:200])
    assert set(model.predict_many(X)) == {0}
    learn_rows(model, X[200:225], y[200:225])
    assert (model.predict_many(X) == y).mean() > 0.95


@pytest.mark.parametrize("model_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
@pytest.mark.parametrize("window", [1, 2, 3])
def test_model_with_tiny_window_is_optimal_and_can_be_emptied(model_class, window):
    X, y = make_blobs(6, 60, n_classes=3)
    model = model_class(window=window)
    for row, x in enumerate(convert_to_dicts(X)):
        model.learn_one(x, *([] if model_class is OneClassSVM else [y[row].item()]))
        assert_optimal(model, X, y)
        if row % 20 == 10:
            assert all(model.forget(id) for id in model.held_ids())
            predict = "score_one" if model_class is OneClassSVM else "predict_one"
            assert (model.n_samples, model.n_support) == (0, 0)
            assert getattr(model, predict)(x) == getattr(model_class(), predict)(x)


@pytest.mark.parametrize("model_class", [SVC, NuSVC, SVR])
def test_evicting_sample_far_from_margin_does_not_write_past_problem_size(model_class):
    X, y = make_blobs(16, 1500, n_classes=3, spread=2.0)
    model = model_class(window=40)
    for x, label in zip(convert_to_dicts(X), y.tolist(), strict=True):
        model.learn_one(x, label)
        for problem in (subproblem.problem for subproblem in get_svm_state(model).subproblems[1:]):
            assert not problem.beta[problem.size :].any()
        assert not get_svm_state(model).solvers.cholesky_path.side.any()
    assert_optimal(model, X, y)


def test_zero_weight_equals_omitting_sample():
    X, y = make_blobs(7, 90, n_classes=3)
    w = np.where(y == 2, 0.0, np.arange(90) % 4 > 0)
    weighted, reference = learn_rows(SVC(window=30), X, y, w), learn_rows(SVC(window=30), X[w > 0], y[w > 0])
    assert weighted.classes == [0, 1]
    np.testing.assert_allclose(weighted.decision_many(X), reference.decision_many(X), atol=1e-5)


@pytest.mark.parametrize("model_class", [SVC, NuSVC, SVR, NuSVR])
def test_weight_two_equals_duplicating_sample(model_class):
    X, y = make_blobs(8, 60)
    w = 1 + np.arange(60) % 2
    weighted = learn_rows(model_class(gamma=0.5), X, y, w)
    repeated = learn_rows(model_class(gamma=0.5), X.repeat(w, axis=0), y.repeat(w))
    np.testing.assert_allclose(weighted.decision_many(X), repeated.decision_many(X), atol=1e-4)


@parametrize_solver
def test_svc_is_optimal_on_near_duplicate_points(solver):
    X, y = make_blobs(9, 20)
    X = np.tile(X, (10, 1)) + 1e-9 * np.random.default_rng(0).normal(size=(200, 3))
    assert_optimal_while_streaming(SVC(C=100, window=120, solver=solver), X, np.tile(y, 10))


@pytest.mark.parametrize("cache_size", [200, 0.5])
def test_svc_is_optimal_within_cache_size_when_all_samples_are_on_margin(cache_size):
    X, y = make_blobs(10, 500)
    model = SVC(C=10, gamma=1e4, window=400, cache_size=cache_size)
    assert_optimal_while_streaming(model, X, y, check_interval=100)
    assert model.n_support == 400
    assert model._raw_memory_usage < (cache_size + 0.5) * 2**20


@pytest.mark.parametrize("row_count", [100_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_svc_with_large_c_stays_optimal_after_many_updates(row_count):
    X, y = make_blobs(11, row_count, n_features=2)
    model = SVC(C=1e4, window=30)
    for x, label in zip(convert_to_dicts(X), y.tolist(), strict=True):
        model.learn_one(x, label)
    assert_optimal(model, X, y)


@pytest.mark.parametrize("model_class", [SVR, NuSVR])
def test_regressor_is_equivariant_to_target_offset(model_class):
    X, y = make_sine_regression(12, 200)
    reference, shifted = (
        learn_rows(model_class(window=100), X, y),
        learn_rows(model_class(window=100), X, y + 1e9),
    )
    np.testing.assert_allclose(shifted.predict_many(X) - 1e9, reference.predict_many(X), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "y", "w", "message"),
    [
        ({0: math.inf}, 1.0, 1.0, "feature 0 is inf"),
        ({0: 1.0, "new": -1e200}, 1.0, 1.0, "feature 'new'"),
        ({0: {1, 2}}, 1.0, 1.0, "feature 0.* must be a number"),
        ([1.0, 2.0], 1.0, 1.0, "must be a dict"),
        ({0: 1.0}, math.inf, 1.0, "target y must be finite"),
        ({0: 1.0}, math.nan, 1.0, "target y must be finite"),
        ({0: 1.0}, "high", 1.0, "target y must be a number"),
        ({0: 1.0}, 1.0, math.inf, "weight w must be finite"),
        ({0: 1.0}, 1.0, -1.0, "weight w must not be negative"),
    ],
)
def test_invalid_sample_raises_and_leaves_model_unchanged(x, y, w, message):
    model = learn_rows(SVR(window=20), *make_sine_regression(13, 30))
    before = pickle.dumps(model)
    with pytest.raises((ValueError, TypeError), match=message):
        model.learn_one(x, y, w=w)
    if isinstance(x, dict):
        with pytest.raises((ValueError, TypeError), match=message):
            model.learn_many([{0: 0.5}, x], [0.0, y], w=[1.0, w])
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    "params",
    [
        {"C": 0},
        {"C": math.nan},
        {"kernel": "sigmoid"},
        {"gamma": -1},
        {"window": 0},
        {"window": 2.5},
        {"evict": "newest"},
        {"coef0": -1, "kernel": "poly"},
        {"class_weight": {0: -1}},
        {"update_every": 0},
        {"colour": 1},
    ],
)
def test_invalid_parameter_raises_and_leaves_model_unchanged(params):
    with pytest.raises((ValueError, TypeError), match=next(iter(params))):
        SVC(**params)
    model = learn_rows(SVC(), *make_blobs(14, 20))
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=next(iter(params))):
        model.mutate(params)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("solver", ["incremental", "osuna"])
@pytest.mark.parametrize("action", ["learn_one", "learn_many", "forget", "relabel", "mutate"])
def test_keyboard_interrupt_at_any_solver_status_rolls_back_call(monkeypatch, solver, action):
    """Python can raise KeyboardInterrupt whenever compiled code returns a status, so test each return."""
    X, y = make_blobs(15, 80, n_classes=3)
    original = learn_rows(SVC(window=40, gamma=0.3, solver=solver), X[:60], y[:60])
    support_id = original.support().ids[0]
    run_action = {
        "learn_one": lambda model: model.learn_one(convert_to_dicts(X)[60], y[60].item()),
        "learn_many": lambda model: model.learn_many(X[60:], y[60:]),
        "forget": lambda model: model.forget(support_id),
        "relabel": lambda model: model.relabel(support_id, (y[support_id].item() + 1) % 3),
        "mutate": lambda model: model.mutate({"C": 10.0}),
    }[action]
    handle_status = UpdateDriver.handle_status
    for interrupt_index in itertools.count():
        model, status_counter = pickle.loads(pickle.dumps(original)), itertools.count()

        def handle_status_and_interrupt(
            *arguments, interrupt_index=interrupt_index, status_counter=status_counter
        ):
            handle_status(*arguments)
            if next(status_counter) == interrupt_index:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(UpdateDriver, "handle_status", handle_status_and_interrupt)
            try:
                run_action(model)
                break
            except KeyboardInterrupt:
                pass
        assert model.held_ids() == original.held_ids()
        np.testing.assert_allclose(model.decision_many(X), original.decision_many(X), atol=1e-5)
        assert_optimal(model, X, y)
    assert interrupt_index > 0


@pytest.mark.parametrize("target", [0.1, 0.4, -7e8])
@pytest.mark.parametrize("count", [1, 2, 200])
def test_nusvr_predicts_constant_target(target, count):
    X, _ = make_sine_regression(17, count)
    model = NuSVR()
    model.learn_many(X, [target] * count)
    model.mutate({"C": 2})
    assert model.predict_many(X) == pytest.approx(target, abs=1e-5)
