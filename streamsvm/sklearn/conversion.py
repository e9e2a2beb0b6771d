"""Conversion of a fitted scikit-learn SVM to a streaming model."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import svm
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from streamsvm.core import TARGET, WEIGHT, Engine, Floats, Ints, Snapshot, SparseRows, compute_offsets
from streamsvm.models.dual_solution import get_packed_rows
from streamsvm.sklearn import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from streamsvm.sklearn.adapter import ARRAY_CHECK_OPTIONS, BaseAdapter, FitArguments, fit_with_solver

_ADAPTERS: dict[type, type[BaseAdapter]] = {
    svm.SVC: SVC,
    svm.NuSVC: NuSVC,
    svm.SVR: SVR,
    svm.NuSVR: NuSVR,
    svm.OneClassSVM: OneClassSVM,
}
_SHARED_PARAMS = ("C", "nu", "epsilon", "kernel", "degree", "gamma", "coef0", "cache_size")
_SUPPORTED_KERNELS = ("linear", "poly", "rbf")
_DATA_MISMATCH_MESSAGE = "X and y must be the rows that the model was fitted on, in the same order"
_CLASS_MISMATCH_MESSAGE = f"{_DATA_MISMATCH_MESSAGE}, and each of its classes needs a weight above 0"
_N_PROBES = 256  # The maximum number of rows on which decision values are compared before and after solving.


def from_sklearn(
    fitted: Any,
    X: Any,
    y: Any = None,
    ids: Any = None,
    *,
    sample_weight: Any = None,
    owners: Any = None,
    tol: float = 1e-6,
) -> Any:
    """Convert a fitted scikit-learn SVM to a streaming model that holds all of its training rows.

    The solver starts from the fitted multipliers, and only reduces their remaining KKT gap to `tol`.

    Parameters
    ----------
    fitted
        A fitted SVC, NuSVC, SVR, NuSVR or OneClassSVM of `sklearn.svm`, with the kernel "linear", "poly" or
        "rbf".
    X : shape (n_rows, n_features)
        The rows that it was fitted to, in the same order.
    y : shape (n_rows,)
        Their labels or targets. A OneClassSVM needs none.
    ids : shape (n_rows,)
        Each row's identifier for `forget`. The default is its row index.
    sample_weight : shape (n_rows,)
        The weights of the fit, if it had any.
    owners : shape (n_rows,)
        Each row's owner, by which `forget` erases a group of samples.
    tol
        The largest KKT violation that the new model counts as optimal.

    Returns
    -------
    SVC, NuSVC, SVR, NuSVR or OneClassSVM
        The streamsvm model of the same name.

    Raises
    ------
    TypeError
        If `fitted` is not one of the supported estimators.
    ValueError
        If its kernel is not supported, or the data is not that of the fit.

    Examples
    --------
    >>> from sklearn import datasets, svm
    >>> from streamsvm import from_sklearn
    >>> X, y = datasets.load_iris(return_X_y=True)
    >>> model = from_sklearn(svm.SVC().fit(X, y), X, y)
    >>> model.forget(70), model.n_samples
    (True, 149)
    """
    adapter = _create_adapter(fitted, sample_weight is not None, tol)
    matrix = validate_data(fitted, X, reset=False, **ARRAY_CHECK_OPTIONS)
    if matrix.shape != fitted.shape_fit_:
        raise ValueError(
            f"{_DATA_MISMATCH_MESSAGE}: X must have the shape {fitted.shape_fit_}, not {matrix.shape}"
        )

    if hasattr(fitted, "classes_") and not np.array_equal(np.unique(y), fitted.classes_):
        raise ValueError(_CLASS_MISMATCH_MESSAGE)

    def solve_from_fitted(engine: Engine, rows: SparseRows) -> None:
        if hasattr(fitted, "classes_") and len(engine.solution.class_counts) != len(fitted.classes_):
            raise ValueError(_CLASS_MISMATCH_MESSAGE)
        _warm_start_engine(engine, rows, fitted, _find_support_rows(fitted, matrix, sample_weight))

    fit_with_solver(adapter, FitArguments(X, y, sample_weight, ids, owners), solve_from_fitted)
    return adapter.model_


def _create_adapter(fitted: Any, is_weighted: bool, tol: float) -> BaseAdapter:
    """Create an unfitted adapter with the type and parameters of `fitted`."""
    adapter_class = next(
        (candidate for sklearn_class, candidate in _ADAPTERS.items() if isinstance(fitted, sklearn_class)),
        None,
    )
    if adapter_class is None:
        name = f"{type(fitted).__module__}.{type(fitted).__name__}"
        raise TypeError(
            f"from_sklearn takes scikit-learn's SVC, NuSVC, SVR, NuSVR or OneClassSVM, not {name}"
        )
    check_is_fitted(fitted)
    if fitted.kernel not in _SUPPORTED_KERNELS:
        raise ValueError(
            f"from_sklearn takes the kernels {', '.join(_SUPPORTED_KERNELS)}, not {fitted.kernel!r}"
        )
    params = {name: value for name, value in fitted.get_params().items() if name in _SHARED_PARAMS}
    if adapter_class is SVC:  # scikit-learn's NuSVC ignores class weights.
        params["class_weight"] = fitted.class_weight
        # scikit-learn balances the class counts, whereas streamsvm balances the summed sample weights.
        if fitted.class_weight == "balanced" and is_weighted:
            params["class_weight"] = dict(
                zip(fitted.classes_.tolist(), fitted.class_weight_.tolist(), strict=True)
            )
    return adapter_class(**params, tol=tol)


def _find_support_rows(fitted: Any, matrix: Any, sample_weight: Any) -> Ints:
    """Return the indices in `matrix` of the support vectors of `fitted`.

    LIBSVM drops rows with the weight 0 before it numbers the support vectors, so both numberings are tried.
    """
    candidates = [fitted.support_.astype(np.int64)]
    if np.ndim(sample_weight):
        weighted_indices = np.flatnonzero(check_array(sample_weight, ensure_2d=False))
        candidates.insert(0, weighted_indices.take(fitted.support_, mode="clip"))
    vectors = sparse.csr_array(fitted.support_vectors_)
    for row_indices in candidates:
        if not len(row_indices) or not (sparse.csr_array(matrix[row_indices]) != vectors).nnz:
            return np.asarray(row_indices)
    raise ValueError(
        f"{_DATA_MISMATCH_MESSAGE}, with the same sample_weight: its support vectors are not in their rows"
    )


def _warm_start_engine(engine: Engine, rows: SparseRows, fitted: Any, support_rows: Ints) -> None:
    """Load `rows` and the fitted multipliers into `engine`, solve, and warn if the solution moved far."""
    unsolved_engine = engine.clone_empty(engine.settings)
    unsolved_engine.add_unsolved(rows)
    snapshot = unsolved_engine.take_snapshot()
    if not np.isin(support_rows, snapshot.arrival).all():
        raise ValueError(
            f"{_DATA_MISMATCH_MESSAGE}, with the same sample_weight: a support vector has no weight"
        )
    warm_start = _attach_fitted_solution(
        snapshot, engine, fitted, np.searchsorted(snapshot.arrival, support_rows)
    )
    probes = snapshot.to_rows().take_rows(
        np.arange(0, len(snapshot.arrival), len(snapshot.arrival) // _N_PROBES + 1)
    )
    fitted_values = engine.clone_empty(engine.settings, warm_start).compute_decision_values(probes)
    engine.restore_snapshot(warm_start._replace(is_solved=False, is_calibrated=False))
    solved_values = engine.compute_decision_values(probes)
    # Compare ranges, which ignore the intercepts: the fitted ones are not loaded, because the core shifts the
    # origin of the features.
    tolerance = 0.1 * np.ptp(fitted_values, axis=0) + 20 * fitted.tol / warm_start.biases[:, 2]
    if (np.ptp(solved_values - fitted_values, axis=0) > tolerance).any():
        warnings.warn(
            "the fitted multipliers were far from optimal for these rows, so the model has changed: "
            "check X, y and sample_weight, and that the fit converged",
            skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",),
        )


def _attach_fitted_solution(
    snapshot: Snapshot, engine: Engine, fitted: Any, support_indices: Ints
) -> Snapshot:
    """Return `snapshot` with the multipliers of `fitted`, whose support vectors are at `support_indices`."""
    packed = fitted.dual_coef_.toarray() if sparse.issparse(fitted.dual_coef_) else fitted.dual_coef_
    class_codes = snapshot.metadata[:, TARGET].astype(np.int64)
    weights = snapshot.metadata[:, WEIGHT]
    supports: list[Ints] = []
    betas: list[Floats] = []
    biases = snapshot.biases.copy()
    if not hasattr(fitted, "classes_"):
        supports = [support_indices]
        betas = [packed.reshape(-1)]
    else:
        ranks = np.repeat(np.arange(len(fitted.classes_)), fitted.n_support_)
        if (class_codes[support_indices] != ranks).any():
            raise ValueError(f"{_DATA_MISMATCH_MESSAGE}: its support vectors have other labels")
        for index in range(engine.solution.n_problems):
            pair = engine.solution.get_problem_classes(index)
            pair_indices = np.flatnonzero(np.isin(ranks, pair))
            magnitudes = np.abs(packed[get_packed_rows(ranks[pair_indices], *pair), pair_indices])
            if isinstance(fitted, svm.NuSVC):  # LIBSVM divides the multipliers by the margin ρ.
                biases[index, 2] = fitted.nu * weights[np.isin(class_codes, pair)].sum() / magnitudes.sum()
            beta = biases[index, 2] * np.where(ranks[pair_indices] == pair[1], magnitudes, -magnitudes)
            supports.append(support_indices[pair_indices[magnitudes > 0]])
            betas.append(beta[magnitudes > 0])
    return snapshot._replace(
        support_indptr=compute_offsets(np.array([len(beta) for beta in betas], dtype=np.int64)),
        support_indices=np.concatenate(supports),
        beta=np.concatenate(betas),
        biases=biases,
        is_solved=True,
    )
