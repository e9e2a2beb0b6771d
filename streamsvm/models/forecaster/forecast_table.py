"""The table of future steps and their forecasts that `forecast_many` returns."""

import datetime
import itertools
import reprlib
import statistics
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from streamsvm.models.forecaster.extrapolation import extrapolate_dates, is_business_day
from streamsvm.models.forecaster.model_state import SAMPLE_TIME_NAME, ForecasterModelState
from streamsvm.models.forecaster.state import SeriesId
from streamsvm.models.forecaster.timeline import SECONDS_PER_YEAR
from streamsvm.preprocessing.encoder import to_feature_dict
from streamsvm.preprocessing.frames import to_frame
from streamsvm.preprocessing.scalars import sort_values
from streamsvm.preprocessing.series_keys import normalize_key, read_key

MAX_FORECAST_ROWS = 10_000_000
_STEP_NAME = "step"
_OUTPUT_NAMES = ("prediction", "low", "high")
_EPOCH = datetime.datetime(1970, 1, 1)
_SECONDS_PER_DAY = 86_400
_STEP_TOLERANCE = 0.25  # A row of X matches a future step within this fraction of the interval between steps.


def build_forecast_table(state: ForecasterModelState, horizon: int, X: Any, level: float) -> Any:
    """Return the result of `AutoForecaster.forecast_many`."""
    backend, key_features = state.backend, state.encoder.key_features
    time_name = _STEP_NAME if state.get_time_index() is None else state.get_time_index()
    if repeated_names := {*key_features, time_name}.intersection(_OUTPUT_NAMES) | {time_name}.intersection(
        key_features
    ):
        raise ValueError(
            f"the feature {repeated_names.pop()!r} has the name of another column of the forecasts"
        )
    series_ids = backend.list_series()
    if horizon * len(series_ids) > MAX_FORECAST_ROWS:
        raise ValueError(
            f"horizon={horizon:,} for {len(series_ids):,} series gives over {MAX_FORECAST_ROWS:,} rows"
        )
    rows_by_series = _group_known_rows(state, X, series_ids)
    keys = {
        state.ids.keys[backend.get_series_arrivals(series_id)[-1]] if key_features else (): series_id
        for series_id in series_ids
    }
    output_format = backend.state.output_format
    columns: dict[Any, list[Any]] = {name: [] for name in (*key_features, time_name, *_OUTPUT_NAMES)}
    for key in sort_values(keys) if horizon else ():
        series_id = keys[key]
        xs, times = _build_future_rows(state, series_id, rows_by_series[series_id], horizon)
        uses_sample_times = backend.state.shared.time_index.uses_sample_times
        forecasts, depths = state.forecast_series(
            series_id, xs, times if uses_sample_times else [None] * horizon
        )
        bounds = backend.state.intervals.compute_bounds(
            backend.get_series(series_id), np.array(forecasts), np.array(depths), level
        )
        values = (
            *([part] * horizon for part in key),
            map(output_format.convert_time, times),
            forecasts,
            *(bound.tolist() for bound in bounds),
        )
        for column, column_values in zip(columns.values(), values, strict=True):
            column.extend(column_values)
    if output_format.library is None and (frame := to_frame(X)) is not None:
        output_format = output_format.with_frame(frame, time_name)
    return output_format.build_table(columns, time_name)


def _group_known_rows(
    state: ForecasterModelState, X: Any, series_ids: Sequence[SeriesId]
) -> dict[SeriesId, list[dict[Any, Any]]]:
    """Return the rows of `X` that apply to each series. A key feature that `X` lacks matches any value."""
    encoder = state.encoder
    frame = to_frame(X)
    rows = [
        encoder.convert_row(to_feature_dict(x))
        for x in (() if X is None else X if frame is None else frame.iter_rows(named=True))
    ]
    names = set().union(*rows)
    known_names = {
        *state.get_feature_names(),
        *encoder.frame_columns,
        *encoder.role_features,
        state.get_time_index(),
    }
    if encoder.frame_columns and (unknown_names := names - known_names):
        raise ValueError(
            f"X has columns that the model has not learned: {reprlib.repr(sort_values(unknown_names))}"
        )
    is_given = [name in names for name in encoder.key_features]
    given_features = list(itertools.compress(encoder.key_features, is_given))
    rows_by_key: dict[SeriesId, list[dict[Any, Any]]] = {
        tuple(itertools.compress(series_id, is_given)): [] for series_id in series_ids
    }
    for x in rows:
        key = read_key(x, given_features)
        if (series_rows := rows_by_key.get(normalize_key(key))) is None:
            raise ValueError(
                f"a future row is of an unknown series, {dict(zip(given_features, key, strict=True))}"
            )
        series_rows.append(x)
    return {
        series_id: rows_by_key[tuple(itertools.compress(series_id, is_given))] for series_id in series_ids
    }


def _build_future_rows(
    state: ForecasterModelState, series_id: SeriesId, known_rows: list[dict[Any, Any]], horizon: int
) -> tuple[Sequence[dict[Any, Any]], list[Any]]:
    """Return the features and the time of each future step of a series, given its rows of X."""
    name = state.get_time_index()
    samples, sample_times = state.read_last_steps(series_id)
    times = (
        list(range(1, horizon + 1))
        if name is None
        else _extrapolate_times(state, name, samples, sample_times, horizon)
    )
    if name is not None and any(name in x for x in known_rows):
        known_rows, times = _match_rows_to_times(state, series_id, known_rows, times)
    xs = [*known_rows[:horizon], *[{}] * (horizon - len(known_rows))]
    if state.backend.state.shared.time_index.features:
        xs = [x | {name: time} for x, time in zip(xs, times, strict=True)]
    elif name == SAMPLE_TIME_NAME and name not in state.get_feature_names():
        xs = [{key: value for key, value in x.items() if key != name} for x in xs]
    return state.fill_missing_features(series_id, xs, samples), times


def _extrapolate_times(
    state: ForecasterModelState,
    name: Hashable,
    samples: list[dict[Any, Any]],
    sample_times: list[float],
    horizon: int,
) -> list[Any]:
    """Return the next `horizon` values of the time index `name`, as datetimes or as numbers."""
    time_index, output_format = state.backend.state.shared.time_index, state.backend.state.output_format
    frequency = _SECONDS_PER_DAY if time_index.skips_weekends else time_index.frequency * SECONDS_PER_YEAR
    if not time_index.uses_sample_times:
        dates = [x[name] for x in samples if isinstance(x.get(name), datetime.datetime)]
    elif output_format.time_type in ("date", "datetime"):
        dates = [_EPOCH + datetime.timedelta(seconds=time) for time in sample_times]
    else:
        stride = round(frequency, 9) or statistics.median(np.diff(sample_times).tolist() or [1.0])
        return [sample_times[-1] + stride * step for step in range(1, horizon + 1)]
    if not dates:
        raise ValueError(f"a series has no date in the feature {name!r}, so its future dates are unknown")
    future_dates = extrapolate_dates(
        list(map(output_format.localize_date, dates)),
        datetime.timedelta(seconds=round(frequency, 3)),
        state.backend.config.extrapolation,
    )
    if time_index.skips_weekends:
        future_dates = filter(is_business_day, future_dates)
    return list(itertools.islice(future_dates, horizon))


def _match_rows_to_times(
    state: ForecasterModelState, series_id: SeriesId, rows: list[dict[Any, Any]], times: list[Any]
) -> tuple[list[dict[Any, Any]], list[Any]]:
    """Return the one of `rows` for each of the future `times`, or an empty row, and the times.

    Rows of the past and beyond the horizon are ignored. Times without a frequency are replaced by those of
    the rows.
    """
    backend, name = state.backend, state.get_time_index()
    frequency = backend.state.shared.time_index.frequency

    def to_years(x: dict[Any, Any]) -> float:
        date = backend.get_date(
            x,
            state.get_time({}, x.get(name)) if backend.state.shared.time_index.uses_sample_times else np.nan,
        )
        if np.isnan(date):
            raise ValueError(f"the column {name!r} of X must have a time in every row, not {x.get(name)!r}")
        return date

    last_date = backend.get_series(series_id).lag_state.date
    rows_by_date: dict[float, dict[Any, Any]] = {}
    for x in rows:
        if (date := to_years(x)) <= last_date:
            continue
        if rows_by_date.setdefault(date, x) != x:
            raise ValueError(f"X has different rows for one series at {name!r} = {x[name]}")
    dates = np.array([to_years({name: time}) for time in times])
    if not frequency and len(rows_by_date) >= len(times):
        future_rows = [rows_by_date[date] for date in sorted(rows_by_date)[: len(times)]]
        return future_rows, [state.backend.parse_time_index(x[name]) for x in future_rows]
    tolerance = (
        _STEP_TOLERANCE * np.diff(dates, prepend=np.nan_to_num(last_date, nan=dates[0] - frequency)).min()
    )
    matched_rows: list[dict[Any, Any]] = [{} for _ in times]
    for date, x in rows_by_date.items():
        index = int(dates.searchsorted(date - tolerance))
        if index < len(dates) and dates[index] <= date + tolerance:
            matched_rows[index] = x
        elif 0 < index < len(dates):
            raise ValueError(
                f"X has {name!r} = {x[name]}, between the steps {times[index - 1]} and {times[index]}"
            )
    return matched_rows, times
