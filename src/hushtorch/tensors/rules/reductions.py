"""Sums, means and extremes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hushtorch.errors import RangeError
from hushtorch.tensors import moments
from hushtorch.tensors.functions import squares
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import checks, dots, logic, primitives, residuals, tournament
from hushtorch.tensors.values.arithmetic import add, align, real_format, rescale
from hushtorch.tensors.values.layout import positive_dims
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.scans import scan
from hushtorch.tensors.values.value import Value

Dims = int | Sequence[int] | None


def total(
    x: Value, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Value:
    x = x if dtype is None else logic.cast(x, dtype)
    return primitives.total(x, positive_dims(dim, x.ndim))


@rule(aten.sum)
def noted_total(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    dims = positive_dims(dim, x.ndim)
    if dtype in (None, x.dtype) and (of_products := dots.total(x, dims)):
        return of_products
    result = moments.note_total(total(x, dim, keepdim, dtype), x, dims)
    return residuals.note_total(result, x, dims)


@rule(aten.mean)
def mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Value:
    dims = positive_dims(dim, x.ndim)
    count = math.prod(x.shape[each] for each in dims)
    if not count:
        raise RangeError("the mean of no elements is NaN, which fixed point cannot hold")
    result = squares.mean(x, dims, x.format if x.scale else real_format(x), count)
    result = moments.note_total(result, x, dims, 1 / count)
    return residuals.note_total(result, x, dims, is_mean=True)


def shrink(summed: Value, count: float) -> Value:
    """A sum over its count. That is no smaller than the terms were, so it gets no extra bits."""
    return rescale(summed, summed.format if summed.scale else real_format(summed), 1 / count)


@rule(aten.cumsum.default)
def cumsum(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    return scan(add, x if dtype is None else logic.cast(x, dtype), dim)


@rule(aten.cumprod.default)
def cumprod(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    return scan(multiply, x if dtype is None else logic.cast(x, dtype), dim)


@rule(aten.prod.default, aten.prod.dim_int)
def prod(
    x: Value, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Value:
    factors = gathered(x if dtype is None else logic.cast(x, dtype), dim)
    while (count := factors.shape[0]) > 1:
        pairs = multiply(factors[: count - 1 : 2], factors[1::2])
        factors = primitives.concatenate(align(pairs, factors[-1:]), 0) if count % 2 else pairs
    return factors[0] if count else add(primitives.total(factors, [0]), 1)


@rule(aten.any)
def any_true(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return logic.less(0, total(logic.cast(x, torch.bool), dim))


@rule(aten.all)
def all_true(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return logic.invert(any_true(logic.invert(logic.cast(x, torch.bool)), dim))


@rule(aten.amax, aten.max.default)
def amax(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return near_maximum(x, dim, within=0)


def near_maximum(x: Value, dim: Dims, within: float) -> Value:
    """An element that is at most `within` below the maximum, which costs less to find."""
    return tournament.highest(_candidates(x, dim), within)


@rule(aten.amin, aten.min.default)
def amin(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _negated(amax(_negated(x), dim))


@rule(aten.argmax)
def argmax(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return max_and_index(x, dim)[1]


@rule(aten.argmin)
def argmin(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return argmax(_negated(x), dim)


@rule(aten.max.dim)
def max_and_index(x: Value, dim: Dims, keepdim: bool = False) -> tuple[Value, Value]:
    if (candidates := _candidates(x, dim)).shape[0] > tournament.LONG:
        return tournament.highest_and_index(candidates)
    best, bracket = tournament.maximum(candidates)
    count = bracket.candidates
    index = bracket.winner(best, lambda: torch.arange(count).view(-1, *[1] * best.ndim))
    return best, checks.bounded(index, count)


@rule(aten.min.dim)
def min_and_index(x: Value, dim: Dims, keepdim: bool = False) -> tuple[Value, Value]:
    best, index = max_and_index(_negated(x), dim)
    return _negated(best), index


def gathered(x: Value, dim: Dims) -> Value:
    """With the dimensions to reduce merged into one, which comes first."""
    dims = positive_dims(dim, x.ndim)
    kept = [each for each in range(x.ndim) if each not in dims]
    count = math.prod(x.shape[each] for each in dims)
    return primitives.reshape(x.permute(dims + kept), [count, *(x.shape[d] for d in kept)])


def _candidates(x: Value, dim: Dims) -> Value:
    candidates = gathered(x, dim)
    if not candidates.shape[0]:
        raise RangeError("no elements have no maximum or minimum")
    return candidates


def _negated(x: Value) -> Value:
    return rescale(x, x.format, -1)
