"""`Cohort`: a group of clients that train together, as an algorithm sees them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.federated import rng
from hushtorch.federated.aggregation.accumulators import BUFFERS, LOSS, Parts
from hushtorch.federated.history import ClientId
from hushtorch.federated.local.batches import Schedule
from hushtorch.federated.local.flat import Snapshot, buffer_change
from hushtorch.federated.local.optimizers import TorchOptimizer, sgd_step
from hushtorch.federated.local.personal import LOCAL, PERSONAL
from hushtorch.federated.local.round_config import LocalClient, RoundConfig
from hushtorch.federated.local.scoring import score
from hushtorch.federated.local.step import ModelReplicas, Step
from hushtorch.ranges import require_between, require_count
from hushtorch.torch_internals import foreach_copy_

Rule: TypeAlias = Callable[[Step], Tensor | None]
"""It is called at each local step, and what it returns is added to that step's gradient."""

_FULL_GRADIENT_BATCH = 256


class Cohort:
    """Clients that work together. Each of its tensors has a row for each client.

    Args:
        config: The round's model and settings. Only a run makes a cohort.
        clients: The clients, with their samples.
        is_personal: Whether they start from their `personal` models.
    """

    def __init__(
        self, config: RoundConfig, clients: Sequence[LocalClient], is_personal: bool = False
    ) -> None:
        self.ids: list[ClientId] = [each.id for each in clients]
        """Each row's client."""
        self.names = config.layers.names
        """The parameters in a vector of weights, in order. Those in `local` are not among them."""
        self.start = config.start
        """[weights]: the server's model. Do not change it."""
        self.lr = config.lr
        """The round's learning rate."""
        self._counts = [each.size for each in clients]
        # Counts need at least float32: bfloat16 cannot hold 257, and float16 ends at 65,504.
        exact = torch.promote_types(self.start.dtype, torch.float32)
        self.sizes = self.start.new_tensor(self._counts, dtype=exact)
        """[clients]: how many samples each has."""
        self.steps = torch.zeros_like(self.sizes)
        """[clients]: how many local steps each has taken."""
        self._config, self._clients, self._model = config, clients, config.trainer.model
        self._replicas = ModelReplicas(config, clients, is_personal)
        self._loss_sums = torch.zeros_like(self.sizes, dtype=torch.float64)
        self._trained_on = np.zeros(len(clients), np.int64)
        self._remembered: dict[str, Tensor] = {}
        self._trainings = 0

    def __len__(self) -> int:
        return len(self._clients)

    @functools.cached_property
    def weights(self) -> Tensor:
        """[clients, weights]: each client's own model. `train` changes it, and so may you."""
        return self._joined()

    @property
    def update(self) -> Tensor:
        """[clients, weights]: `weights` minus `start`."""
        if self._has_flat_weights:
            return self.weights - self.start
        if self._config.layers.has_local_weights:
            return self._joined().sub_(self.start)
        update = self._config.trainer.pool.empty((len(self), len(self.start)), self.start)
        return self._replicas.write_change(update)

    @functools.cached_property
    def personal(self) -> "Cohort":
        """The same clients, with a second model each, which they keep and never send.

        It starts as the server's. It is the one that is scored, and that `Result.model_for` gives.
        """
        return Cohort(self._config, self._clients, is_personal=True)

    def split(self, weights: Tensor) -> dict[str, Tensor]:
        """Cuts a vector of weights, or rows of them, into its parameters.

        Args:
            weights: [weights] or [clients, weights], such as an update or a gradient.

        Returns:
            By name, a view in each parameter's shape. Writing to one changes `weights`.

        Raises:
            UsageError: If the tensor has another length.
        """
        return self._config.layers.by_name(weights)

    def train(
        self,
        rule: Rule | None = None,
        *,
        lr: float | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        keep: float = 1,
    ) -> None:
        """Takes local steps on each client's own model.

        Args:
            rule: Is called with each `Step`. What it returns is added to that step's gradient.
            lr: By default the round's learning rate.
            epochs: In place of the run's setting, this many epochs.
            steps: In place of either, exactly this many steps.
            keep: The probability that a batch is used. Only those count as steps.

        Raises:
            UsageError: If a number is out of range, or `epochs` is given for stragglers.
        """
        require_between("keep", keep, 1e-6, 1)
        trainer, replicas, lr = self._config.trainer, self._replicas, self.lr if lr is None else lr
        counts, seeds = self._step_counts(epochs, steps), self._seeds(self._trainings + 1)
        schedule = Schedule(self._config.batching, self._counts, counts, seeds, keep)
        self._store_flat_weights()
        replicas.prepare(schedule, is_plain_sgd=not (rule or trainer.optimizer))
        are_equal = not (self._trainings or self._has_flat_weights or any(replicas.own))
        optimizer = TorchOptimizer(replicas, lr, are_equal) if trainer.optimizer else None
        take_step = optimizer.step if optimizer else functools.partial(sgd_step, replicas, lr)
        losses = self.start.new_zeros(schedule.sizes.shape)

        def evaluate(number: int) -> tuple[Step, Tensor | None]:
            step = Step(replicas, number, replicas.batches(schedule, number, seeds))
            for clients, result in step._passes:
                losses[number, clients] = result.losses
            return step, rule(step) if rule else None

        for number in range(schedule.steps):
            take_step(functools.partial(evaluate, number))
        if self._has_flat_weights:
            self.weights.copy_(self._joined())
        self.steps = self.steps + self.steps.new_tensor(counts)
        self._trainings += 1
        replicas.computed_on += schedule.sizes.sum(0)
        self._count_as_training(schedule, losses)

    def full_gradient(self, *, counts_as_training: bool = False) -> Tensor:
        """Computes the gradient of the mean loss over all of each client's samples, at `start`.

        Args:
            counts_as_training: Whether it also moves the buffers and gives the round's loss, and
                the layers in `local` take a step.

        Returns:
            [clients, weights]: the gradients.
        """
        whole = replace(self._config.batching, batch_size=_FULL_GRADIENT_BATCH, minibatch=None)
        steps, seeds = [whole.epoch(count)[0] for count in self._counts], self._seeds(0)
        schedule, at = Schedule(whole, self._counts, steps, seeds), self.start.expand(len(self), -1)
        total = self.sizes.new_zeros(len(self), self._model.size)
        losses, layers = at.new_zeros(schedule.sizes.shape), self._config.layers
        for number in range(schedule.steps):
            for clients, batch in self._replicas.batches(schedule, number, seeds):
                result = self._replicas.pass_at(at, clients, batch, counts_as_training)
                sizes = total.new_tensor(batch.sizes)[:, None]
                total[clients].addcmul_(result.joined(self._model), sizes)
                losses[number, clients] = result.losses
        gradient = (total / self.sizes[:, None]).to(self.start)
        if counts_as_training:
            self._count_as_training(schedule, losses)
            for name, part in zip(self._model.names, self._model.split(gradient), strict=True):
                if name in layers.local:
                    self._tensors[name].sub_(part, alpha=self.lr)
        return layers.shared(gradient)

    def loss(self) -> Tensor:
        """Scores the server's model on each client's samples, with the client's `local` layers.

        Returns:
            [clients]: the mean losses.
        """
        self._replicas.computed_on += self._counts
        config, groups = self._config, [self._clients]
        if config.layers.local:
            groups = [[each] for each in self._clients]
        rows = []
        for group in groups:
            model = config.model_of(group[0].number, is_personal=False)
            rows.append(score(config.trainer, model, [(c.id, c.samples) for c in group]))
        totals = torch.cat(rows)
        return (totals[:, 1] / totals[:, 0]).to(self.start)

    def recall(self, name: str) -> Tensor:
        """Reads a vector that each client keeps between rounds.

        Args:
            name: The name that it was remembered under.

        Returns:
            [clients, weights]: the vectors, with zeros for a client that has none.
        """
        kept, zeros = self._config.client_state.get(name, {}), torch.zeros_like(self.start)
        return torch.stack([kept.get(each.number, zeros) for each in self._clients])

    def remember(self, name: str, values: Tensor) -> None:
        """Has each client keep a vector for later rounds, if its report is used.

        Args:
            name: The name to `recall` it by.
            values: [clients, weights]: the vectors.

        Raises:
            UsageError: If `values` has another shape.
        """
        if values.shape != (len(self), len(self.start)):
            raise UsageError(f"{name!r} must be [clients, weights], not {list(values.shape)}")
        self._remembered[name] = values.to(self.start)

    @property
    def _has_flat_weights(self) -> bool:
        """Whether `weights` has been read. That makes a flat copy, which may have been changed."""
        return "weights" in vars(self)

    @property
    def _computed_on(self) -> list[int]:
        """How many samples each client has put through its models."""
        personal = vars(self).get("personal")
        return [*(self._replicas.computed_on + (personal._computed_on if personal else 0)).tolist()]

    def _joined(self) -> Tensor:
        return self._config.layers.shared(self._model.join(self._replicas.parameters))

    def _store_flat_weights(self) -> None:
        if self._has_flat_weights:
            whole = self._replicas.whole(self.weights, slice(0, len(self)))
            foreach_copy_(self._replicas.parameters, self._model.split(whole))

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        """The clients' stacked parameters and buffers, by name."""
        names, replicas = [*self._model.names, *self._model.buffer_names], self._replicas
        return dict(zip(names, [*replicas.parameters, *replicas.buffers], strict=True))

    def _kept(self) -> dict[str, Tensor]:
        """What each client adds to its state if its report is used, with the clients first."""
        kept = {**self._remembered}
        if self._trained_on.any():
            kept |= {
                LOCAL + name: self._tensors[name] for name in sorted(self._config.layers.local)
            }
        if personal := vars(self).get("personal"):
            personal._store_flat_weights()
            kept |= {PERSONAL + name: each for name, each in personal._tensors.items()}
            kept |= personal._remembered
        return kept

    def _parts(
        self, reported: Parts, buffers: Sequence[int], with_loss: bool = True
    ) -> dict[str, Tensor]:
        """What is sent, as [clients, numbers]. Training adds the loss and these buffers."""
        parts = {}
        for name, rows in reported.items():
            if not isinstance(rows, Tensor) or rows.shape[:1] != (len(self),):
                raise UsageError(f"the report {name!r} must be a tensor with a row for each client")
            if rows.is_complex():
                raise UsageError(f"the report {name!r} is complex: send torch.view_as_real of it")
            parts[name] = rows.reshape(len(self), -1)
        if not self._trained_on.any():
            return parts
        if {LOSS, BUFFERS} & {*parts}:
            raise UsageError(f"{LOSS!r} and {BUFFERS!r} are reported anyway: use other names")
        if buffers:  # A model in half precision may keep its statistics in float32.
            parts[BUFFERS] = torch.cat([*map(self._buffer_change, buffers)], 1).to(self.sizes)
        if with_loss:
            parts[LOSS] = (self._loss_sums / self._loss_sums.new_tensor(self._trained_on))[:, None]
        return parts

    def _buffer_change(self, index: int) -> Tensor:
        now, before = self._replicas.buffers[index], self._config.server_model.buffers[index]
        return buffer_change(now, before).reshape(len(now), -1)

    def _snapshot(self, client: int) -> Snapshot:
        rows = slice(client, client + 1)
        (weights,) = self._replicas.whole(self.weights[rows], rows)
        return Snapshot(weights, [each[client] for each in self._replicas.buffers])

    def _seeds(self, purpose: int) -> np.typing.NDArray[np.uint64]:
        return rng.mixed([each.seed for each in self._clients], purpose)

    def _step_counts(self, epochs: int | None, steps: int | None) -> list[int]:
        if steps is not None:
            require_count("steps", steps)
            return [steps] * len(self)
        if epochs is None:
            return [*map(self._config.steps, self._clients)]
        require_count("epochs", epochs)
        if any(each.work is not None for each in self._clients):
            raise UsageError("stragglers cannot train for set epochs: leave `epochs` out")
        return [epochs * self._config.batching.epoch(count)[0] for count in self._counts]

    def _count_as_training(self, schedule: Schedule, losses: Tensor) -> None:
        self._loss_sums += (losses.double() * self._loss_sums.new_tensor(schedule.sizes)).sum(0)
        self._trained_on += schedule.sizes.sum(0)
