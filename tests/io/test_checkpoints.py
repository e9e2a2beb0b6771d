"""Saving and loading checkpoints: round trips, invalid files, failed writes and erased samples."""

import datetime
import enum
import errno
import json
import math
import pickle
import stat
import struct
import zlib

import numpy as np
import pytest
from river import base, metrics, preprocessing

from streamsvm import SVC, SVR, load, save
from streamsvm.io.checkpoint.params import decode_params, encode_params
from streamsvm.models.catalog import MODELS
from streamsvm.streaming.introspection import adapt_to_regressor
from tests.checkpoints.samples import compute_model_outputs, generate_samples, learn_sample
from tests.stored_checkpoints import make_trained_model

parametrize_models = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.svm"


def save_and_load(model, path, **keywords):
    save(model, path)
    return load(path, **keywords)


@parametrize_models
@pytest.mark.parametrize("count", [0, 1, 70])
def test_loaded_model_predicts_and_learns_like_saved_model(name, count, path):
    model = make_trained_model(name, count)
    loaded = save_and_load(model, path)
    assert (type(loaded), loaded._get_params()) == (type(model), model._get_params())
    assert compute_model_outputs(loaded) == pytest.approx(compute_model_outputs(model), abs=1e-9)
    for x, class_index in generate_samples(30, seed=2):
        learn_sample(model, x, class_index)
        learn_sample(loaded, x, class_index)
    assert loaded.held_ids() == model.held_ids()
    assert compute_model_outputs(loaded) == pytest.approx(compute_model_outputs(model), abs=1e-3)


def test_save_solves_buffered_samples(path):
    model = SVR(update_every=100)
    for x, class_index in generate_samples(10):
        learn_sample(model, x, class_index)
    loaded = save_and_load(model, path)
    assert loaded.n_support > 0
    assert loaded.n_samples == 10


def test_checkpoint_preserves_types_of_labels_ids_and_feature_names(path):
    values = ["1", "", "é\ud800", 2, 2**70, 3.0, -math.inf, True, False, (), ("a", (1, 1.0, True, None))]
    model = SVC()
    for value in values:
        model.learn_one({value: 1.0}, value, id=value)
    loaded = save_and_load(model, path)
    assert repr(loaded.held_ids()) == repr(values)
    assert repr(loaded.classes) == repr(model.classes)
    assert repr(loaded.support().samples) == repr([{value: 1.0} for value in values])


def test_numpy_scalars_load_as_python_scalars(path):
    model = SVC(C=np.float64(2), window=np.int64(5))
    model.learn_one({np.str_("a"): 1.0}, np.bool_(True), id=np.int8(7))
    loaded = save_and_load(model, path)
    assert repr([loaded.C, loaded.window, loaded.classes, loaded.held_ids()]) == "[2.0, 5, [True], [7]]"


@pytest.mark.parametrize(
    "params",
    [
        {"C": math.inf},
        {"class_weight": {1: 2.0, "1": 3, ("a", 2): 0.0}},
        {"max_age": datetime.timedelta(days=200_000, microseconds=1), "time_feature": ("at", 0)},
        {"window": None, "gamma": "median", "multiclass": "dag"},
    ],
)
def test_checkpoint_preserves_parameter_values(params, path):
    assert repr(save_and_load(SVC(**params), path)._get_params()) == repr(SVC(**params)._get_params())


@pytest.mark.parametrize(
    "metric",
    [
        metrics.F1(pos_val="spam"),
        metrics.FBeta(2, pos_val=0),
        metrics.MultiFBeta({1: 2.0}, {1: 1}),
        metrics.MCC(),
    ],
)
def test_encoded_river_metric_preserves_arguments(metric):
    loaded = decode_params(json.loads(json.dumps(encode_params({"metric": metric}))))["metric"]
    assert (type(loaded), loaded._get_params()) == (type(metric), metric._get_params())


def test_checkpoint_preserves_autosvc_metric_and_members(path):
    model = make_trained_model("autosvc", count=100)  # A change of its encoding refits it after 64 samples.
    model.mutate({"metric": metrics.F1(pos_val="top")})
    loaded = save_and_load(model, path)
    assert (type(loaded.metric), loaded.metric.pos_val) == (metrics.F1, "top")
    assert len(model.members) > 1
    assert loaded.members == model.members


def test_encode_params_rejects_custom_metric_with_river_class_name():
    with pytest.raises(TypeError, match="the metric F1"):
        encode_params({"metric": type("F1", (metrics.F1,), {})()})


def test_load_requires_kernel_argument_only_for_kernel_function(path):
    def intersection_kernel(a, b):
        return float(np.minimum(a, b).sum())

    model = SVC(kernel=intersection_kernel)
    model.learn_many([[1.0, 0.0], [0.0, 2.0], [2.0, 1.0]], [0, 1, 0])
    loaded = save_and_load(model, path, kernel=intersection_kernel)
    assert loaded.decision_one({0: 1.0, 1: 1.0}) == pytest.approx(model.decision_one({0: 1.0, 1: 1.0}))
    for kernel in (None, "rbf"):
        with pytest.raises(ValueError, match="needs its kernel function 'intersection_kernel'"):
            load(path, kernel)
    with pytest.raises(ValueError, match="built-in kernel"):
        save_and_load(SVC(), path, kernel=intersection_kernel)


def make_one_sample_model(x=None, y=0, id=None):
    model = SVC()
    model.learn_one(x or {"a": 1.0}, y, id=id)
    return model


@pytest.mark.parametrize(
    ("make_estimator", "expected_error"),
    [
        (lambda: preprocessing.StandardScaler() | SVC(), "Pipeline"),
        (lambda: type("CustomSVC", (SVC,), {})(), "CustomSVC"),
        (lambda: pytest.importorskip("streamsvm.sklearn").SVC().fit([[0], [1]], [0, 1]), "save its model_"),
        (lambda: make_one_sample_model(y=enum.Enum("Colour", "red").red), "a label of type Colour"),
        (lambda: make_one_sample_model(id=("a", datetime.date(2024, 1, 1))), "an id of type date"),
        (lambda: make_one_sample_model(x={b"raw": 1.0}), "a feature's name of type bytes"),
        (lambda: SVC(class_weight={frozenset(): 1}), "class_weight of type frozenset"),
    ],
)
def test_save_rejects_unsupported_type_and_keeps_existing_file(make_estimator, expected_error, path):
    path.write_bytes(b"earlier")
    with pytest.raises(TypeError, match=expected_error):
        save(make_estimator(), path)
    assert path.read_bytes() == b"earlier"


def test_load_rejects_truncated_or_corrupted_file(path):
    save(make_one_sample_model(), path)
    data = path.read_bytes()
    for offset in [*range(24), *range(24, len(data), 13), *range(len(data) - 5, len(data))]:
        path.write_bytes(data[:offset])
        with pytest.raises(ValueError, match="truncated"):
            load(path)
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 16]) + data[offset + 1 :])
        with pytest.raises(
            ValueError, match="not a" if offset < 8 else "newer" if offset < 12 else "altered"
        ):
            load(path)


def test_load_rejects_pickle(path):
    path.write_bytes(pickle.dumps(make_one_sample_model()))
    with pytest.raises(ValueError, match="not a streamsvm checkpoint"):
        load(path)


def rewrite_checkpoint(path, version=4, edit_header=lambda header: None):
    """Edit a checkpoint's version and header in place, using only the documented format."""
    data = path.read_bytes()
    magic, _, header_length = struct.unpack_from("<8sIQ", data)
    edit_header(header := json.loads(data[20 : 20 + header_length]))
    encoded_header = json.dumps(header).encode()
    body = (
        struct.pack("<8sIQ", magic, version, len(encoded_header))
        + encoded_header
        + data[20 + header_length : -4]
    )
    path.write_bytes(body + struct.pack("<I", zlib.crc32(body)))


def test_load_rejects_newer_format_and_suggests_upgrade(path):
    save(make_one_sample_model(), path)
    rewrite_checkpoint(path)
    assert load(path).n_samples == 1
    rewrite_checkpoint(path, version=6)
    with pytest.raises(ValueError, match="format 6, newer than 5: upgrade"):
        load(path)


@pytest.mark.parametrize("version", [0, 2, 3])
def test_load_rejects_unreleased_format(version, path):
    save(make_one_sample_model(), path)
    rewrite_checkpoint(path, version=version)
    with pytest.raises(ValueError, match=rf"format {version}, but the supported formats are \(1, 4, 5\)"):
        load(path)


@pytest.mark.parametrize(
    "edit_header",
    [
        lambda header: header.pop("params"),
        lambda header: header.update(model="Tree"),
        lambda header: header.update(keys=[], field=[]),
        lambda header: header.update(labels=["low"]),
        lambda header: header.update(ids=[]),
        lambda header: header["machines"][0]["values"].update(shape=[10**12]),
        lambda header: header["machines"][0]["values"].update(dtype="|O"),
        lambda header: header["machines"][0]["scaling"]["shape"].reverse(),
        lambda header: header["params"].update(C={"metric": "base", "arguments": {}}),
    ],
)
def test_load_rejects_header_inconsistent_with_arrays(edit_header, path):
    save(make_trained_model("svc"), path)
    rewrite_checkpoint(path, edit_header=edit_header)
    with pytest.raises(ValueError, match="malformed"):
        load(path)


def test_save_over_file_size_limit_keeps_previous_checkpoint(path):
    resource = pytest.importorskip("resource")
    save(make_one_sample_model(), path)
    original_bytes = path.read_bytes()
    larger_model = make_trained_model("svc")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Compile now, since Numba could not write its cache under the limit.
    save(larger_model, path.with_name("warm-up"))
    path.with_name("warm-up").unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(original_bytes), limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*model\.svm"):
            save(larger_model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], original_bytes)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_save_failing_in_fsync_keeps_previous_checkpoint(error, path, monkeypatch):
    def fail_fsync(descriptor):
        raise error

    save(make_one_sample_model(), path)
    monkeypatch.setattr("os.fsync", fail_fsync)
    with pytest.raises(type(error), match=getattr(error, "strerror", None)):
        save(make_trained_model("svc"), path)
    assert (list(path.parent.iterdir()), load(path).n_samples) == ([path], 1)


def test_save_preserves_permissions_and_symlinks_and_rejects_invalid_path(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    save(SVC(), path)
    path.chmod(0o600)
    save(make_one_sample_model(), link)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode), load(path).n_samples) == (True, 0o600, 1)
    for invalid_path, expected_error in [
        (path.parent, "not a regular file"),
        (path / "below", "cannot write .*below"),
    ]:
        with pytest.raises(OSError, match=expected_error):
            save(SVC(), invalid_path)


@parametrize_models
@pytest.mark.parametrize(("n_before", "n_after"), [(0, 0), (0, 3), (35, 0), (200, 5)])
def test_checkpoint_and_pickle_contain_no_data_of_erased_sample(name, n_before, n_after, path):
    model = make_trained_model(name, n_before)
    numbers = [0.7310585786, 41.2345678901, 1.2357111317, 1717171717.25, 8.3141592]
    size, secret_value, weight, time, target = numbers
    x = {"size": size, "secret feature": secret_value, "shade": "secret category"}
    y = (
        ["secret label"]
        if isinstance(model, base.Classifier)
        else [target] * (not isinstance(model, base.AnomalyDetector))
    )
    # Without `is_normal`, the detector might skip this row as an anomaly.
    keywords = {"is_normal": True} if name == "autodetector" else {}
    adapt_to_regressor(model).learn_one(x, *y, w=weight, id="secret id", t=time, **keywords)
    for later_x, class_index in generate_samples(n_after, seed=3):
        learn_sample(model, later_x, class_index)

    def encode_number(number):
        return struct.pack("<d", number), struct.pack(">d", number), repr(number).encode()

    def find_stored_patterns():
        save(model, path)
        patterns = [b"secret", *(encoded for number in numbers for encoded in encode_number(number))]
        return [pattern for pattern in patterns if pattern in path.read_bytes() + pickle.dumps(model)]

    assert len(find_stored_patterns()) >= 5
    assert model.forget("secret id")
    assert find_stored_patterns() == []


def test_predict_one_does_not_change_checkpoint(path):
    model = make_trained_model("svc")
    save(model, path)
    original_bytes = path.read_bytes()
    model.predict_one({"size": 0.25, "secret feature": 3.0, "shade": "secret category"})
    save(model, path)
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize("values", [("off", "on"), (1, 2), (0.5, 1.5)])
def test_enum_labels_and_feature_names_are_saved_as_values(values, path):
    first, second = enum.Enum("Label", {"FIRST": values[0], "SECOND": values[1]}, type=type(values[0]))
    model = SVC(class_weight={second: 2.0})
    model.learn_one({first: 0.0}, first)
    model.learn_one({first: 1.0}, second)
    save(model, path)
    loaded = load(path)
    prediction = loaded.predict_one({first: 0.9})
    assert (type(prediction), prediction) == (type(values[1]), values[1])
    assert loaded.predict_proba_one({values[0]: 0.2}) == model.predict_proba_one({first: 0.2})
    assert loaded.class_weight == {values[1]: 2.0}
