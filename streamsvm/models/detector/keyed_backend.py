"""The backend of a detector with `by`: one store of raw samples, and SVMs that all series share.

The SVMs learn the newest samples as z-scores within their own series. A series has no state but the arrival
numbers of its samples, because its baseline is computed from them when a row needs it.

The store commits first, and the SVMs follow in a transaction of their own. A joint transaction would copy the
whole store for each refit. If a call is interrupted in between, the next one learns the pending samples.
"""

import dataclasses
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from streamsvm.core import (
    TARGET,
    WEIGHT,
    ColumnNames,
    Engine,
    Ints,
    Matrix,
    PredictionBuffers,
    Settings,
    Snapshot,
    SparseRows,
    Transaction,
    compute_offsets,
)
from streamsvm.models.detector.backend import KNOWN_NORMAL_TARGET, DetectorBackend
from streamsvm.models.detector.baselines import PooledBaseline, standardize_row
from streamsvm.models.detector.config import DetectorConfig
from streamsvm.models.detector.history import History
from streamsvm.models.detector.sequence_scores import compute_sequence_score
from streamsvm.models.state.backend import Backend
from streamsvm.preprocessing.series_keys import SeriesKey, normalize_key


class SeriesIndex:
    """The arrival numbers of the newest `max_length` samples of each series, some of which may be evicted."""

    def __init__(self, max_length: int) -> None:
        self._max_length = max_length
        self._arrivals: OrderedDict[SeriesKey, array[int]] = OrderedDict()  # The longest idle one is first.

    def add_sample(self, key: SeriesKey, arrival: int) -> None:
        """Append `arrival` to the series `key`."""
        key = normalize_key(key)
        arrivals = self._arrivals.setdefault(key, array("q"))
        arrivals.append(arrival)
        del arrivals[: -self._max_length]
        self._arrivals.move_to_end(key)

    def get_arrivals(self, key: SeriesKey) -> Sequence[int]:
        """Return the arrival numbers of the series `key`."""
        return self._arrivals.get(normalize_key(key), ())

    def list_newest_series(self, count: int) -> Iterable[Sequence[int]]:
        """Return the arrival numbers of each of the `count` series that have the newest samples."""
        return itertools.islice(reversed(self._arrivals.values()), count)

    def remove_idle_series(self, store: Engine) -> None:
        """Remove the longest idle series while `store` holds none of their samples."""
        while self._arrivals and not store.solution.filter_held_arrivals(
            next(iter(self._arrivals.values()))[-1:]
        ):
            self._arrivals.popitem(last=False)


class KeyedDetectorBackend(Backend):
    """A store of the samples of many series, and a `DetectorBackend` on their standardized values.

    The prediction methods take standardized rows. The parameters are those of `DetectorBackend`.

    Attributes
    ----------
    keys
        The series key of each sample, by arrival number. The model's state sets it.
    shared
        The SVMs.
    """

    def __init__(
        self, settings: Settings, names: ColumnNames, transaction: Transaction, config: DetectorConfig
    ) -> None:
        self.settings = settings
        self.config = config
        self.needs_rebuild = False
        self.keys: Mapping[int, SeriesKey] = {}
        self._column_names = names
        self._shared_transaction = Transaction()
        self.shared = DetectorBackend(self._limit_window(settings), names, self._shared_transaction, config)
        self._store = Engine(dataclasses.replace(settings, is_storage_only=True), names, transaction)
        self._pooled_baseline = PooledBaseline()
        self._index: SeriesIndex | None = None  # It is built on demand, and has no pending sample.

    def _limit_window(self, settings: Settings) -> Settings:
        """Return the settings of the SVMs, given the model's `settings`."""
        limit = self.config.baselines.max_shared_samples
        return dataclasses.replace(settings, window=min(settings.window or limit, limit))

    @property
    def engines(self) -> Collection[Engine]:
        return (self._store, *self.shared.engines)

    @property
    def full_window_engine(self) -> Engine:
        return self._store

    @property
    def best_member(self) -> Engine:
        return self.shared.best_member

    # Saving, loading and erasure.

    def load_state(
        self, snapshots: list[Snapshot], tuning_state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        self._store.restore_snapshot(snapshots[0], previous_settings)
        self._pooled_baseline = PooledBaseline.from_state(tuning_state["pooled_baseline"])
        if len(snapshots) == 1:
            self.needs_rebuild = True
            return
        self.shared.load_state(
            snapshots[1:], tuning_state, previous_settings and self._limit_window(previous_settings)
        )
        self._shared_transaction.close()

    def get_committed_snapshots(self) -> list[Snapshot]:
        snapshot = self._store.get_committed_snapshot()
        if snapshot.has_stale_estimates or self.needs_rebuild:
            return [snapshot.strip_to_samples()._replace(refresh_countdown=0)]
        return [snapshot, *self.shared.get_committed_snapshots()]

    def get_committed_tuning_state(self, old_codes: Ints) -> dict[str, Any]:
        return self.shared.get_committed_tuning_state(old_codes)

    def get_committed_cache(self, new_columns: Ints) -> dict[str, Any]:
        return {"pooled_baseline": self._pooled_baseline.to_state(new_columns)}

    def refresh_and_flush(self) -> None:
        self.learn_pending_samples()
        super().refresh_and_flush()

    def forget_samples(self, arrivals: Sequence[int]) -> None:
        self._store.forget_samples(arrivals)
        self.needs_rebuild = True

    def rebuild_state(self) -> None:
        self._store.refresh_and_flush()
        self._fit_shared_model()
        self.needs_rebuild = False

    # Scoring.

    @property
    def last_prediction(self) -> PredictionBuffers:
        return self.shared.last_prediction

    def predict_row(self, rows: SparseRows, with_probabilities: bool = False) -> int:
        return self.shared.predict_row(rows)

    def compute_decision_values(self, rows: SparseRows, for_votes: bool = False) -> Matrix:
        return self.shared.compute_decision_values(rows)

    def standardize_query(self, row: SparseRows, key: SeriesKey) -> tuple[SparseRows, History]:
        """Return the single raw `row` of the series `key` as z-scores, and the history of that series."""
        self.learn_pending_samples()
        history = self._read_history(self._get_index().get_arrivals(key), row)
        return self._standardize_row(row, history, self.config.series.max_z_score), history

    def score_row(self, row: SparseRows, key: SeriesKey, is_next: bool) -> float:
        """Return the score of a single raw `row`. With `is_next`, it is the next step of the series `key`."""
        standardized, history = self.standardize_query(row, key)
        self.shared.predict_row(standardized)
        score: float = self.last_prediction.decision_values.item(0)
        if not is_next:
            return score
        return max(
            score, compute_sequence_score(history.values, history.get_row_values(row), self.config.series)
        )

    def holds_series(self, key: SeriesKey) -> bool:
        """Return whether the series `key` has a held sample."""
        self.learn_pending_samples()
        return bool(self._store.solution.filter_held_arrivals(self._get_index().get_arrivals(key)[-1:]))

    def _read_history(self, arrivals: Sequence[int], row: SparseRows | None = None) -> History:
        return History.read_samples(self._store, self._column_names, arrivals, self.config.series, row)

    def _standardize_row(self, row: SparseRows, history: History, max_z_score: float) -> SparseRows:
        return standardize_row(row, history, self._pooled_baseline, self.config.baselines, max_z_score)

    # Learning.

    def learn_rows(self, rows: SparseRows) -> None:
        rows.metadata[0, TARGET] = 0.0
        self._store.learn_rows(rows)

    def learn_many(self, rows: SparseRows) -> None:
        self._store.add_unsolved(rows)
        self._store.flush()

    def set_window(self, size: int) -> None:
        self.settings = dataclasses.replace(self.settings, window=size)
        self._store.set_window(size)

    def learn_pending_samples(self) -> None:
        """Train the SVMs on the samples that the store has committed since the last call."""
        solution = self.shared.full_window_engine.solution
        pending = range(solution.n_arrivals, self._store.solution.n_arrivals)
        if not pending:
            return
        max_count = min(
            self.config.refit.batch_fit_size_ratio * solution.n_held, self.config.baselines.max_shared_samples
        )
        if len(pending) > max_count:
            self._fit_shared_model()
            return
        index = self._get_index()
        for arrival in pending:
            self._learn_pending_sample(arrival, index)
        index.remove_idle_series(self._store)
        # The SVMs omit some rows, so their window can reach further back than the store's.
        arrivals = self.shared.full_window_engine.solution.get_held_arrivals()
        if len(arrivals) and not self._store.solution.filter_held_arrivals(arrivals[:1].tolist()):
            held_arrivals = self._store.solution.filter_held_arrivals(arrivals.tolist())
            self.shared.evict_samples(np.setdiff1d(arrivals, held_arrivals).tolist())
            self._shared_transaction.close()

    def _learn_pending_sample(self, arrival: int, index: SeriesIndex) -> None:
        """Train the SVMs on sample `arrival`, and add it to `index`."""
        config = self.config.baselines
        if arrival - self._pooled_baseline.arrival >= min(config.pooling_interval, arrival // 4):
            self._fit_pooled_baseline(index, arrival)
        row = self._store.solution.get_held_rows([arrival])
        if not row.n_rows:  # Its weight is 0, or it is already evicted. It only counts as an arrival.
            self.shared.learn_rows(SparseRows([0, 0], [], []))
        else:
            key = self.keys[arrival]
            history = self._read_history(index.get_arrivals(key), row)
            row = self._standardize_row(row, history, config.max_learned_z_score)
            row.metadata[0, TARGET] = KNOWN_NORMAL_TARGET
            self.shared.learn_rows(row)
            index.add_sample(key, arrival)
        self._shared_transaction.close()

    def _get_index(self) -> SeriesIndex:
        """Return the index of the samples that are not pending, and build it if necessary."""
        if self._index is None:
            self._index = self._build_index(self.shared.full_window_engine.solution.n_arrivals)
        return self._index

    def _build_index(self, n_arrivals: int) -> SeriesIndex:
        """Return the index of the held samples among the first `n_arrivals`."""
        index = SeriesIndex(self.config.series.history_rows)
        held_arrivals = set(self._store.solution.get_held_arrivals().tolist())
        for arrival, key in self.keys.items():
            if arrival < n_arrivals and arrival in held_arrivals:
                index.add_sample(key, arrival)
        return index

    def _fit_pooled_baseline(self, index: SeriesIndex, n_arrivals: int) -> None:
        """Estimate the prior from the series of `index` that have the newest samples."""
        config = self.config.baselines
        histories = map(self._read_history, index.list_newest_series(config.max_pooled_series))
        self._pooled_baseline = PooledBaseline.fit(histories, n_arrivals, config)

    def _fit_shared_model(self) -> None:
        """Compute the index, the prior and the SVMs from the held samples alone."""
        samples = self._store.take_recent_snapshot(self.shared.settings.window or 0)
        index = self._build_index(samples.n_arrivals)
        self._fit_pooled_baseline(index, samples.n_arrivals)
        raw_rows = samples.to_rows()
        rows = []
        for row_index, arrival in enumerate(samples.arrival.astype(np.int64).tolist()):
            row = raw_rows.slice_rows(row_index, row_index + 1)
            earlier_arrivals = [other for other in index.get_arrivals(self.keys[arrival]) if other < arrival]
            history = self._read_history(earlier_arrivals, row)
            rows.append(self._standardize_row(row, history, self.config.baselines.max_learned_z_score))
        transaction = Transaction()
        shared = DetectorBackend(self.shared.settings, self._column_names, transaction, self.config)
        is_learned = np.array([row.metadata[0, WEIGHT] > 0 for row in rows], dtype=bool)
        shared.fit_samples(
            samples.select_samples(is_learned).with_entries(
                _concatenate_rows(list(itertools.compress(rows, is_learned))),
                len(self._column_names.parent_column),
            )
        )
        transaction.close()
        self.shared, self._shared_transaction, self._index = shared, transaction, index


def _concatenate_rows(rows: Sequence[SparseRows]) -> SparseRows:
    """Return the nonzero entries of the single `rows`, as a snapshot stores them."""
    masks = [row.data != 0 for row in rows]
    return SparseRows(
        compute_offsets(np.array([mask.sum() for mask in masks], dtype=np.int64)),
        np.concatenate([[], *(row.indices[mask] for row, mask in zip(rows, masks, strict=True))]),
        np.concatenate([[], *(row.data[mask] for row, mask in zip(rows, masks, strict=True))]),
    )
