"""Selection of a solver for `solver="auto"`, from the estimates and thresholds of `cost_model`."""

from streamsvm.core.dual.losses import HINGE
from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.dual.rules import is_flat_at_zero
from streamsvm.core.kernel.cache import KernelCache
from streamsvm.core.kernel.kernels import CUSTOM, LINEAR, POLY
from streamsvm.core.native.arrays import FLOAT32_EPSILON
from streamsvm.core.native.jit import inner
from streamsvm.core.native.simd import LANES, absolute, full, load, reduce_sum, where
from streamsvm.core.solvers.cost_model import (
    ACTIVE_SETUP_SEGMENTS,
    ACTIVE_VARIABLE_COST,
    CHEAP_FACTOR_FREE_COUNT,
    COLD_START_RATIO,
    COLD_START_STEP_FRACTION,
    DECOMPOSITION_GRAM_RATIO,
    DECOMPOSITION_MIN_ROWS_NS,
    DENSE_MARGIN_COUNT_FACTOR,
    DENSE_MARGIN_COUNT_OFFSET,
    DENSE_MARGIN_ROUNDING_FACTOR,
    DENSE_MARGIN_ROW_FACTOR,
    DENSE_MARGIN_ROW_OFFSET,
    DENSE_MARGIN_TOLERANCE_FACTOR,
    FREE_COUNT_OFFSET,
    MAX_INCREMENTAL_CHANGES,
    MAX_NEWTON_VARIABLES,
    MIN_WIDTH_TOLERANCE_FACTOR,
    NEWTON_EQUIVALENT_STEPS,
    QUASI_NEWTON_MIN_FREE_COUNT,
    STEP_COUNT_LEARNING_RATE,
    TABLEAU_COOLDOWN_GROWTH,
    TABLEAU_KEEP_FREE_COUNT,
    TABLEAU_MAX_ROOT,
    TABLEAU_MIN_PIVOTS_PER_ROW,
    TABLEAU_MIN_ROOT,
    TABLEAU_SLOT_RATIO,
    TABLEAU_START_FREE_COUNT,
    WIDTH_LEARNING_RATE,
    SolverCostModel,
    estimate_cholesky_path_cost,
    estimate_min_tableau_rows,
    estimate_pairwise_cost,
    estimate_path_setup_cost,
    estimate_tableau_path_cost,
    estimate_uncached_row_cost,
)
from streamsvm.core.solvers.incremental.margin_set import compute_max_candidates
from streamsvm.core.solvers.incremental.tableau import Tableau
from streamsvm.core.solvers.progress import AUTO, INCREMENTAL, OSUNA, SMO, STEPS_PER_ROUND, SolveProgress


@inner
def is_cold_start(problem: DualProblem, progress: SolveProgress) -> bool:
    """Return whether so many variables have changed that the last solution is no useful starting point."""
    return (
        progress.n_changes > MAX_INCREMENTAL_CHANGES and COLD_START_RATIO * progress.n_changes > problem.size
    )


@inner
def _is_margin_dense(problem: DualProblem, tableau: Tableau, has_tableau: bool) -> bool:
    """Return whether too many variables are within float32 error of the margin. Each needs a tableau row."""
    n_free = problem.stats.n_free
    if has_tableau:
        return bool(tableau.n_rows > DENSE_MARGIN_ROW_FACTOR * n_free + DENSE_MARGIN_ROW_OFFSET)
    error_bound = DENSE_MARGIN_TOLERANCE_FACTOR * problem.tolerance
    error_bound += DENSE_MARGIN_ROUNDING_FACTOR * FLOAT32_EPSILON * problem.stats.kernel_sum_bound
    mean_bias = problem.optimum.intercept - problem.target_offset
    near_counts = full(0.0)
    for start in range(0, problem.size, LANES):
        shift = load(problem.sign, start) * problem.optimum.half_width
        near_counts += where(
            absolute(load(problem.gradient, start) + mean_bias - shift) <= error_bound, 1.0, 0.0
        )
    return bool(reduce_sum(near_counts) > DENSE_MARGIN_COUNT_FACTOR * n_free + DENSE_MARGIN_COUNT_OFFSET)


@inner
def should_use_tableau(
    problem: DualProblem, tableau: Tableau, cache: KernelCache, cost_model: SolverCostModel, has_tableau: bool
) -> bool:
    """Return whether the path should use a tableau instead of a Cholesky factor.

    `has_tableau` says whether `tableau` is still valid from the previous update.
    """
    stats = problem.stats
    if problem.loss.kind != HINGE or cache.kernel.kind == CUSTOM or cost_model.tableau_cooldown:
        return False
    if not TABLEAU_MIN_ROOT < stats.max_sqrt_diagonal < TABLEAU_MAX_ROOT:
        return False
    factor_fits = stats.n_free + 2 * compute_max_candidates(problem) < problem.gram.max_rows
    has_enough_slots = TABLEAU_SLOT_RATIO * problem.size > cache.samples.extent
    is_large = stats.n_free >= (TABLEAU_KEEP_FREE_COUNT if has_tableau else TABLEAU_START_FREE_COUNT)
    # With these kernels the margin set may span the feature space, and only the factor can then swap a
    # vector.
    is_preferred = is_large and has_enough_slots and cache.kernel.kind not in (LINEAR, POLY)
    is_preferred = is_preferred and not _is_margin_dense(problem, tableau, has_tableau)
    min_rows = estimate_min_tableau_rows(stats.n_free)
    if is_preferred and min_rows < cost_model.max_rows_with_kernel:
        return True
    return bool(is_large and not factor_fits and min_rows < cost_model.max_tableau_rows)


@inner
def should_use_quasi_newton(
    problem: DualProblem, cost_model: SolverCostModel, progress: SolveProgress
) -> bool:
    """Return whether an update under a smooth loss should start with `run_quasi_newton`.

    That needs the whole Gram matrix, and a loss without a corner.
    """
    if progress.requested_solver != AUTO or cost_model.quasi_newton_cooldown:
        return False
    is_supported = not is_flat_at_zero(problem.loss) and problem.size <= problem.gram.max_rows
    is_update = problem.optimum.n_support > 0 and problem.n_added <= MAX_INCREMENTAL_CHANGES
    is_large = problem.stats.n_free >= QUASI_NEWTON_MIN_FREE_COUNT
    return bool(is_supported and is_update and is_large)


@inner
def should_use_newton(problem: DualProblem, progress: SolveProgress) -> bool:
    """Return whether this round starts an attempt under a smooth loss that `run_newton` should solve."""
    is_retry = progress.n_attempts > 1 and progress.n_steps_left == progress.max_steps - STEPS_PER_ROUND
    is_small = problem.size <= min(problem.gram.max_rows, MAX_NEWTON_VARIABLES)
    is_cheaper = progress.n_steps >= NEWTON_EQUIVALENT_STEPS * problem.size * problem.size
    return bool(is_retry and is_small and is_cheaper and not is_flat_at_zero(problem.loss))


@inner
def start_tableau_cooldown(cost_model: SolverCostModel, tableau: Tableau) -> None:
    """Disable the tableau for a number of solves, if it failed after few pivots.

    A failure after many pivots is due to accumulated rounding error, so that tableau may be rebuilt at once.
    """
    if tableau.n_pivots < TABLEAU_MIN_PIVOTS_PER_ROW * tableau.n_rows:
        cost_model.tableau_cooldown = cost_model.next_cooldown
        cost_model.next_cooldown *= TABLEAU_COOLDOWN_GROWTH


@inner
def select_solver(
    problem: DualProblem, cache: KernelCache, progress: SolveProgress, cost_model: SolverCostModel
) -> int:
    """Return the solver with the lowest estimated cost for this update: INCREMENTAL, SMO or OSUNA.

    The path's cost is proportional to the number of changed variables, plus a one-time cost for its factor.
    The pairwise solvers' cost depends mostly on the number of free variables.
    """
    is_hinge = problem.loss.kind == HINGE
    has_factor = problem.gram.n_pinned > 0
    n_changes = progress.n_changes
    is_factor_cheap = problem.stats.n_free < CHEAP_FACTOR_FREE_COUNT and not problem.is_low_precision
    if is_hinge and n_changes <= MAX_INCREMENTAL_CHANGES and (has_factor or is_factor_cheap):
        return INCREMENTAL

    uncached_row_cost = estimate_uncached_row_cost(problem, cache)
    if is_hinge:
        is_large = (
            (problem.is_low_precision and not has_factor)
            or problem.size > DECOMPOSITION_GRAM_RATIO * problem.gram.max_rows
            or problem.size * uncached_row_cost > DECOMPOSITION_MIN_ROWS_NS
        )
    else:
        is_large = problem.size > problem.gram.max_rows
    pairwise_solver = OSUNA if is_large and cache.kernel.kind != CUSTOM else SMO
    if not is_hinge or is_cold_start(problem, progress):
        return pairwise_solver

    if progress.uses_tableau:
        path_cost = estimate_tableau_path_cost(
            problem, n_changes, cost_model.segments_per_change, cost_model.max_rows_with_kernel
        )
    else:
        path_cost = estimate_cholesky_path_cost(problem, n_changes, cost_model.segments_per_change)
    pairwise_cost = estimate_pairwise_cost(
        problem, n_changes, cost_model.steps_per_free, uncached_row_cost, is_large
    )
    if path_cost > pairwise_cost:
        return pairwise_solver

    # The factor is built once the savings that it would have given add up to its cost.
    setup_cost = 0.0 if has_factor else estimate_path_setup_cost(problem, uncached_row_cost)
    cost_model.regret += pairwise_cost - path_cost
    if cost_model.regret < setup_cost:
        return pairwise_solver
    cost_model.regret = 0.0
    return INCREMENTAL


@inner
def record_step_count(
    problem: DualProblem, progress: SolveProgress, cost_model: SolverCostModel, n_steps: float
) -> None:
    """Update the step estimates of `cost_model` from the `n_steps` of an update's first attempt."""
    if progress.n_rounds == 0 or (
        progress.n_changes <= MAX_INCREMENTAL_CHANGES and progress.solver == INCREMENTAL
    ):
        return
    offset_free_count = problem.stats.n_free + FREE_COUNT_OFFSET
    if is_cold_start(problem, progress):  # A problem that needed many steps to fit needs many to update too.
        expected_steps_per_free = COLD_START_STEP_FRACTION * n_steps / offset_free_count
        cost_model.steps_per_free = max(cost_model.steps_per_free, expected_steps_per_free)
    elif progress.solver == INCREMENTAL:
        error = n_steps / progress.n_changes - cost_model.segments_per_change
        cost_model.segments_per_change += STEP_COUNT_LEARNING_RATE * error
    else:
        error = n_steps / offset_free_count - cost_model.steps_per_free
        cost_model.steps_per_free += STEP_COUNT_LEARNING_RATE * error


@inner
def tune_active_width(
    problem: DualProblem,
    progress: SolveProgress,
    cost_model: SolverCostModel,
    n_active: int,
    round_cost: float,
) -> None:
    """Adjust the active set's width, to balance the cost of its `n_active` variables against extra rounds.

    A narrower set makes each segment cheaper, but misses more violators. `round_cost` is the cost of one
    round, in units of one variable's gradient update in float64.
    """
    if progress.n_changes > MAX_INCREMENTAL_CHANGES or progress.n_attempts != 1:
        return
    n_segments = progress.max_steps - progress.n_steps_left - STEPS_PER_ROUND * progress.n_rounds
    active_cost = ACTIVE_VARIABLE_COST * (n_segments + ACTIVE_SETUP_SEGMENTS) * n_active
    extra_round_cost = (progress.n_rounds - 1.0) * round_cost
    change = (
        WIDTH_LEARNING_RATE
        * (extra_round_cost - active_cost)
        / (round_cost + max(extra_round_cost, active_cost))
    )
    min_width = MIN_WIDTH_TOLERANCE_FACTOR * problem.tolerance
    cost_model.active_width = max(cost_model.active_width * (1.0 + change), min_width)
