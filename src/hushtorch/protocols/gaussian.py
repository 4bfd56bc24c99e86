"""Discrete Gaussian noise that no party knows.

Source  a wide discrete Gaussian is a sum of multiples of narrow ones (Micciancio and Walter, 2017;
        see Note [Gaussian terms]). Each narrow one comes from an alias table. Its cell is picked as
        in a one-time truth table (Ishai et al., 2013), but at a random place.
Uses    for each shared term: a one-hot vector of 256 bits, what `draws.py` uses for a biased bit,
        8 more AND triples and 8 daBits. Shares of the dealer's own terms, if there are any.
Opens   a random key. Then bits, each under a fresh uniform bit.
Rounds  9.
Bytes   for each shared term, 25.8 an element from each holder to each other one, and 112.8 from the
        dealer. The dealer's own terms add 8.
Range   sigma up to 2^40. A draw is within 2^-60 of the discrete Gaussian in statistical distance.

1. The dealer shares a one-hot vector by XOR. The holders XOR its index with bits from their joint
   key. So the cell is uniform to the dealer, and to the holders.
2. Each holder XORs the table's rows at its set bits, for a share of that cell's row.
3. A biased bit, whose chance is the row's threshold, picks the cell or its alias.

With `shares_all`, every term is drawn in this way, and no party learns anything of the result.

Without it only the largest term is, which has over 98% of the variance. The rest is added twice, in
the clear: by the dealer, and by the first holder. One of those two is unknown to the dealer, and
the other to every holder. So whoever takes away what it knows is still left with the whole
discrete Gaussian. The price is a deviation that is 0.7 to 0.8% larger.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from hushtorch.protocols import draws
from hushtorch.protocols.dealing import Correlation, Derived, Mask
from hushtorch.protocols.holder import Holder, Opening, Rounds
from hushtorch.protocols.openings import OpenedOperand
from hushtorch.protocols.registry import register
from hushtorch.ring import gaussian
from hushtorch.ring.gaussian import CELLS, CENTRE, INDEX_BITS, THRESHOLD_BITS, Term
from hushtorch.ring.prg import KEY_SHAPE, PRG, new_key
from hushtorch.ring.words import Shape

_BLOCK = 256
"""So many words of each cell are looked up at a time, to stay in the processor's cache."""


class CellOneHots(Derived):
    """[cells, words]: a 1 at the cell that has the mask's rows for its bits."""

    xor = True
    index: Mask

    def compute(self) -> Tensor:
        rows = torch.full((1, self.shape[1]), -1)
        for bit in self.index.value:
            rows = torch.cat([rows & ~bit, rows & bit])
        return rows


class DealerTerms(Derived):
    terms: tuple[Term, ...]

    def compute(self) -> Tensor:
        return _sample(self.terms, *self.shape)


@register
class DiscreteGaussian(draws.Draw, frozen=True, tag="Gaussian"):
    citation = (
        "Micciancio and Walter, Gaussian Sampling over the Integers: Efficient, Generic, "
        "Constant-Time, CRYPTO 2017"
    )

    sigma: Annotated[float, msgspec.Meta(ge=1, le=gaussian.LARGEST_SIGMA)]
    shares_all: bool = False

    def correlations(
        self, shapes: Sequence[Shape], operands: Sequence[OpenedOperand] = ()
    ) -> list[Correlation[Any]]:
        shared, rest = self._terms
        words = len(shared) * self.words
        index = Mask((INDEX_BITS, words), xor=True)
        return [
            index,
            CellOneHots((CELLS, words), index),
            *draws.coin_correlations(words),
            *draws.and_correlations(INDEX_BITS, words),
            *draws.number_correlations(INDEX_BITS * len(shared), self.words),
            *([DealerTerms((self.count,), rest)] if rest else []),
        ]

    def online(self, holder: Holder, inputs: Sequence[Tensor]) -> Rounds:
        shared, rest = self._terms
        (key,) = yield Opening([new_key()])
        shape = len(shared), self.words
        holder.take(Mask)  # The dealer made the one-hot vector from it.
        one_hots = holder.take(CellOneHots).view(CELLS, *shape)
        flips = PRG(key).draw((INDEX_BITS, *shape))
        rows = [_look_up(term, one_hots[:, i], flips[:, i]) for i, term in enumerate(shared)]
        digits, alias, change = torch.cat(rows, 1).split([THRESHOLD_BITS, INDEX_BITS, INDEX_BITS])
        del one_hots, rows
        is_kept = yield from draws.coin(holder, digits)
        cell = alias ^ (yield from draws.and_each(holder, is_kept, change))

        weights = [term.factor << place for place in range(INDEX_BITS) for term in shared]
        total = yield from draws.number(holder, cell.view(len(weights), self.words), weights)
        total = total[: self.count]
        if rest:
            total += holder.take(DealerTerms)
        if holder.is_first:
            total += _sample(rest, self.count) - CENTRE * sum(term.factor for term in shared)
        return self.shaped(total)

    def clear(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        shared, rest = self._terms
        return self.shaped(_sample(shared + 2 * rest, self.count))

    def bound(self, bounds: Sequence[float], shapes: Sequence[Shape]) -> float:
        shared, rest = self._terms
        return float((CENTRE - 1) * sum(term.factor for term in shared + 2 * rest))

    def words_opened(self, shapes: Sequence[Shape]) -> list[int]:
        words = len(self._terms[0]) * self.words
        return [*KEY_SHAPE, *draws.coin_words(words), (1 + INDEX_BITS) * words, INDEX_BITS * words]

    @property
    def _terms(self) -> tuple[tuple[Term, ...], tuple[Term, ...]]:
        """Those that are drawn on shares, and the rest."""
        terms = gaussian.terms(self.sigma)
        return (terms, ()) if self.shares_all else (terms[:1], terms[1:])


def _sample(terms: tuple[Term, ...], count: int) -> Tensor:
    return gaussian.sample(terms, count, PRG(new_key()))


def _look_up(term: Term, one_hots: Tensor, flips: Tensor) -> Tensor:
    """Shares of the threshold's digits, of the alias's bits, and of those XOR the cell's."""
    low_first = torch.arange(INDEX_BITS)[:, None]
    columns = [
        term.thresholds >> torch.arange(THRESHOLD_BITS).flip(0)[:, None],
        term.aliases >> low_first,
        (term.aliases ^ torch.arange(CELLS)) >> low_first,
    ]
    cells_of = [np.flatnonzero(each) for each in (torch.cat(columns) & 1).numpy()]
    found = np.empty((len(cells_of), one_hots.shape[1]), np.int64)
    for start in range(0, one_hots.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        vectors = one_hots.numpy()[:, block].copy()
        for place, flip in enumerate(flips.numpy()[:, block]):
            pairs = vectors.reshape(-1, 2, 1 << place, len(flip))
            pairs ^= ((pairs[:, 0] ^ pairs[:, 1]) & flip)[:, None]
        for row, cells in zip(found, cells_of, strict=True):
            np.bitwise_xor.reduce(vectors[cells], out=row[block])
    return torch.from_numpy(found)
