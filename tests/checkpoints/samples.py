"""The samples and queries of the fixtures in `v1`, `v1_histories`, `v1_pickles` and `v4`.

The `make_version_*.py` scripts import this module with old releases, so it uses only public methods.
"""

import numpy as np
from river import base, time_series

LABELS = ["low", "mid", "top"]


def generate_samples(count, seed=0):
    """Yield (x, class_index). Each x has two numbers and a category, and every ninth has a missing value."""
    rng = np.random.default_rng(seed)
    for step in range(count):
        class_index = int(rng.integers(3))
        size, depth = rng.normal([class_index, 100 * (class_index == 1)], [0.5, 40]).round(3).tolist()
        yield {"size": size, "depth": None if step % 9 == 8 else depth, "shade": "ab"[step % 2]}, class_index


def learn_sample(model, x, class_index, **keywords):
    """Call `model.learn_one` with a target, derived from `class_index`, of the type that the model needs."""
    if isinstance(model, base.Classifier):
        model.learn_one(x, LABELS[class_index], **keywords)
    elif isinstance(model, base.Regressor):
        model.learn_one(x, class_index + x["size"], **keywords)
    elif isinstance(model, time_series.base.Forecaster):
        model.learn_one(class_index + x["size"], x, **keywords)
    else:
        model.learn_one(x, **keywords)


def compute_model_outputs(model):
    """Return the model's outputs for five fixed queries, as one list of numbers."""
    queries = [x for x, _ in generate_samples(5, seed=1)]
    if isinstance(model, time_series.base.Forecaster):
        return model.forecast(len(queries), queries)
    outputs = [model.decision_many(queries)]
    if isinstance(model, base.Classifier):
        outputs.append(model.predict_proba_many(queries))
    return np.concatenate(outputs, axis=None).tolist()
