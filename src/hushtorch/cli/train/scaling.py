"""Standardising a table's columns on shares, and folding that into the model once it is revealed.

Nobody can try hosted data in the clear, so this is made for any values below 2^41, about 2e12.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hushtorch.cli.printing import note
from hushtorch.errors import UsageError
from hushtorch.ring.encoding import limit

_WIDEST, _STEP, _STEPS = 2**19, 2**11, 2
"""A deviation is right on shares for values up to 2^20. Wider columns shrink by steps first."""
_NARROWEST = 2.0**-16
"""Below this a deviation is mostly rounding, and the column counts as constant."""
_BITS_KEPT, _MOST_BITS = 9, 28


@dataclass(frozen=True)
class Scale:
    """Each column's mean and deviation over all the owners' training rows, in float64."""

    mean: Tensor
    deviation: Tensor


def standardise(rows: Tensor, training: Tensor) -> tuple[Tensor, Scale]:
    """All the rows' standard scores, by the rows that `training` numbers. Nothing is revealed."""
    origin = rows[int(training[0])].double()
    shifted = rows.double() - origin
    width, unit = shifted[training].abs().amax(0), torch.ones(rows.shape[1], dtype=torch.int64)
    for _ in range(_STEPS):
        is_wide = width > _WIDEST
        width, shifted = (torch.where(is_wide, each / _STEP, each) for each in (width, shifted))
        unit = torch.where(is_wide, unit * _STEP, unit)
    deviation, mean = torch.std_mean(shifted[training], 0, correction=0)
    deviation = torch.where(deviation < _NARROWEST, 1.0, deviation)
    scores = ((shifted - mean) / deviation).to(rows.dtype)
    return scores, Scale(origin + mean * unit, deviation * unit)


def fold(model: nn.Module, scale: Scale) -> None:
    """Has a plain model that takes standard scores take raw columns."""
    layer = next(each for each in model.modules() if isinstance(each, nn.Linear))
    with torch.no_grad():
        weight = layer.weight.double() / scale.deviation
        layer.bias.copy_(layer.bias.double() - weight @ scale.mean)
        layer.weight.copy_(weight)


def note_lost_digits(model: nn.Module, columns: Sequence[str], precision: int) -> None:
    """A weight that was folded for a column such as an income may be smaller than a step."""
    first = next((each for each in model.modules() if isinstance(each, nn.Linear)), None)
    if first is None or first.in_features != len(columns):
        return
    sizes = first.weight.detach().abs().amax(0)
    size, column = sizes.masked_fill(sizes == 0, 1).min(0)
    if precision < (wanted := min(_MOST_BITS, math.ceil(_BITS_KEPT - math.log2(size)))):
        note(
            f"Warning: the weights of {columns[int(column)]!r} are about {size:.1g}, and "
            f"{precision} bits round much of that away. Pass --precision-bits {wanted}, if each "
            f"layer's outputs stay below {limit(2 * wanted):,.0f}."
        )


def require_foldable(model: nn.Module, width: int, name: str) -> None:
    """Tries it, as only running `forward` shows where the inputs go."""
    before, generator = copy.deepcopy(model).double().eval(), torch.Generator().manual_seed(0)
    draws = torch.rand(6, width, dtype=torch.float64, generator=generator)
    scale, scores = Scale(draws[0], 1 + draws[1]), 4 * draws[2:] - 2
    first = next((each for each in before.modules() if isinstance(each, nn.Linear)), None)
    if first and first.in_features == width and first.bias is not None:
        with torch.no_grad():
            for each in before.parameters():  # A layer that starts at zero would hide the rest.
                each.add_(torch.rand(each.shape, generator=generator) / 10)
            fold(after := copy.deepcopy(before), scale)
            if torch.allclose(after(scores * scale.deviation + scale.mean), before(scores)):
                return
    raise UsageError(
        f"the columns are standardised under encryption, and that cannot be folded into {name} "
        "for --save: its inputs must go only to its first nn.Linear, which needs a bias. Change "
        "it, or pass --no-standardise if it begins with BatchNorm1d or the columns are near 1."
    )
