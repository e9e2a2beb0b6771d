"""The tuning values of `AutoForecaster`.

The estimator passes its class attribute `_config` to its backend. For an ablation, override that attribute in
a subclass. The configuration is not stored, so such a model can be pickled but not saved as a checkpoint.
The set of lags determines the columns of the held samples, so it is fixed in `lags`.
"""

import dataclasses
import datetime

from streamsvm.models.auto.config import EnsembleConfig, MemberSelectionConfig


@dataclasses.dataclass(frozen=True)
class SeasonConfig:
    """The detection of seasons, and the test for a time series. A peak's height is an autocorrelation."""

    max_length: int = 750
    """The longest season, in steps."""
    max_length_fraction: float = 0.55
    """The longest season in the autocorrelations, as a fraction of the series' length."""
    search_steps: int = 6000
    """The number of newest steps that are searched for seasons."""
    min_pairs: int = 8
    """The minimum number of pairs of values one season apart."""
    winsorization_quantile: float = 0.95
    """Absolute deviations from the median are clipped to this quantile."""
    min_relative_prominence: float = 0.5
    """A peak must exceed the lowest autocorrelation at a shorter lag by this fraction of its height."""
    min_z_score: float = 3.0
    """The standard errors by which an autocorrelation must exceed 0."""
    z_score_per_log_lag: float = 0.3
    """The additional standard errors per unit of log(lag), since more long seasons than short ones are
    tested.
    """
    max_bartlett_lags: int = 12
    """The maximum number of lags in Bartlett's correction of the standard error."""
    bartlett_lag_fraction: float = 0.25
    """The same limit, as a fraction of the tested lag."""
    min_sqrt_effective_pairs: float = 2.5
    """The square root of the effective number of pairs that must support a peak."""
    min_relative_peak_height: float = 0.85
    """The season is the shortest lag whose peak reaches this fraction of the best peak's height."""
    min_height_tolerance: float = 0.02
    """The constant part of the tolerance with which two heights are compared."""
    height_tolerance_z_score: float = 3.5
    """The remainder of that tolerance, in standard errors of the best peak's height."""
    min_relative_height_at_multiples: float = 0.4
    """The fraction of a peak's height that must recur at the multiples of its lag."""
    max_tested_multiple: int = 5
    """The largest multiple of a lag that this test includes."""
    length_tolerance: float = 0.03
    """The relative tolerance of a season's length. Missing rows make a long season appear shorter."""
    min_periodogram_cycles: float = 2.5
    """The periods that the series must span for the periodogram to detect a season."""
    min_periodogram_length_ratio: float = 1.5
    """Such a season must exceed this multiple of one found in the autocorrelations."""
    min_spectral_peak_ratio: float = 45.0
    """The power of its peak, relative to the median power of the neighboring frequencies."""
    spectral_neighborhood_size: int = 12
    """The number of Fourier frequencies on each side that count as neighboring."""
    fft_padding_factor: int = 16
    """The length of the zero-padded series, as a multiple of its own."""


@dataclasses.dataclass(frozen=True)
class TimeStepConfig:
    """How rows and dates are mapped to the steps of the series."""

    max_imputed_steps: int = 1000
    """A longer run of missing steps is shortened to about this length."""
    min_intervals: int = 2
    """The minimum number of intervals between dates from which a frequency is inferred."""
    interval_tolerance: float = 0.25
    """An interval is regular if it differs from the median interval by less than this fraction."""
    min_regular_fraction: float = 0.9
    """The fraction of the intervals that must be regular, or that must have one sign in order of arrival."""
    min_partly_regular_fraction: float = 0.5
    """Dates with this fraction of regular intervals order the samples, as business days do."""
    max_repeated_fraction: float = 0.3
    """Dates are no time index if more than this fraction of the rows repeat the date of the previous row."""
    max_isolated_times: int = 2
    """The number of dates in the far future, or the far past, that can be taken for typos."""
    min_isolation_samples: int = 10
    """The number of samples above which a series can have such dates."""


@dataclasses.dataclass(frozen=True)
class OutlierConfig:
    """The test for isolated spikes, which count as missing steps."""

    min_samples: int = 12
    """The minimum length of a series that can have outliers."""
    max_count: int = 2
    """More spikes of a similar size than this are a part of the series."""
    change_factor: float = 4.0
    """A spike exceeds the largest change that no spike causes by this factor."""
    min_last_change_fraction: float = 0.9
    """A spike at the last step must also be this fraction of the value before it."""


@dataclasses.dataclass(frozen=True)
class EffectsConfig:
    """The regression of the scaled targets of all series on their features."""

    max_columns: int = 64
    """The number of numeric features and categories, those with the most entries, that are tested."""
    min_pairs: int = 12
    """The minimum number of differences between samples."""
    max_pairs: int = 20_000
    """More differences are subsampled evenly."""
    min_z_score: float = 4.0
    """The standard errors by which an effect must differ from 0."""
    extrapolation_fraction: float = 0.5
    """A feature's value is clipped to its observed range, widened by this fraction on each side."""


@dataclasses.dataclass(frozen=True)
class PoolingConfig:
    """The long-range forecasts, and the estimates that their series share."""

    min_nonnegative_fraction: float = 0.8
    """The value scale is logarithmic if this fraction of the series has no negative target."""
    n_season_series: int = 30
    """The number of series, the longest ones, that are searched for the shared season."""
    min_season_fraction: float = 0.15
    """The fraction of them that must show it, unless the calendar suggests another: then half of them."""
    min_own_season_samples: int = 100
    """A shorter series has the shared season, whatever was detected in it."""
    min_profile_series: int = 3
    """The minimum number of series for a shared seasonal profile."""
    max_steps: int = 3000
    """The number of last steps of a series that the long-range forecasts are fitted to."""
    max_smoothed_steps: int = 150
    """The same for exponential smoothing, unless the series is intermittent."""


@dataclasses.dataclass(frozen=True)
class AutoregressionConfig:
    """The autoregression of the seasonal changes."""

    max_pooled_rows: int = 30_000
    """The number of rows, the newest of each series, to which the shared coefficients are fitted."""
    min_series_rows: int = 30
    """The minimum number of them that is read from each series. An excess is then subsampled evenly."""
    min_rows_per_lag: int = 20
    """A series with this many rows for each lag gets its own coefficients."""


@dataclasses.dataclass(frozen=True)
class IntermittencyConfig:
    """The test for a series that is often 0, at unpredictable steps."""

    min_zero_fraction: float = 1 / 3
    """The minimum fraction of targets that are 0."""
    max_zero_autocorrelation: float = 0.6
    """Zeros are predictable if their autocorrelation at lag 1 or at a season exceeds this."""


@dataclasses.dataclass(frozen=True)
class BacktestConfig:
    """The forecasts from past steps that weight the paths, and calibrate the intervals."""

    horizon_seasons: float = 1.5
    """The horizon, in periods of the shared season."""
    horizon_range: tuple[int, int] = (8, 48)
    """The bounds on that horizon."""
    max_horizon_fraction: float = 0.25
    """A further bound, as a fraction of the median length of the series."""
    min_history_steps: int = 5
    """The minimum number of steps before an origin."""
    origin_count_range: tuple[int, int] = (3, 8)
    """The number of origins for many series, and for one."""
    max_series: int = 120
    """The number of series that are backtested. They are spaced evenly in order of length."""
    prior_weights: tuple[float, ...] = (0.25, 0.13, 0.13, 0.19, 0.05, 0.3)
    """The weights without evidence: recursive, Theta, log Theta, damped trend, mean and autoregression."""
    own_autoregression_factor: float = 3.0
    """The factor on the autoregression's prior weight for a series that has its own coefficients."""
    intermittent_prior_weights: tuple[float, ...] = (0.02, 0.98, 0.0, 0.0, 0.0, 0.0)
    """The same for an intermittent series, whose losses are squared errors."""
    loss_exponent: float = 7.0
    """A path's weight is its prior weight times its loss to the negative of this power."""
    mean_loss_exponent: float = 60.0
    """The same for the mean's loss relative to the best other path's. If it wins, they fit noise."""
    own_loss_half_weight_steps: float = 1500.0
    """A series of this length gives equal weight to its own losses, and to those of all series."""
    near_half_weight_steps: float = 100.0
    """A series of this length takes half of the next step's weights from its one-step losses."""
    max_errors: int = 1000
    """The number of scaled errors from which an interval's quantile is taken."""


@dataclasses.dataclass(frozen=True)
class LinearComponentConfig:
    """The fit of the linear component."""

    min_samples: int = 6
    """The minimum number of samples on which coefficients are fitted."""
    ridge_penalty: float = 2.0
    """The weight of the ridge penalty, in samples."""
    n_reweighting_iterations: int = 8
    """The number of iterations of reweighted least squares."""
    min_relative_residual: float = 0.3
    """A residual below this fraction of the mean absolute residual gets no larger weight."""
    asinh_scale_fraction: float = 0.1
    """The fraction of the median target below which the asinh transform is about linear."""
    max_asinh_error_ratio: float = 0.99
    """That transform is used if it reduces the error to less than this fraction."""
    min_asinh_samples: int = 12
    """The minimum number of samples on which that transform is tried."""
    input_limit_factor: float = 1.5
    """An input is clipped to this multiple of its largest absolute value in the fit."""
    level_shift_factor: float = 3.0
    """An input beyond this multiple of that limit spans a level shift, and counts as missing."""
    outlier_quantile: float = 0.9
    """The quantile of the nonzero absolute changes to which `outlier_factor` applies."""
    outlier_factor: float = 100.0
    """A change above this multiple of that quantile is replaced by 0 in the fit."""
    max_exogenous_candidates: int = 256
    """The number of numeric columns, those with the most entries, that are tested as exogenous features."""
    max_exogenous_features: int = 8
    """The maximum number of exogenous features."""
    min_exogenous_z_score: float = 3.0
    """The standard errors by which an exogenous feature's rank correlation must differ from 0."""


@dataclasses.dataclass(frozen=True)
class CombinationConfig:
    """The exponential weights of the three component forecasts."""

    loss_decay: float = 0.99
    """The discount factor of the losses, per sample."""
    learning_rate: float = 60.0
    """A weight is proportional to exp(-learning_rate * loss / smallest loss)."""
    max_common_error_ratio: float = 20.0
    """The error that is common to all components is clipped to this multiple of the best mean error."""
    initial_loss_sample_size: int = 200
    """The number of newest samples that initialize the losses. Older ones would be mostly discounted."""


@dataclasses.dataclass(frozen=True)
class RefitConfig:
    """When the seasons are checked, and when the whole model is refitted."""

    min_season_check_interval: int = 6
    """The number of samples between two checks of the seasons, at the start of a stream."""
    arrivals_per_interval_increment: int = 10
    """The number of rows for which that interval grows by one sample."""
    max_season_check_interval: int = 500
    """The upper bound on that interval, in samples."""
    season_match_tolerance: float = 0.03
    """The relative change of a season's length that causes no refit."""
    short_series_length: int = 150
    """The number of rows below which a series is short."""
    short_series_interval_divisor: int = 3
    """The refit interval of a short series is its length divided by this number."""
    min_steady_state_interval: int = 2000
    """The minimum number of samples between two refits of a long stream."""
    series_growth_factor: float = 1.5
    """Between refits, one of several series is refitted alone whenever it has grown by this factor."""


@dataclasses.dataclass(frozen=True)
class ExtrapolationConfig:
    """The extrapolation of features that the rows of a forecast omit."""

    min_samples: int = 32
    """The number of newest samples that is read, in addition to `n_seasons` seasons."""
    n_seasons: int = 2
    """The number of periods of the longest season that is read."""
    min_present_fraction: float = 0.5
    """A feature is extrapolated if more than this fraction of those samples has it."""
    min_repeated_fraction: float = 0.8
    """A feature is periodic if this fraction of its values equals the value one season earlier."""
    min_business_day_span: datetime.timedelta = datetime.timedelta(days=14)
    """Dates that span this duration without a weekend day are continued as business days."""


@dataclasses.dataclass(frozen=True)
class ForecasterConfig:
    """All tuning values of the forecaster."""

    seasons: SeasonConfig = SeasonConfig()
    time_steps: TimeStepConfig = TimeStepConfig()
    outliers: OutlierConfig = OutlierConfig()
    effects: EffectsConfig = EffectsConfig()
    pooling: PoolingConfig = PoolingConfig()
    autoregression: AutoregressionConfig = AutoregressionConfig()
    intermittency: IntermittencyConfig = IntermittencyConfig()
    backtest: BacktestConfig = BacktestConfig()
    linear: LinearComponentConfig = LinearComponentConfig()
    combination: CombinationConfig = CombinationConfig()
    refit: RefitConfig = RefitConfig()
    extrapolation: ExtrapolationConfig = ExtrapolationConfig()

    regressor: EnsembleConfig = dataclasses.field(
        default_factory=lambda: EnsembleConfig(
            primary_window=20_000, has_partition=False, members=MemberSelectionConfig(retired_windows=())
        )
    )
    """The configuration of the self-tuning regressor that learns the residuals."""
    max_pending_rows: int = 20_000
    """The maximum number of rows that are remembered as predicted and not yet learned."""
    min_keyed_linear_samples: int = 28
    """`linear.min_samples` for one of several series. A shorter one relies on what they share."""

    def adapt_to_keys(self) -> ForecasterConfig:
        """Return the values for several series. Their SVR has a fixed size, and a store holds the samples."""
        return dataclasses.replace(
            self,
            linear=dataclasses.replace(self.linear, min_samples=self.min_keyed_linear_samples),
            regressor=EnsembleConfig(
                max_rbf_samples=EnsembleConfig.primary_window, has_partition=False, ignores_row_order=True
            ),
        )
