"""Conversion of a `PredictionFunction` to an ONNX model. It needs the `onnx` extra.

`inputs` encodes the features, `members` computes the decision values, and `classification` converts those to
a class and probabilities. All of them add their nodes through `graph`.
"""

import json
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from streamsvm.io.onnx.classification import estimate_probabilities, select_classes
from streamsvm.io.onnx.graph import DOUBLE, END, INT64, Graph, Tensor, compute_batch_size
from streamsvm.io.onnx.inputs import ROW_AXIS, EncodedInputs, add_inputs, check_features
from streamsvm.io.onnx.members import compute_decision_values
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.models.prediction_function import Classification, PredictionFunction

PREDICTION, PROBABILITIES = "prediction", "probabilities"


def serialize_model(function: PredictionFunction, model_name: str, number_labels: bool) -> bytes:
    """Return the contents of an ONNX file that computes `function`.

    Parameters
    ----------
    function
        The model's description.
    model_name
        The name of the graph.
    number_labels
        Whether a classifier's `prediction` is the index of its label, and not the label.

    Raises
    ------
    ValueError
        If ONNX cannot express a feature or the labels, or the file would be too large.
    """
    output_names = [PREDICTION] if function.classification is None else [PREDICTION, PROBABILITIES]
    check_features(function.features, output_names)
    graph = Graph([*(str(feature.name) for feature in function.features), *output_names])
    graph.model.producer_name = "streamsvm"
    graph.model.graph.name = model_name
    inputs = add_inputs(graph, function.features, function.n_columns)
    if function.classification is None:
        values = graph.map_batches(
            lambda *batch: compute_decision_values(inputs.expand_batch(*batch), function),
            inputs.list_tensors(),
            compute_batch_size(function.n_columns),
            n_outputs=1,
        )
        graph.add_output(PREDICTION, values.take(0, axis=1), DOUBLE, [ROW_AXIS])
    else:
        _add_classifier_outputs(graph, inputs, function, function.classification, number_labels)
    return bytes(graph.model.SerializeToString())


def _add_classifier_outputs(
    graph: Graph,
    inputs: EncodedInputs,
    function: PredictionFunction,
    classification: Classification,
    number_labels: bool,
) -> None:
    """Add the outputs `prediction` and `probabilities`, and the metadata `classes`."""
    n_labels = len(classification.labels)
    labels = np.arange(n_labels) if number_labels else _convert_labels(classification.labels)

    def classify_batch(*batch: Tensor) -> Tensor:
        values = compute_decision_values(inputs.expand_batch(*batch), function)
        probabilities = estimate_probabilities(values, classification)
        class_indices = (
            probabilities.take(classification.label_indices, axis=1).apply("ArgMax", axis=1)
            if classification.predicts_most_probable
            else select_classes(values, classification)
        )
        return graph.concatenate([class_indices.cast(DOUBLE), probabilities], axis=1)

    batch_size = compute_batch_size(max(function.n_columns, len(classification.label_indices) ** 2))
    results = graph.map_batches(classify_batch, inputs.list_tensors(), batch_size, 1 + n_labels)
    prediction = graph.add_constant(labels[classification.label_indices]).take(
        results.take(0, axis=1).cast(INT64)
    )
    graph.add_output(PREDICTION, prediction, helper.np_dtype_to_tensor_dtype(labels.dtype), [ROW_AXIS])
    graph.add_output(PROBABILITIES, results.slice_axis(1, END, axis=1), DOUBLE, [ROW_AXIS, n_labels])
    classes = classification.labels if number_labels else labels.tolist()
    helper.set_model_props(graph.model, {"classes": json.dumps(classes, default=str)})


def _is_integer(label: Any, n_bits: int) -> bool:
    """Return whether `label` is an integer whose magnitude fits in `n_bits` bits."""
    return isinstance(label, Integral) and int(label).bit_length() <= n_bits


def _convert_labels(labels: Sequence[Any]) -> NDArray[Any]:
    """Return `labels` as an array of booleans, 64-bit integers, doubles or strings."""
    if all(isinstance(label, str) for label in labels):
        return np.array(labels, dtype=object)
    if all(isinstance(label, bool | np.bool_) for label in labels):
        return np.array(labels, dtype=bool)
    if all(_is_integer(label, n_bits=63) for label in labels):
        return np.array(labels, dtype=np.int64)
    if all(isinstance(label, float | np.floating) or _is_integer(label, n_bits=53) for label in labels):
        return np.array(labels, dtype=float)
    raise ValueError(
        f"the labels, such as {quote_value(labels[0])} and {quote_value(labels[-1])}, are not all numbers or "
        "all strings; --number-labels (number_labels=True) numbers the classes from 0"
    )
