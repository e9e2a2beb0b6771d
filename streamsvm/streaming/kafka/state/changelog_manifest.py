"""The manifest of a changelog partition, and the records that change its checkpoint or its journal."""

import dataclasses
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from streamsvm.io.checkpoint.container import InMemoryCheckpoint
from streamsvm.migrations.consumer import CHANGELOG_FORMAT_VERSION, migrate_changelog_manifest
from streamsvm.streaming.kafka.state.base import StoredTaskState
from streamsvm.streaming.kafka.state.chunking import Segment, join_segments, split_checkpoint

MANIFEST_KEY = b"head"
_MAX_RECORD_BYTES = 2**19  # Half of a broker's default maximum message size.
_RECORD_OVERHEAD_BYTES = 100  # Approximately a record's key and headers, or a commit marker.
# All chunks are written again if a restore would otherwise read more than this multiple of their size.
_MAX_READ_AMPLIFICATION = 4

ChangelogRecord = tuple[bytes, bytes | None]  # A key and a value.


def _make_keys(key_prefix: str, numbers: Iterable[int]) -> list[bytes]:
    return [f"{key_prefix}/{number}".encode() for number in numbers]


def _split_into_records(key_prefix: str, data: bytes, first_number: int) -> list[ChangelogRecord]:
    """Split `data` into records whose keys are numbered from `first_number`."""
    values = [data[start : start + _MAX_RECORD_BYTES] for start in range(0, len(data), _MAX_RECORD_BYTES)]
    return list(
        zip(_make_keys(key_prefix, range(first_number, first_number + len(values))), values, strict=True)
    )


def _compute_digest(chunk: Any) -> bytes:
    return hashlib.sha256(chunk).digest()


def _count_record_bytes(values: Iterable[Any]) -> int:
    """Return the approximate size in the log of the records with `values`."""
    return sum(len(value or b"") + _RECORD_OVERHEAD_BYTES for value in values)


@dataclasses.dataclass(frozen=True)
class ChangelogManifest:
    """Describes the records of a partition's state. It is that partition's last record in each transaction.

    Attributes
    ----------
    n_checkpoint_chunks
        The number of distinct chunks of the checkpoint.
    n_index_chunks
        The number of records of the index, which lists the checkpoint's chunks in order. Without an index,
        they are in the order of their numbers.
    n_journal_chunks
        The number of records of the journal.
    n_tail_offsets, n_tail_bytes
        The size of the log's tail: the transactions since the last one that wrote every chunk, inclusive.
    chunk_digests
        The SHA-256 digest of each chunk of the checkpoint, by its number. Digests are never stored, because
        the key of a tombstone would keep that of an erased sample.
    """

    n_checkpoint_chunks: int = 0
    n_index_chunks: int = 0
    n_journal_chunks: int = 0
    n_tail_offsets: int = 0
    n_tail_bytes: int = 0
    chunk_digests: Mapping[int, bytes] = dataclasses.field(default_factory=dict)

    def to_state(self) -> dict[str, int]:
        """Return the JSON object that the manifest record stores."""
        return {
            "format": CHANGELOG_FORMAT_VERSION,
            "checkpoint": self.n_checkpoint_chunks,
            "index": self.n_index_chunks,
            "journal": self.n_journal_chunks,
            "tail_offsets": self.n_tail_offsets,
            "tail_bytes": self.n_tail_bytes,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, int], name: str) -> Self:
        """Build a manifest without digests from the result of `to_state`. Errors refer to it as `name`."""
        if state["format"] > CHANGELOG_FORMAT_VERSION:
            raise ValueError(
                f"{name} has format {state['format']}, newer than {CHANGELOG_FORMAT_VERSION}: "
                "upgrade streamsvm"
            )
        state = migrate_changelog_manifest(state)
        return cls(
            state["checkpoint"], state["index"], state["journal"], state["tail_offsets"], state["tail_bytes"]
        )

    def assemble_state(self, values: Mapping[bytes, bytes], name: str) -> tuple[Self, StoredTaskState]:
        """Return this manifest with its digests, and the state, whose checkpoint is called `name`.

        Raises
        ------
        KeyError
            If a record is missing from `values`, which has the latest value of each key.
        """

        def join_values(key_prefix: str, count: int) -> bytes:
            return b"".join(values[key] for key in _make_keys(key_prefix, range(count)))

        index = [(False, list(range(self.n_checkpoint_chunks)))]
        if self.n_index_chunks:
            index = json.loads(zlib.decompress(join_values("index", self.n_index_chunks)))
        numbers = {number for _, segment_numbers in index for number in segment_numbers}
        chunks = {
            number: values[key]
            for number, key in zip(numbers, _make_keys("checkpoint", numbers), strict=True)
        }
        data = join_segments(
            Segment(is_delta_encoded, [chunks[number] for number in segment_numbers])
            for is_delta_encoded, segment_numbers in index
        )
        state = StoredTaskState(InMemoryCheckpoint(name, data), join_values("journal", self.n_journal_chunks))
        digests = {number: _compute_digest(chunk) for number, chunk in chunks.items()}
        return dataclasses.replace(self, chunk_digests=digests), state

    def replace_checkpoint(self, buffers: Iterable[Any]) -> tuple[Self, list[ChangelogRecord]]:
        """Return the new manifest, and the records that store the checkpoint `buffers` and clear the journal.

        Only new chunks are written, unless the tail has grown too long. Each record that the new state does
        not use is overwritten or gets a tombstone, so that compaction removes it.
        """
        segments = split_checkpoint(buffers)
        digests_by_segment = [list(map(_compute_digest, segment.chunks)) for segment in segments]
        chunks = {
            digest: chunk
            for segment, digests in zip(segments, digests_by_segment, strict=True)
            for digest, chunk in zip(digests, segment.chunks, strict=True)
        }
        numbers = {digest: number for number, digest in self.chunk_digests.items() if digest in chunks}
        n_new_bytes = _count_record_bytes(chunk for digest, chunk in chunks.items() if digest not in numbers)
        if self.n_tail_bytes + n_new_bytes > _MAX_READ_AMPLIFICATION * _count_record_bytes(chunks.values()):
            numbers = {}
        manifest = self if numbers else dataclasses.replace(self, n_tail_offsets=0, n_tail_bytes=0)

        new_digests = [digest for digest in chunks if digest not in numbers]
        free_numbers = itertools.filterfalse(set(numbers.values()).__contains__, itertools.count())
        numbers |= zip(new_digests, free_numbers, strict=False)
        chunk_digests = {number: digest for digest, number in numbers.items()}
        index = [
            (segment.is_delta_encoded, [numbers[digest] for digest in digests])
            for segment, digests in zip(segments, digests_by_segment, strict=True)
        ]
        index_records = _split_into_records("index", zlib.compress(json.dumps(index).encode()), 0)
        obsolete_keys = [
            *_make_keys("journal", range(self.n_journal_chunks)),
            *_make_keys("index", range(len(index_records), self.n_index_chunks)),
            *_make_keys("checkpoint", self.chunk_digests.keys() - chunk_digests.keys()),
        ]
        new_keys = _make_keys("checkpoint", (numbers[digest] for digest in new_digests))
        return dataclasses.replace(
            manifest,
            n_checkpoint_chunks=len(chunks),
            n_index_chunks=len(index_records),
            n_journal_chunks=0,
            chunk_digests=chunk_digests,
        )._end_transaction(
            [
                *((key, None) for key in obsolete_keys),
                *((key, bytes(chunks[digest])) for key, digest in zip(new_keys, new_digests, strict=True)),
                *index_records,
            ]
        )

    def append_journal(self, data: bytes) -> tuple[Self, list[ChangelogRecord]]:
        """Return the new manifest and the records that append `data` to the journal."""
        records = _split_into_records("journal", data, self.n_journal_chunks)
        manifest = dataclasses.replace(self, n_journal_chunks=self.n_journal_chunks + len(records))
        return manifest._end_transaction(records)

    def _end_transaction(self, records: list[ChangelogRecord]) -> tuple[Self, list[ChangelogRecord]]:
        """Add `records` to the tail. Return the new manifest, and `records` followed by its own record."""
        values = [*(value for _, value in records), None, None]  # With the manifest and the commit marker.
        manifest = dataclasses.replace(
            self,
            n_tail_offsets=self.n_tail_offsets + len(values),
            n_tail_bytes=self.n_tail_bytes + _count_record_bytes(values),
        )
        return manifest, [*records, (MANIFEST_KEY, json.dumps(manifest.to_state()).encode())]
