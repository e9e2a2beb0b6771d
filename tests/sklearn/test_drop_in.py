"""The adapters as drop-in replacements for scikit-learn's SVMs: parameters, attributes and custom kernels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score

import streamsvm.sklearn as adapters
from streamsvm.models import array_interface
from streamsvm.models.parameters import build_settings
from streamsvm.sklearn import adapter
from streamsvm.sklearn.labels import encode_classes
from tests.sklearn.test_sklearn import CASES, compute_outputs, make_dataset


def compute_inner_products(a, b):
    return a @ b.T


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("changes", [{}, {"shrinking": False, "max_iter": 10**6}])
@pytest.mark.parametrize(("name", "n_classes"), CASES)
def test_adapter_accepts_sklearn_params_and_matches_its_outputs(name, n_classes, changes):
    X, y = make_dataset(n_classes)
    reference = getattr(svm, name)(tol=1e-8, **changes).fit(X, y)
    estimator = getattr(adapters, name)(**reference.get_params()).fit(X, y)
    assert compute_outputs(estimator, X) == pytest.approx(compute_outputs(reference, X), abs=1e-3)
    assert not hasattr(estimator, "predict_proba")
    assert estimator.fit_status_ == reference.fit_status_
    assert (type(estimator.n_iter_), np.shape(estimator.n_iter_)) == (
        type(reference.n_iter_),
        np.shape(reference.n_iter_),
    )


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
@pytest.mark.parametrize("name", ["SVC", "SVR"])
def test_zero_gamma_matches_sklearn(name, kernel):
    X, y = make_dataset(2, 121)
    estimator, reference = (
        getattr(module, name)(kernel=kernel, gamma=0).fit(X, y) for module in (adapters, svm)
    )
    assert compute_outputs(estimator, X) == pytest.approx(compute_outputs(reference, X))


@pytest.mark.parametrize(("n_jobs", "expected_threads"), [(-1, 8), (-2, 7), (-100, 1)])
def test_negative_n_jobs_is_relative_to_cpu_count(monkeypatch, n_jobs, expected_threads):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    model = adapters.SVC(n_jobs=n_jobs).fit(*make_dataset(2)).model_
    assert build_settings(0, model.params).n_jobs == expected_threads


@pytest.mark.parametrize("solver", ["smo", "incremental", "osuna"])
def test_n_iter_counts_iterations_of_last_call(solver):
    X, y = make_dataset(2, 600)
    fitted = adapters.SVC(solver=solver).fit(X, y)
    # An iteration updates two multipliers, or moves one off its bound.
    assert fitted.n_iter_[0] >= len(fitted.support_) / 2
    fit_iterations = fitted.n_iter_[0]
    assert 0 < fitted.partial_fit(X[y == 3][:2], [13, 13]).n_iter_[0] < 2 * fit_iterations
    assert fitted.partial_fit(X[:1], y[:1], sample_weight=[1e-300]).n_iter_[0] < fit_iterations / 10


def test_low_max_iter_warns_and_gives_exact_model():
    X, y = make_dataset(3)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        fitted = adapters.SVC(max_iter=2).fit(X, y)
    assert fitted.model_.certificate().kkt_violation <= 1e-6


@pytest.mark.parametrize("params", [{"max_iter": -2}, {"shrinking": "no"}, {"probability": "no"}])
def test_fit_error_names_invalid_parameter(params):
    with pytest.raises((TypeError, ValueError), match=next(iter(params))):
        adapters.SVC(**params).fit(*make_dataset(2))


@pytest.mark.parametrize("kernel", ["precomputed", rbf_kernel, compute_inner_products])
@pytest.mark.parametrize(("name", "n_classes"), CASES)
def test_matrix_kernel_matches_sklearn_before_and_after_pickling(name, n_classes, kernel):
    (X, y), queries = make_dataset(n_classes), make_dataset(n_classes, 50, seed=1)[0]
    weights = 1.0 * (np.arange(len(X)) != 5)
    # A lower nu gives w = 0 in one binary problem.
    params = {"tol": 1e-9} | ({"nu": 0.8} if name == "NuSVC" else {})
    reference = getattr(svm, name)(
        kernel="linear" if kernel is compute_inner_products else "rbf", gamma=0.25, **params
    )
    expected = compute_outputs(reference.fit(X, y, weights), queries)
    if kernel == "precomputed":
        X, queries = rbf_kernel(X), rbf_kernel(queries, X)
    estimator = getattr(adapters, name)(kernel=kernel, **params).fit(X, y, weights)
    pickled = pickle.dumps(estimator)
    assert len(pickled) < 4 * len(y) ** 2  # The pickle must not contain the kernel matrix.
    for fitted in (estimator, pickle.loads(pickled)):
        assert compute_outputs(fitted, queries) == pytest.approx(expected, abs=5e-3, rel=1e-3)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_precomputed_kernel_supports_probabilities_and_cross_validation(n_classes):
    X, y = make_dataset(n_classes)
    K = rbf_kernel(X)
    estimator = pickle.loads(pickle.dumps(adapters.SVC(kernel="precomputed", probability=True).fit(K, y)))
    rbf_estimator = adapters.SVC(gamma=0.25, probability=True).fit(X, y)
    assert estimator.predict_proba(K) == pytest.approx(rbf_estimator.predict_proba(X), abs=1e-4)
    scores = [cross_val_score(module.SVC(kernel="precomputed", tol=1e-6), K, y) for module in (adapters, svm)]
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize("function", [rbf_kernel, compute_inner_products])
def test_matrix_kernel_function_is_not_called_per_row(function):
    X, y = make_dataset(3, 300)
    calls = []
    adapters.SVC(kernel=lambda a, b: calls.append(1) or function(a, b), probability=True).fit(X, y).predict(X)
    assert len(calls) < 20


def test_matrix_kernel_function_accepts_non_numeric_samples():
    def count_shared_letters(first, second):
        return [[len(set(a) & set(b)) for b in second] for a in first]

    fitted = adapters.SVC(kernel=count_shared_letters).fit(["ab", "abc", "xy", "xyz"], [0, 0, 1, 1])
    assert fitted.predict(["cab", "zy"]).tolist() == [0, 1]


@pytest.mark.parametrize("kernel", [compute_inner_products, np.dot, lambda a, b: float(np.sum(a * b))])
def test_vector_kernel_function_supports_partial_fit_and_forget(kernel):
    X, y = make_dataset(2, 50)
    # With three columns, np.dot of 2 rows and 3 rows has the shape of their kernel matrix.
    frame = pd.DataFrame(X[:, :3], columns=["c", "a", "b"])
    fitted = adapters.SVC(kernel=kernel).fit(frame[:40], y[:40])
    assert fitted.support_vectors_.tolist() == X[fitted.support_, :3].tolist()
    assert fitted.set_params(C=2.0).partial_fit(frame[40:], y[40:]).model_.forget(0)
    expected = svm.SVC(kernel="linear", C=2.0, tol=1e-8).fit(frame[1:], y[1:]).decision_function(frame)
    assert fitted.decision_function(frame) == pytest.approx(expected, abs=1e-3)
    assert adapters.SVC(kernel=kernel).fit(frame, y).model_.forget(0)


@pytest.mark.parametrize("kernel", ["precomputed", rbf_kernel])
def test_matrix_kernel_rejects_partial_fit_forget_and_standardize(kernel):
    X, y = make_dataset(2)
    K = rbf_kernel(X)
    fitted = adapters.SVC(kernel=kernel).fit(K, y)
    for estimator in (fitted, adapters.SVC(kernel=kernel)):
        with pytest.raises(ValueError, match="partial_fit cannot"):
            estimator.partial_fit(K, y)
    with pytest.raises(AttributeError, match="stream, forget or save"):
        fitted.model_.forget(0)
    with pytest.raises(ValueError, match="standardize"):
        adapters.SVC(kernel=kernel, standardize=True).fit(K, y)
    assert fitted.set_params(kernel="rbf").fit(X, y).model_.forget(0)


@pytest.mark.parametrize(
    ("matrix", "expected_error"),
    [
        (np.ones((2, 3)), "square"),
        ([[1, 0.5], [0, 1]], "symmetric"),
        ([[1, 2], [2, 1]], "semi-definite"),
        ([[1, np.nan], [np.nan, 1]], "NaN"),
        (sparse.eye(2), "Sparse"),
    ],
)
def test_invalid_precomputed_matrix_is_rejected(matrix, expected_error):
    with pytest.raises((ValueError, TypeError), match=expected_error):
        adapters.SVC(kernel="precomputed").fit(matrix, [0, 1])


@pytest.mark.parametrize("fails_after_update", [False, True])
@pytest.mark.parametrize("param_changes", [{"C": 100.0}, {"gamma": 5.0}, {"kernel": "poly"}])
def test_params_restored_after_failed_partial_fit_are_applied_to_model(
    monkeypatch, param_changes, fails_after_update
):
    X, y = make_dataset(2)
    fitted = adapters.SVC().fit(X[:100], y[:100])
    params, model_params = fitted.get_params(), fitted.model_.params
    update_model = array_interface.update_model

    def update_and_interrupt(model, changes, work):
        update_model(model, changes, work if fails_after_update else lambda _: 1 / 0)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
        patch.setattr(array_interface, "update_model", update_and_interrupt)
        fitted.set_params(**param_changes).partial_fit(X[100:110], y[100:110])
    fitted.set_params(**params).partial_fit(X[110:], y[110:])
    assert fitted.model_.params == model_params


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_linear_fit_defers_gamma_until_kernel_needs_it(monkeypatch, to_matrix):
    X, y = make_dataset(2)
    with monkeypatch.context() as patch:
        patch.delattr(adapter, "resolve_gamma")
        fitted = (
            adapters.SVC(kernel="linear")
            .fit(to_matrix(X[:100]), y[:100])
            .partial_fit(9 * X[100:110], y[100:110])
        )
    fitted.set_params(kernel="rbf").partial_fit(X[110:], y[110:])
    assert fitted.model_.gamma == pytest.approx(1 / (4 * X[:100].var()))


@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, 5],
        [-1, 1],
        [True, False],
        [7.0, 1.0],
        [10**12, 3],
        ["b", "a"],
        np.array(["b", "a"], dtype=object),
    ],
)
def test_encode_classes_matches_numpy_unique(labels):
    y = np.random.default_rng(0).choice(labels, 50)
    (classes, class_indices), expected = encode_classes(y), np.unique(y, return_inverse=True)
    assert (classes.tolist(), classes.dtype, class_indices.tolist()) == (
        expected[0].tolist(),
        y.dtype,
        expected[1].tolist(),
    )


def test_negative_weight_skips_row_with_warning():
    X, y = make_dataset(2)
    with pytest.warns(UserWarning, match="negative"):
        fitted = adapters.SVC().fit(X, y, np.where(np.arange(120) < 20, -1.0, 1.0))
    assert fitted.model_.held_ids() == list(range(20, 120))


def test_precomputed_kernel_with_13_classes_matches_sklearn():
    X, y = make_dataset(0)[0], np.arange(120) % 13
    estimator = adapters.SVC(kernel="precomputed", decision_function_shape="ovo").fit(rbf_kernel(X), y)
    expected = svm.SVC(gamma=0.25, tol=1e-8, decision_function_shape="ovo").fit(X, y).decision_function(X)
    assert estimator.decision_function(rbf_kernel(X)) == pytest.approx(expected, abs=1e-4)
