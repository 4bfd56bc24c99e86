"""Sums, means and extremes."""

import math
from collections.abc import Sequence

import torch

from hushtorch.errors import RangeError
from hushtorch.tensors import logic, primitives, tournament
from hushtorch.tensors.arithmetic import real_format, rescale
from hushtorch.tensors.layout import positive_dims
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.value import Value

Dims = int | Sequence[int] | None


@rule(aten.sum)
def total(
    x: Value, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Value:
    x = x if dtype is None else logic.cast(x, dtype)
    return primitives.total(x, positive_dims(dim, x.ndim))


@rule(aten.mean)
def mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Value:
    dims = positive_dims(dim, x.ndim)
    count = math.prod(x.shape[each] for each in dims)
    if not count:
        raise RangeError("the mean of no elements is NaN, which fixed point cannot hold")
    return shrink(primitives.total(x, dims), count)


def shrink(summed: Value, count: float) -> Value:
    """A sum over its count. That is no smaller than the terms were, so it gets no extra bits."""
    return rescale(summed, summed.format if summed.scale else real_format(summed), 1 / count)


@rule(aten.any)
def any_true(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return logic.less(0, total(logic.cast(x, torch.bool), dim))


@rule(aten.all)
def all_true(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return logic.invert(any_true(logic.invert(logic.cast(x, torch.bool)), dim))


@rule(aten.amax, aten.max.default)
def amax(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return max_and_index(x, dim)[0]


@rule(aten.amin, aten.min.default)
def amin(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return min_and_index(x, dim)[0]


@rule(aten.argmax)
def argmax(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return max_and_index(x, dim)[1]


@rule(aten.argmin)
def argmin(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return argmax(_negated(x), dim)


@rule(aten.max.dim)
def max_and_index(x: Value, dim: Dims, keepdim: bool = False) -> tuple[Value, Value]:
    dims = positive_dims(dim, x.ndim)
    kept = [each for each in range(x.ndim) if each not in dims]
    count = math.prod(x.shape[each] for each in dims)
    if not count:
        raise RangeError("no elements have no maximum or minimum")
    entrants = primitives.reshape(x.permute(dims + kept), [count, *(x.shape[d] for d in kept)])
    best, bracket = tournament.play(entrants)
    return best, bracket.winner(best, lambda: torch.arange(count).view(-1, *[1] * len(kept)))


@rule(aten.min.dim)
def min_and_index(x: Value, dim: Dims, keepdim: bool = False) -> tuple[Value, Value]:
    best, index = max_and_index(_negated(x), dim)
    return _negated(best), index


def _negated(x: Value) -> Value:
    return rescale(x, x.format, -1)
