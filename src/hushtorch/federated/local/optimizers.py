"""The local step: plain SGD fused with the gradient, or any optimizer of torch's."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from hushtorch.federated.local.trainer import Trainer

if TYPE_CHECKING:
    from hushtorch.federated.local.cohort import Step

Evaluate: TypeAlias = Callable[[], tuple["Step", Tensor | None]]
"""Runs the step's batches at the weights as they now are, and gives the algorithm's correction."""


class PlainSGD:
    def __init__(self, lr: float) -> None:
        self._lr = lr

    def step(self, evaluate: Evaluate) -> None:
        step, correction = evaluate()
        for _, rows, gradient in step._passes:
            gradient.add_to(rows.views, -self._lr)
        if correction is not None:
            step.weights.add_(correction, alpha=-self._lr)


class StockOptimizer:
    """It starts afresh in each round, as a client keeps no state."""

    def __init__(self, trainer: Trainer, weights: Tensor, lr: float) -> None:
        assert trainer.optimizer
        self._trainer, self._clients = trainer, len(weights)
        self._parameters = [each.detach().requires_grad_() for each in self._split(weights)]
        self._optimizer = trainer.optimizer(self._parameters, lr=lr)

    def step(self, evaluate: Evaluate) -> None:
        @torch.no_grad()
        def closure() -> Tensor:
            step, correction = evaluate()
            self._leave_out_finished(len(step.weights))
            total = step.gradient if correction is None else step.gradient + correction
            _, _, first = step._passes[0]
            for place, grad in enumerate(self._split(total)):
                is_used = first.reaches(place) or (correction is not None and grad.any())
                self._parameters[place].grad = grad if is_used else None
            return first.losses[0]

        self._optimizer.step(closure)  # type: ignore[arg-type]

    def _split(self, weights: Tensor) -> list[Tensor]:
        return self._trainer.model.split(weights if self._trainer.is_batched else weights[0])

    def _leave_out_finished(self, clients: int) -> None:
        """They are the last rows. The others have all taken equally many steps."""
        if clients == self._clients:
            return
        self._clients = clients
        for parameter in self._parameters:
            state = self._optimizer.state[parameter]
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    state[name] = value[:clients]
            parameter.data = parameter.data[:clients]
