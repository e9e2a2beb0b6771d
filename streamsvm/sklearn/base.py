"""What all adapters share: the streaming model, its parameters, atomic updates and erasure."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import _check_sample_weight, check_is_fitted

from streamsvm.core import Floats
from streamsvm.models.base import Model
from streamsvm.preprocessing.scalars import MIN_WEIGHT, validate_weight


def validate_sample_weight(sample_weight: Any, X: Any) -> Floats:
    """Return `sample_weight` as an array with one weight for each row of `X`. Negative weights become 0."""
    weights = _check_sample_weight(sample_weight, X, dtype=np.float64)
    if weights.min() < 0:
        if weights.max() <= 0:
            raise ValueError("sample_weight is 0 or negative for every row")
        warnings.warn("rows with a negative sample_weight are left out, as in scikit-learn", stacklevel=2)
    validate_weight(weights.max())
    return np.where(weights < MIN_WEIGHT, 0.0, weights)


class ModelAdapter(BaseEstimator):
    """A scikit-learn estimator that keeps a streaming model of the type `model_class` in `model_`.

    Attributes
    ----------
    n_features_in_
        The number of columns of X.
    feature_names_in_ : ndarray of shape (n_features,)
        The column names of X, if it was a data frame with string names.
    """

    model_class: ClassVar[type[Model]]
    n_features_in_: int
    feature_names_in_: Any

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    @property
    def model_(self) -> Any:
        """The streaming model that holds the samples. Use it to learn, explain, save or export."""
        return self._get_streaming_model()

    @model_.setter
    def model_(self, model: Any) -> None:
        self.__dict__["model_"] = model

    def forget(self, id: Hashable = None, *, owner: Hashable = None) -> bool:
        """Erase all samples with an `id` or an `owner`, as if they had never been learned.

        Parameters
        ----------
        id
            One of the `ids` of `fit` or `partial_fit`. A sample without one is identified by its row number,
            which continues across calls to `partial_fit`.
        owner
            One of the `owners` of `fit` or `partial_fit`.

        Returns
        -------
        bool
            Whether any such sample was held.
        """
        model: Model = self.model_
        return model.forget(owner=owner) if id is None else model.forget(id, owner=owner)

    def forget_many(self, ids: Iterable[Hashable]) -> int:
        """Erase all samples with any of the given ids, in one update.

        Parameters
        ----------
        ids
            A collection or a column of ids, as for `forget`.

        Returns
        -------
        int
            The number of distinct ids that had a held sample.
        """
        model: Model = self.model_
        return model.forget_many(ids)

    def forget_between(self, start: Any, end: Any) -> int:
        """Erase all samples whose time `t` satisfies `start <= t < end`, in one update.

        Parameters
        ----------
        start, end
            Numbers or dates, as for the samples' times.

        Returns
        -------
        int
            The number of held samples that were erased.
        """
        model: Model = self.model_
        return model.forget_between(start, end)

    def _get_streaming_model(self) -> Any:
        """Return the value of `model_`."""
        return self._model

    @property
    def _model(self) -> Any:
        """The fitted model, without running a deferred fit."""
        check_is_fitted(self)
        return vars(self)["model_"]

    @property
    def _feature_names(self) -> Sequence[Any]:
        """The streaming model's name for each column of X."""
        is_named = hasattr(self, "feature_names_in_")
        return self.feature_names_in_.tolist() if is_named else range(self.n_features_in_)

    def _update_atomically(self, operation: Callable[[Self], object]) -> None:
        """Apply `operation` to a shallow copy, and adopt the copy's attributes in one step if it succeeds."""
        draft = object.__new__(type(self))
        draft.__dict__ = dict(vars(self))
        operation(draft)
        self.__dict__ = draft.__dict__

    def _collect_changed_params(self, X: Any, is_first: bool) -> dict[str, Any]:
        """Return all model parameters if `is_first`, and otherwise those changed since the last fit."""
        model_fields = self.model_class.__dataclass_fields__
        current_params = {
            name: value for name, value in self.get_params(deep=False).items() if name in model_fields
        }
        params = {
            name: value
            for name, value in current_params.items()
            if is_first or value != self._applied_params[name]
        }
        params = self._resolve_params(params, X, is_first)
        if not is_first:
            params = self._revert_failed_changes(params)
        self._applied_params: dict[str, Any] = current_params
        self._attempted_changes: dict[str, tuple[Any, Any]] = {}
        return params

    def _resolve_params(self, params: dict[str, Any], X: Any, is_first: bool) -> dict[str, Any]:
        """Convert the adapter's `params` to the values that the streaming model takes, for a fit on `X`."""
        return params | {"n_jobs": 1} if params.get("n_jobs", 1) is None else params

    def _revert_failed_changes(self, changes: dict[str, Any]) -> dict[str, Any]:
        """Return `changes`, plus the old value of each parameter that a failed call has changed.

        A signal can interrupt a call after the model has applied its changes, but before `_update_atomically`
        adopts the copy. So each change is first recorded as (old value, new value), in a dict that the copy
        shares with the estimator. A successful call starts a new dict.
        """
        attempted = self._attempted_changes
        model_params = self._model.params
        reverts = {name: old for name, (old, new) in attempted.items() if model_params[name] == new}
        attempted.update(
            {name: (reverts.get(name, model_params[name]), new) for name, new in changes.items()}
        )
        return reverts | changes
