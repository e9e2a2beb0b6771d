"""The distribution of one feature in the reference samples, and its comparison with recent rows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from streamsvm.core import Floats
from streamsvm.io.read.schema import Record
from streamsvm.preprocessing.feature_types import DeclaredType
from streamsvm.streaming.drift.statistics import (
    MIN_LOG_SHIFT,
    MIN_VALUE_COUNT,
    LogScale,
    analyze_runs,
    has_rate_dropped,
)
from streamsvm.streaming.drift.values import FeatureValues

RUN_LENGTH = 8  # The reference consists of runs of consecutive samples, which show autocorrelation.
MIN_PRESENCE_RATE = 0.05  # A rarer feature is only tested for becoming common.

_MIN_TREND_LOG_SHIFT = math.log(3)
_MIN_RATE_CHANGE = 0.1
_MIN_RECURRENCE_SPAN = 1 / 3  # A fraction of the reference samples.


@dataclass(frozen=True, slots=True)
class FeatureProfile:
    """A summary of one feature's reference values.

    Attributes
    ----------
    declared_type
        The type by which the model parses the feature, if any.
    sample_count
        The number of reference samples.
    presence_rate
        The fraction of them that have a value.
    is_intermittent
        Whether the feature is absent for whole runs, so that a period without it is normal.
    type_counts
        The number of nonzero values of each type.
    level, step
        The scale of the numbers, and that of the differences between consecutive ones if `level` is
        clustered.
    categories
        The distinct categories.
    coverage
        The estimated probability that a later category is among `categories`.
    """

    declared_type: DeclaredType | None
    sample_count: int
    presence_rate: float
    is_intermittent: bool
    type_counts: Mapping[str, int]
    level: LogScale | None
    step: LogScale | None
    categories: frozenset[str]
    coverage: float

    @classmethod
    def fit(cls, raw_values: Sequence[Any], declared_type: DeclaredType | None) -> Self:
        """Summarize the `raw_values` of the reference samples, in which None is a missing value."""
        values = FeatureValues.parse(raw_values, declared_type)
        run_indices = np.arange(len(raw_values)) // RUN_LENGTH
        presence_rate = int(values.is_present.sum()) / len(raw_values)
        level = LogScale.fit(values.numbers, run_indices)
        # A Good-Turing estimate. A category of one period, such as a session id, counts as a singleton.
        first_indices = {category: index for index, category in reversed(values.categories.items())}
        recurring = {
            category
            for index, category in values.categories.items()
            if index - first_indices[category] >= _MIN_RECURRENCE_SPAN * len(raw_values)
        }
        repeated_count = sum(map(recurring.__contains__, values.categories.values()))
        return cls(
            declared_type=declared_type,
            sample_count=len(raw_values),
            presence_rate=presence_rate,
            is_intermittent=0 < presence_rate < 1 and analyze_runs(values.is_present, run_indices)[1],
            type_counts=Counter(values.types.values()),
            level=level,
            step=_fit_step_scale(values.numbers) if level and level.is_clustered else None,
            categories=frozenset(first_indices),
            coverage=repeated_count / max(len(values.categories), 1),
        )

    def describe_drift(self, name: str, rows: Sequence[Record]) -> str | None:
        """Return how the feature `name` in the recent `rows` differs from the reference, or None."""
        values = FeatureValues.parse([row.get(name) for row in rows], self.declared_type)
        return (
            self._describe_presence(values)
            or self._describe_type(values)
            or self._describe_scale(values)
            or self._describe_categories(values)
        )

    def _describe_presence(self, values: FeatureValues) -> str | None:
        if self.is_intermittent:
            return None
        row_count, reference_rate = len(values.is_present), self.presence_rate
        if reference_rate < MIN_PRESENCE_RATE:
            rate = len(values.types) / row_count  # Zeros do not count, because the reference omits them.
            has_changed = has_rate_dropped(1 - reference_rate, self.sample_count, 1 - rate, row_count)
        else:
            rate = int(values.is_present.sum()) / row_count
            has_changed = has_rate_dropped(reference_rate, self.sample_count, rate, row_count)
        if not has_changed or abs(rate - reference_rate) < _MIN_RATE_CHANGE:
            return None
        return f"it is present in {rate:.0%} of the recent rows, and in {reference_rate:.0%} of the samples"

    def _describe_type(self, values: FeatureValues) -> str | None:
        total, reference_total = len(values.types), sum(self.type_counts.values())
        if min(total, reference_total) < MIN_VALUE_COUNT:
            return None
        for value_type, count in Counter(values.types.values()).items():
            reference_rate = self.type_counts.get(value_type, 0) / reference_total
            if has_rate_dropped(1 - reference_rate, reference_total, 1 - count / total, total):
                reference_type = max(self.type_counts, key=self.type_counts.__getitem__)
                return (
                    f"its type is {value_type}, not {reference_type}, in {count / total:.0%} of recent values"
                )
        return None

    def _describe_scale(self, values: FeatureValues) -> str | None:
        if self.level is None:
            return None
        level = LogScale.fit(values.numbers, np.arange(len(values.numbers)) // RUN_LENGTH)
        if level is None or abs(shift := self.level.compute_shift(level)) < _MIN_TREND_LOG_SHIFT:
            return None
        is_in_range = self.level.is_clustered and self.level.is_in_range(
            level.min_run_mean, level.max_run_mean
        )
        if self.step is not None and (step := _fit_step_scale(values.numbers)) is not None:
            # A counter or a random walk changes its level by itself, but only a new unit changes its steps.
            step_shift = self.step.compute_shift(step) * math.copysign(1, shift)
            is_in_range &= self.step.is_in_range(step.min_run_mean, step.max_run_mean)
            has_changed = step_shift > MIN_LOG_SHIFT and not is_in_range
        else:
            has_changed = abs(shift) > MIN_LOG_SHIFT and not is_in_range
        if not has_changed:
            return None
        return f"its recent values are about 10^{shift / math.log(10):.1f} times those of the samples"

    def _describe_categories(self, values: FeatureValues) -> str | None:
        total, reference_total = len(values.categories), self.type_counts.get("string", 0)
        if min(total, reference_total) < MIN_VALUE_COUNT:
            return None
        rate = sum(map(self.categories.__contains__, values.categories.values())) / total
        if not has_rate_dropped(self.coverage, reference_total, rate, total):
            return None
        return f"{1 - rate:.0%} of its recent values are unseen categories, not {1 - self.coverage:.0%}"

    def to_state(self) -> dict[str, Any]:
        """Return the profile as plain JSON values."""
        return {
            "declared_type": self.declared_type,
            "sample_count": self.sample_count,
            "presence_rate": self.presence_rate,
            "is_intermittent": self.is_intermittent,
            "type_counts": dict(self.type_counts),
            "level": self.level and self.level.to_state(),
            "step": self.step and self.step.to_state(),
            "categories": sorted(self.categories),
            "coverage": self.coverage,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build a profile from the result of `to_state`."""
        return cls(
            declared_type=state["declared_type"],
            sample_count=state["sample_count"],
            presence_rate=state["presence_rate"],
            is_intermittent=state["is_intermittent"],
            type_counts=state["type_counts"],
            level=state["level"] and LogScale(*state["level"]),
            step=state["step"] and LogScale(*state["step"]),
            categories=frozenset(state["categories"]),
            coverage=state["coverage"],
        )


def _fit_step_scale(numbers: Floats) -> LogScale | None:
    """Return the scale of the differences between consecutive `numbers` of the same run."""
    indices = np.flatnonzero(np.isfinite(numbers))
    run_indices = indices // RUN_LENGTH
    is_same_run = np.diff(run_indices) == 0
    # Halved, so that the difference of two finite numbers is finite.
    return LogScale.fit(np.diff(numbers[indices] / 2)[is_same_run], run_indices[1:][is_same_run])
