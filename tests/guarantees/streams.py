"""Seeded samples for any type of model, and helpers that learn them."""

from typing import Any, NamedTuple

import numpy as np
from river import base


class Sample(NamedTuple):
    x: dict
    y: Any  # None for an anomaly detector.


def is_classifier(model):
    return isinstance(model, base.Classifier)


def make_target(model, signal, n_classes=2):
    """Return a target for this type of model, from a `signal` that is approximately standard normal."""
    if is_classifier(model):
        thresholds = np.linspace(-1.5, 1.5, n_classes + 1)[1:-1]
        return f"class {np.searchsorted(thresholds, signal)}"
    if isinstance(model, base.Regressor):
        return float(signal)
    return None


def draw_sample(model, rng, n_classes=2, has_mixed_features=False):
    """Draw three numbers on different scales. `has_mixed_features` adds a category and missing values."""
    a, b, c, noise = rng.normal(size=4).tolist()
    x = {"a": a, "b": 3 + 2 * b, "c": c / 2}
    if has_mixed_features:
        x["shop"] = f"shop {rng.integers(4)}"
        if rng.random() < 0.2:
            x["b"] = None
    return Sample(x, make_target(model, 0.8 * a + 0.4 * b * c + 0.4 * noise, n_classes))


def draw_samples(model, count, seed=0, **options):
    rng = np.random.default_rng(seed)
    return [draw_sample(model, rng, **options) for _ in range(count)]


def build_learn_one_arguments(sample):
    return (sample.x,) if sample.y is None else (sample.x, sample.y)


def build_learn_many_arguments(samples):
    rows = [sample.x for sample in samples]
    targets = [sample.y for sample in samples]
    return (rows,) if targets[0] is None else (rows, targets)


def learn_sample(model, sample, **options):
    model.learn_one(*build_learn_one_arguments(sample), **options)


def learn_samples(model, samples):
    for sample in samples:
        learn_sample(model, sample)
    return model
