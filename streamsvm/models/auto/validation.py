"""Decision values of held-out samples, for calibration and model selection after a batch fit.

A batch fit makes no prequential predictions from which the ensemble could learn these.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import (
    TARGET,
    WEIGHT,
    Engine,
    Fold,
    Ints,
    Matrix,
    Settings,
    Snapshot,
    SparseRows,
    assign_blocked_folds,
    cross_val_decision_values,
)
from streamsvm.models.auto.config import EnsembleConfig, ValidationConfig


class HeldOutPredictions(NamedTuple):
    """Held-out rows and their decision values, in random order because the calibration learns online."""

    engine: Engine  # It has not learned these rows.
    rows: SparseRows
    decision_values: Matrix
    arrivals: Ints

    @classmethod
    def from_engine(cls, engine: Engine, samples: Snapshot) -> HeldOutPredictions:
        """Shuffle `samples`, and compute their decision values with `engine`."""
        order = _shuffle_indices(np.arange(len(samples.arrival)))
        rows = samples.to_rows().take_rows(order)
        return cls(
            engine, rows, engine.compute_decision_values(rows), samples.arrival[order].astype(np.int64)
        )

    @property
    def class_codes(self) -> Ints:
        """The actual class code of each row."""
        return self.rows.metadata[:, TARGET].astype(np.int64)

    def compute_loss(self) -> float:
        """Return the weighted mean error, or 1 - ROC AUC for two classes with balanced weights."""
        settings = self.engine.settings
        solution = self.engine.solution
        weights = self.rows.metadata[:, WEIGHT]
        if not settings.is_classifier:
            return float(
                np.average(
                    np.abs(self.decision_values[:, 0] - self.rows.metadata[:, TARGET]), weights=weights
                )
            )
        codes = self.class_codes
        classes = np.unique(codes).tolist()
        if settings.balanced and len(classes) == 2:
            values = self.decision_values[:, solution.get_problem_index(*classes)]
            return _compute_ranking_loss(values[codes == classes[0]], values[codes == classes[1]])
        weights = weights / np.bincount(codes, weights)[codes] if settings.balanced else weights
        predicted_codes, _ = self.engine.predict_from_values(self.decision_values, with_probabilities=False)
        return float(
            np.average(predicted_codes != codes, weights=weights * solution.class_weights[codes] + 1e-300)
        )


def _shuffle_indices(indices: Ints) -> Ints:
    """Return `indices` in a random order that depends only on their number."""
    return indices[np.random.default_rng(0).permutation(len(indices))]


def _compute_ranking_loss(negative: Any, positive: Any) -> float:
    """Return 1 - ROC AUC, from the decision values of the `negative` and the `positive` samples."""
    ordered = np.sort(negative)
    n_below = (ordered.searchsorted(positive, "left") + ordered.searchsorted(positive, "right")) / 2
    return float(1 - n_below.mean() / len(negative))


def compute_max_held_out(engine: Engine, config: ValidationConfig) -> int:
    """Return the number of held-out samples whose decision values fit in the size of the kernel cache."""
    return max(
        int(engine.settings.kernel_cache_bytes / (8 * max(engine.solution.n_problems, 1))),
        config.min_held_out_samples,
    )


def get_held_out_count(settings: Settings, n_samples: int, config: EnsembleConfig) -> int:
    """Return how many of `n_samples` samples are worth holding out."""
    if settings.is_classifier and n_samples <= config.max_rbf_samples:
        return config.validation.classifier_held_out_samples
    return config.validation.sufficient_held_out_samples


def cross_validate(
    engine: Engine, config: ValidationConfig, is_table: bool, n_held_out: int
) -> Iterator[HeldOutPredictions]:
    """Yield the held-out predictions of each fold, or only of the first if it has `n_held_out` samples.

    A large window is subsampled at regular intervals, so that samples of every age are used. A fold has
    blocks of consecutive samples, unless `is_table`: a sorted table's blocks would not be representative.
    """
    snapshot = engine.take_snapshot()
    n_samples = len(snapshot.arrival)
    is_used = np.arange(n_samples)[::-1] % math.ceil(n_samples / config.max_samples) == 0
    fold_indices = assign_blocked_folds(n_samples, config.n_folds)
    if is_table:
        fold_indices = np.random.default_rng(1).permutation(fold_indices)
    loose_settings = dataclasses.replace(engine.settings, tol=config.tol, max_age=math.inf)
    scored_fraction = config.n_folds * compute_max_held_out(engine, config) / is_used.sum()
    is_scored = is_used & (np.random.default_rng(0).random(n_samples) < scored_fraction)
    needs_one_fold = n_samples >= config.n_folds * n_held_out and not engine.settings.balanced
    folds = [
        Fold(
            is_used & (fold_indices != index),
            _shuffle_indices(np.flatnonzero(is_scored & (fold_indices == index))),
        )
        for index in range(1 if needs_one_fold else config.n_folds)
    ]
    predictions = cross_val_decision_values(engine, folds, snapshot=snapshot, settings=loose_settings)
    for fold, (clone, rows, values) in zip(folds, predictions, strict=True):
        yield HeldOutPredictions(clone, rows, values, snapshot.arrival[fold.test_indices].astype(np.int64))
