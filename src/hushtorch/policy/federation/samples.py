"""An owner's samples, with their columns and classes in the order of a run."""

import torch

from hushtorch.errors import DataError
from hushtorch.federated.client_data import Pair
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.matching import class_numbers, column_order
from hushtorch.policy.datasets import GuardedDataset, SplitName


class MatchedSamples:
    def __init__(self, data: GuardedDataset, common: wire.Names, uses_labels: bool = True) -> None:
        """Raises if the names differ. They are in the public listing, so the error may leave."""
        owner, own = data.owner, data.listing().names
        self._data, self._columns = data, column_order(owner, own, common)
        self._numbers = class_numbers(owner, own, common) if uses_labels else None
        self._splits: dict[SplitName, Pair] = {}
        self.classes = common.classes or own.classes
        self._labels = self._numbers or [*range(len(own.classes))]
        """The common number of each of this owner's classes."""
        used = wire.Names(
            own.columns and (common.columns or own.columns),
            tuple(self.classes[number] for number in sorted(self._labels)) if uses_labels else (),
        )
        self.order = wire.SampleOrder(used, is_reordered=bool(self._columns or self._numbers))

    def __getitem__(self, split: SplitName) -> Pair:
        samples_of(self._data, split)
        return self.even_if_empty(split)

    def even_if_empty(self, split: SplitName) -> Pair:
        if split not in self._splits:
            x, y = self._data.samples(split) or samples_of(self._data, split)
            self._splits[split] = (
                x if self._columns is None else x[:, self._columns],
                y if self._numbers is None else torch.tensor(self._numbers)[y],
            )
        return self._splits[split]

    def for_trial(self, is_blank: bool) -> Pair:
        """The samples on which a model is tried, before any policy applies.

        The coordinator hears whether the trial failed. Its choice of the order or of the loss could
        make that depend on the samples, so zeros with every label may be used in their place.
        """
        if not (is_blank or self.order.is_reordered):
            return self["train"]
        x, y = self.even_if_empty("train")
        if y.is_floating_point():
            return x.new_zeros(2, *x.shape[1:]), y.new_zeros(2, *y.shape[1:])
        labels = torch.tensor(self._labels or [0]).view(-1, *[1] * (y.ndim - 1))
        return x.new_zeros(len(labels), *x.shape[1:]), labels.repeat(1, *y.shape[1:])


def samples_of(data: GuardedDataset, split: SplitName) -> Pair:
    samples = data.samples(split)
    if samples is None or not len(samples[0]):
        raise DataError(f"{data.name!r} has no samples to {split} on")
    return samples
