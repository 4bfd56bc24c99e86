"""A cohort's working copies of the model, and one local step on them."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushtorch.federated.local.batches import Schedule
from hushtorch.federated.local.passes import Batch, Gradient, WeightViews
from hushtorch.federated.local.round_config import LocalClient, RoundConfig


class ModelReplicas:
    """A copy of the parameters and buffers for each client of a cohort, and their samples."""

    def __init__(self, config: RoundConfig, clients: Sequence[LocalClient]) -> None:
        self.trainer, self._start = config.trainer, config.server_model.weights
        self._x = self.trainer.pool.joined([each.x for each in clients]).to(self._start.device)
        self._y = torch.cat([each.y for each in clients]).to(self._start.device)
        self.computed_on = np.zeros(len(clients), np.int64)
        """How many samples each client has put through the model."""
        self.buffers = [*map(self._stacked, config.server_model.buffers)]
        self._rows: dict[tuple[int, int], WeightViews] = {}

    @functools.cached_property
    def parameters(self) -> list[Tensor]:
        """Each is contiguous, with the clients first. `baddbmm_` is far slower on a strided one."""
        return [*map(self._stacked, self.trainer.model.split(self._start))]

    def rows(self, clients: slice) -> WeightViews:
        if (key := (clients.start, clients.stop)) not in self._rows:
            self._rows[key] = WeightViews([each[clients] for each in self.parameters])
        return self._rows[key]

    def batches(
        self, schedule: Schedule, step: int, seeds: NDArray[np.uint64]
    ) -> list[tuple[slice, Batch]]:
        batches, trainer = [], self.trainer
        for clients, sizes in schedule.passes(step, trainer.can_pad, trainer.most_samples):
            chosen = schedule.samples[step, clients, : max(sizes)].to(self._x.device)
            flat, shape = chosen.flatten(), chosen.shape
            x, y = (t.index_select(0, flat).view(shape + t.shape[1:]) for t in (self._x, self._y))
            batches.append((clients, Batch(x, y, sizes, (seeds[clients] + step).tolist())))
        return batches

    def gradient(self, clients: slice, batch: Batch) -> Gradient:
        """The gradient of a local step."""
        buffers = [each[clients] for each in self.buffers]
        return self.trainer.objective.gradient(self.rows(clients), buffers, batch)

    def pass_at(
        self, weights: Tensor, clients: slice, batch: Batch, moves_buffers: bool = False
    ) -> Gradient:
        """The gradient at other weights, given as [clients, weights]."""
        self.computed_on[clients] += batch.sizes
        buffers = [b[clients] if moves_buffers else b[clients].clone() for b in self.buffers]
        views = WeightViews(self.trainer.model.split(weights[clients]))
        return self.trainer.objective.gradient(views, buffers, batch)

    def _stacked(self, tensor: Tensor) -> Tensor:
        shape = len(self.computed_on), *tensor.shape
        return self.trainer.pool.empty(shape, tensor).copy_(tensor)


class Step:
    """One local step of the clients that have not finished. `Cohort.train` passes it to a rule.

    Args:
        replicas: The cohort's models.
        number: The step's number, from 0 and across epochs.
        batches: Its batches, each with the rows of the clients that it is for.
    """

    def __init__(
        self, replicas: ModelReplicas, number: int, batches: list[tuple[slice, Batch]]
    ) -> None:
        self.number = number
        self.rows = slice(0, batches[-1][0].stop)
        """The rows of the unfinished clients, in any of the cohort's tensors."""
        self._replicas, self._batches, self._model = replicas, batches, replicas.trainer.model
        self._passes = [(clients, replicas.gradient(clients, batch)) for clients, batch in batches]

    @functools.cached_property
    def weights(self) -> Tensor:
        """[rows, weights]: a copy of the clients' weights before this step."""
        return self._model.join(self._replicas.rows(self.rows).views)

    @functools.cached_property
    def gradient(self) -> Tensor:
        """[rows, weights]: the gradient of this step's batches, at `weights`."""
        return _concatenated([each.joined(self._model) for _, each in self._passes])

    def gradient_at(self, weights: Tensor) -> Tensor:
        """Computes the gradient of the same batches, with the same dropout, at other weights.

        Args:
            weights: One vector for all the clients, or a row for each.

        Returns:
            [rows, weights]: the gradients.
        """
        at = weights.expand(self.rows.stop, -1)
        passes = (self._replicas.pass_at(at, *each) for each in self._batches)
        return _concatenated([each.joined(self._model) for each in passes])


def _concatenated(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0]
