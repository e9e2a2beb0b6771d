"""Tests of the limit that a large margin set puts on the primary member's window."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from sklearn import svm
from sklearn.utils.class_weight import compute_class_weight

from streamsvm import SVC, SVR, AutoSVC, AutoSVR
from streamsvm.models.auto.config import MarginBudgetConfig
from streamsvm.models.base import run_transaction
from tests.guarantees.partition_trees import (
    SMALL_CONFIG,
    apply_config,
    assert_outputs_equal,
    learn_stream,
    make_data,
)

parametrize_model = pytest.mark.parametrize("model_class", [AutoSVC, AutoSVR])


def apply_budget(monkeypatch, max_size, **fields):
    budget = MarginBudgetConfig(size_range=(max_size, max_size), check_interval=10)
    partition = dataclasses.replace(SMALL_CONFIG.partition, reduced_primary_window=40, min_primary_weight=0.0)
    apply_config(
        monkeypatch, dataclasses.replace(SMALL_CONFIG, margin_budget=budget, partition=partition, **fields)
    )


def count_margin_vectors(model):
    return run_transaction(model, lambda state: state.backend.engines[0].solution.count_margin_vectors())


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 3.0, 1: 0.5}])
def test_classifier_margin_count_matches_sklearn(class_weight):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(200, 3)), rng.uniform(0.5, 2, 200)
    y = (X[:, 0] + rng.normal(size=200) > 0.7).astype(int)
    model = SVC(gamma=1.0, class_weight=class_weight, standardize=False, tol=1e-9)
    model.learn_many(X, y, w=weights)
    weights *= compute_class_weight(class_weight, classes=np.arange(2), y=y, sample_weight=weights)[y]
    batch = svm.SVC(gamma=1.0, tol=1e-9).fit(X, y, weights)
    bounds = weights[batch.support_]
    assert count_margin_vectors(model).tolist() == [np.sum(np.abs(batch.dual_coef_[0]) < 0.99 * bounds)]


def test_regressor_margin_count_matches_sklearn():
    X = np.random.default_rng(0).normal(size=(200, 4))
    model = SVR(C=2.0, gamma=1.0, epsilon=0.1, standardize=False, tol=1e-9)
    model.learn_many(X[:, :3], X[:, 3])
    batch = svm.SVR(C=2.0, gamma=1.0, epsilon=0.1, tol=1e-9).fit(X[:, :3], X[:, 3])
    assert count_margin_vectors(model).tolist() == [np.sum(np.abs(batch.dual_coef_) < 0.99 * 2.0)]


@parametrize_model
def test_large_margin_set_limits_primary_window_and_keeps_all_samples(monkeypatch, model_class):
    apply_budget(monkeypatch, 3)
    model = learn_stream(model_class(), *make_data(model_class, 110))
    assert model.members[0].window == 40
    assert model.held_ids() == list(range(110))
    assert model.certificate().kkt_violation <= model.tol


@parametrize_model
def test_primary_window_grows_again_when_margin_set_is_small(monkeypatch, model_class):
    rows, targets = make_data(model_class, 300)
    apply_budget(monkeypatch, 3)
    stored = pickle.dumps(learn_stream(model_class(), rows[:110], targets[:110]))
    apply_budget(monkeypatch, 500)
    model = learn_stream(pickle.loads(stored), rows[110:], targets[110:])
    assert model.members[0].window == SMALL_CONFIG.primary_window


@parametrize_model
def test_window_within_primary_window_is_not_limited(monkeypatch, model_class):
    apply_budget(monkeypatch, 3)
    assert learn_stream(model_class(window=100), *make_data(model_class, 110)).members[0].window == 100


def test_model_without_trees_is_not_limited(monkeypatch):
    apply_budget(monkeypatch, 3, has_partition=False)
    assert learn_stream(AutoSVR(), *make_data(AutoSVR, 110)).members[0].window == SMALL_CONFIG.primary_window


@parametrize_model
def test_limited_model_continues_like_original_after_pickling(monkeypatch, model_class):
    apply_budget(monkeypatch, 3)
    rows, targets = make_data(model_class, 220)
    model = learn_stream(model_class(tol=1e-9), rows[:95], targets[:95])
    assert model.members[0].window == 40
    restored = pickle.loads(pickle.dumps(model))
    assert_outputs_equal(*(learn_stream(each, rows[95:], targets[95:]) for each in (model, restored)))


@parametrize_model
def test_limited_model_is_independent_of_erased_sample(monkeypatch, model_class):
    apply_budget(monkeypatch, 3)
    rows, targets = make_data(model_class, 110)
    other_rows = copy.deepcopy(rows)
    other_rows[20]["a"] = 50.0
    models = [learn_stream(model_class(tol=1e-9), history, targets) for history in (rows, other_rows)]
    for model in models:
        assert model.members[0].window == 40
        model.forget(20)
    assert_outputs_equal(*models)
