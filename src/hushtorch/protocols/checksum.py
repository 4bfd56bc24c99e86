"""What the checks for overflow have in common: moving shares from the ring to a prime field.

Note [Checksums]
A result that overflowed is off by a multiple of 2^64. The ring cannot show that, but the field can.
Take a value x within +-2^62 that was opened as c = x + r, and read c and r as signed. Then, over
the integers,

    x = c + 2^64 [c < -2^62] - 2^64 [c + 2^62 < 0 in the ring] [r < 0] - r

Only r and its sign are secret. The dealer shares them in the field, and that *lifts* x to it. An op
is right if its lifted operands and result keep to its equation there too. So the check is exact: it
never fails for values in range, however large the terms that cancel in them.

A lifted result can be up to 3 * 2^62 in size and pass. `InRange` tells those apart, where needed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hushtorch.protocols.alarm import Alarm
from hushtorch.protocols.dealing import Correlation, Dealer, DealerSource, Mask, Residues
from hushtorch.protocols.holder import Holder
from hushtorch.protocols.openings import CachedOpening, OpenedOperand, unopened
from hushtorch.ring import field
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.probes import Probe
from hushtorch.ring.words import Shape

LARGEST_LIFTED = float(3 << RANGE_BITS)


class Signs(Residues):
    """Whether each element of a mask is negative."""

    r: Mask

    def compute(self) -> Tensor:
        return torch.lt(self.r.value, 0).int()


class OperandSigns(Residues):
    """The same for the mask of a product's operand. The dealer keeps its residues beside it."""

    opening: CachedOpening

    def compute(self) -> Tensor:
        assert self.opening.values is not None
        self.opening.residues = field.reduce(self.opening.values)
        return (self.opening.values < 0).int()


class MaskResidues(Residues):
    r: Mask

    def compute(self) -> Tensor:
        return field.reduce(self.r.value)


def lift_correlations(r: Mask) -> list[Correlation[Any]]:
    return [Signs(r.shape, r), MaskResidues(r.shape, r)]


def lift_masked(holder: Holder, opened: Tensor) -> Tensor:
    """Shares in the field of x + r."""
    return field.lift(opened, holder.take(Signs), holder.is_first)


def lift(holder: Holder, opened: Tensor) -> Tensor:
    """Shares in the field of x."""
    return field.add_(lift_masked(holder, opened), holder.take(MaskResidues), subtracts=True)


class FieldMask(Correlation[Tensor]):
    """Shares of fresh uniform residues."""

    shape: Shape
    value: Any = None

    def deal(self, dealer: Dealer) -> None:
        self.value = dealer.mask_in_field(self.shape)

    def receive(self, source: DealerSource) -> Tensor:
        return source.mask_in_field(self.shape)


class ProbeTriple(Residues):
    """A Beaver triple for the inner product of a probe's two vectors: b, a and then one number.

    The holders probe lifted openings, which still have their masks in them. So a and b are the
    fresh masks plus the probes of those, and the number allows for the result's mask as well.
    """

    probe: Probe
    operands: Sequence[OpenedOperand]
    fresh: FieldMask
    r: Mask
    multiple: int = 1
    offset: Mask | None = None

    def compute(self) -> Tensor:
        masks = self.probe.operands(*(each.residues for each in self.operands))
        a, b = field.add_(masks, self.fresh.value)
        number = field.dot(a, b) + self.multiple * self.probe.result(field.reduce(self.r.value))
        if self.offset:
            number += self.probe.result(field.reduce(self.offset.value))
        return torch.cat([b, a, a.new_tensor([field.centred(number)])])


def probe_correlations(
    probe: Probe,
    operands: Sequence[OpenedOperand],
    r: Mask,
    multiple: int = 1,
    offset: Mask | None = None,
) -> list[Correlation[Any]]:
    """To check that x * y + offset is a multiple of the result, which is opened under `r`."""
    fresh, size = FieldMask((2, probe.length)), 2 * probe.length + 1
    signs = [OperandSigns((each.length,), each) for each in unopened(operands)]
    triple = ProbeTriple((size,), probe, operands, fresh, r, multiple, offset)
    return [*signs, fresh, Signs(r.shape, r), triple]


def masked_probe(
    holder: Holder, probe: Probe, operands: Sequence[OpenedOperand], new: Sequence[CachedOpening]
) -> Tensor:
    """What a holder opens for the check, in the round in which it opens the result.

    It first lifts the openings that this op made.
    """
    for opening in new:
        assert opening.values is not None
        opening.residues = field.lift(opening.values, holder.take(OperandSigns), holder.is_first)
    vectors = probe.operands(*(each.residues for each in operands))
    return field.pack(field.add_(vectors, holder.take(FieldMask)))


def check_product(
    holder: Holder, probe: Probe, vectors: Tensor, result: Tensor, multiple: int = 1, rest: int = 0
) -> None:
    """Sets the alarm unless the product is `multiple` times the result, plus a public rest.

    `vectors` and `result` are as they were opened, and `rest` is already probed.
    """
    claimed = multiple * probe.result(lift_masked(holder, result))
    both, triple = field.unpack(vectors, (2, probe.length)), holder.take(ProbeTriple)
    public = field.dot(*both) - rest if holder.is_first else 0
    holder.alarms.append(
        Alarm(field.centred(public - field.dot(both, triple[:-1]) + int(triple[-1]) - claimed))
    )
