"""Ditto (Li et al., 2021): a personal model for each client, which is pulled towards the shared."""

from dataclasses import dataclass

from torch import Tensor

from hushtorch.federated.algorithms.base import Algorithm
from hushtorch.federated.local.cohort import Cohort
from hushtorch.ranges import require_between, require_count


@dataclass
class Ditto(Algorithm):
    """FedAvg, beside which each client trains a model of its own. That one is scored.

    Args:
        mu: The weight of the pull towards the server's model. The paper calls it lambda.
        epochs: For the personal model. By default the run's.
        lr: For the personal model. By default the round's learning rate.
    """

    mu: float = 0.1
    epochs: int | None = None
    lr: float | None = None

    def __post_init__(self) -> None:
        require_between("mu", self.mu, 0)
        require_count("epochs", 1 if self.epochs is None else self.epochs)
        require_between("lr", self.lr or 0, 0)

    def local_update(self, clients: Cohort) -> Tensor:
        clients.personal.train(
            lambda step: self.mu * (step.weights - clients.start), epochs=self.epochs, lr=self.lr
        )
        clients.train()
        return clients.update
