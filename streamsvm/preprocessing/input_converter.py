"""The interface of the conversion that a model applies to raw rows, if a command trained it on a source."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol, Self

from streamsvm.preprocessing.feature_types import DeclaredType


class InputConverter(Protocol):
    """An immutable, picklable conversion of raw rows to the values that a source's reader gave the model.

    Attributes
    ----------
    feature_names
        The source's feature columns.
    excluded_names
        The source's other columns, such as the target.
    """

    feature_names: frozenset[str]
    excluded_names: frozenset[str]

    def convert_row(self, x: dict[Any, Any]) -> dict[Any, Any]:
        """Return the features of the raw row `x`. Converting the result again does not change it."""

    def match_names(self, names: Sequence[Any]) -> list[Any]:
        """Return the source's spelling of each of a table's column `names`."""

    def converts_numbers(self, name: Any) -> bool:
        """Return whether `convert_row` can change a number in the column `name`."""

    def is_nested(self, name: Any) -> bool:
        """Return whether `convert_row` splits an object or a list in the column `name` into features."""

    def redeclare_features(self, declared_types: Mapping[Any, DeclaredType | None]) -> Self:
        """Return a converter that reads these columns as features of these types. None declares no type."""

    def drop_unused_fields(self, used_names: Collection[Any]) -> Self:
        """Return a converter without the features outside `used_names` that only some rows have."""
