"""The scikit-learn adapters and `from_sklearn`, compared with scikit-learn's SVMs."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import datasets, svm
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import streamsvm.sklearn as adapters
from streamsvm import from_sklearn
from tests.data import get_data_path

# (estimator name, n_classes). An n_classes of 0 means regression or one-class data.
CASES = [("SVC", 2), ("SVC", 4), ("NuSVC", 2), ("NuSVC", 3), ("SVR", 0), ("NuSVR", 0), ("OneClassSVM", 0)]


def make_dataset(n_classes, count=120, seed=0):
    """Return shuffled overlapping classes, or a smooth regression target if `n_classes` is 0.

    The features have a nonzero mean, and about 10% of their values are 0.
    """
    rng = np.random.default_rng(seed)
    y = rng.permutation(count) % max(n_classes, 1)
    X = (rng.normal(size=(count, 4)) + 1.5 * np.eye(4)[y] + 1) * (rng.random((count, 4)) > 0.1)
    return X, 10 * y + 3 if n_classes else np.sin(X[:, 0]) + X[:, 1] + rng.normal(0, 0.2, count)


def compute_outputs(estimator, X):
    return getattr(estimator, "decision_function", estimator.predict)(X)


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in adapters.__all__ if not name.startswith("Auto")])
def test_adapter_passes_sklearn_estimator_checks(name):
    # scikit-learn's own SVMs also fail these checks, which require more precision than `tol` gives.
    expected_failures = {
        f"check_sample_weight_equivalence_on_{layout}_data": "tol" for layout in ("dense", "sparse")
    }
    if name == "NuSVC":
        expected_failures["check_class_weight_classifiers"] = "nu is infeasible at its weights"
    results = check_estimator(
        getattr(adapters, name)(), expected_failed_checks=expected_failures, on_fail=None
    )
    assert {
        result["check_name"]: result["exception"] for result in results if result["status"] == "failed"
    } == {}
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize(("name", "n_classes"), CASES)
def test_fitted_attributes_match_sklearn(name, n_classes, kernel, to_matrix):
    X, y = make_dataset(n_classes)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(X))
    estimator, reference = (
        getattr(module, name)(kernel=kernel, tol=1e-9).fit(to_matrix(X), y, weights)
        for module in (adapters, svm)
    )
    assert estimator.support_.tolist() == reference.support_.tolist()
    # For regressors and one-class models, scikit-learn leaves `n_support_` unset after a sparse fit.
    assert estimator.n_support_.tolist() == (
        reference.n_support_.tolist() if n_classes else [len(reference.support_)]
    )
    assert (estimator.shape_fit_, estimator.n_features_in_) == (reference.shape_fit_, 4)
    assert estimator.gamma_ == pytest.approx(reference._gamma)
    assert hasattr(estimator, "coef_") == (kernel == "linear")
    for attribute in ("support_vectors_", "dual_coef_", "intercept_", "coef_", "classes_", "offset_"):
        if hasattr(reference, attribute):
            expected = getattr(reference, attribute)
            assert sparse.issparse(getattr(estimator, attribute)) == sparse.issparse(expected)
            assert to_dense(getattr(estimator, attribute)) == pytest.approx(
                to_dense(expected), abs=5e-3, rel=1e-3
            )
    queries = to_matrix(make_dataset(n_classes, seed=1)[0])
    assert compute_outputs(estimator, queries) == pytest.approx(
        compute_outputs(reference, queries), abs=2e-3, rel=1e-4
    )
    assert estimator.predict(queries) == pytest.approx(reference.predict(queries), abs=2e-3)


@pytest.mark.parametrize(
    "params",
    [
        {"decision_function_shape": "ovo"},
        {"break_ties": True},
        {"class_weight": "balanced"},
        {"class_weight": {3: 4.0}, "gamma": "auto"},
    ],
)
def test_classifier_options_match_sklearn(params):
    (X, y), queries = make_dataset(4, count=123), make_dataset(4, count=400, seed=1)[0]
    estimator, reference = (module.SVC(tol=1e-8, **params).fit(X, y) for module in (adapters, svm))
    assert estimator.decision_function(queries) == pytest.approx(
        reference.decision_function(queries), abs=1e-4
    )
    assert estimator.predict(queries).tolist() == reference.predict(queries).tolist()
    assert estimator.class_weight_ == pytest.approx(reference.class_weight_)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_coef_is_in_input_units_when_standardized(n_classes):
    X, y = make_dataset(n_classes)
    X *= [1, 100, 0.01, 5]
    estimator = adapters.SVC(kernel="linear", standardize=True, multiclass="ovr").fit(X, y)
    assert (X @ estimator.coef_.T + estimator.intercept_).squeeze() == pytest.approx(
        estimator.decision_function(X)
    )
    assert estimator.dual_coef_.shape == (len(estimator.coef_), len(estimator.support_))


@pytest.mark.parametrize(
    ("name", "is_scaled", "C", "gamma", "accuracy", "objective"),
    [
        ("svmguide1", False, 1, 0.25, 0.66925, -1061.529),
        ("svmguide1", True, 1, 0.25, 0.96125, -507.307),
        ("svmguide1", True, 2, 2, 0.96875, -595.596),
        ("heart_scale", False, 1, 1 / 13, 0.86667, -100.877),
    ],
)
def test_svc_reproduces_published_libsvm_results(name, is_scaled, C, gamma, accuracy, objective):
    arrays = np.load(get_data_path(f"{name}.npz"))
    pipeline = make_pipeline(MinMaxScaler((-1, 1)) if is_scaled else None, adapters.SVC(C=C, gamma=gamma))
    pipeline.fit(arrays["X"], arrays["y"])
    X, y = arrays.get("X_test", arrays["X"]), arrays.get("y_test", arrays["y"])
    # The tolerance allows for one row on the decision boundary.
    assert pipeline.score(X, y) == pytest.approx(accuracy, abs=3e-4)
    assert pipeline[-1].model_.certificate().objective == pytest.approx(objective, abs=2e-3)


def test_grid_search_over_pipeline_matches_sklearn():
    X, y = datasets.load_wine(return_X_y=True)
    grid = {"svc__C": [0.1, 10], "svc__gamma": ["scale", 1.0]}
    estimator, reference = (
        GridSearchCV(make_pipeline(StandardScaler(), module.SVC(tol=1e-6)), grid, cv=3).fit(X, y)
        for module in (adapters, svm)
    )
    assert estimator.cv_results_["mean_test_score"] == pytest.approx(reference.cv_results_["mean_test_score"])
    assert estimator.best_params_ == reference.best_params_


@pytest.mark.parametrize(("name", "n_classes"), [*CASES[1::2], ("OneClassSVM", 0)])
def test_fit_python_call_count_is_nearly_independent_of_row_count(name, n_classes):
    def count_calls(count):
        X, y = make_dataset(n_classes, count)
        estimator, called_modules = getattr(adapters, name)(tol=1e-2, solver="smo"), []
        estimator.fit(X, y)
        sys.setprofile(lambda frame, *_: called_modules.append(frame.f_globals.get("__name__", "")))
        try:
            estimator.fit(X, y, np.ones(count))
        finally:
            sys.setprofile(None)
        # Calls in the core are not counted: they grow with the solver's work, not with the adapter's.
        return sum(
            module.startswith(("streamsvm.sklearn", "streamsvm.models", "streamsvm.preprocessing"))
            for module in called_modules
        )

    assert 0 < count_calls(1000) < count_calls(100) + 100


@pytest.mark.parametrize(("name", "n_classes"), [*CASES, ("LargeMarginClassifier", 3)])
def test_repeated_partial_fit_matches_single_fit(name, n_classes):
    X, y = make_dataset(n_classes)
    batch_estimator, incremental_estimator = (
        getattr(adapters, name)(gamma=0.3).fit(X, y),
        getattr(adapters, name)(gamma=0.3),
    )
    for rows in np.split(np.arange(len(X)), [1, 3, 60]):
        incremental_estimator.partial_fit(X[rows], y[rows])
    assert compute_outputs(incremental_estimator, X) == pytest.approx(
        compute_outputs(batch_estimator, X), abs=1e-4
    )


def test_partial_fit_applies_set_params_and_window():
    X, y = make_dataset(2)
    estimator = (
        adapters.SVC(gamma=0.3, window=70).fit(X[:60], y[:60]).set_params(C=5.0).partial_fit(X[60:], y[60:])
    )
    expected = svm.SVC(gamma=0.3, C=5.0, tol=1e-8).fit(X[50:], y[50:])
    assert estimator.support_.tolist() == (expected.support_ + 50).tolist()


def test_declared_classes_have_probability_columns_before_being_learned():
    estimator = adapters.SVC(probability=True).partial_fit(
        [[0.0], [1.0]], ["b", "c"], classes=["a", "b", "c"]
    )
    assert estimator.predict_proba([[0.0]])[0, 0] == 0
    assert estimator.predict([[0.0], [1.0]]).tolist() == ["b", "c"]
    estimator.partial_fit([[-1.0], [2.0]], ["a", "later"])
    assert estimator.classes_.tolist() == ["a", "b", "c", "later"]
    assert estimator.predict([[-1.0], [2.0]]).tolist() == ["a", "later"]


def test_underlying_model_learns_and_forgets_with_dataframe_column_names():
    X, y = make_dataset(3)
    frame = pd.DataFrame(X, columns=["d", "b", "c", "a"])
    estimator = pickle.loads(
        pickle.dumps(adapters.SVC(gamma=0.3).fit(frame[:-1], y[:-1], ids=range(100, 219)))
    )
    estimator.model_.learn_one(frame.iloc[-1].to_dict(), int(y[-1]))
    assert estimator.model_.forget(100)
    expected = svm.SVC(gamma=0.3, tol=1e-8).fit(frame[1:], y[1:])
    assert estimator.decision_function(frame) == pytest.approx(expected.decision_function(frame), abs=1e-4)
    assert estimator.support_vectors_.tolist() == expected.support_vectors_.tolist()


@pytest.mark.parametrize("n_classes", [2, 3])
def test_probabilities_are_calibrated_on_rows_sorted_by_class(n_classes):
    (X, y), (queries, query_labels) = make_dataset(n_classes, 900), make_dataset(n_classes, 900, seed=1)
    order = np.argsort(y)
    estimator = adapters.SVC(probability=True).fit(X[order], y[order])
    probabilities = estimator.predict_proba(queries)
    assert probabilities.mean(axis=0) == pytest.approx(1 / n_classes, abs=0.04)
    assert probabilities.max(axis=1).mean() == pytest.approx(estimator.score(queries, query_labels), abs=0.05)
    assert log_loss(query_labels, probabilities) < 0.7 * np.log(n_classes)


def test_predict_proba_requires_probability_at_fit_time():
    X, y = make_dataset(2)
    estimator = adapters.SVC().fit(X, y)
    assert not hasattr(estimator, "predict_proba")
    with pytest.raises(ValueError, match="fit it again"):
        estimator.set_params(probability=True).predict_proba(X)


def test_infeasible_nu_error_reports_feasible_limit():
    X, y = make_dataset(2)[0], np.arange(120) < 10
    with pytest.raises(ValueError, match=r"nu=0\.5 is infeasible.* at most 0\.166666,"):
        adapters.NuSVC().fit(X, y)
    assert adapters.NuSVC(nu=0.166666).fit(X, y).model_.nu_ == 0.166666
    assert adapters.NuSVC().partial_fit(X, y).model_.nu_ == pytest.approx(1 / 6)


@pytest.mark.parametrize(
    ("method", "arguments", "expected_error"),
    [
        ("fit", ([[0.0], [1.0]], [1, 1]), "two classes"),
        ("fit", ([[0.0], [1.0]], [0, 1], [0, -1]), "negative"),
        ("partial_fit", ([[0.0] * 4, [1e200] * 4], [7, 8]), "feature 0 is 1e"),
        ("partial_fit", ([[0.0] * 4], ["text"]), "Mix of label"),
    ],
)
def test_rejected_call_leaves_estimator_unchanged(method, arguments, expected_error):
    X, y = make_dataset(2)
    estimator = adapters.SVC().fit(X, y)
    before = estimator.decision_function(X)
    with pytest.raises(ValueError, match=expected_error):
        getattr(estimator, method)(*arguments)
    assert estimator.decision_function(X) == pytest.approx(before)
    assert estimator.classes_.tolist() == [3, 13]


def test_verbose_prints_kkt_gap_and_summary(capsys):
    X, y = make_dataset(2, 1500)
    adapters.SVC(solver="osuna").fit(X, y)
    assert capsys.readouterr().err == ""
    adapters.SVC(solver="osuna", verbose=True).fit(X, y)
    stderr = capsys.readouterr().err
    assert "KKT gap" in stderr
    assert "support vectors of 1,500 samples" in stderr


def test_import_without_sklearn_names_missing_extra():
    script = "import sys; sys.modules['sklearn'] = None; import streamsvm.sklearn"
    assert (
        ".[sklearn]" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kernel", "to_matrix"), [("rbf", np.asarray), ("linear", sparse.csr_array)])
@pytest.mark.parametrize(("name", "n_classes"), CASES)
def test_from_sklearn_matches_reference_before_and_after_forget(name, n_classes, kernel, to_matrix):
    X, y = make_dataset(n_classes)
    weights = np.random.default_rng(1).uniform(0.5, 2, 120) * (np.arange(120) % 4 != 2)
    reference = getattr(svm, name)(kernel=kernel).fit(to_matrix(X), y, weights)
    model = from_sklearn(reference, to_matrix(X), y, [f"row {n}" for n in range(120)], sample_weight=weights)
    assert model.certificate().kkt_violation <= 1e-6
    assert model.decision_many(X) == pytest.approx(compute_outputs(reference, to_matrix(X)), abs=0.03)
    assert model.forget("row 0")
    is_held = (weights > 0) & (np.arange(120) > 0)
    reference.set_params(tol=1e-9).fit(X[is_held], y[is_held], weights[is_held])
    assert model.decision_many(X) == pytest.approx(compute_outputs(reference, X), abs=2e-3)


@pytest.mark.parametrize(("name", "n_classes"), CASES)
def test_from_sklearn_keeps_multipliers_within_tolerance(name, n_classes):
    """The reference has a loose `tol`, so solving again would give different multipliers."""
    X, y = make_dataset(n_classes)
    reference = getattr(svm, name)(tol=5e-3).fit(X, y)
    adapter = getattr(adapters, name)()
    vars(adapter).update(model_=from_sklearn(reference, X, y, tol=0.05), _is_sparse=False)
    assert adapter.dual_coef_ == pytest.approx(
        reference.dual_coef_, abs=1e-9, rel=0.01 if name == "NuSVC" else 0
    )


@pytest.mark.parametrize("weights", [None, np.linspace(0.5, 2, 100)])
def test_from_sklearn_keeps_balanced_class_weights(weights):
    X, y = make_dataset(2, 100)[0], np.arange(100) % 5 == 0
    reference = svm.SVC(class_weight="balanced", tol=1e-8).fit(X, y, weights)
    model = from_sklearn(reference, X, y, sample_weight=weights)
    assert model.decision_many(X) == pytest.approx(reference.decision_function(X), abs=1e-4)


def test_from_sklearn_rejects_mismatched_data_and_unsupported_estimators():
    X, y = make_dataset(2)
    reference = svm.SVC().fit(X, y)
    for arguments, expected_error in [
        ((reference, X[1:], y[1:]), "shape"),
        ((reference, X[::-1], y[::-1]), "not in their rows"),
        ((reference, X, y[::-1]), "other labels"),
        ((reference, X, y + 1), "classes"),
        ((svm.SVC(), X, y), "not fitted"),
        ((svm.SVC(kernel="sigmoid").fit(X, y), X, y), "not 'sigmoid'"),
        ((svm.LinearSVC(), X, y), "LinearSVC"),
    ]:
        with pytest.raises((ValueError, TypeError), match=expected_error):
            from_sklearn(*arguments)


def test_from_sklearn_warns_when_sample_weight_is_omitted():
    X, y = make_dataset(2)
    with pytest.warns(UserWarning, match="sample_weight"):
        from_sklearn(svm.SVC().fit(X, y, np.where(y == 3, 30.0, 1.0)), X, y)
