"""Helpers that round-trip models, and compare checkpoints in the format of docs/checkpoints.md."""

import pickle
import tempfile
from pathlib import Path

import numpy as np

import streamsvm
from tests.guarantees.observations import find_differences
from tests.properties.oracle.checkpoint_reader import read_header

# Values that come from a solver agree to its tolerance. All others agree up to rounding.
_SOLVER_DEPENDENT_KEYS = {"beta", "biases", "priority", "sigmoids", "power", "tuning"}
_SOLVER_TOLERANCE = 1e-3
_ROUNDING_TOLERANCE = 1e-9


def serialize_checkpoint(model):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.svm")
        streamsvm.save(model, path)
        return path.read_bytes()


def round_trip_checkpoint(model):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.svm")
        streamsvm.save(model, path)
        return streamsvm.load(path)


def round_trip_pickle(model):
    return pickle.loads(pickle.dumps(model))


def read_stored_content(model):
    """Return the header of the model's checkpoint, with each array descriptor replaced by its array."""
    content = read_header(serialize_checkpoint(model))
    for svm in content["machines"]:
        _densify_multipliers(svm)
    return content


def _densify_multipliers(svm):
    """Convert `beta` to shape (n_problems, n_samples), so that 1e-12 compares close to an absent
    multiplier.
    """
    counts = np.diff(svm.pop("support_bounds"))
    problems = np.repeat(np.arange(len(counts)), counts)
    table = np.zeros((len(counts), len(svm["arrival"])))
    np.add.at(table, (problems, svm.pop("support")), svm["beta"])
    svm["beta"] = table


def _flatten_stored_content(model):
    """Return the stored values, keyed by a path such as ("machines", 0, "gamma")."""
    content = read_stored_content(model)
    values = {}
    for svm_index, svm in enumerate(content.pop("machines")):
        values |= {("machines", svm_index, key): value for key, value in svm.items()}
    return values | {(key,): value for key, value in content.items()}


def assert_checkpoints_equivalent(first, second):
    first_values = _flatten_stored_content(first)
    second_values = _flatten_stored_content(second)
    assert first_values.keys() == second_values.keys()
    differences = []
    for path, value in first_values.items():
        tolerance = _SOLVER_TOLERANCE if path[-1] in _SOLVER_DEPENDENT_KEYS else _ROUNDING_TOLERANCE
        differences += find_differences(value, second_values[path], tolerance, "/".join(map(str, path)))
    assert not differences, "\n".join(differences)
