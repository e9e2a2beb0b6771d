"""An upper triangular Cholesky factor R that supports appending and removing columns.

The factor also maintains R⁻ᵀx for a few *carried* vectors x, so that these need no solve after a change.

Loops process full SIMD vectors, so they also access entries below the diagonal and beyond `size`. Those
entries are finite, and are combined only with zeros or with values that are no longer needed.
"""

import math

import numpy as np

from streamsvm.core.native.arrays import (
    EMPTY_FLOATS,
    EMPTY_MATRIX,
    allocate_zeros,
    dot,
    fill_zeros,
    pad_length,
    resize_array,
)
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Floats, Matrix, Record
from streamsvm.core.native.simd import LANES, WIDE_LANES, full, load, load_wide, reduce_sum, store

N_CARRIED_VECTORS = 3
_BLOCK_SIZE = 32  # The rows that are eliminated in one pass over the earlier rows. WIDE_LANES divides it.


class CholeskyFactor(Record):
    """The factor R of a positive definite matrix A = RᵀR of order `size`."""

    size: int
    upper: Matrix
    inverse_diagonal: Floats  # 1 / Rᵢᵢ; zero beyond `size`.
    carried_vectors: Matrix  # Each row is R⁻ᵀx for one carried vector x; zero beyond `size`.
    rhs: Floats  # The right-hand side of the next solve, which may overwrite it.
    column_buffer: Floats

    def __init__(self) -> None:
        super().__init__(upper=EMPTY_MATRIX, inverse_diagonal=EMPTY_FLOATS, carried_vectors=EMPTY_MATRIX)

    def reserve_columns(self, capacity: int) -> None:
        """Resize the arrays for `capacity` columns, and keep the current factor."""
        width = pad_length(capacity)
        self.upper = resize_array(self.upper[: self.size, : self.size], capacity + 4, width)
        self.inverse_diagonal = resize_array(self.inverse_diagonal[: self.size], width)
        self.carried_vectors = resize_array(self.carried_vectors[:, : self.size], N_CARRIED_VECTORS, width)
        self.rhs, self.column_buffer = allocate_zeros(2, width)


@inner
def solve_transposed(factor: CholeskyFactor, out: Floats) -> None:
    """Set `out` to R⁻ᵀ·`factor.rhs` by forward substitution, four rows at a time."""
    upper = factor.upper
    inverse_diagonal = factor.inverse_diagonal
    rhs = factor.rhs
    size = factor.size
    for i in range(size, size + LANES):
        rhs[i] = out[i] = 0.0
    for i in range(0, size, 4):
        r0 = upper[i]
        r1 = upper[i + 1]
        r2 = upper[i + 2]
        r3 = upper[i + 3]
        x0 = rhs[i] * inverse_diagonal[i]
        x1 = (rhs[i + 1] - x0 * r0[i + 1]) * inverse_diagonal[i + 1]
        x2 = (rhs[i + 2] - x0 * r0[i + 2] - x1 * r1[i + 2]) * inverse_diagonal[i + 2]
        x3 = (rhs[i + 3] - x0 * r0[i + 3] - x1 * r1[i + 3] - x2 * r2[i + 3]) * inverse_diagonal[i + 3]
        out[i] = x0
        out[i + 1] = x1
        out[i + 2] = x2
        out[i + 3] = x3
        for j in range((i + 4) & -LANES, size, LANES):
            remainder = load(rhs, j) - load(r0, j) * x0 - load(r1, j) * x1
            store(rhs, j, remainder - load(r2, j) * x2 - load(r3, j) * x3)


@inner
def solve_upper(factor: CholeskyFactor, out: Floats) -> None:
    """Set `out` to R⁻¹·`factor.rhs` by back substitution, four rows at a time."""
    upper = factor.upper
    inverse_diagonal = factor.inverse_diagonal
    rhs = factor.rhs
    size = factor.size
    fill_zeros(out, size + LANES)
    x0 = x1 = x2 = x3 = 0.0
    for i in range((size - 1) & -4, -1, -4):
        r0 = upper[i]
        r1 = upper[i + 1]
        r2 = upper[i + 2]
        r3 = upper[i + 3]
        s0 = s1 = s2 = s3 = full(0.0)
        for j in range((i + 8) & -LANES, size, LANES):
            solved = load(out, j)
            s0 = s0 + load(r0, j) * solved
            s1 = s1 + load(r1, j) * solved
            s2 = s2 + load(r2, j) * solved
            s3 = s3 + load(r3, j) * solved
        # The four latest unknowns are read from registers, so the SIMD sums above do not depend on them. They
        # are stored only now, so that those sums can start at a cache line boundary.
        out[i + 4] = x0
        out[i + 5] = x1
        out[i + 6] = x2
        out[i + 7] = x3
        b0 = rhs[i] - reduce_sum(s0) - (r0[i + 7] * x3 + r0[i + 6] * x2 + r0[i + 5] * x1) - r0[i + 4] * x0
        b1 = rhs[i + 1] - reduce_sum(s1) - (r1[i + 7] * x3 + r1[i + 6] * x2 + r1[i + 5] * x1) - r1[i + 4] * x0
        b2 = rhs[i + 2] - reduce_sum(s2) - (r2[i + 7] * x3 + r2[i + 6] * x2 + r2[i + 5] * x1) - r2[i + 4] * x0
        b3 = rhs[i + 3] - reduce_sum(s3) - (r3[i + 7] * x3 + r3[i + 6] * x2 + r3[i + 5] * x1) - r3[i + 4] * x0
        x3 = b3 * inverse_diagonal[i + 3]
        x2 = (b2 - r2[i + 3] * x3) * inverse_diagonal[i + 2]
        x1 = (b1 - r1[i + 3] * x3 - r1[i + 2] * x2) * inverse_diagonal[i + 1]
        x0 = (b0 - r0[i + 3] * x3 - r0[i + 2] * x2 - r0[i + 1] * x1) * inverse_diagonal[i]
    out[0] = x0
    out[1] = x1
    out[2] = x2
    out[3] = x3


@inner
def _subtract_earlier_rows(upper: Matrix, first_term: int, stop_term: int, rows: range, size: int) -> None:
    """Subtract Σ Rₖᵢ Rₖⱼ, over `first_term` ≤ k < `stop_term`, from each row i in `rows`."""
    for start in range(rows.start & -WIDE_LANES, size, WIDE_LANES):
        for row in range(rows.start, rows.stop, 2):  # Two rows share each load.
            other_row = min(row + 1, rows.stop - 1)
            sums, other_sums = load_wide(upper[row], start), load_wide(upper[other_row], start)
            for term in range(np.uint64(first_term), np.uint64(stop_term)):
                values = load_wide(upper[term], start)
                sums -= values * upper[term, np.uint64(row)]
                other_sums -= values * upper[term, np.uint64(other_row)]
            store(upper[row], start, sums)
            store(upper[other_row], start, other_sums)


@inner
def factorize_in_place(factor: CholeskyFactor, size: int, min_curvature: float) -> None:
    """Replace the matrix A of order `size` in the empty factor's `upper` with R.

    This is several times faster than appending the columns. Only the upper triangle is needed, but each row
    must be 0 from column `size` to the next multiple of WIDE_LANES. The carried vectors stay 0.
    """
    upper = factor.upper
    for first in range(0, size, _BLOCK_SIZE):
        last = min(first + _BLOCK_SIZE, size)
        _subtract_earlier_rows(upper, 0, first, range(first, last), size)
        for row in range(first, last):
            _subtract_earlier_rows(upper, first, row, range(row, row + 1), size)
            pivot = math.sqrt(max(upper[row, row], min_curvature))
            factor.inverse_diagonal[row] = reciprocal = 1.0 / pivot
            for start in range(row & -WIDE_LANES, size, WIDE_LANES):
                store(upper[row], start, load_wide(upper[row], start) * reciprocal)
            for column in range(row & -WIDE_LANES, row):  # Repeated scaling could make these overflow.
                upper[row, column] = 0.0
            upper[row, row] = pivot
    factor.size = size


@inner
def compute_next_curvature(factor: CholeskyFactor, diagonal: float) -> float:
    """Return the squared pivot that a new column of A would have in the factor.

    `factor.rhs` holds the column's off-diagonal entries, and `diagonal` is its diagonal entry. Call
    `append_column` next to add the column.
    """
    solve_transposed(factor, factor.column_buffer)
    return diagonal - dot(factor.column_buffer, factor.column_buffer, factor.size)


@inner
def append_column(factor: CholeskyFactor, curvature: float, new_entries: tuple[float, float, float]) -> None:
    """Append the column of the last call to `compute_next_curvature`, which returned `curvature`.

    `new_entries` holds the new last entry of each carried vector x.
    """
    upper = factor.upper
    column = factor.column_buffer
    size = factor.size
    for row in range(size):
        upper[row, size] = column[row]
    upper[size, size] = math.sqrt(curvature)
    factor.inverse_diagonal[size] = 1.0 / upper[size, size]
    for row in range(N_CARRIED_VECTORS):
        carried = factor.carried_vectors[row]
        carried[size] = (new_entries[row] - dot(column, carried, size)) * factor.inverse_diagonal[size]
    factor.size = size + 1


@inner
def remove_column(factor: CholeskyFactor, position: int) -> None:
    """Remove the column at `position`, and restore the triangular form by Givens rotations."""
    upper = factor.upper
    carried = factor.carried_vectors
    extra_row = factor.column_buffer
    last = factor.size - 1
    for j in range(position & -LANES, last, LANES):
        store(extra_row, j, load(upper[position], j + 1))
    for i in range(position):
        row = upper[i]
        for j in range(position, last, LANES):
            store(row, j, load(row, j + 1))
    for i in range(position, last):
        row = upper[i]
        next_row = upper[i + 1]
        reciprocal = 1.0 / math.sqrt(extra_row[i] * extra_row[i] + next_row[i + 1] * next_row[i + 1])
        cosine = extra_row[i] * reciprocal
        sine = next_row[i + 1] * reciprocal
        for j in range(i & -LANES, last, LANES):
            a = load(extra_row, j)
            b = load(next_row, j + 1)
            store(extra_row, j, b * cosine - a * sine)
            store(row, j, a * cosine + b * sine)
        factor.inverse_diagonal[i] = reciprocal
        for k in range(N_CARRIED_VECTORS):
            entry = carried[k, i]
            next_entry = carried[k, i + 1]
            carried[k, i] = entry * cosine + next_entry * sine
            carried[k, i + 1] = next_entry * cosine - entry * sine
    factor.inverse_diagonal[last] = carried[0, last] = carried[1, last] = carried[2, last] = 0.0
    factor.size = last


@inner
def clear_factor(factor: CholeskyFactor) -> None:
    """Remove all columns."""
    for position in range(factor.size):
        factor.inverse_diagonal[position] = 0.0
        for row in range(N_CARRIED_VECTORS):
            factor.carried_vectors[row, position] = 0.0
    factor.size = 0
