"""The hyperparameters of each ensemble member, and the times of the next tuning and of member retries."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import PROTECTED_FRACTION, EngineView, EnsembleStatistics, Floats, Settings
from streamsvm.models.auto.additive_member import AdditiveParameters
from streamsvm.models.auto.config import EnsembleConfig

# The kinds of primary member, as checkpoints store them: an RBF SVM on all samples, a linear SVM on all
# samples, and an RBF SVM on some of the samples of a storage-only engine.
FULL_RBF, LINEAR, SUBSAMPLED = "kernel", "linear", "part"


def has_rare_class(
    frequencies: Floats, newest_codes: Floats, had_rare_class: bool, config: EnsembleConfig
) -> bool:
    """Return whether the classes other than the majority class are rare in total.

    Parameters
    ----------
    frequencies : shape (n_classes,)
        The discounted class counts.
    newest_codes : shape (n_samples,)
        The class codes of the newest samples. They can overrule `frequencies`, which follow a change slowly.
    had_rare_class
        The previous result, for hysteresis.
    config
        The tuning values.
    """
    minority_count = frequencies.sum() - frequencies.max(initial=0.0)
    rare_class = config.rare_class
    if (
        not rare_class.min_minority_count
        < minority_count
        < rare_class.fraction_thresholds[had_rare_class] * frequencies.sum() - 1
    ):
        return False
    n_recent_minority = np.count_nonzero(newest_codes != frequencies.argmax())
    max_recent_fraction = max(
        rare_class.max_recent_fraction, rare_class.recent_fraction_factor * minority_count / frequencies.sum()
    )
    return bool(n_recent_minority <= max_recent_fraction * len(newest_codes))


class Hyperparameters(NamedTuple):
    """The tunable settings of one member."""

    C: float
    epsilon: float
    gamma_factor: float  # The factor on gamma="scale". A learned metric has its own gamma.
    has_rare_class: bool = False

    @classmethod
    def create_default(cls, target_scale: float, config: EnsembleConfig) -> Hyperparameters:
        """Return the untuned hyperparameters for targets of the scale `target_scale`."""
        tuning = config.tuning
        return cls(
            tuning.initial_C * target_scale,
            tuning.initial_epsilon * target_scale,
            tuning.initial_gamma_factor,
        )

    def apply_to_settings(self, shared: Settings, config: EnsembleConfig) -> Settings:
        """Return `shared` with these hyperparameters, and with balanced classes if one is rare."""
        settings = dataclasses.replace(shared, C=self.C, epsilon=self.epsilon, gamma_factor=self.gamma_factor)
        if self.has_rare_class:
            return dataclasses.replace(
                settings,
                balanced=True,
                undersamples_majority=(settings.window or math.inf) <= config.max_rbf_samples,
            )
        return settings

    def to_state(self) -> list[Any]:
        """Return the hyperparameters as a list, in their stored order."""
        return [self.C, self.epsilon, self.gamma_factor, self.has_rare_class]

    @classmethod
    def from_state(cls, state: Sequence[Any]) -> Hyperparameters:
        """Build the hyperparameters from the result of `to_state`."""
        C, epsilon, gamma_factor, has_rare_class = state
        return cls(C=C, epsilon=epsilon, gamma_factor=gamma_factor, has_rare_class=has_rare_class)


def _replace_member_entry(values: tuple[int, ...], member_index: int, value: int) -> tuple[int, ...]:
    """Return `values`, whose first entry is member 1's, with `value` as the entry of `member_index`."""
    return (*values[: member_index - 1], value, *values[member_index:])


class EnsembleSchedule(NamedTuple):
    """The primary member's hyperparameters and the times of maintenance, counted in learned samples."""

    hyperparameters: Hyperparameters
    primary_kind: str
    target_scale: float  # The scale of a regressor's targets, or 1 for a classifier.
    next_tuning_time: int
    # By member, from index 1: the time of its next retry or, while it is active, of its activation.
    retry_times: tuple[int, ...]
    backoff_lengths: tuple[int, ...]  # By member, from index 1: the last delay before a retry.
    primary_window: int  # The limit on the primary member's window, unless that is linear.
    is_primary_reduced: bool = False  # Whether the trees are so far ahead that its window is smaller.
    # Whether a batch does not enlarge that limit, because the other members have most of the weight.
    is_primary_limited: bool = False
    margin_window: int | None = None  # The limit that a large margin set puts on that window.
    window_limit: int | None = None  # The limit that the memory budget puts on a default window.
    shuffle_end_arrival: int = 0  # See `ForestPlan.shuffle_end`.
    batch_end_arrival: int = 0  # The first arrival number after the latest large batch.
    relabelled_fraction: float = 0.0  # How much of the tuning and statistics rests on replaced labels.
    additive: AdditiveParameters | None = None  # Those of a classifier's additive member, once it is tuned.

    @classmethod
    def create_initial(cls, config: EnsembleConfig) -> EnsembleSchedule:
        """Return the schedule of an empty model. Each member is first tried when it can fill its window."""
        return cls(
            hyperparameters=Hyperparameters.create_default(1.0, config),
            primary_kind=FULL_RBF,
            target_scale=1.0,
            next_tuning_time=config.tuning.min_samples,
            retry_times=(*(window for window, _ in config.members.short_windows), 0),
            backoff_lengths=(config.members.min_backoff,) * (config.members.n_members - 1),
            primary_window=config.primary_window,
        )

    def build_primary_base_settings(self, shared: Settings, config: EnsembleConfig) -> Settings:
        """Return the primary member's settings without its hyperparameters."""
        if self.primary_kind == LINEAR:
            return dataclasses.replace(shared, kernel="linear", window=self.window_limit or shared.window)
        window = config.primary_window if self.is_primary_limited else self.primary_window
        window = config.partition.reduced_primary_window if self.is_primary_reduced else window
        window = min(window, self.margin_window or window)
        return dataclasses.replace(shared, window=min(shared.window or window, window))

    def build_storage_settings(self, shared: Settings, config: EnsembleConfig) -> Settings:
        """Return the settings of a storage-only engine, which evicts samples as the primary member would."""
        shared = dataclasses.replace(shared, window=self.window_limit or shared.window, is_storage_only=True)
        return self.hyperparameters.apply_to_settings(shared, config)

    def build_member_settings(self, member_index: int, shared: Settings, config: EnsembleConfig) -> Settings:
        """Return the settings of member `member_index`, from the settings `shared` by all members."""
        if member_index == 0:
            return self.hyperparameters.apply_to_settings(
                self.build_primary_base_settings(shared, config), config
            )
        window, gamma_factor = config.members.short_windows[member_index - 1]
        if shared.window is not None:
            # The primary member must hold these samples too, but reserves slots for minority classes.
            window = min(window, shared.window - int(PROTECTED_FRACTION * shared.window))
        hyperparameters = Hyperparameters(
            config.members.short_window_C * self.target_scale,
            config.tuning.initial_epsilon * self.target_scale,
            gamma_factor,
        )
        return hyperparameters.apply_to_settings(
            dataclasses.replace(shared, window=window, evict="oldest"), config
        )

    def schedule_next_tuning(self, now: int, n_held: int, config: EnsembleConfig) -> EnsembleSchedule:
        """Return the schedule after a tuning that starts at time `now` on `n_held` samples."""
        max_interval = max(config.tuning.max_interval, int(n_held * config.tuning.interval_fraction))
        interval = min(max(now, config.tuning.min_samples), max_interval)
        return self._replace(next_tuning_time=now + interval)

    def schedule_tuning_after_drift(self, now: int, n_held: int, config: EnsembleConfig) -> EnsembleSchedule:
        """Return the schedule with a tuning due once enough of the `n_held` samples follow the drift."""
        delay = max(int(n_held * config.tuning.interval_fraction), config.tuning.min_delay_after_drift)
        return self._replace(next_tuning_time=min(self.next_tuning_time, now + delay))

    def record_batch(self, n_rows: int, solution: EngineView, config: EnsembleConfig) -> EnsembleSchedule:
        """Return the schedule for fitting a batch of `n_rows` together with the samples of `solution`."""
        schedule = self._replace(primary_window=max(self.primary_window, min(n_rows, config.max_rbf_samples)))
        if n_rows < solution.n_held:  # A new order rebuilds the trees, which only a larger batch amortizes.
            return schedule
        # Rows that may be replayed keep their order.
        n_shuffled = max(n_rows - config.batch.max_replayed_rows, 0)
        return schedule._replace(shuffle_end_arrival=solution.n_arrivals + n_shuffled)

    def schedule_activation(self, member_index: int, time: int) -> EnsembleSchedule:
        """Return the schedule with `time` as the time of the next retry of member `member_index`."""
        return self._replace(retry_times=_replace_member_entry(self.retry_times, member_index, time))

    def record_activation(self, member_index: int, now: int) -> EnsembleSchedule:
        """Return the schedule with `now` as the activation time of member `member_index`."""
        return self.schedule_activation(member_index, now)

    def schedule_retry(self, member_index: int, now: int, config: EnsembleConfig) -> EnsembleSchedule:
        """Return the schedule with a retry of a deactivated member, after an exponential backoff."""
        members = config.members
        was_useful = now - self.retry_times[member_index - 1] > members.backoff_reset_samples
        backoff = (
            members.min_backoff
            if was_useful
            else min(members.backoff_factor * self.backoff_lengths[member_index - 1], members.max_backoff)
        )
        return self._replace(
            retry_times=_replace_member_entry(self.retry_times, member_index, now + backoff),
            backoff_lengths=_replace_member_entry(self.backoff_lengths, member_index, backoff),
        )

    def to_state(self) -> dict[str, Any]:
        """Return the schedule as JSON values."""
        return {
            "setting": self.hyperparameters.to_state(),
            "form": self.primary_kind,
            "spread": self.target_scale,
            "next_tuning": self.next_tuning_time,
            "wake_at": list(self.retry_times),
            "sleeps": list(self.backoff_lengths),
            "primary_window": self.primary_window,
            "is_primary_reduced": self.is_primary_reduced,
            "is_primary_limited": self.is_primary_limited,
            "margin_window": self.margin_window,
            "window_limit": self.window_limit,
            "shuffle_end_arrival": self.shuffle_end_arrival,
            "batch_end_arrival": self.batch_end_arrival,
            "relabelled_fraction": self.relabelled_fraction,
            "additive": self.additive and self.additive.to_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> EnsembleSchedule:
        """Build the schedule from the result of `to_state`."""
        return cls(
            hyperparameters=Hyperparameters.from_state(state["setting"]),
            primary_kind=state["form"],
            target_scale=state["spread"],
            next_tuning_time=state["next_tuning"],
            retry_times=tuple(state["wake_at"]),
            backoff_lengths=tuple(state["sleeps"]),
            primary_window=state["primary_window"],
            is_primary_reduced=state["is_primary_reduced"],
            is_primary_limited=state["is_primary_limited"],
            margin_window=state["margin_window"],
            window_limit=state["window_limit"],
            shuffle_end_arrival=state["shuffle_end_arrival"],
            batch_end_arrival=state["batch_end_arrival"],
            relabelled_fraction=state["relabelled_fraction"],
            additive=state["additive"] and AdditiveParameters.from_state(state["additive"]),
        )


def create_initial_statistics(config: EnsembleConfig) -> EnsembleStatistics:
    """Return the statistics of a new ensemble, in which only the primary member is active."""
    return EnsembleStatistics(losses=np.array([0.0] + [math.inf] * (config.members.n_members - 1)))
