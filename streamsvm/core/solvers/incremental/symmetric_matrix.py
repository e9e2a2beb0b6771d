"""A symmetric matrix that stores its lower triangle, in the order in which the loops read it.

The triangle is divided into 16 × 16 blocks, and the diagonal blocks are stored in full. Groups of four rows
are interleaved block by block. Increasing the order only appends to the storage, so no entry moves. `order`
is always a multiple of `BLOCK_SIZE`.
"""

import numpy as np

from streamsvm.core.native.arrays import fill_zeros
from streamsvm.core.native.jit import inlined, inner
from streamsvm.core.native.record import Floats, Matrix
from streamsvm.core.native.simd import LANES, full, load, reduce_sum, store

BLOCK_SIZE = 16
_INTERLEAVED_ROW_COUNT = 4
_CHUNK_SIZE = _INTERLEAVED_ROW_COUNT * BLOCK_SIZE
_COLUMN_BAND_SIZE = 128  # The number of columns of the update vectors that fit in the L1 cache.


def compute_storage_size(order: int) -> int:
    """Return the number of floats that a matrix of `order` occupies."""
    return order * (order + BLOCK_SIZE) // 2


@inlined
def _compute_offset(row: int, column: int) -> int:
    """Return the storage offset of an entry. `column` must not lie beyond the diagonal block of `row`."""
    n_blocks = (row >> 4) + 1
    rows_start = n_blocks * (2 * _CHUNK_SIZE * (n_blocks - 1) + _CHUNK_SIZE * ((row >> 2) & 3))
    return rows_start + (column >> 4) * _CHUNK_SIZE + (row & 3) * BLOCK_SIZE + (column & 15)


@inner
def read_row(matrix: Floats, order: int, index: int, out: Floats) -> None:
    """Copy row `index`, which equals column `index`, to `out`."""
    start = _compute_offset(index, 0)
    for block in range((index >> 4) + 1):
        for lane_offset in range(0, BLOCK_SIZE, LANES):
            store(
                out, block * BLOCK_SIZE + lane_offset, load(matrix, start + block * _CHUNK_SIZE + lane_offset)
            )
    for row in range((index | 15) + 1, order, _INTERLEAVED_ROW_COUNT):
        entry_offset = _compute_offset(row, index)
        for offset in range(_INTERLEAVED_ROW_COUNT):
            out[np.uint64(row + offset)] = matrix[np.uint64(entry_offset + offset * BLOCK_SIZE)]


@inner
def write_row(matrix: Floats, order: int, index: int, values: Floats) -> None:
    """Set row `index` and column `index` to `values`."""
    start = _compute_offset(index, 0)
    for block in range((index >> 4) + 1):
        for lane_offset in range(0, BLOCK_SIZE, LANES):
            store(
                matrix,
                start + block * _CHUNK_SIZE + lane_offset,
                load(values, block * BLOCK_SIZE + lane_offset),
            )
    for row in range(index & -BLOCK_SIZE, order, _INTERLEAVED_ROW_COUNT):
        entry_offset = _compute_offset(row, index)
        for offset in range(_INTERLEAVED_ROW_COUNT):
            matrix[np.uint64(entry_offset + offset * BLOCK_SIZE)] = values[np.uint64(row + offset)]


@inlined
def _multiply_rows(matrix: Floats, row: int, vector: Floats, out: Floats) -> None:
    """Add to `out` the product of `vector` with the four stored rows from `row` and with their transposes."""
    start = _compute_offset(row, 0)
    v0, v1, v2, v3 = vector[row], vector[row + 1], vector[row + 2], vector[row + 3]
    s0 = s1 = s2 = s3 = full(0.0)
    for block in range((row >> 4) + 1):
        for lane_offset in range(0, BLOCK_SIZE, LANES):
            column = block * BLOCK_SIZE + lane_offset
            entry_offset = start + block * _CHUNK_SIZE + lane_offset
            m0 = load(matrix, entry_offset)
            m1 = load(matrix, entry_offset + BLOCK_SIZE)
            m2 = load(matrix, entry_offset + 2 * BLOCK_SIZE)
            m3 = load(matrix, entry_offset + 3 * BLOCK_SIZE)
            entries = load(vector, column)
            s0 += m0 * entries
            s1 += m1 * entries
            s2 += m2 * entries
            s3 += m3 * entries
            if block < row >> 4:
                store(out, column, load(out, column) + m0 * v0 + m1 * v1 + m2 * v2 + m3 * v3)
    out[row] += reduce_sum(s0)
    out[row + 1] += reduce_sum(s1)
    out[row + 2] += reduce_sum(s2)
    out[row + 3] += reduce_sum(s3)


@inner
def multiply_vectors(matrix: Floats, order: int, vectors: Matrix, count: int, out: Matrix) -> None:
    """Set out[k] = matrix · vectors[k] for each k < `count`, in one pass over the matrix."""
    for k in range(count):
        fill_zeros(out[k], order)
    for row in range(0, order, _INTERLEAVED_ROW_COUNT):
        for k in range(count):
            _multiply_rows(matrix, row, vectors[k], out[k])


@inlined
def _add_to_rows(matrix: Floats, row: int, column: int, left: Matrix, right: Matrix, count: int) -> None:
    """Apply `add_products` to a tile of four rows by two SIMD vectors, which stays in registers."""
    entry_offset = _compute_offset(row, column)
    a0, b0 = load(matrix, entry_offset), load(matrix, entry_offset + LANES)
    a1, b1 = load(matrix, entry_offset + BLOCK_SIZE), load(matrix, entry_offset + BLOCK_SIZE + LANES)
    a2, b2 = load(matrix, entry_offset + 2 * BLOCK_SIZE), load(matrix, entry_offset + 2 * BLOCK_SIZE + LANES)
    a3, b3 = load(matrix, entry_offset + 3 * BLOCK_SIZE), load(matrix, entry_offset + 3 * BLOCK_SIZE + LANES)
    f0, f1, f2, f3 = left[row], left[row + 1], left[row + 2], left[row + 3]
    for k in range(np.uint64(count)):
        first = load(right[k], column)
        second = load(right[k], column + LANES)
        a0, b0 = a0 + first * f0[k], b0 + second * f0[k]
        a1, b1 = a1 + first * f1[k], b1 + second * f1[k]
        a2, b2 = a2 + first * f2[k], b2 + second * f2[k]
        a3, b3 = a3 + first * f3[k], b3 + second * f3[k]
    for offset, (a, b) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
        store(matrix, entry_offset + offset * BLOCK_SIZE, a)
        store(matrix, entry_offset + offset * BLOCK_SIZE + LANES, b)


@inner
def add_products(matrix: Floats, order: int, left: Matrix, right: Matrix, count: int) -> None:
    """Add left[:, :count] · right[:count] to `matrix`. That product must be symmetric."""
    for band in range(0, order, _COLUMN_BAND_SIZE):
        for row in range(band, order, _INTERLEAVED_ROW_COUNT):
            for column in range(band, min(band + _COLUMN_BAND_SIZE, (row | 15) + 1), 2 * LANES):
                _add_to_rows(matrix, row, column, left, right, count)
