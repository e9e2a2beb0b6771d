"""The fit of the held samples as one or several series."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import TIME, WEIGHT, Floats, Ints, Matrix, SparseRows
from streamsvm.models.forecaster.combination import N_PATHS, PRIOR_LOSSES
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.derived_features import is_derived_feature
from streamsvm.models.forecaster.effects import FeatureEffects, fit_effects, read_named_columns
from streamsvm.models.forecaster.history import History, compute_outlier_limit, find_outliers
from streamsvm.models.forecaster.linear_model import LinearARX, select_exogenous_features
from streamsvm.models.forecaster.long_range import PooledModel
from streamsvm.models.forecaster.series_state import SeriesState
from streamsvm.models.forecaster.timeline import TimeIndex, assign_steps, find_time_index
from streamsvm.preprocessing.columns import ColumnTable

_PRIOR_ERROR_COUNT = 4  # The weight, in steps, of the typical error scale in that of a series.
_CORRECTION_PENALTY = 1.02  # Corrections that gain nothing on held-out samples only add noise.
_OUTLIER_TEST_FRACTION = 0.5  # An error above this fraction of the outlier limit causes a test.


class SampleTable(NamedTuple):
    """Held samples in order of arrival. All fields have one entry or row for each."""

    matrix: Any  # Sparse. Any derived features are ignored.
    metadata: Matrix
    targets: Floats  # The original ones.
    positions: Ints  # As in `SeriesState`.

    @classmethod
    def from_rows(cls, table: ColumnTable, rows: SparseRows, targets: Floats, positions: Ints) -> SampleTable:
        """Create the table of `rows`, whose columns are those of `table`."""
        return cls(rows.to_csr(len(table.parent_column)).tocsc(), rows.metadata, targets, positions)


class SharedState(NamedTuple):
    """The estimates that apply to all series."""

    time_index: TimeIndex = TimeIndex()
    exogenous_features: tuple[Hashable, ...] = ()  # Their differences correlate with the target's.
    effects: FeatureEffects = FeatureEffects()
    pooled: PooledModel = PooledModel()
    pooled_losses: Matrix = PRIOR_LOSSES  # As in `BacktestResult`.
    correction_ratio: float = 1.0  # The SVR's held-out error, relative to that of no correction.
    typical_error_scale: float = math.nan

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return {
            **self.time_index.to_state(),
            "drivers": list(self.exogenous_features),
            **self.effects.to_state(),
            **self.pooled.to_state(),
            "pooled_losses": self.pooled_losses,
            "correction_ratio": self.correction_ratio,
            "typical_error_scale": np.array([self.typical_error_scale]),  # JSON cannot represent NaN.
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> SharedState:
        """Build the estimates from the result of `to_state`."""
        return cls(
            time_index=TimeIndex.from_state(state),
            exogenous_features=tuple(state["drivers"]),
            effects=FeatureEffects.from_state(state),
            pooled=PooledModel.from_state(state),
            pooled_losses=state["pooled_losses"].reshape(2, N_PATHS),
            correction_ratio=state["correction_ratio"],
            typical_error_scale=state["typical_error_scale"].item(),
        )


class OrderedSeries(NamedTuple):
    """The samples of one series on their steps."""

    indices: Ints  # All samples, in time order.
    steps: Ints
    history: History  # Only the last arrival of each step.


def order_series(
    samples: SampleTable, indices: Ints, times: Floats, frequency: float, config: ForecasterConfig
) -> OrderedSeries:
    """Place the samples `indices`. `times` has an entry for every sample. The features are not read."""
    order, steps = assign_steps(times[indices], samples.positions[indices], frequency, config.time_steps)
    is_current = np.append(np.diff(steps) > 0, True)
    current = indices[order[is_current]]
    history = History(
        current,
        steps[is_current],
        times[current],
        samples.targets[current],
        samples.metadata[current, WEIGHT],
        np.zeros((len(current), 0)),
        np.zeros(len(current)),
    )
    return OrderedSeries(indices[order], steps, history)


def read_series(
    table: ColumnTable, samples: SampleTable, shared: SharedState, config: ForecasterConfig
) -> OrderedSeries:
    """Place `samples`, which are those of one series, under the `shared` estimates."""
    times = shared.time_index.read_times(table, samples.matrix, samples.metadata[:, TIME])
    ordered = order_series(samples, np.arange(len(times)), times, shared.time_index.frequency, config)
    return _add_features(table, samples, [ordered], shared)[0]


def _add_features(
    table: ColumnTable, samples: SampleTable, series: Sequence[OrderedSeries], shared: SharedState
) -> list[OrderedSeries]:
    """Return `series` with the exogenous values and the effects of their samples."""
    values = read_named_columns(table, samples.matrix, shared.exogenous_features)
    effects = shared.effects.compute_effects(table, samples.matrix)
    return [
        ordered._replace(
            history=history._replace(
                exogenous_values=values[history.indices], effects=effects[history.indices]
            )
        )
        for ordered in series
        for history in (ordered.history,)
    ]


def fit_shared_state(
    table: ColumnTable, samples: SampleTable, groups: Sequence[Ints], config: ForecasterConfig
) -> tuple[SharedState, list[OrderedSeries]]:
    """Find the time index and the relevant features, and estimate what the series have in common.

    Parameters
    ----------
    table
        The model's columns.
    samples
        At least one sample.
    groups
        The increasing indices of each series' samples.
    config
        The tuning values.

    Returns
    -------
    shared : SharedState
        The estimates, without those that need the fitted series.
    series : list of OrderedSeries
        One for each group.
    """
    matrix = samples.matrix
    stored = np.flatnonzero(np.diff(matrix.indptr))
    features = _list_eligible_features(table, matrix)
    time_index, times = find_sample_times(table, samples, groups, config)
    series = [order_series(samples, indices, times, time_index.frequency, config) for indices in groups]
    histories = [ordered.history for ordered in series]
    pooled = PooledModel.create_unfitted(histories, time_index.frequency, config)

    numeric_columns = np.array(features, dtype=np.int64)
    numeric_columns = numeric_columns[~np.isin(numeric_columns, table.feature_column[stored])]
    category_columns = [
        column
        for column in stored[np.isin(table.feature_column[stored], features)].tolist()
        if type(table.column_keys[column]) is str
    ]
    effect_columns = np.concatenate(
        (numeric_columns, table.sort_columns(np.array(category_columns, dtype=np.int64)))
    )
    shared = SharedState(
        time_index,
        _select_exogenous_features(table, matrix, numeric_columns, histories, pooled, config),
        _fit_effects(table, matrix, effect_columns, histories, pooled, config),
    )
    series = _add_features(table, samples, series, shared)
    pooled = pooled.with_profile([ordered.history for ordered in series], config)
    histories = [remove_outliers(ordered.history, pooled, config)[0] for ordered in series]
    return shared._replace(pooled=pooled.refit_estimates(histories, config)), series


def find_sample_times(
    table: ColumnTable, samples: SampleTable, groups: Sequence[Ints], config: ForecasterConfig
) -> tuple[TimeIndex, Floats]:
    """Return the time index of `samples`, whose series have the indices `groups`, and each sample's time."""
    series_numbers = np.empty(len(samples.targets), dtype=np.int64)
    series_numbers[np.concatenate(groups)] = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    names = [table.column_keys[feature] for feature in _list_eligible_features(table, samples.matrix)]
    sample_times = samples.metadata[:, TIME]
    time_index = find_time_index(
        table, samples.matrix, names, sample_times, samples.targets, series_numbers, config.time_steps
    )
    return time_index, time_index.read_times(table, samples.matrix, sample_times)


def _list_eligible_features(table: ColumnTable, matrix: Any) -> list[int]:
    """Return the sorted columns of the original features in `matrix` whose names can be stored as JSON."""
    features = np.unique(table.get_feature_columns(np.flatnonzero(np.diff(matrix.indptr))))
    return [
        feature
        for feature in table.sort_columns(features).tolist()
        if type(name := table.column_keys[feature]) in (str, int) and not is_derived_feature(name)
    ]


def _select_densest_columns(matrix: Any, columns: Ints, count: int) -> Ints:
    """Return the `count` of `columns` that have the most entries, in their given order."""
    entry_counts = np.diff(matrix.indptr)[columns]
    return columns[np.sort(np.argsort(-entry_counts, kind="stable")[:count])]


def _select_exogenous_features(
    table: ColumnTable,
    matrix: Any,
    columns: Ints,
    histories: Sequence[History],
    pooled: PooledModel,
    config: ForecasterConfig,
) -> tuple[Hashable, ...]:
    """Return the names of the numeric `columns` whose differences correlate with those of the targets."""
    columns = _select_densest_columns(matrix, columns, config.linear.max_exogenous_candidates)
    if not len(columns):
        return ()
    values = matrix[:, columns].tocsr()
    stride = (
        1 + len(histories) * min(matrix.shape[0] // config.effects.max_pairs, 1) // config.backtest.max_series
    )
    target_differences, column_differences = [], []
    for history in histories[::stride]:
        size = pooled.get_value_scale(history.targets).size
        target_differences.append(np.diff(history.targets, prepend=history.targets[0]) / size)
        history = history._replace(exogenous_values=values[history.indices].toarray())
        column_differences.append(history.compute_exogenous_differences())
    selected = select_exogenous_features(
        np.concatenate(target_differences), np.vstack(column_differences), config
    )
    return tuple(table.column_keys[column] for column in columns[selected].tolist())


def _fit_effects(
    table: ColumnTable,
    matrix: Any,
    columns: Ints,
    histories: Sequence[History],
    pooled: PooledModel,
    config: ForecasterConfig,
) -> FeatureEffects:
    """Fit the effects of `columns` to the changes over one season, or over one step of a short series."""
    columns = _select_densest_columns(matrix, columns, config.effects.max_columns)
    if not len(columns):
        return FeatureEffects()
    pairs, differences = [], []
    for history in histories:
        lag = pooled.season if len(history.steps) >= 2 * pooled.season else 1
        earlier = history.steps.searchsorted(history.steps - lag)
        later = np.flatnonzero(history.steps[earlier] == history.steps - lag)
        values = pooled.get_value_scale(history.targets).to_values(history.targets)
        pairs.append(history.indices[np.column_stack((later, earlier[later]))])
        differences.append(values[later] - values[earlier[later]])
    names = list(map(table.get_column_name, columns.tolist()))
    return fit_effects(
        names, matrix[:, columns].tocsr(), np.vstack(pairs), np.concatenate(differences), config
    )


def remove_outliers(history: History, pooled: PooledModel, config: ForecasterConfig) -> tuple[History, float]:
    """Return `history` without the spikes that no feature or shared season explains, and their limit."""
    if len(history.steps) < config.outliers.min_samples:
        return history, math.inf
    scale = pooled.get_value_scale(history.targets)
    profile = pooled.get_profile(history)[(history.steps - history.steps[-1] - 1) % pooled.season]
    adjusted_targets = scale.to_targets(scale.to_values(history.targets) - history.effects - profile)
    # Without the second test, a season that only the other series have would create outliers.
    is_outlier = find_outliers(adjusted_targets, history.steps, pooled.season, config.outliers)
    if is_outlier.any():
        is_outlier &= find_outliers(history.targets, history.steps, pooled.season, config.outliers)
    return history.select_samples(~is_outlier), compute_outlier_limit(adjusted_targets, config.outliers)


class SeriesFit(NamedTuple):
    """A fitted series, and what the SVR learns from each of its samples, in the order of `OrderedSeries`."""

    state: SeriesState
    history: History  # Without the outliers.
    scaled_inputs: Matrix
    scaled_residuals: Floats


def fit_series(
    ordered: OrderedSeries,
    positions: Ints,
    pooled: PooledModel,
    template: LinearARX | None,
    is_keyed: bool,
    config: ForecasterConfig,
) -> SeriesFit:
    """Fit one series.

    Parameters
    ----------
    ordered
        Its samples.
    positions
        The position of every sample of the table that they are from.
    pooled
        The shared estimates.
    template
        A linear component to keep, or None to fit one.
    is_keyed
        Whether the SVR also learns other series, so that its inputs and targets must be scaled.
    config
        The tuning values.
    """
    history, outlier_limit = remove_outliers(ordered.history, pooled, config)
    state, fit = SeriesState.fit(history, pooled, template, config)
    is_used = np.isin(ordered.indices, history.indices)
    n_trailing_steps = ordered.steps[-1] - ordered.steps[is_used][-1]
    ends_with_jump = n_trailing_steps or np.ptp(history.targets[-2:]) > outlier_limit
    state = state._replace(
        # The next value decides whether a jump at the last step is a change of level.
        outlier_limit=-1.0 if ends_with_jump else _OUTLIER_TEST_FRACTION * outlier_limit,
        refit_size=math.ceil(config.refit.series_growth_factor * len(history.steps)),
        last_position=int(positions[ordered.indices].max() - n_trailing_steps),
    )
    if is_keyed:
        transform = fit.linear_component.target_transform
        scale = float(np.abs(fit.differences).mean()) or float(transform.transform(state.value_scale.size))
        state = state._replace(input_center=float(fit.imputed_series.mean()), input_scale=scale)
    # An outlier or a replaced sample has the inputs of a neighbor, and nothing to correct.
    neighbors = (np.cumsum(is_used) - 1).clip(0)
    residuals = (
        fit.differences - fit.linear_component.predict_differences(fit.inputs, config)
    ) / state.input_scale
    return SeriesFit(
        state, history, state.scale_inputs(fit.inputs)[neighbors], residuals[neighbors] * is_used
    )


def apply_shared_state(series: SeriesState, shared: SharedState) -> SeriesState:
    """Return the newly fitted `series` with the SVR's gain in its losses, and with a pooled error scale."""
    component_losses, path_losses = series.component_losses.copy(), series.path_losses.copy()
    component_losses[-1] *= shared.correction_ratio * _CORRECTION_PENALTY
    if min_loss := series.component_losses.min():
        path_losses[0] *= component_losses.min() / min_loss
    error_scale = series.error_scale
    n_errors = series.n_samples - 1
    # Only a series of a few steps takes its error scale mostly from the others.
    if n_errors < 2 * _PRIOR_ERROR_COUNT and not math.isnan(shared.typical_error_scale):
        total = n_errors * np.nan_to_num(error_scale) + _PRIOR_ERROR_COUNT * shared.typical_error_scale
        error_scale = float(total) / (n_errors + _PRIOR_ERROR_COUNT)
    return series._replace(
        component_losses=component_losses, path_losses=path_losses, error_scale=error_scale
    )
