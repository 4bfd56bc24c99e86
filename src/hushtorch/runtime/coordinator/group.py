"""A set of holders with their dealer, as the coordinator drives them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.protocols import sharing
from hushtorch.protocols.sharing import Reveal, Share
from hushtorch.ring import native
from hushtorch.runtime.aten.specs import DTYPE_NAMES, Spec
from hushtorch.runtime.coordinator import kept_operands
from hushtorch.runtime.coordinator.alarms import NO_CAUSES, Causes, report
from hushtorch.runtime.coordinator.directory import Party, find_worker
from hushtorch.runtime.coordinator.network import Network, next_number, schedule_optimizer_steps
from hushtorch.runtime.coordinator.placement import placement_error
from hushtorch.runtime.coordinator.scheduler import Launch
from hushtorch.runtime.coordinator.trace import current_trace, refuse_while_tracing
from hushtorch.runtime.coordinator.worker_proxy import BaseWorker, Handle
from hushtorch.runtime.op import Op
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.messages import COORDINATOR, Ref, ReleaseSpec, Roles, WorkerId


@dataclass(frozen=True)
class Group:
    network: Network
    roles: Roles

    @classmethod
    def of(cls, holders: Sequence[Party], dealer: Party | None) -> "Group":
        native.warn_if_missing()
        schedule_optimizer_steps()
        holding = [find_worker(holder) for holder in holders]
        dealing = find_worker(COORDINATOR if dealer is None else dealer)
        if len(holding) < 2:
            raise UsageError(
                f"sharing needs at least two holders, and got {len(holding)}: one holder would "
                "have the whole secret. Name another, as in x.share(alice, bob)."
            )
        for holder in holding:
            if holding.count(holder) > 1:
                raise UsageError(
                    f"holder {holder.id!r} is repeated, so it would have more than one share. "
                    "The holders must all be different workers."
                )
        if dealing in holding:
            raise UsageError(
                f"{dealing.id!r} cannot be both a holder and the dealer (crypto_provider): it "
                "would know the masks on what it sees. Name another worker as crypto_provider."
            )
        network = holding[0]._network
        for worker in holding if dealing.id == COORDINATOR else [*holding, dealing]:
            if worker._network is not network:
                raise placement_error(
                    f"{holding[0]!r} and {worker!r} cannot reach each other. Use virtual workers "
                    "only, or the workers of one cluster.",
                    *(f"named {each.id!r}" for each in (holding[0], worker)),
                )
        # The order in which holders are named makes no difference.
        ids = sorted((holder.id for holder in holding), key=repr)
        return cls(network, Roles(tuple(ids), dealing.id))

    def __str__(self) -> str:
        *others, last = map(repr, self.roles.holders)
        dealer = "this script" if self.roles.dealer == COORDINATOR else repr(self.roles.dealer)
        return f"{', '.join(others)} and {last} (dealer: {dealer})"

    def run(self, op: Op[Ref], public: Sequence[Tensor]) -> list[int]:
        """Starts an op, and returns the ids that its results will have."""
        outputs = [next_number() for _ in range(op.primitive.results)]
        self._start(op, outputs, [public] * len(self.roles.holders))
        return outputs

    def distribute(self, parts: Sequence[Tensor]) -> int:
        """Gives each holder its part from `split`, and returns the id of the shares."""
        output = next_number()
        op = Op[Ref]("share", Share(tuple(parts[0].shape)), [])
        self._start(op, [output], [[part] for part in parts])
        return output

    def require_reach(self, owner: BaseWorker) -> None:
        if owner._network is not self.network:
            raise placement_error(
                f"{owner!r} cannot reach {self}. Use virtual workers only, or the "
                "workers of one cluster.",
                *(f"named {each!r}" for each in (owner.id, *self.roles.holders)),
            )

    def distribute_from(self, ring: Handle) -> int:
        """Has an owner share its ring values, and returns the id of the shares."""
        refuse_while_tracing("sharing from a pointer")
        owner, holders, output = ring.worker.id, self.roles.holders, next_number()
        with self.network.lock:
            command = messages.Split(
                next_number(), owner, ring.id, ring.spec.shape, self.roles, output
            )
            self.network.deliver(command, dict.fromkeys([owner, *holders], ()))
            self.network.await_split(command)
        return output

    def confirm(self, object_id: int) -> None:
        if not current_trace():
            self.network.confirm(self.roles, [object_id])

    def reveal(self, ref: Ref, causes: Causes = NO_CAUSES) -> Tensor:
        """If the value has an alarm, that must be blinded, and `causes` says what can set it."""
        if current_trace():
            return torch.zeros(ref.shape, dtype=torch.int64)
        holders, shapes = self.roles.holders, sharing.shapes_sent(ref.shape, bool(causes))
        with self.network.lock:
            self.seek_consent([ref])
            step = self._start(Op("get", Reveal(), [ref]), [], [()] * len(holders))
            self.network.push()
            sent = [self.network.transport.tensors(holder, step, shapes) for holder in holders]
        total, alarm = sharing.reconstruct(sent)
        report(causes, alarm.is_error, alarm.is_warning)
        return total

    def reveal_to(
        self,
        worker: BaseWorker,
        ref: Ref,
        scale: int,
        dtype: torch.dtype,
        causes: Causes = NO_CAUSES,
    ) -> Handle:
        """The holders' shares go straight to the worker, which decodes their sum."""
        refuse_while_tracing("reveal_to()")
        self.require_reach(worker)
        holders = self.roles.holders
        handle = Handle(worker, Spec.of(torch.empty(ref.shape, dtype=dtype, device="meta")))
        bits = Handle(worker, Spec.of(torch.empty(2, dtype=torch.bool))) if causes else None
        name, bits_id = DTYPE_NAMES[dtype], bits.id if bits else None
        to = messages.Recipient(worker.id, holders, scale, name, bits_id)
        with self.network.lock:
            self.seek_consent([ref], worker.id)
            group_id = self.network.group_id(self.roles)
            command = messages.RevealTo(
                "reveal_to", Reveal(), [ref], next_number(), group_id, [handle.id], to=to
            )
            self.network.deliver(command, dict.fromkeys([*holders, worker.id], ()))
            worker._proxy.confirm([handle])
        if bits:
            report(causes, *worker._proxy.fetch([bits])[0].tolist())
        return handle

    def seek_consent(self, refs: list[Ref], recipient: WorkerId = COORDINATOR) -> None:
        if not current_trace():
            self.network.seek_consent(self.roles.holders, ReleaseSpec(recipient, shares=refs))

    def is_private(self, ref: Ref) -> bool:
        return self.network.has_private(self.roles.holders, ReleaseSpec(COORDINATOR, shares=[ref]))

    def peek(self, ref: Ref) -> Tensor | None:
        """The whole value, if the holders are virtual. Only checks use it, and no protocol."""
        return None if current_trace() else self.network.peek(self.roles, ref)

    def _start(self, op: Op[Ref], outputs: list[int], payload: Sequence[Sequence[Tensor]]) -> int:
        """Records, queues or sends the op. Returns its step if it was sent."""
        network = self.network
        if trace := current_trace():
            if op.primitive.needs_dealer:
                trace.record(self, op)
            return 0
        with network.lock:
            preprocessed = (
                network.take_preprocessed(self.roles, op) if network.dealt_ahead else None
            )
            is_public = not isinstance(op.primitive, Share)
            kept = kept_operands.refs_for(payload[0], network, self.roles) if is_public else ()
            launch = Launch(op, self.roles, outputs, preprocessed, payload, kept)
            if not network.scheduler.is_on:
                network.send_queued()  # Ctrl-C may have left some ops there.
            elif not isinstance(op.primitive, Share | Reveal):
                network.enqueue(launch)
                return 0
            return network.run(launch)
