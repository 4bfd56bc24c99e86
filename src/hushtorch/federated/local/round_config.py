"""What a round's clients are given, and how they are grouped into cohorts."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hushtorch.federated.client_data import LazySamples, Samples, kind_of, size_of
from hushtorch.federated.history import ClientId
from hushtorch.federated.local.batches import Batching
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.local.personal import LayerSplit, own_tensors
from hushtorch.federated.local.trainer import Trainer


class LocalClient(NamedTuple):
    """A client with its samples."""

    number: int
    """Its index in the population, which is the key of its state."""
    id: ClientId
    samples: Samples
    seed: int
    work: float | None = None
    """For a straggler, the fraction of its work that it finishes."""

    @property
    def size(self) -> int:
        return size_of(self.samples)


@dataclass(frozen=True)
class RoundConfig:
    trainer: Trainer
    batching: Batching
    server_model: Snapshot
    lr: float
    client_state: Mapping[str, Mapping[int, Tensor]]
    """What clients keep from round to round: by name, then by the client's number."""
    layers: LayerSplit

    @functools.cached_property
    def start(self) -> Tensor:
        """The server's weights, without the local ones."""
        return self.layers.shared(self.server_model.weights)

    def model_of(self, client: int, is_personal: bool = True) -> Snapshot:
        """The server's model, with the layers that this client keeps."""
        own = own_tensors(self.client_state, client, is_personal)
        return self.trainer.model.with_tensors(self.server_model, own)

    def cohorts(self, clients: Sequence[LocalClient]) -> list[list[LocalClient]]:
        """Clients with more steps go first, so those still training are always the first rows."""
        groups: dict[object, list[LocalClient]] = {}

        def largest_first(client: LocalClient) -> tuple[int, int]:
            return -self.batching.steps(size := client.size, client.work), -size

        for client in sorted(clients, key=largest_first):
            kind = None if isinstance(client.samples, LazySamples) else kind_of(*client.samples)
            groups.setdefault(kind, []).append(client)
        cohorts = []
        for group in groups.values():
            count = -(-len(group) // self.trainer.cohort_size)
            ends = [len(group) * i // count for i in range(count + 1)]
            cohorts += [group[start:end] for start, end in itertools.pairwise(ends)]
        return cohorts

    def steps(self, client: LocalClient) -> int:
        return self.batching.steps(client.size, client.work)
