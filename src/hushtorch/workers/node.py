"""One party: its shares, its keys, and how it carries out a command. See also `keeper`.

Virtual workers and processes run this same code. `execute` pauses wherever it has sent and is
about to receive, which is all that lockstep in one thread needs.

Note [Failed steps]
A party that cannot finish a step tells the others in it, so that none of them waits, and stores
the reason in place of the step's results. Whatever uses those fails for the same reason, and the
coordinator hears of it when it asks for a value. Nothing else is affected.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.protocols.party import Dealer, Holder, Opening
from hushtorch.protocols.sharing import Reveal
from hushtorch.ring.streams import KEY_SHAPE, Stream, new_key
from hushtorch.ring.words import Shape
from hushtorch.workers import handover, staging
from hushtorch.workers.keeper import Keeper
from hushtorch.workers.material import Material
from hushtorch.workers.messages import (
    COORDINATOR,
    Clear,
    Command,
    Confirm,
    Count,
    Counted,
    Data,
    Deal,
    Disclose,
    Errand,
    Frame,
    Free,
    Join,
    Ref,
    Roles,
    Run,
    Split,
    Traffic,
    WorkerId,
    failure_of,
    recipient_of,
    shapes_of,
)
from hushtorch.workers.post import Post
from hushtorch.workers.store import TensorStore
from hushtorch.workers.veiling import Veils

_Result = TypeVar("_Result")
_Pausing = Generator[None, None, _Result]
NOBODYS = b"-"
"""Starts the saved mark of a share that holds no owner's data."""
Service = Callable[[Errand, Sequence[Tensor]], Iterator[None]]
"""Carries out an errand, and pauses as `execute` does. What it raises goes to the coordinator."""


@dataclass
class Membership:
    roles: Roles
    streams: dict[WorkerId, Stream]
    """One in common with each other party of the group."""
    failure: str | None = None


class Node:
    def __init__(self, store: TensorStore, post: Post) -> None:
        self.id = store.worker_id
        self.post = post
        self.shares: dict[int, Tensor] = {}
        self.material: dict[int, Material] = {}
        self.veils = Veils(self.shares)
        self.traffic = Traffic()
        self.store = store
        self.services: dict[str, Service] = {}
        self._keeper = Keeper(self.store, post)
        self._failures = self.store.failures
        self._groups: dict[int, Membership] = {}

    def execute(self, command: Command, public: Sequence[Tensor]) -> Iterator[None]:
        match command:
            case Disclose():
                yield from self._disclose(command)
            case Run():
                yield from self._run(command, public)
            case Errand():
                yield from self._serve(command, public)
            case Join():
                yield from self._join(command)
            case Split():
                yield from handover.split_own(self, command)
            case Free():
                for object_id in command.ids:
                    self.shares.pop(object_id, None)
                    self.material.pop(object_id, None)
                    self.veils.kept.pop(object_id, None)
                self.store.free(command.ids)
            case Clear():
                self.shares.clear()
                self.material.clear()
                self.veils.kept.clear()
                self.store.clear()
            case Count():
                failure = self.store.take_unreported()
                counted = Counted(command.step, self.take_traffic(), self.objects, failure)
                self.post.send(COORDINATOR, Frame(counted))
            case Confirm():
                others = [each for each in command.ids if not self._has(each)]
                yield from self._keeper.execute(Confirm(command.step, others), (), self.traffic)
            case _:
                yield from self._keeper.execute(command, public, self.traffic)

    @property
    def objects(self) -> int:
        return len(self.shares) + len(self.material) + len(self.veils.kept) + len(self.store)

    def take_traffic(self) -> Traffic:
        taken, self.traffic = self.traffic, Traffic()
        return taken

    def view(self, ref: Ref) -> Tensor:
        if ref.id in self._failures:
            raise WorkerError(self._failures[ref.id])
        if ref.id not in self.shares:
            raise WorkerError(
                f"worker {self.id!r} no longer has its share of this tensor: clear_objects() "
                "removed it, or it was made while preprocess() rehearsed. Share the tensor again."
            )
        share = self.shares[ref.id]
        return share.as_strided(ref.shape, ref.strides, share.storage_offset() + ref.offset)

    def mark_of(self, share: Ref) -> bytes:
        """What a policy knows of a share, which must be saved with it."""
        return b""

    def restore(self, share_id: int, share: Tensor, mark: bytes) -> None:
        if mark and not mark.startswith(NOBODYS):
            raise PrivacyError(
                "these shares come from an owner's private data. Only `hushtorch worker` loads "
                "them, as it keeps to the owner's policy."
            )
        self.shares[share_id] = share

    def _admit(self, command: Run, group: Membership, public: Sequence[Tensor]) -> Membership:
        """Raises if this party may not run it, and else gives the streams to run it with."""
        return group

    def _serve(self, errand: Errand, tensors: Sequence[Tensor]) -> _Pausing[None]:
        try:
            if errand.service not in self.services:
                raise WorkerError(f"worker {self.id!r} does not offer {errand.service!r}")
            yield from self.services[errand.service](errand, tensors)
        except Exception as error:
            reason = None if isinstance(error, HushError) else self._explain(errand.service, error)
            self.post.send(COORDINATOR, failure_of(errand.step, error, reason))

    def _explain(self, doing: str, error: BaseException) -> str:
        reason = self.store.memory_reason(error) or repr(error)
        return f"{doing} failed on worker {self.id!r}: {reason}"

    def _disclose(self, command: Disclose) -> _Pausing[None]:
        if command.to is None or not isinstance(command.operation, Reveal):
            raise ValueError("only a reveal can have a recipient")
        if self.id in command.to.holders:
            yield from self._run(command, ())
        yield
        if self.id == command.to.id:
            handover.gather(self, command, command.to)

    def _has(self, object_id: int) -> bool:
        return object_id in self.shares or object_id in self.material

    def _join(self, command: Join) -> _Pausing[None]:
        """Each pair of parties gets a key, made by the earlier one and sent straight over."""
        parties = [command.roles.dealer, *command.roles.holders]
        place = parties.index(self.id)
        keys = {peer: new_key() for peer in parties[place + 1 :]}
        for peer, key in keys.items():
            self.post.send(peer, Frame(Data(command.step), [key]))
        yield
        try:
            for peer in parties[:place]:
                (keys[peer],) = self.post.tensors(peer, command.step, [KEY_SHAPE])
        except WorkerError as error:
            self._groups[command.step] = Membership(command.roles, {}, failure=str(error))
        else:
            streams = {peer: Stream(key) for peer, key in keys.items()}
            self._groups[command.step] = Membership(command.roles, streams)

    def _run(self, command: Run, public: Sequence[Tensor]) -> _Pausing[None]:
        group = self._groups.get(command.group)
        try:
            if group is None or group.failure:
                raise WorkerError(group.failure if group else "unknown group of workers")
            for stream in group.streams.values():
                stream.advance_to(command.step)
            group = self._admit(command, group, public)
            if self.id == group.roles.dealer:
                yield from self._deal(command, group)
            elif isinstance(command, Deal):
                dealer = group.roles.dealer
                material = Material.receive(command, self.post, dealer, group.streams[dealer])
                self.material[command.outputs[0]] = material
            else:
                yield from self._hold(command, group, public)
        except BaseException as error:  # Even on Ctrl-C, the others must not be left waiting.
            self._abandon(command, group, error)
            if not isinstance(error, Exception):
                raise

    def _deal(self, command: Run, group: Membership) -> _Pausing[None]:
        holders, is_ahead = group.roles.holders, isinstance(command, Deal)

        def to_holder(place: int, *values: Tensor) -> None:
            frame = Frame(Data(command.step), values)
            self.traffic.dealer_bytes += self.post.send(holders[place], frame)

        streams = [group.streams[holder] for holder in holders]
        streams = [*map(Stream.fork, streams)] if is_ahead else streams
        dealer = Dealer(streams, to_holder, self.veils.operands(command))
        shapes = shapes_of(command.inputs)
        for _chunk in staging.deal(command.operation, dealer, shapes, self.store.device) or ():
            self.post.flush()
            if not is_ahead:
                yield
        if is_ahead:
            for place in range(len(holders)):
                to_holder(place)  # An empty frame ends the material.

    def _source(self, command: Run, group: Membership) -> tuple[Stream, Callable[[Shape], Tensor]]:
        """Where a holder's masks come from, and what the dealer sends it."""
        dealer, step = group.roles.dealer, command.step
        if command.material is None:
            return group.streams[dealer], lambda shape: self.post.tensors(dealer, step, [shape])[0]
        material = self.material.pop(command.material, None)  # So it never serves twice.
        if material is None or not material.suits(command):
            raise WorkerError(
                f"worker {self.id!r} has no unused material for {command.op_name}: run it again"
            )
        return material.masks, material.next_part

    def _hold(self, command: Run, group: Membership, public: Sequence[Tensor]) -> _Pausing[None]:
        step, holders = command.step, group.roles.holders
        with_dealer, from_dealer = self._source(command, group)
        place = holders.index(self.id)
        earlier, later = holders[:place], holders[place + 1 :]
        inputs = [*map(self.view, command.inputs), *public]
        holder = Holder(
            with_dealer=with_dealer,
            with_earlier_holders=[group.streams[peer] for peer in earlier],
            with_later_holders=[group.streams[peer] for peer in later],
            from_dealer=from_dealer,
            veils=self.veils.operands(command),
        )
        rounds = staging.hold(command.operation, holder, inputs, self.store.device)
        try:
            opening = next(rounds)
            while True:
                if opening is None:
                    yield
                    opening = next(rounds)
                    continue
                self.traffic.rounds += holder.leads
                opening = rounds.send((yield from self._open(opening, earlier + later, step)))
        except StopIteration as finished:
            results: list[Tensor] = finished.value
        if not isinstance(command.operation, Reveal):
            self.shares.update(zip(command.outputs, results, strict=True))
        elif (recipient := recipient_of(command)) == self.id:
            self.shares[command.outputs[0]] = results[0]
        elif recipient == COORDINATOR:
            self.traffic.coordinator_bytes += self.post.send(recipient, Frame(Data(step), results))
        else:
            self.traffic.bytes += self.post.send(recipient, Frame(Data(step), results))

    def _open(
        self, opening: Opening, peers: Sequence[WorkerId], step: int
    ) -> _Pausing[list[Tensor]]:
        totals = [share.contiguous() for share in opening.shares]
        frame = Frame(Data(step), totals)
        for peer in peers:
            self.traffic.bytes += self.post.send(peer, frame)
        self.post.flush()
        yield
        merge = Tensor.bitwise_xor_ if opening.xor else Tensor.add_
        for peer in peers:
            received = self.post.tensors(peer, step, [total.shape for total in totals])
            totals = [merge(theirs, total) for theirs, total in zip(received, totals, strict=True)]
        return totals

    def _abandon(self, command: Run, group: Membership | None, error: BaseException) -> None:
        """See Note [Failed steps]."""
        is_ours = isinstance(error, HushError)
        reason = str(error) if is_ours else self._explain(command.op_name, error)
        holders = group.roles.holders if group else ()
        is_for_another = isinstance(command, Disclose) and recipient_of(command) != self.id
        if (group is None or self.id in holders) and not is_for_another:
            self._failures.update(dict.fromkeys(command.outputs, reason))
        waiting = [peer for peer in holders if peer != self.id and command.operation.needs_dealer]
        if isinstance(command.operation, Reveal) and recipient_of(command) != self.id:
            waiting.append(recipient_of(command))
        for peer in waiting:
            self.post.send(peer, failure_of(command.step, error, reason))
