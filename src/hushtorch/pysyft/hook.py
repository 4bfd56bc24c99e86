"""Adds our functions to torch's classes as methods. It replaces nothing."""

import copy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hushtorch.tensors import conversions
from hushtorch.workers import virtual
from hushtorch.workers.worker import Worker


def _copy_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


def _refresh_unshared(tensor: Tensor) -> Tensor:
    """There are no shares to renew, so a dry run can use the same loop."""
    return tensor


def _same_optimizer(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Optimizer:
    """An optimizer needs no converting."""
    return optimizer


_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "fix_precision": conversions.fix_precision,
    "fix_prec": conversions.fix_precision,
    "float_precision": conversions.float_precision,
    "float_prec": conversions.float_precision,
    "share": conversions.share,
    "get": conversions.get,
    "encrypt": conversions.encrypt,
    "decrypt": conversions.decrypt,
}
_REGISTERING = {
    method.__code__
    for method in (nn.Module.add_module, nn.Module.register_buffer, nn.Module.register_parameter)
}


class _ModuleMethod:
    """A method that gives way to a module's own child, parameter or buffer of the same name."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if module is None:
            return self._function
        members = (vars(module).get(kind, ()) for kind in ("_parameters", "_buffers", "_modules"))
        # Torch will not register a name that `hasattr` finds, so the method hides from that check.
        if any(self._name in each for each in members) or sys._getframe(1).f_code in _REGISTERING:
            raise AttributeError(self._name)  # Python goes on to Module.__getattr__.
        return self._function.__get__(module, owner)


class TorchHook:
    """Makes `x.fix_precision()`, `model.share(...)` and the rest work. Harmless to call again.

    The arguments are accepted for programs written for PySyft.
    """

    def __init__(
        self,
        torch: ModuleType | None = None,
        local_worker: Worker | None = None,
        is_client: bool = True,
        verbose: bool = False,
    ) -> None:
        self.local_worker = local_worker or virtual.local_worker
        tensor_methods = _CONVERSIONS | {
            "copy": _copy_tensor,
            "refresh": _refresh_unshared,
            "cross_entropy": conversions.cross_entropy,
        }
        module_methods = _CONVERSIONS | {"copy": copy.deepcopy}
        _add(Tensor, tensor_methods)
        _add(nn.Module, {name: _ModuleMethod(name, each) for name, each in module_methods.items()})
        _add(Optimizer, dict.fromkeys(["fix_precision", "fix_prec"], _same_optimizer))


def _add(owner: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        if not hasattr(owner, name):
            setattr(owner, name, member)
