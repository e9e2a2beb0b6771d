"""The rules for learning a batch: whether to fit it at once, and which samples the primary member gets."""

import dataclasses
import math

import numpy as np

from streamsvm.core import (
    ABSOLUTE_ERROR,
    INVERSE_GOLDEN_RATIO,
    MAX_AGE_IN_WINDOWS,
    MAX_MINORITY_FRACTION,
    PROTECTED_FRACTION,
    TARGET,
    UNDERSAMPLING_EXEMPT_FRACTION,
    EngineView,
    Ints,
    Settings,
    SparseRows,
    WeightedEnsemble,
    assign_blocked_folds,
    hash_to_unit_interval,
)
from streamsvm.models.auto.config import EnsembleConfig
from streamsvm.models.auto.row_order import MIN_TESTED_ROWS, has_increasing_times, is_sorted_or_grouped
from streamsvm.models.auto.schedule import EnsembleSchedule
from streamsvm.models.auto.validation import get_held_out_count


def is_batch_sized(n_rows: int, n_held: int, config: EnsembleConfig) -> bool:
    """Return whether `n_rows` rows would be slow to learn one by one, in a model of `n_held` samples."""
    threshold = int(n_held * config.batch.fit_fraction)
    return n_rows >= min(max(threshold, config.batch.min_fit_threshold), config.batch.max_fit_threshold)


def is_initial_batch(n_rows: int, n_held: int, config: EnsembleConfig) -> bool:
    """Return whether `n_rows` rows far outnumber the `n_held` samples, and are enough to test their order."""
    return n_rows >= MIN_TESTED_ROWS and n_rows > config.batch.initial_batch_ratio * n_held


def is_ordered_table(rows: SparseRows, settings: Settings) -> bool:
    """Return whether `rows` are sorted or grouped by anything but their times, which resembles drift."""
    return not has_increasing_times(rows) and is_sorted_or_grouped(rows, settings.is_classifier)


def count_replayed_rows(settings: Settings, n_rows: int, n_held: int, config: EnsembleConfig) -> int:
    """Return how many of a batch's newest rows to learn one by one, so that the ensemble detects drift."""
    if min(n_held + n_rows, settings.window or math.inf) > config.max_rbf_samples:
        return 0
    return min(config.batch.max_replayed_rows, n_rows // config.batch.replay_divisor)


def can_limit_primary(solution: EngineView, schedule: EnsembleSchedule, config: EnsembleConfig) -> bool:
    """Return whether a batch has enlarged the primary member so much that the rest can be held out."""
    min_size = config.primary_window + config.validation.sufficient_held_out_samples
    return min_size <= schedule.primary_window and min_size <= solution.n_held <= config.max_rbf_samples


def should_enlarge_primary(ensemble: WeightedEnsemble, config: EnsembleConfig) -> bool:
    """Return whether the weights after a fit with a limited primary member promise a gain from a full one."""
    if ensemble.scoring_metric == ABSOLUTE_ERROR:
        return ensemble.weights[0] > config.batch.max_limited_primary_weight
    return config.additive is None or ensemble.additive_weight < config.additive.min_dominant_weight


def select_primary_samples(solution: EngineView, settings: Settings, is_table: bool) -> Ints:
    """Return the arrival numbers of the samples in `solution` that a primary member with `settings` gets.

    They are those that its window would hold after a stream: the newest ones, except that small classes are
    protected and a rare class's majority is undersampled. If `is_table`, a random order stands in for time.
    """
    arrivals, targets, _ = solution.get_held_metadata()
    if is_table:
        order = hash_to_unit_interval(arrivals, seed=2).argsort(kind="stable")
        arrivals, targets = arrivals[order], targets[order]
    window = settings.window or len(arrivals)
    ages = np.arange(len(arrivals))[::-1]
    priorities = ages.astype(float)  # The lowest are selected.
    if settings.is_classifier:
        codes, counts = np.unique_counts(targets)
        if settings.undersamples_majority:
            is_minority = targets != codes[counts.argmax()]
            minority_ages = ages[is_minority & (ages < MAX_AGE_IN_WINDOWS * window)]
            max_age = minority_ages[-int(MAX_MINORITY_FRACTION * window) :].max(initial=window)
            is_in_span = ages <= max_age
            priorities[is_in_span] = arrivals[is_in_span] * INVERSE_GOLDEN_RATIO % 1
            priorities[is_in_span & (is_minority | (ages < UNDERSAMPLING_EXEMPT_FRACTION * window))] = -1.0
        protected_count = math.ceil(PROTECTED_FRACTION * window / len(codes))
        for code in codes:
            priorities[np.flatnonzero(targets == code)[-protected_count:]] = -2.0
    return np.sort(arrivals[priorities.argsort(kind="stable")[:window]])


def split_primary_samples(
    solution: EngineView, settings: Settings, is_table: bool, config: EnsembleConfig
) -> tuple[Ints, Ints]:
    """Return the arrival numbers of the primary member's samples, and of those that are held out from it.

    The held-out samples are interleaved with the others. Unlike cross-validation, they give an error that the
    tuning of the metric has not biased. There are none if samples are too few, or if classes are balanced.
    """
    window = settings.window or solution.n_held
    n_held_out = min(get_held_out_count(settings, solution.n_held, config), solution.n_held - window)
    if settings.balanced or n_held_out < config.validation.sufficient_held_out_samples:
        return select_primary_samples(solution, settings, is_table), np.zeros(0, dtype=np.int64)
    arrivals = select_primary_samples(
        solution, dataclasses.replace(settings, window=window + n_held_out), is_table
    )
    priorities = assign_blocked_folds(len(arrivals), len(arrivals) // n_held_out).astype(float)
    if is_table:
        priorities = hash_to_unit_interval(arrivals, seed=3)
    if settings.is_classifier:  # The primary member needs a sample of each class.
        _, first_indices = np.unique(
            solution.get_held_rows(arrivals.tolist()).metadata[:, TARGET], return_index=True
        )
        priorities[first_indices] = math.inf
    is_held_out = priorities.argsort(kind="stable").argsort() < n_held_out
    return arrivals[~is_held_out], arrivals[is_held_out]
