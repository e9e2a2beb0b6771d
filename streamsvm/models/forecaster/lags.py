"""The lag features of a series."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import MAX_ABS_VALUE, Floats, Ints, Matrix
from streamsvm.models.forecaster.config import TimeStepConfig

# The layout of the lags. It determines the columns of the held samples.
_N_DIFFERENCES = 3
_MOVING_AVERAGE_WINDOWS = np.array([4, 16, 96])  # In steps.
_RECENT_LAG_OFFSETS = np.arange(1, _MOVING_AVERAGE_WINDOWS[-1] + 1)
_SEASONAL_CYCLE_OFFSETS = np.arange(1, 9)  # The previous periods that the seasonal lags average.
LAST_VALUE_INDEX = 0  # The index of the last value among the lags.
N_RECENT_LAGS = 1 + _N_DIFFERENCES + len(_MOVING_AVERAGE_WINDOWS)
_N_LAGS_PER_SEASON = 7
_N_PHASE_FEATURES = 2

_LAG_BATCH_SIZE = 20_000  # The most rows whose lags are computed at once, which bounds the memory.


def get_history_length(seasons: tuple[int, ...]) -> int:
    """Return the number of past values that the lags depend on."""
    return max(len(_RECENT_LAG_OFFSETS), len(_SEASONAL_CYCLE_OFFSETS) * max(seasons, default=0) + 2)


def count_lags(seasons: tuple[int, ...]) -> int:
    """Return the number of lag features for a series with these `seasons`."""
    return N_RECENT_LAGS + _N_LAGS_PER_SEASON * len(seasons)


@functools.cache
def get_linear_lag_indices(seasons: tuple[int, ...]) -> Ints:
    """Return the indices of the lags that are differences. Only the SVR uses the level and the phases."""
    seasonal = N_RECENT_LAGS + np.arange(_N_LAGS_PER_SEASON * len(seasons)).reshape(-1, _N_LAGS_PER_SEASON)
    return np.concatenate((np.arange(1, N_RECENT_LAGS), seasonal[:, :-_N_PHASE_FEATURES]), axis=None)


def compute_lags(series: Floats, positions: Ints, first_step: int, seasons: tuple[int, ...]) -> Matrix:
    """Compute the lag features at each of `positions`, from the values before it.

    Parameters
    ----------
    series : shape (n_steps,)
        The values, without missing steps.
    positions : shape (n_rows,)
        Indices into `series`, from 0 to `n_steps` inclusive.
    first_step
        The step number of `series[0]`, which sets the seasons' phases.
    seasons
        The season lengths, in steps.

    Returns
    -------
    lags : shape (n_rows, count_lags(seasons))
        The last value, the last differences, the moving averages minus the last value, and then each season's
        lags. A seasonal difference is NaN where the series is too short for it.
    """
    if len(positions) > _LAG_BATCH_SIZE:
        return np.vstack(
            [compute_lags(series, half, first_step, seasons) for half in np.array_split(positions, 2)]
        )
    position_column = positions[:, None]
    recent = series[np.maximum(position_column - _RECENT_LAG_OFFSETS, 0)]
    last = recent[:, :1]
    # In a running sum of the whole series, one huge value would round away all later ones.
    sums = np.cumsum((recent - last) * (position_column >= _RECENT_LAG_OFFSETS), axis=1)[
        :, _MOVING_AVERAGE_WINDOWS - 1
    ]
    differences = recent[:, :_N_DIFFERENCES] - recent[:, 1 : _N_DIFFERENCES + 1]
    parts = [last, differences, sums / np.minimum(np.maximum(position_column, 1), _MOVING_AVERAGE_WINDOWS)]
    parts += [_compute_seasonal_lags(series, position_column, last, first_step, season) for season in seasons]
    return np.hstack(parts)


def _compute_seasonal_lags(
    series: Floats, position_column: Ints, last: Matrix, first_step: int, season: int
) -> Matrix:
    """Return one season's lags: two differences from the last period, three mean ones, and the phase."""
    seasonal_positions = position_column - season * _SEASONAL_CYCLE_OFFSETS
    is_known = seasonal_positions >= 2
    seasonal_values, previous_values, second_previous_values = (
        series[np.maximum(seasonal_positions - offset, 0)] for offset in range(3)
    )
    weights = is_known / np.maximum(is_known.sum(axis=1, keepdims=True), 1)
    lags = np.empty((len(position_column), _N_LAGS_PER_SEASON))
    lags[:, 0] = seasonal_values[:, 0] - previous_values[:, 0]
    lags[:, 1] = previous_values[:, 0] - last[:, 0]
    lags[:, 2] = (weights * (seasonal_values - previous_values)).sum(axis=1)
    lags[:, 3] = (weights * (previous_values - second_previous_values)).sum(axis=1)
    lags[:, 4] = (weights * (previous_values - last)).sum(axis=1)
    lags[~is_known[:, 0]] = math.nan
    angles = (position_column[:, 0] + first_step) % season * (math.tau / season)
    lags[:, 5] = np.sin(angles)
    lags[:, 6] = np.cos(angles)
    return lags


def impute_seasonal_naive(series: Floats, count: int, seasons: tuple[int, ...]) -> Floats:
    """Return `count` imputed next values: the last value plus the changes of the previous period."""
    for season in reversed(seasons):
        if len(series) > season:
            start = len(series) - season
            return np.asarray(series[start + np.arange(count) % season] + series[-1] - series[start - 1])
    return np.full(count, series[-1])


class LagState(NamedTuple):
    """The end of a series: everything from which the next step's lags are computed."""

    recent_values: Floats = np.zeros(0)  # The latest values, after the target transform.
    n_steps: int = 0
    exogenous_values: Floats = np.zeros(0)  # The latest known value of each exogenous feature.
    date: float = math.nan  # The latest date, in years.

    def compute_next_inputs(self, exogenous_values: Floats, seasons: tuple[int, ...]) -> Floats:
        """Return the lag features of the next step, and then the differences of its `exogenous_values`."""
        length = len(self.recent_values)
        lags = compute_lags(self.recent_values, np.array([length]), self.n_steps - length, seasons)[0]
        inputs: Floats = np.concatenate((lags, exogenous_values - self.exogenous_values))
        return inputs.clip(-MAX_ABS_VALUE, MAX_ABS_VALUE)

    def impute_missing_steps(self, count: int, seasons: tuple[int, ...], config: TimeStepConfig) -> LagState:
        """Return the state after `count` missing steps. A long run is shortened by complete periods."""
        if count > config.max_imputed_steps:
            count = config.max_imputed_steps + (count - config.max_imputed_steps) % max(seasons, default=1)
        return (
            self._append_values(impute_seasonal_naive(self.recent_values, count, seasons), seasons)
            if count
            else self
        )

    def append_observation(
        self, value: float, exogenous_values: Floats, date: float, seasons: tuple[int, ...]
    ) -> LagState:
        """Return the state after a step with the transformed `value`.

        Where `exogenous_values` is NaN, the previous value is kept.
        """
        latest_values = np.where(np.isnan(exogenous_values), self.exogenous_values, exogenous_values)
        return self._append_values(np.array([value]), seasons)._replace(
            exogenous_values=latest_values, date=date
        )

    def _append_values(self, values: Floats, seasons: tuple[int, ...]) -> LagState:
        """Return the state with `values` appended, and without values that the lags no longer need."""
        recent = np.concatenate((self.recent_values, values))[-get_history_length(seasons) :]
        return self._replace(recent_values=recent, n_steps=self.n_steps + len(values))

    def to_state(self, prefix: str) -> dict[str, Any]:
        """Return the lag state, under keys that start with `prefix`."""
        return {
            f"{prefix}recent": self.recent_values,
            f"{prefix}n_steps": self.n_steps,
            f"{prefix}drivers": self.exogenous_values,
            f"{prefix}date": self.date,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], prefix: str) -> LagState:
        """Build the lag state from the result of `to_state` with the same `prefix`."""
        return cls(
            recent_values=state[f"{prefix}recent"],
            n_steps=int(state[f"{prefix}n_steps"]),
            exogenous_values=state[f"{prefix}drivers"],
            date=state[f"{prefix}date"],
        )
