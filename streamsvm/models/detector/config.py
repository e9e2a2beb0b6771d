"""The tuning values of `AutoDetector`.

The estimator passes its class attribute `_config` to its backend. For an ablation, override that attribute in
a subclass. The configuration is not stored, so such a model can be pickled but not saved as a checkpoint.
"""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class MemberConfig:
    """How one member estimates its metric and gamma."""

    transform_name: Literal["straight", "rank"]
    """The transform of each warped column: linear ("straight") or by rank."""
    trimmed_fraction: float
    """The fraction of the samples, the most distant ones, that is excluded from the covariance."""
    ridge: float
    """The term added to each transformed column's variance. A larger one decorrelates the columns less."""
    gamma_factor: float
    """Gamma times the median squared distance between samples."""


@dataclasses.dataclass(frozen=True)
class KernelEstimateConfig:
    """The estimation of the scaling, the metric and gamma that is common to both members."""

    normalization_fraction: float = 1 / 3
    """The fraction of the used samples that fits the score normalizer. The others fit the metric."""
    max_split_samples: int = 1500
    """The expected number of samples in both sets together, at most."""
    min_split_samples: int = 16
    """With fewer held samples, both sets contain all of them."""
    min_calendar_cycles: int = 2
    """The periods of a calendar cycle that the samples must span, or each new hour or day would be
    anomalous.
    """
    n_concentration_steps: int = 3
    """The number of iterations of the trimmed covariance estimate."""
    ridge_per_column: float = 0.5
    """The additional ridge, in units of n_columns / n_rows. Few rows show spurious correlations."""
    pairwise_distance_sample_size: int = 200
    """The maximum number of samples whose pairwise distances set gamma."""
    min_distinct_pair_fraction: float = 0.5
    """Calendar columns are ignored if a smaller fraction of the pairs of samples differs in another
    column.
    """


@dataclasses.dataclass(frozen=True)
class ScoringConfig:
    """The normalization of a member's raw scores."""

    scale_quantile: float = 0.9
    """The quantile of the raw scores that is mapped to 1."""
    min_scale: float = 0.01
    """The smallest scale of a normalizer, in raw score units."""
    small_sample_scale: float = 2.0
    """Another lower bound on the scale, times the number of samples. A few may be close together by
    chance.
    """
    boundary_half_width: float = 1e-5
    """Raw scores within this distance of 0 count as on the boundary."""


@dataclasses.dataclass(frozen=True)
class ChangeDetectionConfig:
    """The test that distinguishes an abrupt change of the scores from drift."""

    smoothing_factors: tuple[float, ...] = (1.0, 0.4, 0.1, 0.01)
    """The smoothing factor per row of each moving average, fastest first. The first gives the level
    itself.
    """
    block_size: int = 32
    """The number of rows over which one maximum of the differences between averages is taken."""
    max_blocks: int = 24
    """The number of recent block maxima that are kept."""
    min_blocks: int = 3
    """The number of complete blocks before a change can be detected."""
    typical_quantile: float = 0.75
    """The quantile of the block maxima that is the typical difference. It ignores isolated spikes."""
    change_threshold: float = 2.8
    """A difference above this multiple of the typical one is an abrupt change."""
    above_median_smoothing_factor: float = 0.05
    """The smoothing factor per row of the fraction of scores above the median."""
    min_drift_above_median_rate: float = 0.65
    """That fraction indicates drift from this value on."""
    run_end_row_count: int = 10
    """The number of consecutive rows without a high score that ends a run of high scores."""


@dataclasses.dataclass(frozen=True)
class FaultConfig:
    """Which rows count as part of a fault, and are not learned."""

    high_score_threshold: float = 1.75
    """Scores above this are high. On a stationary stream, at most a few percent are."""
    skip_threshold: float = 1.0
    """During a fault, rows above this score are skipped. Learning its mildest rows would lower the others'
    scores.
    """
    max_isolated_high_scores: int = 2
    """A run of up to this many high scores is not a fault."""
    max_fault_high_scores: int = 24
    """After this many high scores in one run, the change is lasting, and its rows are learned."""
    refit_delay_rows: int = 16
    """The members are refitted after this many rows of a lasting change, which may have new columns."""
    max_onset_rows: int = 32
    """When a fault is detected, its high-scoring samples among this many previous rows are evicted."""


@dataclasses.dataclass(frozen=True)
class RefitConfig:
    """When and how fast the members are refitted under new estimates."""

    interval_fraction: float = 0.25
    """A refit starts when this fraction of the held samples is new."""
    max_immediate_samples: int = 64
    """Up to this many held samples, both members are refitted within one update."""
    sync_cost_budget: float = 1e7
    """The work that the background model may do in one update, in multiplications."""
    kernel_evaluation_cost: int = 50
    """The cost of one kernel value and of the solver's work with it, in multiplications."""
    min_sync_batch_size: int = 4
    """The minimum number of samples that the background model copies in one update."""
    max_sync_batch_size: int = 100
    """The maximum number of samples that it copies in one update."""
    batch_fit_size_ratio: int = 4
    """A batch larger than this multiple of the held samples is treated as history, and fitted at once."""
    change_detector_sample_size: int = 512
    """The number of newest samples whose scores initialize the change detector after such a fit."""


@dataclasses.dataclass(frozen=True)
class SeriesConfig:
    """The tests of a row as the next step of its series."""

    history_rows: int = 1024
    """The number of a series' newest samples that the tests and the baseline use."""
    max_columns: int = 192
    """With more numeric columns than this, only the frequent ones are used."""
    min_column_frequency: float = 0.1
    """The fraction of the samples in which a frequent column is nonzero."""
    max_tested_values: int = 2**19
    """The test for a smooth column reads fewer samples if they are wide, to stay within this many values."""
    min_change_rows: int = 48
    """The number of samples that the tests need."""
    spread_quantile: float = 0.95
    """The quantile of a column's distances from its median that is its spread."""
    max_smooth_change_ratio: float = 0.9
    """A column is smooth if that quantile of its changes is below this fraction of its spread. For
    independent normal values the ratio is 1.41.
    """
    change_quantile: float = 0.99
    """The quantile of the changes from which their scale is estimated."""
    n_ignored_changes: int = 4
    """At least this many of the largest changes do not affect that scale. An outlier causes two."""
    level_block_size: int = 8
    """The number of rows whose median predicts the next value of a noisy signal."""
    residual_quantile: float = 0.9
    """The quantile of the errors of that prediction from which their scale is estimated."""
    min_relative_change_scale: float = 0.01
    """The smallest scale of the changes, as a fraction of the spread."""
    z_score_factor: float = 0.8
    """The factor on the tests' z-scores. Changes have heavier tails than values."""
    min_z_score: float = 2.4
    """Smaller z-scores are ignored, so that the tests leave the scores of normal rows unchanged."""
    max_z_score: float = 1e12
    """Larger z-scores are clipped."""
    min_flat_block_size: int = 16
    """The smallest number of rows whose range is tested."""
    min_flat_blocks: int = 5
    """The number of earlier blocks that the test needs."""
    min_moving_range_ratio: float = 0.5
    """A column moves within a block if its range there is at least this fraction of its spread."""
    min_flat_range_ratio: float = 0.05
    """Smaller ranges count as this fraction of the spread, which bounds the z-score."""
    flat_z_score_factor: float = 2.0
    """The z-score of a block whose range equals the smallest earlier one."""


@dataclasses.dataclass(frozen=True)
class BaselineConfig:
    """The baselines of the series of a detector with `by`."""

    scale_quantile: float = 0.9
    """The quantile of the distances from the median from which a scale is estimated."""
    min_nonzero_deviations: int = 3
    """If that quantile is 0, this many other values are needed to estimate a scale from them."""
    constant_relative_scale: float = 1e-3
    """The scale of a constant column, as a fraction of its value."""
    level_rows: int = 49
    """The number of newest samples whose median is the current level. It moves after half as many."""
    min_level_change: float = 3.0
    """The current level replaces the median if they differ by more than this many scales."""
    min_rows: int = 8
    """With fewer values, a series' scale is at least that of the prior."""
    prior_rows: int = 24
    """With n values, the prior increases a scale by a factor of at most 1 + `prior_rows` / n."""
    min_pooled_series: int = 5
    """The number of series that are needed to score the first value of a new one."""
    max_pooled_series: int = 32
    """The number of series from which the prior is estimated."""
    pooling_interval: int = 256
    """The maximum number of arrivals between estimates of the prior."""
    max_shared_samples: int = 2000
    """The window size of the SVMs."""
    max_learned_z_score: float = 4.0
    """The SVMs learn z-scores clipped to this, so that one series' fault does not mask another's."""


@dataclasses.dataclass(frozen=True)
class DetectorConfig:
    """All tuning values of the self-tuning anomaly detector."""

    estimates: KernelEstimateConfig = KernelEstimateConfig()
    scoring: ScoringConfig = ScoringConfig()
    change_detection: ChangeDetectionConfig = ChangeDetectionConfig()
    faults: FaultConfig = FaultConfig()
    refit: RefitConfig = RefitConfig()
    series: SeriesConfig = SeriesConfig()
    baselines: BaselineConfig = BaselineConfig()

    members: tuple[MemberConfig, MemberConfig] = (
        MemberConfig(transform_name="straight", trimmed_fraction=0.3, ridge=0.1, gamma_factor=3.0),
        MemberConfig(transform_name="rank", trimmed_fraction=0.3, ridge=0.3, gamma_factor=0.4),
    )
    """The first member detects rows that violate a correlation or lie in sparse regions. The second has a
    wide kernel, and detects anomalies that form a cluster.
    """
    nu: float = 0.9
    """Both members' nu. With nearly all samples as support vectors, the anomalies among them get no extra
    weight.
    """
    warmup_samples: int = 24
    """The number of held samples below which every score is 0."""
