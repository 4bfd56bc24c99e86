"""The server's state between rounds, and its side of one round. Start at `ServerRound.run`.

simulator/ and remote/ subclass both, and add how the clients are reached.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from hushtorch.errors import PrivacyError, UsageError
from hushtorch.federated.aggregation import accumulators
from hushtorch.federated.aggregation.accumulators import (
    BUFFERS,
    LOSS,
    Accumulator,
    Parts,
    RoundSkipped,
)
from hushtorch.federated.aggregation.privacy import Accountant, adapted_clip
from hushtorch.federated.aggregation.rows import largest_of
from hushtorch.federated.algorithms.base import Report, Round
from hushtorch.federated.history import ClientCost, ClientId, Record, Scores
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.flat import FlatModel, Snapshot, buffer_change, bytes_of
from hushtorch.federated.local.personal import LayerSplit
from hushtorch.federated.model_copies import named_tensors
from hushtorch.federated.processes import ProcessGroup
from hushtorch.federated.sampling import ClientSampler, SampledClient
from hushtorch.federated.settings import RunSettings

ClientState: TypeAlias = dict[str, dict[int, Tensor]]
"""Tensors by name, then by the client's number in the population."""
AnyReport = TypeVar("AnyReport")


class ServerState(ABC):
    is_batched = has_clock = has_metrics = False
    is_client_state_private = False
    """Whether `client_state` is computed from the clients' samples."""

    def __init__(
        self,
        settings: RunSettings,
        population: ClientSampler,
        processes: ProcessGroup,
        flat: FlatModel,
    ) -> None:
        self.settings, self.population, self.processes = settings, population, processes
        self.flat, self.model, self.layers = flat, flat.start(), LayerSplit(flat, settings.local)
        self.earlier: dict[int, Snapshot] = {}
        """Under FedBuff, the models that clients still train on, by the round that sent them."""
        privacy = settings.privacy
        self.accountant = Accountant(privacy, population.sampling_rate) if privacy else None
        self.state: dict[str, Tensor] = {}
        """What the algorithm keeps on the server."""
        self.client_state: ClientState = {}
        self.records: list[Record] = []
        """One for each finished round, from round 0."""
        self.eval_sets: list[str] = []

    def sample(self, round: int) -> list[SampledClient]:
        return self.population.sample(round, self.processes)

    @abstractmethod
    def personal(self) -> Mapping[ClientId, Mapping[str, Tensor]] | None:
        """For `Result.personal`."""

    @property
    @abstractmethod
    def bytes_sent(self) -> int:
        """What a client gets of the model in each round."""

    @abstractmethod
    def evaluate(self, round: int, is_last: bool) -> dict[str, Scores | None]:
        """Scores the model on each set. A set that too few clients could score has None."""

    @property
    def reported_buffers(self) -> list[int]:
        """The indices of the buffers whose changes the clients report."""
        return self.layers.shared_buffers(self.model)

    def buffers_after(self, change: Tensor) -> list[Tensor]:
        buffers, indices = [*self.model.buffers], self.reported_buffers
        parts = change.split([buffers[index].numel() for index in indices])
        for index, part in zip(indices, parts, strict=True):
            before = buffers[index]
            after = before.double() + part.view(before.shape).to(before.device)
            if self.flat.buffer_names[index].endswith("running_var"):
                after = after.clamp(min=self._least_variance())
            buffers[index] = (after if before.is_floating_point() else after.round()).to(before)
        return buffers

    def _least_variance(self) -> float:
        """Under differential privacy, the standard deviation of the noise on a buffer.

        A variance below that cannot be told from 0, and dividing by its root would magnify the
        noise on the mean. The floor depends on the settings alone, so it costs no privacy.
        """
        privacy, secure = self.settings.privacy, self.settings.secure
        if not privacy:
            return 0.0
        noises = len(secure.aggregators) if secure else 1
        deviation = privacy.bound(BUFFERS) * privacy.noise_multiplier * math.sqrt(noises)
        return deviation / self.population.per_round

    def described(self) -> dict[str, str]:
        """What must be the same in a resumed run, and in all of a run's processes."""
        layers = [(name, str(t.dtype), [*t.shape]) for name, t in named_tensors(self.flat.template)]
        digest = zlib.crc32(repr(layers).encode())
        for frozen in self.flat.frozen:
            digest = zlib.crc32(bytes_of(frozen), digest)
        return self.settings.described() | {
            "population": self.population.described(),
            "model": f"one whose layers and frozen weights sum to {digest}",
        }


class RoundResult(NamedTuple):
    record: Record
    client_state: ClientState
    """Only the entries that this round changed."""
    parts_released: int
    """How many named parts of reports were aggregated. Each one costs privacy."""


class ServerRound(Round):
    """A client's *slot* is its index among the round's sampled clients."""

    def __init__(self, server: ServerState, number: int) -> None:
        self.number, self.weights = number, server.layers.shared(server.model.weights)
        self.names = server.layers.names
        self.state = {name: each.clone() for name, each in server.state.items()}
        self.lr = server.settings.lr_at(number)
        self._server, self._sampled = server, server.sample(number)
        self._active = [*range(len(self._sampled))]
        """The slots of the clients that are still in the round."""
        self._stragglers, self._dropouts, self._rejected = set[int](), set[int](), set[int]()
        self._costs = [[0] * 4 for _ in self._sampled]
        """By slot, the numbers of a `ClientCost`, without the bytes of the server's model."""
        self._last = accumulators.Aggregate({}, None, None)
        self._loss_and_buffers: dict[str, Tensor] = {}
        self._parts_released = 0

    def run(self) -> RoundResult:
        """Runs the algorithm and updates the server. A skipped round leaves the model as it was."""
        server, algorithm = self._server, self._server.settings.algorithm
        record, changed = Record(round=self.number, lr=self.lr), {}
        before = server.model if server.settings.fedbuff else None
        try:
            algorithm.choose(self)
            update = algorithm.exchange(self)  # It calls `gather`, once or more.
            model = self._model_after(algorithm.server_step(update, self.state))
        except RoundSkipped as reason:
            record.skipped = str(reason)
            record.participants = None if server.accountant else 0
        else:
            if server.settings.privacy:
                record.clip = adapted_clip(server.settings.privacy, self.state)
            server.model, server.state, changed = model, self.state, self._new_client_state()
            for name, rows in changed.items():
                server.client_state.setdefault(name, {}).update(rows)
            loss = self._loss_and_buffers.get(LOSS)
            record.participants = self._last.clients
            record.loss = None if loss is None else float(loss)
        if server.accountant:
            server.accountant.rounds[self._parts_released] += 1
            record.epsilon = server.accountant.epsilon()
        else:
            self._record_clients(record)
        if privacy := server.settings.row_privacy:
            record.epsilon = privacy.epsilon
        if before:
            models = server.earlier | {self.number: before}
            server.earlier = {each: models[each] for each in self._rounds_in_progress()}
        return RoundResult(record, changed, self._parts_released)

    @property
    def ids(self) -> list[ClientId]:
        if self._server.settings.privacy:
            raise PrivacyError("under differential privacy, the server may not see who was sampled")
        return [self._sampled[slot].id for slot in self._active]

    def split(self, weights: Tensor) -> dict[str, Tensor]:
        return self._server.layers.by_name(weights)

    def gather(self, report: Callable[..., Report], **sent: Tensor) -> Report:
        example, self._last = self._run_clients(report, sent, None)
        parts, means = self._last.parts, {}
        self._parts_released += len(parts)
        self._loss_and_buffers |= {name: parts[name] for name in (LOSS, BUFFERS) if name in parts}
        for name, like in accumulators.named_parts(report, example).items():
            is_wide = like.is_floating_point() and like.itemsize >= min(4, self.weights.itemsize)
            dtype = like.dtype if is_wide else self.weights.dtype
            means[name] = parts[name].to(like.device, dtype).view(like.shape[1:])
        return means if isinstance(example, dict) else means.popitem()[1]

    def ask_each(self, report: Callable[[Cohort], Tensor]) -> tuple[Tensor, Tensor]:
        self._server.settings.require_seeing_clients("each client's own answer")

        def with_sizes(name: str, rows: Tensor, sizes: Tensor) -> Tensor:
            return torch.cat([rows.double(), sizes.double()[:, None]], 1)

        collector = accumulators.Collector(self._server.processes, len(self._sampled), with_sizes)
        example, self._last = self._run_clients(report, {}, collector)
        ((name, like),) = accumulators.named_parts(report, example).items()
        answers = self._last.parts[name]
        return answers[:, :-1].to(like).reshape(-1, *like.shape[1:]), answers[:, -1]

    def keep(self, is_kept: Tensor) -> None:
        pairs = zip(self._active, is_kept.tolist(), strict=True)
        self._active = [slot for slot, kept in pairs if kept]

    @abstractmethod
    def _run_clients(
        self, report: Callable[..., AnyReport], sent: Mapping[str, Tensor], into: Accumulator | None
    ) -> tuple[AnyReport, accumulators.Aggregate]:
        """Runs `report` on the active clients, and deactivates those whose report is not used.

        Returns some report, for its shapes and dtypes, and the aggregate of them all. With no
        accumulator given, the settings choose how to aggregate.
        """

    @abstractmethod
    def _new_client_state(self) -> ClientState:
        """What the server's `client_state` gains if the round is not skipped."""

    def _rounds_in_progress(self) -> Iterable[int]:
        """Under FedBuff, the rounds whose model some client is still training on."""
        return ()

    def _as_buffered(self, parts: Parts, sizes: Tensor, started: int) -> tuple[Parts, Tensor]:
        """Under FedBuff, scales reports by their staleness, and counts each client once."""
        server = self._server
        if not (fedbuff := server.settings.fedbuff):
            return parts, sizes
        weight = fedbuff.weight(self.number - started)
        parts = {k: each if k in (LOSS, BUFFERS) else each * weight for k, each in parts.items()}
        if BUFFERS in parts and started < self.number:
            # Statistics are estimates and not steps: late changes on top of others would overshoot.
            old, new = server.earlier[started].buffers, server.model.buffers
            moves = [buffer_change(new[i], old[i]).flatten() for i in server.reported_buffers]
            parts[BUFFERS] = parts[BUFFERS] - torch.cat(moves).to(parts[BUFFERS])
        return parts, torch.ones_like(sizes)

    def _deactivate(self, slots: set[int]) -> None:
        self._active = [slot for slot in self._active if slot not in slots]

    def _plain_accumulator(self) -> Accumulator:
        """For reports that the server may see: their mean, or the algorithm's own `aggregate`."""
        algorithm, processes = self._server.settings.algorithm, self._server.processes
        if not algorithm.overrides("aggregate"):
            return accumulators.Mean(processes)

        def combine(name: str, rows: Tensor, sizes: Tensor) -> Tensor:
            if len(rows) < (needed := algorithm.fewest_clients):
                raise RoundSkipped(f"the algorithm needs {needed} updates, and got {len(rows)}")
            fractions = sizes / sizes.sum()
            row = fractions @ rows if name == LOSS else algorithm.aggregate(rows, fractions)
            if not isinstance(row, Tensor) or row.numel() != rows.shape[1]:
                given = list(row.shape) if isinstance(row, Tensor) else type(row).__name__
                raise UsageError(
                    f"{algorithm!r}.aggregate must return one row of {rows.shape[1]:,} numbers, "
                    f"not {given}"
                )
            return row

        return accumulators.Collector(processes, len(self._sampled), combine)

    def _model_after(self, step: Tensor) -> Snapshot:
        server, before = self._server, self.weights
        if not isinstance(step, Tensor) or step.shape != before.shape:
            raise UsageError(
                f"{server.settings.algorithm!r} must give one update of {len(before)} numbers"
            )
        if not all(isinstance(each, Tensor) for each in self.state.values()):
            raise UsageError(
                "the server's state may hold only tensors, as it goes into checkpoints"
            )
        weights = before + step.to(before)
        if not largest_of(weights).isfinite():
            raise RoundSkipped("the combined update would make the weights infinite or NaN")
        weights = server.layers.whole(weights, server.model.weights)
        if (change := self._loss_and_buffers.get(BUFFERS)) is None:
            return Snapshot(weights, server.model.buffers)
        return Snapshot(weights, server.buffers_after(change))

    def _add_cost(self, slot: int, samples: int, *added: int) -> None:
        """`added` is the bytes written, the bytes read and the computation of one exchange."""
        self._costs[slot] = [samples, *map(int.__add__, self._costs[slot][1:], added)]

    def _total_costs(self) -> Iterable[Sequence[int]]:
        return self._costs

    def _record_clients(self, record: Record) -> None:
        """Fills in who left the round, and what each client cost unless that is secret."""
        record.stragglers, record.dropouts, record.rejected = (
            [self._sampled[slot].id for slot in sorted(slots)]
            for slots in (self._stragglers, self._dropouts, self._rejected)
        )
        if self._server.settings.fedbuff:
            record.staleness = [(each.id, self.number - each.started) for each in self._sampled]
        if not self._server.settings.secure:
            model_bytes = self._server.bytes_sent
            costs = zip(self._sampled, self._total_costs(), strict=True)
            record.costs = [
                ClientCost(client.id, samples, written, model_bytes + read, flops)
                for client, (samples, written, read, flops) in costs
                if samples
            ]
