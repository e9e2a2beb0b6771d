"""A classifier's output: its probabilities, its positive class, and the threshold that predicts it."""

import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from river import base, compose

from streamsvm.errors import InvalidSampleError
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.io.typed_json import decode_value, encode_value
from streamsvm.models.classifiers import BaseClassifier, get_class_counts, predict_label_and_probabilities
from streamsvm.preprocessing.numbers import parse_number
from streamsvm.preprocessing.scalars import sort_values, to_builtin
from streamsvm.streaming.evaluation.alerts import MIN_ALERT_RATE, AlertBudget
from streamsvm.streaming.evaluation.metrics import BinnedAUC, ClassificationMetrics, compute_ratio
from streamsvm.streaming.evaluation.outputs import TaskOutput

# Pairs of a positive and a negative label, in lower case.
_CONVENTIONAL_LABEL_PAIRS = [
    ("true", "false"),
    ("yes", "no"),
    ("y", "n"),
    ("1", "0"),
    ("1", "-1"),
    ("positive", "negative"),
]

# The predicted class and the probabilities, which may be empty if they are not needed.
LabelWithProbabilities = tuple[Any, dict[Any, float]]


def format_label(label: Any) -> str:
    """Format `label` as the key of a JSON object.

    >>> format_label("spam"), format_label(True), format_label(3)
    ('spam', 'true', '3')
    """
    return json.dumps(label) if isinstance(label, bool) else str(label)


def find_class_by_name(name: Any, labels: Collection[Any]) -> Any:
    """Return the member of `labels` that matches `name`, or None.

    `name` may be text from the command line. Without an exact match, case is ignored and numbers are parsed.
    """
    text = format_label(name)
    number = parse_number(text, ".")
    exact_matches = (label for label in labels if format_label(label) == text)
    loose_matches = (
        label for label in labels if format_label(label).lower() == text.lower() or label == number
    )
    return next(exact_matches, next(loose_matches, None))


def check_binary_labels(labels: Collection[Any], name: Any) -> None:
    """Raise ValueError if there are more than two `labels`, or two that exclude the positive class `name`."""
    label_list = ", ".join(map(quote_value, sort_values(labels)[:3]))
    if len(labels) > 2:
        raise InvalidSampleError(
            "a threshold, an alert rate and a positive class are for two classes, "
            f"but the labels include {label_list}"
        )
    if name is not None and len(labels) == 2 and find_class_by_name(name, labels) is None:
        raise InvalidSampleError(
            f"the positive class is {quote_value(name)}, but the classes are {label_list}"
        )


def find_conventional_positive_class(labels: Collection[Any]) -> Any:
    """Return the positive label of a conventional pair, such as True and False, or None for other labels."""
    for positive, negative in _CONVENTIONAL_LABEL_PAIRS:
        label = find_class_by_name(positive, labels)
        if label is not None and find_class_by_name(negative, labels) is not None:
            return label
    return None


def select_minority_class(counts: Mapping[Any, int], current: Any = None) -> Any:
    """Return the less frequent of the two classes in `counts`, with hysteresis.

    If the counts do not differ significantly, the result is `current`, or else the label that sorts last.

    >>> select_minority_class({"fraud": 1, "ok": 5}), select_minority_class({"cat": 48, "dog": 52})
    ('fraud', 'dog')
    """
    first, last = sort_values(counts)
    selected = current
    if selected is None:
        selected = first if counts[last] >= 2 * counts[first] else last
    other = first if selected == last else last
    # Three standard deviations, for balanced classes.
    tolerance = 3 * math.sqrt(counts[first] + counts[last])
    return other if counts[selected] - counts[other] > tolerance else selected


def select_positive_class(counts: Mapping[Any, int], name: Any = None) -> Any:
    """Return the class `name`, else the conventional positive class, else the minority class.

    The result is None unless `counts` has exactly two classes.
    """
    if len(counts) != 2:
        return None
    selected = find_conventional_positive_class(counts) if name is None else find_class_by_name(name, counts)
    return select_minority_class(counts) if selected is None else selected


class ThresholdedPrediction(NamedTuple):
    """A prediction whose label comes from comparing the positive class's probability with a threshold."""

    label: Any
    probabilities: dict[Any, float]
    score: float
    is_alert: bool


ClassPrediction = LabelWithProbabilities | ThresholdedPrediction


class ClassificationOutput(TaskOutput[ClassPrediction]):
    """The output of a classifier. With two classes, a row's score is the probability of the positive one.

    Parameters
    ----------
    model
        The classifier.

    Attributes
    ----------
    positive_class
        The class that scores, alerts and precision refer to, or None unless there are two classes.
    binned_auc
        The histograms from which ROC AUC, PR AUC and log loss are computed.
    n_scored, n_alerts
        The number of rows that were compared with a threshold, and of those that alerted.
    """

    SETTING_NAMES = ("threshold", "alert_rate", "positive")

    def __init__(self, model: Any) -> None:
        self.model = model
        self.is_detailed = False
        self.binned_auc = BinnedAUC()
        self.n_scored = 0
        self.n_alerts = 0
        self.has_settings = False
        self.has_threshold = False
        self._predict_with_probabilities = _select_predict_function(model)
        self._fixed_threshold: float | None = None
        self._budget: AlertBudget | None = None
        self._requested_positive_class: Any = None
        # The checkpoint's histograms. They outlive `reset_metrics`, to initialize a new alert budget.
        self._stored_binned_auc = BinnedAUC()
        model_counts = get_class_counts(model) if isinstance(model, BaseClassifier) else {}
        self._set_class_counts({to_builtin(label): count for label, count in model_counts.items()})

    def _set_class_counts(self, counts: dict[Any, int]) -> None:
        """Replace the class counts, and select the positive class from them."""
        self._class_counts = counts
        self.positive_class = select_positive_class(counts, self._requested_positive_class)
        self._is_positive_minority = (
            len(counts) == 2
            and self._requested_positive_class is None
            and find_conventional_positive_class(counts) is None
        )

    def configure(
        self, threshold: float | None = None, alert_rate: float | None = None, positive: Any = None
    ) -> None:
        """Change the settings that are not None. A threshold and an alert rate replace each other.

        Parameters
        ----------
        threshold
            The probability of the positive class at or above which a row alerts.
        alert_rate
            The fraction of rows that should alert. The threshold adapts to achieve it.
        positive
            The positive class, or its name.
        """
        if threshold is not None and alert_rate is not None:
            raise ValueError(
                f"give either a threshold or an alert rate, not both: threshold={threshold!r} "
                f"and alert_rate={alert_rate!r}"
            )
        if threshold is not None and not 0 <= threshold <= 1:
            raise ValueError(f"the threshold is a probability from 0 to 1, not {threshold!r}")
        if alert_rate is not None and not MIN_ALERT_RATE <= alert_rate < 1:
            raise ValueError(
                f"the alert rate must be at least {MIN_ALERT_RATE:.5f} and below 1, not {alert_rate!r}"
            )
        if threshold is None and alert_rate is None and positive is None:
            return
        check_binary_labels(self._class_counts, positive)
        if positive is not None:
            self._requested_positive_class = positive
            previous_class = self.positive_class
            self._set_class_counts(self._class_counts)
            if self.positive_class != previous_class:
                self._reset_budget(())
        if threshold is not None:
            self._fixed_threshold = threshold
            self._budget = None
        elif alert_rate is not None and (self._budget is None or self._budget.alert_rate != alert_rate):
            self._fixed_threshold = None
            self._budget = AlertBudget(alert_rate, self._get_initial_budget_scores(alert_rate))
        self.has_settings = True
        self.has_threshold = self._fixed_threshold is not None or self._budget is not None

    def _get_initial_budget_scores(self, alert_rate: float) -> Iterable[float]:
        """Return past scores for a new budget. With an empty history, its first rows could not alert."""
        if self._budget is not None:
            return self._budget.history.values
        if self.positive_class is None:
            return ()
        return self._stored_binned_auc.sample_scores(self.positive_class, AlertBudget(alert_rate).window_size)

    def _reset_budget(self, scores: Iterable[float]) -> None:
        if self._budget is not None:
            self._budget = AlertBudget(self._budget.alert_rate, scores)

    def get_class_counts(self) -> Mapping[Any, int]:
        """Return the number of learned samples of each class."""
        return self._class_counts

    def check_labels(self, labels: Iterable[Any]) -> None:
        """Raise ValueError if `labels` are incompatible with the settings, which need two classes."""
        if self.has_settings and (new_labels := set(labels).difference(self._class_counts)):
            check_binary_labels([*self._class_counts, *new_labels], self._requested_positive_class)

    def compute_output(self, x: dict[Any, Any]) -> ClassPrediction:
        """Predict the class of `x` and apply the threshold, without changing any state."""
        if self.positive_class is None and not self.is_detailed and len(self._class_counts) > 2:
            return self.model.predict_one(x), {}
        output = self._predict_with_probabilities(self.model, x)
        if not self.has_threshold or (score := self._get_positive_probability(output[1])) is None:
            return output
        probabilities = output[1]
        is_alert = self._budget.is_alert(score) if self._budget else score >= self.threshold
        label = next(label for label in probabilities if (label == self.positive_class) == is_alert)
        return ThresholdedPrediction(label, probabilities, score, is_alert)

    @property
    def threshold(self) -> float:
        """The current threshold on the score, or infinity if there is none."""
        if self._budget is not None:
            return self._budget.threshold
        return math.inf if self._fixed_threshold is None else self._fixed_threshold

    def _get_positive_probability(self, probabilities: Mapping[Any, float]) -> float | None:
        return probabilities.get(self.positive_class) if len(probabilities) == 2 else None

    def record_output(self, output: ClassPrediction) -> None:
        """Update the alert counts and the alert budget with the `output` of an accepted row."""
        if isinstance(output, ThresholdedPrediction):
            self.n_scored += 1
            self.n_alerts += output.is_alert
            if self._budget is not None:
                self._budget.record_score(output.score, output.is_alert)

    def update(self, y: Any, output: ClassPrediction) -> None:
        counts = self._class_counts
        if y not in counts:
            self._set_class_counts(counts | {y: 1})
            return
        counts[y] += 1
        if self.positive_class is None:
            return
        probabilities = output[1]
        if len(probabilities) == 2:
            self.binned_auc.add_row(y, probabilities.get(y, 0.0))
        if self._is_positive_minority and y == self.positive_class:
            self.positive_class = select_minority_class(counts, y)
            if self.positive_class != y:
                self._reset_budget(())

    @property
    def field_names(self) -> tuple[str, ...]:
        return "prediction", "score", "score_class", "probabilities", *["alert"] * self.has_threshold

    def build_reply_fields(self, output: ClassPrediction) -> dict[str, Any]:
        label, probabilities = output[:2]
        score_class = label if len(probabilities) > 2 else self.positive_class
        score = probabilities.get(score_class) if len(probabilities) >= 2 else None
        fields = {
            "prediction": label,
            "score": score,
            "score_class": None if score is None else score_class,
            "probabilities": {format_label(name): probability for name, probability in probabilities.items()},
        }
        if self.has_threshold:
            fields["alert"] = isinstance(output, ThresholdedPrediction) and output.is_alert
        return fields

    def trim_output(self, output: ClassPrediction) -> ClassPrediction:
        """Return the label, with the probabilities only if there are two, since `update` reads no more."""
        return output[0], output[1] if len(output[1]) == 2 else {}

    @property
    def n_rebuild_samples(self) -> int:
        return 0 if self._budget is None else self._budget.window_size

    def rebuild_state(self, labels: Sequence[Any], samples: Sequence[dict[Any, Any]]) -> None:
        """Rebuild the state from `labels` and `samples`. The settings and the alert counts are unchanged."""
        self.binned_auc = BinnedAUC()
        self._stored_binned_auc = BinnedAUC()
        self._set_class_counts(dict(Counter(labels)))
        if self._budget is not None:
            scores = map(
                self._get_positive_probability, self._predict_batch(samples[-self._budget.window_size :])
            )
            self._reset_budget(score for score in scores if score is not None)

    def _predict_batch(self, samples: Sequence[dict[Any, Any]]) -> Iterable[Mapping[Any, float]]:
        """Return the probabilities of each of `samples`, from one call of the model if it supports that."""
        if not samples or self._predict_with_probabilities is not predict_label_and_probabilities:
            return (self._predict_with_probabilities(self.model, x)[1] for x in samples)
        classes = self.model.classes
        return (
            dict(zip(classes, row, strict=True)) for row in self.model.predict_proba_many(samples).tolist()
        )

    def reset_metrics(self) -> None:
        self.binned_auc = BinnedAUC()
        self.n_scored = 0
        self.n_alerts = 0

    def get_summary(self, metrics: ClassificationMetrics) -> dict[str, Any]:
        summary = (
            compute_binary_metrics(self.binned_auc, metrics.class_counts, self.positive_class)
            if len(self._class_counts) <= 2
            else {}
        )
        if self.has_threshold:
            summary["alerts"] = self.n_alerts
            summary["alert_rate"] = compute_ratio(self.n_alerts, self.n_scored)
            summary["threshold"] = None if self.threshold == math.inf else self.threshold
        return summary

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain JSON values."""
        return {
            "threshold": self._fixed_threshold,
            "budget": None if self._budget is None else self._budget.to_state(),
            "named": encode_value(self._requested_positive_class, "a label"),
            "positive": encode_value(self.positive_class, "a label"),
            "counts": encode_value(self._class_counts, "a label"),
            "ranking": self.binned_auc.to_state(),
            "totals": [self.n_scored, self.n_alerts],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], model: Any) -> Self:
        """Build the output of `model` from the `state` that `to_state` returned."""
        output = cls(model)
        output._fixed_threshold = state["threshold"]
        output._budget = None if state["budget"] is None else AlertBudget.from_state(state["budget"])
        output._requested_positive_class = decode_value(state["named"])
        output._set_class_counts(decode_value(state["counts"]))
        output.positive_class = decode_value(state["positive"])
        output.binned_auc = BinnedAUC.from_state(state["ranking"])
        output._stored_binned_auc = output.binned_auc
        output.n_scored, output.n_alerts = state["totals"]
        output.has_threshold = output._fixed_threshold is not None or output._budget is not None
        output.has_settings = output.has_threshold or output._requested_positive_class is not None
        return output


def compute_binary_metrics(
    binned_auc: BinnedAUC, class_counts: Mapping[Any, Sequence[int]], positive: Any
) -> dict[str, Any]:
    """Compute precision, F1, ROC AUC, PR AUC and log loss for the class `positive`.

    `class_counts` has the format of `ClassificationMetrics.class_counts`.
    """
    _, n_positives, true_positives = class_counts.get(positive, (0, 0, 0))
    false_positives = sum(
        n_scored - n_correct for label, (_, n_scored, n_correct) in class_counts.items() if label != positive
    )
    is_known = positive is not None
    return {
        "positive": positive,
        "precision": compute_ratio(true_positives, true_positives + false_positives) if is_known else None,
        "f1": compute_ratio(2 * true_positives, true_positives + false_positives + n_positives)
        if is_known
        else None,
        **binned_auc.get_summary(positive),
    }


def _select_predict_function(model: Any) -> Callable[[Any, dict[Any, Any]], ClassPrediction]:
    """Return the cheapest function that computes both the label and the probabilities of `model`."""
    model_class: Any = type(list(model.steps.values())[-1] if isinstance(model, compose.Pipeline) else model)
    if model_class.predict_proba_one is base.Classifier.predict_proba_one:
        return _predict_label_only
    if model_class.predict_one is base.Classifier.predict_one:
        return _predict_by_argmax
    uses_base_predict = type(model).predict_one is BaseClassifier.predict_one
    return (
        predict_label_and_probabilities
        if uses_base_predict and model_class.predict_proba_one is BaseClassifier.predict_proba_one
        else _predict_with_two_calls
    )


def _predict_label_only(model: Any, x: dict[Any, Any]) -> ClassPrediction:
    return model.predict_one(x), {}


def _predict_by_argmax(model: Any, x: dict[Any, Any]) -> ClassPrediction:
    """Return the most probable class and the probabilities, from one call of `model`."""
    probabilities = model.predict_proba_one(x)
    return max(probabilities, key=probabilities.get, default=None), probabilities


def _predict_with_two_calls(model: Any, x: dict[Any, Any]) -> ClassPrediction:
    """Return the label and the probabilities, from two calls of `model`."""
    try:
        probabilities = model.predict_proba_one(x)
    except NotImplementedError:  # A wrapper around a model without probabilities.
        probabilities = {}
    return model.predict_one(x), probabilities
