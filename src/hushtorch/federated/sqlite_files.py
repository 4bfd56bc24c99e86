"""SQLite helpers for checkpoints and owners' ledgers: large tensors, and a checksum of all rows.

SQLite has no checksums. A flipped bit in its file can change a value, or make a row vanish, with no
error. So the table `checksum` holds the sum of every row's CRC-32, which triggers keep up to date.
A tensor's bytes are not in that sum, but their own CRC-32 is, and is checked when they are read.
"""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hushtorch.outputs import open_private
from hushtorch.runtime.aten.specs import DTYPE_NAMES, DTYPES
from hushtorch.runtime.weak import WeakSet

FORMAT_VERSION = 2
PIECE_COLUMNS = "piece INTEGER, dtype TEXT, shape TEXT, crc32 INTEGER, bytes BLOB"
ERRORS = (sqlite3.Error, UnicodeDecodeError)
"""What a damaged file raises. Decoding fails when SQLite's own message quotes damaged text."""
PIECE_BYTES = 1 << 26  # SQLite refuses a row of more than 10^9 bytes.


class Connection(sqlite3.Connection):
    """Closes its cursors too. A half-read one in a traceback would keep the file locked."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._cursors: WeakSet[sqlite3.Cursor] = WeakSet()

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        self._cursors.add(cursor := self.cursor())
        return cursor.execute(sql, parameters)

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.close()
        super().close()


@contextlib.contextmanager
def transaction(path: Path, begin: str = "BEGIN", timeout: float = 5) -> Iterator[Connection]:
    database = sqlite3.connect(path, timeout=timeout, isolation_level=None, factory=Connection)
    with contextlib.closing(database):
        database.execute(begin)
        yield database
        database.execute("COMMIT")


def ledger_transaction(path: Path, timeout: float) -> contextlib.AbstractContextManager[Connection]:
    """On a file that only this user may read. Each session is a process, so it locks throughout."""
    os.close(open_private(path, os.O_CREAT | os.O_RDWR))
    return transaction(path, "BEGIN IMMEDIATE", timeout)


def to_pieces(tensor: Tensor) -> Iterator[tuple[int, str, str, int, memoryview]]:
    """The values of `PIECE_COLUMNS` for each piece. An empty tensor has one."""
    raw = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    dtype, shape = DTYPE_NAMES[tensor.dtype], " ".join(map(str, tensor.shape))
    for piece, start in enumerate(range(0, max(len(raw), 1), PIECE_BYTES)):
        part = raw[start : start + PIECE_BYTES]
        yield piece, dtype, shape, zlib.crc32(part), part


def from_pieces(pieces: Iterable[Sequence[Any]]) -> Tensor:
    """The tensor in these rows, which are in order and end in the dtype, shape, CRC and bytes."""
    raw = bytearray()
    for *_, dtype, shape, crc32, part in pieces:  # noqa: B007 (each has the dtype and the shape)
        if not isinstance(part, bytes) or zlib.crc32(part) != crc32:
            raise sqlite3.DataError("a tensor fails its checksum")
        raw += part
    try:
        sizes, kind = [*map(int, shape.split())], DTYPES[dtype]
        flat = torch.frombuffer(raw, dtype=kind) if raw else torch.empty(0, dtype=kind)
        return flat.view(sizes).clone()  # A clone is aligned, so its sums round as usual.
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        raise sqlite3.DataError("a tensor's bytes do not fit its dtype and shape") from None


def prepare(database: sqlite3.Connection, version: int, tables: Mapping[str, str]) -> None:
    """Makes the tables of a new file, or migrates those of format 1, and starts to track changes.

    `tables` has the definition of each by name. From here on, do not UPDATE or REPLACE a row: the
    checksum follows only inserts and deletes.
    """
    for table, definition in tables.items():
        if not version:
            database.execute(f"CREATE TABLE {table} {definition}")
        elif version == 1 and PIECE_COLUMNS in definition:  # A tensor was one row: its piece 0.
            database.execute(f"ALTER TABLE {table} RENAME TO whole")
            database.execute(f"CREATE TABLE {table} {definition}")
            names = _summed_columns(database)[table]
            values = ", ".join("0" if name == "piece" else name for name in [*names, "bytes"])
            database.execute(f"INSERT INTO {table} SELECT {values} FROM whole ORDER BY rowid")
            database.execute("DROP TABLE whole")
    if version != FORMAT_VERSION:
        database.execute("CREATE TABLE checksum (total INTEGER)")
        database.execute("INSERT INTO checksum VALUES (?)", [_total(database)])
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    database.create_function("row_checksum", -1, _row_checksum)
    for table, columns in _summed_columns(database).items():
        for event, row, sign in ("INSERT", "new", "+"), ("DELETE", "old", "-"):
            values = ", ".join(f"{row}.{column}" for column in columns)
            database.execute(
                f"CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON {table} BEGIN "
                f"UPDATE checksum SET total = total {sign} row_checksum({values}); END"
            )


def require_intact(database: sqlite3.Connection, version: int) -> None:
    """Format 1 has no checksum."""
    if database.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
        raise sqlite3.DataError("its tables are inconsistent")
    if version != 1 and [*database.execute("SELECT * FROM checksum")] != [(_total(database),)]:
        raise sqlite3.DataError("its rows fail their checksum")


def _total(database: sqlite3.Connection) -> int:
    """The tables' definitions count too, as a column's type changes what is stored in it."""
    queries = ["SELECT sql FROM sqlite_master"] + [
        f"SELECT {', '.join(columns)} FROM {table}"
        for table, columns in _summed_columns(database).items()
    ]
    return sum(_row_checksum(*row) for query in queries for row in database.execute(query))


def _summed_columns(database: sqlite3.Connection) -> dict[str, list[str]]:
    tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'checksum'"
    columns = "SELECT name FROM pragma_table_info(?) WHERE name != 'bytes'"
    return {
        table: [name for (name,) in database.execute(columns, [table])]
        for (table,) in database.execute(tables).fetchall()
    }


def _row_checksum(*values: object) -> int:
    return zlib.crc32(ascii(values).encode())
