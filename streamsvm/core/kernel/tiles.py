"""Kernel blocks and their products with vectors, for solvers and predictions that handle many samples.

The kernel matrix between source points and target points is computed one tile at a time. Each tile's kernel
values are stored or summed while they are in registers. The inner products come from a compiled loop that
skips zeros if the sources are sparse, and otherwise from BLAS. With infrequent columns the compiled loop is
always used, and it finds their products by an inverted index.

Tiles run on their own threads, so BLAS is limited to one thread meanwhile. That setting is process-wide: the
first thread to need it changes it, and the last restores it.
"""

import itertools
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from streamsvm.core.kernel.kernels import CUSTOM, LAPLACIAN, LINEAR, POLY, RBF, Kernel, compute_kernel_values
from streamsvm.core.kernel.points import CompressedMatrix, Points, RealArray
from streamsvm.core.native.arrays import FLOAT32_EPSILON, allocate_zeros
from streamsvm.core.native.jit import compiled, inlined, inner
from streamsvm.core.native.record import Floats, Int32Array, IntMatrix, Ints, Matrix
from streamsvm.core.native.signals import WorkerPool, call_with_lock
from streamsvm.core.native.simd import WIDE_LANES, full_like, load_wide, store
from streamsvm.core.store.samples import DROPPED, SampleStore

# The destination of kernel values: (factors, out_rows, sums, out). Each column of `factors` gives a weighted
# sum over the sources, which is accumulated in a row of `sums` and then added to that row of `out`. If
# `factors` has no columns, the values of source i are stored in row `out_rows[i]` of `out`.
TileSink = tuple[RealArray, Ints, RealArray, RealArray]

ROW_PADDING = 16  # Extra entries per row, because rows a power of two apart would map to the same cache sets.
_TILE_SOURCE_COUNT = _TILE_TARGET_COUNT = 512  # The size of one BLAS tile.
_SOURCE_GROUP_SIZE = 32  # The number of sources that reuse one band of a panel while it is cached.

# The sparse loop is used if the sources' mean number of non-zeros is within either limit.
_MAX_SPARSE_NONZEROS = 48
_MAX_SPARSE_DENSITY = 0.6

# Costs, in dense multiply-adds.
_OPERATIONS_PER_NONZERO = 2  # In the sparse loop.
_OPERATIONS_PER_KERNEL_VALUE = 20  # In addition to the inner product.
_MAX_CHUNK_OPERATIONS = 4e9  # Python can handle signals between two chunks of sources.
_MIN_CHUNK_SOURCES = 64
_MAX_CHUNK_SOURCES = 2048
_MIN_PARALLEL_OPERATIONS = 4e6
_OPERATIONS_PER_RANGE_SET = 8 * _MIN_PARALLEL_OPERATIONS  # Each such amount gives every thread another range.
_MAX_RANGES_PER_THREAD = 6

# Float32 is used only if gamma and the largest ‖z‖² and K(z, z) are all in this range.
_MIN_FLOAT32_MAGNITUDE = 1e-12
_MAX_FLOAT32_MAGNITUDE = 1e12
_FLOAT32_ERROR_UNIT = 4 * FLOAT32_EPSILON

_blas_lock = threading.RLock()
_blas_thread_ids: set[int] = set()  # The threads that currently require the limit.
_saved_thread_counts: list[tuple[Any, int]] = []  # Each BLAS library, and its thread count before the limit.


@cache
def _list_blas_libraries() -> list[Any]:
    """Return the controllers of the loaded BLAS libraries."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _limit_blas_threads() -> None:
    """Register this thread, and limit BLAS to one thread if it is not limited yet. Hold `_blas_lock`."""
    _blas_thread_ids.add(threading.get_ident())
    if not _saved_thread_counts:
        _saved_thread_counts.extend([(library, library.num_threads) for library in _list_blas_libraries()])
        for library in _list_blas_libraries():
            library.set_num_threads(1)


def _restore_blas_threads() -> None:
    """Unregister this thread, and restore the thread counts if it was the last. Hold `_blas_lock`."""
    _blas_thread_ids.discard(threading.get_ident())
    if not _blas_thread_ids:
        for library, count in _saved_thread_counts:
            library.set_num_threads(count)
        _saved_thread_counts.clear()


def call_with_one_blas_thread[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`, called while BLAS is limited to one thread. Calls may be nested."""
    if threading.get_ident() in _blas_thread_ids:
        return function()
    try:
        call_with_lock(_blas_lock, _limit_blas_threads)
        result = function()
        call_with_lock(_blas_lock, _restore_blas_threads)
    except BaseException:  # Not `finally`, because a signal may interrupt the restoration itself.
        call_with_lock(_blas_lock, _restore_blas_threads)
        raise
    return result


@inlined
def _emit_values(values: Any, source: int, sink: TileSink, start: int, offset: int) -> None:
    """Send one vector of kernel values of `source` to `sink`, for the targets from `start` + `offset`."""
    factors, out_rows, sums, out = sink
    if factors.shape[1] == 0:
        store(out[out_rows[source]], start + offset, values)
    for output in range(factors.shape[1]):
        store(sums[output], offset, load_wide(sums[output], offset) + values * factors[source, output])


@inlined
def _flush_sums(sink: TileSink, start: int, width: int) -> None:
    """Add `width` accumulated sums of `sink` to its output from `start`, and reset them to 0."""
    _, _, sums, out = sink
    for output in range(len(sums)):
        output_sums = sums[output]
        destination = out[output, start:]
        for index in range(width):
            destination[index] += output_sums[index]
            output_sums[index] = 0.0


@inlined
def _add_products(
    even_sums: Any, panel: RealArray, panel_indices: Int32Array, values: RealArray, begin: int, end: int
) -> Any:
    """Return `even_sums` plus the inner products of a source's entries `begin:end` with a `panel` of targets.

    The entries are processed in pairs, with two accumulators to hide latency.
    """
    odd_sums = full_like(even_sums, 0.0)
    for pair in range(np.uint64(begin >> 1), np.uint64(end >> 1)):
        entry = pair + pair
        even_sums += load_wide(panel, panel_indices[entry]) * values[entry]
        odd_sums += load_wide(panel, panel_indices[entry + np.uint64(1)]) * values[entry + np.uint64(1)]
    return even_sums + odd_sums


@inner
def _add_infrequent_products(
    source_columns: CompressedMatrix, target_rows: CompressedMatrix, first: int, last: int, out: RealArray
) -> None:
    """Add the inner products over the infrequent columns to `out`, by source and target from `first`."""
    column_offsets, source_indices, source_values = source_columns
    row_offsets, columns, target_values = target_rows
    for target in range(first, min(last, len(row_offsets) - 1)):
        for entry in range(row_offsets[target], row_offsets[target + 1]):
            for other in range(column_offsets[columns[entry]], column_offsets[columns[entry] + 1]):
                out[source_indices[other], target - first] += source_values[other] * target_values[entry]


@compiled
def compute_sparse_tile(
    kernel: Kernel,
    sources: tuple[IntMatrix, Int32Array, RealArray],
    source_norms: RealArray,
    panels: RealArray,
    target_norms: RealArray,
    sink: TileSink,
    first_target: int,
    partial_sums: RealArray,
    infrequent_entries: tuple[CompressedMatrix, CompressedMatrix],
) -> None:
    """Compute the kernel values of sparse sources with panels of targets, and send them to `sink`.

    Parameters
    ----------
    kernel
        An RBF, linear or polynomial kernel.
    sources
        The result of `Points.compress_rows`.
    source_norms, target_norms
        The padded squared norms of the sources and of all targets.
    panels : shape (n_panels, n_features * panel_width)
        The targets of this tile.
    sink
        The destination of the kernel values.
    first_target
        The index of the first target in `panels`.
    partial_sums : shape (group_size, panel_width)
        Scratch space for the inner products of a group of sources, between bands of features.
    infrequent_entries
        The sources' `infrequent_columns` and the targets' `infrequent_rows`. If the sources have any such
        entry, they must all be one group.
    """
    (offsets, panel_indices, values) = sources
    source_columns, target_rows = infrequent_entries
    has_infrequent_entries = len(source_columns[1]) > 0
    panel_width = partial_sums.shape[1]
    last_band = offsets.shape[1] - 2
    for panel_index in range(len(panels)):
        panel = panels[panel_index]
        start = first_target + panel_index * panel_width
        vector_norms = load_wide(target_norms, start)
        if has_infrequent_entries:
            for index in range(len(partial_sums)):
                store(partial_sums[index], 0, full_like(vector_norms, 0.0))
            _add_infrequent_products(source_columns, target_rows, start, start + panel_width, partial_sums)
        for group_start in range(0, len(offsets), len(partial_sums)):
            for band in range(last_band + 1):
                for index in range(group_start, min(group_start + len(partial_sums), len(offsets))):
                    sums = (
                        load_wide(partial_sums[index - group_start], 0)
                        if band or has_infrequent_entries
                        else full_like(vector_norms, 0.0)
                    )
                    sums = _add_products(
                        sums, panel, panel_indices, values, offsets[index, band], offsets[index, band + 1]
                    )
                    if band < last_band:
                        store(partial_sums[index - group_start], 0, sums)
                    else:
                        _emit_values(
                            compute_kernel_values(kernel, sums, source_norms[index], vector_norms),
                            index,
                            sink,
                            start,
                            0,
                        )
        _flush_sums(sink, start, panel_width)


@compiled
def finish_dense_tile(
    kernel: Kernel,
    products: RealArray,
    source_norms: RealArray,
    target_norms: RealArray,
    sink: TileSink,
    first_target: int,
    width: int,
) -> None:
    """Convert a tile of inner `products` to kernel values, and send them to `sink`.

    The tile has one row per source, and covers `width` targets from `first_target`. The norms are squared.
    """
    for index in range(len(products)):
        for offset in range(0, width, WIDE_LANES * 8 // products.itemsize):
            vector_norms = load_wide(target_norms, first_target + offset)
            values = compute_kernel_values(
                kernel, load_wide(products[index], offset), source_norms[index], vector_norms
            )
            _emit_values(values, index, sink, first_target, offset)
    _flush_sums(sink, first_target, width)


class TileExecutor:
    """Computes kernel values between sets of points, on several threads if that is faster.

    Parameters
    ----------
    kernel
        A kernel for which `can_tile` is true.
    pool
        A pool of `n_jobs` - 1 threads, or None to use only the calling thread.
    n_jobs
        The number of threads, including the calling one.
    """

    def __init__(self, kernel: Kernel, pool: WorkerPool | None, n_jobs: int) -> None:
        self.kernel = kernel
        self.pool = pool
        self.n_jobs = n_jobs

    def compute_product(self, sources: Points, factors: Matrix, targets: Points) -> Matrix:
        """Return factorsᵀ · K(sources, targets).

        Parameters
        ----------
        sources, targets
            Points of the same precision.
        factors : shape (n_sources, n_outputs)
            The weights of the sources.

        Returns
        -------
        ndarray, shape (n_outputs, n_targets)
            The weighted sums of kernel values, in float64.
        """
        out = allocate_zeros(factors.shape[1], len(targets.padded_squared_norms))
        self._run_tiles(sources, factors, np.arange(sources.size), targets, out)
        return out[:, : targets.size]

    def compute_block(self, sources: Points, targets: Points, out: RealArray, out_rows: Ints) -> None:
        """Store K(sources, targets) in `out`.

        Parameters
        ----------
        sources, targets
            Points of the same precision.
        out : shape (n_rows, n_columns)
            `n_columns` must be at least the number of targets, rounded up to a multiple of their
            `panel_width`.
        out_rows : shape (n_sources,)
            The row of `out` for each source.
        """
        self._run_tiles(sources, np.zeros((sources.size, 0)), out_rows, targets, out)

    def run_parallel(self, function: Callable[[int, int], object], count: int, cost: float) -> None:
        """Call `function(start, stop)` on ranges that partition `range(count)`.

        Several threads are used if `cost`, the total number of multiply-adds, is large enough.
        """
        if self.pool is None or cost < _MIN_PARALLEL_OPERATIONS:
            function(0, count)
            return
        # Each thread gets several ranges on average, so that a delayed thread takes fewer.
        n_ranges = self.n_jobs * int(min(max(cost / _OPERATIONS_PER_RANGE_SET, 1), _MAX_RANGES_PER_THREAD))
        ranges = iter(list(itertools.pairwise(count * part // n_ranges for part in range(n_ranges + 1))))

        def process_ranges() -> None:
            for index_range in ranges:
                function(*index_range)

        self.pool.run_on_all_threads(process_ranges)

    def _run_tiles(
        self, sources: Points, factors: Matrix, out_rows: Ints, targets: Points, out: RealArray
    ) -> None:
        """Compute all tiles, one chunk of sources at a time. See `TileSink` for the destination."""
        n_features = sources.rows.shape[1]
        n_padded_targets = len(targets.padded_squared_norms)
        max_nonzero_count = max(_MAX_SPARSE_NONZEROS, _MAX_SPARSE_DENSITY * n_features)
        is_sparse = sources.sparse_rows is not None or sources.mean_nonzero_count <= max_nonzero_count
        product_cost = _OPERATIONS_PER_NONZERO * sources.mean_nonzero_count if is_sparse else n_features
        cost_per_source = max(n_padded_targets, 1) * (product_cost + _OPERATIONS_PER_KERNEL_VALUE)
        chunk_size = int(
            min(max(_MAX_CHUNK_OPERATIONS / cost_per_source, _MIN_CHUNK_SOURCES), _MAX_CHUNK_SOURCES)
        )
        factors = np.ascontiguousarray(factors, sources.rows.dtype)
        for first in range(0, sources.size, chunk_size):
            chunk = slice(first, first + chunk_size)
            make_worker = self._make_sparse_worker if is_sparse else self._make_dense_worker
            worker = make_worker(sources[chunk], factors[chunk], out_rows[chunk], targets, out)
            self.run_parallel(
                worker, n_padded_targets // targets.panel_width, cost_per_source * len(factors[chunk])
            )

    def _make_sparse_worker(
        self, sources: Points, factors: RealArray, out_rows: Ints, targets: Points, out: RealArray
    ) -> Callable[[int, int], None]:
        """Return a function that processes a range of target panels with the sparse loop."""
        packed = (sources.compress_rows(), sources.padded_squared_norms)
        panel_width = targets.panel_width
        targets.panels  # noqa: B018 - allocated here, so that all threads share it.
        infrequent_entries = sources.infrequent_columns, targets.infrequent_rows
        group_size = _SOURCE_GROUP_SIZE if sources.sparse_rows is None else sources.size

        def process_panels(first: int, last: int) -> None:
            sink = factors, out_rows, allocate_zeros(factors.shape[1], panel_width, dtype=factors.dtype), out
            panels = targets.fill_panels(first, last)
            partial_sums = allocate_zeros(group_size, panel_width, dtype=factors.dtype)
            compute_sparse_tile(
                self.kernel,
                *packed,
                panels,
                targets.padded_squared_norms,
                sink,
                first * panel_width,
                partial_sums,
                infrequent_entries,
            )

        return process_panels

    def _make_dense_worker(
        self, sources: Points, factors: RealArray, out_rows: Ints, targets: Points, out: RealArray
    ) -> Callable[[int, int], None]:
        """Return a function that processes a range of target panels with BLAS."""
        panel_width = targets.panel_width
        source_norms = sources.padded_squared_norms

        def process_panels(first: int, last: int) -> None:
            scratch = allocate_zeros(
                min(_TILE_SOURCE_COUNT, sources.size), _TILE_TARGET_COUNT + ROW_PADDING, dtype=factors.dtype
            )
            sums = allocate_zeros(factors.shape[1], _TILE_TARGET_COUNT, dtype=factors.dtype)
            starts = range(first * panel_width, last * panel_width, _TILE_TARGET_COUNT)
            for start, first_source in itertools.product(starts, range(0, sources.size, _TILE_SOURCE_COUNT)):
                rows = slice(first_source, first_source + _TILE_SOURCE_COUNT)
                columns = slice(start, min(start + _TILE_TARGET_COUNT, last * panel_width))
                target_rows = targets.rows[columns]
                tile = scratch[: len(factors[rows])]
                sink = (factors[rows], out_rows[rows], sums, out)
                np.matmul(sources.rows[rows], target_rows.T, out=tile[:, : len(target_rows)])
                finish_dense_tile(
                    self.kernel,
                    tile,
                    source_norms[rows],
                    targets.padded_squared_norms,
                    sink,
                    start,
                    len(target_rows),
                )

        return process_panels


def call_with_tiles[Result](
    kernel: Kernel, n_jobs: int, function: Callable[[TileExecutor], Result]
) -> Result:
    """Return `function(tiles)` for a `TileExecutor` with `n_jobs` threads.

    The threads exist only during the call, so that a forked process never inherits a pool without threads.
    """
    if n_jobs == 1:
        return call_with_one_blas_thread(lambda: function(TileExecutor(kernel, None, n_jobs)))
    pool = WorkerPool(n_jobs - 1)
    try:
        return call_with_one_blas_thread(lambda: function(TileExecutor(kernel, pool, n_jobs)))
    finally:
        pool.close()


def _compute_stored_max(values: Floats, samples: SampleStore) -> float:
    """Return the maximum of `values`, which is indexed by slot, over the stored samples, or 0 if none."""
    return float(values[: samples.extent].max(where=samples.state[: samples.extent] >= DROPPED, initial=0.0))


def can_tile(kernel: Kernel, samples: SampleStore) -> bool:
    """Return whether inner products give the kernel accurately. A linear one needs dense samples too."""
    if kernel.kind in (LAPLACIAN, CUSTOM) or (kernel.kind == LINEAR and samples.has_sparse_entries):
        return False
    return (
        kernel.kind != RBF
        or kernel.gamma * _compute_stored_max(samples.squared_norm, samples) <= kernel.max_scaled_norm
    )


def can_use_float32(kernel: Kernel, samples: SampleStore) -> bool:
    """Return whether tiles apply to a nonlinear kernel, with all values far inside the range of float32."""
    magnitudes = (
        kernel.gamma,
        _compute_stored_max(samples.squared_norm, samples),
        _compute_stored_max(samples.diagonal, samples),
    )
    is_in_range = min(magnitudes) > _MIN_FLOAT32_MAGNITUDE and max(magnitudes) < _MAX_FLOAT32_MAGNITUDE
    return kernel.kind in (POLY, RBF) and is_in_range and can_tile(kernel, samples)


def compute_float32_error_bound(kernel: Kernel, squared_norms: Floats) -> Floats:
    """Return the error bound of float32 kernel sums at points with `squared_norms`, per unit of Σ|β|√Kᵢᵢ.

    It assumes that all rounding errors have the same sign, so it is typically 100 times the actual error.
    """
    if kernel.kind == RBF:
        return _FLOAT32_ERROR_UNIT * (2 + kernel.gamma * squared_norms)
    return (
        _FLOAT32_ERROR_UNIT
        * (1 + kernel.degree)
        * (kernel.gamma * squared_norms + kernel.coef0) ** (kernel.degree / 2)
    )
