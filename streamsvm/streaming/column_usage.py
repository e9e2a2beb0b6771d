"""Synchronise a model's feature types with its source's schema, and report how each column is used."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamsvm.io.read.cells import normalize_code
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.io.read.schema import Schema
from streamsvm.models.base import Model
from streamsvm.preprocessing.scalars import to_builtin
from streamsvm.preprocessing.usage import EXCLUDED
from streamsvm.streaming.introspection import get_model_keys
from streamsvm.streaming.model_selection import get_model_task


def declare_feature_types(model: Any, schema: Schema) -> None:
    """Add the feature types of `schema`, which cannot be inferred from values, to `model.kinds` in place."""
    if isinstance(model, Model):
        current_types = dict(model.kinds or {})
        if (feature_types := current_types | schema.feature_types) != current_types:
            model.mutate({"kinds": feature_types})


def build_model_schema(model: Any, state: Mapping[str, Any] | None = None) -> Schema:
    """Build a schema from the stored `state`, if any, and from the feature types and classes of `model`."""
    schema = Schema.from_state(state) if state else Schema()
    schema.is_regression = get_model_task(model) == "regression"
    if isinstance(model, Model):
        schema.declared_types |= {
            name: column_type for name, column_type in (model.kinds or {}).items() if isinstance(name, str)
        }
        for name in get_model_keys(model):  # A code such as "007" must not be read as a number.
            if isinstance(name, str) and name not in schema.column_types:
                schema.declared_types.setdefault(name, "category")
        labels = [
            to_builtin(y.item() if isinstance(y, np.generic) else y) for y in getattr(model, "classes", ())
        ]
        schema.classes = [label for label in labels if isinstance(label, str | int | float)]
        if not state and _has_float_spelled_codes(model):
            schema.normalizes_codes = False
    return schema


def _has_float_spelled_codes(model: Model) -> bool:
    """Return whether a support vector has a declared category such as "2.0", which a reader would change."""
    names = [name for name, declared_type in (model.kinds or {}).items() if declared_type == "category"]
    if not names or not model.n_samples:
        return False
    samples = copy.deepcopy(model).support().samples  # A copy, because `support` solves for deferred samples.
    codes = {code for x in samples for name in names if isinstance(code := x.get(name), str)}
    return any(normalize_code(code) != code for code in codes)


def describe_columns(schema: Schema, model: Any) -> dict[str, str]:
    """Map each column to its role, to its current usage by `model`, or to "left out: " and the reason."""
    ignored = {
        name: f"{EXCLUDED}: {schema.ignore_reasons.get(name, 'it is ignored')}"
        for name in schema.ignored_columns
    }
    return {**_describe_features(schema, model), **schema.roles_by_column, **ignored}


def check_unused_columns(schema: Schema, model: Any) -> list[str]:
    """Return a warning for each column that `model` receives and excludes. Readers report ignored columns."""
    return [
        f"column {quote_value(name)} is {usage}"
        for name, usage in _describe_features(schema, model).items()
        if usage.startswith(EXCLUDED)
    ]


def _describe_features(schema: Schema, model: Any) -> dict[str, str]:
    """Map each feature to its usage by `model`, or to the reason for its exclusion."""
    usages = {str(name): usage for name, usage in model.columns.items()}
    # A sparse source can have many thousands of numbered features, which its schema does not list.
    unlisted = [name for name, usage in usages.items() if not (name.isdigit() and usage == "number")]
    descriptions = {}
    for name in dict.fromkeys([*schema.feature_names, *unlisted]):
        usage = usages.get(name)
        if name == model.time_feature:
            descriptions[name] = "time"
        elif name in get_model_keys(model):
            descriptions[name] = "key"
        elif name == getattr(model, "time_index", None) and usage in (None, EXCLUDED):
            descriptions[name] = "time"
        elif usage is None and schema.column_types[name] in ("number", "boolean"):
            descriptions[name] = "number"  # A model does not store zeros.
        elif usage is None or usage == EXCLUDED:
            reason = _explain_unused_column(schema.column_types.get(name), is_held=usage is not None)
            descriptions[name] = f"{EXCLUDED}: {reason}"
        else:
            descriptions[name] = usage
    return descriptions


def _explain_unused_column(column_type: str | None, is_held: bool) -> str:
    """Return why a model excludes a column. `is_held` is whether any held sample has a value in it."""
    if not is_held:
        return "no held sample has a value in it"
    if column_type == "date":
        return "its calendar cycles are uninformative for the held samples"
    if column_type in ("number", "boolean"):
        return "it does not vary among the held samples"
    return "most of its values occur only once; if it holds words, see --text, and if dates, --date-order"
