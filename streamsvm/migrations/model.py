"""Upgrades of the checkpoints and pickles of models to the current format, in steps: 1 -> 4 -> 5.

Formats 2 and 3 were never released, and are not supported. All functions here work on plain values, with the
stored keys, and none changes its arguments.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamsvm.core import N_METADATA_FIELDS, TARGET

FORMAT_VERSION = 5
SUPPORTED_VERSIONS = (1, 4, FORMAT_VERSION)

_INITIAL_BACKOFF = 500  # Samples, for an ensemble member that an earlier format did not have.
_PRIMARY_WINDOW = 2000
_SUBSAMPLE_SIZE = 20_000  # The primary member's window in format 4, if it held a subsample.


def migrate_header(header: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """Add the keys that a checkpoint header of format `version` lacks, so that it can be decoded.

    `migrate_model` must then be applied to the decoded values.
    """
    if version < 4:
        header = {
            **header,
            "owner_arrivals": [],
            "owners": [],
            "numbers_are_ids": False,
            "window": None,
            "frame_columns": [],
        }
    return _add_format_5_keys(header) if version < 5 else header


def migrate_pickle(pickled: Mapping[str, Any]) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Return the parameters and the state, in the current format, of a model's `__getstate__` result."""
    return migrate_model(pickled["params"], pickled["state"], pickled.get("version", 1))


def migrate_adapter(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the pickled attributes of a scikit-learn adapter, with those that format 1 lacked."""
    return {"_attempted": {}, **attributes} if "model_" in attributes else dict(attributes)


def migrate_model(
    params: Mapping[str, Any], state: Mapping[str, Any], version: int
) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Convert a model's parameters and state to the current format.

    Parameters
    ----------
    params
        The model's parameters, by name.
    state
        The model's learned state, with the keys of format `version`.
    version
        The format in which both were stored.

    Returns
    -------
    tuple of two dicts
        The parameters and the state, with the keys of `FORMAT_VERSION`.
    """
    if version not in SUPPORTED_VERSIONS:
        raise ValueError(
            f"the model has format {version}, but the supported formats are {SUPPORTED_VERSIONS}"
        )
    if version < 4:
        params, state = _migrate_model_1_to_4(params, state)
    if version < 5:
        state = _migrate_state_4_to_5(state)
    return dict(params), state


# Format 4 to format 5.


def _migrate_state_4_to_5(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a model's state from format 4."""
    tuning = state["tuning"]
    if not tuning:  # A plain model.
        tuning = {"relabelled_fraction": 0.0}
    elif "form" in tuning:
        tuning = _migrate_ensemble_4_to_5(tuning, state["snapshots"][0])
    if "targets" in tuning:
        tuning = _migrate_forecaster_4_to_5(tuning)
    return _add_format_5_keys(state) | {"tuning": tuning}


def _add_format_5_keys(state: Mapping[str, Any]) -> dict[str, Any]:
    """Add the top-level keys that format 4 lacks to a model's state, or to a checkpoint header."""
    return {**state, "has_variable_columns": False, "vector_lengths": [], "encoding": None}


def _migrate_ensemble_4_to_5(tuning: Mapping[str, Any], snapshot: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `tuning` state of an AutoSVC, AutoSVR or AutoForecaster, whose samples are in `snapshot`.

    The partition and additive members are added as inactive, and the primary member keeps its samples.
    """
    n_members = len(tuning["losses"])
    records = tuning["served"]
    if len(records):  # They get a prediction of the partition member, and an additive value for each problem.
        records = np.insert(records, range(n_members, records.shape[1] + 1), np.nan, axis=1)
    is_forecaster = "targets" in tuning
    n_primary_samples = _SUBSAMPLE_SIZE if tuning["form"] == "part" else len(snapshot["arrival"])
    return {
        **tuning,
        "losses": [*tuning["losses"], None],
        "wake_at": [*tuning["wake_at"], tuning["n_learned"] + _INITIAL_BACKOFF],
        "sleeps": [*tuning["sleeps"], _INITIAL_BACKOFF],
        "served": records,
        "additive": None,
        "additive_weight": [0.6, 3.0],
        "common_weight": 0.0,
        "primary_window": max(n_primary_samples, _SUBSAMPLE_SIZE if is_forecaster else _PRIMARY_WINDOW),
        "is_primary_reduced": False,
        "is_primary_limited": False,
        "margin_window": None,
        "window_limit": None,
        "shuffle_end_arrival": 0,
        "batch_end_arrival": 0,
        "relabelled_fraction": 0.0,
    }


def _migrate_forecaster_4_to_5(tuning: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `tuning` state of an AutoForecaster to that of one series among several.

    The series has only its recursive path until the next refit, so its forecasts do not change.
    """
    shared = dict(tuning)
    series_keys = (
        "scale",
        "seasons",
        "drift",
        "slopes",
        "limits",
        "stage_losses",
        "has_negatives",
        "awaited",
    )
    series = {
        key: shared.pop(key)
        for key in tuning
        if key in series_keys or key.startswith(("position_", "ahead_"))
    }
    series |= {key: value.item() for key, value in series.items() if key.endswith("_date")}
    n_samples = len(tuning["targets"])
    n_discounted_errors = (1 - 0.99**n_samples) / 0.01
    series |= {
        "input_center": 0.0,
        "input_scale": 1.0,
        "path_weights": [1.0] + [0.0] * 5,
        "path_losses": [0.0] * 6,
        "error_scale": min(series["stage_losses"]) / n_discounted_errors if n_samples > 1 else np.nan,
        "has_positives": 1.0,
        "has_negatives": float(series["has_negatives"]),
        "outlier_limit": np.inf,
        "n_samples": n_samples,
        "refit_size": 0,
        "last_position": shared.pop("last_arrival"),
        "next_position": 0,
    }
    for key, value in series.items() if n_samples else ():
        shared[f"series_values_{key}"] = np.ravel(value)
        shared[f"series_lengths_{key}"] = np.array([len(value) if np.ndim(value) else -2])  # -2 is a scalar.
    return shared | {
        "positions": np.zeros(0, dtype=np.int64),
        "uses_sample_times": False,
        "skips_weekends": False,
        "effect_names": [],
        "effect_parameters": np.zeros((4, 0)),
        "pooled_is_logarithmic": not series["has_negatives"],
        "pooled_season": 1,
        "pooled_n_rows": 0,
        "pooled_scalars": np.array([0.0, 1.0, 0.0, np.nan]),
        "pooled_profile": np.zeros(1),
        "pooled_coefficients": np.zeros(7),
        "pooled_losses": np.tile([1.0, 1.0, 1.0, 1.0, 1.1, 1.0], (2, 1)),
        "correction_ratio": 1.0,
        "typical_error_scale": np.array([np.nan]),
        "interval_errors": np.zeros(0),
        "interval_step_errors": np.zeros(0),
        "interval_exponent": 0.1,
        "output_format": [None, "datetime", None, "us"],
    }


# Format 1 to format 4.


def _migrate_model_1_to_4(
    params: Mapping[str, Any], state: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Convert a model's parameters and state from format 1."""
    snapshots = [_migrate_snapshot_1_to_4(snapshot) for snapshot in state["snapshots"]]
    tuning = state["tuning"]
    if tuning:  # Format 1 stored inactive members too. Their loss is None.
        losses = tuning["losses"]
        tuning = _migrate_ensemble_1_to_4(tuning, snapshots[0])
        snapshots = [snapshot for snapshot, loss in zip(snapshots, losses, strict=True) if loss is not None]
    migrated_state = {
        **state,
        "owners": {},
        "numbers_are_ids": False,
        "window": params["window"] and int(params["window"]),
        "frame_columns": [],
        "snapshots": snapshots,
        "tuning": tuning,
    }
    return {**params, "kinds": _infer_feature_types(migrated_state)}, migrated_state


def _migrate_snapshot_1_to_4(snapshot: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the state of one SVM from format 1."""
    metadata = snapshot["facts"]
    has_evicted = snapshot["has_departed"].copy()
    if 0 < len(metadata) < snapshot["n_arrivals"] and not has_evicted.any():
        # Format 1 kept estimates from forgotten samples. Flag an eviction, so the next erasure resets them.
        has_evicted[int(metadata[0, TARGET]) if len(has_evicted) > 1 else 0] = 1
    return {key: value for key, value in snapshot.items() if key != "estimated_from"} | {
        # The dropped last column flagged the samples that have an id.
        "facts": np.ascontiguousarray(metadata[:, :N_METADATA_FIELDS]),
        "has_departed": has_evicted,
        "estimates": 0,
        "is_calibrated": True,
    }


def _migrate_ensemble_1_to_4(
    tuning: Mapping[str, Any], primary_snapshot: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert an ensemble's state from format 1, which kept its calibration in `primary_snapshot`.

    The primary member has no learned metric until the next tuning. The member that repeats the last target is
    added as inactive.
    """
    (C, gamma_factor), target_scale, next_tuning, _, retry_at, backoff_lengths = tuning["plan"]
    sigmoids = np.array(primary_snapshot["sigmoids"], dtype=float).reshape(-1, 5)
    thresholds = np.array(tuning["thresholds"], dtype=float).reshape(-1, 7)[:, 6]
    # The sigmoids were fitted to decision values minus `thresholds`, and now take the raw decision values.
    slope, _, _, cross_information, information = sigmoids.T.copy()
    sigmoids[:, 1] -= slope * thresholds
    sigmoids[:, 2] += (2 * cross_information + information * thresholds) * thresholds
    sigmoids[:, 3] += information * thresholds
    return {key: value for key, value in tuning.items() if key != "plan"} | {
        "setting": [C * target_scale, 0.1 * target_scale, gamma_factor, False],
        "form": "kernel",
        "spread": target_scale,
        "next_tuning": next_tuning,
        "losses": [*tuning["losses"], None],
        "wake_at": [*retry_at, 0],
        "sleeps": [*backoff_lengths, _INITIAL_BACKOFF],
        "sigmoids": sigmoids.tolist(),
        "power": primary_snapshot["power"].tolist(),
        "served_keys": np.zeros(0, dtype=np.int64),
        "served": np.zeros((0, 0)),
    }


def _infer_feature_types(state: Mapping[str, Any]) -> dict[Any, str] | None:
    """Return the `kinds` parameter that reads strings as categories, as format 1 did.

    A feature that also has numeric values is not declared, so that those remain numbers.
    """
    snapshot = state["snapshots"][0]
    parent_columns = state["field"]
    numeric_columns = snapshot["columns"][~np.isnan(snapshot["values"])]
    categorical_columns = np.setdiff1d(parent_columns[parent_columns >= 0], numeric_columns)
    return {state["keys"][column]: "category" for column in categorical_columns.tolist()} or None
