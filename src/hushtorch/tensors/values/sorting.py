"""Stable sorting along the first dimension.

A long dimension is sorted after a shuffle, by `protocols/sort.py`. A short one takes fewer bytes
in a network of comparisons (Batcher's merge exchange).

For n elements a pass through the network takes about 2 log2(n)^2 rounds. It does not keep ties in
order, so each key has its index in its low bits. Where the values' bound leaves no room for that,
one pass sorts the values alone. If the indices are read, they follow its exchanges, and a second
pass sorts them within each run of equal values.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hushtorch.tensors.values import checks, logic, primitives, rounding, selection, tournament
from hushtorch.tensors.values.arithmetic import add, align, subtract, weighted_sum
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Value

Indices = Callable[[], Value]
"""Computes them, which is often not needed."""
_LONGEST_NETWORK = 256
_MOST_AT_ONCE = 1 << 20
"""Lanes are sorted in groups of at most so many elements, which bounds the parties' memory."""


def key_bits(ring_bound: float) -> int:
    """With the sign, and one to spare for a bound that leaves out some rounding."""
    return min(int(min(ring_bound, RING_LIMIT)).bit_length() + 2, 64)


@checks.proven()
def sort(x: Value, descending: bool) -> tuple[Value, Indices]:
    count, sign = x.shape[0], -1 if descending else 1
    keys = weighted_sum((sign, x.read_as(EXACT)))
    if count > _LONGEST_NETWORK and all(x.shape):
        ordered, indices = _sort_shuffled(keys)
    elif (x.ring_bound + 1) * 2.0 ** count.bit_length() < RING_LIMIT:
        ordered, indices = _sort_pairs(keys, _order(x))
    else:
        ordered, swaps = _sort_keys(keys)
        return _restore(ordered, sign, x), functools.partial(_stable_indices, ordered, swaps)
    return _restore(ordered, sign, x), lambda: indices


@checks.proven()
def first(x: Value, count: int, descending: bool) -> tuple[Value, Indices]:
    """The start of the sorted order. For a few elements, there are cheaper ways than a sort."""
    is_long = count and all(x.shape) and x.shape[0] > tournament.LONG
    if is_long and (found := _first_of_many(x, count, descending)):
        return found[0], lambda: found[1]
    if not 0 < count < x.shape[0].bit_length():
        values, indices = sort(x, descending)
        return values[:count], lambda: indices()[:count]
    sign, order = 1 if descending else -1, _order(x)
    keys, winners, hits = weighted_sum((sign, x.read_as(EXACT))), [], []
    one = primitives.constant(x.backend, 1, EXACT, x.shape[1:])
    for place in range(count):
        best, bracket = tournament.maximum(keys)
        winners.append(best[None])
        if place < count - 1:  # The winner drops below every value that fits.
            hits.append(won := logic.as_bit(bracket.route(one)))
            keys = weighted_sum((1, keys), (-1, multiply(won, best)), (-RING_LIMIT, won))

    @checks.proven()
    def positions() -> Value:
        stacked = primitives.concatenate([each[None] for each in [*hits, bracket.route(one)]], 0)
        return primitives.total(multiply(stacked, order), [1])

    return _restore(primitives.concatenate(winners, 0), sign, x), positions


def _first_of_many(x: Value, count: int, descending: bool) -> tuple[Value, Value] | None:
    """By blocks, unless a sort costs less."""
    length, lanes, sign = x.shape[0], math.prod(x.shape[1:]), 1 if descending else -1
    blocks = selection.cheapest_blocks(length, lanes, count)
    # A sort's comparison has its own opening, and so takes the bytes of two of those in a ranking.
    sorting = length.bit_length() * (2 * lanes * length + 32 * tournament.ROUND_COST)
    if count > 1 and blocks.cost > sorting:
        return None
    keys = weighted_sum((sign, x.read_as(EXACT)))
    if count == 1:
        values, indices = (each[None] for each in tournament.highest_and_index(keys))
    else:
        values, indices = selection.largest(keys, count, blocks)
    return _restore(values, sign, x), indices


def _restore(keys: Value, sign: int, x: Value) -> Value:
    values = primitives.combine(x.backend, [(sign, keys)], 0, keys.shape, x.format)
    return checks.bounded(values, x.bound).read_as(x.format, x.dtype)


def _order(x: Value) -> Tensor:
    return torch.arange(x.shape[0]).view(-1, *[1] * (x.ndim - 1))


def _sort_shuffled(keys: Value) -> tuple[Value, Value]:
    count, *rest = keys.shape
    lanes = primitives.reshape(keys.movedim(0, -1), (math.prod(rest), count))
    bits, group = key_bits(keys.ring_bound), max(1, _MOST_AT_ONCE // count)
    groups = (lanes[start : start + group] for start in range(0, lanes.shape[0], group))
    tables = [primitives.sort(each, each[..., None][..., :0], bits) for each in groups]
    table = primitives.concatenate(tables, 0) if tables[1:] else tables[0]
    table = primitives.reshape(table, (*rest, count, 2)).movedim(-2, 0)
    return table[..., 0], table[..., 1]


def _sort_pairs(keys: Value, indices: Value | Tensor) -> tuple[Value, Value]:
    """By key, and then by index. Both must fit in one ring value."""
    bits = keys.shape[0].bit_length()
    packed = _sort_keys(add(indices, keys, times=1 << bits))[0]
    ordered = rounding.shift_down(packed, bits)
    return ordered, add(packed, ordered, times=-(1 << bits))


def _sort_keys(keys: Value) -> tuple[Value, list[Value]]:
    """The keys in order, and the bits that say which pairs each layer exchanged."""
    swaps = []
    for places in _places(keys):
        pairs = primitives.take(keys, places)
        larger, is_swapped = primitives.larger(pairs[1], pairs[0])
        swaps.append(is_swapped)
        keys = _put(keys, places, logic.smaller(pairs[0], pairs[1], larger), larger)
    return keys, swaps


@checks.proven()
def _stable_indices(ordered: Value, swaps: list[Value]) -> Value:
    indices = align(ordered, _order(ordered))[1].expand(ordered.shape)
    for places, is_swapped in zip(_places(ordered), swaps, strict=True):
        pairs = primitives.take(indices, places)
        change = multiply(is_swapped, subtract(pairs[1], pairs[0]))
        indices = _put(indices, places, add(pairs[0], change), subtract(pairs[1], change))
    if ordered.shape[0] < 2:
        return indices
    # Each element's rank among the distinct values is a running count of the steps up.
    steps = logic.less(ordered[:-1], ordered[1:])
    ranks, reach = _shifted(steps, 1), 1
    while reach < ordered.shape[0]:
        ranks, reach = add(ranks, _shifted(ranks[:-reach], reach)), 2 * reach
    return _sort_pairs(ranks, indices)[1]


def _shifted(x: Value, zeros: int) -> Value:
    return primitives.padded(x, [(zeros, 0), *[(0, 0)] * (x.ndim - 1)])


def _put(x: Value, places: Tensor, lower: Value, upper: Value) -> Value:
    exchanged = primitives.concatenate([lower[None], upper[None]], 0)
    return primitives.put(x, places, exchanged, adds=False)


def _places(x: Value) -> Iterator[Tensor]:
    """[2, pairs, ...] for each layer: the flat positions that it compares."""
    places = torch.arange(math.prod(x.shape)).view(x.shape)
    return (places[torch.stack(pair)] for pair in _layers(x.shape[0]))


def _layers(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The pairs that can be compared at once: Knuth's algorithm 5.2.2M."""
    top = p = (1 << (count - 1).bit_length()) // 2 if count > 1 else 0
    while p:
        q, r, distance = top, 0, p
        while distance:
            lower = torch.arange(max(0, count - distance))
            if len(lower := lower[lower & p == r]):
                yield lower, lower + distance
            distance, q, r = q - p, q // 2, p
        p //= 2
