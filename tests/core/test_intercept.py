"""Tests of the intercept when it is not unique, or when samples lie on the decision boundary."""

import numpy as np
import pytest

from streamsvm import SVC, OneClassSVM
from streamsvm import sklearn as adapters
from tests.guarantees.streams import Sample, learn_samples


def compute_midpoint_intercept(X, signs, gamma, C):
    """Return the midpoint of the interval of optimal intercepts.

    With balanced weights and a small `C`, every multiplier is at its bound, so the intercept is not unique.
    """
    weights = np.array([len(signs) / (2 * np.sum(signs == sign)) for sign in signs])
    kernel = np.exp(-gamma * ((X[:, None] - X[None]) ** 2).sum(axis=2))
    intercept_bounds = signs - kernel @ (C * weights * signs)
    return (intercept_bounds[signs < 0].max() + intercept_bounds[signs > 0].min()) / 2


@pytest.mark.parametrize("use_learn_many", [False, True])
@pytest.mark.parametrize("solver", ["auto", "incremental", "smo", "chunking", "osuna"])
def test_intercept_is_midpoint_without_free_support_vectors(solver, use_learn_many):
    C = 0.1 / 6
    for seed in range(150):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(6, 2))
        signs = rng.permutation(np.where(np.arange(6) <= seed % 3, -1, 1))
        model = SVC(C=C, gamma=0.5, solver=solver, class_weight="balanced")
        if use_learn_many:
            model.learn_many(X, signs)
        else:
            learn_samples(model, [Sample(dict(enumerate(x)), y) for x, y in zip(X, signs, strict=True)])
        intercept = model.decision_one({0: 1e3})  # Far from every sample, all kernel values are 0.
        assert intercept == pytest.approx(compute_midpoint_intercept(X, signs, 0.5, C), abs=1e-6), seed


@pytest.mark.parametrize("seed", range(10))
def test_one_class_svm_treats_boundary_sample_as_inlier(seed):
    """With nu=0.001 no multiplier reaches its upper bound, so no sample is an outlier."""
    X = np.random.default_rng(seed).normal(size=(10, 3))
    assert (adapters.OneClassSVM(nu=0.001).fit(X).predict(X) == 1).all()
    model = OneClassSVM(nu=0.001)
    model.learn_many(X)
    assert (model.score_many(X) <= 0).all()
    assert all(model.score_one(dict(enumerate(x))) <= 0 for x in X)
