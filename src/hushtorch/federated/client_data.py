"""One client's samples: a pair of tensors, or a map-style data set that is read a batch at a time.

An item of a data set is a tuple that ends in its target, or a dict with the target as "labels".
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from hushtorch.data.token_labels import LABELS
from hushtorch.errors import DataError, DataWarning
from hushtorch.wording import listed

Pair: TypeAlias = tuple[Tensor, Tensor]
Inputs: TypeAlias = Tensor | tuple[Tensor, ...] | dict[str, Tensor]
"""A model gets a tuple as its arguments, and a dict as its keywords."""
Rows: TypeAlias = slice | Tensor
Collate: TypeAlias = Callable[[list[Any]], Any]
_TO_PAD = "Resize or pad them alike, or pass a collate_fn that pads a batch."


@dataclass(frozen=True, eq=False)
class LazySamples:
    """Some rows of a data set. It is a map-style data set itself, of the same items."""

    dataset: Any
    subject: str
    """Whose samples they are, for errors."""
    rows: Tensor | None = None
    """None stands for all, in order."""
    collate: Collate | None = None
    transforms: tuple[Callable[[Any], Any], ...] = ()
    """They are applied to each batch's inputs."""

    def __len__(self) -> int:
        return len(self.dataset if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index if self.rows is None else int(self.rows[index])]

    def subset(self, rows: Rows) -> "LazySamples":
        return replace(self, rows=self._indices(rows))

    def batch(self, rows: Rows) -> tuple[Inputs, Tensor]:
        indices = self._indices(rows).tolist()
        items = []
        for index in indices:
            try:
                items.append(self.dataset[index])
            except Exception as error:
                error.add_note(f"That was in item {index} of {self.subject}.")
                raise
        x, y = self._split(self.collate(items) if self.collate else self._stacked(items, indices))
        for transform in self.transforms:
            x = transform(x)
        if y.shape[:1] != (len(items),):
            raise DataError(
                f"a batch of {len(items)} items of {self.subject} has targets of the shape "
                f"{[*y.shape]}. The collate_fn must give one row for each item."
            )
        return x, y

    def _indices(self, rows: Rows) -> Tensor:
        if self.rows is not None:
            return self.rows[rows]
        if isinstance(rows, slice):
            return torch.tensor(range(len(self))[rows], dtype=torch.int64)
        return rows

    def _stacked(self, items: Sequence[Any], indices: Sequence[int], key: str = "") -> Any:
        """Unlike torch's collation, it takes a list of numbers as one tensor."""
        first = items[0]
        if isinstance(first, Mapping):
            for index, item in zip(indices, items, strict=True):
                if not isinstance(item, Mapping) or item.keys() != first.keys():
                    raise DataError(
                        f"item {index} of {self.subject} has other keys than item {indices[0]}"
                    )
            return {k: self._stacked([each[k] for each in items], indices, k) for k in first}
        if not key and isinstance(first, tuple | list):
            if any(len(each) != len(first) for each in items):
                raise DataError(f"the items of {self.subject} differ in their number of parts")
            parts = enumerate(zip(*items, strict=True))
            return [self._stacked(part, indices, f"part {at}") for at, part in parts]
        tensors = [self._tensor(each, key) for each in items]
        for index, each in zip(indices, tensors, strict=True):
            if each.shape != tensors[0].shape:
                raise DataError(
                    f"in {self.subject}, {key or 'the input'} has the shape {[*each.shape]} in item"
                    f" {index}, and {[*tensors[0].shape]} in item {indices[0]}. {_TO_PAD}"
                )
        return torch.stack(tensors)

    def _split(self, batch: Any) -> tuple[Inputs, Tensor]:
        if isinstance(batch, Mapping):
            if LABELS not in batch:
                raise DataError(
                    f'the items of {self.subject} have {listed([*batch])}, and no "{LABELS}". Give '
                    "the target that name. For a causal language model it is a copy of input_ids."
                )
            batch = {k: v for k, v in batch.items() if k != LABELS}, batch[LABELS]
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise DataError(
                f'each item of {self.subject} must be a tuple (x, y), or a dict with "{LABELS}"'
            )
        *inputs, target = batch
        y = self._tensor(target, "the target")
        if isinstance(inputs[0], Mapping) and not inputs[1:]:
            return {name: self._tensor(each, name) for name, each in inputs[0].items()}, y
        first, *others = (self._tensor(each, "the input") for each in inputs)
        return (first, *others) if others else first, y

    def _tensor(self, value: Any, key: str) -> Tensor:
        try:
            return as_tensor(value).detach()
        except (TypeError, ValueError):
            raise DataError(
                f"in {self.subject}, {key or 'an item'} is a {type(value).__name__}, and not "
                "numbers of one shape. Leave it out, or pass a collate_fn that makes tensors of it."
            ) from None


Samples: TypeAlias = Pair | LazySamples


@dataclass(frozen=True, eq=False)
class Columns:
    """A dict of arrays, such as a tokenizer gives, as a data set of dicts."""

    arrays: Mapping[str, Any]

    def __len__(self) -> int:
        return len(self.arrays[LABELS])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: each[index] for name, each in self.arrays.items()}


def as_tensor(values: Any) -> Tensor:
    """A tensor stays as it is. NumPy's types become those that models and losses expect."""
    if isinstance(values, Tensor):
        return values
    tensor = torch.from_numpy(np.array(values))
    if tensor.is_floating_point():
        return tensor.to(torch.get_default_dtype())
    return tensor.long() if tensor.dtype in (torch.int16, torch.int32) else tensor


def as_lazy(value: Any, subject: str) -> LazySamples | None:
    """None if the value is no data set, and so can only be a pair (x, y)."""
    if isinstance(value, LazySamples):
        return value
    if isinstance(value, IterableDataset | torch.utils.data.DataLoader):
        raise DataError(
            f"{subject} is a {type(value).__name__}, which has no items by index. Pass a map-style "
            "data set, such as a loader's .dataset, or a list of the items."
        )
    if isinstance(value, Mapping):
        sizes = {name: len(each) for name, each in value.items() if hasattr(each, "__len__")}
        if LABELS not in sizes or len(sizes) < len(value) or len({*sizes.values()}) > 1:
            raise DataError(
                f'{subject} is a dict, so it needs "{LABELS}", and a row for each sample under '
                f"every key. Its lengths are {sizes}."
            )
        return LazySamples(Columns(value), subject)
    has_items = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    if not has_items or isinstance(value, Tensor | np.ndarray | str | bytes):
        return None
    is_dataset = isinstance(value, Dataset) or len(value) != 2 or _are_two_items(value, subject)
    is_broken_pair = isinstance(value, tuple) and all(hasattr(each, "shape") for each in value)
    return LazySamples(value, subject) if is_dataset and not is_broken_pair else None


def with_lists_as_items(clients: Any, like: Any, is_collated: bool = False) -> Any:
    """A list of two may be [x, y]. But not if it is collated, or `like` has lists of items."""
    if type(clients) is not dict:
        return clients
    others = like.values() if type(like) is dict else ()
    are_items = any(type(each) is list and len(each) not in (0, 2) for each in others)

    def is_items(value: Any) -> bool:
        is_two = type(value) is list and len(value) == 2
        return is_two and (are_items or (is_collated and not hasattr(value[1], "shape")))

    found = {c: LazySamples(v, f"client {c!r}") for c, v in clients.items() if is_items(v)}
    return clients | found if found else clients


def collated(samples: Samples, collate: Collate | None, subject: str) -> Samples:
    """The same samples, with their batches made by `collate`."""
    if collate is None:
        return samples
    if isinstance(samples, LazySamples):
        return replace(samples, collate=collate)
    return LazySamples(TensorDataset(*samples), subject, collate=collate)


def size_of(samples: Samples) -> int:
    return len(samples) if isinstance(samples, LazySamples) else samples[1].shape[0]


def batch_of(samples: Samples, rows: Rows) -> tuple[Inputs, Tensor]:
    if isinstance(samples, LazySamples):
        return samples.batch(rows)
    return samples[0][rows], samples[1][rows]


def subset_of(samples: Samples, rows: Rows) -> Samples:
    """It reads nothing of a data set."""
    if isinstance(samples, LazySamples):
        return samples.subset(rows)
    return samples[0][rows], samples[1][rows]


def map_inputs(function: Callable[..., Tensor], x: Inputs, *others: Any) -> Inputs:
    """Calls the function on each tensor of x, with the same tensor of each of the others."""
    if isinstance(x, Tensor):
        return function(x, *others)
    if isinstance(x, dict):
        return {name: function(x[name], *(each[name] for each in others)) for name in x}
    return tuple(map(function, x, *others))


def kind_of(x: Inputs, y: Tensor) -> object:
    """Samples can go into one batch if this is equal for them."""
    if isinstance(x, Tensor):
        return x.shape[1:], x.dtype, y.shape[1:], y.dtype
    named = x.items() if isinstance(x, dict) else enumerate(x)
    return *((name, each.shape[1:], each.dtype) for name, each in named), y.shape[1:], y.dtype


def _are_two_items(value: Sequence[Any], subject: str) -> bool:
    """Or else they are the x and the y of a pair."""
    first = value[0]
    if not isinstance(first, tuple | list):
        return not hasattr(first, "__len__") or isinstance(first, Mapping | str)
    are_alike = all(isinstance(e, tuple | list) and len(e) == len(first) > 1 for e in value)
    if not are_alike or not isinstance(value, list):
        return False
    shapes = [[_shape(part) for part in each] for each in value]
    is_pair = all(len({*each}) == 1 for each in shapes)
    is_tuples = isinstance(first, tuple) and len(first) == 2
    if is_pair and is_tuples and shapes[1][0] != ():
        warnings.warn(
            f"{subject} is taken as [x, y], but could be a list of two items. If it is, wrap it "
            "in torch.utils.data.Subset(items, range(2)). If not, write it as a tuple (x, y).",
            DataWarning,
            stacklevel=2,
        )
    return not is_pair


def _shape(part: Any) -> object:
    if isinstance(part, Mapping | str):
        return object()  # It cannot be a row of a tensor.
    return np.shape(part)
