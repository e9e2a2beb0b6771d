"""Tests of a model's effect on its process: memory, BLAS threads, garbage collection and early errors."""

import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_info

import streamsvm
from streamsvm import SVC
from streamsvm.core.native.jit import run_compilation
from tests.guarantees.streams import draw_samples, learn_samples
from tests.guarantees.subprocesses import assert_succeeded, run_python
from tests.internals import get_svm_state
from tests.oracle import assert_optimal, learn_rows, make_blobs

MIB = 2**20


def make_rows_with_new_categories(start, stop):
    return [{"a": index % 7, "session": f"session {index}"} for index in range(start, stop)]


def make_labels(start, stop):
    return [index % 7 > 3 for index in range(start, stop)]


def learn_batch(model, start, stop):
    model.learn_many(make_rows_with_new_categories(start, stop), make_labels(start, stop))


def predict_batch(model, start, stop):
    model.predict_many(make_rows_with_new_categories(start, stop))


@pytest.mark.parametrize("process_batch", [learn_batch, predict_batch])
def test_memory_is_bounded_for_batches_with_unique_categories(process_batch):
    model = SVC(window=50)
    learn_batch(model, 0, 100)
    sizes = []
    for start in range(100, 10_000, 100):
        process_batch(model, start, start + 100)
        sizes.append(model._raw_memory_usage)
    assert max(sizes[10:]) <= 1.5 * max(sizes[:10])


@pytest.fixture
def disabled_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("disabled_gc")
def test_mutate_frees_old_state_without_garbage_collection():
    samples = draw_samples(SVC(), 2400)
    model = learn_samples(SVC(), samples[:2000])
    sizes = []
    for step in range(40):
        model.mutate({"C": 2 + step % 2})
        learn_samples(model, samples[2000 + 10 * step :][:10])
        sizes.append(psutil.Process().memory_info().rss)
    assert max(sizes) - max(sizes[:5]) < 60 * MIB


def get_blas_thread_counts():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_concurrent_predictions_restore_blas_thread_count():
    X = np.random.default_rng(0).normal(size=(500, 40))
    models = [SVC(), SVC()]
    for model in models:
        model.learn_many(X, X[:, 0] > 0)

    def predict_repeatedly(model):
        for _ in range(10):
            model.decision_many(X)

    # Under a limit set by this test, threadpoolctl would ignore the other threads and hide the bug.
    initial = get_blas_thread_counts()
    if max(initial, default=1) == 1:
        pytest.skip("BLAS has only one thread")
    with ThreadPoolExecutor(2) as executor:
        for _ in range(20):
            list(executor.map(predict_repeatedly, models))
            assert get_blas_thread_counts() == initial


# The memory limit protects the machine from a loader that reads the entire file.
LOAD_WITH_MEMORY_LIMIT_SCRIPT = """
import resource, sys, time
import pytest
from streamsvm import load

resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
start = time.process_time()
with pytest.raises(ValueError, match="checkpoint"):
    load(sys.argv[1])
assert time.process_time() - start < 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and Linux's limit on memory")
def test_load_rejects_checkpoint_padded_to_8_gb_without_reading_it(tmp_path):
    path = tmp_path / "model.svm"
    streamsvm.save(learn_samples(SVC(), draw_samples(SVC(), 10)), path)
    os.truncate(path, 8 * 2**30)  # The file is sparse, so the padding uses no disk space.
    child = run_python("-c", LOAD_WITH_MEMORY_LIMIT_SCRIPT, path, OPENBLAS_NUM_THREADS="1")
    path.unlink()
    assert_succeeded(child)


def test_disabled_jit_raises_error_that_names_environment_variable():
    program = "import streamsvm; streamsvm.SVC().learn_one({'a': 1.0}, True)"
    child = run_python("-c", program, NUMBA_DISABLE_JIT="1")
    assert child.returncode == 1
    message = child.stderr.splitlines()[-1]
    assert "NUMBA_DISABLE_JIT" in message
    assert not message.startswith("AttributeError")


def test_singleton_classes_get_no_dedicated_subproblem():
    X, y = make_blobs(0, 400)
    y[200:240] = np.arange(2, 42)
    model = learn_rows(SVC(), X, y)
    # The shared subproblem, and that of the two frequent classes.
    assert len(get_svm_state(model).subproblems) == 2
    assert_optimal(model, X, y)


def test_concurrent_compilations_restore_gc_threshold():
    initial = gc.get_threshold()
    started, finished = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as executor:

        def start_second_compilation():
            executor.submit(run_compilation, lambda: (started.set(), finished.wait()))
            started.wait()

        run_compilation(start_second_compilation)
        finished.set()
    assert gc.get_threshold() == initial
