"""Chooses each round's clients, and gives each a seed and any simulated fault."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hushtorch.federated import rng
from hushtorch.federated.aggregation.privacy import secret_uniform
from hushtorch.federated.history import ClientId
from hushtorch.federated.processes import ProcessGroup
from hushtorch.federated.settings import RunSettings

_SAMPLING, CORRUPTING, _TRAINING, _FAULTS, SCORING = range(5)


class SampledClient(NamedTuple):
    """A client that was sampled for a round, and the faults that the simulator gives it."""

    number: int
    """Its index in the population."""
    id: ClientId
    seed: int
    work: float | None
    """For a straggler, the fraction of its work that it finishes."""
    drops_out: bool
    started: int
    """The round in which it got the model. Only under FedBuff can that be an earlier one."""


def ids_of(clients: Iterable[ClientId]) -> list[ClientId]:
    """NumPy's ids, as from `np.unique`, become Python's, which look up the same samples."""
    numpys = np.integer, np.str_, np.float64
    return [each.item() if isinstance(each, numpys) else each for each in clients]


def seeds_for(seed: int, round: int | Sequence[int], clients: list[ClientId]) -> list[int]:
    """Derived from the ids, so that no client's seed depends on which other clients there are."""
    numbers = [*map(rng.number_for, clients)]
    return [*(rng.mixed(seed, _TRAINING, round, numbers) >> 1).tolist()]


class ClientSampler:
    """Samples each round's clients. It needs only their ids."""

    def __init__(self, ids: list[ClientId], settings: RunSettings) -> None:
        self.ids, self._ids_as_given, self._settings = ids_of(ids), ids, settings
        fedbuff = settings.fedbuff
        self.per_round = min(fedbuff.buffer if fedbuff else settings.clients_per_round, len(ids))

    @property
    def sampling_rate(self) -> float:
        return self.per_round / len(self.ids)

    def every_id(self) -> Iterable[ClientId]:
        """The id of every client that a record may name."""
        return self.ids

    def described(self) -> str:
        written = repr(self._ids_as_given).encode()
        return f"{len(self.ids)} clients, with ids that sum to {zlib.crc32(written)}"

    def choose(self, among: int, count: int, *purpose: int) -> list[int]:
        generator = rng.generator_for(self._settings.seed, *purpose)
        return sorted(generator.choice(among, count, replace=False).tolist())

    def sample(self, round: int, processes: ProcessGroup) -> list[SampledClient]:
        settings = self._settings
        if settings.privacy:
            is_sampled = secret_uniform(len(self.ids)) <= self.sampling_rate
            numbers = processes.broadcast(is_sampled).nonzero()[:, 0].tolist()
        else:
            numbers = self.choose(len(self.ids), self.per_round, _SAMPLING, round)
        return self.as_sampled(dict.fromkeys(numbers, round))

    def as_sampled(self, started: Mapping[int, int]) -> list[SampledClient]:
        """`started` maps each client's number to the round in which it got the model."""
        settings, numbers = self._settings, sorted(started)
        rounds = [started[number] for number in numbers]
        seeds = seeds_for(settings.seed, rounds, ids := [self.ids[number] for number in numbers])
        slowness, work, draws = rng.uniform(seeds, _FAULTS, np.arange(3)[:, None])
        straggles = self._lowest(slowness, settings.stragglers)
        works = [each if is_slow else None for each, is_slow in zip(work, straggles, strict=True)]
        drops_out = (draws < settings.dropouts).tolist()
        return [*map(SampledClient, numbers, ids, seeds, works, drops_out, rounds)]

    def _lowest(self, draws: NDArray[np.float64], fraction: float) -> NDArray[np.bool_]:
        """Picks that fraction. Under privacy only on average, as no client may affect another."""
        if self._settings.privacy:
            return draws < fraction
        return (draws.argsort().argsort() + 0.5) / len(draws) < fraction
