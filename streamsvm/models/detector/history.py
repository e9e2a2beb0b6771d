"""The recent values of a series' numeric features, as a dense matrix."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from streamsvm.core import ColumnNames, Engine, Floats, Ints, Matrix, SparseRows
from streamsvm.models.detector.config import SeriesConfig
from streamsvm.preprocessing.columns import CYCLE, ColumnTable
from streamsvm.preprocessing.transforms import compute_quantiles


class History(NamedTuple):
    """The numeric values of consecutive samples. NaN marks a missing value."""

    columns: Ints  # In increasing order.
    values: Matrix  # Of shape (n_samples, n_columns), oldest first.

    @classmethod
    def read_samples(
        cls,
        engine: Engine,
        names: ColumnNames,
        arrivals: Sequence[int],
        config: SeriesConfig,
        row: SparseRows | None = None,
    ) -> History:
        """Read the held samples among `arrivals`. The numeric columns of a single `row` are included."""
        rows = engine.solution.get_held_rows(arrivals)
        counts = np.bincount(rows.indices, minlength=len(names.parent_column))
        counts[names.parent_column >= 0] = 0
        if np.count_nonzero(counts) > config.max_columns:  # Sparse features, such as word counts.
            counts[counts < config.min_column_frequency * rows.n_rows] = 0
        row_columns = rows.indices[:0] if row is None else get_row_entries(row)[0]
        counts[row_columns[names.parent_column[row_columns] < 0]] += 1
        counts[_find_date_columns(cast(ColumnTable, names), np.concatenate((rows.indices, row_columns)))] = 0
        columns = np.flatnonzero(counts)
        # All other entries are written to an extra last column.
        positions = np.full(len(counts), len(columns))
        positions[columns] = np.arange(len(columns))
        values = np.zeros((rows.n_rows, len(columns) + 1))
        values[np.repeat(np.arange(rows.n_rows), np.diff(rows.indptr)), positions[rows.indices]] = rows.data
        return cls(columns, values[:, :-1])

    def get_row_values(self, row: SparseRows) -> Floats:
        """Return the values of the single `row` in `columns`."""
        row_columns, row_values = get_row_entries(row)
        values = np.zeros(1 + max(self.columns.max(initial=0), row_columns.max(initial=0)))
        values[row_columns] = row_values
        return values[self.columns]


def get_row_entries(row: SparseRows) -> tuple[Ints, Floats]:
    """Return the columns and the values of the first row of `row`."""
    start, stop = row.indptr[:2].tolist()
    columns = row.indices[: stop - start] if row.is_uniform else row.indices[start:stop]
    return columns.astype(np.int64), row.data[start:stop]


def compute_column_quantile(values: Matrix, level: float) -> Floats:
    """Return a nearest-rank quantile of each column. It is NaN for a column without a value."""
    if not len(values):
        return np.full(values.shape[1], np.nan)
    return compute_quantiles(np.sort(values, axis=0), (level,))[:, 0]


def _find_date_columns(table: ColumnTable, entry_columns: Ints) -> list[int]:
    """Return the column of each date feature that has a calendar term among `entry_columns`."""
    columns = np.flatnonzero(np.bincount(entry_columns))
    components = columns[table.parent_column[columns] == columns].tolist()
    return [
        table.feature_column.item(column) for column in components if table.column_keys[column][0] == CYCLE
    ]
