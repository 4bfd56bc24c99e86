"""Client-level differential privacy (McMahan et al., 2018), for adding or removing one client.

Each part of a report is clipped to its own bound, and its sum gets Gaussian noise in proportion. A
round that releases m parts, all of one Poisson sample, is therefore one sampled Gaussian mechanism
with the noise multiplier divided by sqrt(m).

Reports are rounded towards zero on a grid, and the noise to the same grid. Their sum is then exact,
so the low bits of floating point give nothing away.

With adaptive clipping (Andrew et al., 2021), each client also reports whether its update was within
the bound. That count and the update share the privacy of one part.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.extras import require_extra
from hushtorch.federated.aggregation.accountant import epsilon_after
from hushtorch.federated.aggregation.accumulators import Accumulator, Aggregate, Parts, lengths_of
from hushtorch.federated.aggregation.rows import UPDATE, RowRing
from hushtorch.federated.aggregation.secure import SecureSum
from hushtorch.federated.processes import ProcessGroup
from hushtorch.ranges import require_between, require_fraction
from hushtorch.ring.prg import PRG, new_key

GRID = 2.0**30
"""How many steps of the grid make up a part's clipping bound."""
CLIP = "privacy.clip"
"""The key in the server's state of the bound that the next update gets, if it adapts."""
_LEAST_BOUND, _MOST_BOUND = 1e-12, 1e12


@dataclass(frozen=True)
class DifferentialPrivacy:
    """Client-level differential privacy: each report is clipped, and their sum gets noise.

    Args:
        clip: The largest L2 norm of each part of a client's report.
        noise_multiplier: The noise's standard deviation, as a multiple of the part's bound.
        delta: The delta at which epsilon is reported.
        weight_cap: A client counts in proportion to its samples, up to this many.
        bounds: Other bounds than `clip`, by part. The loss is reported only if it has one.
        quantile: Has the update's bound adapt, so that this fraction of the updates is within it.
            The bound that the update would have had is then only its first.
        clip_lr: With `quantile`, how fast the bound's logarithm moves.

    Raises:
        UsageError: If a setting is out of range.
    """

    clip: float = 1.0
    noise_multiplier: float = 1.0
    delta: float = 1e-5
    weight_cap: float = 1
    bounds: Mapping[str, float] = field(default_factory=dict)
    quantile: float | None = None
    clip_lr: float = 0.2

    def __post_init__(self) -> None:
        for name, bound in {"clip": self.clip, **self.bounds}.items():
            require_between(name, bound, _LEAST_BOUND, _MOST_BOUND)
        require_between("noise_multiplier", self.noise_multiplier, 0.001, 1e6)
        require_between("delta", self.delta, 1e-15, 0.5)
        require_between("weight_cap", self.weight_cap, 1)
        if self.quantile is not None:
            require_fraction("quantile", self.quantile)
        require_between("clip_lr", self.clip_lr, 1e-6, 10)

    def __repr__(self) -> str:
        # A checkpoint is matched to its run by this text, so unused settings are left out.
        unused = ("quantile", "clip_lr") if self.quantile is None else ()
        names = [each.name for each in fields(self) if each.name not in unused]
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__qualname__}({shown})"

    def bound(self, name: str) -> float:
        """Looks up the clipping bound of one part of a report.

        Args:
            name: The part's name, such as "update" or "buffers".

        Returns:
            The largest L2 norm that it may have. For an update whose bound adapts, the first.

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


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
    return norms


def on_grid(rows: Tensor, bound: float, weight: Tensor | int = 1) -> Tensor:
    """Clips each row to the bound, and gives it as integers, of which `GRID` make the bound."""
    # Clip to just under the bound, in case the norm was rounded down.
    factor: Tensor = weight * (GRID - 1) / _norms(rows).clamp(min=bound)
    return (rows * factor).long()


def grid_noise(count: int, noise_multiplier: float) -> Tensor:
    return (secret_normal(count) * (noise_multiplier * GRID)).round().long()


def adapted_clip(settings: DifferentialPrivacy, state: Mapping[str, Tensor]) -> float | None:
    """The update's bound after a round's exchanges, or None if it is fixed."""
    if settings.quantile is None:
        return None
    if CLIP not in state:
        raise UsageError(
            f"quantile= adapts the bound of the part {UPDATE!r}, and this algorithm reported none. "
            f"Have its report return {{{UPDATE!r}: ...}}, or leave quantile out."
        )
    return float(state[CLIP])


def split_noise(noise_multiplier: float, expected_clients: float) -> tuple[float, float]:
    """Multipliers for the update and for the count, whose inverse squares add up to the given's.

    The paper gives the count a tenth of the clients. With few clients, that leaves nothing for the
    update. So it is kept within 3 to 10 times the given one, and the update's rises by 0.5 to 6%.
    """
    count = min(max(expected_clients / 10, 3 * noise_multiplier), 10 * noise_multiplier)
    return (noise_multiplier**-2 - count**-2) ** -0.5, count


class PrivateMean(Accumulator):
    """The noisy sum of the clipped reports, divided by the expected number of clients.

    With a `quantile`, an exchange that has an update also moves its bound, `state[CLIP]`.
    """

    def __init__(
        self,
        settings: DifferentialPrivacy,
        expected_clients: float,
        processes: ProcessGroup,
        secure: SecureSum | None,
        state: dict[str, Tensor] | None = None,
    ) -> None:
        if settings.quantile is not None and state is None:
            raise UsageError("adaptive clipping needs the round's state, to keep its bound in")
        self._settings, self._divisor = settings, expected_clients
        self._processes, self._secure = processes, secure
        self._state = {} if state is None else state
        self._sum: Tensor | int = 0
        self._lengths: dict[str, int] = {}

    @property
    def _quantile(self) -> float | None:
        """None unless this exchange adapts the bound."""
        quantile = self._settings.quantile
        return float(quantile) if quantile is not None and UPDATE in self._lengths else None

    def _bound(self, name: str) -> float:
        if name == UPDATE and self._quantile and CLIP in self._state:
            return float(self._state[CLIP])
        return float(self._settings.bound(name))

    def add(self, slots: Sequence[int], sizes: Tensor, parts: Parts) -> None:
        self._lengths = lengths_of(parts)
        weights = (sizes.double() / self._settings.weight_cap).clamp(max=1)[:, None]
        clipped = []
        for name, part in parts.items():
            # A scalar, such as the loss, is not scaled down by the client's weight.
            weight = weights if part.shape[1] > 1 else 1
            clipped.append(on_grid(part, self._bound(name), weight))
        if quantile := self._quantile:
            # The paper centres the bit on 1/2. Then missing clients would pull the count towards a
            # half, and could put another quantile out of reach for any bound.
            centred = (_norms(parts[UPDATE]) <= self._bound(UPDATE)).double() - quantile
            clipped.append(on_grid(centred, max(quantile, 1 - quantile)))
        rows = torch.cat(clipped, 1)
        if self._secure:
            self._secure.add(slots, rows, RowRing(rows.shape[1]))
        else:
            self._sum = rows.sum(0).cpu() + self._sum

    def close(self) -> Aggregate:
        if self._secure:
            total = self._secure.total(self._noise)
        else:
            own = self._sum + self._noise() * (self._processes.rank == 0)
            total = self._processes.all_reduce(own)
        lengths = [*self._lengths.values()]
        sums = zip(self._lengths, total[: sum(lengths)].double().split(lengths), strict=True)
        means = {name: each * (self._bound(name) / GRID / self._divisor) for name, each in sums}
        if quantile := self._quantile:
            excess = int(total[-1]) * max(quantile, 1 - quantile) / GRID / self._divisor
            # The limit keeps `exp` finite under any noise.
            factor = math.exp(min(-float(self._settings.clip_lr) * excess, 100))
            bound = min(max(self._bound(UPDATE) * factor, _LEAST_BOUND), _MOST_BOUND)
            self._state[CLIP] = torch.tensor(bound, dtype=torch.float64)
        return Aggregate(means, None, None)

    def _noise(self) -> Tensor:
        usual = float(self._settings.noise_multiplier)
        if not self._quantile:
            return grid_noise(sum(self._lengths.values()), usual)
        update, count = split_noise(usual, self._divisor)
        sized = [(n, update if name == UPDATE else usual) for name, n in self._lengths.items()]
        return torch.cat([grid_noise(*each) for each in [*sized, (1, count)]])


class Accountant:
    """A run's epsilon so far. It depends on `rounds` alone, so a resumed run has the same."""

    def __init__(self, settings: DifferentialPrivacy, sampling_rate: float) -> None:
        require_extra("privacy", "dp_accounting")
        self._settings, self._sampling_rate = settings, sampling_rate
        self.rounds: collections.Counter[int] = collections.Counter()
        """Maps a number of parts to how many rounds released that many."""

    def epsilon(self) -> float:
        noise, delta = float(self._settings.noise_multiplier), float(self._settings.delta)
        rounds = {noise / math.sqrt(parts): n for parts, n in self.rounds.items() if parts and n}
        return epsilon_after(rounds, float(self._sampling_rate), delta)
