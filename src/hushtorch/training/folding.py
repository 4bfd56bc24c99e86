"""Folding means and deviations into a plain model for a weights file, and taking them out again."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hushtorch.training.scaling import Scaler, Standardised
from hushtorch.zoo.weights import Folded

_BITS_KEPT, _MOST_BITS = 9, 28


def fold(model: nn.Module, scalers: Mapping[str, Scaler]) -> dict[str, Folded]:
    """Changes a model that works in standard scores so that it takes and gives raw units.

    The scalers are those of its "inputs" and its "targets". What it returns is for `unfold`.
    """
    notes = {}
    for part in [each for each in ("targets", "inputs") if each in scalers]:
        layer, scaler = _layer(model, part), scalers[part]
        assert layer
        values = scaler.mean, scaler.deviation, layer.bias
        notes[part] = Folded(*(tuple(each.flatten().tolist()) for each in values))
        _set(layer, *_folded(part, layer.weight, layer.bias, scaler))
    return notes


def unfold(model: nn.Module, notes: Mapping[str, Folded]) -> dict[str, Scaler]:
    """Undoes `fold`, for each layer that is still as that left it, and returns their scalers.

    Folded weights may be too small for fixed point, and their bias too large for float32.
    """
    scalers = {}
    for part in [each for each in ("inputs", "targets") if each in notes]:
        note, layer = notes[part], _layer(model, part)
        mean, deviation, bias = (
            torch.tensor(each, dtype=torch.float64)
            for each in (note.mean, note.deviation, note.bias)
        )
        shape = (len(bias), len(mean)) if part == "inputs" else (len(mean), -1)
        if not layer or layer.bias is None or len(layer.bias) != len(bias):
            continue
        if shape[1] not in (-1, layer.in_features) or shape[0] != layer.out_features:
            continue
        weight = layer.weight.double() * (deviation if part == "inputs" else 1 / deviation[:, None])
        expected = _folded(part, weight, bias, scaler := Scaler(mean, deviation))[1]
        size = layer.weight.double().abs() @ mean.abs() if part == "inputs" else 0
        if ((layer.bias - expected).abs() <= 1e-6 * (size + expected.abs() + 1)).all():
            _set(layer, weight, bias)
            scalers[part] = scaler
    return scalers


def is_foldable(model: nn.Module, width: int, part: str = "inputs") -> bool:
    """Tries it, as only running `forward` shows where the inputs go."""
    before, generator = copy.deepcopy(model).double().eval(), torch.Generator().manual_seed(0)
    layer, is_first = _layer(before, part), part == "inputs"
    if not layer or layer.bias is None or (is_first and layer.in_features != width):
        return False
    draws = torch.rand(2, width if is_first else layer.out_features, generator=generator).double()
    scaler = Scaler(draws[0], 1 + draws[1])
    rows = 4 * torch.rand(4, width, generator=generator).double() - 2
    with torch.no_grad():
        for each in before.parameters():  # A layer that starts at zero would hide the rest.
            each.add_(torch.rand(each.shape, generator=generator) / 10)
        if not is_first and before(rows).shape[1:] != (layer.out_features,):
            return False
        fold(after := copy.deepcopy(before), {part: scaler})
        scaled = Standardised(before, *((scaler, None) if is_first else (None, scaler)))
        return torch.allclose(after(rows), scaled(rows))


def smallest_weights(model: nn.Module, width: int) -> tuple[int, float, int] | None:
    """The column with the smallest weights, their size, and the precision that keeps them.

    A folded weight for a column such as an income may be too small for fixed point.
    """
    if not (first := _layer(model, "inputs")) or first.in_features != width:
        return None
    sizes = first.weight.detach().abs().amax(0)
    size, column = sizes.masked_fill(sizes == 0, 1).min(0)
    return int(column), float(size), min(_MOST_BITS, math.ceil(_BITS_KEPT - math.log2(size)))


def _folded(part: str, weight: Tensor, bias: Tensor, scaler: Scaler) -> tuple[Tensor, Tensor]:
    mean, deviation = scaler.mean.flatten(), scaler.deviation.flatten()
    if part == "targets":
        return weight.double() * deviation[:, None], bias.double() * deviation + mean
    # The bias must cancel the weights as they are stored, since the means magnify their rounding.
    stored = (weight.double() / deviation).to(weight.dtype).double()
    return stored, bias.double() - stored @ mean


@torch.no_grad()
def _set(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)


def _layer(model: nn.Module, part: str) -> nn.Linear | None:
    """The first linear layer for the inputs, and the last for the targets."""
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    return layers[0 if part == "inputs" else -1] if layers else None
