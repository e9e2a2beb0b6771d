"""The scaling, metric and gamma of a detector's member, estimated robustly against anomalies.

The held samples are split into two sets: one fits the metric, and the other the score normalizer. Samples
are closer together under a metric that was fitted to them, so their own scores would underestimate the scale.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

from streamsvm.core import (
    ColumnNames,
    ColumnStatistics,
    Engine,
    Floats,
    Ints,
    LearnedMetric,
    Matrix,
    Scaling,
    warp_columns,
)
from streamsvm.models.detector.config import KernelEstimateConfig, MemberConfig
from streamsvm.preprocessing.columns import find_cycle_columns, find_date_features
from streamsvm.preprocessing.transforms import (
    compute_quantiles,
    fit_linear_transform,
    fit_rank_transform,
    select_frequent_columns,
)

# The fractional parts of its multiples are equidistributed, and match no period of a stream.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


_TRANSFORM_FITTERS = {"straight": fit_linear_transform, "rank": fit_rank_transform}
_SQUARED_DISTANCE_TOLERANCE = 1e-9  # Squared distances that differ by less are equal up to rounding.


class SampleSplit(NamedTuple):
    """The arrival numbers of two sets of samples. A sample never moves from one set to the other."""

    estimation_arrivals: Ints
    normalization_arrivals: Ints


def split_held_samples(engine: Engine, config: KernelEstimateConfig) -> SampleSplit:
    """Split the samples of `engine` into disjoint sets or, if they are too few, put all into both sets."""
    arrivals = engine.solution.get_held_arrivals()
    uniform_draws = arrivals * _GOLDEN_RATIO % 1
    used_fraction = min(config.max_split_samples / len(arrivals), 1.0)
    split = SampleSplit(
        arrivals[1 - uniform_draws <= used_fraction * (1 - config.normalization_fraction)],
        arrivals[uniform_draws < used_fraction * config.normalization_fraction],
    )
    is_usable = len(arrivals) >= config.min_split_samples and all(map(np.size, split))
    return split if is_usable else SampleSplit(arrivals, arrivals)


class KernelEstimates(NamedTuple):
    """The estimates that define a member's RBF kernel."""

    scaling: Scaling
    metric: LearnedMetric
    gamma: float


def compute_kernel_estimates(
    engine: Engine,
    names: ColumnNames,
    arrivals: Ints,
    member_config: MemberConfig,
    config: KernelEstimateConfig,
) -> KernelEstimates:
    """Estimate a member's scaling, metric and gamma.

    Parameters
    ----------
    engine
        The engine that holds the samples. All of them determine the scale of the unwarped columns.
    names
        The model's columns.
    arrivals : shape (n_samples,)
        The arrival numbers of the samples that determine the other estimates.
    member_config
        The member's configuration.
    config
        The tuning values that are common to both members.

    Returns
    -------
    KernelEstimates
        The scaling, the metric and gamma.
    """
    statistics = engine.compute_column_statistics()
    scaling = statistics.estimated_scaling
    scaling.scale[:] *= _compute_rarity_factors(statistics, names.parent_column)
    rows = engine.solution.get_held_rows(arrivals.tolist()).to_csr(len(names.parent_column))
    for date in find_date_features(rows, names):  # The newest date is no anomaly, so ignore the date itself.
        scaling.scale[[date.column, *date.find_uncovered_columns(config.min_calendar_cycles)]] = 0.0
    columns = select_frequent_columns(rows, names, scaling.scale > 0)
    values = rows[:, columns].toarray()
    sorted_values = np.sort(values, axis=0)
    medians = compute_quantiles(sorted_values, (0.5,))[:, 0]
    values = np.where(np.isnan(values), medians, values)
    scaling.shift[columns] = 0.0
    scaling.scale[columns] = 1.0
    scaling.fill[columns] = medians

    knots, knot_values = _TRANSFORM_FITTERS[member_config.transform_name](sorted_values, values)
    points = warp_columns(knots, knot_values, values)
    projection = _fit_whitening_matrix(points, member_config, config)
    known_columns = np.flatnonzero(statistics.entry_counts)
    metric = LearnedMetric(
        known_columns,
        columns,
        knots,
        knot_values,
        projection,
        _compute_unseen_column_scale(statistics, engine.solution.n_held),
    )

    subsample = slice(None, None, len(arrivals) // config.pairwise_distance_sample_size + 1)
    cycle_columns = find_cycle_columns(rows, names)
    unwarped = _scale_unwarped_columns(rows[subsample], scaling, np.concatenate((columns, cycle_columns)))
    distances = _compute_squared_distances(points[subsample] @ projection, unwarped)
    nonzero_distances = distances[distances > _SQUARED_DISTANCE_TOLERANCE]
    if len(nonzero_distances) < config.min_distinct_pair_fraction * distances.size:
        # Most rows differ only in their dates, so the calendar columns would dominate the distances.
        scaling.scale[cycle_columns] = 0.0
    median_distance = float(np.median(nonzero_distances)) if len(nonzero_distances) else 1.0
    return KernelEstimates(
        scaling,
        metric if metric.is_learned else LearnedMetric(),
        member_config.gamma_factor / median_distance,
    )


def _compute_rarity_factors(statistics: ColumnStatistics, parent_column: Ints) -> Floats:
    """Return a scale factor for each column, which grows with a category's rarity within its feature."""
    categories = np.flatnonzero((parent_column >= 0) & (statistics.entry_counts > 0))
    counts = statistics.entry_counts[categories]
    majority_counts = np.zeros(len(parent_column))
    np.maximum.at(majority_counts, parent_column[categories], counts)
    factors = np.ones(len(parent_column))
    factors[categories] = np.sqrt(
        np.maximum(np.log(majority_counts[parent_column[categories]] / counts), 1.0)
    )
    return factors


def _compute_unseen_column_scale(statistics: ColumnStatistics, n_held: int) -> float:
    """Return the scale of a column that no sample has, from the Good-Turing estimate of its probability."""
    probability = (np.count_nonzero(statistics.entry_counts == 1) + 1) / (n_held + 1)
    return math.sqrt(max(-2 * math.log(probability), 1.0))


def _fit_whitening_matrix(
    points: Matrix, member_config: MemberConfig, config: KernelEstimateConfig
) -> Matrix:
    """Return the whitening matrix of a trimmed covariance (Rousseeuw and Van Driessen's C-steps)."""
    n_rows, n_columns = points.shape
    ridge = member_config.ridge + n_columns / n_rows * config.ridge_per_column
    projection = np.eye(n_columns)
    center = np.zeros(n_columns)
    for _ in range(config.n_concentration_steps):
        distances = np.square((points - center) @ projection).sum(axis=1)
        inliers = points[
            distances
            <= np.quantile(distances, 1 - member_config.trimmed_fraction) + _SQUARED_DISTANCE_TOLERANCE
        ]
        center = inliers.mean(axis=0)
        inliers -= center
        variances, axes = np.linalg.eigh(inliers.T @ inliers / len(inliers))
        projection = (axes / np.sqrt(variances + ridge)) @ axes.T
    return projection


def _scale_unwarped_columns(
    rows: scipy.sparse.csr_array, scaling: Scaling, skipped: Ints
) -> scipy.sparse.csr_array:
    """Return `rows` imputed and scaled, with the columns `skipped` zeroed. A shift changes no distance."""
    scale = scaling.scale.copy()
    scale[skipped] = 0.0
    values = np.where(np.isnan(rows.data), scaling.fill[rows.indices], rows.data) * scale[rows.indices]
    scaled = scipy.sparse.csr_array((values, rows.indices, rows.indptr), rows.shape, copy=True)
    scaled.eliminate_zeros()
    return scaled


def _compute_squared_distances(points: Matrix, unwarped: scipy.sparse.csr_array) -> Matrix:
    """Return the pairwise squared distances over the dense `points` and the sparse `unwarped` columns."""
    is_frequent = np.bincount(unwarped.indices, minlength=unwarped.shape[1]) > len(points) // 2
    points, unwarped = np.hstack((points, unwarped[:, is_frequent].toarray())), unwarped[:, ~is_frequent]
    products = points @ points.T + (unwarped @ unwarped.T).toarray()
    norms = products.diagonal()
    return np.asarray(norms[:, None] + norms - 2 * products)
