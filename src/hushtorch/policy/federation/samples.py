"""An owner's samples, with their columns and classes in the order of a run."""

from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from hushtorch.data.token_labels import IGNORED
from hushtorch.errors import DataError
from hushtorch.federated.client_data import Inputs, LazySamples, Rows, Samples
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.matching import class_numbers, column_order
from hushtorch.policy.datasets import GuardedDataset, SplitName
from hushtorch.policy.lazy_rows import HostedPair, LazyRows
from hushtorch.zoo.registry import ModelSpec

HostedSamples: TypeAlias = HostedPair | LazySamples


class MatchedSamples:
    def __init__(self, data: GuardedDataset, common: wire.Names, uses_labels: bool = True) -> None:
        """Raises if the names differ. They are in the public listing, so the error may leave."""
        owner, own = data.owner, data.listing().names
        self._data, self._columns = data, column_order(owner, own, common)
        self._numbers = class_numbers(owner, own, common) if uses_labels else None
        self._splits: dict[SplitName, HostedPair] = {}
        self.classes = common.classes or own.classes
        self._labels = self._numbers or [*range(len(own.classes))]
        """The common number of each of this owner's classes."""
        used = wire.Names(
            own.columns and (common.columns or own.columns),
            tuple(self.classes[number] for number in sorted(self._labels)) if uses_labels else (),
        )
        self.order = wire.SampleOrder(used, is_reordered=bool(self._columns or self._numbers))

    def __getitem__(self, split: SplitName) -> HostedSamples:
        require_some(self._data, split)
        return self.even_if_empty(split)

    def even_if_empty(self, split: SplitName) -> HostedSamples:
        items = self._data.items(split)
        return self._renumbered(items.for_work) if items else self.pair(split)

    def pair(self, split: SplitName) -> HostedPair:
        if split not in self._splits:
            if (samples := self._data.samples(split)) is None:
                raise _no_samples(self._data, split)
            x, y = samples
            self._splits[split] = (
                x if self._columns is None else x[:][:, self._columns],
                y if self._numbers is None else torch.tensor(self._numbers)[y],
            )
        return self._splits[split]

    def for_trial(self, is_blank: bool) -> Samples:
        """The samples on which a model is tried, before any policy applies.

        The coordinator hears whether the trial failed. Its choice of the order or of the loss could
        make that depend on the samples, so zeros with every label may be used in their place.
        """
        is_blank = is_blank or self.order.is_reordered
        if items := self._data.items("train"):
            if not is_blank and self._data.rules.policy == "open":
                return items.samples
            highest = self._labels.index(max(self._labels)) if self._labels else 0
            return self._renumbered(items.for_trial([0, highest]))
        if not is_blank:
            return for_check(self["train"])
        x, y = self.pair("train")
        if y.is_floating_point():
            return _zeros(x, 2), y.new_zeros(2, *y.shape[1:])
        labels = torch.tensor(self._labels or [0]).view(-1, *[1] * (y.ndim - 1))
        return _zeros(x, len(labels)), labels.repeat(1, *y.shape[1:])

    def _renumbered(self, samples: LazySamples) -> LazySamples:
        if self._numbers is None:
            return samples
        return _Renumbered(**vars(samples), numbers=tuple(self._numbers))


@dataclass(frozen=True, eq=False)
class _Renumbered(LazySamples):
    numbers: tuple[int, ...] = ()

    def batch(self, rows: Rows) -> tuple[Inputs, Tensor]:
        x, y = super().batch(rows)
        classes = y[counts := y != IGNORED]
        if y.is_floating_point() or ((classes < 0) | (classes >= len(self.numbers))).any():
            raise DataError(
                f"the labels of {self.subject} are not all places in its `classes`, so they cannot "
                "be put in this run's order. Give `classes` the same list in every config."
            )
        return x, y.long().masked_scatter(counts, torch.tensor(self.numbers)[classes.long()])


def count_of(data: GuardedDataset, split: SplitName) -> int:
    """How many samples federated jobs use. It is private, as some rows may have no label."""
    if items := data.items(split):
        return len(items.for_work)
    samples = data.samples(split)
    return len(samples[1]) if samples else 0


def require_some(data: GuardedDataset, split: SplitName) -> int:
    if not (count := count_of(data, split)):
        raise _no_samples(data, split)
    return count


def reshaped(samples: HostedSamples, model: ModelSpec) -> HostedSamples:
    """With each input in the shape that a built-in model was made for."""

    def of_batch(x: Inputs) -> Inputs:
        if not isinstance(x, Tensor):
            return x
        return x.reshape(len(x), *model.shape_for(tuple(x.shape[1:])))

    if isinstance(samples, LazySamples):
        return replace(samples, transforms=(*samples.transforms, of_batch))
    x, y = samples
    return x.reshape(len(x), *model.shape_for(tuple(x.shape[1:]))), y


def for_check(samples: HostedSamples) -> Samples:
    """A trainer checks every label of a pair, and only its first three inputs."""
    if isinstance(samples, LazySamples):
        return samples
    x, y = samples
    return x[:3] if isinstance(x, LazyRows) else x, y


def for_steps(samples: HostedSamples, subject: str) -> Samples:
    """A cohort copies the whole of a pair, so lazy rows must reach it as a data set."""
    if isinstance(samples, LazySamples):
        return samples
    x, y = samples
    if isinstance(x, Tensor):
        return x, y
    return LazySamples(range(len(y)), subject, collate=lambda at: (x[torch.tensor(at)], y[at]))


def _zeros(like: Tensor | LazyRows, rows: int) -> Tensor:
    dtype = like.dtype if isinstance(like, Tensor) else torch.float32
    return torch.zeros(rows, *like.shape[1:], dtype=dtype)


def _no_samples(data: GuardedDataset, split: SplitName) -> DataError:
    return DataError(f"{data.name!r} has no samples to {split} on")
