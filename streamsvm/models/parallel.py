"""The execution of independent tasks on threads, or on the workers of a `concurrent.futures.Executor`.

A task is a function without arguments that shares no mutable state. Tasks are taken from their iterator only
when they are due, so few of them are in memory at once.
"""

import pickle
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from streamsvm.core import WorkerPool, call_with_lock

_MIN_PENDING_TASKS = 2
_POLL_INTERVAL_SECONDS = 0.5


def to_executor(executor: Any) -> Executor | None:
    """Return the argument `executor`, or the executor of a Dask client. Raise TypeError for another type."""
    if executor is None or isinstance(executor, Executor):
        return executor
    if hasattr(executor, "get_executor"):
        return to_executor(executor.get_executor())
    raise TypeError(
        f"executor must be a concurrent.futures.Executor, a Dask Client or None, not {executor!r}"
    )


def submit_task[Result](executor: Executor, task: Callable[[], Result]) -> Future[Result]:
    """Submit `task` with a unique argument, because Dask merges calls that have equal arguments."""
    return executor.submit(_run_task, task, uuid.uuid4().hex)


def _run_task[Result](task: Callable[[], Result], task_id: str) -> Result:
    """Return `task()`."""
    return task()


def _run_pickled_task(payload: bytes) -> bytes:
    """Run the task in `payload`, and return its pickled result."""
    return pickle.dumps(pickle.loads(payload)())


def run_on_executor[Result](
    tasks: Iterator[Callable[[], Result]],
    store_result: Callable[[Result], object],
    report_progress: Callable[[], object],
    executor: Executor,
    max_pending_bytes: float,
) -> None:
    """Run `tasks` on `executor`. After any exception, cancel those that are pending.

    Tasks and results are passed as bytes. Dask would otherwise traverse and hash them, and could return
    read-only arrays, for which Numba would compile new signatures.

    Parameters
    ----------
    tasks
        The tasks. They and their results must be picklable.
    store_result
        Receives each result, in order of completion.
    report_progress
        Called after each result, and periodically while none arrives.
    executor
        Runs the tasks.
    max_pending_bytes
        No task is submitted while the pickles of two or more pending tasks have this total size.
    """
    pending_sizes: dict[Future[bytes], int] = {}
    # Unlike `concurrent.futures.wait`, this queue has no lock that a KeyboardInterrupt could leave acquired.
    completed: SimpleQueue[Future[bytes]] = SimpleQueue()

    def collect_result() -> None:
        try:
            future = completed.get(timeout=_POLL_INTERVAL_SECONDS)
        except Empty:
            pass
        else:
            del pending_sizes[future]
            store_result(pickle.loads(future.result()))
        report_progress()

    try:
        for payload in map(pickle.dumps, tasks):
            future = submit_task(executor, partial(_run_pickled_task, payload))
            pending_sizes[future] = len(payload)
            future.add_done_callback(completed.put)
            while not completed.empty() or (
                len(pending_sizes) >= _MIN_PENDING_TASKS and sum(pending_sizes.values()) >= max_pending_bytes
            ):
                collect_result()
        while pending_sizes:
            collect_result()
    finally:
        for future in pending_sizes:
            future.cancel()


def run_on_threads[Result](
    tasks: Iterator[Callable[[], Result]],
    store_result: Callable[[Result], object],
    report_progress: Callable[[], object],
    n_threads: int,
) -> None:
    """Run `tasks` on `n_threads` threads, including the calling one. After any exception, start no more.

    Parameters
    ----------
    tasks, store_result
        The tasks, and the function that receives each result. Only one thread at a time uses either.
    report_progress
        Called on the calling thread after each of its tasks, and at the end.
    n_threads
        At least 1.
    """
    lock = threading.RLock()
    calling_thread_id = threading.get_ident()
    is_stopped = False

    def run_tasks() -> None:
        nonlocal is_stopped
        try:
            while not is_stopped and (task := call_with_lock(lock, next, tasks, None)) is not None:
                result = task()
                if not is_stopped:
                    call_with_lock(lock, store_result, result)
                if threading.get_ident() == calling_thread_id:
                    report_progress()
        except BaseException:
            is_stopped = True
            raise

    pool = WorkerPool(n_threads - 1)
    try:
        pool.run_on_all_threads(run_tasks)
    finally:
        is_stopped = True
        pool.close()
    report_progress()
