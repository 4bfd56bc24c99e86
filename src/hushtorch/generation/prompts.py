"""Checks a batch of prompts, shares it if need be, and moves its padding to the left."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushtorch.errors import PlacementError, UsageError
from hushtorch.generation.settings import Settings
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.pointer import RemoteTensor
from hushtorch.tensors.rules.statistics import as_tensor_like, value_of
from hushtorch.tensors.rules.table import aten, on_values
from hushtorch.tensors.values import checks

_EMPTY = "a prompt has no tokens, as its attention_mask is all zeros. Give it at least one."


class Prompts(NamedTuple):
    ids: Tensor
    mask: Tensor | None
    """Booleans, which are false for padding."""


def secret_prompts(model: Any, ids: Tensor, mask: Tensor | None, given: Settings) -> Prompts:
    """A plain mask is shared too, as it would tell the holders each prompt's length."""
    _require_batch(ids, mask)
    tensors = [ids, *([] if mask is None else [mask]), *model.parameters()]
    if any(isinstance(each, RemoteTensor) for each in tensors):
        raise PlacementError(
            "sy.generate works on shares, and was given a pointer. Share it and fetch the result, "
            "as in sy.get(sy.share(pointer, *holders, crypto_provider=dealer))."
        )
    encoded = [each for each in tensors if isinstance(each, EncodedTensor)]
    if not encoded:
        raise UsageError(
            "neither the prompt nor the model is shared. Share the prompt first, with "
            "sy.share(ids, alice, bob, crypto_provider=dealer), or call model.generate."
        )
    like = max(encoded, key=lambda each: each._is_secret)
    ids = _beside(like, ids.long())
    if mask is not None:
        mask = _beside(like, mask.bool())
    elif (pad := given.pad_token) is not None and not model.config.is_encoder_decoder:
        mask = None if pad in given.end_tokens else ids != pad  # As Transformers infers it.
    if mask is not None:
        ids = _flagged(ids, ~mask.any(1))
    return Prompts(ids, mask)


def padded_on_the_left(prompts: Prompts) -> Prompts:
    """A decoder goes on from the last position, and most tokenizers pad on the right."""
    ids, mask = prompts
    if mask is None:
        return prompts
    counts = mask.cumsum(1)
    padding = ids.shape[1] - counts[:, -1:]
    places = (padding + counts - 1) * mask
    moved = torch.zeros_like(ids).scatter_add(1, places, ids * mask)
    return Prompts(moved, torch.arange(ids.shape[1]) >= padding)


def _require_batch(ids: object, mask: object) -> None:
    if not isinstance(ids, Tensor):
        raise UsageError(
            f"ids must be a tensor of token ids, not a {type(ids).__name__}. Pass "
            'tokenizer(texts, return_tensors="pt").input_ids, shared.'
        )
    if ids.is_floating_point() or ids.dtype is torch.bool:
        raise UsageError(f"ids must be whole numbers, not {ids.dtype}: share them as they are")
    if ids.ndim != 2 or not ids.numel():
        raise UsageError(
            f"ids must have the shape [prompts, tokens], with at least one of each, not "
            f"{list(ids.shape)}. For one prompt, pass ids[None]."
        )
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        raise UsageError(f"attention_mask must be a tensor of the shape of ids, {list(ids.shape)}")


def _beside(like: EncodedTensor, tensor: Tensor) -> Tensor:
    return tensor if type(tensor) is type(like) else like._copy_here(tensor)


def _flagged(ids: Tensor, is_empty: Tensor) -> Tensor:
    with on_values(aten.any.dim, ids, is_empty):
        flagged = checks.flag(value_of(ids), value_of(is_empty), _EMPTY, is_error=True)
        return as_tensor_like(flagged, ids)
