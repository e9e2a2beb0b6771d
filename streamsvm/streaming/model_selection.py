"""Infer the task from a model or from targets, and build a model from its name and text parameters."""

import ast
import datetime
import inspect
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, Literal

from river import base, compose

from streamsvm.io.read.diagnostics import MAX_HEAD_ROWS, quote_value
from streamsvm.io.source import Source
from streamsvm.preprocessing.labels import MAX_CLASSES
from streamsvm.streaming.integer_targets import MAX_INTEGER_CLASSES, are_class_codes
from streamsvm.streaming.introspection import is_forecaster

TaskType = Literal["classification", "regression", "detection"]

KEYED_MODEL_NAMES = ("autoforecaster", "autodetector")

_MAX_SCANNED_ROWS = 100_000
_MIN_DAILY_FRACTION = 0.8
_MAX_GAP_RATIO = 3  # A weekend between business days.

_PARAM_LITERALS = {"true": True, "false": False, "none": None, "null": None}


def get_model_task(model: Any) -> TaskType:
    """Return the task of a River model or pipeline, or raise TypeError if it has none."""
    if isinstance(model, compose.Pipeline):
        return get_model_task(list(model.steps.values())[-1])
    if isinstance(model, base.Classifier):
        return "classification"
    if isinstance(model, base.Regressor) or is_forecaster(model):
        return "regression"
    if isinstance(model, base.AnomalyDetector | base.AnomalyFilter):
        return "detection"
    raise TypeError(f"{type(model).__name__} is not a River classifier, regressor or anomaly detector")


def infer_task(targets: Sequence[Any], name: str = "", is_daily: bool = False) -> TaskType:
    """Infer whether the first `targets` of a stream are class labels or regression targets.

    For integers, `name` and `is_daily` are further evidence, as in `are_class_codes`.

    >>> [infer_task(targets) for targets in (["cat", "dog"], [3, 5, 8], [0.5, 2], range(0, 900, 9))]
    ['classification', 'classification', 'regression', 'regression']
    """
    counts = Counter(targets)
    if not _are_numbers(counts):
        return "classification"
    if _has_non_integers(counts):
        return "regression"
    integer_counts = Counter({int(y): count for y, count in counts.items()})
    return "classification" if are_class_codes(integer_counts, name, is_daily) else "regression"


def infer_source_task(source: Source) -> TaskType:
    """Infer the task from the first targets of `source`, the name of their column, and the rows' dates."""
    targets = source.head_targets
    if source.reread_rows and len(source.head_rows) == MAX_HEAD_ROWS and _are_sorted_integers(targets):
        # The head of a table that is sorted by its target may have only one or two values.
        targets = [y for _, y, *_ in islice(source.reread_rows(), _MAX_SCANNED_ROWS) if y is not None]
    return infer_task(targets, source.schema.target or "", _has_daily_rows(source))


def _are_sorted_integers(targets: list[Any]) -> bool:
    return all(type(y) is int for y in targets) and sorted(targets) in (targets, targets[::-1])


def _has_daily_rows(source: Source) -> bool:
    """Return whether a date column, or the time column, gives each of the first rows its own day."""
    rows = source.head_rows
    date_names = [name for name, column_type in source.schema.column_types.items() if column_type == "date"]
    columns = [[x.get(name) for x, _, _, _ in rows] for name in date_names]
    columns.append([keywords.get("t") for _, _, keywords, _ in rows])
    for column in columns:
        days = [value.toordinal() for value in column if isinstance(value, datetime.date)]
        # Distinct days with irregular gaps, such as dates of birth, are not the steps of a series.
        gaps = [later - earlier for earlier, later in pairwise(sorted(days))]
        max_gap = _MAX_GAP_RATIO * min(gaps, default=0)
        if sum(0 < gap <= max_gap for gap in gaps) >= _MIN_DAILY_FRACTION * len(rows):
            return True
    return False


def check_source_targets(task: TaskType, source: Source) -> None:
    """Raise ValueError if the first targets of `source` are incompatible with `task`."""
    if task == "detection":
        return
    source.require_target()
    counts = Counter(source.head_targets)
    if task == "classification":
        _check_class_counts(counts)
    elif counts and all(isinstance(y, str) for y in counts):
        raise ValueError(
            f"a regressor needs numbers, but the target holds text such as {quote_value(min(counts))}"
        )


def _check_class_counts(counts: Counter[Any]) -> None:
    """Raise ValueError if the target `counts` indicate a continuous target or too many classes."""
    description = f"{len(counts):,} different values in its first {counts.total():,} rows"
    has_too_many = len(counts) > MAX_CLASSES
    if _are_numbers(counts):
        continuity_signs = [
            len(counts) > MAX_INTEGER_CLASSES,
            len(counts) > counts.total() / 2,
            _has_non_integers(counts),
        ]
        if has_too_many or sum(continuity_signs) >= 2:
            raise ValueError(
                f"the target is continuous, with {description}: use a regressor, such as --model autosvr"
            )
    if has_too_many:
        raise ValueError(f"the target has {description}, over the limit of {MAX_CLASSES} classes")


def _are_numbers(values: Counter[Any]) -> bool:
    return all(isinstance(y, int | float) and not isinstance(y, bool) for y in values)


def _has_non_integers(values: Counter[Any]) -> bool:
    return any(y % 1 for y in values)


def parse_params(texts: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` strings. A value is a number, true, false, none, a dict, a list, or else text.

    >>> parse_params(["C=10", "kernel=rbf", "window=none", "class_weight={1: 5}"])
    {'C': 10, 'kernel': 'rbf', 'window': None, 'class_weight': {1: 5}}
    """
    params = {}
    for text in texts:
        key, separator, value = map(str.strip, text.partition("="))
        if not (key and separator and value):
            raise ValueError(f"a parameter is written KEY=VALUE, not {text!r}")
        params[key.replace("-", "_")] = _parse_param_value(value)
    return params


def _parse_param_value(text: str) -> Any:
    """Parse `text` as a keyword, a number, JSON or a Python literal, or return it unchanged."""
    if text.lower() in _PARAM_LITERALS:
        return _PARAM_LITERALS[text.lower()]
    for parse in (int, float, json.loads, ast.literal_eval):
        try:
            return parse(text)
        except ValueError, SyntaxError:
            continue
    return text


def to_by_parameter(key_features: Sequence[Any]) -> Any:
    """Return the value of the parameter `by` for `key_features`: None, one name, or a list of names."""
    return list(key_features) if len(key_features) > 1 else next(iter(key_features), None)


def check_model_accepts_keys(name: str) -> None:
    """Raise ValueError if the model `name` cannot hold several series."""
    if name.lower() not in KEYED_MODEL_NAMES:
        raise ValueError(f"--by applies to {' and '.join(KEYED_MODEL_NAMES)}, not to {name}")


def build_model(
    name: str, params: Mapping[str, Any], *, standardize: bool = False, labels: Sequence[Any] = ()
) -> Any:
    """Build a model from its name on the command line.

    Parameters
    ----------
    name
        A key of `MODELS`, in any case.
    params
        The arguments of the model's constructor.
    standardize
        The default of that parameter, for a model that has it.
    labels
        Some of the stream's labels. The keys of `class_weight` are converted to their type, because the
        command line does not distinguish 1 from "1".

    Returns
    -------
    Model
        The untrained model.

    Raises
    ------
    ValueError
        If `name` or a key of `params` is unknown.
    """
    from streamsvm.models.catalog import MODELS  # Slow to import.

    if name.lower() not in MODELS:
        raise ValueError(f"there is no model {name!r}; the models are {', '.join(MODELS)}")
    model_class = MODELS[name.lower()]
    accepted = inspect.signature(model_class).parameters
    if "by" in params:
        check_model_accepts_keys(name)
    if unknown := [key for key in params if key not in accepted]:
        raise ValueError(f"{name} has no parameter {unknown[0]!r}; it has {', '.join(accepted)}")
    params = dict(params)
    if "standardize" in accepted:
        params.setdefault("standardize", standardize)
    if labels and isinstance(weights := params.get("class_weight"), dict):
        convert_key: Any = str if isinstance(labels[0], str) else lambda key: _parse_param_value(str(key))
        params["class_weight"] = {convert_key(key): weight for key, weight in weights.items()}
    return model_class(**params)
