"""Queues release requests for the data owner, and logs each decision."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from hushtorch.errors import PrivacyError, WorkerError
from hushtorch.policy.release import DataIssue, Release
from hushtorch.policy.state_folder import LogEntry, StateFolder, utc_now

log = logging.getLogger("hushtorch")
_POLL_SECONDS = 0.05


class ApprovalQueue:
    """One session's requests to its owner. If they cannot be logged, nothing leaves."""

    def __init__(
        self,
        state: StateFolder,
        owner: str,
        coordinator: str,
        open_data: Iterable[str],
        timeout: float,
        is_withdrawn: Callable[[float], bool],
    ) -> None:
        """`is_withdrawn` waits up to the given seconds for the coordinator to give up."""
        self.state, self.coordinator, self.open_data = state, coordinator, frozenset(open_data)
        self._owner, self._timeout, self._is_withdrawn = owner, timeout, is_withdrawn

    def store_issues(self, session: bytes, sharing: int, issues: Sequence[DataIssue]) -> None:
        if issues:
            with self._writing():
                self.state.append_issues(session, sharing, issues)

    def issues(self, sharings: dict[bytes, bytes]) -> list[DataIssue]:
        """The stored issues of the tensors that this worker shared, in any session."""
        return [each for item in sharings.items() for each in self.state.issues(*item)]

    def record(self, event: str, release: Release) -> None:
        self._append(self._entry(release), event)

    def ask(
        self,
        release: Release,
        announce: Callable[[str], object] | None = None,
        request_id: str | None = None,
        spend: Callable[[], float | None] = lambda: None,
    ) -> None:
        """Returns once the release is approved and logged, and else raises.

        `announce` gets the request's id if a person must answer it. `spend` charges a privacy
        budget once it is approved, and gives the epsilon so far.
        """
        request = self._entry(release, request_id or os.urandom(4).hex())
        if self.state.has_plan(request):
            return self._release(request, "by an approved plan", spend)
        with self._writing(), self.state.pending(request):
            log.warning("request %s waits for `hushtorch approve`", request.id)
            if announce:
                announce(str(request.id))
            deadline = time.monotonic() + self._timeout
            while not (outcome := self.state.verdict(request)):
                if self._is_withdrawn(_POLL_SECONDS):
                    outcome = "withdrawn"
                    break
                if time.monotonic() > deadline:
                    unanswered = f"not answered within {self._timeout:g} s"
                    outcome = self.state.expire(request) or unanswered
                    break
        log.info("request %s was %s", request.id, outcome)
        if outcome != "approved":
            self._append(request, outcome)
            raise PrivacyError(f"request {request.id} to {self._owner!r} was {outcome}")
        return self._release(request, "on approval", spend)

    def _release(self, request: LogEntry, reason: str, spend: Callable[[], float | None]) -> None:
        release = replace(request.release, epsilon_spent=spend())
        self._append(replace(request, release=release), f"released, {reason}")

    def _entry(self, release: Release, request_id: str | None = None) -> LogEntry:
        return LogEntry(
            time=utc_now(),
            event="asked",
            id=request_id,
            coordinator=self.coordinator,
            release=release,
        )

    def _append(self, entry: LogEntry, event: str) -> None:
        with self._writing():
            self.state.append(entry, event)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            log.error("cannot write to %s: %s", self.state.folder, error.strerror)
            raise WorkerError(f"{self._owner!r} cannot write its log, so nothing leaves") from None
