"""Secret randomness: draws that no party knows, and that no seed affects.

`like` gives a draw its back end and its owners, so the script cannot reveal the noise by itself. It
gives neither its values nor its alarm.
"""

import math
from collections.abc import Sequence

import torch

from hushtorch import protocols
from hushtorch.errors import RangeError
from hushtorch.protocols.draws import CHANCE_BITS, Draw
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.gaussian import ADDED_VARIANCE, LARGEST_SIGMA
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.values import arithmetic, checks, logic, primitives
from hushtorch.tensors.values.launching import launch, op_of
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Format, Value

SMALLEST_SIGMA = 2.0**8
_MOST_INTEGERS = 2**53
"""A float holds their count exactly."""
_TAIL_BITS = 40


def uniform(like: Value, shape: Sequence[int], bits: int) -> Value:
    """Uniform multiples of 2^-bits in [0, 1), at the scale `bits`."""
    if not 1 <= bits <= RANGE_BITS:
        raise RangeError(f"a uniform draw has 1 to {RANGE_BITS} bits, not {bits}")
    return _draw(like, protocols.Uniform(tuple(shape), bits)).read_as(Format(bits, bits))


def bernoulli(like: Value, shape: Sequence[int], p: float) -> Value:
    """Bits that are set with the chance p, rounded down to a multiple of 2^-63."""
    if not 0 <= p <= 1:
        raise RangeError(f"a probability is between 0 and 1, not {p}")
    if p == 1:
        return primitives.flip(bernoulli(like, shape, 0))
    draw = protocols.Bernoulli(tuple(shape), math.floor(math.ldexp(p, CHANCE_BITS)))
    return _draw(like, draw).read_as(EXACT, torch.bool)


def gaussian(like: Value, shape: Sequence[int], sigma: float) -> Value:
    """Integer noise for differential privacy, for a sigma from 2^8 to 2^40.

    Added to an integer sum, it is as private as the Gaussian mechanism with this sigma, even from
    the dealer or from the holders. Each draw is within 2^-60 of that ideal, so n draws add at most
    (1 + e^epsilon) n 2^-60 to delta. Its own deviation is under 1% more than sigma, and its bound
    is under 14 sigma.
    """
    if not SMALLEST_SIGMA <= sigma <= LARGEST_SIGMA:
        raise RangeError(f"noise needs a deviation of 2^8 to 2^40 units, not {sigma:.3g}")
    return _draw(like, protocols.DiscreteGaussian(tuple(shape), float(sigma)))


def integers(like: Value, shape: Sequence[int], low: int, high: int) -> Value:
    """Uniform from `low` to `high` - 1. If their count is no power of two, to within 2^-30."""
    count = high - low
    is_power = count.bit_count() == 1
    if max(-low, high) > RING_LIMIT or count > (RING_LIMIT if is_power else _MOST_INTEGERS):
        raise RangeError("a uniform draw can have 2^53 values at most: give it a narrower range")
    bits = max(1, count.bit_length() - 1) if is_power else min(count.bit_length() + 30, RANGE_BITS)
    drawn = uniform(like, shape, bits).read_as(EXACT)
    with checks.proven():
        if count != 1 << bits:
            # Rounding gives 0 and `count` half a chance each, so the two become one.
            drawn = primitives.truncate(drawn, math.ldexp(count, -bits), EXACT)
            drawn = arithmetic.add(drawn, logic.equal(drawn, count), -count)
        return checks.bounded(arithmetic.add(drawn, low), max(-low, high - 1))


def normal(like: Value, shape: Sequence[int], std: float, format: Format) -> Value:
    """With the mean 0. Unlike with `gaussian`, no party knows even a small part of a draw."""
    if not math.isfinite(wanted := std * 2.0**format.scale):
        raise RangeError(f"fixed point has no deviation of {std}")
    units = min(max(wanted, SMALLEST_SIGMA), LARGEST_SIGMA)
    draw = protocols.DiscreteGaussian(
        tuple(shape), math.sqrt(units**2 - ADDED_VARIANCE), shares_all=True
    )
    return arithmetic.rescale(_draw(like, draw).read_as(format), format, wanted / units)


def exponential(like: Value, shape: Sequence[int], format: Format) -> Value:
    """With the mean 1, and a tail out to 27.7."""
    above_zero = integers(like, shape, 1, 2**_TAIL_BITS + 1)
    logarithm = Normalised(above_zero.read_as(format)).log(format, 0)
    return arithmetic.subtract((_TAIL_BITS - format.scale) * math.log(2), logarithm)


def _draw(like: Value, draw: Draw) -> Value:
    # A buffer of its own, so that nothing but the shares' id comes along.
    empty = Value.stored(like.backend, like.buffer.handle, (0,), EXACT)
    empty.buffer.bound = 0.0
    return launch(like.backend, op_of(draw, empty), draw.shape, EXACT)
