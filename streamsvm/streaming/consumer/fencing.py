"""A lock on a checkpoint file that a successor can revoke from a suspended process."""

import errno
import glob
import hashlib
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from streamsvm.extras import import_optional
from streamsvm.io.atomic import write_file_atomically
from streamsvm.streaming.polling import wait_until

filelock = import_optional("filelock", "kafka")

_NO_GROUP_TAG = "none"


class FencedError(OSError):
    """A write was rejected or aborted, and another process may since have stored newer state."""


class FencingLock:
    """The exclusive right to write a checkpoint, held through a locked file `.NAME.GROUP-RANDOM.claim`.

    The constructor acquires the lock. It removes a lock file of the same group immediately, because the group
    has reassigned the partition. It removes any other lock file only after its process has released it.

    Parameters
    ----------
    path
        The checkpoint. The lock file is in the same directory.
    timeout
        The seconds to wait for a process outside the group, after which OSError is raised.
    group
        The consumer group, if any.
    """

    def __init__(self, path: Path, timeout: float, group: str | None = None) -> None:
        self.path = path
        self._resolved_path = path.resolve()
        self._group_tag = _NO_GROUP_TAG if group is None else hashlib.sha256(group.encode()).hexdigest()[:16]
        self._lock_path = self._resolved_path.with_name(
            f".{self._resolved_path.name}.{self._group_tag}-{secrets.token_hex(4)}.claim"
        )
        self._lock = filelock.FileLock(self._lock_path, thread_local=False)
        # The jitter keeps two competing processes from colliding on every attempt.
        if not wait_until(self._try_acquire, timeout, interval=0.02, jitter=0.08):
            raise OSError(f"{path} is in use by another consumer; each group needs its own state")

    def _try_acquire(self) -> bool:
        """Acquire the lock unless a process outside the group holds it. Return whether it was acquired."""
        self._lock.acquire()
        other_lock_paths = [file for file in self._list_sibling_files("claim") if file != self._lock_path]
        if not all(self._is_same_group(file) or _is_unlocked(file) for file in other_lock_paths):
            self.release()
            return False
        # Remove the lock files first: see `_iter_parts_if_held`. A killed process can leave temporary files,
        # whose samples an erasure would miss.
        for file in other_lock_paths:
            file.unlink(missing_ok=True)
        for file in self._list_sibling_files("tmp"):
            file.unlink(missing_ok=True)
        return True

    def _list_sibling_files(self, suffix: str) -> list[Path]:
        return list(self._resolved_path.parent.glob(f".{glob.escape(self._resolved_path.name)}.*.{suffix}"))

    def _is_same_group(self, file: Path) -> bool:
        return self._group_tag != _NO_GROUP_TAG and f".{self._group_tag}-" in file.name

    def write(self, buffers: Iterable[Any], suffix: str = "") -> None:
        """Atomically replace the checkpoint, or the file whose name is the checkpoint's plus `suffix`.

        Raises
        ------
        FencedError
            If another process has revoked the lock.
        """
        try:
            write_file_atomically(
                f"{self._resolved_path}{suffix}" if suffix else self.path, self._iter_parts_if_held(buffers)
            )
        except OSError as error:
            if error.errno == errno.ENOENT and self._resolved_path.parent.is_dir():
                raise FencedError(f"another consumer has taken over {self.path}") from None
            raise

    def _iter_parts_if_held(self, buffers: Iterable[Any]) -> Iterator[Any]:
        """Yield `buffers` if the lock file exists. The check runs after the temporary file has been created.

        A successor removes the lock file, and then the temporary files. Wherever this process is suspended,
        it therefore either fails this check or has no file left to rename.
        """
        self._lock_path.stat()
        yield from buffers

    def release(self) -> None:
        """Remove the lock file and release the lock."""
        self._lock_path.unlink(missing_ok=True)
        self._lock.release()


def _is_unlocked(file: Path) -> bool:
    """Return whether no process holds the lock on `file`."""
    try:
        with filelock.FileLock(file, timeout=0):
            return True
    except filelock.Timeout:
        return False
