"""The scratch memory in which one binary problem of a leaf is solved, and its kernel rows.

A model has thousands of leaves, so a leaf keeps only its multipliers and kernel products. Each solve computes
the kernel rows that it needs in this workspace, which all leaves share.
"""

import math
import threading

import numpy as np

from streamsvm.core.native.arrays import allocate_zeros, pad_length
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Floats, Ints, Matrix, Record
from streamsvm.core.native.simd import WIDE_LANES, exp_nonpositive, full_wide, load_wide, store
from streamsvm.core.solvers.incremental.cholesky import CholeskyFactor

_CAPACITY_STEP = 512
_thread_state = threading.local()


class LeafWorkspace(Record):
    """The problem of minimizing ½βᵀKβ - tᵀβ + ε‖β‖₁ subject to Σβ = 0 and `low` ≤ β ≤ `high`.

    Parameters
    ----------
    capacity
        The maximum number of variables.
    n_dimensions
        The maximum length of a point.
    """

    size: int
    epsilon: float
    tolerance: float
    residual_scale: float  # The typical size of a violation that matters: 1 for a classifier.

    # By variable.
    sample_indices: Ints  # The index of its sample in the leaf.
    coordinates: Matrix  # The points, with a row for each dimension.
    target: Floats
    low: Floats
    high: Floats
    beta: Floats
    products: Floats  # Kβ, or NaN where it is not known yet.
    # The objective's slope if β increases, and if it decreases, minus `products`. Infinite at a bound.
    up_offsets: Floats
    down_offsets: Floats

    # The smallest slope for an increase and the largest for a decrease. Their difference is the KKT gap.
    min_up_slope: float
    max_down_slope: float
    up_variable: int
    down_variable: int

    rows: Matrix  # The kernel rows that have been requested, in the order of the requests.
    n_rows: int
    n_computed_rows: int
    row_variables: Ints
    variable_rows: Ints  # By variable: its index in `rows`, or -1.

    # The basis: the variables that the active-set method moves. `factor` is that of their kernel matrix.
    factor: CholeskyFactor
    basis: Ints
    basis_signs: Floats  # The side of 0 on which each stays, since the objective has a corner there.

    # A linear combination of kernel rows.
    term_rows: Ints
    term_factors: Floats

    def __init__(self, capacity: int, n_dimensions: int) -> None:
        super().__init__(factor=CholeskyFactor())
        width = pad_length(capacity)
        self.factor.reserve_columns(capacity)
        self.coordinates = allocate_zeros(n_dimensions, width)
        self.rows = allocate_zeros(capacity, width)
        self.target, self.low, self.high, self.beta, self.products = allocate_zeros(5, width)
        self.up_offsets, self.down_offsets, self.basis_signs, self.term_factors = allocate_zeros(4, width)
        self.sample_indices, self.row_variables, self.variable_rows, self.basis, self.term_rows = np.zeros(
            (5, width), dtype=np.int64
        )


def get_workspace(n_samples: int, n_dimensions: int) -> LeafWorkspace:
    """Return this thread's workspace, enlarged if necessary for `n_samples` points of `n_dimensions`."""
    workspace: LeafWorkspace | None = getattr(_thread_state, "workspace", None)
    capacity, max_dimensions = (len(workspace.rows), len(workspace.coordinates)) if workspace else (0, 0)
    if workspace is None or n_samples > capacity or n_dimensions > max_dimensions:
        capacity = max(capacity, _CAPACITY_STEP * math.ceil(n_samples / _CAPACITY_STEP))
        workspace = _thread_state.workspace = LeafWorkspace(capacity, max(max_dimensions, n_dimensions))
    return workspace


@inner
def request_row(workspace: LeafWorkspace, variable: int) -> int:
    """Return the index of the kernel row of `variable`. It is valid after `compute_requested_rows`."""
    if workspace.variable_rows[variable] < 0:
        workspace.variable_rows[variable] = workspace.n_rows
        workspace.row_variables[workspace.n_rows] = variable
        workspace.n_rows += 1
    return int(workspace.variable_rows[variable])


@inner
def compute_requested_rows(workspace: LeafWorkspace, points: Matrix) -> None:
    """Compute exp(-‖a - b‖²) for the requested rows, two at a time to hide latency."""
    coordinates = workspace.coordinates
    last_row = workspace.n_rows - 1
    for start in range(0, workspace.size, WIDE_LANES):
        for row in range(workspace.n_computed_rows, workspace.n_rows, 2):
            other_row = min(row + 1, last_row)
            point = points[workspace.sample_indices[workspace.row_variables[row]]]
            other_point = points[workspace.sample_indices[workspace.row_variables[other_row]]]
            exponents = other_exponents = full_wide(0.0)
            for dimension in range(np.uint64(len(point))):
                values = load_wide(coordinates[dimension], start)
                differences = values - point[dimension]
                exponents -= differences * differences
                differences = values - other_point[dimension]
                other_exponents -= differences * differences
            store(workspace.rows[row], start, exp_nonpositive(exponents))
            store(workspace.rows[other_row], start, exp_nonpositive(other_exponents))
    workspace.n_computed_rows = workspace.n_rows


@inner
def fetch_row(workspace: LeafWorkspace, points: Matrix, variable: int) -> int:
    """Return the index of the kernel row of `variable`, which is computed if necessary."""
    row = request_row(workspace, variable)
    if workspace.n_computed_rows < workspace.n_rows:
        compute_requested_rows(workspace, points)
    return row


@inner
def set_multiplier(workspace: LeafWorkspace, variable: int, beta: float) -> None:
    """Set the multiplier of `variable`, and the offsets that depend on it. `products` is not updated."""
    target = workspace.target[variable]
    epsilon = workspace.epsilon
    workspace.beta[variable] = beta
    workspace.up_offsets[variable] = (
        (epsilon if beta >= 0.0 else -epsilon) - target if beta < workspace.high[variable] else math.inf
    )
    workspace.down_offsets[variable] = (
        (epsilon if beta > 0.0 else -epsilon) - target if beta > workspace.low[variable] else -math.inf
    )
