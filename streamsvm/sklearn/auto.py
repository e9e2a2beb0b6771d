"""The self-tuning estimators with scikit-learn's interface. They pass raw tables to the streaming model.

Pickles store the estimators' module, class and attribute names, so none of them may change.
"""

import dataclasses
import datetime
import reprlib
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from streamsvm.core import Floats, Matrix
from streamsvm.models.auto import estimators
from streamsvm.models.parameters import DEFAULT_PARTITIONED_WINDOW, inherit_parameter_docs
from streamsvm.models.reconfiguration import learn_many_with_params
from streamsvm.preprocessing.feature_types import DeclaredType
from streamsvm.sklearn.base import ModelAdapter, validate_sample_weight
from streamsvm.sklearn.labels import LabelsMixin
from streamsvm.sklearn.tables import rename_columns, validate_table, validate_targets


class _Batch(NamedTuple):
    """The arguments of `fit` or `partial_fit`, in the order of those of `learn_many`."""

    X: Any
    y: Any
    sample_weight: Any
    ids: Any
    t: Any
    owners: Any


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class AutoAdapter(ModelAdapter):
    """The base class of the self-tuning adapters. Unlisted parameters are as in the streaming model.

    Parameters
    ----------
    window
        The maximum number of samples to hold, or None for no limit. "auto" is the streaming model's default:
        100,000, or fewer if the samples would take over 256 MiB. It grows to hold the rows of any one call.
    n_jobs
        The number of threads for a batch fit. None means 1, -1 uses all cores, and -2 all but one.
    """

    kinds: Mapping[Any, DeclaredType] | None = None
    window: int | Literal["auto"] | None = "auto"
    max_age: float | datetime.timedelta | None = None
    time_feature: Hashable = None
    cache_size: float = 200
    tol: float = 1e-6
    n_jobs: int | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        return tags

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, ids: Any = None, owners: Any = None, t: Any = None
    ) -> Self:
        """Tune and fit a new model to the given rows, discarding any earlier samples.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array or a sparse matrix. It may have strings, dates and missing values.
        y : shape (n_rows,)
            The labels or targets.
        sample_weight : shape (n_rows,)
            Each row's weight. The default is 1, and a row whose weight is not positive is not stored.
        ids : shape (n_rows,)
            Each row's identifier for `forget`. The default is its arrival number, which counts from 0.
        owners : shape (n_rows,)
            Each row's owner, by which `forget` erases a group of samples.
        t : scalar or shape (n_rows,)
            The rows' times, for `max_age`. The default is the column `time_feature`.

        Returns
        -------
        Self
            This estimator.
        """
        self._update_atomically(lambda draft: draft._fit(_Batch(X, y, sample_weight, ids, t, owners)))
        return self

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of the Shapley values on the held samples, of shape (n_features,).

        It is computed on each access. A column that the model does not use gets 0.
        """
        importances = self._model.importances
        return np.array([importances.get(name, 0.0) for name in self._feature_names])

    def _resolve_params(self, params: dict[str, Any], X: Any, is_first: bool) -> dict[str, Any]:
        params = super()._resolve_params(params, X, is_first)
        if isinstance(window := params.get("window"), str):
            if window != "auto":
                raise ValueError(f"window must be 'auto', an integer of at least 1, or None, not {window!r}")
            # The streaming model's default is a subclass of int, which scikit-learn rejects as a default.
            params = params | {"window": DEFAULT_PARTITIONED_WINDOW}
        return params

    def _check_named_columns(self) -> None:
        """Raise ValueError if `kinds` or `time_feature` names a column that X does not have."""
        columns = self._feature_names
        names_by_parameter = {
            "kinds": self.kinds if isinstance(self.kinds, Mapping) else (),
            "time_feature": () if self.time_feature is None else (self.time_feature,),
        }
        for parameter, names in names_by_parameter.items():
            for name in (name for name in names if name not in columns):
                raise ValueError(
                    f"{parameter} names {name!r}, but the columns of X are {reprlib.repr(list(columns))}"
                )

    def _fit(self, batch: _Batch) -> None:
        """Implement `fit`, on the copy that `_update_atomically` provides."""
        self.__dict__.pop("model_", None)
        self._add_rows(batch)

    def _add_rows(self, batch: _Batch) -> None:
        """Validate and learn `batch`, in a new model if there is none."""
        is_first = not self.__sklearn_is_fitted__()
        X = validate_table(batch.X, type(self).__name__)
        validate_data(self, X, batch.y, reset=is_first, skip_check_array=True)
        self._check_named_columns()
        y = validate_targets(batch.y, X.shape[0])
        weights = 1.0 if batch.sample_weight is None else validate_sample_weight(batch.sample_weight, y)
        self._learn_batch(
            batch._replace(X=rename_columns(X, self._feature_names), y=y, sample_weight=weights), is_first
        )

    def _learn_batch(self, batch: _Batch, is_first: bool) -> None:
        """Apply the parameters that have changed, and learn the validated `batch`."""
        params = self._collect_changed_params(batch.X, is_first)
        if is_first:
            self.model_ = self.model_class(**params)
        learn_many_with_params(self._model, {} if is_first else params, *batch)

    def _prepare_queries(self, X: Any) -> Any:
        """Validate the `X` of a prediction, and return it with the model's feature names."""
        check_is_fitted(self)
        X = validate_table(X, type(self).__name__)
        validate_data(self, X, reset=False, skip_check_array=True)
        return rename_columns(X, self._feature_names)


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class AutoSVC(LabelsMixin, AutoAdapter):
    """`streamsvm.AutoSVC` as a scikit-learn classifier, for raw tables.

    Examples
    --------
    >>> import pandas as pd
    >>> from streamsvm.sklearn import AutoSVC
    >>> X = pd.DataFrame({"plan": ["free", "paid"] * 10, "age": [25, 31, None, 47, 52] * 4})
    >>> classifier = AutoSVC().fit(X, ["left", "stayed"] * 10)
    >>> classifier.predict(X.head(2)).tolist()
    ['left', 'stayed']
    >>> classifier.forget(0)
    True
    """

    class_weight: Mapping[Any, float] | str | None = None
    metric: Any = None

    model_class = estimators.AutoSVC

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        ids: Any = None,
        owners: Any = None,
        t: Any = None,
    ) -> Self:
        """Add rows to the held samples, and update the model.

        Parameters
        ----------
        X, y, sample_weight, ids, owners, t
            As for `fit`. A new class or category can appear in any call.
        classes
            Labels to add to `classes_` before they have samples. It is optional, even in the first call.

        Returns
        -------
        Self
            This estimator.
        """
        batch = _Batch(X, y, sample_weight, ids, t, owners)
        self._update_with_classes(lambda draft: draft._add_rows(batch), y, classes)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the label of each row.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows, with the columns of `fit` in the same order.

        Returns
        -------
        ndarray of shape (n_rows,)
            The labels that optimize `metric`, in the dtype of `classes_`.
        """
        queries = self._prepare_queries(X)
        return np.array(self._model.predict_many(queries), dtype=self.classes_.dtype)

    def predict_proba(self, X: Any) -> Matrix:
        """Predict calibrated class probabilities.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows, with the columns of `fit` in the same order.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The columns are in the order of `classes_`. A class with no held samples gets 0.
        """
        queries = self._prepare_queries(X)
        return self._to_class_columns(np.asarray(self._model.predict_proba_many(queries)), 0.0)

    def predict_log_proba(self, X: Any) -> Matrix:
        """Compute the natural logarithm of `predict_proba`.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows, with the columns of `fit` in the same order.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            A class with no held samples gets -inf.
        """
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X)))

    def decision_function(self, X: Any) -> NDArray[np.float64]:
        """Compute the decision values of each row.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows, with the columns of `fit` in the same order.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            With two classes, one value that is higher for `classes_[1]`. With more, a score for each class,
            which is -inf for a class with no held samples.
        """
        queries = self._prepare_queries(X)
        values = np.array(self._model.decision_many(queries))
        labels, model_labels = self.classes_.tolist(), self._model.classes
        if len(labels) <= 2:
            return values if labels[-1] == model_labels[-1] else -values
        if values.ndim == 1:  # The model has at most two of the classes, and this is the last one's score.
            values = np.column_stack([-values, values])[:, -len(model_labels) :]
        return self._to_class_columns(values, -np.inf)

    def _fit(self, batch: _Batch) -> None:
        super()._fit(batch)
        self._check_classes(len(self._model.classes))

    def _learn_batch(self, batch: _Batch, is_first: bool) -> None:
        targets = self._encode_labels(batch.y, is_first)
        super()._learn_batch(batch._replace(y=batch.y.tolist()), is_first)
        self._record_labels(targets, batch.sample_weight, is_first)

    def _prepare_queries(self, X: Any) -> Any:
        if not self._model.n_samples:
            raise ValueError("the model holds no samples, so it has no class to predict")
        return super()._prepare_queries(X)

    def _to_class_columns(self, values: Matrix, fill_value: float) -> Matrix:
        """Expand `values`, which has a column for each class of the model, to one for each of `classes_`."""
        labels = self.classes_.tolist()
        columns = np.full((len(values), len(labels)), fill_value)
        columns[:, list(map(labels.index, self._model.classes))] = values
        return columns


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class AutoSVR(RegressorMixin, AutoAdapter):
    """`streamsvm.AutoSVR` as a scikit-learn regressor, for raw tables.

    Examples
    --------
    >>> import pandas as pd
    >>> from streamsvm.sklearn import AutoSVR
    >>> X = pd.DataFrame({"district": ["north", "south"] * 20, "rooms": [1, 2, None, 3, 4] * 8})
    >>> regressor = AutoSVR().fit(X, [900.0, 1500.0] * 20)
    >>> regressor.feature_names_in_[regressor.feature_importances_.argmax()]
    'district'
    """

    model_class = estimators.AutoSVR

    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, ids: Any = None, owners: Any = None, t: Any = None
    ) -> Self:
        """Add rows to the held samples, and update the model.

        Parameters
        ----------
        X, y, sample_weight, ids, owners, t
            As for `fit`. A new category can appear in any call.

        Returns
        -------
        Self
            This estimator.
        """
        self._update_atomically(lambda draft: draft._add_rows(_Batch(X, y, sample_weight, ids, t, owners)))
        return self

    def predict(self, X: Any) -> Floats:
        """Predict the target of each row.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            The rows, with the columns of `fit` in the same order.

        Returns
        -------
        ndarray of shape (n_rows,)
            In the target's units.
        """
        queries = self._prepare_queries(X)
        return np.array(self._model.predict_many(queries))
