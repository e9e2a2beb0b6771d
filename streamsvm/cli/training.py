"""The steps that `run` shares with `fit` and `predict`."""

from collections.abc import Iterable, Mapping
from typing import Any

from streamsvm.cli.output import print_warnings
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.io.read.rows import Row
from streamsvm.io.source import Source
from streamsvm.streaming.column_usage import check_unused_columns, declare_feature_types, describe_columns
from streamsvm.streaming.drift.monitor import MAX_DRIFTED_FEATURES, DriftMonitor
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.future_rows import check_past_rows
from streamsvm.streaming.introspection import get_model_name, get_model_status, is_forecaster
from streamsvm.streaming.model_selection import check_source_targets
from streamsvm.streaming.saved_model import SavedModel
from streamsvm.streaming.training_source import TrainingSource


def prepare_evaluator(
    saved_model: SavedModel, source: Source, settings: Mapping[str, Any]
) -> PrequentialEvaluator:
    """Check that `saved_model` can learn `source` with the evaluator `settings`, and return its evaluator."""
    if is_forecaster(saved_model.model):
        source.diagnostics.warnings += check_past_rows(saved_model.model, source)
    else:
        source.require_features()
    declare_feature_types(saved_model.model, source.schema)
    evaluator = saved_model.build_evaluator(**settings)
    check_source_targets(evaluator.task, source)
    if evaluator.task_output.has_settings:
        evaluator.task_output.check_labels(source.head_targets)
    print_warnings(source.diagnostics.warnings)
    return evaluator


def monitor_drift(model: Any, source: Source, rows: Iterable[Row]) -> tuple[Iterable[Row], set[str]]:
    """Warn once about each feature that drifts from the samples of `model` in the `rows` of `source`.

    Return the rows to iterate instead, and the set that receives the names of those features.
    """
    drifted_names: set[str] = set()

    def report_drift(name: str, message: str) -> None:
        if name not in drifted_names and len(drifted_names) < MAX_DRIFTED_FEATURES:
            drifted_names.add(name)
            print_warnings([message])

    monitor = DriftMonitor(model, report_drift)
    source.diagnostics.set_field_listener(monitor.record_invalid_field)
    return monitor.record_rows(rows), drifted_names


def print_training_warnings(
    evaluator: PrequentialEvaluator, source: Source, summary: Mapping[str, Any] | None = None
) -> None:
    """Print the remaining warnings of `source`, and those about the metrics and columns of `evaluator`.

    `summary` is the result of `evaluator.get_summary`, if the caller already has it.
    """
    summary = summary or evaluator.get_summary()
    if summary.get("f1") == 0 and not evaluator.task_output.has_threshold:
        source.diagnostics.warnings.append(
            f"no row of the class {quote_value(summary['positive'])} was predicted correctly; "
            "for a rare class, set a decision threshold with --alert-rate or --threshold"
        )
    print_warnings(source.diagnostics.warnings + check_unused_columns(source.schema, evaluator.model))


def describe_selection(training: TrainingSource) -> dict[str, str]:
    """Return the result's field that explains whether the source is read as series, if there is one."""
    layout = training.layout
    clauses = [layout.reason, "the rows are sorted by time" if layout.time_names else ""]
    return {"selection": "; ".join(filter(None, clauses))} if any(clauses) else {}


def build_result(
    model: Any, training: TrainingSource, summary: Mapping[str, Any], seconds: float
) -> dict[str, Any]:
    """Return the result of training `model` on a source, with the counts and the metrics in `summary`."""
    source = training.source
    return {
        "model": get_model_name(model),
        **describe_selection(training),
        "target": source.schema.target,
        **summary,
        "skipped": source.diagnostics.n_skipped,
        "seconds": seconds,
        "rows_per_second": summary["rows"] / seconds,
        **get_model_status(model),
        "columns": describe_columns(source.schema, model),
    }
