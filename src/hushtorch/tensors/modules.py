"""Converting tensors together with their gradients, and in place."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from hushtorch.errors import PlacementError, UnsupportedError, UsageError
from hushtorch.runtime.coordinator.trace import refuse_while_tracing
from hushtorch.tensors.wrapper import CONTENT_ATTRIBUTES, WrapperTensor
from hushtorch.torch_internals import (
    BACKWARD_HOOKS,
    IS_PARAMETER,
    POST_ACCUMULATE_HOOKS,
    swap_tensor_impl,
)

Target = TypeVar("Target", bound=Tensor | nn.Module)
Converter: TypeAlias = Callable[[list[Tensor]], list[Tensor]]
"""Gives a new tensor for each, or the same one if it needs no change."""
_HOOKS = BACKWARD_HOOKS, POST_ACCUMULATE_HOOKS
_NOT_KEPT = *CONTENT_ATTRIBUTES, IS_PARAMETER


def require_tensor(target: object) -> Tensor:
    if not isinstance(target, Tensor):
        raise UsageError(
            f"expected a tensor or a module, not {type(target).__name__}: "
            "make a tensor first, with torch.as_tensor"
        )
    return target


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """Each parameter and buffer once, however often it is tied."""
    named = [*module.named_parameters(), *module.named_buffers()]
    return dict({id(tensor): (name, tensor) for name, tensor in named}.values())


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A tied tensor is there under each of its names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def tensors_of(target: Tensor | nn.Module) -> list[Tensor]:
    return (
        [*state_of(target).values()] if isinstance(target, nn.Module) else [require_tensor(target)]
    )


def grad_of(tensor: Tensor) -> Tensor | None:
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    return None if isinstance(grad, WrapperTensor) and grad._is_consumed else grad


def with_gradients(target: Tensor | nn.Module) -> list[Tensor]:
    tensors = tensors_of(target)
    return [*tensors, *(grad for each in tensors if (grad := grad_of(each)) is not None)]


def with_grad(tensor: Tensor, convert: Converter) -> Tensor:
    """A converted copy, with a converted copy of the gradient."""
    ((converted, grad),) = _convert_with_grads([tensor], convert)
    converted.grad = grad
    return converted


def convert_in_place(target: Tensor | nn.Module, convert: Converter) -> list[Tensor]:
    """Converts tensors and their gradients: all of them, or after an error none.

    Each stays the same Python object, so ties hold and an optimizer built earlier still works.
    Returns tensors with the old values, which earlier autograd graphs may still refer to.
    """
    refuse_while_tracing("sharing, revealing or moving a module")
    if isinstance(target, nn.Module) and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # Inference tensors could never be trained again.
            return convert_in_place(target, convert)
    tensors, originals = tensors_of(target), []
    for tensor, (replacement, grad) in zip(
        tensors, _convert_with_grads(tensors, convert), strict=True
    ):
        if replacement is not tensor:
            if tensor.is_leaf and tensor.requires_grad:
                replacement.requires_grad = True
            swap_in_place(tensor, replacement)
            originals.append(replacement)
            if replacement.is_leaf and replacement.requires_grad:
                setattr(replacement, BACKWARD_HOOKS, OrderedDict({0: _refuse_stale_gradient}))
        if grad is not None or (tensor.is_leaf and tensor.grad is not None):
            tensor.grad = grad
    return originals


def swap_in_place(tensor: Tensor, replacement: Tensor) -> None:
    """Swaps two tensors' classes and data. Earlier views and graphs keep the old values.

    torch.utils.swap_tensors would refuse a tensor that has a weak reference, a view or a graph.
    """
    if tensor.retains_grad:  # Torch then has a weak reference to it, which cannot be swapped.
        raise UnsupportedError(
            "a tensor cannot change in place after retain_grad(). Apply this to its clone()."
        )
    is_parameter = isinstance(tensor, nn.Parameter)
    hooks = {name: getattr(tensor, name) for name in _HOOKS} if tensor.is_leaf else {}
    kind = type(replacement)
    if is_parameter and not isinstance(replacement, WrapperTensor):
        kind = nn.Parameter
    state = {name: each for name, each in vars(tensor).items() if name not in _NOT_KEPT}
    state |= vars(replacement)
    if is_parameter and kind is not nn.Parameter:
        state[IS_PARAMETER] = True

    swap_tensor_impl(tensor, replacement)
    replacement.__class__, replacement.__dict__ = tensor.__class__, tensor.__dict__
    tensor.__class__, tensor.__dict__ = kind, state
    for name, registered in hooks.items():
        if registered:
            setattr(tensor, name, registered)
    if isinstance(tensor, WrapperTensor) and tensor.is_leaf and tensor.requires_grad:
        tensor.requires_grad = True  # A pointer's setter records which Python object it is.


def _refuse_stale_gradient(grad: Tensor) -> NoReturn:
    raise PlacementError(
        "a parameter was sent, fetched or shared after this graph was made, so its gradient would "
        "be lost. Call backward() first, or run the forward pass again."
    )


def _convert_with_grads(
    tensors: list[Tensor], convert: Converter
) -> list[tuple[Tensor, Tensor | None]]:
    grads = [grad_of(tensor) for tensor in tensors]
    converted = convert([*tensors, *(grad for grad in grads if grad is not None)])
    new_grads = (
        grad.requires_grad_(False) if grad.is_leaf else grad for grad in converted[len(tensors) :]
    )
    return [
        (tensor, None if grad is None else next(new_grads))
        for tensor, grad in zip(converted, grads, strict=False)
    ]
