"""The test that distinguishes an abrupt change from gradual drift, using only the anomaly scores.

It tracks the level of the scores, on a scale that grows like a distance, with moving averages of several time
constants. Under drift they rise together. After an abrupt change, one exceeds the next slower one by far more
than it typically does.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from streamsvm.models.detector.config import ChangeDetectionConfig

_DEFAULT_CONFIG = ChangeDetectionConfig()


class BlockMaxima(NamedTuple):
    """The maximum absolute difference between two moving averages, in each recent block of rows."""

    # An upper quantile of `maxima`. It is infinite until there are enough blocks.
    typical_maximum: float = math.inf
    maxima: tuple[float, ...] = ()  # The maxima of the complete blocks.
    current_maximum: float = 0.0  # The maximum of the incomplete block.

    def observe_difference(
        self, difference: float, n_observations: int, config: ChangeDetectionConfig
    ) -> BlockMaxima:
        """Return the maxima after `difference`, which is observation number `n_observations`."""
        current = max(self.current_maximum, abs(difference))
        if n_observations % config.block_size:
            return BlockMaxima(self.typical_maximum, self.maxima, current)
        return BlockMaxima.from_maxima((*self.maxima, current)[-config.max_blocks :], config)

    @classmethod
    def from_maxima(
        cls, maxima: Sequence[float], config: ChangeDetectionConfig, current: float = 0.0
    ) -> BlockMaxima:
        """Build the block maxima from those of the complete blocks and that of the `current` one."""
        quantile_index = int(config.typical_quantile * (len(maxima) - 1))
        typical_maximum = sorted(maxima)[quantile_index] if len(maxima) >= config.min_blocks else math.inf
        return cls(typical_maximum, tuple(maxima), current)

    def to_state(self) -> list[Any]:
        """Return the maxima of the complete blocks, and the maximum of the current block."""
        return [list(self.maxima), self.current_maximum]

    @classmethod
    def from_state(cls, state: Sequence[Any], config: ChangeDetectionConfig) -> BlockMaxima:
        """Build the block maxima from the result of `to_state`."""
        maxima, current_maximum = state
        return cls.from_maxima(maxima, config, current_maximum)


class ChangeDetector(NamedTuple):
    """An immutable detector of abrupt changes in a stream of anomaly scores.

    The defaults are the initial state under the default configuration.
    """

    moving_averages: tuple[float, ...] = (0.0,) * len(_DEFAULT_CONFIG.smoothing_factors)
    block_maxima: tuple[BlockMaxima, ...] = (BlockMaxima(),) * (len(_DEFAULT_CONFIG.smoothing_factors) - 1)
    n_observations: int = 0
    above_median_rate: float = 0.0  # The recent fraction of scores above the median.
    n_high_scores: int = 0  # The number of high scores in the current run, or 0 outside a run.
    n_rows_since_high_score: int = 0
    # The level before the current run's abrupt change. None if there was none, or the level has returned.
    pre_change_level: float | None = None
    config: ChangeDetectionConfig = _DEFAULT_CONFIG

    @classmethod
    def create_initial(cls, config: ChangeDetectionConfig) -> ChangeDetector:
        """Return a change detector that has observed no score."""
        n_averages = len(config.smoothing_factors)
        return cls((0.0,) * n_averages, (BlockMaxima(),) * (n_averages - 1), config=config)

    @property
    def is_warmed_up(self) -> bool:
        """Whether enough scores have been observed to detect an abrupt change."""
        return self.block_maxima[0].typical_maximum < math.inf

    @property
    def has_abrupt_change(self) -> bool:
        """Whether the current run of high scores has an abrupt change from which it has not recovered."""
        return self.pre_change_level is not None

    @property
    def is_drifting(self) -> bool:
        """Whether most recent scores are above the median, without an abrupt change."""
        return (
            self.is_warmed_up
            and self.above_median_rate >= self.config.min_drift_above_median_rate
            and not self.has_abrupt_change
        )

    def observe_level(self, level: float, is_above_median: bool, is_high: bool) -> ChangeDetector:
        """Return the change detector after one more score.

        Parameters
        ----------
        level
            The score, on a scale that grows like a distance.
        is_above_median
            Whether the score is above the median score of normal rows.
        is_high
            Whether the score is high enough for an alert.
        """
        n_observations = self.n_observations + 1
        averages = [
            average + max(rate, 1 / n_observations) * (level - average)
            for average, rate in zip(self.moving_averages, self.config.smoothing_factors, strict=True)
        ]
        differences = [faster - slower for faster, slower in itertools.pairwise(averages)]
        n_since_high = 0 if is_high else min(self.n_rows_since_high_score + 1, self.config.run_end_row_count)
        n_high = self.n_high_scores + is_high if n_since_high < self.config.run_end_row_count else 0
        pre_change_level = self._compute_pre_change_level(averages, differences) if n_high else None
        if self.pre_change_level is not None and pre_change_level is None:
            # The fault has ended. Lower the slow averages, which would otherwise mask the next fault.
            averages = [min(average, max(averages[1], self.pre_change_level)) for average in averages]
        block_maxima = self.block_maxima
        # A long fault would inflate the typical differences, so only its first rows count.
        if pre_change_level is None or n_high <= self.config.block_size:
            block_maxima = tuple(
                maxima.observe_difference(difference, n_observations, self.config)
                for maxima, difference in zip(block_maxima, differences, strict=True)
            )
        above_median_rate = self.above_median_rate + self.config.above_median_smoothing_factor * (
            is_above_median - self.above_median_rate
        )
        return ChangeDetector(
            tuple(averages),
            block_maxima,
            n_observations,
            above_median_rate,
            n_high,
            n_since_high,
            pre_change_level,
            self.config,
        )

    def _compute_pre_change_level(self, averages: list[float], differences: list[float]) -> float | None:
        """Return the new `pre_change_level` from the updated `averages` and their `differences`."""
        if self.pre_change_level is None:
            is_abrupt = any(
                difference > self.config.change_threshold * maxima.typical_maximum
                for maxima, difference in zip(self.block_maxima, differences, strict=True)
            )
            return self.moving_averages[-1] if is_abrupt else None
        has_recovered = max(averages[:-1]) < self.pre_change_level + self.block_maxima[-1].typical_maximum
        return None if has_recovered else self.pre_change_level

    def assume_fault(self, n_high: int) -> ChangeDetector:
        """Return the change detector as if an abrupt change had just caused `n_high` high scores."""
        return self._replace(
            n_high_scores=n_high, n_rows_since_high_score=0, pre_change_level=self.moving_averages[-1]
        )

    def to_state(self) -> list[Any]:
        """Return the state as a list of JSON values, in their stored order."""
        return [
            list(self.moving_averages),
            [maxima.to_state() for maxima in self.block_maxima],
            self.n_observations,
            self.above_median_rate,
            self.n_high_scores,
            self.n_rows_since_high_score,
            self.pre_change_level,
        ]

    @classmethod
    def from_state(
        cls, state: Sequence[Any], config: ChangeDetectionConfig = _DEFAULT_CONFIG
    ) -> ChangeDetector:
        """Build the change detector from the result of `to_state`."""
        averages, block_maxima, n_scores, above_median_rate, n_high, n_since_high, pre_change_level = state
        return cls(
            moving_averages=tuple(averages),
            block_maxima=tuple(BlockMaxima.from_state(maxima, config) for maxima in block_maxima),
            n_observations=n_scores,
            above_median_rate=above_median_rate,
            n_high_scores=n_high,
            n_rows_since_high_score=n_since_high,
            pre_change_level=pre_change_level,
            config=config,
        )
