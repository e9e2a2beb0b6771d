"""The tuning of the kernel that the two children of a node share."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from streamsvm.core import TARGET, Engine, Floats, Ints, LeafKernel, Matrix, Settings, SparseRows, Transaction
from streamsvm.models.auto.config import EnsembleConfig
from streamsvm.models.auto.minibatches import SamplePool, compute_target_scale
from streamsvm.models.auto.schedule import Hyperparameters
from streamsvm.models.auto.tuning import TuningRun
from streamsvm.preprocessing.columns import ColumnTable

_MIN_COLUMN_COUNT = 3  # The samples in which a column must have a value to be used.


class KernelTask(NamedTuple):
    """The input of one tuning. It is independent of the model, so another process can run it.

    Its columns are numbered in the order of their names, and its classes by first appearance.
    """

    entries: tuple[Ints, Ints, Floats]  # The arguments of `SparseRows`, which cannot be pickled.
    metadata: Matrix
    table: ColumnTable
    model_columns: Ints  # The model's index of each column.
    settings: Settings
    config: EnsembleConfig

    @classmethod
    def create(
        cls, rows: SparseRows, table: ColumnTable, settings: Settings, config: EnsembleConfig
    ) -> KernelTask:
        """Return the task for `rows`, whose columns are those of the model's `table`."""
        used_columns = np.unique(rows.indices).astype(np.int64)
        columns = table.sort_columns_by_feature(table.union_with_feature_columns([used_columns]))
        new_indices = np.full(len(table.parent_column) + 1, -1)  # The extra last entry maps -1 to -1.
        new_indices[columns] = np.arange(len(columns))
        entries = rows.indptr, new_indices[rows.indices], rows.data
        own_table = ColumnTable(
            [table.column_keys[column] for column in columns.tolist()],
            new_indices[table.feature_column[columns]],
        )
        settings = dataclasses.replace(settings, window=None, max_age=math.inf, balanced=False, n_jobs=1)
        return cls(entries, rows.metadata, own_table, columns, settings, config)


class KernelTuning:
    """A tuning in progress. Its result does not depend on when its steps run."""

    def __init__(self, task: KernelTask) -> None:
        self._task = task
        config = task.config
        self._rows = SparseRows(*task.entries)
        self._rows.metadata = task.metadata
        targets = task.metadata[:, TARGET]
        self._store = Engine(
            dataclasses.replace(task.settings, is_storage_only=True), task.table, Transaction()
        )
        self._target_scale = 1.0
        if task.settings.is_classifier:
            n_classes = int(targets.max()) + 1
            self._store.set_classes(np.arange(n_classes), np.ones(n_classes))
        else:
            self._target_scale = compute_target_scale(targets, config)
        self._store.add_unsolved(self._rows)
        self._store.flush()
        hyperparameters = Hyperparameters.create_default(self._target_scale, config)
        n_steps = config.partition.n_tuning_steps if np.ptp(targets) else 0
        run = TuningRun.start(self._store, task.table, task.settings, hyperparameters, None, n_steps, config)
        assert run is not None, "a node that has a split has a feature"
        self._run = run

    @functools.cached_property
    def _pool(self) -> SamplePool:
        return self._run.draw_pool(self._store, self._task.table)

    def run_steps(self) -> LeafKernel | None:
        """Take a few Adam steps. Return the kernel after the last one, and otherwise None."""
        task = self._task
        if self._run.n_remaining_steps:
            self._run = self._run.run_steps(self._store, self._pool, task.config.partition.steps_per_update)
        return None if self._run.n_remaining_steps else self._build_kernel()

    def run_all_steps(self) -> LeafKernel:
        """Finish the tuning, and return the kernel."""
        while (kernel := self.run_steps()) is None:
            pass
        return kernel

    def _build_kernel(self) -> LeafKernel:
        """Convert the tuned metric, with gamma folded into its scales."""
        solution = self._run.refit.engine.solution
        metric = solution.metric
        shift, scale, fill, _ = solution.scaling
        weights, directions = self._run.metric_learner.get_projection_parts()
        counts = np.bincount(self._rows.indices, minlength=len(scale)) * (scale > 0)
        counts[metric.warped_columns] = 0
        n_unwarped = min(
            np.count_nonzero(counts >= _MIN_COLUMN_COUNT),
            self._task.config.partition.max_columns - len(weights),
        )
        unwarped_columns = np.sort(np.argsort(-counts, kind="stable")[:n_unwarped])
        columns = np.concatenate((metric.warped_columns, unwarped_columns))
        factor = math.sqrt(solution.gamma)
        scales = factor * np.concatenate((weights, scale[unwarped_columns]))
        hyperparameters = self._run.hyperparameters
        return LeafKernel(
            columns=self._task.model_columns[columns],
            scaling=np.array([fill[columns], shift[columns], scales]),
            knots=np.ascontiguousarray(metric.knots),
            knot_values=np.ascontiguousarray(metric.knot_values),
            directions=np.ascontiguousarray(factor * directions),
            C=hyperparameters.C,
            epsilon=hyperparameters.epsilon,
            target_scale=self._target_scale,
        )
