"""Protection against exceptions that signal handlers raise, such as KeyboardInterrupt.

Such an exception inside Numba or LLVM can leave them broken for the rest of the process, so
`call_with_signals_deferred` postpones the handlers during compilation.

On CPython 3.14 a handler can also run between `__enter__` and the body of `with lock:`, where no `__exit__`
is pending, and leave the lock acquired. `call_with_lock` avoids that by acquiring inside `try`, with
`release` as the first call of `finally`.
"""

import _thread
import signal
import threading
from collections.abc import Callable
from queue import SimpleQueue
from types import FrameType
from typing import Any

_saved_handlers: dict[int, Any] = {}  # The application's handlers, while they are replaced.
_pending_signals: list[int] = []


def _record_pending_signal(signal_number: int, frame: FrameType | None) -> None:
    _pending_signals.append(signal_number)


def _is_main_thread() -> bool:
    """Return whether this is the main thread, the only one on which Python runs signal handlers."""
    return threading.current_thread() is threading.main_thread()


def deliver_deferred_signals() -> None:
    """Run the application's handlers for all pending signals. Call this only where an exception is safe."""
    if _pending_signals and _is_main_thread():
        signal_number = _pending_signals.pop(0)
        handler: Any = _saved_handlers.get(signal_number) or signal.getsignal(signal_number)
        try:
            handler(signal_number, None)
        finally:  # A signal left pending would be raised in an unrelated later call.
            deliver_deferred_signals()


def call_with_signals_deferred[Result](function: Callable[[], Result]) -> Result:
    """Return `function()`. Signal handlers run afterwards, or where it calls `deliver_deferred_signals`."""
    if _saved_handlers or not _is_main_thread():
        return function()
    try:
        for signal_number in signal.valid_signals():
            if callable(handler := signal.getsignal(signal_number)):
                _saved_handlers[signal_number] = handler
                signal.signal(signal_number, _record_pending_signal)
        return function()
    finally:
        try:
            for saved_number, saved_handler in _saved_handlers.items():
                signal.signal(saved_number, saved_handler)
        finally:
            _saved_handlers.clear()
        deliver_deferred_signals()


def call_with_lock[Result](lock: threading.RLock, function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, called while the re-entrant `lock` is held.

    A signal can abort `acquire` only while it waits for another thread, and then `release` raises and
    changes nothing. A nested call never waits, so it releases exactly the level that it acquired.
    """
    try:
        lock.acquire()
        return function(*arguments)
    finally:
        try:  # noqa: SIM105 - `suppress` would run Python code, and so signal handlers, before the release.
            lock.release()
        except RuntimeError:
            pass


class WorkerPool:
    """A pool of `n_threads` threads that a signal handler's exception cannot deadlock.

    `ThreadPoolExecutor` and `threading.Thread` take locks with `with`, so this uses only primitives that are
    implemented in C. The threads start on first use, and `close` must be called.
    """

    def __init__(self, n_threads: int) -> None:
        self._n_threads = n_threads
        self._threads: list[Any] = []
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def run_on_all_threads(self, function: Callable[[], None]) -> None:
        """Call `function` here and once for each thread, wait for all calls, and raise the first error."""
        errors: SimpleQueue[BaseException | None] = SimpleQueue()

        def run_task() -> None:
            try:
                function()
            except BaseException as error:
                errors.put(error)
            else:
                errors.put(None)

        while len(self._threads) < self._n_threads:
            self._threads.append(_thread.start_joinable_thread(self._process_tasks))
        for _ in self._threads:
            self._tasks.put(run_task)
        function()
        for _ in self._threads:
            if (error := errors.get()) is not None:
                raise error

    def _process_tasks(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
        self._tasks.put(None)  # Pass the stop signal on to the next thread.

    def close(self) -> None:
        """Wait until the threads have finished their tasks and exited."""
        self._tasks.put(None)
        for thread in self._threads:
            thread.join()
