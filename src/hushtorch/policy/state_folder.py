"""A worker's state folder: requests for the owner, and the record of all that leaves.

releases.jsonl      the log, only ever appended to. See hash_chain.py for it and releases.head
requests/ID.json    a request that waits. Its session holds a lock on it, so a session that was
                    killed leaves nothing to approve. An answer renames it to ID.approved or
                    ID.denied, and a session that gives up removes it, so only one of them succeeds
ids/ID              a byte for each request that has waited under this id
plans/ID.json       a plan that was approved with --always
troubles/SESSION    the issues of values that a session shared. Saved shares may outlast the session
federated.sqlite    see federation/ledger.py
budget.sqlite       see budget.py

Locks are taken in the order requests/, plans/, the budget, the log.
"""

import contextlib
import datetime
import fcntl
import hashlib
import os
import pwd
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from hushtorch.errors import UsageError
from hushtorch.outputs import open_private
from hushtorch.policy.hash_chain import ChainedLog
from hushtorch.policy.log_entry import (
    FORMAT_VERSION,
    LogEntry,
    PlanKind,
    PlanTerms,
    decode_entry,
    utc_now,
)
from hushtorch.policy.release import DataIssue
from hushtorch.policy.state_files import (
    append_lines,
    locked,
    replace_file,
    sync_folder,
    write_synced,
)

_ISSUES_VERSION = 1
_PLAIN_ID = re.compile("[0-9a-z]{1,32}")


class _IssueLine(msgspec.Struct):
    version: int
    sharing: int
    issue: DataIssue = msgspec.field(name="trouble")


class StateFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.log_file = folder / "releases.jsonl"
        self.log = ChainedLog(self.log_file)
        self.ledger_file = folder / "federated.sqlite"
        self._requests, self._plans = folder / "requests", folder / "plans"

    def create(self) -> None:
        for name in ("", "requests", "ids", "plans", "troubles"):
            (self.folder / name).mkdir(0o700, parents=True, exist_ok=True)

    def append(self, entry: LogEntry, event: str) -> None:
        entry = replace(entry, version=FORMAT_VERSION, event=event, time=utc_now())
        self.log.append(msgspec.json.encode(entry))

    def append_issues(self, session: bytes, sharing: int, issues: Sequence[DataIssue]) -> None:
        lines = [_IssueLine(_ISSUES_VERSION, sharing, issue) for issue in issues]
        with open(self._issues_file(session), "a+b", opener=open_private) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            append_lines(file, msgspec.json.Encoder().encode_lines(lines))

    def issues(self, session: bytes, sharings: bytes) -> list[DataIssue]:
        """`sharings` is a bit set of the session's sharings, as a lineage has it."""
        if not (path := self._issues_file(session)).exists():
            return []
        whole_lines = path.read_bytes().rpartition(b"\n")[0]
        bits = int.from_bytes(sharings, "little")
        lines = msgspec.json.Decoder(_IssueLine).decode_lines(whole_lines)
        return [line.issue for line in lines if bits >> line.sharing & 1]

    def waiting(self) -> list[LogEntry]:
        return _entries(self._requests, only_locked=True)

    def plans(self) -> list[LogEntry]:
        return _entries(self._plans)

    def answer(
        self,
        request: LogEntry,
        approves: bool,
        always: bool = False,
        free_inputs: bool = False,
        expires: datetime.datetime | None = None,
        uses: int | None = None,
    ) -> LogEntry | None:
        """Answers in the name of this process's account.

        Args:
            request: As `waiting` gave it.
            approves: False to deny it.
            always: Approve its plan too.
            free_inputs: Do so even if that leaves secret inputs free on a set of samples.
            expires: When the plan ends.
            uses: After how many more releases it ends.

        Returns:
            The plan, if one is kept.

        Raises:
            UsageError: The request has ended, has an answer already, or has no plan to keep.
        """
        kind, plan = request.plan_kind, None
        if always and kind is None:
            raise UsageError(
                "this has no plan that can be approved for good: only a computation on pointers "
                "or shares has, if all its steps are known. Approve it without --always."
            )
        path, approver = self._request_file(request, "json"), _account()
        with locked(self._requests):
            if _read(path) != decode_entry(msgspec.json.encode(request)):
                raise UsageError(
                    f"request {request.id} is not waiting any more, so this answer does not count. "
                    f"{str(self.log_file)!r} says what became of it."
                )
            # The plan comes first, or the session's next request could arrive before it.
            if approves and always and kind and (kind != "open" or free_inputs):
                terms = PlanTerms(kind, expires, uses)
                plan = replace(request, version=FORMAT_VERSION, approver=approver, terms=terms)
                with locked(self._plans):
                    self.append(plan, "plan approved")
                    self._store_plan(plan)
            replace_file(self._request_file(request, "approver"), approver.encode())
            path.rename(self._request_file(request, "approved" if approves else "denied"))
        return plan

    def revoke(self, plan: LogEntry) -> None:
        with locked(self._plans):
            try:
                self._plan_file(plan.plan_id).unlink()
            except FileNotFoundError:
                raise UsageError(f"plan {plan.id} is revoked already") from None
            sync_folder(self._plans)
            self.append(replace(plan, approver=_account()), "plan revoked")

    def has_plan(self, request: LogEntry) -> bool:
        """Whether a stored plan matches it, even one that has ended."""
        return any(path.exists() for path in self._plan_files(request))

    @contextlib.contextmanager
    def plans_of(self, request: LogEntry) -> Iterator[list[LogEntry]]:
        """The stored plans that match it. Nobody else uses or revokes one until the block ends."""
        with locked(self._plans):
            yield [plan for path in self._plan_files(request) if (plan := _read(path))]

    def count_use(self, plan: LogEntry) -> None:
        """Call it inside `plans_of`."""
        if (terms := plan.plan_terms).uses is not None:
            self._store_plan(replace(plan, terms=replace(terms, used=terms.used + 1)))

    def sweep(self) -> None:
        """Removes what killed sessions left. A former worker's sessions may still be running."""
        with locked(self._requests):
            paths, live = [*self._requests.iterdir()], set()
            for path in paths:
                with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                    if _is_locked(file.fileno()):
                        live.add(path.stem)
            for path in paths:
                if path.stem not in live:
                    path.unlink(missing_ok=True)

    def reserve_id(self, wanted: str) -> str:
        """An id that no request has waited under, in any session: `wanted`, or `wanted-2` and on.

        Otherwise a coordinator could withdraw a request that the owner has read, and ask for
        something else under its id before the owner has typed it.
        """
        wanted, folder = plain_id(wanted), self.folder / "ids"
        with open(folder / wanted, "ab", opener=open_private) as file:
            write_synced(file, b".")
            count = file.tell()  # An append is atomic, so no other session gets this count.
        sync_folder(folder)
        return wanted if count == 1 else f"{wanted}-{count}"

    @contextlib.contextmanager
    def pending(self, request: LogEntry) -> Iterator[None]:
        """The owner can see the request, and answer it, until the block ends."""
        draft = self._request_file(request, "draft")
        with contextlib.ExitStack() as stack:
            with locked(self._requests):
                file = stack.enter_context(open(draft, "xb", opener=open_private))
                stack.callback(self._remove, request)
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(msgspec.json.encode(request))
                file.flush()
                draft.replace(self._request_file(request, "json"))
            yield

    def verdict(self, request: LogEntry) -> str | None:
        verdicts = ("denied", "approved")
        return next((each for each in verdicts if self._request_file(request, each).exists()), None)

    def approver(self, request: LogEntry) -> str | UnsetType:
        """Who gave the verdict. An earlier hushtorch does not say."""
        path = self._request_file(request, "approver")
        return path.read_bytes().decode() if path.exists() else UNSET

    def expire(self, request: LogEntry) -> str | None:
        """Takes no more answers. Returns the verdict, if one came just in time."""
        with locked(self._requests):
            self._request_file(request, "json").unlink(missing_ok=True)
        return self.verdict(request)

    def _remove(self, request: LogEntry) -> None:
        with locked(self._requests):
            for suffix in ("json", "draft", "approved", "denied", "approver"):
                self._request_file(request, suffix).unlink(missing_ok=True)

    def _store_plan(self, plan: LogEntry) -> None:
        replace_file(self._plan_file(plan.plan_id), msgspec.json.encode(plan))
        sync_folder(self._plans)

    def _plan_files(self, request: LogEntry) -> list[Path]:
        ids = map(request.plan_id_as, get_args(PlanKind))
        return [self._plan_file(each) for each in ids if each]

    def _plan_file(self, plan_id: str | None) -> Path:
        return self._plans / f"{plan_id}.json"

    def _issues_file(self, session: bytes) -> Path:
        return self.folder / "troubles" / session[:16].hex().ljust(32, "0")

    def _request_file(self, request: LogEntry, suffix: str) -> Path:
        if not re.fullmatch(rf"{_PLAIN_ID.pattern}(-[0-9]+)?", request.id or ""):
            raise UsageError(f"{request.id!r:.60} is not the id of a request")
        return self._requests / f"{request.id}.{suffix}"


def plain_id(wanted: str) -> str:
    """An id from outside that is safe in a path and a command. Every owner makes the same."""
    if _PLAIN_ID.fullmatch(wanted):
        return wanted
    return hashlib.sha256(ascii(wanted).encode()).hexdigest()[:8]


def _account() -> str:
    """By the user id, as anyone can set $USER. What sudo says of its caller is added."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        name = f"uid {os.getuid()}"
    if (caller := os.environ.get("SUDO_USER", name)) != name:
        name += f" (sudo from {caller:.64})"
    return name.encode(errors="backslashreplace").decode()


def _read(path: Path) -> LogEntry | None:
    try:
        return decode_entry(path.read_bytes())
    except FileNotFoundError:
        return None


def _entries(folder: Path, only_locked: bool = False) -> list[LogEntry]:
    entries = []
    for path in folder.glob("*.json"):
        # It may have been answered or revoked meanwhile.
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if only_locked and not _is_locked(file.fileno()):
                continue
            if (entry := decode_entry(file.read())) is None:
                raise UsageError(
                    f"{str(path)!r} is damaged, or from a later hushtorch. Remove it, or upgrade."
                )
            entries.append(entry)
    return sorted(entries, key=lambda entry: entry.time)


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
