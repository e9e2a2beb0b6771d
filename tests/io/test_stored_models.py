"""Files from earlier releases load, give their recorded outputs, and support further learning and erasure."""

import json
import pickle

import numpy as np
import pytest

from streamsvm import load, save
from streamsvm.io import checkpoint
from streamsvm.migrations.model import FORMAT_VERSION, SUPPORTED_VERSIONS
from streamsvm.models.catalog import MODELS
from tests.checkpoints.samples import compute_model_outputs, generate_samples, learn_sample
from tests.io.test_format_4_fixtures import iter_key_paths, read_header
from tests.stored_checkpoints import CHECKPOINT_DIRECTORY

HISTORY_NAMES = [
    "autosvc_balanced",
    "autosvc_freed_class",
    "autosvc_partly_asleep",
    "autosvr_partly_asleep",
    "svc_forgotten_sample",
    "svc_freed_class",
    "svc_ovr",
]
# The first format version of each model that format 1 lacks.
FIRST_VERSION = {"autodetector": 4, "autoforecaster": 4}
parametrize_histories = pytest.mark.parametrize("name", HISTORY_NAMES)


def approximate_recorded(expected):
    return pytest.approx(expected, abs=1e-6)


def assert_can_learn_and_forget(model):
    oldest_id = model.held_ids()[0]
    assert model.forget(oldest_id)
    assert oldest_id not in model.held_ids()
    assert model.certificate().kkt_violation <= 1e-6
    assert_can_learn(model)
    assert model.forget(("new", 69))
    assert model.certificate().kkt_violation <= 1e-6
    assert np.isfinite(compute_model_outputs(model)).all()


def assert_can_learn(model):
    for step, (x, class_index) in enumerate(generate_samples(70, seed=2)):
        learn_sample(model, x, class_index, id=("new", step))
    assert model.held_ids()[-1] == ("new", 69)
    assert model.certificate().kkt_violation <= 1e-6


# Checkpoints


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (version, name)
        for name in MODELS
        for version in SUPPORTED_VERSIONS
        if version >= FIRST_VERSION.get(name, 1)
    ],
)
def test_stored_checkpoint_of_each_version_gives_recorded_outputs(version, name):
    model, extra = checkpoint.read_checkpoint(CHECKPOINT_DIRECTORY / f"v{version}" / f"{name}.svm")
    assert type(model) is MODELS[name]
    assert compute_model_outputs(model) == approximate_recorded(extra["answers"])
    assert model.certificate().kkt_violation <= 1e-6
    assert model.forget(("row", 69))
    learn_sample(model, *next(generate_samples(1)))
    assert model.held_ids()[-1] == 70
    assert_can_learn_and_forget(model)


@pytest.mark.parametrize("name", MODELS)
def test_stored_checkpoint_of_current_format_is_saved_again_with_the_same_keys(name, tmp_path):
    """A new key needs a migration and new fixtures, and a new format number once this one is released."""
    path = CHECKPOINT_DIRECTORY / f"v{FORMAT_VERSION}" / f"{name}.svm"
    save(load(path), tmp_path / "model.svm")
    assert set(iter_key_paths(read_header(tmp_path / "model.svm"))) == set(iter_key_paths(read_header(path)))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in FIRST_VERSION])
def test_stored_checkpoint_keeps_sample_owners(name):
    model = load(CHECKPOINT_DIRECTORY / "v4" / f"{name}.svm")
    steps = {id: id[1] if isinstance(id, tuple) else id for id in model.held_ids()}
    other_owners_ids = [id for id, step in steps.items() if step % 3 != 1 or step % 5 == 0]
    assert model.forget(owner="customer 1")
    assert model.held_ids() == other_owners_ids
    assert not model.forget(owner="customer 1")


@parametrize_histories
def test_version_1_checkpoint_with_history_gives_recorded_outputs(name, tmp_path):
    migrated, extra = checkpoint.read_checkpoint(CHECKPOINT_DIRECTORY / "v1_histories" / f"{name}.svm")
    save(migrated, tmp_path / "resaved.svm")
    for model in (migrated, load(tmp_path / "resaved.svm")):
        assert compute_model_outputs(model) == approximate_recorded(extra["answers"])
        assert model.n_samples == extra["n_samples"]
        # Windows are not compared: a short window is now at most 90% of the primary member's.
        if "members" in extra:
            assert np.array([member[1:4] for member in model.members]) == approximate_recorded(
                np.array(extra["members"])[:, 1:]
            )


@parametrize_histories
@pytest.mark.parametrize("check_model", [assert_can_learn, assert_can_learn_and_forget])
def test_version_1_checkpoint_with_history_can_learn_and_forget(name, check_model):
    check_model(load(CHECKPOINT_DIRECTORY / "v1_histories" / f"{name}.svm"))


@pytest.mark.parametrize("name", ["svc_freed_class", "autosvc_freed_class"])
def test_version_1_checkpoint_with_erased_class_can_learn_new_class(name):
    model = load(CHECKPOINT_DIRECTORY / "v1_histories" / f"{name}.svm")
    distant_x = {"size": 9.0, "depth": 400.0, "shade": "a"}
    for _ in range(5):
        model.learn_one(distant_x, "new")
    assert sorted(model.classes) == ["low", "mid", "new", "top"]
    assert model.predict_one(distant_x) == "new"


# Pickles


def load_pickle(name):
    """Return the unpickled model and its recorded outputs."""
    path = CHECKPOINT_DIRECTORY / "v1_pickles" / f"{name}.pickle"
    return pickle.loads(path.read_bytes()), json.loads(path.with_suffix(".json").read_text())


def test_version_1_pickle_of_autosvc_can_learn_and_forget():
    model, recorded = load_pickle("autosvc")
    assert compute_model_outputs(model) == approximate_recorded(recorded["answers"])
    assert_can_learn(model)
    assert model.forget(("new", 69))
    assert_can_learn_and_forget(load_pickle("autosvc")[0])


def test_version_1_pickle_of_river_pipeline_can_learn_and_forget():
    pipeline, recorded = load_pickle("pipeline")
    model = pipeline["SVC"]
    scaled = [pipeline["StandardScaler"].transform_one(x) for x in recorded["queries"]]
    assert model.decision_many(scaled) == approximate_recorded(np.array(recorded["decisions"]))
    for x, probabilities in zip(recorded["queries"], recorded["probabilities"], strict=True):
        assert pipeline.predict_proba_one(x) == approximate_recorded(probabilities)
    pipeline.learn_one(recorded["queries"][0], "mid")
    assert model.forget(0)
    assert model.held_ids() == list(range(1, 41))
    assert model.certificate().kkt_violation <= 1e-6


# The pickle names the release of scikit-learn that wrote it.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_version_1_pickle_of_sklearn_adapter_can_learn_and_forget():
    adapter, recorded = load_pickle("adapter")
    X = np.array(recorded["queries"])
    assert adapter.decision_function(X) == approximate_recorded(np.array(recorded["decisions"]))
    assert adapter.predict_proba(X) == approximate_recorded(np.array(recorded["probabilities"]))
    adapter.partial_fit(X, adapter.predict(X))
    assert adapter.model_.forget(0)
    assert adapter.model_.held_ids() == list(range(1, 45))
    assert adapter.model_.certificate().kkt_violation <= adapter.tol
    assert adapter.predict_proba(X).sum(axis=1) == pytest.approx(1)
