"""What a holder has at hand while it runs a protocol, and how it talks to the other holders."""

import dataclasses
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hushtorch.protocols.alarm import Alarm
from hushtorch.protocols.dealing import (
    Correlation,
    CorrelationSource,
    Derived,
    Mask,
    Received,
    merge_draws,
)
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.ring import field
from hushtorch.ring.prg import PRG
from hushtorch.ring.words import Shape


class Opening(NamedTuple):
    """Shares of masked values, for all the holders to add up (or XOR) in one round."""

    shares: list[Tensor]
    xor: bool | Sequence[bool] = False
    """Whether they are shared by XOR: all of them, or each one."""
    in_field: int = 0
    """How many of the last shares are packed residues, which add up in the field."""
    links: Sequence[tuple[int, int]] | None = None
    """If set, only these holders send, each to one other: (sender, recipient), by index."""

    def is_sent(self, sender: int, recipient: int) -> bool:
        return self.links is None or (sender, recipient) in self.links

    @property
    def xors(self) -> Sequence[bool]:
        return [self.xor] * len(self.shares) if isinstance(self.xor, bool) else self.xor

    def merge(self, theirs: Sequence[Tensor], totals: Sequence[Tensor]) -> list[Tensor]:
        """Merges the totals so far into another holder's shares, in place."""
        in_ring = len(totals) - self.in_field
        for place, (own, total, xor) in enumerate(zip(theirs, totals, self.xors, strict=True)):
            if place >= in_ring:
                field.add_(own.numpy().view(np.int32), total.numpy().view(np.int32))
            else:
                (own.bitwise_xor_ if xor else own.add_)(total)
        return [*theirs]


Rounds: TypeAlias = Generator[Opening | None, list[Tensor], list[Tensor]]
"""A holder's run of a protocol: yields openings, is sent their values, returns its new shares.

It yields None to pause for the dealer's next chunk.
"""


@dataclasses.dataclass
class Holder:
    source: CorrelationSource
    correlations: Iterator[Correlation[Any]]
    """Those of the primitive that are still to be taken. Each is taken once, and in this order."""
    index: int
    pairwise: Sequence[PRG]
    """One in common with each other holder, in the holders' order."""
    operands: Sequence[OpenedOperand] = ()
    """Its cached openings, if the primitive uses them."""
    alarms: list[Alarm] = dataclasses.field(default_factory=list)
    """Its shares of the operands' alarms. A check appends its own. See Note [Alarms]."""

    @property
    def is_first(self) -> bool:
        """The first holder alone adds public terms to its shares."""
        return not self.index

    @property
    def holders(self) -> int:
        """How many there are, with this one."""
        return len(self.pairwise) + 1

    def take(self, kind: type[Correlation[Received]]) -> Received:
        """Its part of the next correlation, which must be of this type."""
        if not isinstance(correlation := next(self.correlations, None), kind):
            raise _out_of_order(kind, correlation)
        return self.source.take(correlation)

    def masked(self, share: Tensor) -> Tensor:
        """`take(Mask) + share`."""
        if not isinstance(mask := next(self.correlations, None), Mask):
            raise _out_of_order(Mask, mask)
        _require_size(mask, share)
        return self.source.masked(mask, share)

    def add_to(self, kind: type[Derived], out: Tensor) -> Tensor:
        """`out += take(kind)`."""
        if not isinstance(derived := next(self.correlations, None), kind):
            raise _out_of_order(kind, derived)
        _require_size(derived, out)
        return self.source.add_to(derived, out)

    def zero(self, shape: Shape) -> Tensor:
        """A share of zero from the pairwise PRGs, which neither dealer nor coordinator knows."""
        share = torch.zeros(shape, dtype=torch.int64)
        merge_draws(share, self.pairwise[: self.index], Tensor.sub_)
        return merge_draws(share, self.pairwise[self.index :], Tensor.add_)

    def zero_in_field(self, shape: Shape) -> field.Residues:
        share = np.zeros(shape, np.int32)
        for place, prg in enumerate(self.pairwise):
            field.add_(share, field.draw(prg, shape), subtracts=place < self.index)
        return share


def _require_size(correlation: Mask | Derived, share: Tensor) -> None:
    """Drawing more than the dealer did would reuse what hides its next correlation."""
    if share.numel() != math.prod(correlation.shape):
        raise ValueError(f"a share of {[*share.shape]} does not fit its correlation")


def _out_of_order(kind: type, found: object) -> TypeError:
    return TypeError(
        f"the protocol takes a {kind.__name__}, but the next of its correlations is "
        f"{found and type(found).__name__}"
    )
