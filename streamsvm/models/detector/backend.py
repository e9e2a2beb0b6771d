"""The detector's backend: two one-class SVMs on the same samples, each with its own metric.

The metrics are estimated again whenever a set fraction of the samples is new. A background model then copies
the samples under the new estimates, a few in each update, and replaces its member.

Every row is learned except those of a fault: a run of high scores that began with an abrupt change. The
detector therefore learns the tails of the distribution, drift and recurring bursts. The first rows of a
fault, which were learned before it was detected, are evicted. A fault that lasts becomes the new normal.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import (
    TARGET,
    WEIGHT,
    ColumnNames,
    Engine,
    Floats,
    Ints,
    Matrix,
    PredictionBuffers,
    Settings,
    Snapshot,
    SparseRows,
    Transaction,
    call_with_one_blas_thread,
)
from streamsvm.models.detector.change_detection import ChangeDetector
from streamsvm.models.detector.config import DetectorConfig
from streamsvm.models.detector.history import History, get_row_entries
from streamsvm.models.detector.kernel_estimates import (
    KernelEstimates,
    compute_kernel_estimates,
    split_held_samples,
)
from streamsvm.models.detector.scoring import (
    ScoreNormalizer,
    compute_raw_score,
    compute_raw_scores,
    convert_score_to_distance,
    is_warmed_up,
)
from streamsvm.models.detector.sequence_scores import compute_sequence_score, has_smooth_column
from streamsvm.models.state.backend import BackgroundRefit, SelfTuningBackend

KNOWN_NORMAL_TARGET = 1.0  # The target that marks a row as declared normal by the caller.


class DetectorState(NamedTuple):
    """The state of a `DetectorBackend` apart from its engines."""

    score_normalizers: tuple[ScoreNormalizer, ...]  # By member.
    change_detector: ChangeDetector
    refit_countdown: int = 0  # The number of rows to learn before the next refit starts.
    next_member_index: int = 0  # The member that is being refitted, or is refitted next.
    onset_arrivals: tuple[int, ...] = ()  # The recently learned samples of the current run of high scores.
    has_skipped_rows: bool = False  # Whether a row has been skipped since the last erasure.
    is_series: bool = False  # Whether a column was smooth at the last refit, so that the order matters.
    last_change_arrival: int | None = None  # The arrival at which a lasting change was last accepted.

    @classmethod
    def create_initial(cls, config: DetectorConfig) -> DetectorState:
        """Return the state of an empty detector."""
        normalizers = (ScoreNormalizer(),) * len(config.members)
        return cls(normalizers, ChangeDetector.create_initial(config.change_detection))

    def to_state(self) -> dict[str, Any]:
        """Return the state as JSON values."""
        return {
            "scales": [normalizer.to_state() for normalizer in self.score_normalizers],
            "watch": self.change_detector.to_state(),
            "until_refit": self.refit_countdown,
            "next_member": self.next_member_index,
            "onset": list(self.onset_arrivals),
            "has_passed_over": self.has_skipped_rows,
            "is_series": self.is_series,
            "last_change": self.last_change_arrival,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], config: DetectorConfig) -> DetectorState:
        """Build the state from the result of `to_state`."""
        return cls(
            score_normalizers=tuple(map(ScoreNormalizer.from_state, state["scales"])),
            change_detector=ChangeDetector.from_state(state["watch"], config.change_detection),
            refit_countdown=state["until_refit"],
            next_member_index=state["next_member"],
            onset_arrivals=tuple(state["onset"]),
            has_skipped_rows=state["has_passed_over"],
            # Release 0.2.0 stores neither.
            is_series=state.get("is_series", False),
            last_change_arrival=state.get("last_change"),
        )


class TrainingDecision(NamedTuple):
    """The result of `filter_training_row`."""

    state: DetectorState  # The state after the row.
    is_learned: bool
    evicted_arrivals: tuple[int, ...] = ()  # The arrival numbers of the samples to evict.


def filter_training_row(
    state: DetectorState, score: float, arrival: int, is_normal: bool, config: DetectorConfig
) -> TrainingDecision:
    """Decide whether to learn a row, and whether to evict the first samples of a fault.

    Parameters
    ----------
    state
        The state before the row.
    score
        The row's anomaly score.
    arrival
        The row's arrival number.
    is_normal
        Whether the caller has declared the row normal. It is then always learned.
    config
        The tuning values.
    """
    is_high = score > config.faults.high_score_threshold and not is_normal
    change_detector = _observe_score(state.change_detector, score, is_high)
    if change_detector.n_high_scores > config.faults.max_fault_high_scores:
        if state.change_detector.n_high_scores == config.faults.max_fault_high_scores:
            countdown = min(state.refit_countdown, config.faults.refit_delay_rows)
            state = state._replace(refit_countdown=countdown, last_change_arrival=arrival)
        return TrainingDecision(
            state._replace(change_detector=change_detector, onset_arrivals=()), is_learned=True
        )
    if (
        change_detector.has_abrupt_change
        and change_detector.n_high_scores > config.faults.max_isolated_high_scores
        and score > config.faults.skip_threshold
        and not is_normal
    ):
        skipped_state = state._replace(
            change_detector=change_detector, onset_arrivals=(), has_skipped_rows=True
        )
        return TrainingDecision(skipped_state, is_learned=False, evicted_arrivals=state.onset_arrivals)
    onset = (*state.onset_arrivals, arrival) if is_high else state.onset_arrivals
    onset = tuple(
        onset_arrival
        for onset_arrival in onset
        if change_detector.n_high_scores and arrival - onset_arrival < config.faults.max_onset_rows
    )
    return TrainingDecision(
        state._replace(change_detector=change_detector, onset_arrivals=onset), is_learned=True
    )


def _observe_score(change_detector: ChangeDetector, score: float, is_high: bool) -> ChangeDetector:
    """Return `change_detector` after a row with the anomaly score `score`."""
    return change_detector.observe_level(
        convert_score_to_distance(score), is_above_median=score > 0, is_high=is_high
    )


def fit_change_detector(scores: Iterable[float], config: DetectorConfig) -> ChangeDetector:
    """Return a change detector that has observed the `scores` of rows that are known to be normal."""
    change_detector = ChangeDetector.create_initial(config.change_detection)
    for score in scores:
        change_detector = _observe_score(change_detector, score, is_high=False)
    return change_detector


def assume_fault(state: DetectorState, config: DetectorConfig) -> DetectorState:
    """Return `state` as if a fault were in progress.

    An erasure resets the change detector. The remaining rows of a current fault would then be learned as the
    onset of a new run.
    """
    return state._replace(
        change_detector=state.change_detector.assume_fault(config.faults.max_isolated_high_scores)
    )


class DetectorBackend(SelfTuningBackend[DetectorState]):
    """Two one-class SVMs on the same samples, whose normalized scores are averaged.

    Parameters
    ----------
    settings
        The settings of both members.
    names
        The model's columns.
    transaction
        The model's transaction.
    config
        The tuning values.
    """

    def __init__(
        self, settings: Settings, names: ColumnNames, transaction: Transaction, config: DetectorConfig
    ) -> None:
        super().__init__(settings, names, transaction)
        self.config = config
        self.members = tuple(Engine(settings, names, transaction) for _ in config.members)
        self.state = DetectorState.create_initial(config)
        self._last_prediction = PredictionBuffers(np.zeros(1), np.zeros(0), np.zeros(0))
        self._refit: BackgroundRefit | None = None

    @property
    def engines(self) -> Collection[Engine]:
        return self.members if self._refit is None else (*self.members, self._refit.engine)

    @property
    def full_window_engine(self) -> Engine:
        return self.members[0]

    best_member = full_window_engine

    # Saving and loading.

    def _capture_state(self) -> tuple[Collection[Engine], DetectorState]:
        return self.engines, self.state

    def _strip_stale_snapshot(self, snapshot: Snapshot) -> Snapshot:
        return snapshot.strip_to_samples()._replace(refresh_countdown=0)

    def _load_samples(self, snapshot: Snapshot, previous_settings: Settings | None) -> None:
        self.full_window_engine.restore_snapshot(snapshot)

    def _load_state(
        self, snapshots: list[Snapshot], state: dict[str, Any], previous_settings: Settings | None
    ) -> None:
        self.state = DetectorState.from_state(state, self.config)
        for engine, snapshot in zip(self.members, snapshots[: len(self.config.members)], strict=True):
            engine.restore_snapshot(snapshot, previous_settings)
        if previous_settings is not None:
            self.state = self.state._replace(refit_countdown=0, next_member_index=0)
        elif len(snapshots) > len(self.config.members):
            self._refit = BackgroundRefit.from_snapshot(self.full_window_engine, self.settings, snapshots[-1])

    def get_committed_tuning_state(self, old_codes: Ints) -> dict[str, Any]:
        _, state = self._get_committed_state()
        return state.to_state()

    # Scoring.

    def predict_row(self, rows: SparseRows, with_probabilities: bool = False) -> int:
        self._last_prediction.decision_values[0] = self._score_row(rows)
        return 0

    @property
    def last_prediction(self) -> PredictionBuffers:
        return self._last_prediction

    def score_row(self, row: SparseRows, is_next: bool) -> float:
        """Return the anomaly score of a single `row`. With `is_next`, it follows the last arrival."""
        score = self._score_row(row)
        if is_next and self._has_sequence_score():
            history = self._read_history(self.config.series.history_rows)
            return max(
                score, compute_sequence_score(history.values, history.get_row_values(row), self.config.series)
            )
        return score

    def _has_sequence_score(self) -> bool:
        """Return whether the next row is tested against the previous ones.

        That includes the time after a lasting change, when the SVMs' scale spans both levels.
        """
        solution = self.full_window_engine.solution
        change_arrival = self.state.last_change_arrival
        has_recent_change = (
            change_arrival is not None
            and solution.n_arrivals - change_arrival < 2 * self.config.series.history_rows
        )
        return (self.state.is_series or has_recent_change) and bool(
            solution.filter_held_arrivals([solution.n_arrivals - 1])
        )

    def _read_history(self, n_rows: int) -> History:
        """Return the held samples among the last `n_rows` arrivals."""
        engine = self.full_window_engine
        n_arrivals = engine.solution.n_arrivals
        arrivals = range(max(n_arrivals - n_rows, 0), n_arrivals)
        return History.read_samples(engine, self._column_names, arrivals, self.config.series)

    def _score_row(self, row: SparseRows) -> float:
        """Return the anomaly score of the single row of `row`, or 0 during the warm-up."""
        if not is_warmed_up(self.full_window_engine, self.config.warmup_samples):
            self.full_window_engine.predict_row(row)  # This call validates the row's values.
            return 0.0
        return float(
            self._average_normalized_scores([compute_raw_score(engine, row) for engine in self.members])
        )

    def compute_decision_values(self, rows: SparseRows, for_votes: bool = False) -> Matrix:
        if not is_warmed_up(self.full_window_engine, self.config.warmup_samples):
            return np.zeros_like(self.full_window_engine.compute_decision_values(rows))
        raw_scores = [compute_raw_scores(engine, rows) for engine in self.members]
        return self._average_normalized_scores(raw_scores)[:, None]

    def _average_normalized_scores(self, raw_scores: Sequence[Floats | float]) -> Floats:
        """Return the mean of the normalized `raw_scores`, which has one entry for each member."""
        first, second = self.state.score_normalizers
        config = self.config.scoring
        return (
            first.normalize_scores(raw_scores[0], config) + second.normalize_scores(raw_scores[1], config)
        ) / 2

    # Learning.

    def learn_rows(self, rows: SparseRows) -> None:
        """Learn the single row of `rows`. A skipped row gets the weight 0, and counts as an arrival."""
        score = self._score_row(rows)
        metadata = rows.metadata[0]
        decision = TrainingDecision(self.state, is_learned=False)
        if metadata[WEIGHT] > 0 and not self._is_initial_missing_row(rows):
            decision = filter_training_row(
                self.state,
                score,
                self.full_window_engine.solution.n_arrivals,
                metadata[TARGET] == KNOWN_NORMAL_TARGET,
                self.config,
            )
        metadata[TARGET] = 0.0
        metadata[WEIGHT] *= decision.is_learned
        refit_countdown = decision.state.refit_countdown - decision.is_learned
        should_refit = decision.is_learned and refit_countdown <= 0
        # Most steps of a refit only read the members. A savepoint would copy all of their samples.
        is_copying = should_refit and self._refit is not None and not decision.evicted_arrivals
        is_copying &= self.full_window_engine.solution.n_held > self.config.refit.max_immediate_samples
        if (should_refit and not is_copying) or decision.evicted_arrivals:
            self._transaction.make_compound()
        self._create_savepoint()
        self.state = decision.state._replace(refit_countdown=refit_countdown)
        self.full_window_engine.learn_row_jointly(
            self.members[1], rows, self._copy_refit_samples if is_copying else None
        )
        if decision.evicted_arrivals:
            self.evict_samples(decision.evicted_arrivals)
        if should_refit and not is_copying:
            self._continue_refit()

    def _is_initial_missing_row(self, row: SparseRows) -> bool:
        """Return whether no sample is held, and every value of the single `row` is missing.

        Such rows would later be imputed to one point, beside which real values would look anomalous.
        """
        if self.full_window_engine.solution.n_held:
            return False
        _, values = get_row_entries(row)
        return bool(len(values) and np.isnan(values).all())

    def learn_many(self, rows: SparseRows) -> None:
        """Learn `rows` one by one, or fit them at once if they far outnumber the held samples."""
        self._transaction.make_compound()
        if rows.n_rows <= self.config.refit.batch_fit_size_ratio * self.full_window_engine.solution.n_held:
            for index in range(rows.n_rows):
                self.learn_rows(rows.slice_rows(index, index + 1))
            return
        self._create_savepoint()
        self.full_window_engine.add_unsolved(rows)
        self._fit_from_scratch()

    def evict_samples(self, arrivals: Sequence[int]) -> None:
        """Evict the samples `arrivals` from both members."""
        self._transaction.make_compound()
        for engine in self.members:
            engine.evict_samples(arrivals)

    def fit_samples(self, snapshot: Snapshot) -> None:
        """Fit an empty backend to the samples of the stale `snapshot`."""
        self._load_samples(snapshot, None)
        self._fit_from_scratch()

    def set_window(self, size: int) -> None:
        self.settings = dataclasses.replace(self.settings, window=size)
        for engine in self.engines:
            engine.set_window(size)

    # Refitting.

    def _continue_refit(self) -> None:
        """Take the next step of a refit: start it, copy samples, or replace the member."""
        member_index = self.state.next_member_index
        if self.full_window_engine.solution.n_held <= self.config.refit.max_immediate_samples:
            self._refit_all_members()
        elif self._refit is None:
            self._refit = BackgroundRefit.start(
                self.full_window_engine, self.settings, *self._compute_kernel_estimates(member_index)
            )
        else:
            self._copy_refit_samples()

    def _copy_refit_samples(self) -> None:
        """Copy samples to the running refit, and replace the member if it then has them all."""
        assert self._refit is not None
        if self._refit.sync_next_samples(self.full_window_engine, self._compute_sync_batch_size()):
            self._replace_member(self.state.next_member_index, self._refit.engine)

    def _compute_kernel_estimates(self, member_index: int) -> KernelEstimates:
        """Estimate the scaling, metric and gamma of member `member_index` from the held samples."""
        arrivals = split_held_samples(self.full_window_engine, self.config.estimates).estimation_arrivals
        return call_with_one_blas_thread(
            lambda: compute_kernel_estimates(
                self.full_window_engine,
                self._column_names,
                arrivals,
                self.config.members[member_index],
                self.config.estimates,
            )
        )

    def _compute_sync_batch_size(self) -> int:
        """Return how many samples to copy in one update.

        The limit counts operations and not time, so that runs are reproducible.
        """
        solution = self.full_window_engine.solution
        config = self.config.refit
        cost = solution.n_held * (len(solution.metric.warped_columns) + config.kernel_evaluation_cost)
        batch_size = math.ceil(config.sync_cost_budget / cost)
        return min(max(batch_size, config.min_sync_batch_size), config.max_sync_batch_size)

    def _replace_member(self, member_index: int, engine: Engine) -> None:
        """Replace member `member_index` with the solved `engine`, and schedule the next refit.

        The second member's refit immediately follows the first one's.
        """
        members = list(self.members)
        normalizers = list(self.state.score_normalizers)
        members[member_index] = engine
        normalizers[member_index] = ScoreNormalizer.fit(
            engine,
            split_held_samples(engine, self.config.estimates).normalization_arrivals,
            self.config.scoring,
        )
        next_index = (member_index + 1) % len(self.config.members)
        countdown = 0 if next_index else _compute_refit_interval(engine, self.config)
        self.members = tuple(members)
        self._refit = None
        self.state = self.state._replace(
            score_normalizers=tuple(normalizers), next_member_index=next_index, refit_countdown=countdown
        )
        if not next_index:
            series = self.config.series
            row_length = engine.solution.count_entries().sum() / engine.solution.n_held
            n_rows = max(int(series.max_tested_values / max(row_length, 1)), series.min_change_rows)
            history = self._read_history(min(n_rows, 2 * series.history_rows))
            self.state = self.state._replace(is_series=has_smooth_column(history.values, series))

    def _refit_all_members(self) -> None:
        """Refit both members under new estimates, within the current update."""
        samples = self.full_window_engine.take_snapshot()
        member_estimates = [self._compute_kernel_estimates(index) for index in range(len(self.members))]
        for member_index, estimates in enumerate(member_estimates):
            engine = self.full_window_engine.clone_empty(self.settings, samples.with_estimates(*estimates))
            engine.call_with_progress(self.full_window_engine.progress_callback, engine.flush)
            engine.join_transaction(self._transaction)
            self._replace_member(member_index, engine)

    def _fit_from_scratch(self) -> None:
        """Fit both members, the normalizers and the change detector on the first member's samples."""
        solution = self.full_window_engine.solution
        if solution.n_held == 0:
            empty_snapshot = self.full_window_engine.take_snapshot().with_estimates(
                self.full_window_engine.compute_column_statistics().estimated_scaling,
                solution.metric,
                gamma=1.0,
            )
            self.members = tuple(
                self._restore_engine(empty_snapshot, self.settings) for _ in self.config.members
            )
            return
        newest_rows = solution.get_held_rows(
            solution.get_held_arrivals()[-self.config.refit.change_detector_sample_size :].tolist()
        )
        self._refit_all_members()
        change_detector = fit_change_detector(
            self.compute_decision_values(newest_rows)[:, 0].tolist(), self.config
        )
        self.state = self.state._replace(change_detector=change_detector, onset_arrivals=())

    def _rebuild_from_samples(self) -> None:
        self._fit_from_scratch()
        self.state = assume_fault(self.state, self.config)


def _compute_refit_interval(engine: Engine, config: DetectorConfig) -> int:
    """Return the number of learned rows between refits. It is several rows even for a very small window."""
    solution = engine.solution
    n_samples = max(solution.n_held, min(solution.n_arrivals, config.refit.max_immediate_samples))
    return int(n_samples * config.refit.interval_fraction)
