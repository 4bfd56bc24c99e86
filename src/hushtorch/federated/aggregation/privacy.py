"""Client-level differential privacy (McMahan et al., 2018), for adding or removing one client.

Each part of a report is clipped to its own bound, and its sum gets Gaussian noise in proportion. A
round that releases m parts, all of one Poisson sample, is therefore one sampled Gaussian mechanism
with the noise multiplier divided by sqrt(m).

Reports are rounded towards zero on a grid, and the noise to the same grid. Their sum is then exact,
so the low bits of floating point give nothing away.
"""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hushtorch.accounting import without_absl_warnings
from hushtorch.errors import UsageError
from hushtorch.extras import require_extra
from hushtorch.federated.aggregation.accumulators import Accumulator, Aggregate, Parts, lengths_of
from hushtorch.federated.aggregation.rows import RowRing
from hushtorch.federated.aggregation.secure import SecureSum
from hushtorch.federated.processes import ProcessGroup
from hushtorch.ranges import require_between
from hushtorch.ring.prg import PRG, new_key

GRID = 2.0**30
"""How many steps of the grid make up a part's clipping bound."""


@dataclass(frozen=True)
class DifferentialPrivacy:
    """Client-level differential privacy: each report is clipped, and their sum gets noise.

    Args:
        clip: The largest L2 norm of each part of a client's report.
        noise_multiplier: The noise's standard deviation, as a multiple of the part's bound.
        delta: The delta at which epsilon is reported.
        weight_cap: A client counts in proportion to its samples, up to this many.
        bounds: Other bounds than `clip`, by part. The loss is reported only if it has one.

    Raises:
        UsageError: If a setting is out of range.
    """

    clip: float = 1.0
    noise_multiplier: float = 1.0
    delta: float = 1e-5
    weight_cap: float = 1
    bounds: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, bound in {"clip": self.clip, **self.bounds}.items():
            require_between(name, bound, 1e-12, 1e12)
        require_between("noise_multiplier", self.noise_multiplier, 0.001, 1e6)
        require_between("delta", self.delta, 1e-15, 0.5)
        require_between("weight_cap", self.weight_cap, 1)

    def bound(self, name: str) -> float:
        """Looks up the clipping bound of one part of a report.

        Args:
            name: The part's name, such as "update" or "buffers".

        Returns:
            The largest L2 norm that it may have.

        Raises:
            UsageError: For "steps", unless `bounds` names it.
        """
        if name not in self.bounds and name == "steps":
            raise UsageError(
                "this algorithm has each client report its number of steps, which needs a bound "
                'of its own: pass bounds={"steps": ...}, with the most that a client may take'
            )
        return self.bounds.get(name, self.clip)


def secret_uniform(count: int) -> Tensor:
    """Uniform in (0, 1], from the operating system's randomness. No seed affects it."""
    return ((PRG(new_key()).draw([count]) & (2**63 - 1)).double() + 1) / 2.0**63


def secret_normal(count: int) -> Tensor:
    """Standard normals by the Box-Muller transform. They reach 9.3 standard deviations."""
    radius, turn = secret_uniform(2 * count).view(2, count)
    return torch.sqrt(-2 * radius.log()) * torch.cos(2 * math.pi * turn)


def on_grid(rows: Tensor, bound: float, weight: Tensor | int = 1) -> Tensor:
    """Clips each row to the bound, and gives it as integers, of which `GRID` make the bound."""
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
    # Clip to just under the bound, in case the norm was rounded down.
    factor: Tensor = weight * (GRID - 1) / norms.clamp(min=bound)
    return (rows * factor).long()


def grid_noise(count: int, noise_multiplier: float) -> Tensor:
    return (secret_normal(count) * (noise_multiplier * GRID)).round().long()


class PrivateMean(Accumulator):
    """The noisy sum of the clipped reports, divided by the expected number of clients."""

    def __init__(
        self,
        settings: DifferentialPrivacy,
        expected_clients: float,
        processes: ProcessGroup,
        secure: SecureSum | None,
    ) -> None:
        self._settings, self._divisor = settings, expected_clients
        self._processes, self._secure = processes, secure
        self._sum: Tensor | int = 0
        self._lengths: dict[str, int] = {}

    def add(self, slots: Sequence[int], sizes: Tensor, parts: Parts) -> None:
        self._lengths = lengths_of(parts)
        weights = (sizes.double() / self._settings.weight_cap).clamp(max=1)[:, None]
        clipped = []
        for name, part in parts.items():
            # A scalar, such as the loss, is not scaled down by the client's weight.
            weight = weights if part.shape[1] > 1 else 1
            clipped.append(on_grid(part, self._settings.bound(name), weight))
        rows = torch.cat(clipped, 1)
        if self._secure:
            self._secure.add(slots, rows, RowRing(rows.shape[1]))
        else:
            self._sum = rows.sum(0).cpu() + self._sum

    def close(self) -> Aggregate:
        def noise() -> Tensor:
            return grid_noise(sum(self._lengths.values()), self._settings.noise_multiplier)

        if self._secure:
            total = self._secure.total(noise)
        else:
            total = self._processes.all_reduce(self._sum + noise() * (self._processes.rank == 0))
        sums = zip(self._lengths, total.double().split([*self._lengths.values()]), strict=True)
        bound = self._settings.bound
        means = {name: each * (bound(name) / GRID / self._divisor) for name, each in sums}
        return Aggregate(means, None, None)


class Accountant:
    """Renyi accounting, by Google's dp-accounting."""

    def __init__(self, settings: DifferentialPrivacy, sampling_rate: float) -> None:
        require_extra("privacy", "dp_accounting")
        self._settings, self._sampling_rate = settings, sampling_rate
        self.rounds: collections.Counter[int] = collections.Counter()
        """Maps a number of parts to how many rounds released that many."""

    def epsilon(self) -> float:
        from dp_accounting.rdp import compute_epsilon

        multiplier, total, orders = self._settings.noise_multiplier, 0, None
        for parts, rounds in self.rounds.items():
            if parts:
                one = _one_round(self._sampling_rate, multiplier / math.sqrt(parts))
                total, orders = total + rounds * one.rdp, one.orders
        if orders is None:
            return 0.0
        with without_absl_warnings():
            return float(compute_epsilon(orders, total, self._settings.delta)[0])


@functools.lru_cache(maxsize=64)
def _one_round(sampling_rate: float, noise_multiplier: float) -> Any:
    import dp_accounting

    release = dp_accounting.GaussianDpEvent(noise_multiplier)
    accountant = dp_accounting.rdp.RdpAccountant()
    with without_absl_warnings():
        return accountant.compose(dp_accounting.PoissonSampledDpEvent(sampling_rate, release))
