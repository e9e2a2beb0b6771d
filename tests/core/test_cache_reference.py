"""Tests that cached kernel rows, patched as samples are added and removed, equal rows computed by NumPy."""

import numpy as np
import pytest

from streamsvm import OneClassSVM
from streamsvm.core.kernel.cache import fetch_row
from tests.internals import get_svm_state

GAMMA = 0.1
N_FEATURES = 5
WINDOW = 100


class CachePair:
    """A model's kernel cache, and the reference array of all samples, indexed by arrival number."""

    def __init__(self, n_cache_rows=None):
        self.rng = np.random.default_rng(0)
        self.X = self.rng.normal(size=(5000, N_FEATURES))
        self.model = OneClassSVM(gamma=GAMMA, nu=0.1, window=WINDOW)
        self.n_learned = 0
        self.learn_next_rows(2 * WINDOW)
        self.cache = get_svm_state(self.model).cache
        self.samples = self.cache.samples
        if n_cache_rows:
            self.cache.reset_rows(budget_bytes=n_cache_rows * 8 * len(self.samples.state))

    def learn_next_rows(self, count):
        for x in self.X[self.n_learned : self.n_learned + count]:
            self.model.learn_one(dict(enumerate(x)))
        self.n_learned += count

    def check_row(self, slot):
        """Assert that the cached kernel row of `slot` is correct, and return the work of fetching it."""
        self.cache.work = 0.0
        row = self.cache.rows[fetch_row(self.cache, slot)]
        held_slots = self.samples.list_slots()
        held_points = self.X[self.samples.arrival[held_slots].astype(int)]
        point = self.X[int(self.samples.arrival[slot])]
        expected = np.exp(-GAMMA * ((held_points - point) ** 2).sum(axis=1))
        np.testing.assert_allclose(row[held_slots], expected, rtol=0, atol=1e-13)
        return self.cache.work

    def check_all_rows(self):
        return [self.check_row(slot) for slot in self.samples.list_slots()]


def test_cache_patches_slightly_stale_rows_without_recomputing_them():
    pair = CachePair()
    pair.cache.invalidate_rows()
    full_row_work = min(pair.check_all_rows())
    pair.learn_next_rows(3)
    work = np.array(pair.check_all_rows())
    is_patched = (work > 0) & (work < full_row_work / 2)
    assert is_patched.sum() > WINDOW / 2


@pytest.mark.parametrize("n_missed", [1, 10, 30, WINDOW - 1])
def test_cached_row_is_correct_after_any_number_of_missed_samples(n_missed):
    pair = CachePair()
    for _ in range(10):  # The ring buffer of added slots wraps around during this loop.
        pair.check_all_rows()
        pair.learn_next_rows(n_missed)


@pytest.mark.parametrize("n_cache_rows", [2, 20, 90, None])
def test_cached_rows_stay_correct_when_slots_and_rows_are_reused(n_cache_rows):
    pair = CachePair(n_cache_rows)
    for _ in range(400):
        pair.learn_next_rows(pair.rng.integers(4))
        if pair.rng.random() < 0.3:
            pair.model.forget(pair.rng.choice(pair.model.held_ids()))
        # A prediction writes its row to the staging slot.
        pair.model.decision_one(dict(enumerate(pair.rng.normal(size=N_FEATURES))))
        for slot in pair.rng.choice(pair.samples.list_slots(), 10):
            pair.check_row(slot)
    assert get_svm_state(pair.model).cache is pair.cache
