"""Reading, writing and counting at secret indices.

Tables are [batch, length, width], and indices [batch, count]. If either is short, each index is
compared with each position, and the one-hot matrix goes into a product. That costs length * count.
Otherwise the indices and the positions are sorted together, which costs about length + count times
its logarithm.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.tensors.values import checks, logic, primitives, sorting
from hushtorch.tensors.values.arithmetic import add, align, public_magnitude, secret, subtract
from hushtorch.tensors.values.layout import Layout
from hushtorch.tensors.values.products import halves, multiply, product
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Value

Merge = Callable[[Value, Value, Value], Value]
"""From a row, an earlier one, and whether they have the same index: the row to keep."""
_FEW_PAIRS = 1 << 16
"""Comparing so many takes less time than a sort's rounds."""
_LONG = 1 << 13
"""From this length, as of a vocabulary, two short one-hot rows are worth their extra rounds."""
_LOW_BITS = 31


def out_of_bounds(length: int) -> str:
    return f"an index is out of bounds for a dimension of size {length}. Clamp it first."


def matches(index: Value, candidates: Tensor) -> Value:
    """[..., candidates]: whether the index is each of them."""
    stored = primitives.store(index.backend, candidates, EXACT, is_public=True)
    return primitives.compare("equal", index[..., None], stored)


def one_hot(index: Value, length: int) -> Value:
    """[..., length]. An index that is out of bounds has no hit, which sets the alarm."""
    if length < _LONG or not all(index.shape):
        return _with_one_hit(matches(index, torch.arange(length)), length)
    size = math.isqrt(length - 1) + 1
    block, place = _block_and_place(index, range(0, length, size), size, length)
    with checks.proven():
        pairs = primitives.ring_product(Elementwise(), block[..., None], place[..., None, :])
        hits = primitives.reshape(pairs, (*index.shape, -1))[..., :length]
        return logic.as_bit(primitives.compact(hits))


def _with_one_hit(hits: Value, length: int) -> Value:
    with checks.proven():
        misses = subtract(math.prod(hits.shape[:-1]), primitives.total(hits, range(hits.ndim)))
    return checks.flag(hits, misses, out_of_bounds(length))


def _block_and_place(index: Value, starts: range, size: int, length: int) -> tuple[Value, Value]:
    """One-hot rows: for the last block that starts at or before the index, and its place there."""
    edges = primitives.store(index.backend, torch.tensor([*starts, length]), EXACT, is_public=True)
    is_below = primitives.compare("less", index[..., None], edges)
    with checks.proven():
        block = logic.as_bit(subtract(is_below[..., 1:], is_below[..., :-1]))
        start = primitives.total(multiply(block, torch.tensor(starts)), [index.ndim])
        place = checks.bounded(subtract(index, start), index.bound)
    return _with_one_hit(block, length), matches(place, torch.arange(size))


def _read_by_blocks(table: Value, index: Value, step: int) -> Value:
    """Picks a block of rows and then a row, which opens far less than a whole one-hot row would.

    The blocks overlap so that the last ends with the table. Their view then has its opening.
    """
    (_, length, width), count = table.shape, index.shape[1]
    size, starts = step + length % step, range(0, length - step + 1, step)
    layout = Layout((len(starts), size * width), (step * width, 1), table.layout.offset)
    block, place = _block_and_place(index[0], starts, size, length)
    with checks.proven():
        rows = primitives.reshape(_pick(block, table.with_layout(layout)), (count, size, width))
        return _pick(place[:, None], checks.bounded(rows, table.bound)).movedim(1, 0)


def _block_step(table: Value | Tensor, index: Value) -> int | None:
    """For `_read_by_blocks`, if it pays. A block costs as many bytes as 3 elements of a row."""
    batch, length, width = table.shape
    if not (isinstance(table, Value) and table.layout.is_contiguous() and index.shape[1]):
        return None
    if batch > 1 or length < _LONG or not 0 < width < length // 16:
        return None
    best = math.isqrt(3 * length // width)
    return min(range(best, best // 2, -1), key=lambda step: length % step / step)


def in_bounds(index: Value, length: int, problem: str = "", is_error: bool = False) -> Value:
    """The index, with an alarm that is set unless it is from 0 to `length` - 1."""
    if (violations := logic.outside(index, 0, length - 1)) is None:
        return index
    flagged = checks.flag(
        primitives.compact(index), violations, problem or out_of_bounds(length), is_error
    )
    return checks.bounded(flagged, length - 1)


def read(table: Value | Tensor, index: Value) -> Value:
    """[batch, count, width]"""
    if _is_cheaper_to_sort(table.shape, index.shape[1]):
        positions, bits = _positions(index, table.shape[1])
        return primitives.find_rows(
            positions, secret(table), in_bounds(index, table.shape[1]), bits
        )
    if step := _block_step(table, index):
        assert isinstance(table, Value)
        rows = _read_by_blocks(table, index, step)
    else:
        hits = one_hot(index, table.shape[1])
        with checks.proven():
            rows = _pick(hits, table)
    return checks.bounded(
        rows, table.bound if isinstance(table, Value) else public_magnitude(table) + 1
    )


def write(table: Value | Tensor, index: Value, rows: Value, adds: bool) -> Value:
    """Where an index repeats, its rows are added up, or else the last one is kept."""
    table, rows = align(table, rows)
    if _is_cheaper_to_sort(table.shape, index.shape[1]):
        if adds:
            return add(table, _totals(index, rows, table.shape[1]))
        return write_merged(table, index, rows)
    hits = one_hot(index, table.shape[1])
    if adds:
        return add(table, _pick(hits.movedim(1, 2), rows))
    with checks.proven():
        if index.shape[1] > 1:
            hits = multiply(hits, _is_last(hits))
        untouched = logic.invert(primitives.total(hits, [1]))[..., None]
        written = add(multiply(table, untouched), _pick(hits.movedim(1, 2), rows))
    return checks.bounded(written, max(table.bound, rows.bound))


def write_merged(
    table: Value | Tensor, index: Value, rows: Value, merge: Merge | None = None
) -> Value:
    """Where an index repeats, its rows are merged, or else the last one is kept."""
    if not math.prod(rows.shape):
        return secret(table)
    length, count = table.shape[1], index.shape[1]
    positions, bits = _positions(index, length)
    ordered = primitives.sort(in_bounds(index, length), rows, bits)
    keys = checks.bounded(primitives.compact(ordered[..., :1]), length)
    rows = checks.bounded(primitives.compact(ordered[..., 2:]).read_as(rows.format), rows.bound)
    reach = 1
    while merge and reach < count:  # Each pass brings in the rows from twice as far back.
        is_same = logic.equal(keys[:, reach:], keys[:, :-reach])
        later = merge(rows[:, reach:], rows[:, :-reach], is_same)
        rows, reach = primitives.concatenate(align(rows[:, :reach], later), 1), 2 * reach
    # A position below all the keys finds zeros, so each key goes along as one more than it is.
    keyed = primitives.concatenate([add(keys, 1), rows.read_as(EXACT)], 2)
    found = primitives.find_rows(keys[..., 0], keyed, positions, bits)
    found_keys = checks.bounded(primitives.compact(found[..., :1]), length + 1)
    is_hit = logic.equal(found_keys, add(positions, 1)[..., None])
    table, rows = align(table, found[..., 1:].read_as(rows.format))
    with checks.proven():
        written = add(logic.select(is_hit, rows), logic.select(logic.invert(is_hit), table))
    return checks.bounded(written, max(table.bound, rows.bound))


def count_below(keys: Value, queries: Value, or_equal: bool) -> Value:
    """For each query, how many of its lane's keys are below it. Both must have one scale."""
    keys, queries, length = keys.read_as(EXACT), queries.read_as(EXACT), keys.shape[1]
    if _is_cheaper_to_sort((*keys.shape, 1), queries.shape[1]):
        ones = primitives.constant(keys.backend, 1, EXACT).expand((*keys.shape, 1))
        highest = queries if or_equal else subtract(queries, 1)
        bits = sorting.key_bits(max(keys.ring_bound, highest.ring_bound))
        return primitives.prefix_sums(keys, ones, highest, bits)[..., 0]
    pairs = keys[:, None], queries[..., None]
    counts = primitives.total(primitives.compare("less", *pairs[:: -1 if or_equal else 1]), [2])
    return checks.bounded(subtract(length, counts), length) if or_equal else counts


def _is_cheaper_to_sort(table: Sequence[int], count: int) -> bool:
    """Sorting an element costs about as much as 32 pairs, and moving a row one for each column."""
    batch, length, width = table
    pairs = length * count
    return batch * pairs > _FEW_PAIRS and pairs > (length + count) * (32 + width)


def _positions(index: Value, length: int) -> tuple[Value, int]:
    """[batch, length]: all that an index can be. Then the bits that those have as keys."""
    positions = checks.bounded(
        primitives.store(index.backend, torch.arange(length), EXACT, is_public=True), length
    )
    return positions.expand((index.shape[0], length)), length.bit_length() + 1


def _totals(index: Value, rows: Value, length: int) -> Value:
    """[batch, length, width]: for each position, the sum of the rows with that index."""
    (positions, bits), width = _positions(index, length), rows.shape[2]
    terms = rows.read_as(EXACT)
    if may_overflow := rows.ring_bound * index.shape[1] > RING_LIMIT / 2:
        # The high and the low bits are added up apart, and only joining them can overflow.
        terms = primitives.concatenate(halves(terms, _LOW_BITS), 2)
    sums = primitives.prefix_sums(in_bounds(index, length), terms, positions, bits)
    totals = subtract(sums, primitives.padded(sums[:, :-1], [(1, 0), (0, 0)]))
    totals = checks.bounded(totals, sums.bound)
    if may_overflow:
        totals = add(totals[..., width:], totals[..., :width], times=1 << _LOW_BITS)
    return totals.read_as(rows.format)


def _pick(selection: Value, rows: Value | Tensor) -> Value:
    if isinstance(rows, Tensor):
        return product(Matmul(), selection, rows)
    return primitives.ring_product(Matmul(), selection, rows)  # Exact: no scale is added.


def _is_last(hits: Value) -> Value:
    """[batch, count, 1]: whether no later index is the same."""
    count = hits.shape[1]
    after = torch.ones(count, count, dtype=torch.int64).triu(1).expand(hits.shape[0], -1, -1)
    repeats = multiply(hits, product(Matmul(), after, hits))
    return logic.equal(primitives.total(repeats, [2], keepdim=True), 0)
