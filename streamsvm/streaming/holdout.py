"""Holdout evaluation: the split of a batch of rows, and the scores of a model on the held-out part."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy

from streamsvm.io.read.diagnostics import format_names, quote_value
from streamsvm.io.read.rows import Row
from streamsvm.streaming.evaluation.alerts import QuantileAlerter
from streamsvm.streaming.evaluation.classification import format_label, select_positive_class
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.evaluation.metrics import BinnedAUC, ClassificationMetrics, RegressionMetrics
from streamsvm.streaming.evaluation.outputs import INTERVAL_COVERAGE, RegressionOutput
from streamsvm.streaming.introspection import get_model_keys, is_forecaster
from streamsvm.streaming.model_selection import get_model_task
from streamsvm.streaming.time_order import group_row_indices

SplitMethod = Literal["random", "stratified", "last rows", "none"]

MIN_SPLIT_ROWS = 10

_MAX_HELD_OUT_STEPS = 1000  # A forecaster learns its held-out rows one by one, which is slow.
_MIN_INTERVAL_ERRORS = 10


class HoldoutSplit(NamedTuple):
    """The rows to train on, in their original order, and the rows to score."""

    method: SplitMethod
    training_rows: Sequence[Row]
    held_out_rows: Sequence[Row]


def split_rows(model: Any, rows: Sequence[Row], fraction: float, seed: int) -> HoldoutSplit:
    """Hold out about `fraction` of `rows`.

    Parameters
    ----------
    model
        The model, whose task determines the method.
    rows
        The result of `select_training_rows`, in time order if the rows have times. A row with weight 0 is
        held out only as a step of a series.
    fraction
        At least 0 and less than 1.
    seed
        The seed of a random split.

    Returns
    -------
    HoldoutSplit
        The last rows of each series, or of rows with times, and otherwise random rows. A classifier's random
        rows are stratified, and each class retains a training row. The method is "none" if `fraction` is 0,
        or if there are too few rows.
    """
    task = get_model_task(model)
    candidates = [
        index
        for index, (_, y, keywords, _) in enumerate(rows)
        if keywords.get("w") != 0 and (y is not None or task == "detection")
    ]
    if not fraction or len(candidates) < MIN_SPLIT_ROWS:
        return HoldoutSplit("none", rows, [])
    method: SplitMethod
    if is_forecaster(model) or get_model_keys(model):
        method, indices = "last rows", _select_last_steps(model, rows, set(candidates), fraction)
    elif "t" in rows[0][2]:
        method, indices = "last rows", candidates[-_count_held_out_rows(len(candidates), fraction) :]
    else:
        strata = defaultdict(list)
        for index in candidates:
            strata[rows[index][1] if task == "classification" else None].append(index)
        rng = np.random.default_rng(seed)
        method, indices = "stratified" if task == "classification" else "random", []
        for stratum in strata.values():
            indices += rng.permutation(stratum)[: _count_held_out_rows(len(stratum), fraction)].tolist()
        rng.shuffle(indices)  # An alert budget adapts to recent rows, so they must not be grouped by class.
    excluded = set(indices)
    return HoldoutSplit(
        method if indices else "none",
        [row for index, row in enumerate(rows) if index not in excluded],
        [rows[index] for index in indices],
    )


def _select_last_steps(model: Any, rows: Sequence[Row], candidates: set[int], fraction: float) -> list[int]:
    """Return the sorted indices of each series' last rows, which include `fraction` of its `candidates`."""
    series = group_row_indices(rows, get_model_keys(model))
    max_count = max(_MAX_HELD_OUT_STEPS // len(series), 1) if is_forecaster(model) else len(rows)
    held_out_indices = []
    for indices in series:
        scored_indices = [index for index in indices if index in candidates]
        if len(scored_indices) > 1:
            start = scored_indices[-min(_count_held_out_rows(len(scored_indices), fraction), max_count)]
            held_out_indices += [index for index in indices if index >= start]
    return sorted(held_out_indices)


def _count_held_out_rows(row_count: int, fraction: float) -> int:
    """Return `fraction` of `row_count`, leaving at least one row to train on and, if possible, to score."""
    return min(max(round(fraction * row_count), 1), row_count - 1)


def check_class_counts(rows: Sequence[Row]) -> list[str]:
    """Return a warning if `rows` have only one class, or a class that is too rare to be evaluated."""
    counts = Counter(y for _, y, *_ in rows)
    if len(counts) == 1:
        return [f"every label is {quote_value(rows[0][1])}, so the model predicts only that class"]
    if labels := [format_label(label) for label, count in counts.items() if count == 1]:
        return [f"a class with one row cannot be both learned and scored: {format_names(labels)}"]
    return []


def score_holdout(
    evaluator: PrequentialEvaluator, split: HoldoutSplit, rows: Iterable[Row]
) -> dict[str, Any]:
    """Score a model and its baselines on held-out rows.

    A forecaster predicts each row one step ahead and then learns it. Other models are unchanged.

    Parameters
    ----------
    evaluator
        The evaluator of a model that has learned `split.training_rows`. It gets these metrics, and
        intervals that fit the held-out errors.
    split
        The split.
    rows
        An iterable over `split.held_out_rows`, such as a progress bar.

    Returns
    -------
    dict
        The metrics by name, as in `PrequentialEvaluator.get_summary`.
    """
    metrics = evaluator.metrics
    if isinstance(metrics, QuantileAlerter):
        return _score_detector(evaluator, metrics, rows)
    training_targets = [y for _, y, *_ in split.training_rows if y is not None]
    evaluator.rebuild_baselines([x for x, y, *_ in split.training_rows if y is not None], training_targets)
    errors = []
    if is_forecaster(evaluator.model):
        evaluator.process_rows(rows)
    else:
        for x, y, *_ in rows:
            output = evaluator.predict_row(x)
            metrics.update(y, output[0])
            evaluator.task_output.update(y, output)
            if evaluator.task == "regression":
                errors.append(abs(y - output[0]))
        _set_constant_baseline(metrics, training_targets, [y for _, y, *_ in split.held_out_rows])

    scores = metrics.get_summary() | evaluator.task_output.get_summary(metrics)
    if errors and isinstance(evaluator.task_output, RegressionOutput):
        # The coverage is that of an adaptive interval, but the interval is constant until the model learns.
        del scores["interval_coverage"]
        evaluator.task_output.reset_metrics()
        if len(errors) >= _MIN_INTERVAL_ERRORS:
            # Split conformal prediction: the k-th smallest of n errors covers k / (n + 1) of new rows.
            evaluator.task_output.set_half_width(
                float(np.quantile(errors, INTERVAL_COVERAGE, method="weibull"))
            )
    if split.method != "last rows":  # Random rows have no previous target.
        scores = {name: value for name, value in scores.items() if not name.startswith("no_change_")}
    return scores


def _set_constant_baseline(metrics: Any, training_targets: Sequence[Any], targets: Sequence[Any]) -> None:
    """Score the majority or the mean of `training_targets` on `targets`, in place of the running baseline."""
    if isinstance(metrics, ClassificationMetrics):
        metrics.n_majority_correct = targets.count(Counter(training_targets).most_common(1)[0][0])
    elif isinstance(metrics, RegressionMetrics):
        mean = fmean(training_targets)
        metrics.mean_baseline_error_sum = sum(abs(y - mean) for y in targets)


def _score_detector(
    evaluator: PrequentialEvaluator, alerter: QuantileAlerter, rows: Iterable[Row]
) -> dict[str, Any]:
    """Return the alerts at a constant threshold and, if `rows` have two classes, the ranking metrics."""
    results = [(y, evaluator.predict_row(x)) for x, y, *_ in rows]
    alert_count = sum(result.is_alert for _, result in results)
    scores = {"alerts": alert_count, "alert_rate": alert_count / len(results)}
    if alerter.is_warming_up:
        scores = dict.fromkeys(scores)
    labelled = [(y, result.score) for y, result in results if y is not None]
    counts = Counter(y for y, _ in labelled)
    if (positive := select_positive_class(counts)) is None:
        return scores
    binned_auc = BinnedAUC()
    # Both areas depend only on the order of the scores, so their ranks can serve as probabilities.
    ranks = scipy.stats.rankdata([score for _, score in labelled]) / (len(labelled) + 1)
    for (y, _), rank in zip(labelled, ranks, strict=True):
        binned_auc.add_row(y, rank if y == positive else 1 - rank)
    areas = binned_auc.get_summary(positive)
    return scores | {
        "positive": positive,
        "roc_auc": areas["roc_auc"],
        "pr_auc": areas["pr_auc"],
        "random_pr_auc": counts[positive] / len(labelled),
    }
