"""Noise in the shape of rows that this script cannot see, to choose rows and try a model on."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hushtorch.data import Examples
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


def by_source(sets: Sequence[BatchSource]) -> dict[Noise, list[BatchSource]]:
    """Groups the sets that are stand-ins. Held-out rows have the training set's source."""
    found: dict[Noise, list[BatchSource]] = {}
    for each in sets:
        if each.examples and isinstance(noise := each.examples._inputs, Noise):
            found.setdefault(noise, []).append(each)
    return found
