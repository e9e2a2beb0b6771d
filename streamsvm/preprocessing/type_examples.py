"""Select a few encoded rows that show the value types of all rows, without decoding any."""

import numpy as np
import scipy

from streamsvm.core import Ints, SparseRows
from streamsvm.preprocessing.columns import MISSING_KEY, ColumnTable

_N_VALUE_PATTERNS = 4  # Whether a feature's own column is set, and whether any of its other columns is.


def select_type_examples(table: ColumnTable, rows: SparseRows) -> Ints:
    """Return the sorted indices of a few of `rows` for each feature.

    If `decode_rows` gives a feature a number in any row, it does so in one of these, and likewise for a value
    that is neither a number nor missing. A value is a number if it sets only the feature's own column.
    """
    n_columns = len(table.feature_column)
    columns = np.arange(n_columns)
    is_own_column = table.feature_column < 0
    is_indicator = np.isin(
        columns, [column for column, key in table.column_keys.items() if key == MISSING_KEY]
    )
    column_codes = scipy.sparse.csr_array(
        (
            np.where(is_own_column, 1, 2 * ~is_indicator),
            (columns, np.where(is_own_column, columns, table.feature_column)),
        ),
        (n_columns, n_columns),
    )
    is_set = rows.to_csr(n_columns)
    is_set.data = ~(np.isnan(is_set.data) & is_own_column[is_set.indices])
    # By row and feature: 1 for the feature's own column, plus 2 for each of its other columns.
    codes = (is_set @ column_codes).tocoo()
    example_rows = np.full((n_columns, _N_VALUE_PATTERNS), -1)
    example_rows[codes.col, codes.data % 2 + 2 * (codes.data > 1)] = codes.row
    return np.unique(example_rows[example_rows >= 0])
