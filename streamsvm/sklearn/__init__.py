"""The estimators with scikit-learn's interface. A fitted one keeps its streaming model in `model_`.

Pickles store the estimators' module and class names, so neither may change.
"""

from streamsvm.extras import import_optional

import_optional("sklearn", "sklearn")

from streamsvm.sklearn.auto import AutoSVC, AutoSVR  # noqa: E402
from streamsvm.sklearn.classifiers import SVC, LargeMarginClassifier, NuSVC  # noqa: E402
from streamsvm.sklearn.one_class import OneClassSVM  # noqa: E402
from streamsvm.sklearn.regressors import SVR, NuSVR  # noqa: E402

__all__ = ["SVC", "SVR", "AutoSVC", "AutoSVR", "LargeMarginClassifier", "NuSVC", "NuSVR", "OneClassSVM"]
