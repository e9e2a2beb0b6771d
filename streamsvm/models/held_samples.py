"""Read the identity of a model's held samples, so that a stream can replace or transfer them."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from streamsvm.core import TIME, WEIGHT
from streamsvm.models.base import Model, run_transaction
from streamsvm.models.state.model_state import ModelState


def has_held_sample(model: Model, id: Hashable) -> bool:
    """Return whether `model` holds a sample with `id`."""

    def find_held_arrivals(state: ModelState) -> list[int]:
        return state.backend.full_window_engine.solution.filter_held_arrivals(state.ids.get_arrivals(id))

    return bool(run_transaction(model, find_held_arrivals))


def read_held_keywords(model: Model) -> list[dict[str, Any]]:
    """Return the keyword arguments of `learn_one` for each sample of `read_held_samples`."""

    def read_keywords(state: ModelState) -> list[dict[str, Any]]:
        snapshot = state.get_committed_snapshot().engine_snapshots[0]
        arrivals = snapshot.arrival.astype(np.int64)
        ids, owners = state.ids.ids.get_tags(arrivals), state.ids.owners.get_tags(arrivals)
        # A missing time is stored as 0.
        has_times = model.time_feature is None and snapshot.metadata[:, TIME].any()
        return [
            {
                "id": ids.get(arrival),
                "owner": owners.get(arrival),
                "w": metadata[WEIGHT],
                "t": metadata[TIME] if has_times else None,
            }
            for arrival, metadata in zip(arrivals.tolist(), snapshot.metadata.tolist(), strict=True)
        ]

    return run_transaction(model, read_keywords)
