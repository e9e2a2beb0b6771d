"""The estimators' parameters: their validation, conversion to `Settings`, and inherited documentation."""

import dataclasses
import datetime
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from streamsvm.core import (
    ACCURACY,
    BALANCED_ACCURACY,
    C_SVC,
    EPSILON_SVR,
    EVICTION_POLICIES,
    F1,
    GAMMA_QUANTILES,
    KERNELS,
    LOSSES,
    MULTICLASS_SCHEMES,
    SOLVERS,
    Settings,
)
from streamsvm.preprocessing.feature_types import DECLARABLE_TYPES
from streamsvm.preprocessing.scalars import max_age_to_seconds
from streamsvm.preprocessing.series_keys import get_key_features


class _DefaultWindow(int):
    """The default window size. Its type distinguishes it from an equal explicit size, which never grows.

    Pickles store this class's module and name, so neither may change.
    """


DEFAULT_WINDOW: int = _DefaultWindow(2000)
DEFAULT_PARTITIONED_WINDOW: int = _DefaultWindow(100_000)  # For `AutoSVC` and `AutoSVR`.

# A predicate, and a description of the values that it accepts.
ParameterConstraint = tuple[Callable[[Any], bool], str]
METRICS = {"accuracy": ACCURACY, "balanced_accuracy": BALANCED_ACCURACY, "f1": F1}
# Keyed by class name, because importing river.metrics would double the import time.
_RIVER_METRICS = {
    "Accuracy": ACCURACY,
    "BalancedAccuracy": BALANCED_ACCURACY,
    "MacroRecall": BALANCED_ACCURACY,
    "GeometricMean": BALANCED_ACCURACY,
    "F1": F1,
    "MacroF1": F1,
}

# The position before a NumPy-style section header, and one entry of a Parameters section.
_SECTION_START = re.compile(r"^(?=\w[\w ]*\n-{3,}$)", re.MULTILINE)
_PARAMETER_ENTRY = re.compile(r"^(\w+(?:, \w+)*)((?: :.*)?(?:\n+ .*)*)", re.MULTILINE)
_PARAMETERS_HEADER = "Parameters\n----------\n"


def is_default_window(window: Any) -> bool:
    """Return whether `window` is the default value, and not one that the user passed."""
    return isinstance(window, _DefaultWindow)


def with_window_size(params: Mapping[str, Any], size: int | None) -> dict[str, Any]:
    """Return `params` with a window of `size`, which is still a default window if that of `params` is."""
    return {
        **params,
        "window": _DefaultWindow(size) if size and is_default_window(params["window"]) else size,
    }


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_key_parameter(value: Any) -> bool:
    names = get_key_features(value)
    return all(isinstance(name, str | Integral) for name in names) and len(set(names)) == len(names)


def _make_integer_constraint(minimum: int, maximum: float = math.inf) -> ParameterConstraint:
    """Return a constraint that accepts the integers from `minimum` to `maximum`, inclusive."""
    description = (
        f"an integer from {minimum} to {maximum}"
        if maximum < math.inf
        else f"an integer of at least {minimum}"
    )
    return (
        lambda v: isinstance(v, Integral) and not isinstance(v, bool) and minimum <= int(v) <= maximum,
        description,
    )


def _make_choice_constraint(choices: Collection[str]) -> ParameterConstraint:
    return lambda v: isinstance(v, str) and v in choices, "one of " + ", ".join(map(repr, choices))


def _make_union_constraint(*constraints: ParameterConstraint) -> ParameterConstraint:
    return lambda v: any(predicate(v) for predicate, _ in constraints), ", or ".join(
        description for _, description in constraints
    )


_NONE: ParameterConstraint = lambda v: v is None, "None"
_POSITIVE: ParameterConstraint = lambda v: _is_number(v) and 1e-100 <= float(v) <= 1e100, "a number above 0"
_NON_NEGATIVE: ParameterConstraint = (
    lambda v: _is_number(v) and 0 <= float(v) <= 1e100,
    "a non-negative number",
)
_FEATURE_TYPE = _make_choice_constraint(DECLARABLE_TYPES)
_CLASS_WEIGHTS: ParameterConstraint = (
    lambda v: isinstance(v, Mapping) and all(map(_NON_NEGATIVE[0], v.values())),
    "a dict of non-negative weights by label",
)
_CONSTRAINTS: dict[str, ParameterConstraint] = {
    "C": _make_union_constraint(_POSITIVE, (lambda v: isinstance(v, float) and v == math.inf, "math.inf")),
    "nu": (lambda v: _is_number(v) and 0 < v <= 1, "a number above 0 and at most 1"),
    "epsilon": _NON_NEGATIVE,
    "loss": _make_choice_constraint(LOSSES),
    "theta": (lambda v: _is_number(v) and 0 <= v <= 1, "a number from 0 to 1"),
    "a": _POSITIVE,
    "c": _NON_NEGATIVE,
    "kernel": _make_union_constraint(_make_choice_constraint(KERNELS), (callable, "a function")),
    "gamma": _make_union_constraint(
        _NON_NEGATIVE, _make_choice_constraint(("scale", "auto", *GAMMA_QUANTILES))
    ),
    "degree": _make_integer_constraint(0, 100),
    "coef0": (_is_number, "a number"),
    "window": _make_union_constraint(_make_integer_constraint(1), _NONE),
    "max_age": _make_union_constraint(
        _POSITIVE,
        (lambda v: isinstance(v, datetime.timedelta) and v.total_seconds() > 0, "a timedelta above 0"),
        _NONE,
    ),
    "time_feature": (lambda v: getattr(v, "__hash__", None) is not None, "a feature's name, or None"),
    "by": (_is_key_parameter, "a feature's name, a list of distinct names, or None"),
    "kinds": _make_union_constraint(
        (
            lambda v: isinstance(v, Mapping) and all(map(_FEATURE_TYPE[0], v.values())),
            f"a dict by feature of {_FEATURE_TYPE[1]}",
        ),
        _NONE,
    ),
    "evict": _make_choice_constraint(EVICTION_POLICIES),
    "solver": _make_choice_constraint(SOLVERS),
    "update_every": _make_integer_constraint(1),
    "tol": (lambda v: _is_number(v) and v > 0, "a number above 0"),
    "cache_size": _POSITIVE,
    "working_set_size": _make_integer_constraint(4, 8192),
    "multiclass": _make_choice_constraint(MULTICLASS_SCHEMES),
    "class_weight": _make_union_constraint(_CLASS_WEIGHTS, _make_choice_constraint(("balanced",)), _NONE),
    "metric": _make_union_constraint(
        _make_choice_constraint(METRICS),
        (
            lambda v: type(v).__module__.startswith("river.metrics") and type(v).__name__ in _RIVER_METRICS,
            "River's " + ", ".join(_RIVER_METRICS),
        ),
        _NONE,
    ),
    "standardize": (lambda v: isinstance(v, bool | np.bool_), "True or False"),
    "n_jobs": _make_union_constraint(
        _make_integer_constraint(1, 1024),
        (lambda v: isinstance(v, Integral) and int(v) < 0, "-1 for all cores, -2 for all but one, and so on"),
    ),
}


def check_params(params: Mapping[str, Any]) -> None:
    """Raise a ValueError that names the first invalid parameter in `params`, if there is one."""
    for name, value in params.items():
        predicate, description = _CONSTRAINTS[name]
        if not predicate(value):
            raise ValueError(f"{name} must be {description}, not {value!r}")
    if params.get("time_feature") in get_key_features(params.get("by")):
        raise ValueError(f"by and time_feature must not name the same feature, {params['time_feature']!r}")
    if params.get("kernel") == "poly" and params["coef0"] < 0:
        raise ValueError(
            f"coef0 must be at least 0 for a positive semi-definite 'poly' kernel, not {params['coef0']!r}"
        )


def get_metric_code(metric: Any) -> int:
    """Return the core's code for `metric`, which is a name or a River metric."""
    return METRICS[metric] if isinstance(metric, str) else _RIVER_METRICS[type(metric).__name__]


def build_settings(svm_type: int, params: Mapping[str, Any], **overrides: Any) -> Settings:
    """Convert an estimator's parameters to the settings of one SVM.

    Parameters
    ----------
    svm_type
        The core's code for the SVM's type, such as C_SVC.
    params
        The validated parameters. Each is copied to the `Settings` field of the same name, if there is one.
    **overrides
        `Settings` fields that take precedence over `params`.

    Returns
    -------
    Settings
    """
    field_names = {field.name for field in dataclasses.fields(Settings)}
    values = {name: value for name, value in params.items() if name in field_names}
    if math.isinf(values.get("C", 1.0)) and (svm_type not in (C_SVC, EPSILON_SVR) or "loss" in values):
        raise ValueError("C must be finite for this model, not inf: only SVC and SVR have a hard margin")
    if values.get("loss") != "flame":
        values["theta"] = 0.0
    if values.get("n_jobs", 1) < 0:
        values["n_jobs"] = max((os.cpu_count() or 1) + 1 + values["n_jobs"], 1)
    values["max_age"] = max_age_to_seconds(params["max_age"])
    return Settings(
        svm_type=svm_type, balanced=params.get("class_weight") == "balanced", **(values | overrides)
    )


def _split_docstring(cls: type) -> tuple[str, dict[str, str], list[str]]:
    """Split a class's own docstring into its summary, its parameter entries by name, and other sections."""
    summary, *sections = _SECTION_START.split(inspect.cleandoc(vars(cls).get("__doc__") or ""))
    entries: dict[str, str] = {}
    other_sections = []
    for section in sections:
        if section.startswith(_PARAMETERS_HEADER):
            for names, description in _PARAMETER_ENTRY.findall(section.removeprefix(_PARAMETERS_HEADER)):
                entries |= {name: name + description for name in names.split(", ")}
        else:
            other_sections.append(section)
    return summary, entries, other_sections


def inherit_parameter_docs[Class: type](cls: Class) -> Class:
    """Complete the Parameters section of a dataclass's docstring with the entries of its base classes.

    Each class describes only its own fields, in NumPy style, so each parameter is described once.

    Parameters
    ----------
    cls
        An estimator class. A scikit-learn adapter also inherits the entries of its `model_class`.

    Returns
    -------
    type
        The same class. Its docstring lists the parameters in the order of the constructor's signature.
    """
    entries: dict[str, str] = {}
    for source in reversed([*cls.__mro__, *getattr(cls, "model_class", object).__mro__]):
        entries |= _split_docstring(source)[1]
    parameters = "\n".join(entries[name] for name in inspect.signature(cls).parameters if name in entries)
    summary, _, other_sections = _split_docstring(cls)
    sections = (summary, _PARAMETERS_HEADER + parameters, *other_sections)
    cls.__doc__ = "\n\n".join(section.rstrip() for section in sections)
    return cls
