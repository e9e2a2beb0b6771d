"""The center and scale of each numeric feature of one series, which make different series comparable."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from streamsvm.core import MAX_ABS_VALUE, WEIGHT, Floats, Ints, Matrix, SparseRows
from streamsvm.models.detector.config import BaselineConfig
from streamsvm.models.detector.history import History, compute_column_quantile, get_row_entries


class Baseline(NamedTuple):
    """The center and the scale of each column. They are NaN for a column without a value."""

    centers: Floats
    scales: Floats

    @classmethod
    def fit(cls, values: Matrix, config: BaselineConfig) -> Baseline:
        """Estimate the baseline of a series from its `values`, of shape (n_samples, n_columns)."""
        levels = compute_column_quantile(values[-config.level_rows :], 0.5)
        if len(values) > config.level_rows:
            values = _mask_earlier_levels(values, levels, config)
        centers = compute_column_quantile(values, 0.5)
        deviations = np.abs(values - centers)
        scales = compute_column_quantile(deviations, config.scale_quantile) / scipy.special.ndtri(
            (1 + config.scale_quantile) / 2
        )
        for column in np.flatnonzero(
            scales == 0
        ).tolist():  # A mostly constant value, such as an error count.
            nonzero_deviations = deviations[deviations[:, column] > 0, column]
            if len(nonzero_deviations) >= config.min_nonzero_deviations:
                scales[column] = np.median(nonzero_deviations)
        is_shifted = np.abs(levels - centers) > config.min_level_change * scales
        return cls(np.where(is_shifted, levels, centers), scales)


def _mask_earlier_levels(values: Matrix, levels: Floats, config: BaselineConfig) -> Matrix:
    """Return `values` with NaN until each column first came near its current level in `levels`.

    The values from before a lasting change would inflate the scale, and so mask later anomalies.
    """
    distances = np.abs(values - levels)
    # The lower quartile, because almost half of the newest values may precede the change.
    scales = compute_column_quantile(distances[-config.level_rows :], 0.25) / scipy.special.ndtri(0.625)
    starts = (distances <= config.min_level_change * scales).argmax(axis=0)
    return np.where(np.arange(len(values))[:, None] < starts, np.nan, values)


class PooledBaseline(NamedTuple):
    """The prior for a series with few samples, estimated from the baselines of other series.

    Attributes
    ----------
    arrival
        The number of arrivals at the time of the estimate.
    statistics
        By column: the median center, the spread of the centers, and an upper quantile of the scales.
    """

    arrival: int = 0
    statistics: Mapping[int, Sequence[float]] = {}

    @classmethod
    def fit(cls, histories: Iterable[History], arrival: int, config: BaselineConfig) -> PooledBaseline:
        """Estimate the prior from the `histories` of several series."""
        baselines: dict[int, list[list[float]]] = {}
        for columns, values in histories:
            counts = np.count_nonzero(~np.isnan(values), axis=0).tolist()
            for column, *baseline in zip(
                columns.tolist(), *Baseline.fit(values, config), counts, strict=True
            ):
                if baseline[-1] > 1:
                    baselines.setdefault(column, []).append(baseline)
        statistics = {}
        for column, entries in baselines.items():
            centers, scales, sample_counts = np.transpose(entries)
            if sample_counts.sum() < config.min_rows:
                continue
            center = float(np.median(centers))
            spread, scale = np.quantile([np.abs(centers - center), scales], config.scale_quantile, axis=1)
            # A few series do not show how much the centers vary.
            spread = spread if len(entries) >= config.min_pooled_series else MAX_ABS_VALUE
            statistics[column] = (center, float(spread), float(scale))
        return cls(arrival, statistics)

    def to_state(self, new_columns: Ints) -> list[Any]:
        """Return the prior as JSON values. `new_columns` maps each column to its stored index or -1."""
        entries = ([new_columns.item(column), *values] for column, values in self.statistics.items())
        return [self.arrival, sorted(entry for entry in entries if entry[0] >= 0)]

    @classmethod
    def from_state(cls, state: Sequence[Any]) -> PooledBaseline:
        """Build the prior from the result of `to_state`."""
        arrival, entries = state
        return cls(arrival, {column: values for column, *values in entries})


def standardize_row(
    row: SparseRows, history: History, pooled: PooledBaseline, config: BaselineConfig, max_z_score: float
) -> SparseRows:
    """Return a copy of the single `row` with each number as a z-score within its series.

    Without an estimate of a scale, the z-score is 0. If that applies to every number, the weight is 0 too.

    Parameters
    ----------
    row
        The raw row.
    history
        The earlier samples of its series, with the numeric columns of `row`.
    pooled
        The prior from other series.
    config
        The tuning values.
    max_z_score
        The magnitude to which z-scores are clipped.
    """
    values = history.get_row_values(row)
    centers, scales = _apply_prior(history, pooled, config)
    deviations = np.where(np.isnan(centers), 0.0, values - centers)
    is_scalable = not len(scales) or not np.isinf(scales).all()
    # Any change of a constant is large.
    constant_scales = config.constant_relative_scale * np.maximum(np.abs(centers), np.abs(values))
    scales = np.where(scales > 0, scales, np.fmax(constant_scales, np.finfo(float).tiny))
    z_scores = np.clip(deviations, -max_z_score * scales, max_z_score * scales) / scales
    # A missing value stays missing, and an invalid one is left for the engine to reject.
    z_scores = np.where(np.abs(values) <= MAX_ABS_VALUE, z_scores, values)
    row_columns, row_values = get_row_entries(row)
    entries = dict(zip(row_columns.tolist(), row_values.tolist(), strict=True))
    entries.update(zip(history.columns.tolist(), z_scores.tolist(), strict=True))
    standardized = SparseRows([0, len(entries)], list(entries), list(entries.values()))
    standardized.metadata[:] = row.metadata[0]
    standardized.metadata[0, WEIGHT] *= is_scalable
    return standardized


def _apply_prior(history: History, pooled: PooledBaseline, config: BaselineConfig) -> Baseline:
    """Return the baseline of `history`, with the scale of a short series increased towards the prior."""
    centers, scales = Baseline.fit(history.values, config)
    counts = np.count_nonzero(~np.isnan(history.values), axis=0)
    unknown = (np.nan, np.inf, np.inf)
    pooled_centers, center_spreads, pooled_scales = np.reshape(
        [pooled.statistics.get(column, unknown) for column in history.columns.tolist()], (-1, 3)
    ).T
    uncertainties = 1 / np.maximum(counts, 1)
    # The prior is limited by the series' own scale, because series may have different units.
    max_scales = np.where(counts < config.min_rows, np.inf, scales * (1 + config.prior_rows * uncertainties))
    scales = np.fmax(scales, np.minimum(pooled_scales, max_scales)) * np.sqrt(1 + uncertainties)
    is_new = counts == 0
    return Baseline(
        np.where(is_new, pooled_centers, centers),
        np.where(is_new, np.maximum(scales, center_spreads), scales),
    )
