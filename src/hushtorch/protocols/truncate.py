"""Multiplying by a public real number and rounding. With a factor of 2^-f, that is truncation.

Source  the probabilistic truncation of Escudero et al. (2020), section 5.1. Theirs divides by a
        power of two, with a mask made from edaBits. Ours takes any factor, with a dealt mask.
Uses    a truncation pair: a uniform mask r, and shares of r times the factor and of r's top bit.
Opens   x + r.
Rounds  1.
Bytes   8 an element from each holder to each other one.
        From the dealer 16, or 12 if the factor has no more than 32 bits after the point.
Range   any x within +-2^62. It never fails. The result is rounded up or down at random, without
        bias and by less than one unit, and it is exact whenever x * factor is whole.

Let c = x + 2^62 + r. As x + 2^62 is below 2^63, adding r wraps around exactly when r's top bit is
set and c's is not. Call that w. Over the integers, x = c - r + 2^64 w - 2^62. So for a factor
m / 2^62 below one,

    y = floor(c m / 2^62) - floor(r m / 2^62) + 4 m w - m

The first term is public, and the dealer deals the second and r's top bit. No term needs x * m to
fit in the ring, so the factor keeps all its digits and x keeps all its range.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hushtorch.protocols.dealing import Correlation, Dealer, DealerSource, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Primitive
from hushtorch.protocols.registry import register
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.scaling import FRACTION_BITS, round_shares, scale_down
from hushtorch.ring.words import Shape, wrap

_OFFSET = 1 << RANGE_BITS


class TruncationPair(Correlation[tuple[Tensor, Tensor]]):
    """Shares of floor(r m / 2^62), and flat shares of minus r's top bit."""

    r: Mask
    fraction: int
    top_words: int
    """The top bits take a word each, or half a word where they are shared mod 2^32."""

    def deal(self, dealer: Dealer) -> None:
        dealer.share(scale_down(self.r.value, self.fraction))
        tops = self.r.value.view(-1).bitwise_right_shift_(63)
        if self.top_words == len(tops):
            dealer.share(tops)
            return
        packed = tops.new_empty(self.top_words)
        packed[-1:] = 0
        packed.view(torch.int32)[: len(tops)] = tops
        dealer.share(packed, lambda own, drawn: own.view(torch.int32).sub_(drawn.view(torch.int32)))

    def receive(self, source: DealerSource) -> tuple[Tensor, Tensor]:
        scaled, tops = source.share(self.r.shape), source.share((self.top_words,))
        count = scaled.numel()
        return scaled, tops if self.top_words == count else tops.view(torch.int32)[:count]

    def words_sent(self) -> int:
        return math.prod(self.r.shape) + self.top_words


@register
class Truncate(Primitive, frozen=True, tag="Truncate"):
    citation = (
        "Escudero, Ghosh, Keller, Rachuri and Scholl, Improved Primitives for MPC over Mixed "
        "Arithmetic-Binary Circuits, CRYPTO 2020"
    )

    factor: float

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        r = Mask(shapes[0])
        return [r, self.pair_for(r)]

    def pair_for(self, r: Mask) -> TruncationPair:
        count, fraction = math.prod(r.shape), self._split_factor()[1]
        # If 4m is a multiple of 2^32, only the low half of w's shares counts.
        return TruncationPair(r, fraction, count if fraction % (1 << 30) else -(-count // 2))

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        (x,) = inputs
        (opened,) = yield Opening([holder.masked(x)])
        y, whole = self.finish(holder, opened), self._split_factor()[0]
        return [y.add_(x, alpha=whole) if whole else y]

    def finish(self, holder: Holder, opened: Tensor) -> Tensor:
        """From x + r to a share of x times the factor's fractional part."""
        scaled, tops = holder.take(TruncationPair)
        return round_shares(opened, tops, self._split_factor()[1], holder.is_first, scaled)

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        # Rounds to the nearest, so that a dry run repeats exactly.
        (x,) = inputs
        whole, fraction = self._split_factor()
        halves = scale_down((x + _OFFSET) * 2, fraction)
        rounded = (halves >> 1 & (2**63 - 1)) + (halves & 1)
        return [(rounded - fraction + x * whole).contiguous()]

    def unwrapped(self, inputs: Sequence[Tensor]) -> Tensor:
        return inputs[0].double() * self.factor

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        # Rounding adds under one unit, and the factor's own rounding to 62 bits a little more.
        if bounds[0] <= _OFFSET:
            return bounds[0] * abs(self.factor) + 1.5
        # An x out of range gives a wrong result, but c - r + 2^64 w - 2^62 stays within 3 * 2^62.
        return 3 * _OFFSET * self.factor + 2.5 if 0 <= self.factor < 1 else math.inf

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        return [math.prod(shapes[0])]

    def _split_factor(self) -> tuple[int, int]:
        """Its whole part, and the m of its fractional part m / 2^62."""
        whole, fraction = divmod(round(math.ldexp(self.factor, FRACTION_BITS)), 1 << FRACTION_BITS)
        return wrap(whole), fraction
