"""Tests of the cost of an erasure, measured in calls and in the solver's work counter."""

from collections import Counter

import pytest

from streamsvm import SVC, SVR, AutoSVC, AutoSVR, OneClassSVM
from streamsvm.core import Engine
from streamsvm.core.update import driver
from streamsvm.models.state.model_state import ModelState
from tests.guarantees.streams import draw_samples, learn_samples
from tests.internals import get_svm_state

QUERY = {"a": 0.3, "b": 2.0, "c": -0.2}

# The steps that cost more than an update.
COSTLY_STEPS = {
    "refresh": (driver, "refresh_estimates"),
    "new estimates": (driver, "recompute_estimates"),
    "reload": (Engine, "restore_snapshot"),
    "retune": (Engine, "update_hyperparameters"),
    "recalibration": (Engine, "refit_calibration"),
    "rebuild": (ModelState, "rebuild"),
}


def count_costly_steps(monkeypatch):
    """Return a Counter of the subsequent calls to each of the costly steps."""
    counts = Counter()

    def wrap_with_counter(step, function):
        def call(*arguments, **keywords):
            counts[step] += 1
            return function(*arguments, **keywords)

        return call

    for step, (owner, name) in COSTLY_STEPS.items():
        monkeypatch.setattr(owner, name, wrap_with_counter(step, getattr(owner, name)))
    return counts


def train_model(model, count=500):
    return learn_samples(model, draw_samples(model, count))


def predict_query(model):
    return model.score_one(QUERY) if isinstance(model, OneClassSVM) else model.predict_one(QUERY)


@pytest.mark.parametrize("window", [2000, 400], ids=["filling", "sliding"])
@pytest.mark.parametrize("model_class", [SVC, SVR, OneClassSVM])
def test_forget_with_numeric_gamma_runs_no_costly_step(model_class, window, monkeypatch):
    model = train_model(model_class(gamma=0.3, window=window))
    counts = count_costly_steps(monkeypatch)
    for id in range(0, 500, 5):
        model.forget(id)
        predict_query(model)
    assert counts == {}


def test_forget_with_numeric_gamma_costs_less_than_building_problem():
    model = train_model(SVC(gamma=0.3))
    svm_state = get_svm_state(model)
    work = []
    for id in range(20):
        assert model.forget(id)
        work.append(svm_state.cache.work)  # The work of the latest update.
        assert not svm_state.changes.is_solve_due  # No work is deferred to the next prediction.
    svm_state.solutions.is_stale[:] = 1
    model.forget(20)
    assert 0 < sum(work) / len(work) < svm_state.cache.work / 3


def test_recalibration_after_forget_runs_once_on_demand(monkeypatch):
    model = train_model(SVC(gamma=0.3))
    counts = count_costly_steps(monkeypatch)
    for id in range(10):
        model.forget(id)
    assert counts["recalibration"] == 0
    model.predict_proba_one(QUERY)
    model.predict_proba_one(QUERY)
    assert counts["recalibration"] == 1


@pytest.mark.parametrize(
    ("model_class", "rebuild_step"), [(SVC, "new estimates"), (AutoSVC, "rebuild"), (AutoSVR, "rebuild")]
)
def test_consecutive_erasures_from_default_model_share_one_rebuild(model_class, rebuild_step, monkeypatch):
    model = train_model(model_class())
    counts = count_costly_steps(monkeypatch)
    for id in range(100):
        assert model.forget(id)
        assert model.n_samples == len(model.held_ids()) == 499 - id
    assert counts == {}
    predict_query(model)
    assert counts[rebuild_step] == 1
    counts.clear()
    predict_query(model)
    assert counts == {}
