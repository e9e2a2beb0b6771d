"""The solve step of an update: each affected binary problem is solved, and its solution is staged.

A *resident* problem keeps its variables and its solver state between updates. With many classes, most pairs
are too small to justify that memory. They use one *shared* subproblem, which is rebuilt for each solve.
"""

from streamsvm.core.dual.construction import add_new_samples, close_boxes
from streamsvm.core.dual.formulation import Formulation, compute_mean_class_weight
from streamsvm.core.dual.losses import HINGE
from streamsvm.core.dual.optimum import record_optimum
from streamsvm.core.kernel.cache import fetch_row
from streamsvm.core.native.arrays import PADDING
from streamsvm.core.native.jit import inner
from streamsvm.core.native.status import (
    DONE,
    NEED_LINEAR_SOLVE,
    NEED_RESIDENT_SUBPROBLEM,
    NEED_SOLUTION_CAPACITY,
    NEED_VARIABLE_CAPACITY,
)
from streamsvm.core.settings import C_SVC
from streamsvm.core.solvers.cost_model import BUILD_WORK_NS, BUILD_WORK_VARIABLE_NS
from streamsvm.core.solvers.dispatch import Subproblem, solve_problem
from streamsvm.core.solvers.progress import start_solve
from streamsvm.core.state.solutions import (
    INTERCEPT,
    N_FREE,
    compute_raw_decision,
    get_problem_support,
    stage_solution,
)
from streamsvm.core.state.subproblems import (
    SHARED_SUBPROBLEM,
    build_indexed_problem,
    count_required_variables,
    is_problem_affected,
    list_slots_by_class,
)
from streamsvm.core.state.svm import SVMState
from streamsvm.core.store.samples import SOLVED, UNSOLVED

_MIN_RESIDENT_SAMPLES = 80  # The number of samples from which a pair of classes becomes resident.
_MIN_RESIDENT_SAMPLES_FEW_PAIRS = 16  # The same, with at most _MAX_FEW_PAIRS pairs.
_MAX_FEW_PAIRS = 512
# If one class has at most this many samples, the pair has few support vectors, and they rarely change.
_MAX_RARE_CLASS_SAMPLES = 2

# The values of `UpdateState.current_step`.
_NOT_STARTED, _BUILT, _SOLVED = range(3)


@inner
def start_solving(svm_state: SVMState) -> None:
    """List the new slots, and reset the update's state for `solve_problems`."""
    samples = svm_state.samples
    update = svm_state.update
    update.n_new_slots = 0
    for slot in svm_state.changes.slots[: 0 if svm_state.has_linear_solver else svm_state.changes.size]:
        if samples.state[slot] == UNSOLVED:
            update.new_slots[update.n_new_slots] = slot
            update.n_new_slots += 1
    update.current_problem = 0
    update.current_step = _NOT_STARTED
    update.has_class_lists = False
    if svm_state.formulation.is_balanced:
        mean_class_weight = compute_mean_class_weight(svm_state.formulation)
        update.is_rebalanced = mean_class_weight != svm_state.balanced_class_weight
        svm_state.balanced_class_weight = mean_class_weight


@inner
def _supports_fast_optimality_check(formulation: Formulation) -> bool:
    return bool(
        formulation.kind == C_SVC and formulation.loss.kind == HINGE and not formulation.is_hard_margin
    )


@inner
def _is_still_optimal(svm_state: SVMState, index: int) -> bool:
    """Return whether the solution of pair `index` can be verified as optimal without building its problem."""
    solutions = svm_state.solutions
    formulation = svm_state.formulation
    samples = svm_state.samples
    if solutions.is_stale[index] or not _supports_fast_optimality_check(formulation):
        return False
    positive = solutions.positive_class[index]
    negative = solutions.negative_class[index]
    slots, _ = get_problem_support(solutions, index)
    expected_intercept = min(formulation.class_count[positive], 1) - min(formulation.class_count[negative], 1)
    if formulation.class_count[positive] == 0 or formulation.class_count[negative] == 0:
        return len(slots) == 0 and solutions.biases[index, INTERCEPT] == expected_intercept
    # With balanced weights or no free variable, any sample can change the bias.
    if formulation.is_balanced or solutions.biases[index, N_FREE] == 0:
        return False
    for slot in slots:
        if samples.state[slot] != SOLVED:
            return False
    for slot in svm_state.update.new_slots[: svm_state.update.n_new_slots]:
        sign = 1.0 * (samples.target[slot] == positive) - 1.0 * (samples.target[slot] == negative)
        if (
            sign
            and sign
            * compute_raw_decision(solutions, index, svm_state.cache.rows[fetch_row(svm_state.cache, slot)])
            < 1.0
        ):
            return False
    return True


@inner
def _should_be_resident(svm_state: SVMState, index: int) -> bool:
    """Return whether problem `index` should get a resident subproblem.

    A batch is solved only once, so a pair becomes resident only in an update with few changes.
    """
    solutions = svm_state.solutions
    if svm_state.is_all_resident or solutions.n_problems == 1:
        return True
    counts = svm_state.formulation.class_count
    has_rare_class = (
        min(counts[solutions.positive_class[index]], counts[solutions.negative_class[index]])
        <= _MAX_RARE_CLASS_SAMPLES
    )
    if (
        has_rare_class
        and _supports_fast_optimality_check(svm_state.formulation)
        and not svm_state.formulation.is_balanced
    ):
        return False
    size = counts[solutions.positive_class[index]] + counts[solutions.negative_class[index]]
    is_batch = solutions.is_stale[index] or 4 * svm_state.update.n_new_slots >= svm_state.samples.n_held
    return bool(
        size
        >= (
            _MIN_RESIDENT_SAMPLES_FEW_PAIRS
            if solutions.n_problems <= _MAX_FEW_PAIRS
            else _MIN_RESIDENT_SAMPLES
        )
        and not is_batch
    )


@inner
def _prepare_current_problem(svm_state: SVMState, index: int, subproblem: Subproblem) -> int:
    """Build problem `index` in `subproblem`, or apply the pending changes if it is built. Return a status."""
    problem = subproblem.problem
    if svm_state.solutions.is_stale[index] or svm_state.subproblem_indices[index] == SHARED_SUBPROBLEM:
        problem.is_built = False
    if count_required_variables(svm_state, index, problem) + PADDING > len(problem.slot):
        return NEED_VARIABLE_CAPACITY
    if problem.is_built:
        close_boxes(
            problem, svm_state.samples, svm_state.changes.n_removed, svm_state.changes.last_removed_slot
        )
        add_new_samples(
            problem,
            svm_state.formulation,
            svm_state.samples,
            svm_state.update.new_slots[: svm_state.update.n_new_slots],
        )
    else:
        if not svm_state.update.has_class_lists:
            list_slots_by_class(svm_state)
        build_indexed_problem(svm_state, index, problem)
        svm_state.cache.work += BUILD_WORK_NS + BUILD_WORK_VARIABLE_NS * problem.size
    start_solve(svm_state.solvers.progress)
    return DONE


@inner
def solve_problems(svm_state: SVMState) -> int:
    """Solve each affected binary problem, and stage its solution.

    Call `start_solving` first. Return `DONE`, an error status, or else `BUSY` or a request, after which the
    next call resumes the work.
    """
    if svm_state.has_linear_solver:
        return NEED_LINEAR_SOLVE
    update = svm_state.update
    for index in range(update.current_problem, svm_state.solutions.n_problems):
        if update.current_step == _NOT_STARTED and not is_problem_affected(svm_state, index):
            continue
        update.current_problem = index
        subproblem = svm_state.subproblems[svm_state.subproblem_indices[index]]
        if update.current_step == _NOT_STARTED:
            if svm_state.subproblem_indices[index] == SHARED_SUBPROBLEM:
                if _should_be_resident(svm_state, index):
                    return NEED_RESIDENT_SUBPROBLEM
                if _is_still_optimal(svm_state, index):
                    continue
            status = _prepare_current_problem(svm_state, index, subproblem)
            if status != DONE:
                return status
            update.current_step = _BUILT
        problem = subproblem.problem
        if update.current_step == _BUILT:
            status = solve_problem(subproblem, svm_state.formulation, svm_state.cache, svm_state.solvers)
            if status != DONE:
                return status
            record_optimum(problem, svm_state.formulation)
            svm_state.solutions.n_steps[index] += svm_state.solvers.progress.n_steps
            update.current_step = _SOLVED
        if not stage_solution(svm_state.solutions, index, problem, problem.has_moved):
            return NEED_SOLUTION_CAPACITY
        problem.has_moved = False
        update.current_step = _NOT_STARTED
    return DONE
