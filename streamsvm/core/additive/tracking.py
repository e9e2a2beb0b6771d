"""A `LeastSquaresSVM` that follows a sample store and predicts, in one compiled call each."""

import math
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core.additive.svm import (
    AdditiveBasis,
    LeastSquaresSVM,
    compute_row_features,
    update_sample,
)
from streamsvm.core.engine import Engine
from streamsvm.core.native.arrays import allocate_zeros, dot, hash_to_unit_interval, pad_length
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Int32Array, IntMatrix, Ints, Matrix, Record
from streamsvm.core.partition.rows import ARRIVAL, SLOT, embed_row
from streamsvm.core.state.svm import SVMState
from streamsvm.core.store.arrivals import find_entry_index, is_live
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import is_held
from streamsvm.core.voting import get_pair_index

SELECTION_SEED = 4  # Of the hash that selects the samples of a large store.


class TrackingRules(NamedTuple):
    """The values of the fields of `AdditiveTracker` that decide how it follows its store."""

    selected_fraction: float
    mean_weight: float
    max_relative_weight: float
    max_removals: int
    is_balanced: bool


class AdditiveTracker(Record):
    """The SVM's arrays, and a copy of its samples, which it needs to remove them after their eviction.

    Parameters
    ----------
    store
        The engine that holds every sample.
    basis, svm
        The features, and the SVM of `samples`. Its arrays are updated in place.
    samples
        The references, positions, class codes and relative weights of the SVM's samples.
    n_extra
        The number of samples that can be added.
    rules
        The selection and the weighting of new samples.
    """

    store: SVMState
    n_arrivals: int  # This and `n_held` are the store's counts at the last update.
    n_held: int
    selected_fraction: float  # The SVM holds the samples whose hashed arrival number is below this.
    mean_weight: float  # Sample weights are divided by this, and then limited to `max_relative_weight`.
    max_relative_weight: float
    max_removals: int
    is_balanced: bool  # Whether the other members balance the classes.

    # The arrays of the basis.
    columns: Ints
    column_order: Ints
    scaling: Matrix
    knots: Matrix
    knot_values: Matrix
    directions: Matrix
    dimensions: Ints
    ramps: Matrix

    inverse: Matrix
    coefficients: Matrix

    # The first `size` entries are in use. A removed sample has the weight 0.
    size: int
    references: IntMatrix
    positions: Matrix
    codes: Ints
    weights: Floats

    # Scratch space.
    position: Floats
    features: Floats
    direction: Floats
    class_scores: Floats
    class_frequencies: Floats  # This and `log_class_weights` are the result of `compute_class_priors`.
    log_class_weights: Floats

    def __init__(
        self,
        store: Engine,
        basis: AdditiveBasis,
        svm: LeastSquaresSVM,
        samples: tuple[Any, Any, Any, Any],
        n_extra: int,
        rules: TrackingRules,
    ) -> None:
        super().__init__(store=store.svm_state, size=len(samples[0]), inverse=svm.inverse, **rules._asdict())
        self.svm, kernel = svm, basis.embedding
        self.n_arrivals, self.n_held = store.solution.n_arrivals, store.solution.n_held
        self.columns, self.column_order, self.scaling = (
            kernel.columns,
            kernel.columns.argsort(),
            kernel.scaling,
        )
        self.knots, self.knot_values, self.directions = kernel.knots, kernel.knot_values, kernel.directions
        self.dimensions, self.ramps = basis.dimensions, basis.ramps
        self.references, self.positions, self.codes, self.weights = (
            np.concatenate((array, np.zeros((n_extra, *array.shape[1:]), array.dtype))) for array in samples
        )
        self.position = np.zeros(self.positions.shape[1])
        self.features, self.direction = allocate_zeros(2, pad_length(len(basis.dimensions)))
        self.reserve_classes()

    def reserve_classes(self) -> None:
        """Add the store's new classes."""
        self.svm.reserve_classes(len(self.store.formulation.class_count))
        scores, frequencies, log_weights = np.zeros((3, len(self.svm.coefficients)))
        self.assign_atomically(
            coefficients=self.svm.padded_coefficients,
            class_scores=scores,
            class_frequencies=frequencies,
            log_class_weights=log_weights,
        )


@inner
def _locate_row(tracker: AdditiveTracker, columns: Int32Array, values: Floats, position: Floats) -> None:
    """Write the row's position, and then its features to `tracker.features`."""
    for dimension in range(len(position)):
        position[dimension] = 0.0
    warps = tracker.knots, tracker.knot_values, tracker.directions
    embed_row(columns, values, (tracker.columns, tracker.column_order), tracker.scaling, warps, position)
    compute_row_features(position, tracker.dimensions, tracker.ramps, tracker.features)


@inner
def _update_svm(tracker: AdditiveTracker, index: int, sign: float) -> None:
    """Add the sample at `index`, whose features are in `tracker.features`, or remove it if `sign` is -1."""
    weight = sign * tracker.weights[index]
    update_sample(
        tracker.inverse,
        tracker.coefficients,
        tracker.features,
        tracker.codes[index],
        weight,
        tracker.direction,
    )


@compiled
def follow_store(tracker: AdditiveTracker) -> bool:
    """Add the store's new samples and remove its evicted ones. If this returns False, solve from scratch."""
    samples, log = tracker.store.samples, tracker.store.window.arrival_log
    n_expected = tracker.n_held
    for entry in range(find_entry_index(log, float(tracker.n_arrivals)), log.size):
        if not is_live(log, entry):
            continue
        n_expected += 1
        arrival, slot, index = int(log.arrival_numbers[entry]), log.slots[entry], tracker.size
        if hash_to_unit_interval(arrival, SELECTION_SEED) >= tracker.selected_fraction:
            continue
        if index == len(tracker.weights):  # A new solve also discards the accumulated rounding errors.
            return False
        tracker.references[index, ARRIVAL], tracker.references[index, SLOT] = arrival, slot
        tracker.codes[index] = int(samples.target[slot])
        tracker.weights[index] = min(samples.weight[slot] / tracker.mean_weight, tracker.max_relative_weight)
        entries = slice(samples.start[slot], samples.start[slot] + samples.length[slot])
        _locate_row(tracker, samples.columns[entries], samples.values[entries], tracker.positions[index])
        _update_svm(tracker, index, 1.0)
        tracker.size += 1
    n_removals = 0
    for index in range(tracker.size):
        if n_expected - n_removals == samples.n_held:
            break
        slot = tracker.references[index, SLOT]
        is_kept = is_held(samples, slot) and samples.arrival[slot] == tracker.references[index, ARRIVAL]
        if tracker.weights[index] > 0.0 and not is_kept:
            n_removals += 1
            if n_removals > tracker.max_removals:
                return False
            compute_row_features(
                tracker.positions[index], tracker.dimensions, tracker.ramps, tracker.features
            )
            _update_svm(tracker, index, -1.0)
            tracker.weights[index] = 0.0
    tracker.n_arrivals, tracker.n_held = tracker.store.n_arrivals, samples.n_held
    return True


@compiled
def compute_class_priors(tracker: AdditiveTracker) -> None:
    """Store each class's frequency, and the logarithm of its weight in the other members."""
    formulation, n_held = tracker.store.formulation, tracker.store.samples.n_held
    for code in range(len(formulation.class_count)):
        tracker.class_frequencies[code] = frequency = max(formulation.class_count[code], 1) / max(n_held, 1)
        weight = formulation.class_weight[code] / (frequency if tracker.is_balanced else 1.0)
        tracker.log_class_weights[code] = math.log(weight) if weight > 0.0 else 0.0


@compiled
def compute_pair_values(tracker: AdditiveTracker, scores: Floats, out: Floats) -> None:
    """Convert class `scores` to each pair's decision value: about half its log odds, as for the hinge loss.

    A linear score can be negative, so asinh replaces the logarithm. It is linear for scores below about the
    smaller of the two class frequencies. Call `compute_class_priors` first.
    """
    frequencies, offsets = tracker.class_frequencies, tracker.log_class_weights
    for first in range(len(scores)):
        for second in range(first):
            scale = 1 / frequencies[first] + 1 / frequencies[second]
            log_odds = math.asinh(scale * scores[first]) - math.asinh(scale * scores[second])
            out[get_pair_index(first, second)] = (log_odds + offsets[first] - offsets[second]) / 2


@compiled
def predict_additive_rows(tracker: AdditiveTracker, rows: SparseRows, first_row: int, out: Matrix) -> None:
    """Write the decision values of the rows from `first_row` on to the rows of `out`."""
    scores = tracker.class_scores
    compute_class_priors(tracker)
    for index in range(len(out)):
        start, stop = rows.indptr[first_row + index], rows.indptr[first_row + index + 1]
        columns = rows.indices[0 if rows.is_uniform else start :]
        _locate_row(tracker, columns, rows.data[start:stop], tracker.position)
        for code in range(len(scores)):
            scores[code] = dot(tracker.coefficients[code], tracker.features, len(tracker.dimensions))
        compute_pair_values(tracker, scores, out[index])
