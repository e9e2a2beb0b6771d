"""`AutoSVC` and `AutoSVR`, and the base class that they share with the forecaster."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, cast

from streamsvm.core import (
    ABSOLUTE_ERROR,
    C_SVC,
    EPSILON_SVR,
    WEIGHT,
    ColumnNames,
    Settings,
    Transaction,
    WeightedEnsemble,
)
from streamsvm.models.auto.additive_member import AdditiveMember
from streamsvm.models.auto.backend import EnsembleBackend
from streamsvm.models.auto.config import EnsembleConfig
from streamsvm.models.auto.partition.batch_fit import call_with_executor
from streamsvm.models.auto.partition.member import PartitionMember
from streamsvm.models.auto.row_order import is_sorted_or_grouped
from streamsvm.models.base import Model
from streamsvm.models.classifiers import BaseClassifier
from streamsvm.models.explanation import compute_importances
from streamsvm.models.parallel import to_executor
from streamsvm.models.parameters import (
    DEFAULT_PARTITIONED_WINDOW,
    build_settings,
    get_metric_code,
    inherit_parameter_docs,
)
from streamsvm.models.regressors import BaseRegressor
from streamsvm.models.state.backend import Backend
from streamsvm.models.state.model_state import ModelState
from streamsvm.preprocessing.batches import InputBatch


class Member(NamedTuple):
    """A description of one active SVM of a self-tuning model.

    Attributes
    ----------
    window
        The maximum number of samples that the member holds, or None for no limit.
    C
        The regularization parameter.
    gamma
        The kernel's gamma.
    say
        The member weight: its fraction of the ensemble's decision value.
    kernel
        "rbf", "linear", "additive", or "partitioned_rbf". The partition trees' C is the leaves' median.
    n_samples
        The number of samples that the member holds.

    Examples
    --------
    >>> from streamsvm import AutoSVC
    >>> model = AutoSVC()
    >>> model.learn_many([[0.0], [1.0]], ["off", "on"])
    >>> model.members[0].n_samples
    2
    """

    window: int | None
    C: float
    gamma: float
    say: float
    kernel: str
    n_samples: int


class SelfTuningModel(Model):
    """The base of the estimators that contain an ensemble of exact SVMs, weighted by their recent errors."""

    @classmethod
    def _build_shared_settings(cls, params: Mapping[str, Any]) -> Settings:
        """Return the settings that all members share, from the estimator's `params`."""
        return build_settings(cls._svm_type, params, standardize=True, evict="sparing", calibrate=False)

    @property
    def members(self) -> list[Member]:
        """The active members.

        `gamma_`, `n_support` and `support` describe the one of largest weight, except the partition trees.
        """
        return self._manager.run(_describe_members)

    @property
    def importances(self) -> dict[Any, float]:
        """Each feature's influence on the held samples' decision values, largest first. They sum to 1."""
        return self._manager.run(compute_importances)


class EnsembleModel(SelfTuningModel):
    """The base of the self-tuning estimators whose backend is the ensemble itself.

    Parameters
    ----------
    n_jobs
        The number of threads for a batch fit, and for the refit after an erasure. -1 uses all cores, and -2
        all but one.
    """

    _config: ClassVar[EnsembleConfig] = EnsembleConfig()  # A subclass overrides it for an ablation.

    @classmethod
    def _get_scoring_metric(cls, params: Mapping[str, Any]) -> int:
        """Return the code of the metric by which the members are weighted."""
        return ABSOLUTE_ERROR

    @classmethod
    def _make_backend(
        cls, params: Mapping[str, Any], names: ColumnNames, transaction: Transaction
    ) -> Backend:
        settings = cls._build_shared_settings(params)
        return EnsembleBackend(settings, cls._get_scoring_metric(params), names, transaction, cls._config)

    def learn_many(
        self,
        X: Any,
        y: Any,
        w: Any = None,
        ids: Any = None,
        t: Any = None,
        owners: Any = None,
        *,
        executor: Any = None,
    ) -> None:
        """Learn a batch of samples. After an error, none of them is learned.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array, a sparse matrix or a list of dicts.
        y : shape (n_rows,)
            A classifier's labels, or a regressor's targets, which must be finite.
        w : scalar or shape (n_rows,)
            The non-negative sample weights. The default is 1.
        ids : shape (n_rows,)
            Each sample's identifier for `forget`. The default is its arrival number.
        t : scalar or shape (n_rows,)
            The samples' times, as for `learn_one`.
        owners : shape (n_rows,)
            Each sample's owner, by which `forget` erases a group of samples.
        executor : concurrent.futures.Executor or distributed.Client
            Its workers fit the leaves of the partition trees. By default, `n_jobs` threads fit them. The
            result is the same, and the model keeps no reference to the executor.
        """
        call_with_executor(
            to_executor(executor), lambda: self._manager.run(ModelState.learn_many, X, y, w, ids, t, owners)
        )


def are_rows_ordered(model: EnsembleModel, X: Any, y: Any) -> bool:
    """Return whether the valid samples `X`, `y` are sorted or grouped, as `model` would encode them."""

    def run_test(state: ModelState) -> bool:
        rows = InputBatch(X, state.encoder, is_query=False).rows
        rows.metadata[:, WEIGHT] = 1.0
        state.set_targets(rows, y)
        return is_sorted_or_grouped(rows, state.backend.settings.is_classifier)

    return bool(model.clone()._manager.run(run_test))


class _EnsembleOwner(Protocol):
    """The backend of a self-tuning classifier, regressor or forecaster."""

    @property
    def ensemble(self) -> WeightedEnsemble: ...


def _describe_members(state: ModelState) -> list[Member]:
    """Return a description of each active member."""
    ensemble = cast("_EnsembleOwner", state.backend).ensemble
    weights = ensemble.decision_weights
    members = [
        Member(
            engine.settings.window and int(engine.settings.window),
            engine.settings.C,
            engine.solution.gamma,
            weights[member_index],
            str(engine.settings.kernel),
            engine.solution.n_held,
        )
        for member_index, engine in ensemble.members.items()
    ]
    if isinstance(additive := ensemble.additive, AdditiveMember):
        window, C = state.get_window_size(), 1 / (additive.parameters.ridge * additive.parameters.mean_weight)
        members.append(
            Member(window, C, 0.0, ensemble.additive_weight, "additive", len(additive.list_samples()))
        )
    if not isinstance(ensemble.partition, PartitionMember):
        return members
    if not ensemble.partition.is_available():  # The primary member predicts for it until its deactivation.
        return [members[0]._replace(say=members[0].say + weights[-1]), *members[1:]]
    C, n_samples = ensemble.partition.summarize_leaves()
    gamma = EnsembleConfig().tuning.learned_metric_gamma
    return [*members, Member(state.get_window_size(), C, gamma, weights[-1], "partitioned_rbf", n_samples)]


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class AutoSVC(EnsembleModel, BaseClassifier):
    """A support vector classifier that learns feature weights, C and its effective window online.

    It detects a rare class, and then keeps that class's samples for longer.

    Parameters
    ----------
    window
        The maximum number of samples to hold, or None for no limit. The default is 100,000, or fewer if the
        samples would take over 256 MiB. It grows to hold any batch that is passed to `learn_many`.
    metric
        The metric to optimize: "accuracy", "balanced_accuracy" or "f1", or the corresponding River metric.
        None means balanced accuracy if `class_weight="balanced"`, and accuracy otherwise.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> from streamsvm import AutoSVC
    >>> model = AutoSVC()
    >>> evaluate.progressive_val_score(datasets.Phishing(), model, metrics.Accuracy()).get() > 0.9
    True
    >>> model.forget(1249)
    True
    """

    window: int | None = dataclasses.field(default=DEFAULT_PARTITIONED_WINDOW, kw_only=False)
    metric: Any = None
    n_jobs: int = 1

    _svm_type = C_SVC

    @classmethod
    def _get_scoring_metric(cls, params: Mapping[str, Any]) -> int:
        default = "balanced_accuracy" if params["class_weight"] == "balanced" else "accuracy"
        return get_metric_code(default if params["metric"] is None else params["metric"])


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False)
class AutoSVR(EnsembleModel, BaseRegressor):
    """A support vector regressor that learns feature weights, C, epsilon and its effective window online.

    Parameters
    ----------
    window
        The maximum number of samples to hold, or None for no limit. The default is 100,000, or fewer if the
        samples would take over 256 MiB. It grows to hold any batch that is passed to `learn_many`.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> from streamsvm import AutoSVR
    >>> evaluate.progressive_val_score(datasets.TrumpApproval(), AutoSVR(), metrics.MAE()).get() < 0.5
    True
    """

    window: int | None = DEFAULT_PARTITIONED_WINDOW
    n_jobs: int = dataclasses.field(default=1, kw_only=True)

    _svm_type = EPSILON_SVR
