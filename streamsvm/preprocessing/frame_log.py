"""The columns of the data frames that a model has learned, by range of arrival numbers.

A sample stores no zeros, so it does not show all columns of its frame. The ranges let an erasure keep exactly
the columns of the frames that still have a held sample.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from streamsvm.core import Ints


class FrameRun(NamedTuple):
    """The held samples with `start` <= arrival number < `stop`, which are rows of frames with `columns`."""

    start: int
    stop: int
    columns: list[Any]


def trim_frame_runs(runs: Iterable[FrameRun], held_arrivals: Ints) -> list[FrameRun]:
    """Return the fewest runs that give the sorted `held_arrivals` the same columns as `runs` do.

    The result does not depend on any sample that is not held.
    """
    trimmed_runs: list[FrameRun] = []
    previous_stop_index = -1
    for start, stop, columns in runs:
        start_index, stop_index = held_arrivals.searchsorted([start, stop]).tolist()
        if start_index >= stop_index:
            continue
        start = held_arrivals.item(start_index)
        if start_index == previous_stop_index and columns == trimmed_runs[-1].columns:
            start = trimmed_runs.pop().start
        trimmed_runs.append(FrameRun(start, held_arrivals.item(stop_index - 1) + 1, columns))
        previous_stop_index = stop_index
    return trimmed_runs
