"""The entry point of the linear solver: when it is used, and how it takes over from the kernel solvers."""

import math

from streamsvm.core.linear.problem import LinearProblem
from streamsvm.core.native.arrays import EMPTY_FLOATS, EMPTY_INTS
from streamsvm.core.native.status import DONE, ILL_CONDITIONED, STALLED
from streamsvm.core.settings import C_SVC, EPSILON_SVR, Settings
from streamsvm.core.solvers.cost_model import (
    LINEAR_MIN_SAMPLES,
    LINEAR_MIN_SAMPLES_PER_CLASS,
    LINEAR_MIN_SAMPLES_PER_NONZERO,
    LINEAR_MIN_SAMPLES_SMOOTH_LOSS,
    MAX_FACTORED_DENSE_COLUMNS,
    MAX_INCREMENTAL_CHANGES,
)
from streamsvm.core.solvers.decomposition import ProgressCallback
from streamsvm.core.state.linear_dual import LinearDual
from streamsvm.core.state.subproblems import is_problem_affected
from streamsvm.core.state.svm import SVMState
from streamsvm.core.store.rows import EMPTY_ROWS, SparseRows
from streamsvm.core.store.samples import UNSOLVED


def should_use_linear_solver(
    svm_state: SVMState, settings: Settings, incoming_rows: SparseRows = EMPTY_ROWS
) -> bool:
    """Return whether the linear solver supports the model, and is requested or expected to be faster.

    Parameters
    ----------
    svm_state
        The SVM, with the samples that it holds.
    settings
        The model's settings. Sizes matter only for `solver="auto"`.
    incoming_rows
        Rows that are about to be learned, which count as held.

    Returns
    -------
    bool
        True if the SVM should switch to `LinearSolver`.
    """
    is_supported = settings.svm_type in (C_SVC, EPSILON_SVR) and math.isfinite(settings.C)
    if settings.kernel != "linear" or not is_supported or svm_state.window.is_solution_dependent:
        return False
    if settings.solver != "auto":
        return settings.solver == "linear"
    samples = svm_state.samples
    n_rows = samples.n_held + incoming_rows.n_rows
    n_nonzeros = samples.use_counts.sum() + incoming_rows.indptr[-1] - incoming_rows.indptr[0]
    mean_nonzeros = n_nonzeros / max(n_rows, 1)
    if mean_nonzeros > MAX_FACTORED_DENSE_COLUMNS:
        return False
    min_samples = max(
        LINEAR_MIN_SAMPLES_SMOOTH_LOSS if settings.loss else LINEAR_MIN_SAMPLES,
        LINEAR_MIN_SAMPLES_PER_CLASS * len(svm_state.formulation.class_count),
        LINEAR_MIN_SAMPLES_PER_NONZERO * mean_nonzeros,
    )
    return bool(min(n_rows, svm_state.window.size) >= min_samples)


class LinearSolver:
    """The solver that maintains `svm_state.weights` for all binary problems of an SVM with a linear kernel.

    Constructing it switches the SVM to this solver, and discards the kernel solvers' resident subproblems and
    cached rows. That is safe at any time before a solve. See `solve_batch` and `LinearPath` for the methods
    and their references.

    Parameters
    ----------
    svm_state
        An SVM for which `should_use_linear_solver` is True.
    """

    def __init__(self, svm_state: SVMState) -> None:
        self.problems: list[LinearProblem] = []
        self._svm_state = svm_state
        solutions = svm_state.solutions
        solutions.linear_duals = [
            LinearDual(*solutions.get_support(index)) for index in range(solutions.n_problems)
        ]
        svm_state.has_linear_solver = True
        svm_state.subproblems = svm_state.subproblems[:1]
        svm_state.subproblem_indices[:] = 0
        svm_state.cache.drop_rows()
        svm_state.samples.drop_dense_matrix()

    def revert_to_kernel_solvers(self) -> None:
        """Switch the SVM back to the kernel solvers, which must then restart the update's solve."""
        svm_state = self._svm_state
        solutions = svm_state.solutions
        solutions.copy_linear_solutions()
        solutions.linear_duals = None
        solutions.n_staged = 0
        solutions.staging_regions[:] = 0
        solutions.is_stale[:] = 1
        svm_state.has_linear_solver = svm_state.has_weights = False
        svm_state.samples.has_dense_matrix = True
        svm_state.samples.rebuild_layout()

    def invalidate_column_caches(self) -> None:
        """Discard the state that depends on the number of columns, after that has changed."""
        for problem in self.problems:
            problem.invalidate_column_caches()

    def solve_affected_problems(self, settings: Settings, progress_callback: ProgressCallback | None) -> int:
        """Solve each binary problem that the update affects, write its weights, and stage its intercept.

        `svm_state.weights` must be current on entry.

        Parameters
        ----------
        settings
            The model's settings.
        progress_callback
            Called regularly during a batch solve with a measure of the remaining error, or None.

        Returns
        -------
        int
            `DONE`; `ILL_CONDITIONED` if a new sample's norm is too large; or `STALLED` if a solve did not
            reach the optimum. After a failure, `svm_state.weights` may be partly updated.
        """
        svm_state = self._svm_state
        solutions = svm_state.solutions
        duals = solutions.linear_duals
        assert duals is not None
        for index in range(len(self.problems), solutions.n_problems):
            if index == len(duals):
                duals.append(LinearDual(EMPTY_INTS, EMPTY_FLOATS))
            self.problems.append(LinearProblem(svm_state, index, duals[index]))
        max_new_norm = _compute_max_new_sample_norm(svm_state)
        for index in range(solutions.n_problems):
            if is_problem_affected(svm_state, index):
                svm_state.update.current_problem = index
                if self.problems[index].would_be_ill_conditioned(max_new_norm):
                    return ILL_CONDITIONED
                point = self.problems[index].solve(settings, progress_callback or _ignore_progress)
                if point is None:
                    return STALLED
                svm_state.weights[index] = point[:-1]
                solutions.n_steps[index] += self.problems[index].n_steps
                solutions.stage_intercept(index, point[-1])
        return DONE


def _compute_max_new_sample_norm(svm_state: SVMState) -> float:
    """Return the largest ‖z‖ among the update's new samples, or 0 if the update is a batch."""
    changes = svm_state.changes
    samples = svm_state.samples
    slots = changes.slots[: changes.size].tolist() if changes.size <= MAX_INCREMENTAL_CHANGES else []
    return math.sqrt(
        max(
            (samples.squared_norm.item(slot) for slot in slots if samples.state[slot] == UNSOLVED),
            default=0.0,
        )
    )


def _ignore_progress(gap: float) -> None:
    """Do nothing. This is the default progress callback."""
