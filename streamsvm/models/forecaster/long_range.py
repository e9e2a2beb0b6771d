"""The long-range forecasts of one series, and the estimates that they share with the other series.

They are computed from the series' own past alone: by exponential smoothing, and by an autoregression. Unlike
the recursive forecast, they remain stable on a short series and over many steps.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from streamsvm.core import MAX_ABS_VALUE, Floats, Matrix
from streamsvm.models.forecaster import autoregression
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.history import History, ValueScale
from streamsvm.models.forecaster.seasons import find_seasons
from streamsvm.models.forecaster.smoothing import (
    N_SMOOTHING_GROUPS,
    N_SMOOTHING_MODELS,
    Smoother,
    estimate_profile,
    shrink_profile,
)
from streamsvm.models.forecaster.timeline import get_calendar_season

N_LONG_RANGE_PATHS = N_SMOOTHING_GROUPS + 1  # The autoregression is the last.
_HAS_SEASON = np.arange(N_SMOOTHING_GROUPS) < N_SMOOTHING_GROUPS - 1  # The last group, the mean, has none.
_LOG_SIZE_FRACTION = 0.4  # A logarithmic scale is about linear below this fraction of the typical target.
_N_PROFILE_ITERATIONS = 4
_MIN_SCALE_TEST_SAMPLES = 20
_N_TRIMMED_CHANGES = 4  # Those of two outliers.
_MIN_AVERAGED_DEMANDS = 5
_MAX_RATE_CHANGES = 12  # The smoothing may always forget its level this many times over the history.
_TOTAL_HORIZON_FRACTION = 0.25
# A normal likelihood overstates the evidence of an intermittent series, whose errors have heavy tails.
_INTERMITTENT_HALF_WEIGHT_ERRORS = 110  # This number of errors counts as half as many.


class PooledModel(NamedTuple):
    """The estimates that all series share."""

    is_logarithmic: bool = True  # Whether the series' value scales are.
    typical_target: float = 0.0  # The forecast for a series without samples.
    typical_size: float = 1.0  # The size of the value scale of a series that does not determine one.
    season: int = 1
    frequency: float = 0.0
    profile_time: float = math.nan  # The time of the profile's first step, or NaN without a profile.
    profile: Floats = np.zeros(1)
    coefficients: Floats = np.zeros(len(autoregression.get_lags(1)) + 1)
    n_regression_rows: int = 0  # The number of rows to which the coefficients were fitted.

    @classmethod
    def create_unfitted(
        cls, histories: Sequence[History], frequency: float, config: ForecasterConfig
    ) -> PooledModel:
        """Return a model with only the scale and the season of `histories`."""
        is_logarithmic = bool(
            np.mean([history.targets.min() >= 0 for history in histories])
            >= config.pooling.min_nonnegative_fraction
        )
        season = _select_season(histories, frequency, config)
        if len(histories) == 1:  # Several series share more on a logarithmic scale, whatever their noise.
            is_logarithmic = is_logarithmic and not _has_additive_changes(histories[0].targets, season)
        sizes = [size for history in histories if (size := _compute_size(history.targets, is_logarithmic))]
        return cls(
            is_logarithmic=is_logarithmic,
            typical_target=float(np.median([history.targets[-1] for history in histories])),
            typical_size=float(np.median(sizes)) if sizes else 1.0,
            season=season,
            frequency=frequency,
        )

    def get_value_scale(self, targets: Floats) -> ValueScale:
        """Return the scale of a series with these `targets`."""
        return ValueScale(
            _compute_size(targets, self.is_logarithmic) or self.typical_size, self.is_logarithmic
        )

    def get_profile(self, history: History) -> Floats:
        """Return the shared seasonal profile, starting with the step after `history`."""
        distance = history.times[-1] - self.profile_time
        if math.isnan(distance):
            return np.zeros(self.season)
        return np.roll(self.profile, -(round(distance / self.frequency) + 1))

    def with_profile(self, histories: Sequence[History], config: ForecasterConfig) -> PooledModel:
        """Return the model with the median seasonal profile of `histories`, if times align enough of them."""
        last_times = np.array([history.times[-1] for history in histories])
        if (
            len(histories) < config.pooling.min_profile_series
            or not self.frequency
            or np.isnan(last_times).all()
        ):
            return self
        profile_time = float(np.nanmax(last_times))
        profiles = []
        totals, counts = np.zeros((2, config.pooling.max_steps))  # By step, of the series' changes.
        for history, last_time in zip(histories, last_times.tolist(), strict=True):
            if math.isnan(last_time) or is_intermittent(history, (self.season,), config):
                continue
            n_later_steps = round((profile_time - last_time) / self.frequency)
            values = self.get_value_scale(history.targets).to_values(history.targets) - history.effects
            values = history.interpolate_values(values, len(totals))
            if estimate := estimate_profile(values, self.season):
                profiles.append(np.roll(estimate[0], 1 - n_later_steps))
                changes = np.diff(values)[::-1][: max(len(totals) - n_later_steps, 0)]
                totals[n_later_steps : n_later_steps + len(changes)] += changes
                counts[n_later_steps : n_later_steps + len(changes)] += 1
        if len(profiles) < config.pooling.min_profile_series:
            return self
        median = np.median(profiles, axis=0)
        variance = math.pi / 2 * float(np.var(profiles, axis=0).mean()) / (len(profiles) - 1)
        # Noise that the series share does not average out, and appears in their mean.
        mean_changes = (totals / counts.clip(1))[np.flatnonzero(counts)[-1] :: -1]
        if estimate := estimate_profile(np.cumsum(np.append(0.0, mean_changes)), self.season):
            variance = max(variance, estimate[1])
        profile = shrink_profile(median - median.mean(), variance, np.zeros(self.season))
        return self._replace(profile_time=profile_time, profile=profile)

    def refit_estimates(self, histories: Sequence[History], config: ForecasterConfig) -> PooledModel:
        """Return the model with the seasonal profile and the autoregression of `histories`."""
        return (
            self._replace(profile_time=math.nan)
            .with_profile(histories, config)
            ._with_coefficients(histories, config)
        )

    def _with_coefficients(self, histories: Sequence[History], config: ForecasterConfig) -> PooledModel:
        """Return the model with the autoregression of all `histories`."""
        max_rows = max(
            config.autoregression.max_pooled_rows // len(histories), config.autoregression.min_series_rows
        )
        row_groups = [np.zeros((0, len(autoregression.get_lags(self.season)) + 1))]
        for history in histories:
            if not is_intermittent(history, (self.season,), config):
                scale = self.get_value_scale(history.targets)
                values = scale.to_values(history.targets) - history.effects
                ratios, is_observed = _fill_steps(
                    history, values, self.get_profile(history), config.pooling.max_steps
                )
                row_groups.append(
                    autoregression.build_regression_rows(
                        scale.values_to_ratios(ratios), is_observed, self.season, max_rows
                    )
                )
        return self._replace(
            coefficients=autoregression.fit_coefficients(row_groups, config),
            n_regression_rows=sum(map(len, row_groups)),
        )

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return {
            "pooled_is_logarithmic": self.is_logarithmic,
            "pooled_season": self.season,
            "pooled_n_rows": self.n_regression_rows,
            "pooled_scalars": np.array(
                [self.typical_target, self.typical_size, self.frequency, self.profile_time]
            ),
            "pooled_profile": self.profile,
            "pooled_coefficients": self.coefficients,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> PooledModel:
        """Build the model from the result of `to_state`."""
        typical_target, typical_size, frequency, profile_time = state["pooled_scalars"].tolist()
        return cls(
            is_logarithmic=state["pooled_is_logarithmic"],
            typical_target=typical_target,
            typical_size=typical_size,
            season=state["pooled_season"],
            frequency=frequency,
            profile_time=profile_time,
            profile=state["pooled_profile"],
            coefficients=state["pooled_coefficients"],
            n_regression_rows=state["pooled_n_rows"],
        )


def _compute_size(targets: Floats, is_logarithmic: bool) -> float:
    """Return the size of the value scale of `targets`, or 0 if they do not determine one."""
    deviations = np.abs(targets if is_logarithmic else targets - np.median(targets))
    size = float(np.median(deviations) or deviations.mean()) * (_LOG_SIZE_FRACTION if is_logarithmic else 1.0)
    return size if size >= 1 / MAX_ABS_VALUE else 0.0


def _has_additive_changes(targets: Floats, season: int) -> bool:
    """Return whether the changes over a `season` are likelier as they are than on a logarithmic scale."""
    scale = ValueScale(_compute_size(targets, is_logarithmic=True) or 1.0, is_logarithmic=True)
    if len(targets) < 2 * season + _MIN_SCALE_TEST_SAMPLES:
        return False
    values = scale.to_values(targets)
    changes = np.array([series[season:] - series[:-season] for series in (targets / scale.size, values)])
    deviations = np.sort(np.abs(changes - np.median(changes, axis=1, keepdims=True)))
    additive_noise, log_noise = deviations[:, :-_N_TRIMMED_CHANGES].mean(axis=1)
    # The mean derivative of the transform converts the noise to one unit, as in a Box–Cox likelihood.
    return bool(additive_noise < log_noise * np.exp(np.log(np.cosh(values[season:])).mean()))


def _select_season(histories: Sequence[History], frequency: float, config: ForecasterConfig) -> int:
    """Return the season that the longest `histories` show, or else that of the calendar, or else 1."""
    longest = sorted(histories, key=lambda history: -len(history.steps))[: config.pooling.n_season_series]
    calendar_season = get_calendar_season(frequency, config.seasons.max_length)
    if longest[0].steps[-1] < calendar_season:
        calendar_season = 1
    counts = Counter(
        season
        for history in longest
        for season in find_seasons(
            history.interpolate_values(history.targets, config.seasons.search_steps), config.seasons
        )[:1]
    )
    season, count = max(sorted(counts.items()), key=lambda item: item[1], default=(1, 0))
    min_fraction = config.pooling.min_season_fraction if calendar_season == 1 else 0.5
    return season if count > min_fraction * len(longest) and calendar_season % season else calendar_season


def is_intermittent(history: History, seasons: Sequence[int], config: ForecasterConfig) -> bool:
    """Return whether many targets are 0, and neither the last step nor one of `seasons` tells which."""
    is_zero = history.targets == 0
    if (
        np.count_nonzero(is_zero) < config.intermittency.min_zero_fraction * len(is_zero)
        or history.targets.min() < 0
    ):
        return False
    series = history.interpolate_values(is_zero.astype(float), config.pooling.max_steps)
    series -= series.mean()
    min_covariance = config.intermittency.max_zero_autocorrelation * (series @ series)
    lags = [lag for lag in (1, *seasons) if lag < len(series)]
    return not any(series[lag:] @ series[:-lag] > min_covariance * (1 - lag / len(series)) for lag in lags)


def _fill_steps(history: History, values: Floats, profile: Floats, max_steps: int) -> tuple[Floats, Floats]:
    """Return a value for each of the last steps, and 1 for each that is observed, or else 0.

    The samples' `values` are interpolated along `profile`, which starts with the step after `history`.
    """
    n_steps = history.steps[-1] + 1
    steps = np.arange(max(n_steps - max_steps, 0), n_steps)
    levels = np.interp(steps, history.steps, values - profile[(history.steps - n_steps) % len(profile)])
    is_observed = np.zeros(n_steps)
    is_observed[history.steps] = 1.0
    return levels + profile[(steps - n_steps) % len(profile)], is_observed[steps[0] :]


@dataclasses.dataclass(frozen=True)
class LongRangeModel:
    """The state from which a series' long-range forecasts follow. It is immutable, apart from a cache."""

    scale: ValueScale
    profile: Floats  # The seasonal profile, starting with the next step.
    smoother: Smoother
    season: int  # That of the autoregression, which also uses the next three fields.
    coefficients: Floats
    tail: Floats  # The last targets without their effects, as multiples of the scale's size.
    change_scale: float
    # For an intermittent series, the mean of the nonzero values weighted by themselves. Otherwise 0.
    demand_size: float
    _cached_paths: list[Matrix] = dataclasses.field(default_factory=list, init=False)

    @classmethod
    def fit(
        cls, history: History, own_seasons: tuple[int, ...], pooled: PooledModel, config: ForecasterConfig
    ) -> tuple[LongRangeModel, Matrix]:
        """Fit the model of one series.

        Parameters
        ----------
        history
            The series.
        own_seasons
            The seasons that were detected in it. They replace the pooled one if the series is long.
        pooled
            The shared estimates.
        config
            The tuning values.

        Returns
        -------
        model : LongRangeModel
            The state after the last step.
        errors : shape (n_steps, N_LONG_RANGE_PATHS)
            Each path's absolute one-step error on the last observed steps, on the value scale.
        """
        max_steps = config.pooling.max_steps
        if len(history.steps) < config.pooling.min_own_season_samples:
            own_seasons = ()
        is_sparse = is_intermittent(history, (pooled.season, *own_seasons), config)
        if is_sparse:
            scale = ValueScale(max(float(history.targets.mean()), 1 / MAX_ABS_VALUE), is_logarithmic=False)
            values = scale.to_values(history.targets)
        else:
            scale = pooled.get_value_scale(history.targets)
            values = scale.to_values(history.targets) - history.effects
        profile = np.zeros(pooled.season) if is_sparse else pooled.get_profile(history)
        if own_seasons and pooled.season % own_seasons[-1]:
            profile = np.zeros(own_seasons[-1])
        prior = profile
        # The profile fills the missing steps, from which it is then estimated again.
        for _ in range(1 if history.steps[-1] < len(values) else _N_PROFILE_ITERATIONS):
            if estimate := estimate_profile(
                _fill_steps(history, values, profile, max_steps)[0], len(profile)
            ):
                profile = shrink_profile(*estimate, prior)
        filled_values, is_observed = _fill_steps(history, values, profile, max_steps)
        n_smoothed = min(len(filled_values), max_steps if is_sparse else config.pooling.max_smoothed_steps)
        levels = filled_values[-n_smoothed:] - profile[np.arange(-n_smoothed, 0) % len(profile)]
        smoother, predictions = Smoother.fit(
            levels, is_observed[-n_smoothed:], scale, has_trend=not is_sparse
        )
        if is_sparse:  # The rate must be a mean over several demands, unless the series is short.
            n_demands = np.count_nonzero(history.targets)
            smoother = smoother.limit_level_rate(
                max(n_demands / _MIN_AVERAGED_DEMANDS, _MAX_RATE_CHANGES) / len(values)
            )

        season, coefficients = pooled.season, pooled.coefficients
        ratios = scale.values_to_ratios(filled_values)
        rows = autoregression.build_regression_rows(ratios, is_observed, season, max_steps)
        if len(rows) >= config.autoregression.min_rows_per_lag * len(coefficients):
            coefficients = autoregression.fit_coefficients(
                [rows[min(len(rows) // 4, autoregression.get_lags(season)[-1]) :]], config
            )
        change_scale = autoregression.compute_change_scale(ratios, season)
        # Before the first step, the series has its initial level.
        padding_steps = np.arange(-autoregression.get_tail_length(season), -len(ratios))
        padding = scale.values_to_ratios(levels[0] + profile[padding_steps % len(profile)])
        tail = np.concatenate((padding, ratios[-autoregression.get_tail_length(season) :]))
        demand_size = float(values @ values) / (float(values.sum()) or 1.0) if is_sparse else 0.0
        model = cls(
            scale,
            profile,
            smoother,
            season,
            coefficients,
            tail,
            change_scale,
            demand_size or float(is_sparse),
        )

        errors = np.abs(
            predictions - np.where(_HAS_SEASON, levels[:, None], filled_values[-n_smoothed:, None])
        )[1:][is_observed[-n_smoothed:][1:] > 0]
        n_errors = min(len(errors), len(rows))
        residuals = (rows[:, -1] - rows[:, :-1] @ coefficients[:-1] - coefficients[-1])[
            len(rows) - n_errors :
        ]
        observed_ratios = ratios[is_observed > 0]
        observed_ratios = observed_ratios[len(observed_ratios) - n_errors :]
        regression_errors = errors.max(
            axis=1
        )  # For the first period, which the autoregression cannot predict.
        regression_errors[len(errors) - n_errors :] = np.abs(
            scale.ratios_to_values(observed_ratios)
            - scale.ratios_to_values(observed_ratios - change_scale * residuals)
        )
        return model, np.column_stack((errors, regression_errors))

    @property
    def is_intermittent(self) -> bool:
        """Whether the series is mostly 0. It is then forecast as a rate, without the features' effects."""
        return self.demand_size > 0

    @property
    def _weighted_smoother(self) -> Smoother:
        """The smoother, with the number of errors by which its models are weighted."""
        count = self.smoother.n_errors
        return (
            self.smoother._replace(n_errors=count**2 // (count + _INTERMITTENT_HALF_WEIGHT_ERRORS))
            if self.is_intermittent
            else self.smoother
        )

    def compute_level_rate(self) -> float:
        """Return the smoothing rate of the level: near 0 for noise, and near 1 for a random walk."""
        return self._weighted_smoother.compute_level_rate()

    def forecast_paths(self, horizon: int) -> Matrix:
        """Return the values of at least `horizon` next steps, of shape (n_steps, N_LONG_RANGE_PATHS)."""
        if not self._cached_paths or len(self._cached_paths[0]) < horizon:
            self._cached_paths[:] = [self._compute_paths(2 * horizon - 1)]
        return self._cached_paths[0]

    def _compute_paths(self, horizon: int) -> Matrix:
        """Compute the result of `forecast_paths`, with exactly `horizon` steps."""
        levels = self._weighted_smoother.forecast_values(horizon, self.scale)
        smoothed = levels + self.profile[np.arange(horizon) % len(self.profile), None] * _HAS_SEASON
        if self.is_intermittent:
            rates = smoothed[:, :1].clip(0) * self._compute_median_ratio(levels.item(0))
            return np.repeat(rates, N_LONG_RANGE_PATHS, axis=1)
        ratios = autoregression.forecast_values(
            self.tail, self.coefficients, self.season, self.change_scale, horizon
        )
        return np.column_stack((smoothed, self.scale.ratios_to_values(ratios)))

    def _compute_median_ratio(self, rate: float) -> float:
        """Return the median of an intermittent series' future total, as a fraction of its mean.

        The median of one step would be 0. The total is over a horizon in proportion to the history, and is
        taken to have a gamma distribution, whose variance includes the uncertainty of `rate`.
        """
        if not 0 < rate < self.demand_size:
            return 1.0
        level_rate = self.compute_level_rate()
        horizon = 1 + _TOTAL_HORIZON_FRACTION * self.smoother.n_errors
        shape = 1 / ((self.demand_size / rate - 1) * (1 / horizon + level_rate / (2 - level_rate)))
        return float(scipy.special.gammaincinv(shape, 0.5)) / shape

    def to_targets(self, values: Any, effects: Any) -> Any:
        """Return the targets for the forecast `values`, with the features' `effects`."""
        return self.scale.to_targets(values + effects * (not self.is_intermittent))

    def append_target(self, target: float, effect: float, n_missing: int) -> LongRangeModel:
        """Return the state after `n_missing` missing steps, and then `target` with its features' `effect`."""
        value = float(self.scale.to_values(target)) - effect * (not self.is_intermittent)
        imputed_values = self.forecast_paths(n_missing + 1)[:n_missing, -1]
        tail = np.concatenate((self.tail, self.scale.values_to_ratios(np.append(imputed_values, value))))
        shift = (n_missing + 1) % len(self.profile)
        return dataclasses.replace(
            self,
            profile=np.concatenate((self.profile[shift:], self.profile[:shift])),
            smoother=self.smoother.append_value(value - self.profile[shift - 1], n_missing, self.scale),
            tail=tail[-len(self.tail) :],
        )

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their stored keys."""
        return {
            "value_size": self.scale.size,
            "is_logarithmic": self.scale.is_logarithmic,
            "profile": self.profile,
            "levels": self.smoother.levels,
            "trends": self.smoother.trends,
            "squared_errors": self.smoother.squared_errors,
            "n_errors": self.smoother.n_errors,
            "regression_season": self.season,
            "regression_coefficients": self.coefficients,
            "tail": self.tail,
            "change_scale": self.change_scale,
            "demand_size": self.demand_size,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> LongRangeModel:
        """Build the model from the result of `to_state`. An array of the wrong length raises ValueError."""
        season = int(state["regression_season"])
        levels, trends, squared_errors = (
            state[key].reshape(N_SMOOTHING_MODELS) for key in ("levels", "trends", "squared_errors")
        )
        return cls(
            scale=ValueScale(state["value_size"], bool(state["is_logarithmic"])),
            profile=state["profile"],
            smoother=Smoother(levels, trends, squared_errors, int(state["n_errors"])),
            season=season,
            coefficients=state["regression_coefficients"].reshape(len(autoregression.get_lags(season)) + 1),
            tail=state["tail"].reshape(autoregression.get_tail_length(season)),
            change_scale=state["change_scale"],
            demand_size=state["demand_size"],
        )
