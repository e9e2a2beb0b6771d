"""The warning that models emit about features and labels."""

import itertools
import sys
import traceback
import warnings
from typing import Any


class FeatureWarning(UserWarning):
    """A warning that a model excludes a feature, or may misinterpret a feature or a label.

    The model's `columns` property shows how it uses each feature.

    Examples
    --------
    >>> import warnings
    >>> from streamsvm import SVC, FeatureWarning
    >>> with warnings.catch_warnings(action="ignore", category=FeatureWarning):
    ...     SVC().learn_one({"day": "01/12/2017"}, "busy")
    """


def warn_about_feature(
    name: Any, problem: str, suggested_type: str | None = None, advice_suffix: str = ""
) -> None:
    """Emit a `FeatureWarning` about one feature.

    Parameters
    ----------
    name
        The feature's name.
    problem
        The text that follows the name.
    suggested_type
        The value for `kinds` to recommend, if any.
    advice_suffix
        The text that follows that recommendation.
    """
    advice = (
        "" if suggested_type is None else f"; give kinds={{{name!r}: {suggested_type!r}}} {advice_suffix}"
    )
    emit_feature_warning(f"feature {name!r} {problem}{advice}")


def emit_feature_warning(message: str) -> None:
    """Emit a `FeatureWarning` that is attributed to the caller of the library."""
    warnings.warn(FeatureWarning(message), stacklevel=_find_caller_stack_level())


def _find_caller_stack_level() -> int:
    """Return the `stacklevel` of the innermost frame outside this package."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 1, None)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return 1 + len(list(itertools.takewhile(lambda name: name.startswith("streamsvm."), modules)))
