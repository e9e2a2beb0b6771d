"""Read access to raw rows: routing through a tree's splits, and embedding for a leaf's kernel."""

import math
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core.engine import Engine
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Int32Array, IntMatrix, Ints, Matrix
from streamsvm.core.native.simd import LANES, prefetch
from streamsvm.core.settings import ColumnNames
from streamsvm.core.store.arrivals import ArrivalLog, find_entry_index, is_live
from streamsvm.core.store.metric import warp_value
from streamsvm.core.store.rows import MISSING_DIGEST, SparseRows, hash_entries
from streamsvm.core.store.samples import SampleStore, is_held

# The entries of row i are `columns[starts[i]:][:lengths[i]]` and the same span of `values`.
RowTable = tuple[Ints, Ints, Int32Array, Floats]
# The columns of an array of sample references. A sample may be encoded again, which changes its row's hash.
N_REFERENCE_FIELDS = 3
ARRIVAL, SLOT, ROW_HASH = range(N_REFERENCE_FIELDS)

MAX_LEAF_COORDINATE = 1e4  # A column that is not warped is clipped to this, which keeps distances finite.
_PREFETCH_DISTANCE = 12  # In rows. A node's rows are scattered, so each would otherwise wait for main memory.


def build_row_table(rows: SparseRows) -> RowTable:
    """Return a table of `rows`."""
    starts, lengths = rows.indptr[:-1], rows.indptr[1:] - rows.indptr[:-1]
    if not rows.is_uniform:
        return starts, lengths, rows.indices, rows.data
    columns = np.tile(rows.indices[: lengths.max(initial=0)], rows.n_rows)
    return starts - rows.indptr[0], lengths, columns, rows.data[rows.indptr[0] :]


@compiled
def _list_references(log: ArrivalLog, first_arrival: float, digests: Ints, out: IntMatrix) -> int:
    """Write the references of the held samples from `first_arrival` on to `out`, and return their count."""
    samples = log.samples
    count = 0
    for index in range(find_entry_index(log, first_arrival), log.size):
        if is_live(log, index):
            out[count, ARRIVAL] = log.arrival_numbers[index]
            out[count, SLOT] = slot = log.slots[index]
            entries = slice(samples.start[slot], samples.start[slot] + samples.length[slot])
            out[count, ROW_HASH] = hash_entries(samples.columns[entries], samples.values[entries], digests)
            count += 1
    return count


@compiled
def _mark_held(samples: SampleStore, references: IntMatrix, out: Any) -> None:
    """Set `out` to whether each of the `references` still refers to a held sample."""
    for index in range(len(references)):
        slot = references[index, SLOT]
        out[index] = is_held(samples, slot) and samples.arrival[slot] == references[index, ARRIVAL]


class StoredSamples:
    """A read-only view of the samples of `engine`, by reference: an arrival number, a slot and a hash."""

    def __init__(self, engine: Engine, names: ColumnNames) -> None:
        self._column_names = names
        self._svm_state = engine.svm_state
        self._samples = engine.svm_state.samples

    @property
    def table(self) -> RowTable:
        """The raw rows by slot. The table is valid until the engine changes."""
        samples = self._samples
        return samples.start, samples.length, samples.columns, samples.values

    @property
    def latest_time(self) -> float:
        """The latest time among the held samples."""
        return self._svm_state.window.latest_time

    def list_references(self, first_arrival: int = 0) -> IntMatrix:
        """Return the references of the held samples from `first_arrival` on, oldest first."""
        count = max(min(self._samples.n_held, self._svm_state.n_arrivals - first_arrival), 0)
        references = np.empty((count, N_REFERENCE_FIELDS), dtype=np.int64)
        log = self._svm_state.window.arrival_log
        digests = self._column_names.get_name_digests(())
        references = references[: _list_references(log, float(first_arrival), digests, references)]
        if MISSING_DIGEST in references[:, ROW_HASH]:
            new_columns = np.flatnonzero((digests == 0) & (self._samples.use_counts > 0))
            _list_references(
                log,
                float(first_arrival),
                self._column_names.get_name_digests(new_columns.tolist()),
                references,
            )
        return references

    def find_references(self, arrivals: Ints) -> IntMatrix:
        """Return the references of the held samples `arrivals`, which are sorted, with row hashes of 0."""
        slots = self._svm_state.window.arrival_log.find_slots(arrivals.tolist())
        return np.column_stack((arrivals, slots, np.zeros_like(arrivals)))

    def mark_held(self, references: IntMatrix) -> Any:
        """Return a mask of the `references` whose samples are still held."""
        mask = np.empty(len(references), dtype=bool)
        _mark_held(self._samples, references, mask)
        return mask

    def filter_held(self, references: IntMatrix) -> IntMatrix:
        """Return those `references` whose samples are still held: the same array, if all are."""
        mask = self.mark_held(references)
        return references if mask.all() else references[mask]

    def get_targets(self, references: IntMatrix) -> Floats:
        """Return the samples' regression targets or class codes."""
        return self._samples.target[references[:, SLOT]]

    def get_weights(self, references: IntMatrix) -> Floats:
        """Return the samples' weights."""
        return self._samples.weight[references[:, SLOT]]

    def get_times(self, references: IntMatrix) -> Floats:
        """Return the samples' times."""
        return self._samples.time[references[:, SLOT]]

    def get_rows(self, references: IntMatrix) -> SparseRows:
        """Return a copy of the samples' raw rows."""
        return self._samples.get_raw_rows(references[:, SLOT])


@inner
def _prefetch_entry(table: RowTable, row_indices: Ints, index: int, position: int) -> None:
    """Prefetch entry `position` of a row after `row_indices[index]`, and the span of a still later row."""
    starts, lengths, columns, values = table
    if index + 2 * _PREFETCH_DISTANCE < len(row_indices):
        prefetch(starts, row_indices[index + 2 * _PREFETCH_DISTANCE])
        prefetch(lengths, row_indices[index + 2 * _PREFETCH_DISTANCE])
        entry = starts[row_indices[index + _PREFETCH_DISTANCE]] + position
        prefetch(columns, entry)
        prefetch(values, entry)


@compiled
def _route_rows(
    table: RowTable, row_indices: Ints, links: IntMatrix, thresholds: Floats, start_node: int, out: Ints
) -> None:
    """Write the result of `route_rows` to `out`."""
    starts, lengths, columns, values = table
    for index in range(len(row_indices)):
        _prefetch_entry(table, row_indices, index, links[start_node, 0])
        start, length = starts[row_indices[index]], lengths[row_indices[index]]
        node = start_node
        while links[node, 1]:
            column = links[node, 0]
            value = 0.0
            if column < length and columns[start + column] == column:  # A dense row needs no search.
                value = values[start + column]
            else:
                for entry in range(start, start + length):
                    if columns[entry] == column:
                        value = values[entry]
                        break
            node = links[node, 1] + (value > thresholds[node])
        out[index] = node


def route_rows(
    table: RowTable, row_indices: Ints, links: IntMatrix, thresholds: Floats, start_node: int
) -> Ints:
    """Return the leaf that each row reaches from `start_node`.

    Parameters
    ----------
    table, row_indices
        The rows.
    links : shape (n_nodes, 2)
        Each node's split column, and the index of its first child, or 0 for a leaf. The second child follows
        the first.
    thresholds : shape (n_nodes,)
        A value above the threshold goes to the second child. A missing value goes to the first.
    start_node
        The index of the node to start from.

    Returns
    -------
    ndarray of shape (n_rows,)
    """
    leaves = np.empty(len(row_indices), dtype=np.int64)
    _route_rows(table, np.ascontiguousarray(row_indices), links, thresholds, start_node, leaves)
    return leaves


class LeafKernel(NamedTuple):
    """A learned map from rows to points, between which the kernel is exp(-‖a - b‖²), and its C and epsilon.

    A point has one coordinate for each of `columns`, and then one for each direction. The first columns are
    warped as in `LearnedMetric`. Columns that are not listed are ignored.

    Attributes
    ----------
    columns : shape (n_columns,)
        The columns, in the order of their coordinates.
    scaling : shape (3, n_columns)
        The value that replaces a missing one. Then the shift and the scale, which follow any warp.
    knots, knot_values : shape (n_warped, n_knots)
        The warps.
    directions : shape (n_warped, n_directions)
        The linear map from the warped values to the remaining coordinates.
    C, epsilon
        The SVM's hyperparameters.
    target_scale
        The scale of a regressor's targets, or 1.
    """

    columns: Ints
    scaling: Matrix
    knots: Matrix
    knot_values: Matrix
    directions: Matrix
    C: float
    epsilon: float
    target_scale: float

    def embed_rows(self, table: RowTable, row_indices: Ints) -> Matrix:
        """Return the points of the rows `row_indices` of `table`, padded with zeros to full SIMD vectors."""
        n_dimensions = len(self.columns) + self.directions.shape[1]
        points = np.zeros((len(row_indices), -(-n_dimensions // LANES) * LANES))
        _embed_rows(
            table,
            np.ascontiguousarray(row_indices),
            (self.columns, self.columns.argsort()),
            self.scaling,
            (self.knots, self.knot_values, self.directions),
            points,
        )
        return points


@compiled
def _embed_rows(
    table: RowTable,
    row_indices: Ints,
    kernel_columns: tuple[Ints, Ints],
    scaling: Matrix,
    warps: tuple[Matrix, Matrix, Matrix],
    out: Matrix,
) -> None:
    """Write the result of `embed_rows` to the zeros `out`. `kernel_columns` includes their sort order."""
    starts, lengths, columns, values = table
    for index in range(len(row_indices)):
        _prefetch_entry(table, row_indices, index, 0)
        entries = slice(starts[row_indices[index]], starts[row_indices[index]] + lengths[row_indices[index]])
        embed_row(columns[entries], values[entries], kernel_columns, scaling, warps, out[index])


@inner
def embed_row(
    columns: Int32Array,
    values: Floats,
    kernel_columns: tuple[Ints, Ints],
    scaling: Matrix,
    warps: tuple[Matrix, Matrix, Matrix],
    point: Floats,
) -> None:
    """Write the point of the row with these `columns` and `values` to the zeros `point`."""
    used_columns, order = kernel_columns
    knots, knot_values, directions = warps
    n_columns = len(used_columns)
    rank = 0
    for entry in range(len(values)):
        # A stored row is sorted by column, so this search seldom goes back.
        while rank and used_columns[order[rank - 1]] >= columns[entry]:
            rank -= 1
        while rank < n_columns and used_columns[order[rank]] < columns[entry]:
            rank += 1
        if rank < n_columns and used_columns[order[rank]] == columns[entry]:
            point[order[rank]] = values[entry]
    projections = point[n_columns:]
    for dimension in range(n_columns):
        value = scaling[0, dimension] if math.isnan(point[dimension]) else point[dimension]
        if dimension < len(knots):
            value = warp_value(knots[dimension], knot_values[dimension], value)
            for direction in range(directions.shape[1] if value != 0.0 else 0):
                projections[direction] += value * directions[dimension, direction]
        value = (value - scaling[1, dimension]) * scaling[2, dimension]
        point[dimension] = min(max(value, -MAX_LEAF_COORDINATE), MAX_LEAF_COORDINATE)
