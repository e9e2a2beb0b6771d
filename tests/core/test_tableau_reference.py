"""Tests of the tableau and its packed symmetric matrix against dense NumPy matrices."""

import numpy as np
import pytest

from streamsvm.core.native.arrays import allocate_zeros, pad_length
from streamsvm.core.native.jit import compiled
from streamsvm.core.solvers.incremental import symmetric_matrix, tableau

# A block has 16 rows, and products are added in bands of 128 rows.
parametrize_order = pytest.mark.parametrize("order", [16, 32, 128, 144, 272])


# Python cannot call an `@inner` function, so each gets a compiled wrapper.
@compiled
def pack_matrix(dense, matrix):
    for index in range(len(dense)):
        symmetric_matrix.write_row(matrix, len(dense), index, dense[index])


@compiled
def unpack_matrix(matrix, dense):
    for index in range(len(dense)):
        symmetric_matrix.read_row(matrix, len(dense), index, dense[index])


@compiled
def multiply_vectors(matrix, vectors, out):
    symmetric_matrix.multiply_vectors(matrix, vectors.shape[1], vectors, len(vectors), out)


@compiled
def add_products(matrix, left, right):
    symmetric_matrix.add_products(matrix, len(left), left, right, len(right))


def make_packed_matrix(order):
    asymmetric = np.random.default_rng(order).normal(size=(order, order))
    dense = asymmetric + asymmetric.T
    matrix = allocate_zeros(symmetric_matrix.compute_storage_size(order))
    pack_matrix(dense, matrix)
    return dense, matrix


def read_dense_matrix(matrix, order):
    dense = np.full((order, order), 7.0)
    unpack_matrix(matrix, dense)
    return dense


@parametrize_order
def test_packed_matrix_reads_back_at_any_smaller_order(order):
    dense, matrix = make_packed_matrix(order)
    for smaller_order in range(16, order + 1, 16):
        assert np.array_equal(read_dense_matrix(matrix, smaller_order), dense[:smaller_order, :smaller_order])


@parametrize_order
def test_multiply_vectors_matches_dense_product(order):
    dense, matrix = make_packed_matrix(order)
    vectors = np.random.default_rng(0).normal(size=(3, order))
    out = np.full((3, pad_length(order)), 7.0)
    multiply_vectors(matrix, vectors, out)
    np.testing.assert_allclose(out[:, :order], vectors @ dense, atol=1e-11)


@parametrize_order
def test_add_products_updates_every_entry_once(order):
    dense, matrix = make_packed_matrix(order)
    right = np.random.default_rng(0).normal(size=(5, order))
    left = np.ascontiguousarray(right.T * np.arange(-2, 3))
    add_products(matrix, left, right)
    np.testing.assert_allclose(read_dense_matrix(matrix, order), dense + left @ right, atol=1e-11)


@compiled
def clear_tableau(state):
    tableau.clear_tableau(state)


@compiled
def allocate_row(state):
    return tableau.allocate_row(state)


@compiled
def release_row(state, index):
    tableau.release_row(state, index)


@compiled
def fill_rows(state, indices):
    tableau.fill_rows(state, indices)


@compiled
def pivot_row(state, index):
    tableau.load_row(state, index)
    tableau.pivot_row(state, index)


@compiled
def apply_tableau(state):
    tableau.apply_tableau(state, 1)


class TableauPair:
    """A tableau, and the dense system B that it represents.

    Rows 0 and 1 belong to the biases, and every variable is in group 0.
    """

    def __init__(self, seed, capacity):
        self.rng = np.random.default_rng(seed)
        self.points = self.rng.normal(size=(capacity, 2 * capacity)) / np.sqrt(capacity)
        self.tableau = tableau.Tableau()
        self.tableau.reserve_rows(capacity, 0)
        clear_tableau(self.tableau)
        self.basic = set()
        self.nonbasic = set()

    def build_system(self):
        dense = self.points @ self.points.T
        dense[:2] = dense[:, :2] = 0.0
        dense[0, 2:] = dense[2:, 0] = 1.0
        return dense

    def add_rows(self, count):
        indices = np.array([allocate_row(self.tableau) for _ in range(count)])
        self.points[indices] = self.rng.permuted(self.points[indices], axis=1)
        self.nonbasic.update(indices.tolist())
        self.tableau.kernel_rows[:count, : len(self.points)] = self.build_system()[indices]
        fill_rows(self.tableau, indices)

    def remove_row(self, index):
        release_row(self.tableau, index)
        self.nonbasic.remove(index)

    def pivot_row(self, index):
        pivot_row(self.tableau, index)
        self.basic ^= {index}
        self.nonbasic ^= {index}

    def assert_matches_reference(self):
        """Assert that the tableau solves dy = B·dx, given dy on basic rows and dx on nonbasic rows."""
        basic, nonbasic = sorted(self.basic), sorted(self.nonbasic)
        dx = np.zeros(len(self.points))
        dx[basic + nonbasic] = self.rng.normal(size=len(basic + nonbasic))
        dy = self.build_system() @ dx
        inputs = self.tableau.inputs[0]
        inputs[:] = 0.0
        inputs[basic], inputs[nonbasic] = dy[basic], dx[nonbasic]
        apply_tableau(self.tableau)
        np.testing.assert_allclose(self.tableau.outputs[0, basic], -dx[basic], atol=1e-9)
        np.testing.assert_allclose(self.tableau.outputs[0, nonbasic], dy[nonbasic], atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_tableau_matches_dense_system_after_random_pivots_and_row_changes(seed):
    pair = TableauPair(seed, capacity=160)
    pair.nonbasic.add(0)
    pair.add_rows(3)
    pair.pivot_row(2)
    pair.pivot_row(0)
    for _ in range(500):
        variables = sorted((pair.basic | pair.nonbasic) - {0, 2})
        index = pair.rng.choice(variables) if variables else None
        if pair.rng.random() * 300 > len(variables) + 155:
            pair.add_rows(int(pair.rng.integers(1, tableau.ROW_BATCH_SIZE + 1)))
        elif index in pair.nonbasic and pair.rng.random() < 0.5:
            pair.remove_row(index)
        elif index is not None:
            pair.pivot_row(index)
        pair.assert_matches_reference()
