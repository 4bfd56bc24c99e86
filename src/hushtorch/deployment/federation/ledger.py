"""What a worker must remember beyond one session: one SQLite file in its state folder."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.federated.checkpoint import restored, stored_form
from hushtorch.outputs import open_private

FORMAT_VERSION = 1
_LINEAGES_KEPT = 8
"""Of each data set. No run says when it has ended for good, as it may be resumed."""
_TABLES = [
    "turns (turn BLOB PRIMARY KEY) WITHOUT ROWID",
    "sums (contribution BLOB PRIMARY KEY, company BLOB) WITHOUT ROWID",
    "states (data TEXT, lineage INTEGER, round INTEGER, name TEXT, dtype TEXT, shape TEXT, "
    "crc32 INTEGER, bytes BLOB, PRIMARY KEY (data, lineage, round, name))",
]
_OF_RUN = "FROM states WHERE data = :data AND lineage = :lineage"


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path

    def take_turn(self, turn: bytes) -> bool:
        """For an owner: True only the first time."""
        with self._transaction() as database:
            return bool(database.execute("INSERT OR IGNORE INTO turns VALUES (?)", [turn]).rowcount)

    def bind(self, contributions: Sequence[bytes], company: bytes) -> bool:
        """For an aggregator: False if any of these was in a sum with other company."""
        with self._transaction() as database:
            query = "SELECT 1 FROM sums WHERE contribution = ? AND company != ?"
            if any(database.execute(query, [each, company]).fetchone() for each in contributions):
                return False
            rows = [(each, company) for each in contributions]
            database.executemany("INSERT OR IGNORE INTO sums VALUES (?, ?)", rows)
            return True

    def recall(
        self, data: str, receipt: tuple[int, int], training: int | None
    ) -> dict[str, Tensor]:
        """A client's state, as the receipt names it. `training` for a round drops the rest."""
        key = {"data": data, "lineage": receipt[0], "used": receipt[1], "now": training}
        with self._transaction() as database:
            query = f"SELECT name, max(round), dtype, shape, crc32, bytes {_OF_RUN}"
            rows = database.execute(f"{query} AND round <= :used GROUP BY name", key).fetchall()
            if training is not None:
                database.execute(f"DELETE {_OF_RUN} AND round > :used AND round != :now", key)
                for name, latest, *_ in rows:
                    older = f"DELETE {_OF_RUN} AND name = :name AND round < :latest"
                    database.execute(older, key | {"name": name, "latest": latest})
            return {name: restored(*stored) for name, _, *stored in rows}

    def remember(self, data: str, lineage: int, round: int, state: Mapping[str, Tensor]) -> None:
        """It counts only once a receipt names this round."""
        rows = [(data, lineage, round, name, *stored_form(each)) for name, each in state.items()]
        with self._transaction() as database:
            database.executemany("REPLACE INTO states VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            database.execute(
                "DELETE FROM states WHERE data = :data AND lineage NOT IN (SELECT lineage FROM "
                "states WHERE data = :data GROUP BY lineage ORDER BY max(rowid) DESC LIMIT :kept)",
                {"data": data, "kept": _LINEAGES_KEPT},
            )

    def _prepare(self, database: sqlite3.Connection) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise WorkerError(f"{self._path.name} is from a newer hushtorch: upgrade this worker")
        if not version:
            for table in _TABLES:
                database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Sessions are processes of their own, and take turns."""
        try:
            os.close(open_private(self._path, os.O_CREAT | os.O_RDWR))
            connection = sqlite3.connect(self._path, timeout=30, isolation_level=None)
            with contextlib.closing(connection) as database:
                database.execute("BEGIN IMMEDIATE")
                self._prepare(database)
                yield database
                database.execute("COMMIT")
        except (sqlite3.Error, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise WorkerError(f"a worker cannot use its {self._path.name}: {reason}") from error
