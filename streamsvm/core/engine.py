"""`Engine`, the interface through which the rest of the package uses one SVM.

It identifies samples by arrival number, classes by small integer codes, and features by column index.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from streamsvm.core.calibration import INITIAL_SIGMOID, erase_calibration
from streamsvm.core.certificate import Certificate, combine_certificates, compute_certificate
from streamsvm.core.cross_validation import fit_calibration
from streamsvm.core.linear.solver import LinearSolver, should_use_linear_solver
from streamsvm.core.native.arrays import EMPTY_INTS
from streamsvm.core.native.record import Floats, Ints, Matrix
from streamsvm.core.native.status import NEED_CALIBRATION
from streamsvm.core.settings import ColumnNames, Settings
from streamsvm.core.snapshot import Snapshot, restore_snapshot, take_slots_snapshot, take_snapshot
from streamsvm.core.solution import EngineView
from streamsvm.core.solvers.decomposition import ProgressCallback
from streamsvm.core.state.capacity import apply_settings, reserve_classes
from streamsvm.core.state.svm import CURRENT, STALE
from streamsvm.core.state.transaction import Transaction
from streamsvm.core.store.column_statistics import ColumnStatistics
from streamsvm.core.store.metric import LearnedMetric
from streamsvm.core.store.rows import EMPTY_ROWS, SparseRows
from streamsvm.core.store.scaling import Scaling
from streamsvm.core.sync import sync_samples
from streamsvm.core.update.admission import relabel_samples, remove_samples, trim_window
from streamsvm.core.update.batch import is_small_batch, learn_batch, learn_in_one_update
from streamsvm.core.update.driver import UpdateDriver
from streamsvm.core.update.pipeline import (
    LEARN,
    PREPARE,
    STORE_ONLY,
    STORE_WITHOUT_REFRESH,
    advance_update,
    finish_update_pair,
)
from streamsvm.core.update.prediction import (
    compute_batch_values,
    compute_log_kernel_sum,
    predict_from_values,
    predict_row,
)
from streamsvm.core.update.refresh import compute_column_statistics, mark_erased

_RECALIBRATION_SAMPLES_PER_CLASS = 200  # Held-out samples for each class, after an erasure.
_MIN_TILED_ROWS = 17  # Smaller batches are predicted row by row.


class PredictionBuffers(NamedTuple):
    """The results for the row predicted last. The next prediction or update overwrites the arrays.

    Attributes
    ----------
    decision_values : shape (n_problems,)
        The decision value in each binary problem.
    scores : shape (n_classes,)
        A classifier's score for each class code.
    probabilities : shape (n_classes,)
        The probability of each class code, if the prediction requested probabilities.
    """

    decision_values: Floats
    scores: Floats
    probabilities: Floats


class Engine:
    """An SVM that learns, forgets and predicts, and is optimal for its samples after each solve.

    Parameters
    ----------
    settings
        The SVM's type, kernel, window and solver options.
    names
        The model's table of columns.
    transaction
        The transaction that all engines of the model share.

    Attributes
    ----------
    solution
        A read-only view of the samples and the published solution.
    last_prediction
        The results for the row predicted last. It is replaced when a class is added.
    driver, svm_state
        The steps of an update, and the arrays that they change. Only the core may use these.
    """

    def __init__(self, settings: Settings, names: ColumnNames, transaction: Transaction) -> None:
        self.settings = settings
        self.transaction = transaction
        self.driver = UpdateDriver(settings, names, transaction)
        self.svm_state = self.driver.svm_state
        self.solution = EngineView(self.svm_state)
        self.last_prediction = self._get_prediction_buffers()
        self._column_names = names

    def _get_prediction_buffers(self) -> PredictionBuffers:
        """Return the arrays that predictions currently write to."""
        svm_state = self.svm_state
        return PredictionBuffers(
            svm_state.decision_values, svm_state.votes.scores, svm_state.calibration.probabilities
        )

    # Setup and state.

    def clone_empty(self, settings: Settings, snapshot: Snapshot | None = None) -> Engine:
        """Create an engine with the same columns and classes, in a separate transaction.

        Parameters
        ----------
        settings
            The settings of the new engine.
        snapshot
            The state to load into it. With None, it has no samples.

        Returns
        -------
        Engine
        """
        engine = Engine(settings, self._column_names, Transaction())
        if settings.is_classifier:
            engine.set_classes(self.svm_state.votes.sorted_codes, self.svm_state.formulation.class_weight)
        if snapshot is not None:
            engine.restore_snapshot(snapshot)
        return engine

    def create_background_model(
        self, settings: Settings, scaling: Scaling, metric: LearnedMetric, gamma: float
    ) -> Engine:
        """Create an empty engine with the given estimates, for `sync_samples` to fill from this one.

        Parameters
        ----------
        settings
            The settings of the new engine. Its window must equal this engine's.
        scaling, metric, gamma
            Its kernel estimates.

        Returns
        -------
        Engine
            It is in a separate transaction.
        """
        empty = take_slots_snapshot(self.svm_state, EMPTY_INTS)._replace(n_arrivals=0)
        return self.clone_empty(settings, empty.with_estimates(scaling, metric, gamma))

    def sync_samples(self, source: Engine, max_samples: int) -> bool:
        """Remove the samples that `source` no longer holds, copy its next ones, and solve.

        Parameters
        ----------
        source
            An engine with the same columns, classes and window.
        max_samples
            The maximum number of samples to copy in this call.

        Returns
        -------
        bool
            Whether both now hold the same samples, so that this engine can replace `source`.
        """
        return sync_samples(self.driver, source.solution, max_samples)

    def compute_column_statistics(self) -> ColumnStatistics:
        """Compute each column's statistics from the held samples alone, ignoring the current scaling."""
        return compute_column_statistics(self.svm_state, self.settings, from_scratch=True)

    def join_transaction(self, transaction: Transaction) -> None:
        """Make this engine commit and roll back as part of `transaction`."""
        self.transaction = self.driver.transaction = self.svm_state.transaction = transaction

    def set_columns(self, parent_column: Ints) -> None:
        """Resize the engine to the columns of `parent_column`, which `ColumnNames` describes."""
        self.svm_state.has_weights = self.svm_state.moments.is_incremental = False
        self.svm_state.samples.reserve_columns(parent_column)
        if self.driver.linear_solver is not None:
            self.driver.linear_solver.invalidate_column_caches()

    def clear_columns(self, columns: Sequence[int]) -> None:
        """Reset the unused `columns`, so that other features can reuse them."""
        self.svm_state.samples.is_excluded[columns] = 0.0
        self.svm_state.samples.is_staged = False

    def set_classes(self, sorted_codes: Ints, weights: Floats) -> None:
        """Set the order and the weights of the classes, and allocate the binary problems of new ones.

        Parameters
        ----------
        sorted_codes : shape (n_classes,)
            The class codes, in the order of their labels.
        weights : shape (n_classes,)
            The factor on C, by class code.
        """
        svm_state = self.svm_state
        if len(sorted_codes) > len(svm_state.formulation.class_count):
            reserve_classes(svm_state, len(sorted_codes))
            self.last_prediction = self._get_prediction_buffers()
        svm_state.votes.sorted_codes = sorted_codes
        svm_state.formulation.class_weight = weights
        voting_classes = svm_state.votes.classes[: svm_state.votes.n_classes]
        voting_classes[:] = sorted_codes[np.isin(sorted_codes, voting_classes)]

    def clear_classes(self, codes: Sequence[int]) -> None:
        """Reset the calibration of the removed classes `codes`, so that other labels can reuse the codes."""
        self.svm_state.calibration.sigmoids[self.find_class_problems(codes)] = INITIAL_SIGMOID

    def find_class_problems(self, codes: Sequence[int]) -> Ints:
        """Return the indices of the binary problems that involve any of the classes `codes`."""
        solutions = self.svm_state.solutions
        return np.flatnonzero(
            np.isin(solutions.positive_class, codes) | np.isin(solutions.negative_class, codes)
        )

    def take_snapshot(self) -> Snapshot:
        """Return a snapshot of the held samples and the published solution."""
        return take_snapshot(self.svm_state)

    def get_committed_snapshot(self) -> Snapshot:
        """Return the state as of the last commit. This is safe at any moment of an update."""
        return self.driver.get_committed_snapshot()

    def save_full_state(self) -> None:
        """Save the committed state as a savepoint of the transaction, unless it has one already."""
        self.driver.save_full_state()

    def take_partial_snapshot(self, arrivals: Sequence[int]) -> Snapshot:
        """Return an unsolved snapshot of the held samples among `arrivals`."""
        slots = self.svm_state.window.arrival_log.find_slots(arrivals)
        return take_slots_snapshot(self.svm_state, slots)._replace(is_solved=False)

    def take_recent_snapshot(self, n_samples: int) -> Snapshot:
        """Return an unsolved snapshot of the newest `n_samples` samples."""
        slots = self.svm_state.window.arrival_log.list_newest_slots(n_samples)
        return take_slots_snapshot(self.svm_state, slots)._replace(is_solved=False)

    def take_random_snapshot(self, n_samples: int) -> Snapshot:
        """Return an unsolved snapshot of all samples, or of a seeded draw of at most `n_samples` of them."""
        if self.solution.n_held <= n_samples:
            return self.take_recent_snapshot(self.solution.n_held)
        slots = self.svm_state.window.arrival_log.sample_slots(np.random.RandomState(0), n_samples)
        return take_slots_snapshot(self.svm_state, np.unique(slots))._replace(is_solved=False)

    def restore_snapshot(self, snapshot: Snapshot, previous_settings: Settings | None = None) -> None:
        """Load a snapshot into this engine, which must be empty.

        Parameters
        ----------
        snapshot
            The state to load. The engine may keep its arrays without copying them.
        previous_settings
            The settings under which it was taken, if they differ. The engine then solves under its own.
        """
        if previous_settings is not None:
            snapshot = snapshot.adapt_to_settings(previous_settings, self.settings)
        is_linear = should_use_linear_solver(self.svm_state, self.settings, snapshot.to_rows())
        if is_linear:
            self.svm_state.samples.drop_dense_matrix()
        restore_snapshot(self.svm_state, self.settings, snapshot)
        if is_linear:
            self.driver.linear_solver = LinearSolver(self.svm_state)
        self.driver.check_kernel()
        if previous_settings is not None:
            self._migrate_settings(previous_settings)

    def _migrate_settings(self, previous_settings: Settings) -> None:
        """Refresh the estimates, trim the window and solve, after a change from `previous_settings`."""
        svm_state = self.svm_state
        old_kernel, new_kernel = (
            (settings.kernel, settings.gamma, settings.gamma_factor, settings.standardize)
            for settings in (previous_settings, self.settings)
        )
        if svm_state.estimates_status != CURRENT:
            self.driver.recompute_estimates()
        if old_kernel != new_kernel:
            self.force_estimate_refresh()
        elif svm_state.window.is_solution_dependent:
            self.driver.flush()
        self.driver.begin_update()
        previous_n_held = svm_state.samples.n_held
        trim_window(svm_state)
        svm_state.refresh_countdown -= previous_n_held - svm_state.samples.n_held
        svm_state.changes.is_solve_due = True
        self.driver.run_updates(EMPTY_ROWS)

    @property
    def progress_callback(self) -> ProgressCallback | None:
        """The callback to which long solves report their KKT gap, or None."""
        return self.driver.progress_callback

    @progress_callback.setter
    def progress_callback(self, progress: ProgressCallback | None) -> None:
        self.driver.progress_callback = progress

    def call_with_progress(self, progress: ProgressCallback | None, function: Callable[[], object]) -> None:
        """Call `function`, and report this engine's solves to `progress` until it returns.

        Parameters
        ----------
        progress
            Called with the KKT gap during long solves. None reports nothing.
        function
            Takes no arguments. Its result is discarded.
        """
        try:
            self.driver.progress_callback = progress
            function()
        finally:
            self.driver.progress_callback = None

    # Updates.

    def learn_rows(self, rows: SparseRows) -> None:
        """Learn each row in an update of its own.

        Parameters
        ----------
        rows
            The samples, with their targets, weights and times. More than one need a compound transaction.
        """
        # This is `UpdateDriver.run_updates`, inlined to save a call for each sample.
        is_compound = self.transaction.is_compound
        if is_compound:
            self.driver.save_full_state()
        while status := advance_update(self.svm_state, rows, LEARN, not is_compound):
            self.driver.handle_status(status, rows)

    def learn_row_jointly(
        self, other: Engine, row: SparseRows, before_commit: Callable[[], object] | None = None
    ) -> None:
        """Learn one `row` atomically in this engine and in `other`, which must share its transaction.

        `before_commit` may read their new samples and change other engines. These two then need no savepoint.
        """
        should_commit = not self.transaction.is_compound
        self.driver.run_updates(row, PREPARE)
        other.driver.run_updates(row, PREPARE)
        if before_commit is not None:
            before_commit()
        finish_update_pair(self.svm_state, other.svm_state, should_commit)

    def learn_many(self, rows: SparseRows, calibrate: bool = True) -> None:
        """Learn a batch of rows atomically.

        Parameters
        ----------
        rows
            The samples, with their targets, weights and times.
        calibrate
            Whether a classifier also updates its probability calibration.
        """
        if is_small_batch(self.driver, rows):
            self.driver.ensure_current_estimates(rows)
            learn_in_one_update(self.driver, rows, calibrate, self.compute_decision_values)
            return
        self.transaction.make_compound()
        self.driver.ensure_current_estimates(rows)
        learn_batch(self.driver, rows, calibrate, self.compute_decision_values)

    def add_unsolved(self, rows: SparseRows) -> None:
        """Add `rows` to the window without solving."""
        self.transaction.make_compound()
        # A storage-only engine has no estimates, so one refresh at its next update suffices.
        self.driver.run_updates(rows, STORE_WITHOUT_REFRESH if self.settings.is_storage_only else STORE_ONLY)

    def set_next_arrival(self, arrival: int) -> None:
        """Set the arrival number of the next sample."""
        self.svm_state.n_arrivals = arrival

    def forget_samples(self, arrivals: Sequence[int]) -> None:
        """Erase samples, and discard the estimates and calibration that may depend on any removed sample.

        Estimates that predictions use are recomputed lazily, so consecutive erasures share one solve.

        Parameters
        ----------
        arrivals
            The samples' arrival numbers. Those that are not held are ignored.
        """
        svm_state = self.svm_state
        self.driver.begin_update()
        remove_samples(svm_state, svm_state.window.arrival_log.find_slots(arrivals))
        mark_erased(svm_state, self.settings)
        self.driver.run_updates(
            EMPTY_ROWS, STORE_WITHOUT_REFRESH if svm_state.estimates_status == STALE else LEARN
        )

    def evict_samples(self, arrivals: Sequence[int]) -> None:
        """Evict the held samples among `arrivals`. Unlike an erasure, this keeps the estimates."""
        self.driver.begin_update()
        remove_samples(self.svm_state, self.svm_state.window.arrival_log.find_slots(arrivals))
        self.driver.run_updates(EMPTY_ROWS)

    def relabel_samples(self, arrivals: Sequence[int], target: float) -> None:
        """Set the target or class code of the held samples among `arrivals` to `target`, and solve."""
        slots = self.svm_state.window.arrival_log.find_slots(arrivals)
        if len(slots):
            if self.svm_state.changes.n_admitted:
                self.transaction.make_compound()
            self.driver.flush()
            self.driver.begin_update()
            self.driver.save_overwritten_values(slots)
            relabel_samples(self.svm_state, slots, float(target))
            self.driver.run_updates(EMPTY_ROWS)

    def force_estimate_refresh(self) -> None:
        """Refresh the scaling and gamma, however small the change, and solve."""
        self.driver.begin_update()
        self.driver.refresh_estimates(force=True)
        self.driver.run_updates(EMPTY_ROWS)

    def set_window(self, size: int) -> None:
        """Enlarge the window to `size` samples. It must not shrink."""
        self.set_settings(dataclasses.replace(self.settings, window=size))

    def set_settings(self, settings: Settings) -> None:
        """Change the window, C or epsilon without solving.

        If the solution depends on the change, use `update_hyperparameters` instead.
        """
        self.settings = self.driver.settings = settings
        apply_settings(self.svm_state, settings)

    def update_hyperparameters(self, settings: Settings) -> None:
        """Change C, epsilon or `gamma_factor` to those of `settings`, and solve from the current solution."""
        svm_state = self.svm_state
        previous_settings = self.settings
        self.transaction.make_compound()
        self.driver.begin_update()
        if settings != previous_settings:
            self.set_settings(settings)
            svm_state.solutions.beta *= settings.C / previous_settings.C
            svm_state.solutions.is_stale[:] = 1
        if settings.gamma_factor != previous_settings.gamma_factor:
            svm_state.cache.kernel.gamma *= settings.gamma_factor / previous_settings.gamma_factor
            svm_state.cache.invalidate_rows()
        svm_state.changes.is_solve_due = True
        self.driver.run_updates(EMPTY_ROWS)

    def flush(self) -> None:
        """Solve for all pending changes, including those that `update_every` has deferred."""
        self.driver.flush()

    def recompute_estimates(self) -> None:
        """Estimate the scaling and gamma from the held samples alone, and solve."""
        self.driver.recompute_estimates()

    def solve_if_due(self) -> None:
        """Solve if a prediction would. Samples that `update_every` has deferred do not trigger a solve."""
        if self.svm_state.changes.is_solve_due:
            self.driver.flush()

    def refresh_and_flush(self) -> None:
        """Recompute all stale estimates, even unused ones, and solve.

        Afterwards, a snapshot does not depend on any erased sample.
        """
        if self.svm_state.estimates_status != CURRENT:
            self.driver.recompute_estimates()
        self.driver.flush()

    def discard_calibration(self) -> None:
        """Mark the probability calibration for refitting. This makes the transaction compound."""
        self.transaction.make_compound()
        self.driver.save_full_state()
        erase_calibration(self.svm_state.calibration)

    def refit_calibration(self, random_state: np.random.RandomState, samples_per_class: int) -> None:
        """Solve, and replace the probability calibration with one that is fitted to the held samples.

        Parameters
        ----------
        random_state
            Selects and shuffles the samples.
        samples_per_class
            The number of samples to fit to is at most this times the number of classes.
        """
        self.driver.flush()
        calibration = fit_calibration(self, random_state, samples_per_class)
        # With the same buffer, one assignment makes the change, and `last_prediction` stays valid.
        calibration.probabilities = self.last_prediction.probabilities
        self.svm_state.calibration = calibration

    # Prediction.

    def predict_row(self, rows: SparseRows, with_probabilities: bool = False, row_index: int = 0) -> int:
        """Predict one row, and write the results into `last_prediction`.

        Parameters
        ----------
        rows
            The input rows.
        with_probabilities
            Whether a classifier computes its probabilities too.
        row_index
            The index in `rows` of the row to predict.

        Returns
        -------
        int
            A classifier's predicted class code, or -1 if it has no class yet. Any other SVM returns 0.
        """
        # A result below -1 is a request or an error, encoded as -1 - status.
        while (result := predict_row(self.svm_state, rows, row_index, with_probabilities)) < -1:
            if -1 - result == NEED_CALIBRATION:
                self._refit_erased_calibration()
            else:
                self.driver.handle_status(-1 - result, rows.slice_rows(row_index, row_index + 1))
        return result

    def _refit_erased_calibration(self) -> None:
        """Refit the calibration after an erasure, with a fixed seed."""
        self.refit_calibration(np.random.RandomState(0), _RECALIBRATION_SAMPLES_PER_CLASS)

    def copy_calibration(self) -> tuple[Matrix, float]:
        """Return each binary problem's sigmoid slope and offset, and the power of the probabilities."""
        if self.svm_state.calibration.is_erased:
            self._refit_erased_calibration()
        calibration = self.svm_state.calibration
        return calibration.sigmoids[:, :2].copy(), calibration.power.item(0)

    def compute_decision_values(self, rows: SparseRows, for_votes: bool = False) -> Matrix:
        """Compute the decision values of a batch of rows.

        Parameters
        ----------
        rows
            The rows to predict.
        for_votes
            Whether the values only need to select the correct class, which is faster.

        Returns
        -------
        ndarray of shape (n_rows, n_problems)
        """
        svm_state = self.svm_state
        self.driver.ensure_current_estimates(rows)
        self.solve_if_due()
        if rows.n_rows >= _MIN_TILED_ROWS:
            signs_only = for_votes and self.settings.multiclass != "ovr"
            values = self.driver.call_with_tiles(
                lambda tiles: compute_batch_values(svm_state, rows, tiles, signs_only)
            )
            if values is not None:
                return values
        values = np.empty((rows.n_rows, svm_state.solutions.n_problems))
        for row in range(rows.n_rows):
            self.predict_row(rows, row_index=row)
            values[row] = svm_state.decision_values
        return values

    def compute_log_kernel_sum(self) -> float:
        """Compute log Σ βᵢ K(xᵢ, x) of a one-class RBF SVM for the last predicted row, without underflow."""
        return compute_log_kernel_sum(self.svm_state)

    def predict_from_values(self, values: Matrix, with_probabilities: bool) -> tuple[Ints, Matrix]:
        """Predict classes from decision values.

        Parameters
        ----------
        values : shape (n_rows, n_problems)
            The result of `compute_decision_values`.
        with_probabilities
            Whether to return probabilities instead of scores.

        Returns
        -------
        codes : ndarray of shape (n_rows,)
            The predicted class codes, or -1 if there is no class.
        scores : ndarray of shape (n_rows, n_classes)
            The scores or probabilities, by class code.
        """
        if with_probabilities and self.svm_state.calibration.is_erased:
            self._refit_erased_calibration()
        return predict_from_values(
            self.svm_state.votes, self.svm_state.calibration, values, with_probabilities
        )

    def compute_certificate(self) -> Certificate:
        """Solve for all pending changes, and compute the optimality certificate."""
        self.driver.flush()
        if self.settings.is_storage_only:
            return combine_certificates([])
        return self.driver.call_with_tiles(lambda tiles: compute_certificate(self.svm_state, tiles))
