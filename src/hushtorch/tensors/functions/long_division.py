"""Exact division with a remainder, for any operands that fit the ring.

Each form estimates the quotient, and then that of the remainder which is left, until the error is
a few units. Comparisons remove those. A remainder is a small difference of large terms, so it is
computed in one op, which is exact modulo 2^64.
"""

import math

import torch
from torch import Tensor

from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import (
    add,
    encode,
    encode_public,
    public_magnitude,
    subtract,
    weighted_sum,
)
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Format, Value

_INVERSE_BITS = 61
_LIMB = 30
_LAST_BITS = 4
_LARGE_BITS = RANGE_BITS - _LAST_BITS
"""From a divisor of so many bits, the error of an estimate times the divisor may not fit."""
_MOST_FRACTION_BITS = 49
_SECRET_PASSES = 4
"""Each finds 18 bits of the quotient."""


@checks.proven()
def divide(x: Value, divisor: Value | Tensor, toward_zero: bool) -> tuple[Value, Value]:
    """The whole quotient, rounded down or toward zero, and the remainder in x's format.

    A secret divisor has x's format. A public one is int64 or float64, and at least one step.
    """
    ring = x.read_as(EXACT)
    if isinstance(divisor, Tensor):
        largest = math.ldexp(public_magnitude(divisor), x.scale)
        if largest >= 1 << _LARGE_BITS:
            divisor = encode(divisor, x.format, x.backend, is_public=True)
    if isinstance(divisor, Tensor):
        quotient, rest = _by_public(ring, divisor * 2**x.scale, toward_zero)
    else:
        quotient, rest = _by_secret(ring, divisor.read_as(EXACT), toward_zero)
        largest = divisor.ring_bound
    quotient = checks.bounded(quotient, x.ring_bound + 1)
    return quotient, checks.bounded(rest, largest + 1).read_as(x.format)


def _by_public(x: Value, divisor: Tensor, toward_zero: bool) -> tuple[Value, Value]:
    signs = divisor.sign().long()
    if not toward_zero:
        quotient, rest = _by_positive(multiply(x, signs), divisor.abs())
        return quotient, multiply(rest, signs)
    size, sign = logic.magnitude_and_sign(x)
    quotient, rest = _by_positive(size, divisor.abs())
    return multiply(multiply(quotient, sign), signs), multiply(rest, sign)


def _by_positive(x: Value, divisor: Tensor) -> tuple[Value, Value]:
    """6 rounds for a whole number below 2^30. The divisor need not be whole: 0.1 stays 0.1."""
    if divisor.numel() and (divisor == divisor.flatten()[0]).all():
        divisor = divisor.flatten()[0]
    bits = 0
    if divisor.is_floating_point() and not torch.equal(divisor, divisor.round()):
        bits = min(_MOST_FRACTION_BITS, _LARGE_BITS - math.frexp(divisor.max())[1])
    whole = (divisor * 2.0**bits).round().long() if bits else divisor.long()

    quotient = _estimate(x, divisor)
    rest = _remainder(x, quotient, whole, bits)
    number = 0 if whole.ndim or bits else int(whole)
    if number.bit_count() == 1:  # The estimate is the floor, or one more.
        error = 0
    elif 0 < number < 1 << _LIMB:
        # Half a unit keeps the fraction away from whole numbers, so the same holds.
        half_up = primitives.truncate(add(1, rest, times=2), 0.5 / number, EXACT)
        quotient, error = add(quotient, half_up), 0
    else:
        quotient, error = add(quotient, _estimate(rest, whole)), 2 if whole.ndim else 1
    rest = _remainder(x, quotient, whole, bits)

    multiples = torch.arange(-error, error + 1).view(-1, *[1] * rest.ndim) * whole
    excess = add(primitives.total(logic.less(rest, multiples), [0]), -error)
    rest = add(rest, multiply(excess, whole))
    rest = primitives.truncate(rest, 2.0**-bits, EXACT) if bits else rest
    return subtract(quotient, excess), rest


def _by_secret(x: Value, divisor: Value, toward_zero: bool) -> tuple[Value, Value]:
    size, sign = logic.magnitude_and_sign(divisor)
    is_zero = logic.equal(divisor, 0)
    problem = "division by zero: a secret divisor is zero. Replace it first, with torch.where."
    size = checks.flag(add(size, is_zero), is_zero, problem)
    x = multiply(x, sign)
    # Below zero, floor(x / d) is -1 - floor((-1 - x) / d).
    shift = 0 if toward_zero else 1
    dividend, is_negative = primitives.larger(x, add(-shift, x, times=-1))
    quotient, rest = _unsigned(dividend, size)
    flips = add(1, is_negative, times=-2)
    quotient, rest = multiply(quotient, flips), multiply(rest, flips)
    if not toward_zero:
        quotient = subtract(quotient, is_negative)
        rest = add(rest, multiply(is_negative, add(size, -1)))
    return quotient, multiply(rest, sign)


def _unsigned(x: Value, divisor: Value) -> tuple[Value, Value]:
    """Estimates leave a quotient below 16, as a large divisor does. Restoring division ends it."""
    limits = RING_LIMIT >> torch.arange(1, _LAST_BITS + 1).view(-1, *[1] * divisor.ndim)
    # Whether the divisor times 2, 4, 8 and 16 fits, and the divisor where it does.
    fits = logic.less(divisor, limits)
    fitting = multiply(fits, divisor)
    inverse = Normalised(divisor).power(-1, Format(_INVERSE_BITS, _INVERSE_BITS)).read_as(EXACT)
    inverse = primitives.truncate(inverse, 1 - 2.0**-19, EXACT)  # So that no estimate overflows.
    inverse = multiply(inverse, fits[-1])
    high = primitives.truncate(inverse, 2.0**-_LIMB, EXACT)
    low = add(inverse, high, times=-(1 << _LIMB))

    quotient, rest = primitives.constant(x.backend, 0, EXACT), x
    for _ in range(_SECRET_PASSES):
        quotient = add(quotient, _times_inverse(rest, high, low))
        rest = _remainder(x, quotient, divisor)
    slack = 1 << _LAST_BITS - 1  # The remainder is within so many divisors of zero.
    quotient = add(quotient, fits[-1], times=-slack)
    rest = add(rest, fitting[-1], times=slack)
    for bit in reversed(range(_LAST_BITS)):
        step = divisor
        if bit:
            too_large = logic.invert(fits[bit - 1])
            step = weighted_sum((1 << bit, fitting[bit - 1]), (RING_LIMIT, too_large))
        reached = logic.invert(logic.less(rest, step))
        quotient, rest = add(quotient, reached, 1 << bit), subtract(rest, multiply(reached, step))
    return quotient, rest


def _estimate(x: Value, divisor: Tensor) -> Value:
    """x / divisor, to 52 bits and a few units."""
    if not divisor.ndim:
        return primitives.truncate(x, 1 / divisor.item(), EXACT)
    inverse = (2.0**_INVERSE_BITS / divisor.double()).round().long()
    high = inverse + (1 << _LIMB - 1) >> _LIMB
    limbs = (encode_public(each, EXACT) for each in (high, inverse - (high << _LIMB)))
    return _times_inverse(x, *limbs)


def _times_inverse(x: Value, high: Value, low: Value) -> Value:
    """x * (high * 2^30 + low) / 2^61, within 3 units."""
    bits = _INVERSE_BITS - _LIMB
    x_high = primitives.truncate(x, 2.0**-bits, EXACT)
    x_low = add(x, x_high, times=-(1 << bits))
    return weighted_sum(
        (1, primitives.ring_product(Elementwise(), x_high, high)),
        (1, primitives.rounded_product(Elementwise(), x_high, low, 2.0**-_LIMB, EXACT)),
        (1, primitives.rounded_product(Elementwise(), x_low, high, 2.0**-bits, EXACT)),
    )


def _remainder(x: Value, quotient: Value, divisor: Value | Tensor, bits: int = 0) -> Value:
    """x * 2^bits - quotient * divisor. Only the difference need fit."""
    if isinstance(divisor, Tensor) and not divisor.ndim:
        return weighted_sum((1 << bits, x), (-int(divisor), quotient))
    shape = broadcast_shape(x.shape, quotient.shape)

    def pairs(first: Value, second: Value) -> Value:
        both = primitives.concatenate(
            [each.expand(shape)[..., None] for each in (first, second)], len(shape)
        )
        return primitives.reshape(both, (math.prod(shape), 2))

    if isinstance(divisor, Tensor):
        public = torch.stack([torch.full(shape, 1 << bits), -divisor.expand(shape)], -1)
        factors = encode_public(public.view(math.prod(shape), 2), EXACT)
    else:
        factors = pairs(primitives.constant(x.backend, 1 << bits, EXACT), multiply(divisor, -1))
    dots = primitives.ring_product(Matmul(), pairs(x, quotient)[:, None], factors[..., None])
    return primitives.reshape(dots, shape)
