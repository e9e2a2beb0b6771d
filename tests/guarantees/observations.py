"""Helpers that record the publicly observable state of a model, and compare two such observations."""

import dataclasses

import numpy as np

from tests.guarantees.streams import is_classifier

TOLERANCE = 1e-4

QUERIES = [
    {"a": 0.3, "b": 2.0, "c": -0.2},
    {"a": -1.1, "b": 4.5, "c": 0.4, "shop": "shop 1"},
    {"a": 1.4, "b": 0.5, "c": 0.1, "shop": "shop 2"},
    {"a": 0.1, "b": None, "c": 0.3},
    {"a": None, "b": 3.5, "c": None, "shop": None},
    {"a": -0.4, "b": 3.0, "shop": "secret shop", "secret feature": 1.0},
]


def observe_model(model):
    """Return everything that can be read without flushing the pending samples of `update_every`."""
    observation = {
        "held_ids": model.held_ids(),
        "params": {field.name: repr(getattr(model, field.name)) for field in dataclasses.fields(model)},
        "decisions": [model.decision_one(x) for x in QUERIES],
        "gamma_": model.gamma_,
    }
    if is_classifier(model):
        observation["classes"] = model.classes
        observation["probabilities"] = [model.predict_proba_one(x) for x in QUERIES]
    if hasattr(model, "members"):
        observation["members"] = [tuple(member) for member in model.members]
    return observation


def find_differences(first, second, tolerance=TOLERANCE, path=""):
    """Return one message per difference between two nested structures of dicts, lists and arrays.

    Floats are compared within `tolerance`, and all other values exactly. `path` is the prefix of each
    message.
    """
    if isinstance(first, dict) and isinstance(second, dict):
        if first.keys() != second.keys():
            return [f"{path}: keys {first.keys() ^ second.keys()} are in only one dict"]
        pairs = [(key, first[key], second[key]) for key in first]
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        if len(first) != len(second):
            return [f"{path}: length {len(first)} != {len(second)}"]
        pairs = zip(range(len(first)), first, second, strict=True)
    else:
        return _find_value_differences(first, second, tolerance, path)
    return [line for key, a, b in pairs for line in find_differences(a, b, tolerance, f"{path}/{key}")]


def _find_value_differences(first, second, tolerance, path):
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        if first.shape != second.shape:
            return [f"{path}: shape {first.shape} != {second.shape}"]
        is_different = ~_are_close(first, second, tolerance if first.dtype.kind == "f" else 0)
        return (
            [f"{path}: {first[is_different][:3]} != {second[is_different][:3]}"] if is_different.any() else []
        )
    if isinstance(first, float) and isinstance(second, float):
        is_equal = _are_close(first, second, tolerance)
    else:
        is_equal = first == second
    return [] if is_equal else [f"{path}: {first!r} != {second!r}"]


def _are_close(first, second, tolerance):
    return np.isclose(first, second, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_models_equivalent(first, second):
    differences = find_differences(observe_model(first), observe_model(second))
    assert not differences, "\n".join(differences)
