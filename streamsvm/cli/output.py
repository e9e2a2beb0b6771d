"""Printing of results, warnings and progress."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

SIGINT_EXIT_CODE = 130

_MAX_LISTED_NUMERIC_COLUMNS = 20
_PERCENTAGE_KEY_SUFFIXES = ("accuracy", "recall", "alert_rate", "precision", "coverage")
_KEY_TITLES = {
    "n_samples": "samples held",
    "n_support": "support vectors",
    "kkt_violation": "KKT violation",
    "positive": "positive class",
    "f1": "F1",
    "roc_auc": "ROC AUC",
    "pr_auc": "PR AUC",
    "interval_coverage": "90% interval coverage",
    "mae": "MAE",
    "no_change_mae": "no-change MAE",
    "mean_mae": "mean-baseline MAE",
    "random_pr_auc": "random-ranking PR AUC",
    "held_out_rows": "held-out rows",
    "no_change_accuracy": "no-change accuracy",
}


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that text from a file cannot inject terminal control sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_result(result: Mapping[str, Any], as_json: bool) -> None:
    """Print `result` to standard output, as one JSON object or as aligned titles and values."""
    if as_json:
        click.echo(json.dumps(_convert_to_strict_json(result), allow_nan=False))
        return
    lines = [
        (escape_control_characters(title), escape_control_characters(value))
        for title, value in _iter_result_lines(result)
    ]
    width = max(len(title) for title, _ in lines)
    for title, value in lines:
        click.echo(f"{title:<{width}}  {value}".rstrip())


def print_warnings(warnings: list[str]) -> None:
    """Print `warnings` to standard error, and clear the list."""
    for warning in warnings:
        click.echo(f"Warning: {escape_control_characters(warning)}", err=True)
    warnings.clear()


def print_status(text: str) -> None:
    """Print `text`, which names the current step of a command, to standard error if that is a terminal."""
    if sys.stderr.isatty():
        click.echo(text, err=True)


def show_progress[Item](rows: Iterable[Item], total: int | None) -> Iterable[Item]:
    """Wrap `rows` in a progress bar on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        return rows
    from tqdm import tqdm

    # The delay keeps the line free for the compilation notice of a first run.
    bar: Iterable[Item] = tqdm(rows, total=total, unit=" rows", leave=False, delay=0.5)
    return bar


def _iter_result_lines(result: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the title and the formatted value of each line. The items of a nested mapping are indented."""
    for key, value in result.items():
        title = _KEY_TITLES.get(key, key.replace("_", " "))
        is_percentage = key.endswith(_PERCENTAGE_KEY_SUFFIXES)
        if key == "columns":
            value = _collapse_numeric_columns(value)
        if isinstance(value, Mapping):
            yield title, ""
            yield from ((f"  {name}", _format_value(item, is_percentage)) for name, item in value.items())
        else:
            yield title, _format_value(value, is_percentage)


def _collapse_numeric_columns(columns: Mapping[str, str]) -> Mapping[str, str]:
    """Replace the numeric columns of a wide table by their count, so that the other columns are visible."""
    other_columns = {name: usage for name, usage in columns.items() if usage != "number"}
    n_numeric = len(columns) - len(other_columns)
    return (
        columns
        if n_numeric <= _MAX_LISTED_NUMERIC_COLUMNS
        else other_columns | {f"{n_numeric:,} others": "number"}
    )


def _format_value(value: Any, is_percentage: bool) -> str:
    """Format one value of a result as text."""
    if value is None or value == []:
        return "none"
    if isinstance(value, float):
        return (
            f"{value:.2%}"
            if is_percentage
            else f"{value:,.0f}"
            if 1e4 <= abs(value) < 1e15
            else f"{value:.4g}"
        )
    if type(value) is int:
        return f"{value:,}"
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _convert_to_strict_json(value: Any) -> Any:
    """Convert `value` to strict JSON. Other objects and non-finite floats, as in C=inf, become strings."""
    if isinstance(value, Mapping):
        return {str(key): _convert_to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_strict_json(item) for item in value]
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
