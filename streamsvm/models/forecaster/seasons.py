"""The detection of a series' seasons."""

import numpy as np
import scipy

from streamsvm.core import Floats
from streamsvm.models.forecaster.config import SeasonConfig
from streamsvm.preprocessing.transforms import compute_doubled_midranks

_DEFAULT_CONFIG = SeasonConfig()


def find_seasons(series: Floats, config: SeasonConfig = _DEFAULT_CONFIG) -> tuple[int, ...]:
    """Return the lengths of up to two seasons of `series` in steps, shortest first.

    >>> steps = np.arange(1000)
    >>> daytime = np.sin(steps * np.pi / 12).clip(0)
    >>> find_seasons(daytime * np.where(steps % 168 < 120, 1.0, 0.2)), find_seasons(steps * 2.0)
    ((24, 168), ())
    """
    differences = np.diff(series)
    if len(differences) < config.min_pairs + 2 or np.ptp(differences) <= 1e-12 * np.abs(series).max():
        return ()
    seasons = _find_autocorrelation_seasons(_winsorize_and_normalize(differences, config), config)
    periodogram_season = _find_periodogram_season(series, config) if len(seasons) < 2 else None
    if periodogram_season is not None and all(
        periodogram_season > config.min_periodogram_length_ratio * season for season in seasons
    ):
        return (*seasons, periodogram_season)
    return seasons


def compute_centered_ranks(values: Floats) -> Floats:
    """Return the ranks of `values` minus their mean. Ties get their mean rank."""
    return (compute_doubled_midranks(np.sort(values), values) - len(values)) / 2


def _winsorize_and_normalize(values: Floats, config: SeasonConfig) -> Floats:
    """Return `values` with outliers clipped, scaled to the range -1 to 1, and then centered."""
    centered = values - np.median(values)
    limit = np.quantile(np.abs(centered), config.winsorization_quantile) or np.abs(centered).max() or 1.0
    normalized = centered.clip(-limit, limit) / limit
    return np.asarray(normalized - normalized.mean())


def _compute_autocorrelations(values: Floats, max_lag: int) -> Floats:
    """Return the autocorrelations at lags 0 to `max_lag`, each normalized over its overlapping values."""
    count = len(values)
    size = scipy.fft.next_fast_len(2 * count)
    products = scipy.fft.irfft(np.abs(scipy.fft.rfft(values, size)) ** 2, size)[: max_lag + 1]
    squares = np.concatenate(([0.0], np.cumsum(values**2)))
    lags = np.arange(max_lag + 1)
    norms = np.sqrt(squares[count - lags] * (squares[count] - squares[lags]))
    return np.asarray(products / np.maximum(norms, 1e-9)).clip(-0.9999, 0.9999)


def _find_autocorrelation_seasons(differences: Floats, config: SeasonConfig) -> tuple[int, ...]:
    """Return the seasons that appear as autocorrelation peaks of `differences`: those with sharp features."""
    count = len(differences)
    max_lag = min(count - config.min_pairs, int(config.max_length_fraction * count), config.max_length)
    correlations = _compute_autocorrelations(differences, max_lag + 1)
    lags = np.arange(2, max_lag + 1)
    heights = correlations[lags]
    prominences = heights - np.minimum.accumulate(correlations)[lags]
    is_peak = (heights > correlations[lags - 1]) & (heights >= correlations[lags + 1])
    is_peak &= prominences > config.min_relative_prominence * heights
    peaks = [
        lag for lag in lags[is_peak].tolist() if _is_significant_peak(differences, correlations, lag, config)
    ]
    if not peaks:
        return ()
    best = max(peaks, key=lambda lag: correlations[lag] * (count - lag))
    height = correlations[best]
    sampling_error = config.height_tolerance_z_score * (1 - height**2) / np.sqrt(count - best)
    tolerance = config.min_height_tolerance + sampling_error
    season = next(
        lag for lag in peaks if correlations[lag] >= config.min_relative_peak_height * height - tolerance
    )
    for lag in peaks:
        n_cycles = round(season / lag)
        is_divisor = n_cycles > 1 and abs(season - n_cycles * lag) <= config.length_tolerance * season
        if (
            is_divisor
            and np.mean(_get_local_peak_heights(correlations, range(lag, n_cycles * lag, lag), config))
            > config.min_relative_height_at_multiples * height
        ):
            return (lag, season) if n_cycles > 2 or season % lag == 0 else (lag,)
    longer = [
        lag
        for lag in peaks
        if lag > season
        and lag % season == 0
        and _is_distinct_longer_season(correlations, season, lag, tolerance)
    ]
    return (season, *longer[:1])


def _is_significant_peak(differences: Floats, correlations: Floats, lag: int, config: SeasonConfig) -> bool:
    """Return whether the peak at `lag` is significant, has more than a few pairs, and recurs at multiples."""
    height = correlations[lag]
    # Bartlett's formula: autocorrelation at short lags inflates the standard error at longer ones.
    n_short_lags = min(int(lag * config.bartlett_lag_fraction), config.max_bartlett_lags)
    inflation = np.sqrt(1 + 2 * (correlations[1 : n_short_lags + 1] ** 2).sum())
    min_z_score = inflation * (config.min_z_score + config.z_score_per_log_lag * np.log(lag))
    if np.arctanh(height) * np.sqrt(len(differences) - lag - 3) < min_z_score:
        return False
    products = differences[lag:] * differences[:-lag]
    if products.sum() < config.min_sqrt_effective_pairs * np.linalg.norm(products):
        return False
    multiples = range(2 * lag, min(len(correlations), config.max_tested_multiple * lag + 1), lag)
    multiple_heights = _get_local_peak_heights(correlations, multiples, config)
    return not multiple_heights or bool(
        np.mean(multiple_heights) > config.min_relative_height_at_multiples * height
    )


def _get_local_peak_heights(correlations: Floats, lags: range, config: SeasonConfig) -> list[float]:
    """Return the largest autocorrelation within the length tolerance of each of `lags`."""
    return [
        correlations[
            lag - int(config.length_tolerance * lag) : lag + int(config.length_tolerance * lag) + 1
        ].max()
        for lag in lags
    ]


def _is_distinct_longer_season(correlations: Floats, season: int, multiple: int, tolerance: float) -> bool:
    """Return whether the peak at `multiple` exceeds those at all smaller multiples of `season`.

    For example, a weekly peak exceeds the daily peaks before it.
    """
    intermediate_heights = correlations[season:multiple:season]
    return bool(correlations[multiple] > intermediate_heights.max() + tolerance)


def _find_periodogram_season(series: Floats, config: SeasonConfig) -> int | None:
    """Return the length of a smooth season that appears as a peak of the periodogram, or None.

    In the differences of the series, noise would mask such a season.
    """
    count = len(series)
    steps = np.arange(count)
    centered = series - np.median(series)
    centered /= np.abs(centered).max()
    detrended = _winsorize_and_normalize(centered - np.polyval(np.polyfit(steps, centered, 1), steps), config)
    size: int = scipy.fft.next_fast_len(config.fft_padding_factor * count)
    power = np.abs(scipy.fft.rfft(detrended, size)) ** 2
    min_index = int(np.ceil(size * max(config.min_periodogram_cycles / count, 1 / config.max_length)))
    if min_index >= len(power) // 2:
        return None
    peak_index = min_index + int(power[min_index : len(power) // 2].argmax())
    bin_width = size // count
    radius = config.spectral_neighborhood_size * bin_width
    # A random walk's power grows towards low frequencies, so the peak must exceed both sides.
    below = power[max(peak_index - radius, bin_width // 2) : peak_index - bin_width]
    above = power[peak_index + bin_width : peak_index + radius]
    if power[peak_index] < config.min_spectral_peak_ratio * max(np.median(below), np.median(above)):
        return None
    return round(size / peak_index)
