"""The derived features that the forecaster adds to its samples."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy

from streamsvm.core import MAX_ABS_VALUE, TARGET, Floats, Ints, Matrix, Snapshot
from streamsvm.models.forecaster.lags import N_RECENT_LAGS
from streamsvm.preprocessing.columns import ColumnTable
from streamsvm.preprocessing.encoder import FeatureEncoder

PAST_FEATURE, SEASON_FEATURE = "(past)", "(season)"  # The vector features of the recent and seasonal lags.
# The feature (CHANGE_FEATURE_TAG, name) is an exogenous feature's difference from the previous sample.
CHANGE_FEATURE_TAG = "(change)"


def is_derived_feature(name: Any) -> bool:
    """Return whether `name` is the name of a feature that the forecaster adds."""
    return name in (PAST_FEATURE, SEASON_FEATURE) or (
        type(name) is tuple and len(name) == 2 and name[0] == CHANGE_FEATURE_TAG
    )


def build_derived_features(inputs: list[float], exogenous_features: tuple[Hashable, ...]) -> dict[Any, Any]:
    """Return the derived features, by name, from the `inputs` of a `LinearARX`."""
    n_lags = len(inputs) - len(exogenous_features)
    seasonal = {SEASON_FEATURE: inputs[N_RECENT_LAGS:n_lags]} if n_lags > N_RECENT_LAGS else {}
    differences = {
        (CHANGE_FEATURE_TAG, name): difference
        for name, difference in zip(exogenous_features, inputs[n_lags:], strict=True)
    }
    return {PAST_FEATURE: inputs[:N_RECENT_LAGS], **seasonal, **differences}


def ensure_input_columns(
    encoder: FeatureEncoder, n_inputs: int, exogenous_features: tuple[Hashable, ...]
) -> Ints:
    """Return the column of each input of the linear component, and create the missing columns."""
    numbered = build_derived_features(
        [float(number) for number in range(1, n_inputs + 1)], exogenous_features
    )
    # Each input's value is its number from 1, so sorting by value puts the columns in input order.
    columns, numbers = encoder.encode_entries(numbered)
    return np.array(columns)[np.argsort(numbers)[-n_inputs:]]


def build_residual_samples(
    table: ColumnTable,
    samples: Snapshot,
    input_blocks: Sequence[tuple[Ints, Ints, Matrix]],
    residuals: Floats,
) -> Snapshot:
    """Return `samples` with new derived features, and with `residuals` as their targets.

    Each of `input_blocks` has the indices of some samples, the columns of their inputs, and those inputs.
    """
    n_columns = len(table.parent_column)
    derived = [column for name, column in table.columns_by_name.items() if is_derived_feature(name)]
    is_original = ~np.isin(table.get_feature_columns(np.arange(n_columns)), derived)
    width = max(len(columns) for _, columns, _ in input_blocks)
    values, value_columns = (
        np.zeros((len(residuals), width)),
        np.zeros((len(residuals), width), dtype=np.int32),
    )
    for sample_indices, columns, inputs in input_blocks:
        values[sample_indices, : len(columns)], value_columns[sample_indices, : len(columns)] = (
            inputs,
            columns,
        )
    indptr = np.arange(0, values.size + 1, width, dtype=scipy.sparse.get_index_dtype(maxval=values.size))
    matrix = samples.to_rows().to_csr(n_columns).copy()
    matrix.data[~is_original[matrix.indices]] = 0.0
    matrix += scipy.sparse.csr_array((values.ravel(), value_columns.ravel(), indptr), shape=matrix.shape)
    matrix.sort_indices()
    metadata = samples.metadata.copy()
    metadata[:, TARGET] = residuals.clip(-MAX_ABS_VALUE, MAX_ABS_VALUE)
    return samples._replace(
        indptr=matrix.indptr.astype(np.int64),
        indices=matrix.indices.astype(np.int32),
        data=matrix.data,
        metadata=metadata,
        scaling=np.zeros((len(samples.scaling), n_columns)),
    )


def drop_derived_features(sample: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return `sample` without the features that the forecaster adds."""
    return {name: value for name, value in sample.items() if not is_derived_feature(name)}


def aggregate_contributions(contributions: Mapping[Any, float]) -> dict[Any, float]:
    """Return `contributions` by decreasing magnitude, with each difference added to its exogenous feature."""
    totals: dict[Any, float] = {}
    for name, contribution in contributions.items():
        feature = name[1] if type(name) is tuple and is_derived_feature(name) else name
        totals[feature] = totals.get(feature, 0.0) + contribution
    return dict(sorted(totals.items(), key=lambda item: -abs(item[1])))
