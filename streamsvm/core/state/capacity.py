"""Creating an `SVMState`, and growing its arrays within the memory budget of the settings.

Compiled code allocates no memory. It returns a request instead, which the functions here fulfil.
"""

import math
import sys

import numpy as np

from streamsvm.core.calibration import Calibration
from streamsvm.core.dual.active_set import reserve_gram_rows
from streamsvm.core.dual.formulation import Formulation
from streamsvm.core.dual.gradient import reset_gradient
from streamsvm.core.dual.losses import HINGE, LOSSES, Loss
from streamsvm.core.dual.problem import NO_CLASS, DualProblem
from streamsvm.core.kernel.cache import KernelCache
from streamsvm.core.kernel.kernels import CUSTOM, KERNELS, Kernel
from streamsvm.core.native.arrays import EMPTY_FLOATS, EMPTY_INTS, EPSILON, PADDING, resize_array
from streamsvm.core.settings import REGRESSOR_TYPES, Settings
from streamsvm.core.solvers.cost_model import SolverCostModel
from streamsvm.core.solvers.dispatch import SolverWorkspace, Subproblem
from streamsvm.core.solvers.incremental.margin_set import CholeskyPathState, MarginSet
from streamsvm.core.solvers.incremental.symmetric_matrix import BLOCK_SIZE
from streamsvm.core.solvers.incremental.tableau import (
    EMPTY_TABLEAU,
    MAX_DEFERRED_UPDATES,
    Tableau,
    pad_to_block_size,
)
from streamsvm.core.solvers.incremental.tableau_path import TableauPathState
from streamsvm.core.solvers.progress import SOLVERS, SolveProgress
from streamsvm.core.solvers.smo import SMOState
from streamsvm.core.state.solutions import SolutionStore
from streamsvm.core.state.svm import PendingChanges, SVMState, UpdateState
from streamsvm.core.state.transaction import Transaction
from streamsvm.core.state.window import EVICTION_POLICIES, FARTHEST, NON_SUPPORT, Window
from streamsvm.core.store.arrivals import ArrivalLog
from streamsvm.core.store.column_statistics import ColumnMoments
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import SampleStore
from streamsvm.core.voting import MULTICLASS_SCHEMES, ONE_VS_REST, VoteState

_MIN_GRAM_ROWS = 16
_INITIAL_GRAM_ROWS = 128
# A large storage-only engine reserves its window at once, within these limits, because a copy of its samples
# would stall an update. Untouched pages use no memory.
_MIN_LARGE_STORE_SLOTS = 2**15
_RESERVED_STORE_SLOTS = 2**21
_MAX_RESERVED_ENTRIES = 2**25


def _create_subproblem(loss: Loss) -> Subproblem:
    """Return an empty subproblem with no capacity."""
    problem = DualProblem(NO_CLASS, NO_CLASS, loss)
    return Subproblem(
        problem=problem, margin_set=MarginSet(), tableau=EMPTY_TABLEAU, cost_model=SolverCostModel()
    )


def create_svm_state(settings: Settings, transaction: Transaction) -> SVMState:
    """Create the state of an SVM with no samples.

    Parameters
    ----------
    settings
        The SVM's type, kernel and other parameters.
    transaction
        The transaction that its updates take part in.

    Returns
    -------
    SVMState
        It has no columns yet. A classifier also has no classes.
    """
    samples = SampleStore(settings.standardize)
    kernel = Kernel(
        kind=KERNELS[settings.kernel] if isinstance(settings.kernel, str) else CUSTOM,
        gamma=1.0 if isinstance(settings.gamma, str) else settings.gamma,
        degree=settings.degree,
        coef0=settings.coef0,
    )
    loss = Loss(
        kind=LOSSES[settings.loss] if settings.loss else HINGE,
        theta=settings.theta,
        a=settings.a,
        c=settings.c,
    )
    formulation = Formulation(
        kind=settings.svm_type,
        is_classification=settings.is_classifier,
        is_regression=settings.svm_type in REGRESSOR_TYPES,
        nu=settings.nu,
        loss=loss,
        is_hard_margin=math.isinf(settings.C),
        is_balanced=settings.balanced,
        class_weight=EMPTY_FLOATS,
        class_total_weight=EMPTY_FLOATS,
        class_count=EMPTY_INTS,
    )
    eviction_policy = EVICTION_POLICIES[settings.evict]
    progress = SolveProgress(requested_solver=SOLVERS[settings.solver], tol=settings.tol)
    svm_state = SVMState(
        samples=samples,
        cache=KernelCache(samples=samples, kernel=kernel),
        formulation=formulation,
        window=Window(
            max_age=settings.max_age,
            eviction_policy=eviction_policy,
            is_solution_dependent=eviction_policy in (FARTHEST, NON_SUPPORT),
            latest_time=-math.inf,
            arrival_log=ArrivalLog(samples),
        ),
        solvers=SolverWorkspace(
            progress=progress,
            cholesky_path=CholeskyPathState(),
            tableau_path=TableauPathState(),
            smo=SMOState(),
        ),
        votes=VoteState(scheme=MULTICLASS_SCHEMES[settings.multiclass], classes=EMPTY_INTS),
        calibration=Calibration(),
        is_calibration_enabled=settings.calibrate and settings.is_classifier,
        is_storage_only=settings.is_storage_only,
        update_every=min(settings.update_every, sys.maxsize),
        solutions=SolutionStore(),
        subproblems=[_create_subproblem(loss)],
        subproblem_indices=EMPTY_INTS,
        is_all_resident=not settings.is_classifier
        or settings.multiclass == "ovr"
        or eviction_policy in (FARTHEST, NON_SUPPORT),
        refresh_countdown=1,
        moments=ColumnMoments(),
        changes=PendingChanges(),
        first_eviction_update=EMPTY_INTS,
        transaction=transaction,
        update=UpdateState(),
    )
    if settings.is_storage_only:
        samples.omits_sparse_entries = True
        samples.drop_dense_matrix()
    apply_settings(svm_state, settings)
    reserve_slots(svm_state, settings, 0)
    reserve_classes(svm_state, 0 if settings.is_classifier else 1)
    return svm_state


def apply_settings(svm_state: SVMState, settings: Settings) -> None:
    """Copy to `svm_state` the settings that can change after it has been created."""
    svm_state.window.size = min(settings.window or sys.maxsize, sys.maxsize)
    svm_state.window.undersamples_majority = settings.undersamples_majority
    svm_state.formulation.C = 1.0 if svm_state.formulation.is_hard_margin else settings.C
    svm_state.formulation.epsilon = settings.epsilon
    svm_state.cache.kernel.max_scaled_norm = min(1e-4 * settings.tol / (EPSILON * settings.C), 1e6)


def reserve_classes(svm_state: SVMState, n_classes: int) -> None:
    """Add the binary problems and grow the arrays for `n_classes` classes. A non-classifier has one class."""
    formulation = svm_state.formulation
    votes = svm_state.votes
    codes = np.arange(len(formulation.class_count), n_classes)
    # This array grows first, because its length tells a snapshot that other arrays may have grown.
    svm_state.first_eviction_update = resize_array(svm_state.first_eviction_update, n_classes)
    if not formulation.is_classification:
        svm_state.solutions.add_problems(np.array([NO_CLASS]), np.array([NO_CLASS]))
    elif votes.scheme == ONE_VS_REST:
        svm_state.solutions.add_problems(codes, np.full(len(codes), NO_CLASS))
    else:
        positive, negative = np.tril_indices(n_classes, -1)
        svm_state.solutions.add_problems(
            positive[svm_state.solutions.n_problems :], negative[svm_state.solutions.n_problems :]
        )
    n_problems = svm_state.solutions.n_problems
    svm_state.subproblem_indices = resize_array(svm_state.subproblem_indices, n_problems)
    svm_state.update.class_indptr = np.zeros(n_classes + 2, dtype=np.int64)
    formulation.class_weight = resize_array(formulation.class_weight, n_classes, fill=1.0)
    formulation.class_total_weight = resize_array(formulation.class_total_weight, n_classes)
    formulation.class_count = resize_array(formulation.class_count, n_classes)
    svm_state.changes.is_class_changed = resize_array(svm_state.changes.is_class_changed, n_classes)
    svm_state.window.arrival_log.reserve_classes(n_classes)
    votes.classes = resize_array(votes.classes, n_classes + 1)
    votes.scores, votes.confidence = np.zeros((2, n_classes))
    votes.sorted_codes = np.arange(n_classes)
    svm_state.calibration.reserve_classes(n_problems, n_classes)
    svm_state.decision_values = np.zeros(n_problems)
    svm_state.has_decision_values = svm_state.has_weights = False


def add_resident_subproblem(svm_state: SVMState) -> None:
    """Create a resident subproblem for the current binary problem."""
    subproblems = svm_state.subproblems
    svm_state.subproblems = [*subproblems, _create_subproblem(svm_state.formulation.loss)]
    svm_state.subproblem_indices[svm_state.update.current_problem] = len(subproblems)


def reserve_slots(svm_state: SVMState, settings: Settings, capacity: int) -> None:
    """Grow the sample store and all arrays by slot to `capacity` samples. This empties the kernel cache."""
    samples = svm_state.samples
    if capacity > samples.capacity:
        if settings.is_storage_only and capacity > _MIN_LARGE_STORE_SLOTS:
            reserved = min(
                max(2 * capacity, _RESERVED_STORE_SLOTS), (settings.window or sys.maxsize) + PADDING
            )
            capacity = max(capacity, reserved)
        samples.reserve_slots(capacity)
    svm_state.update.reserve_slots(len(samples.state))
    svm_state.formulation.slot_buffer = np.zeros(2 * len(samples.state))
    svm_state.changes.reserve_slots(len(samples.state))
    svm_state.window.reserve_slots(samples)
    svm_state.cache.reset_rows(settings.kernel_cache_bytes)


def grow_store(svm_state: SVMState, settings: Settings, incoming_rows: SparseRows) -> None:
    """Grow the store for the first of `incoming_rows`, and for as many others as the window will hold.

    It adds capacity for nonzero values if there is an unused slot, and slots otherwise.
    """
    samples = svm_state.samples
    # A large batch is learned in two parts, and growing again for the second would double the memory.
    n_rows = incoming_rows.n_rows + incoming_rows.n_rows // 32
    if samples.extent < samples.capacity:
        retained_rows = incoming_rows.slice_rows(0, min(incoming_rows.n_rows, settings.window or n_rows))
        n_entries = int(
            np.count_nonzero(retained_rows.data[retained_rows.indptr[0] : retained_rows.indptr[-1]])
        )
        if settings.is_storage_only and samples.capacity > _MIN_LARGE_STORE_SLOTS:
            row_length = (samples.n_entries + n_entries) / (samples.n_held + retained_rows.n_rows)
            n_entries += min(int(row_length * (samples.capacity - samples.extent)), _MAX_RESERVED_ENTRIES)
        samples.reserve_entries(n_entries + n_entries // 32 + 4 * int(np.diff(retained_rows.indptr).max()))
        return
    # Grow by a large factor: untouched pages use no memory, and each growth empties the cache.
    growth = 32 if samples.capacity >= 128 and (settings.window or math.inf) <= 4000 else 2
    target_capacity = max(growth * samples.capacity, samples.extent + n_rows + 1)
    if settings.window is not None:
        steady_capacity = settings.window + min(settings.update_every, settings.window) + 2
        target_capacity = min(
            target_capacity, steady_capacity if samples.extent < steady_capacity else 2 * settings.window + 34
        )
    reserve_slots(svm_state, settings, max(target_capacity, samples.capacity + 1))


def _compute_float_budget(svm_state: SVMState, settings: Settings, problem: DualProblem) -> float:
    """Return the number of float64 values that the solver of `problem` may allocate.

    The budget is divided in proportion to problem size, so all problems can have about the same number of
    rows.
    """
    formulation = svm_state.formulation
    variables_per_sample = 2 if formulation.is_regression else 1  # Summed over all problems.
    if formulation.is_classification:
        variables_per_sample = max(len(formulation.class_count) - (svm_state.votes.scheme != ONE_VS_REST), 1)
    n_total_variables = (
        variables_per_sample
        * max(svm_state.samples.n_held, 1)
        * (1.25 if svm_state.solutions.n_problems > 1 else 1)
    )
    # The shared subproblem solves every problem that is not resident.
    min_fraction = 0.25 if problem is svm_state.subproblems[0].problem else 0.0
    return min(max(len(problem.slot) / n_total_variables, min_fraction), 1.0) * settings.solver_bytes / 8


def _compute_max_rows(n_floats: float, width: float) -> int:
    """Return the largest n for which an n × `width` matrix and an n × n matrix fit in `n_floats` values."""
    return int(math.sqrt(width**2 / 4 + n_floats) - width / 2)


def _set_memory_limits(svm_state: SVMState, settings: Settings, subproblem: Subproblem) -> None:
    """Set the subproblem's limits on Gram rows and tableau rows from its memory budget."""
    problem = subproblem.problem
    cost_model = subproblem.cost_model
    n_floats = _compute_float_budget(svm_state, settings, problem)
    problem.gram.max_rows = max(_compute_max_rows(n_floats, len(problem.slot)), _MIN_GRAM_ROWS)
    scratch_per_row = 3 * MAX_DEFERRED_UPDATES + BLOCK_SIZE
    cost_model.max_rows_with_kernel = (
        _compute_max_rows(n_floats, len(svm_state.samples.state) / 2 + scratch_per_row)
        // BLOCK_SIZE
        * BLOCK_SIZE
    )
    cost_model.max_tableau_rows = (
        _compute_max_rows(2 * n_floats, 2 * scratch_per_row) // BLOCK_SIZE * BLOCK_SIZE
    )


def grow_variables(svm_state: SVMState, settings: Settings, subproblem: Subproblem, n_required: int) -> None:
    """Grow `subproblem` and the solvers' working arrays for at least `n_required` variables."""
    problem = subproblem.problem
    gram = problem.gram
    max_capacity = (2 if svm_state.formulation.is_regression else 1) * svm_state.samples.capacity
    target_capacity = max_capacity if svm_state.solutions.n_problems == 1 else n_required * 3 // 2 + 16
    problem.reserve_variables(max(n_required, min(target_capacity, max_capacity, 4 * n_required + 2048)))
    _set_memory_limits(svm_state, settings, subproblem)
    if len(gram.row_to_variable) == 0:
        _resize_gram(subproblem, min(gram.max_rows, n_required + 4, _INITIAL_GRAM_ROWS))
    elif len(gram.row_to_variable) > gram.max_rows:
        _resize_gram(subproblem, gram.max_rows)
    svm_state.solvers.cholesky_path.reserve_capacity(problem)
    svm_state.solvers.smo.reserve_variables(len(problem.slot))


def grow_gram(svm_state: SVMState, subproblem: Subproblem) -> None:
    """Add capacity for Gram rows, up to the memory limit, and discard the subproblem's tableau."""
    problem = subproblem.problem
    target_capacity = max(len(problem.gram.row_to_variable) * 3 // 2 + 16, problem.stats.n_free + 32)
    subproblem.tableau = EMPTY_TABLEAU
    _resize_gram(subproblem, min(target_capacity, problem.gram.max_rows))
    svm_state.solvers.cholesky_path.reserve_capacity(problem)


def grow_tableau(svm_state: SVMState, settings: Settings, subproblem: Subproblem) -> None:
    """Create or grow the subproblem's tableau, which takes over the memory budget of the Gram rows.

    The tableau's stored kernel values are discarded once they no longer fit in the budget.
    """
    problem = subproblem.problem
    cost_model = subproblem.cost_model
    _set_memory_limits(svm_state, settings, subproblem)
    if problem.gram.n_pinned == 0:
        _resize_gram(subproblem, _MIN_GRAM_ROWS)
        subproblem.tableau = Tableau()
    tableau = subproblem.tableau
    n_required = max(tableau.n_rows + 1, tableau.extent, problem.stats.n_free)
    has_kernel = n_required <= cost_model.max_rows_with_kernel and (
        tableau.has_kernel or tableau.capacity == 0
    )
    max_capacity = cost_model.max_rows_with_kernel if has_kernel else cost_model.max_tableau_rows
    # Grow in few steps: untouched pages use no memory, but each copy briefly doubles the usage.
    target_capacity = max_capacity if 4 * n_required > max_capacity else 2 * n_required + 128
    if problem.is_low_precision and not has_kernel:
        reset_gradient(problem)
    tableau.reserve_rows(
        pad_to_block_size(max(min(target_capacity, max_capacity), tableau.capacity)),
        len(svm_state.samples.state) * has_kernel,
    )
    svm_state.solvers.tableau_path.reserve_capacity(tableau)


def _resize_gram(subproblem: Subproblem, capacity: int) -> None:
    """Resize the Gram rows and the margin set to `capacity` rows."""
    reserve_gram_rows(subproblem.problem, capacity)
    subproblem.margin_set.reserve_capacity(subproblem.problem)
