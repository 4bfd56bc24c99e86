"""Reuses one cohort's large tensors for the next, as page faults cost more than the arithmetic."""

import collections
import math
import weakref
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SMALLEST = 1 << 17  # The allocator already reuses smaller blocks.
_MOST_BYTES = 1 << 28  # A large model's copies are not kept, as their memory is needed next.
_ALIGNMENT = 64  # The same as torch's, because a kernel's order of summing can depend on it.
_Block: TypeAlias = tuple[NDArray[np.uint8], weakref.ref[NDArray[np.uint8]]]
"""A block, and the part of it that tensors use. The block is free once that part is collected."""


class MemoryPool:
    def __init__(self) -> None:
        self._blocks: dict[int, list[_Block]] = collections.defaultdict(list)
        """By log2 of their size. It polls weak references, as a finalizer could swallow Ctrl-C."""
        self._bytes = 0

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """As `like.new_empty`. The memory is reused only once no tensor refers to it."""
        size = math.prod(shape) * like.itemsize
        if size < _SMALLEST or not like.is_cpu:
            return like.new_empty(shape)
        blocks = self._blocks[bits := (size - 1).bit_length()]
        free = next((at for at, (_, user) in enumerate(blocks) if user() is None), None)
        if free is None:
            if self._bytes + (1 << bits) > _MOST_BYTES:
                return like.new_empty(shape)
            self._bytes += 1 << bits
        block = (
            np.empty((1 << bits) + _ALIGNMENT, np.uint8) if free is None else blocks.pop(free)[0]
        )
        start = -block.ctypes.data % _ALIGNMENT
        used = block[start : start + size]
        blocks.insert(0, (block, weakref.ref(used)))  # The latest is the likeliest to be cached.
        return torch.from_numpy(used).view(like.dtype).view(tuple(shape))

    def joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """As `torch.cat`, for tensors of one dtype."""
        first, rows = tensors[0], sum(each.shape[0] for each in tensors)
        return torch.cat([*tensors], out=self.empty((rows, *first.shape[1:]), first))
