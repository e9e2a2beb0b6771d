"""Random minibatches of an engine's samples, for metric learning.

Most minibatches consist of the neighborhoods of a few anchors. A uniform sample of the same size would be
sparser than the window, and would not resolve equally fine structure.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import (
    UNDERSAMPLING_EXEMPT_FRACTION,
    EngineView,
    Floats,
    IntMatrix,
    Ints,
    Matrix,
    NeighborSearch,
    Scaling,
    Settings,
    SparseRows,
    add_sparse_products,
    select_neighbors,
)
from streamsvm.models.auto.config import EnsembleConfig, MinibatchConfig
from streamsvm.preprocessing.transforms import MonotoneTransform, find_varying_columns

Float32Array = NDArray[np.float32]

# An unwarped column is multiplied as a dense one if it has a shift, or values in this fraction of the rows.
_MIN_DENSE_FREQUENCY = 1 / 8
# In standard deviations. The squares of larger values would round away the other samples' distances.
_MAX_STANDARDIZED_VALUE = 1e4


def _center_and_clip_targets(targets: Floats, config: EnsembleConfig) -> Floats:
    """Return the signed deviations of `targets` from their median, with outliers clipped."""
    deviations = targets - np.median(targets)
    magnitudes = np.sort(np.abs(deviations))
    n_outliers = min(
        max(
            config.target_scale.min_outlier_count,
            int(config.target_scale.max_outlier_fraction * len(magnitudes)),
        ),
        len(magnitudes) // 2,
    )
    quantile_limit = config.target_scale.quantile_clip_factor * np.quantile(
        magnitudes, config.target_scale.clip_quantile
    )
    limit = max(quantile_limit, config.target_scale.inlier_clip_factor * magnitudes[-1 - n_outliers])
    if not limit:
        return np.asarray(deviations)
    # Even when clipped, a gross error would distort its neighbors' predictions, so it counts as the median.
    is_gross_error = np.abs(deviations) > config.target_scale.gross_error_factor * limit
    return np.where(is_gross_error, 0.0, deviations.clip(-limit, limit))


def compute_target_scale(targets: Floats, config: EnsembleConfig) -> float:
    """Return the clipped mean absolute deviation of `targets` from their median, or 1 if that is 0."""
    scale = np.abs(_center_and_clip_targets(targets, config)).mean() if len(targets) else 0.0
    return float(np.clip(scale, 1e-90, 1e90)) if scale else 1.0


def standardize_targets(targets: Floats, config: EnsembleConfig) -> Floats:
    """Return the clipped deviations of `targets` from their median, in units of the target scale."""
    return _center_and_clip_targets(targets, config) / compute_target_scale(targets, config)


def compute_inclusion_probabilities(weights: Floats, count: int) -> Floats:
    """Return each sample's probability of being among `count`: proportional to `weights`, but at most 1."""
    descending = np.sort(weights)[::-1]
    remaining = np.cumsum(descending[::-1])[::-1][:count]
    factors = (count - np.arange(len(remaining))) / remaining
    feasible_indices = np.flatnonzero(factors * descending[:count] <= 1)
    return (
        np.minimum(factors[feasible_indices[0]] * weights, 1.0)
        if count < len(weights)
        else np.ones(len(weights))
    )


def _compute_undersampling_correction(arrivals: Ints, codes: Ints) -> Floats:
    """Return sample weight factors that make the undersampled majority class uniform over time.

    Its newest samples are exempt from undersampling, so they would otherwise be overrepresented.
    """
    majority_indices = np.flatnonzero(codes == np.bincount(codes).argmax())
    times = arrivals[majority_indices]
    is_new = times > arrivals[-1] - UNDERSAMPLING_EXEMPT_FRACTION * len(arrivals)
    factors = np.ones(len(codes))
    if np.count_nonzero(~is_new) > 1:
        factors[majority_indices[is_new]] = 1 / np.diff(times[~is_new]).mean()
    return factors


class FeatureMapping(NamedTuple):
    """The map from a sample's columns to the space in which a metric learner measures distances."""

    warped_columns: Ints  # The columns to which `transform` applies.
    transform: MonotoneTransform
    unwarped_columns: Ints  # The columns to which only `scaling` applies.
    scaling: Scaling


class UnwarpedValues:
    """The scaled values of the CSR `matrix`, whose columns are `columns`, for their Gram matrices."""

    def __init__(self, matrix: Any, scaling: Scaling, columns: Ints, minibatch_size: int) -> None:
        shift, scale, limit = scaling.shift[columns], scaling.scale[columns], _MAX_STANDARDIZED_VALUE
        counts = np.bincount(matrix.indices, minlength=len(columns))
        is_dense = (shift != 0) | (counts > _MIN_DENSE_FREQUENCY * matrix.shape[0])
        dense = ((matrix[:, is_dense].toarray() - shift[is_dense]) * scale[is_dense]).clip(-limit, limit)
        self._dense = dense - np.median(dense[:minibatch_size], axis=0)  # Centered, it loses less precision.
        sparse = matrix[:, ~is_dense]
        sparse.sort_indices()
        values = (sparse.data * scale[~is_dense][sparse.indices]).clip(-limit, limit)
        self._sparse = SparseRows(sparse.indptr, sparse.indices, values)
        self._heads = np.full(sparse.shape[1], -1)
        self._links = np.empty((np.sort(np.diff(sparse.indptr))[-minibatch_size:].sum(), 3))

    def compute_products(self, rows: Ints) -> Matrix:
        """Return the Gram matrix of `rows`."""
        dense = self._dense[rows]
        products: Matrix = dense @ dense.T
        if len(self._links):
            add_sparse_products(self._sparse, rows, self._heads, self._links, products)
        return products


class SamplePool(NamedTuple):
    """The samples from which minibatches are drawn.

    Attributes
    ----------
    segments, fractions : shape (n_samples, n_warped_columns)
        The segment that contains each value, and the value's relative position in it.
    unwarped_values
        The other columns, or None if they are all constant.
    targets, weights : shape (n_samples,)
        The standardized targets or the classes, and the sample weights.
    is_classification
        Whether `targets` are classes.
    target_scale
        The factor that converts standardized targets to their original unit.
    effective_sample_size, total_weight
        (Σw)² / Σw² and Σw, over all held samples.
    config
        The tuning values.
    """

    segments: IntMatrix
    fractions: Matrix
    unwarped_values: UnwarpedValues | None
    targets: Floats
    weights: Floats
    is_classification: bool
    target_scale: float
    effective_sample_size: float
    total_weight: float
    config: MinibatchConfig

    @property
    def minibatch_size(self) -> int:
        """The number of samples in each minibatch."""
        return min(self.config.size, len(self.targets))

    def iter_minibatches(
        self, count: int, seed: int, embed_samples: Callable[[], Float32Array]
    ) -> Iterator[Ints]:
        """Yield the rows of `count` minibatches, which are neighbors among the points of `embed_samples`.

        For a classifier, every second minibatch is drawn uniformly instead.
        """
        config, n_samples, rng = self.config, len(self.targets), np.random.default_rng(seed)
        if n_samples <= config.size:
            yield from [np.arange(n_samples)] * count
            return
        n_candidates = config.n_anchor_candidates if self.is_classification else config.n_anchors
        search = NeighborSearch(embed_samples(), n_candidates)
        for index, candidates in enumerate(rng.integers(n_samples, size=(count, n_candidates))):
            if self.is_classification and index % 2:
                yield rng.choice(n_samples, config.size, replace=False)
            else:
                rows = np.empty(config.size, dtype=np.int64)
                select_neighbors(
                    search, candidates, config.n_anchors, self.targets, config.n_boundary_neighbors, rows
                )
                yield rows

    def compute_unwarped_products(self, rows: Ints, out: Float32Array) -> None:
        """Write the Gram matrix of `rows` over the unwarped columns to `out`, unless there are none."""
        if self.unwarped_values is not None:
            out[:, : len(rows)] = self.unwarped_values.compute_products(rows)


class MinibatchSampler:
    """A weighted sampler of an engine's samples, which is valid until the engine changes.

    Its draws depend on the samples and their order of arrival, and not on their slots.

    Parameters
    ----------
    solution
        The view of the engine.
    settings
        The settings of the model to be tuned, which determine the sample weights.
    config
        The tuning values.
    """

    def __init__(self, solution: EngineView, settings: Settings, config: EnsembleConfig) -> None:
        self._solution = solution
        self._config = config
        self._is_classifier = settings.is_classifier
        self.arrivals, self._targets, weights = solution.get_held_metadata()
        self.target_scale = 1.0
        if settings.is_classifier:
            codes = self._targets.astype(np.int64)
            total = weights.sum()
            if settings.undersamples_majority:
                weights = weights * _compute_undersampling_correction(self.arrivals, codes)
            class_totals = np.bincount(codes, weights)[codes]
            factors = total / (len(np.unique(codes)) * class_totals) if settings.balanced else 1.0
            weights = weights * factors * solution.class_weights[codes]
            self._targets = solution.class_ranks[codes].astype(float)
        else:
            self.target_scale = compute_target_scale(self._targets, self._config)
            self._targets = standardize_targets(self._targets, self._config)
        self._weights = np.maximum(weights / (weights.max() or 1.0), 1e-12)
        self.effective_sample_size = float(self._weights.sum() ** 2 / (self._weights**2).sum())
        self.total_weight = float(weights.sum()) or 1.0

    def draw_indices(self, size: int) -> Ints:
        """Return the indices in `arrivals` of a weighted random sample of up to `size` samples."""
        return _draw_pareto_sample(
            compute_inclusion_probabilities(self._weights, size), size, np.random.default_rng(0)
        )

    def get_rows(self, indices: Ints, fill: Floats) -> Any:
        """Return the samples `indices` as a CSR matrix, with missing values imputed from `fill`."""
        matrix = self._solution.get_held_rows(self.arrivals[indices].tolist()).to_imputed_csr(fill)
        matrix.eliminate_zeros()
        return matrix

    def get_targets(self, indices: Ints) -> Matrix:
        """Return the standardized targets, or the one-hot classes, of the samples `indices`."""
        targets = self._targets[indices, None]
        return (targets == np.unique(targets)).astype(float) if self._is_classifier else targets

    def draw_pool(self, seed: int, mapping: FeatureMapping) -> SamplePool:
        """Return a weighted random sample of the held samples, in random order."""
        config, rng = self._config.minibatches, np.random.default_rng(seed)
        size = min(max(round(self.effective_sample_size), config.size), config.max_pool_size)
        probabilities = compute_inclusion_probabilities(self._weights, size)
        indices = _draw_pareto_sample(probabilities, size, rng)
        order = rng.permutation(len(indices))  # It breaks ties between equal points.
        matrix, indices = self.get_rows(indices, mapping.scaling.fill)[order], indices[order]
        unwarped_values = None
        if (
            len(columns := mapping.unwarped_columns)
            and find_varying_columns(values := matrix[:, columns]).any()
        ):
            unwarped_values = UnwarpedValues(values, mapping.scaling, columns, config.size)
        return SamplePool(
            *mapping.transform.locate_segments(matrix[:, mapping.warped_columns].toarray()),
            unwarped_values,
            self._targets[indices],
            self._weights[indices] / probabilities[indices],
            self._is_classifier,
            self.target_scale,
            self.effective_sample_size,
            self.total_weight,
            config,
        )


def _draw_pareto_sample(probabilities: Floats, size: int, rng: np.random.Generator) -> Ints:
    """Return `size` sorted indices, each included with about its entry of `probabilities`.

    This is Pareto sampling (Rosén, 1997).
    """
    if size >= len(probabilities):
        return np.arange(len(probabilities))
    uniform = rng.random(len(probabilities))
    priorities = uniform * (1 - probabilities) / ((1 - uniform) * probabilities)
    return np.sort(np.argpartition(priorities, size)[:size])
