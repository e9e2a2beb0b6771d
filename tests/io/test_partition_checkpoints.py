"""Saving and loading a model with partition trees."""

import numpy as np
import pytest

from streamsvm import AutoSVC, AutoSVR, load
from streamsvm.io.checkpoint.container import serialize_container
from streamsvm.models.auto.partition.kernel_tuning import KernelTuning
from tests.guarantees.checkpoints import (
    assert_checkpoints_equivalent,
    round_trip_checkpoint,
    round_trip_pickle,
    serialize_checkpoint,
)
from tests.guarantees.partition_trees import (
    apply_config,
    assert_outputs_equal,
    get_forest,
    get_trained_model,
    learn_stream,
    make_data,
)
from tests.properties.oracle.checkpoint_reader import read_header


@pytest.fixture(autouse=True)
def use_small_config(monkeypatch):
    apply_config(monkeypatch)


# At 300 rows, the kernels of the next trees are being tuned.
@pytest.mark.parametrize(
    ("model_class", "row_count"), [(AutoSVC, 200), pytest.param(AutoSVR, 300, marks=pytest.mark.long)]
)
def test_model_saved_during_kernel_tuning_continues_like_original(model_class, row_count, monkeypatch):
    rows, targets = make_data(model_class, 420)
    model = get_trained_model(model_class, row_count, window=320)
    results, run_steps = [], KernelTuning.run_steps

    def record_steps(tuning):
        results.append(run_steps(tuning))
        return results[-1]

    with monkeypatch.context() as patch:
        patch.setattr(KernelTuning, "run_steps", record_steps)
        while not results or results[-1] is not None:
            model.learn_one(rows[row_count], targets[row_count])
            row_count += 1

    models = [model, round_trip_checkpoint(model), round_trip_pickle(model)]
    for each in models:
        learn_stream(each, rows[row_count : row_count + 40], targets[row_count : row_count + 40])
    for loaded in models[1:]:
        assert_outputs_equal(model, loaded)
        assert_checkpoints_equivalent(model, loaded)


def test_load_tunes_no_kernel(monkeypatch):
    model = get_trained_model(AutoSVR)
    model.certificate()
    monkeypatch.setattr(KernelTuning, "__init__", lambda *_: pytest.fail("a kernel was tuned"))
    loaded = round_trip_checkpoint(model)
    assert_outputs_equal(model, loaded)
    assert get_forest(loaded).memo.splits.keys() == get_forest(model).memo.splits.keys()


def replace_entry(index, value):
    def edit_array(array):
        array[index] = value
        return array

    return edit_array


@pytest.mark.parametrize(
    ("name", "edit_array"),
    [
        *(
            pytest.param(name, edit_array, id=f"{name}-{edit_name}")
            for name in (
                *("splits", "kernels", "columns", "leaves", "support"),
                *("thresholds", "kernel_values", "leaf_values"),
            )
            for edit_name, edit_array in {
                "truncated": lambda array: array[:-1],
                "wrong_dtype": lambda array: np.zeros(len(array), "f8" if array.dtype.kind == "i" else "i8"),
            }.items()
        ),
        ("splits", replace_entry(1, 10**6)),
        ("columns", replace_entry(0, -1)),
        ("columns", replace_entry(0, 10**6)),
        ("kernels", replace_entry(1, 10**12)),
        ("kernels", replace_entry(2, -1)),
        ("kernels", replace_entry(3, 1)),
        ("leaves", replace_entry(2, -5)),
        ("support", replace_entry(-1, -9)),
        ("support", replace_entry(-1, 10**6)),
        ("thresholds", replace_entry(0, np.nan)),
        ("kernel_values", replace_entry(-3, -1.0)),
        ("kernel_values", replace_entry(-1, np.nan)),
        ("leaf_values", replace_entry(0, np.inf)),
        ("leaf_values", lambda array: None),
    ],
)
def test_load_rejects_malformed_partition_array(name, edit_array, tmp_path):
    header = read_header(serialize_checkpoint(get_trained_model(AutoSVC, 200, window=320)))
    key = f"partition_{name}"
    header["tuning"][key] = edit_array(header["tuning"][key].copy())
    (tmp_path / "model.svm").write_bytes(b"".join(serialize_container(header)))
    with pytest.raises(ValueError, match="malformed"):
        load(tmp_path / "model.svm")
