"""Conversion of nested and typed values to the features that a model learned from.

A model that predates date and vector features has a flat schema: each entry of a list is a separate feature,
and a date in a River data set is a number. This is the only module that reads values differently for such a
model. A reader selects its adapter once, when it opens a source.
"""

from collections.abc import Callable
from datetime import UTC, date, datetime
from functools import partial
from typing import Any, NamedTuple

from streamsvm.io.read.cells import format_cell
from streamsvm.io.read.diagnostics import MAX_NAME_CHARACTERS, check_feature_count, quote_value
from streamsvm.io.read.schema import Record, Schema
from streamsvm.preprocessing.feature_types import convert_list

_CONTAINER_TYPES = frozenset({dict, list})


class RecordAdapter(NamedTuple):
    """The conversions that differ between current schemas and flat ones.

    Attributes
    ----------
    flatten
        Converts a nested record to one without nested objects.
    convert_dataset_value
        Converts a feature value of a River data set to a type that a model accepts.
    format_number
        Converts a number in a column of strings to a string.
    preserves_booleans
        Whether a boolean in a column of strings stays a boolean.
    """

    flatten: Callable[[Record], Record]
    convert_dataset_value: Callable[[Any], Any]
    format_number: Callable[[Any], str]
    preserves_booleans: bool


def select_record_adapter(schema: Schema) -> RecordAdapter:
    """Select the conversions that give a model the features it learned from.

    Parameters
    ----------
    schema
        The schema stored with the model, or an empty one for a new model.

    Returns
    -------
    RecordAdapter
        The adapter for flat schemas if `schema` is one, and otherwise the current adapter.
    """
    if schema.is_flat:
        return RecordAdapter(
            flatten=partial(flatten_record, splits_lists=True),
            convert_dataset_value=_convert_flat_dataset_value,
            format_number=str,
            preserves_booleans=True,
        )
    return RecordAdapter(
        flatten=flatten_record,
        convert_dataset_value=_convert_dataset_value,
        format_number=format_cell,
        preserves_booleans=False,
    )


def _convert_dataset_value(value: Any) -> Any:
    """Return a number, a date or None unchanged, and any other value as a string."""
    return value if value is None or isinstance(value, int | float | date) else str(value)


def _convert_flat_dataset_value(value: Any) -> Any:
    """Convert as `_convert_dataset_value` does, but a datetime to Unix seconds and a date to its ordinal."""
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    return value.toordinal() if isinstance(value, date) else _convert_dataset_value(value)


def flatten_record(record: Record, splits_lists: bool = False) -> Record:
    """Return `record` with nested objects replaced by fields with dotted names.

    A list is expanded too if it is neither a vector nor tags, or if `splits_lists` is true.

    Examples
    --------
    >>> flatten_record({"size": {"width": 2}, "point": [0.5, None], "items": [{"n": 3}]})
    {'size.width': 2, 'point': [0.5, None], 'items.0.n': 3}
    """
    if _CONTAINER_TYPES.isdisjoint(map(type, record.values())):
        check_feature_count(len(record))
        return record
    flat_record: Record = {}
    try:
        check_feature_count(_flatten_container(record, "", flat_record, splits_lists))
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    return flat_record


def _flatten_container(container: Any, prefix: str, flat_record: Record, splits_lists: bool) -> int:
    """Add the items of a dict or list to `flat_record`. Return the number of scalars that were added."""
    feature_count = 0
    for key, value in container.items() if type(container) is dict else enumerate(container):
        name = f"{prefix}{key}"
        if len(name) > MAX_NAME_CHARACTERS:
            raise ValueError(
                f"the name {quote_value(name)} is over the limit of {MAX_NAME_CHARACTERS:,} characters"
            )
        size = (
            1
            if type(value) not in _CONTAINER_TYPES
            else None
            if splits_lists
            else _count_list_features(value)
        )
        if size is None:
            feature_count += _flatten_container(value, name + ".", flat_record, splits_lists)
            continue
        if name in flat_record:
            raise ValueError(f"two fields are named {quote_value(name)}")
        flat_record[name] = value
        feature_count += size
        check_feature_count(feature_count)
    return feature_count


def _count_list_features(container: Any) -> int | None:
    """Return the number of entries of a vector or a list of tags, or None for any other container."""
    if type(container) is dict:
        return None
    check_feature_count(len(container))
    if any(isinstance(item, str) for item in container):  # NumPy would pad each string to the longest.
        return len(container) if all(isinstance(item, str) for item in container) else None
    try:
        return len(convert_list(container))
    except TypeError:
        return None
