"""A disk cache of compiled code whose failures only cause a compilation in memory.

Numba's own cache raises on a full disk or a damaged file, and does not read a read-only directory.
"""

import contextlib
import logging
import pickle
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import caching

_write_errors: list[OSError] = []


class _ReadOnlyLocatorMixin(caching._SourceFileBackedLocatorMixin):
    """Also accepts a read-only cache directory, if it has an index for the function."""

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)  # type: ignore[call-arg]
        name = function.__qualname__.replace("<locals>", "locals")  # As in Numba's file names.
        self._index_pattern = f"*.{name}-*.py{sys.version_info.major}{sys.version_info.minor}*.nbi"

    def ensure_cache_path(self) -> None:
        locator: Any = super()
        try:
            locator.ensure_cache_path()
        except OSError:
            if not any(Path(self.get_cache_path()).glob(self._index_pattern)):
                raise


class _UserProvidedLocator(_ReadOnlyLocatorMixin, caching.UserProvidedCacheLocator):
    """Locates the cache in `NUMBA_CACHE_DIR`."""


class _InTreeLocator(_ReadOnlyLocatorMixin, caching.InTreeCacheLocator):
    """Locates the cache in the package's `__pycache__` directories."""


class _UserWideLocator(_ReadOnlyLocatorMixin, caching.UserWideCacheLocator):
    """Locates the cache in the user's cache directory."""


class _CacheImplementation(caching.CompileResultCacheImpl):
    """Searches the same directories as Numba, in the same order."""

    _locator_classes = [_UserProvidedLocator, _InTreeLocator, _UserWideLocator]  # noqa: RUF012


class _VerifiedCacheFile(caching.IndexDataCacheFile):
    """The index and data files of one function. Each data file stores its key and a checksum.

    Numba writes the index first and reuses file names. After a failed write, the index can therefore refer to
    the code of another signature or processor.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump((key, data))
        super().save(key, (zlib.crc32(payload), payload))

    def load(self, key: Any) -> Any:
        try:
            checksum, payload = super().load(key)
        except Exception:  # There is no entry, or it is damaged. Unpickling can raise any exception.
            return None
        if zlib.crc32(payload) != checksum:
            return None
        stored_key, data = pickle.loads(payload)
        return data if stored_key == key else None

    def _load_index(self) -> Any:
        try:
            return super()._load_index()
        except Exception:  # The index is unreadable or damaged. The next `save` replaces it.
            return {}


class _FunctionCache(caching.FunctionCache):
    """The cache of one function. A failed write is logged, and the compiled code stays in memory."""

    _impl_class = _CacheImplementation

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _VerifiedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # Numba would first import and register all of its implementations, which only a compilation needs.
        # It would also initialize its runtime, which `jit` disables for every function.
        return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except OSError as error:
            if not _write_errors:
                logging.getLogger("streamsvm").warning(
                    "cannot write compiled code to %s (%s), so later runs compile it again",
                    self.cache_path,
                    error.strerror,
                )
            _write_errors.append(error.with_traceback(None))


def enable_disk_cache(dispatcher: Any) -> None:
    """Cache the compiled code of `dispatcher` on disk, if any cache directory is usable."""
    with contextlib.suppress(RuntimeError):  # Numba found no directory.
        dispatcher._cache = _FunctionCache(dispatcher.py_func)


def can_cache() -> bool:
    """Return whether a cache directory is writable, and no write to the cache has failed in this process."""
    try:
        caching.FunctionCache(can_cache)
    except RuntimeError:
        return False
    return not _write_errors
