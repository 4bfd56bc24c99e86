"""Clients that work side by side, as an algorithm sees them: one row of each tensor for each."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.federated.history import ClientId
from hushtorch.federated.local.batches import Batching, Plan, Schedule
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.local.optimizers import PlainSGD, StockOptimizer
from hushtorch.federated.local.passes import Batch, Gradient, Rows, gradient
from hushtorch.federated.local.scoring import score
from hushtorch.federated.local.trainer import Trainer, kind_of

Rule: TypeAlias = Callable[["Step"], Tensor | None]
"""Is called at each local step. What it returns is added to that step's gradient."""
Memory: TypeAlias = Mapping[str, Mapping[int, Tensor]]
"""What clients keep from round to round: by name, then by the client's number."""

_FULL_GRADIENT_BATCH = 256


@dataclass(frozen=True, eq=False)
class Member:
    number: int
    """Its place in the population."""
    id: ClientId
    x: Tensor
    y: Tensor
    seed: int
    work: float | None = None
    """How far it gets, if it is a straggler."""


@dataclass(frozen=True)
class Task:
    """What all the clients of a round are given."""

    trainer: Trainer
    batching: Batching
    server: Snapshot
    lr: float
    memory: Memory

    def cohorts(self, members: Sequence[Member]) -> list[list[Member]]:
        """Those with more steps go first, so that the clients still training are the first rows."""
        groups: dict[object, list[Member]] = {}
        for member in sorted(members, key=lambda m: (-self.steps(m), -len(m.y))):
            groups.setdefault(kind_of(member.x, member.y), []).append(member)
        cohorts = []
        for group in groups.values():
            count = -(-len(group) // self.trainer.together)
            cohorts += [
                group[len(group) * i // count : len(group) * (i + 1) // count] for i in range(count)
            ]
        return cohorts

    def steps(self, member: Member) -> int:
        return self.batching.steps(len(member.y), member.work)


class Cohort:
    def __init__(self, task: Task, members: Sequence[Member]) -> None:
        self.start = task.server.weights
        """[weights]: the server's model. Leave it as it is."""
        self.lr = task.lr
        self.sizes = self.start.new_tensor([len(each.y) for each in members])
        """[clients]: how many samples each has."""
        self.steps = torch.zeros_like(self.sizes)
        """[clients]: how many local steps each has taken."""
        self._task, self._members, self._model = task, members, task.trainer.model
        self._x = torch.cat([each.x for each in members]).to(self.start.device)
        self._y = torch.cat([each.y for each in members]).to(self.start.device)
        self._buffers = [torch.stack([each] * len(members)) for each in task.server.buffers]
        self._rows: dict[tuple[int, int], Rows] = {}
        self._loss_sums = torch.zeros_like(self.sizes, dtype=torch.float64)
        self._trained_on, self._computed_on = np.zeros((2, len(members)), np.int64)
        self._remembered: dict[str, Tensor] = {}
        self._passes_made = 0

    def __len__(self) -> int:
        return len(self._members)

    @functools.cached_property
    def weights(self) -> Tensor:
        """[clients, weights]: each one's own model, which `train` changes."""
        return self.start.repeat(len(self), 1)

    @property
    def update(self) -> Tensor:
        return self.weights - self.start

    def train(
        self,
        rule: Rule | None = None,
        *,
        lr: float | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        keep: float = 1,
    ) -> None:
        """Takes the run's local steps, or else so many `epochs`, or exactly so many `steps`.

        With `steps`, each batch that comes up is used with the probability `keep`.
        """
        batching = self._task.batching
        counts = [
            steps or (epochs or 0) * len(batching.sizes(len(each.y))) or self._task.steps(each)
            for each in self._members
        ]
        if counts != sorted(counts, reverse=True):
            raise UsageError("stragglers cannot train for set epochs: leave `epochs` out")
        plans = [
            batching.plan(len(each.y), count, self._generator(each), keep)
            for each, count in zip(self._members, counts, strict=True)
        ]
        schedule, trainer, lr = (
            self._schedule(plans),
            self._task.trainer,
            self.lr if lr is None else lr,
        )
        optimizer = StockOptimizer(trainer, self.weights, lr) if trainer.optimizer else PlainSGD(lr)
        losses = self.start.new_zeros(schedule.sizes.shape)

        def evaluate(number: int) -> tuple[Step, Tensor | None]:
            step = Step(self, schedule, number)
            for clients, _, result in step._passes:
                losses[number, clients] = result.losses
            return step, rule(step) if rule else None

        for number in range(schedule.steps):
            optimizer.step(functools.partial(evaluate, number))
        self.steps = self.steps + self.steps.new_tensor(counts)
        self._computed_on += schedule.sizes.sum(0)
        self._count_as_training(schedule, losses)
        self._passes_made += schedule.steps

    def full_gradient(self, *, counts_as_training: bool = False) -> Tensor:
        """[clients, weights]: of the mean loss over all of a client's samples, at `start`.

        If it counts as training, it moves the buffers and gives the round's loss.
        """
        whole = replace(self._task.batching, batch_size=_FULL_GRADIENT_BATCH, minibatch=None)
        counts = [len(each.y) for each in self._members]
        schedule = self._schedule([whole.plan(n, len(whole.sizes(n)), None) for n in counts])
        at, total = (
            self.start.expand(len(self), -1),
            self.start.new_zeros(len(self), len(self.start)),
        )
        losses = self.start.new_zeros(schedule.sizes.shape)
        for number in range(schedule.steps):
            for clients, batch in self._batches(schedule, number):
                dense, losses[number, clients] = self._dense_gradient(
                    at, clients, batch, counts_as_training
                )
                total[clients].addcmul_(dense, total.new_tensor(batch.sizes)[:, None])
        self._computed_on += counts
        if counts_as_training:
            self._count_as_training(schedule, losses)
        return total / self.sizes[:, None]

    def loss(self) -> Tensor:
        """[clients]: the mean loss of the server's model on each one's samples."""
        self._computed_on += [len(each.y) for each in self._members]
        samples = [(each.x, each.y) for each in self._members]
        totals = score(self._task.trainer, self._task.server, samples)
        return (totals[:, 1] / totals[:, 0]).to(self.start)

    def recall(self, name: str) -> Tensor:
        """[clients, weights]: what each remembered in an earlier round, or zeros."""
        kept, zeros = self._task.memory.get(name, {}), torch.zeros_like(self.start)
        return torch.stack([kept.get(each.number, zeros) for each in self._members])

    def remember(self, name: str, values: Tensor) -> None:
        """Each client keeps its row, if its report is used."""
        if values.shape != (len(self), len(self.start)):
            raise UsageError(f"{name!r} must be [clients, weights], not {list(values.shape)}")
        self._remembered[name] = values

    def _snapshot(self, client: int) -> Snapshot:
        return Snapshot(self.weights[client], [each[client] for each in self._buffers])

    def _generator(self, member: Member) -> np.random.Generator:
        return np.random.default_rng([member.seed, int(self._passes_made > 0)])

    def _schedule(self, plans: Sequence[Plan]) -> Schedule:
        return Schedule(plans, [len(each.y) for each in self._members], self._task.trainer.can_pad)

    def _batches(self, schedule: Schedule, number: int) -> list[tuple[slice, Batch]]:
        batches = []
        for clients, sizes in schedule.passes(number):
            chosen = schedule.samples[number, clients, : max(sizes)]
            seeds = [each.seed + number for each in self._members[clients]]
            batches.append((clients, Batch(self._x[chosen], self._y[chosen], sizes, seeds)))
        return batches

    def _own_pass(self, clients: slice, batch: Batch) -> tuple[slice, Rows, Gradient]:
        if (key := (clients.start, clients.stop)) not in self._rows:
            self._rows[key] = Rows(self._model, self.weights[clients])
        rows, buffers = self._rows[key], [each[clients] for each in self._buffers]
        return (
            clients,
            rows,
            gradient(self._model, self._task.trainer.objective, rows, buffers, batch),
        )

    def _dense_gradient(
        self, at: Tensor, clients: slice, batch: Batch, moves_buffers: bool
    ) -> tuple[Tensor, Tensor]:
        buffers = [b[clients] if moves_buffers else b[clients].clone() for b in self._buffers]
        rows = Rows(self._model, at[clients])
        result = gradient(self._model, self._task.trainer.objective, rows, buffers, batch)
        dense = at.new_zeros(len(batch.sizes), at.shape[1])
        result.add_to(self._model.split(dense), 1)
        return dense, result.losses

    def _count_as_training(self, schedule: Schedule, losses: Tensor) -> None:
        self._loss_sums += (losses.double() * torch.from_numpy(schedule.sizes).to(losses)).sum(0)
        self._trained_on += schedule.sizes.sum(0)


class Step:
    """One local step of those clients that have not finished."""

    def __init__(self, cohort: Cohort, schedule: Schedule, number: int) -> None:
        self._cohort, self._batches = cohort, cohort._batches(schedule, number)
        self._passes = [cohort._own_pass(*each) for each in self._batches]
        self.number = number
        """From 0, across epochs."""
        self.rows = slice(0, self._batches[-1][0].stop)
        """Their rows in any tensor of the cohort's."""
        self.weights = cohort.weights[self.rows]

    @functools.cached_property
    def gradient(self) -> Tensor:
        """Of this step's batches, at `weights`."""
        dense = torch.zeros_like(self.weights)
        for clients, _, result in self._passes:
            result.add_to(self._cohort._model.split(dense[clients]), 1)
        return dense

    def gradient_at(self, weights: Tensor) -> Tensor:
        """Of the same batches, with the same dropout, at other weights."""
        cohort, at = self._cohort, weights.expand_as(self.weights)
        for clients, batch in self._batches:
            cohort._computed_on[clients] += batch.sizes
        return torch.cat([cohort._dense_gradient(at, *each, False)[0] for each in self._batches])
