"""Equal rows, which tie on the margin in thousands if the columns have few distinct values.

Only the sum of their multipliers matters. The path can move that sum either way, without changing w, if it
has a few of them at each bound.
"""

import numpy as np

from streamsvm.core.linear.variables import LinearVariables
from streamsvm.core.native.arrays import hash_to_unit_interval
from streamsvm.core.native.record import Floats, Ints

_MIN_GROUP_COUNT = 32  # No group of equal rows takes over 1 / this of a selection while others are left.


def _sum_earlier_in_group(keys: tuple[Floats, ...], values: Floats) -> tuple[Floats, Ints]:
    """Return the sum of `values` over the earlier entries with equal `keys`, and each entry's group."""
    order = np.lexsort(keys)
    is_first = np.any([np.diff(key[order], prepend=np.nan) != 0 for key in keys], axis=0)
    sums, sorted_groups = np.cumsum(values[order]) - values[order], np.cumsum(is_first) - 1
    earlier_sums, groups = np.empty_like(sums), np.empty_like(sorted_groups)
    earlier_sums[order], groups[order] = sums - sums[is_first][sorted_groups], sorted_groups
    return earlier_sums, groups


def concentrate_multipliers(variables: LinearVariables) -> None:
    """Move the free multipliers of equal rows to their bounds, except for one. Each group keeps its sum."""
    magnitudes, bounds = np.abs(variables.beta), np.abs(variables.cost)
    free = np.flatnonzero((magnitudes > 0) & (magnitudes < bounds))
    operator = variables.sample_operator
    if len(free) <= 2 * (len(operator.used_columns) + 1):
        return
    slots, signs, bounds = variables.slots[free], np.sign(variables.beta[free]), bounds[free]
    projections = operator.multiply_vector(slots, np.random.default_rng(0).normal(size=len(operator.offset)))
    keys = projections, operator.samples.squared_norm[slots], operator.samples.target[slots], signs
    earlier_bounds, groups = _sum_earlier_in_group(keys, bounds)
    totals = np.bincount(groups, magnitudes[free])
    concentrated = (totals[groups] - earlier_bounds).clip(0.0, bounds)
    # The cumulative sums have rounding errors, which each group's free multiplier absorbs.
    is_free = (concentrated > 0) & (concentrated < bounds)
    concentrated += is_free * (totals - np.bincount(groups, concentrated))[groups]
    variables.beta[free] = signs * concentrated.clip(0.0, bounds) + 0.0


def select_smallest_radii(radii: Floats, beta: Floats, count: int, noise: float) -> tuple[Ints, float]:
    """Return the sorted indices of `count` small `radii`, and the smallest remaining radius.

    They are the smallest ones, unless many are equal. Then the number of entries with the same radius and
    the same `beta` is limited, and among radii that differ by about `noise`, each such group is
    represented equally.
    """
    if count >= len(radii):
        return np.arange(len(radii)), np.inf
    order = np.argpartition(radii, count)
    if 2 * np.count_nonzero(np.diff(np.sort(radii[order[:count]]))) < count:
        n_earlier, _ = _sum_earlier_in_group((radii, np.sign(beta)), np.ones(len(radii)))
        ranks = radii + noise * (n_earlier + hash_to_unit_interval(np.arange(len(radii)), 0))
        order = np.lexsort((ranks, n_earlier // max(count // _MIN_GROUP_COUNT, 1)))
        return np.sort(order[:count]), float(radii[order[count:]].min())
    return np.sort(order[:count]), float(radii[order[count]])
