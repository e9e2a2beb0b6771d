"""The batch solver for a linear problem: Newton's method with continuation, or coordinate descent.

Newton's method minimizes a loss whose corner is smoothed over some *width*. Continuation reduces the width in
rounds, and starts each round from the previous solution. As in LIBSVM's shrinking, samples far from the
margin keep their multipliers while the others are solved, and all are checked afterwards. A cold start is
initialized by solving a random subsample.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from streamsvm.core.dual.formulation import validate_residual_scale
from streamsvm.core.dual.losses import HINGE
from streamsvm.core.dual.rules import (
    LINEAR_ROUNDING_FACTOR,
    LINEAR_SUM_GOAL,
    LINEAR_SUM_TOLERANCE,
    MAX_RELATIVE_ERROR,
    can_snap,
    compute_kkt_tolerance,
    is_flat_at_zero,
)
from streamsvm.core.linear.coordinate_descent import run_coordinate_descent
from streamsvm.core.linear.newton import InverseOperator, NewtonSolver, can_factor_hessian
from streamsvm.core.linear.variables import LinearOptimalityStats, LinearVariables
from streamsvm.core.native.arrays import EPSILON, subsample_evenly
from streamsvm.core.native.record import Floats, Ints

_WIDTH_DIVISOR = 4.0  # Per round.
_ACTIVE_WIDTH_FACTOR = 4.0  # Shrinking keeps the variables whose slack is below this many widths.
_CONVERGED_STEP_FRACTION = 0.25  # Of the width. A shorter Newton step ends an inexact round.
_MIN_SHRINKING_SIZE = 512  # With fewer variables, there is no shrinking.
_MAX_SHRINKING_ROUNDS = 6
_MAX_NEWTON_STEPS = 400  # Per round.
_MAX_ROUNDS = 60
_MAX_EXACT_ROUNDS = 3
_SUBSAMPLING_RATIO = 8  # A cold start first solves one in this many samples.

# Fractions of the KKT tolerance.
_MIN_WIDTH_FRACTION = 0.25  # The smallest smoothing width.
_CONSISTENCY_FRACTION = 0.05  # The largest effect of w - Σ β·z on a decision value, at convergence.
_NEGLIGIBLE_STEP_FRACTION = 1e-4  # Shorter steps that have stopped decreasing are rounding error.

_INITIAL_COST_CAP = 1e8  # On C·‖z‖², relative to the residual scale.
_COST_CAP_GROWTH = 1e3
_MAX_ATTEMPTS = 6  # Further attempts after a solve that has not reached the tolerance.
_STALL_LIMITS = (200, 1000, 5000, 25_000)  # Coordinate descent's `n_iter_no_change` in successive runs.
_RESTART_WIDTH_GROWTH = 100.0  # The factor on the smoothing width for each further attempt.


class SmoothingContinuation:
    """The state of one solve by Newton's method with a decreasing smoothing width.

    Parameters
    ----------
    tolerance
        The KKT gap that counts as optimal.
    max_sample_norm
        The largest ‖z‖ in the problem.
    progress_callback
        Receives the length of each Newton step, and the KKT gap of each round.
    """

    def __init__(
        self, tolerance: float, max_sample_norm: float, progress_callback: Callable[[float], object]
    ) -> None:
        self.tolerance = tolerance
        self.n_steps = 0
        self.n_visits_left = math.inf  # The budget of conjugate gradients, in sample visits.
        # The Hessian of a smooth loss changes slowly, so one inverse is reused for many steps.
        self.inverse_hessian: InverseOperator | None = None
        self._max_sample_norm = max_sample_norm
        self._progress_callback = progress_callback

    def initialize_from_scratch(self, variables: LinearVariables) -> float:
        """Move `variables` near the optimum, ignoring their current values, and return the next width."""
        n_columns = min(len(variables.sample_operator.used_columns), len(variables)) + 1
        point = np.zeros_like(variables.primal_point)
        width = 1.0
        if len(variables) > _SUBSAMPLING_RATIO * max(_MIN_SHRINKING_SIZE // 2, 4 * n_columns):
            subsample = _subsample_variables(variables)
            width = min(3 * math.sqrt(n_columns / len(subsample)), 1.0)
            initial_width = self.initialize_from_scratch(subsample)
            self.run_continuation(
                subsample, initial_width, final_width=width * compute_value_scale(subsample)
            )
            point = subsample.primal_point
        variables.set_primal_point(point)
        width *= compute_value_scale(variables)
        # A proximal center halfway through the box smooths the corner symmetrically.
        proximal_center = (
            np.copysign(0.5, -variables.decision_values)
            if variables.formulation.is_regression
            else np.full(len(variables), 0.5)
        )
        variables.beta[:] = variables.dual_sums[:] = 0.0
        NewtonSolver(variables, width, proximal_center)  # Its constructor sets the multipliers for the point.
        return width

    def compute_warm_start_width(self, variables: LinearVariables, n_changes: int) -> float:
        """Return the initial width for `variables` that were optimal before `n_changes` changes."""
        fraction = (
            8 * math.sqrt(n_changes + 1) * (len(variables.sample_operator.used_columns) + 1) / len(variables)
        )
        return max(min(fraction, 1.0) * compute_value_scale(variables), self.tolerance)

    def run_continuation(
        self,
        variables: LinearVariables,
        width: float,
        final_width: float = 0.0,
        max_value_change: float = math.inf,
    ) -> bool:
        """Optimize `variables` in rounds of decreasing smoothing width.

        Parameters
        ----------
        variables
            Updated in place. Their decision values and `dual_sums` must be current.
        width
            The initial smoothing width, in units of the decision value.
        final_width
            If positive, stop at this width without requiring optimality.
        max_value_change
            Fail if the standard deviation of the change in the decision values exceeds this.

        Returns
        -------
        bool
            True on reaching the tolerance or `final_width`. False on exceeding `max_value_change`,
            `n_visits_left` or the round limit.
        """
        initial_values = variables.decision_values.copy() if max_value_change < math.inf else None
        n_shrinking_rounds = n_exact_rounds = 0
        for _ in range(_MAX_ROUNDS):
            stats = variables.compute_stats()
            if (
                n_shrinking_rounds < _MAX_SHRINKING_ROUNDS
                and (active_indices := _select_near_margin(variables, stats, width)) is not None
            ):
                n_shrinking_rounds += 1
                if self._solve_subproblem(variables, active_indices, width, final_width):
                    stats = variables.compute_stats()
                    if final_width or stats.gap <= self.tolerance:
                        return True
                    n_violators = int(np.count_nonzero(stats.slack < -self.tolerance))
                    width = min(width, self.compute_warm_start_width(variables, n_violators))
                    continue
            newton = NewtonSolver(variables, width, variables.beta / variables.cost)
            is_last = stats.gap <= self.tolerance or width <= self.tolerance
            self._minimize_objective(newton, is_last)
            if self.n_visits_left <= 0 or (
                initial_values is not None
                and np.std(variables.decision_values - initial_values) > max_value_change
            ):
                return False
            if is_last and variables.compute_stats().gap <= self.tolerance:
                # A long step leaves rounding errors in the multipliers, which a further short step removes.
                n_exact_rounds += 1
                if n_exact_rounds == _MAX_EXACT_ROUNDS or self._is_consistent(newton):
                    return True
            if width <= final_width:
                return True
            self._progress_callback(stats.gap)
            width = max(width / _WIDTH_DIVISOR, _MIN_WIDTH_FRACTION * self.tolerance)
        return False

    def _solve_subproblem(
        self, variables: LinearVariables, indices: Ints, width: float, final_width: float
    ) -> bool:
        """Solve for the variables at `indices` with the others fixed. On failure, change nothing."""
        subset = variables.select_variables(indices)
        subset.decision_values = variables.decision_values[indices]
        if not (
            subset.can_satisfy_constraint()
            and self.run_continuation(
                subset, width, final_width, max_value_change=_ACTIVE_WIDTH_FACTOR * width
            )
        ):
            return False
        variables.beta[indices] = subset.beta
        variables.dual_sums = subset.dual_sums
        variables.set_primal_point(subset.primal_point)
        return True

    def _minimize_objective(self, newton: NewtonSolver, is_exact: bool) -> None:
        """Take Newton steps: until w = Σ β·z and Σ β = 0 if `is_exact`, and else until a step is short."""
        variables = newton.variables
        is_smooth = variables.formulation.loss.kind != HINGE
        reuses_factor = is_smooth and can_factor_hessian(variables.sample_operator)
        is_exact |= is_smooth
        previous_length = math.inf
        for _ in range(_MAX_NEWTON_STEPS):
            if self.n_visits_left <= 0 or (is_exact and self._is_consistent(newton)):
                break
            inverse_hessian = self.inverse_hessian or newton.build_inverse_hessian(self._count_visits)
            step_length = newton.take_step(inverse_hessian)
            self.n_steps += 1
            self._progress_callback(step_length)
            self.inverse_hessian = (
                inverse_hessian if reuses_factor and step_length < min(0.05 * previous_length, 0.01) else None
            )
            is_noise = 0.5 * previous_length < step_length < _NEGLIGIBLE_STEP_FRACTION * self.tolerance
            if (
                step_length == 0.0
                or is_noise
                or (not is_exact and step_length * newton.inverse_width < _CONVERGED_STEP_FRACTION)
            ):
                break
            previous_length = step_length
        newton.update_decision_values()

    def _count_visits(self, count: int) -> None:
        self.n_visits_left -= count

    def _is_consistent(self, newton: NewtonSolver) -> bool:
        """Return whether w = Σ β·z and Σ β = 0 hold within their tolerances."""
        gradient = newton.compute_gradient()
        if np.linalg.norm(gradient[:-1]) * self._max_sample_norm > _CONSISTENCY_FRACTION * self.tolerance:
            return False
        return bool(abs(gradient[-1]) <= LINEAR_SUM_GOAL * np.abs(newton.variables.beta).sum())


def _select_near_margin(
    variables: LinearVariables, stats: LinearOptimalityStats, width: float
) -> Ints | None:
    """Return the indices of the variables near the margin, or None if shrinking would save too little."""
    if len(variables) < _MIN_SHRINKING_SIZE:
        return None
    indices = np.flatnonzero(stats.slack < _ACTIVE_WIDTH_FACTOR * width)
    return indices if 0 < 2 * len(indices) < len(variables) else None


def compute_value_scale(variables: LinearVariables) -> float:
    """Return the scale of the relevant decision values: 1 for a classifier, or a regressor's median error."""
    if not variables.formulation.is_regression:
        return 1.0
    errors: Floats = np.abs(subsample_evenly(variables.decision_values))
    return float(np.median(errors) or errors.mean() or 1.0)


def _subsample_variables(variables: LinearVariables) -> LinearVariables:
    """Return a random subsample, with costs divided by the sampling rates.

    A minority class is sampled at a higher rate, up to 1.
    """
    is_positive = variables.cost > 0
    counts = np.array([len(variables) - is_positive.sum(), is_positive.sum()])
    rates = np.clip(
        len(variables) / (4 * _SUBSAMPLING_RATIO) / np.maximum(counts, 1), 1 / _SUBSAMPLING_RATIO, 1.0
    )
    draws = np.random.default_rng(0).random(len(variables), dtype=np.float32)
    indices = np.flatnonzero(draws < rates.astype(np.float32)[is_positive.view(np.int8)])
    subsample = variables.select_variables(indices)
    subsample.cost /= rates[is_positive[indices].view(np.int8)]
    return subsample


@dataclass
class PrecisionBounds:
    """The limits that rounding errors set on the accuracy of a linear problem's solution."""

    tol: float  # The `tol` parameter.
    residual_scale: float  # The magnitude of the residuals that affect the model.
    max_sample_norm: float  # The largest ‖z‖.
    weighted_square_sum: float = 0.0  # Σ β²‖z‖²

    @property
    def min_rounding_error(self) -> float:
        """The rounding error of a decision value. The errors of the terms of Σ β·z add as a random walk."""
        return (
            LINEAR_ROUNDING_FACTOR
            * EPSILON
            * math.sqrt(max(self.weighted_square_sum, 0.0))
            * self.max_sample_norm
        )

    @property
    def tolerance(self) -> float:
        """The KKT gap that counts as optimal."""
        return compute_kkt_tolerance(self.tol, self.residual_scale, self.min_rounding_error)

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether the rounding error is NaN or too large relative to `residual_scale`."""
        return not self.min_rounding_error <= MAX_RELATIVE_ERROR * self.residual_scale


@dataclass
class BatchSolveResult:
    """The result of `solve_batch`, apart from the solution itself."""

    precision: PrecisionBounds
    is_optimal: bool = False
    n_margin_vectors: int = 0  # The number of free variables, capped at the number that can be independent.
    n_steps: int = 0
    inverse_hessian: InverseOperator | None = None  # For reuse in the next solve.


def solve_batch(
    variables: LinearVariables,
    tol: float,
    n_changes: int | None,
    inverse_hessian: InverseOperator | None,
    progress_callback: Callable[[float], object],
) -> BatchSolveResult:
    """Solve a linear problem for all of its variables.

    It uses Newton's method. For a hinge or ε-insensitive loss with too many columns to factor the Hessian, it
    alternates coordinate descent with Newton's method.

    Parameters
    ----------
    variables
        All variables of the problem, with `beta` inside the boxes. On return, `beta` and `primal_point` hold
        the solution, or the last iterate after a failure.
    tol
        The `tol` parameter, from which `compute_kkt_tolerance` derives the KKT tolerance.
    n_changes
        The number of samples added or removed since `variables` were optimal, or None for a cold start.
    inverse_hessian
        The `inverse_hessian` of the previous result, or None.
    progress_callback
        Called regularly with a measure of the remaining error.

    Returns
    -------
    BatchSolveResult
        Its `is_optimal` is False if the problem is ill-conditioned, or if no attempt reached the tolerance.

    References
    ----------
    R. T. Rockafellar, "Augmented Lagrangians and applications of the proximal point algorithm in convex
    programming", Mathematics of Operations Research 1, 1976.

    C.-J. Hsieh, K.-W. Chang, C.-J. Lin, S. S. Keerthi and S. Sundararajan, "A dual coordinate descent method
    for large-scale linear SVM", ICML, 2008.
    """
    squared_norms = variables.sample_operator.samples.squared_norm[variables.slots]
    if variables.formulation.loss.kind != HINGE or not len(variables):
        return _solve_with_current_costs(
            variables, squared_norms, tol, n_changes, inverse_hessian, progress_callback
        )
    # With a very large C, the smoothed corner is too steep for float64. The costs are therefore capped, and
    # the cap is raised only if some multiplier reaches it.
    cost = variables.cost
    cap = (
        _INITIAL_COST_CAP
        * _compute_residual_scale(variables)
        / max(np.median(subsample_evenly(squared_norms)), 1e-100)
    )
    cap = max(cap, 2 * np.abs(variables.beta).max()) if n_changes is not None else cap
    while max(cost.max(), -cost.min()) > cap:
        variables.cost = cost.clip(-cap, cap)
        variables.beta = variables.beta.clip(-cap, cap)
        result = _solve_with_current_costs(variables, squared_norms, tol, n_changes, None, progress_callback)
        variables.cost = cost
        if not result.is_optimal or np.abs(variables.beta).max() < cap:
            return result
        cap *= _COST_CAP_GROWTH
        n_changes = None
    return _solve_with_current_costs(variables, squared_norms, tol, n_changes, None, progress_callback)


def _solve_with_current_costs(
    variables: LinearVariables,
    squared_norms: Floats,
    tol: float,
    n_changes: int | None,
    inverse_hessian: InverseOperator | None,
    progress_callback: Callable[[float], object],
) -> BatchSolveResult:
    """Run `solve_batch` without capping `variables.cost`, and retry until the result is verified."""
    precision = PrecisionBounds(
        tol, _compute_residual_scale(variables), math.sqrt(squared_norms.max(initial=0.0))
    )
    result = BatchSolveResult(precision)
    continuation = SmoothingContinuation(precision.tolerance, precision.max_sample_norm, progress_callback)
    continuation.inverse_hessian = inverse_hessian
    uses_coordinate_descent = variables.formulation.loss.kind == HINGE and not can_factor_hessian(
        variables.sample_operator
    )
    if len(variables) == 0 or not (
        variables.formulation.is_regression or variables.cost.min() < 0 < variables.cost.max()
    ):
        variables.beta[:] = 0.0
    elif uses_coordinate_descent:
        _alternate_solvers(variables, continuation, precision.tolerance, progress_callback)
    elif n_changes is None:
        continuation.run_continuation(variables, continuation.initialize_from_scratch(variables))
    else:
        variables.recompute_sums()
        variables.set_primal_point(variables.primal_point)
        continuation.run_continuation(variables, continuation.compute_warm_start_width(variables, n_changes))
    for attempt in range(_MAX_ATTEMPTS + 1):
        precision.weighted_square_sum = float(
            np.einsum("i,i,i", variables.beta, variables.beta, squared_norms)
        )
        continuation.tolerance = precision.tolerance
        stats = _recompute_stats(variables, precision)
        satisfies_constraint = (
            abs(variables.dual_sums[-1]) <= LINEAR_SUM_TOLERANCE * np.abs(variables.beta).sum()
        )
        result.is_optimal = (
            satisfies_constraint and stats.gap <= precision.tolerance and not precision.is_ill_conditioned
        )
        if result.is_optimal or precision.is_ill_conditioned or attempt == _MAX_ATTEMPTS:
            break
        if uses_coordinate_descent:
            _alternate_solvers(
                variables, continuation, precision.tolerance / 2 ** (attempt + 1), progress_callback
            )
        else:  # A small width amplifies rounding errors, so each attempt starts from a larger one.
            continuation.run_continuation(
                variables,
                max(min(stats.gap, precision.residual_scale), precision.tolerance)
                * _RESTART_WIDTH_GROWTH**attempt,
            )
    variables.primal_point[-1] += stats.bias_shift
    result.n_margin_vectors = min(stats.n_free, len(variables.sample_operator.used_columns) + 1)
    result.n_steps = continuation.n_steps
    result.inverse_hessian = continuation.inverse_hessian
    return result


def _alternate_solvers(
    variables: LinearVariables,
    continuation: SmoothingContinuation,
    tolerance: float,
    progress_callback: Callable[[float], object],
) -> None:
    """Alternate coordinate descent and Newton's method until one of them converges.

    Coordinate descent is usually faster, except on ill-conditioned columns. Each time it stalls, Newton's
    method gets a budget in proportion to the work that it used. The last budget is unlimited.
    """
    for n_iter_no_change in _STALL_LIMITS:
        descent = run_coordinate_descent(variables, tolerance, n_iter_no_change, progress_callback)
        continuation.n_steps += descent.n_sweeps
        if descent.has_converged:
            return
        trial = variables.select_variables(np.arange(len(variables)))
        trial.recompute_weights()
        continuation.n_visits_left = (
            2 * descent.n_visits if n_iter_no_change < _STALL_LIMITS[-1] else math.inf
        )
        if continuation.run_continuation(
            trial, max(min(trial.compute_stats().gap, compute_value_scale(trial)), tolerance)
        ):
            variables.beta = trial.beta
            variables.primal_point = trial.primal_point
            return


def _compute_residual_scale(variables: LinearVariables) -> float:
    """Return the residual scale, as `compute_residual_scale` does for a kernel problem."""
    scale = (
        np.abs(variables.compute_targets()).max(initial=0.0) if variables.formulation.is_regression else 1.0
    )
    return validate_residual_scale(scale, variables.target_offset)


def _recompute_stats(variables: LinearVariables, precision: PrecisionBounds) -> LinearOptimalityStats:
    """Snap the multipliers to nearby bounds, set w to Σ β·z, and return the KKT statistics there."""
    _snap_to_bounds(variables, precision)
    variables.recompute_weights()
    return variables.compute_stats()


def _snap_to_bounds(variables: LinearVariables, precision: PrecisionBounds) -> None:
    """Set all free multipliers to their nearest bounds, if each is within rounding error of one.

    Otherwise a multiplier that holds only the rounding error of Σ β would count as free, and determine the
    bias.
    """
    if not is_flat_at_zero(variables.formulation.loss):
        return
    magnitude = np.abs(variables.beta)
    free = np.flatnonzero((magnitude > 0) & (magnitude < np.abs(variables.cost)))
    box_width = np.abs(variables.cost[free])
    nearest_bound = np.where(2 * magnitude[free] > box_width, box_width, 0.0)
    distance = np.abs(magnitude[free] - nearest_bound)
    effect = distance.sum() * precision.max_sample_norm**2
    if can_snap(distance, box_width, effect, precision.tolerance).all():
        snapped = variables.beta.copy()
        snapped[free] = np.copysign(nearest_bound, snapped[free]) + 0.0
        if abs(snapped.sum()) <= 0.5 * LINEAR_SUM_TOLERANCE * np.abs(snapped).sum():
            variables.beta = snapped
