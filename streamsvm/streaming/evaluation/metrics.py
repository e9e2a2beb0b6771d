"""Running metrics of a model and of its baselines, and the selection of a metric for a stream."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from streamsvm.core import Floats, Ints
from streamsvm.errors import InvalidSampleError
from streamsvm.io.typed_json import decode_value, encode_value
from streamsvm.preprocessing.labels import MAX_CLASSES

_BINS_PER_LOG_ODDS_UNIT = 256  # Rows in the same bin count as tied.
# The bins extend past a probability of 1e-9, the minimum that this library's models return.
_CENTER_BIN = 21 * _BINS_PER_LOG_ODDS_UNIT
_N_BINS = 2 * _CENTER_BIN + 1
MIN_PROBABILITY = 1e-15  # As in River's LogLoss.
_LOSS_UNIT = 2.0**-32  # Losses are summed as integer multiples, so the sum is independent of the flushes.
_MAX_BUFFERED_ROWS = 4096

_MAX_BALANCED_CLASS_RATIO = 4  # Above this ratio of class counts, a stream is imbalanced.

_INITIAL_BASELINE = (0.0, 0.0, 0)
_MAX_BASELINE_SERIES = 50_000  # Bounds the state of a stream whose keys keep changing.

DEFAULT_METRICS = {"classification": "accuracy", "regression": "mae"}


class RunningMetrics(Protocol):
    """The running metrics of a classifier or a regressor, and those of its baselines.

    Attributes
    ----------
    n_scored
        The number of rows that the metrics are computed from.
    """

    n_scored: int

    def check_target(self, y: Any) -> None:
        """Raise ValueError if `y` is not a valid target for these metrics."""

    def update(self, y: Any, prediction: Any) -> None:
        """Add a row's target `y` and its `prediction`, which is None if the model had none."""

    def rebuild_state(self, targets: Sequence[Any], /) -> None:
        """Remove all that depends on individual rows, and initialize the baselines from `targets`."""

    def get_summary(self) -> dict[str, Any]:
        """Return the metrics by name. A metric that no row has contributed to is None."""

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build the metrics from the `state` that `to_state` returned."""


@dataclass(slots=True)
class ClassificationMetrics:
    """Running accuracy and recall. As in River, a row is scored only if the model has a prediction for it.

    The no-change baseline predicts the previous label, and the majority baseline the most frequent so far.
    """

    n_scored: int = 0
    n_no_change_correct: int = 0
    n_majority_correct: int = 0
    last_label: Any = None
    majority_label: Any = None
    # For each label, the number of rows seen, scored and predicted correctly.
    class_counts: dict[Any, list[int]] = field(default_factory=dict)
    n_earlier_correct: int = 0  # Correct predictions from before `class_counts` was last rebuilt.

    def check_target(self, y: Any) -> None:
        try:
            is_new_class = y not in self.class_counts
        except TypeError as error:
            raise InvalidSampleError(f"a label must be hashable: {error}") from None
        if is_new_class and len(self.class_counts) == MAX_CLASSES:
            raise InvalidSampleError(
                f"the label {y!r} is one class over the limit of {MAX_CLASSES}; "
                "a continuous target needs a regressor"
            )

    def update(self, y: Any, prediction: Any) -> None:
        classes = self.class_counts
        if (counts := classes.get(y)) is None:
            counts = classes[y] = [0, 0, 0]
        counts[0] += 1
        is_majority = y == self.majority_label
        if prediction is not None:
            self.n_scored += 1
            counts[1] += 1
            if prediction == y:
                counts[2] += 1
            if y == self.last_label:
                self.n_no_change_correct += 1
            if is_majority:
                self.n_majority_correct += 1
        self.last_label = y
        if not is_majority and (self.majority_label is None or counts[0] > classes[self.majority_label][0]):
            self.majority_label = y

    def rebuild_state(self, labels: Sequence[Any]) -> None:
        """Reset the per-class counts and the baselines from `labels`. The accuracy totals are unchanged."""
        self.n_earlier_correct = self._count_correct()
        counts = Counter(labels)
        self.class_counts = {label: [count, 0, 0] for label, count in counts.items()}
        self.last_label = labels[-1] if labels else None
        self.majority_label = max(counts, key=counts.__getitem__, default=None)

    def _count_correct(self) -> int:
        return self.n_earlier_correct + sum(n_correct for _, _, n_correct in self.class_counts.values())

    def get_summary(self) -> dict[str, Any]:
        sorted_counts = sorted(self.class_counts.items(), key=lambda item: str(item[0]))
        return {
            "accuracy": compute_ratio(self._count_correct(), self.n_scored),
            "no_change_accuracy": compute_ratio(self.n_no_change_correct, self.n_scored),
            "majority_accuracy": compute_ratio(self.n_majority_correct, self.n_scored),
            "recall": {
                str(label): compute_ratio(n_correct, n_scored)
                for label, (_, n_scored, n_correct) in sorted_counts
            },
        }

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        return {
            "scored": self.n_scored,
            "no_change_hits": self.n_no_change_correct,
            "majority_hits": self.n_majority_correct,
            "last": self.last_label,
            "majority": self.majority_label,
            # Pairs, because the keys of a JSON object would turn every label into a string.
            "classes": [[label, list(counts)] for label, counts in self.class_counts.items()],
            "earlier_hits": self.n_earlier_correct,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build the metrics from the `state` that `to_state` returned."""
        return cls(
            n_scored=state["scored"],
            n_no_change_correct=state["no_change_hits"],
            n_majority_correct=state["majority_hits"],
            last_label=_decode_label(state["last"]),
            majority_label=_decode_label(state["majority"]),
            class_counts={_decode_label(label): list(counts) for label, counts in state["classes"]},
            n_earlier_correct=state["earlier_hits"],
        )


@dataclass(slots=True)
class RegressionMetrics:
    """Running mean absolute error of a model, and of the no-change and running-mean baselines."""

    n_scored: int = 0
    error_sum: float = 0.0
    no_change_error_sum: float = 0.0
    mean_baseline_error_sum: float = 0.0
    last_target: float = 0.0
    target_mean: float = 0.0
    n_earlier_targets: int = 0  # Targets that are included in `target_mean` but not in `n_scored`.
    # With several series: the last target, the mean and the count of each key, least recently used first.
    series_baselines: dict[tuple[str, ...], tuple[float, float, int]] = field(default_factory=dict)

    def check_target(self, y: Any) -> None:
        if isinstance(y, str):
            raise InvalidSampleError(f"a regressor needs a number as its target, not {y!r}")

    def update(self, y: float, prediction: float | None) -> None:
        if prediction is None:
            return
        self.n_scored += 1
        self.error_sum += abs(y - prediction)
        self.no_change_error_sum += abs(y - self.last_target)
        self.mean_baseline_error_sum += abs(y - self.target_mean)
        self.last_target = y
        self.target_mean += (y - self.target_mean) / (self.n_earlier_targets + self.n_scored)

    def update_series(self, key: tuple[str, ...], y: float, prediction: float) -> None:
        """Add a row of the series `key`, whose baselines use only that series' targets."""
        last_target, mean, _ = self.series_baselines.get(key, _INITIAL_BASELINE)
        self.n_scored += 1
        self.error_sum += abs(y - prediction)
        self.no_change_error_sum += abs(y - last_target)
        self.mean_baseline_error_sum += abs(y - mean)
        self.record_series_target(key, y)

    def record_series_target(self, key: tuple[str, ...], y: float) -> None:
        """Update the baselines of the series `key` with its next target `y`, without scoring them."""
        baselines = self.series_baselines
        _, mean, count = baselines.pop(key, _INITIAL_BASELINE)
        baselines[key] = float(y), mean + (float(y) - mean) / (count + 1), count + 1
        if len(baselines) > _MAX_BASELINE_SERIES:
            del baselines[next(iter(baselines))]

    def rebuild_state(self, targets: Sequence[float]) -> None:
        """Reset the error sums, which could reveal an erased target, and base the baselines on `targets`."""
        self.n_scored = 0
        self.error_sum = 0.0
        self.no_change_error_sum = 0.0
        self.mean_baseline_error_sum = 0.0
        self.last_target = targets[-1] if targets else 0.0
        self.target_mean = math.fsum(targets) / len(targets) if targets else 0.0
        self.n_earlier_targets = len(targets)
        self.series_baselines = {}

    def get_summary(self) -> dict[str, Any]:
        return {
            "mae": compute_ratio(self.error_sum, self.n_scored),
            "no_change_mae": compute_ratio(self.no_change_error_sum, self.n_scored),
            "mean_mae": compute_ratio(self.mean_baseline_error_sum, self.n_scored),
        }

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        series = [[list(key), *baseline] for key, baseline in self.series_baselines.items()]
        return {
            "scored": self.n_scored,
            "error": self.error_sum,
            "no_change_error": self.no_change_error_sum,
            "mean_error": self.mean_baseline_error_sum,
            "last": self.last_target,
            "mean": self.target_mean,
            "earlier_targets": self.n_earlier_targets,
            **({"series": series} if series else {}),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build the metrics from the `state` that `to_state` returned."""
        return cls(
            n_scored=state["scored"],
            error_sum=state["error"],
            no_change_error_sum=state["no_change_error"],
            mean_baseline_error_sum=state["mean_error"],
            last_target=state["last"],
            target_mean=state["mean"],
            n_earlier_targets=state["earlier_targets"],
            series_baselines={
                tuple(key): (last_target, mean, count)
                for key, last_target, mean, count in state.get("series", ())
            },
        )


def compute_ratio(numerator: float, denominator: float) -> float | None:
    """Return `numerator / denominator`, or None if `denominator` is 0."""
    return float(numerator / denominator) if denominator else None


def _decode_label(value: Any) -> Any:
    """Convert a list back to the tuple label that JSON stored it for. A list cannot itself be a label."""
    return tuple(map(_decode_label, value)) if isinstance(value, list) else value


class BinnedAUC:
    """ROC AUC, PR AUC and log loss of a binary classifier, in bounded memory.

    Each class has a histogram of the log-odds that the model assigned to that class on its rows. Reversing
    one histogram puts it on the other's scale, so the positive class can be selected afterwards.

    Examples
    --------
    >>> binned_auc = BinnedAUC()
    >>> for label, probability in [("ok", 0.9), ("ok", 0.6), ("fraud", 0.3), ("fraud", 0.8)]:
    ...     binned_auc.add_row(label, probability)
    >>> binned_auc.get_summary(positive="fraud")["roc_auc"]
    0.75
    """

    def __init__(self) -> None:
        self._histograms: dict[Any, Ints] = defaultdict(_make_empty_histogram)
        self._buffers: dict[Any, list[float]] = defaultdict(list)
        self._log_loss_sum = 0

    def add_row(self, label: Any, probability: float) -> None:
        """Add a row whose true class is `label`, with the `probability` that the model gave that class."""
        buffer = self._buffers[label]
        buffer.append(probability)
        if len(buffer) == _MAX_BUFFERED_ROWS:
            self._flush_buffers()

    def _flush_buffers(self) -> None:
        """Move the buffered probabilities into the histograms and the log loss."""
        for label, buffer in self._buffers.items():
            probabilities = np.nan_to_num(buffer, nan=0.5).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
            logarithms = np.log(probabilities)
            bin_offsets = np.rint(_BINS_PER_LOG_ODDS_UNIT * (logarithms - np.log1p(-probabilities))).astype(
                np.int64
            )
            self._histograms[label] += np.bincount(
                bin_offsets.clip(-_CENTER_BIN, _CENTER_BIN) + _CENTER_BIN, minlength=_N_BINS
            )
            self._log_loss_sum -= int(np.rint(logarithms / _LOSS_UNIT).sum())
        self._buffers.clear()

    def get_summary(self, positive: Any) -> dict[str, float | None]:
        """Return "roc_auc", "pr_auc" (average precision) and "log_loss" for the class `positive`.

        Both areas are None until each class has a row.
        """
        self._flush_buffers()
        count = sum(int(histogram.sum()) for histogram in self._histograms.values())
        areas: dict[str, float | None] = {"roc_auc": None, "pr_auc": None}
        if len(self._histograms) == 2 and positive in self._histograms:
            (negatives,) = (histogram for label, histogram in self._histograms.items() if label != positive)
            areas |= compute_areas(self._histograms[positive][::-1], negatives)
        return areas | {"log_loss": self._log_loss_sum * _LOSS_UNIT / count if count else None}

    def sample_scores(self, positive: Any, max_count: int) -> list[float]:
        """Return up to `max_count` evenly spaced quantiles of the probability of `positive`, shuffled."""
        self._flush_buffers()
        counts = _make_empty_histogram()
        for label, histogram in self._histograms.items():
            counts += histogram if label == positive else histogram[::-1]
        size = min(int(counts.sum()), max_count)
        ranks = (np.random.default_rng(0).permutation(size) + 0.5) * counts.sum() / max(size, 1)
        log_odds = (np.searchsorted(counts.cumsum(), ranks) - _CENTER_BIN) / _BINS_PER_LOG_ODDS_UNIT
        scores: list[float] = (1 / (1 + np.exp(-log_odds))).tolist()
        return scores

    @classmethod
    def merge_histograms(cls, instances: Iterable[BinnedAUC]) -> Self:
        """Return a new instance that contains the rows of all `instances`."""
        merged = cls()
        for instance in instances:
            instance._flush_buffers()
            merged._log_loss_sum += instance._log_loss_sum
            for label, histogram in instance._histograms.items():
                merged._histograms[label] += histogram
        return merged

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        self._flush_buffers()
        histograms = [
            [encode_value(label, "a label"), np.flatnonzero(counts).tolist(), counts[counts > 0].tolist()]
            for label, counts in self._histograms.items()
        ]
        return {"loss": self._log_loss_sum, "histograms": histograms}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build the histograms from the `state` that `to_state` returned."""
        instance = cls()
        instance._log_loss_sum = state["loss"]
        for label, bins, counts in state["histograms"]:
            instance._histograms[decode_value(label)][bins] = counts
        return instance


def _make_empty_histogram() -> Ints:
    return np.zeros(_N_BINS, dtype=np.int64)


def compute_areas(positives: Ints | Floats, negatives: Ints | Floats) -> dict[str, float]:
    """Compute ROC AUC and PR AUC from the row counts of each class by bin, in order of decreasing score."""
    true_positives = positives.cumsum(dtype=float)
    false_positives = negatives.cumsum(dtype=float)
    precisions = true_positives / np.maximum(true_positives + false_positives, 1)
    return {
        "roc_auc": float(
            negatives @ (true_positives - positives / 2) / (true_positives[-1] * false_positives[-1])
        ),
        "pr_auc": float(positives @ precisions / true_positives[-1]),
    }


class MetricSpec(NamedTuple):
    """The display title and the properties of a metric."""

    title: str
    task: str
    is_fraction: bool = False
    is_binary_only: bool = False
    is_row_mean: bool = False  # Only a mean over rows can be computed for one chunk from running totals.


METRICS = {
    "accuracy": MetricSpec("accuracy", "classification", is_fraction=True, is_row_mean=True),
    "balanced_accuracy": MetricSpec("balanced accuracy", "classification", is_fraction=True),
    "precision": MetricSpec("precision", "classification", is_fraction=True, is_binary_only=True),
    "f1": MetricSpec("F1", "classification", is_binary_only=True),
    "roc_auc": MetricSpec("ROC AUC", "classification", is_binary_only=True),
    "pr_auc": MetricSpec("PR AUC", "classification", is_binary_only=True),
    "log_loss": MetricSpec("log loss", "classification", is_binary_only=True),
    "mae": MetricSpec("MAE", "regression", is_row_mean=True),
}


def list_applicable_metrics(task: str, n_classes: int) -> list[str]:
    """Return the names of the metrics that are defined for `task` with `n_classes` classes."""
    return [
        name
        for name, metric in METRICS.items()
        if metric.task == task and (n_classes == 2 or not metric.is_binary_only)
    ]


def select_metric(task: str, counts: Counter[Any], name: str | None = None) -> str:
    """Validate the metric `name`, or select a metric from the class `counts` if `name` is None.

    Accuracy is not selected for imbalanced classes, where ignoring the minority class scores highly.

    >>> select_metric("classification", Counter(ok=99, fraud=1))
    'pr_auc'
    """
    allowed = list_applicable_metrics(task, len(counts))
    if name is not None:
        if name not in allowed:
            subject = f"{len(counts):,} classes" if task == "classification" else "regression"
            raise ValueError(f"the metrics for {subject} are {', '.join(allowed)}, not {name!r}")
        return name
    if task == "classification" and max(counts.values()) > _MAX_BALANCED_CLASS_RATIO * min(counts.values()):
        return "pr_auc" if len(counts) == 2 else "balanced_accuracy"
    return DEFAULT_METRICS[task]


def get_metric_value(summary: Mapping[str, Any], name: str) -> float | None:
    """Return the value of the metric `name` from an evaluator's `summary`."""
    if name != "balanced_accuracy":
        return summary.get(name)
    recalls = [recall for recall in summary["recall"].values() if recall is not None]
    return fmean(recalls) if recalls else None
