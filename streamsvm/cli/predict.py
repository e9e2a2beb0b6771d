"""The `streamsvm predict` command, which applies a saved model to a source."""

import math
from contextlib import ExitStack
from typing import Any

import click

from streamsvm.cli.options import (
    add_source_options,
    check_output_path,
    decision_options,
    kafka_config_option,
    read_checkpoint_argument,
)
from streamsvm.cli.output import print_warnings, show_progress
from streamsvm.io.options import ReadOptions
from streamsvm.io.predictions import PredictionWriter, WriteCallback, write_in_line_order
from streamsvm.io.source import open_source


@click.command("predict")
@click.argument("checkpoint")
@click.argument("source_name", metavar="SOURCE")
@click.option("--predictions", metavar="FILE.csv", help="Write to this file instead of standard output.")
@kafka_config_option
@add_source_options
@decision_options
def command(
    checkpoint: str,
    source_name: str,
    predictions: str | None,
    kafka_config: str | None,
    read_options: ReadOptions,
    **settings: Any,
) -> None:
    """Predict each row of SOURCE with a saved model, as CSV.

    The model does not learn, and SOURCE needs no target column. CHECKPOINT is a file, or
    kafka://BROKERS/STATE_TOPIC/PARTITION.
    """
    from streamsvm.cli.training import monitor_drift
    from streamsvm.models.base import read_held_samples
    from streamsvm.streaming.batch_training import build_batch_evaluator
    from streamsvm.streaming.future_rows import FutureRowValidator
    from streamsvm.streaming.introspection import is_forecaster
    from streamsvm.streaming.time_order import sort_rows

    check_output_path("--predictions", predictions, [source_name, checkpoint])
    saved_model = read_checkpoint_argument(checkpoint, kafka_config)
    evaluator = saved_model.build_evaluator(**settings)
    is_detector = evaluator.task == "detection"
    if is_detector and evaluator.metrics.threshold == math.inf:
        # No row is learned, so a warm-up would never end. Any time satisfies a model with `max_age`.
        samples, _ = read_held_samples(saved_model.model)
        evaluator = build_batch_evaluator(
            saved_model.model,
            [(x, None, {"t": 0.0}, 0) for x in samples],
            **settings | {"quantile": evaluator.metrics.requested_quantile},
        )
    with (
        open_source(source_name, saved_model.extend_read_options(read_options)) as source,
        click.open_file(predictions or "-", "w", encoding="utf-8") as file,
    ):
        diagnostics = source.diagnostics
        if is_detector and evaluator.metrics.threshold == math.inf:
            diagnostics.warnings.append(
                "this detector has too few samples for a threshold, so no row will alert"
            )
        print_warnings(diagnostics.warnings)
        rows = source if file.isatty() else show_progress(source, source.row_count)
        writer: WriteCallback = PredictionWriter(file, source.schema, evaluator.field_names)
        with ExitStack() as stack:
            if is_forecaster(saved_model.model):
                validator = FutureRowValidator(saved_model.model, source.schema.time)
                rows = validator.filter_rows(rows, diagnostics)
                if validator.sort_names and source.reread_rows:
                    rows = sort_rows(rows, validator.sort_names)
                    writer = stack.enter_context(write_in_line_order(writer))
            rows, _ = monitor_drift(saved_model.model, source, rows)
            evaluator.process_rows(rows, reject=diagnostics.reject_row, write=writer, learn=False)
        file.flush()
    if diagnostics.n_skipped:
        diagnostics.warnings.append(f"invalid rows skipped: {diagnostics.n_skipped:,}")
    print_warnings(diagnostics.warnings)
