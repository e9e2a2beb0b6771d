"""The `streamsvm forecast` command, which writes the future of each series of a saved forecaster."""

from dataclasses import replace
from typing import Any

import click

from streamsvm.cli.options import (
    add_format_options,
    check_output_path,
    kafka_config_option,
    read_checkpoint_argument,
)
from streamsvm.cli.output import print_warnings
from streamsvm.io.options import ReadOptions
from streamsvm.io.predictions import write_forecasts
from streamsvm.io.read.schema import Schema
from streamsvm.io.source import open_source


@click.command("forecast")
@click.argument("checkpoint")
@click.option(
    "--horizon", type=click.IntRange(min=1), required=True, metavar="STEPS", help="The number of steps."
)
@click.option(
    "--level",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.9,
    show_default=True,
    metavar="P",
    help="The probability that a value is between low and high.",
)
@click.option(
    "--features",
    "features_name",
    metavar="SOURCE",
    help="The features of future steps that are known in advance, with the key columns and the time.",
)
@click.option(
    "--output", "output_path", metavar="FILE.csv", help="Write to this file instead of standard output."
)
@kafka_config_option
@add_format_options
def command(
    checkpoint: str,
    horizon: int,
    level: float,
    features_name: str | None,
    output_path: str | None,
    kafka_config: str | None,
    read_options: ReadOptions,
) -> None:
    """Forecast each series of a saved autoforecaster, as CSV.

    There is one row for each series and step, with the key columns, the time, prediction, low and high.
    CHECKPOINT is a file, or kafka://BROKERS/STATE_TOPIC/PARTITION.
    """
    from streamsvm.preprocessing.frames import to_frame
    from streamsvm.streaming.introspection import get_model_keys, get_model_name, is_forecaster

    check_output_path("--output", output_path, [checkpoint, features_name])
    model, schema_state, _ = read_checkpoint_argument(checkpoint, kafka_config)
    if not is_forecaster(model):
        raise ValueError(
            f"forecast needs an autoforecaster, but {checkpoint} holds {get_model_name(model)}: "
            "use predict, or train with --model autoforecaster"
        )
    if not model.n_samples:
        raise ValueError(f"the model in {checkpoint} has no samples, so it has no series to forecast")
    schema = Schema.from_state(schema_state)
    future_rows = None
    if features_name is not None:
        future_rows = _read_future_rows(features_name, read_options, schema, model)
    forecasts = model.forecast_many(horizon, future_rows, level)
    if not isinstance(forecasts, list):
        forecasts = list(to_frame(forecasts).iter_rows(named=True))
    names = {name: name for name in forecasts[0]}
    if model.time_index == "t" and "t" not in (*schema.feature_names, *get_model_keys(model)):
        names["t"] = schema.time or "t"
    with click.open_file(output_path or "-", "w", encoding="utf-8") as file:
        write_forecasts(file, forecasts, names)
        file.flush()


def _read_future_rows(name: str, options: ReadOptions, schema: Schema, model: Any) -> list[dict[Any, Any]]:
    """Read the source `name` with the training `schema`. Only the key columns are required."""
    from streamsvm.streaming.introspection import get_model_keys

    keys = get_model_keys(model)
    features = {name: name in keys for name in [*schema.learned_features, *keys]}
    learned_schema = replace(schema, model_features=features)
    with open_source(
        name, replace(options, learned=learned_schema.to_state()), needs_features=False
    ) as source:
        rows = [x | {"t": keywords["t"]} if "t" in keywords else x for x, _, keywords, _ in source]
    if source.diagnostics.n_skipped:
        source.diagnostics.warnings.append(f"invalid rows skipped: {source.diagnostics.n_skipped:,}")
    print_warnings(source.diagnostics.warnings)
    return rows
