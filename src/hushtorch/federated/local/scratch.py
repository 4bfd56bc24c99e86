"""Memory that one cohort leaves to the next. A fresh page costs more than the arithmetic on it."""

import collections
import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_SMALLEST = 1 << 17  # The allocator keeps smaller blocks anyway.
_ALIGNMENT = 64  # As torch's own, on which a kernel's order of summing can depend.


class Scratch:
    def __init__(self) -> None:
        self._free: dict[int, list[NDArray[np.uint8]]] = collections.defaultdict(list)

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Its memory returns only when no tensor uses it, so an algorithm may keep it."""
        size = math.prod(shape) * like.itemsize
        if size < _SMALLEST or not like.is_cpu:
            return like.new_empty(shape)
        free = self._free[bits := (size - 1).bit_length()]
        block = free.pop() if free else np.empty((1 << bits) + _ALIGNMENT, np.uint8)
        start = -block.ctypes.data % _ALIGNMENT
        lease = block[start : start + size]
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease).view(like.dtype).view(tuple(shape))

    def joined(self, tensors: Sequence[Tensor]) -> Tensor:
        """As `torch.cat`, for tensors of one dtype."""
        first, rows = tensors[0], sum(each.shape[0] for each in tensors)
        return torch.cat([*tensors], out=self.empty((rows, *first.shape[1:]), first))
