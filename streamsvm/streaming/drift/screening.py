"""Fast screening of a feature's latest values, so that a stationary stream rarely runs the tests."""

import math
from collections.abc import Sequence
from itertools import islice, pairwise, repeat

from streamsvm.io.read.schema import Record
from streamsvm.streaming.drift.profile import MIN_PRESENCE_RATE, RUN_LENGTH, FeatureProfile
from streamsvm.streaming.drift.statistics import MIN_LOG_SHIFT, MIN_VALUE_COUNT
from streamsvm.streaming.drift.values import classify_value

_MIN_VALUES_PER_SCREEN = 4
_MAX_VALUES_PER_SCREEN = 64
_SECOND_STAGE_FACTOR = 6
_MAX_LOG_SHIFT = 1.6
_MAX_RATE_DROP = 0.22
_MIN_VARIANCE = 1e-9


class FeatureScreen:
    """Compares the latest few values of the feature `name` with its `profile`, and then some more."""

    def __init__(self, name: str, profile: FeatureProfile) -> None:
        self.profile = profile
        self._name = name
        level = profile.level
        rate = level.value_count / profile.sample_count if level else profile.presence_rate
        # The mean of widely spread values needs more of them, and more again if they are autocorrelated.
        extra_count = level.variance * (RUN_LENGTH if level.is_clustered else 1) if level else 0
        value_count = min(max(extra_count, _MIN_VALUES_PER_SCREEN), _MAX_VALUES_PER_SCREEN)
        self._row_count, self._second_row_count = (
            math.ceil(count / max(rate, MIN_PRESENCE_RATE))
            for count in (value_count, min(_SECOND_STAGE_FACTOR * value_count, _MAX_VALUES_PER_SCREEN))
        )
        self._min_number_count = max((rate - _MAX_RATE_DROP) * self._row_count, 1)
        # One value shows the scale of an indicator, which saves reading many zeros.
        is_indicator = level is not None and level.variance < _MIN_VARIANCE and self._min_number_count == 1
        self._max_number_count = 1 if is_indicator else None
        self._can_skip_calls = profile.presence_rate == 1 and self._row_count <= _MAX_VALUES_PER_SCREEN
        self._skips_next_call = False
        self._accepts_numbers = "number" in profile.type_counts and profile.declared_type is None
        self._log_mean = level.mean if level and self._accepts_numbers else None

    def may_have_drifted(self, rows: Sequence[Record]) -> bool:
        """Return whether the feature's values at the end of `rows` are unusual.

        After normal values of a feature that every row has, one call is skipped, which halves the cost. A
        change is still found within three intervals between calls.
        """
        if self._skips_next_call:
            self._skips_next_call = False
            return False
        name, sample = self._name, rows[-self._row_count :]
        if self._log_mean is not None:  # A fast path for plain numbers.
            numbers = list(
                islice(filter(None, map(dict.get, reversed(sample), repeat(name))), self._max_number_count)
            )
            try:
                is_present = len(numbers) >= self._min_number_count
                if is_present and _compute_log_shift(numbers, self._log_mean) <= _MAX_LOG_SHIFT:
                    self._skips_next_call = self._can_skip_calls
                    return False
            except TypeError:  # A value is not a number.
                pass
        elif not self._is_unusual(sample):
            return False
        return self._is_unusual(rows[-self._second_row_count :])

    def _is_unusual(self, rows: Sequence[Record]) -> bool:
        """Return whether the presence, a type, the categories or the scale in `rows` is unusual."""
        profile, name = self.profile, self._name
        values = [value for row in rows if (value := row.get(name)) is not None]
        numbers = []
        present_count = seen_count = unseen_count = 0
        for value in values:
            if type(value) is str and value in profile.categories:
                seen_count += 1
            else:
                if not (self._accepts_numbers and type(value) in (float, int, bool) and value == value):
                    value_type, value, category = classify_value(value, profile.declared_type)
                    if value_type is None:
                        continue
                    if value and value_type not in profile.type_counts:
                        return True
                    unseen_count += category is not None and category not in profile.categories
                if value and value == value:
                    numbers.append(value)
            present_count += 1
        if not present_count or present_count < (profile.presence_rate - _MAX_RATE_DROP) * len(rows):
            return not profile.is_intermittent
        if seen_count < max(profile.coverage - _MAX_RATE_DROP, profile.coverage / 4) * (
            seen_count + unseen_count
        ):
            return True
        if profile.level is None or not numbers:
            return False
        shift = _compute_log_shift(numbers, profile.level.mean)
        if shift > _MAX_LOG_SHIFT and profile.step is not None:
            steps = [step for first, second in pairwise(numbers) if (step := second / 2 - first / 2)]
            if len(steps) >= MIN_VALUE_COUNT:
                return _compute_log_shift(steps, profile.step.mean) > MIN_LOG_SHIFT
        if shift <= MIN_LOG_SHIFT or not profile.level.is_clustered:
            return shift > MIN_LOG_SHIFT
        logs = list(map(math.log, map(abs, numbers)))
        return not profile.level.is_in_range(min(logs), max(logs))


def _compute_log_shift(numbers: list[float], log_mean: float) -> float:
    """Return the distance from `log_mean` to the mean logarithm of the nonzero `numbers`' magnitudes."""
    return abs(sum(map(math.log, map(abs, numbers))) / len(numbers) - log_mean)
