"""The nodes of `PartitionTrees`. All leaves share one loop body, which reads their arrays from tables."""

from streamsvm.io.onnx.graph import DOUBLE, INT64, Tensor, compute_batch_size
from streamsvm.io.onnx.kernels import ExpansionTable
from streamsvm.models.prediction_function.functions import PartitionTrees


def _route_rows(encoded: Tensor, trees: PartitionTrees) -> Tensor:
    """Return the index of the leaf that each row reaches in each tree, with shape (n_rows, n_trees)."""
    graph = encoded.graph
    split_columns, thresholds, first_children, leaf_indices = map(
        graph.add_constant, (trees.split_columns, trees.thresholds, trees.first_children, trees.leaf_indices)
    )

    def descend_level(_: Tensor, nodes: Tensor) -> Tensor:
        values = encoded.apply("GatherElements", split_columns.take(nodes), axis=1)
        return first_children.take(nodes) + values.apply("Greater", thresholds.take(nodes)).cast(INT64)

    def has_inner_node(nodes: Tensor) -> Tensor:
        return leaf_indices.take(nodes).apply("ReduceMin", keepdims=0).apply("Less", 0)

    roots = graph.add_node("Expand", trees.roots, graph.concatenate([encoded.get_length(), [1]]))
    return leaf_indices.take(graph.add_loop(len(trees.leaves), descend_level, roots, has_inner_node))


def compute_tree_values(encoded: Tensor, trees: PartitionTrees, n_problems: int) -> Tensor:
    """Return the decision values of the `encoded` rows, of shape (n_rows, n_problems).

    A *visit* is a pair of a row and a tree. The visits are sorted by leaf, and evaluated in groups that have
    one leaf each, so a leaf that no row reaches has no cost.
    """
    graph = encoded.graph
    n_trees = len(trees.roots)
    table = ExpansionTable(graph, trees.leaves)
    leaves = _route_rows(encoded, trees).apply("Reshape", [-1])
    sorted_leaves, visits = graph.add_multi_output_node("TopK", [leaves, leaves.get_length()], 2, largest=0)
    positions = graph.add_node("Range", 0, leaves.apply("Size"), 1)
    # A group also ends at each multiple of the batch size, which bounds the memory.
    keys = positions / compute_batch_size(table.count_values_per_row()) + sorted_leaves
    _, starts, _, counts = graph.add_multi_output_node("Unique", [keys], 4)
    stops = starts + counts
    row_indices = visits / n_trees

    def append_group(group_index: Tensor, results: Tensor) -> Tensor:
        start, stop = starts.take(group_index), stops.take(group_index)
        rows = encoded.take(row_indices.slice_axis(start.add_axis(0), stop.add_axis(0)))
        return results.apply("SequenceInsert", table.compute_values(rows, sorted_leaves.take(start)))

    results = graph.add_loop(
        starts.apply("Size"), append_group, graph.add_node("SequenceEmpty", dtype=DOUBLE)
    )
    limit = trees.max_decision_value
    sorted_values = results.apply("ConcatFromSequence", axis=0).clip(-limit, limit)
    values = sorted_values.take(positions.apply("ScatterElements", visits, positions))
    return values.apply("Reshape", [-1, n_trees, n_problems]).sum_axis(1) / float(n_trees)
