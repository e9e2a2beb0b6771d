"""Newton's method for w and the bias, on a loss whose corner is smoothed.

The smoothing comes from a proximal term that keeps each multiplier near its previous value, as in the
proximal method of multipliers (Rockafellar, 1976). Repeating the minimization with updated centers converges
to the optimum of the original loss.

The Hessian is D + Σ curvature·(z, 1)(z, 1)ᵀ. The *regularizer* D is diagonal, with 1 for each column and 0
for the bias.
"""

import math
from collections.abc import Callable

import numpy as np
import scipy

from streamsvm.core.linear.variables import LinearVariables, compute_proximal_multiplier
from streamsvm.core.native.jit import compiled
from streamsvm.core.native.record import Floats, Int32Array, Matrix, Record
from streamsvm.core.solvers.cost_model import (
    DENSE_SAMPLE_NONZERO_COUNT,
    MAX_FACTORED_COLUMNS,
    MAX_FACTORED_DENSE_COLUMNS,
)
from streamsvm.core.store.products import SampleOperator
from streamsvm.core.store.scaling import get_scaled_matrix

InverseOperator = Callable[[Floats], Floats]  # Multiplies a vector by the inverse of a matrix.
SweepCallback = Callable[[int], object]  # Receives the sample count of each conjugate gradient product.

_BLOCK_VALUE_COUNT = 2**17  # Values per block, few enough to stay in the CPU cache until they are multiplied.
_MAX_SPARSE_DENSITY = 1 / 24  # Below this fraction of nonzeros, the Hessian is built by a sparse product.
_MAX_CG_ITERATIONS = 1000
_CG_RTOL = 0.01  # The relative residual at which conjugate gradients stop.

_LINE_SEARCH_SLOPE_FRACTION = 0.1  # A line search ends at this fraction of its initial slope.
_MAX_LINE_SEARCH_STEPS = 60
_MAX_STEP_GROWTH = 16.0  # Per trial, while the line search has no upper bracket.
_STEP_BACKOFF = 0.125  # The factor on the step while it has no lower bracket.


def can_factor_hessian(sample_operator: SampleOperator) -> bool:
    """Return whether the samples use few enough columns for a Cholesky factorization of the Hessian."""
    samples = sample_operator.samples
    is_dense = samples.use_counts.sum() > DENSE_SAMPLE_NONZERO_COUNT * samples.n_held
    return len(sample_operator.used_columns) <= (
        MAX_FACTORED_DENSE_COLUMNS if is_dense else MAX_FACTORED_COLUMNS
    )


def build_inverse_hessian(
    sample_operator: SampleOperator,
    slots: Int32Array,
    curvatures: Floats,
    default_curvature: float,
    sweep_callback: SweepCallback,
) -> InverseOperator:
    """Return a function that multiplies a gradient by the inverse Hessian.

    It uses a Cholesky factor for few columns, the Woodbury identity for few samples, and otherwise
    approximates the product by conjugate gradients.

    Parameters
    ----------
    sample_operator
        Provides the scaled samples z.
    slots : shape (n_curved,)
        The samples at which the smoothed loss has a positive curvature.
    curvatures : shape (n_curved,)
        Those curvatures.
    default_curvature
        The curvature for the bias if `slots` is empty, which keeps the Hessian nonsingular.
    sweep_callback
        Called for each Hessian-vector product of conjugate gradients.

    Returns
    -------
    callable
        It takes and returns an array of shape (n_columns + 1,), with the bias last.
    """
    used_columns = sample_operator.used_columns
    indices = np.append(used_columns, len(sample_operator.offset))
    regularizer = np.append(np.ones(len(used_columns)), 0.0 if len(slots) else default_curvature)
    if can_factor_hessian(sample_operator):
        solve = _invert_by_cholesky(sample_operator, slots, np.sqrt(curvatures), regularizer)
    elif 0 < len(slots) <= MAX_FACTORED_COLUMNS:
        solve = _invert_by_woodbury(_gather_sparse_rows(sample_operator, slots, np.sqrt(curvatures)))
    else:
        solve = _invert_by_conjugate_gradients(
            _gather_sparse_rows(sample_operator, slots, np.sqrt(curvatures)), regularizer, sweep_callback
        )

    def apply_inverse(gradient: Floats) -> Floats:
        step = gradient.copy()
        step[indices] = solve(gradient[indices])
        return step

    return apply_inverse


def _gather_sparse_rows(
    sample_operator: SampleOperator, slots: Int32Array, sqrt_curvatures: Floats
) -> scipy.sparse.csr_array:
    """Return the rows √curvature·(z, 1) over the used columns: a sparse `SampleOperator.gather_matrix`."""
    rows = get_scaled_matrix(sample_operator.samples, slots)[:, sample_operator.used_columns]
    rows = scipy.sparse.hstack((rows, scipy.sparse.csr_array(np.ones((len(slots), 1)))), format="csr")
    rows.data *= np.repeat(sqrt_curvatures, np.diff(rows.indptr))
    return rows


def _invert_by_cholesky(
    sample_operator: SampleOperator, slots: Int32Array, sqrt_curvatures: Floats, regularizer: Floats
) -> InverseOperator:
    """Form the Hessian over the used columns, and return its inverse operator."""
    hessian = np.diag(regularizer)
    samples = sample_operator.samples
    if samples.use_counts.sum() < _MAX_SPARSE_DENSITY * len(regularizer) * samples.n_held:
        rows = _gather_sparse_rows(sample_operator, slots, sqrt_curvatures)
        hessian += (rows.T @ rows).toarray()
    else:
        block_size = max(_BLOCK_VALUE_COUNT // len(regularizer), 512)
        for start in range(0, len(slots), block_size):
            block = sample_operator.gather_matrix(
                slots[start : start + block_size], sqrt_curvatures[start : start + block_size]
            )
            hessian += block.T @ block
    return _factorize_matrix(hessian)


def _invert_by_woodbury(rows: scipy.sparse.csr_array) -> InverseOperator:
    """Return the inverse operator by the Woodbury identity, which factors only the rows' Gram matrix."""
    sqrt_curvatures = rows[:, [-1]].toarray()[:, 0]
    rows = rows[:, :-1]
    inverse = _factorize_matrix((rows @ rows.T).toarray() + np.eye(len(sqrt_curvatures)))
    bias_coefficients = inverse(sqrt_curvatures)

    def apply_inverse(gradient: Floats) -> Floats:
        sample_coefficients = inverse(rows @ gradient[:-1])
        bias = (gradient[-1] - sqrt_curvatures @ sample_coefficients) / (sqrt_curvatures @ bias_coefficients)
        return np.append(gradient[:-1] - rows.T @ (sample_coefficients + bias * bias_coefficients), bias)

    return apply_inverse


def _factorize_matrix(hessian: Matrix) -> InverseOperator:
    """Return the inverse operator of a symmetric matrix, by a Cholesky factorization."""
    # Rounding errors can make the matrix indefinite. Damping the diagonal only shortens the step.
    for damping in (0.0, 1e-14, 1e-11, 1e-7, 1.0):
        factor, error_code = scipy.linalg.lapack.dpotrf(
            hessian + np.diag(damping * hessian.diagonal()) if damping else hessian
        )
        if not error_code:
            break
    return lambda gradient: np.asarray(scipy.linalg.lapack.dpotrs(factor, gradient)[0])


def _invert_by_conjugate_gradients(
    rows: scipy.sparse.csr_array, regularizer: Floats, sweep_callback: SweepCallback
) -> InverseOperator:
    """Return an approximate inverse operator that runs conjugate gradients with a Jacobi preconditioner."""
    columns = rows.T
    shape = len(regularizer), len(regularizer)

    def multiply_hessian(vector: Floats) -> Floats:
        sweep_callback(rows.shape[0])
        return np.asarray(regularizer * vector + columns @ (rows @ vector))

    hessian = scipy.sparse.linalg.LinearOperator(shape, multiply_hessian, dtype=float)
    diagonal = regularizer + np.bincount(rows.indices, rows.data**2, len(regularizer))
    jacobi = scipy.sparse.linalg.LinearOperator(shape, lambda vector: vector / diagonal, dtype=float)
    return lambda gradient: np.asarray(
        scipy.sparse.linalg.cg(hessian, gradient, rtol=_CG_RTOL, maxiter=_MAX_CG_ITERATIONS, M=jacobi)[0]
    )


class NewtonSolver(Record):
    """Newton steps on the smoothed primal objective, for one width and one set of proximal centers.

    The constructor and each step set the multipliers to match the primal point, and update `dual_sums`. The
    decision values of `variables` stay unchanged until `update_decision_values`.

    Parameters
    ----------
    variables
        Updated in place. Their decision values must be current.
    width
        The smoothing width, in units of the decision value.
    center : shape (n_variables,)
        The proximal center of each multiplier, as a fraction of its cost.

    References
    ----------
    R. T. Rockafellar, "Augmented Lagrangians and applications of the proximal point algorithm in convex
    programming", Mathematics of Operations Research 1, 1976.
    """

    variables: LinearVariables
    inverse_width: float  # 1 / the smoothing width.
    proximal_center: Floats  # By variable, as a fraction of its cost.
    value_changes: Floats  # By variable: the change in its decision value since construction.

    # After the last step: the samples whose β changed, and those with a positive curvature.
    n_changed: int
    changed_slots: Int32Array
    beta_changes: Floats
    n_curved: int
    curved_slots: Int32Array
    curvatures: Floats

    def __init__(self, variables: LinearVariables, width: float, center: Floats) -> None:
        size = len(variables)
        super().__init__(
            variables=variables, inverse_width=1 / width, proximal_center=center, value_changes=np.zeros(size)
        )
        self.changed_slots, self.curved_slots = np.empty((2, size), dtype=np.int32)
        self.beta_changes, self.curvatures = np.empty((2, size))
        self._apply_step(self.value_changes, 0.0)

    def _apply_step(self, rates: Floats, step: float) -> None:
        """Add `step`·`rates` to the decision value changes, and update the multipliers and `dual_sums`."""
        variables = self.variables
        _update_multipliers(self, rates, step)
        variables.dual_sums += variables.sample_operator.compute_weighted_sum(
            self.changed_slots[: self.n_changed], self.beta_changes
        )

    def compute_gradient(self) -> Floats:
        """Return the gradient of the objective: w - Σ β·z by column, then -Σ β."""
        variables = self.variables
        gradient: Floats = variables.primal_point - variables.dual_sums
        gradient[-1] = -variables.dual_sums[-1]
        return gradient

    def build_inverse_hessian(self, sweep_callback: SweepCallback) -> InverseOperator:
        """Return the inverse operator of the Hessian at the current point."""
        count = self.n_curved
        default_curvature = abs(self.variables.cost[0]) * self.inverse_width
        return build_inverse_hessian(
            self.variables.sample_operator,
            self.curved_slots[:count],
            self.curvatures[:count],
            default_curvature,
            sweep_callback,
        )

    def take_step(self, inverse_hessian: InverseOperator) -> float:
        """Take one Newton step with a line search.

        Return the root mean square change of the decision values, under the full step if the line search
        shortened it. Return 0 if the direction is not a descent direction.
        """
        variables = self.variables
        gradient = self.compute_gradient()
        direction = -inverse_hessian(gradient)
        slope = float(gradient @ direction)
        if not slope < 0.0:
            return 0.0
        rates = variables.sample_operator.multiply_vector(variables.slots, direction[:-1])
        rates += direction[-1]
        step = _run_line_search(self, rates, slope, float(direction[:-1] @ direction[:-1]))
        variables.primal_point += step * direction
        self._apply_step(rates, step)
        return max(step, 1.0) * math.sqrt(rates @ rates / len(rates))

    def update_decision_values(self) -> None:
        """Add the accumulated changes to the variables' decision values. No step may follow."""
        self.variables.decision_values += self.value_changes


@compiled
def _run_line_search(
    newton: NewtonSolver, rates: Floats, initial_slope: float, regularizer_curvature: float
) -> float:
    """Return a step at which the objective's slope is near zero, by a bracketed Newton iteration.

    `rates` holds the change of each decision value per unit step.
    """
    variables = newton.variables
    cost = variables.cost
    beta = variables.beta
    values = variables.decision_values
    center = newton.proximal_center
    value_changes = newton.value_changes
    lower_bracket = 0.0
    upper_bracket = math.inf
    step = 1.0
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        slope = initial_slope + step * regularizer_curvature
        curvature = regularizer_curvature
        for index in range(len(rates)):
            rate = rates[index]
            trial_beta, loss_curvature = compute_proximal_multiplier(
                variables,
                cost[index],
                center[index],
                values[index],
                value_changes[index] + step * rate,
                newton.inverse_width,
            )
            slope -= (trial_beta - beta[index]) * rate
            curvature += loss_curvature * rate * rate
        if abs(slope) <= -_LINE_SEARCH_SLOPE_FRACTION * initial_slope:
            return step
        if slope < 0.0:
            lower_bracket = step
        else:
            upper_bracket = step
        newton_step = step - slope / curvature
        if upper_bracket == math.inf:
            step = min(newton_step, _MAX_STEP_GROWTH * step)
        elif lower_bracket < newton_step < upper_bracket:
            step = newton_step
        else:
            step = (
                math.sqrt(lower_bracket * upper_bracket) if lower_bracket else _STEP_BACKOFF * upper_bracket
            )
    return lower_bracket


@compiled
def _update_multipliers(newton: NewtonSolver, rates: Floats, step: float) -> None:
    """Apply a step to `value_changes` and the multipliers, and list the changed and the curved samples."""
    variables = newton.variables
    slots = variables.slots
    cost = variables.cost
    beta = variables.beta
    values = variables.decision_values
    center = newton.proximal_center
    value_changes = newton.value_changes
    n_changed = n_curved = np.uint64(0)
    for index in range(len(rates)):
        value_changes[index] += step * rates[index]
        new_beta, curvature = compute_proximal_multiplier(
            variables, cost[index], center[index], values[index], value_changes[index], newton.inverse_width
        )
        newton.changed_slots[n_changed] = newton.curved_slots[n_curved] = slots[index]
        newton.beta_changes[n_changed] = new_beta - beta[index]
        newton.curvatures[n_curved] = curvature
        n_changed += np.uint64(new_beta != beta[index])
        n_curved += np.uint64(curvature > 0.0)
        beta[index] = new_beta
    newton.n_changed = int(n_changed)
    newton.n_curved = int(n_curved)
