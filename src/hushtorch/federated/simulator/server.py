"""The simulator's server. It also holds the clients' samples and state, and their trainer."""

import copy
import warnings
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from hushtorch.errors import DataWarning, UsageError
from hushtorch.federated.aggregation.accumulators import RoundSkipped
from hushtorch.federated.aggregation.secure import DEFAULT_QUORUM, SecureMean, SecureSum
from hushtorch.federated.history import ClientId, Scores
from hushtorch.federated.local import scoring
from hushtorch.federated.local.batches import Batching
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.dp_sgd import NoisyGradients, PrivateCohort, require_no_batch_norm
from hushtorch.federated.local.flat import device_of
from hushtorch.federated.local.round_config import LocalClient, RoundConfig
from hushtorch.federated.local.scoring import Accuracy, score
from hushtorch.federated.local.trainer import Trainer
from hushtorch.federated.processes import ProcessGroup
from hushtorch.federated.rescale import set_ranges, warn_of_raw_units
from hushtorch.federated.sampling import SCORING, ids_of, seeds_for
from hushtorch.federated.server import ServerState
from hushtorch.federated.settings import RunSettings
from hushtorch.federated.simulator.population import ClientSet, Population
from hushtorch.runtime.devices import seed_device
from hushtorch.tensors.modules import tensors_of


class SimulatedServer(ServerState):
    population: Population
    is_client_state_private = True

    def __init__(
        self,
        model: nn.Module,
        clients: ClientSet,
        settings: RunSettings,
        batched: bool | None,
        accuracy: Accuracy | None,
        eval_clients: int | None,
    ) -> None:
        population, processes = Population(clients, settings), ProcessGroup()
        self._accuracy, self._eval_clients = accuracy, eval_clients
        seed_device(device_of(model), settings.seed)
        own = copy.deepcopy(model)
        own.zero_grad()
        for tensor in tensors_of(own):  # Each process may have initialised its model differently.
            if not nn.parameter.is_lazy(tensor):
                processes.broadcast(tensor)
        encoding, columns = getattr(clients, "encoding", None), getattr(clients, "columns", None)
        set_ranges(own, columns or (), fields := encoding.fields if encoding else ())
        if settings.row_privacy:
            require_no_batch_norm(own)
            warn_of_raw_units(own, columns or (), fields)
            batched = False
        accuracy = accuracy if settings.algorithm.overrides("personalise") else None
        example = population.example()
        self.trainer = Trainer(own, settings.loss, settings.optimizer, batched, example, accuracy)
        self.is_batched = self.trainer.is_batched
        settings.require_enough(population.per_round)
        if (settings.batch_size or 2) < self.trainer.smallest_batch:
            raise UsageError("this model cannot train on one sample at a time: raise batch_size")
        privacy = settings.row_privacy
        self._gradients = privacy and NoisyGradients(self.trainer, privacy, settings.rounds)
        if settings.privacy or privacy:
            _warn_of_inferred(clients)
        population.check(self.trainer.require_samples)
        super().__init__(settings, population, processes, self.trainer.model)
        if not processes.agree_on(zlib.crc32(repr(self.described()).encode())):
            raise UsageError("the processes differ in their settings or clients: give all one seed")

    def round_config(self, round: int) -> RoundConfig:
        settings, smallest = self.settings, self.trainer.smallest_batch
        batching = Batching(settings.epochs, settings.batch_size, settings.minibatch, smallest)
        lr = settings.lr_at(round)
        return RoundConfig(self.trainer, batching, self.model, lr, self.client_state)

    def cohort(self, config: RoundConfig, clients: Sequence[LocalClient]) -> Cohort:
        if not self._gradients:
            return Cohort(config, clients)
        (client,) = clients
        return PrivateCohort(config, client, client.size, self._gradients)

    @property
    def reported_buffers(self) -> list[int]:
        """Under differential privacy, constants and counters are left out, and so get no noise."""
        buffers, moves = self.model.buffers, self.trainer.moving_buffers
        return [
            index
            for index in self.model.filled_buffers
            if not self.settings.privacy or (moves[index] and buffers[index].is_floating_point())
        ]

    def evaluate(self, round: int) -> dict[str, Scores | None]:
        # The model may draw random numbers even in eval mode.
        seed_device(self.model.weights.device, self.settings.seed)
        return {name: self._score(self.population.sets[name], round) for name in self.eval_sets}

    def _score(self, clients: ClientSet, round: int) -> Scores | None:
        ids = ids_of(clients)
        if (most := self._eval_clients) and most < len(ids):  # The same clients each time.
            ids = [ids[i] for i in self.population.choose(len(ids), most, SCORING)]
        own = self.processes.shard(range(len(ids)))
        totals = torch.zeros(len(ids), 4, dtype=torch.float64)
        if self.settings.algorithm.overrides("personalise"):
            for index, row in self._personalised(clients, ids, own, round):
                totals[index] = row
        else:
            samples = (self.population.load(clients, ids[index]) for index in own)
            totals[list(own)] = score(self.trainer, self.model, samples, self._accuracy)
        if not (secure := self.settings.secure):
            totals = self.processes.all_reduce(totals)
            return scoring.scores_of(totals, None if self.settings.privacy else ids)
        quorum = secure.quorum or DEFAULT_QUORUM
        mean = SecureMean(SecureSum(len(secure.aggregators), quorum, self.processes, len(ids)))
        slots = totals[:, 0].nonzero()[:, 0].tolist()  # Each process has only its own clients.
        rows = scoring.for_secure_sum(totals, len(ids))[slots]
        mean.add(slots, torch.ones(len(slots)), {"totals": rows})
        try:
            aggregate = mean.close()
        except RoundSkipped:
            return None
        return scoring.scores_of_secure_sum(aggregate.parts["totals"] * (aggregate.clients or 0))

    def _personalised(
        self, clients: ClientSet, ids: Sequence[ClientId], own: Sequence[int], round: int
    ) -> Iterator[tuple[int, Tensor]]:
        """A client with no training samples tunes on half of these samples, and scores the rest."""
        trainer, config = self.trainer, self.round_config(max(round, 1))
        for start in range(0, len(own), trainer.cohort_size):
            loaded, tests = [], {}
            for index in own[start : start + trainer.cohort_size]:
                (seed,) = seeds_for(self.settings.seed, 0, [client := ids[index]])
                x, y = test = self.population.load(clients, client)
                if client in self.population.train:
                    x, y = self.population.load(self.population.train, client)
                else:
                    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(y)))
                    scored, tuned = order.tensor_split(2)
                    test, x, y = (x[scored], y[scored]), x[tuned], y[tuned]
                if len(y) >= trainer.smallest_batch:
                    number = self.population.numbers.get(client, -1)  # -1 has no state.
                    loaded.append(LocalClient(number, client, x, y, seed))
                    tests[client] = index, test
                else:
                    yield index, score(trainer, self.model, [test], self._accuracy)[0]
            for group in config.cohorts(loaded):
                self.settings.algorithm.personalise(cohort := Cohort(config, group))
                for row, each in enumerate(group):
                    index, test = tests[each.id]
                    yield index, score(trainer, cohort._snapshot(row), [test], self._accuracy)[0]


def _warn_of_inferred(clients: ClientSet) -> None:
    """One client's rare label or word would show in the model's shape, whatever the noise."""
    for name in getattr(clients, "inferred", ()):
        warnings.warn(
            f"the {name} came from the clients' own samples, so epsilon does not cover what the "
            f"model shows of {'them' if name == 'classes' else 'it'}. Use public "
            f"knowledge, with the reader's {name}= (--{name} on the command).",
            DataWarning,
            stacklevel=4,
        )
