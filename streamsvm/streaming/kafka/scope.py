"""Find the model scope of the stored state, and reject a different one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamsvm.io.checkpoint import read_checkpoint
from streamsvm.io.checkpoint.container import CheckpointSource
from streamsvm.streaming.kafka.config import ConsumerConfig
from streamsvm.streaming.kafka.state.base import StateStore


def get_stored_scope(extra: Mapping[str, Any] | None) -> str:
    """Return the model scope in a checkpoint's `extra` values. Only the topic scope is recorded."""
    return str((extra or {}).get("kafka", {}).get("model_scope", "partition"))


def check_stored_scope(checkpoint: CheckpointSource, stored_scope: str, model_scope: str) -> None:
    """Raise ValueError if `model_scope` differs from the `stored_scope` of `checkpoint`."""
    if stored_scope != model_scope:
        raise ValueError(
            f"{checkpoint} was made with --model-scope {stored_scope}, not {model_scope}: "
            "keep that setting, or use a new state location"
        )


def resolve_model_scope(config: ConsumerConfig, store: StateStore, model_scope: str | None) -> ConsumerConfig:
    """Return `config` with `model_scope`, which defaults to the scope in `store` and must agree with it."""
    if (checkpoint := store.find_any_checkpoint()) is not None:
        stored_scope = get_stored_scope(read_checkpoint(checkpoint)[1])
        model_scope = model_scope or stored_scope
        check_stored_scope(checkpoint, stored_scope, model_scope)
    return replace(config, model_scope=model_scope or config.model_scope)
