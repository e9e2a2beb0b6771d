"""Tests of the Cholesky factor's updates against a full factorisation by NumPy."""

import numpy as np
import pytest

from streamsvm.core.native.arrays import allocate_zeros, pad_length
from streamsvm.core.native.jit import compiled
from streamsvm.core.solvers.incremental import cholesky

N_COLUMNS = 70
# The loops process blocks of 4 rows, and of 4, 8 or 32 columns.
parametrize_size = pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 31, 32, 33, 64, 70])


# Python cannot call an `@inner` function, so each gets a compiled wrapper.
@compiled
def append_column(factor, diagonal, new_entries):
    cholesky.append_column(factor, cholesky.compute_next_curvature(factor, diagonal), new_entries)


@compiled
def remove_column(factor, position):
    cholesky.remove_column(factor, position)


@compiled
def clear_factor(factor):
    cholesky.clear_factor(factor)


@compiled
def factorize_in_place(factor, size):
    cholesky.factorize_in_place(factor, size, 1e-11)


@compiled
def solve_upper(factor, out):
    cholesky.solve_upper(factor, out)


@compiled
def solve_transposed(factor, out):
    cholesky.solve_transposed(factor, out)


class FactorPair:
    """The Cholesky factor of a principal submatrix of a positive definite matrix, and its column indices."""

    def __init__(self, size):
        self.rng = np.random.default_rng(size)
        points = self.rng.normal(size=(N_COLUMNS, 2 * N_COLUMNS))
        self.matrix = points @ points.T / N_COLUMNS
        self.vectors = self.rng.normal(size=(cholesky.N_CARRIED_VECTORS, N_COLUMNS))
        self.columns = []
        self.factor = cholesky.CholeskyFactor()
        self.factor.reserve_columns(size)
        for column in range(size):
            self.append_column(column)

    def append_column(self, column):
        self.factor.rhs[: len(self.columns)] = self.matrix[self.columns, column]
        append_column(self.factor, self.matrix[column, column], tuple(self.vectors[:, column]))
        self.columns.append(column)

    def remove_column(self, position):
        remove_column(self.factor, position)
        del self.columns[position]

    def assert_matches_reference(self):
        size = len(self.columns)
        upper = np.linalg.cholesky(self.matrix[np.ix_(self.columns, self.columns)]).T
        carried = np.linalg.solve(upper.T, self.vectors[:, self.columns].T).T
        assert self.factor.size == size
        assert_close(np.triu(self.factor.upper[:size, :size]), upper)
        assert_close(self.factor.inverse_diagonal[:size], 1 / np.diag(upper))
        assert_close(self.factor.carried_vectors[:, :size], carried)
        assert not self.factor.inverse_diagonal[size:].any()
        assert not self.factor.carried_vectors[:, size:].any()

        rhs = self.rng.normal(size=size)
        assert_close(self._run_solve(solve_upper, rhs), np.linalg.solve(upper, rhs))
        assert_close(self._run_solve(solve_transposed, rhs), np.linalg.solve(upper.T, rhs))

    def _run_solve(self, solve, rhs):
        """Return the solution for `rhs`. Both buffers start with stale values, as they do in the solver."""
        out = allocate_zeros(pad_length(N_COLUMNS))
        out[:] = 7.0
        self.factor.rhs[:] = 7.0
        self.factor.rhs[: len(rhs)] = rhs
        solve(self.factor, out)
        return out[: len(rhs)]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


@parametrize_size
def test_append_column_matches_full_factorization(size):
    FactorPair(size).assert_matches_reference()


@parametrize_size
def test_factorize_in_place_matches_full_factorization(size):
    pair = FactorPair(size)
    clear_factor(pair.factor)
    pair.vectors[:] = 0.0
    pair.factor.upper[:size, :size] = np.triu(pair.matrix[:size, :size]) + 7.0 * np.tri(size, k=-1)
    factorize_in_place(pair.factor, size)
    pair.assert_matches_reference()
    pair.remove_column(0)
    pair.assert_matches_reference()


@parametrize_size
def test_remove_column_matches_factorization_without_column(size):
    for position in range(size):
        pair = FactorPair(size)
        pair.remove_column(position)
        pair.assert_matches_reference()


def test_reserve_columns_preserves_existing_columns():
    pair = FactorPair(30)
    pair.factor.reserve_columns(N_COLUMNS)
    pair.assert_matches_reference()
    for column in range(30, N_COLUMNS):
        pair.append_column(column)
    pair.assert_matches_reference()


def test_cleared_factor_can_be_reused():
    pair = FactorPair(40)
    clear_factor(pair.factor)
    pair.columns.clear()
    for column in (50, 3, 41):
        pair.append_column(column)
        pair.assert_matches_reference()


def test_factor_does_not_accumulate_error_over_many_updates():
    pair = FactorPair(N_COLUMNS)
    for _ in range(1000):
        if pair.rng.random() < len(pair.columns) / N_COLUMNS:
            pair.remove_column(int(pair.rng.integers(len(pair.columns))))
        else:
            pair.append_column(pair.rng.choice(np.setdiff1d(np.arange(N_COLUMNS), pair.columns)))
        pair.assert_matches_reference()
