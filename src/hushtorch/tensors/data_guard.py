"""Lets our tensors see `plain.data = secret`, which would otherwise end in a crash.

That assignment bypasses `__torch_dispatch__`, and leaves the plain tensor with a null pointer. The
only op that it calls is decomposed before a subclass is asked. So our tensors carry a dispatch key
that no others have, on which that op has a kernel and every other op falls through.
"""

import functools

import torch
from torch import Tensor
from torch.library import Library, fallthrough_kernel

from hushtorch.errors import PlacementError

_KEY = "TESTING_ONLY_GenericWrapper"  # The one key above autograd that torch leaves unused.
_libraries: list[Library] = []  # Dropping a library would undo its registrations.


@functools.cache
def keys() -> torch._C.DispatchKeySet:
    everything, aten = Library("_", "IMPL"), Library("aten", "IMPL")
    everything.fallback(fallthrough_kernel, _KEY)
    aten.impl("_has_compatible_shallow_copy_type", can_become, _KEY)
    _libraries.extend([everything, aten])
    key = torch._C._parse_dispatch_key(_KEY)
    assert key is not None
    return torch._C.DispatchKeySet(key)


def can_become(target: Tensor, source: Tensor) -> bool:
    if type(target) is not type(source):
        raise PlacementError(
            "cannot assign a pointer, or a shared or fixed-point value, to the `.data` of a plain "
            "tensor. Share that tensor first, or send it, or call fix_precision on it. For a "
            "parameter, do that to its module."
        )
    return True
