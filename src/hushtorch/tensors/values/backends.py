"""Where ring values live and primitives run: here in the clear, or on a group's holders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from hushtorch.protocols import PublicValues, TreeCompare
from hushtorch.protocols.compare import Compare
from hushtorch.protocols.sharing import split
from hushtorch.runtime.coordinator import worker_proxy
from hushtorch.runtime.coordinator.alarms import NO_CAUSES, Cause, Causes
from hushtorch.runtime.coordinator.group import Group
from hushtorch.runtime.coordinator.network import OwnedId
from hushtorch.runtime.op import Op
from hushtorch.runtime.transport.messages import Ref
from hushtorch.tensors.values.layout import Layout

Handle = TypeVar("Handle")
simulated: ContextVar[tuple[int, type[Compare]]] = ContextVar("simulated", default=(2, TreeCompare))
"""The holders and the comparison that fixed point stands in for. A dry run sets them, for cost."""
has_public_constants: ContextVar[bool] = ContextVar("has_public_constants", default=False)
"""Set where owners must see every input but their own. See Note [Verified analyses]."""


class Backend(ABC, Generic[Handle]):
    """Stored values never change, and last as long as their handle."""

    @abstractmethod
    def store(self, ring: Tensor) -> Handle: ...

    def store_public(self, ring: Tensor) -> Handle:
        """For values that the holders may see."""
        return self.store(ring)

    @abstractmethod
    def run(
        self,
        op: Op[Any],
        inputs: Sequence[tuple[Handle, Layout]],
        public: Sequence[Tensor],
        cause: Cause | None = None,
    ) -> list[Handle]:
        """If the op can set the alarm, `cause` is what to say then."""

    @abstractmethod
    def peek(self, handle: Handle, layout: Layout) -> Tensor | None:
        """The ring values for checking their range, or None if other processes hold them."""

    def describe(self) -> str:
        return "local"

    @property
    def comparison(self) -> type[Compare]:
        return TreeCompare

    @property
    def holders(self) -> int:
        """How many, which decides the form of a function's table."""
        return 2

    @property
    def generation(self) -> int:
        """Changes when results that were kept for reuse may have failed."""
        return 0


class WorkerBackend(Backend[Handle]):
    """Its values are on workers."""

    @abstractmethod
    def reveal(self, handle: Handle, layout: Layout) -> Tensor: ...

    @abstractmethod
    def confirm(self, handle: Handle) -> None:
        """Waits until the workers have the values, and raises if they cannot."""


class ClearBackend(Backend[Tensor]):
    def store(self, ring: Tensor) -> Tensor:
        # A layout counts from the start of the storage.
        return ring.clone() if ring.storage_offset() else ring.contiguous()

    def run(
        self,
        op: Op[Any],
        inputs: Sequence[tuple[Tensor, Layout]],
        public: Sequence[Tensor],
        cause: Cause | None = None,
    ) -> list[Tensor]:
        return op.primitive.clear([*(layout.on(handle) for handle, layout in inputs), *public])

    def peek(self, handle: Tensor, layout: Layout) -> Tensor:
        return layout.on(handle)

    @property
    def comparison(self) -> type[Compare]:
        return simulated.get()[1]

    @property
    def holders(self) -> int:
        return simulated.get()[0]


CLEAR = ClearBackend()


@dataclass(slots=True, eq=False)
class Shares(OwnedId):
    causes: Causes = NO_CAUSES
    """The checks that can have set its alarm. With none, it has no alarm."""

    def ref(self, layout: Layout) -> Ref:
        """For any command but a primitive, so it first sends the ops that are still queued."""
        self.network.send_queued()
        return Ref(self.id, *layout)


@dataclass(frozen=True)
class SharedBackend(WorkerBackend[Shares]):
    group: Group
    comparison: type[Compare] = TreeCompare

    def store(self, ring: Tensor) -> Shares:
        if has_public_constants.get():
            return self._show(ring)
        return self.distribute(split(ring, len(self.group.roles.holders)))

    def store_public(self, ring: Tensor) -> Shares:
        return self._show(ring) if self.group.network.has_policies else self.store(ring)

    def _show(self, ring: Tensor) -> Shares:
        return self.run(Op("constant", PublicValues(), []), [], [ring.contiguous()])[0]

    def distribute(self, parts: Sequence[Tensor]) -> Shares:
        return self._own(self.group.distribute(parts))

    def distribute_from(self, ring: worker_proxy.Handle) -> Shares:
        return self._own(self.group.distribute_from(ring))

    def run(
        self,
        op: Op[Any],
        inputs: Sequence[tuple[Shares, Layout]],
        public: Sequence[Tensor],
        cause: Cause | None = None,
    ) -> list[Shares]:
        refs = [Ref(shares.id, *layout) for shares, layout in inputs]
        causes = frozenset([cause]) if cause else NO_CAUSES
        for shares, _ in inputs if op.primitive.reads_operands else ():
            causes = shares.causes if causes <= shares.causes else causes | shares.causes
        ids = self.group.run(Op(op.name, op.primitive, refs), public)
        return [self._own(each, causes) for each in ids]

    def peek(self, handle: Shares, layout: Layout) -> Tensor | None:
        return self.group.peek(Ref(handle.id, *layout))

    def reveal(self, handle: Shares, layout: Layout) -> Tensor:
        return self.group.reveal(handle.ref(layout), handle.causes)

    def confirm(self, handle: Shares) -> None:
        self.group.confirm(handle.id)

    @property
    def holders(self) -> int:
        return len(self.group.roles.holders)

    @property
    def generation(self) -> int:
        return self.group.network.openings.generation

    def describe(self) -> str:
        protocol = f' with protocol "{self.comparison.name}"'
        return f"held by {self.group}" + protocol * (self.comparison is not TreeCompare)

    def _own(self, object_id: int, causes: Causes = NO_CAUSES) -> Shares:
        return Shares(object_id, self.group.network, self.group.roles, causes)
