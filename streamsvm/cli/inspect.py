"""The `streamsvm inspect` command, which describes a checkpoint."""

from typing import Any

import click

from streamsvm.cli.options import json_option, kafka_config_option, read_checkpoint_argument
from streamsvm.cli.output import print_result
from streamsvm.io.read.schema import Schema


@click.command("inspect")
@click.argument("checkpoint")
@kafka_config_option
@json_option
def command(checkpoint: str, kafka_config: str | None, as_json: bool) -> None:
    """Show a saved model's parameters, columns, size and certificate.

    CHECKPOINT is a file, or kafka://BROKERS/STATE_TOPIC/PARTITION.
    """
    from streamsvm.streaming.column_usage import describe_columns
    from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
    from streamsvm.streaming.introspection import get_model_name, get_model_status

    model, schema_state, evaluator_state = read_checkpoint_argument(checkpoint, kafka_config)
    result: dict[str, Any] = {
        "model": get_model_name(model),
        "params": model.params,
        **get_model_status(model),
    }
    schema = Schema.from_state(schema_state) if schema_state else Schema()
    result |= {role: name for name, role in schema.roles_by_column.items()}
    if schema.feature_names:
        result["features"] = schema.feature_names
    result["columns"] = describe_columns(schema, model)
    if evaluator_state:
        result |= PrequentialEvaluator.from_state(evaluator_state, model).get_summary()
    print_result(result, as_json)
