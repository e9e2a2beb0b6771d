"""The last step of a solve, which removes closed variables and records the solution as the `optimum`.

A variable is closed if its box is [0, 0], because its sample was removed or changed.
"""

import numpy as np

from streamsvm.core.dual.active_set import deactivate_variable, drop_gram_row, drop_gram_rows
from streamsvm.core.dual.formulation import Formulation
from streamsvm.core.dual.optimality import compute_half_width
from streamsvm.core.dual.problem import DualProblem, clear_variable, swap_variables
from streamsvm.core.native.jit import inner
from streamsvm.core.native.simd import LANES, count_trailing_zeros, load, to_bitmask
from streamsvm.core.settings import NU_SVC

# The margin ρ of ν-SVC counts as 0 up to this many KKT tolerances, capped at an absolute value.
_ZERO_MARGIN_TOLERANCE_FACTOR = 10.0
_MAX_ZERO_MARGIN = 1e-5


@inner
def _find_closed_variables(problem: DualProblem, start: int) -> int:
    """Return a bitmask of the closed variables among the LANES from `start`. Padding has sign 0."""
    is_closed = load(problem.low, start) == load(problem.high, start)
    return int(to_bitmask(is_closed & (load(problem.sign, start) != 0.0)))


@inner
def _remove_closed_variables(problem: DualProblem) -> None:
    """Remove each closed variable, by swapping it with the last variable."""
    for start in range((problem.size - 1) & -LANES, -1, -LANES):
        while _find_closed_variables(problem, start):
            variable = start + count_trailing_zeros(_find_closed_variables(problem, start))
            if problem.is_pinned[variable]:
                drop_gram_rows(problem)
            drop_gram_row(problem, variable)
            problem.size = problem.n_evaluated = problem.size - 1
            swap_variables(problem, deactivate_variable(problem, variable), problem.size)
            clear_variable(problem, problem.size)


@inner
def _compute_min_margin(problem: DualProblem) -> float:
    """Return the margin ρ up to which ν-SVC's decision values are not divided by ρ, since it may be 0."""
    return min(_ZERO_MARGIN_TOLERANCE_FACTOR * problem.tolerance, _MAX_ZERO_MARGIN)


@inner
def record_optimum(problem: DualProblem, formulation: Formulation) -> None:
    """Remove the closed variables of a solved `problem`, and store its solution in `problem.optimum`."""
    _remove_closed_variables(problem)
    optimum = problem.optimum
    if problem.has_moved:
        slots = problem.slot
        beta = problem.beta
        support_slots = optimum.slots
        support_beta = optimum.beta
        count = np.uint64(0)
        for variable in range(problem.size):
            support_slots[count] = slots[variable]
            support_beta[count] = beta[variable]
            count += np.uint64(beta[variable] != 0.0)
        optimum.n_support = int(count)
    if problem.size == 0:
        problem.target_offset = 0.0
    optimum.intercept = 0.5 * (problem.bias[0] + problem.bias[1]) + problem.target_offset
    optimum.half_width = compute_half_width(problem)
    has_margin = formulation.kind == NU_SVC and optimum.half_width > _compute_min_margin(problem)
    optimum.decision_divisor = optimum.half_width if has_margin else 1.0
    optimum.nu = problem.nu
    problem.rescale_fractions[0] = problem.rescale_fractions[1] = 0.0
