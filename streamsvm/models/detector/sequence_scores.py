"""Anomaly scores of a row as the next step of its series: an unusual change, or a signal that has gone flat.

The SVMs ignore the order of the samples, so they miss both if the value is within its usual range. Each test
gives a number of standard deviations, which is mapped to the scale of the SVMs' scores.
"""

import math

import numpy as np
import scipy

from streamsvm.core import Floats, Matrix
from streamsvm.models.detector.config import SeriesConfig
from streamsvm.models.detector.history import compute_column_quantile

# The median of a squared standard normal variable, and the distance from it to the 90th percentile.
_SQUARED_Z_MEDIAN = 0.455
_SQUARED_Z_SCALE = 2.25


def has_smooth_column(values: Matrix, config: SeriesConfig) -> bool:
    """Return whether consecutive `values` of any column differ much less than independent ones would."""
    if len(values) < config.min_change_rows:
        return False
    changes = compute_column_quantile(np.abs(np.diff(values, axis=0)), config.spread_quantile)
    return bool((changes < config.max_smooth_change_ratio * _compute_spreads(values, config)).any())


def compute_sequence_score(values: Matrix, row_values: Floats, config: SeriesConfig) -> float:
    """Return the score of the `row_values` that follow `values`, or -infinity if no test applies."""
    if len(values) < config.min_change_rows or not len(row_values):
        return -math.inf
    spreads = _compute_spreads(values, config)
    z_scores = np.fmax(
        _compute_change_z_scores(values, row_values, spreads, config),
        _compute_flatness_z_scores(np.vstack((values, row_values)), spreads, config),
    )
    # The largest of n squared normal variables exceeds a single one by about 2 log n.
    excess = (config.z_score_factor * float(np.fmax.reduce(z_scores, initial=0.0))) ** 2 - 2 * math.log(
        len(z_scores)
    )
    if excess < config.min_z_score**2:
        return -math.inf
    return math.asinh((excess - _SQUARED_Z_MEDIAN) / _SQUARED_Z_SCALE) / math.asinh(1.0)


def _compute_spreads(values: Matrix, config: SeriesConfig) -> Floats:
    """Return an upper quantile of each column's distances from its median."""
    deviations = np.abs(values - compute_column_quantile(values, 0.5))
    return compute_column_quantile(deviations, config.spread_quantile)


def _compute_change_z_scores(
    values: Matrix, row_values: Floats, spreads: Floats, config: SeriesConfig
) -> Floats:
    """Return each column's standardized change, which is 0 or NaN if it has no scale.

    It is the larger of the changes from the last row, which suits a smooth signal, and from the median of the
    last block of rows, which suits a noisy one.
    """
    changes = np.diff(values, axis=0)
    trends = compute_column_quantile(changes, 0.5)
    level = min(config.change_quantile, 1 - config.n_ignored_changes / len(changes))
    scales = np.maximum(
        compute_column_quantile(np.abs(changes - trends), level) / scipy.special.ndtri((1 + level) / 2),
        config.min_relative_change_scale * spreads,
    )
    scales = np.where(scales > 0, scales, np.inf)
    blocks = _split_blocks(values, config.level_block_size)
    levels = np.sort(blocks, axis=1)[:, config.level_block_size // 2]
    residuals = np.abs(blocks[1:] - levels[:-1, None]).reshape(-1, len(spreads))
    level = config.residual_quantile
    # The lower bound is the scale of independent values. It reflects heavy tails, as the quantile does not.
    level_scales = np.maximum(
        compute_column_quantile(residuals, level) / scipy.special.ndtri((1 + level) / 2),
        scales / math.sqrt(2),
    )
    z_scores = np.fmax(
        np.abs(row_values - values[-1] - trends) / scales, np.abs(row_values - levels[-1]) / level_scales
    )
    return np.asarray(np.minimum(z_scores, config.max_z_score))


def _split_blocks(values: Matrix, block_size: int) -> Floats:
    """Return the newest complete blocks of `values`, of shape (n_blocks, block_size, n_columns)."""
    return values[len(values) % block_size :].reshape(-1, block_size, values.shape[1])


def _compute_flatness_z_scores(values: Matrix, spreads: Floats, config: SeriesConfig) -> Floats:
    """Compare each column's range in the last block of rows with its smallest range in an earlier block.

    A column's block size is the smallest in which it usually moves by a large part of its spread.
    """
    z_scores = np.zeros(len(spreads))
    is_pending = spreads > 0
    blocks = _split_blocks(values, config.min_flat_block_size)
    maxima, minima = np.fmax.reduce(blocks, axis=1), np.fmin.reduce(blocks, axis=1)
    while len(maxima) > config.min_flat_blocks and is_pending.any():
        ranges = maxima - minima
        earlier_ranges = np.sort(ranges[:-1], axis=0)
        is_selected = is_pending & (
            earlier_ranges[len(earlier_ranges) // 4] >= config.min_moving_range_ratio * spreads
        )
        min_ranges = earlier_ranges[0, is_selected]
        z_scores[is_selected] = min_ranges / np.maximum(
            ranges[-1, is_selected], spreads[is_selected] * config.min_flat_range_ratio
        )
        is_pending &= ~is_selected
        start = len(maxima) % 2
        maxima = np.fmax(maxima[start::2], maxima[start + 1 :: 2])
        minima = np.fmin(minima[start::2], minima[start + 1 :: 2])
    return config.flat_z_score_factor * z_scores
