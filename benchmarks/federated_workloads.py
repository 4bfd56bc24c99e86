"""FedAvg on 1,000 clients: one local epoch, in batches of 10. Both sides build these themselves."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

CLIENTS, BATCH_SIZE, LEARNING_RATE = 1000, 10, 0.05


class Workload(NamedTuple):
    layers: Callable[[], list[nn.Module]]
    shape: tuple[int, ...]
    clients_per_round: int
    samples: int
    signal: float = 0.3

    def build(self) -> tuple[nn.Module, dict[int, tuple[Tensor, Tensor]]]:
        """The classes can be learnt, so that the loss shows whether a side really trained."""
        torch.manual_seed(0)
        centres, y = torch.randn(10, *self.shape), torch.randint(10, (CLIENTS, self.samples))
        x = torch.randn(*y.shape, *self.shape).add_(centres[y], alpha=self.signal)
        return nn.Sequential(*self.layers()), dict(enumerate(zip(x, y, strict=True)))


def loss_of(model: nn.Module, clients: dict[int, tuple[Tensor, Tensor]]) -> float:
    x, y = map(torch.cat, zip(*(clients[client] for client in range(20)), strict=True))
    return nn.functional.cross_entropy(model(x), y).item()


def _cnn() -> list[nn.Module]:
    return [
        *(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(512, 10)),
    ]


WORKLOADS = {
    "W1": Workload(lambda: [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 10)], (784,), 100, 60),
    "W2": Workload(lambda: [nn.Linear(60, 10)], (60,), 100, 200),
    "W3": Workload(_cnn, (1, 28, 28), 20, 60, signal=1),
}
