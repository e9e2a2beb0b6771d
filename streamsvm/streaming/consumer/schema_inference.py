"""Infer a topic's schema from the options, from its first events, or from the samples left by an erasure."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from streamsvm.io.options import ReadOptions
from streamsvm.io.read.cells import DATE_ORDER_HINT
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.io.read.schema import (
    COLUMN_ROLES,
    Record,
    Schema,
    build_initial_schema,
    collect_declared_types,
    load_learned_schema,
)
from streamsvm.io.read.type_inference import ColumnType, infer_column_type
from streamsvm.preprocessing.dates import list_date_orders
from streamsvm.preprocessing.labels import MAX_CLASSES
from streamsvm.preprocessing.numbers import parse_number

logger = logging.getLogger("streamsvm")

SCHEMA_SAMPLE_SIZE = 50  # The number of events from which field types are inferred.
_MAX_OUTLIER_EVENTS = 10  # The number of those in which a field may be absent, or have another type.
_COLUMN_TYPES: dict[type, ColumnType] = {float: "number", int: "number", str: "text"}


def merge_roles(options: ReadOptions, saved_schema: Schema) -> dict[str, Any]:
    """Return the field name for each role: that of `options` if it is set, else that of `saved_schema`."""
    return {role: getattr(options, role) or getattr(saved_schema, role) for role in COLUMN_ROLES}


def build_topic_schema(options: ReadOptions) -> Schema:
    """Build a topic's schema. The roles and types in `options` override those that the model learned with."""
    learned = load_learned_schema(options)
    roles = merge_roles(options, learned)
    schema = replace(build_initial_schema(options), **roles)
    role_fields = [name for name in roles.values() if name is not None]
    for name, count in Counter([*role_fields, *set(options.ignore)]).items():
        if count > 1:
            raise ValueError(f"the field {quote_value(name)} is given two roles")
    schema.declared_types |= collect_declared_types(options, lambda name, option: name)
    # A field "id" is ignored by default, because as a feature it would dominate the distances.
    undeclared_id = [] if "id" in learned.column_types or "id" in schema.declared_types else ["id"]
    schema.ignored_columns = sorted(
        {*learned.ignored_columns, *options.ignore, *undeclared_id} - set(role_fields)
    )
    column_types = dict(learned.column_types)
    column_types |= dict.fromkeys([*options.categorical, *options.text], "text")
    schema.column_types = {
        name: column_type for name, column_type in column_types.items() if name not in schema.ignored_columns
    }
    if schema.owner in schema.column_types:
        schema.column_types[schema.owner] = "text"
    return schema


class FieldTypeSampler:
    """Counts the types of each field in a topic's first events, and infers the fields' types from them.

    Parameters
    ----------
    schema
        The topic's schema. `update_schema` modifies it.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._type_counts: Counter[tuple[str, ColumnType]] = Counter()

    @classmethod
    def from_state(cls, state: Iterable[Sequence[Any]], schema: Schema) -> Self:
        """Build a sampler for `schema` from the result of `to_state`."""
        sampler = cls(schema)
        sampler._type_counts = Counter({(name, column_type): count for name, column_type, count in state})
        return sampler

    def to_state(self) -> list[list[Any]]:
        """Return the counts as plain data: a list of `[field name, type, count]`."""
        return [[name, column_type, count] for (name, column_type), count in self._type_counts.items()]

    def add_event(self, x: Record, y: Any) -> None:
        """Count the type of each value of one event.

        Parameters
        ----------
        x
            The event's features.
        y
            Its target, or None if it has none.
        """
        for name, value in [*x.items(), (self._schema.target, y)]:
            if name is not None and (column_type := self._get_value_type(name, value)):
                self._type_counts[name, column_type] += 1

    def update_schema(self) -> None:
        """Set each missing field type that `SCHEMA_SAMPLE_SIZE` events determine, and clear the counts."""
        for (name, column_type), count in self._type_counts.items():
            if infer_column_type({column_type: count}, SCHEMA_SAMPLE_SIZE, _MAX_OUTLIER_EVENTS):
                self._schema.column_types.setdefault(name, column_type)
        self.clear_counts()

    def clear_counts(self) -> None:
        """Discard the counts of the events so far."""
        self._type_counts.clear()

    def _get_value_type(self, name: str, value: Any) -> ColumnType | None:
        """Return the type of `value`. A feature's numeric string is a number, because the model parses it."""
        is_feature = name != self._schema.target and name not in self._schema.declared_types
        if is_feature and type(value) is str and parse_number(value, ".") is not None:
            return "number"
        return _COLUMN_TYPES.get(type(value))


class DateOrderDetector:
    """Infers the order of day and month from a topic's first date that is valid in only one order.

    Parameters
    ----------
    schema
        The topic's schema. `detect_order` sets its `date_order`.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._ambiguous_fields: set[str] = set()

    def detect_order(self, record: Record) -> bool:
        """Return whether `record` sets the order. If it does not, replace its ambiguous dates by None."""
        schema = self._schema
        orders_by_field = {
            name: orders
            for name, value in record.items()
            if type(value) is str and self._may_be_date_field(name) and (orders := list_date_orders(value))
        }
        for orders in orders_by_field.values():
            if len(orders) == 1:
                schema.date_order = orders[0]
                return True
        for name in orders_by_field.keys() - {schema.time}:  # An ambiguous time has its own error.
            record[name] = None
            if name not in self._ambiguous_fields:
                self._ambiguous_fields.add(name)
                logger.warning(
                    "the field %s is read as missing until a date shows the order of day and month: %s, "
                    "or --categorical if it is not a date",
                    quote_value(name),
                    DATE_ORDER_HINT,
                )
        return False

    def _may_be_date_field(self, name: str) -> bool:
        """Return whether the field `name` is the time, or a feature whose type is still unknown."""
        schema = self._schema
        if name in schema.column_types or name in schema.declared_types:
            return name == schema.time
        return name not in (schema.target, schema.id, schema.owner, schema.weight)


def rebuild_topic_schema(
    schema: Schema, options: ReadOptions, samples: Sequence[Record], labels: Sequence[Any], time_feature: Any
) -> None:
    """Replace a schema's field types and classes with those of the samples that remain after an erasure.

    Parameters
    ----------
    schema
        The schema to modify.
    options
        The consumer's options. The fields in `categorical` and `text` keep the type "text".
    samples
        Features that show every value type of the model's samples, and of those whose label is pending.
    labels
        The targets of the model's samples.
    time_feature
        The model's `time_feature` parameter.
    """
    column_types = infer_field_types(samples)
    if schema.target is not None:
        label_by_type = {type(label): label for label in labels}
        column_types |= infer_field_types({schema.target: label} for label in label_by_type.values())
    column_types |= dict.fromkeys([*options.categorical, *options.text], "text")
    for name in schema.ignored_columns:
        column_types.pop(name, None)
    # The settings name these fields, and no sample has them as features.
    for name in filter(None, (schema.id, schema.owner, schema.time, schema.weight, time_feature)):
        column_types.pop(name, None)
        if name in schema.column_types:
            column_types[name] = schema.column_types[name]
    schema.column_types = column_types
    schema.classes = [] if schema.is_regression else sorted(set(labels), key=repr)[:MAX_CLASSES]


def infer_field_types(samples: Iterable[Mapping[Any, Any]]) -> dict[str, ColumnType]:
    """Infer the type of each field from samples that a model has accepted.

    Parameters
    ----------
    samples
        The samples' features. None and booleans do not count towards a type.

    Returns
    -------
    dict
        The type of each field, which is "either" if it has both numbers and text. The fields are sorted, so
        their order does not depend on an erased sample.

    Examples
    --------
    >>> infer_field_types([{"b": 1.5, "a": "red", "missing": None}, {"b": "high", "10": 3, "9": 4}])
    {'9': 'number', '10': 'number', 'a': 'text', 'b': 'either'}
    """
    type_counts: defaultdict[str, defaultdict[ColumnType, int]] = defaultdict(lambda: defaultdict(int))
    for sample in samples:
        for name, value in sample.items():
            if isinstance(name, str) and value is not None and not isinstance(value, bool):
                type_counts[name]["number" if isinstance(value, int | float) else "text"] += 1
    return {
        name: infer_column_type(type_counts[name], sum(type_counts[name].values()), 0) or "either"
        for name in sorted(type_counts, key=_get_field_sort_key)
    }


def _get_field_sort_key(name: str) -> tuple[float, str]:
    """Return a key that sorts numbered fields first, so that a headerless table keeps its column order."""
    return len(name) if name.isdigit() else math.inf, name
