"""The rules by which an ensemble retunes and changes its members. These functions only read its state."""

import math

import numpy as np

from streamsvm.core import (
    ABSOLUTE_ERROR,
    ACCURACY,
    PROTECTED_FRACTION,
    EngineView,
    Settings,
    WeightedEnsemble,
    subsample_evenly,
)
from streamsvm.models.auto.config import EnsembleConfig
from streamsvm.models.auto.metric_learning import MetricLearner
from streamsvm.models.auto.minibatches import compute_target_scale
from streamsvm.models.auto.schedule import EnsembleSchedule, has_rare_class
from streamsvm.models.auto.tuning import count_cold_start_steps
from streamsvm.models.parameters import is_default_window

_BYTES_PER_VALUE = 12  # A float64 and its int32 column index.


def estimate_target_scale(ensemble: WeightedEnsemble, config: EnsembleConfig) -> float:
    """Return the robust scale of a regressor's recent targets, or 1 for a classifier."""
    if ensemble.scoring_metric != ABSOLUTE_ERROR:
        return 1.0
    return compute_target_scale(
        subsample_evenly(ensemble.engines[0].solution.get_newest_targets(config.target_scale.sample_size)),
        config,
    )


def has_target_scale_changed(schedule: EnsembleSchedule, target_scale: float, config: EnsembleConfig) -> bool:
    """Return whether `target_scale` differs enough from the one in `schedule` to rescale C and epsilon."""
    max_ratio = config.target_scale.max_ratio
    return not 1 / max_ratio < target_scale / schedule.target_scale < max_ratio


def detect_rare_class(
    ensemble: WeightedEnsemble, schedule: EnsembleSchedule, config: EnsembleConfig, is_table: bool = False
) -> bool:
    """Return whether the classes need balancing. They never do if the user has set class weights.

    If `is_table`, the rows are sorted or grouped, so the newest ones show no change of the class frequencies.
    """
    solution = ensemble.engines[0].solution
    if ensemble.scoring_metric == ABSOLUTE_ERROR or not (solution.class_weights == 1).all():
        return False
    newest_codes = solution.get_newest_targets(0 if is_table else config.rare_class.recent_sample_size)
    had_rare_class = schedule.hyperparameters.has_rare_class
    return has_rare_class(ensemble.class_frequencies, newest_codes, had_rare_class, config)


def detect_drift(ensemble: WeightedEnsemble, config: EnsembleConfig) -> bool:
    """Return whether the primary member's recent error is significantly above its long-run error."""
    long_run_error, recent_error = ensemble.primary_errors
    if ensemble.scoring_metric == ABSOLUTE_ERROR:
        std = config.drift.regressor_relative_error_std * long_run_error
    else:
        std = (
            math.sqrt(long_run_error / config.drift.recent_error_sample_size)
            + config.drift.min_classifier_error_std
        )
    return recent_error > long_run_error + config.drift.z_score * std


def compute_window_limit(solution: EngineView, settings: Settings, config: EnsembleConfig) -> int | None:
    """Return the size to which the memory budget limits a default window, or None if it does not.

    The limit is never below the number of held samples. It is a power of √2 below the window, so that a small
    change in the width of the rows seldom changes it.
    """
    if not (
        config.has_partition and settings.window and is_default_window(settings.window) and solution.n_held
    ):
        return None
    row_bytes = _BYTES_PER_VALUE * solution.count_entries().sum() / solution.n_held
    limit, n_steps = int(settings.window), 0
    while limit * row_bytes > config.partition.max_sample_bytes:
        smaller_limit = int(settings.window * 2 ** (-(n_steps + 1) / 2))
        if smaller_limit < max(solution.n_held, config.primary_window + 1):
            break
        limit, n_steps = smaller_limit, n_steps + 1
    return limit if n_steps else None


def limit_retry_weight(
    ensemble: WeightedEnsemble, schedule: EnsembleSchedule, has_drifted: bool, config: EnsembleConfig
) -> float:
    """Return the largest relative weight with which a short-window member may be activated now.

    While the trees lead, such a member is usually far worse, and a model may be saved before it has been
    scored. The error of a reduced primary member is no evidence of drift, nor a standard to compare with.
    """
    weights = ensemble.weights
    are_trees_leading = weights[-1] == max(weights) and (schedule.is_primary_reduced or not has_drifted)
    return config.partition.max_retry_weight if are_trees_leading else 1.0


def should_reduce_primary_window(
    ensemble: WeightedEnsemble, schedule: EnsembleSchedule, config: EnsembleConfig
) -> bool:
    """Return whether the partition member is so far ahead that a full primary member is not worth its cost.

    The primary member determines which classes can be predicted, so the reduced window must protect them all.
    """
    solution = ensemble.engines[0].solution
    partition = config.partition
    if (
        ensemble.partition is None
        or len(solution.classes) > PROTECTED_FRACTION * partition.reduced_primary_window
    ):
        return False
    weights = ensemble.weights
    if schedule.is_primary_reduced:
        return weights[0] < weights[-1] and not schedule.hyperparameters.has_rare_class
    return (
        weights[0] < partition.min_primary_weight * weights[-1]
        and not schedule.hyperparameters.has_rare_class
    )


def compute_margin_window(
    ensemble: WeightedEnsemble, schedule: EnsembleSchedule, config: EnsembleConfig
) -> int | None:
    """Return the window that keeps the primary member's margin set within its budget, or None for no limit.

    A margin set is large if the SVM interpolates its samples. It then grows in proportion to the window.
    """
    # A smaller window would lose a rare class's samples, and without trees no RBF SVM would use the rest.
    if schedule.hyperparameters.has_rare_class or not config.has_partition:
        return None
    budget, solution = config.margin_budget, ensemble.members[0].solution
    weight = ensemble.weights[0] * (1 - ensemble.additive_weight if ensemble.additive else 1.0)
    max_size = float(np.interp(weight, (0.0, 1.0), budget.size_range))
    window = schedule.margin_window
    if window is None and solution.n_held <= max_size:
        return None
    size = max(int(solution.count_margin_vectors().max(initial=0)), 1)
    can_grow = window is not None and solution.n_held >= window
    if size <= max_size and not (can_grow and size < budget.max_growth_fraction * max_size):
        return window
    window = max(
        int(solution.n_held * budget.target_fraction * max_size / size),
        config.partition.reduced_primary_window,
        math.ceil(len(solution.classes) / PROTECTED_FRACTION),  # The primary member must keep each class.
    )
    return window if window < schedule.primary_window else None


def count_tuning_steps(
    is_classifier: bool, is_warm_start: bool, n_samples: int, config: EnsembleConfig
) -> int:
    """Return the number of Adam steps for a tuning on `n_samples` samples."""
    n_steps = (
        config.tuning.classifier_warm_start_steps
        if is_classifier
        else config.tuning.regressor_warm_start_steps
    )
    return n_steps if is_warm_start else max(count_cold_start_steps(n_samples, config), n_steps)


def has_tuning_error_changed(
    previous: MetricLearner | None, current: MetricLearner, n_learned: int, config: EnsembleConfig
) -> bool:
    """Return whether the leave-one-out error has changed enough between two tunings to indicate drift."""
    ratio = current.mean_error / previous.mean_error if previous and previous.mean_error else 1.0
    min_ratio, max_ratio = config.drift.stable_error_ratio_range
    return n_learned >= config.drift.min_samples_for_stable_error and not min_ratio < ratio < max_ratio


def select_persistence_weight(
    ensemble: WeightedEnsemble, schedule: EnsembleSchedule, config: EnsembleConfig
) -> float | None:
    """Return the relative weight with which to activate the member that repeats the last target, or None.

    It is activated if the targets are autocorrelated, and the primary member is at most slightly better.
    """
    if ensemble.scoring_metric != ABSOLUTE_ERROR:
        return None
    targets = ensemble.engines[0].solution.get_newest_targets(config.members.persistence_sample_size)
    errors = np.abs(np.diff(targets))
    long_run_error, primary_error = ensemble.primary_errors
    if ensemble.n_learned < config.drift.recent_error_sample_size:  # The recent error starts from 0.
        primary_error = max(primary_error, long_run_error)
    # On shuffled rows, the error of repeating the last target is about 1.4 times the target scale.
    max_error = min(schedule.target_scale, config.members.max_persistence_error_ratio * primary_error)
    if len(errors) and errors.mean() < max_error:
        return 1.0 if errors.mean() < primary_error else config.members.initial_relative_weight
    return None


def can_fill_window(
    ensemble: WeightedEnsemble, schedule: EnsembleSchedule, window: int, config: EnsembleConfig
) -> bool:
    """Return whether `window` samples are held, and a window of that size would represent each class.

    It is False with a rare class. If the metric weights the classes equally, each held class must have an
    expected count of at least `min_expected_class_count` in the window.
    """
    solution = ensemble.engines[0].solution
    if solution.n_held < window or detect_rare_class(ensemble, schedule, config):
        return False
    if ensemble.scoring_metric in (ACCURACY, ABSOLUTE_ERROR):
        return True
    frequencies = ensemble.class_frequencies[solution.class_counts > 0]
    return bool(frequencies.min() * window >= config.members.min_expected_class_count * frequencies.sum())
