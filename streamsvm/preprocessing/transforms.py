"""Monotone piecewise-linear transforms of columns, with knots at quantiles, and the selection of columns.

The self-tuning ensemble learns a `MonotoneTransform` for the columns that are most relevant to its target.
The detector has no target, and fits a linear or a rank transform to its most frequent columns. Beyond its
outer knots, every transform grows logarithmically.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from streamsvm.core import N_SEGMENTS, ColumnNames, Floats, Ints, Matrix, warp_columns

# `MonotoneTransform`. A rare class tends to lie in a tail, so the knots are denser there.
_LOWER_QUANTILES = (0.0, 0.01, 0.03, 0.06, 0.1, 0.17, 0.25, 0.33, 0.42)
_KNOT_QUANTILES = np.array([*_LOWER_QUANTILES, 0.5, *(1 - level for level in reversed(_LOWER_QUANTILES))])
_RANK_WEIGHT = 0.3  # The range of the rank term. The asinh term has a range of about 2 on a normal column.
_ROBUST_KNOT_INDICES = [2, -3]  # The outermost knots that a few outliers cannot move.
_MAX_KNOT_DISTANCE_RATIO = 2.0  # Other knots are clipped to this multiple of their range beyond those.
_SCALE_QUANTILE = 0.7  # The quantile of the absolute deviations from the median that is a column's scale.
_MIN_BINARY_STD = 0.35  # As a fraction of a binary column's step. It keeps a rare value from dominating.

# The linear and rank transforms.
_LINEAR_QUANTILE_RANGES = ((0.16, 0.84), (0.01, 0.99), (0.0, 1.0))  # The first nonempty range is used.
_MIN_LINEAR_STD = 0.15  # As a fraction of that range. It keeps a rare binary value from dominating.
_CONSTANT_RELATIVE_RANGE = 1e-3  # The relative change in a constant column that counts as large.
_MIN_KNOT_RANGE = 1e-100
_KNOT_Z_SCORES = np.linspace(-2.25, 2.25, 13)

# The selection of columns.
_MAX_RELEVANT_COLUMNS = 128
_MIN_CATEGORY_COUNT = 3  # The samples that a category needs to get its own weight.
_MAX_FREQUENT_COLUMNS = 192
_MIN_COLUMN_FREQUENCY = 0.1  # The fraction of rows that must have a column, if there are too many columns.


def compute_quantiles(sorted_values: Matrix, levels: Floats | tuple[float, ...]) -> Matrix:
    """Compute nearest-rank quantiles of each column, ignoring NaN.

    Parameters
    ----------
    sorted_values : ndarray of shape (n_rows, n_columns)
        Each column is in ascending order, with NaN last.
    levels : array-like of shape (n_levels,)
        Probabilities from 0 to 1.

    Returns
    -------
    ndarray of shape (n_columns, n_levels)
    """
    last_indices = np.count_nonzero(~np.isnan(sorted_values), axis=0) - 1
    indices = np.round(np.outer(levels, last_indices)).astype(np.int64)
    return np.take_along_axis(sorted_values, indices, axis=0).T


def compute_doubled_midranks(sorted_values: Floats, queries: Floats) -> Ints:
    """Return, for each query, twice the number of smaller `sorted_values` plus the number of equal ones."""
    return sorted_values.searchsorted(queries, "left") + sorted_values.searchsorted(queries, "right")


def compute_knot_values(increments: Matrix) -> Matrix:
    """Accumulate the `increments` of each column's segments into knot values that are 0 at the median."""
    knot_values = np.zeros((len(increments), N_SEGMENTS + 1))
    increments.cumsum(axis=1, out=knot_values[:, 1:])
    return np.asarray(knot_values - knot_values[:, N_SEGMENTS // 2, None])


def _estimate_scales(deviations: Matrix) -> Floats:
    """Return the `_SCALE_QUANTILE` of the nonzero entries of each row of `deviations`."""
    n_nonzero = np.count_nonzero(deviations, axis=1)
    indices = deviations.shape[1] - 1 - ((1 - _SCALE_QUANTILE) * (n_nonzero - 1)).astype(np.int64)
    return np.asarray(np.sort(deviations)[np.arange(len(deviations)), indices])


class MonotoneTransform(NamedTuple):
    """A transform of each column to a standard deviation of about 1, which is robust to outliers.

    Attributes
    ----------
    knots : ndarray of shape (n_columns, N_SEGMENTS + 1)
        The input values at which the slope changes.
    increments : ndarray of shape (n_columns, N_SEGMENTS)
        The increase of the output over each segment. It is 0 where two knots coincide.
    """

    knots: Matrix
    increments: Matrix

    @classmethod
    def fit(cls, values: Matrix) -> MonotoneTransform:
        """Fit the sum of an asinh term and a small rank term to each column.

        Parameters
        ----------
        values : ndarray of shape (n_rows, n_columns)
            No value is NaN, and each column has at least two distinct values.
        """
        sorted_columns = np.sort(values.T)
        knots = compute_quantiles(sorted_columns.T, _KNOT_QUANTILES)
        median = knots[:, [N_SEGMENTS // 2]]
        scale = _estimate_scales(np.abs(sorted_columns - median))[:, None]
        low, high = np.split(knots[:, _ROBUST_KNOT_INDICES], 2, axis=1)
        max_distance = _MAX_KNOT_DISTANCE_RATIO * np.maximum(high - low, scale)
        knots = knots.clip(low - max_distance, high + max_distance)
        midranks = [
            compute_doubled_midranks(column, column_knots) / (2 * len(values))
            for column, column_knots in zip(sorted_columns, knots, strict=True)
        ]
        increments = np.diff(
            _RANK_WEIGHT * np.reshape(midranks, knots.shape) + np.arcsinh((knots - median) / (2 * scale))
        )
        std = cls(knots, increments)._transform_clipped(values).std(axis=0)
        is_binary = np.count_nonzero(increments, axis=1) <= 2
        std = np.maximum(std, _MIN_BINARY_STD * increments.sum(axis=1) * is_binary)
        return cls(knots, increments / std[:, None])

    def _transform_clipped(self, values: Matrix) -> Matrix:
        """Clip `values` to the outer knots, and transform them."""
        clipped = values.clip(self.knots[:, 0], self.knots[:, -1])
        return warp_columns(self.knots, compute_knot_values(self.increments), clipped)

    def compute_total_variance(self, values: Matrix) -> float:
        """Return the sum of the variances of the transformed columns of `values`."""
        return float(self._transform_clipped(values).var(axis=0).sum())

    def locate_segments(self, values: Matrix) -> tuple[Ints, Matrix]:
        """Find the segment that contains each of `values`, of shape (n_rows, n_columns).

        Returns
        -------
        segments : ndarray of shape (n_rows, n_columns)
            The index of each value's segment in its column.
        fractions : ndarray of shape (n_rows, n_columns)
            The position of each value in its segment, from 0 to 1.
        """
        knot_indices = np.broadcast_to(np.arange(N_SEGMENTS + 1.0), self.knots.shape)
        positions = warp_columns(self.knots, knot_indices, values.clip(self.knots[:, 0], self.knots[:, -1]))
        segments = np.minimum(positions.astype(np.int64), N_SEGMENTS - 1)
        return segments, positions - segments

    def compute_increments(self, knots: Matrix, factors: Matrix | float = 1.0) -> Matrix:
        """Return the increments between other `knots`, after multiplying each own increment by `factors`."""
        return np.diff(warp_columns(self.knots, compute_knot_values(self.increments * factors), knots.T).T)


class KnotTable(NamedTuple):
    """A transform as a metric stores it: inputs and outputs, both of shape (n_columns, n_knots)."""

    knots: Matrix
    knot_values: Matrix


def _has_nonzero_range(knots: Matrix) -> NDArray[np.bool_]:
    """Return a mask of shape (n_columns, 1) of the columns whose outer knots differ."""
    return np.asarray(knots[:, -1:] - knots[:, :1] > _MIN_KNOT_RANGE)


def fit_linear_transform(sorted_values: Matrix, values: Matrix) -> KnotTable:
    """Fit a transform that is linear in each column's central range, to median 0 and deviation about 1.

    Parameters
    ----------
    sorted_values : ndarray of shape (n_rows, n_columns)
        Each column is in ascending order, with NaN last.
    values : ndarray of shape (n_rows, n_columns)
        The same columns in any order, with NaN imputed.
    """
    ranges = [compute_quantiles(sorted_values, levels) for levels in _LINEAR_QUANTILE_RANGES]
    half_width = np.maximum(_CONSTANT_RELATIVE_RANGE * np.abs(ranges[0]), _MIN_KNOT_RANGE)
    knots = np.select(list(map(_has_nonzero_range, ranges)), ranges, ranges[0] + half_width * [-1.0, 1.0])
    unit_interval = np.tile([0.0, 1.0], (len(knots), 1))
    points = warp_columns(knots, unit_interval, values)
    std = np.maximum(points.std(axis=0), _MIN_LINEAR_STD)
    return KnotTable(knots, (unit_interval - np.median(points, axis=0)[:, None]) / std[:, None])


def fit_rank_transform(sorted_values: Matrix, values: Matrix) -> KnotTable:
    """Fit a transform from ranks to normal scores, so that the short tail of a skewed column counts too.

    The parameters are those of `fit_linear_transform`, which is the fallback for nearly constant columns.
    """
    knots = compute_quantiles(sorted_values, scipy.special.ndtr(_KNOT_Z_SCORES))
    knot_values = np.empty(knots.shape)
    for index, column in enumerate(sorted_values.T):
        observed = column[: np.searchsorted(column, np.nan)]
        doubled_ranks = compute_doubled_midranks(observed, knots[index]) + 1
        knot_values[index] = scipy.special.ndtri(doubled_ranks / (2 * len(observed) + 2))
    is_constant = ~_has_nonzero_range(knots)[:, 0]
    linear = fit_linear_transform(sorted_values[:, is_constant], values[:, is_constant])
    for array, endpoints in zip((knots, knot_values), linear, strict=True):
        array[is_constant] = np.linspace(endpoints[:, 0], endpoints[:, 1], len(_KNOT_Z_SCORES), axis=1)
    return KnotTable(knots, knot_values)


def find_varying_columns(matrix: Any) -> NDArray[np.bool_]:
    """Return a mask of the columns of the CSR `matrix` that have more than one distinct value."""
    reference = np.zeros(matrix.shape[1])
    reference[matrix.indices] = matrix.data
    n_equal = np.bincount(matrix.indices, matrix.data == reference[matrix.indices], matrix.shape[1])
    return np.asarray((n_equal > 0) & (n_equal < matrix.shape[0]))


def _select_top_columns(candidates: Ints, scores: Floats | Ints, max_columns: int) -> Ints:
    """Return up to `max_columns` of `candidates`, by descending score. Ties keep their order."""
    return candidates[np.argsort(-scores, kind="stable")[:max_columns]]


def _compute_explained_variance(matrix: Any, targets: Matrix) -> Floats:
    """Return the variance of `targets` that a linear fit to each column of the CSR `matrix` explains."""
    n_rows = len(targets)
    variances = matrix.power(2).sum(axis=0) / n_rows - (matrix.sum(axis=0) / n_rows) ** 2
    covariances = matrix.T @ (targets - targets.mean(axis=0)) / n_rows
    return np.asarray((covariances**2).sum(axis=1) / np.maximum(variances, 1e-300))


def select_relevant_columns(
    matrix: Any, targets: Matrix, is_category: NDArray[np.bool_], feature_relevance: Floats
) -> Ints:
    """Select the varying columns to transform. If there are too many, take those that best explain `targets`.

    Parameters
    ----------
    matrix : CSR array of shape (n_rows, n_columns)
        The samples.
    targets : ndarray of shape (n_rows, n_outputs)
        The regression targets, or one-hot classes.
    is_category : ndarray of shape (n_columns,)
        Whether a column is the indicator of a category. Rare categories are not selected.
    feature_relevance : ndarray of shape (n_columns,)
        A factor on each column's score, from the previously learned metric.

    Returns
    -------
    ndarray of shape (n_selected,)
        Column indices, in ascending order.
    """
    counts = np.bincount(matrix.indices, minlength=matrix.shape[1])
    is_frequent = ~is_category | (counts >= _MIN_CATEGORY_COUNT)
    candidates = np.flatnonzero(find_varying_columns(matrix) & is_frequent)
    if len(candidates) <= _MAX_RELEVANT_COLUMNS:
        return candidates
    scores = _compute_explained_variance(matrix[:, candidates], targets) * feature_relevance[candidates]
    return np.sort(_select_top_columns(candidates, scores, _MAX_RELEVANT_COLUMNS))


def select_frequent_columns(matrix: Any, names: ColumnNames, is_used: NDArray[np.bool_]) -> Ints:
    """Select the numeric columns to transform, preferring those that most rows have.

    Parameters
    ----------
    matrix : CSR array of shape (n_rows, n_columns)
        The samples, with NaN for missing values.
    names : ColumnNames
        Ties are broken by name, because column indices change when a model is loaded.
    is_used : ndarray of shape (n_columns,)
        Whether a column may be selected.

    Returns
    -------
    ndarray of shape (n_selected,)
        Column indices, by descending frequency.
    """
    counts = np.bincount(matrix.indices[~np.isnan(matrix.data)], minlength=len(names.parent_column))
    counts *= is_used & (names.parent_column < 0)
    has_few_columns = np.count_nonzero(counts) <= _MAX_FREQUENT_COLUMNS
    min_count = 1 if has_few_columns else _MIN_COLUMN_FREQUENCY * matrix.shape[0]
    candidates = names.sort_columns(np.flatnonzero(counts >= min_count))
    return _select_top_columns(candidates, counts[candidates], _MAX_FREQUENT_COLUMNS)
