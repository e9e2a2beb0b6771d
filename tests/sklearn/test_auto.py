"""The self-tuning adapters, compared with the streaming models that they wrap."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import streamsvm
from streamsvm import sklearn as adapters

NAMES = ["AutoSVC", "AutoSVR"]
WEIGHT_FAILURES = {
    f"check_sample_weight_equivalence_on_{layout}_data": "tuning and calibration depend on the row count"
    for layout in ("dense", "sparse")
}

CONVERTERS = {
    "pandas": lambda X: X,
    "polars": pl.from_pandas,
    "object array": lambda X: X.to_numpy(),
    "list": lambda X: X.to_numpy().tolist(),
    "array": lambda X: X[["size", "noise"]].to_numpy(),
    "sparse": lambda X: sparse.csr_array(X[["size", "noise"]].fillna(0).to_numpy()),
}


def make_table(name="AutoSVC", n_rows=40, n_classes=2):
    """Return a frame with a category, a date and missing values, and targets for the estimator `name`."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=n_rows),
            "color": rng.choice(["red", "green", None], n_rows),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=n_rows), "D"),
            "noise": np.where(rng.random(n_rows) < 0.2, np.nan, rng.normal(size=n_rows)),
        }
    )
    y = 2 * X["size"] + (X["color"] == "red")
    if name == "AutoSVC":
        y = pd.qcut(y, n_classes, labels=["low", "medium", "high"][:n_classes]).astype(str)
    return X, y


def compute_outputs(estimator, X):
    return getattr(estimator, "predict_proba", estimator.predict)(X)


def assert_matches_model(estimator, model, X):
    methods = {"predict": "predict_many", "predict_proba": "predict_proba_many"}
    for method, model_method in (methods | {"decision_function": "decision_many"}).items():
        if method == "predict" or isinstance(model, streamsvm.AutoSVC):
            actual = getattr(estimator, method)(X)
            assert type(actual) is np.ndarray
            assert actual.flags.writeable
            assert actual.tolist() == np.asarray(getattr(model, model_method)(X)).tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_complete", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", NAMES)
def test_adapter_passes_sklearn_estimator_checks(name, is_complete):
    estimator = getattr(adapters, name)()
    estimator_checks.check_estimator(estimator, legacy=is_complete, expected_failed_checks=WEIGHT_FAILURES)
    if is_complete:
        estimator_checks.check_dataframe_column_names_consistency(name, estimator)


@pytest.mark.parametrize(
    ("name", "container"),
    [*(("AutoSVC", container) for container in CONVERTERS), ("AutoSVR", "pandas"), ("AutoSVR", "polars")],
)
def test_fit_partial_fit_and_forget_match_streaming_model(name, container):
    X, y = make_table(name, n_classes=3)
    convert, weights = CONVERTERS[container], np.linspace(0, 2, 30)
    estimator, model = getattr(adapters, name)(), getattr(streamsvm, name)()
    estimator.fit(convert(X[:30]), y[:30], weights).partial_fit(convert(X[30:]), y[30:], owners=["a"] * 10)
    model.learn_many(convert(X[:30]), y[:30], weights)
    model.learn_many(convert(X[30:]), y[30:], owners=["a"] * 10)
    assert_matches_model(estimator, model, convert(X))
    for target in (estimator, model):
        assert (target.forget(1), target.forget(owner="a"), target.forget_many([2, 3, 99])) == (True, True, 2)
    assert_matches_model(estimator, model, convert(X))


def test_parameters_reach_streaming_model():
    X, y = make_table()
    params = {"kinds": {"color": "category"}, "window": 30, "class_weight": "balanced", "metric": "f1"}
    params |= {"time_feature": "day", "max_age": 1e9, "tol": 1e-7, "cache_size": 50, "n_jobs": 2}
    estimator, model = adapters.AutoSVC(**params).fit(X, y), streamsvm.AutoSVC(**params)
    model.learn_many(X, y)
    assert estimator.model_.params == params
    assert_matches_model(estimator, model, X)
    assert estimator.feature_importances_[2] == 0


@pytest.mark.parametrize("name", NAMES)
def test_fitted_attributes_follow_columns_of_x(name):
    X, y = make_table(name)
    estimator = getattr(adapters, name)()
    with pytest.raises(NotFittedError):
        _ = estimator.feature_importances_
    estimator.fit(X.assign(zero=0.0), y)
    assert estimator.model_.params == getattr(streamsvm, name)().params
    assert (estimator.feature_names_in_.tolist(), estimator.n_features_in_) == ([*X.columns, "zero"], 5)
    importances = estimator.feature_importances_
    assert (importances.argmax(), importances[-1], importances.sum()) == (0, 0, pytest.approx(1))


def test_partial_fit_applies_changed_parameters_only_if_it_succeeds():
    X, y = make_table()
    estimator, model = adapters.AutoSVC().fit(X[:30], y[:30]), streamsvm.AutoSVC()
    model.learn_many(X[:30], y[:30])
    changes = {"window": 20, "class_weight": "balanced"}
    fitted_model = estimator.set_params(**changes).model_
    with pytest.raises(ValueError, match="'size' is inf"):
        estimator.partial_fit(X[30:].assign(size=np.inf), ["new"] * 10, classes=["declared"])
    assert (fitted_model.n_samples, estimator.classes_.tolist()) == (30, ["low", "medium"])
    model.mutate(changes)
    model.learn_many(X[30:], y[30:])
    assert estimator.partial_fit(X[30:], y[30:]).model_ is fitted_model
    assert_matches_model(estimator, model, X)


@pytest.mark.parametrize(
    ("params", "change_arguments", "message"),
    [
        ({}, lambda X, y: (X[:0], y[:0]), "at least one row"),
        ({}, lambda X, y: (X, y[1:]), "39 values for the 40 rows"),
        ({}, lambda X, y: (X, [None, *y[1:]]), "row 0 has None"),
        ({}, lambda X, y: (X, ["low"] * 40), "two classes"),
        ({}, lambda X, y: (pl.from_pandas(X).lazy(), y), "collect it first"),
        ({}, lambda X, y: (X.to_dict("records"), y), "list of dicts"),
        ({"kinds": {"colour": "category"}}, lambda X, y: (X, y), "kinds names 'colour'"),
        ({"time_feature": "day"}, lambda X, y: (X.to_numpy(), y), "time_feature names 'day'"),
        ({"class_weight": {"Low": 2}}, lambda X, y: (X, y), "not in class_weight"),
        ({"window": "all"}, lambda X, y: (X, y), "window must be 'auto'"),
    ],
)
def test_rejected_fit_keeps_previous_model(params, change_arguments, message):
    X, y = make_table()
    estimator = adapters.AutoSVC().fit(X[["size"]][:8], [0, 1] * 4)
    model = estimator.model_
    with pytest.raises((TypeError, ValueError), match=message):
        estimator.set_params(**params).fit(*change_arguments(X, y))
    assert (estimator.model_, estimator.n_features_in_, estimator.classes_.tolist()) == (model, 1, [0, 1])


def test_predict_checks_column_names_and_matches_unnamed_columns_by_position():
    X, y = make_table()
    named, unnamed = adapters.AutoSVC().fit(X, y), adapters.AutoSVC().fit(X.set_axis([9, 7, 5, 3], axis=1), y)
    for queries, message in ((X.iloc[:, ::-1], "same order"), (X.drop(columns="day"), "missing:\n- day")):
        with pytest.raises(ValueError, match=message):
            named.predict(queries)
    assert named.predict_proba(pl.from_pandas(X)) == pytest.approx(named.predict_proba(X))
    with pytest.warns(UserWarning, match="feature names"):
        assert named.predict_proba(X.to_numpy()) == pytest.approx(named.predict_proba(X))
    for queries in (X, pl.from_pandas(X)):
        with pytest.warns(UserWarning, match="feature names"):
            assert unnamed.predict_proba(queries) == pytest.approx(unnamed.predict_proba(X.to_numpy()))


def test_outputs_have_column_for_each_declared_class():
    X, y = make_table()
    is_low = y == "low"
    estimator = adapters.AutoSVC().partial_fit(X[is_low], y[is_low], classes=["low", "medium"])
    assert (estimator.decision_function(X) < 0).all()
    assert estimator.predict_proba(X[:1]).tolist() == [[1, 0]]
    estimator.partial_fit(X[~is_low], y[~is_low], classes=["high"])
    probabilities, scores = estimator.predict_proba(X), estimator.decision_function(X)
    assert probabilities.tolist() == np.insert(estimator.model_.predict_proba_many(X), 0, 0, axis=1).tolist()
    assert np.isneginf(scores[:, 0]).all()
    assert estimator.classes_[scores.argmax(axis=1)].tolist() == estimator.predict(X).tolist()
    estimator.forget_many(range(40))
    with pytest.raises(ValueError, match="holds no samples"):
        estimator.predict(X)


def test_histories_that_differ_in_erased_row_agree():
    estimators = []
    for value, word in ((50.0, "confidential"), (0.0, "low")):
        X, y = make_table()
        X["rare"] = 0.0
        X.loc[0, ["size", "rare", "color"]] = value, value, word
        estimator = adapters.AutoSVC().fit(X, np.array([word, *y[1:]]), ids=[word, *range(1, 40)])
        assert word in estimator.classes_
        assert estimator.forget(word)
        assert b"confidential" not in pickle.dumps(estimator).replace(b"\0", b"")
        estimators.append(estimator)
    first, second = estimators
    assert (first.classes_.tolist(), first.classes_.dtype) == (["low", "medium"], second.classes_.dtype)
    assert first.feature_importances_.tolist() == second.feature_importances_.tolist()
    queries = X.assign(rare=0.5)  # This column is now 0 in every held sample.
    assert first.predict_proba(queries).tolist() == second.predict_proba(queries).tolist()


@pytest.mark.parametrize("name", NAMES)
def test_pickle_and_checkpoint_keep_predictions(name, tmp_path):
    X, y = make_table(name)
    estimator = getattr(adapters, name)().fit(X, y)
    restored = pickle.loads(pickle.dumps(estimator))
    assert compute_outputs(restored, X) == pytest.approx(compute_outputs(estimator, X))
    streamsvm.save(estimator.model_, tmp_path / "model.svm")
    assert_matches_model(restored, streamsvm.load(tmp_path / "model.svm"), X)
    assert restored.partial_fit(X[:1], y[:1]).model_.n_samples == 41
    assert not hasattr(clone(estimator), "model_")


def test_grid_search_over_pipeline_matches_streaming_model_scores():
    X, y = make_table()
    selector = make_column_transformer(("passthrough", ["size", "color"]), verbose_feature_names_out=False)
    pipeline = make_pipeline(selector.set_output(transform="pandas"), adapters.AutoSVC())
    search = GridSearchCV(pipeline, {"autosvc__window": ["auto", 10]}, cv=KFold(2), error_score="raise")
    expected = []
    for train, test in KFold(2).split(X):
        model = streamsvm.AutoSVC()
        model.learn_many(X.loc[train, ["size", "color"]], y[train])
        expected.append((model.predict_many(X.loc[test, ["size", "color"]]) == y[test]).mean())
    assert search.fit(X, y).cv_results_["mean_test_score"][0] == pytest.approx(np.mean(expected))
    polars_frame = pl.from_pandas(X[["size", "color"]])
    assert cross_val_score(adapters.AutoSVC(), polars_frame, y, cv=KFold(2)) == pytest.approx(expected)
