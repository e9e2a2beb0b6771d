"""Infer the task of samples that do not come from a file, by the rule that applies to a file."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

from streamsvm.io.read.diagnostics import ReadDiagnostics
from streamsvm.io.read.schema import Record, RecordStream, Schema
from streamsvm.io.source import Source
from streamsvm.preprocessing.dates import DateOrder, parse_timestamp
from streamsvm.streaming.model_selection import TaskType, infer_source_task


def infer_sample_task(
    samples: Sequence[tuple[Mapping[Any, Any], Any]],
    target_name: str = "",
    date_order: DateOrder | None = None,
) -> TaskType:
    """Infer the task as `infer_source_task` does, from the targets, their name and the samples' dates.

    Parameters
    ----------
    samples
        The fields and the target of each of the first labelled samples. Without any, the task is
        classification.
    target_name
        The name of the target field, if it is known.
    date_order
        The order of day and month in dates that are strings.

    Examples
    --------
    >>> samples = [({}, count) for count in [0, 1, 2] * 6]
    >>> infer_sample_task(samples), infer_sample_task(samples, "units_sold")
    ('classification', 'regression')
    """
    if not samples:
        return "classification"
    records = [_extract_dates(x, date_order) | {target_name: y} for x, y in samples]
    date_names = {name for record in records for name in record} - {target_name}
    schema = Schema(target=target_name, column_types=dict.fromkeys(date_names, "date"))
    record_stream = RecordStream(schema, ((record, line) for line, record in enumerate(records, 1)))
    return infer_source_task(Source("jsonl", record_stream, ReadDiagnostics()))


def _extract_dates(x: Mapping[Any, Any], date_order: DateOrder | None) -> Record:
    """Return the fields of `x` that are dates, after parsing its strings."""
    values = {
        name: parse_timestamp(value, date_order) if isinstance(value, str) else value
        for name, value in x.items()
    }
    return {name: value for name, value in values.items() if isinstance(value, datetime.date)}
