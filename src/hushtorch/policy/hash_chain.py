"""A log of JSON lines in which a change to any line shows.

A line ends with three fields: its number `line`, the `previous` hash, and its own `hash`, which is
the SHA-256 of all its bytes before `,"hash"`. A line without them, which is either from before the
chain began or torn, has the hash SHA-256(previous hash in hex + its bytes).

The head, a file beside the log, has the last number and hash. So a cut-off tail shows too, and an
append need not read the log. An append goes on from the head and not from the last line, so it
never hides a change. The hashes have no key: whoever can write both files can make a new chain.
"""

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from hushtorch.policy.state_files import append_lines, open_for_worker, replace_file, sync_folder

_START = "0" * 64
_LOST = "f" * 64
"""The `previous` of a line that was written while the head was missing."""
_FIELDS = re.compile(
    rb',"line":([1-9]\d{0,17}),"previous":"([0-9a-f]{64})"(,"hash":"([0-9a-f]{64})"})\Z'
)
_LONGEST_FIELDS = 200
_OPENING = b'{"version":'


class ChainHead(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    line: int = 0
    hash: str = _START
    size: int = 0
    """The log's length in bytes, up to the end of that line."""

    def then(self, unchained: bytes) -> "ChainHead":
        return ChainHead(line=self.line + 1, hash=_sha256(self.hash.encode() + unchained))


class _ChainFields(NamedTuple):
    line: int
    previous: str
    hash: str
    is_intact: bool

    def follows(self, head: ChainHead) -> bool:
        return self.is_intact and (self.line, self.previous) == (head.line + 1, head.hash)


@dataclass
class ChainReport:
    head: ChainHead | None
    """None if the chain has not begun, or the head is lost."""
    lines: int = 0
    torn: list[int] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class ChainedLog:
    def __init__(self, path: Path) -> None:
        self.path, self.head_file = path, path.with_suffix(".head")

    def append(self, entry: bytes) -> None:
        """Adds a JSON object whose first field is `version`. Returns once it is on disk."""
        with open(self.path, "a+b", opener=open_for_worker) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            head = _caught_up(self.head() or self._begin(file), file)
            line = head.line + 1
            body = entry[:-1] + f',"line":{line},"previous":"{head.hash}"'.encode()
            append_lines(file, body + f',"hash":"{_sha256(body)}"}}\n'.encode())
            # After a crash here the head is behind, and the next append catches up.
            head = ChainHead(line=line, hash=_sha256(body), size=file.tell())
            replace_file(self.head_file, msgspec.json.encode(head))

    def head(self) -> ChainHead | None:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError, ValueError):
            head = msgspec.json.decode(self.head_file.read_bytes(), type=ChainHead)
            if re.fullmatch("[0-9a-f]{64}", head.hash) and min(head.line, head.size) >= 0:
                return head
        return None

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[tuple[ChainHead | None, Iterator[bytes]]]:
        """The head and the lines at one moment. Sessions may go on appending."""
        head = self.head()
        if not self.path.exists():
            yield head, iter(())
            return
        with self.path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            head, size = self.head(), os.fstat(file.fileno()).st_size
            fcntl.flock(file, fcntl.LOCK_UN)
            yield head, _lines(file, 0, size)

    def verify(self) -> ChainReport:
        """Names each break by its line in the file as it is now, and goes on from there."""
        with self.snapshot() as (head, lines):
            report, at = ChainReport(head), ChainHead()
            last_chained, is_after_break = 0, False
            has_met_head = head is None or head.line == 0
            for number, line in enumerate(lines, 1):
                report.lines, problem = number, None
                if (fields := _fields(line)) is None:
                    if is_torn(line):
                        report.torn.append(number)
                    elif last_chained or not _is_version_1(line):
                        problem = f"line {number} is not in the chain: it was inserted or changed"
                    at, is_after_break = at.then(line), is_after_break or bool(problem)
                else:
                    if not fields.is_intact:
                        problem = f"line {number} was changed"
                    elif not (fields.follows(at) or is_after_break):
                        problem = _why_broken(number, fields, at, last_chained)
                    at, last_chained = ChainHead(line=fields.line, hash=fields.hash), number
                    is_after_break = not fields.is_intact
                report.problems += [problem] if problem else []
                has_met_head |= head is not None and (at.line, at.hash) == (head.line, head.hash)
                if head and has_met_head and not last_chained and number > head.line:
                    # The chain had begun, though its first line never arrived.
                    last_chained = number
                    if not (problem or is_torn(line)):
                        report.problems.append(f"line {number} was inserted")
        if head is None and (last_chained or self.head_file.exists()):
            report.problems.append(
                f"{self.head_file.name} is missing or damaged, so lines after line {report.lines} "
                "may have been removed"
            )
        elif head and not has_met_head:
            report.problems.append(_why_short(report, head, at))
        return report

    def _begin(self, file: BinaryIO) -> ChainHead:
        """Takes in an older log. Its head comes first, so no chain is ever without one."""
        head, size = ChainHead(), os.fstat(file.fileno()).st_size
        is_lost = self.head_file.exists()
        for line in _lines(file, 0, size):
            head, is_lost = head.then(line), is_lost or _fields(line) is not None
        head = ChainHead(line=head.line, hash=_LOST if is_lost else head.hash, size=size)
        replace_file(self.head_file, msgspec.json.encode(head))
        sync_folder(self.path.parent)
        return head


def is_torn(line: bytes) -> bool:
    """Whether it is the start of a line, as a full disk leaves, or zeros, as a power cut may."""
    start = line.partition(b"\0")[0]
    if not line or not _OPENING.startswith(start[: len(_OPENING)]):
        return False
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return True
    return False


def _caught_up(head: ChainHead, file: BinaryIO) -> ChainHead:
    """Takes in what a crash or a full disk left after the head, and nothing else."""
    for line in _lines(file, head.size, os.fstat(file.fileno()).st_size):
        if (fields := _fields(line)) and fields.follows(head):
            head = ChainHead(line=fields.line, hash=fields.hash)
        elif not fields and is_torn(line):
            head = head.then(line)
    return head


def _lines(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    left = end - file.seek(min(start, end))
    while left and (line := file.readline(left)):
        left -= len(line)
        yield line.removesuffix(b"\n")


def _fields(line: bytes) -> _ChainFields | None:
    if not (found := _FIELDS.search(line, max(0, len(line) - _LONGEST_FIELDS))):
        return None
    own = found[4].decode()
    is_intact = _sha256(line[: found.start(3)]) == own
    return _ChainFields(int(found[1]), found[2].decode(), own, is_intact)


def _is_version_1(line: bytes) -> bool:
    return line.startswith(_OPENING + b"1,")


def _why_broken(number: int, fields: _ChainFields, before: ChainHead, last_chained: int) -> str:
    if fields.previous == _LOST:
        return f"the head was missing when line {number} was written, so lines may have been cut"
    if last_chained < number - 1:
        span = _span(last_chained + 1, number - 1)
        return f"something was changed, removed or inserted in {span}, which line {number} covers"
    if fields.line > before.line + 1:
        missing = _span(before.line + 1, fields.line - 1)
        return f"at line {number}, what was written as {missing} was removed or moved"
    if fields.line <= before.line:
        return f"line {number} was inserted or moved: it was written as line {fields.line}"
    return f"line {number} does not follow from the line before it, so one of them was replaced"


def _why_short(report: ChainReport, head: ChainHead, end: ChainHead) -> str:
    if end.line < head.line:
        return (
            f"the log ends at line {report.lines}, and what was written as "
            f"{_span(end.line + 1, head.line)} was removed"
        )
    return f"line {head.line} is not the one that the head has, so one of them was changed"


def _span(first: int, last: int) -> str:
    return f"line {first}" if first == last else f"lines {first} to {last}"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
