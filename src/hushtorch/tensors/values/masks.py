"""The ops that make or read a mask whose constant is beyond the range, such as -inf or -1e30.

A finite number stands in for the constant: see `arithmetic.masked`, which covers sums and fills.
"""

import math
from collections.abc import Iterable

import torch

from hushtorch.ring import encoding
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.values import checks, logic, lookup, primitives
from hushtorch.tensors.values.arithmetic import (
    add,
    as_number,
    default_precision,
    minus_infinity,
    real_format,
    rescale,
    weighted_sum,
)
from hushtorch.tensors.values.call import current_call
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Operand, Value, shape_of

_ENTRIES = (-2, -1, 1, 2)
"""What `1 - mask`, `mask - 1` and a sum of two masks hold, besides zero."""
_MOST_MASKS = 256
"""A value with a larger bound than so many masks have is taken for scores."""


def as_additive(left: Operand, right: Operand) -> Value | None:
    """The product, if it is like `(1 - mask) * -1e30`, and otherwise None.

    Only a mask's entries give the stand-in. The product with any other number is the true one,
    so it is reported if it overflows.
    """
    x, other = (left, right) if isinstance(left, Value) else (right, left)
    if not isinstance(x, Value) or isinstance(other, Value):
        return None
    factor, limit = as_number(other), encoding.limit(x.format.precision)
    if not (isinstance(factor, float) and math.isfinite(factor)) or -limit < factor < RING_LIMIT:
        return None
    format, shape = real_format(x), broadcast_shape(x.shape, shape_of(other))
    stand_in = math.copysign(minus_infinity(format.precision), factor)
    if x.dtype is torch.bool or (not x.scale and x.bound <= max(_ENTRIES)):
        return rescale(x, format, stand_in).expand(shape)
    entries = torch.tensor(_ENTRIES)
    with checks.proven():
        hits = lookup.matches(x.read_as(EXACT), entries << x.scale)
        counts = checks.bounded(primitives.total(multiply(hits, entries), [x.ndim]), max(_ENTRIES))
        others = add(x.read_as(EXACT), counts, times=-(1 << x.scale)).read_as(x.format)
    mask = rescale(counts, format, stand_in)
    if abs(factor) < RING_LIMIT:
        return weighted_sum((1, mask), (factor, others)).expand(shape)
    problem = (
        f"overflow: a factor of {factor:.3g} takes all but zero past the limit. Use a smaller "
        "one, or a mask of zeros and ones."
    )
    is_other = logic.invert(logic.equal(others, 0))
    return checks.flag(mask, is_other, problem, is_error=True).expand(shape)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    """`logic.where`, which also takes +inf, as a mask for a minimum does."""
    if not (_is_beyond(if_true, 1) or _is_beyond(if_false, 1)):
        result = logic.where(condition, if_true, if_false)
        if all(each.buffer.has_mask for each in _scores(if_true, if_false)):
            return result
        return _warning_if(result, [logic.less(result, minus_infinity(default_precision()))])
    stand_in = -minus_infinity(default_precision())
    shape = broadcast_shape(*map(shape_of, (condition, if_true, if_false)))
    choices = (stand_in if _is_beyond(each, 1) else each for each in (if_true, if_false))
    result = logic.where(condition, *choices).expand(shape)
    if result.bound <= stand_in:
        return result
    problem = (
        f"overflow: a value is above {stand_in:.3g}, which stands in for a mask's infinity. "
        "Scale the data down."
    )
    return checks.flag(result, logic.less(stand_in, result), problem, is_error=True)


def checked_sum(result: Value, left: Operand, right: Operand) -> Value:
    """If one is a mask and the other has scores too large for it, the sum gets a warning."""
    reach, tests = -minus_infinity(default_precision()) / 2, []
    for scores in _scores(left, right):
        tests.append(logic.less(reach, scores))
        tests += [] if scores.buffer.has_mask else [logic.less(scores, -reach)]
    return _warning_if(result, tests) if tests else result


def note_if_masked(result: Value, operands: Iterable[object]) -> None:
    """Notes that a public operand has brought the stand-in into the result."""
    result.buffer.has_mask |= any(map(_has_infinity, operands))


def _has_infinity(public: object) -> bool:
    if isinstance(public, torch.Tensor) and public.is_floating_point() and public.numel():
        public = public.min().item()
    return isinstance(public, float) and _is_beyond(public, -1)


def _scores(left: Operand, right: Operand) -> list[Value]:
    """The operand that the other masks, unless its bound shows that it is small enough."""
    size = -minus_infinity(default_precision())

    def is_mask(operand: Operand) -> bool:
        if isinstance(operand, Value):
            return operand.buffer.has_mask and size <= operand.bound <= size * _MOST_MASKS
        return _has_infinity(operand)

    return [
        each
        for each, other in [(left, right), (right, left)]
        if isinstance(each, Value)
        and each.bound > size / 2
        and is_mask(other)
        and not is_mask(each)
    ]


def _warning_if(result: Value, tests: list[Value]) -> Value:
    problem = (
        "a score is too large for its mask, whose infinity counts as "
        f"{minus_infinity(default_precision()):.3g}. Scale the scores down."
    )
    violations = weighted_sum(*((1, each) for each in tests))
    return checks.flag(result, violations, problem, at_once=False)


def equal(left: Operand, right: Operand) -> Value:
    """`logic.equal`, by which a masked element equals its mask's constant."""
    if isinstance(left, Value) and isinstance(right, float) and _is_beyond(right, -1):
        stand_in = minus_infinity(real_format(left).precision)
        if right == -math.inf:  # Also where it was added to a score.
            return logic.less(left, stand_in / 2)
        return logic.equal(left, stand_in)
    return logic.equal(left, right)


def less(left: Operand, right: Operand) -> Value:
    """`logic.less`, by which an element that was filled is not above its mask's constant."""
    if (
        isinstance(right, Value)
        and isinstance(left, float)
        and _is_beyond(left, -1)
        and right.scale
    ):
        return logic.invert(logic.equal(right, minus_infinity(right.format.precision)))
    return logic.less(left, right)


def _is_beyond(operand: Operand, sign: int) -> bool:
    number = as_number(operand)
    return isinstance(number, float) and sign * number >= encoding.limit(
        current_call.get().precision
    )
