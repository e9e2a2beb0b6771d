"""The state of one series: its fit, its update by one step, and its forecasts from the SVR's corrections."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import MAX_ABS_VALUE, Floats, Ints, Matrix
from streamsvm.models.forecaster.combination import (
    N_COMPONENTS,
    N_PATHS,
    compute_initial_losses,
    compute_loss_weights,
    stack_component_forecasts,
    update_losses,
)
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.history import History, ValueScale
from streamsvm.models.forecaster.lags import (
    LAST_VALUE_INDEX,
    LagState,
    count_lags,
    get_history_length,
    get_linear_lag_indices,
)
from streamsvm.models.forecaster.linear_model import LinearARX, LinearFit, fit_linear_component
from streamsvm.models.forecaster.long_range import LongRangeModel, PooledModel

_ERROR_SCALE_RATE = 0.03
_N_SCALE_ERRORS = 60  # The number of last errors that initialize the error scale.
_MAX_SCALED_ERROR = 20.0  # It keeps one outlier from widening many later intervals.
_MIN_PATH_WEIGHT = 1e-4  # A path that is ruled out must not disturb an exact forecast.
_ROUNDING_ERROR = 1e-13
_UNIT_SCALE = ValueScale(1.0, is_logarithmic=False)


class SeriesState(NamedTuple):
    """Everything that a forecaster keeps for one series, apart from its samples."""

    linear_component: LinearARX = LinearARX()
    lag_state: LagState = LagState()  # The lag state after the last step.
    # The SVR reads the lags, and writes its corrections, relative to this level and in this unit.
    input_center: float = 0.0
    input_scale: float = 1.0
    component_losses: Floats = np.zeros(N_COMPONENTS)
    long_range: LongRangeModel | None = None  # Release 0.2.0 stored none, and the next refit adds it.
    path_weights: Floats = np.eye(N_PATHS)[0]  # From the backtest.
    path_losses: Floats = np.zeros(N_PATHS)  # Of one step, on the value scale.
    error_scale: float = math.nan  # The mean absolute error of one step, on the value scale.
    has_negative_targets: bool = False
    has_positive_targets: bool = False
    outlier_limit: float = math.inf  # A larger error causes a test for an outlier.
    n_samples: int = 0
    refit_size: int = 0  # At this value of `n_samples`, one of several series is refitted.
    # A position is a row's number among the rows of its series, including those without a target.
    last_position: int = -1  # That of the last step.
    next_position: int = 0  # For a single series, the next arrival number replaces this.
    # The hashes of the rows that were predicted one by one and not learned, and the lag state after them.
    pending_rows: Ints = np.zeros(0, dtype=np.int64)
    pending_lag_state: LagState | None = None

    @classmethod
    def fit(
        cls, history: History, pooled: PooledModel, template: LinearARX | None, config: ForecasterConfig
    ) -> tuple[SeriesState, LinearFit]:
        """Fit the state after `history`, with the seasons and the transform of `template` if it is given."""
        targets = history.targets
        fit = fit_linear_component(
            targets, history.steps, history.weights, history.compute_exogenous_differences(), config, template
        )
        seasons = fit.linear_component.seasons
        long_range, errors = LongRangeModel.fit(history, seasons, pooled, config)
        # The SVR was fitted on these samples, so its own errors would be optimistic.
        component_errors = np.column_stack((fit.naive_errors, fit.absolute_errors, fit.absolute_errors))
        component_losses = compute_initial_losses(component_errors[1:], config)
        start = len(targets) - len(errors)
        recursive_errors = component_errors[start:, component_losses.argmin()]
        lower_values, upper_values = (
            long_range.scale.to_values(targets[start:] + sign * recursive_errors / 2) for sign in (-1, 1)
        )
        errors = np.column_stack((upper_values - lower_values, errors))
        # On few samples, the errors of a regression are far below those of its forecasts.
        scale_errors = errors[
            -_N_SCALE_ERRORS:, slice(None) if len(targets) > 2 * _N_SCALE_ERRORS else slice(1, -1)
        ]
        known_values = history.get_last_exogenous_values()
        recent_values = fit.imputed_series[-get_history_length(seasons) :].copy()
        state = cls(
            linear_component=fit.linear_component,
            lag_state=LagState(
                recent_values, len(fit.imputed_series), known_values, float(history.times[-1])
            ),
            component_losses=component_losses,
            long_range=long_range,
            path_losses=compute_initial_losses(errors, config),
            error_scale=float(scale_errors.mean(axis=0).min()) if len(errors) else math.nan,
            has_negative_targets=bool(targets.min() < 0),
            has_positive_targets=bool(targets.max() > 0),
            n_samples=len(targets),
        )
        return state, fit

    @property
    def value_scale(self) -> ValueScale:
        """The scale of the errors and the intervals."""
        return _UNIT_SCALE if self.long_range is None else self.long_range.scale

    def scale_inputs(self, inputs: Matrix) -> Matrix:
        """Return the linear component's `inputs`, of shape (n_rows, n_inputs), as the SVR reads them."""
        centers, scales = self._get_input_scaling(inputs.shape[1])
        return np.asarray((inputs - centers) / scales).clip(-MAX_ABS_VALUE, MAX_ABS_VALUE)

    def unscale_inputs(self, scaled_inputs: Matrix) -> Matrix:
        """Invert `scale_inputs`."""
        centers, scales = self._get_input_scaling(scaled_inputs.shape[1])
        return np.asarray(scaled_inputs * scales + centers)

    def _get_input_scaling(self, n_inputs: int) -> tuple[Floats, Floats]:
        """Return each input's center and scale. The phases and the exogenous differences are not scaled."""
        centers, scales = np.zeros(n_inputs), np.ones(n_inputs)
        centers[LAST_VALUE_INDEX] = self.input_center
        scales[LAST_VALUE_INDEX] = scales[get_linear_lag_indices(self.linear_component.seasons)] = (
            self.input_scale
        )
        return centers, scales

    def compute_components(self, inputs: Matrix, corrections: Floats, config: ForecasterConfig) -> Matrix:
        """Return the components' forecasts on the transformed scale, given the SVR's `corrections`."""
        return stack_component_forecasts(
            inputs[:, LAST_VALUE_INDEX],
            self.linear_component.predict_differences(inputs, config),
            self.input_scale * corrections,
        )

    def compute_paths(
        self, components: Matrix, effects: Floats, depth: int, config: ForecasterConfig
    ) -> Matrix:
        """Return the paths' forecasts, of shape (n_rows, N_PATHS), for rows that are `depth` steps ahead."""
        paths = np.zeros((len(components), N_PATHS))
        paths[:, 0] = self.linear_component.target_transform.inverse_transform(
            components @ compute_loss_weights(self.component_losses, config)
        )
        if self.long_range is not None:
            values = self.long_range.forecast_paths(depth)[depth - 1]
            paths[:, 1:] = self.long_range.to_targets(values, effects[:, None])
        return np.asarray(self.clip_to_sign(paths))

    def clip_to_sign(self, forecasts: Any) -> Any:
        """Clip `forecasts` at 0 if no target has been on the other side of it."""
        if not self.has_negative_targets:
            return np.maximum(forecasts, 0.0)
        return forecasts if self.has_positive_targets else np.minimum(forecasts, 0.0)

    def compute_path_weights(self, depth: int, config: ForecasterConfig) -> Floats:
        """Return the paths' weights `depth` steps ahead. The one-step losses count for the nearest steps."""
        weights = self.path_weights
        if self.long_range is not None and not self.long_range.is_intermittent:
            fraction = (
                1 / (1 + (config.backtest.near_half_weight_steps / self.n_samples) ** 2) / math.sqrt(depth)
            )
            weights = weights + fraction * (compute_loss_weights(self.path_losses, config) - weights)
        return np.where(weights < _MIN_PATH_WEIGHT, 0.0, weights)

    def combine_paths(self, paths: Matrix, depth: int, config: ForecasterConfig) -> Floats:
        """Return the forecasts from `paths`, of shape (n_rows, N_PATHS), for rows `depth` steps ahead."""
        deviations = paths - paths[:, :1]
        # The round trip through the value scale must not change a constant series.
        deviations[np.abs(deviations) < _ROUNDING_ERROR * np.abs(paths)] = 0.0
        return np.asarray(
            self.clip_to_sign(paths[:, 0] + deviations @ self.compute_path_weights(depth, config))
        )

    def record_errors(
        self, target: float, components: Floats, paths: Floats, depth: int, config: ForecasterConfig
    ) -> tuple[SeriesState, float]:
        """Update the losses with the forecasts of `target`. Also return the error on the value scale."""
        transform, scale = self.linear_component.target_transform, self.value_scale
        forecasts = np.append(paths, self.combine_paths(paths[None], depth, config))
        errors = np.abs(scale.to_values(forecasts) - scale.to_values(target))
        error = errors.item(-1)
        limited_error = min(error, _MAX_SCALED_ERROR * self.error_scale or error)
        state = self._replace(
            component_losses=update_losses(
                self.component_losses, np.abs(transform.inverse_transform(components) - target), config
            ),
            path_losses=update_losses(self.path_losses, errors[:-1], config),
            error_scale=error
            if math.isnan(self.error_scale)
            else self.error_scale
            + max(_ERROR_SCALE_RATE, 1 / (self.n_samples + 2)) * (limited_error - self.error_scale),
        )
        return state, error

    def append_target(self, lag_state: LagState, target: float, effect: float, position: int) -> SeriesState:
        """Return the state after a step with `target`, whose lag state is `lag_state`."""
        n_missing = lag_state.n_steps - self.lag_state.n_steps - 1
        return self._replace(
            lag_state=lag_state,
            long_range=self.long_range and self.long_range.append_target(target, effect, n_missing),
            has_negative_targets=self.has_negative_targets or target < 0,
            has_positive_targets=self.has_positive_targets or target > 0,
            n_samples=self.n_samples + 1,
            last_position=position,
        )

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their stored keys. Each value is a number or a sequence of numbers."""
        return {
            **self.linear_component.to_state(),
            **self.lag_state.to_state("position_"),
            "input_center": self.input_center,
            "input_scale": self.input_scale,
            "stage_losses": self.component_losses,
            **({} if self.long_range is None else self.long_range.to_state()),
            "path_weights": self.path_weights,
            "path_losses": self.path_losses,
            "error_scale": self.error_scale,
            "has_negatives": self.has_negative_targets,
            "has_positives": self.has_positive_targets,
            "outlier_limit": self.outlier_limit,
            "n_samples": self.n_samples,
            "refit_size": self.refit_size,
            "last_position": self.last_position,
            "next_position": self.next_position,
            "awaited": self.pending_rows,
            **({} if self.pending_lag_state is None else self.pending_lag_state.to_state("ahead_")),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], n_exogenous: int, config: ForecasterConfig) -> SeriesState:
        """Build and validate the state from the result of `to_state`."""
        restored = cls(
            linear_component=LinearARX.from_state(state),
            lag_state=LagState.from_state(state, "position_"),
            input_center=state["input_center"],
            input_scale=state["input_scale"],
            component_losses=state["stage_losses"],
            long_range=LongRangeModel.from_state(state) if "tail" in state else None,
            path_weights=state["path_weights"],
            path_losses=state["path_losses"],
            error_scale=state["error_scale"],
            has_negative_targets=bool(state["has_negatives"]),
            has_positive_targets=bool(state["has_positives"]),
            outlier_limit=state["outlier_limit"],
            n_samples=int(state["n_samples"]),
            refit_size=int(state["refit_size"]),
            last_position=int(state["last_position"]),
            next_position=int(state["next_position"]),
            pending_rows=state["awaited"],
            pending_lag_state=LagState.from_state(state, "ahead_") if "ahead_recent" in state else None,
        )
        restored._validate(n_exogenous, config)
        return restored

    def _validate(self, n_exogenous: int, config: ForecasterConfig) -> None:
        """Raise ValueError if a season is out of range, or if the arrays' lengths are inconsistent."""
        linear = self.linear_component
        max_length = config.seasons.max_length
        if not all(1 < season <= max_length for season in linear.seasons):
            raise ValueError(f"the stored seasons must be from 2 to {max_length} steps, not {linear.seasons}")
        n_coefficients = count_lags(linear.seasons) + n_exogenous if len(linear.coefficients) else 0
        for key, array, expected in (
            ("slopes", linear.coefficients, n_coefficients),
            ("limits", linear.input_limits, n_coefficients),
            ("position_drivers", self.lag_state.exogenous_values, n_exogenous),
            ("stage_losses", self.component_losses, N_COMPONENTS),
            ("path_weights", self.path_weights, N_PATHS),
            ("path_losses", self.path_losses, N_PATHS),
        ):
            if len(array) != expected:
                raise ValueError(
                    f"the stored series is inconsistent: {key!r} has length {len(array)}, expected {expected}"
                )
