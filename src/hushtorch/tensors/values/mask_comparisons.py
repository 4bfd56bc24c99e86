"""Comparisons in which a mask's stand-in counts as the constant that it stands for."""

import math

import torch

from hushtorch.ring import encoding
from hushtorch.tensors.values import checks, logic
from hushtorch.tensors.values.arithmetic import add, default_precision, minus_infinity, real_format
from hushtorch.tensors.values.masks import is_beyond, warning_if
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Operand, Value

_MARGIN = 2.0**-8
"""A score that was added to the stand-in may be this fraction of it."""


def equal(left: Operand, right: Operand) -> Value:
    """`logic.equal`, by which a masked element equals its mask's constant."""
    if isinstance(left, Value) and isinstance(right, float) and is_beyond(right, -1):
        stand_in = minus_infinity(real_format(left).precision)
        if right == -math.inf and left.buffer.has_infinity:  # Also where it was added to a score.
            return logic.less(left, stand_in / 2)
        if right > -math.inf or not left.buffer.has_mask:  # A save does not say which it had.
            return logic.equal(left, stand_in)
    is_infinity = isinstance(right, float) and right == math.inf
    if is_infinity and isinstance(left, Value) and (signs := infinities(left)):
        return logic.less(0, signs)
    return logic.equal(left, right)


def less(left: Operand, right: Operand) -> Value:
    """`logic.less`, by which a masked element is not inside its mask's constant."""
    x, number = (left, right) if isinstance(left, Value) else (right, left)
    if isinstance(x, Value) and isinstance(number, float) and is_beyond(number, -1):
        size, is_x_first = x.buffer.mask_size, x is left
        is_same = not size or math.isclose(size, -number, rel_tol=1e-6)
        if x.buffer.has_mask and size > -number and not is_same:  # A threshold above the masks.
            is_masked = logic.less(x, minus_infinity(real_format(x).precision) / 2)
            return is_masked if is_x_first else logic.invert(is_masked)
        if is_same and not is_x_first and (x.scale or size):
            return logic.invert(equal(x, number))
    elif isinstance(left, Value) and isinstance(right, float) and right == math.inf:
        return logic.invert(equal(left, right))
    return checked_order(logic.less(left, right), left, right)


def checked_order(result: Value, left: Operand, right: Operand) -> Value:
    """For a comparison. It gets a warning where the stand-in for infinity meets a larger value."""
    size, tests = -minus_infinity(default_precision()), []
    for masked, other in (left, right), (right, left):
        if not (isinstance(masked, Value) and masked.buffer.has_infinity):
            continue
        if isinstance(other, Value):
            if other.buffer.has_infinity or other.bound < size:
                continue
            is_larger: Operand = logic.less(size, logic.magnitude_and_sign(other)[0])
        else:
            sizes = torch.as_tensor(other).double().abs()
            is_larger = (size < sizes) & (sizes < encoding.limit(default_precision()))
            if not is_larger.any():
                continue
        is_masked = logic.less(size / 2, logic.magnitude_and_sign(masked)[0])
        tests.append(multiply(is_masked, is_larger))
    return warning_if(result, tests) if tests else result


def infinities(x: Value) -> Value | None:
    """1 where it stands for infinity, -1 for minus infinity, and else 0. None if it has neither.

    A sum or a multiple moves the stand-in. So any other large value gives a warning.
    """
    if not x.buffer.has_infinity:
        return None
    (size, sign), stand_in = logic.magnitude_and_sign(x), -minus_infinity(default_precision())
    edges = (stand_in * each for each in (_MARGIN, 1 - _MARGIN, 1 + _MARGIN))
    is_large, is_near, is_past = (logic.less(edge, size) for edge in edges)
    is_infinite = logic.as_bit(add(is_near, is_past, times=-1))
    problem = "a large value may or may not be a mask's infinity. Test the mask itself."
    is_unclear = add(is_large, is_infinite, times=-1)
    return checks.flag(multiply(is_infinite, sign), is_unclear, problem, at_once=False)
