"""Secret numbers in floating point, for statistics in raw units.

A table's columns may be of any size, and so may a variance or a coefficient. A `Floating` is a
mantissa of 56 bits times a power of 16, both secret. Elements can have one exponent in common, as
a column's do (block floating point). That costs far less, and each is then right to 2^-52 of the
largest.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.functions.elementary import product_in
from hushtorch.tensors.functions.matrices import bits, times
from hushtorch.tensors.functions.reduction import Intervals, Normalised
from hushtorch.tensors.functions.tables import WORKING
from hushtorch.tensors.values import checks, logic, primitives, tournament
from hushtorch.tensors.values.arithmetic import add, negate, rescale, subtract
from hushtorch.tensors.values.backends import Backend
from hushtorch.tensors.values.launching import in_range
from hushtorch.tensors.values.products import halves, multiply
from hushtorch.tensors.values.value import EXACT, Format, Value

BITS = 56
MANTISSA = Format(BITS, BITS)
_DIGIT = 4
_DIGITS = BITS // _DIGIT
_LOG_BASE = _DIGIT * math.log(2)
_EXPONENT_OF_ZERO = -1000
"""Below that of any float, so that adding a zero shifts no digits out."""
_HALVINGS = 10
_FEW_DIGITS = 1 << 12

Real: TypeAlias = "Floating | float"


@dataclass(frozen=True)
class Floating:
    mantissa: Value
    """Whole numbers, of up to 2^56 in size."""
    exponent: Value
    """Of 16. It has as many dimensions as the mantissa, and length 1 in those of a block."""

    @staticmethod
    def of(x: Value, blocks: Sequence[int] = ()) -> "Floating":
        """With one exponent along each of the dimensions in `blocks`."""
        x = rescale(x, bits(-(-x.scale // _DIGIT) * _DIGIT))
        shape = tuple(1 if dim in blocks else length for dim, length in enumerate(x.shape))
        exponent = primitives.constant(x.backend, -x.scale // _DIGIT, EXACT, shape)
        return normalise(x.read_as(EXACT), exponent)

    @staticmethod
    def of_parts(whole: Value, fraction: Value) -> "Floating":
        """[rows, columns]: whole numbers plus fractions, with an exponent for each column."""
        large = Floating.of(whole, blocks=[0])
        small = Floating(fraction.read_as(EXACT), _constant(whole.backend, -_DIGITS)[None, None])
        exponent = logic.maximum(large.exponent, small.exponent)
        total = add(large.mantissa, small.mantissa_at(exponent))
        return Floating(checks.bounded(total, 2.0 ** (BITS + 1)), exponent)

    @staticmethod
    def constant(backend: Backend[Any], number: float) -> "Floating":
        exponent = -(-math.frexp(number)[1] // _DIGIT) - _DIGITS if number else _EXPONENT_OF_ZERO
        mantissa = round(math.ldexp(number, -_DIGIT * exponent))
        return Floating(_constant(backend, mantissa), _constant(backend, exponent))

    @staticmethod
    def exp(x: Value) -> "Floating":
        x = rescale(x, WORKING)
        digits = add(rescale(x, EXACT, 1 / _LOG_BASE), 1)
        rest = checks.bounded(add(x, digits, times=-_LOG_BASE), 3 * _LOG_BASE)
        return normalise(fine_exp(rest).read_as(EXACT), subtract(digits, _DIGITS))

    @staticmethod
    def concatenate(parts: Sequence["Floating"], dim: int) -> "Floating":
        parts = [each._apart_along(dim) for each in parts]
        shape = [*torch.broadcast_shapes(*(_with_one(p.exponent.shape, dim) for p in parts))]
        exponents = []
        for part in parts:
            shape[dim] = part.shape[dim]
            exponents.append(part.exponent.expand(tuple(shape)))
        mantissa = primitives.concatenate([each.mantissa for each in parts], dim)
        return Floating(mantissa, primitives.concatenate(exponents, dim))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mantissa.shape

    def __getitem__(self, slices: Any) -> "Floating":
        return self.view(lambda meta: meta[slices])

    def view(self, take_view: Callable[[Tensor], Tensor]) -> "Floating":
        """The same view of both parts. A block stays one."""
        exponent = self.exponent.expand(self.shape).view(take_view)
        steps = exponent.layout.strides
        firsts = tuple(slice(None) if step else slice(1) for step in steps)
        return Floating(self.mantissa.view(take_view), exponent[firsts])

    def transposed(self) -> "Floating":
        return self.view(Tensor.t)

    def take(self, positions: Tensor) -> "Floating":
        """The elements at these flat positions."""
        parts = self.mantissa, self.exponent.expand(self.shape)
        return Floating(*(primitives.take(each, positions) for each in parts))

    def __neg__(self) -> "Floating":
        return Floating(negate(self.mantissa), self.exponent)

    def __add__(self, other: Real) -> "Floating":
        other = self._like(other)
        exponent = logic.maximum(self.exponent, other.exponent)
        return normalise(add(self.mantissa_at(exponent), other.mantissa_at(exponent)), exponent)

    def __sub__(self, other: Real) -> "Floating":
        return self + -other

    def __mul__(self, other: Real) -> "Floating":
        other = self._like(other)
        product = times(self.mantissa, other.mantissa.read_as(MANTISSA), 0)
        product = checks.bounded(product, 2.0 ** (BITS + 4))
        return normalise(product, add(add(self.exponent, other.exponent), _DIGITS))

    def __truediv__(self, other: Real) -> "Floating":
        """A quotient by zero is zero."""
        return self * (other.reciprocal() if isinstance(other, Floating) else 1 / other)

    def __abs__(self) -> "Floating":
        return Floating(logic.magnitude_and_sign(self.mantissa)[0], self.exponent)

    def is_positive(self) -> Value:
        return logic.less(0, self.mantissa)

    def is_zero(self) -> Value:
        return logic.equal(self.mantissa, 0)

    def is_negligible(self) -> Value:
        """Whether it is zero, or so far below its block's largest that few digits are left."""
        return logic.less(abs(self).mantissa, _FEW_DIGITS)

    def where(self, bit: Value) -> "Floating":
        """Zero where the bit is not set."""
        return normalise(logic.select(bit, self.mantissa), self.exponent)

    def reciprocal(self) -> "Floating":
        """That of zero is zero."""
        x, quarters = self.unblocked(), Format(BITS - _DIGIT, BITS - _DIGIT)
        size, sign = logic.magnitude_and_sign(x.mantissa)
        size = logic.maximum(size, 1 << quarters.scale).read_as(quarters)
        inverse = Normalised(size, quarters.scale, BITS).power(-1, MANTISSA)
        for _ in range(2):  # Newton's method.
            error = subtract(1, product_in(MANTISSA, size, inverse))
            inverse = checks.bounded(add(inverse, product_in(MANTISSA, inverse, error)), 1.001)
        signed = logic.select(logic.invert(x.is_zero()), multiply(inverse.read_as(EXACT), sign))
        return normalise(signed, subtract(1 - 2 * _DIGITS, x.exponent))

    def log(self) -> Value:
        """Within 2e-7, for positive numbers."""
        return add(Normalised(self.mantissa).log(WORKING), self.exponent, times=_LOG_BASE)

    def power(self, exponent: float) -> "Floating":
        """Of the magnitude. That of zero is zero."""
        size, is_zero = abs(self), self.is_zero()
        logarithm = logic.select(logic.invert(is_zero), size.log())
        return Floating.exp(rescale(logarithm, WORKING, exponent)).where(logic.invert(is_zero))

    def sum(self, dim: int) -> "Floating":
        """It keeps the dimension, with length 1."""
        return self.blocked(dim)._map(lambda x: primitives.total(x, [dim], keepdim=True))

    def sums_over(self, groups: Value) -> "Floating":
        """[groups, columns]: the sums of the rows that each column of the bits selects."""
        return self.blocked(0)._map(
            lambda x: primitives.ring_product(Matmul(), groups.movedim(0, 1), x)
        )

    def squares_over(self, groups: Value) -> "Floating":
        """The same for the squares, of which none is rounded, however small."""
        x = self.blocked(0)
        high, low = halves(x.mantissa, BITS // 2)
        terms = [multiply(low, low), multiply(multiply(high, low), 2), multiply(high, high)]
        twice = add(x.exponent, x.exponent)
        sums = [
            Floating(term, add(twice, place * _DIGITS // 2)).sums_over(groups)
            for place, term in enumerate(terms)
        ]
        return sums[0] + sums[1] + sums[2]

    def __matmul__(self, other: "Floating") -> "Floating":
        terms = self.blocked(1)[:, :, None] * other.blocked(0)[None]
        return terms.sum(1)[:, 0]

    def blocked(self, dim: int) -> "Floating":
        """With one exponent along this dimension."""
        if self.exponent.shape[dim] == 1:
            return self
        exponent = _highest(self.exponent, dim)
        return Floating(self.mantissa_at(exponent), exponent)

    def unblocked(self) -> "Floating":
        """Each element with its own exponent, and a mantissa of zero or from 2^52 up."""
        return normalise(self.mantissa, self.exponent.expand(self.shape))

    def canonical(self) -> "Floating":
        """In a form that tells nothing but its numbers, for a reveal."""
        x = self.unblocked()
        return Floating(x.mantissa, logic.select(logic.invert(x.is_zero()), x.exponent))

    def mantissa_at(self, exponent: Value) -> Value:
        """For an exponent that is at most 1 below its own, unless the numbers are zero."""
        dropped = subtract(exponent, self.exponent)
        factors = [1 << BITS - _DIGIT * digits for digits in range(-1, _DIGITS + 1)]
        factor = Intervals.between(dropped, range(_DIGITS + 2)).pick([*factors, 0])[0]
        mantissa = times(self.mantissa, factor.read_as(MANTISSA), 0)
        return checks.bounded(mantissa, min(self.mantissa.bound * 2**_DIGIT + 1, 2.0**61))

    def fixed(self, format: Format) -> Value:
        """In fixed point, at a scale that 4 divides. It must fit in 60 bits."""
        exponent = _constant(self.mantissa.backend, -format.scale // _DIGIT)
        is_too_large = logic.less(add(exponent, 1), self.exponent)
        problem = f"overflow: a value is past {2.0 ** (60 - format.scale):.0e}. Scale it down."
        value = self.mantissa_at(exponent).read_as(format)
        return checks.flag(value, is_too_large, problem, is_error=True)

    def _like(self, other: Real) -> "Floating":
        if isinstance(other, Floating):
            return other
        return Floating.constant(self.mantissa.backend, other)

    def _apart_along(self, dim: int) -> "Floating":
        shape = [*self.exponent.shape]
        shape[dim] = self.shape[dim]
        return Floating(self.mantissa, self.exponent.expand(tuple(shape)))

    def _map(self, linear: Callable[[Value], Value]) -> "Floating":
        """A sum of mantissas would overflow, so their high and low halves are summed apart."""
        sums = [*map(linear, halves(self.mantissa, BITS // 2))]
        exponent = self.exponent.expand(sums[0].shape)
        return normalise(sums[0], add(exponent, _DIGITS // 2)) + normalise(sums[1], exponent)


def normalise(mantissa: Value, exponent: Value) -> Floating:
    """Shifts any whole numbers, so that the largest of each block is from 2^52 to 2^56."""
    size = logic.magnitude_and_sign(mantissa := in_range(mantissa))[0]
    exponent = exponent[(None,) * (mantissa.ndim - exponent.ndim)]
    for dim, length in enumerate(exponent.shape):
        size = _highest(size, dim) if length == 1 else size
    lengths = range(1, _DIGITS + 3)
    digits = Intervals.between(size, [1 << _DIGIT * (length - 1) for length in lengths])
    factors = [0, *(1 << _DIGIT * (lengths[-1] - length) for length in lengths)]
    factor = digits.pick(factors)[0].read_as(Format(2 * _DIGIT, 2 * _DIGIT))
    shifted = checks.bounded(times(mantissa, factor, 0), 2.0**BITS)
    change = digits.pick([_EXPONENT_OF_ZERO, *(length - _DIGITS for length in lengths)])[0]
    return Floating(shifted, add(exponent, change))


@checks.proven()
def fine_exp(x: Value) -> Value:
    """exp(x) for x from -64 to 0, with 56 fractional bits. 25 rounds.

    It is within 1e-16, and 1e-9 of its size from -10 up, where a table is only within 1e-7.
    """
    small, result = rescale(x, MANTISSA, 2.0**-_HALVINGS), None
    for order in (4, 3, 2, 1):  # Taylor's series, by Horner's rule.
        term = rescale(small, MANTISSA, 1 / order)
        result = add(1, product_in(MANTISSA, term, result) if result else term)
    assert result
    for _ in range(_HALVINGS):
        result = checks.bounded(result, 1.001)
        result = product_in(MANTISSA, result, result)
    return checks.bounded(result, 1.001)


def decode(mantissa: Tensor, exponent: Tensor) -> Tensor:
    """From the revealed parts to float64."""
    return torch.ldexp(mantissa.double(), _DIGIT * exponent.double())


def _highest(x: Value, dim: int) -> Value:
    return tournament.highest(x.movedim(dim, 0))[None].movedim(0, dim)


def _constant(backend: Backend[Any], number: int) -> Value:
    return primitives.constant(backend, number, EXACT)


def _with_one(shape: Sequence[int], dim: int) -> list[int]:
    return [1 if place == dim else length for place, length in enumerate(shape)]
