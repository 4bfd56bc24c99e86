"""A round whose clients are in this process, or are divided among those of `torchrun`."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from hushtorch.errors import PrivacyError
from hushtorch.federated.aggregation import accumulators
from hushtorch.federated.aggregation.accumulators import LOSS, Accumulator, Aggregate, widened
from hushtorch.federated.aggregation.privacy import PrivateMean
from hushtorch.federated.aggregation.secure import SecureMean, SecureSum
from hushtorch.federated.compression import compressed
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.personal import has_own_tensors
from hushtorch.federated.local.round_config import LocalClient
from hushtorch.federated.server import AnyReport, ClientState, RoundResult, ServerRound
from hushtorch.federated.settings import ATTACKS
from hushtorch.federated.simulator.population import warn_of_empty
from hushtorch.federated.simulator.server import SimulatedServer


class SimulatedRound(ServerRound):
    """Every process tracks all of the round's slots, but loads and trains only its own clients."""

    _server: SimulatedServer

    def __init__(self, server: SimulatedServer, number: int) -> None:
        super().__init__(server, number)
        self._slots = {client.number: slot for slot, client in enumerate(self._sampled)}
        self._stragglers = {slot for slot in self._active if self._sampled[slot].work is not None}
        self._dropouts = {slot for slot in self._active if self._sampled[slot].drops_out}
        absent = set() if server.settings.algorithm.keeps_stragglers else {*self._stragglers}
        if not server.settings.secure:  # In a secure sum, some of a dropout's shares do arrive.
            absent |= self._dropouts
        self._deactivate(absent)
        self._awaited = [self._sampled[slot].number for slot in self._active]
        self._remembered: dict[str, dict[int, Tensor]] = {}
        self._loaded: dict[int, LocalClient] = {}
        too_small = []
        for slot in server.processes.shard(self._active):
            number, client, seed, work, *_ = self._sampled[slot]
            samples = server.population.load(server.population.train, client)
            self._loaded[slot] = loaded = LocalClient(number, client, samples, seed, work)
            if loaded.size < server.trainer.smallest_batch:
                warn_of_empty(client, loaded.size)
                too_small.append(slot)
        self._deactivate(server.processes.union(too_small, len(self._sampled)))

    def run(self) -> RoundResult:
        result, server = super().run(), self._server
        if server.schedule:
            result.record.clock = server.schedule.now
        elif times := server.times:
            slowest = max((times.of(each, self.number) for each in self._awaited), default=0)
            result.record.clock = (server.records[-1].clock or 0) + slowest
        return result

    def _rounds_in_progress(self) -> Iterable[int]:
        return self._server.schedule.rounds_in_progress if self._server.schedule else ()

    @property
    def share_of_population(self) -> float:
        population, samples = self._server.population, self._last.samples
        return population.sampling_rate if samples is None else samples / population.samples

    def _run_clients(
        self, report: Callable[..., AnyReport], sent: Mapping[str, Tensor], into: Accumulator | None
    ) -> tuple[AnyReport, Aggregate]:
        accumulator, read = into or self._accumulator(), sum(t.nbytes for t in sent.values())
        rejected = set[int]()
        for cohort, slots, started in self._cohorts():
            clients, reported = cohort._clients, report(cohort, **sent)
            named = accumulators.named_parts(report, reported)
            as_sent, written = self._as_sent(named, cohort, may_compress=into is None)
            parts, sizes = self._as_buffered(as_sent, cohort.sizes, started)
            fits = accumulator.fits(parts, sizes) & bool(slots)
            for slot, client, count in zip(slots, clients, cohort._computed_on, strict=False):
                self._add_cost(slot, client.size, written, read, count)
            used = [*itertools.compress(slots, fits.tolist())]
            for name, rows in cohort._kept().items():
                # Copies, as a view would keep its whole cohort's memory for as long as it is kept.
                own = (row.clone() for row in itertools.compress(rows, fits.tolist()))
                self._remembered.setdefault(name, {}).update(zip(used, own, strict=True))
            if len(used) < len(clients):
                rejected |= {*slots} - {*used}
                parts = {name: part[fits] for name, part in parts.items()}
            accumulator.add(used, sizes[fits], parts)
        self._require_private_scores()
        self._rejected |= self._server.processes.union(rejected, len(self._sampled))
        self._deactivate(self._dropouts | self._rejected)
        return reported, accumulator.close()

    def _require_private_scores(self) -> None:
        server = self._server
        if server.settings.privacy and server.eval_sets and has_own_tensors(self._remembered):
            raise PrivacyError(
                "the layers that clients keep are trained with no noise, so scores of them cannot "
                "be differentially private. Pass eval_sets=[] (--eval-every 0 on the command). "
                "The shared layers are private."
            )

    def _accumulator(self) -> Accumulator:
        server, settings, secure = self._server, self._server.settings, None
        if settings.secure:
            count, slots = len(settings.secure.aggregators), len(self._sampled)
            secure = SecureSum(count, settings.quorum, server.processes, slots, self._dropouts)
        if privacy := settings.privacy:
            return PrivateMean(
                privacy, server.population.per_round, server.processes, secure, self.state
            )
        return SecureMean(secure) if secure else self._plain_accumulator()

    def _cohorts(self) -> Iterator[tuple[Cohort, list[int], int]]:
        """This process's active clients, in groups that train together.

        Each group comes with its slots, and the round in which it got the model. With no client, a
        dummy that has no slot runs instead. The noise and the sum over the processes need the
        shapes of its report.
        """
        server, by_round = self._server, collections.defaultdict(list)
        for slot in filter(self._loaded.__contains__, self._active):
            by_round[self._sampled[slot].started].append(self._loaded[slot])
        for started, loaded in by_round.items():
            config = server.round_config(started)
            for clients in config.cohorts(loaded):
                slots = [self._slots[client.number] for client in clients]
                yield server.cohort(config, clients), slots, started
        if not by_round:
            dummy = LocalClient(-1, "", server.trainer.trial_samples, seed=0)
            yield server.cohort(server.round_config(self.number), [dummy]), [], self.number

    def _as_sent(
        self, reported: accumulators.Parts, cohort: Cohort, may_compress: bool
    ) -> tuple[dict[str, Tensor], int]:
        """The report's parts after any attack and compression, and each client's bytes."""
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
        if not (may_compress and (compressor := settings.compress)):
            return parts, accumulators.bytes_written(sent)
        floats = [name for name in reported if sent[name].is_floating_point()]
        encoded = compressed(compressor, cohort, parts, floats)
        parts |= {
            name: compressor._decode(each, len(cohort.start)) for name, each in encoded.items()
        }
        plain = accumulators.bytes_written({k: v for k, v in sent.items() if k not in encoded})
        return parts, plain + sum(each[0].nbytes for pair in encoded.values() for each in pair)

    def _new_client_state(self) -> ClientState:
        """Every process keeps every client's state, as any of them may train that client next."""
        state, device = {}, self.weights.device
        for name, own in self._remembered.items():
            active = {slot: own[slot] for slot in self._active if slot in own}
            every = self._server.processes.gather(active, len(self._sampled))
            state[name] = {self._sampled[slot].number: t.to(device) for slot, t in every.items()}
        return state

    def _total_costs(self) -> Iterator[Sequence[int]]:
        """Sums them over the processes, and turns the samples computed on into FLOPs."""
        for *costs, count in self._server.processes.all_reduce(torch.tensor(self._costs)).tolist():
            yield *costs, costs[0] and count * self._server.trainer.flops
