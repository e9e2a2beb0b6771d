"""Helpers that run Python in a child process, so that a crash or a hang fails only one test."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


def run_python(*arguments, timeout=600, **environment):
    """Run Python with `arguments` and extra `environment` variables. The default `timeout` allows
    compilation.
    """
    return subprocess.run(
        [sys.executable, "-X", "faulthandler", *map(str, arguments)],
        cwd=REPOSITORY_ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def assert_succeeded(child):
    assert child.returncode == 0, f"status {child.returncode}\n{child.stdout[-6000:]}\n{child.stderr[-4000:]}"
