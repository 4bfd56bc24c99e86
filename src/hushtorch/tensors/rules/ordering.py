"""Sorting, and what is read off a sorted tensor."""

import torch
from torch import Tensor

from hushtorch.tensors.rules.table import aten, rule, tensor_rule
from hushtorch.tensors.values import checks, lazy, primitives, sorting
from hushtorch.tensors.values.value import EXACT, Value
from hushtorch.torch_internals import OpOverload


@rule(aten.sort.default, aten.sort.stable)
def sort(
    x: Value, dim: int = -1, descending: bool = False, stable: object = None
) -> tuple[Value, Value]:
    return _ranked(x, dim, descending)


@rule(aten.topk.default)
def topk(
    x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    return _ranked(x, dim, largest, stop=k)


@rule(aten.kthvalue.default)
def kthvalue(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    return _ranked(x, dim, False, k - 1, k, keepdim)


@tensor_rule(aten.median.default, aten.median.dim)
def median(op: OpOverload, x: Tensor, dim: int | None = None, keepdim: bool = False) -> object:
    if dim is None:
        return torch.kthvalue(x.flatten(), (x.numel() + 1) // 2).values
    return tuple(torch.kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim))


def _ranked(
    x: Value,
    dim: int,
    descending: bool,
    start: int = 0,
    stop: int | None = None,
    keepdim: bool = True,
) -> tuple[Value, Value]:
    """A slice of the sorted values, and their indices, which are computed only if they are read."""
    lanes = x.movedim(dim, 0) if x.ndim else x[None]
    stop = stop if x.ndim else 1
    count = lanes.shape[0]
    values, indices = sorting.first(lanes, count if stop is None else stop, descending)

    def arrange(ranked: Value) -> Value:
        return ranked[start:].movedim(0, dim) if keepdim and x.ndim else ranked[start]

    values = arrange(values)
    later = lazy.deferred(
        lambda: primitives.compact(arrange(indices())), x.backend, values.shape, EXACT
    )
    return values, checks.bounded(later, count)
