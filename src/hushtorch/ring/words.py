"""Ring elements as torch holds them: int64 tensors, and Python integers that fit in one."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]
PIECE = 1 << 15
"""How many elements stay in the processor's cache from one pass over them to the next."""
_DERIVED = "_derived"
_Result = TypeVar("_Result")


def allocate(shape: Sequence[int]) -> NDArray[np.int64]:
    """Uninitialised. NumPy allocates faster than torch, and asks for huge pages where they pay."""
    return np.empty(shape, np.int64)


def pieces(values: Tensor) -> Sequence[Tensor]:
    """Views of at most `PIECE` elements that make up a contiguous tensor."""
    return torch.split(values.view(-1), PIECE) if values.numel() > PIECE else [values]


def as_bytes(array: NDArray[np.int64]) -> memoryview:
    return array.data.cast("B") if array.size else memoryview(bytearray())


def wrap(number: int) -> int:
    """The signed 64-bit integer that equals `number` in the ring."""
    return (number + 2**63) % 2**64 - 2**63


def top_bit(values: Tensor) -> Tensor:
    return (values >> 63).neg_()


def is_cpu_int64(values: Tensor) -> bool:
    """Whether it is a plain int64 tensor on the CPU, and so not a pointer or on a GPU."""
    return type(values) is Tensor and values.is_cpu and values.dtype is torch.int64


def as_constant(values: Tensor) -> Tensor:
    """Marks a tensor that is never written to, so that `derived` may keep results with it."""
    vars(values)[_DERIVED] = {}
    return values


def derived(values: Tensor, key: object, compute: Callable[[], _Result]) -> _Result:
    """Something that follows from the values. For a constant, it is computed once for each key."""
    known: dict[object, _Result] = vars(values).get(_DERIVED, {})
    if key not in known:
        known[key] = compute()
    return known[key]


def buffer(values: Tensor) -> NDArray[np.int64]:
    return values.contiguous().numpy()


def broadcast_shape(*shapes: Sequence[int]) -> Shape:
    # Several times quicker than torch.broadcast_shapes, which allows for symbolic sizes.
    distinct = {*map(tuple, shapes)} - {()}
    return distinct.pop() if len(distinct) == 1 else tuple(np.broadcast_shapes(*distinct))
