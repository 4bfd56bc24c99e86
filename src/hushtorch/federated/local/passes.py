"""One forward and backward pass, for one client or for several in batched kernels."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.federated.client_data import Inputs, map_inputs
from hushtorch.federated.local.deferred import DeferredWeight
from hushtorch.federated.local.flat import FlatModel
from hushtorch.federated.local.interception import Interception
from hushtorch.federated.local.layer_stack import Factors, LayerStack, Pass
from hushtorch.runtime.devices import seed_device, without_tf32
from hushtorch.torch_internals import tree_flatten, tree_map, tree_unflatten

Loss: TypeAlias = Callable[[Any, Tensor], Tensor]


class Batch(NamedTuple):
    """One batch for each of several clients. The client is the first dimension of x and y."""

    x: Inputs
    y: Tensor
    sizes: list[int]
    """How many of each client's rows count. The others repeat real ones, as padding."""
    seeds: list[int]


@dataclass
class Gradient:
    """The gradient of each client's loss. See Note [Factored gradients] in interception.py."""

    losses: Tensor
    dense: Sequence[Tensor | None]
    factors: Sequence[Factors] = ()

    def add_to(
        self, parameters: Sequence[Tensor], times: float, deferred: DeferredWeight | None = None
    ) -> None:
        for parameter, dense in zip(parameters, self.dense, strict=True):
            if dense is not None:
                parameter.add_(dense.to_dense() if dense.is_sparse else dense, alpha=times)
        for index, outputs, inputs in self.factors:
            if deferred and index == deferred.parameter:
                deferred.add(outputs, inputs, times)
            else:
                parameters[index].baddbmm_(outputs.mT, inputs, alpha=times)

    def joined(self, model: FlatModel) -> Tensor:
        """[clients, weights]"""
        total = model.zeros(len(self.losses))
        self.add_to(model.split(total), 1)
        return total

    def reaches(self, index: int) -> bool:
        return self.dense[index] is not None or any(each[0] == index for each in self.factors)


class WeightViews:
    """Some clients' parameters: `leaves` for autograd, and `views` of the same memory to update."""

    def __init__(self, stacked: list[Tensor], deferred: DeferredWeight | None = None) -> None:
        """`deferred` takes the place of one of the views, which then holds nothing."""
        self.views, self.deferred = stacked, deferred

    @functools.cached_property
    def leaves(self) -> list[Tensor]:
        alone = len(self.views[0]) == 1
        return [(each[0] if alone else each).detach().requires_grad_() for each in self.views]


@dataclass
class ModelWithLoss:
    """Computes the gradient of a batch for each of some clients."""

    model: FlatModel
    loss: Loss
    is_vmapped: bool = True
    """False for a loss that vmap cannot run, such as cross-entropy with label smoothing."""
    stack: LayerStack | None = None
    """The model's layers, if their passes need neither vmap nor autograd."""

    def gradient(self, rows: WeightViews, buffers: Sequence[Tensor], batch: Batch) -> Gradient:
        if self.stack and self.stack.takes(batch.x):
            return self._in_closed_form(self.stack, rows, batch)
        self.model.set_training(True)
        with torch.enable_grad(), without_tf32(batch.y.device):
            run = self._alone if len(batch.sizes) == 1 else self._together
            return run(rows.leaves, buffers, batch)

    def _in_closed_form(self, stack: LayerStack, rows: WeightViews, batch: Batch) -> Gradient:
        assert isinstance(batch.x, Tensor)
        state = Pass(rows.views, rows.deferred, batch.seeds)
        with torch.no_grad():
            outputs, backward = stack.forward(batch.x, state)
            if self._is_plain_cross_entropy(batch.y):
                losses, grad = _cross_entropy(outputs, batch)
            else:
                with torch.enable_grad():
                    losses = self._losses(leaf := outputs.detach().requires_grad_(), batch)
                    (grad,) = torch.autograd.grad(losses.sum(), leaf)
            backward(grad)
        return Gradient(losses.detach(), state.dense, state.factors)

    def _is_plain_cross_entropy(self, y: Tensor) -> bool:
        """Whether each sample has one label, and none is ignored."""
        return self.loss is functional.cross_entropy and y.ndim == 2 and int(y.min()) >= 0

    def _alone(self, leaves: list[Tensor], buffers: Sequence[Tensor], batch: Batch) -> Gradient:
        seed_device(batch.y.device, batch.seeds[0])
        own_buffers = [each[0] for each in buffers]
        with Interception(batch.seeds):
            output = self.model(leaves, own_buffers, map_inputs(lambda each: each[0], batch.x))
        value = self.loss(output, batch.y[0])
        dense = torch.autograd.grad(value, leaves, allow_unused=True)
        return Gradient(value.detach().reshape(1), dense)

    def _together(self, leaves: list[Tensor], buffers: Sequence[Tensor], batch: Batch) -> Gradient:
        interception, count = Interception(batch.seeds, leaves), len(leaves)

        def forward(x: Inputs, *state: Tensor) -> Any:
            with interception:
                return self.model(state[:count], state[count:], x)

        losses = self._losses(torch.vmap(forward)(batch.x, *leaves, *buffers), batch)
        uses = interception.linear_uses
        wanted: list[Any] = [*leaves, *(use.output for use in uses)]
        grads = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
        pairs = zip(uses, grads[count:], strict=True)
        factors = [(use.parameter, grad, use.inputs) for use, grad in pairs if grad is not None]
        return Gradient(losses.detach(), grads[:count], factors)

    def _losses(self, outputs: Any, batch: Batch) -> Tensor:
        """The loss never sees padding, so it may weigh or reduce its samples as it likes."""
        y, sizes = batch.y, batch.sizes
        is_padded = min(sizes) < y.shape[1]
        if self._is_plain_cross_entropy(y):
            # Fast path: under vmap, cross-entropy becomes a dozen ops for each size of batch.
            # With the samples last, a softmax over few classes still vectorises well.
            scores = outputs.flatten(0, 1).T.unsqueeze(0)
            each = functional.cross_entropy(scores, y.view(1, -1), reduction="none")
            if not is_padded:
                return each.view_as(y).mean(1)
            counts = torch.tensor(sizes, device=y.device)
            is_real = torch.arange(y.shape[1], device=y.device) < counts[:, None]
            return (each.view_as(y) * is_real).sum(1) / counts
        if not is_padded:
            return self._loss_of_each(outputs, y)
        by_size = collections.defaultdict(list)
        for client, size in enumerate(sizes):
            by_size[size].append(client)

        def of_size(size: int) -> Tensor:
            chosen = tree_map(lambda each: each[by_size[size], :size], (outputs, y))
            return self._loss_of_each(*chosen)

        order = torch.tensor([client for clients in by_size.values() for client in clients])
        return torch.cat([*map(of_size, by_size)])[order.argsort()]

    def _loss_of_each(self, outputs: Any, y: Tensor) -> Tensor:
        if self.is_vmapped:
            return torch.vmap(self.loss)(outputs, y).reshape(len(y))
        leaves, structure = tree_flatten(outputs)
        by_client = (tree_unflatten(each, structure) for each in zip(*leaves, strict=True))
        return torch.stack([*map(self.loss, by_client, y)]).reshape(len(y))


def _cross_entropy(scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each client's mean loss, and its gradient: the softmax minus the one-hot label."""
    labels, width = batch.y.unsqueeze(2), scores.shape[1]
    logs = scores.log_softmax(2, dtype=torch.promote_types(scores.dtype, torch.float32))
    picked = logs.gather(2, labels)
    grad = logs.exp_().scatter_(2, labels, picked.expm1())
    if min(batch.sizes) == width:
        return picked.sum((1, 2)).div_(-width), grad.div_(width).to(scores.dtype)
    counts = torch.tensor(batch.sizes, device=scores.device).view(-1, 1, 1)
    shares = (torch.arange(width, device=scores.device)[:, None] < counts).to(grad) / counts
    return -(picked * shares).sum((1, 2)), grad.mul_(shares).to(scores.dtype)
