"""The sample store: each sample's raw entries, and a scaled copy laid out for computing kernel rows.

Each sample occupies a slot. The scaled values of frequent columns are stored in `dense`, with one row per
column and one entry per slot. Those of the other columns are stored sparsely.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamsvm.core.native.arrays import PADDING, allocate_zeros, copy_prefix, pad_length, resize_array
from streamsvm.core.native.jit import compiled, inlined, inner
from streamsvm.core.native.record import Floats, Index, Int32Array, Ints, Matrix, Record
from streamsvm.core.store.metric import IDENTITY_METRIC, CompiledMetric, LearnedMetric, apply_metric
from streamsvm.core.store.rows import SparseRows, compute_offsets, copy_spans

# The states of a slot. The order matters: a sample is stored from DROPPED on, and held from SOLVED on.
FREE = 0.0
DROPPED = 1.0  # Removed before it was ever part of the solution.
LEAVING = 2.0  # Removed, but still part of the solution.
SOLVED = 3.0
UNSOLVED = 4.0  # Added or changed since the last solve.

MAX_ABS_VALUE = 1e100  # The limit on input values, which keeps sums of squares far from overflow.
CATEGORY_SCALE = math.sqrt(2)  # Standardized, two categories are as far apart as 0 and 1 in a 0/1 column.

# The limit on the number of dense columns is the larger of a constant and a multiple of the mean number of
# non-zeros per sample.
_MIN_DENSE_COLUMN_LIMIT = 128
_DENSE_COLUMNS_PER_NONZERO = 16
# The layout is rebuilt if more than this fraction of all entries are sparse and would become dense.
_MAX_SPARSE_FRACTION = 0.1
_INITIAL_SLOT_COUNT = 8
_MIN_EXTRA_ENTRIES = 4096


class SampleStore(Record):
    """The stored samples, with their raw values x and scaled values z.

    Parameters
    ----------
    standardize
        Whether columns are scaled to about unit variance.
    """

    capacity: int  # The number of allocated slots.
    extent: int  # No slot at or above this index has been used.
    n_held: int
    staging_slot: int  # The free slot in which the next row is staged.
    # The span of entries of that slot's previous sample, which the next sample may reuse.
    reusable_start: int
    reusable_length: int
    n_free: int
    free_slots: Int32Array  # A stack of the other free slots below `extent`.
    is_staged: bool  # The staging slot holds a row whose scaled values are current.
    is_unscaled: bool  # A batch is being loaded, and will be scaled at its end.

    # By slot.
    state: Floats
    arrival: Floats
    target: Floats  # A regression target, or a class code.
    weight: Floats
    time: Floats
    squared_norm: Floats  # ‖z‖²
    diagonal: Floats  # K(z, z)
    priority: Floats  # For the eviction policies that depend on the solution: the lowest is evicted first.
    last_update: Ints  # The update that last admitted or removed the sample.

    # A slot's raw entries (`columns`, `values`) and its scaled sparse entries (`sparse_columns`,
    # `sparse_values`) both begin at `start`, and are sorted by column.
    start: Ints
    length: Ints  # The number of the slot's raw entries.
    n_sparse: Ints  # The number of its scaled sparse entries.
    n_entries: int  # The end of the used part of the entry arrays.
    n_missing: int  # The number of missing values in all stored samples.
    n_sparse_entries: int
    columns: Int32Array
    values: Floats
    sparse_columns: Int32Array
    sparse_values: Floats
    omits_sparse_entries: bool  # Set for a store that computes no kernel values, to halve its memory.

    standardize: bool
    parent_column: Ints  # By column: for a category's indicator, the column of its feature; else -1.
    use_counts: Ints  # The number of stored samples with an entry in the column.
    shift: Floats  # z = (x - shift) · scale. A shifted column is always dense.
    scale: Floats
    fill: Floats  # The value imputed for a missing value.
    is_excluded: Floats  # 1 for a feature whose categories are excluded, because they rarely repeat.
    dense_index: Ints  # The column's row in `dense`, or -1.
    scatter_buffer: Floats  # Scratch space by column. It is all zeros between calls.
    compiled_metric: CompiledMetric
    warp_buffer: Floats  # Scratch space for one sample's values in the warped columns.

    # If False, `dense` holds only the most recently scaled sample, and cannot be used for kernel rows.
    has_dense_matrix: bool
    dense: Matrix  # Shape (n_dense_rows, n_slots).
    dense_columns: Ints  # By dense row: its column.
    scaled_zeros: Floats  # By dense row: z where x is 0.
    point_buffer: Floats  # Scratch space for one sample's dense values.
    point_indices: Ints  # Scratch space for the dense rows of those values.
    max_abs_scaled: float  # The largest |z| of the most recently scaled sample.

    def __init__(self, standardize: bool) -> None:
        super().__init__(standardize=standardize, extent=1, has_dense_matrix=True, dense=allocate_zeros(0, 0))
        self.state = self.arrival = self.target = self.weight = self.time = np.zeros(0)
        self.squared_norm = self.diagonal = self.priority = self.values = self.sparse_values = np.zeros(0)
        self.shift = self.scale = self.fill = self.is_excluded = self.scatter_buffer = np.zeros(0)
        self.start = self.length = self.n_sparse = self.last_update = np.zeros(0, dtype=np.int64)
        self.parent_column = self.use_counts = self.dense_index = np.zeros(0, dtype=np.int64)
        self.columns = self.sparse_columns = self.free_slots = np.zeros(0, dtype=np.int32)
        self.reserve_slots(_INITIAL_SLOT_COUNT)
        self.set_metric(IDENTITY_METRIC)
        self.rebuild_layout()

    def set_metric(self, metric: LearnedMetric) -> None:
        """Set the learned metric, which counts as one use of each of its known columns.

        Call this at most once with a learned metric, and then call `rebuild_layout`.
        """
        self.metric = metric
        self.compiled_metric = CompiledMetric(metric)
        self.warp_buffer = np.zeros(len(metric.warped_columns))
        self.use_counts[metric.known_columns] += 1

    @property
    def has_sparse_entries(self) -> bool:
        """Whether a stored sample has a scaled value outside the dense columns."""
        return bool(self.n_sparse_entries > self.n_sparse[self.staging_slot])

    def list_slots(self, min_state: float = SOLVED) -> Ints:
        """Return the slots whose state is at least `min_state`: by default, those of the held samples."""
        return np.flatnonzero(self.state[: self.extent] >= min_state)

    def sort_by_arrival(self, slots: Ints) -> Ints:
        """Return `slots` in order of arrival, oldest first."""
        return slots[np.argsort(self.arrival[slots], kind="stable")]

    def reserve_slots(self, capacity: int) -> None:
        """Grow the arrays to at least `capacity` slots."""
        size = pad_length(capacity)
        self.state = resize_array(self.state, size)
        self.arrival = resize_array(self.arrival, size)
        self.target = resize_array(self.target, size)
        self.weight = resize_array(self.weight, size)
        self.time = resize_array(self.time, size)
        self.squared_norm = resize_array(self.squared_norm, size)
        self.diagonal = resize_array(self.diagonal, size)
        self.priority = resize_array(self.priority, size)
        self.start = resize_array(self.start, size)
        self.length = resize_array(self.length, size)
        self.n_sparse = resize_array(self.n_sparse, size)
        self.last_update = resize_array(self.last_update, size)
        self.free_slots = resize_array(self.free_slots[: self.n_free], size)
        self.dense = resize_array(self.dense, len(self.dense), size if self.has_dense_matrix else 1)
        self.capacity = size - PADDING

    def reserve_columns(self, parent_column: Ints) -> None:
        """Grow the arrays to the length of `parent_column`, and store that array."""
        n_columns = len(parent_column)
        self.use_counts = resize_array(self.use_counts, n_columns)
        self.shift = resize_array(self.shift, n_columns)
        self.scale = resize_array(self.scale, n_columns)
        self.fill = resize_array(self.fill, n_columns)
        self.is_excluded = resize_array(self.is_excluded, n_columns)
        self.scatter_buffer = resize_array(self.scatter_buffer, n_columns)
        self.dense_index = resize_array(self.dense_index, n_columns, fill=-1)
        self.parent_column = parent_column

    def reserve_entries(self, n_extra: int) -> None:
        """Compact the stored entries into new arrays, with space for at least `n_extra` more."""
        slots = self.list_slots(DROPPED)
        starts = self.start[slots]
        offsets = compute_offsets(self.length[slots])
        size = 2 * int(offsets[-1]) + n_extra + _MIN_EXTRA_ENTRIES
        packed_starts = self.start.copy()
        packed_starts[slots] = offsets[:-1]

        def pack_entries(entries: NDArray[Any], lengths: Ints) -> NDArray[Any]:
            packed = np.empty(size, dtype=entries.dtype)
            copy_spans(entries, starts, lengths[slots], packed, offsets)
            return packed

        self.assign_atomically(
            start=packed_starts,
            length=self.length * (self.state != FREE),
            columns=pack_entries(self.columns, self.length),
            values=pack_entries(self.values, self.length),
            sparse_columns=pack_entries(self.sparse_columns, self.n_sparse),
            sparse_values=pack_entries(self.sparse_values, self.n_sparse),
            n_entries=offsets[-1],
            reusable_length=0,
            is_staged=False,
        )

    def _count_sample_uses(self) -> Ints:
        """Return `use_counts` without the uses by the metric."""
        use_counts = self.use_counts.copy()
        use_counts[self.metric.known_columns] -= 1
        return use_counts

    def _select_dense_columns(self) -> Ints:
        """Return the column of each dense row: the warped columns, and then the frequent or shifted ones."""
        use_counts = self._count_sample_uses()
        limit = int(
            max(_MIN_DENSE_COLUMN_LIMIT, _DENSE_COLUMNS_PER_NONZERO * use_counts.sum() / max(self.n_held, 1))
        )
        is_dense = use_counts > 0
        if np.count_nonzero(is_dense) > limit:
            is_dense[np.argsort(-use_counts, kind="stable")[limit // 2 * self.has_dense_matrix :]] = False
        is_dense |= self.shift != 0
        is_dense[self.metric.warped_columns] = False
        # If the metric has more outputs than columns, the extra rows are labeled with repeated columns.
        return np.concatenate(
            (np.resize(self.metric.warped_columns, self.compiled_metric.n_rows), np.flatnonzero(is_dense))
        )

    def optimize_layout(self) -> None:
        """Rebuild the layout if that makes all entries dense, or many more. No kernel value changes."""
        if self.n_sparse_entries:
            use_counts = self._count_sample_uses()
            dense_columns = np.unique(self._select_dense_columns())
            n_misplaced = use_counts[dense_columns][self.dense_index[dense_columns] < 0].sum()
            if n_misplaced > (
                0
                if use_counts[dense_columns].sum() == use_counts.sum()
                else _MAX_SPARSE_FRACTION * use_counts.sum()
            ):
                self.rebuild_layout()

    def rebuild_layout(self) -> None:
        """Select the dense columns, and recompute the scaled values of every stored sample."""
        self.is_staged = False
        dense_columns = self._select_dense_columns()
        self.dense = allocate_zeros(len(dense_columns), len(self.state) if self.has_dense_matrix else 1)
        self.dense_columns = dense_columns
        self.dense_index[:] = -1
        self.dense_index[dense_columns] = np.arange(len(dense_columns))
        self.dense_index[self.metric.warped_columns] = np.arange(self.compiled_metric.n_warped_columns)
        self.scaled_zeros = -self.shift[dense_columns] * self.scale[dense_columns]
        self.point_buffer = np.zeros(len(dense_columns))
        self.point_indices = np.zeros(len(dense_columns), dtype=np.int64)
        if self.n_entries:
            _scale_all_samples(self)

    def drop_dense_matrix(self) -> None:
        """Free the dense scaled values, for a solver that needs no kernel rows."""
        if self.has_dense_matrix:
            self.has_dense_matrix = False
            self.rebuild_layout()

    def get_raw_rows(self, slots: Ints) -> SparseRows:
        """Return a copy of the raw entries and the metadata of the samples in `slots`."""
        starts = self.start[slots]
        lengths = self.length[slots]
        offsets = compute_offsets(lengths)
        rows = SparseRows(offsets, np.empty(offsets[-1], dtype=np.int32), np.empty(offsets[-1]))
        copy_spans(self.columns, starts, lengths, rows.indices, offsets)
        copy_spans(self.values, starts, lengths, rows.data, offsets)
        rows.metadata = np.column_stack((self.target[slots], self.weight[slots], self.time[slots]))
        return rows


@inlined
def is_held(samples: SampleStore, slot: int) -> bool:
    """Return whether `slot` holds a sample that has not been removed."""
    return bool(samples.state[slot] >= SOLVED)


@inner
def compute_initial_scale(samples: SampleStore, column: Index, value: float) -> float:
    """Return the scale of a `column` that no stored sample uses, given its first `value`."""
    parent = samples.parent_column[column]
    new_column_scale = samples.compiled_metric.new_column_scale
    if parent >= 0:
        return (
            new_column_scale
            * float(1.0 - samples.is_excluded[parent])
            * (CATEGORY_SCALE if samples.standardize else 1.0)
        )
    if not samples.standardize or math.isnan(value):
        return new_column_scale
    # A power of two, so that the scale does not reveal the value after its sample is erased.
    return new_column_scale * math.pow(2.0, 1.0 - math.floor(math.log2(max(abs(value), 1 / MAX_ABS_VALUE))))


@inlined
def scale_value(scaling: tuple[Floats, Floats, Floats], column: Index, value: float) -> float:
    """Return the scaled `value` of `column`, imputed if missing. `scaling` is (fill, shift, scale)."""
    fill, shift, scale = scaling
    return float(((fill[column] if math.isnan(value) else value) - shift[column]) * scale[column])


@inner
def scale_sample(samples: SampleStore, slot: int) -> None:
    """Compute the scaled values and the squared norm of the sample in `slot` from its raw entries."""
    point = samples.point_buffer
    scaled_zeros = samples.scaled_zeros
    dense = samples.dense
    dense_index = samples.dense_index
    entries = slice(samples.start[slot], samples.start[slot] + samples.length[slot])
    columns = samples.columns[entries]
    values = samples.values[entries]
    sparse_columns = samples.sparse_columns[entries]
    sparse_values = samples.sparse_values[entries]
    scaling = (samples.fill, samples.shift, samples.scale)
    n_sparse = np.uint64(0)
    squared_norm = 0.0
    max_abs_scaled = 0.0
    for row in range(len(point)):
        point[row] = scaled_zeros[row]
    for entry in range(len(values)):
        column = np.uint64(columns[entry])
        scaled = scale_value(scaling, column, values[entry])
        if dense_index[column] >= 0:
            point[np.uint64(dense_index[column])] = scaled
        elif scaled != 0.0:
            if not samples.omits_sparse_entries:
                sparse_columns[n_sparse] = column
                sparse_values[n_sparse] = scaled
                n_sparse += np.uint64(1)
            squared_norm += scaled * scaled
            max_abs_scaled = max(max_abs_scaled, abs(scaled))
    if samples.compiled_metric.n_warped_columns:
        copy_prefix(point, samples.warp_buffer, samples.compiled_metric.n_warped_columns)
        apply_metric(samples.compiled_metric, samples.warp_buffer, point)
    for row in range(len(point)):
        dense[row, np.uint64(slot * samples.has_dense_matrix)] = point[row]
        squared_norm += point[row] * point[row]
        max_abs_scaled = max(max_abs_scaled, abs(point[row]))
    samples.n_sparse_entries += np.int64(n_sparse) - samples.n_sparse[slot]
    samples.n_sparse[slot] = n_sparse
    samples.squared_norm[slot] = squared_norm
    samples.max_abs_scaled = max_abs_scaled


@compiled
def _scale_all_samples(samples: SampleStore) -> None:
    """Recompute the scaled values of every stored sample."""
    for slot in range(samples.extent):
        if samples.state[slot] != FREE:
            scale_sample(samples, slot)
