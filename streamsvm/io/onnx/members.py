"""The nodes of a model's decision values: the weighted sum of its members' clipped values."""

import functools
import operator

from streamsvm.io.onnx.embedding import compute_asinh, count_embedding_values, embed_rows
from streamsvm.io.onnx.graph import Tensor, compute_batch_size
from streamsvm.io.onnx.kernels import ExpansionTable
from streamsvm.io.onnx.trees import compute_tree_values
from streamsvm.models.prediction_function import PredictionFunction
from streamsvm.models.prediction_function.functions import (
    AdditiveFunction,
    KernelExpansion,
    LinearFunction,
    MemberFunction,
    PartitionTrees,
    list_class_pairs,
)


def _compute_member_values(encoded: Tensor, function: MemberFunction, n_problems: int) -> Tensor:
    """Return the values of `function` for the `encoded` rows, with shape (n_rows, n_problems)."""
    graph = encoded.graph
    match function:
        case LinearFunction(embedding, weights, intercepts):
            return graph.map_batches(
                lambda rows: embed_rows(rows, [embedding], None) @ weights + intercepts,
                [encoded],
                compute_batch_size(count_embedding_values(embedding)),
                n_problems,
            )
        case AdditiveFunction(score_function, scales, offsets):
            n_classes = len(score_function.intercepts)
            scores = _compute_member_values(encoded, score_function, n_classes)
            positive, negative = (
                compute_asinh(scores.take(side, axis=1) * scales) for side in list_class_pairs(n_classes)
            )
            return (positive - negative + offsets) / 2.0
        case KernelExpansion():
            table = ExpansionTable(graph, [function])
            return graph.map_batches(
                lambda rows: table.compute_values(rows, None),
                [encoded],
                compute_batch_size(table.count_values_per_row()),
                n_problems,
            )
        case PartitionTrees():
            return compute_tree_values(encoded, function, n_problems)


def compute_decision_values(encoded: Tensor, function: PredictionFunction) -> Tensor:
    """Return the model's decision values for the `encoded` rows, before any thresholds."""
    n_problems = 1 if function.classification is None else len(function.classification.thresholds)
    limit = function.max_decision_value
    terms = [
        _compute_member_values(encoded, member.function, n_problems).clip(-limit, limit) * member.weight
        for member in function.members
        if member.weight > 0
    ]
    return functools.reduce(operator.add, terms)
