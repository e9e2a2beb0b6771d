"""The members of the self-tuning classifier and regressor. `online.py` and `backend.py` add the learning.

The primary member has a learned metric, and is always active. Once its window is full or is shortened, a
storage-only engine holds every sample, and the partition member learns from them all. The short-window
members have the Euclidean metric, and follow streams that drift. Any member but the primary one is
deactivated if its weight gets too small, and retried later. A classifier also has an additive member, from
its first tuning on.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np

from streamsvm.core import (
    Certificate,
    ColumnNames,
    Engine,
    EnsembleStatistics,
    Floats,
    Ints,
    Matrix,
    PendingPredictionCache,
    PredictionBuffers,
    Settings,
    Snapshot,
    SparseRows,
    Transaction,
    WeightedEnsemble,
    combine_certificates,
)
from streamsvm.models.auto.additive_member import AdditiveMember
from streamsvm.models.auto.config import EnsembleConfig
from streamsvm.models.auto.maintenance import (
    can_fill_window,
)
from streamsvm.models.auto.metric_learning import MetricLearner
from streamsvm.models.auto.partition.forest import ForestContext
from streamsvm.models.auto.partition.member import PartitionMember, load_memos
from streamsvm.models.auto.partition.memo import ForestMemo
from streamsvm.models.auto.schedule import (
    FULL_RBF,
    SUBSAMPLED,
    EnsembleSchedule,
    create_initial_statistics,
)
from streamsvm.models.auto.tuning import TuningRun
from streamsvm.models.parameters import is_default_window
from streamsvm.models.state.backend import ClassifierBackend, SelfTuningBackend
from streamsvm.models.state.encoding import EncodingPolicy
from streamsvm.models.state.relabelling import estimate_label_influence
from streamsvm.preprocessing.columns import ColumnTable


class EnsembleState(NamedTuple):
    """The state of an ensemble that a savepoint holds, apart from the engines."""

    schedule: EnsembleSchedule
    statistics: EnsembleStatistics
    metric_learner: MetricLearner | None
    tuning: TuningRun | None
    pending_predictions: PendingPredictionCache
    partition: PartitionMember | None  # It is a cache, so its later changes need no rollback.


class EnsembleMembers(SelfTuningBackend[EnsembleState], ClassifierBackend):
    """The members of a weighted ensemble of SVMs: their state, its storage, and prediction.

    Only this class and its subclasses assign its state. Each public method creates the savepoint that its
    changes need.

    Parameters
    ----------
    settings
        The settings that all members share.
    metric
        The code of the metric by which the members are weighted.
    names
        The model's columns.
    transaction
        The model's transaction.
    config
        The tuning values.
    """

    encoding_policy = EncodingPolicy(infers_required_names=True, infers_indicator_names=True)

    def __init__(
        self,
        settings: Settings,
        metric: int,
        names: ColumnNames,
        transaction: Transaction,
        config: EnsembleConfig,
    ) -> None:
        super().__init__(settings, names, transaction)
        self._config = config
        self._check_interval = config.members.check_interval  # It is read for every row.
        self.window_headroom = config.partition.window_headroom * config.has_partition
        self._pending_predictions = PendingPredictionCache(names, transaction, config.members.n_members)
        self._reset_state(metric)

    def _reset_state(self, metric: int) -> None:
        """Start with an empty, untuned primary member."""
        self._schedule = EnsembleSchedule.create_initial(self._config)
        self._metric_learner: MetricLearner | None = None  # The learner of the primary member's metric.
        self._tuning: TuningRun | None = None  # The tuning in progress.
        self._partition: PartitionMember | None = None  # It exists with the store, even while it is inactive.
        primary = Engine(
            self._schedule.build_member_settings(0, self.settings, self._config),
            self._column_names,
            self._transaction,
        )
        self.ensemble = WeightedEnsemble(
            metric, {0: primary}, create_initial_statistics(self._config), self._config.max_decision_values
        )

    @property
    def engines(self) -> Collection[Engine]:
        return self.ensemble.engines + ([self._tuning.refit.engine] if self._tuning else [])

    @property
    def full_window_engine(self) -> Engine:
        return self.ensemble.engines[0]

    @property
    def best_member(self) -> Engine:
        weights = self.ensemble.weights
        return self.ensemble.members[max(self.ensemble.members, key=weights.__getitem__)]

    @property
    def _primary_member(self) -> Engine:
        return self.ensemble.members[0]

    @property
    def additive_member(self) -> AdditiveMember | None:
        """The additive member, if there is one."""
        return cast("AdditiveMember | None", self.ensemble.additive)

    # Saving and loading.

    def _capture_state(self) -> tuple[Collection[Engine], EnsembleState]:
        statistics = self.ensemble.copy_statistics()
        return self.engines, EnsembleState(
            self._schedule,
            statistics,
            self._metric_learner,
            self._tuning,
            self._pending_predictions,
            self._partition,
        )

    def _strip_stale_snapshot(self, snapshot: Snapshot) -> Snapshot:
        return snapshot.clear_estimates()

    def get_committed_tuning_state(self, old_codes: Ints) -> dict[str, Any]:
        is_classifier = self.settings.is_classifier
        record_size = len(self.ensemble.prediction_record.buffer)
        _, committed = self._get_committed_state()
        predictions = committed.pending_predictions.to_state(
            record_size, old_codes if is_classifier else None
        )
        statistics = (
            committed.statistics.renumber_classes(old_codes) if is_classifier else committed.statistics
        )
        state = committed.schedule.to_state() | statistics.to_state()
        if committed.metric_learner is not None:
            state |= committed.metric_learner.to_state("learned_")
        if committed.tuning is not None:
            state |= committed.tuning.to_state()
        return state | predictions

    def load_state(
        self, snapshots: list[Snapshot], tuning_state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        # These counts, and the partition's results, are the only parts of a stale state that a rebuild uses.
        stored = EnsembleSchedule.from_state(tuning_state)
        self._schedule = self._schedule._replace(
            primary_window=stored.primary_window,
            shuffle_end_arrival=stored.shuffle_end_arrival,
            batch_end_arrival=stored.batch_end_arrival,
        )
        super().load_state(snapshots, tuning_state, previous_settings)
        if self.needs_rebuild:
            self._create_partition(self._load_memos(tuning_state, previous_settings))

    def _load_memos(
        self, state: dict[str, Any], previous_settings: Settings | None
    ) -> tuple[ForestMemo, ForestMemo]:
        """Return the partition member's stored results. Solutions to a looser `tol` become warm starts."""
        memos = load_memos(state, len(self._column_names.parent_column))
        if previous_settings is not None and self.settings.tol < previous_settings.tol:
            for memo in memos:
                memo.mark_solutions_outdated()
        return memos

    def get_committed_cache(self, new_columns: Ints) -> dict[str, Any]:
        partition = self._get_committed_state()[1].partition
        return {} if partition is None else partition.to_state(new_columns)

    def reuse_caches(self, source: Self, new_codes: Ints) -> None:
        if self._partition is not None and source._partition is not None:
            self._partition.memos[0].reuse_svms(source._partition.memos[0], new_codes)

    def _create_partition(self, memos: tuple[ForestMemo, ForestMemo] | None = None) -> PartitionMember | None:
        """Create the partition member of the current samples, from `memos` or else from its own results."""
        memos = memos or (self._partition.memos if self._partition else (ForestMemo(), ForestMemo()))
        context = ForestContext(
            self.full_window_engine, cast("ColumnTable", self._column_names), self.settings, self._config
        )
        if self._config.has_partition:
            self._partition = PartitionMember(context, self._schedule.shuffle_end_arrival, memos)
        return self._partition

    def _load_samples(self, snapshot: Snapshot, previous_settings: Settings | None) -> None:
        """Load the samples into a storage-only engine, which is the primary member until the next fit."""
        self._replace_primary_member(self._restore_store(snapshot.strip_to_samples(), previous_settings))

    def _restore_store(self, snapshot: Snapshot, previous_settings: Settings | None) -> Engine:
        """Create a storage-only engine from `snapshot`."""
        settings = self._schedule.build_storage_settings(self.settings, self._config)
        return self._restore_engine(
            snapshot,
            settings,
            previous_settings and self._schedule.build_storage_settings(previous_settings, self._config),
        )

    def _load_state(
        self, snapshots: list[Snapshot], state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        schedule = EnsembleSchedule.from_state(state)
        has_shrunk = previous_settings is not None and (self.settings.window or math.inf) < (
            previous_settings.window or math.inf
        )
        if has_shrunk and schedule.primary_kind != FULL_RBF:
            self._load_samples(snapshots[0], previous_settings)
            self.forget_samples(())  # The state stays stale until it has been fitted again.
            return
        if previous_settings is not None and not is_default_window(self.settings.window):
            schedule = schedule._replace(window_limit=None)
        self._schedule = schedule
        statistics = EnsembleStatistics.from_state(state, self._config.members.n_members)
        remaining = iter(snapshots)
        store = (
            self._restore_store(next(remaining), previous_settings)
            if schedule.primary_kind == SUBSAMPLED
            else None
        )
        members = {}
        for index in np.flatnonzero(statistics.losses[:-1] < math.inf).tolist():
            settings = schedule.build_member_settings(index, self.settings, self._config)
            previous_member_settings = previous_settings and schedule.build_member_settings(
                index, previous_settings, self._config
            )
            members[index] = self._restore_engine(next(remaining), settings, previous_member_settings)
        has_rare_class = schedule.hyperparameters.has_rare_class
        self.ensemble = WeightedEnsemble(
            self.ensemble.scoring_metric,
            members,
            statistics,
            self._config.max_decision_values,
            has_rare_class,
            store,
        )
        if store is not None and (
            partition := self._create_partition(self._load_memos(state, previous_settings))
        ):
            self.ensemble.set_partition(partition if statistics.losses[-1] < math.inf else None)
        self._create_additive_member()
        self._metric_learner = MetricLearner.from_state(
            state, "learned_", self._primary_member.solution.metric, self._config.metric_learning
        )
        if TuningRun.is_stored(state) and previous_settings is None:
            shared = schedule.build_primary_base_settings(self.settings, self._config)
            self._tuning = TuningRun.from_state(
                state, self._primary_member, shared, next(remaining), self._config
            )
        elif TuningRun.is_stored(state):  # A tuning that started under other parameters is restarted.
            self._schedule = schedule._replace(next_tuning_time=statistics.n_learned)
        self._pending_predictions = PendingPredictionCache.from_state(
            state,
            self._column_names,
            self._transaction,
            self._config.members.n_members,
            len(self.ensemble.prediction_record.buffer),
        )

    # Operations on every engine.

    def set_classes(self, sorted_codes: Ints, weights: Floats) -> None:
        for engine in self.engines:
            engine.set_classes(sorted_codes, weights)
        self.ensemble.resize_class_arrays()
        self.ensemble.refresh_thresholds()

    def clear_classes(self, codes: Sequence[int]) -> None:
        self.ensemble.clear_classes(codes)

    def get_window_limit(self) -> int | None:
        return self._schedule.window_limit

    def set_window(self, size: int) -> None:
        self._create_savepoint()
        self.settings = dataclasses.replace(self.settings, window=size)
        self._schedule = self._schedule._replace(window_limit=None)
        primary_window = (
            self._schedule.build_primary_base_settings(self.settings, self._config).window or size
        )
        for engine in (self._primary_member, *([self._tuning.refit.engine] if self._tuning else [])):
            engine.set_window(primary_window)
        if self.ensemble.storage_engine is not None:
            self.ensemble.storage_engine.set_window(size)

    def refresh_and_flush(self) -> None:
        super().refresh_and_flush()
        if self._partition is not None:
            self._partition.flush()

    def compute_certificate(self) -> Certificate:
        certificates = [super().compute_certificate()]
        if self._partition is not None and self.ensemble.partition is not None:
            certificates.append(self._partition.compute_certificate())
        if self.additive_member is not None:
            certificates.append(self.additive_member.compute_certificate())
        return combine_certificates(certificates)

    def list_partition_columns(self) -> Ints:
        if self._partition is None or self.ensemble.partition is None:
            return super().list_partition_columns()
        return self._partition.memos[0].list_columns()

    def compute_memory_usage(self) -> int:
        members = (self._partition, self.additive_member)
        return super().compute_memory_usage() + sum(member.count_bytes() for member in members if member)

    def relabel_samples(self, arrivals: Sequence[int], target: float) -> None:
        """Relabel the samples in every engine or, after many corrections, refit the model at its next use."""
        self._transaction.make_compound()
        self._create_savepoint()
        fraction = self._schedule.relabelled_fraction + estimate_label_influence(
            self.full_window_engine.solution, arrivals, target, self.settings.is_classifier
        )
        self._schedule = self._schedule._replace(relabelled_fraction=fraction)
        should_rebuild = self.needs_rebuild or fraction > self._config.max_relabelled_fraction
        if should_rebuild and not self._primary_member.settings.is_storage_only:
            self._deactivate_other_members()
            self._tuning = None
            self._load_samples(self.full_window_engine.take_snapshot(), None)
        for engine in self.engines:
            engine.relabel_samples(arrivals, target)
        self._create_additive_member()
        if should_rebuild:
            self.forget_samples(())
        elif self._partition is not None:
            is_active = self.ensemble.partition is not None
            partition = self._create_partition()
            self.ensemble.set_partition(partition if is_active else None)

    def skip_arrivals(self, count: int) -> None:
        """Count `count` rows as arrivals without learning them."""
        self._transaction.make_compound()
        for engine in self.ensemble.engines:
            engine.save_full_state()
        self._set_next_arrival(self.full_window_engine.solution.n_arrivals + count)

    def _set_next_arrival(self, arrival: int) -> None:
        """Set the arrival number that the next row gets in every engine of the ensemble."""
        for engine in self.ensemble.engines:
            engine.set_next_arrival(arrival)

    # Predicting.

    def predict_row(self, rows: SparseRows, with_probabilities: bool = False) -> int:
        """Predict the single row of `rows`, and cache the prediction in case its label is delayed."""
        ensemble = self.ensemble
        outcome = ensemble.predict_row(rows, with_probabilities)
        if ensemble.n_learned:
            cache = self._pending_predictions
            cache.store_record(cache.compute_key(rows), ensemble.prediction_record.buffer)
        return outcome

    @property
    def last_prediction(self) -> PredictionBuffers:
        return self.ensemble.last_prediction

    def compute_decision_values(self, rows: SparseRows, for_votes: bool = False) -> Matrix:
        return self.ensemble.compute_decision_values(rows)

    def serve_queries(self, rows: SparseRows, for_votes: bool = False) -> Matrix:
        """Return the decision values of `rows`, and cache the predictions unless the batch is large."""
        if rows.n_rows > self._config.max_cached_batch_size or not self.ensemble.n_learned:
            return self.ensemble.compute_decision_values(rows)
        values, records = self.ensemble.compute_values_and_records(rows)
        cache = self._pending_predictions
        for index, record in enumerate(records):
            cache.store_record(cache.compute_key(rows, index), record)
        return values

    def predict_from_values(self, values: Matrix, with_probabilities: bool) -> tuple[Ints, Matrix]:
        return self.ensemble.predict_from_values(values, with_probabilities)

    def forget_queries(self) -> None:
        self._pending_predictions.clear()
        if self._partition is not None:
            self._partition.forget_queries()

    def compute_held_out_residuals(self, max_samples: int) -> Floats | None:
        """Return those of the partition member for random samples, if it has the most weight."""
        if self._partition is None or self.ensemble.weights[-1] < max(self.ensemble.weights):
            return None
        arrivals, targets, _ = self.full_window_engine.solution.get_held_metadata()
        count = min(max_samples, len(arrivals) // self._config.batch.n_holdout_folds)
        indices = np.random.default_rng(0).permutation(len(arrivals))[:count]
        values = self._partition.compute_held_out_values(arrivals[indices])
        return None if values is None else values[:, 0] - targets[indices]

    # Adding and removing members.

    def create_store(self, samples: Snapshot) -> Engine:
        """Return a storage-only engine with `samples` and this model's settings, in a new transaction."""
        return self.full_window_engine.clone_empty(
            self._schedule.build_storage_settings(self.settings, self._config), samples.strip_to_samples()
        )

    def _needs_store(self, n_samples: int) -> bool:
        """Return whether a model of `n_samples` samples keeps them in a storage-only engine."""
        return n_samples >= self._config.primary_window < (self.settings.window or math.inf)

    def _attach_store(self, store: Engine) -> None:
        """Make `store` the engine that holds every sample, and schedule the partition member's activation."""
        store.join_transaction(self._transaction)
        self.ensemble.set_storage_engine(store)
        self._schedule = self._schedule._replace(primary_kind=SUBSAMPLED).schedule_activation(
            self._config.members.partition_index,
            self.ensemble.n_learned + self._config.partition.preparation_rows,
        )
        self._create_partition()
        self._update_additive_sample_count()

    def _update_common_weight(self) -> None:
        """Record whether all samples of the primary member have the same weight."""
        weights = np.unique(self._primary_member.solution.get_held_metadata()[2])
        self.ensemble.set_common_weight(weights.item() if len(weights) == 1 else 0.0)

    def _update_additive_sample_count(self) -> None:
        """Let the additive member draw its samples from all that are now held."""
        if (parameters := self._schedule.additive) is not None:
            n_stored = self.full_window_engine.solution.n_held
            self._schedule = self._schedule._replace(additive=parameters._replace(n_stored=n_stored))
        self._create_additive_member()

    def _create_additive_member(self) -> None:
        """Create the additive member for the current engines, or remove it if it has no tuned features."""
        parameters, primary, config = self._schedule.additive, self._primary_member, self._config.additive
        self.ensemble.set_additive_member(
            AdditiveMember(self.full_window_engine, primary, self._column_names, parameters, config)
            if parameters and config and len(primary.solution.metric.warped_columns)
            else None
        )

    def _replace_primary_member(self, engine: Engine, store: Engine | None = None) -> None:
        """Make `engine` the primary member, and `store` the storage-only engine."""
        engine.join_transaction(self._transaction)
        if engine.settings.balanced != self._primary_member.settings.balanced:
            # Balancing shifts the decision values, so the cached ones would miscalibrate the new member.
            self._pending_predictions = self._pending_predictions.create_empty()
        self.ensemble.replace_primary_member(
            engine,
            store,
            self._schedule.hyperparameters.has_rare_class,
            self._config.members.min_inherited_relative_weight,
        )
        self._create_additive_member()

    def _activate_member(self, index: int, relative_weight: float) -> None:
        """Fit member `index` on the newest samples and add it, if they can fill its window."""
        if self._config.members.short_windows[index - 1] in self._config.members.retired_windows:
            return
        settings = self._schedule.build_member_settings(index, self.settings, self._config)
        window = settings.window or 0
        if not can_fill_window(self.ensemble, self._schedule, window, self._config):
            return
        engine = self.full_window_engine.clone_empty(
            settings, self.full_window_engine.take_recent_snapshot(window).strip_to_samples()
        )
        engine.force_estimate_refresh()
        self._schedule = self._schedule.record_activation(index, self.ensemble.n_learned)
        self.ensemble.activate_member(index, engine, relative_weight)

    def _deactivate_member(self, index: int) -> None:
        """Remove member `index`, and schedule its retry."""
        self._schedule = self._schedule.schedule_retry(index, self.ensemble.n_learned, self._config)
        self.ensemble.deactivate_member(index)

    def _deactivate_short_window_members(self) -> None:
        """Deactivate every member except the primary and the partition member."""
        for index in list(self.ensemble.members)[1:]:
            self._deactivate_member(index)

    def _deactivate_other_members(self) -> None:
        """Deactivate every member except the primary one."""
        self._deactivate_short_window_members()
        self.ensemble.deactivate_member(self._config.members.partition_index)
