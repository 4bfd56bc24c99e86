"""Variances, norms and the normalisation layers. They are right for raw inputs up to 1e6."""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from hushtorch.errors import RangeError
from hushtorch.tensors.arithmetic import rescale, secret, subtract, with_extra_bits
from hushtorch.tensors.functions import squares
from hushtorch.tensors.functions.elementary import plain
from hushtorch.tensors.functions.squares import MeanSquare
from hushtorch.tensors.layout import Layout, contiguous, positive_dims
from hushtorch.tensors.operands import Spec, to_operand, to_tensor
from hushtorch.tensors.products import multiply
from hushtorch.tensors.rules.reductions import Dims
from hushtorch.tensors.rules.table import aten, composite, rule, tensor_rule
from hushtorch.tensors.value import Number, Value


class _Spread:
    def __init__(self, x: Value, dim: Dims, correction: Number | None) -> None:
        dims = positive_dims(dim, x.ndim)
        count = math.prod(x.shape[each] for each in dims)
        correction = 1 if correction is None else correction
        if count <= correction:
            raise RangeError("so few elements have no variance: it would be NaN")
        x = plain(x)
        self.mean = squares.mean(x, dims, x.format, count)
        self.deviations = subtract(x, self.mean)
        self.variance = MeanSquare(self.deviations, dims, count - correction)


@rule(aten.var_mean.correction)
def var_mean(
    x: Value, dim: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    spread = _Spread(x, dim, correction)
    return spread.variance.value(), spread.mean


@rule(aten.std_mean.correction)
def std_mean(
    x: Value, dim: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    spread = _Spread(x, dim, correction)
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
        shape = torch.empty(x.shape, device="meta").sum(dim, keepdim).shape
        return _tensor(MeanSquare(_value(x), positive_dims(dim, x.ndim), 1).root(), x, shape)
    if order == 0:
        return (x != 0).sum(dim, keepdim).to(x.dtype)
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or (), keepdim)
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


@composite(aten.cdist.default)
def cdist(left: Tensor, right: Tensor, p: float = 2, compute_mode: object = None) -> Tensor:
    differences = left[..., :, None, :] - right[..., None, :, :]
    distances: Tensor = torch.linalg.vector_norm(differences, p, dim=-1)
    return distances


@composite(aten._weight_norm.default)
def weight_norm(direction: Tensor, size: Tensor, dim: int = 0) -> Tensor:
    return direction / torch.norm_except_dim(direction, 2, dim) * size


@tensor_rule(aten.native_batch_norm.default)
def batch_norm(
    op: OpOverload,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if not training:
        return _batch_norm_in_eval(x, weight, bias, running_mean, running_var, epsilon)
    standard, mean, inverse, variance = _standardise(x, [0, *range(2, x.ndim)], epsilon)
    count = x.numel() // x.shape[1]
    for running, batch in (
        (running_mean, mean),
        (running_var, variance * (count / max(1, count - 1))),
    ):
        if running is not None:
            running.lerp_(batch.flatten().to(running.dtype), momentum)
    return (
        _affine(standard, _by_channel(weight, x), _by_channel(bias, x)),
        mean.flatten(),
        inverse.flatten(),
    )


@tensor_rule(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    op: OpOverload,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    epsilon: float,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    dims = [0, *range(2, x.ndim)]
    mean, inverse, weight = (_by_channel(each, x) for each in (mean, inverse, weight))
    standard = _times_inverse(x - mean, inverse)
    for_weight, for_bias = (grad * standard).sum(dims, keepdim=True), grad.sum(dims, keepdim=True)
    if training and wanted[0]:
        count = x.numel() // x.shape[1]
        grad = grad - for_bias / count - standard * (for_weight / count)
    for_x = _times_inverse(_affine(grad, weight, None), inverse) if wanted[0] else None
    return _only(wanted, for_x, for_weight.flatten(), for_bias.flatten())


@tensor_rule(aten.native_layer_norm.default)
def layer_norm(
    op: OpOverload, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    standard, mean, inverse, _ = _standardise(x, _last(x, len(shape)), epsilon)
    return _affine(standard, weight, bias), mean, inverse


@tensor_rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    op: OpOverload,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    standard = _times_inverse(x - mean, inverse)
    for_x = _through(_affine(grad, weight, None), standard, inverse, _last(x, len(shape)))
    return _only(wanted, for_x, (grad * standard).sum_to_size(shape), grad.sum_to_size(shape))


@tensor_rule(aten.native_group_norm.default)
def group_norm(
    op: OpOverload, x: Tensor, weight: Any, bias: Any, *sizes: Any
) -> tuple[Tensor, Tensor, Tensor]:
    batch, channels, places, groups, epsilon = sizes
    grouped = x.reshape(batch, groups, channels // groups * places)
    standard, mean, inverse, _ = _standardise(grouped, [2], epsilon)
    result = _affine(standard.view(x.shape), _by_channel(weight, x), _by_channel(bias, x))
    return result, mean[..., 0], inverse[..., 0]


@tensor_rule(aten.native_group_norm_backward.default)
def group_norm_backward(
    op: OpOverload, grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Any, *sizes: Any
) -> tuple[Tensor | None, ...]:
    batch, channels, places, groups, wanted = sizes
    shape, dims = (batch, groups, channels // groups * places), [0, *range(2, x.ndim)]
    standard = _times_inverse(x.reshape(shape) - mean[..., None], inverse[..., None])
    weighted = _affine(grad, _by_channel(weight, x), None).reshape(shape)
    for_x = _through(weighted, standard, inverse[..., None], [2]).view(x.shape)
    return _only(wanted, for_x, (grad * standard.view(x.shape)).sum(dims), grad.sum(dims))


@composite(aten.rms_norm.default)
def rms_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, epsilon: float | None = None
) -> Tensor:
    """As a norm with one more element, which brings in epsilon. Squaring x could overflow."""
    rows, count = x.flatten(x.ndim - len(shape)), math.prod(shape)
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    extended = torch.constant_pad_nd(rows / math.sqrt(count), (0, 1), max(math.sqrt(epsilon), 1e-6))
    size = torch.linalg.vector_norm(extended, dim=-1, keepdim=True)
    return _affine((rows / size).view(x.shape), weight, None)


def _standardise(x: Tensor, dims: Sequence[int], epsilon: float) -> list[Tensor]:
    """The standard scores, and their mean, inverse deviation and variance."""
    spread = _Spread(_value(x), dims, correction=0)
    statistics = spread.mean, spread.variance.inverse_root(epsilon), spread.variance.value()
    mean, inverse, variance = (_tensor(each, x) for each in statistics)
    return [_times_inverse(_tensor(spread.deviations, x), inverse), mean, inverse, variance]


def _batch_norm_in_eval(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One factor for each channel, which is kept until the weight or the variance changes."""
    spread = to_operand(variance)
    if isinstance(spread, Tensor):
        inverse = (spread + epsilon).rsqrt()
    else:
        root = spread.remember("inverse", epsilon, lambda: squares.inverse_root(spread, epsilon))
        inverse = _tensor(root, x)
    factor = to_operand(inverse)
    gain = None if weight is None else to_operand(weight)
    if isinstance(factor, Value) and isinstance(gain, Value):
        key = weakref.ref(gain.buffer), gain.layout, gain.format
        product = factor.remember("gain", key, functools.partial(multiply, factor, gain))
        scaled = _times_inverse(x - _by_channel(mean, x), _by_channel(_tensor(product, x), x))
    else:
        standard = _times_inverse(x - _by_channel(mean, x), _by_channel(inverse, x))
        scaled = _affine(standard, _by_channel(weight, x), None)
    return _affine(scaled, None, _by_channel(bias, x)), mean.view(-1), inverse


def _times_inverse(x: Tensor, inverse: Tensor) -> Tensor:
    """The inverse's extra bits are dropped afterwards, as they would slow down later products."""
    factor = _value(x)
    product = multiply(factor, to_operand(inverse))
    wanted = factor.format.extra_bits
    format = with_extra_bits(product.format.precision, min(wanted, product.format.extra_bits))
    return _tensor(rescale(product, format), x)


def _through(grad: Tensor, standard: Tensor, inverse: Tensor, dims: list[int]) -> Tensor:
    """From the standard scores' gradient to the input's."""
    along = standard * (grad * standard).mean(dims, keepdim=True)
    return _times_inverse(grad - grad.mean(dims, keepdim=True) - along, inverse)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _by_channel(vector: Any, x: Tensor) -> Any:
    return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))


def _last(x: Tensor, count: int) -> list[int]:
    return [*range(x.ndim - count, x.ndim)]


def _only(wanted: Sequence[bool], *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(
        each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True)
    )


def _value(x: Tensor) -> Value:
    return secret(to_operand(x))


def _tensor(value: Value, like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    layout: Layout = contiguous(tuple(value.shape if shape is None else shape))
    return to_tensor(value, Spec(layout, like.dtype))
