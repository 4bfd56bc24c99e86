"""One holder's file of one save.

    "HUSHSAVE" | version, u32 | header's length, u64 | header | shares | SHA-256 of all before

The header is MessagePack. The shares are int64, in row-major order. All is little-endian.
"""

import hashlib
import math
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import torch
from torch import Tensor

from hushtorch.errors import DataError
from hushtorch.outputs import open_private
from hushtorch.protocols.alarm import ALARM_BYTES
from hushtorch.ring.words import Shape
from hushtorch.runtime.saves.messages import SaveId
from hushtorch.runtime.transport.messages import WorkerId

FORMAT_VERSION = 1
_MAGIC = b"HUSHSAVE"
_START = struct.Struct("<8sIQ")
_WORD = np.dtype("<i8")
_DIGEST_BYTES, _CHUNK_BYTES = 32, 1 << 20
_DAMAGED = "is truncated or damaged. Put it back from that holder's backup."


class SaveHeader(msgspec.Struct, frozen=True, omit_defaults=True):
    save_id: SaveId = msgspec.field(name="stamp")
    holder: WorkerId
    holders: tuple[WorkerId, ...]
    manifest: bytes
    shapes: list[Shape]
    labels: list[bytes] = msgspec.field(name="marks")
    """Each share's taint label. Without it, a loaded share would count as no owner's data."""
    alarms: dict[int, bytes] = {}
    """This holder's part of each alarm, by the index of its share."""

    def file_bytes(self) -> int:
        return _START.size + len(msgspec.msgpack.encode(self)) + self.share_bytes() + _DIGEST_BYTES

    def share_bytes(self) -> int:
        return _WORD.itemsize * sum(map(math.prod, self.shapes))


def write(path: Path, header: SaveHeader, shares: Iterable[Tensor]) -> None:
    """Returns once the file is on the disk."""
    encoded, digest = msgspec.msgpack.encode(header), hashlib.sha256()
    with open(path, "xb", opener=open_private) as file:

        def put(content: bytes | memoryview) -> None:
            digest.update(content)
            file.write(content)

        put(_START.pack(_MAGIC, FORMAT_VERSION, len(encoded)) + encoded)
        for share in shares:
            put(share.cpu().contiguous().view(-1).numpy().astype(_WORD, copy=False).data)
        file.write(digest.digest())
        file.flush()
        os.fsync(file.fileno())


def read_header(file: BinaryIO) -> SaveHeader:
    """Verifies the file and seeks to its first share. An error continues "the file ..."."""
    size = os.fstat(file.fileno()).st_size - _DIGEST_BYTES
    if size < _START.size:
        raise DataError(_DAMAGED)
    magic, version, length = _START.unpack(file.read(_START.size))
    if magic == _MAGIC and version > FORMAT_VERSION:
        raise DataError(
            f"has format version {version}, and that holder's hushtorch reads {FORMAT_VERSION}. "
            "Upgrade it."
        )
    if (magic, version) != (_MAGIC, FORMAT_VERSION) or length > size or not _is_intact(file, size):
        raise DataError(_DAMAGED)
    file.seek(_START.size)
    try:
        header = msgspec.msgpack.decode(file.read(length), type=SaveHeader)
    except (msgspec.DecodeError, UnicodeError):
        raise DataError(_DAMAGED) from None
    if (
        any(each < 0 for shape in header.shapes for each in shape)
        or len(header.labels) != len(header.shapes)
        or any(len(each) != ALARM_BYTES for each in header.alarms.values())
        or _START.size + length + header.share_bytes() != size
    ):
        raise DataError(_DAMAGED)
    return header


def read_share(file: BinaryIO, shape: Shape) -> Tensor:
    words = np.frombuffer(file.read(_WORD.itemsize * math.prod(shape)), _WORD)
    return torch.from_numpy(words.astype(np.int64)).view(shape)


def _is_intact(file: BinaryIO, size: int) -> bool:
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, size, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, size - start)))
    return digest.digest() == file.read()
