"""The options that several commands share, and the handling of their checkpoint and output paths."""

import functools
import os
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import click

from streamsvm.cli.output import print_warnings
from streamsvm.io.options import FORMATS, ReadOptions
from streamsvm.preprocessing.dates import DateOrder
from streamsvm.preprocessing.feature_warnings import FeatureWarning

CommandFunction = Callable[..., Any]

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_KAFKA_SCHEME = "kafka://"
_KAFKA_ADDRESS_PATTERN = re.compile(rf"{_KAFKA_SCHEME}([^/]+)/([^/]+)/([0-9]{{1,9}})")


def combine_options(
    *options: Callable[[CommandFunction], CommandFunction],
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds all `options` to a command, in the given order."""
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")

checkpoint_option = click.option(
    "--checkpoint", metavar="FILE", help="Save the model to this file at the end."
)

limit_option = click.option(
    "--limit", type=click.IntRange(min=1), metavar="ROWS", help="Stop after this many rows."
)

model_options = combine_options(
    click.option(
        "--model",
        "model_name",
        metavar="NAME",
        help="The model's class name in lower case, such as svc, svr or autodetector. "
        "[default: autosvc, autosvr or autoforecaster, depending on the target]",
    ),
    click.option(
        "--param",
        "params",
        metavar="KEY=VALUE",
        multiple=True,
        help="A model parameter, such as C=10. Repeatable.",
    ),
)

alert_options = combine_options(
    click.option(
        "--quantile",
        type=float,
        help="Detectors: alert above this quantile of recent scores. "
        "[default: 0.99, plus a margin for autodetector]",
    ),
    click.option(
        "--warm-up",
        type=int,
        metavar="ROWS",
        help="Detectors: the number of rows to learn before the first alert. [default: 250]",
    ),
    click.option(
        "--adapt-after",
        type=int,
        metavar="ALERTS",
        help="Detectors: accept a change as normal after this many alerts in one run. [default: 50]",
    ),
)

positive_option = click.option(
    "--positive",
    metavar="LABEL",
    help="Two classes: the positive class. [default: true, 1 or yes, or else the rarer class]",
)

threshold_options = combine_options(
    click.option(
        "--threshold",
        type=float,
        metavar="P",
        help="Two classes: predict the positive class, and alert, at or above this probability.",
    ),
    click.option(
        "--alert-rate",
        type=float,
        metavar="RATE",
        help="Two classes: adapt the decision threshold so that this fraction of the rows alert.",
    ),
    positive_option,
)

decision_options = combine_options(
    threshold_options,
    click.option(
        "--explain", is_flag=True, help="Add the three largest feature contributions to each prediction."
    ),
)


def _parse_delimiter(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    """Convert the value of --delimiter to one character."""
    if value is None:
        return None
    value = _DELIMITER_NAMES.get(value, value)
    if len(value) != 1 or value in '"\r\n':
        raise click.BadParameter(f"expected one character, tab or space, not {value!r}")
    return value


date_order_option = click.option(
    "--date-order", type=click.Choice(get_args(DateOrder)), help="The order in dates such as 01/12/2017."
)


def _parse_key_columns(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    """Split the values of --by at commas."""
    names = [name.strip() for value in values for name in value.split(",")]
    if not all(names):
        raise click.BadParameter(f"expected column names separated by commas, not {','.join(values)!r}")
    return tuple(dict.fromkeys(names))


by_option = click.option(
    "--by",
    metavar="COLUMNS",
    multiple=True,
    callback=_parse_key_columns,
    help="The columns that identify a series, such as store,item, for autoforecaster or autodetector.",
)

_column_options = combine_options(
    click.option("--target", metavar="COLUMN", help="The column to predict: a name, or a position from 1."),
    click.option("--id", metavar="COLUMN", help="The sample's id."),
    click.option("--owner", metavar="COLUMN", help="The sample's owner, for erasure."),
    click.option("--time", metavar="COLUMN", help="The sample's time, for max_age or for a series."),
    click.option("--weight", metavar="COLUMN", help="The sample weight."),
    click.option("--ignore", metavar="COLUMN", multiple=True, help="Exclude a column. Repeatable."),
    click.option(
        "--categorical", metavar="COLUMN", multiple=True, help="Read a column as categories. Repeatable."
    ),
    click.option("--text", metavar="COLUMN", multiple=True, help="Read a column as free text. Repeatable."),
)

_format_options = combine_options(
    date_order_option,
    click.option("--missing", metavar="TEXT", multiple=True, help="A marker for missing values. Repeatable."),
    click.option("--format", type=click.Choice(FORMATS), help="The file format. [default: inferred]"),
    click.option(
        "--sheet",
        metavar="NAME",
        help="A workbook's sheet, by name or position. [default: the first visible]",
    ),
    click.option("--header/--no-header", default=None, help="Whether a table's first row names its columns."),
    click.option(
        "--delimiter",
        metavar="CHAR",
        callback=_parse_delimiter,
        help="The cell delimiter: one character, tab or space.",
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal separator."),
    click.option(
        "--encoding", metavar="NAME", default=ReadOptions.encoding, help="The text encoding. [default: utf-8]"
    ),
    click.option("--skip-bad-rows", is_flag=True, help="Skip and count invalid rows, instead of stopping."),
)


def _show_warning(message: object, *args: Any, **kwargs: Any) -> None:
    print_warnings([str(message)])


def add_source_options(command: CommandFunction) -> CommandFunction:
    """Add the options for reading a source to `command`, which receives them as `read_options`."""
    return _column_options(add_format_options(command))


def add_format_options(command: CommandFunction) -> CommandFunction:
    """Add only the options for a source's format to `command`, which receives them as `read_options`."""

    @functools.wraps(command)
    def run_with_read_options(**values: Any) -> Any:
        option_values = {
            field.name: values.pop(field.name) for field in fields(ReadOptions) if field.name in values
        }
        with warnings.catch_warnings():
            # A FeatureWarning recommends Python arguments, so the commands use `check_unused_columns`.
            warnings.simplefilter("ignore", FeatureWarning)
            warnings.showwarning = _show_warning
            return command(read_options=ReadOptions(**option_values), **values)

    return _format_options(run_with_read_options)


kafka_config_option = click.option(
    "--kafka-config", metavar="FILE", help="A file of key=value Kafka client settings, such as TLS and SASL."
)


def read_checkpoint_argument(name: str, kafka_config: str | None) -> Any:
    """Return the `SavedModel` in the file `name`, or in a state topic if `name` is a kafka:// address.

    `kafka_config` is the path of the Kafka client settings, if any.
    """
    from streamsvm.streaming.saved_model import read_saved_model

    if not name.startswith(_KAFKA_SCHEME):
        return read_saved_model(name)
    from streamsvm.streaming.kafka.startup import fetch_checkpoint

    if (match := _KAFKA_ADDRESS_PATTERN.fullmatch(name)) is None:
        raise ValueError(
            f"expected {_KAFKA_SCHEME}BROKERS/STATE_TOPIC/PARTITION, "
            f"such as {_KAFKA_SCHEME}kafka:9092/fraud-state/0"
        )
    return read_saved_model(fetch_checkpoint(match[1], match[2], int(match[3]), kafka_config))


def check_output_path(option: str, path: str | None, used_paths: Iterable[str | None]) -> None:
    """Raise ValueError if `path`, the value of `option`, cannot be created or is one of `used_paths`."""
    if path is None:
        return
    output = Path(path).resolve()
    if any(other is not None and _is_same_file(output, Path(other).resolve()) for other in used_paths):
        raise ValueError(f"{option} {path} would overwrite a file that this command uses")
    if output.is_dir():
        raise ValueError(f"{option} {path} is a directory")
    if not output.exists() and not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise ValueError(f"{option} {path}: its directory does not exist, or is not writable")


def _is_same_file(path: Path, other_path: Path) -> bool:
    return path == other_path or (path.exists() and other_path.exists() and path.samefile(other_path))
