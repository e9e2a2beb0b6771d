"""The selection of a node's split: the column and threshold that most reduce the targets' variance.

Thresholds lie on a coarse grid, so that the erasure of a sample seldom moves a split. Each node draws half of
the columns, which makes the trees differ.
"""

from typing import NamedTuple

import numpy as np

from streamsvm.core import WEIGHT, ColumnNames, Ints, Matrix, SparseRows, hash_to_unit_interval
from streamsvm.models.auto.config import PartitionConfig

_QUANTILE_RANGES = ((0.25, 0.75), (0.02, 0.98))  # The grid covers the first range that is not empty.
_MIN_GRID_CELLS = 4  # In that range. There are fewer than twice as many.


class Split(NamedTuple):
    """A row goes to the second child if its value in `column` is above `threshold`."""

    column: int
    threshold: float


def _select_candidate_columns(rows: SparseRows, names: ColumnNames, config: PartitionConfig) -> Ints:
    """Return the most frequent columns of `rows`, in an order that is independent of their indices."""
    columns, counts = np.unique_counts(rows.indices)
    is_frequent = counts >= config.min_child_fractions[-1] * rows.n_rows
    columns = columns[is_frequent]
    digests = names.get_name_digests(columns.tolist())[columns]
    return columns[np.lexsort((digests, -counts[is_frequent]))[: config.max_split_columns]].astype(np.int64)


def _build_threshold_grid(values: Matrix) -> Matrix:
    """Return thresholds around each column's center, of shape (n_columns, n_thresholds)."""
    sorted_values = np.sort(values, axis=0)
    n_present = np.count_nonzero(~np.isnan(values), axis=0)
    low = width = np.zeros(values.shape[1])
    for levels in _QUANTILE_RANGES:
        indices = np.outer(levels, np.maximum(n_present - 1, 0)).astype(np.int64)
        first, last = np.nan_to_num(np.take_along_axis(sorted_values, indices, axis=0))
        low, width = np.where(width > 0, low, first), np.where(width > 0, width, last - first)
    # A constant gets thresholds below it too, which separate it from missing values.
    step = 2.0 ** np.floor(np.log2(np.where(width > 0, width, np.abs(low) + 1) / _MIN_GRID_CELLS).clip(-1000))
    offsets = np.arange(-1.5, 2 * _MIN_GRID_CELLS + 2)
    return np.asarray((np.floor(low / step)[:, None] + offsets) * step[:, None])


def find_split(
    rows: SparseRows, targets: Matrix, names: ColumnNames, seed: int, config: PartitionConfig
) -> Split | None:
    """Return the best split of `rows`, or None if every split would leave a child nearly empty.

    Parameters
    ----------
    rows
        The samples, with their weights.
    targets : shape (n_rows, n_outputs)
        The regression targets without outliers, or the one-hot classes.
    names
        The model's columns.
    seed
        Determines the random half of the columns.
    config
        The tuning values.
    """
    columns = _select_candidate_columns(rows, names, config)
    if not len(columns):
        return None
    values = rows.to_csr(len(names.parent_column))[:, columns].toarray()
    thresholds = _build_threshold_grid(values)
    is_above = (values[:, :, None] > thresholds).reshape(rows.n_rows, -1)
    balances = 0.5 - np.abs(is_above.mean(axis=0) - 0.5)
    balance_ranks = (balances[:, None] >= config.min_child_fractions).sum(axis=1)
    if not balance_ranks.any():
        return None
    is_drawn = (
        hash_to_unit_interval(names.get_name_digests(columns.tolist())[columns], seed)
        < config.column_fraction
    )
    priorities = 2 * balance_ranks + np.repeat(is_drawn, thresholds.shape[1])
    candidates = np.flatnonzero(priorities == priorities.max())

    weights = rows.metadata[:, WEIGHT] / rows.metadata[:, WEIGHT].sum()
    weighted_deviations = weights[:, None] * (targets - weights @ targets)
    sums = np.column_stack((weights, weighted_deviations)).T @ is_above[:, candidates]
    gains = np.square(sums[1:]).sum(axis=0) / np.maximum(sums[0] * (1 - sums[0]), 1e-12)
    # Rounding errors must not decide between equal gains, as in a node of one class. The balance decides.
    best = candidates[np.lexsort((-balances[candidates], -np.round(gains, 9)))[0]]
    return Split(columns.item(best // thresholds.shape[1]), thresholds.item(best))
