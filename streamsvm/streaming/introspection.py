"""A model's name and status as plain values, and the adaptation of forecasters to the regressor API."""

from typing import Any

from streamsvm.preprocessing.series_keys import get_key_features


def is_forecaster(model: Any) -> bool:
    """Return whether `model` is a forecaster. This uses duck typing, because the class is slow to import."""
    return hasattr(model, "row_by_row")


def adapt_to_regressor(model: Any) -> Any:
    """Wrap a forecaster so that it has `predict_one(x)` and `learn_one(x, y)`. Return others unchanged."""
    return model.row_by_row() if is_forecaster(model) else model


def get_model_name(model: Any) -> str:
    """Return the name of `model` on the command line."""
    return type(model).__name__.lower()


def get_model_keys(model: Any) -> tuple[Any, ...]:
    """Return the features that identify a series of `model`. There are none unless it has `by`."""
    return get_key_features(getattr(model, "by", None))


def get_model_status(model: Any) -> dict[str, Any]:
    """Return the sample counts, gamma, certificate, keys and seasons of `model` as plain JSON values."""
    certificate = model.certificate()
    seasons = {"seasons": list(model.seasons)} if is_forecaster(model) else {}
    keys = {"by": list(names)} if (names := get_model_keys(model)) else {}
    return (
        keys
        | seasons
        | {
            "n_samples": int(model.n_samples),
            "n_support": int(model.n_support),
            "gamma": None if model.gamma_ is None else float(model.gamma_),
            "kkt_violation": float(certificate.kkt_violation),
            "duality_gap": float(certificate.duality_gap),
            "objective": float(certificate.objective),
        }
    )
