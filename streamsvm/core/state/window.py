"""The window's limits, and the eviction policies that select which sample to remove."""

import math

import numpy as np

from streamsvm.core.dual.formulation import Formulation
from streamsvm.core.dual.optimality import compute_residual
from streamsvm.core.dual.problem import NO_CLASS
from streamsvm.core.native.arrays import INVERSE_GOLDEN_RATIO, pad_length
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Floats, Ints, Record
from streamsvm.core.native.simd import (
    LANES,
    count_trailing_zeros,
    full,
    get_lane_indices,
    load,
    reduce_min,
    to_bitmask,
    where,
)
from streamsvm.core.solvers.dispatch import Subproblem
from streamsvm.core.store.arrivals import ANY_CLASS, ArrivalLog, find_newest_arrival, find_oldest_slot
from streamsvm.core.store.samples import SOLVED, SampleStore

OLDEST, OLDEST_PROTECT_MINORITY, BALANCED, FARTHEST, NON_SUPPORT = range(5)
EVICTION_POLICIES = {
    "oldest": OLDEST,
    "sparing": OLDEST_PROTECT_MINORITY,
    "balanced": BALANCED,
    "farthest": FARTHEST,
    "non_support": NON_SUPPORT,
}
_SLOTS_PER_BLOCK = 256  # For `Window.block_min_times`.

# A class is protected from eviction up to this fraction of its quota, which is the window size per class.
_FARTHEST_PROTECTED_FRACTION = 0.25  # For evict="farthest".
PROTECTED_FRACTION = 0.1  # For evict="sparing".

# Limits on undersampling the majority class, relative to the window size.
MAX_MINORITY_FRACTION = 0.15  # If the other classes hold more, the oldest sample is evicted instead.
UNDERSAMPLING_EXEMPT_FRACTION = 0.25  # The most recent arrivals, which are never undersampled.
MAX_AGE_IN_WINDOWS = 100.0  # An oldest sample beyond this age, in arrivals, is evicted instead.

# Added to a support vector's arrival number, so that all other samples are evicted first.
_SUPPORT_PRIORITY_OFFSET = 2.0**52


class Window(Record):
    """The limits on the held samples, and the indexes for finding the next sample to evict."""

    size: int  # The maximum number of samples.
    max_age: float  # In the unit of the samples' times, relative to `latest_time`.
    eviction_policy: int
    undersamples_majority: bool
    is_solution_dependent: bool  # The policy evicts the sample with the lowest `priority`.
    arrival_log: ArrivalLog
    latest_time: float  # The latest time among the held samples.
    latest_slot: int  # A slot whose sample has or had that time.
    block_min_times: Floats  # By block of slots: a lower bound on the times of its samples.

    def reserve_slots(self, samples: SampleStore) -> None:
        """Resize the indexes after `samples` has grown."""
        self.arrival_log.reserve_entries()
        self.block_min_times = np.full(pad_length(len(samples.state) // _SLOTS_PER_BLOCK + 1), -math.inf)

    def update_latest_time(self, samples: SampleStore) -> None:
        """Recompute `latest_time` if necessary, after samples have been removed or restored."""
        if samples.state[self.latest_slot] < SOLVED or samples.time[self.latest_slot] != self.latest_time:
            times = np.where(samples.state >= SOLVED, samples.time, -math.inf)
            self.latest_slot = int(times.argmax())
            self.latest_time = times[self.latest_slot]


@inner
def _find_min_key_slot(samples: SampleStore, keys: Floats, first_slot: int, stop_slot: int) -> int:
    """Return the held slot in the range with the lowest key, or -1 if none has a key below infinity."""
    min_keys = full(math.inf)
    min_slots = full(-1.0)
    for start in range(first_slot, stop_slot, LANES):
        values = where(load(samples.state, start) >= SOLVED, load(keys, start), math.inf)
        is_lower = values < min_keys
        min_keys = where(is_lower, values, min_keys)
        min_slots = where(is_lower, get_lane_indices() + start, min_slots)
    min_key = reduce_min(min_keys)
    return int(reduce_min(where(min_keys == min_key, min_slots, math.inf))) if min_key < math.inf else -1


@inner
def record_sample_time(window: Window, slot: int, time: float) -> None:
    """Update the latest time and the block's lower bound for a new sample in `slot`."""
    if time >= window.latest_time:
        window.latest_time = time
        window.latest_slot = slot
    window.block_min_times[slot // _SLOTS_PER_BLOCK] = min(
        window.block_min_times[slot // _SLOTS_PER_BLOCK], time
    )


@inner
def _find_expired_slot(window: Window, samples: SampleStore) -> int:
    """Return the slot of a held sample that is older than `max_age`, or -1."""
    for start in range(0, (samples.extent - 1) // _SLOTS_PER_BLOCK + 1, LANES):
        block_mask = to_bitmask(window.latest_time - load(window.block_min_times, start) > window.max_age)
        while block_mask:
            block = start + count_trailing_zeros(block_mask)
            block_mask &= block_mask - 1
            slot = _find_min_key_slot(
                samples,
                samples.time,
                block * _SLOTS_PER_BLOCK,
                min((block + 1) * _SLOTS_PER_BLOCK, samples.extent),
            )
            window.block_min_times[block] = samples.time[slot] if slot >= 0 else math.inf
            if window.latest_time - window.block_min_times[block] > window.max_age:
                return slot
    return -1


@inner
def _compute_class_quota(window: Window, formulation: Formulation) -> float:
    """Return the window size divided by the number of classes that have samples."""
    n_classes = 0
    for count in formulation.class_count:
        n_classes += count > 0
    return window.size / max(n_classes, 1)


@inner
def _find_oldest_unprotected_slot(
    window: Window, samples: SampleStore, formulation: Formulation, oldest: int
) -> int:
    """Return the oldest slot whose class is not protected, or `oldest` if all classes are."""
    counts = formulation.class_count
    protected_count = PROTECTED_FRACTION * _compute_class_quota(window, formulation)
    if counts[int(samples.target[oldest])] > protected_count:
        return oldest
    min_arrival = math.inf
    for code in range(len(counts)):
        slot = find_oldest_slot(window.arrival_log, code) if counts[code] > protected_count else -1
        if slot >= 0 and samples.arrival[slot] < min_arrival:
            oldest = slot
            min_arrival = samples.arrival[slot]
    return oldest


@inner
def _find_majority_class(formulation: Formulation) -> int:
    """Return the code of the class with the most samples."""
    code = 0
    for other in range(len(formulation.class_count)):
        code = other if formulation.class_count[other] > formulation.class_count[code] else code
    return code


@inner
def _select_majority_eviction(
    window: Window, samples: SampleStore, formulation: Formulation, oldest: int
) -> int:
    """Return a slot of the majority class to evict, or -1 to evict `oldest` instead.

    The remaining majority samples stay evenly distributed over time. If only minority samples were old, any
    feature that correlates with time, such as the hour, would separate the classes.
    """
    code = _find_majority_class(formulation)
    newest = find_newest_arrival(window.arrival_log)
    is_minority_small = samples.n_held - formulation.class_count[code] <= MAX_MINORITY_FRACTION * window.size
    if not is_minority_small or newest - samples.arrival[oldest] > MAX_AGE_IN_WINDOWS * window.size:
        return -1
    selected_slot = -1
    max_key = -1.0
    for slot in range(samples.extent):
        key = samples.arrival[slot] * INVERSE_GOLDEN_RATIO
        key -= math.floor(key)
        is_eligible = samples.arrival[slot] <= newest - UNDERSAMPLING_EXEMPT_FRACTION * window.size
        if key > max_key and is_eligible and samples.state[slot] >= SOLVED and samples.target[slot] == code:
            selected_slot = slot
            max_key = key
    return selected_slot


@inner
def select_eviction(window: Window, samples: SampleStore, formulation: Formulation) -> int:
    """Return the slot of the next sample to evict, or -1 if the window's limits are met."""
    expired = _find_expired_slot(window, samples) if window.max_age < math.inf else -1
    if expired >= 0 or samples.n_held <= window.size:
        return expired
    lowest_priority_slot = (
        _find_min_key_slot(samples, samples.priority, 0, samples.extent)
        if window.is_solution_dependent
        else -1
    )
    if lowest_priority_slot >= 0:
        return lowest_priority_slot
    has_multiple_classes = len(formulation.class_count) > 1
    code = (
        _find_majority_class(formulation)
        if window.eviction_policy not in (OLDEST, OLDEST_PROTECT_MINORITY) and has_multiple_classes
        else ANY_CLASS
    )
    oldest = find_oldest_slot(window.arrival_log, code)
    if window.eviction_policy != OLDEST_PROTECT_MINORITY or not has_multiple_classes:
        return oldest
    oldest = _find_oldest_unprotected_slot(window, samples, formulation, oldest)
    undersampled = (
        _select_majority_eviction(window, samples, formulation, oldest)
        if window.undersamples_majority
        else -1
    )
    return undersampled if undersampled >= 0 else oldest


@inner
def update_eviction_priorities(
    window: Window,
    samples: SampleStore,
    formulation: Formulation,
    subproblems: list[Subproblem],
    subproblem_indices: Ints,
) -> None:
    """Set each sample's `priority` for the policies that depend on the solution. The lowest is evicted first.

    Every binary problem must be built.
    """
    priority = samples.priority
    for slot in range(samples.extent):
        priority[slot] = -math.inf if window.eviction_policy == FARTHEST else samples.arrival[slot]
    for subproblem_index in subproblem_indices:
        problem = subproblems[subproblem_index].problem
        if (
            problem.negative_class != NO_CLASS
            and min(
                formulation.class_count[problem.positive_class],
                formulation.class_count[problem.negative_class],
            )
            == 0
        ):
            continue
        for variable in range(problem.size):
            slot = problem.slot[variable]
            if window.eviction_policy == FARTHEST:
                # Samples on the margin are ordered by age, because their residuals differ only by rounding
                # errors.
                distance = abs(compute_residual(problem, variable))
                key = -distance if distance > 10.0 * problem.tolerance else samples.arrival[slot]
                priority[slot] = max(priority[slot], key)
            elif problem.beta[variable] != 0.0:
                priority[slot] = samples.arrival[slot] + _SUPPORT_PRIORITY_OFFSET
    if window.eviction_policy == FARTHEST:
        protected_count = _FARTHEST_PROTECTED_FRACTION * _compute_class_quota(window, formulation)
        for slot in range(samples.extent):
            is_protected = (
                len(formulation.class_count) > 1
                and formulation.class_count[int(samples.target[slot])] <= protected_count
            )
            if is_protected or priority[slot] == -math.inf:
                priority[slot] = math.inf
