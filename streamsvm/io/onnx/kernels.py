"""The nodes of a `KernelExpansion`: the kernel values of the support vectors, and their weighted sums."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from streamsvm.core import Floats, Ints, Matrix
from streamsvm.io.onnx.embedding import count_embedding_values, embed_rows
from streamsvm.io.onnx.graph import Graph, Tensor
from streamsvm.models.prediction_function.functions import KernelExpansion, list_class_pairs

_MIN_DENSE_FRACTION = 1 / 16  # A coordinate that is nonzero in fewer of the vectors is stored sparsely.
_MAX_SQUARED_NORM = 1e9  # Beyond it, cancellation in ‖a‖² + ‖b‖² - 2a·b can change a kernel value by 1e-7.


class PackedVectors(NamedTuple):
    """Support vectors as a dense matrix, and as padded rows of entries for rare coordinates.

    Attributes
    ----------
    dense_coordinates : shape (n_dense,)
    dense_values : shape (n_dense, n_support)
    is_sparse : shape (n_coordinates,)
        1 for a coordinate that is not dense, and otherwise 0.
    entry_coordinates, entry_values : shape (max_entries, n_support)
        The nonzero values in those coordinates. The padding has the value 0.
    squared_norms : shape (n_support,)
    """

    dense_coordinates: Ints
    dense_values: Matrix
    is_sparse: Floats
    entry_coordinates: NDArray[np.int32]
    entry_values: Matrix
    squared_norms: Floats

    @classmethod
    def from_matrix(cls, vectors: scipy.sparse.csr_array) -> PackedVectors:
        """Pack `vectors`, of shape (n_support, n_coordinates)."""
        n_support, n_coordinates = vectors.shape
        is_dense = np.bincount(vectors.indices, minlength=n_coordinates) > _MIN_DENSE_FRACTION * n_support
        # A sparse coordinate's distance is a difference of two terms, which cancel for a large value.
        is_dense[vectors.indices[np.square(vectors.data) > _MAX_SQUARED_NORM]] = True
        dense_coordinates, sparse_coordinates = np.flatnonzero(is_dense), np.flatnonzero(~is_dense)
        entries = vectors[:, sparse_coordinates]
        lengths = np.diff(entries.indptr)
        is_entry = np.arange(lengths.max(initial=0)) < lengths[:, None]
        entry_coordinates, entry_values = np.zeros(is_entry.shape, np.int32), np.zeros(is_entry.shape)
        entry_coordinates[is_entry], entry_values[is_entry] = (
            sparse_coordinates[entries.indices],
            entries.data,
        )
        return cls(
            dense_coordinates=dense_coordinates,
            dense_values=vectors[:, dense_coordinates].T.toarray(),
            is_sparse=(~is_dense).astype(float),
            entry_coordinates=entry_coordinates.T,
            entry_values=entry_values.T,
            squared_norms=np.asarray(vectors.power(2).sum(axis=1), dtype=float),
        )


class ExpansionTable:
    """Kernel expansions with the same kernel and classes, which share one set of nodes.

    Parameters
    ----------
    graph
        The graph to add the nodes to.
    expansions
        The expansions.
    """

    def __init__(self, graph: Graph, expansions: Sequence[KernelExpansion]) -> None:
        graph.check_capacity(sum(item.vectors.data.nbytes + item.multipliers.nbytes for item in expansions))
        self._graph = graph
        self._expansions = expansions
        self._kernel = expansions[0].kernel
        self._vectors = [PackedVectors.from_matrix(expansion.vectors) for expansion in expansions]
        self._has_entries = any(vectors.entry_values.size for vectors in self._vectors)
        max_squared_norm = max(float(vectors.squared_norms.max(initial=0.0)) for vectors in self._vectors)
        self._uses_differences = self._kernel.name == "laplacian" or (
            self._kernel.name == "rbf" and max_squared_norm > _MAX_SQUARED_NORM
        )

    def count_values_per_row(self) -> int:
        """Return the number of values per row in the largest tensor of `compute_values`."""
        return max(
            max(
                count_embedding_values(expansion.embedding),
                expansion.intercepts.size,
                len(vectors.squared_norms),
                vectors.entry_values.size,
                vectors.dense_values.size if self._uses_differences else 0,
            )
            for expansion, vectors in zip(self._expansions, self._vectors, strict=True)
        )

    def compute_values(self, encoded: Tensor, index: Tensor | None) -> Tensor:
        """Return the decision values of `encoded` under the expansion `index`, or the only one if None."""
        graph, expansions = self._graph, self._expansions
        points = embed_rows(encoded, [expansion.embedding for expansion in expansions], index)
        kernel_values = self._compute_kernel_values(points, index)
        multipliers = graph.select_array((expansion.multipliers for expansion in expansions), index)
        intercepts = graph.select_array((expansion.intercepts for expansion in expansions), index)
        all_groups = [expansion.groups for expansion in expansions if expansion.groups is not None]
        if not all_groups:
            return kernel_values @ multipliers + intercepts
        offsets = graph.select_array((groups.offsets[:, None] for groups in all_groups), index)
        n_groups = intercepts.apply("Shape").take(0)

        def sum_group(group_index: Tensor) -> Tensor:
            start, stop = offsets.take(group_index), offsets.take(group_index + 1)
            return kernel_values.slice_axis(start, stop, axis=1) @ multipliers.slice_axis(start, stop)

        sums = graph.add_loop(n_groups, sum_group).apply("Transpose", perm=[1, 0, 2]).apply("Flatten")
        group_indices = graph.select_array((groups.group_indices for groups in all_groups), index)
        positive, negative = map(group_indices.take, list_class_pairs(len(all_groups[0].group_indices)))
        forward, backward = positive * n_groups + negative, negative * n_groups + positive
        pair_intercepts = intercepts.apply("Reshape", [-1]).take(forward)
        return sums.take(forward, axis=1) - sums.take(backward, axis=1) + pair_intercepts

    def _load_field(self, name: str, index: Tensor | None) -> Tensor:
        """Return the field `name` of the packed vectors of the expansion `index`."""
        return self._graph.select_array((getattr(vectors, name) for vectors in self._vectors), index)

    def _compute_kernel_values(self, points: Tensor, index: Tensor | None) -> Tensor:
        """Return the kernel values, of shape (n_rows, n_support)."""
        if self._uses_differences:
            return self._compute_distances(points, index).apply("Neg").apply("Exp")
        dense_points = points.take(self._load_field("dense_coordinates", index), axis=1)
        products = dense_points @ self._load_field("dense_values", index)
        if self._has_entries:
            entry_points = points.take(self._load_field("entry_coordinates", index), axis=1)
            products += (entry_points * self._load_field("entry_values", index)).sum_axis(1)
        if self._kernel.name == "poly":
            return (products + self._kernel.coef0).apply("Pow", float(self._kernel.degree))
        squared_norms = (points * points).sum_axis(1, keepdims=True)
        return (products + products - squared_norms - self._load_field("squared_norms", index)).apply("Exp")

    def _compute_distances(self, points: Tensor, index: Tensor | None) -> Tensor:
        """Return the L1 distances for a Laplacian kernel, and otherwise the squared Euclidean ones."""

        def compute_terms(differences: Tensor) -> Tensor:
            return differences.apply("Abs") if self._kernel.name == "laplacian" else differences * differences

        dense_points = points.take(self._load_field("dense_coordinates", index), axis=1).add_axis(2)
        distances = compute_terms(dense_points - self._load_field("dense_values", index)).sum_axis(1)
        # This is the distance from 0 in the sparse coordinates, and each entry then corrects its own term.
        distances += (compute_terms(points) * self._load_field("is_sparse", index)).sum_axis(1, keepdims=True)
        if self._has_entries:
            entry_points = points.take(self._load_field("entry_coordinates", index), axis=1)
            entry_terms = compute_terms(entry_points - self._load_field("entry_values", index))
            distances += (entry_terms - compute_terms(entry_points)).sum_axis(1)
        return distances
