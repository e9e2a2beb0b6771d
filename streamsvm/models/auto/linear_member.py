"""The linear primary member for a large batch of high-dimensional rows, such as texts."""

import dataclasses

import numpy as np

from streamsvm.core import WEIGHT, Engine, EngineView, Ints, Settings, Snapshot, assign_blocked_folds
from streamsvm.models.auto.config import EnsembleConfig
from streamsvm.models.auto.schedule import LINEAR, EnsembleSchedule
from streamsvm.models.auto.validation import HeldOutPredictions, compute_max_held_out


def needs_linear_member(solution: EngineView, config: EnsembleConfig) -> bool:
    """Return whether there are many samples, with much of their content in columns that no leaf would use."""
    if solution.n_held <= config.max_rbf_samples:
        return False
    counts = np.sort(solution.count_entries())[::-1]
    min_count = max(
        config.batch.min_sparse_fraction * counts.sum(), config.batch.min_sparse_entries * solution.n_held
    )
    return bool(counts[config.partition.max_columns :].sum() > min_count)


def is_linear_model_better(
    store: Engine,
    shared: Settings,
    schedule: EnsembleSchedule,
    config: EnsembleConfig,
    primary: Engine,
    partition_loss: float,
) -> bool:
    """Return whether there are many high-dimensional samples, on which a linear SVM clearly wins.

    It competes with the RBF member `primary`, and with the trees' held-out `partition_loss`. The other
    parameters are those of `fit_linear_member`.
    """
    solution, batch = store.solution, config.batch
    if (
        solution.n_held <= config.max_rbf_samples
        or solution.count_entries().sum() < batch.min_dense_entries * solution.n_held
    ):
        return False

    def take_samples(arrivals: Ints) -> Snapshot:
        return store.take_partial_snapshot(np.sort(arrivals).tolist()).strip_to_samples()

    arrivals = np.random.default_rng(0).permutation(solution.get_held_arrivals())
    samples = take_samples(arrivals[: batch.max_linear_trial_samples])
    _, held_out = _fit_with_holdout(store, samples, shared, schedule, config)
    # Cross-validation would flatter `primary`, because a high-dimensional metric overfits its samples.
    unseen_arrivals = arrivals[~np.isin(arrivals, primary.solution.get_held_arrivals())]
    unseen_samples = take_samples(unseen_arrivals[: len(held_out.arrivals)])
    primary_loss = HeldOutPredictions.from_engine(primary, unseen_samples).compute_loss()
    return held_out.compute_loss() < batch.max_linear_loss_ratio * min(primary_loss, partition_loss)


def _fit_with_holdout(
    store: Engine, samples: Snapshot, shared: Settings, schedule: EnsembleSchedule, config: EnsembleConfig
) -> tuple[EnsembleSchedule, HeldOutPredictions]:
    """Fit a linear SVM to a loose tolerance on most of `samples`. Return its schedule and held-out values."""
    n_samples = len(samples.arrival)
    C = config.batch.linear_total_C * schedule.target_scale / float(samples.metadata[:, WEIGHT].sum())
    schedule = schedule._replace(primary_kind=LINEAR, hyperparameters=schedule.hyperparameters._replace(C=C))
    settings = schedule.build_member_settings(0, shared, config)

    n_folds = config.batch.n_holdout_folds
    max_held_out = min(compute_max_held_out(store, config.validation), config.batch.max_holdout_samples)
    is_drawn = np.random.default_rng(0).random(n_samples) < max_held_out * n_folds / n_samples
    is_held_out = (assign_blocked_folds(n_samples, n_folds) == 0) & is_drawn
    loose_settings = dataclasses.replace(settings, tol=config.validation.tol * schedule.target_scale)
    loose_engine = store.clone_empty(loose_settings, samples.select_samples(~is_held_out))
    loose_engine.call_with_progress(store.progress_callback, loose_engine.force_estimate_refresh)
    return schedule, HeldOutPredictions.from_engine(loose_engine, samples.select_samples(is_held_out))


def fit_linear_member(
    store: Engine, shared: Settings, schedule: EnsembleSchedule, config: EnsembleConfig
) -> tuple[EnsembleSchedule, Engine, HeldOutPredictions]:
    """Fit a linear SVM on the samples of `store`.

    Parameters
    ----------
    store
        The storage-only engine that holds all samples.
    shared, schedule, config
        The settings that all members share, the schedule with untuned hyperparameters, and the tuning values.

    Returns
    -------
    schedule : EnsembleSchedule
        With the hyperparameters of the linear member.
    engine : Engine
        The member.
    held_out : HeldOutPredictions
        From a fit to a loose tolerance without a holdout set, which is also the member's warm start.
    """
    samples = store.take_snapshot().strip_to_samples()
    schedule, held_out = _fit_with_holdout(store, samples, shared, schedule, config)
    settings = schedule.build_member_settings(0, shared, config)
    engine = store.clone_empty(settings, samples.with_warm_start(held_out.engine.take_snapshot()))
    engine.call_with_progress(store.progress_callback, engine.flush)
    return schedule, engine, held_out
