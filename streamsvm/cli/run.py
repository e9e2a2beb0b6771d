"""The `streamsvm run` command, which evaluates and trains a model on a source, test-then-train."""

from contextlib import ExitStack
from itertools import islice
from typing import Any

import click

from streamsvm.cli.options import (
    add_source_options,
    alert_options,
    by_option,
    check_output_path,
    checkpoint_option,
    decision_options,
    json_option,
    limit_option,
    model_options,
)
from streamsvm.cli.output import SIGINT_EXIT_CODE, print_result, print_warnings, show_progress
from streamsvm.io.options import ReadOptions
from streamsvm.io.predictions import PredictionWriter, WriteCallback, write_in_line_order

_MAX_LABEL_DELAY = 1_000_000  # The delayed rows are buffered in memory.
_REFIT_MESSAGE = (
    "the rows are sorted or grouped, so the saved model is refitted on {:,} rows as one batch; "
    "if they are a stream, name its time column with --time"
)


@click.command("run")
@click.argument("source_name", metavar="SOURCE")
@model_options
@by_option
@click.option("--from", "start_from", metavar="CHECKPOINT", help="Continue training a saved model.")
@checkpoint_option
@click.option("--predictions", metavar="FILE.csv", help="Write each row's prediction to this file.")
@limit_option
@click.option(
    "--label-delay",
    type=click.IntRange(0, _MAX_LABEL_DELAY),
    default=0,
    metavar="ROWS",
    help="Simulate delayed labels: learn each row only after this many further rows.",
)
@json_option
@add_source_options
@decision_options
@alert_options
def command(
    source_name: str,
    model_name: str | None,
    params: tuple[str, ...],
    start_from: str | None,
    checkpoint: str | None,
    predictions: str | None,
    limit: int | None,
    label_delay: int,
    as_json: bool,
    read_options: ReadOptions,
    **settings: Any,
) -> None:
    """Predict each row of SOURCE, then learn it.

    SOURCE is a CSV, TSV, JSON, JSON Lines, Parquet, xlsx, LIBSVM or ARFF file; - for standard input; or one
    of River's data sets, such as river:Bananas.
    """
    from streamsvm.cli.training import build_result, monitor_drift, prepare_evaluator, print_training_warnings
    from streamsvm.core import get_time_excluding_compilation
    from streamsvm.streaming.model_selection import parse_params
    from streamsvm.streaming.ordered_tables import RowOrderMonitor, can_refit_table
    from streamsvm.streaming.saved_model import SavedModel, read_saved_model, write_saved_model
    from streamsvm.streaming.training_source import open_training_source

    if start_from and (model_name or params):
        raise ValueError("--model and --param cannot be used with --from, whose checkpoint determines them")
    if settings["explain"] and not predictions:
        raise ValueError("--explain writes to the predictions file, so it requires --predictions")
    check_output_path("--checkpoint", checkpoint, [source_name])
    check_output_path("--predictions", predictions, [source_name, start_from, checkpoint])
    model_params = parse_params(params)
    saved_model = read_saved_model(start_from) if start_from else None

    is_interrupted = False
    with ExitStack() as stack:
        if saved_model:
            read_options = saved_model.extend_read_options(read_options)
        trained_model = saved_model.model if saved_model else None
        training = stack.enter_context(
            open_training_source(source_name, read_options, model_name, model_params, limit, trained_model)
        )
        source = training.source
        saved_model = saved_model or SavedModel(training.build_model())
        evaluator = prepare_evaluator(saved_model, source, settings)
        writer: WriteCallback | None = None
        if predictions:
            file = stack.enter_context(open(predictions, "w", encoding="utf-8", newline=""))
            writer = PredictionWriter(file, source.schema, evaluator.field_names)
            if training.layout.time_names:
                writer = stack.enter_context(write_in_line_order(writer))

        monitor = None
        if checkpoint and not (start_from or label_delay) and can_refit_table(evaluator.model, source):
            monitor = RowOrderMonitor(evaluator.model, source)

        row_count = min(filter(None, [limit, source.row_count]), default=None)
        drifted_names: set[str] = set()
        start_time = get_time_excluding_compilation()
        try:
            rows = show_progress(training.order_rows(islice(source, limit)), row_count)
            rows, drifted_names = monitor_drift(evaluator.model, source, rows)
            evaluator.process_rows(
                rows,
                monitor.record_prediction if monitor else None,
                (monitor or source.diagnostics).reject_row,
                write=writer,
                label_delay=label_delay,
            )
        except KeyboardInterrupt:
            # Ctrl-C is the only way to end an unbounded stream, so the model is still saved.
            is_interrupted = True
        evaluator.model.flush()
        seconds = get_time_excluding_compilation() - start_time

    summary = evaluator.get_summary()
    print_training_warnings(evaluator, source, summary)
    if checkpoint:
        write_saved_model(checkpoint, evaluator, source.schema)
        # The stream's model is saved first, so that a failure or Ctrl-C in the refit loses nothing.
        if monitor and not is_interrupted and (refitted := monitor.refit_ordered_table(settings)):
            write_saved_model(checkpoint, refitted, source.schema)
            print_warnings([_REFIT_MESSAGE.format(refitted.model.n_samples)])
    result = build_result(evaluator.model, training, summary, seconds)
    print_result(result | {"drifted_features": sorted(drifted_names)}, as_json)
    if is_interrupted:
        raise SystemExit(SIGINT_EXIT_CODE)
