"""Variances, which are right for raw inputs up to 1e6, and norms, which are right up to 1e9."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.tensors.functions import squares
from hushtorch.tensors.functions.elementary import plain
from hushtorch.tensors.functions.squares import MeanSquare
from hushtorch.tensors.operands import ResultSpec, to_operand, to_tensor
from hushtorch.tensors.rules.reductions import Dims
from hushtorch.tensors.rules.table import aten, composite, rule, tensor_rule
from hushtorch.tensors.stand_ins import result_shape
from hushtorch.tensors.values.arithmetic import secret, subtract
from hushtorch.tensors.values.layout import Layout, contiguous, positive_dims
from hushtorch.tensors.values.value import Number, Value
from hushtorch.torch_internals import SPARE_KEYS, OpOverload, exclude_dispatch_keys


def require_variance(degrees_of_freedom: Number) -> None:
    if degrees_of_freedom <= 0:
        raise RangeError("so few elements have no variance: it would be NaN")


class Spread:
    def __init__(self, x: Value, dim: Dims, correction: Number | None) -> None:
        dims = positive_dims(dim, x.ndim)
        count = math.prod(x.shape[each] for each in dims)
        correction = 1 if correction is None else correction
        require_variance(count - correction)
        x = plain(x)
        self.mean = squares.mean(x, dims, x.format, count)
        self.variance = MeanSquare(subtract(x, self.mean), dims, count - correction)


@rule(aten.var_mean.correction)
def var_mean(
    x: Value, dim: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    spread = Spread(x, dim, correction)
    return spread.variance.value(), spread.mean


@rule(aten.std_mean.correction)
def std_mean(
    x: Value, dim: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    spread = Spread(x, dim, correction)
    return spread.variance.root(), spread.mean


rule(aten.var.correction)(lambda *args, **kwargs: var_mean(*args, **kwargs)[0])
rule(aten.std.correction)(lambda *args, **kwargs: std_mean(*args, **kwargs)[0])


@tensor_rule(aten.linalg_vector_norm.default)
def vector_norm(
    op: OpOverload,
    x: Tensor,
    order: Number = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if order == 2:
        shape = result_shape(op, x, order, dim, keepdim)
        return as_tensor_like(
            MeanSquare(value_of(x), positive_dims(dim, x.ndim), 1).root(), x, shape
        )
    if order == 0:
        return (x != 0).sum(dim, keepdim).to(x.dtype)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    sizes = x.abs()
    if not _is_scaled(order) or not x.numel():
        return sizes.pow(order).sum(dim, keepdim).pow(1 / order)
    # In units of the element that counts most, the powers are at most 1 and their sum at least 1.
    unit = (torch.amax if order > 0 else torch.amin)(sizes, dim or (), True)
    is_zero = unit == 0
    powers = _ratio(sizes + is_zero, unit + is_zero, order).pow(abs(order))
    root = powers.sum(dim, True).pow(1 / abs(order))
    return (unit * root if order > 0 else unit / root).view(
        result_shape(op, x, order, dim, keepdim)
    )


@composite(aten.linalg_vector_norm.default)
def differentiable_norm(
    x: Tensor, order: Number = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    op = aten.linalg_vector_norm.default
    if _is_scaled(order) and x.requires_grad and torch.is_grad_enabled():
        norm: Tensor = _ScaledNorm.apply(x.to(dtype or x.dtype), order, dim)  # type: ignore[no-untyped-call]
        return norm.view(result_shape(op, x, order, dim, keepdim))
    with exclude_dispatch_keys(SPARE_KEYS):
        return cast(Tensor, op(x, order, dim, keepdim, dtype=dtype))


@composite(aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def norm(x: Tensor, order: Number | None = 2, dim: Any = None, keepdim: bool = False) -> Tensor:
    return differentiable_norm(x, 2 if order is None else order, dim or None, keepdim)


@composite(aten.dist.default)
def dist(left: Tensor, right: Tensor, order: Number = 2) -> Tensor:
    return differentiable_norm(left - right, order)


class _ScaledNorm(torch.autograd.Function):
    """Torch's gradient divides one power by another, and either may be out of range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Number, dim: Any) -> Tensor:
        norm = differentiable_norm(x, order, dim, keepdim=True)
        ctx.save_for_backward(x, norm)
        ctx.order = order
        return norm

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (x, norm), order = ctx.saved_tensors, ctx.order
        signs, is_zero = x.sign(), norm == 0
        slopes = _ratio(x * signs + is_zero, norm + is_zero, order).pow(abs(order - 1))
        return slopes * (signs * ~is_zero) * grads[0], None, None


def _is_scaled(order: Number) -> bool:
    """Whether the elements' powers could overflow or vanish. The 2-norm has its own wide form."""
    return order != 2 and math.isfinite(order) and not 0 <= order <= 1


def _ratio(sizes: Tensor, unit: Tensor, order: Number) -> Tensor:
    return sizes / unit if order > 0 else unit / sizes


@composite(aten.renorm.default)
def renorm(x: Tensor, order: Number, dim: int, limit: Number) -> Tensor:
    """Torch divides by every norm, even one of zero, and only then picks."""
    others = [each for each in range(x.ndim) if each != dim % x.ndim]
    norms: Tensor = torch.linalg.vector_norm(x, order, others, keepdim=True)
    return x * (limit / norms.clamp(min=limit)) if limit else x * 0


@composite(aten.renorm_.default)
def renorm_(x: Tensor, *args: Any) -> Tensor:
    return x.copy_(renorm(x.clone(), *args))


def value_of(x: Tensor) -> Value:
    return secret(to_operand(x))


def as_tensor_like(value: Value, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    layout: Layout = contiguous(tuple(value.shape if shape is None else shape))
    return to_tensor(value, ResultSpec(layout, like.dtype))
