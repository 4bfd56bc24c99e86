"""The discrete Gaussian as a sum of small ones, each from an alias table. It is all in the clear.

Note [Gaussian terms]
Let x and f be discrete Gaussians of deviations s and 1.6 k, for a whole k. Then k x + f is one of
variance k^2 (s^2 + 1.6^2), to within a ripple of 2 exp(-2 pi^2 t^2), where 1 / t^2 = 1 / s^2 +
1 / 1.6^2. That is the convolution theorem of Peikert (2010). `terms` applies it again to f, until
what is left fits one table. No floating point is used, so every machine makes the same tables.

A term adds under 2^-63.8 to the statistical distance from the true discrete Gaussian:

- 2^-64, as each of its probabilities is rounded to a multiple of 2^-71;
- 2^-67.9, as its table ends at 127.5, which is 9.4 s or more;
- 2^-67, for the ripple, as s is at least 6.5.

A deviation of 2^40 has 13 terms, so a draw is within 2^-60.
"""

import decimal
import functools
import math
from decimal import Decimal
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.ring.prg import PRG

INDEX_BITS, THRESHOLD_BITS = 8, 63
CELLS = 1 << INDEX_BITS
CENTRE = CELLS // 2
LARGEST_SIGMA = 2.0**40
_WIDEST, _SMOOTHING = Decimal("13.5"), Decimal("1.6")
ADDED_VARIANCE = float(_SMOOTHING**2)


class Term(NamedTuple):
    """Pick a uniform cell. Keep it with the chance threshold / 2^63, or else take its alias.

    The term is that cell less `CENTRE`, times the factor.
    """

    factor: int
    thresholds: Tensor
    aliases: Tensor


@functools.lru_cache(maxsize=64)
def terms(sigma: float) -> tuple[Term, ...]:
    """Those of a discrete Gaussian of variance sigma^2 + 1.6^2, largest first.

    That is a continuous Gaussian of deviation sigma, rounded at random in a way that commutes with
    adding an integer. So whatever privacy the continuous one gives an integer sum, this one does.
    """
    found = []
    with decimal.localcontext(decimal.Context(prec=50)):
        variance = Decimal(sigma) ** 2 + _SMOOTHING**2
        while variance > _WIDEST**2:
            factor = max(2, math.ceil((variance / (_WIDEST**2 + _SMOOTHING**2)).sqrt()))
            found.append(Term(factor, *_alias_table(variance / factor**2 - _SMOOTHING**2)))
            variance = (_SMOOTHING * factor) ** 2
        return *found, Term(1, *_alias_table(variance))


def sample(parts: tuple[Term, ...], count: int, prg: PRG) -> Tensor:
    """So many draws of the terms' sum."""
    total = torch.zeros(count, dtype=torch.int64)
    for factor, thresholds, aliases in parts:
        cells = prg.draw((count // 8 + 1,)).view(torch.uint8)[:count].long()
        is_kept = prg.draw((count,)) & (1 << THRESHOLD_BITS) - 1 < thresholds.take(cells)
        total.add_(cells.where(is_kept, aliases.take(cells)).sub_(CENTRE), alpha=factor)
    return total


def _alias_table(variance: Decimal) -> tuple[Tensor, Tensor]:
    """Walker's method, in integers."""
    full = 1 << THRESHOLD_BITS
    half = [(-(Decimal(x) ** 2) / (2 * variance)).exp() for x in range(CENTRE)]
    density = [Decimal(0), *half[:0:-1], *half]
    unit = sum(density, Decimal(0)) / (CELLS * full)
    weights = [round(each / unit) for each in density]
    weights[CENTRE] += CELLS * full - sum(weights)
    thresholds, aliases = [0] * CELLS, [*range(CELLS)]
    short = [cell for cell in aliases if weights[cell] < full]
    over = [cell for cell in aliases if weights[cell] >= full]
    while short:
        cell, donor = short.pop(), over[-1]
        thresholds[cell], aliases[cell] = weights[cell], donor
        weights[donor] -= full - weights[cell]
        if weights[donor] < full:
            short.append(over.pop())
    return torch.tensor(thresholds), torch.tensor(aliases)
