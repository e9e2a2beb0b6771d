"""Padded, aligned arrays, and the vector loops that the core shares.

Loops over SIMD vectors have no scalar tail, so they may read or write past the requested count. Their arrays
must be allocated with `pad_length`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamsvm.core.native.jit import compiled, inlined, inner, jitable
from streamsvm.core.native.record import Floats, Ints, get_data_address
from streamsvm.core.native.simd import (
    LANES,
    WIDE_LANES,
    count_trailing_zeros,
    full,
    full_wide,
    load,
    load_as_double,
    load_wide,
    prefetch,
    reduce_sum,
    store,
    to_bitmask,
)

EPSILON = float(np.finfo(np.float64).eps)
FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
# The fractional parts of its multiples are a low-discrepancy sequence.
INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
PADDING = 8  # Entries at the end of an array that only the last lanes of a vector may touch.
EMPTY_INTS = np.zeros(0, dtype=np.int64)
EMPTY_FLOATS = np.zeros(0)
EMPTY_MATRIX = np.zeros((0, 0))
_MAX_WIDE_LANES = 32  # WIDE_LANES with AVX-512.
_MAX_SUBSAMPLE_SIZE = 1000
_CACHE_LINE_BYTES = 64
_MAX_PREFETCH_CACHE_LINES = 8  # Per span.
_MAX_PREFETCH_STREAMS = 32  # Rows read concurrently from memory: about what the hardware prefetcher tracks.
_CACHE_VALUE_COUNT = 2**20  # Values assumed to fit in the last-level cache, where access order matters less.
_SHORT_ROW_LENGTH = 256  # Rows of up to this many values are always read in groups of _MAX_PREFETCH_STREAMS.


def pad_length(count: int) -> int:
    """Return the allocation length for `count` entries: a multiple of the widest vector, plus PADDING.

    In float64 that is an odd number of cache lines, so a matrix's rows do not map to the same cache sets.
    """
    return -(-count // _MAX_WIDE_LANES) * _MAX_WIDE_LANES + PADDING


def allocate_zeros(*shape: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """Return an array of zeros of the given `shape`, aligned to a cache line."""
    itemsize = np.dtype(dtype).itemsize
    size = math.prod(shape)
    buffer = np.zeros(size + _CACHE_LINE_BYTES // itemsize, dtype=dtype)
    start = -get_data_address(buffer) % _CACHE_LINE_BYTES // itemsize
    return buffer[start : start + size].reshape(shape)


def resize_array(array: NDArray[Any], *shape: int, fill: float = 0) -> NDArray[Any]:
    """Return an aligned copy of `array`, extended to `shape` with `fill`. No axis may shrink."""
    resized = allocate_zeros(*shape, dtype=array.dtype)
    if fill:
        resized[...] = fill
    resized[tuple(map(slice, array.shape))] = array
    return resized


def subsample_evenly(values: NDArray[Any]) -> NDArray[Any]:
    """Return up to 1,000 evenly spaced `values`, which is enough to estimate their typical magnitude."""
    return values[:: len(values) // _MAX_SUBSAMPLE_SIZE + 1]


def compute_union(first: Ints, second: Ints) -> Ints:
    """Return the sorted union of two arrays of non-negative indices.

    This sort is several times faster than the hash table of `np.union1d`.
    """
    merged = np.sort(np.concatenate((first, second)))
    return merged[np.diff(merged, prepend=-1) > 0]


@jitable
def hash_to_unit_interval(keys: Any, seed: int) -> Any:
    """Return a pseudorandom number in [0, 1) for each of the integer `keys`, by the SplitMix64 finalizer."""
    bits = np.uint64(keys) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits >> np.uint64(11)) / 2.0**53


@inner
def fill_zeros(values: Floats, count: int) -> None:
    """Set `values[:count]` to 0, with `count` rounded up to a multiple of WIDE_LANES."""
    for start in range(0, count, WIDE_LANES):
        store(values, start, full_wide(0.0))


@inner
def copy_prefix(source: NDArray[Any], target: NDArray[Any], count: int) -> None:
    """Copy `source[:count]` to `target[:count]`."""
    for entry in range(count):
        target[entry] = source[entry]


@inlined
def prefetch_span(values: NDArray[Any], start: int, stop: int) -> None:
    """Prefetch the beginning of `values[start:stop]`, for an access that the processor cannot predict."""
    step = _CACHE_LINE_BYTES // values.itemsize
    for index in range(start, min(stop + step - 1, start + _MAX_PREFETCH_CACHE_LINES * step), step):
        prefetch(values, index)


@inner
def find_value(values: Floats, target: float, start: int, stop: int) -> int:
    """Return the index of the first entry of `values[start:stop]` that equals `target`, or `stop`."""
    for vector_start in range(start, stop, LANES):
        bitmask = to_bitmask(load(values, vector_start) == target)
        if bitmask:
            return min(vector_start + int(count_trailing_zeros(bitmask)), stop)
    return stop


@compiled
def add_rows_in_range(
    out: Floats, matrix: NDArray[Any], rows: Ints, factors: Floats, n_rows: int, begin: int, end: int
) -> None:
    """Add Σ factors[k] · matrix[rows[k], begin:end] over k < `n_rows` to `out[begin:end]`.

    The range is rounded up to a multiple of WIDE_LANES. `matrix` may be float32 or float64.
    """
    count = end - begin
    is_single_pass = count > _SHORT_ROW_LENGTH and n_rows * count <= _CACHE_VALUE_COUNT
    group_size = max(n_rows, 1) if is_single_pass else _MAX_PREFETCH_STREAMS
    for first in range(0, n_rows, group_size):
        last = min(first + group_size, n_rows)
        for start in range(begin, end, WIDE_LANES):
            sums = load_wide(out, start)
            for k in range(np.uint64(first), np.uint64(last)):
                sums += load_as_double(matrix[np.uint64(rows[k])], start) * factors[k]
            store(out, start, sums)


@inlined
def add_rows(out: Floats, matrix: NDArray[Any], rows: Ints, factors: Floats, n_rows: int, count: int) -> None:
    """Apply `add_rows_in_range` to the first `count` columns."""
    add_rows_in_range(out, matrix, rows, factors, n_rows, 0, count)


@inner
def dot(left: Floats, right: Floats, size: int) -> float:
    """Return the inner product of the first `size` entries, with `size` rounded up to a multiple of LANES."""
    sums = full(0.0)
    for start in range(0, size, LANES):
        sums += load(left, start) * load(right, start)
    return float(reduce_sum(sums))


@inner
def gather_dot(values: Floats, indices: NDArray[Any], factors: Floats, count: int) -> float:
    """Return Σ values[indices[k]] · factors[k] over k < `count`."""
    a = b = c = d = 0.0
    unrolled_count = count - count % 4
    for k in range(0, unrolled_count, 4):
        a += values[np.uint64(indices[k])] * factors[k]
        b += values[np.uint64(indices[k + 1])] * factors[k + 1]
        c += values[np.uint64(indices[k + 2])] * factors[k + 2]
        d += values[np.uint64(indices[k + 3])] * factors[k + 3]
    for k in range(unrolled_count, count):
        a += values[indices[k]] * factors[k]
    return (a + b) + (c + d)
