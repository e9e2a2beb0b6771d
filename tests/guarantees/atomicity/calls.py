"""Random calls on a streaming model. A call is drawn once, and can then run on a model and its reference."""

import pickle
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import streamsvm
from tests.guarantees.observations import QUERIES, observe_model
from tests.guarantees.streams import (
    Sample,
    build_learn_many_arguments,
    build_learn_one_arguments,
    draw_sample,
    is_classifier,
)
from tests.internals import get_svm_state


class Call(NamedTuple):
    name: str
    run: Callable


def make_method_call(name, *args, **kwargs):
    return Call(name, methodcaller(name, *args, **kwargs))


class ModelCallGenerator:
    """A generator of random calls that are valid for `model`. It keeps adding features, categories and
    classes.
    """

    def __init__(self, model, rng, max_batch_size, checkpoint_path):
        self._model = model
        self._rng = rng
        self._max_batch_size = max_batch_size
        self._checkpoint_path = checkpoint_path
        self._n_drawn = 0
        self._n_classes = 2

    @staticmethod
    def observe_model(model):
        """Return the observable state and `n_arrivals`, which alone shows that a detector skipped a row."""
        return observe_model(model) | {"n_arrivals": get_svm_state(model).n_arrivals}

    @staticmethod
    def get_streaming_model(model):
        return model

    def draw_warm_up_calls(self, count):
        """Return `count` calls to `learn_one` without ids, so that default and explicit ids are both
        tested.
        """
        return [
            make_method_call("learn_one", *build_learn_one_arguments(self._draw_base_sample()))
            for _ in range(count)
        ]

    def draw_learning_call(self):
        return self._choose_option([self._draw_learn_one, self._draw_learn_many])()

    def draw_uninterrupted_calls(self):
        """Return calls to run without a signal. They leave pending samples, or a rebuild after an erasure."""
        calls = [self._draw_learn_one() for _ in range(self._rng.integers(4))]
        if self._rng.random() < 0.15:
            calls.append(self._draw_forget())
        return calls

    def draw_call(self):
        generators = [self._draw_learn_one] * 4 + [self._draw_learn_many] * 2
        generators += [self._draw_forget, self._draw_forget_owner, self._draw_forget_many]
        generators += [self._draw_mutate, self._draw_flush, self._draw_predict, self._draw_save]
        if hasattr(self._model, "relabel"):
            generators += [self._draw_relabel] * 2
        return self._choose_option(generators)()

    def _choose_option(self, options):
        return options[self._rng.integers(len(options))]

    def _draw_base_sample(self):
        self._n_drawn += 1
        return draw_sample(self._model, self._rng, has_mixed_features=True)

    def _draw_sample(self):
        x, y = self._draw_base_sample()
        if self._rng.random() < 0.3:
            x["town"] = f"town {self._n_drawn}"
        if self._rng.random() < 0.1:
            x[f"feature {self._n_drawn}"] = float(self._rng.normal())
        return Sample(x, self._perturb_label(y))

    def _perturb_label(self, y):
        if not is_classifier(self._model) or self._rng.random() > 0.15:
            return y
        code = int(self._rng.integers(self._n_classes + 1))
        self._n_classes = min(max(self._n_classes, code + 1), 6)
        return f"class {code}"

    def _draw_owner(self):
        return f"owner {self._rng.integers(12)}"

    def _draw_id(self):
        """Return a recent id, which is usually still held."""
        sample_index = self._n_drawn - int(self._rng.integers(20))
        return f"id {sample_index}" if self._rng.random() < 0.85 else sample_index

    def _draw_learn_one(self):
        arguments = build_learn_one_arguments(self._draw_sample())
        sample_index = self._n_drawn
        return make_method_call(
            "learn_one", *arguments, id=f"id {sample_index}", owner=self._draw_owner(), t=sample_index
        )

    def _draw_learn_many(self):
        count = int(self._rng.integers(2, self._max_batch_size + 1))
        sample_indices = list(range(self._n_drawn + 1, self._n_drawn + count + 1))
        arguments = build_learn_many_arguments([self._draw_sample() for _ in sample_indices])
        ids = [f"id {sample_index}" for sample_index in sample_indices]
        owners = [self._draw_owner() for _ in sample_indices]
        return make_method_call("learn_many", *arguments, ids=ids, owners=owners, t=sample_indices)

    def _draw_forget(self):
        return make_method_call("forget", self._draw_id())

    def _draw_forget_owner(self):
        return Call("forget(owner=)", methodcaller("forget", owner=self._draw_owner()))

    def _draw_forget_many(self):
        return make_method_call("forget_many", [self._draw_id() for _ in range(4)])

    def _draw_relabel(self):
        return make_method_call("relabel", self._draw_id(), self._draw_sample().y)

    def _draw_mutate(self):
        window = self._model.window or 60
        changes = [{"window": int(self._rng.integers(window // 2, window + 1))}]
        if hasattr(self._model, "C"):
            changes.append({"C": self._choose_option([0.5, 2.0, 5.0])})
        if hasattr(self._model, "nu"):
            changes.append({"nu": self._choose_option([0.3, 0.45])})
        if hasattr(self._model, "gamma"):
            changes.append(
                {
                    "gamma": self._choose_option([0.3, "scale"]),
                    "standardize": self._choose_option([True, False]),
                }
            )
        return make_method_call("mutate", self._choose_option(changes))

    def _draw_flush(self):
        return make_method_call("flush")

    def _draw_predict(self):
        rows = [self._draw_sample().x for _ in range(10)]
        calls = [make_method_call("decision_one", rows[0]), make_method_call("decision_many", rows + QUERIES)]
        if is_classifier(self._model):
            calls.append(make_method_call("predict_one", rows[0]))
            calls.append(make_method_call("predict_proba_many", rows))
        return self._choose_option(calls)

    def _draw_save(self):
        save = partial(streamsvm.save, path=self._checkpoint_path)
        return self._choose_option([Call("save", save), Call("pickle", pickle.dumps)])
