"""What `load` returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from hushtorch.data.encoding import EncodedRows, Encoding
from hushtorch.data.parts import Inputs, Place


@dataclass(frozen=True, eq=False, repr=False)
class Examples(Dataset[tuple[Tensor, Tensor] | Tensor]):
    """A map-style data set. An item is an input and its label, or only an input.

    Attributes:
        classes: The name of each class, in the order of their numbers.
        labels: Each example's class number, or for regression its target as float64. None if
            there are no labels.
        columns: The features' names, for a table with a header.
        encoding: How a table's columns became the features.
        label: Which of a table's columns was the label: its name, or else as in "column 3".
    """

    classes: tuple[str, ...]
    labels: Tensor | None
    columns: tuple[str, ...] | None
    _inputs: Inputs
    _place: Place
    _rows: Tensor  # Indices into `_inputs`, which all subsets have in common.
    classes_are_inferred: bool = False
    """Whether the classes were found among the labels, and not given or fixed by the format."""
    encoding: Encoding | None = None
    label: str | None = None

    @property
    def task(self) -> str:
        """Either "regression", if the labels are floats, or "classification"."""
        is_float = self.labels is not None and self.labels.is_floating_point()
        return "regression" if is_float else "classification"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""
        return self._inputs.shape

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor] | Tensor:
        inputs, labels = self.batch(torch.tensor([index]))
        return inputs[0] if labels is None else (inputs[0], labels[0])

    def batch(
        self, indices: Tensor, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor | None]:
        """Reads several examples at once, into new memory.

        Args:
            indices: Their numbers.
            dtype: With float64, a table's values come unrounded, as for standardising them.

        Returns:
            The inputs, and the labels or None. Class numbers are int64.
        """
        chosen = self.subset(indices)
        read: Callable[[Tensor], Tensor] = self._inputs.take
        if dtype == torch.float64 and isinstance(self._inputs, EncodedRows):
            read = self._inputs.exact
        labels = chosen.labels
        if labels is not None and labels.is_floating_point():
            labels = labels.to(dtype)
        return read(chosen._rows).to(dtype), labels

    def subset(self, indices: Tensor) -> Self:
        """Selects examples without copying their inputs.

        Args:
            indices: Their numbers.

        Returns:
            A data set of those, in that order.
        """
        labels = None if self.labels is None else self.labels[indices]
        return replace(self, labels=labels, _rows=self._rows[indices])

    def place(self, index: int) -> str:
        """Says where an example came from.

        Args:
            index: Its number.

        Returns:
            An image's path, or a file and a row.
        """
        return self._place(int(self._rows[index]))

    def __repr__(self) -> str:
        labels = "unlabelled" if self.labels is None else f"{len(self.classes)} classes"
        labels = "regression" if self.task == "regression" else labels
        return f"Examples({len(self)} of shape {self.shape}, {labels})"


@dataclass(frozen=True)
class Splits:
    """What `load` returns.

    Attributes:
        train: The training set. A source with no splits is all here.
        test: The test set, if there is one.
    """

    train: Examples | None
    test: Examples | None

    @property
    def label(self) -> str | None:
        """Which of a table's columns was the label."""
        return next((each.label for each in (self.train, self.test) if each is not None), None)
