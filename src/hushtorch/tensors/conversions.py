"""Taking tensors and modules from plain to fixed-point to shared, and back.

A tensor gives a new tensor. A module is changed in place, and returned.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from hushtorch.errors import PlacementError, PrivacyError, UnsupportedError, UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.tensors.backends import SharedBackend
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import FixedTensor, precision_in_bits
from hushtorch.tensors.modules import convert_in_place, tensors_of
from hushtorch.tensors.shared import SharedTensor
from hushtorch.workers.group import Group
from hushtorch.workers.messages import WorkerId
from hushtorch.workers.worker import Worker

Party = Worker | WorkerId
Target = TypeVar("Target", bound=Tensor | nn.Module)


def fix_precision(
    target: Target,
    precision_fractional: int | None = None,
    *,
    precision_bits: int | None = None,
    base: int = 10,
    dtype: str = "long",
) -> Target:
    """Encodes in fixed point, with 20 fractional bits by default. Integers stay exact.

    `precision_fractional=d` asks for at least d digits in `base`.
    """
    if dtype not in ("long", torch.int64):
        raise UsageError(f'the ring is 64 bits wide, so dtype must be "long", not {dtype!r}')
    precision = precision_in_bits(precision_fractional, precision_bits, base)
    was_chosen = precision_fractional is not None or precision_bits is not None

    def encode(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, EncodedTensor):
            return FixedTensor._from_plain(tensor, precision)
        if was_chosen and tensor.precision_bits not in (0, precision):
            raise PlacementError(
                f"this tensor already has {tensor.precision_bits} fractional bits. Choose the "
                "precision once, on the plain tensor."
            )
        return tensor

    return _convert(target, encode)


def float_precision(target: Target) -> Target:
    """Decodes to the dtype that it had. A plain tensor stays as it is."""

    def decode(tensor: Tensor) -> Tensor:
        if isinstance(tensor, SharedTensor):
            raise PlacementError(
                "float_precision() would reveal a secret. If you mean to, call get() first."
            )
        return tensor.float_precision() if isinstance(tensor, FixedTensor) else tensor

    return _convert(target, decode)


def share(
    target: Target,
    *holders: Party,
    crypto_provider: Party | None = None,
    protocol: str = "tree",
    requires_grad: bool = False,
) -> Target:
    """Splits into secret shares among two or more holders. A plain float is encoded first.

    `crypto_provider` deals the masks, and must be no holder. Without one, this script deals.
    """
    if protocol == "fss":
        raise UnsupportedError('the "fss" protocol is not available yet: use "tree", the default')
    if protocol not in ("tree", "snn"):
        raise UsageError(f'unknown protocol {protocol!r}: use "tree", the default')
    backend = SharedBackend(Group.of(holders, crypto_provider))
    return _share_all(target, backend, DEFAULT_PRECISION, requires_grad)


def get(target: Target) -> Target:
    """Reveals to this script and frees the shares. Floats come back in fixed point.

    A module's gradients are revealed with it: call `zero_grad()` first to drop them unseen.
    """
    _require_shared(target, "get()")
    if isinstance(target, SharedTensor):
        return cast(Target, target.get())
    return _convert(target, lambda each: each._reveal() if isinstance(each, SharedTensor) else each)


def encrypt(
    target: Target,
    protocol: str = "mpc",
    *,
    workers: Sequence[Party],
    crypto_provider: Party | None = None,
    requires_grad: bool = False,
    precision_fractional: int | None = None,
    precision_bits: int | None = None,
) -> Target:
    """`fix_precision` and `share` in one step."""
    if protocol != "mpc":
        raise UsageError(f'unknown protocol {protocol!r}: encrypt() has "mpc" only')
    backend = SharedBackend(Group.of(workers, crypto_provider))
    precision = precision_in_bits(precision_fractional, precision_bits, base=10)
    return _share_all(target, backend, precision, requires_grad)


def decrypt(target: Target) -> Target:
    """`get` and `float_precision` in one step. A tensor keeps its shares."""
    _require_shared(target, "decrypt()")
    return _convert(target, _plain)


def cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    """The mean loss against one-hot targets, for plain, fixed-point and shared tensors."""
    return nn.functional.cross_entropy(logits, one_hot.to(logits.dtype))


def _convert(target: Target, convert: Callable[[Tensor], Tensor]) -> Target:
    if isinstance(target, nn.Module):
        _have_optimizers_follow()
        return cast(Target, convert_in_place(target, convert))
    if not isinstance(target, Tensor):
        raise UsageError(
            f"expected a tensor or a module, not {type(target).__name__}: "
            "make a tensor first, with torch.as_tensor"
        )
    return cast(Target, convert(target))


def _share_all(
    target: Target, backend: SharedBackend, precision: int, requires_grad: bool
) -> Target:
    shared = _convert(target, lambda tensor: _share(tensor, backend, precision))
    # A module's own flags stand: its buffers and frozen parameters get no gradient.
    if requires_grad and isinstance(shared, Tensor) and shared.is_floating_point():
        shared.requires_grad_()
    return shared


def _share(tensor: Tensor, backend: SharedBackend, precision: int) -> SharedTensor:
    if isinstance(tensor, SharedTensor):
        if tensor._backend != backend:
            raise PlacementError(
                f"this tensor is already held by {tensor._backend.group}. To share it with others, "
                "reveal it first with get()."
            )
        tensor._live_storage.conceal()
        return tensor
    fixed = (
        tensor if isinstance(tensor, FixedTensor) else FixedTensor._from_plain(tensor, precision)
    )
    return SharedTensor._from_fixed(fixed, backend)


def _plain(tensor: Tensor) -> Tensor:
    return tensor.decrypt() if isinstance(tensor, SharedTensor) else float_precision(tensor)


def _require_shared(target: Tensor | nn.Module, action: str) -> None:
    tensors = list(tensors_of(target)) if isinstance(target, nn.Module) else [target]
    if tensors and not any(isinstance(tensor, SharedTensor) for tensor in tensors):
        raise PlacementError(
            f"{action} has nothing to reveal: this {type(target).__name__} is not shared"
        )


@functools.cache
def _have_optimizers_follow() -> None:
    register_optimizer_step_pre_hook(_bring_state_to_parameters)


def _bring_state_to_parameters(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Converts momentum and the like as its parameter has been converted since the last step."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Tensor) or not isinstance(state, dict):
            continue
        for name, tensor in state.items():
            if not isinstance(tensor, Tensor) or name == "step" or tensor.shape != parameter.shape:
                continue
            if _place(tensor) == _place(parameter):
                continue
            if isinstance(tensor, SharedTensor):
                raise PrivacyError(
                    f"the optimizer's {name} is still secret, and its parameter is no longer with "
                    "the same holders. Share the model with them again, or drop the optimizer's "
                    "state with optimizer.state.clear()."
                )
            state[name] = torch.empty_like(parameter).copy_(float_precision(tensor))


def _place(tensor: Tensor) -> object:
    return tensor._live_storage.backend if isinstance(tensor, EncodedTensor) else None
