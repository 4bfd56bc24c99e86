"""Runs a claimed analysis on no data and no workers, for the digests that its result must have."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.errors import DataWarning, UsageError
from hushtorch.policy.digests import digest
from hushtorch.policy.lineage import DataSource, Lineage
from hushtorch.policy.pins import Pin, digest_of_values
from hushtorch.policy.programs import ProgramDigests, of_view
from hushtorch.policy.taint import position_in_plan
from hushtorch.protocols import Blind, Flag
from hushtorch.runtime.coordinator.group import Group
from hushtorch.runtime.coordinator.network import Network, next_number, schedule_optimizer_steps
from hushtorch.runtime.party.node import Node
from hushtorch.runtime.party.store import TensorStore
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.messages import COORDINATOR, ReleaseSpec, Roles, WorkerId
from hushtorch.runtime.transport.tls_transport import TlsTransport
from hushtorch.tables.analysis import Analysis, Claim, TablePart, public_constants, words_tag
from hushtorch.tensors.values.backends import SharedBackend, Shares


class Replayed(NamedTuple):
    programs: frozenset[bytes | None]
    """Those of the values that it asks for."""
    has_alarm: bool


class _Asked(BaseException):
    """Ends a replay. No handler of errors in an analysis must catch it."""


def replay(claim: Claim, analysis: Analysis) -> Replayed:
    schedule_optimizer_steps()
    network = _ReplayNetwork(claim.roles)
    network.digests.begin(digest(claim))
    backend = SharedBackend(Group(network, claim.roles))
    words = [network.split(part, claim.split) for part in claim.parts]
    try:
        with (
            public_constants(),
            torch.inference_mode(False),
            torch.random.fork_rng([]),
            warnings.catch_warnings(action="ignore", category=DataWarning),  # The script has them.
        ):
            analysis.run(claim.rows(backend, words))
    except _Asked as asked:
        replayed: Replayed = asked.args[0]
        return replayed
    raise UsageError("this analysis asks for no result")


class _ReplayNetwork(Network):
    """Stands for one holder, and keeps only the digests."""

    def __init__(self, roles: Roles) -> None:
        super().__init__(Node(TensorStore(COORDINATOR), TlsTransport({})))
        self.digests, self._roles = ProgramDigests(), roles
        self._programs: dict[int, bytes | None] = {}
        self._alarmed: set[int] = set()

    def split(self, part: TablePart, split: str) -> Shares:
        """As if the owner had shared the words of its whole table."""
        hosted = Lineage.of(DataSource(part.owner, part.data), [words_tag(part.data, split)])
        position = position_in_plan(torch.empty(part.shape, dtype=torch.int64, device="meta"))
        command = messages.Split(0, part.owner, 0, part.shape, self._roles, next_number())
        lineage = hosted.narrowed(position).shared_as(b"", 0)
        self._programs[command.output] = self.digests.of_split(command, lineage)
        return Shares(command.output, self, self._roles)

    @property
    def worker_ids(self) -> Sequence[WorkerId]:
        return self._roles.holders

    def deliver(
        self, command: messages.Command, recipients: Mapping[WorkerId, Sequence[Tensor]]
    ) -> None:
        if (payload := recipients.get(self._roles.holders[0])) is None:
            return
        match command:
            case messages.Run():
                self._note(command, payload)
            case messages.RunBatch():
                for run in command.runs:
                    self._note(run, ())
            case messages.Free():
                for each in command.ids:
                    self._programs.pop(each, None)

    def stream(self, worker_id: WorkerId, call: messages.Call, size: int) -> None:
        raise UsageError("an analysis has no ops on pointers")

    def push(self) -> None:
        pass

    def confirm(self, roles: Roles, ids: list[int]) -> None:
        self.send_queued()

    def has_private(self, custodians: Sequence[WorkerId], spec: ReleaseSpec) -> bool:
        return True

    def seek_consent(self, custodians: Sequence[WorkerId], spec: ReleaseSpec) -> None:
        programs = frozenset(of_view(self._programs[ref.id], ref) for ref in spec.shares)
        raise _Asked(Replayed(programs, any(ref.id in self._alarmed for ref in spec.shares)))

    def _note(self, run: messages.Run, payload: Sequence[Tensor]) -> None:
        parents = [self._programs[ref.id] for ref in run.inputs]
        public = [Pin(digest_of_values(each)) for each in payload]
        programs = self.digests.of_run(run, self._roles, public, parents)
        self._programs.update(zip(run.outputs, programs, strict=True))
        sets_alarm = run.primitive.is_checked or isinstance(run.primitive, Flag | Blind)
        read = run.inputs if run.primitive.reads_operands else ()
        if sets_alarm or any(ref.id in self._alarmed for ref in read):
            self._alarmed.update(run.outputs)
