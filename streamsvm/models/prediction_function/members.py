"""Conversion of each kind of ensemble member to the types of `functions`."""

import math
from typing import NamedTuple

import numpy as np
import scipy

from streamsvm.core import (
    CATEGORY_SCALE,
    MAX_LEAF_COORDINATE,
    MAX_LEAF_DECISION_VALUE,
    Engine,
    Floats,
    Ints,
    LeafSVM,
    Matrix,
    warp_columns,
)
from streamsvm.models.auto.additive_member import AdditiveMember
from streamsvm.models.auto.partition.member import PartitionMember
from streamsvm.models.auto.partition.tree import Tree
from streamsvm.models.prediction_function.features import UNUSED_COLUMN
from streamsvm.models.prediction_function.functions import (
    AdditiveFunction,
    ClassGroups,
    Embedding,
    Kernel,
    KernelExpansion,
    LinearFunction,
    PartitionTrees,
    list_class_pairs,
)
from streamsvm.preprocessing.columns import ColumnTable


class ProblemOrder(NamedTuple):
    """The backend's binary problems in the order of `functions`, which does not depend on class codes.

    Attributes
    ----------
    codes : shape (n_classes,)
        The codes of the classes that can be predicted, sorted by label. Empty for a regressor.
    indices : shape (n_problems,)
        The backend's index of each problem.
    signs : shape (n_problems,)
        -1 where the backend's positive and negative classes are swapped, and otherwise 1.
    is_pairwise
        Whether the problems are pairs of classes.
    """

    codes: Ints
    indices: Ints
    signs: Floats
    is_pairwise: bool

    @classmethod
    def from_engine(cls, engine: Engine) -> ProblemOrder:
        """Return the order for a model whose votes `engine` counts."""
        if not engine.settings.is_classifier:
            return cls(np.zeros(0, dtype=np.int64), np.zeros(1, dtype=np.int64), np.ones(1), False)
        codes = np.array(engine.solution.classes, dtype=np.int64)
        if engine.settings.multiclass == "ovr":
            return cls(codes, codes, np.ones(len(codes)), False)
        positive, negative = (codes[side] for side in list_class_pairs(len(codes)))
        indices = list(
            map(engine.solution.get_problem_index, positive.tolist(), negative.tolist(), strict=True)
        )
        return cls(codes, np.array(indices, dtype=np.int64), np.where(positive > negative, 1.0, -1.0), True)


def _describe_embedding(engine: Engine, table: ColumnTable, input_columns: Ints, factor: float) -> Embedding:
    """Return the scaling and metric of `engine` for those `input_columns` that count, times `factor`."""
    solution = engine.solution
    metric = solution.metric
    n_columns = len(table.parent_column)
    shift, scale, fill, is_excluded = (np.pad(part, (0, n_columns - len(part))) for part in solution.scaling)

    # A column that no sample uses is scaled as in `compute_initial_scale`. It only adds to a query's norm.
    is_new = np.ones(n_columns, dtype=bool)
    is_new[solution.get_used_columns()] = False
    is_child = table.parent_column >= 0
    child_scale = (1.0 - is_excluded[table.parent_column]) * (
        CATEGORY_SCALE if engine.settings.standardize else 1.0
    )
    uses_norm = engine.settings.kernel in ("rbf", "laplacian")
    scale[is_new] = uses_norm * metric.new_column_scale * np.where(is_child, child_scale, 1.0)[is_new]
    fill[is_new] = 0.0
    is_normalized = is_new & ~is_child & engine.settings.standardize

    scale[metric.warped_columns] = 0.0  # The projection replaces their coordinates.
    scaled_columns = input_columns[scale[input_columns] != 0]
    normalized_columns = scaled_columns[is_normalized[scaled_columns]]
    columns = np.concatenate(
        (metric.warped_columns, scaled_columns[~is_normalized[scaled_columns]], normalized_columns)
    )
    return Embedding(
        columns=columns,
        fill=fill[columns],
        shift=shift[columns],
        scale=factor * scale[columns],
        knots=metric.knots.copy(),
        knot_values=metric.knot_values.copy(),
        tail_scales=_compute_tail_scales(metric.knot_values),
        projection=factor * metric.projection,
        n_normalized=len(normalized_columns),
    )


def _compute_tail_scales(knot_values: Matrix) -> Floats:
    """Return the `Embedding.tail_scales` of the warps of a learned metric."""
    return np.asarray(knot_values[:, -1] - knot_values[:, 0])


def _embed_samples(embedding: Embedding, rows: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Return the points of an engine's imputed `rows`. A column stays sparse unless it is shifted."""
    values = scipy.sparse.csr_array(rows[:, embedding.columns])
    warped = warp_columns(embedding.knots, embedding.knot_values, values[:, : len(embedding.knots)].toarray())
    shifts = scipy.sparse.csr_array(np.ones((rows.shape[0], 1))) @ scipy.sparse.csr_array(
        embedding.shift[None]
    )
    coordinates = (values - shifts) @ scipy.sparse.diags_array(embedding.scale)
    points = scipy.sparse.hstack(
        (coordinates, scipy.sparse.csr_array(warped @ embedding.projection)), format="csr"
    )
    points.eliminate_zeros()
    return scipy.sparse.csr_array(points)


def describe_engine(
    engine: Engine, table: ColumnTable, input_columns: Ints, order: ProblemOrder
) -> LinearFunction | KernelExpansion:
    """Describe the decision function of `engine`, which must be solved and have a built-in kernel.

    Parameters
    ----------
    engine
        The SVM.
    table, input_columns
        The model's columns, and those that a query can fill.
    order
        The binary problems to describe.
    """
    solution, settings = engine.solution, engine.settings
    gamma_exponent = {"linear": 0.0, "laplacian": 1.0}.get(str(settings.kernel), 0.5)
    embedding = _describe_embedding(engine, table, input_columns, solution.gamma**gamma_exponent)
    factors = order.signs / list(map(solution.get_divisor, order.indices.tolist()))
    intercepts = factors * list(map(solution.get_intercept, order.indices.tolist()))
    support = solution.get_support_vectors()
    multipliers = scipy.sparse.csr_array(
        scipy.sparse.diags_array(factors) @ support.multipliers[order.indices]
    )
    rows = support.to_imputed_matrix()
    rows.resize((rows.shape[0], len(table.parent_column)))
    vectors = _embed_samples(embedding, rows)
    if settings.kernel == "linear":
        return LinearFunction(embedding, (multipliers @ vectors).T.toarray(), intercepts)
    kernel = Kernel(str(settings.kernel), int(settings.degree), float(settings.coef0))
    if not order.is_pairwise:
        return KernelExpansion(embedding, kernel, vectors, multipliers.T.toarray(), intercepts)

    n_classes = len(order.codes)
    class_indices = np.zeros(len(solution.class_counts), dtype=np.int64)
    class_indices[order.codes] = np.arange(n_classes)
    labels = class_indices[support.targets.astype(np.int64)]
    positive, negative = list_class_pairs(n_classes)
    entries = multipliers.tocoo()
    is_positive = labels[entries.col] == positive[entries.row]
    by_opponent = np.zeros((len(labels), n_classes))
    opponents = np.where(is_positive, negative[entries.row], positive[entries.row])
    by_opponent[entries.col, opponents] = np.where(is_positive, entries.data, -entries.data)
    pair_intercepts = np.zeros((n_classes, n_classes))
    pair_intercepts[positive, negative] = intercepts
    expansion = KernelExpansion(embedding, kernel, vectors, by_opponent, pair_intercepts - pair_intercepts.T)
    return _group_by_class(expansion, labels, np.arange(n_classes))


def _group_by_class(expansion: KernelExpansion, labels: Ints, group_indices: Ints) -> KernelExpansion:
    """Complete a pairwise `expansion` whose vectors are in the groups `labels`. Two classes need none."""
    vectors, multipliers = expansion.vectors, expansion.multipliers
    if len(group_indices) == 2:
        negative, positive = group_indices
        signed = (labels == positive) * multipliers[:, negative] - (labels == negative) * multipliers[
            :, positive
        ]
        indices = np.flatnonzero(signed)
        return expansion._replace(
            vectors=vectors[indices],
            multipliers=signed[indices, None],
            intercepts=expansion.intercepts[[positive], [negative]],
        )
    indices = np.argsort(labels, kind="stable")
    indices = indices[multipliers.any(axis=1)[indices]]
    offsets = labels[indices].searchsorted(np.arange(len(expansion.intercepts) + 1))
    return expansion._replace(
        vectors=vectors[indices], multipliers=multipliers[indices], groups=ClassGroups(offsets, group_indices)
    )


def describe_additive_member(member: AdditiveMember, order: ProblemOrder) -> AdditiveFunction:
    """Solve `member`, and describe it. Each of its features becomes a warp of one column."""
    basis = member.basis
    kernel, dimensions = basis.embedding, basis.dimensions
    n_features = len(dimensions)
    embedding = Embedding(
        columns=kernel.columns[dimensions],
        fill=kernel.scaling[0, dimensions],
        shift=np.zeros(n_features),
        scale=np.ones(n_features),
        knots=kernel.knots[dimensions],
        knot_values=basis.compute_features(kernel.knot_values.T.copy()).T,
        tail_scales=np.zeros(n_features),
        projection=np.zeros((n_features, 0)),
    )
    scores = LinearFunction(
        embedding, member.get_svm().coefficients[order.codes].T, np.zeros(len(order.codes))
    )
    frequencies, offsets = member.compute_class_priors()
    positive, negative = (order.codes[side] for side in list_class_pairs(len(order.codes)))
    return AdditiveFunction(
        scores, 1 / frequencies[positive] + 1 / frequencies[negative], offsets[positive] - offsets[negative]
    )


def _describe_leaf(svm: LeafSVM, order: ProblemOrder) -> KernelExpansion:
    """Describe the decision function of one leaf, whose points must be cached."""
    assert svm.points is not None
    kernel, classes = svm.kernel, svm.samples.classes
    fill, shift, scale = kernel.scaling.copy()
    embedding = Embedding(
        columns=kernel.columns,
        fill=fill,
        shift=shift,
        scale=scale,
        knots=kernel.knots.copy(),
        knot_values=kernel.knot_values.copy(),
        tail_scales=_compute_tail_scales(kernel.knot_values),
        projection=kernel.directions.copy(),
        max_coordinate=MAX_LEAF_COORDINATE,
    )
    is_support = svm.multipliers.any(axis=1)
    vectors = scipy.sparse.csr_array(
        svm.points[is_support, : len(kernel.columns) + kernel.directions.shape[1]]
    )
    multipliers = svm.multipliers[is_support]
    if classes is None:
        return KernelExpansion(embedding, Kernel("rbf"), vectors, multipliers, svm.intercepts[0].copy())

    # An extra, empty group represents the classes that the leaf lacks. Each other class has 1 against it.
    intercepts = np.pad(svm.intercepts, (0, 1))
    intercepts[:-1, -1], intercepts[-1, :-1] = 1.0, -1.0
    groups_by_code = {code: index for index, code in enumerate(classes.tolist())}
    group_indices = np.array([groups_by_code.get(code, len(classes)) for code in order.codes.tolist()])
    multipliers = np.pad(multipliers, ((0, 0), (0, 1)))
    expansion = KernelExpansion(embedding, Kernel("rbf"), vectors, multipliers, intercepts)
    return _group_by_class(expansion, svm.samples.labels[is_support], group_indices)


def describe_trees(partition: PartitionMember, order: ProblemOrder) -> PartitionTrees:
    """Solve every leaf of `partition`, which must be available, and describe its trees."""
    leaves_by_tree: dict[Tree, dict[int, KernelExpansion]] = {}
    for leaf, svm in partition.iter_solved_leaves():
        leaves_by_tree.setdefault(leaf.tree, {})[leaf.index] = _describe_leaf(svm, order)
    tree_links, tree_thresholds = zip(*(tree.copy_splits() for tree in leaves_by_tree), strict=True)
    node_counts = list(map(len, tree_links))
    roots = np.cumsum([0, *node_counts[:-1]])
    columns, first_children = np.concatenate(tree_links).T
    is_leaf = first_children == 0
    return PartitionTrees(
        roots=roots,
        split_columns=np.where(is_leaf, UNUSED_COLUMN, columns),
        thresholds=np.where(is_leaf, math.inf, np.concatenate(tree_thresholds)),
        first_children=np.where(is_leaf, np.arange(len(is_leaf)), first_children + roots.repeat(node_counts)),
        leaf_indices=np.where(is_leaf, is_leaf.cumsum() - 1, -1),
        leaves=[leaves[index] for leaves in leaves_by_tree.values() for index in sorted(leaves)],
        max_decision_value=MAX_LEAF_DECISION_VALUE if order.is_pairwise else math.inf,
    )
