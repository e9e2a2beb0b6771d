"""The options that control how a source is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamsvm.preprocessing.dates import DateOrder

FORMATS = ("csv", "jsonl", "json", "parquet", "xlsx", "libsvm", "arff")


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading a source. They correspond to the command-line options in docs/input-files.md.

    A column is identified by its name, or by its position as a string, from "1" ("-1" is the last). `format`,
    `header`, `delimiter`, `decimal` and `date_order` are inferred from the first rows if they are None.

    Parameters
    ----------
    target
        The column to predict.
    id
        The column of sample ids.
    time
        The column of sample times, for `max_age`.
    weight
        The column of sample weights.
    ignore
        The columns to exclude.
    categorical
        The columns in which every value is a category.
    missing
        Additional markers for missing values.
    format
        One of `FORMATS`.
    header
        Whether the first row of a table contains the column names.
    delimiter
        The character that separates the cells of delimited text.
    decimal
        The decimal separator: "." or ",".
    encoding
        The text encoding.
    skip_bad_rows
        Whether to skip and count invalid rows, instead of raising ValueError.
    learned
        The stored schema (`Schema.to_state()`) of the source that a model learned from. Its column roles and
        types then apply to this source.
    owner
        The column of sample owners, for erasure.
    text
        The columns in which every value is free text.
    date_order
        "day-first" or "month-first", for dates such as 01/12/2017.
    sheet
        The name or position of a workbook's sheet. The default is the visible sheet that has the table.
    required_features
        The features whose absence the learned model reads as a missing value. A format that omits zeros
        restores them.
    by
        The columns that identify a series. They are read as categories.
    """

    target: str | None = None
    id: str | None = None
    time: str | None = None
    weight: str | None = None
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    format: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    skip_bad_rows: bool = False
    learned: Mapping[str, Any] | None = None
    owner: str | None = None  # Not next to `id`, because that would shift the positional arguments.
    text: tuple[str, ...] = ()
    date_order: DateOrder | None = None
    sheet: str | None = None
    required_features: frozenset[Any] = frozenset()
    by: tuple[str, ...] = ()
