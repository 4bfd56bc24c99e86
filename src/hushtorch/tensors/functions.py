"""Real functions. Each brings its argument into a short interval, and uses a polynomial there.

They work at 30 fractional bits, which values below 2 can afford, whatever the tensor's precision.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

from hushtorch.errors import RangeError
from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.tensors import logic, primitives
from hushtorch.tensors.arithmetic import add, real_format, rescale
from hushtorch.tensors.products import multiply, product
from hushtorch.tensors.value import EXACT, Format, Operand, Value

WORKING = Format(30, 30)
_DEGREE = 8
_SQUARINGS = 4
_EXP_FLOOR = -32
_DIVISOR_EXPONENTS = (-20, 22)
RECIPROCAL_SCALE = 40


def exp_of_negative(x: Value) -> Value:
    """exp(x) for any x <= 0, within 1e-7, as exp(x / 16) squared four times. 19 rounds."""
    if x.format.extra_bits:
        x = rescale(x, real_format(x))
    clamped = logic.maximum(x, _EXP_FLOOR)
    t = add(rescale(clamped, WORKING, -2 / _EXP_FLOOR), 1)
    result = _approximate(np.exp, (_EXP_FLOOR / 2**_SQUARINGS, 0), t)
    for _ in range(_SQUARINGS):
        result = multiply(result, result)
    return result


def log_between(x: Value, low: int, high: int) -> Value:
    """log(x) for 2^low <= x < 2^high, within 1e-7. 13 rounds."""
    t, reached, _ = _normalise(x, low, high)
    exponent = add(primitives.total(reached, [0]), low)
    return add(_approximate(np.log, (1, 2), t), exponent, times=math.log(2))


def reciprocal_between(x: Value, low: int, high: int, format: Format) -> Value:
    """1/x for 2^low <= x < 2^high, within 1e-6 of its size and the format's unit. 15 rounds."""
    t, _, lift = _normalise(x, low, high)
    bits = min(WORKING.scale, RANGE_BITS - (high - low))
    inverse = rescale(_approximate(np.reciprocal, (1, 2), t), Format(bits, bits))
    lifted = primitives.ring_product(Elementwise(), inverse, lift)
    return rescale(lifted.read_as(Format(bits, bits + high - 1)), format)


def divide(dividend: Operand, divisor: Value) -> Value:
    """By a secret whose size is from 2^-20 to 2^22."""
    low, high = _DIVISOR_EXPONENTS
    precision = real_format(divisor).precision
    if divisor.scale > RECIPROCAL_SCALE:
        divisor = rescale(divisor, Format(precision, RECIPROCAL_SCALE))
    seen = divisor.peek()
    if seen is not None and ((seen.abs() < 2.0**low) | (seen.abs() >= 2.0**high)).any():
        raise RangeError(
            f"a secret divisor must be from {2.0**low:.3g} to {2.0**high:.3g} in size, and one is "
            "zero or outside that range. Add a small constant to it, or scale the data down."
        )
    magnitude, sign = logic.magnitude_and_sign(divisor)
    fine = Format(precision, RECIPROCAL_SCALE)
    inverse = reciprocal_between(magnitude, max(low, -divisor.scale), high, fine)
    signed = primitives.ring_product(Elementwise(), inverse, sign)
    quotient = multiply(dividend, signed)
    if not isinstance(dividend, Value):
        return quotient
    # The reciprocal's extra bits have done their job, and would slow down later products.
    scale = min(quotient.scale, quotient.format.precision + dividend.format.extra_bits)
    return rescale(quotient, Format(quotient.format.precision, scale))


def _normalise(x: Value, low: int, high: int) -> tuple[Value, Value, Value]:
    """Finds the e with x = u * 2^e and 1 <= u < 2, by comparing with all powers of two at once.

    Returns 2u - 3, the bits [x >= 2^k] for low < k < high, and the integer 2^(high - 1 - e).
    """
    exponents = torch.arange(low + 1, high).view(-1, *[1] * x.ndim)
    just_below = primitives.store(x.backend, 2 ** (exponents + x.scale) - 1, x.format)
    reached = primitives.compare("less", just_below, x)
    halvings = primitives.total(multiply(reached, 2 ** (high - 1 - exponents)), [0])
    lift = add(2 ** (high - 1 - low), halvings, times=-1).read_as(EXACT)
    lifted = primitives.ring_product(Elementwise(), x, lift)
    return add(rescale(lifted, WORKING, 2.0 ** (2 - high)), -3), reached, lift


def _approximate(function: np.ufunc, interval: tuple[float, float], t: Value) -> Value:
    """The function on an interval, where t runs from -1 to 1 across it. 7 rounds."""
    constant, *coefficients = _fit(function, interval)
    powers = primitives.reshape(t, (1, math.prod(t.shape)))
    while powers.shape[0] < _DEGREE:
        powers = primitives.concatenate([powers, multiply(powers, powers[-1:])], 0)
    weighted = product(Matmul(), torch.tensor([coefficients], dtype=torch.float64), powers)
    return primitives.reshape(add(weighted, constant), t.shape)


@functools.cache
def _fit(
    function: Callable[[NDArray[np.float64]], NDArray[np.float64]], interval: tuple[float, float]
) -> list[float]:
    series = Chebyshev.interpolate(function, _DEGREE, domain=interval)
    return [float(each) for each in Chebyshev(series.coef).convert(kind=Polynomial).coef]
