"""Fixtures of the property tests."""

import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def single_blas_thread():
    """Limit BLAS to one thread, because the oracle's matrix products are too small to gain from more."""
    with threadpool_limits(1):
        yield
