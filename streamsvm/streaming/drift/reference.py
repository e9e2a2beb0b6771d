"""The reference for recent rows: profiles of the features in a subset of a model's held samples."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Self

import numpy as np

from streamsvm.core import Ints
from streamsvm.io.read.schema import Record
from streamsvm.models.base import Model, get_parsing_types, read_samples_by_arrival
from streamsvm.streaming.drift.profile import MIN_PRESENCE_RATE, RUN_LENGTH, FeatureProfile
from streamsvm.streaming.drift.screening import FeatureScreen

MIN_SAMPLE_COUNT = 48

_MAX_RUN_COUNT = 32
_MAX_VALUE_COUNT = 16_384  # Limits the time to profile wide rows.
_SCREENED_ROW_COUNT = 16


class Reference:
    """The profiles of a model's features.

    Parameters
    ----------
    model
        The model, which is only read.
    arrivals
        The sorted arrival numbers of the held samples to draw from.
    dense_names
        The features that every row has, although the samples omit their zeros.

    Attributes
    ----------
    end_arrival
        The arrival number after the last of `arrivals`.
    """

    def __init__(self, model: Model, arrivals: Ints, dense_names: frozenset[str]) -> None:
        self.end_arrival = arrivals.item(-1) + 1
        self._dense_names = dense_names
        self._declared_types = get_parsing_types(model)
        self._time_feature = model.time_feature
        feature_count = len(read_samples_by_arrival(model, arrivals[-1:])[0])
        run_count = max(
            _MAX_VALUE_COUNT // (RUN_LENGTH * (feature_count + 1)), MIN_SAMPLE_COUNT // RUN_LENGTH
        )
        self._samples = read_samples_by_arrival(model, _select_runs(arrivals, min(run_count, _MAX_RUN_COUNT)))
        counts = Counter(chain.from_iterable(self._samples))
        min_count = MIN_PRESENCE_RATE * len(self._samples)
        names = dense_names.union(name for name, count in counts.items() if count >= min_count)
        profiles = {name: self._fit_profile(name) for name in names if self._is_monitored(name)}
        self._screens = {
            name: FeatureScreen(name, profile)
            for name, profile in profiles.items()
            if profile.presence_rate >= MIN_PRESENCE_RATE
        }

    @classmethod
    def read(cls, model: Model, arrivals: Ints, dense_names: frozenset[str]) -> Self | None:
        """Build a reference as the constructor does, or return None if there are too few `arrivals`."""
        return cls(model, arrivals, dense_names) if len(arrivals) >= MIN_SAMPLE_COUNT else None

    def _is_monitored(self, name: object) -> bool:
        """Return whether a source can have the feature `name`, and the model stores it."""
        return isinstance(name, str) and name != self._time_feature

    def _fit_profile(self, name: str) -> FeatureProfile:
        profile = FeatureProfile.fit([x.get(name) for x in self._samples], self._declared_types.get(name))
        if name in self._dense_names:
            return replace(profile, presence_rate=1.0, is_intermittent=False)
        return profile

    def get_profile(self, name: str) -> FeatureProfile:
        """Return the profile of any feature, even one that no sample has."""
        return self._screens[name].profile if name in self._screens else self._fit_profile(name)

    def screen_features(self, rows: Sequence[Record]) -> list[str]:
        """Return the sorted features that may have drifted, judging by the last few of `rows`."""
        screens = self._screens
        names = [name for name, screen in screens.items() if screen.may_have_drifted(rows)]
        latest_rows = rows[-_SCREENED_ROW_COUNT:]
        if not screens.keys() >= set().union(*latest_rows):
            rare_names = [name for row in latest_rows for name in row.keys() - screens.keys() if row[name]]
            names += [
                name
                for name, count in Counter(rare_names).items()
                if count > 1 and self._is_monitored(name) and _is_common(name, rows)
            ]
        return sorted(names)


def _is_common(name: str, rows: Sequence[Record]) -> bool:
    """Return whether enough `rows` have a nonzero value of `name` for a rare feature to have drifted."""
    return sum(1 for row in rows if row.get(name)) > 2 * MIN_PRESENCE_RATE * len(rows)


def _select_runs(arrivals: Ints, run_count: int) -> Ints:
    """Return a run of consecutive `arrivals` from each of `run_count` equal parts, or all if they are few."""
    part_length = len(arrivals) // run_count
    if part_length < RUN_LENGTH:
        return arrivals
    rng = random.Random(0)  # Regular offsets could select the same phase of a periodic stream each time.
    starts = [
        index * len(arrivals) // run_count + rng.randint(0, part_length - RUN_LENGTH)
        for index in range(run_count)
    ]
    return arrivals[np.add.outer(starts, np.arange(RUN_LENGTH)).ravel()]
