"""Track which features of a stream have drifted from a model's held samples."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from streamsvm.io.read.diagnostics import quote_value
from streamsvm.io.read.rows import Row
from streamsvm.io.read.schema import Record
from streamsvm.models.base import Model, get_held_arrivals, read_samples_by_arrival
from streamsvm.streaming.drift.profile import MIN_PRESENCE_RATE, FeatureProfile
from streamsvm.streaming.drift.reference import MIN_SAMPLE_COUNT, Reference
from streamsvm.streaming.drift.screening import FeatureScreen
from streamsvm.streaming.drift.statistics import MIN_VALUE_COUNT

MAX_DRIFTED_FEATURES = 100

_CHECK_INTERVAL = 96  # Rows. The rows of two intervals are buffered.
_RECOVERY_CHECK_COUNT = 3
_RETEST_CHECK_COUNT = 8
_EXPIRY_CHECK_COUNT = 105  # About 10,000 rows.
_REFRESH_INTERVAL_GROWTH = 16
_MAX_REFRESH_CHECK_COUNT = 512
_MIN_INVALID_COUNT = _CHECK_INTERVAL // 4


@dataclass(slots=True)
class _Drift:
    """The state of a drifted feature.

    Attributes
    ----------
    profile
        Its profile from before the drift, or None if its values make rows invalid.
    end_arrival
        The `Reference.end_arrival` of that profile.
    check_count, normal_count
        The number of checks since its detection, and of the latest consecutive ones that found no drift.
    """

    profile: FeatureProfile | None
    end_arrival: int = 0
    check_count: int = 0
    normal_count: int = 0

    def is_ongoing(self, name: str, rows: list[Record]) -> bool:
        """Return whether the feature `name` in `rows` still differs from its profile."""
        if self.profile is None:
            return False
        is_test_due = self.normal_count or not self.check_count % _RETEST_CHECK_COUNT
        if len(rows) < MIN_SAMPLE_COUNT or (
            not is_test_due and FeatureScreen(name, self.profile).may_have_drifted(rows)
        ):
            return True
        return _describe_drift(self.profile, name, rows) is not None

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        return {
            "profile": self.profile and self.profile.to_state(),
            "end_arrival": self.end_arrival,
            "check_count": self.check_count,
            "normal_count": self.normal_count,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build the state from the result of `to_state`."""
        profile = state["profile"] and FeatureProfile.from_state(state["profile"])
        return cls(profile, state["end_arrival"], state["check_count"], state["normal_count"])


class DriftMonitor:
    """Compares recent rows with a model's held samples: presence, type, scale and categories, by feature.

    It never changes the model, and it does not use the clock.

    Parameters
    ----------
    model
        The model. For one from another library, which has no held samples, only invalid fields are reported.
    warn
        Receives a feature's name and a message when that feature starts to drift.

    Examples
    --------
    >>> from streamsvm import SVC
    >>> model = SVC()
    >>> model.learn_many([{"price": 1.0 + index % 7} for index in range(100)], [True, False] * 50)
    >>> monitor = DriftMonitor(model, lambda name, message: None)
    >>> for index in range(100):
    ...     monitor.record_row({"price": 100.0 * (1 + index % 7)}, {})
    >>> monitor.drifted_features
    ['price']
    """

    def __init__(self, model: Any, warn: Callable[[str, str], object]) -> None:
        self._model = model if isinstance(model, Model) else None
        self._warn = warn
        self._rows: deque[Record] = deque(maxlen=2 * _CHECK_INTERVAL)
        self._keywords: deque[Mapping[str, Any]] = deque(maxlen=2 * _CHECK_INTERVAL)
        self._invalid_fields: list[tuple[str, int]] = []
        self._drifts: dict[str, _Drift] = {}
        # The check at which each feature's drift recently ended. A relapse does not repeat the warning.
        self._recovery_checks: dict[str, int] = {}
        self._dense_names: frozenset[str] = frozenset()
        self._countdown = _CHECK_INTERVAL
        self._check_count = self._next_refresh_check = 0
        self._reference: Reference | None = None
        self._refresh_reference(accepts_recent_samples=True)

    @property
    def drifted_features(self) -> list[str]:
        """The sorted names of the features that are drifted now."""
        return sorted(self._drifts)

    def record_row(self, x: Record, keywords: Mapping[str, Any]) -> None:
        """Record a row before the model receives it. `keywords` has any "id" and "owner", for erasure."""
        self._rows.append(x)
        self._keywords.append(keywords)
        self._countdown -= 1
        if not self._countdown:
            self._check_rows()

    def record_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Record and yield each of `rows`. They cannot be erased."""
        append_row = self._rows.append
        for row in rows:
            append_row(row[0])  # Inlines `self.record_row`, to save a call for each row.
            self._countdown -= 1
            if not self._countdown:
                self._check_rows()
            yield row
        if self._countdown < _CHECK_INTERVAL:  # A file can be shorter than one interval.
            self._check_rows()

    def record_invalid_field(self, name: str, line: int = 0) -> None:
        """Record a row that the value of the field `name` made invalid.

        A file's reader passes the `line`, because it can report invalid rows ahead of the valid ones.
        """
        self._invalid_fields.append((name, line))
        self._countdown -= 1
        if not self._countdown:
            self._check_rows()

    def _check_rows(self) -> None:
        """Test the rows since the last check, and update the drifted features."""
        self._countdown = _CHECK_INTERVAL
        self._check_count += 1
        rows = list(self._rows)
        invalid_fields = self._describe_invalid_fields(rows) if self._invalid_fields else {}
        self._invalid_fields.clear()
        if self._drifts:
            self._update_drifts(rows, invalid_fields)
        for name, description in invalid_fields.items():
            self._add_drift(name, _Drift(None), description)
        if len(rows) < MIN_SAMPLE_COUNT:
            return
        if self._find_new_drifts(rows):
            # The reference may be outdated, so current samples must confirm the result.
            self._refresh_reference(accepts_recent_samples=False)
            for name, (drift, description) in self._find_new_drifts(rows).items():
                self._add_drift(name, drift, description)
        elif self._check_count >= self._next_refresh_check:
            self._dense_names = _find_dense_names(rows[-_CHECK_INTERVAL:], self._dense_names)
            self._refresh_reference(accepts_recent_samples=True)
            self._next_refresh_check = min(
                _REFRESH_INTERVAL_GROWTH * self._check_count, self._check_count + _MAX_REFRESH_CHECK_COUNT
            )
        elif self._reference is None:
            self._refresh_reference(accepts_recent_samples=True)

    def _refresh_reference(self, accepts_recent_samples: bool) -> None:
        """Read the reference from the samples that precede the buffered rows.

        If those are too few, use all samples if `accepts_recent_samples`, and otherwise keep the reference.
        """
        if self._model is None:
            return
        arrivals = get_held_arrivals(self._model)
        older_arrivals = arrivals[: -2 * _CHECK_INTERVAL]
        if len(older_arrivals) >= MIN_SAMPLE_COUNT or not accepts_recent_samples:
            arrivals = older_arrivals
        self._reference = Reference.read(self._model, arrivals, self._dense_names) or self._reference

    def _describe_invalid_fields(self, rows: list[Record]) -> dict[str, str]:
        """Describe the fields that invalidated many rows of this interval, or most rows that have them."""
        min_line = self._invalid_fields[-1][1] - _CHECK_INTERVAL
        counts = Counter(name for name, line in self._invalid_fields if line > min_line)
        valid_start = len(rows) - _CHECK_INTERVAL + counts.total()
        return {
            name: f"its value is invalid in {count / _CHECK_INTERVAL:.0%} of the recent rows"
            for name, count in sorted(counts.items())
            if count >= _MIN_INVALID_COUNT
            or (
                count >= MIN_VALUE_COUNT
                and valid_start >= 0
                and self._is_mostly_invalid(name, count, rows[valid_start:])
            )
        }

    def _is_mostly_invalid(self, name: str, invalid_count: int, valid_rows: list[Record]) -> bool:
        """Return whether `name` is a feature of the samples that has more invalid than valid values."""
        if self._reference is None or not self._reference.get_profile(name).presence_rate:
            return False
        return invalid_count > sum(x.get(name) is not None for x in valid_rows)

    def _find_new_drifts(self, rows: list[Record]) -> dict[str, tuple[_Drift, str]]:
        """Return the state and the description of each feature that has started to drift in `rows`."""
        reference = self._reference
        if reference is None or len(self._drifts) >= MAX_DRIFTED_FEATURES:
            return {}
        drifts = {}
        for name in reference.screen_features(rows):
            if name not in self._drifts:
                profile = reference.get_profile(name)
                if description := _describe_drift(profile, name, rows):
                    drifts[name] = _Drift(profile, reference.end_arrival), description
        return drifts

    def _add_drift(self, name: str, drift: _Drift, description: str) -> None:
        """Start to report the feature `name`, unless it already is reported or the limit is reached."""
        if name in self._drifts or len(self._drifts) >= MAX_DRIFTED_FEATURES:
            return
        self._drifts[name] = drift
        self._recovery_checks = {
            recovered_name: check
            for recovered_name, check in self._recovery_checks.items()
            if self._check_count - check < _EXPIRY_CHECK_COUNT
        }
        if name not in self._recovery_checks:
            self._warn(name, f"the feature {quote_value(name)} has drifted: {description}")

    def _update_drifts(self, rows: list[Record], invalid_names: Collection[str]) -> None:
        """Stop reporting the features that are normal again, and those whose new values the model adopted."""
        drift_count = len(self._drifts)
        for name, drift in list(self._drifts.items()):
            profile = drift.profile
            is_drifted = name in invalid_names or drift.is_ongoing(name, rows)
            drift.check_count += 1
            drift.normal_count = 0 if is_drifted else drift.normal_count + 1
            if drift.normal_count >= _RECOVERY_CHECK_COUNT:
                del self._drifts[name]
                self._recovery_checks[name] = self._check_count
            elif self._model is not None and profile and not drift.check_count % _EXPIRY_CHECK_COUNT:
                arrivals = get_held_arrivals(self._model)
                if 2 * arrivals.searchsorted(drift.end_arrival) < len(arrivals):
                    del self._drifts[name]
        if len(self._drifts) < drift_count:  # The reference may be from the period that has ended.
            self._dense_names = _find_dense_names(rows[-_CHECK_INTERVAL:], self._dense_names)
            self._refresh_reference(accepts_recent_samples=True)

    def erase_rows(self, identifiers: Mapping[str, Any]) -> None:
        """Drop the buffered rows of the "id" or the "owner" in `identifiers`, or all for any other erasure.

        Call `rebuild_state` after a series of erasures.
        """
        entries = list(zip(self._rows, self._keywords, strict=True))
        self._rows.clear()
        self._keywords.clear()
        if identifiers and identifiers.keys() <= {"id", "owner"}:
            for x, keywords in entries:
                if all(value is None or keywords.get(role) != value for role, value in identifiers.items()):
                    self._rows.append(x)
                    self._keywords.append(keywords)

    def rebuild_state(self, field_names: Collection[str]) -> None:
        """Derive all profiles and drifts again from the remaining samples and rows, after an erasure.

        Counts of invalid values remain for the fields in `field_names`.
        """
        rows, drifts = list(self._rows), self._drifts
        self._recovery_checks = {}
        self._invalid_fields = [(name, line) for name, line in self._invalid_fields if name in field_names]
        self._drifts = {
            name: drift for name, drift in drifts.items() if drift.profile is None and name in field_names
        }
        self._dense_names = _find_dense_names(rows, frozenset())
        self._reference = None
        self._refresh_reference(accepts_recent_samples=True)
        if self._model is None or not drifts:
            return
        arrivals = get_held_arrivals(self._model)
        if len(rows) < MIN_SAMPLE_COUNT:
            rows = read_samples_by_arrival(self._model, arrivals[-2 * _CHECK_INTERVAL :])
        references = {
            end_arrival: Reference.read(self._model, arrivals[arrivals < end_arrival], self._dense_names)
            for end_arrival in {drift.end_arrival for drift in drifts.values()}
        }
        for name, drift in drifts.items():
            if (reference := references[drift.end_arrival]) is not None:
                drift.profile = reference.get_profile(name)
                if _describe_drift(drift.profile, name, rows):
                    self._drifts[name] = drift

    def to_state(self) -> dict[str, Any]:
        """Return the state of each drifted feature as plain JSON values. Buffered rows are not stored."""
        return {name: self._drifts[name].to_state() for name in self.drifted_features}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Continue to report the features in `state`, from `to_state`, without warning about them again."""
        self._drifts = {name: _Drift.from_state(drift_state) for name, drift_state in state.items()}


def _describe_drift(profile: FeatureProfile, name: str, rows: list[Record]) -> str | None:
    """Test the last interval of `rows`, or all of them for an optional feature, which has fewer values."""
    is_optional = MIN_PRESENCE_RATE <= profile.presence_rate < 0.5
    return profile.describe_drift(name, rows if is_optional else rows[-_CHECK_INTERVAL:])


def _find_dense_names(rows: list[Record], earlier_names: frozenset[str]) -> frozenset[str]:
    """Return the features that all `rows` have, and that are 0 in one of them or among `earlier_names`."""
    if len(rows) < MIN_SAMPLE_COUNT:
        return frozenset()
    names = []
    for name in rows[0].keys() & rows[-1].keys():
        values = [x.get(name) for x in rows]
        if None not in values and (name in earlier_names or 0 in values):
            names.append(name)
    return frozenset(names)
