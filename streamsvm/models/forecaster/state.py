"""The state of a forecaster's backend apart from its regressor, and its stored form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import Ints
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.intervals import IntervalModel
from streamsvm.models.forecaster.output_format import OutputFormat
from streamsvm.models.forecaster.series_fit import SharedState
from streamsvm.models.forecaster.series_state import SeriesState

SeriesId = tuple[str, ...]  # A normalized series key.

# The series are stored by field, so that the number of arrays is constant. These codes replace a length.
_ABSENT, _SCALAR = -1, -2
_VALUES_PREFIX, _LENGTHS_PREFIX = "series_values_", "series_lengths_"


class ForecasterState(NamedTuple):
    """The state of a `ForecasterBackend` apart from its regressor.

    It is immutable except for its dicts. They may also have entries for samples and series that are not held.
    """

    targets: dict[int, float]  # The original targets, by arrival number. The SVR stores their residuals.
    positions: dict[
        int, int
    ]  # By arrival number. It is empty for a single series, whose positions those are.
    series: dict[SeriesId, SeriesState]
    season_check_countdown: int  # In samples, as the next field is.
    refit_countdown: int = 0
    shared: SharedState = SharedState()
    intervals: IntervalModel = IntervalModel()
    output_format: OutputFormat = OutputFormat()

    @classmethod
    def create_initial(cls, config: ForecasterConfig) -> ForecasterState:
        """Return the state of an empty forecaster."""
        return cls({}, {}, {}, season_check_countdown=config.refit.min_season_check_interval)

    def to_state(self, arrivals: Ints, series: Sequence[SeriesState]) -> dict[str, Any]:
        """Return the state of the samples `arrivals`, with `series` instead of this state's own."""
        return {
            "until_review": self.season_check_countdown,
            "until_refit": self.refit_countdown,
            "targets": np.array([self.targets[arrival] for arrival in arrivals.tolist()], dtype=float),
            "positions": np.array(
                [self.positions[arrival] for arrival in arrivals.tolist() if self.positions], dtype=np.int64
            ),
            **self.shared.to_state(),
            **self.intervals.to_state(),
            **self.output_format.to_state(),
            **_pack_records([state.to_state() for state in series]),
        }

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], arrivals: Ints, config: ForecasterConfig
    ) -> tuple[ForecasterState, list[SeriesState]]:
        """Return the state without its series, and those series, from `to_state` with the same `arrivals`."""
        shared = SharedState.from_state(state)
        positions = state["positions"].tolist()
        restored = cls(
            targets=dict(zip(arrivals.tolist(), state["targets"].tolist(), strict=True)),
            positions=dict(zip(arrivals.tolist(), positions, strict=True)) if positions else {},
            series={},
            season_check_countdown=state["until_review"],
            refit_countdown=state["until_refit"],
            shared=shared,
            intervals=IntervalModel.from_state(state),
            output_format=OutputFormat.from_state(state),
        )
        n_exogenous = len(shared.exogenous_features)
        return restored, [
            SeriesState.from_state(record, n_exogenous, config) for record in _unpack_records(state)
        ]


def _pack_records(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return two arrays for each key of `records`: the concatenated values, and each record's length."""
    packed = {}
    for key in sorted(set().union(*records)):
        values = [np.asarray(record[key]) if key in record else None for record in records]
        lengths = [_ABSENT if value is None else value.size if value.ndim else _SCALAR for value in values]
        joined = np.concatenate([value for value in values if value is not None], axis=None)
        packed[_VALUES_PREFIX + key] = joined.astype(np.int64 if joined.dtype.kind == "i" else float)
        packed[_LENGTHS_PREFIX + key] = np.array(lengths, dtype=np.int64)
    return packed


def _unpack_records(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the records that `_pack_records` put into `state`."""
    keys = [key.removeprefix(_LENGTHS_PREFIX) for key in state if key.startswith(_LENGTHS_PREFIX)]
    records: list[dict[str, Any]] = [{} for _ in (state[_LENGTHS_PREFIX + keys[0]] if keys else ())]
    for key in keys:
        values, start = state[_VALUES_PREFIX + key], 0
        for record, length in zip(records, state[_LENGTHS_PREFIX + key].tolist(), strict=True):
            if length != _ABSENT:
                record[key] = values.item(start) if length == _SCALAR else values[start : start + length]
                start += 1 if length == _SCALAR else length
    return records
