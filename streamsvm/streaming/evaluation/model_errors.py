"""The rule that decides whether an error from a model's prediction or update rejects the row.

streamsvm's estimators raise `InvalidSampleError` for an invalid row, so any other error from them is a bug.
Third-party estimators and pipeline steps have no such exception, and are judged by Python's conventions.
"""

from collections.abc import Container, Mapping
from numbers import Real
from traceback import walk_tb
from typing import Any, NoReturn

from streamsvm.errors import UNEXPECTED_ERROR_NOTE, InvalidSampleError
from streamsvm.models.base import Model


class ThirdPartyRejectionError(InvalidSampleError):
    """A third-party estimator or pipeline step failed on a row. `__cause__` is its exception."""


def raise_model_error(error: Exception, model: Any, x: Any, y: Any, classes: Container[Any]) -> NoReturn:
    """Raise `error`, as an `InvalidSampleError` if the row has caused it.

    Parameters
    ----------
    error
        The exception that is being handled.
    model
        The estimator or pipeline that was called.
    x, y
        The row's features, and its target or None.
    classes
        The labels that `model` has already accepted.
    """
    if isinstance(error, InvalidSampleError):
        raise error
    # A TypeError on a row of numbers cannot come from the types in that row.
    is_value_dependent = isinstance(error, ValueError | ArithmeticError) or (
        isinstance(error, TypeError) and _has_non_numeric_value(x, y, classes)
    )
    if is_value_dependent and not isinstance(model, Model) and _is_from_third_party(error):
        raise ThirdPartyRejectionError(str(error)) from error
    if UNEXPECTED_ERROR_NOTE not in getattr(error, "__notes__", ()):
        error.add_note(UNEXPECTED_ERROR_NOTE)
    raise error


def _has_non_numeric_value(x: Any, y: Any, classes: Container[Any]) -> bool:
    """Return whether a feature in `x` is not a number, or `y` is neither a number nor one of `classes`."""
    has_numeric_features = isinstance(x, Mapping) and all(isinstance(value, Real) for value in x.values())
    return not (has_numeric_features and (y is None or isinstance(y, Real) or y in classes))


def _is_from_third_party(error: Exception) -> bool:
    """Return whether `error` was raised in another package's code, outside any call to a streamsvm model."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if any(isinstance(frame.f_locals.get("self"), Model) for frame in frames):
        return False
    return any(not frame.f_globals.get("__name__", "").startswith("streamsvm.") for frame in frames)
