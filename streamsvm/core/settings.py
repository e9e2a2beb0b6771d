"""The settings of one SVM, derived from an estimator's parameters."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from streamsvm.core.native.record import Floats, Ints

C_SVC, NU_SVC, EPSILON_SVR, NU_SVR, ONE_CLASS, ENCLOSING_BALL = range(6)
CLASSIFIER_TYPES = (C_SVC, NU_SVC)
REGRESSOR_TYPES = (EPSILON_SVR, NU_SVR)

GAMMA_QUANTILES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
_KERNEL_CACHE_FRACTION = 1 / 3  # Of `cache_size`, for the kernel cache. The rest is for the solvers.
KernelFunction = Callable[[Floats, Floats], float]


def uses_gamma(kernel: object) -> bool:
    """Return whether `kernel` names a built-in kernel that has the parameter gamma."""
    return isinstance(kernel, str) and kernel in ("rbf", "laplacian", "poly")


class ColumnNames(Protocol):
    """The operations on the model's column table that the core needs."""

    # By column. -1 marks a numeric column, which may be standardized. Any other column has a fixed scale, and
    # is excluded from distances together with all columns that have the same parent. A category's parent is
    # the column named after its feature.
    parent_column: Ints

    def get_name_digests(self, columns: Any) -> Ints:
        """Return a hash of each column's name, by column. It may be 0 for any column not in `columns`."""

    def get_column_name(self, column: int) -> Any:
        """Return the name of `column` as users see it."""

    def sort_columns(self, columns: Ints) -> Ints:
        """Return `columns` in the order in which a kernel function receives them."""


@dataclass(frozen=True)
class Settings:
    """The type, kernel, window and solver options of one SVM.

    `build_settings` fills the fields by name. A field that is named after an estimator's parameter has that
    parameter's meaning, so only the others are listed here.

    Parameters
    ----------
    svm_type
        C_SVC, NU_SVC, EPSILON_SVR, NU_SVR, ONE_CLASS or ENCLOSING_BALL.
    balanced
        Whether all classes get the same total weight, as with `class_weight="balanced"`.
    calibrate
        Whether a classifier updates its probability calibration as it learns.
    gamma_factor
        A factor on an estimated gamma.
    undersamples_majority
        With `evict="sparing"`: whether to subsample the majority class, so that it spans as long a time as
        the other classes.
    is_storage_only
        Whether the engine only stores samples, and never solves.
    """

    svm_type: int
    C: float = 1.0
    nu: float = 0.5
    epsilon: float = 0.0
    loss: str | None = None
    theta: float = 0.0
    a: float = 1.0
    c: float = 1.0
    balanced: bool = False
    multiclass: str = "ovo"
    calibrate: bool = True

    kernel: str | KernelFunction = "rbf"
    gamma: float | str = "scale"
    gamma_factor: float = 1.0
    degree: int = 3
    coef0: float = 0.0
    standardize: bool = False

    window: int | None = None
    max_age: float = math.inf
    evict: str = "oldest"
    undersamples_majority: bool = False

    is_storage_only: bool = False
    solver: str = "auto"
    update_every: int = 1
    tol: float = 1e-6
    cache_size: float = 200.0
    working_set_size: int = 1024
    n_jobs: int = 1

    @property
    def is_classifier(self) -> bool:
        """Whether the SVM is a classifier."""
        return self.svm_type in CLASSIFIER_TYPES

    @property
    def has_estimated_gamma(self) -> bool:
        """Whether the kernel uses a gamma that is estimated from the samples."""
        return isinstance(self.gamma, str) and uses_gamma(self.kernel)

    @property
    def has_estimates(self) -> bool:
        """Whether the kernel values depend on a scaling or a gamma that is estimated from the samples."""
        return self.standardize or self.has_estimated_gamma

    @cached_property
    def has_distance_kernel(self) -> bool:
        """Whether the kernel is a function of the distance between two samples."""
        return self.kernel in ("rbf", "laplacian")

    @property
    def kernel_cache_bytes(self) -> float:
        """The memory budget of the kernel cache, in bytes."""
        return _KERNEL_CACHE_FRACTION * self.cache_size * 2**20

    @property
    def solver_bytes(self) -> float:
        """The memory budget for Gram rows, Cholesky factors and working sets, in bytes."""
        return (1 - _KERNEL_CACHE_FRACTION) * self.cache_size * 2**20
