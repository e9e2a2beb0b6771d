"""Conversion of data frames, arrays and sparse matrices to sparse rows, and of results to frames."""

import itertools
import reprlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy
from numpy.typing import NDArray

from streamsvm.core import Ints, SparseRows, expand_spans
from streamsvm.preprocessing.encoder import FeatureEncoder, to_feature_dict
from streamsvm.preprocessing.encoding_rules import EMPTY_SOURCE, SampleSource, describe_source
from streamsvm.preprocessing.frames import column_to_list, has_sparse_columns, to_frame, unwrap_scalar
from streamsvm.preprocessing.input_converter import InputConverter
from streamsvm.preprocessing.reencoding import RowEditor
from streamsvm.preprocessing.scalars import sort_values
from streamsvm.preprocessing.series_keys import SeriesKey, convert_key_value, read_key

# An unknown column that is nonzero in most of this many rows cannot be a sparse feature of the learned rows.
_MIN_ROWS_FOR_COLUMN_CHECK = 20
# A smaller frame with mixed types is encoded faster by row than by selecting its numeric columns.
_MIN_ROWS_FOR_COLUMN_SPLIT = 256


def _get_known_names(encoder: FeatureEncoder) -> set[Any]:
    """Return the names of the input features that the model's samples use."""
    table = encoder.column_table
    used_columns = encoder.get_used_columns()
    names = map(table.column_keys.__getitem__, used_columns[table.feature_column[used_columns] < 0].tolist())
    return {name for name in names if not encoder.is_derived_feature(name)}


def find_input_features(encoder: FeatureEncoder) -> dict[Any, bool]:
    """Map the name of each feature that the model has learned to whether a table must have that column."""
    known_names = _get_known_names(encoder)
    required_names = known_names and known_names - encoder.find_sparse_names()
    features = {
        name: name in required_names for name in sort_values(known_names.union(encoder.frame_columns))
    }
    return features | dict.fromkeys(encoder.key_features, True)


def match_frame_columns(frame: Any, encoder: FeatureEncoder, is_query: bool) -> list[Any]:
    """Return the feature name for each column of a data frame.

    Parameters
    ----------
    frame
        A Narwhals data frame.
    encoder
        The model's encoder.
    is_query
        Whether the rows are only predicted. Columns that the model has not learned are then an error.

    Returns
    -------
    list
        The column names, or the column indices if the model learned from arrays.

    Raises
    ------
    ValueError
        If the frame lacks a learned column, or is a query with an extra one.
    """
    names: list[Any] = frame.columns
    if names == encoder.frame_columns or not (known_names := _get_known_names(encoder)):
        return names
    absent_names = known_names.difference(names)
    if encoder.input_converter is not None:
        absent_names -= encoder.input_converter.excluded_names
        known_names |= encoder.input_converter.feature_names
    known_names.update(
        encoder.role_features, encoder.frame_columns, *(run.columns for run in encoder.frame_runs)
    )
    if all(type(name) is int for name in known_names) and all(isinstance(name, str) for name in names):
        if len(names) != max(known_names) + 1:
            raise ValueError(
                f"the model learned from an array and uses {max(known_names) + 1} of its columns, so the "
                f"frame's {len(names)} columns cannot be matched by position: {reprlib.repr(names)}"
            )
        return list(range(len(names)))
    # River's estimator checks require `learn_many` to accept frames whose columns come and go.
    may_omit_columns = encoder.has_variable_columns and not is_query
    if absent_names and len(frame) and not (may_omit_columns or has_sparse_columns(frame)):
        _check_columns_present(absent_names - encoder.find_sparse_names(), "the frame")
    if is_query and (
        extra_names := _find_extra_columns(
            frame, [name for name in names if name not in known_names], encoder
        )
    ):
        raise ValueError(
            f"the frame has columns that the model has not learned: {reprlib.repr(extra_names)}; "
            "drop them from X"
        )
    return names


def _select_feature_columns(frame: Any, converter: InputConverter) -> Any:
    """Return the Narwhals `frame` with the column names of `converter`, and without its excluded columns."""
    names = converter.match_names(frame.columns)
    if names != frame.columns:
        frame = frame.rename(dict(zip(frame.columns, names, strict=True)))
    excluded_names = [name for name in names if name in converter.excluded_names]
    return frame.drop(excluded_names) if excluded_names else frame


def _check_columns_present(absent_names: set[Any], description: str) -> None:
    """Raise ValueError if there are any `absent_names`. The message refers to the batch as `description`."""
    if absent_names:
        raise ValueError(
            f"{description} lacks columns that the model has learned: "
            f"{reprlib.repr(sort_values(absent_names))}; add them to X, with NaN for unknown values"
        )


def _find_extra_columns(frame: Any, unknown_names: Sequence[Any], encoder: FeatureEncoder) -> list[Any]:
    """Return the `unknown_names` that cannot be features of the model.

    An indicator column may be a new category, so it is accepted. If the model has not learned from a frame,
    so is a mostly zero column, which may be zero in every sample of the window.
    """
    if not (encoder.frame_columns or len(frame) >= _MIN_ROWS_FOR_COLUMN_CHECK):
        return []
    extra_names = []
    for name in unknown_names:
        column = frame.get_column(name).drop_nulls()
        if column.dtype == nw.Boolean or not len(column):
            continue
        is_numeric = column.dtype.is_numeric()
        n_nonzero = int((column != 0).sum()) if is_numeric else len(column)
        is_indicator = is_numeric and n_nonzero == int((column == 1).sum())
        if not is_indicator and (encoder.frame_columns or 2 * n_nonzero > len(frame)):
            extra_names.append(name)
    return extra_names


def to_row_list(values: Any, row_count: int, parameter_name: str) -> list[Any]:
    """Convert `values` to a list of length `row_count`. Errors refer to it as `parameter_name`."""
    if len(getattr(values, "shape", (0,))) != 1 or not hasattr(values, "__len__") or isinstance(values, str):
        shape_clause = f" of shape {values.shape}" if hasattr(values, "shape") else ""
        raise ValueError(
            f"{parameter_name} must be a sequence with one value for each row, "
            f"not {type(values).__name__}{shape_clause}"
        )
    if len(values) != row_count:
        raise ValueError(f"{parameter_name} has {len(values)} values for {row_count} rows")
    if isinstance(values, np.ndarray) and values.dtype.kind != "M":
        return values.tolist()  # type: ignore[no-any-return]
    if type(values) is list and {str, int, float, bool}.issuperset(map(type, values)):
        return values.copy()
    column_values = column_to_list(values)
    return list(map(unwrap_scalar, values)) if column_values is None else column_values


def convert_row_values(
    values: Any, row_count: int, parameter_name: str, convert: Callable[[Any], float]
) -> float | list[float]:
    """Apply `convert` to a scalar that holds for all rows, or to each of `row_count` values."""
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        return convert(values)
    return list(map(convert, to_row_list(values, row_count, parameter_name)))


def _to_matrix(frame: Any) -> NDArray[Any]:
    """Convert a Narwhals `frame` of numeric columns to a matrix, with NaN for each missing value."""
    matrix: NDArray[Any] = frame.to_numpy()
    if matrix.dtype == object:  # Nullable or mixed columns.
        return np.column_stack([column.cast(nw.Float64).to_numpy() for column in frame.iter_columns()])
    return matrix


def _find_distinct_values(values: list[Any]) -> tuple[Iterable[Any], Ints]:
    """Return the distinct `values` in order, and each value's index among them. Some may repeat."""
    # Equal values of other types can have different encodings, such as datetimes in two time zones.
    if not {str, float, type(None)}.issuperset(map(type, values)):
        return values, np.arange(len(values))
    indices = dict(zip(dict.fromkeys(values), itertools.count()))
    return indices, np.fromiter(map(indices.__getitem__, values), np.int64, len(values))


def _merge_sources(first: SampleSource, second: SampleSource) -> SampleSource:
    """Return the source of a row from those of two of its parts, which have the same names."""
    if not (first.texts and second.texts):
        return first if first.texts else second
    return SampleSource(first.names, {**first.texts, **second.texts})


def _join_columns(matrix: NDArray[Any], columns: NDArray[np.int32], parts: list[SparseRows]) -> SparseRows:
    """Return rows with the entries of `matrix`, whose columns are `columns`, and those of all `parts`."""
    indptr = sum((part.indptr for part in parts), len(columns) * np.arange(len(matrix) + 1))
    joined = SparseRows(indptr, np.empty(indptr[-1], dtype=np.int32), np.empty(indptr[-1]))
    entries = indptr[:-1, None] + np.arange(len(columns))
    joined.indices[entries], joined.data[entries] = columns, matrix
    starts = indptr[:-1] + len(columns)
    for part in parts:
        entries = expand_spans(starts, part.indptr)
        joined.indices[entries], joined.data[entries] = part.indices, part.data
        starts += np.diff(part.indptr)
    return joined


class InputBatch:
    """A batch of rows, encoded for the core. It also converts results to the data frame library of `X`.

    Parameters
    ----------
    X : shape (n_rows, n_features)
        A data frame, a list of dicts, or a dense or sparse matrix whose features are named 0, 1, 2 and so on.
    encoder
        The model's encoder. It allocates columns for new features.
    is_query
        Whether the rows are only predicted, and not learned.
    records_names
        Whether `sources` must have the rows' feature names. They do anyway if the encoder needs them.

    Attributes
    ----------
    rows
        The encoded rows, without the time feature and the key features.
    keys : shape (n_rows,)
        The series key of each row. It is empty if the model has no key features.
    times : shape (n_rows,)
        The values of the time feature, or None if the model has none or a frame or matrix lacks it.
    frame_columns
        The feature name of each column if `X` is a data frame, and otherwise empty.
    sources : shape (n_rows,)
        The source of each row.
    """

    def __init__(self, X: Any, encoder: FeatureEncoder, is_query: bool, records_names: bool = False) -> None:
        self.times: Any = None
        self.keys: list[SeriesKey] = []
        self.frame_columns: list[Any] = []
        self._frame: Any = to_frame(X)
        self._encoder = encoder
        self._is_query = is_query
        self.sources: list[SampleSource] = []
        _, required_names, indicator_names = encoder.rules
        self._records_names = records_names or bool(required_names)
        if self._frame is not None:
            self.rows = self._encode_frame(self._frame)
        elif isinstance(X, list | tuple) and all(hasattr(x, "items") for x in X):
            self.rows = self._encode_dicts([to_feature_dict(x) for x in X])
        elif scipy.sparse.issparse(X):
            self.rows = self._encode_sparse(X)
        else:
            self.rows = self._encode_array(np.asarray(X, dtype=None if isinstance(X, np.ndarray) else object))
        if required_names or indicator_names:
            editor = RowEditor(encoder, self.rows, self.sources)
            name_tuples = {source.names for source in self.sources}
            if any(names is not None and required_names.difference(names) for names in name_tuples):
                editor.apply_required_names(required_names)
            if indicator_names:
                editor.apply_indicator_names(indicator_names)
            self.rows = editor.rows

    def _encode_matrix(
        self, matrix: NDArray[Any], names: Sequence[Any], is_sparse: bool = False
    ) -> SparseRows:
        """Encode a numeric `matrix` whose columns have these `names`. If `is_sparse`, all others are 0."""
        source = SampleSource(tuple(names), {}) if self._records_names and not is_sparse else EMPTY_SOURCE
        self.sources = [source] * len(matrix)
        return SparseRows.from_matrix(matrix, self._encoder.assign_columns(names))

    def _encode_dicts(self, samples: Sequence[dict[Any, Any]]) -> SparseRows:
        """Encode dicts of features, and store their `times` and `keys` unless those are already set."""
        encoder = self._encoder
        if encoder.input_converter is not None:
            samples = list(map(encoder.convert_row, samples))
        if encoder.time_feature is not None and self.times is None:
            self.times = [x.get(encoder.time_feature) for x in samples]
        if encoder.key_features and not self.keys:
            self.keys = [read_key(x, encoder.key_features) for x in samples]
        if encoder.role_features:
            samples = list(map(encoder.drop_role_features, samples))
        if samples:
            encoder.check_names_known(samples[0])
        rows, self.sources = self._encode_entries(samples)
        encoder.warn_if_dates_ambiguous(source.texts for source in self.sources)
        return rows

    def _encode_entries(
        self, samples: Iterable[dict[Any, Any]], names: Sequence[Any] = ()
    ) -> tuple[SparseRows, list[SampleSource]]:
        """Encode dicts without times. `names`, if given, replaces each dict's keys in its source."""
        encoder = self._encoder
        all_features = dict.fromkeys(names)
        columns = array("i")
        values = array("d")
        indptr = [0]
        batch_features: set[int] = set()
        source, sources = EMPTY_SOURCE, []
        for x in samples:
            row_columns, row_values = encoder.encode_entries(x, self._is_query, batch_features)
            columns.fromlist(row_columns)
            values.fromlist(row_values)
            indptr.append(len(values))
            features = (all_features or x) if self._records_names else None
            source = describe_source(features, encoder.row_texts, source)
            sources.append(source)
        return SparseRows(indptr, columns, values), sources

    def _encode_table(self, names: Sequence[Any], rows: Iterable[Sequence[Any]]) -> SparseRows:
        return self._encode_dicts([dict(zip(names, row, strict=True)) for row in rows])

    def _encode_frame(self, frame: Any) -> SparseRows:
        """Encode a data frame: its numeric, undeclared columns as a matrix, and the others by value."""
        encoder = self._encoder
        if (converter := encoder.input_converter) is not None:
            row_count = len(frame)
            frame = _select_feature_columns(frame, converter)
            if not (frame.columns or converter.feature_names):  # A univariate series.
                return self._encode_dicts([{}] * row_count)
            if any(
                converter.is_nested(name) and not (dtype.is_numeric() or dtype == nw.String)
                for name, dtype in frame.schema.items()
            ):
                return self._encode_table(frame.columns, frame.iter_rows())
        names = match_frame_columns(frame, encoder, self._is_query)
        self.frame_columns = list(names)
        if encoder.role_features:
            row_count = len(frame)
            frame, names = self._extract_role_columns(frame, names)
            if not names:  # A frame without columns may have lost its length.
                return self._encode_dicts([{}] * row_count)
        is_numeric = [
            (dtype.is_numeric() or dtype == nw.Boolean)
            and name not in encoder.feature_types
            and not (converter is not None and converter.converts_numbers(name))
            for name, dtype in zip(names, frame.schema.values(), strict=True)
        ]
        if all(is_numeric):
            is_sparse = self._records_names and has_sparse_columns(frame)
            return self._encode_matrix(_to_matrix(frame), names, is_sparse)
        if len(frame) < _MIN_ROWS_FOR_COLUMN_SPLIT:
            return self._encode_table(names, frame.iter_rows())
        return self._encode_by_column(frame, names, np.array(is_numeric))

    def _extract_role_columns(self, frame: Any, names: list[Any]) -> tuple[Any, list[Any]]:
        """Store the `times` and `keys` of `frame`, and return it and its `names` without those columns."""
        encoder = self._encoder
        columns = dict(zip(names, frame.columns, strict=True))

        def read_column(name: Any) -> Any:
            column = columns[name]
            if (converter := encoder.input_converter) is None:
                return frame.get_column(column)
            return [converter.convert_row({column: value})[column] for value in frame.get_column(column)]

        if encoder.time_feature is not None and encoder.time_feature in columns:
            self.times = read_column(encoder.time_feature)
        if absent_names := [name for name in encoder.key_features if name not in columns]:
            raise ValueError(f"by names the column {absent_names[0]!r}, but X has {reprlib.repr(names)}")
        key_columns = [
            [convert_key_value(name, value) for value in read_column(name)] for name in encoder.key_features
        ]
        self.keys = list(zip(*key_columns, strict=True))
        return (
            frame.drop([column for name, column in columns.items() if name in encoder.role_features]),
            [name for name in names if name not in encoder.role_features],
        )

    def _encode_by_column(self, frame: Any, names: list[Any], is_numeric: NDArray[np.bool_]) -> SparseRows:
        """Encode the columns of the mask `is_numeric` as a matrix, and each other distinct value once."""
        encoder = self._encoder
        encoder.check_names_known(dict.fromkeys(names))
        columns = np.array(encoder.assign_columns(names), dtype=np.int32)
        parts: list[SparseRows] = []
        for index in np.flatnonzero(~is_numeric).tolist():
            values, value_indices = _find_distinct_values(frame[:, index].to_list())
            samples = (encoder.convert_row({names[index]: value}) for value in values)
            rows, sources = self._encode_entries(samples, names)
            parts.append(rows.take_rows(value_indices))
            row_sources = map(sources.__getitem__, value_indices.tolist())
            if not self.sources:
                self.sources = list(row_sources)
            elif any(source.texts for source in sources):
                self.sources = list(map(_merge_sources, self.sources, row_sources, strict=True))
        encoder.warn_if_dates_ambiguous(source.texts for source in self.sources)
        numeric_indices = np.flatnonzero(is_numeric).tolist()
        matrix = _to_matrix(frame[:, numeric_indices]) if numeric_indices else np.zeros((len(frame), 0))
        return _join_columns(matrix, columns[is_numeric], parts)

    def _find_time_column(self, X: Any) -> int | None:
        """Check that the model accepts the matrix `X`, and return the index of its time column, if any."""
        if X.ndim != 2:
            raise ValueError(f"X must have two dimensions, rows and features, not {X.ndim}")
        known_names = _get_known_names(self._encoder)
        if known_names and not any(isinstance(name, int) for name in known_names):
            example = sort_values(known_names)[0]
            raise ValueError(f"the model has named features, such as {example!r}, so X must be a data frame")
        if not scipy.sparse.issparse(X) and len(X):
            _check_columns_present(known_names.difference(range(X.shape[1])), f"X of shape {X.shape}")
        name = self._encoder.time_feature
        return int(name) if isinstance(name, Integral) and 0 <= int(name) < X.shape[1] else None

    def _encode_sparse(self, X: Any) -> SparseRows:
        """Encode a SciPy sparse matrix. Only the features that have entries get columns."""
        time_column = self._find_time_column(X)
        if self._encoder.key_features:
            raise ValueError(
                "by names a feature, so X must be a data frame, an array or dicts, and not sparse"
            )
        for name in (name for name in self._encoder.feature_types if isinstance(name, Integral)):
            raise ValueError(f"kinds names the column {name}, but a sparse matrix has only numeric features")
        X = scipy.sparse.csr_array(
            X, copy=time_column is not None or not getattr(X, "has_canonical_format", False)
        )
        X.sum_duplicates()
        if time_column is not None:
            self.times = X[:, [time_column]].toarray()[:, 0]
            X.data[X.indices == time_column] = 0
            X.eliminate_zeros()
        if X.shape[1] <= 4 * X.nnz:  # Here a mask of all features is faster than sorting the entries.
            is_present = np.zeros(X.shape[1], dtype=bool)
            is_present[X.indices] = True
            present_features = np.flatnonzero(is_present)
            present_indices = (np.cumsum(is_present, dtype=np.int32) - 1)[X.indices]
        else:
            present_features, present_indices = np.unique(X.indices, return_inverse=True)
        columns = np.array(self._encoder.assign_columns(present_features.tolist()), dtype=np.int32)
        self.sources = [EMPTY_SOURCE] * X.shape[0]
        return SparseRows(X.indptr, columns[present_indices], X.data)

    def _encode_array(self, X: NDArray[Any]) -> SparseRows:
        """Encode a dense array: directly if it is numeric and has no declared feature, or else by row."""
        time_column = self._find_time_column(X)
        names = [name for name in range(X.shape[1]) if name != time_column]
        if time_column is not None:
            self.times = X[:, time_column]
            X = X[:, names]
        encoder = self._encoder
        if (
            X.dtype.kind in "biuf"
            and encoder.feature_types.keys().isdisjoint(names)
            and not encoder.key_features
        ):
            return self._encode_matrix(X, names)
        return self._encode_table(names, X if X.dtype.kind in "mM" else X.tolist())

    def _is_pandas(self) -> bool:
        return bool(self._frame.implementation.is_pandas_like())

    def wrap_series(self, values: NDArray[Any]) -> Any:
        """Return `values`, of shape (n_rows,), as a series if `X` was a data frame, or else unchanged."""
        if self._frame is None:
            return values
        namespace = nw.get_native_namespace(self._frame)
        if self._is_pandas():
            return namespace.Series(values, index=self._frame.to_native().index)
        return nw.new_series("prediction", values.tolist(), backend=namespace).to_native()

    def wrap_frame(self, values: NDArray[Any], labels: Sequence[Any]) -> Any:
        """Return `values`, of shape (n_rows, n_labels), as a frame if `X` was one, or else unchanged."""
        if self._frame is None:
            return values
        namespace = nw.get_native_namespace(self._frame)
        if self._is_pandas():
            columns = namespace.Index(labels, tupleize_cols=False)
            return namespace.DataFrame(values, index=self._frame.to_native().index, columns=columns)
        return nw.from_dict(dict(zip(map(str, labels), values.T, strict=True)), backend=namespace).to_native()
