"""One tuning: it selects columns, learns a metric on the held samples, and fits an SVM under that metric.

On a stream, each update does a small part of this work, which bounds its latency. The new SVM is the
background model. It is empty while the metric is learned, then copies the primary member's samples, and
finally replaces that member.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import (
    N_SEGMENTS,
    ColumnNames,
    Engine,
    Ints,
    Scaling,
    Settings,
    Snapshot,
    call_with_one_blas_thread,
)
from streamsvm.models.auto.config import EnsembleConfig
from streamsvm.models.auto.metric_learning import MetricLearner
from streamsvm.models.auto.minibatches import FeatureMapping, MinibatchSampler, SamplePool
from streamsvm.models.auto.schedule import Hyperparameters
from streamsvm.models.state.backend import BackgroundRefit
from streamsvm.preprocessing.columns import find_date_features
from streamsvm.preprocessing.transforms import MonotoneTransform, select_relevant_columns


def count_cold_start_steps(n_samples: int, config: EnsembleConfig) -> int:
    """Return the number of Adam steps for a tuning on `n_samples` samples without a warm start."""
    return min(n_samples, config.tuning.max_cold_start_steps)


def _sort_columns_by_digest(columns: Ints, names: ColumnNames) -> Ints:
    """Return `columns` in the order of their names' digests, which is faster than sorting the names.

    Saving renumbers the columns, and not even rounding errors may depend on their numbers.
    """
    return columns[np.argsort(names.get_name_digests(columns.tolist())[columns], kind="stable")]


def _find_excluded_date_columns(
    source: Engine, names: ColumnNames, arrivals: Ints, settings: Settings, config: EnsembleConfig
) -> list[int]:
    """Return the date columns that the metric must ignore.

    A calendar cycle that the samples do not cover only duplicates the date. If the majority class is
    undersampled, the time index is excluded too, because a sample's age would leak its class.
    """
    columns = []
    for date in find_date_features(
        source.solution.get_held_rows(arrivals.tolist()).to_csr(len(names.parent_column)), names
    ):
        columns += date.find_uncovered_columns(config.tuning.min_calendar_cycles)
        if settings.undersamples_majority and date.is_time_index:
            columns.append(date.column)
    return columns


class TuningRun(NamedTuple):
    """One tuning in progress. Only the engine of `refit` is mutable."""

    refit: BackgroundRefit
    metric_learner: MetricLearner  # Its columns are those of the metric of `refit.engine`.
    hyperparameters: Hyperparameters
    n_remaining_steps: int
    config: EnsembleConfig

    @classmethod
    def start(
        cls,
        source: Engine,
        names: ColumnNames,
        shared: Settings,
        hyperparameters: Hyperparameters,
        previous: MetricLearner | None,
        n_steps: int,
        config: EnsembleConfig,
    ) -> TuningRun | None:
        """Select the warped columns, and create the metric learner and an empty background model.

        Parameters
        ----------
        source
            The engine that holds the samples.
        names
            The model's columns.
        shared
            The primary member's settings without its hyperparameters.
        hyperparameters
            The hyperparameters before the tuning.
        previous
            The learner of the metric of `source`, for a warm start, or None.
        n_steps
            The number of Adam steps.
        config
            The tuning values.

        Returns
        -------
        TuningRun or None
            None if the samples have no features.
        """
        settings = hyperparameters.apply_to_settings(shared, config)
        statistics = source.compute_column_statistics()
        shift, scale, fill, is_excluded = statistics.estimated_scaling
        known_columns = np.flatnonzero(statistics.entry_counts)
        if not len(known_columns):
            return None
        sampler = MinibatchSampler(source.solution, settings, config)
        sample_indices = sampler.draw_indices(config.tuning.column_selection_sample_size)
        scale[
            _find_excluded_date_columns(source, names, sampler.arrivals[sample_indices], settings, config)
        ] = 0.0
        usable_columns = _sort_columns_by_digest(known_columns[scale[known_columns] > 0], names)
        matrix = sampler.get_rows(sample_indices, fill)
        previous_columns = source.solution.metric.warped_columns
        relevance = np.ones(len(scale))
        if previous is not None:
            relevance[previous_columns] = previous.feature_relevance
        is_category = names.parent_column[usable_columns] >= 0
        selected = select_relevant_columns(
            matrix[:, usable_columns],
            sampler.get_targets(sample_indices),
            is_category,
            relevance[usable_columns],
        )
        columns = names.sort_columns(usable_columns[selected])
        values = matrix[:, columns].toarray()
        transform = MonotoneTransform.fit(values)
        unwarped_columns = np.delete(usable_columns, selected)
        unwarped_variance = float(statistics.variance[unwarped_columns] @ scale[unwarped_columns] ** 2)
        variance = transform.compute_total_variance(values) + unwarped_variance
        is_high_dimensional = unwarped_variance > config.tuning.high_dimensional_variance_fraction * variance
        learner = MetricLearner.create_initial(
            transform, variance if variance > 1e-12 else 1.0, config.metric_learning, is_high_dimensional
        )
        if previous is not None:
            _, indices, previous_indices = np.intersect1d(columns, previous_columns, return_indices=True)
            learner = learner.with_warm_start(previous, indices, previous_indices)
        fill[columns] = transform.knots[:, N_SEGMENTS // 2]  # The median: an outlier would shift the mean.
        scaling = Scaling(shift, scale * (statistics.entry_counts > 0), fill, is_excluded)
        refit = _start_refit(source, settings, scaling, learner, known_columns, columns, config)
        return cls(refit, learner, hyperparameters, n_steps, config)

    def _get_scaling(self) -> Scaling:
        """Return the background model's scaling, without the learned weight of the unwarped columns."""
        solution = self.refit.engine.solution
        return solution.scaling._replace(scale=solution.scaling.scale / solution.metric.new_column_scale)

    def draw_pool(self, source: Engine, names: ColumnNames) -> SamplePool:
        """Return samples of `source` for `run_steps`."""
        metric, scaling = self.refit.engine.solution.metric, self._get_scaling()
        unwarped_columns = np.setdiff1d(
            metric.known_columns[scaling.scale[metric.known_columns] > 0],
            metric.warped_columns,
            assume_unique=True,
        )
        mapping = FeatureMapping(
            metric.warped_columns,
            self.metric_learner.transform,
            _sort_columns_by_digest(unwarped_columns, names),
            scaling,
        )
        sampler = MinibatchSampler(source.solution, self.refit.engine.settings, self.config)
        return sampler.draw_pool(self.metric_learner.n_steps, mapping)

    def run_steps(self, source: Engine, pool: SamplePool, count: int) -> TuningRun:
        """Return the tuning after up to `count` more Adam steps on `pool`, which is drawn from `source`.

        After the last step, the background model has the learned metric and hyperparameters.
        """
        count = min(count, self.n_remaining_steps)
        learner = call_with_one_blas_thread(lambda: self.metric_learner.run_steps(pool, count))
        if count < self.n_remaining_steps:
            return self._replace(metric_learner=learner, n_remaining_steps=self.n_remaining_steps - count)
        hyperparameters = _derive_hyperparameters(learner, pool, self.hyperparameters, self.config)
        settings = hyperparameters.apply_to_settings(self.refit.engine.settings, self.config)
        metric = self.refit.engine.solution.metric
        refit = _start_refit(
            source,
            settings,
            self._get_scaling(),
            learner,
            metric.known_columns,
            metric.warped_columns,
            self.config,
        )
        return TuningRun(refit, learner, hyperparameters, 0, self.config)

    def to_state(self) -> dict[str, Any]:
        """Return the state of the tuning. The engine of `refit` is stored separately, as a snapshot."""
        return self.metric_learner.to_state("learning_") | {
            "next_setting": self.hyperparameters.to_state(),
            "steps_left": self.n_remaining_steps,
        }

    @staticmethod
    def is_stored(state: Mapping[str, Any]) -> bool:
        """Return whether a tuning was in progress when `state` was saved."""
        return "next_setting" in state

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        source: Engine,
        shared: Settings,
        snapshot: Snapshot,
        config: EnsembleConfig,
    ) -> TuningRun | None:
        """Build a tuning from the result of `to_state`, or return None if `state` has no metric learner.

        Parameters
        ----------
        state
            The stored state.
        source
            An engine of the model, whose columns, classes and transaction the background model shares.
        shared
            The primary member's settings, apart from the tuned hyperparameters.
        snapshot
            The stored background model.
        config
            The tuning values.
        """
        hyperparameters = Hyperparameters.from_state(state["next_setting"])
        refit = BackgroundRefit.from_snapshot(
            source, hyperparameters.apply_to_settings(shared, config), snapshot
        )
        learner = MetricLearner.from_state(
            state, "learning_", refit.engine.solution.metric, config.metric_learning
        )
        return None if learner is None else cls(refit, learner, hyperparameters, state["steps_left"], config)


def _start_refit(
    source: Engine,
    settings: Settings,
    scaling: Scaling,
    learner: MetricLearner,
    known_columns: Ints,
    columns: Ints,
    config: EnsembleConfig,
) -> BackgroundRefit:
    """Create an empty background model with the learner's current metric."""
    metric = learner.build_metric(known_columns, columns)
    shift = scaling.shift.copy()
    scale = scaling.scale * metric.new_column_scale
    shift[columns] = 0.0
    scale[columns] = 1.0
    return BackgroundRefit.start(
        source,
        settings,
        scaling._replace(shift=shift, scale=scale),
        metric,
        config.tuning.learned_metric_gamma,
    )


def _derive_hyperparameters(
    learner: MetricLearner,
    pool: SamplePool,
    hyperparameters: Hyperparameters,
    config: EnsembleConfig,
) -> Hyperparameters:
    """Return `hyperparameters` with the C and epsilon that the learned ridge and error imply.

    An SVM whose C is the inverse of the ridge is regularized about as strongly as the ridge regression.
    """
    weight_correction = pool.effective_sample_size / pool.total_weight
    if pool.is_classification:
        factor = (
            config.tuning.rare_class_C_factor
            if hyperparameters.has_rare_class
            else config.tuning.classifier_C_factor
        )
        return hyperparameters._replace(
            C=min(factor / learner.ridge, config.tuning.max_classifier_C) * weight_correction
        )
    error = max(learner.mean_error, config.tuning.min_relative_error * pool.target_scale)
    return hyperparameters._replace(
        C=config.tuning.regressor_C_factor * error * weight_correction / learner.ridge,
        epsilon=config.tuning.epsilon_factor * error,
    )
