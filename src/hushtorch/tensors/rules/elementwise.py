"""Arithmetic, with broadcasting."""

from hushtorch.tensors import moments
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import arithmetic, epsilons, logic, masks
from hushtorch.tensors.values.value import Number, Operand, Value


@rule(aten.neg)
def neg(x: Value) -> Value:
    return moments.note_sum(arithmetic.negate(x), (-1, x))


@rule(aten.mul)
def mul(left: Operand, right: Operand) -> Value:
    if mask := masks.as_additive(left, right):
        return mask
    product = moments.multiply(left, right)
    # A multiple keeps the note that an epsilon rounded to zero. See values/epsilons.py.
    is_scaled = isinstance(right, Number) and right != 0
    return epsilons.noted(product) if is_scaled and epsilons.was_lost(left) else product


@rule(aten.add)
def add(left: Operand, right: Operand, alpha: Number = 1) -> Value:
    total = moments.note_sum(arithmetic.add(left, right, alpha), (1, left), (alpha, right))
    return epsilons.note_if_lost(total, right) if alpha == 1 else total


@rule(aten.sub)
def sub(left: Operand, right: Operand, alpha: Number = 1) -> Value:
    return moments.note_sum(arithmetic.add(left, right, -alpha), (1, left), (-alpha, right))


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
