"""Losses whose settings are plain numbers, so that they can be named to an owner's worker."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional


def weighted_cross_entropy(output: Tensor, y: Tensor, weight: Sequence[float]) -> Tensor:
    """Not divided by the batch's weights, which would cancel on a client with one class."""
    losses = functional.cross_entropy(output, y, output.new_tensor(weight), reduction="none")
    return losses.mean()
