"""Forecasts from past steps of the series, which give the paths' weights and the intervals."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamsvm.core import Floats, Ints, Matrix
from streamsvm.models.forecaster.combination import MEAN_PATH, N_PATHS, PRIOR_LOSSES
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.history import History
from streamsvm.models.forecaster.intervals import IntervalModel, get_level_rate
from streamsvm.models.forecaster.long_range import PooledModel
from streamsvm.models.forecaster.series_state import SeriesState

_MIN_RELATIVE_LOSS = 1e-6
_PRIOR_DEMAND_COUNT = 3
_MAX_SCALE_GROWTH = 1.2
_MEAN_TIE_RATIO = 1.04  # The mean is the simplest path, so it wins a tie within the noise of a backtest.
_MEAN_RATIO_RANGE = (0.9, 10.0)


class _PastForecast(NamedTuple):
    """The forecasts of one series from one origin, for the later steps that have a sample."""

    series_index: int
    series: SeriesState  # At the origin.
    depths: Ints
    paths: Matrix  # Of shape (n_samples, N_PATHS).
    targets: Floats


class BacktestResult(NamedTuple):
    """What a backtest estimates."""

    path_weights: list[Floats]  # By series.
    pooled_losses: Matrix  # Of shape (2, N_PATHS): the relative losses of continuous and intermittent series.
    intervals: IntervalModel


def run_backtest(
    histories: Sequence[History],
    states: Sequence[SeriesState],
    pooled: PooledModel,
    correction_ratio: float,
    config: ForecasterConfig,
) -> BacktestResult:
    """Refit some series without their last steps, and forecast those steps.

    Parameters
    ----------
    histories, states
        Each series' samples, and its fitted state.
    pooled
        The estimates that they share.
    correction_ratio
        The factor by which the SVR reduces the recursive path's error. The backtest itself omits the SVR.
    config
        The tuning values.
    """
    forecasts = list(_iter_past_forecasts(histories, states, pooled, config))
    own_losses: defaultdict[int, Floats] = defaultdict(lambda: np.zeros(N_PATHS))
    for forecast in forecasts:
        power = 2 if _is_intermittent(states[forecast.series_index]) else 1
        errors = np.abs(forecast.paths - forecast.targets[:, None])
        errors[:, 0] *= correction_ratio
        own_losses[forecast.series_index] += (errors**power).sum(axis=0)
    for index, losses in own_losses.items():
        # A forecast of 0 is best while no demand occurs, which shows nothing about the rate.
        if (long_range := states[index].long_range) is not None:
            losses += _PRIOR_DEMAND_COUNT * (long_range.demand_size * long_range.scale.size) ** 2
    # Each series counts the same, whatever its scale and its noise.
    relative_losses = {index: losses / losses.mean() for index, losses in own_losses.items() if losses.any()}
    pooled_losses = PRIOR_LOSSES.copy()
    pooled_losses[:, 0] = correction_ratio
    for is_intermittent in (False, True):
        if group := [
            losses
            for index, losses in relative_losses.items()
            if _is_intermittent(states[index]) == is_intermittent
        ]:
            pooled_losses[int(is_intermittent)] = np.mean(group, axis=0)
    weights = [
        compute_backtest_weights(series, pooled, pooled_losses, relative_losses.get(index), config)
        for index, series in enumerate(states)
    ]
    return BacktestResult(weights, pooled_losses, _fit_intervals(forecasts, states, weights, config))


def compute_backtest_weights(
    series: SeriesState,
    pooled: PooledModel,
    pooled_losses: Matrix,
    own_losses: Floats | None,
    config: ForecasterConfig,
) -> Floats:
    """Return the path weights of `series` from the relative losses of all series, and any of its own."""
    backtest = config.backtest
    is_intermittent = _is_intermittent(series)
    priors = np.array(backtest.intermittent_prior_weights if is_intermittent else backtest.prior_weights)
    # The autoregression needs many rows in all, and two periods of this series.
    min_rows = config.autoregression.min_rows_per_lag * len(pooled.coefficients)
    priors[-1] *= (
        min(pooled.n_regression_rows / min_rows, 1.0)
        * min(series.n_samples / (2 * pooled.season + 2), 1.0) ** 2
    )
    if series.n_samples > min_rows + pooled.season:
        priors[-1] *= backtest.own_autoregression_factor
    losses = pooled_losses[int(is_intermittent)].clip(_MIN_RELATIVE_LOSS)
    length_ratio = series.n_samples / backtest.own_loss_half_weight_steps
    if own_losses is not None:
        losses = losses * (own_losses.clip(_MIN_RELATIVE_LOSS) / losses) ** (
            length_ratio / (1 + length_ratio)
        )
    weights: Floats = priors * losses**-backtest.loss_exponent
    mean_ratio = losses[MEAN_PATH] / np.delete(losses, MEAN_PATH).min() / _MEAN_TIE_RATIO
    weights[MEAN_PATH] *= np.clip(mean_ratio, *_MEAN_RATIO_RANGE) ** -backtest.mean_loss_exponent
    return weights / weights.sum()


def _is_intermittent(series: SeriesState) -> bool:
    return series.long_range is not None and series.long_range.is_intermittent


def _iter_past_forecasts(
    histories: Sequence[History], states: Sequence[SeriesState], pooled: PooledModel, config: ForecasterConfig
) -> Iterator[_PastForecast]:
    """Yield the forecasts of a sample of the series, from each of several origins."""
    backtest = config.backtest
    lengths = np.array([history.steps[-1] + 1 for history in histories])
    indices = [
        index
        for index in np.argsort(lengths, kind="stable").tolist()
        if lengths[index] > backtest.min_history_steps
    ]
    if not indices:
        return
    if len(indices) > backtest.max_series:
        indices = [indices[rank * len(indices) // backtest.max_series] for rank in range(backtest.max_series)]
    length = float(np.median(lengths[indices]))
    horizon = np.clip(backtest.horizon_seasons * pooled.season, *backtest.horizon_range)
    horizon = int(min(horizon, backtest.max_horizon_fraction * length))
    min_origins, max_origins = backtest.origin_count_range
    n_origins = min(max(backtest.max_series // len(indices), min_origins), max_origins)
    # A series that has two periods keeps them, or its backtest would lack the season.
    min_length = max(length / 2, 2 * pooled.season if length > 2 * pooled.season + 1 else 0)
    horizon = min(horizon, int(length - min_length))
    last_cut = min(horizon * (n_origins + 1) / 2, length - min_length)
    for cut in np.unique(np.linspace(horizon, last_cut, n_origins).astype(int)).tolist():
        masks = {index: histories[index].steps < lengths[index] - cut for index in indices}
        pasts = {
            index: histories[index].select_samples(mask)
            for index, mask in masks.items()
            if np.count_nonzero(mask) >= backtest.min_history_steps
        }
        if not pasts:
            continue
        past_pooled = pooled.refit_estimates(list(pasts.values()), config)
        for index, past in pasts.items():
            template = states[index].linear_component._replace(
                coefficients=np.zeros(0), input_limits=np.zeros(0)
            )
            series, _ = SeriesState.fit(past, past_pooled, template, config)
            history = histories[index]
            depths = history.steps - past.steps[-1]
            future_indices = np.flatnonzero((depths > 0) & (depths <= horizon))
            if len(future_indices):
                paths = _forecast_paths(series, history, future_indices, depths[future_indices], config)
                yield _PastForecast(
                    index, series, depths[future_indices], paths, history.targets[future_indices]
                )


def _forecast_paths(
    series: SeriesState, history: History, indices: Ints, depths: Ints, config: ForecasterConfig
) -> Matrix:
    """Return the paths of `series`, without the SVR, for the samples `indices` of `history`."""
    linear = series.linear_component
    lag_state = series.lag_state
    paths = np.empty((len(indices), N_PATHS))
    if series.long_range is not None:
        series.long_range.forecast_paths(int(depths[-1]))
    for row, (index, depth) in enumerate(zip(indices.tolist(), depths.tolist(), strict=True)):
        n_missing = series.lag_state.n_steps + depth - 1 - lag_state.n_steps
        lag_state = lag_state.impute_missing_steps(n_missing, linear.seasons, config.time_steps)
        inputs = lag_state.compute_next_inputs(history.exogenous_values[index], linear.seasons)
        components = series.compute_components(inputs[None], np.zeros(1), config)
        paths[row] = series.compute_paths(components, history.effects[index : index + 1], depth, config)[0]
        lag_state = lag_state.append_observation(
            linear.target_transform.transform(paths[row, 0]),
            history.exogenous_values[index],
            np.nan,
            linear.seasons,
        )
    return paths


def _fit_intervals(
    forecasts: Sequence[_PastForecast],
    states: Sequence[SeriesState],
    weights: Sequence[Floats],
    config: ForecasterConfig,
) -> IntervalModel:
    """Fit the intervals to the errors of the weighted `forecasts`."""
    columns = [np.zeros((3, 0))]
    for index, series, depths, paths, targets in forecasts:
        if series.error_scale > 0:
            series = series._replace(path_weights=weights[index])
            depth_weights = np.array(
                [series.compute_path_weights(depth, config) for depth in depths.tolist()]
            )
            values = series.value_scale.to_values((paths * depth_weights).sum(axis=1))
            # The intervals use the current scale, which includes any change of level since the origin.
            error_scale = max(series.error_scale, states[index].error_scale / _MAX_SCALE_GROWTH)
            errors = np.abs(values - series.value_scale.to_values(targets)) / error_scale
            columns.append(np.array([errors, np.full(len(errors), get_level_rate(series)), depths]))
    errors, level_rates, depths = np.hstack(columns)
    return IntervalModel.fit(errors, level_rates, depths, config.backtest.max_errors)
