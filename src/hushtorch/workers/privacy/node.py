"""A party under a policy: lineage goes with whatever is shared, moved or revealed."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence

import msgspec
from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.protocols import Put, Reveal, Take
from hushtorch.ring import encoding, words
from hushtorch.workers.aten.specs import Spec
from hushtorch.workers.messages import (
    COORDINATOR,
    Clear,
    Command,
    Disclose,
    Free,
    Roles,
    Run,
    Split,
    Transfer,
    WorkerId,
    failure_of,
    recipient_of,
)
from hushtorch.workers.node import Node
from hushtorch.workers.post import Post
from hushtorch.workers.privacy import marks
from hushtorch.workers.privacy.lineage import (
    RECEIVED,
    Item,
    Lineage,
    Mark,
    Source,
    Stamp,
    derive,
    digest,
    require_permits,
    require_roles,
)
from hushtorch.workers.privacy.release import Wish
from hushtorch.workers.privacy.store import GuardedStore

log = logging.getLogger("hushtorch")
_LARGE = (
    "some of the values that were shared are so large that their squares overflow. A result that "
    "multiplies them is wrong, unless they were scaled down first."
)


class GuardedNode(Node):
    store: GuardedStore

    def __init__(self, store: GuardedStore, post: Post, coordinator: str) -> None:
        super().__init__(store, post)
        self.name, self.coordinator = str(self.id), coordinator
        self.warnings: list[str] = []
        """For the owner alone, as they depend on the values."""
        self.on_sharing: Callable[[Lineage, Roles], None] = lambda lineage, roles: None
        self.on_arrival: Callable[[Tensor], None] = lambda revealed: None
        self._marks: dict[int, Mark] = {}

    def execute(self, command: Command, public: Sequence[Tensor]) -> Iterator[None]:
        match command:
            case Split():
                yield from self._split_marked(command)
            case Transfer():
                yield from self._transfer_marked(command)
            case Run(operation=Reveal()):
                yield from self._reveal_marked(command)
            case _:
                yield from super().execute(command, public)
        if isinstance(command, Free):
            for each in command.ids:
                self._marks.pop(each, None)
        elif isinstance(command, Clear):
            self._marks.clear()

    def items(self, wish: Wish) -> list[Item]:
        """The marked values among what would leave."""
        items = self.store.items(wish)
        for ref in wish.shares:
            self.view(ref)
            mark, part = self._marks[ref.id], digest(ref.shape, ref.strides, ref.offset)
            if mark.lineage:
                items.append(
                    Item(mark, mark.lineage, ref.shape, digest(wish.recipient, part), part)
                )
        return items

    def mark_of(self, share_id: int) -> bytes:
        mark = self._marks[share_id]
        return msgspec.msgpack.encode((mark.lineage, mark.seal)) if mark.lineage else b""

    def restore(self, share_id: int, share: Tensor, mark: bytes) -> None:
        stamp = msgspec.msgpack.decode(mark, type=Stamp) if mark else Stamp(None, digest(share_id))
        self._claim([share_id])
        self.shares[share_id], self._marks[share_id] = share, Mark(*stamp)

    def _claim(self, ids: Sequence[int]) -> None:
        """Or an old share could stay, under the mark of a new one that failed."""
        for each in ids:
            self.shares.pop(each, None)

    def _admit(self, command: Run, roles: Roles, public: Sequence[Tensor]) -> None:
        for ref in command.inputs:
            self.view(ref)
        parents = [self._marks[ref.id] for ref in command.inputs]
        lineages = [parent.lineage for parent in parents]
        sources = frozenset(source for each in lineages if each for source in each.sources)
        require_roles(sources, roles, self.coordinator)
        if isinstance(command.operation, Reveal):
            self._require_same_seals(command, roles.holders)
            recipient = recipient_of(command)
            require_permits(self.items(Wish(recipient, command.inputs)), recipient)
            return
        if {ref.id for ref in command.inputs} & {*command.outputs}:
            raise WorkerError("a result may not take the id of an operand")
        self._claim(command.outputs)
        layouts = [(ref.shape, ref.strides, ref.offset) for ref in command.inputs]
        detail = digest(command.operation, layouts, _positions(command, public))
        seal = digest(command.step, command.group, roles, detail, [each.seal for each in parents])
        primitive = type(command.operation).__name__
        for place, output in enumerate(command.outputs):
            lineage = None
            if sources:
                lineage = derive(primitive, detail + bytes([place]), lineages, command.op_name)
            self._marks[output] = Mark(lineage, digest(seal, place))

    def _reveal_marked(self, command: Run) -> Iterator[None]:
        recipient, group = recipient_of(command), self._groups.get(command.group)
        holders = group.roles.holders if group else ()
        if self.id in holders:
            stamp = self._stamp_to_reveal(command)
            for peer in {*holders, recipient} - {self.id, COORDINATOR}:
                self.post.send_reply(peer, command.step, stamp)
            self.post.flush()
        yield
        is_mine = isinstance(command, Disclose) and recipient == self.id
        try:
            if is_mine and self.id not in holders:
                stamp = self._hear_stamps(command.step, command.to.holders)  # type: ignore[attr-defined]
        except HushError as error:
            self.store.failures.update(dict.fromkeys(command.outputs, str(error)))
            return
        if is_mine:
            self._claim(command.outputs)
            self.store.free(command.outputs)
        yield from super().execute(command, ())
        if is_mine and (revealed := self.store.tensors.get(command.outputs[0])) is not None:
            received = Lineage.of(Source(self.name, RECEIVED), None)
            marks.set_mark(
                revealed, stamp.lineage.received_by(self.name) if stamp.lineage else received
            )
            self.on_arrival(revealed)

    def _stamp_to_reveal(self, command: Run) -> Stamp:
        found = [self._marks.get(ref.id) for ref in command.inputs]
        seal = digest(command, [mark and mark.seal for mark in found])
        return Stamp(found[0].lineage if found and found[0] else None, seal)

    def _require_same_seals(self, command: Run, holders: Sequence[WorkerId]) -> None:
        """Or a coordinator could have each holder take for public what the other knows is not."""
        theirs = self._hear_stamps(command.step, [each for each in holders if each != self.id])
        if theirs.seal != self._stamp_to_reveal(command).seal:
            raise PrivacyError(_DIVERGED)

    def _hear_stamps(self, step: int, holders: Sequence[WorkerId]) -> Stamp:
        stamps = [self.post.reply(holder, step, Stamp) for holder in holders]
        if len({seal for _, seal in stamps}) != 1:
            raise PrivacyError(_DIVERGED)
        return stamps[0]

    def _split_marked(self, command: Split) -> Iterator[None]:
        step, holders = command.step, command.roles.holders
        self._claim([command.output])
        try:
            if self.id == command.owner:
                stamp = self._stamp_to_share(command)
            yield
            if self.id != command.owner:
                stamp = self.post.reply(command.owner, step, Stamp)
        except HushError as error:
            if self.id in holders:
                self.store.failures[command.output] = str(error)
            return
        if self.id in holders:
            self._marks[command.output] = Mark(stamp.lineage, digest(command, stamp.seal))
        yield from super().execute(command, ())

    def _stamp_to_share(self, command: Split) -> Stamp:
        """The owner's check, whose outcome goes to the holders and the coordinator."""
        hearers = {*command.roles.holders} - {self.id, COORDINATOR}
        try:
            (ring,) = self.store.look_up([command.source])
            lineage = marks.lineage_of(ring)
            sources = lineage.sources if lineage else frozenset()
            require_roles(sources, command.roles, self.coordinator)
            if lineage:
                self.on_sharing(lineage, command.roles)
                self._check_size(ring)
                lineage = derive("Share", digest(Spec.of(ring)), [lineage])
        except HushError as error:
            for peer in [*hearers, COORDINATOR]:
                self.post.send(peer, failure_of(command.step, error))
            raise
        stamp = Stamp(lineage, os.urandom(16))
        for peer in hearers:
            self.post.send_reply(peer, command.step, stamp)
        self.post.send_reply(COORDINATOR, command.step, None)
        return stamp

    def _check_size(self, ring: Tensor) -> None:
        is_new = words.is_native(ring) and not ring.is_sparse and _LARGE not in self.warnings
        if is_new and encoding.magnitude(ring) >= 2 ** (encoding.RANGE_BITS / 2):
            log.warning("%s", _LARGE)
            self.warnings.append(_LARGE)

    def _transfer_marked(self, command: Transfer) -> Iterator[None]:
        tensors = self.store.tensors
        if self.id == command.source:
            sent = [marks.lineage_of(tensors[i]) if i in tensors else None for i in command.ids]
            self.post.send_reply(command.destination, command.step, sent)
        yield
        lineages: list[Lineage | None] = []
        if self.id == command.destination:
            self.store.free(command.new_ids)
            try:
                lineages = self.post.reply(command.source, command.step, list[Lineage | None])
                if not len(lineages) == len(command.new_ids) == len({*command.new_ids}):
                    raise WorkerError("the tensors and their ids differ in number")
            except HushError as error:
                self.store.fail(str(error), command.new_ids)
                return
        yield from super().execute(command, ())
        for new_id, lineage in zip(command.new_ids, lineages, strict=False):
            if lineage and new_id in tensors:
                own = lineage.received_by(self.name) if lineage.is_private else lineage
                marks.set_mark(tensors[new_id], own)


_DIVERGED = "the holders did not all compute this in the same way, so it stays hidden"


def _positions(command: Run, public: Sequence[Tensor]) -> list[memoryview]:
    """Public positions are part of a recipe. Other public operands count as inputs."""
    is_positional = isinstance(command.operation, Take | Put)
    return [words.as_bytes(words.buffer(each)) for each in public] if is_positional else []
