"""The KKT conditions of the dual problem: residuals, the KKT gap, feasibility and rounding error bounds."""

import math
from typing import Any

from streamsvm.core.dual.problem import DualProblem, get_group, is_in_box
from streamsvm.core.dual.rules import KERNEL_SUM_GOAL, KERNEL_SUM_TOLERANCE
from streamsvm.core.native.arrays import EPSILON
from streamsvm.core.native.jit import compiled, inlined, inner
from streamsvm.core.native.simd import (
    LANES,
    absolute,
    full,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reduce_sum,
    where,
)


@inlined
def compute_residual(problem: DualProblem, variable: int) -> float:
    """Return the gradient of `variable` plus the bias of its group."""
    return float(problem.gradient[variable] + problem.bias[get_group(problem, variable)])


@inlined
def load_residuals(problem: DualProblem, start: int) -> Any:
    """Return the residuals of the LANES variables from `start`, as a vector."""
    bias = where(load(problem.sign, start) < 0.0, problem.bias[1], problem.bias[0])
    return load(problem.gradient, start) + bias


@inlined
def find_violators(problem: DualProblem, start: int, slack: float) -> Any:
    """Return a mask of the LANES variables from `start` that violate the KKT conditions by over `slack`."""
    residual = load_residuals(problem, start)
    beta = load(problem.beta, start)
    can_rise = beta < load(problem.high, start)
    can_fall = beta > load(problem.low, start)
    return ((residual < -slack) & can_rise) | ((residual > slack) & can_fall)


@inner
def compute_midpoint_bias(min_rise_gradient: float, max_fall_gradient: float) -> float:
    """Return the bias that centers the two extreme gradients on 0.

    They are those of the variables that can rise and that can fall, and are infinite if there are none. If no
    variable is free, every bias between the two extremes is optimal.
    """
    if math.isinf(min_rise_gradient):
        return 0.0 if math.isinf(max_fall_gradient) else -max_fall_gradient
    return (
        -min_rise_gradient
        if math.isinf(max_fall_gradient)
        else -0.5 * (min_rise_gradient + max_fall_gradient)
    )


@inner
def _compute_group_stats(problem: DualProblem, group: int) -> float:
    """Set the bias and the constraint residual of `group`, and return its KKT gap."""
    # With one group this is 0, which selects every variable.
    group_sign = (problem.n_groups - 1.0) * (1 - 2 * group)
    min_rise_gradients = full(math.inf)
    max_fall_gradients = full(-math.inf)
    sums = full(0.0)
    for start in range(0, problem.size, LANES):
        beta = load(problem.beta, start)
        gradient = load(problem.gradient, start)
        is_member = load(problem.sign, start) * group_sign >= 0.0
        min_rise_gradients = minimum(
            where(is_member & (beta < load(problem.high, start)), gradient, math.inf), min_rise_gradients
        )
        max_fall_gradients = maximum(
            where(is_member & (beta > load(problem.low, start)), gradient, -math.inf), max_fall_gradients
        )
        sums += where(is_member, beta, 0.0)
    problem.bias[group] = problem.bias[1] = compute_midpoint_bias(
        reduce_min(min_rise_gradients), reduce_max(max_fall_gradients)
    )
    problem.stats.constraint_residual[group] = problem.constraint_rhs[group] - reduce_sum(sums)
    return float(reduce_max(max_fall_gradients) - reduce_min(min_rise_gradients))


@compiled
def compute_optimality_stats(problem: DualProblem) -> None:
    """Set the biases of `problem` and fill in its `stats`. The gradient must be current."""
    stats = problem.stats
    stats.gap = stats.constraint_residual[1] = 0.0
    for group in range(problem.n_groups):
        stats.gap = max(stats.gap, _compute_group_stats(problem, group))
    abs_sums = weighted_sums = free_counts = infeasible_counts = max_roots = max_targets = diagonal_sums = (
        full(0.0)
    )
    for start in range(0, problem.size, LANES):
        beta = load(problem.beta, start)
        low = load(problem.low, start)
        high = load(problem.high, start)
        root = load(problem.sqrt_diagonal, start)
        abs_sums += absolute(beta)
        weighted_sums += absolute(beta) * root
        free_counts += where((beta > low) & (beta < high), 1.0, 0.0)
        infeasible_counts += where((beta < low) | (beta > high), 1.0, 0.0)
        diagonal_sums += root * root
        max_roots = maximum(root, max_roots)
        max_targets = maximum(absolute(load(problem.target, start)), max_targets)
    stats.beta_l1_norm = reduce_sum(abs_sums)
    stats.n_free = int(reduce_sum(free_counts))
    stats.n_infeasible = int(reduce_sum(infeasible_counts))
    stats.max_sqrt_diagonal = reduce_max(max_roots)
    stats.max_target = reduce_max(max_targets)
    stats.mean_diagonal = reduce_sum(diagonal_sums) / max(problem.size, 1)
    stats.kernel_sum_bound = reduce_sum(weighted_sums) * stats.max_sqrt_diagonal
    # An outlier target is far from the margin, so its rounding error does not affect any KKT test.
    max_bias = max(abs(problem.bias[0]), abs(problem.bias[1]))
    stats.max_margin_target = min(stats.max_target, max_bias + stats.kernel_sum_bound)
    stats.min_rounding_error = EPSILON * (stats.kernel_sum_bound + stats.max_margin_target)


@inlined
def compute_multiplier_error(problem: DualProblem) -> float:
    """Return the change in β that rounding alone can explain, in a sum over many variables and updates."""
    return KERNEL_SUM_GOAL * problem.stats.beta_l1_norm


@inner
def compute_sum_tolerance(problem: DualProblem) -> float:
    """Return the largest constraint residual that a feasible point may have."""
    return KERNEL_SUM_TOLERANCE * problem.stats.beta_l1_norm


@inner
def is_feasible(problem: DualProblem) -> bool:
    """Return whether, according to `stats`, every multiplier is in its box and each group has its sum."""
    stats = problem.stats
    max_residual = max(abs(stats.constraint_residual[0]), abs(stats.constraint_residual[1]))
    return bool(stats.n_infeasible == 0 and max_residual <= compute_sum_tolerance(problem))


@inner
def compute_half_width(problem: DualProblem) -> float:
    """Return half the difference of the two groups' biases: ρ for ν-SVC, -ε for ν-SVR, and otherwise 0."""
    return float(0.5 * (problem.bias[1] - problem.bias[0]))


@inner
def find_steepest_variable(problem: DualProblem, group: int, direction: float) -> int:
    """Return the variable of `group` that gains most by moving in `direction` (±1) within its box, or -1."""
    bound = problem.high if direction > 0.0 else problem.low
    best_variable = -1
    min_slope = math.inf
    for variable in range(problem.size):
        slope = problem.gradient[variable] * direction
        is_better = slope < min_slope and problem.beta[variable] != bound[variable]
        if is_better and is_in_box(problem, variable) and get_group(problem, variable) == group:
            best_variable = variable
            min_slope = slope
    return best_variable
