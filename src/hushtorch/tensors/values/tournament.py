"""The maximum along the first dimension, by a tournament tree: 4 rounds for each halving.

Neighbours are compared and the left one wins a tie, so the first maximum wins, as in torch.

A long dimension has levels of more than two candidates, at 5 rounds each, once so few are left
that comparing all the pairs in a group costs less than the rounds that it saves.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from hushtorch.protocols import TreeCompare
from hushtorch.protocols.maximum import MOST_CANDIDATES
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import add, weighted_sum
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, Value

LONG = 1024
"""Up to so many candidates, the ops stay those that approved plans have in their digests."""
ROUND_COST = 4096
"""A round is worth about so many comparisons."""
_FEW_PAIRS = 1 << 15
"""Comparing so many more costs less than the rounds that it saves."""
_FEW_CANDIDATES = 1 << 11


@dataclass
class ChannelSpan:
    """A note that each `run` ring values in a row differ by at most `span`, whatever their size.

    So it is with a channel of a convolution, whose secret bias has no useful bound.
    """

    NOTE: ClassVar[str] = "channel span"
    run: int
    span: float


@dataclass
class Bracket:
    """The result of each comparison in the tree, by level."""

    candidates: int
    right_won: list[Value]

    @checks.proven()
    def route(
        self, value: Value, select: Callable[[Value, Value], Value] = primitives.select
    ) -> Value:
        """[candidates, ...]: the value where the winner is, zero elsewhere. A round a level."""
        shares = value[None]
        for right_won in reversed(self.right_won):
            matches = right_won.shape[0]
            paired, bye = shares[:matches], shares[matches:]
            right = select(right_won, paired)
            terms = [(1, paired), (-1, right)]
            left = primitives.combine(value.backend, terms, 0, right.shape, value.format)
            pairs = primitives.concatenate([left[:, None], right[:, None]], 1)
            shares = primitives.reshape(pairs, (2 * matches, *value.shape))
            if bye.shape[0]:
                shares = primitives.concatenate([shares, bye], 0)
        return checks.bounded(shares, value.bound) if self.right_won else shares

    def winner(self, best: Value, labels: Callable[[], Tensor]) -> Value:
        """The winner's label, out of [candidates, ...]. It is computed only if it is read."""
        backend, shape = best.backend, best.shape

        @checks.proven()
        def compute() -> object:
            # With whole products, as approved plans with an argmax have those in their digests.
            one_hot = self.route(primitives.constant(backend, 1, EXACT, shape), multiply)
            label = primitives.total(multiply(one_hot, labels()), [0])
            return primitives.compact(label).buffer.handle

        label = Value.deferred(backend, compute, shape, EXACT, torch.int64)
        label.buffer.notes["bracket"] = self
        return label


def maximum(candidates: Value, span: float = math.inf) -> tuple[Value, Bracket]:
    """`span` bounds the differences of rivals, as ring values."""
    bracket = Bracket(candidates.shape[0], [])
    while candidates.shape[0] > 1:
        candidates, right_won = _halve(candidates, span)
        bracket.right_won.append(right_won)
    return candidates[0], bracket


def highest(candidates: Value, within: float = 0) -> Value:
    """The maximum with no bracket, or a candidate that is at most `within` below it.

    The last few candidates take 5 rounds in all, if that adds little to the traffic.
    """
    size, levels = math.prod(candidates.shape), candidates.shape[0].bit_length()
    slack = math.ldexp(within, candidates.scale) / levels
    # Two levels of groups save rounds where the work is small, as in one token's attention.
    takes_two = 2 * MOST_CANDIDATES < candidates.shape[0] <= MOST_CANDIDATES**2
    if candidates.shape[0] > LONG or (within and takes_two and size <= _FEW_CANDIDATES):
        return highest_in_groups(candidates, slack)
    while (count := candidates.shape[0]) > 1:
        is_cheap = count * math.prod(candidates.shape) <= size // 2 + _FEW_PAIRS
        is_tree = candidates.backend.comparison is TreeCompare
        if is_cheap and is_tree and 2 < count <= MOST_CANDIDATES:
            return primitives.largest(candidates)
        candidates = _halve(candidates, slack=slack)[0]
    return candidates[0]


def highest_in_groups(candidates: Value, slack: float = 0) -> Value:
    """The maximum, by the levels that cost least. Each may lose `slack`, as a ring value."""
    for width in _widths(candidates):
        if width == 2:
            candidates = _halve(candidates, slack=slack)[0]
        else:
            candidates = primitives.largest(_in_groups(candidates, width))
    return candidates[0]


def highest_and_index(candidates: Value) -> tuple[Value, Value]:
    """The same, and its first index, which follows the winners up while the next level runs."""
    count, run = candidates.shape[0], 1
    # Where each candidate is, within the run of elements of which it is the maximum.
    offsets = primitives.constant(candidates.backend, 0, EXACT).expand(candidates.shape)
    with shared_rounds():
        for width in _widths(candidates):
            if width == 2:
                candidates, right_won = _halve(candidates)
                offsets = _offsets_of_pairs(offsets, right_won, run)
            else:
                candidates, won = primitives.largest_and_winner(_in_groups(candidates, width))
                offsets = _offsets_of_groups(offsets, won, run)
            run *= width
    return candidates[0], checks.bounded(offsets[0], count)


def cost_in_groups(count: int, lanes: int) -> int:
    """Of `highest_in_groups`, in comparisons."""
    return _cheapest(count, lanes, MOST_CANDIDATES)[0]


def _widths(candidates: Value) -> tuple[int, ...]:
    """How many candidates meet at each level. With `fss`, a pair takes only 2 rounds."""
    widest = MOST_CANDIDATES if candidates.backend.comparison is TreeCompare else 2
    return _cheapest(candidates.shape[0], math.prod(candidates.shape[1:]), widest)[1]


@functools.lru_cache(maxsize=1 << 14)
def _cheapest(count: int, lanes: int, widest: int) -> tuple[int, tuple[int, ...]]:
    """A cost in comparisons, and the widths that have it."""
    options = []
    for width in range(2, min(count, widest) + 1):
        groups = math.ceil(count / width)
        cost, later = _cheapest(groups, lanes, widest)
        cost += lanes * groups * math.comb(width, 2) + ROUND_COST * (4 if width == 2 else 5)
        options.append((cost, (width, *later)))
    return min(options, default=(0, ()))


def _in_groups(candidates: Value, width: int) -> Value:
    """[width, groups, ...]. Copies of the last candidate fill its group, and lose to it."""
    count, *rest = candidates.shape
    if missing := -count % width:
        copies = candidates[-1:].expand((missing, *rest))
        candidates = primitives.concatenate([candidates, copies], 0)
    return primitives.reshape(candidates, ((count + missing) // width, width, *rest)).movedim(1, 0)


@checks.proven()
def _offsets_of_pairs(offsets: Value, right_won: Value, run: int) -> Value:
    count = offsets.shape[0]
    if run == 1:  # They are all zero, so no product is needed.
        winners = right_won.read_as(EXACT)
    else:
        left, right = offsets[: count - 1 : 2], offsets[1::2]
        steps = weighted_sum((1, right), (-1, left), (1, run))
        winners = add(left, primitives.select(right_won, steps))
    return primitives.concatenate([winners, offsets[-1:]], 0) if count % 2 else winners


@checks.proven()
def _offsets_of_groups(offsets: Value, won: Value, run: int) -> Value:
    width = won.shape[0]
    terms = [(place * run, won[place]) for place in range(1, width)]
    if run > 1:
        terms += [(1, primitives.total(primitives.select(won, _in_groups(offsets, width)), [0]))]
    return weighted_sum(*terms)


def _halve(candidates: Value, span: float = math.inf, slack: float = 0) -> tuple[Value, Value]:
    """One level's winners, and for each of its matches whether the right one won."""
    count = candidates.shape[0]
    left, right, bye = candidates[: count - 1 : 2], candidates[1::2], candidates[-1:]
    winners, right_won = primitives.larger(left, right, span=span, slack=slack)
    return primitives.concatenate([winners, bye], 0) if count % 2 else winners, right_won
