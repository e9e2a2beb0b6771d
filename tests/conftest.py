"""The test suite's command-line options, markers and shared fixtures."""

import gc
import os
import signal

import pytest

# By default, idle OpenBLAS and OpenMP threads spin, which takes CPU time from the other test processes.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption(
        "--apache-kafka", action="store_true", help="use Apache Kafka instead of the mock cluster"
    )


def pytest_configure(config):
    # A shell's background job ignores SIGINT, so the tests that send it would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "long: a slow test, skipped unless --long is given")


def pytest_collection_finish():
    gc.freeze()  # Full collections then skip the imported modules and the collected tests.


def pytest_collection_modifyitems(config, items):
    if config.getoption("--long"):
        return
    for item in items:
        if item.get_closest_marker("long"):
            item.add_marker(pytest.mark.skip(reason="needs --long"))


@pytest.fixture
def released_ensemble_rules(monkeypatch):
    """Let the ensemble go on learning as in 0.2.0, so that recorded outputs test its whole state."""
    # NumPy must be imported after the variables above are set.
    from streamsvm.models.auto.config import EnsembleConfig, MemberSelectionConfig

    config = EnsembleConfig(members=MemberSelectionConfig(retired_windows=()), additive=None)
    monkeypatch.setattr("streamsvm.models.auto.estimators.EnsembleModel._config", config)
    monkeypatch.setattr("streamsvm.core.WeightedEnsemble.set_common_weight", lambda *_: None)
