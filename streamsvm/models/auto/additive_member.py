"""The additive member of a classifier: a least-squares SVM that follows the sample store.

The hinge loss is constant wherever one class is the more probable, so an RBF member ranks the samples of a
noisy table poorly. This member estimates probabilities, and needs few samples for each column.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import (
    ARRIVAL,
    SELECTION_SEED,
    SLOT,
    AdditiveBasis,
    AdditiveTracker,
    Certificate,
    ColumnNames,
    Engine,
    Floats,
    IntMatrix,
    Ints,
    LeastSquaresSVM,
    Matrix,
    SparseRows,
    StoredSamples,
    TrackingRules,
    call_with_one_blas_thread,
    compute_class_priors,
    compute_pair_values,
    follow_store,
    hash_to_unit_interval,
    predict_additive_rows,
    select_ridge,
)
from streamsvm.models.auto.config import AdditiveConfig

_QUERY_BATCH_SIZE = 4096  # Python can handle signals between two batches.


def _build_basis(primary: Engine, config: AdditiveConfig) -> AdditiveBasis:
    """Return the features of the columns and knots in the learned metric of `primary`."""
    solution = primary.solution
    return AdditiveBasis.from_metric(
        solution.metric, solution.scaling.fill, config.max_features, config.max_segments
    )


class AdditiveParameters(NamedTuple):
    """The part of the additive member that a checkpoint stores. The rest follows from the samples."""

    ridge: float
    mean_weight: float  # Sample weights are divided by this.
    n_stored: int  # The number of samples in the store, from which the member draws `max_samples`.

    @classmethod
    def tune(cls, primary: Engine, names: ColumnNames, config: AdditiveConfig) -> AdditiveParameters | None:
        """Tune on the samples of `primary`, or return None if its metric warps no column."""
        if not len(primary.solution.metric.warped_columns):
            return None
        samples = StoredSamples(primary, names)
        references = samples.list_references()
        basis = _build_basis(primary, config)
        features = basis.compute_features(basis.locate_rows(samples.table, references[:, SLOT]))
        codes, weights = samples.get_targets(references).astype(np.int64), samples.get_weights(references)
        mean_weight = float(weights.mean())
        ridge = call_with_one_blas_thread(lambda: select_ridge(features, codes, weights / mean_weight))
        return cls(ridge, mean_weight, len(references))

    def to_state(self) -> list[float]:
        """Return the parameters as a list, in their stored order."""
        return [self.ridge, self.mean_weight, self.n_stored]

    @classmethod
    def from_state(cls, state: Sequence[float]) -> AdditiveParameters:
        """Build the parameters from the result of `to_state`."""
        ridge, mean_weight, n_stored = state
        if not all(0 < value < math.inf for value in state):
            raise ValueError(f"the additive member's parameters must be positive, but are {state}")
        return cls(ridge, mean_weight, int(n_stored))


class AdditiveMember:
    """The additive SVM of the samples in `store`. It is solved and updated when it is queried.

    Parameters
    ----------
    store
        The engine that holds every sample.
    primary
        The primary member, whose learned metric supplies the columns and knots.
    names
        The model's columns.
    parameters, config
        The tuned and the fixed values.
    """

    def __init__(
        self,
        store: Engine,
        primary: Engine,
        names: ColumnNames,
        parameters: AdditiveParameters,
        config: AdditiveConfig,
    ) -> None:
        self.basis = _build_basis(primary, config)
        self.parameters = parameters
        self._store_engine, self._store = store, store.solution
        self._samples = StoredSamples(store, names)
        self._rules = TrackingRules(
            selected_fraction=config.max_samples / parameters.n_stored,
            mean_weight=parameters.mean_weight,
            max_relative_weight=config.max_relative_weight,
            max_removals=config.max_removals_per_update,
            is_balanced=primary.settings.balanced,
        )
        self._config = config
        self._tracker: AdditiveTracker | None = None

    def _mark_selected(self, arrivals: Ints) -> NDArray[np.bool_]:
        """Return a mask of the store's samples `arrivals` that the member holds."""
        return np.asarray(hash_to_unit_interval(arrivals, SELECTION_SEED) < self._rules.selected_fraction)

    def list_samples(self) -> IntMatrix:
        """Return the references of the member's samples, without reading the store's other rows."""
        arrivals = self._store.get_held_arrivals()
        return self._samples.find_references(arrivals[self._mark_selected(arrivals)])

    def _read_samples(self, references: IntMatrix) -> tuple[Matrix, Ints, Floats]:
        """Return the positions, class codes and relative weights of `references`."""
        weights = self._samples.get_weights(references) / self.parameters.mean_weight
        return (
            self.basis.locate_rows(self._samples.table, references[:, SLOT]),
            self._samples.get_targets(references).astype(np.int64),
            np.minimum(weights, self._config.max_relative_weight),
        )

    def _solve_from_scratch(self) -> AdditiveTracker:
        """Fit the SVM, and reserve space for later samples."""
        references = self.list_samples()
        positions, codes, weights = self._read_samples(references)
        features, n_classes = self.basis.compute_features(positions), len(self._store.class_counts)
        svm = call_with_one_blas_thread(
            lambda: LeastSquaresSVM(features, codes, weights, n_classes, self.parameters.ridge)
        )
        samples = references, positions, codes, weights
        return AdditiveTracker(
            self._store_engine, self.basis, svm, samples, self._config.updates_per_solve, self._rules
        )

    def _get_tracker(self) -> AdditiveTracker:
        """Return the solution for the store's current samples."""
        tracker, self._tracker = self._tracker, None  # An interrupted update must not leave it half-changed.
        if tracker is not None and len(tracker.coefficients) < len(self._store.class_counts):
            tracker.reserve_classes()
        if tracker is None or not follow_store(tracker):
            tracker = self._solve_from_scratch()
        self._tracker = tracker
        return tracker

    def get_svm(self) -> LeastSquaresSVM:
        """Return the SVM of the store's current samples."""
        return self._get_tracker().svm

    def compute_class_priors(self) -> tuple[Floats, Floats]:
        """Return each class's frequency, and the logarithm of its weight in the other members."""
        compute_class_priors(tracker := self._get_tracker())
        return tracker.class_frequencies.copy(), tracker.log_class_weights.copy()

    def compute_decision_values(self, rows: SparseRows) -> Matrix:
        """Return values of shape (n_rows, n_problems)."""
        tracker, values = self._get_tracker(), np.empty((rows.n_rows, self._store.n_problems))
        for start in range(0, len(values), _QUERY_BATCH_SIZE):
            predict_additive_rows(tracker, rows, start, values[start : start + _QUERY_BATCH_SIZE])
        return values

    def compute_held_out_values(self, arrivals: Ints) -> Matrix:
        """Return the leave-one-out decision values of the store's samples `arrivals`."""
        references = self._samples.list_references(int(arrivals.min()))
        references = references[references[:, ARRIVAL].searchsorted(arrivals)]
        positions, codes, weights = self._read_samples(references)
        weights *= self._mark_selected(arrivals)
        features = self.basis.compute_features(positions)
        tracker, values = self._get_tracker(), np.empty((len(arrivals), self._store.n_problems))
        compute_class_priors(tracker)
        for scores, out in zip(
            tracker.svm.compute_held_out_scores(features, codes, weights), values, strict=True
        ):
            compute_pair_values(tracker, scores, out)
        return values

    def compute_certificate(self) -> Certificate:
        """Return the certificate, recomputed from the raw samples."""
        positions, codes, weights = self._read_samples(self.list_samples())
        return self.get_svm().compute_certificate(self.basis.compute_features(positions), codes, weights)

    def count_bytes(self) -> int:
        """Return the size of the copied samples and of the inverse Gram matrix."""
        if (tracker := self._tracker) is None:
            return 0
        arrays = (tracker.references, tracker.positions, tracker.codes, tracker.weights, tracker.inverse)
        return sum(array.nbytes for array in arrays)
