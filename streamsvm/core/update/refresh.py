"""Refreshing the estimates (scaling and gamma) during learning, and recomputing them after an erasure.

New estimates require solving every problem again, so a refresh keeps the current ones until they differ
clearly from those of the held samples.

After an erasure, the estimates must be a function of the held samples alone. They are quantized to a fixed
grid, as Ginart and others (2019) do for k-means. Most erasures then leave the kernel unchanged, and cost one
update.
"""

import math

from streamsvm.core.native.jit import compiled
from streamsvm.core.settings import ONE_CLASS, Settings
from streamsvm.core.state.svm import (
    CURRENT,
    STALE,
    STALE_UNUSED,
    SVMState,
    apply_estimates,
    recompute_class_totals,
)
from streamsvm.core.store.column_statistics import (
    ColumnStatistics,
    estimate_gamma,
    mark_missing_in_leaving_samples,
    round_to_log_grid,
)
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import SampleStore, is_held
from streamsvm.core.store.scaling import Scaling
from streamsvm.core.update.prediction import needs_estimates

_MAX_GAMMA_RATIO = 1.5  # Gamma is replaced once its estimate differs from it by more than this factor.
_GAMMA_WARMUP_SAMPLES = 32  # With fewer samples, gamma="auto" is replaced after every new feature.

_MIN_SAMPLES_FOR_QUANTIZATION = 128  # With fewer samples, each erasure would change the grid point anyway.
# From this size, the column moments are updated incrementally instead of being recomputed for each erasure.
# Their rounding errors depend on the history, but quantization hides those.
_MIN_SAMPLES_FOR_RUNNING_MOMENTS = 4096
_MAX_SHIFT_SQUARED_NORM = 1e4  # A limit on γ‖z‖². Beyond it, the shift costs the kernel too much precision.


def compute_column_statistics(
    svm_state: SVMState, settings: Settings, from_scratch: bool = False
) -> ColumnStatistics:
    """Return the column statistics of the held samples.

    With `from_scratch`, they do not depend on the slot order: the moments are summed in arrival order, unless
    running moments are maintained.
    """
    # With multipliers that sum to zero, a linear model is invariant to offsets, as a distance is.
    ignores_offsets = settings.has_distance_kernel or (
        settings.kernel == "linear" and settings.svm_type != ONE_CLASS
    )
    may_shift = ignores_offsets or settings.standardize
    samples = svm_state.samples
    if not (from_scratch and svm_state.moments.is_incremental):
        svm_state.moments.recompute_moments(
            samples, samples.sort_by_arrival(samples.list_slots()) if from_scratch else samples.list_slots()
        )
    statistics = ColumnStatistics(
        samples, svm_state.moments, may_shift, must_center=not ignores_offsets, from_scratch=from_scratch
    )
    # The solver still reads the removed samples until the solve is published.
    mark_missing_in_leaving_samples(
        samples, svm_state.changes.slots[: svm_state.changes.size], statistics.has_missing
    )
    return statistics


def schedule_refresh(svm_state: SVMState, is_filling: bool) -> None:
    """Set the number of arrivals until the next refresh. It can be below 64 only if `is_filling`."""
    n_held = svm_state.samples.n_held
    svm_state.refresh_countdown = max(1, min(n_held // 2, 64) if is_filling else 64, n_held // 4)


def refresh_estimates(svm_state: SVMState, settings: Settings, force: bool) -> None:
    """Replace the estimates if the held samples give clearly different ones, or if `force` is True.

    They never change under a learned metric, whose owner replaces the entire SVM instead.
    """
    samples = svm_state.samples
    if svm_state.formulation.is_balanced:
        recompute_class_totals(svm_state)
    if samples.metric.is_learned or svm_state.is_storage_only:
        samples.optimize_layout()
        schedule_refresh(svm_state, is_filling=samples.n_held < svm_state.window.size)
        return
    statistics = compute_column_statistics(svm_state, settings)
    if force or statistics.is_scaling_stale() or _is_gamma_outdated(svm_state, settings, statistics):
        apply_estimates(
            svm_state,
            statistics.estimated_scaling,
            estimate_gamma(settings, statistics, statistics.estimated_scaling.scale),
        )
        svm_state.changes.is_solve_due = True
    else:
        # No stored sample depends on these fill values, so updating them needs no solve.
        samples.fill[~statistics.has_missing] = statistics.mean[~statistics.has_missing]
        samples.optimize_layout()
    schedule_refresh(svm_state, is_filling=samples.n_held < svm_state.window.size)


def _is_gamma_outdated(svm_state: SVMState, settings: Settings, statistics: ColumnStatistics) -> bool:
    """Return whether the estimate of gamma differs too much from the kernel's current gamma."""
    current_gamma = svm_state.cache.kernel.gamma
    max_ratio = (
        1.0
        if settings.gamma == "auto" and svm_state.samples.n_held < _GAMMA_WARMUP_SAMPLES
        else _MAX_GAMMA_RATIO
    )
    return (
        not current_gamma / max_ratio
        <= estimate_gamma(settings, statistics, svm_state.samples.scale)
        <= current_gamma * max_ratio
    )


def _stores_missing_or_category(samples: SampleStore) -> bool:
    """Return whether any stored sample has a missing value or a category, including those being removed."""
    return bool(samples.n_missing or samples.use_counts[samples.parent_column >= 0].any())


@compiled
def any_row_needs_estimates(svm_state: SVMState, rows: SparseRows) -> bool:
    """Return whether `needs_estimates` is True for any of `rows`."""
    for row in range(rows.n_rows):  # noqa: SIM110 - Numba cannot compile a generator here.
        if needs_estimates(svm_state, rows, row):
            return True
    return False


@compiled
def _is_shift_too_large(samples: SampleStore, gamma: float) -> bool:
    """Return whether all held samples are far from the origin, as when an outlier determined the shift."""
    for slot in range(samples.extent):
        if is_held(samples, slot) and gamma * samples.squared_norm[slot] < _MAX_SHIFT_SQUARED_NORM:
            return False
    return True


def are_estimates_used(svm_state: SVMState, settings: Settings) -> bool:
    """Return whether the current solution depends on the estimates."""
    return settings.has_estimates or _stores_missing_or_category(svm_state.samples)


def mark_erased(svm_state: SVMState, settings: Settings) -> None:
    """Mark the open update as an erasure, and the estimates as stale: they could reveal an erased sample."""
    samples = svm_state.samples
    svm_state.update.is_erasure = True
    if svm_state.estimates_status == CURRENT:
        svm_state.estimates_status = STALE if are_estimates_used(svm_state, settings) else STALE_UNUSED
    if _is_shift_too_large(samples, svm_state.cache.kernel.gamma):
        svm_state.estimates_status = STALE
    if math.isfinite(settings.max_age):
        svm_state.window.update_latest_time(samples)


def _is_kernel_unchanged(
    svm_state: SVMState, settings: Settings, statistics: ColumnStatistics, scaling: Scaling, gamma: float
) -> bool:
    """Return whether `scaling` and `gamma` give the same kernel values between the stored samples."""
    samples = svm_state.samples
    is_rescaled = (scaling.scale != samples.scale) & (samples.use_counts > 0)
    is_refilled = (scaling.fill != samples.fill) & statistics.has_missing
    if gamma != svm_state.cache.kernel.gamma or is_rescaled.any() or is_refilled.any():
        return False
    shift_changes = (scaling.shift - samples.shift) * samples.scale
    return bool(
        gamma * (shift_changes @ shift_changes) < _MAX_SHIFT_SQUARED_NORM
        if settings.has_distance_kernel
        else not shift_changes.any()
    )


def recompute_estimates(svm_state: SVMState, settings: Settings, are_needed: bool) -> None:
    """Replace the estimates with those of the held samples alone, in the open update.

    Their status becomes `CURRENT` if `are_needed` is True or the solution depends on them, and otherwise
    `STALE_UNUSED`.
    """
    samples = svm_state.samples
    svm_state.moments.is_incremental &= samples.n_held >= _MIN_SAMPLES_FOR_RUNNING_MOMENTS
    if not svm_state.moments.is_incremental:
        recompute_class_totals(svm_state)
    statistics = compute_column_statistics(svm_state, settings, from_scratch=True)
    svm_state.moments.is_incremental = samples.n_held >= _MIN_SAMPLES_FOR_RUNNING_MOMENTS
    is_quantized = samples.n_held >= _MIN_SAMPLES_FOR_QUANTIZATION
    scaling = statistics.quantize_scaling() if is_quantized else statistics.estimated_scaling
    gamma = estimate_gamma(settings, statistics, scaling.scale)
    if is_quantized and settings.has_estimated_gamma and settings.gamma != "auto":
        gamma = float(round_to_log_grid(gamma))
    if _is_kernel_unchanged(svm_state, settings, statistics, scaling, gamma):
        has_layout_changed = (scaling.shift != samples.shift).any() or (scaling.scale != samples.scale)[
            samples.shift != 0
        ].any()
        scaling.apply_scaling(samples)
        samples.is_staged = False
        if has_layout_changed:
            samples.rebuild_layout()
    else:
        apply_estimates(svm_state, scaling, gamma)
        svm_state.changes.is_solve_due = True
    svm_state.estimates_status = (
        CURRENT if are_needed or are_estimates_used(svm_state, settings) else STALE_UNUSED
    )
    schedule_refresh(svm_state, is_filling=True)
