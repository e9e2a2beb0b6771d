"""Message streams for the consumer tests, and helpers that compare models and replies."""

import random

import pytest

import streamsvm

WINDOW = 60


def make_model():
    return streamsvm.SVC(window=WINDOW, standardize=True)


def make_events(count, seed=0, prefix="e"):
    """Return `count` labelled events. The label is "in" for points inside a noisy circle."""
    rng = random.Random(seed)
    points = [(rng.gauss(0, 1), rng.gauss(0, 1)) for _ in range(count)]
    return [
        {
            "id": f"{prefix}{index}",
            "a": a,
            "b": b,
            "y": "in" if a * a + b * b + rng.gauss(0, 0.3) < 1.4 else "out",
        }
        for index, (a, b) in enumerate(points)
    ]


def remove_label(event):
    return {name: value for name, value in event.items() if name != "y"}


def make_label_message(event):
    return {"id": event["id"], "y": event["y"]}


def make_mixed_messages(count, seed):
    """Return events, their labels five events later, and corrections, erasures and invalid messages."""
    events, messages = make_events(count, seed, f"s{seed}-"), []
    for index, event in enumerate(events):
        messages += [remove_label(event), *([make_label_message(events[index - 5])] if index >= 5 else [])]
        if index % 50 == 29:
            messages += [{"_op": "relabel", "id": events[index - 20]["id"], "y": "in"}, "{broken"]
        if index % 50 == 49:
            messages.append({"_op": "forget", "id": events[index - 9]["id"]})
    return messages


def assert_same_model(model, reference):
    assert model.held_ids() == reference.held_ids()
    points = [{"a": event["a"], "b": event["b"]} for event in make_events(50, seed=99)]
    assert list(map(model.decision_one, points)) == pytest.approx(
        list(map(reference.decision_one, points)), abs=1e-4
    )


def approximate_floats(value):
    """Wrap each float in `value` in `pytest.approx`, at every depth.

    A restart solves the problem again, so floats agree only to the solver's tolerance.
    """
    if isinstance(value, dict):
        return {key: approximate_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximate_floats, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value
