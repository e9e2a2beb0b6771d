"""Checkpoints in a state topic write only the chunks that have changed. The log is a list, with no broker."""

import json

import numpy as np
import pytest

from streamsvm import SVC
from streamsvm.io.checkpoint import read_checkpoint, serialize_checkpoint
from streamsvm.streaming.kafka.clients import TopicPartition
from streamsvm.streaming.kafka.state import changelog_manifest
from streamsvm.streaming.kafka.state.changelog_manifest import ChangelogManifest
from streamsvm.streaming.kafka.state.changelog_records import _ChangelogTailReader

WINDOW = 20_000


class ChangelogPartition:
    """A partition's log, in which None is a commit marker."""

    def __init__(self):
        self.manifest, self.log = ChangelogManifest(), []

    def commit(self, manifest, records):
        """Append a transaction, and return the size of its values."""
        self.manifest = manifest
        self.log += [*records, None]
        return sum(len(value or b"") for _, value in records)

    def write_checkpoint(self, buffers):
        return self.commit(*self.manifest.replace_checkpoint(buffers))

    def get_live_values(self):
        """Return what remains after compaction."""
        return {key: value for key, value in dict(filter(None, self.log)).items() if value is not None}

    def restore(self):
        """Replace the manifest as a new owner does. Return the state, and the bytes of each read."""
        reader, read_sizes = _ChangelogTailReader(TopicPartition("state", 1), len(self.log)), []
        while True:
            reader.restart_read()
            records = list(filter(None, self.log[-reader.tail_length :]))
            read_sizes.append(sum(len(value or b"") for _, value in records))
            for record in records:
                reader.add_record(*record)
            if (result := reader.assemble_state()) is not None:
                self.manifest, state = result
                return state, read_sizes


def make_buffers(start, missing_fraction=0.1):
    """Return the ids and the CSR arrays of a window that begins at row `start`."""
    rng = np.random.default_rng(0)
    rows = slice(start, start + WINDOW)
    values = rng.normal(size=(2 * WINDOW, 8))[rows]
    is_set = rng.random((2 * WINDOW, 8))[rows] >= missing_fraction
    ids = json.dumps([f"id{index}" for index in range(start, start + WINDOW)]).encode()
    indptr = np.append(0, is_set.sum(axis=1).cumsum())
    columns = np.nonzero(is_set)[1].astype(np.int32)
    return [b"prefix", ids, indptr.data, columns.data, values[is_set].data, np.zeros(0).data, b"%d" % start]


@pytest.mark.parametrize("missing_fraction", [0, 0.001, 0.3])
def test_sliding_window_writes_only_changed_chunks(missing_fraction):
    partition = ChangelogPartition()
    partition.write_checkpoint(make_buffers(0, missing_fraction))
    for start in (7, 50):
        partition.restore()
        buffers = make_buffers(start, missing_fraction)
        assert partition.write_checkpoint(buffers) < 0.12 * len(b"".join(buffers))
        assert partition.restore()[0].checkpoint.data == b"".join(buffers)


def test_restore_reads_bounded_tail_after_many_checkpoints():
    partition = ChangelogPartition()
    constant = np.random.default_rng(1).normal(size=50_000).data
    sizes = []
    for seed in range(40):
        buffers = [constant, np.random.default_rng(seed + 2).normal(size=10_000).data]
        sizes.append(partition.write_checkpoint(buffers))
        partition.commit(*partition.manifest.append_journal(b"message"))
        state, read_sizes = partition.restore()
        assert (state.checkpoint.data, state.journal) == (b"".join(buffers), b"message")
        assert len(read_sizes) == 2 and read_sizes[1] < 4.3 * len(state.checkpoint.data)
    assert sum(size > constant.nbytes for size in sizes) == 3


def test_shrinking_checkpoint_deletes_unused_chunks_and_index_records(monkeypatch):
    monkeypatch.setattr(changelog_manifest, "_MAX_RECORD_BYTES", 64)
    partition = ChangelogPartition()
    partition.write_checkpoint(make_buffers(0))
    assert partition.restore()[0].checkpoint.data == b"".join(make_buffers(0))
    assert partition.manifest.n_index_chunks > 1
    partition.write_checkpoint([b"small"])
    assert partition.get_live_values().keys() == {b"checkpoint/0", b"index/0", b"head"}


def test_no_live_record_contains_erased_sample():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 200))
    model, partition = SVC(), ChangelogPartition()
    model.learn_many(X, X[:, 0] > 0, ids=["alice" if index == 200 else f"id{index}" for index in range(400)])
    secrets = [b"alice", *(value.tobytes() for value in X[200])]

    def count_live_secrets():
        live_bytes = b"".join(partition.get_live_values().values())
        return sum(secret in live_bytes for secret in secrets)

    full_size = partition.write_checkpoint(serialize_checkpoint(model, None))
    assert count_live_secrets() == len(secrets)
    partition.commit(*partition.manifest.append_journal(b"alice"))
    partition.restore()
    model.forget("alice")
    assert partition.write_checkpoint(serialize_checkpoint(model, None)) < full_size / 4
    assert count_live_secrets() == 0
    assert read_checkpoint(partition.restore()[0].checkpoint)[0].held_ids() == model.held_ids()


def test_missing_chunk_and_newer_format_are_rejected():
    partition = ChangelogPartition()
    partition.write_checkpoint(make_buffers(0))
    del partition.log[3]
    with pytest.raises(ValueError, match="lacks some of its records"):
        partition.restore()
    partition.log.append((b"head", b'{"format": 3}'))
    with pytest.raises(ValueError, match="has format 3, newer than 2"):
        partition.restore()
