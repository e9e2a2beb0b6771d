"""The results that partition trees reuse, and their stored form."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from streamsvm.core import Ints, LeafKernel, LeafSVM, StoredSolution
from streamsvm.models.auto.partition.splits import Split

_N_SCALING_ROWS = 3
_N_KERNEL_SIZES = 4
_INTEGER_ARRAYS = ("splits", "kernels", "columns", "leaves", "support")
_FLOAT_ARRAYS = ("thresholds", "kernel_values", "leaf_values")


@dataclasses.dataclass
class ForestMemo:
    """Splits, kernels and solutions, each under a hash of what it was derived from.

    Entries are immutable, and are added in one assignment, so the memo is valid at any point of an update.

    Attributes
    ----------
    splits, kernels
        By the hash of a node's seed and of its defining samples. A split is None if there is no valid one.
    solutions
        By that hash of a leaf's parent, plus 0 or 1 for its side. A solution is a warm start, unless its
        samples equal the leaf's.
    """

    splits: dict[int, Split | None] = dataclasses.field(default_factory=dict)
    kernels: dict[int, LeafKernel] = dataclasses.field(default_factory=dict)
    solutions: dict[int, LeafSVM | StoredSolution] = dataclasses.field(default_factory=dict)

    def merge(self, other: ForestMemo) -> ForestMemo:
        """Return a new memo with the entries of both. Those of `other` take precedence."""
        return ForestMemo(
            self.splits | other.splits, self.kernels | other.kernels, self.solutions | other.solutions
        )

    def reuse_svms(self, source: ForestMemo, new_codes: Ints) -> None:
        """Replace the loaded solutions with the SVMs of `source`, the memo that they were stored from.

        Those have kernel products and points. `new_codes` maps the class codes of `source` to this memo's.
        """
        for key, svm in source.solutions.items():
            if isinstance(svm, LeafSVM) and key in self.solutions and key & ~1 in self.kernels:
                self.solutions[key] = svm.renumber(self.kernels[key & ~1], new_codes)

    def mark_solutions_outdated(self) -> None:
        """Make each loaded solution a warm start, by giving it a digest that no samples have."""
        for key, solution in self.solutions.items():
            if isinstance(solution, StoredSolution):
                self.solutions[key] = solution._replace(digest=-1)

    def list_columns(self) -> Ints:
        """Return the sorted columns that any split or kernel uses."""
        split_columns = np.array([split.column for split in self.splits.values() if split], dtype=np.int64)
        return np.unique(
            np.concatenate([split_columns, *(kernel.columns for kernel in self.kernels.values())])
        )

    def select_entries(
        self, split_keys: Collection[int], kernel_keys: Collection[int], leaf_keys: Collection[int]
    ) -> ForestMemo:
        """Return a new memo with only the given keys."""
        return ForestMemo(
            {key: split for key, split in self.splits.items() if key in split_keys},
            {key: kernel for key, kernel in self.kernels.items() if key in kernel_keys},
            {key: solution for key, solution in self.solutions.items() if key in leaf_keys},
        )

    def to_state(self, prefix: str, new_columns: Ints) -> dict[str, Any]:
        """Return the entries as flat arrays, under keys that start with `prefix`.

        `new_columns` maps each column to its stored index. An entry is omitted if it has a column that maps
        to -1, because a sample that it was derived from is gone.
        """
        splits = {
            key: (-1, 0.0) if split is None else (new_columns[split.column], split.threshold)
            for key, split in sorted(self.splits.items())
            if split is None or new_columns[split.column] >= 0
        }
        kernels = {
            key: kernel._replace(columns=new_columns[kernel.columns])
            for key, kernel in sorted(self.kernels.items())
            if (new_columns[kernel.columns] >= 0).all()
        }
        solutions = {
            key: solution.to_stored_solution() if isinstance(solution, LeafSVM) else solution
            for key, solution in sorted(self.solutions.items())
        }
        integers: dict[str, list[Any]] = {
            "splits": [(key, column) for key, (column, _) in splits.items()],
            "kernels": [
                (key, len(kernel.columns), *kernel.knots.shape, kernel.directions.shape[1])
                for key, kernel in kernels.items()
            ],
            "columns": [kernel.columns for kernel in kernels.values()],
            "leaves": [
                (key, leaf.digest, len(leaf.arrivals), len(leaf.intercepts))
                for key, leaf in solutions.items()
            ],
            "support": [
                array for leaf in solutions.values() for array in (leaf.arrivals, leaf.class_indices)
            ],
        }
        floats: dict[str, list[Any]] = {
            "thresholds": [threshold for _, threshold in splits.values()],
            "kernel_values": [part for kernel in kernels.values() for part in kernel[1:]],
            "leaf_values": [
                array for leaf in solutions.values() for array in (leaf.multipliers, leaf.intercepts)
            ],
        }
        return {
            prefix + name: np.concatenate([np.zeros(0, dtype), *map(np.ravel, parts)], dtype=dtype)
            for dtype, group in ((np.int64, integers), (np.float64, floats))
            for name, parts in group.items()
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], prefix: str, n_columns: int) -> ForestMemo:
        """Build the memo from the result of `to_state`. It is empty if `state` has no key with `prefix`."""
        memo = cls()
        if prefix + "splits" not in state:
            return memo
        _validate_arrays(state, prefix)
        split_rows = state[prefix + "splits"].reshape(-1, 2)
        for name, indices, minimum in (
            ("splits", split_rows[:, 1], -1),
            ("columns", state[prefix + "columns"], 0),
        ):
            if ((indices < minimum) | (indices >= n_columns)).any():
                raise ValueError(f"the array {prefix + name!r} is inconsistent with n_columns={n_columns}")
        for (key, column), threshold in zip(
            split_rows.tolist(), state[prefix + "thresholds"].tolist(), strict=True
        ):
            memo.splits[key] = Split(column, threshold) if column >= 0 else None

        columns, values = (
            _ArrayReader(state, prefix + "columns"),
            _ArrayReader(state, prefix + "kernel_values"),
        )
        for key, size, n_warped, n_knots, n_directions in (
            state[prefix + "kernels"].reshape(-1, 1 + _N_KERNEL_SIZES).tolist()
        ):
            if n_warped > size or n_knots < 2:
                raise ValueError(f"a stored kernel has {size} columns, {n_warped} warps and {n_knots} knots")
            memo.kernels[key] = kernel = LeafKernel(
                columns.read_array(size),
                values.read_array(_N_SCALING_ROWS, size),
                values.read_array(n_warped, n_knots),
                values.read_array(n_warped, n_knots),
                values.read_array(n_warped, n_directions),
                *values.read_array(3).tolist(),
            )
            if min(kernel.C, kernel.target_scale) <= 0 or kernel.epsilon < 0:
                raise ValueError(
                    f"a stored kernel has C={kernel.C}, epsilon={kernel.epsilon} and "
                    f"target_scale={kernel.target_scale}"
                )

        support, values = _ArrayReader(state, prefix + "support"), _ArrayReader(state, prefix + "leaf_values")
        for key, digest, size, n_classes in state[prefix + "leaves"].reshape(-1, 4).tolist():
            memo.solutions[key] = solution = StoredSolution(
                digest,
                support.read_array(size),
                support.read_array(size),
                values.read_array(size),
                values.read_array(n_classes, n_classes),
            )
            if ((solution.class_indices < 0) | (solution.class_indices >= n_classes)).any():
                raise ValueError(
                    f"the array {prefix + 'support'!r} is inconsistent with n_classes={n_classes}"
                )
        return memo


def _validate_arrays(state: Mapping[str, Any], prefix: str) -> None:
    """Raise ValueError unless each array of a stored memo is a finite vector of the expected dtype."""
    for dtype, names in ((np.int64, _INTEGER_ARRAYS), (np.float64, _FLOAT_ARRAYS)):
        for name in names:
            array = np.asarray(state[prefix + name])
            if array.dtype != dtype or array.ndim != 1 or not np.isfinite(array).all():
                raise ValueError(f"the array {prefix + name!r} must be a finite vector of {dtype.__name__}")


class _ArrayReader:
    """Reads consecutive arrays from the flat array `state[key]`."""

    def __init__(self, state: Mapping[str, Any], key: str) -> None:
        self._values: Sequence[Any] = state[key]
        self._key = key
        self._offset = 0

    def read_array(self, *shape: int) -> Any:
        """Return a copy of the next array of `shape`, or raise ValueError if too few values remain."""
        start = self._offset
        self._offset += math.prod(shape)
        if min(shape) < 0 or self._offset > len(self._values):
            raise ValueError(f"the array {self._key!r} has too few values for a part of shape {shape}")
        return np.array(self._values[start : self._offset]).reshape(shape)
