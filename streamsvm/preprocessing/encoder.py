"""Encoding of feature dicts as the sparse rows that the core learns from."""

import datetime
import math
import operator
import reprlib
import struct
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from streamsvm.core import Ints, SparseRows
from streamsvm.errors import InvalidSampleError
from streamsvm.preprocessing.columns import MISSING_KEY, ColumnTable, split_into_components
from streamsvm.preprocessing.dates import DATE_ORDERS, Timestamp, list_date_orders, parse_timestamp
from streamsvm.preprocessing.encoding_rules import UNIT_PREFIX, EncodingRules, StringType, is_type_evidence
from streamsvm.preprocessing.feature_types import DeclaredType, FeatureValue, parse_value
from streamsvm.preprocessing.feature_warnings import warn_about_feature
from streamsvm.preprocessing.frame_log import FrameRun
from streamsvm.preprocessing.frames import unwrap_scalar
from streamsvm.preprocessing.input_converter import InputConverter
from streamsvm.preprocessing.quantities import parse_quantity
from streamsvm.preprocessing.scalars import sort_values, to_builtin
from streamsvm.preprocessing.series_keys import get_key_features
from streamsvm.preprocessing.text import is_free_text, tokenize_text
from streamsvm.preprocessing.usage import (
    EngineGroup,
    find_expected_names,
    find_sparse_names,
    warn_unused_features,
)

FeatureDict = Mapping[Any, Any]
_PACKING_ERRORS = (KeyError, struct.error, TypeError, OverflowError)
_MAX_EXTRA_FREE_COLUMNS = 1024
_FIRST_USAGE_CHECK = 32  # The number of parsed values at which unused features are first checked for.
_MAX_INT = 2**1000  # Much larger integers overflow a float.
# `struct` packs other types as floats too, but not all correctly: a NumPy datetime would give nanoseconds.
_NUMBER_TYPES = frozenset({float, int, bool, np.bool_, *(np.dtype(code).type for code in "bBhHiIlLqQefd")})


@lru_cache(maxsize=4096)
def _make_packer(count: int, code: str) -> Callable[..., None]:
    return struct.Struct(f"{count}{code}").pack_into


class FeatureEncoder:
    """An encoder of feature dicts, which allocates a column for each new feature, category and component.

    Before it grows the table for a single row, it releases the columns that no held sample uses.

    Parameters
    ----------
    table
        The model's column table, which the encoder modifies.
    backend
        The engines that share `table`. They are notified when columns are added or released.
    params
        The model's parameters. The encoder uses "time_feature", "by" and "kinds".
    uses_time_of_day_only
        Whether to reduce each datetime to its time of day.

    Attributes
    ----------
    key_features
        The features that identify a series.
    role_features
        Those and the time feature. They are not encoded.
    frame_columns
        The columns of the last data frame learned, including those that contain only zeros.
    has_variable_columns
        Whether that frame had other columns than the one before it. The next one may then omit columns.
    frame_runs
        The columns of the data frames of the held samples, in order of arrival.
    input_converter
        The conversion of raw rows, if the model was loaded from a command's checkpoint.
    is_derived_feature
        Whether a name is that of a feature which the model adds to each row itself, such as a lag.
    row_buffer
        The row that `encode_row` overwrites and returns.
    row_texts
        The `SampleSource.texts` of the last encoded row. The next row gets another dict.
    rules
        The inferred rules. `set_rules` changes them.
    """

    def __init__(
        self, table: ColumnTable, backend: EngineGroup, params: Mapping[str, Any], uses_time_of_day_only: bool
    ) -> None:
        self.column_table = table
        self.time_feature: Hashable = params["time_feature"]
        self.key_features = get_key_features(params.get("by"))
        self.role_features = frozenset((self.time_feature, *self.key_features)) - {None}
        self.feature_types: dict[Any, DeclaredType] = dict(params["kinds"] or {})
        self.frame_columns: list[Any] = []
        self.has_variable_columns = False
        self.frame_runs: list[FrameRun] = []
        self.input_converter: InputConverter | None = None
        self.is_derived_feature: Callable[[Any], bool] = lambda name: False
        self.row_buffer = SparseRows([0, 0], [], [])
        self.row_texts: dict[Any, str] = {}
        self._backend = backend
        self._uses_time_of_day_only = uses_time_of_day_only
        # The allocated columns after the last release of unused ones.
        self._n_retained_columns = len(table.column_keys)
        self._reserve_row(64)
        # The last string with components, whether it is an inferred text, and its encoding, by feature
        # column. A row is usually encoded twice: to predict it, and then to learn it.
        self._component_cache: dict[int, tuple[str, bool, float, list[int], list[float]]] = {}
        # The last component keys, and their columns, by feature column.
        self._component_column_cache: dict[int, tuple[Sequence[Any], list[int]]] = {}
        self._n_parsed_values = 0
        self._next_usage_check = _FIRST_USAGE_CHECK
        # The features that have had a category that `is_type_evidence`.
        self._evidence_names: set[Any] = set()
        # The features with a new category that is a date, and those that have had the warning about it.
        self._ambiguous_date_names: set[Any] = set()
        self._warned_date_names: set[Any] = set()
        self.set_rules(EncodingRules())

    def set_rules(self, rules: EncodingRules) -> None:
        """Encode all later rows under `rules`."""
        self._component_cache = {}
        self._has_missing_rules = bool(rules.required_names or rules.indicator_names)
        # The features whose strings must be parsed, even if they are the key of a category's column.
        self._parsed_names = (
            self.feature_types.keys()
            | (self._evidence_names - rules.string_types.keys())
            | {name for name, string_type in rules.string_types.items() if string_type != "category"}
        )
        self.rules = rules

    def _reserve_row(self, length: int) -> None:
        """Reallocate `row_buffer` for `length` entries, and invalidate the cached column layout."""
        self._cached_layout_size = -1
        self._last_columns = [-1]
        self.row_buffer.indices = np.zeros(length, dtype=np.int32)
        self.row_buffer.data = np.zeros(length)
        self._row_indices = self.row_buffer.indices.data.cast("B")
        self._row_data = self.row_buffer.data.data.cast("B")
        self._row_indptr = self.row_buffer.indptr.data

    def convert_row(self, x: Any) -> Any:
        """Return the row `x` after the `input_converter`, or unchanged if there is none."""
        return x if self.input_converter is None else self.input_converter.convert_row(to_feature_dict(x))

    def encode_row(self, x: FeatureDict) -> SparseRows:
        """Encode one row, without its `role_features`.

        Parameters
        ----------
        x
            The feature values, by name.

        Returns
        -------
        SparseRows
            `row_buffer`, which is valid until the next call.
        """
        if self.input_converter is not None:
            x = self.convert_row(x)
        if self._has_missing_rules:
            x = self.fill_required_features(to_feature_dict(x))
        if type(x) is dict and len(x) == self._cached_layout_size:
            try:
                self._pack_values(self._row_data, 0, *self._get_values(x))
                return self._append_indicators() if self._has_missing_rules else self.row_buffer
            except _PACKING_ERRORS:
                pass
        x = to_feature_dict(x)
        if self.role_features and any(name in x for name in self.role_features):
            return self.encode_row(self.drop_role_features(x))
        self._encode_uncached_row(x)
        return self._append_indicators() if self._has_missing_rules else self.row_buffer

    def fill_required_features(self, x: dict[Any, Any]) -> dict[Any, Any]:
        """Return `x` with NaN for each required feature that it omits."""
        required_names = self.rules.required_names
        if x.keys() >= required_names:
            return x
        self.check_names_known(x)
        return x | dict.fromkeys(sort_values(required_names.difference(x)), math.nan)

    def _append_indicators(self) -> SparseRows:
        """Add the indicators of its missing values to `row_buffer`, and return it."""
        row = self.row_buffer
        indicator_names = self.rules.indicator_names
        if not indicator_names:
            return row
        length = self._row_indptr[1]
        table = self.column_table
        indicators = [
            self.assign_child_column(feature, MISSING_KEY)
            for feature in row.indices[:length][np.isnan(row.data[:length])].tolist()
            if table.feature_column[feature] < 0 and table.column_keys[feature] in indicator_names
        ]
        if indicators:
            self._write_entries(
                row.indices[:length].tolist() + indicators,
                row.data[:length].tolist() + [1.0] * len(indicators),
            )
        return row

    def drop_role_features(self, x: dict[Any, Any]) -> dict[Any, Any]:
        """Return a copy of `x` without the time feature and the key features."""
        return {name: value for name, value in x.items() if name not in self.role_features}

    def _encode_uncached_row(self, x: dict[Any, Any]) -> None:
        """Write `x` to `row_buffer` without using the cached column layout."""
        self._cached_layout_size = -1
        self.row_texts = {}
        if len(x) > len(self.row_buffer.data):
            self._reserve_row(2 * len(x))
        if _NUMBER_TYPES.issuperset(map(type, x.values())) and self.feature_types.keys().isdisjoint(x):
            try:
                self._encode_numeric_row(x)
                return
            except _PACKING_ERRORS:
                pass
        self.check_names_known(x)
        self.warn_if_features_unused()
        self._reserve_free_columns(2 * len(x) + len(self.row_buffer.data) // 2)
        self._write_entries(*self.encode_entries(x))
        if self._ambiguous_date_names:
            self.warn_if_dates_ambiguous([self.row_texts])

    def _write_entries(self, columns: list[int], values: list[float]) -> None:
        """Write the entries with these `columns` and `values` to `row_buffer`."""
        self._cached_layout_size = -1
        if len(values) > len(self.row_buffer.data):
            self._reserve_row(2 * len(values))
        _make_packer(len(values), "d")(self._row_data, 0, *values)
        self._last_columns = columns
        self._write_columns(columns)

    def _encode_numeric_row(self, x: dict[Any, Any]) -> None:
        """Write a row of numbers to `row_buffer`. Raise KeyError if a feature has no column yet."""
        columns = list(map(self.column_table.columns_by_name.__getitem__, x))
        pack_values = _make_packer(len(x), "d")
        # The same features twice in a row: cache their layout.
        if len(x) > 1 and columns == self._last_columns:
            columns = sorted(columns)
            self._get_values = operator.itemgetter(*map(self.column_table.column_keys.__getitem__, columns))
            self._pack_values = pack_values
            pack_values(self._row_data, 0, *self._get_values(x))
            self._write_columns(columns)
            self._cached_layout_size = len(x)
        else:
            pack_values(self._row_data, 0, *x.values())
            self._last_columns = columns
            self._write_columns(columns)

    def _write_columns(self, columns: list[int]) -> None:
        """Set the column indices and the length of `row_buffer`."""
        _make_packer(len(columns), "i")(self._row_indices, 0, *columns)
        self._row_indptr[1] = len(columns)

    def encode_entries(
        self, x: dict[Any, Any], is_query: bool = False, batch_features: set[int] | None = None
    ) -> tuple[list[int], list[float]]:
        """Encode `x` as sparse entries, and allocate any new columns.

        Parameters
        ----------
        x
            The feature values, by name, without the `role_features`.
        is_query
            Whether the row is only predicted. All unseen categories of a feature then share one column.
        batch_features
            The columns of the features that have components in the earlier rows of a batch. This call adds
            those of `x`, so that all vectors of a feature in the batch must have one length.

        Returns
        -------
        columns, values : shape (n_entries,)
            The column and the value of each entry, unsorted. A missing value is NaN.
        """
        columns_by_key = self.column_table.columns_by_key
        parsed_names = self._parsed_names
        self.row_texts = {}
        columns = self.assign_columns(x)
        values = list(x.values())
        unparsed = []
        for index, (name, value) in enumerate(x.items()):
            if parsed_names and name in parsed_names:
                unparsed.append((columns[index], index))
            elif type(value) is str and (column := columns_by_key.get((columns[index], value))) is not None:
                columns[index] = column
                values[index] = 1.0
            elif type(value) not in (float, bool) and not (type(value) is int and abs(value) < _MAX_INT):
                unparsed.append((columns[index], index))
        for feature, index in sorted(unparsed):  # Sorted, so that the key order of `x` has no effect.
            raw_value = values[index]
            cached = self._component_cache.get(feature)
            if type(raw_value) is str and cached is not None and cached[0] == raw_value:
                _, is_text, values[index], component_columns, component_values = cached
                if is_text:
                    self.row_texts[self.column_table.column_keys[feature]] = raw_value
            elif isinstance(value := self._parse_value(feature, raw_value), float):
                values[index] = value
                continue
            elif isinstance(value, str):
                columns[index] = self._get_category_column(feature, value, is_query)
                values[index] = 1.0
                continue
            else:
                if type(value) is list and len(value) != self.column_table.vector_lengths.get(feature):
                    self._update_vector_length(feature, len(value), batch_features or ())
                values[index], keys, component_values = split_into_components(value)
                component_columns = self._get_component_columns(feature, keys)
                if type(raw_value) is str:
                    self._component_cache[feature] = (
                        raw_value,
                        self.column_table.column_keys[feature] in self.row_texts,
                        values[index],
                        component_columns,
                        component_values,
                    )
            columns += component_columns
            values += component_values
            if batch_features is not None and component_values:
                batch_features.add(feature)
        return columns, values

    def _update_vector_length(self, feature: int, length: int, batch_features: Collection[int]) -> None:
        """Record the `length` of a feature's vectors. Raise ValueError if other rows have another length."""
        table = self.column_table
        name = table.column_keys[feature]
        if not length or self.is_derived_feature(name):  # An empty list is a missing value.
            return
        stored_columns = self._backend.full_window_engine.solution.get_stored_columns()
        min_length = table.compute_min_vector_length(feature, stored_columns)
        expected_length = table.vector_lengths.get(feature)
        if expected_length is None and min_length:
            # Release 0.2.0 stored no lengths, and all of its samples may end with zeros.
            if length > min_length:
                return
            expected_length = min_length
        if expected_length not in (None, length) and (min_length or feature in batch_features):
            raise InvalidSampleError(
                f"feature {name!r}: the vector has length {length}, "
                f"but earlier ones have length {expected_length}"
            )
        self._component_cache.pop(feature, None)
        table.vector_lengths[feature] = length

    def _parse_value(self, feature: int, value: Any) -> FeatureValue:
        """Parse a value of the feature in column `feature`, and add the feature's name to any error.

        A string whose type is inferred, or that can decide the type, is added to `row_texts`.
        """
        name = self.column_table.column_keys[feature]
        self._n_parsed_values += 1
        try:
            parsed = parse_value(value, self.feature_types.get(name), detects_text=False)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidSampleError(f"feature {name!r}: {error}") from None
        if type(parsed) is str and name not in self.feature_types:
            string_type = self.rules.string_types.get(name)
            if string_type is None:
                if is_type_evidence(parsed):  # It is a category until the rules are inferred.
                    self.row_texts[name] = parsed
                    self._evidence_names.add(name)
                    self._parsed_names.add(name)
                # An interval is also parsed as a string, but is always a category.
                elif is_free_text(parsed) and isinstance(unwrap_scalar(value), str):
                    string_type = "text"
            if string_type is None or isinstance(converted := self.parse_string(parsed, string_type), str):
                return parsed
            self.row_texts[name] = parsed
            return converted
        return self._select_date_part(parsed) if isinstance(parsed, datetime.datetime) else parsed

    def parse_string(self, text: str, string_type: StringType) -> FeatureValue:
        """Parse `text` as its feature's inferred `string_type`. One of another type stays a category."""
        if string_type == "category":
            return text
        if string_type == "text":
            return tokenize_text(text)
        if string_type in DATE_ORDERS:
            timestamp = parse_timestamp(text, string_type)
            return text if timestamp is None else self._select_date_part(timestamp)
        quantity = parse_quantity(text)
        return quantity[0] if quantity is not None and UNIT_PREFIX + quantity[1] == string_type else text

    def _select_date_part(self, timestamp: Timestamp) -> Timestamp:
        """Return `timestamp`, or its time of day if the model uses only that."""
        if self._uses_time_of_day_only and isinstance(timestamp, datetime.datetime):
            return timestamp.time()
        return timestamp

    def _get_category_column(self, feature: int, category: str, is_query: bool) -> int:
        """Return the column of `category`, allocating it if needed."""
        table = self.column_table
        if (column := table.columns_by_key.get((feature, category))) is not None:
            return column
        name = table.column_keys[feature]
        if (
            list_date_orders(category)
            and name not in self._warned_date_names
            and name not in self.feature_types
        ):
            self._ambiguous_date_names.add(name)
        return self.assign_child_column(feature, None if is_query else category)

    def warn_if_dates_ambiguous(self, texts_by_row: Iterable[Mapping[Any, str]]) -> None:
        """Warn once for each feature whose dates became categories in the rows just encoded.

        `texts_by_row` has the `row_texts` of those rows. A feature in them is about to get a type.
        """
        names, self._ambiguous_date_names = self._ambiguous_date_names, set()
        for name in sort_values(names.difference(*texts_by_row) if names else ()):
            self._warned_date_names.add(name)
            problem = (
                "has dates that are read as categories, since they could have the day or the month first"
            )
            warn_about_feature(name, problem, "day-first", "or 'month-first'")

    def assign_child_column(self, feature: int, key: Any) -> int:
        """Return the column of the category or component `key` of `feature`, allocating it if needed."""
        column = self.column_table.columns_by_key.get((feature, key))
        return self._allocate_column(key, feature) if column is None else column

    def _get_component_columns(self, feature: int, keys: Sequence[Any]) -> list[int]:
        """Return the columns of a feature's component `keys`, allocating them if needed."""
        last_keys, columns = self._component_column_cache.get(feature, (None, []))
        if keys is not last_keys and keys != last_keys:
            columns_by_key = self.column_table.columns_by_key
            columns = [
                columns_by_key[feature, key]
                if (feature, key) in columns_by_key
                else self._allocate_column(key, feature)
                for key in keys
            ]
            self._component_column_cache[feature] = keys, columns
        return columns

    def check_names_known(self, x: dict[Any, Any]) -> None:
        """Raise InvalidSampleError if the samples are a table, and `x` has none of its feature names.

        Call this before allocating the columns of `x`.
        """
        known_names = self.column_table.columns_by_name.keys()
        if not (x and known_names and known_names.isdisjoint(x)):
            return
        if expected_names := find_expected_names(self.column_table, self._backend, x):
            raise InvalidSampleError(
                f"the model knows none of this row's features, {reprlib.repr(list(x))}; "
                f"it has learned from {reprlib.repr(expected_names)}"
            )

    def warn_if_features_unused(self) -> None:
        """Warn about unused features. To amortize the cost, it checks when the parsed values double."""
        if self._n_parsed_values >= self._next_usage_check:
            self._next_usage_check = 2 * self._n_parsed_values
            warn_unused_features(self.column_table, self._backend)

    def assign_columns(self, names: Collection[Hashable]) -> list[int]:
        """Return the column of each of `names`.

        New names are allocated in sorted order, so that the key order of a dict has no effect.
        """
        columns_by_name = self.column_table.columns_by_name
        try:
            return list(map(columns_by_name.__getitem__, names))
        except KeyError:
            for name in sort_values(to_builtin(name) for name in names if name not in columns_by_name):
                self._allocate_column(name, -1)
            return list(map(columns_by_name.__getitem__, names))

    def _allocate_column(self, key: Any, feature: int) -> int:
        """Allocate a column as `ColumnTable.allocate_column` does, growing the table if it is full."""
        if not self.column_table.free_columns:
            self._resize_columns(2 * len(self.column_table.parent_column) + 8)
        return self.column_table.allocate_column(key, feature)

    def _resize_columns(self, size: int) -> None:
        """Grow the table and every engine to `size` columns."""
        self.column_table.resize(size)
        for engine in self._backend.engines:
            engine.set_columns(self.column_table.parent_column)

    def get_used_columns(self) -> Ints:
        """Return the sorted columns that any engine uses, together with the columns of their features."""
        return self.column_table.union_with_feature_columns(
            engine.solution.get_used_columns() for engine in self._backend.engines
        )

    def find_sparse_names(self) -> set[Any]:
        """Return the features that a data frame may omit, because the model learned them from sparse rows."""
        return find_sparse_names(self.column_table, self._backend).difference(self.frame_columns)

    def _release_unused_columns(self) -> None:
        """Release the columns that no engine uses. No encoded row may be in use, and no transaction open."""
        unused = sorted(
            self.column_table.column_keys.keys() - set(self.get_used_columns().tolist()), reverse=True
        )
        self._cached_layout_size = -1
        self._component_cache = {}
        self._component_column_cache = {}
        for engine in self._backend.engines:
            engine.clear_columns(unused)
        for column in unused:
            self.column_table.release_column(column)
        self._n_retained_columns = len(self.column_table.column_keys)

    def _reserve_free_columns(self, required_count: int) -> None:
        """Ensure `required_count` free columns: release unused ones, and then grow the table if needed."""
        if len(self.column_table.free_columns) < required_count:
            self._release_unused_columns()
            if len(self.column_table.free_columns) < required_count + self._n_retained_columns // 2:
                self._resize_columns(2 * (required_count + self._n_retained_columns))

    def release_columns_after_batch(self) -> bool:
        """Release the unused columns if a batch has more than doubled the number of allocated ones.

        Returns
        -------
        bool
            Whether most columns are now free, so that the caller should compact the model.
        """
        if len(self.column_table.column_keys) <= 2 * self._n_retained_columns + 64:
            return False
        self._release_unused_columns()
        return len(self.column_table.free_columns) > 4 * self._n_retained_columns + _MAX_EXTRA_FREE_COLUMNS


def to_feature_dict(x: Any) -> dict[Any, Any]:
    """Return the mapping `x` as a plain dict, without copying it if it is one."""
    if type(x) is dict:
        return x
    if not hasattr(x, "items"):
        raise InvalidSampleError(f"a sample must be a dict of features, not {type(x).__name__}")
    return dict(x.items())
