"""Estimate how long the labels of the slowest class take, for a stream that has no label timeout."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from streamsvm.io.typed_json import decode_value, encode_value

# A difference in delay of at most this many events changes the class counts too little to matter.
DELAY_TOLERANCE = 100
_SIGNIFICANT_Z_SCORE = 3
_HORIZON_STANDARD_DEVIATIONS = 3  # Covers 98% of exponentially distributed delays.
_MIN_EXPECTED_LABELS = 5  # By chance, a class with this expected count is absent with probability 0.007.


class LabelDelayStatistics:
    """The count, mean and variance of the label delays of each class. A delay is a number of events.

    Examples
    --------
    >>> statistics = LabelDelayStatistics()
    >>> for _ in range(20):
    ...     statistics.add_delay("fraud", 300)
    >>> statistics.estimate_horizon({})
    inf
    >>> statistics.add_delay("ok", 3000)
    >>> statistics.estimate_horizon({})
    3000.0
    """

    def __init__(self) -> None:
        # The count, sum and sum of squares by class. They are integers, so a restart reproduces them exactly.
        self._sums: dict[Any, list[int]] = {}

    @property
    def is_empty(self) -> bool:
        """Whether no delay has been recorded."""
        return not self._sums

    @property
    def has_only_zero_delays(self) -> bool:
        """Whether delays have been recorded, and every label arrived together with its sample."""
        return bool(self._sums) and not any(total for _, total, _ in self._sums.values())

    def add_delay(self, label: Any, delay: int) -> None:
        """Record that `label` arrived `delay` events after its sample."""
        sums = self._sums.setdefault(label, [0, 0, 0])
        sums[0] += 1
        sums[1] += delay
        sums[2] += delay * delay

    def estimate_horizon(self, class_counts: Mapping[Any, int], tests_difference: bool = True) -> float:
        """Return the age, in events, from which a sample's chance to have a label is equal for all classes.

        Parameters
        ----------
        class_counts
            The number of samples of each class that the model has learned.
        tests_difference
            Whether to return 0 if the mean delays do not differ significantly by class.

        Returns
        -------
        float
            The age, which is infinite if a class's labels have yet to arrive, and 0 if no label has.
        """
        if self.is_empty:
            return 0.0
        totals = [sum(column) for column in zip(*self._sums.values(), strict=True)]
        absent_count = sum(count for label, count in class_counts.items() if label not in self._sums)
        if len(self._sums) == 1 or (
            absent_count * totals[0] > _MIN_EXPECTED_LABELS * sum(class_counts.values())
        ):
            return math.inf
        _, overall_mean, overall_deviation = _compute_moments(totals)
        moments = [_compute_moments(sums) for sums in self._sums.values()]
        if tests_difference and all(
            abs(mean - overall_mean)
            <= max(DELAY_TOLERANCE, _SIGNIFICANT_Z_SCORE * overall_deviation / math.sqrt(count))
            for count, mean, _ in moments
        ):
            return 0.0
        return max(mean + _HORIZON_STANDARD_DEVIATIONS * deviation for _, mean, deviation in moments)

    def to_state(self) -> list[list[Any]]:
        """Return each class and its sums, as plain JSON values."""
        return [[encode_value(label, "a label"), *sums] for label, sums in self._sums.items()]

    @classmethod
    def from_state(cls, state: Iterable[Sequence[Any]]) -> Self:
        """Build the statistics from the `state` that `to_state` returned."""
        statistics = cls()
        statistics._sums = {decode_value(label): sums for label, *sums in state}
        return statistics


def _compute_moments(sums: Sequence[int]) -> tuple[int, float, float]:
    """Convert a count, a sum and a sum of squares to the count, the mean and the standard deviation."""
    count, total, square_total = sums
    return count, total / count, math.sqrt(count * square_total - total * total) / count
