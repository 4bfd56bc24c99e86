"""The simulator's clients and their samples, which are loaded only when they are used."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from hushtorch.errors import DataError, DataWarning, UsageError
from hushtorch.federated import rng
from hushtorch.federated.client_data import (
    Samples,
    as_lazy,
    as_tensor,
    collated,
    size_of,
    with_lists_as_items,
)
from hushtorch.federated.history import ClientId
from hushtorch.federated.sampling import CORRUPTING, ClientSampler, ids_of, seeds_for
from hushtorch.federated.settings import SETS, RunSettings

ClientSet: TypeAlias = Mapping[Any, Any]
"""Maps each id to (x, y), or to a map-style data set."""


class Population(ClientSampler):
    def __init__(self, clients: ClientSet, settings: RunSettings) -> None:
        if not isinstance(clients, Mapping):
            raise UsageError(
                f"clients must map each id to its (x, y) or its data set, and this is a "
                f"{type(clients).__name__}. To divide one data set among clients, use fl.partition."
            )
        clients = with_lists_as_items(clients, clients, bool(settings.collate_fn))
        self.train, others = clients, {name: getattr(clients, name, None) for name in SETS[1:]}
        self.sets = {"train": clients} | {name: each for name, each in others.items() if each}
        ids = list(clients)
        # A dict is all in memory. Under privacy, the count of clients must not depend on the data.
        if isinstance(clients, dict) and not settings.privacy:
            sizes = {client: size_of(samples_of(clients, client)) for client in ids}
            for client in ids_of(client for client, size in sizes.items() if not size):
                warn_of_empty(client)
            ids = [client for client, size in sizes.items() if size]
        super().__init__(ids, settings)
        self._checked: dict[int, dict[ClientId, Samples]] = {}
        """The in-memory sets once checked and made tensors, by the `id` of the original set."""
        self.corrupted: set[int] = set()
        if settings.corrupted:
            draws = rng.uniform(seeds_for(settings.seed, 0, self.ids), CORRUPTING)
            self.corrupted = {*np.flatnonzero(self._lowest(draws, settings.corrupted)).tolist()}

    def every_id(self) -> Iterable[ClientId]:
        return (client for clients in self.sets.values() for client in ids_of(clients))

    @functools.cached_property
    def numbers(self) -> dict[ClientId, int]:
        """The index in `ids` of each client that trains."""
        return {client: number for number, client in enumerate(self.ids)}

    @functools.cached_property
    def samples(self) -> int:
        if sizes := getattr(self.train, "sizes", None):
            return int(sum(sizes.values()))
        return sum(size_of(samples_of(self.train, client)) for client in self.ids)

    def example(self) -> tuple[ClientId, Samples]:
        for client in self.ids:
            if size_of(samples := self._samples(self.train, client)):
                return client, samples
        raise DataError("no client has any samples to train on")

    def check(self, require: Callable[[ClientId, Samples], None]) -> None:
        """Checks the sets that are in memory. The other sets' clients are checked as they load."""
        self._require = require
        for clients in (each for each in self.sets.values() if type(each) is dict):
            self._checked[id(clients)] = {c: self.load(clients, c) for c in ids_of(clients)}

    def load(self, clients: ClientSet, client: ClientId) -> Samples:
        if checked := self._checked.get(id(clients)):
            return checked[client]
        self._require(client, samples := self._samples(clients, client))
        return samples

    def _samples(self, clients: ClientSet, client: ClientId) -> Samples:
        return collated(
            samples_of(clients, client), self._settings.collate_fn, f"client {client!r}"
        )


def samples_of(clients: ClientSet, client: ClientId) -> Samples:
    try:
        if (lazy := as_lazy(given := clients[client], f"client {client!r}")) is not None:
            return lazy
        x, y = (as_tensor(t) if hasattr(t, "to_numpy") else torch.as_tensor(t) for t in given)
        is_matched = len(x) == len(y)
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(
            f"client {client!r} must have a pair of tensors (x, y), or a data set: {error}"
        ) from error
    if not is_matched:
        raise DataError(f"client {client!r} has {len(x)} inputs but {len(y)} targets")
    return x.detach(), y.detach()


def warn_of_empty(client: ClientId, count: int = 0) -> None:
    has = "one sample, too few for batch norm," if count else "no samples,"
    warnings.warn(f"client {client!r} has {has} and is skipped", DataWarning, stacklevel=2)
