"""Ops that move elements about without changing them.

Torch itself works out where each element goes, by applying the op to a tensor of positions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError
from hushtorch.runtime.aten.templates import leaves
from hushtorch.tensors import moments
from hushtorch.tensors.operands import to_operand
from hushtorch.tensors.rules import secret_indexing
from hushtorch.tensors.rules.secret_indexing import Advanced
from hushtorch.tensors.rules.table import aten, rule, tensor_rule
from hushtorch.tensors.values import arithmetic, logic, primitives, segments
from hushtorch.tensors.values.arithmetic import align, masked, secret, share_plain, weighted_sum
from hushtorch.tensors.values.call import current_call, is_in_backward
from hushtorch.tensors.values.layout import contiguous
from hushtorch.tensors.values.value import Number, Operand, Value, shape_of
from hushtorch.torch_internals import OpOverload

_SMALL_GRADIENT = 2.0**-8
"""At 20 bits, a smaller one would keep fewer than four digits."""


@rule(aten.cat.default)
def cat(parts: Sequence[Value | Tensor], dim: int = 0) -> Value:
    # Torch skips an empty vector, whatever the shape of the others.
    kept = [part for part in parts if part.shape != (0,)] or parts
    aligned, dim = align(*kept), dim % kept[0].ndim
    return segments.note(primitives.concatenate(aligned, dim), aligned, dim)


@rule(aten.stack.default)
def stack(parts: Sequence[Value | Tensor], dim: int = 0) -> Value:
    dim %= parts[0].ndim + 1
    stacked = primitives.concatenate(align(*(part[None].movedim(0, dim) for part in parts)), dim)
    return moments.note_stack(stacked, parts)


@tensor_rule(aten.tril.default, aten.triu.default)
def triangle(op: OpOverload, x: Tensor, diagonal: int = 0) -> Tensor:
    is_kept: Tensor = op(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)
    # A public constant may be a mask, and -inf times zero is NaN.
    return x.masked_fill(~is_kept, 0) if isinstance(to_operand(x), Tensor) else x * is_kept


@rule(aten.constant_pad_nd.default)
def constant_pad(x: Value, pad: Sequence[int], filler: Number = 0) -> Value:
    widths = list(zip(pad[-2::-2], pad[::-2], strict=True))
    lengths = x.shape[x.ndim - len(widths) :]
    kept = (slice(max(0, -w[0]), n + min(0, w[1])) for w, n in zip(widths, lengths, strict=True))
    x, _ = align(x[(..., *kept)], filler)
    borders = [(max(0, before), max(0, after)) for before, after in widths]
    return primitives.padded(x, borders, ring_fill=round(masked(filler) * 2**x.scale))


def _take(x: Any, index: Value) -> Value:
    flat = x.flatten() if isinstance(x, Tensor) else primitives.reshape(x, [math.prod(x.shape)])
    return Advanced(flat.shape, [index]).read(flat)


_AT_SECRET_INDICES: dict[OpOverload, Callable[..., Value]] = {
    aten.index.Tensor: lambda x, indices: Advanced(x.shape, indices).read(x),
    aten.index_select.default: secret_indexing.index_select,
    aten.gather.default: secret_indexing.gather,
    aten.take.default: _take,
}


def gather(op: OpOverload, x: Value | Tensor, *args: Any, **kwargs: Any) -> Value:
    if _has_secret(args) and op in _AT_SECRET_INDICES:
        picked: Value = _AT_SECRET_INDICES[op](x, *args)
        return picked.read_as(picked.format, x.dtype)
    positions = positions_read(shape_of(x), op, *args, **kwargs)
    assert isinstance(x, Value)
    return primitives.take(x, positions)


for _op in (
    *(aten.index.Tensor, aten._unsafe_index.Tensor, aten.index_select.default),
    *(aten.gather.default, aten.take.default, aten.masked_select.default),
    *(aten.flip.default, aten.roll.default, aten.repeat.default),
):
    rule(_op, infers_results=False)(functools.partial(gather, _op))


@rule(aten.index_put.default, infers_results=False)
def index_put(x: Value | Tensor, indices: Any, source: Operand, accumulate: bool = False) -> Value:
    mask = indices[0]
    is_secret_mask = len(indices) == 1 and isinstance(mask, Value) and mask.dtype is torch.bool
    if is_secret_mask and not shape_of(source) and not accumulate:  # x[x < 0] = 0
        if mask.shape != x.shape[: mask.ndim]:
            raise IndexError(f"a mask of shape {mask.shape} does not fit a tensor of {x.shape}")
        result = logic.where(mask[(..., *[None] * (x.ndim - mask.ndim))], share_plain(source), x)
        return result.read_as(result.format, x.dtype)
    if _has_secret([indices]):
        result = Advanced(x.shape, indices).write(x, secret(_shared_source(source)), accumulate)
        return logic.cast(result, x.dtype) if accumulate else result.read_as(result.format, x.dtype)
    return _put(x, positions_read(shape_of(x), aten.index.Tensor, indices), source, accumulate)


@tensor_rule(aten._index_put_impl_.default)
def index_put_unchecked(op: OpOverload, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return aten.index_put_(x, *args[:3])


@tensor_rule(aten.put.default)
def put(
    op: OpOverload, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False
) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(x.shape)


@tensor_rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(op: OpOverload, x: Tensor, dim: int, index: Tensor, filler: Any) -> Tensor:
    filler = filler.to(x.dtype) if isinstance(filler, Tensor) else x.new_full((), filler)
    filled: Tensor = aten.index_put(torch.atleast_1d(x).movedim(dim, 0), [index], filler)
    return filled.movedim(0, dim).reshape(x.shape).contiguous()


@rule(aten.index_add.default)
def index_add(x: Value | Tensor, dim: int, index: Any, source: Operand, alpha: Number = 1) -> Value:
    shared = _shared_source(source) if isinstance(index, Value) else share_plain(source)
    return index_copy(x, dim, index, weighted_sum((alpha, shared)), adds=True)


@rule(aten.index_copy.default)
def index_copy(
    x: Value | Tensor, dim: int, index: Any, source: Operand, adds: bool = False
) -> Value:
    if isinstance(index, Value):
        return secret_indexing.index_write(x, dim, index, secret(_shared_source(source)), adds)
    return _put(x, positions_read(shape_of(x), aten.index_select.default, dim, index), source, adds)


@rule(aten.scatter.src, aten.scatter.value)
def scatter(x: Value | Tensor, dim: int, index: Any, source: Operand, adds: bool = False) -> Value:
    if isinstance(source, Value | Tensor):
        source = secret_indexing.scattered_part(source, index)
    if isinstance(index, Value):
        return secret_indexing.scatter(x, dim, index, _shared_source(source), adds)
    return _put(x, positions_read(shape_of(x), aten.gather.default, dim, index), source, adds)


@rule(aten.scatter_add.default)
def scatter_add(x: Value | Tensor, dim: int, index: Any, source: Operand) -> Value:
    return scatter(x, dim, index, source, adds=True)


def _view_backward(take_view: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def backward(op: OpOverload, grad: Tensor, shape: Sequence[int], *args: Any) -> Tensor:
        result = grad.new_zeros(shape)
        take_view(result, *args).copy_(grad)
        return result

    return backward


tensor_rule(aten.select_backward.default)(_view_backward(aten.select))
tensor_rule(aten.slice_backward.default)(_view_backward(aten.slice))
tensor_rule(aten.diagonal_backward.default)(_view_backward(aten.diagonal))


def _put(x: Value | Tensor, positions: Tensor, source: Operand, adds: bool) -> Value:
    base, source = align(x, share_plain(source))
    if source.ndim > positions.ndim:  # Torch allows leading dimensions of length 1.
        source = primitives.reshape(source, source.shape[source.ndim - positions.ndim :])
    result = primitives.put(base, positions, source, adds)
    if adds:
        return logic.cast(result, x.dtype)
    return result.read_as(result.format, x.dtype)


def _shared_source(source: Operand) -> Operand:
    """`share_plain`, with extra bits for a small public gradient, such as that of a long mean."""
    if isinstance(source, Tensor) and is_in_backward():
        size = arithmetic.public_magnitude(source)
        if 0 < size < _SMALL_GRADIENT:
            bits = arithmetic.extra_bits_after(size)
            format = arithmetic.with_extra_bits(arithmetic.default_precision(), bits)
            return arithmetic.encode(source, format, current_call.get().backend)
    return share_plain(source)


def _has_secret(args: Sequence[Any]) -> bool:
    return any(isinstance(each, Value) for each in leaves(args))


def positions_read(shape: Sequence[int], op: OpOverload, *args: Any, **kwargs: Any) -> Tensor:
    """The flat positions that the op would read, in memory that grows only with its result."""
    if _has_secret(args):
        raise UnsupportedError(secret_indexing.SHAPE_WOULD_REVEAL)
    positions: Tensor = op(torch.zeros((), dtype=torch.int64).expand(shape), *args, **kwargs)
    for dim, stride in enumerate(contiguous(tuple(shape)).strides):
        along = torch.arange(shape[dim]).mul_(stride).view(-1, *[1] * (len(shape) - 1 - dim))
        positions = positions + op(along.expand(shape), *args, **kwargs)
    return positions
