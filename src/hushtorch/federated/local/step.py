"""A cohort's working copies of the model, and one local step on them."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushtorch.federated.client_data import Inputs, LazySamples, kind_of, map_inputs
from hushtorch.federated.local.batches import Schedule
from hushtorch.federated.local.deferred import DeferredWeight
from hushtorch.federated.local.passes import Batch, Gradient, WeightViews
from hushtorch.federated.local.personal import own_tensors
from hushtorch.federated.local.round_config import LocalClient, RoundConfig
from hushtorch.runtime.devices import seed_device

_READING = 0x5EED_DA7A  # So that a data set's draws are not the same as the model's.


class ModelReplicas:
    """A copy of the parameters and buffers for each client of a cohort, and their samples."""

    def __init__(
        self, config: RoundConfig, clients: Sequence[LocalClient], is_personal: bool = False
    ) -> None:
        self.trainer, self.layers, self._clients = config.trainer, config.layers, clients
        self._start = config.server_model.weights
        self.computed_on = np.zeros(len(clients), np.int64)
        """How many samples each client has put through the model."""
        self.own = [own_tensors(config.client_state, each.number, is_personal) for each in clients]
        """For each client, the tensors that it has kept, which take the place of the server's."""
        names = self.trainer.model.buffer_names
        self.buffers = [*map(self._stacked, names, config.server_model.buffers)]
        self._rows: dict[tuple[int, int], WeightViews] = {}
        self._deferred: DeferredWeight | None = None

    @property
    def parameters(self) -> list[Tensor]:
        """Each is contiguous, with the clients first. `baddbmm_` is far slower on a strided one."""
        self._apply_deferred()
        return self._held_parameters

    @functools.cached_property
    def _held_parameters(self) -> list[Tensor]:
        """The memory of a deferred weight is left unwritten."""
        model, deferred = self.trainer.model, self._deferred
        starts = enumerate(zip(model.names, model.split(self._start), strict=True))
        return [
            self._empty(start)
            if deferred and at == deferred.parameter
            else self._stacked(name, start)
            for at, (name, start) in starts
        ]

    def prepare(self, schedule: Schedule, is_plain_sgd: bool) -> None:
        """Chooses how to hold the weights. See Note [Deferred steps] in deferred.py."""
        self._apply_deferred()
        model, stack = self.trainer.model, self.trainer.objective.stack
        if not (is_plain_sgd and stack and self.samples) or "_held_parameters" in vars(self):
            return
        at = stack.deferrable
        if at is None or any(model.names[at] in own for own in self.own):
            return
        if stack.takes(self.samples[0], leading=1):
            start, pool = model.split(self._start)[at], self.trainer.pool
            self._deferred = DeferredWeight.if_cheaper(at, start, schedule.sizes, pool)

    def add(self, clients: slice, gradient: Gradient, times: float) -> None:
        """Adds a multiple of the gradient to these clients' parameters."""
        rows = self._held_rows(clients)
        gradient.add_to(rows.views, times, rows.deferred)

    def write_change(self, out: Tensor) -> Tensor:
        """Fills [clients, weights] with each client's weights minus the server's."""
        split, deferred = self.trainer.model.split, self._deferred
        parts = zip(self._held_parameters, split(self._start), split(out), strict=True)
        for at, (own, start, change) in enumerate(parts):
            if deferred and at == deferred.parameter:
                deferred.write_change(change)
            else:
                torch.sub(own, start, out=change)
        return out

    @functools.cached_property
    def samples(self) -> tuple[Tensor, Tensor] | None:
        """All the clients' x and y, concatenated. None if they are read a batch at a time."""
        pairs = [c.samples for c in self._clients if not isinstance(c.samples, LazySamples)]
        if not pairs:
            return None
        (xs, ys), device = zip(*pairs, strict=True), self._start.device
        return self.trainer.pool.joined(xs).to(device), torch.cat(ys).to(device)

    def whole(self, shared: Tensor, clients: slice) -> Tensor:
        """These clients' rows of shared weights, with their own local ones put in."""
        if not self.layers.has_local_weights:
            return shared
        return self.layers.whole(shared, self.trainer.model.join(self.rows(clients).views))

    def rows(self, clients: slice) -> WeightViews:
        self._apply_deferred()
        return self._held_rows(clients)

    def _held_rows(self, clients: slice) -> WeightViews:
        """As `rows`, but a deferred weight stays so."""
        if (key := (clients.start, clients.stop)) not in self._rows:
            deferred = self._deferred.of(clients) if self._deferred else None
            self._rows[key] = WeightViews(
                [each[clients] for each in self._held_parameters], deferred
            )
        return self._rows[key]

    def _apply_deferred(self) -> None:
        if deferred := self._deferred:
            deferred.write_change(self._held_parameters[deferred.parameter]).add_(deferred.start)
            self._deferred, self._rows = None, {}

    def batches(
        self, schedule: Schedule, step: int, seeds: NDArray[np.uint64]
    ) -> list[tuple[slice, Batch]]:
        batches, trainer = list[tuple[slice, Batch]](), self.trainer
        if self.samples is None:
            for clients, _ in schedule.passes(step, False, trainer.most_samples):
                batches += self._read(schedule, step, clients, (seeds + step).tolist())
            return batches
        for clients, sizes in schedule.passes(step, trainer.can_pad, trainer.most_samples):
            chosen = schedule.samples[step, clients, : max(sizes)].to(self._start.device)
            flat, shape = chosen.flatten(), chosen.shape
            x, y = (t.index_select(0, flat).view(*shape, *t.shape[1:]) for t in self.samples)
            batches.append((clients, Batch(x, y, sizes, (seeds[clients] + step).tolist())))
        return batches

    def _read(
        self, schedule: Schedule, step: int, clients: slice, seeds: list[int]
    ) -> Iterator[tuple[slice, Batch]]:
        """Reads each client's batch. Neighbours share a pass if theirs have the same shapes."""
        size, read = int(schedule.sizes[step, clients.start]), list[tuple[Inputs, Tensor]]()
        for row in range(clients.start, clients.stop):
            client = self._clients[row]
            rows = schedule.samples[step, row, :size] - schedule.offsets[row]
            seed_device(self._start.device, seeds[row] ^ _READING)
            read.append(self.trainer.read(client.id, client.samples, rows))
        start = clients.start
        for _, alike in itertools.groupby(read, lambda batch: kind_of(*batch)):
            xs, ys = zip(*alike, strict=True)
            group = slice(start, start := start + len(ys))
            x = map_inputs(lambda *each: torch.stack(each), *xs)
            yield group, Batch(x, torch.stack(ys), [size] * len(ys), seeds[group])

    def gradient(self, clients: slice, batch: Batch) -> Gradient:
        """The gradient of a local step."""
        buffers = [each[clients] for each in self.buffers]
        return self.trainer.objective.gradient(self._held_rows(clients), buffers, batch)

    def pass_at(
        self, weights: Tensor, clients: slice, batch: Batch, moves_buffers: bool = False
    ) -> Gradient:
        """The gradient at other weights, given as [clients, weights]. It covers local ones too."""
        self.computed_on[clients] += batch.sizes
        buffers = [b[clients] if moves_buffers else b[clients].clone() for b in self.buffers]
        views = WeightViews(self.trainer.model.split(self.whole(weights[clients], clients)))
        return self.trainer.objective.gradient(views, buffers, batch)

    def _empty(self, like: Tensor) -> Tensor:
        return self.trainer.pool.empty((len(self.own), *like.shape), like)

    def _stacked(self, name: str, tensor: Tensor) -> Tensor:
        stacked = self._empty(tensor).copy_(tensor)
        for row, own in enumerate(self.own):
            if name in own:
                stacked[row] = own[name]
        return stacked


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
        return self._replicas.layers.shared(self._model.join(self._replicas.rows(self.rows).views))

    @functools.cached_property
    def gradient(self) -> Tensor:
        """[rows, weights]: the gradient of this step's batches, at `weights`."""
        return self._replicas.layers.shared(self._whole_gradient)

    @functools.cached_property
    def _whole_gradient(self) -> Tensor:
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
        return self._replicas.layers.shared(_concatenated([p.joined(self._model) for p in passes]))


def _concatenated(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts[1:] else parts[0]
