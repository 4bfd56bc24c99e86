"""Arithmetic, with broadcasting."""

from hushtorch.tensors import moments
from hushtorch.tensors.functions import denominators, inverses, tails
from hushtorch.tensors.functions.elementary import is_gradient_of
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import arithmetic, dots, logic, masks, residuals
from hushtorch.tensors.values.value import Number, Operand, Value


@rule(aten.neg)
def neg(x: Value) -> Value:
    return _noted_sum((-1, x))


@rule(aten.mul)
def mul(left: Operand, right: Operand) -> Value:
    if denominator := denominators.times(left, right):
        return denominator
    if mask := masks.as_additive(left, right):
        return mask
    if with_inverse := inverses.multiply(left, right):
        return with_inverse
    if with_tail := tails.times_gradient(left, right):
        return with_tail
    is_moment = any(isinstance(each, Value) and moments.kind_of(each) for each in (left, right))
    if not is_moment and (waiting := dots.postponed_product(left, right)):
        return waiting
    if isinstance(left, Value) and isinstance(right, Value):
        views = [(each.layout, each.format) for each in (left, right)]
        if left.buffer is not right.buffer or views[0] != views[1]:
            return moments.multiply(left, right)
        if is_gradient_of("Reciprocal"):
            return inverses.power_for_gradient(left, 2)
        return residuals.note_square(moments.multiply(left, right), left)
    product = moments.multiply(left, right)
    value, factor = (left, right) if isinstance(left, Value) else (right, left)
    if residuals.of(value) and isinstance(factor := arithmetic.as_number(factor), Number):
        return residuals.note_sum(product, (factor, value))
    return product


@rule(aten.add)
def add(left: Operand, right: Operand, alpha: Number = 1) -> Value:
    if denominator := denominators.plus(left, right, alpha):
        return denominator
    left, right = masks.as_term(left, right), masks.as_term(right, left)
    return masks.checked_sum(_noted_sum((1, left), (alpha, right)), left, right)


@rule(aten.sub)
def sub(left: Operand, right: Operand, alpha: Number = 1) -> Value:
    return add(left, right, -alpha)


@rule(aten.rsub)
def rsub(right: Operand, left: Operand, alpha: Number = 1) -> Value:
    return sub(left, right, alpha)


@rule(aten.abs)
def absolute(x: Value) -> Value:
    return logic.magnitude_and_sign(x)[0]


@rule(aten.signbit)
def signbit(x: Value) -> Value:
    return logic.less(x, 0)


@rule(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    return logic.sign(moments.with_its_sign(x))


def _noted_sum(*terms: arithmetic.Term) -> Value:
    return residuals.note_sum(moments.note_sum(arithmetic.weighted_sum(*terms), *terms), *terms)
