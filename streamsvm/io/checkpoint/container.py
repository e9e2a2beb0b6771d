"""The binary layout of a checkpoint: a fixed prefix, a JSON header, the arrays, and a CRC-32 checksum."""

import io
import json
import math
import os
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from streamsvm.migrations.model import FORMAT_VERSION

FilePath = str | os.PathLike[str]

_MAGIC = b"\x89SVM\r\n\x1a\n"
_PREFIX = struct.Struct("<8sIQ")  # The magic bytes, the format version, and the header's length.
_CHECKSUM = struct.Struct("<I")
_DTYPES = ("<f8", "<i8", "<i4")
_MAX_HEADER_BYTES = 2**30
# A file with more bytes than this beyond the arrays that its header describes is rejected without reading
# them. A smaller excess is left to the checksum.
_MAX_TRAILING_BYTES = 2**26
DECODING_ERRORS = (AttributeError, KeyError, IndexError, TypeError, ValueError)


@dataclass(frozen=True)
class InMemoryCheckpoint:
    """The bytes of a checkpoint, with a name for error messages."""

    name: str
    data: bytes

    def __str__(self) -> str:
        return self.name


CheckpointSource = FilePath | InMemoryCheckpoint


def serialize_container(header: dict[str, Any]) -> list[Any]:
    """Return the buffers of a checkpoint file with the given `header`.

    Each array in `header["machines"]` (the engine snapshots) and then in `header["tuning"]` is replaced by
    its dtype and shape. The data of the arrays follows the JSON header, in that order.
    """
    arrays: list[Any] = []

    def extract_array(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value.item() if isinstance(value, np.generic) else value
        arrays.append(np.ascontiguousarray(value, value.dtype.newbyteorder("<")))
        return {"dtype": arrays[-1].dtype.str, "shape": value.shape}

    snapshots = [
        {key: extract_array(value) for key, value in snapshot.items()} for snapshot in header["machines"]
    ]
    tuning = {key: extract_array(value) for key, value in header["tuning"].items()}
    header_bytes = json.dumps(header | {"machines": snapshots, "tuning": tuning}).encode()
    if len(header_bytes) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"the checkpoint header has {len(header_bytes):,} bytes of ids and names, over the limit of "
            f"{_MAX_HEADER_BYTES:,}: pickle this model instead"
        )
    buffers = [
        _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(header_bytes)),
        header_bytes,
        *(array.reshape(-1).data for array in arrays),
    ]
    checksum = 0
    for buffer in buffers:
        checksum = zlib.crc32(buffer, checksum)
    return [*buffers, _CHECKSUM.pack(checksum)]


def _parse_array_description(description: Mapping[str, Any]) -> tuple[np.dtype[Any], int]:
    """Return the dtype and the number of elements of an array that the header describes."""
    return np.dtype(_DTYPES[_DTYPES.index(description["dtype"])]), math.prod(map(int, description["shape"]))


def _parse_header(header_bytes: bytes) -> tuple[Any, int]:
    """Return the parsed header, and the total size in bytes of the arrays that it describes.

    A decoding error is returned in place of the header, so that a checksum mismatch can be reported first.
    """
    try:
        header = json.loads(header_bytes)
        values = [value for section in (*header["machines"], header["tuning"]) for value in section.values()]
        array_specs = [_parse_array_description(value) for value in values if isinstance(value, dict)]
    except DECODING_ERRORS as error:
        return error, 0
    return header, sum(dtype.itemsize * count for dtype, count in array_specs)


def read_container(path: CheckpointSource) -> tuple[int, dict[str, Any]]:
    """Read and verify a checkpoint. Return its format version, and its header with the arrays restored."""
    corruption_message = f"the checkpoint {path} is truncated or altered"
    with io.BytesIO(path.data) if isinstance(path, InMemoryCheckpoint) else Path(path).open("rb") as file:
        size = len(path.data) if isinstance(path, InMemoryCheckpoint) else os.fstat(file.fileno()).st_size
        prefix = file.read(_PREFIX.size)
        if not _MAGIC.startswith(prefix[: len(_MAGIC)]):
            raise ValueError(f"{path} is not a streamsvm checkpoint")
        if len(prefix) < _PREFIX.size:
            raise ValueError(f"the checkpoint {path} is truncated")
        _, version, header_length = _PREFIX.unpack(prefix)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint {path} has format {version}, newer than {FORMAT_VERSION}: upgrade streamsvm"
            )
        n_data_bytes = size - _PREFIX.size - header_length - _CHECKSUM.size
        if n_data_bytes < 0 or header_length > _MAX_HEADER_BYTES:
            raise ValueError(f"{corruption_message}: its header cannot have {header_length:,} bytes")
        header_bytes = file.read(header_length)
        header, n_described_bytes = _parse_header(header_bytes)
        if n_data_bytes > n_described_bytes + _MAX_TRAILING_BYTES:
            raise ValueError(
                f"{corruption_message}: it has {n_data_bytes - n_described_bytes:,} bytes "
                "more than its header describes"
            )
        data = np.empty(n_data_bytes, dtype=np.uint8).data
        file.readinto(data)
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(zlib.crc32(data, zlib.crc32(prefix + header_bytes))):
            raise ValueError(f"{corruption_message}: its checksum does not match")
    try:
        return version, _attach_arrays(header, data)
    except DECODING_ERRORS as error:
        raise make_malformed_error(path, error) from error


def _attach_arrays(header: Any, data: memoryview) -> dict[str, Any]:
    """Return `header` with each array description replaced by the next array in `data`."""
    if isinstance(header, Exception):
        raise header

    def restore_array(value: Any) -> Any:
        nonlocal data
        if not isinstance(value, dict):
            return value
        dtype, count = _parse_array_description(value)
        array = np.frombuffer(data, dtype, count).reshape(value["shape"])
        data = data[array.nbytes :]
        return np.require(array, dtype.newbyteorder("="), ["A", "W"])

    snapshots = [
        {key: restore_array(value) for key, value in snapshot.items()} for snapshot in header["machines"]
    ]
    tuning = {key: restore_array(value) for key, value in header["tuning"].items()}
    return {**header, "machines": snapshots, "tuning": tuning}


def make_malformed_error(path: CheckpointSource, error: Exception) -> ValueError:
    """Return the error for a checkpoint that has a valid checksum, but whose decoding raised `error`."""
    return ValueError(f"the checkpoint {path} is malformed: {error!r}")
