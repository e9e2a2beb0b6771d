"""Consumer processes with fault injection. They start quickly, from a fork server that has loaded the
compiled code.
"""

import itertools
import json
import multiprocessing
import os
import pkgutil
import resource
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import streamsvm
from streamsvm.cli import main
from streamsvm.streaming.consuming import consume
from streamsvm.streaming.kafka import clients, fetcher, service
from streamsvm.streaming.polling import wait_until
from tests.consumers import make_mixed_messages, make_model

TIMEOUT_SECONDS = 120  # It only keeps a failing test from hanging.
_FORK_SERVER_VARIABLE = "STREAMSVM_TEST_FORK_SERVER"
_FREEZE_REQUEST_FILE = "freeze-request"


def wait_for_result(condition):
    """Return the first true result of `condition`, or fail after the timeout."""
    result = None

    def evaluate_condition():
        nonlocal result
        result = condition()
        return result

    assert wait_until(evaluate_condition, TIMEOUT_SECONDS, interval=0.05), (
        f"the condition is false after {TIMEOUT_SECONDS} seconds"
    )
    return result


def _inject_signal(signal_number, function, should_raise):
    """Raise the signal before each call of `function` (a method or `os.fsync`) if `should_raise()`."""
    class_name, _, name = function.__qualname__.rpartition(".")
    owner = pkgutil.resolve_name(f"{function.__module__}:{class_name}") if class_name else os
    original = getattr(owner, name)

    def wrapper(*args, **keywords):
        if should_raise():
            signal.raise_signal(signal_number)
        return original(*args, **keywords)

    setattr(owner, name, wrapper)


def _inject_signal_at_call(signal_number, function, call_number):
    """Raise the signal before call `call_number` (from 1) of `function`."""
    call_counter = itertools.count(1)
    _inject_signal(signal_number, function, lambda: next(call_counter) == call_number)


def _run_consumer(
    arguments,
    directory,
    kill_at=None,
    freeze_at=None,
    freeze_on_request_at=None,
    file_limit=None,
    batch_size=None,
    max_queued=None,
    shutdown_timeout=None,
    max_batch_seconds=None,
):
    """Inject the faults, and run the command.

    `kill_at` and `freeze_at` are (function, call_number) pairs. `freeze_on_request_at` is the function before
    whose next call the process suspends itself after `ConsumerProcess.request_freeze`.
    """
    os.chdir(directory)
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_APPEND), stream.fileno())
    if kill_at:
        _inject_signal_at_call(signal.SIGKILL, *kill_at)
    if freeze_at:
        _inject_signal_at_call(signal.SIGSTOP, *freeze_at)
    if freeze_on_request_at:
        _inject_signal(signal.SIGSTOP, freeze_on_request_at, Path(_FREEZE_REQUEST_FILE).exists)
    if file_limit:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    if batch_size:
        fetcher.FETCH_BATCH_SIZE = batch_size
    if max_queued:
        fetcher.MAX_QUEUED_RECORDS = max_queued
    if shutdown_timeout:
        clients._SHUTDOWN_TIMEOUT_SECONDS = clients._CLOSE_TIMEOUT_SECONDS = shutdown_timeout
    if max_batch_seconds is not None:
        service._MAX_BATCH_SECONDS = max_batch_seconds
    main(arguments)


class ConsumerProcess:
    """A `streamsvm consume` process whose stdout and stderr are files in `directory`."""

    def __init__(self, arguments, directory, **faults):
        directory.mkdir()
        self._directory = directory
        for name in ("stdout", "stderr"):
            (directory / name).touch()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self.process = context.Process(target=_run_consumer, args=(arguments, directory), kwargs=faults)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
            patch.setenv(_FORK_SERVER_VARIABLE, "1")
            self.process.start()

    @property
    def log(self):
        return (self._directory / "stderr").read_text()

    @property
    def is_suspended(self):
        return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED

    def request_freeze(self):
        (self._directory / _FREEZE_REQUEST_FILE).touch()

    def resume_process(self):
        (self._directory / _FREEZE_REQUEST_FILE).unlink(missing_ok=True)
        os.kill(self.process.pid, signal.SIGCONT)

    def wait(self):
        self.process.join(TIMEOUT_SECONDS)
        return self.process.exitcode

    def wait_until(self, condition):
        def evaluate_condition():
            assert self.process.is_alive(), self.log
            return condition()

        return wait_for_result(evaluate_condition)

    def wait_for_summary(self):
        assert self.wait() == 0, self.log
        return json.loads((self._directory / "stdout").read_text())

    def stop(self):
        self.process.terminate()
        return self.wait_for_summary()

    def wait_for_error(self):
        assert self.wait() == 2, self.log
        [line] = [line for line in self.log.splitlines() if not line.startswith(("Info:", "Warning:"))]
        return line


def _import_lazy_modules():
    """Import what the command imports on demand, so that no forked consumer has to."""
    import streamsvm.cli.consume
    import streamsvm.streaming.kafka.schema_registry
    import streamsvm.streaming.kafka.startup
    import streamsvm.streaming.kafka.summary  # noqa: F401


def _load_compiled_code():
    for model_factory in (make_model, streamsvm.AutoSVC):
        with tempfile.TemporaryDirectory() as directory:
            for seed in range(2):
                options = {"target": "y", "id": "id", "checkpoint": Path(directory, "m"), "on_output": repr}
                processor = consume(
                    [message for message in make_mixed_messages(120, seed) if message != "{broken"],
                    model_factory(),
                    **options,
                )
            processor.model.certificate()


if os.environ.get(_FORK_SERVER_VARIABLE):
    _import_lazy_modules()
    _load_compiled_code()
