"""Conversion of the frames, columns and scalars of pandas, Polars and pyarrow. None of them is imported."""

from typing import Any

import narwhals.stable.v2 as nw
from narwhals.dependencies import get_pandas, get_pyarrow


def to_frame(value: Any) -> Any:
    """Return `value` as a Narwhals data frame, or None if it is not an eager data frame."""
    if (pyarrow := get_pyarrow()) and isinstance(value, pyarrow.RecordBatch):
        value = pyarrow.Table.from_batches([value])
    return nw.from_native(value, eager_only=True) if nw.dependencies.is_into_dataframe(value) else None


def has_sparse_columns(frame: Any) -> bool:
    """Return whether the Narwhals `frame` has pandas' sparse columns, as those of River's vectorizers do."""
    return frame.implementation.is_pandas() and any(
        isinstance(dtype, get_pandas().SparseDtype) for dtype in frame.to_native().dtypes
    )


def column_to_list(value: Any) -> list[Any] | None:
    """Return the Python values of a data frame's column, or None if `value` is not a column."""
    if (pyarrow := get_pyarrow()) and isinstance(value, pyarrow.Array):
        value = pyarrow.chunked_array([value])
    if nw.dependencies.is_into_series(value):
        return list(nw.from_native(value, series_only=True).to_list())
    return None


def convert_period(value: Any) -> Any:
    """Convert a pandas `Period` to the datetime of its start. Return other values unchanged."""
    return value.start_time if (pandas := get_pandas()) and isinstance(value, pandas.Period) else value


def format_interval(value: Any) -> str | None:
    """Return a pandas `Interval` as a string such as "(18, 30]", or None if `value` is not an interval."""
    if not ((pandas := get_pandas()) and isinstance(value, pandas.Interval)):
        return None
    # In a column with a missing value, pandas converts integer bounds to floats.
    left, right = (str(bound).removesuffix(".0") for bound in (value.left, value.right))
    return f"{'[' if value.closed_left else '('}{left}, {right}{']' if value.closed_right else ')'}"


def unwrap_scalar(value: Any) -> Any:
    """Convert a pyarrow scalar, or each one in a tuple, to its Python value. Return other values unchanged.

    Indexing or iterating a pyarrow column gives such scalars, which never equal a Python value.
    """
    if (pyarrow := get_pyarrow()) is None:
        return value
    if type(value) is tuple and any(isinstance(item, pyarrow.Scalar) for item in value):
        return tuple(map(unwrap_scalar, value))
    return value.as_py() if isinstance(value, pyarrow.Scalar) else value
