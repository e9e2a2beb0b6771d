"""Tests of whether rows are sorted or grouped, so that the last ones do not represent the others."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from streamsvm.core import TARGET, TIME, Floats, Ints, Matrix, SparseRows

MIN_TESTED_ROWS = 16

_SAMPLE_SIZE = 256  # The number of rows in one runs test.
_STRIDE_FACTOR = 4
_Z_SCORE = 5.0
_SORTED_CORRELATION = 0.85  # Even `MIN_TESTED_ROWS` sorted values exceed it.
# With fewer values on one side of the median, a few adjacent ones would pass the test by chance.
_MIN_MINORITY_FRACTION = 0.1
_MIN_MINORITY_LABELS = 5


def has_increasing_times(rows: SparseRows) -> bool:
    """Return whether `rows` have times, and are in their order."""
    times = rows.metadata[:, TIME]
    return bool(len(times) and times[0] < times[-1] and (np.diff(times) >= 0).all())


def compute_serial_correlation(labels: Any) -> float:
    """Return 1 minus the number of changes between adjacent `labels` over the number expected by chance.

    >>> [round(compute_serial_correlation(list(labels)), 2) for labels in ("aaaabbbb", "abbaabba", "aaaa")]
    [0.75, 0.0, 0.0]
    """
    _, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    expected_changes = len(codes) - np.square(counts).sum() / len(codes)
    return float(1 - np.count_nonzero(np.diff(codes)) / expected_changes) if len(counts) > 1 else 0.0


def is_sorted_or_grouped(rows: SparseRows, is_classifier: bool) -> bool:
    """Return whether the target or any column of `rows` is serially correlated.

    This is the runs test of Wald and Wolfowitz, on the last rows and on ever wider subsamples.
    """
    if rows.n_rows < MIN_TESTED_ROWS:
        return False
    for indices in _iter_subsamples(rows.n_rows):
        subsample = rows.take_rows(indices)
        threshold = min(_Z_SCORE / math.sqrt(len(indices)), _SORTED_CORRELATION)
        targets = subsample.metadata[:, TARGET]
        columns = _extract_dense_columns(subsample)
        if not is_classifier:
            columns = np.column_stack((columns, targets))
        elif _has_enough_minority_labels(targets) and compute_serial_correlation(targets) > threshold:
            return True
        if any(compute_serial_correlation(sides) > threshold for sides in _split_at_medians(columns)):
            return True
    return False


def _iter_subsamples(n_rows: int) -> Iterator[Ints]:
    """Yield evenly spaced indices that end at the last row, with a stride that grows until they span all."""
    max_stride = math.ceil(n_rows / _SAMPLE_SIZE)
    stride = 1
    while True:
        yield np.arange(n_rows - 1, max(n_rows - 1 - stride * _SAMPLE_SIZE, -1), -stride)
        if stride == max_stride:
            return
        stride = min(stride * _STRIDE_FACTOR, max_stride)


def _has_enough_minority_labels(labels: Floats) -> bool:
    """Return whether enough `labels` differ from the most frequent one for the runs test."""
    return bool(len(labels) - np.unique_counts(labels).counts.max() >= _MIN_MINORITY_LABELS)


def _extract_dense_columns(rows: SparseRows) -> Matrix:
    """Return the columns that have enough entries to be tested, with infinity for a missing value."""
    if rows.is_uniform:
        columns = rows.data.reshape(rows.n_rows, -1)
    else:
        counts = np.bincount(rows.indices)
        columns = rows.to_csr(len(counts))[:, counts >= _MIN_MINORITY_FRACTION * rows.n_rows].toarray()
    return np.nan_to_num(columns, nan=math.inf)


def _split_at_medians(columns: Matrix) -> Any:
    """Return whether each value is in its column's upper half, with a row for each column that varies."""
    medians = np.sort(columns, axis=0)[len(columns) // 2]
    is_above, is_not_below = columns > medians, columns >= medians
    is_upper = np.where(is_above.sum(axis=0) > (~is_not_below).sum(axis=0), is_above, is_not_below)
    return is_upper.T[np.abs(is_upper.mean(axis=0) - 0.5) <= 0.5 - _MIN_MINORITY_FRACTION]
