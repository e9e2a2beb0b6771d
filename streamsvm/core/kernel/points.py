"""Scaled samples as a dense float64 or float32 matrix, and the layouts of it that tiles read."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy
from numpy.typing import DTypeLike, NDArray

from streamsvm.core.native.arrays import EMPTY_FLOATS, EMPTY_INTS, allocate_zeros
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Int32Array, IntMatrix, Ints, Matrix
from streamsvm.core.native.simd import LANES, WIDE_LANES, count_trailing_zeros, load, to_bitmask
from streamsvm.core.store.metric import apply_metric
from streamsvm.core.store.rows import SparseRows, compute_offsets, expand_spans
from streamsvm.core.store.samples import MAX_ABS_VALUE, SampleStore, compute_initial_scale, scale_value

_FEATURE_BAND_SIZE = 128  # The number of a panel's features that fit in the L1 cache.
_OPERATIONS_PER_SCALED_VALUE = 50.0  # The cost of scaling one value, in multiply-adds.
_SAMPLED_POINT_COUNT = 32  # For the mean number of non-zeros.

RealArray = NDArray[Any]  # float32 or float64.
CompressedMatrix = tuple[Ints, Ints, Floats]  # The `indptr`, `indices` and `data` of a CSR or CSC matrix.
ParallelRunner = Callable[[Callable[[int, int], object], int, float], None]  # `TileExecutor.run_parallel`


class Points:
    """Scaled samples or rows.

    Parameters
    ----------
    rows : shape (n_points, n_features)
        The scaled values in the store's dense columns, in float64 or float32.
    squared_norms : shape (n_points,)
        ‖z‖² of each point, including any values outside the dense columns.
    sparse_rows : shape (n_points, n_columns)
        The scaled values in the other columns, or None if no stored sample has any.
    """

    def __init__(
        self, rows: RealArray, squared_norms: Floats, sparse_rows: scipy.sparse.csr_array | None
    ) -> None:
        self.rows = rows
        self.sparse_rows = sparse_rows
        self.squared_norms = squared_norms
        self.size = len(rows)
        self.panel_width = WIDE_LANES * 8 // rows.itemsize  # The number of points in one wide vector.

    @classmethod
    def from_slots(
        cls, samples: SampleStore, slots: Ints, dtype: DTypeLike, run_parallel: ParallelRunner
    ) -> Points:
        """Return the points of the stored samples in `slots`."""
        entries = samples.columns, samples.values, False
        return cls._from_entries(
            samples, entries, samples.start[slots], samples.length[slots], dtype, run_parallel
        )

    @classmethod
    def from_rows(
        cls, samples: SampleStore, rows: SparseRows, dtype: DTypeLike, run_parallel: ParallelRunner
    ) -> Points:
        """Return the points of the raw `rows`, under the scaling of `samples`.

        A row with a value above MAX_ABS_VALUE in magnitude gets an infinite norm.
        """
        entries = rows.indices, rows.data, rows.is_uniform
        return cls._from_entries(
            samples, entries, rows.indptr[:-1], np.diff(rows.indptr), dtype, run_parallel
        )

    @classmethod
    def _from_entries(
        cls,
        samples: SampleStore,
        entries: Any,
        starts: Ints,
        lengths: Ints,
        dtype: DTypeLike,
        run_parallel: ParallelRunner,
    ) -> Points:
        """Scale the raw spans given by `starts` and `lengths`. `entries` is (columns, values, is_uniform)."""
        rows = np.empty((len(starts), len(samples.dense)), dtype)
        squared_norms = np.empty(len(starts))
        columns, values, is_uniform = entries

        def scale_range(start: int, stop: int) -> None:
            scratch = np.empty((2, samples.compiled_metric.n_rows))
            _scale_points(
                samples,
                columns,
                values,
                is_uniform,
                starts[start:stop],
                lengths[start:stop],
                scratch,
                rows[start:stop],
                squared_norms[start:stop],
            )

        run_parallel(scale_range, len(rows), _OPERATIONS_PER_SCALED_VALUE * rows.size)
        sparse_rows = (
            _scale_sparse_entries(samples, entries, starts, lengths) if samples.has_sparse_entries else None
        )
        return cls(rows, squared_norms, sparse_rows)

    def __getitem__(self, indices: Ints | slice) -> Points:
        return Points(
            self.rows[indices] if isinstance(indices, slice) else self.rows.take(indices, axis=0),
            self.squared_norms[indices],
            None if self.sparse_rows is None else self.sparse_rows[indices],
        )

    @cached_property
    def padded_squared_norms(self) -> RealArray:
        """The squared norms in the type of `rows`, padded with zeros to a multiple of `panel_width`."""
        squared_norms = allocate_zeros(
            -(-self.size // self.panel_width) * self.panel_width, dtype=self.rows.dtype
        )
        squared_norms[: self.size] = self.squared_norms
        return squared_norms

    @cached_property
    def infrequent_rows(self) -> CompressedMatrix:
        """The arrays of `sparse_rows`."""
        return _get_compressed_arrays(self.sparse_rows)

    @property
    def infrequent_columns(self) -> CompressedMatrix:
        """The arrays of `sparse_rows` by column, which are an inverted index."""
        return _get_compressed_arrays(None if self.sparse_rows is None else self.sparse_rows.tocsc())

    @cached_property
    def panels(self) -> tuple[RealArray, Ints]:
        """The panels, and a flag for each that `fill_panels` has filled.

        A panel is one row of the first array, and holds `panel_width` points in feature-major order.
        """
        n_panels = -(-self.size // self.panel_width)
        panels = allocate_zeros(n_panels, self.rows.shape[1] * self.panel_width, dtype=self.rows.dtype)
        return panels, np.zeros(n_panels, dtype=np.int64)

    def fill_panels(self, first: int, last: int) -> RealArray:
        """Return the panels from `first` up to `last`, filling them if necessary."""
        panels, is_filled = self.panels
        if not is_filled[first:last].all():
            _transpose_to_panels(
                self.rows[first * self.panel_width : last * self.panel_width],
                panels[first:last],
                self.panel_width,
            )
            is_filled[first:last] = 1
        return panels[first:last]

    @cached_property
    def mean_nonzero_count(self) -> float:
        """The mean number of non-zeros per point, estimated from an evenly spaced subsample."""
        subsample = self.rows[:: self.size // _SAMPLED_POINT_COUNT + 1]
        return np.count_nonzero(subsample) / max(len(subsample), 1)

    def compress_rows(self) -> tuple[IntMatrix, Int32Array, RealArray]:
        """Return the non-zeros of each point, split into bands of features.

        Returns
        -------
        offsets : shape (n_points, n_bands + 1)
            The boundaries of each point's bands in the other two arrays. Each band is padded to an even
            length.
        panel_indices : shape (capacity,)
            The index in a panel at which each entry's feature begins.
        values : shape (capacity,)
            The value of each entry.
        """
        n_bands = max(-(-self.rows.shape[1] // _FEATURE_BAND_SIZE), 1)
        offsets = np.zeros((self.size, n_bands + 1), dtype=np.int64)
        capacity = self.rows.size + n_bands * self.size + 1
        packed = offsets, np.empty(capacity, np.int32), np.empty(capacity, self.rows.dtype)
        _compress_points(self.rows, self.panel_width, *packed)
        return packed


def _get_compressed_arrays(matrix: Any) -> CompressedMatrix:
    """Return the arrays of a CSR or CSC `matrix` with 64-bit indices, or empty arrays for None."""
    if matrix is None:
        return EMPTY_INTS, EMPTY_INTS, EMPTY_FLOATS
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data


def _scale_sparse_entries(
    samples: SampleStore, entries: Any, starts: Ints, lengths: Ints
) -> scipy.sparse.csr_array:
    """Return the scaled values of the raw spans in the columns that stored samples use and are not dense."""
    all_columns, all_values, is_uniform = entries
    offsets = compute_offsets(lengths)
    positions = expand_spans(starts, offsets)
    columns = all_columns[expand_spans(np.zeros_like(starts), offsets) if is_uniform else positions]
    selected = np.flatnonzero(((samples.dense_index < 0) & (samples.use_counts > 0))[columns])
    columns, values = columns[selected], all_values[positions[selected]]
    scaled = np.where(np.isnan(values), samples.fill[columns], values) * samples.scale[columns]
    return scipy.sparse.csr_array(
        (scaled, columns, selected.searchsorted(offsets)), (len(starts), len(samples.scale))
    )


@compiled
def _scale_points(
    samples: SampleStore,
    all_columns: Int32Array,
    all_values: Floats,
    is_uniform: bool,
    starts: Ints,
    lengths: Ints,
    scratch: Matrix,
    out: RealArray,
    squared_norms: Floats,
) -> None:
    """Write the scaled dense values of each raw span to a row of `out`, and its ‖z‖² to `squared_norms`.

    The metric reads and writes the float64 `scratch`, because float32 would lose digits of the raw values.
    """
    n_warped = samples.compiled_metric.n_rows
    scaled_zeros = samples.scaled_zeros
    dense_index = samples.dense_index
    use_counts = samples.use_counts
    scaling = samples.fill, samples.shift, samples.scale
    for index in range(len(starts)):
        values = all_values[starts[index] : starts[index] + lengths[index]]
        point = out[index]
        columns = all_columns[0 if is_uniform else starts[index] :]
        sparse_squared_norm = 0.0
        for row in range(len(point)):
            point[row] = scaled_zeros[row]
        for row in range(n_warped):
            scratch[0, row] = scaled_zeros[row]
        for entry in range(len(values)):
            column = np.uint64(columns[entry])
            value = values[entry]
            scaled = scale_value(scaling, column, value)
            if use_counts[column] == 0 and samples.shift[column] == 0.0:
                scaled = value * compute_initial_scale(samples, column, value) if abs(value) > 0.0 else 0.0
            if abs(value) > MAX_ABS_VALUE:
                sparse_squared_norm = np.inf
            elif dense_index[column] >= n_warped:
                point[np.uint64(dense_index[column])] = scaled
            elif dense_index[column] >= 0:
                scratch[0, dense_index[column]] = scaled
            else:
                sparse_squared_norm += scaled * scaled
        if n_warped:
            apply_metric(samples.compiled_metric, scratch[0], scratch[1])
            for row in range(n_warped):
                point[row] = scratch[1, row]
        squared_norms[index] = sparse_squared_norm + _compute_squared_norm(point)


@inner
def _compute_squared_norm(point: RealArray) -> float:
    """Return ‖point‖², accumulated in float64."""
    a = b = c = d = 0.0
    unrolled_count = len(point) & -4
    for k in range(0, unrolled_count, 4):
        a = a + np.float64(point[k]) ** 2
        b = b + np.float64(point[k + 1]) ** 2
        c = c + np.float64(point[k + 2]) ** 2
        d = d + np.float64(point[k + 3]) ** 2
    for k in range(unrolled_count, len(point)):
        a += np.float64(point[k]) ** 2
    return (a + b) + (c + d)


@compiled
def _transpose_to_panels(rows: RealArray, panels: RealArray, panel_width: int) -> None:
    """Copy `rows` into `panels`, each of which holds `panel_width` points in feature-major order."""
    for index in range(len(rows)):
        point = rows[index]
        panel = panels[index // panel_width, index % panel_width :]
        for feature in range(len(point)):
            panel[np.uint64(feature * panel_width)] = point[feature]


@compiled
def _compress_points(
    rows: RealArray, panel_width: int, offsets: IntMatrix, panel_indices: Int32Array, values: RealArray
) -> None:
    """Fill the three arrays that `Points.compress_rows` returns."""
    count = np.uint64(0)
    n_bands = offsets.shape[1] - 1
    lanes = panel_width * LANES // WIDE_LANES
    for index in range(len(rows)):
        point = rows[index]
        offsets[index, 0] = count
        for band in range(n_bands):
            first = len(point) * band // n_bands
            last = len(point) * (band + 1) // n_bands
            for start in range(first, last, lanes):
                is_full_vector = start + lanes <= last
                bitmask = (
                    to_bitmask(load(point, start) != 0.0) if is_full_vector else (1 << (last - start)) - 1
                )
                while bitmask:
                    feature = np.uint64(start + count_trailing_zeros(bitmask))
                    bitmask &= bitmask - 1
                    panel_indices[count] = feature * np.uint64(panel_width)
                    values[count] = point[feature]
                    count += np.uint64(is_full_vector or point[feature] != 0.0)
            panel_indices[count] = 0
            values[count] = 0.0
            count += count & np.uint64(1)
            offsets[index, band + 1] = count
