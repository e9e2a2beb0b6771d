"""The JSON encoding of a model's parameters. Functions and metrics are stored by name, never as code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from river import metrics

from streamsvm.io.typed_json import decode_value, encode_value
from streamsvm.models.parameters import DEFAULT_PARTITIONED_WINDOW, DEFAULT_WINDOW, is_default_window

_DEFAULT_WINDOWS = {"window": DEFAULT_WINDOW, "partitioned_window": DEFAULT_PARTITIONED_WINDOW}


class FunctionPlaceholder(NamedTuple):
    """The name of a kernel function, which the caller of `load` must supply."""

    name: str


def encode_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each of a model's `params` to a JSON value."""
    return {name: _encode_param(name, value) for name, value in params.items()}


def _encode_param(name: str, value: Any) -> Any:
    """Convert the `value` of the parameter `name` to a JSON value."""
    if isinstance(value, metrics.base.Metric):
        metric_class = type(value)
        if getattr(metrics, metric_class.__name__, None) is not metric_class:
            raise TypeError(
                f"a checkpoint cannot store the metric {metric_class.__name__}, only those in river.metrics"
            )
        # The confusion matrix is accumulated state, not a parameter.
        arguments = {key: item for key, item in value._get_params().items() if key != "cm"}
        return {"metric": metric_class.__name__, "arguments": encode_params(arguments)}
    if is_default_window(value):
        return {"default": "window" if value == DEFAULT_WINDOW else "partitioned_window"}
    if name == "kernel" and callable(value):
        return {"function": getattr(value, "__name__", type(value).__name__)}
    if name == "by" and isinstance(value, list):
        return {"list": encode_value(tuple(value), "a value in by")}
    return encode_value(value, f"a value in {name}")


def decode_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Restore parameters from `encode_params`. A kernel function becomes a `FunctionPlaceholder`."""
    return {name: _decode_param(value) for name, value in params.items()}


def _decode_param(value: Any) -> Any:
    """Restore one parameter from its JSON value."""
    if isinstance(value, dict) and "metric" in value:
        metric_class = getattr(metrics, value["metric"])
        if not issubclass(metric_class, metrics.base.Metric):
            raise ValueError(f"{value['metric']!r} is not a metric")
        return metric_class(**decode_params(value["arguments"]))
    if isinstance(value, dict) and "function" in value:
        return FunctionPlaceholder(value["function"])
    if isinstance(value, dict) and "list" in value:
        return list(decode_value(value["list"]))
    if isinstance(value, dict) and "default" in value:
        return _DEFAULT_WINDOWS[value["default"]]
    return decode_value(value)
