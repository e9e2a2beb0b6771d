"""A script that saves a model from a signal handler during a call, as a service does on SIGTERM.

python -m tests.guarantees.atomicity.save_in_handler COUNT
"""

import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import streamsvm
from tests.guarantees.atomicity.calls import ModelCallGenerator
from tests.guarantees.atomicity.model_configs import MODEL_CONFIGS
from tests.guarantees.atomicity.model_pair import ModelPair
from tests.guarantees.atomicity.signals import SignalTimer
from tests.guarantees.observations import find_differences

# No configuration sets `update_every`: saving flushes pending samples, so the model would diverge from its
# reference.
_CONFIG_NAMES = [
    "SVC",
    "SVC, standardize",
    "SVC, osuna",
    "SVR, max_age",
    "OneClassSVM",
    "AutoSVC, early tuning",
    "AutoSVR, early tuning",
]


def _run_call(call, model):
    """Run `call` on `model`. The signal handler searches the stack for this function."""
    call.run(model)


def check_history(pair, count, timer, path):
    """Run and check random calls until the handler has saved `count` times from inside a call."""
    was_inside_call = []

    def save_model(signal_number, frame):
        callers = [caller.f_code for caller, _ in traceback.walk_stack(sys._getframe().f_back)]
        streamsvm.save(pair.model, path)
        was_inside_call.append(_run_call.__code__ in callers[1:])

    signal.signal(signal.SIGTERM, save_model)
    call = pair.call_generator.draw_learning_call()
    for _ in range(50 * count):
        before, after, delay = pair.profile_call(call)
        path.unlink(missing_ok=True)
        timer.start(delay)
        _run_call(call, pair.model)
        was_sent = not timer.stop()
        time.sleep(1e-5)  # A pending signal is handled here.
        if was_sent and path.exists():
            _check_saved_model(streamsvm.load(path), call, before, after)
        pair.assert_equivalent()
        pair.assert_optimal()
        if sum(was_inside_call) >= count:
            return
        call = pair.call_generator.draw_call()
    raise AssertionError(
        f"the handler ran inside a call {sum(was_inside_call)} times, fewer than count={count}"
    )


def _check_saved_model(loaded, call, before, after):
    differences_before = find_differences(ModelCallGenerator.observe_model(loaded), before)
    differences_after = find_differences(ModelCallGenerator.observe_model(loaded), after)
    assert not differences_before or not differences_after, (
        f"{call.name} was saved partially applied: {differences_before[:3]} {differences_after[:3]}"
    )
    assert loaded.certificate().kkt_violation <= 1e-5


def main():
    count = int(sys.argv[1])
    timer = SignalTimer(signal.SIGTERM)
    with tempfile.TemporaryDirectory() as directory:
        for seed, name in enumerate(_CONFIG_NAMES):
            print(name, flush=True)
            pair = ModelPair(MODEL_CONFIGS[name], seed, Path(directory))
            check_history(pair, count // len(_CONFIG_NAMES), timer, Path(directory, "from the handler.svm"))


if __name__ == "__main__":
    main()
