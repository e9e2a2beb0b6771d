"""Tests that an exception from a signal handler leaves no lock held and no worker thread blocked."""

import random
import signal
import sys
import threading
from functools import partial

import pytest

from streamsvm.core.native.signals import WorkerPool, call_with_lock

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the signals come from Linux's timers")


@pytest.fixture
def repeat_until_interrupted():
    """Yield a function that calls its argument in a loop, until a signal arrives after a random delay."""
    rng = random.Random(0)

    def repeat(function):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-5, 3e-4))
            while True:
                function()

    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield repeat
    signal.signal(signal.SIGALRM, previous_handler)


def is_available_to_other_thread(lock):
    results = []
    thread = threading.Thread(target=lambda: results.append(lock.acquire(blocking=False)))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("outer_depth", [0, 1])
def test_call_with_lock_restores_lock_depth_after_interrupt(repeat_until_interrupted, outer_depth):
    lock = threading.RLock()
    for _ in range(outer_depth):
        lock.acquire()
    for _ in range(300):
        repeat_until_interrupted(lambda: call_with_lock(lock, call_with_lock, lock, int))
    for _ in range(outer_depth):
        lock.release()
    assert is_available_to_other_thread(lock)


def test_worker_pool_closes_after_interrupt(repeat_until_interrupted):
    for _ in range(300):
        pool = WorkerPool(2)
        repeat_until_interrupted(partial(pool.run_on_all_threads, int))
        pool.close()
        assert all(thread.is_done() for thread in pool._threads)


def test_worker_pool_raises_error_of_worker_thread():
    caller = threading.get_ident()

    def fail_on_worker():
        if threading.get_ident() != caller:
            raise MemoryError

    pool = WorkerPool(2)
    with pytest.raises(MemoryError):
        pool.run_on_all_threads(fail_on_worker)
    pool.close()
