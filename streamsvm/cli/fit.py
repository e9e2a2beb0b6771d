"""The `streamsvm fit` command, which trains a model on a source as one batch and scores it on a holdout."""

from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import nullcontext
from itertools import islice
from typing import Any

import click

from streamsvm.cli.options import (
    add_source_options,
    alert_options,
    by_option,
    check_output_path,
    checkpoint_option,
    json_option,
    limit_option,
    model_options,
    threshold_options,
)
from streamsvm.cli.output import SIGINT_EXIT_CODE, print_result, print_status, show_progress
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.rows import Row
from streamsvm.io.source import Source


@click.command("fit")
@click.argument("source_name", metavar="SOURCE")
@model_options
@by_option
@checkpoint_option
@click.option(
    "--holdout",
    "holdout_fraction",
    type=float,
    default=0.2,
    show_default=True,
    metavar="FRACTION",
    help="The fraction of the rows to hold out for the scores. 0 skips the evaluation.",
)
@click.option(
    "--seed", type=click.IntRange(min=0), default=0, show_default=True, help="The seed of a random holdout."
)
@click.option(
    "--scheduler",
    "scheduler_address",
    metavar="ADDRESS",
    help="The Dask scheduler, such as tcp://HOST:8786, whose workers fit the leaves of autosvc or autosvr.",
)
@limit_option
@json_option
@add_source_options
@threshold_options
@alert_options
def command(
    source_name: str,
    model_name: str | None,
    params: tuple[str, ...],
    checkpoint: str | None,
    holdout_fraction: float,
    seed: int,
    scheduler_address: str | None,
    limit: int | None,
    as_json: bool,
    read_options: ReadOptions,
    **settings: Any,
) -> None:
    """Learn SOURCE as one batch, and print held-out scores.

    The saved model learns all rows. The scores are those of a second model, which is trained without the
    held-out rows: the last rows for a series or with --time, and otherwise random rows. SOURCE is as for run.
    """
    if not 0 <= holdout_fraction < 1:
        raise ValueError(f"--holdout must be at least 0 and less than 1, not {holdout_fraction:g}")
    check_output_path("--checkpoint", checkpoint, [source_name])
    try:
        from streamsvm.cli.scheduler import (
            check_model_has_leaves,
            check_model_is_distributable,
            connect_scheduler,
        )
        from streamsvm.cli.training import build_result, prepare_evaluator, print_training_warnings
        from streamsvm.core import get_time_excluding_compilation
        from streamsvm.streaming.model_selection import parse_params
        from streamsvm.streaming.saved_model import SavedModel, write_saved_model
        from streamsvm.streaming.training_source import open_training_source

        model_params = parse_params(params)
        with nullcontext() if scheduler_address is None else connect_scheduler(scheduler_address) as executor:
            start_time = get_time_excluding_compilation()
            with open_training_source(
                source_name, read_options, model_name, model_params, limit, buffer_progress=show_progress
            ) as training:
                source = training.source
                rows = list(training.order_rows(_read_rows(source, limit)))
            model = training.build_model()
            if executor is not None:
                check_model_is_distributable(model)
            prepare_evaluator(SavedModel(model), source, settings).task_output.check_labels(
                y for _, y, *_ in rows if y is not None
            )
            evaluator, summary = _train_and_score(
                model, source, rows, holdout_fraction, seed, settings, executor
            )
        if executor is not None:
            source.diagnostics.warnings += check_model_has_leaves(evaluator.model)
        result = build_result(
            evaluator.model, training, summary, get_time_excluding_compilation() - start_time
        )
        print_training_warnings(evaluator, source)
    except KeyboardInterrupt:
        click.echo("Interrupted: no checkpoint was written.", err=True)
        raise SystemExit(SIGINT_EXIT_CODE) from None
    if checkpoint:
        write_saved_model(checkpoint, evaluator, source.schema)
    print_result(result, as_json)


def _read_rows(source: Source, limit: int | None) -> list[Row]:
    """Read up to `limit` rows, in time order if they have times."""
    from streamsvm.streaming.batch_training import sort_rows_by_time

    rows = list(islice(source, limit))
    return rows if source.schema.time is None else sort_rows_by_time(rows, source.diagnostics.reject_row)


def _train_and_score(
    model: Any,
    source: Source,
    rows: list[Row],
    holdout_fraction: float,
    seed: int,
    settings: Mapping[str, Any],
    executor: Executor | None,
) -> tuple[Any, dict[str, Any]]:
    """Return the evaluator of a clone of `model` that has learned `rows`, and the counts and the scores."""
    from streamsvm.streaming import batch_training, holdout

    diagnostics = source.diagnostics
    n_skipped_before = diagnostics.n_skipped
    training_rows = batch_training.select_training_rows(model, rows)
    print_status(f"Training on all {len(training_rows):,} rows")
    trained, training_rows = batch_training.train_on_valid_rows(
        model, training_rows, diagnostics.reject_row, executor
    )
    evaluator = batch_training.build_batch_evaluator(trained, training_rows, **settings)
    is_detector = evaluator.task == "detection"
    if evaluator.task == "classification":
        diagnostics.warnings += holdout.check_class_counts(training_rows)

    split = holdout.split_rows(model, training_rows, holdout_fraction, seed)
    scores: dict[str, Any] = {}
    if split.held_out_rows:
        print_status(f"Evaluating: training without {len(split.held_out_rows):,} held-out rows")
        holdout_evaluator = batch_training.build_batch_evaluator(
            batch_training.train_clone(model, split.training_rows, executor), split.training_rows, **settings
        )
        held_out_rows = show_progress(split.held_out_rows, len(split.held_out_rows))
        scores = holdout.score_holdout(holdout_evaluator, split, held_out_rows)
        if not is_detector:
            evaluator = batch_training.build_calibrated_evaluator(holdout_evaluator, trained)
    elif holdout_fraction:
        diagnostics.warnings.append(
            f"there are no held-out scores, which need at least {holdout.MIN_SPLIT_ROWS} training rows"
            + (", and a class with two rows" if evaluator.task == "classification" else "")
        )

    evaluator.n_rows = len(rows) - (diagnostics.n_skipped - n_skipped_before)
    summary: dict[str, Any] = {"task": evaluator.task, "rows": evaluator.n_rows}
    if is_detector:
        scores["threshold"] = evaluator.get_summary()["threshold"]
    else:
        evaluator.n_unlabelled = summary["unlabelled"] = sum(y is None for _, y, *_ in rows)
    return evaluator, summary | {"holdout": split.method, "held_out_rows": len(split.held_out_rows), **scores}
