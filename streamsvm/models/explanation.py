"""Explanations of single predictions, and global feature importances, from Shapley values.

An explanation compares a row with a background of held samples. A feature's importance is the mean magnitude
of its Shapley value in the difference between two held samples. For a classifier, the explained output is a
class margin (`compute_class_margins`), because vote counts are not continuous.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from streamsvm.core import TARGET, WEIGHT, Ints, Matrix, SparseRows
from streamsvm.models.shapley import (
    OutputFunction,
    ShapleyGame,
    compute_shapley_values,
    get_first_decision_value,
    group_entries_by_feature,
)
from streamsvm.models.state.backend import ClassifierBackend
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.columns import ColumnTable
from streamsvm.preprocessing.encoder import FeatureDict

_MAX_BACKGROUND_SAMPLES = 32
_MIN_BACKGROUND_SAMPLES = 8
_BACKGROUND_ENTRY_BUDGET = 4096  # Stored values in the background, so wider samples give a smaller one.
_EVALUATION_BUDGET = 2048  # Rows to evaluate for one explanation. Wide samples can exceed it.

_MAX_CANDIDATE_SAMPLES = 4096  # Held samples to draw pairs from: enough to include a rare class.
_MAX_PAIRS = 512
_MIN_PAIRS = 32
_PAIR_ENTRY_BUDGET = 2**14  # Stored values on one side of all pairs, so wider samples give fewer pairs.


class Explanation(dict[Any, float]):
    """A dict of each feature's contribution to one prediction, in order of decreasing magnitude.

    Attributes
    ----------
    value
        The explained output. It equals `baseline` plus the sum of the contributions.
    baseline
        The mean of the same output over the background samples, weighted by their sample weights.
    background
        The ids of the held samples that the row is compared with.
    label
        For a classifier, the class that a positive contribution favours. Otherwise None.

    Examples
    --------
    >>> from streamsvm import SVR
    >>> model = SVR(C=100, epsilon=0.0, kernel="linear")
    >>> model.learn_many([{"hours": 1.0}, {"hours": 3.0}], [10.0, 30.0])
    >>> explanation = model.explain_one({"hours": 5.0})
    >>> round(explanation.baseline, 3), round(explanation["hours"], 3)
    (20.0, 30.0)
    """

    value: float
    baseline: float
    background: list[Any]
    label: Any = None


def sort_features_by_name(table: ColumnTable, features: Iterable[int]) -> list[int]:
    """Return the distinct `features`, given as column indices, in the order of their names.

    Column indices depend on samples that have been removed, so no result may depend on their order.
    """
    sorted_features: list[int] = table.sort_columns(np.fromiter(set(features), dtype=np.int64)).tolist()
    return sorted_features


def sample_held_arrivals(state: ModelState, n_samples: int, random_state: np.random.RandomState) -> Ints:
    """Return the arrival number of one random held sample from each of `n_samples` equal strata.

    If there are too few samples, return them all. The strata are by rank, because arrival numbers also count
    erased samples. The draw is random, because a fixed stride could coincide with a period of the stream.
    """
    arrivals = state.background_engine.solution.get_held_arrivals()
    if len(arrivals) <= n_samples:
        return arrivals
    edges = np.arange(n_samples + 1) * len(arrivals) // n_samples
    return arrivals[random_state.randint(edges[:-1], edges[1:])]


def compute_class_margins(state: ModelState, values: Matrix, codes: Sequence[int]) -> Matrix:
    """Compute each class's mean decision value against the other classes, or its value against the rest.

    With two classes, that is the binary decision value. If only one class is held, it gets 1 and any other
    class gets -1, as in `decision_one`.

    Parameters
    ----------
    state
        The classifier's state.
    values : shape (n_rows, n_problems)
        The decision values.
    codes
        The class codes to compute margins for.

    Returns
    -------
    ndarray of shape (n_rows, len(codes))
    """
    solution = state.backend.full_window_engine.solution
    held_codes = solution.classes
    if len(held_codes) < 2:
        constants = [(1.0 if code in held_codes else -1.0) * len(held_codes) for code in codes]
        return np.tile(constants, (len(values), 1))
    if state.backend.settings.multiclass == "ovr":
        if len(held_codes) > 2:
            return values[:, codes]
        return values[:, held_codes[1:]] * [1.0 if code == held_codes[1] else -1.0 for code in codes]
    margins = []
    for code in codes:
        other_codes = [other for other in held_codes if other != code]
        problems = [solution.get_problem_index(code, other) for other in other_codes]
        margins.append(values[:, problems] @ np.sign(code - np.array(other_codes)) / len(other_codes))
    return np.column_stack(margins)


def explain_output(state: ModelState, x: FeatureDict, output_function: OutputFunction) -> Explanation:
    """Explain the value of `output_function`, which must have a single output, for the row `x`."""
    row = state.encode_explained_row(x)
    return _explain_row(state, row, state.backend.compute_decision_values(row), output_function)


def explain_class(state: ModelState, x: FeatureDict, label: Hashable) -> Explanation:
    """Explain the class margin of `label` for the row `x`. None selects the default class."""
    row = state.encode_explained_row(x)
    values = state.backend.compute_decision_values(row)
    code = _select_default_class_code(state, values) if label is None else _get_class_code(state, label)
    explanation = _explain_row(
        state, row, values, lambda state, values: compute_class_margins(state, values, [code])
    )
    explanation.label = None if code < 0 else state.labels.labels_by_code[code]
    return explanation


def _select_default_class_code(state: ModelState, values: Matrix) -> int:
    """Return the last class's code for up to two classes, else the predicted code, or -1 if there is none."""
    codes = state.labels.sorted_codes
    if len(codes) in (1, 2):
        return codes[-1]
    return int(
        cast(ClassifierBackend, state.backend).predict_from_values(values, with_probabilities=False)[0][0]
    )


def _get_class_code(state: ModelState, label: Hashable) -> int:
    """Return the class code of `label`, or raise ValueError if that class cannot be explained."""
    labels = state.labels
    codes = (
        labels.sorted_codes
        if len(labels.sorted_labels) <= 2
        else state.backend.full_window_engine.solution.classes
    )
    allowed = [labels.labels_by_code[code] for code in codes]
    if label not in allowed:
        raise ValueError(f"label must be one of the model's classes, {allowed}, not {label!r}")
    return labels.codes[label]


def _sample_background(
    state: ModelState, random_state: np.random.RandomState
) -> tuple[list[int], SparseRows]:
    """Return the arrival numbers and rows of the background samples.

    They do not depend on the explained row, so all explanations of one output share a baseline.
    """
    arrivals = sample_held_arrivals(state, _MAX_BACKGROUND_SAMPLES, random_state)
    rows = state.background_engine.solution.get_held_rows(arrivals.tolist())
    n_samples = max(_BACKGROUND_ENTRY_BUDGET * rows.n_rows // max(len(rows.data), 1), _MIN_BACKGROUND_SAMPLES)
    if n_samples < rows.n_rows:
        arrivals = arrivals[np.arange(n_samples) * rows.n_rows // n_samples]
        rows = state.background_engine.solution.get_held_rows(arrivals.tolist())
    return arrivals.tolist(), rows


def _explain_row(
    state: ModelState, row: SparseRows, values: Matrix, output_function: OutputFunction
) -> Explanation:
    """Explain `row`, whose decision values are `values`, by its mean Shapley values over the background."""
    table = state.encoder.column_table
    random_state = np.random.RandomState(0)
    arrivals, background = _sample_background(state, random_state)
    (sample,) = group_entries_by_feature(table, row)
    references = group_entries_by_feature(table, background)
    row_features = set(table.get_feature_columns(row.indices.astype(np.int64)).tolist())
    features = sort_features_by_name(table, itertools.chain(row_features, *references))
    feature_ranks = dict(zip(features, itertools.count()))
    value = output_function(state, values).item()

    contributions = np.zeros(len(table.parent_column))
    baseline = value
    if references:
        budget = _EVALUATION_BUDGET // len(references)
        games = [
            ShapleyGame(sample, reference, feature_ranks, budget, random_state) for reference in references
        ]
        shapley_values, reference_outputs = zip(
            *compute_shapley_values(state, games, output_function), strict=True
        )
        weights = background.metadata[:, WEIGHT] / background.metadata[:, WEIGHT].sum()
        for game, game_values, weight in zip(games, shapley_values, weights, strict=True):
            contributions[game.players] += weight * game_values[:, 0]
        baseline = float(weights @ np.concatenate(reference_outputs))

    by_feature = zip(features, contributions[features].tolist(), strict=True)
    explanation = Explanation(
        (table.column_keys[feature], contribution)
        for feature, contribution in sorted(by_feature, key=lambda item: -abs(item[1]))
        if contribution or feature in row_features
    )
    explanation.value = value
    explanation.baseline = baseline
    explanation.background = state.ids.get_ids(np.array(arrivals, dtype=np.int64))
    return explanation


def compute_importances(state: ModelState) -> dict[Any, float]:
    """Compute each feature's importance, in decreasing order. The importances sum to 1.

    They are all equal if no feature affects the output.
    """
    table = state.encoder.column_table
    stored_features = table.get_feature_columns(
        state.backend.full_window_engine.solution.get_stored_columns()
    )
    features = sort_features_by_name(table, stored_features.tolist())
    if not features:
        return {}
    feature_ranks = dict(zip(features, itertools.count()))
    random_state = np.random.RandomState(0)
    rows = state.background_engine.solution.get_held_rows(
        sample_held_arrivals(state, _MAX_CANDIDATE_SAMPLES, random_state).tolist()
    )
    is_classifier = state.backend.settings.is_classifier
    first_indices, second_indices = _sample_pairs(rows, is_classifier, random_state)
    pairs = zip(
        group_entries_by_feature(table, rows.take_rows(first_indices)),
        group_entries_by_feature(table, rows.take_rows(second_indices)),
        strict=True,
    )
    games = [
        ShapleyGame(first, second, feature_ranks, budget=0, random_state=random_state)
        for first, second in pairs
    ]
    weights = rows.metadata[:, WEIGHT] / rows.metadata[:, WEIGHT].max()

    magnitudes = np.zeros(len(table.parent_column))
    results = compute_shapley_values(
        state, games, _compute_all_class_margins if is_classifier else get_first_decision_value
    )
    for game, (shapley_values, _), weight in zip(
        games, results, weights[first_indices] * weights[second_indices], strict=True
    ):
        magnitudes[game.players] += weight * np.abs(shapley_values).sum(axis=1)
    magnitudes = magnitudes[features] if magnitudes.any() else np.ones(len(features))
    by_name = zip(
        map(table.column_keys.__getitem__, features), (magnitudes / magnitudes.sum()).tolist(), strict=True
    )
    return dict(sorted(by_name, key=lambda item: -item[1]))


def _compute_all_class_margins(state: ModelState, values: Matrix) -> Matrix:
    return compute_class_margins(state, values, state.backend.full_window_engine.solution.classes or [-1])


def _sample_pairs(
    rows: SparseRows, is_classifier: bool, random_state: np.random.RandomState
) -> tuple[Ints, Ints]:
    """Return the indices of the first and second rows of random pairs.

    The first rows cycle through the classes, so that the features that identify a rare class are measured.
    """
    n_pairs = _PAIR_ENTRY_BUDGET * rows.n_rows // max(len(rows.data), 1)
    n_pairs = min(max(n_pairs, _MIN_PAIRS), _MAX_PAIRS)
    first_indices = random_state.permutation(rows.n_rows)
    if is_classifier:
        codes = rows.metadata[first_indices, TARGET]
        ranks_in_class = np.zeros(rows.n_rows)
        for code in np.unique(codes):
            ranks_in_class[codes == code] = np.arange(np.count_nonzero(codes == code))
        first_indices = first_indices[np.argsort(ranks_in_class, kind="stable")]
    first_indices = np.resize(first_indices, n_pairs)
    # Non-zero, so that no row is paired with itself.
    offsets = random_state.randint(1, max(rows.n_rows, 2), size=n_pairs)
    return first_indices, (first_indices + offsets) % rows.n_rows
