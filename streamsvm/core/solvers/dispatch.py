"""The dispatcher, which runs solver attempts on one binary problem until it is optimal."""

from streamsvm.core.dual.active_set import drop_gram_row, drop_gram_rows, unpin_gram_rows
from streamsvm.core.dual.construction import is_target_offset_stale, update_target_offset
from streamsvm.core.dual.formulation import HARD_MARGIN_LIMIT, Formulation, compute_residual_scale
from streamsvm.core.dual.gradient import (
    evaluate_next_variable,
    reset_gradient,
    snap_to_bounds,
    update_gradient,
)
from streamsvm.core.dual.losses import HINGE
from streamsvm.core.dual.optimality import compute_optimality_stats, find_violators, is_feasible
from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.dual.rules import KERNEL_ROUNDING_FACTOR, MAX_RELATIVE_ERROR, compute_kkt_tolerance
from streamsvm.core.kernel.cache import KernelCache, estimate_row_cost
from streamsvm.core.kernel.kernels import CUSTOM
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Record
from streamsvm.core.native.simd import LANES, full, load, reduce_sum, where
from streamsvm.core.native.status import (
    BUSY,
    DONE,
    ILL_CONDITIONED,
    INSEPARABLE,
    KERNEL_FAILED,
    MAX_WORK_PER_CALL,
    NEED_GRADIENT,
    NEED_GRAM_CAPACITY,
    NEED_NEWTON,
    NEED_QUASI_NEWTON,
    NEED_TABLEAU_CAPACITY,
    NEED_WORKING_SETS,
    STALLED,
)
from streamsvm.core.settings import NU_SVC
from streamsvm.core.solvers.cost_model import (
    FLOAT32_ROUND_COST,
    HANDOVER_STEPS_PER_VARIABLE,
    INITIAL_WIDTH_FRACTION,
    MAX_HANDOVER_FREE_COUNT,
    MAX_HANDOVER_GAP,
    MAX_HANDOVER_VARIABLES,
    STEP_LIMIT_GROWTH,
    TILED_GRADIENT_MIN_NS,
    TILED_GRADIENT_MIN_ROWS,
    TILED_GRADIENT_NEW_RATIO,
    TILED_ROUND_COST,
    SolverCostModel,
    compute_step_limit,
    estimate_uncached_row_cost,
)
from streamsvm.core.solvers.incremental.cholesky_path import follow_cholesky_path
from streamsvm.core.solvers.incremental.margin_set import (
    MAX_CANDIDATES,
    CholeskyPathState,
    MarginSet,
    compute_max_candidates,
)
from streamsvm.core.solvers.incremental.tableau import Tableau
from streamsvm.core.solvers.incremental.tableau_active_set import initialize_tableau
from streamsvm.core.solvers.incremental.tableau_path import TableauPathState, follow_tableau_path
from streamsvm.core.solvers.progress import (
    AUTO,
    CHUNKING,
    INCREMENTAL,
    OSUNA,
    SMO,
    STEPS_PER_ROUND,
    SolveProgress,
    uses_working_sets,
)
from streamsvm.core.solvers.selection import (
    is_cold_start,
    record_step_count,
    select_solver,
    should_use_newton,
    should_use_quasi_newton,
    should_use_tableau,
    start_tableau_cooldown,
    tune_active_width,
)
from streamsvm.core.solvers.smo import SMOState, is_hinge_batch, run_smo_round

_MAX_ATTEMPTS = 12  # After this many, the problem is reported as ill-conditioned.
_ATTEMPTS_WITHIN_CACHE_SIZE = 3  # Later attempts may exceed `cache_size` for their Gram rows.
_MAX_FALLBACK_GRAM_VALUES = 2**26  # The number of kernel values to which those rows may then grow.
_FALLBACK_EXTRA_ROWS = 4 * MAX_CANDIDATES  # The rows that they may have beyond one per free variable.
_MAX_ACCUMULATED_ERROR = 0.25  # The gradient is recomputed above this fraction of the KKT tolerance.
_MAX_SNAPPED_FREE_COUNT = 4  # So few free variables may all be within rounding error of their bounds.


class SolverWorkspace(Record):
    """The solvers' working state. It lasts for one solve, so all binary problems of an SVM share it."""

    progress: SolveProgress
    cholesky_path: CholeskyPathState
    tableau_path: TableauPathState
    smo: SMOState


class Subproblem(Record):
    """One binary problem of an SVM, with the solver state that persists between its updates.

    It is unrelated to the subproblem of a working set, which is a plain `DualProblem`.
    """

    problem: DualProblem
    margin_set: MarginSet
    tableau: Tableau
    is_tableau_pinned: bool  # The pinned variables, if any, belong to `tableau` and not to `margin_set`.
    cost_model: SolverCostModel


@inner
def _count_changes(problem: DualProblem) -> int:
    """Estimate how many variables violate the KKT conditions or must move to restore feasibility.

    Violations are measured at the biases of the last optimum.
    """
    stats = problem.stats
    saved_biases = problem.bias[0], problem.bias[1]
    mean_bias = problem.optimum.intercept - problem.target_offset
    problem.bias[0] = mean_bias - problem.optimum.half_width
    problem.bias[1] = mean_bias + problem.optimum.half_width
    violator_counts = box_widths = full(0.0)
    for start in range(0, problem.size, LANES):
        violator_counts += where(find_violators(problem, start, problem.tolerance), 1.0, 0.0)
        box_widths += load(problem.high, start) - load(problem.low, start)
    problem.bias[0], problem.bias[1] = saved_biases
    residual_fraction = (abs(stats.constraint_residual[0]) + abs(stats.constraint_residual[1])) / max(
        reduce_sum(box_widths), 1e-300
    )
    if stats.beta_l1_norm == 0.0 and residual_fraction > 0.0:
        return problem.size
    # Balanced class weights perturb many variables, but only as much as the few added or removed samples do.
    n_affected = min(
        int(reduce_sum(violator_counts) + min(residual_fraction, 1.0) * problem.size),
        problem.n_added + stats.n_infeasible + 1,
    )
    return n_affected + stats.n_infeasible


@inner
def _are_tiles_cheaper(cache: KernelCache, n_rows: int, cost_per_row: float) -> bool:
    """Return whether `n_rows` kernel rows are computed faster by tiles than through the cache."""
    is_costly = n_rows > TILED_GRADIENT_MIN_ROWS and n_rows * cost_per_row > TILED_GRADIENT_MIN_NS
    return cache.kernel.kind != CUSTOM and is_costly


@inner
def _ensure_current_gradient(problem: DualProblem, cache: KernelCache) -> int:
    """Update the gradient of all variables. Return DONE, BUSY, or NEED_GRADIENT to request tiles."""
    n_new = problem.size - problem.n_evaluated
    n_uncached = 0
    for variable in range(problem.n_evaluated, problem.size):
        n_uncached += cache.slot_to_row[problem.slot[variable]] < 0
    may_drop_rows = problem.gram.extent == 0 or TILED_GRADIENT_NEW_RATIO * n_new > problem.size
    if n_new > problem.n_evaluated + MAX_CANDIDATES:
        drop_gram_rows(problem)
        reset_gradient(problem)
    elif may_drop_rows and _are_tiles_cheaper(cache, n_uncached, estimate_row_cost(cache) + problem.size):
        return NEED_GRADIENT
    while problem.n_evaluated < problem.size:
        if cache.work > MAX_WORK_PER_CALL:
            return BUSY
        evaluate_next_variable(problem, cache)
    if problem.is_gradient_stale:
        moved_counts = full(0.0)
        for start in range(0, problem.size, LANES):
            moved_counts += where(load(problem.beta, start) != load(problem.synced_beta, start), 1.0, 0.0)
        if _are_tiles_cheaper(
            cache,
            int(reduce_sum(moved_counts)) - problem.gram.extent,
            estimate_uncached_row_cost(problem, cache),
        ):
            return NEED_GRADIENT
        update_gradient(problem, cache)
        if problem.is_gradient_stale:
            return BUSY
    problem.accumulated_error = max(problem.accumulated_error, 0.0)
    return DONE


@inner
def _start_attempt(subproblem: Subproblem, cache: KernelCache, progress: SolveProgress) -> None:
    """Select the solver and the step limit of the next attempt.

    After a failed attempt, the path and a pairwise solver alternate, and the step limit grows geometrically.
    """
    problem = subproblem.problem
    cost_model = subproblem.cost_model
    gram = problem.gram
    n_free = problem.stats.n_free
    has_tableau = subproblem.is_tableau_pinned and gram.n_pinned > 0
    cost_model.tableau_cooldown = max(cost_model.tableau_cooldown - 1, 0)
    cost_model.quasi_newton_cooldown = max(cost_model.quasi_newton_cooldown - 1, 0)
    progress.uses_tableau = progress.n_attempts == 0 and should_use_tableau(
        problem, subproblem.tableau, cache, cost_model, has_tableau
    )
    if subproblem.is_tableau_pinned != progress.uses_tableau:
        unpin_gram_rows(problem)
    solver = progress.requested_solver
    if progress.n_attempts == 0:
        progress.n_changes = _count_changes(problem)
        solver = select_solver(problem, cache, progress, cost_model) if solver == AUTO else solver
    else:
        if progress.n_attempts == 1:
            record_step_count(problem, progress, cost_model, progress.max_steps)
        solver = SMO if progress.solver == INCREMENTAL else INCREMENTAL
    # By now only the path is likely to converge, so its Gram rows may exceed `cache_size`.
    if progress.n_attempts >= _ATTEMPTS_WITHIN_CACHE_SIZE:
        gram.max_rows = max(
            gram.max_rows,
            min(n_free + _FALLBACK_EXTRA_ROWS, _MAX_FALLBACK_GRAM_VALUES // max(problem.size, 1)),
        )
    path_fits = progress.uses_tableau or n_free + 2 * compute_max_candidates(problem) < gram.max_rows
    if solver == INCREMENTAL and not (path_fits and problem.loss.kind == HINGE):
        solver = SMO
    if solver == SMO and progress.requested_solver != SMO and n_free > gram.max_rows:
        solver = OSUNA if progress.requested_solver in (AUTO, OSUNA) else CHUNKING
    if solver == INCREMENTAL and progress.n_attempts:
        unpin_gram_rows(problem)
    step_limit = compute_step_limit(problem.size, progress.n_changes, solver == INCREMENTAL)

    progress.solver = solver
    progress.uses_tableau &= solver == INCREMENTAL
    progress.max_steps = progress.n_steps_left = step_limit * STEP_LIMIT_GROWTH ** (progress.n_attempts // 2)
    is_auto_pairwise = (
        progress.n_attempts == 0 and progress.requested_solver == AUTO and solver != INCREMENTAL
    )
    is_small_hinge = problem.loss.kind == HINGE and problem.size <= MAX_HANDOVER_VARIABLES
    progress.n_withheld_steps = 0.0
    if is_auto_pairwise and is_small_hinge and is_cold_start(problem, progress):
        progress.n_withheld_steps = progress.max_steps
        progress.max_steps = progress.n_steps_left = 0.0
        _release_steps(problem, progress)
    progress.n_attempts += 1


@inner
def _release_steps(problem: DualProblem, progress: SolveProgress) -> None:
    """Give the current attempt its withheld steps up to the next test for a handover."""
    n_steps = min(
        max(HANDOVER_STEPS_PER_VARIABLE * problem.size, progress.max_steps / 2), progress.n_withheld_steps
    )
    progress.n_withheld_steps -= n_steps
    progress.max_steps += n_steps
    progress.n_steps_left += n_steps


@inner
def _free_gram_rows(problem: DualProblem, progress: SolveProgress) -> int:
    """Request more Gram rows or, at the limit, drop some. Pinned rows are kept if possible.

    Return NEED_GRAM_CAPACITY, DONE, or STALLED if the path's margin set does not fit.
    """
    gram = problem.gram
    capacity = len(gram.row_to_variable)
    if capacity < gram.max_rows:
        return NEED_GRAM_CAPACITY
    if progress.solver != INCREMENTAL or max(gram.n_pinned, problem.stats.n_free) + 2 >= capacity:
        drop_gram_rows(problem)
        return STALLED if progress.solver == INCREMENTAL else DONE
    for row in range(gram.extent - 1, -1, -1):
        variable = gram.row_to_variable[row]
        if variable >= 0 and not problem.is_pinned[variable]:
            drop_gram_row(problem, variable)
    return DONE


@inner
def _run_tableau_round(subproblem: Subproblem, cache: KernelCache, workspace: SolverWorkspace) -> int:
    """Run one round of the tableau path and return its status. A failed tableau gives STALLED."""
    problem = subproblem.problem
    tableau = subproblem.tableau
    progress = workspace.progress
    if tableau.capacity == 0:
        status = NEED_TABLEAU_CAPACITY
    else:
        if problem.gram.n_pinned == 0:
            initialize_tableau(problem, tableau)
        status = follow_tableau_path(
            problem, tableau, workspace.tableau_path, cache, progress, subproblem.cost_model
        )
    is_full = tableau.n_rows == tableau.capacity >= subproblem.cost_model.max_tableau_rows
    if status == STALLED or (status == NEED_TABLEAU_CAPACITY and is_full):
        start_tableau_cooldown(subproblem.cost_model, tableau)
        unpin_gram_rows(problem)
        return STALLED
    if status != DONE:  # The round was interrupted during its setup, so it is not counted.
        progress.n_rounds -= 1
        progress.n_steps_left += STEPS_PER_ROUND
    return status


@inner
def _verify_optimum(problem: DualProblem, formulation: Formulation, cache: KernelCache) -> bool:
    """Return whether a point that passes the KKT test can be accepted despite rounding errors.

    If not, the cause has been corrected, and the gradient is marked stale.
    """
    if formulation.is_regression and is_target_offset_stale(problem):
        update_target_offset(problem, formulation, cache.samples)
    elif problem.accumulated_error > _MAX_ACCUMULATED_ERROR * problem.tolerance:
        reset_gradient(problem)
    elif 0 < problem.stats.n_free <= _MAX_SNAPPED_FREE_COUNT:
        snap_to_bounds(problem)
    return not problem.is_gradient_stale


@inner
def _finish_solve(
    subproblem: Subproblem,
    formulation: Formulation,
    cache: KernelCache,
    progress: SolveProgress,
    residual_scale: float,
) -> int:
    """Update the cost model from this solve, and return DONE or ILL_CONDITIONED."""
    problem = subproblem.problem
    cost_model = subproblem.cost_model
    tableau = subproblem.tableau
    if progress.n_attempts == 1:
        record_step_count(problem, progress, cost_model, progress.max_steps - progress.n_steps_left)
    if progress.n_rounds and progress.uses_tableau:
        if tableau.has_kernel:
            round_cost = FLOAT32_ROUND_COST * cache.samples.extent + tableau.n_rows
        else:
            round_cost = TILED_ROUND_COST * problem.size
        tune_active_width(problem, progress, cost_model, tableau.n_rows - problem.gram.n_pinned, round_cost)
    elif progress.n_rounds and progress.solver == INCREMENTAL:
        tune_active_width(problem, progress, cost_model, problem.n_active, problem.size)
    elif progress.n_rounds and is_hinge_batch(problem, progress):
        drop_gram_rows(problem)
    rounding_bound = KERNEL_ROUNDING_FACTOR * problem.stats.min_rounding_error
    is_ill_conditioned = formulation.kind != NU_SVC and rounding_bound > MAX_RELATIVE_ERROR * residual_scale
    return ILL_CONDITIONED if is_ill_conditioned else DONE


@compiled
def solve_problem(
    subproblem: Subproblem, formulation: Formulation, cache: KernelCache, workspace: SolverWorkspace
) -> int:
    """Run solver rounds until the binary problem is optimal, or until Python must take control.

    The work per call is bounded. After BUSY or a request, call again with the same arguments to resume.

    Parameters
    ----------
    subproblem
        The binary problem, whose multipliers are the starting point, and its persistent solver state.
    formulation
        The SVM type and its hyperparameters.
    cache
        The kernel row cache. Its `work` counts toward MAX_WORK_PER_CALL.
    workspace
        The solvers' working state. Call `start_solve` on its `progress` before the first call of a solve.

    Returns
    -------
    int
        A code of `native.status`: DONE at the optimum; BUSY; a `NEED_*` request, which the caller must serve;
        or an error such as KERNEL_FAILED, INSEPARABLE or ILL_CONDITIONED.
    """
    problem = subproblem.problem
    cost_model = subproblem.cost_model
    progress = workspace.progress
    stats = problem.stats
    while True:
        status = _ensure_current_gradient(problem, cache)
        if status != DONE or cache.kernel.has_failed:
            return KERNEL_FAILED if cache.kernel.has_failed else status
        compute_optimality_stats(problem)
        residual_scale = compute_residual_scale(problem, formulation)
        problem.tolerance = compute_kkt_tolerance(
            progress.tol, residual_scale, KERNEL_ROUNDING_FACTOR * stats.min_rounding_error
        )
        if formulation.is_hard_margin and stats.beta_l1_norm * stats.mean_diagonal >= HARD_MARGIN_LIMIT:
            return INSEPARABLE
        if stats.gap <= problem.tolerance and is_feasible(problem):
            if _verify_optimum(problem, formulation, cache):
                return _finish_solve(subproblem, formulation, cache, progress, residual_scale)
            continue
        if cache.work > MAX_WORK_PER_CALL:
            return BUSY
        is_near_optimum = (
            stats.gap < MAX_HANDOVER_GAP * residual_scale and stats.n_free <= MAX_HANDOVER_FREE_COUNT
        )
        if progress.n_steps_left <= 0.0 and progress.n_withheld_steps and not is_near_optimum:
            _release_steps(problem, progress)
        if progress.n_steps_left <= 0.0:
            if progress.n_attempts >= _MAX_ATTEMPTS:
                return ILL_CONDITIONED
            _start_attempt(subproblem, cache, progress)
        has_width = cost_model.active_width > 0.0
        width = (
            min(cost_model.active_width, residual_scale)
            if has_width
            else INITIAL_WIDTH_FRACTION * residual_scale
        )
        cost_model.active_width = width
        progress.n_steps_left -= STEPS_PER_ROUND
        progress.n_rounds += 1
        if uses_working_sets(progress.solver):
            return NEED_WORKING_SETS
        if problem.is_low_precision and not (progress.uses_tableau and problem.gram.n_pinned):
            reset_gradient(problem)
            continue
        if progress.n_rounds == 1 and should_use_quasi_newton(problem, cost_model, progress):
            return NEED_QUASI_NEWTON
        if should_use_newton(problem, progress):
            return NEED_NEWTON
        subproblem.is_tableau_pinned = progress.uses_tableau
        if progress.uses_tableau:
            status = _run_tableau_round(subproblem, cache, workspace)
        elif progress.solver == INCREMENTAL:
            status = follow_cholesky_path(
                problem, subproblem.margin_set, workspace.cholesky_path, cache, progress, width
            )
        else:
            status = run_smo_round(problem, workspace.smo, cache, progress, width)
        if status == NEED_GRAM_CAPACITY:
            status = _free_gram_rows(problem, progress)
        if status == STALLED:
            progress.n_steps_left = 0.0
        elif status != DONE:
            return status
