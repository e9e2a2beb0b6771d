"""Learning one row, and the maintenance of the ensemble between two rows."""

import math

from streamsvm.core import (
    WEIGHT,
    IllConditionedError,
    SparseRows,
)
from streamsvm.models.auto.additive_member import AdditiveParameters
from streamsvm.models.auto.batch_rules import (
    select_primary_samples,
)
from streamsvm.models.auto.maintenance import (
    compute_margin_window,
    compute_window_limit,
    count_tuning_steps,
    detect_drift,
    detect_rare_class,
    estimate_target_scale,
    has_target_scale_changed,
    has_tuning_error_changed,
    limit_retry_weight,
    select_persistence_weight,
    should_reduce_primary_window,
)
from streamsvm.models.auto.members import EnsembleMembers
from streamsvm.models.auto.partition.member import PartitionMember
from streamsvm.models.auto.schedule import (
    FULL_RBF,
    LINEAR,
    EnsembleSchedule,
    Hyperparameters,
)
from streamsvm.models.auto.tuning import TuningRun


class OnlineEnsemble(EnsembleMembers):
    """An ensemble that tunes its hyperparameters and selects its members while it learns row by row."""

    def learn_rows(self, rows: SparseRows, is_replay: bool = False) -> None:
        """Learn the single row of `rows`, update the member weights, and run the maintenance if it is due.

        If `is_replay`, the row ends a batch fit, and the primary member keeps its window. A reduction raises
        its error as drift does, so the fitted model would include short-window members that are untested.
        """
        ensemble = self.ensemble
        if ensemble.storage_engine is None and ensemble.n_learned >= self._config.primary_window:
            self._create_store_if_due()
        weight = rows.metadata.item(WEIGHT)
        if ensemble.common_weight and weight not in (ensemble.common_weight, 0.0):
            self._create_savepoint()
            ensemble.set_common_weight(0.0)
        was_compound = self._transaction.is_compound
        ensemble.prepare_update(rows)
        cache = self._pending_predictions
        cache.restore_record(cache.compute_key(rows), ensemble.prediction_record.buffer)
        n_learned = ensemble.n_learned + 1  # Including this row.
        is_check_due = n_learned < self._check_interval or n_learned % self._check_interval == 0
        expired_arrivals = ensemble.storage_engine and self._find_expired_primary_samples()
        if (is_check_due or expired_arrivals or self._tuning is not None) and weight > 0:
            self._create_savepoint()
            ensemble.score_members(rows)
            if expired_arrivals:
                self._finish_current_row()
                self._primary_member.evict_samples(expired_arrivals)
            self._run_maintenance(n_learned, is_replay)
            ensemble.finish_update(should_commit=not was_compound)
        else:
            if was_compound:  # The statistics then change before the commit, and not with it.
                self._create_savepoint()
            ensemble.score_and_finish_update(rows)
        if self._partition is not None:
            self._update_partition(self._partition, n_learned)

    def _create_store_if_due(self) -> None:
        """Create the storage-only engine, if the primary member is full and the window is not."""
        if self._schedule.primary_kind == FULL_RBF and self._needs_store(
            self._primary_member.solution.n_held
        ):
            self._create_savepoint()
            self._copy_samples_to_store()

    def _copy_samples_to_store(self) -> None:
        """Attach a storage-only engine with the primary member's samples."""
        primary = self._primary_member
        self._schedule = self._schedule._replace(
            window_limit=compute_window_limit(primary.solution, self.settings, self._config)
        )
        store = self.create_store(primary.take_snapshot())
        store.flush()
        self._attach_store(store)

    def _find_expired_primary_samples(self) -> list[int]:
        """Return the samples that the store is evicting and the primary member is not, such as rare ones."""
        arrivals = self.full_window_engine.solution.list_removed_arrivals()
        return arrivals and self._primary_member.solution.filter_held_arrivals(arrivals)

    def _update_partition(self, partition: PartitionMember, n_learned: int) -> None:
        """Update the leaves of the row that has just been learned, or prepare the member's activation."""
        if self.ensemble.partition is not None:
            partition.learn_new_samples()
        elif n_learned < self._schedule.retry_times[-1] - self._config.partition.preparation_rows:
            return
        partition.run_next_step()

    def _run_maintenance(self, n_learned: int, is_replay: bool) -> None:
        """Retune and change members, after they have prepared the current row and been scored on it."""
        scale_check_interval = self._config.target_scale.check_interval
        if n_learned <= scale_check_interval or n_learned % scale_check_interval == 0:
            self._update_target_scale(n_learned)
        if self._tuning is not None:
            self._continue_tuning(self._tuning)
        elif self._schedule.primary_kind != LINEAR:
            self._start_tuning_if_due(n_learned)
        if n_learned % self._check_interval == 0:
            self._update_members(n_learned, is_replay)
        if n_learned % self._config.margin_budget.check_interval == 0 and not is_replay:
            self._update_margin_window()
        if self._partition is not None and n_learned % self._config.partition.window_check_interval == 0:
            store = self.full_window_engine
            self._schedule = self._schedule._replace(
                window_limit=compute_window_limit(store.solution, self.settings, self._config)
            )
            store.set_settings(self._schedule.build_storage_settings(self.settings, self._config))

    def _finish_current_row(self) -> None:
        """Finish the prepared update, so that a member can make another one in this transaction."""
        self._transaction.make_compound()
        self.ensemble.finish_member_updates()

    def _update_target_scale(self, n_learned: int) -> None:
        """Rescale C and epsilon, and schedule a tuning, if the scale of the targets has changed."""
        target_scale = estimate_target_scale(self.ensemble, self._config)
        self.ensemble.limit_mean_error(self._config.target_scale.max_mean_error * target_scale)
        if not has_target_scale_changed(self._schedule, target_scale, self._config):
            return
        self._finish_current_row()
        schedule = self._schedule._replace(
            target_scale=target_scale, next_tuning_time=max(n_learned, self._config.tuning.min_samples)
        )
        if schedule.primary_kind != LINEAR and not self._primary_member.solution.metric.is_learned:
            schedule = schedule._replace(
                hyperparameters=Hyperparameters.create_default(target_scale, self._config)
            )
        self._schedule = schedule
        for index, engine in self.ensemble.members.items():
            settings = schedule.build_member_settings(index, self.settings, self._config)
            if settings != engine.settings:
                engine.update_hyperparameters(settings)

    def _start_tuning_if_due(self, n_learned: int) -> None:
        """Start a tuning if one is scheduled, or if a class has become rare or stopped being rare."""
        schedule = self._schedule
        hyperparameters = schedule.hyperparameters._replace(
            has_rare_class=detect_rare_class(self.ensemble, schedule, self._config)
        )
        if n_learned < schedule.next_tuning_time and hyperparameters == schedule.hyperparameters:
            return
        self._finish_current_row()
        primary = self._primary_member
        n_samples = primary.solution.n_held
        learner = self._metric_learner
        n_steps = count_tuning_steps(
            self.settings.is_classifier, learner is not None, n_samples, self._config
        )
        shared = schedule.build_primary_base_settings(self.settings, self._config)
        self._tuning = TuningRun.start(
            primary, self._column_names, shared, hyperparameters, learner, n_steps, self._config
        )
        self._schedule = schedule.schedule_next_tuning(n_learned, n_samples, self._config)

    def _continue_tuning(self, tuning: TuningRun) -> None:
        """Take a few steps of metric learning or, after the last one, train the background model further."""
        if tuning.n_remaining_steps:
            pool = tuning.draw_pool(self._primary_member, self._column_names)
            self._tuning = tuning.run_steps(self._primary_member, pool, self._config.tuning.steps_per_update)
            return
        self._finish_current_row()
        max_samples = self._config.tuning.synced_samples_per_update
        try:
            if tuning.refit.sync_next_samples(self._primary_member, max_samples):
                self._finish_tuning(tuning)
        except IllConditionedError:  # The tuned C is too large, which is no reason to reject the current row.
            self._tuning = None

    def _finish_tuning(self, tuning: TuningRun) -> None:
        """Replace the primary member with the background model of `tuning`, which has all the samples."""
        self._schedule = self._schedule._replace(hyperparameters=tuning.hyperparameters)
        n_learned = self.ensemble.n_learned
        if has_tuning_error_changed(self._metric_learner, tuning.metric_learner, n_learned, self._config):
            # Other features may matter now, and a warm start cannot recover weights that are near 0.
            self._metric_learner = None
            self._schedule = self._schedule.schedule_tuning_after_drift(
                n_learned, self._primary_member.solution.n_held, self._config
            )
        else:
            self._metric_learner = tuning.metric_learner
        self._tuning = None
        store = self.ensemble.storage_engine
        self._replace_primary_member(tuning.refit.engine, store)
        if store is not None:
            store.set_settings(self._schedule.build_storage_settings(self.settings, self._config))
        self._update_common_weight()
        if self.settings.is_classifier and self._config.additive is not None:
            parameters = AdditiveParameters.tune(
                self._primary_member, self._column_names, self._config.additive
            )
            self._schedule = self._schedule._replace(additive=parameters)
            self._update_additive_sample_count()
        if tuning.hyperparameters.has_rare_class:
            self._deactivate_short_window_members()

    def _update_members(self, n_learned: int, is_replay: bool) -> None:
        """Deactivate members with negligible weight, and retry inactive ones when due or after drift."""
        ensemble = self.ensemble
        has_drifted = detect_drift(ensemble, self._config)
        if has_drifted:
            self._schedule = self._schedule.schedule_tuning_after_drift(
                n_learned, self._primary_member.solution.n_held, self._config
            )
        if self._partition is not None:
            self._update_partition_activity(self._partition, n_learned)
            if not is_replay:
                self._update_primary_window()
        max_weight = limit_retry_weight(ensemble, self._schedule, has_drifted, self._config)
        for index, retry_at in enumerate(self._schedule.retry_times[:-1], 1):
            if index in ensemble.members:
                weights = ensemble.weights
                if weights[index] < self._config.members.min_relative_weight * max(weights):
                    self._deactivate_member(index)
            elif index == self._config.members.persistence_index:
                relative_weight = select_persistence_weight(ensemble, self._schedule, self._config)
                if relative_weight is not None:
                    self._activate_member(index, min(relative_weight, max_weight))
            elif has_drifted or n_learned >= retry_at:
                self._activate_member(index, min(self._config.members.initial_relative_weight, max_weight))

    def _update_partition_activity(self, partition: PartitionMember, n_learned: int) -> None:
        """Deactivate the partition member if its weight is negligible, or activate it if a retry is due."""
        index = self._config.members.partition_index
        if self.ensemble.partition is not None:
            weights = self.ensemble.weights
            if (
                weights[index] < self._config.members.min_relative_weight * max(weights)
                or not partition.is_available()
            ):
                self._deactivate_member(index)
        elif n_learned >= self._schedule.retry_times[-1]:
            self._schedule = self._schedule.record_activation(index, n_learned)
            if partition.is_available():
                self.ensemble.activate_partition(partition, self._config.partition.initial_relative_weight)
            else:
                self._deactivate_member(index)

    def _update_primary_window(self) -> None:
        """Reduce the primary member's window while the trees are far ahead, and restore it afterwards."""
        is_reduced = should_reduce_primary_window(self.ensemble, self._schedule, self._config)
        if is_reduced != self._schedule.is_primary_reduced and self._tuning is None:
            self._resize_primary_window(self._schedule._replace(is_primary_reduced=is_reduced))

    def _update_margin_window(self) -> None:
        """Limit the primary member's window while its margin set costs more than its weight justifies."""
        schedule = self._schedule
        allows_store = self._config.primary_window < (self.settings.window or math.inf)
        if allows_store and schedule.primary_kind != LINEAR and self._tuning is None:
            window = compute_margin_window(self.ensemble, schedule, self._config)
            if window != schedule.margin_window:
                self._resize_primary_window(schedule._replace(margin_window=window))

    def _resize_primary_window(self, schedule: EnsembleSchedule) -> None:
        """Give the primary member the window of `schedule`, and refit it if it holds too many samples."""
        self._finish_current_row()
        self._schedule = schedule
        if schedule.primary_kind == FULL_RBF:
            self._copy_samples_to_store()
        settings = schedule.build_member_settings(0, self.settings, self._config)
        primary = self._primary_member
        if primary.solution.n_held <= (settings.window or math.inf):
            primary.set_settings(settings)
            return
        # The newest rows of a batch need not be representative, because it may have been sorted.
        is_table = primary.solution.get_held_arrivals()[-(settings.window or 0)] < schedule.batch_end_arrival
        arrivals = select_primary_samples(primary.solution, settings, is_table)
        primary = primary.clone_empty(settings, primary.take_partial_snapshot(arrivals.tolist()))
        primary.flush()
        self._replace_primary_member(primary, self.ensemble.storage_engine)
