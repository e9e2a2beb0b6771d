"""The base classes of all estimators.

`Model` provides what does not depend on the task: erasure, certificates, parameter changes and copying.
`KernelModel` adds the kernel and solver parameters and the diagnostics of an estimator that is a single SVM.
"""

import copy
import dataclasses
import datetime
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from river import base

from streamsvm.core import (
    Certificate,
    ColumnNames,
    Floats,
    Ints,
    KernelFunction,
    Matrix,
    Transaction,
    compute_squared_norms,
)
from streamsvm.migrations.model import FORMAT_VERSION, migrate_pickle
from streamsvm.models.explanation import Explanation, explain_output
from streamsvm.models.fitted_gamma import (
    FittedGamma,
    compute_gamma_without,
    restore_fitted_gamma,
    split_fitted_gamma,
)
from streamsvm.models.parameters import DEFAULT_WINDOW, build_settings
from streamsvm.models.shapley import get_first_decision_value
from streamsvm.models.state.backend import Backend, SingleEngineBackend
from streamsvm.models.state.model_state import ModelState, mark_mutating, mark_rebuild_exempt
from streamsvm.models.state.period import Period
from streamsvm.models.state.results import BinaryProblemRef, Support, compute_signed_multipliers, map_problems
from streamsvm.models.state.snapshot import ModelSnapshot
from streamsvm.models.state.transaction import TransactionManager
from streamsvm.preprocessing.batches import find_input_features
from streamsvm.preprocessing.columns import decode_rows
from streamsvm.preprocessing.encoder import FeatureDict
from streamsvm.preprocessing.encoding_rules import UNIT_PREFIX
from streamsvm.preprocessing.feature_types import DeclaredType
from streamsvm.preprocessing.frames import to_frame, unwrap_scalar
from streamsvm.preprocessing.scalars import sort_values

_UNSET: Any = object()
_BYTES_PER_COLUMN_NAME = 200  # An estimate of one entry in the column table.


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Model(base.Estimator):
    """The base class of all estimators.

    The parameters are dataclass fields, and assigning to one calls `mutate`. All learned state is in a
    `ModelState`, which is accessed only through a `TransactionManager`.

    Parameters
    ----------
    window
        The maximum number of samples to hold, or None for no limit. If left at its default, it grows to the
        size of the largest batch passed to `learn_many`. `window_` is the current size.
    max_age
        Evict a sample once it is this much older than the newest one. Every sample then needs a time. A
        number is in the units of the times, which are seconds for dates.
    time_feature
        The name of a feature that holds each sample's time. That feature is not learned.
    kinds
        The types of features whose values are ambiguous, by feature name: "category", "text", or the date
        order "day-first" or "month-first".
    cache_size
        The memory for kernel values and matrix factors, in MiB.
    tol
        The largest KKT violation that counts as optimal.
    """

    window: int | None = DEFAULT_WINDOW
    max_age: float | datetime.timedelta | None = None
    time_feature: Hashable = None
    kinds: Mapping[Any, DeclaredType] | None = None
    cache_size: float = 200
    tol: float = 1e-6

    _svm_type: ClassVar[int]
    _state_class: ClassVar[type[ModelState]] = ModelState
    _is_initialized = False  # Once it is True, assigning to a parameter calls `mutate`.

    def __post_init__(self) -> None:
        self._manager = TransactionManager(self._state_class(self.params, self._make_backend))
        self._is_initialized = True

    @classmethod
    def _make_backend(
        cls, params: Mapping[str, Any], column_names: ColumnNames, transaction: Transaction
    ) -> Backend:
        """Create the backend for `params`. Self-tuning models override this."""
        return SingleEngineBackend(build_settings(cls._svm_type, params), column_names, transaction)

    @property
    def params(self) -> dict[str, Any]:
        """The constructor's parameters, as a dict by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def forget(self, id: Hashable = _UNSET, *, owner: Hashable = None) -> bool:
        """Erase all samples with an `id` or an `owner`, as if they had never been learned.

        If such a sample has already been evicted, its remaining influence on the model is erased.

        Parameters
        ----------
        id
            The id given when learning. A sample without one is identified by its arrival number.
        owner
            The owner given when learning.

        Returns
        -------
        bool
            Whether any such sample was held.

        Raises
        ------
        TypeError
            Unless exactly one of `id` and `owner` is given.
        """
        owner = unwrap_scalar(owner)
        if (id is _UNSET) == (owner is None):
            raise TypeError("forget takes either an id or an owner: pass exactly one of id and owner")
        if owner is not None:
            return self._run_erasure(ModelState.forget_owner, owner)
        return self._run_erasure(ModelState.forget_ids, (id,)) > 0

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
        if to_frame(ids) is not None:
            raise TypeError(f"ids must be one column of a data frame, not a whole {type(ids).__name__}")
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError(
                f"forget_many takes a collection of ids, not one {type(ids).__name__}: use forget"
            )
        return self._run_erasure(ModelState.forget_ids, list(ids))

    def forget_between(self, start: Any, end: Any) -> int:
        """Erase all samples whose time `t` satisfies `start <= t < end`, in one update.

        The remaining influence of that period's evicted samples is also erased.

        Parameters
        ----------
        start, end
            Numbers, dates, datetimes or date strings, as for the `t` of `learn_one`.

        Returns
        -------
        int
            The number of held samples that were erased.

        Raises
        ------
        ValueError
            If a bound is invalid, `start` is after `end`, or the held samples were learned without times.
        """
        return self._run_erasure(self._state_class.forget_period, Period.from_bounds(start, end))

    def _run_erasure[Result](self, erase: Callable[[Any, Any], Result], key: Any) -> Result:
        """Return `erase(state, key)`, as one transaction that also replaces a `FittedGamma`."""
        if not isinstance(vars(self).get("gamma"), FittedGamma):
            return self._manager.run(erase, key)
        result: Result = self._manager.run(_erase_and_refit_gamma, vars(self), erase, key)
        return result

    def flush(self) -> None:
        """Solve now for the samples that `update_every` has deferred."""
        self._manager.run(ModelState.flush)

    def explain_one(self, x: FeatureDict) -> Explanation:
        """Compute each feature's contribution to the prediction for `x`, or to a detector's `score_one`.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.

        Returns
        -------
        Explanation
            A dict of contributions by feature. They sum to the explained value minus its `baseline`.
        """
        return self._manager.run(explain_output, x, self._compute_explained_output)

    # Maps decision values to the output that `explain_one` explains. `OneClassSVM` overrides it.
    _compute_explained_output = staticmethod(get_first_decision_value)

    def certificate(self) -> Certificate:
        """Recompute the KKT violation, duality gap and objective from the held samples.

        Returns
        -------
        Certificate
            Combined over all binary problems, and over all members of a self-tuning model.
        """
        return self._manager.run(_compute_certificate)

    @property
    def n_samples(self) -> int:
        """The number of held samples."""
        return self._manager.run(ModelState.count_samples)

    @property
    def n_support(self) -> int:
        """The number of support vectors in the latest solution."""
        return self._manager.run(
            lambda state: len(state.get_latest_solution().get_support_vectors().arrivals)
        )

    @property
    def gamma_(self) -> float:
        """The kernel's current gamma."""
        return float(self._manager.run(lambda state: state.get_latest_solution().gamma))

    @property
    def window_(self) -> int | None:
        """The current maximum number of held samples, or None if there is no limit."""
        return self._manager.run(ModelState.get_window_size)

    @property
    def columns(self) -> dict[Any, str]:
        """Each held feature's type: "number", "category", "date", "text", "vector", "key" or "left out"."""
        return self._manager.run(ModelState.describe_columns)

    def held_ids(self) -> list[Any]:
        """List the ids of the held samples.

        Returns
        -------
        list of length n_samples
            In order of arrival. A sample without an id is listed by its arrival number.
        """
        return self._manager.run(ModelState.get_held_ids)

    def support(self) -> Support:
        """Solve for any deferred samples, and return the support vectors.

        Returns
        -------
        Support
            Their ids, features and signed multipliers, in order of arrival.
        """
        return self._manager.run(_get_support)

    def __getstate__(self) -> dict[str, Any]:
        params, snapshot = capture_model(self)
        params, gamma_keys = split_fitted_gamma(params)
        return {"version": FORMAT_VERSION, "params": params, "state": snapshot.to_state(), **gamma_keys}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        params, stored_state = migrate_pickle(pickled)
        params = restore_fitted_gamma(params, pickled)
        vars(self).update(vars(restore_model(type(self), params, ModelSnapshot.from_state(stored_state))))

    def _get_params(self) -> dict[str, Any]:
        return self.params

    def clone(self, new_params: dict[str, Any] | None = None, include_attributes: bool = False) -> Self:
        """Create an independent model with the same parameters.

        Parameters
        ----------
        new_params
            The parameters to change in the new model, by name.
        include_attributes
            Whether to copy the learned state too. Otherwise the new model is untrained.

        Returns
        -------
        Self
            The new model.
        """
        if not include_attributes:
            return type(self)(**copy.deepcopy(self.params | (new_params or {})))
        clone = copy.deepcopy(self)
        clone.mutate(new_params or {})
        return clone

    @property
    def _mutable_attributes(self) -> set[str]:
        return set(self.params)

    def mutate(self, new_attrs: dict[str, Any]) -> None:
        """Change parameters in place, and solve again from the current solution.

        Parameters
        ----------
        new_attrs
            The new values, by parameter name. Any constructor parameter can change.

        Raises
        ------
        ValueError
            If a name is unknown or a value is invalid. The model is then unchanged.
        """
        for name in new_attrs.keys() - self.params.keys():
            raise ValueError(
                f"{type(self).__name__} has no parameter {name!r}; it has {', '.join(self.params)}"
            )
        if new_attrs:
            update_model(self, new_attrs, lambda state: None)

    def __setattr__(self, name: str, value: Any) -> None:
        # River's wrappers mutate the models inside them by plain assignment.
        if self._is_initialized and name in self.__dataclass_fields__:
            self.mutate({name: value})
        else:
            super().__setattr__(name, value)

    @property
    def _raw_memory_usage(self) -> int:
        return self._manager.run(_compute_memory_usage)


def _get_support(state: ModelState) -> Support:
    """Solve, and build the result of `Model.support`."""
    vectors = state.get_flushed_solution().get_support_vectors()
    samples = decode_rows(state.encoder.column_table, vectors.get_raw_rows())
    return Support(
        ids=state.ids.get_ids(vectors.arrivals),
        samples=state.add_key_features(_restore_zeros(state, samples), vectors.arrivals),
        multipliers=compute_signed_multipliers(vectors, state.list_problems()),
    )


def _compute_certificate(state: ModelState) -> Certificate:
    return state.backend.compute_certificate()


def _restore_zeros(state: ModelState, samples: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """Add to decoded `samples` the zeros that the model would read as missing values if they were omitted."""
    if not (required_names := state.encoder.rules.required_names):
        return samples
    non_numeric_names = {
        name for x in samples for name, value in x.items() if not isinstance(value, float | None)
    }
    zeros = dict.fromkeys(sort_values(required_names - non_numeric_names), 0.0)
    return [zeros | x for x in samples]


def _compute_memory_usage(state: ModelState) -> int:
    """Estimate the memory of the engines and the column table, in bytes."""
    array_bytes = state.backend.compute_memory_usage()
    return array_bytes + _BYTES_PER_COLUMN_NAME * len(state.encoder.column_table.column_keys)


# Operations for checkpoints, the array interface and the consumer.


def run_transaction[Result](model: Model, operation: Callable[[Any], Result]) -> Result:
    """Return `operation(state)` for the model's state, as one transaction. It must not call the model."""
    return model._manager.run(operation)


def update_model(model: Model, new_params: Mapping[str, Any], operation: Callable[[Any], object]) -> None:
    """Apply `new_params` and then call `operation` on the model's state, as one transaction."""
    model._manager.run(_update_params_and_state, vars(model), new_params, operation)


@mark_mutating
def _update_params_and_state(
    state: ModelState,
    model_attributes: dict[str, Any],
    new_params: Mapping[str, Any],
    operation: Callable[[Any], object],
) -> None:
    """Apply `operation` to a copy of `state` with `new_params`, and then swap in the copy and parameters."""
    if not new_params:
        operation(state)
        return
    new_state = state.with_params(new_params)
    operation(new_state)
    new_state.commit()
    new_state_attributes = vars(new_state)
    # This inlines `replace_state`, because a call between the two assignments could run a signal handler.
    state.__dict__ = new_state_attributes
    model_attributes |= new_params


@mark_mutating
def _erase_and_refit_gamma[Result](
    state: ModelState, model_attributes: dict[str, Any], erase: Callable[[Any, Any], Result], key: Any
) -> Result:
    """Return `erase(state, key)`, and refit gamma to the rest. `key` is an owner, ids or a period."""
    new_params = {}
    is_owner = erase is ModelState.forget_owner
    # Another thread may have changed gamma since the caller checked it.
    if isinstance(state.params["gamma"], FittedGamma) and (is_owner or key):
        if is_owner:
            arrivals = state.ids.owners.get_arrivals(key)
        elif isinstance(key, Period):
            arrivals = state.find_period_arrivals(key) or []
        else:
            arrivals = [arrival for id in key for arrival in state.ids.get_arrivals(id)]
        gamma = compute_gamma_without(state, arrivals)
        new_params = {} if gamma == state.params["gamma"] else {"gamma": gamma}
    results: list[Result] = []
    _update_params_and_state(
        state, model_attributes, new_params, lambda new_state: results.append(erase(new_state, key))
    )
    return results[0]


def read_held_samples(model: Model, n_latest: int | None = None) -> tuple[list[dict[Any, Any]], list[Any]]:
    """Return the features and the targets or labels of the model's samples, oldest first.

    A zero is omitted if the model reads that feature's absence as 0. With `n_latest`, the features may be
    limited to that many of the newest samples, and a few older ones that show every feature's value types.
    The targets are always those of all samples.
    """

    def read_samples(state: ModelState) -> tuple[list[dict[Any, Any]], list[Any]]:
        samples, targets = state.get_held_samples(n_latest)
        return _restore_zeros(state, samples), targets

    return run_transaction(model, read_samples)


def get_held_arrivals(model: Model) -> Ints:
    """Return the sorted arrival numbers of the held samples, without triggering any deferred work."""
    return model._manager.run(ModelState.get_held_arrivals)


def read_samples_by_arrival(model: Model, arrivals: Ints) -> list[dict[Any, Any]]:
    """Return the features of the held samples `arrivals`, without triggering any deferred work.

    A zero is omitted if the model reads that feature's absence as 0.
    """
    return model._manager.run(_read_samples_by_arrival, arrivals)


@mark_rebuild_exempt
def _read_samples_by_arrival(state: ModelState, arrivals: Ints) -> list[dict[Any, Any]]:
    return _restore_zeros(state, state.read_samples(arrivals))


def get_parsing_types(model: Model) -> dict[Any, DeclaredType]:
    """Return the declared feature types, and "text" for each inferred text, by feature name."""
    return model._manager.run(_get_parsing_types)


@mark_rebuild_exempt
def _get_parsing_types(state: ModelState) -> dict[Any, DeclaredType]:
    string_types = state.encoder.rules.string_types
    text_types: dict[Any, DeclaredType] = {
        name: "text" for name in string_types if string_types[name] == "text"
    }
    return text_types | state.encoder.feature_types


def get_quantity_features(model: Model) -> list[Any]:
    """Return the features whose strings, such as "5 kg", the model holds as numbers."""
    string_types = run_transaction(model, lambda state: state.encoder.rules.string_types)
    return [name for name, string_type in string_types.items() if string_type.startswith(UNIT_PREFIX)]


def get_required_features(model: Model) -> frozenset[Any]:
    """Return the names of the features that the model reads as missing, and not 0, if a row omits them."""
    return frozenset(run_transaction(model, lambda state: state.encoder.rules.required_names))


def get_input_features(model: Model) -> dict[Any, bool]:
    """Map the name of each feature that the model reads to whether a table must have that column."""
    features = run_transaction(model, lambda state: find_input_features(state.encoder))
    return features if model.time_feature is None or not features else features | {model.time_feature: False}


def forget_timed_samples(model: Model, period: Period) -> int:
    """Do as `Model.forget_between`, but match no held sample, instead of raising, if they have no times."""
    return model._run_erasure(ModelState.forget_timed_samples, period)


def treat_numbers_as_ids(model: Model) -> None:
    """Prevent an integer id from matching the arrival number of a sample that has no id."""
    run_transaction(model, lambda state: state.ids.treat_numbers_as_ids())


def capture_model(model: Model) -> tuple[dict[str, Any], ModelSnapshot]:
    """Return the model's parameters and a solved snapshot that does not depend on any erased sample."""
    return model._manager.run(ModelState.prepare_checkpoint)


def restore_model(model_class: type[Model], params: Mapping[str, Any], snapshot: ModelSnapshot) -> Model:
    """Create an instance of `model_class` from the results of `capture_model`."""
    model = model_class.__new__(model_class)
    vars(model).update(params)
    model._manager = TransactionManager(
        model_class._state_class(model.params, model_class._make_backend, snapshot)
    )
    model._is_initialized = True
    return model


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class KernelModel(Model):
    """The base class of the estimators that solve one SVM with the given hyperparameters.

    Parameters
    ----------
    kernel
        "rbf", "linear", "poly", "laplacian", or a positive semi-definite function of two vectors.
    gamma
        The kernel's inverse width: a number; "scale" for 1 / Σ Var(xⱼ); "auto" for 1 / the number of
        features; or "median", "q1" or "q3" for 1 / that quantile of the pairwise distances (squared, except
        for "laplacian").
    degree
        The degree of the "poly" kernel.
    coef0
        The constant term of the "poly" kernel.
    standardize
        Whether to scale each feature by its standard deviation over the held samples.
    evict
        The policy that selects the sample to evict from a full window: "oldest", "sparing", "balanced",
        "farthest" or "non_support".
    update_every
        The number of samples between solves. In between, predictions use the last solution.
    solver
        "auto", "incremental", "smo", "chunking", "osuna" or "linear". All reach the same solution, at
        different costs.
    working_set_size
        The number of variables in a working set of "chunking" and "osuna". With many features, "auto" may use
        half as many.
    n_jobs
        The number of threads for batch operations. -1 uses all cores, and -2 all but one.
    """

    kernel: str | KernelFunction = "rbf"
    gamma: float | str = "scale"
    degree: int = 3
    coef0: float = 0.0
    standardize: bool = False
    evict: str = "oldest"
    update_every: int = 1
    solver: str = "auto"
    working_set_size: int = 1024
    n_jobs: int = 1

    @property
    def weights(self) -> Any:
        """The coefficients of a linear model in the features' own units, as a dict by feature.

        A category's key is (feature, value). With more than two classes, there is one such dict for each
        binary problem. Any other kernel raises AttributeError.
        """
        return self._manager.run(_get_weights)

    @property
    def intercept(self) -> Any:
        """The constant term of a linear model: a float, or a dict by binary problem beyond two classes."""
        return self._manager.run(_get_intercept)

    @property
    def margin(self) -> Any:
        """The distance in feature space over which the decision value changes by 1, which is 1 / ‖w‖.

        With more than two classes, it is a dict by binary problem.
        """
        return self._manager.run(_compute_margin)

    def debug_one(self, x: FeatureDict, n_rows: int = 10) -> str:
        """Format a table of the support vectors that contribute most to the decision value of `x`.

        Parameters
        ----------
        x
            The row, as a dict of values by feature name.
        n_rows
            The maximum number of support vectors in each table.

        Returns
        -------
        str
            With more than two classes, there is a table for each binary problem of the predicted class.
        """
        return self._manager.run(_format_contributions, x, n_rows)


def compute_linear_terms(state: ModelState) -> tuple[Matrix, Floats]:
    """Return a linear model's weights, of shape (n_problems, n_columns), and its intercepts by problem."""
    if state.params["kernel"] != "linear":
        raise AttributeError(
            f"only a model with kernel='linear' has weights, but kernel={state.params['kernel']!r}"
        )
    return state.get_flushed_solution().compute_linear_coefficients()


def _get_weights(state: ModelState) -> Any:
    """Build the value of `KernelModel.weights`."""
    weights, _ = compute_linear_terms(state)
    stored_columns = state.get_flushed_solution().get_stored_columns().tolist()
    names = list(map(state.encoder.column_table.get_column_name, stored_columns))

    def get_named_weights(problem: BinaryProblemRef) -> dict[Any, float]:
        return dict(
            zip(names, (problem.sign * weights[problem.problem_index, stored_columns]).tolist(), strict=True)
        )

    return map_problems(state.list_problems(), get_named_weights, {})


def _get_intercept(state: ModelState) -> Any:
    """Build the value of `KernelModel.intercept`."""
    _, intercepts = compute_linear_terms(state)
    return map_problems(
        state.list_problems(), lambda problem: problem.sign * intercepts.item(problem.problem_index), 0.0
    )


def _compute_margin(state: ModelState) -> Any:
    """Solve, and compute the value of `KernelModel.margin`."""
    state.flush()
    norms = np.sqrt(compute_squared_norms(state.backend.best_member)).tolist()
    return map_problems(
        state.list_problems(),
        lambda problem: 1 / norms[problem.problem_index] if norms[problem.problem_index] else math.inf,
        math.inf,
    )


def _format_contributions(state: ModelState, x: FeatureDict, n_rows: int) -> str:
    """Build the result of `KernelModel.debug_one`."""
    solution = state.get_flushed_solution()
    code = state.backend.predict_row(state.encoder.encode_row(x))
    problems = state.list_problems()
    if len(problems) > 1:  # Show only the problems of the predicted class.
        problems = [
            problem for problem in problems if code in solution.get_problem_classes(problem.problem_index)
        ]
    vectors = solution.get_support_vectors()
    kernel_values = vectors.compute_kernel_values()
    lines = []
    for problem in problems:
        factor = problem.sign / solution.get_divisor(problem.problem_index)
        multipliers = factor * vectors.multipliers[[problem.problem_index]].toarray()[0]
        contributions = multipliers * kernel_values
        top_indices = np.argsort(-np.abs(contributions), kind="stable")[
            : min(n_rows, np.count_nonzero(multipliers))
        ]
        title = "Decision" if len(problems) == 1 else f"Decision for {problem.key!r}"
        decision_value = state.backend.last_prediction.decision_values[problem.problem_index]
        lines.append(f"{title}: {problem.sign * decision_value:.5g}")
        lines.append(f"{'id':<16}{'multiplier':>12}{'kernel':>12}{'contribution':>14}")
        for id, index in zip(state.ids.get_ids(vectors.arrivals[top_indices]), top_indices, strict=True):
            lines.append(
                f"{id!r:<16}{multipliers[index]:>12.5g}{kernel_values[index]:>12.5g}{contributions[index]:>14.5g}"
            )
        lines.append(f"{'the others':<40}{contributions.sum() - contributions[top_indices].sum():>14.5g}")
        lines.append(f"{'bias':<40}{factor * solution.get_intercept(problem.problem_index):>14.5g}")
    return "\n".join(lines)
