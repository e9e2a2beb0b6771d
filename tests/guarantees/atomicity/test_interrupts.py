"""Tests that a call is either committed or rolled back, whichever signal interrupts it."""

import signal
import sys

import pytest

from streamsvm.core.native.signals import call_with_signals_deferred
from tests.cases import mark_long
from tests.guarantees.atomicity.model_configs import MODEL_CONFIGS
from tests.guarantees.subprocesses import assert_succeeded, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the signals come from Linux's timers")

_LONG_TIMEOUT_SECONDS = 3600


@pytest.mark.parametrize("count", [4 * len(MODEL_CONFIGS), mark_long(10_000)])
def test_calls_are_atomic_under_sigint(count):
    assert_succeeded(
        run_python("-m", "tests.guarantees.atomicity.interrupts", count, timeout=_LONG_TIMEOUT_SECONDS)
    )


@pytest.mark.parametrize(("count", "config_filter"), [(24, "SVR"), mark_long(1000, "")])
def test_calls_are_atomic_under_sigalrm_timeout(count, config_filter):
    options = ["--timeouts", "--seed", 1000, "--only", config_filter]
    assert_succeeded(
        run_python(
            "-m", "tests.guarantees.atomicity.interrupts", count, *options, timeout=_LONG_TIMEOUT_SECONDS
        )
    )


@pytest.mark.parametrize("count", [21, mark_long(350)])
def test_save_in_signal_handler_stores_state_before_or_after_call(count):
    assert_succeeded(run_python("-m", "tests.guarantees.atomicity.save_in_handler", count))


@pytest.mark.long
def test_models_work_after_sigint_during_first_compilation(tmp_path):
    assert_succeeded(
        run_python("-m", "tests.guarantees.atomicity.first_compile", NUMBA_CACHE_DIR=str(tmp_path))
    )


def test_intercept_is_independent_of_constraint_rounding_error():
    """In this history, all multipliers of one class pair end at their bounds, up to the sum's rounding
    error.
    """
    arguments = ("30", "--seed", "265", "--only", "AutoSVC, from empty")
    assert_succeeded(run_python("-m", "tests.guarantees.atomicity.interrupts", *arguments))


def test_two_deferred_signals_are_both_handled_before_next_call():
    def raise_two_signals():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)

    def raise_timeout(signal_number, frame):
        handled_signals.append(signal_number)
        raise TimeoutError

    handled_signals = []
    previous_handler = signal.signal(signal.SIGUSR1, raise_timeout)
    try:
        with pytest.raises(TimeoutError):
            call_with_signals_deferred(raise_two_signals)
        assert len(handled_signals) == 2
        assert call_with_signals_deferred(lambda: "undisturbed") == "undisturbed"
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
