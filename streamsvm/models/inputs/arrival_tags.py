"""A compact two-way mapping between arrival numbers and ids, owners or series keys."""

import bisect
import itertools
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import Ints
from streamsvm.errors import InvalidSampleError

_PRUNING_INTERVAL = 256  # In new entries.
_PRUNED_ENTRIES_PER_NEW_ENTRY = 4


class ArrivalTags(Mapping[int, Any]):
    """The tags of samples, which are ids, owners or series keys, by arrival number.

    An entry takes 24 bytes besides its tag. A tag is found by a vectorized scan of the hashes, because a dict
    would take several times as much memory, and would be rebuilt by each copy of the model. Each method
    modifies the entries in one assignment, so an interrupt leaves them valid.

    Parameters
    ----------
    description
        What error messages call a tag, such as "an id".
    tags_by_arrival
        The initial entries.
    """

    def __init__(self, description: str, tags_by_arrival: Mapping[int, Hashable]) -> None:
        self._description = description
        self._pruning_index = 0
        self._n_new_entries = 0  # Since the last pruning.
        if isinstance(tags_by_arrival, ArrivalTags):
            self._arrivals: array[int] = tags_by_arrival._arrivals[:]
            self._tags: list[Any] = tags_by_arrival._tags.copy()
            self._hashes: array[int] = tags_by_arrival._hashes[:]
        else:
            arrivals = sorted(tags_by_arrival)
            self._arrivals = array("q", map(int, arrivals))
            self._tags = list(map(tags_by_arrival.__getitem__, arrivals))
            self._hashes = self._hash_tags(self._tags)

    def __len__(self) -> int:
        return len(self._tags)

    def __iter__(self) -> Iterator[int]:
        return iter(self._arrivals)

    def __getitem__(self, arrival: int) -> Any:
        index = bisect.bisect_left(self._arrivals, arrival)
        if index == len(self._arrivals) or self._arrivals[index] != arrival:
            raise KeyError(arrival)
        return self._tags[index]

    def values(self) -> Any:
        """Return a list of the tags, in order of arrival."""
        return self._tags.copy()

    def items(self) -> Any:
        """Return an iterator of (arrival number, tag), in order of arrival."""
        return zip(self._arrivals, self._tags, strict=True)

    def _hash_tags(self, tags: Sequence[Hashable]) -> array[int]:
        """Return the hash of each of `tags`. Raise InvalidSampleError if one has none."""
        hashes = array("q")
        try:
            hashes.extend(map(hash, tags))
        except TypeError:
            raise InvalidSampleError(
                f"{self._description} must be hashable, not {type(tags[len(hashes)]).__name__}"
            ) from None
        return hashes

    def find_arrivals(self, tags: Sequence[Hashable]) -> list[list[int]]:
        """Return the arrival numbers that have each of `tags`."""
        hashes = self._hash_tags(tags)
        arrivals_by_tag: dict[Hashable, list[int]] = {tag: [] for tag in tags}
        stored_hashes = np.asarray(self._hashes)
        is_match = stored_hashes == hashes[0] if len(hashes) == 1 else np.isin(stored_hashes, hashes)
        for index in np.flatnonzero(is_match).tolist():
            arrivals_by_tag.get(self._tags[index], []).append(self._arrivals[index])
        return [arrivals_by_tag[tag] for tag in tags]

    def get_arrivals(self, tag: Hashable) -> list[int]:
        """Return the arrival numbers that have `tag`."""
        return self.find_arrivals([tag])[0]

    def list_tags(self, start: int, stop: int) -> list[Any]:
        """Return the tags of the arrival numbers from `start` up to `stop`."""
        return self._tags[
            bisect.bisect_left(self._arrivals, start) : bisect.bisect_left(self._arrivals, stop)
        ]

    def get_tags(self, arrivals: Ints) -> dict[int, Any]:
        """Return the tags of those `arrivals` that have one, by arrival number."""
        if not self._tags:
            return {}
        stored_arrivals = np.asarray(self._arrivals)
        indices = stored_arrivals[:-1].searchsorted(arrivals)
        indices = indices[stored_arrivals[indices] == arrivals]
        return {self._arrivals[index]: self._tags[index] for index in indices.tolist()}

    def select_tags(self, arrivals: Ints) -> Self:
        """Return a copy with only the entries of `arrivals`."""
        selected = type(self)(self._description, self)
        selected.retain_tags(arrivals)
        return selected

    def retain_tags(self, arrivals: Ints) -> None:
        """Remove all entries except those of `arrivals`."""
        if self._tags:
            self._filter_entries(0, np.isin(self._arrivals, arrivals))

    def replace_tags(self, first_arrival: int, arrivals: Iterable[int], tags: Sequence[Hashable]) -> None:
        """Replace the entries from `first_arrival` on with the increasing `arrivals` and their `tags`."""
        span = slice(bisect.bisect_left(self._arrivals, first_arrival), None)
        entries = array("q", arrivals), tags, self._hash_tags(tags)
        self._arrivals[span], self._tags[span], self._hashes[span] = entries

    def remove_tags(self, arrivals: Sequence[int]) -> None:
        """Remove the entries of those `arrivals` that have one."""
        if self._tags and arrivals:
            start = bisect.bisect_left(self._arrivals, min(arrivals))
            stop = bisect.bisect_right(self._arrivals, max(arrivals))
            self._filter_entries(start, ~np.isin(self._arrivals[start:stop], arrivals))

    def prune_tags(self, n_new_entries: int, filter_held: Callable[[Sequence[int]], list[int]]) -> None:
        """Remove some entries of evicted samples, in time proportional to the number of entries added.

        Parameters
        ----------
        n_new_entries
            The number of entries that are about to be added.
        filter_held
            Returns those of the given arrival numbers whose samples are held.
        """
        self._n_new_entries += n_new_entries
        if self._n_new_entries < _PRUNING_INTERVAL:
            return
        count = _PRUNED_ENTRIES_PER_NEW_ENTRY * self._n_new_entries
        start = self._pruning_index if max(count, self._pruning_index) < len(self._tags) else 0
        arrivals = self._arrivals[start : start + count]
        held_arrivals = filter_held(arrivals)
        self._filter_entries(start, np.isin(arrivals, held_arrivals))
        self._pruning_index = start + len(held_arrivals)
        self._n_new_entries = 0

    def _filter_entries(self, start: int, is_kept: NDArray[np.bool_]) -> None:
        """Remove each entry `start + i` for which `is_kept[i]` is False."""
        if not len(removed_indices := np.flatnonzero(~is_kept)):
            return
        is_kept = is_kept[removed_indices[0] : removed_indices[-1] + 1]
        span = slice(start + removed_indices[0], start + removed_indices[-1] + 1)
        entries = (
            array("q", np.asarray(self._arrivals[span])[is_kept].tobytes()),
            list(itertools.compress(self._tags[span], is_kept.tolist())),
            array("q", np.asarray(self._hashes[span])[is_kept].tobytes()),
        )
        self._arrivals[span], self._tags[span], self._hashes[span] = entries
