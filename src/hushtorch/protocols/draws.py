"""Uniform integers and biased bits that no party knows.

Source  a shared random bit is the XOR of bits that each holder draws alone. A daBit of Rotaru and
        Wood (2019) brings it into the ring. A biased bit is a digit of its chance at a geometric
        place, as in Dwork et al. (2006).
Uses    a daBit for each bit of the result. For a biased bit, also 63 pairs of binary Beaver
        triples.
Opens   bits, each under a fresh uniform bit.
Rounds  `Uniform`: 1. `Bernoulli`: 7.
Bytes   `Uniform`: 1/8 a bit from each holder to each other one, and 8 a bit from the dealer.
        `Bernoulli`: 23.8 an element, and 23.8 from the dealer.
Range   up to 62 bits. A chance is a multiple of 2^-63. Both are exact.

A holder's own bits come from its operating system at each run. So neither the dealer, nor
preprocessing, nor anything that the coordinator sends can fix or repeat a draw.
"""

import math
from collections.abc import Generator, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec
import torch
from torch import Tensor

from hushtorch.protocols.b2a import DaBit
from hushtorch.protocols.dealing import Correlation, Derived, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Primitive
from hushtorch.protocols.registry import register
from hushtorch.ring import bits
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.prg import PRG, new_key
from hushtorch.ring.words import Shape

Circuit: TypeAlias = Generator[Opening, list[Tensor], Tensor]
"""Gates on XOR-shares. The last dimension is of words, with one element's bit in each place."""
CHANCE_BITS = 63
_GATES = (32, 16, 8, 4, 2, 1)
"""At each level of the tree over a chance's digits."""


class Draw(Primitive, frozen=True):
    """Its result is random. Its one operand only gives the result its taint label."""

    runs_on_cpu = True
    reads_operands = False

    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def words(self) -> int:
        return bits.packed_size(self.count)

    def shaped(self, values: Tensor) -> list[Tensor]:
        """The result, without the elements that filled the last word."""
        return [values[: self.count].clone().view(self.shape)]


def own_bits(*shape: int) -> Tensor:
    """Uniform words that no other party knows."""
    return PRG(new_key()).draw(shape)


class AndProducts(Derived):
    """The first row of a mask AND each of its other rows."""

    xor = True
    mask: Mask

    def compute(self) -> Tensor:
        products: Tensor = self.mask.value[0] & self.mask.value[1:]
        return products


def and_correlations(rows: int, *shape: int) -> list[Correlation[Any]]:
    mask = Mask((1 + rows, *shape), xor=True)
    return [mask, AndProducts((rows, *shape), mask)]


def and_each(holder: Holder, bit: Tensor, rows: Tensor) -> Circuit:
    """The bit AND each row, by Beaver's method."""
    mask = holder.take(Mask)
    (opened,) = yield Opening([torch.cat([bit[None], rows]) ^ mask], xor=True)
    return holder.take(AndProducts) ^ opened[0] & rows ^ mask[0] & opened[1:]


def coin_correlations(words: int) -> list[Correlation[Any]]:
    return [each for gates in _GATES for each in and_correlations(2, gates, words)]


def coin_words(words: int) -> list[int]:
    return [3 * gates * words for gates in _GATES]


def coin(holder: Holder, digits: Tensor) -> Circuit:
    """A bit that is set with a chance that has these 63 binary digits, highest first.

    It is the first digit that a uniform bit does not skip, or 0 if all are skipped.
    """
    digits = torch.cat([digits, torch.zeros_like(digits[:1])])
    skipped = own_bits(*digits.shape)
    for _level in _GATES:
        first, second = digits[::2], digits[1::2]
        rows = torch.stack([first ^ second, skipped[1::2]])
        change, skipped = yield from and_each(holder, skipped[::2], rows)
        digits = first ^ change
    return digits[0]


def number_correlations(rows: int, words: int) -> list[Correlation[Any]]:
    mask = Mask((rows, words), xor=True)
    return [mask, DaBit((rows, 64 * words), mask)]


def number(holder: Holder, rows: Tensor, weights: Sequence[int]) -> Circuit:
    """Additive shares of the weighted sum of the rows' bits."""
    (opened,) = yield Opening([rows ^ holder.take(Mask)], xor=True)
    in_ring = bits.complement(opened, holder.take(DaBit), whole=int(holder.is_first))
    return in_ring.mul_(torch.tensor(weights)[:, None]).sum(0)


@register
class Uniform(Draw, frozen=True, tag="Uniform"):
    """Integers from 0 to 2^bits - 1."""

    citation = (
        "Rotaru and Wood, MArBled Circuits: Mixing Arithmetic and Boolean Circuits with Active "
        "Security, INDOCRYPT 2019"
    )

    bits: Annotated[int, msgspec.Meta(ge=1, le=RANGE_BITS)]

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        return number_correlations(self.bits, self.words)

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        weights = [1 << place for place in range(self.bits)]
        return self.shaped((yield from number(holder, own_bits(self.bits, self.words), weights)))

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [own_bits(*self.shape) & (1 << self.bits) - 1]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return 2.0**self.bits - 1

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        return [self.bits * self.words]


@register
class Bernoulli(Draw, frozen=True, tag="Bernoulli"):
    citation = (
        "Dwork, Kenthapadi, McSherry, Mironov and Naor, Our Data, Ourselves: Privacy via "
        "Distributed Noise Generation, EUROCRYPT 2006"
    )

    chance: Annotated[int, msgspec.Meta(ge=0)]
    """Of a 1, times 2^63."""

    def __post_init__(self) -> None:
        if self.chance >> CHANCE_BITS:
            raise ValueError("a chance must be below 1")

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        return [*coin_correlations(self.words), *number_correlations(1, self.words)]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        digits = self.chance * holder.is_first >> torch.arange(CHANCE_BITS).flip(0) & 1
        bit = yield from coin(holder, -digits[:, None].expand(-1, self.words))
        return self.shaped((yield from number(holder, bit[None], [1])))

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [(own_bits(*self.shape) & (1 << CHANCE_BITS) - 1 < self.chance).long()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return 1.0

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        return [*coin_words(self.words), self.words]
