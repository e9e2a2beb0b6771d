"""The state of metric learning between two updates, and the metric that it defines.

`core.metric_learning` describes the parameters, the loss and the priors.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import (
    FIRST_DIRECTION,
    FIRST_SEGMENT,
    LOG_GLOBAL_SCALE,
    LOG_RIDGE,
    LOG_UNWARPED_WEIGHT,
    LOG_WEIGHT,
    MOVING_AVERAGE,
    N_COLUMN_PARAMETERS,
    N_DIRECTIONS,
    N_SEGMENTS,
    N_SHARED_PARAMETERS,
    VALUE,
    AdamSettings,
    Floats,
    Ints,
    LearnedMetric,
    LeaveOneOutLoss,
    Matrix,
    MetricMap,
    MetricOptimizer,
    take_adam_step,
)
from streamsvm.models.auto.config import MetricLearningConfig
from streamsvm.models.auto.minibatches import SamplePool
from streamsvm.preprocessing.transforms import MonotoneTransform, compute_knot_values

_LOG_SEGMENT_SCALES = slice(FIRST_SEGMENT, FIRST_DIRECTION)
_DIRECTIONS = slice(FIRST_DIRECTION, N_COLUMN_PARAMETERS)

AdamState = NDArray[np.float64]  # Its first axis has the values, both moments and the moving averages.


class MetricLearner(NamedTuple):
    """The parameters of a learned metric, and their Adam state.

    Its columns are the warped columns of one engine's metric, in the same order.
    """

    transform: MonotoneTransform
    base_weight: float  # The weight that gives all columns together a variance of 1.
    column_parameters: AdamState  # Of shape (4, n_columns, n_parameters).
    shared_parameters: AdamState  # Of shape (4, n_shared_parameters).
    is_high_dimensional: bool  # Whether much of the variance is in unwarped columns.
    config: MetricLearningConfig
    mean_error: float = 0.0  # A moving average of the leave-one-out error, in the targets' unit.
    n_steps: int = 0

    @classmethod
    def create_initial(
        cls,
        transform: MonotoneTransform,
        variance: float,
        config: MetricLearningConfig,
        is_high_dimensional: bool = False,
    ) -> MetricLearner:
        """Return an untrained learner. `variance` is the total of all columns, warped or not."""
        n_columns = len(transform.knots)
        column_state = np.zeros((4, n_columns, N_COLUMN_PARAMETERS))
        # The gradient of a zero direction is 0, so the directions start at random values.
        directions = np.random.default_rng(0).normal(
            0.0, config.initial_direction_std, (n_columns, N_DIRECTIONS)
        )
        column_state[[VALUE, MOVING_AVERAGE], :, _DIRECTIONS] = directions
        shared_state = np.zeros((4, len(config.shared_prior_means)))
        shared_state[[VALUE, MOVING_AVERAGE]] = config.shared_prior_means
        return cls(
            transform, 1 / math.sqrt(variance), column_state, shared_state, is_high_dimensional, config
        )

    def with_warm_start(
        self, previous: MetricLearner, indices: Ints, previous_indices: Ints
    ) -> MetricLearner:
        """Return this learner with the parameters of `previous`.

        Column `indices[i]` of this learner is column `previous_indices[i]` of `previous`.
        """
        column_state = self.column_parameters.copy()
        column_state[:, indices] = previous.column_parameters[:, previous_indices]
        # The perturbation lets directions that have shrunk to 0 grow again.
        column_state[VALUE, :, _DIRECTIONS] += (
            self.config.direction_reinitialization_scale * self.column_parameters[VALUE, :, _DIRECTIONS]
        )
        transform = MonotoneTransform(*(part[previous_indices] for part in previous.transform))
        knots = self.transform.knots[indices]
        base_increments = transform.compute_increments(knots)
        for state_index in (VALUE, MOVING_AVERAGE):  # Convert the segment scales to the new knots.
            scaled_increments = transform.compute_increments(
                knots, np.exp(column_state[state_index, indices, _LOG_SEGMENT_SCALES])
            )
            ratio = np.divide(
                scaled_increments,
                base_increments,
                out=np.ones_like(base_increments),
                where=(base_increments > 0) & (scaled_increments > 0),
            )
            column_state[state_index, indices, _LOG_SEGMENT_SCALES] = np.log(ratio)
        return previous._replace(
            transform=self.transform,
            base_weight=self.base_weight,
            column_parameters=column_state,
            is_high_dimensional=self.is_high_dimensional,
        )

    @property
    def ridge(self) -> float:
        """The learned ridge."""
        return math.exp(self.shared_parameters[MOVING_AVERAGE, LOG_RIDGE])

    @property
    def feature_relevance(self) -> Floats:
        """Each warped column's factor in a squared distance, relative to the Euclidean metric."""
        return np.asarray(np.exp(2 * self.column_parameters[MOVING_AVERAGE, :, LOG_WEIGHT]))

    def _unpack_parameters(self) -> tuple[Matrix, Floats, Matrix, float]:
        """Return the transform's increments, the column weights, the directions and the unwarped weight."""
        column_values = self.column_parameters[MOVING_AVERAGE]
        global_scale = self.base_weight * math.exp(self.shared_parameters[MOVING_AVERAGE, LOG_GLOBAL_SCALE])
        return (
            self.transform.increments * np.exp(column_values[:, _LOG_SEGMENT_SCALES]),
            global_scale * np.exp(column_values[:, LOG_WEIGHT]),
            self.base_weight * column_values[:, _DIRECTIONS],
            global_scale * math.exp(self.shared_parameters[MOVING_AVERAGE, LOG_UNWARPED_WEIGHT]),
        )

    def get_projection_parts(self) -> tuple[Floats, Matrix]:
        """Return the warped columns' weights and the directions, which together form the projection."""
        _, weights, directions, _ = self._unpack_parameters()
        return weights, directions

    def build_metric(self, known_columns: Ints, columns: Ints) -> LearnedMetric:
        """Build the metric that warps `columns`, for a model that has seen `known_columns`."""
        increments, weights, directions, unwarped_weight = self._unpack_parameters()
        # Concatenated, and not reduced to a square matrix, these keep one-hot rows sparse.
        projection = np.hstack((np.diag(weights), directions))
        norms = np.linalg.norm(projection, axis=0)
        projection = projection[:, norms > self.config.min_relative_projection_norm * norms.max()]
        return LearnedMetric(
            known_columns,
            columns,
            self.transform.knots,
            compute_knot_values(increments),
            projection,
            unwarped_weight,
        )

    def _compute_bounds(self) -> Matrix:
        """Return the lower and the upper bound of each parameter, in the layout of `MetricOptimizer`.

        In high-dimensional data, many weak columns may be relevant together, which no minibatch is large
        enough to show. A column's weight may then only increase relative to the Euclidean metric.
        """
        config = self.config
        deviations = np.array([[-1.0], [1.0]]) * config.max_deviation_from_prior
        shared, column = config.shared_prior_means + deviations, np.tile(deviations, N_COLUMN_PARAMETERS)
        shared[:, LOG_RIDGE] = shared[:, LOG_RIDGE].clip(*config.log_ridge_range)
        if self.is_high_dimensional:
            column[0, LOG_WEIGHT] = column[:, _DIRECTIONS] = 0.0
            fixed = [LOG_GLOBAL_SCALE, LOG_UNWARPED_WEIGHT]
            shared[:, fixed] = config.shared_prior_means[fixed]
        return np.hstack((shared, np.tile(column, len(self.transform.knots))))

    def create_optimizer(self, pool: SamplePool) -> MetricOptimizer:
        """Return an optimizer for minibatches of `pool`, with a copy of the Adam state."""
        config = self.config
        settings = AdamSettings(
            weight_prior_std=config.high_dimensional_weight_prior_std
            if self.is_high_dimensional
            else config.weight_prior_std,
            is_weight_prior_heavy_tailed=self.is_high_dimensional,
            segment_scale_prior_std=config.segment_scale_prior_std,
            curvature_prior_std=config.curvature_prior_std,
            direction_prior_std=config.direction_prior_std,
            shared_prior_means=config.shared_prior_means,
            shared_prior_stds=np.array(config.shared_prior_stds),
            learning_rate=config.learning_rate,
            segment_scale_learning_rate=config.segment_scale_learning_rate,
            min_direction_learning_rate=config.min_direction_learning_rate,
            first_moment_decay=config.first_moment_decay,
            second_moment_decay=config.second_moment_decay,
            moving_average_decay=config.moving_average_decay,
            adam_epsilon=config.adam_epsilon,
            log_ridge_recovery_step=config.log_ridge_recovery_step,
            effective_sample_size=pool.effective_sample_size,
            bounds=self._compute_bounds(),
        )
        size = pool.minibatch_size
        max_outputs = min(len(np.unique(pool.targets)), size) if pool.is_classification else 1
        optimizer = MetricOptimizer(
            np.ascontiguousarray(np.hstack((self.shared_parameters, self.column_parameters.reshape(4, -1)))),
            settings,
            MetricMap(self.transform.increments, self.base_weight, pool.segments, pool.fractions),
            LeaveOneOutLoss(size, max_outputs, pool.is_classification, config.absolute_error_smoothing),
            pool.targets,
            pool.weights,
        )
        optimizer.n_steps = self.n_steps
        return optimizer

    def run_steps(self, pool: SamplePool, count: int) -> MetricLearner:
        """Return the learner after `count` Adam steps on minibatches of `pool`."""
        optimizer = self.create_optimizer(pool)
        state, mean_error = optimizer.adam_state, self.mean_error
        for rows in pool.iter_minibatches(
            count, self.n_steps, lambda: optimizer.mapping.embed_all_samples(state[VALUE])
        ):
            pool.compute_unwarped_products(rows, optimizer.unwarped_products)
            if take_adam_step(optimizer, rows):
                error = optimizer.loss.mean_error * pool.target_scale
                decay = self.config.moving_average_decay * (optimizer.n_steps > 1)
                mean_error = error + (mean_error - error) * decay
        return self._replace(
            column_parameters=state[:, N_SHARED_PARAMETERS:].reshape(self.column_parameters.shape).copy(),
            shared_parameters=state[:, :N_SHARED_PARAMETERS].copy(),
            mean_error=mean_error,
            n_steps=optimizer.n_steps,
        )

    def to_state(self, prefix: str) -> dict[str, Any]:
        """Return the parameters and the Adam state, under keys that start with `prefix`."""
        return {
            f"{prefix}knots": self.transform.knots,
            f"{prefix}rises": self.transform.increments,
            f"{prefix}unit": self.base_weight,
            f"{prefix}by_column": self.column_parameters,
            f"{prefix}shared": self.shared_parameters,
            f"{prefix}is_wide": self.is_high_dimensional,
            f"{prefix}mean_error": self.mean_error,
            f"{prefix}n_steps": self.n_steps,
        }

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], prefix: str, metric: LearnedMetric, config: MetricLearningConfig
    ) -> MetricLearner | None:
        """Build the learner of `metric` from the result of `to_state`, or return None if `state` has none."""
        if f"{prefix}knots" not in state:
            return None
        n_columns = len(metric.warped_columns)
        expected_shapes = {
            f"{prefix}knots": (n_columns, N_SEGMENTS + 1),
            f"{prefix}rises": (n_columns, N_SEGMENTS),
            f"{prefix}by_column": (4, n_columns, N_COLUMN_PARAMETERS),
            f"{prefix}shared": (4, len(config.shared_prior_means)),
        }
        for key, expected in expected_shapes.items():
            if (shape := np.shape(state[key])) != expected:
                raise ValueError(
                    "the stored metric learner does not match the stored metric: "
                    f"{key!r} has shape {shape}, expected {expected}"
                )
        return cls(
            transform=MonotoneTransform(knots=state[f"{prefix}knots"], increments=state[f"{prefix}rises"]),
            base_weight=state[f"{prefix}unit"],
            column_parameters=state[f"{prefix}by_column"],
            shared_parameters=state[f"{prefix}shared"],
            is_high_dimensional=state[f"{prefix}is_wide"],
            config=config,
            mean_error=state[f"{prefix}mean_error"],
            n_steps=state[f"{prefix}n_steps"],
        )
