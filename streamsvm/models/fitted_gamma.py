"""scikit-learn's `gamma="scale"`: a number that is fixed at a fit, and computed again by an erasure."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from streamsvm.core import Floats, round_to_log_grid
from streamsvm.models.state.model_state import ModelState

# A new gamma costs a full solve. From this size it is quantized, so that most erasures leave it unchanged.
_MIN_SAMPLES_FOR_QUANTIZATION = 4096
_STORED_KEY = "gamma_features"  # Optional in the header of a checkpoint and in the state of a pickle.


class FittedGamma(float):
    """A gamma that was computed from the variance of all entries of a matrix with `n_features` columns."""

    n_features: int

    def __new__(cls, value: float, n_features: int) -> Self:
        gamma = super().__new__(cls, value)
        gamma.n_features = n_features
        return gamma

    def __reduce__(self) -> tuple[Any, ...]:
        return FittedGamma, (float(self), self.n_features)

    @classmethod
    def from_variance(cls, variance: float, n_features: int) -> Self:
        """Return 1 / (`n_features` · `variance`), or 1 if `variance` is 0."""
        value = np.clip(1 / (n_features * variance), 1e-100, 1e100) if variance > 0 else 1.0
        return cls(value, n_features)

    @classmethod
    def from_entries(cls, stored_values: Floats, n_rows: int, n_features: int) -> Self:
        """Return the gamma of a sparse matrix with the entries `stored_values`. NaN entries are ignored."""
        values = stored_values[~np.isnan(stored_values)]
        # Rows that were streamed after the fit can have more than `n_features` entries.
        n_zeros = max(n_rows * n_features - len(stored_values), 0)
        n_entries = max(n_zeros + len(values), 1)
        mean = values.sum() / n_entries
        return cls.from_variance((np.square(values - mean).sum() + n_zeros * mean**2) / n_entries, n_features)


def compute_gamma_without(state: ModelState, arrivals: Sequence[int]) -> FittedGamma:
    """Compute the `FittedGamma` of `state` again, from the held samples that are not in `arrivals`."""
    n_features = state.params["gamma"].n_features
    snapshot = state.backend.full_window_engine.get_committed_snapshot()
    is_kept = ~np.isin(snapshot.arrival, arrivals)
    n_rows = int(is_kept.sum())
    values = snapshot.data[is_kept.repeat(np.diff(snapshot.indptr))]
    gamma = FittedGamma.from_entries(values, n_rows, n_features)
    if n_rows < _MIN_SAMPLES_FOR_QUANTIZATION:
        return gamma
    return FittedGamma(round_to_log_grid(gamma), n_features)


def split_fitted_gamma(params: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    """Return `params` with a `FittedGamma` as a plain float, and the keys to store beside them."""
    if not isinstance(gamma := params.get("gamma"), FittedGamma):
        return dict(params), {}
    return {**params, "gamma": float(gamma)}, {_STORED_KEY: gamma.n_features}


def restore_fitted_gamma(params: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `split_fitted_gamma`, whose additional keys are in `stored` if there were any."""
    if (n_features := stored.get(_STORED_KEY)) is None:
        return params
    if type(n_features) is not int or n_features < 1:
        raise ValueError(f"{_STORED_KEY} must be a positive integer, not {n_features!r}")
    return params | {"gamma": FittedGamma(params["gamma"], n_features)}
