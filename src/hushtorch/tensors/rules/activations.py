"""Smooth activations. Torch's own formulas for these would overflow, or take far more rounds."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.tensors.functions import elementary
from hushtorch.tensors.functions.tables import Function, bounded_function, saturating
from hushtorch.tensors.rules.comparison import clamp
from hushtorch.tensors.rules.table import aten, composite, rule, tensor_rule
from hushtorch.tensors.values import checks, logic
from hushtorch.tensors.values.arithmetic import add, real_format, secret
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Number, Operand, Value
from hushtorch.torch_internals import OpOverload

_GELUS = {kind: functools.partial(functional.gelu, approximate=kind) for kind in ("none", "tanh")}
_SIGMOID_IS_ONE = 20
_STEP = 2.0**-16

rule(aten.tanh)(lambda x: saturating(x, torch.tanh))
rule(aten.erf)(lambda x: saturating(x, torch.erf))
rule(aten.erfc)(lambda x: saturating(x, torch.erfc))
rule(aten.silu)(lambda x: saturating(x, functional.silu))
rule(aten.silu_backward.default)(lambda grad, x: _times_slope(grad, x, functional.silu))
rule(aten.mish)(lambda x: saturating(x, functional.mish))
rule(aten.mish_backward.default)(lambda grad, x: _times_slope(grad, x, functional.mish))


# Torch decomposes the next five too, but by code that imports its compiler, which is slow.
@tensor_rule(aten.tanh_backward.default)
def tanh_backward(op: OpOverload, grad: Tensor, output: Tensor) -> Tensor:
    return grad * (1 - output * output)


@rule(aten.hardtanh.default)
def hardtanh(x: Value, lowest: Number = -1, highest: Number = 1) -> Value:
    is_whole = not x.dtype.is_floating_point
    return clamp(x, *((int(lowest), int(highest)) if is_whole else (lowest, highest)))


@rule(aten.leaky_relu.default)
def leaky_relu(x: Value, slope: Number = 0.01) -> Value:
    scaled = multiply(x, slope)
    if not 0 <= slope <= 1:
        return logic.where(logic.less(0, x), x, scaled)
    with checks.proven():  # Both have the same sign, so their difference fits.
        return checks.bounded(logic.where(logic.less(0, x), x, scaled), x.bound + 2.0**-x.scale)


@tensor_rule(aten.hardtanh_backward.default)
def hardtanh_backward(
    op: OpOverload, grad: Tensor, x: Tensor, lowest: Number, highest: Number
) -> Tensor:
    return grad * ((x > lowest) & (x < highest))


@tensor_rule(aten.leaky_relu_backward.default)
def leaky_relu_backward(
    op: OpOverload, grad: Tensor, x: Tensor, slope: Number, is_result: bool
) -> Tensor:
    return torch.where(x > 0, grad, grad * slope)


@rule(aten.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    return saturating(x, _GELUS[approximate])


@rule(aten.gelu_backward.default)
def gelu_backward(grad: Operand, x: Operand, approximate: str = "none") -> Value:
    return _times_slope(grad, x, _GELUS[approximate])


@rule(aten.softplus)
def softplus(x: Value, beta: Number = 1, threshold: Number = 20) -> Value:
    scaled = multiply(x, beta)
    smooth = multiply(saturating(scaled, functional.softplus), 1 / beta)
    is_moot = math.exp(-threshold) < 2.0**-smooth.scale
    return smooth if is_moot else logic.where(logic.less(threshold, scaled), x, smooth)


@tensor_rule(aten.softplus_backward.default)
def softplus_backward(
    op: OpOverload, grad: Tensor, x: Tensor, beta: Number, threshold: Number
) -> Tensor:
    slope, is_moot = (x * beta).sigmoid(), threshold >= _SIGMOID_IS_ONE
    return grad * (slope if is_moot else torch.where(x * beta > threshold, 1.0, slope))


@tensor_rule(aten.log_sigmoid_forward.default)
def log_sigmoid(op: OpOverload, x: Tensor) -> tuple[Tensor, Tensor]:
    return -functional.softplus(-x), x.new_zeros(0)


@tensor_rule(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(op: OpOverload, grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return grad * (-x).sigmoid()


@rule(aten.elu)
def elu(x: Value, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Value:
    rectified = logic.maximum(x, 0)
    with checks.proven():
        negative = add(x, rectified, times=-1)
    below = _exp_below_zero(negative, input_scale)
    return add(multiply(rectified, scale), add(below, -1), times=alpha * scale)


@rule(aten.celu)
def celu(x: Value, alpha: Number = 1) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


@rule(aten.elu_backward.default)
def elu_backward(
    grad: Operand, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: Operand
) -> Value:
    x = secret(x)
    if is_result:
        slope = multiply(add(x, alpha * scale), input_scale)
    else:
        below = _exp_below_zero(logic.minimum(x, 0), input_scale)
        slope = multiply(below, alpha * scale * input_scale)
    return multiply(grad, logic.where(logic.less(0, x), scale, slope))


@tensor_rule(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(op: OpOverload, grad: Tensor, x: Tensor, threshold: Number) -> Tensor:
    return grad * (x.abs() > threshold)


@composite(aten.rrelu.default)
def rrelu(
    x: Tensor,
    lower: Number = 1 / 8,
    upper: Number = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Tensor:
    slopes = torch.full(x.shape, (lower + upper) / 2, dtype=x.dtype)
    if training:
        slopes = x.new_empty(x.shape).uniform_(lower, upper, generator=generator)
    return torch.where(x > 0, x, x * slopes)


@composite(aten.rrelu_.default)
def rrelu_(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(rrelu(x.clone(), *args, **kwargs))


def _exp_below_zero(x: Value, factor: Number) -> Value:
    if factor < 0:
        return elementary.exp(multiply(x, factor))
    return bounded_function(elementary.exp_of_negative(multiply(x, factor), real_format(x)), 1)


def _times_slope(grad: Operand, x: Operand, function: Function) -> Value:
    return multiply(grad, saturating(secret(x), _slope_of(function)))


@functools.cache
def _slope_of(function: Function) -> Function:
    """By central differences, which are good to 1e-10. Autograd may be off where this runs."""
    return lambda x: (function(x + _STEP) - function(x - _STEP)) / (2 * _STEP)
