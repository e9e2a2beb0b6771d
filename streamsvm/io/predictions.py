"""The CSV files that `streamsvm run`, `streamsvm predict` and `streamsvm forecast` write."""

import csv
import datetime
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from streamsvm.io.read.rows import Row
from streamsvm.io.read.schema import Schema

WriteCallback = Callable[[Row, Mapping[str, Any]], object]

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# A spreadsheet that splits at ";" or at tabs ignores the quotes around a comma-separated cell.
_EMBEDDED_FORMULA_PATTERN = re.compile(r'[;\t\r\n](?=[ "]*[-=+@])')
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def _format_json_cell(value: Any) -> str:
    """Encode `value` as JSON, with semicolons as escape sequences so that a spreadsheet cannot split it."""
    return _encode_json(value).replace(";", "\\u003b")


_CELL_FORMATTERS = {"alert": int, "probabilities": _format_json_cell, "reasons": _format_json_cell}


class PredictionWriter:
    """A callable that writes one CSV line per prediction. The constructor writes the header.

    Parameters
    ----------
    file
        The text file to write to.
    schema
        The source's schema. The columns `id` and `target` follow `line` if the schema has those roles.
    fields
        The names of the output fields, which are the remaining columns.
    """

    def __init__(self, file: IO[str], schema: Schema, fields: Sequence[str]) -> None:
        self._write_row = csv.writer(file, lineterminator="\n").writerow
        self._has_id = schema.id is not None
        self._has_target = schema.target is not None
        self._formatters = [(name, _CELL_FORMATTERS.get(name, _escape_formula)) for name in fields]
        self._write_row(["line", *["id"] * self._has_id, *["target"] * self._has_target, *fields])

    def __call__(self, row: Row, fields: Mapping[str, Any]) -> None:
        """Write the line for `row`, whose output `fields` are given by name."""
        _, y, keywords, line = row
        cells: list[Any] = [line]
        if self._has_id:
            cells.append(_escape_formula(keywords["id"]))
        if self._has_target:
            cells.append(_escape_formula(y))
        cells += [format_field(fields[name]) for name, format_field in self._formatters]  # type: ignore[operator]
        self._write_row(cells)


@contextmanager
def write_in_line_order(write: WriteCallback) -> Iterator[WriteCallback]:
    """Yield a callback that buffers predictions, and pass them to `write` in the source's order on exit."""
    entries: list[tuple[Row, Mapping[str, Any]]] = []
    try:
        yield lambda row, fields: entries.append((row, fields))
    finally:
        for row, fields in sorted(entries, key=lambda entry: entry[0][3]):
            write(row, fields)


def write_forecasts(file: IO[str], rows: Sequence[Mapping[Any, Any]], names: Mapping[Any, Any]) -> None:
    """Write the `rows` of `forecast_many` as CSV. `names` maps each of their fields to its column's name."""
    write_row = csv.writer(file, lineterminator="\n").writerow
    write_row([_escape_formula(name) for name in names.values()])
    columns = [_format_forecast_column([row[field] for row in rows]) for field in names]
    for cells in zip(*columns, strict=True):
        write_row(cells)


def _format_forecast_column(values: Sequence[Any]) -> list[Any]:
    """Return the cells for `values`. An infinite bound is empty, and a column of midnights has no times."""
    if all(isinstance(value, datetime.datetime) and value.timetz() == datetime.time() for value in values):
        return [value.date() for value in values]
    return [
        None if isinstance(value, float) and not math.isfinite(value) else _escape_formula(value)
        for value in values
    ]


def _escape_formula(value: Any) -> Any:
    """Insert an apostrophe wherever a spreadsheet could start a formula, except before a signed integer."""
    if type(value) is not str or value.isalnum():
        return value
    value = _EMBEDDED_FORMULA_PATTERN.sub(lambda match: match[0] + "'", value)
    if value.startswith(_FORMULA_PREFIXES) and not (value[0] in "+-" and value[1:].isdigit()):
        return "'" + value
    return value
