"""The nodes of an `Embedding`: imputation, warps, scaling and the projection."""

import math
from collections.abc import Callable, Sequence

from streamsvm.core import MAX_ABS_VALUE, TAIL_CURVATURE
from streamsvm.io.onnx.graph import END, Tensor
from streamsvm.models.prediction_function.functions import Embedding

_MIN_SEGMENT_WIDTH = 1e-300  # It makes a segment between equal knots a step.
_MAX_ASINH_ARGUMENT = 1e150  # Its square is finite.


def count_embedding_values(embedding: Embedding) -> int:
    """Return the number of values per row in the largest tensor of `embed_rows`."""
    return max(embedding.knots.size, len(embedding.columns) + embedding.projection.shape[1])


def embed_rows(encoded: Tensor, embeddings: Sequence[Embedding], index: Tensor | None) -> Tensor:
    """Return the points of the `encoded` rows under `embeddings[index]`, or the only one if `index` is None.

    The embeddings must have the same `n_normalized` and `max_coordinate`.
    """
    graph = encoded.graph

    def load_field(name: str) -> Tensor:
        return graph.select_array((getattr(embedding, name) for embedding in embeddings), index)

    values = encoded.take(load_field("columns"), axis=1)
    values = values.apply("IsNaN").select(load_field("fill"), values)
    if n_normalized := embeddings[0].n_normalized:
        normalized = _normalize_magnitudes(values.slice_axis(-n_normalized, END, axis=1))
        values = graph.concatenate([values.slice_axis(0, -n_normalized, axis=1), normalized], axis=1)
    projections = []
    if any(len(embedding.knots) for embedding in embeddings):
        knots = load_field("knots")
        n_warped = knots.get_length()
        warped = _warp_values(values.slice_axis(0, n_warped, axis=1), knots, load_field)
        values = graph.concatenate([warped, values.slice_axis(n_warped, END, axis=1)], axis=1)
        projections.append(warped @ load_field("projection"))
    limit = embeddings[0].max_coordinate
    coordinates = ((values - load_field("shift")) * load_field("scale")).clip(-limit, limit)
    return graph.concatenate([coordinates, *projections], axis=1)


def _normalize_magnitudes(values: Tensor) -> Tensor:
    """Multiply each nonzero value by the power of two that gives it a magnitude from 2 up to 4."""
    magnitudes = values.apply("Abs").apply("Max", 1 / MAX_ABS_VALUE)
    # The logarithm is inexact at a power of two, so this takes the nearest one and then compares.
    exponents = (magnitudes.apply("Log") / math.log(2) + 0.5).apply("Floor")
    powers = values.graph.add_node("Pow", 2.0, exponents)
    return values / powers * magnitudes.apply("Less", powers).select(4.0, 2.0)


def _warp_values(values: Tensor, knots: Tensor, load_field: Callable[[str], Tensor]) -> Tensor:
    """Apply the warps with `knots`, whose other fields `load_field` returns, to the columns of `values`."""
    knot_values = load_field("knot_values")
    widths, increments = (
        table.slice_axis(1, END, axis=1) - table.slice_axis(0, -1, axis=1) for table in (knots, knot_values)
    )
    distances = values.add_axis(2) - knots.slice_axis(0, -1, axis=1)
    fractions = (distances / widths.apply("Max", _MIN_SEGMENT_WIDTH)).clip(0.0, 1.0)
    interpolated = (fractions * increments).sum_axis(2) + knot_values.take(0, axis=1)
    low, high = knots.take(0, axis=1), knots.take(-1, axis=1)
    excess = (values - values.apply("Max", low).apply("Min", high)) / (high - low)
    return interpolated + compute_asinh(excess * TAIL_CURVATURE) * (
        load_field("tail_scales") / TAIL_CURVATURE
    )


def compute_asinh(values: Tensor) -> Tensor:
    """Return the inverse hyperbolic sine. ONNX Runtime implements `Asinh` only in single precision."""
    magnitudes = values.apply("Abs").apply("Min", _MAX_ASINH_ARGUMENT)
    return values.apply("Sign") * (magnitudes + (magnitudes * magnitudes + 1.0).apply("Sqrt")).apply("Log")
