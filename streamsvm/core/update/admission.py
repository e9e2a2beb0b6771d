"""The first step of an update: samples are added and removed, and the published solution stays unchanged."""

import math

from streamsvm.core.dual.problem import NO_CLASS
from streamsvm.core.kernel.cache import log_admission
from streamsvm.core.kernel.kernels import CUSTOM
from streamsvm.core.native.arrays import EPSILON
from streamsvm.core.native.jit import compiled, inner
from streamsvm.core.native.record import Floats, Ints
from streamsvm.core.solvers.cost_model import ADMISSION_WORK_ENTRY_NS, ADMISSION_WORK_NS
from streamsvm.core.state.svm import OPEN, SVMState, mark_slot_changed
from streamsvm.core.state.window import record_sample_time, select_eviction
from streamsvm.core.store.arrivals import log_arrival, log_label_change
from streamsvm.core.store.column_statistics import add_moments, remove_moments
from streamsvm.core.store.rows import TARGET, TIME, WEIGHT
from streamsvm.core.store.samples import DROPPED, LEAVING, UNSOLVED, is_held
from streamsvm.core.store.staging import are_entries_equal, store_staged_row
from streamsvm.core.update.prediction import evaluate_staged_sample

# A standardized value beyond this multiple of √n changes its column's scale by itself, and forces a refresh.
_OUTLIER_THRESHOLD = 4.0
_MAX_DEFERRED_ROUNDING_ERROR = 1e-7  # A sample that can cause a larger error is solved immediately.


@compiled
def begin_update(svm_state: SVMState) -> None:
    """Open an update, and save the counters that a rollback needs."""
    saved = svm_state.update.saved_counters
    saved.n_arrivals = svm_state.n_arrivals
    saved.refresh_countdown = svm_state.refresh_countdown
    saved.estimates_status = svm_state.estimates_status
    saved.n_admitted = svm_state.changes.n_admitted
    saved.is_solve_due = svm_state.changes.is_solve_due
    svm_state.update.observed_class = NO_CLASS
    svm_state.phase = OPEN
    svm_state.transaction.has_changes = True


@inner
def _update_class_totals(svm_state: SVMState, slot: int, change: int) -> int:
    """Add a sample to its class's totals (`change` = 1) or subtract it (-1), and return the class code.

    The slot and the class are marked as changed.
    """
    formulation = svm_state.formulation
    code = int(svm_state.samples.target[slot]) if formulation.is_classification else 0
    formulation.class_count[code] += change
    total_weight = formulation.class_total_weight[code] + change * svm_state.samples.weight[slot]
    formulation.class_total_weight[code] = max(total_weight, 1e-300) if formulation.class_count[code] else 0.0
    svm_state.changes.is_class_changed[code] = 1
    mark_slot_changed(svm_state.changes, slot)
    if change < 0:
        svm_state.changes.n_removed += 1
        svm_state.changes.last_removed_slot = slot
    return code


@inner
def _remove_sample(svm_state: SVMState, slot: int) -> int:
    """Stop holding the sample in `slot`, and return its class code.

    The slot is not released before the update has succeeded.
    """
    samples = svm_state.samples
    update = svm_state.update
    if samples.state[slot] == UNSOLVED:
        update.dropped_slots[update.n_dropped] = slot
        update.n_dropped += 1
    if svm_state.moments.is_incremental:
        remove_moments(svm_state.moments, samples, slot)
    samples.state[slot] = DROPPED if samples.state[slot] == UNSOLVED else LEAVING
    # -1 marks a sample that was added and removed in one update, so it is not in the committed state either.
    samples.last_update[slot] = -1 if samples.last_update[slot] == update.number else update.number
    samples.n_held -= 1
    return _update_class_totals(svm_state, slot, -1)


@compiled
def remove_samples(svm_state: SVMState, slots: Ints) -> None:
    """Remove the samples in `slots` in the open update, and make a solve due."""
    for slot in slots:
        _remove_sample(svm_state, slot)
    svm_state.changes.is_solve_due = True


@compiled
def relabel_samples(svm_state: SVMState, slots: Ints, target: float) -> None:
    """Set the target of the samples in `slots`. The binary problems treat each as removed and added again."""
    for slot in slots:
        _update_class_totals(svm_state, slot, -1)
        svm_state.samples.target[slot] = target
        svm_state.samples.state[slot] = UNSOLVED
        log_label_change(svm_state.window.arrival_log, slot, _update_class_totals(svm_state, slot, 1))
    svm_state.changes.is_solve_due = True


@compiled
def trim_window(svm_state: SVMState) -> None:
    """Evict samples until the window's limits are met."""
    while True:
        slot = select_eviction(svm_state.window, svm_state.samples, svm_state.formulation)
        if slot < 0:
            return
        code = _remove_sample(svm_state, slot)
        if svm_state.first_eviction_update[code] == 0:
            svm_state.first_eviction_update[code] = svm_state.update.number


@inner
def _is_repeated_sample(svm_state: SVMState, target: float) -> bool:
    """Return whether the staged sample equals the last admitted one, and has the same `target`.

    Online bagging learns a row several times. Only the first gives an out-of-sample decision value for the
    calibration.
    """
    samples = svm_state.samples
    last_slot = svm_state.last_slot
    length = samples.length[samples.staging_slot]
    if (
        not is_held(samples, last_slot)
        or samples.length[last_slot] != length
        or samples.target[last_slot] != target
    ):
        return False
    return are_entries_equal(samples, samples.start[last_slot], samples.start[samples.staging_slot], length)


@inner
def admit_sample(svm_state: SVMState, metadata: Floats, calibrate: bool) -> None:
    """Store the staged sample in the open update, and evict the samples that exceed the window.

    Parameters
    ----------
    metadata : shape (N_METADATA_FIELDS,)
        The sample's target, weight and time. With a weight of 0, the sample only counts as an arrival.
    calibrate
        Whether to compute the sample's decision values first, for the calibration to learn from.
    """
    samples = svm_state.samples
    formulation = svm_state.formulation
    svm_state.n_arrivals += 1
    if metadata[WEIGHT] == 0.0:
        return
    if calibrate and not _is_repeated_sample(svm_state, metadata[TARGET]):
        evaluate_staged_sample(svm_state)
        svm_state.update.observed_class = int(metadata[TARGET])
    is_outlier = samples.standardize and samples.max_abs_scaled > _OUTLIER_THRESHOLD * math.sqrt(
        samples.n_held + 1
    )
    log_arrival(svm_state.window.arrival_log, samples.staging_slot, svm_state.n_arrivals - 1.0)
    slot = svm_state.last_slot = store_staged_row(samples)
    samples.target[slot] = metadata[TARGET]
    samples.weight[slot] = metadata[WEIGHT]
    samples.time[slot] = metadata[TIME]
    samples.arrival[slot] = svm_state.n_arrivals - 1
    samples.priority[slot] = math.inf
    samples.last_update[slot] = svm_state.update.number
    log_admission(svm_state.cache, slot)
    _update_class_totals(svm_state, slot, 1)
    if svm_state.moments.is_incremental:
        add_moments(svm_state.moments, samples, slot)
    record_sample_time(svm_state.window, slot, metadata[TIME])
    trim_window(svm_state)
    svm_state.changes.n_admitted += 1
    svm_state.refresh_countdown = 0 if is_outlier else svm_state.refresh_countdown - 1
    # A sample that can make the solve fail is solved immediately, so that only its own update fails.
    rounding_error = EPSILON * formulation.C * metadata[WEIGHT] * samples.diagonal[slot]
    can_fail = (
        formulation.is_hard_margin
        or svm_state.cache.kernel.kind == CUSTOM
        or rounding_error > _MAX_DEFERRED_ROUNDING_ERROR
    )
    svm_state.changes.is_solve_due |= can_fail or svm_state.changes.n_admitted >= svm_state.update_every
    svm_state.cache.work += ADMISSION_WORK_NS + ADMISSION_WORK_ENTRY_NS * samples.length[slot]
