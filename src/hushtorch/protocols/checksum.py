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

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hushtorch.protocols.alarm import Alarm
from hushtorch.protocols.dealing import Correlation, Dealer, DealerSource, DerivedResidues, Mask
from hushtorch.protocols.holder import Holder
from hushtorch.protocols.openings import CachedOpening, OpenedOperand, unopened
from hushtorch.ring import field
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.field import Residues
from hushtorch.ring.probes import Probe
from hushtorch.ring.words import Shape

LARGEST_LIFTED = float(3 << RANGE_BITS)


class LiftedMasks(DerivedResidues):
    """For each mask in turn, its sign bits and then its residues."""

    masks: Sequence[Mask]

    @staticmethod
    def of(masks: Sequence[Mask]) -> "LiftedMasks":
        return LiftedMasks((2 * sum(math.prod(each.shape) for each in masks),), masks)

    def compute(self) -> Residues:
        dealt = rest = np.empty(self.shape, np.int32)
        for mask in self.masks:
            count = math.prod(mask.shape)
            rest[count : 2 * count] = field.reduce_with_signs(mask.value, rest[:count])
            rest = rest[2 * count :]
        return dealt


def lift(holder: Holder, opened: Sequence[Tensor]) -> list[Residues]:
    """From each x + r, shares in the field of x."""
    dealt, lifted = holder.take(LiftedMasks), []
    for each in opened:
        count = each.numel()
        masked = field.lift(each, dealt[:count], holder.is_first)
        lifted.append(field.add_(masked, dealt[count : 2 * count], True).reshape(each.shape))
        dealt = dealt[2 * count :]
    return lifted


class FieldMask(Correlation[Residues]):
    """Shares of fresh uniform residues."""

    shape: Shape
    value: Any = None

    def deal(self, dealer: Dealer) -> None:
        self.value = dealer.mask_in_field(self.shape)

    def receive(self, source: DealerSource) -> Residues:
        return source.mask_in_field(self.shape)


class ProbeTriple(DerivedResidues):
    """The sign bits of a product's new masks, and a Beaver triple for a probe's inner product.

    The triple is b, a and one number. The holders probe lifted openings, which still have their
    masks in them. So a and b are the fresh masks plus the probes of those, and the number allows
    for the result's mask as well. The dealer keeps an operand's residues with its mask.
    """

    probe: Probe
    operands: Sequence[OpenedOperand]
    new: Sequence[CachedOpening]
    fresh: FieldMask
    r: Mask
    multiple: int
    offset: Mask | None

    def compute(self) -> Residues:
        dealt = rest = np.empty(self.shape, np.int32)
        for opening in self.new:
            assert opening.values is not None
            opening.residues = field.reduce_with_signs(opening.values, rest[: opening.length])
            rest = rest[opening.length :]
        count = math.prod(self.r.shape)
        result = field.reduce_with_signs(self.r.value, rest[:count])
        number = self.multiple * self.probe.result(result)
        if self.offset:
            number += self.probe.result(field.reduce(self.offset.value))
        masks = self.probe.operands(*(each.residues for each in self.operands))
        field.add_(masks, self.fresh.value)
        rest[count : count + masks.size] = masks[::-1].reshape(-1)
        rest[count + masks.size :] = field.centred(number + field.dot(*masks))
        return dealt


def probe_correlations(
    probe: Probe,
    operands: Sequence[OpenedOperand],
    r: Mask,
    multiple: int = 1,
    offset: Mask | None = None,
) -> list[Correlation[Any]]:
    """To check that x * y + offset is a multiple of the result, which is opened under `r`."""
    fresh, new = FieldMask((2, probe.length)), unopened(operands)
    size = sum(each.length for each in new) + math.prod(r.shape) + 2 * probe.length + 1
    size += size % 2  # Packing an odd count would copy them all.
    return [fresh, ProbeTriple((size,), probe, operands, new, fresh, r, multiple, offset)]


class ProductCheck:
    """A holder's half of that check. `new` has the openings that the product has just made."""

    def __init__(
        self,
        holder: Holder,
        probe: Probe,
        operands: Sequence[OpenedOperand],
        new: Sequence[CachedOpening],
    ) -> None:
        self._holder, self._probe = holder, probe
        fresh, dealt = holder.take(FieldMask), holder.take(ProbeTriple)
        for opening in new:
            assert opening.values is not None
            opening.residues = field.lift(opening.values, dealt[: opening.length], holder.is_first)
            dealt = dealt[opening.length :]
        self._dealt = dealt
        self.masked = field.pack(field.add_(probe.operands(*(x.residues for x in operands)), fresh))
        """What it opens, in the round in which it opens the result."""

    def finish(self, vectors: Tensor, result: Tensor, multiple: int = 1, rest: int = 0) -> None:
        """Sets the alarm unless the product is `multiple` times the result, plus a public rest.

        `vectors` and `result` are as they were opened, and `rest` is already probed.
        """
        is_first, both = self._holder.is_first, field.unpack(vectors, (2, self._probe.length))
        signs, triple = self._dealt[: result.numel()], self._dealt[result.numel() :]
        claimed = multiple * self._probe.result(field.lift(result, signs, is_first))
        product = triple.item(-1) - field.dot(both, triple[: both.size])
        public = field.dot(*both) - rest if is_first else 0
        self._holder.alarms.append(Alarm(field.centred(public + product - claimed)))
