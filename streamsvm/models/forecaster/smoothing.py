"""Seasonal profiles, and exponential smoothing of a series without its season.

A fixed grid of smoothing models runs in parallel. Each group of them gives one forecast, in which a model is
weighted by its likelihood. The groups are the Theta method (Assimakopoulos and Nikolopoulos, 2000) on the
targets and on their logarithms, the damped trend (Gardner and McKenzie, 1985), and the mean.
"""

import itertools
from typing import NamedTuple

import numpy as np

from streamsvm.core import Floats, Matrix
from streamsvm.models.forecaster.history import ValueScale

# The grid determines the layout of the stored levels and trends.
_THETA_LEVEL_RATES = (0.002, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0)
_DAMPED_LEVEL_RATES = (0.05, 0.15, 0.3, 0.5, 0.75, 1.0)
_MEAN_LEVEL_RATES = (0.002, 0.3, 1.0)  # The larger ones take over after a change of level.
_GRID = [
    *((0, rate, 0.0, 1.0) for rate in _THETA_LEVEL_RATES),
    *((1, rate, 0.0, 0.99) for rate in _THETA_LEVEL_RATES),
    *itertools.product((2,), _DAMPED_LEVEL_RATES, (0.0, 0.05, 0.25), (0.9, 0.98)),
    *((3, rate, 0.0, 0.0) for rate in _MEAN_LEVEL_RATES),
]
_GROUPS, _LEVEL_RATES, _RELATIVE_TREND_RATES, _DAMPING = np.array(_GRID).T
_TREND_RATES = _LEVEL_RATES * _RELATIVE_TREND_RATES
N_SMOOTHING_GROUPS = 4
N_SMOOTHING_MODELS = len(_GRID)
_MEMBERSHIP = np.arange(N_SMOOTHING_GROUPS)[:, None] == _GROUPS
_IS_DAMPED = _MEMBERSHIP[2]
_USES_VALUES = _MEMBERSHIP[1::2].any(axis=0)  # The other groups smooth the targets themselves.

_LOG_PRIORS = -10.0 * (_MEMBERSHIP[3] & (_MEAN_LEVEL_RATES[0] < _LEVEL_RATES))

_THETA_SLOPE_FRACTIONS = (
    0.65,
    0.7,
)  # The drift of each Theta group, relative to the regression line's slope.
_N_INITIAL_STEPS = 24  # The damped trend starts with the regression line of this many steps.
_SLOPE_HALF_SHRINKAGE_STEPS = 3  # A slope that is estimated from this many steps is halved.
_SLOPE_HALF_SHRINKAGE_T_VALUE = 2.5  # So is one of this many standard errors.
_MIN_PROFILE_VARIANCE_RATIO = 1.5  # A profile that varies less than this multiple of its noise is removed.
_EXCLUDED_ERROR = 1e300
_PROFILE_DECAY = 0.8  # The weight of a period in a seasonal profile, relative to the next period's.


def estimate_profile(values: Floats, season: int) -> tuple[Floats, float] | None:
    """Estimate the additive seasonal profile of `values` by classical decomposition.

    Returns
    -------
    tuple or None
        The profile, starting with the step after `values`, and the sampling variance of its entries. It is
        None without two complete periods.
    """
    if season < 2 or len(values) < 2 * season:
        return None
    half = season // 2
    kernel = np.convolve(np.ones(season), np.ones(2 - season % 2))
    residuals = values[half:-half] - np.convolve(values, kernel / kernel.sum(), "valid")
    padding = -len(values) % season + half, half
    periods = np.pad(residuals, padding).reshape(-1, season)
    weights = np.pad(np.ones(len(residuals)), padding).reshape(-1, season)
    weights *= _PROFILE_DECAY ** np.arange(len(periods))[::-1, None]
    weights /= weights.sum(axis=0)
    profile = (weights * periods).sum(axis=0)
    squared_weights = (weights**2).sum(axis=0)
    degrees_of_freedom = (1 - squared_weights).sum()
    if degrees_of_freedom < 0.5:  # Each phase has one residual, so their variance is unknown.
        return profile - profile.mean(), float(np.var(np.diff(profile))) / 4
    variance = (weights * (periods - profile) ** 2).sum() / degrees_of_freedom
    return profile - profile.mean(), float(variance * squared_weights.mean())


def shrink_profile(profile: Floats, variance: float, prior: Floats) -> Floats:
    """Shrink `profile`, whose entries have a sampling `variance`, towards `prior`.

    Compared with the James–Stein estimate, it removes more of a weak season and less of a strong one.
    """
    deviations = profile - prior
    total_variance = float(deviations @ deviations) / (len(profile) - 1)
    threshold = _MIN_PROFILE_VARIANCE_RATIO * variance
    return prior + deviations * (1 - (threshold / total_variance) ** 2 if total_variance > threshold else 0.0)


def _fit_line(series: Floats) -> tuple[float, float]:
    """Return the first value and the slope of the regression line of `series`, with a shrunk slope."""
    count = len(series)
    centered_steps = np.arange(count) - (count - 1) / 2
    slope = float(centered_steps @ series) / (float(centered_steps @ centered_steps) or 1.0)
    explained = slope**2 * float(centered_steps @ centered_steps)
    noise = max(float(series.var()) - explained / count, 0.0)
    slope *= explained / (explained + _SLOPE_HALF_SHRINKAGE_T_VALUE**2 * noise or 1.0)
    slope /= 1 + (_SLOPE_HALF_SHRINKAGE_STEPS / count) ** 3
    return float(series.mean()) + slope * centered_steps[0], slope


def _to_model_units(values: Floats, scale: ValueScale) -> Matrix:
    """Return `values`, of shape (n_steps,), in each model's unit."""
    return np.where(_USES_VALUES, values[:, None], scale.values_to_ratios(values)[:, None])


class Smoother(NamedTuple):
    """The state of the grid of smoothing models. The arrays have an entry for each model."""

    levels: Floats
    trends: Floats
    squared_errors: Floats
    n_errors: int

    @classmethod
    def fit(
        cls, values: Floats, is_observed: Floats, scale: ValueScale, has_trend: bool
    ) -> tuple[Smoother, Matrix]:
        """Run the models over a series.

        Parameters
        ----------
        values, is_observed : shape (n_steps,)
            The series without its season, and 0 for each step whose value is only interpolated, or else 1.
        scale
            The scale of `values`.
        has_trend
            Whether the Theta groups have a drift.

        Returns
        -------
        smoother : Smoother
            The state after the last step.
        predictions : shape (n_steps, N_SMOOTHING_GROUPS)
            Each group's prediction of each value, from the values before it.
        """
        series = _to_model_units(values, scale)
        steps = np.arange(len(values))
        initial_level, initial_slope = _fit_line(series[:_N_INITIAL_STEPS, _IS_DAMPED.argmax()])
        trends = initial_slope * _IS_DAMPED
        for is_member, fraction in zip(_MEMBERSHIP, _THETA_SLOPE_FRACTIONS, strict=False):
            trends[is_member] = has_trend * fraction * _fit_line(series[:, is_member.argmax()])[1]
        # A Theta model starts at the level that smoothing the series backwards gives.
        weights = (1 - _LEVEL_RATES) ** steps[:, None]
        backcasts = (weights * (series - steps[:, None] * trends)).sum(axis=0) / weights.sum(axis=0)
        levels = np.where(_IS_DAMPED, initial_level, backcasts) - trends
        damping = np.where(_IS_DAMPED, _DAMPING, 1.0)
        predictions = np.empty_like(series)
        for prediction, value, is_known in zip(predictions, series, is_observed.tolist(), strict=True):
            trends = damping * trends
            levels = np.add(levels, trends, out=prediction)
            if is_known:
                errors = value - levels
                levels = levels + _LEVEL_RATES * errors
                trends += _TREND_RATES * errors
        squared_errors = is_observed[1:] @ (series - predictions)[1:] ** 2
        smoother = cls(levels, trends, squared_errors, int(is_observed[1:].sum()))
        return smoother, smoother._combine_models(predictions, scale)

    def append_value(self, value: float, n_missing: int, scale: ValueScale) -> Smoother:
        """Return the state after `n_missing` missing steps and then `value`."""
        damping = np.where(_IS_DAMPED, _DAMPING, 1.0) ** np.arange(1, n_missing + 2)[:, None]
        predictions = self.levels + damping.sum(axis=0) * self.trends
        errors = _to_model_units(np.array([value]), scale)[0] - predictions
        return Smoother(
            predictions + _LEVEL_RATES * errors,
            damping[-1] * self.trends + _TREND_RATES * errors,
            self.squared_errors + errors**2 / (n_missing + 1),
            self.n_errors + 1,
        )

    def forecast_values(self, horizon: int, scale: ValueScale) -> Matrix:
        """Return each group's next values, of shape (horizon, N_SMOOTHING_GROUPS)."""
        trend_multiples = np.cumsum(_DAMPING ** np.arange(1, horizon + 1)[:, None], axis=0)
        return self._combine_models(self.levels + trend_multiples * self.trends, scale)

    def limit_level_rate(self, max_rate: float) -> Smoother:
        """Return the state in which the models with a level rate above `max_rate` have no weight."""
        is_excluded = (max(max_rate, _THETA_LEVEL_RATES[0]) < _LEVEL_RATES) & _MEMBERSHIP[0]
        return self._replace(squared_errors=np.where(is_excluded, _EXCLUDED_ERROR, self.squared_errors))

    def compute_level_rate(self) -> float:
        """Return the first group's mean smoothing rate: near 0 for noise, and near 1 for a random walk."""
        return float(self._compute_weights()[0] @ _LEVEL_RATES)

    def _compute_weights(self) -> Matrix:
        """Return each model's weight in each group, of shape (N_SMOOTHING_GROUPS, N_SMOOTHING_MODELS)."""
        log_likelihoods = np.where(
            _MEMBERSHIP, -0.5 * self.n_errors * np.log(self.squared_errors + 1e-30) + _LOG_PRIORS, -np.inf
        )
        weights = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def _combine_models(self, predictions: Matrix, scale: ValueScale) -> Matrix:
        """Return each group's values from the models' `predictions`, of shape (n_steps, n_models)."""
        combined: Matrix = np.einsum("sm,gm->sg", predictions, self._compute_weights())
        combined[:, ::2] = scale.ratios_to_values(combined[:, ::2])
        return combined
