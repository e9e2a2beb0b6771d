"""The refit of a forecaster's state from its held samples: of all series, or of one."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from streamsvm.core import (
    TARGET,
    Engine,
    EngineView,
    Fold,
    Ints,
    Snapshot,
    SparseRows,
    cross_val_decision_values,
)
from streamsvm.models.auto.backend import EnsembleBackend
from streamsvm.models.forecaster.backtest import compute_backtest_weights, run_backtest
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.derived_features import build_residual_samples, ensure_input_columns
from streamsvm.models.forecaster.series_fit import (
    SampleTable,
    apply_shared_state,
    find_sample_times,
    fit_series,
    fit_shared_state,
    read_series,
)
from streamsvm.models.forecaster.series_state import SeriesState
from streamsvm.models.forecaster.state import ForecasterState, SeriesId
from streamsvm.models.inputs.arrival_tags import ArrivalTags
from streamsvm.preprocessing.encoder import FeatureEncoder
from streamsvm.preprocessing.series_keys import normalize_key

_MIN_VALIDATION_SAMPLES = 40
_MAX_VALIDATION_SAMPLES = 2000
_HELD_OUT_FRACTION = 0.25
_CORRECTION_RATIO_RANGE = (0.01, 1.2)


def group_arrivals(arrivals: Ints, keys: ArrivalTags) -> dict[SeriesId, list[int]]:
    """Return `arrivals` by series, in the sorted order of the series. Without `keys` there is one."""
    if not keys:
        return {(): arrivals.tolist()} if len(arrivals) else {}
    groups: dict[SeriesId, list[int]] = {}
    get_series_id = functools.cache(normalize_key)
    for arrival, key in keys.get_tags(arrivals).items():
        groups.setdefault(get_series_id(key), []).append(arrival)
    return dict(sorted(groups.items()))


def estimate_correction_ratio(engine: Engine) -> float:
    """Return the absolute error of `engine` on its held-out newest samples, relative to predicting 0."""
    snapshot = engine.take_recent_snapshot(_MAX_VALIDATION_SAMPLES).clear_solution()
    n_samples = len(snapshot.arrival)
    if n_samples < _MIN_VALIDATION_SAMPLES:
        return 1.0
    is_held_out = np.arange(n_samples) >= (1 - _HELD_OUT_FRACTION) * n_samples
    fold = Fold(~is_held_out, np.flatnonzero(is_held_out))
    ((_, rows, values),) = cross_val_decision_values(
        engine, [fold], snapshot=snapshot, settings=engine.settings
    )
    residuals = rows.metadata[:, TARGET]
    total = np.abs(residuals).sum()
    return (
        float(np.clip(np.abs(residuals - values[:, 0]).sum() / total, *_CORRECTION_RATIO_RANGE))
        if total
        else 1.0
    )


class SeriesRefitter:
    """Computes new states from held samples.

    Parameters
    ----------
    encoder
        The model's encoder.
    keys
        The samples' series keys.
    config
        The tuning values.
    """

    def __init__(self, encoder: FeatureEncoder, keys: ArrivalTags, config: ForecasterConfig) -> None:
        self._encoder = encoder
        self._keys = keys
        self._config = config
        self._is_keyed = bool(encoder.key_features)

    def _read_samples(self, state: ForecasterState, rows: SparseRows, arrivals: list[int]) -> SampleTable:
        """Return the table of `rows`, whose arrival numbers are `arrivals`."""
        positions = [state.positions[arrival] for arrival in arrivals] if self._is_keyed else arrivals
        targets = np.array([state.targets[arrival] for arrival in arrivals])
        return SampleTable.from_rows(self._encoder.column_table, rows, targets, np.array(positions))

    def order_arrivals(self, state: ForecasterState, solution: EngineView, arrivals: list[int]) -> list[int]:
        """Return the last of one series' `arrivals` on each of its steps, in time order."""
        samples = self._read_samples(state, solution.get_held_rows(arrivals), arrivals)
        ordered = read_series(self._encoder.column_table, samples, state.shared, self._config)
        return [arrivals[index] for index in ordered.history.indices.tolist()]

    def refit_series(
        self, state: ForecasterState, series_id: SeriesId, solution: EngineView, arrivals: list[int]
    ) -> SeriesState:
        """Return the state of one series from its held `arrivals`, under the current shared estimates."""
        shared, previous, config = state.shared, state.series[series_id], self._config
        samples = self._read_samples(state, solution.get_held_rows(arrivals), arrivals)
        ordered = read_series(self._encoder.column_table, samples, shared, config)
        # A late row or a jump changes only the end of the series. Its fit and its real errors still apply.
        has_grown = self._is_keyed and previous.n_samples + 1 >= previous.refit_size
        template = None if has_grown else previous.linear_component
        fit = fit_series(ordered, samples.positions, shared.pooled, template, self._is_keyed, config)
        series = apply_shared_state(fit.state, shared)
        if not has_grown and previous.long_range is not None:
            series = series._replace(
                component_losses=previous.component_losses,
                path_losses=previous.path_losses,
                refit_size=previous.refit_size,
            )
        return series._replace(
            path_weights=compute_backtest_weights(series, shared.pooled, shared.pooled_losses, None, config),
            next_position=previous.next_position,
            pending_rows=previous.pending_rows,
        )

    def have_seasons_changed(self, state: ForecasterState, samples: Snapshot) -> bool:
        """Return whether the single series of `samples` has another time index or other seasons."""
        table = self._read_samples(state, samples.to_rows(), samples.arrival.astype(np.int64).tolist())
        shared, (ordered,) = fit_shared_state(
            self._encoder.column_table, table, [np.arange(len(table.targets))], self._config
        )
        fit = fit_series(ordered, table.positions, shared.pooled, None, False, self._config)
        seasons, old_seasons = fit.state.linear_component.seasons, state.series[()].linear_component.seasons
        tolerance = self._config.refit.season_match_tolerance
        return (
            shared.time_index._replace(frequency=0) != state.shared.time_index._replace(frequency=0)
            or len(seasons) != len(old_seasons)
            or not np.allclose(seasons, old_seasons, rtol=tolerance, atol=0)
        )

    def keep_latest_samples(self, state: ForecasterState, samples: Snapshot, count: int | None) -> Snapshot:
        """Return the `count` latest of `samples`: by time, or else by rank within their series."""
        arrivals = samples.arrival.astype(np.int64)
        if count is None or len(arrivals) <= count:
            return samples
        table = self._read_samples(state, samples.to_rows(), arrivals.tolist())
        groups = [arrivals.searchsorted(group) for group in group_arrivals(arrivals, self._keys).values()]
        _, times = find_sample_times(self._encoder.column_table, table, groups, self._config)
        ranks = np.empty(len(arrivals))
        for indices in groups:
            ranks[indices] = np.arange(-len(indices), 0)
        order = np.lexsort((arrivals, ranks, np.nan_to_num(times, nan=math.inf)))
        is_kept = np.zeros(len(arrivals), dtype=bool)
        is_kept[order[-count:]] = True
        return samples.select_samples(is_kept)._replace(has_evicted=np.ones_like(samples.has_evicted))

    def refit_all(
        self,
        previous: ForecasterState,
        samples: Snapshot,
        groups: Mapping[SeriesId, list[int]],
        regressor: EnsembleBackend,
        keeps_pending_rows: bool,
    ) -> ForecasterState:
        """Fit all series to `samples`, refit `regressor` on their residuals, and return the new state.

        `groups` has the arrival numbers of each series. `previous` supplies only the samples' targets and
        positions, the output format, and the pending rows if `keeps_pending_rows`.
        """
        config, columns = self._config, self._encoder.column_table
        arrivals = samples.arrival.astype(np.int64)
        table = self._read_samples(previous, samples.to_rows(), arrivals.tolist())
        shared, ordered_series = fit_shared_state(
            columns, table, [arrivals.searchsorted(group) for group in groups.values()], config
        )
        table = table._replace(matrix=None)  # The largest array is not needed again.
        has_time_steps = self._is_keyed and shared.time_index.frequency > 0
        for ordered in ordered_series if has_time_steps else ():
            # Steps replace the row counts, which would reveal the series of an erased sample.
            table.positions[ordered.indices] = ordered.steps
        fits = [
            fit_series(ordered, table.positions, shared.pooled, None, self._is_keyed, config)
            for ordered in ordered_series
        ]

        residuals = np.zeros(len(arrivals))
        input_blocks = []
        get_input_columns = functools.cache(
            lambda count: ensure_input_columns(self._encoder, count, shared.exogenous_features)
        )
        for ordered, fit in zip(ordered_series, fits, strict=True):
            residuals[ordered.indices] = fit.scaled_residuals
            input_blocks.append(
                (ordered.indices, get_input_columns(fit.scaled_inputs.shape[1]), fit.scaled_inputs)
            )
        samples = build_residual_samples(columns, samples, input_blocks, residuals)
        regressor.replace_samples(samples)

        error_scales = [fit.state.error_scale for fit in fits if fit.state.error_scale > 0]
        shared = shared._replace(
            correction_ratio=estimate_correction_ratio(regressor.ensemble.members[0]),
            typical_error_scale=float(np.median(error_scales)) if error_scales else math.nan,
        )
        states = [apply_shared_state(fit.state, shared) for fit in fits]
        backtest = run_backtest(
            [fit.history for fit in fits], states, shared.pooled, shared.correction_ratio, config
        )
        series = {}
        for series_id, ordered, state, weights in zip(
            groups, ordered_series, states, backtest.path_weights, strict=True
        ):
            old_state = previous.series.get(series_id, state)
            series[series_id] = state._replace(
                path_weights=weights,
                next_position=int(ordered.steps[-1]) + 1
                if has_time_steps
                else old_state.next_position * self._is_keyed,
                pending_rows=(old_state if keeps_pending_rows else state).pending_rows,
            )
        return ForecasterState(
            targets=dict(zip(arrivals.tolist(), table.targets.tolist(), strict=True)),
            positions=dict(zip(arrivals.tolist(), table.positions.tolist(), strict=True))
            if self._is_keyed
            else {},
            series=series,
            season_check_countdown=self.compute_check_interval(samples),
            refit_countdown=self._compute_refit_interval(samples),
            shared=shared._replace(pooled_losses=backtest.pooled_losses),
            intervals=backtest.intervals,
            output_format=previous.output_format,
        )

    def compute_check_interval(self, samples: Snapshot) -> int:
        """Return the number of samples until the next check of the seasons. With keys, that is a refit."""
        refit = self._config.refit
        if self._is_keyed:
            return max(self._compute_refit_interval(samples), refit.min_season_check_interval)
        increment = samples.n_arrivals // refit.arrivals_per_interval_increment
        return min(refit.min_season_check_interval + increment, refit.max_season_check_interval)

    def _compute_refit_interval(self, samples: Snapshot) -> int:
        """Return the number of samples until the next refit, which costs about as much as `samples` did."""
        refit = self._config.refit
        if samples.n_arrivals < refit.short_series_length:
            return samples.n_arrivals // refit.short_series_interval_divisor
        return min(samples.n_arrivals, max(len(samples.arrival), refit.min_steady_state_interval))
