"""A party under a policy: each share has a taint label, which says whether it may be revealed."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace
from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.policy import plain_provenance, share_lineage, taint
from hushtorch.policy.approval_queue import ApprovalQueue
from hushtorch.policy.digests import digest
from hushtorch.policy.enforcement import OutgoingValue, require_grants, require_roles
from hushtorch.policy.label_transfer import LabelTransfer, receive_labels, send_labels
from hushtorch.policy.lineage import RECEIVED, DataSource, Lineage, PackedLabel, TaintLabel
from hushtorch.policy.pins import SECRET_INPUT, Pin, digest_of_values
from hushtorch.policy.programs import ProgramDigests, of_view
from hushtorch.policy.provenance import on_shares, record
from hushtorch.policy.provenance.id_maps import StridedView
from hushtorch.policy.provenance.record import Provenance, SeenOperand
from hushtorch.policy.store import GuardedStore
from hushtorch.protocols import Blind, Reveal, Share
from hushtorch.protocols.alarm import Alarm
from hushtorch.protocols.compare import Compare
from hushtorch.ring import words
from hushtorch.ring.words import Shape
from hushtorch.runtime.party.node import NO_OWNER, Node
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.base import Transport
from hushtorch.runtime.transport.messages import COORDINATOR, Ref, ReleaseSpec, Roles, Run, WorkerId

log = logging.getLogger("hushtorch")
_DIVERGED = "the holders did not all compute this in the same way, so it stays hidden"
_OVERFLOW = "a result that was revealed to this worker came of an overflow"
_OUT_OF_BOUNDS = (
    "a result that was revealed to this worker came of an argument or an index that was out of "
    "bounds, and may be wrong"
)


class GuardedNode(Node):
    store: GuardedStore

    def __init__(self, store: GuardedStore, transport: Transport, approvals: ApprovalQueue) -> None:
        super().__init__(store, transport)
        self.name, self.approvals = str(self.id), approvals
        self._label_transfer = LabelTransfer(store, transport, approvals)
        self.on_arrival: Callable[[Tensor, Lineage], None] = lambda revealed, lineage: None
        """Called with each value that is revealed to this worker."""
        self.programs = ProgramDigests()
        self._labels: dict[int, TaintLabel] = {}
        self._unstored: dict[int, Callable[[Shape], Provenance]] = {}
        """For results whose shapes are known only once they have been computed."""
        self._alarm = Alarm()
        """That of the last value that was revealed to this worker."""

    def execute(self, command: messages.Command, payload: Sequence[Tensor]) -> Iterator[None]:
        match command:
            case messages.Split():
                yield from self._split(command)
            case messages.Transfer():
                yield from self._label_transfer.transfer(command, super().execute(command, ()))
            case Run(primitive=Reveal()):
                yield from self._reveal(command)
            case _:
                yield from super().execute(command, payload)
        if isinstance(command, messages.Free):
            for each in command.ids:
                self._labels.pop(each, None)
                self._unstored.pop(each, None)
        elif isinstance(command, messages.Clear):
            self._labels.clear()
            self._unstored.clear()

    def outgoing(self, spec: ReleaseSpec) -> list[OutgoingValue]:
        """The labelled values among what would leave."""
        if spec.shares and (spec.tensors or spec.template is not None):
            raise WorkerError("a release is of shares or of plain tensors, and not of both")
        values = self.store.outgoing(spec)
        for ref in spec.shares:
            self.view(ref)
            if (label := self._labels[ref.id]).lineage:
                seen = functools.partial(self._seen, ref)
                values.append(
                    OutgoingValue.of(label, ref.shape, _layout(ref), spec.recipient, seen)
                )
        return values

    def _seen(self, ref: Ref) -> SeenOperand:
        return self._provenance(ref).seen(_layout(ref))

    def _provenance(self, ref: Ref) -> Provenance:
        label = self._labels[ref.id]
        if finish := self._unstored.pop(ref.id, None):
            label.provenance = finish(tuple(self.shares[ref.id].shape))
        return label.provenance

    def _packed_provenance(self, ref: Ref) -> bytes:
        return record.pack(
            self._seen(ref).copied(digest(self._labels[ref.id].fingerprint, _layout(ref)))
        )

    def _set_label(self, share_id: int, packed: PackedLabel, shape: Shape) -> TaintLabel:
        provenance = record.unpack(packed.provenance) if packed.lineage else _secret_input(shape)
        label = self._labels[share_id] = TaintLabel(packed.lineage, packed.fingerprint)
        self._unstored[share_id] = functools.partial(on_shares.stored, *provenance[:2])
        return label

    def program_of(self, share: Ref) -> bytes | None:
        return of_view(self._labels[share.id].program, share)

    def label_to_save(self, share: Ref) -> bytes:
        lineage, layout = self._labels[share.id].lineage, _layout(share)
        fingerprint = digest(self._labels[share.id].fingerprint, layout)
        if lineage is None:
            return NO_OWNER + fingerprint
        provenance = self._packed_provenance(share)
        saved = replace(lineage.narrowed(layout), saved_provenance=provenance)
        return msgspec.msgpack.encode((saved, fingerprint))

    def restore(self, share_id: int, share: Tensor, label: bytes) -> None:
        packed = PackedLabel(None, label)
        if label and not label.startswith(NO_OWNER):
            saved, fingerprint = msgspec.msgpack.decode(label, type=tuple[Lineage, bytes])
            lineage = replace(saved, saved_provenance=b"")
            packed = PackedLabel(lineage, fingerprint, saved.saved_provenance)
        self.keep(share_id, share, packed)

    def keep(self, share_id: int, share: Tensor, label: PackedLabel) -> None:
        """Stores a share that no primitive made, in place of any that had this id."""
        self.shares[share_id] = share
        self._set_label(share_id, label, tuple(share.shape))

    def _drop_shares(self, ids: Sequence[int]) -> None:
        """Drops any shares with these ids, or one could stay under the label of a failed result."""
        for each in ids:
            self.shares.pop(each, None)

    def explain(self, doing: str, error: BaseException) -> str:
        log.warning("%.60s failed: %r", doing, error)  # Its text could quote a share.
        return f"{doing} failed on worker {self.id!r}: {type(error).__name__}. Its log has more."

    def admit(self, command: Run, roles: Roles, payload: Sequence[Tensor]) -> bytes | None:
        require_roles(frozenset(), roles, self.approvals.coordinator)
        if self.id != roles.dealer and not isinstance(command, messages.Deal):
            for ref in command.inputs:
                self.view(ref)
            lineages = [self._labels[ref.id].lineage for ref in command.inputs]
            sources = frozenset(source for each in lineages if each for source in each.sources)
            require_roles(sources, roles, self.approvals.coordinator)
            if isinstance(command.primitive, Reveal):
                self._require_may_reveal(command, roles.holders)
            else:
                self._label_results(command, roles, payload)
        if not command.primitive.needs_dealer:
            return None
        # The masks are bound to the command. Otherwise a dealer that was given another command
        # than the holders could send one of them the other's masks.
        work = command.primitive, command.inputs, command.openings
        domain = digest(type(command).__name__, roles, *work)
        self.programs.note_dealing(command.step, digest(domain, command.group))
        return domain

    def alarm_seed(self, command: Run) -> bytes:
        """A coordinator that knew it could make its own input's alarm cancel a guessed one.

        It does not, as the fingerprints depend on random bytes from the data's owner.
        """
        return digest(command.step, [self._labels[ref.id].fingerprint for ref in command.inputs])

    def _label_results(self, command: Run, roles: Roles, payload: Sequence[Tensor]) -> None:
        parents = [self._labels[ref.id] for ref in command.inputs]
        if {ref.id for ref in command.inputs} & {*command.outputs}:
            raise WorkerError("a result may not take the id of an operand")
        self._drop_shares(command.outputs)
        # The ids tell cached openings apart, as one step may have opened two shares.
        openings = command.openings, [ref.id for ref in command.inputs]
        fingerprints = [each.fingerprint for each in parents]
        layouts = [*map(_layout, command.inputs)]
        detail = share_lineage.digest_of_op(command.primitive, layouts, payload)
        fingerprint = digest(command.step, command.group, openings, roles, detail, fingerprints)
        planned = command.primitive.planned(command.shapes)
        if not planned:
            self._require_whole(*command.inputs)
        if command.primitive.is_checked and any(each.awaits_b2a for each in parents):
            raise WorkerError("a comparison's result cannot be checked before its B2A")
        is_secret = isinstance(command.primitive, Share)  # Its payload is this holder's alone.
        public = [SECRET_INPUT] if is_secret else [*map(_pin_of_public, payload)]
        programs = self.programs.of_run(command, roles, public, [p.program for p in parents])
        seen = [*zip(map(self._provenance, command.inputs), layouts, strict=True)]
        made = on_shares.of_run(command.primitive, seen, payload, fingerprint[:8])
        for place, output in enumerate(command.outputs):
            lineage, pin = share_lineage.of_result(
                command, planned, payload, public, parents, place, detail
            )
            label = TaintLabel(lineage, digest(fingerprint, place), input_pin=pin)
            self._labels[output] = label
            self._unstored[output] = made
            label.program = programs[place]
            match command.primitive:
                case Blind():  # It tells no more than was approved.
                    label.grants, label.awaits_b2a = parents[0].grants, parents[0].awaits_b2a
                case Compare(needs_b2a=True, relation="less" | "equal"):
                    label.awaits_b2a = True

    def _require_whole(self, ref: Ref) -> None:
        """An op that no plan records could otherwise pick other elements than the plan's."""
        if _layout(ref) != ((self.shares[ref.id].numel(),), (1,), 0):
            raise WorkerError("a check is of a whole share")

    def _split(self, command: messages.Split) -> Iterator[None]:
        is_holder = self.id in command.roles.holders
        self._drop_shares([command.output])
        try:
            packed = yield from self._label_transfer.label_for_split(command)
        except HushError as error:
            if is_holder:
                self.store.failures[command.output] = str(error)
            return
        if is_holder:
            fingerprint = digest(command, packed.fingerprint)
            program = self.programs.of_split(command, packed.lineage)
            packed = packed._replace(fingerprint=fingerprint)
            self._set_label(command.output, packed, command.shape).program = program
        with self.store.as_hosted(command.source if self.id == command.owner else None):
            yield from super().execute(command, ())

    def _reveal(self, command: Run) -> Iterator[None]:
        """The holders first exchange labels. `admit` then compares them, and checks the grants."""
        recipient, group = messages.recipient_of(command), self.groups.get(command.group)
        holders = group.roles.holders if group else ()
        if self.id in holders:
            packed = self._label_for_reveal(command)
            for peer in {*holders, recipient} - {self.id, COORDINATOR}:
                send_labels(self.transport, peer, command, [packed])
            self.transport.flush()
        yield
        is_mine = isinstance(command, messages.RevealTo) and recipient == self.id
        try:
            if is_mine and self.id not in holders:
                packed = self._receive_labels(command, command.to.holders)  # type: ignore[attr-defined]
            elif is_mine:
                _require_from_group(command, holders)
        except HushError as error:
            self.store.failures.update(dict.fromkeys(command.outputs, str(error)))
            return
        if is_mine:
            self._drop_shares(command.outputs)
            self.store.free(command.outputs)
        yield from super().execute(command, ())
        if is_mine and (revealed := self.store.tensors.get(command.outputs[0])) is not None:
            received = Lineage.of(DataSource(self.name, RECEIVED), None)
            received = replace(received, pin=SECRET_INPUT)
            lineage = packed.lineage.received_by(self.name) if packed.lineage else received
            sent = packed.provenance or record.pack(_secret_input(tuple(revealed.shape)))
            self._take_in(revealed, lineage, plain_provenance.arrived(sent, revealed))
            is_private = packed.lineage is not None and packed.lineage.is_private
            # The alarm was released to this worker alone.
            super().note_alarm(command.to, Alarm() if is_private else self._alarm)  # type: ignore[attr-defined]

    def note_alarm(self, to: messages.Recipient, alarm: Alarm) -> None:
        self._alarm = alarm

    def _take_in(self, revealed: Tensor, lineage: Lineage, provenance: Provenance) -> None:
        """An overflow is a fault of the value. See Note [Hidden faults] in store.py."""
        taint.set_label(revealed, lineage, provenance, [_OVERFLOW] if self._alarm.is_error else [])
        if self._alarm.is_error:
            log.error("%s, so it is not in the inbox", _OVERFLOW)
            return
        if self._alarm.is_warning:
            log.warning(_OUT_OF_BOUNDS)
        self.on_arrival(revealed, lineage)

    def _label_for_reveal(self, command: Run) -> PackedLabel:
        found = [self._labels.get(ref.id) for ref in command.inputs]
        fingerprint = digest(command, [label and label.fingerprint for label in found])
        lineage = found[0].lineage if found and found[0] else None
        to = command.to if isinstance(command, messages.RevealTo) else None
        if lineage:
            lineage = lineage.narrowed((_layout(command.inputs[0]), to and (to.scale, to.dtype)))
        is_kept = to and lineage and command.inputs[0].id in self.shares
        return PackedLabel(
            lineage, fingerprint, self._packed_provenance(command.inputs[0]) if is_kept else b""
        )

    def _require_may_reveal(self, command: Run, holders: Sequence[WorkerId]) -> None:
        """Refuses unless all the holders made it by the same commands, and its owners consented."""
        # With different commands, each holder could take for public what another knows is not.
        _require_from_group(command, holders)
        theirs = self._receive_labels(command, [each for each in holders if each != self.id])
        if theirs.fingerprint != self._label_for_reveal(command).fingerprint:
            raise PrivacyError(_DIVERGED)
        recipient = messages.recipient_of(command)
        require_grants(self.outgoing(ReleaseSpec(recipient, command.inputs)), recipient)

    def _receive_labels(self, command: Run, holders: Sequence[WorkerId]) -> PackedLabel:
        labels = [receive_labels(self.transport, each, command, _DIVERGED)[0] for each in holders]
        if len({label.fingerprint for label in labels}) != 1:
            raise PrivacyError(_DIVERGED)
        return labels[0]


def _require_from_group(command: Run, holders: Sequence[WorkerId]) -> None:
    """Or the recipient would add up whatever other workers sent in this step, under this label."""
    to = command.to if isinstance(command, messages.RevealTo) else None
    if to and to.holders != (*holders,):
        raise PrivacyError("a value is revealed from the shares of all its holders, and no others")


def _pin_of_public(operand: Tensor) -> Pin:
    return words.derived(operand, Pin, lambda: Pin(digest_of_values(operand)))


def _secret_input(shape: Shape) -> Provenance:
    return Provenance.of_input(f"<secret input {list(shape)}>", shape)


def _layout(ref: Ref) -> StridedView:
    return ref.shape, ref.strides, ref.offset
