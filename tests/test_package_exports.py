"""Tests of the names that the top-level package exports."""

import subprocess
import sys

import streamsvm


def test_all_exports_resolve_and_none_is_imported_eagerly():
    assert [getattr(streamsvm, name).__name__ for name in streamsvm.__all__] == streamsvm.__all__
    script = "import sys, streamsvm; assert not {'numba', 'river'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
