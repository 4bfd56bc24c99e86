"""The coordinator's side of asking owners for approval. `consent.py` is the workers' side."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.policy.messages import (
    ANALYSIS,
    CONSENT,
    ApprovalRequest,
    BeginAnalysis,
    EndAnalysis,
    OwnersQuery,
    OwnersReply,
)
from hushtorch.runtime.coordinator.linked import LinkedNetwork
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.coordinator.purpose import stated_purpose
from hushtorch.runtime.coordinator.rpc import RpcClient
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.link import Link
from hushtorch.runtime.transport.messages import ReleaseSpec, Roles, WorkerId
from hushtorch.tables.analysis import Claim

log = logging.getLogger("hushtorch")
_WITHDRAWAL_SECONDS = 5


class GuardedNetwork(LinkedNetwork):
    """Workers that enforce their owners' policies, as `sy.connect` reaches them."""

    has_policies = True

    def __init__(self) -> None:
        super().__init__({})
        self.rpc = RpcClient(self)
        self._claim: Claim | None = None

    def add_worker(self, name: str, link: Link) -> None:
        """Adds a worker. One that rejoins has lost its keys, so its groups must form again."""
        self.transport.add(name, link)
        self.openings.invalidate()

        def is_in(roles: Roles) -> bool:
            return name in (roles.dealer, *roles.holders)

        self._groups = {roles: each for roles, each in self._groups.items() if not is_in(roles)}
        self.drop_preprocessed(is_in)

    @contextlib.contextmanager
    def claiming(self, claim: Claim) -> Iterator[None]:
        """For a block that runs this analysis. See Note [Verified analyses]."""
        parties = [*(part.owner for part in claim.parts), *claim.roles.holders, claim.roles.dealer]
        with self.lock:
            self.send_queued()
            self.rpc.call(ANALYSIS, BeginAnalysis(claim), [*dict.fromkeys(parties)], type(None))
            dealt_ahead, self.dealt_ahead, self._claim = self.dealt_ahead, {}, claim
            try:
                yield
            finally:
                self.dealt_ahead, self._claim = dealt_ahead, None

    def seek_consent(self, custodians: Sequence[WorkerId], spec: ReleaseSpec) -> None:
        with self.lock:
            if claim := self._claim:
                self.send_queued()
                self._claim, roles = None, claim.roles
                self.rpc.call(ANALYSIS, EndAnalysis(), [roles.dealer, *roles.holders], type(None))
            replies = self._query_owners(custodians, spec)
            owners = sorted({owner for reply in replies for owner in reply.owners})
            if absent := [owner for owner in owners if owner not in self.transport.links]:
                raise WorkerError(
                    f"this needs the consent of {absent[0]!r}, which is not connected. Add it to "
                    "the cluster file."
                )
            if owners:
                self._await_approval(
                    ApprovalRequest(spec, custodians, owners, stated_purpose.get())
                )

    def has_private(self, custodians: Sequence[WorkerId], spec: ReleaseSpec) -> bool:
        return any(reply.is_private for reply in self._query_owners(custodians, spec))

    def await_split(self, command: messages.Split) -> None:
        self.transport.answer(command.owner, command.step)

    def _query_owners(self, custodians: Sequence[WorkerId], spec: ReleaseSpec) -> list[OwnersReply]:
        with self.lock:
            step = self.rpc.start(CONSENT, OwnersQuery(spec), custodians)
            # In the order of arrival, as a slow worker must not delay another's error.
            arrivals = self.transport.arrivals(custodians, step)
            return [self.rpc.receive(each, step, OwnersReply).body for each in arrivals]

    def _await_approval(self, request: ApprovalRequest) -> None:
        """Waits until every worker in the request is done. An error or Ctrl-C withdraws it."""
        busy = [*dict.fromkeys([*request.owners, *request.custodians])]
        try:
            step = self.rpc.start(CONSENT, request, busy)
            while busy:
                worker = next(self.transport.arrivals(busy, step))
                if request_id := self._next_reply(worker, step, busy):
                    log.warning("Waiting for %r to approve request %.16s.", worker, request_id)
        except PrivacyError:
            self._withdraw_and_wait(busy, step)
            raise
        except BaseException:
            self._withdraw(busy)
            self.push()
            raise

    def _withdraw(self, busy: Sequence[WorkerId]) -> None:
        for worker in busy:  # Any further command withdraws the request.
            with contextlib.suppress(WorkerError):
                self.deliver(messages.Free(next_number(), []), {worker: ()})

    def _withdraw_and_wait(self, busy: list[WorkerId], step: int) -> None:
        """Once the script hears of one owner's refusal, no other owner is still being asked."""
        with self.transport.lock:
            self._withdraw(busy)
            self.transport.finished_step = step - 1  # Or their replies would be dropped as stale.
        while busy:
            late = next(self.transport.arrivals(busy, step, _WITHDRAWAL_SECONDS), None)
            if late is None:
                return
            with contextlib.suppress(HushError):
                self._next_reply(late, step, busy)

    def _next_reply(self, worker: WorkerId, step: int, busy: list[WorkerId]) -> str | None:
        """The id of a request that waits for a person. After any other reply, it is not busy."""
        try:
            request_id: str | None = self.rpc.receive(worker, step, str | None).body  # type: ignore[arg-type]
        except HushError:
            busy.remove(worker)
            raise
        if request_id is None:
            busy.remove(worker)
        return request_id
