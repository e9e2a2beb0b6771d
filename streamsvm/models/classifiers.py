"""The classifier base classes, and `SVC`, `NuSVC` and `LargeMarginClassifier`.

Pickles store the estimators' module and class names, so neither may change.
"""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from river import base

from streamsvm.core import C_SVC, NU_SVC, compute_squared_norms, compute_squared_radius, predict_leave_one_out
from streamsvm.models.base import KernelModel, Model
from streamsvm.models.explanation import Explanation, explain_class
from streamsvm.models.parameters import inherit_parameter_docs
from streamsvm.models.state.model_state import ClassifierState, ModelState
from streamsvm.models.state.results import map_problems
from streamsvm.preprocessing.encoder import FeatureDict


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class BaseClassifier(Model, base.Classifier):
    """The base class of all classifiers. A label can be any hashable value.

    Parameters
    ----------
    class_weight
        A dict of factors on C by label, or "balanced" to give all held classes the same total weight.
    """

    class_weight: Mapping[Any, float] | str | None = None

    _state_class = ClassifierState

    @property
    def _multiclass(self) -> bool:
        return True

    @property
    def classes(self) -> list[Any]:
        """The sorted labels that are held, or were evicted since the last erasure.

        The columns of `predict_proba_many` and `decision_many` are in this order.
        """
        return self._manager.run(ClassifierState.get_classes)

    def learn_one(
        self,
        x: FeatureDict,
        y: Any,
        w: float = 1.0,
        id: Hashable = None,
        t: Any = None,
        owner: Hashable = None,
    ) -> None:
        """Learn one sample.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        y
            The label. A new class can appear at any time.
        w
            The sample's non-negative weight. A sample with weight 0 is not stored.
        id
            The sample's identifier for `forget`. The default is its arrival number, which counts from 0.
        t
            The sample's time, for `max_age`: a number, a date or a datetime. The default is the value of
            `time_feature`.
        owner
            An identifier by which `forget` erases a group of samples.
        """
        self._manager.run(ClassifierState.learn_labeled_sample, x, y, w, id, t, owner)

    def learn_many(
        self, X: Any, y: Any, w: Any = None, ids: Any = None, t: Any = None, owners: Any = None
    ) -> None:
        """Learn a batch of samples. After an error, none of them is learned.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.
        y : shape (n_rows,)
            The labels.
        w : scalar or shape (n_rows,)
            The non-negative sample weights. The default is 1.
        ids : shape (n_rows,)
            Each sample's identifier for `forget`. The default is its arrival number.
        t : scalar or shape (n_rows,)
            The samples' times, as for `learn_one`.
        owners : shape (n_rows,)
            Each sample's owner, by which `forget` erases a group of samples.
        """
        self._manager.run(ModelState.learn_many, X, y, w, ids, t, owners)

    def relabel(self, id: Hashable, y: Any) -> bool:
        """Change the label of the held samples with the given id.

        Parameters
        ----------
        id
            The samples' id, as for `forget`.
        y
            The new label.

        Returns
        -------
        bool
            Whether any such sample was held.
        """
        return self._manager.run(ClassifierState.change_label, id, y)

    def predict_one(self, x: FeatureDict, **kwargs: Any) -> Any:
        """Predict the label of one row.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        **kwargs
            Ignored. River's pipelines may pass them.

        Returns
        -------
        label
            The class that the decision values select, or None if the model is untrained.
        """
        return self._manager.run(ClassifierState.predict_label, x)

    def predict_proba_one(self, x: FeatureDict, **kwargs: Any) -> dict[Any, float]:
        """Predict the calibrated class probabilities of one row.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        **kwargs
            Ignored. River's pipelines may pass them.

        Returns
        -------
        dict
            A probability for each of `classes`. A class with no held samples gets 0, unless no class has any.
        """
        return self._manager.run(ClassifierState.predict_probabilities, x)

    def decision_one(self, x: FeatureDict, **kwargs: Any) -> Any:
        """Compute the decision value of one row.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        **kwargs
            Ignored. River's pipelines may pass them.

        Returns
        -------
        float or dict
            With two classes, a float that is positive for the label that sorts last. With more, a dict of
            scores by label.
        """
        return self._manager.run(ClassifierState.predict_decision, x)

    def explain_one(self, x: FeatureDict, label: Hashable = None) -> Explanation:
        """Compute each feature's contribution to the decision value of `x`.

        With more than two classes, the explained value is one class's mean decision value against the others.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        label
            The class that positive contributions favour. The default is the label that sorts last for two
            classes, and the predicted class for more.

        Returns
        -------
        Explanation
            A dict of contributions by feature. They sum to the explained value minus its `baseline`.
        """
        return self._manager.run(explain_class, x, label)

    def predict_many(self, X: Any) -> Any:
        """Predict the label of each row, as `predict_one` does.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.

        Returns
        -------
        array or series of shape (n_rows,)
            The labels, as a series if `X` is a data frame.
        """
        return self._manager.run(lambda state: state.run_query_batch(X, state.predict_batch_labels))

    def predict_proba_many(self, X: Any) -> Any:
        """Predict the class probabilities of each row, as `predict_proba_one` does.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.

        Returns
        -------
        array or data frame of shape (n_rows, n_classes)
            One column for each of `classes`, as a data frame if `X` is one.
        """
        return self._manager.run(lambda state: state.run_query_batch(X, state.predict_batch_probabilities))

    def decision_many(self, X: Any) -> Any:
        """Compute the decision value of each row, as `decision_one` does.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.

        Returns
        -------
        array, series or data frame of shape (n_rows,) or (n_rows, n_classes)
            With more than two classes, there is one column for each of `classes`.
        """
        return self._manager.run(lambda state: state.run_query_batch(X, state.predict_batch_decisions))


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class KernelClassifier(BaseClassifier, KernelModel):
    """The base class of `SVC`, `NuSVC` and `LargeMarginClassifier`.

    Parameters
    ----------
    multiclass
        The scheme for more than two classes. "ovo" votes over all pairs of classes, "dag" eliminates classes
        by the same pairs, and "ovr" trains each class against the rest.
    """

    multiclass: str = "ovo"

    def leave_one_out_error(self) -> float:
        """Compute the exact leave-one-out error rate on the held samples.

        Returns
        -------
        float
            The fraction of samples that are misclassified after their own removal, or 0.0 if none is held.
        """
        targets, predicted_codes, _ = self._manager.run(
            lambda state: predict_leave_one_out(state.backend.best_member)
        )
        return float(np.mean(targets != predicted_codes)) if len(targets) else 0.0

    def radius_margin_bound(self) -> Any:
        """Compute R²‖w‖², where R is the radius of the smallest ball around the samples in feature space.

        Returns
        -------
        float or dict
            With more than two classes, a dict by binary problem.
        """
        return self._manager.run(_compute_radius_margin_bound)


def _compute_radius_margin_bound(state: ModelState) -> Any:
    """Solve, and compute the result of `KernelClassifier.radius_margin_bound`."""
    state.flush()
    engine = state.backend.best_member
    norms = compute_squared_norms(engine)
    return map_problems(
        state.list_problems(),
        lambda problem: compute_squared_radius(engine, problem.problem_index) * norms[problem.problem_index],
        0.0,
    )


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False)
class SVC(KernelClassifier):
    """The exact online support vector classifier.

    Parameters
    ----------
    C
        The cost of a margin error. `math.inf` gives a hard margin.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> from streamsvm import SVC
    >>> model = SVC(C=10, window=500)
    >>> stream = datasets.Bananas().take(1000)
    >>> evaluate.progressive_val_score(stream, model, metrics.Accuracy()).get() > 0.85
    True
    >>> model.forget(999), model.n_samples
    (True, 499)
    >>> model.certificate().kkt_violation < 1e-6
    True
    """

    C: float = 1.0

    _svm_type = C_SVC


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False)
class NuSVC(KernelClassifier):
    """The exact online ν-SVC, which bounds the fraction of margin errors instead of setting their cost.

    Parameters
    ----------
    nu
        An upper bound on the fraction of margin errors, and a lower bound on the fraction of support vectors.
        While the classes are too imbalanced for it, the model uses the largest feasible value, `nu_`.

    Examples
    --------
    >>> from streamsvm import NuSVC
    >>> model = NuSVC(nu=0.8, gamma=1.0)
    >>> for size, label in [(0.0, "small"), (0.2, "small"), (0.4, "small"), (2.0, "large")]:
    ...     model.learn_one({"size": size}, label)
    >>> model.predict_one({"size": 0.1}), model.nu_
    ('small', 0.5)
    """

    nu: float = 0.5

    _svm_type = NU_SVC

    @property
    def nu_(self) -> float:
        """The effective ν of the latest solution: the minimum over the binary problems."""
        return self._manager.run(_get_min_nu)


def _get_min_nu(state: ModelState) -> float:
    """Return the value of `NuSVC.nu_`."""
    solution = state.get_latest_solution()
    return float(
        min(
            (solution.get_nu(problem.problem_index) for problem in state.list_problems()),
            default=state.params["nu"],
        )
    )


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False)
class LargeMarginClassifier(KernelClassifier):
    """A kernel classifier with a smooth loss instead of the hinge loss. Most samples are support vectors.

    Parameters
    ----------
    loss
        "dwd" (distance-weighted discrimination), "flame", "logistic" or "lum".
    C
        The factor on the loss.
    theta
        For "flame": interpolates from DWD at 0 to the hinge loss at 1.
    a
        For "lum": how fast the loss decays beyond the margin. It must be positive.
    c
        For "lum": a non-negative number. The loss approaches the hinge loss as it grows.

    Examples
    --------
    >>> from river import datasets
    >>> from streamsvm import LargeMarginClassifier
    >>> model = LargeMarginClassifier(loss="dwd")
    >>> for x, y in datasets.Phishing().take(100):
    ...     model.learn_one(x, y)
    >>> model.certificate().duality_gap < 1e-6
    True
    """

    loss: str = "dwd"
    C: float = 1.0
    theta: float = 0.5
    a: float = 1.0
    c: float = 1.0

    _svm_type = C_SVC


def predict_label_and_probabilities(model: BaseClassifier, x: FeatureDict) -> tuple[Any, dict[Any, float]]:
    """Return the results of `predict_one` and `predict_proba_one` from a single evaluation of `x`."""
    return model._manager.run(_predict_label_and_probabilities, x)


def _predict_label_and_probabilities(state: ClassifierState, x: FeatureDict) -> tuple[Any, dict[Any, float]]:
    """Compute the result of `predict_label_and_probabilities`."""
    backend = state.backend
    predicted_code = backend.predict_row(state.encoder.encode_row(x), True)
    if predicted_code < 0:
        return None, state.predict_probabilities(x)
    probabilities = backend.last_prediction.probabilities.tolist()
    labels = state.labels
    if len(labels.sorted_labels) == 2:  # A fast path for the common case, at a third of the cost.
        first, last = labels.sorted_labels
        first_code, last_code = labels.sorted_codes
        return labels.labels_by_code[predicted_code], {
            first: probabilities[first_code],
            last: probabilities[last_code],
        }
    return labels.labels_by_code[predicted_code], {
        label: probabilities[labels.codes[label]] for label in labels.sorted_labels
    }


def get_class_counts(model: BaseClassifier) -> dict[Any, int]:
    """Return the number of held samples for each label in `model.classes`."""
    return model._manager.run(_get_class_counts)


def _get_class_counts(state: ClassifierState) -> dict[Any, int]:
    """Build the result of `get_class_counts`."""
    counts = state.backend.full_window_engine.solution.class_counts
    return {label: counts.item(state.labels.codes[label]) for label in state.labels.sorted_labels}
