"""Noise in the shape of rows and weights that this script cannot see, to try a model on."""

import bisect
import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hushtorch.data import Examples
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.modules import tensors_of
from hushtorch.training.samples import BatchSource


@dataclass(frozen=True, eq=False)
class Noise:
    """Inputs that stand in for the rows of one split."""

    split: str
    shape: tuple[int, ...]
    sizes: Sequence[tuple[str, int]]
    """Where the rows are from, in order, and how many are from there."""

    def __len__(self) -> int:
        return sum(size for _, size in self.sizes)

    def take(self, indices: Tensor) -> Tensor:
        return torch.randn(len(indices), *self.shape, generator=torch.Generator().manual_seed(0))

    def place(self, row: int) -> str:
        starts = [0, *itertools.accumulate(size for _, size in self.sizes)]
        number = bisect.bisect_right(starts, row) - 1
        return f"{self.sizes[number][0]}, item {row - starts[number] + 1}"

    def examples(
        self, classes: Sequence[str], columns: tuple[str, ...] | None, label: str | None = None
    ) -> Examples:
        """With a label and no classes, they are for regression."""
        rows = torch.arange(len(self))
        numbers = torch.linspace(-1, 1, len(self), dtype=torch.float64) if label else None
        labels = rows % len(classes) if classes else numbers
        return Examples(tuple(classes), labels, columns, self, self.place, rows, label=label)


def plain_stand_in(model: nn.Module) -> nn.Module:
    """A copy in float64 with made-up weights, as the model's own may be secret or zero."""
    generator = torch.Generator().manual_seed(0)
    made_up = {id(each): _made_up(each, torch.float64, generator) for each in tensors_of(model)}
    return copy.deepcopy(model, made_up)


def light_stand_in(model: nn.Module) -> nn.Module:
    """A copy for inference that has the model's own plain tensors, and makes up the others."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        id(each): _made_up(each, each.dtype, generator) if isinstance(each, EncodedTensor) else each
        for each in tensors_of(model)
    }
    return copy.deepcopy(model, tensors)


def _made_up(like: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    plain = torch.rand(like.shape, dtype=torch.float64, generator=generator)
    if isinstance(like, nn.Parameter):
        if like.ndim < 2:
            plain += 0.5
        else:
            plain.sub_(0.5).div_(math.sqrt(like.shape[1:].numel()))
        return nn.Parameter(plain.to(dtype), like.requires_grad)
    if like.is_floating_point():
        return plain.to(dtype)
    return like.clone() if type(like) is Tensor else torch.zeros_like(plain).to(like.dtype)


def by_source(sets: Sequence[BatchSource]) -> dict[Noise, list[BatchSource]]:
    """Groups the sets that are stand-ins. Held-out rows have the training set's source."""
    found: dict[Noise, list[BatchSource]] = {}
    for each in sets:
        if each.examples and isinstance(noise := each.examples._inputs, Noise):
            found.setdefault(noise, []).append(each)
    return found
