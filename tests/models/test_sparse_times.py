"""Tests of `time_feature` with sparse input."""

import numpy as np
import pytest
from scipy import sparse

from streamsvm import SVC


@pytest.mark.parametrize("max_age", [None, 20.0])
@pytest.mark.parametrize("time_column", [0, 2])
def test_time_feature_of_sparse_input_matches_dense_input(time_column, max_age):
    X = np.random.default_rng(0).normal(size=(60, 3))
    X[X < -0.5] = 0.0
    X[:, time_column] = np.arange(60)
    y = X[:, 1] > 0.2
    from_dense = SVC(time_feature=time_column, max_age=max_age)
    from_sparse = from_dense.clone()
    from_dense.learn_many(X, y)
    from_sparse.learn_many(sparse.csr_array(X), y)
    assert from_sparse.held_ids() == from_dense.held_ids()
    assert from_sparse.decision_many(X) == pytest.approx(from_dense.decision_many(X), abs=1e-4)
    assert from_dense.decision_many(sparse.csr_array(X)) == pytest.approx(from_dense.decision_many(X))
