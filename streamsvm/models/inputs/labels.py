"""The mapping between class labels and the core's integer class codes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import Ints
from streamsvm.errors import InvalidSampleError
from streamsvm.models.state.backend import ClassifierBackend
from streamsvm.preprocessing.feature_warnings import emit_feature_warning
from streamsvm.preprocessing.labels import MAX_CLASSES, normalize_label
from streamsvm.preprocessing.numbers import is_missing
from streamsvm.preprocessing.scalars import sort_values

_MAX_FRACTIONAL_LABELS = 32  # More distinct non-integer labels than this indicate a regression target.


class LabelEncoder:
    """Assigns class codes to labels, and keeps the backend's class order and weights up to date.

    Parameters
    ----------
    backend
        The backend to notify when the classes change.
    class_weight
        The estimator's parameter. Only a mapping has an effect here.

    Attributes
    ----------
    labels_by_code, codes
        The label of each code, with None for a free code, and the code of each label.
    sorted_labels, sorted_codes
        The labels in sorted order, and their codes.
    """

    def __init__(self, backend: ClassifierBackend, class_weight: Any) -> None:
        self._backend = backend
        self.class_weights: Mapping[Any, float] = (
            dict(class_weight) if isinstance(class_weight, Mapping) else {}
        )
        self.labels_by_code: list[Any] = []
        self.codes: dict[Any, int] = {}
        self.sorted_labels: list[Any] = []
        self.sorted_codes: list[int] = []

    def add_labels(self, labels: Sequence[Hashable]) -> None:
        """Assign a code to each new label in `labels`. Raise InvalidSampleError for an invalid label."""
        try:
            new_labels = [label for label in dict.fromkeys(labels) if label not in self.codes]
        except TypeError as error:
            raise InvalidSampleError(f"a label must be hashable: {error}") from None
        for label in filter(is_missing, new_labels):
            raise InvalidSampleError(f"a label must not be missing, but one is {label!r}")
        all_labels = [*self.codes, *new_labels]
        if (
            sum(isinstance(label, float | np.floating) and label % 1 != 0 for label in all_labels)
            > _MAX_FRACTIONAL_LABELS
        ):
            raise InvalidSampleError(
                f"the target looks continuous: y has more than {_MAX_FRACTIONAL_LABELS} distinct non-integer "
                "labels; use a regressor, such as SVR"
            )
        if len(all_labels) > MAX_CLASSES:
            raise InvalidSampleError(
                f"y has more than {MAX_CLASSES} classes; for a continuous target use a regressor, such as SVR"
            )
        labels_by_code = self.labels_by_code + [None] * (len(all_labels) - len(self.labels_by_code))
        free_codes = (code for code, label in enumerate(labels_by_code) if label is None)
        for label, code in zip(new_labels, free_codes, strict=False):
            labels_by_code[code] = label
        if new_labels:
            self._warn_similar_labels(new_labels)
            self.set_labels(labels_by_code)

    def _warn_similar_labels(self, new_labels: Sequence[Hashable]) -> None:
        """Warn about each of `new_labels` that has the same normalized spelling as another label."""
        by_normal_form = {normalize_label(str(label)): label for label in self.codes}
        for label in new_labels:
            if (existing := by_normal_form.setdefault(normalize_label(str(label)), label)) is not label:
                emit_feature_warning(
                    f"the labels {existing!r} and {label!r} differ only in spelling, but are two classes"
                )

    def set_labels(self, labels_by_code: list[Any]) -> None:
        """Replace the mapping with `labels_by_code`, and update the backend's classes."""
        codes = {label: code for code, label in enumerate(labels_by_code) if label is not None}
        sorted_labels = sort_values(codes)
        sorted_codes = [codes[label] for label in sorted_labels]
        order = np.array(
            sorted_codes + [code for code, label in enumerate(labels_by_code) if label is None],
            dtype=np.int64,
        )
        weights = np.array([self.class_weights.get(label, 1.0) for label in labels_by_code], dtype=float)
        self._backend.set_classes(order, weights)
        self.labels_by_code = labels_by_code
        self.codes = codes
        self.sorted_labels = sorted_labels
        self.sorted_codes = sorted_codes

    def prune_labels(self) -> None:
        """Remove each label that has no held sample, and none evicted since the last erasure."""
        solution = self._backend.full_window_engine.solution
        is_retained = ((solution.class_counts > 0) | solution.has_evicted).tolist()
        unused_codes = [code for code in self.sorted_codes if not is_retained[code]]
        if unused_codes:
            self._backend.clear_classes(unused_codes)
            self.set_labels(
                [None if code in unused_codes else label for code, label in enumerate(self.labels_by_code)]
            )

    def sort_codes(self, codes: Ints) -> Ints:
        """Return `codes` in the order of their labels."""
        by_label = {self.labels_by_code[code]: code for code in codes.tolist()}
        return np.array([by_label[label] for label in sort_values(by_label)], dtype=np.int64)

    def decode_codes(self, codes: NDArray[np.int64]) -> NDArray[Any]:
        """Return the label of each entry of `codes`, with None for -1. The dtype is native where possible."""
        table = np.fromiter([*self.labels_by_code, None], dtype=object, count=len(self.labels_by_code) + 1)
        has_one_scalar_type = len({type(label) for label in self.sorted_labels}) == 1 and np.isscalar(
            self.sorted_labels[0]
        )
        if has_one_scalar_type and (codes >= 0).all():
            return np.array(
                [self.sorted_labels[0] if label is None else label for label in self.labels_by_code]
            )[codes]
        return table[codes]
