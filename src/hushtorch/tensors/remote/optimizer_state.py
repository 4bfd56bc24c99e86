"""Has an optimizer's state follow its parameters: to workers, into shares, and back."""

import functools
from typing import cast

from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_pre_hook,
)

from hushtorch.errors import HushError, PlacementError, PrivacyError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.pointer import RemoteTensor, confirm_all, is_direct
from hushtorch.tensors.remote import at_owner, transfer
from hushtorch.tensors.remote.compound import CompoundPointer, MultiPointer, NestedPointer
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.tensors.wrapper import WrapperTensor
from hushtorch.torch_internals import never_compile

_COUNTERS = ("step", "mu_product", "eta", "mu")


@functools.cache
def install_state_hook() -> None:
    register_optimizer_step_pre_hook(bring_state_to_parameters)


@never_compile
def bring_state_to_parameters(optimizer: Optimizer, *ignored: object) -> None:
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
        confirm_all([tensor for _, _, tensor in updates])
    for holder, key, tensor in updates:
        holder[key] = tensor


def _follows(name: str, item: object, parameter: Tensor) -> bool:
    """Counters and other local scalars stay with the script."""
    if not isinstance(item, Tensor) or name in _COUNTERS:
        return False
    return isinstance(item, WrapperTensor) or item.ndim > 0 or parameter.ndim == 0


def _bring(name: str, tensor: Tensor, parameter: Tensor) -> Tensor:
    try:
        return _carry(_unwrapped(tensor), parameter)
    except HushError as error:
        error.args = (
            f"the optimizer's {name} cannot follow its parameter: {error} "
            "To go on without it, call optimizer.state.clear().",
        )
        raise


def _unwrapped(tensor: Tensor) -> Tensor:
    """A plain tensor, a pointer to one, or a secret."""
    while isinstance(tensor, NestedPointer):
        tensor = at_owner.decode(tensor) if at_owner.is_with_owner(tensor) else tensor._inner
    if isinstance(tensor, MultiPointer):
        raise PlacementError(f"it differs between {tensor._place}.")
    return tensor.float_precision() if isinstance(tensor, FixedTensor) else tensor


def _carry(tensor: Tensor, parameter: Tensor) -> Tensor:
    """What is on a worker reaches the script only if the parameter has come there too."""
    if isinstance(parameter, MultiPointer):
        return parameter._over([_carry(tensor, part).clone() for part in parameter._parts])
    if isinstance(parameter, NestedPointer) and not at_owner.is_with_owner(parameter):
        return parameter._over([_carry(tensor, parameter._inner)])
    if isinstance(tensor, SharedTensor):
        if _place(tensor) != _place(parameter):
            raise PrivacyError(
                "it is still secret, and its parameter is no longer with the same holders. "
                "Share the model with them again."
            )
        return tensor
    if isinstance(parameter, RemoteTensor):
        worker = parameter.location
        is_away = isinstance(tensor, RemoteTensor)
        (there,) = (
            transfer.move_all([tensor], worker)
            if is_away
            else transfer.send_all([tensor], [worker])
        )
        if is_direct(there) and isinstance(parameter, NestedPointer):
            return at_owner.encode(there, cast(EncodedTensor, parameter._inner).precision_bits)
        return there
    if isinstance(tensor, RemoteTensor) and not isinstance(parameter, SharedTensor):
        (tensor,) = transfer.fetch_all([tensor])
    return _encode(tensor, parameter) if isinstance(parameter, EncodedTensor) else tensor


def _encode(tensor: Tensor, parameter: EncodedTensor) -> Tensor:
    """At twice the precision. See Note [Optimizer steps]."""
    bits = parameter.precision_bits
    enlarged = tensor.double() * 2**bits
    if isinstance(enlarged, RemoteTensor):
        backend = cast(SharedBackend, parameter._live_storage.backend)
        (encoded,) = transfer.fetch_all([at_owner.share(enlarged, backend, bits)])
    else:
        encoded = parameter._copy_here(enlarged)
    return (encoded * 2.0**-bits).to(tensor.dtype)


def _place(tensor: Tensor) -> object:
    if isinstance(tensor, CompoundPointer):
        return tensor._place
    if isinstance(tensor, RemoteTensor):
        return tensor._live_handle.proxy
    return tensor._live_storage.backend if isinstance(tensor, EncodedTensor) else None
