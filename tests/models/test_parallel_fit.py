"""The fit of the partition trees' leaves on threads and on executors."""

import itertools
import math
import os
import signal
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from streamsvm import AutoSVC, AutoSVR
from streamsvm.models import parallel
from streamsvm.models.auto.partition import batch_fit
from streamsvm.models.auto.partition.forest import Forest
from streamsvm.models.auto.partition.memo import ForestMemo
from streamsvm.models.auto.partition.plan import ForestPlan
from streamsvm.models.state import progress
from tests.core.test_linear import FakeTerminal
from tests.dask_cluster import start_local_cluster
from tests.guarantees.checkpoints import assert_checkpoints_equivalent, serialize_checkpoint
from tests.guarantees.partition_trees import QUERIES, SMALL_CONFIG, apply_config, get_forest, make_data

ROW_COUNT = 500  # The smallest batch that is fitted at once.


@pytest.fixture(autouse=True)
def small_trees(monkeypatch):
    apply_config(monkeypatch)


class InterceptingExecutor(Executor):
    """Submits `replace(index, task)` to `executor` instead of each task."""

    def __init__(self, executor, replace):
        self._executor = executor
        self._replace = replace
        self._indices = itertools.count()

    def submit(self, function, *arguments):
        return self._executor.submit(self._replace(next(self._indices), partial(function, *arguments)))


class ManualExecutor(Executor):
    """Keeps each task pending until `run_newest_task` is called."""

    def __init__(self):
        self.tasks = {}

    def submit(self, function, *arguments):
        self.tasks[future := Future()] = partial(function, *arguments)
        return future

    def run_newest_task(self):
        future, task = self.tasks.popitem()
        future.set_result(task())


def fit_model(model_class, executor=None, **params):
    model = model_class(**params)
    model.learn_many(*make_data(model_class, ROW_COUNT), executor=executor)
    assert model.members[-1].kernel == "partitioned_rbf"
    return model


def assert_models_identical(first, second):
    assert first.members == second.members
    np.testing.assert_array_equal(first.decision_many(QUERIES), second.decision_many(QUERIES))


@pytest.mark.parametrize("model_class", [AutoSVC, AutoSVR])
def test_threads_and_executor_give_same_model_as_one_thread(model_class):
    expected = fit_model(model_class)
    submitted_indices = []
    with ThreadPoolExecutor(2) as pool:
        executor = InterceptingExecutor(pool, lambda index, task: submitted_indices.append(index) or task)
        distributed_model = fit_model(model_class, executor)
    assert len(submitted_indices) > 2
    assert_checkpoints_equivalent(distributed_model, expected)
    models = [expected, distributed_model, fit_model(model_class, n_jobs=2)]
    rows, targets = make_data(model_class, 5, seed=1)
    for model in models:
        model.learn_many(rows, targets)
        assert_models_identical(model, expected)
    assert distributed_model.certificate().kkt_violation <= 1e-6


def test_refit_after_erasure_uses_n_jobs_threads(monkeypatch):
    model, expected = fit_model(AutoSVR, n_jobs=2), fit_model(AutoSVR)
    erased_ids = range(0, ROW_COUNT, 20)
    for variant in (expected, model):
        variant.forget_many(erased_ids)
    expected.flush()
    thread_ids, barrier = set(), threading.Barrier(2, timeout=60)
    run_task = batch_fit._FitTask.run

    def run_after_both_threads_start(task):
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait()
        return run_task(task)

    monkeypatch.setattr(batch_fit._FitTask, "run", run_after_both_threads_start)
    assert_models_identical(model, expected)
    assert len(thread_ids) == 2


def test_dask_fit_with_killed_worker_gives_same_model(tmp_path):
    marker_path = tmp_path / "killed"

    def kill_worker_once(task):
        if not marker_path.exists():
            marker_path.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return task()

    with start_local_cluster(tmp_path) as client:
        worker_pids = set(client.run(os.getpid).values())
        executor = InterceptingExecutor(
            client.get_executor(), lambda index, task: partial(kill_worker_once, task) if index == 2 else task
        )
        model = fit_model(AutoSVC, executor)
        assert type(parallel.to_executor(client)) is type(client.get_executor())
    assert int(marker_path.read_text()) in worker_pids
    assert_models_identical(model, fit_model(AutoSVC))


@pytest.mark.parametrize("error_class", [ValueError, KeyboardInterrupt])
def test_failed_task_leaves_model_unchanged(error_class):
    def raise_error():
        raise error_class

    model = AutoSVR()
    model.learn_many(*make_data(AutoSVR, 20, seed=1))
    expected = serialize_checkpoint(model)
    with ThreadPoolExecutor(1) as pool, pytest.raises(error_class):
        executor = InterceptingExecutor(pool, lambda index, task: raise_error if index == 1 else task)
        model.learn_many(*make_data(AutoSVR, ROW_COUNT), executor=executor)
    assert serialize_checkpoint(model) == expected
    assert batch_fit._current_executor.get() is None


def test_unsplit_root_keeps_its_block_for_tuning():
    plan = ForestPlan(ROW_COUNT - SMALL_CONFIG.partition.block_size, -math.inf, shuffle_end=0)
    forest = Forest(get_forest(fit_model(AutoSVR)).context, plan, ForestMemo())
    forest.drop_unused_results()
    for tree in forest.trees:
        forest.get_kernel(tree.leaves[0].block_key)
    assert len(forest.memo.kernels) == len(forest.trees)


def test_learn_many_rejects_invalid_executor():
    with pytest.raises(TypeError, match=r"executor must be a concurrent\.futures\.Executor.*not 2"):
        AutoSVC().learn_many([[0.0]], [0], executor=2)


@pytest.mark.parametrize(("max_pending_bytes", "max_pending_count"), [(0, 2), (3500, 4)])
def test_run_on_executor_limits_pending_tasks(monkeypatch, max_pending_bytes, max_pending_count):
    monkeypatch.setattr(parallel, "_POLL_INTERVAL_SECONDS", 0.0)
    executor, results, pending_counts = ManualExecutor(), [], []

    def run_one_task():
        pending_counts.append(len(executor.tasks))
        if executor.tasks:
            executor.run_newest_task()

    tasks = (partial(len, bytes(1000 + index)) for index in range(10))
    parallel.run_on_executor(tasks, results.append, run_one_task, executor, max_pending_bytes)
    assert sorted(results) == list(range(1000, 1010))
    assert max(pending_counts) == max_pending_count


def test_run_on_executor_cancels_pending_tasks_after_interrupt(monkeypatch):
    monkeypatch.setattr(parallel, "_POLL_INTERVAL_SECONDS", 0.0)
    executor = ManualExecutor()
    with pytest.raises(KeyboardInterrupt):
        parallel.run_on_executor(
            itertools.repeat(int), id, partial(signal.raise_signal, signal.SIGINT), executor, 0
        )
    assert [future.cancelled() for future in executor.tasks] == [True, True]


@pytest.mark.parametrize("is_raised_by_caller", [True, False])
def test_run_on_threads_stops_all_threads_after_exception(is_raised_by_caller):
    def raise_on_one_thread():
        if (threading.current_thread() is threading.main_thread()) == is_raised_by_caller:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):  # The tasks are endless, so this returns only if both stop.
        parallel.run_on_threads(itertools.repeat(raise_on_one_thread), id, int, 2)


def test_progress_line_counts_leaves(monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", stderr := FakeTerminal())
    texts = []
    show_text = progress._ProgressLine._show_text
    monkeypatch.setattr(
        progress._ProgressLine, "_show_text", lambda line, text: (texts.append(text), show_text(line, text))
    )
    fit_model(AutoSVR)
    n_leaves = int(texts[-1].split()[0])
    assert {f"2 of {n_leaves} leaves", f"{n_leaves} of {n_leaves} leaves"} <= set(texts)
    assert f"solved: {n_leaves} leaves for {ROW_COUNT} samples" in stderr.getvalue()
