"""Exponentials, logarithms, powers, division and trigonometry."""

import math

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.functions import powers, tails
from hushtorch.tensors.functions.division import divide, times_inverses
from hushtorch.tensors.functions.elementary import cosine, exp, log
from hushtorch.tensors.rules import comparison, elementwise
from hushtorch.tensors.rules.table import aten, composite, rule
from hushtorch.tensors.values import logic
from hushtorch.tensors.values.arithmetic import (
    add,
    as_number,
    negate,
    secret,
    weighted_sum,
)
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Number, Operand, Value, shape_of

rule(aten.exp)(tails.exp)
rule(aten.exp2)(lambda x: exp(multiply(x, math.log(2))))
rule(aten.expm1)(lambda x: add(exp(x), -1))
rule(aten.sinh)(lambda x: weighted_sum((0.5, exp(x)), (-0.5, exp(negate(x)))))
rule(aten.cosh)(lambda x: weighted_sum((0.5, exp(x)), (0.5, exp(negate(x)))))
rule(aten.log)(log)
rule(aten.log2)(lambda x: multiply(log(x), 1 / math.log(2)))
rule(aten.log10)(lambda x: multiply(log(x), 1 / math.log(10)))
rule(aten.log1p)(lambda x: log(elementwise.add(x, 1)))
rule(aten.rsqrt)(lambda x: powers.power(x, -0.5))
rule(aten.reciprocal)(lambda x: divide(1, x))
rule(aten.cos)(cosine)
rule(aten.sin)(lambda x: cosine(x, shift_in_turns=-0.25))
rule(aten.tan)(lambda x: divide(cosine(x, shift_in_turns=-0.25), cosine(x)))


@rule(aten.pow)
def power(base: Operand, exponent: Operand) -> Value:
    shape = broadcast_shape(shape_of(base), shape_of(exponent))
    base, exponent = as_number(base), as_number(exponent)
    if isinstance(exponent, Number):
        return powers.power(secret(base), exponent).expand(shape)
    return powers.elementwise_power(base, exponent).expand(shape)


# Torch's gradients of these two divide by a multiple of x, which would be rounded first.
composite(aten.log2.default)(lambda x: x.log() / math.log(2))
composite(aten.log10.default)(lambda x: x.log() / math.log(10))


# Torch's formulas for the next four leave the domain, and then mask what comes of that.
@composite(aten.logit.default)
def logit(x: Tensor, epsilon: float | None = None) -> Tensor:
    x = x if epsilon is None else x.clamp(epsilon, 1 - epsilon)
    return x.log() - (1 - x).log()


@composite(aten.special_entr.default)
def entropy(x: Tensor) -> Tensor:
    return -x * (x + (x == 0)).log()


@composite(aten.sinc.default)
def sinc(x: Tensor) -> Tensor:
    angle = math.pi * (x + (x == 0))
    return torch.where(x == 0, 1.0, angle.sin() / angle)


@composite(aten.special_xlog1py.default)
def x_log1p_y(x: Tensor, y: Tensor) -> Tensor:
    return torch.xlogy(x, y + 1)


@rule(aten.xlogy)
def x_log_y(x: Operand, y: Operand) -> Value:
    is_zero = logic.equal(x, 0) if isinstance(x, Value) else x == 0
    return multiply(x, log(comparison.where(is_zero, 1.0, y)))


@rule(aten.div)
def quotient(dividend: Operand, divisor: Operand) -> Value:
    if isinstance(divisor, Value):
        return divide(dividend, divisor)
    refuse_public_zero(divisor)
    inverse = 1 / (divisor.double() if isinstance(divisor, Tensor) else divisor)
    factor = as_number(inverse)
    # A product would round small factors to a step, which a large dividend magnifies.
    if isinstance(dividend, Value) and isinstance(factor, Tensor) and (factor.abs() < 1 / 4).any():
        return times_inverses(dividend, factor)
    return elementwise.mul(dividend, inverse)


def refuse_public_zero(divisor: Operand, rounds_to_zero: float = 0) -> None:
    if isinstance(divisor, Tensor):
        is_zero = bool((divisor.double().abs() <= rounds_to_zero).any())
    else:
        is_zero = not isinstance(divisor, Value) and abs(divisor) <= rounds_to_zero
    if is_zero:
        raise RangeError("division by zero: fixed point has no infinity and no NaN")
