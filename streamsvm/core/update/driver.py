"""The Python side of an update, which calls the compiled pipeline and handles its requests."""

from collections.abc import Callable

import numpy as np

from streamsvm.core.kernel.custom_kernel import CustomKernel
from streamsvm.core.kernel.kernel_matrix import INDEFINITE_MESSAGE
from streamsvm.core.kernel.tiles import TileExecutor, call_with_tiles
from streamsvm.core.linear.solver import LinearSolver, should_use_linear_solver
from streamsvm.core.native.arrays import EMPTY_INTS
from streamsvm.core.native.record import Ints
from streamsvm.core.native.status import (
    DONE,
    ILL_CONDITIONED,
    INDEFINITE,
    INSEPARABLE,
    INVALID_VALUE,
    KERNEL_OVERFLOW,
    NEED_ESTIMATES,
    NEED_LINEAR_SOLVE,
    NEED_REFRESH,
    NEED_SAMPLE_CAPACITY,
    NEED_SOLVE,
    NEED_WEIGHTS,
    STALLED,
)
from streamsvm.core.settings import ColumnNames, Settings
from streamsvm.core.snapshot import OverwrittenValues, Snapshot, take_committed_snapshot
from streamsvm.core.solvers.decomposition import ProgressCallback
from streamsvm.core.state.capacity import create_svm_state, grow_store
from streamsvm.core.state.subproblems import handle_solver_request
from streamsvm.core.state.svm import OPEN, READY, SOLVING, STALE, STALE_UNUSED
from streamsvm.core.state.transaction import Transaction
from streamsvm.core.store.rows import EMPTY_ROWS, SparseRows
from streamsvm.core.store.samples import MAX_ABS_VALUE
from streamsvm.core.update.admission import begin_update
from streamsvm.core.update.pipeline import LEARN, advance_update
from streamsvm.core.update.prediction import compute_weight_vectors
from streamsvm.core.update.refresh import any_row_needs_estimates, recompute_estimates, refresh_estimates
from streamsvm.errors import InvalidSampleError

# With more samples, a stalled linear solve raises an error. The kernel solvers could take hours to fail too.
_MAX_KERNEL_FALLBACK_SAMPLES = 50_000
_SCALING_HINT = "Scale the features (standardize=True), or reduce C"
_ERROR_MESSAGES = {
    KERNEL_OVERFLOW: f"the kernel overflows on this sample. {_SCALING_HINT}",
    INSEPARABLE: "the samples are not separable with a hard margin (C=inf); set C to a finite value",
}


class IllConditionedError(InvalidSampleError):
    """Rounding errors are too large for the solver to verify an optimum."""


class UpdateDriver:
    """The owner of one `SVMState`, which runs its updates.

    After an exception, only `get_committed_snapshot` is valid, unless the state had not changed yet.

    Parameters
    ----------
    settings
        The SVM's type, kernel and other parameters.
    names
        The names of the columns, for error messages and for a custom kernel.
    transaction
        The transaction that the updates take part in.

    Attributes
    ----------
    svm_state : SVMState
        The state that is updated.
    linear_solver : LinearSolver or None
        The linear solver, or None while the kernel solvers are in use.
    progress_callback : callable or None
        Receives a measure of the remaining error during a long solve.
    """

    def __init__(self, settings: Settings, names: ColumnNames, transaction: Transaction) -> None:
        self.settings = settings
        self.transaction = transaction
        self.progress_callback: ProgressCallback | None = None
        self.svm_state = create_svm_state(settings, transaction)
        self.svm_state.samples.reserve_columns(names.parent_column)
        self.linear_solver: LinearSolver | None = None
        self._column_names = names
        self._custom_kernel = None
        if not isinstance(settings.kernel, str):
            kernel = self.svm_state.cache.kernel
            self._custom_kernel = CustomKernel(
                settings.kernel, kernel, self.svm_state.samples, names.sort_columns
            )
        # The keys of this driver's savepoints.
        self._full_state_key = object()
        self._overwritten_values_key = object()

    def get_committed_snapshot(self) -> Snapshot:
        """Return the state as of the last commit. This is valid at any point of an update."""
        full_state = self.transaction.get_savepoint(self._full_state_key, None)
        return full_state or take_committed_snapshot(
            self.svm_state, self.transaction.get_savepoint(self._overwritten_values_key, None)
        )

    def run_updates(self, rows: SparseRows, mode: int = LEARN) -> None:
        """Run one update for each row, or finish the open update if `rows` is empty.

        Parameters
        ----------
        rows
            The input rows, with their metadata. More than one row requires a compound transaction.
        mode
            `LEARN`, `PREPARE`, `STORE_ONLY` or `STORE_WITHOUT_REFRESH`, as defined in `pipeline`.

        Raises
        ------
        ValueError
            If a row has an invalid value, or the problem cannot be solved.
        """
        is_compound = self.transaction.is_compound
        if is_compound:
            self.save_full_state()
        while status := advance_update(self.svm_state, rows, mode, not is_compound):
            self.handle_status(status, rows)

    def begin_update(self) -> None:
        """Open an update for changes made from Python. A call to `run_updates` finishes it."""
        if self.transaction.is_compound:
            self.save_full_state()
        begin_update(self.svm_state)

    def save_full_state(self) -> None:
        """Create a savepoint of the full committed state, unless this transaction has one."""
        self.transaction.create_savepoint(self._full_state_key, self.get_committed_snapshot)

    def save_overwritten_values(self, relabelled_slots: Ints = EMPTY_INTS) -> None:
        """Create a savepoint of the estimates and other values that an update overwrites in place.

        It includes the targets of `relabelled_slots`.
        """
        self.transaction.create_savepoint(
            self._overwritten_values_key,
            lambda: OverwrittenValues.from_svm_state(self.svm_state, relabelled_slots),
        )

    def refresh_estimates(self, force: bool = False) -> None:
        """Refresh the estimates in the open update. They are replaced if outdated, or if `force` is True."""
        self.save_overwritten_values()
        self.maybe_use_linear_solver()
        refresh_estimates(self.svm_state, self.settings, force)
        self.check_kernel()

    def recompute_estimates(self, are_needed: bool = False) -> None:
        """Recompute the estimates from the held samples after an erasure, and solve, in a new update.

        Set `are_needed` if an input row is about to depend on the estimates.
        """
        self.begin_update()
        self.save_overwritten_values()
        recompute_estimates(self.svm_state, self.settings, are_needed)
        self.check_kernel()
        self.run_updates(EMPTY_ROWS)

    def ensure_current_estimates(self, rows: SparseRows) -> None:
        """Recompute stale estimates if the held samples or `rows` depend on them."""
        if self.svm_state.estimates_status == STALE:
            self.recompute_estimates()
        if self.svm_state.estimates_status == STALE_UNUSED and any_row_needs_estimates(self.svm_state, rows):
            self.recompute_estimates(are_needed=True)

    def flush(self) -> None:
        """Recompute stale estimates that are in use, and solve for all pending changes."""
        svm_state = self.svm_state
        if svm_state.estimates_status == STALE:
            self.recompute_estimates()
        if svm_state.changes.n_admitted or svm_state.changes.is_solve_due:
            self.begin_update()
            svm_state.changes.is_solve_due = True
            self.run_updates(EMPTY_ROWS)

    def call_with_tiles[Result](self, function: Callable[[TileExecutor], Result]) -> Result:
        """Call `function` with a `TileExecutor` of `n_jobs` threads, and return its result."""
        self.svm_state.samples.optimize_layout()
        result = call_with_tiles(self.svm_state.cache.kernel, self.settings.n_jobs, function)
        self.check_kernel()
        return result

    def check_kernel(self) -> None:
        """Raise the exception of the custom kernel function, if it has failed."""
        cache = self.svm_state.cache
        if self._custom_kernel is not None and cache.kernel.has_failed:
            cache.drop_rows()
            self._custom_kernel.raise_error()

    def handle_status(self, status: int, rows: SparseRows) -> None:
        """Perform the request that compiled code has returned as `status`, or raise its error.

        `rows` are the rows that were passed to the compiled call.
        """
        svm_state = self.svm_state
        self.check_kernel()
        if status == NEED_SAMPLE_CAPACITY:
            grow_store(svm_state, self.settings, rows.slice_rows(svm_state.update.next_row, rows.n_rows))
        elif status == NEED_REFRESH:
            self.refresh_estimates()
        elif status == NEED_ESTIMATES:
            self.ensure_current_estimates(rows)
        elif status == NEED_SOLVE:
            self.flush()
        elif status == NEED_WEIGHTS:
            self._compute_weights()
        elif status == NEED_LINEAR_SOLVE:
            self._solve_linear()
        elif status == INVALID_VALUE:
            raise self._create_invalid_value_error(rows)
        elif status == ILL_CONDITIONED:
            raise self._create_ill_conditioned_error()
        elif status == INDEFINITE:  # The kernel function is at fault, not the sample.
            raise ValueError(INDEFINITE_MESSAGE)
        elif status in _ERROR_MESSAGES:
            raise InvalidSampleError(_ERROR_MESSAGES[status])
        elif svm_state.phase == SOLVING:
            subproblem = svm_state.subproblems[svm_state.subproblem_indices[svm_state.update.current_problem]]
            handle_solver_request(
                status, svm_state, self.settings, subproblem, self.call_with_tiles, self.progress_callback
            )

    def maybe_use_linear_solver(self, incoming_rows: SparseRows = EMPTY_ROWS) -> None:
        """Switch to the linear solver if `should_use_linear_solver` holds with `incoming_rows` added."""
        if self.linear_solver is None and should_use_linear_solver(
            self.svm_state, self.settings, incoming_rows
        ):
            self.linear_solver = LinearSolver(self.svm_state)

    def _solve_linear(self) -> None:
        """Run the linear solver. If it stalls on a small enough model, fall back to the kernel solvers."""
        svm_state = self.svm_state
        assert self.linear_solver is not None
        self._compute_weights()
        status = self.linear_solver.solve_affected_problems(self.settings, self.progress_callback)
        if status == DONE:
            svm_state.phase = READY
        elif status == STALLED and svm_state.samples.n_held <= _MAX_KERNEL_FALLBACK_SAMPLES:
            self.linear_solver.revert_to_kernel_solvers()
            self.linear_solver = None
            svm_state.phase = OPEN
        else:
            raise self._create_ill_conditioned_error()

    def _compute_weights(self) -> None:
        """Compute `svm_state.weights` from the published solutions, unless it is current."""
        if not self.svm_state.has_weights:
            self.svm_state.weights = compute_weight_vectors(self.svm_state)
            self.svm_state.has_weights = True

    def _create_ill_conditioned_error(self) -> IllConditionedError:
        return IllConditionedError(
            "the problem is ill-conditioned: rounding errors are too large relative to the margin at "
            f"C={self.settings.C:g} and this scale of the features. {_SCALING_HINT}"
        )

    def _create_invalid_value_error(self, rows: SparseRows) -> InvalidSampleError:
        """Return the error for the first value in `rows` whose magnitude exceeds `MAX_ABS_VALUE`."""
        values = rows.data[rows.indptr[0] : rows.indptr[-1]]
        entry = int(np.argmax(np.abs(values) > MAX_ABS_VALUE))
        position = entry % len(rows.indices) if rows.is_uniform else rows.indptr[0] + entry
        value = float(values[entry])
        name = self._column_names.get_column_name(int(rows.indices[position]))
        return InvalidSampleError(
            f"feature {name!r} is {value}, but must be finite and at most {MAX_ABS_VALUE:g} in magnitude"
        )
