"""The few ops that our tensors must see before autograd does.

Our tensors carry a dispatch key above autograd that no others have. These ops have a kernel on it,
and every other op falls through.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library import simple_registry
from torch.library import Library, fallthrough_kernel

from hushtorch.errors import PlacementError
from hushtorch.tensors.eager import eager

_KEY = "TESTING_ONLY_GenericWrapper"  # The one key above autograd that torch leaves unused.
_libraries: list[Library] = []  # Dropping a library would undo its registrations.


@functools.cache
def keys() -> torch._C.DispatchKeySet:
    _libraries.append(Library("_", "IMPL"))
    _libraries[-1].fallback(fallthrough_kernel, _KEY)
    for name, kernel in KERNELS.items():
        _libraries.append(Library(name.partition("::")[0], "IMPL"))
        _libraries[-1].impl(name, functools.partial(_run, kernel), _KEY)
    _register_dispatch()
    key = torch._C._parse_dispatch_key(_KEY)
    assert key is not None
    return torch._C.DispatchKeySet(key)


@eager
def _run(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)


def _register_dispatch() -> None:
    """Makes each class's `__torch_dispatch__` its registered rule for every ATen op as well.

    Without such a rule, torch first asks whether the tensor is a DTensor, and to do so imports
    `torch.distributed.tensor` and sympy. `torch.library.register_torch_dispatch` fills the same
    registry, but four times as slowly.
    """
    handlers = [(cls, cls.__torch_dispatch__.__func__) for cls in CLASSES]
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            rules = simple_registry.singleton.find(name).torch_dispatch_rules
            for cls, handler in handlers:
                rules.register(cls, handler)


def can_become(target: Tensor, source: Tensor) -> bool:
    """The only op that `plain.data = ours` calls. It would leave a null pointer, and crash."""
    if type(target) is not type(source):
        raise PlacementError(
            "cannot assign a pointer, or a shared or fixed-point value, to the `.data` of a plain "
            "tensor. Share that tensor first, or send it, or call fix_precision on it. For a "
            "parameter, do that to its module."
        )
    return True


def _lstm_from_plain_ops(*args: Any) -> Any:
    """On the CPU torch would pick oneDNN's LSTM, whose saved state is an opaque block of memory."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        return torch.ops.aten.lstm.input._op_dk(key, *args)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _pad_by_position(
    steps: Tensor, batch_sizes: Tensor, batch_first: bool, filler: float, total_length: int
) -> tuple[Tensor, Tensor]:
    """Torch would copy the packed steps into a plain buffer, so it pads their positions instead."""
    count, key = len(steps), torch._C.DispatchKey.CompositeImplicitAutograd
    places, lengths = torch.ops.aten._pad_packed_sequence.default._op_dk(
        key, torch.arange(count), batch_sizes, batch_first, count, total_length
    )
    return torch.cat([steps, steps.new_full((1, *steps.shape[1:]), filler)])[places], lengths


def _write_without_gradient(name: str, target: Tensor, *args: Any) -> Any:
    """Autograd would give an integer target a history, which it cannot replay on our views."""
    if not (target.is_floating_point() or target.is_complex()):
        args = tuple(each.detach() if isinstance(each, Tensor) else each for each in args)
    packet, overload = name.split(".")
    with torch._C._ExcludeDispatchKeyGuard(keys()):
        return getattr(getattr(torch.ops.aten, packet), overload)(target, *args)


_WRITES_OF_ANY_DTYPE = [
    *(f"{name}_.Tensor" for name in ("eq", "ne", "lt", "le", "gt", "ge", "fill", "masked_fill")),
    "index_fill_.int_Tensor",
]
KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_has_compatible_shallow_copy_type": can_become,
    "aten::lstm.input": _lstm_from_plain_ops,
    "aten::_pad_packed_sequence": _pad_by_position,
    **{
        f"aten::{name}": functools.partial(_write_without_gradient, name)
        for name in _WRITES_OF_ANY_DTYPE
    },
}
"""Registered when the first of our tensors is made."""
CLASSES: list[Any] = []
"""The tensor classes whose `__torch_dispatch__` is registered then too."""
