"""Functions that level off or straighten out, such as tanh and GELU. Any input is in range.

Each is a step or a ramp, and a *tail* that depends on |x| and dies away. The tail is a polynomial
on each of a few pieces. Within 2e-7, in 18 rounds or fewer.
"""

import functools

import torch

from hushtorch.ring.bilinear import Elementwise
from hushtorch.tensors.functions.elementary import plain
from hushtorch.tensors.functions.polynomials import (
    DEGREE,
    WORKING,
    Function,
    bounded_function,
    fit,
    powers_of,
)
from hushtorch.tensors.functions.reduction import Thresholds
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import add, rescale
from hushtorch.tensors.values.value import Value

_NEGLIGIBLE = 1.5e-7


def step(x: Value, function: Function, width: int, low: float = 0) -> Value:
    """A function that rises from `low` to 1, and is symmetric about its value at zero."""
    x = plain(x)
    middle = (1 + low) / 2
    with checks.proven():
        magnitude, _, positive = _fold(x)
        distance = add(middle - low, _tail(magnitude, function, width, low), times=-1)
        signed = primitives.ring_product(Elementwise(), distance, add(-1, positive, times=2))
        result = rescale(add(signed, middle), x.format)
    return bounded_function(result, 1 + _overshoot(function, low))


def ramp(x: Value, function: Function, width: int) -> Value:
    """A function for which f(x) - f(-x) = x, and which tends to zero on the left."""
    x = plain(x)
    with checks.proven():
        magnitude, rectified, _ = _fold(x)
        tail = rescale(_tail(magnitude, function, width, 0), x.format)
        return add(rectified, bounded_function(tail, 1))


def _fold(x: Value) -> tuple[Value, Value, Value]:
    rectified, positive = primitives.larger(primitives.constant(x.backend, 0, x.format), x)
    return add(rectified, add(rectified, x, times=-1)), rectified, positive


def _tail(magnitude: Value, function: Function, width: int, low: float) -> Value:
    """function(-magnitude) - low."""
    by_power = _coefficients(function, width, low)
    count, unit = len(by_power[0]) - 1, width << magnitude.scale
    pieces = Thresholds(magnitude, [unit * (piece + 1) for piece in range(count)])
    centres = [unit * piece + unit // 2 for piece in range(count)]
    picked = pieces.pick([1] * count + [0], [*centres, 0], *by_power)
    inside = primitives.ring_product(Elementwise(), magnitude, picked[0])
    offset = add(inside, picked[1].read_as(magnitude.format), times=-1)
    powers = powers_of(rescale(offset, WORKING, -2 / width))
    terms = primitives.ring_product(Elementwise(), powers, picked[3:].read_as(WORKING))
    return add(rescale(primitives.total(terms, [0]), WORKING), picked[2].read_as(WORKING))


@functools.cache
def _coefficients(function: Function, width: int, low: float) -> list[list[int]]:
    """By power and then by piece, in the ring. The last piece, which has no end, is zero."""
    pieces: list[list[float]] = []
    while not pieces or abs(_at(function, -width * len(pieces)) - low) > _NEGLIGIBLE:
        end = -width * len(pieces)
        constant, *rest = fit(function, (end - width, end))
        pieces.append([constant - low, *rest])
    pieces.append([0.0] * (DEGREE + 1))
    return [[round(c * 2**WORKING.scale) for c in each] for each in zip(*pieces, strict=True)]


@functools.cache
def _overshoot(function: Function, low: float) -> float:
    """How far a step goes past its ends, as the slope of GELU does."""
    left = function(torch.linspace(-8, 0, 8001, dtype=torch.float64))
    return max(0.0, low - left.min().item())


def _at(function: Function, point: float) -> float:
    return function(torch.tensor(point, dtype=torch.float64)).item()
