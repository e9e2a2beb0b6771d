"""After an erasure, neither gamma nor `classes_` of an adapter depends on the erased rows."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn import svm

import streamsvm
from streamsvm import sklearn as adapters
from streamsvm.models import fitted_gamma
from tests.io.test_format_4_fixtures import read_pickle


def make_rows(first_value=50.0):
    X = np.random.default_rng(0).normal(size=(60, 3)) + np.array([0, 2, 5])
    X[X < -0.5] = 0
    X[0] = first_value
    return X, (X[:, 1] > 2).astype(int)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_forget_matches_sklearn_fit_without_row(name, to_matrix):
    X, y = make_rows()
    estimator = getattr(adapters, name)().fit(to_matrix(X), y)
    assert estimator.model_.forget(0)
    reference = getattr(svm, name)(tol=1e-9).fit(X[1:], y[1:])
    method = "predict" if name.endswith("SVR") else "decision_function"
    assert [estimator.gamma_, estimator.model_.gamma] == pytest.approx([reference._gamma] * 2)
    assert getattr(estimator, method)(X) == pytest.approx(getattr(reference, method)(X), abs=1e-3)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("quantization_size", [10, 4096])
def test_histories_that_differ_in_erased_owner_agree(window, quantization_size, monkeypatch):
    monkeypatch.setattr(fitted_gamma, "_MIN_SAMPLES_FOR_QUANTIZATION", quantization_size)
    estimators = []
    for first_value, first_label in ((50.0, "confidential"), (1.0, "no")):
        X, y = make_rows(first_value)
        labels = np.array([first_label, *np.where(y[1:], "yes", "no")])
        estimator = adapters.SVC(window=window, probability=True).fit(X, labels, owners=range(60))
        assert first_label in estimator.classes_
        estimator.model_.forget(owner=0)
        assert b"confidential" not in pickle.dumps(estimator).replace(b"\0", b"")
        estimators.append(estimator)
    first, second = estimators
    assert (first.classes_.tolist(), first.classes_.dtype) == (["no", "yes"], second.classes_.dtype)
    assert first.gamma_ == second.gamma_
    assert first.predict_proba(X) == pytest.approx(second.predict_proba(X), abs=1e-4)


def test_restored_model_recomputes_gamma(tmp_path):
    X, y = make_rows()
    estimator = adapters.SVC().fit(X, y)
    streamsvm.save(estimator.model_, tmp_path / "model.svm")
    for model in (
        streamsvm.load(tmp_path / "model.svm"),
        pickle.loads(pickle.dumps(estimator)).model_,
        estimator.model_.clone(include_attributes=True),
        streamsvm.from_sklearn(svm.SVC().fit(X, y), X, y),
    ):
        assert model.forget_many([0, 1]) == 2
        assert model.gamma_ == pytest.approx(1 / (3 * X[2:].var()))


def test_forget_keeps_gamma_that_user_has_set():
    estimator = adapters.SVC().fit(*make_rows())
    estimator.model_.gamma = 0.25
    estimator = pickle.loads(pickle.dumps(estimator))
    assert estimator.model_.forget(0)
    assert estimator.gamma_ == 0.25


def test_rejected_forget_keeps_gamma_and_samples():
    model = adapters.SVC().fit(*make_rows()).model_
    expected_gamma = model.gamma_
    with pytest.raises(TypeError, match="hashable"):
        model.forget_many([0, []])
    assert (model.forget_many([]), model.gamma_, model.n_samples) == (0, expected_gamma, 60)


def test_forget_keeps_declared_classes_and_label_dtype():
    X, y = make_rows()
    estimator = adapters.SVC().partial_fit(X, np.array([7, *y[1:]], np.uint8), classes=[9])
    estimator.model_.forget(0)
    assert (estimator.classes_.tolist(), estimator.classes_.dtype) == ([0, 1, 9], np.uint8)
    estimator.model_.forget_many(range(60))
    assert estimator.partial_fit(X[:1], [4]).classes_.tolist() == [4, 9]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_released_pickle_is_erasable():
    estimator = pickle.loads(read_pickle("sklearn_svc_fit"))
    previous_gamma, previous_classes = estimator.gamma_, estimator.classes_.tolist()
    labels = streamsvm.models.base.read_held_samples(estimator.model_)[1]
    estimator.model_.forget_many(np.flatnonzero(np.array(labels) == previous_classes[0]).tolist())
    assert estimator.gamma_ != previous_gamma
    assert estimator.classes_.tolist() == previous_classes[1:]
