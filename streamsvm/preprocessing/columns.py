"""The mapping between features and the core's numeric columns.

A number uses its feature's own column. Each category gets a separate column, and so does each *component* of
a value: a word of a text, a calendar term of a date, or an entry of a vector. This module also decodes rows
back to feature values, and finds the date features among encoded rows.
"""

import copy
import datetime
import itertools
import math
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, Self, cast

import numpy as np
import scipy

from streamsvm.core import ColumnNames, Floats, Ints, SparseRows
from streamsvm.preprocessing.dates import (
    CYCLE_LENGTH_YEARS,
    Timestamp,
    datetime_to_years,
    decode_datetime,
    decode_time_of_day,
    encode_cycles,
)
from streamsvm.preprocessing.feature_types import compute_word_weight
from streamsvm.preprocessing.scalars import sort_values
from streamsvm.preprocessing.text import MIN_TEXT_WORDS

# The component types. A component's key is its type and its name: a word, a calendar term, or a vector index.
WORD, CYCLE, ENTRY = "word", "cycle", "entry"
ComponentKey = tuple[str, Any]
MISSING_KEY: ComponentKey = ("missing", 0)  # The component that is 1 where its feature's value is missing.

# The fraction of consecutive samples between which a date must not decrease, for it to be a time index.
_MIN_NONDECREASING_FRACTION = 0.9


class ColumnTable:
    """The assignment of columns to features, categories and components. It implements `ColumnNames`.

    Parameters
    ----------
    keys : shape (n_columns,)
        The initial `column_keys`, in column order.
    feature_column : shape (n_columns,)
        The initial `feature_column`.
    vector_lengths
        The initial `vector_lengths`.

    Attributes
    ----------
    column_keys
        For each allocated column: its feature name, category or `ComponentKey`.
    feature_column : shape (n_columns,)
        For a category or a component, the column of its feature. Otherwise -1.
    parent_column : shape (n_columns,)
        For a category, the column of its feature. For a word or a calendar term, its own column. Otherwise
        -1.
    columns_by_name
        The column of each feature name.
    columns_by_key
        The column of each pair of a feature's column and a category or `ComponentKey`. The key None
        represents all unseen categories in a query.
    free_columns
        The unallocated columns. The last one is allocated next.
    vector_lengths
        The length of each vector feature, by its column. The samples do not show it, because zeros are not
        stored. An entry is binding only while a held sample has a nonzero vector in that feature.
    """

    def __init__(
        self,
        keys: Sequence[Any] = (),
        feature_column: Sequence[int] | Ints = (),
        vector_lengths: Mapping[int, int] | None = None,
    ) -> None:
        self.column_keys: dict[int, Any] = dict(enumerate(keys))
        self.feature_column = np.array(feature_column, dtype=np.int64)
        self.parent_column = np.full(len(keys), -1)
        self.columns_by_name: dict[Hashable, int] = {}
        self.columns_by_key: dict[tuple[int, str | ComponentKey | None], int] = {}
        self.free_columns: list[int] = []
        self.vector_lengths = dict(vector_lengths or {})
        self._name_digests = np.zeros(0, dtype=np.int64)  # Computed lazily, because few models need them.
        for column, (key, feature) in enumerate(zip(keys, self.feature_column.tolist(), strict=True)):
            self._register_column(column, key, feature)

    def copy(self) -> Self:
        """Return a table with the same columns, which later changes to this one do not affect."""
        table = copy.copy(self)
        table.__dict__ = {name: container.copy() for name, container in vars(self).items()}
        return table

    def _register_column(self, column: int, key: Any, feature: int) -> None:
        """Add `column` to the lookup dicts, and set its parent column."""
        if feature < 0:
            self.columns_by_name[key] = column
            return
        self.columns_by_key[feature, key] = column
        if type(key) is not tuple:
            self.parent_column[column] = feature
        elif key[0] != ENTRY:
            # As its own parent, the column has the fixed scale of a category, but is never excluded as an id.
            self.parent_column[column] = column

    def allocate_column(self, key: Any, feature: int = -1) -> int:
        """Assign a free column to `key`, and return it.

        Parameters
        ----------
        key
            A feature name, a category or a `ComponentKey`.
        feature
            The column of the feature that the category or component belongs to, or -1 for a feature name.
        """
        column = self.free_columns.pop()
        self.column_keys[column] = key
        self.feature_column[column] = feature
        self._register_column(column, key, feature)
        return column

    def release_column(self, column: int) -> None:
        """Remove the key of `column`, and add the column to the free list."""
        key = self.column_keys.pop(column)
        feature = int(self.feature_column[column])
        if feature < 0:
            del self.columns_by_name[key]
            self.vector_lengths.pop(column, None)
        else:
            del self.columns_by_key[feature, key]
        self.feature_column[column] = -1
        self.parent_column[column] = -1
        self._name_digests[column : column + 1] = 0
        self.free_columns.append(column)

    def resize(self, size: int) -> None:
        """Grow the table to `size` columns. The new ones are allocated after those that are already free."""
        padding = np.full(size - len(self.parent_column), -1)
        self.free_columns = [*range(size - 1, len(self.parent_column) - 1, -1), *self.free_columns]
        self.feature_column = np.concatenate((self.feature_column, padding))
        self.parent_column = np.concatenate((self.parent_column, padding))

    def get_feature_columns(self, columns: Ints) -> Ints:
        """Return the column of the feature that each of `columns` belongs to."""
        features = self.feature_column[columns]
        return np.where(features < 0, columns, features)

    def union_with_feature_columns(self, column_arrays: Iterable[Ints]) -> Ints:
        """Return the sorted union of `column_arrays` and of the columns of their features."""
        columns = np.concatenate(list(column_arrays))
        return np.union1d(columns, self.get_feature_columns(columns))

    def get_column_name(self, column: int) -> Any:
        """Return the feature name of `column`, or `(feature name, key)` for a category or a component."""
        feature = int(self.feature_column[column])
        return (
            self.column_keys[column] if feature < 0 else (self.column_keys[feature], self.column_keys[column])
        )

    def get_name_digests(self, columns: Any) -> Ints:
        """Return a hash of each column's name, indexed by column. It is computed for `columns` at least."""
        if len(self._name_digests) < len(self.parent_column):
            self._name_digests = np.pad(
                self._name_digests, (0, len(self.parent_column) - len(self._name_digests))
            )
        for column in columns:
            if not self._name_digests[column]:
                self._name_digests[column] = 1 + zlib.crc32(ascii(self.get_column_name(column)).encode())
        return self._name_digests

    def sort_columns(self, columns: Ints) -> Ints:
        """Sort `columns` by name. Components come last, by feature, so vector entries stay in order."""
        is_component = np.array(
            [self.get_component_key(column) is not None for column in columns.tolist()], dtype=bool
        )
        columns_by_name = {self.get_column_name(column): column for column in columns[~is_component].tolist()}
        named_columns = np.array(
            [columns_by_name[name] for name in sort_values(columns_by_name)], dtype=np.int64
        )
        if not is_component.any():
            return named_columns
        components = self.sort_columns_by_feature(self.union_with_feature_columns([columns[is_component]]))
        return np.concatenate((named_columns, components[self.feature_column[components] >= 0]))

    def get_component_key(self, column: int) -> ComponentKey | None:
        """Return the key of `column` if it is a component, and otherwise None."""
        key = self.column_keys[column]
        return key if type(key) is tuple and self.feature_column[column] >= 0 else None

    def find_indicator_columns(self) -> list[int]:
        """Return the columns that have the key `MISSING_KEY`."""
        columns = (
            self.columns_by_key.get((feature, MISSING_KEY)) for feature in self.columns_by_name.values()
        )
        return [column for column in columns if column is not None]

    def compute_min_vector_length(self, feature: int, columns: Ints) -> int:
        """Return the length that a vector of `feature` needs for its entries among `columns`, or else 0."""
        keys = map(self.get_component_key, columns[self.feature_column[columns] == feature].tolist())
        return max((key[1] + 1 for key in keys if key is not None and key[0] == ENTRY), default=0)

    def sort_columns_by_feature(self, columns: Ints) -> Ints:
        """Sort `columns`: the features by name, then their categories and components, by feature and key.

        The result is independent of the order in which the columns were allocated.
        """
        is_feature = self.feature_column[columns] < 0
        features = self.sort_columns(columns[is_feature])
        rank = dict(zip(features.tolist(), itertools.count()))
        feature_column = self.feature_column.tolist()
        keys = self.column_keys
        child_columns = sorted(
            columns[~is_feature].tolist(),
            key=lambda column: (rank[feature_column[column]], type(keys[column]) is tuple, keys[column]),
        )
        return np.concatenate((features, np.array(child_columns, dtype=np.int64)))


class ValueComponents(NamedTuple):
    """The numeric encoding of a date, a text or a vector: a value for each component key."""

    feature_value: float  # The value of the feature's own column: a date's years since 2000, and otherwise 0.
    keys: Sequence[ComponentKey]
    values: list[float]


@lru_cache(maxsize=16)
def _make_entry_keys(length: int) -> tuple[ComponentKey, ...]:
    return tuple((ENTRY, index) for index in range(length))


def split_into_components(value: Timestamp | set[str] | list[float]) -> ValueComponents:
    """Encode a timestamp, a set of words or a vector as components."""
    if isinstance(value, list):
        return ValueComponents(0.0, _make_entry_keys(len(value)), value)
    if isinstance(value, set):
        return ValueComponents(
            0.0, [(WORD, word) for word in sorted(value)], [compute_word_weight(value)] * len(value)
        )
    cycles = encode_cycles(value)
    years = datetime_to_years(value) if isinstance(value, datetime.datetime) else 0.0
    return ValueComponents(years, [(CYCLE, name) for name in cycles], list(cycles.values()))


def decode_rows(table: ColumnTable, rows: SparseRows) -> list[dict[Any, Any]]:
    """Decode `rows` to dicts of features.

    Zeros are omitted except in a vector, a missing value becomes None, and a text becomes its sorted words.
    """
    feature_column = table.feature_column.tolist()
    keys = table.column_keys
    columns = rows.indices.tolist()
    values = rows.data.tolist()

    @cache
    def get_vector_length(feature: int) -> int:
        allocated_length = table.compute_min_vector_length(feature, np.arange(len(feature_column)))
        return table.vector_lengths.get(feature, allocated_length)

    samples = []
    for start, stop in itertools.pairwise(rows.indptr.tolist()):
        sample = {}
        components: defaultdict[Any, dict[ComponentKey, float]] = defaultdict(dict)
        for column, value in zip(columns[start:stop], values[start:stop], strict=True):
            key = keys[column]
            if feature_column[column] < 0:
                sample[key] = None if math.isnan(value) else value
            elif type(key) is not tuple:
                sample[keys[feature_column[column]]] = key
            elif key != MISSING_KEY:
                components[keys[feature_column[column]]][key] = value
        for name, feature_components in components.items():
            sample[name] = joined = _join_components(sample.get(name, 0.0), feature_components)
            if isinstance(joined, list):
                joined += [0.0] * (get_vector_length(table.columns_by_name[name]) - len(joined))
        samples.append(sample)
    return samples


def _join_components(feature_value: Any, components: dict[ComponentKey, float]) -> Any:
    """Return a value whose encoding is `feature_value` and `components`."""
    component_type, _ = next(iter(components))
    values_by_name = {name: value for (_, name), value in components.items()}
    if component_type == ENTRY:
        return [values_by_name.get(index, 0.0) for index in range(max(values_by_name) + 1)]
    if component_type == WORD:
        words = sorted(values_by_name)
        # Repeat the last word if needed, because a shorter string would be parsed as a category.
        return " ".join(words + words[-1:] * (MIN_TEXT_WORDS - len(words)))
    if "year cosine" in values_by_name:
        return decode_datetime(feature_value, values_by_name)
    return decode_time_of_day(values_by_name)


class DateFeature(NamedTuple):
    """A date feature of a set of samples, with the columns of its calendar cycles."""

    column: int  # The feature's own column, which contains the years since 2000.
    years: Floats  # The values of that column in order of arrival, without missing values.
    cycles: dict[int, str]  # The cycle of each calendar column: "day", "week" or "year".

    def find_uncovered_columns(self, n_periods: float) -> list[int]:
        """Return the columns of the cycles of which the samples span fewer than `n_periods` periods.

        Within one period, a cycle only distinguishes old samples from new ones.
        """
        span = np.ptp(self.years)
        return [
            column for column, cycle in self.cycles.items() if span < n_periods * CYCLE_LENGTH_YEARS[cycle]
        ]

    @property
    def is_time_index(self) -> bool:
        """Whether the date increases with the order of arrival, unlike a date of birth, for example."""
        return bool(
            np.count_nonzero(np.diff(self.years) >= 0) >= _MIN_NONDECREASING_FRACTION * (len(self.years) - 1)
        )


def find_cycle_columns(rows: scipy.sparse.csr_array, names: ColumnNames) -> Ints:
    """Return the columns of calendar terms that occur in `rows`."""
    keys = cast(ColumnTable, names).column_keys
    is_used = np.zeros(len(names.parent_column), dtype=bool)
    is_used[rows.indices] = True
    components = np.flatnonzero(is_used & (names.parent_column == np.arange(len(is_used)))).tolist()
    return np.array([column for column in components if keys[column][0] == CYCLE], dtype=np.int64)


def find_date_features(rows: scipy.sparse.csr_array, names: ColumnNames) -> list[DateFeature]:
    """Return the date features of `rows`. A time of day without a date is not one.

    Parameters
    ----------
    rows : shape (n_rows, n_columns)
        The samples in order of arrival, with NaN for missing values.
    names
        The `ColumnTable` of those rows.
    """
    table = cast(ColumnTable, names)
    cycles: dict[int, dict[int, str]] = {}
    for column in find_cycle_columns(rows, names).tolist():
        _, name = table.column_keys[column]
        cycles.setdefault(int(table.feature_column[column]), {})[column] = name.split()[0]
    features = [
        DateFeature(feature, rows.data[(rows.indices == feature) & ~np.isnan(rows.data)], feature_cycles)
        for feature, feature_cycles in cycles.items()
    ]
    return [feature for feature in features if len(feature.years)]
