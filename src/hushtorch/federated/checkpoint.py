"""A run's checkpoint: one SQLite file, to which each round adds its changes in one transaction.

So a kill leaves the last whole round, and a round writes only the state of its own clients.
"""

import contextlib
import itertools
import re
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from hushtorch.errors import DataError, DataWarning, UsageError
from hushtorch.federated import sqlite_files
from hushtorch.federated.history import Record
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.server import RoundResult, ServerState
from hushtorch.federated.sqlite_files import FORMAT_VERSION, PIECE_COLUMNS, from_pieces, to_pieces

_APPLICATION = int.from_bytes(b"hush")
_MODEL, _SERVER = -2, -1
"""Values of the `owner` column. From 0 up it is a client's number, and `_MODEL - n` is the model
that round n sent, while a client of FedBuff still trains on it."""
_LATER_SETTINGS = ("local", "compress", "clock", "collate_fn")
"""A file that lacks one of these is from a run without it."""
_TABLES = {
    "settings": "(name TEXT PRIMARY KEY, value TEXT)",
    "rounds": "(number INTEGER PRIMARY KEY, parts_released INTEGER, record BLOB)",
    "tensors": f"(owner INTEGER, name TEXT, {PIECE_COLUMNS}, PRIMARY KEY (owner, name, piece))",
}
_NUMPY_NUMBER = re.compile(r"np\.(u?int\d+|float\d+)\(([-+.\de]+)\)")


class RunCheckpoint:
    def __init__(self, path: str | Path, settings: Mapping[str, str]) -> None:
        self.path, self._settings = Path(path), settings

    def has_rounds(self) -> bool:
        if not self.path.exists():
            return False
        with self._transaction("read") as database:
            return bool(self._version(database))

    def save(self, server: ServerState, round: RoundResult) -> None:
        """Adds a round, with the server's model and state after it."""
        (record, changed, released), tensors = round, []
        # Of the earlier models, only the one that this round sent can be new.
        models = {_MODEL: server.model, _MODEL - record.round: server.earlier.get(record.round)}
        for owner, model in models.items() if record.round else [(_MODEL, server.model)]:
            if model:
                buffers = zip(server.flat.buffer_names, model.buffers, strict=True)
                tensors += [(owner, "", model.weights), *((owner, *each) for each in buffers)]
        tensors += [(_SERVER, *each) for each in server.state.items()]
        tensors += [(n, name, t) for name, kept in changed.items() for n, t in kept.items()]
        if changed and server.settings.hides_clients and server.is_client_state_private:
            warnings.warn(
                f"{self.path} has the clients' own state, which neither noise nor secret sharing "
                "protects: guard it as you would their data",
                DataWarning,
                stacklevel=3,
            )
        with self._transaction("write") as database:
            sqlite_files.prepare(database, version := self._version(database), _TABLES)
            if not version:
                database.execute(f"PRAGMA application_id = {_APPLICATION}")
                database.executemany("INSERT INTO settings VALUES (?, ?)", self._settings.items())
            encoded = msgspec.msgpack.encode(_with_ids(record, _storable))
            database.execute(
                "INSERT INTO rounds VALUES (?, ?, ?)", (record.round, released, encoded)
            )
            earlier = database.execute(
                "SELECT DISTINCT owner FROM tensors WHERE owner < ?", [_MODEL]
            )
            unused = [
                owner for (owner,) in earlier.fetchall() if _MODEL - owner not in server.earlier
            ]
            for owner in _SERVER, *unused:
                database.execute("DELETE FROM tensors WHERE owner = ?", [owner])
            for owner, name, tensor in tensors:
                database.execute("DELETE FROM tensors WHERE owner = ? AND name = ?", (owner, name))
                rows = ((owner, name, *piece) for piece in to_pieces(tensor))
                database.executemany("INSERT INTO tensors VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def load_into(self, server: ServerState) -> None:
        with self._transaction("read") as database:
            sqlite_files.require_intact(database, version := self._version(database))
            self._require_same_run(dict(database.execute("SELECT name, value FROM settings")))
            _load_rounds(database, server)
            _load_tensors(database, server, "owner, name" if version == 1 else "owner, name, piece")

    def _require_same_run(self, saved: Mapping[str, str]) -> None:
        """Compares only the settings that the file has, as an earlier release saved fewer."""
        for name, value in (dict.fromkeys(_LATER_SETTINGS, "None") | {**saved}).items():
            if name not in self._settings or not isinstance(value, str):
                raise sqlite3.DataError(f"it has the unknown setting {name!r}")
            if _without_numpy(value) != _without_numpy(self._settings[name]):
                raise UsageError(
                    f"{self.path} is from another run: its {name} is {value}, not "
                    f"{self._settings[name]}. Use the same, or name another file."
                )

    def _version(self, database: sqlite3.Connection) -> int:
        """0 for an empty file, which is what a kill during the very first save leaves."""
        (application,) = database.execute("PRAGMA application_id").fetchone()
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not application and not database.execute("SELECT 1 FROM sqlite_master").fetchone():
            return 0
        if application != _APPLICATION:
            raise DataError(
                f"{self.path} is not a hushtorch checkpoint, or is damaged: name another file"
            )
        if not 1 <= version <= FORMAT_VERSION:
            raise DataError(
                f"{self.path} has format version {version}, and this hushtorch reads up to "
                f"{FORMAT_VERSION}: upgrade it. If no newer one wrote the file, it is damaged."
            )
        return int(version)

    @contextlib.contextmanager
    def _transaction(self, doing: str) -> Iterator[sqlite3.Connection]:
        try:
            with sqlite_files.transaction(self.path) as database:
                yield database
        except (*sqlite_files.ERRORS, msgspec.DecodeError, OverflowError) as error:
            hint = "It is as it was."
            if doing == "read":
                hint = "It is damaged, or no checkpoint: resume from a copy, or name another file."
            raise DataError(
                f"cannot {doing} the checkpoint {self.path}: {error}. {hint}"
            ) from error


def _load_rounds(database: sqlite3.Connection, server: ServerState) -> None:
    """Format 1 has no checksum, so what its rows hold is checked here."""
    ids = {_storable(each): each for each in server.population.every_id()}
    query = "SELECT number, parts_released, record FROM rounds ORDER BY number"
    for number, released, encoded in database.execute(query):
        if not isinstance(encoded, bytes) or not isinstance(released, int) or released < 0:
            raise sqlite3.DataError(f"round {number} is unreadable")
        record = msgspec.msgpack.decode(encoded, type=Record)
        if not number == record.round == len(server.records):
            raise sqlite3.DataError(f"round {len(server.records)} is missing")
        server.records.append(_with_ids(record, lambda each: ids.get(each, each)))
        if server.accountant:
            server.accountant.rounds[released] += 1
    if not server.records:
        raise sqlite3.DataError("its rounds are missing")


def _load_tensors(database: sqlite3.Connection, server: ServerState, order: str) -> None:
    models: dict[int, dict[str, Tensor]] = {_MODEL: {}}
    columns = "owner, name, dtype, shape, crc32, bytes"
    rows = database.execute(f"SELECT {columns} FROM tensors ORDER BY {order}")
    for (owner, name), pieces in itertools.groupby(rows, lambda row: row[:2]):
        tensor = from_pieces(pieces).to(server.model.weights.device)
        if owner <= _MODEL:
            models.setdefault(owner, {})[name] = tensor
        elif owner == _SERVER:
            server.state[name] = tensor
        else:
            server.client_state.setdefault(name, {})[owner] = tensor
    names = ["", *server.flat.buffer_names]
    for owner, model in models.items():
        if not model.keys() >= {*names}:
            raise sqlite3.DataError("a part of its model is missing")
        server.earlier[_MODEL - owner] = Snapshot(model[""], [model[name] for name in names[1:]])
    server.model = server.earlier.pop(0)


def _without_numpy(text: str) -> str:
    """Rewrites np.int64(3) as 3, so that a setting may be given either way."""
    return _NUMPY_NUMBER.sub(lambda found: repr(getattr(np, found[1])(found[2]).item()), text)


def _storable(client: object) -> object:
    """A client's id may be any key of a dict, such as a tuple. Unusual ids are stored as text."""
    is_plain = type(client) is str or (type(client) is int and abs(client) < 2**63)
    return client if is_plain else repr(client)


def _with_ids(record: Record, convert: Callable[[Any], Any]) -> Record:
    """A copy, with each client's id converted."""
    replace = msgspec.structs.replace

    def rows(old: list[Any] | None) -> list[Any] | None:
        return old and [replace(row, client=convert(row.client)) for row in old]

    lists = {name: getattr(record, name) for name in ("stragglers", "dropouts", "rejected")}
    ids = {name: old and [*map(convert, old)] for name, old in lists.items()}
    scores = {name: replace(old, clients=rows(old.clients)) for name, old in record.scores.items()}
    ages = record.staleness and [(convert(client), age) for client, age in record.staleness]
    return replace(record, staleness=ages, costs=rows(record.costs), scores=scores, **ids)
