"""How a Hugging Face model reads labels of tokens.

Models differ in whether a token's label is shifted, and no attribute says so. So the model is given
made-up labels, and the loss that it computes shows which it is.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

IGNORED = -100
"""The label of a row or a token that does not count."""
LABELS = "labels"
_DECODER_IDS = "decoder_input_ids"

OwnLoss: TypeAlias = Callable[[Tensor], float | None]
"""The model's loss on one batch with these labels. None if it takes no labels, or gives no loss."""


def logits_of(output: Any) -> Any:
    """A Hugging Face model's logits. Any other output stays as it is."""
    return getattr(output, "logits", output)


def shifts(
    own_loss: OwnLoss, outputs: Tensor, dtype: torch.dtype, least: float = 1e-3
) -> bool | None:
    """Whether each token is scored against the next one's label. None for another kind of loss."""
    rows, length, classes = outputs.shape
    labels = torch.randint(classes, (rows, length), generator=torch.Generator().manual_seed(0))
    first_only = labels.masked_fill(torch.arange(length) > 0, IGNORED)
    labels, first_only = labels.to(outputs.device), first_only.to(outputs.device)
    # A model that shifts never scores the first label, so its loss on that alone is NaN or 0.
    is_shifted = not (own_loss(first_only) or 0) > 0
    ours = functional.cross_entropy(
        outputs[:, : length - is_shifted].flatten(0, 1), labels[:, int(is_shifted) :].flatten()
    )
    return is_shifted if agree(own_loss(labels), ours, dtype, least) else None


def agree(own: float | None, ours: Tensor, dtype: torch.dtype, least: float = 1e-3) -> bool:
    """Whether two losses are equal, up to the rounding of this dtype, or else `least`."""
    tolerance = max(least, 4 * torch.finfo(dtype).eps)
    return own is not None and abs(own - float(ours)) <= tolerance * abs(float(ours))


def with_decoder_inputs(
    model: nn.Module, keywords: Mapping[str, Tensor], labels: Tensor | None
) -> dict[str, Tensor]:
    """Adds the inputs that an encoder-decoder would make of the labels."""
    config: Any = getattr(model, "config", None)
    is_needed = getattr(config, "is_encoder_decoder", False) and _DECODER_IDS not in keywords
    if not is_needed or labels is None or labels.ndim != 2:
        return {**keywords}
    if shift := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return {**keywords, _DECODER_IDS: shift(labels=labels.long())}
    start, padding = (
        getattr(config, f"{each}_token_id", None) for each in ("decoder_start", "pad")
    )
    if start is None or padding is None or labels.is_floating_point():
        return {**keywords}
    ids = functional.pad(labels[:, :-1].long(), (1, 0), value=start)  # As in Whisper.
    return {**keywords, _DECODER_IDS: ids.masked_fill(ids == IGNORED, padding)}
