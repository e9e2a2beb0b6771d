"""A model's inferred `EncodingRules`, with the sources of its samples, and their stored form."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from streamsvm.core import EngineView, Ints, SparseRows
from streamsvm.models.state.source_log import SourceLog
from streamsvm.preprocessing.columns import ColumnTable
from streamsvm.preprocessing.encoder import FeatureEncoder
from streamsvm.preprocessing.encoding_rules import (
    EMPTY_SOURCE,
    MAX_INFERENCE_SAMPLES,
    MAX_REFRESH_INTERVAL,
    EncodingRules,
    SampleSource,
    StringType,
    find_typed_names,
    infer_indicator_names,
    infer_required_names,
    infer_string_types,
    needs_string_type,
    schedule_refresh,
    select_inference_samples,
)
from streamsvm.preprocessing.reencoding import RowEditor
from streamsvm.preprocessing.scalars import sort_values

# If new rules for missing values change a smaller fraction of the samples, those are not encoded again.
_MIN_REENCODED_FRACTION = 0.05


class EncodingPolicy(NamedTuple):
    """The rules that a model infers. Every model infers the type of its strings."""

    infers_required_names: bool = False
    infers_indicator_names: bool = False


class InferredEncoding(NamedTuple):
    """The state from which a model's encoder gets its rules.

    Attributes
    ----------
    policy
        The rules that the model infers.
    rules
        The rules in force.
    sources
        The source of each sample. The log is modified in place.
    refresh_arrival
        The number of arrivals at which the rules are inferred again. It is 0 after an erasure or a large
        batch, and that refresh encodes every sample under its rules.
    rules_arrival
        The samples with a lower arrival number may be encoded under earlier rules.
    retyped_names
        The features whose strings may be encoded as an earlier type in those samples.
    """

    policy: EncodingPolicy
    rules: EncodingRules
    sources: SourceLog
    refresh_arrival: int
    rules_arrival: int = 0
    retyped_names: frozenset[Any] = frozenset()

    @classmethod
    def create_initial(cls, policy: EncodingPolicy) -> Self:
        """Return the state of a model without samples."""
        return cls(policy, EncodingRules(), SourceLog(), 0)

    @property
    def is_active(self) -> bool:
        """Whether the model has any rule to infer. That of a plain model without texts has none."""
        return bool(self.policy.infers_required_names or self.sources or self.rules.string_types)

    def to_state(self, encode_name: Callable[[Any], Any]) -> dict[str, Any] | None:
        """Return the state as JSON values, or None if it is not active. `encode_name` converts each name."""
        if not self.is_active:
            return None
        # The stored runs do not depend on the order of a row's keys, or on where the log has split a run.
        sets_by_tuple = {
            names: None if names is None else frozenset(names)
            for names in dict.fromkeys(source.names for _, source in self.sources.iter_runs())
        }
        name_sets = list(dict.fromkeys([None, *sets_by_tuple.values()]))
        name_set_indices = {names: index for index, names in enumerate(name_sets)}
        runs = []
        previous = 0, EMPTY_SOURCE.texts
        for arrival, source in self.sources.iter_runs():
            if (run := (name_set_indices[sets_by_tuple[source.names]], source.texts)) != previous:
                runs.append((arrival, *run))
                previous = run
        string_types, required_names, indicator_names = self.rules
        all_names = sort_values(
            required_names.union(
                string_types,
                indicator_names,
                self.retyped_names,
                *filter(None, name_sets),
                *(texts for _, _, texts in runs if texts),
            )
        )
        indices = {name: index for index, name in enumerate(all_names)}

        def index_names(names: frozenset[Any]) -> list[int]:
            return sorted(map(indices.__getitem__, names))

        def index_items(values: Mapping[Any, str]) -> list[list[Any]]:
            return sorted([indices[name], value] for name, value in values.items())

        return {
            "names": list(map(encode_name, all_names)),
            "policy": list(self.policy),
            "string_types": index_items(string_types),
            "required": index_names(required_names),
            "indicators": index_names(indicator_names),
            "name_sets": [None if names is None else index_names(names) for names in name_sets],
            "sources": [[arrival, set_index, index_items(texts)] for arrival, set_index, texts in runs],
            "refresh_arrival": self.refresh_arrival,
            "rules_arrival": self.rules_arrival,
            "retyped": index_names(self.retyped_names),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any] | None) -> Self:
        """Build the state from a result of `to_state` whose names are decoded."""
        if state is None:
            return cls.create_initial(EncodingPolicy())
        get_name = state["names"].__getitem__
        name_sets = [
            None if indices is None else tuple(map(get_name, indices)) for indices in state["name_sets"]
        ]
        runs = [
            (
                int(arrival),
                SampleSource(name_sets[set_index], {get_name(index): str(text) for index, text in texts}),
            )
            for arrival, set_index, texts in state["sources"]
        ]
        if runs and not (
            runs[-1][1] == EMPTY_SOURCE
            and 0 <= runs[0][0] <= runs[-1][0] < 2**63
            and all(earlier[0] < later[0] for earlier, later in itertools.pairwise(runs))
        ):
            raise ValueError("'sources' must have increasing arrival numbers, and end with an empty source")
        return cls(
            policy=EncodingPolicy(*map(bool, state["policy"])),
            rules=EncodingRules(
                string_types={get_name(index): string_type for index, string_type in state["string_types"]},
                required_names=frozenset(map(get_name, state["required"])),
                indicator_names=frozenset(map(get_name, state["indicators"])),
            ),
            sources=SourceLog(runs),
            refresh_arrival=int(state["refresh_arrival"]),
            rules_arrival=int(state["rules_arrival"]),
            retyped_names=frozenset(map(get_name, state["retyped"])),
        )

    def refresh_rules(self, encoder: FeatureEncoder, solution: EngineView) -> tuple[Self, bool]:
        """Infer the rules from the held samples if that is due.

        It is due on a schedule, after an erasure or a large batch, and after the first text of a feature.

        Parameters
        ----------
        encoder, solution
            The model's encoder, and the view of its full-window engine.

        Returns
        -------
        encoding
            The new state.
        needs_reencoding : bool
            Whether the caller must encode the samples under the new rules, and refit.
        """
        arrivals = solution.get_held_arrivals()
        is_strict = not self.refresh_arrival
        self.sources.prune_runs(arrivals, is_complete=is_strict)
        if not self.is_active:
            return self.reset_rules(self.rules, 0), False
        if solution.n_arrivals < self.refresh_arrival and not self._has_untyped_text(encoder, arrivals):
            return self, False
        is_large = len(arrivals) > MAX_INFERENCE_SAMPLES
        indices, is_counted = select_inference_samples(arrivals)
        default_types = self._find_default_types(encoder, solution, is_strict) if is_large else {}
        rules = self._infer_rules(
            encoder, *self.read_samples(solution, arrivals[indices]), is_counted, default_types
        )
        refresh_arrival = schedule_refresh(rules, len(arrivals), solution.n_arrivals)
        if (
            is_large and not is_strict
        ):  # A refit would stall the stream, so only later rows get the new rules.
            changed_types = rules.string_types.items() ^ self.rules.string_types.items()
            retyped_names = self.retyped_names.union(dict(changed_types)).intersection(rules.string_types)
            rules_arrival = self.rules_arrival if rules == self.rules else solution.n_arrivals
            return type(self)(
                self.policy, rules, self.sources, refresh_arrival, rules_arrival, retyped_names
            ), False
        encoding = self.reset_rules(rules, refresh_arrival)
        parsed_names = {name for name, string_type in rules.string_types.items() if string_type != "category"}
        parsed_names.update(encoder.feature_types)
        if is_large and rules == self.rules and self.sources.text_names <= parsed_names:
            arrivals = arrivals[: arrivals.searchsorted(self.rules_arrival)]
        result = self.encode_samples(encoder, rules, *self.read_samples(solution, arrivals))
        may_skip_refit = not (is_strict or result.has_retyped_strings)
        if result.n_changed_rows > may_skip_refit * _MIN_REENCODED_FRACTION * len(arrivals):
            return encoding, True
        self.sources.text_names &= parsed_names
        if result.n_changed_rows:
            encoding = encoding._replace(rules_arrival=solution.n_arrivals)
        return encoding if encoding.is_active else encoding._replace(refresh_arrival=0), False

    def reset_rules(self, rules: EncodingRules, refresh_arrival: int) -> Self:
        """Return the state of a model whose samples are all encoded under `rules`."""
        return type(self)(self.policy, rules, self.sources, refresh_arrival)

    def _has_untyped_text(self, encoder: FeatureEncoder, arrivals: Ints) -> bool:
        """Return whether a sample among `arrivals` has been learned with a text that has no rule yet."""
        untyped_names = self.sources.text_names.difference(self.rules.string_types, encoder.feature_types)
        return bool(untyped_names) and any(
            not untyped_names.isdisjoint(source.texts)
            for source in self.sources.get_sources(arrivals[-MAX_REFRESH_INTERVAL:])
        )

    def _find_default_types(
        self, encoder: FeatureEncoder, solution: EngineView, is_strict: bool
    ) -> dict[Any, StringType]:
        """Return the types of the features whose deciding strings may all be outside the inference subset.

        They keep their types, unless `is_strict` requires a result that depends only on the held samples.
        """
        table = encoder.column_table
        string_types = self.rules.string_types
        if not is_strict:
            return {name: string_types[name] for name in string_types.keys() & table.columns_by_name.keys()}
        names = set()
        if self.sources.text_names:
            names = find_typed_names(source for _, source in self.sources.iter_runs())
        unconfirmed_names = string_types.keys() & table.columns_by_name.keys() - names
        if unconfirmed_names:
            names |= _find_typed_category_names(table, solution, unconfirmed_names)
        return dict.fromkeys(names, "category")

    def read_samples(self, solution: EngineView, arrivals: Ints) -> tuple[SparseRows, list[SampleSource]]:
        """Return the rows and the sources of the held samples `arrivals`."""
        return solution.get_held_rows(arrivals.tolist()), self.sources.get_sources(arrivals)

    def infer_batch_rules(
        self, encoder: FeatureEncoder, rows: SparseRows, sources: Sequence[SampleSource], first_arrival: int
    ) -> EncodingRules:
        """Infer the rules from the batch `rows`, which has these `sources` and starts at `first_arrival`."""
        indices, is_counted = select_inference_samples(first_arrival + np.arange(rows.n_rows))
        default_types: dict[Any, StringType] = {}
        if rows.n_rows > MAX_INFERENCE_SAMPLES:
            default_types = dict.fromkeys(
                find_typed_names(sources).union(self.rules.string_types), "category"
            )
            rows, sources = rows.take_rows(indices), [sources[index] for index in indices.tolist()]
        return self._infer_rules(encoder, rows, sources, is_counted, default_types)

    def _infer_rules(
        self,
        encoder: FeatureEncoder,
        rows: SparseRows,
        sources: Sequence[SampleSource],
        is_counted: NDArray[np.bool_],
        default_types: dict[Any, StringType],
    ) -> EncodingRules:
        """Infer the rules from the `rows` and `sources` that `select_inference_samples` has selected."""
        table = encoder.column_table
        # After an erasure, `refresh_arrival` is 0, and no rule may depend on a sample that is not held.
        string_types = infer_string_types(
            table, rows, sources, {**default_types, **self.rules.string_types}, self.refresh_arrival > 0
        )
        rules = EncodingRules(default_types | string_types)
        if not self.policy.infers_required_names:
            return rules
        if not is_counted.all():
            rows = rows.take_rows(np.flatnonzero(is_counted))
            sources = list(itertools.compress(sources, is_counted))
        editor = self._retype_strings(encoder, rules, rows, sources)
        rules = rules._replace(required_names=infer_required_names(table, editor.rows, sources))
        if self.policy.infers_indicator_names:
            editor.apply_required_names(rules.required_names)
            rules = rules._replace(indicator_names=infer_indicator_names(table, editor.rows))
        return rules

    def _retype_strings(
        self, encoder: FeatureEncoder, rules: EncodingRules, rows: SparseRows, sources: Sequence[SampleSource]
    ) -> RowEditor:
        """Return an editor of the samples `rows` that has applied the string types of `rules`."""
        editor = RowEditor(encoder, rows, sources)
        types = self.rules.string_types
        editor.apply_string_types(
            rules.string_types, {name: types[name] for name in types.keys() - self.retyped_names}
        )
        return editor

    def encode_samples(
        self, encoder: FeatureEncoder, rules: EncodingRules, rows: SparseRows, sources: Sequence[SampleSource]
    ) -> EncodedSamples:
        """Encode the samples `rows`, which have these `sources`, under the new `rules`."""
        editor = self._retype_strings(encoder, rules, rows, sources)
        has_retyped_strings = bool(editor.is_changed.any())
        if self.policy.infers_required_names:
            editor.apply_required_names(rules.required_names)
        if self.policy.infers_indicator_names:
            editor.apply_indicator_names(rules.indicator_names)
        return EncodedSamples(editor.rows, editor.sources, int(editor.is_changed.sum()), has_retyped_strings)


def _find_typed_category_names(table: ColumnTable, solution: EngineView, names: set[Any]) -> set[Any]:
    """Return the features among `names` for which a held sample has a category that `needs_string_type`."""
    remaining_features = set(map(table.columns_by_name.__getitem__, names))
    arrivals = solution.get_held_arrivals()
    # The engine's column counts can include erased samples, so this reads rows until each feature is found.
    for start in range(0, len(arrivals), MAX_INFERENCE_SAMPLES):
        rows = solution.get_held_rows(arrivals[start : start + MAX_INFERENCE_SAMPLES].tolist())
        columns = np.unique(rows.indices)
        for column in columns[np.isin(table.parent_column[columns], list(remaining_features))].tolist():
            if needs_string_type(table.column_keys[column]):
                remaining_features.discard(table.parent_column.item(column))
        if not remaining_features:
            break
    return names.difference(map(table.column_keys.__getitem__, remaining_features))


class EncodedSamples(NamedTuple):
    """Samples that have been encoded under other rules."""

    rows: SparseRows
    sources: list[SampleSource]
    n_changed_rows: int
    has_retyped_strings: bool
