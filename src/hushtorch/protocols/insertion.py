"""Which comparisons sort distinct keys that are in a random order. Nothing here is secret.

The dealer sees no outcome, so each step has a number of comparisons that depends on sizes alone.
The keys are inserted in stages. Each new key finds its gap among the sorted ones by binary search,
and one more step compares all the pairs of new keys that fell into the same gap. That takes about
n log2(n) comparisons in all.

Only the number of those pairs is random. The step is padded to a bound on it, which fails with a
chance below 2^-40. `tests/protocols/test_sort.py` proves that, by Chernoff's bound.
"""

import functools
import math
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.protocols.holder import Opening

Finding: TypeAlias = Generator[Opening, list[Tensor], Tensor]
IsLess: TypeAlias = Callable[[Tensor, Tensor], Finding]
"""From two vectors of flat positions, 1 where the left one has the smaller key, and else 0."""

_STEP_COST = 2000
"""The rounds of a step take about as long as so many comparisons."""


class Stage(NamedTuple):
    depth: int
    """Each lane starts with 2^depth - 1 sorted keys."""
    length: int
    """And it ends with so many."""
    lanes: int

    @property
    def gaps(self) -> int:
        return 1 << self.depth

    @property
    def inserted(self) -> int:
        return self.length - self.gaps + 1

    @property
    def most_pairs(self) -> int:
        """Their mean, eight standard deviations, and the pairs of the fullest likely gap."""
        every = self.lanes * math.comb(self.inserted, 2)
        gaps, size = self.lanes * self.gaps, self.inserted / self.gaps + 0.5
        fullest = size * (29 + 0.7 * gaps.bit_length())
        margin = 8 * size * size * math.sqrt(5 * gaps) + fullest * fullest / 2
        return min(every, 2 * every // (self.gaps + 1) + math.ceil(margin))

    @property
    def steps(self) -> list[int]:
        """How many comparisons each has."""
        return [self.lanes * self.inserted] * self.depth + [self.most_pairs]


@functools.lru_cache(maxsize=1024)
def stages(count: int, lanes: int) -> tuple[Stage, ...]:
    """The cheapest way to sort so many keys in each lane."""
    ways = (
        (*stages((1 << depth) - 1, lanes), Stage(depth, count, lanes))
        for depth in range(count.bit_length())
    )
    return min(
        ways, key=lambda way: sum(n + _STEP_COST for each in way for n in each.steps), default=()
    )


def steps(count: int, lanes: int) -> list[int]:
    return [size for stage in stages(count, lanes) for size in stage.steps]


def find_order(count: int, lanes: int, is_less: IsLess) -> Finding:
    """[lanes * count]: the flat positions of each lane's keys, from its smallest to its largest."""
    positions = torch.arange(lanes * count).view(lanes, count)
    order = positions[:, :0]
    for stage in stages(count, lanes):
        new = positions[:, order.shape[1] : stage.length]
        gaps = torch.zeros(new.shape, dtype=torch.int64)
        for level in reversed(range(stage.depth)):
            pivots = order.gather(1, gaps + (1 << level) - 1)
            is_above = yield from is_less(pivots.flatten(), new.flatten())
            gaps.add_(is_above.view(new.shape), alpha=1 << level)
        order = yield from _insert(order, new, gaps, stage.most_pairs, is_less)
    return order.flatten()


def _insert(order: Tensor, new: Tensor, gaps: Tensor, most_pairs: int, is_less: IsLess) -> Finding:
    """The order with the new positions in their gaps, and sorted within each."""
    lanes, count = len(new), order.shape[1] + new.shape[1]
    gaps, by_gap = gaps.sort()
    new, places = new.gather(1, by_gap).flatten(), torch.arange(gaps.shape[1])
    starts = torch.searchsorted(gaps, gaps)
    earlier = (places - starts).flatten()  # Each key is compared with those before it in its gap.
    if (pairs := int(earlier.sum())) > most_pairs:
        raise WorkerError("a sort drew an unlucky shuffle, at odds of 1e-12: run it again")
    later = torch.repeat_interleave(earlier)
    partner = later - (earlier.cumsum(0)[later] - torch.arange(pairs))
    padded = (
        torch.constant_pad_nd(new[each], (0, most_pairs - pairs)) for each in (partner, later)
    )
    is_in_order = (yield from is_less(*padded))[:pairs].bool()
    ranks = torch.where(is_in_order, later, partner).bincount(minlength=len(new))

    merged, is_old = new.new_empty(lanes, count), torch.ones(lanes, count, dtype=torch.bool)
    targets = gaps + starts + ranks.view(gaps.shape)
    merged.scatter_(1, targets, new.view(gaps.shape))
    return merged.masked_scatter_(is_old.scatter_(1, targets, False), order)
