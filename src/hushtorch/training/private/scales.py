"""Each column's mean and deviation from noisy sums, for columns in any unit.

A noisy sum needs a range, and a wide range needs much noise. So it first finds one: a binary search
over powers of two, by noisy counts, for the size of the values. It takes their mean within that,
searches again for their spread around the mean, and takes the moments within that.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from hushtorch.training.placement import Placement
from hushtorch.training.private.sums import NoisySums
from hushtorch.training.scaling import Scaler

Range: TypeAlias = tuple[float, float] | None
_SIZE_STEPS, _SPREAD_STEPS = 6, 4
_LEAST, _MOST = -14, 40
"""The exponents that a width can have."""
_ROWS_PER_NOISE = 1000
"""More rows than so many for each unit of noise would only take longer."""


class ColumnScales(NamedTuple):
    scaler: Scaler
    is_lost: Tensor | None = None
    """For each column, whether too few rows showed its size. Its scores are then all alike."""


def sums_needed(ranges: Sequence[Range]) -> int:
    return _SIZE_STEPS * (None in ranges) + _SPREAD_STEPS + 5


def from_ranges(ranges: Sequence[Range]) -> Scaler:
    """With no look at the rows: each range becomes -2 to 2."""
    low, high = torch.tensor(ranges, dtype=torch.float64).T
    return Scaler((low + high) / 2, torch.where(high > low, (high - low) / 4, 1))


def noisy_scales(
    rows: Tensor,
    present: Tensor | None,
    ranges: Sequence[Range],
    sums: NoisySums,
    placement: Placement,
) -> ColumnScales:
    """`present` has a bit for each cell. The rows may be in any order, so it takes every nth."""
    noise = sums.deviation(len(ranges))
    every = max(1, int(len(rows) / (_ROWS_PER_NOISE * max(noise, 1))))
    rows, present = rows[::every], None if present is None else present[::every]
    # A count that noise alone seldom reaches, and the more seldom the more rows there are to spare.
    few = min(max(3.5 * noise, len(rows) / 20), 5.5 * noise, len(rows) / 3)

    def total(cells: Tensor) -> Tensor:
        return sums.of_columns(cells, present)

    is_ranged = torch.tensor([each is not None for each in ranges])
    known = [each or (-1.0, 1.0) for each in ranges]
    mean = placement.put(torch.tensor([sum(each) / 2 for each in known], dtype=torch.float64))
    halves = [math.frexp((high - low) / 2)[1] for low, high in known]
    size, is_lost = placement.put(torch.tensor(halves)), None
    sizes = rows.abs()
    is_nonzero = sizes > 0
    if not is_ranged.all():
        # The median of what is not zero. In doubt it goes up, as a small width makes huge scores.
        lowest = placement.put(torch.full([len(ranges)], _MOST + 3 - (1 << _SIZE_STEPS)))
        votes = is_nonzero.long()
        found = _search(lowest, _SIZE_STEPS, lambda w: total(2 * (sizes > w) - votes) > -few)
        size = torch.where(is_ranged, size, found + 2)
        is_lost = size > _MOST
    count = total(torch.ones_like(rows)).clamp(min=max(few, 1))
    is_sparse = 2 * total(is_nonzero) < count

    width = _width(size)
    mean = mean + (total(Scaler(mean, width)(rows)) / count).clamp(-1, 1) * width
    distances = (rows - mean).abs()
    spread = _search(size - 12, _SPREAD_STEPS, lambda w: total(distances > w) > few)
    # In a column of mostly zeros, the spread of most rows says nothing of the others.
    width = _width(torch.where(is_sparse, size + is_ranged.long(), spread))

    scores = Scaler(mean, width)(rows).clamp(-1, 1)
    first = (total(scores) / count).clamp(-1, 1)
    variance = (total(scores * scores) / count - first * first).clamp(max=1)
    variance = torch.maximum(variance, (noise / count).clamp(2.0**-12, 1))
    deviation = (variance.sqrt() * width).clamp(min=2.0**_LEAST)
    return ColumnScales(Scaler(mean + first * width, deviation), is_lost)


def _search(lowest: Tensor, steps: int, is_too_small: Callable[[Tensor], Tensor]) -> Tensor:
    """For each column, the least exponent from `lowest` on whose width is not too small."""
    for step in (1 << bit for bit in reversed(range(steps))):
        lowest = lowest + step * is_too_small(_width(lowest + step - 1))
    return lowest


def _width(exponents: Tensor) -> Tensor:
    possible = torch.arange(_LEAST, _MOST + 1)
    is_own = exponents.clamp(_LEAST, _MOST)[:, None] == possible
    return torch.where(is_own, (1 << possible - _LEAST).double() * 2.0**_LEAST, 0.0).sum(1)
