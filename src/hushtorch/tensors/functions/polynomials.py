"""Polynomials of degree 8 on [-1, 1], fitted at Chebyshev points."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import add
from hushtorch.tensors.values.products import multiply, product
from hushtorch.tensors.values.value import Format, Value

WORKING = Format(30, 30)
DEGREE = 8
SLACK = 1e-5
"""More than a fit and its rounding can add to a result of about 1."""

Function: TypeAlias = Callable[[Tensor], Tensor]
"""On plain float64 tensors. Fits are cached by it, so it must be the same object each time."""


@checks.proven()
def powers_of(t: Value) -> Value:
    """[8, ...]: t, t^2 and so on, for t from -1 to 1. 6 rounds."""
    powers = t[None]
    while powers.shape[0] < DEGREE:
        powers = primitives.concatenate([powers, multiply(powers, powers[-1:])], 0)
    return checks.bounded(powers, 1 + SLACK)


@checks.proven()
def approximate(function: Function, interval: tuple[float, float], powers: Value) -> Value:
    """The function on an interval, from the powers of a t that runs across it. 1 round."""
    constant, *coefficients = fit(function, interval)
    shape = powers.shape[1:]
    columns = primitives.reshape(powers, (DEGREE, math.prod(shape)))
    weighted = product(Matmul(), torch.tensor([coefficients], dtype=torch.float64), columns)
    return primitives.reshape(add(weighted, constant), shape)


def bounded_function(result: Value, largest: float) -> Value:
    """Bounds a new result by its function's largest value, with room for the fit and rounding."""
    return checks.bounded(result, largest * (1 + SLACK) + 2.0 ** (1 - result.scale))


@functools.lru_cache(maxsize=512)
def fit(function: Function, interval: tuple[float, float]) -> list[float]:
    series = Chebyshev.interpolate(
        lambda points: function(torch.from_numpy(points)).numpy(), DEGREE, domain=interval
    )
    coefficients = [float(each) for each in Chebyshev(series.coef).convert(kind=Polynomial).coef]
    return coefficients + [0.0] * (DEGREE + 1 - len(coefficients))
