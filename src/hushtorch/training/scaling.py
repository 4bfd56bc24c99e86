"""Standardising a table's columns on shares, with nothing revealed.

Nobody can try hosted data in the clear, so this is made for any values below 2^41, about 2e12.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hushtorch.data.encoding import Encoding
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

    def __init__(self, model: nn.Module, inputs: Scaler | None, targets: Scaler | None) -> None:
        super().__init__()
        self.inputs, self.model, self.targets = inputs, model, targets

    def forward(self, rows: Tensor) -> Tensor:
        scores = self.inputs(rows) if self.inputs else rows
        outputs: Tensor = self.model(scores.to(dtype_of(self.model)))
        if self.targets is None:
            return outputs
        raw = self.targets.inverse(outputs.reshape(-1, *self.targets.mean.shape))
        return raw.reshape(outputs.shape).to(outputs.dtype)


class TableModel(Standardised):
    """A model that was fitted to a table, with what `predict` needs to encode another alike.

    Attributes:
        encoding: Its `names` are the inputs, in order.
        means: Each input's mean over the training rows, which fills its gaps.
        classes: The name of each output. It is empty for regression.
    """

    def __init__(
        self, scaled: Standardised, encoding: Encoding, means: Tensor, classes: Sequence[str]
    ) -> None:
        super().__init__(scaled.model, scaled.inputs, scaled.targets)
        self.encoding, self.means, self.classes = encoding, nn.Buffer(means), tuple(classes)

    def forward(self, rows: Tensor) -> Tensor:
        gaps = gaps_of(rows, self.encoding, self.encoding)
        return super().forward(rows if gaps is None else torch.where(gaps, self.means, rows))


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
    raw: list[Any] = [
        each.read(dtype=torch.float64) if part == "inputs" else each.targets for each in sets
    ]
    rows, count = torch.cat([placement.put(each.double()) for each in raw]), len(sets[0])
    if not scaler and (mask := sets[0].mask) is not None:
        scaler = scaler_within(mask.reshape(-1, *[1] * (rows.ndim - 1)), rows[:count])
    scores, scaler = (scaler(rows), scaler) if scaler else standard_scores(rows, count)
    for each, own in zip(sets, scores.split([*map(len, sets)]), strict=True):
        setattr(each, part, own.to(each.dtype))
    return scaler


def standard_scores(rows: Tensor, count: int) -> tuple[Tensor, Scaler]:
    """All the rows' scores, by the mean and deviation of the first `count`, and their scaler."""
    _, shifted, unit = _shrunk((rows[:count] - rows[0]).abs().amax(0), rows - rows[0])
    deviation, mean = torch.std_mean(shifted[:count], 0, correction=0)
    deviation = torch.where(deviation < _NARROWEST, 1.0, deviation)
    return (shifted - mean) / deviation, Scaler(rows[0] + mean * unit, deviation * unit)


def scaler_within(mask: Tensor, rows: Tensor) -> Scaler:
    """By each column's cells within the mask. How many those are stays secret."""
    first = (rows * (mask & (mask.long().cumsum(0) == 1))).sum(0)
    shifted = (rows - first) * mask
    _, shifted, unit = _shrunk(shifted.abs().amax(0), shifted)
    sizes = mask.sum(0).clamp(min=1).double()
    mean = shifted.sum(0) / sizes
    deviation = ((shifted - mean) * mask).std(0, correction=0) * (len(rows) / sizes).sqrt()
    deviation = torch.where(deviation < _NARROWEST, 1.0, deviation)
    return Scaler(first + mean * unit, deviation * unit)


def table_scaler(train: BatchSource, encoding: Encoding) -> Scaler:
    """It skips gaps, and leaves 0 and 1 as they are in one-hot columns and flags.

    Scaled, a rare category would be a large input.
    """
    rows, features = train.read(dtype=torch.float64), encoding.features
    numeric = [at for at, each in enumerate(features) if each.level is None and not each.is_flag]
    mean, deviation = torch.zeros_like(rows[0]), torch.ones_like(rows[0])
    if not numeric:
        return Scaler(mean, deviation)
    if (blanks := _blanks(train)) is None:
        own = standard_scores(rows[:, numeric], len(rows))[1]
    else:
        own = scaler_within(~blanks.expand(rows.shape)[:, numeric], rows[:, numeric])
    mean[numeric], deviation[numeric] = own.mean, own.deviation
    return Scaler(mean, deviation)


def gaps_of(rows: Tensor, own: Encoding, wanted: Encoding) -> Tensor | None:
    """For each of the wanted inputs, whether these rows' flags say that it stands for a gap."""
    names = own.names
    flags = {names[value]: flag for value, flag in own.flags.items()}
    if not flags:
        return None
    return columns_or_zeros(rows, [flags.get(name) for name in wanted.names]) > 0.5


def columns_or_zeros(rows: Tensor, places: Sequence[int | None]) -> Tensor:
    return nn.functional.pad(rows, (0, 1))[:, [-1 if each is None else each for each in places]]


def fill(sets: Sequence[BatchSource], means: Tensor) -> None:
    """Puts the means in the gaps, and in the rows that do not count."""
    for each in sets:
        if (blanks := _blanks(each)) is not None:
            each.inputs = torch.where(blanks, means, each.read(dtype=torch.float64))


def _blanks(samples: BatchSource) -> Tensor | None:
    if samples.mask is None:
        return samples.gaps
    return ~samples.mask[:, None] if samples.gaps is None else ~samples.mask[:, None] | samples.gaps


def _shrunk(width: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Both in a unit in which no column's `width` is too wide, and that unit, a whole number."""
    unit = torch.ones(width.shape, dtype=torch.int64)
    for _ in range(_STEPS):
        is_wide = width > _WIDEST
        width, rows = (torch.where(is_wide, each / _STEP, each) for each in (width, rows))
        unit = torch.where(is_wide, unit * _STEP, unit)
    return width, rows, unit
