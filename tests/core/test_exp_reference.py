"""Tests of the RBF kernel's vectorised `exp` against `np.exp`."""

import numpy as np
import pytest

from streamsvm.core.native.jit import compiled
from streamsvm.core.native.simd import LANES, exp_nonpositive, load, store

pytestmark = pytest.mark.parametrize("dtype", [np.float64, np.float32])


@compiled
def apply_exp_in_place(values, n_lanes):
    for start in range(0, len(values), n_lanes):
        store(values, start, exp_nonpositive(load(values, start)))


def compute_vector_exp(exponents):
    n_lanes = LANES * 8 // exponents.itemsize
    values = np.pad(exponents, (0, -len(exponents) % n_lanes))
    apply_exp_in_place(values, n_lanes)
    return values[: len(exponents)]


def test_exp_matches_numpy_within_two_machine_epsilons(dtype):
    # The arguments at which the series is furthest from its expansion point.
    midpoints = np.arange(0.5, 60) * np.log(2)
    exponents = -np.concatenate([np.linspace(0, 60, 200_001), np.logspace(-30, 3, 1000), midpoints]).astype(
        dtype
    )
    errors = compute_vector_exp(exponents) - np.exp(exponents.astype(np.float64))
    assert np.abs(errors).max() <= 2 * np.finfo(dtype).eps


def test_exp_of_nonnegative_exponent_is_exactly_one(dtype):
    assert (compute_vector_exp(np.array([0.0, -0.0, 1e-12, 1e-3, 5.0], dtype)) == 1).all()


def test_exp_of_large_negative_exponent_is_tiny_but_not_denormal(dtype):
    values = compute_vector_exp(
        np.array([-50, -88, -104, -200, -709, -746, np.finfo(dtype).min, -np.inf], dtype)
    )
    assert (values < 1e-21).all()
    assert (values >= np.finfo(dtype).smallest_normal).all()
