"""Decision values, classes and probabilities from the published solution, for one row or for many.

A single row is *staged*: it is written to the store's staging slot, so that an update can reuse its kernel
row. Many rows are evaluated by tiles.
"""

import itertools
import math

import numpy as np
import scipy
from numpy.typing import DTypeLike

from streamsvm.core.calibration import Calibration, estimate_probabilities
from streamsvm.core.kernel.cache import drop_row, estimate_row_cost, fetch_row
from streamsvm.core.kernel.kernels import LINEAR, set_diagonal
from streamsvm.core.kernel.points import Points
from streamsvm.core.kernel.tiles import TileExecutor, can_tile, can_use_float32, compute_float32_error_bound
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Int32Array, Ints, Matrix
from streamsvm.core.native.status import (
    DONE,
    INVALID_VALUE,
    KERNEL_FAILED,
    KERNEL_OVERFLOW,
    NEED_CALIBRATION,
    NEED_ESTIMATES,
    NEED_SAMPLE_CAPACITY,
    NEED_SOLVE,
    NEED_WEIGHTS,
)
from streamsvm.core.state.solutions import DIVISOR, INTERCEPT, compute_raw_decision
from streamsvm.core.state.svm import CURRENT, STALE, SVMState
from streamsvm.core.store.products import SampleOperator
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import MAX_ABS_VALUE, SampleStore
from streamsvm.core.store.staging import REJECTED, RESTAGED, has_capacity, stage_row
from streamsvm.core.voting import VoteState, select_class

# The cost of computing the weight vectors in Python, in approximate nanoseconds.
_WEIGHT_VECTOR_WORK = 1e6
_SPARSE_TILE_SETUP_NS = 8e6  # Per class: tiles are faster on sparse samples only above this cost of rows.
_MAX_FLOATS_PER_BATCH = 2**21  # Limits the rows that are evaluated together.
_MIN_FLOAT32_PRODUCTS = 1e6  # Float32 is used only for more pairs of a row and a support vector than this.


@inner
def has_missing_or_category(samples: SampleStore, columns: Int32Array, values: Floats) -> bool:
    """Return whether a row has a missing value or a category, either of which depends on the estimates.

    A missing value is replaced by its column's fill value. A category's feature may be excluded from
    distances.
    """
    for entry in range(len(values)):
        if math.isnan(values[entry]) or samples.parent_column[columns[entry]] >= 0:
            return True
    return False


@inner
def needs_estimates(svm_state: SVMState, rows: SparseRows, row: int) -> bool:
    """Return whether estimates that are not current must be replaced before `row` is used."""
    columns = rows.indices[0 if rows.is_uniform else rows.indptr[row] :]
    values = rows.data[rows.indptr[row] : rows.indptr[row + 1]]
    return svm_state.estimates_status == STALE or has_missing_or_category(svm_state.samples, columns, values)


@inner
def stage_input_row(svm_state: SVMState, rows: SparseRows, row: int) -> int:
    """Write `row` of `rows` to the staging slot. Return `DONE`, a request or an error status."""
    samples = svm_state.samples
    cache = svm_state.cache
    if svm_state.estimates_status != CURRENT and needs_estimates(svm_state, rows, row):
        return NEED_ESTIMATES
    if not has_capacity(samples, rows, row):
        return NEED_SAMPLE_CAPACITY
    result = stage_row(samples, rows, row)
    if result == RESTAGED:
        drop_row(cache, samples.staging_slot)
        set_diagonal(cache.kernel, samples, samples.staging_slot)
        svm_state.has_decision_values = False
    if result == REJECTED:
        return INVALID_VALUE
    if cache.kernel.has_failed:
        return KERNEL_FAILED
    return DONE if samples.diagonal[samples.staging_slot] < MAX_ABS_VALUE**2.5 else KERNEL_OVERFLOW


@inner
def _compute_weight_product(svm_state: SVMState, weights: Floats) -> float:
    """Return the dot product of `weights` with the scaled values of the staged sample."""
    samples = svm_state.samples
    product = 0.0
    slot = samples.staging_slot
    start = samples.start[samples.staging_slot]
    for row in range(len(samples.dense)):
        product += samples.dense[row, slot * samples.has_dense_matrix] * weights[samples.dense_columns[row]]
    for entry in range(start, start + samples.n_sparse[slot]):
        product += samples.sparse_values[entry] * weights[samples.sparse_columns[entry]]
    return product


@inner
def evaluate_staged_sample(svm_state: SVMState) -> None:
    """Compute `svm_state.decision_values` for the staged sample, unless they are current."""
    if svm_state.has_decision_values:
        return
    cache = svm_state.cache
    kernel_row = cache.rows[0 if svm_state.has_weights else fetch_row(cache, svm_state.samples.staging_slot)]
    solutions = svm_state.solutions
    for index in range(solutions.n_problems):
        if svm_state.has_weights:
            value = (
                _compute_weight_product(svm_state, svm_state.weights[index])
                + solutions.biases[index, INTERCEPT]
            )
        else:
            value = compute_raw_decision(solutions, index, kernel_row)
        svm_state.decision_values[index] = value / solutions.biases[index, DIVISOR]
    svm_state.has_decision_values = True
    svm_state.prediction_work += estimate_row_cost(cache)


@compiled
def predict_row(svm_state: SVMState, rows: SparseRows, row: int, with_probabilities: bool) -> int:
    """Compute the decision values of one row, and a classifier's scores.

    The results are written to `svm_state.decision_values` and `svm_state.votes`.

    Parameters
    ----------
    rows, row
        The input rows, and the index of the one to predict.
    with_probabilities
        Whether a classifier also computes `svm_state.calibration.probabilities`.

    Returns
    -------
    int
        The predicted class code, -1 if there is no class, or 0 for a model that does not classify. A request
        or an error is returned as -1 - status.
    """
    if svm_state.changes.is_solve_due:
        return -1 - NEED_SOLVE
    should_use_weights = svm_state.has_linear_solver or svm_state.prediction_work > _WEIGHT_VECTOR_WORK
    if svm_state.cache.kernel.kind == LINEAR and should_use_weights and not svm_state.has_weights:
        return -1 - NEED_WEIGHTS
    status = stage_input_row(svm_state, rows, row)
    if status != DONE:
        return -1 - status
    evaluate_staged_sample(svm_state)
    if svm_state.cache.kernel.has_failed:
        return -1 - KERNEL_FAILED
    if not svm_state.formulation.is_classification:
        return 0
    if with_probabilities:
        if svm_state.calibration.is_erased:
            return -1 - NEED_CALIBRATION
        estimate_probabilities(svm_state.calibration, svm_state.votes, svm_state.decision_values)
    return select_class(svm_state.votes, svm_state.decision_values)


@compiled
def _fill_predictions(
    votes: VoteState,
    calibration: Calibration,
    values: Matrix,
    class_codes: Ints,
    out: Matrix,
    with_probabilities: bool,
) -> None:
    """Write the results of `predict_from_values` to `class_codes` and `out`."""
    for row in range(len(values)):
        class_codes[row] = select_class(votes, values[row])
        if with_probabilities:
            estimate_probabilities(calibration, votes, values[row])
        for code in range(np.uint64(out.shape[1])):
            out[row, code] = calibration.probabilities[code] if with_probabilities else votes.scores[code]


def predict_from_values(
    votes: VoteState, calibration: Calibration, values: Matrix, with_probabilities: bool
) -> tuple[Ints, Matrix]:
    """Convert decision values to classes, and to scores or probabilities.

    Parameters
    ----------
    votes, calibration
        The classifier's voting state and its calibration.
    values : shape (n_rows, n_problems)
        The decision values.
    with_probabilities
        Whether to return probabilities instead of scores.

    Returns
    -------
    class_codes : shape (n_rows,)
        The predicted class of each row.
    out : shape (n_rows, n_classes)
        The scores or probabilities, by class code.
    """
    class_codes = np.empty(len(values), dtype=np.int64)
    out = np.empty((len(values), len(votes.scores)))
    _fill_predictions(votes, calibration, values, class_codes, out, with_probabilities)
    return class_codes, out


@compiled
def _compute_squared_distances(samples: SampleStore, slots: Ints, out: Floats) -> None:
    """Write the squared distance from the staged sample to each of `slots` to `out`."""
    staged = samples.staging_slot
    columns = samples.sparse_columns
    values = samples.sparse_values
    first = samples.start[staged]
    for entry in range(first, first + samples.n_sparse[staged]):
        samples.scatter_buffer[columns[entry]] = values[entry]
    for index in range(len(slots)):
        slot = slots[index]
        out[index] = samples.squared_norm[staged] + samples.squared_norm[slot]
        for entry in range(samples.start[slot], samples.start[slot] + samples.n_sparse[slot]):
            out[index] -= 2.0 * samples.scatter_buffer[columns[entry]] * values[entry]
    for entry in range(first, first + samples.n_sparse[staged]):
        samples.scatter_buffer[columns[entry]] = 0.0
    for row in range(len(samples.dense)):
        dense = samples.dense[row]
        for index in range(len(slots)):
            out[index] -= 2.0 * dense[staged] * dense[slots[index]]


def compute_log_kernel_sum(svm_state: SVMState) -> float:
    """Return log Σ βᵢ K(xᵢ, x) for the staged sample x, in a one-class RBF problem with support vectors.

    This log-sum-exp stays accurate for a sample so distant that the sum is lost to rounding in its decision
    value.
    """
    slots, beta = svm_state.solutions.get_support(0)
    distances = np.empty(len(slots))
    _compute_squared_distances(svm_state.samples, slots, distances)
    exponents = np.log(beta) - svm_state.cache.kernel.gamma * distances
    max_exponent = exponents.max()
    return float(max_exponent + math.log(np.exp(exponents - max_exponent).sum()))


def get_dual_coefficients(svm_state: SVMState) -> tuple[Ints, scipy.sparse.csr_array]:
    """Return the slots of all support vectors, and their multipliers with shape (n_problems, n_support)."""
    indptr, all_slots, beta = svm_state.solutions.pack_solutions()
    is_support = np.zeros(svm_state.samples.extent, dtype=bool)
    is_support[all_slots] = True
    slots = np.flatnonzero(is_support)
    matrix = scipy.sparse.csr_array(
        (beta, (np.cumsum(is_support) - 1)[all_slots], indptr), (len(indptr) - 1, len(slots))
    )
    matrix.sum_duplicates()
    return slots, matrix


def compute_weight_vectors(svm_state: SVMState) -> Matrix:
    """Return w = Σ β·z for a linear kernel, with shape (n_problems, n_columns)."""
    if svm_state.has_weights:
        return svm_state.weights
    indptr, slots, beta = svm_state.solutions.pack_solutions()
    sample_operator = SampleOperator(svm_state.samples)
    weights = np.zeros((svm_state.solutions.n_problems, len(svm_state.samples.parent_column)))
    for index, (start, stop) in enumerate(itertools.pairwise(indptr.tolist())):
        sums = sample_operator.compute_weighted_sum(slots[start:stop].astype(np.int32), beta[start:stop])
        weights[index] = sums[:-1]
    return weights


def _group_support_vectors(
    svm_state: SVMState, tiles: TileExecutor, dtype: DTypeLike
) -> list[tuple[Points, Ints, Matrix]]:
    """Return one group per class: its support vectors, the problems that use them, and their multipliers."""
    samples = svm_state.samples
    slots, multipliers = get_dual_coefficients(svm_state)
    by_class = svm_state.solutions.n_problems > 1 and svm_state.formulation.is_classification
    labels = samples.target[slots] if by_class else np.zeros(len(slots))
    multipliers_by_slot = multipliers.T.tocsr()
    groups = []
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        coefficients = multipliers_by_slot[indices]
        problem_indices = np.unique(coefficients.indices)
        groups.append(
            (
                Points.from_slots(samples, slots[indices], dtype, tiles.run_parallel),
                problem_indices,
                coefficients[:, problem_indices].toarray(),
            )
        )
    return groups


def compute_tiled_values(
    svm_state: SVMState, rows: SparseRows, tiles: TileExecutor, dtype: DTypeLike
) -> tuple[Matrix, Floats]:
    """Compute the decision values of `rows` by tiles of type `dtype`.

    Returns
    -------
    values : shape (n_rows, n_problems)
        The decision values.
    norms : shape (n_rows,)
        The squared norm of each scaled row, which is infinite for an invalid row.
    """
    samples = svm_state.samples
    is_linear = svm_state.cache.kernel.kind == LINEAR
    support_groups = [] if is_linear else _group_support_vectors(svm_state, tiles, dtype)
    weights = compute_weight_vectors(svm_state)[:, samples.dense_columns] if is_linear else None
    biases = svm_state.solutions.biases
    values = np.empty((rows.n_rows, svm_state.solutions.n_problems))
    norms = np.empty(rows.n_rows)
    batch_size = max(_MAX_FLOATS_PER_BATCH // (len(samples.dense) + svm_state.solutions.n_problems + 1), 64)
    for start in range(0, rows.n_rows, batch_size):
        points = Points.from_rows(
            samples, rows.slice_rows(start, start + batch_size), dtype, tiles.run_parallel
        )
        norms[start : start + batch_size] = points.squared_norms
        sums = (
            np.zeros((svm_state.solutions.n_problems, points.size))
            if weights is None
            else weights @ points.rows.T
        )
        for support, problem_indices, coefficients in support_groups:
            sums[problem_indices] += tiles.compute_product(support, coefficients, points)
        sums += biases[:, INTERCEPT, None]
        np.divide(sums.T, biases[:, DIVISOR], out=values[start : start + batch_size])
    return values, norms


def _find_uncertain_rows(svm_state: SVMState, values: Matrix, norms: Floats) -> Ints:
    """Return the indices of the rows in which float32 errors could have changed the sign of a value."""
    slots, multipliers = get_dual_coefficients(svm_state)
    kernel_sum_bounds = abs(multipliers) @ np.sqrt(svm_state.samples.diagonal[slots])
    error_bounds = np.outer(
        compute_float32_error_bound(svm_state.cache.kernel, norms),
        kernel_sum_bounds / svm_state.solutions.biases[:, DIVISOR],
    )
    return np.flatnonzero(~(np.abs(values) >= error_bounds).all(axis=1))


def compute_batch_values(
    svm_state: SVMState, rows: SparseRows, tiles: TileExecutor, signs_only: bool
) -> Matrix | None:
    """Compute the decision values of many rows at once.

    Parameters
    ----------
    rows
        The input rows.
    tiles
        The executor for the kernel products.
    signs_only
        If True, values far from 0 may have only float32 precision.

    Returns
    -------
    ndarray of shape (n_rows, n_problems) or None
        None if the rows must be predicted one by one, because tiles do not support the model or would be
        slower, or because a result is not finite.
    """
    if not can_tile(svm_state.cache.kernel, svm_state.samples):
        return None
    setup_cost = _SPARSE_TILE_SETUP_NS * max(len(svm_state.formulation.class_count), 1)
    if svm_state.samples.has_sparse_entries and rows.n_rows * estimate_row_cost(svm_state.cache) < setup_cost:
        return None
    n_products = rows.n_rows * svm_state.solutions.n_entries
    uses_float32 = (
        signs_only
        and n_products > _MIN_FLOAT32_PRODUCTS
        and can_use_float32(svm_state.cache.kernel, svm_state.samples)
    )
    with np.errstate(all="ignore"):
        values, norms = compute_tiled_values(
            svm_state, rows, tiles, np.float32 if uses_float32 else np.float64
        )
        if uses_float32 and len(uncertain := _find_uncertain_rows(svm_state, values, norms)):
            values[uncertain], norms[uncertain] = compute_tiled_values(
                svm_state, rows.take_rows(uncertain), tiles, np.float64
            )
    return values if np.isfinite(values).all() and np.isfinite(norms).all() else None
