"""What a run carries from round to round."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from hushtorch.federated.algorithms.base import State
from hushtorch.federated.combining.privacy import Accountant
from hushtorch.federated.history import ClientId, Record
from hushtorch.federated.local.batches import Batching
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.local.task import Task
from hushtorch.federated.local.trainer import Trainer
from hushtorch.federated.population import ClientSet, Population, Samples, samples_of
from hushtorch.federated.processes import Processes
from hushtorch.federated.settings import Settings


@dataclass
class Run:
    settings: Settings
    population: Population
    trainer: Trainer
    processes: Processes
    accountant: Accountant | None
    model: Snapshot
    state: State = field(default_factory=dict)
    memory: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    """The clients' own state: by name, then by the client's number."""
    records: list[Record] = field(default_factory=list)
    """From round 0."""

    def task(self, round: int) -> Task:
        settings = self.settings
        smallest = self.trainer.smallest_batch
        batching = Batching(settings.epochs, settings.batch_size, settings.minibatch, smallest)
        return Task(self.trainer, batching, self.model, settings.lr_at(round), self.memory)

    def load(self, clients: ClientSet, client: ClientId) -> Samples:
        if checked := self.population.checked.get(id(clients)):
            return checked[client]
        x, y = samples_of(clients, client)
        self.trainer.require_samples(client, x, y)
        return x, y

    @property
    def shared_buffers(self) -> list[int]:
        """Those that clients report. Noise would ruin a constant, and a counter needs none."""
        return [
            place
            for place, (buffer, moves) in enumerate(
                zip(self.model.buffers, self.trainer.moving_buffers, strict=True)
            )
            if buffer.numel()
            and (not self.settings.privacy or (moves and buffer.is_floating_point()))
        ]

    def buffer_changes(self, stacked: list[Tensor]) -> Tensor:
        """[clients, numbers]. A mask that holds -inf and stays so has not changed."""
        changes = []
        for place in self.shared_buffers:
            now, before = stacked[place].double(), self.model.buffers[place].double()
            changes.append(torch.where(now == before, 0, now - before).reshape(len(now), -1))
        return torch.cat(changes, 1)

    def buffers_after(self, change: Tensor) -> list[Tensor]:
        buffers, places = [*self.model.buffers], self.shared_buffers
        parts = change.split([buffers[place].numel() for place in places])
        for place, part in zip(places, parts, strict=True):
            before = buffers[place]
            after = before.double() + part.view(before.shape).to(before.device)
            if self.trainer.model.buffer_names[place].endswith("running_var"):
                after = after.clamp(min=0)  # Noise could take it below.
            buffers[place] = (after if before.is_floating_point() else after.round()).to(before)
        return buffers
