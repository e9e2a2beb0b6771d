"""An independent record of the samples that a model should hold, by the rules of docs/samples.md."""

import collections
import dataclasses
from collections.abc import Hashable


@dataclasses.dataclass
class Sample:
    arrival: int
    id: Hashable
    x: dict
    y: object  # None for OneClassSVM.
    w: float
    t: float


class ReferenceWindow:
    def __init__(self):
        self.held_samples = {}  # Keyed by arrival number, oldest first. Times increase in the same order.
        self.evicted_ids = []

    def get_held_ids(self):
        return [sample.id for sample in self.held_samples.values()]

    def add_sample(self, sample, params):
        if sample.w > 0:
            self.held_samples[sample.arrival] = sample
            self.evict_samples(params)

    def evict_samples(self, params):
        """Evict samples older than `max_age` and, if the eviction rule is predictable, those over
        `window`.
        """
        if params["max_age"] is not None:
            newest = next(reversed(self.held_samples.values()))
            while newest.t - self._get_oldest_sample().t > params["max_age"]:
                self._evict_sample(self._get_oldest_sample())
        while is_eviction_predictable(params) and len(self.held_samples) > params["window"]:
            is_sparing = _get_eviction_rule(params) == "sparing" and "class_weight" in params
            self._evict_sample(
                self._get_oldest_unprotected_sample(params["window"])
                if is_sparing
                else self._get_oldest_sample()
            )

    def accept_evictions(self, held_ids, params):
        """Evict the samples that are not in the model's `held_ids`, after checking how many remain."""
        held_id_set = set(held_ids)
        assert held_id_set <= set(self.get_held_ids()), (
            "the model holds a sample that should have been removed"
        )
        assert len(held_id_set) <= params["window"]
        if params["max_age"] is None:
            assert len(held_id_set) == min(len(self.held_samples), params["window"])
        for sample in [sample for sample in self.held_samples.values() if sample.id not in held_id_set]:
            self._evict_sample(sample)

    def _get_oldest_sample(self):
        return next(iter(self.held_samples.values()))

    def _get_oldest_unprotected_sample(self, window):
        counts = collections.Counter(sample.y for sample in self.held_samples.values())
        protected_count = 0.1 * (window / len(counts))
        return next(sample for sample in self.held_samples.values() if counts[sample.y] > protected_count)

    def _evict_sample(self, sample):
        del self.held_samples[sample.arrival]
        self.evicted_ids.append(sample.id)


def _get_eviction_rule(params):
    return params.get("evict", "sparing")  # The self-tuning models have no `evict` parameter.


def is_eviction_predictable(params):
    """Return whether the samples alone determine evictions. Other rules use the solution or break ties."""
    return _get_eviction_rule(params) in ("oldest", "sparing")
