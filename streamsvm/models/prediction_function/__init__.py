"""A read-only description of a fitted classifier's or regressor's prediction function, in plain arrays.

`features` describes the encoding of the inputs as columns, and `functions` the maps from those columns to
decision values. `members` reads those maps from the backend.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import THRESHOLD, Engine, Floats, Ints, Matrix, WeightedEnsemble
from streamsvm.models.auto.additive_member import AdditiveMember
from streamsvm.models.auto.backend import EnsembleBackend
from streamsvm.models.auto.estimators import AutoSVC, AutoSVR
from streamsvm.models.auto.partition.member import PartitionMember
from streamsvm.models.base import KernelModel, run_transaction
from streamsvm.models.classifiers import BaseClassifier
from streamsvm.models.prediction_function.features import UNUSED_COLUMN, FeatureDescriber, InputFeature
from streamsvm.models.prediction_function.functions import MemberFunction
from streamsvm.models.prediction_function.members import (
    ProblemOrder,
    describe_additive_member,
    describe_engine,
    describe_trees,
)
from streamsvm.models.regressors import BaseRegressor
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.columns import ColumnTable


class WeightedMember(NamedTuple):
    """One term of the model's decision values: `weight` times the clipped values of `function`."""

    weight: float
    function: MemberFunction


class Classification(NamedTuple):
    """The map from a classifier's decision values to its label and probabilities.

    Attributes
    ----------
    labels
        The model's `classes`.
    label_indices : shape (n_classes,)
        The index in `labels` of each class that can be predicted. Any other has the probability 0.
    scheme
        The model's `multiclass`.
    thresholds : shape (n_problems,)
        They are subtracted from the decision values for the vote, but not for the probabilities.
    sigmoids : shape (n_problems, 2)
        The slope and offset of Platt's sigmoid.
    power
        With more than two classes, the probabilities are raised to this power before they are normalized.
    predicts_most_probable
        Whether the probabilities select the class, instead of the vote.
    """

    labels: list[Any]
    label_indices: Ints
    scheme: str
    thresholds: Floats
    sigmoids: Matrix
    power: float
    predicts_most_probable: bool


class PredictionFunction(NamedTuple):
    """All that determines a model's predictions. Later updates of the model do not change it.

    Attributes
    ----------
    features
        The inputs.
    n_columns
        The number of encoded columns that the members read.
    members
        The terms whose sum is the decision values.
    max_decision_value
        The bound on each member's absolute decision values.
    classification
        None for a regressor, which predicts its decision value.
    """

    features: list[InputFeature]
    n_columns: int
    members: list[WeightedMember]
    max_decision_value: float
    classification: Classification | None


def has_prediction_function(model: Any) -> bool:
    """Return whether `model` is a plain or a self-tuning classifier or regressor."""
    return isinstance(model, AutoSVC | AutoSVR) or (
        isinstance(model, KernelModel) and isinstance(model, BaseClassifier | BaseRegressor)
    )


def describe_prediction_function(
    model: KernelModel | AutoSVC | AutoSVR, first_names: Sequence[Hashable] = ()
) -> PredictionFunction:
    """Solve for all pending changes, and describe the predictions of `model`, in one transaction.

    Parameters
    ----------
    model
        A model that `has_prediction_function`.
    first_names
        The features to list first. One that the model has not learned is a number that was 0 in every sample.

    Raises
    ------
    ValueError
        If the model has a kernel function, holds no samples, or is a classifier with only one class.
    """
    return run_transaction(model, lambda state: _describe_state(state, first_names))


def _describe_state(state: ModelState, first_names: Sequence[Hashable]) -> PredictionFunction:
    """Build the result of `describe_prediction_function`."""
    backend = state.backend
    if not isinstance(kernel := backend.settings.kernel, str):
        kernel_name = getattr(kernel, "__name__", type(kernel).__name__)
        raise ValueError(f"the kernel {kernel_name!r} is a Python function, and not a built-in kernel")
    if not state.count_samples():
        raise ValueError("the model holds no samples")
    backend.refresh_and_flush()
    ensemble = backend.ensemble if isinstance(backend, EnsembleBackend) else None
    primary = backend.best_member if ensemble is None else ensemble.members[0]
    order = ProblemOrder.from_engine(primary)
    if backend.settings.is_classifier and len(order.codes) < 2:
        raise ValueError("the classifier holds only one class")

    describer = FeatureDescriber(state)
    features = describer.describe_features(first_names)
    input_columns = np.array([column for feature in features for column in feature.list_columns()], np.int64)
    members = (
        [WeightedMember(1.0, describe_engine(primary, describer.table, input_columns, order))]
        if ensemble is None
        else _describe_ensemble(ensemble, describer.table, input_columns, order)
    )

    # Only the columns that are read remain. The extra last entry maps `UNUSED_COLUMN` to itself.
    is_read = np.isin(input_columns, np.concatenate([member.function.list_columns() for member in members]))
    n_columns = int(is_read.sum())
    new_indices = np.full(len(describer.table.parent_column) + 1, UNUSED_COLUMN)
    new_indices[input_columns[is_read]] = np.arange(n_columns)
    return PredictionFunction(
        features=[feature.renumber_columns(new_indices) for feature in features],
        n_columns=n_columns,
        members=[
            WeightedMember(weight, function.renumber_columns(new_indices)) for weight, function in members
        ],
        max_decision_value=math.inf if ensemble is None else ensemble.max_decision_value,
        classification=_describe_classification(state, ensemble, primary, order)
        if len(order.codes)
        else None,
    )


def _describe_ensemble(
    ensemble: WeightedEnsemble, table: ColumnTable, input_columns: Ints, order: ProblemOrder
) -> list[WeightedMember]:
    """Describe the active members of `ensemble`. The other arguments are those of `describe_engine`."""
    weights = ensemble.decision_weights
    members = []
    if isinstance(ensemble.additive, AdditiveMember):
        function = describe_additive_member(ensemble.additive, order)
        members.append(WeightedMember(ensemble.additive_weight, function))
    if isinstance(ensemble.partition, PartitionMember):
        if ensemble.partition.is_available():
            members.append(WeightedMember(weights[-1], describe_trees(ensemble.partition, order)))
        else:  # The primary member predicts for it until its deactivation.
            weights[0] += weights[-1]
    members += [
        WeightedMember(weights[index], describe_engine(engine, table, input_columns, order))
        for index, engine in ensemble.members.items()
    ]
    if not math.isclose(total_weight := sum(member.weight for member in members), 1.0):
        raise RuntimeError(f"an active member has no description: the others' weights sum to {total_weight}")
    return members


def _describe_classification(
    state: ModelState, ensemble: WeightedEnsemble | None, primary: Engine, order: ProblemOrder
) -> Classification:
    """Describe the thresholds and calibration of `ensemble`, or of `primary` if there is no ensemble."""
    if ensemble is None:
        sigmoids, power = primary.copy_calibration()
        thresholds = np.zeros(len(sigmoids))
    else:
        statistics = ensemble.copy_statistics()
        sigmoids, power = statistics.sigmoids, statistics.calibration_power.item(0)
        thresholds = statistics.thresholds[:, THRESHOLD]
    return Classification(
        labels=list(state.labels.sorted_labels),
        label_indices=np.flatnonzero(np.isin(state.labels.sorted_codes, order.codes)),
        scheme=primary.settings.multiclass,
        thresholds=order.signs * thresholds[order.indices],
        sigmoids=np.column_stack((sigmoids[order.indices, 0], order.signs * sigmoids[order.indices, 1])),
        power=power,
        predicts_most_probable=ensemble is not None and ensemble.predicts_most_probable,
    )
