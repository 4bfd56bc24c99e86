"""Reducing the elements that go to the same place: `scatter_reduce` and `index_reduce`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hushtorch.tensors.rules import functions, indexing, rounding, secret_indexing
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import logic, primitives
from hushtorch.tensors.values.arithmetic import add, align, secret, share_plain
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Operand, Value

Input = Value | Tensor
Reduction = Callable[[Operand, Operand], Value]
_REDUCTIONS: dict[str, Reduction] = {"amax": logic.maximum, "amin": logic.minimum, "prod": multiply}


@rule(aten.scatter_reduce.two)
def scatter_reduce(
    x: Input, dim: int, index: Input, source: Input, reduce: str, include_self: bool = True
) -> Value:
    if not math.prod(index.shape):
        return secret(share_plain(x))
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce in _REDUCTIONS:
        # Where nothing arrives, this leaves an element that the last step does not change.
        base = torch.ones(x.shape, dtype=torch.int64) if reduce == "prod" and include_self else x
        reduced = _scatter_reduced(base, dim, index, source, reduce)
        return _REDUCTIONS[reduce](reduced, x) if include_self else reduced
    if reduce == "sum" and include_self:
        return indexing.scatter_add(x, dim, index, source)
    total, divisor = _totals(x, dim, index, source, include_self)
    if reduce == "sum":
        return total
    divide = functions.quotient if x.dtype.is_floating_point else rounding.floor_divide
    return divide(total, divisor)


@rule(aten.index_reduce.default)
def index_reduce(
    x: Input, dim: int, index: Input, source: Input, reduce: str, include_self: bool = True
) -> Value:
    along = index[(..., *[None] * (source.ndim - 1 - dim % max(source.ndim, 1)))]
    spread = along.expand(tuple(source.shape)) if source.ndim else index
    return scatter_reduce(x, dim, spread, source, reduce, include_self)


def _totals(
    x: Input, dim: int, index: Input, source: Input, include_self: bool
) -> tuple[Value, Input]:
    """The sums, and how many terms each has. An element that nothing is added to stays as it is."""
    zeros = torch.zeros(x.shape, dtype=torch.int64)
    is_kept: Input
    terms: Input
    if isinstance(index, Tensor):
        counts = zeros.scatter_add(dim, index, zeros.new_ones(index.shape))
        is_kept = (counts == 0) | include_self
        terms = counts + is_kept
    else:
        hits = indexing.scatter_add(zeros, dim, index, 1)
        is_kept = torch.tensor(True) if include_self else logic.equal(hits, 0)
        terms = add(hits, is_kept)
    base = logic.select(is_kept, secret(share_plain(x)))
    return indexing.scatter_add(base.read_as(base.format, x.dtype), dim, index, source), terms


def _scatter_reduced(x: Input, dim: int, index: Input, source: Input, reduce: str) -> Value:
    """`scatter`, where the elements that share an index are first reduced to one."""
    reduction = _REDUCTIONS[reduce]
    rows = secret(share_plain(secret_indexing.scattered_part(source, index)))

    def merge(row: Value, earlier: Value, is_same: Value) -> Value:
        return reduction(row, logic.where(is_same, earlier, 1 if reduce == "prod" else row))

    if isinstance(index, Value):
        return secret_indexing.scatter(x, dim, index, rows, adds=False, merge=merge)
    places, order = (
        indexing.positions_read(x.shape, aten.gather.default, dim, index).flatten().sort()
    )
    rows = primitives.take(rows, order)
    # Each pass halves every group: an element of odd rank in it merges into the one before.
    while (is_odd := (torch.arange(len(places)) - torch.searchsorted(places, places)) % 2).any():
        odd, even = is_odd.nonzero()[:, 0], (1 - is_odd).nonzero()[:, 0]
        merged = reduction(primitives.take(rows, odd - 1), primitives.take(rows, odd))
        rows, merged = align(rows, merged)
        rows = primitives.take(primitives.put(rows, odd - 1, merged, adds=False), even)
        places = places[even]
    base, rows = align(x, rows)
    return primitives.put(base, places, rows, adds=False)
