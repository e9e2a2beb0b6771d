"""Random calls on a scikit-learn adapter."""

import numpy as np
from sklearn.base import is_classifier

from tests.guarantees.atomicity.calls import make_method_call

_QUERIES = np.random.default_rng(0).normal(size=(5, 3))


class AdapterCallGenerator:
    """A generator of random calls on a scikit-learn adapter, with the interface of `ModelCallGenerator`."""

    def __init__(self, estimator, rng, max_batch_size):
        self._estimator = estimator
        self._rng = rng
        self._max_batch_size = max_batch_size
        self._n_batches = 0

    @staticmethod
    def get_streaming_model(estimator):
        return getattr(estimator, "model_", None)

    @staticmethod
    def observe_model(estimator):
        observation = {"attributes": sorted(name for name in vars(estimator) if name.endswith("_"))}
        if not hasattr(estimator, "model_"):
            return observation
        observation["held_ids"] = estimator.model_.held_ids()
        observation["params"] = repr(estimator.model_)
        observation["gamma_"] = estimator.model_.gamma_
        observation["decisions"] = estimator.model_.decision_many(_QUERIES)
        if is_classifier(estimator):
            observation["classes"] = estimator.classes_.tolist()
            observation["probabilities"] = estimator.model_.predict_proba_many(_QUERIES)
        return observation

    def draw_warm_up_calls(self, count):
        return [self._draw_partial_fit(count)] if count else []

    def draw_learning_call(self):
        return self._draw_partial_fit(int(self._rng.integers(8, self._max_batch_size + 1)))

    def draw_uninterrupted_calls(self):
        """Sometimes return a `set_params` call. The next `partial_fit` applies it to the model atomically."""
        if self._rng.random() < 0.7:
            return []
        name = "nu" if hasattr(self._estimator, "nu") else "C"
        return [make_method_call("set_params", **{name: float(self._rng.uniform(0.3, 0.5))})]

    def draw_call(self):
        return (
            self.draw_learning_call() if self._rng.random() < 0.85 else make_method_call("predict", _QUERIES)
        )

    def _draw_partial_fit(self, count):
        X = self._rng.normal(size=(count, 3))
        y = X[:, 0] + self._rng.normal(size=count) / 2
        if is_classifier(self._estimator):
            y = (y > np.median(y)).astype(int)
            y[:2] = min(self._n_batches // 3, 5)  # Every third batch adds a class.
        self._n_batches += 1
        return make_method_call("partial_fit", X, y)
