"""The `streamsvm consume` command, which predicts and learns from a Kafka topic."""

import gc
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from streamsvm.cli.options import (
    CommandFunction,
    alert_options,
    by_option,
    date_order_option,
    decision_options,
    json_option,
    kafka_config_option,
    model_options,
    read_checkpoint_argument,
)
from streamsvm.cli.output import escape_control_characters, print_result
from streamsvm.io.options import ReadOptions

if TYPE_CHECKING:
    from streamsvm.streaming.kafka.service import ConsumerService

_FIELD_OPTIONS = (
    "target",
    "id",
    "owner",
    "time",
    "weight",
    "ignore",
    "categorical",
    "text",
    "date_order",
    "missing",
)
_DURATION_OPTIONS = ("label_delay", "erase_every", "erase_within", "commit_every", "connect_timeout")
_OFFSET_OPTIONS = ("start_at_end", "stop_at_end", "allow_gaps")
_EVALUATOR_OPTIONS = ("quantile", "warm_up", "adapt_after", "threshold", "alert_rate", "positive", "explain")


def _make_seconds_option(name: str, help: str) -> Callable[[CommandFunction], CommandFunction]:
    return click.option(name, type=click.FloatRange(min=0), metavar="SECONDS", help=help)


@click.command("consume")
@click.option(
    "--brokers",
    required=True,
    metavar="HOSTS",
    help="The bootstrap servers, such as kafka1:9092,kafka2:9092.",
)
@click.option("--topic", "event_topic", required=True, metavar="NAME", help="The event topic.")
@click.option("--group", required=True, metavar="NAME", help="The consumer group.")
@click.option("--state-topic", metavar="NAME", help="Store the state in this topic (exactly once).")
@click.option(
    "--state-replicas",
    type=click.IntRange(1, 2**15 - 1),
    metavar="COUNT",
    help="The state topic's replication factor. [default: the event topic's]",
)
@click.option(
    "--state",
    "state_directory",
    metavar="DIRECTORY",
    help="Store the state in files instead (at least once).",
)
@click.option(
    "--model-scope",
    type=click.Choice(["partition", "topic"]),
    help="One model per partition, or one for the whole topic. [default: the stored scope, or partition]",
)
@click.option("--target", metavar="FIELD", help="The field to predict. A detector needs none.")
@model_options
@by_option
@click.option("--from", "start_from", metavar="CHECKPOINT", help="Start new partitions from a saved model.")
@click.option("--output-topic", metavar="NAME", help="The topic for predictions and other replies.")
@click.option(
    "--dead-letter-topic",
    metavar="NAME",
    help="The topic for invalid messages, with the reason.",
)
@kafka_config_option
@click.option(
    "--schema-registry", metavar="URL", help="Decode Avro, Protobuf and JSON Schema with this registry."
)
@click.option(
    "--decoder", metavar="MODULE:FUNCTION", help="A function that decodes a message's bytes to a dict."
)
@click.option(
    "--start-at-end", is_flag=True, help="Skip the existing messages of a partition without a checkpoint."
)
@click.option("--stop-at-end", is_flag=True, help="Stop once every partition is read to its end.")
@click.option("--allow-gaps", is_flag=True, help="Continue even if retention has deleted unread messages.")
@click.option("--id", metavar="FIELD", help="The sample's id, for delayed labels, corrections and erasures.")
@click.option("--owner", metavar="FIELD", help="The sample's owner, for erasures.")
@click.option(
    "--time",
    metavar="FIELD",
    help="The sample's time, for max_age and erasures. [default: the message timestamp]",
)
@click.option("--weight", metavar="FIELD", help="The sample weight.")
@click.option("--ignore", metavar="FIELD", multiple=True, help="Exclude a field. Repeatable.")
@click.option("--categorical", metavar="FIELD", multiple=True, help="Read a field as categories. Repeatable.")
@click.option("--text", metavar="FIELD", multiple=True, help="Read a field as free text. Repeatable.")
@date_order_option
@click.option("--missing", metavar="TEXT", multiple=True, help="A marker for missing values. Repeatable.")
@click.option(
    "--label-topic",
    metavar="NAME",
    help="A topic of labels. In the partition scope, it must be partitioned like the event topic.",
)
@_make_seconds_option(
    "--label-delay", "How long to delay the label topic, to allow for the producers' clock skew. [default: 1]"
)
@_make_seconds_option("--label-timeout", "How long a sample waits for its label. [default: no limit]")
@click.option(
    "--default-label", metavar="VALUE", help="The label of a timed-out sample. [default: drop the sample]"
)
@click.option(
    "--max-waiting",
    type=int,
    metavar="SAMPLES",
    help="The maximum number of pending samples per model. [default: 50000]",
)
@_make_seconds_option("--erase-every", "The interval for applying other partitions' erasures. [default: 5]")
@_make_seconds_option("--erase-within", "How long the state topic may keep an erased sample. [default: 3600]")
@_make_seconds_option(
    "--commit-every", "The interval between transactions, with a state topic. [default: 0.1]"
)
@_make_seconds_option("--checkpoint-every", "The interval between checkpoints. [default: 10]")
@_make_seconds_option("--lock-timeout", "How long to wait for a locked checkpoint. [default: 10]")
@_make_seconds_option("--connect-timeout", "How long to wait for the brokers at startup. [default: 15]")
@click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve Prometheus metrics on this port.",
)
@click.option(
    "--metrics-host",
    default="127.0.0.1",
    metavar="ADDRESS",
    show_default=True,
    help="The address to serve them on.",
)
@decision_options
@alert_options
@json_option
def command(**options: Any) -> None:
    """Predict and learn from a Kafka topic, with one model per partition or one for the topic.

    A message is one JSON object, unless --schema-registry or --decoder is given. The consumer can be killed
    at any time, and resumes from its stored state. SIGTERM and Ctrl-C stop it cleanly.
    """
    from streamsvm.streaming import introspection
    from streamsvm.streaming.kafka.summary import aggregate_summaries

    with ExitStack() as stack:
        stack.enter_context(_log_to_stderr())
        stop_event = threading.Event()
        service = _create_service(options, stop_event, stack)
        stack.enter_context(_handle_stop_signals(stop_event.set))
        # Otherwise replies would pause whenever the collector scans the imported libraries' objects.
        gc.freeze()
        processors = service.run()
    partition_summaries = {
        partition: processor.summary() | introspection.get_model_status(processor.model)
        for partition, processor in processors.items()
    }
    # Labels may have replaced the initial model by a regressor.
    regressors = [
        processor.model for processor in processors.values() if processor.evaluator.task == "regression"
    ]
    result = {
        "model": introspection.get_model_name(regressors[0]) if regressors else service.model_name,
        **aggregate_summaries(list(processors.values()), list(partition_summaries.values())),
        "handled": service.n_processed,
        "seconds": service.processing_seconds,
    }
    print_result(
        result | ({"partitions": partition_summaries} if options["as_json"] else {}), options["as_json"]
    )


def _select_given_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if options[name] is not None}


def _create_service(
    options: dict[str, Any], stop_event: threading.Event, stack: ExitStack
) -> ConsumerService:
    """Build the consumer from the command-line `options`, and register its resources with `stack`."""
    from streamsvm.streaming.consumer.config import ProcessorConfig
    from streamsvm.streaming.consumer.monitoring import MetricsServer
    from streamsvm.streaming.evaluation.pending_labels import LateLabels
    from streamsvm.streaming.kafka.config import ConsumerConfig
    from streamsvm.streaming.kafka.scope import resolve_model_scope
    from streamsvm.streaming.kafka.service import ConsumerService
    from streamsvm.streaming.kafka.startup import create_consumer_context, create_processor_config
    from streamsvm.streaming.model_selection import parse_params, to_by_parameter
    from streamsvm.streaming.training_source import check_trained_keys

    if (options["state_directory"] is None) == (options["state_topic"] is None):
        raise ValueError("pass exactly one of --state-topic NAME and --state DIRECTORY")
    model_name, params = options["model_name"], parse_params(options["params"])
    if options["start_from"] and (model_name or params):
        raise ValueError("--model and --param cannot be used with --from, whose checkpoint determines them")
    if options["by"]:
        if "by" in params:
            raise ValueError("--by and --param by both name the key fields; give only one")
        params["by"] = to_by_parameter(options["by"])
    default_label = parse_params(
        f"default={text}" for text in _select_given_options(options, "default_label").values()
    )
    read_options = ReadOptions(**_select_given_options(options, *_FIELD_OPTIONS))
    late_labels = LateLabels(
        timeout=options["label_timeout"], **_select_given_options(options, "max_waiting"), **default_label
    )

    def create_config(initial_state: Any, read_options: ReadOptions) -> ProcessorConfig:
        intervals = _select_given_options(options, "checkpoint_every", "lock_timeout")
        return ProcessorConfig(
            initial_state,
            read_options,
            late_labels,
            _select_given_options(options, *_EVALUATOR_OPTIONS),
            **intervals,
        )

    consumer_config = ConsumerConfig(
        event_topic=options["event_topic"],
        label_topic=options["label_topic"],
        output_topic=options["output_topic"],
        dead_letter_topic=options["dead_letter_topic"],
        state_topic=options["state_topic"],
        state_replicas=options["state_replicas"],
        **_select_given_options(options, *_DURATION_OPTIONS, *_OFFSET_OPTIONS),
    )
    context = create_consumer_context(
        options["brokers"],
        options["group"],
        consumer_config,
        stop_event,
        options["state_directory"],
        **_select_given_options(options, "kafka_config", "lock_timeout", "schema_registry", "decoder"),
    )
    stack.callback(context.store.close)
    context = replace(
        context, config=resolve_model_scope(context.config, context.store, options["model_scope"])
    )
    saved_model = options["start_from"] and read_checkpoint_argument(
        options["start_from"], options["kafka_config"]
    )
    if saved_model:
        check_trained_keys(saved_model.model, options["by"])
    processor_config = create_processor_config(
        context, saved_model or None, model_name, params, read_options, create_config
    )
    metrics_server = None
    if options["metrics_port"] is not None:
        metrics_server = stack.enter_context(
            closing(MetricsServer(options["metrics_port"], options["metrics_host"]))
        )
    return ConsumerService(context, processor_config, metrics_server)


class _StderrLogHandler(logging.Handler):
    """A log handler that writes to standard error, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        click.echo(
            f"{record.levelname.capitalize()}: {escape_control_characters(record.getMessage())}", err=True
        )


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print the package's log records from level INFO upward while the context is active."""
    logger, handler = logging.getLogger("streamsvm"), _StderrLogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def _handle_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGTERM and SIGINT while the context is active."""
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda *_: stop())
        for signal_number in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
