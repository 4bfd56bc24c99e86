"""FedAvg on 1,000 clients: one local epoch, in batches of 10. Both sides build these themselves."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

CLIENTS, BATCH_SIZE = 1000, 10
LETTERS = 80


def _blobs(workload: "Workload") -> tuple[Tensor, Tensor]:
    centres, y = torch.randn(10, *workload.shape), torch.randint(10, (CLIENTS, workload.samples))
    return torch.randn(*y.shape, *workload.shape).add_(centres[y], alpha=workload.signal), y


def _text(workload: "Workload") -> tuple[Tensor, Tensor]:
    """Windows of a Markov chain with common and rare letters, and the letter after each."""
    odds = torch.randn(LETTERS, LETTERS).exp() / torch.arange(1, LETTERS + 1) ** 1.5
    letters = [torch.randint(LETTERS, (CLIENTS * workload.samples,))]
    for _ in range(*workload.shape):
        letters.append(odds[letters[-1]].multinomial(1)[:, 0])
    text = torch.stack(letters, 1).view(CLIENTS, workload.samples, -1)
    return text[..., :-1].contiguous(), text[..., -1].contiguous()


class Workload(NamedTuple):
    layers: Callable[[], list[nn.Module]]
    shape: tuple[int, ...]
    clients_per_round: int
    samples: int
    signal: float = 0.3
    data: Callable[["Workload"], tuple[Tensor, Tensor]] = _blobs
    lr: float = 0.05
    runs: int = 5
    """How many runs our time is the median of. One is enough if its rounds are long."""

    def build(self) -> tuple[nn.Module, dict[int, tuple[Tensor, Tensor]]]:
        """The classes can be learnt, so that the loss shows whether a side really trained."""
        torch.manual_seed(0)
        x, y = self.data(self)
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


class Shakespeare(nn.Module):
    """LEAF's model, as `hushtorch.zoo.shakespeare_lstm` builds it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LETTERS, 8)
        self.lstm = nn.LSTM(8, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, LETTERS)

    def forward(self, letters: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(letters))[0][:, -1])


class LoRA(nn.Module):
    """A frozen linear layer, plus a product of rank 8 that trains and starts at zero."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


def _adapted() -> list[nn.Module]:
    return [LoRA(256, 1024), nn.GELU(), LoRA(1024, 256), nn.GELU(), nn.Linear(256, 10)]


WORKLOADS = {
    "W1": Workload(lambda: [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 10)], (784,), 100, 60),
    "W2": Workload(lambda: [nn.Linear(60, 10)], (60,), 100, 200),
    "W3": Workload(_cnn, (1, 28, 28), 20, 60, signal=1),
    "W4": Workload(lambda: [Shakespeare()], (80,), 5, 20, data=_text, lr=0.8, runs=1),
    "W5": Workload(_adapted, (256,), 50, 60, lr=0.3),
}
