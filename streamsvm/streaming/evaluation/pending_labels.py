"""Buffers for rows that have been predicted and whose labels are delayed."""

import datetime
import hashlib
import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from streamsvm.io.typed_json import decode_value, encode_value
from streamsvm.streaming.evaluation.label_delays import DELAY_TOLERANCE, LabelDelayStatistics

MAX_PENDING_BYTES = 2**26
# Limits an estimated horizon, as a multiple of `max_waiting`, in case a class's labels never arrive.
_MAX_HORIZON_FACTOR = 20
# A sample is overdue at this multiple of the horizon. The delay of a dropped sample is never observed, so
# without a margin an estimate that is too low could not rise.
_OVERDUE_FACTOR = 2
_MOSTLY_LABELLED_FRACTION = 0.5


class PendingLabelBuffer[Entry]:
    """A first-in, first-out buffer with a limit in rows, in time, or both.

    The buffer returns each entry that exceeds a limit, and the caller decides whether to learn or drop it.
    Entries are distinguished by identity, so one object must not be appended twice.

    Parameters
    ----------
    max_rows
        The maximum number of entries.
    timeout
        The age in seconds above which an entry is expired, or None for no limit.

    Examples
    --------
    >>> buffer = PendingLabelBuffer(max_rows=2, timeout=60)
    >>> [buffer.append(name, timestamp) for name, timestamp in [("a", 0), ("b", 10), ("c", 50)]]
    [None, None, 'a']
    >>> list(buffer.pop_expired(now=100)), list(buffer)
    (['b'], ['c'])
    """

    def __init__(self, max_rows: int, timeout: float | None = None) -> None:
        self._max_rows = max_rows
        self._timeout = math.inf if timeout is None else timeout
        # Each entry and its timestamp, by `id(entry)`. Unlike a deque, this removes any entry in O(1).
        self._entries: OrderedDict[int, tuple[Entry, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entry, _ in self._entries.values())

    def append(self, entry: Entry, timestamp: float = 0.0) -> Entry | None:
        """Add an entry, and remove the oldest one if the buffer then exceeds `max_rows`.

        Parameters
        ----------
        entry
            The new entry.
        timestamp
            Its time in seconds. Only the timeout uses it.

        Returns
        -------
        Entry or None
            The entry that was removed, if any.
        """
        entries = self._entries
        entries[id(entry)] = entry, timestamp
        return entries.popitem(False)[1][0] if len(entries) > self._max_rows else None

    def remove(self, entry: Entry) -> None:
        """Remove `entry`, which must be in the buffer."""
        del self._entries[id(entry)]

    def pop_oldest(self) -> Entry:
        """Remove and return the oldest entry. The buffer must not be empty."""
        entry, _ = next(iter(self._entries.values()))
        self.remove(entry)
        return entry

    def has_expired(self, now: float) -> bool:
        """Return whether the oldest entry's age at the time `now`, in seconds, exceeds the timeout."""
        entries = self._entries
        return bool(entries) and now - next(iter(entries.values()))[1] > self._timeout

    def pop_expired(self, now: float) -> Iterator[Entry]:
        """Remove and yield the oldest entry, for as long as it is expired at the time `now`, in seconds."""
        while self.has_expired(now):
            yield self.pop_oldest()


@dataclass(frozen=True)
class LateLabels:
    """Limits on the samples whose labels are delayed.

    With a `default`, samples are learned in event order, so that a class whose labels arrive sooner is not
    overrepresented. Without one, a classifier's samples wait only if the label delays differ by class.

    Parameters
    ----------
    max_waiting
        The maximum number of pending samples. Above it, samples are dropped independently of their labels.
    timeout
        The seconds of message time after which a pending sample expires, or None for no limit.
    default
        The label with which an expired sample is learned. If None, the sample is dropped.

    Raises
    ------
    ValueError
        If a limit is out of range, or if `default` is given without `timeout`.
    """

    max_waiting: int = 50_000
    timeout: float | None = None
    default: Any = None

    def __post_init__(self) -> None:
        if self.max_waiting < 0:
            raise ValueError(f"max_waiting must not be negative, but it is {self.max_waiting!r}")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise ValueError(f"the label timeout must be a positive number of seconds, not {self.timeout!r}")
        if self.default is not None and self.timeout is None:
            raise ValueError(f"the default label {self.default!r} needs a label timeout")


@dataclass(slots=True, eq=False)
class PendingSample:
    """An event that has been predicted and has not been learned.

    Attributes
    ----------
    x, keywords
        The features, and the keyword arguments for `learn_one`.
    model_output
        The output that was computed when the event arrived.
    arrival_time, size_bytes, source, offset
        The message's timestamp in seconds, its size and its position.
    has_model_output
        False if an erasure has cleared `model_output`.
    label
        The label, or None if it has not arrived.
    label_delay
        The number of events between the sample and its label.
    index
        The sample's position in event order, which the buffer assigns.
    """

    x: dict[str, Any]
    keywords: dict[str, Any]
    model_output: Any
    arrival_time: float
    size_bytes: int
    source: str
    offset: int
    has_model_output: bool = True
    label: Any = None
    label_delay: int = 0
    index: int = 0

    def to_state(self) -> list[Any]:
        """Return the event as a list of plain JSON values. The buffer stores the label and the index."""
        return [
            _serialize_features(self.x),
            self.keywords,
            encode_value(self.model_output, "a label"),
            self.arrival_time,
            self.size_bytes,
            self.source,
            self.offset,
            self.has_model_output,
        ]

    @classmethod
    def from_state(cls, state: Sequence[Any]) -> Self:
        """Build a sample from the `state` that `to_state` returned."""
        x, keywords, output, timestamp, size, source, offset, has_output = state
        return cls(x, keywords, decode_value(output), timestamp, size, source, offset, has_output)


class IndexedPendingLabelBuffer(PendingLabelBuffer[PendingSample]):
    """The consumer's buffer of samples that are not learned yet, with an index by id and a limit in bytes.

    A sample is *due* when learning it cannot favor the classes whose labels arrive first. That is so if no
    older sample is pending, or if its age has reached the *horizon*, by which the labels of all classes have
    arrived. The horizon is the timeout if there is a default label, and is otherwise estimated from the
    label delays.

    Samples must be inserted with `add_sample`, not `append`, because only that maintains the indexes.

    Parameters
    ----------
    limits
        The maximum number of samples, and the timeout.
    get_class_counts
        Returns the number of learned samples of each class. None if the model is not a classifier.

    Attributes
    ----------
    event_count
        The index of the next event. The caller increments it for an event that it does not add.
    exceeded_limit
        The name and the value of the limit that last caused a sample to be dropped.
    """

    def __init__(
        self, limits: LateLabels, get_class_counts: Callable[[], Mapping[Any, int]] | None = None
    ) -> None:
        super().__init__(limits.max_waiting, limits.timeout)
        self.event_count = 0
        self.exceeded_limit = ""
        self._has_default_label = limits.default is not None
        self._get_class_counts = get_class_counts
        self._estimates_horizon = get_class_counts is not None and not self._has_default_label
        self._delays = LabelDelayStatistics()
        self._samples_by_id: dict[Any, list[PendingSample]] = {}
        self._samples_by_index: dict[int, PendingSample] = {}
        self._size_bytes = 0
        self._labelled_count = 0
        # Both heaps may list removed samples. They store indices, so they retain no erased data.
        self._labelled_heap: list[int] = []
        self._eviction_heap: list[tuple[bytes, int]] = []  # Empty until an overflow needs it.

    def stop_balancing_classes(self) -> None:
        """Make every labelled sample due without a default label, because the model is now a regressor."""
        self._get_class_counts, self._estimates_horizon = None, False

    def add_sample(self, sample: PendingSample) -> int:
        """Add the newest event's `sample`, and return the number of samples dropped to meet the limits."""
        sample.index = self.event_count
        self.event_count += 1
        self._insert_sample(sample)
        return self.enforce_limits()

    def _insert_sample(self, sample: PendingSample) -> None:
        self._entries[id(sample)] = sample, sample.arrival_time
        self._samples_by_id.setdefault(sample.keywords["id"], []).append(sample)
        self._samples_by_index[sample.index] = sample
        self._size_bytes += sample.size_bytes
        if sample.label is not None:
            self._labelled_count += 1
            heapq.heappush(self._labelled_heap, sample.index)
        if len(self._eviction_heap) > 2 * len(self._entries):
            self._eviction_heap.clear()
        elif self._eviction_heap:
            heapq.heappush(self._eviction_heap, _compute_eviction_key(sample))

    def enforce_limits(self) -> int:
        """Drop samples until the buffer is within its limits, and return their number."""
        dropped_count = 0
        while (is_full := len(self._entries) > self._max_rows) or self._size_bytes > MAX_PENDING_BYTES:
            self.exceeded_limit = (
                f"max_waiting={self._max_rows}" if is_full else f"the limit of {MAX_PENDING_BYTES} bytes"
            )
            self.remove(self._select_sample_to_drop())
            dropped_count += 1
        return dropped_count

    def _select_sample_to_drop(self) -> PendingSample:
        """Return the oldest sample if it is overdue, or else a pseudorandom one.

        Always dropping the oldest would drop every sample of the slowest class. Each sample's key is fixed,
        so the samples that remain until the horizon are a uniform subsample of the events.
        """
        oldest = self._get_oldest()
        if self._get_age(oldest.index) >= _OVERDUE_FACTOR * self._compute_horizon():
            return oldest
        is_mostly_labelled = self._labelled_count >= _MOSTLY_LABELLED_FRACTION * len(self._entries)
        if oldest.label is None and is_mostly_labelled and self._delays.has_only_zero_delays:
            return oldest  # Labels come inside the events, so this one has none and must not block the rest.
        if not self._eviction_heap:
            self._eviction_heap = sorted(map(_compute_eviction_key, self))
        while (sample := self._samples_by_index.get(heapq.heappop(self._eviction_heap)[1])) is None:
            pass
        return sample

    def _get_oldest(self) -> PendingSample:
        return next(iter(self._entries.values()))[0]

    def _get_age(self, index: int) -> int:
        """Return the number of events after the one at `index`, which may be the next event."""
        return max(self.event_count - 1 - index, 0)

    def _compute_horizon(self) -> float:
        """Return the horizon in events. With a default label, it is infinite and the timeout applies."""
        if self._has_default_label:
            return math.inf
        if self._get_class_counts is None:
            return 0.0
        horizon = self._delays.estimate_horizon(self._get_class_counts(), not self._is_near_limit())
        return min(horizon, _MAX_HORIZON_FACTOR * self._max_rows)

    def _is_near_limit(self) -> bool:
        """Return whether samples may soon be dropped, so that even a small difference in delay matters."""
        return 2 * len(self._entries) > self._max_rows or 2 * self._size_bytes > MAX_PENDING_BYTES

    def _is_in_order(self, index: int) -> bool:
        """Return whether no pending sample precedes the event at `index` by more than the tolerance."""
        if not self._entries:
            return True
        tolerance = 0 if self._has_default_label or self._is_near_limit() else DELAY_TOLERANCE
        return index - self._get_oldest().index <= tolerance

    def is_due(self, index: int) -> bool:
        """Return whether the event at `index`, which may be the next event, can be learned now."""
        if self._is_in_order(index):
            return True
        if self._estimates_horizon and self._delays.is_empty:
            return False
        return self._get_age(index) >= self._compute_horizon()

    def record_label_delay(self, index: int, label: Any) -> None:
        """Record that the event at `index` has just received `label`, if that is out of event order."""
        if self._estimates_horizon and not self._is_in_order(index):
            self._delays.add_delay(label, self._get_age(index))

    def set_label(self, sample: PendingSample, label: Any) -> None:
        """Store or replace the label of `sample`, which stays in the buffer until it is due."""
        if sample.label is None:
            self.record_label_delay(sample.index, label)
            sample.label_delay = self._get_age(sample.index)
            self._labelled_count += 1
            heapq.heappush(self._labelled_heap, sample.index)
        sample.label = label

    def pop_due_sample(self) -> PendingSample | None:
        """Remove and return the oldest labelled sample if it is due. Otherwise return None."""
        heap = self._labelled_heap
        while heap and heap[0] not in self._samples_by_index:
            heapq.heappop(heap)
        if not heap or not self.is_due(heap[0]):
            return None
        sample = self._samples_by_index[heapq.heappop(heap)]
        self.remove(sample)
        return sample

    def remove(self, entry: PendingSample) -> None:
        """Remove the sample `entry`, which must be in the buffer."""
        del self._entries[id(entry)], self._samples_by_index[entry.index]
        self._remove_from_index(entry)

    def _remove_from_index(self, sample: PendingSample) -> None:
        self._size_bytes -= sample.size_bytes
        self._labelled_count -= sample.label is not None
        sample_id = sample.keywords["id"]
        samples_with_id = self._samples_by_id[sample_id]
        if len(samples_with_id) == 1:
            del self._samples_by_id[sample_id]
        else:
            samples_with_id.remove(sample)

    def find_by_id(self, id: Any) -> list[PendingSample]:
        """Return the samples with the given `id`, oldest first."""
        return list(self._samples_by_id.get(id, ()))

    def find_by_owner(self, owner: Any) -> list[PendingSample]:
        """Return the samples of `owner`, oldest first."""
        return [sample for sample in self if sample.keywords.get("owner") == owner]

    def rebuild_derived_state(self) -> None:
        """Remove what depends on an erased sample: the stored outputs, and the delays of removed samples."""
        self._delays = LabelDelayStatistics()
        for sample in self:
            sample.model_output, sample.has_model_output = None, False
            if sample.label is not None and self._estimates_horizon:
                self._delays.add_delay(sample.label, sample.label_delay)

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values. A key that has its default value is omitted."""
        ages = [self._get_age(sample.index) for sample in self]
        optional_values = {
            "waiting_ages": ages if ages and ages[0] >= len(ages) else None,
            "waiting_labels": [
                [position, encode_value(sample.label, "a label"), sample.label_delay]
                for position, sample in enumerate(self)
                if sample.label is not None
            ],
            "label_delays": self._delays.to_state(),
        }
        return {"waiting": [sample.to_state() for sample in self]} | {
            key: value for key, value in optional_values.items() if value
        }

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        limits: LateLabels,
        get_class_counts: Callable[[], Mapping[Any, int]] | None = None,
    ) -> Self:
        """Build a buffer with all samples of `state`. Call `enforce_limits` in case `limits` are now lower.

        `state` is a result of `to_state` to which `migrate_consumer_state` has added the omitted keys. The
        other parameters are those of the class.
        """
        buffer = cls(limits, get_class_counts)
        buffer._delays = LabelDelayStatistics.from_state(state["label_delays"])
        samples = [PendingSample.from_state(sample_state) for sample_state in state["waiting"]]
        for position, label, delay in state["waiting_labels"]:
            samples[position].label, samples[position].label_delay = decode_value(label), delay
        for sample, age in zip(samples, state["waiting_ages"], strict=True):
            sample.index = buffer.event_count - 1 - age
            buffer._insert_sample(sample)
        return buffer


def _compute_eviction_key(sample: PendingSample) -> tuple[bytes, int]:
    """Return a hash of the sample's offset, which a replay reproduces, and the sample's index."""
    return hashlib.blake2b(str(sample.offset).encode(), digest_size=8).digest(), sample.index


def _serialize_features(x: dict[str, Any]) -> dict[str, Any]:
    """Convert the dates and times in `x` to ISO 8601 strings, which a model parses to the same values."""
    return {
        name: value.isoformat() if isinstance(value, datetime.date | datetime.time) else value
        for name, value in x.items()
    }
