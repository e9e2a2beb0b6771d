"""The structure of one partition tree, and the samples of its leaves."""

import dataclasses

import numpy as np

from streamsvm.core import N_REFERENCE_FIELDS, SLOT, Floats, IntMatrix, Ints, LeafSVM, RowTable, route_rows
from streamsvm.models.auto.partition.splits import Split

_NO_REFERENCES = np.zeros((0, N_REFERENCE_FIELDS), dtype=np.int64)
_SEED_MULTIPLIER = 6364136223846793005  # That of the linear congruential generator of Knuth (MMIX).


@dataclasses.dataclass(eq=False)
class Leaf:
    """A node without a split.

    Attributes
    ----------
    tree, index
        Its position.
    seed
        The seed of its split, which depends on its path from the root.
    key
        Its key in `ForestMemo.solutions`, or None for the root, which has no kernel.
    defining : shape (n_defining, N_REFERENCE_FIELDS)
        The references of its defining samples, in order of arrival.
    others : shape (n_others, N_REFERENCE_FIELDS)
        The references of its other samples. Some may have been evicted.
    n_failed_blocks
        The number of blocks of defining samples that had no valid split.
    block_key
        The hash of the next block, once it is complete.
    svm
        Its solution, or None if samples have been added since.
    """

    tree: Tree
    index: int
    seed: int
    key: int | None
    defining: IntMatrix
    others: IntMatrix
    n_failed_blocks: int = 0
    block_key: int | None = None
    svm: LeafSVM | None = None

    @property
    def kernel_key(self) -> int:
        """The key of its kernel in `ForestMemo.kernels`, which is that of its parent's split."""
        assert self.key is not None
        return self.key & ~1

    def add_samples(self, defining: IntMatrix, others: IntMatrix) -> None:
        """Append the references of new samples."""
        self.svm = None
        self.defining = np.concatenate((self.defining, defining))
        if len(others):
            self.others = np.concatenate((self.others, others))


class Tree:
    """A binary tree of threshold splits. It starts as an empty root, whose split has the `seed`."""

    def __init__(self, seed: int) -> None:
        self._links = np.zeros((1, 2), dtype=np.int64)
        self._thresholds = np.zeros(1)
        self.leaves = {0: Leaf(self, 0, seed, None, _NO_REFERENCES, _NO_REFERENCES)}

    def copy_splits(self) -> tuple[IntMatrix, Floats]:
        """Return the nodes' links and thresholds, in the layout of `streamsvm.core.route_rows`."""
        return self._links.copy(), self._thresholds.copy()

    def route_rows(self, table: RowTable, row_indices: Ints, start_node: int = 0) -> Ints:
        """Return the index of the leaf that each of the rows `row_indices` reaches from `start_node`."""
        return route_rows(table, row_indices, self._links, self._thresholds, start_node)

    def group_rows(self, table: RowTable, row_indices: Ints, start_node: int = 0) -> list[tuple[Leaf, Ints]]:
        """Return each leaf that some of the rows reach, with their increasing positions in `row_indices`."""
        indices = self.route_rows(table, row_indices, start_node)
        if len(indices) <= 1 or len(self.leaves) == 1:
            return [(self.leaves[index], np.arange(len(indices))) for index in indices[:1].tolist()]
        order = indices.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(indices[order])) + 1)
        return [(self.leaves[indices.item(group[0])], group) for group in groups]

    def split_leaf(self, leaf: Leaf, split: Split, key: int, table: RowTable) -> list[Leaf]:
        """Replace `leaf` with two children, and return them. `key` is the even key of `split`."""
        first_index = len(self._links)
        self._links = np.concatenate((self._links, np.zeros((2, 2), dtype=np.int64)))
        self._thresholds = np.append(self._thresholds, (0.0, 0.0))
        self._links[leaf.index] = split.column, first_index
        self._thresholds[leaf.index] = split.threshold
        defining_indices, other_indices = (
            self.route_rows(table, references[:, SLOT], leaf.index)
            for references in (leaf.defining, leaf.others)
        )
        del self.leaves[leaf.index]
        for side, index in enumerate((first_index, first_index + 1)):
            self.leaves[index] = Leaf(
                self,
                index,
                seed=(leaf.seed * _SEED_MULTIPLIER + side + 1) % 2**63,
                key=key + side,
                defining=leaf.defining.compress(defining_indices == index, axis=0),
                others=leaf.others.compress(other_indices == index, axis=0),
            )
        return [self.leaves[first_index], self.leaves[first_index + 1]]
