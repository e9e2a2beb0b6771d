"""The decomposition loop that chunking and Osuna's method share.

Each round selects a working set (see `working_sets`), solves it by SMO with the other variables fixed, and
updates all gradients. A large batch is solved in float32 first, and then finished in float64.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from streamsvm.core.dual.active_set import drop_gram_rows
from streamsvm.core.dual.gradient import (
    add_to_gradient,
    mark_gradient_synced,
    reset_gradient,
    snap_to_bounds,
    update_gradient_by_tiles,
)
from streamsvm.core.dual.losses import HINGE
from streamsvm.core.dual.optimality import compute_optimality_stats
from streamsvm.core.dual.problem import DualProblem
from streamsvm.core.kernel.cache import KernelCache
from streamsvm.core.kernel.subsets import SampleSubset
from streamsvm.core.kernel.tiles import TileExecutor, can_use_float32, compute_float32_error_bound
from streamsvm.core.native.arrays import EMPTY_INTS, FLOAT32_EPSILON, PADDING, allocate_zeros
from streamsvm.core.native.record import Ints
from streamsvm.core.settings import Settings
from streamsvm.core.solvers.cost_model import (
    FLOAT32_CHANGE_RATIO,
    FLOAT32_MIN_VARIABLES,
    MIN_HALVED_SET_SIZE,
    SMALL_PROBLEM_SET_COUNT,
    WIDE_FEATURE_COUNT,
)
from streamsvm.core.solvers.progress import AUTO, CHUNKING, OSUNA, SolveProgress
from streamsvm.core.solvers.smo import SMOState, restore_feasibility, run_smo
from streamsvm.core.solvers.working_sets import (
    MAX_SELECTION_PARTS,
    ViolatorSelector,
    build_subproblem,
    compute_max_block_size,
    create_empty_problem,
    merge_subproblem,
    select_chunk,
    select_shrunk_variables,
    select_working_set,
)

ProgressCallback = Callable[[float], object]  # Receives the current KKT gap.

# The KKT gap at which decomposition stops, as a fraction of the tolerance.
_DECOMPOSITION_GOAL_FRACTION = 0.9
# The KKT gaps to which a working set and a shrunk problem are solved, as fractions of the full problem's gap.
_WORKING_SET_GAP_FRACTION = 0.1
_SHRUNK_GAP_FRACTION = 0.01
_STEPS_PER_WORKING_SET = 50  # Charged against the step limit, in addition to the SMO steps.
_MAX_SMO_STEPS_PER_VARIABLE = 100.0  # On one working set.
_FLOAT32_RELATIVE_ERROR = 8 * FLOAT32_EPSILON  # The relative error of a kernel value in float32.
# If a working set has at least 1 / this of the variables, its gradients are not computed a second time.
_LARGE_SET_RATIO = 4
_COPY_BATCH_SIZE = 2**16  # The number of points that are copied at a time to update the other gradients.
_BLOCK_ROW_PADDING = 64  # Extra entries in each row of a working set's kernel matrix.


class DecompositionSolver:
    """The buffers and size limits of one decomposition attempt on one binary problem.

    The parameters are those of `solve_by_decomposition`.
    """

    def __init__(
        self,
        problem: DualProblem,
        cache: KernelCache,
        progress: SolveProgress,
        settings: Settings,
        progress_callback: ProgressCallback | None,
    ) -> None:
        self.selector = ViolatorSelector(problem)
        # The relative error of the kernel values, which limits the attainable KKT gap. It is 0 for float64.
        self.kernel_relative_error = 0.0
        self._cache = cache
        self._progress_state = progress
        self._progress_callback = progress_callback
        self._budget_bytes = settings.solver_bytes
        self._working_set_size = self._max_block_size = settings.working_set_size
        is_wide = len(cache.samples.dense) > WIDE_FEATURE_COUNT
        is_block_costly = is_wide and problem.size < SMALL_PROBLEM_SET_COUNT * self._working_set_size
        if progress.requested_solver == AUTO and is_block_costly:
            self._working_set_size = max(
                self._working_set_size // 2, min(self._working_set_size, MIN_HALVED_SET_SIZE)
            )
        if progress.solver == CHUNKING:
            self._max_block_size = compute_max_block_size(self._working_set_size, self._budget_bytes)
        self._block_problem = create_empty_problem(problem)
        self._block_problem.reserve_variables(min(self._working_set_size, problem.size) + PADDING)
        self._smo = SMOState()
        self._block_progress_state = SolveProgress()

    def optimize_problem(
        self, problem: DualProblem, subset: SampleSubset, target_gap: float, solver: int
    ) -> None:
        """Reduce the KKT gap of `problem` to `target_gap`, or stop at the step limit.

        Parameters
        ----------
        problem
            The full problem or a subproblem. It must be feasible, with a current gradient.
        subset
            The sample of each variable of `problem`.
        target_gap
            The KKT gap to reach. It is raised to what `kernel_relative_error` allows.
        solver
            CHUNKING or OSUNA.
        """
        stats = problem.stats
        size = problem.size
        working_set = EMPTY_INTS
        subset.enable_row_cache(self._budget_bytes)
        for n_rounds in itertools.count(1):
            if self._progress_state.n_steps_left <= 0:
                return
            compute_optimality_stats(problem)
            target_gap = max(
                target_gap,
                self.kernel_relative_error * stats.beta_l1_norm * stats.mean_diagonal / math.sqrt(size + 1),
            )
            if stats.gap <= target_gap:
                return
            if self._progress_callback is not None:
                self._progress_callback(stats.gap)
            self._progress_state.n_steps_left -= _STEPS_PER_WORKING_SET
            gap_fraction = _WORKING_SET_GAP_FRACTION
            if size <= self._working_set_size:
                working_set = np.arange(size)
            elif solver == CHUNKING:
                working_set = select_chunk(problem, self.selector, self._working_set_size)
            elif (shrunk := self._select_shrunk_variables(problem, subset, n_rounds)) is not None:
                working_set = shrunk
                gap_fraction = _SHRUNK_GAP_FRACTION
            else:
                working_set = select_working_set(problem, self.selector, working_set, self._working_set_size)
            self._optimize_working_set(
                problem,
                subset,
                working_set,
                target_gap if len(working_set) == size else max(target_gap, gap_fraction * stats.gap),
            )

    def _select_shrunk_variables(
        self, problem: DualProblem, subset: SampleSubset, n_rounds: int
    ) -> Ints | None:
        """Return the variables of a shrunk problem, or None if shrinking would not reduce the cost."""
        shrunk = select_shrunk_variables(problem, self.selector, n_rounds, self._working_set_size)
        # A shrunk problem that exceeds one block would discard the cached kernel rows, and recompute them.
        loses_rows = (
            shrunk is not None and subset.row_cache is not None and len(shrunk) > self._max_block_size
        )
        return None if loses_rows else shrunk

    def _optimize_working_set(
        self, problem: DualProblem, subset: SampleSubset, working_set: Ints, target_gap: float
    ) -> None:
        """Optimize the variables of `working_set`, and update the gradients of all variables."""
        if len(working_set) <= self._max_block_size + MAX_SELECTION_PARTS:
            subproblem = self._solve_block(problem, subset, working_set, target_gap)
            gradient = self._smo.gradient
        else:
            subset.free_memory()
            subproblem = build_subproblem(problem, working_set, create_empty_problem(problem))
            self.optimize_problem(subproblem, subset[working_set], target_gap, OSUNA)
            gradient = subproblem.gradient
        change = subproblem.beta[: len(working_set)] - problem.beta[working_set]
        moved = np.flatnonzero(change)
        # Excluding a small working set from the product would save less than copying the other points costs.
        if _LARGE_SET_RATIO * len(working_set) < problem.size or subset.row_cache:
            problem.gradient[: problem.size] += subset.multiply_columns(working_set[moved], change[moved])
        elif len(working_set) < problem.size:
            sources = subset[working_set[moved]]
            fixed_variables = np.delete(np.arange(problem.size), working_set)
            for batch in np.array_split(fixed_variables, len(fixed_variables) // _COPY_BATCH_SIZE + 1):
                problem.gradient[batch] += sources.compute_product(change[moved], subset[batch])
        merge_subproblem(problem, working_set, subproblem, gradient)

    def _solve_block(
        self, problem: DualProblem, subset: SampleSubset, working_set: Ints, target_gap: float
    ) -> DualProblem:
        """Run SMO on the full kernel matrix of `working_set`, and return the solved subproblem."""
        block = build_subproblem(problem, working_set, self._block_problem)
        capacity = len(block.slot)
        if len(block.gram.values) < capacity:
            block.gram.values = allocate_zeros(capacity, capacity + _BLOCK_ROW_PADDING)
            block.gram.variable_to_row = np.arange(capacity)
            self._smo.reserve_variables(capacity)
        subset[working_set].compute_block(block.gram.values)
        max_block_steps = _MAX_SMO_STEPS_PER_VARIABLE * len(working_set)
        max_steps = self._block_progress_state.n_steps_left = min(
            self._progress_state.n_steps_left + 1, max_block_steps
        )
        self._cache.work = -math.inf  # `max_steps` bounds this call, so the work limit is disabled.
        run_smo(block, self._smo, self._cache, self._block_progress_state, target_gap)
        self._cache.work = 0.0
        self._progress_state.n_steps_left -= max_steps - self._block_progress_state.n_steps_left
        self._progress_state.n_steps += round(max_steps - self._block_progress_state.n_steps_left)
        return block


def solve_by_decomposition(
    problem: DualProblem,
    cache: KernelCache,
    tiles: TileExecutor,
    progress: SolveProgress,
    settings: Settings,
    progress_callback: ProgressCallback | None,
) -> None:
    """Run chunking or Osuna's method on `problem`, until it is optimal or the step limit is reached.

    The result is left in `problem`. The caller checks its optimality.

    Parameters
    ----------
    problem
        The binary problem. Its multipliers are the starting point, and need not be feasible.
    cache
        The kernel row cache, which also provides the kernel and the samples.
    tiles
        Computes blocks of kernel values.
    progress
        Its `solver` is CHUNKING or OSUNA. The steps taken are deducted from its `n_steps_left`.
    settings
        Provides `working_set_size` (in variables) and the memory budget `solver_bytes`.
    progress_callback
        Called with the current KKT gap before each working set, unless it is None.

    References
    ----------
    B. Boser, I. Guyon and V. Vapnik, "A training algorithm for optimal margin classifiers", COLT 1992.

    E. Osuna, R. Freund and F. Girosi, "An improved training algorithm for support vector machines", NNSP
    1997.
    """
    target_gap = _DECOMPOSITION_GOAL_FRACTION * problem.tolerance
    solver = DecompositionSolver(problem, cache, progress, settings, progress_callback)
    drop_gram_rows(problem)
    restore_feasibility(problem)
    allows_float32 = problem.loss.kind == HINGE and not problem.is_balanced and progress.n_attempts == 1
    is_large = problem.size >= FLOAT32_MIN_VARIABLES and can_use_float32(cache.kernel, cache.samples)
    has_many_changes = FLOAT32_CHANGE_RATIO * progress.n_changes > problem.size
    use_float32 = allows_float32 and is_large and (problem.is_low_precision or has_many_changes)
    if problem.is_low_precision and not use_float32:
        reset_gradient(problem)
    problem.is_low_precision = use_float32
    subset = SampleSubset.from_slots(
        cache, tiles, problem.slot[: problem.size], np.float32 if use_float32 else np.float64
    )
    update_gradient_by_tiles(problem, subset)
    solver.kernel_relative_error = _FLOAT32_RELATIVE_ERROR if use_float32 else 0.0
    solver.optimize_problem(problem, subset, target_gap, progress.solver)
    if use_float32:
        solver.kernel_relative_error = 0.0
        _finish_in_float64(problem, subset, solver, target_gap)
    mark_gradient_synced(problem)
    problem.stats.beta_l1_norm = np.abs(problem.beta).sum()
    snap_to_bounds(problem)
    if problem.is_balanced:
        reset_gradient(problem)


def _finish_in_float64(
    problem: DualProblem, float32_subset: SampleSubset, solver: DecompositionSolver, target_gap: float
) -> None:
    """Solve again in float64 for every variable whose KKT test is within the float32 error bound.

    That changes the other gradients, so it repeats until no further variable is within the bound.
    """
    cache = float32_subset.cache
    slots = problem.slot[: problem.size]
    beta = problem.beta[: problem.size]
    if float32_subset.row_cache is None:
        float32_subset.free_memory()
    unit_errors = compute_float32_error_bound(cache.kernel, cache.samples.squared_norm[slots])
    is_refined = np.zeros(problem.size, dtype=bool)
    while True:
        compute_optimality_stats(problem)
        # With no free variable the KKT gap is negative, and the variables nearest the margin determine the
        # bias.
        error_bounds = unit_errors * (np.abs(beta) @ problem.sqrt_diagonal[: problem.size]) + abs(
            problem.stats.gap
        )
        if is_refined[solver.selector.select_near_violators(problem, error_bounds)].all():
            return
        is_refined[solver.selector.select_near_violators(problem, 2 * error_bounds)] = True
        refined = np.flatnonzero(is_refined)
        refined_subset = SampleSubset.from_slots(cache, float32_subset.tiles, slots[refined])
        support = np.flatnonzero(beta)
        products = SampleSubset.from_slots(cache, float32_subset.tiles, slots[support]).compute_product(
            beta[support], refined_subset
        )
        problem.gradient[refined] = products - problem.target[refined]
        subproblem = build_subproblem(problem, refined, create_empty_problem(problem))
        solver.optimize_problem(subproblem, refined_subset, target_gap, OSUNA)
        change = np.zeros(problem.size)
        change[refined] = subproblem.beta[: len(refined)] - beta[refined]
        add_to_gradient(problem, float32_subset, change)
        merge_subproblem(problem, refined, subproblem, subproblem.gradient)
