"""The `SampleSource` of each sample, run-length encoded by arrival number."""

import bisect
import itertools
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from streamsvm.core import Ints
from streamsvm.preprocessing.encoding_rules import EMPTY_SOURCE, SampleSource

_MAX_INTERNED_NAME_TUPLES = 4096
_MIN_PRUNED_RUNS = 8192
_PRUNED_RUNS_PER_NEW_RUN = 4


class SourceLog:
    """The sources of a model's samples. A *run* is a range of arrival numbers with one source.

    A table whose rows have the same keys and no texts needs one run. The last run is unbounded, and has
    `EMPTY_SOURCE`, as do the arrival numbers before the first run. The log can have runs of rows that are not
    held. Each method modifies the runs in single assignments, so an interrupt leaves them valid.

    Parameters
    ----------
    runs
        The first arrival number and the source of each run, in increasing order of arrival.

    Attributes
    ----------
    text_names
        A superset of the features that have an inferred text in some run.
    """

    def __init__(self, runs: Iterable[tuple[int, SampleSource]] = ()) -> None:
        self.text_names: set[Any] = set()
        self._starts = array("q")
        self._sources: list[SampleSource] = []
        self._interned_names: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        self._pruning_index = 0
        self._n_new_runs = 0  # Since the last pruning.
        self._replace_runs(0, runs)

    def __bool__(self) -> bool:
        """Return whether any run has a source other than `EMPTY_SOURCE`."""
        return any(source != EMPTY_SOURCE for source in self._sources)

    def iter_runs(self) -> Iterator[tuple[int, SampleSource]]:
        """Yield the first arrival number and the source of each run. Adjacent sources can be equal."""
        return zip(self._starts, self._sources, strict=True)

    def get_sources(self, arrivals: Ints) -> list[SampleSource]:
        """Return the source of each of `arrivals`."""
        if not self._sources:
            return [EMPTY_SOURCE] * len(arrivals)
        # An arrival before the first run gets the index -1, which is that of `EMPTY_SOURCE`.
        indices = np.asarray(self._starts).searchsorted(arrivals, side="right") - 1
        return list(map(self._sources.__getitem__, indices.tolist()))

    def copy(self) -> Self:
        """Return an independent log with the same runs."""
        return self._copy_with_runs(self._starts[:], self._sources.copy())

    def select_samples(self, arrivals: Ints) -> Self:
        """Return a log with only the sources of the sorted `arrivals`. Each run starts at one of them."""
        if not (self._sources and len(arrivals)):
            return type(self)()
        first_indices = arrivals.searchsorted(self._starts)
        is_selected = np.diff(first_indices, append=len(arrivals)) > 0
        return self._copy_with_runs(
            array("q", np.append(arrivals[first_indices[is_selected]], arrivals[-1] + 1).tobytes()),
            [*itertools.compress(self._sources, is_selected.tolist()), EMPTY_SOURCE],
        )

    def _copy_with_runs(self, starts: array[int], sources: list[SampleSource]) -> Self:
        log = type(self)()
        log._starts, log._sources, log.text_names = starts, sources, self.text_names.copy()
        return log

    def record_sources(self, first_arrival: int, sources: Sequence[SampleSource]) -> None:
        """Set the `sources` of the rows from `first_arrival` on, and drop those of any later rows."""
        starts = self._starts
        is_next_row = len(sources) == 1 and len(starts) > 1 and starts[-1] == first_arrival
        if is_next_row and self._sources[-2] == sources[0]:
            starts[-1] += 1
            return
        runs = enumerate(itertools.chain(sources, (EMPTY_SOURCE,)), first_arrival)
        self._replace_runs(bisect.bisect_left(starts, first_arrival), runs)

    def _replace_runs(self, index: int, runs: Iterable[tuple[int, SampleSource]]) -> None:
        """Replace the runs from `index` on with `runs`, and merge adjacent ones that have equal sources."""
        previous = self._sources[index - 1] if index else EMPTY_SOURCE
        starts = array("q")
        sources = []
        for start, source in runs:
            if source is not previous and source != previous:
                previous = source
                starts.append(start)
                sources.append(
                    SampleSource(self._intern_names(source.names), source.texts or EMPTY_SOURCE.texts)
                )
                self.text_names.update(source.texts)
        self._n_new_runs += len(sources)
        self._starts[index:], self._sources[index:] = starts, sources

    def _intern_names(self, names: tuple[Any, ...] | None) -> tuple[Any, ...] | None:
        """Return a tuple equal to `names` that shares its memory with recent ones."""
        if names is None:
            return None
        if (interned := self._interned_names.get(names)) is None:
            if len(self._interned_names) >= _MAX_INTERNED_NAME_TUPLES:
                self._interned_names = {}
            interned = tuple([sys.intern(name) if type(name) is str else name for name in names])
            self._interned_names[interned] = interned
        return interned

    def erase_sources(self, arrivals: Iterable[int]) -> None:
        """Clear each run that consists of one of `arrivals`. `prune_runs` removes longer ones."""
        self._interned_names = {}
        for arrival in arrivals:
            index = bisect.bisect_left(self._starts, arrival)
            if self._starts[index : index + 2].tolist() == [arrival, arrival + 1]:
                self._sources[index] = EMPTY_SOURCE

    def prune_runs(self, held_arrivals: Ints, is_complete: bool) -> None:
        """Remove the runs that have none of the sorted `held_arrivals`.

        Unless `is_complete`, the number of runs that it checks is proportional to the number of new ones, and
        the next call continues after them.
        """
        self.record_sources(held_arrivals.item(-1) + 1 if len(held_arrivals) else 0, ())
        n_runs = len(self._sources) - 1  # The unbounded run stays.
        count = n_runs if is_complete else max(_PRUNED_RUNS_PER_NEW_RUN * self._n_new_runs, _MIN_PRUNED_RUNS)
        start = self._pruning_index if max(count, self._pruning_index) < n_runs else 0
        span = slice(start, max(min(start + count, n_runs), 0))
        bounds = np.asarray(self._starts[span.start : span.stop + 1])
        is_held = np.diff(held_arrivals.searchsorted(bounds)) > 0
        self._starts[span], self._sources[span] = (
            array("q", bounds[:-1][is_held].tobytes()),
            list(itertools.compress(self._sources[span], is_held.tolist())),
        )
        self._pruning_index = start + int(is_held.sum())
        self._n_new_runs = 0
