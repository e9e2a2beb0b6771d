"""The transaction that makes each change to a model atomic.

Nothing is undone in place. Until the commit, the last committed state stays readable: from the `SVMState`
itself during a single update, and otherwise from savepoints. After a failure, the model is rebuilt from that
state.
"""

from collections.abc import Callable
from typing import Any

from streamsvm.core.native.jit import compiled
from streamsvm.core.native.record import Record


class Transaction(Record):
    """The commit counter and the savepoints that all engines of one model share.

    Attributes
    ----------
    has_changes : bool
        Whether any state has changed since the last commit.
    is_compound : bool
        Whether the transaction spans several updates.
    savepoints : dict
        The saved state by key. Read it through `get_savepoint`, which ignores obsolete savepoints.
    """

    number: int  # Incrementing it commits: this single write makes every savepoint obsolete.
    has_changes: bool

    def __init__(self) -> None:
        super().__init__()
        self.is_compound = False
        self.savepoints: dict[object, Any] = {}
        self._savepoints_number = 0

    def make_compound(self) -> None:
        """Make the next updates commit together. Each engine then saves its full state before it changes."""
        self.create_savepoint(Transaction, lambda: None)
        self.is_compound = True

    def create_savepoint(self, key: object, save: Callable[[], object]) -> None:
        """Save state that is about to be overwritten, unless this transaction has already saved it.

        Parameters
        ----------
        key
            A hashable object that identifies the state.
        save
            Returns the value to save. It is called only if `key` has no savepoint.
        """
        self.has_changes = True
        if self._savepoints_number != self.number:
            self.savepoints = {}
            self._savepoints_number = self.number
        if key not in self.savepoints:
            self.savepoints[key] = save()

    def get_savepoint[Saved](self, key: object, default: Saved) -> Saved:
        """Return this transaction's savepoint for `key`, or `default` if it has none."""
        return self.savepoints.get(key, default) if self._savepoints_number == self.number else default

    def close(self) -> None:
        """Commit any remaining changes, and release the savepoints."""
        commit_transaction(self)
        self.is_compound = False
        self.savepoints = {}


@compiled
def commit_transaction(transaction: Transaction) -> None:
    """Commit `transaction`, which makes its savepoints obsolete."""
    transaction.number += 1
    transaction.has_changes = False
