"""The validation of raw tables. Values keep their types, because the streaming model parses them."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import assert_all_finite, check_array, column_or_1d

from streamsvm.preprocessing.frames import to_frame
from streamsvm.preprocessing.numbers import is_missing


def validate_table(X: Any, estimator_name: str) -> Any:
    """Return a non-empty data frame unchanged, and any other `X` as a two-dimensional array or CSR matrix."""
    if (frame := to_frame(X)) is not None:
        if 0 in frame.shape:
            raise ValueError(f"X must have at least one row and one column, but its shape is {frame.shape}")
        return X
    if isinstance(nw.from_native(X, pass_through=True), nw.LazyFrame):
        raise TypeError(f"X must be an eager data frame, not a {type(X).__name__}: collect it first")
    is_list = isinstance(X, list | tuple)
    if is_list and X and isinstance(X[0], Mapping):
        raise TypeError("X must have a fixed set of columns: convert the list of dicts to a data frame")
    # NumPy would convert the numbers of a nested list to strings, if it also has a string.
    dtype = object if is_list else None
    return check_array(
        X, accept_sparse="csr", dtype=dtype, ensure_all_finite=False, estimator=estimator_name, input_name="X"
    )


def validate_targets(y: Any, n_rows: int) -> NDArray[Any]:
    """Return `y` as an array of shape (n_rows,). Raise ValueError for a missing or infinite value."""
    targets: NDArray[Any] = column_or_1d(y, warn=True)
    if len(targets) != n_rows:
        raise ValueError(f"y has {len(targets)} values for the {n_rows} rows of X")
    if targets.dtype == object:  # scikit-learn's check does not recognize None or pandas' NA.
        for index in (index for index, value in enumerate(targets) if is_missing(value)):
            raise ValueError(f"y must have no missing value, but row {index} has {targets[index]!r}")
    assert_all_finite(targets, input_name="y")
    return targets


def rename_columns(X: Any, names: Sequence[Any]) -> Any:
    """Return the validated table `X` in a form whose columns the streaming model reads as `names`."""
    frame = to_frame(X)
    if list(range(X.shape[1]) if frame is None else frame.columns) == list(names):
        return X
    if frame is not None and frame.implementation.is_pandas_like():
        return X.set_axis(names, axis=1)
    return to_dicts(X, names)


def to_dicts(X: Any, names: Sequence[Any]) -> list[dict[Any, Any]]:
    """Convert each row of the validated table `X` to a dict whose keys are `names`."""
    if (frame := to_frame(X)) is not None:
        rows = frame.iter_rows()
    else:
        rows = X.toarray() if sparse.issparse(X) else X
    return [dict(zip(names, row, strict=True)) for row in rows]
