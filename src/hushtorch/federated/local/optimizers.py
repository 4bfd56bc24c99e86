"""The local step: plain SGD fused with the gradient, or any optimizer of torch's."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from hushtorch.federated.local.step import Bench, Step

Evaluate: TypeAlias = Callable[[], tuple[Step, Tensor | None]]
"""Runs the step's batches at the weights as they now are, and gives the algorithm's correction."""


class PlainSGD:
    def __init__(self, bench: Bench, lr: float) -> None:
        self._bench, self._lr = bench, lr

    def step(self, evaluate: Evaluate) -> None:
        step, correction = evaluate()
        for _, rows, gradient in step._passes:
            gradient.add_to(rows.views, -self._lr)
        if correction is not None:
            parts = self._bench.trainer.model.split(correction)
            for parameter, part in zip(self._bench.rows(step.rows).views, parts, strict=True):
                parameter.add_(part, alpha=-self._lr)


class StockOptimizer:
    """It starts afresh each time that the clients train."""

    def __init__(self, bench: Bench, lr: float) -> None:
        assert bench.trainer.optimizer
        self._trainer, self._clients = bench.trainer, len(bench.computed_on)
        self._parameters = [p.detach().requires_grad_() for p in self._own(bench.parameters)]
        self._optimizer = bench.trainer.optimizer(self._parameters, lr=lr)

    def step(self, evaluate: Evaluate) -> None:
        @torch.no_grad()
        def closure() -> Tensor:
            step, correction = evaluate()
            self._leave_out_finished(step.rows.stop)
            total = step.gradient if correction is None else step.gradient + correction
            _, _, first = step._passes[0]
            for place, grad in enumerate(self._own(self._trainer.model.split(total))):
                is_used = first.reaches(place) or (correction is not None and grad.any())
                # Fused optimizers misread a strided gradient.
                self._parameters[place].grad = grad.contiguous() if is_used else None
            return first.losses[0]

        self._optimizer.step(closure)  # type: ignore[arg-type]

    def _own(self, stacked: list[Tensor]) -> list[Tensor]:
        """An optimizer that trains one client at a time sees the model's own shapes."""
        return stacked if self._trainer.is_batched else [each[0] for each in stacked]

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
