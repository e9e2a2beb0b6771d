"""Working set selection for the decomposition methods, and the subproblem that a working set defines.

In chunking (Boser, Guyon and Vapnik, 1992), the working set is all current support vectors plus the largest
violators. It grows with the number of support vectors, and few rounds are needed.

In the method of Osuna, Freund and Girosi (1997), the working set has a fixed size, so memory is bounded for
any number of support vectors. Each round keeps some free variables, and replaces the rest by violators.

Every selection requires that `compute_optimality_stats` has just run on the problem.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from streamsvm.core.dual.losses import HINGE
from streamsvm.core.dual.optimality import load_residuals
from streamsvm.core.dual.problem import N_DEFINING_ROWS, NO_CLASS, DualProblem
from streamsvm.core.native.arrays import (
    EMPTY_MATRIX,
    INVERSE_GOLDEN_RATIO,
    PADDING,
    allocate_zeros,
    compute_union,
)
from streamsvm.core.native.jit import compiled, inlined, inner
from streamsvm.core.native.record import Floats, Ints
from streamsvm.core.native.simd import (
    LANES,
    count_trailing_zeros,
    full,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reduce_sum,
    store,
    to_bitmask,
    where,
)

# Violators are selected in up to this many parts (two groups, two directions). Each part may select one
# variable, even if that exceeds the requested count.
MAX_SELECTION_PARTS = 4
_MAX_BISECTIONS = 60  # In the search for a score threshold.
_MIN_FILL_FRACTION = 0.93  # That search stops once it selects this fraction of the requested count.
_JITTER_GAP_FRACTION = 1e-3  # The largest offset that breaks ties between scores, relative to the KKT gap.

_MAX_BLOCK_SIZE = 2048  # Variables.
_BUDGET_BYTES_PER_BLOCK_VALUE = 32  # A float64 block then uses a quarter of the memory budget.

_SHRINKING_GAP_FRACTION = 0.75  # Shrinking keeps the variables within this fraction of the gap of violating.
_MAX_SHRUNK_FRACTION = 0.7  # A shrunk problem must have less than this fraction of the variables.
_ROUNDS_BEFORE_SHRINKING = 2
_EARLY_SHRINKING_GAP = 0.1  # Below this KKT gap, shrinking does not wait for those rounds.


def create_empty_problem(problem: DualProblem) -> DualProblem:
    """Return an empty problem with the loss of `problem`."""
    return DualProblem(NO_CLASS, NO_CLASS, problem.loss)


def build_subproblem(problem: DualProblem, variables: Ints, subproblem: DualProblem) -> DualProblem:
    """Copy `variables` of `problem` into `subproblem`, and return it.

    The other variables are held fixed; their effect is included in the copied gradient.
    """
    size = len(variables)
    if size + PADDING > len(subproblem.slot):
        subproblem.gram.values = EMPTY_MATRIX
        subproblem.reserve_variables(size + PADDING)
    subproblem.table[:N_DEFINING_ROWS, :size] = problem.table[:N_DEFINING_ROWS].take(variables, axis=1)
    subproblem.table[:, size:] = 0.0
    subproblem.size = subproblem.n_active = size
    subproblem.n_groups = problem.n_groups
    subproblem.stats.mean_diagonal = problem.stats.mean_diagonal
    return subproblem


def merge_subproblem(
    problem: DualProblem, variables: Ints, subproblem: DualProblem, gradient: Floats
) -> None:
    """Copy the multipliers of `subproblem`, and their `gradient`, back to `variables` of `problem`.

    The caller must update the gradients of the other variables.
    """
    problem.beta[variables] = subproblem.beta[: subproblem.size]
    problem.gradient[variables] = gradient[: subproblem.size]
    if problem.loss.kind != HINGE:
        problem.target[variables] = subproblem.target[: subproblem.size]
        problem.diagonal[variables] = subproblem.diagonal[: subproblem.size]


@inlined
def _compute_violations(problem: DualProblem, start: int) -> tuple[Any, Any]:
    """Return the gains from raising and from lowering each of the LANES variables from `start`.

    A positive gain is a KKT violation. The gain is -inf where a bound prevents the move.
    """
    residual = load_residuals(problem, start)
    beta = load(problem.beta, start)
    rise_gains = where(beta < load(problem.high, start), 0.0 - residual, -math.inf)
    return rise_gains, where(beta > load(problem.low, start), residual, -math.inf)


@inlined
def _append_indices(mask: Any, start: int, out: Ints, count: int, limit: int) -> int:
    """Append the indices of the lanes set in `mask` to `out[:count]`, up to `limit`. Return the new count."""
    bitmask = to_bitmask(mask)
    while bitmask and count < limit:
        out[count] = start + count_trailing_zeros(bitmask)
        bitmask &= bitmask - 1
        count += 1
    return count


@compiled
def _list_near_violators(problem: DualProblem, slack: Floats, out: Ints) -> int:
    """Write the variables that are within their `slack` of violating to `out`, and return their count."""
    count = 0
    for start in range(0, problem.size, LANES):
        rise_gains, fall_gains = _compute_violations(problem, start)
        count = _append_indices(
            maximum(rise_gains, fall_gains) + load(slack, start) > 0.0, start, out, count, len(out)
        )
    return count


@inner
def _find_score_threshold(scores: Floats, size: int, lower: float, upper: float, max_count: int) -> float:
    """Return a threshold that nearly `max_count` of the `scores` reach, and more only if they are tied."""
    middle = lower
    for _ in range(_MAX_BISECTIONS):
        counts = full(0.0)
        for start in range(0, size, LANES):
            counts += where(load(scores, start) >= middle, 1.0, 0.0)
        if reduce_sum(counts) > max_count:
            lower = middle
        elif middle == lower or reduce_sum(counts) >= _MIN_FILL_FRACTION * max_count:
            return middle
        else:
            upper = middle
        middle = 0.5 * (lower + upper)
    return upper


@compiled
def _list_max_violators(
    problem: DualProblem, max_count: int, jitter: Floats, scores: Floats, out: Ints
) -> int:
    """Write about `max_count` of the largest violators to `out`, and return their count.

    `scores` is scratch space. A free variable can be listed for both directions.
    """
    count_per_part = max(max_count // (2 * problem.n_groups), 1)
    gap = problem.stats.gap
    count = 0
    for part_index in range(2 * problem.n_groups):
        # With one group this is 0, which selects every variable.
        group_sign = (problem.n_groups - 1.0) * (1 - 2 * (part_index // 2))
        min_scores = full(math.inf)
        max_scores = full(-math.inf)
        for start in range(0, problem.size, LANES):
            rise_gains, fall_gains = _compute_violations(problem, start)
            score = (fall_gains if part_index % 2 else rise_gains) + load(jitter, start) * gap
            score = where(load(problem.sign, start) * group_sign >= 0.0, score, -math.inf)
            store(scores, start, score)
            min_scores = minimum(where(score > -math.inf, score, math.inf), min_scores)
            max_scores = maximum(score, max_scores)
        if reduce_max(max_scores) > -math.inf:
            threshold = _find_score_threshold(
                scores, problem.size, reduce_min(min_scores), reduce_max(max_scores), count_per_part
            )
            limit = count + count_per_part
            for start in range(0, problem.size, LANES):
                count = _append_indices(load(scores, start) >= threshold, start, out, count, limit)
    return count


@lru_cache(maxsize=1)
def _create_jitter(size: int) -> Floats:
    """Return small offsets that spread tied selections over the problem, whose samples may be sorted."""
    return _JITTER_GAP_FRACTION * (np.arange(size) * INVERSE_GOLDEN_RATIO % 1)


class ViolatorSelector:
    """Selects KKT violators, with buffers that serve `problem` and all its subproblems."""

    def __init__(self, problem: DualProblem) -> None:
        self._jitter = _create_jitter(len(problem.slot))
        self._scores = allocate_zeros(len(problem.slot))
        self._index_buffer = np.empty(problem.size + MAX_SELECTION_PARTS, dtype=np.int64)

    def select_max_violators(self, problem: DualProblem, count: int) -> Ints:
        """Return about `count` variables with the largest violations.

        Each group and direction gets an equal quota, so that every variable can be paired with another.
        """
        n_selected = _list_max_violators(problem, count, self._jitter, self._scores, self._index_buffer)
        return self._index_buffer[:n_selected].copy()

    def select_near_violators(self, problem: DualProblem, slack: float | Floats) -> Ints:
        """Return the variables that violate or are within `slack` (a scalar, or by variable) of it."""
        self._scores[: problem.size] = slack
        return self._index_buffer[: _list_near_violators(problem, self._scores, self._index_buffer)].copy()


def compute_max_block_size(working_set_size: int, budget_bytes: float) -> int:
    """Return the largest number of variables whose full kernel matrix chunking computes.

    A larger chunk is itself solved by Osuna's method.
    """
    max_size = int(math.sqrt(budget_bytes / _BUDGET_BYTES_PER_BLOCK_VALUE))
    return max(working_set_size, min(max_size, _MAX_BLOCK_SIZE))


def select_chunk(problem: DualProblem, selector: ViolatorSelector, n_violators: int) -> Ints:
    """Return chunking's next working set: all support vectors, and about `n_violators` largest violators."""
    support = np.flatnonzero(problem.beta[: problem.size])
    return compute_union(support, selector.select_max_violators(problem, n_violators))


def select_working_set(
    problem: DualProblem, selector: ViolatorSelector, previous_set: Ints, size: int
) -> Ints:
    """Return the next working set of Osuna's method, of about `size` variables.

    The free variables of `previous_set` fill up to half of it, and the largest violators fill the rest.
    """
    beta = problem.beta[previous_set]
    free = previous_set[(beta > problem.low[previous_set]) & (beta < problem.high[previous_set])]
    if len(free) > size // 2:
        residual = problem.gradient[free] + problem.bias[(problem.sign[free] < 0).astype(int)]
        free = free[np.argsort(np.abs(residual))[len(free) - size // 2 :]]
    return compute_union(free, selector.select_max_violators(problem, size - len(free)))


def select_shrunk_variables(
    problem: DualProblem, selector: ViolatorSelector, n_rounds: int, working_set_size: int
) -> Ints | None:
    """Return the variables that are likely to move, or None if they are too many or it is too early."""
    near_violators = selector.select_near_violators(problem, _SHRINKING_GAP_FRACTION * problem.stats.gap)
    may_shrink = (
        n_rounds > _ROUNDS_BEFORE_SHRINKING
        or problem.stats.gap < _EARLY_SHRINKING_GAP
        or len(near_violators) <= working_set_size
    )
    return (
        near_violators if may_shrink and len(near_violators) < _MAX_SHRUNK_FRACTION * problem.size else None
    )
