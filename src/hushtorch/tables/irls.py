"""Iteratively reweighted least squares, for a fixed number of steps, with nothing revealed.

The columns are made orthonormal first, so that only the weights can make a step ill-conditioned.
Each step corrects the coefficients from an exact gradient, so its rounding does not last.
"""

import math
from dataclasses import dataclass

from hushtorch.ring.bilinear import Matmul
from hushtorch.tables import scores
from hushtorch.tables.families import LINEAR, MEAN, Family
from hushtorch.tables.scores import SCORE
from hushtorch.tensors.functions import matrices
from hushtorch.tensors.functions.elementary import product_in
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, rescale, subtract
from hushtorch.tensors.values.products import halves
from hushtorch.tensors.values.value import Format, Value

COLLINEAR = 1e-10
"""A column counts as collinear if those before it leave about this share of its variance."""
_NO_WEIGHT = 2.0**-36
_GRADIENT = Format(44, 44)
_HALF_BITS = 20
_FEW_COLUMNS = 12
"""For so few, an exact inverse costs no more than a rough one."""
_ROUGH, _ROUGH_ERROR = Format(48, 48), 1e-3


@dataclass(frozen=True)
class Basis:
    columns: Value
    """[rows, p]: z @ transform. Each has norm 1, or is zero if it is collinear."""
    transform: Value
    is_kept: Value


@dataclass(frozen=True)
class Solution:
    """In the coordinates of the basis. Vectors are columns."""

    coefficients: Value
    predictor: Value
    step: Value
    """The last one. The fields below are from just before it."""
    residuals: Value
    gradient: Value
    hessian: Value
    inverse: Value
    has_weight: Value
    """For each column, whether the rows that tell it from the others still have any."""


@checks.proven()
def orthonormal(z: Value) -> Basis:
    steps = matrices.eliminate(scores.dots(z, z)[None], COLLINEAR)
    transform = rescale(matrices.cholesky_factors(steps)[1][0], SCORE)
    columns = primitives.rounded_product(Matmul(), z, transform, 2.0**-SCORE.scale, SCORE)
    return Basis(checks.bounded(columns, 1.01), transform, logic.as_bit(steps.is_kept[0]))


def solve(q: Value, family: Family, offset: Value | None, is_used: Value, steps: int) -> Solution:
    coefficients = primitives.constant(q.backend, 0, LINEAR, (q.shape[1], 1))
    predictor = family.start
    for done in range(steps):
        mean, root = family.at(predictor)
        residuals = logic.select(is_used, subtract(family.outcome, mean))
        if not done:  # The start is not a combination of the columns, so this step fits it too.
            missing = subtract(predictor, offset or 0)
            weighted = product_in(MEAN, product_in(MEAN, missing, root), root)
            residuals = add(residuals, weighted)
        gradient = _times(q.movedim(0, 1), residuals, _GRADIENT)
        weighted = product_in(SCORE, q, checks.bounded(root, 1.001))
        hessian = rescale(scores.dots(weighted, weighted), matrices.bits(matrices.FINEST))
        if done < steps - 1 and q.shape[1] > _FEW_COLUMNS:
            inverse = _rough_inverse(hessian, family.least_weight)
        else:
            inverse, _, has_weight = matrices.inverse_and_pivots(hessian, _NO_WEIGHT)
        terms = product_in(LINEAR, inverse, gradient.movedim(0, 1))
        step = primitives.total(terms, [1], keepdim=True)
        coefficients = add(coefficients, step)
        predictor = add(_times(q, coefficients, LINEAR), offset or 0)
    return Solution(
        coefficients, predictor, step, residuals, gradient, hessian, inverse, has_weight
    )


@checks.proven()
def _rough_inverse(a: Value, least: float) -> Value:
    """By the scaled Newton-Schulz iteration, in far fewer rounds than elimination takes.

    The eigenvalues must be up to about 1. Any below `least` are taken as larger than they are.
    """
    size, largest = a.shape[0], 64 / least
    scale = min(_ROUGH.scale, _ROUGH.scale + 10 - math.ceil(math.log2(largest)))
    a = rescale(a, _ROUGH)[None]
    # X A is stacked on X, so that one product takes both a step further.
    both = primitives.concatenate([a, matrices.identity(a, size, scale).read_as(_ROUGH)], 1)
    while least < 1 - _ROUGH_ERROR:
        ends = 1 + max(least, 1 / 16)  # A lower aim would shrink the largest too far.
        gain = 4 / ends**2
        rest = matrices.from_identity(both[:, :size], ends)
        both = matrices.matmul(both, rest, _ROUGH.scale, gain)
        least = gain * min(least * (ends - least), ends - 1)
    return checks.bounded(both[0, size:].read_as(matrices.bits(scale)), largest)


def _times(matrix: Value, vector: Value, format: Format) -> Value:
    """The product would not fit the ring, so the vector's halves are multiplied apart."""
    both = primitives.concatenate(halves(vector, _HALF_BITS), 1)
    products = primitives.ring_product(Matmul(), matrix, both)
    unit = 2.0**-vector.scale
    high = rescale(products[:, :1], format, unit * 2**_HALF_BITS)
    return add(high, rescale(products[:, 1:], format, unit))
