"""An ensemble of engines that predict as one model and learn each row in one transaction."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from streamsvm.core.calibration import (
    INITIAL_POWER,
    INITIAL_SIGMOID,
    INITIAL_THRESHOLD,
    THRESHOLD,
    Calibration,
    correct_priors,
    flip_sigmoids,
    flip_thresholds,
    update_calibration_many,
)
from streamsvm.core.engine import Engine, PredictionBuffers
from streamsvm.core.ensemble.exponential_weights import (
    ABSOLUTE_ERROR,
    ACCURACY,
    ACTUAL,
    ADDITIVE_MEMBER,
    INITIAL_ADDITIVE_WEIGHT,
    MAX_TOTAL_CLASS_COUNT,
    ExponentialWeights,
    adapt_to_rare_class,
    compute_exponential_weights,
    finish_ensemble_update,
    fit_mixture,
    fit_thresholds,
    predict_classes,
    predict_ensemble,
    update_learning_rate,
)
from streamsvm.core.native.arrays import resize_array
from streamsvm.core.native.record import Floats, Ints, Matrix
from streamsvm.core.store.rows import EMPTY_ROWS, SparseRows
from streamsvm.core.update.pipeline import PREPARE
from streamsvm.core.voting import ONE_VS_ONE, renumber_problems

_PRIOR_PSEUDOCOUNT = 0.5  # It is added to each class frequency, so that no prior probability is 0.


class EnsembleStatistics(NamedTuple):
    """A copy of what an ensemble has learned about its members and classes.

    The fields are those of `ExponentialWeights` and of its calibration.
    """

    losses: Floats
    n_learned: int = 0
    discounted_count: float = 0.0
    recent_error: float = 0.0
    class_counts: Matrix = np.zeros((3, 0))
    thresholds: Matrix = np.zeros((0, len(INITIAL_THRESHOLD)))
    sigmoids: Matrix = np.zeros((0, len(INITIAL_SIGMOID)))
    calibration_power: Floats = np.array(INITIAL_POWER)
    additive_weight: Floats = np.array(INITIAL_ADDITIVE_WEIGHT)
    common_weight: float = 0.0  # See `WeightedEnsemble`.

    def renumber_classes(self, old_codes: Ints) -> EnsembleStatistics:
        """Return the statistics of only the classes `old_codes`, renumbered from 0."""
        problems, signs = renumber_problems(old_codes, ONE_VS_ONE)
        return self._replace(
            class_counts=self.class_counts[:, old_codes],
            thresholds=flip_thresholds(self.thresholds[problems], signs),
            sigmoids=flip_sigmoids(self.sigmoids[problems], signs),
        )

    def to_state(self) -> dict[str, Any]:
        """Return the statistics as JSON values. The infinite loss of an inactive member becomes None."""
        return {
            "n_learned": self.n_learned,
            "losses": [loss if loss < math.inf else None for loss in self.losses.tolist()],
            "record": [self.discounted_count, self.recent_error],
            "tallies": self.class_counts.tolist(),
            "thresholds": self.thresholds.tolist(),
            "sigmoids": self.sigmoids.tolist(),
            "power": self.calibration_power.tolist(),
            "additive_weight": self.additive_weight.tolist(),
            "common_weight": self.common_weight,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], n_members: int) -> EnsembleStatistics:
        """Build the statistics of `n_members` members, active or not, from the result of `to_state`."""
        losses = [math.inf if loss is None else loss for loss in state["losses"]]
        return cls(
            losses=np.array(losses, dtype=float).reshape(n_members),
            n_learned=state["n_learned"],
            discounted_count=state["record"][0],
            recent_error=state["record"][1],
            class_counts=np.array(state["tallies"], dtype=float).reshape(3, -1),
            thresholds=np.array(state["thresholds"], dtype=float).reshape(-1, len(INITIAL_THRESHOLD)),
            sigmoids=np.array(state["sigmoids"], dtype=float).reshape(-1, len(INITIAL_SIGMOID)),
            calibration_power=np.array(state["power"], dtype=float).reshape(len(INITIAL_POWER)),
            additive_weight=np.array(state["additive_weight"], dtype=float).reshape(2),
            common_weight=float(state["common_weight"]),
        )


class PredictionRecord(NamedTuple):
    """The predictions for one row, from which the ensemble updates its statistics when the label arrives.

    Attributes
    ----------
    buffer : ndarray of shape (n_members + 2 * n_problems,)
        The concatenation of the other two arrays. They are views of it, so one copy saves or restores both.
    member_predictions : ndarray of shape (n_members,)
        Each member's class code or regression output, or NaN if the member is inactive.
    group_values : ndarray of shape (n_problems, 2)
        The weighted mean of the kernel members' decision values, and the additive member's value or NaN.
    """

    buffer: Floats
    member_predictions: Floats
    group_values: Matrix

    @classmethod
    def allocate(cls, n_members: int, n_problems: int) -> PredictionRecord:
        """Return a record of NaN for `n_members` members and `n_problems` binary problems."""
        buffer = np.full(n_members + 2 * n_problems, math.nan)
        return cls(buffer, buffer[:n_members], buffer[n_members:].reshape(n_problems, 2))


class PartitionPredictor(Protocol):
    """The member that consists of partition trees. It follows the storage-only engine by itself."""

    def compute_decision_values(self, rows: SparseRows) -> Matrix | None:
        """Return values of shape (n_rows, n_problems), or None if it has too few samples to predict."""


class AdditivePredictor(Protocol):
    """A classifier's additive member. It follows the engine that holds every sample by itself."""

    def compute_decision_values(self, rows: SparseRows) -> Matrix:
        """Return values of shape (n_rows, n_problems)."""


class WeightedEnsemble:
    """SVMs whose decision values are averaged with exponential weights.

    The prediction methods mean the same as those of `Engine`. To learn a row, call `prepare_update`, and then
    either `score_and_finish_update`, or `score_members` and `finish_update`.

    Parameters
    ----------
    scoring_metric
        The code of the scoring metric.
    members
        The engines of the active members, by member index. Member 0, the primary member, is always active.
    statistics
        The initial statistics. They are copied.
    max_decision_values
        The bound on a classifier member's absolute decision value. The second applies with learned thresholds
        or an additive member.
    has_rare_class
        Whether the primary member balances the classes because one is rare.
    storage_engine
        A storage-only engine that holds every sample, if the primary member holds only the newest ones. It
        learns each row too, but makes no predictions.

    Attributes
    ----------
    engines : list of Engine
        `storage_engine`, if there is one, and then the active members. The first holds every sample.
    partition : PartitionPredictor or None
        The partition member, if it is active. It has the last member index, and is not among `members`.
    additive : AdditivePredictor or None
        The additive member. It has no member index, and `additive_weight` instead of a loss.
    common_weight : float
        The weight of every sample, or 0 if the weights differ or the members are not tuned yet.
    prediction_record : PredictionRecord
        The predictions for the latest row.
    last_prediction : PredictionBuffers
        The results for the row predicted last.
    """

    def __init__(
        self,
        scoring_metric: int,
        members: dict[int, Engine],
        statistics: EnsembleStatistics,
        max_decision_values: tuple[float, float],
        has_rare_class: bool = False,
        storage_engine: Engine | None = None,
    ) -> None:
        self.scoring_metric = scoring_metric
        self.storage_engine = storage_engine
        self.partition: PartitionPredictor | None = None
        self.additive: AdditivePredictor | None = None
        self.common_weight = statistics.common_weight
        self._max_decision_values = max_decision_values
        self.last_prediction: PredictionBuffers  # Set by `resize_class_arrays`.
        self._weights_state = state = ExponentialWeights(
            scoring_metric=scoring_metric,
            losses=statistics.losses.copy(),
            weights=np.zeros(len(statistics.losses)),
            n_learned=statistics.n_learned,
            discounted_count=statistics.discounted_count,
            recent_error=statistics.recent_error,
            class_counts=np.array(statistics.class_counts, order="C"),
            thresholds=statistics.thresholds.copy(),
            calibration=Calibration(),
            additive_weight=statistics.additive_weight.copy(),
        )
        state.calibration.sigmoids = statistics.sigmoids.copy()
        state.calibration.power = statistics.calibration_power.copy()
        self._set_members(members)
        self.resize_class_arrays()
        self._configure_thresholds(has_rare_class)

    def _configure_thresholds(self, has_rare_class: bool) -> None:
        """Set the bound on the members' decision values, and the thresholds that `has_rare_class` implies."""
        state = self._weights_state
        state.calibration.has_rare_class = has_rare_class
        is_wide = has_rare_class or self.scoring_metric != ACCURACY or self.additive is not None
        state.max_decision_value = (
            math.inf if self.scoring_metric == ABSOLUTE_ERROR else self._max_decision_values[is_wide]
        )
        # The calibration ignores weights, so it would cancel their effect on the predicted class.
        primary = self.members[0]
        state.predicts_most_probable = bool(
            self.scoring_metric == ACCURACY
            and self.common_weight
            and (primary.solution.class_weights == 1).all()
            and (has_rare_class or not primary.settings.balanced)
        )
        if self.scoring_metric == ACCURACY:  # The thresholds may have been learned for another metric.
            state.thresholds[:] = INITIAL_THRESHOLD
        adapt_to_rare_class(state)

    def set_additive_member(self, member: AdditivePredictor | None) -> None:
        """Replace the additive member."""
        self.additive = member
        self.refresh_thresholds()

    def set_common_weight(self, weight: float) -> None:
        """Set `common_weight`."""
        self.common_weight = weight
        self.refresh_thresholds()

    def refresh_thresholds(self) -> None:
        """Recompute the decision thresholds and bounds, after a change of the members or of the weights."""
        self._configure_thresholds(self._weights_state.calibration.has_rare_class)

    def replace_primary_member(
        self, engine: Engine, storage_engine: Engine | None, has_rare_class: bool, min_relative_weight: float
    ) -> None:
        """Replace member 0 with `engine`, and set `storage_engine`.

        `engine` inherits member 0's loss, capped so that its weight is at least `min_relative_weight` times
        the best member's.
        """
        state = self._weights_state
        state.losses[0] = min(state.losses[0], self._compute_loss_at_weight(min_relative_weight))
        self.storage_engine = storage_engine
        self._set_members(self.members | {0: engine})
        self.last_prediction = self.last_prediction._replace(scores=engine.last_prediction.scores)
        if has_rare_class != state.calibration.has_rare_class:
            self.reset_calibration(self.class_frequencies)
        self._configure_thresholds(has_rare_class)

    def _set_members(self, members: dict[int, Engine]) -> None:
        """Make `members` the active members, and recompute the weights."""
        self.members = dict(sorted(members.items()))
        self._member_engines = list(self.members.values())
        storage_engines = [] if self.storage_engine is None else [self.storage_engine]
        self.engines = storage_engines + self._member_engines
        self._weights_state.svm_states = [
            engine.svm_state for engine in self._member_engines + storage_engines
        ]
        partition_indices = [] if self.partition is None else [len(self._weights_state.losses) - 1]
        self._weights_state.partition_index = max(partition_indices, default=-1)
        self._weights_state.active_members = np.array([*self.members, *partition_indices], dtype=np.int64)
        self._weights_state.n_active_members = len(members)
        update_learning_rate(self._weights_state)
        compute_exponential_weights(
            self._weights_state.losses, self._weights_state.learning_rate, 1.0, self._weights_state.weights
        )

    def _compute_loss_at_weight(self, relative_weight: float) -> float:
        """Return the loss that gives a member `relative_weight` times the best member's weight."""
        state = self._weights_state
        return float(state.losses.min() - math.log(relative_weight) / state.learning_rate)

    def activate_member(self, member_index: int, engine: Engine, relative_weight: float) -> None:
        """Add `engine` as member `member_index`, with `relative_weight` times the best member's weight."""
        engine.join_transaction(self._member_engines[0].transaction)
        self._weights_state.losses[member_index] = self._compute_loss_at_weight(relative_weight)
        self._set_members(self.members | {member_index: engine})

    def activate_partition(self, partition: PartitionPredictor, relative_weight: float) -> None:
        """Add `partition` as the last member, with `relative_weight` times the best member's weight."""
        self._weights_state.losses[-1] = self._compute_loss_at_weight(relative_weight)
        self.set_partition(partition)

    def set_partition(self, partition: PartitionPredictor | None) -> None:
        """Replace the partition member. It must be None exactly if its loss is infinite."""
        self.partition = partition
        self._set_members(self.members)

    def set_mean_errors(self, primary_error: float, partition_error: float, count: float) -> None:
        """Weight these two members, the only active ones, as if they had these errors on `count` rows."""
        state = self._weights_state
        state.losses[[0, -1]] = primary_error * count, partition_error * count
        state.discounted_count = count
        state.recent_error = primary_error
        self._set_members(self.members)

    def set_storage_engine(self, engine: Engine | None) -> None:
        """Replace the storage-only engine."""
        self.storage_engine = engine
        self._set_members(self.members)

    def deactivate_member(self, member_index: int) -> None:
        """Remove member `member_index`, and discard its loss."""
        self._weights_state.losses[member_index] = math.inf
        if member_index == self._weights_state.partition_index:
            self.partition = None
        self._set_members({index: engine for index, engine in self.members.items() if index != member_index})

    def limit_mean_error(self, limit: float) -> None:
        """Scale a regressor's losses down, without changing its weights, to a best mean error of `limit`."""
        state = self._weights_state
        excess = state.losses.min() / (limit * max(state.discounted_count, 1.0))
        if self.scoring_metric == ABSOLUTE_ERROR and excess > 1:
            state.losses /= excess
            state.recent_error = min(state.recent_error, limit)
            update_learning_rate(state)

    def resize_class_arrays(self) -> None:
        """Enlarge the arrays by class and by binary problem to the members' number of classes."""
        state = self._weights_state
        svm = self._member_engines[0].svm_state
        n_classes = len(svm.formulation.class_count)
        state.class_counts = resize_array(state.class_counts, 3, n_classes)
        added = np.tile(INITIAL_THRESHOLD, (svm.solutions.n_problems - len(state.thresholds), 1))
        state.thresholds = np.concatenate((state.thresholds, added))
        state.calibration.reserve_classes(svm.solutions.n_problems, n_classes)
        # The compiled code writes the latest row's predictions into this record.
        self.prediction_record = record = PredictionRecord.allocate(
            len(state.losses), svm.solutions.n_problems
        )
        state.member_predictions = record.member_predictions
        state.group_values = record.group_values
        state.raw_decision_values, state.decision_values, state.partition_values = np.zeros(
            (3, svm.solutions.n_problems)
        )
        # The votes are counted in the primary member's buffer.
        self.last_prediction = PredictionBuffers(
            state.decision_values, self.members[0].last_prediction.scores, state.calibration.probabilities
        )

    def clear_classes(self, codes: Sequence[int]) -> None:
        """Reset the counts of the classes `codes`, and their binary problems' thresholds and sigmoids."""
        problems = self._member_engines[0].find_class_problems(codes)
        self._weights_state.class_counts[:, codes] = 0.0
        self._weights_state.thresholds[problems] = INITIAL_THRESHOLD
        self._weights_state.calibration.sigmoids[problems] = INITIAL_SIGMOID

    def copy_statistics(self) -> EnsembleStatistics:
        """Return a copy of the learned statistics."""
        state = self._weights_state
        return EnsembleStatistics(
            losses=state.losses.copy(),
            n_learned=state.n_learned,
            discounted_count=state.discounted_count,
            recent_error=state.recent_error,
            class_counts=state.class_counts.copy(),
            thresholds=state.thresholds.copy(),
            sigmoids=state.calibration.sigmoids.copy(),
            calibration_power=state.calibration.power.copy(),
            additive_weight=state.additive_weight.copy(),
            common_weight=self.common_weight,
        )

    @property
    def n_learned(self) -> int:
        """The number of samples that have been learned, including those of fitted batches."""
        return self._weights_state.n_learned

    @property
    def weights(self) -> list[float]:
        """The weight of each kernel member, which is 0 for an inactive one. They sum to 1."""
        weights: list[float] = self._weights_state.weights.tolist()
        return weights

    @property
    def max_decision_value(self) -> float:
        """The bound to which each member's absolute decision values are clipped."""
        return self._weights_state.max_decision_value

    @property
    def additive_weight(self) -> float:
        """The additive member's fraction of a decision value. The kernel members share the rest."""
        return 0.0 if self.additive is None else self._weights_state.additive_weight.item(0)

    @property
    def predicts_most_probable(self) -> bool:
        """Whether the probabilities select the class, instead of the members' votes."""
        return bool(self._weights_state.predicts_most_probable)

    @property
    def decision_weights(self) -> list[float]:
        """Each kernel member's fraction of a decision value. They sum to 1 with `additive_weight`."""
        return [(1 - self.additive_weight) * weight for weight in self.weights]

    @property
    def primary_errors(self) -> tuple[float, float]:
        """The primary member's long-run and recent mean errors."""
        state = self._weights_state
        return state.losses.item(0) / state.discounted_count, state.recent_error

    @property
    def class_frequencies(self) -> Floats:
        """The discounted number of samples of each class, by class code."""
        frequencies: Floats = self._weights_state.class_counts[ACTUAL].copy()
        return frequencies

    # Predicting.

    def predict_row(self, row: SparseRows, with_probabilities: bool = False) -> int:
        """Predict the single row of `row` into `prediction_record`. A classifier returns the class code."""
        if self.partition is not None:
            values = self.partition.compute_decision_values(row)
            self._weights_state.has_partition_values = values is not None
            if values is not None:
                self._weights_state.partition_values[:] = values[0]
        self.prediction_record.group_values[:, ADDITIVE_MEMBER] = (
            math.nan if self.additive is None else self.additive.compute_decision_values(row)
        )
        while (outcome := predict_ensemble(self._weights_state, row, with_probabilities)) < -1:
            self._member_engines[self._weights_state.requester_index].driver.handle_status(-1 - outcome, row)
        return outcome

    def compute_decision_values(self, rows: SparseRows) -> Matrix:
        """Return the decision values of `rows`, of shape (n_rows, n_problems)."""
        kernel_values = self.average_decision_values(self._iter_member_values(rows))
        raw_values = self.mix_decision_values(kernel_values, self._compute_additive_values(rows))
        return raw_values - self._weights_state.thresholds[:, THRESHOLD]

    def _compute_additive_values(self, rows: SparseRows) -> Any:
        """Return the additive member's clipped decision values, or NaN if there is no such member."""
        return (
            math.nan
            if self.additive is None
            else self._clip_values(self.additive.compute_decision_values(rows))
        )

    def _clip_values(self, values: Matrix) -> Matrix:
        """Return a member's decision `values`, limited to the largest that count."""
        limit = self._weights_state.max_decision_value
        return np.minimum(np.maximum(values, -limit), limit)

    def mix_decision_values(self, kernel_values: Matrix, additive_values: Matrix) -> Matrix:
        """Return the mixture of the kernel members' mean values and the additive member's values."""
        if self.additive is None:
            return kernel_values
        return kernel_values + self.additive_weight * (self._clip_values(additive_values) - kernel_values)

    def _iter_member_values(self, rows: SparseRows) -> Iterator[Matrix]:
        """Yield the decision values of each active member."""
        for engine in self._member_engines:
            yield engine.compute_decision_values(rows)
        if self.partition is not None:
            values = self.partition.compute_decision_values(rows)
            yield self._member_engines[0].compute_decision_values(rows) if values is None else values

    def compute_values_and_records(self, rows: SparseRows) -> tuple[Matrix, Matrix]:
        """Return the decision values of `rows`, and each row's `PredictionRecord.buffer`."""
        member_values = list(self._iter_member_values(rows))
        predictions = np.full((rows.n_rows, len(self._weights_state.losses)), np.nan)
        for member_index, values in zip(
            self._weights_state.active_members.tolist(), member_values, strict=True
        ):
            engine = self.members.get(member_index, self._member_engines[0])
            is_regressor = self.scoring_metric == ABSOLUTE_ERROR
            predictions[:, member_index] = (
                values[:, 0]
                if is_regressor
                else engine.predict_from_values(values, with_probabilities=False)[0]
            )
        groups = self.average_decision_values(member_values), self._compute_additive_values(rows)
        group_values = np.stack(np.broadcast_arrays(*groups), axis=-1).reshape(
            rows.n_rows, 2 * groups[0].shape[1]
        )
        values = self.mix_decision_values(*groups) - self._weights_state.thresholds[:, THRESHOLD]
        return values, np.hstack((predictions, group_values))

    def average_decision_values(self, member_values: Iterable[Matrix]) -> Matrix:
        """Return the weighted mean of the active kernel members' clipped decision values."""
        state = self._weights_state
        indexed_values = zip(state.active_members.tolist(), member_values, strict=True)
        return np.asarray(
            sum(
                state.weights[member_index] * self._clip_values(values)
                for member_index, values in indexed_values
            )
        )

    def predict_from_values(self, values: Matrix, with_probabilities: bool) -> tuple[Ints, Matrix]:
        """Return each row's class code, and its scores or probabilities, from the decision `values`."""
        state = self._weights_state
        votes = self._member_engines[0].svm_state.votes
        class_codes, scores = np.empty(len(values), np.int64), np.empty((len(values), len(votes.scores)))
        raw_values = np.ascontiguousarray(values + state.thresholds[:, THRESHOLD])
        predict_classes(state, raw_values, with_probabilities, class_codes, scores)
        return class_codes, scores

    # Learning.

    def prepare_update(self, row: SparseRows) -> None:
        """Predict `row`, and solve for it in every engine without publishing the solutions."""
        self.predict_row(row)
        for engine in self.engines:
            engine.driver.run_updates(row, PREPARE)

    def score_and_finish_update(self, row: SparseRows) -> None:
        """Update the weights, publish the solutions, and commit unless the transaction is compound."""
        should_commit = not self._member_engines[0].transaction.is_compound
        finish_ensemble_update(
            self._weights_state,
            row,
            should_score=True,
            n_finished=len(self.engines),
            should_commit=should_commit,
        )

    def score_members(self, row: SparseRows) -> None:
        """Update the losses and weights from `prediction_record` and the target of `row`."""
        finish_ensemble_update(self._weights_state, row, should_score=True, n_finished=0, should_commit=False)

    def finish_member_updates(self) -> None:
        """Publish the members' prepared solutions in a compound transaction, so that they can change again.

        The storage-only engine stays prepared, which spares it a savepoint of all its samples.
        """
        for engine in self._member_engines:
            engine.driver.save_full_state()
        finish_ensemble_update(
            self._weights_state,
            EMPTY_ROWS,
            should_score=False,
            n_finished=len(self.members),
            should_commit=False,
        )

    def finish_update(self, should_commit: bool) -> None:
        """Publish the remaining prepared solutions. Without a commit, each engine first saves its state."""
        for engine in () if should_commit else self.engines:
            engine.driver.save_full_state()
        finish_ensemble_update(
            self._weights_state,
            EMPTY_ROWS,
            should_score=False,
            n_finished=len(self.engines),
            should_commit=should_commit,
        )

    # Updating the statistics after a batch fit.

    def count_arrivals(self, n_learned: int, class_counts: Floats) -> None:
        """Count a batch of `n_learned` samples, of which `class_counts` gives the number in each class."""
        self._weights_state.n_learned += n_learned
        self._weights_state.class_counts[ACTUAL] += class_counts * min(
            1.0, MAX_TOTAL_CLASS_COUNT / max(n_learned, 1)
        )
        adapt_to_rare_class(self._weights_state)

    def reset_calibration(self, frequencies: Floats) -> None:
        """Reset the sigmoids, for a stream with the class `frequencies`.

        Balanced class weights hide the frequencies from the primary member, so the sigmoids then supply them.
        """
        calibration = self._weights_state.calibration
        calibration.sigmoids[:] = INITIAL_SIGMOID
        primary = self._member_engines[0]
        if primary.settings.balanced:
            uniform_counts = np.ones(len(frequencies), dtype=np.int64)
            solutions = primary.svm_state.solutions
            priors = frequencies + _PRIOR_PSEUDOCOUNT
            correct_priors(
                calibration, solutions.positive_class, solutions.negative_class, uniform_counts, priors
            )

    def reset_additive_weight(self, extra_information: float) -> None:
        """Give the additive member its initial weight. More Fisher information makes it change less."""
        weight, information = INITIAL_ADDITIVE_WEIGHT
        self._weights_state.additive_weight[:] = weight, information + extra_information

    def fit_additive_weight(
        self, engine: Engine, kernel_values: Matrix, additive_values: Matrix, codes: Ints
    ) -> None:
        """Update the additive member's weight and the calibration. See `fit_calibration`."""
        values = self._clip_values(kernel_values), self._clip_values(additive_values)
        fit_mixture(self._weights_state, engine.svm_state.votes, values, codes)

    def fit_calibration(self, engine: Engine, values: Matrix, codes: Ints) -> None:
        """Update the decision thresholds and the calibration from held-out samples.

        Parameters
        ----------
        engine
            The engine that computed `values`.
        values : shape (n_rows, n_problems)
            The samples' decision values. The array is large with many classes, so it is overwritten.
        codes : shape (n_rows,)
            The samples' class codes.
        """
        state = self._weights_state
        votes = engine.svm_state.votes
        if self.scoring_metric != ACCURACY:
            fit_thresholds(state, votes, values, codes)
        update_calibration_many(
            state.calibration,
            votes,
            values.clip(-state.max_decision_value, state.max_decision_value, out=values),
            codes,
        )
        adapt_to_rare_class(state)

    def correct_priors(self) -> None:
        """Shift a calibration that was fitted on the whole window to the class frequencies of the stream."""
        primary = self._member_engines[0]
        solutions = primary.svm_state.solutions
        counts, rates = primary.solution.class_counts, self.class_frequencies + 1e-9
        correct_priors(
            self._weights_state.calibration, solutions.positive_class, solutions.negative_class, counts, rates
        )
        adapt_to_rare_class(self._weights_state)
