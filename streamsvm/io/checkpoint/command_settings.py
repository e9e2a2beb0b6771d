"""The settings of a command that `save` carries over from the checkpoint that `load` has read.

A model is loaded and saved to erase samples. Its column roles and decision threshold must survive that, but
not the metrics, scores and pending samples, which can depend on the erased samples.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from streamsvm.io.read.input_converter import SchemaConverter
from streamsvm.io.read.schema import Schema
from streamsvm.migrations.consumer import migrate_evaluator_state
from streamsvm.models.base import Model, get_input_features, run_transaction

_extra_by_model: WeakKeyDictionary[Model, dict[str, Any]] = WeakKeyDictionary()


def record_command_settings(model: Model, extra: Mapping[str, Any] | None) -> None:
    """Record the settings among a checkpoint's `extra` values, if it has any, for its loaded `model`.

    The model then converts raw rows as the command's reader did.
    """
    if extra and "layout" in extra:
        schema = Schema.from_state(extra["layout"])
        schema.classes = []  # A command reads them from the model.
        settings = _extract_settings(extra["loop"]) if "loop" in extra else extra.get("settings", {})
        _extra_by_model[model] = {"layout": schema.to_state(), "settings": settings}
        converter = SchemaConverter(schema.to_state())
        run_transaction(model, lambda state: state.set_input_converter(converter))


def _extract_settings(evaluator_state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `PrequentialEvaluator.configure`, with "positive" encoded as typed JSON."""
    state = migrate_evaluator_state(evaluator_state)
    if "settings" in state["scores"]:  # A detector.
        return dict(state["scores"]["settings"])
    output_state = state["answers"] or {}
    return {
        "threshold": output_state.get("threshold"),
        "alert_rate": (output_state.get("budget") or {}).get("share"),
        "positive": output_state.get("named"),
    }


def build_extra_values(model: Any) -> dict[str, Any] | None:
    """Return the extra values to save with `model`, or None if no settings were recorded for it."""
    if not isinstance(model, Model) or (extra := _extra_by_model.get(model)) is None:
        return None
    schema = Schema.from_state(extra["layout"])
    schema.drop_unused_fields(get_input_features(model))
    return extra | {"layout": schema.to_state()}
