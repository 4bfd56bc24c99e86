"""Secret draws of a category, with chances in proportion to secret weights.

A draw is a uniform whole number below the sum of the weights' ring values, and its category is the
first whose running sum is above that. So the chances are exact to within 2^-55, and a weight of
zero has none. A long row is cut into blocks: the search finds the block, fetches it by a product
with a one-hot vector, and goes on inside it.
"""

import math

from hushtorch.protocols.wide_multiply import MOST_BITS
from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.functions import noise
from hushtorch.tensors.values import checks, logic, lookup, primitives
from hushtorch.tensors.values.arithmetic import add, subtract
from hushtorch.tensors.values.launching import in_range
from hushtorch.tensors.values.scans import scan
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, Value

_SHORT = 2048
"""Searching so many weights at once costs less than the rounds of a second search."""
_NEGATIVE = "a weight is below zero. Use clamp(min=0) first, or softmax if these are logits."
_NO_WEIGHT = (
    "a row has no weight left to draw: its weights are all zero in fixed point, or without "
    "replacement it has fewer above zero than num_samples. Scale them up, or draw fewer."
)


def draw(like: Value, weights: Value, count: int, replacement: bool) -> Value:
    """[rows, count]: indices into [rows, length]. `like` is as in `noise.py`."""
    weights, (rows, length) = in_range(weights.read_as(EXACT)), weights.shape
    # The only step that can overflow. No running sum is larger, unless a weight is negative.
    totals = in_range(primitives.total(weights, [1], keepdim=True))
    with checks.proven(), shared_rounds():
        checked = checks.flag(totals, logic.less(weights, 0), _NEGATIVE)
        fractions = noise.uniform(like, (rows, count), MOST_BITS)
        if replacement or count == 1:
            indices, left = _with_replacement(weights, totals, fractions), totals
        else:
            indices, left = _without_replacement(weights, totals, fractions)
        # The checks stay out of the search's way, so that they add no rounds to it.
        checked = checks.flag(checked, logic.less(left, 1), _NO_WEIGHT)
        return checks.bounded(checks.with_alarm_of(indices, checked), length - 1)


def _with_replacement(weights: Value, totals: Value, fractions: Value) -> Value:
    points, (rows, length), count = _points(fractions, totals), weights.shape, fractions.shape[1]
    # With more draws than a few for each block, one sort of them all costs less.
    if rows * count * length <= _SHORT or count > 16 * math.isqrt(length):
        return lookup.count_below(scan(add, weights, 1)[:, :-1], points, or_equal=True)
    blocks, missing = _in_blocks(weights)
    _, _, indices, _ = _search(blocks, points)
    return subtract(indices, missing)


def _without_replacement(weights: Value, totals: Value, fractions: Value) -> tuple[Value, Value]:
    """Each draw sets its weight to zero. Also gives the totals that the last one drew from."""
    rows, length = weights.shape
    blocks, missing = _in_blocks(weights) if rows * length > _SHORT else (weights[:, None], 0)
    drawn = []
    for turn in range(fractions.shape[1]):
        block_hits, block, indices, hits = _search(
            blocks, _points(fractions[:, turn, None], totals)
        )
        drawn.append(indices)
        if turn < fractions.shape[1] - 1:
            taken = primitives.select(hits, block)
            totals = subtract(totals, primitives.total(taken, [2]))
            if block_hits:
                taken = primitives.select(block_hits.movedim(1, 2), taken)
            blocks = subtract(blocks, taken)
    return subtract(primitives.concatenate(drawn, 1), missing), totals


def _points(fractions: Value, totals: Value) -> Value:
    """Uniform from 0 to the total less 1."""
    with checks.unchecked():  # It is no larger than the total.
        rounded = primitives.wide_product(fractions, totals, EXACT)
    # Rounding gives 0 and the total half a chance each, so the two become one.
    return subtract(rounded, primitives.select(logic.equal(rounded, totals), totals))


def _in_blocks(weights: Value) -> tuple[Value, int]:
    """[rows, blocks, width], and how many zeros were put in front to fill them."""
    rows, length = weights.shape
    width = math.isqrt(length)
    padded = primitives.padded(weights, [(missing := -length % width, 0)])
    return primitives.reshape(padded, (rows, padded.shape[1] // width, width)), missing


def _search(blocks: Value, points: Value) -> tuple[Value | None, Value, Value, Value]:
    """For each point: its block, one-hot; that block's weights; its index; its place, one-hot."""
    block_hits, block, start = None, blocks, None
    if blocks.shape[1] > 1:
        totals = primitives.total(blocks, [2])
        ends = scan(add, totals, 1)
        start, block_hits = _first_above(ends[:, None], points)
        table = primitives.concatenate([subtract(ends, totals)[..., None], blocks], 2)
        fetched = primitives.ring_product(Matmul(), block_hits, table)
        points, block = subtract(points, fetched[..., 0]), fetched[..., 1:]
    indices, hits = _first_above(scan(add, block, 2), points)
    return block_hits, block, add(indices, start, blocks.shape[2]) if start else indices, hits


def _first_above(sums: Value, points: Value) -> tuple[Value, Value]:
    """The place of the first running sum above each point: as a number, and one-hot."""
    is_above = primitives.compare("less", points[..., None], sums)
    hits = subtract(is_above, primitives.padded(is_above[..., :-1], [(1, 0)]))
    places = subtract(sums.shape[2] - 1, primitives.total(is_above[..., :-1], [2]))
    return places, logic.as_bit(hits)
