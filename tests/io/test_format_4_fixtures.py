"""Checkpoints and pickles of release 0.2.0 load, give the recorded outputs, and keep every stored key."""

import copy
import io
import json
import pickle
import struct

import numpy as np
import pytest

import streamsvm
from streamsvm.models.catalog import MODELS
from tests.checkpoints.make_version_4 import (
    CHECKPOINT_DIRECTORY,
    EXPECTED_OUTPUTS_PATH,
    PICKLE_DIRECTORY,
    run_adapter,
    run_model,
)

EXPECTED = json.loads(EXPECTED_OUTPUTS_PATH.read_text())
PICKLE_NAMES = [*EXPECTED["pickles"], *EXPECTED["adapters"]]
CHECKPOINT_PATHS = sorted(
    [*CHECKPOINT_DIRECTORY.glob("*.svm"), *CHECKPOINT_DIRECTORY.with_name("v4").glob("*.svm")]
)

SERIES_KEY_PREFIXES = (
    *("scale", "seasons", "drift", "slopes", "limits", "stage_losses", "has_negatives", "awaited"),
    *("last_arrival", "position_", "ahead_"),
)

# The pickles of the adapters may name an older release of scikit-learn.
pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning"),
    pytest.mark.usefixtures("released_ensemble_rules"),
]


class RawObject:
    """A substitute for any streamsvm class in a pickle, which keeps the stored state unchanged."""

    def __new__(cls, *arguments):
        instance = super().__new__(cls)
        instance.state = arguments
        return instance

    def __setstate__(self, state):
        self.state = state


class RawUnpickler(pickle.Unpickler):
    """An unpickler that runs no streamsvm code, and records the streamsvm classes that the pickle names."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.class_paths = set()

    def find_class(self, module, name):
        if not module.startswith("streamsvm"):
            return super().find_class(module, name)
        self.class_paths.add(f"{module}.{name}")
        return RawObject


def iter_key_paths(value, path=()):
    """Yield the path of each dict key and sequence index in `value`, and the type of each array."""
    match value:
        case RawObject():
            yield from iter_key_paths(value.state, path)
        case np.ndarray():
            yield *path, value.dtype.str, value.shape
        case dict() | list() | tuple():
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield *path, key
                yield from iter_key_paths(item, (*path, key))


def list_required_key_paths(value):
    """Return the key paths of a pickle, without those that change when an adapter is made erasable."""
    optional_keys = {"gamma_features", "_is_erasable"}
    return {
        path
        for path in iter_key_paths(value)
        if optional_keys.isdisjoint(path) and "_classes" not in path[:-1]
    }


def add_member_columns(path, n_members=6):
    """Return a key path as of format 5, whose pending predictions also cover the two new members."""
    match path:
        case (*keys, "served", dtype, (row_count, column_count)):
            return *keys, "served", dtype, (row_count, column_count + 1 + (column_count - n_members))
    return path


def rename_series_keys(paths, has_samples):
    """Return a forecaster's key paths as of format 5, which stores each field for all series together."""
    renamed = set()
    for path in paths:
        index = path.index("tuning") + 1 if "tuning" in path[:-1] else None
        if index is None or not str(path[index]).startswith(SERIES_KEY_PREFIXES):
            renamed.add(path)
        elif has_samples:
            renamed.add(
                (*path[:index], "series_values_" + path[index].replace("last_arrival", "last_position"))
            )
    return renamed


def adapt_key_paths(paths, name):
    return (
        rename_series_keys(paths, "unfitted" not in name) if name.startswith("autoforecaster") else set(paths)
    )


def read_pickle(name):
    return (PICKLE_DIRECTORY / f"{name}.pickle").read_bytes()


def read_header(path):
    data = path.read_bytes()
    _, _, header_length = struct.unpack_from("<8sIQ", data)
    return json.loads(data[20 : 20 + header_length]) | {"extra": None}


def assert_outputs_match(actual, expected, name=""):
    assert actual.get("ids") == expected.get("ids")
    assert actual["outputs"] == pytest.approx(expected["outputs"], abs=1e-6)
    if name.startswith("autoforecaster"):  # It now orders rows by date, and its next refit adds paths.
        assert np.isfinite(actual["outputs_after_learning"]).all()
        return
    # Another CPU or release rounds differently, and learning amplifies that. In a regressor's tuning, a
    # change of 1e-7 in the targets can move the predictions by some hundredths.
    tolerance = {"autosvr_all_types": 0.1, "autosvr_pending": 0.02}.get(name, 1e-3)
    assert actual["outputs_after_learning"] == pytest.approx(
        expected["outputs_after_learning"], abs=tolerance
    )


def test_fixtures_cover_every_estimator():
    for name in MODELS:
        assert {f"{name}_unfitted", f"{name}_all_types"} <= EXPECTED["pickles"].keys()
    for name in set(streamsvm.sklearn.__all__) - {"AutoSVC", "AutoSVR"}:  # These adapters are newer.
        for suffix in ("unfitted", "fit", "partial_fit"):
            assert f"sklearn_{name.lower()}_{suffix}" in EXPECTED["adapters"]


@pytest.mark.parametrize("name", EXPECTED["checkpoints"])
def test_checkpoint_gives_recorded_outputs_before_and_after_learning(name):
    expected = EXPECTED["checkpoints"][name]
    model = streamsvm.load(CHECKPOINT_DIRECTORY / f"{name}.svm")
    assert_outputs_match(run_model(model, **expected["arguments"]), expected, name)
    assert model.certificate().kkt_violation <= 1e-6


@pytest.mark.parametrize("name", EXPECTED["pickles"])
def test_pickled_model_gives_recorded_outputs_before_and_after_learning(name):
    expected = EXPECTED["pickles"][name]
    assert_outputs_match(run_model(pickle.loads(read_pickle(name)), **expected["arguments"]), expected, name)


@pytest.mark.parametrize("name", ["autosvc_tuning", "autosvc_pending"])
def test_stored_classifier_keeps_outputs_and_gains_additive_member(name, monkeypatch):
    monkeypatch.undo()
    expected = EXPECTED["checkpoints"][name]
    model = streamsvm.load(CHECKPOINT_DIRECTORY / f"{name}.svm")
    assert run_model(model, **expected["arguments"])["outputs"] == pytest.approx(
        expected["outputs"], abs=1e-6
    )
    model.forget(model.held_ids()[0])
    assert "additive" in [member.kernel for member in model.members]


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("name", EXPECTED["adapters"])
def test_pickled_adapter_gives_recorded_outputs_before_and_after_learning(name, is_copied):
    adapter = pickle.loads(read_pickle(name))
    assert_outputs_match(
        run_adapter(copy.deepcopy(adapter) if is_copied else adapter), EXPECTED["adapters"][name]
    )


@pytest.mark.parametrize("path", CHECKPOINT_PATHS, ids=lambda path: path.stem)
def test_checkpoint_keeps_every_stored_key_when_saved_again(path, tmp_path):
    streamsvm.save(streamsvm.load(path), tmp_path / "model.svm")
    expected_paths = adapt_key_paths(iter_key_paths(read_header(path)), path.stem)
    assert expected_paths <= set(iter_key_paths(read_header(tmp_path / "model.svm")))


@pytest.mark.parametrize("name", PICKLE_NAMES)
def test_pickle_keeps_every_stored_key_and_names_no_new_class_when_saved_again(name):
    data = read_pickle(name)
    stored, saved = RawUnpickler(data), RawUnpickler(pickle.dumps(pickle.loads(data)))
    expected_paths = adapt_key_paths(map(add_member_columns, list_required_key_paths(stored.load())), name)
    assert expected_paths <= list_required_key_paths(saved.load())
    assert saved.class_paths <= stored.class_paths


def test_pickled_default_window_still_grows_to_a_batch():
    model = pickle.loads(read_pickle("svr_unfitted"))
    expected_window = model.window_ + 1
    model.learn_many([{"size": 0.0}] * expected_window, np.zeros(expected_window))
    assert model.window_ == expected_window
