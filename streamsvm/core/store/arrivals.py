"""A log of the held samples in order of arrival, to find the oldest or a given one without a scan."""

from collections.abc import Sequence

import numpy as np

from streamsvm.core.native.arrays import resize_array
from streamsvm.core.native.jit import compiled, inlined, inner
from streamsvm.core.native.record import Floats, Int32Array, Ints, Record
from streamsvm.core.store.samples import SampleStore, is_held

ANY_CLASS = -1
_MIN_EXTRA_ENTRIES = 64  # In addition to 25% of the store's capacity.


class ArrivalLog(Record):
    """The arrival number and slot of each sample in `samples`, oldest first.

    The entry of a removed sample remains until the log is compacted.
    """

    samples: SampleStore
    size: int
    arrival_numbers: Floats  # Strictly increasing.
    slots: Int32Array
    cursors: Ints  # For ANY_CLASS, and then by class: no held sample of that class has a lower log index.

    def __init__(self, samples: SampleStore) -> None:
        super().__init__(samples=samples, arrival_numbers=np.zeros(0), slots=np.zeros(0, dtype=np.int32))
        self.cursors = np.zeros(1, dtype=np.int64)

    def reserve_entries(self) -> None:
        """Resize the log to 25% above the store's capacity, so that compaction is rare."""
        capacity = self.samples.capacity * 5 // 4 + _MIN_EXTRA_ENTRIES
        self.arrival_numbers = resize_array(self.arrival_numbers[: self.size], capacity)
        self.slots = resize_array(self.slots[: self.size], capacity)

    def reserve_classes(self, n_classes: int) -> None:
        """Grow the cursors to cover `n_classes` classes."""
        self.cursors = resize_array(self.cursors, n_classes + 1)

    def append_initial_slots(self, count: int) -> None:
        """Log the first `count` slots of a new store, which must be in order of arrival."""
        self.arrival_numbers[:count] = self.samples.arrival[:count]
        self.slots[:count] = np.arange(count)
        self.size = count

    def find_slots(self, arrivals: Sequence[int]) -> Ints:
        """Return the slots of the held samples whose arrival numbers are in `arrivals`, oldest first."""
        arrival_numbers = np.array(sorted(set(arrivals)), dtype=np.float64)
        slots = np.empty(len(arrival_numbers), dtype=np.int64)
        return slots[: _find_slots(self, arrival_numbers, slots)]

    def list_newest_slots(self, count: int) -> Ints:
        """Return the slots of up to `count` of the newest held samples, newest first."""
        slots = np.empty(count, dtype=np.int64)
        return slots[: _fill_newest_slots(self, slots)]

    def sample_slots(self, random_state: np.random.RandomState, count: int) -> Ints:
        """Return the slots of about `count` held samples, and no more, drawn with `random_state`.

        The draw depends only on the held samples' arrival numbers, and not on the log's layout.
        """
        samples = self.samples
        first_arrival = int(samples.arrival[find_oldest_slot(self, ANY_CLASS)])
        arrival_range = int(find_newest_arrival(self)) + 1 - first_arrival
        n_draws = count * arrival_range // samples.n_held
        if n_draws > samples.n_held:  # Most arrival numbers in the range are not held.
            slots = samples.sort_by_arrival(samples.list_slots())
        else:
            slots = self.find_slots(
                (first_arrival + random_state.randint(arrival_range, size=n_draws)).tolist()
            )
        return random_state.permutation(slots)[:count]


@inlined
def is_live(log: ArrivalLog, index: int) -> bool:
    """Return whether the entry at `index` still refers to a held sample."""
    slot = log.slots[index]
    return bool(is_held(log.samples, slot) and log.samples.arrival[slot] == log.arrival_numbers[index])


@inner
def find_entry_index(log: ArrivalLog, arrival_number: float) -> int:
    """Return the index of the first entry whose number is at least `arrival_number`."""
    low = 0
    high = log.size
    while low < high:
        middle = (low + high) >> 1
        if log.arrival_numbers[middle] < arrival_number:
            low = middle + 1
        else:
            high = middle
    return low


@compiled
def _find_slots(log: ArrivalLog, arrival_numbers: Floats, slots: Ints) -> int:
    """Write the slots of the held samples among `arrival_numbers` to `slots`, and return their count."""
    count = 0
    for arrival_number in arrival_numbers:
        index = find_entry_index(log, arrival_number)
        if index < log.size and log.arrival_numbers[index] == arrival_number and is_live(log, index):
            slots[count] = log.slots[index]
            count += 1
    return count


@compiled
def _fill_newest_slots(log: ArrivalLog, slots: Ints) -> int:
    """Fill `slots` with those of the newest held samples, and return their count."""
    count = 0
    index = log.size - 1
    while index >= 0 and count < len(slots):
        slots[count] = log.slots[index]
        count += is_live(log, index)
        index -= 1
    return count


@inner
def _compact_log(log: ArrivalLog) -> None:
    """Delete the entries of removed samples, and reset the cursors."""
    count = 0
    for index in range(log.size):
        if is_live(log, index):
            log.arrival_numbers[count] = log.arrival_numbers[index]
            log.slots[count] = log.slots[index]
            count += 1
    log.size = count
    for cursor in range(len(log.cursors)):
        log.cursors[cursor] = 0


@inner
def log_arrival(log: ArrivalLog, slot: int, arrival_number: float) -> None:
    """Append an entry for `slot`. Call this before the sample is marked as held.

    A self-tuning model may reuse the numbers of its newest samples after erasing them. The log is then
    compacted, so that it stays sorted.
    """
    if log.size == len(log.arrival_numbers) or (
        log.size and log.arrival_numbers[log.size - 1] >= arrival_number
    ):
        _compact_log(log)
    log.arrival_numbers[log.size] = arrival_number
    log.slots[log.size] = slot
    log.size += 1


@inner
def log_label_change(log: ArrivalLog, slot: int, code: int) -> None:
    """Move the cursor of class `code` back to include the sample in `slot`, whose label is now `code`."""
    log.cursors[code + 1] = min(log.cursors[code + 1], find_entry_index(log, log.samples.arrival[slot]))


@compiled
def find_oldest_slot(log: ArrivalLog, code: int) -> int:
    """Return the slot of the oldest held sample of class `code`, which may be ANY_CLASS, or -1 if none."""
    for index in range(log.cursors[code + 1], log.size):
        if is_live(log, index) and (code == ANY_CLASS or log.samples.target[log.slots[index]] == code):
            log.cursors[code + 1] = index
            return int(log.slots[index])
    return -1


@compiled
def find_newest_arrival(log: ArrivalLog) -> float:
    """Return the arrival number of the newest held sample. At least one sample must be held."""
    index = log.size - 1
    while not is_live(log, index):
        index -= 1
    return float(log.arrival_numbers[index])
