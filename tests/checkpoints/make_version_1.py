"""Write the fixtures in `v1_histories` and `v1_pickles`. It needs the released code, at commit daf4a96:

    PYTHONPATH=path/to/that/checkout python tests/checkpoints/make_version_1.py

The fixtures represent users' files, so never write them again. `checkpoint.write` and
`checkpoint.FORMAT_VERSION` are that commit's names.
"""

import json
import pickle
from pathlib import Path

import numpy as np
from river import compose, preprocessing

from streamsvm import SVC, AutoSVC, AutoSVR
from streamsvm import sklearn as adapters
from streamsvm.io import checkpoint

if __package__:
    from tests.checkpoints.samples import compute_model_outputs, generate_samples, learn_sample
else:  # In a script, `tests` is the package of the old checkout.
    from samples import compute_model_outputs, generate_samples, learn_sample

OUTPUT_DIRECTORY = Path(__file__).parent


def train_model(model, count):
    for step, (x, class_index) in enumerate(generate_samples(count)):
        learn_sample(model, x, class_index, id=("row", step))
    return model


def train_until_member_is_deactivated(model):
    """Train until some short-window members are active and some have been deactivated.

    It learns at least 140 samples, to pass the first tuning at 128.
    """
    max_active_members = 0
    for step, (x, class_index) in enumerate(generate_samples(2000)):
        learn_sample(model, x, class_index, id=("row", step))
        max_active_members = max(max_active_members, len(model.members))
        if step >= 140 and 1 < len(model.members) < max_active_members:
            return model
    raise AssertionError("no member was deactivated in 2000 samples")


def make_model_with_erased_sample():
    model = train_model(SVC(standardize=True), 40)
    assert model.forget(("row", 7))
    return model


def train_and_erase_first_class(model):
    """Train `model`, and erase the only sample of its first class, which frees class code 0."""
    model.learn_one({"size": 5.0, "depth": 0.0, "shade": "a"}, "gone", id="first")
    train_model(model, 30)
    assert model.forget("first")
    assert "gone" not in model.classes
    return model


def write_checkpoints(directory):
    models = {
        "autosvc_partly_asleep": train_until_member_is_deactivated(AutoSVC(window=80)),
        "autosvr_partly_asleep": train_until_member_is_deactivated(AutoSVR(window=80)),
        "autosvc_balanced": train_model(AutoSVC(window=80, class_weight="balanced"), 150),
        "autosvc_freed_class": train_and_erase_first_class(AutoSVC(window=40)),
        "svc_freed_class": train_and_erase_first_class(SVC(window=40, standardize=True)),
        "svc_forgotten_sample": make_model_with_erased_sample(),
        "svc_ovr": train_model(SVC(window=40, standardize=True, multiclass="ovr"), 70),
    }
    for name, model in models.items():
        extra = {"answers": compute_model_outputs(model), "n_samples": model.n_samples}
        if hasattr(model, "members"):
            extra["members"] = [list(member) for member in model.members]
        checkpoint.write(model, directory / f"{name}.svm", extra)


def write_pickles(directory):
    """Write each pickle, and a JSON file with its queries and expected outputs."""
    rows = [{"size": x["size"], "depth": x["depth"] or 0.0} for x, _ in generate_samples(45)]
    labels = [["low", "mid", "top"][class_index] for _, class_index in generate_samples(45)]
    X = np.array([list(row.values()) for row in rows])

    pipeline = compose.Pipeline(preprocessing.StandardScaler(), SVC())
    for row, label in zip(rows[:40], labels[:40], strict=True):
        pipeline.learn_one(row, label)
    autosvc = train_until_member_is_deactivated(AutoSVC(window=80))
    adapter = adapters.SVC(probability=True, random_state=0).fit(X[:40] / [1, 100], labels[:40])

    queries = rows[40:]
    scaled = [pipeline["StandardScaler"].transform_one(x) for x in queries]
    query_array = X[40:] / [1, 100]
    pipeline_outputs = {
        "queries": queries,
        "decisions": pipeline["SVC"].decision_many(scaled).tolist(),
        "probabilities": [pipeline.predict_proba_one(x) for x in queries],
    }
    adapter_outputs = {
        "queries": query_array.tolist(),
        "decisions": adapter.decision_function(query_array).tolist(),
        "probabilities": adapter.predict_proba(query_array).tolist(),
    }
    for name, model, outputs in [
        ("pipeline", pipeline, pipeline_outputs),
        ("autosvc", autosvc, {"answers": compute_model_outputs(autosvc)}),
        ("adapter", adapter, adapter_outputs),
    ]:
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(model))
        (directory / f"{name}.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    assert checkpoint.FORMAT_VERSION == 1
    write_checkpoints(OUTPUT_DIRECTORY / "v1_histories")
    write_pickles(OUTPUT_DIRECTORY / "v1_pickles")
