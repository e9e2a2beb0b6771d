"""The record of all of one SVM's state, including its pending changes and the update in progress."""

import numpy as np

from streamsvm.core.calibration import Calibration
from streamsvm.core.dual.formulation import Formulation
from streamsvm.core.kernel.cache import KernelCache
from streamsvm.core.native.arrays import EMPTY_INTS, resize_array
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Int32Array, Ints, Matrix, Record
from streamsvm.core.solvers.dispatch import SolverWorkspace, Subproblem
from streamsvm.core.state.solutions import SolutionStore
from streamsvm.core.state.transaction import Transaction
from streamsvm.core.state.window import Window
from streamsvm.core.store.column_statistics import ColumnMoments
from streamsvm.core.store.samples import SampleStore
from streamsvm.core.store.scaling import Scaling
from streamsvm.core.voting import VoteState

FIRST_UPDATE = 2  # Everything in a restored snapshot counts as done in update 1.

# The phase of an update. It is OPEN once samples or estimates have changed, and READY once it cannot fail.
IDLE, OPEN, SOLVING, READY = range(4)

# The status of the estimates (scaling and gamma). They are CURRENT until a sample is erased, and then STALE.
# They are STALE_UNUSED if no decision value depends on them, and need not be replaced until one does.
CURRENT, STALE_UNUSED, STALE = range(3)

NEVER_REFRESH = 2**62  # A `refresh_countdown` that never runs out.


class PendingChanges(Record):
    """The changes since the last solve, so that a solve need not scan the unchanged slots and classes."""

    size: int  # The number of changed slots.
    slots: Int32Array  # Each changed slot, once. The slot's state tells how it has changed.
    is_listed: Int32Array  # By slot: whether it is in `slots`.
    is_class_changed: Ints  # By class code.
    n_admitted: int  # The number of samples admitted.
    n_removed: int  # The number of samples removed or relabelled.
    last_removed_slot: int
    is_solve_due: bool  # The next update or prediction must solve.

    def __init__(self) -> None:
        super().__init__(
            slots=np.zeros(0, dtype=np.int32),
            is_listed=np.zeros(0, dtype=np.int32),
            is_class_changed=EMPTY_INTS,
        )

    def reserve_slots(self, n_slots: int) -> None:
        """Resize the arrays for a store of `n_slots` slots."""
        self.slots = resize_array(self.slots[: self.size], n_slots)
        self.is_listed = resize_array(self.is_listed, n_slots)

    def set_slots(self, slots: Ints) -> None:
        """List `slots` as changed. No slot may be listed yet."""
        self.slots[: len(slots)] = slots
        self.is_listed[slots] = 1
        self.size = len(slots)


@inner
def mark_slot_changed(changes: PendingChanges, slot: int) -> None:
    """Add `slot` to the changed slots, unless it is listed already."""
    if not changes.is_listed[slot]:
        changes.is_listed[slot] = 1
        changes.slots[changes.size] = slot
        changes.size += 1


class SavedCounters(Record):
    """The counters of an SVM at the start of an update, for a rollback."""

    n_arrivals: int
    refresh_countdown: int
    estimates_status: int
    n_admitted: int
    is_solve_due: bool


class UpdateState(Record):
    """The state of the update in progress, from which compiled code resumes after each request."""

    number: int  # It increases by 1 when an update finishes.
    saved_counters: SavedCounters

    # Admission.
    next_row: int  # The index of the next input row to admit.
    observed_class: int  # The admitted sample's class, if the calibration is to learn from it; or NO_CLASS.
    is_erasure: bool
    n_dropped: int
    dropped_slots: Int32Array  # Removed in this update, and never part of a solve.

    # Solving.
    n_new_slots: int
    new_slots: Ints  # The slots that the problems have no variables for yet.
    is_rebalanced: bool  # The balanced class weights have changed, and with them every box.
    has_class_lists: bool  # Whether the next two arrays are current.
    slots_by_class: Ints  # The held slots. Class c has slots_by_class[class_indptr[c]:class_indptr[c + 1]].
    class_indptr: Ints
    current_problem: int  # The index of the problem being solved, to which a request refers.
    current_step: int

    def __init__(self) -> None:
        super().__init__(
            number=FIRST_UPDATE, saved_counters=SavedCounters(), dropped_slots=np.zeros(0, dtype=np.int32)
        )

    def reserve_slots(self, n_slots: int) -> None:
        """Resize the arrays for a store of `n_slots` slots."""
        self.new_slots, self.slots_by_class = np.zeros((2, n_slots), dtype=np.int64)
        self.dropped_slots = resize_array(self.dropped_slots[: self.n_dropped], n_slots)


class SVMState(Record):
    """All state of one SVM, in a record that compiled code can access. `create_svm_state` builds it."""

    samples: SampleStore
    cache: KernelCache
    formulation: Formulation
    window: Window
    solvers: SolverWorkspace
    votes: VoteState
    calibration: Calibration
    is_calibration_enabled: bool
    is_storage_only: bool  # It holds samples, and never solves.
    update_every: int

    # The binary problems.
    solutions: SolutionStore
    subproblems: list[Subproblem]  # The shared subproblem, then those of the resident problems.
    subproblem_indices: Ints  # By problem: its index in `subproblems`.
    is_all_resident: bool
    has_linear_solver: bool  # The linear solver solves the problems, and keeps `weights` current.
    balanced_class_weight: float  # With balanced weights: each class's total weight at the last solve.

    n_arrivals: int
    last_slot: int
    refresh_countdown: int  # Arrivals until the next refresh of the estimates.
    estimates_status: int
    moments: ColumnMoments
    # By class: the first update since the last erasure that evicted a sample of that class, or 0.
    first_eviction_update: Ints

    # Predicting.
    decision_values: Floats  # By problem: the decision value of the staged sample.
    has_decision_values: bool  # Whether `decision_values` is current.
    weights: Matrix  # For a linear kernel: w by problem and column, for the scaled values.
    has_weights: bool
    prediction_work: float  # The work of the predictions since the last solve, in approximate nanoseconds.

    # Updating.
    transaction: Transaction
    changes: PendingChanges
    phase: int  # IDLE between updates.
    update: UpdateState


def apply_estimates(svm_state: SVMState, scaling: Scaling, gamma: float) -> None:
    """Set the scaling and gamma. This changes every kernel value, so all solutions become stale."""
    scaling.apply_scaling(svm_state.samples)
    svm_state.cache.kernel.gamma = gamma
    svm_state.samples.rebuild_layout()
    svm_state.cache.invalidate_rows()
    svm_state.has_decision_values = svm_state.has_weights = False
    svm_state.solutions.is_stale[:] = 1


def recompute_class_totals(svm_state: SVMState) -> None:
    """Recompute each class's count and total weight, which clears the running totals' rounding errors."""
    samples = svm_state.samples
    formulation = svm_state.formulation
    slots = samples.list_slots()
    codes = samples.target[slots].astype(np.int64) if formulation.is_classification else np.zeros_like(slots)
    formulation.class_count[:] = np.bincount(codes, minlength=len(formulation.class_count))
    formulation.class_total_weight[:] = np.bincount(
        codes, samples.weight[slots], len(formulation.class_count)
    )


@compiled
def update_voting_classes(svm_state: SVMState) -> None:
    """List in `svm_state.votes` the classes that have samples and a positive class weight."""
    votes = svm_state.votes
    formulation = svm_state.formulation
    votes.n_classes = 0
    for code in votes.sorted_codes:
        votes.classes[votes.n_classes] = code
        votes.n_classes += formulation.class_count[code] > 0 and formulation.class_weight[code] > 0.0
