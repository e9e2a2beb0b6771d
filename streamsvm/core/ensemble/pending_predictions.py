"""The cache of an ensemble's predictions for rows whose labels have not arrived yet.

When a delayed label arrives, the members have already learned the rows that were close to it in time, and
predict it far better than they did when it was queried. The losses, the calibration and the decision
thresholds must therefore be updated from the original prediction.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from streamsvm.core.native.jit import compiled
from streamsvm.core.native.record import Floats, Ints, Matrix
from streamsvm.core.settings import ColumnNames
from streamsvm.core.state.transaction import Transaction
from streamsvm.core.store.rows import MISSING_DIGEST, SparseRows, hash_entries
from streamsvm.core.voting import ONE_VS_ONE, renumber_problems

_MAX_CACHED_ROWS = 20_000
_MAX_CACHED_VALUES = 2**21


@compiled
def _hash_row(rows: SparseRows, row: int, digests: Ints) -> int:
    """Return `hash_entries` of the row with index `row`."""
    columns = rows.indices[0 if rows.is_uniform else rows.indptr[row] :]
    values = rows.data[rows.indptr[row] : rows.indptr[row + 1]]
    return hash_entries(columns, values, digests)


class PendingPredictionCache:
    """The latest `PredictionRecord.buffer` of each unlabeled row, by row hash. The oldest are evicted first.

    Parameters
    ----------
    names
        The model's columns, whose names enter the hash.
    transaction
        The model's transaction.
    n_members
        The number of members, active or not.
    """

    def __init__(self, names: ColumnNames, transaction: Transaction, n_members: int) -> None:
        self._column_names = names
        self._n_members = n_members
        self._transaction = transaction
        self._learned_keys: list[int] = []  # The keys of the rows that one transaction has learned.
        self._learned_transaction_number = 0  # The number of that transaction.
        self._records: OrderedDict[int, bytes] = OrderedDict()

    def compute_key(self, rows: SparseRows, row: int = 0) -> int:
        """Return the hash of the row with index `row` in `rows`."""
        key = _hash_row(rows, row, self._column_names.get_name_digests(()))
        if key != MISSING_DIGEST:
            return key
        columns = rows.indices if rows.is_uniform else rows.indices[rows.indptr[row] : rows.indptr[row + 1]]
        return _hash_row(rows, row, self._column_names.get_name_digests(columns.tolist()))

    def store_record(self, key: int, record: Floats) -> None:
        """Cache a copy of `record` under `key`, and evict the oldest records that exceed the size limits."""
        self._evict_learned_records()
        self._records[key] = record.tobytes()
        while len(self._records) > min(_MAX_CACHED_ROWS, _MAX_CACHED_VALUES // len(record)):
            self._records.popitem(last=False)

    def restore_record(self, key: int, record: Floats) -> None:
        """Overwrite `record` with the one cached under `key`, if any, and mark that row as learned.

        Binary problems that did not exist when it was cached keep their current values.
        """
        self._evict_learned_records()
        self._learned_keys.append(key)
        stored = self._records.get(key)
        if stored is not None and stored != record.tobytes():
            cached_record = np.frombuffer(stored)
            is_known = ~np.isnan(cached_record)
            is_known[1 : self._n_members] = True
            np.copyto(record[: len(cached_record)], cached_record, where=is_known)

    def _evict_learned_records(self) -> None:
        """Remove the records of the rows that an earlier transaction learned.

        The removal is deferred until after the commit, because a call that fails must leave them cached.
        """
        if self._learned_transaction_number != self._transaction.number:
            for key in self._learned_keys:
                self._records.pop(key, None)
            self._learned_keys = []
            self._learned_transaction_number = self._transaction.number

    def create_empty(self) -> PendingPredictionCache:
        """Return an empty cache for the same model. Unlike `clear`, this keeps the records for a rollback."""
        return PendingPredictionCache(self._column_names, self._transaction, self._n_members)

    def clear(self) -> None:
        """Remove all records."""
        self._records.clear()

    def to_state(self, record_size: int, old_codes: Ints | None) -> dict[str, Any]:
        """Return the cached keys and prediction records, oldest first.

        Parameters
        ----------
        record_size : int
            The current length of `PredictionRecord.buffer`. Shorter records are padded with NaN.
        old_codes : ndarray of shape (n_classes,) or None
            The current code of each class to store, in its stored order. None for a regressor.
        """
        self._evict_learned_records()
        entries = list(self._records.items())
        padding = np.full(record_size, np.nan).tobytes()
        flat = np.frombuffer(b"".join(stored + padding[len(stored) :] for _, stored in entries))
        records: Matrix = flat.reshape(-1, record_size)
        return {
            "served_keys": np.array([key for key, _ in entries], dtype=np.int64),
            "served": records if old_codes is None else self.renumber_classes(records, old_codes),
        }

    @classmethod
    def from_state(
        cls,
        state: Mapping[str, Any],
        names: ColumnNames,
        transaction: Transaction,
        n_members: int,
        record_size: int,
    ) -> PendingPredictionCache:
        """Build the cache from the result of `to_state`, whose records must have length `record_size`."""
        keys, records = state["served_keys"], state["served"]
        if len(keys) and records.shape != (len(keys), record_size):
            raise ValueError(
                "the stored predictions do not fit the stored classes: "
                f"'served' has shape {records.shape}, expected {(len(keys), record_size)}"
            )
        cache = cls(names, transaction, n_members)
        for key, record in zip(keys.tolist(), records, strict=True):
            cache.store_record(key, record)
        return cache

    def renumber_classes(self, records: Matrix, old_codes: Ints) -> Matrix:
        """Return `records` for only the classes `old_codes`, renumbered from 0.

        A member's prediction of any other class becomes -1, which means no prediction.
        """
        predictions = records[:, : self._n_members]
        renumbered = np.where(np.isnan(predictions), np.nan, -1.0)
        for code, old_code in enumerate(old_codes.tolist()):
            renumbered[predictions == old_code] = code
        problems, signs = renumber_problems(old_codes, ONE_VS_ONE)
        columns = self._n_members + (2 * problems[:, None] + (0, 1)).ravel()
        return np.hstack((renumbered, records[:, columns] * signs.repeat(2) + 0.0))
