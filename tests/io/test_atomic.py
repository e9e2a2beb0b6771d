"""The removal of temporary files by `write_file_atomically`."""

import pytest

from streamsvm.io import atomic
from streamsvm.io.atomic import write_file_atomically


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def test_write_removes_only_orphaned_files_of_same_path(tmp_path):
    other_names = {".m[1].svm.range.0badcafe.tmp", ".m[1].svm.notes.tmp", ".m1.svm.0badcafe.tmp"}
    for name in (*other_names, ".m[1].svm.0badcafe.tmp", ".m[1].svm.12345678.tmp"):
        (tmp_path / name).write_text("samples")
    write_file_atomically(tmp_path / "m[1].svm", [b"new"])
    assert list_names(tmp_path) == {"m[1].svm", *other_names}


def test_write_keeps_temporary_file_of_running_write(tmp_path):
    def iter_buffers():
        yield b"first "
        write_file_atomically(tmp_path / "model.svm", [b"second"])
        yield b"writer"

    write_file_atomically(tmp_path / "model.svm", iter_buffers())
    assert (tmp_path / "model.svm").read_bytes() == b"first writer"
    assert list_names(tmp_path) == {"model.svm"}


def test_write_retries_if_temporary_file_is_removed_before_it_is_locked(tmp_path, monkeypatch):
    pytest.importorskip("fcntl")

    def lock_after_other_write(file):
        monkeypatch.undo()
        write_file_atomically(tmp_path / "model.svm", [b"second"])
        return atomic._lock_new_file(file)

    monkeypatch.setattr(atomic, "_lock_new_file", lock_after_other_write)
    write_file_atomically(tmp_path / "model.svm", [b"first"])
    assert (tmp_path / "model.svm").read_bytes() == b"first"
