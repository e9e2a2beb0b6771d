"""The snapshot of an estimator's learned state, used for pickles, checkpoints and rollbacks."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from streamsvm.core import N_METADATA_FIELDS, TARGET, Ints, LearnedMetric, Snapshot
from streamsvm.models.inputs.ids import IdRegistry
from streamsvm.models.inputs.labels import LabelEncoder
from streamsvm.models.state.backend import Backend
from streamsvm.models.state.encoding import InferredEncoding
from streamsvm.preprocessing.columns import ColumnTable
from streamsvm.preprocessing.frame_log import FrameRun, trim_frame_runs
from streamsvm.preprocessing.input_converter import InputConverter


class ModelSnapshot(NamedTuple):
    """An estimator's learned state as plain values.

    Columns and classes are numbered in sorted order, so that their order reveals nothing about the stream.

    Attributes
    ----------
    column_keys
        By column: a feature's name, a category's string, or the key of one part of a feature.
    feature_column : shape (n_columns,)
        For a category or a part, the column of its feature. Otherwise -1.
    labels
        The labels, by class code.
    ids, owners, series_keys
        The samples' ids, owners and series keys, by arrival number.
    numbers_are_ids
        Whether a plain number always means an id, and never an arrival number.
    window
        The current window size.
    frame_columns
        The column names of the last learned data frame.
    has_variable_columns
        Whether the last two learned data frames had different columns.
    frame_runs
        The columns of the data frames of the held samples. Release 0.2.0 stored none.
    engine_snapshots
        One snapshot for each engine. The first has every sample.
    tuning_state
        The additional state of a self-tuning model.
    vector_lengths : shape (n_vector_features, 2)
        The column and the length of each vector feature. Release 0.2.0 stored none.
    encoding
        The inferred encoding rules, and the sources of the samples. A model of release 0.2.0 has the
        policy of a plain model.
    input_converter
        The conversion of raw rows, if any. A checkpoint stores it as its source's schema.
    """

    column_keys: list[Any]
    feature_column: Ints
    labels: list[Any]
    ids: Mapping[int, Hashable]
    owners: Mapping[int, Hashable]
    series_keys: Mapping[int, Hashable]
    numbers_are_ids: bool
    window: int | None
    frame_columns: list[Any]
    has_variable_columns: bool
    frame_runs: list[FrameRun]
    engine_snapshots: list[Snapshot]
    tuning_state: dict[str, Any]
    vector_lengths: Ints
    encoding: InferredEncoding
    input_converter: InputConverter | None = None

    def to_state(self) -> dict[str, Any]:
        """Return the values under the stored keys. Only an `input_converter` has a streamsvm class."""
        return {
            "keys": self.column_keys,
            "field": self.feature_column,
            "labels": self.labels,
            "ids": dict(self.ids.items()),
            "owners": dict(self.owners.items()),
            **({"series_keys": dict(self.series_keys.items())} if self.series_keys else {}),
            "numbers_are_ids": self.numbers_are_ids,
            "window": self.window,
            "frame_columns": self.frame_columns,
            "has_variable_columns": self.has_variable_columns,
            **({"frame_runs": list(map(list, self.frame_runs))} if self.frame_runs else {}),
            "vector_lengths": self.vector_lengths.tolist(),
            "encoding": self.encoding.to_state(lambda name: name),
            "snapshots": [snapshot.to_state() for snapshot in self.engine_snapshots],
            "tuning": self.tuning_state,
            **({"input_converter": self.input_converter} if self.input_converter else {}),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Build the record from a result of `to_state`, in the current format."""
        return cls(
            column_keys=state["keys"],
            feature_column=state["field"],
            labels=state["labels"],
            ids=state["ids"],
            owners=state["owners"],
            series_keys=state.get("series_keys", {}),
            numbers_are_ids=state["numbers_are_ids"],
            window=state["window"],
            frame_columns=state["frame_columns"],
            has_variable_columns=state["has_variable_columns"],
            frame_runs=[
                FrameRun(int(start), int(stop), columns)
                for start, stop, columns in state.get("frame_runs", ())
            ],
            engine_snapshots=[Snapshot.from_state(snapshot) for snapshot in state["snapshots"]],
            tuning_state=state["tuning"],
            vector_lengths=np.asarray(state["vector_lengths"] or np.zeros((0, 2), dtype=np.int64)),
            encoding=InferredEncoding.from_state(state["encoding"]),
            input_converter=state.get("input_converter"),
        )

    def build_column_table(self) -> ColumnTable:
        """Create the table of the snapshot's columns."""
        return ColumnTable(self.column_keys, self.feature_column, dict(self.vector_lengths.tolist()))

    def validate(self) -> None:
        """Raise ValueError if an array has an invalid shape or index.

        Compiled code does not check bounds, so a snapshot from a file must pass this before it is loaded.
        The messages name the arrays by their stored keys.
        """
        n_columns = len(self.column_keys)
        if len(self.feature_column) != n_columns or not _are_in_range(self.feature_column, -1, n_columns):
            raise ValueError(f"the array 'field' is inconsistent with n_columns={n_columns}")
        if self.window is not None and not (type(self.window) is int and self.window > 0):
            raise ValueError(f"window must be a positive integer or None, not {self.window!r}")
        lengths = self.vector_lengths
        if (
            lengths.shape[1:] != (2,)
            or lengths.dtype.kind != "i"
            or not _are_in_range(lengths[:, 0], 0, n_columns)
        ):
            raise ValueError(f"the array 'vector_lengths' is inconsistent with n_columns={n_columns}")
        for snapshot in self.engine_snapshots:
            _validate_engine_snapshot(snapshot, n_columns, len(self.labels))


def _validate_engine_snapshot(snapshot: Snapshot, n_columns: int, n_classes: int) -> None:
    """Raise ValueError unless the arrays of `snapshot` are consistent with each other and the given sizes."""
    n_samples = len(snapshot.arrival)
    n_problems = len(snapshot.biases)
    for key, array, expected_shape in (  # NumPy would broadcast some arrays of the wrong shape.
        ("facts", snapshot.metadata, (n_samples, N_METADATA_FIELDS)),
        ("priority", snapshot.priority, (n_samples,)),
        ("scaling", snapshot.scaling, (4, n_columns)),
        ("biases", snapshot.biases, (n_problems, 4)),
        ("sigmoids", snapshot.sigmoids, (len(snapshot.sigmoids), 5)),
        ("power", snapshot.calibration_power, (2,)),
    ):
        if array.shape != expected_shape:
            raise ValueError(f"the array {key!r} must have the shape {expected_shape}, not {array.shape}")
    if snapshot.unsolved_changes is not None:
        raise ValueError("a stored snapshot must not have unsolved changes")
    n_values = len(snapshot.data)
    n_multipliers = len(snapshot.beta)
    is_valid_by_key = {
        "metric_*": _is_valid_metric(snapshot.metric, n_columns),
        "bounds": _is_valid_indptr(snapshot.indptr, n_samples, n_values),
        "columns": len(snapshot.indices) == n_values and _are_in_range(snapshot.indices, 0, n_columns),
        "support_bounds": _is_valid_indptr(snapshot.support_indptr, n_problems, n_multipliers),
        "support": len(snapshot.support_indices) == n_multipliers
        and _are_in_range(snapshot.support_indices, 0, n_samples),
        "facts": not n_classes or _are_in_range(snapshot.metadata[:, TARGET], 0, n_classes),
    }
    for key, is_valid in is_valid_by_key.items():
        if not is_valid:
            raise ValueError(
                f"the array {key!r} is inconsistent with n_samples={n_samples}, n_columns={n_columns}, "
                f"n_classes={n_classes}, n_values={n_values} and n_multipliers={n_multipliers}"
            )


def _are_in_range(indices: Any, start: int, stop: int) -> bool:
    return bool(len(indices) == 0 or start <= indices.min() <= indices.max() < stop)


def _is_valid_metric(metric: LearnedMetric, n_columns: int) -> bool:
    """Return whether the arrays of `metric` have consistent shapes and valid column indices."""
    n_warped = len(metric.warped_columns)
    has_valid_columns = (
        _are_in_range(metric.known_columns, 0, n_columns)
        and np.isin(metric.warped_columns, metric.known_columns).all()
    )
    has_valid_knots = (
        metric.knots.shape == metric.knot_values.shape == (n_warped, max(metric.knots.shape[1], 2))
    )
    has_valid_projection = (
        metric.projection.ndim == 2
        and len(metric.projection) == n_warped
        and (n_warped or not metric.projection.shape[1])
    )
    return bool(
        has_valid_columns
        and has_valid_knots
        and has_valid_projection
        and len(np.unique(metric.warped_columns)) == n_warped
    )


def _is_valid_indptr(indptr: Ints, n_rows: int, n_entries: int) -> bool:
    """Return whether `indptr` is a valid CSR index pointer for `n_rows` rows and `n_entries` entries."""
    return bool(
        len(indptr) == n_rows + 1
        and indptr[0] == 0
        and indptr[-1] == n_entries
        and (np.diff(indptr) >= 0).all()
    )


def _select_vector_lengths(table: ColumnTable, snapshot: Snapshot) -> dict[int, int]:
    """Return the entries of `table.vector_lengths` whose feature has a vector in a sample of `snapshot`."""
    if not table.vector_lengths:
        return {}
    held_columns = np.flatnonzero(np.bincount(snapshot.indices))
    return {
        feature: length
        for feature, length in table.vector_lengths.items()
        if table.compute_min_vector_length(feature, held_columns)
    }


def read_committed_snapshot(
    backend: Backend,
    table: ColumnTable,
    labels: LabelEncoder,
    ids: IdRegistry,
    window: int | None,
    frame_columns: list[Any],
    has_variable_columns: bool,
    frame_runs: list[FrameRun],
    encoding: InferredEncoding,
) -> ModelSnapshot:
    """Build a snapshot as of the last commit. This is safe at any point of an update.

    Parameters
    ----------
    backend, table, labels, ids
        The model's backend and mappings. Only the entries that the committed samples need are copied.
    window, frame_columns, has_variable_columns, frame_runs, encoding
        The committed values of these fields of the result.

    Returns
    -------
    ModelSnapshot
    """
    snapshots = backend.get_committed_snapshots()
    full_snapshot = snapshots[0]
    used_by_engine = [snapshot.get_used_columns() for snapshot in snapshots]
    columns = table.sort_columns_by_feature(table.union_with_feature_columns(used_by_engine))
    new_indices = np.full(len(table.parent_column) + 1, -1)  # The extra last entry maps -1 to -1.
    new_indices[columns] = np.arange(len(columns))
    vector_lengths = sorted(
        (new_indices[feature], length)
        for feature, length in _select_vector_lengths(table, full_snapshot).items()
    )
    snapshots = [
        snapshot.renumber_columns(columns, used_columns).sort_support_vectors()
        for snapshot, used_columns in zip(snapshots, used_by_engine, strict=True)
    ]
    codes = np.zeros(0, dtype=np.int64)
    if backend.settings.is_classifier:
        counts = np.bincount(
            full_snapshot.metadata[:, TARGET].astype(np.int64), minlength=len(full_snapshot.has_evicted)
        )
        codes = labels.sort_codes(np.flatnonzero(counts + full_snapshot.has_evicted))
        snapshots = [snapshot.renumber_classes(codes, backend.settings.multiclass) for snapshot in snapshots]
    arrivals = full_snapshot.arrival.astype(np.int64)
    return ModelSnapshot(
        column_keys=[table.column_keys[column] for column in columns.tolist()],
        feature_column=new_indices[table.feature_column[columns]],
        labels=[labels.labels_by_code[code] for code in codes.tolist()],
        ids=ids.ids.select_tags(arrivals),
        owners=ids.owners.select_tags(arrivals),
        series_keys=ids.keys.select_tags(arrivals),
        numbers_are_ids=ids.are_numbers_ids(full_snapshot.n_arrivals),
        window=window,
        frame_columns=frame_columns,
        has_variable_columns=has_variable_columns,
        frame_runs=trim_frame_runs(frame_runs, np.sort(arrivals)),
        engine_snapshots=snapshots,
        tuning_state=backend.get_committed_tuning_state(codes) | backend.get_committed_cache(new_indices),
        vector_lengths=np.array(vector_lengths, dtype=np.int64).reshape(-1, 2),
        encoding=encoding._replace(sources=encoding.sources.select_samples(arrivals)),
    )
