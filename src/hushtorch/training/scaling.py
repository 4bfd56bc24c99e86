"""Standardising a table's columns on shares, with nothing revealed.

Nobody can try hosted data in the clear, so this is made for any values below 2^41, about 2e12.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hushtorch.errors import UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.training.placement import Placement
from hushtorch.training.samples import BatchSource

_WIDEST, _STEP, _STEPS = 2**19, 2**11, 2
"""A deviation is right on shares for values up to 2^20. Wider columns shrink by steps first."""
_NARROWEST = 2.0**-16
"""Below this a deviation is mostly rounding, and the column counts as constant."""


class Scaler(nn.Module):
    """From raw columns to standard scores, in float64."""

    def __init__(self, mean: Tensor, deviation: Tensor) -> None:
        super().__init__()
        self.mean, self.deviation = nn.Buffer(mean), nn.Buffer(deviation)

    def forward(self, rows: Tensor) -> Tensor:
        deviation, shifted, _ = _shrunk(self.deviation, rows.double() - self.mean)
        return shifted / deviation

    def inverse(self, scores: Tensor) -> Tensor:
        deviation, _, unit = _shrunk(self.deviation, self.deviation)
        return scores.double() * deviation * unit + self.mean


class Standardised(nn.Module):
    """Wraps a model that works in standard scores, so that it takes and gives raw units."""

    def __init__(self, model: nn.Module, inputs: Scaler, targets: Scaler | None) -> None:
        super().__init__()
        self.inputs, self.model, self.targets = inputs, model, targets

    def forward(self, rows: Tensor) -> Tensor:
        outputs: Tensor = self.model(self.inputs(rows).to(dtype_of(self.model)))
        if self.targets is None:
            return outputs
        raw = self.targets.inverse(outputs.reshape(-1, *self.targets.mean.shape))
        return raw.reshape(outputs.shape).to(outputs.dtype)


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((each.dtype for each in model.parameters()), torch.float32)


def standardise(
    sets: Sequence[BatchSource], part: str, placement: Placement, scaler: Scaler | None = None
) -> Scaler:
    """Makes every set's "inputs" or "targets" standard scores, by default by the first set's."""
    if placement.precision_bits not in (None, DEFAULT_PRECISION):
        raise UsageError(
            f"columns are standardised at {DEFAULT_PRECISION} bits: leave precision_bits out, or "
            "pass standardise=False"
        )
    raw: list[Any] = [each.read() if part == "inputs" else each.targets for each in sets]
    rows = torch.cat([placement.put(each.double()) for each in raw])
    if scaler:
        scores = scaler(rows)
    else:
        mask = sets[0].mask
        counted = None if mask is None else mask.reshape(-1, *[1] * (rows.ndim - 1))
        scores, scaler = standard_scores(rows, len(sets[0]), counted)
    for each, own in zip(sets, scores.split([*map(len, sets)]), strict=True):
        setattr(each, part, own.to(each.dtype))
    return scaler


def standard_scores(
    rows: Tensor, count: int, counted: Tensor | None = None
) -> tuple[Tensor, Scaler]:
    """All the rows' scores, by the mean and deviation of the first `count`, and their scaler.

    Of those first rows, the cells outside the mask `counted` are left out, and score 0.
    """
    if counted is not None:
        rows = torch.cat([hide_unless(counted, rows[:count]), rows[count:]])
    _, shifted, unit = _shrunk((rows[:count] - rows[0]).abs().amax(0), rows - rows[0])
    if counted is None:
        deviation, mean = torch.std_mean(shifted[:count], 0, correction=0)
    else:  # The hidden cells equal the first row's, so they add nothing to the sum.
        sizes = counted.sum(0).clamp(min=1).double()
        mean = shifted[:count].sum(0) / sizes
        shifted = torch.cat([torch.where(counted, shifted[:count], mean), shifted[count:]])
        deviation = shifted[:count].std(0, correction=0) * (count / sizes).sqrt()
    deviation = torch.where(deviation < _NARROWEST, 1.0, deviation)
    return (shifted - mean) / deviation, Scaler(rows[0] + mean * unit, deviation * unit)


def hide_unless(mask: Tensor, rows: Tensor) -> Tensor:
    """Gives the cells outside the mask the value of their column's first one within it.

    Unlike 0, that is a value which the column can have, so nothing can overflow or fail on it.
    """
    is_first = mask & (mask.long().cumsum(0) == 1)
    return torch.where(mask, rows, (rows * is_first).sum(0).to(rows.dtype))


def _shrunk(width: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both in a unit in which no column's `width` is too wide, and that unit, a whole number."""
    unit = torch.ones(width.shape, dtype=torch.int64)
    for _ in range(_STEPS):
        is_wide = width > _WIDEST
        width, rows = (torch.where(is_wide, each / _STEP, each) for each in (width, rows))
        unit = torch.where(is_wide, unit * _STEP, unit)
    return width, rows, unit
