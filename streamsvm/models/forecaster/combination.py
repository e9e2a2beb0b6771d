"""The losses and weights that combine forecasts.

The *recursive* forecast combines three components: the last value, that plus the linear component's
difference, and that plus the SVR's correction. It is the first *path*, and the long-range forecasts are the
others. The final forecast is a weighted mean of the paths.
"""

import numpy as np

from streamsvm.core import Floats, Matrix, compute_exponential_weights
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.long_range import N_LONG_RANGE_PATHS

N_COMPONENTS = 3
N_PATHS = 1 + N_LONG_RANGE_PATHS
MEAN_PATH = N_PATHS - 2
# The relative losses without a backtest, for continuous and intermittent series. The mean needs evidence.
PRIOR_LOSSES = np.tile(np.where(np.arange(N_PATHS) == MEAN_PATH, 1.1, 1.0), (2, 1))
_MIN_LOSS_SCALE = 1e-200  # A smaller loss counts as 0, and cannot be the unit of the others.


def update_losses(losses: Floats, errors: Floats, config: ForecasterConfig) -> Floats:
    """Return the discounted `losses` after the forecasts' `errors` on one sample.

    The error that is common to all is clipped, so that a jump that none predicted does not mask the
    differences between them.
    """
    common_error = errors.min()
    decay = config.combination.loss_decay
    limit = config.combination.max_common_error_ratio * (1 - decay) * losses.min()
    clipped_error = min(common_error, limit or common_error)
    return np.asarray(decay * losses + (errors - common_error) + clipped_error)


def compute_initial_losses(errors: Matrix, config: ForecasterConfig) -> Floats:
    """Approximate `update_losses` over all rows of `errors`, of shape (n_samples, n_forecasts)."""
    errors = errors[-config.combination.initial_loss_sample_size :]
    if not len(errors):
        return np.zeros(errors.shape[1])
    common_errors = errors.min(axis=1, keepdims=True)
    limit = config.combination.max_common_error_ratio * np.median(common_errors) or np.inf
    discounts = config.combination.loss_decay ** np.arange(len(errors))[::-1]
    return np.asarray(discounts @ (errors - common_errors + np.minimum(common_errors, limit)))


def stack_component_forecasts(last_values: Floats, differences: Floats, corrections: Floats) -> Matrix:
    """Return the three components' forecasts, of shape (n_rows, N_COMPONENTS)."""
    return np.column_stack((last_values, last_values + differences, last_values + differences + corrections))


def compute_loss_weights(losses: Floats, config: ForecasterConfig) -> Floats:
    """Return exponential weights that sum to 1. If some forecasts have no loss, they share all the weight."""
    min_loss = losses.min()
    if not min_loss > _MIN_LOSS_SCALE:
        is_best = losses == min_loss
        return np.asarray(is_best / is_best.sum())
    weights = np.empty(len(losses))
    # A loaded array may be read-only, and Numba would compile the function again for that type.
    compute_exponential_weights(
        np.array(losses, dtype=float), config.combination.learning_rate, float(min_loss), weights
    )
    return weights
