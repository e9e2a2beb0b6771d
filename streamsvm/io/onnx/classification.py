"""The nodes from decision values to a class and probabilities. They mirror those steps of the core."""

import numpy as np

from streamsvm.core import MIN_PROBABILITY
from streamsvm.io.onnx.graph import DOUBLE, INT64, Tensor
from streamsvm.models.prediction_function import Classification
from streamsvm.models.prediction_function.functions import list_class_pairs


def _expand_pairs(outcomes: Tensor, n_classes: int) -> Tensor:
    """Return each class's outcome against each other one, with shape (n_rows, n_classes, n_classes).

    `outcomes` has the outcome of each problem's positive class, from 0 to 1. The diagonal is 0.
    """
    positive, negative = list_class_pairs(n_classes)
    indices = np.zeros((n_classes, n_classes), dtype=np.int64)
    indices[positive, negative] = 1 + np.arange(len(positive))
    indices[negative, positive] = indices[positive, negative] + len(positive)
    both_outcomes = outcomes.graph.concatenate([outcomes, 1.0 - outcomes], axis=1)
    return both_outcomes.apply("Pad", [0, 1, 0, 0]).take(indices, axis=1)


def select_classes(values: Tensor, classification: Classification) -> Tensor:
    """Return the index of each row's class among those that can be predicted, with shape (n_rows, 1)."""
    n_classes = len(classification.label_indices)
    values -= classification.thresholds
    if classification.scheme == "ovr":
        return values.apply("ArgMax", axis=1)
    wins = _expand_pairs(values.apply("GreaterOrEqual", 0.0).cast(DOUBLE), n_classes)
    if classification.scheme == "dag":
        return _traverse_decision_dag(wins.apply("Flatten").cast(INT64), n_classes)
    return wins.sum_axis(2).apply("ArgMax", axis=1)


def _traverse_decision_dag(wins: Tensor, n_classes: int) -> Tensor:
    """Eliminate the loser of the first and last remaining classes until one remains, and return its index."""

    def eliminate_class(n_eliminated: Tensor, first: Tensor) -> Tensor:
        last = first + (n_classes - 1 - n_eliminated)
        return first + wins.apply("GatherElements", last * n_classes + first, axis=1)

    return wins.graph.add_loop(n_classes - 1, eliminate_class, wins.slice_axis(0, 1, axis=1))


def _couple_probabilities(pairwise: Tensor, n_classes: int) -> Tensor:
    """Solve the system (Q + 11ᵀ)p = 1 of Wu, Lin and Weng, by Gauss-Jordan elimination.

    The matrix is positive definite, so it needs no pivoting.
    """
    graph = pairwise.graph
    identity = graph.add_constant(np.eye(n_classes))
    outcomes = _expand_pairs(pairwise, n_classes)
    diagonal = (outcomes * outcomes).sum_axis(1, keepdims=True) * identity
    matrix = 1.0 - outcomes * outcomes.apply("Transpose", perm=[0, 2, 1]) + diagonal

    def eliminate_column(index: Tensor, system: Tensor) -> Tensor:
        row = system.take(index.add_axis(0), axis=1)
        factors = system.take(index, axis=2) - identity.take(index)
        return system - factors.add_axis(2) * (row / row.take(index.add_axis(0), axis=2))

    system = graph.add_loop(n_classes, eliminate_column, matrix.apply("Pad", [0, 0, 0, 0, 0, 1], 1.0))
    return system.take(n_classes, axis=2).apply("Max", MIN_PROBABILITY)


def estimate_probabilities(values: Tensor, classification: Classification) -> Tensor:
    """Return the probability of each of `classification.labels`, with shape (n_rows, n_labels)."""
    n_classes = len(classification.label_indices)
    slopes, offsets = classification.sigmoids.T
    logits: Tensor = values * slopes + offsets
    probabilities = logits.apply("Sigmoid").clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    if classification.scheme != "ovr":
        probabilities = _couple_probabilities(probabilities, n_classes)
    if n_classes > 2:
        probabilities = probabilities.apply("Pow", classification.power)
    probabilities /= probabilities.sum_axis(1, keepdims=True)
    indices = np.zeros(len(classification.labels), dtype=np.int64)
    indices[classification.label_indices] = 1 + np.arange(n_classes)
    return probabilities.apply("Pad", [0, 1, 0, 0]).take(indices, axis=1)
