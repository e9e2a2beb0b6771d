"""The `streamsvm compare` command, which compares online learning with batch refits on one source."""

import inspect
from collections.abc import Callable
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import click

from streamsvm.cli.options import (
    add_source_options,
    by_option,
    check_output_path,
    json_option,
    model_options,
    positive_option,
)
from streamsvm.cli.output import print_result, print_warnings, show_progress
from streamsvm.io.options import ReadOptions

if TYPE_CHECKING:
    from streamsvm.streaming.training_source import TrainingSource


@click.command("compare")
@click.argument("source_name", metavar="SOURCE")
@model_options
@by_option
@click.option(
    "--refit-every",
    metavar="INTERVAL",
    help="The interval of the batch refits: a number of rows, nightly, or a duration such as 6h, 7d or 2w. "
    "[default: nightly if the rows have times, lengthened to give at most 30 fits]",
)
@click.option(
    "--baseline",
    type=click.Choice(["lightgbm", "none"], case_sensitive=False),
    help="Require or omit the LightGBM refits. [default: included if LightGBM is installed]",
)
@click.option(
    "--label-delay",
    type=click.IntRange(min=0),
    metavar="ROWS",
    help="Simulate delayed labels: no model gets a label until after this many further rows.",
)
@click.option(
    "--solvers",
    "compares_solvers",
    is_flag=True,
    help="Compare the solvers of a plain SVM, svc or svr by default, and River's models.",
)
@click.option(
    "--update-every",
    type=click.IntRange(min=1),
    metavar="ROWS",
    help="Rows between batch refits, and between solves of the periodic solvers. "
    "[default with --solvers: 1% of the rows, up to 250]",
)
@click.option("--limit", type=int, metavar="ROWS", help="Read at most this many rows. [default: 50,000]")
@click.option(
    "--metric",
    metavar="NAME",
    help="accuracy, balanced_accuracy or mae; for two classes also precision, f1, roc_auc, pr_auc or "
    "log_loss. [default: depends on the class balance]",
)
@positive_option
@click.option("--report", metavar="FILE.html", help="Write an HTML report with plots to this file.")
@json_option
@add_source_options
def command(
    source_name: str,
    model_name: str | None,
    params: tuple[str, ...],
    refit_every: str | None,
    baseline: str | None,
    label_delay: int | None,
    compares_solvers: bool,
    update_every: int | None,
    limit: int | None,
    metric: str | None,
    positive: str | None,
    report: str | None,
    as_json: bool,
    read_options: ReadOptions,
) -> None:
    """Test whether online learning can replace batch refits on SOURCE.

    The model learns online, and is compared with the same model and LightGBM, refitted on a schedule. The
    result is the difference in score with a confidence interval, and the cost in time and memory.

    With --solvers, or a plain SVM and no option for refits, one SVM runs in five modes instead: incremental,
    chunking, Osuna's method, periodic batch refit, and trained once.
    """
    from streamsvm.cli.training import describe_selection
    from streamsvm.models.base import KernelModel
    from streamsvm.report.page import require_report_libraries, write_report
    from streamsvm.streaming.column_usage import declare_feature_types
    from streamsvm.streaming.comparison.inputs import DEFAULT_ROW_LIMIT
    from streamsvm.streaming.comparison.refits import compare_refit_rows
    from streamsvm.streaming.comparison.runner import compare_rows
    from streamsvm.streaming.introspection import get_model_keys, get_model_name, is_forecaster
    from streamsvm.streaming.model_selection import check_source_targets, get_model_task, parse_params
    from streamsvm.streaming.training_source import open_training_source

    refit_options = {"--refit-every": refit_every, "--baseline": baseline, "--label-delay": label_delay}
    refit_option = next((name for name, value in refit_options.items() if value is not None), None)
    if compares_solvers and refit_option:
        raise ValueError(f"{refit_option} applies to the comparison with refits, so it excludes --solvers")
    if refit_every is not None and update_every is not None:
        raise ValueError("--refit-every and --update-every both set the refit interval; give only one")
    check_output_path("--report", report, [source_name])
    if report:
        require_report_libraries()
    model_params = parse_params(params)
    limit = DEFAULT_ROW_LIMIT if limit is None else limit
    if compares_solvers and read_options.by:
        raise ValueError("--by applies to the comparison with refits, so it excludes --solvers")
    with open_training_source(source_name, read_options, model_name, model_params, max(limit, 1)) as training:
        source = training.source
        source.require_target()
        template = _build_template(training, model_name is not None, compares_solvers)
        is_selected = get_model_name(template) == training.model_name.lower()
        selection = describe_selection(training) if is_selected else {}
        diagnostics, schema = source.diagnostics, source.schema
        if not is_forecaster(template):
            source.require_features()
        task = get_model_task(template)
        check_source_targets(task, source)
        declare_feature_types(template, schema)
        print_warnings(diagnostics.warnings)
        is_plain_svm = task != "detection" and isinstance(template, KernelModel)
        run_comparison: Callable[..., Any]
        if compares_solvers or (is_plain_svm and not refit_option):
            for key in {"solver", "update_every"} & model_params.keys():
                raise ValueError(f"each mode sets its own {key}; set the solve interval with --update-every")
            run_comparison = partial(compare_rows, update_every=update_every)
        else:
            run_comparison = partial(
                compare_refit_rows,
                refit_every=update_every if refit_every is None else refit_every,
                label_delay=label_delay or 0,
                lightgbm=None if baseline is None else baseline == "lightgbm",
            )
        comparison = run_comparison(
            chain(training.order_rows(islice(source, max(limit, 0))), source) if is_selected else source,
            template,
            limit=limit,
            metric=metric,
            positive=positive,
            reject=diagnostics.reject_row,
            progress=lambda rows: show_progress(rows, len(rows)),
        )

    if diagnostics.n_skipped:
        comparison.warnings.append(f"invalid rows skipped: {diagnostics.n_skipped:,}")
    print_warnings(diagnostics.warnings + comparison.warnings)
    if as_json:
        result = comparison.to_json()
        conclusion = {"conclusion": result["conclusion"]} if "conclusion" in result else {}
        source_fields = {"target": schema.target, "skipped": diagnostics.n_skipped}
        keys = {"by": list(names)} if (names := get_model_keys(template)) else {}
        print_result(conclusion | source_fields | selection | keys | result, as_json)
    else:
        if selection:
            print_result({"model": comparison.model} | selection, as_json)
            click.echo()
        click.echo(comparison)
    if report:
        write_report(
            comparison, report, source=source_name, target=schema.target, features=schema.feature_names
        )


def _build_template(training: TrainingSource, is_named: bool, is_plain: bool) -> Any:
    """Build the model of `training`, or else a plain SVM.

    A model that the user has not named is replaced if `is_plain` is True, or if it lacks a parameter.
    """
    from streamsvm.models.catalog import MODELS
    from streamsvm.streaming.comparison.models import build_template_model
    from streamsvm.streaming.model_selection import infer_source_task

    source, params = training.source, training.params
    name: str | None = training.model_name
    if not is_named and (
        is_plain or not params.keys() <= inspect.signature(MODELS[training.model_name]).parameters.keys()
    ):
        name = None
        if not training.has_requested_keys:
            params = {key: value for key, value in params.items() if key != "by"}
    return build_template_model(infer_source_task(source), source.head_targets, name, params, source.is_table)
