"""The kernel row cache, of which each model has one.

Writing each new sample's value into every cached row would touch one CPU cache line per row. Instead, a row
is patched when it is read, from the rows of the samples that were admitted since its last use.
"""

import numpy as np

from streamsvm.core.kernel.kernels import (
    CUSTOM,
    Kernel,
    compute_kernel_row,
    convert_inner_products,
    needs_exact_distances,
    set_diagonal,
)
from streamsvm.core.kernel.tiles import call_with_one_blas_thread, can_tile
from streamsvm.core.native.arrays import allocate_zeros, pad_length
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Ints, Matrix, Record
from streamsvm.core.store.samples import FREE, SampleStore
from streamsvm.core.store.staging import release_sample

# Costs in approximate nanoseconds.
_PATCH_VALUE_NS = 5.0  # Patching one value of a cached row.
_VALUE_NS = 0.7  # Computing one value of a built-in kernel.
_DENSE_COLUMN_NS = 0.07  # The additional cost of that value per dense column.
_MIN_PREFETCH_COLUMNS = 256  # With fewer dense columns, the samples stay in the processor's cache.


class KernelCache(Record):
    """A cache of kernel rows, each indexed by slot, with clock (second-chance) replacement."""

    samples: SampleStore
    kernel: Kernel
    rows: Matrix
    slot_to_row: Ints  # -1 for a slot whose row is not cached.
    row_to_slot: Ints  # -1 for a free row.
    synced_log_count: Ints  # By row: the value of `n_logged` when it was last updated.
    recently_used: Ints  # By row: the reference bit of the clock algorithm.
    clock_hand: int
    admission_log: Ints  # A ring buffer of the most recently admitted slots.
    n_logged: int  # The total number of admissions.
    work: float  # The estimated nanoseconds of work since Python last had control.

    def reset_rows(self, budget_bytes: float) -> None:
        """Allocate an empty cache with as many rows as fit in `budget_bytes`, and at least 2."""
        size = len(self.samples.state)
        n_rows = int(min(max(budget_bytes // (8 * size), 2), size))
        self.rows = allocate_zeros(n_rows, size)
        self.slot_to_row = np.full(size, -1)
        self.row_to_slot = np.full(n_rows, -1)
        self.synced_log_count, self.recently_used = np.zeros((2, n_rows), dtype=np.int64)
        self.admission_log = np.zeros(size, dtype=np.int64)
        self.clock_hand = 0

    def drop_rows(self) -> None:
        """Discard all cached rows, and the staged row."""
        self.slot_to_row[:] = self.row_to_slot[:] = -1
        self.samples.is_staged = False

    def invalidate_rows(self) -> None:
        """Discard all rows and recompute the diagonal, after the kernel or the scaling has changed."""
        self.drop_rows()
        _set_diagonals(self)


@compiled
def _set_diagonals(cache: KernelCache) -> None:
    """Recompute K(z, z) for every stored sample."""
    for slot in range(cache.samples.extent):
        if cache.samples.state[slot] != FREE:
            set_diagonal(cache.kernel, cache.samples, slot)


@compiled
def estimate_row_cost(cache: KernelCache) -> float:
    """Return the estimated cost of computing one kernel row, in nanoseconds."""
    samples = cache.samples
    built_in_cost = _VALUE_NS + _DENSE_COLUMN_NS * len(samples.dense)
    per_value = cache.kernel.callback_cost if cache.kernel.kind == CUSTOM else built_in_cost
    return samples.extent * per_value + samples.n_sparse_entries


@inner
def log_admission(cache: KernelCache, slot: int) -> None:
    """Record that `slot` has a new sample, so that cached rows are patched when they are next read."""
    cache.admission_log[cache.n_logged % len(cache.admission_log)] = slot
    cache.n_logged += 1


@inner
def drop_row(cache: KernelCache, slot: int) -> None:
    """Discard the cached row of `slot`, if it has one, and make that row the next to be reused."""
    if cache.slot_to_row[slot] >= 0:
        cache.clock_hand = cache.slot_to_row[slot]
        cache.row_to_slot[cache.clock_hand] = -1
        cache.slot_to_row[slot] = -1


@inner
def release_slot(cache: KernelCache, slot: int) -> None:
    """Delete the sample in `slot`, and discard its cached row."""
    release_sample(cache.samples, slot)
    drop_row(cache, slot)


@inner
def _allocate_row(cache: KernelCache, slot: int) -> int:
    """Assign a row to `slot` by the clock algorithm, and return its index.

    If the cache has a row for every slot, only a free row is taken.
    """
    n_rows = len(cache.row_to_slot)
    all_fit = n_rows >= cache.samples.extent
    if all_fit and cache.row_to_slot[slot] < 0:
        cache.clock_hand = slot
    while cache.row_to_slot[cache.clock_hand] >= 0 and (all_fit or cache.recently_used[cache.clock_hand]):
        cache.recently_used[cache.clock_hand] = 0
        cache.clock_hand = (cache.clock_hand + 1) % n_rows
    row = cache.clock_hand
    if cache.row_to_slot[row] >= 0:
        cache.slot_to_row[cache.row_to_slot[row]] = -1
    cache.row_to_slot[row] = slot
    cache.slot_to_row[slot] = row
    return row


@inner
def _patch_row(cache: KernelCache, slot: int, row: int) -> bool:
    """Update the cached `row` of `slot` for the samples admitted since its last use, by symmetry.

    Return False if the row must be recomputed, because a needed row is not cached or patching costs more.
    """
    n_missed = cache.n_logged - cache.synced_log_count[row]
    if n_missed > len(cache.admission_log) or n_missed * _PATCH_VALUE_NS > estimate_row_cost(cache):
        return False
    rows = cache.rows
    log = cache.admission_log
    slot_to_row = cache.slot_to_row
    state = cache.samples.state
    position = cache.synced_log_count[row] % len(log)
    for _ in range(n_missed):
        new_slot = log[position]
        position = position + 1 if position + 1 < len(log) else 0
        if slot_to_row[new_slot] >= 0:
            rows[row, new_slot] = rows[slot_to_row[new_slot], slot]
        elif state[new_slot] != FREE:
            return False
    cache.work += n_missed * _PATCH_VALUE_NS
    return True


@compiled
def fetch_row(cache: KernelCache, slot: int) -> int:
    """Return the index in `cache.rows` of the up-to-date kernel row of `slot`, valid until the next fetch."""
    row = int(cache.slot_to_row[slot])
    if row < 0 or not _patch_row(cache, slot, row):
        if row < 0:
            row = _allocate_row(cache, slot)
        compute_kernel_row(cache.kernel, cache.samples, slot, cache.rows[row])
        cache.work += estimate_row_cost(cache)
    cache.synced_log_count[row] = cache.n_logged
    cache.recently_used[row] = 1
    return row


@compiled
def _store_rows(cache: KernelCache, slots: Ints, products: Matrix) -> None:
    """Cache the kernel row of each of `slots`, from its inner `products` with every slot."""
    samples = cache.samples
    for index, slot in enumerate(slots):
        if needs_exact_distances(cache.kernel, samples.squared_norm[slot]):
            continue
        row = _allocate_row(cache, slot)
        convert_inner_products(cache.kernel, samples, slot, products[index], cache.rows[row])
        cache.rows[row, slot] = samples.diagonal[slot]
        cache.synced_log_count[row] = cache.n_logged


def prefetch_rows(cache: KernelCache, slots: Ints) -> None:
    """Cache the rows of `slots` by one matrix product, if the samples are so wide that this is faster.

    Row by row, each would read all samples from main memory.
    """
    samples = cache.samples
    slots = slots[cache.slot_to_row[slots] < 0]
    if (
        len(samples.dense) >= _MIN_PREFETCH_COLUMNS
        and len(cache.rows) >= samples.extent
        and not samples.has_sparse_entries
        and can_tile(cache.kernel, samples)
    ):
        dense = samples.dense[:, : pad_length(samples.extent)]
        _store_rows(cache, slots, call_with_one_blas_thread(lambda: dense[:, slots].T @ dense))
