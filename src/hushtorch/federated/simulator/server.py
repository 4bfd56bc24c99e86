"""The simulator's server. It also holds the clients' samples and state, and their trainer."""

import copy
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from hushtorch.errors import DataWarning, UsageError, warn_of_data
from hushtorch.federated.clock import AsyncSchedule, ClientTimes, Clock
from hushtorch.federated.history import ClientId, Scores
from hushtorch.federated.local.batches import Batching
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.dp_sgd import NoisyGradients, PrivateCohort, require_no_batch_norm
from hushtorch.federated.local.flat import device_of
from hushtorch.federated.local.personal import has_own_tensors, own_tensors
from hushtorch.federated.local.round_config import LocalClient, RoundConfig
from hushtorch.federated.local.scoring import Accuracy
from hushtorch.federated.local.trainer import Trainer
from hushtorch.federated.named_metrics import Metric
from hushtorch.federated.processes import ProcessGroup
from hushtorch.federated.rescale import set_ranges, warn_of_raw_units
from hushtorch.federated.sampling import SampledClient
from hushtorch.federated.server import ServerState
from hushtorch.federated.settings import RunSettings
from hushtorch.federated.simulator.evaluation import SetScorer
from hushtorch.federated.simulator.population import ClientSet, Population
from hushtorch.runtime.devices import seed_device
from hushtorch.tensors.modules import tensors_of

_USUAL_CLOCK = Clock(jitter=0.5)
"""For FedBuff, which needs one."""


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
        metrics: Mapping[str, Metric],
        eval_clients: int | None,
    ) -> None:
        population, processes = Population(clients, settings), ProcessGroup()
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
        scorer = accuracy if settings.algorithm.overrides("personalise") else None
        example = population.example()
        self.trainer = Trainer(
            own, settings.loss, settings.optimizer, batched, example, scorer, settings.is_loss_given
        )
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
        self.has_metrics = bool(metrics)
        self._scorer = SetScorer(
            self.trainer, population, processes, settings, accuracy, metrics, eval_clients
        )
        clock = settings.clock or (_USUAL_CLOCK if settings.fedbuff else None)
        self.times = ClientTimes(clock, population.ids, settings.seed) if clock else None
        self.has_clock, self.schedule = bool(clock), None
        if self.times and settings.fedbuff:
            if (buffer := settings.fedbuff.buffer) > (count := len(population.ids)):
                warn_of_data(f"a buffer of {buffer} waits for all {count} clients: make it smaller")
            sizes = population.per_round, settings.concurrency
            self.schedule = AsyncSchedule(self.times, *sizes, settings.seed)

    def sample(self, round: int) -> list[SampledClient]:
        if not self.schedule:
            return super().sample(round)
        return self.population.as_sampled(self.schedule.arrivals(round))

    def round_config(self, round: int) -> RoundConfig:
        """For clients that got the model in this round."""
        settings, smallest = self.settings, self.trainer.smallest_batch
        batching = Batching(settings.epochs, settings.batch_size, settings.minibatch, smallest)
        model, lr = self.earlier.get(round, self.model), settings.lr_at(round)
        return RoundConfig(self.trainer, batching, model, lr, self.client_state, self.layers)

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
            for index in super().reported_buffers
            if not self.settings.privacy or (moves[index] and buffers[index].is_floating_point())
        ]

    @property
    def bytes_sent(self) -> int:
        buffers = [self.model.buffers[index] for index in self.layers.shared_buffers(self.model)]
        return self.layers.size * self.model.weights.itemsize + sum(b.nbytes for b in buffers)

    def personal(self) -> dict[ClientId, dict[str, Tensor]]:
        if not has_own_tensors(self.client_state):
            return {}
        numbers, ids = self.population.numbers, self.population.every_id()
        return {each: own_tensors(self.client_state, numbers.get(each, -1)) for each in ids}

    def evaluate(self, round: int, is_last: bool) -> dict[str, Scores | None]:
        # The model may draw random numbers even in eval mode.
        seed_device(self.model.weights.device, self.settings.seed)
        config = replace(self.round_config(max(round, 1)), server_model=self.model)
        sets = {name: self.population.sets[name] for name in self.eval_sets}
        for name, clients in sets.items() if round and is_last else ():
            self._warn_of_untrained_layers(name, clients)
        return {name: self._scorer.scores(each, config, round) for name, each in sets.items()}

    def _warn_of_untrained_layers(self, name: str, clients: ClientSet) -> None:
        if not self.layers.local or self.settings.algorithm.overrides("personalise"):
            return
        ids, numbers = self._scorer.ids_to_score(clients), self.population.numbers
        count = sum(not own_tensors(self.client_state, numbers.get(each, -1)) for each in ids)
        if count:
            warnings.warn(
                f"{count:,} of the {len(ids):,} clients in the {name} set have never trained, so "
                "they are scored with the first values of the `local` layers. Run more rounds, or "
                "add fl.FineTune() to the algorithm.",
                DataWarning,
                stacklevel=6,
            )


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
