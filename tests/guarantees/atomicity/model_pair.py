"""A model that receives signals, paired with a reference model that runs the same calls without them."""

import time

import numpy as np

from tests.guarantees.atomicity.adapter_calls import AdapterCallGenerator
from tests.guarantees.atomicity.calls import Call, ModelCallGenerator
from tests.guarantees.observations import find_differences

_MAX_KKT_VIOLATION = 1e-5


class TuningDivergedError(Exception):
    """A self-tuning model selected different hyperparameters from its reference.

    Tuning solves to a loose tolerance, so rounding differences between the two models can decide a near tie.
    They cannot be compared after that.
    """


class ModelPair:
    """A model under test and its reference.

    Before a call, normally only the reference is observed, because observing a model runs the work that an
    erasure has deferred.
    """

    def __init__(self, config, seed, directory):
        self.model = config.make_model()
        self.reference = config.make_model()
        self.rng = np.random.default_rng(seed)
        if hasattr(self.model, "partial_fit"):
            self.call_generator = AdapterCallGenerator(config.make_model(), self.rng, config.max_batch_size)
        else:
            self.call_generator = ModelCallGenerator(
                config.make_model(), self.rng, config.max_batch_size, directory / "model.svm"
            )
        self.run_calls(self.call_generator.draw_warm_up_calls(config.warm_up_sample_count))

    def run_calls(self, calls):
        for call in calls:
            self.run_on_reference(call)
            call.run(self.model)

    def run_on_reference(self, call):
        """Run `call` on the reference, and return its duration in seconds."""
        start = time.perf_counter()
        call.run(self.reference)
        return time.perf_counter() - start

    def profile_call(self, call):
        """Run `call` on the reference. Return the observations before and after, and a signal delay."""
        start = time.perf_counter()
        before = self.call_generator.observe_model(self.reference)
        observation_duration = time.perf_counter() - start
        if "probabilities" in before and "members" not in before and "proba" not in call.name:
            # After an erasure, a classifier that is not self-tuning recalibrates on the samples that it holds
            # at the next request for probabilities, so both models must get that request now.
            self.call_generator.observe_model(self.model)
        duration = self.run_on_reference(call)
        after = self.call_generator.observe_model(self.reference)
        max_delay = self.rng.choice([duration, duration + observation_duration], p=[0.75, 0.25])
        if self.rng.random() < 0.2:  # A log-uniform delay also covers the first steps of a long call.
            return before, after, 1e-5 * (max_delay / 1e-5) ** self.rng.random()
        return before, after, max_delay * self.rng.random()

    def assert_equivalent(self):
        observed = self.call_generator.observe_model(self.model)
        expected = self.call_generator.observe_model(self.reference)
        if has_tuning_diverged(observed, expected):
            raise TuningDivergedError
        differences = find_differences(observed, expected)
        assert not differences, f"the model differs from its reference: {differences[:4]}"

    def assert_optimal(self):
        """Assert that both models are optimal. `certificate` flushes pending samples, so both must call
        it.
        """
        self.run_calls([Call("certificate", self._check_certificate)])

    def _check_certificate(self, estimator):
        model = self.call_generator.get_streaming_model(estimator)
        violation = 0.0 if model is None else model.certificate().kkt_violation
        assert violation <= _MAX_KKT_VIOLATION, f"the KKT violation is {violation}"


def has_tuning_diverged(observed, expected):
    """Return whether two self-tuning models hold the same samples, but have different hyperparameters."""
    if "members" not in observed:
        return False
    if any(observed.get(key) != expected.get(key) for key in ("held_ids", "classes", "params")):
        return False
    return has_different_hyperparameters(observed, expected)


def has_different_hyperparameters(first, second):
    """Return whether the primary members of two observations differ in window, C or gamma."""
    return bool(find_differences(first["members"][0][:3], second["members"][0][:3]))
