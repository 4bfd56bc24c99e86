"""Queues ops at the coordinator, so that independent ones share their rounds.

An optimizer updates one parameter after another, and each would wait for its own rounds. So during
`Optimizer.step` ops are queued, and then sent level by level: first all that need no queued op's
result, then all that need only those, and so on. This changes the rounds, and never a result.
A rule that has independent parts asks for the same with `shared_rounds`.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from hushtorch.protocols.openings import run_length
from hushtorch.runtime.op import Op
from hushtorch.runtime.transport.messages import Ref, Roles

_MAX_BYTES = 1 << 29
"""The most traffic to queue, which bounds the memory that the results take at once."""
_MAX_OPS = 1 << 14


class Launch(NamedTuple):
    """An op with all that is needed to send it."""

    op: Op[Ref]
    roles: Roles
    outputs: list[int]
    preprocessed: int | None
    payload: Sequence[Sequence[Tensor]]
    """For each holder, the op's public operands, or for `Share` that holder's secret part."""
    kept: tuple[Ref, ...] = ()
    """If the holders keep the public operands, their views. The payload is then not sent."""

    @property
    def needs_dealer(self) -> bool:
        return self.op.primitive.needs_dealer and self.preprocessed is None

    @property
    def ids(self) -> list[int]:
        return [*(ref.id for ref in (*self.op.inputs, *self.kept)), *self.outputs]


class RoundScheduler:
    def __init__(self) -> None:
        self.is_on = False
        self._batches: dict[tuple[int, int, Roles], list[Launch]] = {}
        self._reset()

    def _reset(self) -> None:
        self.uses: collections.Counter[int] = collections.Counter()
        """The shares that queued ops name, which must not be freed yet."""
        self._ready_at: dict[int, int] = {}
        self._opened: dict[int, dict[range, int]] = {}
        """By share, the parts of it that queued products open, and at which level."""
        self._bytes, self._count = 0.0, 0

    def __bool__(self) -> bool:
        return bool(self._batches)

    @property
    def is_full(self) -> bool:
        return self._bytes > _MAX_BYTES or self._count > _MAX_OPS

    def add(self, launch: Launch) -> None:
        op = launch.op
        ids, is_local = [ref.id for ref in op.inputs], not op.primitive.needs_dealer
        level = max((self._ready_at.get(each, 0) for each in ids), default=0)
        if op.primitive.caches_openings:
            level = self._after_openings(op.inputs, level)
        level += not is_local
        self._ready_at |= dict.fromkeys(launch.outputs, level)
        self._count += 1
        # The caller may yet write to them.
        copies = [] if launch.kept else [each.clone() for each in launch.payload[0]]
        launch = launch._replace(payload=[copies] * len(launch.payload)) if copies else launch
        # Local ops follow their level's protocols one by one, in the order in which they came.
        # A batch carries no public operands, so a protocol that has some goes alone, before it.
        place = self._count if is_local else -self._count * bool(copies)
        self._batches.setdefault((level, place, launch.roles), []).append(launch)
        self.uses.update(launch.ids)
        cost = op.primitive.cost(op.shapes)
        self._bytes += cost.opened_bytes + cost.dealer_bytes + sum(t.nbytes for t in copies)

    def _after_openings(self, operands: Sequence[Ref], level: int) -> int:
        """A product may reuse an earlier one's opening, so it waits for any that overlaps."""
        spans = [
            (ref.id, range(ref.offset, ref.offset + run_length(ref.shape, ref.strides)))
            for ref in operands
        ]
        for share, span in spans:
            for other, opened_at in self._opened.get(share, {}).items():
                if max(span.start, other.start) < min(span.stop, other.stop):
                    level = max(level, opened_at)
        for share, span in spans:
            self._opened.setdefault(share, {})[span] = level + 1
        return level

    def drain(self) -> Iterator[list[Launch]]:
        """Empties the queue, in batches of ops that can run together."""
        for key in sorted(self._batches, key=lambda each: each[:2]):
            batch = self._batches.pop(key)
            try:
                yield batch
            finally:
                self.uses.subtract(each for launch in batch for each in launch.ids)
        self._reset()
