"""The ops that make a mask whose constant is beyond the range, such as -inf or -1e30.

A finite number stands in for the constant: see `arithmetic.masked`, which covers sums and fills.
"""

import math
from collections.abc import Iterable

import torch

from hushtorch.ring import encoding
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.values import checks, logic, lookup, primitives, public_weights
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
from hushtorch.tensors.values.layout import contiguous
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Operand, Value, shape_of

_ENTRIES = (-2, -1, 1, 2)
"""What `1 - mask`, `mask - 1` and a sum of two masks hold, besides zero."""
_MOST_MASKS = 256
"""A value with a larger bound than so many masks have is taken for scores."""
_AS_MASK = "as a mask"


def as_additive(left: Operand, right: Operand) -> Value | None:
    """The product, if it is like `(1 - mask) * -1e30`, and otherwise None.

    Only a mask's entries give the stand-in. The product with any other number is the true one,
    so it is reported if it overflows.
    """
    x, other = (left, right) if isinstance(left, Value) else (right, left)
    if not isinstance(x, Value) or isinstance(other, Value):
        return None
    factor = as_number(other)
    if not (isinstance(factor, float) and math.isfinite(factor)):
        return None
    if abs(factor) < encoding.limit(real_format(x).precision):
        return None
    shape = broadcast_shape(x.shape, shape_of(other))
    if (x.scale and factor < 0) or abs(factor) >= RING_LIMIT:
        return _as_additive(x, factor).expand(shape)
    if x.scale:
        return None
    # A whole number can hold the true product, but a sum with scores cannot.
    layout = x.layout if x.shape == shape and x.layout.fills(x.buffer.size) else contiguous(shape)
    product = primitives.lay_out(multiply(x, factor).expand(shape), layout).alias()
    product.buffer.notes[_AS_MASK] = lambda: primitives.lay_out(
        _as_additive(x, factor).expand(shape), layout
    )
    return product


def as_term(operand: Operand, other: Operand) -> Operand:
    """The operand, as it goes into a sum with the other."""
    if not (isinstance(operand, Value) and _AS_MASK in operand.buffer.notes):
        return operand
    if operand.scale or not (isinstance(other, Value) and other.scale):
        return operand
    mask: Value = operand.buffer.notes[_AS_MASK]()
    return mask.with_layout(operand.layout)


def _as_additive(x: Value, factor: float) -> Value:
    format = real_format(x)
    stand_in = math.copysign(minus_infinity(format.precision), factor)
    if x.dtype is torch.bool or (not x.scale and x.bound <= max(_ENTRIES)):
        return rescale(x, format, stand_in)
    entries = torch.tensor(_ENTRIES)
    with checks.proven():
        hits = lookup.matches(x.read_as(EXACT), entries << x.scale)
        counts = checks.bounded(primitives.total(multiply(hits, entries), [x.ndim]), max(_ENTRIES))
        others = add(x.read_as(EXACT), counts, times=-(1 << x.scale)).read_as(x.format)
    mask = rescale(counts, format, stand_in)
    if abs(factor) < RING_LIMIT:
        return weighted_sum((1, mask), (factor, others))
    problem = (
        f"overflow: a factor of {factor:.3g} takes all but zero past the limit. Use a smaller "
        "one, or a mask of zeros and ones."
    )
    is_other = logic.invert(logic.equal(others, 0))
    return checks.flag(mask, is_other, problem, is_error=True)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    """`logic.where`, which also takes +inf, as a mask for a minimum does."""
    if not (is_beyond(if_true, 1) or is_beyond(if_false, 1)):
        result = logic.where(condition, if_true, if_false)
        if all(each.buffer.has_mask for each in _scores(if_true, if_false)):
            return result
        return warning_if(result, [logic.less(result, minus_infinity(default_precision()))])
    stand_in = -minus_infinity(default_precision())
    shape = broadcast_shape(*map(shape_of, (condition, if_true, if_false)))
    choices = (stand_in if is_beyond(each, 1) else each for each in (if_true, if_false))
    result = logic.where(condition, *choices).expand(shape)
    if result.bound <= stand_in:
        return result
    problem = (
        f"overflow: a value is above {stand_in:.3g}, which stands in for a mask's infinity. "
        "Scale the data down, or fill in a number that fits, such as 1e12."
    )
    return checks.flag(result, logic.less(stand_in, result), problem, is_error=True)


def checked_sum(result: Value, left: Operand, right: Operand) -> Value:
    """If one is a mask and the other has scores too large for it, the sum gets a warning."""
    reach, tests = -minus_infinity(default_precision()) / 2, []
    for scores in _scores(left, right):
        tests.append(logic.less(reach, scores))
        tests += [] if scores.buffer.has_mask else [logic.less(scores, -reach)]
    return warning_if(result, tests) if tests else result


def note_if_masked(result: Value, operands: Iterable[object]) -> None:
    """Notes that a public operand has brought the stand-in into the result."""
    buffer = result.buffer
    publics = (each for each in operands if isinstance(each, float | torch.Tensor))
    for lowest, highest in map(_extremes, publics):
        buffer.has_mask |= is_beyond(lowest, -1)
        if is_beyond(size := max(-lowest, highest), 1):
            buffer.mask_size = max(buffer.mask_size, size)


def _extremes(public: object) -> tuple[float, float]:
    if isinstance(public, torch.Tensor) and public.is_floating_point() and public.numel():
        if weight := public_weights.find(public):
            return weight.extremes
        lowest, highest = torch.aminmax(public)
        return lowest.item(), highest.item()
    return (public, public) if isinstance(public, float) else (0.0, 0.0)


def _scores(left: Operand, right: Operand) -> list[Value]:
    """The operand that the other masks, unless its bound shows that it is small enough."""
    size = -minus_infinity(default_precision())

    def is_mask(operand: Operand) -> bool:
        if isinstance(operand, Value):
            return operand.buffer.has_mask and size <= operand.bound <= size * _MOST_MASKS
        return is_beyond(_extremes(operand)[0], -1)

    return [
        each
        for each, other in [(left, right), (right, left)]
        if isinstance(each, Value)
        and each.bound > size / 2
        and is_mask(other)
        and not is_mask(each)
    ]


def warning_if(result: Value, tests: list[Value]) -> Value:
    """The result, with a warning if any test finds data that the stand-in is too small for."""
    problem = (
        "a score is too large for its mask, whose infinity counts as "
        f"{minus_infinity(default_precision()):.3g}. Scale the scores down."
    )
    violations = weighted_sum(*((1, each) for each in tests))
    return checks.flag(result, violations, problem, at_once=False)


def is_beyond(operand: Operand, sign: int) -> bool:
    """Whether it is a number that is out of range on that side."""
    number = as_number(operand)
    return isinstance(number, float) and sign * number >= encoding.limit(
        current_call.get().precision
    )
