"""Sums over rows with Gaussian noise, for differential privacy. Only those are revealed.

Each term of a sum is a whole number that depends on its own row alone, and has a public bound. So
the sums' sensitivity to one row against a blank one is known, and no op needs an alarm.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hushtorch.data.schema import Field
from hushtorch.errors import UsageError
from hushtorch.tables.floating import BITS
from hushtorch.tables.layout import codes, has_numbers
from hushtorch.tables.rows import Rows, reveal
from hushtorch.tensors.functions import noise
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, subtract, weighted_sum
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Value

UNIT = 1 << 16
"""What the ends of a column's range become. Its middle becomes 0."""
ROUNDED_UNIT = UNIT + 2
"""The bound on a term that was rounded to that scale."""
_FINE_BITS = 36
_LARGEST_END, _LEAST_RADIUS = 1e18, 1e-10


class Span(NamedTuple):
    """A column's public range."""

    low: float
    high: float

    @staticmethod
    def of(field: Field) -> "Span | None":
        if field.kind == "boolean":
            return Span(0, 1)
        if field.levels and has_numbers(field):
            return Span(min(codes(field).values()), max(codes(field).values()))
        if field.minimum is None or field.maximum is None:
            return None
        is_usable = -_LARGEST_END <= field.minimum <= field.maximum <= _LARGEST_END
        return Span(field.minimum, field.maximum) if is_usable else None

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> float:
        return max((self.high - self.low) / 2, _LEAST_RADIUS)


def span_of(rows: Rows, name: str) -> Span:
    if (span := Span.of(rows.field(name))) is None:
        raise UsageError(
            f"noise must cover all that {name!r} could be, and the schema gives it no range. Have "
            'its "constraints" give a "minimum" and a "maximum", within 1e18.'
        )
    return span


class BoundedSums(NamedTuple):
    values: Value
    bound: int
    """The most that one row adds to one of them."""
    reach: int
    """The most of them that one row adds to."""


@checks.proven()
def reveal_with_noise(
    sums: Sequence[BoundedSums], noise_multiplier: float
) -> tuple[list[Any], float]:
    """Gives arrays of counts or of multiples of `UNIT`, and the noise's deviation in those units.

    With each sum over its bound, one row moves them by at most the root of their whole reach.
    """
    deviation = noise_multiplier * math.sqrt(sum(each.reach for each in sums))
    secrets, units = [], []
    for values, bound, _ in sums:
        gain = math.ceil(2 * noise.SMALLEST_SIGMA / (deviation * bound))  # The noise is whole too.
        drawn = noise.gaussian(values, values.shape, deviation * bound * gain)
        secrets.append(weighted_sum((gain, values), (1, drawn)))
        units.append(gain * (UNIT if bound == ROUNDED_UNIT else bound))
    pairs = zip(reveal(*secrets), units, strict=True)
    return [each.numpy() / unit for each, unit in pairs], deviation


@checks.proven()
def scaled(rows: Rows, name: str) -> Value:
    """The column, clamped to its range and taken to -UNIT..UNIT. A gap is zero."""
    cells, span = rows.cells(name), span_of(rows, name)
    present, centre = rows.bits(cells.is_present), round(span.middle)
    bits = min(max(_FINE_BITS - math.ceil(math.log2(span.radius)), 0), BITS)
    terms = [(1 << bits, add(cells.whole, present, times=-centre))]
    terms.append((-round(math.ldexp(span.middle - centre, bits)), present))
    if cells.fraction:
        terms.append((1, primitives.truncate(cells.fraction, 2.0 ** (bits - BITS), EXACT)))
    fine = primitives.combine(rows.backend, terms, 0, (rows.count,), EXACT)
    coarse = primitives.truncate(fine, UNIT / math.ldexp(span.radius, bits), EXACT)
    clamped = logic.minimum(logic.maximum(coarse, -UNIT), UNIT)
    return checks.bounded(logic.select(present, clamped), UNIT)


@checks.proven()
def squares(scaled: Value, is_present: Value) -> Value:
    """2x^2 - 1 at the same scale. It spans twice what x^2 does, so it has half the noise."""
    doubled = primitives.truncate(multiply(scaled, scaled), 2 / UNIT, EXACT)
    return checks.bounded(logic.select(is_present, subtract(doubled, UNIT)), ROUNDED_UNIT)


def moments(counts: Any, sums: Any, square_sums: Any) -> tuple[Any, Any]:
    """The mean and the variance, on the scale of -1 to 1. NaN where the noise leaves none."""
    counts = np.where(counts >= 1, counts, np.nan)
    mean = np.clip(sums / counts, -1, 1)
    variance = np.minimum((square_sums / counts + 1) / 2, 1) - mean**2
    return mean, np.where(variance > 0, variance, np.nan)
