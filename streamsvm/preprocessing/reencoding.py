"""Conversion of encoded rows to other `EncodingRules`."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import SparseRows
from streamsvm.preprocessing.columns import MISSING_KEY, WORD, split_into_components
from streamsvm.preprocessing.encoder import FeatureEncoder
from streamsvm.preprocessing.encoding_rules import SampleSource, StringType, expand_entries, locate_entries
from streamsvm.preprocessing.scalars import sort_values


class RowEditor:
    """Applies encoding rules to rows that were encoded under other rules.

    Parameters
    ----------
    encoder
        The encoder of `rows`. It allocates the new columns.
    rows
        The rows, which are not modified.
    sources : shape (n_rows,)
        The source of each row.

    Attributes
    ----------
    rows, sources
        The results of the rules applied so far.
    is_changed : shape (n_rows,)
        Whether those rules have changed a row.
    """

    def __init__(self, encoder: FeatureEncoder, rows: SparseRows, sources: Sequence[SampleSource]) -> None:
        self.rows = rows
        self.sources = list(sources)
        self.is_changed = np.zeros(rows.n_rows, dtype=bool)
        self._encoder = encoder
        self._table = encoder.column_table

    def apply_string_types(
        self, string_types: Mapping[Any, StringType], previous_types: Mapping[Any, StringType]
    ) -> None:
        """Encode all strings of each feature as its entry of `string_types`, or else as categories.

        `previous_types` are the types under which the rows were encoded.
        """
        names = {name for source in self.sources for name in source.texts}.union(string_types)
        for name in sort_values(
            names & self._table.columns_by_name.keys() - self._encoder.feature_types.keys()
        ):
            string_type = string_types.get(name, "category")
            if string_type == "category" or string_type != previous_types.get(name):
                self._convert_to_categories(name, keeps_words=string_type == "text")
            if string_type != "category":
                self._convert_categories(name, string_type)

    def _convert_categories(self, name: Any, string_type: StringType) -> None:
        """Encode the categories of the feature `name` as `string_type`, if they are valid values of it."""
        feature = self._table.columns_by_name[name]
        row_indices, columns = expand_entries(self.rows)
        is_category = self._table.parent_column[columns] == feature
        encode_string = functools.cache(lambda text: self._encode_string(feature, text, string_type))
        entries = []
        for entry in np.flatnonzero(is_category).tolist():
            index = int(row_indices[entry])
            text = self._table.column_keys[int(columns[entry])]
            if (encoded := encode_string(text)) is None:
                is_category[entry] = False
                continue
            source = self.sources[index]
            self.sources[index] = source._replace(texts={**source.texts, name: text})
            entries += [(index, column, value) for column, value in encoded]
        self._replace_entries(is_category, entries)

    def _encode_string(
        self, feature: int, text: str, string_type: StringType
    ) -> list[tuple[int, float]] | None:
        """Return the columns and values of `text`, or None if it is not a valid value of `string_type`."""
        parsed = self._encoder.parse_string(text, string_type)
        if isinstance(parsed, str):
            return None
        own_value, keys, values = (
            (parsed, (), ()) if isinstance(parsed, float) else split_into_components(parsed)
        )
        return ([(feature, own_value)] if own_value else []) + [
            (self._encoder.assign_child_column(feature, key), value)
            for key, value in zip(keys, values, strict=True)
        ]

    def _convert_to_categories(self, name: Any, keeps_words: bool) -> None:
        """Encode the source strings of the feature `name` as categories, except words if `keeps_words`."""
        feature = self._table.columns_by_name[name]
        row_indices, columns = expand_entries(self.rows)
        is_child = self._table.feature_column[columns] == feature
        is_kept = np.zeros(self.rows.n_rows, dtype=bool)
        if keeps_words:
            word_columns = [
                column
                for column in np.unique(columns[is_child]).tolist()
                if (key := self._table.get_component_key(column)) and key[0] == WORD
            ]
            is_kept[row_indices[np.isin(columns, word_columns)]] = True
        has_text = np.zeros(self.rows.n_rows, dtype=bool)
        entries = []
        for index, source in enumerate(self.sources):
            if name in source.texts and not is_kept[index]:
                texts = dict(source.texts)
                entries.append((index, self._encoder.assign_child_column(feature, texts.pop(name)), 1.0))
                self.sources[index] = source._replace(texts=texts)
                has_text[index] = True
        self._replace_entries(has_text[row_indices] & (is_child | (columns == feature)), entries)

    def apply_required_names(self, required_names: frozenset[Any]) -> None:
        """Make each feature that a row omits NaN if it is one of `required_names`, and otherwise 0."""
        nan_entries = np.flatnonzero(np.isnan(self.rows.data))
        row_indices, columns = locate_entries(self.rows, nan_entries)
        is_removed = np.zeros(len(self.rows.data), dtype=bool)
        filled_names: defaultdict[int, set[Any]] = defaultdict(set)
        nan_table = np.column_stack((nan_entries, row_indices, columns))
        for entry, index, column in nan_table[self._table.feature_column[columns] < 0].tolist():
            name = self._table.column_keys[column]
            names = self.sources[index].names
            if names is not None and name not in names and not self._encoder.is_derived_feature(name):
                filled_names[index].add(name)
                is_removed[entry] = name not in required_names
        omitted_names = {
            names: required_names.difference(names)
            for names in {source.names for source in self.sources}
            if names is not None
        }
        entries = [
            (index, column, math.nan)
            for index, source in enumerate(self.sources)
            if source.names is not None and (omitted := omitted_names[source.names])
            for column in self._encoder.assign_columns(omitted - filled_names[index])
        ]
        self._replace_entries(is_removed, entries)

    def apply_indicator_names(self, indicator_names: Collection[Any]) -> None:
        """Give exactly the missing values of the features `indicator_names` an indicator entry."""
        table = self._table
        features = self._encoder.assign_columns(sort_values(indicator_names))
        indicators = [self._encoder.assign_child_column(feature, MISSING_KEY) for feature in features]
        n_columns = len(table.feature_column)
        indicator_by_feature = np.full(n_columns, -1)
        indicator_by_feature[features] = indicators
        row_indices, columns = expand_entries(self.rows)
        needs_indicator = np.isnan(self.rows.data) & (indicator_by_feature[columns] >= 0)
        # Each entry is identified by its index in the dense matrix.
        expected_entries = (
            row_indices[needs_indicator] * n_columns + indicator_by_feature[columns[needs_indicator]]
        )
        is_removed = np.isin(columns, table.find_indicator_columns())
        current_entries = row_indices[is_removed] * n_columns + columns[is_removed]
        is_removed[is_removed] = ~np.isin(current_entries, expected_entries)
        new_entries = np.setdiff1d(expected_entries, current_entries).tolist()
        self._replace_entries(
            is_removed, [(entry // n_columns, entry % n_columns, 1.0) for entry in new_entries]
        )

    def _replace_entries(self, is_removed: NDArray[np.bool_], entries: list[tuple[int, int, float]]) -> None:
        """Remove the entries of the mask `is_removed`, and add `entries` of (row index, column, value)."""
        if not (entries or is_removed.any()):
            return
        row_indices, columns = expand_entries(self.rows)
        new_rows, new_columns, new_values = np.array(entries).reshape(-1, 3).T
        self.is_changed[row_indices[is_removed]] = True
        self.is_changed[new_rows.astype(np.int64)] = True
        row_indices = np.concatenate((row_indices[~is_removed], new_rows))
        columns = np.concatenate((columns[~is_removed], new_columns))
        # A stable sort is fast here, because the entries are almost sorted.
        order = np.argsort(row_indices * len(self._table.feature_column) + columns, kind="stable")
        rows = SparseRows(
            np.searchsorted(row_indices[order], np.arange(self.rows.n_rows + 1)),
            columns[order],
            np.concatenate((self.rows.data[~is_removed], new_values))[order],
        )
        rows.metadata = self.rows.metadata
        self.rows = rows
