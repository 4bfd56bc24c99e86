"""A run's checkpoint: one SQLite file, to which each round adds its changes in one transaction.

So a kill leaves the last whole round, and a round writes only the state of its own clients.
"""

import contextlib
import sqlite3
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from hushtorch.errors import DataError, DataWarning, UsageError
from hushtorch.federated.history import Record
from hushtorch.federated.local.flat import Snapshot, bytes_of
from hushtorch.federated.server import Server
from hushtorch.federated.simulator.run import Run
from hushtorch.workers.aten.specs import DTYPE_NAMES, DTYPES

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"hush")
_MODEL, _SERVER = -2, -1
"""Owners of tensors. The others are the clients' numbers."""
_TABLES = [
    "settings (name TEXT PRIMARY KEY, value TEXT)",
    "rounds (number INTEGER PRIMARY KEY, parts_released INTEGER, record BLOB)",
    "tensors (owner INTEGER, name TEXT, dtype TEXT, shape TEXT, crc32 INTEGER, bytes BLOB, "
    "PRIMARY KEY (owner, name))",
]


class Checkpoint:
    def __init__(self, path: str | Path, description: Mapping[str, str]) -> None:
        self.path, self._description = Path(path), description

    def has_rounds(self) -> bool:
        if not self.path.exists():
            return False
        with self._transaction("read") as database:
            return self._is_started(database)

    def save(
        self, run: Server, remembered: Mapping[str, Mapping[int, Tensor]], released: int
    ) -> None:
        """Adds the run's last round, with what its clients `remembered`."""
        record, model = run.records[-1], run.model
        buffers = zip(run.flat.buffer_names, model.buffers, strict=True)
        tensors = [(_MODEL, "", model.weights), *((_MODEL, *each) for each in buffers)]
        tensors += [(_SERVER, *each) for each in run.state.items()]
        tensors += [(n, name, t) for name, kept in remembered.items() for n, t in kept.items()]
        if remembered and run.settings.hides_clients and isinstance(run, Run):
            warnings.warn(
                f"{self.path} has the clients' own state, which neither noise nor secret sharing "
                "protects: guard it as you would their data",
                DataWarning,
                stacklevel=3,
            )
        with self._transaction("write") as database:
            if not self._is_started(database):
                for table in _TABLES:
                    database.execute(f"CREATE TABLE {table}")
                database.execute(f"PRAGMA application_id = {_APPLICATION}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                database.executemany(
                    "INSERT INTO settings VALUES (?, ?)", self._description.items()
                )
            row = record.round, released, msgspec.msgpack.encode(record)
            database.execute("INSERT INTO rounds VALUES (?, ?, ?)", row)
            database.execute("DELETE FROM tensors WHERE owner = ?", [_SERVER])
            rows = ((owner, name, *stored_form(tensor)) for owner, name, tensor in tensors)
            database.executemany("REPLACE INTO tensors VALUES (?, ?, ?, ?, ?, ?)", rows)

    def load_into(self, run: Server) -> None:
        with self._transaction("read") as database:
            saved = dict(database.execute("SELECT name, value FROM settings"))
            for name, value in saved.items():
                if value != self._description.get(name):
                    raise UsageError(
                        f"{self.path} is from another run: its {name} is {value}, not "
                        f"{self._description.get(name)}. Use the same, or name another file."
                    )
            query = "SELECT parts_released, record FROM rounds ORDER BY number"
            for released, record in database.execute(query):
                run.records.append(msgspec.msgpack.decode(record, type=Record))
                if run.accountant:
                    run.accountant.rounds[released] += 1
            model: dict[str, Tensor] = {}
            for owner, name, *stored in database.execute("SELECT * FROM tensors"):
                tensor = restored(*stored).to(run.model.weights.device)
                if owner >= 0:
                    run.memory.setdefault(name, {})[owner] = tensor
                else:
                    (model if owner == _MODEL else run.state)[name] = tensor
            run.model = Snapshot(model[""], [model[name] for name in run.flat.buffer_names])

    def _is_started(self, database: sqlite3.Connection) -> bool:
        """An empty file is what a kill during the very first save leaves."""
        if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return False
        if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
            raise DataError(f"{self.path} is not a hushtorch checkpoint: name another file")
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT_VERSION:
            raise DataError(
                f"{self.path} has format version {version}, and this hushtorch reads "
                f"{FORMAT_VERSION}: upgrade it"
            )
        return True

    @contextlib.contextmanager
    def _transaction(self, doing: str) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as database:
                database.execute("BEGIN")
                yield database
                database.execute("COMMIT")
        except (sqlite3.Error, msgspec.DecodeError, KeyError, OverflowError) as error:
            hint = "It is damaged, or no checkpoint." if doing == "read" else "It is as it was."
            raise DataError(
                f"cannot {doing} the checkpoint {self.path}: {error}. {hint}"
            ) from error


def stored_form(tensor: Tensor) -> tuple[str, str, int, bytes]:
    raw = bytes_of(tensor)
    return DTYPE_NAMES[tensor.dtype], " ".join(map(str, tensor.shape)), zlib.crc32(raw), raw


def restored(dtype: str, shape: str, crc32: int, raw: bytes) -> Tensor:
    if zlib.crc32(raw) != crc32:
        raise sqlite3.DataError("a tensor fails its checksum")
    tensor = torch.empty([*map(int, shape.split())], dtype=DTYPES[dtype])
    tensor.view(-1).view(torch.uint8).numpy().data[:] = raw
    return tensor
