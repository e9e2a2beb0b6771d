"""A learned metric: a monotone transform (warp) of each column, followed by a linear projection.

The kernel receives the projection's outputs instead of those columns. A warp is linear between its knots.
Beyond the outer knots it grows logarithmically, so that an outlier stays at a moderate distance.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core.native.arrays import EMPTY_INTS
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Ints, Matrix, Record

# A tail becomes logarithmic at about 1 / this of the knots' range beyond the outer knot.
TAIL_CURVATURE = 2.0


class LearnedMetric(NamedTuple):
    """The parameters of a learned metric. While one is applied, the scaling and gamma are not refreshed.

    Attributes
    ----------
    known_columns : shape (n_known,)
        The columns that keep their scale, even if no sample uses them.
    warped_columns : shape (n_warped,)
        The known columns that are warped. Their scaling only imputes missing values.
    knots : shape (n_warped, n_knots)
        Non-decreasing in each row, with the last greater than the first.
    knot_values : shape (n_warped, n_knots)
        The warp's value at each knot.
    projection : shape (n_warped, n_outputs)
        The linear map that is applied to the warped values.
    new_column_scale
        The factor on the scale of a column that is not known.
    """

    known_columns: Ints = EMPTY_INTS
    warped_columns: Ints = EMPTY_INTS
    knots: Matrix = np.zeros((0, 2))
    knot_values: Matrix = np.zeros((0, 2))
    projection: Matrix = np.zeros((0, 0))
    new_column_scale: float = 1.0

    @property
    def is_learned(self) -> bool:
        """Whether this is a learned metric, and not the identity."""
        return len(self.known_columns) > 0

    def renumber_columns(self, new_indices: Any) -> LearnedMetric:
        """Return a copy in which each column index i is replaced by `new_indices[i]`."""
        known = np.sort(new_indices[self.known_columns]).astype(np.int64)
        return self._replace(
            known_columns=known, warped_columns=new_indices[self.warped_columns].astype(np.int64)
        )


IDENTITY_METRIC = LearnedMetric()


class CompiledMetric(Record):
    """A `LearnedMetric` as a record that compiled code can read."""

    n_warped_columns: int
    n_rows: int  # The number of leading dense rows that hold the outputs: at least one per warped column.
    knots: Matrix
    knot_values: Matrix
    projection: Matrix
    new_column_scale: float

    def __init__(self, metric: LearnedMetric) -> None:
        super().__init__(
            n_warped_columns=len(metric.warped_columns),
            n_rows=max(metric.projection.shape),
            knots=np.ascontiguousarray(metric.knots),
            knot_values=np.ascontiguousarray(metric.knot_values),
            projection=np.ascontiguousarray(metric.projection),
            new_column_scale=metric.new_column_scale,
        )


@inner
def _compute_knot_position(knots: Floats, value: float) -> float:
    """Return the position of `value` among the `knots` as a fractional index, clipped to their range."""
    if value <= knots[0]:
        return 0.0
    for knot in range(1, len(knots)):
        if value <= knots[knot]:
            return float(knot - 1 + (value - knots[knot - 1]) / (knots[knot] - knots[knot - 1]))
    return len(knots) - 1.0


@inner
def warp_value(knots: Floats, knot_values: Floats, value: float) -> float:
    """Return the warp with these `knots` and `knot_values`, evaluated at `value`."""
    position = _compute_knot_position(knots, value)
    knot = min(int(position), len(knots) - 2)
    warped_value = knot_values[knot] + (position - knot) * (knot_values[knot + 1] - knot_values[knot])
    excess = (value - min(max(value, knots[0]), knots[-1])) / (knots[-1] - knots[0])
    if excess != 0.0:
        warped_value += (
            (knot_values[-1] - knot_values[0]) * math.asinh(TAIL_CURVATURE * excess) / TAIL_CURVATURE
        )
    return float(warped_value)


@inner
def apply_metric(metric: CompiledMetric, values: Floats, out: Floats) -> None:
    """Warp and project `values`, one per warped column, into `out[: metric.n_rows]`."""
    for output in range(metric.n_rows):
        out[output] = 0.0
    for column in range(metric.n_warped_columns):
        warped_value = warp_value(metric.knots[column], metric.knot_values[column], values[column])
        factors = metric.projection[column]
        for output in range(len(factors) if warped_value != 0.0 else 0):
            out[output] += warped_value * factors[output]


@compiled
def _warp_matrix(knots: Matrix, knot_values: Matrix, values: Matrix, out: Matrix) -> None:
    """Write the result of `warp_columns` to `out`."""
    for row in range(len(values)):
        for column in range(len(knots)):
            out[row, column] = warp_value(knots[column], knot_values[column], values[row, column])


def warp_columns(knots: Matrix, knot_values: Matrix, values: Matrix) -> Matrix:
    """Return `values` with each column passed through its warp.

    Parameters
    ----------
    knots, knot_values : shape (n_columns, n_knots)
        The warps, as in `LearnedMetric`.
    values : shape (n_rows, n_columns)
        The values to transform.

    Returns
    -------
    ndarray, shape (n_rows, n_columns)
        The warped values.
    """
    out = np.empty(values.shape)
    _warp_matrix(
        np.ascontiguousarray(knots), np.ascontiguousarray(knot_values), np.ascontiguousarray(values), out
    )
    return out
