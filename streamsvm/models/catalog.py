"""The estimator classes by lower-case name, for the command line and for checkpoints."""

import pkgutil
from collections.abc import Iterator, Mapping

from streamsvm.models.base import Model

_CLASS_NAMES = {
    name.lower(): name
    for name in (
        *("SVC", "NuSVC", "LargeMarginClassifier", "SVR", "NuSVR", "OneClassSVM"),
        *("AutoSVC", "AutoSVR", "AutoDetector", "AutoForecaster"),
    )
}


class _LazyModelCatalog(Mapping[str, type[Model]]):
    """A mapping that imports each class on first use, because River's forecasters are slow to import."""

    def __getitem__(self, name: str) -> type[Model]:
        model_class: type[Model] = pkgutil.resolve_name(f"streamsvm:{_CLASS_NAMES[name]}")
        return model_class

    def __iter__(self) -> Iterator[str]:
        return iter(_CLASS_NAMES)

    def __len__(self) -> int:
        return len(_CLASS_NAMES)


MODELS: Mapping[str, type[Model]] = _LazyModelCatalog()
