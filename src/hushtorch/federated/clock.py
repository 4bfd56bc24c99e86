"""Simulated time: how long each client takes, and who reports when if none waits for another."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hushtorch.errors import UsageError
from hushtorch.federated import rng
from hushtorch.federated.history import ClientId
from hushtorch.ranges import require_between

_SLOWNESS, _JITTER = 101, 102


@dataclass(frozen=True)
class Clock:
    """Simulates how long clients take, so that runs can be compared by time and not by rounds.

    Args:
        seconds: How long a client takes to get the model, train and report. It may be a mapping
            or a function from a client's id.
        slow: The fraction of the clients, always the same ones, that are slow.
        slowdown: How many times longer those take.
        jitter: Each time is multiplied by a seeded factor between 1 - jitter and 1 + jitter.

    Raises:
        UsageError: If a setting is out of range.
    """

    seconds: float | Mapping[Any, float] | Callable[[Any], float] = 1.0
    slow: float = 0.0
    slowdown: float = 10.0
    jitter: float = 0.0

    def __post_init__(self) -> None:
        if not (callable(self.seconds) or isinstance(self.seconds, Mapping)):
            require_between("seconds", self.seconds, 0)
        require_between("slow", self.slow, 0, 1)
        require_between("slowdown", self.slowdown, 1)
        require_between("jitter", self.jitter, 0, 1)


class ClientTimes:
    """A clock's times for one population. They depend on the ids, and not on their order."""

    def __init__(self, clock: Clock, ids: Sequence[ClientId], seed: int) -> None:
        self._jitter, self._seeds = clock.jitter, rng.mixed(seed, [*map(rng.number_for, ids)])
        ranks = rng.uniform(self._seeds, _SLOWNESS).argsort().argsort()
        is_slow = (ranks + 0.5) / len(ids) < clock.slow
        usual = np.array([_seconds_of(clock, each) for each in ids])
        self._seconds = np.where(is_slow, usual * clock.slowdown, usual)

    def __len__(self) -> int:
        return len(self._seeds)

    def of(self, client: int, round: int) -> float:
        """How long the client with this number takes, if it starts in this round."""
        (draw,) = rng.uniform(self._seeds[client], _JITTER, round)
        return float(self._seconds[client] * (1 + self._jitter * (2 * draw - 1)))


class AsyncSchedule:
    """FedBuff's order of events. It depends on no result, so a resumed run can work it out anew."""

    def __init__(self, times: ClientTimes, buffer: int, concurrency: int, seed: int) -> None:
        self._times, self._buffer, self._concurrency = times, buffer, concurrency
        self._generator, self._idle = rng.generator_for(seed, "async"), [*range(len(times))]
        self._training: list[tuple[float, int, int]] = []
        """A heap of when each client will finish, the round in which it started, and its number."""
        self._round, self.now = 0, 0.0

    @property
    def rounds_in_progress(self) -> set[int]:
        """The rounds in which the clients that are still training got the model."""
        return {started for _, started, _ in self._training}

    def arrivals(self, round: int) -> dict[int, int]:
        """Runs to that round's step. Maps each client in its buffer to the round it started in."""
        arrived: dict[int, int] = {}
        while self._round < round:
            self._round, arrived = self._round + 1, {}
            while len(arrived) < self._buffer:
                self._start_clients()
                self.now, started, client = heapq.heappop(self._training)
                arrived[client] = started
            self._idle += arrived
        return arrived

    def _start_clients(self) -> None:
        idle = self._idle
        while idle and len(self._training) < self._concurrency:
            at = self._generator.integers(len(idle))
            idle[at], idle[-1] = idle[-1], idle[at]
            finish = self.now + self._times.of(client := idle.pop(), self._round)
            heapq.heappush(self._training, (finish, self._round, client))


def _seconds_of(clock: Clock, client: ClientId) -> float:
    seconds = clock.seconds
    if isinstance(seconds, Mapping):
        if client not in seconds:
            raise UsageError(f"the clock's seconds have no entry for client {client!r}")
        seconds = seconds[client]
    elif callable(seconds):
        seconds = seconds(client)
    require_between(f"the seconds of client {client!r}", seconds, 0)
    return float(seconds)
