"""Saving and loading models. The format is described in docs/checkpoints.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamsvm.core import KernelFunction
from streamsvm.io.atomic import write_file_atomically
from streamsvm.io.checkpoint.command_settings import build_extra_values, record_command_settings
from streamsvm.io.checkpoint.container import (
    DECODING_ERRORS,
    CheckpointSource,
    FilePath,
    make_malformed_error,
    read_container,
    serialize_container,
)
from streamsvm.io.checkpoint.params import FunctionPlaceholder, decode_params, encode_params
from streamsvm.io.typed_json import decode_value, encode_value
from streamsvm.migrations.model import migrate_header, migrate_model
from streamsvm.models.base import Model, capture_model, restore_model
from streamsvm.models.catalog import MODELS
from streamsvm.models.fitted_gamma import restore_fitted_gamma, split_fitted_gamma
from streamsvm.models.state.snapshot import ModelSnapshot


def save(model: Any, path: FilePath) -> None:
    """Write a model to a checkpoint file atomically, after solving for any buffered samples.

    A model that was loaded from a command's checkpoint keeps its column settings and its decision threshold.

    Parameters
    ----------
    model
        One of streamsvm's River estimators. Pickle a subclass or a scikit-learn adapter instead.
    path
        The file to create or replace.

    Raises
    ------
    TypeError
        If a checkpoint cannot store the model's class, or the type of a label, id, feature name or parameter.

    Examples
    --------
    >>> import pathlib, tempfile, streamsvm
    >>> model = streamsvm.SVC()
    >>> model.learn_many([[0.0], [1.0]], ["off", "on"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     streamsvm.save(model, pathlib.Path(directory, "model.svm"))
    ...     streamsvm.load(pathlib.Path(directory, "model.svm")).predict_one({0: 0.9})
    'on'
    """
    write_checkpoint(model, path, build_extra_values(model))


def load(path: FilePath, kernel: KernelFunction | None = None) -> Any:
    """Read a model from a checkpoint file.

    Parameters
    ----------
    path
        The checkpoint file.
    kernel
        The kernel function, if the model was saved with one. A checkpoint stores only its name.

    Returns
    -------
    estimator
        A model of the saved class, which can continue learning.

    Raises
    ------
    ValueError
        If the file is not a valid checkpoint in a supported format, or `kernel` is missing or not needed.
    """
    model, extra = read_checkpoint(path, kernel)
    try:
        record_command_settings(model, extra)
    except DECODING_ERRORS as error:
        raise make_malformed_error(path, error) from error
    return model


def write_checkpoint(model: Any, path: FilePath, extra: dict[str, Any] | None = None) -> None:
    """Write a checkpoint as `save` does, with `extra` JSON values that `read_checkpoint` returns."""
    write_file_atomically(path, serialize_checkpoint(model, extra))


def serialize_checkpoint(model: Any, extra: dict[str, Any] | None) -> list[Any]:
    """Return the checkpoint of `model` and the `extra` JSON values, as a list of buffers to concatenate."""
    name = type(model).__name__
    if MODELS.get(name.lower()) is not type(model):
        advice = "save its model_" if isinstance(getattr(model, "model_", None), Model) else "pickle it"
        raise TypeError(
            f"a checkpoint cannot store a {type(model).__module__}.{name}, "
            "only streamsvm's own River models; "
            f"{advice} instead"
        )
    params, state = capture_model(model)
    params, gamma_keys = split_fitted_gamma(params)
    frame_runs = [
        [start, stop, list(map(_encode_feature_name, columns))] for start, stop, columns in state.frame_runs
    ]
    header = {
        "model": name,
        "params": encode_params(params),
        **gamma_keys,
        "keys": list(map(_encode_feature_name, state.column_keys)),
        "field": state.feature_column.tolist(),
        "labels": [encode_value(label, "a label") for label in state.labels],
        "id_arrivals": list(state.ids),
        "ids": [encode_value(id, "an id") for id in state.ids.values()],
        "owner_arrivals": list(state.owners),
        "owners": [encode_value(owner, "an owner") for owner in state.owners.values()],
        **({"series_keys": _encode_series_keys(state.series_keys)} if state.series_keys else {}),
        "numbers_are_ids": state.numbers_are_ids,
        "window": state.window,
        "frame_columns": list(map(_encode_feature_name, state.frame_columns)),
        "has_variable_columns": state.has_variable_columns,
        **({"frame_runs": frame_runs} if frame_runs else {}),
        "vector_lengths": state.vector_lengths.tolist(),
        "encoding": state.encoding.to_state(_encode_feature_name),
        "machines": [snapshot.to_state() for snapshot in state.engine_snapshots],
        "tuning": state.tuning_state,
        "extra": extra,
    }
    return serialize_container(header)


def _encode_feature_name(name: Any) -> Any:
    """Return the typed JSON value of a feature name or a column key."""
    return encode_value(name, "a feature's name")


def _encode_series_keys(keys_by_arrival: Mapping[int, Any]) -> dict[str, Any]:
    """Return the distinct series keys, and each sample's arrival number and index into them."""
    indices: dict[Any, int] = {}
    sample_indices = [indices.setdefault(key, len(indices)) for key in keys_by_arrival.values()]
    return {
        "keys": [encode_value(key, "a series key") for key in indices],
        "arrivals": list(keys_by_arrival),
        "indices": sample_indices,
    }


def _decode_series_keys(stored: Mapping[str, Any]) -> dict[int, Any]:
    """Return the series keys by arrival number, from a result of `_encode_series_keys`."""
    keys = list(map(decode_value, stored["keys"]))
    return dict(zip(stored["arrivals"], map(keys.__getitem__, stored["indices"]), strict=True))


def _decode_state(header: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's state in a checkpoint header, under the keys that a pickle has."""
    encoding = header["encoding"]
    return {
        "keys": list(map(decode_value, header["keys"])),
        "field": np.array(header["field"], dtype=np.int64),
        "labels": list(map(decode_value, header["labels"])),
        "ids": dict(zip(header["id_arrivals"], map(decode_value, header["ids"]), strict=True)),
        "owners": dict(zip(header["owner_arrivals"], map(decode_value, header["owners"]), strict=True)),
        "series_keys": _decode_series_keys(header["series_keys"]) if "series_keys" in header else {},
        "numbers_are_ids": header["numbers_are_ids"],
        "window": header["window"],
        "frame_columns": list(map(decode_value, header["frame_columns"])),
        "has_variable_columns": header["has_variable_columns"],
        "frame_runs": [
            [start, stop, list(map(decode_value, columns))]
            for start, stop, columns in header.get("frame_runs", ())
        ],
        "vector_lengths": header["vector_lengths"],
        "encoding": encoding and {**encoding, "names": list(map(decode_value, encoding["names"]))},
        "snapshots": header["machines"],
        "tuning": header["tuning"],
    }


def read_checkpoint(
    path: CheckpointSource, kernel: KernelFunction | None = None
) -> tuple[Any, dict[str, Any] | None]:
    """Read a model and its extra values from a checkpoint.

    Parameters
    ----------
    path
        The checkpoint file, or an `InMemoryCheckpoint`.
    kernel
        The kernel function, if the model was saved with one.

    Returns
    -------
    model
        The restored estimator.
    extra : dict or None
        The JSON values that were passed to `write_checkpoint`.
    """
    version, header = read_container(path)
    try:
        model_class = MODELS[header["model"].lower()]
        stored_state = _decode_state(migrate_header(header, version))
        params, migrated_state = migrate_model(decode_params(header["params"]), stored_state, version)
        params = restore_fitted_gamma(params, header)
        state = ModelSnapshot.from_state(migrated_state)
        state.validate()
        extra = header["extra"]
    except DECODING_ERRORS as error:
        raise make_malformed_error(path, error) from error
    stored_kernel = params.get("kernel")
    if isinstance(stored_kernel, FunctionPlaceholder):
        if not callable(kernel):
            raise ValueError(
                f"the checkpoint {path} needs its kernel function {stored_kernel.name!r}: "
                "pass it to streamsvm.load as kernel"
            )
        params["kernel"] = kernel
    elif kernel is not None:
        raise ValueError(f"the checkpoint {path} has a built-in kernel, so load takes no kernel function")
    try:
        return restore_model(model_class, params, state), extra
    except DECODING_ERRORS as error:  # The tuning state is decoded only now.
        if kernel is not None:  # The error may come from that function.
            raise
        raise make_malformed_error(path, error) from error
