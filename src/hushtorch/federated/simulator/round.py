"""A round whose clients are in this process, or are divided among those of `torchrun`."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hushtorch.federated.aggregation import accumulators
from hushtorch.federated.aggregation.accumulators import LOSS, Accumulator, Aggregate, widened
from hushtorch.federated.aggregation.privacy import PrivateMean
from hushtorch.federated.aggregation.secure import SecureMean, SecureSum
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.round_config import LocalClient
from hushtorch.federated.server import AnyReport, ClientState, ServerRound
from hushtorch.federated.settings import ATTACKS
from hushtorch.federated.simulator.population import warn_of_empty
from hushtorch.federated.simulator.server import SimulatedServer


class SimulatedRound(ServerRound):
    """Every process tracks all of the round's slots, but loads and trains only its own clients."""

    _server: SimulatedServer

    def __init__(self, server: SimulatedServer, number: int) -> None:
        self._config = server.round_config(number)
        super().__init__(server, number)
        self._slots = {client.number: slot for slot, client in enumerate(self._sampled)}
        self._stragglers = {slot for slot in self._active if self._sampled[slot].work is not None}
        self._dropouts = {slot for slot in self._active if self._sampled[slot].drops_out}
        absent = set() if server.settings.algorithm.keeps_stragglers else {*self._stragglers}
        if not server.settings.secure:  # In a secure sum, some of a dropout's shares do arrive.
            absent |= self._dropouts
        self._deactivate(absent)
        self._remembered: dict[str, dict[int, Tensor]] = {}
        self._loaded: dict[int, LocalClient] = {}
        too_small = []
        for slot in server.processes.shard(self._active):
            number, client, seed, work, _ = self._sampled[slot]
            x, y = server.population.load(server.population.train, client)
            self._loaded[slot] = LocalClient(number, client, x, y, seed, work)
            if len(y) < server.trainer.smallest_batch:
                warn_of_empty(client, len(y))
                too_small.append(slot)
        self._deactivate(server.processes.union(too_small, len(self._sampled)))

    @property
    def share_of_population(self) -> float:
        population, samples = self._server.population, self._last.samples
        return population.sampling_rate if samples is None else samples / population.samples

    def _run_clients(
        self, report: Callable[..., AnyReport], sent: Mapping[str, Tensor], into: Accumulator | None
    ) -> tuple[AnyReport, Aggregate]:
        accumulator, read = into or self._accumulator(), sum(t.nbytes for t in sent.values())
        rejected = set[int]()
        for clients, slots in self._cohorts():
            cohort = self._server.cohort(self._config, clients)
            reported = report(cohort, **sent)
            parts, written = self._as_sent(accumulators.named_parts(report, reported), cohort)
            fits = accumulator.fits(parts, cohort.sizes) & bool(slots)
            computed_on = cohort._replicas.computed_on.tolist()
            for slot, client, count in zip(slots, clients, computed_on, strict=False):
                self._add_cost(slot, client.size, written, read, count)
            used = [*itertools.compress(slots, fits.tolist())]
            for name, rows in cohort._remembered.items():
                self._remembered.setdefault(name, {}).update(zip(used, rows[fits], strict=True))
            if len(used) < len(clients):
                rejected |= {*slots} - {*used}
                parts = {name: part[fits] for name, part in parts.items()}
            accumulator.add(used, cohort.sizes[fits], parts)
        self._rejected |= self._server.processes.union(rejected, len(self._sampled))
        self._deactivate(self._dropouts | self._rejected)
        return reported, accumulator.close()

    def _accumulator(self) -> Accumulator:
        server, settings, secure = self._server, self._server.settings, None
        if settings.secure:
            count, slots = len(settings.secure.aggregators), len(self._sampled)
            secure = SecureSum(count, settings.quorum, server.processes, slots, self._dropouts)
        if privacy := settings.privacy:
            return PrivateMean(privacy, server.population.per_round, server.processes, secure)
        return SecureMean(secure) if secure else self._plain_accumulator()

    def _cohorts(self) -> Iterator[tuple[list[LocalClient], list[int]]]:
        """This process's active clients, in groups that train together, and their slots.

        With no client, a dummy that has no slot runs instead. The noise and the sum over the
        processes need the shapes of its report.
        """
        cohorts = self._config.cohorts([self._loaded[s] for s in self._active if s in self._loaded])
        for clients in cohorts:
            yield clients, [self._slots[client.number] for client in clients]
        if not cohorts:
            yield [LocalClient(-1, "", self._server.trainer.x, self._server.trainer.y, seed=0)], []

    def _as_sent(
        self, reported: accumulators.Parts, cohort: Cohort
    ) -> tuple[dict[str, Tensor], int]:
        """The report's parts after any attack, and the bytes that each client sends."""
        server, settings, clients = self._server, self._server.settings, cohort._clients
        with_loss = not settings.privacy or LOSS in settings.privacy.bounds
        sent = cohort._parts(reported, server.reported_buffers, with_loss)
        parts = {name: widened(rows) for name, rows in sent.items()}
        attack = ATTACKS[settings.attack] if isinstance(settings.attack, str) else settings.attack
        corrupted = [i for i, c in enumerate(clients) if c.number in server.population.corrupted]
        for name in reported if corrupted else ():
            parts[name] = parts[name].clone()
            for row in corrupted:
                generator = torch.Generator().manual_seed(clients[row].seed)
                parts[name][row] = attack(parts[name][row], generator)
        return parts, accumulators.bytes_written(sent)

    def _new_client_state(self) -> ClientState:
        """Every process keeps every client's state, as any of them may train that client next."""
        all_reduce, state = self._server.processes.all_reduce, {}
        for name, own in self._remembered.items():
            zeros = torch.zeros_like(self.weights)
            state[name] = {
                self._sampled[slot].number: all_reduce(own.get(slot, zeros).clone())
                for slot in self._active
            }
        return state

    def _total_costs(self) -> Iterator[Sequence[int]]:
        """Sums them over the processes, and turns the samples computed on into FLOPs."""
        for *costs, count in self._server.processes.all_reduce(torch.tensor(self._costs)).tolist():
            yield *costs, costs[0] and count * self._server.trainer.flops
