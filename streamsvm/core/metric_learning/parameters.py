"""The parameters of a learned metric: their layout, the map that they define, and the chain rule through it.

Each warped column has a weight, a scale for each segment of its monotone transform, and an entry in each of a
few directions that combine the columns. All other columns share one weight.
"""

import math

import numpy as np

from streamsvm.core.metric_learning.matrices import allocate_matrix
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Float32Matrix, Floats, IntMatrix, Ints, Matrix, Record
from streamsvm.core.native.simd import LANES, full_like, load, reduce_sum, store

# The layout of a column's parameters, and of the shared ones. Checkpoints store arrays of these shapes.
N_SEGMENTS = 18  # `MonotoneTransform` has one knot more.
N_DIRECTIONS = 6
LOG_WEIGHT, FIRST_SEGMENT, FIRST_DIRECTION = 0, 1, 1 + N_SEGMENTS
N_COLUMN_PARAMETERS = FIRST_DIRECTION + N_DIRECTIONS
N_SHARED_PARAMETERS = 4
LOG_GLOBAL_SCALE, LOG_UNWARPED_WEIGHT, LOG_RIDGE, LOG_INVERSE_TEMPERATURE = range(N_SHARED_PARAMETERS)


class MetricMap(Record):
    """The map from samples to points: the weighted warped columns, and their projections on the directions.

    Parameters
    ----------
    base_increments : shape (n_columns, N_SEGMENTS)
        The increase of each column's transform over each segment, before the learned scale.
    base_weight
        The weight that gives all columns together a variance of 1.
    segments, fractions : shape (n_samples, n_columns)
        The segment that contains each value, and the value's relative position in it.
    """

    base_increments: Matrix
    base_weight: float
    segments: IntMatrix
    fractions: Matrix

    # The parameters of the last call to `embed_samples`.
    increments: Matrix
    knot_values: Matrix  # By column and segment: the transform's value at the segment's start.
    weights: Floats
    directions: Float32Matrix  # By column and direction. One SIMD vector covers a row.

    # Scratch space.
    segment_sums: Matrix
    direction_gradients: Floats

    def __init__(
        self, base_increments: Matrix, base_weight: float, segments: IntMatrix, fractions: Matrix
    ) -> None:
        super().__init__(base_weight=base_weight, segments=segments, fractions=fractions)
        self.base_increments = np.ascontiguousarray(base_increments)
        self.increments, self.knot_values, self.segment_sums = np.zeros((3, *base_increments.shape))
        self.weights, self.direction_gradients = np.zeros(len(base_increments)), np.zeros(2 * LANES)
        self.directions = allocate_matrix(len(base_increments), N_DIRECTIONS)

    @property
    def n_dimensions(self) -> int:
        """The length of a point."""
        return len(self.weights) + N_DIRECTIONS

    def embed_all_samples(self, parameters: Floats) -> Float32Matrix:
        """Return the point of each sample under `parameters`: the shared ones, and then each column's."""
        points = allocate_matrix(len(self.segments), self.n_dimensions)
        embed_samples(self, parameters, np.arange(len(self.segments)), points)
        return points[:, : self.n_dimensions]


@compiled
def embed_samples(mapping: MetricMap, parameters: Floats, rows: Ints, points: Float32Matrix) -> None:
    """Unpack `parameters` into `mapping`, and write the points of the samples `rows`."""
    n_columns = len(mapping.weights)
    for column in range(n_columns):
        own = parameters[N_SHARED_PARAMETERS + column * N_COLUMN_PARAMETERS :]
        knot_values = mapping.knot_values[column]
        mapping.weights[column] = mapping.base_weight * math.exp(
            parameters[LOG_GLOBAL_SCALE] + own[LOG_WEIGHT]
        )
        for direction in range(N_DIRECTIONS):
            mapping.directions[column, direction] = mapping.base_weight * own[FIRST_DIRECTION + direction]
        total = 0.0
        for segment in range(N_SEGMENTS):
            increment = mapping.base_increments[column, segment]
            if increment:
                increment *= math.exp(own[FIRST_SEGMENT + segment])
            mapping.increments[column, segment], knot_values[segment] = increment, total
            total += increment
        median = knot_values[N_SEGMENTS // 2]  # Centered points lose less precision in their distances.
        for segment in range(N_SEGMENTS):
            knot_values[segment] -= median
    for index in range(len(rows)):
        point, segments, fractions = (
            points[index],
            mapping.segments[rows[index]],
            mapping.fractions[rows[index]],
        )
        projections = full_like(load(point, 0), 0.0)
        for column in range(np.uint64(n_columns)):
            position = column, np.uint64(segments[column])
            value = mapping.knot_values[position] + fractions[column] * mapping.increments[position]
            point[column] = value * mapping.weights[column]
            projections += load(mapping.directions[column], 0) * value
        store(point, n_columns, projections)


@inner
def backpropagate_points(
    mapping: MetricMap, rows: Ints, points: Float32Matrix, point_gradients: Float32Matrix, out: Floats
) -> None:
    """Write the gradients of the columns' parameters and of the global scale to `out`."""
    n_columns = len(mapping.weights)
    out[LOG_GLOBAL_SCALE] = 0.0
    for column in range(n_columns):
        own = out[N_SHARED_PARAMETERS + column * N_COLUMN_PARAMETERS :]
        segment_sums = mapping.segment_sums[column]
        weight, directions = mapping.weights[column], mapping.directions[column]
        for segment in range(N_SEGMENTS):
            own[FIRST_SEGMENT + segment] = segment_sums[segment] = 0.0
        weight_gradient = 0.0
        direction_gradients = full_like(load(directions, 0), 0.0)
        for index in range(np.uint64(len(rows))):
            coordinate, gradient = points[index, column], point_gradients[index, column]
            projection_gradients = load(point_gradients[index], n_columns)
            weight_gradient += gradient * coordinate
            direction_gradients += projection_gradients * coordinate
            value_gradient = gradient * weight + reduce_sum(projection_gradients * load(directions, 0))
            segment = mapping.segments[rows[index], column]
            segment_sums[segment] += value_gradient
            own[FIRST_SEGMENT + segment] += value_gradient * mapping.fractions[rows[index], column]
        own[LOG_WEIGHT] = weight_gradient
        out[LOG_GLOBAL_SCALE] += weight_gradient
        store(mapping.direction_gradients, 0, direction_gradients)
        for direction in range(N_DIRECTIONS):
            own[FIRST_DIRECTION + direction] = (
                mapping.base_weight / weight * mapping.direction_gradients[direction]
            )
        # A segment's increment adds partially to the values within it, and fully to all values above it.
        upper_sum = 0.0
        for segment in range(N_SEGMENTS - 1, -1, -1):
            own[FIRST_SEGMENT + segment] += upper_sum
            own[FIRST_SEGMENT + segment] *= mapping.increments[column, segment]
            upper_sum += segment_sums[segment]
