"""Secure aggregation: clients secret-share their reports among aggregators that do not collude.

Opens   to the server, one sum over the clients that reached every aggregator, if there is a quorum
        of them. An aggregator learns who sent it a share, and nothing else.
Bytes   from a client, 8 for each number to the first aggregator, and a key to each of the others.
Range   24 fractional bits. A client whose report could make the sum overflow sends nothing.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hushtorch.errors import PrivacyError, UsageError
from hushtorch.federated.combining.tally import Outcome, Parts, RoundSkipped, Tally
from hushtorch.federated.processes import Processes
from hushtorch.protocols.sharing import expand, split
from hushtorch.ranges import require_count
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.workers.wire.messages import WorkerId
from hushtorch.workers.worker import Party, id_of, require_id

DEFAULT_QUORUM = 3
_SCALE = 2.0**24


@dataclass(init=False)
class SecureAggregation:
    """`quorum` is the fewest clients whose sum may be revealed: by default 3."""

    aggregators: tuple[WorkerId, ...]
    quorum: int | None

    def __init__(self, *aggregators: Party, quorum: int | None = None) -> None:
        self.aggregators, self.quorum = tuple(map(id_of, aggregators)), quorum
        for name in self.aggregators:
            require_id(name)
        if len({*self.aggregators}) < max(2, len(aggregators)):
            raise UsageError(
                'name two or more different aggregators, as in SecureAggregation("a", "b"): '
                "one alone would see every update"
            )
        if quorum is not None:
            require_count("quorum", quorum, least=2)


class Aggregator:
    """One party's side of one sum."""

    def __init__(self, leads: bool, quorum: int, length: int) -> None:
        self._leads, self._quorum, self._length = leads, quorum, length
        self._parts: dict[int, Tensor] | None = {}

    def receive(self, client: int, part: Tensor) -> None:
        self._unreleased[client] = part

    @property
    def heard_from(self) -> set[int]:
        return set(self._unreleased)

    def release(self, survivors: Collection[int]) -> Tensor:
        """Its share of the sum over those survivors whose parts came to this process."""
        parts, self._parts = self._unreleased, None
        if len(survivors) < self._quorum:
            raise RoundSkipped(f"{len(survivors)} reports are below the quorum of {self._quorum}")
        total = torch.zeros(self._length, dtype=torch.int64)
        for client in parts.keys() & survivors:
            total += expand(parts[client], (self._length,), self._leads)
        return total

    @property
    def _unreleased(self) -> dict[int, Tensor]:
        if self._parts is None:
            raise PrivacyError("a second sum over other clients would give away the difference")
        return self._parts


class SecureSum:
    """Of rows of ring values. A client in `cut_off` loses its links part-way."""

    def __init__(
        self,
        aggregators: int,
        quorum: int,
        processes: Processes,
        places: int,
        cut_off: Collection[int] = (),
    ) -> None:
        self._count, self._quorum, self._processes = aggregators, quorum, processes
        self.places, self._cut_off = places, cut_off
        self._aggregators: list[Aggregator] = []
        self.survivors: set[int] = set()

    def add(self, places: Sequence[int], rows: Tensor) -> None:
        self._aggregators = self._aggregators or [
            Aggregator(turn == 0, self._quorum, rows.shape[1]) for turn in range(self._count)
        ]
        for place, row in zip(places, rows.cpu(), strict=True):
            for turn, part in enumerate(split(row, self._count)):
                if place not in self._cut_off or turn != place % self._count:
                    self._aggregators[turn].receive(place, part)

    def total(self, noise: Callable[[], Tensor] | None = None) -> Tensor:
        """Each aggregator adds all of the noise, so that one honest aggregator is enough."""
        reached_all = torch.zeros(self.places, dtype=torch.int64)
        reached_all[list(set.intersection(*(each.heard_from for each in self._aggregators)))] = 1
        self.survivors = set(self._processes.total(reached_all).nonzero()[:, 0].tolist())
        shares = [each.release(self.survivors) for each in self._aggregators]
        if noise and self._processes.rank == 0:
            shares = [share + noise() for share in shares]
        return self._processes.total(torch.stack(shares).sum(0))


class SecureMean(Tally):
    """Weighted by samples, whose numbers are summed in secret too."""

    def __init__(self, total: SecureSum) -> None:
        self._sum = total
        self._lengths: dict[str, int] = {}

    def fits(self, parts: Parts, sizes: Tensor) -> Tensor:
        return fits_sum(parts, sizes, self._sum.places)

    def add(self, places: Sequence[int], sizes: Tensor, parts: Parts) -> None:
        self._lengths = {name: part.shape[1] for name, part in parts.items()}
        self._sum.add(places, weighted_rows(parts, sizes))

    def close(self) -> Outcome:
        return means_of(self._sum.total(), self._lengths, len(self._sum.survivors))


def fits_sum(parts: Parts, sizes: Tensor, places: int) -> Tensor:
    """[clients]: whose reports are finite, and so small that `places` of them cannot overflow."""
    limit = 2.0**RANGE_BITS / _SCALE / max(1, places)
    return torch.stack([part.abs().amax(1) * sizes < limit for part in parts.values()]).all(0)


def weighted_rows(parts: Parts, sizes: Tensor) -> Tensor:
    """[clients, numbers + 1], in the ring: the parts times the size, and then the size."""
    sizes = sizes.double()[:, None]
    rows = torch.cat([*(part.double() for part in parts.values()), torch.ones_like(sizes)], 1)
    return rows.mul_(sizes * _SCALE).round_().long()


def sums_of(total: Tensor, lengths: Mapping[str, int]) -> tuple[dict[str, Tensor], Tensor]:
    """From a sum of `weighted_rows`: that of each part, and that of the sizes."""
    *sums, samples = (total.double() / _SCALE).split([*lengths.values(), 1])
    return dict(zip(lengths, sums, strict=True)), samples


def means_of(total: Tensor, lengths: Mapping[str, int], clients: int) -> Outcome:
    sums, samples = sums_of(total, lengths)
    return Outcome({name: each / samples for name, each in sums.items()}, clients, float(samples))
