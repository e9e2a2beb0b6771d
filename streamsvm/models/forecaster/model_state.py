"""The forecaster's model state, whose methods implement those of `AutoForecaster` and `RowByRow`."""

import datetime
import hashlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from streamsvm.core import TARGET, TIME, WEIGHT, Floats, SparseRows
from streamsvm.models.explanation import Explanation, compute_importances, explain_output
from streamsvm.models.forecaster.backend import ForecasterBackend, ForecastStep
from streamsvm.models.forecaster.derived_features import (
    aggregate_contributions,
    drop_derived_features,
    is_derived_feature,
)
from streamsvm.models.forecaster.extrapolation import extrapolate_features
from streamsvm.models.forecaster.state import SeriesId
from streamsvm.models.shapley import get_first_decision_value
from streamsvm.models.state.model_state import ModelState, mark_mutating
from streamsvm.models.state.period import Period
from streamsvm.preprocessing.batches import to_row_list
from streamsvm.preprocessing.columns import decode_rows
from streamsvm.preprocessing.feature_warnings import warn_about_feature
from streamsvm.preprocessing.frames import to_frame, unwrap_scalar
from streamsvm.preprocessing.numbers import is_missing
from streamsvm.preprocessing.scalars import sort_values, to_seconds, validate_target, validate_weight
from streamsvm.preprocessing.series_keys import normalize_key, read_key

SAMPLE_TIME_NAME = "t"


def _hash_sample(x: dict[Any, Any]) -> int:
    """Return a 56-bit hash of the features `x` that is the same in every process."""
    digest = hashlib.blake2b(ascii(sorted(map(ascii, x.items()))).encode(), digest_size=7)
    return int.from_bytes(digest.digest())


def _warn_if_long_table(frame: Any) -> None:
    """Warn if the dates of the Narwhals `frame` repeat, and identify its rows together with its strings."""
    dates = [name for name, dtype in frame.schema.items() if isinstance(dtype, nw.Date | nw.Datetime)]
    keys = [
        name
        for name, dtype in frame.schema.items()
        if isinstance(dtype, nw.String | nw.Categorical | nw.Enum)
    ]
    if dates and keys and 0 < 2 * len(frame.unique(dates)) <= len(frame) == len(frame.unique(dates + keys)):
        warn_about_feature(
            dates[0], f"has each date in several rows. If those are different series, give by={keys!r}"
        )


class ForecasterModelState(ModelState):
    """The learned state of an `AutoForecaster`."""

    backend: ForecasterBackend
    min_keyed_window = 150_000

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.encoder.is_derived_feature = is_derived_feature
        self.backend.attach_inputs(self.encoder, self.ids.keys)

    def get_series_id(self, x: dict[Any, Any]) -> SeriesId:
        """Return the series of the converted row `x`."""
        return normalize_key(read_key(x, self.encoder.key_features))

    def get_time(self, x: dict[Any, Any], t: Any) -> float:
        """Return the time `t`, or else the time feature of `x`, in seconds. It is NaN without either."""
        t = x.get(self.encoder.time_feature) if t is None and self.encoder.time_feature is not None else t
        return math.nan if t is None else to_seconds(t)

    def get_time_index(self) -> Hashable:
        """Return the value of `AutoForecaster.time_index`."""
        time_index = self.backend.state.shared.time_index
        if time_index.uses_sample_times:
            return SAMPLE_TIME_NAME if self.encoder.time_feature is None else self.encoder.time_feature
        return time_index.features[0] if time_index.features else None

    # Erasure.

    @mark_mutating
    def forget_period(self, period: Period) -> int:
        """Erase the samples of `period`. This is not rebuild-exempt, because it reads the time index."""
        return super().forget_period(period)

    def _read_sample_times(self, rows: SparseRows) -> Floats | None:
        """Return the `t` of the held `rows`, or else the dates of their time index, or else None."""
        times = super()._read_sample_times(rows)
        if times is not None or not (names := self.backend.state.shared.time_index.features):
            return times
        dates = (x.get(names[0]) for x in self._decode_samples(rows))
        return np.array([to_seconds(date) if isinstance(date, datetime.date) else math.nan for date in dates])

    # Learning.

    @mark_mutating
    def learn_target(self, x: dict[Any, Any], y: Any, w: Any, id: Hashable, t: Any, owner: Hashable) -> None:
        """Learn one step. If `x` is pending, the pending rows before it count as missing values."""
        x = self.encoder.convert_row(x)
        backend = self.backend
        key = read_key(x, self.encoder.key_features)
        series_id = normalize_key(key)
        pending_rows = backend.get_series(series_id).pending_rows
        indices = np.flatnonzero(pending_rows == _hash_sample(x)) if len(pending_rows) else pending_rows
        n_skipped = int(indices[-1]) if len(indices) else 0
        remaining_rows = pending_rows[n_skipped + 1 :] if len(indices) else pending_rows[:0]
        weight = validate_weight(w)
        target = None if is_missing(unwrap_scalar(y)) else validate_target(y)
        if target is None or not weight:
            backend.skip_rows(series_id, n_skipped + 1, remaining_rows)
            return
        t = x.get(self.encoder.time_feature) if t is None and self._has_time else t
        time = self.parse_time(t)
        step = backend.build_step(
            series_id,
            self.encoder.fill_required_features(x),
            math.nan if t is None else time,
            n_skipped=n_skipped,
        )
        row = self.encoder.encode_row(step.sample)
        texts = self.encoder.row_texts
        forecast = backend.predict_step(step, row)
        if n_skipped:
            backend.skip_rows(series_id, n_skipped, pending_rows)
        if key or id is not None or owner is not None:
            self.ids.register_samples((id,), (owner,), (key,) if key else ())
        self.record_source(x, texts)
        row.metadata[0] = target, weight, time
        self._record_output_format(x, t)
        backend.learn_step(
            step, row, forecast, pending_rows if step.is_past and not len(indices) else remaining_rows
        )

    def _record_output_format(self, x: dict[Any, Any], t: Any, frame: Any = None) -> None:
        """Record the types of the row `x`, whose time is `t`, and of the Narwhals `frame` that it is from."""
        name = self.get_time_index()
        if name is None:  # The row may complete a history that has one.
            name = next((name for name, value in x.items() if isinstance(value, datetime.date)), None)
        time = x.get(name, x.get(self.encoder.time_feature) if t is None else t)
        output_format = self.backend.state.output_format
        if not is_missing(time):
            output_format = output_format.with_time_value(time)
        self.backend.set_output_format(
            output_format if frame is None else output_format.with_frame(frame, name)
        )

    @mark_mutating
    def learn_history(self, X: Any, y: Any, w: Any, ids: Any, t: Any, owners: Any) -> None:
        """Learn a batch, and record its types for `forecast_many`."""
        frame = to_frame(X)
        if frame is not None and all(frame.shape):
            x = dict(zip(frame.columns, frame.row(len(frame) - 1), strict=True))
        else:
            x = dict(X[-1].items()) if isinstance(X, list | tuple) and X and hasattr(X[-1], "items") else {}
        sample_time = t if isinstance(t, str) or not hasattr(t, "__len__") else next(iter(t), None)
        if frame is not None and not self.encoder.key_features:
            _warn_if_long_table(frame)
        self._record_output_format(x, sample_time, frame)
        self.learn_many(X, y, w, ids, t, owners)

    def set_targets(self, rows: SparseRows, y: Any) -> None:
        """Write the targets `y` to `rows`. A row with a missing target gets the weight 0."""
        targets = to_row_list(y, rows.n_rows, "y")
        is_target_missing = np.array(list(map(is_missing, targets)), dtype=bool)
        rows.metadata[is_target_missing, WEIGHT] = 0.0
        rows.metadata[:, TARGET] = [
            0.0 if is_absent else validate_target(y)
            for y, is_absent in zip(targets, is_target_missing, strict=True)
        ]

    # Forecasting.

    def forecast(self, xs: Sequence[dict[Any, Any]]) -> list[float]:
        """Return a forecast for each of `xs`. The rows of each series are its next steps."""
        xs = list(map(self.encoder.convert_row, xs))
        indices_by_series: dict[SeriesId, list[int]] = {}
        for index, x in enumerate(xs):
            indices_by_series.setdefault(self.get_series_id(x), []).append(index)
        forecasts = np.zeros(len(xs))
        for series_id, indices in indices_by_series.items():
            rows = self.fill_missing_features(series_id, [xs[index] for index in indices])
            forecasts[indices], _ = self.forecast_series(series_id, rows, [None] * len(rows))
        return list(forecasts.tolist())

    def forecast_series(
        self, series_id: SeriesId, xs: Sequence[dict[Any, Any]], times: Sequence[Any]
    ) -> tuple[list[float], list[int]]:
        """Return the forecasts and the depths of a series' next rows `xs`, whose `t` are `times`."""
        forecasts, depths = [], []
        lag_state = None
        if (long_range := self.backend.get_series(series_id).long_range) is not None:
            long_range.forecast_paths(len(xs))
        for x, t in zip(xs, times, strict=True):
            step = self.backend.build_step(series_id, x, self.get_time(x, t), lag_state)
            forecast, lag_state = self.backend.forecast_step(step)
            forecasts.append(forecast)
            depths.append(step.depth)
        return forecasts, depths

    def get_feature_names(self) -> set[Any]:
        """Return the names of the held samples' features, without the derived ones."""
        table = self.encoder.column_table
        stored = np.unique(
            table.get_feature_columns(self.backend.full_window_engine.solution.get_stored_columns())
        )
        return {
            name
            for name in map(table.column_keys.__getitem__, stored.tolist())
            if not is_derived_feature(name)
        }

    def read_last_steps(self, series_id: SeriesId) -> tuple[list[dict[Any, Any]], list[float]]:
        """Return the features and the `t` of those last steps of a series that an extrapolation reads."""
        config = self.backend.config.extrapolation
        count = config.n_seasons * max(self._get_extrapolation_seasons(series_id)) + config.min_samples
        arrivals = self.backend.list_step_arrivals(series_id)[-count:]
        # The engine returns rows in order of arrival.
        rows = self.backend.full_window_engine.solution.get_held_rows(arrivals).take_rows(
            np.argsort(np.argsort(arrivals))
        )
        return self._decode_samples(rows), rows.metadata[:, TIME].tolist()

    def _get_extrapolation_seasons(self, series_id: SeriesId) -> tuple[int, ...]:
        """Return the seasons of a series, and the one that all series share."""
        return (
            *self.backend.get_series(series_id).linear_component.seasons,
            self.backend.state.shared.pooled.season,
        )

    def fill_missing_features(
        self,
        series_id: SeriesId,
        xs: Sequence[dict[Any, Any]],
        samples: Sequence[dict[Any, Any]] | None = None,
    ) -> Sequence[dict[Any, Any]]:
        """Return `xs` with the features that they omit extrapolated from the series' last `samples`."""
        if samples is None:
            names = self.get_feature_names()
            if all(names <= x.keys() for x in xs):
                return xs
            samples, _ = self.read_last_steps(series_id)
        given_names = set.intersection(*map(set, xs))
        future_values = extrapolate_features(
            [{name: value for name, value in x.items() if name not in given_names} for x in samples],
            self._get_extrapolation_seasons(series_id),
            self.backend.config.extrapolation,
        )
        # A feature that is not extrapolated is 0 in most samples, and stays 0.
        zeros = dict.fromkeys(sort_values(self.encoder.rules.required_names), 0.0)
        return [zeros | {name: next(values) for name, values in future_values.items()} | x for x in xs]

    def get_seasons(self) -> tuple[int, ...]:
        """Return the lengths of a single series' seasons, or that of the season which several share."""
        if self.encoder.key_features:
            season = self.backend.state.shared.pooled.season
            return (season,) if season > 1 else ()
        return self.backend.get_series(()).linear_component.seasons

    def get_held_samples(self, n_latest: int | None) -> tuple[list[dict[Any, Any]], list[float]]:
        """Return the original features and targets of all held samples, whatever `n_latest` is."""
        solution = self.backend.full_window_engine.solution
        arrivals = solution.get_held_arrivals()
        samples = self._decode_samples(solution.get_held_rows(arrivals.tolist()))
        targets = [self.backend.state.targets[arrival] for arrival in arrivals.tolist()]
        return self.add_key_features(samples, arrivals), targets

    def _decode_samples(self, rows: SparseRows) -> list[dict[Any, Any]]:
        return list(map(drop_derived_features, decode_rows(self.encoder.column_table, rows)))

    def is_past_row(self, x: dict[Any, Any], t: Any) -> bool:
        """Return whether the time of `x` is not after the last step of its series."""
        x = self.encoder.convert_row(x)
        last_date = self.backend.get_series(self.get_series_id(x)).lag_state.date
        return self.backend.get_date(x, self.get_time(x, t)) <= last_date

    @mark_mutating
    def forecast_next_row(self, x: dict[Any, Any], t: Any, level: float | None) -> tuple[float, float, float]:
        """Forecast `x` as the step after its series' pending rows, and add it to them.

        Return the forecast, and the bounds of its interval at `level`. Without a level they are infinite.
        """
        x = self.encoder.convert_row(x)
        backend = self.backend
        step = self._build_step_after_pending_rows(x, t)
        forecast, lag_state = backend.forecast_step(step)
        series, low, high = step.series, -math.inf, math.inf
        if level is not None:
            bounds = backend.state.intervals.compute_bounds(
                series, np.array([forecast]), np.array([step.depth]), level
            )
            low, high = map(np.ndarray.item, bounds)
        if series.n_samples and not step.is_past:
            pending_rows = np.append(
                series.pending_rows[1 - backend.config.max_pending_rows :], _hash_sample(x)
            )
            series = series._replace(pending_rows=pending_rows, pending_lag_state=lag_state)
            backend.state.series[step.series_id], backend.last_step = series, step
        return forecast, low, high

    def _build_step_after_pending_rows(self, x: dict[Any, Any], t: Any) -> ForecastStep:
        """Return the step of `x` after the pending rows of its series.

        Forecasts that were made before the latest target are stale, so those rows count as missing steps. A
        row whose date is not after the pending ones is a repeated query, and does not follow them.
        """
        backend = self.backend
        series_id, time = self.get_series_id(x), self.get_time(x, t)
        series, date = backend.get_series(series_id), backend.get_date(x, time)
        start = series.pending_lag_state
        n_skipped = 0 if date <= series.lag_state.date else len(series.pending_rows)
        is_repeat = start is not None and date <= start.date
        return backend.build_step(
            series_id, self.encoder.fill_required_features(x), time, None if is_repeat else start, n_skipped
        )

    # Explaining.

    def explain_first_step(self, x: dict[Any, Any]) -> Explanation:
        """Explain the forecast for `x` as the step after the last one of its series."""
        x = self.encoder.convert_row(x)
        return self._explain_step(self._build_first_step(self.get_series_id(x), x))

    def _build_first_step(self, series_id: SeriesId, x: dict[Any, Any]) -> ForecastStep:
        return self.backend.build_step(
            series_id, self.fill_missing_features(series_id, [x])[0], self.get_time(x, None)
        )

    def explain_next_row(self, x: dict[Any, Any]) -> Explanation:
        """Explain the forecast that `forecast_next_row` has just made for `x`, or else would make."""
        x = self.encoder.convert_row(x)
        step = self.backend.last_step
        if step is None or self.backend.get_series(step.series_id).pending_rows[-1] != _hash_sample(x):
            step = self._build_step_after_pending_rows(x, None)
        return self._explain_step(step)

    def _explain_step(self, step: ForecastStep) -> Explanation:
        """Explain the forecast for `step`. An exogenous feature's difference counts for that feature."""
        self.backend.explained_step = step
        explanation = explain_output(self, step.sample, get_first_decision_value)
        contributions = aggregate_contributions(explanation)
        explanation.clear()
        explanation.update(contributions)
        return explanation

    def compute_importances(self) -> dict[Any, float]:
        """Return the features' importances for the next step of the longest series."""
        backend = self.backend
        series_id = max(
            sorted(backend.list_series()), key=lambda id: backend.get_series(id).n_samples, default=()
        )
        backend.explained_step = backend.build_step(series_id, {}, math.nan)
        return aggregate_contributions(compute_importances(self))
