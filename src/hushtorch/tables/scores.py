"""Columns less their means and over their norms, whose products are exact and cannot overflow."""

from typing import NamedTuple

from hushtorch.ring.bilinear import Matmul
from hushtorch.tables.floating import BITS, MANTISSA, Floating, normalise
from hushtorch.tensors.functions.matrices import times
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import subtract
from hushtorch.tensors.values.value import EXACT, Format, Value

SCORE = Format(30, 30)
_ROUNDING_DIGITS = 12
"""A column is constant if its deviations are so many hexadecimal digits below its values."""


class UnitScores(NamedTuple):
    values: Value
    """(x - centre) * gain, and zero in a gap. A column's norm is about 1, or it is all zero."""
    centre: Floating
    gain: Floating


def count(bits: Value) -> Value:
    """[1, columns]"""
    return primitives.total(bits, [0], keepdim=True)


def mean(x: Floating, is_present: Value) -> Floating:
    """[1, columns], for values that are zero in their gaps."""
    return x.sum(0) / Floating.of(count(is_present))


def scores(x: Floating, is_present: Value, centre: Floating) -> UnitScores:
    """For [rows, columns] with an exponent for each column, and a centre within their range."""
    shifted = subtract(x.mantissa, centre.mantissa_at(x.exponent))
    deviations = normalise(logic.select(is_present, shifted), x.exponent)
    varies = logic.less(subtract(x.exponent, _ROUNDING_DIGITS), deviations.exponent)

    coarse_bits = (61 - x.shape[0].bit_length()) // 2
    coarse = primitives.truncate(deviations.mantissa, 2.0 ** (coarse_bits - BITS), EXACT)
    by_column = coarse.movedim(0, 1)
    squares = primitives.ring_product(Matmul(), by_column[:, None], by_column[:, :, None])
    norm = 2.0 ** (SCORE.scale + coarse_bits)
    factor = Normalised(squares[None, :, 0, 0]).power(-0.5, EXACT, times=norm)
    factor = checks.bounded(logic.select(varies, factor), 2.0 ** (SCORE.scale + 5))
    values = times(deviations.mantissa, factor.read_as(MANTISSA), 0).read_as(SCORE)
    gain = normalise(factor, subtract(0, deviations.exponent)) * 2.0 ** -(BITS + SCORE.scale)
    return UnitScores(checks.bounded(values, 1.01), centre, gain)


@checks.proven()
def dots(left: Value, right: Value) -> Value:
    """left.T @ right, with no rounding. It fits if the columns' norms are about 1."""
    return primitives.ring_product(Matmul(), left.movedim(0, 1), right)


def squared_deviations(x: Floating, is_present: Value, groups: Value, counts: Floating) -> Floating:
    """[groups, columns]: the sum of the squared distances from the group's own mean.

    `groups` has a column of bits for each, of which a row has at most one.
    """
    means = x.sums_over(groups) / counts
    with checks.proven():
        own = primitives.ring_product(Matmul(), groups, means.mantissa_at(x.exponent))
        shifted = logic.select(is_present, subtract(x.mantissa, own))
    squares = Floating(checks.bounded(shifted, 2.0 ** (BITS + 2)), x.exponent).squares_over(groups)
    rounding = means * means * counts * 16.0 ** (-2 * _ROUNDING_DIGITS)
    return squares.where((squares - rounding).is_positive())
