"""The tableau: the KKT system of the active variables, pivoted on the margin set.

It has a row for each of the two biases and for each active variable. Each row has a value x and a residual y.
The residual of a bias is the excess of its group's sum. With the indicator matrix G of the groups, the system
B = [[0, Gᵀ], [G, K]] gives dy = B·dx.

In a *basic* row, dy is independent and dx is dependent. The margin set and the biases are basic. In a
nonbasic row, dx is independent and dy is dependent. The tableau M maps the independent rates to the dependent
ones: M·(dy basic, dx nonbasic) = (-dx basic, dy nonbasic).

A *pivot* makes a row basic or nonbasic. It reads one row of M, and adds a rank-one update to M. These updates
are deferred and applied in batches, so most events do not read the full matrix.
"""

import numpy as np

from streamsvm.core.native.arrays import (
    EMPTY_FLOATS,
    EMPTY_INTS,
    EMPTY_MATRIX,
    add_rows,
    allocate_zeros,
    dot,
    fill_zeros,
    find_value,
    pad_length,
    resize_array,
)
from streamsvm.core.native.jit import inlined, inner
from streamsvm.core.native.record import Float32Matrix, Floats, Ints, Matrix, Record
from streamsvm.core.native.simd import LANES, load, store, where
from streamsvm.core.solvers.incremental import symmetric_matrix

N_BIASES = 2  # The biases occupy the first rows.
NO_VARIABLE = -1
MAX_DEFERRED_UPDATES = 32
ROW_BATCH_SIZE = 8  # The number of new rows that are computed in one pass over the matrix.


class Tableau(Record):
    """The matrix M, its deferred updates, and the mapping from its rows to variables."""

    capacity: int
    extent: int  # All rows in use have a lower index.
    n_rows: int  # The number of rows in use.
    row_to_variable: Ints  # NO_VARIABLE for a bias or an unused row.
    row_to_slot: Ints
    row_to_group: Ints
    is_basic: Floats  # By row: 1 or 0.
    is_used: Floats  # By row: 1 or 0.
    group_counts: Ints  # The number of basic variables in each group.

    matrix: Floats  # M without the deferred updates, in the layout of `symmetric_matrix`.
    n_deferred_updates: int
    deferred_updates: Matrix  # By update and row: the update's vector u.
    scaled_deferred_updates: Matrix  # By row and update: -u / pivot.
    n_pivots: int  # Since the tableau was cleared.
    is_built: bool  # Whether the initial free variables have been pivoted in.
    identity_indices: Ints  # 0, 1, 2 and so on.

    # Whether the next two arrays are stored. If not, the gradient is updated by tiles.
    has_kernel: bool
    kernel_block: Floats  # K among the rows, in the same layout as `matrix`.
    float32_rows: Float32Matrix  # By row and slot: K in float32.
    max_kernel_sum_bound: float  # The largest bound on |Kβ| since the gradient was last exact.

    # Scratch arrays.
    row_buffer: Floats
    index_buffer: Ints
    inputs: Matrix
    outputs: Matrix
    kernel_rows: Matrix

    def __init__(self) -> None:
        super().__init__(group_counts=np.zeros(2, dtype=np.int64))
        self.row_to_variable = self.row_to_slot = self.row_to_group = EMPTY_INTS
        self.is_basic = self.is_used = self.matrix = self.kernel_block = EMPTY_FLOATS
        self.deferred_updates = self.scaled_deferred_updates = EMPTY_MATRIX
        self.float32_rows = np.zeros((0, 0), dtype=np.float32)

    def reserve_rows(self, capacity: int, n_slots: int) -> None:
        """Resize the arrays for `capacity` rows, and keep the current rows.

        Kernel values are stored for `n_slots` slots, or discarded if `n_slots` is 0.
        """
        width = pad_length(capacity)
        self.row_to_variable = resize_array(self.row_to_variable, width, fill=NO_VARIABLE)
        self.row_to_slot = resize_array(self.row_to_slot, width)
        self.row_to_group = resize_array(self.row_to_group, width)
        self.is_basic = resize_array(self.is_basic, width)
        self.is_used = resize_array(self.is_used, width)
        self.has_kernel = n_slots > 0
        storage_size = symmetric_matrix.compute_storage_size(capacity)
        used_size = symmetric_matrix.compute_storage_size(pad_to_block_size(self.extent))
        if self.has_kernel:
            self.float32_rows = resize_array(self.float32_rows[: self.extent], capacity, n_slots)
            self.kernel_block = resize_array(self.kernel_block[:used_size], storage_size)
        else:
            self.float32_rows = self.float32_rows[:0, :0].copy()
            self.kernel_block = EMPTY_FLOATS
        self.matrix = resize_array(self.matrix[:used_size], storage_size)
        self.deferred_updates = resize_array(self.deferred_updates, MAX_DEFERRED_UPDATES, width)
        self.scaled_deferred_updates = resize_array(self.scaled_deferred_updates, width, MAX_DEFERRED_UPDATES)
        self.identity_indices = np.arange(width)
        self.row_buffer = allocate_zeros(width)
        self.index_buffer = np.zeros(width, dtype=np.int64)
        self.inputs, self.outputs, self.kernel_rows = allocate_zeros(3, ROW_BATCH_SIZE, width)
        self.capacity = capacity


EMPTY_TABLEAU = Tableau()  # Safe to share: it has no capacity, so nothing writes to it.


def pad_to_block_size(count: int) -> int:
    """Round `count` up to a multiple of the block size."""
    return -(-count // symmetric_matrix.BLOCK_SIZE) * symmetric_matrix.BLOCK_SIZE


@inlined
def get_matrix_order(tableau: Tableau) -> int:
    """Return `tableau.extent`, rounded up to a multiple of the block size."""
    return (tableau.extent + symmetric_matrix.BLOCK_SIZE - 1) & -symmetric_matrix.BLOCK_SIZE


@inner
def clear_tableau(tableau: Tableau) -> None:
    """Remove all rows except the two biases, and make those nonbasic."""
    for index in range(tableau.extent):
        tableau.row_to_variable[index] = NO_VARIABLE
        tableau.is_basic[index] = tableau.is_used[index] = 0.0
    tableau.extent = tableau.n_rows = N_BIASES
    tableau.is_built = False
    tableau.n_deferred_updates = tableau.n_pivots = tableau.group_counts[0] = tableau.group_counts[1] = 0
    fill_zeros(tableau.row_buffer, symmetric_matrix.BLOCK_SIZE)
    for index in range(N_BIASES):
        tableau.is_used[index] = 1.0
        symmetric_matrix.write_row(tableau.matrix, symmetric_matrix.BLOCK_SIZE, index, tableau.row_buffer)


@inner
def _zero_unused_entries(tableau: Tableau, values: Floats) -> None:
    """Zero the entries of `values` for unused rows, whose stale data must not propagate."""
    for start in range(0, get_matrix_order(tableau), LANES):
        store(values, start, where(load(tableau.is_used, start) > 0.0, load(values, start), 0.0))


@inner
def load_row(tableau: Tableau, index: int) -> None:
    """Copy row `index` of M, with the deferred updates applied, to `tableau.row_buffer`."""
    order = get_matrix_order(tableau)
    symmetric_matrix.read_row(tableau.matrix, order, index, tableau.row_buffer)
    factors = tableau.scaled_deferred_updates[index]
    add_rows(
        tableau.row_buffer,
        tableau.deferred_updates,
        tableau.identity_indices,
        factors,
        tableau.n_deferred_updates,
        order,
    )
    _zero_unused_entries(tableau, tableau.row_buffer)


@inner
def _store_row(tableau: Tableau, index: int, values: Floats) -> None:
    """Set row `index` of M to `values`, and exclude that row from the deferred updates."""
    symmetric_matrix.write_row(tableau.matrix, get_matrix_order(tableau), index, values)
    for update in range(tableau.n_deferred_updates):
        tableau.deferred_updates[update, index] = tableau.scaled_deferred_updates[index, update] = 0.0


@inner
def pivot_row(tableau: Tableau, index: int) -> None:
    """Make row `index` basic if it is nonbasic, and nonbasic otherwise.

    `load_row` must have put the row in `tableau.row_buffer`, which this function overwrites.
    """
    order = get_matrix_order(tableau)
    row = tableau.row_buffer
    reciprocal = 1.0 / row[index]
    update = tableau.n_deferred_updates
    vector = tableau.deferred_updates[update]
    scaled = tableau.scaled_deferred_updates
    sign = 1.0 - 2.0 * tableau.is_basic[index]
    for other in range(np.uint64(order)):
        scaled[other, np.uint64(update)] = -reciprocal * row[other]
    for start in range(0, order, LANES):
        store(vector, start, load(row, start))
        store(row, start, load(row, start) * (sign * reciprocal))
    row[index] = -reciprocal
    tableau.n_deferred_updates += 1
    _store_row(tableau, index, row)
    tableau.is_basic[index] += sign
    tableau.n_pivots += 1
    if index >= N_BIASES:
        tableau.group_counts[tableau.row_to_group[index]] += int(sign)
    if tableau.n_deferred_updates == MAX_DEFERRED_UPDATES:
        symmetric_matrix.add_products(
            tableau.matrix, order, scaled, tableau.deferred_updates, MAX_DEFERRED_UPDATES
        )
        tableau.n_deferred_updates = 0


@inner
def apply_tableau(tableau: Tableau, count: int) -> None:
    """Set outputs[k] = M · inputs[k] for each k < `count`. The inputs must be 0 at unused rows."""
    order = get_matrix_order(tableau)
    symmetric_matrix.multiply_vectors(tableau.matrix, order, tableau.inputs, count, tableau.outputs)
    factors = tableau.row_buffer
    for k in range(count):
        fill_zeros(factors, MAX_DEFERRED_UPDATES)
        inputs = tableau.inputs[k]
        add_rows(
            factors,
            tableau.scaled_deferred_updates,
            tableau.identity_indices,
            inputs,
            order,
            MAX_DEFERRED_UPDATES,
        )
        add_rows(
            tableau.outputs[k],
            tableau.deferred_updates,
            tableau.identity_indices,
            factors,
            tableau.n_deferred_updates,
            order,
        )
        _zero_unused_entries(tableau, tableau.outputs[k])


@inner
def allocate_row(tableau: Tableau) -> int:
    """Mark the first unused row as used, and return its index. Return -1 if the tableau is full."""
    index = find_value(tableau.is_used, 0.0, N_BIASES, tableau.extent)
    if index == tableau.capacity:
        return -1
    tableau.extent = max(tableau.extent, index + 1)
    tableau.is_used[index] = 1.0
    tableau.n_rows += 1
    return index


@inner
def release_row(tableau: Tableau, index: int) -> None:
    """Mark the nonbasic row `index` as unused."""
    tableau.is_used[index] = 0.0
    tableau.row_to_variable[index] = NO_VARIABLE
    tableau.n_rows -= 1
    while not tableau.is_used[tableau.extent - 1]:
        tableau.extent -= 1


@inner
def fill_rows(tableau: Tableau, indices: Ints) -> None:
    """Compute the newly allocated rows `indices` of M.

    `tableau.kernel_rows` must hold the corresponding rows of B, in the same order.
    """
    order = get_matrix_order(tableau)
    for k in range(len(indices)):
        inputs = tableau.inputs[k]
        for start in range(0, order, LANES):
            store(inputs, start, load(tableau.kernel_rows[k], start) * load(tableau.is_basic, start))
        fill_zeros(tableau.outputs[k], order)
    if tableau.n_pivots:
        apply_tableau(tableau, len(indices))
    row = tableau.row_buffer
    for k in range(len(indices)):
        entries = tableau.kernel_rows[k]
        outputs = tableau.outputs[k]
        for start in range(0, order, LANES):
            nonbasic_entries = where(load(tableau.is_basic, start) > 0.0, 0.0, load(entries, start))
            store(row, start, nonbasic_entries - load(outputs, start))
        for other in range(len(indices)):
            row[indices[other]] = entries[indices[other]] + dot(tableau.inputs[other], outputs, order)
        _store_row(tableau, indices[k], row)
