"""Adam (Kingma and Ba, 2015) on the leave-one-out loss of a metric's parameters, plus their priors.

The priors shrink the parameters towards the Euclidean metric, which prevents overfitting on few samples.
"""

import math

import numpy as np

from streamsvm.core.metric_learning.leave_one_out import (
    LeaveOneOutLoss,
    compute_distance_gradients,
    load_targets,
)
from streamsvm.core.metric_learning.matrices import FLOAT32_LANES, allocate_matrix, multiply_matrices
from streamsvm.core.metric_learning.parameters import (
    FIRST_DIRECTION,
    FIRST_SEGMENT,
    LOG_GLOBAL_SCALE,
    LOG_INVERSE_TEMPERATURE,
    LOG_RIDGE,
    LOG_UNWARPED_WEIGHT,
    LOG_WEIGHT,
    N_COLUMN_PARAMETERS,
    N_DIRECTIONS,
    N_SEGMENTS,
    N_SHARED_PARAMETERS,
    MetricMap,
    backpropagate_points,
    embed_samples,
)
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Float32Matrix, Floats, Ints, Matrix, Record
from streamsvm.core.native.simd import full_like, load_wide, store

# The rows of `MetricOptimizer.adam_state`. A metric is built from the moving average, which is less noisy.
VALUE, FIRST_MOMENT, SECOND_MOMENT, MOVING_AVERAGE = range(4)


class AdamSettings(Record):
    """The priors and step sizes. `MetricLearningConfig` describes the scalar ones."""

    weight_prior_std: float
    is_weight_prior_heavy_tailed: bool
    segment_scale_prior_std: float
    curvature_prior_std: float
    direction_prior_std: float
    shared_prior_means: Floats
    shared_prior_stds: Floats
    learning_rate: float
    segment_scale_learning_rate: float
    min_direction_learning_rate: float
    first_moment_decay: float
    second_moment_decay: float
    moving_average_decay: float
    adam_epsilon: float
    log_ridge_recovery_step: float
    effective_sample_size: float  # It divides the priors' gradients and `adam_epsilon`.
    bounds: Matrix  # The lower and the upper bound of each parameter, which keep it finite for any data.


class MetricOptimizer(Record):
    """The state of `take_adam_step`.

    Parameters
    ----------
    adam_state : shape (4, n_parameters)
        It is updated in place. The shared parameters come first, and then those of each column.
    settings, mapping, loss
        The hyperparameters, the samples' features, and the arrays of the loss.
    targets, weights : shape (n_samples,)
        The samples' standardized targets or classes, and their weights.
    """

    adam_state: Matrix
    settings: AdamSettings
    mapping: MetricMap
    loss: LeaveOneOutLoss
    targets: Floats
    weights: Floats
    n_steps: int
    # The Gram matrix of the next minibatch over the unwarped columns. It is zero if there are none.
    unwarped_products: Float32Matrix

    # By parameter.
    loss_gradients: Floats
    prior_gradients: Floats
    rates: Floats

    points: Float32Matrix
    coordinates: Float32Matrix  # The transpose of `points`.
    point_gradients: Float32Matrix
    sums: Float32Matrix  # Two rows of scratch space, by sample.

    def __init__(
        self,
        adam_state: Matrix,
        settings: AdamSettings,
        mapping: MetricMap,
        loss: LeaveOneOutLoss,
        targets: Floats,
        weights: Floats,
    ) -> None:
        super().__init__(
            adam_state=adam_state,
            settings=settings,
            mapping=mapping,
            loss=loss,
            targets=targets,
            weights=weights,
        )
        self.loss_gradients, self.prior_gradients, self.rates = np.zeros((3, adam_state.shape[1]))
        self.points, self.point_gradients = (
            allocate_matrix(loss.size, mapping.n_dimensions) for _ in range(2)
        )
        self.coordinates = allocate_matrix(mapping.n_dimensions, loss.size)
        self.unwarped_products = allocate_matrix(loss.size, loss.size)
        self.sums = allocate_matrix(2, loss.size)


@inner
def _compute_distances(optimizer: MetricOptimizer, unwarped_factor: float) -> None:
    """Compute the squared distances of `points`, plus `unwarped_factor` times the unwarped ones."""
    size, distances, norms = optimizer.loss.size, optimizer.loss.distances, optimizer.sums[0]
    for row in range(np.uint64(size)):
        for dimension in range(np.uint64(len(optimizer.coordinates))):
            optimizer.coordinates[dimension, row] = optimizer.points[row, dimension]
    multiply_matrices(optimizer.points, optimizer.coordinates, size, distances, False)
    for row in range(size):
        norms[row] = distances[row, row] + unwarped_factor * optimizer.unwarped_products[row, row]
    for row in range(size):
        for start in range(0, size, FLOAT32_LANES):
            products = load_wide(distances[row], start)
            products += load_wide(optimizer.unwarped_products[row], start) * unwarped_factor
            store(distances[row], start, load_wide(norms, start) + norms[row] - products * 2.0)


@inner
def _compute_loss_gradients(optimizer: MetricOptimizer, rows: Ints) -> bool:
    """Compute `loss_gradients`. Return False if the kernel matrix is not numerically positive definite."""
    values, loss, mapping = optimizer.adam_state[VALUE], optimizer.loss, optimizer.mapping
    embed_samples(mapping, values, rows, optimizer.points)
    unwarped_factor = mapping.base_weight**2 * math.exp(
        2.0 * (values[LOG_GLOBAL_SCALE] + values[LOG_UNWARPED_WEIGHT])
    )
    _compute_distances(optimizer, unwarped_factor)
    load_targets(loss, optimizer.targets, optimizer.weights, rows)
    if not compute_distance_gradients(
        loss, math.exp(values[LOG_RIDGE]), math.exp(values[LOG_INVERSE_TEMPERATURE])
    ):
        return False
    # The gradient with respect to a Gram matrix is twice the Laplacian of that with respect to its distances.
    laplacian, sums = loss.gradients, optimizer.sums
    for start in range(0, loss.size, FLOAT32_LANES):
        gradient_sums = product_sums = full_like(load_wide(sums[0], start), 0.0)
        for row in range(loss.size):
            gradients = load_wide(laplacian[row], start) * -4.0
            store(laplacian[row], start, gradients)
            gradient_sums += gradients
            product_sums += gradients * load_wide(optimizer.unwarped_products[row], start)
        store(sums[0], start, gradient_sums)
        store(sums[1], start, product_sums)
    unwarped_gradient = 0.0
    for row in range(loss.size):
        laplacian[row, row] -= sums[0, row]
        unwarped_gradient += unwarped_factor * (
            sums[1, row] - sums[0, row] * optimizer.unwarped_products[row, row]
        )
    multiply_matrices(
        laplacian, optimizer.points, len(optimizer.coordinates), optimizer.point_gradients, False
    )
    out = optimizer.loss_gradients
    backpropagate_points(mapping, rows, optimizer.points, optimizer.point_gradients, out)
    out[LOG_GLOBAL_SCALE] += unwarped_gradient
    out[LOG_UNWARPED_WEIGHT] = unwarped_gradient
    out[LOG_RIDGE] = loss.log_ridge_gradient
    out[LOG_INVERSE_TEMPERATURE] = loss.log_inverse_temperature_gradient
    return True


@inner
def _compute_priors_and_rates(optimizer: MetricOptimizer) -> None:
    """Compute the gradient of the negative log prior, and the step size, of each parameter."""
    settings, values, n_columns = (
        optimizer.settings,
        optimizer.adam_state[VALUE],
        len(optimizer.mapping.weights),
    )
    gradients, rates = optimizer.prior_gradients, optimizer.rates
    for index in range(N_SHARED_PARAMETERS):
        deviation = values[index] - settings.shared_prior_means[index]
        gradients[index], rates[index] = (
            deviation / settings.shared_prior_stds[index] ** 2,
            settings.learning_rate,
        )
    for start in range(N_SHARED_PARAMETERS, len(values), N_COLUMN_PARAMETERS):
        weight = values[start + LOG_WEIGHT]
        variance = settings.weight_prior_std**2 + settings.is_weight_prior_heavy_tailed * weight**2 / 2
        gradients[start + LOG_WEIGHT], rates[start + LOG_WEIGHT] = weight / variance, settings.learning_rate
        first, last = start + FIRST_SEGMENT, start + FIRST_SEGMENT + N_SEGMENTS - 1
        for index in range(first, last + 1):
            scale = values[index]
            curvature = values[max(index - 1, first)] + values[min(index + 1, last)] - 2.0 * scale
            gradients[index] = scale / (settings.segment_scale_prior_std**2 + scale**2 / 2)
            gradients[index] -= curvature / settings.curvature_prior_std**2
            rates[index] = settings.segment_scale_learning_rate
    for direction in range(N_DIRECTIONS):
        first = N_SHARED_PARAMETERS + FIRST_DIRECTION + direction
        mean_square = 0.0
        for index in range(first, len(values), N_COLUMN_PARAMETERS):
            mean_square += values[index] ** 2 / n_columns
        rate = max(settings.min_direction_learning_rate, settings.learning_rate * math.sqrt(mean_square))
        for index in range(first, len(values), N_COLUMN_PARAMETERS):
            gradients[index] = values[index] / (settings.direction_prior_std**2 + mean_square / 2)
            rates[index] = rate


@inner
def _update_moments(optimizer: MetricOptimizer) -> None:
    """Update Adam's moments. All directions share the second, so that the coordinate axes are not favored."""
    settings, n_columns = optimizer.settings, len(optimizer.mapping.weights)
    first_moments, second_moments = optimizer.adam_state[FIRST_MOMENT], optimizer.adam_state[SECOND_MOMENT]
    for index in range(len(first_moments)):
        gradient = (
            optimizer.loss_gradients[index]
            + optimizer.prior_gradients[index] / settings.effective_sample_size
        )
        first_moments[index] += (1.0 - settings.first_moment_decay) * (gradient - first_moments[index])
        second_moments[index] += (1.0 - settings.second_moment_decay) * (gradient**2 - second_moments[index])
    starts = range(N_SHARED_PARAMETERS + FIRST_DIRECTION, len(second_moments), N_COLUMN_PARAMETERS)
    mean = 0.0
    for start in starts:
        for index in range(start, start + N_DIRECTIONS):
            mean += second_moments[index] / (n_columns * N_DIRECTIONS)
    for start in starts:
        for index in range(start, start + N_DIRECTIONS):
            second_moments[index] = mean


@compiled
def take_adam_step(optimizer: MetricOptimizer, rows: Ints) -> bool:
    """Take one step on the minibatch `rows`, and return True. If that fails, only increase the ridge."""
    settings, state = optimizer.settings, optimizer.adam_state
    if not _compute_loss_gradients(optimizer, rows):
        state[VALUE, LOG_RIDGE] += settings.log_ridge_recovery_step
        return False
    _compute_priors_and_rates(optimizer)
    _update_moments(optimizer)
    optimizer.n_steps += 1
    first_correction = 1.0 - settings.first_moment_decay ** float(optimizer.n_steps)
    second_correction = 1.0 - settings.second_moment_decay ** float(optimizer.n_steps)
    # ε has the magnitude of the priors' gradients, so a much smaller gradient causes less than a full step.
    epsilon = settings.adam_epsilon / settings.effective_sample_size
    for index in range(state.shape[1]):
        momentum = state[FIRST_MOMENT, index] / first_correction
        gradient_rms = math.sqrt(state[SECOND_MOMENT, index] / second_correction)
        value = state[VALUE, index] - optimizer.rates[index] * momentum / (gradient_rms + epsilon)
        average = value + settings.moving_average_decay * (state[MOVING_AVERAGE, index] - value)
        low, high = settings.bounds[0, index], settings.bounds[1, index]
        state[VALUE, index], state[MOVING_AVERAGE, index] = (
            min(max(value, low), high),
            min(max(average, low), high),
        )
    return True
