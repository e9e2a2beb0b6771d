"""A damaged, full or read-only cache of compiled code never fails a call."""

import errno
import os
import tempfile

import numba
import numpy as np
import pytest
from numba.core import caching

from streamsvm.core.native import disk_cache
from streamsvm.core.native.jit import compiled


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))  # Numba reloads its settings when it compiles.
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_write_errors", [])


def is_loaded_from_cache(value=1):
    """Call a new dispatcher with `value`, as a new process would. Return whether it had a cache hit."""

    @compiled
    def double(number):
        return 2 * number

    assert double(value) == 2 * value
    return bool(double.stats.cache_hits)


def raise_os_error(*arguments, **keywords):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-50], lambda data: data[:100] + bytes(60) + data[160:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_damaged_file_is_replaced(pattern, damage, tmp_path):
    assert not is_loaded_from_cache()
    [path] = tmp_path.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert not is_loaded_from_cache()
    assert is_loaded_from_cache()


def test_failed_write_is_logged_and_does_not_expose_code_of_other_signature(tmp_path, monkeypatch, caplog):
    assert not is_loaded_from_cache(1)
    assert disk_cache.can_cache()
    next(tmp_path.rglob("*.nbi")).unlink()
    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", raise_os_error)
    assert not is_loaded_from_cache(0.25)
    assert not is_loaded_from_cache(0.25)
    assert caplog.text.count("cannot write compiled code") == 1
    assert not disk_cache.can_cache()


def test_read_only_directory_is_read(monkeypatch):
    assert not is_loaded_from_cache(1)
    monkeypatch.setattr(tempfile, "TemporaryFile", raise_os_error)  # Numba's test for a writable directory.
    assert is_loaded_from_cache(1)
    assert not is_loaded_from_cache(0.25)


def test_read_only_array_shares_signature_of_writable_array():
    @compiled
    def get_item(values, index):
        return values[index]

    read_only_values = np.frombuffer(np.arange(3.0).tobytes())
    assert [get_item(values, 2) for values in (read_only_values, np.ones(3), read_only_values)] == [2, 1, 2]
    assert len(get_item.signatures) == 1
