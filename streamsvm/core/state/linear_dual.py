"""The samples of one linear problem, with their multipliers.

A solve changes the multipliers in place, and writes their previous values to an undo log. Publishing
therefore copies nothing, and the committed solution can still be read during an update.
"""

import numpy as np

from streamsvm.core.native.arrays import EMPTY_FLOATS, resize_array
from streamsvm.core.native.jit import inner
from streamsvm.core.native.record import Floats, Int32Array, Ints, Record

_EXTRA_CAPACITY_FRACTION = 1 / 16


class LinearDual(Record):
    """The multipliers and costs of one linear problem, indexed by *entry*.

    Each entry belongs to one slot, and keeps it after the slot's sample is removed. Costs and multipliers are
    stored without the balanced class weights, which are in `side_factors`.

    Parameters
    ----------
    slots, beta : shape (n_support,)
        The committed support vectors and their multipliers. There are no entries until the first call to
        `replace_entries`.
    """

    size: int
    slots: Int32Array  # By entry.
    cost: Floats  # As in `LinearVariables`, or 0 if the slot holds no sample of this problem.
    beta: Floats
    side_factors: Floats  # The balanced class weights of the positive and the negative side.

    # The undo log: the entries that the current solve has overwritten, and their previous multipliers.
    undo_count: int
    undo_log: Int32Array
    undo_beta: Floats

    def __init__(self, slots: Ints, beta: Floats) -> None:
        super().__init__(undo_log=np.zeros(0, dtype=np.int32), undo_beta=EMPTY_FLOATS)
        self.is_built = False
        self._solve_number = -1
        self._committed_solution: tuple[Ints, Floats] | None = slots, beta
        self._committed_side_factors = EMPTY_FLOATS

    def begin_solve(self, solve_number: int) -> None:
        """Start the undo log of solve `solve_number`. All earlier solves must have been published."""
        self.undo_count = 0
        if self.is_built:
            self._committed_solution = None
            self._committed_side_factors = self.side_factors.copy()
        self._solve_number = solve_number

    def get_committed(self, solve_number: int) -> tuple[Ints, Floats]:
        """Return the support vectors' slots and multipliers as they were before solve `solve_number`."""
        is_solve_open = solve_number == self._solve_number
        if self._committed_solution is not None and (is_solve_open or not self.is_built):
            return self._committed_solution
        beta = self.beta[: self.size].copy()
        if is_solve_open:
            entries, first_positions = np.unique(self.undo_log[: self.undo_count], return_index=True)
            beta[entries] = self.undo_beta[first_positions]
        support = np.flatnonzero(beta)
        side_factors = self._committed_side_factors if is_solve_open else self.side_factors
        return self.slots[support].astype(np.int64), apply_side_factors(beta[support], side_factors)

    def save_committed(self) -> tuple[Ints, Floats]:
        """Save and return a copy of the committed solution, so that all entries can be replaced."""
        self._committed_solution = self.get_committed(self._solve_number)
        return self._committed_solution

    def replace_entries(self, slots: Int32Array, cost: Floats, beta: Floats, side_factors: Floats) -> None:
        """Replace all entries. `slots` must be sorted, and `save_committed` must have been called."""
        capacity = len(slots) + int(_EXTRA_CAPACITY_FRACTION * len(slots)) + 2
        self.slots = resize_array(slots, capacity)
        self.cost = resize_array(cost, capacity)
        self.beta = resize_array(beta, capacity)
        self.side_factors = side_factors
        self.size = self._n_sorted = len(slots)
        self._unsorted_entries: dict[int, int] = {}
        self.is_built = True

    def find_entry(self, slot: int) -> int | None:
        """Return the entry of `slot`, or None if it has none."""
        entry = int(self.slots[: self._n_sorted].searchsorted(np.int32(slot)))
        return (
            entry
            if entry < self._n_sorted and self.slots[entry] == slot
            else self._unsorted_entries.get(slot)
        )

    def add_entry(self, slot: int) -> int | None:
        """Add an entry for `slot` and return it, or return None if the arrays are full."""
        entry = self.size
        if entry == len(self.slots):
            return None
        self.slots[entry] = slot
        self._unsorted_entries[slot] = entry
        self.size = entry + 1
        return entry

    def reserve_undo_log(self, count: int) -> None:
        """Make sure that the undo log can take `count` more changes."""
        if self.undo_count + count > len(self.undo_log):
            capacity = 2 * (self.undo_count + count)
            self.assign_atomically(
                undo_log=resize_array(self.undo_log, capacity),
                undo_beta=resize_array(self.undo_beta, capacity),
            )

    def list_held_entries(self) -> Ints:
        """Return the entries that have a sample in this problem."""
        return np.flatnonzero(self.cost[: self.size])


def apply_side_factors(values: Floats, side_factors: Floats) -> Floats:
    """Return costs or multipliers, each multiplied by the side factor for its sign."""
    return (
        values
        if (side_factors == 1.0).all()
        else values * np.where(values > 0, side_factors[0], side_factors[1])
    )


def remove_side_factors(beta: Floats, cost: Floats, side_factors: Floats) -> Floats:
    """Invert `apply_side_factors` for multipliers. A multiplier at its bound becomes exactly `cost`."""
    if (side_factors == 1.0).all():
        return beta
    return np.where(
        beta == apply_side_factors(cost, side_factors),
        cost,
        beta / np.where(cost > 0, side_factors[0], side_factors[1]),
    )


@inner
def set_multiplier(dual: LinearDual, entry: int, beta: float) -> None:
    """Set the multiplier of `entry`, and log its previous value. The undo log must have capacity."""
    dual.undo_log[dual.undo_count] = entry
    dual.undo_beta[dual.undo_count] = dual.beta[entry]
    dual.undo_count += 1
    dual.beta[entry] = beta
