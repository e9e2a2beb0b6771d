"""Find the erasures that match an event."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

from streamsvm.models.state.period import Period
from streamsvm.streaming.consumer.processor import MessageProcessor
from streamsvm.streaming.consumer.tombstones import VERBATIM_ROLES


class ErasureIndex[Entry]:
    """The erasures that can still match an unread event, by id, owner and period.

    Parameters
    ----------
    processor
        Parses the erasures, and handles the events.
    """

    def __init__(self, processor: MessageProcessor) -> None:
        self._processor = processor
        self._router = processor.decoder.tombstone_router
        # The key role under which the tombstones are indexed. It determines their selectors.
        self._key_role = self._router.key_role
        # Each entry, its message and its selectors, by key.
        self._erasures: dict[Hashable, tuple[Entry, Any, Mapping[str, Any]]] = {}
        self._entries_by_selector: dict[tuple[str, Any], dict[Hashable, Entry]] = {}
        self._periods: set[Period] = set()

    def add_erasure(self, key: Hashable, entry: Entry, value: Any) -> None:
        """Add `entry`, which represents the erasure in the message `value`, under the unique `key`."""
        selectors = self._processor.extract_selectors(value)
        self._erasures[key] = entry, value, selectors
        for selector in selectors.items():
            self._entries_by_selector.setdefault(selector, {})[key] = entry
        if "period" in selectors:
            self._periods.add(selectors["period"])

    def remove_erasure(self, key: Hashable) -> None:
        """Remove the entry of `key`, if there is one."""
        _, _, selectors = self._erasures.pop(key, (None, None, {}))
        for role, value in selectors.items():
            entries = self._entries_by_selector[role, value]
            del entries[key]
            if not entries:
                del self._entries_by_selector[role, value]
                self._periods.discard(value)

    def match_last_event(self) -> Iterator[tuple[dict[str, Any], Collection[Entry]]]:
        """Yield each selector that matches the processor's `last_event`, and the entries that have it."""
        if self._processor.last_event is None:
            return
        if self._key_role != self._router.key_role:
            self._key_role = self._router.key_role
            for key, (entry, value, _) in list(self._erasures.items()):
                self.remove_erasure(key)
                self.add_erasure(key, entry, value)
        x, keywords = self._processor.last_event
        selectors = [
            (name, keywords[role])
            for role, verbatim_role in VERBATIM_ROLES.items()
            if role in keywords
            for name in (role, verbatim_role)
        ]
        if self._periods:
            time = self._processor.get_sample_time(x, keywords)
            selectors += [("period", period) for period in self._periods if period.contains_time(time)]
        for selector in selectors:
            if selector in self._entries_by_selector:
                yield dict([selector]), self._entries_by_selector[selector].values()
