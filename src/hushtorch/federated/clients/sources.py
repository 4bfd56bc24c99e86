"""One way to read rows and labels from any map-style data set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from hushtorch.data import Encoding, Examples
from hushtorch.data.token_labels import LABELS
from hushtorch.errors import DataError, UsageError
from hushtorch.federated.client_data import (
    Collate,
    LazySamples,
    Pair,
    Samples,
    as_lazy,
    as_tensor,
    batch_of,
    collated,
)
from hushtorch.federated.clients.samples import as_pair

_CHUNK = 1024
_SUBJECT = "the data set"


@dataclass(frozen=True)
class IndexedDataset:
    take: Callable[[Tensor], Samples]
    labels: Tensor
    class_names: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    inferred: tuple[str, ...] = ()
    encoding: Encoding | None = None
    take_unrounded: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_classes(self) -> bool:
        labels = self.labels
        return labels.numel() == len(labels) and bool((labels == labels.long()).all())

    def feature(self, position: int) -> Tensor:
        chunks = torch.arange(len(self)).split(_CHUNK)
        take = self.take_unrounded or self._inputs
        return torch.cat([take(rows)[:, position].clone() for rows in chunks])

    def _inputs(self, rows: Tensor) -> Tensor:
        x, _ = batch_of(self.take(rows), slice(None))
        if not isinstance(x, Tensor):
            raise UsageError("these items have several inputs: give column= a key for each sample")
        return x


def inferred_by(examples: Examples) -> tuple[str, ...]:
    """What a model would show of the samples: their classes, or their categories and gaps."""
    encoding = examples.encoding
    shows_values = encoding is not None and encoding.is_inferred and not encoding.is_plain
    return ("classes",) * examples.classes_are_inferred + ("schema",) * shows_values


def indexed(dataset: Any, collate: Collate | None = None) -> IndexedDataset:
    if isinstance(dataset, Mapping) and LABELS in dataset:
        dataset = as_lazy(dataset, _SUBJECT)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise UsageError(
            f"partition needs a data set with a length and indexing, not a "
            f"{type(dataset).__name__}. Of what data.load returns, pass .train and test=.test."
        )
    if not len(dataset):
        raise DataError("the data set has no samples")
    is_pair = isinstance(dataset, tuple) and all(hasattr(each, "shape") for each in dataset)
    if collate and is_pair:
        whole = indexed(dataset)
        return replace(whole, take=lambda rows: collated(whole.take(rows), collate, _SUBJECT))
    if not is_pair and (collate or _has_several_inputs(dataset)):
        lazy = LazySamples(dataset, _SUBJECT, collate=collate)
        return IndexedDataset(lazy.subset, _targets(dataset))
    if isinstance(dataset, Examples):
        if (labels := dataset.labels) is None:
            raise DataError("the data set has no labels")
        return IndexedDataset(
            dataset.batch,  # type: ignore[arg-type]
            labels,
            dataset.classes or None,
            dataset.columns,
            inferred_by(dataset),
            dataset.encoding,
            (lambda rows: dataset.batch(rows, torch.float64)[0]) if dataset.encoding else None,
        )
    if type(dataset) is Subset and isinstance(dataset.dataset, Examples | TensorDataset):
        whole, chosen = indexed(dataset.dataset), torch.as_tensor(dataset.indices)
        take = lambda rows: whole.take(chosen[rows])  # noqa: E731
        exact = whole.take_unrounded
        exact_rows = exact and (lambda rows: exact(chosen[rows]))
        return replace(whole, take=take, labels=whole.labels[chosen], take_unrounded=exact_rows)
    # Not a subclass, which may transform its items.
    tensors = dataset.tensors if type(dataset) is TensorDataset else dataset
    has_two = isinstance(tensors, tuple) and len(tensors) == 2
    if has_two and all(hasattr(each, "shape") for each in tensors):
        x, y = map(as_tensor, tensors)
        if len(x) != len(y):
            raise DataError(f"x has {len(x)} samples and y has {len(y)}")
        return IndexedDataset(lambda rows: (x.index_select(0, rows), y.index_select(0, rows)), y)
    return IndexedDataset(lambda rows: _stacked(dataset, rows.tolist()), _labels(dataset))


def _has_several_inputs(dataset: Any) -> bool:
    if isinstance(dataset, Examples):
        return False
    with torch.random.fork_rng(devices=[]):
        item = dataset[0]
    if isinstance(item, tuple | list):
        return len(item) > 2 or any(isinstance(each, Mapping) for each in item)
    return isinstance(item, Mapping)


def _targets(dataset: Any) -> Tensor:
    """Each item's class. If the items have none, as texts to predict do not, each gets NaN."""

    def target(index: int) -> Any:
        item = dataset[index]
        if isinstance(item, Mapping):  # A collator of Transformers renames "label".
            return item.get(LABELS, item.get("label"))
        return item[-1] if isinstance(item, tuple | list) else None

    with torch.random.fork_rng(devices=[]):
        if (first := target(0)) is None or isinstance(first, str) or np.ndim(first):
            return torch.full((len(dataset),), torch.nan)
        return torch.stack([as_tensor(target(index)) for index in range(len(dataset))])


def _item(dataset: Any, index: int) -> Pair:
    return as_pair(dataset[index], f"item {index} of the data set")


def _stacked(dataset: Any, rows: list[int]) -> Pair:
    inputs, labels = zip(*(_item(dataset, row) for row in rows), strict=True)
    for row, x in zip(rows, inputs, strict=True):
        if x.shape != inputs[0].shape:
            raise DataError(
                f"item {row} of the data set has shape {tuple(x.shape)}, and item {rows[0]} has "
                f"{tuple(inputs[0].shape)}. Resize or pad them alike."
            )
    return torch.stack(inputs), torch.stack(labels)


def _labels(dataset: Any) -> Tensor:
    """torchvision's sets list their labels, which saves decoding every image."""
    targets = getattr(dataset, "targets", ())
    # The items' own transforms may draw random numbers.
    with torch.random.fork_rng(devices=[]):
        _item(dataset, 0)
        if len(targets) == len(dataset) and getattr(dataset, "target_transform", True) is None:
            return as_tensor(targets)
        return torch.stack([_item(dataset, row)[1] for row in range(len(dataset))])
