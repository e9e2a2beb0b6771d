"""Staging a row in a slot, storing it as a sample, and releasing the slot.

A row is staged in the staging slot for prediction too. If it is then learned, the kernel row that was
computed for the prediction is reused.
"""

import numpy as np

from streamsvm.core.native.arrays import PADDING, copy_prefix
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Floats, Int32Array
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import (
    FREE,
    MAX_ABS_VALUE,
    UNSOLVED,
    SampleStore,
    compute_initial_scale,
    scale_sample,
)

UNCHANGED, RESTAGED, REJECTED = range(3)  # The results of `stage_row`.


@inner
def _sort_entries(columns: Int32Array, values: Floats) -> None:
    """Sort the entries by column in place, with Shell sort, which is fast on the short rows from dicts."""
    stride = len(columns)
    while stride > 1:
        stride = max(stride * 5 // 11, 1)
        for entry in range(stride, len(columns)):
            column = columns[entry]
            value = values[entry]
            insert_index = entry
            while insert_index >= stride and columns[insert_index - stride] > column:
                columns[insert_index] = columns[insert_index - stride]
                values[insert_index] = values[insert_index - stride]
                insert_index -= stride
            columns[insert_index] = column
            values[insert_index] = value


@inner
def are_entries_equal(samples: SampleStore, first_start: int, second_start: int, length: int) -> bool:
    """Return whether two spans of `length` raw entries are equal. Missing values equal each other."""
    columns = samples.columns[first_start:]
    other_columns = samples.columns[second_start:]
    values = samples.values[first_start:]
    other_values = samples.values[second_start:]
    for entry in range(length):
        a = values[entry]
        b = other_values[entry]
        if columns[entry] != other_columns[entry] or not (a == b or (a != a and b != b)):
            return False
    return True


@inner
def has_capacity(samples: SampleStore, rows: SparseRows, row: int) -> bool:
    """Return whether `samples` has enough entries and slots to stage and store row `row` of `rows`."""
    n_required = 2 * (rows.indptr[row + 1] - rows.indptr[row])
    has_entry_capacity = samples.n_entries + samples.length[
        samples.staging_slot
    ] + n_required + PADDING <= len(samples.values)
    return bool(has_entry_capacity and samples.extent < samples.capacity)


@inner
def stage_row(samples: SampleStore, rows: SparseRows, row: int) -> int:
    """Copy row `row` of `rows` into the staging slot, without its zeros, and scale it.

    Return UNCHANGED if an equal row is already staged, REJECTED if a value exceeds MAX_ABS_VALUE in
    magnitude, and otherwise RESTAGED. `has_capacity` must be true.
    """
    slot = samples.staging_slot
    start = samples.n_entries
    # The row is first written after any staged row, so that the two can be compared.
    scratch_start = start + samples.length[slot] if samples.is_staged else start
    source = rows.data[rows.indptr[row] : rows.indptr[row + 1]]
    source_columns = rows.indices[0 if rows.is_uniform else rows.indptr[row] :]
    columns = samples.columns[scratch_start:]
    values = samples.values[scratch_start:]
    length = 0
    previous_column = -1
    is_sorted = True
    for entry in range(len(source)):
        value = source[entry]
        column = source_columns[entry]
        if abs(value) > MAX_ABS_VALUE:
            return REJECTED
        columns[np.uint64(length)] = column
        values[np.uint64(length)] = value
        length += value != 0.0
        is_sorted &= column > previous_column
        previous_column = column
    if not is_sorted:
        _sort_entries(columns[:length], values[:length])
    if (
        samples.is_staged
        and length == samples.length[slot]
        and are_entries_equal(samples, start, scratch_start, length)
    ):
        return UNCHANGED
    staged_columns = samples.columns[start:]
    staged_values = samples.values[start:]
    use_counts = samples.use_counts
    for entry in range(length):
        column, value = staged_columns[entry], staged_values[entry] = columns[entry], values[entry]
        if use_counts[np.uint64(column)] == 0 and samples.shift[column] == 0.0:
            samples.scale[column] = compute_initial_scale(samples, column, value)
            samples.fill[column] = 0.0
    samples.start[slot] = start
    samples.length[slot] = length
    samples.is_staged = True
    if not samples.is_unscaled:
        scale_sample(samples, slot)
    return RESTAGED


@inner
def _update_use_counts(samples: SampleStore, slot: int, change: int) -> None:
    """Add `change` (±1) to the counts of column uses and missing values, for the sample in `slot`."""
    use_counts = samples.use_counts
    columns = samples.columns
    values = samples.values
    n_missing = 0
    for entry in range(np.uint64(samples.start[slot]), np.uint64(samples.start[slot] + samples.length[slot])):
        use_counts[np.uint64(columns[entry])] += change
        n_missing += values[entry] != values[entry]
    samples.n_missing += change * n_missing


@inner
def _move_entries(samples: SampleStore, slot: int, start: int) -> None:
    """Move the raw and the sparse entries of `slot` to begin at `start`."""
    old_start = samples.start[slot]
    copy_prefix(samples.columns[old_start:], samples.columns[start:], samples.length[slot])
    copy_prefix(samples.values[old_start:], samples.values[start:], samples.length[slot])
    copy_prefix(samples.sparse_columns[old_start:], samples.sparse_columns[start:], samples.n_sparse[slot])
    copy_prefix(samples.sparse_values[old_start:], samples.sparse_values[start:], samples.n_sparse[slot])
    samples.start[slot] = start


@inner
def _select_staging_slot(samples: SampleStore) -> None:
    """Select the next staging slot: a released one if there is any, and otherwise a new one."""
    if samples.n_free:
        samples.n_free -= 1
        samples.staging_slot = samples.free_slots[samples.n_free]
    else:
        samples.staging_slot = samples.extent
        samples.extent += 1
    samples.reusable_start = samples.start[samples.staging_slot]
    samples.reusable_length = samples.length[samples.staging_slot]
    samples.length[samples.staging_slot] = 0


@inner
def store_staged_row(samples: SampleStore) -> int:
    """Store the staged row as an UNSOLVED sample, and return its slot."""
    slot = samples.staging_slot
    samples.state[slot] = UNSOLVED
    samples.is_staged = False
    samples.n_held += 1
    if samples.length[slot] <= samples.reusable_length:  # With this reuse, a full window needs no new memory.
        _move_entries(samples, slot, samples.reusable_start)
    else:
        samples.n_entries += samples.length[slot]
    _update_use_counts(samples, slot, 1)
    _select_staging_slot(samples)
    return slot


@inner
def release_sample(samples: SampleStore, slot: int) -> None:
    """Delete the sample in `slot`, and add the slot to the free list."""
    _update_use_counts(samples, slot, -1)
    samples.n_sparse_entries -= samples.n_sparse[slot]
    samples.state[slot] = FREE
    samples.n_sparse[slot] = 0
    samples.free_slots[samples.n_free] = slot
    samples.n_free += 1


@inner
def reset_slots(samples: SampleStore) -> None:
    """Restart the allocation of slots and entries from index 0. Every slot must have been released."""
    for slot in range(samples.extent):
        samples.length[slot] = 0
    samples.n_entries = samples.n_free = samples.staging_slot = samples.reusable_length = 0
    samples.extent = 1
