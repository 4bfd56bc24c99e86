"""The ops of adaptive optimizers, whose state is far finer than the weights.

Note [Second moments]
A squared gradient of 1e-10 is zero at 20 bits, and Adam then divides by its epsilon and diverges.
So inside `Optimizer.step`, running means get twice the precision, and second moments 4 bits more:
44 bits by default, which bounds gradients to 512. A root is taken of the moment plus two units,
never of less than it is. In effect epsilon is at least 3e-7, and 1e-5 on Adam's first step.
"""

from torch import Tensor

from hushtorch.ring.bilinear import Elementwise
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.functions import elementary
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.rules.functions import div
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import epsilons, primitives
from hushtorch.tensors.values.arithmetic import (
    add,
    as_number,
    real_format,
    rescale,
    secret,
    subtract,
    weighted_sum,
)
from hushtorch.tensors.values.call import current_call
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Format, Number, Operand, Value

_ROOT_BITS = 2
_RATIO_BITS = 8
"""A step is below 2^8 learning rates."""


@rule(aten.lerp)
def lerp(start: Operand, end: Operand, weight: Operand) -> Value:
    weight = as_number(weight)
    if not isinstance(weight, Number):
        return add(start, multiply(subtract(end, start), weight))
    if not current_call.get().is_optimizer_step:
        return weighted_sum((1 - weight, start), (weight, end))
    precision = real_format(secret(end)).precision
    return _sum_in(Format(precision, 2 * precision), (1 - weight, start), (weight, end))


@rule(aten.addcmul)
def addcmul(base: Operand, left: Operand, right: Operand, value: Number = 1) -> Value:
    is_square = isinstance(left, Value) and isinstance(right, Value) and left.buffer is right.buffer
    if not (current_call.get().is_optimizer_step and is_square):
        return add(base, multiply(left, right), times=value)
    assert isinstance(left, Value) and isinstance(right, Value)
    precision = real_format(left).precision
    format = Format(precision, precision + _ROOT_BITS)
    first = rescale(left, format)
    second = first if left.layout == right.layout else rescale(right, format)
    square = primitives.ring_product(Elementwise(), first, second)
    return _sum_in(square.format, (1, base), (value, square))


@rule(aten.sqrt)
def sqrt(x: Value) -> Value:
    if not current_call.get().is_optimizer_step:
        root = elementary.power(x, 0.5)
        return epsilons.noted(root) if epsilons.was_lost(x) else root
    raised = primitives.combine(x.backend, [(1, x)], 2, x.shape, x.format)
    # A centred moment can round to below zero, which gives zero here.
    return Normalised(raised).power(0.5, elementary.fine_format(x))


@rule(aten.addcdiv)
def addcdiv(base: Operand, dividend: Operand, divisor: Operand, value: Number = 1) -> Value:
    if not current_call.get().is_optimizer_step or isinstance(divisor, Tensor):
        return add(base, div(dividend, divisor), times=value)
    divisor = secret(divisor)
    precision = real_format(divisor).precision
    inverse = elementary.reciprocal(divisor, Format(precision, precision + _ROOT_BITS))
    scale = RANGE_BITS - _RATIO_BITS - inverse.scale
    ratio = primitives.ring_product(
        Elementwise(), rescale(secret(dividend), Format(precision, scale)), inverse
    )
    return add(base, rescale(ratio, real_format(divisor), value))


def _sum_in(format: Format, *terms: tuple[Number, Operand]) -> Value:
    parts = [(1, rescale(secret(operand), format, factor)) for factor, operand in terms]
    shape = broadcast_shape(*(part.shape for _, part in parts))
    return primitives.combine(parts[0][1].backend, parts, 0, shape, format)
