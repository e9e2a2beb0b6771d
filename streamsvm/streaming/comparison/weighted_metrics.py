"""The metrics of recorded predictions under integer row weights, as a bootstrap needs them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import Floats
from streamsvm.streaming.evaluation.classification import compute_binary_metrics
from streamsvm.streaming.evaluation.metrics import (
    MIN_PROBABILITY,
    BinnedAUC,
    ClassificationMetrics,
    compute_areas,
    compute_ratio,
    get_metric_value,
)

RANKING_METRICS = ("roc_auc", "pr_auc")


class Prediction(NamedTuple):
    """A predicted class or number, and the positive class's probability or the anomaly score."""

    value: Any
    score: float = 0.0


class WeightedMetrics:
    """Computes the metrics of one model's `predictions` of `targets`.

    Parameters
    ----------
    targets, predictions
        One item for each row.
    is_regression
        Whether the targets are numbers, and not classes.
    positive
        The positive class, or None unless there are two classes.
    """

    def __init__(
        self, targets: Sequence[Any], predictions: Sequence[Prediction], is_regression: bool, positive: Any
    ) -> None:
        self.row_count = len(targets)
        self._positive = positive
        values, scores = zip(*predictions, strict=True)
        if is_regression:
            self._losses = np.abs(np.array(targets, dtype=float) - np.array(values, dtype=float))
            return
        self._class_indices = {label: index for index, label in enumerate(dict.fromkeys(targets))}
        self._target_indices = np.array([self._class_indices[y] for y in targets])
        self._is_correct = np.array([y == value for y, value in zip(targets, values, strict=True)])
        self._is_positive = self._target_indices == self._class_indices.get(positive, -1)
        score_array = np.array(scores, dtype=float)
        self._score_ranks = np.unique(-score_array, return_inverse=True)[1]
        probabilities = np.where(self._is_positive, score_array, 1 - score_array)
        self._losses = -np.log(probabilities.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))

    def compute_metric(self, name: str, weights: Floats) -> float | None:
        """Return the metric `name` with each row counted `weights` times, or None if it is undefined."""
        if name in ("mae", "log_loss"):
            return compute_ratio(float(self._losses @ weights), weights.sum())
        if name in RANKING_METRICS:
            positives = np.bincount(self._score_ranks, weights * self._is_positive)
            negatives = np.bincount(self._score_ranks, weights * ~self._is_positive)
            return compute_areas(positives, negatives)[name] if positives.any() and negatives.any() else None
        return get_metric_value(self.compute_class_summary(weights), name)

    def compute_class_summary(self, weights: Floats) -> dict[str, Any]:
        """Return the accuracy, the recall by class, the precision and F1, with the row `weights`."""
        totals = np.bincount(self._target_indices, weights).astype(int).tolist()
        correct_totals = np.bincount(self._target_indices, weights * self._is_correct).astype(int).tolist()
        counts = {
            label: [totals[index], totals[index], correct_totals[index]]
            for label, index in self._class_indices.items()
        }
        summary = ClassificationMetrics(n_scored=sum(totals), class_counts=counts).get_summary()
        return summary | compute_binary_metrics(BinnedAUC(), counts, self._positive)
