"""The tuning values of `AutoSVC` and `AutoSVR`.

An estimator passes its class attribute `_config` to its backend. For an ablation, override that attribute in
a subclass. The configuration is not stored, so such a model can be pickled but not saved as a checkpoint.
Values that compiled code reads on every row are constants in `core.ensemble.exponential_weights`.
"""

import dataclasses
import functools
import math

import numpy as np

from streamsvm.core import Floats


@dataclasses.dataclass(frozen=True)
class MemberSelectionConfig:
    """The short-window members, and when they are activated and deactivated."""

    short_windows: tuple[tuple[int, float], ...] = ((64, 0.25), (64, 1.0), (64, 4.0), (320, 1.0), (1, 1.0))
    """The (window, gamma factor) of each short-window member. The last is the persistence member: an SVR of
    one sample, which repeats the last target and is a strong baseline on a time series.
    """
    retired_windows: tuple[tuple[int, float], ...] = ((64, 0.25), (64, 4.0))
    """Those that only a stored model can have active. Each lowers the error by under 1%."""
    short_window_C: float = 10.0
    """C of a short-window member, in units of the target scale."""
    check_interval: int = 16
    """The number of samples between two checks of the member weights, for drift and for a due tuning."""
    min_relative_weight: float = 0.01
    """A member is deactivated below this fraction of the best member's weight."""
    initial_relative_weight: float = 0.1
    """A member is activated with this fraction of the best member's weight."""
    min_inherited_relative_weight: float = 0.01
    """A new primary member starts with at least this fraction of the best member's weight."""
    min_backoff: int = 500
    """The shortest delay before a deactivated member is retried, in samples."""
    max_backoff: int = 8000
    """The longest such delay, in samples."""
    backoff_factor: int = 2
    """The factor by which the delay grows with each deactivation."""
    backoff_reset_samples: int = 1000
    """The delay is reset to `min_backoff` if the member was active for more samples than this."""
    persistence_sample_size: int = 48
    """The number of newest targets from which the persistence member's error is estimated."""
    max_persistence_error_ratio: float = 1.2
    """The persistence member is activated below this multiple of the primary member's recent error."""
    min_expected_class_count: int = 3
    """The expected samples of each class that a short window needs, if the metric weights classes equally."""

    @property
    def n_members(self) -> int:
        """The number of members, active or not, including the primary and the partition member."""
        return 2 + len(self.short_windows)

    @property
    def partition_index(self) -> int:
        """The index of the partition member."""
        return 1 + len(self.short_windows)

    @property
    def persistence_index(self) -> int:
        """The index of the persistence member."""
        return len(self.short_windows)


@dataclasses.dataclass(frozen=True)
class DriftConfig:
    """The drift tests, on the primary member's recent error and on the errors of consecutive tunings."""

    z_score: float = 3.0
    """The standard deviations by which the recent error must exceed the long-run error."""
    recent_error_sample_size: int = 65
    """The effective sample size of the recent error's moving average."""
    min_classifier_error_std: float = 0.02
    """The term added to the standard deviation of a classifier's recent error rate."""
    regressor_relative_error_std: float = 0.1
    """The standard deviation of a regressor's recent error, as a fraction of its long-run error."""
    stable_error_ratio_range: tuple[float, float] = (0.4, 1.5)
    """A ratio of two consecutive tunings' leave-one-out errors outside this range indicates drift."""
    min_samples_for_stable_error: int = 1000
    """With fewer learned samples, that ratio is too noisy to be tested."""


@dataclasses.dataclass(frozen=True)
class RareClassConfig:
    """The test for a rare class."""

    fraction_thresholds: tuple[float, float] = (0.05, 0.08)
    """The minority classes become rare below the first fraction of all samples, and stay so up to the
    second.
    """
    recent_sample_size: int = 100
    """The number of newest samples that can overrule the discounted class counts."""
    max_recent_fraction: float = 0.25
    """No class is rare if the minority classes exceed this fraction of those samples."""
    recent_fraction_factor: float = 2.5
    """`max_recent_fraction` is raised to this multiple of their fraction of all samples."""
    min_minority_count: float = 0.5
    """The discounted count of minority samples below which these classes count as absent."""


@dataclasses.dataclass(frozen=True)
class TargetScaleConfig:
    """The estimate of a regressor's target scale: the clipped mean absolute deviation from the median."""

    check_interval: int = 128
    """The number of samples between two estimates."""
    sample_size: int = 2000
    """The number of newest targets that an estimate reads."""
    max_ratio: float = 1.5
    """C and epsilon are rescaled once the scale has changed by this factor."""
    max_outlier_fraction: float = 0.01
    """The largest fraction of targets that count as outliers. More large targets are signal to be learned."""
    min_outlier_count: int = 2
    """The number of targets that may be outliers even in a small sample."""
    inlier_clip_factor: float = 3.0
    """Deviations up to this multiple of the largest one that is no outlier are not clipped."""
    clip_quantile: float = 0.9
    """The quantile of the absolute deviations to which `quantile_clip_factor` applies."""
    quantile_clip_factor: float = 10.0
    """Deviations up to this multiple of that quantile are not clipped either."""
    gross_error_factor: float = 10.0
    """A deviation beyond this multiple of the clipping limit is ignored."""
    max_mean_error: float = 3.0
    """The bound on the best member's mean error, in units of the scale. A larger one is due to an outlier."""


@dataclasses.dataclass(frozen=True)
class TuningConfig:
    """When a tuning runs, how long it takes, and how it derives C, epsilon and gamma."""

    min_samples: int = 16
    """The number of samples before the first tuning."""
    max_interval: int = 4000
    """A tuning is due when the stream has doubled, or after this many samples if that is sooner."""
    interval_fraction: float = 0.5
    """`max_interval` and `min_delay_after_drift` are raised to this fraction of the held samples."""
    min_delay_after_drift: int = 500
    """The number of samples between a detected drift and the tuning that it schedules."""
    max_cold_start_steps: int = 160
    """The maximum number of Adam steps of a tuning without a warm start."""
    classifier_warm_start_steps: int = 32
    """The Adam steps of a classifier's warm-started tuning."""
    regressor_warm_start_steps: int = 40
    """The Adam steps of a regressor's warm-started tuning."""
    steps_per_update: int = 8
    """The Adam steps that one update of a stream takes."""
    synced_samples_per_update: int = 64
    """The number of samples that the background model copies in one update."""
    column_selection_sample_size: int = 2000
    """The number of samples from which the warped columns are selected."""
    min_calendar_cycles: float = 0.75
    """The number of periods of a calendar cycle that the samples must span for its columns to be used."""
    high_dimensional_variance_fraction: float = 0.25
    """The data is high-dimensional if the unwarped columns have more than this fraction of the variance."""
    initial_C: float = 3.0
    """C before the first tuning, in units of the target scale."""
    initial_epsilon: float = 0.1
    """Epsilon of a member that is not tuned, in units of the target scale."""
    initial_gamma_factor: float = 0.5
    """The primary member's factor on gamma="scale", until it has a learned metric."""
    learned_metric_gamma: float = 0.6
    """Gamma under a learned metric. The learner uses 0.5; the SVM has more samples, so its kernel can be
    narrower.
    """
    classifier_C_factor: float = 3.0
    """A classifier's C, times the learned ridge."""
    rare_class_C_factor: float = 0.3
    """The same with a rare class, whose few samples are easily overfitted."""
    max_classifier_C: float = 60.0
    """The largest tuned C of a classifier. A larger one gains nothing, and slows updates on noisy classes."""
    regressor_C_factor: float = 1.0
    """A regressor's C times the learned ridge, in units of the leave-one-out error."""
    epsilon_factor: float = 0.5
    """A regressor's epsilon, in units of the leave-one-out error."""
    min_relative_error: float = 1e-3
    """The lower bound on that error, in units of the target scale."""


@dataclasses.dataclass(frozen=True)
class MarginBudgetConfig:
    """The limit on the primary member's margin set in a stream. An update's cost grows with its square."""

    size_range: tuple[int, int] = (500, 1500)
    """The limit on a binary problem's margin vectors, with none and with all of the ensemble's weight."""
    check_interval: int = 128
    """The number of samples between two counts of the margin vectors."""
    target_fraction: float = 0.75
    """A window is resized so that its margin set is expected to have this fraction of the limit."""
    max_growth_fraction: float = 0.6
    """A reduced window grows again once its margin set is below this fraction of the limit."""


@dataclasses.dataclass(frozen=True)
class MinibatchConfig:
    """How the minibatches of metric learning are drawn."""

    size: int = 128
    """The number of samples in a minibatch. A step's cost is cubic in it, and larger ones gain little."""
    max_pool_size: int = 2000
    """The maximum number of samples among which neighbors are searched."""
    n_anchors: int = 12
    """The number of samples whose neighborhoods form a minibatch."""
    n_anchor_candidates: int = 48
    """The number of random samples among which a classifier selects its anchors."""
    n_boundary_neighbors: int = 16
    """A sample is near a class boundary if this many nearest neighbors include another class."""


@dataclasses.dataclass(frozen=True)
class MetricLearningConfig:
    """The loss, the priors and the Adam optimizer of metric learning."""

    absolute_error_smoothing: float = 0.3
    """The width over which the absolute error is smoothed, in units of the mean error."""
    weight_prior_std: float = 1.2
    """The prior standard deviation of a column's log weight."""
    high_dimensional_weight_prior_std: float = 0.1
    """The same for high-dimensional data. This prior is heavy-tailed, so a few columns can get large
    weights.
    """
    segment_scale_prior_std: float = 1.0
    """The prior scale of a segment's log scale. It is heavy-tailed, so a few segments can become steps."""
    curvature_prior_std: float = 8.0
    """The prior standard deviation of the difference between adjacent segments' log scales."""
    direction_prior_std: float = 0.2
    """The scale of the heavy-tailed prior on a direction's entries."""
    shared_prior_medians: tuple[float, float, float, float] = (0.58, 1.0, 0.1, 3.0)
    """The prior medians of the global scale, the unwarped columns' weight, the ridge and the inverse
    temperature.
    """
    shared_prior_stds: tuple[float, float, float, float] = (0.5, 1.2, 1.0, 2.0)
    """The prior standard deviations of the logarithms of those four parameters."""
    ridge_range: tuple[float, float] = (4e-3, 10.0)
    """The bounds on the ridge. A smaller ridge would raise C, and slow updates for little gain."""
    log_ridge_recovery_step: float = 1.0
    """The increase of the log ridge after a failed Cholesky factorization."""
    max_deviation_from_prior: float = 6.0
    """The largest difference between a parameter and its prior mean."""
    initial_direction_std: float = 0.1
    """The standard deviation of the directions' random initial entries."""
    direction_reinitialization_scale: float = 0.3
    """The multiple of the initial directions that a warm start adds to the learned ones."""
    learning_rate: float = 0.15
    """The Adam step size. For a direction, it is multiplied by the root mean square of its entries."""
    segment_scale_learning_rate: float = 0.25
    """The step size of the segments' log scales."""
    min_direction_learning_rate: float = 0.03
    """The smallest step size of a direction."""
    first_moment_decay: float = 0.8
    """Adam's β₁, per step."""
    second_moment_decay: float = 0.98
    """Adam's β₂, per step."""
    adam_epsilon: float = 0.3
    """Adam's ε times the effective sample size, which also divides the priors' gradients."""
    moving_average_decay: float = 0.9
    """The decay per step of the moving averages of the parameters and of the error."""
    min_relative_projection_norm: float = 1e-3
    """Columns of the projection below this fraction of the largest norm are dropped, to save work."""

    @functools.cached_property
    def shared_prior_means(self) -> Floats:
        """The prior means of the shared log parameters, of shape (4,)."""
        return np.log(self.shared_prior_medians)

    @property
    def log_ridge_range(self) -> tuple[float, float]:
        """The bounds on the log ridge."""
        return math.log(self.ridge_range[0]), math.log(self.ridge_range[1])


@dataclasses.dataclass(frozen=True)
class BatchConfig:
    """When `learn_many` fits a batch at once, and when its model is linear."""

    fit_fraction: float = 0.5
    """A batch of at least this fraction of the held samples is fitted at once."""
    min_fit_threshold: int = 500
    """The lower bound on that threshold, in rows."""
    max_fit_threshold: int = 2000
    """The upper bound on that threshold, in rows."""
    initial_batch_ratio: int = 4
    """A sorted or grouped batch is fitted at once if it exceeds this multiple of the held samples."""
    max_replayed_rows: int = 96
    """The maximum number of rows at the end of a fitted batch that are learned one by one."""
    replay_divisor: int = 3
    """At most one in this many rows of a batch is learned that way."""
    max_limited_primary_weight: float = 0.15
    """A regressor's primary member is enlarged to the batch's size if it has more weight after a fit."""
    min_sparse_fraction: float = 0.15
    """A large batch gets a linear model if this fraction of its values are outside the `max_columns` most
    frequent columns, as with text. A leaf would ignore them.
    """
    min_sparse_entries: float = 2.0
    """Those values must also be this many in each row, unlike those of one category with many levels."""
    min_dense_entries: float = 32.0
    """With this many values in each row, a linear model is also tried, because a leaf has too few samples to
    estimate so many coefficients.
    """
    max_linear_trial_samples: int = 20_000
    """The maximum number of samples of that trial."""
    max_linear_loss_ratio: float = 0.8
    """The linear model is used if its held-out loss is below this multiple of the other members' losses."""
    n_holdout_folds: int = 10
    """The number of folds of such a batch, of which one is held out for the calibration."""
    max_holdout_samples: int = 100_000
    """The maximum number of held-out samples."""
    linear_total_C: float = 3000.0
    """The linear model's C times the total sample weight, in units of the target scale. A fixed total keeps
    the coefficients of rare categories small.
    """


@dataclasses.dataclass(frozen=True)
class PartitionConfig:
    """The partition trees."""

    n_trees: int = 2
    """The number of trees. Their cells differ, so their mean is smoother at the cell boundaries."""
    split_size: int = 1000
    """The number of defining samples at which a leaf is split. An update's cost grows with its square."""
    block_size: int = 900
    """The number of those samples from which the split and the children's kernel are derived."""
    max_leaf_size: int = 2000
    """The number of newest samples that a leaf's SVM holds, if it has more that cannot be split."""
    min_child_fractions: tuple[float, ...] = (0.3, 0.1, 0.02)
    """Each child gets at least the first of these fractions of the samples that any split can give it."""
    column_fraction: float = 0.5
    """The fraction of the columns among which a node selects its split."""
    max_split_columns: int = 256
    """The number of most frequent columns that can be split on."""
    max_columns: int = 1024
    """The number of columns that a leaf's kernel can use."""
    n_tuning_steps: int = 48
    """The Adam steps for one kernel."""
    steps_per_update: int = 12
    """The Adam steps that one update of a stream takes."""
    tuning_lead_samples: int = 10
    """The children's kernel is tuned over this many of a leaf's last samples before its split."""
    majority_ratio: float = 3.0
    """With a rare class, the trees hold about this many majority samples for each other sample."""
    lookahead_fraction: float = 1 / 16
    """New trees are prepared over this fraction of the window."""
    preparation_rows: int = 256
    """The number of rows before its activation in which the member catches up with the store."""
    initial_relative_weight: float = 0.3
    """The member is activated with this fraction of the best member's weight."""
    max_retry_weight: float = 0.015
    """While the trees lead, a short-window member is activated with at most this fraction of their weight."""
    min_primary_weight: float = 1e-4
    """Below this fraction of the trees' weight, the primary member's window is reduced, to save its cost."""
    reduced_primary_window: int = 400
    """That window. It is restored if the primary member's weight recovers, or the trees are deactivated."""
    validation_count: float = 300.0
    """After a fit, the members' held-out errors count as those of this many rows."""
    cache_fraction: float = 0.75
    """The fraction of `cache_size` for the embedded samples of recently used leaves."""
    max_sample_bytes: int = 256 * 2**20
    """The memory budget of a default window's samples, at 12 bytes for each nonzero value."""
    window_check_interval: int = 1024
    """The number of samples between two checks of that budget."""
    window_headroom: float = 0.25
    """A default window grows to this fraction more than a batch, so that new trees are not due at once."""


@dataclasses.dataclass(frozen=True)
class AdditiveConfig:
    """A classifier's additive member."""

    max_features: int = 320
    """The limit on its features. An update's cost is quadratic in their number."""
    max_segments: int = 9
    """The limit on the linear segments of one column's function."""
    max_samples: int = 10_000
    """From a larger window, it holds a pseudorandom subset of about this size. More would gain little."""
    max_relative_weight: float = 1000.0
    """A sample's weight counts as at most this multiple of the mean, which keeps its removal accurate."""
    min_dominant_weight: float = 0.5
    """With this weight after a batch fit, the primary member is not enlarged to the batch's size."""
    updates_per_solve: int = 4096
    """The number of added samples after which it is solved from scratch."""
    max_removals_per_update: int = 256
    """It is also solved from scratch if more samples are evicted at once."""


@dataclasses.dataclass(frozen=True)
class ValidationConfig:
    """The held-out evaluation after a batch is fitted."""

    n_folds: int = 3
    """The number of cross-validation folds."""
    min_held_out_samples: int = 300
    """The number of held-out samples that is allowed regardless of the memory limit."""
    sufficient_held_out_samples: int = 600
    """The number of held-out samples that replaces cross-validation, unless the classes are balanced."""
    classifier_held_out_samples: int = 1500
    """A classifier of up to `max_rbf_samples` holds out this many if it can, for an accurate calibration."""
    cross_validation_prior: float = 200.0
    """The Fisher information, of about 1,000 samples, that holds the additive member near its initial weight
    after cross-validation. That flatters the primary member, whose metric was tuned on every fold.
    """
    max_samples: int = 6000
    """The maximum number of samples that cross-validation uses."""
    tol: float = 1e-2
    """The KKT tolerance of models that are fitted only for evaluation."""


@dataclasses.dataclass(frozen=True)
class EnsembleConfig:
    """All tuning values of the self-tuning classifier and regressor."""

    members: MemberSelectionConfig = MemberSelectionConfig()
    drift: DriftConfig = DriftConfig()
    rare_class: RareClassConfig = RareClassConfig()
    target_scale: TargetScaleConfig = TargetScaleConfig()
    tuning: TuningConfig = TuningConfig()
    margin_budget: MarginBudgetConfig = MarginBudgetConfig()
    minibatches: MinibatchConfig = MinibatchConfig()
    metric_learning: MetricLearningConfig = MetricLearningConfig()
    batch: BatchConfig = BatchConfig()
    validation: ValidationConfig = ValidationConfig()
    partition: PartitionConfig = PartitionConfig()
    additive: AdditiveConfig | None = AdditiveConfig()

    has_partition: bool = True
    """Whether the partition member exists."""
    ignores_row_order: bool = False
    """Whether a refit treats the held samples as a sorted table, so that the newest have no priority."""
    primary_window: int = 2000
    """The primary member's window. With more samples, a storage-only engine holds them all."""
    max_rbf_samples: int = 20_000
    """The primary member's window grows to the size of a batch, unless the model then holds more samples."""
    max_cached_batch_size: int = 2000
    """The maximum number of rows of a query whose predictions are kept for delayed labels. A larger one is
    assumed to be an evaluation, whose labels will not be learned.
    """
    max_relabelled_fraction: float = 0.05
    """The model is refitted once relabelled samples make up this fraction of a class or of its statistics."""
    max_decision_values: tuple[float, float] = (1.0, 3.0)
    """The bound on a classifier member's absolute decision value. The second applies with learned thresholds
    or an additive member, whose values may lie beyond the margin.
    """
