"""Tests of `SampleOperator`, which reads unscaled entries, against NumPy products of the scaled matrix."""

import math

import numpy as np
import pytest

from streamsvm import SVR
from streamsvm.core.store.products import SampleOperator
from tests.internals import get_svm_state


@pytest.mark.parametrize("n_features", [1, 4, 9, 20])
@pytest.mark.parametrize(
    ("zero_fraction", "missing_fraction"), [(0.0, 0.0), (0.0, 0.1), (0.05, 0.0), (0.7, 0.05)]
)
def test_sample_operator_matches_products_of_scaled_matrix(n_features, zero_fraction, missing_fraction):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, n_features)) + 5 * np.arange(n_features)
    X[rng.random(X.shape) < zero_fraction] = 0.0
    X[rng.random(X.shape) < missing_fraction] = np.nan
    model = SVR(kernel="linear", solver="linear", standardize=True)
    model.learn_many(X, rng.normal(size=300))
    samples = get_svm_state(model).samples
    operator = SampleOperator(samples)
    slots = samples.sort_by_arrival(samples.list_slots()).astype(np.int32)
    raw = np.zeros((300, len(samples.parent_column)))
    raw[:, :n_features] = X
    Z = (np.where(np.isnan(raw), samples.fill, raw) - samples.shift) * samples.scale
    weights, factors = rng.normal(size=Z.shape[1]), rng.normal(size=300)
    np.testing.assert_allclose(operator.multiply_vector(slots, weights), Z @ weights, atol=1e-12)
    np.testing.assert_allclose(
        operator.compute_weighted_sum(slots, factors), [*factors @ Z, factors.sum()], atol=1e-11
    )
    with_ones = np.column_stack((Z[:, :n_features], np.ones(300)))
    np.testing.assert_allclose(
        operator.gather_matrix(slots, factors), with_ones * factors[:, None], atol=1e-12
    )
    assert (operator.compute_norm_bounds(slots, weights) >= np.linalg.norm(Z * weights, axis=1) - 1e-12).all()


def test_weighted_sum_keeps_precision_under_cancellation():
    values = np.random.default_rng(0).uniform(1, 2, 4000) * np.tile([1, 0], 2000)
    model = SVR(kernel="linear", solver="linear")
    model.learn_many(values[:, None], np.zeros(4000))
    samples = get_svm_state(model).samples
    slots = np.tile(samples.sort_by_arrival(samples.list_slots()).astype(np.int32), 2)
    factors = np.repeat([2.0**30, -(2.0**30)], 4000)
    factors[0] = 1.0
    expected = math.fsum(factors * np.tile(values - samples.shift[0], 2))
    assert SampleOperator(samples).compute_weighted_sum(slots, factors)[0] == pytest.approx(
        expected, rel=1e-15
    )
