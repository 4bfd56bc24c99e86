"""The openings that a party keeps, and the coordinator's index of them.

See Note [Cached openings] for why it is safe to use one again.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.protocols.openings import CachedOpening, OpenedOperand, run_length
from hushtorch.runtime.op import Op
from hushtorch.runtime.transport.messages import Deal, Ref, Run


class _OpeningId(NamedTuple):
    group: int
    step: int
    """The step that opened it. A party runs a step once, so this names one mask."""
    span: tuple[int, int]


def _span(ref: Ref) -> tuple[int, int]:
    """The offset and length of the part of a share's memory that an opening would cover."""
    return ref.offset, run_length(ref.shape, ref.strides)


class OpeningCache:
    """A party's openings, by share. Each share has one at most, which is freed with the share."""

    def __init__(self, shares: Mapping[int, Tensor]) -> None:
        self.kept: dict[int, tuple[_OpeningId, Tensor | None, CachedOpening]] = {}
        self._shares = shares

    def operands(self, command: Run) -> list[OpenedOperand]:
        """The command's operands. Those that it is to open have no opened values yet."""
        if not command.openings:
            return []
        if isinstance(command, Deal) or command.preprocessed is not None:
            # Otherwise what was dealt from one share's mask could enter a product of others.
            raise WorkerError("what is dealt ahead cannot use cached openings")
        found: dict[tuple[int, _OpeningId], CachedOpening] = {}
        operands = []
        for ref, step in zip(command.inputs, command.openings, strict=True):
            if not step:
                operands.append(OpenedOperand.once(ref.shape))
                continue
            key = ref.id, _OpeningId(command.group, step, _span(ref))
            found[key] = found.get(key) or self._find(*key, is_new=step == command.step)
            operands.append(OpenedOperand(found[key], ref.shape, ref.strides))
        return operands

    def _find(self, share_id: int, opening_id: _OpeningId, is_new: bool) -> CachedOpening:
        share = self._shares.get(share_id)  # The dealer has none.
        if is_new:
            self.kept[share_id] = opening_id, share, CachedOpening(opening_id.span[1])
        if share_id in self.kept:
            kept_as, kept_for, opening = self.kept[share_id]
            is_ready = is_new or opening.values is not None
            if kept_as == opening_id and kept_for is share and is_ready:
                return opening
        raise WorkerError("an earlier op that opened an operand has failed: run this one again")


class _Indexed(NamedTuple):
    id: _OpeningId
    is_lifted: bool
    """Whether a checked product opened it. Another checked one can reuse only such an opening."""


class OpeningIndex:
    """The coordinator's record of the parties' caches, from which it tells them what to reuse."""

    def __init__(self) -> None:
        self.by_share: dict[int, _Indexed | None] = {}
        """Has a key for each share that the dealer may keep a mask of."""
        self.generation = 0

    def invalidate(self) -> None:
        """After a failure or a loss, nothing that was kept for reuse is known to be there."""
        self.by_share = dict.fromkeys(self.by_share)
        self.generation += 1

    def assign(self, op: Op[Ref], group: int, step: int) -> tuple[int, ...]:
        """For each operand of this step, the step that opens it, or 0 if nothing is to be kept."""
        steps, in_use, lifts = [], set(), op.primitive.is_checked
        for ref in op.inputs:
            span, kept = _span(ref), self.by_share.get(ref.id)
            if not kept or (kept.id.group, kept.id.span) != (group, span) or lifts > kept.is_lifted:
                kept = None
                if span[1] and ref.id not in in_use:
                    kept = self.by_share[ref.id] = _Indexed(_OpeningId(group, step, span), lifts)
            if kept:
                in_use.add(ref.id)
            steps.append(kept.id.step if kept else 0)
        return tuple(steps)

    def simulate(self, op: Op[Ref], step: int) -> list[OpenedOperand]:
        """Assigns this step's openings, and returns its operands as a holder would find them."""
        operands, found = [], dict[int, CachedOpening]()
        for ref, opened_at in zip(op.inputs, self.assign(op, 0, step), strict=True):
            if not opened_at:
                operands.append(OpenedOperand.once(ref.shape))
                continue
            values = None if opened_at == step else torch.empty(0)
            found.setdefault(ref.id, CachedOpening(_span(ref)[1], values))
            operands.append(OpenedOperand(found[ref.id], ref.shape, ref.strides))
        return operands
