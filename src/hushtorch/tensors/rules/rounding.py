"""Rounding to whole numbers, and division with a remainder."""

import torch

from hushtorch.ring.bilinear import Elementwise
from hushtorch.tensors.functions import elementary
from hushtorch.tensors.rules.functions import quotient, refuse_public_zero
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import logic, primitives, rounding
from hushtorch.tensors.values.arithmetic import (
    add,
    align,
    negate,
    rescale,
    subtract,
)
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Format, Operand, Value


@rule(aten.floor)
def floor(x: Value) -> Value:
    return _like(x, rounding.floor(x))


@rule(aten.ceil)
def ceil(x: Value) -> Value:
    return negate(floor(negate(x)))


@rule(aten.trunc)
def trunc(x: Value) -> Value:
    return _like(x, logic.cast(x, torch.int64))


@rule(aten.round.default)
def round_half_to_even(x: Value) -> Value:
    return _like(x, rounding.nearest(x))


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(dividend: Operand, divisor: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return quotient(dividend, divisor)
    whole, rest = _divide_with_remainder(dividend, divisor)
    if rounding_mode == "trunc":
        whole = add(whole, multiply(logic.less(whole, 0), logic.cast(rest, torch.bool)))
    return _like(rest, whole)


@rule(aten.floor_divide)
def floor_divide(dividend: Operand, divisor: Operand) -> Value:
    return div(dividend, divisor, "floor")


@rule(aten.remainder)
def remainder(dividend: Operand, divisor: Operand) -> Value:
    return _divide_with_remainder(dividend, divisor)[1]


@rule(aten.fmod)
def fmod(dividend: Operand, divisor: Operand) -> Value:
    return subtract(dividend, multiply(div(dividend, divisor, "trunc"), divisor))


def _divide_with_remainder(dividend: Operand, divisor: Operand) -> tuple[Value, Value]:
    """The rounded quotient is close. Dividing what it leaves corrects it, to within one."""
    given = divisor
    dividend, divisor = align(dividend, divisor)
    refuse_public_zero(given, rounds_to_zero=2.0 ** -(divisor.scale + 1))
    inverse = elementary.divide(1, divisor)
    whole, rest = primitives.constant(dividend.backend, 0, EXACT), dividend
    for _ in range(2):
        whole = add(whole, rounding.floor(add(multiply(rest, inverse), 0.5)))
        rest = subtract(dividend, primitives.ring_product(Elementwise(), whole, divisor))
    is_over = logic.less(multiply(rest, logic.magnitude_and_sign(divisor)[1]), 0)
    return subtract(whole, is_over), add(rest, multiply(is_over, divisor))


def _like(x: Value, whole: Value) -> Value:
    """At x's precision, so that fractions can be written into it later."""
    return rescale(whole, Format(x.format.precision, x.format.precision))
