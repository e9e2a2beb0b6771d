"""The validation of class labels, and `classes_`, for all classifier adapters."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets, unique_labels

from streamsvm.core import Floats, Ints
from streamsvm.models.array_interface import ClassTargets, summarize_classes
from streamsvm.sklearn.base import ModelAdapter


def encode_classes(y: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
    """Return `np.unique(y, return_inverse=True)` in about one pass over `y`, with scikit-learn's checks."""
    if y.dtype == object:
        # Object labels must be strings. scikit-learn checks only the first.
        check_classification_targets(y[:1])
        labels = y.tolist()
        ranks_by_label = {label: rank for rank, label in enumerate(sorted(set(labels)))}
        classes = np.array(list(ranks_by_label), dtype=object)
        ranks = np.fromiter(map(ranks_by_label.__getitem__, labels), np.int64, len(y))
    elif y.dtype.kind in "biu" and y.min() >= 0 and y.max() <= len(y):
        integers = y.astype(np.intp, copy=False)
        is_present = np.bincount(integers) > 0
        classes = np.flatnonzero(is_present).astype(y.dtype)
        ranks = (np.cumsum(is_present) - 1).take(integers)
    else:
        classes = np.unique(y)
        ranks = np.searchsorted(classes, y)
    # This warns if most rows have a unique class. Otherwise two rows per class are equivalent to `y`.
    check_classification_targets(y if 2 * len(classes) > len(y) else classes.repeat(2))
    return classes, ranks


def merge_labels(labels: NDArray[Any], other_labels: Iterable[Any]) -> NDArray[Any]:
    """Return the sorted union of both arguments, in the dtype of `labels` if that represents every label.

    A string dtype is as wide as the longest label of the result, so that it reveals no removed label.
    """
    merged = [*labels.tolist(), *other_labels]
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        array = np.array(merged, dtype=labels.dtype.kind if labels.dtype.kind in "SU" else labels.dtype)
        if array.tolist() == merged:
            return np.unique(array)
    return np.unique(merged)


class LabelsMixin(ClassifierMixin, ModelAdapter):
    """The labels of a classifier adapter.

    `_classes` has only the declared labels and those of rows with the weight 0. All others are read from the
    model, so that an erasure removes them.
    """

    _classes: NDArray[Any]

    @property
    def classes_(self) -> NDArray[Any]:
        """The sorted labels of `model_`, of `classes` and of rows with weight 0, of shape (n_classes,)."""
        model_labels = self._model.classes  # Raises NotFittedError before `_classes` exists.
        return merge_labels(self._classes, model_labels)

    def _list_known_labels(self) -> list[NDArray[Any]]:
        """Return `[classes_]`, or an empty list if there is no label yet."""
        return [labels] if self.__sklearn_is_fitted__() and len(labels := self.classes_) else []

    def _encode_labels(self, y: NDArray[Any], is_first: bool) -> ClassTargets:
        """Validate the labels `y`, and unless `is_first`, check them against `classes_`."""
        classes, ranks = encode_classes(y)
        if not is_first:
            unique_labels(classes, *self._list_known_labels())  # Rejects a mix of numbers and strings.
        return ClassTargets(classes, ranks)

    def _record_labels(self, targets: ClassTargets, weights: Floats | float, is_first: bool) -> None:
        """Add the labels of the learned rows with the weight 0 to `_classes`. `is_first` sets its dtype."""
        classes, ranks = targets
        class_weights = summarize_classes(self._model).user_weights
        is_unweighted = np.array([class_weights.get(label) == 0 for label in classes.tolist()])
        if np.ndim(weights):
            is_unweighted[ranks[weights == 0]] = True
        self._classes = merge_labels(
            classes[:0] if is_first else self._classes, classes[is_unweighted].tolist()
        )

    def _update_with_classes(self, add_rows: Callable[[Self], None], y: Any, classes: Any) -> None:
        """Atomically apply `add_rows`, which learns the labels `y`, and declare any `classes`."""
        if classes is not None:
            unique_labels(classes, y, *self._list_known_labels())

        def update(draft: Self) -> None:
            add_rows(draft)
            if classes is not None:
                draft._classes = merge_labels(draft._classes, np.unique(classes).tolist())

        self._update_atomically(update)

    def _check_classes(self, n_weighted_classes: int) -> None:
        """Raise ValueError for labels that `fit` rejects, but a first `partial_fit` accepts."""
        if n_weighted_classes < 2:
            window_clause = "" if self.window in (None, "auto") else f" in the last {self.window} rows"
            raise ValueError(
                f"fit needs two classes with weight above 0{window_clause}, "
                f"but got {n_weighted_classes} class"
            )
        if isinstance(self.class_weight, Mapping):  # Rejects a misspelt label.
            compute_class_weight(dict(self.class_weight), classes=self.classes_, y=self.classes_)
