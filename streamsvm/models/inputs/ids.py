"""The ids, owners and series keys of samples. A sample without an id is identified by its arrival number."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from streamsvm.core import EngineView, Ints
from streamsvm.models.inputs.arrival_tags import ArrivalTags
from streamsvm.models.state.backend import Backend
from streamsvm.preprocessing.frames import unwrap_scalar
from streamsvm.preprocessing.numbers import is_missing


# Pickles store this class's module and name, so neither may change.
class Arrival(int):
    """An arrival number that is never interpreted as an id.

    Once a model has been given an id that equals one of its arrival numbers, a plain number always means an
    id. `held_ids` then lists the samples without an id as `Arrival` instances.

    Examples
    --------
    >>> from streamsvm import SVR, Arrival
    >>> model = SVR()
    >>> model.learn_many([[0.0], [1.0]], [3.0, 4.0])
    >>> model.learn_one({0: 2.0}, 5.0, id=1)
    >>> model.forget(1), model.forget(1), model.forget(Arrival(1))
    (True, False, True)
    """

    def __repr__(self) -> str:
        return f"Arrival({int(self)})"

    __str__ = int.__repr__


def _is_nonnegative_integer(id: Any) -> bool:
    return type(id) is not str and isinstance(id, int | Real) and 0 <= id < math.inf and id % 1 == 0  # type: ignore[operator]


def _find_min_integer_id(ids: Sequence[Any]) -> float:
    """Return the smallest non-negative integer among `ids`, or infinity if there is none."""
    types = set(map(type, ids))
    if types <= {str}:
        return math.inf
    if types == {int} and (min_id := min(ids)) >= 0:
        return min_id  # type: ignore[no-any-return]
    return min(map(int, filter(_is_nonnegative_integer, ids)), default=math.inf)


class IdRegistry:
    """The ids, owners and keys of a model's samples. Those of evicted samples are pruned as others arrive.

    Parameters
    ----------
    backend
        The backend that holds the samples.
    ids, owners, keys
        The initial entries, by arrival number.
    numbers_are_ids
        Whether a plain number always means an id, and never an arrival number.
    """

    def __init__(
        self,
        backend: Backend,
        ids: Mapping[int, Hashable],
        owners: Mapping[int, Hashable],
        keys: Mapping[int, Hashable],
        numbers_are_ids: bool,
    ) -> None:
        self._backend = backend
        # The smallest non-negative integer id among the first `_n_checked_arrivals` samples, or -1 to treat
        # every number as an id.
        self._min_integer_id = -1 if numbers_are_ids else math.inf
        self._n_checked_arrivals = 0
        self.ids = ArrivalTags("an id", ids)
        self.owners = ArrivalTags("an owner", owners)
        self.keys = ArrivalTags("a series key", keys)

    @property
    def _solution(self) -> EngineView:
        """The view of the full-window engine. It is not cached, because a self-tuning model replaces that."""
        return self._backend.full_window_engine.solution

    def register_samples(
        self, ids: Sequence[Hashable], owners: Sequence[Hashable], keys: Sequence[Hashable] = ()
    ) -> None:
        """Record the tags of the samples about to be learned. None or NaN means no id or owner."""
        solution = self._solution
        first_arrival = solution.n_arrivals
        self.are_numbers_ids(first_arrival)  # Update `_min_integer_id` before any id is pruned.
        for tags, values in ((self.ids, ids), (self.owners, owners), (self.keys, keys)):
            arrivals = []
            new_tags = []
            for arrival, tag in enumerate(values, first_arrival):
                if (
                    type(tag) in (str, int)
                    or tags is self.keys
                    or (tag is not None and not is_missing(tag := unwrap_scalar(tag)))
                ):
                    arrivals.append(arrival)
                    new_tags.append(tag)
            if new_tags:
                tags.prune_tags(len(new_tags), solution.filter_held_arrivals)
                tags.replace_tags(first_arrival, arrivals, new_tags)

    def remove_unlearned_samples(self) -> None:
        """Remove the tags of rows that were registered but not learned."""
        for tags in (self.ids, self.owners, self.keys):
            tags.replace_tags(self._solution.n_arrivals, (), ())
        self.check_new_ids()

    def remove_samples(self, arrivals: Sequence[int]) -> None:
        """Remove the tags of `arrivals`."""
        self.check_new_ids()
        for tags in (self.ids, self.owners, self.keys):
            tags.remove_tags(arrivals)

    def remove_evicted_samples(self) -> None:
        """Remove the ids and owners of all evicted samples, without waiting until they are pruned."""
        self.check_new_ids()
        for tags in (self.ids, self.owners):
            tags.retain_tags(self._solution.get_held_arrivals())

    def check_new_ids(self) -> None:
        """Search the committed ids for integers now, and not in a later update or after their removal."""
        self.are_numbers_ids(self._solution.n_arrivals)

    def treat_numbers_as_ids(self) -> None:
        """Make a plain number always mean an id, and never an arrival number."""
        self._min_integer_id = -1

    def are_numbers_ids(self, n_arrivals: int) -> bool:
        """Return whether an id of the first `n_arrivals` samples is also one of their arrival numbers."""
        if self._min_integer_id >= n_arrivals:
            new_ids = self.ids.list_tags(self._n_checked_arrivals, n_arrivals)
            self._min_integer_id = min(self._min_integer_id, _find_min_integer_id(new_ids))
            self._n_checked_arrivals = n_arrivals
        return self._min_integer_id < n_arrivals

    def get_arrivals(self, id: Any) -> list[int]:
        """Return the arrival numbers of the samples that `id` identifies, which need not be held."""
        return self.find_arrivals([id])[0]

    def find_arrivals(self, ids: Iterable[Any]) -> list[list[int]]:
        """Return the result of `get_arrivals` for each of `ids`, with one scan of the stored ids."""
        ids = list(map(unwrap_scalar, ids))
        n_arrivals = self._solution.n_arrivals
        numbers_are_ids = self.are_numbers_ids(n_arrivals)

        def resolve_id(id: Any, arrivals: list[int]) -> list[int]:
            if type(id) is not Arrival and (arrivals or numbers_are_ids or not _is_nonnegative_integer(id)):
                return arrivals
            return [int(id)] if id < n_arrivals and int(id) not in self.ids else []

        return list(map(resolve_id, ids, self.ids.find_arrivals(ids), strict=True))

    def get_ids(self, arrivals: Ints) -> list[Any]:
        """Return the id of each entry of `arrivals`, or its arrival number if it has no id."""
        by_arrival = self.ids.get_tags(arrivals)
        arrival_type = Arrival if self.are_numbers_ids(self._solution.n_arrivals) else int
        return [
            by_arrival[arrival] if arrival in by_arrival else arrival_type(arrival)
            for arrival in arrivals.tolist()
        ]
