"""One party: its shares, its keys, and which code carries out each command.

Virtual workers and processes run this same code. `execute` pauses wherever it has sent and is
about to receive, which is all that lockstep in one thread needs.
"""

from collections.abc import Iterator, Sequence

import msgspec
import torch
from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.protocols.alarm import Alarm
from hushtorch.protocols.sharing import Reveal
from hushtorch.ring.prg import KEY_SHAPE, PRG, new_key
from hushtorch.runtime.party import input_output, plain_commands
from hushtorch.runtime.party.kept_operands import KeptOperands
from hushtorch.runtime.party.opening_cache import OpeningCache
from hushtorch.runtime.party.preprocessing import Preprocessed
from hushtorch.runtime.party.runner import Membership, Pausing, Runner
from hushtorch.runtime.party.services import Service
from hushtorch.runtime.party.store import TensorStore
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.base import Transport, decode_reply, unexpected
from hushtorch.runtime.transport.frames import Frame, failure_of
from hushtorch.runtime.transport.messages import COORDINATOR, Ref, Roles, RpcRequest, Run, Traffic

NO_OWNER = b"-"
"""Starts the saved label of a share that holds no owner's data."""


class _GroupKey(msgspec.Struct, frozen=True, tag=True):
    """Comes with a key. Bare data could be another command's opening, which a coordinator knows."""

    roles: Roles


class Node:
    def __init__(self, store: TensorStore, transport: Transport) -> None:
        self.id = store.worker_id
        self.transport = transport
        self.shares: dict[int, Tensor] = {}
        self.preprocessed: dict[int, Preprocessed] = {}
        self.openings = OpeningCache(self.shares)
        self.public = KeptOperands()
        self.traffic = Traffic()
        self.store = store
        self.services: dict[str, Service] = {}
        self._runner = Runner(self)
        self.groups: dict[int, Membership] = {}

    def execute(self, command: messages.Command, payload: Sequence[Tensor]) -> Iterator[None]:
        match command:
            case messages.RevealTo():
                yield from self._reveal_to(command)
            case Run():
                yield from self._runner.run(command, payload)
            case messages.RunBatch():
                yield from self._runner.run_together(command)
            case messages.KeepOperand():
                self.public.keep(command.id, [each.to(self.store.device) for each in payload])
            case RpcRequest():
                yield from self._serve(command, payload)
            case messages.Join():
                yield from self._join(command)
            case messages.Split():
                yield from input_output.share_input(self, command)
            case messages.Free():
                for object_id in command.ids:
                    self.shares.pop(object_id, None)
                    self.preprocessed.pop(object_id, None)
                    self.openings.kept.pop(object_id, None)
                    self.public.by_id.pop(object_id, None)
                self.store.free(command.ids)
            case messages.Clear():
                self.shares.clear()
                self.preprocessed.clear()
                self.openings.kept.clear()
                self.public.by_id.clear()
                self.store.clear()
            case messages.Count():
                failure = self.store.take_unreported()
                counts = messages.Counters(command.step, self.take_traffic(), self.objects, failure)
                self.transport.send(COORDINATOR, Frame(counts))
            case messages.Confirm():
                ids = [each for each in command.ids if not self._has(each)]
                yield from plain_commands.execute(self, messages.Confirm(command.step, ids), ())
            case _:
                yield from plain_commands.execute(self, command, payload)

    def run(self, command: messages.Command, payload: Sequence[Tensor]) -> None:
        """`execute` without the pauses, for a party whose peers are other processes."""
        for _pause in self.execute(command, payload):
            pass

    @property
    def objects(self) -> int:
        on_shares = len(self.shares) + len(self.preprocessed) + len(self.openings.kept)
        return on_shares + len(self.public.by_id) + len(self.store)

    def take_traffic(self) -> Traffic:
        taken, self.traffic = self.traffic, Traffic()
        return taken

    def view(self, ref: Ref) -> Tensor:
        if ref.id in self.store.failures:
            raise WorkerError(self.store.failures[ref.id])
        if ref.id not in self.shares:
            raise WorkerError(
                f"worker {self.id!r} no longer has its share of this tensor: clear_objects() "
                "removed it, or it was made while preprocess() traced. Share the tensor again."
            )
        share = self.shares[ref.id]
        return share.as_strided(ref.shape, ref.strides, share.storage_offset() + ref.offset)

    def label_to_save(self, share: Ref) -> bytes:
        """The taint label to save with a share. Only a worker under a policy has labels."""
        return b""

    def restore(self, share_id: int, share: Tensor, label: bytes) -> None:
        if label and not label.startswith(NO_OWNER):
            raise PrivacyError(
                "these shares come from an owner's private data. Only `hushtorch worker` loads "
                "them, as it keeps to the owner's policy."
            )
        self.shares[share_id] = share

    def admit(self, command: Run, roles: Roles, payload: Sequence[Tensor]) -> bytes | None:
        """Raises if this party may not run it. May return a domain separator for its PRGs."""
        return None

    def alarm_seed(self, command: Run) -> bytes:
        """For the coefficients that combine the operands' alarms. It is the same on each holder."""
        return b"%d" % command.step

    def _serve(self, request: RpcRequest, tensors: Sequence[Tensor]) -> Pausing[None]:
        try:
            if request.service not in self.services:
                raise WorkerError(f"worker {self.id!r} does not offer {request.service!r}")
            yield from self.services[request.service].serve(self.transport, request, tensors)
        except Exception as error:
            reason = None if isinstance(error, HushError) else self.explain(request.service, error)
            self.transport.send(COORDINATOR, failure_of(request.step, error, reason))

    def explain(self, doing: str, error: BaseException) -> str:
        reason = self.store.memory_reason(error) or repr(error)
        return f"{doing} failed on worker {self.id!r}: {reason}"

    def _reveal_to(self, command: messages.RevealTo) -> Pausing[None]:
        if command.to is None or not isinstance(command.primitive, Reveal):
            raise ValueError("only a reveal can have a recipient")
        if self.id in command.to.holders:
            yield from self._runner.run(command, ())
        yield
        if self.id == command.to.id:
            self.note_alarm(command.to, input_output.reconstruct(self, command, command.to))

    def note_alarm(self, to: messages.Recipient, alarm: Alarm) -> None:
        """Is given the alarm of a value that was revealed to this worker."""
        if to.alarm is not None:
            self.store.tensors[to.alarm] = torch.tensor([alarm.is_error, alarm.is_warning])

    def _has(self, object_id: int) -> bool:
        return object_id in self.shares or object_id in self.preprocessed

    def _join(self, command: messages.Join) -> Pausing[None]:
        """Each pair of parties gets a key, made by the earlier one and sent straight over."""
        parties = [command.roles.dealer, *command.roles.holders]
        place = parties.index(self.id)
        keys = {peer: new_key() for peer in parties[place + 1 :]}
        for peer, key in keys.items():
            self.transport.send_reply(peer, command.step, _GroupKey(command.roles), [key])
        yield
        try:
            for peer in parties[:place]:
                frame = self.transport.answer(peer, command.step)
                sent, tensors = decode_reply(peer, frame, _GroupKey)
                if sent.roles != command.roles or [each.shape for each in tensors] != [KEY_SHAPE]:
                    raise unexpected(peer)
                (keys[peer],) = tensors
        except WorkerError as error:
            self.groups[command.step] = Membership(command.roles, {}, failure=str(error))
        else:
            prgs = {peer: PRG(key) for peer, key in keys.items()}
            self.groups[command.step] = Membership(command.roles, prgs)
