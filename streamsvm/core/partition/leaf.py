"""The exact SVM of one leaf: its fit from a warm start, its decision values and its certificate.

A classifier has a binary problem for each pair of the leaf's classes. Its multipliers and kernel products
have a row for each sample and a column for each opposing class, with the sign that favors the sample's class.
A regressor has one column.
"""

import copy
import hashlib
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy

from streamsvm.core.certificate import Certificate, combine_certificates
from streamsvm.core.kernel.kernels import RBF, Kernel
from streamsvm.core.kernel.points import Points
from streamsvm.core.kernel.tiles import TileExecutor, call_with_tiles
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, IntMatrix, Ints, Matrix
from streamsvm.core.native.simd import LANES, WIDE_LANES, exp_nonpositive, full, load, reduce_sum, store
from streamsvm.core.partition.rows import ARRIVAL, ROW_HASH, LeafKernel
from streamsvm.core.partition.solver import solve_problem
from streamsvm.core.partition.workspace import LeafWorkspace, get_workspace, set_multiplier
from streamsvm.core.update.driver import IllConditionedError
from streamsvm.core.voting import get_pair_index

_TOLERANCE_FRACTION = 0.1  # Of `tol`. The rest covers the rounding errors that the products accumulate.
MAX_LEAF_DECISION_VALUE = 1.5  # One tree's confidence must not outweigh the other trees.
_MIN_TILED_QUERIES = 32
_MAX_TILED_SQUARED_NORM = 1e3  # Of a support vector. A query that is much longer has the kernel value 0.
_UNIT_RBF_KERNEL = Kernel(kind=RBF, gamma=1.0)

# The arrays of a leaf for compiled code: labels, regression targets, bounds, multipliers and products.
_LeafArrays = tuple[Ints, Floats, Floats, Matrix, Matrix]


class LeafSamples(NamedTuple):
    """The samples of a leaf, in order of arrival.

    Attributes
    ----------
    arrivals, weights : shape (n_samples,)
        The arrival numbers, and the factors on C.
    targets : shape (n_samples,)
        The regression targets. For a classifier, the index of each sample's class in `classes`.
    classes : shape (n_classes,), or None for a regressor
        The class codes in order of first appearance, which does not depend on how they are numbered.
    rows_hash
        A hash of the samples' features.
    """

    arrivals: Ints
    targets: Floats
    weights: Floats
    classes: Ints | None
    rows_hash: int

    @classmethod
    def create(
        cls, references: IntMatrix, targets: Floats, weights: Floats, is_classifier: bool
    ) -> LeafSamples:
        """Return the samples of `references`, with these regression `targets` or class codes."""
        arrivals, rows_hash = references[:, ARRIVAL].copy(), int(references[:, ROW_HASH].sum()) % 2**64
        if not is_classifier:
            return cls(arrivals, targets, weights, None, rows_hash)
        labels, classes = np.empty(len(targets)), np.empty(len(targets), dtype=np.int64)
        return cls(
            arrivals, labels, weights, classes[: _number_classes(targets, labels, classes)].copy(), rows_hash
        )

    @property
    def labels(self) -> Ints:
        """The index of each sample's class, which is 0 in a regressor."""
        return (
            np.zeros(len(self.targets), np.int64) if self.classes is None else self.targets.astype(np.int64)
        )

    def compute_digest(self, seed: int = 0) -> int:
        """Return a 63-bit hash of the samples and of `seed`."""
        digest = hashlib.blake2b(digest_size=8, salt=seed.to_bytes(8), person=self.rows_hash.to_bytes(8))
        for array in (self.arrivals, self.targets, self.weights):
            digest.update(np.ascontiguousarray(array).data)
        return int.from_bytes(digest.digest()) >> 1


@compiled
def _number_classes(codes: Floats, labels: Floats, classes: Ints) -> int:
    """Number the distinct `codes` in order of first appearance, and return their count."""
    n_classes = 0
    for index in range(len(codes)):
        label = 0
        while label < n_classes and classes[label] != codes[index]:
            label += 1
        classes[label] = codes[index]
        n_classes = max(n_classes, label + 1)
        labels[index] = label
    return n_classes


class StoredSolution(NamedTuple):
    """The nonzero multipliers of a `LeafSVM`. They are optimal for the samples whose hash is `digest`."""

    digest: int
    arrivals: Ints
    class_indices: Ints
    multipliers: Floats
    intercepts: Matrix

    def count_bytes(self) -> int:
        """Return the size of the arrays."""
        return sum(np.asarray(part).nbytes for part in self)


class LeafSVM:
    """An optimal SVM on the samples of one leaf. Only `points` changes, and only to be freed or restored.

    Attributes
    ----------
    kernel, samples
        The problem.
    multipliers, products : shape (n_samples, n_classes)
        The solution β, and Kβ where it is known.
    intercepts : shape (n_classes, n_classes)
        In favor of the row's class against the column's.
    points : shape (n_samples, n_dimensions), or None
        The embedded samples, while they are cached.
    """

    def __init__(self, kernel: LeafKernel, samples: LeafSamples) -> None:
        n_classes = 1 if samples.classes is None else len(samples.classes)
        self.kernel = kernel
        self.samples = samples
        self.multipliers = np.zeros((len(samples.arrivals), n_classes))
        self.products = np.full(self.multipliers.shape, math.nan)
        self.intercepts = np.zeros((n_classes, n_classes))
        self.points: Matrix | None = None

    @classmethod
    def fit(
        cls,
        kernel: LeafKernel,
        samples: LeafSamples,
        embed: Callable[[Any], Matrix],
        previous: LeafSVM | StoredSolution | None,
        tol: float,
    ) -> LeafSVM:
        """Solve the SVM of `samples`.

        Parameters
        ----------
        kernel, samples
            The problem.
        embed
            Returns the points of the samples that an index array or a slice selects.
        previous
            A solution under the same kernel to start from, or None. It is not changed.
        tol
            The KKT tolerance.

        Returns
        -------
        LeafSVM
        """
        svm = cls(kernel, samples)
        is_changed = np.ones(len(svm.intercepts), dtype=bool)
        if isinstance(previous, LeafSVM):
            is_changed = svm._copy_solution(previous, embed)
        elif previous is not None:
            is_changed[:] = not svm._load_solution(previous)
        if svm.points is None:
            svm.points = embed(slice(None))
        workspace = get_workspace(*svm.points.shape)
        epsilon = kernel.epsilon if samples.classes is None else 0.0
        tolerance = _TOLERANCE_FRACTION * tol * min(kernel.target_scale, 1.0)
        arrays = samples.labels, samples.targets, kernel.C * samples.weights, svm.multipliers, svm.products
        if not _solve_leaf(
            workspace,
            (epsilon, tolerance, kernel.target_scale),
            svm.points,
            arrays,
            svm.intercepts,
            is_changed,
            samples.classes is None,
        ):
            raise IllConditionedError(f"a leaf's problem is ill-conditioned at C={kernel.C:g}")
        return svm

    def _copy_solution(self, previous: LeafSVM, embed: Callable[[Any], Matrix]) -> Any:
        """Start from the solution of `previous`, and return a mask of the classes whose samples differ."""
        old, new = previous.samples, self.samples
        is_changed = np.zeros(len(self.intercepts), dtype=bool)
        old_classes, new_classes = (
            np.zeros(1, np.int64) if samples.classes is None else samples.classes for samples in (old, new)
        )
        sources = np.empty(len(new.arrivals), dtype=np.int64)
        _copy_solution(
            (old.arrivals, old.targets, old.weights, old_classes, previous.multipliers, previous.products),
            (new.arrivals, new.targets, new.weights, new_classes, self.multipliers, self.products),
            (previous.intercepts, self.intercepts),
            new.classes is None,
            np.empty(len(old_classes), dtype=np.int64),
            sources,
            is_changed,
        )
        if previous.points is not None and len(old.arrivals):
            self.points = previous.points.take(sources, axis=0)
            if len(added := np.flatnonzero(sources < 0)):
                self.points[added] = embed(added)
        return is_changed

    def _load_solution(self, stored: StoredSolution) -> bool:
        """Start from the `stored` multipliers, and return whether they are already optimal."""
        arrivals = self.samples.arrivals
        rows = arrivals.searchsorted(stored.arrivals).clip(max=len(arrivals) - 1)
        is_valid = (arrivals[rows] == stored.arrivals) & (stored.class_indices < len(self.intercepts))
        self.multipliers[rows[is_valid], stored.class_indices[is_valid]] = stored.multipliers[is_valid]
        if self.samples.classes is not None:  # A sample may have been relabelled to its opposing class.
            self.multipliers[np.arange(len(arrivals)), self.samples.labels] = 0.0
        if stored.intercepts.shape != self.intercepts.shape:
            return False
        self.intercepts[:] = stored.intercepts
        return stored.digest == self.samples.compute_digest()

    def renumber(self, kernel: LeafKernel, new_codes: Ints) -> LeafSVM:
        """Return a shallow copy for a model with other column indices, as in `kernel`, and class codes."""
        svm = copy.copy(self)
        svm.kernel = kernel
        if self.samples.classes is not None:
            svm.samples = self.samples._replace(classes=new_codes[self.samples.classes])
        return svm

    def to_stored_solution(self) -> StoredSolution:
        """Return the solution in the form that a checkpoint stores."""
        rows, class_indices = np.nonzero(self.multipliers)
        return StoredSolution(
            self.samples.compute_digest(),
            self.samples.arrivals[rows],
            class_indices,
            self.multipliers[rows, class_indices],
            self.intercepts,
        )

    def count_bytes(self) -> int:
        """Return the size of the arrays, apart from the kernel's."""
        arrays = (*self.samples[:3], self.multipliers, self.products, self.intercepts, self.points)
        return sum(array.nbytes for array in arrays if array is not None)

    def compute_decision_values(self, queries: Matrix, n_classes: int) -> Matrix:
        """Return the decision values of the embedded `queries`. `points` must be cached.

        A classifier has a value for each pair of the model's `n_classes` classes. It is 1 in favor of a class
        against one that the leaf lacks, and 0 if it lacks both.
        """
        assert self.points is not None
        classes = self.samples.classes
        sums = np.zeros((len(queries), *self.intercepts.shape))
        if len(queries) < _MIN_TILED_QUERIES or not self._compute_tiled_sums(self.points, queries, sums):
            scratch = np.empty(len(self.points), dtype=np.int64), np.zeros(len(self.points) + LANES)
            _compute_kernel_sums(self.points, self.samples.labels, self.multipliers, queries, scratch, sums)
        if classes is None:
            return np.asarray(sums[:, 0] + self.intercepts[0, 0])
        values = np.zeros((len(queries), n_classes * (n_classes - 1) // 2))
        _expand_class_pairs(sums, self.intercepts, classes, n_classes, values)
        return values

    def _compute_tiled_sums(self, points: Matrix, queries: Matrix, sums: Any) -> bool:
        """Do the work of `_compute_kernel_sums` by tiles, unless inner products would lose precision."""
        is_support = self.multipliers.any(axis=1)
        support, targets = (
            Points(rows, np.einsum("ij,ij->i", rows, rows), None) for rows in (points[is_support], queries)
        )
        if support.squared_norms.max(initial=0.0) > _MAX_TILED_SQUARED_NORM:
            return False
        labels, multipliers = self.samples.labels[is_support], self.multipliers[is_support]

        def add_classes(tiles: TileExecutor) -> None:
            for label in np.unique(labels).tolist():
                indices = np.flatnonzero(labels == label)
                sums[:, label] = tiles.compute_product(support[indices], multipliers[indices], targets).T

        call_with_tiles(_UNIT_RBF_KERNEL, 1, add_classes)
        return True

    def compute_certificate(self, points: Matrix) -> Certificate:
        """Recompute the optimality certificate from the multipliers and the embedded samples `points`."""
        gram = np.exp(
            -scipy.spatial.distance.cdist(points, points[self.multipliers.any(axis=1)], "sqeuclidean")
        )
        multipliers = self.multipliers[self.multipliers.any(axis=1)]
        labels = self.samples.labels
        support_labels = labels[self.multipliers.any(axis=1)]
        bounds = self.kernel.C * self.samples.weights
        if self.samples.classes is None:
            beta, products = self.multipliers[:, 0], gram @ multipliers[:, 0]
            errors = products + self.intercepts[0, 0] - self.samples.targets
            epsilon = self.kernel.epsilon
            # Each sample has a variable above and one below its target.
            alpha = np.concatenate((beta.clip(min=0.0), (-beta).clip(min=0.0)))
            slopes = np.concatenate((epsilon + errors, epsilon - errors))
            objective = beta @ (products / 2 - self.samples.targets) + epsilon * alpha.sum()
            return _build_certificate(alpha, np.tile(bounds, 2), slopes, beta.sum(), objective)
        certificates = []
        for first, second in itertools.combinations(range(len(self.intercepts)), 2):
            beta = (support_labels == first) * multipliers[:, second] - (
                support_labels == second
            ) * multipliers[:, first]
            is_used = (labels == first) | (labels == second)
            signs = np.where(labels[is_used] == first, 1.0, -1.0)
            alpha = self.multipliers[is_used, np.where(signs > 0, second, first)]
            products = signs * (gram[is_used] @ beta)
            slopes = products + signs * self.intercepts[first, second] - 1.0
            certificates.append(
                _build_certificate(alpha, bounds[is_used], slopes, beta.sum(), alpha @ (products / 2 - 1))
            )
        return combine_certificates(certificates)


def _build_certificate(
    alpha: Floats, bounds: Floats, slopes: Floats, excess: float, objective: float
) -> Certificate:
    """Return the certificate of multipliers 0 ≤ `alpha` ≤ `bounds`, whose signed sum is `excess`."""
    too_large, too_small = slopes.clip(min=0.0), (-slopes).clip(min=0.0)
    infeasibility = (abs(excess) + np.abs(alpha - alpha.clip(0.0, bounds)).sum()) / max(alpha.sum(), 1.0)
    violation = max((too_large * (alpha > 0)).max(), (too_small * (alpha < bounds)).max(), infeasibility)
    return Certificate(
        float(violation), float(alpha @ too_large + (bounds - alpha) @ too_small), float(objective)
    )


_Solution = tuple[Ints, Floats, Floats, Ints, Matrix, Matrix]


@compiled
def _copy_solution(
    old: _Solution,
    new: _Solution,
    intercepts: tuple[Matrix, Matrix],
    is_regression: bool,
    new_labels: Ints,
    sources: Ints,
    is_changed: Any,
) -> None:
    """Copy the multipliers and the valid products of the samples that are in both solutions.

    A solution is its arrivals, targets, weights, classes, multipliers and products. `new_labels` is scratch
    space by old class. `sources` receives each new sample's old index or -1, and `is_changed` the classes
    that gain or lose a sample.
    """
    old_arrivals, old_targets, old_weights, old_classes, old_multipliers, old_products = old
    arrivals, targets, weights, classes, multipliers, products = new
    for old_label in range(len(old_classes)):
        new_labels[old_label] = -1
        for label in range(len(classes)):
            new_labels[old_label] = (
                label if classes[label] == old_classes[old_label] else new_labels[old_label]
            )
    has_lost_support = False
    for index in range(len(arrivals)):
        sources[index] = -1
    index = 0
    for old_index in range(len(old_arrivals)):
        while index < len(arrivals) - 1 and arrivals[index] < old_arrivals[old_index]:
            index += 1
        label = 0 if is_regression else new_labels[int(old_targets[old_index])]
        is_kept = (
            arrivals[index] == old_arrivals[old_index]
            and weights[index] == old_weights[old_index]
            and targets[index] == (old_targets[old_index] if is_regression else label)
        )
        if is_kept:
            sources[index] = old_index
        elif label >= 0:
            is_changed[label] = True
        for old_label in range(len(old_classes)):
            if is_kept and new_labels[old_label] >= 0:
                multipliers[index, new_labels[old_label]] = old_multipliers[old_index, old_label]
                products[index, new_labels[old_label]] = old_products[old_index, old_label]
            has_lost_support |= not is_kept and old_multipliers[old_index, old_label] != 0.0
    for index in range(len(arrivals)):
        if sources[index] < 0:
            is_changed[0 if is_regression else int(targets[index])] = True
    for index in range(len(arrivals) if has_lost_support else 0):
        for label in range(len(classes)):
            if is_changed[label] or is_changed[0 if is_regression else int(targets[index])]:
                products[index, label] = math.nan
    for first in range(len(old_classes)):
        for second in range(len(old_classes)):
            if min(new_labels[first], new_labels[second]) >= 0:
                intercepts[1][new_labels[first], new_labels[second]] = intercepts[0][first, second]


@inner
def _load_problem(
    workspace: LeafWorkspace, points: Matrix, leaf: _LeafArrays, positive: int, negative: int
) -> None:
    """Load the problem of the classes `positive` and `negative`, which are both 0 for a regressor."""
    labels, targets, bounds, multipliers, products = leaf
    is_regression = positive == negative
    size = 0
    for index in range(len(labels)):
        if labels[index] in (positive, negative):
            sign, opponent = (1.0, negative) if labels[index] == positive else (-1.0, positive)
            workspace.sample_indices[size] = index
            workspace.variable_rows[size] = -1
            workspace.target[size] = targets[index] if is_regression else sign
            workspace.low[size] = low = -bounds[index] if is_regression or sign < 0.0 else 0.0
            workspace.high[size] = high = bounds[index] if sign > 0.0 else 0.0
            workspace.products[size] = sign * products[index, opponent]
            set_multiplier(workspace, size, min(max(sign * multipliers[index, opponent], low), high))
            for dimension in range(points.shape[1]):
                workspace.coordinates[dimension, size] = points[index, dimension]
            size += 1
    for variable in range(size, -(-size // WIDE_LANES) * WIDE_LANES):  # SIMD loops read this padding.
        workspace.low[variable] = workspace.high[variable] = workspace.products[variable] = 0.0
        set_multiplier(workspace, variable, 0.0)
    workspace.size = size
    workspace.n_rows = workspace.n_computed_rows = 0


@compiled
def _solve_leaf(
    workspace: LeafWorkspace,
    scales: tuple[float, float, float],
    points: Matrix,
    leaf: _LeafArrays,
    intercepts: Matrix,
    is_changed: Any,
    is_regression: bool,
) -> bool:
    """Solve each problem that has a changed class, in place, and return whether all were solved."""
    # They are set here, because a signal handler could use the workspace before this call.
    workspace.epsilon, workspace.tolerance, workspace.residual_scale = scales
    labels, _, _, multipliers, products = leaf
    for positive in range(len(intercepts)):
        for negative in range(positive + is_regression):
            if not (is_changed[positive] or is_changed[negative]):
                continue
            _load_problem(workspace, points, leaf, positive, negative)
            if not solve_problem(workspace, points, intercepts[positive, negative]):
                return False
            intercept = -0.5 * (workspace.min_up_slope + workspace.max_down_slope)
            intercepts[negative, positive] = -intercept
            intercepts[positive, negative] = intercept
            for variable in range(workspace.size):
                index = workspace.sample_indices[variable]
                sign, opponent = (1.0, negative) if labels[index] == positive else (-1.0, positive)
                multipliers[index, opponent] = sign * workspace.beta[variable] + 0.0
                products[index, opponent] = sign * workspace.products[variable]
    return True


@compiled
def _compute_kernel_sums(
    points: Matrix,
    labels: Ints,
    multipliers: Matrix,
    queries: Matrix,
    scratch: tuple[Ints, Floats],
    sums: Any,
) -> None:
    """Add to `sums[q, a, b]` the kernel values of query q, weighted by class a's multipliers against b."""
    support, values = scratch
    n_support = 0
    for index in range(len(points)):
        is_support = False
        for multiplier in multipliers[index]:
            is_support |= multiplier != 0.0
        support[n_support] = index
        n_support += is_support
    for query_index in range(len(queries)):
        query = queries[query_index]
        for position in range(n_support):
            point = points[support[position]]
            squares = full(0.0)
            for start in range(0, len(query), LANES):
                differences = load(point, start) - load(query, start)
                squares += differences * differences
            values[position] = -reduce_sum(squares)
        for start in range(0, n_support, LANES):
            store(values, start, exp_nonpositive(load(values, start)))
        for position in range(n_support):
            index = support[position]
            class_sums = sums[query_index, labels[index]]
            for opponent in range(len(class_sums)):
                class_sums[opponent] += multipliers[index, opponent] * values[position]


@compiled
def _expand_class_pairs(sums: Any, intercepts: Matrix, classes: Ints, n_classes: int, out: Matrix) -> None:
    """Write the decision values of the leaf's `classes` to the model's binary problems in `out`."""
    for query in range(len(out)):
        for code in classes:
            for other_code in range(n_classes):
                if other_code != code:
                    out[query, get_pair_index(code, other_code)] = 1.0 if code > other_code else -1.0
        for first in range(len(classes)):
            for second in range(len(classes)):
                if classes[first] > classes[second]:
                    value = (
                        sums[query, first, second] - sums[query, second, first] + intercepts[first, second]
                    )
                    out[query, get_pair_index(classes[first], classes[second])] = min(
                        max(value, -MAX_LEAF_DECISION_VALUE), MAX_LEAF_DECISION_VALUE
                    )
