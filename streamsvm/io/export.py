"""Export of a model to ONNX, or for LIBSVM's svm-predict with its scaling for svm-scale."""

import os
import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import scipy

from streamsvm.core import C_SVC, EPSILON_SVR, NU_SVC, NU_SVR, ONE_CLASS, Ints, Matrix
from streamsvm.extras import import_optional
from streamsvm.io.atomic import write_file_atomically
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.models.base import KernelModel
from streamsvm.models.dual_solution import DualSolution, ExportData, get_export_data
from streamsvm.models.prediction_function import describe_prediction_function, has_prediction_function
from streamsvm.preprocessing.columns import ColumnTable
from streamsvm.preprocessing.scalars import sort_values

ONNX_SUFFIX = ".onnx"
RANGE_SUFFIX = ".range"
_LIBSVM_KERNELS = {"linear": "linear", "poly": "polynomial", "rbf": "rbf"}
_LIBSVM_TYPES = {
    C_SVC: "c_svc",
    NU_SVC: "nu_svc",
    EPSILON_SVR: "epsilon_svr",
    NU_SVR: "nu_svr",
    ONE_CLASS: "one_class",
}
_MAX_LIBSVM_INT = 2**31 - 2  # LIBSVM reads C ints.
_INDEX_PATTERN = re.compile(r"0|[1-9][0-9]{0,9}")


class ExportResult(NamedTuple):
    """The integers that represent the features and labels in an exported model.

    Attributes
    ----------
    features
        The LIBSVM index of each feature name.
    labels
        The LIBSVM label of each class. It is empty unless the model is a classifier.
    range_file
        The path of the range file, or None if the model does not standardize.
    """

    features: dict[Any, int]
    labels: dict[Any, int]
    range_file: str | None


class OnnxExportResult(NamedTuple):
    """The interface of an exported ONNX model.

    Attributes
    ----------
    inputs
        A description of each input's type, by name, in the graph's order.
    classes
        The label of each column of the output `probabilities`. It is empty for a regressor.
    """

    inputs: dict[str, str]
    classes: list[Any]


class KernelExpansion(NamedTuple):
    """The vectors that a model file lists, with their coefficients."""

    vectors: scipy.sparse.csr_array  # Indexed by the model's columns, in the units that svm-predict receives.
    coefficients: Matrix  # In the layout of `DualSolution.pack_multipliers`.
    class_counts: Ints  # The number of vectors of each class.


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    features: Sequence[Hashable] | None = None,
    number_labels: bool = False,
) -> ExportResult | OnnxExportResult:
    """Write a model in ONNX format if `path` ends with ".onnx", and otherwise in LIBSVM's format.

    Parameters
    ----------
    model
        For ONNX, a plain classifier or regressor with a built-in kernel, an `AutoSVC` or an `AutoSVR`. For
        LIBSVM, a single SVM, such as `SVC` or `SVR`, with a linear, polynomial or RBF kernel.
    path
        The model file. If a model for LIBSVM standardizes, a range file for svm-scale is written too, at the
        same path with the suffix ".range" appended.
    features
        The feature names, in the order of the ONNX inputs, or in which to number them from 1 for LIBSVM. The
        default is sorted order. Features from a LIBSVM file keep their indices.
    number_labels
        Whether to number the classes from 0, in sorted order. Otherwise the labels must be all numbers or all
        strings for ONNX, and 32-bit integers for LIBSVM.

    Returns
    -------
    OnnxExportResult or ExportResult
        For ONNX, the inputs and the classes. For LIBSVM, the numbering of the features and labels, and the
        path of the range file.

    Raises
    ------
    TypeError
        If the format does not support the class of `model`.
    ValueError
        If the format cannot express the model, or `features` omits one of its features for LIBSVM.
    ModuleNotFoundError
        If the format is ONNX and the `onnx` extra is not installed.

    Examples
    --------
    >>> import pathlib, tempfile, streamsvm
    >>> model = streamsvm.SVC()
    >>> model.learn_many([{"width": 0.0, "depth": 1.0}, {"width": 1.0}], ["off", "on"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     export(model, pathlib.Path(directory, "model.txt"), number_labels=True)
    ExportResult(features={'depth': 1, 'width': 2}, labels={'off': 0, 'on': 1}, range_file=None)
    """
    if is_onnx_path(path):
        return _export_onnx(model, path, () if features is None else features, number_labels)
    if not isinstance(model, KernelModel):
        hint = (
            f"; a file name that ends with {ONNX_SUFFIX} selects ONNX"
            if has_prediction_function(model)
            else ""
        )
        raise TypeError(
            f"LIBSVM's format cannot express {type(model).__name__}, "
            f"only one plain SVM such as SVC or SVR{hint}"
        )
    feature_indices, label_numbers, model_bytes, range_bytes = _build_files(
        get_export_data(model), features, number_labels
    )
    range_file = None
    if range_bytes is not None:
        write_file_atomically(range_file := os.fspath(path) + RANGE_SUFFIX, [range_bytes])
    write_file_atomically(path, [model_bytes])
    return ExportResult(feature_indices, label_numbers, range_file)


def is_onnx_path(path: str | os.PathLike[str]) -> bool:
    """Return whether `export` writes ONNX to `path`."""
    return os.fspath(path).lower().endswith(ONNX_SUFFIX)


def _export_onnx(
    model: Any, path: str | os.PathLike[str], features: Sequence[Hashable], number_labels: bool
) -> OnnxExportResult:
    """Write `model` in ONNX format. The arguments are those of `export`."""
    model_name = type(model).__name__
    if not has_prediction_function(model):
        raise TypeError(
            f"cannot export {type(model).__module__}.{model_name} to ONNX, only streamsvm's SVC, NuSVC, "
            "LargeMarginClassifier, SVR, NuSVR, AutoSVC and AutoSVR; "
            "for a scikit-learn adapter, pass its model_"
        )
    import_optional("onnx", "onnx")
    from streamsvm.io.onnx import serialize_model
    from streamsvm.io.onnx.inputs import describe_input

    try:
        function = describe_prediction_function(model, features)
        contents = serialize_model(function, model_name, number_labels)
    except ValueError as error:
        raise ValueError(f"cannot export {model_name} to ONNX: {error}") from error
    write_file_atomically(path, [contents])
    return OnnxExportResult(
        {str(feature.name): describe_input(feature) for feature in function.features},
        [] if function.classification is None else function.classification.labels,
    )


def _build_files(
    data: ExportData, features: Sequence[Hashable] | None, number_labels: bool
) -> tuple[dict[Any, int], dict[Any, int], bytes, bytes | None]:
    """Return the feature indices, the label numbers, and the contents of the model and range files."""
    solution = data.solution
    _check_exportable(data)
    columns, names, order = flatten_feature_names(data.column_table, data.used_columns, features)
    feature_indices = assign_feature_indices(names, order)
    label_numbers = assign_label_numbers(solution.labels, number_labels)
    indices = np.array([feature_indices[name] for name in names], dtype=np.int64)
    columns = columns[np.argsort(indices)]
    indices = np.sort(indices)
    expansion = build_kernel_expansion(data)
    model_bytes = _encode_lines(
        [
            *_iter_header_lines(data, expansion, label_numbers),
            *_iter_vector_lines(solution, expansion, columns, indices),
        ]
    )
    range_bytes = (
        _encode_lines(_iter_range_lines(data, columns, indices)) if data.settings.standardize else None
    )
    return feature_indices, label_numbers, model_bytes, range_bytes


def _check_exportable(data: ExportData) -> None:
    """Raise ValueError if LIBSVM's format cannot express the model."""
    settings = data.settings
    table = data.column_table
    n_classes = len(data.solution.labels)
    used_columns = data.used_columns
    non_numeric_columns = used_columns[table.parent_column[used_columns] >= 0]
    if settings.kernel not in _LIBSVM_KERNELS:
        kernel = f"the {settings.kernel} kernel" if isinstance(settings.kernel, str) else "a kernel function"
        unsupported = f"{kernel}, only {', '.join(_LIBSVM_KERNELS)}"
    elif data.n_samples == 0:
        unsupported = "a model that holds no samples"
    elif settings.is_classifier and n_classes < 2:
        unsupported = "a classifier that holds only one class"
    elif n_classes > 2 and settings.multiclass != "ovo":
        unsupported = f"multiclass={settings.multiclass!r}, only the votes of 'ovo'"
    elif len(non_numeric_columns):
        column = int(non_numeric_columns[0])
        value_types = "categories" if table.get_component_key(column) is None else "dates or words"
        feature_name = quote_value(table.get_column_name(column)[0])
        unsupported = f"the {value_types} of {feature_name}; encode them as numbers first"
    else:
        return
    raise ValueError(f"LIBSVM's format cannot express {unsupported}")


def _encode_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode("ascii")


def _format_numbers(numbers: Any) -> str:
    return " ".join(map(repr, np.asarray(numbers).tolist()))


def _get_decision_sign(solution: DualSolution) -> float:
    """Return -1 for a classifier, because LIBSVM's positive decision values mean a pair's first label."""
    return -1.0 if solution.labels else 1.0


def _iter_header_lines(
    data: ExportData, expansion: KernelExpansion, label_numbers: dict[Any, int]
) -> Iterator[str]:
    """Yield the lines of the model file up to and including "SV"."""
    settings = data.settings
    yield f"svm_type {_LIBSVM_TYPES[settings.svm_type]}"
    yield f"kernel_type {_LIBSVM_KERNELS[str(settings.kernel)]}"
    if settings.kernel != "linear":
        yield f"gamma {data.gamma!r}"
    if settings.kernel == "poly":
        yield f"degree {int(settings.degree)}"
        yield f"coef0 {float(settings.coef0)!r}"
    yield f"nr_class {max(len(label_numbers), 2)}"
    yield f"total_sv {expansion.vectors.shape[0]}"
    yield f"rho {_format_numbers(-_get_decision_sign(data.solution) * data.solution.intercepts)}"
    if label_numbers:
        yield f"label {_format_numbers(list(label_numbers.values()))}"
        yield f"nr_sv {_format_numbers(expansion.class_counts)}"
    yield "SV"


def _iter_vector_lines(
    solution: DualSolution, expansion: KernelExpansion, columns: Ints, indices: Ints
) -> Iterator[str]:
    """Yield one line per vector: its coefficients, then its `columns` under their LIBSVM `indices`."""
    vectors = scipy.sparse.csr_array(expansion.vectors[:, columns])
    vectors.sort_indices()
    entries = list(
        map("{}:{!r}".format, indices[vectors.indices].tolist(), vectors.data.tolist(), strict=True)
    )
    for row, multipliers in enumerate(_get_decision_sign(solution) * expansion.coefficients.T):
        yield " ".join(
            [_format_numbers(multipliers), *entries[vectors.indptr[row] : vectors.indptr[row + 1]]]
        )


def _iter_range_lines(data: ExportData, columns: Ints, indices: Ints) -> Iterator[str]:
    """Yield the lines of the range file.

    svm-scale maps each range to [0, 1] without clipping, so these ranges give (x - shift) · scale.
    """
    if 0 in indices:
        raise ValueError(
            "svm-scale cannot scale feature 0: number the features from 1, or do not standardize"
        )
    yield from ("x", "0 1")
    for index, shift, scale in zip(indices, data.shift[columns], data.scale[columns], strict=True):
        yield f"{index} {_format_numbers([shift, shift + 1 / scale])}"


def build_kernel_expansion(data: ExportData) -> KernelExpansion:
    """Return the support vectors, or for a linear kernel the weight vectors."""
    if data.settings.kernel == "linear":
        return _build_linear_expansion(data)
    return KernelExpansion(data.vectors, data.solution.pack_multipliers(), data.solution.support_counts)


def _build_linear_expansion(data: ExportData) -> KernelExpansion:
    """Return one weight vector w per binary problem.

    Far from the origin, a sum over support vectors would suffer from cancellation in svm-predict. A pair's w
    is listed under its first class, with a coefficient of 0 in the other pairs of that class.
    """
    # The core centres the samples, so this sum has no such cancellation. Without standardization, the scale
    # is 1.
    weights = data.solution.multipliers @ data.vectors
    n_classes = max(len(data.solution.labels), 2)
    first, second = np.triu_indices(n_classes, 1)
    coefficients = np.zeros((n_classes - 1, len(first)))
    coefficients[second - 1, np.arange(len(first))] = 1.0
    return KernelExpansion(weights, coefficients, np.bincount(first, minlength=n_classes))


def flatten_feature_names(
    table: ColumnTable, used_columns: Ints, order: Sequence[Hashable] | None
) -> tuple[Ints, list[Any], Sequence[Hashable] | None]:
    """Name each used column, expanding a vector feature `v` to `v.0`, `v.1` and so on.

    Returns
    -------
    columns : shape (n_columns,)
        The columns to export.
    names : shape (n_columns,)
        The name of each column.
    order
        `order` with its vectors expanded. It is None only if it was None and there is no vector.
    """
    vector_lengths: dict[Any, int] = {}
    names = {}
    for column in table.sort_columns_by_feature(used_columns).tolist():
        if (component_key := table.get_component_key(column)) is None:
            names[column] = table.column_keys[column]
            continue
        feature = int(table.feature_column[column])
        names.pop(feature, None)
        names[column] = f"{table.column_keys[feature]}.{component_key[1]}"
        vector_lengths[table.column_keys[feature]] = table.vector_lengths.get(feature, component_key[1] + 1)
    if vector_lengths:
        features = sort_values(
            table.column_keys[column]
            for column in used_columns[table.feature_column[used_columns] < 0].tolist()
        )
        order = [
            flat_name
            for name in (features if order is None else order)
            for flat_name in (
                [f"{name}.{index}" for index in range(vector_lengths[name])]
                if name in vector_lengths
                else [name]
            )
        ]
    return np.array(list(names), dtype=np.int64), list(names.values()), order


def assign_feature_indices(names: Collection[Any], order: Sequence[Hashable] | None) -> dict[Any, int]:
    """Return the LIBSVM index of each feature name, sorted by index.

    Names from a LIBSVM file keep their index. Without an `order`, column j of a matrix becomes j + 1. Other
    names are numbered from 1, in `order` or else sorted.
    """
    all_names: Collection[Any] = names if order is None else order
    if all(isinstance(name, str) and _INDEX_PATTERN.fullmatch(name) for name in all_names):
        indices = {name: int(name) for name in all_names}
    elif order is None and all(isinstance(name, Integral) and int(name) >= 0 for name in names):
        indices = {name: int(name) + 1 for name in names}
    else:
        ordered_names = dict.fromkeys(sort_values(names) if order is None else order)
        indices = {name: index for index, name in enumerate(ordered_names, 1)}
    for name in names:
        if name not in indices:
            raise ValueError(
                f"the model has the feature {quote_value(name)}, which is not in the list of features"
            )
        if indices[name] > _MAX_LIBSVM_INT:
            raise ValueError(
                f"LIBSVM's format cannot express the feature index {indices[name]}: it is too large"
            )
    return dict(sorted(indices.items(), key=lambda item: item[1]))


def assign_label_numbers(labels: Sequence[Any], renumber: bool) -> dict[Any, int]:
    """Return the LIBSVM label of each class: its index if `renumber` is true, and otherwise its own value."""
    if renumber:
        return {label: number for number, label in enumerate(labels)}
    for label in labels:
        if not (
            isinstance(label, Real | np.bool_)
            and abs(float(label)) <= _MAX_LIBSVM_INT
            and float(label) % 1 == 0
        ):
            raise ValueError(
                f"LIBSVM's format cannot express the label {quote_value(label)}, only 32-bit integers; "
                "--number-labels numbers the classes from 0"
            )
    return {label: int(label) for label in labels}
