"""The description of a model's input features, and of the encoded columns that each of them fills."""

import datetime
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from streamsvm.core import Ints
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.batches import find_input_features
from streamsvm.preprocessing.columns import CYCLE, ENTRY, MISSING_KEY, WORD, decode_rows
from streamsvm.preprocessing.encoding_rules import UNIT_PREFIX

UNUSED_COLUMN = -1  # Replaces the index of a column that no member reads.
_MAX_OFFSET_SAMPLES = 2000  # The number of evenly spaced samples whose UTC offsets are compared.

FeatureType = Literal["number", "category", "date", "vector", "text", "mixed"]


class InputFeature(NamedTuple):
    """The encoding of one feature. Every column that a value does not fill is 0.

    Attributes
    ----------
    name
        The feature's name.
    feature_type
        A "category" may also have numbers. A "date" may be a time of day. A "mixed" feature has both vectors
        and other values.
    column
        The column that holds a number, a date's years since 2000, or NaN for a missing value.
    indicator_column
        The column that is 1 for a missing value.
    child_columns
        The column of each category, calendar term or vector index.
    unseen_column
        The column that is 1 for any other category.
    is_declared
        Whether `kinds` declares the type. A string is then never parsed as a number or a missing value.
    has_date
        Whether a "date" has a day, and not only a time of day.
    utc_offsets
        The distinct UTC offsets of a date in the held samples, in seconds. Calendar terms use local time.
    has_missing_vectors
        Whether a held sample lacks the whole "vector".
    """

    name: Any
    feature_type: FeatureType
    column: int
    indicator_column: int
    child_columns: dict[Any, int]
    unseen_column: int = UNUSED_COLUMN
    is_declared: bool = False
    has_date: bool = False
    utc_offsets: tuple[float, ...] = ()
    has_missing_vectors: bool = False

    def list_columns(self) -> list[int]:
        """Return the columns that the feature can fill."""
        columns = [self.column, self.indicator_column, *self.child_columns.values(), self.unseen_column]
        return [column for column in columns if column != UNUSED_COLUMN]

    def renumber_columns(self, new_indices: Ints) -> InputFeature:
        """Return a copy with each column i replaced by `new_indices[i]`, without categories of no effect."""
        child_columns = {key: new_indices.item(column) for key, column in self.child_columns.items()}
        unseen_column = new_indices.item(self.unseen_column)
        if self.feature_type == "category" and unseen_column == UNUSED_COLUMN:
            child_columns = {key: column for key, column in child_columns.items() if column != UNUSED_COLUMN}
        return self._replace(
            column=new_indices.item(self.column),
            indicator_column=new_indices.item(self.indicator_column),
            child_columns=child_columns,
            unseen_column=unseen_column,
        )


class FeatureDescriber:
    """Describes the features of `state`, on a copy of its column table.

    Attributes
    ----------
    table
        The copy. It gains the columns that only a query can fill, such as that of an unseen category.
    """

    def __init__(self, state: ModelState) -> None:
        self._encoder = state.encoder
        self.table = table = state.encoder.column_table.copy()
        self._solution = state.backend.full_window_engine.solution
        self._entry_counts = self._solution.count_entries()
        self._child_keys: defaultdict[int, list[Any]] = defaultdict(list)
        for column in table.sort_columns_by_feature(state.encoder.get_used_columns()).tolist():
            if table.feature_column[column] >= 0 and table.column_keys[column] != MISSING_KEY:
                self._child_keys[table.feature_column.item(column)].append(table.column_keys[column])

    def describe_features(self, first_names: Iterable[Hashable]) -> list[InputFeature]:
        """Describe the features `first_names`, and then the model's other ones in sorted order."""
        names = dict.fromkeys([*first_names, *find_input_features(self._encoder)])
        names.pop(self._encoder.time_feature, None)
        return self._add_utc_offsets(list(map(self._describe_feature, names)))

    def _assign_column(self, key: Any, feature_column: int = -1) -> int:
        """Return the column of a feature name, or of a feature's child `key`, allocating it if needed."""
        table = self.table
        column = (
            table.columns_by_name.get(key)
            if feature_column < 0
            else table.columns_by_key.get((feature_column, key))
        )
        if column is not None:
            return column
        if not table.free_columns:
            table.resize(2 * len(table.parent_column) + 1)
        return table.allocate_column(key, feature_column)

    def _describe_feature(self, name: Any) -> InputFeature:
        """Describe the feature `name`, which the model need not have learned."""
        column = self._assign_column(name)
        has_indicator = name in self._encoder.rules.indicator_names
        indicator_column = self._assign_column(MISSING_KEY, column) if has_indicator else UNUSED_COLUMN
        keys = self._child_keys[column]
        component_types = {key[0] for key in keys if type(key) is tuple}
        categories = [key for key in keys if type(key) is not tuple]
        declared_type = self._encoder.feature_types.get(name)
        string_type = declared_type or self._encoder.rules.string_types.get(name, "")
        feature = InputFeature(name, "number", column, indicator_column, {})
        if WORD in component_types or string_type == "text":
            return feature._replace(feature_type="text")
        if ENTRY in component_types:
            if categories or CYCLE in component_types:
                return feature._replace(feature_type="mixed")
            width = self.table.vector_lengths.get(column, keys[-1][1] + 1)
            return feature._replace(
                feature_type="vector",
                child_columns={index: self._assign_column((ENTRY, index), column) for index in range(width)},
                has_missing_vectors=bool(self._entry_counts[column]),
            )
        if CYCLE in component_types:
            terms = {key[1]: self._assign_column(key, column) for key in keys if type(key) is tuple}
            return feature._replace(feature_type="date", child_columns=terms, has_date="week end" in terms)
        # Booleans stay numbers even if they are declared as categories.
        is_empty_category = declared_type == "category" and not self._entry_counts[column : column + 1].any()
        if is_empty_category or (categories and not string_type.startswith(UNIT_PREFIX)):
            return feature._replace(
                feature_type="category",
                child_columns={category: self._assign_column(category, column) for category in categories},
                unseen_column=self._assign_column(None, column),
                is_declared=declared_type == "category",
            )
        return feature

    def _add_utc_offsets(self, features: Sequence[InputFeature]) -> list[InputFeature]:
        """Return `features` with the `utc_offsets` of each date."""
        offsets: defaultdict[Any, set[float]] = defaultdict(set)
        if any(feature.has_date for feature in features):
            arrivals = self._solution.get_held_arrivals()
            indices = np.unique(np.linspace(0, len(arrivals) - 1, _MAX_OFFSET_SAMPLES).astype(np.int64))
            for sample in decode_rows(self.table, self._solution.get_held_rows(arrivals[indices].tolist())):
                for name, value in sample.items():
                    if isinstance(value, datetime.datetime):
                        offsets[name].add((value.utcoffset() or datetime.timedelta()).total_seconds())
        return [feature._replace(utc_offsets=tuple(sorted(offsets[feature.name]))) for feature in features]
