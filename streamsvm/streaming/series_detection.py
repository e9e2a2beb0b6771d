"""The rule that decides whether the rows of a table are the steps of time series.

They are if a time, together with at most three category columns, identifies each row, and the target is
autocorrelated within those groups. Rows without a time are a series if they have no feature or show a season.
"""

import itertools
import math
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import Floats, Ints
from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS, quote_value
from streamsvm.io.read.rows import Row
from streamsvm.models.forecaster.seasons import compute_centered_ranks, find_seasons
from streamsvm.streaming.time_order import (
    TIME_ROLE,
    TimeColumns,
    collect_dense_columns,
    list_time_columns,
    rank_times,
    read_time_part,
)

_MAX_KEY_COLUMNS = 3
_MAX_KEY_CANDIDATES = 12  # Their subsets of up to three number 298.
_MIN_MEAN_SERIES_LENGTH = 3
# The fractions of rows that may repeat a key and a time, as corrections do. The first is tried first.
_REPEAT_FRACTION_LIMITS = (0.01, 0.1)
_MIN_ORDERED_FRACTION = 0.9
_MIN_REGULAR_STEP_FRACTION = 0.6  # Low enough for working days, which skip each weekend.
_STEP_TOLERANCE = 0.25  # Relative to the median step.
_MIN_TIME_COVERAGE = 0.5
# Key columns are first tested on a range of consecutive times with at least this many rows and times.
_SCREENING_ROW_COUNT = 10_000
_SCREENING_TIME_COUNT = 10

_MIN_TARGET_COUNT = 20
_MAX_SEASON_SEARCH_LENGTH = 5000
_MIN_AUTOCORRELATION = 0.5
_MIN_KEYED_AUTOCORRELATION = 0.1  # A regular grid of keys and times is strong evidence by itself.
_MIN_Z_SCORE = 3.0
_MAX_MONOTONICITY = 0.9  # From this |increases - decreases| / changes on, targets count as sorted.


class SeriesLayout(NamedTuple):
    """The result of the rule for one table.

    Attributes
    ----------
    is_series
        Whether the rows are the steps of one or more series.
    reason
        The evidence, in words. It is empty if the table has no sign of a time.
    key_features
        The features that identify a series.
    time_names
        The columns to sort the rows by. It is empty if they are in time order, or have no time.
    n_repeated
        The number of rows that have the key and the time of an earlier row.
    time_feature
        For several series, the numeric feature that alone holds the time, if any. A model finds only dates.
    """

    is_series: bool
    reason: str = ""
    key_features: tuple[Any, ...] = ()
    time_names: tuple[Any, ...] = ()
    n_repeated: int = 0
    time_feature: Any = None


class _Grid(NamedTuple):
    """How well a time and a set of key columns arrange rows as series."""

    n_series: int
    repeat_fraction: float
    is_regular: bool  # Whether most steps within a series have the same length.
    coverage: float  # The fraction of the series' time span that those steps cover.


class _Table:
    """The times, the category codes and the targets of `rows`, as arrays."""

    def __init__(self, rows: Iterable[Row], time_names: Iterable[Any], key_names: Iterable[Any]) -> None:
        times = {name: array("d") for name in time_names}
        codes = {name: array("q") for name in key_names}
        vocabularies: dict[Any, dict[Any, int]] = {name: {} for name in codes}
        targets = array("d")
        for row in rows:
            x, y, *_ = row
            targets.append(y if isinstance(y, int | float) and abs(y) < 1e308 else math.nan)
            for name, values in times.items():
                values.append(read_time_part(row, name))
            for name, vocabulary in vocabularies.items():
                value = x.get(name)
                value = value if isinstance(value, Hashable) else None
                codes[name].append(vocabulary.setdefault(value, len(vocabulary)))
        self.time_parts = {name: np.asarray(values) for name, values in times.items()}
        self.codes = {name: np.asarray(values) for name, values in codes.items()}
        self.targets = np.asarray(targets)

    def compute_times(self, time_columns: TimeColumns) -> Floats:
        """Return each row's time: its value if one column holds it, and otherwise its rank."""
        parts = [self.time_parts[name] for name in time_columns.names]
        ranks = rank_times(parts)
        if np.isnan(parts[0]).all() or ranks.max() != rank_times(parts[:1]).max():
            return ranks.astype(float)
        times_by_rank = np.full(ranks.max() + 1, np.nanmin(parts[0]))
        np.fmax.at(times_by_rank, ranks, parts[0])
        return times_by_rank[ranks]

    def compute_groups(self, key_names: Sequence[Any], selection: Any = slice(None)) -> Ints:
        """Return a code for the combination of `key_names` in each of the rows in `selection`."""
        groups = np.zeros(len(self.targets[selection]), dtype=np.int64)
        for name in key_names:
            codes = self.codes[name][selection]
            groups = np.unique(groups * (codes.max() + 1) + codes, return_inverse=True)[1]
        return groups


def find_series(
    head_rows: Sequence[Row],
    read_rows: Callable[[], Iterable[Row]],
    *,
    key_features: Sequence[Any] | None = None,
    tests_target: bool = True,
    time_column: str | None = None,
) -> SeriesLayout:
    """Apply the rule to a table.

    Parameters
    ----------
    head_rows
        The first rows, which determine the columns that may be times or keys.
    read_rows
        Returns all rows. It is called at most once, and only if `head_rows` have a time.
    key_features
        The features that identify a series, if they are known. The rows are then series in any case.
    tests_target
        Whether the target must be autocorrelated.
    time_column
        The name of the column that provides the time `t`, for the reason.

    Examples
    --------
    >>> from datetime import date
    >>> rows = [
    ...     ({"shop": shop, "day": date(2024, 1, day)}, 100.0 * shop + day % 7, {}, 0)
    ...     for shop in (1, 2)
    ...     for day in range(1, 31)
    ... ]
    >>> find_series(rows, lambda: rows).reason
    "'day' and 'shop' identify each row of 2 series, and the target is autocorrelated"
    """
    candidates = list_time_columns(head_rows)
    if not candidates:
        return _find_untimed_series(head_rows, key_features, tests_target)
    if not candidates[0].is_explicit and key_features is None and tests_target:
        # Many tables have a column such as "year", so all rows are read only to confirm a series.
        layout = _find_timed_series(head_rows, head_rows, candidates, None, True, None)
        if not layout.is_series:
            return layout
    return _find_timed_series(head_rows, read_rows(), candidates, key_features, tests_target, time_column)


def _find_timed_series(
    head_rows: Sequence[Row],
    rows: Iterable[Row],
    candidates: Sequence[TimeColumns],
    key_features: Sequence[Any] | None,
    tests_target: bool,
    time_column: str | None,
) -> SeriesLayout:
    """Apply the rule to `rows` with each of the `candidates` for their time, until one succeeds."""
    time_names = dict.fromkeys(name for candidate in candidates for name in candidate.names)
    key_names = list_key_candidates(head_rows) if key_features is None else key_features
    table = _Table(rows, time_names, key_names)
    if key_features is not None:  # A date such as a store's opening does not distinguish its rows.
        groups = table.compute_groups(key_features)
        candidates = sorted(
            candidates,
            key=lambda columns: _measure_grid(table.compute_times(columns), groups).repeat_fraction,
        )
    rejection = None
    for time_columns in candidates:
        times = table.compute_times(time_columns)
        keys = _find_key_columns(table, times, time_columns) if key_features is None else tuple(key_features)
        if keys is None:
            continue
        groups = table.compute_groups(keys)
        names = [time_column or "t" if name is TIME_ROLE else name for name in (*time_columns.names, *keys)]
        grid = _measure_grid(times, groups)
        reason = _describe_identity(names, grid.n_series)
        if key_features is not None:
            # A name alone is too little evidence to reorder one series, or to merge rows.
            is_time = time_columns.is_explicit or (
                keys and grid.repeat_fraction <= _REPEAT_FRACTION_LIMITS[1]
            )
            if not is_time:
                continue
            reason = ""
        elif keys and not time_columns.is_explicit and tests_target:
            reason = f"{_describe_identity(names)}, but no column holds dates; see --time and --by"
            return SeriesLayout(False, reason)
        elif tests_target and not _is_autocorrelated(table.targets, times, groups):
            rejection = rejection or SeriesLayout(False, f"{reason}, but the target is not autocorrelated")
            continue
        elif tests_target:
            reason += ", and the target is autocorrelated"
        sort_names = time_columns.names if (np.diff(times) < 0).any() and not time_columns.is_cyclic else ()
        has_numeric_time = len(time_columns.names) == 1 and not (
            time_columns.is_explicit or time_columns.is_cyclic
        )
        time_feature: Any = time_columns.names[0] if keys and has_numeric_time else None
        if not isinstance(head_rows[0][0].get(time_feature), int | float):
            time_feature = None
        return SeriesLayout(
            True, reason, keys, sort_names, round(grid.repeat_fraction * len(times)), time_feature
        )
    if not candidates[0].is_explicit:
        return _find_untimed_series(head_rows, key_features, tests_target)
    return rejection or SeriesLayout(
        False, f"no time column identifies each row, with up to {_MAX_KEY_COLUMNS} category columns"
    )


def find_series_in_memory(rows: Sequence[Row]) -> SeriesLayout:
    """Apply the rule to a list of `rows` whose targets are numbers."""
    return find_series(rows[:MAX_HEAD_ROWS], lambda: rows)


def _find_untimed_series(
    rows: Sequence[Row], key_features: Sequence[Any] | None, tests_target: bool
) -> SeriesLayout:
    """Apply the rule to `rows` that have no time, so that their order is that of the steps."""
    if key_features is not None or not tests_target:
        return SeriesLayout(key_features is not None, key_features=tuple(key_features or ()))
    if not any(x for x, *_ in rows):
        return SeriesLayout(True, "the rows have no feature")
    targets = _Table(rows, (), ()).targets
    targets = targets[np.isfinite(targets)]
    signs = np.sign(np.diff(targets))
    if len(targets) >= _MIN_TARGET_COUNT and abs(signs.sum()) < _MAX_MONOTONICITY * np.abs(signs).sum():
        ranks, groups = compute_centered_ranks(targets), np.zeros(len(targets), dtype=np.int64)
        if any(_has_correlation(ranks, groups, lag, _MIN_AUTOCORRELATION) for lag in find_seasons(ranks)):
            return SeriesLayout(True, "the target has a season")
    return SeriesLayout(False)


def _describe_identity(names: Sequence[Any], n_series: int = 1) -> str:
    *first_names, last_name = map(quote_value, names)
    subject = (
        f"{', '.join(first_names)} and {last_name} identify" if first_names else f"{last_name} identifies"
    )
    return f"{subject} each row" + (f" of {n_series:,} series" if n_series > 1 else "")


def list_key_candidates(rows: Sequence[Row]) -> list[Any]:
    """Return the features of `rows` that hold words, and then those that hold integers, except for times."""
    time_names = {name for candidate in list_time_columns(rows) for name in candidate.names}
    columns = {
        name: values
        for name, values in collect_dense_columns(rows).items()
        if name not in time_names
        and all(type(value) is str or (type(value) in (int, float) and not value % 1) for value in values)
    }
    return sorted(columns, key=lambda name: type(first := columns[name][0]) is not str or first.isdigit())


def _find_key_columns(table: _Table, times: Floats, time_columns: TimeColumns) -> tuple[Any, ...] | None:
    """Return the fewest columns that identify each row together with `times`, or None if none do.

    Any table has columns that make its rows distinct, so the series must also have regular steps. Those that
    leave few gaps are preferred, because hosts that report at different seconds have distinct times too.
    """
    max_series_count = len(times) / _MIN_MEAN_SERIES_LENGTH
    names = [name for name, codes in table.codes.items() if 1 <= codes.max() < max_series_count]
    window = _select_screening_rows(times)
    subsets = [
        [
            (keys, _measure_grid(times[window], table.compute_groups(keys, window)))
            for keys in itertools.combinations(names[:_MAX_KEY_CANDIDATES], size)
        ]
        if size
        else [((), _measure_grid(times, table.compute_groups(())))]
        for size in range(_MAX_KEY_COLUMNS + 1)
    ]
    steps = np.diff(times)
    is_ordered = max(int((steps >= 0).sum()), int((steps <= 0).sum())) >= _MIN_ORDERED_FRACTION * len(steps)
    for max_repeat_fraction in _REPEAT_FRACTION_LIMITS:
        for min_coverage in (_MIN_TIME_COVERAGE, 0.0):
            for keys, grid in itertools.chain.from_iterable(
                sorted(grids, key=lambda item: (-round(item[1].coverage, 2), item[1].repeat_fraction))
                for grids in subsets
            ):
                if keys:
                    is_plausible = grid.is_regular
                else:  # Unordered, irregular times are an attribute, such as a date of birth or a duration.
                    is_plausible = is_ordered or (grid.is_regular and time_columns.is_explicit)
                if (
                    is_plausible
                    and grid.coverage >= min_coverage
                    and grid.repeat_fraction <= max_repeat_fraction
                ):
                    grid = _measure_grid(times, table.compute_groups(keys))
                    if grid.repeat_fraction <= max_repeat_fraction and grid.n_series <= max(
                        max_series_count, 1
                    ):
                        return keys
    return None


def _select_screening_rows(times: Floats) -> Any:
    """Return a mask of the rows in a range of times around the median, to bound the search's cost."""
    distinct, counts = np.unique(times, return_counts=True)
    ends = np.cumsum(counts)
    start = max(len(times) - _SCREENING_ROW_COUNT, 0) // 2
    first, last = np.searchsorted(ends, [start, start + _SCREENING_ROW_COUNT])
    last = min(max(last, first + _SCREENING_TIME_COUNT), len(distinct) - 1)
    first = max(min(first, last - _SCREENING_TIME_COUNT), 0)
    return (distinct[first] <= times) & (times <= distinct[last])


def _measure_grid(times: Floats, groups: Ints) -> _Grid:
    """Measure the steps between the consecutive `times` of each of the `groups`."""
    order = np.lexsort((times, groups))
    steps = np.diff(times[order])[np.diff(groups[order]) == 0]
    n_series, repeat_fraction = len(times) - len(steps), float((steps == 0).sum() / len(times))
    steps = steps[steps > 0]
    if not len(steps):
        return _Grid(n_series, repeat_fraction, False, 0.0)
    median_step = np.median(steps)
    is_typical = np.abs(steps - median_step) <= _STEP_TOLERANCE * median_step
    is_regular = bool(is_typical.mean() >= _MIN_REGULAR_STEP_FRACTION and len(steps) >= n_series)
    return _Grid(n_series, repeat_fraction, is_regular, is_regular * steps[is_typical].sum() / steps.sum())


def _is_autocorrelated(targets: Floats, times: Floats, groups: Ints) -> bool:
    """Return whether a target's rank correlates with that of the previous step or season of its group."""
    order = np.lexsort((times, groups))
    order = order[np.isfinite(targets[order])]
    if len(order) < _MIN_TARGET_COUNT:
        return False
    ranks, groups = compute_centered_ranks(targets[order]), groups[order]
    longest_series = ranks[groups == np.bincount(groups).argmax()][:_MAX_SEASON_SEARCH_LENGTH]
    threshold = _MIN_KEYED_AUTOCORRELATION if groups.any() else _MIN_AUTOCORRELATION
    return _has_correlation(ranks, groups, 1, threshold) or any(
        _has_correlation(ranks, groups, season, threshold) for season in find_seasons(longest_series)
    )


def _has_correlation(ranks: Floats, groups: Ints, lag: int, threshold: float) -> bool:
    """Return whether the autocorrelation at `lag` within `groups` is significant and above `threshold`."""
    product_sum = (ranks[lag:] * ranks[:-lag])[groups[lag:] == groups[:-lag]].sum()
    return bool(product_sum > max(threshold, _MIN_Z_SCORE / math.sqrt(len(ranks))) * (ranks @ ranks))
