"""Interrupt calls with real signals, and check that each call is either committed or rolled back.

    python -m tests.guarantees.atomicity.interrupts COUNT [--seed N] [--only TEXT] [--timeouts]

A history is a sequence of random calls on one model. Its seed determines the calls, but not the instructions
at which the signals arrive.
"""

import argparse
import faulthandler
import gc
import itertools
import math
import signal
import sys
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path

from tests.guarantees.atomicity.model_configs import MODEL_CONFIGS
from tests.guarantees.atomicity.model_pair import (
    ModelPair,
    TuningDivergedError,
    has_different_hyperparameters,
    has_tuning_diverged,
)
from tests.guarantees.atomicity.signals import Interrupter
from tests.guarantees.observations import find_differences

_MAX_SIGNALS_PER_HISTORY = 30
_MAX_FAILURES = 20
_DOUBLE_SIGNAL_FRACTION = 0.25
_HANG_TIMEOUT_SECONDS = 600


class InterruptTrial:
    """A runner that interrupts the calls of histories with one type of signal, and counts the outcomes."""

    def __init__(self, signal_number, error_class):
        self._interrupter = Interrupter(signal_number)
        self._error_class = error_class
        self.interrupt_counts = Counter()  # Keyed by the call's name.
        self.outcome_counts = Counter()

    def run_history(self, pair, n_signals):
        target_count = self.interrupt_counts.total() + n_signals
        self._interrupt_call(pair, pair.call_generator.draw_learning_call())
        for _ in range(50 * n_signals):
            if self.interrupt_counts.total() >= target_count:
                break
            pair.run_calls(pair.call_generator.draw_uninterrupted_calls())
            self._interrupt_call(pair, pair.call_generator.draw_call())
        assert self.interrupt_counts.total() >= target_count, "too few signals interrupted a call"
        gc.collect()  # Collecting the objects that an interrupted call abandoned must have no effect.
        pair.assert_equivalent()

    def _interrupt_call(self, pair, call):
        before, after, delay = pair.profile_call(call)
        second_delay = None
        if pair.rng.random() < _DOUBLE_SIGNAL_FRACTION:
            second_delay = delay + 10 ** pair.rng.uniform(-5, -3)
        result = self._interrupter.run_call(call.run, pair.model, delay, second_delay)
        self.outcome_counts["lost"] += result.was_signal_lost
        if result.error is not None:
            if not isinstance(result.error, self._error_class):
                raise AssertionError(f"{call.name} raised {result.error!r}") from result.error
            self.interrupt_counts[call.name] += result.was_raised_in_package
            _check_unlocked(pair.call_generator.get_streaming_model(pair.model))
            outcome = _classify_and_complete_call(pair, call, before, after)
            self.outcome_counts[outcome] += result.was_raised_in_package
        pair.assert_equivalent()
        pair.assert_optimal()


def _check_unlocked(model):
    if model is not None:
        thread = threading.Thread(target=model.held_ids, daemon=True)
        thread.start()
        thread.join(timeout=60)
        assert not thread.is_alive(), "the model's lock is still held after the interrupted call"


def _classify_and_complete_call(pair, call, before, after):
    """Return the outcome of an interrupted call. If it was rolled back, retry it, as a user would."""
    observed = pair.call_generator.observe_model(pair.model)
    is_before = not find_differences(observed, before)
    is_after = not find_differences(observed, after)
    if is_before:
        # Every call whose states before and after can be equal is idempotent.
        call.run(pair.model)
        return "no visible change" if is_after else "rolled back"
    if is_after:
        return "committed"
    if has_tuning_diverged(observed, after) and has_different_hyperparameters(observed, before):
        raise TuningDivergedError
    raise AssertionError(
        f"{call.name} was partially applied.\n"
        f"  Differences from the state before: {find_differences(observed, before)[:3]}\n"
        f"  Differences from the state after: {find_differences(observed, after)[:3]}"
    )


def run_histories(trial, count, config_names, first_seed, directory):
    """Cycle through `config_names` until `count` signals have interrupted calls. Return the failure count."""
    n_signals = min(math.ceil(count / len(config_names)), _MAX_SIGNALS_PER_HISTORY)
    n_failures = 0
    for seed, name in enumerate(itertools.cycle(config_names), first_seed):
        if trial.interrupt_counts.total() >= count or n_failures >= _MAX_FAILURES:
            break
        print(f"{name}, seed {seed}", flush=True)  # After a crash, the last line names the history.
        faulthandler.dump_traceback_later(_HANG_TIMEOUT_SECONDS, exit=True)
        try:
            trial.run_history(ModelPair(MODEL_CONFIGS[name], seed, directory), n_signals)
        except TuningDivergedError:
            trial.outcome_counts["tuning diverged"] += 1
        except Exception:
            n_failures += 1
            print(f"FAILURE in {name}, seed {seed}\n{traceback.format_exc(limit=-4)}", file=sys.stderr)
    return n_failures


def _raise_timeout(signal_number, frame):
    raise TimeoutError


def _parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, help="the number of signals that must interrupt a call")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first history")
    parser.add_argument(
        "--only", default="", help="use only the configurations whose names contain this text"
    )
    parser.add_argument("--timeouts", action="store_true", help="send SIGALRM, which raises TimeoutError")
    return parser.parse_args()


def main():
    options = _parse_options()
    faulthandler.enable()
    if options.timeouts:
        signal.signal(signal.SIGALRM, _raise_timeout)
        trial = InterruptTrial(signal.SIGALRM, TimeoutError)
    else:
        # A background job starts with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        trial = InterruptTrial(signal.SIGINT, KeyboardInterrupt)
    config_names = [name for name in MODEL_CONFIGS if options.only in name]
    gc.freeze()  # This keeps each history's `gc.collect` fast.
    with tempfile.TemporaryDirectory() as directory:
        n_failures = run_histories(trial, options.count, config_names, options.seed, Path(directory))
    print(f"{trial.interrupt_counts.total()} calls interrupted: {dict(trial.interrupt_counts)}")
    print(f"{n_failures} failures; outcomes: {dict(trial.outcome_counts)}")
    # Python discards an exception that is raised in a finalizer, so a few signals may be lost.
    assert trial.outcome_counts["lost"] <= 2 + options.count // 100, "too many signals raised no exception"
    assert trial.outcome_counts["tuning diverged"] <= 1 + options.count // 1000, "tuning diverged too often"
    sys.exit(1 if n_failures else 0)


if __name__ == "__main__":
    main()
