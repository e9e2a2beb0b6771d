"""Choose between a classifier and a regressor for a topic that had no labels when its consumer started."""

from collections.abc import Iterable
from typing import Any

from streamsvm.io.read.schema import Schema
from streamsvm.models.base import read_held_samples
from streamsvm.models.held_samples import read_held_keywords
from streamsvm.preprocessing.numbers import parse_number
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.evaluation.pending_labels import PendingSample
from streamsvm.streaming.integer_targets import MAX_INTEGER_CLASSES
from streamsvm.streaming.model_selection import TaskType, build_model
from streamsvm.streaming.sample_task import infer_sample_task

# The numbers of integer labels from which a regressor can be chosen. A few class codes are mostly distinct,
# as quantities are, so labels that could be codes need a larger sample.
_MIN_LABELS = 16
_MIN_SMALL_LABELS = 64
_MIN_ZERO_BASED_LABELS = 256
_MAX_LABELS = 1024
_MAX_SMALL_LABEL = 63


def parse_numeric_label(label: Any) -> Any:
    """Convert a numeric string to a number, because some producers write all numbers as strings."""
    number = parse_number(label, ".") if isinstance(label, str) else None
    return label if number is None else number


class TaskSelector:
    """Decides from the arriving labels whether a regressor must replace a provisional `AutoSVC`.

    Parameters
    ----------
    label_count
        The number of labels so far, which were all integers.
    explain
        Whether the regressor's replies have reasons.
    """

    def __init__(self, label_count: int = 0, explain: bool = False) -> None:
        self.label_count = label_count
        self._explain = explain

    def select_task(
        self, label: Any, model: Any, pending_samples: Iterable[PendingSample], schema: Schema
    ) -> TaskType | None:
        """Return the task, or None if `label` and the labels of the earlier samples do not determine it."""
        label = parse_numeric_label(label)
        if type(label) not in (int, float):
            return "classification"
        if label % 1:
            return "regression"
        self.label_count += 1
        if self.label_count < _MIN_LABELS or self.label_count.bit_count() > 1:  # Only at powers of two.
            return None
        samples = [*zip(*read_held_samples(model), strict=True)]
        samples += [(sample.x, sample.label) for sample in pending_samples if sample.label is not None]
        samples = [(x, parse_numeric_label(y)) for x, y in samples] or [({}, label)]
        task = infer_sample_task(samples, schema.target or "", schema.date_order)
        if task == "classification":
            return task if self.label_count >= _MAX_LABELS else None
        return task if self.label_count >= _get_min_label_count([y for _, y in samples]) else None

    def build_regression_evaluator(self, evaluator: PrequentialEvaluator) -> PrequentialEvaluator:
        """Return an evaluator of an `AutoSVR` with the parameters and the samples of `evaluator.model`."""
        classifier = evaluator.model
        accepted_names = build_model("autosvr", {}).params
        regressor = build_model(
            "autosvr", {name: value for name, value in classifier.params.items() if name in accepted_names}
        )
        for x, y, keywords in zip(
            *read_held_samples(classifier), read_held_keywords(classifier), strict=True
        ):
            regressor.learn_one(x, parse_numeric_label(y), **keywords)
        new_evaluator = PrequentialEvaluator(regressor).configure(explain=self._explain)
        new_evaluator.n_rows, new_evaluator.n_unlabelled = evaluator.n_rows, evaluator.n_unlabelled
        return new_evaluator


def _get_min_label_count(labels: list[Any]) -> int:
    """Return the number of labels in the range of `labels` that can show that they are not class codes."""
    if min(labels) < 0 or max(labels) > _MAX_SMALL_LABEL:
        return _MIN_LABELS
    is_zero_based = min(labels) <= 1 and max(labels) >= MAX_INTEGER_CLASSES
    return _MIN_ZERO_BASED_LABELS if is_zero_based else _MIN_SMALL_LABELS
