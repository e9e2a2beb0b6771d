"""Dual coordinate descent (Hsieh and others, 2008), for a hinge or ε-insensitive loss on many columns.

Each step sets one multiplier to its optimal value, and updates w. The constraint Σ β = 0 is handled by an
augmented Lagrangian, whose Lagrange multiplier is the bias.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamsvm.core.linear.variables import LinearVariables, compute_dual_slopes, compute_proximal_multiplier
from streamsvm.core.native.arrays import gather_dot, prefetch_span
from streamsvm.core.native.jit import compiled
from streamsvm.core.native.record import Floats, Ints
from streamsvm.core.native.simd import prefetch
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.scaling import get_scaled_rows

# A column is large if its mean square exceeds this fraction of the mean ‖z‖² without the large columns.
_LARGE_COLUMN_FRACTION = 0.1
_MAX_LARGE_COLUMNS = 32
_SAMPLED_ENTRY_COUNT = 2**15  # The number of nonzero values from which the mean squares are estimated.

_PENALTY_FRACTION = 0.03  # The penalty on Σ β, as a fraction of the mean ‖z‖².
_GOAL_FRACTION = 0.45  # Of the KKT tolerance. The KKT gap is at most twice the largest violation.
_PREFETCH_DISTANCE = 3  # The number of rows ahead of the current one that are prefetched.
_UNSHRINK_RATIO = 30.0  # All variables are reactivated once the largest violation has fallen by this factor.


class ColumnPreconditioner:
    """A rescaling of the few columns whose large values would make every coordinate step tiny.

    An example is an unscaled numeric feature among one-hot columns. Such a column is scaled down in the rows,
    and most of its weight is carried by a Lagrange multiplier, as the bias is.

    Parameters
    ----------
    rows
        The scaled samples. Their large columns are rescaled in place.
    sums : shape (n_columns + 1,)
        Σ β·z by column, then Σ β. It is converted in place to the weights of the rescaled columns.
    point : shape (n_columns + 1,)
        The current w and bias, from which the Lagrange multipliers are initialized.
    """

    def __init__(self, rows: SparseRows, sums: Floats, point: Floats) -> None:
        columns = rows.indices[: rows.indptr[-1]]
        values = rows.data[: rows.indptr[-1]]
        sampled = np.random.default_rng(0).integers(
            len(values), size=_SAMPLED_ENTRY_COUNT if len(values) else 0
        )
        mean_length = len(values) / rows.n_rows
        mean_squares = np.bincount(columns[sampled], values[sampled] ** 2, len(sums)) * (
            mean_length / _SAMPLED_ENTRY_COUNT
        )
        # Two lower bounds on the mean ‖z‖² without large columns: from small entries, and from small columns.
        entry_bound = mean_length * np.quantile(values[sampled[:1000]] ** 2, 0.1) if len(values) else 0.0
        threshold = _LARGE_COLUMN_FRACTION * max(
            entry_bound, np.sort(mean_squares)[:-_MAX_LARGE_COLUMNS].sum()
        )
        self._columns = np.flatnonzero(mean_squares > threshold)
        self._rms_values = np.sqrt(mean_squares[self._columns])
        # The fraction of a step in the column's weight that takes effect immediately.
        self._step_fractions = threshold / mean_squares[self._columns]
        factors = np.ones(len(sums))
        factors[self._columns] = self._factors = np.sqrt(self._step_fractions)
        if len(self._columns):
            values *= factors[columns]
        self._multipliers = (1 - self._step_fractions) * point[self._columns] / self._factors
        sums[self._columns] = sums[self._columns] * self._factors + self._multipliers

    def update_multipliers(self, sums: Floats) -> float:
        """Update the Lagrange multipliers and `sums` after a sweep.

        Return an estimate of how far the decision values are from those of w = Σ β·z.
        """
        change = (1 - self._step_fractions) * sums[self._columns] - self._multipliers
        self._multipliers += change
        sums[self._columns] += change
        return float(4 * np.abs(change / self._factors) @ self._rms_values)


class DescentResult(NamedTuple):
    """The result of `run_coordinate_descent`."""

    has_converged: bool
    n_sweeps: int
    n_visits: int  # The number of active variables, summed over the sweeps.


def run_coordinate_descent(
    variables: LinearVariables,
    tolerance: float,
    n_iter_no_change: int,
    progress_callback: Callable[[float], object],
) -> DescentResult:
    """Optimize `variables` by sweeps over a shrinking active set, in a seeded random order.

    Parameters
    ----------
    variables
        All variables of the problem. `beta` and the bias are updated in place. Call `recompute_weights`
        afterwards, because w, `dual_sums` and the decision values are not left current.
    tolerance
        The KKT gap that counts as optimal.
    n_iter_no_change
        Stop after this many sweeps in which the largest violation has not halved.
    progress_callback
        Receives the largest violation after each sweep.

    Returns
    -------
    DescentResult
        Whether it converged, and the work done.

    References
    ----------
    C.-J. Hsieh, K.-W. Chang, C.-J. Lin, S. S. Keerthi and S. Sundararajan, "A dual coordinate descent method
    for large-scale linear SVM", ICML, 2008.
    """
    rows = get_scaled_rows(variables.sample_operator.samples, variables.slots)
    variables.recompute_sums()
    sums = variables.dual_sums
    preconditioner = ColumnPreconditioner(rows, sums, variables.primal_point)
    squared_norms = np.empty(rows.n_rows)
    _compute_squared_norms(rows, squared_norms)
    targets = variables.compute_targets() if variables.formulation.is_regression else np.zeros(len(variables))
    penalty = _PENALTY_FRACTION * squared_norms.mean() + 1e-100
    bias = variables.primal_point[-1]
    generator = np.random.default_rng(0)
    active = np.arange(len(variables))
    shrink_threshold = full_sweep_violation = best_violation = math.inf
    n_sweeps = n_visits = best_sweep = 0
    while n_sweeps < best_sweep + n_iter_no_change:
        is_full_sweep = len(active) == len(variables)
        n_visits += len(active)
        generator.shuffle(active)
        n_active, shrink_threshold = _run_sweep(
            variables, rows, squared_norms, targets, sums, bias, penalty, active, shrink_threshold
        )
        max_violation = max(shrink_threshold, preconditioner.update_multipliers(sums))
        active = active[:n_active]
        bias += penalty * sums[-1]
        n_sweeps += 1
        progress_callback(max_violation)
        if max_violation < 0.5 * best_violation or (is_full_sweep and max_violation > 2 * best_violation):
            best_violation = max_violation
            best_sweep = n_sweeps
        full_sweep_violation = max_violation if is_full_sweep else full_sweep_violation
        if max_violation <= _GOAL_FRACTION * tolerance and is_full_sweep:
            break
        if max_violation <= max(_GOAL_FRACTION * tolerance, full_sweep_violation / _UNSHRINK_RATIO):
            active = np.arange(len(variables))
    variables.primal_point[-1] = bias
    _restore_sum(variables)
    return DescentResult(n_sweeps < best_sweep + n_iter_no_change, n_sweeps, n_visits)


def _restore_sum(variables: LinearVariables) -> None:
    """Make Σ β zero by adjusting the free variables in proportion to their distance from a bound."""
    magnitude = np.abs(variables.beta)
    bound_distance = np.minimum(magnitude, np.abs(variables.cost) - magnitude)
    if bound_distance.sum() > abs(excess := variables.beta.sum()):
        variables.beta -= bound_distance * (excess / bound_distance.sum())


@compiled
def _compute_squared_norms(rows: SparseRows, squared_norms: Floats) -> None:
    """Write the squared norm of each row to `squared_norms`."""
    for row in range(rows.n_rows):
        squared_norm = 0.0
        for value in rows.data[rows.indptr[row] : rows.indptr[row + 1]]:
            squared_norm += value * value
        squared_norms[row] = squared_norm


@compiled
def _run_sweep(
    variables: LinearVariables,
    rows: SparseRows,
    squared_norms: Floats,
    targets: Floats,
    sums: Floats,
    bias: float,
    penalty: float,
    active: Ints,
    shrink_threshold: float,
) -> tuple[int, float]:
    """Visit each variable in `active` once, and take a coordinate step if it is a violator.

    The variables whose slack is at most `shrink_threshold` are compacted to the front of `active`. Return
    their count, and the largest violation.
    """
    columns = rows.indices
    values = rows.data
    beta_sum = sums[-1]
    max_violation = 0.0
    n_active = 0
    for position in range(len(active)):
        second_prefetch = active[min(position + 2 * _PREFETCH_DISTANCE, len(active) - 1)]
        for by_variable in (squared_norms, targets, variables.cost, variables.beta):
            prefetch(by_variable, second_prefetch)
        prefetch(rows.indptr, second_prefetch)
        first_prefetch = active[min(position + _PREFETCH_DISTANCE, len(active) - 1)]
        prefetch_span(columns, rows.indptr[first_prefetch], rows.indptr[first_prefetch + 1])
        prefetch_span(values, rows.indptr[first_prefetch], rows.indptr[first_prefetch + 1])
        index = active[position]
        begin = rows.indptr[index]
        end = rows.indptr[index + 1]
        value = gather_dot(sums, columns[begin:], values[begin:], end - begin)
        value += bias + penalty * beta_sum - targets[index]
        cost = variables.cost[index]
        beta = variables.beta[index]
        right_slope, left_slope = compute_dual_slopes(variables, cost, beta, value)
        slack = min(right_slope, -left_slope)
        active[n_active] = index
        n_active += slack <= shrink_threshold
        if slack < 0.0:
            max_violation = max(max_violation, -slack)
            inverse_width = 1.0 / (abs(cost) * (squared_norms[index] + penalty))
            variables.beta[index] = compute_proximal_multiplier(
                variables, cost, beta / cost, value, 0.0, inverse_width
            )[0]
            change = variables.beta[index] - beta
            beta_sum += change
            for entry in range(np.uint64(begin), np.uint64(end)):
                sums[np.uint64(columns[entry])] += change * values[entry]
    sums[-1] = beta_sum
    return n_active, max_violation
