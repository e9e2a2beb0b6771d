"""Learn from and predict for arrays that the caller has validated, with no Python work for each row.

The scikit-learn adapters use these operations. Each public function is one transaction on the model.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import scipy
from numpy.typing import NDArray

from streamsvm.core import (
    ONE_CLASS,
    TARGET,
    TIME,
    WEIGHT,
    Engine,
    EngineView,
    Floats,
    Ints,
    Matrix,
    SparseRows,
)
from streamsvm.models.base import KernelModel, update_model
from streamsvm.models.fitted_gamma import FittedGamma
from streamsvm.models.one_class import snap_to_boundary
from streamsvm.models.state.backend import ClassifierBackend
from streamsvm.models.state.model_state import ModelState
from streamsvm.models.state.progress import run_with_progress
from streamsvm.models.state.results import BinaryProblemRef
from streamsvm.preprocessing.batches import InputBatch

type SolveFunction = Callable[[Engine, SparseRows], None]  # Adds the rows to the engine, and solves.

_MAX_DENSE_PROBLEMS = 64  # Up to this count, multiplying by zeros is faster than gathering columns.


class FeatureMatrix(NamedTuple):
    """A float64 array or CSR matrix `X`, and its column `names`. None names them 0, 1, 2 and so on."""

    X: Any
    names: Sequence[Any] | None


class KernelValues(NamedTuple):
    """The kernel values between queries and all training rows, of shape (n_queries, n_training_rows)."""

    matrix: Matrix


class ClassTargets(NamedTuple):
    """The distinct labels of a batch, and the index of each row's label among them."""

    classes: NDArray[Any]
    ranks: Ints


class TrainingBatch(NamedTuple):
    """The rows to learn.

    Attributes
    ----------
    features
        The feature matrix, of shape (n_rows, n_features).
    targets
        A classifier's labels, a regressor's finite targets of shape (n_rows,), or None for a one-class SVM.
    weights
        One non-negative weight for all rows, or one for each.
    ids, owners
        A sequence with one value for each row, or None.
    """

    features: FeatureMatrix
    targets: ClassTargets | Floats | None
    weights: Floats | float
    ids: Any
    owners: Any


class ClassPredictions(NamedTuple):
    """A classifier's outputs for a batch of queries.

    Attributes
    ----------
    decision_values : ndarray of shape (n_queries, n_problems)
    problems
        The binary problems, which index `decision_values`. Empty if only votes were requested.
    label_codes
        The class code of each label.
    predicted_codes : ndarray of shape (n_queries,)
    scores : ndarray of shape (n_queries, n_codes)
        The probabilities if those were requested, and otherwise the class scores.
    """

    decision_values: Matrix
    problems: list[BinaryProblemRef]
    label_codes: Mapping[Any, int]
    predicted_codes: Ints
    scores: Matrix


class ClassSummary(NamedTuple):
    """A classifier's classes and their weights.

    Attributes
    ----------
    label_codes
        The class code of each label.
    user_weights
        The factors on C, by label, from a `class_weight` dict.
    total_weights : ndarray of shape (n_codes,) or None
        With `class_weight="balanced"`, the sum of each class's sample weights.
    """

    label_codes: Mapping[Any, int]
    user_weights: Mapping[Any, float]
    total_weights: Floats | None


def learn_batch(
    model: KernelModel,
    batch: TrainingBatch,
    new_params: Mapping[str, Any],
    solve: SolveFunction,
    progress_title: str,
    is_verbose: bool,
) -> Ints:
    """Change the model's parameters and learn a batch: both or, after an error, neither.

    Parameters
    ----------
    model, batch
        The model to change, and the rows to add to it.
    new_params
        The parameters to change first. It may be empty.
    solve
        Adds the encoded rows to the model's engine, and solves.
    progress_title, is_verbose
        The title of the progress line, and whether to show that line even for a short solve.

    Returns
    -------
    ndarray of shape (n_problems,)
        The solver steps that each binary problem took, including those for the change of parameters.
    """
    step_counts = np.zeros(0, dtype=np.int64)

    def learn_rows(state: ModelState) -> None:
        nonlocal step_counts
        rows = _encode_rows(state, batch.features)
        rows.metadata[:, WEIGHT] = batch.weights
        rows.metadata[:, TIME] = state.parse_time(None)
        state.register_ids(rows.n_rows, batch.ids, batch.owners)
        if isinstance(batch.targets, ClassTargets):
            _set_class_codes(state, rows, batch.targets)
        elif batch.targets is not None:
            rows.metadata[:, TARGET] = batch.targets
        engine = state.backend.full_window_engine
        # New parameters give a new engine, whose steps for that change count too.
        previous_counts = engine.solution.n_steps * (not new_params)
        run_with_progress(state.backend, progress_title, lambda: solve(engine, rows), is_verbose)
        counts = engine.solution.n_steps
        counts[: len(previous_counts)] -= previous_counts
        step_counts = counts[[problem.problem_index for problem in state.list_problems()]]
        state.commit()

    update_model(model, new_params, learn_rows)
    return step_counts


def calibrate_model(model: KernelModel, calibrate: Callable[[Engine], None]) -> None:
    """Apply `calibrate` to the engine of a classifier, to fit its probabilities after a batch solve."""
    model._manager.run(lambda state: calibrate(state.backend.full_window_engine))


def predict_values(model: KernelModel, queries: FeatureMatrix | KernelValues) -> Floats:
    """Return a regressor's predictions or a one-class SVM's decision values, of shape (n_queries,)."""

    def compute_values(state: ModelState) -> Floats:
        values = _compute_decision_values(state, queries, for_votes=False)[:, 0]
        is_one_class = state.backend.settings.svm_type == ONE_CLASS
        return snap_to_boundary(state, values) if is_one_class else np.asarray(values)

    return model._manager.run(compute_values)


def predict_classes(
    model: KernelModel, queries: FeatureMatrix | KernelValues, with_probabilities: bool, for_votes: bool
) -> ClassPredictions:
    """Evaluate a classifier on a batch of queries.

    Parameters
    ----------
    model, queries
        The classifier, which must hold samples, and the rows to predict.
    with_probabilities
        Whether the result's `scores` are probabilities.
    for_votes
        Whether only the signs of the decision values are needed, which is faster.

    Returns
    -------
    ClassPredictions
    """

    def compute_predictions(state: ModelState) -> ClassPredictions:
        values = _compute_decision_values(state, queries, for_votes)
        if not state.get_latest_solution().classes:
            raise ValueError("the model holds no samples, so it has no class to predict")
        predicted_codes, scores = cast(ClassifierBackend, state.backend).predict_from_values(
            values, with_probabilities
        )
        problems = [] if for_votes else state.list_problems()
        return ClassPredictions(values, problems, state.labels.codes, predicted_codes, scores)

    return model._manager.run(compute_predictions)


def summarize_classes(model: KernelModel) -> ClassSummary:
    """Return a classifier's class codes and weights, without solving for pending samples."""

    def build_summary(state: ModelState) -> ClassSummary:
        is_balanced = state.backend.settings.balanced
        total_weights = state.backend.full_window_engine.solution.class_weight_sums if is_balanced else None
        return ClassSummary(state.labels.codes, state.labels.class_weights, total_weights)

    return model._manager.run(build_summary)


def count_weighted_classes(model: KernelModel) -> int:
    """Solve for any pending samples, and return the number of classes that have weight in the solution."""
    return model._manager.run(lambda state: len(state.get_flushed_solution().classes))


def mark_gamma_as_fitted(model: KernelModel, n_features: int) -> None:
    """Make the numeric gamma of a newly unpickled `model` a `FittedGamma`, without solving again."""

    def replace_gamma(state: ModelState) -> None:
        state.params["gamma"] = vars(model)["gamma"] = FittedGamma(state.params["gamma"], n_features)

    model._manager.run(replace_gamma)


def get_earliest_values(model: KernelModel, n_arrivals: int) -> tuple[int, Floats]:
    """Return how many of the first `n_arrivals` samples are still held, and their non-zero feature values."""
    snapshot = model._manager.run(lambda state: state.backend.full_window_engine.take_snapshot())
    n_rows = int(np.searchsorted(snapshot.arrival, n_arrivals))
    return n_rows, snapshot.data[: snapshot.indptr[n_rows]]


def _encode_rows(state: ModelState, features: FeatureMatrix) -> SparseRows:
    """Convert a feature matrix to rows. Named columns keep their names, which later dict rows use."""
    X, names = features
    if names is None:
        return InputBatch(X, state.encoder, is_query=False).rows
    columns = state.encoder.assign_columns(names)
    return SparseRows.from_matrix(X.toarray() if scipy.sparse.issparse(X) else X, columns)


def _set_class_codes(state: ModelState, rows: SparseRows, targets: ClassTargets) -> None:
    """Set the rows' targets to class codes, and their weights to 0 where the class weight is 0."""
    classes, ranks = targets
    # One empty row represents each class, so that labels are encoded once and not for each row.
    class_rows = SparseRows(np.zeros(len(classes) + 1), [], [])
    class_rows.metadata[:, WEIGHT] = np.bincount(ranks, rows.metadata[:, WEIGHT])
    state.set_targets(class_rows, classes)
    rows.metadata[:, TARGET] = class_rows.metadata[:, TARGET].take(ranks)
    if not (has_weight := class_rows.metadata[:, WEIGHT] > 0).all():
        rows.metadata[:, WEIGHT] *= has_weight.take(ranks)


def _compute_decision_values(
    state: ModelState, queries: FeatureMatrix | KernelValues, for_votes: bool
) -> Matrix:
    """Return the decision values, of shape (n_queries, n_problems)."""
    if isinstance(queries, KernelValues):
        return _combine_kernel_values(state.get_flushed_solution(), queries.matrix)
    return state.backend.compute_decision_values(_encode_rows(state, queries), for_votes)


def _combine_kernel_values(solution: EngineView, kernel_values: Matrix) -> Matrix:
    """Return the decision values of queries, from their kernel values with every training row."""
    vectors = solution.get_support_vectors()
    problems = range(solution.n_problems)
    if len(problems) <= _MAX_DENSE_PROBLEMS:
        multipliers = np.zeros((kernel_values.shape[1], len(problems)))
        multipliers[vectors.arrivals] = vectors.multipliers.toarray().T
        sums = kernel_values @ multipliers
    else:
        sums = (vectors.multipliers @ kernel_values.T[vectors.arrivals]).T
    intercepts = [solution.get_intercept(problem) for problem in problems]
    return np.ascontiguousarray((sums + intercepts) / [solution.get_divisor(problem) for problem in problems])
