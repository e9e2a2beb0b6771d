"""Conversion of rows from Python under a stored schema, as the readers convert the rows of a source."""

import datetime
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from streamsvm.errors import InvalidSampleError
from streamsvm.io.read.adapters import select_record_adapter
from streamsvm.io.read.cells import CellParser
from streamsvm.io.read.records import build_record_converter
from streamsvm.io.read.schema import Schema, normalize_column_name
from streamsvm.preprocessing.feature_types import DeclaredType
from streamsvm.preprocessing.frames import unwrap_scalar
from streamsvm.preprocessing.numbers import is_missing
from streamsvm.preprocessing.scalars import to_builtin

_CELL_TYPES = (str, int, float, datetime.date, datetime.time, datetime.timedelta)
_PLAIN_CELL_TYPES = frozenset({str, int, float, bool})
_PANDAS_UNNAMED_PREFIX = "Unnamed: "


class SchemaConverter:
    """The `InputConverter` of a model that `streamsvm.load` has read from a command's checkpoint.

    Parameters
    ----------
    schema_state
        The result of `Schema.to_state` for the source that the model learned.
    """

    def __init__(self, schema_state: Mapping[str, Any]) -> None:
        self._schema = schema = Schema.from_state(schema_state)
        self.feature_names = frozenset(schema.feature_names)
        self.excluded_names = frozenset([*schema.roles_by_column, *schema.ignored_columns])
        self._column_names = self.feature_names | self.excluded_names
        self._names_by_key = {normalize_column_name(name): name for name in sorted(self._column_names)}
        self._nested_names = {
            name[:index] for name in self._column_names for index, char in enumerate(name) if char == "."
        }
        cell_parser = CellParser(schema.decimal_separator, schema.missing_markers)
        self._has_missing_numbers = bool(cell_parser.missing_numbers)
        self._flatten_record = select_record_adapter(schema).flatten
        self._convert_record = build_record_converter(schema, cell_parser)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._schema.to_state(),)

    def convert_row(self, x: dict[Any, Any]) -> dict[Any, Any]:
        """Return the features of the raw row `x`, or raise InvalidSampleError if a cell is invalid."""
        cells = {}
        containers = {}
        other_values = {}  # No reader converts these, so the encoder interprets them.
        for name, value in zip(self._match_spellings(list(x)), x.values(), strict=True):
            if name in self.excluded_names:
                continue
            if type(value) not in _PLAIN_CELL_TYPES:
                value = _to_python_value(value)
            if isinstance(name, str) and isinstance(value, _CELL_TYPES):
                cells[name] = value
            elif self.is_nested(name) and isinstance(value, dict | list | np.ndarray):
                containers[name] = value.tolist() if isinstance(value, np.ndarray) else value
            else:
                other_values[name] = value
        try:
            if containers:
                fields = self._flatten_record(containers)
                cells |= {name: fields[name] for name in fields.keys() - self.excluded_names}
            return self._convert_record(cells) | other_values
        except (TypeError, ValueError) as error:
            raise InvalidSampleError(str(error)) from None

    def match_names(self, names: Sequence[Any]) -> list[Any]:
        """Return the source's spelling of each of a table's column `names`."""
        # Without a header, pandas numbers the columns from 0, and the readers from 1.
        positions = [str(index + 1) for index in range(len(names))]
        if list(names) == list(range(len(names))) and self._column_names == set(positions):
            return positions
        return self._match_spellings(names)

    def _match_spellings(self, names: Sequence[Any]) -> list[Any]:
        """Replace each unknown one of `names` by the absent column that it spells differently, if any."""
        matched_names = list(names)
        if self._column_names.issuperset(names):
            return matched_names
        used_names = set(names)
        for index, name in enumerate(names):
            if isinstance(name, str) and name not in self._column_names:
                if name == f"{_PANDAS_UNNAMED_PREFIX}{index}":
                    name = str(index + 1) if index else ""
                column_name = self._names_by_key.get(normalize_column_name(name))
                if column_name is not None and column_name not in used_names:
                    matched_names[index] = column_name
                    used_names.add(column_name)
        return matched_names

    def converts_numbers(self, name: Any) -> bool:
        """Return whether a number in the column `name` can be a missing marker or a serial date."""
        return self._has_missing_numbers or self._schema.column_types.get(name) == "date"

    def is_nested(self, name: Any) -> bool:
        """Return whether the source has columns that are fields of `name`."""
        return name in self._nested_names

    def redeclare_features(self, declared_types: Mapping[Any, DeclaredType | None]) -> Self:
        """Return a converter that reads these columns as features of these types. None declares no type."""
        schema = Schema.from_state(self._schema.to_state())
        for name, declared_type in declared_types.items():
            if isinstance(name, str):
                schema.redeclare_feature(name, declared_type)
        return type(self)(schema.to_state())

    def drop_unused_fields(self, used_names: Collection[Any]) -> Self:
        """Return a converter whose schema is the result of `Schema.drop_unused_fields`."""
        schema = Schema.from_state(self._schema.to_state())
        schema.drop_unused_fields(used_names)
        return type(self)(schema.to_state())


def _to_python_value(value: Any) -> Any:
    """Convert a library's scalar to a built-in one, or to None if it is missing."""
    value = unwrap_scalar(value)
    if isinstance(value, np.integer | np.floating | np.bool_) and not isinstance(value, np.timedelta64):
        return value.item()
    return None if is_missing(value) else to_builtin(value)
