"""An estimator's learned state: its backend, and the names of its features, labels and samples.

The methods of `ModelState` and `ClassifierState` implement the estimators' public methods.
"""

import itertools
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np

from streamsvm.core import (
    MAX_ABS_VALUE,
    N_METADATA_FIELDS,
    ONE_CLASS,
    TARGET,
    TIME,
    WEIGHT,
    Engine,
    EngineView,
    Floats,
    Ints,
    Matrix,
    Settings,
    SparseRows,
    Transaction,
)
from streamsvm.errors import InvalidSampleError
from streamsvm.models.inputs.ids import IdRegistry
from streamsvm.models.inputs.labels import LabelEncoder
from streamsvm.models.parameters import check_params, is_default_window, with_window_size
from streamsvm.models.state.backend import (
    TRANSIENT_PREFIX,
    BackendFactory,
    ClassifierBackend,
    SingleEngineBackend,
    SupervisedBackend,
)
from streamsvm.models.state.encoding import InferredEncoding
from streamsvm.models.state.period import Period
from streamsvm.models.state.progress import run_with_progress
from streamsvm.models.state.results import BinaryProblemRef
from streamsvm.models.state.snapshot import ModelSnapshot, read_committed_snapshot
from streamsvm.models.state.source_log import SourceLog
from streamsvm.preprocessing.batches import InputBatch, convert_row_values, find_input_features, to_row_list
from streamsvm.preprocessing.columns import ColumnTable, decode_rows
from streamsvm.preprocessing.encoder import FeatureDict, FeatureEncoder, to_feature_dict
from streamsvm.preprocessing.encoding_rules import (
    EMPTY_SOURCE,
    MAX_INFERENCE_SAMPLES,
    MAX_REFRESH_INTERVAL,
    SampleSource,
    describe_source,
)
from streamsvm.preprocessing.frame_log import FrameRun, trim_frame_runs
from streamsvm.preprocessing.frames import unwrap_scalar
from streamsvm.preprocessing.input_converter import InputConverter
from streamsvm.preprocessing.scalars import MIN_WEIGHT, to_seconds, validate_target, validate_weight
from streamsvm.preprocessing.series_keys import SeriesKey, get_key_features, read_key
from streamsvm.preprocessing.type_examples import select_type_examples
from streamsvm.preprocessing.usage import describe_features

MUTATING_OPERATIONS: set[Callable[..., Any]] = set()
REBUILD_EXEMPT_OPERATIONS: set[Callable[..., Any]] = set()
# A batch that is at least this fraction of a large model's samples costs about as much as a refit.
_MIN_REFIT_BATCH_FRACTION = 0.25
_pack_metadata = struct.Struct(f"{N_METADATA_FIELDS}d").pack_into


def mark_mutating[Operation: Callable[..., Any]](operation: Operation) -> Operation:
    """Register `operation` as one that modifies the model, so that a nested call to it is rejected."""
    MUTATING_OPERATIONS.add(operation)
    return operation


def mark_rebuild_exempt[Operation: Callable[..., Any]](operation: Operation) -> Operation:
    """Register `operation` as one that needs no rebuild, so that consecutive erasures can share one."""
    REBUILD_EXEMPT_OPERATIONS.add(operation)
    return operation


class ModelState:
    """The learned state of an estimator. Call its methods only through a `TransactionManager`.

    Parameters
    ----------
    params
        The estimator's parameters, which are validated here.
    make_backend
        Creates the empty backend.
    snapshot
        The state to load, or None for an untrained model.
    previous_settings
        The settings under which `snapshot` was taken, if they differ from those of `params`.

    Attributes
    ----------
    backend, transaction
        The SVMs, and the transaction that they share.
    encoder, labels, ids
        The mappings of features, labels and ids to columns, class codes and arrival numbers. They always have
        every entry that the committed samples need.
    window
        The current window size, which can exceed a default `params["window"]`.
    may_need_refresh
        Whether `refresh_encoding` must run before learning, predicting or saving.
    """

    min_keyed_window = 0  # With `by`, a default window has at least this size.

    def __init__(
        self,
        params: dict[str, Any],
        make_backend: BackendFactory,
        snapshot: ModelSnapshot | None = None,
        previous_settings: Settings | None = None,
    ) -> None:
        check_params(params)
        self.params = params
        window = params["window"] if snapshot is None else snapshot.window
        if window and is_default_window(params["window"]) and get_key_features(params.get("by")):
            window = max(window, self.min_keyed_window)
        self.window: int | None = window and int(window)
        self.transaction = Transaction()
        table = ColumnTable() if snapshot is None else snapshot.build_column_table()
        self.backend = make_backend(with_window_size(params, self.window), table, self.transaction)
        # For `OneClassSVM` every new date would be an anomaly, so it uses only the time of day.
        is_one_class_svm = (
            isinstance(self.backend, SingleEngineBackend) and self.backend.settings.svm_type == ONE_CLASS
        )
        self.encoder = FeatureEncoder(table, self.backend, params, uses_time_of_day_only=is_one_class_svm)
        # The cast is safe: `LabelEncoder` calls the backend only once a classifier has added labels.
        self.labels = LabelEncoder(cast(ClassifierBackend, self.backend), params.get("class_weight"))
        self._make_backend = make_backend
        self._metadata_buffer = self.encoder.row_buffer.metadata.data.cast("B")
        self._has_time = params["max_age"] is not None or params["time_feature"] is not None
        self._set_encoding(
            InferredEncoding.create_initial(self.backend.encoding_policy)
            if snapshot is None
            else snapshot.encoding._replace(sources=snapshot.encoding.sources.copy())
        )
        self.may_need_refresh = self._is_encoding_active
        if snapshot is None:
            self.ids = IdRegistry(self.backend, {}, {}, {}, numbers_are_ids=False)
            return
        self.encoder.frame_columns = snapshot.frame_columns
        self.encoder.has_variable_columns = snapshot.has_variable_columns
        self.encoder.frame_runs = snapshot.frame_runs
        self.encoder.input_converter = snapshot.input_converter
        self.ids = IdRegistry(
            self.backend, snapshot.ids, snapshot.owners, snapshot.series_keys, snapshot.numbers_are_ids
        )
        if self.backend.settings.is_classifier:
            self.labels.set_labels(list(snapshot.labels))
        self.backend.load_state(snapshot.engine_snapshots, snapshot.tuning_state, previous_settings)
        self.transaction.close()
        self.ids.check_new_ids()

    # Copying.

    def get_committed_snapshot(self) -> ModelSnapshot:
        """Return a snapshot as of the last commit. This is safe at any point of an update."""
        window = self.transaction.get_savepoint(ModelState, self.window)
        frame_state = self.transaction.get_savepoint(FeatureEncoder, self._get_frame_state())
        encoding = self.transaction.get_savepoint(InferredEncoding, self._encoding)
        return read_committed_snapshot(
            self.backend, self.encoder.column_table, self.labels, self.ids, window, *frame_state, encoding
        )._replace(input_converter=self.encoder.input_converter)

    def _get_frame_state(self) -> tuple[list[Any], bool, list[FrameRun]]:
        """Return the encoder's `frame_columns`, `has_variable_columns` and `frame_runs`."""
        return self.encoder.frame_columns, self.encoder.has_variable_columns, self.encoder.frame_runs

    def _set_frame_state(self, columns: list[Any], is_variable: bool, runs: list[FrameRun]) -> None:
        """Set the values that `_get_frame_state` returns, with a savepoint for the previous ones."""
        if (columns, is_variable, runs) != self._get_frame_state():
            self.transaction.create_savepoint(FeatureEncoder, self._get_frame_state)
            self.encoder.frame_columns = columns
            self.encoder.has_variable_columns = is_variable
            self.encoder.frame_runs = runs

    def copy(self) -> Self:
        """Return an independent copy of the state as of the last commit."""
        return type(self)(self.params, self._make_backend, self.get_committed_snapshot())

    def replace_state(self, new_state: Self) -> None:
        """Replace all attributes with those of `new_state`, in one atomic assignment."""
        self.__dict__ = vars(new_state)

    def prepare_checkpoint(self) -> tuple[dict[str, Any], ModelSnapshot]:
        """Return the parameters and a solved snapshot that does not depend on any erased sample."""
        self.backend.refresh_and_flush()
        snapshot = self.get_committed_snapshot()
        tuning_state = {
            key: value for key, value in snapshot.tuning_state.items() if not key.startswith(TRANSIENT_PREFIX)
        }
        if (converter := snapshot.input_converter) is not None:
            used_names = {*find_input_features(self.encoder), self.encoder.time_feature}
            converter = converter.drop_unused_fields(used_names)
        return self.params, snapshot._replace(tuning_state=tuning_state, input_converter=converter)

    def with_params(self, changes: Mapping[str, Any]) -> Self:
        """Return a new state with the parameter `changes`, solved from the current solution."""
        params = {**self.params, **changes}
        check_params(params)
        snapshot = self.get_committed_snapshot()
        if get_key_features(params.get("by")) != self.encoder.key_features:
            if self.count_samples():
                raise ValueError(f"by cannot change from {self.params['by']!r} while the model holds samples")
            return type(self)(params, self._make_backend)
        # A default window keeps the size that it has grown to. Otherwise the parameter sets the size.
        if not (is_default_window(params["window"]) and is_default_window(self.params["window"])):
            snapshot = snapshot._replace(window=params["window"])
        if (converter := snapshot.input_converter) is not None:
            # The new parameters take priority over the source's types and roles.
            kinds = dict(params["kinds"] or {})
            changed_names = set(dict(kinds.items() ^ self.encoder.feature_types.items()))
            changed_names |= converter.excluded_names & {params["time_feature"]}
            converter = converter.redeclare_features({name: kinds.get(name) for name in changed_names})
            snapshot = snapshot._replace(input_converter=converter)
        return type(self)(params, self._make_backend, snapshot, self.backend.settings)

    def rebuild(self) -> None:
        """Refit the backend from the held samples after an erasure.

        This works on a copy, whose columns and classes are sorted, so that even rounding errors do not depend
        on removed samples.
        """
        new_state = self.copy()
        new_codes = [new_state.labels.codes.get(label, -1) for label in self.labels.labels_by_code]
        new_state.backend.reuse_caches(self.backend, np.array(new_codes, dtype=np.int64))
        new_state.backend.rebuild_state()
        new_state.transaction.close()
        self.replace_state(new_state)

    def drop_unused_names(self) -> None:
        """Remove the ids and labels that no sample needs, after a commit or after rejected input."""
        self.ids.remove_unlearned_samples()
        self.labels.prune_labels()

    def commit(self) -> None:
        """Commit the transaction, and remove the ids and labels that are no longer needed."""
        self.transaction.close()
        self.drop_unused_names()

    # The inferred encoding.

    def _set_encoding(self, encoding: InferredEncoding) -> None:
        """Set the inferred encoding, and give its rules to the encoder."""
        self._encoding = encoding
        self._last_source = EMPTY_SOURCE
        self._is_encoding_active = encoding.is_active
        self.encoder.set_rules(encoding.rules)

    def _update_encoding(self, **changes: Any) -> None:
        """Change fields of the inferred encoding, with a savepoint for the previous ones."""
        self.transaction.create_savepoint(InferredEncoding, lambda: self._encoding)
        self._set_encoding(self._encoding._replace(**changes))

    def record_source(self, x: FeatureDict, texts: Mapping[Any, str]) -> None:
        """Record the source of the row `x`, which is about to be learned. `texts` are its inferred texts."""
        encoding = self._encoding
        features = None
        if encoding.policy.infers_required_names:
            features = to_feature_dict(x)
            if self.encoder.role_features:
                features = self.encoder.drop_role_features(features)
        self._last_source = describe_source(features, texts, self._last_source)
        self._record_sources((self._last_source,))

    def _record_sources(self, sources: Sequence[SampleSource]) -> None:
        """Record the `sources` of the rows about to be learned, and request a refresh if one is due."""
        _, rules, log, refresh_arrival, _, _ = self._encoding
        first_arrival = self.backend.full_window_engine.solution.n_arrivals
        log.record_sources(first_arrival, sources)
        self._is_encoding_active = True
        if log.text_names and any(not source.texts.keys() <= rules.string_types.keys() for source in sources):
            self.may_need_refresh = True
        if first_arrival + len(sources) >= refresh_arrival:
            self.may_need_refresh = True

    def refresh_encoding(self) -> None:
        """Infer the encoding rules from the held samples if that is due, and refit if they require it."""
        encoding, needs_reencoding = self._encoding.refresh_rules(
            self.encoder, self.backend.full_window_engine.solution
        )
        if needs_reencoding:
            self.replace_state(self.copy()._reencode_samples(encoding))
            return
        self._set_encoding(encoding)
        self.may_need_refresh = False

    def _reencode_samples(self, encoding: InferredEncoding) -> Self:
        """Return a state that is fitted to the held samples under the rules of `encoding`.

        Call this on a new copy, whose columns are numbered as in its snapshot and have no gaps.
        """
        snapshot = self.get_committed_snapshot()
        samples = snapshot.engine_snapshots[0]
        solution = self.backend.full_window_engine.solution
        arrivals = solution.get_held_arrivals()
        samples = samples.select_samples(np.isin(samples.arrival, arrivals))
        result = self._encoding.encode_samples(
            self.encoder, encoding.rules, *self._encoding.read_samples(solution, arrivals)
        )
        table = self.encoder.column_table
        n_columns = len(table.column_keys)
        sources = SourceLog(
            zip([*arrivals.tolist(), solution.n_arrivals], [*result.sources, EMPTY_SOURCE], strict=True)
        )
        snapshot = snapshot._replace(
            column_keys=[table.column_keys[column] for column in range(n_columns)],
            feature_column=table.feature_column[:n_columns],
            engine_snapshots=[samples.with_entries(result.rows, n_columns)],
            encoding=encoding._replace(sources=sources),
        )
        new_state = type(self)(self.params, self._make_backend, snapshot)
        new_state.rebuild()
        return new_state

    # Learning.

    def set_input_converter(self, converter: InputConverter) -> None:
        """Apply `converter` to all later rows."""
        self.encoder.input_converter = converter

    def parse_time(self, t: Any) -> float:
        """Convert the sample time `t` to a number. None gives 0.0, but is invalid with `max_age`."""
        if t is None and self.params["max_age"] is not None:
            name = self.params["time_feature"]
            alternative = "" if name is None else f", or the feature {name!r}"
            raise InvalidSampleError(f"max_age needs each sample's time: give t{alternative}")
        return 0.0 if t is None else to_seconds(t)

    @mark_mutating
    def learn_sample(
        self, x: FeatureDict, target: float, w: float, id: Hashable, t: Any, owner: Hashable
    ) -> None:
        """Learn one sample with a validated `target`. The other arguments are those of `learn_one`."""
        if type(w) is not float or not MIN_WEIGHT <= w <= MAX_ABS_VALUE:
            w = validate_weight(w)
        if self.encoder.input_converter is not None:
            x = self.encoder.convert_row(x)
        time = 0.0
        if self._has_time or t is not None:
            time = self.parse_time(to_feature_dict(x).get(self.encoder.time_feature) if t is None else t)
        row = self.encoder.encode_row(x)
        if self.encoder.key_features:
            self.ids.register_samples(
                (id,), (owner,), (read_key(to_feature_dict(x), self.encoder.key_features),)
            )
        elif id is not None or owner is not None:
            self.ids.register_samples((id,), (owner,))
        if self._is_encoding_active or self.encoder.row_texts:
            self.record_source(x, self.encoder.row_texts)
        _pack_metadata(self._metadata_buffer, 0, target, w, time)
        self.backend.learn_rows(row)

    @mark_mutating
    def learn_many(self, X: Any, y: Any, w: Any, ids: Any, t: Any, owners: Any) -> None:
        """Validate and learn a batch. The arguments are those of the estimators' `learn_many`."""
        batch = InputBatch(
            X, self.encoder, is_query=False, records_names=self._encoding.policy.infers_required_names
        )
        rows = batch.rows
        rows.metadata[:, WEIGHT] = convert_row_values(
            1.0 if w is None else w, rows.n_rows, "w", validate_weight
        )
        rows.metadata[:, TIME] = convert_row_values(
            batch.times if t is None else t, rows.n_rows, "t", self.parse_time
        )
        self.register_ids(rows.n_rows, ids, owners, batch.keys)
        self.set_targets(rows, y)
        if rows.n_rows:
            rows = self._record_batch_sources(rows, batch.sources)
            self._grow_default_window(rows.n_rows)
            if batch.frame_columns:
                self._record_frame_columns(batch.frame_columns, rows.n_rows)
            run_with_progress(self.backend, "learn_many", lambda: self.backend.learn_many(rows))
        self.commit()
        self.encoder.warn_if_features_unused()
        if self.may_need_refresh and rows.n_rows > MAX_REFRESH_INTERVAL:
            self.refresh_encoding()  # Its cost belongs to this call, and not to the next row.
        self._end_batch()

    def _record_batch_sources(self, rows: SparseRows, sources: list[SampleSource]) -> SparseRows:
        """Record the `sources` of a batch, and return the rows to learn.

        An empty model infers its rules from the batch, which saves a second fit under those rules.
        """
        if not self._is_encoding_active and sources.count(EMPTY_SOURCE) == len(sources):
            return rows
        solution = self.backend.full_window_engine.solution
        n_samples = solution.n_held + rows.n_rows
        if not solution.n_held and rows.metadata[:, WEIGHT].all():
            rules = self._encoding.infer_batch_rules(self.encoder, rows, sources, solution.n_arrivals)
            rows, sources, *_ = self._encoding.encode_samples(self.encoder, rules, rows, sources)
            self.transaction.make_compound()
            self._update_encoding(**self._encoding.reset_rules(rules, 0)._asdict())
        elif n_samples > MAX_INFERENCE_SAMPLES and rows.n_rows >= _MIN_REFIT_BATCH_FRACTION * n_samples:
            self.transaction.make_compound()
            self._update_encoding(refresh_arrival=0)
        self._record_sources(sources)
        return rows

    def register_ids(self, n_rows: int, ids: Any, owners: Any, keys: Sequence[SeriesKey] = ()) -> None:
        """Record the `ids`, `owners` and `keys`, if given, of the next `n_rows` samples."""
        self.ids.register_samples(
            () if ids is None else to_row_list(ids, n_rows, "ids"),
            () if owners is None else to_row_list(owners, n_rows, "owners"),
            keys,
        )

    def set_targets(self, rows: SparseRows, y: Any) -> None:
        """Validate `y` and write it to the metadata of `rows`. Only a one-class model may pass None."""
        if y is not None or self.backend.settings.svm_type != ONE_CLASS:
            rows.metadata[:, TARGET] = list(map(validate_target, to_row_list(y, rows.n_rows, "y")))

    def _grow_default_window(self, n_rows: int) -> None:
        """Enlarge a default window to hold a batch of `n_rows` samples, if it is smaller."""
        n_rows += int(self.backend.window_headroom * n_rows)
        if is_default_window(self.params["window"]) and self.window is not None and n_rows > self.window:
            self.transaction.make_compound()
            self.transaction.create_savepoint(ModelState, lambda: self.window)
            self.window = n_rows
            self.backend.set_window(n_rows)

    def _record_frame_columns(self, columns: list[Any], n_rows: int) -> None:
        """Record the `columns` of a data frame of `n_rows` rows that is about to be learned."""
        previous_columns, _, runs = self._get_frame_state()
        solution = self.backend.full_window_engine.solution
        start, stop = solution.n_arrivals, solution.n_arrivals + n_rows
        if runs and runs[-1].stop == start and runs[-1].columns == columns:
            runs = [*runs[:-1], runs[-1]._replace(stop=stop)]
        else:
            runs = [*trim_frame_runs(runs, solution.get_held_arrivals()), FrameRun(start, stop, columns)]
        self._set_frame_state(columns, bool(previous_columns) and set(columns) != set(previous_columns), runs)

    def _erase_frame_columns(self, erased_arrivals: Sequence[int]) -> None:
        """Keep only the columns of the data frames that have a held sample besides `erased_arrivals`."""
        if runs := self.encoder.frame_runs:
            arrivals = self.backend.full_window_engine.solution.get_held_arrivals()
            runs = trim_frame_runs(runs, arrivals[~np.isin(arrivals, erased_arrivals)])
        self._set_frame_state(runs[-1].columns if runs else [], False, runs)

    def _end_batch(self) -> None:
        """Release the columns that a batch left unused, and compact the state if the encoder requests it."""
        if self.encoder.release_columns_after_batch():
            self.replace_state(self.copy())

    # Erasure and relabelling.

    def _has_evicted_samples(self) -> bool:
        """Return whether a sample evicted since the last erasure may still affect the state."""
        return bool(self.backend.full_window_engine.solution.has_evicted.any())

    def _erase_samples(self, arrivals: Sequence[int]) -> list[int]:
        """Erase `arrivals`, and return those that were held.

        The erasure runs even if none is held, because an evicted sample can still affect the state.
        """
        held_arrivals = self.backend.full_window_engine.solution.filter_held_arrivals(arrivals)
        if held_arrivals or self._has_evicted_samples():
            self._erase_frame_columns(held_arrivals)
            if self._is_encoding_active:
                self.may_need_refresh = True
                self._update_encoding(refresh_arrival=0)
            self.backend.forget_samples(held_arrivals)
            self.commit()
        self.ids.remove_samples(list(arrivals))
        self._encoding.sources.erase_sources(arrivals)
        self.backend.forget_queries()
        return held_arrivals

    @mark_mutating
    @mark_rebuild_exempt
    def forget_ids(self, ids: Iterable[Hashable]) -> int:
        """Erase the samples of `ids`, and return the number of distinct ids that had a held sample."""
        arrival_groups = set(map(tuple, self.ids.find_arrivals(ids)))
        held_arrivals = (
            set(self._erase_samples(list(itertools.chain(*arrival_groups)))) if arrival_groups else set()
        )
        return sum(not held_arrivals.isdisjoint(arrivals) for arrivals in arrival_groups)

    @mark_mutating
    @mark_rebuild_exempt
    def forget_owner(self, owner: Hashable) -> bool:
        """Erase the samples of `owner`, and return whether any was held."""
        return bool(self._erase_samples(self.ids.owners.get_arrivals(owner)))

    @mark_mutating
    @mark_rebuild_exempt
    def forget_period(self, period: Period) -> int:
        """Erase the samples of `period`, and return how many were held. They must have times."""
        if (arrivals := self.find_period_arrivals(period)) is None:
            raise ValueError(
                "forget_between needs each sample's time, and the held samples were learned without one: "
                "pass t when learning, or set time_feature"
            )
        return self._erase_period_samples(arrivals)

    @mark_mutating
    @mark_rebuild_exempt
    def forget_timed_samples(self, period: Period) -> int:
        """Do as `forget_period`, but match no held sample if they have no times."""
        return self._erase_period_samples(self.find_period_arrivals(period) or [])

    def _erase_period_samples(self, held_arrivals: list[int]) -> int:
        """Erase `held_arrivals` and count them. Any evicted sample may also be of the period."""
        self._erase_samples(held_arrivals)
        self.ids.remove_evicted_samples()
        return len(held_arrivals)

    def find_period_arrivals(self, period: Period) -> list[int] | None:
        """Return the arrival numbers of the held samples of `period`, or None if they have no times."""
        solution = self.backend.full_window_engine.solution
        arrivals = solution.get_held_arrivals()
        if not len(arrivals):
            return []
        times = self._read_sample_times(solution.get_held_rows(arrivals.tolist()))
        return None if times is None else arrivals[period.contains_time(times)].tolist()

    def _read_sample_times(self, rows: SparseRows) -> Floats | None:
        """Return the times of the held `rows`, or None if they have none. A missing time is stored as 0."""
        times = rows.metadata[:, TIME]
        return times if self.params["max_age"] is not None or times.any() else None

    @mark_mutating
    @mark_rebuild_exempt
    def relabel(self, id: Hashable, target: float) -> bool:
        """Set the `target` of the held samples of `id`, and return whether there were any."""
        held_arrivals = self.backend.full_window_engine.solution.filter_held_arrivals(
            self.ids.get_arrivals(id)
        )
        if held_arrivals:
            cast(SupervisedBackend, self.backend).relabel_samples(held_arrivals, target)
        self.commit()
        return bool(held_arrivals)

    def flush(self) -> None:
        """Solve for all pending changes in every engine."""
        for engine in self.backend.engines:
            engine.flush()

    # Reading.

    @mark_rebuild_exempt
    def count_samples(self) -> int:
        """Return the number of held samples."""
        return self.backend.full_window_engine.solution.n_held

    @mark_rebuild_exempt
    def get_window_size(self) -> int | None:
        """Return the current window size, or None if there is no limit."""
        return self.backend.get_window_limit() or self.window

    @mark_rebuild_exempt
    def get_held_ids(self) -> list[Any]:
        """Return the ids of the held samples, in order of arrival."""
        return self.ids.get_ids(self.backend.full_window_engine.solution.get_held_arrivals())

    def describe_columns(self) -> dict[Any, str]:
        """Return the type of each held feature, by name."""
        self.get_latest_solution()
        descriptions = describe_features(self.encoder.column_table, self.backend)
        return dict.fromkeys(self.encoder.key_features, "key") | descriptions

    def get_flushed_solution(self) -> EngineView:
        """Solve for all pending changes, and return the best member's solution."""
        self.flush()
        return self.backend.best_member.solution

    def get_latest_solution(self) -> EngineView:
        """Return the best member's solution, without solving for samples that `update_every` defers."""
        self.backend.best_member.solve_if_due()
        return self.backend.best_member.solution

    def list_problems(self) -> list[BinaryProblemRef]:
        """List the binary problems of the solution. A model that is not a classifier has exactly one."""
        return [BinaryProblemRef(None, 0, 1.0)]

    def predict_value(self, x: FeatureDict) -> float:
        """Return the decision value of the row `x`, for a model with one problem."""
        self.backend.predict_row(self.encoder.encode_row(x))
        return self.backend.last_prediction.decision_values.item(0)

    def encode_explained_row(self, x: FeatureDict) -> SparseRows:
        """Encode `x` as the backend's decision function reads it, in a copy of the encoder's row buffer."""
        return self.encoder.encode_row(x).take_rows(np.zeros(1, dtype=np.int64))

    @property
    def background_engine(self) -> Engine:
        """The engine whose samples an explanation compares a row with."""
        return self.backend.full_window_engine

    def get_held_samples(self, n_latest: int | None) -> tuple[list[dict[Any, Any]], list[Any]]:
        """Return the features and the targets or labels of the samples, as `read_held_samples` describes."""
        model_snapshot = self.get_committed_snapshot()
        snapshot = model_snapshot.engine_snapshots[0]
        targets = snapshot.metadata[:, TARGET].tolist()
        if model_snapshot.labels:
            targets = [model_snapshot.labels[int(code)] for code in targets]
        table, rows = model_snapshot.build_column_table(), snapshot.to_rows()
        arrivals = snapshot.arrival.astype(np.int64)
        if n_latest is not None and n_latest < rows.n_rows:
            latest_indices = np.arange(rows.n_rows - n_latest, rows.n_rows)
            indices = np.union1d(select_type_examples(table, rows), latest_indices)
            rows, arrivals = rows.take_rows(indices), arrivals[indices]
        return self.add_key_features(decode_rows(table, rows), arrivals), targets

    @mark_rebuild_exempt
    def get_held_arrivals(self) -> Ints:
        """Return the arrival numbers of the held samples, in increasing order."""
        return self.backend.full_window_engine.solution.get_held_arrivals()

    def read_samples(self, arrivals: Ints) -> list[dict[Any, Any]]:
        """Return the features of the held samples with the sorted arrival numbers `arrivals`."""
        rows = self.backend.full_window_engine.solution.get_held_rows(arrivals.tolist())
        return self.add_key_features(self._decode_samples(rows), arrivals)

    def _decode_samples(self, rows: SparseRows) -> list[dict[Any, Any]]:
        return decode_rows(self.encoder.column_table, rows)

    def add_key_features(self, samples: list[dict[Any, Any]], arrivals: Ints) -> list[dict[Any, Any]]:
        """Return the decoded `samples`, whose arrival numbers are `arrivals`, with their key features."""
        if not (names := self.encoder.key_features):
            return samples
        keys = self.ids.keys.get_tags(arrivals)
        return [
            dict(zip(names, keys[arrival], strict=True)) | x
            for arrival, x in zip(arrivals.tolist(), samples, strict=True)
        ]

    def run_query_batch(self, X: Any, predict: Callable[[InputBatch], Any]) -> Any:
        """Encode the queries `X`, return `predict(batch)`, and release the columns that only they used."""
        predictions = predict(InputBatch(X, self.encoder, is_query=True))
        self._end_batch()
        return predictions

    def predict_values(self, X: Any) -> Any:
        """Return the decision value of each row of `X`, for a model with one problem."""
        return self.run_query_batch(
            X, lambda batch: batch.wrap_series(self.backend.serve_queries(batch.rows)[:, 0])
        )


class ClassifierState(ModelState):
    """The learned state of a classifier. It translates between labels and the backend's class codes."""

    backend: ClassifierBackend

    @mark_mutating
    def learn_labeled_sample(
        self, x: FeatureDict, y: Any, w: float, id: Hashable, t: Any, owner: Hashable
    ) -> None:
        """Learn one sample with the label `y`. A new label gets a code only if the sample has weight."""
        labels = self.labels
        try:
            code = labels.codes[y]
        except KeyError, TypeError:
            y = unwrap_scalar(y)
            code = -1
        if labels.class_weights and isinstance(y, Hashable) and labels.class_weights.get(y) == 0:
            w = 0 * validate_weight(w)
        if code < 0 and validate_weight(w) > 0:
            labels.add_labels([y])
            code = labels.codes[y]
        self.learn_sample(x, code, w, id, t, owner)

    def set_targets(self, rows: SparseRows, y: Any) -> None:
        """Write the class codes of the labels `y` to the metadata of `rows`.

        A row whose class weight is 0 gets the weight 0, and a row with the weight 0 adds no label.
        """
        labels = to_row_list(y, rows.n_rows, "y")
        metadata = rows.metadata
        if 0 in self.labels.class_weights.values():
            metadata[[self.labels.class_weights.get(label) == 0 for label in labels], WEIGHT] = 0.0
        weighted_indices = np.flatnonzero(metadata[:, WEIGHT])
        if len(weighted_indices) < rows.n_rows:
            labels = [labels[index] for index in weighted_indices]
        self.labels.add_labels(labels)
        metadata[weighted_indices, TARGET] = list(map(self.labels.codes.__getitem__, labels))

    @mark_mutating
    @mark_rebuild_exempt
    def change_label(self, id: Hashable, y: Any) -> bool:
        """Set the label of the held samples of `id` to `y`, and return whether there were any."""
        y = unwrap_scalar(y)
        self.labels.add_labels([y])
        return self.relabel(id, self.labels.codes[y])

    @mark_rebuild_exempt
    def get_classes(self) -> list[Any]:
        """Return the sorted labels."""
        return list(self.labels.sorted_labels)

    def list_problems(self) -> list[BinaryProblemRef]:
        """List the binary problems of the solution, keyed by a pair of labels, or by one label with "ovr"."""
        solution = self.backend.full_window_engine.solution
        labels_by_code = self.labels.labels_by_code
        codes = solution.classes
        if self.backend.settings.multiclass == "ovr":
            return [
                BinaryProblemRef(labels_by_code[code], code, 1.0)
                for code in (codes if len(codes) > 2 else codes[1:])
            ]
        return [
            BinaryProblemRef(
                (labels_by_code[first], labels_by_code[second]),
                solution.get_problem_index(first, second),
                1.0 if second > first else -1.0,
            )
            for first, second in itertools.combinations(codes, 2)
        ]

    def _compute_decision_scores(self, values: Matrix, scores: Matrix) -> Matrix:
        """Return `scores`. With up to two classes, the last class gets the binary decision value."""
        codes = self.labels.sorted_codes
        if len(codes) not in (1, 2):
            return scores
        decisions = scores.copy()
        if problems := self.list_problems():
            decisions[:, codes[-1]] = problems[0].sign * values[:, problems[0].problem_index]
        # At most one class is held: the value is 1 for the last class, -1 for the other, and 0 for none.
        else:
            is_held = np.isfinite(scores[:, codes]).astype(float)
            decisions[:, codes[-1]] = is_held[:, -1] - is_held[:, :-1].sum(axis=1)
        return decisions

    def _map_codes_to_labels(self, values_by_code: Floats) -> dict[Any, float]:
        """Convert an array indexed by class code to a dict in the order of the labels."""
        values = map(values_by_code.tolist().__getitem__, self.labels.sorted_codes)
        return dict(zip(self.labels.sorted_labels, values, strict=True))

    def predict_label(self, x: FeatureDict) -> Any:
        """Return the predicted label of the row `x`, or None if no class is held."""
        code = self.backend.predict_row(self.encoder.encode_row(x))
        return None if code < 0 else self.labels.labels_by_code[code]

    def predict_probabilities(self, x: FeatureDict) -> dict[Any, float]:
        """Return the probabilities of the row `x` by label. They are uniform if no class is held."""
        predicted_code = self.backend.predict_row(self.encoder.encode_row(x), with_probabilities=True)
        probabilities = self._map_codes_to_labels(self.backend.last_prediction.probabilities)
        return (
            probabilities
            if predicted_code >= 0
            else dict.fromkeys(probabilities, 1 / max(len(probabilities), 1))
        )

    def predict_decision(self, x: FeatureDict) -> Any:
        """Return the decision value of the row `x`, or scores by label for more than two classes."""
        backend = self.backend
        backend.predict_row(self.encoder.encode_row(x))
        scores = self._map_codes_to_labels(
            self._compute_decision_scores(
                backend.last_prediction.decision_values[None], backend.last_prediction.scores[None]
            )[0]
        )
        return scores if len(scores) > 2 else [0.0, *scores.values()][-1]

    def predict_batch_labels(self, batch: InputBatch) -> Any:
        """Return the predicted label of each row of `batch`."""
        values = self.backend.serve_queries(batch.rows, for_votes=True)
        return batch.wrap_series(
            self.labels.decode_codes(self.backend.predict_from_values(values, with_probabilities=False)[0])
        )

    def predict_batch_probabilities(self, batch: InputBatch) -> Any:
        """Return the probabilities of `batch`, of shape (n_rows, n_classes)."""
        predicted_codes, probabilities = self.backend.predict_from_values(
            self.backend.serve_queries(batch.rows), with_probabilities=True
        )
        probabilities[predicted_codes < 0] = 1 / max(len(self.labels.sorted_labels), 1)
        return batch.wrap_frame(probabilities[:, self.labels.sorted_codes], self.labels.sorted_labels)

    def predict_batch_decisions(self, batch: InputBatch) -> Any:
        """Return the decision values of `batch`, with a column for each class if there are more than two."""
        labels = self.labels
        values = self.backend.serve_queries(batch.rows)
        scores = self._compute_decision_scores(
            values, self.backend.predict_from_values(values, with_probabilities=False)[1]
        )
        if len(labels.sorted_labels) > 2:
            return batch.wrap_frame(scores[:, labels.sorted_codes], labels.sorted_labels)
        return batch.wrap_series(
            scores[:, labels.sorted_codes[-1]] if labels.sorted_labels else np.zeros(len(scores))
        )
