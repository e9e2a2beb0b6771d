"""The schema of a source, built from the options, the first rows and a model's stored schema."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self, get_args

from streamsvm.errors import InvalidFieldError
from streamsvm.io.options import ReadOptions
from streamsvm.io.read.cells import CellParser, normalize_cell
from streamsvm.io.read.diagnostics import ReadDiagnostics, format_names, quote_value
from streamsvm.io.read.type_inference import (
    CellCounts,
    ColumnType,
    check_text_column,
    detect_date_order,
    has_date_name,
    has_numeric_categories,
    infer_non_numeric_type,
    infer_type_from_cells,
    is_row_id_column,
    is_serial_date_column,
)
from streamsvm.migrations.schema import migrate_schema_state
from streamsvm.preprocessing.dates import DateOrder, list_date_orders
from streamsvm.preprocessing.feature_types import DeclaredType

COLUMN_ROLES = ("target", "id", "owner", "time", "weight")

Record = dict[str, Any]


@dataclass
class Schema:
    """The role and type of each column of a source.

    Attributes
    ----------
    target, id, time, weight, owner
        The column that has each role, or None.
    ignored_columns
        The columns that are excluded.
    column_types
        How the cells of each other column are parsed.
    declared_types
        The columns that are declared as categories or free text. A model receives them as `kinds`.
    date_order
        The order of day and month in dates such as 01/12/2017, if it is known.
    decimal_separator
        "." or ",", for the strings that a loaded model receives in Python. Each file has its own.
    has_fixed_columns
        Whether the source is a table, whose columns do not depend on any one row.
    missing_markers
        Additional markers for missing values.
    ignore_reasons
        The reason for each column that was excluded automatically.
    classes
        The first spelling of each label.
    is_regression
        Whether the model is known to need numeric targets.
    is_flat
        Whether the model predates date and vector features, so that each list entry is a separate feature and
        dates are numbers.
    normalizes_codes
        Whether 10115.0 is read as 10115 in a category or an owner. It is false for a model of release 0.2.0
        or earlier, which may have learned the spelling 10115.0.
    model_features
        For a model that `streamsvm.save` wrote: whether a table must have each feature that the model reads.
    key_columns
        The columns that `ReadOptions.by` identifies. They are not stored, because the model has them as `by`.
    """

    target: str | None = None
    id: str | None = None
    time: str | None = None
    weight: str | None = None
    ignored_columns: list[str] = field(default_factory=list)
    column_types: dict[str, ColumnType] = field(default_factory=dict)
    owner: str | None = None
    declared_types: dict[str, DeclaredType] = field(default_factory=dict)
    date_order: DateOrder | None = None
    missing_markers: list[str] = field(default_factory=list)
    ignore_reasons: dict[str, str] = field(default_factory=dict)
    classes: list[Any] = field(default_factory=list)
    is_regression: bool = False
    is_flat: bool = False
    normalizes_codes: bool = True
    model_features: dict[str, bool] = field(default_factory=dict)
    decimal_separator: str = "."
    has_fixed_columns: bool = False
    key_columns: list[str] = field(default_factory=list)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build a schema from its stored state.

        Parameters
        ----------
        state
            The "layout" entry of a checkpoint of any format.

        Returns
        -------
        Schema
            A schema that shares no mutable value with `state`.
        """
        state = copy.deepcopy(migrate_schema_state(state))
        return cls(
            target=state["target"],
            id=state["id"],
            time=state["time"],
            weight=state["weight"],
            ignored_columns=state["ignored"],
            column_types=state["kinds"],
            owner=state["owner"],
            declared_types=state["declared"],
            date_order=state["date_order"],
            missing_markers=state["missing"],
            ignore_reasons=state["reasons"],
            classes=state["classes"],
            is_regression=state["is_regression"],
            is_flat=state["is_flat"],
            normalizes_codes=state["normalizes_codes"],
            model_features=state["model_features"],
            decimal_separator=state["decimal"],
            has_fixed_columns=state["has_fixed_columns"],
        )

    @property
    def roles_by_column(self) -> dict[str, str]:
        """The role of each column that has one."""
        return {name: role for role in COLUMN_ROLES if (name := getattr(self, role)) is not None}

    @property
    def feature_names(self) -> list[str]:
        """The columns that have a type and no role."""
        roles = self.roles_by_column
        return [name for name in self.column_types if name not in roles]

    @property
    def learned_features(self) -> dict[str, bool]:
        """For a learned schema: each feature that the model reads, and whether a table must have it."""
        return self.model_features or dict.fromkeys(self.feature_names, True)

    @property
    def feature_types(self) -> dict[str, DeclaredType]:
        """The declared types of the columns without a role: the value for a model's `kinds`."""
        roles = self.roles_by_column
        return {
            name: declared_type for name, declared_type in self.declared_types.items() if name not in roles
        }

    def is_code_column(self, name: str | None) -> bool:
        """Return whether `normalize_code` applies to the column `name`, which must be a category feature."""
        if name is None or not self.normalizes_codes:
            return False
        return self.declared_types.get(name) == "category" and name not in self.roles_by_column

    def build_converters(self, cell_parser: CellParser) -> dict[str, Callable[[str], Any]]:
        """Return the result of `build_converter` for each column in `column_types`, by name."""
        return {name: self.build_converter(name, cell_parser) for name in self.column_types}

    def build_converter(self, name: str | None, cell_parser: CellParser) -> Callable[[str], Any]:
        """Return the function that parses the cells of one column.

        Parameters
        ----------
        name
            The column, or None for any field that the first rows lacked.
        cell_parser
            The source's cell parser.

        Returns
        -------
        callable
            Converts the text of a cell to its value, and raises ValueError if it is invalid.
        """
        column_type = "text" if name is None else self.column_types.get(name, "text")
        if self.is_regression and column_type == "text" and name == self.target:
            column_type = "either"
        if column_type == "text" and self.is_code_column(name):
            return cell_parser.parse_code
        order = self.date_order
        if column_type == "date":
            return partial(cell_parser.parse_date, order=order, accepts_serial=has_date_name(name or ""))
        converters: dict[ColumnType, Callable[[str], Any]] = {
            "number": cell_parser.parse_number,
            "boolean": cell_parser.parse_boolean,
            "text": cell_parser.parse_text,
            "either": cell_parser.parse_number_or_text,
        }
        convert = converters[column_type]
        if (
            order is None
            or column_type not in ("text", "either")
            or name in self.declared_types
            or name in self.roles_by_column
        ):
            return convert
        # Parse dates such as 01/12/2017 here, because the model does not know the date order.
        return lambda cell: cell_parser.parse_date(cell, order) if list_date_orders(cell) else convert(cell)

    def ignore_column(self, name: str, reason: str) -> None:
        """Exclude a column automatically.

        Parameters
        ----------
        name
            The column.
        reason
            The explanation that the commands show for it.
        """
        self.ignored_columns.append(name)
        self.ignore_reasons[name] = reason
        self.column_types.pop(name, None)
        self.declared_types.pop(name, None)

    def redeclare_feature(self, name: str, declared_type: DeclaredType | None) -> None:
        """Make the column `name` a feature whose strings the model interprets, as `declared_type` if any."""
        if role := self.roles_by_column.get(name):
            setattr(self, role, None)
        self.ignored_columns = [ignored_name for ignored_name in self.ignored_columns if ignored_name != name]
        self.column_types[name] = "text"
        if declared_type is None:
            self.declared_types.pop(name, None)
        else:
            self.declared_types[name] = declared_type

    def drop_unused_fields(self, used_names: Collection[Any]) -> None:
        """Remove the features outside `used_names`, if only an erased sample may have had them."""
        if not self.has_fixed_columns:
            for name in set(self.feature_names).difference(used_names):
                del self.column_types[name]

    def to_state(self) -> dict[str, Any]:
        """Return a copy of the schema as plain data, under the keys that checkpoints store."""
        return {
            "target": self.target,
            "id": self.id,
            "time": self.time,
            "weight": self.weight,
            "ignored": list(self.ignored_columns),
            "kinds": dict(self.column_types),
            "owner": self.owner,
            "declared": dict(self.declared_types),
            "date_order": self.date_order,
            "missing": list(self.missing_markers),
            "reasons": dict(self.ignore_reasons),
            "classes": list(self.classes),
            "is_regression": self.is_regression,
            "is_flat": self.is_flat,
            **({"normalizes_codes": True} if self.normalizes_codes else {}),
            **({"model_features": dict(self.model_features)} if self.model_features else {}),
            **({"decimal": self.decimal_separator} if self.decimal_separator != "." else {}),
            **({"has_fixed_columns": True} if self.has_fixed_columns else {}),
        }


class RecordStream(NamedTuple):
    """The result of a reader: the schema, and each record with its line number."""

    schema: Schema
    records: Iterator[tuple[Record, int]]
    row_count: int | None = None  # The total number of rows, if the source declares it.


def load_learned_schema(options: ReadOptions) -> Schema:
    """Return the schema that the model learned with, or an empty one if `options` has none."""
    return Schema.from_state(options.learned) if options.learned else Schema()


def build_initial_schema(options: ReadOptions) -> Schema:
    """Return the column-independent part of a schema. `options` override the learned schema."""
    if options.date_order not in (None, *get_args(DateOrder)):
        raise ValueError(
            f"date_order must be one of {format_names(get_args(DateOrder))}, "
            f"not {quote_value(options.date_order)}"
        )
    learned_schema = load_learned_schema(options)
    return Schema(
        declared_types=learned_schema.declared_types,
        date_order=options.date_order or learned_schema.date_order,
        decimal_separator=learned_schema.decimal_separator,
        missing_markers=list(dict.fromkeys([*learned_schema.missing_markers, *options.missing])),
        ignore_reasons=learned_schema.ignore_reasons,
        classes=learned_schema.classes,
        is_regression=learned_schema.is_regression,
        is_flat=learned_schema.is_flat,
        normalizes_codes=learned_schema.normalizes_codes,
    )


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded and without whitespace, underscores and hyphens, for matching."""
    return re.sub(r"[\s_-]+", "", normalize_cell(name).casefold())


def collect_expected_names(options: ReadOptions) -> set[str]:
    """Return the normalized names of the columns that `options` gives a role, or that the model learned."""
    names = [*(getattr(options, role) for role in COLUMN_ROLES), *load_learned_schema(options).column_types]
    return {normalize_column_name(name) for name in names if name and not name.removeprefix("-").isdigit()}


def count_expected_names(names: Iterable[Any], expected_names: set[str]) -> int:
    """Count the `expected_names`, from `collect_expected_names`, that occur among `names`."""
    return len(expected_names & {normalize_column_name(name) for name in names if isinstance(name, str)})


def resolve_column_name(requested_name: str, names: Sequence[str], option: str) -> str:
    """Return the one of `names` that `requested_name` identifies: exactly, by position, or when normalized.

    Otherwise raise a ValueError that names the command-line `option`.
    """
    if requested_name in names:
        return requested_name
    if re.fullmatch(r"-?[1-9]\d{0,8}", requested_name) and abs(position := int(requested_name)) <= len(names):
        return names[position - 1 if position > 0 else position]
    matches = [name for name in names if normalize_column_name(name) == normalize_column_name(requested_name)]
    if len(matches) != 1:
        hint = "; if the first row has the column names, pass --header" if names and names[0] == "1" else ""
        raise ValueError(
            f"--{option}: there is no column {quote_value(requested_name)}; "
            f"the columns are {format_names(names)}{hint}"
        )
    return matches[0]


def assign_roles(names: Sequence[str], options: ReadOptions, default_target: str | None = None) -> Schema:
    """Return a schema with the roles and ignored columns, but no column types yet.

    Parameters
    ----------
    names
        The source's columns.
    options
        The columns that it names take priority over those of its learned schema.
    default_target
        The target column, if neither names one.
    """
    learned_schema = load_learned_schema(options)
    schema = build_initial_schema(options)
    schema.ignored_columns = [resolve_column_name(name, names, "ignore") for name in options.ignore]
    roles = dict.fromkeys(schema.ignored_columns, "ignore")
    for role in COLUMN_ROLES:
        if (requested_name := getattr(options, role)) is not None:
            name = resolve_column_name(requested_name, names, role)
            if roles.setdefault(name, role) != role:
                raise ValueError(f"column {quote_value(name)} is given to both --{roles[name]} and --{role}")
            setattr(schema, role, name)
    schema.key_columns = list(dict.fromkeys(resolve_column_name(name, names, "by") for name in options.by))
    for name in schema.key_columns:
        if roles.setdefault(name, "by") != "by":
            raise ValueError(f"column {quote_value(name)} is given to both --{roles[name]} and --by")
    fallbacks = [(role, getattr(learned_schema, role)) for role in COLUMN_ROLES] + [
        ("target", default_target)
    ]
    for role, name in fallbacks:
        if getattr(schema, role) is None and name in names and name not in roles:
            setattr(schema, role, name)
            roles[name] = role
    schema.ignored_columns += [name for name in learned_schema.ignored_columns if name not in roles]
    return schema


def collect_declared_types(
    options: ReadOptions, resolve_name: Callable[[str, str], str]
) -> dict[str, DeclaredType]:
    """Return the declared type of each column in `options.categorical` and `options.text`.

    `resolve_name` takes an option's value and the option's name, and returns the column name.
    """
    categories = [resolve_name(name, "categorical") for name in options.categorical]
    texts = [resolve_name(name, "text") for name in options.text]
    for name in set(categories) & set(texts):
        raise ValueError(f"column {quote_value(name)} is given to both --categorical and --text")
    declared_types: dict[str, DeclaredType] = dict.fromkeys(categories, "category")
    return declared_types | dict.fromkeys(texts, "text")


def assign_column_types(
    schema: Schema,
    cell_counts: Mapping[str, CellCounts],
    cell_parser: CellParser,
    options: ReadOptions,
    diagnostics: ReadDiagnostics,
    file_types: Mapping[str, ColumnType] | None = None,
) -> None:
    """Set the column types and the date order of `schema`, and exclude columns that look like row ids.

    Parameters
    ----------
    schema
        The result of `assign_roles`. It is modified in place.
    cell_counts
        For each column, the count of each distinct cell in the first rows.
    cell_parser
        The source's cell parser.
    options
        The options for reading the source.
    diagnostics
        Receives the warnings.
    file_types
        The column types that the file declares, as ARFF does. They take priority over inference, but not over
        the learned schema, the declared types or the roles.
    """
    learned_schema = load_learned_schema(options)
    if cell_parser.is_decimal_separator_known:
        schema.decimal_separator = cell_parser.decimal_separator
    schema.declared_types |= collect_declared_types(
        options, lambda name, option: resolve_column_name(name, list(cell_counts), option)
    )
    schema.declared_types |= dict.fromkeys(schema.key_columns, "category")
    fixed_types: dict[str | None, ColumnType] = {**(file_types or {}), **learned_schema.column_types}  # type: ignore[dict-item]
    fixed_types |= dict.fromkeys(schema.declared_types, "text")
    fixed_types |= {schema.id: "text", schema.owner: "text", schema.time: "either", schema.weight: "number"}
    roles = schema.roles_by_column
    ignored = set(schema.ignored_columns)
    for name, counts in cell_counts.items():
        if name in ignored:
            continue
        column_type = fixed_types.get(name) or infer_type_from_cells(counts, cell_parser)
        if column_type == "text" and name not in fixed_types:
            column_type = infer_non_numeric_type(counts, cell_parser)
        is_inferred_feature = name not in fixed_types and name not in roles
        if (
            column_type == "number"
            and is_inferred_feature
            and is_serial_date_column(name, counts, cell_parser)
        ):
            column_type = "date"
            diagnostics.warnings.append(f"column {quote_value(name)} is read as spreadsheet serial dates")
        if column_type == "date" and name in roles:
            column_type = "text"
        schema.column_types[name] = column_type
        if (
            column_type == "number"
            and not learned_schema.column_types
            and name not in learned_schema.model_features
            and name not in roles
            and is_row_id_column(name, counts)
        ):
            schema.ignore_column(name, "it looks like a row id")
            diagnostics.warnings.append(f"column {quote_value(name)} looks like a row id, and is left out")
        is_learned_feature = name in learned_schema.column_types and name not in roles
        if column_type == "text" and (
            name not in fixed_types or (is_learned_feature and name not in schema.declared_types)
        ):
            diagnostics.warnings.extend(check_text_column(name, counts, is_target=name in roles))
        if (
            column_type == "text"
            and name not in roles
            and name not in learned_schema.column_types
            and has_numeric_categories(counts, cell_parser)
        ):
            schema.declared_types.setdefault(name, "category")
    date_columns = [
        name
        for name, column_type in schema.column_types.items()
        if column_type == "date" or name == schema.time
    ]
    inferred_date_counts = {
        name: cell_counts[name] for name in date_columns if (file_types or {}).get(name) != "date"
    }
    schema.date_order = schema.date_order or detect_date_order(inferred_date_counts)


def match_learned_names(names: Sequence[str], options: ReadOptions) -> list[str]:
    """Replace each of `names` by the learned schema's spelling, if the two are equal when normalized."""
    learned_schema = load_learned_schema(options)
    present_names = set(names)
    absent_names = {
        normalize_column_name(name): name
        for name in [
            *learned_schema.column_types,
            *learned_schema.model_features,
            *learned_schema.ignored_columns,
        ]
        if name not in present_names
    }
    return [
        name
        if name in learned_schema.column_types or name in learned_schema.model_features
        else absent_names.pop(normalize_column_name(name), name)
        for name in names
    ]


def restrict_to_learned_features(schema: Schema, options: ReadOptions, diagnostics: ReadDiagnostics) -> None:
    """Require every learned feature in a table's `schema`, and exclude any others with a warning.

    An absent feature would be read as 0, and a new one would add to every kernel distance. This also sets
    `schema.has_fixed_columns`.
    """
    schema.has_fixed_columns = True
    learned_features = load_learned_schema(options).learned_features
    if not learned_features:
        return
    if absent_names := [
        name
        for name, is_required in learned_features.items()
        if is_required and name not in schema.column_types and name not in schema.ignored_columns
    ]:
        raise ValueError(
            f"the model learned from columns that this source lacks: {format_names(absent_names)}"
        )
    ignore_unknown_features(schema, learned_features, diagnostics)


def ignore_unknown_features(
    schema: Schema, learned_names: Iterable[str], diagnostics: ReadDiagnostics
) -> None:
    """Exclude the features of `schema` that are not among `learned_names`, with a warning."""
    if unknown_names := sorted(set(schema.feature_names).difference(learned_names)):
        diagnostics.warnings.append(
            f"columns that the model did not learn from are left out: {format_names(unknown_names)}"
        )
        for name in unknown_names:
            schema.ignore_column(name, "the model did not learn from it")


def convert_cell(name: str, convert: Callable[[str], Any], cell: str) -> Any:
    """Return `convert(cell)`, and add the column `name` to the message of any ValueError."""
    try:
        return convert(cell)
    except ValueError as error:
        raise InvalidFieldError(f"column {quote_value(name)}: {error}", name) from None
