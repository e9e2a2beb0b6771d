"""Prequential (test-then-train) evaluation, and learning curves of its score and latency."""

import inspect
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Self, cast

import numpy as np

from streamsvm.errors import InvalidSampleError
from streamsvm.io.read.rows import Row
from streamsvm.models.classifiers import BaseClassifier
from streamsvm.streaming.evaluation.alerts import QuantileAlerter
from streamsvm.streaming.evaluation.anomaly_output import AnomalyOutput
from streamsvm.streaming.evaluation.classification import ClassificationOutput
from streamsvm.streaming.evaluation.forecasts import ForecastOutput
from streamsvm.streaming.evaluation.metrics import (
    DEFAULT_METRICS,
    METRICS,
    ClassificationMetrics,
    RegressionMetrics,
    RunningMetrics,
    get_metric_value,
)
from streamsvm.streaming.evaluation.model_errors import ThirdPartyRejectionError, raise_model_error
from streamsvm.streaming.evaluation.outputs import RegressionOutput, TaskOutput
from streamsvm.streaming.evaluation.pending_labels import PendingLabelBuffer
from streamsvm.streaming.introspection import adapt_to_regressor, get_model_keys, is_forecaster
from streamsvm.streaming.model_selection import get_model_task
from streamsvm.streaming.time_order import StepTracker, get_row_key

_MAX_REASONS = 3
_REASON_SIGNIFICANT_DIGITS = 4  # Shapley values are estimates, so further digits are noise.

RejectCallback = Callable[[int, Exception], object]

_METRICS_CLASSES: dict[str, type[RunningMetrics | QuantileAlerter]] = {
    "classification": ClassificationMetrics,
    "regression": RegressionMetrics,
    "detection": QuantileAlerter,
}
_OUTPUT_CLASSES: dict[str, type[ClassificationOutput | RegressionOutput]] = {
    "classification": ClassificationOutput,
    "regression": RegressionOutput,
}
_LEARN_KEYWORDS = frozenset({"w", "id", "owner", "t"})
_INAPPLICABLE_SETTING_MESSAGES: dict[tuple[str, ...], str] = {
    AnomalyOutput.SETTING_NAMES: "quantile, warm_up and adapt_after apply to a detector such as autodetector",
    ClassificationOutput.SETTING_NAMES: (
        "a threshold, an alert rate and a positive class apply to a classifier"
    ),
}

CurvePoints = list[tuple[int, float]]  # Pairs of a row count and the value after that many rows.


def compute_top_contributions(model: Any, x: dict[Any, Any], score_class: Any) -> dict[str, float]:
    """Return the feature contributions of largest magnitude for the features `x`.

    For a binary classifier, a positive contribution raises the score of `score_class`.
    """
    # With more than two classes, `explain_one` explains the predicted class by default.
    needs_class = isinstance(model, BaseClassifier) and score_class is not None and len(model.classes) == 2
    contributions = model.explain_one(x, score_class) if needs_class else model.explain_one(x)
    largest = sorted(contributions.items(), key=lambda item: -abs(item[1]))
    return {
        str(name): float(f"{value:.{_REASON_SIGNIFICANT_DIGITS}g}")
        for name, value in islice(largest, _MAX_REASONS)
        if value
    }


class PrequentialEvaluator:
    """Test-then-train evaluation of any River classifier, regressor or anomaly detector.

    `process_rows` predicts and then learns each row. If labels are delayed, call `predict_row`, store its
    output, and pass that to `learn_row` with the label. `build_reply_fields` converts an output to named
    fields.

    A detector's output is an `AnomalyResult`, and its `metrics` is a `QuantileAlerter`.

    Parameters
    ----------
    model
        The model, which is trained in place.
    metrics
        The running metrics to continue from. By default they start empty.

    Attributes
    ----------
    task
        "classification", "regression" or "detection".
    task_output
        Computes the outputs, and maintains their thresholds or intervals.
    n_rows, n_unlabelled
        The number of rows predicted, and of those that were not learned because they had no label.

    Examples
    --------
    >>> from river import dummy
    >>> evaluator = PrequentialEvaluator(dummy.NoChangeClassifier())
    >>> evaluator.process_rows(({}, y, {}, line_number) for line_number, y in enumerate("aabbb"))
    >>> evaluator.get_summary()["accuracy"]
    0.75
    """

    def __init__(self, model: Any, metrics: RunningMetrics | QuantileAlerter | None = None) -> None:
        self.model = model
        self._estimator = adapt_to_regressor(model)
        self.task = get_model_task(model)
        self.metrics: RunningMetrics | QuantileAlerter = metrics or _METRICS_CLASSES[self.task]()
        self.n_rows = 0
        self.n_unlabelled = 0
        self._is_detector = self.task == "detection"
        self._is_forecaster = is_forecaster(model)
        self._series_keys = get_model_keys(model) if self._is_forecaster else ()
        self.task_output: TaskOutput[Any] = (
            AnomalyOutput(model, cast(QuantileAlerter, self.metrics))
            if self._is_detector
            else _get_output_class(model)(self._estimator)
        )
        self._should_explain = False
        self._accepted_keywords = _get_accepted_keywords(self._estimator)

    def configure(self, explain: bool = False, **settings: Any) -> Self:
        """Change the settings of a detector or a classifier.

        Parameters
        ----------
        explain
            Whether replies include the largest feature contributions, under "reasons".
        **settings
            `quantile`, `warm_up` and `adapt_after` for a detector; `threshold`, `alert_rate` and `positive`
            for a classifier. A setting that is omitted or None is unchanged.

        Returns
        -------
        Self
            This evaluator.
        """
        settings = {name: value for name, value in settings.items() if value is not None}
        for name in settings.keys() - self.task_output.SETTING_NAMES:
            messages = (message for names, message in _INAPPLICABLE_SETTING_MESSAGES.items() if name in names)
            raise ValueError(next(messages, f"unknown setting {name!r}"))
        if explain and not hasattr(self._estimator, "explain_one"):
            raise ValueError(f"explain=True needs explain_one, which {type(self.model).__name__} lacks")
        if settings:
            self.task_output.configure(**settings)
        if isinstance(self.task_output, AnomalyOutput):
            self.metrics = self.task_output.alerter
        self._should_explain = explain
        return self

    def reset_metrics(self) -> None:
        """Reset the counts and the metrics. Thresholds and intervals are unchanged."""
        self.n_rows = 0
        self.n_unlabelled = 0
        self.task_output.reset_metrics()
        if isinstance(self.metrics, RegressionMetrics):
            self.metrics = RegressionMetrics(series_baselines=self.metrics.series_baselines)
        elif not self._is_detector:
            self.metrics = _METRICS_CLASSES[self.task]()

    def rebuild_baselines(self, samples: Sequence[dict[Any, Any]], targets: Sequence[Any]) -> None:
        """Base a supervised model's baselines on `targets`. With several series, each needs its sample."""
        metrics = cast(RunningMetrics, self.metrics)
        metrics.rebuild_state(targets)
        if self._series_keys and isinstance(metrics, RegressionMetrics):
            for x, y in zip(samples, targets, strict=True):
                metrics.record_series_target(get_row_key(x, self._series_keys), y)

    def compute_output(self, x: dict[Any, Any], keywords: Mapping[str, Any] = {}) -> Any:
        """Return the output for the features `x` and any time `t` in `keywords`, without counting a row."""
        try:
            if isinstance(self.task_output, ForecastOutput):
                return self.task_output.compute_output(x, keywords.get("t"))
            return self.task_output.compute_output(x)
        except Exception as error:
            raise_model_error(error, self.model, x, None, ())

    def predict_row(self, x: dict[Any, Any], keywords: Mapping[str, Any] = {}) -> Any:
        """Count a row with the features `x`, and return its output, to be passed to `learn_row` later."""
        return self.process_row(x, None, keywords, should_learn=False, should_describe=False)[0]

    def process_row(
        self,
        x: dict[Any, Any],
        y: Any,
        keywords: Mapping[str, Any],
        should_learn: bool,
        should_describe: bool,
    ) -> tuple[Any, dict[str, Any] | None]:
        """Predict, describe, learn and count one row, in that order.

        The row is counted last, so one that raises an error changes neither the counts nor an alert budget.

        Parameters
        ----------
        x
            The features.
        y
            The target, or None if the row has none.
        keywords
            Any of `w`, `id`, `owner` and `t`, for the model's `learn_one`.
        should_learn
            Whether to learn the row now. If False, `y` is ignored.
        should_describe
            Whether to compute the fields of a reply.

        Returns
        -------
        output : tuple
            The model's output from before it learned the row.
        fields : dict or None
            The fields of the reply, or None unless `should_describe` is True.
        """
        task_output = self.task_output
        try:  # Inlines `self.compute_output`, to save a call for each row.
            if self._is_detector and should_learn:
                output = cast(AnomalyOutput, task_output).compute_next_output(x)
            elif self._is_forecaster:
                output = self.compute_output(x, keywords)
            else:
                output = task_output.compute_output(x)
            fields = self.build_reply_fields(x, output) if should_describe else None
        except Exception as error:
            raise_model_error(error, self.model, x, None, ())
        if should_learn:
            self.learn_row(x, y, output, keywords)
        self.n_rows += 1
        if task_output.has_threshold:
            task_output.record_output(output)
        return output, fields

    @property
    def field_names(self) -> list[str]:
        """The keys of the dictionary that `build_reply_fields` returns."""
        return [*self.task_output.field_names, *["reasons"] * self._should_explain]

    def build_reply_fields(self, x: dict[Any, Any], output: Any) -> dict[str, Any]:
        """Convert the `output` for the features `x` to the fields of a reply.

        The model must be unchanged since `output` was computed, or the explanation will not match it.
        """
        fields: dict[str, Any] = self.task_output.build_reply_fields(output)
        if self._should_explain:
            fields["reasons"] = compute_top_contributions(self._estimator, x, fields.get("score_class"))
        return fields

    def check_target(self, y: Any) -> None:
        """Raise InvalidSampleError if the target `y` is incompatible with the metrics or the settings."""
        if not isinstance(self.metrics, QuantileAlerter):
            self.metrics.check_target(y)
        if self.task_output.has_settings:
            self.task_output.check_labels((y,))

    def learn_row(self, x: dict[Any, Any], y: Any, output: Any, keywords: Mapping[str, Any] = {}) -> None:
        """Learn a row and update the metrics. A row that the model rejects changes no metric.

        Parameters
        ----------
        x
            The features.
        y
            The target. If it is None, a classifier or a regressor only counts the row as unlabelled.
        output
            The output that was computed for `x` before `y` was known.
        keywords
            Any of `w`, `id`, `owner` and `t`. The model receives those that its `learn_one` accepts.
        """
        if keywords and self._accepted_keywords is not _LEARN_KEYWORDS:
            keywords = {name: value for name, value in keywords.items() if name in self._accepted_keywords}
        metrics = self.metrics
        try:
            if isinstance(metrics, QuantileAlerter):
                cast(AnomalyOutput, self.task_output).learn_row(x, output, keywords)
            elif y is None:
                self.n_unlabelled += 1
            else:
                metrics.check_target(y)  # Inlines `self.check_target`, to save a call for each row.
                if self.task_output.has_settings:
                    self.task_output.check_labels((y,))
                if keywords:
                    self._estimator.learn_one(x, y, **keywords)
                else:
                    self._estimator.learn_one(x, y)
                if self._series_keys and isinstance(metrics, RegressionMetrics):
                    metrics.update_series(get_row_key(x, self._series_keys), y, output[0])
                else:
                    metrics.update(y, output[0])
                self.task_output.update(y, output)
        except Exception as error:
            classes = list(metrics.class_counts) if isinstance(metrics, ClassificationMetrics) else []
            raise_model_error(error, self.model, x, y, classes)

    def process_rows(
        self,
        rows: Iterable[Row],
        on_prediction: Callable[[Row, Any], object] | None = None,
        reject: RejectCallback | None = None,
        *,
        write: Callable[[Row, dict[str, Any]], object] | None = None,
        learn: bool = True,
        label_delay: int = 0,
    ) -> None:
        """Predict and learn each row in order.

        A forecaster of several series predicts all rows of a time step before it learns any of them, because
        a real forecast could not use the other series' values for the same time.

        Parameters
        ----------
        rows
            Tuples of features, target, `learn_one` keywords and line number.
        on_prediction
            Called with each row and its predicted class, predicted value or `AnomalyResult`.
        reject
            Called with the line number and the `InvalidSampleError` of each invalid row. If None, the model's
            error is raised. Any other error always propagates.
        write
            Called with each row and the fields of its reply.
        learn
            If False, rows are only predicted.
        label_delay
            The number of further rows to predict before a row is learned. Rows that are still pending at the
            end of `rows` are learned then.
        """
        if label_delay and self._is_detector:
            raise ValueError(
                f"label_delay={label_delay} applies to a classifier or a regressor, not a detector"
            )
        should_describe = write is not None
        self.task_output.is_detailed = should_describe
        if learn and self._series_keys:
            self._process_steps(rows, on_prediction, reject, write, label_delay)
            return
        learns_immediately = learn and not label_delay
        pending_rows: PendingLabelBuffer[tuple[Row, Any]] = PendingLabelBuffer(max_rows=label_delay)
        for row in rows:
            x, y, keywords, line_number = row
            try:
                output, fields = self.process_row(x, y, keywords, learns_immediately, should_describe)
            except InvalidSampleError as error:
                _reject_row(line_number, error, reject)
                continue
            if fields is not None and write is not None:
                write(row, fields)
            if on_prediction is not None:
                on_prediction(row, output if self._is_detector else output[0])
            if (
                label_delay
                and learn
                and (due_entry := pending_rows.append((row, self.task_output.trim_output(output))))
            ):
                (x, y, keywords, line_number), output = due_entry
                try:  # Inlines `self._learn_or_reject_row`, to save a call for each row.
                    self.learn_row(x, y, output, keywords)
                except InvalidSampleError as error:
                    _reject_row(line_number, error, reject)
        for row, output in pending_rows:
            self._learn_or_reject_row(row, output, reject)

    def _process_steps(
        self,
        rows: Iterable[Row],
        on_prediction: Callable[[Row, Any], object] | None,
        reject: RejectCallback | None,
        write: Callable[[Row, dict[str, Any]], object] | None,
        label_delay: int,
    ) -> None:
        """Run `process_rows` for a forecaster of several series, which learns only between time steps."""
        tracker = StepTracker(self.model, self._series_keys)
        pending_rows: deque[tuple[Row, Any]] = deque()

        def learn_due_rows(max_pending_count: int) -> None:
            while len(pending_rows) > max_pending_count:
                self._learn_or_reject_row(*pending_rows.popleft(), reject)

        try:
            for row in rows:
                if tracker.add_row(row):
                    learn_due_rows(label_delay)
                x, y, keywords, line_number = row
                try:
                    self.check_target(y)
                    output, fields = self.process_row(x, y, keywords, False, write is not None)
                except InvalidSampleError as error:
                    _reject_row(line_number, error, reject)
                    continue
                pending_rows.append((row, output))
                if fields is not None and write is not None:
                    write(row, fields)
                if on_prediction is not None:
                    on_prediction(row, output[0])
        except KeyboardInterrupt:  # It ends an unbounded stream, whose last step is still learned.
            learn_due_rows(label_delay)
            raise
        learn_due_rows(0)

    def _learn_or_reject_row(self, row: Row, output: Any, reject: RejectCallback | None) -> None:
        x, y, keywords, line_number = row
        try:
            self.learn_row(x, y, output, keywords)
        except InvalidSampleError as error:
            _reject_row(line_number, error, reject)

    def get_summary(self) -> dict[str, Any]:
        """Return the counts and the metrics by name. A metric that no row has contributed to is None."""
        counts = (
            {"rows": self.n_rows}
            if self._is_detector
            else {"rows": self.n_rows, "unlabelled": self.n_unlabelled}
        )
        return {
            "task": self.task,
            **counts,
            **self.metrics.get_summary(),
            **self.task_output.get_summary(self.metrics),
        }

    def to_state(self) -> dict[str, Any]:
        """Return the state, except for the model, as plain JSON values."""
        return {
            "rows": self.n_rows,
            "unlabelled": self.n_unlabelled,
            "scores": self.metrics.to_state(),
            "answers": self.task_output.to_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], model: Any) -> Self:
        """Build an evaluator from its stored state.

        Parameters
        ----------
        state
            The stored state, in the current format. If "answers" is None, thresholds and intervals are
            initialized from `model`.
        model
            The model that was stored with the state.

        Returns
        -------
        Self
            An evaluator that continues with the stored counts, metrics, thresholds and intervals.
        """
        task = get_model_task(model)
        evaluator = cls(model, _METRICS_CLASSES[task].from_state(state["scores"]))
        evaluator.n_rows = state["rows"]
        evaluator.n_unlabelled = state["unlabelled"]
        if task != "detection" and state["answers"] is not None:
            evaluator.task_output = _get_output_class(model).from_state(
                state["answers"], evaluator._estimator
            )
        return evaluator


def _get_output_class(model: Any) -> type[ClassificationOutput | RegressionOutput | ForecastOutput]:
    return ForecastOutput if is_forecaster(model) else _OUTPUT_CLASSES[get_model_task(model)]


def _reject_row(line_number: int, error: Exception, reject: RejectCallback | None) -> None:
    """Pass `error` to `reject`, or raise the model's own exception if `reject` is None."""
    if reject is None:
        if isinstance(error, ThirdPartyRejectionError) and error.__cause__:
            raise error.__cause__ from None
        raise error
    reject(line_number, error)


def _get_accepted_keywords(model: Any) -> frozenset[str]:
    """Return the members of `_LEARN_KEYWORDS` that `model.learn_one` accepts."""
    parameters = inspect.signature(model.learn_one).parameters
    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return (
        _LEARN_KEYWORDS
        if has_var_keyword or parameters.keys() >= _LEARN_KEYWORDS
        else _LEARN_KEYWORDS.intersection(parameters)
    )


class LearningCurve:
    """An evaluator that times each row, and adds one point to a curve at each call of `process_rows`.

    A point is the score on that call's rows, or on all rows so far if the metric is not a mean over rows.

    Parameters
    ----------
    model
        A classifier or a regressor, which is trained in place.

    Attributes
    ----------
    points
        The curve.
    row_latencies
        The seconds that each accepted row took to predict and learn.
    """

    def __init__(self, model: Any) -> None:
        self.evaluator = PrequentialEvaluator(model)
        if self.evaluator.task not in DEFAULT_METRICS:
            raise ValueError(f"model must be a classifier or a regressor, not {type(model).__name__}")
        self.metric_name = DEFAULT_METRICS[self.evaluator.task]
        self.points: CurvePoints = []
        self.row_latencies: list[float] = []
        self._n_earlier_rows = 0

    def reset_curve(self, metric: str) -> None:
        """Discard the points and the latencies, and score the following rows by `metric`."""
        self.metric_name = metric
        self.points = []
        self.row_latencies = []
        self._n_earlier_rows += self.evaluator.n_rows
        self.evaluator.reset_metrics()

    @property
    def score(self) -> float | None:
        """The metric's value on all rows since the last reset, or None if it is undefined."""
        return get_metric_value(self.evaluator.get_summary(), self.metric_name)

    def process_rows(self, rows: Iterable[Row], reject: RejectCallback | None = None) -> list[Row]:
        """Predict and learn `rows`, and return those that the model accepted."""
        accepted: list[Row] = []
        start_time = 0.0

        def iter_timed_rows() -> Iterator[Row]:
            nonlocal start_time
            for row in rows:
                start_time = time.perf_counter()
                yield row

        def record_latency(row: Row, prediction: Any) -> None:
            self.row_latencies.append(time.perf_counter() - start_time)
            accepted.append(row)

        count_before, total_before = self._get_score_totals()
        self.evaluator.process_rows(iter_timed_rows(), record_latency, reject)
        count, total = self._get_score_totals()
        score = self.score
        if count > count_before and score is not None:
            if METRICS[self.metric_name].is_row_mean:
                score = (total - total_before) / (count - count_before)
            self.points.append((self._n_earlier_rows + self.evaluator.n_rows, score))
        return accepted

    def _get_score_totals(self) -> tuple[int, float]:
        """Return the number of scored rows, and that number multiplied by the score."""
        count = self.evaluator.metrics.n_scored
        return count, count * (self.score or 0.0)


def enumerate_rows(stream: Iterable[Any]) -> Iterator[Row]:
    """Convert the items of a River stream, `(x, y)` or `(x, y, keywords)`, to rows numbered from 1."""
    for line_number, item in enumerate(stream, 1):
        if not (isinstance(item, tuple | list) and len(item) in (2, 3) and hasattr(item[0], "items")):
            raise TypeError(
                f"item {line_number} of the stream must be a pair (x, y), with x a dict of features"
            )
        x, y, *keywords = item
        # Copied, because some streams reuse one dict for every item.
        features = dict(x.items())
        yield (
            features,
            y.item() if isinstance(y, np.generic) else y,
            keywords[0] if keywords else {},
            line_number,
        )


def split_chunks(rows: Iterable[Row], row_count: int, chunk_count: int) -> Iterator[list[Row]]:
    """Split `row_count` rows into `min(chunk_count, row_count)` chunks of nearly equal length."""
    remaining, chunk_count = iter(rows), min(chunk_count, row_count)
    for index in range(chunk_count):
        yield list(
            islice(remaining, row_count * (index + 1) // chunk_count - row_count * index // chunk_count)
        )
