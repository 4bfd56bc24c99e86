"""What a holder was dealt ahead of time for one primitive."""

import collections
from dataclasses import dataclass

from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.ring.prg import PRG
from hushtorch.ring.words import Shape
from hushtorch.runtime.transport.base import Transport
from hushtorch.runtime.transport.messages import Deal, Run, WorkerId


@dataclass
class Preprocessed:
    dealt_for: Deal
    prg: PRG
    """From which it draws its masks, in place of the one that it has in common with the dealer."""
    parts: collections.deque[Tensor]
    """What the dealer would send during the primitive."""

    @classmethod
    def receive(
        cls, deal: Deal, transport: Transport, dealer: WorkerId, with_dealer: PRG
    ) -> "Preprocessed":
        dealt = cls(deal, with_dealer.fork(), collections.deque())
        while parts := transport.answer(dealer, deal.step).tensors:
            dealt.parts += parts
        return dealt

    def suits(self, run: Run) -> bool:
        """Whether it fits this run. The group matters: a holder of another may know its masks."""
        deal = self.dealt_for
        return (deal.group, deal.dealing) == (run.group, run.dealing)

    def next_part(self, shape: Shape) -> Tensor:
        if not self.parts or self.parts[0].shape != shape:
            raise WorkerError("the dealer dealt something that the protocol does not expect")
        return self.parts.popleft()
