"""The partition trees as a member of the ensemble."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from streamsvm.core import (
    ARRIVAL,
    SLOT,
    Certificate,
    IntMatrix,
    Ints,
    LeafSVM,
    Matrix,
    RowTable,
    SparseRows,
    StoredSamples,
    build_row_table,
    combine_certificates,
)
from streamsvm.models.auto.partition.batch_fit import fit_leaves
from streamsvm.models.auto.partition.forest import Forest, ForestContext
from streamsvm.models.auto.partition.memo import ForestMemo
from streamsvm.models.auto.partition.plan import Epoch, ForestPlan, create_plan
from streamsvm.models.auto.partition.tree import Leaf
from streamsvm.models.state.backend import TRANSIENT_PREFIX

_PREFIX = "partition_"
_MAX_QUERY_VALUES = 2**21  # Limits the embedded queries and kernel sums that are in memory at once.


class PartitionMember:
    """The current trees, and those that are prepared to replace them when the anchor advances.

    Parameters
    ----------
    context
        The store, whose changes the member follows, and the model's settings.
    shuffle_end
        See `ForestPlan`.
    memos
        Earlier results for the current and for the next trees.
    """

    def __init__(
        self, context: ForestContext, shuffle_end: int, memos: tuple[ForestMemo, ForestMemo]
    ) -> None:
        self._context = context
        self._shuffle_end = shuffle_end
        self._config = context.config.partition
        self._samples = StoredSamples(context.store, context.table)
        self._plans: dict[Epoch, ForestPlan] = {}
        self._forest: Forest | None = None
        self._next_forest: Forest | None = None
        self._initial_memos = memos  # Each is passed to a forest when that is created.
        self._last_query: tuple[tuple[Any, ...], Matrix | None] = ((), None)

    # The generations of trees.

    def _get_plan(self, lookahead: float) -> ForestPlan | None:
        """Return the plan that applies after a further fraction `lookahead` of the window."""
        store, _, settings, config = self._context
        n_arrivals = store.solution.n_arrivals
        n_arrivals += int(lookahead * min(n_arrivals, store.settings.window or math.inf))
        latest_time = self._samples.latest_time + (lookahead and lookahead * settings.max_age)
        epoch = Epoch.locate(n_arrivals, latest_time, store.settings, self._shuffle_end, self._config)
        if epoch not in self._plans:
            plan = create_plan(
                self._samples, epoch, self._shuffle_end, settings, store.solution.class_weights, config
            )
            if plan is None or epoch.count_end_arrival > store.solution.n_arrivals:
                return plan
            self._plans = dict(list(self._plans.items())[-1:]) | {epoch: plan}
        return self._plans[epoch]

    @property
    def memos(self) -> tuple[ForestMemo, ForestMemo]:
        """The results for the current and for the next trees."""
        current, upcoming = self._initial_memos
        return (
            self._forest.memo if self._forest else current,
            self._next_forest.memo if self._next_forest else upcoming,
        )

    def _update_forest(self) -> None:
        """Replace the current trees if their plan has ended."""
        plan = None if self._context.store.settings.undersamples_majority else self._get_plan(0.0)
        if plan is None:
            self._forest = self._next_forest = None
            self._initial_memos = ForestMemo(), ForestMemo()
            return
        if self._forest is None or self._forest.plan != plan:
            current_memo, next_memo = self.memos
            forest = self._next_forest
            if forest is None or forest.plan != plan:
                forest = Forest(self._context, plan, next_memo.merge(current_memo))
            self._initial_memos = ForestMemo(), (next_memo if self._forest is None else ForestMemo())
            self._forest, self._next_forest = forest, None

    def _get_forest(self) -> Forest | None:
        """Return the current trees with all held samples, or None if they have too few samples to split."""
        self._update_forest()
        return self._forest if self._forest and self._forest.has_splits() else None

    def _get_next_forest(self) -> Forest | None:
        """Return the trees that will soon replace the current ones, or None if there is no such change."""
        plan = self._get_plan(self._config.lookahead_fraction)
        if plan is None or self._forest is None or plan == self._forest.plan:
            self._next_forest = None
        elif self._next_forest is None or self._next_forest.plan != plan:
            current_memo, next_memo = self.memos
            self._next_forest = Forest(
                self._context, plan, ForestMemo(current_memo.splits, current_memo.kernels).merge(next_memo)
            )
        self._initial_memos = ForestMemo(), ForestMemo()
        return self._next_forest

    def synchronize(self) -> None:
        """Rebuild the structure from the held samples, and drop each result that rests on any others."""
        self._update_forest()
        for forest in filter(None, (self._forest, self._get_next_forest())):
            forest.drop_unused_results()

    def is_available(self) -> bool:
        """Return whether there are enough samples to predict with."""
        return self._get_forest() is not None

    # Learning.

    def learn_new_samples(self) -> None:
        """Update the SVM of each leaf that a new sample of the store has reached."""
        leaves = self._forest.add_new_samples() if self._forest else []
        forest = self._get_forest()
        for leaf in leaves:
            # The children of a new split are solved by `run_next_step`, or by their first query.
            if (
                forest
                and leaf.tree in forest.trees
                and leaf.key in forest.memo.solutions
                and not forest.split_if_full(leaf)
            ):
                forest.get_svm(leaf)

    def run_next_step(self) -> None:
        """Do a small part of the work that later queries would otherwise wait for."""
        self._update_forest()
        if self._forest and not self._forest.run_next_step() and (next_forest := self._get_next_forest()):
            next_forest.run_next_step()

    def fit_all_leaves(self, report_progress: Callable[[int, int], object]) -> None:
        """Fit each leaf that has no solution. `report_progress` receives the fitted and the total leaves."""
        self.synchronize()
        for forest in filter(None, (self._get_forest(), self._next_forest)):
            fit_leaves(forest, report_progress)
        self.flush()

    def flush(self) -> None:
        """Solve each leaf whose stored solution is outdated, so that none depends on a removed sample."""
        self._update_forest()
        if (forest := self._forest) is None:
            return
        forest.drop_unused_results()
        for leaf in forest.iter_leaves():
            if leaf.key in forest.memo.solutions and not forest.is_solved(leaf):
                forest.get_svm(leaf)

    # Predicting.

    def compute_decision_values(self, rows: SparseRows) -> Matrix | None:
        """Return the trees' mean decision values, of shape (n_rows, n_problems), or None if unavailable."""
        table = build_row_table(rows)
        if rows.n_rows > 1:
            return self._predict_rows(table, np.arange(rows.n_rows))
        # A row is usually predicted and then learned, which predicts it again.
        solution = self._context.store.solution
        entries = slice(table[0][0], table[0][0] + table[1][0]) if rows.n_rows else slice(0)
        query = (
            solution.n_arrivals,
            solution.n_problems,
            table[2][entries].tobytes(),
            table[3][entries].tobytes(),
        )
        if query != self._last_query[0]:
            self._last_query = query, self._predict_rows(table, np.arange(rows.n_rows))
        return self._last_query[1]

    def forget_queries(self) -> None:
        """Drop the last predicted row."""
        self._last_query = ((), None)

    def compute_held_out_values(self, arrivals: Ints) -> Matrix | None:
        """Return the decision values of the held samples `arrivals`, from leaves fitted without them."""
        references = self._samples.list_references(int(arrivals.min()))
        slots = references[references[:, ARRIVAL].searchsorted(arrivals), SLOT]
        is_slot_kept = np.ones(len(self._samples.table[0]), dtype=bool)
        is_slot_kept[slots] = False

        def fit_without_samples(forest: Forest, leaf: Leaf) -> LeafSVM:
            members = forest.list_samples(leaf)
            is_kept = is_slot_kept[members[:, SLOT]]
            return forest.fit_svm(leaf, members[is_kept] if is_kept.any() else members)

        return self._predict_rows(self._samples.table, slots, fit_without_samples)

    def _predict_rows(
        self, table: RowTable, row_indices: Ints, get_svm: Callable[[Forest, Leaf], LeafSVM] = Forest.get_svm
    ) -> Matrix | None:
        """Return the mean over the trees of the values from `get_svm`, or None if there are no trees."""
        if (forest := self._get_forest()) is None:
            return None
        solution = self._context.store.solution
        n_classes = len(solution.class_weights)
        values = np.zeros((len(row_indices), solution.n_problems))
        for tree in forest.trees:
            for leaf, positions in forest.group_rows(tree, table, row_indices):
                svm = get_svm(forest, leaf)
                batch_size = _MAX_QUERY_VALUES // (len(svm.kernel.columns) + n_classes**2 + 1) + 1
                for start in range(0, len(positions), batch_size):
                    batch = positions[start : start + batch_size]
                    values[batch] += svm.compute_decision_values(
                        svm.kernel.embed_rows(table, row_indices[batch]), n_classes
                    )
        return values / len(forest.trees)

    # Inspection and saving.

    def iter_svms(self) -> Iterator[tuple[LeafSVM, IntMatrix]]:
        """Solve every leaf, and yield its SVM and the references of its samples."""
        if (forest := self._get_forest()) is not None:
            for leaf in forest.iter_leaves():
                yield forest.get_svm(leaf), forest.list_samples(leaf)

    def iter_solved_leaves(self) -> Iterator[tuple[Leaf, LeafSVM]]:
        """Yield every leaf with its SVM, whose points are cached until the next one is yielded."""
        if (forest := self._get_forest()) is not None:
            for leaf in forest.iter_leaves():
                yield leaf, forest.get_svm(leaf)

    def compute_certificate(self) -> Certificate:
        """Return the combined certificate of all leaves, recomputed from the raw samples."""
        return combine_certificates(
            [
                svm.compute_certificate(svm.kernel.embed_rows(self._samples.table, references[:, SLOT]))
                for svm, references in self.iter_svms()
            ]
        )

    def summarize_leaves(self) -> tuple[float, int]:
        """Return the median C of the leaves, and the number of samples in one tree."""
        forest = self._get_forest()
        leaves = [leaf for leaf in forest.iter_leaves() if leaf.tree is forest.trees[0]] if forest else []
        if not (forest and leaves):
            return 0.0, 0
        median_C = float(np.median([forest.get_kernel(leaf.kernel_key).C for leaf in leaves]))
        return median_C, sum(len(forest.list_samples(leaf)) for leaf in leaves)

    def count_bytes(self) -> int:
        """Return the size of the trees' arrays."""
        return sum(forest.count_bytes() for forest in (self._forest, self._next_forest) if forest)

    def to_state(self, new_columns: Ints) -> dict[str, Any]:
        """Return the memos, with each column index i replaced by `new_columns[i]`."""
        current_memo, next_memo = self.memos
        # Whether a kernel is tuned ahead of its use depends on timing, so a checkpoint omits such kernels.
        used_keys = {key & ~1 for key in current_memo.solutions}
        unused_kernels = {key: kernel for key, kernel in current_memo.kernels.items() if key not in used_keys}
        next_memo = next_memo.merge(ForestMemo(kernels=unused_kernels))
        current_memo = current_memo.select_entries(current_memo.splits, used_keys, current_memo.solutions)
        return current_memo.to_state(_PREFIX, new_columns) | next_memo.to_state(
            TRANSIENT_PREFIX + _PREFIX, new_columns
        )


def load_memos(state: Mapping[str, Any], n_columns: int) -> tuple[ForestMemo, ForestMemo]:
    """Return the memos in the result of `PartitionMember.to_state`. They are empty if `state` has none."""
    return ForestMemo.from_state(state, _PREFIX, n_columns), ForestMemo.from_state(
        state, TRANSIENT_PREFIX + _PREFIX, n_columns
    )
