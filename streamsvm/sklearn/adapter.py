"""The base class of the adapters of one SVM, which validates arrays and passes them on as one batch.

Pickles store this module's name, with `Given`, so it may not change.
"""

import copy
import dataclasses
import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_scalar, check_X_y, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from streamsvm.core import Engine, Floats, KernelMatrix, SparseRows, uses_gamma
from streamsvm.migrations.model import migrate_adapter
from streamsvm.models.array_interface import (
    ClassTargets,
    FeatureMatrix,
    KernelValues,
    SolveFunction,
    TrainingBatch,
    learn_batch,
    mark_gamma_as_fitted,
)
from streamsvm.models.base import KernelModel
from streamsvm.sklearn.attributes import FittedAttributes
from streamsvm.sklearn.base import validate_sample_weight
from streamsvm.sklearn.kernels import (
    MatrixFunction,
    accepts_vectors,
    also_accepts_matrices,
    compute_held_scale_gamma,
    is_precomputed,
    resolve_gamma,
)

ARRAY_CHECK_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64, "order": "C"}
_KERNEL_MATRIX_CLAUSE = "with kernel='precomputed' or a function that only takes matrices"

# The key that released pickles store for each private attribute. Public attributes use their own names.
_PICKLE_KEYS = {
    "_applied_params": "_given",
    "_attempted_changes": "_attempted",
    "_classes": "_classes",
    "_deferred_fit": "_first_fit",
    "_is_calibrated": "_is_calibrated",
    "_is_sparse": "_is_sparse",
    "_matrix_function": "_function",
    "_uses_kernel_matrix": "_is_by_matrix",
}
_ERASABLE_KEY = "_is_erasable"  # Absent from the pickles of releases up to 0.2.0.
_ATTRIBUTE_NAMES = {key: name for name, key in _PICKLE_KEYS.items()}


class FitArguments(NamedTuple):
    """The arguments of `fit` or `partial_fit`. Pickles store them by position."""

    X: Any
    y: Any
    sample_weight: Any
    ids: Any
    owners: Any


Given = FitArguments  # Only for unpickling: release 0.2.0 stored the class under this name.


def _solve_without_calibration(engine: Engine, rows: SparseRows) -> None:
    engine.learn_many(rows, calibrate=False)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class BaseAdapter(FittedAttributes):
    """The base class of the adapters of one SVM. Unlisted parameters are as in the streaming model.

    Parameters
    ----------
    kernel
        "rbf", "linear", "poly", "laplacian", "precomputed", or a function of two matrices or of two vectors.
        It must be positive semi-definite.
    gamma
        The kernel's inverse width: a number, or the name of a rule as in the streaming model. "scale" and
        "auto" use scikit-learn's formulas, evaluated once on the X of `fit` or of the first `partial_fit`.
        An erasure evaluates "scale" again on the held samples. With `standardize=True`, both follow the
        standardized samples instead.
    window
        The maximum number of samples to hold. None holds every row.
    verbose
        Whether to show the progress of every fit on standard error. A long fit always shows it on a terminal.
    max_iter
        Warn if a binary problem takes more solver steps than this. -1 never warns. A fit always runs to
        `tol`.
    shrinking
        Accepted for compatibility, and has no effect: the solvers decide when to shrink.
    n_jobs
        The number of threads for batch operations. None means 1, -1 uses all cores, and -2 all but one.

    Attributes
    ----------
    n_iter_ : int or ndarray of shape (n_problems,)
        The solver steps of the last fit. A classifier has a count for each binary problem.
    fit_status_
        Always 0, because a fit runs to `tol`.
    """

    kernel: str | Callable[[Any, Any], Any] = "rbf"
    degree: int = 3
    gamma: float | str = "scale"
    coef0: float = 0.0
    tol: float = 1e-6
    cache_size: float = 200
    verbose: bool | int = False
    max_iter: int = -1
    shrinking: bool = True
    standardize: bool = False
    window: int | None = None
    evict: str = "oldest"
    solver: str = "auto"
    working_set_size: int = 1024
    n_jobs: int | None = None

    model_class: ClassVar[type[KernelModel]]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = is_precomputed(self.kernel)
        tags.input_tags.sparse = not tags.input_tags.pairwise
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = {_PICKLE_KEYS.get(name, name): value for name, value in super().__getstate__().items()}
        if self._deferred_fit is not None:
            params, arguments = self._deferred_fit
            state["_first_fit"] = params, tuple(arguments)
        if self.__sklearn_is_fitted__():
            state[_ERASABLE_KEY] = True
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate_adapter(state)
        is_erasable = state.pop(_ERASABLE_KEY, False)
        super().__setstate__({_ATTRIBUTE_NAMES.get(key, key): value for key, value in state.items()})
        if self._deferred_fit is not None:
            params, arguments = self._deferred_fit
            self._deferred_fit = params, FitArguments(*arguments)
        if self.__sklearn_is_fitted__() and not is_erasable:
            self._make_erasable()

    def _make_erasable(self) -> None:
        """Let an erasure reach the values that a release up to 0.2.0 derived from the rows of the fit."""
        is_scale_rule = self._applied_params["gamma"] == "scale" and not self._applied_params["standardize"]
        if is_scale_rule and not self._uses_kernel_matrix and not isinstance(self._model.gamma, str):
            mark_gamma_as_fitted(self._model, self.n_features_in_)

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, ids: Any = None, owners: Any = None
    ) -> Self:
        """Fit a new model to the given rows, discarding any earlier samples.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            An array, a sparse matrix or a data frame. With `kernel="precomputed"`, the kernel matrix, of
            shape (n_rows, n_rows).
        y : shape (n_rows,)
            The labels or targets. `OneClassSVM` ignores them.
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
        self._update_atomically(lambda draft: draft._fit(FitArguments(X, y, sample_weight, ids, owners)))
        return self._warn_if_max_iter_exceeded()

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, ids: Any = None, owners: Any = None
    ) -> Self:
        """Add rows to the held samples, and solve exactly for all of them.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            An array, a sparse matrix or a data frame.
        y : shape (n_rows,)
            The targets. `OneClassSVM` ignores them.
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
        self._update_atomically(lambda draft: draft._add_rows(FitArguments(X, y, sample_weight, ids, owners)))
        return self._warn_if_max_iter_exceeded()

    def _get_streaming_model(self) -> Any:
        """Run any deferred fit, and return its model. A fit to a kernel matrix has no streaming model."""
        check_is_fitted(self)
        if self._deferred_fit is not None:
            self._update_atomically(BaseAdapter._run_deferred_fit)
        if self._uses_kernel_matrix:
            raise AttributeError(f"there is no model_ to stream, forget or save {_KERNEL_MATRIX_CLAUSE}")
        return self._model

    def _warn_if_max_iter_exceeded(self) -> Self:
        """Emit a ConvergenceWarning if the last fit exceeded `max_iter`, and return `self`."""
        if 0 <= self.max_iter < (n_steps := np.max(self.n_iter_, initial=0)):
            warnings.warn(
                f"the solver took {n_steps} steps, more than max_iter={self.max_iter}, and still reached the "
                "exact solution. To reduce the steps, scale the features, lower C or raise tol",
                ConvergenceWarning,
                stacklevel=3,
            )
        return self

    def _fit(self, arguments: FitArguments) -> None:
        """Fit to a kernel matrix if the kernel requires or allows that, and otherwise to the features."""
        self._deferred_fit = self._matrix_function = None
        self._uses_kernel_matrix = not accepts_vectors(self.kernel, arguments.X)
        if self._uses_kernel_matrix:
            self._fit_kernel_matrix(arguments)
        elif not self.standardize and self.window is None and also_accepts_matrices(self.kernel, arguments.X):
            self._uses_kernel_matrix = True
            self._deferred_fit = self.get_params(deep=False), copy.deepcopy(arguments)
            self._fit_kernel_matrix(self._deferred_fit[1])
        else:
            self._fit_feature_matrix(arguments)

    def _fit_feature_matrix(self, arguments: FitArguments) -> None:
        """Fit a new streaming model to the features."""
        self._validate_and_fit(arguments, _solve_without_calibration, is_first=True)
        self._finish_fit()

    def _finish_fit(self) -> None:
        """Run a subclass's final steps of `fit`, while the solved model can still compute kernel values."""

    def _fit_kernel_matrix(self, arguments: FitArguments) -> None:
        """Fit a model whose samples are row indices, and whose kernel looks them up in the kernel matrix."""
        if self.standardize:
            raise ValueError(f"standardize must be False {_KERNEL_MATRIX_CLAUSE}")
        if callable(self.kernel):
            samples = self._prepare_function_input(arguments.X, reset=True)
            self._matrix_function = MatrixFunction(self.kernel, samples)
            values = self._matrix_function(samples)
            shape = getattr(samples, "shape", values.shape[:1])
        else:
            values = self._validate_precomputed(arguments.X, reset=True)
            shape = values.shape
            if shape[0] != shape[1]:
                raise ValueError(f"a precomputed kernel matrix must be square, not of the shape {shape}")
        kernel = KernelMatrix(values)
        X = kernel.create_index_samples()
        y = check_X_y(X, arguments.y, estimator=self)[1] if get_tags(self).target_tags.required else None
        self._create_model(
            self._collect_changed_params(X, is_first=True) | {"kernel": kernel}, shape, is_sparse=False
        )
        self._learn_rows(arguments._replace(X=X, y=y), {}, _solve_without_calibration, is_first=True)
        self._finish_fit()
        kernel.release_values()

    def _run_deferred_fit(self) -> None:
        """Repeat the last fit on the features, with its original parameters, to get a streaming model.

        A kernel function that takes both vectors and matrices is faster on matrices, so this runs on demand.
        """
        assert self._deferred_fit is not None
        params, arguments = self._deferred_fit
        current_params = self.get_params(deep=False)
        self.__dict__.update(params)
        self._deferred_fit = self._matrix_function = None
        self._uses_kernel_matrix = False
        self._fit_feature_matrix(arguments)
        self.__dict__.update(current_params)

    def _validate_precomputed(self, X: Any, reset: bool) -> Any:
        """Validate `X` as a dense matrix of kernel values, and return it."""
        if sparse.issparse(X):
            raise TypeError("Sparse precomputed kernel values are not supported: pass X.toarray()")
        return validate_data(self, X, reset=reset, dtype=np.float64, order="C")

    def _prepare_function_input(self, X: Any, reset: bool) -> Any:
        """Return `X` as the kernel function receives it.

        A function that only takes matrices gets `X` unchanged, so it may hold strings or graphs. One that
        also takes vectors gets validated features, sorted by name as in the streaming model.
        """
        if self._deferred_fit is None:
            for name in ("n_features_in_", "feature_names_in_") if reset else ():
                self.__dict__.pop(name, None)
            return X
        X = validate_data(self, X, reset=reset, **ARRAY_CHECK_OPTIONS)
        return X[:, np.argsort(self.feature_names_in_)] if hasattr(self, "feature_names_in_") else X

    def _add_rows(self, arguments: FitArguments) -> None:
        """Implement `partial_fit`, on the copy that `_update_atomically` provides."""
        if self._deferred_fit is not None:
            self._run_deferred_fit()
        # Validate X first, so that the probe does not attribute an invalid X to the kernel.
        if callable(self.kernel):
            check_array(arguments.X, input_name="X", **ARRAY_CHECK_OPTIONS)
        if self._uses_kernel_matrix or not accepts_vectors(self.kernel, arguments.X):
            raise ValueError(f"partial_fit cannot add rows {_KERNEL_MATRIX_CLAUSE}: use fit")
        self._validate_and_fit(
            arguments, self._solve_incrementally, is_first=not self.__sklearn_is_fitted__()
        )

    def _solve_incrementally(self, engine: Engine, rows: SparseRows) -> None:
        """Add `rows` to `engine` and solve, for `partial_fit`."""
        _solve_without_calibration(engine, rows)

    def _validate_and_fit(self, arguments: FitArguments, solve: SolveFunction, is_first: bool) -> None:
        """Validate `arguments` and learn them with `solve`, in a new model if `is_first`."""
        X, y = self._validate_inputs(arguments.X, arguments.y, is_first)
        params = self._collect_changed_params(X, is_first)
        if is_first:
            self._create_model(params, X.shape, sparse.issparse(X))
        self._learn_rows(arguments._replace(X=X, y=y), {} if is_first else params, solve, is_first)

    def _create_model(self, params: dict[str, Any], shape: tuple[int, ...], is_sparse: bool) -> None:
        """Create `model_` from `params`, and record the shape and sparsity of the first X."""
        self.model_ = self.model_class(**params)
        self._is_sparse = is_sparse
        self.shape_fit_ = shape

    def _learn_rows(
        self, arguments: FitArguments, changes: dict[str, Any], solve: SolveFunction, is_first: bool
    ) -> None:
        """Apply the parameter `changes` and learn the validated rows.

        Only the ids and owners need Python work for each row.
        """
        check_scalar(self.max_iter, "max_iter", Integral, min_val=-1)
        check_scalar(self.shrinking, "shrinking", (Integral, np.bool_))
        weights = (
            1.0
            if arguments.sample_weight is None
            else validate_sample_weight(arguments.sample_weight, arguments.X)
        )
        targets = self._prepare_targets(arguments.y, is_first)
        batch = TrainingBatch(
            self._name_features(arguments.X), targets, weights, arguments.ids, arguments.owners
        )
        step_counts = learn_batch(self._model, batch, changes, solve, type(self).__name__, bool(self.verbose))
        self._record_batch(batch, is_first)
        self.n_iter_ = step_counts if isinstance(targets, ClassTargets) else step_counts.item()
        self.fit_status_ = 0

    def _record_batch(self, batch: TrainingBatch, is_first: bool) -> None:
        """Record what a subclass needs of a learned `batch`, beyond the state of the model."""

    def _validate_inputs(self, X: Any, y: Any, reset: bool) -> tuple[Any, Any]:
        """Validate and return `X` and `y`. With `reset`, record the feature names and count."""
        return validate_data(self, X, y, reset=reset, **ARRAY_CHECK_OPTIONS)  # type: ignore[no-any-return]

    def _prepare_targets(self, y: Any, is_first: bool) -> ClassTargets | Floats | None:
        """Validate `y`, and return it in the form of `TrainingBatch.targets`."""
        return None

    def _resolve_params(self, params: dict[str, Any], X: Any, is_first: bool) -> dict[str, Any]:
        params = super()._resolve_params(params, X, is_first)
        if params.keys() & {"gamma", "standardize"}:
            # The variance costs as much as a linear fit, and can be computed later from the held samples.
            can_defer_gamma = is_first and self.gamma == "scale" and not uses_gamma(self.kernel)
            params["gamma"] = (
                self.gamma if self.standardize or can_defer_gamma else resolve_gamma(self.gamma, X)
            )
        elif uses_gamma(params.get("kernel")) and self._is_gamma_deferred():
            params["gamma"] = compute_held_scale_gamma(self._model, self.shape_fit_) or resolve_gamma(
                "scale", X
            )
        return params

    def _name_features(self, X: Any) -> FeatureMatrix:
        """Attach the column names of the fitted data frame, if any, to a validated `X`."""
        has_names = not self._uses_kernel_matrix and hasattr(self, "feature_names_in_")
        return FeatureMatrix(X, self._feature_names if has_names else None)

    def _prepare_queries(self, X: Any) -> FeatureMatrix | KernelValues:
        """Validate the `X` of a prediction, and convert it to kernel values if the fit used those."""
        if not self._uses_kernel_matrix:
            return self._name_features(validate_data(self, X, reset=False, **ARRAY_CHECK_OPTIONS))
        if self._matrix_function is None:
            return KernelValues(self._validate_precomputed(X, reset=False))
        return KernelValues(self._matrix_function(self._prepare_function_input(X, reset=False)))


def fit_with_solver(adapter: BaseAdapter, arguments: FitArguments, solve: SolveFunction) -> None:
    """Fit a new `adapter` to `arguments`, with `solve` in place of the default batch solve."""
    adapter._validate_and_fit(arguments, solve, is_first=True)
