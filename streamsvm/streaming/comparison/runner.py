"""Run all compared models over a stream in lockstep, and measure each mode against a batch solution."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS
from streamsvm.io.read.rows import Row
from streamsvm.streaming.comparison.inputs import (
    DEFAULT_ROW_LIMIT,
    count_warm_up_rows,
    infer_row_task,
    read_rows,
    select_common_positive_class,
)
from streamsvm.streaming.comparison.models import (
    ComparedModel,
    RiverRowEncoder,
    build_compared_svms,
    build_river_baselines,
    build_template_model,
    check_template_model,
    fit_batch_model,
)
from streamsvm.streaming.comparison.result import Comparison
from streamsvm.streaming.evaluation.evaluator import RejectCallback, enumerate_rows, split_chunks
from streamsvm.streaming.evaluation.metrics import list_applicable_metrics, select_metric
from streamsvm.streaming.introspection import get_model_name
from streamsvm.streaming.model_selection import get_model_task
from streamsvm.streaming.series_detection import SeriesLayout, find_series_in_memory
from streamsvm.streaming.time_order import sort_rows

_MAX_UPDATE_INTERVAL = 250
# Multiples of a seventh of the stream rarely coincide with a periodic solve, which would understate a mode's
# difference from the batch solution.
_DEVIATION_MEASUREMENT_COUNT = _CHUNKS_PER_MEASUREMENT = 7
_PROBE_ROW_COUNT = 200


def compare(
    stream: Iterable[Any],
    model: Any = None,
    *,
    update_every: int | None = None,
    limit: int = DEFAULT_ROW_LIMIT,
    baselines: Mapping[str, Any] | None = None,
    metric: str | None = None,
    positive: Any = None,
) -> Comparison:
    """Evaluate an SVM's online modes, its batch fits and River's models on one stream.

    Parameters
    ----------
    stream
        Pairs `(x, y)`, or triples that add the keywords of `learn_one`, as River's data sets yield.
    model
        The SVM whose parameters every mode uses. It is not trained. The default is a standardizing `SVC` or
        `SVR`, depending on the targets.
    update_every
        The number of rows between solves of the periodic modes. The default is 1% of the rows, up to 250.
    limit
        The maximum number of rows to read. They are held in memory.
    baselines
        River models by name, which replace the default baselines. They are cloned.
    metric
        The primary metric: "accuracy", "balanced_accuracy" or "mae", or for two classes "precision", "f1",
        "roc_auc", "pr_auc" or "log_loss". The default depends on the class frequencies.
    positive
        The positive class of the binary metrics. The default is True or 1, or else the minority class.

    Returns
    -------
    Comparison
        The scores, latencies and sizes of all models.

    Raises
    ------
    ValueError
        If `stream` has fewer than 20 labelled rows, or an argument does not apply to it.

    Examples
    --------
    >>> from river import datasets
    >>> outcomes = compare(datasets.Bananas(), limit=300, baselines={}).outcomes
    >>> outcomes["incremental"].gap < 1e-4 < outcomes["trained once"].gap
    True
    """
    return compare_rows(
        enumerate_rows(stream),
        model,
        update_every=update_every,
        limit=limit,
        baselines=baselines,
        metric=metric,
        positive=positive,
    )


def compare_rows(
    source: Iterable[Row],
    template: Any,
    *,
    update_every: int | None = None,
    limit: int = DEFAULT_ROW_LIMIT,
    baselines: Mapping[str, Any] | None = None,
    metric: str | None = None,
    positive: Any = None,
    reject: RejectCallback | None = None,
    progress: Callable[[list[Row]], Iterable[Row]] = iter,
) -> Comparison:
    """Run `compare` on the rows of a reader.

    Parameters
    ----------
    source
        The rows.
    template
        The `model` of `compare`.
    update_every, limit, baselines, metric, positive
        As for `compare`.
    reject
        Called with the line number and the error of each row that the SVM rejects. No model receives such a
        row. If None, the error is raised.
    progress
        Wraps the list of rows after the warm-up, for example in a progress bar.

    Returns
    -------
    Comparison
        The scores, latencies and sizes of all models.
    """
    rows, is_truncated = read_rows(source, limit)
    rows = [row for row in rows if row[1] is not None]
    first_targets = [y for _, y, _, _ in rows[:MAX_HEAD_ROWS]]
    if template is None:
        template = build_template_model(infer_row_task(rows), first_targets)
    check_template_model(template)
    task = get_model_task(template)
    counts = Counter(y for _, y, _, _ in rows)
    metric = select_metric(task, counts, metric)
    positive = select_common_positive_class(task, counts, positive)
    layout = find_series_in_memory(rows) if task == "regression" else SeriesLayout(False)
    if layout.time_names:
        rows = sort_rows(rows, layout.time_names)
    if update_every is None:
        update_every = min(max(len(rows) // 100, 1), _MAX_UPDATE_INTERVAL)
    warm_up_rows = rows[: count_warm_up_rows(len(rows))]

    river_encoder = RiverRowEncoder(rows, template.kinds)
    if baselines is None:
        baselines = build_river_baselines(task, river_encoder.categorical_features, layout.key_features)
    group = _ModelGroup(template, build_compared_svms(template, update_every, layout), river_encoder, reject)
    for name, model in baselines.items():
        group.add_baseline(name, model)
    warm_up = group.run_warm_up(warm_up_rows, metric, positive)
    scored_rows = rows[len(warm_up_rows) :]
    chunks = split_chunks(
        progress(scored_rows), len(scored_rows), _DEVIATION_MEASUREMENT_COUNT * _CHUNKS_PER_MEASUREMENT
    )
    for chunk_number, chunk in enumerate(chunks, 1):
        group.process_rows(chunk)
        is_last = chunk[-1] is scored_rows[-1]
        if is_last or chunk_number % _CHUNKS_PER_MEASUREMENT == 0:
            group.measure_deviations(is_last)
    if len(group.accepted_rows) == warm_up:
        raise ValueError("the model rejected every row after the warm-up")

    metrics = list_applicable_metrics(task, len(counts))
    return Comparison(
        model=get_model_name(template),
        params={
            key: value
            for key, value in template._get_params().items()
            if key not in ("solver", "update_every")
        },
        task=task,
        metric=metric,
        positive=positive,
        rows=len(group.accepted_rows),
        is_cut_short=is_truncated,
        warm_up=warm_up,
        update_every=update_every,
        outcomes={compared.name: compared.build_outcome(metrics) for compared in group.models},
        warnings=group.warnings,
    )


class _ModelGroup:
    """The compared models, which have all processed the same rows."""

    def __init__(
        self,
        template: Any,
        svms: list[ComparedModel],
        river_encoder: RiverRowEncoder,
        reject: RejectCallback | None,
    ) -> None:
        self.models = svms
        self.accepted_rows: list[Row] = []
        self.warnings: list[str] = []
        self._template, self._river_encoder, self._reject_row = template, river_encoder, reject

    def add_baseline(self, name: str, model: Any) -> None:
        """Add a clone of the River `model` under `name`."""
        if any(compared.name == name for compared in self.models):
            raise ValueError(f"a baseline cannot be named {name!r}, which is one of the SVM's modes")
        if get_model_task(model) != (task := get_model_task(self._template)):
            raise ValueError(f"the baseline {name!r} is for {get_model_task(model)}, but the task is {task}")
        self.models.append(ComparedModel(name, "baseline", model.clone()))

    def run_warm_up(self, rows: list[Row], metric: str, positive: Any) -> int:
        """Train every model on `rows`, then start scoring. Return the number of accepted rows."""
        self.process_rows(rows)
        for compared in self.models:
            compared.start_scoring(metric, positive)
        return len(self.accepted_rows)

    def process_rows(self, rows: list[Row]) -> None:
        """Pass `rows` to the first model, and those that it accepts to all the others."""
        first_model, *others = self.models
        rows = first_model.process_rows(rows, self._reject_row)
        self.accepted_rows += rows
        river_rows = self._river_encoder(rows)
        for compared in others:
            with self._drop_baseline_on_error(compared):
                compared.process_rows(river_rows if compared.category == "baseline" else rows)

    @contextmanager
    def _drop_baseline_on_error(self, compared: ComparedModel) -> Iterator[None]:
        """Remove a baseline that raises any exception, with a warning. Other models' errors propagate."""
        try:
            yield
        except Exception as error:
            if compared.category != "baseline":
                raise
            self.models.remove(compared)
            self.warnings.append(f"{compared.name} is left out after {type(error).__name__}: {error}")

    def measure_deviations(self, is_last: bool) -> None:
        """Measure how far each mode's decision values are from those of a batch fit to the rows so far."""
        if not self.accepted_rows:
            return
        # Fitted to every row so far, the reference has the online modes' window, gamma and scaling.
        reference = fit_batch_model(self._template, self.accepted_rows, window=self._template.window_)
        probes = self.accepted_rows[-_PROBE_ROW_COUNT:]
        for compared in self.models:
            if compared.category == "mode":
                compared.measure_deviation(reference, probes, len(self.accepted_rows))
                if is_last:
                    compared.measure_final_deviation(reference, probes)
