"""The interfaces through which a model uses its SVMs, and the code that their implementations share."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from streamsvm.core import (
    Certificate,
    ColumnNames,
    Engine,
    Floats,
    Ints,
    LearnedMetric,
    Matrix,
    PredictionBuffers,
    Scaling,
    Settings,
    Snapshot,
    SparseRows,
    Transaction,
    combine_certificates,
)
from streamsvm.models.state.encoding import EncodingPolicy
from streamsvm.models.state.relabelling import estimate_label_influence

# Above this fraction of replaced labels, a plain classifier refits its calibration.
_MAX_RELABELLED_FRACTION = 0.05

TRANSIENT_PREFIX = "transient_"  # It marks the keys of `get_committed_cache` that a checkpoint omits.


class Backend(Protocol):
    """The operations of every backend. Those that `Engine` also has are documented there."""

    settings: Settings
    needs_rebuild: bool  # Set by an erasure. `rebuild_state` must run before learning, predicting or saving.
    window_headroom: float = 0.0  # A default window grows to this fraction more than a batch's size.
    encoding_policy: EncodingPolicy = EncodingPolicy(infers_required_names=True)  # For a self-tuning model.

    @property
    def engines(self) -> Collection[Engine]:
        """All engines, including one that is being trained in the background."""

    @property
    def full_window_engine(self) -> Engine:
        """The engine that holds every sample."""

    @property
    def best_member(self) -> Engine:
        """The engine that represents the model where only one can be reported."""

    if TYPE_CHECKING:  # At run time, a property here would shadow the instance attribute of `Engine`.

        @property
        def last_prediction(self) -> PredictionBuffers:
            """The results for the row predicted last."""

    def load_state(
        self, snapshots: list[Snapshot], tuning_state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        """Load a saved state into an empty backend.

        Parameters
        ----------
        snapshots, tuning_state
            The results of `get_committed_snapshots` and `get_committed_tuning_state`.
        previous_settings
            The settings under which they were saved, or None if those are the current ones.
        """

    def get_committed_snapshots(self) -> list[Snapshot]:
        """Return the engines' snapshots as of the last commit. The first one holds every sample."""

    def get_committed_tuning_state(self, old_codes: Ints) -> dict[str, Any]:
        """Return all other state as of the last commit, with the classes `old_codes` renumbered from 0."""

    def get_committed_cache(self, new_columns: Ints) -> dict[str, Any]:
        """Return further keys of the tuning state, with results that could be recomputed from the samples.

        `new_columns` maps each column to its stored index or -1.
        """
        return {}

    def get_window_limit(self) -> int | None:
        """Return the size to which a memory budget limits a default window, or None if it does not."""
        return None

    def list_partition_columns(self) -> Ints:
        """Return the columns that the splits and kernels of any active partition trees use."""
        return np.zeros(0, dtype=np.int64)

    def refresh_and_flush(self) -> None:
        """Solve for all pending changes, so that no stored result depends on an erased sample."""
        for engine in self.engines:
            engine.refresh_and_flush()

    def compute_certificate(self) -> Certificate:
        """Solve for all pending changes, and return the combined certificate of every SVM."""
        return combine_certificates([engine.compute_certificate() for engine in self.engines])

    def compute_memory_usage(self) -> int:
        """Return the total size of the backend's arrays, in bytes."""
        return sum(engine.solution.compute_memory_usage() for engine in self.engines)

    def reuse_caches(self, source: Self, new_codes: Ints) -> None:
        """Share cached results with `source`, of which this is a copy with the class codes `new_codes`."""
        return

    def rebuild_state(self) -> None:
        """Refit a backend that was loaded from a stale state, and therefore has only its samples."""

    def set_window(self, size: int) -> None:
        """Enlarge the window to `size` samples."""

    def learn_rows(self, rows: SparseRows) -> None:
        """Learn the single row of `rows`."""

    def learn_many(self, rows: SparseRows) -> None:
        """Learn all of `rows` in one transaction."""

    def forget_samples(self, arrivals: Sequence[int]) -> None:
        """Erase the samples whose arrival numbers are `arrivals`."""

    def predict_row(self, rows: SparseRows, with_probabilities: bool = False) -> int:
        """Compute the decision values of the single row of `rows`. A classifier returns its class code."""

    def compute_decision_values(self, rows: SparseRows, for_votes: bool = False) -> Matrix:
        """Return decision values of shape (n_rows, n_problems). With `for_votes`, only their signs count."""

    def serve_queries(self, rows: SparseRows, for_votes: bool = False) -> Matrix:
        """Return the decision values of a user's queries, which the backend may cache for delayed labels."""
        return self.compute_decision_values(rows, for_votes)

    def forget_queries(self) -> None:
        """Drop all state that depends on rows that were predicted and not learned."""
        return


class SupervisedBackend(Backend, Protocol):
    """A backend whose samples have targets."""

    def relabel_samples(self, arrivals: Sequence[int], target: float) -> None:
        """Set the target of the samples whose arrival numbers are `arrivals`."""

    def compute_held_out_residuals(self, max_samples: int) -> Floats | None:
        """Return a regressor's held-out residuals, or None if cross-validating `best_member` gives them."""
        return None


class ClassifierBackend(SupervisedBackend, Protocol):
    """A backend that can classify."""

    def set_classes(self, sorted_codes: Ints, weights: Floats) -> None:
        """Set the class codes in the sorted order of their labels, and the weight of each code."""

    def clear_classes(self, codes: Sequence[int]) -> None:
        """Reset the state of the removed classes `codes`, so that other labels can reuse the codes."""

    def predict_from_values(self, values: Matrix, with_probabilities: bool) -> tuple[Ints, Matrix]:
        """Return each row's class code, and its scores or probabilities, from the decision `values`."""


BackendFactory = Callable[[Mapping[str, Any], ColumnNames, Transaction], Backend]  # Takes the model's params.


class SingleEngineBackend(Engine, ClassifierBackend):
    """The backend of a model that is one SVM. The engine recomputes its own estimates after an erasure."""

    needs_rebuild = False
    encoding_policy = EncodingPolicy()
    _relabelled_fraction = 0.0  # How much of a classifier's calibration rests on replaced labels.

    @property
    def engines(self) -> Collection[Engine]:
        return (self,)

    @property
    def full_window_engine(self) -> Engine:
        return self

    best_member = full_window_engine

    def load_state(
        self, snapshots: list[Snapshot], tuning_state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        (snapshot,) = snapshots
        self._relabelled_fraction = float(tuning_state["relabelled_fraction"])
        self.restore_snapshot(snapshot, previous_settings)

    def get_committed_snapshots(self) -> list[Snapshot]:
        return [self.get_committed_snapshot()]

    def get_committed_tuning_state(self, old_codes: Ints) -> dict[str, Any]:
        fraction = self.transaction.get_savepoint(SingleEngineBackend, self._relabelled_fraction)
        return {"relabelled_fraction": fraction}

    def rebuild_state(self) -> None:
        self.refresh_and_flush()

    def forget_samples(self, arrivals: Sequence[int]) -> None:
        self._set_relabelled_fraction(0.0)  # An erasure discards the calibration.
        super().forget_samples(arrivals)

    def relabel_samples(self, arrivals: Sequence[int], target: float) -> None:
        if self.settings.is_classifier:
            self.solve_if_due()  # A later solve would commit the fraction without the new labels.
            fraction = self._relabelled_fraction + estimate_label_influence(
                self.solution, arrivals, target, is_classifier=True
            )
            if fraction > _MAX_RELABELLED_FRACTION:
                self.discard_calibration()
                fraction = 0.0
            self._set_relabelled_fraction(fraction)
        super().relabel_samples(arrivals, target)

    def _set_relabelled_fraction(self, fraction: float) -> None:
        """Set the relabelled fraction, with a savepoint for the previous one."""
        if fraction != self._relabelled_fraction:
            self.transaction.create_savepoint(SingleEngineBackend, lambda: self._relabelled_fraction)
            self._relabelled_fraction = fraction


class BackgroundRefit(NamedTuple):
    """An engine that is trained under new kernel estimates, and then replaces a member.

    It copies a limited number of samples in each update, which bounds the latency of the update.
    """

    engine: Engine

    @classmethod
    def start(
        cls, source: Engine, settings: Settings, scaling: Scaling, metric: LearnedMetric, gamma: float
    ) -> BackgroundRefit:
        """Create an empty engine with the given estimates, in the transaction of `source`."""
        engine = source.create_background_model(settings, scaling, metric, gamma)
        engine.join_transaction(source.transaction)
        return cls(engine)

    @classmethod
    def from_snapshot(cls, source: Engine, settings: Settings, snapshot: Snapshot) -> BackgroundRefit:
        """Resume the refit that `snapshot` stores, in the transaction of `source`."""
        engine = source.clone_empty(settings, snapshot)
        engine.join_transaction(source.transaction)
        return cls(engine)

    def sync_next_samples(self, source: Engine, max_samples: int) -> bool:
        """Copy up to `max_samples` more samples of `source` and solve. Return whether none is missing."""
        return self.engine.sync_samples(source, max_samples)

    def sync_all_samples(self, source: Engine) -> None:
        """Copy all remaining samples of `source` and solve, reporting progress as `source` does."""
        self.engine.call_with_progress(
            source.progress_callback, lambda: self.sync_next_samples(source, source.solution.n_held)
        )


class SelfTuningBackend[State](Backend):
    """The base of backends that have several engines and replace them while the stream runs.

    It implements savepoints, loading and erasure. An erasure removes samples only from the engine that holds
    every sample, and marks it stale. All other state may depend on the erased samples, so it is neither saved
    nor used until `rebuild_state` has computed it again from the remaining ones.

    `State` is the type of an immutable copy of everything but the engines.
    """

    def __init__(self, settings: Settings, column_names: ColumnNames, transaction: Transaction) -> None:
        self.settings = settings
        self.needs_rebuild = False
        self._column_names = column_names
        self._transaction = transaction

    @abstractmethod
    def _capture_state(self) -> tuple[Collection[Engine], State]:
        """Return the current engines, starting with the one that holds every sample, and the other state."""

    @abstractmethod
    def _strip_stale_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` without the estimates that may depend on an erased sample."""

    @abstractmethod
    def _load_samples(self, snapshot: Snapshot, previous_settings: Settings | None) -> None:
        """Load only the samples of `snapshot`, without fitting a model."""

    @abstractmethod
    def _load_state(
        self, snapshots: list[Snapshot], state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        """Load all engines and the other state. No snapshot is stale."""

    @abstractmethod
    def _rebuild_from_samples(self) -> None:
        """Compute all state from the held samples alone."""

    def _create_savepoint(self) -> None:
        """Save the current state for a rollback, unless this transaction has already done so."""
        self._transaction.create_savepoint(SelfTuningBackend, self._capture_state)

    def _get_committed_state(self) -> tuple[Collection[Engine], State]:
        """Return the result of `_capture_state` as of the last commit."""
        return self._transaction.get_savepoint(SelfTuningBackend, None) or self._capture_state()

    def _restore_engine(
        self, snapshot: Snapshot, settings: Settings, previous_settings: Settings | None = None
    ) -> Engine:
        """Create an engine in this backend's transaction, and load it with `Engine.restore_snapshot`."""
        engine = self.full_window_engine.clone_empty(settings)
        engine.restore_snapshot(snapshot, previous_settings)
        engine.join_transaction(self._transaction)
        return engine

    def load_state(
        self, snapshots: list[Snapshot], tuning_state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        if snapshots[0].has_stale_estimates:
            self._load_samples(snapshots[0], previous_settings)
            self.needs_rebuild = True
        else:
            self._load_state(snapshots, tuning_state, previous_settings)

    def get_committed_snapshots(self) -> list[Snapshot]:
        (full_window_engine, *other_engines), _ = self._get_committed_state()
        snapshot = full_window_engine.get_committed_snapshot()
        if snapshot.has_stale_estimates:
            return [self._strip_stale_snapshot(snapshot)]
        return [snapshot, *(engine.get_committed_snapshot() for engine in other_engines)]

    def forget_samples(self, arrivals: Sequence[int]) -> None:
        self.full_window_engine.forget_samples(arrivals)
        self.needs_rebuild = True

    def rebuild_state(self) -> None:
        self._rebuild_from_samples()
        self.needs_rebuild = False
