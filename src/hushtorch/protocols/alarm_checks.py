"""Primitives that give their operand back as it is, and change only its alarm. See Note [Alarms].

Source  `InRange` reads a one-hot table at a masked place, as Ishai et al. (2013) do, and ends with
        the daBits of `b2a.py`. `Blind` is the usual test for zero by a random multiple.
Uses    `InRange`: a mask, a table of 64 bits for each element, and 64 daBits in the field.
        `Flag`: one mask, lifted. `Blind`: one Beaver triple in the field.
Opens   `InRange`: x + r, and then 64 parities under fresh bits. `Flag`: a masked count.
        `Blind`: the masked alarm, and a uniform factor.
Rounds  2 for `InRange`, and 1 for the others.
Bytes   for `InRange`, 8 an element from each holder to each other one, and 8 from the dealer.
        The others send a few words.
Range   any ring element.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushtorch.protocols import checksum
from hushtorch.protocols.alarm import Alarm, BlindedAlarm
from hushtorch.protocols.checksum import FieldMask
from hushtorch.protocols.dealing import Correlation, Derived, DerivedResidues, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Planned, Primitive
from hushtorch.protocols.registry import register
from hushtorch.ring import field, probes
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.field import Residues
from hushtorch.ring.prg import PRG, new_key
from hushtorch.ring.words import Shape, wrap

SURELY_IN_RANGE = 15 << RANGE_BITS - 4
"""`InRange` passes all up to this size, and nothing from 2^62. Between, it may do either."""
_PLACES = 64
_TABLES = np.array(
    [wrap(sum(1 << c % _PLACES for c in range(r + 16, r + _PLACES - 15))) for r in range(_PLACES)]
)
_ALARM = (len(Alarm._fields),)


class _KeepsValue(Primitive, frozen=True):
    citation = (
        "Ishai, Kushilevitz, Meldgaard, Orlandi and Paskin-Cherniavsky, On the Power of Correlated "
        "Randomness in Secure Computation, TCC 2013"
    )

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[0].contiguous()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return bounds[0]


def _top_digit(values: Tensor) -> field.Words:
    return field.words_of(values).reshape(-1) >> 58 & _PLACES - 1


class RangeTables(Derived):
    """For each top digit that x + r can have, whether x is then out of range."""

    xor = True
    r: Mask

    def compute(self) -> Tensor:
        return torch.from_numpy(_TABLES.take(_top_digit(self.r.value))).to(self.r.value.device)


class FieldBits(DerivedResidues):
    mask: Mask

    def compute(self) -> Residues:
        return _bits_of(self.mask.value)


def _bits_of(word: Tensor) -> Residues:
    return np.unpackbits(field.words_of(word).view(np.uint8)).astype(np.int32)


@register
class InRange(_KeepsValue, frozen=True, tag="InRange"):
    """Sets the alarm if an element is past +-2^62, from the top six bits of x + r and of r."""

    @property
    def is_checked(self) -> bool:
        return True

    def planned(self, shapes: Sequence[Shape]) -> Sequence[Planned]:
        return ()

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        r, mask = Mask(shapes[0]), Mask((1,), xor=True)
        return [r, RangeTables((math.prod(r.shape),), r), mask, FieldBits((64,), mask)]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        (x,) = inputs
        (opened,) = yield Opening([holder.masked(x)])
        is_out = field.words_of(holder.take(RangeTables)) >> _top_digit(opened) & 1
        # Each parity is over a random half of the elements, so one that is out shows in some.
        parities = np.bitwise_xor.reduce(is_out * probes.public_words(len(is_out)))
        (flips,) = yield Opening([holder.take(Mask) ^ int(parities)], xor=True)
        shares = holder.take(FieldBits)
        counts = np.where(_bits_of(flips), holder.is_first - shares, shares)
        holder.alarms.append(Alarm(field.centred(int(counts.sum(dtype=np.int64)))))
        return [x.contiguous()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return min(bounds[0], 2.0**RANGE_BITS)

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        return [math.prod(shapes[0]), 1]


@register
class Flag(_KeepsValue, frozen=True, tag="Flag"):
    """Sets the alarm unless all of a second operand, which has counts, is zero."""

    is_error: bool

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        r = Mask((1,))
        return [r, checksum.LiftedMasks.of([r])]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        x, counts = inputs
        opened = yield Opening([holder.masked(counts.sum().view(1))])
        count = checksum.lift(holder, opened)[0].item()
        holder.alarms.append(Alarm(count) if self.is_error else Alarm(warning_real=count))
        return [x.contiguous()]

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        return [1]


class BlindingProduct(DerivedResidues):
    masks: FieldMask

    def compute(self) -> Residues:
        mask, factor = self.masks.value.tolist()
        return field.of(Alarm(*mask).times(factor))


@register
class Blind(_KeepsValue, frozen=True, tag="Blind"):
    """Multiplies the alarm by a uniform factor, so that revealing it tells only whether it is zero.

    The dealer knows one part of the factor and the holders another, so no recipient knows it all.
    """

    def planned(self, shapes: Sequence[Shape]) -> Sequence[Planned]:
        return ()

    def dealt_for(self, shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return ()

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        masks = FieldMask((2, *_ALARM))
        return [masks, BlindingProduct(_ALARM, masks)]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        (x,), masks = inputs, holder.take(FieldMask)
        mask, factor = masks.tolist()
        (alarm,) = holder.alarms or [Alarm()]
        shares = field.of([*alarm.plus(mask), *field.draw(PRG(new_key()), _ALARM)])
        (opened,) = yield Opening([field.pack(shares)], in_field=1)
        masked, theirs = field.unpack(opened, (2, *_ALARM)).tolist()
        product = Alarm(*masked).times(factor).plus((-holder.take(BlindingProduct)).tolist())
        holder.alarms[:] = [BlindedAlarm(*product.times(theirs))]
        return [x.contiguous()]

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        return [*_ALARM]
