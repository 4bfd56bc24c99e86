"""Sorting along the first dimension, by a network of comparisons (Batcher's merge exchange).

Each value's index rides in the low bits of its key, so the sort is stable and gives the indices
too. For n elements it takes about 2 log2(n)^2 rounds.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from hushtorch.tensors.values import primitives, rounding
from hushtorch.tensors.values.arithmetic import add, rescale, weighted_sum
from hushtorch.tensors.values.value import EXACT, Format, Value


def sort(x: Value, descending: bool) -> tuple[Value, Value]:
    count, sign = x.shape[0], -1 if descending else 1
    bits, format = count.bit_length(), Format(x.format.precision, x.format.precision)
    order = torch.arange(count).view(-1, *[1] * (x.ndim - 1))
    keys = add(order, rescale(x, format).read_as(EXACT), times=sign << bits)
    places = torch.arange(math.prod(x.shape)).view(x.shape)
    for first, second in _layers(count):
        pairs = primitives.take(keys, places[torch.stack([first, second])])
        larger = primitives.larger(pairs[0], pairs[1])[0]
        smaller = weighted_sum((1, pairs[0]), (1, pairs[1]), (-1, larger))
        exchanged = primitives.concatenate([smaller, larger], 0)
        keys = primitives.put(keys, places[torch.cat([first, second])], exchanged, adds=False)
    values = rounding.shift_down(keys, bits)
    return weighted_sum((sign, values)).read_as(format), add(keys, values, times=-(1 << bits))


def _layers(count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The pairs that can be compared at once: Knuth's algorithm 5.2.2M."""
    top = p = (1 << (count - 1).bit_length()) // 2 if count > 1 else 0
    while p:
        q, r, distance = top, 0, p
        while distance:
            first = torch.arange(max(0, count - distance))
            if len(first := first[first & p == r]):
                yield first, first + distance
            distance, q, r = q - p, q // 2, p
        p //= 2
