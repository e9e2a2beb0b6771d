"""Snapshots: an SVM's complete state as plain arrays, for saving, rolling back and changing parameters."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from streamsvm.core.calibration import INITIAL_POWER, flip_sigmoids
from streamsvm.core.native.jit import compiled
from streamsvm.core.native.record import Floats, Int32Array, Ints, Matrix
from streamsvm.core.settings import Settings
from streamsvm.core.state.capacity import reserve_slots
from streamsvm.core.state.solutions import N_STORED_BIASES
from streamsvm.core.state.svm import (
    CURRENT,
    IDLE,
    STALE,
    SavedCounters,
    SVMState,
    apply_estimates,
    recompute_class_totals,
    update_voting_classes,
)
from streamsvm.core.store.metric import IDENTITY_METRIC, LearnedMetric
from streamsvm.core.store.rows import TARGET, TIME, WEIGHT, SparseRows, compute_offsets
from streamsvm.core.store.samples import DROPPED, FREE, LEAVING, SOLVED, UNSOLVED
from streamsvm.core.store.scaling import Scaling
from streamsvm.core.voting import MULTICLASS_SCHEMES, renumber_problems


@compiled
def _mark_indices(mask: NDArray[np.bool_], indices: Int32Array) -> None:
    """Set `mask[indices]` to True."""
    for index in indices:
        mask[np.uint64(index)] = True


class UnsolvedChanges(NamedTuple):
    """The changes that `update_every` has deferred. A rollback preserves them, and a saved model has none."""

    sample_states: Floats  # By sample. A LEAVING sample is not held, but is still part of the solution.
    n_admitted: int


class Snapshot(NamedTuple):
    """The complete state of one SVM. Samples are in order of arrival, and solutions refer to them by index.

    Attributes
    ----------
    indptr, indices, data
        The raw samples, in SciPy's CSR layout.
    metadata : shape (n_samples, N_METADATA_FIELDS)
        Each sample's target, weight and time.
    arrival, priority : shape (n_samples,)
        Each sample's arrival number, and its eviction priority, of which the lowest goes first.
    scaling : shape (4, n_columns)
        The fields of `Scaling`, one in each row.
    support_indptr, support_indices, beta
        The multipliers, as a CSR matrix of shape (n_problems, n_samples).
    biases : shape (n_problems, 4)
        Each binary problem's intercept, half width, divisor and effective ν.
    sigmoids, calibration_power
        The probability calibration. See `Calibration`.
    has_evicted : shape (n_classes,)
        1 if a sample of the class has been evicted since the last erasure, and otherwise 0.
    gamma, metric
        The kernel's current gamma and learned metric.
    n_arrivals
        The arrival number of the next sample.
    refresh_countdown, estimates_status
        The countdown to the next refresh of the scaling and gamma, and whether those are CURRENT,
        STALE_UNUSED or STALE.
    is_calibrated
        False if an erasure has reset the calibration.
    is_solved
        False if the multipliers are only a warm start.
    unsolved_changes
        The changes that `update_every` has deferred, if any.
    """

    indptr: Ints
    indices: Any
    data: Floats
    metadata: Matrix
    arrival: Floats
    priority: Floats
    scaling: Matrix
    support_indptr: Ints
    support_indices: Ints
    beta: Floats
    biases: Matrix
    sigmoids: Matrix
    calibration_power: Floats
    has_evicted: Ints
    gamma: float
    n_arrivals: int
    refresh_countdown: int
    estimates_status: int
    is_calibrated: bool
    is_solved: bool
    metric: LearnedMetric = IDENTITY_METRIC
    unsolved_changes: UnsolvedChanges | None = None

    def to_state(self) -> dict[str, Any]:
        """Convert the snapshot to plain values, under the keys that checkpoints and pickles store.

        `unsolved_changes` is not stored, so it must be None.

        Returns
        -------
        dict
            Arrays, which are not copied, and numbers. Only a learned metric adds the `metric_` keys.
        """
        state = {
            "bounds": self.indptr,
            "columns": self.indices,
            "values": self.data,
            "facts": self.metadata,
            "arrival": self.arrival,
            "priority": self.priority,
            "scaling": self.scaling,
            "support_bounds": self.support_indptr,
            "support": self.support_indices,
            "beta": self.beta,
            "biases": self.biases,
            "sigmoids": self.sigmoids,
            "power": self.calibration_power,
            "has_departed": self.has_evicted,
            "gamma": self.gamma,
            "n_arrivals": self.n_arrivals,
            "until_review": self.refresh_countdown,
            "estimates": self.estimates_status,
            "is_calibrated": self.is_calibrated,
            "is_solved": self.is_solved,
        }
        if self.metric.is_learned:
            state |= {
                "metric_known": self.metric.known_columns,
                "metric_columns": self.metric.warped_columns,
                "metric_knots": self.metric.knots,
                "metric_levels": self.metric.knot_values,
                "metric_mixing": self.metric.projection,
                "metric_novelty": self.metric.new_column_scale,
            }
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Snapshot:
        """Build a snapshot from its stored values, without checking their shapes.

        Parameters
        ----------
        state
            The values under the keys of the current format. A missing key raises `KeyError`, and an
            unknown one raises `ValueError`.

        Returns
        -------
        Snapshot
            It shares its arrays with `state`.
        """
        remaining = dict(state)
        metric = IDENTITY_METRIC
        if "metric_known" in remaining:
            metric = LearnedMetric(
                known_columns=remaining.pop("metric_known"),
                warped_columns=remaining.pop("metric_columns"),
                knots=remaining.pop("metric_knots"),
                knot_values=remaining.pop("metric_levels"),
                projection=remaining.pop("metric_mixing"),
                new_column_scale=remaining.pop("metric_novelty"),
            )
        snapshot = cls(
            indptr=remaining.pop("bounds"),
            indices=remaining.pop("columns"),
            data=remaining.pop("values"),
            metadata=remaining.pop("facts"),
            arrival=remaining.pop("arrival"),
            priority=remaining.pop("priority"),
            scaling=remaining.pop("scaling"),
            support_indptr=remaining.pop("support_bounds"),
            support_indices=remaining.pop("support"),
            beta=remaining.pop("beta"),
            biases=remaining.pop("biases"),
            sigmoids=remaining.pop("sigmoids"),
            calibration_power=remaining.pop("power"),
            has_evicted=remaining.pop("has_departed"),
            gamma=remaining.pop("gamma"),
            n_arrivals=remaining.pop("n_arrivals"),
            refresh_countdown=remaining.pop("until_review"),
            estimates_status=remaining.pop("estimates"),
            is_calibrated=remaining.pop("is_calibrated"),
            is_solved=remaining.pop("is_solved"),
            metric=metric,
        )
        if remaining:
            raise ValueError(f"the stored SVM has unknown keys: {list(remaining)}")
        return snapshot

    @property
    def has_stale_estimates(self) -> bool:
        """Whether the scaling or gamma may still depend on an erased sample."""
        return self.estimates_status == STALE

    def to_rows(self) -> SparseRows:
        """Return the samples and their metadata as rows, without copying them."""
        rows = SparseRows(self.indptr, self.indices, self.data)
        rows.metadata = self.metadata
        return rows

    def select_samples(self, mask: Any) -> Snapshot:
        """Return an unsolved snapshot of the samples that the boolean `mask` selects."""
        lengths = np.diff(self.indptr)
        support_mask = mask[self.support_indices]
        entry_mask = np.repeat(mask, lengths)
        return self._replace(
            indptr=compute_offsets(lengths[mask]),
            indices=self.indices[entry_mask],
            data=self.data[entry_mask],
            metadata=self.metadata[mask],
            arrival=self.arrival[mask],
            priority=self.priority[mask],
            support_indptr=compute_offsets(support_mask)[self.support_indptr],
            support_indices=(np.cumsum(mask) - 1)[self.support_indices[support_mask]],
            beta=self.beta[support_mask],
            is_solved=False,
            unsolved_changes=None,
        )

    def clear_solution(self) -> Snapshot:
        """Return a snapshot without multipliers or sigmoids, for an SVM with other binary problems."""
        return self._replace(
            support_indptr=self.support_indptr[:1],
            support_indices=self.support_indices[:0],
            beta=self.beta[:0],
            biases=self.biases[:0],
            sigmoids=self.sigmoids[:0],
            is_solved=False,
        )

    def clear_estimates(self) -> Snapshot:
        """Return a snapshot without the scaling and the learned metric."""
        return self._replace(scaling=np.zeros_like(self.scaling), metric=IDENTITY_METRIC)

    def strip_to_samples(self) -> Snapshot:
        """Return a snapshot without any solution, calibration or estimates."""
        return (
            self.clear_solution()
            .clear_estimates()
            ._replace(
                gamma=1.0,
                calibration_power=np.array(INITIAL_POWER),
                is_calibrated=True,
            )
        )

    def with_entries(self, rows: SparseRows, n_columns: int) -> Snapshot:
        """Return a snapshot whose samples have the entries of `rows`. It is stale, as after an erasure."""
        return self.strip_to_samples()._replace(
            indptr=rows.indptr,
            indices=rows.indices,
            data=rows.data,
            scaling=np.zeros((len(self.scaling), n_columns)),
            estimates_status=STALE,
            is_calibrated=False,
        )

    def with_estimates(self, scaling: Scaling, metric: LearnedMetric, gamma: float) -> Snapshot:
        """Return an unsolved snapshot of the same samples, with the given estimates."""
        return self.clear_solution()._replace(
            scaling=np.array(scaling),
            metric=metric,
            gamma=gamma,
            estimates_status=CURRENT,
            refresh_countdown=1,
        )

    def with_warm_start(self, other: Snapshot) -> Snapshot:
        """Return an unsolved snapshot with the estimates of `other`, and its shared samples' multipliers."""
        shared = other.select_samples(np.isin(other.arrival, self.arrival))
        return self._replace(
            support_indptr=shared.support_indptr,
            support_indices=self.arrival.searchsorted(shared.arrival[shared.support_indices]),
            beta=shared.beta,
            biases=other.biases,
            scaling=other.scaling,
            metric=other.metric,
            gamma=other.gamma,
            estimates_status=CURRENT,
            refresh_countdown=other.refresh_countdown,
            is_solved=False,
        )

    def adapt_to_settings(self, old_settings: Settings, new_settings: Settings) -> Snapshot:
        """Convert a snapshot taken under `old_settings` to a warm start for `new_settings`."""
        if self.unsolved_changes is not None:
            return self.select_samples(self.unsolved_changes.sample_states != LEAVING).adapt_to_settings(
                old_settings, new_settings
            )
        lacks_times = (
            math.isinf(old_settings.max_age) and len(self.metadata) and not self.metadata[:, TIME].any()
        )
        if math.isfinite(new_settings.max_age) and lacks_times:
            raise ValueError(
                "max_age needs each sample's time, and the held samples were learned without t; "
                f"got max_age={new_settings.max_age:g}"
            )
        has_other_problems = (old_settings.multiclass == "ovr") != (new_settings.multiclass == "ovr")
        if has_other_problems or (math.isinf(new_settings.C) and old_settings.kernel != new_settings.kernel):
            return self.clear_solution()
        # Scale with C, because most multipliers at a bound stay at that bound.
        ratio = new_settings.C / old_settings.C if math.isfinite(new_settings.C * old_settings.C) else 1.0
        return self._replace(beta=self.beta * ratio, is_solved=False)

    def get_used_columns(self) -> Ints:
        """Return the indices of the columns that have a value or a shift, or that the learned metric uses."""
        is_used = self.scaling[0] != 0
        is_used[self.metric.known_columns] = True
        _mark_indices(is_used, self.indices)
        return np.flatnonzero(is_used)

    def renumber_columns(self, old_columns: Ints, used_columns: Ints) -> Snapshot:
        """Return a snapshot in which `old_columns` are numbered 0, 1, 2 and so on.

        They must include `used_columns`, which is the result of `get_used_columns`.
        """
        scaling = self.scaling[:, old_columns]
        # The scaling of an unused column can only come from a prediction or a removed sample, so it is
        # cleared.
        scaling[:3, ~np.isin(old_columns, used_columns, kind="table")] = 0.0
        renumbered = self._replace(scaling=np.ascontiguousarray(scaling))
        if (old_columns == np.arange(len(old_columns))).all():
            return renumbered
        new_indices = np.zeros(self.scaling.shape[1], dtype=np.int32)
        new_indices[old_columns] = np.arange(len(old_columns))
        shape = len(self.arrival), len(old_columns)
        matrix = scipy.sparse.csr_array((self.data.copy(), new_indices[self.indices], self.indptr), shape)
        matrix.sort_indices()
        return renumbered._replace(
            indices=matrix.indices.astype(np.int32),
            data=matrix.data,
            metric=self.metric.renumber_columns(new_indices),
        )

    def renumber_classes(self, old_codes: Ints, multiclass: str) -> Snapshot:
        """Return a snapshot in which the classes `old_codes` are numbered 0, 1, 2 and so on.

        They must include the class of every sample. `multiclass` names the scheme of the binary problems.
        """
        if np.array_equal(old_codes, np.arange(len(self.has_evicted))):
            return self
        new_codes = np.zeros(len(self.has_evicted))
        new_codes[old_codes] = np.arange(len(old_codes))
        metadata = self.metadata.copy()
        metadata[:, TARGET] = new_codes[self.metadata[:, TARGET].astype(np.int64)]
        problems, signs = renumber_problems(old_codes, MULTICLASS_SCHEMES[multiclass])
        shape = len(self.biases), len(self.arrival)
        multipliers = scipy.sparse.csr_array((self.beta, self.support_indices, self.support_indptr), shape)[
            problems
        ]
        biases = self.biases[problems]
        biases[:, 0] = biases[:, 0] * signs + 0.0
        return self._replace(
            metadata=metadata,
            support_indptr=multipliers.indptr.astype(np.int64),
            support_indices=multipliers.indices.astype(np.int64),
            beta=multipliers.data * np.repeat(signs, np.diff(multipliers.indptr)),
            biases=biases,
            sigmoids=flip_sigmoids(self.sigmoids[problems], signs),
            has_evicted=self.has_evicted[old_codes],
        )

    def sort_support_vectors(self) -> Snapshot:
        """Return a snapshot with sorted support vectors, because the solver's order reveals past updates."""
        problem_indices = np.repeat(np.arange(len(self.biases)), np.diff(self.support_indptr))
        order = np.argsort((problem_indices * len(self.arrival) + self.support_indices) * 2 + (self.beta < 0))
        return self._replace(support_indices=self.support_indices[order], beta=self.beta[order])


class OverwrittenValues(NamedTuple):
    """The previous values of what a refresh, a relabelling or a batch overwrites before it commits."""

    scaling: Scaling
    gamma: float
    sigmoids: Matrix
    calibration_power: Floats
    relabelled_slots: Ints
    previous_targets: Floats  # The targets of `relabelled_slots`.

    @classmethod
    def from_svm_state(cls, svm_state: SVMState, relabelled_slots: Ints) -> OverwrittenValues:
        """Copy the current estimates and calibration, and the targets of `relabelled_slots`."""
        return cls(
            scaling=Scaling.from_samples(svm_state.samples),
            gamma=svm_state.cache.kernel.gamma,
            sigmoids=svm_state.calibration.sigmoids.copy(),
            calibration_power=svm_state.calibration.power.copy(),
            relabelled_slots=relabelled_slots,
            previous_targets=svm_state.samples.target[relabelled_slots],
        )


def take_slots_snapshot(svm_state: SVMState, slots: Ints) -> Snapshot:
    """Return a snapshot of the samples in `slots`, with their multipliers in the published solution."""
    samples = svm_state.samples
    solutions = svm_state.solutions
    slots = samples.sort_by_arrival(slots)
    index_by_slot = np.full(samples.extent, -1)
    index_by_slot[slots] = np.arange(len(slots))
    support_indptr, support_slots, beta = solutions.pack_solutions()
    support_indices = index_by_slot[support_slots]
    rows = samples.get_raw_rows(slots)
    n_columns = len(samples.parent_column)  # An interrupted resize leaves some arrays longer.
    return Snapshot(
        indptr=rows.indptr,
        indices=rows.indices,
        data=rows.data,
        metadata=rows.metadata,
        arrival=samples.arrival[slots],
        priority=samples.priority[slots],
        scaling=np.array([array[:n_columns] for array in Scaling.from_samples(samples)]),
        support_indptr=compute_offsets(support_indices >= 0)[support_indptr],
        support_indices=support_indices[support_indices >= 0],
        beta=beta[support_indices >= 0],
        biases=solutions.biases[: len(support_indptr) - 1, :N_STORED_BIASES].copy(),
        sigmoids=svm_state.calibration.sigmoids.copy(),
        calibration_power=svm_state.calibration.power.copy(),
        has_evicted=np.sign(svm_state.first_eviction_update),
        gamma=svm_state.cache.kernel.gamma,
        n_arrivals=svm_state.n_arrivals,
        refresh_countdown=svm_state.refresh_countdown,
        estimates_status=svm_state.estimates_status,
        is_calibrated=not svm_state.calibration.is_erased,
        is_solved=svm_state.changes.n_admitted == 0 and not svm_state.changes.is_solve_due,
        metric=samples.metric,
    )


def take_snapshot(svm_state: SVMState) -> Snapshot:
    """Return a snapshot of the held samples and the published solution."""
    return take_slots_snapshot(svm_state, svm_state.samples.list_slots())


def _get_committed_sample_states(svm_state: SVMState) -> Floats:
    """Return each slot's state as of the last commit. A sample added by the unfinished update is FREE."""
    samples = svm_state.samples
    current_states = samples.state[: samples.extent]
    last_updates = samples.last_update[: samples.extent]
    previous_states = np.select(
        [current_states == LEAVING, current_states == DROPPED], [SOLVED, UNSOLVED], FREE
    )
    return np.select(
        [last_updates == svm_state.update.number, current_states == DROPPED],
        [previous_states, FREE],
        current_states,
    )


def _get_committed_counters(svm_state: SVMState) -> SavedCounters:
    """Return the counters as they were before the unfinished update, or as they are if there is none."""
    if svm_state.phase != IDLE:
        return svm_state.update.saved_counters
    return SavedCounters(
        n_arrivals=svm_state.n_arrivals,
        refresh_countdown=svm_state.refresh_countdown,
        estimates_status=svm_state.estimates_status,
        n_admitted=svm_state.changes.n_admitted,
        is_solve_due=svm_state.changes.is_solve_due,
    )


def take_committed_snapshot(svm_state: SVMState, overwritten: OverwrittenValues | None) -> Snapshot:
    """Return a snapshot as of the last commit, using `overwritten` to undo an unfinished update."""
    if svm_state.phase == IDLE and svm_state.changes.n_admitted == 0:
        return take_snapshot(svm_state)
    counters = _get_committed_counters(svm_state)
    has_deferred_changes = counters.n_admitted > 0 and not counters.is_solve_due
    states = _get_committed_sample_states(svm_state)
    slots = svm_state.samples.sort_by_arrival(
        np.flatnonzero(states >= (LEAVING if has_deferred_changes else SOLVED))
    )
    snapshot = take_slots_snapshot(svm_state, slots)._replace(
        has_evicted=np.sign(svm_state.first_eviction_update)
        * (svm_state.first_eviction_update != svm_state.update.number),
        n_arrivals=counters.n_arrivals,
        refresh_countdown=counters.refresh_countdown,
        estimates_status=counters.estimates_status,
        is_solved=not counters.is_solve_due,
        unsolved_changes=UnsolvedChanges(states[slots], counters.n_admitted)
        if has_deferred_changes
        else None,
    )
    if overwritten is None:
        return snapshot
    targets = svm_state.samples.target.copy()
    targets[overwritten.relabelled_slots] = overwritten.previous_targets
    snapshot.metadata[:, TARGET] = targets[slots]
    return snapshot._replace(
        scaling=np.array(overwritten.scaling),
        gamma=overwritten.gamma,
        sigmoids=overwritten.sigmoids.copy(),
        calibration_power=overwritten.calibration_power.copy(),
    )


def _restore_samples(svm_state: SVMState, settings: Settings, snapshot: Snapshot) -> None:
    """Load the samples of `snapshot` into the first slots of an empty `svm_state`."""
    samples = svm_state.samples
    n_samples = len(snapshot.arrival)
    reserve_slots(svm_state, settings, n_samples + 2)
    samples.columns = snapshot.indices
    samples.values = snapshot.data
    samples.start[:n_samples] = snapshot.indptr[:-1]
    samples.length[:n_samples] = np.diff(snapshot.indptr)
    samples.state[:n_samples] = SOLVED
    samples.arrival[:n_samples] = snapshot.arrival
    samples.target[:n_samples] = snapshot.metadata[:, TARGET]
    samples.weight[:n_samples] = snapshot.metadata[:, WEIGHT]
    samples.time[:n_samples] = snapshot.metadata[:, TIME]
    samples.priority[:n_samples] = snapshot.priority
    samples.n_held = samples.staging_slot = n_samples
    samples.extent = n_samples + 1
    samples.reserve_entries(0)
    samples.use_counts[:] = np.bincount(snapshot.indices, minlength=len(samples.use_counts))
    samples.set_metric(snapshot.metric)
    samples.n_missing = int(np.isnan(snapshot.data).sum())
    svm_state.last_slot = max(n_samples - 1, 0)
    svm_state.window.arrival_log.append_initial_slots(n_samples)
    svm_state.window.update_latest_time(samples)


def _restore_unsolved_changes(svm_state: SVMState, unsolved_changes: UnsolvedChanges) -> None:
    """Mark the restored samples that `update_every` had left unsolved."""
    samples = svm_state.samples
    states = samples.state[: len(unsolved_changes.sample_states)]
    # Only the classes of the published solution vote, so exclude the unsolved samples at first.
    states[unsolved_changes.sample_states == UNSOLVED] = DROPPED
    recompute_class_totals(svm_state)
    update_voting_classes(svm_state)
    states[:] = unsolved_changes.sample_states
    recompute_class_totals(svm_state)
    svm_state.changes.set_slots(np.flatnonzero(states != SOLVED))
    svm_state.changes.n_admitted = unsolved_changes.n_admitted
    svm_state.changes.n_removed = int(np.count_nonzero(states == LEAVING))
    samples.n_held -= svm_state.changes.n_removed


def restore_snapshot(svm_state: SVMState, settings: Settings, snapshot: Snapshot) -> None:
    """Load `snapshot` into an empty `svm_state`, whose columns and classes are already set."""
    _restore_samples(svm_state, settings, snapshot)
    recompute_class_totals(svm_state)
    update_voting_classes(svm_state)
    if snapshot.unsolved_changes is not None:
        _restore_unsolved_changes(svm_state, snapshot.unsolved_changes)
    apply_estimates(svm_state, Scaling(*snapshot.scaling), snapshot.gamma)
    svm_state.solutions.unpack_solutions(
        snapshot.support_indptr, snapshot.support_indices, snapshot.beta, snapshot.biases
    )
    svm_state.solutions.is_stale[:] = not snapshot.is_solved or snapshot.unsolved_changes is not None
    svm_state.calibration.sigmoids[: len(snapshot.sigmoids)] = snapshot.sigmoids
    svm_state.calibration.power[:] = snapshot.calibration_power
    svm_state.calibration.is_erased = not snapshot.is_calibrated
    svm_state.first_eviction_update[: len(snapshot.has_evicted)] = snapshot.has_evicted
    svm_state.n_arrivals = snapshot.n_arrivals
    svm_state.refresh_countdown = snapshot.refresh_countdown
    svm_state.estimates_status = snapshot.estimates_status
    svm_state.changes.is_solve_due = not snapshot.is_solved
