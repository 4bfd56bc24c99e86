"""A training or test set, from which the loop takes its batches."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from hushtorch.data import Examples
from hushtorch.data.token_labels import logits_of
from hushtorch.errors import DataError, UsageError
from hushtorch.tensors.encoded import EncodedTensor

ModelInputs: TypeAlias = Tensor | Mapping[str, Tensor]
_ITEMS_DIGESTED = 64
_VALUES_SCANNED_AT_ONCE = 1 << 22


@dataclass
class BatchSource:
    """Some rows of a source. `inputs` and `targets` have one entry for each of those rows."""

    rows: Tensor
    """Their numbers in the source."""
    shape: tuple[int, ...]
    """The shape in which the model takes one input."""
    inputs: Tensor | None
    """None if each batch is read from `examples`, as images may not fit in memory."""
    targets: Tensor | None
    examples: Examples | None = None
    """The source, if it is a data set and not a pair of tensors."""
    dtype: torch.dtype = torch.float32
    """The model's, which floating-point inputs are converted to."""
    one_hot: int | None = None
    """The number of classes, if batches are to have one-hot targets in place of labels."""
    mask: Tensor | None = None
    """Which rows or tokens count, if not all do. It is as secret as the rows."""
    gaps: Tensor | None = None
    """For a table, the cells of `inputs` that stand for no value."""

    @staticmethod
    def of_tensors(inputs: Tensor, targets: Tensor | None) -> "BatchSource":
        return BatchSource(torch.arange(len(inputs)), tuple(inputs.shape[1:]), inputs, targets)

    @staticmethod
    def of_examples(examples: Examples) -> "BatchSource":
        return BatchSource(
            torch.arange(len(examples)), examples.shape, None, examples.labels, examples
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.inputs, self.targets) if each is not None]

    @property
    def label_names(self) -> list[str] | None:
        """None unless the inputs and labels are read from a data set."""
        if not self.examples or self.examples.labels is None or self.inputs is not None:
            return None
        labels, classes = self.examples.labels[self.rows].tolist(), self.examples.classes
        return [classes[each] if classes else repr(each) for each in labels]

    def read(
        self, places: Tensor | slice = slice(None), dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """These inputs, in the source's shape. Floats get the dtype."""
        if self.inputs is None:
            assert self.examples
            return self.examples.batch(self.rows[places], dtype)[0]
        inputs = self.inputs[places]
        return inputs.to(dtype) if inputs.is_floating_point() else inputs

    def batch(self, places: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = self.read(places, self.dtype).reshape(len(places), *self.shape)
        targets = None if self.targets is None else self.targets[places]
        if self.one_hot and targets is not None and not targets.is_floating_point():
            # Before sharing, as afterwards this would cost a comparison for each class.
            targets = nn.functional.one_hot(targets, self.one_hot).float()
        return inputs, targets

    def split(self, count: int, seed: int) -> list["BatchSource"]:
        """A random sample and the rest, each in the data's order. A file may be sorted by class."""
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return [self._subset(each.sort().values) for each in order.tensor_split([count])]

    def hold_out(self, fraction: float, seed: int, option: str) -> list["BatchSource"]:
        """A training set and a test set. `option` is the fraction's name, for a message."""
        count = held_out(len(self), fraction)
        if count >= len(self):
            raise DataError(
                f"holding out {count} of {len(self)} items for testing leaves none to train on: "
                f"lower {option}"
            )
        return self.split(count, seed)[::-1]

    def largest(self, count: int) -> Tensor:
        """The places of the plain inputs with the largest values, which are first to overflow."""
        size = max(1, _VALUES_SCANNED_AT_ONCE // math.prod(self.shape))
        chunks = torch.arange(len(self)).split(size)
        sizes = [self.read(each).reshape(len(each), -1).abs().amax(1) for each in chunks]
        return torch.cat(sizes).topk(count).indices

    def _subset(self, places: Tensor) -> "BatchSource":
        parts = self.inputs, self.targets, self.mask
        inputs, targets, mask = (None if each is None else each[places] for each in parts)
        return replace(self, rows=self.rows[places], inputs=inputs, targets=targets, mask=mask)


def call(model: nn.Module, inputs: ModelInputs) -> Any:
    """A dict goes to the model as keywords. Gives the output's `logits`, if it has them."""
    outputs = model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    return logits_of(outputs)


def outputs_of(model: nn.Module, inputs: ModelInputs) -> Tensor:
    """For a loss. A 16-bit dtype would round its constants and its revealed sums."""
    outputs = call(model, inputs)
    if not isinstance(outputs, Tensor):
        raise UsageError(
            "the model must return one tensor, with a row for each sample, or an object that has "
            "one as its logits"
        )
    is_narrow = outputs.is_floating_point() and outputs.element_size() < 4
    widens = is_narrow and (isinstance(outputs, EncodedTensor) or isinstance(inputs, Mapping))
    return outputs.float() if widens else outputs


def held_out(rows: int, fraction: float) -> int:
    return max(1, round(rows * fraction))


def digest(sets: Sequence[BatchSource], classes: object, columns: object) -> str:
    """Stands for the data in a checkpoint, which the holders can read. No share goes into it."""
    found = hashlib.sha256(repr((classes, columns)).encode())
    for each in sets:
        found.update(repr((each.rows.tolist(), each.label_names)).encode())
        if each.examples and each.inputs is None:
            some = torch.arange(len(each))[:: -(-len(each) // _ITEMS_DIGESTED)]
            found.update(each.read(some).numpy().tobytes())
    return found.hexdigest()
