"""The backend of the self-tuning classifier and regressor, and its fit of many samples at once."""

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from streamsvm.core import (
    TARGET,
    WEIGHT,
    Engine,
    Floats,
    Matrix,
    ProgressCallback,
    Snapshot,
    SparseRows,
)
from streamsvm.models.auto.additive_member import AdditiveMember
from streamsvm.models.auto.batch_rules import (
    can_limit_primary,
    count_replayed_rows,
    is_batch_sized,
    is_initial_batch,
    is_ordered_table,
    should_enlarge_primary,
    split_primary_samples,
)
from streamsvm.models.auto.linear_member import fit_linear_member, is_linear_model_better, needs_linear_member
from streamsvm.models.auto.maintenance import (
    compute_window_limit,
    detect_rare_class,
)
from streamsvm.models.auto.minibatches import compute_target_scale
from streamsvm.models.auto.online import OnlineEnsemble
from streamsvm.models.auto.schedule import (
    FULL_RBF,
    Hyperparameters,
)
from streamsvm.models.auto.tuning import TuningRun, count_cold_start_steps
from streamsvm.models.auto.validation import HeldOutPredictions, cross_validate, get_held_out_count
from streamsvm.models.state.progress import report_leaf_progress


class EnsembleBackend(OnlineEnsemble):
    """An `OnlineEnsemble` that also tunes and fits at once: on a large batch, and after an erasure."""

    def learn_many(self, rows: SparseRows) -> None:
        """Learn a small batch row by row. Fit a large or sorted one at once, except for any replayed rows."""
        self._transaction.make_compound()
        self._create_savepoint()
        solution = self.full_window_engine.solution
        n_held = solution.n_held
        is_large = is_batch_sized(rows.n_rows, n_held, self._config)
        is_table = False
        if is_large or is_initial_batch(rows.n_rows, n_held, self._config):
            self._schedule = self._schedule._replace(batch_end_arrival=solution.n_arrivals + rows.n_rows)
            is_table = is_ordered_table(rows, self.settings)
        if not (is_large or is_table):
            for index in range(rows.n_rows):
                self.learn_rows(rows.slice_rows(index, index + 1))
            return
        n_replayed = 0 if is_table else count_replayed_rows(self.settings, rows.n_rows, n_held, self._config)
        self._schedule = self._schedule.record_batch(rows.n_rows, solution, self._config)
        self._fit_batch(rows.slice_rows(0, rows.n_rows - n_replayed), is_table)
        start = self.full_window_engine.solution.n_arrivals
        self._replay_rows(
            rows.slice_rows(rows.n_rows - n_replayed, rows.n_rows), range(start, start + n_replayed)
        )
        persistence_index = self._config.members.persistence_index
        if persistence_index in self.ensemble.members:  # It would give all queries one value.
            self._deactivate_member(persistence_index)

    def replace_samples(self, samples: Snapshot) -> None:
        """Discard the held samples and all learned state, and fit on `samples`, in the open transaction."""
        self._transaction.make_compound()
        self._create_savepoint()
        self._reset_state(self.ensemble.scoring_metric)
        self._load_samples(samples, None)
        self.rebuild_state()

    def _rebuild_from_samples(self) -> None:
        """Tune and fit on the held samples as on one batch, and keep their arrival numbers."""
        store = self.full_window_engine
        solution = store.solution
        n_held = solution.n_held
        n_arrivals = solution.n_arrivals
        arrivals = solution.get_held_arrivals()
        rates = solution.estimate_class_rates() if n_held else np.zeros(len(solution.class_counts))
        n_replayed = count_replayed_rows(self.settings, n_held, 0, self._config)
        n_fitted = max(n_held - n_replayed, int(arrivals.searchsorted(self._schedule.shuffle_end_arrival)))
        last_arrivals = arrivals[-self._config.batch.max_replayed_rows :]
        is_table = self._config.ignores_row_order or (
            bool((last_arrivals < self._schedule.batch_end_arrival).any())
            and is_ordered_table(store.take_snapshot().to_rows(), self.settings)
        )
        n_fitted = n_held if is_table else n_fitted
        self._count_batch_arrivals(n_fitted, rates / (rates.sum() or 1.0) * n_fitted, is_table)
        replayed = solution.get_held_rows(arrivals[n_fitted:].tolist())
        if n_fitted < n_held or not store.settings.is_storage_only:
            store = self.create_store(store.take_partial_snapshot(arrivals[:n_fitted].tolist()))
            store.set_next_arrival(arrivals.item(n_fitted) if n_fitted < n_held else n_arrivals)
        self._fit_store(store, is_table)
        self._replay_rows(replayed, arrivals[n_fitted:].tolist())
        self._set_next_arrival(n_arrivals)

    def _replay_rows(self, rows: SparseRows, arrivals: Sequence[int]) -> None:
        """Activate the short-window members, and learn `rows` one by one under the numbers `arrivals`."""
        for index in range(1, self._config.members.persistence_index) if rows.n_rows else ():
            self._activate_member(index, self._config.members.initial_relative_weight)
        for index, arrival in enumerate(arrivals):
            self._set_next_arrival(arrival)
            self.learn_rows(rows.slice_rows(index, index + 1), is_replay=True)

    def _fit_batch(self, rows: SparseRows, is_table: bool) -> None:
        """Tune and fit on the held samples and `rows`, which are sorted or grouped if `is_table`."""
        self._deactivate_other_members()
        self._tuning = None
        solution = self.full_window_engine.solution
        if rows.n_rows > solution.n_held:
            self._schedule = self._schedule._replace(window_limit=None)
        targets = rows.metadata[rows.metadata[:, WEIGHT] > 0, TARGET]
        codes = (targets * self.settings.is_classifier).astype(np.int64)
        class_counts = np.bincount(codes, minlength=len(self.full_window_engine.solution.class_counts))
        self._count_batch_arrivals(len(codes), class_counts.astype(float), is_table)
        store = self.create_store(self.full_window_engine.take_snapshot())
        store.add_unsolved(rows)
        self._fit_store(store, is_table)

    def _count_batch_arrivals(self, n_samples: int, class_counts: Floats, is_table: bool) -> None:
        """Count a batch before it is stored, because a rare class changes which samples are evicted."""
        self.ensemble.count_arrivals(n_samples, class_counts)
        self._update_rare_class(is_table)

    def _update_rare_class(self, is_table: bool) -> bool:
        """Test for a rare class, store the result in the schedule, and return whether it has changed."""
        schedule = self._schedule
        hyperparameters = schedule.hyperparameters._replace(
            has_rare_class=detect_rare_class(self.ensemble, schedule, self._config, is_table)
        )
        self._schedule = schedule._replace(hyperparameters=hyperparameters)
        return hyperparameters != schedule.hyperparameters

    def _fit_store(self, store: Engine, is_table: bool) -> None:
        """Tune and fit new members on the samples of the storage-only engine `store`."""
        # An RBF SVM of all samples is slow to solve, and on a noisy table the other members outweigh it.
        is_limited = can_limit_primary(store.solution, self._schedule, self._config)
        self._schedule = self._schedule._replace(is_primary_limited=is_limited)
        self._fit_members(store, is_table)
        if is_limited and should_enlarge_primary(self.ensemble, self._config):
            self._schedule = self._schedule._replace(is_primary_limited=False)
            self._deactivate_other_members()
            self._fit_members(store, is_table)

    def _fit_members(self, store: Engine, is_table: bool) -> None:
        """Tune and fit on the samples of `store`, with balanced classes if the schedule has a rare class."""
        store.flush()
        n_samples = store.solution.n_held
        target_scale = (
            1.0
            if self.settings.is_classifier
            else compute_target_scale(store.solution.get_held_metadata()[1], self._config)
        )
        has_rare_class = self._schedule.hyperparameters.has_rare_class
        hyperparameters = Hyperparameters.create_default(target_scale, self._config)._replace(
            has_rare_class=has_rare_class
        )
        is_large = n_samples > self._config.max_rbf_samples
        self._schedule = self._schedule._replace(
            hyperparameters=hyperparameters,
            primary_kind=FULL_RBF,
            is_primary_reduced=False,
            margin_window=None,
            additive=None,
            target_scale=target_scale,
            primary_window=self._config.primary_window if is_large else self._schedule.primary_window,
            window_limit=compute_window_limit(store.solution, self.settings, self._config),
        )
        store.set_settings(self._schedule.build_storage_settings(self.settings, self._config))
        untuned_schedule = self._schedule
        self._metric_learner = None
        self.ensemble.set_common_weight(0.0)
        progress = self.full_window_engine.progress_callback
        self.ensemble.set_storage_engine(None)
        if needs_linear_member(store.solution, self._config):
            store.call_with_progress(progress, lambda: self._fit_linear_member(store))
            return
        folds = self._fit_primary_member(store, is_table, progress)
        if self._needs_store(n_samples):
            self._attach_store(store)
            self._fit_partition()
        else:
            self._partition = None
        if n_samples and (self.settings.is_classifier or self.ensemble.partition is not None):
            loss = self._validate_members(folds)
            if loss and is_linear_model_better(
                store, self.settings, untuned_schedule, self._config, self._primary_member, loss
            ):
                self._deactivate_other_members()
                self._schedule, self._metric_learner = untuned_schedule, None
                store.call_with_progress(progress, lambda: self._fit_linear_member(store))

    def _fit_primary_member(
        self, store: Engine, is_table: bool, progress: ProgressCallback | None
    ) -> Iterable[HeldOutPredictions]:
        """Fit the primary member on its part of `store`, and return its validation folds."""
        source, held_out_arrivals = store, []
        settings = self._schedule.build_member_settings(0, self.settings, self._config)
        if store.solution.n_held > (settings.window or 0):
            arrivals, held_out_arrivals = (
                part.tolist()
                for part in split_primary_samples(store.solution, settings, is_table, self._config)
            )
            source = self.create_store(store.take_partial_snapshot(arrivals))
            source.flush()
        source.call_with_progress(progress, lambda: self._fit_rbf_member(source))
        if held_out_arrivals:
            return [
                HeldOutPredictions.from_engine(
                    self._primary_member, store.take_partial_snapshot(held_out_arrivals)
                )
            ]
        n_held_out = get_held_out_count(settings, store.solution.n_held, self._config)
        return cross_validate(self._primary_member, self._config.validation, is_table, n_held_out)

    def _fit_partition(self) -> None:
        """Fit the leaves of the partition member, and activate it if it has enough samples."""
        if self._partition is None:
            return
        self._partition.fit_all_leaves(report_leaf_progress)
        if self._partition.is_available():
            index = self._config.members.partition_index
            self._schedule = self._schedule.record_activation(index, self.ensemble.n_learned)
            self.ensemble.activate_partition(self._partition, 1.0)

    def _fit_rbf_member(self, store: Engine) -> None:
        """Tune and fit the primary member on all samples of `store`."""
        n_samples = store.solution.n_held
        n_steps = count_cold_start_steps(n_samples, self._config)
        tuning = None
        if n_samples >= self._config.tuning.min_samples:
            tuning = TuningRun.start(
                store,
                self._column_names,
                self._schedule.build_primary_base_settings(self.settings, self._config),
                self._schedule.hyperparameters,
                None,
                n_steps,
                self._config,
            )
        if tuning is None:
            settings = self._schedule.build_member_settings(0, self.settings, self._config)
            primary = store.clone_empty(settings, store.take_snapshot().clear_solution())
            primary.recompute_estimates()
            self._replace_primary_member(primary)
        else:
            tuning = tuning.run_steps(store, tuning.draw_pool(store, self._column_names), n_steps)
            tuning.refit.sync_all_samples(store)
            self._finish_tuning(tuning)
            self._schedule = self._schedule.schedule_next_tuning(
                self.ensemble.n_learned, n_samples, self._config
            )

    def _validate_members(self, folds: Iterable[HeldOutPredictions]) -> float | None:
        """Weight the primary and the partition member, and calibrate a classifier, on the primary's `folds`.

        Return the partition member's held-out loss, or None if it is inactive.
        """
        ensemble = self.ensemble
        partition_error = None
        if self._partition is not None and ensemble.partition is not None:
            folds = list(folds)
            partition_folds = [
                fold._replace(
                    decision_values=cast("Matrix", self._partition.compute_held_out_values(fold.arrivals))
                )
                for fold in folds
            ]
            primary_error, partition_error = (
                float(np.mean([fold.compute_loss() for fold in member_folds]))
                for member_folds in (folds, partition_folds)
            )
            ensemble.set_mean_errors(primary_error, partition_error, self._config.partition.validation_count)
            ensemble.limit_mean_error(self._config.target_scale.max_mean_error * self._schedule.target_scale)
            folds = [
                fold._replace(
                    decision_values=ensemble.average_decision_values(
                        (fold.decision_values, other.decision_values)
                    )
                )
                for fold, other in zip(folds, partition_folds, strict=True)
            ]
        if self.additive_member is not None:
            folds = self._weight_additive_member(self.additive_member, list(folds))
        if self.settings.is_classifier:
            ensemble.reset_calibration(self._primary_member.solution.class_counts.astype(float))
            for fold in folds:
                ensemble.fit_calibration(fold.engine, fold.decision_values, fold.class_codes)
            ensemble.correct_priors()
        return partition_error

    def _weight_additive_member(
        self, member: AdditiveMember, folds: list[HeldOutPredictions]
    ) -> list[HeldOutPredictions]:
        """Fit the weight of `member` to the other members' `folds`, and return the folds of the mixture."""
        ensemble = self.ensemble
        pairs = [
            (fold, member.compute_held_out_values(fold.arrivals)) for fold in folds if len(fold.arrivals)
        ]
        ensemble.reset_calibration(self._primary_member.solution.class_counts.astype(float))
        is_biased = any(fold.engine is not self._primary_member for fold in folds)
        ensemble.reset_additive_weight(is_biased * self._config.validation.cross_validation_prior)
        for fold, values in pairs:
            ensemble.fit_additive_weight(fold.engine, fold.decision_values, values, fold.class_codes)
        return [
            fold._replace(decision_values=ensemble.mix_decision_values(fold.decision_values, values))
            for fold, values in pairs
        ]

    def _fit_linear_member(self, store: Engine) -> None:
        """Fit a linear primary member on all samples of `store`."""
        self._partition = None
        self._schedule, primary, held_out = fit_linear_member(
            store, self.settings, self._schedule, self._config
        )
        self._replace_primary_member(primary)
        self._update_common_weight()
        if self.settings.is_classifier:
            self.ensemble.reset_calibration(primary.solution.class_counts.astype(float))
            self.ensemble.fit_calibration(held_out.engine, held_out.decision_values, held_out.class_codes)
