"""The scaling, which maps raw values to the values that the kernel receives, and access to scaled rows."""

from typing import NamedTuple

import numpy as np
import scipy

from streamsvm.core.native.arrays import copy_prefix
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Int32Array, Ints
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import SampleStore, scale_sample


class Scaling(NamedTuple):
    """The scaling z = (x - shift) · scale, with `fill` for a missing x. Each field has shape (n_columns,).

    Checkpoints store the fields as the rows of one matrix, so their order is part of the file format.
    """

    shift: Floats
    scale: Floats
    fill: Floats
    is_excluded: Floats  # 1 for a feature whose categories are excluded.

    @classmethod
    def from_samples(cls, samples: SampleStore) -> Scaling:
        """Return a copy of the current scaling of `samples`."""
        return cls(
            samples.shift.copy(), samples.scale.copy(), samples.fill.copy(), samples.is_excluded.copy()
        )

    def apply_scaling(self, samples: SampleStore) -> None:
        """Copy this scaling into `samples`. The caller must then recompute the scaled values."""
        n_columns = len(self.shift)
        samples.shift[:n_columns] = self.shift
        samples.scale[:n_columns] = self.scale
        samples.fill[:n_columns] = self.fill
        samples.is_excluded[:n_columns] = self.is_excluded


@inner
def write_scaled_row(samples: SampleStore, slot: int, rows: SparseRows, start: int) -> int:
    """Write the scaled non-zeros of the sample in `slot` to `rows` from entry `start`. Return their end."""
    if not samples.has_dense_matrix:
        scale_sample(samples, slot)
        samples.is_staged = False
    dense = samples.dense
    columns = rows.indices
    values = rows.data
    end = np.uint64(start)
    for row in range(len(dense)):
        value = dense[row, np.uint64(slot * samples.has_dense_matrix)]
        if value != 0.0:
            columns[end] = samples.dense_columns[row]
            values[end] = value
            end += np.uint64(1)
    copy_prefix(samples.sparse_columns[samples.start[slot] :], columns[end:], samples.n_sparse[slot])
    copy_prefix(samples.sparse_values[samples.start[slot] :], values[end:], samples.n_sparse[slot])
    return int(end) + int(samples.n_sparse[slot])


@compiled
def _write_scaled_rows(samples: SampleStore, slots: Ints, rows: SparseRows) -> None:
    """Write the scaled non-zeros of each sample in `slots` as one row of `rows`."""
    for row in range(len(slots)):
        rows.indptr[row + 1] = write_scaled_row(samples, slots[row], rows, rows.indptr[row])


def get_scaled_rows(samples: SampleStore, slots: Ints | Int32Array) -> SparseRows:
    """Return the scaled values of the samples in `slots`. A row's columns are not sorted."""
    size = samples.length[slots].sum() + np.count_nonzero(samples.shift) * len(slots)
    rows = SparseRows(np.zeros(len(slots) + 1), np.empty(size, dtype=np.int32), np.empty(size))
    _write_scaled_rows(samples, slots.astype(np.int64), rows)
    return rows


def get_scaled_matrix(samples: SampleStore, slots: Ints | Int32Array) -> scipy.sparse.csr_array:
    """Return the result of `get_scaled_rows` as a SciPy matrix of shape (n_slots, n_columns)."""
    rows = get_scaled_rows(samples, slots)
    entries = slice(rows.indptr[-1])
    shape = len(slots), len(samples.parent_column)
    return scipy.sparse.csr_array((rows.data[entries], rows.indices[entries], rows.indptr), shape)
