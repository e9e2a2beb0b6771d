"""Safe screening: which samples may have reached the margin since they were last checked.

By the Cauchy–Schwarz inequality, a decision value changes by at most ‖Δw‖·‖z‖. Each sample's slack therefore
gives a radius within which w can move without making that sample a violator.

The samples are grouped in nested *tiers*. The first holds those with the smallest radii, and each later tier
is several times larger. When w leaves a tier's radius, only the next tier is checked again.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from streamsvm.core.linear.duplicates import select_smallest_radii
from streamsvm.core.linear.variables import LinearVariables
from streamsvm.core.native.arrays import EMPTY_INTS, compute_union
from streamsvm.core.native.record import Floats, Ints
from streamsvm.core.state.linear_dual import LinearDual
from streamsvm.core.store.scaling import get_scaled_matrix

_TIER_GROWTH = 8  # The size ratio of consecutive tiers.
_BLOCK_VALUE_COUNT = 2**20  # Sample values per block, few enough to stay in the CPU cache for a second pass.
MAX_ADDED_FRACTION = 1 / 16  # Of the first tier's size. With more new entries, that tier is rebuilt.
ALL_TIERS = 64  # A tier count that exceeds any actual one.
_SCALE_SAMPLE_COUNT = 512  # The maximum number of samples from which column scales are estimated.


@dataclass
class _ScreeningTier:
    """One tier. Within `radius` of `center`, no entry of the next tier outside this one is a violator."""

    entries: Ints  # Empty for the first tier, whose entries are in `ActiveSubproblem`.
    radius: float
    center: Floats  # w and the bias when the tier was built.
    changed_entries: list[int] = field(default_factory=list)  # Entries that have changed since then.


class SafeScreening:
    """The nested tiers of one linear problem.

    Parameters
    ----------
    dual
        The problem's entries and multipliers.
    first_tier_size
        The number of entries to select for the first tier.
    """

    def __init__(self, dual: LinearDual, first_tier_size: int) -> None:
        self._dual = dual
        self._first_tier_size = first_tier_size
        self._tiers: list[_ScreeningTier] = []
        self._column_scales = np.zeros(0)

    def add_entry(self, entry: int) -> None:
        """Record that `entry` has changed, so that the next rebuild considers it."""
        for tier in self._tiers[1:]:
            tier.changed_entries.append(entry)

    def count_exceeded_tiers(self, point: Floats, bias_range: float) -> int:
        """Return how many tiers, from the first, must be rebuilt.

        `point` holds w and the bias. The bias may vary by `bias_range` in either direction.
        """
        for level in range(len(self._tiers), 0, -1):
            tier = self._tiers[level - 1]
            change = (point - tier.center) * self._column_scales
            is_stale = len(tier.changed_entries) > len(tier.entries)
            if is_stale or not math.sqrt(change @ change) + bias_range <= tier.radius:
                return level
        return 0

    def rebuild_tiers(
        self,
        n_tiers: int,
        build_variables: Callable[[Ints], LinearVariables],
        allowed_violation: float,
        active_entries: Ints,
    ) -> tuple[Ints, bool]:
        """Rebuild the first `n_tiers` tiers around the current point.

        Parameters
        ----------
        n_tiers
            The number of tiers to rebuild. `ALL_TIERS` scans all samples.
        build_variables
            Returns the variables of the given entries, at the current point.
        allowed_violation
            A KKT violation up to this size is ignored.
        active_entries
            The current first tier, or an empty array to force its replacement.

        Returns
        -------
        entries
            The entries to make active.
        are_added
            True if `entries` extend `active_entries`, and False if they replace them.
        """
        entries = self._list_candidates(n_tiers)
        if n_tiers >= len(self._tiers):
            n_tiers = (
                max(int(math.log(max(len(entries), 1) / self._first_tier_size / 3, _TIER_GROWTH)), 0) + 1
            )
            self._tiers = []
        if not len(self._column_scales):
            self._column_scales = _compute_column_scales(
                build_variables(entries[:: len(entries) // _SCALE_SAMPLE_COUNT + 1])
            )
        radii, point = self._compute_radii(entries, build_variables, allowed_violation)

        def select_smallest(count: int) -> tuple[Ints, float]:
            return select_smallest_radii(radii, self._dual.beta[entries], count, allowed_violation)

        outer_tiers = []
        for level in range(n_tiers - 1, 0, -1):
            selected, radius = select_smallest(self._first_tier_size * _TIER_GROWTH**level)
            entries = entries[selected]
            radii = radii[selected]
            outer_tiers.append(_ScreeningTier(entries, radius, point))
        # Rebuilding the active subproblem is expensive, so it is extended if it lacks only a few of the
        # nearest entries.
        is_inactive = ~np.isin(entries, active_entries, assume_unique=True, kind="sort")
        nearest, _ = select_smallest(self._first_tier_size // 2)
        first_tier = nearest[is_inactive[nearest]]
        are_added = len(active_entries) > 0 and len(first_tier) <= self._first_tier_size * MAX_ADDED_FRACTION
        if are_added:
            is_inactive[first_tier] = False
            radius = radii.min(where=is_inactive, initial=math.inf)
        else:
            first_tier, radius = select_smallest(self._first_tier_size)
        self._tiers[:n_tiers] = [_ScreeningTier(EMPTY_INTS, radius, point), *reversed(outer_tiers)]
        return entries[first_tier], are_added

    def _list_candidates(self, n_tiers: int) -> Ints:
        """Return the current entries of the tier at index `n_tiers`, or all entries if there is none."""
        dual = self._dual
        if n_tiers >= len(self._tiers):
            return dual.list_held_entries()
        parent = self._tiers[n_tiers]
        entries = compute_union(parent.entries, np.array(parent.changed_entries, dtype=np.int64))
        return np.asarray(entries[dual.cost[entries] != 0])

    def _compute_radii(
        self, entries: Ints, build_variables: Callable[[Ints], LinearVariables], allowed_violation: float
    ) -> tuple[Floats, Floats]:
        """Return the safe radius of each of `entries`, and the point at which the radii are centered."""
        radii = np.empty(len(entries))
        block_size = max(_BLOCK_VALUE_COUNT // len(self._column_scales), 1024)
        for start in range(0, len(entries) or 1, block_size):
            variables = build_variables(entries[start : start + block_size])
            variables.set_primal_point(variables.primal_point)
            norm_bounds = variables.sample_operator.compute_norm_bounds(
                variables.slots, 1 / self._column_scales[:-1]
            )
            radii[start : start + block_size] = (
                variables.compute_stats().slack + allowed_violation
            ) / np.sqrt(norm_bounds**2 + 1)
        return radii, variables.primal_point


def _compute_column_scales(variables: LinearVariables) -> Floats:
    """Return the root mean square of each column's nonzero values, and 1 for the bias.

    Measuring distances in these units keeps the bound tight on unscaled data.
    """
    rows = get_scaled_matrix(variables.sample_operator.samples, variables.slots)
    size = len(variables.primal_point)
    counts = np.bincount(rows.indices, minlength=size)
    squares = np.bincount(rows.indices, rows.data**2, size)
    return np.sqrt(np.divide(squares, counts, out=np.ones(size), where=squares > 1e-200))
