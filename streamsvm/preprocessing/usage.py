"""Reports of how a model uses each feature of its samples, and warnings about excluded features."""

import functools
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import numpy as np

from streamsvm.core import Engine, Ints, SparseRows
from streamsvm.preprocessing.columns import CYCLE, ENTRY, WORD, ColumnTable
from streamsvm.preprocessing.feature_warnings import warn_about_feature

EXCLUDED = "left out"
_COMPONENT_FEATURE_TYPES = {WORD: "text", CYCLE: "date", ENTRY: "vector"}
# With fewer samples, a date may be unused only because the stream does not yet span a few days.
_MIN_SAMPLES_FOR_DATE_WARNING = 1000
# A feature that occurs in all of this many newest samples is expected in every row.
_EXPECTED_NAMES_SAMPLE_SIZE = 20
# A number with more distinct values in those samples is a measurement, and not a flag or a word count.
_MAX_DISTINCT_COUNTS = 5
# The number of newest samples that are searched for numeric values of a feature.
_NUMBER_SEARCH_SAMPLE_SIZE = 2000
# The number of newest samples from which the frequency of each feature is estimated.
_FREQUENCY_SAMPLE_SIZE = 2000


class EngineGroup(Protocol):
    """The engines that share one column table. A model's backend implements this protocol."""

    @property
    def engines(self) -> Collection[Engine]:
        """All the engines."""

    @property
    def full_window_engine(self) -> Engine:
        """The engine that holds every sample."""

    def list_partition_columns(self) -> Ints:
        """Return the columns that the splits and kernels of any active partition trees use."""


class FeatureUsage(NamedTuple):
    """The feature types of one feature's values in the window, divided by whether the model uses them."""

    used_types: set[str]
    unused_types: set[str]


def compute_feature_usage(
    table: ColumnTable, backend: EngineGroup, skips_unevaluated: bool = False
) -> dict[Any, FeatureUsage]:
    """Return the usage of each feature, sorted by name.

    A column is used if a partition tree uses it, or if its scale is nonzero in an engine that solves. With
    `skips_unevaluated`, an unused column counts only if such an engine has a sample with it.
    """
    stored_columns = backend.full_window_engine.solution.get_stored_columns()
    is_used = np.zeros(len(table.parent_column), dtype=bool)
    is_used[backend.list_partition_columns()] = True
    is_evaluated = is_used.copy()
    for engine in backend.engines:
        if not engine.settings.is_storage_only:
            engine_columns = engine.solution.get_stored_columns()
            is_used[engine_columns] |= engine.solution.scaling.scale[engine_columns] != 0
            is_evaluated[engine_columns] = True
    if skips_unevaluated:
        stored_columns = stored_columns[is_evaluated[stored_columns]]
    stored_columns = stored_columns[~np.isin(stored_columns, table.find_indicator_columns())]
    columns = np.setdiff1d(stored_columns, _find_missing_only_columns(table, backend, stored_columns))
    by_feature: defaultdict[int, FeatureUsage] = defaultdict(lambda: FeatureUsage(set(), set()))
    for column, feature in zip(columns.tolist(), table.get_feature_columns(columns).tolist(), strict=True):
        component_key = table.get_component_key(column)
        feature_type = (
            "number"
            if column == feature
            else "category"
            if component_key is None
            else _COMPONENT_FEATURE_TYPES[component_key[0]]
        )
        (by_feature[feature].used_types if is_used[column] else by_feature[feature].unused_types).add(
            feature_type
        )
    sorted_features = table.sort_columns(np.array(list(by_feature), dtype=np.int64)).tolist()
    return {
        table.column_keys[feature]: _remove_implied_types(by_feature[feature]) for feature in sorted_features
    }


def _find_missing_only_columns(table: ColumnTable, backend: EngineGroup, stored_columns: Ints) -> Ints:
    """Return the columns of non-numeric features that contain only NaN, which marks a missing value."""
    candidates = np.intersect1d(stored_columns, table.feature_column[stored_columns])
    if not len(candidates):
        return candidates
    solution = backend.full_window_engine.solution
    rows = solution.get_held_rows(solution.get_held_arrivals()[-_NUMBER_SEARCH_SAMPLE_SIZE:].tolist())
    return np.setdiff1d(candidates, rows.indices[~np.isnan(rows.data)])


def _remove_implied_types(usage: FeatureUsage) -> FeatureUsage:
    """Remove the feature types that another type implies.

    A date also has a numeric column, and a short value of a text feature parses as a number or a category.
    """
    all_types = usage.used_types | usage.unused_types
    implied = {"number", "category"} if "text" in all_types else {"number"} if "date" in all_types else set()
    return FeatureUsage(usage.used_types - implied, usage.unused_types - usage.used_types - implied)


def describe_features(table: ColumnTable, backend: EngineGroup) -> dict[Any, str]:
    """Return the value of a model's `columns`: the used types of each feature, or `EXCLUDED`."""
    return {
        name: " and ".join(sorted(usage.used_types)) or EXCLUDED
        for name, usage in compute_feature_usage(table, backend).items()
    }


def warn_unused_features(table: ColumnTable, backend: EngineGroup) -> None:
    """Emit a `FeatureWarning` for each feature that is excluded entirely or in part."""
    for name, usage in compute_feature_usage(table, backend, skips_unevaluated=True).items():
        if "date" in usage.unused_types:
            if backend.full_window_engine.solution.n_held >= _MIN_SAMPLES_FOR_DATE_WARNING:
                warn_about_feature(
                    name, "is left out for now, because its calendar cycles are uninformative in this window"
                )
        elif not usage.used_types:
            warn_about_feature(
                name, "is left out while most of its values occur only once", "text", "if it has words"
            )
        elif "number" in usage.unused_types:
            warn_about_feature(
                name, "has mostly categories, so its numbers are left out", "category", "to use them"
            )


def find_sparse_names(table: ColumnTable, backend: EngineGroup) -> set[Any]:
    """Return the features that most samples omit, if the samples are sparse, as word counts are.

    The samples are sparse if the average one has fewer than half of their features.
    """
    solution = backend.full_window_engine.solution
    rows = solution.get_held_rows(solution.get_held_arrivals()[-_FREQUENCY_SAMPLE_SIZE:].tolist())
    counts = _count_rows_by_feature(table, rows)
    if not _are_sparse(counts, rows.n_rows):
        return set()
    return {name for name, column in table.columns_by_name.items() if 2 * counts[column] <= rows.n_rows}


def _count_rows_by_feature(table: ColumnTable, rows: SparseRows) -> Ints:
    """Return the number of `rows` that have each feature, by the feature's column."""
    n_columns = len(table.feature_column)
    row_indices = np.repeat(np.arange(rows.n_rows), np.diff(rows.indptr))
    row_feature_pairs = np.unique(
        row_indices * n_columns + table.get_feature_columns(rows.indices.astype(np.int64))
    )
    return np.bincount(row_feature_pairs % n_columns, minlength=n_columns)


def _are_sparse(counts: Ints, n_rows: int) -> bool:
    """Return whether the average of `n_rows` rows has under half of the features with these row `counts`."""
    return bool(2 * counts.sum() < n_rows * np.count_nonzero(counts))


def find_expected_names(table: ColumnTable, backend: EngineGroup, row_names: Collection[Any]) -> list[Any]:
    """Return the feature names that a row should have had, given that all of its `row_names` are unknown.

    The result is empty for a sparse stream, such as word counts, in which such a row is normal.
    """
    solution = backend.full_window_engine.solution
    if all(type(name) is int for name in table.columns_by_name) and all(
        isinstance(name, str) for name in row_names
    ):
        features = np.unique(table.get_feature_columns(solution.get_stored_columns()))
    elif solution.n_held >= _EXPECTED_NAMES_SAMPLE_SIZE:
        rows = solution.get_held_rows(solution.get_held_arrivals()[-_EXPECTED_NAMES_SAMPLE_SIZE:].tolist())
        by_row = np.split(table.get_feature_columns(rows.indices.astype(np.int64)), rows.indptr[1:-1])
        features = functools.reduce(np.intersect1d, by_row)
        if not (len(features) and _is_table(table, rows, features)):
            return []
    else:
        return []
    return [table.column_keys[feature] for feature in table.sort_columns(features).tolist()]


def _is_table(table: ColumnTable, rows: SparseRows, common_features: Ints) -> bool:
    """Return whether `rows` are dense, and one of their `common_features` is not like a word count."""
    if _are_sparse(_count_rows_by_feature(table, rows), rows.n_rows):
        return False
    has_derived_columns = np.isin(table.feature_column[rows.indices], common_features).any()
    return bool(has_derived_columns) or any(
        len(np.unique(rows.data[rows.indices == feature])) > _MAX_DISTINCT_COUNTS
        for feature in common_features
    )
