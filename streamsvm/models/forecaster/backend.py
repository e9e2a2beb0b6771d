"""The forecaster's backend: a small state for each series, and one self-tuning SVR for all of them.

The SVR learns the residuals of the series' linear components. The lags and those residuals are derived from
the held samples. A refit derives all of them again, so an erasure, a relabeling and a batch are each
implemented as a refit.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import (
    ABSOLUTE_ERROR,
    MAX_ABS_VALUE,
    TARGET,
    ColumnNames,
    Engine,
    Floats,
    Ints,
    Matrix,
    PredictionBuffers,
    Settings,
    Snapshot,
    SparseRows,
    Transaction,
    WeightedEnsemble,
)
from streamsvm.errors import InvalidSampleError
from streamsvm.models.auto.backend import EnsembleBackend
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.derived_features import (
    build_derived_features,
    ensure_input_columns,
    is_derived_feature,
)
from streamsvm.models.forecaster.lags import LagState, count_lags
from streamsvm.models.forecaster.output_format import OutputFormat
from streamsvm.models.forecaster.refit import SeriesRefitter, group_arrivals
from streamsvm.models.forecaster.series_state import SeriesState
from streamsvm.models.forecaster.state import ForecasterState, SeriesId
from streamsvm.models.forecaster.timeline import SECONDS_PER_YEAR, TimeIndex, count_missing_steps
from streamsvm.models.inputs.arrival_tags import ArrivalTags
from streamsvm.models.state.backend import SupervisedBackend
from streamsvm.preprocessing.dates import datetime_to_years
from streamsvm.preprocessing.encoder import FeatureEncoder
from streamsvm.preprocessing.feature_types import FeatureValue, parse_value

_EMPTY_SERIES = SeriesState()


class ForecastStep(NamedTuple):
    """One row, with the inputs that its position in its series determines."""

    series_id: SeriesId
    series: SeriesState  # It has no samples if the row is its first.
    lag_state: LagState  # The lag state before the row.
    sample: dict[Any, Any]  # The row's features, including the derived ones.
    inputs: Floats  # The inputs of the linear component. It is empty before the first sample.
    exogenous_values: Floats
    date: float  # In years, or NaN without a time index.

    @property
    def depth(self) -> int:
        """The number of steps from the series' last one to this row."""
        return self.lag_state.n_steps - self.series.lag_state.n_steps + 1

    @property
    def is_past(self) -> bool:
        """Whether the row's date is not after that of the series' last step."""
        return self.date <= self.series.lag_state.date

    def advance_lag_state(self, target: float) -> LagState:
        """Return the lag state after this step, given its untransformed `target`."""
        linear = self.series.linear_component
        return self.lag_state.append_observation(
            linear.target_transform.transform(target), self.exogenous_values, self.date, linear.seasons
        )


class StepForecast(NamedTuple):
    """The forecast of a `ForecastStep`, and its parts."""

    value: float
    components: Floats  # On the transformed scale.
    paths: Floats
    effect: float


class ForecasterBackend(SupervisedBackend):
    """The states of the series, and a self-tuning regressor that learns their scaled residuals.

    Parameters
    ----------
    settings
        The settings that the regressor's members share.
    names
        The model's columns.
    transaction
        The model's transaction.
    config
        The tuning values.

    Attributes
    ----------
    explained_step
        The step whose series and depth `compute_decision_values` applies to all rows.
    last_step
        The step of the last pending row, for its explanation.
    """

    def __init__(
        self, settings: Settings, names: ColumnNames, transaction: Transaction, config: ForecasterConfig
    ) -> None:
        self.settings = settings
        self.config = config
        self.needs_rebuild = False
        self.state = ForecasterState.create_initial(config)
        self.explained_step: ForecastStep | None = None
        self.last_step: ForecastStep | None = None
        self._regressor = EnsembleBackend(settings, ABSOLUTE_ERROR, names, transaction, config.regressor)
        self._transaction = transaction
        self._loaded_series: list[SeriesState] = []
        self._loaded_arrivals = np.zeros(0, dtype=np.int64)

    def attach_inputs(self, encoder: FeatureEncoder, keys: ArrivalTags) -> None:
        """Set the model's `encoder` and its samples' `keys`, which exist only after the backend is loaded."""
        self.encoder = encoder
        self._keys = keys
        self._is_keyed = bool(encoder.key_features)
        self._refitter = SeriesRefitter(encoder, keys, self.config)
        # The arrival numbers of each series' samples, including evicted ones. A single series has no entry.
        groups = group_arrivals(self._loaded_arrivals, keys)
        self._arrivals_by_series = groups if self._is_keyed else {}
        self.state.series.update(zip(groups, self._loaded_series, strict=True))
        self._loaded_series, self._loaded_arrivals = [], np.zeros(0, dtype=np.int64)

    @property
    def ensemble(self) -> WeightedEnsemble:
        """The ensemble of the residual regressor."""
        return self._regressor.ensemble

    @property
    def engines(self) -> Collection[Engine]:
        return self._regressor.engines

    @property
    def full_window_engine(self) -> Engine:
        return self._regressor.full_window_engine

    @property
    def best_member(self) -> Engine:
        return self._regressor.best_member

    def set_window(self, size: int) -> None:
        self._regressor.set_window(size)
        self.settings = self._regressor.settings

    # Saving and loading.

    def load_state(
        self, snapshots: list[Snapshot], tuning_state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        arrivals = snapshots[0].arrival.astype(np.int64)
        self.state, self._loaded_series = ForecasterState.from_state(tuning_state, arrivals, self.config)
        self._loaded_arrivals = arrivals
        self._regressor.load_state(snapshots, tuning_state, previous_settings)
        self.needs_rebuild = self._regressor.needs_rebuild

    def get_committed_snapshots(self) -> list[Snapshot]:
        return self._regressor.get_committed_snapshots()

    def get_committed_tuning_state(self, old_codes: Ints) -> dict[str, Any]:
        unchanged: tuple[ForecasterState, dict[SeriesId, SeriesState | None]] = self.state, {}
        state, replaced_series = self._transaction.get_savepoint(ForecasterBackend, unchanged)
        arrivals = self.get_committed_snapshots()[0].arrival.astype(np.int64)
        series = [
            replaced_series.get(series_id) or state.series[series_id]
            for series_id in group_arrivals(arrivals, self._keys)
        ]
        return self._regressor.get_committed_tuning_state(old_codes) | state.to_state(arrivals, series)

    def _create_savepoint(self) -> None:
        """Save the state, with a dict in which `_set_series` saves the series that it replaces."""
        self._transaction.create_savepoint(ForecasterBackend, lambda: (self.state, {}))

    def _set_series(self, series_id: SeriesId, series: SeriesState) -> None:
        """Replace the state of one series, in the open transaction."""
        self._create_savepoint()
        saved_state, replaced_series = self._transaction.savepoints[ForecasterBackend]
        replaced_series.setdefault(series_id, saved_state.series.get(series_id))
        self.state.series[series_id] = series
        self.last_step = None

    def set_output_format(self, output_format: OutputFormat) -> None:
        """Replace the output format, in the open transaction."""
        if output_format != self.state.output_format:
            self._create_savepoint()
            self.state = self.state._replace(output_format=output_format)

    # Single-row backend operations. Their rows have the derived features, and residuals as targets.

    def predict_row(self, rows: SparseRows, with_probabilities: bool = False) -> int:
        return self._regressor.predict_row(rows, with_probabilities)

    @property
    def last_prediction(self) -> PredictionBuffers:
        return self._regressor.last_prediction

    def learn_rows(self, rows: SparseRows) -> None:
        self._regressor.learn_rows(rows)

    # The series.

    def get_series(self, series_id: SeriesId) -> SeriesState:
        """Return the state of a series, which is empty unless one of its samples is held."""
        series = self.state.series.get(series_id, _EMPTY_SERIES)
        if self._is_keyed and series.n_samples:
            arrivals, solution = self._arrivals_by_series[series_id], self.full_window_engine.solution
            if not (solution.filter_held_arrivals(arrivals[-1:]) or solution.filter_held_arrivals(arrivals)):
                return _EMPTY_SERIES
        return series

    def list_series(self) -> list[SeriesId]:
        """Return the series that have a held sample."""
        return [series_id for series_id in self.state.series if self.get_series(series_id).n_samples]

    def get_series_arrivals(self, series_id: SeriesId) -> list[int]:
        """Return the increasing arrival numbers of a series' held samples."""
        solution = self.full_window_engine.solution
        if self._is_keyed:
            return solution.filter_held_arrivals(self._arrivals_by_series.get(series_id, []))
        return list(solution.get_held_arrivals().tolist())

    def list_step_arrivals(self, series_id: SeriesId) -> list[int]:
        """Return the arrival number of the sample on each step of a series, in time order."""
        arrivals = self.get_series_arrivals(series_id)
        if not arrivals or self.state.shared.time_index == TimeIndex():
            return arrivals
        return self._refitter.order_arrivals(self.state, self.full_window_engine.solution, arrivals)

    def _get_next_position(self, series: SeriesState) -> int:
        return series.next_position if self._is_keyed else self.full_window_engine.solution.n_arrivals

    # Forecasting.

    def build_step(
        self,
        series_id: SeriesId,
        x: dict[Any, Any],
        time: float,
        start: LagState | None = None,
        n_skipped: int = 0,
    ) -> ForecastStep:
        """Return the step of the row `x`.

        Parameters
        ----------
        series_id
            The row's series.
        x
            The row's features.
        time
            The row's `t` in seconds, or NaN.
        start
            The lag state that the row follows. None means the one after the series' last step.
        n_skipped
            The number of pending rows between the last sample and `x`. It applies only if `start` is None.
        """
        _check_feature_names(x)
        series, shared = self.get_series(series_id), self.state.shared
        lag_state = series.lag_state if start is None else start
        if not series.n_samples:
            return ForecastStep(series_id, series, lag_state, x, np.zeros(0), np.zeros(0), math.nan)
        date = self.get_date(x, time)
        row_distance = (
            1 if start is not None else self._get_next_position(series) + n_skipped - series.last_position
        )
        n_missing = int(count_missing_steps(row_distance, date - lag_state.date, shared.time_index.frequency))
        seasons = series.linear_component.seasons
        lag_state = lag_state.impute_missing_steps(n_missing, seasons, self.config.time_steps)
        exogenous_values = np.array([self._get_numeric_value(x, name) for name in shared.exogenous_features])
        inputs = lag_state.compute_next_inputs(exogenous_values, seasons)
        scaled_inputs = series.scale_inputs(inputs[None])[0] if self._is_keyed else inputs
        sample = x | build_derived_features(scaled_inputs.tolist(), shared.exogenous_features)
        return ForecastStep(series_id, series, lag_state, sample, inputs, exogenous_values, date)

    def _parse_value(self, name: Hashable, value: Any) -> FeatureValue:
        """Return the parsed `value` of the feature `name`, or NaN if it is invalid."""
        try:
            parsed = parse_value(value, self.encoder.feature_types.get(name))
        # The encoder rejects the value later, in an error that names the feature.
        except TypeError, ValueError, OverflowError:
            return math.nan
        if isinstance(parsed, str) and name not in self.encoder.feature_types:
            return self.encoder.parse_string(parsed, self.encoder.rules.string_types.get(name, "category"))
        return parsed

    def _get_numeric_value(self, x: dict[Any, Any], name: Hashable) -> float:
        """Return the feature `name` of `x`: 0 if it is absent, and NaN if it is not a valid number."""
        value = self._parse_value(name, x.get(name, 0.0))
        return value if isinstance(value, float) and abs(value) <= MAX_ABS_VALUE else math.nan

    def get_date(self, x: dict[Any, Any], time: float) -> float:
        """Return the time index of the row `x`, whose `t` is `time`, in years. It is NaN if there is none."""
        time_index = self.state.shared.time_index
        for name in time_index.features:
            if hasattr(value := self._parse_value(name, x.get(name)), "year"):
                return float(time_index.convert_years(datetime_to_years(value)))  # type: ignore[arg-type]
        return (
            float(time_index.convert_years(time / SECONDS_PER_YEAR))
            if time_index.uses_sample_times
            else math.nan
        )

    def parse_time_index(self, value: Any) -> Any:
        """Return a valid raw `value` of the time index as a datetime or a float."""
        return self._parse_value(next(iter(self.state.shared.time_index.features), None), value)

    def predict_step(self, step: ForecastStep, row: SparseRows) -> StepForecast:
        """Forecast `step`. `row` is the encoded `step.sample`."""
        self._regressor.ensemble.predict_row(row)
        series, config = step.series, self.config
        if not series.n_samples:
            return StepForecast(self.state.shared.pooled.typical_target, np.zeros(0), np.zeros(0), 0.0)
        corrections = self._regressor.last_prediction.decision_values[:1]
        components = series.compute_components(step.inputs[None], corrections, config)
        effect = self.state.shared.effects.compute_row_effect(self.encoder.column_table, row)
        paths = series.compute_paths(components, np.array([effect]), step.depth, config)[0]
        return StepForecast(
            series.combine_paths(paths[None], step.depth, config).item(), components[0], paths, effect
        )

    def forecast_step(self, step: ForecastStep) -> tuple[float, LagState]:
        """Return the forecast for `step`, and the lag state from which the recursive path continues."""
        forecast = self.predict_step(step, self.encoder.encode_row(step.sample))
        return forecast.value, step.advance_lag_state(
            forecast.paths[0]
        ) if step.series.n_samples else step.lag_state

    def compute_decision_values(self, rows: SparseRows, for_votes: bool = False) -> Matrix:
        """Return the forecasts, of shape (n_rows, 1), for `rows` that include their derived features."""
        step, shared, table = self.explained_step, self.state.shared, self.encoder.column_table
        if step is None or not step.series.n_samples:
            return np.full((rows.n_rows, 1), shared.pooled.typical_target)
        series = step.series
        n_inputs = count_lags(series.linear_component.seasons) + len(shared.exogenous_features)
        columns = ensure_input_columns(self.encoder, n_inputs, shared.exogenous_features)
        matrix = rows.to_csr(len(table.parent_column))
        components = series.compute_components(
            series.unscale_inputs(matrix[:, columns].toarray()),
            self._regressor.ensemble.compute_decision_values(rows)[:, 0],
            self.config,
        )
        paths = series.compute_paths(
            components, shared.effects.compute_effects(table, matrix), step.depth, self.config
        )
        return series.combine_paths(paths, step.depth, self.config)[:, None]

    # Learning.

    def skip_rows(self, series_id: SeriesId, count: int, pending_rows: Ints) -> None:
        """Count `count` rows of a series that have no target, which preserves the seasons' phase.

        `pending_rows` are the hashes of the series' rows that are still pending afterwards.
        """
        self._transaction.make_compound()
        if (series := self.get_series(series_id)).n_samples:
            next_position = series.next_position + count
            self._set_series(
                series_id,
                series._replace(
                    next_position=next_position, pending_rows=pending_rows, pending_lag_state=None
                ),
            )
        self._regressor.skip_arrivals(count)

    def learn_step(
        self, step: ForecastStep, row: SparseRows, forecast: StepForecast, pending_rows: Ints
    ) -> None:
        """Learn one step, and refit its series or all series if that is due.

        Parameters
        ----------
        step
            The step to learn.
        row
            The encoded `step.sample`, with its original target, which is overwritten with the residual.
        forecast
            The result of `predict_step` for the step.
        pending_rows
            The hashes of the series' rows that are still pending afterwards.
        """
        state, config, series_id = self.state, self.config, step.series_id
        series = self.get_series(series_id)  # Unlike `step.series`, it includes any skipped rows.
        target = row.metadata.item(TARGET)
        arrival, position = self.full_window_engine.solution.n_arrivals, self._get_next_position(series)
        is_next_step = bool(series.n_samples) and not step.is_past
        is_regular = is_next_step and abs(target - forecast.value) <= series.outlier_limit
        needs_series_fit = not is_regular or (self._is_keyed and series.n_samples + 1 >= series.refit_size)
        is_first_sample = not state.series
        needs_check = state.season_check_countdown <= 1 or is_first_sample
        if needs_series_fit or needs_check:
            self._transaction.make_compound()
        self._create_savepoint()
        state.targets[arrival] = target
        if self._is_keyed:
            state.positions[arrival] = position
            self._arrivals_by_series.setdefault(series_id, []).append(arrival)
        intervals, residual = state.intervals, 0.0
        if is_next_step:
            series, error = series.record_errors(
                target, forecast.components, forecast.paths, step.depth, config
            )
            if step.depth == 1:
                intervals = intervals.append_step_error(step.series, error, config.backtest.max_errors)
        if is_regular:
            residual = series.linear_component.target_transform.transform(target) - forecast.components[1]
            series = series.append_target(step.advance_lag_state(target), target, forecast.effect, position)
        self._set_series(
            series_id,
            series._replace(next_position=position + 1, pending_rows=pending_rows, pending_lag_state=None),
        )
        self.state = state._replace(
            intervals=intervals,
            season_check_countdown=state.season_check_countdown - 1,
            refit_countdown=state.refit_countdown - 1,
        )
        row.metadata[0, TARGET] = min(max(residual / series.input_scale, -MAX_ABS_VALUE), MAX_ABS_VALUE)
        self._regressor.learn_rows(row)
        solution = self.full_window_engine.solution
        if needs_series_fit and (arrivals := self.get_series_arrivals(series_id)):
            self._set_series(
                series_id, self._refitter.refit_series(self.state, series_id, solution, arrivals)
            )
        if needs_check:
            self._check_seasons(is_first_sample)

    def learn_many(self, rows: SparseRows) -> None:
        """Append `rows`, which have no derived features, to the held samples, and refit."""
        _check_feature_names(map(self.encoder.column_table.get_column_name, np.unique(rows.indices).tolist()))
        self._transaction.make_compound()
        self._create_savepoint()
        engine = self.full_window_engine
        arrivals = engine.solution.n_arrivals + np.arange(rows.n_rows)
        for series_id, group in group_arrivals(arrivals, self._keys).items() if self._is_keyed else ():
            series = self.get_series(series_id)
            next_position = series.next_position + len(group)
            self.state.positions.update(zip(group, range(series.next_position, next_position), strict=True))
            self._set_series(series_id, series._replace(next_position=next_position))
        self.state.targets.update(zip(arrivals.tolist(), rows.metadata[:, TARGET].tolist(), strict=True))
        self._refit_samples(
            self._refitter.keep_latest_samples(self.state, self._join_samples(rows), self.settings.window)
        )

    def _join_samples(self, rows: SparseRows) -> Snapshot:
        """Return the held samples and `rows`, without evicting any."""
        engine = self.full_window_engine
        store = self._regressor.create_store(engine.take_snapshot())
        if self.settings.window is not None:
            store.set_window(max(self.settings.window, engine.solution.n_held + rows.n_rows))
        store.add_unsolved(rows)
        store.flush()
        return store.take_snapshot()

    def relabel_samples(self, arrivals: Sequence[int], target: float) -> None:
        """Set the original target of the samples `arrivals`, and refit, because later lags depend on it."""
        self._transaction.make_compound()
        self._create_savepoint()
        self.state = self.state._replace(targets=self.state.targets | dict.fromkeys(arrivals, target))
        self._refit_samples(self.full_window_engine.take_snapshot(), keeps_pending_rows=True)

    def forget_samples(self, arrivals: Sequence[int]) -> None:
        self._regressor.forget_samples(arrivals)
        self.needs_rebuild = True

    def forget_queries(self) -> None:
        series = {
            series_id: series._replace(pending_rows=_EMPTY_SERIES.pending_rows, pending_lag_state=None)
            if len(series.pending_rows)
            else series
            for series_id, series in self.state.series.items()
        }
        self.state, self.last_step, self.explained_step = self.state._replace(series=series), None, None

    def rebuild_state(self) -> None:
        self._refit_samples(self.full_window_engine.take_snapshot())
        self.needs_rebuild = False

    # Refitting.

    def _check_seasons(self, is_first_sample: bool) -> None:
        """Refit if a refit is due, or if the time index or the seasons of a single series have changed."""
        state = self.state
        samples = self.full_window_engine.take_snapshot()
        if (
            is_first_sample
            or self._is_keyed
            or state.refit_countdown <= 0
            or self._refitter.have_seasons_changed(state, samples)
        ):
            self._refit_samples(samples, keeps_pending_rows=True)
            intervals = self.state.intervals._replace(step_errors=state.intervals.step_errors)
            self.state = self.state._replace(intervals=intervals)
        else:
            self.state = state._replace(season_check_countdown=self._refitter.compute_check_interval(samples))

    def _refit_samples(self, samples: Snapshot, keeps_pending_rows: bool = False) -> None:
        """Replace the held samples with `samples`, and fit all series and the regressor to them."""
        self._transaction.make_compound()
        self._create_savepoint()
        self.last_step = None
        groups = group_arrivals(samples.arrival.astype(np.int64), self._keys)
        self._arrivals_by_series = groups if self._is_keyed else {}
        if groups:
            self.state = self._refitter.refit_all(
                self.state, samples, groups, self._regressor, keeps_pending_rows
            )
        else:
            self.state = ForecasterState.create_initial(self.config)
            self._regressor.replace_samples(samples)


def _check_feature_names(names: Iterable[Any]) -> None:
    """Raise InvalidSampleError if one of `names` is the name of a derived feature."""
    for name in filter(is_derived_feature, names):
        raise InvalidSampleError(
            f"the feature name {name!r} is reserved by the forecaster: rename that feature"
        )
