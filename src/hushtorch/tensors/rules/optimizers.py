"""The ops of adaptive optimizers, whose state is far finer than the weights.

Note [Optimizer steps]
Anywhere, these ops keep a moment's digits through its note: see Note [Moments]. That computes a
moment twice, and allows for gradients up to 2,048. An `Optimizer` asks less: its gradients must be
below 512. So its step hooks mark its gradients and state with the step, and results inherit the
mark. Ops on marked tensors compute the fine value alone: running means get twice the precision,
and second moments 4 bits more, which is 44 by default.

A root is taken of the moment plus two units, never of less than it is. In effect epsilon is at
least 3e-7, and 1e-5 on Adam's first step.
"""

from hushtorch.ring.bilinear import Elementwise
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors import moments
from hushtorch.tensors.functions import elementary, powers
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.moments import Kind
from hushtorch.tensors.rules.functions import quotient
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import primitives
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

_ROOT_BITS = moments.SQUARE_BITS // 2
_RATIO_BITS = 8
"""A step is below 2^8 learning rates."""
_LARGEST_DIVISOR = 2.0**15
"""Adam's has this bound at most. The plain inverse of a larger one would have too few digits."""


@rule(aten.lerp)
def lerp(start: Operand, end: Operand, weight: Operand) -> Value:
    weight = as_number(weight)
    if not isinstance(weight, Number):
        return add(start, multiply(subtract(end, start), weight))
    terms = (1 - weight, start), (weight, end)
    if not current_call.get().step or moments.kind_of(end) in (Kind.SQUARES, Kind.SECOND):
        return moments.note_sum(weighted_sum(*terms), *terms)
    precision = real_format(secret(end)).precision
    return _sum_in(Format(precision, 2 * precision), *terms)


@rule(aten.addcmul)
def addcmul(base: Operand, left: Operand, right: Operand, value: Number = 1) -> Value:
    is_square = isinstance(left, Value) and isinstance(right, Value) and left.buffer is right.buffer
    if not (current_call.get().step and is_square):
        product = moments.multiply(left, right)
        return moments.note_sum(add(base, product, times=value), (1, base), (value, product))
    assert isinstance(left, Value) and isinstance(right, Value)
    precision = real_format(left).precision
    format = Format(precision, precision + _ROOT_BITS)
    first = rescale(left, format)
    second = first if left.layout == right.layout else rescale(right, format)
    square = primitives.ring_product(Elementwise(), first, second)
    return _sum_in(square.format, (1, base), (value, square))


@rule(aten.sqrt)
def sqrt(x: Value) -> Value:
    is_state = x.format.extra_bits and moments.kind_of(x) in (None, Kind.STORED)
    if not (current_call.get().step and is_state):
        return powers.power(x, 0.5)
    raised = primitives.combine(x.backend, [(1, x)], 2, x.shape, x.format)
    # A centred moment can round to below zero, which gives zero here.
    return Normalised(raised).power(0.5, elementary.fine_format(x))


@rule(aten.addcdiv)
def addcdiv(base: Operand, dividend: Operand, divisor: Operand, value: Number = 1) -> Value:
    is_bounded = isinstance(divisor, Value) and divisor.bound < _LARGEST_DIVISOR
    if not (current_call.get().step and is_bounded):
        return add(base, quotient(dividend, divisor), times=value)
    dividend, divisor = (moments.finest_moment(secret(each)) for each in (dividend, divisor))
    precision = real_format(divisor).precision
    inverse = Normalised(divisor, is_signed=True).power(-1, Format(precision, precision + 1))
    scale = RANGE_BITS - _RATIO_BITS - inverse.scale
    ratio = primitives.ring_product(
        Elementwise(), rescale(dividend, Format(precision, scale)), inverse
    )
    return add(base, rescale(ratio, real_format(divisor), value))


def _sum_in(format: Format, *terms: tuple[Number, Operand]) -> Value:
    finest = [(factor, moments.finest_moment(secret(each))) for factor, each in terms]
    parts = [(1, rescale(each, format, factor)) for factor, each in finest]
    shape = broadcast_shape(*(part.shape for _, part in parts))
    return primitives.combine(parts[0][1].backend, parts, 0, shape, format)
