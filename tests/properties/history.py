"""A seeded random sequence of calls on one model, which the oracle checks after each step."""

import pickle

import numpy as np
import pytest

import streamsvm
from tests.properties import streams
from tests.properties.oracle import checks
from tests.properties.oracle.checkpoint_reader import read_checkpoint
from tests.properties.reference_window import ReferenceWindow, Sample, is_eviction_predictable

HELD_PROBE_COUNT = 500
NEW_PROBE_COUNT = 50


class History:
    """A model of one scenario, the random steps that change it, and the reference window that tracks it."""

    def __init__(self, scenario, seed, directory):
        self.scenario = scenario
        self.rng = np.random.default_rng(seed)
        self.checkpoint_path = directory / "model.svm"
        self.parameter_choices = scenario.get_parameter_choices()
        self.params = {name: self.choose_option(options) for name, options in self.parameter_choices.items()}
        self.params["window"] = scenario.window
        self.model = scenario.model_class(**self.params)
        self.reference_window = ReferenceWindow()
        self.n_arrivals = 0
        self.calls = []

    def run_rounds(self, n_rounds):
        """Fill the window, and then run every type of step in random order, `n_rounds` times."""
        self.run_step(self.fill_window)
        steps = [
            self.learn_one,
            self.learn_one,
            self.learn_many,
            self.forget_samples,
            self.mutate_parameter,
            self.mutate_parameter,
        ]
        steps += [self.relabel_samples, self.round_trip_pickle, self.round_trip_checkpoint]
        for _ in range(n_rounds):
            for step in self.rng.permutation(steps):
                self.run_step(step)

    def run_step(self, step):
        self.calls.append(step.__name__)
        try:
            step()
            # A check flushes the pending samples, so some steps must skip it.
            if not self.may_have_pending_samples() or self.rng.random() < 0.6:
                self.check_model()
        except Exception as error:
            error.add_note(f"At step {len(self.calls)}, after {self.calls[-5:]}, with {self.params}")
            raise

    def check_model(self):
        """Check the model with the oracle.

        Saving solves first, so also assert that it changes no decision value unless samples may be pending.
        """
        rows = self.draw_probes()
        before = self.model.decision_one(rows[0])
        checkpoint = self.save_and_read_checkpoint()
        if not self.may_have_pending_samples():
            assert self.model.decision_one(rows[0]) == pytest.approx(before, rel=1e-9, abs=1e-9)
        checks.check_model(self.model, self.params, self.reference_window, checkpoint, rows)

    def may_have_pending_samples(self):
        return self.params.get("update_every", 1) > 1

    def save_and_read_checkpoint(self):
        streamsvm.save(self.model, self.checkpoint_path)
        return read_checkpoint(self.checkpoint_path)

    def draw_probes(self):
        held = [sample.x for sample in self.draw_held_samples(HELD_PROBE_COUNT)]
        return held + [self.scenario.draw_row(self.rng, self.n_arrivals)[0] for _ in range(NEW_PROBE_COUNT)]

    def choose_option(self, options):
        return options[self.rng.integers(len(options))]

    def draw_held_samples(self, count):
        held = list(self.reference_window.held_samples.values())
        return [held[index] for index in self.rng.permutation(len(held))[:count]]

    def draw_target(self, signal):
        if self.scenario.model_class is streamsvm.OneClassSVM:
            return None
        if "class_weight" in self.params:
            return streams.draw_label(self.rng, signal, self.scenario.n_classes)
        return 5 + signal + 0.2 * self.rng.normal()

    def draw_sample(self, has_id):
        """Return a new sample, and add it to the reference window. The caller passes it to the model."""
        arrival = self.n_arrivals
        self.n_arrivals += 1
        x, signal = self.scenario.draw_row(self.rng, arrival)
        sample = Sample(
            arrival=arrival,
            id=f"s{arrival}" if has_id else arrival,
            x=x,
            y=self.draw_target(signal),
            w=self.choose_option((0.0, 0.5, 1.0, 1.0, 1.0, 1.0, 3.0)) if self.scenario.is_weighted else 1.0,
            t=float(arrival // 2),
        )
        self.reference_window.add_sample(sample, self.params)
        return sample

    def record_evictions(self):
        if not is_eviction_predictable(self.params):
            self.reference_window.accept_evictions(self.model.held_ids(), self.params)

    def fill_window(self):
        self.learn_many(self.scenario.window)

    def learn_one(self):
        """Learn a run of samples, and predict most of them first, as a stream does."""
        for _ in range(self.choose_option(self.scenario.run_lengths)):
            has_id = self.rng.random() < 0.5
            sample = self.draw_sample(has_id)
            if self.rng.random() < 0.7:
                self.model.decision_one(sample.x)
            target = [] if sample.y is None else [sample.y]
            self.model.learn_one(sample.x, *target, w=sample.w, id=sample.id if has_id else None, t=sample.t)
        self.record_evictions()

    def learn_many(self, count=None):
        count = count or self.choose_option((3, 40, self.scenario.window // 6, self.scenario.window // 2))
        has_id = self.rng.random() < 0.5
        samples = [self.draw_sample(has_id) for _ in range(count)]
        targets = [] if samples[0].y is None else [[sample.y for sample in samples]]
        self.model.learn_many(
            streams.build_batch(self.rng, self.scenario.draw_row, [sample.x for sample in samples]),
            *targets,
            w=[sample.w for sample in samples],
            ids=[sample.id for sample in samples] if has_id else None,
            t=[sample.t for sample in samples],
        )
        self.record_evictions()

    def forget_samples(self):
        """Erase some held samples, and one that the window has evicted."""
        for sample in self.draw_held_samples(self.choose_option((1, 3))):
            assert self.model.forget(sample.id)
            del self.reference_window.held_samples[sample.arrival]
        if self.reference_window.evicted_ids:
            assert not self.model.forget(self.choose_option(self.reference_window.evicted_ids))

    def relabel_samples(self):
        for sample in self.draw_held_samples(self.choose_option((1, 4))):
            if sample.y is not None:
                sample.y = self.draw_target(self.rng.normal())
                assert self.model.relabel(sample.id, sample.y)

    def mutate_parameter(self):
        """Set one random parameter to a different value."""
        name = self.choose_option(
            [name for name, options in self.parameter_choices.items() if len(options) > 1]
        )
        self.params[name] = self.choose_option(
            [value for value in self.parameter_choices[name] if value != self.params[name]]
        )
        self.calls[-1] += f" {name}"
        self.model.mutate({name: self.params[name]})
        self.reference_window.evict_samples(self.params)
        self.record_evictions()

    def round_trip_pickle(self):
        self.model = pickle.loads(pickle.dumps(self.model))

    def round_trip_checkpoint(self):
        streamsvm.save(self.model, self.checkpoint_path)
        self.model = streamsvm.load(self.checkpoint_path)
