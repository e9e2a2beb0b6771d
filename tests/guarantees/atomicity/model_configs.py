"""The configurations of the models whose calls are interrupted."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from streamsvm import (
    SVC,
    SVR,
    AutoDetector,
    AutoSVC,
    AutoSVR,
    LargeMarginClassifier,
    NuSVC,
    NuSVR,
    OneClassSVM,
)
from streamsvm import sklearn as adapters


class ModelConfig(NamedTuple):
    make_model: Callable
    warm_up_sample_count: int = 0  # The samples learned before the first signal.
    max_batch_size: int = 40


def compute_cauchy_kernel(a, b):
    return 1 / (1 + np.sum((a - b) ** 2))


def _make_config(model_class, warm_up_sample_count=0, max_batch_size=40, **params):
    # A small `tol` keeps different solver paths to one optimum well within the comparison's tolerance.
    return ModelConfig(partial(model_class, tol=1e-8, **params), warm_up_sample_count, max_batch_size)


MODEL_CONFIGS = {
    "SVC": _make_config(SVC, window=60),
    "SVC, large batches": _make_config(SVC, warm_up_sample_count=300, max_batch_size=1000, window=1200),
    "SVC, standardize": _make_config(SVC, window=60, standardize=True, class_weight="balanced"),
    "SVC, update_every": _make_config(SVC, window=60, update_every=5, multiclass="ovr"),
    "SVC, osuna": _make_config(SVC, warm_up_sample_count=80, window=150, solver="osuna", working_set_size=16),
    "SVC, kernel function": _make_config(SVC, window=20, max_batch_size=8, kernel=compute_cauchy_kernel),
    "SVC, linear solver": _make_config(
        SVC, warm_up_sample_count=40, window=90, kernel="linear", solver="linear", standardize=True
    ),
    # A balanced class pair can have a decision value of exactly 0, and rounding would decide its vote.
    "SVC, linear solver, balanced": _make_config(
        SVC, window=60, kernel="linear", solver="linear", class_weight="balanced", multiclass="ovr"
    ),
    "SVR, linear solver": _make_config(
        SVR, warm_up_sample_count=40, window=100, update_every=4, kernel="linear", solver="linear"
    ),
    "NuSVC": _make_config(NuSVC, warm_up_sample_count=20, window=60, nu=0.4),
    "LargeMarginClassifier": _make_config(LargeMarginClassifier, window=40),
    "SVR, max_age": _make_config(SVR, max_age=50.0, standardize=True),
    "SVR, update_every": _make_config(SVR, window=100, update_every=4, kernel="linear"),
    "NuSVR": _make_config(NuSVR, window=60),
    "OneClassSVM": _make_config(OneClassSVM, window=60, nu=0.3),
    # The first interrupted call learns a sample, so these warm-up counts make it coincide with a tuning.
    "AutoSVC, from empty": _make_config(AutoSVC, class_weight="balanced"),
    "AutoSVC, early tuning": _make_config(AutoSVC, warm_up_sample_count=127),
    "AutoSVC, late tuning": _make_config(AutoSVC, warm_up_sample_count=2047, window=80),
    "AutoSVR, early tuning": _make_config(AutoSVR, warm_up_sample_count=127),
    "AutoSVR, later tuning": _make_config(AutoSVR, warm_up_sample_count=511, window=150),
    "AutoDetector, from empty": _make_config(AutoDetector),
    "AutoDetector, refitting": _make_config(AutoDetector, warm_up_sample_count=210, window=180),
    "sklearn.SVC": _make_config(adapters.SVC, probability=True),
    "sklearn.NuSVC": _make_config(adapters.NuSVC, warm_up_sample_count=20, nu=0.4, window=60),
    "sklearn.LargeMarginClassifier": _make_config(adapters.LargeMarginClassifier, window=40),
    "sklearn.SVR": _make_config(adapters.SVR, standardize=True),
    "sklearn.NuSVR": _make_config(adapters.NuSVR, window=60),
    "sklearn.OneClassSVM": _make_config(adapters.OneClassSVM, window=60),
}
