"""Exact online support vector machines: after every update, a model equals the batch solution."""

import importlib
from typing import TYPE_CHECKING, Any

from streamsvm.migrations.pickles import register_removed_modules

if TYPE_CHECKING:
    from streamsvm.core import Certificate
    from streamsvm.errors import InvalidSampleError
    from streamsvm.io.checkpoint import load, save
    from streamsvm.models.auto.estimators import AutoSVC, AutoSVR, Member
    from streamsvm.models.classifiers import SVC, LargeMarginClassifier, NuSVC
    from streamsvm.models.detector.estimator import AutoDetector
    from streamsvm.models.explanation import Explanation
    from streamsvm.models.forecaster.estimator import AutoForecaster
    from streamsvm.models.inputs.ids import Arrival
    from streamsvm.models.one_class import OneClassSVM
    from streamsvm.models.regressors import SVR, NuSVR
    from streamsvm.models.state.results import Support
    from streamsvm.preprocessing.feature_warnings import FeatureWarning
    from streamsvm.sklearn.conversion import from_sklearn

# The module of each export. It is imported on first use, so that `streamsvm --help` does not wait for
# Numba and River.
_EXPORT_MODULES = {
    "SVC": "models.classifiers",
    "NuSVC": "models.classifiers",
    "LargeMarginClassifier": "models.classifiers",
    "SVR": "models.regressors",
    "NuSVR": "models.regressors",
    "OneClassSVM": "models.one_class",
    "AutoSVC": "models.auto.estimators",
    "AutoSVR": "models.auto.estimators",
    "AutoDetector": "models.detector.estimator",
    "AutoForecaster": "models.forecaster.estimator",
    "FeatureWarning": "preprocessing.feature_warnings",
    "InvalidSampleError": "errors",
    "Arrival": "models.inputs.ids",
    "Certificate": "core",
    "Support": "models.state.results",
    "Explanation": "models.explanation",
    "Member": "models.auto.estimators",
    "save": "io.checkpoint",
    "load": "io.checkpoint",
    "from_sklearn": "sklearn.conversion",
}

__all__ = [
    "SVC",
    "SVR",
    "Arrival",
    "AutoDetector",
    "AutoForecaster",
    "AutoSVC",
    "AutoSVR",
    "Certificate",
    "Explanation",
    "FeatureWarning",
    "InvalidSampleError",
    "LargeMarginClassifier",
    "Member",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
    "Support",
    "from_sklearn",
    "load",
    "save",
]

register_removed_modules()


def __getattr__(name: str) -> Any:
    """Import and return the export `name`."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'streamsvm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"streamsvm.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    """List the module's names, including the exports that are not imported yet."""
    return [*globals(), *__all__]
