"""AND, OR and XOR of the bits of two shared integers.

Source  bit decomposition after Damgard et al. (2006): open x under a mask whose bits are shared,
        and subtract those in a binary circuit. Ours finds the borrows by a prefix tree.
Uses    a mask r for each operand, with XOR-shares of its low bits. Binary Beaver triples for the
        gates, and a daBit for each bit of the result.
Opens   c = x + r for each operand, where r is a fresh uniform mask. After that only bits, each
        under a fresh uniform bit.
Rounds  3, and one for each doubling of the width less 1: 9 for 64 bits. XOR takes one fewer.
        One bit takes 2, as the lowest bits of additive shares are XOR-shares already.
Bytes   for 64 bits, 179 an element from each holder to each other one, and 629 from the dealer.
        For one bit, 0.4 and 8.1.
Range   it reads the lowest `width` bits of any operands, and is exact on those.
"""

import math
import operator
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import torch
from torch import Tensor

from hushtorch.protocols import draws
from hushtorch.protocols.dealing import Correlation, Derived, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Primitive
from hushtorch.protocols.registry import register
from hushtorch.ring import bits
from hushtorch.ring.words import Shape, broadcast_shape

Gate: TypeAlias = Literal["and", "or", "xor"]
_IN_THE_CLEAR = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


class MaskBits(Derived):
    """[width, 2, words]: XOR-shares of the low bits of both operands' masks."""

    xor = True
    left: Mask
    right: Mask

    def compute(self) -> Tensor:
        return _bit_planes([self.left.value, self.right.value], self.shape[0])


@register
class Bitwise(Primitive, frozen=True, tag="Bitwise"):
    citation = (
        "Damgard, Fitzi, Kiltz, Nielsen and Toft, Unconditionally Secure Constant-Rounds "
        "Multi-party Computation for Equality, Comparison, Bits and Exponentiation, TCC 2006"
    )
    runs_on_cpu = True

    gate: Gate
    width: Annotated[int, msgspec.Meta(ge=1, le=64)]
    is_signed: bool
    """Whether the result's highest bit is its sign. If not, all the bits above it are zero."""

    def __post_init__(self) -> None:
        if self.width == 64 and not self.is_signed:
            raise ValueError("the ring's highest bit is a sign")

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        words = bits.packed_size(math.prod(broadcast_shape(*shapes)))
        needed: list[Correlation[Any]] = []
        if self.width > 1:
            left, right = map(Mask, shapes)
            needed += left, right, MaskBits((self.width, 2, words), left, right)
        for later, _ in _prefix_levels(self.width - 1):
            needed += draws.and_correlations(2, len(later), 2, words)
        if self.gate != "xor":
            needed += draws.and_correlations(1, self.width, words)
        return needed + draws.number_correlations(self.width, words)

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        shape = broadcast_shape(*(each.shape for each in inputs))
        x, y = (yield from self._decompose(holder, inputs)).unbind(1)
        result = x ^ y
        if self.gate != "xor":
            (both,) = yield from draws.and_each(holder, x, y[None])
            result = both if self.gate == "and" else result ^ both
        weights = [1 << place for place in range(self.width)]
        weights[-1] *= -1 if self.is_signed else 1
        number = yield from draws.number(holder, result, weights)
        return [number[: math.prod(shape)].clone().view(shape)]

    def _decompose(self, holder: Holder, inputs: Sequence[Tensor]) -> draws.Circuit:
        """[width, 2, words]: XOR-shares of the operands' bits."""
        if self.width == 1:
            return _bit_planes(inputs, 1)
        c = _bit_planes((yield Opening([*map(holder.masked, inputs)])), self.width)
        r = holder.take(MaskBits)
        planes = r ^ c * holder.is_first
        # A run of places makes a borrow if c is less than r there, and passes one on if equal.
        less, equal = (~c & r)[:-1], planes[:-1] ^ -int(holder.is_first)
        for later, earlier in _prefix_levels(self.width - 1):
            rows = torch.stack([less[earlier], equal[earlier]])
            passed, equal[later] = yield from draws.and_each(holder, equal[later], rows)
            less[later] ^= passed
        planes[1:] ^= less
        return planes

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        result, unread = _IN_THE_CLEAR[self.gate](*inputs), 64 - self.width
        low = (result << unread) >> unread if self.is_signed else result & (1 << self.width) - 1
        return [low.contiguous()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        if not self.is_signed:
            return 2.0**self.width - 1
        # Above the operands' own bits, the result only repeats its sign.
        largest = int(min(max(bounds), 2.0**63))
        places = (max(largest, 1) - (self.gate == "and")).bit_length()
        return 2.0 ** min(places, self.width - 1)

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        words = bits.packed_size(math.prod(broadcast_shape(*shapes)))
        operands = [sum(map(math.prod, shapes))] if self.width > 1 else []
        borrows = [6 * len(later) * words for later, _ in _prefix_levels(self.width - 1)]
        gate = [] if self.gate == "xor" else [2 * self.width * words]
        return [*operands, *borrows, *gate, self.width * words]


def _bit_planes(operands: Sequence[Tensor], width: int) -> Tensor:
    """[width, operands, words], once they are broadcast."""
    shape = broadcast_shape(*(each.shape for each in operands))
    expanded = [each.expand(shape).contiguous() for each in operands]
    planes = [bits.bits_at(each, place) for place in range(width) for each in expanded]
    return torch.stack(planes).view(width, len(expanded), len(planes[0]))


def _prefix_levels(count: int) -> list[tuple[list[int], list[int]]]:
    """For each level, the places whose run joins the one below it, and where that one ends."""
    levels = []
    for level in range(max(count - 1, 0).bit_length()):
        later = [place for place in range(count) if place >> level & 1]
        levels.append((later, [(place >> level << level) - 1 for place in later]))
    return levels
