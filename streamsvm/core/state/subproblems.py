"""Building an SVM's binary problems in its subproblems, and handling the requests of the kernel solvers."""

from collections.abc import Callable
from typing import Any

from streamsvm.core.dual.construction import build_problem
from streamsvm.core.dual.gradient import update_gradient_by_tiles
from streamsvm.core.dual.problem import NO_CLASS, DualProblem
from streamsvm.core.kernel.subsets import SampleSubset
from streamsvm.core.kernel.tiles import TileExecutor, call_with_one_blas_thread
from streamsvm.core.native.jit import compiled
from streamsvm.core.native.status import (
    NEED_GRADIENT,
    NEED_GRAM_CAPACITY,
    NEED_NEWTON,
    NEED_QUASI_NEWTON,
    NEED_RESIDENT_SUBPROBLEM,
    NEED_SOLUTION_CAPACITY,
    NEED_TABLEAU_CAPACITY,
    NEED_VARIABLE_CAPACITY,
    NEED_WORKING_SETS,
)
from streamsvm.core.settings import Settings
from streamsvm.core.solvers.decomposition import ProgressCallback, solve_by_decomposition
from streamsvm.core.solvers.dispatch import Subproblem
from streamsvm.core.solvers.quasi_newton import run_newton, run_quasi_newton
from streamsvm.core.state.capacity import add_resident_subproblem, grow_gram, grow_tableau, grow_variables
from streamsvm.core.state.solutions import get_problem_support, load_solution
from streamsvm.core.state.svm import SVMState
from streamsvm.core.store.samples import is_held

SHARED_SUBPROBLEM = 0  # The index of the shared subproblem in `SVMState.subproblems`.


@compiled
def list_slots_by_class(svm_state: SVMState) -> None:
    """Fill `update.slots_by_class` and `update.class_indptr` from the held samples, by a counting sort."""
    samples = svm_state.samples
    class_indptr = svm_state.update.class_indptr
    counts = svm_state.formulation.class_count
    class_indptr[0] = class_indptr[1] = 0
    # Each class's end offset starts at its start offset, and advances as its slots are written.
    for code in range(len(counts)):
        class_indptr[code + 2] = class_indptr[code + 1] + counts[code]
    for slot in range(samples.extent):
        if is_held(samples, slot):
            end_index = 1 + (int(samples.target[slot]) if svm_state.formulation.is_classification else 0)
            svm_state.update.slots_by_class[class_indptr[end_index]] = slot
            class_indptr[end_index] += 1
    svm_state.update.has_class_lists = True


@compiled
def build_indexed_problem(svm_state: SVMState, index: int, problem: DualProblem) -> None:
    """Build binary problem `index` in `problem`. The lists of `list_slots_by_class` must be current."""
    load_solution(svm_state.solutions, index, problem)
    class_indptr = svm_state.update.class_indptr
    slots = svm_state.update.slots_by_class
    if problem.negative_class == NO_CLASS:
        build_problem(
            problem, svm_state.formulation, svm_state.samples, slots[: svm_state.samples.n_held], slots[:0]
        )
    else:
        positives = slots[class_indptr[problem.positive_class] : class_indptr[problem.positive_class + 1]]
        negatives = slots[class_indptr[problem.negative_class] : class_indptr[problem.negative_class + 1]]
        build_problem(problem, svm_state.formulation, svm_state.samples, positives, negatives)


@compiled
def count_required_variables(svm_state: SVMState, index: int, problem: DualProblem) -> int:
    """Return the variable capacity for building problem `index`, or for adding new samples if it is built."""
    solutions = svm_state.solutions
    counts = svm_state.formulation.class_count
    is_pair = solutions.negative_class[index] != NO_CLASS
    n_held = (
        counts[solutions.positive_class[index]] + counts[solutions.negative_class[index]]
        if is_pair
        else svm_state.samples.n_held
    )
    variables_per_sample = 2 if svm_state.formulation.is_regression else 1
    if problem.is_built:
        return int(problem.size + variables_per_sample * min(svm_state.update.n_new_slots, n_held))
    return max(int(variables_per_sample * n_held), len(get_problem_support(solutions, index)[0]))


@compiled
def is_problem_affected(svm_state: SVMState, index: int) -> bool:
    """Return whether the pending changes can affect binary problem `index`."""
    solutions = svm_state.solutions
    if (
        solutions.is_stale[index]
        or solutions.negative_class[index] == NO_CLASS
        or svm_state.update.is_rebalanced
    ):
        return True
    if svm_state.window.is_solution_dependent and svm_state.subproblem_indices[index] == SHARED_SUBPROBLEM:
        return True
    return bool(
        svm_state.changes.is_class_changed[solutions.positive_class[index]]
        or svm_state.changes.is_class_changed[solutions.negative_class[index]]
    )


def handle_solver_request(
    status: int,
    svm_state: SVMState,
    settings: Settings,
    subproblem: Subproblem,
    with_tiles: Callable[[Callable[[TileExecutor], Any]], object],
    progress_callback: ProgressCallback | None,
) -> None:
    """Perform the request with which a kernel solver has returned, so that it can be called again.

    Parameters
    ----------
    status
        The request. Any other status, such as `BUSY`, only reports progress.
    svm_state, settings
        The SVM and its settings.
    subproblem
        The subproblem being solved.
    with_tiles
        Calls its argument with a `TileExecutor`.
    progress_callback
        Receives the KKT gap, or is None.
    """
    problem = subproblem.problem
    cache = svm_state.cache
    progress = svm_state.solvers.progress
    if status == NEED_VARIABLE_CAPACITY:
        n_required = count_required_variables(svm_state, svm_state.update.current_problem, problem)
        grow_variables(svm_state, settings, subproblem, n_required)
    elif status == NEED_RESIDENT_SUBPROBLEM:
        add_resident_subproblem(svm_state)
    elif status == NEED_SOLUTION_CAPACITY:
        svm_state.solutions.reserve_entries(2 * problem.optimum.n_support)
    elif status == NEED_GRAM_CAPACITY:
        grow_gram(svm_state, subproblem)
    elif status == NEED_TABLEAU_CAPACITY:
        grow_tableau(svm_state, settings, subproblem)
    elif status == NEED_QUASI_NEWTON:
        while not call_with_one_blas_thread(lambda: run_quasi_newton(problem, cache, subproblem.cost_model)):
            grow_gram(svm_state, subproblem)
    elif status == NEED_NEWTON:
        while not call_with_one_blas_thread(lambda: run_newton(problem, cache)):
            grow_gram(svm_state, subproblem)
    elif status == NEED_GRADIENT:
        slots = problem.slot[: problem.size]
        with_tiles(
            lambda tiles: update_gradient_by_tiles(problem, SampleSubset.from_slots(cache, tiles, slots))
        )
    elif status == NEED_WORKING_SETS:
        with_tiles(
            lambda tiles: solve_by_decomposition(problem, cache, tiles, progress, settings, progress_callback)
        )
    elif progress_callback is not None:
        progress_callback(problem.stats.gap)
