"""The local step: plain SGD fused with the gradient, or any optimizer of torch's."""

import collections
import copy
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.federated.local.step import ModelReplicas, Step
from hushtorch.federated.local.trainer import obstacle_to_stacking
from hushtorch.torch_internals import version_of

Evaluate: TypeAlias = Callable[[], tuple[Step, Tensor | None]]
"""Runs the step's batches at the current weights, and gives the algorithm's correction."""


def sgd_step(replicas: ModelReplicas, lr: float, evaluate: Evaluate) -> None:
    step, correction = evaluate()
    for clients, gradient in step._passes:
        replicas.add(clients, gradient, -lr)
    if correction is not None:
        parts = replicas.trainer.model.split(replicas.layers.whole(correction))
        for parameter, part in zip(replicas.rows(step.rows).views, parts, strict=True):
            parameter.add_(part, alpha=-lr)


class _Part(NamedTuple):
    rows: int | slice
    """One client, or the first so many, with their parameters stacked."""
    parameters: list[Tensor]
    optimizer: torch.optim.Optimizer


class TorchOptimizer:
    """The user's torch optimizer, made afresh each time that the clients train.

    The factory only ever sees one client's parameters, in the model's own shapes. If it would make
    the same optimizer for every client, one copy of that optimizer steps all of their rows.
    """

    def __init__(self, replicas: ModelReplicas, lr: float, are_equal: bool) -> None:
        """`are_equal` says that every client has the same weights."""
        self._trainer, self._stacked, self._lr = replicas.trainer, replicas.parameters, lr
        clients, versions = len(replicas.computed_on), [*map(version_of, self._stacked)]
        self._layers = replicas.layers
        self._parts = [self._made_for(0)]
        if clients == 1:
            return
        if obstacle := obstacle_to_stacking(self._parts[0].optimizer):
            raise UsageError(f"at the rate {lr:g}, {obstacle}. Pass batched=False.")
        is_unwritten = versions == [*map(version_of, self._stacked)]
        if is_unwritten and (are_equal or not self._trainer.has_own_factory):
            self._parts = [self._moved(self._parts[0], slice(0, clients))]
        else:
            self._parts += map(self._made_for, range(1, clients))

    def step(self, evaluate: Evaluate) -> None:
        if len(self._stacked[0]) > 1:
            self._set_gradients(*evaluate())
            for part in self._parts:
                part.optimizer.step()
            return

        @torch.no_grad()
        def closure() -> Tensor:
            step, correction = evaluate()
            self._set_gradients(step, correction)
            return step._passes[0][1].losses[0]

        self._parts[0].optimizer.step(closure)  # type: ignore[arg-type]

    def _set_gradients(self, step: Step, correction: Tensor | None) -> None:
        total = step._whole_gradient
        if correction is not None:
            total = total + self._layers.whole(correction)
        grads = self._trainer.model.split(total)
        # An optimizer skips a parameter with no gradient: it neither decays nor counts a step.
        used = np.zeros((step.rows.stop, len(grads)), bool)
        for clients, gradient in step._passes:
            used[clients] = [*map(gradient.reaches, range(len(grads)))]
        if correction is not None:
            for index in np.flatnonzero(~used.all(0)):
                used[:, index] |= grads[index].reshape(len(used), -1).any(1).tolist()
        self._regroup(len(used), are_alike=bool((used == used[0]).all()))
        for rows, parameters, _ in self._parts:
            is_used = used[0 if isinstance(rows, slice) else rows]
            for parameter, grad, has_one in zip(parameters, grads, is_used, strict=True):
                # Fused optimizers misread a strided gradient.
                parameter.grad = grad[rows].contiguous() if has_one else None

    def _regroup(self, clients: int, are_alike: bool) -> None:
        """Drops finished rows, and splits up clients whose gradients reach different parameters."""
        first = self._parts[0]
        if not isinstance(first.rows, slice):
            del self._parts[clients:]
        elif not are_alike:
            self._parts = [self._moved(first, client) for client in range(clients)]
        elif clients < first.rows.stop:
            self._parts = [self._moved(first, slice(0, clients))]

    def _made_for(self, client: int) -> _Part:
        assert self._trainer.optimizer
        parameters = self._views(client)
        return _Part(client, parameters, self._trainer.optimizer([*parameters], lr=self._lr))

    def _views(self, rows: int | slice) -> list[Tensor]:
        return [each[rows].detach().requires_grad_() for each in self._stacked]

    def _moved(self, part: _Part, rows: int | slice) -> _Part:
        """A copy of the optimizer and its state that steps `rows` in place of its own rows."""
        parameters, optimizer = self._views(rows), copy.copy(part.optimizer)
        new = dict(zip(part.parameters, parameters, strict=True))
        optimizer.param_groups = [
            group | {"params": [new.get(each, each) for each in group["params"]]}
            for group in part.optimizer.param_groups
        ]
        optimizer.state = collections.defaultdict(dict)
        for old, state in part.optimizer.state.items():
            for name, value in state.items():
                if name != "step" and value.shape == old.shape:  # It has a number for each weight.
                    own = value[rows] if isinstance(part.rows, slice) else value
                    optimizer.state[new[old]][name] = own.expand_as(new[old]).contiguous()
                else:
                    optimizer.state[new[old]][name] = value.clone()
        return _Part(rows, parameters, optimizer)
