"""Comparisons, selection, and what is built straight on them. Results of comparing are exact."""

import math
from fractions import Fraction

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.ring import encoding
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.values import checks, primitives, rounding
from hushtorch.tensors.values.arithmetic import (
    add,
    align,
    as_number,
    rescale,
    secret,
    subtract,
    weighted_sum,
)
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Number, Operand, Value, shape_of

_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32)


def less(left: Operand, right: Operand) -> Value:
    shape = broadcast_shape(shape_of(left), shape_of(right))
    left, right = as_number(left), as_number(right)
    if isinstance(left, Value) and isinstance(right, Number):
        right = _ring_constant(math.ceil(_threshold(right, left)), left)
    elif isinstance(right, Value) and isinstance(left, Number):
        left = _ring_constant(math.floor(_threshold(left, right)), right)
    else:
        left, right = align_limits(left, right, -1, 1)
    return primitives.compare("less", left, right).expand(shape)


def equal(left: Operand, right: Operand) -> Value:
    if isinstance(left, Value) and isinstance(right, Number):
        threshold = _threshold(right, left)
        right = _ring_constant(int(threshold) if threshold.denominator == 1 else RING_LIMIT, left)
    else:
        left, right = align(left, right)
    return primitives.compare("equal", left, right)


def invert(bit: Operand) -> Value:
    if isinstance(bit, Value) and bit.format == EXACT:
        return primitives.flip(bit)
    return as_bit(subtract(1, bit))


def as_bit(value: Value) -> Value:
    """For a value that is known to be 0 or 1."""
    bit = value.read_as(EXACT, torch.bool)
    return checks.bounded(bit, 1) if bit.is_whole_buffer else bit


def select(bit: Operand, operand: Operand) -> Value:
    """The operand where the bit is set, and zero elsewhere."""
    match bit, operand:
        case Value(dtype=torch.bool, scale=0) as secret_bit, Value() as value:
            return primitives.select(secret_bit, value)
    return multiply(bit, operand)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    chosen, otherwise = align(if_true, if_false)
    with checks.proven():  # The difference may wrap around, and then the sum wraps back.
        result = add(otherwise, select(condition, subtract(chosen, otherwise)))
    return checks.bounded(result, max(chosen.bound, otherwise.bound))


def maximum(left: Operand, right: Operand) -> Value:
    return primitives.larger(*align_limits(left, right, -1))[0]


def minimum(left: Operand, right: Operand) -> Value:
    a, b = align_limits(left, right, 1)
    return smaller(a, b, primitives.larger(a, b)[0])


@checks.proven()
def smaller(left: Value, right: Value, larger: Value) -> Value:
    """The one that is not `larger`. No rounds."""
    terms = [(1, left), (1, right), (-1, larger)]
    result = primitives.combine(left.backend, terms, 0, larger.shape, left.format)
    return checks.bounded(result, max(left.bound, right.bound))


def sign(value: Value) -> Value:
    return subtract(less(0, value), less(value, 0))


@checks.proven()
def magnitude_and_sign(value: Value) -> tuple[Value, Value]:
    """|value|, and 1 or -1. Zero counts as positive."""
    negated = rescale(value, value.format, -1)
    magnitude, negative = primitives.larger(value, negated)
    return magnitude, checks.bounded(add(1, negative, times=-2), 1)


def cast(operand: Operand, dtype: torch.dtype) -> Value:
    """As `Tensor.to`: to a boolean by comparing with zero, to an integer by rounding toward it."""
    value = secret(operand)
    if dtype is torch.bool and value.dtype is not torch.bool:
        return invert(equal(value, 0))
    if not dtype.is_floating_point and value.scale:
        magnitude, signs = magnitude_and_sign(value)
        with checks.proven():
            value = checks.bounded(multiply(rounding.floor(magnitude), signs), value.bound)
    if dtype in _NARROW_INTEGERS:
        value = _require_fit(value, dtype)
    return value.read_as(value.format, dtype)


def outside(value: Value, lowest: int, highest: int) -> Value | None:
    """Where whole numbers are out of this range, or None if their bound shows that none is."""
    tests = [less(value, lowest)] if -value.bound < lowest else []
    tests += [less(highest, value)] if value.bound > highest else []
    return weighted_sum(*((1, each) for each in tests)) if tests else None


def _require_fit(value: Value, dtype: torch.dtype) -> Value:
    """Shares do not wrap around as torch would. A value of a narrow dtype was checked already."""
    limits = torch.iinfo(dtype)
    if value.dtype is torch.bool:
        return value
    if value.dtype in _NARROW_INTEGERS:
        own = torch.iinfo(value.dtype)
        if limits.min <= own.min and own.max <= limits.max:
            return value
    if (violations := outside(value, limits.min, limits.max)) is None:
        return value
    problem = f"overflow: a result does not fit {dtype}. Convert with long() first."
    checked = checks.flag(value, violations, problem, is_error=True)
    return checks.bounded(checked.alias(), max(-limits.min, limits.max))


def align_limits(left: Operand, right: Operand, *signs: int) -> list[Value]:
    """`align`, where a public operand beyond the range on these sides is the ring's last value."""
    value, public = (left, right) if isinstance(left, Value) else (right, left)
    is_real = (
        public.is_floating_point() if isinstance(public, Tensor) else isinstance(public, float)
    )
    if not isinstance(value, Value) or isinstance(public, Value) or not is_real:
        return align(left, right)
    limit = encoding.limit(value.format.precision)
    if isinstance(public, Number) and -limit < public < limit:  # Fast path.
        return align(left, right)
    numbers = torch.as_tensor(public, dtype=torch.float64)
    beyond = sum((sign * (sign * numbers >= limit) for sign in signs), torch.tensor(0))
    if not beyond.any():
        return align(left, right)
    inside = public.masked_fill(beyond != 0, 0) if isinstance(public, Tensor) else 0
    value, constant = align(value, inside)
    with checks.proven():
        constant = add(constant.read_as(EXACT), beyond * (RING_LIMIT - 1)).read_as(value.format)
    return [value, constant] if isinstance(left, Value) else [constant, value]


def _threshold(number: Number, value: Value) -> Fraction:
    """Where a number lies among the ring values of `value`."""
    if isinstance(number, float):
        if math.isnan(number):
            raise RangeError("cannot compare with NaN: fixed point has no such value")
        if value.dtype.is_floating_point:  # As torch does, so that x == 0.1 holds in float32.
            number = torch.tensor(number, dtype=value.dtype).item()
    exact = Fraction(min(max(number, -RING_LIMIT), RING_LIMIT)) * 2**value.scale
    # Round it as the tensor's own elements were, but keep a tiny threshold apart from zero.
    return Fraction(round(exact)) if value.scale and round(exact) else exact


def _ring_constant(ring_value: int, like: Value) -> Value:
    clamped = min(max(ring_value, -RING_LIMIT), RING_LIMIT)
    return primitives.constant(like.backend, clamped, like.format)
