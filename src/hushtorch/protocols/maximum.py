"""The maximum of a few candidates, from comparing all their pairs at once.

Source  the comparisons are those of `tree.py`, after Rathee et al. (2020). They take a maximum two
        candidates at a time. Here one AND gate of many inputs finds who won all of its pairs.
Uses    a mask r for each candidate, what a comparison uses for each pair, and for each candidate
        the ANDs of its gate's masks and a daBit.
Opens   c = x + r, where r is a fresh uniform mask. After that only bits, each under a fresh uniform
        bit: those of the comparisons' gates, each candidate's results, and whether it won.
Rounds  5.
Bytes   for each of n candidates, 8 + n / 8 from each holder to each other one, and 16 + 2^(n-4)
        from the dealer. For each pair 5 and 43.9.
Range   exact for any candidates within +-2^62.

A pair needs no opening of its own, as c_i - c_j is x_i - x_j under the mask r_i - r_j. That tells
nothing more than c did, and all that is dealt from those masks is shared under fresh draws. The
earlier candidate wins a tie, so exactly one wins all its pairs. `MaximumAndWinner` also keeps the
shares that say which, at no cost.
"""

import math
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from hushtorch.protocols.b2a import DaBit, bit_mask
from hushtorch.protocols.compare import SelectionPair, select
from hushtorch.protocols.dealing import Correlation, Dealer, DealerSource, Derived, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Primitive
from hushtorch.protocols.registry import register
from hushtorch.protocols.tree import TreeCompare, compare_with_mask, tree_correlations, tree_words
from hushtorch.ring import bits
from hushtorch.ring.words import Shape

MOST_CANDIDATES = 12
"""What is dealt for a gate doubles with each one."""


class PairMasks(Mask, kw_only=True):
    """The dealer keeps r_i - r_j for each i < j. The holders get XOR-shares of their top bits."""

    r: Mask

    def deal(self, dealer: Dealer) -> None:
        self.value = _differences(self.r.value)
        dealer.share(bits.top_bits(self.value), Tensor.bitwise_xor_)

    def receive(self, source: DealerSource) -> Tensor:
        return source.share((self.words_sent(),))

    def words_sent(self) -> int:
        return bits.packed_size(math.prod(self.shape))


class SubsetAnds(Derived):
    """XOR-shares of the AND of each subset of the masks' rows, in the order of bit patterns."""

    xor = True
    masks: Mask

    def compute(self) -> Tensor:
        ands = torch.full_like(self.masks.value[:1], -1)
        for mask in self.masks.value:
            ands = torch.cat([ands, ands & mask])
        return ands


def pairs_shape(shape: Shape) -> Shape:
    return math.comb(shape[0], 2), *shape[1:]


def pair_correlations(r: Mask) -> list[Correlation[Any]]:
    """What `compare_pairs` consumes, where `r` is the candidates' mask."""
    pairs = PairMasks(pairs_shape(r.shape), r=r)
    return [pairs, *tree_correlations(pairs, bits.WHOLE_WORD)]


def compare_pairs(holder: Holder, c: Tensor) -> Generator[Opening, list[Tensor], Tensor]:
    """For each i < j, packed XOR-shares of whether x_i < x_j. `c` is the opened x + r."""
    differences, signs = _differences(c), holder.take(PairMasks)
    if holder.is_first:
        signs ^= bits.top_bits(differences)
    borrows, _ = yield from compare_with_mask(holder, differences, bits.WHOLE_WORD)
    return signs ^ borrows


@register
class Maximum(Primitive, frozen=True, tag="Maximum"):
    """Along the first dimension."""

    citation = TreeCompare.citation

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        ((count, *_),) = shapes
        if not 1 < count <= MOST_CANDIDATES:
            raise ValueError(f"a maximum takes from 2 to {MOST_CANDIDATES} candidates at once")
        r, won = Mask(shapes[0]), bit_mask(shapes[0])
        masks = Mask((count - 1, *won.shape), xor=True)
        gate = masks, SubsetAnds((1 << count - 1, *won.shape), masks)
        selecting = won, SelectionPair(DaBit(r.shape, won), r)
        return [r, *pair_correlations(r), *gate, *selecting]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        _, maximum = yield from self.find(holder, inputs[0])
        return [maximum]

    def find(self, holder: Holder, x: Tensor) -> Rounds:
        """Gives whether each candidate won, and the maximum."""
        (c,) = yield Opening([holder.masked(x)])
        later_won = yield from compare_pairs(holder, c)
        wins = _wins(bits.unpack(later_won, pairs_shape(x.shape)), x.shape, holder.is_first)

        (opened,) = yield Opening([wins ^ holder.take(Mask)], xor=True)
        terms = holder.take(SubsetAnds)
        for row in reversed(opened):  # Multiplies out the AND of each opened bit XOR its mask.
            without, with_mask = terms.chunk(2)
            terms = (without & row) ^ with_mask

        (opened,) = yield Opening([terms[0] ^ holder.take(Mask)], xor=True)
        won, won_times_x = select(holder, opened, c, x)
        return [won, won_times_x.sum(0)]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[0].amax(0).contiguous()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return bounds[0]

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        ((count, *rest),) = shapes
        each, words = math.prod(rest), bits.packed_size(math.prod(shapes[0]))
        return [count * each, *tree_words(math.comb(count, 2) * each), (count - 1) * words, words]


@register
class MaximumAndWinner(Maximum, frozen=True, tag="MaximumAndWinner"):
    """[1 + candidates, ...]: the maximum, and then for each candidate whether it won."""

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        won, maximum = yield from self.find(holder, inputs[0])
        return [torch.cat([maximum[None], won])]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        maximum = inputs[0].amax(0, keepdim=True)
        is_maximum = (inputs[0] == maximum).long()
        return [torch.cat([maximum, is_maximum * (is_maximum.cumsum(0) == 1)]).contiguous()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return max(1.0, bounds[0])


def _differences(values: Tensor) -> Tensor:
    earlier, later = torch.triu_indices(len(values), len(values), 1, device=values.device)
    return values[earlier] - values[later]


def _wins(later_won: Tensor, shape: Shape, is_first: bool) -> Tensor:
    """[n - 1, words]: for each candidate, shares of whether it won against each of the others."""
    earlier, later = torch.triu_indices(shape[0], shape[0], 1, device=later_won.device)
    wins = later_won.new_empty((shape[0] - 1, *shape))
    wins[earlier, later], wins[later - 1, earlier] = later_won, later_won ^ int(is_first)
    return torch.stack([bits.bits_at(row, 0) for row in wins])
