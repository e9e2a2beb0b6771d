"""The classifiers with scikit-learn's interface."""

import dataclasses
import decimal
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from streamsvm.core import Engine, Floats, Ints, Matrix, SparseRows
from streamsvm.models import classifiers
from streamsvm.models.array_interface import (
    ClassTargets,
    TrainingBatch,
    calibrate_model,
    count_weighted_classes,
    predict_classes,
    summarize_classes,
)
from streamsvm.models.parameters import inherit_parameter_docs
from streamsvm.models.state.results import BinaryProblemRef
from streamsvm.sklearn.adapter import BaseAdapter, FitArguments
from streamsvm.sklearn.labels import LabelsMixin, merge_labels

_CALIBRATION_SAMPLES_PER_CLASS = 1000  # The calibration's discounting makes older samples insignificant.


class _ClassDecisions(NamedTuple):
    """A classifier's outputs for a batch, with the classes in the order of `classes_`."""

    decision_values: Matrix  # Shape (n_rows, n_problems).
    problems: list[BinaryProblemRef]
    labels: NDArray[Any]  # `classes_`.
    predicted_indices: Ints  # Indices into `labels`.
    scores: Matrix  # Shape (n_rows, n_classes): scores or probabilities.


def _has_probabilities(classifier: ClassifierAdapter) -> bool:
    """Return True, or raise the AttributeError with which `available_if` hides the probability methods."""
    if not classifier._is_probability_enabled:
        raise AttributeError("probabilities need probability=True")
    return True


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ClassifierAdapter(LabelsMixin, BaseAdapter):
    """The base class of the classifier adapters.

    Parameters
    ----------
    probability
        Whether to calibrate `predict_proba`, at the cost of up to five more solves in `fit`.
    random_state
        The seed or generator that shuffles the rows for that calibration. Nothing else is random.
    decision_function_shape
        With more than two classes, "ovr" gives a column for each class, and "ovo" one for each pair.
    break_ties
        Whether to break a tied vote by the decision values. Otherwise the first label wins.
    """

    class_weight: Mapping[Any, float] | str | None = None
    multiclass: str = "ovo"
    decision_function_shape: str = "ovr"
    break_ties: bool = False
    probability: bool | str = False
    random_state: Any = 0

    @property
    def _is_probability_enabled(self) -> bool:
        return bool(self.probability) and self.probability != "deprecated"  # scikit-learn's default.

    def partial_fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        ids: Any = None,
        owners: Any = None,
    ) -> Self:
        """Add rows to the held samples, and solve exactly for all of them.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            An array, a sparse matrix or a data frame.
        y : shape (n_rows,)
            The labels. A new class can appear in any call.
        classes
            Labels to add to `classes_` before they have samples. It is optional, even in the first call.
        sample_weight : shape (n_rows,)
            Each row's weight. The default is 1, and a row whose weight is not positive is not stored.
        ids : shape (n_rows,)
            Each row's identifier for `forget`. The default is its arrival number, which counts from 0.
        owners : shape (n_rows,)
            Each row's owner, by which `forget` erases a group of samples.

        Returns
        -------
        Self
            This estimator.
        """
        arguments = FitArguments(X, y, sample_weight, ids, owners)
        self._update_with_classes(lambda draft: draft._add_rows(arguments), y, classes)
        return self._warn_if_max_iter_exceeded()

    def _prepare_targets(self, y: Any, is_first: bool) -> ClassTargets:
        self._check_decision_function_shape()
        if isinstance(self.probability, str) and self._is_probability_enabled:
            raise ValueError(f"probability must be True or False, not {self.probability!r}")
        targets = self._encode_labels(y, is_first)
        self._is_calibrated: bool = self._is_probability_enabled and (is_first or self._is_calibrated)
        return targets

    def _record_batch(self, batch: TrainingBatch, is_first: bool) -> None:
        assert isinstance(batch.targets, ClassTargets)
        self._record_labels(batch.targets, batch.weights, is_first)

    def _make_erasable(self) -> None:
        super()._make_erasable()
        label_codes = summarize_classes(self._model).label_codes
        other_labels = [label for label in self._classes.tolist() if label not in label_codes]
        self._classes = merge_labels(self._classes[:0], other_labels)

    def _check_decision_function_shape(self) -> None:
        """Raise ValueError unless `decision_function_shape` is valid for `multiclass`."""
        allowed = ("ovr",) if self.multiclass == "ovr" else ("ovr", "ovo")
        if self.decision_function_shape not in allowed:
            raise ValueError(
                f"decision_function_shape must be {' or '.join(map(repr, allowed))} with "
                f"multiclass={self.multiclass!r}, not {self.decision_function_shape!r}"
            )

    def _solve_incrementally(self, engine: Engine, rows: SparseRows) -> None:
        is_first = engine.solution.n_arrivals == 0
        engine.learn_many(rows, calibrate=self._is_probability_enabled and not is_first)
        if is_first:
            self._calibrate(engine)

    def _finish_fit(self) -> None:
        self._check_fit()
        calibrate_model(self._model, self._calibrate)

    def _check_fit(self) -> None:
        """Raise ValueError for data that `fit` rejects, but a first `partial_fit` accepts."""
        self._check_classes(count_weighted_classes(self._model))

    def _calibrate(self, engine: Engine) -> None:
        """Calibrate by cross-validation if `probability` is set. A batch solve gives no held-out values."""
        if self._is_probability_enabled:
            engine.refit_calibration(check_random_state(self.random_state), _CALIBRATION_SAMPLES_PER_CLASS)

    def _get_labels_and_codes(self, label_codes: Mapping[Any, int]) -> tuple[NDArray[Any], Ints]:
        """Return `classes_`, and the model's class code for each label, or -1 if it has none."""
        labels = merge_labels(self._classes, label_codes)
        return labels, np.array([label_codes.get(label, -1) for label in labels.tolist()])

    @property
    def class_weight_(self) -> Floats:
        """Each class's factor on C, of shape (n_classes,)."""
        summary = summarize_classes(self._model)
        labels, codes = self._get_labels_and_codes(summary.label_codes)
        if summary.total_weights is None:
            return np.array([summary.user_weights.get(label, 1.0) for label in labels.tolist()], float)
        total_weights = np.append(summary.total_weights, 0.0)[codes]
        weights: Floats = np.divide(
            total_weights.sum(),
            np.count_nonzero(total_weights) * total_weights,
            np.ones_like(total_weights),
            where=total_weights > 0,
        )
        return weights

    def _compute_decisions(
        self, X: Any, with_probabilities: bool = False, for_votes: bool = False
    ) -> _ClassDecisions:
        """Evaluate the model on `X`, and arrange its outputs in the order of `classes_`."""
        predictions = predict_classes(self._model, self._prepare_queries(X), with_probabilities, for_votes)
        labels, codes = self._get_labels_and_codes(predictions.label_codes)
        by_class = np.where(codes >= 0, predictions.scores[:, codes], 0.0 if with_probabilities else -np.inf)
        order = np.argsort(codes)
        indices = order[np.searchsorted(codes, predictions.predicted_codes, sorter=order)]
        return _ClassDecisions(predictions.decision_values, predictions.problems, labels, indices, by_class)

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the label of each row.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows. With `kernel="precomputed"`, their kernel values, of shape (n_rows, n_training_rows).

        Returns
        -------
        ndarray of shape (n_rows,)
        """
        decisions = self._compute_decisions(X, for_votes=not self.break_ties)
        labels: NDArray[Any] = decisions.labels[
            decisions.scores.argmax(axis=1) if self.break_ties else decisions.predicted_indices
        ]
        return labels

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Compute the decision values of each row.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows. With `kernel="precomputed"`, their kernel values, of shape (n_rows, n_training_rows).

        Returns
        -------
        ndarray of shape (n_rows,), (n_rows, n_classes) or (n_rows, n_pairs)
            With two classes, one value that is positive for `classes_[1]`. With more, a column for each class
            or for each pair of classes, according to `decision_function_shape`.
        """
        self._check_decision_function_shape()
        values, problems, labels, _, scores = self._compute_decisions(X)
        if len(labels) == 1:
            return np.ones(len(scores))
        if len(labels) > 2 and self.decision_function_shape == "ovr":
            return scores
        by_key = {problem.key: problem for problem in problems}
        is_held = np.isfinite(scores).astype(float)
        columns = []
        for (first, first_label), (second, second_label) in combinations(enumerate(labels.tolist()), 2):
            problem = by_key.get(
                second_label if self._model.multiclass == "ovr" else (first_label, second_label)
            )
            columns.append(
                problem.sign * values[:, problem.problem_index]
                if problem
                else is_held[:, second] - is_held[:, first]
            )
        return np.asarray(columns[0]) if len(labels) == 2 else -np.column_stack(columns)

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Matrix:
        """Predict calibrated class probabilities. This needs `probability=True`.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows. With `kernel="precomputed"`, their kernel values, of shape (n_rows, n_training_rows).

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The columns are in the order of `classes_`.
        """
        check_is_fitted(self)
        if not self._is_calibrated:
            raise NotFittedError("this model was fitted with probability=False: fit it again")
        return self._compute_decisions(X, with_probabilities=True).scores

    @available_if(_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Matrix:
        """Compute the natural logarithm of `predict_proba`. This needs `probability=True`.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows. With `kernel="precomputed"`, their kernel values, of shape (n_rows, n_training_rows).

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            A class with no held samples gets -inf.
        """
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X)))


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class SVC(ClassifierAdapter):
    """`streamsvm.SVC` as a scikit-learn classifier.

    Examples
    --------
    >>> from streamsvm.sklearn import SVC
    >>> classifier = SVC(C=10).fit([[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"])
    >>> classifier.predict([[0.5], [4.5]]).tolist()
    ['low', 'high']
    >>> classifier.model_.forget(0)
    True
    """

    C: float = 1.0

    model_class = classifiers.SVC


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class NuSVC(ClassifierAdapter):
    """`streamsvm.NuSVC` as a scikit-learn classifier.

    If the classes are too imbalanced for `nu`, `fit` raises ValueError, whereas `partial_fit` uses the
    largest feasible value, `model_.nu_`.

    Examples
    --------
    >>> from streamsvm.sklearn import NuSVC
    >>> NuSVC(nu=0.5).fit([[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]).predict([[4.5]]).tolist()
    [1]
    """

    nu: float = 0.5

    model_class = classifiers.NuSVC

    def _check_fit(self) -> None:
        """Raise ValueError if `nu` is infeasible, and then run the base class's checks."""
        max_nu = self._model.nu_
        if max_nu < self.nu * (1 - 1e-9):
            # Rounded down, so that the value in the message is feasible.
            rounded_max_nu = decimal.Context(prec=6, rounding=decimal.ROUND_DOWN).create_decimal(
                f"{max_nu:.12g}"
            )
            raise ValueError(
                f"nu={self.nu} is infeasible: these classes allow at most {rounded_max_nu}, twice the "
                "minority fraction of the most imbalanced pair. Lower nu, or set class_weight='balanced'"
            )
        super()._check_fit()


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class LargeMarginClassifier(ClassifierAdapter):
    """`streamsvm.LargeMarginClassifier` as a scikit-learn classifier.

    Examples
    --------
    >>> from streamsvm.sklearn import LargeMarginClassifier
    >>> classifier = LargeMarginClassifier(loss="logistic", kernel="linear")
    >>> classifier.fit([[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]).predict([[4.5]]).tolist()
    [1]
    """

    loss: str = "dwd"
    C: float = 1.0
    theta: float = 0.5
    a: float = 1.0
    c: float = 1.0

    model_class = classifiers.LargeMarginClassifier
