"""Which held samples define the trees, in which order, and with what weights.

Nothing may depend on an evicted sample, because its erasure would then cost a full refit. Only samples after
an *anchor* therefore define splits and kernels. Before the window reaches the anchor, the anchor advances by
about half a window, and new trees replace the old ones.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import (
    ARRIVAL,
    PROTECTED_FRACTION,
    Floats,
    IntMatrix,
    Settings,
    StoredSamples,
    hash_to_unit_interval,
)
from streamsvm.models.auto.config import EnsembleConfig, PartitionConfig

_COUNT_RANGE_GROWTH = 4
_MAX_COUNT_RANGE_FRACTION = 0.75  # Of the arrivals since the anchor. The rest leaves time to build new trees.


class Epoch(NamedTuple):
    """The limits that stay constant for a long part of the stream."""

    anchor_arrival: int
    anchor_time: float
    count_end_arrival: int  # The defining samples before this arrival number give the class frequencies.

    @classmethod
    def locate(
        cls,
        n_arrivals: int,
        latest_time: float,
        settings: Settings,
        shuffle_end: int,
        config: PartitionConfig,
    ) -> Epoch:
        """Return the epoch at `n_arrivals` and `latest_time`, for a store with `settings`."""
        anchor_arrival = 0
        if settings.window is not None and n_arrivals > settings.window:
            # Samples of protected classes take up slots, so the others are evicted this much earlier.
            min_lifetime = int((1 - PROTECTED_FRACTION) * settings.window)
            interval = min_lifetime // 2
            anchor_arrival = interval * math.ceil((n_arrivals - min_lifetime) / interval)
        anchor_time = -math.inf
        if math.isfinite(settings.max_age) and settings.max_age > 0:
            anchor_time = settings.max_age / 2 * (math.floor(2 * latest_time / settings.max_age) - 1)
        length = config.split_size
        while _COUNT_RANGE_GROWTH * length <= _MAX_COUNT_RANGE_FRACTION * (n_arrivals - anchor_arrival):
            length *= _COUNT_RANGE_GROWTH
        return cls(anchor_arrival, anchor_time, max(anchor_arrival + length, shuffle_end))


class ForestPlan(NamedTuple):
    """The selection, order and weights of the samples in one generation of trees."""

    anchor_arrival: int
    anchor_time: float
    shuffle_end: int  # Earlier samples came in a batch that may be sorted, so they are put in random order.
    majority_code: int = -1  # If another class is rare, the class that is undersampled.
    majority_fraction: float = 1.0  # The fraction of its samples that the trees hold.
    class_factors: tuple[float, ...] = ()  # The factor on a sample's weight, by class code.

    def select_samples(self, samples: StoredSamples, references: IntMatrix) -> tuple[IntMatrix, Any]:
        """Return those `references` that the trees hold, and a mask of the ones that define the trees."""
        if self.majority_code >= 0:
            is_drawn = hash_to_unit_interval(references[:, ARRIVAL], seed=1) < self.majority_fraction
            references = references[is_drawn | (samples.get_targets(references) != self.majority_code)]
        is_defining = references[:, ARRIVAL] >= self.anchor_arrival
        if self.anchor_time > -math.inf:
            is_defining &= samples.get_times(references) >= self.anchor_time
        return references, is_defining

    def select_first_samples(self, references: IntMatrix, count: int) -> IntMatrix:
        """Return the first `count` of `references`, which are in order of arrival, in the plan's order."""
        n_shuffled = references[:, ARRIVAL].searchsorted(self.shuffle_end)
        priorities = hash_to_unit_interval(references[:n_shuffled, ARRIVAL], seed=0)
        indices = np.arange(n_shuffled) if n_shuffled <= count else priorities.argpartition(count)[:count]
        order = indices[priorities[indices].argsort()]
        return np.concatenate((references[order], references[n_shuffled:count]))


def _round_to_power_of_two(values: Any) -> Any:
    """Round `values`, so that the erasure of a sample seldom changes them."""
    return 2.0 ** np.round(np.log2(values))


def create_plan(
    samples: StoredSamples,
    epoch: Epoch,
    shuffle_end: int,
    settings: Settings,
    class_weights: Floats,
    config: EnsembleConfig,
) -> ForestPlan | None:
    """Return the plan of `epoch`, or None while there are too few defining samples for a split.

    Parameters
    ----------
    samples
        The held samples.
    epoch, shuffle_end
        The limits.
    settings, class_weights
        The user's settings, and factors on C by class code.
    config
        The tuning values.
    """
    plan = ForestPlan(epoch.anchor_arrival, epoch.anchor_time, shuffle_end)
    references, is_defining = plan.select_samples(samples, samples.list_references(epoch.anchor_arrival))
    references = references[is_defining]
    if len(references) < config.partition.split_size:
        return None
    if not settings.is_classifier or (class_weights != 1).any():
        return plan
    n_counted = max(references[:, ARRIVAL].searchsorted(epoch.count_end_arrival), config.partition.split_size)
    counts = np.bincount(samples.get_targets(references[:n_counted]).astype(np.int64)).astype(float)
    n_minority = n_counted - counts.max()
    if 0 < n_minority < config.rare_class.fraction_thresholds[0] * n_counted:
        fraction = float(_round_to_power_of_two(config.partition.majority_ratio * n_minority / counts.max()))
        plan = plan._replace(majority_code=int(counts.argmax()), majority_fraction=fraction)
        counts[plan.majority_code] = config.partition.majority_ratio * n_minority
    elif not settings.balanced:
        return plan
    mean_count = counts.sum() / np.count_nonzero(counts)
    factors = _round_to_power_of_two(mean_count / np.where(counts > 0, counts, mean_count))
    return plan._replace(class_factors=tuple(factors.tolist()))
