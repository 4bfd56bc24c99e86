"""Losses whose settings are plain numbers, so that they can be named to an owner's worker."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from hushtorch.data.token_labels import IGNORED


def weighted_cross_entropy(output: Tensor, y: Tensor, weight: Sequence[float]) -> Tensor:
    """Not divided by the batch's weights, which would cancel on a client with one class."""
    losses = functional.cross_entropy(output, y, output.new_tensor(weight), reduction="none")
    return losses.mean()


def token_cross_entropy(output: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy of each token against its own label, as for a masked language model.

    Args:
        output: [rows, tokens, classes]: the logits.
        y: [rows, tokens]: the labels, with -100 for those that do not count.

    Returns:
        The mean over the tokens that count, or 0 if none does.
    """
    total = functional.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="sum")
    return total / (y != IGNORED).sum().clamp(min=1)


def next_token_cross_entropy(output: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy of each token against the next one's label, as for a causal language model.

    Args:
        output: [rows, tokens, classes]: the logits.
        y: [rows, tokens]: the labels, not shifted, with -100 for those that do not count.

    Returns:
        The mean over the tokens that count, or 0 if none does.
    """
    return token_cross_entropy(output, next_labels(y))


def next_labels(y: Tensor) -> Tensor:
    """Shifts the labels and not the logits, which are far larger."""
    return functional.pad(y[:, 1:], (0, 1), value=IGNORED)


def squared_error(output: Tensor, y: Tensor) -> Tensor:
    """Unlike `mse_loss`, it takes one target a row for outputs of [rows, 1]."""
    return functional.mse_loss(output, y.reshape(output.shape).to(output.dtype))


def takes_probabilities(loss: object) -> bool:
    """Whether the model's outputs are probabilities, where most losses take logits."""
    return isinstance(loss, nn.BCELoss) or loss is functional.binary_cross_entropy


TOKEN_LOSSES = token_cross_entropy, next_token_cross_entropy
