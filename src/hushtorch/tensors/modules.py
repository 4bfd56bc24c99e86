"""Converting a module's tensors in place."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from hushtorch.tensors.encoded import EncodedTensor


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    """Each parameter and buffer once, however often it is tied."""
    return iter({id(each): each for each in [*module.parameters(), *module.buffers()]}.values())


def convert_in_place(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Converts parameters, their gradients and buffers: all of them, or after an error none.

    Each stays the same Python object, so ties hold and an optimizer built earlier still works.
    """
    converted = []
    for tensor in tensors_of(module):
        grad = tensor.grad if tensor.is_leaf else None
        if isinstance(grad, EncodedTensor) and grad._storage is None:
            grad = None  # Already taken by get().
        converted.append((tensor, convert(tensor), None if grad is None else convert(grad)))
    for tensor, replacement, grad in converted:
        if replacement is not tensor:
            _become(tensor, replacement)
        tensor.grad = None if grad is None else grad.detach()
    return module


def _become(tensor: Tensor, replacement: Tensor) -> None:
    """Gives `tensor` the other's class and data. Views and graphs from before keep the old values.

    torch.utils.swap_tensors would refuse a tensor that has a weak reference, a view or a graph.
    """
    is_parameter, hooks = isinstance(tensor, nn.Parameter), tensor._backward_hooks
    replacement.requires_grad = tensor.requires_grad or replacement.requires_grad
    kind = type(replacement)
    if is_parameter and not isinstance(replacement, EncodedTensor):
        kind = nn.Parameter
    own = {
        name: each for name, each in vars(tensor).items() if name not in ("_storage", "_is_param")
    }
    state = vars(replacement) | own
    if is_parameter and kind is not nn.Parameter:
        state["_is_param"] = True  # How torch marks a subclass's instance as a parameter.

    replacement.__class__, replacement.__dict__ = tensor.__class__, tensor.__dict__
    tensor.__class__, tensor.__dict__ = kind, state
    torch._C._swap_tensor_impl(tensor, replacement)
    if hooks:
        tensor._backward_hooks = hooks
