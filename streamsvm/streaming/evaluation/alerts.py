"""Adaptive alert thresholds, computed from rolling quantiles of a detector's or a classifier's scores."""

import math
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from streamsvm.models.detector.change_detection import ChangeDetector
from streamsvm.streaming.evaluation.incidents import SeriesAlertState
from streamsvm.streaming.evaluation.metrics import compute_ratio

DEFAULT_QUANTILE = 0.99
DEFAULT_WARM_UP = 250
DEFAULT_ADAPT_AFTER = 50

# The default rule for normalized scores, in their units. For one normal feature, 3 is about four deviations.
_MARGIN = 0.3
_MIN_QUANTILE_SCORE = 2.45
_MAX_HISTORY_EXCESS = 1.0  # A score enters the history as at most this much above the threshold.
_N_UNDAMPED_INCIDENTS = 2.5  # Each further recent incident of a series raises its threshold by a step.
_DAMPING_STEP = 0.4
_MAX_DAMPING = 1.25
_MARGIN_HISTORY_SIZE = 4000
_MIN_TAIL_SIZE = 3  # The quantile is at most the third highest score, so that an outlier cannot set it.
_QUANTILE_OFFSET_STEP = 0.1

_MIN_HISTORY_SIZE = 2000
_MAX_HISTORY_SIZE = 100_000
_TARGET_TAIL_SIZE = 20
_MAX_EPISODE_TIMEOUT_ROWS = 10
_LONG_EPISODE_PROBABILITY = 1e-3
_MIN_FALLBACK_SCORES = 20
_CONSTANT_SCORE_TOLERANCE = 1e-6  # A threshold this close to the median indicates constant scores.
_MAX_CONSTANT_SCORE_EPISODES = 2

_TARGET_ALERTS_PER_WINDOW = 10
_MIN_WINDOW_SIZE = 500
_MAX_WINDOW_SIZE = 100_000
_MIN_SCORE_COUNT = 20
_MAX_DEFICIT_WINDOWS = 4  # Bounds the deficit and the surplus, in multiples of a window's expected alerts.

MIN_ALERT_RATE = 1 / _MAX_WINDOW_SIZE


class RollingQuantile:
    """Stores the last `window_size` values of a stream, both in arrival order and sorted.

    Parameters
    ----------
    window_size
        The maximum number of values.
    values
        The initial values, oldest first. Only the last `window_size` are stored.

    Attributes
    ----------
    values
        The window, oldest first. Callers must not modify it.
    sorted_values
        The window in ascending order. Callers must not modify it.

    Examples
    --------
    >>> window = RollingQuantile(3, [9.0, 1.0, 5.0])
    >>> window.append(2.0)
    >>> window.get_quantile(0.5)
    2.0
    """

    def __init__(self, window_size: int, values: Iterable[float] = ()) -> None:
        self.window_size = window_size
        self.values = deque(list(values)[-window_size:])
        self.sorted_values = sorted(self.values)

    def append(self, value: float) -> None:
        """Add `value`, and remove the oldest value if the window is full."""
        values, sorted_values = self.values, self.sorted_values
        if len(values) == self.window_size:
            del sorted_values[bisect_left(sorted_values, values.popleft())]
        values.append(value)
        insort(sorted_values, value)

    def get_quantile(self, level: float) -> float:
        """Return a quantile of the window, without interpolation.

        Parameters
        ----------
        level
            The quantile level, at least 0 and less than 1.

        Returns
        -------
        float
            The value of rank `floor(level * n)` among the `n` values, or infinity if the window is empty.
        """
        sorted_values = self.sorted_values
        return sorted_values[int(level * len(sorted_values))] if sorted_values else math.inf


NormalizedKey = tuple[str, ...]  # It identifies a series, and is empty if the model has no `by`.


class AnomalyResult(NamedTuple):
    """A row's anomaly score, whether it alerts, the number of its incident if so, and its series."""

    score: float
    is_alert: bool
    incident: int | None = None
    key: NormalizedKey = ()


class QuantileAlerter:
    """Raises an alert for each anomaly score above a quantile of the recent scores, and numbers incidents.

    An *incident* is a run of alerts of one series. After `adapt_after` alerts in one episode, the change is
    accepted: its rows are learned, and until their scores fall, only a score above the recent ones alerts.

    Alerts that are closer together than chance explains form an *episode*. The scores of a short episode are
    the normal tail of the distribution, and enter the history when it ends. Those of a long episode are
    discarded, because they would raise the threshold and mask later anomalies.

    An alert that follows a gradual rise of the scores is drift. Its score enters the history immediately, and
    its row may be learned.

    A plain quantile alerts at a constant rate even if nothing is wrong. By default, a normalized score must
    therefore exceed it by a margin, which grows while a series has frequent incidents (flap damping).

    Without a margin, any increase alerts if the scores were constant during the warm-up. The warm-up then
    restarts after two episodes.

    Parameters
    ----------
    quantile
        The quantile level of the threshold, at least 0.5 and less than 1. None selects 0.99, with the margin
        if the scores are normalized.
    warm_up
        The number of rows before the first alert.
    adapt_after
        The number of alerts in one episode after which the change is accepted. None selects 50.

    Attributes
    ----------
    threshold
        The threshold before the adjustments for a series. It is infinite during the warm-up.
    n_scored, n_alerts, n_incidents, n_adaptations
        The number of rows outside a warm-up, of alerts, of incidents, and of accepted changes.
    """

    def __init__(
        self, quantile: float | None = None, warm_up: int = DEFAULT_WARM_UP, adapt_after: int | None = None
    ) -> None:
        if quantile is not None and not 0.5 <= quantile < 1:
            raise ValueError(f"quantile must be at least 0.5 and less than 1, not {quantile!r}")
        if warm_up < 2:
            raise ValueError(f"warm_up must be at least 2 rows, not {warm_up!r}")
        if adapt_after is not None and adapt_after < 1:
            raise ValueError(f"adapt_after must be at least 1 alert, not {adapt_after!r}")
        self.requested_quantile = quantile
        self.quantile = quantile or DEFAULT_QUANTILE
        self.warm_up = warm_up
        self.adapt_after = adapt_after
        self.reset_counts()
        self._last_incident = 0
        self._margin = 0.0
        self._series: OrderedDict[NormalizedKey, SeriesAlertState] = OrderedDict()  # Longest idle first.

        tail_probability = 1 - self.quantile
        min_history_size = _MARGIN_HISTORY_SIZE if quantile is None else _MIN_HISTORY_SIZE
        self._history_size = min(
            max(min_history_size, round(_TARGET_TAIL_SIZE / tail_probability)), _MAX_HISTORY_SIZE
        )
        # An episode ends after this many rows without an alert. It is short if independent scores reach its
        # length with a probability of at least `_LONG_EPISODE_PROBABILITY`.
        self._episode_timeout_rows = min(max(1, round(0.1 / tail_probability)), _MAX_EPISODE_TIMEOUT_ROWS)
        self._max_short_episode_alerts = math.ceil(
            math.log(_LONG_EPISODE_PROBABILITY, 1 - self.quantile**self._episode_timeout_rows)
        )
        self._start_warm_up()

    def reset_counts(self) -> None:
        """Reset the counts that `get_summary` reports. The numbering of incidents continues."""
        self.n_scored = self.n_alerts = self.n_incidents = self.n_adaptations = 0

    def set_score_scale(self, is_normalized: bool) -> None:
        """Declare whether the scores have the scale of `AutoDetector`, in which the margin is defined."""
        self._margin = _MARGIN if is_normalized and self.requested_quantile is None else 0.0
        self._update_threshold()

    def _start_warm_up(self) -> None:
        """Discard all scores, and suspend alerts for `warm_up` rows."""
        self.threshold = math.inf
        self._n_rows_seen = 0
        self._discard_scores()

    def _discard_scores(self) -> None:
        """Discard everything that is derived from scores, except for counts."""
        self._n_constant_score_episodes = 0
        self._change_detector = ChangeDetector()
        self._history = RollingQuantile(self._history_size)
        self._series = OrderedDict(
            (key, series.strip_to_counts())
            for key, series in sorted(self._series.items())
            if series.incident is not None
        )
        # After `rebuild_state`, the quantile until the history is as long as it is after a warm-up.
        self._fallback_threshold: float | None = None

    def rebuild_state(self, held_scores: Sequence[float], includes_alerts: bool = False) -> None:
        """Discard the history, and derive a temporary threshold from the samples that the model holds.

        Parameters
        ----------
        held_scores
            The scores of those samples. With fewer than `_MIN_FALLBACK_SCORES`, the warm-up restarts.
        includes_alerts
            Whether the model also learns rows that alerted. If so, the threshold is the quantile of
            `held_scores`. Otherwise it is their maximum, because the quantile would be too low, and would
            decrease with each rebuild.
        """
        if len(held_scores) < _MIN_FALLBACK_SCORES:
            self._start_warm_up()
            return
        self._discard_scores()
        scores = RollingQuantile(len(held_scores), map(float, held_scores))
        self._fallback_threshold = self._get_quantile(scores) if includes_alerts else scores.sorted_values[-1]
        self._update_threshold()

    def skip_warm_up(self, scores: Sequence[float], n_rows: int) -> None:
        """Take the threshold from the held-out `scores` of a model that has learned `n_rows` rows at once."""
        self._history = RollingQuantile(self._history_size, scores)
        self._n_rows_seen = max(n_rows, self.warm_up)
        self._update_threshold()

    def remove_idle_series(self, is_held: Callable[[NormalizedKey], bool]) -> None:
        """Remove the state of the longest idle series, up to the first whose key satisfies `is_held`."""
        while self._series and not is_held(next(iter(self._series))):
            self._series.popitem(last=False)

    def retain_series(self, is_held: Callable[[NormalizedKey], bool]) -> None:
        """Remove the state of every series whose key does not satisfy `is_held`."""
        self._series = OrderedDict((key, series) for key, series in self._series.items() if is_held(key))

    def _get_series(self, key: NormalizedKey) -> SeriesAlertState:
        """Return the state of the series `key`, or an initial state that is not stored."""
        return self._series.get(key) or SeriesAlertState()

    def apply_threshold(self, score: float, key: NormalizedKey = ()) -> AnomalyResult:
        """Compare `score` with the threshold of the series `key`, without changing any state."""
        series = self._get_series(key)
        threshold = self.threshold + series.quantile_offset
        if self._margin:
            excess_count = max(series.recent_incident_count - _N_UNDAMPED_INCIDENTS, 0.0)
            threshold = max(threshold, _MIN_QUANTILE_SCORE + self._margin)
            threshold += min(_DAMPING_STEP * excess_count, _MAX_DAMPING)
        if score > max(threshold, series.compute_adapted_threshold(self._margin)):
            return AnomalyResult(float(score), True, series.incident or self._last_incident + 1, key)
        return AnomalyResult(float(score), False, None, key)

    def record_incident(self, result: AnomalyResult) -> None:
        """Start, continue or end the incident of a row's series. Call this for every accepted row."""
        if result.incident is not None:
            self._series.setdefault(result.key, SeriesAlertState())
            self.n_incidents += result.incident > self._last_incident
            self._last_incident = max(self._last_incident, result.incident)
        self._get_series(result.key).record_incident(result.incident)

    @property
    def is_warming_up(self) -> bool:
        """Whether fewer than `warm_up` rows have been seen since the warm-up started."""
        return self._n_rows_seen < self.warm_up

    def is_adapting(self, key: NormalizedKey) -> bool:
        """Return whether a lasting change of the series `key` has been accepted, and is being learned."""
        return self._get_series(key).is_adapting

    def should_learn_row(self, result: AnomalyResult, level: float) -> bool:
        """Return whether `result` is no alert, or drift, or an accepted change. See `update` for `level`."""
        return (
            not result.is_alert
            or self.is_adapting(result.key)
            or self._advance_change_detector(result, level).is_drifting
        )

    def _advance_change_detector(self, result: AnomalyResult, level: float) -> ChangeDetector:
        """Return the change detector's state after `result`, without storing it."""
        median = self._history.get_quantile(0.5)
        return self._change_detector.observe_level(
            level, is_above_median=result.score > median, is_high=result.is_alert
        )

    def update(self, result: AnomalyResult, level: float | None = None) -> None:
        """Update the counts and the thresholds with one row.

        Parameters
        ----------
        result
            The return value of `apply_threshold` for the row.
        level
            The score on an unbounded scale, for a score whose upper bound would hide an abrupt change. By
            default, the score itself.
        """
        score, is_alert, _, key = result
        series = self._series[key] = self._get_series(key)
        self._series.move_to_end(key)
        self._change_detector = self._advance_change_detector(result, score if level is None else level)
        self._n_rows_seen += 1
        self.n_scored += self._n_rows_seen > self.warm_up
        self.n_alerts += is_alert
        self._update_adaptation(series, result)
        if is_alert and not self._change_detector.is_drifting:
            self._extend_episode(series, score)
            return
        series.n_episode_idle_rows += series.n_episode_alerts > 0
        if series.n_episode_idle_rows >= self._episode_timeout_rows:
            self._end_episode(series, key)
        # Skip the first half of the warm-up: a nearly untrained model's scores are not representative.
        if 2 * self._n_rows_seen > self.warm_up and not series.is_adapting:
            self._add_score(series, key, score)

    def _update_adaptation(self, series: SeriesAlertState, result: AnomalyResult) -> None:
        """Accept a change at `adapt_after` alerts, and end the adaptation once the scores are normal."""
        series.record_score(result.score, result.is_alert)
        if series.is_adapting:
            series.is_adapting = (
                series.incident is not None
                or series.compute_adapted_threshold(self._margin) > self.threshold + series.quantile_offset
            )
        elif result.is_alert and series.n_episode_alerts + 1 >= (self.adapt_after or DEFAULT_ADAPT_AFTER):
            series.is_adapting = True
            self.n_adaptations += 1

    def _extend_episode(self, series: SeriesAlertState, score: float) -> None:
        """Add an alert to the episode of `series`."""
        series.n_episode_alerts += 1
        series.n_episode_idle_rows = 0
        if series.n_episode_alerts <= self._max_short_episode_alerts:
            series.episode_scores.append(score)
        else:
            series.episode_scores.clear()

    def _end_episode(self, series: SeriesAlertState, key: NormalizedKey) -> None:
        """Move a short episode's scores to the history, or restart a warm-up whose scores were constant."""
        history = self._history
        self._n_constant_score_episodes += (
            bool(history.values) and self.threshold - history.get_quantile(0.5) <= _CONSTANT_SCORE_TOLERANCE
        )
        if self._n_constant_score_episodes >= _MAX_CONSTANT_SCORE_EPISODES:
            self._start_warm_up()
            return
        for score in series.episode_scores:
            self._add_score(series, key, score)
        series.episode_scores.clear()
        series.n_episode_alerts = series.n_episode_idle_rows = 0

    def _add_score(self, series: SeriesAlertState, key: NormalizedKey, score: float) -> None:
        """Add `score` to the history, and to the estimate of the quantile of its series."""
        threshold = self.threshold + series.quantile_offset
        if key and threshold < math.inf:
            # A stochastic approximation of the quantile needs one number for each series, not a history.
            is_above = score > threshold - self._margin
            series.quantile_offset += _QUANTILE_OFFSET_STEP * (is_above - (1 - self.quantile))
            if self._margin:
                series.quantile_offset = max(
                    series.quantile_offset, _MIN_QUANTILE_SCORE + self._margin - self.threshold
                )
        # Clipped, so that a few extreme scores cannot mask later anomalies.
        self._history.append(min(score, threshold + _MAX_HISTORY_EXCESS) if self._margin else score)
        self._update_threshold()

    def _get_quantile(self, scores: RollingQuantile) -> float:
        """Return the quantile of the nonempty `scores` from which the threshold is derived."""
        quantile = scores.get_quantile(self.quantile)
        return min(quantile, scores.sorted_values[-_MIN_TAIL_SIZE:][0]) if self._margin else quantile

    def _update_threshold(self) -> None:
        """Recompute the threshold from the history, unless the warm-up is in progress."""
        if self._n_rows_seen < self.warm_up:
            return
        score_count = len(self._history.values)
        if self._fallback_threshold is not None and score_count < min(self.warm_up // 2, self._history_size):
            quantile = self._fallback_threshold
        elif score_count:
            quantile = self._get_quantile(self._history)
        else:
            return
        self.threshold = max(quantile, _MIN_QUANTILE_SCORE) + self._margin if self._margin else quantile

    def get_summary(self) -> dict[str, Any]:
        """Return the counts, the alert rate and the threshold by name."""
        return {
            "alerts": self.n_alerts,
            "incidents": self.n_incidents,
            "alert_rate": compute_ratio(self.n_alerts, self.n_scored),
            "threshold": None if self.threshold == math.inf else self.threshold,
            "adaptations": self.n_adaptations,
        }

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        return {
            "settings": {
                "quantile": self.requested_quantile,
                "warm_up": self.warm_up,
                "adapt_after": self.adapt_after,
            },
            "totals": [self.n_scored, self.n_alerts, self.n_adaptations],
            "incidents": [self.n_incidents, self._last_incident],
            "rows_seen": self._n_rows_seen,
            "series": [[list(key), series.to_state()] for key, series in self._series.items()],
            "history": list(self._history.values),
            "stand_in": self._fallback_threshold,
            "flat_episodes": self._n_constant_score_episodes,
            "watch": self._change_detector.to_state(),
        }

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        quantile: float | None = None,
        warm_up: int | None = None,
        adapt_after: int | None = None,
    ) -> Self:
        """Build an alerter from its stored state.

        Parameters
        ----------
        state
            The result of `to_state`.
        quantile, warm_up, adapt_after
            As for the constructor. A value other than None replaces the stored setting.

        Returns
        -------
        Self
            An alerter whose threshold is computed from the stored scores with the resulting settings.
        """
        settings = state["settings"]
        alerter = cls(
            settings["quantile"] if quantile is None else quantile,
            settings["warm_up"] if warm_up is None else warm_up,
            settings["adapt_after"] if adapt_after is None else adapt_after,
        )
        alerter.n_scored, alerter.n_alerts, alerter.n_adaptations = state["totals"]
        alerter.n_incidents, alerter._last_incident = state["incidents"]
        alerter._n_rows_seen = state["rows_seen"]
        alerter._series = OrderedDict(
            (tuple(key), SeriesAlertState.from_state(series)) for key, series in state["series"]
        )
        alerter._history = RollingQuantile(alerter._history_size, state["history"])
        alerter._fallback_threshold = state["stand_in"]
        alerter._n_constant_score_episodes = state["flat_episodes"]
        alerter._change_detector = ChangeDetector.from_state(state["watch"])
        alerter._update_threshold()
        return alerter


class AlertBudget:
    """An adaptive threshold that a given fraction of the scores exceed. It needs no labels.

    A rolling quantile alone lags behind a shift in the scores. The budget therefore tracks the alert deficit,
    and adjusts the quantile level to cancel it within about one window.

    Parameters
    ----------
    alert_rate
        The target fraction of rows that alert.
    scores
        The initial history, oldest first.
    alert_deficit
        The target number of alerts so far minus the actual number.
    """

    def __init__(self, alert_rate: float, scores: Iterable[float] = (), alert_deficit: float = 0.0) -> None:
        self.alert_rate = alert_rate
        self.window_size = min(
            max(round(_TARGET_ALERTS_PER_WINDOW / min(alert_rate, 1 - alert_rate)), _MIN_WINDOW_SIZE),
            _MAX_WINDOW_SIZE,
        )
        self.history = RollingQuantile(self.window_size, scores)
        self._max_alert_deficit = _MAX_DEFICIT_WINDOWS * alert_rate * self.window_size
        self.alert_deficit = alert_deficit

    @property
    def threshold(self) -> float:
        """The current threshold, or infinity if the history is too short or the surplus is at its limit."""
        sorted_scores = self.history.sorted_values
        count = len(sorted_scores)
        if count < _MIN_SCORE_COUNT or self.alert_deficit <= -self._max_alert_deficit:
            return math.inf
        n_above = round(
            self.alert_rate
            * math.exp(self.alert_deficit / (self.alert_rate * self.window_size))
            * (count + 1)
        )
        return sorted_scores[-min(max(n_above, 1), count)]

    def is_alert(self, score: float) -> bool:
        """Return whether `score` alerts. A tie with the threshold alerts only if `alert_deficit` >= 1."""
        threshold = self.threshold
        return score > threshold or (score == threshold and self.alert_deficit >= 1)

    def record_score(self, score: float, is_alert: bool) -> None:
        """Add `score` to the history, and update the alert deficit."""
        self.alert_deficit = min(self.alert_deficit + self.alert_rate - is_alert, self._max_alert_deficit)
        self.history.append(score)

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        return {"share": self.alert_rate, "scores": list(self.history.values), "owed": self.alert_deficit}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build a budget from the `state` that `to_state` returned."""
        return cls(state["share"], state["scores"], state["owed"])
