"""Range reduction: finding which interval a secret is in, and looking up what belongs to it."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS, limit
from hushtorch.tensors.functions.polynomials import (
    SLACK,
    WORKING,
    Function,
    approximate,
    bounded_function,
    powers_of,
)
from hushtorch.tensors.values import checks, logic, primitives, residuals
from hushtorch.tensors.values.arithmetic import add, rescale, weighted_sum
from hushtorch.tensors.values.products import product
from hushtorch.tensors.values.residuals import Residual
from hushtorch.tensors.values.value import EXACT, Format, Value

RADIX = 8
_ONE = 1 << WORKING.scale
_HUGE_BITS = 200


class Thresholds:
    """Compares with all of some rising ring values at once. 4 rounds."""

    @checks.proven()
    def __init__(self, x: Value, thresholds: Sequence[int]) -> None:
        self._shape = x.shape
        below = torch.tensor(thresholds, dtype=torch.int64).view(-1, *[1] * x.ndim) - 1
        reached = primitives.compare("less", primitives.store(x.backend, below, x.format), x)
        self._reached = primitives.reshape(reached, (len(thresholds), math.prod(x.shape)))

    def reached(self, index: int) -> Value:
        """The bit that says that x is at least that threshold."""
        return primitives.reshape(self._reached[index], self._shape)

    @checks.proven()
    def split(self, bit: Value) -> None:
        """From now on a table has two halves, and the second is for where the bit is set."""
        row = primitives.reshape(bit, (1, math.prod(self._shape)))
        both = primitives.ring_product(Elementwise(), self._reached, row)
        either = weighted_sum((1, self._reached), (1, row), (-1, both))
        self._reached = primitives.concatenate([either, row, both], 0)

    @checks.proven()
    def pick(self, *tables: Sequence[int]) -> Value:
        """[tables, ...]: each table's entry for the number of thresholds reached. No rounds."""
        entries = torch.tensor(tables, dtype=torch.int64)
        picked = add(product(Matmul(), entries.diff(), self._reached), entries[:, :1])
        largest = max(abs(entry) for table in tables for entry in table)
        return checks.bounded(primitives.reshape(picked, (len(tables), *self._shape)), largest)

    def scale(self, x: Value, factors: Sequence[float], format: Format, largest: float) -> Value:
        """x, at the working scale and at most 1 in size, times a factor of any size. 2 rounds.

        `largest` is the most that the result can be. If that might not fit, it is checked.
        """
        in_ring = [min(math.ldexp(each, format.scale - WORKING.scale), 2.0**61) for each in factors]
        whole, fraction = [int(each) for each in in_ring], [round(f % 1 * _ONE) for f in in_ring]
        with checks.proven(fits(largest, format.scale)):
            picked = self.pick(whole, fraction)
            parts = primitives.ring_product(Elementwise(), picked, x.read_as(EXACT))
            scaled = add(parts[0], primitives.truncate(parts[1], 1 / _ONE, EXACT))
        return bounded_function(scaled.read_as(format), largest)


class Normalised:
    """A value as u * 2^e, with 1 <= u < 2. 17 rounds, and 5 more with a residual.

    e is found in base 8: first the byte that has the leading bit, and then the bit. If the ring
    values are known to be from 2^low to 2^high, and that is one byte, 5 rounds are saved.

    Values below zero count as zero, unless it `is_signed`. That takes 4 rounds more, and then the
    functions are those of the magnitude, with the sign put back on a power.
    """

    @checks.proven()
    def __init__(
        self,
        x: Value,
        low: int = 0,
        high: int = RANGE_BITS,
        residual: Residual | None = None,
        is_signed: bool = False,
        finds_negative: bool = False,
    ) -> None:
        self._width = width = min(RADIX, high - low)
        starts = [*reversed(range(high - width, low - width, -width))]
        self.smallest = math.ldexp(residual.smallest if residual else 2**low, -x.scale)
        """No value but zero is less in size."""
        lacking = math.ldexp(2 * residual.size if residual else 0, -x.scale)
        self.largest = min(x.bound, math.ldexp(1, high - x.scale)) + lacking
        self._exponents: list[int | None] = [None] * (1 + finds_negative)

        """For each entry of a table of bytes, the least e that it stands for. None is for zero."""
        self._exponents += [start - x.scale for start in starts]
        self._bytes, self.sign, is_small = None, None, None
        x, bottom = x.read_as(EXACT), high - width
        if residual:
            x, is_small = residuals.refine(x, residual)
            self._exponents += [e if e is None else e - residual.bits for e in self._exponents]
        if is_signed:
            x, self.sign = logic.magnitude_and_sign(x)
        if len(starts) > 1:
            edges = [0] * finds_negative + [1 << max(0, start) for start in starts]
            self._bytes, zeros = Thresholds(x, edges), 1 + finds_negative
            self._lowest_bits = [self._bytes.reached(index) for index in range(zeros)]
            shifts = [0] * zeros + [1 << (bottom - start) for start in starts]
            picked = self._bytes.pick(shifts, [1 << bottom] * zeros + [0] * len(starts))
            x = add(primitives.ring_product(Elementwise(), x, picked[0]), picked[1])
            if is_small:
                self._bytes.split(is_small)
        self._bits = Thresholds(x, [1 << (bottom + bit) for bit in range(1, width)])
        shift = self._bits.pick([1 << (width - 1 - bit) for bit in range(width)])[0]
        shifted = primitives.ring_product(Elementwise(), x, shift)
        self._powers = powers_of(add(rescale(shifted, WORKING, 2.0 ** (2 - high)), -3))

    @property
    def is_zero(self) -> Value:
        """The bit that says that it counts as zero."""
        return logic.invert(self._lowest_bits[-1])

    @property
    def is_negative(self) -> Value:
        """Needs `finds_negative`, which adds a comparison, but no round."""
        not_negative, _ = self._lowest_bits
        return logic.invert(not_negative)

    @property
    def exponents(self) -> list[int]:
        """The least e of each byte that can have the leading bit, in rising order."""
        lowest = math.log2(self.smallest) - self._width
        highest = math.log2(max(self.largest, self.smallest))
        return sorted({e for e in self._exponents if e is not None and lowest < e <= highest})

    @checks.proven()
    def log(self, format: Format, at_zero: float = 0) -> Value:
        """Within 1e-7. 3 rounds."""
        by_bit = [round(bit * math.log(2) * _ONE) for bit in range(self._width)]
        logs = self._by_byte(lambda e: e * math.log(2), at_zero)
        by_byte = [round(each * _ONE) for each in logs]
        start = self._bytes.pick(by_byte)[0] if self._bytes else by_byte[-1]
        whole = add(self._bits.pick(by_bit)[0], start).read_as(WORKING)
        logarithm = rescale(add(approximate(torch.log, (1, 2), self._powers), whole), format)
        return bounded_function(logarithm, max(map(abs, logs)) + self._width)

    def power(self, exponent: float, format: Format, at_zero: float = 0, times: float = 1) -> Value:
        """For an exponent from -1 to 1. Within 1e-6 of its size, and 2 units. Up to 5 rounds."""
        peak = abs(times) * self.peak(exponent)
        shift = self._width if exponent > 0 else 0
        by_byte = self._by_byte(lambda e: abs(times) * two_to(exponent * (e + shift)), abs(at_zero))
        if self._bytes is None:
            with checks.proven(fits(peak, format.scale)):
                scaled = rescale(
                    self._mantissa(exponent), format, math.copysign(by_byte[-1], times)
                )
            return bounded_function(scaled, peak)
        mantissa = self._working_mantissa(exponent, int(math.copysign(1, times)))
        return self._bytes.scale(mantissa, by_byte, format, max(peak, abs(at_zero)))

    def reciprocals(self, parts: Sequence[tuple[Sequence[int], Format]]) -> list[Value]:
        """For each part, 1 / x in that format if x's byte is among those exponents, or else zero.

        No one format has the digits of every reciprocal.
        """
        assert self._bytes is not None
        mantissa, results = self._working_mantissa(-1), []
        for exponents, format in parts:
            factors = [
                two_to(-e) if e is not None and e in exponents else 0 for e in self._exponents
            ]
            peak = min(self.peak(-1), max(factors))
            results.append(self._bytes.scale(mantissa, factors, format, peak))
        return results

    def peak(self, exponent: float) -> float:
        """The most that this power can be."""
        end = max(self.largest, self.smallest) if exponent > 0 else self.smallest
        return two_to(exponent * math.log2(end))

    @checks.proven()
    def _mantissa(self, exponent: float) -> Value:
        """The power of what is left of x once its byte is taken out, scaled to at most 1."""
        shift = self._width if exponent > 0 else 0
        by_bit = [round(2.0 ** (exponent * (bit - shift)) * _ONE) for bit in range(self._width)]
        shrunk = self._bits.pick(by_bit)[0]
        if self.sign:
            shrunk = primitives.ring_product(Elementwise(), shrunk, self.sign)
        raised = approximate(_raise_to(exponent), (1, 2), self._powers)
        return primitives.ring_product(Elementwise(), raised, shrunk.read_as(WORKING))

    @checks.proven()
    def _working_mantissa(self, exponent: float, sign: int = 1) -> Value:
        return bounded_function(rescale(self._mantissa(exponent), WORKING, sign), 1)

    def _by_byte(self, entry: Callable[[int], float], at_zero: float) -> list[float]:
        return [at_zero if e is None else entry(e) for e in self._exponents]


def fits(size: float, scale: int) -> bool:
    """Whether a function's result of up to that size is in range."""
    return size * (1 + 2 * SLACK) < limit(scale)


def two_to(exponent: float) -> float:
    """It stops at a size that no ring value has, so that it cannot overflow a float."""
    return math.exp2(min(exponent, _HUGE_BITS))


@functools.lru_cache(maxsize=256)
def _raise_to(exponent: float) -> Function:
    def raised(base: Tensor) -> Tensor:
        return base**exponent

    return raised
