"""The rank of each of some hundred candidates, from comparing all their pairs at once.

Source  the comparisons are those of `tree.py`, after Rathee et al. (2020). As in `maximum.py`, all
        the pairs share one opening of the candidates.
Uses    a mask r for each candidate, and for each pair what a comparison uses, with its daBit.
Opens   c = x + r, where r is a fresh uniform mask. After that only bits, each under a fresh uniform
        bit: those of the comparisons' gates, and each pair's result.
Rounds  4.
Bytes   8 a candidate from each holder to each other one. For each pair 5.1, and 51.9 from the
        dealer.
Range   exact for any candidates within +-2^62.

The earlier candidate wins a tie, so no two have the same rank.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hushtorch.protocols.b2a import DaBit, bit_mask
from hushtorch.protocols.dealing import Correlation, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.maximum import compare_pairs, pair_correlations, pairs_shape
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.primitive import Primitive
from hushtorch.protocols.registry import register
from hushtorch.protocols.tree import TreeCompare, tree_words
from hushtorch.ring import bits
from hushtorch.ring.words import Shape

MOST_RANKED = 2048
"""The pairs, and so the parties' memory, grow with the square."""


@register
class Ranks(Primitive, frozen=True, tag="Ranks"):
    """Along the first dimension: how many candidates come before each, from the largest down."""

    citation = TreeCompare.citation

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        if not 1 < shapes[0][0] <= MOST_RANKED:
            raise ValueError(f"from 2 to {MOST_RANKED} candidates can be ranked at once")
        r, pairs = Mask(shapes[0]), pairs_shape(shapes[0])
        mask = bit_mask(pairs)
        return [r, *pair_correlations(r), mask, DaBit(pairs, mask)]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        (x,) = inputs
        (c,) = yield Opening([holder.masked(x)])
        packed = yield from compare_pairs(holder, c)
        (opened,) = yield Opening([packed ^ holder.take(Mask)], xor=True)
        one = int(holder.is_first)
        later_won = bits.complement(opened, holder.take(DaBit), whole=one)
        earlier, later = torch.triu_indices(len(x), len(x), 1, device=x.device)
        ranks = x.new_zeros(x.shape).index_add_(0, earlier, later_won)
        return [ranks.index_add_(0, later, one - later_won)]

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[0].argsort(dim=0, descending=True, stable=True).argsort(0).contiguous()]

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        return shapes[0][0] - 1.0

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        pairs = math.prod(pairs_shape(shapes[0]))
        return [math.prod(shapes[0]), *tree_words(pairs), bits.packed_size(pairs)]
