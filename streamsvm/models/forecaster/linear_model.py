"""The forecaster's linear component: a target transform, the seasons, and a robust linear model.

The model predicts the difference between consecutive values. Unlike an RBF model it can extrapolate beyond
the observed values, so it captures the trend.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamsvm.core import MAX_ABS_VALUE, Floats, Ints, Matrix
from streamsvm.models.forecaster.config import ForecasterConfig
from streamsvm.models.forecaster.lags import (
    LAST_VALUE_INDEX,
    N_RECENT_LAGS,
    compute_lags,
    get_linear_lag_indices,
    impute_seasonal_naive,
)
from streamsvm.models.forecaster.seasons import compute_centered_ranks, find_seasons


class TargetTransform(NamedTuple):
    """An asinh transform, for a series whose seasonal amplitude and noise grow with its level.

    Unlike the logarithm, it is defined for every target.
    """

    scale: float = 0.0  # The transform is about linear below this value. 0 selects the identity.

    def transform(self, targets: Any) -> Any:
        """Return the transformed `targets`."""
        return np.arcsinh(targets / self.scale) if self.scale else targets

    def inverse_transform(self, values: Any) -> Any:
        """Return the targets whose transforms are `values`, clipped to the allowed range."""
        limit = self.transform(MAX_ABS_VALUE)
        values = np.clip(values, -limit, limit)
        return self.scale * np.sinh(values) if self.scale else values


class LinearARX(NamedTuple):
    """A linear autoregressive model with exogenous inputs, for the differences of a transformed series."""

    target_transform: TargetTransform = TargetTransform()
    seasons: tuple[int, ...] = ()
    drift: float = 0.0
    # By input: the lags, and then the differences of the exogenous features.
    coefficients: Floats = np.zeros(0)
    input_limits: Floats = np.zeros(0)

    def predict_differences(self, inputs: Matrix, config: ForecasterConfig) -> Floats:
        """Return the predicted difference from the last value for each row of `inputs`."""
        if not len(self.coefficients):
            return np.zeros(len(inputs))
        is_known = np.abs(inputs) <= config.linear.level_shift_factor * self.input_limits
        # The recent lags' coefficients offset each other, so either all of them are used or none.
        is_known[:, :N_RECENT_LAGS] = is_known[:, LAST_VALUE_INDEX + 1 : N_RECENT_LAGS].all(
            axis=1, keepdims=True
        )
        known_inputs = np.where(is_known, inputs, 0.0)
        return np.asarray(
            self.drift + known_inputs.clip(-self.input_limits, self.input_limits) @ self.coefficients
        )

    def to_state(self) -> dict[str, Any]:
        """Return the target transform, the seasons and the coefficients."""
        return {
            "scale": self.target_transform.scale,
            "seasons": list(self.seasons),
            "drift": self.drift,
            "slopes": self.coefficients,
            "limits": self.input_limits,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> LinearARX:
        """Build the linear model from the result of `to_state`."""
        return cls(
            target_transform=TargetTransform(state["scale"]),
            seasons=tuple(map(int, state["seasons"])),
            drift=state["drift"],
            coefficients=state["slopes"],
            input_limits=state["limits"],
        )


class LinearFit(NamedTuple):
    """A fitted linear component, and its inputs and errors on the held samples."""

    linear_component: LinearARX
    imputed_series: Floats  # The transformed value of each step, with missing ones imputed.
    inputs: Matrix  # Of shape (n_samples, n_inputs).
    differences: Floats  # Each sample's transformed target minus the previous step's.
    absolute_errors: Floats  # By sample, in the targets' unit.
    naive_errors: Floats  # The same for a forecast that repeats the last value.


def select_exogenous_features(
    target_differences: Floats, column_differences: Matrix, config: ForecasterConfig
) -> Ints:
    """Return the indices of the columns whose differences correlate significantly with the target's.

    It uses the rank correlation, which is robust to outliers.
    """
    all_differences = np.column_stack((target_differences, np.nan_to_num(column_differences)))
    ranks = np.column_stack([compute_centered_ranks(column) for column in all_differences.T])
    norms = np.maximum(np.linalg.norm(ranks, axis=0), 1.0)
    correlations = np.abs(ranks[:, 0] @ ranks[:, 1:]) / (norms[0] * norms[1:])
    strongest = np.argsort(-correlations, kind="stable")[: config.linear.max_exogenous_features]
    significant: Ints = strongest[
        correlations[strongest] * math.sqrt(len(ranks)) > config.linear.min_exogenous_z_score
    ]
    return np.sort(significant)


def fit_linear_component(
    targets: Floats,
    steps: Ints,
    weights: Floats,
    exogenous_differences: Matrix,
    config: ForecasterConfig,
    template: LinearARX | None,
) -> LinearFit:
    """Fit the linear component, with the asinh transform if that lowers the error.

    Parameters
    ----------
    targets : shape (n_samples,)
        The targets of at least one sample.
    steps : shape (n_samples,)
        The samples' increasing step numbers, starting at 0.
    weights : shape (n_samples,)
        The sample weights.
    exogenous_differences : shape (n_samples, n_exogenous)
        Each exogenous feature's difference from the previous sample.
    config
        The tuning values.
    template
        A model whose transform, seasons and any coefficients are kept, or None to select them.

    Returns
    -------
    LinearFit
        The model, with its inputs and errors on the samples.
    """
    samples = targets, steps, weights, exogenous_differences
    if template is None and len(targets) < config.linear.min_samples:
        template = LinearARX()
    if template is not None:
        return _fit_with_transform(template, False, *samples, config)
    identity_fit = _fit_with_transform(LinearARX(), True, *samples, config)
    asinh_scale = config.linear.asinh_scale_fraction * float(np.median(targets))
    if len(targets) < config.linear.min_asinh_samples or targets.min() < 0 or asinh_scale < 1 / MAX_ABS_VALUE:
        return identity_fit
    asinh_fit = _fit_with_transform(LinearARX(TargetTransform(asinh_scale)), True, *samples, config)
    max_error = config.linear.max_asinh_error_ratio * identity_fit.absolute_errors.sum()
    return asinh_fit if asinh_fit.absolute_errors.sum() < max_error else identity_fit


def _fit_with_transform(
    model: LinearARX,
    detects_seasons: bool,
    targets: Floats,
    steps: Ints,
    weights: Floats,
    exogenous_differences: Matrix,
    config: ForecasterConfig,
) -> LinearFit:
    """Fit the coefficients under the transform of `model`, unless it has them already."""
    transform = model.target_transform
    values = transform.transform(targets)
    if len(targets) >= config.linear.min_samples and not len(model.coefficients):
        cleaned_values = values[0] + np.cumsum(_zero_outliers(np.diff(values, prepend=values[0]), config))
        if detects_seasons:
            searched_steps = np.arange(steps[-1] + 1)[-config.seasons.search_steps :]
            model = LinearARX(
                transform, find_seasons(np.interp(searched_steps, steps, cleaned_values), config.seasons)
            )
        if steps[-1] >= min(model.seasons, default=0) + 2:
            model = _fit_coefficients(model, cleaned_values, steps, weights, exogenous_differences, config)
    seasons = model.seasons
    series = _impute_series(values, steps, seasons)
    inputs = np.hstack((compute_lags(series, steps, 0, seasons), exogenous_differences)).clip(
        -MAX_ABS_VALUE, MAX_ABS_VALUE
    )
    last_values = inputs[:, LAST_VALUE_INDEX]
    errors = np.abs(
        transform.inverse_transform(last_values + model.predict_differences(inputs, config)) - targets
    )
    return LinearFit(
        model,
        series,
        inputs,
        values - last_values,
        errors,
        np.abs(transform.inverse_transform(last_values) - targets),
    )


def _zero_outliers(differences: Floats, config: ForecasterConfig) -> Floats:
    """Return `differences` with outliers set to 0, so that no spike or level shift dominates the fit."""
    magnitudes = np.abs(np.nan_to_num(differences))
    quantile = (
        np.quantile(magnitudes[magnitudes > 0], config.linear.outlier_quantile) if magnitudes.any() else 0.0
    )
    limit = config.linear.outlier_factor * quantile
    return np.where(magnitudes <= limit, differences, 0.0)


def _fit_coefficients(
    model: LinearARX,
    values: Floats,
    steps: Ints,
    weights: Floats,
    exogenous_differences: Matrix,
    config: ForecasterConfig,
) -> LinearARX:
    """Return `model` with its drift, coefficients and input limits fitted to the transformed `values`."""
    seasons = model.seasons
    lags = compute_lags(_impute_series(values, steps, seasons), steps, 0, seasons)
    # The first period has no seasonal lags, and would bias their coefficients.
    is_fitted = steps >= (seasons[0] + 2 if seasons else 1)
    exogenous_inputs = [_zero_outliers(column, config) for column in exogenous_differences.T]
    inputs = np.nan_to_num(np.column_stack((lags, *exogenous_inputs))[is_fitted])
    differences = (values - lags[:, LAST_VALUE_INDEX])[is_fitted]
    linear_indices = np.concatenate(
        (get_linear_lag_indices(seasons), np.arange(lags.shape[1], inputs.shape[1]))
    )
    coefficients = np.zeros(inputs.shape[1])
    drift, coefficients[linear_indices] = fit_least_absolute_deviations(
        inputs[:, linear_indices], differences, weights[is_fitted], config
    )
    return model._replace(
        drift=drift,
        coefficients=coefficients,
        input_limits=config.linear.input_limit_factor * np.abs(inputs).max(axis=0),
    )


def _impute_series(values: Floats, steps: Ints, seasons: tuple[int, ...]) -> Floats:
    """Return a value for every step. Missing ones are imputed only from earlier steps, as on a stream."""
    series = np.zeros(steps[-1] + 1)
    series[steps] = values
    for index in np.flatnonzero(np.diff(steps) > 1).tolist():
        start = steps[index] + 1
        series[start : steps[index + 1]] = impute_seasonal_naive(
            series[:start], steps[index + 1] - start, seasons
        )
    return series


def fit_least_absolute_deviations(
    inputs: Matrix, differences: Floats, weights: Floats, config: ForecasterConfig
) -> tuple[float, Floats]:
    """Return the intercept and coefficients that about minimize the weighted absolute error.

    It uses iteratively reweighted least squares with a ridge penalty.
    """
    design = np.column_stack((np.ones(len(inputs)), inputs))
    column_scales = np.abs(design).mean(axis=0)
    column_scales[column_scales < 1 / MAX_ABS_VALUE] = math.inf
    design /= column_scales
    target_scale = np.abs(differences).mean()
    if target_scale < 1 / MAX_ABS_VALUE:
        return 0.0, np.zeros(inputs.shape[1])
    residuals = targets = differences / target_scale
    for _ in range(config.linear.n_reweighting_iterations):
        magnitudes = np.abs(residuals)
        mean_residual = max(magnitudes.mean(), 1e-6)
        irls_weights = (
            weights
            / weights.mean()
            / np.maximum(magnitudes / mean_residual, config.linear.min_relative_residual)
        )
        # The penalty is proportional to the mean residual, so a better fit is shrunk less.
        gram = design.T @ (
            design * irls_weights[:, None]
        ) + config.linear.ridge_penalty * mean_residual * np.eye(len(column_scales))
        solution = np.linalg.solve(gram, design.T @ (irls_weights * targets))
        residuals = targets - design @ solution
    solution *= target_scale / column_scales
    return float(solution[0]), solution[1:]
