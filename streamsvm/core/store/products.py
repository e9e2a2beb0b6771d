"""Products of the scaled samples with vectors, computed directly from the raw entries.

A scaled sample is z = (x - center) · scale - offset. The center is the shift of a column that every sample
has, and subtracting it first avoids cancellation. Any other shift is part of the offset, so that absent
entries need no work.
"""

from typing import Any

import numpy as np

from streamsvm.core.native.arrays import PADDING, prefetch_span, resize_array
from streamsvm.core.native.jit import compiled, inlined
from streamsvm.core.native.record import Floats, Index, Int32Array, Ints, Matrix, Record
from streamsvm.core.native.simd import LANES, full, get_lane_indices, load, prefetch, reduce_sum, store, where
from streamsvm.core.store.samples import SampleStore

_PREFETCH_DISTANCE = 8  # How many samples ahead of the current one are prefetched.


class SampleOperator(Record):
    """The scaled samples of a store, as a linear operator.

    It is valid until a sample is admitted or the scaling changes.

    Parameters
    ----------
    samples
        The sample store.

    Attributes
    ----------
    offset : shape (n_columns,)
        The part of the shift that is subtracted after scaling, in scaled units.
    used_columns : shape (n_used_columns,)
        The columns in which some z may be non-zero.
    """

    samples: SampleStore
    center: Floats  # By column, with padding.
    fill: Floats
    is_raw: bool  # No column has a center, and no value is missing.
    n_contiguous_columns: int  # The number of columns in use, if they are 0, 1, 2 and so on; else -1.

    def __init__(self, samples: SampleStore) -> None:
        n_stored = samples.extent - 1 - samples.n_free
        center = np.where(samples.use_counts == n_stored, samples.shift, 0.0)
        stored = np.flatnonzero(samples.use_counts)
        super().__init__(
            samples=samples,
            center=_pad_array(center),
            fill=_pad_array(samples.fill),
            is_raw=not (samples.n_missing or center.any()),
            n_contiguous_columns=len(stored) if len(stored) and stored[-1] == len(stored) - 1 else -1,
        )
        self.offset: Floats = (samples.shift - center) * samples.scale
        self.used_columns: Ints = np.flatnonzero((samples.use_counts > 0) | (self.offset != 0))

    def multiply_vector(self, slots: Int32Array, weights: Floats) -> Floats:
        """Return z · `weights` for each sample in `slots`. `weights` has one entry per column."""
        out = np.empty(len(slots))
        _multiply_samples(
            self, slots, _pad_array(weights * self.samples.scale), -float(self.offset @ weights), False, out
        )
        return out

    def compute_norm_bounds(self, slots: Int32Array, factors: Floats) -> Floats:
        """Return, for each sample in `slots`, an upper bound on ‖z‖ with each column times its factor."""
        out = np.empty(len(slots))
        _multiply_samples(self, slots, _pad_array(factors * self.samples.scale), 0.0, True, out)
        return np.asarray(np.sqrt(out) + np.linalg.norm(self.offset * factors))

    def compute_weighted_sum(self, slots: Int32Array, factors: Floats) -> Floats:
        """Return Σ factors[k] · z[slots[k]] by column, followed by Σ factors[k].

        The summation is compensated, so it stays accurate when millions of terms cancel.
        """
        size = len(self.offset)
        sums, errors = np.zeros((2, size + 1 + PADDING))
        _accumulate_samples(self, slots, factors, sums, errors)
        sums[size] = sums[-1]
        errors[size] = errors[-1]
        result: Floats = (sums + errors)[: size + 1]
        result[:size] = result[:size] * self.samples.scale - result[size] * self.offset
        return result

    def gather_matrix(self, slots: Int32Array, factors: Floats) -> Matrix:
        """Return the matrix whose row k is `factors[k]` times (z[slots[k]] in the `used_columns`, 1)."""
        output_indices = np.zeros(len(self.offset), dtype=np.int64)
        output_indices[self.used_columns] = np.arange(len(self.used_columns))
        out = np.empty((len(slots), len(self.used_columns) + 1))
        _gather_samples(
            self, slots, factors, output_indices, np.append(-self.offset[self.used_columns], 1.0), out
        )
        return out


def _pad_array(values: Floats) -> Floats:
    """Return a copy of `values` followed by PADDING zeros."""
    return resize_array(values, len(values) + PADDING)


@inlined
def _has_contiguous_columns(operator: SampleOperator, start: int, length: int) -> bool:
    """Return whether the entries from `start` have the columns 0, 1, 2 and so on.

    The `length` alone often decides that, which avoids reading the columns.
    """
    return length == operator.n_contiguous_columns or (
        length > 0 and operator.samples.columns[start + length - 1] == length - 1
    )


@inlined
def _center_value(operator: SampleOperator, column: Index, value: float) -> float:
    """Return `value` minus the center of `column`, after imputing it if it is missing."""
    if operator.is_raw:
        return value
    return float((value if value == value else operator.fill[column]) - operator.center[column])


@inlined
def _load_centered_vector(
    operator: SampleOperator, values: Floats, start: int, length: int, column: int
) -> Any:
    """Return a vector of centered values from `column` on, of a sample with contiguous columns.

    Its `length` entries begin at `start`. Lanes beyond its end are 0.
    """
    raw = load(values, start + column)
    centered = where(raw == raw, raw, load(operator.fill, column)) - load(operator.center, column)
    return where(get_lane_indices() < length - column, centered, 0.0)


@inlined
def _prefetch_samples(operator: SampleOperator, slots: Int32Array, index: int) -> None:
    """Prefetch the entries of a sample after `slots[index]`, and the location of one twice as far ahead."""
    samples = operator.samples
    far_slot = slots[min(index + 2 * _PREFETCH_DISTANCE, len(slots) - 1)]
    prefetch(samples.start, far_slot)
    prefetch(samples.length, far_slot)
    near_slot = np.uint64(slots[min(index + _PREFETCH_DISTANCE, len(slots) - 1)])
    prefetch_span(
        samples.values, samples.start[near_slot], samples.start[near_slot] + samples.length[near_slot]
    )


@compiled
def _multiply_samples(
    operator: SampleOperator,
    slots: Int32Array,
    factors: Floats,
    constant: float,
    square_terms: bool,
    out: Floats,
) -> None:
    """Set `out` to `constant` plus each sample's sum of centered values times `factors`, or their squares."""
    samples = operator.samples
    columns = samples.columns
    values = samples.values
    for index in range(len(slots)):
        _prefetch_samples(operator, slots, index)
        start = samples.start[np.uint64(slots[index])]
        length = samples.length[np.uint64(slots[index])]
        if _has_contiguous_columns(operator, start, length):
            sums = full(0.0)
            for first_column in range(0, length, LANES):
                terms = _load_centered_vector(operator, values, start, length, first_column) * load(
                    factors, first_column
                )
                sums += terms * terms if square_terms else terms
            out[index] = reduce_sum(sums) + constant
            continue
        result = constant
        for entry in range(np.uint64(start), np.uint64(start + length)):
            column = np.uint64(columns[entry])
            term = _center_value(operator, column, values[entry]) * factors[column]
            result += term * term if square_terms else term
        out[index] = result


@inlined
def _compute_two_sum(left: Any, right: Any) -> tuple[Any, Any]:
    """Return the rounded sum and its rounding error (Knuth's TwoSum)."""
    rounded = left + right
    rounded_right = rounded - left
    return rounded, (left - (rounded - rounded_right)) + (right - rounded_right)


@compiled
def _accumulate_samples(
    operator: SampleOperator, slots: Int32Array, factors: Floats, sums: Floats, errors: Floats
) -> None:
    """Add each centered sample times its factor to `sums`, and the rounding errors to `errors`.

    The last entry of each array is that of the sum of the factors.
    """
    samples = operator.samples
    columns = samples.columns
    values = samples.values
    factor_sum = factor_sum_error = 0.0
    for index in range(len(slots)):
        _prefetch_samples(operator, slots, index)
        factor = factors[index]
        if factor == 0.0:
            continue
        factor_sum, error = _compute_two_sum(factor_sum, factor)
        factor_sum_error += error
        start = samples.start[np.uint64(slots[index])]
        length = samples.length[np.uint64(slots[index])]
        if _has_contiguous_columns(operator, start, length):
            for first_column in range(0, length, LANES):
                terms = _load_centered_vector(operator, values, start, length, first_column) * factor
                rounded, vector_errors = _compute_two_sum(load(sums, first_column), terms)
                store(sums, first_column, rounded)
                store(errors, first_column, load(errors, first_column) + vector_errors)
            continue
        for entry in range(np.uint64(start), np.uint64(start + length)):
            column = np.uint64(columns[entry])
            sums[column], error = _compute_two_sum(
                sums[column], _center_value(operator, column, values[entry]) * factor
            )
            errors[column] += error
    sums[-1] = factor_sum
    errors[-1] = factor_sum_error


@compiled
def _gather_samples(
    operator: SampleOperator,
    slots: Int32Array,
    factors: Floats,
    output_indices: Ints,
    scaled_zeros: Floats,
    out: Matrix,
) -> None:
    """Fill `out` for `gather_matrix`. `scaled_zeros` is the row of an all-zero sample with a factor of 1."""
    samples = operator.samples
    columns = samples.columns
    values = samples.values
    scale = samples.scale
    for index in range(len(slots)):
        _prefetch_samples(operator, slots, index)
        row = out[index]
        factor = factors[index]
        for position in range(len(row)):
            row[position] = scaled_zeros[position] * factor
        start = samples.start[slots[index]]
        # The dense case, in a loop that vectorizes.
        if samples.length[slots[index]] == operator.n_contiguous_columns == len(row) - 1:
            sample_values = values[start:]
            for contiguous_column in range(np.uint64(operator.n_contiguous_columns)):
                row[contiguous_column] += (
                    _center_value(operator, contiguous_column, sample_values[contiguous_column])
                    * scale[contiguous_column]
                    * factor
                )
            continue
        for entry in range(np.uint64(start), np.uint64(start + samples.length[slots[index]])):
            column = np.uint64(columns[entry])
            row[np.uint64(output_indices[column])] += (
                _center_value(operator, column, values[entry]) * scale[column] * factor
            )
