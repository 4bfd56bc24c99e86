"""An owner's samples, with the columns and the classes in the order that all the owners use."""

import torch

from hushtorch.deployment.hosting import HostedData, Split
from hushtorch.errors import DataError
from hushtorch.federated.population import Samples
from hushtorch.federated.remote.matching import class_numbers, column_order
from hushtorch.federated.remote.wire import Names
from hushtorch.workers.wire.messages import WorkerId


class MatchedSamples:
    def __init__(
        self, owner: WorkerId, hosted: HostedData, common: Names, uses_labels: bool = True
    ) -> None:
        """Refuses names that differ. They are in the catalogue, so the error may leave."""
        own = hosted.listing().names
        self._hosted, self._order = hosted, column_order(owner, own, common)
        self._numbers = class_numbers(owner, own, common) if uses_labels else None
        self._splits: dict[Split, Samples] = {}
        self.classes = common.classes or own.classes

    @property
    def is_own_order(self) -> bool:
        return self._order is None and self._numbers is None

    def __getitem__(self, split: Split) -> Samples:
        if split not in self._splits:
            x, y = samples_of(self._hosted, split)
            self._splits[split] = (
                x if self._order is None else x[:, self._order],
                y if self._numbers is None else torch.tensor(self._numbers)[y],
            )
        return self._splits[split]


def samples_of(hosted: HostedData, split: Split) -> Samples:
    samples = hosted.samples(split)
    if samples is None or not len(samples[0]):
        raise DataError(f"{hosted.name!r} has no samples to {split} on")
    return samples
