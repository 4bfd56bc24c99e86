"""Finds which of our losses a Hugging Face model computes itself, to use that as the default.

The model's own is not used, as scores and DP-SGD need a loss that is a function of the logits.
"""

from typing import Any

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


_TOLERANCE = 2e-5
"""Small enough to notice a further term, such as the one that balances a mixture of experts."""
_OTHER = "the model's own loss for labels= is not one that is built in, or it computes none. "


def default_loss(own_loss: OwnLoss, logits: Any, y: Tensor, dtype: torch.dtype) -> Loss:
    """`logits` and `y` are those of one batch, and `dtype` is the model's coarsest."""
    if not isinstance(logits, Tensor):
        raise UsageError(
            f"the model gives a {type(logits).__name__} with no logits: pass loss=, as a function "
            "of that and the labels"
        )
    if y.is_floating_point():
        return _for_floats(own_loss, logits, y, dtype)
    if logits.ndim == 3 and y.ndim == 2:
        return _for_tokens(own_loss, logits, y, dtype)
    if logits.ndim == 2 and y.ndim == 1:
        labels = torch.arange(len(y), device=y.device) % logits.shape[1]
        own, ours = own_loss(labels), functional.cross_entropy(logits, labels)
        if own is not None and not agree(own, ours, dtype, _TOLERANCE):
            raise UsageError(f"{_OTHER}Pass loss=, as a function of the logits and the labels.")
    return functional.cross_entropy


def _for_tokens(own_loss: OwnLoss, logits: Tensor, y: Tensor, dtype: torch.dtype) -> Loss:
    extra = logits.shape[1] - y.shape[1]
    if not extra and (is_shifted := shifts(own_loss, logits, dtype, _TOLERANCE)) is not None:
        return losses.TOKEN_LOSSES[is_shifted]
    if logits.shape[2] == y.shape[1] and own_loss(y) is None:  # Torch's layout: classes second.
        return functional.cross_entropy
    if extra > 0:
        raise UsageError(
            f"the model gives logits for {extra} more tokens than there are labels, as with prompt "
            "tuning. To predict each next token, pass "
            f"loss=lambda logits, y: fl.token_cross_entropy(logits[:, {extra - 1}:-1], y)."
        )
    raise UsageError(
        f"{_OTHER}Pass loss=fl.next_token_cross_entropy to predict each next token, or "
        "loss=fl.token_cross_entropy for each token's own label. Those have no further terms."
    )


def _for_floats(own_loss: OwnLoss, logits: Tensor, y: Tensor, dtype: torch.dtype) -> Loss:
    """Transformers takes floats as the targets of a regression, or as yes-or-no labels."""
    labels = torch.full_like(y, 3)  # Far enough from any first output to tell the losses apart.
    if (own := own_loss(labels)) is None:
        return functional.cross_entropy
    fitting = _FOR_FLOATS if y.shape == logits.shape else _FOR_FLOATS[:1]
    for loss in fitting if y.numel() == logits.numel() else ():
        if agree(own, loss(logits, labels.to(logits)), dtype, _TOLERANCE):
            return loss
    raise UsageError(f"{_OTHER}Pass loss=, as a function of the logits and the labels.")
