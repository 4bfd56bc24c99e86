"""Indexing where the indices are secret too. Each op is put in the form that `lookup` takes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError
from hushtorch.tensors.operands import to_operand, to_tensor
from hushtorch.tensors.rules.table import aten, composite, on_values, tensor_rule
from hushtorch.tensors.values import checks, logic, lookup, primitives
from hushtorch.tensors.values.arithmetic import add, align, secret, weighted_sum
from hushtorch.tensors.values.layout import Layout, contiguous
from hushtorch.tensors.values.value import Operand, Value
from hushtorch.torch_internals import OpOverload

Table = Value | Tensor
SHAPE_WOULD_REVEAL = (
    "with a secret index or mask here, the shape of its result would reveal the values. "
    "Keep the shape: use torch.where, or multiply by the mask."
)


def index_select(x: Table, dim: int, index: Value) -> Value:
    rows = _at_least_1d(x).movedim(dim, 0)
    picked = lookup.read(_flat(rows), primitives.reshape(index, (1, math.prod(index.shape))))
    result = primitives.reshape(picked, (picked.shape[1], *rows.shape[1:])).movedim(0, dim)
    return result if x.ndim else result[0]


def index_write(x: Table, dim: int, index: Value, source: Value, adds: bool) -> Value:
    rows, count = _at_least_1d(x).movedim(dim, 0), math.prod(index.shape)
    new_rows = _at_least_1d(source).movedim(dim, 0).expand((count, *rows.shape[1:]))
    written = lookup.write(
        _flat(rows), primitives.reshape(index, (1, count)), _flat(new_rows), adds
    )
    result = primitives.reshape(written, rows.shape).movedim(0, dim)
    return result if x.ndim else result[0]


def gather(x: Table, dim: int, index: Value) -> Value:
    lanes = _at_least_1d(index).movedim(dim, -1)
    table = _at_least_1d(x).movedim(dim, -1)[tuple(map(slice, lanes.shape[:-1]))]
    picked = lookup.read(_lanes(table)[..., None], _lanes(lanes))
    result = primitives.reshape(picked, lanes.shape).movedim(-1, dim)
    return result if index.ndim else result[0]


def scatter(
    x: Table, dim: int, index: Value, source: Operand, adds: bool, merge: lookup.Merge | None = None
) -> Value:
    table, index = _at_least_1d(x).movedim(dim, -1), _at_least_1d(index)
    lanes, rows = index.movedim(dim, -1), secret(source).expand(index.shape).movedim(dim, -1)
    part = tuple(map(slice, lanes.shape[:-1]))
    operands = _lanes(table[part])[..., None], _lanes(lanes), _lanes(rows)[..., None]
    written = lookup.write_merged(*operands, merge) if merge else lookup.write(*operands, adds)
    result = primitives.reshape(written, table[part].shape)
    if result.shape != table.shape:
        whole, result = align(table, result)
        result = primitives.place(whole, Layout.of(contiguous(whole.shape).meta()[part]), result)
    result = result.movedim(-1, dim)
    return result if x.ndim else result[0]


def scattered_part(source: Any, index: Table) -> Any:
    """What `scatter` reads of its source, which may be larger than its index."""
    part = _at_least_1d(source)[tuple(map(slice, _at_least_1d(index).shape))]
    return part if index.ndim else part[0]


class Advanced:
    """`x[a, :, b]`, as one secret index into the dimensions that are indexed, merged."""

    def __init__(self, shape: Sequence[int], indices: Sequence[Any]) -> None:
        if any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in indices):
            raise UnsupportedError(SHAPE_WOULD_REVEAL)
        dims = [dim for dim, each in enumerate(indices) if each is not None]
        self._order = dims + [dim for dim in range(len(shape)) if dim not in dims]
        self._permuted = tuple(shape[dim] for dim in self._order)
        self._merged = (math.prod(self._permuted[: len(dims)]), *self._permuted[len(dims) :])
        with checks.proven():  # Or else an index is out of bounds, which sets its own alarm.
            terms = [
                (
                    math.prod(self._permuted[place + 1 : len(dims)]),
                    _not_negative(indices[dim], shape[dim], is_merged=len(dims) > 1),
                )
                for place, dim in enumerate(dims)
            ]
            self._index = weighted_sum(*terms)
        # As in NumPy, the index's dimensions come first, unless those it indexes are neighbours.
        before = dims[0] if dims == [*range(dims[0], dims[-1] + 1)] else 0
        count, rest = self._index.ndim, len(self._merged) - 1
        self._result_order = [
            *range(count, count + before),
            *range(count),
            *range(count + before, count + rest),
        ]

    def read(self, x: Table) -> Value:
        picked = index_select(self._merge(x), 0, self._index)
        return primitives.reshape(picked, self._index.shape + self._merged[1:]).permute(
            self._result_order
        )

    def write(self, x: Table, source: Value, adds: bool) -> Value:
        rows_shape = self._index.shape + self._merged[1:]
        source = source[(0,) * max(0, source.ndim - len(rows_shape))]
        rows = source.expand(tuple(rows_shape[dim] for dim in self._result_order))
        rows = rows.permute(_inverse(self._result_order))
        rows = primitives.reshape(rows, (math.prod(self._index.shape), *self._merged[1:]))
        written = index_write(self._merge(x), 0, self._index, rows, adds)
        return primitives.reshape(written, self._permuted).permute(_inverse(self._order))

    def _merge(self, x: Table) -> Table:
        return _reshape(x.permute(self._order), self._merged)


@composite(aten.one_hot.default)
def one_hot(index: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own compares with each class, and so would not notice an index out of bounds."""
    if num_classes == -1:
        num_classes = int(index.max()) + 1
    with on_values(aten.one_hot.default, index):
        hits = lookup.one_hot(secret(to_operand(index)), num_classes)
        return to_tensor(logic.cast(hits, torch.int64), None)


@tensor_rule(aten.embedding.default)
def embedding(op: OpOverload, weight: Tensor, indices: Tensor, *options: Any) -> Tensor:
    if options[2:] and options[2]:
        raise UnsupportedError("a sparse gradient would reveal the indices: pass sparse=False")
    return weight.index_select(0, indices.flatten()).view(*indices.shape, weight.shape[1])


@tensor_rule(aten.embedding_dense_backward.default)
def embedding_backward(
    op: OpOverload,
    grad: Tensor,
    indices: Tensor,
    count: int,
    padding_index: int,
    by_frequency: bool,
) -> Tensor:
    rows, indices = grad.reshape(-1, grad.shape[-1]), indices.flatten()
    summed = rows.new_zeros(count, rows.shape[1]).index_add(0, indices, rows)
    if by_frequency:
        summed = summed / _occurrences(indices, count).clamp(min=1)[:, None]
    return summed * (torch.arange(count) != padding_index)[:, None]


@tensor_rule(aten.embedding_renorm_.default)
def embedding_renorm_(
    op: OpOverload, weight: Tensor, indices: Tensor, limit: float, order: float
) -> Tensor:
    norms = torch.linalg.vector_norm(weight, order, dim=1, keepdim=True)
    is_used = _occurrences(indices.flatten(), len(weight))[:, None] > 0
    return weight.mul_(torch.where(is_used, limit / norms.clamp(min=limit), 1.0))


def _occurrences(indices: Tensor, count: int) -> Tensor:
    return indices.new_zeros(count).index_add(0, indices, torch.ones_like(indices))


def _not_negative(index: Table, length: int, is_merged: bool) -> Table:
    if isinstance(index, Tensor):
        return torch.arange(length)[index]
    # A merged index can be within bounds although a part of it is not.
    if is_merged and (violations := logic.outside(index, -length, length - 1)) is not None:
        index = checks.flag(index, violations, lookup.out_of_bounds(length))
    return add(index, logic.less(index, 0), times=length)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _at_least_1d(x: Any) -> Any:
    return x if x.ndim else x[None]


def _flat(x: Any) -> Any:
    return _reshape(x, (1, x.shape[0], math.prod(x.shape[1:])))


def _lanes(x: Any) -> Any:
    return _reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _reshape(x: Table, shape: Sequence[int]) -> Table:
    return x.reshape(tuple(shape)) if isinstance(x, Tensor) else primitives.reshape(x, shape)
