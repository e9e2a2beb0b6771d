"""The cases of the erasure tests: a model, a secret sample, and the sample's position in the stream."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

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
from tests.guarantees.streams import Sample, draw_samples, is_classifier, learn_sample, make_target

SINGLE_SVM_CLASSIFIERS = [SVC, NuSVC, LargeMarginClassifier]
SINGLE_SVM_MODELS = [*SINGLE_SVM_CLASSIFIERS, SVR, NuSVR, OneClassSVM]
ALL_MODELS = [*SINGLE_SVM_MODELS, AutoSVC, AutoSVR, AutoDetector]


class ErasureSetup(NamedTuple):
    make_model: Callable
    n_classes: int = 2
    has_mixed_features: bool = False
    outlier_value: float = 1e9

    def draw_samples(self, count, seed):
        return draw_samples(
            self.make_model(),
            count,
            seed,
            n_classes=self.n_classes,
            has_mixed_features=self.has_mixed_features,
        )


def _iter_setups():
    for model_class in SINGLE_SVM_MODELS:
        name = model_class.__name__
        # A small `tol` determines the multipliers precisely enough to compare them.
        make_model = partial(model_class, window=40, tol=1e-9)
        yield name, ErasureSetup(partial(model_class, window=40))
        yield f"{name}-standardize", ErasureSetup(partial(make_model, standardize=True))
        yield f"{name}-numeric_gamma", ErasureSetup(partial(make_model, gamma=0.3))
        # Without scaling, a linear kernel rejects the value 1e9 as ill-conditioned. At its default ν, a
        # linear NuSVC has w = 0 on this data, so its optimal multipliers are not unique.
        make_linear_model = partial(
            make_model, kernel="linear", **({"nu": 0.8} if model_class is NuSVC else {})
        )
        yield f"{name}-linear", ErasureSetup(make_linear_model, outlier_value=300.0)
        yield (
            f"{name}-mixed_features",
            ErasureSetup(partial(make_model, standardize=True), has_mixed_features=True),
        )
        yield (
            f"{name}-mixed_features-numeric_gamma",
            ErasureSetup(partial(make_model, gamma=0.3), has_mixed_features=True),
        )
        if model_class in SINGLE_SVM_CLASSIFIERS:
            yield f"{name}-multiclass", ErasureSetup(make_model, n_classes=4)
            yield f"{name}-balanced", ErasureSetup(partial(make_model, class_weight="balanced"), n_classes=3)
    for model_class in (SVC, LargeMarginClassifier, SVR):
        make_linear_solver_model = partial(model_class, window=40, tol=1e-9, kernel="linear", solver="linear")
        yield (
            f"{model_class.__name__}-linear_solver",
            ErasureSetup(make_linear_solver_model, outlier_value=300.0),
        )
        yield (
            f"{model_class.__name__}-linear_solver-mixed_features",
            ErasureSetup(partial(make_linear_solver_model, standardize=True), has_mixed_features=True),
        )
    yield "SVC-ovr", ErasureSetup(partial(SVC, window=40, tol=1e-9, multiclass="ovr"), n_classes=3)
    yield "SVC-median", ErasureSetup(partial(SVC, window=40, tol=1e-9, gamma="median"))
    yield "SVC-update_every", ErasureSetup(partial(SVC, window=40, tol=1e-9, update_every=7))
    for window in (160, 640):
        make_model = partial(AutoSVC, window=window, tol=1e-9)
        yield f"AutoSVC-{window}", ErasureSetup(make_model)
        yield (
            f"AutoSVC-{window}-balanced",
            ErasureSetup(partial(make_model, class_weight="balanced"), 3, has_mixed_features=True),
        )
        yield (
            f"AutoSVR-{window}",
            ErasureSetup(partial(AutoSVR, window=window, tol=1e-9), has_mixed_features=True),
        )
        yield (
            f"AutoDetector-{window}",
            ErasureSetup(partial(AutoDetector, window=window, tol=1e-9), has_mixed_features=True),
        )


SETUPS = dict(_iter_setups())


class StreamPosition(NamedTuple):
    """The secret sample's position and the stream's length, both as multiples of `window`."""

    position: float
    length: float
    is_held: bool


STREAM_POSITIONS = {
    "held": StreamPosition(position=0.9, length=1.3, is_held=True),
    "held_first": StreamPosition(position=0.0, length=0.9, is_held=True),
    "evicted": StreamPosition(position=0.15, length=1.3, is_held=False),
    "evicted_first": StreamPosition(position=0.0, length=1.3, is_held=False),
}

SECRET_PROPERTIES = ["outlier_value", "unique_label", "unique_feature", "unique_category"]


def make_secret_sample(setup, properties):
    """Return a sample that differs from `make_substitute_sample` in every value, target and feature order."""
    model = setup.make_model()
    x = {"c": 0.9, "b": 6.5, "a": 1.7}
    y = make_target(model, 1.9, setup.n_classes)
    if "outlier_value" in properties:
        x["a"] = setup.outlier_value
        y = 1e4 if isinstance(y, float) else y
    if "unique_label" in properties and is_classifier(model):
        y = "a secret label"
    if "unique_feature" in properties:
        x["secret feature"] = 2.5
    if "unique_category" in properties:
        x["shop"] = "secret shop"
    return Sample(x, y)


def make_substitute_sample(setup):
    return Sample({"a": -0.8, "b": 2.0, "c": 0.1}, make_target(setup.make_model(), -1.0, setup.n_classes))


def train_with_sample(sample, setup, stream_position, **options):
    """Return a model trained on the setup's stream, with `sample` inserted at `stream_position`.

    `options` are passed to `learn_one` for that sample.
    """
    model = setup.make_model()
    insert_index = round(stream_position.position * model.window)
    for index, stream_sample in enumerate(
        setup.draw_samples(round(stream_position.length * model.window), seed=0)
    ):
        if index == insert_index:
            learn_sample(model, sample, **options)
        learn_sample(model, stream_sample)
    return model
