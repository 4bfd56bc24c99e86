"""Rounding to whole numbers, division with a remainder, and shifts."""

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.functions import long_division
from hushtorch.tensors.rules.functions import quotient
from hushtorch.tensors.rules.table import aten, rule, tensor_rule
from hushtorch.tensors.values import checks, logic, lookup, primitives, rounding
from hushtorch.tensors.values.arithmetic import add, align, as_number, negate, rescale, secret
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Format, Operand, Value, shape_of

_WORD_BITS = 64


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
    whole, rest = _divide(dividend, divisor, toward_zero=rounding_mode == "trunc")
    return _like(rest, whole)


@rule(aten.floor_divide)
def floor_divide(dividend: Operand, divisor: Operand) -> Value:
    return div(dividend, divisor, "floor")


@rule(aten.remainder)
def remainder(dividend: Operand, divisor: Operand) -> Value:
    return _divide(dividend, divisor, toward_zero=False)[1]


@rule(aten.fmod)
def fmod(dividend: Operand, divisor: Operand) -> Value:
    return _divide(dividend, divisor, toward_zero=True)[1]


@rule(aten.__lshift__, aten.bitwise_left_shift)
def shift_left(x: Operand, count: Operand) -> Value:
    """By two factors, as 2^63 does not fit. As in torch, a count outside the word gives zero."""
    counts = torch.arange(_WORD_BITS)
    first, second = _look_up(count, 1 << counts // 2, 1 << (counts + 1) // 2)
    return multiply(multiply(secret(x), first), second)


@rule(aten.__rshift__, aten.bitwise_right_shift)
def shift_right(x: Operand, count: Operand) -> Value:
    """As in torch, a count outside the word leaves only the sign, as one of 62 does."""
    if isinstance(bits := as_number(count), int):
        shifted = rounding.shift_down(secret(x), bits if 0 <= bits < RANGE_BITS else RANGE_BITS)
        return shifted.expand(broadcast_shape(shape_of(x), shape_of(count)))
    counts = torch.arange(RANGE_BITS)
    is_inside, power = _look_up(count, torch.ones_like(counts), (1 << counts) - 1)
    sign = negate(logic.less(secret(x), 0))
    if isinstance(is_inside, Value):
        return floor_divide(logic.where(logic.as_bit(is_inside), x, sign), add(power, 1))
    assert isinstance(power, Tensor)
    return floor_divide(logic.where(is_inside.bool(), x, sign), power + 1)


tensor_rule(aten.__ilshift__)(lambda op, x, count: x.bitwise_left_shift_(count))
tensor_rule(aten.__irshift__)(lambda op, x, count: x.bitwise_right_shift_(count))


def _look_up(count: Operand, *tables: Tensor) -> list[Value | Tensor]:
    """Each table's entry for the count, or zero where it has none."""
    length = len(tables[0])
    if not isinstance(count, Value):
        counts = torch.as_tensor(count).long()
        inside = counts.clamp(0, length - 1)
        return [table[inside] * (inside == counts) for table in tables]
    hits = lookup.matches(count, torch.arange(length))
    with checks.proven():
        entries = [primitives.total(multiply(hits, table), [count.ndim]) for table in tables]
    return [
        checks.bounded(each, int(t.abs().max())) for each, t in zip(entries, tables, strict=True)
    ]


def _divide(dividend: Operand, divisor: Operand, toward_zero: bool) -> tuple[Value, Value]:
    x, aligned = align(dividend, divisor)
    if isinstance(divisor, Value):
        return long_division.divide(x, aligned, toward_zero)
    assert isinstance(dividend, Value)
    if not isinstance(divisor, Tensor):
        # As torch does, which rounds 0.1 to float32 for a tensor of that dtype.
        dtype = torch.result_type(torch.empty(0, dtype=dividend.dtype), divisor)
        divisor = torch.tensor(divisor, dtype=dtype if dtype.is_floating_point else torch.int64)
    divisor = divisor.double() if divisor.is_floating_point() else divisor.long()
    if (divisor.abs() < 2.0**-x.scale).any():
        raise RangeError("division by zero: fixed point has no infinity and no NaN")
    whole, rest = long_division.divide(x, divisor, toward_zero)
    shape = broadcast_shape(x.shape, shape_of(divisor))
    return whole.expand(shape), rest.expand(shape)


def _like(x: Value, whole: Value) -> Value:
    """At x's precision, so that fractions can be written into it later."""
    return rescale(whole, Format(x.format.precision, x.format.precision))
