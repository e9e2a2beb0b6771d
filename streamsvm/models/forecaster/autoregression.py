"""An autoregression of the changes from one season earlier.

The changes are scaled by series, so that one set of coefficients can be fitted to all series. Only a long
series gets its own.
"""

import functools
from collections.abc import Sequence

import numpy as np

from streamsvm.core import Floats, Ints, Matrix
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.linear_model import fit_least_absolute_deviations

_MAX_DENSE_SEASON = 12  # Up to this length, all lags of two periods are used.
_MIN_DENSE_LAGS = 6
_N_SPARSE_PERIODS = 7  # A week of a daily season.
_MAX_CHANGE = 20.0  # In multiples of the mean absolute change. It bounds the effect of a level shift.


@functools.cache
def get_lags(season: int) -> Ints:
    """Return the lags for a `season`, which is 1 for a series without one. They determine a stored layout."""
    if season <= _MAX_DENSE_SEASON:
        lags = {*range(1, max(2 * season + 1, _MIN_DENSE_LAGS) + 1), 3 * season, 3 * season + 1}
    else:
        lags = {1, 2, 3, season - 1, season + 2, _N_SPARSE_PERIODS * season - 1}
        lags.update(
            period * season + offset for period in range(1, _N_SPARSE_PERIODS + 1) for offset in (0, 1)
        )
    return np.array(sorted(lags))


def get_tail_length(season: int) -> int:
    """Return the number of last values that a forecast depends on."""
    return int(get_lags(season)[-1]) + season


def compute_change_scale(values: Floats, season: int) -> float:
    """Return the mean absolute change of `values` over a `season`, or 0 if there is none."""
    return float(np.abs(values[season:] - values[:-season]).mean()) if len(values) > season else 0.0


def _scale_changes(values: Floats, season: int, change_scale: float) -> Floats:
    """Return the scaled changes of `values`, after zeros for the lags that precede them."""
    changes = (values[season:] - values[:-season]) / (change_scale or np.inf)
    return np.concatenate((np.zeros(get_lags(season)[-1]), changes.clip(-_MAX_CHANGE, _MAX_CHANGE)))


def build_regression_rows(values: Floats, is_observed: Floats, season: int, max_rows: int) -> Matrix:
    """Return a row for each of the last observed `values`: the lagged changes, and then its own change."""
    lags = get_lags(season)
    changes = _scale_changes(values, season, compute_change_scale(values, season))
    positions = lags[-1] + 1 + np.flatnonzero(is_observed[season + 1 :])[-max_rows:]
    return np.asarray(changes[positions[:, None] - np.append(lags, 0)])


def fit_coefficients(row_groups: Sequence[Matrix], config: ForecasterConfig) -> Floats:
    """Return the coefficient of each lag and then the intercept, from results of `build_regression_rows`."""
    rows = np.vstack(row_groups)
    rows = rows[:: 1 + len(rows) // config.autoregression.max_pooled_rows]
    if len(rows) < rows.shape[1]:
        return np.zeros(rows.shape[1])
    intercept, coefficients = fit_least_absolute_deviations(
        rows[:, :-1], rows[:, -1], np.ones(len(rows)), config
    )
    return np.append(coefficients, intercept)


def forecast_values(
    tail: Floats, coefficients: Floats, season: int, change_scale: float, horizon: int
) -> Floats:
    """Return the `horizon` values that follow `tail`, which has `get_tail_length(season)` values."""
    lags = get_lags(season)
    changes = np.concatenate((_scale_changes(tail, season, change_scale), np.zeros(horizon)))
    values = np.concatenate((tail[-season:], np.zeros(horizon)))
    slopes, intercept = coefficients[:-1], coefficients.item(-1)
    start = len(changes) - horizon
    limit = max(np.abs(changes).max(), 1.0)  # An unstable recursion must not diverge.
    for step in range(horizon):
        change = min(max(float(slopes @ changes[start + step - lags]) + intercept, -limit), limit)
        changes[start + step] = change
        values[season + step] = values[step] + change_scale * change
    return values[season:]
