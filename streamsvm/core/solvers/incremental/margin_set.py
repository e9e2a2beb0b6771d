"""The margin set of the Cholesky path, and the sensitivities that keep its residuals at zero.

The *candidates* are the variables that the path drives towards a target. The margin set S compensates for
them. Let G be the indicator matrix of the groups, c the rate at which the candidates change each group's sum
(`constraint_rate`), and p the rate at which they change the residuals of S.

The factor satisfies RᵀR = K_SS + λGGᵀ, and carries U = R⁻ᵀG and v = R⁻ᵀ(p + λGc). The bias sensitivities are
then db = (UᵀU)⁻¹(c - Uᵀv), and the coefficient sensitivities of S are dβ = -R⁻¹(v + U·db).
"""

import numpy as np

from streamsvm.core.dual.active_set import unpin_gram_rows
from streamsvm.core.dual.problem import DualProblem, get_group
from streamsvm.core.native.arrays import (
    EMPTY_FLOATS,
    EMPTY_INTS,
    add_rows,
    allocate_zeros,
    dot,
    pad_length,
    resize_array,
)
from streamsvm.core.native.jit import inlined, inner
from streamsvm.core.native.record import Floats, Ints, Record
from streamsvm.core.native.simd import LANES, WIDE_LANES, load, load_wide, store, where
from streamsvm.core.solvers.incremental import cholesky
from streamsvm.core.solvers.incremental.cholesky import CholeskyFactor

MAX_CANDIDATES = 16

# The results of `add_to_margin_set`.
ADDED, DEPENDENT, NEGATIVE_CURVATURE = range(3)

# Squared pivots, as fractions of the diagonal entry.
MIN_CURVATURE = 1e-13  # At or below it, a variable counts as linearly dependent on the margin set.
_INDEFINITE_CURVATURE = -1e-4  # Below it, the kernel matrix counts as indefinite.

_RHS_ROW = 2  # The index of the carried vector v. The carried vectors before it are the columns of U.


class MarginSet(Record):
    """The variables S whose residuals the path holds at zero, kept between updates.

    Their Gram rows are pinned, so that they are not evicted.
    """

    factor: CholeskyFactor  # RᵀR = K_SS + λGGᵀ, which is positive definite even for a linear kernel.
    coupling: float  # λ
    gram_rows: Ints  # The Gram row of each margin vector, in the factor's order.
    group_counts: Ints  # The number of margin vectors in each group.

    def __init__(self) -> None:
        super().__init__(
            factor=CholeskyFactor(), gram_rows=EMPTY_INTS, group_counts=np.zeros(2, dtype=np.int64)
        )

    def reserve_capacity(self, problem: DualProblem) -> None:
        """Resize the arrays to match the Gram row capacity of `problem`."""
        capacity = len(problem.gram.row_to_variable)
        if problem.gram.n_pinned == 0:
            self.factor.size = 0
        self.gram_rows = resize_array(self.gram_rows[: self.factor.size], pad_length(capacity))
        self.factor.reserve_columns(capacity)


class CholeskyPathState(Record):
    """The working arrays of one round. Rates and sensitivities are derivatives by the path parameter."""

    n_candidates: int
    candidate_rows: Ints  # The Gram row of each candidate.
    candidate_rates: Floats
    candidate_targets: Floats  # Each candidate's multiplier at the end of the path.
    # By group: the rate at which the constraint on its sum would be violated if the margin set were fixed.
    constraint_rate: Floats
    bias_sensitivities: Floats  # By group.
    coefficient_sensitivities: Floats  # Of the margin set's multipliers, in the factor's order.
    residual_correction: Floats  # By Gram row: a margin vector's initial residual, which the round removes.

    # By variable of the active set.
    residual: Floats
    margin_sensitivities: Floats  # The derivative of the residual.
    side: Floats  # The sign that the residual must keep, or 0. All zeros between rounds.

    def __init__(self) -> None:
        super().__init__(
            candidate_rows=np.zeros(MAX_CANDIDATES, dtype=np.int64), coefficient_sensitivities=EMPTY_FLOATS
        )
        self.residual = self.margin_sensitivities = self.side = EMPTY_FLOATS
        self.candidate_rates, self.candidate_targets = np.zeros((2, MAX_CANDIDATES))
        self.constraint_rate, self.bias_sensitivities = np.zeros((2, 2))

    def reserve_capacity(self, problem: DualProblem) -> None:
        """Grow the arrays if they are too small for `problem`. All problems share them."""
        if len(problem.slot) > len(self.residual):
            self.residual, self.margin_sensitivities, self.side = allocate_zeros(3, len(problem.slot))
        n_rows = pad_length(len(problem.gram.row_to_variable)) + WIDE_LANES
        if n_rows > len(self.coefficient_sensitivities):
            self.coefficient_sensitivities, self.residual_correction = allocate_zeros(2, n_rows)


@inlined
def compute_max_candidates(problem: DualProblem) -> int:
    """Return the maximum number of candidates in one round."""
    return min(MAX_CANDIDATES, problem.gram.max_rows // 4)


@inlined
def get_margin_variable(problem: DualProblem, margin_set: MarginSet, position: int) -> int:
    """Return the variable at `position` in the factor."""
    return int(problem.gram.row_to_variable[np.uint64(margin_set.gram_rows[position])])


@inlined
def get_candidate_variable(problem: DualProblem, path: CholeskyPathState, index: int) -> int:
    """Return the variable of the candidate at `index`."""
    return int(problem.gram.row_to_variable[path.candidate_rows[index]])


@inner
def clear_margin_set(problem: DualProblem, margin_set: MarginSet) -> None:
    """Remove all variables from the margin set, and unpin their Gram rows."""
    unpin_gram_rows(problem)
    cholesky.clear_factor(margin_set.factor)
    margin_set.group_counts[0] = margin_set.group_counts[1] = 0


@inner
def _compute_rhs_entry(
    problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, variable: int
) -> float:
    """Return the entry of p + λGc for `variable`, including its residual correction."""
    gram = problem.gram
    entry = (
        path.residual_correction[gram.variable_to_row[variable]]
        + margin_set.coupling * path.constraint_rate[get_group(problem, variable)]
    )
    for index in range(path.n_candidates):
        entry += path.candidate_rates[index] * gram.values[path.candidate_rows[index], variable]
    return float(entry)


@inner
def update_rhs(problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState) -> None:
    """Recompute the carried vector v after the candidates have changed."""
    factor = margin_set.factor
    for position in range(factor.size):
        factor.rhs[position] = _compute_rhs_entry(
            problem, margin_set, path, get_margin_variable(problem, margin_set, position)
        )
    cholesky.solve_transposed(factor, factor.carried_vectors[_RHS_ROW])


@inner
def add_to_margin_set(
    problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState, variable: int, min_curvature: float
) -> int:
    """Add `variable` to the margin set, unless it is linearly dependent on that set.

    Parameters
    ----------
    variable
        It must have a Gram row.
    min_curvature
        The squared pivot must exceed this fraction of the diagonal entry.

    Returns
    -------
    int
        `ADDED`, or else `DEPENDENT` or `NEGATIVE_CURVATURE`, which leave the margin set unchanged.
    """
    factor = margin_set.factor
    row = problem.gram.variable_to_row[variable]
    kernel_values = problem.gram.values[row]
    group = get_group(problem, variable)
    has_one_group = problem.n_groups == 1
    coupling = margin_set.coupling
    rhs = factor.rhs
    margin_rows = margin_set.gram_rows
    row_to_variable = problem.gram.row_to_variable
    for position in range(factor.size):
        margin_variable = row_to_variable[np.uint64(margin_rows[position])]
        is_coupled = has_one_group or get_group(problem, margin_variable) == group
        rhs[position] = kernel_values[np.uint64(margin_variable)] + (coupling if is_coupled else 0.0)
    diagonal = kernel_values[variable] + coupling
    curvature = cholesky.compute_next_curvature(factor, diagonal)
    if not curvature > min_curvature * diagonal:
        return NEGATIVE_CURVATURE if curvature < _INDEFINITE_CURVATURE * diagonal else DEPENDENT
    margin_rows[factor.size] = row
    path.residual_correction[row] = 0.0
    cholesky.append_column(
        factor,
        curvature,
        (1.0 - group, float(group), _compute_rhs_entry(problem, margin_set, path, variable)),
    )
    problem.is_pinned[variable] = 1.0
    problem.gram.n_pinned += 1
    margin_set.group_counts[group] += 1
    return ADDED


@inner
def remove_from_margin_set(problem: DualProblem, margin_set: MarginSet, position: int) -> int:
    """Remove the margin vector at `position` in the factor, and return its variable."""
    variable = get_margin_variable(problem, margin_set, position)
    cholesky.remove_column(margin_set.factor, position)
    tail_rows = margin_set.gram_rows[position:]
    for offset in range(margin_set.factor.size - position):
        tail_rows[offset] = tail_rows[offset + 1]
    problem.is_pinned[variable] = 0.0
    problem.gram.n_pinned -= 1
    margin_set.group_counts[get_group(problem, variable)] -= 1
    return variable


@inner
def _compute_bias_sensitivities(margin_set: MarginSet, path: CholeskyPathState) -> None:
    """Solve [[a, b], [b, c]]·db = (p, q) for the bias sensitivities. An empty group gets 0."""
    size = margin_set.factor.size
    u0 = margin_set.factor.carried_vectors[0]
    u1 = margin_set.factor.carried_vectors[1]
    v = margin_set.factor.carried_vectors[_RHS_ROW]
    a = c = 1.0
    b = p = q = 0.0
    if margin_set.group_counts[0]:
        a = dot(u0, u0, size)
        p = path.constraint_rate[0] - dot(u0, v, size)
    if margin_set.group_counts[1]:
        c = dot(u1, u1, size)
        q = path.constraint_rate[1] - dot(u1, v, size)
        b = dot(u0, u1, size) if margin_set.group_counts[0] else 0.0
    path.bias_sensitivities[0] = (p * c - q * b) / (a * c - b * b)
    path.bias_sensitivities[1] = (q * a - p * b) / (a * c - b * b)


@inner
def compute_sensitivities(problem: DualProblem, margin_set: MarginSet, path: CholeskyPathState) -> None:
    """Compute the bias, coefficient and margin sensitivities in `path` for the current segment."""
    _compute_bias_sensitivities(margin_set, path)
    factor = margin_set.factor
    bias_rates = path.bias_sensitivities
    u0 = factor.carried_vectors[0]
    u1 = factor.carried_vectors[1]
    v = factor.carried_vectors[_RHS_ROW]
    for start in range(0, factor.size, LANES):
        rhs = load(u0, start) * -bias_rates[0] - load(u1, start) * bias_rates[1] - load(v, start)
        store(factor.rhs, start, rhs)
    cholesky.solve_upper(factor, path.coefficient_sensitivities)
    residual_rates = path.margin_sensitivities
    for start in range(0, problem.n_active, WIDE_LANES):
        store(
            residual_rates,
            start,
            where(load_wide(problem.sign, start) < 0.0, bias_rates[problem.n_groups - 1], bias_rates[0]),
        )
    add_rows(
        residual_rates,
        problem.gram.values,
        margin_set.gram_rows,
        path.coefficient_sensitivities,
        factor.size,
        problem.n_active,
    )
    add_rows(
        residual_rates,
        problem.gram.values,
        path.candidate_rows,
        path.candidate_rates,
        path.n_candidates,
        problem.n_active,
    )
