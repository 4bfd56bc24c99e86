"""`send`, `get` and `move`. A module changes in place, as a tensor does in `send_` and `get_`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hushtorch.errors import PlacementError, UnsupportedError, UsageError
from hushtorch.runtime.coordinator.directory import Party, find_worker
from hushtorch.runtime.coordinator.worker_proxy import BaseWorker
from hushtorch.runtime.transport.messages import COORDINATOR
from hushtorch.tensors import modules, public_parts
from hushtorch.tensors.modules import (
    Converter,
    Target,
    grad_of,
    state_of,
    swap_in_place,
    tensors_of,
)
from hushtorch.tensors.pointer import RemoteTensor, confirm_all, is_direct
from hushtorch.tensors.remote import transfer
from hushtorch.tensors.remote.compound import MultiPointer, NestedPointer
from hushtorch.tensors.remote.optimizer_state import install_state_hook
from hushtorch.tensors.shared import SharedTensor, seek_consent
from hushtorch.torch_internals import forward_pre_hooks, never_compile

_Pointer = TypeVar("_Pointer", bound=RemoteTensor)
_SENT_TO = "_sent_to"
"""Where a module with no tensors remembers its location."""


@never_compile
def send(
    target: Target, *workers: Party, requires_grad: bool = False, garbage_collect_data: bool = True
) -> Target:
    """Copies a tensor or a module to a worker, with its gradients and tags.

    Args:
        target: A tensor of any kind, or a module.
        *workers: One worker or several, or their ids. Each gets a copy.
        requires_grad: Let gradients flow back from the worker into the local graph.
        garbage_collect_data: If False, the copy stays after its last pointer is dropped.

    Returns:
        A pointer, or the module, which is changed in place.

    Raises:
        UsageError: No worker is named, or one is repeated or unknown.
        UnsupportedError: Workers cannot hold its layout, or a gradient cannot flow back that way.

    Examples:
        >>> x = sy.send(torch.tensor([1.0, 2.0]), bob)
        >>> x + x
        RemoteTensor(shape=(2,), dtype=torch.float32, on 'bob')
    """
    destinations = _distinct(workers)
    if isinstance(target, nn.Module):
        return send_(target, *destinations, garbage_collect_data=garbage_collect_data)
    tensor = modules.require_tensor(target)
    if requires_grad and tensor.requires_grad and torch.is_grad_enabled():
        if len(destinations) > 1 or isinstance(tensor, RemoteTensor):
            raise UnsupportedError("gradients flow back from one worker only: send to each apart")
        pointer = transfer.differentiable_copy(tensor, *destinations)
    else:
        pointer = modules.with_grad(tensor, lambda each: transfer.send_all(each, destinations))
        if requires_grad and pointer.is_floating_point():
            pointer.requires_grad = True
    if not garbage_collect_data:
        _leave_on_workers(pointer)
    return cast(Target, pointer)


@never_compile
def send_(
    target: Target, *workers: Party, requires_grad: bool = False, garbage_collect_data: bool = True
) -> Target:
    """Does `send` in place.

    Args:
        target: A tensor of any kind, or a module.
        *workers: One worker or several, or their ids. Each gets a copy.
        requires_grad: Let gradients flow back into the local graph. A module keeps its own flags.
        garbage_collect_data: If False, the copy stays after its last pointer is dropped.

    Returns:
        The same object. A tensor has become a pointer.

    Raises:
        UsageError: No worker is named, or one is repeated or unknown.
        UnsupportedError: `send` would refuse it, or `retain_grad()` was called on it.
    """
    destinations = _distinct(workers)

    def needs_sending(tensor: Tensor) -> bool:
        is_there = is_direct(tensor) and tensor.owners == destinations
        return not (isinstance(target, nn.Module) and (is_there or is_lazy(tensor)))

    if requires_grad and isinstance(target, Tensor) and not target.is_leaf:
        pointer = send(target, *destinations, requires_grad=True)
        confirm_all([pointer])
        swap_in_place(target, pointer)
    else:
        _replace(target, _where(needs_sending, lambda each: transfer.send_all(each, destinations)))
        if requires_grad and isinstance(target, Tensor) and target.is_floating_point():
            target.requires_grad = True
    if not garbage_collect_data:
        _leave_on_workers(target)
    return remember_location(target, destinations[0] if len(destinations) == 1 else None)


@never_compile
def get(target: Target, sum_results: bool = False) -> Any:
    """Fetches what a pointer points to, or reveals a secret, and deletes it where it was.

    Args:
        target: A pointer, a shared tensor, or a module. A module's gradients come with it: call
            `zero_grad()` first to drop them unseen.
        sum_results: For a pointer to several workers, add their copies up.

    Returns:
        The tensor, a list from several workers, or the module, which is changed in place. Shared
        floats come back in fixed point.

    Raises:
        PlacementError: It is neither sent nor shared, or its values were already taken.
        PrivacyError: An owner of the data does not approve.

    Examples:
        >>> sy.get(sy.send(torch.tensor([1, 2]), bob) * 2)
        tensor([2, 4])
    """
    if isinstance(target, nn.Module):
        return get_(target)
    _require_sent_or_shared(target)
    if isinstance(target, SharedTensor):
        return target.get()
    assert isinstance(target, RemoteTensor)
    value: Tensor | list[Tensor]
    if isinstance(target, MultiPointer):
        copies = _fetch_copies(target)
        value = torch.stack(copies).sum(0) if sum_results else copies
    else:
        value = modules.with_grad(target, transfer.fetch_all)
    if not target.retains_grad and not (target.is_leaf and target.requires_grad):
        # A graph that saved it, for a backward pass still to come, keeps the values.
        swap_in_place(target, target.detach())
    target._consume()
    return value


@never_compile
def get_(target: Target) -> Target:
    """Does `get` in place.

    Args:
        target: A pointer, a shared tensor, or a module.

    Returns:
        The same object, which has become what `get` would return.

    Raises:
        PlacementError: It is neither sent nor shared, was already taken, or is on several workers.
        PrivacyError: An owner of the data does not approve.
    """
    _require_sent_or_shared(target)
    fetch = _where(lambda each: isinstance(each, RemoteTensor), transfer.fetch_all)
    reveal = _where(lambda each: isinstance(each, SharedTensor), _reveal_all)
    # Secrets first, so that a pointer to a secret stops at the secret.
    _replace(target, lambda tensors: fetch(reveal(tensors)), confirms=False)
    public_parts.forget_if_revealed(target)
    return remember_location(target, None)


@never_compile
def move(target: Target, worker: Party, requires_grad: bool = False) -> Target:
    """Has one worker send a tensor or a module straight to another.

    Args:
        target: A pointer, or a module that was sent.
        worker: The destination, or its id.
        requires_grad: Keep a result in its graph, so that its gradient flows back.

    Returns:
        The same object, changed in place.

    Raises:
        PlacementError: It is on no worker, or the two workers cannot reach each other.
        PrivacyError: An owner of the data does not approve.
        UsageError: The worker is unknown.

    Examples:
        >>> sy.move(sy.send(torch.ones(2), alice), bob).location.id
        'bob'
    """
    destination = find_worker(worker)
    is_to_script = destination.id == COORDINATOR and location_of(target) != destination
    if requires_grad and isinstance(target, RemoteTensor) and not target.is_leaf:
        if target.location != destination:
            with torch.enable_grad():
                moved = transfer.differentiable_copy(target, None if is_to_script else destination)
            confirm_all([target, moved])
            swap_in_place(target, moved)
        return target

    def convert(pointers: list[Tensor]) -> list[Tensor]:
        moved = transfer.move_all(pointers, destination)
        confirm_all(pointers)
        return moved

    if is_to_script:
        get_(target)
    else:
        _replace(target, _where(lambda each: not is_lazy(each), convert))
    if requires_grad and isinstance(target, Tensor) and target.is_floating_point():
        target.requires_grad = True
    return remember_location(target, None if is_to_script else destination)


def remote_get(pointer: _Pointer) -> _Pointer:
    """See `RemoteTensor.remote_get`."""
    if not isinstance(pointer, NestedPointer) or not isinstance(pointer._inner, RemoteTensor):
        raise PlacementError(
            f"remote_get() needs a pointer to a pointer, and this one is on {pointer._place}"
        )
    middle = pointer.location

    def shorten(pointers: list[Tensor]) -> list[Tensor]:
        inner = transfer.fetch_all(pointers)
        if is_direct(inner[0]):
            return transfer.move_all(inner, middle)
        return transfer.send_all(transfer.fetch_all(inner), [middle])

    _replace(pointer, shorten)
    return pointer


def location_of(target: Tensor | nn.Module) -> BaseWorker | None:
    """The worker that it was sent to, or None."""
    for tensor in _initialised_tensors(target):
        owners = tensor.owners if isinstance(tensor, RemoteTensor) else []
        return owners[0] if len(owners) == 1 else None
    return vars(target).get(_SENT_TO)


def _leave_on_workers(target: Tensor | nn.Module) -> None:
    for tensor in _initialised_tensors(target):
        for part in cast(RemoteTensor, tensor)._pointers:
            part.garbage_collect_data = False


def _replace(target: Tensor | nn.Module, convert: Converter, confirms: bool = True) -> None:
    def convert_safely(tensors: list[Tensor]) -> list[Tensor]:
        converted = convert(tensors)
        if confirms:
            confirm_all(converted)
        return converted

    for name, tensor in state_of(target).items() if isinstance(target, nn.Module) else ():
        if isinstance(tensor, RemoteTensor) and tensor._is_consumed:
            raise PlacementError(
                f"the module's {name} was on {tensor._fetched_from}, and get() has already taken "
                "it. Assign that value to it again, and use copy().get() to look at one."
            )
    install_state_hook()
    for original in modules.convert_in_place(target, convert_safely):
        # A graph holds on to its leaves. That must not keep them on the worker.
        if isinstance(original, RemoteTensor) and original.is_leaf and original.requires_grad:
            original._consume()


def _where(is_chosen: Callable[[Tensor], bool], convert: Converter) -> Converter:
    """A converter that applies `convert` to the chosen tensors, and leaves the others."""

    def convert_some(tensors: list[Tensor]) -> list[Tensor]:
        choices = [is_chosen(each) for each in tensors]
        converted = iter(convert([each for each, c in zip(tensors, choices, strict=True) if c]))
        return [next(converted) if c else each for each, c in zip(tensors, choices, strict=True)]

    return convert_some


def _reveal_all(secrets: list[Tensor]) -> list[Tensor]:
    seek_consent(secrets)
    return [cast(SharedTensor, each)._reveal() for each in secrets]


def _fetch_copies(pointer: MultiPointer) -> list[Tensor]:
    values, grad = transfer.fetch_all(pointer._pointers), grad_of(pointer)
    if pointer.is_leaf and pointer.requires_grad:
        for value in values:
            value.requires_grad = True
    if isinstance(grad, MultiPointer):
        for value, its_grad in zip(values, transfer.fetch_all(grad._pointers), strict=True):
            value.grad = its_grad
    return values


def remember_location(target: Target, location: BaseWorker | None) -> Target:
    """Records the location on submodules that have no tensors, or only lazy ones, to tell it."""
    for module in target.modules() if isinstance(target, nn.Module) else ():
        vars(module).pop(_SENT_TO, None)
        hooks = forward_pre_hooks(module)
        for key in [key for key in hooks if hooks[key] is _send_once_initialised]:
            del hooks[key]
        if location is None:
            continue
        if not _initialised_tensors(module):
            vars(module)[_SENT_TO] = location
        if any(map(is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
            module.register_forward_pre_hook(_send_once_initialised)
    return target


@never_compile
def _send_once_initialised(lazy_module: nn.Module, inputs: Any) -> None:
    """A lazy module makes its parameters here, just before its first forward pass."""
    located = [each.location for each in tensors_of(lazy_module) if isinstance(each, RemoteTensor)]
    send_(lazy_module, vars(lazy_module).get(_SENT_TO) or located[0])


def _initialised_tensors(target: Tensor | nn.Module) -> list[Tensor]:
    return [tensor for tensor in tensors_of(target) if not is_lazy(tensor)]


def _distinct(workers: Sequence[Any]) -> list[BaseWorker]:
    if len(workers) == 1 and isinstance(workers[0], list | tuple):
        workers = workers[0]
    found = [find_worker(worker) for worker in workers]
    if not found or len(set(found)) < len(found):
        raise UsageError("send() needs one worker, or several different ones, as in x.send(bob)")
    return found


def _require_sent_or_shared(target: Tensor | nn.Module) -> None:
    tensors = _initialised_tensors(target)
    if tensors and not any(isinstance(each, RemoteTensor | SharedTensor) for each in tensors):
        raise PlacementError(
            f"get() has nothing to fetch or reveal: this {type(target).__name__} was not sent, "
            "and is not shared"
        )
