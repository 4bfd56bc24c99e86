"""Range reduction: finding which interval a secret is in, and looking up what belongs to it."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.tensors.functions.polynomials import (
    WORKING,
    Function,
    approximate,
    bounded_function,
    powers_of,
)
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import add, rescale
from hushtorch.tensors.values.products import product
from hushtorch.tensors.values.value import EXACT, Format, Value

_RADIX = 8
_ONE = 1 << WORKING.scale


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
    def pick(self, *tables: Sequence[int]) -> Value:
        """[tables, ...]: each table's entry for the number of thresholds reached. No rounds."""
        entries = torch.tensor(tables, dtype=torch.int64)
        picked = add(product(Matmul(), entries.diff(), self._reached), entries[:, :1])
        largest = max(abs(entry) for table in tables for entry in table)
        return checks.bounded(primitives.reshape(picked, (len(tables), *self._shape)), largest)

    @checks.proven()
    def scale(self, x: Value, factors: Sequence[float], format: Format) -> Value:
        """x, at the working scale and at most 1, times a factor of any size. 2 rounds."""
        in_ring = [min(math.ldexp(each, format.scale - WORKING.scale), 2.0**61) for each in factors]
        whole, fraction = [int(each) for each in in_ring], [round(f % 1 * _ONE) for f in in_ring]
        parts = primitives.ring_product(Elementwise(), self.pick(whole, fraction), x.read_as(EXACT))
        scaled = add(parts[0].read_as(format), primitives.truncate(parts[1], 1 / _ONE, format))
        return bounded_function(scaled, max(map(abs, factors)))


class Normalised:
    """A value as u * 2^e, with 1 <= u < 2. Zero and less give zero from `power`. 17 rounds.

    e is found in base 8: first the byte that has the leading bit, and then the bit. If the ring
    values are known to be from 2^low to 2^high, and that is one byte, 5 rounds are saved.
    """

    @checks.proven()
    def __init__(self, x: Value, low: int = 0, high: int = RANGE_BITS) -> None:
        self._scale, self._bytes = x.scale, None
        self._width = width = min(_RADIX, high - low)
        self._starts = [*reversed(range(high - width, low - width, -width))]
        x, bottom = x.read_as(EXACT), high - width
        if len(self._starts) > 1:
            self._bytes = Thresholds(x, [1 << max(0, start) for start in self._starts])
            shifts = [0, *(1 << (bottom - start) for start in self._starts)]
            picked = self._bytes.pick(shifts, [1 << bottom, *[0] * len(self._starts)])
            x = add(primitives.ring_product(Elementwise(), x, picked[0]), picked[1])
        self._bits = Thresholds(x, [1 << (bottom + bit) for bit in range(1, width)])
        shift = self._bits.pick([1 << (width - 1 - bit) for bit in range(width)])[0]
        shifted = primitives.ring_product(Elementwise(), x, shift)
        self._powers = powers_of(add(rescale(shifted, WORKING, 2.0 ** (2 - high)), -3))

    @checks.proven()
    def log(self, format: Format) -> Value:
        """Within 1e-7. 3 rounds."""
        exponent = self._bits.pick(range(self._width))[0]
        starts = [start - self._scale for start in self._starts]
        start = self._bytes.pick([0, *starts])[0] if self._bytes else starts[0]
        fraction = approximate(torch.log, (1, 2), self._powers)
        logarithm = rescale(add(fraction, add(exponent, start), times=math.log(2)), format)
        return checks.bounded(logarithm, RANGE_BITS + 1)

    @checks.proven()
    def power(self, exponent: float, format: Format, at_zero: float = 0) -> Value:
        """For an exponent from -1 to 1. Within 1e-6 of its size, and 2 units. Up to 5 rounds."""
        by_bit = [2.0 ** (exponent * bit) for bit in range(self._width)]
        largest = max(1, 2.0 ** (exponent * self._width))
        shrunk = self._bits.pick([round(each / largest * _ONE) for each in by_bit])[0]
        mantissa = approximate(_raise_to(exponent), (1, 2), self._powers)
        mantissa = primitives.ring_product(Elementwise(), mantissa, shrunk.read_as(WORKING))
        by_byte = [largest * 2.0 ** (exponent * (start - self._scale)) for start in self._starts]
        if self._bytes is None:
            return bounded_function(rescale(mantissa, format, by_byte[0]), by_byte[0])
        return self._bytes.scale(rescale(mantissa, WORKING), [at_zero, *by_byte], format)


@functools.lru_cache(maxsize=256)
def _raise_to(exponent: float) -> Function:
    def raised(base: Tensor) -> Tensor:
        return base**exponent

    return raised
