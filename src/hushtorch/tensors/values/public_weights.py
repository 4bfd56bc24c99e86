"""Large plain parameters that meet secrets, which are encoded once. See Note [Kept operands].

Rules get a view of a private copy. A write through `.data` or NumPy changes no version counter, so
each op compares the parameter with that copy, which costs far less than encoding it.
"""

import functools
import weakref

import numpy as np
import torch
from torch import Tensor, nn

from hushtorch.ring import encoding
from hushtorch.runtime.coordinator.kept_operands import KeptOperand
from hushtorch.runtime.weak import WeakValues
from hushtorch.torch_internals import view_base

_LARGE = 1 << 14
_STRETCH = 1 << 20


class PublicWeight:
    def __init__(self, flat: Tensor) -> None:
        self.values = flat.clone()
        self._encoded: dict[int, KeptOperand] = {}
        _by_copy[self.values.data_ptr()] = self

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        lowest, highest = torch.aminmax(self.values)
        return lowest.item(), highest.item()

    @functools.cached_property
    def is_whole(self) -> bool:
        return torch.equal(self.values, self.values.round())

    def encoded(self, scale: int) -> KeptOperand:
        if scale not in self._encoded:
            self._encoded[scale] = KeptOperand(encoding.encode(self.values, scale))
        return self._encoded[scale]

    def equals(self, flat: Tensor) -> bool:
        if (flat.dtype, flat.shape) != (self.values.dtype, self.values.shape):
            return False
        pairs = zip(*(_words(each).split(_STRETCH) for each in (flat, self.values)), strict=True)
        return all(np.array_equal(new.numpy(), old.numpy()) for new, old in pairs)


_by_storage: dict[tuple[int, int], tuple[PublicWeight, object]] = {}
"""With the reference that removes the entry when the storage dies. See Note [Finalizers]."""
_by_copy: WeakValues[int, PublicWeight] = WeakValues()


def snapshot(tensor: Tensor) -> Tensor:
    """A plain operand, detached. For a whole large parameter, the same view of its copy."""
    base, detached = view_base(tensor), tensor.detach().cpu()
    whole = tensor if base is None else base
    if not (isinstance(whole, nn.Parameter) and whole.numel() == tensor.numel() >= _LARGE):
        return detached
    if not (tensor.is_floating_point() and _is_dense(detached)):
        return detached
    storage, flat = tensor.untyped_storage(), detached.as_strided([tensor.numel()], [1])
    key = id(storage), int(tensor.storage_offset())
    if key not in _by_storage or not _by_storage[key][0].equals(flat):
        reference = weakref.ref(storage, functools.partial(_by_storage.pop, key))
        _by_storage[key] = PublicWeight(flat), reference
    return _by_storage[key][0].values.as_strided(detached.shape, detached.stride())


def find(operand: Tensor) -> PublicWeight | None:
    """The weight of which this has every element, in any order."""
    if type(operand) is not Tensor or operand.numel() < _LARGE or operand.is_sparse:
        return None
    weight = _by_copy.get(operand.untyped_storage().data_ptr())
    is_all = weight and operand.numel() == weight.values.numel() and _is_dense(operand)
    return weight if is_all else None


def _is_dense(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided:
        return False
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _words(flat: Tensor) -> Tensor:
    """Its bits, as NumPy has no bfloat16."""
    return flat.view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(flat.itemsize, torch.int64)
    )
