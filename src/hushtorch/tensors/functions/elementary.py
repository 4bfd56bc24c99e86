"""Exponentials, logarithms, powers, division and the cosine."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hushtorch.errors import RangeError, warn_of_range
from hushtorch.ring import encoding
from hushtorch.ring.bilinear import Elementwise
from hushtorch.tensors import moments
from hushtorch.tensors.functions.polynomials import (
    WORKING,
    approximate,
    bounded_function,
    powers_of,
)
from hushtorch.tensors.functions.reduction import Normalised, Thresholds
from hushtorch.tensors.moments import Kind
from hushtorch.tensors.values import checks, epsilons, logic, primitives
from hushtorch.tensors.values.arithmetic import (
    add,
    gradient_bits,
    real_format,
    rescale,
    weighted_sum,
)
from hushtorch.tensors.values.call import current_call
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Format, Number, Operand, Value
from hushtorch.torch_internals import current_autograd_node

_SQUARINGS = 4
_EXP_FLOOR = -32
_EXP_STEP = 4
_EXP_MARGIN = 1e-3
"""Keeps the largest exponential a little below the limit, so that adding 1 to it is safe."""
_FINE_SCALE = 40
"""For reciprocals, so that dividing by a million keeps six digits."""
_SMALLEST_DIVISOR = 2.0 ** (_FINE_SCALE - encoding.RANGE_BITS)


def require(x: Value, holds: Callable[[Tensor], Tensor], domain: str) -> None:
    """Only where the values can be seen: in `FixedTensor` and on virtual workers."""
    if (seen := x.peek()) is not None and not holds(seen).all():
        raise RangeError(f"a value is outside the domain: {domain}")


def plain(x: Value) -> Value:
    """With no extra bits, and fractional ones even if it is whole."""
    return rescale(x, real_format(x))


def fine_format(x: Value) -> Format:
    return Format(real_format(x).precision, _FINE_SCALE)


def exp_of_negative(x: Value) -> Value:
    """exp(x) for any x <= 0, within 1e-7, as exp(x / 16) squared four times. 19 rounds."""
    x = plain(x)
    with checks.proven():
        t = add(rescale(logic.maximum(x, _EXP_FLOOR), WORKING, -2 / _EXP_FLOOR), 1)
        result = approximate(torch.exp, (_EXP_FLOOR / 2**_SQUARINGS, 0), powers_of(t))
        for _ in range(_SQUARINGS):
            result = multiply(result, result)
    return bounded_function(result, 1)


def exp(x: Value, format: Format | None = None, name: str = "exp") -> Value:
    """exp(top) from a table, for the next multiple of 4 above x, times exp((x - top) / 2)^2.

    Above its domain it gives the largest result that it has. 16 rounds.
    """
    format = format or real_format(x)
    x = rescale(x, Format(real_format(x).precision, min(x.scale, _FINE_SCALE))) if x.scale else x
    highest = math.log(encoding.limit(format.scale)) - _EXP_MARGIN
    lowest = _EXP_STEP * math.floor(-(format.scale + 2) * math.log(2) / _EXP_STEP)
    bottoms = range(lowest, math.ceil(highest), _EXP_STEP)
    tops = [bottom + _EXP_STEP for bottom in bottoms]
    edges = [bottom << x.scale for bottom in bottoms] + [math.ceil(math.ldexp(highest, x.scale))]
    with checks.proven():
        intervals = Thresholds(x, edges)
        picked = intervals.pick([0, *[1] * len(tops), 0], [0, *tops, 0])
        below_top = add(primitives.ring_product(Elementwise(), x, picked[0]), picked[1], times=-1)
        t = add(rescale(below_top, WORKING, 2 / _EXP_STEP), 1)
        root = approximate(torch.exp, (-_EXP_STEP / 2, 0), powers_of(t))
        factors = [0, *map(math.exp, tops), math.exp(highest)]
        result = intervals.scale(multiply(root, root), factors, format)
    bounded_function(result, math.exp(min(x.bound, highest)))
    if x.bound < highest:
        return result
    problem = f"{name} overflows from {highest:.1f}. Clamp it first."
    return checks.flag(result, intervals.reached(-1), f"a value is outside the domain: {problem}")


def log(x: Value) -> Value:
    _warn_if_rounded(x)
    require(x, lambda seen: seen > 0, f"log needs values above zero. {_advice(x)}")
    return Normalised(x).log(real_format(x))


def power(x: Value, exponent: Number) -> Value:
    if exponent == 0:
        return weighted_sum((0, x), (1, 1))
    if exponent == 2:
        return moments.multiply(x, x)
    if abs(exponent) <= 0.5 and (root := _root_of_moment(x, exponent)):
        return root
    whole = math.trunc(exponent)
    if whole == exponent:
        return _whole_power(x if whole > 0 else divide(1, x), abs(whole))
    _warn_if_rounded(x, is_radicand=True)
    root = _fractional_power(x, exponent)
    return multiply(root, power(x, whole)) if whole else root


def _fractional_power(x: Value, exponent: float) -> Value:
    """x to the power of the exponent's fractional part."""
    if exponent > 0:
        require(x, lambda seen: seen >= 0, "a root or fractional power needs no value below zero.")
    else:
        domain = f"a negative power needs values above zero. {_advice(x)}"
        require(x, lambda seen: (seen > 0) | (seen == 0) & _masks_zero(), domain)
    format = real_format(x) if exponent > 0 else fine_format(x)
    return Normalised(x).power(exponent - math.trunc(exponent), format)


def _root_of_moment(x: Value, exponent: float) -> Value | None:
    """A root or inverse root of a sum of squares, with all its digits. See Note [Moments]."""
    fine, resolution = moments.radicand(x)
    if not resolution:
        return None
    if moments.kind_of(x) is Kind.TOTAL:  # A norm of zero stays zero, but for a divisor.
        root = Normalised(fine).power(exponent, fine_format(x))
        return moments.note_fine(plain(root), _plus(root, 2 * _SMALLEST_DIVISOR))
    # The root must not be less than the true one, or a step would be too long.
    raised = _plus(fine, 2 * max(resolution, _SMALLEST_DIVISOR**2))
    root = Normalised(raised).power(exponent, fine_format(x))
    return moments.note_fine(plain(root) if exponent > 0 else root, root)


def _plus(x: Value, constant: float) -> Value:
    """At x's own scale, rounding the constant up."""
    ring_constant = math.ceil(math.ldexp(constant, x.scale))
    return primitives.combine(x.backend, [(1, x)], ring_constant, x.shape, x.format)


def _warn_if_rounded(x: Value, is_radicand: bool = False) -> None:
    """Is called before a root, logarithm or inverse of x's ordinary digits."""
    if moments.has_rounded_squares(x, is_radicand):
        warn_of_range(
            "this takes a root, logarithm or inverse of squares that were rounded, so values below "
            f"{2.0 ** (-x.format.precision / 2):.0e} are missing from them. To keep those, start a "
            "running mean or sum from torch.zeros_like(parameter), not from shared zeros. Add to "
            "it only public multiples of squares, such as 0.001 * g**2, and take its sqrt at "
            "every step, before any other op."
        )


@checks.proven()
def reciprocal(x: Value, format: Format, at_zero: float = 0) -> Value:
    magnitude, sign = logic.magnitude_and_sign(x)
    inverse = Normalised(magnitude).power(-1, format, at_zero)
    return checks.bounded(primitives.ring_product(Elementwise(), inverse, sign), inverse.bound)


def divide(dividend: Operand, divisor: Value) -> Value:
    is_secret = isinstance(dividend, Value)
    if is_secret and current_call.get().on_gradients and (root := _root_of_moment(divisor, -0.5)):
        # The inverse of a second moment would not fit, but that of its root does.
        quotient = moments.multiply(moments.multiply(dividend, root), root)
        return moments.note_fine(plain(quotient), quotient, Kind.STORED)
    _warn_if_rounded(divisor)
    by_root, extra_bits = moments.kind_of(divisor) is Kind.ROOT, gradient_bits()
    has_epsilon = epsilons.was_lost(divisor)
    if by_root:
        divisor, extra_bits = moments.finest(divisor), moments.MEAN_BITS
    is_mean = has_epsilon and moments.kind_of(dividend) is Kind.FIRST  # As in Adamax.
    if isinstance(dividend, Value) and (by_root or is_mean or current_call.get().step):
        dividend = moments.finest(dividend) if by_root else moments.finest_moment(dividend)
    at_zero = 0.0
    if has_epsilon and not isinstance(dividend, Value) and not _is_differentiated():
        at_zero = min(2.0**divisor.scale, 0.5 / _SMALLEST_DIVISOR)
    require(
        divisor,
        lambda seen: (
            (seen.abs() > _SMALLEST_DIVISOR)
            | (seen == 0) & (at_zero > 0 or _gives_zero(dividend, divisor))
        ),
        f"a secret divisor must be above {_SMALLEST_DIVISOR:.2g} in size. {_advice(divisor)}",
    )
    quotient = multiply(dividend, reciprocal(divisor, fine_format(divisor), at_zero))
    if not isinstance(dividend, Value):
        return moments.note_fine(quotient, quotient) if by_root else quotient
    # The reciprocal's extra bits have done their job, and would slow down later products.
    extra_bits = max(dividend.format.extra_bits, extra_bits)
    scale = min(quotient.scale, quotient.format.precision + extra_bits)
    return rescale(quotient, Format(quotient.format.precision, scale))


def cosine(x: Value, shift_in_turns: float = 0) -> Value:
    """Drops whole turns, takes the cosine of a quarter of the rest, and doubles the angle twice."""
    turns = add(rescale(x, WORKING, 1 / math.tau), shift_in_turns)
    with checks.proven():
        rest = add(turns, rescale(turns, EXACT), times=-1)
        result = approximate(torch.cos, (-math.pi / 2, math.pi / 2), powers_of(rest))
        for _ in range(2):
            result = add(-1, multiply(result, result), times=2)
        return bounded_function(rescale(result, real_format(x)), 1)


def _advice(x: Value) -> str:
    step = max(2.0 ** -real_format(x).precision, 2 * _SMALLEST_DIVISOR)
    return f"Add a small constant, of {step:.1g} or more."


def _is_differentiated() -> bool:
    """There 1 / epsilon would overflow the gradient, so a lost epsilon gives zero."""
    return current_call.get().needs_grad or current_autograd_node() is not None


def _gives_zero(dividend: Operand, divisor: Value) -> Tensor | bool:
    """Where zero is the right quotient for a divisor of zero. See `epsilons.py`."""
    if not epsilons.was_lost(divisor):
        return _masks_zero()
    if current_autograd_node() is not None:
        return True
    seen = dividend.peek() if isinstance(dividend, Value) else dividend
    return seen == 0


def _masks_zero() -> bool:
    """The gradients of norms and roots divide by zero, and mask the result. Here it is zero."""
    node = current_autograd_node()
    return node is not None and any(kind in node.name() for kind in ("Norm", "Std", "Dist", "Pow"))


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    square = multiply(half, half)
    return multiply(square, x) if exponent % 2 else square
