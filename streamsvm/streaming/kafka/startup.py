"""Create the consumer's clients and state store, and select its initial model, from the command's options."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from streamsvm.errors import InvalidSampleError
from streamsvm.io.checkpoint.container import CheckpointSource, InMemoryCheckpoint
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.diagnostics import format_names, quote_value
from streamsvm.io.read.schema import Record, Schema
from streamsvm.preprocessing.series_keys import get_key_features
from streamsvm.streaming.column_usage import build_model_schema, declare_feature_types
from streamsvm.streaming.consumer.config import ProcessorConfig, prepare_initial_model
from streamsvm.streaming.consumer.decoder import MessageDecoder
from streamsvm.streaming.consumer.payloads import OPERATION_FIELD
from streamsvm.streaming.consumer.replies import ReplySinks
from streamsvm.streaming.consumer.schema_inference import merge_roles
from streamsvm.streaming.consumer.task_selection import parse_numeric_label
from streamsvm.streaming.introspection import get_model_name
from streamsvm.streaming.kafka.clients import ClientFactory, ClusterAdmin, read_client_settings
from streamsvm.streaming.kafka.config import ConsumerConfig, read_first_messages
from streamsvm.streaming.kafka.serdes import CustomFormat, Deserializer, MessageFormat
from streamsvm.streaming.kafka.state.base import StateStore
from streamsvm.streaming.kafka.state.changelog_records import read_changelog_checkpoint
from streamsvm.streaming.kafka.state.changelog_store import ChangelogStateStore
from streamsvm.streaming.kafka.state.file_store import FileStateStore
from streamsvm.streaming.model_selection import build_model
from streamsvm.streaming.sample_task import infer_sample_task
from streamsvm.streaming.saved_model import SavedModel, read_saved_model


@dataclass(frozen=True)
class ConsumerContext:
    """The Kafka resources and the configuration of one consumer. The caller must close `store`."""

    clients: ClientFactory
    cluster: ClusterAdmin
    config: ConsumerConfig
    deserializer: Deserializer
    store: StateStore
    stop_event: threading.Event


def create_consumer_context(
    brokers: str,
    group: str,
    config: ConsumerConfig,
    stop_event: threading.Event,
    state_directory: str | None = None,
    kafka_config: str | None = None,
    lock_timeout: float = ProcessorConfig.lock_timeout,
    schema_registry: str | None = None,
    decoder: str | None = None,
) -> ConsumerContext:
    """Create the clients, the deserializer and the state store of a consumer.

    Parameters
    ----------
    brokers, group
        The values of `bootstrap.servers` and `group.id`.
    config
        The topics and the timeouts.
    stop_event
        Requests a shutdown when it is set.
    state_directory
        The directory of the checkpoint files. It is used only if `config.state_topic` is None.
    kafka_config
        The path of a file of client settings.
    lock_timeout
        The seconds to wait for another process to release a checkpoint file.
    schema_registry, decoder
        The URL of a schema registry, or a decoding function as `MODULE:FUNCTION`. At most one may be given.

    Returns
    -------
    ConsumerContext
        The resources. The group has not been joined yet.
    """
    clients = _create_client_factory(brokers, group, kafka_config)
    deserializer = Deserializer(_create_message_format(schema_registry, decoder, clients, stop_event))
    cluster = ClusterAdmin(clients)
    store: StateStore
    if config.state_topic is None:
        store = FileStateStore(Path(state_directory or ""), clients, config, lock_timeout, stop_event.is_set)
    else:
        store = ChangelogStateStore(config.state_topic, clients, cluster, config, stop_event.is_set)
    return ConsumerContext(clients, cluster, config, deserializer, store, stop_event)


def fetch_checkpoint(
    brokers: str, state_topic: str, partition: int, kafka_config: str | None
) -> InMemoryCheckpoint:
    """Read the last checkpoint of `partition` from `state_topic`, without joining a group."""
    clients = _create_client_factory(brokers, "streamsvm", kafka_config)
    cluster = ClusterAdmin(clients)
    clients.fetch_metadata(cluster.admin_client, None, ConsumerConfig.connect_timeout)
    return read_changelog_checkpoint(clients, cluster, state_topic, partition)


def _create_client_factory(brokers: str, group: str, kafka_config: str | None) -> ClientFactory:
    return ClientFactory(brokers, group, read_client_settings(kafka_config) if kafka_config else {})


def _create_message_format(
    url: str | None, decoder: str | None, clients: ClientFactory, stop_event: threading.Event
) -> MessageFormat | None:
    """Create the format for the registry at `url` or for the function `decoder`, or return None for JSON."""
    if url is None:
        return None if decoder is None else CustomFormat(decoder)
    if decoder is not None:
        raise ValueError("give one of --schema-registry and --decoder")
    from streamsvm.streaming.kafka.schema_registry import (  # Needs the `registry` extra.
        SchemaRegistryFormat,
    )

    return SchemaRegistryFormat(url, clients, stop_event)


def create_processor_config(
    context: ConsumerContext,
    trained: SavedModel | None,
    name: str | None,
    params: Mapping[str, Any],
    read_options: ReadOptions,
    create_config: Callable[[SavedModel, ReadOptions], ProcessorConfig],
) -> ProcessorConfig:
    """Choose the initial model and build the processor configuration from it.

    Parameters
    ----------
    context
        Provides the stored state, and the first messages if the model must be inferred from their labels.
    trained
        The checkpoint that `--from` names, if any.
    name, params
        The model's name and parameters from the command line. `name` may be None.
    read_options
        The field roles from the command line.
    create_config
        Builds the configuration from the initial checkpoint and the effective field roles.

    Returns
    -------
    ProcessorConfig
        The configuration. If it conflicts with the stored state, ValueError is raised instead.
    """
    stored_checkpoint = context.store.find_any_checkpoint()
    awaits_labels = False
    if trained is not None:
        initial_state = trained
        if stored_checkpoint is not None:
            read_options = _merge_saved_roles(stored_checkpoint, read_options)
    elif stored_checkpoint is not None:
        initial_state = _clone_untrained_model(stored_checkpoint, name, params)
    else:
        messages = read_first_messages(context.clients, context.config)
        initial_state, awaits_labels = _create_untrained_model(
            map(context.deserializer.deserialize_value, messages), read_options, name, params
        )
    initial_state = initial_state._replace(
        schema_state=prepare_initial_model(
            initial_state.model, read_options, initial_state.schema_state
        ).schema_state
    )
    processor_config = replace(
        create_config(initial_state, read_options), infers_model=trained is None and name is None
    )
    if stored_checkpoint is not None:
        processor, _ = processor_config.restore_processor(stored_checkpoint, ReplySinks())
        awaits_labels = processor.task_selector is not None
    return replace(processor_config, awaits_labels=awaits_labels)


def _merge_saved_roles(stored_checkpoint: CheckpointSource, read_options: ReadOptions) -> ReadOptions:
    """Fill the roles that `read_options` omits from `stored_checkpoint`, not from the initial model."""
    saved_state = read_saved_model(stored_checkpoint).schema_state
    return replace(
        read_options, **merge_roles(read_options, Schema.from_state(saved_state) if saved_state else Schema())
    )


def _clone_untrained_model(
    stored_checkpoint: CheckpointSource, name: str | None, params: Mapping[str, Any]
) -> SavedModel:
    """Build an untrained model with the settings of `stored_checkpoint`, overridden by `name` and `params`.

    The caller reports any override that differs from the stored settings as a conflict.
    """
    model, schema_state, _ = read_saved_model(stored_checkpoint)
    if name is None or name.lower() == get_model_name(model):
        requested_params = build_model(
            get_model_name(model), params, labels=_get_weighted_labels(model)
        )._get_params()
        model = model.clone({key: requested_params[key] for key in params})
    else:
        model = build_model(name, params)
    untyped_schema = replace(build_model_schema(model, schema_state), column_types={})
    declare_feature_types(model, untyped_schema)
    return SavedModel(model, untyped_schema.to_state())


def _get_weighted_labels(model: Any) -> list[Any]:
    """Return the keys of the model's `class_weight`, if that is a mapping."""
    weights = getattr(model, "class_weight", None)
    return list(weights) if isinstance(weights, Mapping) else []


def _create_untrained_model(
    values: Iterable[Any], read_options: ReadOptions, name: str | None, params: Mapping[str, Any]
) -> tuple[SavedModel, bool]:
    """Build the model `name`, or the self-tuning model that matches the labels if `name` is None.

    The messages in `values` are read only if the labels are needed, or to check the fields of `by`.
    The second result is whether they had no label to select the model by.
    """
    if name is None and read_options.target is None:
        raise ValueError("name the field to predict with --target")
    if key_features := get_key_features(params.get("by")):
        model = build_model(name or "autoforecaster", params)
        _check_key_fields(values, MessageDecoder(read_options), key_features)
        return SavedModel(model), False
    needs_labels = name is None or isinstance(params.get("class_weight"), dict)
    decoder = MessageDecoder(read_options)
    samples = list(_iter_labelled_records(values, decoder)) if needs_labels else []
    awaits_labels = name is None and not samples
    labels = [label for _, label in samples]
    if name is None:
        target = read_options.target or ""
        if target not in read_options.categorical:
            samples = [(record, parse_numeric_label(label)) for record, label in samples]
        task = infer_sample_task(samples, target, decoder.schema.date_order)
        name = "autosvr" if task == "regression" else "autosvc"
    # A later message may have shown the date order, which the first ones then need not wait for.
    schema = Schema(date_order=decoder.schema.date_order)
    model = build_model(name, params, standardize=True, labels=labels)
    return SavedModel(model, schema.to_state() if schema.date_order else None), awaits_labels


def _check_key_fields(values: Iterable[Any], decoder: MessageDecoder, key_features: Sequence[Any]) -> None:
    """Raise ValueError if the messages in `values` include events, but none has one of `key_features`."""
    names: dict[str, None] = {}
    for value in values:
        with suppress(InvalidSampleError):
            record, _ = decoder.decode_message(value)
            if OPERATION_FIELD not in record and not decoder.has_no_features(record):
                names |= dict.fromkeys(record)
    for name in key_features:
        if names and name not in names:
            raise ValueError(
                f"--by: the first events have no field {quote_value(name)}; "
                f"the fields are {format_names(list(names))}"
            )


def _iter_labelled_records(values: Iterable[Any], decoder: MessageDecoder) -> Iterator[tuple[Record, Any]]:
    """Yield the record and the label of each valid message in `values` that has one."""
    for value in values:
        with suppress(InvalidSampleError):
            record, _ = decoder.decode_message(value)
            if (label := record.get(decoder.schema.target or "")) is not None:
                yield record, label
