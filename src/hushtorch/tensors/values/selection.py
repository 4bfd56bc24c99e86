"""The few largest elements of a long first dimension, in stable order. Nothing is opened unmasked.

Cut the elements into blocks of neighbours. The k largest elements lie in the k blocks that have the
largest maxima, where the earlier block wins a tie. So we rank the maxima, fetch those k blocks by a
product with a one-hot matrix, and go on with only their elements. Blocks are made of smaller blocks
in turn, so no stage ranks more than a few times k candidates.
"""

import functools
import math
from typing import NamedTuple

import torch

from hushtorch.protocols.ranks import MOST_RANKED
from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.values import checks, primitives, tournament
from hushtorch.tensors.values.arithmetic import add, weighted_sum
from hushtorch.tensors.values.scans import scan
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Value

_MOST_PAIRS = 1 << 22
"""That one stage may compare beyond the elements' own count, which bounds the parties' memory."""
_STAGE_COST = 80 * tournament.ROUND_COST
"""Its 13 rounds, priced high: its pairs share their openings, and a sampled token waits for it."""


class Blocks(NamedTuple):
    cost: float
    """In comparisons."""
    width: int = 1
    """How many blocks, or elements, make up the next larger block."""
    depth: int = 0
    """How many sizes of block there are."""


@functools.lru_cache(maxsize=1024)
def cheapest_blocks(length: int, lanes: int, count: int) -> Blocks:
    """For the `count` largest of `length`. The cost is infinite if that is too many to rank."""

    def stage(candidates: int) -> float:
        pairs = lanes * (math.comb(candidates, 2) + candidates * count)
        if not count < candidates <= MOST_RANKED or pairs > _MOST_PAIRS + lanes * length:
            return math.inf
        return pairs + _STAGE_COST

    options = [Blocks(stage(length))]
    for width in range(2, min(length, MOST_RANKED) // count + 1):
        cost, blocks, depth = 0.0, length, 0
        while (blocks := math.ceil(blocks / width)) > count:
            cost += tournament.cost_in_groups(width, 0) + lanes * blocks * width
            cost, depth = cost + stage(count * width), depth + 1
            options.append(Blocks(cost + stage(blocks), width, depth))
    return min(options)


@checks.proven()
def largest(keys: Value, count: int, blocks: Blocks) -> tuple[Value, Value]:
    """[count, ...]: the largest of these whole numbers, and their indices."""
    length, *rest = keys.shape
    lanes, width = math.prod(rest), blocks.width
    # The filler is below every key, even if their bound leaves out some rounding.
    filler = -int(min(2 * keys.ring_bound + 2, RING_LIMIT))
    rows = primitives.reshape(keys.movedim(0, -1), (lanes, length))
    levels = [primitives.padded(rows, [(0, -length % width**blocks.depth)], filler)]
    for _ in range(blocks.depth):
        groups = primitives.reshape(levels[-1], (lanes, levels[-1].shape[1] // width, width))
        levels.append(tournament.highest_in_groups(groups.movedim(2, 0)))

    # The last level has the candidates, and the others have what is inside of each.
    places = torch.arange(levels[-1].shape[1])
    positions = primitives.store(keys.backend, places, EXACT, is_public=True)
    positions = positions.expand(levels[-1].shape)
    while levels[1:]:
        ranks = _ranks(levels.pop())
        *levels, positions = _fetch(_in_own_order(ranks, count), [*levels, positions])
        inside = add(torch.arange(width), positions[..., None], times=width)
        positions = primitives.reshape(inside, levels[-1].shape)
    found = _fetch(_one_hot(_ranks(levels[0]), count), [*levels, positions])
    values, indices = (primitives.reshape(each, (*rest, count)).movedim(-1, 0) for each in found)
    return values, indices


def _ranks(candidates: Value) -> Value:
    return primitives.ranks(candidates.movedim(1, 0)).movedim(0, 1)


def _in_own_order(ranks: Value, count: int) -> Value:
    """[lanes, candidates, count], one-hot: the winners as they stand, so that ties keep theirs."""
    is_chosen = primitives.compare("less", ranks, primitives.constant(ranks.backend, count, EXACT))
    so_far = scan(add, is_chosen.read_as(EXACT), 1)
    # Those that are not chosen get a place past the end.
    places = weighted_sum((1, so_far), (-count - 1, is_chosen), (1, count))
    return _one_hot(places, count)


def _one_hot(places: Value, count: int) -> Value:
    """[..., count]. A place past the end has no hit."""
    slots = primitives.store(places.backend, torch.arange(count), EXACT, is_public=True)
    return primitives.compare("equal", places[..., None], checks.bounded(slots, count))


def _fetch(hits: Value, levels: list[Value]) -> list[Value]:
    """Of each [lanes, candidates * size], the parts of the candidates that are hit."""
    lanes, candidates, count = hits.shape
    sizes = [each.shape[1] // candidates for each in levels]
    parts = [
        primitives.reshape(each, (lanes, candidates, size))
        for each, size in zip(levels, sizes, strict=True)
    ]
    rows = primitives.ring_product(Matmul(), hits.movedim(1, 2), primitives.concatenate(parts, 2))
    fetched, start = [], 0
    for size in sizes:
        part = primitives.compact(rows[..., start : start + size])
        fetched.append(primitives.reshape(part, (lanes, count * size)))
        start += size
    return fetched
