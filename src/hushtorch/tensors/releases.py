"""Asking owners about several secrets at once, and revealing to one worker, or only the alarm."""

from collections.abc import Sequence

from torch import Tensor, nn

from hushtorch.errors import PlacementError
from hushtorch.runtime.coordinator.directory import Party
from hushtorch.runtime.coordinator.purpose import stating
from hushtorch.runtime.coordinator.worker_proxy import BaseWorker
from hushtorch.runtime.transport.messages import COORDINATOR, ReleaseSpec
from hushtorch.tensors.modules import require_tensor, with_gradients
from hushtorch.tensors.pointer import RemoteTensor
from hushtorch.tensors.shared import NOT_SHARED, SharedTensor, seek_consent
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.tensors.values.value import Value


def request(*secrets: Tensor | nn.Module, purpose: str | None = None) -> None:
    """Asks each owner once to release all of these, and waits for the answers.

    While they stay as they are, `get()` and `decrypt()` then need no further approval.

    Args:
        *secrets: Shared tensors, pointers and modules. A module's gradients are included.
        purpose: What they are for, in up to 200 characters. Owners see it as your claim.

    Raises:
        PrivacyError: An owner does not approve.
        UsageError: An argument is neither a tensor nor a module, or the purpose is too long.
    """
    tensors = _tensors_in(secrets)
    by_worker: dict[BaseWorker, list[int]] = {}
    for each in tensors:
        if isinstance(each, RemoteTensor) and each._is_direct:
            by_worker.setdefault(each.location, []).append(each._live_handle.id)
    with stating(purpose):
        seek_consent(tensors)
        for worker, ids in by_worker.items():
            worker._network.seek_consent([worker.id], ReleaseSpec(COORDINATOR, tensors=ids))


def check(*secrets: Tensor | nn.Module) -> None:
    """Raises or warns as revealing these would, and reveals nothing but that.

    That is still a fact about the data, so its owners must approve, as for any release.

    Args:
        *secrets: Tensors and modules. A module's buffers and gradients are included.

    Raises:
        RangeError: One of them came of an overflow.
        PrivacyError: An owner does not approve.
        UsageError: An argument is neither a tensor nor a module.

    Examples:
        >>> sy.check(sy.share(torch.tensor([2.0, 3.0]), alice, bob).square())
    """
    _check(_tensors_in(secrets), skips_private=False)


def check_unless_private(*secrets: Tensor | nn.Module) -> None:
    """As `check`, but it does nothing where an owner would have to approve."""
    _check(_tensors_in(secrets), skips_private=True)


def _check(tensors: Sequence[Tensor], skips_private: bool) -> None:
    by_backend: dict[SharedBackend, list[Value]] = {}
    for tensor in tensors:
        if isinstance(tensor, SharedTensor) and isinstance(tensor._backend, SharedBackend):
            content = tensor._read()
            value = checks.fit_to_reveal(content) if isinstance(content, Value) else None
            if value and value.buffer.handle.causes:
                by_backend.setdefault(tensor._backend, []).append(value.whole_buffer[:0])
    for backend, empties in by_backend.items():
        nothing = primitives.concatenate(empties, 0)
        ref = nothing.buffer.handle.ref(nothing.layout)
        if not (skips_private and backend.group.is_private(ref)):
            backend.reveal(checks.blinded(nothing).buffer.handle, nothing.layout)


def _tensors_in(secrets: Sequence[Tensor | nn.Module]) -> list[Tensor]:
    parts = [
        with_gradients(each) if isinstance(each, nn.Module) else [require_tensor(each)]
        for each in secrets
    ]
    return [tensor for tensors in parts for tensor in tensors]


def reveal_to(secret: Tensor, worker: Party) -> Tensor:
    """Reveals a shared tensor to one worker alone, and keeps the shares.

    Args:
        secret: The shared tensor.
        worker: The worker, or its id.

    Returns:
        A pointer to the plain values on that worker.

    Raises:
        PlacementError: The tensor is not shared.
        PrivacyError: An owner of the data does not approve.

    Examples:
        >>> sy.reveal_to(sy.share(torch.tensor([2, 3]), alice, bob), bob)
        RemoteTensor(shape=(2,), dtype=torch.int64, on 'bob')
    """
    if not isinstance(secret, SharedTensor):
        raise PlacementError(NOT_SHARED)
    return secret.reveal_to(worker)
