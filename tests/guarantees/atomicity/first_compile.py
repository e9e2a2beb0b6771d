"""A script that interrupts the first update during compilation, and then checks that models still work.

It needs an empty NUMBA_CACHE_DIR.
"""

import signal

from streamsvm import SVC, SVR, AutoSVC
from tests.guarantees.atomicity.signals import Interrupter
from tests.guarantees.observations import assert_models_equivalent
from tests.guarantees.streams import draw_samples, learn_samples

_SIGNAL_DELAYS_SECONDS = [0.05, 0.3, 1.0, 2.0, 4.0]


def main():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    interrupter = Interrupter(signal.SIGINT)
    interrupted_models = []

    def create_and_train_model(model_class):
        model = model_class()
        interrupted_models.append(model)
        learn_samples(model, draw_samples(model, 5))

    # Python discards an exception raised in a callback from LLVM, so SIGINT is sent twice.
    results = [
        interrupter.run_call(create_and_train_model, SVC, delay, delay + 0.2)
        for delay in _SIGNAL_DELAYS_SECONDS
    ]
    assert any(result.was_raised_in_package for result in results), "no signal interrupted a compilation"
    for result in results:
        assert result.error is None or isinstance(result.error, KeyboardInterrupt), repr(result.error)

    for model in [*interrupted_models, SVC(), SVR(), AutoSVC()]:
        reference = learn_samples(type(model)(), draw_samples(model, model.n_samples))
        later_samples = draw_samples(model, 40, seed=1)
        assert_models_equivalent(learn_samples(model, later_samples), learn_samples(reference, later_samples))
        assert model.certificate().kkt_violation <= 1e-5


if __name__ == "__main__":
    main()
