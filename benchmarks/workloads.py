"""The encrypted workloads, and what float64 torch says that each should give."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch import zoo

LEARNING_RATE = 0.9  # Large, so that one step moves the weights by much more than their rounding.
LOSSES = {"mse": functional.mse_loss, "cross_entropy": functional.cross_entropy}


@dataclass
class Workload:
    """A forward pass, or with a loss one SGD step. Inputs and weights are all secret."""

    model: nn.Sequential
    inputs: Tensor
    loss: str | None = None
    targets: Tensor | None = None

    def converted(self, convert: Callable) -> "Workload":
        targets = None if self.targets is None else convert(self.targets)
        return Workload(
            convert(copy.deepcopy(self.model)), convert(self.inputs), self.loss, targets
        )

    def renew(self, convert: Callable = lambda x: x.clone().refresh()) -> None:
        """New shares of the same data, or a run would reuse what the last one opened of them."""
        self.inputs = convert(self.inputs)
        self.targets = None if self.targets is None else convert(self.targets)

    def runner(self) -> Callable[[], list[Tensor]]:
        """Does the work once each time it is called, and gives the output or the new weights."""
        if self.loss is None:
            return torch.no_grad()(lambda: [self.model(self.inputs)])
        optimizer = torch.optim.SGD(self.model.parameters(), lr=LEARNING_RATE)

        def step() -> list[Tensor]:
            optimizer.zero_grad()
            LOSSES[self.loss](self.model(self.inputs), self.targets).backward()
            optimizer.step()
            return [parameter.detach() for parameter in self.model.parameters()]

        return step

    def error(self, results: list[Tensor]) -> float:
        """The relative L2 error of a first run's output, or of its change to the weights."""
        exact = self.converted(to_double).runner()()
        start = [p.detach() for p in self.model.parameters()] if self.loss else [0 * exact[0]]
        got, exact, start = (nn.utils.parameters_to_vector(x) for x in (results, exact, start))
        return ((got - exact).norm() / (exact - start).norm()).item()


def to_double(item: nn.Module | Tensor) -> nn.Module | Tensor:
    return item.double() if isinstance(item, nn.Module) or item.is_floating_point() else item


def classify(model: nn.Sequential, shape: tuple[int, ...], loss: str | None = None) -> Workload:
    labels = torch.randint(10, shape[:1])
    targets = {None: None, "mse": functional.one_hot(labels, 10).float(), "cross_entropy": labels}
    return Workload(model, torch.randn(shape), loss, targets[loss])


def _wide() -> nn.Sequential:
    return nn.Sequential(nn.Linear(3072, 1024), nn.ReLU(), nn.Linear(1024, 10))


_MNIST_BATCH = (128, 1, 28, 28)
WORKLOADS: dict[str, Callable[[], Workload]] = {
    "relu": lambda: Workload(nn.Sequential(nn.ReLU()), torch.randn(10**6)),
    "matmul": lambda: Workload(nn.Sequential(nn.Linear(512, 512, False)), torch.randn(512, 512)),
    "network1-inference": lambda: classify(zoo.network1(), _MNIST_BATCH),
    "network1-step": lambda: classify(zoo.network1(), _MNIST_BATCH, "mse"),
    "network2-inference": lambda: classify(zoo.network2(), _MNIST_BATCH),
    "network2-step": lambda: classify(zoo.network2(), _MNIST_BATCH, "cross_entropy"),
    "wide-step": lambda: classify(_wide(), (64, 3072), "mse"),
    "resnet18-inference": lambda: classify(zoo.resnet18(1000).eval(), (1, 3, 224, 224)),
}
