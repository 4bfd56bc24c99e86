"""Queues release requests for the data owner, and logs each decision."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import UNSET
from msgspec.structs import replace

from hushtorch.errors import PrivacyError, WorkerError
from hushtorch.policy.datasets import DataPolicy
from hushtorch.policy.lineage import RECEIVED
from hushtorch.policy.log_entry import LogEntry, utc_now
from hushtorch.policy.release import DataIssue, Release
from hushtorch.policy.state_folder import StateFolder, plain_id

log = logging.getLogger("hushtorch")
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class OwnerRules:
    """What the config says today. Plans and saved shares may be older than that."""

    policies: Mapping[str, DataPolicy] = field(default_factory=dict)
    """Of all its data sets, with those that this session's coordinator may not use."""
    coordinators: Sequence[str] = ()
    is_strict: bool = False
    """For data that has no policy in it."""

    def allows(self, coordinator: str, data: str) -> bool:
        named = self.policies[data].coordinators if data in self.policies else None
        return named is None or coordinator in named

    def needs_pins(self, release: Release) -> bool:
        """Whether a plan that pins only the ops is not enough for it."""
        return release.is_of_samples and any(
            self.policies[data].is_strict if data in self.policies else self.is_strict
            for data in release.data
        )

    def removed(self, release: Release) -> list[str]:
        """Its data sets that only saved shares still have. Their `coordinators` are unknown."""
        known = {*self.policies, RECEIVED}
        return [data for data in release.data if self.is_strict and data not in known]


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
        rules: OwnerRules | None = None,
        on_request: Callable[[LogEntry], None] = lambda request: None,
    ) -> None:
        """`is_withdrawn` waits up to the given seconds for the coordinator to give up.

        `on_request` is called when a request starts to wait. It must neither block nor raise.
        """
        self.state, self.coordinator, self.open_data = state, coordinator, frozenset(open_data)
        self._owner, self._timeout, self._is_withdrawn = owner, timeout, is_withdrawn
        self._rules, self._on_request = rules or OwnerRules(), on_request

    def store_issues(self, session: bytes, sharing: int, issues: Sequence[DataIssue]) -> None:
        if issues:
            with self._writing():
                self.state.append_issues(session, sharing, issues)

    def issues(self, sharings: dict[bytes, bytes]) -> list[DataIssue]:
        """The stored issues of the tensors that this worker shared, in any session."""
        return [each for item in sharings.items() for each in self.state.issues(*item)]

    def record(self, event: str, release: Release) -> None:
        """Logs what needs no approval. Raises if it is of data that is not for this coordinator."""
        entry = self._entry(release)
        self._require_allowed(entry)
        self._append(entry, event)

    def ask(
        self,
        release: Release,
        announce: Callable[[str], object] | None = None,
        request_id: str | None = None,
        spend: Callable[[], float | None] = lambda: None,
    ) -> None:
        """Returns once the release is approved and logged, and else raises.

        `announce` gets the request's id if a person must answer it. That is `request_id`, with a
        suffix if it is not new. `spend` charges a privacy budget once it is approved, and gives
        the epsilon so far.
        """
        request_id = plain_id(request_id or os.urandom(4).hex())
        request, notes = self._entry(release, request_id), []
        self._require_allowed(request)
        if removed := self._rules.removed(release):
            notes.append(f"{removed[0]!r} is no longer in your config, so no plan covers it")
            release = replace(release, plan_digest=None, pinned_plan=None, open_plan=None)
        elif self.state.has_plan(request):
            with self._writing(), self.state.plans_of(request) as plans:
                for plan in plans:
                    if not (why := self._why_not_by(plan, release)):
                        return self._release_by(plan, request, spend)
                    notes.append(f"your plan {plan.id} {why}")
        if request.plan_kind == "ops" and self._rules.needs_pins(release):
            release = replace(release, plan_digest=None)  # Such a plan would never be used.
        if notes:
            release = replace(release, warnings=[*release.warnings, *notes])
        with self._writing():
            request = self._entry(release, self.state.reserve_id(request_id))
            request, outcome = self._wait(request, announce)
        log.info("request %s was %s", request.id, outcome)
        if outcome != "approved":
            self._append(request, outcome)
            raise PrivacyError(f"request {request.id} to {self._owner!r} was {outcome}")
        return self._append(self._charged(request, spend), "released, on approval")

    def _wait(
        self, request: LogEntry, announce: Callable[[str], object] | None
    ) -> tuple[LogEntry, str]:
        """Returns the request with who answered it, and the outcome."""
        with self.state.pending(request):
            log.warning("request %s waits for `hushtorch approve`", request.id)
            if announce:
                announce(str(request.id))
            self._on_request(request)
            deadline = time.monotonic() + self._timeout
            while not (verdict := self.state.verdict(request)):
                if self._is_withdrawn(_POLL_SECONDS):
                    return request, "withdrawn"
                if time.monotonic() > deadline and not self.state.expire(request):
                    return request, f"not answered within {self._timeout:g} s"
            return replace(request, approver=self.state.approver(request)), verdict

    def _require_allowed(self, entry: LogEntry) -> None:
        """A coordinator cannot find such data, but may have saved shares of it."""
        rules, release = self._rules, entry.release
        as_workers = [
            each
            for each in rules.coordinators
            if each != self._owner and release.recipient == f"the worker {each}"
        ]
        for party in [self.coordinator, *as_workers]:
            if not all(rules.allows(party, data) for data in release.data):
                self._append(entry, f"refused, as `coordinators` does not list {party}")
                raise PrivacyError(
                    f"this comes from data that {self._owner!r} does not let {party!r} use. Its "
                    "owner can add that name to the data set's `coordinators`."
                )

    def _why_not_by(self, plan: LogEntry, release: Release) -> str | None:
        if plan.plan_terms.kind == "ops" and self._rules.needs_pins(release):
            return (
                "is from an earlier hushtorch, and leaves public operands and the other owners "
                "free, which a policy with `min_rows` does not allow. Approve it anew."
            )
        return plan.plan_terms.why_ended()

    def _release_by(
        self, plan: LogEntry, request: LogEntry, spend: Callable[[], float | None]
    ) -> None:
        request = replace(request, approver=plan.approver, plan=plan.id or UNSET)
        request = self._charged(request, spend)
        self.state.count_use(plan)
        self._append(request, "released, by an approved plan")

    def _charged(self, request: LogEntry, spend: Callable[[], float | None]) -> LogEntry:
        try:
            return replace(request, release=replace(request.release, epsilon_spent=spend()))
        except PrivacyError:
            self._append(request, "refused, as it is past the privacy budget")
            raise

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
