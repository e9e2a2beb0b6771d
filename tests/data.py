"""Access to the real data sets, which are not part of the repository."""

import os
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(
    os.environ.get("STREAMSVM_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
)


def get_data_path(name):
    """Return the path of the data file `name`, or skip the test if it does not exist."""
    path = DATA_DIRECTORY / name
    if not path.exists():
        pytest.skip(f"{name} is not in {DATA_DIRECTORY}; set STREAMSVM_DATA")
    return path
