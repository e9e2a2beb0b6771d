"""Shapley values, which attribute the difference between two samples' outputs to their features.

The players are the features in which the samples differ, and a coalition is a boolean row with one entry for
each player. A player's Shapley value is its marginal contribution to the payoff, averaged over all
permutations of the players. The values sum to the payoff of the full coalition minus that of the empty one.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import Floats, Ints, Matrix, SparseRows, compute_offsets
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.columns import ColumnTable

Coalitions = NDArray[np.bool_]  # Shape (n_coalitions, n_players).
SampleEntries = dict[int, list[tuple[int, float]]]  # One sample's (column, value) pairs, by feature column.
# Maps decision values of shape (n_rows, n_problems) to the explained outputs, of shape (n_rows, n_outputs).
OutputFunction = Callable[[ModelState, Matrix], Matrix]
RowBlock = tuple[Ints, Matrix]  # The column indices and values of rows that have equally many entries.

_FLAGS_PER_BLOCK = 2**18  # Bounds the size of one block of coalitions.
_MAX_BATCH_VALUES = 2**20  # Bounds the feature values plus decision values in one evaluation of the model.


class ExactShapley:
    """Computes exact Shapley values, by enumerating all coalitions of `n_players` players."""

    def __init__(self, n_players: int) -> None:
        self.n_coalitions: int = 2**n_players
        self._coalitions = (np.arange(self.n_coalitions)[:, None] >> np.arange(n_players)) % 2 == 1
        # By coalition size: the fraction of permutations in which a given non-member directly follows it.
        probabilities = [1 / (n_players * math.comb(n_players - 1, size)) for size in range(n_players)]
        probability_by_size = np.array([*probabilities, 0.0])
        sizes = self._coalitions.sum(axis=1, keepdims=True)
        self._coefficients = np.where(
            self._coalitions, probability_by_size[sizes - 1], -probability_by_size[sizes]
        ).T

    def iter_coalition_blocks(self) -> Iterator[Coalitions]:
        """Yield all coalitions in one block, starting with the empty coalition."""
        yield self._coalitions

    def compute_values(self, payoffs: Matrix) -> Matrix:
        """Return Shapley values of shape (n_players, n_outputs), from payoffs by coalition and output."""
        gains = payoffs - payoffs[0]  # Constant payoffs then give exactly 0.
        return np.asarray(self._coefficients @ gains)


class PermutationShapley:
    """Estimates Shapley values from random permutations and their reverses.

    The estimate is exact if the players interact only in pairs.
    """

    def __init__(self, n_players: int, n_permutations: int, random_state: np.random.RandomState) -> None:
        self.n_coalitions = 2 * n_permutations * (n_players + 1)
        # Each array holds every player's position in one permutation.
        self._permutations = [random_state.permutation(n_players) for _ in range(n_permutations)]

    def iter_coalition_blocks(self) -> Iterator[Coalitions]:
        """Yield each permutation's prefixes from the empty one, each followed by its complement.

        The complements are the prefixes of the reversed permutation.
        """
        for positions in self._permutations:
            sizes = np.arange(len(positions) + 1)
            step = max(_FLAGS_PER_BLOCK // len(positions), 1)
            for start in range(0, len(sizes), step):
                is_member = positions < sizes[start : start + step, None]
                yield np.concatenate((is_member, ~is_member), axis=1).reshape(-1, len(positions))

    def compute_values(self, payoffs: Matrix) -> Matrix:
        """Return Shapley values of shape (n_players, n_outputs), from payoffs by coalition and output."""
        differences = (payoffs[0::2] - payoffs[1::2]).reshape(len(self._permutations), -1, payoffs.shape[1])
        gains = differences[:, 1:] - differences[:, :-1]
        total = sum(
            gains_by_position[positions]
            for gains_by_position, positions in zip(gains, self._permutations, strict=True)
        )
        return np.asarray(total / (2 * len(self._permutations)))


_get_exact_shapley = cache(ExactShapley)


def select_shapley_method(
    n_players: int, budget: int, random_state: np.random.RandomState
) -> ExactShapley | PermutationShapley:
    """Return the most accurate method within `budget` coalitions, or else one permutation and its reverse."""
    if 2**n_players <= max(budget, 4):
        return _get_exact_shapley(n_players)
    return PermutationShapley(n_players, max(budget // (2 * n_players + 2), 1), random_state)


def get_first_decision_value(state: ModelState, values: Matrix) -> Matrix:
    """Return the first problem's decision values. This is the `OutputFunction` of a single-problem model."""
    return values[:, :1]


def group_entries_by_feature(table: ColumnTable, rows: SparseRows) -> list[SampleEntries]:
    """Return the non-zero entries of each row, grouped by the feature that they encode."""
    features = table.get_feature_columns(rows.indices.astype(np.int64)).tolist()
    entries = list(zip(rows.indices.tolist(), rows.data.tolist(), strict=True))
    samples = []
    for start, stop in itertools.pairwise(rows.indptr.tolist()):
        sample: SampleEntries = {}
        for feature, entry in zip(features[start:stop], entries[start:stop], strict=True):
            if entry[1] != 0:
                sample.setdefault(feature, []).append(entry)
        samples.append(sample)
    return samples


class ShapleyGame:
    """The cooperative game that attributes the difference between a sample and a reference.

    A coalition takes its features from the sample, and all others from the reference. Only features that
    differ are players, so the cost for sparse rows depends on their non-zero entries.

    Parameters
    ----------
    sample, reference
        The two rows.
    feature_ranks
        Each feature's sort key, which orders the players.
    budget
        The target number of coalitions to evaluate.
    random_state
        Draws the permutations, if the budget is too small for exact values.
    """

    def __init__(
        self,
        sample: SampleEntries,
        reference: SampleEntries,
        feature_ranks: dict[int, int],
        budget: int,
        random_state: np.random.RandomState,
    ) -> None:
        self.players: list[int] = []
        sample_side: list[tuple[int, float]] = []
        reference_side: list[tuple[int, float]] = []
        entry_players: list[int] = []  # By entry. Where the two rows agree, the player is arbitrary.
        for feature in sorted(sample.keys() | reference.keys(), key=feature_ranks.__getitem__):
            sample_entries = sorted(sample.get(feature, ()))
            reference_entries = sorted(reference.get(feature, ()))
            differs = sample_entries != reference_entries
            for pair in itertools.zip_longest(sample_entries, reference_entries, fillvalue=(feature, 0.0)):
                sample_side.append(pair[0])
                reference_side.append(pair[1])
                entry_players.append(len(self.players) if differs else 0)
            if differs:
                self.players.append(feature)
        self.method = select_shapley_method(len(self.players), budget, random_state)
        self._entry_players = np.array(entry_players, dtype=np.int64)
        # Shape (2, n_entries, 2): the sample's and the reference's (column, value) pairs.
        entries = np.fromiter(
            itertools.chain.from_iterable(sample_side + reference_side), dtype=float
        ).reshape(2, -1, 2)
        self._columns = entries[:, :, 0].astype(np.int32)
        self._values = entries[:, :, 1]

    def iter_row_blocks(self) -> Iterator[RowBlock]:
        """Yield one row for each coalition, in blocks. The first row is the reference."""
        for coalitions in self.method.iter_coalition_blocks():
            shape = len(coalitions), len(self._entry_players)
            is_from_sample = (
                coalitions[:, self._entry_players] if self.players else np.zeros(shape, dtype=bool)
            )
            columns = np.where(is_from_sample, self._columns[0], self._columns[1])
            values = np.where(is_from_sample, self._values[0], self._values[1])
            yield columns, values


def _concatenate_blocks(blocks: list[RowBlock]) -> SparseRows:
    """Concatenate `blocks` into sparse rows, dropping the zeros that pad absent entries."""
    lengths = np.concatenate([np.count_nonzero(values, axis=1) for _, values in blocks])
    columns = np.concatenate([columns for columns, _ in blocks], axis=None)
    values = np.concatenate([values for _, values in blocks], axis=None)
    return SparseRows(compute_offsets(lengths), columns[values != 0], values[values != 0])


def _iter_row_batches(games: Sequence[ShapleyGame], n_problems: int) -> Iterator[SparseRows]:
    """Yield the rows of all `games` in bounded batches, to amortise the fixed cost of a prediction."""
    pending_blocks: list[RowBlock] = []
    size = 0
    for game in games:
        for columns, values in game.iter_row_blocks():
            if size > _MAX_BATCH_VALUES:
                yield _concatenate_blocks(pending_blocks)
                pending_blocks = []
                size = 0
            pending_blocks.append((columns, values))
            size += values.size + len(values) * n_problems
    yield _concatenate_blocks(pending_blocks)


def compute_shapley_values(
    state: ModelState, games: Sequence[ShapleyGame], output_function: OutputFunction
) -> Iterator[tuple[Matrix, Floats]]:
    """Evaluate the model on the coalitions of all `games`, and yield each game's results.

    Parameters
    ----------
    state
        The model's state.
    games
        One or more games.
    output_function
        Maps decision values to the payoffs.

    Yields
    ------
    shapley_values : ndarray of shape (n_players, n_outputs)
    reference_output : ndarray of shape (n_outputs,)
        The payoff of the empty coalition.
    """
    backend = state.backend
    batches = _iter_row_batches(games, backend.full_window_engine.solution.n_problems)
    payoffs = np.concatenate(
        [output_function(state, backend.compute_decision_values(rows)) for rows in batches]
    )
    start = 0
    for game in games:
        stop = start + game.method.n_coalitions
        yield game.method.compute_values(payoffs[start:stop]), payoffs[start]
        start = stop
