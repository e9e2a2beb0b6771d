"""Compare an online model with batch models that are refitted on a schedule."""

import importlib.util
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from streamsvm.core import Floats, get_time_excluding_compilation
from streamsvm.io.read.rows import Row
from streamsvm.models.base import Model
from streamsvm.streaming.comparison.batch_models import (
    BatchLightGBM,
    BatchModel,
    BatchSVM,
    convert_reply_fields,
    import_lightgbm,
)
from streamsvm.streaming.comparison.bootstrap import compute_bootstrap_interval, select_block_length
from streamsvm.streaming.comparison.inputs import (
    DEFAULT_ROW_LIMIT,
    count_warm_up_rows,
    infer_row_task,
    read_rows,
    select_common_positive_class,
)
from streamsvm.streaming.comparison.models import build_dummy_baselines
from streamsvm.streaming.comparison.refit_result import (
    BATCH_REFIT_NAME,
    LIGHTGBM_NAME,
    RefitComparison,
    ScoreDifference,
)
from streamsvm.streaming.comparison.result import ModelCategory, Outcome, summarize_latencies
from streamsvm.streaming.comparison.schedule import RefitInterval, build_schedule, parse_refit_interval
from streamsvm.streaming.comparison.weighted_metrics import RANKING_METRICS, Prediction, WeightedMetrics
from streamsvm.streaming.evaluation.evaluator import (
    CurvePoints,
    PrequentialEvaluator,
    RejectCallback,
    enumerate_rows,
)
from streamsvm.streaming.evaluation.metrics import METRICS, list_applicable_metrics, select_metric
from streamsvm.streaming.introspection import get_model_keys, get_model_name, is_forecaster
from streamsvm.streaming.model_selection import TaskType, build_model, get_model_task
from streamsvm.streaming.time_order import StepTracker

ProgressCallback = Callable[[Sequence[Any]], Iterable[Any]]

_MIN_SCORED_ROWS = 10
_CURVE_POINT_COUNT = 20
_MIN_GROUPED_LABEL_ACCURACY = 0.75  # Below this, chance can put the previous label ahead of a weak model.


def compare_refits(
    stream: Iterable[Any],
    model: Any = None,
    *,
    refit_every: RefitInterval | str | None = None,
    label_delay: int = 0,
    lightgbm: bool | None = None,
    limit: int = DEFAULT_ROW_LIMIT,
    metric: str | None = None,
    positive: Any = None,
) -> RefitComparison:
    """Test whether a model that learns online scores differently from periodic batch refits.

    Parameters
    ----------
    stream
        Pairs `(x, y)`, or triples that add the keywords of `learn_one`, as River's data sets yield.
    model
        Any streamsvm model. It is cloned. The default is `AutoSVC` or `AutoSVR`, depending on the targets.
    refit_every
        A number of rows, a `timedelta`, "nightly", or a duration such as "6h", "7d" or "2w". The default is
        nightly if the rows have times, and is lengthened so that there are at most 30 fits.
    label_delay
        The number of further rows that every model predicts before a row's label is available.
    lightgbm
        Whether to refit LightGBM too. By default it is included if installed, unless `model` is a detector.
    limit
        The maximum number of rows to read. They are held in memory.
    metric, positive
        As for `compare`. A detector has the metrics "roc_auc", which is its default, and "pr_auc".

    Returns
    -------
    RefitComparison
        The differences in score with their confidence intervals, and each model's scores and costs.

    Raises
    ------
    ValueError
        If `stream` has too few labelled rows, or an argument does not apply to it.
    ModuleNotFoundError
        If `lightgbm` is True and LightGBM is not installed.
    """
    return compare_refit_rows(
        enumerate_rows(stream),
        model,
        refit_every=refit_every,
        label_delay=label_delay,
        lightgbm=lightgbm,
        limit=limit,
        metric=metric,
        positive=positive,
    )


def compare_refit_rows(
    source: Iterable[Row],
    template: Any,
    *,
    refit_every: RefitInterval | str | None = None,
    label_delay: int = 0,
    lightgbm: bool | None = None,
    limit: int = DEFAULT_ROW_LIMIT,
    metric: str | None = None,
    positive: Any = None,
    reject: RejectCallback | None = None,
    progress: ProgressCallback = iter,
) -> RefitComparison:
    """Run `compare_refits` on the rows of a reader.

    Parameters
    ----------
    source
        The rows.
    template
        The `model` of `compare_refits`.
    refit_every, label_delay, lightgbm, limit, metric, positive
        As for `compare_refits`.
    reject
        Called with the line number and the error of each row that the online model rejects. No model is
        trained or scored on such a row. If None, the error is raised.
    progress
        Wraps each model's pass over the rows, for example in a progress bar.

    Returns
    -------
    RefitComparison
        As for `compare_refits`.
    """
    if not isinstance(label_delay, Integral) or label_delay < 0:
        raise ValueError(f"label_delay must be a non-negative integer, not {label_delay!r}")
    interval = None if refit_every is None else parse_refit_interval(refit_every)
    if lightgbm:
        import_lightgbm()
    rows, is_truncated = read_rows(source, limit)
    if template is None:
        template = build_model("autosvr" if infer_row_task(rows) == "regression" else "autosvc", {})
    if not isinstance(template, Model):
        raise TypeError(f"model must be a streamsvm model, such as AutoSVC, not {type(template).__name__}")
    task = get_model_task(template)
    counts = Counter(y for _, y, _, _ in rows if y is not None)
    metric, metrics = _select_metrics(task, counts, metric)
    positive = select_common_positive_class(task, counts, positive)
    svm_label_delay = 0 if task == "detection" else label_delay

    # Built before any training, so that an invalid label delay or interval fails immediately.
    schedule = build_schedule(rows, _find_first_scored_row(rows, label_delay), interval)
    online_model = template.clone()
    online_run, valid_rows = _run_online(online_model, rows, svm_label_delay, positive, reject, progress)
    if len(valid_rows) < len(rows):
        rows = valid_rows
        schedule = build_schedule(rows, _find_first_scored_row(rows, label_delay), interval)
        if svm_label_delay:  # The rejected rows counted towards the delay, which favoured this model.
            online_model = template.clone()
            online_run, _ = _run_online(online_model, rows, svm_label_delay, positive, None, progress)
    start = schedule.indices[0]

    name = get_model_name(template)
    warnings: list[str] = []
    svm_fits = _count_training_rows(online_model, rows, schedule.indices, svm_label_delay)
    batch_svm = BatchSVM(template, rows, positive)
    batch_runs = {BATCH_REFIT_NAME: _run_refits(batch_svm, rows, svm_fits, progress)}
    if lightgbm or (lightgbm is None and task != "detection" and importlib.util.find_spec("lightgbm")):
        try:
            text_types = {key: "text" for key, usage in online_model.columns.items() if "text" in usage}
            feature_types: Any = text_types | dict(template.kinds or {})
            booster = BatchLightGBM(rows, feature_types, task == "regression", positive, template.window)
            fits = _count_training_rows(online_model, rows, schedule.indices, label_delay)
            batch_runs[LIGHTGBM_NAME] = _run_refits(booster, rows, fits, progress)
        except Exception as error:
            if lightgbm:
                raise
            warnings.append(f"{LIGHTGBM_NAME} is left out after {type(error).__name__}: {error}")
    runs = {name: online_run, **batch_runs}
    if task != "detection":
        for dummy_name, dummy in build_dummy_baselines(task, get_model_keys(template)).items():
            runs[dummy_name], _ = _run_online(dummy, rows, label_delay, positive, None, iter)

    scorer = _Scorer(rows, start, task, positive, metric)
    mean_interval = round((len(rows) - start) / len(schedule.indices))
    # The errors of one fit are correlated, so a block should span the rows that the fit predicts.
    block_length = select_block_length(len(scorer.indices), len(scorer.indices) // len(schedule.indices))
    svms = {name: online_model, BATCH_REFIT_NAME: batch_svm.model}
    outcomes = {key: scorer.build_outcome(key, run, metrics, svms.get(key)) for key, run in runs.items()}
    if task == "classification":
        warnings += _check_no_change_score(outcomes[name], outcomes["no change"])
    return RefitComparison(
        model=name,
        params=template._get_params(),
        task=task,
        metric=metric,
        positive=positive,
        rows=len(rows),
        is_cut_short=is_truncated,
        warm_up=start,
        update_every=mean_interval,
        outcomes=outcomes,
        warnings=warnings,
        differences={
            key: scorer.compute_difference(key, online_run, run, block_length)
            for key, run in batch_runs.items()
        },
        seconds={key: float(run.latencies[start:].sum()) for key, run in runs.items()},
        schedule=schedule,
        label_delay=label_delay,
        block_length=block_length,
    )


def _select_metrics(task: TaskType, counts: Counter[Any], name: str | None) -> tuple[str, Sequence[str]]:
    """Return the primary metric, which is `name` unless that is None, and all metrics that apply."""
    if task != "detection":
        return select_metric(task, counts, name), list_applicable_metrics(task, len(counts))
    if len(counts) != 2:
        raise ValueError(
            f"a detector is scored on a target with 2 classes, normal and anomalous, not {len(counts):,}"
        )
    if name not in (None, *RANKING_METRICS):
        raise ValueError(f"the metrics for a detector are {', '.join(RANKING_METRICS)}, not {name!r}")
    return name or RANKING_METRICS[0], RANKING_METRICS


def _find_first_scored_row(rows: Sequence[Row], label_delay: int) -> int:
    """Return the index of the first row at which all labels of the warm-up have arrived."""
    labelled_indices = [index for index, row in enumerate(rows) if row[1] is not None]
    warm_up_count = count_warm_up_rows(len(labelled_indices))
    start = (labelled_indices[warm_up_count - 1] + 1 if warm_up_count else len(rows)) + label_delay
    if (scored_count := sum(index >= start for index in labelled_indices)) < _MIN_SCORED_ROWS:
        raise ValueError(
            f"compare needs {_MIN_SCORED_ROWS} valid rows to score, but only {scored_count} of "
            f"{len(labelled_indices):,} remain after the warm-up and label_delay={label_delay}"
        )
    return start


def _check_no_change_score(online: Outcome, no_change: Outcome) -> list[str]:
    """Return a warning if the previous label is the better prediction, as in a table sorted by class."""
    online_accuracy, no_change_accuracy = online.scores["accuracy"], no_change.scores["accuracy"]
    if (no_change_accuracy or 0) <= max(online_accuracy or 0, _MIN_GROUPED_LABEL_ACCURACY):
        return []
    return [
        f"repeating the last known label is more accurate than {online.name}, so the rows are grouped by "
        "class, which favours online learning; use their order of arrival and a realistic --label-delay"
    ]


@dataclass(frozen=True)
class _ModelRun:
    """One model's prediction and its latency in seconds for each row, and its final size."""

    predictions: list[Prediction]
    latencies: Floats
    memory_bytes: int


def _run_online(
    model: Any,
    rows: list[Row],
    label_delay: int,
    positive: Any,
    reject: RejectCallback | None,
    progress: ProgressCallback,
) -> tuple[_ModelRun, list[Row]]:
    """Predict and learn `rows` with `model`, and return the run on the valid rows, and those rows."""
    predictions: dict[int, Prediction] = {}
    rejected_indices: set[int] = set()
    latencies = np.zeros(len(rows))

    def iter_timed_rows() -> Iterator[Row]:
        for index, (x, y, keywords, _) in enumerate(progress(rows)):
            start_time = get_time_excluding_compilation()
            yield x, y, keywords, index
            latencies[index] = get_time_excluding_compilation() - start_time

    def record_prediction(row: Row, fields: dict[str, Any]) -> None:
        predictions[row[3]] = convert_reply_fields(fields, positive)

    def record_rejection(index: int, error: Exception) -> None:
        if reject is None:
            raise error
        reject(rows[index][3], error)
        rejected_indices.add(index)

    PrequentialEvaluator(model).process_rows(
        iter_timed_rows(), reject=record_rejection, write=record_prediction, label_delay=label_delay
    )
    indices = [index for index in predictions if index not in rejected_indices]
    run = _ModelRun(
        [predictions[index] for index in indices], latencies[indices], int(model._raw_memory_usage)
    )
    return run, [rows[index] for index in indices]


def _count_training_rows(
    model: Any, rows: list[Row], fit_indices: list[int], label_delay: int
) -> dict[int, int]:
    """Map each of `fit_indices` to the number of first `rows` whose labels have arrived by then.

    If the trained `model` forecasts several series, the rows of the time step being predicted are excluded.
    """
    if not (is_forecaster(model) and (key_features := get_model_keys(model))):
        return {index: index - label_delay for index in fit_indices}
    tracker = StepTracker(model, key_features)
    step_starts = [index for index, row in enumerate(rows) if tracker.add_row(row)]
    # The first step has no earlier rows, so a fit within it keeps those that precede it.
    return {
        index: min(index - label_delay, step_starts[bisect_right(step_starts, index) - 1] or index)
        for index in fit_indices
    }


def _run_refits(
    model: BatchModel, rows: list[Row], row_counts: dict[int, int], progress: ProgressCallback
) -> _ModelRun:
    """Predict `rows`, and refit `model` at each index in `row_counts` to that number of first rows."""
    start = min(row_counts)
    model.fit_rows(row_counts[start])  # Part of the warm-up, so it is not timed.
    predictions = [Prediction(None)] * len(rows)
    latencies = np.zeros(len(rows))
    for index in progress(range(start, len(rows))):
        start_time = get_time_excluding_compilation()
        if index > start and index in row_counts:
            model.fit_rows(row_counts[index])
        predictions[index] = model.predict_row(index)
        latencies[index] = get_time_excluding_compilation() - start_time
    return _ModelRun(predictions, latencies, model.measure_memory())


class _Scorer:
    """Scores runs by the primary `metric` on the labelled `rows` from the index `start` on."""

    def __init__(self, rows: Sequence[Row], start: int, task: TaskType, positive: Any, metric: str) -> None:
        self.indices = [index for index in range(start, len(rows)) if rows[index][1] is not None]
        self._targets = [rows[index][1] for index in self.indices]
        self._unit_weights = np.ones(len(self.indices))
        self._start, self._task, self._positive, self._metric = start, task, positive, metric

    def _build_metrics(self, run: _ModelRun) -> WeightedMetrics:
        predictions = [run.predictions[index] for index in self.indices]
        return WeightedMetrics(self._targets, predictions, self._task == "regression", self._positive)

    def compute_difference(
        self, name: str, online_run: _ModelRun, batch_run: _ModelRun, block_length: int
    ) -> ScoreDifference:
        """Compute the difference from the batch model `name`. Both runs get the same resampled rows."""
        online_metrics, batch_metrics = self._build_metrics(online_run), self._build_metrics(batch_run)

        def subtract_scores(weights: Floats) -> float | None:
            online_score = online_metrics.compute_metric(self._metric, weights)
            batch_score = batch_metrics.compute_metric(self._metric, weights)
            return None if online_score is None or batch_score is None else online_score - batch_score

        interval = compute_bootstrap_interval(subtract_scores, len(self.indices), block_length)
        return ScoreDifference(name, self._metric, subtract_scores(self._unit_weights), interval)

    def build_outcome(self, name: str, run: _ModelRun, metric_names: Sequence[str], svm: Any) -> Outcome:
        """Collect the measurements of `run`. `svm` is its final model, or None for a baseline."""
        metrics = self._build_metrics(run)
        scores = {key: metrics.compute_metric(key, self._unit_weights) for key in metric_names}
        has_recall = self._task == "classification"
        category: ModelCategory = "baseline" if svm is None else "mode"
        return Outcome(
            name=name,
            kind=category,
            score=scores[self._metric],
            scores=scores,
            recall=metrics.compute_class_summary(self._unit_weights)["recall"] if has_recall else None,
            latency_us=summarize_latencies(run.latencies[self._start :]),
            memory_bytes=run.memory_bytes,
            n_support=None if svm is None else int(svm.n_support),
            gap=None,
            final_gap=None,
            curves={"score": self._compute_curve(metrics), "gap": [], "n_support": []},
        )

    def _compute_curve(self, metrics: WeightedMetrics) -> CurvePoints:
        """Return the score on each segment if it is a mean over rows, and else on all rows so far."""
        bounds = np.unique(np.linspace(0, len(self.indices), _CURVE_POINT_COUNT + 1).astype(int))
        points = []
        for first, end in pairwise(bounds):
            weights = np.zeros(len(self.indices))
            weights[first if METRICS[self._metric].is_row_mean else 0 : end] = 1
            if (score := metrics.compute_metric(self._metric, weights)) is not None:
                points.append((self.indices[end - 1] + 1, score))
        return points
