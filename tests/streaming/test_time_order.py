"""The sorting of rows by time, their time steps, and the check that they follow a forecaster's samples."""

from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from streamsvm import AutoForecaster
from streamsvm.streaming.future_rows import FutureRowValidator
from streamsvm.streaming.time_order import StepTracker, sort_rows


@pytest.mark.parametrize(
    ("last_time", "row_time", "is_later"),
    [
        ("2024-11-03T01:30-04:00", "2024-11-03T01:00-05:00", True),  # Daylight saving time ends.
        ("2024-11-03T01:30-04:00", "2024-11-03T05:30Z", False),
        ("2024-11-03T05:30Z", "2024-11-03T01:00-05:00", True),
        ("2024-11-03T05:30Z", "2024-11-03T00:00-05:00", False),
    ],
)
def test_validator_compares_instants(last_time, row_time, is_later):
    forecaster = AutoForecaster()
    for step in range(-7, 1):
        forecaster.learn_one(step, {"time": datetime.fromisoformat(last_time) + timedelta(minutes=30 * step)})
    row = ({"time": datetime.fromisoformat(row_time)}, None, {}, 1)
    assert (FutureRowValidator(forecaster, None).find_violation(row) is None) == is_later


def test_sort_rows_is_stable_and_keeps_row_without_time_after_its_predecessor():
    rows = [({"day": day}, None, {}, line) for line, day in enumerate([3, 1, None, 2, 1])]
    assert [row[3] for row in sort_rows(rows, ["day"])] == [1, 2, 4, 3, 0]


@pytest.mark.parametrize(("time_index", "expected"), [("day", [0, 2, 4]), (None, [0, 3])])
def test_step_starts_at_new_time_or_repeated_key(time_index, expected):
    tracker = StepTracker(SimpleNamespace(time_index=time_index), ["key"])
    rows = [({"key": key, "day": day}, None, {}, 0) for key, day in zip("abcac", "11223", strict=True)]
    assert [index for index, row in enumerate(rows) if tracker.add_row(row)] == expected
