"""Packed sequences, whose lengths are public. Torch packs a tensor of positions."""

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.rules.table import aten, composite


@composite(aten._pack_padded_sequence.default)
def pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    if isinstance(lengths, EncodedTensor):
        raise UnsupportedError(
            "pack_padded_sequence: the shape of the result would reveal the lengths. Give them as "
            "a plain tensor, or run on the padded batch and multiply by a secret mask."
        )
    steps = padded.flatten(0, 1)
    places = torch.arange(len(steps)).view(padded.shape[:2])
    places, batch_sizes = aten._pack_padded_sequence(places, lengths, batch_first)
    return steps[places], batch_sizes
