"""Has an optimizer's state follow its parameters: to workers, into shares, and back."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from hushtorch.errors import HushError, PrivacyError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.remote import carriage, owned
from hushtorch.tensors.remote.bundles import Bundle, NestedPointer
from hushtorch.tensors.remote.pointer import RemoteTensor, is_direct
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.wrapper import WrapperTensor


@functools.cache
def have_state_follow() -> None:
    register_optimizer_step_pre_hook(_bring_state_to_parameters)


def _bring_state_to_parameters(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Converts momentum and the like as its parameter has been converted since the last step."""
    updates = []
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Tensor) or not isinstance(state, dict):
            continue
        place = _place(parameter)
        for name, item in state.items():
            holder, keys = (item, range(len(item))) if isinstance(item, list) else (state, [name])
            for key in keys:
                tensor = holder[key]
                if _follows(name, tensor, parameter) and _place(tensor) != place:
                    updates.append((holder, key, _bring(name, tensor, parameter)))
    if updates:
        carriage.confirm_all([tensor for _, _, tensor in updates])
    for holder, key, tensor in updates:
        holder[key] = tensor


def _follows(name: str, item: object, parameter: Tensor) -> bool:
    """Counters and other local scalars stay with the script."""
    if not isinstance(item, Tensor) or name == "step":
        return False
    return isinstance(item, WrapperTensor) or item.ndim > 0 or parameter.ndim == 0


def _bring(name: str, tensor: Tensor, parameter: Tensor) -> Tensor:
    inner = tensor._inner if isinstance(tensor, NestedPointer) else tensor
    is_with_owner = isinstance(tensor, NestedPointer) and owned.is_with_owner(tensor)
    if isinstance(inner, SharedTensor) and not is_with_owner:
        if _place(inner) == _place(parameter):
            return inner
        raise PrivacyError(
            f"the optimizer's {name} is still secret, and its parameter is no longer with "
            "the same holders. Share the model with them again, or drop the optimizer's "
            "state with optimizer.state.clear()."
        )
    try:
        return _carry(tensor, parameter)
    except HushError as error:
        error.args = (
            f"the optimizer's {name} cannot follow its parameter: {error} "
            "To go on without it, call optimizer.state.clear().",
        )
        raise


def _carry(tensor: Tensor, parameter: Tensor) -> Tensor:
    if isinstance(tensor, RemoteTensor):
        tensor = owned.decode(tensor)
    if is_direct(tensor):
        network = tensor.location._network
        if isinstance(parameter, SharedTensor):
            backend: Any = parameter._backend
            return carriage.fetch_all([owned.share(tensor, backend, parameter.precision_bits)])[0]
        if is_direct(parameter) and parameter.location._network is network:
            return carriage.move_all([tensor], parameter.location)[0]
    while isinstance(tensor, RemoteTensor):
        (tensor,) = carriage.fetch_all([tensor])
    plain = tensor.float_precision() if isinstance(tensor, FixedTensor) else tensor
    if isinstance(parameter, Bundle | EncodedTensor):
        like = torch.empty_like(parameter) if plain.shape == parameter.shape else None
        return (parameter.new_empty(plain.shape) if like is None else like).copy_(plain)
    if isinstance(parameter, RemoteTensor):
        return carriage.send_all([plain], [parameter.location])[0]
    return plain


def _place(tensor: Tensor) -> object:
    if isinstance(tensor, Bundle):
        return tensor._place
    if isinstance(tensor, RemoteTensor):
        return tensor._live_handle.site
    return tensor._live_storage.backend if isinstance(tensor, EncodedTensor) else None
