"""The graph's inputs, and their encoding as columns. It mirrors `preprocessing.encoder`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from streamsvm.core import Ints
from streamsvm.io.onnx.dates import DateEncoder
from streamsvm.io.onnx.graph import DOUBLE, ML_DOMAIN, Graph, Tensor
from streamsvm.io.read.diagnostics import quote_value
from streamsvm.models.prediction_function.features import UNUSED_COLUMN, InputFeature
from streamsvm.preprocessing.numbers import MISSING_VALUE_MARKERS

ROW_AXIS = "n_rows"
_MISSING_CODE, _UNKNOWN_CODE = -2, -3  # The results of a category's lookup that are not a column.
_CONVERTED_MISSING_VALUES = ("None", "nan", "<NA>")  # ONNX Runtime applies `str` to a Python array's objects.
# The lengths are limited, because `Cast` fails for a number beyond the range of a double.
_NUMBER_PATTERN = r" *[-+]?(\d{1,100}(\.\d{0,100})?|\.\d{1,100})([eE][-+]?\d{1,2})? *"


class EncodedInputs(NamedTuple):
    """The encoded rows in a compact form, whose size does not depend on the number of categories.

    Attributes
    ----------
    values : shape (n_rows, n_values)
        The values of all columns except the categories'. The first column is 0.
    value_indices : shape (n_columns + 1,)
        The index in a row of `values` of each encoded column. The extra one is `UNUSED_COLUMN`.
    category_columns : shape (n_rows, n_category_features), or None
        The columns that are 1.
    """

    values: Tensor
    value_indices: Ints
    category_columns: Tensor | None

    def list_tensors(self) -> list[Tensor]:
        """Return the tensors that have a row for each input row."""
        return [self.values] if self.category_columns is None else [self.values, self.category_columns]

    def expand_batch(self, values: Tensor, category_columns: Tensor | None = None) -> Tensor:
        """Return the encoded matrix of one batch of `list_tensors`. Its last column is 0."""
        encoded = values.take(self.value_indices, axis=1)
        if category_columns is None:
            return encoded
        is_used = category_columns.apply("Greater", UNUSED_COLUMN).cast(DOUBLE)
        return encoded.apply("ScatterElements", category_columns, is_used, axis=1, reduction="add")


def check_features(features: Sequence[InputFeature], output_names: Sequence[str]) -> None:
    """Raise ValueError, with the feature's name, if a feature cannot be an input."""
    if not features:
        raise ValueError("the model has no features")
    used_names = {"", *output_names}
    for feature in features:
        if feature.feature_type == "text":
            problem = (
                "has free text or tags; train without it (--ignore), or declare it as a category "
                "(--categorical, or the parameter kinds)"
            )
        elif feature.feature_type == "mixed":
            problem = "has both vectors and other values"
        elif len(feature.utc_offsets) > 1:
            problem = (
                "has dates with several UTC offsets, and Unix seconds do not determine their local time; "
                "train on dates in UTC, or without a time zone"
            )
        elif str(feature.name) in used_names:
            problem = "has a name that is empty, or is that of an output or of another input; rename it"
        else:
            used_names.add(str(feature.name))
            continue
        raise ValueError(f"the feature {quote_value(feature.name)} {problem}")


def describe_input(feature: InputFeature) -> str:
    """Return the type of the input for `feature`, for users."""
    if feature.feature_type == "vector":
        return f"vector of {len(feature.child_columns)} doubles"
    if feature.feature_type == "date":
        return "date, as double Unix seconds" if feature.has_date else "time of day, as double seconds"
    return "category, as string" if feature.feature_type == "category" else "number, as double"


def add_inputs(graph: Graph, features: Sequence[InputFeature], n_columns: int) -> EncodedInputs:
    """Declare one input for each of `features`, and encode them as `n_columns` columns."""
    blocks: list[Tensor] = []  # Matrices with a row for each input row.
    columns: list[int] = []  # The encoded column of each of their columns.
    category_blocks: list[Tensor] = []
    date_encoder = DateEncoder(graph)
    for feature in features:
        width = [len(feature.child_columns)] if feature.feature_type == "vector" else []
        element_type = TensorProto.STRING if feature.feature_type == "category" else DOUBLE
        tensor = graph.add_input(str(feature.name), element_type, [ROW_AXIS, *width], describe_input(feature))
        if feature.feature_type == "category":
            value, category_column = _encode_category(feature, tensor.add_axis(1))
            category_blocks.append(category_column)
        elif feature.feature_type == "number":
            value = tensor.add_axis(1)
        else:
            encode = _encode_vector if width else date_encoder.encode_date
            value, components = encode(feature, tensor)
            blocks.append(components)
            columns += feature.child_columns.values()
        blocks.append(value)
        columns.append(feature.column)
        if feature.indicator_column != UNUSED_COLUMN:
            blocks.append(value.apply("IsNaN").cast(DOUBLE))
            columns.append(feature.indicator_column)
    value_indices = np.zeros(n_columns + 1, dtype=np.int64)
    value_indices[columns] = np.arange(1, len(columns) + 1)
    value_indices[UNUSED_COLUMN] = 0
    return EncodedInputs(
        graph.concatenate(blocks, axis=1).apply("Pad", [0, 1, 0, 0]),
        value_indices,
        graph.concatenate(category_blocks, axis=1) if category_blocks else None,
    )


def _encode_category(feature: InputFeature, strings: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value of the feature's own column, and the index of the column that is 1."""
    markers = [*_CONVERTED_MISSING_VALUES, *([""] if feature.is_declared else sorted(MISSING_VALUE_MARKERS))]
    codes_by_string = dict.fromkeys(markers, _MISSING_CODE) | feature.child_columns
    codes = strings.apply(
        "LabelEncoder",
        domain=ML_DOMAIN,
        keys_strings=list(codes_by_string),
        values_int64s=list(codes_by_string.values()),
        default_int64=_UNKNOWN_CODE,
    )
    is_unseen = codes.apply("Equal", _UNKNOWN_CODE)
    value = codes.apply("Equal", _MISSING_CODE).select(math.nan, 0.0)
    if not feature.is_declared:
        is_number = strings.apply("RegexFullMatch", pattern=_NUMBER_PATTERN).apply("And", is_unseen)
        value += is_number.select(strings, "0").cast(DOUBLE)
        is_unseen = is_unseen.apply("Xor", is_number)
    return value, is_unseen.select(feature.unseen_column, codes.apply("Max", UNUSED_COLUMN))


def _encode_vector(feature: InputFeature, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value of the feature's own column, and the entries.

    A row of NaN is a missing vector if the model has learned any. Otherwise each of its entries is missing.
    """
    n_missing = vectors.apply("IsNaN").cast(DOUBLE).sum_axis(1, keepdims=True)
    min_missing_count = len(feature.child_columns) if feature.has_missing_vectors else math.inf
    is_missing = n_missing.apply("GreaterOrEqual", float(min_missing_count))
    return is_missing.select(math.nan, 0.0), is_missing.select(0.0, vectors)
