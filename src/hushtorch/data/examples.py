"""What `load` returns."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from hushtorch.data.parts import Inputs, Place


@dataclass(frozen=True, eq=False, repr=False)
class Examples(Dataset[tuple[Tensor, Tensor] | Tensor]):
    """An item is an input and its label, or only an input if there are no labels."""

    classes: tuple[str, ...]
    labels: Tensor | None
    columns: tuple[str, ...] | None
    _inputs: Inputs
    _place: Place
    _rows: Tensor  # Of the inputs, which subsets have in common.
    classes_are_inferred: bool = False
    """Whether they were found among the labels, and not given or fixed by the format."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one input."""
        return self._inputs.shape

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor] | Tensor:
        inputs, labels = self.batch(torch.tensor([index]))
        return inputs[0] if labels is None else (inputs[0], labels[0])

    def batch(self, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        """Inputs as float32 and labels as int64, both in new memory."""
        chosen = self.subset(indices)
        return self._inputs.take(chosen._rows), chosen.labels

    def subset(self, indices: Tensor) -> Self:
        labels = None if self.labels is None else self.labels[indices]
        return replace(self, labels=labels, _rows=self._rows[indices])

    def place(self, index: int) -> str:
        """Where an example came from: an image's path, or a file and a row."""
        return self._place(int(self._rows[index]))

    def __repr__(self) -> str:
        labels = "unlabelled" if self.labels is None else f"{len(self.classes)} classes"
        return f"Examples({len(self)} of shape {self.shape}, {labels})"


@dataclass(frozen=True)
class Splits:
    train: Examples | None
    test: Examples | None
