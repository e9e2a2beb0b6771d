"""One generation of partition trees, which follows the sample store and computes its results on demand.

A leaf is split once it has `split_size` defining samples. The split, and the kernel of the two children, are
derived from the first `block_size` of them. The difference leaves time to tune that kernel in small steps.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamsvm.core import (
    ARRIVAL,
    SLOT,
    TARGET,
    WEIGHT,
    Engine,
    IntMatrix,
    Ints,
    LeafKernel,
    LeafSamples,
    LeafSVM,
    RowTable,
    Settings,
    SparseRows,
    StoredSamples,
)
from streamsvm.models.auto.config import EnsembleConfig
from streamsvm.models.auto.minibatches import standardize_targets
from streamsvm.models.auto.partition.kernel_tuning import KernelTask, KernelTuning
from streamsvm.models.auto.partition.memo import ForestMemo
from streamsvm.models.auto.partition.plan import ForestPlan
from streamsvm.models.auto.partition.splits import find_split
from streamsvm.models.auto.partition.tree import Leaf, Tree
from streamsvm.preprocessing.columns import ColumnTable


class ForestContext(NamedTuple):
    """What all generations of trees share: the store, the model's columns, its settings and tuning values."""

    store: Engine
    table: ColumnTable
    settings: Settings
    config: EnsembleConfig


class Forest:
    """The trees of one plan.

    Parameters
    ----------
    context, plan
        The samples, and their selection.
    memo
        Earlier results to reuse. The forest adds its own to it.
    """

    def __init__(self, context: ForestContext, plan: ForestPlan, memo: ForestMemo) -> None:
        self.plan = plan
        self.memo = memo
        self.context = context
        self.samples = StoredSamples(context.store, context.table)
        self._config = context.config.partition
        self.trees = [Tree(seed) for seed in range(self._config.n_trees)]
        self._n_arrivals = 0  # The samples before this arrival number have been routed.
        self._split_keys: set[int] = set()  # Those of the internal nodes, and of blocks without a split.
        self._blocks: dict[int, IntMatrix] = {}  # By key: the samples of each kernel that is not tuned yet.
        self._tunings: dict[int, KernelTuning] = {}
        self._changed_leaves: dict[Leaf, None] = {}  # An ordered set: those with work for `run_next_step`.
        self._cached_svms: OrderedDict[int, LeafSVM] = OrderedDict()  # Those with points, least recent first.
        self._cached_bytes = 0
        self._has_inherited_results = True  # Whether the memo may have results that these trees do not use.
        for key, solution in memo.solutions.items():
            if isinstance(solution, LeafSVM):
                self._cache_points(key, solution)

    # The structure.

    def add_new_samples(self) -> list[Leaf]:
        """Route the samples that have arrived since the last call, and return the leaves that got any."""
        n_arrivals = self.context.store.solution.n_arrivals
        if n_arrivals == self._n_arrivals:
            return []
        references, is_defining = self.plan.select_samples(
            self.samples, self.samples.list_references(self._n_arrivals)
        )
        self._n_arrivals = n_arrivals
        leaves = []
        for tree in self.trees:
            for leaf, positions in tree.group_rows(self.samples.table, references[:, SLOT]):
                mask = is_defining[positions]
                leaf.add_samples(references[positions[mask]], references[positions[~mask]])
                leaves.append(leaf)
        self._changed_leaves.update(dict.fromkeys(leaves))
        return leaves

    def _count_samples_until_split(self, leaf: Leaf) -> int:
        """Return how many more defining samples `leaf` needs before its next split is due."""
        return (leaf.n_failed_blocks + 1) * self._config.split_size - len(leaf.defining)

    def _derive_split(self, leaf: Leaf) -> int | None:
        """Memoize the next split of `leaf` and return its key, or return None if its block is incomplete."""
        while leaf.block_key is None:
            start = leaf.n_failed_blocks * self._config.split_size
            if len(leaf.defining) < (stop := start + self._config.block_size):
                return None
            block = self.plan.select_first_samples(leaf.defining, stop)[start:]
            samples = self.get_leaf_samples(block)
            key = samples.compute_digest(leaf.seed) & ~1
            if key not in self.memo.splits:
                targets = (
                    standardize_targets(samples.targets, self.context.config)[:, None]
                    if samples.classes is None
                    else np.eye(len(samples.classes))[samples.labels]
                )
                self.memo.splits[key] = find_split(
                    self._get_rows(block, samples), targets, self.context.table, leaf.seed, self._config
                )
            self._split_keys.add(key)
            if self.memo.splits[key] is None:
                leaf.n_failed_blocks += 1
            else:
                leaf.block_key = key
                if key not in self.memo.kernels:
                    self._blocks[key] = block.copy()
        return leaf.block_key

    def split_if_full(self, leaf: Leaf) -> list[Leaf]:
        """Split `leaf` if it has enough defining samples, and return its children, or else an empty list."""
        key = self._derive_split(leaf)
        if key is None or self._count_samples_until_split(leaf) > 0:
            return []
        split = self.memo.splits[key]
        assert split is not None
        leaf.others = self.samples.filter_held(leaf.others)
        children = leaf.tree.split_leaf(leaf, split, key, self.samples.table)
        if leaf.key is not None:
            self.memo.solutions.pop(leaf.key, None)
            self._free_points(leaf.key)
        self._changed_leaves.pop(leaf, None)
        self._changed_leaves.update(dict.fromkeys(children))
        return children

    def iter_leaves(self) -> Iterator[Leaf]:
        """Make every due split, and yield each leaf that has a kernel."""
        self.add_new_samples()
        pending = [leaf for tree in self.trees for leaf in tree.leaves.values()]
        while pending:
            leaf = pending.pop()
            if children := self.split_if_full(leaf):
                pending += children
            elif leaf.key is not None:
                yield leaf

    def group_rows(self, tree: Tree, table: RowTable, row_indices: Ints) -> Iterator[tuple[Leaf, Ints]]:
        """Yield each leaf that rows reach after the due splits, with their positions in `row_indices`."""
        pending = tree.group_rows(table, row_indices)
        while pending:
            leaf, positions = pending.pop()
            if self.split_if_full(leaf):
                groups = tree.group_rows(table, row_indices[positions], leaf.index)
                pending += [(child, positions[group]) for child, group in groups]
            else:
                yield leaf, positions

    def has_splits(self) -> bool:
        """Return whether every root is split, so that every row reaches a leaf with a kernel."""
        self.add_new_samples()
        return all(0 not in tree.leaves or self.split_if_full(tree.leaves[0]) for tree in self.trees)

    def drop_unused_results(self) -> None:
        """Complete the structure, and remove every other result from the memo, such as an erased sample's."""
        leaves = list(self.iter_leaves())
        kernel_keys = {leaf.kernel_key for leaf in leaves} | {
            leaf.block_key for tree in self.trees for leaf in tree.leaves.values() if leaf.block_key
        }
        self.memo = self.memo.select_entries(
            self._split_keys, kernel_keys, {leaf.key or 0 for leaf in leaves}
        )
        for key in self._cached_svms.keys() - self.memo.solutions.keys():
            self._free_points(key)
        self._blocks = {key: block for key, block in self._blocks.items() if key in kernel_keys}
        self._has_inherited_results = False

    # The leaves' kernels and solutions.

    def get_leaf_samples(self, references: IntMatrix) -> LeafSamples:
        """Return the samples of `references`, with the class weights of the user and of the plan."""
        targets, weights = self.samples.get_targets(references), self.samples.get_weights(references)
        is_classifier = self.context.settings.is_classifier
        if is_classifier:
            factors = self.context.store.solution.class_weights
            if self.plan.class_factors:
                factors = np.append(self.plan.class_factors, np.ones(len(factors)))
            weights *= factors[targets.astype(np.int64)]
        return LeafSamples.create(references, targets, weights, is_classifier)

    def _get_rows(self, references: IntMatrix, samples: LeafSamples) -> SparseRows:
        """Return the raw rows of `references`, with the targets and weights of their `samples`."""
        rows = self.samples.get_rows(references)
        rows.metadata[:, TARGET], rows.metadata[:, WEIGHT] = samples.targets, samples.weights
        return rows

    def create_kernel_task(self, key: int) -> KernelTask:
        """Return the input for tuning the kernel `key`, which must not be in the memo."""
        _, table, settings, config = self.context
        block = self._blocks[key]
        return KernelTask.create(self._get_rows(block, self.get_leaf_samples(block)), table, settings, config)

    def set_kernel(self, key: int, kernel: LeafKernel) -> None:
        """Memoize the result of a tuning."""
        self.memo.kernels[key] = kernel
        self._blocks.pop(key, None)
        self._tunings.pop(key, None)

    def _advance_tuning(self, key: int) -> None:
        """Start the tuning of the kernel `key`, or take its next steps."""
        if key not in self._tunings:
            self._tunings[key] = KernelTuning(self.create_kernel_task(key))
        elif (kernel := self._tunings[key].run_steps()) is not None:
            self.set_kernel(key, kernel)

    def get_kernel(self, key: int) -> LeafKernel:
        """Return the kernel `key`, after finishing its tuning if necessary."""
        while key not in self.memo.kernels:
            self._advance_tuning(key)
        return self.memo.kernels[key]

    def list_samples(self, leaf: Leaf) -> IntMatrix:
        """Return the references of the samples that the SVM of `leaf` holds, in order of arrival."""
        references = leaf.defining
        if len(leaf.others):
            if (others := self.samples.filter_held(leaf.others)) is not leaf.others:
                leaf.svm, leaf.others = None, others
            references = np.concatenate((leaf.others, references))
            references = references.take(references[:, ARRIVAL].argsort(kind="stable"), axis=0)
        return references[-self._config.max_leaf_size :]

    def fit_svm(self, leaf: Leaf, references: IntMatrix) -> LeafSVM:
        """Return the SVM of `references` under the kernel of `leaf`, starting from its last solution."""
        kernel = self.get_kernel(leaf.kernel_key)
        return LeafSVM.fit(
            kernel,
            self.get_leaf_samples(references),
            lambda indices: kernel.embed_rows(self.samples.table, references[indices, SLOT]),
            self.memo.solutions.get(leaf.key or 0),
            self.context.settings.tol,
        )

    def get_svm(self, leaf: Leaf) -> LeafSVM:
        """Return the SVM of the current samples of `leaf`, with its points."""
        assert leaf.key is not None
        svm = leaf.svm
        if (
            svm is None
            or svm.points is None
            or (len(leaf.others) and self.samples.filter_held(leaf.others) is not leaf.others)
        ):
            svm = self.fit_svm(leaf, self.list_samples(leaf))
            self.set_svm(leaf, svm)
        self._cached_svms.move_to_end(leaf.key)
        return svm

    def is_solved(self, leaf: Leaf) -> bool:
        """Return whether the memoized solution of `leaf`, which must exist, has its current samples."""
        solution = self.memo.solutions[leaf.key or 0]
        digest = solution.samples.compute_digest() if isinstance(solution, LeafSVM) else solution.digest
        return digest == self.get_leaf_samples(self.list_samples(leaf)).compute_digest()

    def set_svm(self, leaf: Leaf, svm: LeafSVM) -> None:
        """Make `svm` the solution of `leaf`."""
        assert leaf.key is not None
        self._free_points(leaf.key)
        leaf.svm = self.memo.solutions[leaf.key] = svm
        self._cache_points(leaf.key, svm)

    def _cache_points(self, key: int, svm: LeafSVM) -> None:
        """Count the points of `svm`, and free the least recently used ones beyond `cache_size`."""
        if svm.points is not None:
            self._cached_svms[key] = svm
            self._cached_bytes += svm.points.nbytes
        budget = self._config.cache_fraction * self.context.settings.cache_size * 2**20
        while self._cached_bytes > budget and len(self._cached_svms) > 1:
            self._free_points(next(iter(self._cached_svms)))

    def _free_points(self, key: int) -> None:
        """Free the points of the leaf `key`, if they are cached."""
        if (svm := self._cached_svms.pop(key, None)) is not None and svm.points is not None:
            self._cached_bytes -= svm.points.nbytes
            svm.points = None

    def count_bytes(self) -> int:
        """Return the size of the leaves' references, kernels and solutions."""
        arrays = [
            array
            for tree in self.trees
            for leaf in tree.leaves.values()
            for array in (leaf.defining, leaf.others)
        ]
        arrays += [np.asarray(part) for kernel in self.memo.kernels.values() for part in kernel]
        return sum(array.nbytes for array in arrays) + sum(
            solution.count_bytes() for solution in self.memo.solutions.values()
        )

    def run_next_step(self) -> bool:
        """Do a small part of the work that a later query would need. Return False if there is none."""
        self.add_new_samples()
        while self._changed_leaves:
            leaf = next(iter(self._changed_leaves))
            if self.split_if_full(leaf):
                return True
            if leaf.key is not None and leaf.kernel_key not in self.memo.kernels:
                self._advance_tuning(leaf.kernel_key)
                return True
            if leaf.key is not None and leaf.key not in self.memo.solutions:
                self.get_svm(leaf)
                return True
            del self._changed_leaves[leaf]
            # One step for each of the leaf's last samples. An earlier start would make thousands of leaves
            # due at once after a batch.
            if (
                leaf.block_key is not None
                and leaf.block_key not in self.memo.kernels
                and self._count_samples_until_split(leaf) <= self._config.tuning_lead_samples
            ):
                self._advance_tuning(leaf.block_key)
                return True
        if self._has_inherited_results:
            self.drop_unused_results()
        return False
