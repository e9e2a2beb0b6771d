"""Read-only views of an engine's samples and its published solution."""

from collections.abc import Sequence

import numpy as np
import scipy
from numpy.typing import NDArray

from streamsvm.core.kernel.cache import fetch_row
from streamsvm.core.native.record import Floats, Ints, Matrix, count_array_bytes
from streamsvm.core.state.solutions import DIVISOR, HALF_WIDTH, INTERCEPT, NU
from streamsvm.core.state.svm import SVMState
from streamsvm.core.state.window import UNDERSAMPLING_EXEMPT_FRACTION
from streamsvm.core.store.arrivals import ANY_CLASS, find_oldest_slot
from streamsvm.core.store.metric import LearnedMetric
from streamsvm.core.store.rows import SparseRows
from streamsvm.core.store.samples import SOLVED
from streamsvm.core.store.scaling import Scaling, get_scaled_matrix
from streamsvm.core.update.prediction import compute_weight_vectors, get_dual_coefficients
from streamsvm.core.voting import get_pair_index

# A multiplier above this fraction of its bound counts as bounded. A pending row shifts balanced bounds.
_MAX_FREE_FRACTION = 0.99


class SupportVectors:
    """The support vectors of an SVM, in order of arrival. The view is valid until the engine next changes.

    Attributes
    ----------
    arrivals : ndarray of shape (n_support,)
        The arrival numbers.
    targets : ndarray of shape (n_support,)
        The regression targets or class codes.
    multipliers : sparse array of shape (n_problems, n_support)
        The signed multipliers β.
    """

    def __init__(self, svm_state: SVMState) -> None:
        slots, multipliers = get_dual_coefficients(svm_state)
        order = np.argsort(svm_state.samples.arrival[slots])
        self._svm_state = svm_state
        self._slots = slots[order]
        self.arrivals: Ints = svm_state.samples.arrival[self._slots].astype(np.int64)
        self.targets: Floats = svm_state.samples.target[self._slots]
        self.multipliers: scipy.sparse.csr_array = multipliers[:, order]

    def get_raw_rows(self) -> SparseRows:
        """Return the support vectors as they were learned, without scaling or imputation."""
        return self._svm_state.samples.get_raw_rows(self._slots)

    def to_imputed_matrix(self) -> scipy.sparse.csr_array:
        """Return an unscaled matrix of shape (n_support, n_columns), with missing values imputed."""
        return self.get_raw_rows().to_imputed_csr(self._svm_state.samples.fill)

    def to_scaled_matrix(self) -> scipy.sparse.csr_array:
        """Return the kernel's inputs, as a matrix of shape (n_support, n_columns)."""
        return get_scaled_matrix(self._svm_state.samples, self._slots)

    def compute_kernel_values(self) -> Floats:
        """Compute the kernel value between each support vector and the last predicted row."""
        cache = self._svm_state.cache
        samples = self._svm_state.samples
        if self._svm_state.has_linear_solver:
            query = get_scaled_matrix(samples, np.array([samples.staging_slot]))
            return np.asarray(self.to_scaled_matrix() @ query.toarray()[0])
        values: Floats = cache.rows[fetch_row(cache, samples.staging_slot)][self._slots]
        return values


class EngineView:
    """A read-only view of an engine, which always reflects its current state.

    A binary problem's decision value is (Σ βᵢ K(xᵢ, x) + intercept) / divisor.

    Parameters
    ----------
    svm_state
        The engine's state.
    """

    def __init__(self, svm_state: SVMState) -> None:
        self._svm_state = svm_state

    @property
    def n_arrivals(self) -> int:
        """The arrival number that the next sample will get."""
        return self._svm_state.n_arrivals

    @property
    def n_held(self) -> int:
        """The number of held samples."""
        return self._svm_state.samples.n_held

    def get_held_arrivals(self) -> Ints:
        """Return the arrival numbers of the held samples, in increasing order."""
        samples = self._svm_state.samples
        return np.sort(samples.arrival[samples.list_slots()]).astype(np.int64)

    def filter_held_arrivals(self, arrivals: Sequence[int]) -> list[int]:
        """Return the entries of `arrivals` whose samples are held."""
        slots = self._svm_state.window.arrival_log.find_slots(arrivals)
        return [int(arrival) for arrival in self._svm_state.samples.arrival[slots].tolist()]

    def list_removed_arrivals(self) -> list[int]:
        """Return the arrival numbers of the samples that have been removed since the last solve."""
        changes = self._svm_state.changes
        if not changes.n_removed:
            return []
        samples = self._svm_state.samples
        return [
            int(samples.arrival[slot])
            for slot in changes.slots[: changes.size]
            if samples.state[slot] < SOLVED
        ]

    def count_entries(self) -> Ints:
        """Return the number of stored samples that have a value, by column."""
        return self._svm_state.samples.use_counts.copy()

    def get_held_rows(self, arrivals: Sequence[int]) -> SparseRows:
        """Return the raw rows of the held samples among `arrivals`, oldest first."""
        return self._svm_state.samples.get_raw_rows(self._svm_state.window.arrival_log.find_slots(arrivals))

    def get_newest_targets(self, count: int) -> Floats:
        """Return the targets of the newest `count` samples."""
        return self._svm_state.samples.target[self._svm_state.window.arrival_log.list_newest_slots(count)]

    def get_stored_columns(self) -> Ints:
        """Return the indices of the columns in which some sample has a value."""
        return np.flatnonzero(self._svm_state.samples.use_counts)

    def get_used_columns(self) -> Ints:
        """Return the indices of the columns that have a value, or a shift that affects every distance."""
        samples = self._svm_state.samples
        return np.flatnonzero((samples.use_counts > 0) | (samples.shift != 0))

    @property
    def scaling(self) -> Scaling:
        """The current scaling of the columns."""
        return Scaling.from_samples(self._svm_state.samples)

    @property
    def metric(self) -> LearnedMetric:
        """The current learned metric."""
        return self._svm_state.samples.metric

    @property
    def gamma(self) -> float:
        """The kernel's current gamma."""
        return self._svm_state.cache.kernel.gamma

    @property
    def classes(self) -> list[int]:
        """The codes of the classes that have weight in the solution, in the order of their labels."""
        votes = self._svm_state.votes
        codes: list[int] = votes.classes[: votes.n_classes].tolist()
        return codes

    @property
    def class_counts(self) -> Ints:
        """The number of held samples, by class code."""
        return self._svm_state.formulation.class_count.copy()

    def estimate_class_rates(self) -> Floats:
        """Estimate each class's arrivals per sample of the stream, by class code, from the held samples.

        A window that protects a rare class holds its samples for longer, so the counts alone would be biased.
        """
        samples = self._svm_state.samples
        counts = self._svm_state.formulation.class_count
        spans = np.zeros(len(counts))
        for code in np.flatnonzero(counts).tolist():
            oldest_slot = find_oldest_slot(
                self._svm_state.window.arrival_log,
                code if self._svm_state.formulation.is_classification else ANY_CLASS,
            )
            spans[code] = self.n_arrivals - samples.arrival[oldest_slot]
        rates: Floats = counts / np.maximum(spans, max(spans[counts.argmax()], samples.n_held, 1))
        # An undersampling window has every arrival of the majority class only among its newest samples.
        newest_slots = self._svm_state.window.arrival_log.list_newest_slots(
            int(UNDERSAMPLING_EXEMPT_FRACTION * samples.n_held)
        )
        if len(counts) > 1 and len(newest_slots):
            majority = counts.argmax()
            n_recent = np.count_nonzero(samples.target[newest_slots] == majority)
            recent_rate = n_recent / (self.n_arrivals - samples.arrival[newest_slots[-1]])
            rates[majority] = recent_rate if recent_rate > 1.25 * rates[majority] else rates[majority]
        return rates

    @property
    def class_weights(self) -> Floats:
        """The user's factor on C, by class code."""
        return self._svm_state.formulation.class_weight

    @property
    def class_ranks(self) -> Ints:
        """The index among the sorted labels, by class code. Unlike the code, it is unchanged by saving."""
        return np.argsort(self._svm_state.votes.sorted_codes)

    def get_held_metadata(self) -> tuple[Ints, Floats, Floats]:
        """Return the held samples' arrival numbers, targets and weights, in order of arrival."""
        samples = self._svm_state.samples
        slots = samples.sort_by_arrival(samples.list_slots())
        return samples.arrival[slots].astype(np.int64), samples.target[slots], samples.weight[slots]

    @property
    def class_weight_sums(self) -> Floats:
        """The sum of the held samples' weights, by class code."""
        return self._svm_state.formulation.class_total_weight.copy()

    @property
    def has_evicted(self) -> NDArray[np.bool_]:
        """Whether a sample has been evicted since the last erasure, by class code."""
        return self._svm_state.first_eviction_update > 0

    @property
    def n_problems(self) -> int:
        """The number of binary problems."""
        return self._svm_state.solutions.n_problems

    @property
    def n_steps(self) -> Ints:
        """The number of solver steps since the engine was created, by binary problem."""
        return self._svm_state.solutions.n_steps.copy()

    @property
    def current_problem(self) -> int:
        """The index of the binary problem that is being solved, for progress reports."""
        return self._svm_state.update.current_problem

    @staticmethod
    def get_problem_index(first: int, second: int) -> int:
        """Return the index of the binary problem of two class codes. The higher code is positive."""
        return int(get_pair_index.py_func(first, second))  # type: ignore[attr-defined]

    def get_problem_classes(self, problem_index: int) -> tuple[int, int]:
        """Return the codes of a binary problem's negative and positive classes."""
        solutions = self._svm_state.solutions
        return solutions.negative_class.item(problem_index), solutions.positive_class.item(problem_index)

    def get_intercept(self, problem_index: int) -> float:
        """Return a binary problem's intercept, before division by its divisor."""
        return self._svm_state.solutions.biases.item(problem_index, INTERCEPT)

    def get_divisor(self, problem_index: int) -> float:
        """Return the divisor of a binary problem's decision values: the margin ρ for ν-SVC, or else 1."""
        return self._svm_state.solutions.biases.item(problem_index, DIVISOR)

    def get_half_width(self, problem_index: int) -> float:
        """Return the half width that a ν problem solves for: the margin ρ for ν-SVC, and -ε for ν-SVR."""
        return self._svm_state.solutions.biases.item(problem_index, HALF_WIDTH)

    def get_nu(self, problem_index: int) -> float:
        """Return a binary problem's effective ν, which is below the setting if that is infeasible."""
        return self._svm_state.solutions.biases.item(problem_index, NU)

    def compute_multiplier_sum(self, problem_index: int) -> float:
        """Compute Σ βᵢ of a binary problem."""
        return float(self._svm_state.solutions.get_support(problem_index)[1].sum())

    def count_margin_vectors(self) -> Ints:
        """Count each binary problem's multipliers that are strictly between 0 and the bound that C sets."""
        formulation, samples = self._svm_state.formulation, self._svm_state.samples
        indptr, slots, beta = self._svm_state.solutions.pack_solutions()
        bounds = formulation.C * samples.weight[slots]
        if formulation.is_classification:
            codes = samples.target[slots].astype(np.int64)
            bounds *= formulation.class_weight[codes]
            if formulation.is_balanced:
                totals = formulation.class_total_weight
                bounds *= totals.sum() / (np.count_nonzero(totals) or 1) / totals[codes].clip(1e-300)
        is_free = np.abs(beta) < _MAX_FREE_FRACTION * bounds
        return np.diff(np.concatenate(([0], is_free.cumsum()))[indptr])

    def compute_mean_diagonal(self) -> float:
        """Compute the mean of K(xᵢ, xᵢ) over the held samples."""
        samples = self._svm_state.samples
        return float(samples.diagonal[samples.list_slots()].sum()) / max(samples.n_held, 1)

    def get_support_vectors(self) -> SupportVectors:
        """Return the samples that have a multiplier in any binary problem."""
        return SupportVectors(self._svm_state)

    def compute_linear_coefficients(self) -> tuple[Matrix, Floats]:
        """Compute the decision functions of a linear kernel, in the units of the raw features.

        Returns
        -------
        weights : ndarray of shape (n_problems, n_columns)
        intercepts : ndarray of shape (n_problems,)
        """
        samples = self._svm_state.samples
        weights = compute_weight_vectors(self._svm_state) * samples.scale
        intercepts, divisors = self._svm_state.solutions.biases[:, [INTERCEPT, DIVISOR]].T
        return weights / divisors[:, None], (intercepts - weights @ samples.shift) / divisors

    def compute_memory_usage(self) -> int:
        """Compute the total size of the engine's arrays, in bytes."""
        return count_array_bytes(self._svm_state)
