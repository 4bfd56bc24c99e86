"""Range reduction: finding which interval a secret is in, and looking up what belongs to it."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hushtorch import protocols
from hushtorch.protocols.leading_digit import MANTISSA_SCALE, PLACES, SPREAD
from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS, limit
from hushtorch.tensors.functions.tables import (
    SLACK,
    WORKING,
    Domain,
    Function,
    bounded_function,
    look_up,
)
from hushtorch.tensors.values import checks, logic, primitives, residuals
from hushtorch.tensors.values.arithmetic import add, rescale, subtract
from hushtorch.tensors.values.launching import launch_all, op_of
from hushtorch.tensors.values.products import multiply, product
from hushtorch.tensors.values.residuals import Residual
from hushtorch.tensors.values.value import EXACT, Format, Value

MANTISSAS = Domain(1, 2**SPREAD)
RELATIVE_ERROR = 3e-7
"""Of a table of a power."""
_ONE = 1 << WORKING.scale
_HUGE_BITS = 200


class Intervals:
    """Which of some intervals each element is in, as rows of bits of which one is set."""

    def __init__(self, one_hot: Value) -> None:
        self._shape = one_hot.shape[1:]
        self._rows = primitives.reshape(one_hot, (one_hot.shape[0], math.prod(self._shape)))
        self._is_second_half: Value | None = None

    @staticmethod
    @checks.proven()
    def between(x: Value, edges: Sequence[int]) -> "Intervals":
        """An interval starts at each of these rising ring values, and one ends at the first."""
        below = torch.tensor(edges, dtype=torch.int64).view(-1, *[1] * x.ndim) - 1
        reached = primitives.compare(
            "less", primitives.store(x.backend, below, x.format, is_public=True), x
        )
        ends = [primitives.constant(x.backend, n, EXACT, (1, *x.shape)) for n in (1, 0)]
        steps = primitives.concatenate([ends[0], reached, ends[1]], 0)
        return Intervals(logic.as_bit(subtract(steps[:-1], steps[1:])))

    def __getitem__(self, index: int) -> Value:
        return primitives.reshape(self._rows[index], self._shape)

    def split(self, bit: Value) -> None:
        """From now on a table has two halves, and the second is for where the bit is set."""
        self._is_second_half = bit

    @checks.proven()
    def pick(self, *tables: Sequence[int]) -> Value:
        """[tables, ...]: each table's entry for the interval. No rounds, or 1 if it is split."""
        entries = torch.tensor(tables, dtype=torch.int64)
        if self._is_second_half is None:
            picked = self._weighted(entries)
        else:
            first, second = entries.chunk(2, 1)
            change = multiply(self._weighted(second - first), self._is_second_half)
            picked = add(self._weighted(first), change)
        return checks.bounded(picked, max(abs(entry) for table in tables for entry in table))

    def scale(self, x: Value, factors: Sequence[float], format: Format, largest: float) -> Value:
        """x, at the working scale and at most 1 in size, times a factor of any size. 2 rounds.

        `largest` is the most that the result can be. If that might not fit, it is checked.
        """
        in_ring = [min(math.ldexp(each, format.scale - WORKING.scale), 2.0**61) for each in factors]
        x = x.read_as(EXACT)
        with checks.proven(fits(largest, format.scale)):
            if max(in_ring) < 2:
                picked = self.pick([round(each * _ONE) for each in in_ring])[0]
                scaled = primitives.rounded_product(Elementwise(), picked, x, 1 / _ONE, EXACT)
            else:
                picked = self.pick([*map(int, in_ring)], [round(f % 1 * _ONE) for f in in_ring])
                parts = primitives.ring_product(Elementwise(), picked, x)
                scaled = add(parts[0], primitives.truncate(parts[1], 1 / _ONE, EXACT))
        return bounded_function(scaled.read_as(format), largest)

    def _weighted(self, entries: Tensor) -> Value:
        return primitives.reshape(
            product(Matmul(), entries, self._rows), (len(entries), *self._shape)
        )


class Normalised:
    """A value as u * 2^e, with 1 <= u < 32. 5 rounds, and 5 more with a residual.

    If the ring values are known to be from 2^low to 2^high, and that is so narrow, there are none.

    Values below zero count as zero, unless it `is_signed`. Then the functions are those of the
    magnitude, with the sign put back on a power.
    """

    @checks.proven()
    def __init__(
        self,
        x: Value,
        low: int = 0,
        high: int = RANGE_BITS,
        residual: Residual | None = None,
        is_signed: bool = False,
    ) -> None:
        self.smallest = math.ldexp(residual.smallest if residual else 2**low, -x.scale)
        """No value but zero is less in size."""
        lacking = math.ldexp(2 * residual.size if residual else 0, -x.scale)
        self.largest = min(x.bound, math.ldexp(1, high - x.scale)) + lacking
        self.digits: Intervals | None = None
        self.sign: Value | None = None
        self._mantissa_powers: dict[object, Value] = {}
        self._exponents: list[int | None]
        """The e of each of the digits' intervals. None is for zero."""
        if high - low <= SPREAD:
            self._exponents, self._mantissa = [low - x.scale], x.read_as(Format(low, low))
            return

        self._exponents = [*(place - x.scale for place in PLACES), None]
        x, is_small = x.read_as(EXACT), None
        if residual:
            x, is_small = residuals.refine(x, residual)
            self._exponents += [e if e is None else e - residual.bits for e in self._exponents]
        op = op_of(protocols.LeadingDigit(is_signed), x)
        rows, is_negative, mantissa = launch_all(x.backend, op, x.shape, EXACT)
        rows = Value.stored(x.backend, rows.buffer.handle, (len(PLACES) + 1, *x.shape), EXACT)
        self.digits = Intervals(logic.as_bit(rows))
        self._mantissa = mantissa.read_as(Format(MANTISSA_SCALE, MANTISSA_SCALE))
        self.is_zero, self.is_negative = self.digits[-1], logic.as_bit(is_negative)
        """The first says that it counts as zero."""
        if is_small:
            self.digits.split(is_small)
        if is_signed:
            self.sign = checks.bounded(add(1, self.is_negative, times=-2), 1)

    @property
    def exponents(self) -> list[int]:
        """Each e that it can have, in rising order."""
        lowest = math.log2(self.smallest) - SPREAD
        highest = math.log2(max(self.largest, self.smallest))
        return sorted({e for e in self._exponents if e is not None and lowest < e <= highest})

    @checks.proven()
    def log(self, format: Format, at_zero: float = 0) -> Value:
        """4 rounds."""
        logs = self.by_exponent(lambda e: e * math.log(2), at_zero)
        # A rounded multiple of log 2 would be a bias, so the sum is rounded instead.
        fine = max(WORKING, Format(format.scale, format.scale))
        in_ring = [round(math.ldexp(each, fine.scale)) for each in logs]
        whole = self.digits.pick(in_ring)[0].read_as(fine) if self.digits else logs[0]
        rest = look_up(self._mantissa, torch.log, MANTISSAS, fine, digits_of=format)
        logarithm = add(rest, whole)
        return bounded_function(rescale(logarithm, format), max(map(abs, logs)) + SPREAD)

    def power(self, exponent: float, format: Format, at_zero: float = 0, times: float = 1) -> Value:
        """For an exponent from -1 to 1. Within 1e-6 of its size, and 2 units.

        5 rounds, and one more with a sign.
        """
        peak = abs(times) * self.peak(exponent)
        shift = SPREAD if exponent > 0 else 0
        factors = self.by_exponent(
            lambda e: abs(times) * two_to(exponent * (e + shift)), abs(at_zero)
        )
        mantissa = self.mantissa_power(exponent)
        if self.digits is None:
            with checks.proven(fits(peak, format.scale)):
                scaled = rescale(mantissa, format, math.copysign(factors[0], times))
            return bounded_function(scaled, peak)
        mantissa = rescale(mantissa, WORKING, int(math.copysign(1, times)))
        return self.digits.scale(mantissa, factors, format, max(peak, abs(at_zero)))

    def reciprocals(self, parts: Sequence[tuple[Sequence[int], Format]]) -> list[Value]:
        """For each part, 1 / x in that format if x's e is among those exponents, or else zero.

        No one format has the digits of every reciprocal.
        """
        assert self.digits is not None
        results = []
        for exponents, format in parts:
            factors = [
                two_to(-e) if e is not None and e in exponents else 0 for e in self._exponents
            ]
            peak = min(self.peak(-1), max(factors))
            results.append(self.digits.scale(self.mantissa_power(-1), factors, format, peak))
        return results

    def peak(self, exponent: float) -> float:
        """The most that this power can be."""
        end = max(self.largest, self.smallest) if exponent > 0 else self.smallest
        return two_to(exponent * math.log2(end))

    @checks.proven()
    def mantissa_power(
        self, exponent: float, error: float = RELATIVE_ERROR, format: Format = WORKING
    ) -> Value:
        """The power of u with the sign, or for a positive exponent of u / 32, so at most 1."""
        if (key := (exponent, error, format)) not in self._mantissa_powers:
            power = look_up(self._mantissa, raise_to(exponent), MANTISSAS, format, error)
            if self.sign:
                power = add(power, primitives.select(self.is_negative, power), times=-2)
            self._mantissa_powers[key] = bounded_function(power, 1)
        return self._mantissa_powers[key]

    def by_exponent(self, entry: Callable[[int], float], at_zero: float) -> list[float]:
        """A table for the digits."""
        return [at_zero if e is None else entry(e) for e in self._exponents]


def fits(size: float, scale: int) -> bool:
    """Whether a function's result of up to that size is in range."""
    return size * (1 + 2 * SLACK) < limit(scale)


def two_to(exponent: float) -> float:
    """It stops at a size that no ring value has, so that it cannot overflow a float."""
    return math.exp2(min(exponent, _HUGE_BITS))


@functools.lru_cache(maxsize=256)
def raise_to(exponent: float) -> Function:
    def raised(base: Tensor) -> Tensor:
        return (base / MANTISSAS.span if exponent > 0 else base) ** exponent

    return raised
