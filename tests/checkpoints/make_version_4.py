"""Write the fixtures in `v4_histories` and `v4_pickles`. It needs release 0.2.0, at commit 36e0a0a:

    PYTHONPATH=path/to/that/checkout python tests/checkpoints/make_version_4.py

The fixtures represent users' files, so never write them again. The script uses public names, and the tests
import its functions to repeat the recorded calls with the current code.
"""

import datetime
import json
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pandas as pd
from river import base, metrics, time_series
from sklearn.metrics.pairwise import rbf_kernel

import streamsvm
import streamsvm.sklearn

if __package__:
    from tests.checkpoints.samples import LABELS, learn_sample
else:  # In a script, `tests` is the package of the old checkout.
    from samples import LABELS, learn_sample

CHECKPOINT_DIRECTORY = Path(__file__).parent / "v4_histories"
PICKLE_DIRECTORY = Path(__file__).parent / "v4_pickles"
EXPECTED_OUTPUTS_PATH = Path(__file__).parent / "v4_outputs.json"

ADAPTER_NAMES = ["SVC", "NuSVC", "LargeMarginClassifier", "SVR", "NuSVR", "OneClassSVM"]
MODEL_NAMES = [*ADAPTER_NAMES, "AutoSVC", "AutoSVR", "AutoDetector", "AutoForecaster"]
TEXTS = ["cheap and late", "fine and fast", "fast but broken"]
START_TIME = datetime.datetime(2024, 1, 1)
N_ADAPTER_ROWS = 18


# River models


def generate_samples(start, stop, has_all_types):
    """Yield (x, class_index) for each step. `has_all_types` adds a category, a date, a text and a vector."""
    for step in range(start, stop):
        class_index = step * 7 % 11 % 3
        size, depth = np.random.default_rng(step).normal([class_index, class_index == 1], 0.5).round(3)
        x = {"size": float(size), "depth": float(depth)}
        if has_all_types:
            x |= {
                "depth": None if step % 9 == 8 else float(depth),
                "color": "ab"[step % 2],
                "date": START_TIME + datetime.timedelta(hours=7 * step),
                "text": TEXTS[class_index],
                "vector": [float(size * depth), float(size - depth)],
            }
        yield x, class_index


def train_model(model, start, stop, has_all_types=False):
    for x, class_index in generate_samples(start, stop, has_all_types):
        learn_sample(model, x, class_index)
    return model


def compute_model_outputs(model, n_learned, has_all_types):
    """Return the model's outputs for three new samples, as one list of numbers."""
    queries = [x for x, _ in generate_samples(n_learned + 50, n_learned + 53, has_all_types)]
    if isinstance(model, time_series.base.Forecaster):
        return model.forecast(len(queries), queries)
    outputs = [model.decision_many(queries)]
    if isinstance(model, base.Classifier):
        outputs.append(model.predict_proba_many(queries))
    return np.concatenate(outputs, axis=None).tolist()


def run_model(model, n_learned, has_all_types):
    """Return the ids and outputs of a loaded model, and its outputs after 20 more samples."""
    ids = repr(model.held_ids())
    outputs = compute_model_outputs(model, n_learned, has_all_types)
    train_model(model, n_learned, n_learned + 20, has_all_types)
    return {
        "ids": ids,
        "outputs": outputs,
        "outputs_after_learning": compute_model_outputs(model, n_learned, has_all_types),
    }


def make_model_with_ids(model):
    """Train on 16 samples of all feature types, with owners and with ids that are `Arrival`s."""
    for step, (x, class_index) in enumerate(generate_samples(0, 16, has_all_types=True)):
        id = [None, streamsvm.Arrival(step), ("row", step), step - 1][step % 4]
        learn_sample(model, x, class_index, id=id, owner=f"customer {step % 3}")
    return model


def get_tuning_state(model):
    return model.__getstate__()["state"]["tuning"]


def train_until(model, is_done):
    """Return the model and the number of samples after which `is_done(tuning_state)` is first true."""
    for step in range(2000):
        if is_done(get_tuning_state(train_model(model, step, step + 1))):
            return model, step + 1
    raise AssertionError(f"{type(model).__name__} did not reach the requested state in 2000 samples")


def make_model_with_pending_predictions(model):
    """Train until a metric is learned, and then predict five samples whose labels have not arrived."""
    model, n_learned = train_until(
        model, lambda state: "steps_left" not in state and any(key.startswith("learned_") for key in state)
    )
    for x, _ in generate_samples(n_learned, n_learned + 5, has_all_types=False):
        model.predict_one(x)
    assert len(get_tuning_state(model)["served_keys"]) == 5
    return model, n_learned


def make_forecaster_with_pending_rows():
    """Train on 40 samples, and then predict two rows whose targets have not arrived, as the commands do."""
    model = train_model(streamsvm.AutoForecaster(), 0, 40)
    regressor = pkgutil.resolve_name("streamsvm.streaming.forecasting:as_regressor")(model)  # Not public.
    for x, _ in generate_samples(40, 42, has_all_types=False):
        regressor.predict_one(x)
    assert len(get_tuning_state(model)["awaited"]) == 2
    return model


def make_models():
    """Return (model, n_learned, has_all_types) by fixture name."""
    models = {}
    for name in MODEL_NAMES:
        model_class = getattr(streamsvm, name)
        models[f"{name.lower()}_unfitted"] = model_class(), 0, False
        models[f"{name.lower()}_all_types"] = make_model_with_ids(model_class()), 16, True
    for model_class in (streamsvm.AutoSVC, streamsvm.AutoSVR):
        name = model_class.__name__.lower()
        tuning = train_until(model_class(window=80), lambda state: "steps_left" in state)
        models[f"{name}_tuning"] = *tuning, False
        models[f"{name}_pending"] = *make_model_with_pending_predictions(model_class(window=80)), False
    detector, n_learned = train_until(
        streamsvm.AutoDetector(window=600), lambda state: state["until_refit"] < 0
    )
    models["autoforecaster_pending"] = make_forecaster_with_pending_rows(), 40, False
    models["autodetector_refitting"] = detector, n_learned, False
    models["autosvc_river_metric"] = (
        train_model(streamsvm.AutoSVC(metric=metrics.MacroF1()), 0, 16),
        16,
        False,
    )
    model = streamsvm.SVC(
        kernel="linear",
        class_weight={"low": 2.0},
        max_age=datetime.timedelta(days=3),
        time_feature="date",
        kinds={"color": "category"},
    )
    models["svc_max_age"] = train_model(model, 0, 16, has_all_types=True), 16, True
    return models


# scikit-learn adapters


def make_arrays(adapter, start, stop):
    """Return X and y in the form that the adapter's kernel and task need."""
    samples, class_indices = zip(*generate_samples(start, stop, has_all_types=False), strict=True)
    frame = pd.DataFrame(samples)
    y = np.array(LABELS)[list(class_indices)] if hasattr(adapter, "multiclass") else frame["size"].to_numpy()
    if adapter.kernel == "precomputed":
        training_frame = pd.DataFrame(x for x, _ in generate_samples(0, N_ADAPTER_ROWS, has_all_types=False))
        return rbf_kernel(frame, training_frame), y
    return frame if adapter.kernel == "poly" else frame.to_numpy(), y


def compute_adapter_outputs(adapter):
    X, _ = make_arrays(adapter, 100, 103)
    outputs = [getattr(adapter, "decision_function", adapter.predict)(X), adapter.intercept_]
    if hasattr(adapter, "predict_proba"):
        outputs.append(adapter.predict_proba(X))
    return np.concatenate(outputs, axis=None).tolist()


def run_adapter(adapter):
    """Return the outputs of a loaded adapter, and its outputs after a change of `tol` and more rows."""
    outputs = compute_adapter_outputs(adapter) if hasattr(adapter, "n_iter_") else []
    adapter.set_params(tol=1e-7)
    if adapter.kernel in ("precomputed", rbf_kernel):  # These cannot take more rows.
        adapter.fit(*make_arrays(adapter, 0, N_ADAPTER_ROWS))
    else:
        adapter.partial_fit(*make_arrays(adapter, N_ADAPTER_ROWS, N_ADAPTER_ROWS + 12))
    return {"outputs": outputs, "outputs_after_learning": compute_adapter_outputs(adapter)}


def fit_adapter(adapter):
    return adapter.fit(*make_arrays(adapter, 0, N_ADAPTER_ROWS))


def make_adapters():
    """Return the adapters by fixture name."""
    adapters = {}
    for name in ADAPTER_NAMES:
        adapter_class = getattr(streamsvm.sklearn, name)
        adapters[f"sklearn_{name.lower()}_unfitted"] = adapter_class()
        adapters[f"sklearn_{name.lower()}_fit"] = fit_adapter(adapter_class())
        adapter = adapters[f"sklearn_{name.lower()}_partial_fit"] = adapter_class()
        adapter.partial_fit(*make_arrays(adapter, 0, 10))
        adapter.set_params(gamma=0.7).partial_fit(*make_arrays(adapter, 10, N_ADAPTER_ROWS))
    for name, params in {
        "frame": {"kernel": "poly", "probability": True},
        "precomputed": {"kernel": "precomputed"},
        "matrix_function": {"kernel": rbf_kernel},
        "vector_function": {"kernel": np.vdot},
        "vector_and_matrix_function": {"kernel": np.inner},
    }.items():
        adapters[f"sklearn_svc_{name}"] = fit_adapter(streamsvm.sklearn.SVC(**params))
    return adapters


def write_pickle(name, estimator):
    """Write the estimator's pickle, and return the estimator that it loads as."""
    data = pickle.dumps(estimator)
    (PICKLE_DIRECTORY / f"{name}.pickle").write_bytes(data)
    return pickle.loads(data)


def write_fixtures():
    CHECKPOINT_DIRECTORY.mkdir()
    PICKLE_DIRECTORY.mkdir()
    expected = {"checkpoints": {}, "pickles": {}, "adapters": {}}
    for name, (model, n_learned, has_all_types) in make_models().items():
        arguments = {"n_learned": n_learned, "has_all_types": has_all_types}
        path = CHECKPOINT_DIRECTORY / f"{name}.svm"
        streamsvm.save(model, path)
        for section, loaded in (
            ("checkpoints", streamsvm.load(path)),
            ("pickles", write_pickle(name, model)),
        ):
            expected[section][name] = {"arguments": arguments, **run_model(loaded, **arguments)}
    for name, adapter in make_adapters().items():
        expected["adapters"][name] = run_adapter(write_pickle(name, adapter))
    EXPECTED_OUTPUTS_PATH.write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    assert not hasattr(streamsvm, "Certificate"), "run this script with release 0.2.0 on PYTHONPATH"
    write_fixtures()
