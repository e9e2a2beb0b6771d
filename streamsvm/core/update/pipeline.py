"""The state machine of one update: admit a sample, refresh the estimates, solve, and publish.

It returns to Python with a request when it needs memory or NumPy, and resumes on the next call.
"""

from streamsvm.core.calibration import erase_calibration, update_calibration
from streamsvm.core.dual.problem import NO_CLASS
from streamsvm.core.kernel.cache import release_slot
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.status import (
    BUSY,
    DONE,
    MAX_WORK_PER_CALL,
    NEED_ESTIMATES,
    NEED_REFRESH,
    NEED_WEIGHTS,
)
from streamsvm.core.state.solutions import publish_staged_solutions
from streamsvm.core.state.svm import IDLE, OPEN, READY, SOLVING, STALE, SVMState, update_voting_classes
from streamsvm.core.state.transaction import commit_transaction
from streamsvm.core.state.window import update_eviction_priorities
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import LEAVING, SOLVED, UNSOLVED
from streamsvm.core.update.admission import admit_sample, begin_update
from streamsvm.core.update.prediction import stage_input_row
from streamsvm.core.update.solving import solve_problems, start_solving

# The modes of `advance_update`.
LEARN = 0  # Run the full update.
PREPARE = 1  # Stop before `finish_update`, so that several SVMs can finish together.
STORE_ONLY = 2  # Store the samples without solving.
STORE_WITHOUT_REFRESH = 3  # Store the samples without solving or refreshing the estimates.


@inner
def _clear_unused_weights(svm_state: SVMState) -> None:
    """Set the weights of the columns that no sample uses to exactly 0, removing the rounding residue."""
    samples = svm_state.samples
    for column in range(svm_state.weights.shape[1]):
        if samples.use_counts[column] == 0 and samples.shift[column] == 0.0:
            for index in range(len(svm_state.weights)):
                svm_state.weights[index, column] = 0.0


@inner
def _publish_solve(svm_state: SVMState) -> None:
    """Publish the staged solutions, release the slots of removed samples, and clear the pending changes."""
    samples = svm_state.samples
    publish_staged_solutions(svm_state.solutions)
    changes = svm_state.changes
    for slot in changes.slots[: changes.size]:
        changes.is_listed[slot] = 0
        if samples.state[slot] == UNSOLVED:
            samples.state[slot] = SOLVED
        elif samples.state[slot] == LEAVING:
            release_slot(svm_state.cache, slot)
    changes.size = 0
    if svm_state.has_linear_solver:
        _clear_unused_weights(svm_state)
    for code in range(len(changes.is_class_changed)):
        changes.is_class_changed[code] = 0
    update_voting_classes(svm_state)
    if svm_state.window.is_solution_dependent:
        update_eviction_priorities(
            svm_state.window,
            samples,
            svm_state.formulation,
            svm_state.subproblems,
            svm_state.subproblem_indices,
        )
    changes.is_solve_due = svm_state.has_decision_values = False
    svm_state.has_weights = svm_state.has_linear_solver
    changes.n_admitted = changes.n_removed = 0
    svm_state.prediction_work = 0.0


@inner
def finish_update(svm_state: SVMState) -> None:
    """Finish the open update, overwriting the state that was kept for a rollback. This cannot fail."""
    update = svm_state.update
    if update.observed_class != NO_CLASS:
        update_calibration(
            svm_state.calibration, svm_state.votes, svm_state.decision_values, update.observed_class
        )
    if update.is_erasure:
        erase_calibration(svm_state.calibration)
        for code in range(len(svm_state.first_eviction_update)):
            svm_state.first_eviction_update[code] = 0
    if svm_state.phase == READY:
        _publish_solve(svm_state)
    for slot in update.dropped_slots[: update.n_dropped]:
        release_slot(svm_state.cache, slot)
    update.n_dropped = 0
    update.is_erasure = False
    update.number += 1
    svm_state.phase = IDLE


@compiled
def finish_update_pair(first: SVMState, second: SVMState, should_commit: bool) -> None:
    """Finish the updates of two SVMs in one compiled call, so that no signal handler can run between them."""
    finish_update(first)
    finish_update(second)
    if should_commit:
        commit_transaction(first.transaction)


@inner
def _open_update(svm_state: SVMState, rows: SparseRows, should_solve: bool) -> int:
    """Begin an update, admit the next row if there is one, and return a status.

    A status other than `DONE` leaves the samples and the solution unchanged.
    """
    has_row = svm_state.update.next_row < rows.n_rows
    status = stage_input_row(svm_state, rows, svm_state.update.next_row) if has_row else DONE
    if status != DONE:
        return status
    if svm_state.estimates_status == STALE:
        return NEED_ESTIMATES
    if (
        svm_state.has_linear_solver
        and svm_state.is_calibration_enabled
        and should_solve
        and not svm_state.has_weights
    ):
        return NEED_WEIGHTS
    begin_update(svm_state)
    if has_row:
        if rows.has_arrivals:
            svm_state.n_arrivals = rows.arrivals[svm_state.update.next_row]
        admit_sample(
            svm_state,
            rows.metadata[svm_state.update.next_row],
            calibrate=svm_state.is_calibration_enabled and should_solve,
        )
    return DONE


@compiled
def advance_update(svm_state: SVMState, rows: SparseRows, mode: int, should_commit: bool) -> int:
    """Run or resume one update for each row, or a single update if `rows` is empty.

    Parameters
    ----------
    svm_state
        An update that is already open continues from its phase.
    rows
        The input rows, with their metadata. Processing resumes at `svm_state.update.next_row`.
    mode
        `LEARN`, `PREPARE`, `STORE_ONLY` or `STORE_WITHOUT_REFRESH`.
    should_commit
        Whether to commit the transaction after the last update.

    Returns
    -------
    int
        `DONE`, an error status, or else `BUSY` or a request. After handling a request, call again with the
        same arguments.
    """
    update = svm_state.update
    svm_state.cache.work = 0.0
    should_solve = mode in (LEARN, PREPARE)
    while True:
        if svm_state.phase == IDLE:
            status = _open_update(svm_state, rows, should_solve)
            if status != DONE:
                return status
        if svm_state.phase == OPEN:
            if svm_state.refresh_countdown <= 0 and mode != STORE_WITHOUT_REFRESH:
                return NEED_REFRESH
            if svm_state.changes.is_solve_due and should_solve and svm_state.is_storage_only:
                svm_state.phase = READY
            elif svm_state.changes.is_solve_due and should_solve:
                start_solving(svm_state)
                svm_state.phase = SOLVING
        if svm_state.phase == SOLVING:
            status = solve_problems(svm_state)
            if status != DONE:
                return status
            svm_state.phase = READY
        if mode == PREPARE:
            return DONE
        finish_update(svm_state)
        update.next_row += 1
        if update.next_row >= rows.n_rows:
            update.next_row = 0
            if should_commit:
                commit_transaction(svm_state.transaction)
            return DONE
        if svm_state.cache.work > MAX_WORK_PER_CALL:
            return BUSY


@compiled
def admit_rows(svm_state: SVMState, rows: SparseRows) -> int:
    """Admit all `rows` in the open update without solving. Return a status, as `advance_update` does."""
    update = svm_state.update
    while update.next_row < rows.n_rows:
        status = stage_input_row(svm_state, rows, update.next_row)
        if status != DONE:
            return status
        admit_sample(svm_state, rows.metadata[update.next_row], calibrate=False)
        update.next_row += 1
    update.next_row = 0
    return DONE
