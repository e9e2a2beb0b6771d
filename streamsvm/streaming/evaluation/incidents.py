"""The alert state of one series: its current incident, and its adjustments to the common threshold."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

INCIDENT_TIMEOUT_ROWS = 12  # An alert at most this many rows after the previous one continues its incident.
_INCIDENT_DECAY = 0.5 ** (1 / 4000)  # Per row: a half-life of 4,000 rows.
_RECENT_SCORE_COUNT = 24


@dataclasses.dataclass(slots=True)
class SeriesAlertState:
    """The alert state of one series. Rows are counted within the series.

    Attributes
    ----------
    incident
        The number of the open incident, or None.
    n_rows_since_alert
        The number of rows after its last alert.
    recent_incident_count
        The number of incidents that have ended, discounted by their age.
    quantile_offset
        An estimate of the difference between the series' own score quantile and that of all series.
    is_adapting
        Whether a lasting change has been accepted, and the scores are still high.
    recent_scores
        The last scores of an open incident or of an adaptation.
    episode_scores, n_episode_alerts, n_episode_idle_rows
        For the current episode: the scores that may enter the history, the number of alerts, and the number
        of rows after the last one.
    """

    incident: int | None = None
    n_rows_since_alert: int = 0
    recent_incident_count: float = 0.0
    quantile_offset: float = 0.0
    is_adapting: bool = False
    recent_scores: list[float] = dataclasses.field(default_factory=list)
    episode_scores: list[float] = dataclasses.field(default_factory=list)
    n_episode_alerts: int = 0
    n_episode_idle_rows: int = 0

    def record_incident(self, incident: int | None) -> None:
        """Count a row, which alerts as part of `incident`, or does not alert if that is None."""
        if incident is not None:
            self.incident = incident
            self.n_rows_since_alert = 0
        elif self.incident is not None:
            self.n_rows_since_alert += 1
            if self.n_rows_since_alert >= INCIDENT_TIMEOUT_ROWS:
                self.incident = None
                self.n_rows_since_alert = 0

    def record_score(self, score: float, is_alert: bool) -> None:
        """Update the recent incidents and scores with a row, before `record_incident` counts it."""
        ends_incident = not is_alert and self.n_rows_since_alert + 1 == INCIDENT_TIMEOUT_ROWS
        self.recent_incident_count = _INCIDENT_DECAY * self.recent_incident_count + ends_incident
        if is_alert or self.is_adapting or self.incident is not None:
            self.recent_scores = [*self.recent_scores[1 - _RECENT_SCORE_COUNT :], score]
        else:
            self.recent_scores.clear()

    def compute_adapted_threshold(self, min_margin: float) -> float:
        """Return a threshold above the recent scores during an adaptation, and otherwise -infinity."""
        if not self.is_adapting:
            return -math.inf
        scores = sorted(self.recent_scores)
        upper_score = scores[-2:][0]  # The highest may be an anomaly.
        return upper_score + max(upper_score - scores[len(scores) // 2], min_margin)

    def strip_to_counts(self) -> Self:
        """Return a state with only the open incident, so that an erasure does not start another."""
        return type(self)(self.incident, self.n_rows_since_alert, n_episode_alerts=self.n_episode_alerts)

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        return {
            "incident": [self.incident, self.n_rows_since_alert],
            "recent_incidents": self.recent_incident_count,
            "offset": self.quantile_offset,
            "is_adapting": self.is_adapting,
            "recent": list(self.recent_scores),
            "episode": [list(self.episode_scores), self.n_episode_alerts, self.n_episode_idle_rows],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build the state from the result of `to_state`."""
        incident, n_rows_since_alert = state["incident"]
        episode_scores, n_episode_alerts, n_episode_idle_rows = state["episode"]
        return cls(
            incident,
            n_rows_since_alert,
            state["recent_incidents"],
            state["offset"],
            state["is_adapting"],
            list(state["recent"]),
            list(episode_scores),
            n_episode_alerts,
            n_episode_idle_rows,
        )
