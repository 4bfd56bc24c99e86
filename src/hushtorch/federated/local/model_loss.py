"""Finds which of our losses a Hugging Face model computes itself, to use that as the default.

The model's own is not used, as scores and DP-SGD need a loss that is a function of the logits.
"""

import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.data.token_labels import OwnLoss, agree, shifts
from hushtorch.errors import UsageError
from hushtorch.federated import losses
from hushtorch.federated.local.passes import Loss

_FOR_FLOATS: tuple[Loss, ...] = (
    losses.squared_error,
    functional.binary_cross_entropy_with_logits,
    functional.cross_entropy,
)


def default_loss(own_loss: OwnLoss, logits: Tensor, y: Tensor, dtype: torch.dtype) -> Loss:
    """`logits` and `y` are those of one batch, and `dtype` is the model's coarsest."""
    if y.is_floating_point():
        return _for_floats(own_loss, logits, y, dtype)
    if logits.ndim != 3 or logits.shape[:2] != y.shape:
        return functional.cross_entropy
    if (is_shifted := shifts(own_loss, logits, dtype)) is not None:
        return losses.TOKEN_LOSSES[is_shifted]
    if logits.shape[2] == y.shape[1]:  # It may be torch's layout, with the classes second.
        return functional.cross_entropy
    raise UsageError(
        "the model computes no plain cross-entropy of its own when it is given labels=, so it is "
        "unknown whether to shift them. Pass loss=fl.next_token_cross_entropy to predict each next "
        "token, or loss=fl.token_cross_entropy to predict each token's own label."
    )


def _for_floats(own_loss: OwnLoss, logits: Tensor, y: Tensor, dtype: torch.dtype) -> Loss:
    """Transformers takes floats as the targets of a regression, or as yes-or-no labels."""
    labels = torch.full_like(y, 3)  # Far enough from any first output to tell the losses apart.
    if (own := own_loss(labels)) is None:
        return functional.cross_entropy
    fitting = _FOR_FLOATS if y.shape == logits.shape else _FOR_FLOATS[:1]
    for loss in fitting if y.numel() == logits.numel() else ():
        if agree(own, loss(logits, labels.to(logits)), dtype):
            return loss
    raise UsageError(
        f"the model's own loss for labels of {y.dtype} {[*y.shape[1:]]} is not one that is built "
        "in. Pass loss=, as a function of the logits and the labels."
    )
