"""The fit of many leaves at once: on threads, or on the workers of an executor.

A task has a copy of all that it needs, and starts from no earlier solution. Its result therefore does not
depend on where or when it runs.
"""

import contextvars
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvm.core import (
    LeafKernel,
    LeafSamples,
    LeafSVM,
    RowTable,
    build_row_table,
    call_with_one_blas_thread,
)
from streamsvm.models.auto.partition.forest import Forest
from streamsvm.models.auto.partition.kernel_tuning import KernelTask, KernelTuning
from streamsvm.models.auto.partition.tree import Leaf
from streamsvm.models.parallel import run_on_executor, run_on_threads

_PENDING_CACHE_FRACTION = 0.25  # Of `cache_size`: the limit on the size of the tasks that an executor has.

_current_executor = contextvars.ContextVar[Executor | None]("executor", default=None)


class _LeafProblem(NamedTuple):
    """The key of a leaf, its samples, and their raw rows in the same order."""

    key: int
    samples: LeafSamples
    table: RowTable

    def solve(self, kernel: LeafKernel, tol: float) -> LeafSVM:
        """Return the SVM of the samples under `kernel`."""
        row_indices = np.arange(len(self.samples.arrivals))
        return LeafSVM.fit(
            kernel,
            self.samples,
            lambda indices: kernel.embed_rows(self.table, row_indices[indices]),
            None,
            tol,
        )


class _FitTask(NamedTuple):
    """The fit of the leaves that share a kernel, which is tuned first if it is a `KernelTask`."""

    kernel: LeafKernel | KernelTask
    problems: list[_LeafProblem]
    tol: float
    keeps_points: bool  # Points are cheaper to compute again than to send between processes.

    def run(self) -> dict[int, LeafSVM]:
        """Return the SVM of each leaf, by its key."""
        kernel = self.kernel
        if isinstance(kernel, KernelTask):
            kernel = KernelTuning(kernel).run_all_steps()
        svms = {problem.key: problem.solve(kernel, self.tol) for problem in self.problems}
        if not self.keeps_points:
            for svm in svms.values():
                svm.points = None
        return svms


def _create_task(forest: Forest, siblings: list[Leaf], keeps_points: bool) -> _FitTask:
    """Return the task that fits `siblings`, which share a kernel."""
    problems = []
    for leaf in siblings:
        assert leaf.key is not None
        references = forest.list_samples(leaf)
        table = build_row_table(forest.samples.get_rows(references))
        problems.append(_LeafProblem(leaf.key, forest.get_leaf_samples(references), table))
    key = siblings[0].kernel_key
    kernel = forest.memo.kernels.get(key) or forest.create_kernel_task(key)
    return _FitTask(kernel, problems, forest.context.settings.tol, keeps_points)


def call_with_executor(executor: Executor | None, function: Callable[[], object]) -> None:
    """Call `function`, and let `fit_leaves` use `executor` until it returns.

    The executor is not an attribute of the backend, because a call can replace that with a refitted copy.
    """
    context = contextvars.copy_context()
    context.run(_current_executor.set, executor)
    context.run(function)


def fit_leaves(forest: Forest, report_progress: Callable[[int, int], object]) -> None:
    """Tune and solve each leaf of `forest` that has no solution.

    The work runs on the executor of an enclosing `call_with_executor`, and otherwise on `n_jobs` threads.
    `report_progress` receives the numbers of the fitted and of all such leaves, on the calling thread.
    """
    pending_leaves = {
        leaf.key: leaf for leaf in forest.iter_leaves() if leaf.key not in forest.memo.solutions
    }
    n_leaves = len(pending_leaves)
    if not n_leaves:
        return
    leaves_by_kernel = defaultdict(list)
    for leaf in pending_leaves.values():
        leaves_by_kernel[leaf.kernel_key].append(leaf)

    def store_result(svms: dict[int, LeafSVM]) -> None:
        for key, svm in svms.items():
            leaf = pending_leaves.pop(key)
            svm.kernel = forest.memo.kernels.get(leaf.kernel_key, svm.kernel)  # Siblings share one copy.
            forest.set_kernel(leaf.kernel_key, svm.kernel)
            forest.set_svm(leaf, svm)

    def report_counts() -> None:
        report_progress(n_leaves - len(pending_leaves), n_leaves)

    settings = forest.context.settings
    executor = _current_executor.get()
    tasks = (_create_task(forest, siblings, executor is None).run for siblings in leaves_by_kernel.values())
    if executor is None:
        n_threads = min(settings.n_jobs, len(leaves_by_kernel))
        run_tasks = partial(run_on_threads, tasks, store_result, report_counts, n_threads)
    else:
        max_pending_bytes = _PENDING_CACHE_FRACTION * settings.cache_size * 2**20
        run_tasks = partial(run_on_executor, tasks, store_result, report_counts, executor, max_pending_bytes)
    # The rounding of BLAS depends on its thread count, and threadpoolctl ignores a worker thread's limit.
    call_with_one_blas_thread(run_tasks)
