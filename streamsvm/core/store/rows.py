"""The compressed sparse row format in which rows enter and leave the sample store."""

from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from streamsvm.core.native.arrays import copy_prefix
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Int32Array, Ints, Matrix, Record

N_METADATA_FIELDS = 3
TARGET, WEIGHT, TIME = range(N_METADATA_FIELDS)
MISSING_DIGEST = -1

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ / the golden ratio: Fibonacci hashing.
_HASH_SHIFT = np.uint64(32)


class SparseRows(Record):
    """Rows in compressed sparse row format. NaN marks a missing value, and an absent entry is 0.

    Parameters
    ----------
    indptr : shape (n_rows + 1,)
        The values of row i are `data[indptr[i] : indptr[i + 1]]`.
    indices : shape (n_entries,), or (n_columns,) if `is_uniform`
        The column of each entry.
    data : shape (n_entries,)
        The values. An array with more dimensions is flattened.
    is_uniform
        Whether all rows have the same columns, which `indices` then lists once.

    Attributes
    ----------
    metadata : shape (n_rows, N_METADATA_FIELDS)
        The TARGET, WEIGHT and TIME of each row. It is initially 0.
    arrivals : shape (n_rows,)
        If `has_arrivals`, the increasing arrival numbers that an update assigns. A subset of rows has none.
    """

    n_rows: int
    indptr: Ints
    indices: Int32Array
    data: Floats
    is_uniform: bool
    metadata: Matrix
    has_arrivals: bool
    arrivals: Ints

    def __init__(self, indptr: Any, indices: Any, data: Any, is_uniform: bool = False) -> None:
        super().__init__(n_rows=len(indptr) - 1, is_uniform=is_uniform)
        self.indptr = np.ascontiguousarray(indptr, dtype=np.int64)
        self.indices = np.ascontiguousarray(indices, dtype=np.int32)
        self.data = np.ascontiguousarray(data, dtype=np.float64).reshape(-1)
        self.metadata = np.zeros((self.n_rows, N_METADATA_FIELDS))

    @classmethod
    def from_matrix(cls, matrix: NDArray[Any], columns: Any) -> SparseRows:
        """Return the rows of a dense `matrix`, whose columns have the indices `columns`."""
        return cls(np.arange(len(matrix) + 1) * matrix.shape[1], columns, matrix, is_uniform=True)

    def to_csr(self, n_columns: int) -> scipy.sparse.csr_array:
        """Return a SciPy matrix with `n_columns` columns. The rows must not be `is_uniform`."""
        return scipy.sparse.csr_array((self.data, self.indices, self.indptr), (self.n_rows, n_columns))

    def to_imputed_csr(self, fill: Floats) -> scipy.sparse.csr_array:
        """Return the matrix of `to_csr`, with each missing value replaced by its column's entry of `fill`."""
        matrix = self.to_csr(len(fill))
        matrix.data = np.where(np.isnan(self.data), fill[self.indices], self.data)
        return matrix

    def slice_rows(self, start: int, stop: int) -> SparseRows:
        """Return the rows from `start` up to `stop`, without copying their entries."""
        rows = SparseRows(self.indptr[start : stop + 1], self.indices, self.data, self.is_uniform)
        rows.metadata = self.metadata[start:stop]
        return rows

    def take_rows(self, row_indices: Ints) -> SparseRows:
        """Return a copy of the rows at `row_indices`."""
        starts = self.indptr[row_indices]
        indptr = compute_offsets(np.diff(self.indptr)[row_indices])
        entries = expand_spans(starts, indptr)
        rows = SparseRows(
            indptr,
            self.indices if self.is_uniform else self.indices[entries],
            self.data[entries],
            self.is_uniform,
        )
        rows.metadata = self.metadata[row_indices]
        return rows


def compute_offsets(lengths: NDArray[Any]) -> Ints:
    """Return the boundaries of consecutive spans with these `lengths`: 0, and then their cumulative sums."""
    return np.concatenate(([0], np.cumsum(lengths)))


def expand_spans(starts: Ints, offsets: Ints) -> Ints:
    """Return every index of the spans that begin at `starts`. `offsets` is from `compute_offsets`."""
    return np.asarray(np.repeat(starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1]))


@compiled
def copy_spans(source: Any, starts: Ints, lengths: Ints, target: Any, target_starts: Ints) -> None:
    """Copy each span k, of `lengths[k]` entries, from `source[starts[k]:]` to `target[target_starts[k]:]`."""
    for span in range(len(starts)):
        copy_prefix(source[starts[span] :], target[target_starts[span] :], lengths[span])


@inner
def hash_entries(columns: Int32Array, values: Floats, digests: Ints) -> int:
    """Return a 63-bit hash of a row's column names and values that is independent of their order.

    Return `MISSING_DIGEST` if `digests` lacks the digest of one of the names.
    """
    row_hash = np.uint64(0)
    for entry in range(len(values)):
        if columns[entry] >= len(digests) or digests[columns[entry]] == 0:
            return MISSING_DIGEST
        if values[entry] != 0.0:
            bits = (
                np.float64(values[entry]).view(np.uint64)
                if values[entry] == values[entry]
                else _HASH_MULTIPLIER
            )
            mixed = (
                bits ^ (bits >> _HASH_SHIFT) ^ np.uint64(digests[columns[entry]]) * _HASH_MULTIPLIER
            ) * _HASH_MULTIPLIER
            mixed = (mixed ^ (mixed >> _HASH_SHIFT)) * _HASH_MULTIPLIER
            row_hash += mixed ^ (mixed >> _HASH_SHIFT)
    return int(np.int64(row_hash >> np.uint64(1)))


EMPTY_ROWS = SparseRows([0], [], [])
