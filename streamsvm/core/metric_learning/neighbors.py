"""The selection of a minibatch from the neighborhoods of a few anchors, and its sparse Gram matrix."""

import math

import numpy as np

from streamsvm.core.metric_learning.matrices import FLOAT32_LANES, allocate_matrix, multiply_matrices
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Float32Matrix, Floats, Ints, Matrix, Record
from streamsvm.core.native.simd import (
    count_trailing_zeros,
    full_like,
    load_wide,
    minimum,
    reduce_min,
    to_bitmask,
)
from streamsvm.core.store.rows import SparseRows


class NeighborSearch(Record):
    """The `points` among which `select_neighbors` searches, for up to `max_candidates` candidate anchors."""

    size: int
    # By dimension and point. The last row is the squared norms, which are infinite in the padding.
    coordinates: Float32Matrix
    queries: Float32Matrix
    distances: Float32Matrix  # By candidate and point: the squared distance, up to a constant in each row.
    anchors: Ints  # Indices of candidates.

    def __init__(self, points: Float32Matrix, max_candidates: int) -> None:
        size, n_dimensions = points.shape
        super().__init__(size=size, anchors=np.zeros(max_candidates, dtype=np.int64))
        self.coordinates = allocate_matrix(n_dimensions + 1, size)
        self.coordinates[:-1, :size] = points.T
        self.coordinates[-1] = math.inf
        self.coordinates[-1, :size] = np.einsum("ij,ij->i", points, points)
        self.queries = allocate_matrix(max_candidates, n_dimensions + 1)
        self.distances = allocate_matrix(max_candidates, size)


@inner
def _find_nearest_point(search: NeighborSearch, candidate_index: int, first: int) -> int:
    """Return the point with the smallest distance. Among equal ones, the search starts near point `first`."""
    distances = search.distances[candidate_index]
    minima = full_like(load_wide(distances, 0), math.inf)
    for start in range(0, search.size, FLOAT32_LANES):
        minima = minimum(load_wide(distances, start), minima)
    min_distance = reduce_min(minima)
    start = first - first % FLOAT32_LANES
    for _ in range(0, search.size, FLOAT32_LANES):
        mask = to_bitmask(load_wide(distances, start) == min_distance)
        if mask:
            return int(min(start + count_trailing_zeros(mask), search.size - 1))
        start = start + FLOAT32_LANES if start + FLOAT32_LANES < search.size else 0
    return first


@inner
def _is_near_boundary(distances: Floats, labels: Floats, label: float, n_neighbors: int) -> bool:
    """Return whether the `n_neighbors` points with the smallest `distances` include another `label`."""
    min_other_distance = np.float32(math.inf)
    for point in range(len(labels)):
        distance = distances[point] if labels[point] != label else np.float32(math.inf)
        min_other_distance = distance if distance < min_other_distance else min_other_distance
    n_closer = 0
    for point in range(len(labels)):
        n_closer += distances[point] < min_other_distance
    return n_closer < n_neighbors


@compiled
def select_neighbors(
    search: NeighborSearch, candidates: Ints, n_anchors: int, labels: Floats, n_neighbors: int, out: Ints
) -> None:
    """Fill `out` with distinct points: in turn, each anchor takes the nearest one that is left.

    The anchors are `n_anchors` of the `candidates`. If there are more candidates, those whose `n_neighbors`
    nearest points have different `labels` are preferred: only there can a better metric prevent errors.
    """
    n_candidates, n_dimensions = len(candidates), len(search.coordinates) - 1
    distances, anchors = search.distances[:n_candidates], search.anchors
    for index in range(n_candidates):
        anchors[index] = index
        for dimension in range(n_dimensions):
            search.queries[index, dimension] = -2.0 * search.coordinates[dimension, candidates[index]]
        search.queries[index, n_dimensions] = 1.0
    multiply_matrices(search.queries, search.coordinates, search.size, distances, False)
    n_preferred = 0
    for index in range(n_candidates if n_candidates > n_anchors else 0):
        if n_preferred < n_anchors and _is_near_boundary(
            distances[index], labels, labels[candidates[index]], n_neighbors
        ):
            anchors[n_preferred], anchors[index] = index, anchors[n_preferred]
            n_preferred += 1
    for index in range(len(out)):
        anchor = anchors[index % n_anchors]
        out[index] = point = _find_nearest_point(search, anchor, candidates[anchor])
        for other in range(n_anchors):
            distances[anchors[other], point] = math.inf


@compiled
def add_sparse_products(rows: SparseRows, indices: Ints, heads: Ints, links: Matrix, out: Matrix) -> None:
    """Add the Gram matrix of the `rows` at `indices` to `out`, by an inverted index of their columns.

    `heads` has an entry of -1 for each column, which is restored. `links` is scratch space with three values
    for each entry of those rows.
    """
    n_links = 0
    for position in range(len(indices)):
        for entry in range(rows.indptr[indices[position]], rows.indptr[indices[position] + 1]):
            column, value = rows.indices[entry], rows.data[entry]
            out[position, position] += value * value
            link = heads[column]
            links[n_links, 0], links[n_links, 1], links[n_links, 2] = link, position, value
            heads[column] = n_links
            n_links += 1
            while link >= 0:
                other = int(links[link, 1])
                out[position, other] += value * links[link, 2]
                out[other, position] = out[position, other]
                link = int(links[link, 0])
    for index in indices:
        for entry in range(rows.indptr[index], rows.indptr[index + 1]):
            heads[rows.indices[entry]] = -1
