"""The functions from encoded columns to decision values of which a model's members consist.

A regressor has one binary problem, and "ovr" has one for each class. Otherwise there is one for each pair in
`list_class_pairs`, and its value is positive for the first class of the pair.
"""

from typing import NamedTuple

import numpy as np
import scipy

from streamsvm.core import Floats, Ints, Matrix


def list_class_pairs(n_classes: int) -> tuple[Ints, Ints]:
    """Return the index of the positive and of the negative class of each pairwise problem."""
    positive, negative = np.tril_indices(n_classes, -1)
    return positive, negative


class Embedding(NamedTuple):
    """A map from encoded columns to a point, with a coordinate for each column and each projection.

    A column's value is imputed, warped or normalized, shifted, scaled and clipped, in that order. A *warp* is
    linear between its knots, and adds `tail_scale * asinh(c * e) / c` beyond them. Here, c is
    `TAIL_CURVATURE`, and e is the signed distance from the outer knot as a fraction of the knots' range.

    Attributes
    ----------
    columns : shape (n_columns,)
        The encoded columns, which may repeat. The first `n_warped` are warped.
    fill, shift, scale : shape (n_columns,)
        The value that replaces NaN. The coordinate is (value - shift) · scale.
    knots, knot_values : shape (n_warped, n_knots)
        The warps. Each row of `knots` is non-decreasing, and its last entry is greater than its first.
    tail_scales : shape (n_warped,)
        0 makes a warp constant beyond its outer knots.
    projection : shape (n_warped, n_projections)
        The linear map from the warped values, before their shift and scale, to the last coordinates.
    n_normalized
        The number of last `columns` whose values are multiplied by the power of two that gives them a
        magnitude from 2 up to 4. A model that standardizes does that in a column that no sample uses.
    max_coordinate
        The bound on the absolute value of a column's coordinate.
    """

    columns: Ints
    fill: Floats
    shift: Floats
    scale: Floats
    knots: Matrix
    knot_values: Matrix
    tail_scales: Floats
    projection: Matrix
    n_normalized: int = 0
    max_coordinate: float = np.inf

    def renumber_columns(self, new_indices: Ints) -> Embedding:
        """Return a copy with each column i replaced by `new_indices[i]`."""
        return self._replace(columns=new_indices[self.columns])


class LinearFunction(NamedTuple):
    """The decision values `point @ weights + intercepts`.

    Attributes
    ----------
    embedding
        The map to the point.
    weights : shape (n_coordinates, n_problems)
    intercepts : shape (n_problems,)
    """

    embedding: Embedding
    weights: Matrix
    intercepts: Floats

    def list_columns(self) -> Ints:
        """Return the encoded columns that the function reads."""
        return self.embedding.columns

    def renumber_columns(self, new_indices: Ints) -> LinearFunction:
        """Return a copy with each column i replaced by `new_indices[i]`."""
        return self._replace(embedding=self.embedding.renumber_columns(new_indices))


class AdditiveFunction(NamedTuple):
    """The decision values (asinh(c · S[a]) - asinh(c · S[b]) + offset) / 2 of each pair of classes a and b.

    Attributes
    ----------
    scores
        The function that gives S, with a column for each class.
    scales, offsets : shape (n_problems,)
        Each pair's c and offset.
    """

    scores: LinearFunction
    scales: Floats
    offsets: Floats

    def list_columns(self) -> Ints:
        """Return the encoded columns that the function reads."""
        return self.scores.list_columns()

    def renumber_columns(self, new_indices: Ints) -> AdditiveFunction:
        """Return a copy with each column i replaced by `new_indices[i]`."""
        return self._replace(scores=self.scores.renumber_columns(new_indices))


class Kernel(NamedTuple):
    """An "rbf", "laplacian" or "poly" kernel. Its gamma is 1, because the embedding includes it."""

    name: str
    degree: int = 1
    coef0: float = 0.0


class ClassGroups(NamedTuple):
    """The division by class of the support vectors of a pairwise classifier with more than two classes.

    Attributes
    ----------
    offsets : shape (n_groups + 1,)
        The bounds of each group's range of support vectors.
    group_indices : shape (n_classes,)
        The group of each class.
    """

    offsets: Ints
    group_indices: Ints


class KernelExpansion(NamedTuple):
    """A kernel expansion.

    Without `groups`, the decision values are `K(point, vectors) @ multipliers + intercepts`. With them, let
    S[a, b] be that product over only the vectors of group a, in column b. The value of group a against group
    b is then S[a, b] - S[b, a] + intercepts[a, b]. As in LIBSVM, that avoids a column for each pair.

    Attributes
    ----------
    embedding, kernel
        The map to the point, and K.
    vectors : sparse array of shape (n_support, n_coordinates)
        The embedded support vectors.
    multipliers : shape (n_support, n_problems) or (n_support, n_groups)
    intercepts : shape (n_problems,) or (n_groups, n_groups)
    groups
        The classes of the support vectors, or None.
    """

    embedding: Embedding
    kernel: Kernel
    vectors: scipy.sparse.csr_array
    multipliers: Matrix
    intercepts: Matrix
    groups: ClassGroups | None = None

    def list_columns(self) -> Ints:
        """Return the encoded columns that the function reads."""
        return self.embedding.columns

    def renumber_columns(self, new_indices: Ints) -> KernelExpansion:
        """Return a copy with each column i replaced by `new_indices[i]`."""
        return self._replace(embedding=self.embedding.renumber_columns(new_indices))


class PartitionTrees(NamedTuple):
    """The mean, over several trees, of the clipped decision values of the leaf that a row reaches.

    Attributes
    ----------
    roots : shape (n_trees,)
        The index of each tree's root node.
    split_columns, thresholds : shape (n_nodes,)
        A row goes to the second child if its value is above the threshold. A leaf's threshold is infinite.
    first_children : shape (n_nodes,)
        The index of the first child, which the second follows. For a leaf, its own index.
    leaf_indices : shape (n_nodes,)
        A leaf's index in `leaves`, and -1 for any other node.
    leaves
        The function of each leaf. They have the same kernel.
    max_decision_value
        The bound on a leaf's absolute decision values.
    """

    roots: Ints
    split_columns: Ints
    thresholds: Floats
    first_children: Ints
    leaf_indices: Ints
    leaves: list[KernelExpansion]
    max_decision_value: float

    def list_columns(self) -> Ints:
        """Return the encoded columns that the splits and the leaves read."""
        return np.concatenate([self.split_columns, *(leaf.list_columns() for leaf in self.leaves)])

    def renumber_columns(self, new_indices: Ints) -> PartitionTrees:
        """Return a copy with each column i replaced by `new_indices[i]`."""
        return self._replace(
            split_columns=new_indices[self.split_columns],
            leaves=[leaf.renumber_columns(new_indices) for leaf in self.leaves],
        )


MemberFunction = LinearFunction | AdditiveFunction | KernelExpansion | PartitionTrees
