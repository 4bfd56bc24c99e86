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
from hushtorch.tensors.value import Format, Operand, Value

WORKING = Format(30, 30)
_DEGREE = 8
_SQUARINGS = 4
_EXP_FLOOR = -32
_DIVISOR_EXPONENTS = (-20, 22)
_RECIPROCAL_SCALE = 40


def exp_of_negative(x: Value) -> Value:
    """exp(x) for any x <= 0, within 1e-7, as exp(x / 16) squared four times. 19 rounds."""
    if x.format.extra_bits:
        x = rescale(x, real_format(x))
    clamped = logic.maximum(x, _EXP_FLOOR)
    t = add(rescale(clamped, WORKING, -2 / _EXP_FLOOR), 1)
    result = _approximate(np.exp, (_EXP_FLOOR / 2**_SQUARINGS, 0), _powers(t))
    for _ in range(_SQUARINGS):
        result = multiply(result, result)
    return result


class Normalised:
    """A value between 2^low and 2^high, as u * 2^e with 1 <= u < 2. 12 rounds.

    The exponent comes from comparing with all the powers of two at once.
    """

    def __init__(self, x: Value, low: int, high: int) -> None:
        self._low, self._high = low, high
        exponents = torch.arange(low + 1, high).view(-1, *[1] * x.ndim)
        just_below = primitives.store(x.backend, 2 ** (exponents + x.scale) - 1, x.format)
        self._reached = primitives.compare("less", just_below, x)
        halvings = primitives.total(multiply(self._reached, 2 ** (high - 1 - exponents)), [0])
        # The integer 2^(high - 1 - e), which lifts x to the top of its range.
        self._lift = add(2 ** (high - 1 - low), halvings, times=-1)
        lifted = primitives.ring_product(Elementwise(), x, self._lift)
        self._powers = _powers(add(rescale(lifted, WORKING, 2.0 ** (2 - high)), -3))

    def log(self) -> Value:
        """Within 1e-7. 2 rounds."""
        exponent = add(primitives.total(self._reached, [0]), self._low)
        return add(_approximate(np.log, (1, 2), self._powers), exponent, times=math.log(2))

    def reciprocal(self, format: Format) -> Value:
        """Within 2e-6 of its size, and a unit of the format. 3 or 4 rounds."""
        bits = min(WORKING.scale, RANGE_BITS - (self._high - self._low))
        inverse = rescale(_approximate(np.reciprocal, (1, 2), self._powers), Format(bits, bits))
        lifted = primitives.ring_product(Elementwise(), inverse, self._lift)
        return rescale(lifted.read_as(Format(bits, bits + self._high - 1)), format)


def divide(dividend: Operand, divisor: Value) -> Value:
    """By a secret whose size is from 2^-20 to 2^22."""
    low, high = _DIVISOR_EXPONENTS
    precision = real_format(divisor).precision
    if divisor.scale > _RECIPROCAL_SCALE:
        divisor = rescale(divisor, Format(precision, _RECIPROCAL_SCALE))
    seen = divisor.peek()
    if seen is not None and ((seen.abs() < 2.0**low) | (seen.abs() >= 2.0**high)).any():
        raise RangeError(
            f"a secret divisor must be from {2.0**low:.3g} to {2.0**high:.3g} in size, and one is "
            "zero or outside that range. Add a small constant to it, or scale the data down."
        )
    magnitude, sign = logic.magnitude_and_sign(divisor)
    fine = Format(precision, _RECIPROCAL_SCALE)
    inverse = Normalised(magnitude, max(low, -divisor.scale), high).reciprocal(fine)
    signed = primitives.ring_product(Elementwise(), inverse, sign)
    quotient = multiply(dividend, signed)
    if not isinstance(dividend, Value):
        return quotient
    # The reciprocal's extra bits have done their job, and would slow down later products.
    scale = min(quotient.scale, quotient.format.precision + dividend.format.extra_bits)
    return rescale(quotient, Format(quotient.format.precision, scale))


def _powers(t: Value) -> Value:
    """[8, ...]: t, t^2 and so on, for t from -1 to 1. 6 rounds."""
    powers = t[None]
    while powers.shape[0] < _DEGREE:
        powers = primitives.concatenate([powers, multiply(powers, powers[-1:])], 0)
    return powers


def _approximate(function: np.ufunc, interval: tuple[float, float], powers: Value) -> Value:
    """The function on an interval, from the powers of a t that runs from -1 to 1 across it."""
    constant, *coefficients = _fit(function, interval)
    shape = powers.shape[1:]
    columns = primitives.reshape(powers, (_DEGREE, math.prod(shape)))
    weighted = product(Matmul(), torch.tensor([coefficients], dtype=torch.float64), columns)
    return primitives.reshape(add(weighted, constant), shape)


@functools.cache
def _fit(
    function: Callable[[NDArray[np.float64]], NDArray[np.float64]], interval: tuple[float, float]
) -> list[float]:
    series = Chebyshev.interpolate(function, _DEGREE, domain=interval)
    return [float(each) for each in Chebyshev(series.coef).convert(kind=Polynomial).coef]
