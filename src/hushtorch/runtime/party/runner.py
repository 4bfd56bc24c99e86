"""Takes a party through its half of a primitive, as the dealer or as a holder.

Note [Failed steps]
A party that cannot finish a step tells the others in it, so that none of them waits, and stores
the reason in place of the step's results. Whatever uses those fails for the same reason, and the
coordinator hears of it when it asks for a value. Nothing else is affected.
"""

import functools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import msgspec
from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.protocols import Reveal
from hushtorch.protocols.alarm import Alarm, alarm_of, combined, with_alarm
from hushtorch.protocols.dealing import CorrelationSource, Dealer, DealerSource
from hushtorch.protocols.holder import Holder, Opening
from hushtorch.protocols.sharing import to_send
from hushtorch.ring.prg import PRG
from hushtorch.runtime.devices import CPU
from hushtorch.runtime.party import staging
from hushtorch.runtime.party.kept_operands import KeptOperands
from hushtorch.runtime.party.opening_cache import OpeningCache
from hushtorch.runtime.party.preprocessing import Preprocessed
from hushtorch.runtime.party.store import TensorStore
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.base import Transport
from hushtorch.runtime.transport.frames import Frame, failure_of
from hushtorch.runtime.transport.messages import Data, Deal, RevealTo, Roles, Run, WorkerId

_Result = TypeVar("_Result")
Pausing = Generator[None, None, _Result]
"""Work that yields wherever it has sent and is about to receive."""


@dataclass
class Membership:
    """A party's place in one group of holders and their dealer."""

    roles: Roles
    prgs: dict[WorkerId, PRG]
    """One in common with each other party of the group."""
    failure: str | None = None


class PartyState(Protocol):
    """What running a primitive needs of a `Node`."""

    id: WorkerId
    transport: Transport
    store: TensorStore
    shares: dict[int, Tensor]
    preprocessed: dict[int, Preprocessed]
    openings: OpeningCache
    public: KeptOperands
    groups: dict[int, Membership]
    traffic: messages.Traffic

    def view(self, ref: messages.Ref) -> Tensor: ...
    def admit(self, command: Run, roles: Roles, payload: Sequence[Tensor]) -> bytes | None: ...
    def alarm_seed(self, command: Run) -> bytes: ...
    def explain(self, doing: str, error: BaseException) -> str: ...


class Runner:
    def __init__(self, node: PartyState) -> None:
        self._node, self._id, self._transport = node, node.id, node.transport

    def run(self, command: Run, payload: Sequence[Tensor], is_alone: bool = True) -> Pausing[None]:
        group = self._node.groups.get(command.group)
        try:
            if group is None or group.failure:
                raise WorkerError(group.failure if group else "unknown group of workers")
            roles, prgs = group.roles, group.prgs
            for prg in prgs.values():
                prg.advance_to(command.step)
            if command.kept and self._id != roles.dealer:
                payload = [*map(self._node.public.view, command.kept)]
            domain = self._node.admit(command, roles, payload)
            if domain or not is_alone:  # In a batch, the next run advances the group's PRGs.
                prgs = {peer: prg.fork_for(domain or b"") for peer, prg in prgs.items()}
            if self._id == roles.dealer:
                yield from self._deal(command, roles.holders, prgs)
            elif isinstance(command, Deal):
                self._node.preprocessed[command.outputs[0]] = Preprocessed.receive(
                    command, self._transport, roles.dealer, prgs[roles.dealer]
                )
            else:
                if domain and command.primitive.opens_outcomes:
                    yield from self._agree(command, roles)
                yield from self._run_online(command, roles, prgs, payload)
        except BaseException as error:  # Even on Ctrl-C, the others must not be left waiting.
            self._abandon(command, group, error)
            if not isinstance(error, Exception):
                raise

    def run_together(self, command: messages.RunBatch) -> Pausing[None]:
        """Takes each run to its next pause in turn, so that they all share the same rounds."""
        _require_independent(command)
        running = [self.run(each, (), is_alone=False) for each in command.runs]
        with self._transport.interleaving({each.step for each in command.runs}):
            while running:
                rounds = self._node.traffic.rounds
                running = [each for each in running if next(each, "done") is None]
                self._node.traffic.rounds = min(self._node.traffic.rounds, rounds + 1)
                self._transport.flush()
                yield

    def _deal(
        self, command: Run, holders: Sequence[WorkerId], prgs: dict[WorkerId, PRG]
    ) -> Pausing[None]:
        node, primitive, is_ahead = self._node, command.primitive, isinstance(command, Deal)

        def send(index: int, *values: Tensor) -> None:
            frame = Frame(Data(command.step), values)
            node.traffic.dealer_bytes += self._transport.send(holders[index], frame)

        dealer = Dealer([prgs[each].fork() if is_ahead else prgs[each] for each in holders], send)
        if node.store.device != CPU:
            dealer = staging.dealer_on(node.store.device, primitive, dealer)
        needed = primitive.correlations(command.shapes, node.openings.operands(command))[::-1]
        while needed:  # A mask is freed once the last correlation that is made from it is dealt.
            correlation = needed.pop()
            correlation.deal(dealer)
            self._transport.write_ahead()
            if correlation.is_chunk and not is_ahead:
                yield
        if is_ahead:
            for index in range(len(holders)):
                send(index)  # An empty frame ends what is dealt ahead.

    def _agree(self, command: Run, roles: Roles) -> Pausing[None]:
        """Raises unless all the holders have this command, and the same preprocessing for it."""
        ahead = command.preprocessed
        dealt = None if ahead is None else self._node.preprocessed.get(ahead)
        own = msgspec.msgpack.encode([command, roles, dealt and dealt.dealt_for])
        peers = [each for each in roles.holders if each != self._id]
        for peer in peers:
            self._transport.send_reply(peer, command.step, own)
        self._transport.flush()
        yield
        if any(self._transport.reply(peer, command.step, bytes) != own for peer in peers):
            raise PrivacyError("the holders were not all given the same command, so none runs it")

    def _source(self, command: Run, roles: Roles, with_dealer: PRG) -> CorrelationSource:
        """Where this holder's correlated randomness comes from: the dealer, live or earlier."""
        place = roles.holders.index(self._id), len(roles.holders)
        if command.preprocessed is None:
            receive = functools.partial(self._transport.tensors, roles.dealer, command.step)
            return DealerSource(with_dealer, lambda shape: receive([shape])[0], *place)
        dealt = self._node.preprocessed.pop(command.preprocessed, None)  # It never serves twice.
        if dealt is None or not dealt.suits(command):
            raise WorkerError(
                f"worker {self._id!r} has no unused preprocessing for {command.name}: run it again"
            )
        return DealerSource(dealt.prg, dealt.next_part, *place)

    def _run_online(
        self, command: Run, roles: Roles, prgs: dict[WorkerId, PRG], payload: Sequence[Tensor]
    ) -> Pausing[None]:
        node, primitive, step = self._node, command.primitive, command.step
        if primitive.needs_dealer and len(payload) != primitive.public_operands:
            # The dealer does not see their shapes, so the holders would draw other masks than it.
            raise WorkerError(
                f"{primitive.tag()} takes {primitive.public_operands or 'no'} public operands"
            )
        source = self._source(command, roles, prgs[roles.dealer])
        index = roles.holders.index(self._id)
        peers = roles.holders[:index] + roles.holders[index + 1 :]
        inputs = [*map(node.view, command.inputs), *payload]
        operands = node.openings.operands(command)
        needed = primitive.correlations(command.shapes, operands) if primitive.needs_dealer else []
        pairwise, alarms = [*map(prgs.__getitem__, peers)], self._alarms_of(command)
        holder = Holder(source, iter(needed), index, pairwise, operands, alarms)
        if node.store.device == CPU:
            rounds = primitive.online(holder, inputs)
        else:
            rounds = staging.online_on(node.store.device, primitive, holder, inputs)
        try:
            opening = next(rounds)
            while True:
                if opening is None:
                    yield
                    opening = next(rounds)
                    continue
                node.traffic.rounds += not index  # One holder counts for the whole group.
                opened = yield from self._open(opening, roles.holders, step)
                del opening  # Its shares are as large as what was opened.
                opening = rounds.send(opened)
                del opened
        except StopIteration as finished:
            results: list[Tensor] = finished.value
        if alarms:
            alarm = combined(alarms, node.alarm_seed(command)) if alarms[1:] else alarms[0]
            results = [with_alarm(each, alarm) for each in results]
        if not isinstance(primitive, Reveal):
            node.shares.update(zip(command.outputs, results, strict=True))
        elif (to := messages.recipient_of(command)) == self._id and isinstance(command, RevealTo):
            node.shares[command.outputs[0]] = results[0]
        else:
            size = self._transport.send(to, Frame(Data(step), to_send(results[0])))
            if to == messages.COORDINATOR:
                node.traffic.coordinator_bytes += size
            else:
                node.traffic.bytes += size

    def _alarms_of(self, command: Run) -> list[Alarm]:
        """Each once. Which operands have the same one follows from the commands alone."""
        if not command.primitive.reads_operands:
            return []
        found = (alarm_of(self._node.shares[ref.id]) for ref in command.inputs)
        return [*{id(each): each for each in found if each}.values()]

    def _open(
        self, opening: Opening, holders: Sequence[WorkerId], step: int
    ) -> Pausing[list[Tensor]]:
        """One round: sends these shares to the other holders, and merges theirs with them."""
        totals = [share.contiguous() for share in opening.shares]
        frame, own = Frame(Data(step), totals), holders.index(self._id)
        for index, peer in enumerate(holders):
            if index != own and opening.is_sent(own, index):
                self._node.traffic.bytes += self._transport.send(peer, frame)
        if self._transport.is_interleaving:  # Small frames share a write at the end of the round.
            self._transport.flush_if_large()
        else:
            self._transport.flush()
        yield
        for index, peer in enumerate(holders):
            if index != own and opening.is_sent(index, own):
                received = self._transport.tensors(peer, step, [total.shape for total in totals])
                totals = opening.merge(received, totals)
        return totals

    def _abandon(self, command: Run, group: Membership | None, error: BaseException) -> None:
        """See Note [Failed steps]."""
        is_ours = isinstance(error, HushError)
        reason = str(error) if is_ours else self._node.explain(command.name, error)
        holders, recipient = group.roles.holders if group else (), messages.recipient_of(command)
        is_for_another = isinstance(command, RevealTo) and recipient != self._id
        if (group is None or self._id in holders) and not is_for_another:
            self._node.store.failures.update(dict.fromkeys(command.outputs, reason))
        waiting = [peer for peer in holders if peer != self._id and command.primitive.needs_dealer]
        is_own = isinstance(command, RevealTo) and not is_for_another
        if isinstance(command.primitive, Reveal) and not is_own:
            waiting.append(recipient)
        for peer in waiting:
            self._transport.send(peer, failure_of(command.step, error, reason))


def _require_independent(command: messages.RunBatch) -> None:
    """Otherwise one run could read another's frames, or take its id and so its taint label."""
    runs, steps = command.runs, [run.step for run in command.runs]
    if steps != sorted({*steps}) or any(step > command.step for step in steps):
        raise WorkerError("primitives that run together need steps of their own")
    outputs = [each for run in runs for each in run.outputs]
    inputs = {ref.id for run in runs for ref in run.inputs}
    if len({*outputs} - inputs) != len(outputs) or not all(r.primitive.needs_dealer for r in runs):
        raise WorkerError("only independent protocols can run together")
