"""Atomicity and locking for every call to a model.

All access to a `ModelState` goes through `TransactionManager.run`, which gives these guarantees and no
others:

1. A call is atomic. After any exception, including a KeyboardInterrupt at any line, the model has either
   all of the call's changes or none of them.
2. Calls from different threads are serialized by one re-entrant lock for each model.
3. A nested call, such as one from a signal handler, reads a copy of the last committed state. If it would
   modify the model, it raises RuntimeError. The library installs no signal handler.
4. A fork waits for the locks of all models, so a child never starts in the middle of another thread's call.

Nothing is undone in place. A failure only marks the state as failed, and the next call rebuilds it from the
last committed snapshot. The rebuild is skipped for invalid input that was rejected before any change. Code
that modifies a model must therefore follow these rules:

- Keep the committed state readable at every line. Before overwriting part of it, create a savepoint in the
  core's `Transaction`, or modify a copy and swap that in with `ModelState.replace_state`.
- Commit in one step. Assignments that must happen together have no call between them, because Python can run
  a signal handler at any call.
- Add a feature name, label or id before its sample is learned, and remove it only after a commit.
- Decorate each operation that modifies the model with `mark_mutating`.
- Acquire a lock inside `try`, as `call_with_lock` does. On CPython 3.14, an interrupt at the start of a
  `with` block can leave the lock held.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from streamsvm.core import call_with_lock
from streamsvm.models.state.model_state import MUTATING_OPERATIONS, REBUILD_EXEMPT_OPERATIONS, ModelState

_IDLE, _RUNNING, _FAILED = range(3)
_INPUT_ERRORS = (TypeError, ValueError)

_LOCKS: weakref.WeakSet[Any] = weakref.WeakSet()  # The lock of every live model.
_REGISTRY_LOCK = threading.RLock()  # Protects `_LOCKS`.
_acquired_locks: list[Any] = []  # Held for the duration of a fork.


def create_fork_safe_lock() -> Any:
    """Create a re-entrant lock that is acquired before every fork, and released after it."""
    lock = threading.RLock()
    call_with_lock(_REGISTRY_LOCK, _LOCKS.add, lock)
    return lock


def _acquire_all_locks() -> None:
    """Acquire the registry lock and every registered lock, retrying until all are free at once."""
    while True:
        _REGISTRY_LOCK.acquire()
        _acquired_locks.append(_REGISTRY_LOCK)
        busy_lock = None
        for lock in list(_LOCKS):
            if not lock.acquire(blocking=False):
                busy_lock = lock
                break
            _acquired_locks.append(lock)
        if busy_lock is None:
            return
        # Release all locks before blocking on `busy_lock`, to avoid a lock-order deadlock.
        _release_all_locks()
        call_with_lock(busy_lock, lambda: None)


def _release_all_locks() -> None:
    """Release the locks that `_acquire_all_locks` acquired, in reverse order."""
    locks = _acquired_locks.copy()
    _acquired_locks.clear()
    for lock in reversed(locks):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
    )


class TransactionManager:
    """Runs operations on one model's state, under the rules in this module's docstring.

    Parameters
    ----------
    state
        The state to protect.
    """

    def __init__(self, state: ModelState) -> None:
        self.state = state
        self._lock = create_fork_safe_lock()
        self._phase = _IDLE

    def run[Result](self, operation: Callable[..., Result], *arguments: Any) -> Result:
        """Call `operation(state, *arguments)` as one transaction.

        Parameters
        ----------
        operation
            A function of the `ModelState`, such as one of its methods.
        *arguments
            Its remaining arguments.

        Returns
        -------
        Result
            The result of `operation`.
        """
        lock = self._lock
        try:  # `call_with_lock`, inlined because every prediction passes through here.
            lock.acquire()
            state = self.state
            if self._phase == _RUNNING:
                return self._run_nested(operation, arguments)
            if self._phase == _FAILED:
                state.replace_state(state.copy())
            try:
                self._phase = _RUNNING
                if state.may_need_refresh and operation not in REBUILD_EXEMPT_OPERATIONS:
                    state.refresh_encoding()
                if state.backend.needs_rebuild and operation not in REBUILD_EXEMPT_OPERATIONS:
                    state.rebuild()
                result = operation(state, *arguments)
                if state.transaction.savepoints:
                    state.transaction.close()
                self._phase = _IDLE
            except BaseException as error:
                self._phase = _FAILED  # Set before any call, at which Python could handle another signal.
                if isinstance(error, _INPUT_ERRORS) and not state.transaction.has_changes:
                    state.drop_unused_names()
                    self._phase = _IDLE
                raise
            return result
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # A signal aborted the wait in `acquire`.
                pass

    def _run_nested[Result](self, operation: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        """Run a read-only `operation` on a copy of the committed state, while another call is in progress."""
        if operation in MUTATING_OPERATIONS:
            raise RuntimeError("a model cannot be changed while another call to it is in progress")
        return TransactionManager(self.state.copy()).run(operation, *arguments)
