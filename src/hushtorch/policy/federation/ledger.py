"""What a worker must remember of federated rounds beyond one session, in one SQLite file.

Its tables are:

turns   a digest of each report that this owner has shared, so that it shares none twice
sums    for each report that this aggregator has summed (`contribution`), a digest of that sum's
        participants (`company`)
states  what an algorithm keeps at this owner between rounds. `lineage` is the run's state id
"""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.federated import sqlite_files
from hushtorch.federated.sqlite_files import FORMAT_VERSION, PIECE_COLUMNS, from_pieces, to_pieces

PRIVATE_STATE = "\nprivate"
"""It follows the name of a data set, for the state of its runs under DP-SGD."""
HISTORY = "history:"
"""The name, in a state, of a digest of all the jobs that made it."""
_RUNS_KEPT = 8
"""For each data set. No run says when it has ended for good, as it may be resumed."""
_STATE_KEYS = "data, lineage, round, name"
_TABLES = {
    "turns": "(turn BLOB PRIMARY KEY) WITHOUT ROWID",
    "sums": "(contribution BLOB PRIMARY KEY, company BLOB) WITHOUT ROWID",
    "states": f"(data TEXT, lineage INTEGER, round INTEGER, name TEXT, {PIECE_COLUMNS}, "
    f"PRIMARY KEY ({_STATE_KEYS}, piece))",
}
_OF_RUN = "FROM states WHERE data = :data AND lineage = :lineage"


class KeptRun(NamedTuple):
    """A run of which this owner has some state."""

    state_name: str
    """The data set's name, with `PRIVATE_STATE` after it for a run under DP-SGD."""
    state_id: int
    rounds: list[int]
    """In order. Only the coordinator knows whether the last one's report counted."""
    names: list[str]

    @property
    def data(self) -> str:
        return self.state_name.removesuffix(PRIVATE_STATE)

    @property
    def is_private(self) -> bool:
        return self.state_name.endswith(PRIVATE_STATE)


class LedgerFile:
    tables: ClassVar[Mapping[str, str]]
    advice: ClassVar[str]
    """What the owner should do if the file is damaged."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_checked = path, False

    def _prepare(self, database: sqlite3.Connection) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise WorkerError(
                f"{self._path.name} is from a newer hushtorch, or is damaged: upgrade this worker"
            )
        if version and not self._is_checked:  # Once a session, as it reads the whole file.
            sqlite_files.require_intact(database, version)
        self._is_checked = True
        sqlite_files.prepare(database, version, self.tables)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with sqlite_files.ledger_transaction(self._path, timeout=30) as database:
                self._prepare(database)
                yield database
        except (*sqlite_files.ERRORS, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise WorkerError(
                f"a worker cannot use its {self._path.name}: {reason}. If the file is damaged, its "
                f"owner should {self.advice}."
            ) from error


class Ledger(LedgerFile):
    tables = _TABLES
    advice = "move it away: clients' state then starts again from zeros"

    def record_report(self, report: bytes) -> bool:
        """Records that an owner shares a report. Returns False if it has done so before."""
        with self._transaction() as database:
            added = database.execute("INSERT OR IGNORE INTO turns VALUES (?)", [report])
            return bool(added.rowcount)

    def record_sum(self, reports: Sequence[bytes], participants: bytes) -> bool:
        """Records a sum. Returns False instead if a report was in one with other participants."""
        rows = [(report, participants) for report in reports]
        with self._transaction() as database:
            query = "SELECT 1 FROM sums WHERE contribution = ? AND company != ?"
            if any(database.execute(query, row).fetchone() for row in rows):
                return False
            database.executemany("INSERT OR IGNORE INTO sums VALUES (?, ?)", rows)
            return True

    def kept_runs(self) -> list[KeptRun]:
        """The one that trained last comes first."""
        runs: dict[tuple[str, int], tuple[set[int], set[str]]] = {}
        with self._transaction() as database:
            query = f"SELECT {_STATE_KEYS} FROM states ORDER BY rowid DESC"
            for data, state_id, round, name in database.execute(query):
                rounds, names = runs.setdefault((data, state_id), (set(), set()))
                rounds.add(round)
                names.add(name)
        return [
            KeptRun(*key, sorted(rounds), sorted(names)) for key, (rounds, names) in runs.items()
        ]

    def recall(
        self, data: str, version: tuple[int, int], training: int | None
    ) -> dict[str, Tensor]:
        """The state of `version`: a run's state id, and the last round whose report counted.

        `training` is the round that is about to train, if any. Other versions are then deleted.
        """
        key = {"data": data, "lineage": version[0], "used": version[1], "now": training}
        with self._transaction() as database:
            query = f"SELECT name, max(round) {_OF_RUN} AND round <= :used GROUP BY name"
            state = {}
            for name, latest in database.execute(query, key).fetchall():
                own, of_name = key | {"name": name, "latest": latest}, f"{_OF_RUN} AND name = :name"
                pieces = f"SELECT * {of_name} AND round = :latest ORDER BY piece"
                state[name] = from_pieces(database.execute(pieces, own))
                if training is not None:
                    database.execute(f"DELETE {of_name} AND round < :latest", own)
            if training is not None:
                database.execute(f"DELETE {_OF_RUN} AND round > :used AND round != :now", key)
            return state

    def remember(self, data: str, state_id: int, round: int, state: Mapping[str, Tensor]) -> None:
        """Stores a round's state. It takes effect only once the coordinator names this version."""
        with self._transaction() as database:
            for name, tensor in state.items():
                key = data, state_id, round, name
                database.execute(f"DELETE FROM states WHERE ({_STATE_KEYS}) = (?, ?, ?, ?)", key)
                rows = ((*key, *piece) for piece in to_pieces(tensor))
                database.executemany("INSERT INTO states VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            database.execute(
                "DELETE FROM states WHERE data = :data AND lineage NOT IN (SELECT lineage FROM "
                "states WHERE data = :data GROUP BY lineage ORDER BY max(rowid) DESC LIMIT :kept)",
                {"data": data, "kept": _RUNS_KEPT},
            )
