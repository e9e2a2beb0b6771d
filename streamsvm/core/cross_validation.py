"""Cross-validated decision values, and the probability calibration that is fitted to them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from streamsvm.core.calibration import Calibration, correct_priors, update_calibration_many
from streamsvm.core.native.record import Ints, Matrix
from streamsvm.core.settings import Settings
from streamsvm.core.snapshot import Snapshot, take_snapshot
from streamsvm.core.solution import EngineView
from streamsvm.core.state.svm import CURRENT, NEVER_REFRESH, SVMState
from streamsvm.core.store.rows import TARGET, SparseRows
from streamsvm.core.update.batch import LARGE_MODEL_SAMPLES

_N_CALIBRATION_FOLDS = 5
# The approximate number of blocks of consecutive samples. A block is never split between folds.
_N_BLOCKS = 60
# With this many samples of each class for each column, leaving a sample out of a linear model hardly changes
# its decision value.
_MIN_SAMPLES_PER_COLUMN = 50


class Refittable[Clone](Protocol):
    """The members of `Engine` that this module uses. Importing `Engine` here would be circular."""

    settings: Settings
    svm_state: SVMState
    solution: EngineView

    def clone_empty(self, settings: Settings, snapshot: Snapshot) -> Clone:
        """Create an engine with the same columns and classes, which holds the samples of `snapshot`."""

    def compute_decision_values(self, rows: SparseRows) -> Matrix:
        """Compute each row's decision value in each binary problem."""


class Fold(NamedTuple):
    """One split of a snapshot's samples into a training set and a test set.

    Attributes
    ----------
    train_mask : shape (n_samples,)
        Whether each sample is in the training set.
    test_indices : shape (n_test,)
        The indices of the test samples, in the order in which they are to be predicted.
    """

    train_mask: NDArray[np.bool_]
    test_indices: Ints


def assign_blocked_folds(n_samples: int, n_folds: int) -> Ints:
    """Assign blocks of consecutive samples to folds in rotation, starting from the newest sample.

    Samples that are adjacent in time are correlated, so they are held out together.

    Parameters
    ----------
    n_samples
        The number of samples, which are in order of arrival.
    n_folds
        The number of folds.

    Returns
    -------
    ndarray of shape (n_samples,)
        Each sample's fold index.
    """
    return np.arange(n_samples)[::-1] // max(n_samples // _N_BLOCKS, 1) % n_folds


def cross_val_decision_values[Clone: Refittable[Any]](
    engine: Refittable[Clone], folds: Iterable[Fold], *, snapshot: Snapshot, settings: Settings
) -> Iterator[tuple[Clone, SparseRows, Matrix]]:
    """Fit a clone of `engine` to each fold's training set, and predict the fold's test set.

    Each fold is fitted only when the iterator reaches it.

    Parameters
    ----------
    engine
        Supplies the columns and classes. It is not changed.
    folds
        Splits of the samples of `snapshot`.
    snapshot
        The samples, the scaling and gamma. If it has a solution, each fit is warm-started from that.
    settings
        The settings of the clones.

    Yields
    ------
    clone : Engine
        Fitted to the training set.
    test_rows : SparseRows
        The test samples, in the order of `test_indices`.
    decision_values : ndarray of shape (n_test, n_problems)
        The clone's decision values for `test_rows`.
    """
    for fold in folds:
        clone = engine.clone_empty(settings, snapshot.select_samples(fold.train_mask))
        test_rows = snapshot.to_rows().take_rows(fold.test_indices)
        yield clone, test_rows, clone.compute_decision_values(test_rows)


def fit_calibration(
    engine: Refittable[Any], random_state: np.random.RandomState, samples_per_class: int
) -> Calibration:
    """Fit a new probability calibration to the decision values of a classifier's held samples.

    The values are cross-validated, except those of a linear model that is too large to overfit.

    Parameters
    ----------
    engine
        A classifier with no unsolved changes. Its own calibration is not changed.
    random_state
        Selects and shuffles the samples. The fit is online, so their order matters.
    samples_per_class
        The number of samples to fit to is at most this times the number of classes.

    Returns
    -------
    Calibration
        For the class frequencies of the stream, which can differ from those of the window.
    """
    svm_state = engine.svm_state
    solution = engine.solution
    solutions = svm_state.solutions
    calibration = Calibration()
    calibration.reserve_classes(solutions.n_problems, len(svm_state.votes.sorted_codes))
    max_samples = samples_per_class * svm_state.votes.n_classes
    min_class_count = min(solution.class_counts[solution.classes], default=0)
    is_large = svm_state.samples.n_held >= LARGE_MODEL_SAMPLES and svm_state.has_linear_solver
    predictions: Iterable[tuple[Refittable[Any], SparseRows, Matrix]]
    if is_large and min_class_count >= _MIN_SAMPLES_PER_COLUMN * np.count_nonzero(
        svm_state.samples.use_counts
    ):
        rows = svm_state.samples.get_raw_rows(
            svm_state.window.arrival_log.sample_slots(random_state, max_samples)
        )
        predictions = [(engine, rows, engine.compute_decision_values(rows))]
    else:
        snapshot = take_snapshot(svm_state)._replace(
            refresh_countdown=NEVER_REFRESH, estimates_status=CURRENT
        )
        # Use ranks, because class codes depend on which class arrived first.
        class_ranks = solution.class_ranks[snapshot.metadata[:, TARGET].astype(np.int64)]
        folds = _iter_stratified_folds(class_ranks, random_state, max_samples)
        predictions = cross_val_decision_values(engine, folds, snapshot=snapshot, settings=engine.settings)
    for predictor, rows, decision_values in predictions:
        class_codes = rows.metadata[:, TARGET].astype(np.int64)
        update_calibration_many(calibration, predictor.svm_state.votes, decision_values, class_codes)
    if engine.settings.evict != "oldest" and svm_state.samples.n_held:
        correct_priors(
            calibration,
            solutions.positive_class,
            solutions.negative_class,
            solution.class_counts,
            solution.estimate_class_rates(),
        )
    return calibration


def _iter_stratified_folds(
    class_ranks: Ints, random_state: np.random.RandomState, max_test_samples: int
) -> Iterator[Fold]:
    """Yield shuffled, stratified folds, until their test sets have `max_test_samples` samples in total."""
    n_samples = len(class_ranks)
    indices = np.arange(n_samples)
    shuffled = random_state.permutation(n_samples)
    fold_indices = np.empty(n_samples, dtype=np.int64)
    fold_indices[shuffled[np.argsort(class_ranks[shuffled], kind="stable")]] = indices % _N_CALIBRATION_FOLDS
    n_remaining = max_test_samples
    for fold_index in range(min(_N_CALIBRATION_FOLDS, n_samples)):
        test_indices = shuffled[fold_indices[shuffled] == fold_index][:n_remaining]
        if len(test_indices):
            yield Fold(~np.isin(indices, test_indices), test_indices)
        n_remaining -= len(test_indices)
