"""The dual problem that all models share.

Minimize ½βᵀKβ - tᵀβ for the targets t, with each multiplier β in its box and each group's sum fixed.
A variable belongs to a sample's slot and has a sign. With two groups, the sign determines its group.
With the residual r = Kβ - t + bias, a point is optimal when r ≥ 0 wherever β can rise, and r ≤ 0 wherever it
can fall.
"""

import numpy as np

from streamsvm.core.dual.losses import Loss
from streamsvm.core.native.arrays import (
    EMPTY_FLOATS,
    EMPTY_INTS,
    EMPTY_MATRIX,
    PADDING,
    pad_length,
    resize_array,
)
from streamsvm.core.native.jit import inlined, inner
from streamsvm.core.native.record import Floats, Ints, Matrix, Record

N_DEFINING_ROWS = 8  # The first rows of `DualProblem.table`, which suffice to define a subproblem.
_N_TABLE_ROWS = 12
NO_CLASS = -1


class Optimum(Record):
    """The problem's latest solution. The rest of the problem can be rebuilt from this and the samples."""

    n_support: int
    slots: Ints  # Of the support vectors.
    beta: Floats
    intercept: float
    half_width: float  # Half the difference of the two groups' biases: ρ or -ε.
    decision_divisor: float  # The decision value is divided by this: ρ for ν-SVC, and otherwise 1.
    nu: float  # The ν that was solved for.


class GramRows(Record):
    """The rows of K for the variables that are moving. Their columns are ordered by variable."""

    values: Matrix
    variable_to_row: Ints  # -1 for a variable without a row.
    row_to_variable: Ints  # -1 for a free row.
    extent: int  # No row at or above this index is in use.
    max_rows: int  # The number of rows that `cache_size` allows.
    n_pinned: int  # Above 0 while a solver keeps a margin set from one update to the next.
    row_buffer: Ints  # Scratch space for a list of rows.
    factor_buffer: Floats  # Scratch space for one factor per listed row.


class OptimalityStats(Record):
    """The results of the latest call of `compute_optimality_stats`."""

    gap: float  # The KKT gap: the largest violation between two variables of a group.
    constraint_residual: Floats  # By group: `constraint_rhs` minus the sum of β.
    n_free: int  # Variables strictly inside their boxes.
    n_infeasible: int  # Variables outside their boxes, such as those of a removed sample.
    beta_l1_norm: float  # Σ|β|
    kernel_sum_bound: float  # A bound on |Kβ|.
    max_sqrt_diagonal: float
    mean_diagonal: float
    max_target: float
    max_margin_target: float  # A bound on the targets of the variables near the margin.
    min_rounding_error: float  # A bound on the rounding error of their gradients, when just recomputed.


class DualProblem(Record):
    """One binary problem: its variables, its gradient and its latest optimum.

    The first `n_active` variables are the active set, so a variable's index changes when it enters or leaves.

    Parameters
    ----------
    positive, negative
        The class codes of the two sides. `negative` is NO_CLASS for one class against the rest. Both are
        NO_CLASS if the model is not a classifier.
    loss
        The loss function.
    """

    positive_class: int
    negative_class: int
    loss: Loss
    n_groups: int  # The number of equality constraints: 2 for ν-SVC and ν-SVR, and otherwise 1.
    constraint_rhs: Floats  # By group: the required sum of β.
    target_offset: float  # Subtracted from regression targets, so that a large mean loses no precision.
    nu: float  # The largest feasible ν up to the requested one.
    is_balanced: bool
    side_factors: Floats  # By side (positive, negative): the balanced class weight on the boxes.
    # By side: the fraction of its term of the gradient that the last change of `side_factors` added.
    rescale_fractions: Floats
    tolerance: float  # The KKT gap that counts as optimal.
    n_added: int  # The number of variables added since the last optimum.
    is_built: bool  # If False, only `optimum` is valid.

    size: int
    n_active: int
    slot: Ints
    table: Matrix  # The arrays below are its rows. Beyond `size`, every box and multiplier is 0.
    beta: Floats
    low: Floats
    high: Floats
    target: Floats
    sign: Floats
    diagonal: Floats  # The objective's second derivative.
    sqrt_diagonal: Floats  # √Kᵢᵢ
    gradient: Floats  # K · synced_beta - target
    synced_beta: Floats  # β, as of the last change to `gradient`.
    positive_part: Floats  # K · max(synced_beta, 0), maintained only if `is_balanced`.
    is_pinned: Floats  # 1 for the margin set that a solver keeps. Their Gram rows must not be dropped.
    tableau_row: Floats  # The variable's row in the tableau. It is 0 for a new variable.
    bias: Floats  # By group.

    n_evaluated: int  # Variables at or above this index have no gradient yet.
    accumulated_error: float  # A bound on the rounding error that `gradient` has accumulated.
    is_low_precision: bool  # Far from the margin, `gradient` has the errors of float32.
    is_gradient_stale: bool  # Some β without a Gram row differs from `synced_beta`.
    has_moved: bool  # Some β differs from `optimum`.

    optimum: Optimum
    gram: GramRows
    stats: OptimalityStats

    def __init__(self, positive: int, negative: int, loss: Loss) -> None:
        super().__init__(positive_class=positive, negative_class=negative, loss=loss, n_groups=1)
        self.constraint_rhs = np.zeros(2)
        self.bias = np.zeros(2)
        self.side_factors = np.ones(2)
        self.rescale_fractions = np.zeros(2)
        self.slot = EMPTY_INTS
        self.table = np.zeros((_N_TABLE_ROWS, 0))
        self.optimum = Optimum(slots=EMPTY_INTS, beta=EMPTY_FLOATS, decision_divisor=1.0)
        self.gram = GramRows(values=EMPTY_MATRIX, variable_to_row=EMPTY_INTS, row_to_variable=EMPTY_INTS)
        self.stats = OptimalityStats(constraint_residual=np.zeros(2))

    def reserve_variables(self, capacity: int) -> None:
        """Grow the arrays to hold at least `capacity` variables, preserving their contents."""
        optimum = self.optimum
        gram = self.gram
        size = pad_length(max(capacity, optimum.n_support, len(self.slot) - PADDING))
        optimum.slots = resize_array(optimum.slots[: optimum.n_support], size)
        optimum.beta = resize_array(optimum.beta[: optimum.n_support], size)
        self.table = resize_array(self.table, _N_TABLE_ROWS, size)
        self.beta, self.low, self.high, self.target = self.table[:4]
        self.sign, self.diagonal, self.sqrt_diagonal, self.gradient = self.table[4:N_DEFINING_ROWS]
        self.synced_beta, self.positive_part, self.is_pinned, self.tableau_row = self.table[N_DEFINING_ROWS:]
        gram.variable_to_row = resize_array(gram.variable_to_row, size, fill=-1)
        gram.values = resize_array(gram.values, len(gram.values), size)
        self.slot = resize_array(self.slot, size)


@inlined
def get_group(problem: DualProblem, variable: int) -> int:
    """Return the group of `variable`: 1 if there are two groups and its sign is negative, and otherwise 0."""
    return 1 if problem.n_groups == 2 and problem.sign[variable] < 0.0 else 0


@inlined
def is_free(problem: DualProblem, variable: int) -> bool:
    """Return whether the multiplier of `variable` is strictly inside its box."""
    return bool(problem.low[variable] < problem.beta[variable] < problem.high[variable])


@inlined
def is_in_box(problem: DualProblem, variable: int) -> bool:
    """Return whether the multiplier of `variable` is inside its box or at a bound."""
    return bool(problem.low[variable] <= problem.beta[variable] <= problem.high[variable])


@inner
def clear_variable(problem: DualProblem, variable: int) -> None:
    """Set all table entries of `variable` to 0."""
    table = problem.table
    for row in range(len(table)):
        table[row, variable] = 0.0


@inner
def swap_variables(problem: DualProblem, first: int, second: int) -> None:
    """Exchange the indices of two variables, in the table and in every Gram row."""
    if first == second:
        return
    a = np.uint64(first)
    b = np.uint64(second)
    table = problem.table
    for row in range(len(table)):
        table[row, a], table[row, b] = table[row, b], table[row, a]
    problem.slot[a], problem.slot[b] = problem.slot[b], problem.slot[a]
    gram = problem.gram
    values = gram.values
    for row in range(gram.extent):
        values[row, a], values[row, b] = values[row, b], values[row, a]
    variable_to_row = gram.variable_to_row
    variable_to_row[a], variable_to_row[b] = variable_to_row[b], variable_to_row[a]
    if variable_to_row[a] >= 0:
        gram.row_to_variable[variable_to_row[a]] = first
    if variable_to_row[b] >= 0:
        gram.row_to_variable[variable_to_row[b]] = second
