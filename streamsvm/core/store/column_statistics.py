"""Statistics of the held samples by column, and the estimates (scaling and gamma) derived from them.

`ColumnMoments` holds weighted sums, which can be updated as samples are added and removed. `ColumnStatistics`
derives each column's shift, scale and imputed value from them, and `estimate_gamma` the kernel's gamma.
"""

import math
from typing import Any

import numpy as np
import scipy
from numpy.typing import NDArray

from streamsvm.core.native.arrays import EMPTY_MATRIX
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Int32Array, Ints, Matrix, Record
from streamsvm.core.settings import GAMMA_QUANTILES, Settings
from streamsvm.core.store.samples import CATEGORY_SCALE, LEAVING, SampleStore
from streamsvm.core.store.scaling import Scaling

# The columns of `ColumnMoments.table`.
_N_MOMENTS = 10
(
    COUNT,  # The number of entries, including missing values.
    MISSING_WEIGHT,
    NONZERO_WEIGHT,
    FIRST_VALUE,
    SUM,  # SUM and SQUARE_SUM are weighted sums of the offsets from FIRST_VALUE.
    SQUARE_SUM,
    MINIMUM,
    MINIMUM_WEIGHT,  # The weight of the samples that have the MINIMUM.
    MAXIMUM,
    MAXIMUM_WEIGHT,
) = range(_N_MOMENTS)

# Limits on incremental updates of the moments.
_MIN_WEIGHT_FRACTION = 1e-6  # Of the removed sample's weight. A smaller remainder may be a rounding error.
_MAX_REMOVED_FRACTION = 0.01  # Of the total weight. Removing more would leave significant rounding errors.

# Guards against rounding errors and division by zero.
_MIN_DIVISOR = 1e-300
_MIN_DEVIATION = 1e-100  # A column with a smaller standard deviation gets a scale of 1.
_MIN_GAMMA_DIVISOR = 1e-200  # If the divisor that gives gamma is smaller, gamma is 1.
_MAX_NONZERO_FRACTION = 1 - 1e-12  # A larger fraction of non-zeros counts as 1.

# The choice of a column's origin. The fractions are of the weight of its non-missing values.
_MOSTLY_ZERO_FRACTION = 0.5  # With at most this fraction of non-zeros, the origin is 0.
_MOSTLY_MINIMUM_FRACTION = 0.4  # With more than this fraction at the smallest non-zero, that is the origin.
# If no centering is required, smaller fractions suffice, since even 10% of zeros speeds up the kernel.
_SPARSE_NONZERO_FRACTION = 0.9
_SPARSE_MINIMUM_FRACTION = 0.1
_SPARSE_MINIMUM_ENTRY_COUNT = 100  # The latter applies only to a column with more entries than this.

# A categorical feature is excluded if too large a fraction of its values occur only once.
_MIN_CATEGORY_SAMPLES = 20
_EXCLUDE_SINGLETON_FRACTION = 0.7
_KEEP_EXCLUDED_SINGLETON_FRACTION = 0.5  # The lower threshold for a feature that is already excluded.
# The number of categories, such as "none", that a numeric feature may have in most of its samples.
_MAX_PLACEHOLDER_CATEGORIES = 3

# Quantization of the estimates.
_GRID_STEPS_PER_DOUBLING = 8  # Of the logarithmic grid for scales and gamma.
_GRID_OFFSET = 3.1e-8  # Keeps round numbers off the rounding boundaries, where their last digit would decide.
_CENTER_STEPS_PER_DEVIATION = 16  # The resolution of a shift, if centering is required.
_FILL_STEPS_PER_DEVIATION = 32  # The resolution of an imputed value.

# The errors above which the current scaling is stale.
_MAX_CENTER_ERROR = 1.5  # Of a shift, in standard deviations, if standardized columns must be centered.
_MAX_SHIFT_ERROR = 8  # Of any other shift, in standard deviations.
_MAX_FILL_ERROR = 0.5  # Of an imputed value, in standard deviations.
_MAX_VARIANCE_DISTORTION = 0.3  # The fraction of the total scaled variance that may be wrong.
_MAX_DEVIATION_RATIO = 3.0  # The factor by which one column's scaled standard deviation may be wrong.
_MIN_SIGNIFICANT_VARIANCE = 0.25  # That factor applies only to columns with a larger scaled variance.

_QUANTILE_SAMPLE_COUNT = 200  # The maximum number of samples whose pairwise distances estimate gamma.


class ColumnMoments(Record):
    """Weighted sums by column, over the non-zero entries of the held samples."""

    table: Matrix  # Shape (n_columns, _N_MOMENTS), indexed by COUNT and the other constants.
    total_weight: float
    is_incremental: bool  # The sums are current, and are updated whenever a sample is added or removed.

    def __init__(self) -> None:
        super().__init__(table=EMPTY_MATRIX)

    def recompute_moments(self, samples: SampleStore, slots: Ints) -> None:
        """Recompute the sums from the samples in `slots`, and clear `is_incremental`."""
        self.is_incremental = False
        self.table = np.zeros((len(samples.parent_column), _N_MOMENTS))
        self.total_weight = 0.0
        _add_all_moments(self, samples, slots)


@compiled
def _add_all_moments(moments: ColumnMoments, samples: SampleStore, slots: Ints) -> None:
    """Add the samples in `slots` to `moments`."""
    for slot in slots:
        add_moments(moments, samples, slot)


@inner
def add_moments(moments: ColumnMoments, samples: SampleStore, slot: int) -> None:
    """Add the sample in `slot` to `moments`."""
    weight = samples.weight[slot]
    start = samples.start[slot]
    table = moments.table
    columns = samples.columns
    values = samples.values
    moments.total_weight += weight
    for entry in range(np.uint64(start), np.uint64(start + samples.length[slot])):
        column_moments = table[np.uint64(columns[entry])]
        value = values[entry]
        column_moments[COUNT] += 1.0
        if math.isnan(value):
            column_moments[MISSING_WEIGHT] += weight
            continue
        if column_moments[NONZERO_WEIGHT] == 0.0:
            # Sums are taken about the column's first value, so that a large mean causes no cancellation.
            column_moments[FIRST_VALUE] = column_moments[MINIMUM] = column_moments[MAXIMUM] = value
        offset = value - column_moments[FIRST_VALUE]
        column_moments[NONZERO_WEIGHT] += weight
        column_moments[SUM] += weight * offset
        column_moments[SQUARE_SUM] += weight * offset * offset
        if value <= column_moments[MINIMUM]:
            column_moments[MINIMUM_WEIGHT] = weight + (
                column_moments[MINIMUM_WEIGHT] if value == column_moments[MINIMUM] else 0.0
            )
            column_moments[MINIMUM] = value
        if value >= column_moments[MAXIMUM]:
            column_moments[MAXIMUM_WEIGHT] = weight + (
                column_moments[MAXIMUM_WEIGHT] if value == column_moments[MAXIMUM] else 0.0
            )
            column_moments[MAXIMUM] = value


@inner
def remove_moments(moments: ColumnMoments, samples: SampleStore, slot: int) -> None:
    """Subtract the sample in `slot` from `moments`.

    Clear `is_incremental` if the result needs a recomputation, as when a column's minimum or maximum is
    removed.
    """
    weight = samples.weight[slot]
    moments.is_incremental &= weight < _MAX_REMOVED_FRACTION * moments.total_weight
    moments.total_weight -= weight
    for entry in range(samples.start[slot], samples.start[slot] + samples.length[slot]):
        column_moments = moments.table[samples.columns[entry]]
        value = samples.values[entry]
        column_moments[COUNT] -= 1.0
        if column_moments[COUNT] == 0.0:
            for moment in range(_N_MOMENTS):
                column_moments[moment] = 0.0
        elif math.isnan(value):
            column_moments[MISSING_WEIGHT] -= weight
            moments.is_incremental &= column_moments[MISSING_WEIGHT] > _MIN_WEIGHT_FRACTION * weight
        else:
            offset = value - column_moments[FIRST_VALUE]
            column_moments[NONZERO_WEIGHT] -= weight
            column_moments[SUM] -= weight * offset
            column_moments[SQUARE_SUM] -= weight * offset * offset
            column_moments[MINIMUM_WEIGHT] -= weight * (value == column_moments[MINIMUM])
            column_moments[MAXIMUM_WEIGHT] -= weight * (value == column_moments[MAXIMUM])
            moments.is_incremental &= (
                min(column_moments[MINIMUM_WEIGHT], column_moments[MAXIMUM_WEIGHT])
                > _MIN_WEIGHT_FRACTION * weight
            )


@compiled
def mark_missing_in_leaving_samples(
    samples: SampleStore, slots: Int32Array, has_missing: NDArray[np.bool_]
) -> None:
    """Set `has_missing` for each column in which a LEAVING sample among `slots` has a missing value."""
    for slot in slots:
        if samples.state[slot] == LEAVING:
            for entry in range(samples.start[slot], samples.start[slot] + samples.length[slot]):
                has_missing[samples.columns[entry]] |= math.isnan(samples.values[entry])


def round_to_log_grid(values: Any) -> Any:
    """Return `values` rounded to a logarithmic grid, which changes them by at most 5%. Zero stays zero."""
    with np.errstate(divide="ignore"):
        return 2.0 ** (np.round(_GRID_STEPS_PER_DOUBLING * np.log2(values)) / _GRID_STEPS_PER_DOUBLING)


def _round_to_precision(values: Floats, precision: Floats) -> Floats:
    """Round `values` to multiples of the power of two just above `precision`, except where that is 0."""
    step = np.ldexp(1.0, np.frexp(precision * (1 + _GRID_OFFSET))[1])
    return np.where(precision > 0, np.round(values / step + _GRID_OFFSET) * step, values) + 0.0


class ColumnStatistics:
    """The mean and variance of each column, and the scaling that they imply.

    Parameters
    ----------
    samples
        The sample store.
    moments
        The current moments of its held samples.
    may_shift
        Whether columns may be shifted. If False, every shift is 0.
    must_center
        Whether the model depends on the origin. If so, columns are shifted to their mean unless they are
        mostly zero or binary. Otherwise the shift is chosen to keep the scaled values sparse.
    from_scratch
        If True, the result depends only on the held samples, and not on the current estimates.

    Attributes
    ----------
    entry_counts : shape (n_columns,)
        The number of non-zero or missing values.
    has_missing : shape (n_columns,)
        Whether the column has a missing value.
    mean, variance : shape (n_columns,)
        The weighted mean and variance of the raw values, with missing values imputed by the mean.
    estimated_scaling
        The `Scaling` for these statistics, before quantization.
    """

    def __init__(
        self,
        samples: SampleStore,
        moments: ColumnMoments,
        may_shift: bool,
        must_center: bool,
        from_scratch: bool,
    ) -> None:
        total_weight = moments.total_weight
        table = moments.table.T
        self.must_center = must_center
        self.samples = samples
        self.entry_counts = table[COUNT].copy()
        self.has_missing = table[MISSING_WEIGHT] > 0
        nonzero_weight = table[NONZERO_WEIGHT]
        minimum = table[MINIMUM]
        maximum = table[MAXIMUM]
        observed_weight = np.maximum(
            np.maximum(total_weight - table[MISSING_WEIGHT], nonzero_weight), _MIN_DIVISOR
        )
        mean_offset = table[SUM] / np.maximum(nonzero_weight, _MIN_DIVISOR)
        nonzero_mean = table[FIRST_VALUE] + mean_offset
        nonzero_fraction = nonzero_weight / observed_weight
        nonzero_fraction[nonzero_fraction > _MAX_NONZERO_FRACTION] = 1.0
        mean = nonzero_fraction * nonzero_mean
        # The variance within the non-zeros, plus that between the zeros and the non-zeros.
        within_variance = np.maximum(table[SQUARE_SUM] - mean_offset * table[SUM], 0.0) / observed_weight
        variance = within_variance + nonzero_fraction * (1 - nonzero_fraction) * nonzero_mean**2
        self.mean = mean
        self.variance = variance * observed_weight / max(total_weight, _MIN_DIVISOR)

        # A column that mostly has one value keeps that value as its origin, and so stays sparse.
        is_zero_origin = (nonzero_fraction <= _MOSTLY_ZERO_FRACTION) | ((minimum == 1) & (maximum == 1))
        is_mostly_minimum = table[MINIMUM_WEIGHT] > _MOSTLY_MINIMUM_FRACTION * observed_weight
        is_minimum_origin = ~is_zero_origin & is_mostly_minimum & (minimum < maximum)
        has_modal_origin = is_zero_origin | is_minimum_origin
        origin = np.where(is_zero_origin, 0.0, np.where(is_minimum_origin, minimum, mean))
        is_often_minimum = table[MINIMUM_WEIGHT] > _SPARSE_MINIMUM_FRACTION * observed_weight
        sparse_origin = np.where(
            is_often_minimum & (self.entry_counts > _SPARSE_MINIMUM_ENTRY_COUNT), minimum, mean
        )
        sparse_origin = np.where(nonzero_fraction <= _SPARSE_NONZERO_FRACTION, 0.0, sparse_origin)
        sparse_origin = np.where(has_modal_origin, origin, sparse_origin)
        shift = (np.where(is_zero_origin, 0.0, mean) if must_center else sparse_origin) * may_shift
        is_category = samples.parent_column >= 0
        is_excluded = self._find_excluded_features(from_scratch)
        scale = np.ones_like(mean)
        if samples.standardize:
            # With a modal origin, the deviation is at least half the RMS distance of the other values from
            # it. Otherwise a rare value would be scaled to a very large one.
            other_fraction = np.where(
                is_zero_origin, nonzero_fraction, 1 - table[MINIMUM_WEIGHT] / observed_weight
            )
            rms_distance = np.sqrt(
                (variance + (mean - origin) ** 2) / np.maximum(other_fraction, _MIN_DIVISOR)
            )
            deviation = np.maximum(np.sqrt(variance), np.where(has_modal_origin, rms_distance / 2, 0.0))
            deviation = np.where(deviation > 0, deviation, np.abs(mean) / 2)
            scale = np.where(
                is_category, CATEGORY_SCALE, 1 / np.where(deviation > _MIN_DEVIATION, deviation, 1.0)
            )
        scale[is_category] *= 1 - is_excluded[samples.parent_column[is_category]]
        if is_category.any():
            scale[self._find_numeric_category_codes(nonzero_weight)] = 0.0
        self.estimated_scaling = Scaling(shift, scale, mean, is_excluded)

    def _find_excluded_features(self, from_scratch: bool) -> Floats:
        """Return 1 for each feature whose categories mostly occur only once, such as an id; else 0."""
        parent_column = self.samples.parent_column
        is_category = self.samples.parent_column >= 0
        if not is_category.any():
            return np.zeros(len(parent_column))
        counts = self.entry_counts[is_category]
        value_counts = np.bincount(parent_column[is_category], counts, len(parent_column))
        singleton_counts = np.bincount(parent_column[is_category], counts == 1, len(parent_column))
        threshold = np.where(
            (self.samples.is_excluded != 0) & (not from_scratch),
            _KEEP_EXCLUDED_SINGLETON_FRACTION,
            _EXCLUDE_SINGLETON_FRACTION,
        )
        return (
            (value_counts >= _MIN_CATEGORY_SAMPLES) & (singleton_counts > threshold * value_counts)
        ).astype(float)

    def _find_numeric_category_codes(self, nonzero_weight: Floats) -> NDArray[np.bool_]:
        """Return a mask of the numeric columns whose feature is mostly categorical.

        Their values are category codes that happen to consist of digits, so they have no numeric meaning.
        """
        parent_column = self.samples.parent_column
        categories = np.flatnonzero((parent_column >= 0) & (self.entry_counts > 0))
        n_categories = np.bincount(parent_column[categories], minlength=len(parent_column))
        category_weight = np.bincount(
            parent_column[categories], nonzero_weight[categories], len(parent_column)
        )
        return np.asarray(
            (n_categories > _MAX_PLACEHOLDER_CATEGORIES)
            & (nonzero_weight > 0)
            & (category_weight > nonzero_weight)
        )

    def quantize_scaling(self) -> Scaling:
        """Return `estimated_scaling`, rounded so that adding or removing one sample seldom changes it."""
        shift, scale, fill, is_excluded = self.estimated_scaling
        deviation = np.sqrt(self.variance)
        shift_precision = deviation / _CENTER_STEPS_PER_DEVIATION if self.must_center else deviation
        rounded_shift = _round_to_precision(shift, shift_precision)
        return Scaling(
            shift=np.where(shift == self.mean, rounded_shift, shift + 0.0),
            scale=round_to_log_grid(scale),
            fill=_round_to_precision(fill, deviation / _FILL_STEPS_PER_DEVIATION),
            is_excluded=is_excluded,
        )

    def compute_total_variance(self, scale: Floats) -> float:
        """Return the sum of the columns' variances after multiplying each column by its `scale`."""
        return float(self.variance @ scale**2)

    def is_scaling_stale(self) -> bool:
        """Return whether the current scaling is far from the estimated one.

        The tolerances are wide, because a new scaling requires solving again.
        """
        samples = self.samples
        estimated = self.estimated_scaling
        is_used = (self.entry_counts > 0) | (samples.shift != 0)
        deviation = np.sqrt(self.variance)
        max_shift_error = _MAX_CENTER_ERROR if self.must_center and samples.standardize else _MAX_SHIFT_ERROR
        shift_error = np.abs(samples.shift - estimated.shift)
        is_accurate = shift_error <= deviation * max_shift_error
        # With standardization, an error of up to 1 in scaled units is accepted too.
        is_accurate |= shift_error * estimated.scale <= samples.standardize
        is_accurate &= ~self.has_missing | (
            np.abs(samples.fill - estimated.fill) <= _MAX_FILL_ERROR * deviation
        )
        has_stale_column = (is_used & (~is_accurate | (self.entry_counts == 0))).any()
        if has_stale_column or (samples.is_excluded != estimated.is_excluded).any():
            return True
        current_variance = self.variance * samples.scale**2
        target_variance = self.variance * estimated.scale**2
        larger_variance = np.maximum(current_variance, target_variance)
        is_misscaled = (larger_variance > _MIN_SIGNIFICANT_VARIANCE) & (
            larger_variance > _MAX_DEVIATION_RATIO**2 * np.minimum(current_variance, target_variance)
        )
        distortion = np.abs(current_variance - target_variance).sum()
        return bool(is_misscaled.any() or distortion > _MAX_VARIANCE_DISTORTION * target_variance.sum())


def _compute_distance_quantile(
    statistics: ColumnStatistics, scale: Floats, quantile: float, metric: str
) -> float:
    """Return a quantile of the non-zero pairwise distances in an evenly spaced subsample, or 0 if none."""
    samples = statistics.samples
    slots = samples.sort_by_arrival(samples.list_slots())
    rows = samples.get_raw_rows(slots[:: -(-len(slots) // _QUANTILE_SAMPLE_COUNT) or 1])
    used_columns, column_indices = np.unique(rows.indices, return_inverse=True)
    points = np.zeros((rows.n_rows, len(used_columns)))
    values = np.where(np.isnan(rows.data), statistics.mean[rows.indices], rows.data)
    points[np.repeat(np.arange(rows.n_rows), np.diff(rows.indptr)), column_indices] = values
    distances = (
        scipy.spatial.distance.pdist(points * scale[used_columns], metric) if points.size else np.zeros(0)
    )
    return float(np.quantile(distances[distances > 0], quantile)) if distances.any() else 0.0


def estimate_gamma(settings: Settings, statistics: ColumnStatistics, scale: Floats) -> float:
    """Return the kernel's gamma for the held samples.

    Parameters
    ----------
    settings
        Its `gamma` is a number, which is returned as it is, or the name of an estimation rule.
    statistics
        The statistics of the held samples.
    scale : shape (n_columns,)
        The scale of each column, for which gamma is estimated.

    Returns
    -------
    float
        For a rule, `gamma_factor` divided by the total variance ("scale"), the number of used columns
        ("auto") or a quantile of the pairwise distances. It is 1 if that divisor is about 0, or if the kernel
        has no gamma.
    """
    if not isinstance(settings.gamma, str):
        return settings.gamma
    if not settings.has_estimated_gamma:
        return 1.0
    if settings.gamma == "scale":
        divisor = statistics.compute_total_variance(scale)
    elif settings.gamma == "auto":
        divisor = float(np.count_nonzero((statistics.entry_counts > 0) & (scale > 0)))
    else:
        metric = "cityblock" if settings.kernel == "laplacian" else "sqeuclidean"
        divisor = _compute_distance_quantile(statistics, scale, GAMMA_QUANTILES[settings.gamma], metric)
    return settings.gamma_factor / divisor if divisor > _MIN_GAMMA_DIVISOR else 1.0
