"""Kernel products among stored samples, computed by tiles where possible, and otherwise from cached rows."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from streamsvm.core.kernel.cache import KernelCache, fetch_row
from streamsvm.core.kernel.kernels import LINEAR
from streamsvm.core.kernel.points import Points
from streamsvm.core.kernel.tiles import ROW_PADDING, TileExecutor, can_tile
from streamsvm.core.native.arrays import add_rows_in_range, allocate_zeros
from streamsvm.core.native.record import Floats, Ints, Matrix

_MIN_CACHED_NONZEROS = 40  # Above this many non-zeros per point, caching a kernel value beats recomputing it.
_OPERATIONS_PER_CACHED_VALUE = 4.0  # The cost of reading and adding one cached value, in multiply-adds.


class SampleSubset:
    """A sequence of stored samples, between which kernel values can be computed.

    Indexing with an array of positions gives a smaller subset.

    Parameters
    ----------
    cache
        The kernel row cache, which is used if `points` is None.
    tiles
        Computes kernel values from `points`.
    slots : shape (n_samples,)
        The slots of the samples.
    points
        Their scaled values, or None if tiles cannot be used.
    """

    def __init__(self, cache: KernelCache, tiles: TileExecutor, slots: Ints, points: Points | None) -> None:
        self.cache = cache
        self.tiles = tiles
        self.slots = slots
        self.points = points
        self.row_cache: _SubsetRowCache | None = None

    @classmethod
    def from_slots(
        cls, cache: KernelCache, tiles: TileExecutor, slots: Ints, dtype: DTypeLike = np.float64
    ) -> SampleSubset:
        """Return the subset of `slots`, with points of type `dtype` if tiles can be used."""
        is_tileable = can_tile(cache.kernel, cache.samples)
        return cls(
            cache,
            tiles,
            slots,
            Points.from_slots(cache.samples, slots, dtype, tiles.run_parallel) if is_tileable else None,
        )

    def __getitem__(self, indices: Ints) -> SampleSubset:
        return SampleSubset(
            self.cache, self.tiles, self.slots[indices], None if self.points is None else self.points[indices]
        )

    def enable_row_cache(self, budget_bytes: float) -> None:
        """Cache the kernel rows of `multiply_columns` if they are costly, while they fit `budget_bytes`."""
        if (
            self.points is not None
            and self.points.mean_nonzero_count > _MIN_CACHED_NONZEROS
            and self.cache.kernel.kind != LINEAR
        ):
            self.row_cache = _SubsetRowCache(self.tiles, self.points, budget_bytes)

    def free_memory(self) -> None:
        """Free the cached rows and the derived layouts of the points, which can be recomputed."""
        self.row_cache = None
        if self.points is not None:
            self.points = self.points[:]

    def _iter_kernel_rows(self, targets: SampleSubset) -> Iterator[Floats]:
        """Return an iterator over each sample's kernel values with `targets`, from the kernel row cache."""
        return (self.cache.rows[fetch_row(self.cache, slot)][targets.slots] for slot in self.slots.tolist())

    def compute_product(self, factors: Floats, targets: SampleSubset) -> Floats:
        """Return Σ factors[s] · K(s, t) over the samples s of this subset, for each sample t of `targets`."""
        if self.points is None or targets.points is None:
            out = np.zeros(len(targets.slots))
            for factor, row in zip(factors, self._iter_kernel_rows(targets), strict=True):
                out += factor * row
            return out
        if self.cache.kernel.kind == LINEAR:
            return np.asarray(targets.points.rows @ (factors @ self.points.rows))
        return np.asarray(self.tiles.compute_product(self.points, factors[:, None], targets.points)[0])

    def multiply_columns(self, indices: Ints, factors: Floats) -> Floats:
        """Return K[:, indices] · `factors`, where K is the kernel matrix of this subset."""
        if (row_cache := self.row_cache) is None or not row_cache.fetch_rows(indices):
            self.row_cache = None
            return self[indices].compute_product(factors, self)
        return row_cache.compute_product(indices, factors)

    def compute_block(self, out: Matrix) -> None:
        """Write the kernel matrix of this subset to the top left of `out`, whose rows must be padded."""
        if self.points is not None:
            self.tiles.compute_block(self.points, self.points, out, np.arange(len(self.slots)))
            return
        for index, row in enumerate(self._iter_kernel_rows(self)):
            out[index, : len(row)] = row


class _SubsetRowCache:
    """Rows of the kernel matrix of `points`, in at most `budget_bytes`. No row is ever replaced."""

    def __init__(self, tiles: TileExecutor, points: Points, budget_bytes: float) -> None:
        self.tiles = tiles
        self.points = points
        width = len(points.padded_squared_norms) + ROW_PADDING
        capacity = min(int(budget_bytes // (width * points.rows.itemsize)), points.size)
        self.rows = np.empty((capacity, width), points.rows.dtype)
        self.n_rows = 0
        self.point_to_row = np.full(points.size, -1)

    def fetch_rows(self, indices: Ints) -> bool:
        """Compute the rows at `indices` that are not cached yet. Return False if they do not fit."""
        uncached = indices[self.point_to_row[indices] < 0]
        if self.n_rows + len(uncached) > len(self.rows):
            return False
        row_indices = self.point_to_row[uncached] = self.n_rows + np.arange(len(uncached))
        self.n_rows += len(uncached)
        self.tiles.compute_block(self.points[uncached], self.points, self.rows, row_indices)
        return True

    def compute_product(self, indices: Ints, factors: Floats) -> Floats:
        """Return K[:, indices] · `factors`. The rows at `indices` must have been fetched."""
        out = allocate_zeros(len(self.points.padded_squared_norms))
        row_indices = self.point_to_row[indices]
        panel_width = self.points.panel_width

        def process_panels(first: int, last: int) -> None:
            add_rows_in_range(
                out,
                self.rows,
                row_indices,
                factors,
                len(row_indices),
                first * panel_width,
                last * panel_width,
            )

        self.tiles.run_parallel(
            process_panels,
            len(out) // panel_width,
            _OPERATIONS_PER_CACHED_VALUE * len(out) * len(row_indices),
        )
        return out[: self.points.size]
