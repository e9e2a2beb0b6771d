"""Split a checkpoint into content-defined chunks, so that a local change alters only the nearby chunks.

The boundaries depend only on the checkpoint's current bytes, and so reveal nothing about an erased sample.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MIN_CHUNK_BYTES = 2**12
_MAX_CHUNK_BYTES = 2**14
# The rolling hash covers 2**8 elements, because row lengths and column indices have little entropy.
_N_HASH_DOUBLINGS = 8
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)
_INT64 = np.dtype("<i8")


class Segment(NamedTuple):
    """A consecutive part of a checkpoint.

    Attributes
    ----------
    is_delta_encoded
        Whether the chunks contain the first differences of 64-bit integers. Evicting a sample changes every
        CSR row pointer, but only one of their differences.
    chunks
        The buffers whose concatenation is the segment's data.
    """

    is_delta_encoded: bool
    chunks: Sequence[Any]


def split_checkpoint(buffers: Iterable[Any]) -> list[Segment]:
    """Split the `buffers` of a checkpoint. Each large one is a segment, and adjacent small ones share one."""
    segments = []
    arrays = (np.asarray(memoryview(buffer)) for buffer in buffers)
    for is_large, group in itertools.groupby(arrays, lambda array: array.nbytes > _MAX_CHUNK_BYTES):
        for array in group if is_large else [np.frombuffer(b"".join(group), np.uint8)]:
            is_delta_encoded = array.dtype == _INT64
            elements = np.diff(array, prepend=0).astype(_INT64, copy=False) if is_delta_encoded else array
            segments.append(Segment(is_delta_encoded, list(_split_array(elements))))
    return segments


def join_segments(segments: Iterable[Segment]) -> bytes:
    """Return the bytes of the checkpoint that `split_checkpoint` split into `segments`."""
    buffers: list[Any] = []
    for is_delta_encoded, chunks in segments:
        if is_delta_encoded:
            buffers.append(np.frombuffer(b"".join(chunks), _INT64).cumsum().astype(_INT64, copy=False))
        else:
            buffers += chunks
    return b"".join(buffers)


def _split_array(array: NDArray[Any]) -> Iterator[memoryview]:
    """Yield the chunks of `array`. Each ends at the largest rolling hash in its range of allowed sizes.

    Unlike a threshold on the hash, a maximum also finds repeatable boundaries in nearly periodic data.
    """
    min_length, max_length = _MIN_CHUNK_BYTES // array.itemsize, _MAX_CHUNK_BYTES // array.itemsize
    hashes = _compute_rolling_hashes(array)
    start = 0
    while start < len(array):
        stop = start + max_length
        if stop < len(array):
            stop = start + min_length + int(hashes[start + min_length : stop].argmax())
        yield array[start:stop].view(np.uint8).data
        start = stop


def _compute_rolling_hashes(array: NDArray[Any]) -> NDArray[np.uint32]:
    """Return a hash of the `2**_N_HASH_DOUBLINGS` elements that end at each index of `array`."""
    words = array.view(f"<u{array.itemsize}")
    if array.itemsize == _INT64.itemsize:
        halves = array.view("<u4")
        words = halves[::2] ^ halves[1::2]
    hashes = words.astype(np.uint32)
    for shift in 2 ** np.arange(_N_HASH_DOUBLINGS):
        hashes *= _HASH_MULTIPLIER
        hashes[shift:] ^= (hashes[:-shift] >> 15) + hashes[:-shift]
    return hashes
