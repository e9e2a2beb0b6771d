"""Find the samples that earlier versions of a table's row have left, which a change event replaces."""

from typing import Any

from streamsvm.io.read.rows import parse_id
from streamsvm.io.read.schema import Record
from streamsvm.models.base import Model
from streamsvm.models.held_samples import has_held_sample
from streamsvm.streaming.consumer.debezium import RowChange
from streamsvm.streaming.consumer.payloads import encode_payload
from streamsvm.streaming.evaluation.pending_labels import IndexedPendingLabelBuffer


class RowVersions:
    """The held and the pending samples of a row. An evicted sample needs no replacement.

    Parameters
    ----------
    change
        The row's change.
    id
        The row's id after the change.
    model, pending_samples
        The partition's model and pending samples.
    """

    def __init__(
        self, change: RowChange, id: Any, model: Any, pending_samples: IndexedPendingLabelBuffer
    ) -> None:
        self._change, self._model, self._pending_samples = change, model, pending_samples
        ids = dict.fromkeys([id] if change.previous_id is None else [id, parse_id(change.previous_id)])
        self._held_ids = [id for id in ids if isinstance(model, Model) and has_held_sample(model, id)]
        self._pending = [sample for id in ids for sample in pending_samples.find_by_id(id)]

    def __bool__(self) -> bool:
        return bool(self._held_ids or self._pending)

    def differ_only_in_label(self, x: Record, keywords: dict[str, Any]) -> bool:
        """Return whether the samples are known to have the features `x` and the validated `keywords`."""
        if self._change.has_same_features:
            return hasattr(self._model, "relabel")
        # Features are compared as JSON, because a restored sample has strings in place of dates.
        return not self._held_ids and all(
            encode_payload(sample.x) == encode_payload(x)
            and all(
                sample.keywords.get(name) == value for name, value in ({"owner": None} | keywords).items()
            )
            for sample in self._pending
        )

    def remove_samples(self) -> None:
        """Remove the samples from the model and from the pending samples."""
        if self._held_ids:
            self._model.forget_many(self._held_ids)
        for sample in self._pending:
            self._pending_samples.remove(sample)
