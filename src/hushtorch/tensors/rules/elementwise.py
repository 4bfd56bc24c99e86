"""Arithmetic, with broadcasting."""

from torch import Tensor

from hushtorch.errors import RangeError, UnsupportedError
from hushtorch.tensors import arithmetic, functions, logic
from hushtorch.tensors.products import multiply
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.value import Number, Operand, Value

rule(aten.neg)(arithmetic.negate)
rule(aten.mul)(multiply)


@rule(aten.add)
def add(left: Operand, right: Operand, alpha: Number = 1) -> Value:
    return arithmetic.add(left, right, alpha)


@rule(aten.sub)
def sub(left: Operand, right: Operand, alpha: Number = 1) -> Value:
    return arithmetic.add(left, right, -alpha)


@rule(aten.rsub)
def rsub(right: Operand, left: Operand, alpha: Number = 1) -> Value:
    return arithmetic.add(left, right, -alpha)


@rule(aten.div)
def div(dividend: Operand, divisor: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise UnsupportedError(f"there is no rule for rounding_mode={rounding_mode!r}")
    if isinstance(divisor, Value):
        return functions.divide(dividend, divisor)
    if (divisor == 0).any() if isinstance(divisor, Tensor) else divisor == 0:
        raise RangeError("division by zero: fixed point has no infinity")
    return multiply(dividend, 1 / (divisor.double() if isinstance(divisor, Tensor) else divisor))


@rule(aten.reciprocal)
def reciprocal(x: Value) -> Value:
    return functions.divide(1, x)


@rule(aten.pow.Tensor_Scalar)
def power(x: Value, exponent: Number) -> Value:
    if not arithmetic.is_whole(exponent):
        raise UnsupportedError(f"there is no rule for the exponent {exponent}: only for whole ones")
    if exponent < 0:
        return power(reciprocal(x), -exponent)
    if exponent == 0:
        return arithmetic.weighted_sum((0, x), (1, 1))
    if exponent == 1:
        return x
    half = power(x, exponent // 2)
    square = multiply(half, half)
    return multiply(square, x) if exponent % 2 else square


@rule(aten.abs)
def absolute(x: Value) -> Value:
    return logic.magnitude_and_sign(x)[0]


@rule(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    return arithmetic.subtract(logic.less(0, x), logic.less(x, 0))
