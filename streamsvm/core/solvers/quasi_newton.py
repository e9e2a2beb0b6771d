"""An update under a smooth loss, by a quasi-Newton method.

At the optimum, β = bound · α(u) for the margins u = y·(Kβ + b), and Σβ = 0. Every multiplier moves in an
update, so SMO needs several steps for each. This method solves the equation for all of them together. Its
Jacobian I + W·K is approximated with a Nyström matrix in place of K, and Anderson acceleration corrects the
difference. Each iteration reads half of K once.

At a large C, neither it nor SMO converges in a reasonable time. Newton's method with the exact Jacobian does.

The dispatcher tests the result like any other, and SMO removes any violation.
"""

import numpy as np

from streamsvm.core.dual.active_set import load_gram_row
from streamsvm.core.dual.gradient import mark_gradient_synced, update_target
from streamsvm.core.dual.losses import compute_loss_derivatives, compute_losses
from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.kernel.cache import KernelCache
from streamsvm.core.native.arrays import allocate_zeros, fill_zeros, pad_length
from streamsvm.core.native.jit import compiled
from streamsvm.core.native.record import Floats, Matrix
from streamsvm.core.native.simd import LANES, full, load, reduce_sum, store
from streamsvm.core.solvers.cost_model import QUASI_NEWTON_COOLDOWN, SolverCostModel

_N_LANDMARKS = 64  # The rank of the Nyström matrix.
_LANDMARK_RIDGE = 1e-10  # Relative to the largest entry of the matrix that is factored.
_MAX_ITERATIONS = 16
_GOAL_FRACTION = 0.4  # Of the KKT tolerance: the largest error of a margin at which the iteration ends.
_MAX_USEFUL_ERROR = 1000  # In KKT tolerances. From a larger error, SMO still needs most of its steps.
_MAX_NEWTON_ITERATIONS = 300
_MIN_CURVATURE = 1e-9  # Of the loss, in the direction of the bias.
_MAX_STALLED_ERROR = 1e-6  # A smaller error of the margins that is not halved by a step is due to rounding.
_MAX_HALVINGS = 40  # Of one Newton step.
_OBJECTIVE_RELATIVE_ERROR = 1e-12  # A smaller increase of the objective is due to rounding.


@compiled
def _load_all_rows(problem: DualProblem, cache: KernelCache) -> bool:
    """Give every variable a Gram row, and return whether there was capacity for that."""
    for variable in range(problem.size):  # noqa: SIM110 - Numba cannot compile a generator here.
        if load_gram_row(problem, cache, variable) < 0:
            return False
    return True


@compiled
def _multiply_gram(problem: DualProblem, vector: Floats, out: Floats) -> None:
    """Set `out` to K · `vector`, from the lower triangle of the Gram rows, four rows at a time."""
    values, rows, last = problem.gram.values, problem.gram.variable_to_row, problem.size - 1
    fill_zeros(out, problem.size)
    for first in range(0, problem.size, 4):
        r0, r1 = values[rows[first]], values[rows[min(first + 1, last)]]
        r2, r3 = values[rows[min(first + 2, last)]], values[rows[min(first + 3, last)]]
        v0, v1, v2, v3 = vector[first], vector[first + 1], vector[first + 2], vector[first + 3]
        s0 = s1 = s2 = s3 = full(0.0)
        end = first - first % LANES
        for start in range(0, end, LANES):
            m0, m1, m2, m3 = load(r0, start), load(r1, start), load(r2, start), load(r3, start)
            entries = load(vector, start)
            s0, s1, s2, s3 = s0 + m0 * entries, s1 + m1 * entries, s2 + m2 * entries, s3 + m3 * entries
            store(out, start, load(out, start) + m0 * v0 + m1 * v1 + m2 * v2 + m3 * v3)
        entries = load(vector, end)  # The diagonal block is read in full.
        out[first] += reduce_sum(s0 + load(r0, end) * entries)
        out[first + 1] += reduce_sum(s1 + load(r1, end) * entries)
        out[first + 2] += reduce_sum(s2 + load(r2, end) * entries)
        out[first + 3] += reduce_sum(s3 + load(r3, end) * entries)


@compiled
def _evaluate_loss(problem: DualProblem, values: Floats, out: Matrix) -> None:
    """Write each variable's optimal multiplier for its decision value, and W = -dβ/d`values`, to `out`."""
    for variable in range(problem.size):
        bound = problem.low[variable] + problem.high[variable]
        alpha, slope = compute_loss_derivatives(problem.loss, problem.sign[variable] * values[variable])
        out[0, variable], out[1, variable] = bound * alpha, abs(bound) * slope


@compiled
def _set_multipliers(problem: DualProblem, beta: Floats) -> None:
    """Set the multipliers to `beta`, clipped to their boxes, and mark the gradient as stale."""
    for variable in range(problem.size):
        problem.beta[variable] = min(max(beta[variable], problem.low[variable]), problem.high[variable])
        update_target(problem, variable)
    problem.is_gradient_stale = True


class _NystromJacobian:
    """The Jacobian for the `weights` W, where K is FᵀK_SS⁻¹F for the Gram rows F of a few landmarks S."""

    def __init__(self, problem: DualProblem, weights: Floats) -> None:
        cumulative_weights = weights.cumsum()
        levels = (np.arange(_N_LANDMARKS) + 0.5) / _N_LANDMARKS
        landmarks = np.unique(cumulative_weights.searchsorted(levels * cumulative_weights[-1]))
        self._weights = weights
        # The last feature is the bias, which has no prior.
        self._features = np.ones((len(landmarks) + 1, problem.size))
        self._features[:-1] = problem.gram.values[problem.gram.variable_to_row[landmarks], : problem.size]
        weighted_features = self._features * np.sqrt(weights)
        system = weighted_features @ weighted_features.T
        system[:-1, :-1] += self._features[:-1, landmarks]
        system[np.diag_indices(len(landmarks))] += _LANDMARK_RIDGE * system.max()
        self._inverse_factor = np.linalg.inv(np.linalg.cholesky(system))

    def solve(self, residuals: Floats, beta_sum: float) -> tuple[Floats, float]:
        """Return the changes of β and of the bias that would cancel `residuals` and `beta_sum`."""
        products = self._features @ residuals
        products[-1] += beta_sum
        coefficients = (self._inverse_factor @ products) @ self._inverse_factor
        return residuals - self._weights * (coefficients @ self._features), coefficients[-1]


def run_quasi_newton(problem: DualProblem, cache: KernelCache, cost_model: SolverCostModel) -> bool:
    """Move the multipliers near the optimum, or leave them if the error grows after the first step.

    The gradient must be current. Return False, without a change, if the Gram rows need more capacity.
    """
    if not _load_all_rows(problem, cache):
        return False
    size = problem.size
    change, product = allocate_zeros(2, pad_length(size))
    optimal_beta, weights = derivatives = np.empty((2, size))
    # A point is the multipliers, and then the bias.
    point = np.append(problem.beta[:size], problem.optimum.intercept)
    values = problem.gradient[:size] + problem.target[:size] + point[-1]
    _evaluate_loss(problem, values, derivatives)
    try:
        jacobian = _NystromJacobian(problem, weights.copy())
    except np.linalg.LinAlgError:  # No variable is free.
        return True
    steps, proposals = np.empty((2, _MAX_ITERATIONS, size + 1))
    first_error = error = np.inf
    max_weight = weights.max()
    for index in range(_MAX_ITERATIONS):
        steps[index, :-1], steps[index, -1] = jacobian.solve(optimal_beta - point[:-1], point[:-1].sum())
        proposals[index] = point + steps[index]
        # Anderson acceleration: the affine combination of the proposals whose combined step is shortest.
        differences = steps[:index] - steps[index]
        factors = np.linalg.lstsq(differences @ differences.T, -differences @ steps[index])[0]
        step = steps[index] + factors @ (proposals[:index] - proposals[index])
        point += step
        change[:size] = step[:-1]
        _multiply_gram(problem, change, product)
        values += product[:size] + step[-1]
        _evaluate_loss(problem, values, derivatives)
        error = (np.abs(optimal_beta - point[:-1]) / np.where(weights > 0, weights, max_weight)).max()
        first_error = first_error if index else error
        if not _GOAL_FRACTION * problem.tolerance < error < np.inf:
            break
    if not error <= _MAX_USEFUL_ERROR * problem.tolerance:
        cost_model.quasi_newton_cooldown = QUASI_NEWTON_COOLDOWN
    if error <= min(first_error, 1.0):
        _store_solution(problem, point[:-1], values - point[-1], derivatives)
    return True


def run_newton(problem: DualProblem, cache: KernelCache) -> bool:
    """Minimize the primal objective by Newton's method with backtracking, and store a converged result.

    Return False, without a change, if the Gram rows need more capacity.
    """
    if not _load_all_rows(problem, cache):
        return False
    size = problem.size
    gram = problem.gram.values[problem.gram.variable_to_row[:size], :size]
    costs = np.abs(problem.low[:size] + problem.high[:size])
    optimal_beta, weights = derivatives = np.empty((2, size))

    def compute_objective(point: Floats) -> float:
        products = gram @ point[:-1]
        losses = compute_losses(problem.loss, problem.sign[:size] * (products + point[-1]))
        return float(point[:-1] @ products / 2 + costs @ losses)

    point = np.append(problem.beta[:size], problem.bias[0])  # The multipliers, and then the bias.
    error = np.inf
    for _ in range(_MAX_NEWTON_ITERATIONS):
        _evaluate_loss(problem, gram @ point[:-1] + point[-1], derivatives)
        bias_column = weights + _MIN_CURVATURE * costs  # The system is then regular with no free variable.
        jacobian = np.block([[weights[:, None] * gram, bias_column[:, None]], [np.ones(size), 0.0]])
        jacobian[np.diag_indices(size)] += 1.0
        step = np.linalg.solve(jacobian, np.append(optimal_beta - point[:-1], -point[:-1].sum()))
        previous_error, error = error, np.abs(gram @ step[:-1] + step[-1]).max()
        is_stalled = previous_error / 2 < error < _MAX_STALLED_ERROR
        if is_stalled or error <= _GOAL_FRACTION * problem.tolerance:
            point += step
            _evaluate_loss(problem, gram @ point[:-1] + point[-1], derivatives)
            # The KKT test needs a tiny multiplier to relative precision, which only its margin gives.
            beta = np.where(weights < 1.0, optimal_beta, point[:-1])
            _store_solution(problem, beta, gram @ beta, derivatives)
            break
        max_objective = compute_objective(point) * (1 + _OBJECTIVE_RELATIVE_ERROR)
        for _ in range(_MAX_HALVINGS):
            if compute_objective(point + step) <= max_objective:
                break
            step /= 2
        point += step
    return True


def _store_solution(problem: DualProblem, beta: Floats, products: Floats, derivatives: Matrix) -> None:
    """Store `beta`, whose `products` are Kβ. `derivatives` is the result of `_evaluate_loss` there."""
    size = problem.size
    if not problem.is_balanced:  # Otherwise the gradient has a second part, so it is computed from the rows.
        problem.beta[:size], problem.gradient[:size] = beta, products - problem.target[:size]
        mark_gradient_synced(problem)
    optimal_beta, weights = derivatives
    # A multiplier at a bound gets exactly that value, and one free multiplier absorbs the change of the sum.
    # The gradient then needs an update for only these few changes.
    beta = np.where(weights > 0, beta, optimal_beta).clip(problem.low[:size], problem.high[:size])
    beta[weights.argmax()] -= beta.sum()
    _set_multipliers(problem, beta)
