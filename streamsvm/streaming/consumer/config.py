"""The configuration from which a message processor is built or restored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from streamsvm.io import checkpoint
from streamsvm.io.checkpoint.container import CheckpointSource
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.schema import COLUMN_ROLES, Schema, collect_declared_types
from streamsvm.migrations.consumer import migrate_consumer_state, migrate_evaluator_state
from streamsvm.migrations.schema import migrate_schema_state
from streamsvm.streaming.column_usage import build_model_schema, declare_feature_types
from streamsvm.streaming.consumer.decoder import MessageDecoder
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.consumer.replies import ReplySinks
from streamsvm.streaming.consumer.schema_inference import merge_roles
from streamsvm.streaming.consumer.task_selection import TaskSelector, parse_numeric_label
from streamsvm.streaming.evaluation.classification import ClassificationOutput
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.evaluation.pending_labels import LateLabels
from streamsvm.streaming.introspection import get_model_keys, get_model_name
from streamsvm.streaming.saved_model import SavedModel


def prepare_initial_model(
    model: Any, read_options: ReadOptions, schema_state: Mapping[str, Any] | None = None
) -> SavedModel:
    """Declare the feature types of `read_options` to `model`, and return it with its schema.

    The schema is `schema_state`, if given, with the classes of `model`.
    """
    schema = build_model_schema(model, schema_state)
    roles = merge_roles(read_options, schema)
    for role, name in roles.items():
        if name is not None and name in get_model_keys(model):
            raise ValueError(f"the field {name!r} is given to both --{role} and --by")
    for name in set(read_options.ignore).intersection(get_model_keys(model)):
        raise ValueError(f"the field {name!r} is given to both --ignore and --by")
    declare_feature_types(
        model, Schema(declared_types=collect_declared_types(read_options, lambda name, option: name), **roles)
    )
    return SavedModel(model, schema.to_state())


@dataclass(frozen=True)
class ProcessorConfig:
    """The initial model of a processor, and its settings for decoding, evaluation and checkpoints.

    Parameters
    ----------
    initial_state
        The model, schema and evaluator state to start from if there is no checkpoint.
    read_options
        The roles and types of the fields.
    late_label_config
        The limits on pending samples.
    evaluator_settings
        The arguments of `PrequentialEvaluator.configure`.
    checkpoint_every
        The seconds between checkpoints.
    lock_timeout
        The seconds to wait for another process to release a checkpoint file.
    infers_model
        Whether the labels select the model, so that stored partitions may differ in their task.
    awaits_labels
        Whether the initial model was selected without any label, so that it is provisional.
    """

    initial_state: SavedModel
    read_options: ReadOptions
    late_label_config: LateLabels = field(default_factory=LateLabels)
    evaluator_settings: Mapping[str, Any] = field(default_factory=dict)
    checkpoint_every: float = 10.0
    lock_timeout: float = 10.0
    infers_model: bool = False
    awaits_labels: bool = False

    def __post_init__(self) -> None:
        for name, value in (("checkpoint_every", self.checkpoint_every), ("lock_timeout", self.lock_timeout)):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be 0 or more seconds, not {value!r}")

    def build_processor(self, replies: ReplySinks) -> MessageProcessor:
        """Build a processor that trains the initial model in place and sends its replies to `replies`."""
        decoder = MessageDecoder(replace(self.read_options, learned=self.initial_state.schema_state))
        processor = MessageProcessor(
            self.initial_state.build_evaluator(**self.evaluator_settings),
            decoder,
            self.late_label_config,
            replies,
        )
        if self.awaits_labels:
            processor.task_selector = self._build_task_selector(processor, 0)
        return processor

    def _build_task_selector(self, processor: MessageProcessor, label_count: int) -> TaskSelector | None:
        """Build the selector for `processor`, or return None if a setting requires its classifier."""
        schema, params = processor.decoder.schema, processor.model.params
        settings = [self.evaluator_settings.get(name) for name in ClassificationOutput.SETTING_NAMES]
        settings += [params.get("class_weight"), params.get("metric")]
        if (
            not self.infers_model
            or any(value is not None for value in settings)
            or schema.target in schema.declared_types
            or type(parse_numeric_label(self.late_label_config.default)) in (bool, str)
        ):
            return None
        return TaskSelector(label_count, bool(self.evaluator_settings.get("explain")))

    def restore_processor(
        self, path: CheckpointSource, replies: ReplySinks
    ) -> tuple[MessageProcessor, dict[str, Any]]:
        """Restore a processor from a consumer's checkpoint.

        Parameters
        ----------
        path
            The checkpoint.
        replies
            The destinations of replies and dead letters.

        Returns
        -------
        processor : MessageProcessor
            A processor that continues from the stored offsets.
        extra : dict
            Everything that the checkpoint stores besides the model.

        Raises
        ------
        ValueError
            If `path` is not a consumer's checkpoint, or its settings conflict with this configuration.
        """
        kernel = getattr(self.initial_state.model, "kernel", None)
        model, extra = checkpoint.read_checkpoint(path, kernel if callable(kernel) else None)
        if not extra or "consumer" not in extra:
            raise ValueError(f"{path} is not a consumer's checkpoint: move it, and start from it with --from")
        self._check_stored_settings(path, model, migrate_schema_state(extra["layout"]))
        evaluator = PrequentialEvaluator.from_state(migrate_evaluator_state(extra["loop"]), model)
        evaluator.configure(**self.evaluator_settings)
        state = migrate_consumer_state(extra["consumer"], evaluator.task)
        read_options = replace(self.read_options, learned=extra["layout"])
        decoder = MessageDecoder.from_state(state["decoder"], read_options)
        declare_feature_types(model, decoder.schema)
        processor = MessageProcessor.from_state(state, evaluator, decoder, self.late_label_config, replies)
        if (label_count := state["task_label_count"]) is not None:
            processor.task_selector = self._build_task_selector(processor, label_count)
        return processor, extra

    def _check_stored_settings(
        self, path: CheckpointSource, model: Any, schema_state: Mapping[str, Any]
    ) -> None:
        """Raise ValueError if a stored model parameter or field role differs from the requested one."""
        saved, requested = _get_model_settings(model), _get_model_settings(self.initial_state.model)
        if self.infers_model and {saved["model"], requested["model"]} == {"autosvc", "autosvr"}:
            requested = {name: requested[name] for name in requested if name in saved and name != "model"}
        for role in COLUMN_ROLES:
            if schema_state[role] is not None and getattr(self.read_options, role) is not None:
                saved[role], requested[role] = schema_state[role], getattr(self.read_options, role)
        for name, value in requested.items():
            if saved.get(name) != value:
                raise ValueError(
                    f"{path} was made with {name}={saved.get(name)!r}, not {value!r}: "
                    "keep that setting, or use a new state location"
                )


def _get_model_settings(model: Any) -> dict[str, Any]:
    """Return the name and the parameters of `model`, except `kinds`, which derives from the schema."""
    params = {name: value for name, value in model.params.items() if name != "kinds"}
    # River's metric objects compare by identity, so compare their class names.
    metric = {"metric": type(params["metric"]).__name__} if hasattr(params.get("metric"), "get") else {}
    keys = {"by": list(get_model_keys(model)) or None} if "by" in params else {}
    return {"model": get_model_name(model), **params, **metric, **keys}
