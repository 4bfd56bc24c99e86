"""A worker's state folder: requests for the owner, and the record of all that leaves.

releases.jsonl      the log, only ever appended to
requests/ID.json    a request that waits. Its session holds a lock on it, so that one which
                    was killed leaves nothing to approve. The answer is ID.approved or ID.denied
plans/ID.json       a recipe that is approved for good
troubles/SESSION    what was wrong with values that a session shared, which a save may outlast
"""

import contextlib
import datetime
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from hushtorch.errors import UsageError
from hushtorch.outputs import open_private
from hushtorch.workers.privacy.lineage import digest
from hushtorch.workers.privacy.release import Release

FORMAT_VERSION = 1


class Entry(msgspec.Struct, kw_only=True):
    """A line of the log, a request and an approved plan are all one of these."""

    version: int = FORMAT_VERSION
    time: datetime.datetime
    event: str
    id: str | None = None
    coordinator: str
    release: Release

    @property
    def plan_id(self) -> str | None:
        release = self.release
        return release.recipe and digest(self.coordinator, release.recipient, release.recipe).hex()


class StateFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log_file = folder / "releases.jsonl"
        self._requests, self._plans = folder / "requests", folder / "plans"

    def create(self) -> None:
        for folder in (self.folder, self._requests, self._plans, self.folder / "troubles"):
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def append(self, entry: Entry, event: str) -> None:
        entry = msgspec.structs.replace(entry, event=event, time=utc_now())
        with open(self.log_file, "a+b", opener=open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            size = os.fstat(file.fileno()).st_size
            is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # As by a full disk.
            file.write(b"\n" * is_torn + msgspec.json.encode(entry) + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def waiting(self) -> list[Entry]:
        entries = []
        for path in self._requests.glob("*.json"):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                if _is_locked(file.fileno()) and not self._verdict(path.stem):
                    entries.append(_decoded(file.read(), path))
        return sorted(entries, key=lambda entry: entry.time)

    def plans(self) -> list[Entry]:
        entries = (_decoded(path.read_bytes(), path) for path in self._plans.glob("*.json"))
        return sorted(entries, key=lambda entry: entry.time)

    def answer(self, request: Entry, approves: bool, always: bool = False) -> None:
        if always:
            if request.plan_id is None:
                raise UsageError(
                    "only a computation on pointers or shares can be approved for good"
                )
            self.append(request, "plan approved")
            draft = self._plans / f"{request.id}.draft"
            draft.write_bytes(msgspec.json.encode(request))
            draft.replace(self._plans / f"{request.plan_id}.json")
        (self._requests / f"{request.id}.{'approved' if approves else 'denied'}").touch()

    def revoke(self, plan: Entry) -> None:
        (self._plans / f"{plan.plan_id}.json").unlink()
        self.append(plan, "plan revoked")

    def has_plan(self, entry: Entry) -> bool:
        return bool(entry.plan_id) and (self._plans / f"{entry.plan_id}.json").exists()

    def sweep(self) -> None:
        """Removes what killed sessions left. Call it only while there are none."""
        for path in self._requests.iterdir():
            path.unlink()

    @contextlib.contextmanager
    def posted(self, request: Entry) -> Iterator[Callable[[], str | None]]:
        """Yields what tells the owner's answer, once there is one."""
        draft = self._requests / f"{request.id}.draft"
        try:
            with open(draft, "xb", opener=open_private) as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(msgspec.json.encode(request))
                file.flush()
                draft.replace(draft.with_suffix(".json"))
                yield lambda: self._verdict(str(request.id))
        finally:
            for suffix in (".json", ".draft", ".approved", ".denied"):
                draft.with_suffix(suffix).unlink(missing_ok=True)

    def _verdict(self, request_id: str) -> str | None:
        verdicts = ("denied", "approved")
        return next((v for v in verdicts if (self._requests / f"{request_id}.{v}").exists()), None)


def utc_now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _decoded(content: bytes, path: Path) -> Entry:
    with contextlib.suppress(msgspec.DecodeError):
        if (entry := msgspec.json.decode(content, type=Entry)).version == FORMAT_VERSION:
            return entry
    raise UsageError(f"{str(path)!r} is damaged, or from a later hushtorch. Remove it, or upgrade.")
