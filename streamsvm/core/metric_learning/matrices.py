"""Products and inverses of small float32 matrices. At this size, calling BLAS would cost more than the work.

The loops read and write whole SIMD vectors, so each matrix must come from `allocate_matrix`.
"""

import numpy as np

from streamsvm.core.native.arrays import allocate_zeros
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Float32Matrix
from streamsvm.core.native.simd import WIDE_LANES, full_like, load_wide, store

FLOAT32_LANES = 2 * WIDE_LANES
SWEEP_BLOCK_SIZE = 16  # The number of pivots whose updates are applied in one pass over the matrix.
_ROW_PADDING = 16  # Rows a power of two apart would map to the same cache sets.


def allocate_matrix(n_rows: int, n_columns: int) -> Float32Matrix:
    """Return a matrix of zeros whose rows are padded for vector access."""
    width = -(-n_columns // FLOAT32_LANES) * FLOAT32_LANES + _ROW_PADDING
    return allocate_zeros(n_rows, width, dtype=np.float32)


@inner
def multiply_matrices(
    left: Float32Matrix, right: Float32Matrix, n_columns: int, out: Float32Matrix, accumulates: bool
) -> None:
    """Set `out` to `left` · `right`, or add that if `accumulates`. `out` and `right` give the row counts."""
    for start in range(0, n_columns, FLOAT32_LANES):
        for row in range(0, len(out), 2):  # Two rows share each load of `right`.
            other_row = min(row + 1, len(out) - 1)
            sums, other_sums = load_wide(out[row], start), load_wide(out[other_row], start)
            if not accumulates:
                sums = other_sums = full_like(sums, 0.0)
            factors, other_factors = left[row], left[other_row]
            for term in range(np.uint64(len(right))):
                values = load_wide(right[term], start)
                sums += values * factors[term]
                other_sums += values * other_factors[term]
            store(out[row], start, sums)
            store(out[other_row], start, other_sums)


@inner
def invert_positive_definite(matrix: Float32Matrix, vectors: Float32Matrix, factors: Float32Matrix) -> bool:
    """Invert `matrix` in place by the sweep operator. Return False if rounding has made it indefinite.

    A sweep on row p subtracts vvᵀ / Aₚₚ for v = Aₚ - eₚ. `vectors` and `factors` are scratch space for a
    block of those updates, with the shapes (SWEEP_BLOCK_SIZE, size) and (size, SWEEP_BLOCK_SIZE).
    """
    size = len(matrix)
    for first in range(0, size, SWEEP_BLOCK_SIZE):
        count = min(SWEEP_BLOCK_SIZE, size - first)
        for index in range(count):
            row = first + index
            vector = vectors[index]
            for start in range(0, size, FLOAT32_LANES):
                values = load_wide(matrix[row], start)
                for earlier in range(index):
                    values += load_wide(vectors[earlier], start) * factors[row, earlier]
                store(vector, start, values)
            pivot = vector[row]
            if not pivot > 0.0:
                return False
            vector[row] -= 1.0
            factor = np.float32(-1.0 / pivot)
            for column in range(np.uint64(size)):
                factors[column, np.uint64(index)] = factor * vector[column]
        multiply_matrices(factors, vectors[:count], size, matrix, True)
    for row in range(size):  # The sweeps leave 2I - A⁻¹.
        matrix[row, row] -= 2.0
        for start in range(0, size, FLOAT32_LANES):
            store(matrix[row], start, 0.0 - load_wide(matrix[row], start))
    return True
