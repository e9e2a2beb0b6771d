"""The solver of one binary problem in a `LeafWorkspace`: SMO while the optimum is far, then active sets.

The active-set method takes Newton steps on the free variables, adds the worst violator after each full step,
and removes a variable that reaches a bound. From the previous optimum, a new sample needs only a few steps.
"""

import math

import numpy as np

from streamsvm.core.dual.rules import KERNEL_ROUNDING_FACTOR, KERNEL_SUM_GOAL
from streamsvm.core.native.arrays import EPSILON, add_rows, dot, fill_zeros
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Matrix
from streamsvm.core.native.simd import (
    LANES,
    full,
    get_lane_indices,
    load,
    maximum,
    reduce_max,
    reduce_min,
    reduce_sum,
    store,
    where,
)
from streamsvm.core.partition.workspace import (
    LeafWorkspace,
    compute_requested_rows,
    fetch_row,
    request_row,
    set_multiplier,
)
from streamsvm.core.solvers.incremental.cholesky import (
    append_column,
    clear_factor,
    compute_next_curvature,
    factorize_in_place,
    remove_column,
    solve_transposed,
    solve_upper,
)

# It is added to the diagonal of the factored matrix only. Along a direction of no curvature, as between equal
# points, the Newton step is then long enough to reach a bound.
_RIDGE = 1e-11
_MAX_ATTEMPTS = 8
_MAX_WARM_VIOLATORS = 24  # With more violators, SMO is the faster start.
_SMO_GAP_FRACTION = 0.01  # SMO reduces the KKT gap to this fraction.
_STEPS_PER_VARIABLE = 10  # The step limit of each method in one attempt.
_MAX_ROW_EVALUATIONS = 16  # Up to this many unknown products are computed from their own kernel rows.


@inner
def _compute_kkt_gap(workspace: LeafWorkspace) -> float:
    """Find the extreme slopes and their variables, and return the KKT gap."""
    min_slopes, max_slopes = full(math.inf), full(-math.inf)
    up_variables = down_variables = full(0.0)
    for start in range(0, workspace.size, LANES):
        products = load(workspace.products, start)
        up_slopes = products + load(workspace.up_offsets, start)
        down_slopes = products + load(workspace.down_offsets, start)
        up_variables = where(up_slopes < min_slopes, get_lane_indices() + start, up_variables)
        min_slopes = where(up_slopes < min_slopes, up_slopes, min_slopes)
        down_variables = where(down_slopes > max_slopes, get_lane_indices() + start, down_variables)
        max_slopes = where(down_slopes > max_slopes, down_slopes, max_slopes)
    workspace.min_up_slope = reduce_min(min_slopes)
    workspace.max_down_slope = reduce_max(max_slopes)
    workspace.up_variable = int(reduce_min(where(min_slopes == workspace.min_up_slope, up_variables, 1e9)))
    workspace.down_variable = int(
        reduce_min(where(max_slopes == workspace.max_down_slope, down_variables, 1e9))
    )
    return float(workspace.max_down_slope - workspace.min_up_slope)


@inner
def _compute_gap_limit(workspace: LeafWorkspace) -> float:
    """Return the KKT gap that counts as optimal: the tolerance, or the rounding error if that is larger."""
    sums = full(0.0)
    for start in range(0, workspace.size, LANES):
        beta = load(workspace.beta, start)
        sums += maximum(beta, 0.0 - beta)
    magnitude = reduce_sum(sums) + min(abs(workspace.min_up_slope), abs(workspace.max_down_slope))
    return float(max(workspace.tolerance, KERNEL_ROUNDING_FACTOR * EPSILON * magnitude))


@inner
def _count_violators(workspace: LeafWorkspace, intercept: float) -> float:
    """Return the number of variables that violate the KKT conditions at `intercept`."""
    margin = 10.0 * _compute_gap_limit(workspace)
    counts = full(0.0)
    for start in range(0, workspace.size, LANES):
        values = load(workspace.products, start) + intercept
        is_violator = (values + load(workspace.up_offsets, start) < -margin) | (
            values + load(workspace.down_offsets, start) > margin
        )
        counts += where(is_violator, 1.0, 0.0)
    return float(reduce_sum(counts))


@inner
def _add_terms(workspace: LeafWorkspace, points: Matrix, n_terms: int) -> None:
    """Add the combination of the first `n_terms` requested kernel rows to the products."""
    compute_requested_rows(workspace, points)
    add_rows(
        workspace.products,
        workspace.rows,
        workspace.term_rows,
        workspace.term_factors,
        n_terms,
        workspace.size,
    )


@inner
def _evaluate_products(workspace: LeafWorkspace, points: Matrix) -> None:
    """Compute the products that are NaN."""
    products = workspace.products
    n_unknown = 0
    for variable in range(workspace.size):
        n_unknown += math.isnan(products[variable])
    n_terms = 0
    for variable in range(workspace.size):
        if n_unknown > _MAX_ROW_EVALUATIONS:
            products[variable] = 0.0
            if workspace.beta[variable] != 0.0:
                workspace.term_rows[n_terms] = request_row(workspace, variable)
                workspace.term_factors[n_terms] = workspace.beta[variable]
                n_terms += 1
        elif math.isnan(products[variable]):
            products[variable] = dot(
                workspace.rows[fetch_row(workspace, points, variable)], workspace.beta, workspace.size
            )
    _add_terms(workspace, points, n_terms)


@inner
def _restore_zero_sum(workspace: LeafWorkspace, points: Matrix) -> None:
    """Move multipliers towards 0 until they sum to 0, as is necessary after a support vector has left."""
    excess = 0.0
    norm = 0.0
    for variable in range(workspace.size):
        excess += workspace.beta[variable]
        norm += abs(workspace.beta[variable])
    n_terms = 0
    for is_at_bound in (False, True):  # Moving a free variable causes fewer violations.
        for variable in range(workspace.size):
            beta = workspace.beta[variable]
            if (
                abs(excess) > KERNEL_SUM_GOAL * norm
                and beta * excess > 0.0
                and is_at_bound == (beta in (workspace.low[variable], workspace.high[variable]))
            ):
                change = math.copysign(min(abs(beta), abs(excess)), excess)
                set_multiplier(workspace, variable, beta - change)
                workspace.term_rows[n_terms] = request_row(workspace, variable)
                workspace.term_factors[n_terms] = -change
                n_terms += 1
                excess -= change
    _add_terms(workspace, points, n_terms)


@inner
def _run_smo(workspace: LeafWorkspace, points: Matrix, target_gap: float) -> None:
    """Reduce the KKT gap to `target_gap` by SMO with second-order working set selection."""
    products = workspace.products
    for _ in range(_STEPS_PER_VARIABLE * workspace.size):
        if _compute_kkt_gap(workspace) <= target_gap:
            return
        up = workspace.up_variable
        up_row = workspace.rows[fetch_row(workspace, points, up)]
        max_gains = variables = full(-1.0)
        for start in range(0, workspace.size, LANES):
            slopes = load(products, start) + load(workspace.down_offsets, start) - workspace.min_up_slope
            gains = where(slopes > 0.0, slopes * slopes / ((1.0 + _RIDGE) - load(up_row, start)), -1.0)
            variables = where(gains > max_gains, get_lane_indices() + start, variables)
            max_gains = maximum(gains, max_gains)
        down = int(reduce_max(where(max_gains == reduce_max(max_gains), variables, -1.0)))
        down_row = workspace.rows[fetch_row(workspace, points, down)]
        up_beta, down_beta = workspace.beta[up], workspace.beta[down]
        up_limit = 0.0 if up_beta < 0.0 else workspace.high[up]
        down_limit = 0.0 if down_beta > 0.0 else workspace.low[down]
        slope = products[down] + workspace.down_offsets[down] - workspace.min_up_slope
        step = min(slope / (2.0 * (1.0 + _RIDGE - up_row[down])), up_limit - up_beta, down_beta - down_limit)
        set_multiplier(workspace, up, up_limit if step == up_limit - up_beta else up_beta + step)
        set_multiplier(workspace, down, down_limit if step == down_beta - down_limit else down_beta - step)
        for start in range(0, workspace.size, LANES):
            store(
                products, start, load(products, start) + (load(up_row, start) - load(down_row, start)) * step
            )


@inner
def _add_to_basis(workspace: LeafWorkspace, points: Matrix, variable: int, sign: float) -> None:
    """Append `variable` to the basis. The factored matrix is K + 11ᵀ, which is definite on more bases."""
    factor = workspace.factor
    row = workspace.rows[fetch_row(workspace, points, variable)]
    for position in range(factor.size):
        factor.rhs[position] = row[workspace.basis[position]] + 1.0
    workspace.basis[factor.size] = variable
    workspace.basis_signs[factor.size] = sign
    append_column(factor, max(compute_next_curvature(factor, 2.0 + _RIDGE), _RIDGE / 2), (1.0, 0.0, 0.0))


@inner
def _remove_from_basis(workspace: LeafWorkspace, position: int) -> None:
    """Remove the variable at `position` from the basis."""
    remove_column(workspace.factor, position)
    for later in range(position, workspace.factor.size):
        workspace.basis[later] = workspace.basis[later + 1]
        workspace.basis_signs[later] = workspace.basis_signs[later + 1]


@inner
def _build_basis(workspace: LeafWorkspace, points: Matrix) -> None:
    """Make the free variables the basis."""
    factor = workspace.factor
    clear_factor(factor)
    n_free = 0
    for variable in range(workspace.size):
        if (
            workspace.beta[variable] != 0.0
            and workspace.low[variable] < workspace.beta[variable] < workspace.high[variable]
        ):
            request_row(workspace, variable)
            workspace.basis[n_free] = variable
            n_free += 1
    compute_requested_rows(workspace, points)
    for position in range(n_free):
        variable = workspace.basis[position]
        workspace.basis_signs[position] = math.copysign(1.0, workspace.beta[variable])
        row, matrix_row = workspace.rows[workspace.variable_rows[variable]], factor.upper[position]
        fill_zeros(matrix_row, n_free)
        for other in range(np.uint64(position), np.uint64(n_free)):
            matrix_row[other] = row[np.uint64(workspace.basis[other])] + 1.0
        matrix_row[position] += _RIDGE
        factor.rhs[position] = 1.0
    factorize_in_place(factor, n_free, _RIDGE / 2)
    solve_transposed(factor, factor.carried_vectors[0])


@inner
def _get_basis_slope(workspace: LeafWorkspace, position: int) -> float:
    """Return the objective's derivative with respect to the basis variable at `position`."""
    variable = workspace.basis[position]
    return float(
        workspace.products[variable]
        + (workspace.epsilon * workspace.basis_signs[position] - workspace.target[variable])
    )


@inner
def _compute_newton_step(workspace: LeafWorkspace) -> None:
    """Set `term_factors` to the change of the basis variables that equalizes their slopes and sums to 0."""
    factor = workspace.factor
    step = workspace.term_factors
    size = factor.size
    reference_slope = _get_basis_slope(workspace, 0)
    for position in range(size):
        factor.rhs[position] = reference_slope - _get_basis_slope(workspace, position)
    solve_transposed(factor, step)
    ones = factor.carried_vectors[0]  # R⁻ᵀ1.
    multiplier = dot(ones, step, size) / dot(ones, ones, size)
    for position in range(size):
        factor.rhs[position] = step[position] - multiplier * ones[position]
    solve_upper(factor, step)
    total = 0.0
    largest = 0
    for position in range(size):
        total += step[position]
        largest = position if abs(step[position]) > abs(step[largest]) else largest
    step[largest] -= total  # The rounding error of the sum.


@inner
def _get_bound(workspace: LeafWorkspace, position: int) -> float:
    """Return the bound towards which the Newton step moves the basis variable at `position`."""
    variable = workspace.basis[position]
    if workspace.term_factors[position] * workspace.basis_signs[position] < 0.0:
        return 0.0
    return float(
        workspace.high[variable] if workspace.basis_signs[position] > 0.0 else workspace.low[variable]
    )


@inner
def _take_newton_step(workspace: LeafWorkspace, points: Matrix) -> int:
    """Move along the Newton step. Return the position of the variable that a bound stops, or -1."""
    _compute_newton_step(workspace)
    step = workspace.term_factors
    fraction = 1.0
    blocked = -1
    for position in range(workspace.factor.size):
        distance = abs(_get_bound(workspace, position) - workspace.beta[workspace.basis[position]])
        if distance < fraction * abs(step[position]):
            fraction = distance / abs(step[position])
            blocked = position
    for position in range(workspace.factor.size):
        variable = workspace.basis[position]
        previous = workspace.beta[variable]
        bound = _get_bound(workspace, position)
        reaches_bound = position == blocked or fraction * abs(step[position]) > abs(bound - previous)
        set_multiplier(workspace, variable, bound if reaches_bound else previous + fraction * step[position])
        step[position] = workspace.beta[variable] - previous
        workspace.term_rows[position] = workspace.variable_rows[variable]
    _add_terms(workspace, points, workspace.factor.size)
    return blocked


@inner
def _add_worst_violator(workspace: LeafWorkspace, points: Matrix) -> None:
    """Add the variable whose slope differs most from that of the basis, unless it is in the basis."""
    size = workspace.factor.size
    slope = _get_basis_slope(workspace, 0) if size else workspace.max_down_slope
    increases = slope - workspace.min_up_slope >= workspace.max_down_slope - slope
    variable = workspace.up_variable if increases else workspace.down_variable
    beta = workspace.beta[variable]
    sign = math.copysign(1.0, beta) if beta != 0.0 else (1.0 if increases else -1.0)
    for position in range(size):
        if workspace.basis[position] == variable:  # It is at 0, or the next step refines the last one.
            workspace.basis_signs[position] = sign
            return
    _add_to_basis(workspace, points, variable, sign)


@inner
def _run_active_set(workspace: LeafWorkspace, points: Matrix) -> bool:
    """Run the active-set method, and return whether it has reached the optimum within its step limit."""
    _build_basis(workspace, points)
    for _ in range(_STEPS_PER_VARIABLE * workspace.size):
        blocked = _take_newton_step(workspace, points) if workspace.factor.size > 1 else -1
        if blocked >= 0:
            _remove_from_basis(workspace, blocked)
        elif _compute_kkt_gap(workspace) <= _compute_gap_limit(workspace):
            return True
        else:
            _add_worst_violator(workspace, points)
    return False


@inner
def solve_problem(workspace: LeafWorkspace, points: Matrix, previous_intercept: float) -> bool:
    """Solve the problem in `workspace` from its current multipliers, and return whether that succeeded.

    Afterwards, the intercept is minus the mean of `min_up_slope` and `max_down_slope`.
    """
    _evaluate_products(workspace, points)
    _restore_zero_sum(workspace, points)
    for attempt in range(_MAX_ATTEMPTS):
        gap = _compute_kkt_gap(workspace)
        if gap <= _compute_gap_limit(workspace):
            return True
        if attempt or _count_violators(workspace, previous_intercept) > _MAX_WARM_VIOLATORS:
            _run_smo(workspace, points, _SMO_GAP_FRACTION * min(gap, workspace.residual_scale))
        if _run_active_set(workspace, points):
            return True
    return False
