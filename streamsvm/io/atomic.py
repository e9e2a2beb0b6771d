"""Atomic replacement of a file, so that a crash leaves either the old contents or the new ones."""

import contextlib
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

if sys.platform != "win32":
    import fcntl

_TOKEN_BYTES = 4  # The random part of a temporary file's name.


def write_file_atomically(path: str | os.PathLike[str], buffers: Iterable[Any]) -> None:
    """Write `buffers` to a temporary file, sync it to disk, and rename it to `path`.

    The temporary files that killed writers of `path` have left are removed first.

    Parameters
    ----------
    path
        The file to create or replace. An existing file's permissions are preserved. The temporary file is in
        the same directory, and is named `.NAME.RANDOM.tmp`.
    buffers
        The contents, as bytes-like objects.

    Raises
    ------
    OSError
        If `path` is not a regular file, or cannot be written.
    """
    target_path = Path(path).resolve()
    if target_path.exists() and not target_path.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    _remove_orphaned_files(target_path)
    temporary_path = target_path.with_name(f".{target_path.name}.{secrets.token_hex(_TOKEN_BYTES)}.tmp")
    try:
        while True:
            with temporary_path.open("xb") as file:
                if not _lock_new_file(file):
                    continue
                if target_path.exists():
                    shutil.copymode(target_path, temporary_path)
                file.writelines(buffers)
                file.flush()
                os.fsync(file.fileno())
                if sys.platform == "win32":  # An open file cannot be renamed.
                    file.close()
                temporary_path.replace(target_path)  # The lock is held until after the rename.
                break
    except OSError as error:
        # Raised by a signal handler (a TimeoutError, for example), not by a system call.
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error
    finally:
        # The file was already renamed, or the original error is propagating.
        with contextlib.suppress(OSError):
            temporary_path.unlink()
    if os.name == "posix":
        directory_descriptor = os.open(target_path.parent, os.O_RDONLY)
        try:
            os.fsync(directory_descriptor)
        finally:
            os.close(directory_descriptor)


@contextlib.contextmanager
def _ignore_system_call_errors() -> Iterator[None]:
    """Suppress an OSError from a system call, but not one from a signal handler, which has no errno."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise


def _lock_new_file(file: BinaryIO) -> bool:
    """Lock `file` until it is closed. Return False if another writer removed it before it was locked."""
    if sys.platform != "win32":
        with _ignore_system_call_errors():  # On a file system without locks, no writer removes the file.
            fcntl.flock(file, fcntl.LOCK_EX)
    return os.path.exists(file.name)


def _remove_orphaned_files(target_path: Path) -> None:
    """Remove each temporary file of `target_path` that no running writer holds, where that is permitted."""
    pattern = re.compile(rf"\.{re.escape(target_path.name)}\.[0-9a-f]{{{2 * _TOKEN_BYTES}}}\.tmp")
    with _ignore_system_call_errors():
        for name in filter(pattern.fullmatch, os.listdir(target_path.parent)):
            with _ignore_system_call_errors():
                _remove_if_unlocked(target_path.with_name(name))


def _remove_if_unlocked(path: Path) -> None:
    """Remove the regular file `path`, or raise OSError if a writer holds it."""
    if sys.platform == "win32":  # An open file cannot be removed.
        path.unlink()
    elif path.is_file(follow_symlinks=False):
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
