"""The learned state of an `AutoDetector`, with and without series keys."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from streamsvm.core import Engine, Settings, SparseRows
from streamsvm.models.detector.backend import DetectorBackend
from streamsvm.models.detector.keyed_backend import KeyedDetectorBackend
from streamsvm.models.parameters import is_default_window, with_window_size
from streamsvm.models.state.backend import BackendFactory
from streamsvm.models.state.model_state import ModelState, mark_mutating
from streamsvm.models.state.snapshot import ModelSnapshot
from streamsvm.preprocessing.batches import InputBatch
from streamsvm.preprocessing.encoder import FeatureDict, to_feature_dict
from streamsvm.preprocessing.series_keys import SeriesKey, get_key_features, read_key

DEFAULT_KEYED_WINDOW = 250_000


class DetectorModelState(ModelState):
    """The learned state of an `AutoDetector`. The parameters are those of `ModelState`."""

    backend: DetectorBackend | KeyedDetectorBackend

    def __init__(
        self,
        params: dict[str, Any],
        make_backend: BackendFactory,
        snapshot: ModelSnapshot | None = None,
        previous_settings: Settings | None = None,
    ) -> None:
        is_enlarged = get_key_features(params["by"]) and is_default_window(params["window"])
        super().__init__(
            with_window_size(params, DEFAULT_KEYED_WINDOW) if is_enlarged else params,
            make_backend,
            snapshot._replace(window=max(snapshot.window or 0, DEFAULT_KEYED_WINDOW))
            if snapshot and is_enlarged
            else snapshot,
            previous_settings,
        )
        self.params = params
        if isinstance(self.backend, KeyedDetectorBackend):
            self.backend.keys = self.ids.keys

    @property
    def svm_backend(self) -> DetectorBackend:
        """The backend that has the SVMs."""
        return self.backend.shared if isinstance(self.backend, KeyedDetectorBackend) else self.backend

    def _has_evicted_samples(self) -> bool:
        """Count a skipped row as evicted: it is not stored, but it has affected the change detector."""
        return super()._has_evicted_samples() or self.svm_backend.state.has_skipped_rows

    @mark_mutating
    def learn_sample(
        self, x: FeatureDict, target: float, w: float, id: Hashable, t: Any, owner: Hashable
    ) -> None:
        super().learn_sample(x, target, w, id, t, owner)
        self._update_shared_model()

    @mark_mutating
    def learn_many(self, X: Any, y: Any, w: Any, ids: Any, t: Any, owners: Any) -> None:
        super().learn_many(X, y, w, ids, t, owners)
        self._update_shared_model()

    def _update_shared_model(self) -> None:
        """With series keys, commit the stored samples and then train the SVMs on them."""
        if isinstance(self.backend, KeyedDetectorBackend):
            self.transaction.close()
            self.backend.learn_pending_samples()

    def read_series_key(self, x: FeatureDict) -> SeriesKey:
        """Return the series key of the raw row `x`."""
        return read_key(to_feature_dict(self.encoder.convert_row(x)), self.encoder.key_features)

    def score_row(self, x: FeatureDict, is_next: bool) -> float:
        """Return the anomaly score of the row `x`. With `is_next`, it is the next step of its series."""
        if isinstance(self.backend, KeyedDetectorBackend):
            key = self.read_series_key(x)
            return self.backend.score_row(self.encoder.encode_row(x), key, is_next)
        return self.backend.score_row(self.encoder.encode_row(x), is_next)

    def predict_values(self, X: Any) -> Any:
        backend = self.backend
        if not isinstance(backend, KeyedDetectorBackend):
            return super().predict_values(X)

        def score_batch(batch: InputBatch) -> Any:
            scores = [
                backend.score_row(batch.rows.slice_rows(index, index + 1), key, is_next=False)
                for index, key in enumerate(batch.keys)
            ]
            return batch.wrap_series(np.array(scores))

        return self.run_query_batch(X, score_batch)

    def encode_explained_row(self, x: FeatureDict) -> SparseRows:
        row = super().encode_explained_row(x)
        if isinstance(self.backend, KeyedDetectorBackend):
            return self.backend.standardize_query(row, self.read_series_key(x))[0]
        return row

    @property
    def background_engine(self) -> Engine:
        return self.svm_backend.full_window_engine
