"""Shapes, strides and offsets. Views are worked out here, and cost the workers nothing."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.ring.words import Shape


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def on(self, storage: Tensor) -> Tensor:
        return storage.as_strided(*self)

    def meta(self, dtype: torch.dtype = torch.int8) -> Tensor:
        """A tensor with this layout and no data, for torch to take views of."""
        return self.on(_endless(dtype))

    def is_contiguous(self) -> bool:
        dense = contiguous(self.shape).strides
        return self.strides == dense or all(
            length == 1 or stride == expected
            for length, stride, expected in zip(self.shape, self.strides, dense, strict=True)
        )

    def memory_order(self) -> list[int]:
        """The dimensions, from the one with the longest stride."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])

    def fills(self, size: int) -> bool:
        """Whether it names each element of a storage of this size once, in some order."""
        if self.offset or math.prod(self.shape) != size:
            return False
        return self.is_contiguous() or self.meta().permute(self.memory_order()).is_contiguous()


@functools.lru_cache(maxsize=4096)
def contiguous(shape: Shape) -> Layout:
    return Layout(shape, torch.empty(shape, device="meta").stride())


def broadcast_count(shapes: Sequence[Sequence[int]]) -> int:
    """How many elements the shapes would broadcast to. They need not fit each other."""
    lengths = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return math.prod(map(max, lengths))


def positive_dims(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The dimensions that a reduction names. As in torch, naming none means all."""
    if rank == 0:
        return []
    named = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in named)


@functools.cache
def _endless(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(2**56, dtype=dtype, device="meta")
