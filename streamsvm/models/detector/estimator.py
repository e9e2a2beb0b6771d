"""The self-tuning anomaly detector, `AutoDetector`."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

from river import base

from streamsvm.core import ONE_CLASS, ColumnNames, Transaction
from streamsvm.models.base import Model, run_transaction
from streamsvm.models.detector.backend import KNOWN_NORMAL_TARGET, DetectorBackend
from streamsvm.models.detector.config import DetectorConfig
from streamsvm.models.detector.keyed_backend import KeyedDetectorBackend
from streamsvm.models.detector.scoring import convert_score_to_distance
from streamsvm.models.detector.state import DetectorModelState
from streamsvm.models.explanation import compute_importances
from streamsvm.models.parameters import build_settings, inherit_parameter_docs
from streamsvm.preprocessing.encoder import FeatureDict
from streamsvm.preprocessing.series_keys import get_key_features, normalize_key


class DetectorMember(NamedTuple):
    """A description of one SVM of an `AutoDetector`.

    Attributes
    ----------
    window
        The maximum number of samples that the member holds, or None for no limit.
    nu
        The lower bound on the fraction of support vectors.
    gamma
        The kernel's gamma.
    say
        The member weight: its fraction of the score.
    curve
        The transform of each warped column: "straight" (linear) or "rank".
    """

    window: int | None
    nu: float
    gamma: float
    say: float
    curve: str


@inherit_parameter_docs
@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class AutoDetector(Model, base.AnomalyDetector):
    """An anomaly detector that estimates its scaling and gamma online, and selects the rows to learn.

    It averages the scores of two exact one-class SVMs. It follows gradual drift, and learns an abrupt change
    only once it has lasted.

    Parameters
    ----------
    by
        The name of a feature that identifies a series, such as a host, or a list of such names. Each series
        then has its own baseline, and the default `window` is 250,000 samples for all series together.

    Examples
    --------
    >>> from streamsvm import AutoDetector
    >>> model = AutoDetector()
    >>> for step in range(300):
    ...     model.learn_one({"load": step % 10, "site": "ab"[step % 2]})
    >>> model.score_one({"load": 4, "site": "a"}) < 1 < model.score_one({"load": 50, "site": "a"})
    True
    >>> next(iter(model.explain_one({"load": 4, "site": "c"})))
    'site'
    """

    by: Hashable | list[Hashable] = None

    _svm_type = ONE_CLASS
    _state_class = DetectorModelState
    _config: ClassVar[DetectorConfig] = DetectorConfig()  # A subclass overrides it for an ablation.

    @classmethod
    def _make_backend(
        cls, params: Mapping[str, Any], names: ColumnNames, transaction: Transaction
    ) -> DetectorBackend | KeyedDetectorBackend:
        settings = build_settings(cls._svm_type, params, nu=cls._config.nu, gamma=1.0, standardize=True)
        backend_class = KeyedDetectorBackend if get_key_features(params["by"]) else DetectorBackend
        return backend_class(settings, names, transaction, cls._config)

    def learn_one(
        self,
        x: FeatureDict,
        w: float = 1.0,
        id: Hashable = None,
        t: Any = None,
        owner: Hashable = None,
        *,
        is_normal: bool = False,
    ) -> None:
        """Learn one row, unless it is part of an abrupt fault.

        Parameters
        ----------
        x
            The features, by name.
        w
            The sample weight.
        id
            The id under which `forget` finds the sample. The default is its arrival number.
        t
            The sample's time, for `max_age`.
        owner
            The owner under which `forget` finds the sample.
        is_normal
            Whether the row is known to be normal. It is then learned even during a fault.
        """
        self._manager.run(
            DetectorModelState.learn_sample, x, KNOWN_NORMAL_TARGET if is_normal else 0.0, w, id, t, owner
        )

    def learn_many(self, X: Any, w: Any = None, ids: Any = None, t: Any = None, owners: Any = None) -> None:
        """Learn a batch of rows atomically: after an error, none is learned.

        A batch of more than four times the held samples is fitted at once, and none of its rows is skipped.
        A smaller batch is learned as by `learn_one`.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array or a list of dicts.
        w : shape (n_rows,), optional
            The sample weights.
        ids : shape (n_rows,), optional
            The samples' ids.
        t : shape (n_rows,), optional
            The samples' times.
        owners : shape (n_rows,), optional
            The samples' owners.
        """
        self._manager.run(DetectorModelState.learn_many, X, None, w, ids, t, owners)

    def score_one(self, x: FeatureDict, **kwargs: Any) -> float:
        """Return the anomaly score of one row.

        Parameters
        ----------
        x
            The features, by name.
        **kwargs
            Ignored. River's pipelines may pass them.

        Returns
        -------
        float
            Higher is more anomalous. About half of the normal rows score above 0, and one in ten above 1.
        """
        return self._manager.run(DetectorModelState.score_row, x, False)

    def score_next(self, x: FeatureDict) -> float:
        """Return the anomaly score of the row that follows the last learned row of its series.

        Use it in place of `score_one` if each row is learned after it is scored. It also detects an unusual
        change from the previous row, and a signal that has gone flat.

        Parameters
        ----------
        x
            The features, by name.

        Returns
        -------
        float
            A score on the scale of `score_one`, and at least as high.
        """
        return self._manager.run(DetectorModelState.score_row, x, True)

    def score_many(self, X: Any) -> Any:
        """Return the anomaly scores of a batch of rows.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array or a list of dicts.

        Returns
        -------
        scores : shape (n_rows,)
            Each row's `score_one`.
        """
        return self._manager.run(DetectorModelState.predict_values, X)

    def decision_one(self, x: FeatureDict, **kwargs: Any) -> float:
        """Return the decision value of one row.

        Parameters
        ----------
        x
            The features, by name.
        **kwargs
            Ignored. River's pipelines may pass them.

        Returns
        -------
        float
            The negated anomaly score. As for `OneClassSVM`, it is positive inside the normal region.
        """
        return -self.score_one(x)

    def decision_many(self, X: Any) -> Any:
        """Return the decision values of a batch of rows.

        Parameters
        ----------
        X : shape (n_rows, n_features)
            A data frame, an array or a list of dicts.

        Returns
        -------
        values : shape (n_rows,)
            Each row's `decision_one`.
        """
        return -self.score_many(X)

    def distance_of(self, score: float) -> float:
        """Convert an anomaly score to a scale that grows like the distance from the samples.

        Scores are compressed logarithmically, so an abrupt change is easier to detect on this scale.

        Parameters
        ----------
        score
            A result of `score_one`.

        Returns
        -------
        float
            An increasing function of `score`, which equals `score` if that is not positive.
        """
        return convert_score_to_distance(score)

    @property
    def members(self) -> list[DetectorMember]:
        """The two SVMs. `gamma_`, `n_support` and `support` describe the first."""
        return self._manager.run(_describe_members)

    @property
    def importances(self) -> dict[Any, float]:
        """Each feature's influence on the held samples' scores, largest first. They sum to 1."""
        return self._manager.run(compute_importances)


def read_series_key(model: AutoDetector, x: FeatureDict) -> tuple[str, ...]:
    """Return the normalized key of the series of the row `x`."""
    return normalize_key(run_transaction(model, lambda state: state.read_series_key(x)))


def holds_series(model: AutoDetector, key: tuple[str, ...]) -> bool:
    """Return whether `model`, which must have `by`, holds a sample of the series `key`."""
    return bool(run_transaction(model, lambda state: state.backend.holds_series(key)))


def _describe_members(state: DetectorModelState) -> list[DetectorMember]:
    """Return a description of each member."""
    settings = state.svm_backend.settings
    member_configs = state.svm_backend.config.members
    return [
        DetectorMember(
            settings.window,
            settings.nu,
            engine.solution.gamma,
            1 / len(member_configs),
            member_config.transform_name,
        )
        for engine, member_config in zip(state.svm_backend.members, member_configs, strict=True)
    ]
