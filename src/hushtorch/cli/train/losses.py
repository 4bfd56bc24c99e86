"""AriaNN's two losses. Each takes one-hot targets, and is summed over the batch."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor, nn

SummedLoss: TypeAlias = Callable[[Tensor, Tensor], Tensor]


def squared_error(logits: Tensor, one_hot: Tensor) -> Tensor:
    return nn.functional.mse_loss(logits, one_hot, reduction="sum")


def cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits, one_hot, reduction="sum")


def one_hot_of(labels: Tensor, classes: int) -> Tensor:
    """Made before sharing, as it would cost a comparison for each class after."""
    return nn.functional.one_hot(labels, classes).float()


LOSSES: dict[str, SummedLoss] = {"mse": squared_error, "cross-entropy": cross_entropy}
