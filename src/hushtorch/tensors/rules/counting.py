"""Histograms, and finding values among boundaries. Each is a count of what lies below a value."""

import math
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError
from hushtorch.tensors.rules import indexing, reductions
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import checks, logic, lookup, primitives
from hushtorch.tensors.values.arithmetic import add, align, real_format, rescale, subtract
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Number, Operand, Value


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: Value | Tensor, x: Operand, right: bool = False, side: str | None = None, **_: Any
) -> Value:
    """A count does not depend on the sequence's order, so it has no use for a `sorter`."""
    boundaries, x = logic.align_limits(sequence, x, -1, 1)
    batch, length = math.prod(boundaries.shape[:-1]), boundaries.shape[-1]
    queries = primitives.reshape(x, (batch, math.prod(x.shape) // max(batch, 1)))
    boundaries = primitives.reshape(boundaries, (batch, length))
    return lookup.count_below(boundaries, queries, or_equal=right or side == "right")


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(x: Operand, boundaries: Value | Tensor, **options: Any) -> Value:
    return searchsorted(boundaries, x, **options)


@rule(aten.bincount.default, infers_results=False)
def bincount(x: Value | Tensor, weights: Value | Tensor | None = None, minlength: int = 0) -> Value:
    if isinstance(x, Tensor):
        minlength = len(x.bincount(minlength=minlength))
    elif not minlength:
        raise UnsupportedError(
            "the length of its result would reveal the largest value. Pass `minlength`, the "
            "number of bins, which must be above every value."
        )
    else:
        problem = f"a value is negative, or not below minlength={minlength}. Raise minlength."
        x = lookup.in_bounds(x, minlength, problem, is_error=True)
    zeros = torch.zeros(minlength, dtype=torch.int64)
    if weights is None:
        return indexing.scatter_add(zeros, 0, x, 1)
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    totals = indexing.scatter_add(zeros.to(dtype), 0, x, weights)
    totals = totals if totals.scale else rescale(totals, real_format(totals))
    return totals.read_as(totals.format, dtype)


@rule(aten.histc.default)
def histc(x: Value, bins: int = 100, min: Number = 0, max: Number = 0) -> Value:
    x = primitives.reshape(x, (1, math.prod(x.shape)))
    if min != max:
        edges: Value | Tensor = min + torch.arange(bins + 1).double() * (max - min) / bins
        keys, edges = logic.align_limits(x, edges, -1, 1)
    elif x.shape[1]:
        keys, edges = _within_own_range(x, bins)
    else:
        keys, edges = align(x, torch.zeros(bins + 1))
    with checks.proven():
        # The last bin has its upper edge too, so that moves up by one step.
        edges = add(edges.read_as(EXACT), torch.arange(bins + 1) // bins)
    below = lookup.count_below(keys, edges[None], or_equal=False)[0]
    return rescale(subtract(below[1:], below[:-1]), real_format(x))


def _within_own_range(x: Value, bins: int) -> tuple[Value, Value]:
    """The values and the edges, both from the minimum and times `bins`, which keeps them exact."""
    lowest, highest = reductions.amin(x), reductions.amax(x)
    lowest, highest = (primitives.reshape(each, ()) for each in (lowest, highest))
    is_flat = logic.equal(lowest, highest)  # Torch then takes the range from 1 below to 1 above.
    lowest, highest = subtract(lowest, is_flat), add(highest, is_flat)
    span = subtract(highest, lowest)
    keys, edges = align(multiply(subtract(x, lowest), bins), multiply(span, torch.arange(bins + 1)))
    return keys, edges
