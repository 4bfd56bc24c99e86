"""What a worker remembers so that two releases cannot differ by a few rows, or by one owner.

The file `differences.sqlite` has the tables:

secret    this owner's key, from which its groups of rows and their orders are drawn
versions  a keyed hash of each row, for each version of a data set that this owner has reported on
sums      for each sum of this aggregator's, a digest of what each owner's part rested on
"""

import functools
import hashlib
import os
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, TypeAlias

import msgspec
import numpy as np
from torch import Tensor

from hushtorch.federated.sqlite_files import PIECE_COLUMNS, from_pieces, to_pieces
from hushtorch.policy.federation.ledger import LedgerFile

SumParts: TypeAlias = Mapping[bytes, tuple[bytes, int]]
"""By owner: a digest of its part, and the fewest owners that a difference with it must be over."""


class DifferenceLedger(LedgerFile):
    tables: ClassVar = {
        "secret": "(key BLOB)",
        "versions": f"(version BLOB, {PIECE_COLUMNS}, PRIMARY KEY (version, piece))",
        "sums": "(topic BLOB, parts BLOB, PRIMARY KEY (topic, parts)) WITHOUT ROWID",
    }
    advice = "restore it from a backup: without it, earlier reports are forgotten"

    def __init__(self, state_folder: Path) -> None:
        super().__init__(state_folder / "differences.sqlite")

    def secret_digest(self, content: bytes, size: int = 16) -> bytes:
        return hashlib.blake2b(content, key=self._key, digest_size=size).digest()

    def rows_changed(self, hashes: Tensor, least: int, records: bool = False) -> int:
        """By how many rows these differ from an earlier version, if by under `least`. Else 0.

        `hashes` are sorted and distinct. With `records`, rows that pass become a version.
        """
        version = self.version_of(hashes)
        with self._transaction() as database:
            earlier = [
                each for (each,) in database.execute("SELECT DISTINCT version FROM versions")
            ]
            if version in earlier:
                return 0
            for each in earlier:
                other = _hashes_of(database, each)
                common = len(np.intersect1d(hashes, other, assume_unique=True))
                if common and (changed := max(len(hashes), len(other)) - common) < least:
                    return changed
            if records:
                rows = ((version, *piece) for piece in to_pieces(hashes))
                database.executemany("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?)", rows)
            return 0

    def version_of(self, hashes: Tensor) -> bytes:
        return self.secret_digest(hashes.numpy().tobytes())

    def record_sum(self, topics: Mapping[bytes, tuple[SumParts, bool]]) -> bytes | None:
        """Records a sum under each topic. If it is too like an earlier one, returns that topic.

        The flag says whether an owner that is in only one of two sums counts as a difference.
        """
        with self._transaction() as database:
            for topic, (parts, counts_absent) in topics.items():
                for (stored,) in database.execute(
                    "SELECT parts FROM sums WHERE topic = ?", [topic]
                ):
                    other = msgspec.msgpack.decode(stored, type=dict[bytes, tuple[bytes, int]])
                    if isolates(parts, other, counts_absent):
                        return topic
            for topic, (parts, _) in topics.items():
                encoded = msgspec.msgpack.encode(dict(sorted(parts.items())))
                database.execute("INSERT OR IGNORE INTO sums VALUES (?, ?)", [topic, encoded])
            return None

    @functools.cached_property
    def _key(self) -> bytes:
        with self._transaction() as database:
            if not (found := database.execute("SELECT key FROM secret").fetchone()):
                database.execute("INSERT INTO secret VALUES (?)", found := [os.urandom(32)])
            return bytes(found[0])


def isolates(first: SumParts, second: SumParts, counts_absent: bool) -> bool:
    """Whether some parts cancel in the difference of two sums, and leave too few owners in it."""
    common = first.keys() & second.keys()
    same = {owner for owner in common if first[owner][0] == second[owner][0]}
    left = ({*first, *second} if counts_absent else common) - same
    needed = (each[owner][1] for each in (first, second) for owner in left if owner in each)
    return bool(same) and len(left) < max(needed, default=0)


def _hashes_of(database: sqlite3.Connection, version: bytes) -> Tensor:
    query = "SELECT * FROM versions WHERE version = ? ORDER BY piece"
    return from_pieces(database.execute(query, [version]))
