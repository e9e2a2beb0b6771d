"""Upgrades of the state that `streamsvm run` and the consumer store beside a model.

Only a state topic's manifest has a version number of its own. For other state, each function tests for the
keys that format 1 lacks. State in the current format is returned with equal contents. The arguments are never
modified.
"""

from collections.abc import Mapping, Sequence
from typing import Any

CHANGELOG_FORMAT_VERSION = 2  # The format of a state topic's records.
# The half-width of a prediction interval, in units of the mean absolute error, before any error is observed.
_INITIAL_INTERVAL_FACTOR = 2.06


def migrate_evaluator_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert an evaluator's state to the current format.

    Parameters
    ----------
    state
        The value of the key "loop" in a checkpoint's extra values, in any released format.

    Returns
    -------
    dict
        The state with every current key. "answers" is None if no output state was stored, which means that
        it must be initialized from the model.
    """
    return {"answers": None, **state, "scores": _migrate_scores(state["scores"])}


def migrate_consumer_state(state: Mapping[str, Any], task: str) -> dict[str, Any]:
    """Convert a message processor's state to the current format, except for the decoder's state.

    Parameters
    ----------
    state
        The value of the key "consumer" in a checkpoint's extra values, in any released format.
    task
        The model's task: "classification", "regression" or "detection".

    Returns
    -------
    dict
        The state with every current key.
    """
    has_outputs = state.get("keeps_answers", False)
    return {
        "time_scale": {"digits": 0, "is_past": False},
        # By default, the pending samples are the latest events and have no labels.
        "waiting_ages": list(reversed(range(len(state["waiting"])))),
        "waiting_labels": [],
        "label_delays": [],
        "has_erased": False,
        "task_label_count": None,  # The model is final.
        **state,
        "counts": {"unmatched_labels": 0, "unmatched_corrections": 0, **state["counts"]},
        "waiting": [_migrate_pending_sample(sample, task, has_outputs) for sample in state["waiting"]],
        "keeps_answers": True,
    }


def migrate_propagator_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Add the missing keys to the state of the erasures that a partition receives from other partitions."""
    empty_lists: dict[str, list[Any]] = {source: [] for source in state["done_to"]}
    return {"end_offsets": empty_lists, "repeats": empty_lists, **state}


def _migrate_scores(state: Mapping[str, Any]) -> dict[str, Any]:
    """Add the missing keys to the metrics of a classifier or a regressor, or to a detector's alerter."""
    if "classes" in state:
        return {"earlier_hits": 0, **state}
    if "mean_error" in state:
        return {"earlier_targets": 0, **state}
    # A change detector that has seen no score: four moving averages, and the block maxima between them.
    change_detector = [[0.0] * 4, [[[], 0.0] for _ in range(3)], 0, 0.0, 0, 0, None]
    state = {"stand_in": None, "flat_episodes": 0, "watch": change_detector, **state}
    return state if "series" in state else _migrate_alerter_state(state)


def _migrate_alerter_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the alerter of release 0.2.0, which has one series and no incidents."""
    rows_seen, n_episode_alerts, n_rows_since_alert = state["counters"]
    settings = state["settings"]
    series = {
        "incident": [None, 0],
        "recent_incidents": 0.0,
        "offset": 0.0,
        "is_adapting": False,
        "recent": [],
        "episode": [state["episode"], n_episode_alerts, n_rows_since_alert if n_episode_alerts else 0],
    }
    return {
        **{key: value for key, value in state.items() if key not in ("counters", "episode")},
        # That release stores its default quantile as a number.
        "settings": {**settings, "quantile": None if settings["quantile"] == 0.99 else settings["quantile"]},
        "incidents": [0, 0],
        "rows_seen": rows_seen,
        "series": [[[], series]],
    }


def _migrate_pending_sample(sample: Sequence[Any], task: str, has_outputs: bool) -> list[Any]:
    """Convert a sample whose label has not arrived. Format 1 stores its prediction, not the whole output."""
    x, keywords, output, timestamp, size, source, offset, *optional = sample
    if not has_outputs:
        # In typed JSON: the label with no probabilities, or the prediction with no interval.
        is_classifier = task == "classification"
        output = [output, {"dict": []}] if is_classifier else [output, None, _INITIAL_INTERVAL_FACTOR]
    has_prediction = optional[0] if optional else True
    return [x, keywords, output, timestamp, size, source, offset, has_prediction]


def migrate_changelog_manifest(state: Mapping[str, int]) -> Mapping[str, int]:
    """Return the manifest of a state topic's partition in the current format.

    Format 1 has no index, because each checkpoint wrote all of its chunks, in order.
    """
    if state["format"] > 1:
        return state
    # Each later transaction has a journal chunk, the manifest and the commit marker.
    n_tail_offsets = state["checkpoint"] + 2 + 3 * state["journal"]
    return {**state, "index": 0, "tail_offsets": n_tail_offsets, "tail_bytes": 0}
