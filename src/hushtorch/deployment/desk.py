"""Where a session leaves requests for the owner, and where all that leaves is written down.

In the worker's state folder:
    releases.jsonl      the log, only ever appended to
    requests/ID.json    a request that waits. Its session holds a lock on it, so that one which
                        was killed leaves nothing to approve. The answer is ID.approved or ID.denied
    plans/ID.json       a recipe that is approved for good
    troubles/SESSION    what was wrong with values that a session shared, which a save may outlast
"""

import contextlib
import datetime
import fcntl
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from hushtorch.errors import PrivacyError, UsageError, WorkerError
from hushtorch.workers.privacy.lineage import digest, includes
from hushtorch.workers.privacy.release import Release, Trouble

log = logging.getLogger("hushtorch")
FORMAT_VERSION = 1
_LOOK_SECONDS = 0.05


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


class _Noted(msgspec.Struct):
    version: int
    sharing: int
    trouble: Trouble


class Ledger:
    """The state folder, as the owner sees it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log_file = folder / "releases.jsonl"
        self._requests, self._plans = folder / "requests", folder / "plans"

    def create(self) -> None:
        for folder in (self.folder, self._requests, self._plans, self.folder / "troubles"):
            folder.mkdir(0o700, parents=True, exist_ok=True)

    def append(self, entry: Entry, event: str) -> None:
        entry = msgspec.structs.replace(entry, event=event, time=_now())
        with open(self.log_file, "a+b", opener=_open_private) as file:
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
            with open(draft, "xb", opener=_open_private) as file:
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


class Desk:
    """One session's side of it."""

    def __init__(
        self,
        ledger: Ledger,
        owner: str,
        coordinator: str,
        open_data: Collection[str],
        patience: float,
        is_withdrawn: Callable[[float], bool],
    ) -> None:
        """`is_withdrawn` waits up to so many seconds for the coordinator to give up."""
        self.folder, self._ledger = ledger.folder, ledger
        self._owner, self._coordinator, self._open_data = owner, coordinator, open_data
        self._patience, self._is_withdrawn = patience, is_withdrawn

    def is_open(self, data: str) -> bool:
        return data in self._open_data

    def note_troubles(self, session: bytes, number: int, troubles: Sequence[Trouble]) -> None:
        lines = [msgspec.json.encode(_Noted(FORMAT_VERSION, number, t)) + b"\n" for t in troubles]
        with self._writing(), open(self._troubles(session), "ab", opener=_open_private) as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())

    def troubles(self, sharings: dict[bytes, bytes]) -> list[Trouble]:
        """With those sharings that were this worker's, in any session."""
        found = []
        for session, numbers in sharings.items():
            if (path := self._troubles(session)).exists():
                whole_lines = path.read_bytes().rpartition(b"\n")[0]
                noted = msgspec.json.Decoder(_Noted).decode_lines(whole_lines)
                found += [each.trouble for each in noted if includes(numbers, each.sharing)]
        return found

    def record(self, event: str, release: Release) -> None:
        self._append(self._entry(release), event)

    def ask(self, release: Release, announce: Callable[[str], None] | None = None) -> None:
        """Returns once the release is approved and logged, and else raises."""
        request = self._entry(release, os.urandom(4).hex())
        if self._ledger.has_plan(request):
            return self._append(request, "released, by an approved plan")
        with self._ledger.posted(request) as verdict:
            log.warning("request %s waits for `hushtorch approve`", request.id)
            if announce:
                announce(str(request.id))
            deadline = time.monotonic() + self._patience
            while not (outcome := verdict()):
                if self._is_withdrawn(_LOOK_SECONDS):
                    outcome = "withdrawn"
                    break
                if time.monotonic() > deadline:
                    outcome = f"not answered within {self._patience:g} s"
                    break
        self._append(request, "released, on approval" if outcome == "approved" else outcome)
        log.info("request %s was %s", request.id, outcome)
        if outcome != "approved":
            raise PrivacyError(f"request {request.id} to {self._owner!r} was {outcome}")
        return None

    def _entry(self, release: Release, request_id: str | None = None) -> Entry:
        return Entry(
            time=_now(),
            event="asked",
            id=request_id,
            coordinator=self._coordinator,
            release=release,
        )

    def _troubles(self, session: bytes) -> Path:
        return self.folder / "troubles" / session[:16].hex().ljust(32, "0")

    def _append(self, entry: Entry, event: str) -> None:
        with self._writing():
            self._ledger.append(entry, event)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.error("cannot write to %s: %s", self.folder, error.strerror)
            raise WorkerError(f"{self._owner!r} cannot write its log, so nothing leaves") from None


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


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
