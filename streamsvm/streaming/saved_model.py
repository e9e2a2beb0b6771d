"""Checkpoints that store a model with the schema of its source and the state of its evaluator."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from streamsvm.io import checkpoint
from streamsvm.io.checkpoint.container import CheckpointSource
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.schema import Schema
from streamsvm.io.typed_json import decode_value
from streamsvm.migrations.consumer import migrate_evaluator_state
from streamsvm.models.base import Model, get_input_features, get_required_features
from streamsvm.streaming.column_usage import build_model_schema, declare_feature_types
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator


class SavedModel(NamedTuple):
    """The contents of a checkpoint.

    Attributes
    ----------
    model
        The model.
    schema_state
        The stored schema. If `streamsvm.save` wrote the checkpoint, it lists the features of the model.
    evaluator_state
        The stored evaluator state, or None if the checkpoint has neither that nor settings.
    """

    model: Any
    schema_state: dict[str, Any] | None = None
    evaluator_state: dict[str, Any] | None = None

    def extend_read_options(self, options: ReadOptions) -> ReadOptions:
        """Return `options` with what a reader needs to know about the model's features."""
        return replace(
            options, learned=self.schema_state, required_features=get_required_features(self.model)
        )

    def build_evaluator(self, **settings: Any) -> PrequentialEvaluator:
        """Build an evaluator with empty metrics and the stored threshold, unless `settings` replace it."""
        _check_feature_names(self.model)
        evaluator = (
            PrequentialEvaluator(self.model)
            if self.evaluator_state is None
            else PrequentialEvaluator.from_state(self.evaluator_state, self.model)
        )
        evaluator.reset_metrics()
        return evaluator.configure(**settings)


def _check_feature_names(model: Any) -> None:
    """Raise ValueError if `model` has features, but no column or field of a source can match any of them."""
    names = list(get_input_features(model)) if isinstance(model, Model) else []
    if names and not any(isinstance(name, str) for name in names):
        raise ValueError(
            f"the model's feature names, such as {names[0]!r}, are not strings, so no column can match them: "
            "train it on a data frame or on dicts, not on an array"
        )


def write_saved_model(path: str, evaluator: PrequentialEvaluator, schema: Schema) -> None:
    """Write the model and the state of `evaluator`, and `schema`, to a checkpoint at `path`."""
    checkpoint.write_checkpoint(
        evaluator.model, path, {"layout": schema.to_state(), "loop": evaluator.to_state()}
    )


def read_saved_model(path: CheckpointSource) -> SavedModel:
    """Read the checkpoint at `path`, and declare its schema's feature types to its model."""
    model, extra = checkpoint.read_checkpoint(path)
    extra = extra or {}
    schema = build_model_schema(model, extra.get("layout"))
    declare_feature_types(model, schema)
    if "loop" in extra:
        return SavedModel(model, schema.to_state(), migrate_evaluator_state(extra["loop"]))
    features = get_input_features(model)
    schema.model_features = {
        name: is_required for name, is_required in features.items() if isinstance(name, str)
    }
    return SavedModel(model, schema.to_state(), _build_evaluator_state(model, extra.get("settings", {})))


def _build_evaluator_state(model: Any, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the state of a new evaluator with the stored `settings`, or None if none of them is set."""
    if all(value is None for value in settings.values()):
        return None
    evaluator = PrequentialEvaluator(model)
    with suppress(ValueError):  # The model's classes have changed in Python, so the settings no longer apply.
        evaluator.configure(**{name: decode_value(value) for name, value in settings.items()})
    return evaluator.to_state()
