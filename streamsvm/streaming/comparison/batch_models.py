"""The batch models that are refitted on a schedule: a streamsvm model, and LightGBM."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from scipy.sparse import csr_matrix

from streamsvm.extras import import_optional
from streamsvm.io.read.rows import Row
from streamsvm.preprocessing.feature_types import DeclaredType, encode_as_numbers, parse_value
from streamsvm.preprocessing.scalars import to_seconds
from streamsvm.streaming.batch_training import select_training_rows, train_clone
from streamsvm.streaming.comparison.weighted_metrics import Prediction
from streamsvm.streaming.evaluation.classification import format_label
from streamsvm.streaming.evaluation.evaluator import PrequentialEvaluator
from streamsvm.streaming.introspection import is_forecaster

_DEFAULT_MIN_LEAF_ROWS = 20  # LightGBM's default, which allows few splits or none on a small training set.
_CATEGORY = object()  # With a feature's name, the key of the column of its category codes.


def convert_reply_fields(fields: Mapping[str, Any], positive: Any) -> Prediction:
    """Convert an evaluator's reply `fields` to a prediction, with the score of the class `positive`."""
    if "probabilities" in fields:
        return Prediction(fields["prediction"], fields["probabilities"].get(format_label(positive), 0.0))
    return Prediction(fields["prediction"], fields.get("score", 0.0))


class BatchModel(Protocol):
    """A model that is fitted from scratch to the first rows of a stream, and predicts later rows in order."""

    def fit_rows(self, row_count: int) -> None:
        """Replace the model by one that is fitted to the first `row_count` rows."""

    def predict_row(self, index: int) -> Prediction:
        """Predict the row at `index` from its features."""

    def measure_memory(self) -> int:
        """Return the size of the fitted model in bytes."""


class BatchSVM:
    """A `BatchModel` that fits clones of `template` to `rows`, and scores the class `positive`."""

    def __init__(self, template: Any, rows: Sequence[Row], positive: Any) -> None:
        self.model = template
        self._template, self._rows, self._positive = template, rows, positive

    def fit_rows(self, row_count: int) -> None:
        training_rows = select_training_rows(self._template, self._rows[:row_count])
        self.model = train_clone(self._template, training_rows)
        self._evaluator = PrequentialEvaluator(self.model)
        self._next_index = row_count
        if is_forecaster(self.model):  # Rows after a series' last target are not learned, but are its steps.
            learned_ids = set(map(id, training_rows))
            for row in self._rows[:row_count]:
                if id(row) not in learned_ids:
                    self._evaluator.predict_row(row[0], row[2])

    def predict_row(self, index: int) -> Prediction:
        if is_forecaster(self.model):
            # Each prediction advances a forecaster by one step, also over the rows whose labels are pending.
            for x, _, keywords, _ in self._rows[self._next_index : index]:
                self._evaluator.predict_row(x, keywords)
            self._next_index = index + 1
        x, _, keywords, _ = self._rows[index]
        fields = self._evaluator.build_reply_fields(x, self._evaluator.compute_output(x, keywords))
        return convert_reply_fields(fields, self._positive)

    def measure_memory(self) -> int:
        return int(self.model._raw_memory_usage)


def import_lightgbm() -> Any:
    """Return the `lightgbm` module, or raise a ModuleNotFoundError that names the extra to install."""
    return import_optional("lightgbm", "lightgbm")


class BatchLightGBM:
    """A `BatchModel` that fits LightGBM to the raw columns, in one thread.

    Parameters
    ----------
    rows
        All rows of the stream.
    feature_types
        The declared feature types, by name.
    is_regression
        Whether the targets are numbers. The objective is then the absolute error, which is also the metric.
    positive
        The class whose probability is the score.
    window
        The maximum number of recent labelled rows in a fit, or None for all.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        feature_types: Mapping[Any, DeclaredType],
        is_regression: bool,
        positive: Any,
        window: int | None,
    ) -> None:
        self._lightgbm = import_lightgbm()
        self._rows, self._is_regression = rows, is_regression
        self._positive, self._window = positive, window
        self._matrix, self._category_columns = build_feature_matrix(rows, feature_types)
        if not self._matrix.shape[1]:
            raise ValueError("LightGBM needs at least one feature, but the rows have none")

    def fit_rows(self, row_count: int) -> None:
        indices = [index for index in range(row_count) if self._rows[index][1] is not None]
        indices = indices[-self._window :] if self._window else indices
        targets = [self._rows[index][1] for index in indices]
        params: dict[str, Any] = {"objective": "l1"}
        if not self._is_regression:
            self._class_indices = {label: index for index, label in enumerate(dict.fromkeys(targets))}
            self._classes = list(self._class_indices)
            targets = [self._class_indices[y] for y in targets]
            is_multiclass = len(self._classes) > 2
            params = {
                "objective": "multiclass" if is_multiclass else "binary",
                "num_class": len(self._classes) if is_multiclass else 1,
            }
        min_leaf_rows = min(max(len(indices) // _DEFAULT_MIN_LEAF_ROWS, 2), _DEFAULT_MIN_LEAF_ROWS)
        params |= {"min_data_in_leaf": min_leaf_rows, "num_threads": 1, "force_col_wise": True, "verbose": -1}
        dataset = self._lightgbm.Dataset(
            self._matrix[indices],
            np.array(targets, dtype=float),
            weight=np.array([self._rows[index][2].get("w", 1.0) for index in indices], dtype=float),
            categorical_feature=self._category_columns,
            params=params,
        )
        self._booster = self._lightgbm.train(params, dataset)

    def predict_row(self, index: int) -> Prediction:
        # SciPy's row indexing would take longer than the prediction, and count as LightGBM's time.
        entries = slice(*self._matrix.indptr[index : index + 2])
        features = np.zeros((1, self._matrix.shape[1]))
        features[0, self._matrix.indices[entries]] = self._matrix.data[entries]
        output = self._booster.predict(features, num_threads=1)[0]
        if self._is_regression:
            return Prediction(float(output))
        probabilities = output if output.ndim else np.array([1 - output, output])[: len(self._classes)]
        positive_index = self._class_indices.get(self._positive)
        score = 0.0 if positive_index is None else float(probabilities[positive_index])
        return Prediction(self._classes[probabilities.argmax()], score)

    def measure_memory(self) -> int:
        return len(self._booster.model_to_string())


def build_feature_matrix(
    rows: Sequence[Row], feature_types: Mapping[Any, DeclaredType]
) -> tuple[csr_matrix, list[int]]:
    """Encode the features of `rows` for a tree model, and list the columns that hold category codes.

    Columns and codes are numbered in order of first appearance, so no row's encoding depends on later rows.
    A missing number is NaN, and a missing category has the code 0.
    """
    columns: dict[Any, int] = {}
    codes: dict[Any, dict[str, int]] = {}
    values, indices, indptr = [], [], [0]
    for x, *_ in rows:
        for key, value in _iter_tree_features(x, feature_types):
            if isinstance(value, str):
                column_codes = codes.setdefault(key, {})
                value = column_codes.setdefault(value, len(column_codes) + 1)
            indices.append(columns.setdefault(key, len(columns)))
            values.append(value)
        indptr.append(len(values))
    matrix = csr_matrix((values, indices, indptr), shape=(len(rows), len(columns)), dtype=float)
    return matrix, [columns[key] for key in codes]


def _iter_tree_features(
    x: Mapping[Any, Any], feature_types: Mapping[Any, DeclaredType]
) -> Iterator[tuple[Any, float | str]]:
    """Yield the column key and the value of each number and category that the features `x` contain."""
    for name, raw_value in x.items():
        value = parse_value(raw_value, feature_types.get(name), detects_text=False)
        if isinstance(value, float):
            yield name, value
        elif isinstance(value, str):
            yield (name, _CATEGORY), value
        elif isinstance(value, datetime.datetime | datetime.time):
            yield (name, "hour"), value.hour + value.minute / 60
            if isinstance(value, datetime.datetime):
                yield name, to_seconds(value)
                yield (name, "month"), value.month
                yield (name, "day"), value.day
                yield (name, "weekday"), value.isoweekday()
        else:
            yield from encode_as_numbers({name: raw_value}, feature_types).items()
