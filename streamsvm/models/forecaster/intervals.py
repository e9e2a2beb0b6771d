"""Forecast intervals, from the scaled errors of all series.

An error is divided by its series' error scale, and by a power of its horizon. The exponent is larger for a
series that is closer to a random walk.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy

from streamsvm.core import Floats, Ints
from streamsvm.models.forecaster.series_state import SeriesState

_EXPONENT_PER_LEVEL_RATE = 0.4
_EXPONENT_RANGE = (0.02, 1.0)
_BASE_EXPONENTS = np.linspace(-0.2, 0.7, 19)
_PRIOR_BASE_EXPONENT = 0.1
_PRIOR_FORECAST_COUNT = 10  # The weight of that prior, in backtested forecasts.
_CALIBRATION_LEVEL = 0.9
_FULL_HISTORY_ERROR_RATIO = 0.95  # A backtest has shorter histories, and so larger errors, than a forecast.
# Normal errors stand in for observed ones while those are few. Errors in a fit understate later ones.
_PRIOR_ERRORS = 1.5 * scipy.special.ndtri(0.5 + (np.arange(20) + 0.5) / 40)
_MAX_BACKTEST_ERROR = 10.0  # A larger scaled error is a change of level, which later forecasts have seen.
_MIN_STEP_ERRORS = 30
_MAX_SCALED_ERROR = 1e3


def _compute_growth(base_exponent: float, level_rates: Any, depths: Any) -> Any:
    """Return the factor by which the errors `depths` steps ahead exceed those of one step."""
    return depths ** np.clip(base_exponent + _EXPONENT_PER_LEVEL_RATE * level_rates, *_EXPONENT_RANGE)


def _compute_quantile(scaled_errors: Floats, level: float) -> float:
    """Return the value that a further error stays below with probability `level`."""
    errors = np.sort(np.concatenate((scaled_errors, _PRIOR_ERRORS)))
    return float(np.interp(level * (len(errors) + 1) - 1, np.arange(len(errors)), errors))


def get_level_rate(series: SeriesState) -> float:
    """Return the smoothing rate of `series`, or that of a random walk if it has none."""
    return 1.0 if series.long_range is None else series.long_range.compute_level_rate()


class IntervalModel(NamedTuple):
    """The distribution of the scaled errors."""

    scaled_errors: Floats = np.zeros(0)  # The backtest's absolute errors.
    base_exponent: float = _PRIOR_BASE_EXPONENT
    step_errors: Floats = np.zeros(0)  # Those of the stream's last forecasts of one step, oldest first.

    @classmethod
    def fit(cls, errors: Floats, level_rates: Floats, depths: Ints, max_errors: int) -> IntervalModel:
        """Fit the exponent, so that the first and the last third of the horizon have the same coverage.

        Parameters
        ----------
        errors, level_rates, depths : shape (n_errors,)
            A backtest's absolute errors as multiples of their error scales, and for each of them the series'
            smoothing rate and the number of steps ahead.
        max_errors
            The number of evenly spaced quantiles to keep, if there are more errors.
        """
        if not len(errors):
            return cls()
        errors = _FULL_HISTORY_ERROR_RATIO * errors.clip(
            max=_MAX_BACKTEST_ERROR * _compute_growth(_PRIOR_BASE_EXPONENT, level_rates, depths)
        )
        is_near, is_far = 3 * depths <= depths.max() + 1, 3 * depths > 2 * depths.max()

        def compute_imbalance(exponent: float) -> float:
            scaled_errors = errors / _compute_growth(exponent, level_rates, depths)
            near, far = (np.quantile(scaled_errors[mask], _CALIBRATION_LEVEL) for mask in (is_near, is_far))
            return float(abs(near - far) / (near + far or 1.0))

        exponent = _PRIOR_BASE_EXPONENT
        if is_near.any():
            count = len(errors) / depths.max()
            fitted_exponent = min(_BASE_EXPONENTS.tolist(), key=compute_imbalance)
            exponent += (fitted_exponent - exponent) * count / (count + _PRIOR_FORECAST_COUNT)
        scaled_errors = errors / _compute_growth(exponent, level_rates, depths)
        if len(errors) > max_errors:
            scaled_errors = np.quantile(scaled_errors, (np.arange(max_errors) + 0.5) / max_errors)
        return cls(scaled_errors, float(exponent))

    def append_step_error(self, series: SeriesState, error: float, max_errors: int) -> IntervalModel:
        """Return the model with the `error`, on the value scale, of a forecast one step ahead."""
        if not series.error_scale > 0:
            return self
        scaled_error = min(error / series.error_scale, _MAX_SCALED_ERROR)
        return self._replace(step_errors=np.append(self.step_errors[1 - max_errors :], scaled_error))

    def compute_bounds(
        self, series: SeriesState, forecasts: Floats, depths: Ints, level: float
    ) -> tuple[Floats, Floats]:
        """Return the bounds of `forecasts` that are `depths` steps ahead. They may be infinite."""
        if math.isnan(series.error_scale):
            return np.full(len(forecasts), -math.inf), np.full(len(forecasts), math.inf)
        has_step_errors = len(self.step_errors) >= _MIN_STEP_ERRORS
        quantiles = np.full(
            len(depths), _compute_quantile(self.step_errors if has_step_errors else self.scaled_errors, level)
        )
        if depths.max() > 1:
            growth = _compute_growth(self.base_exponent, get_level_rate(series), depths)
            quantiles = np.maximum(
                quantiles, (depths > 1) * growth * _compute_quantile(self.scaled_errors, level)
            )
        half_widths = quantiles * series.error_scale
        values = series.value_scale.to_values(forecasts)
        low, high = (
            series.clip_to_sign(series.value_scale.to_targets(values + sign * half_widths))
            for sign in (-1, 1)
        )
        return np.minimum(low, forecasts), np.maximum(high, forecasts)

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return {
            "interval_errors": self.scaled_errors,
            "interval_exponent": self.base_exponent,
            "interval_step_errors": self.step_errors,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> IntervalModel:
        """Build the model from the result of `to_state`."""
        return cls(state["interval_errors"], state["interval_exponent"], state["interval_step_errors"])
