"""Taking tensors and modules from plain to fixed-point to shared, and back.

A tensor gives a new tensor. A module is changed in place, and returned. A pointer gives a pointer,
and the work is done by its worker.
"""

from collections.abc import Callable, Collection, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from hushtorch import protocols
from hushtorch.errors import PlacementError, UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.runtime.coordinator.directory import Party
from hushtorch.runtime.coordinator.group import Group
from hushtorch.tensors import public_parts
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import Digits, FixedTensor, precision_in_bits, record_digits
from hushtorch.tensors.modules import (
    Target,
    convert_in_place,
    require_tensor,
    state_of,
    tensors_of,
    with_gradients,
)
from hushtorch.tensors.optimizers import install_step_hooks
from hushtorch.tensors.pointer import RemoteTensor, confirm_all
from hushtorch.tensors.public_parts import Only
from hushtorch.tensors.remote import at_owner
from hushtorch.tensors.remote.compound import NestedPointer
from hushtorch.tensors.shared import SharedTensor, require_sharing_protocol, seek_consent
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.tensors.values.layout import Layout
from hushtorch.torch_internals import never_compile


@never_compile
def fix_precision(
    target: Target,
    precision_fractional: int | None = None,
    *,
    precision_bits: int | None = None,
    base: int = 10,
    dtype: str | None = "long",
    field: int | None = None,
) -> Target:
    """Encodes in fixed point, with 20 fractional bits by default. Integers stay exact.

    Args:
        target: A tensor, a pointer or a module.
        precision_fractional: Keep at least this many digits in `base`.
        precision_bits: Keep this many fractional bits. Give this or the digits, not both.
        base: The base of those digits.
        dtype: PySyft's name for the ring. It must mean 64 bits.
        field: PySyft's size of the ring. It must be above 2^32, and the ring is always 2^64.

    Returns:
        A `FixedTensor`, a pointer to one, or the module, which is changed in place.

    Raises:
        UsageError: The precision or the ring is not possible.
        RangeError: A value is NaN, infinite or too large.
        PlacementError: It already has another precision.
        UnsupportedError: It is complex, quantized or sparse.

    Examples:
        >>> x = sy.fix_precision(torch.tensor([0.5, -1.25]))
        >>> sy.float_precision(x * x)
        tensor([0.2500, 1.5625])
    """
    _require_64_bits(dtype, field)
    precision = precision_in_bits(precision_fractional, precision_bits, base)
    was_chosen = precision_fractional is not None or precision_bits is not None
    digits = record_digits(precision_fractional, precision_bits, base)
    return encode_all(target, precision, was_chosen, digits)


def encode_all(
    target: Target, precision: int, was_chosen: bool, digits: Digits, public: Collection[int] = ()
) -> Target:
    """`public` has the ids of the module's tensors that stay as they are."""

    def encode(tensor: Tensor) -> Tensor:
        inner = tensor
        while isinstance(inner, NestedPointer):
            inner = inner._inner
        if not isinstance(inner, EncodedTensor):
            if isinstance(tensor, RemoteTensor):
                return _keep_grad_flag(at_owner.encode(tensor, precision), tensor)
            fixed = FixedTensor._from_plain(tensor, precision)
            fixed._live_storage.digits = digits
            return fixed
        if was_chosen and inner.precision_bits not in (0, precision):
            raise PlacementError(
                f"this tensor already has {inner.precision_bits} fractional bits. Choose the "
                "precision once, on the plain tensor."
            )
        return tensor

    return _convert(target, encode, public)


@never_compile
def float_precision(target: Target) -> Target:
    """Decodes from fixed point. A plain tensor stays as it is.

    Args:
        target: A tensor, a pointer or a module.

    Returns:
        A tensor of the dtype that it had, a pointer to one, or the module, changed in place.

    Raises:
        PlacementError: It is shared. Reveal it first, with `get`.
    """

    def decode(tensor: Tensor) -> Tensor:
        if isinstance(tensor, SharedTensor):
            raise PlacementError(
                "float_precision() would reveal a secret. If you mean to, call get() first."
            )
        if isinstance(tensor, RemoteTensor):
            decoded = at_owner.decode(tensor)
            return _keep_grad_flag(decoded, tensor) if tensor.is_leaf else decoded
        return tensor.float_precision() if isinstance(tensor, FixedTensor) else tensor

    return _convert(target, decode)


@never_compile
def share(
    target: Target,
    *holders: Party,
    crypto_provider: Party | None = None,
    protocol: str = "tree",
    only: Only = None,
    requires_grad: bool = False,
    dtype: str | None = None,
    field: int | None = None,
) -> Target:
    """Splits into secret shares. A plain float is first encoded, with 20 fractional bits.

    Args:
        target: A tensor or a module. If it was sent, its worker sends out the shares itself.
        *holders: Two or more workers, or their ids. Each gets one share.
        crypto_provider: The dealer of correlated randomness. By default this script deals.
        protocol: How to compare. "fss", for two holders, takes fewer rounds and far more dealing.
        only: Shares only these of a module's tensors: "trainable", or a list of name patterns
            such as "*.lora_*". Batch norm's statistics are shared too. The rest stay public, so
            the holders may see them.
        requires_grad: Have a shared float tensor record gradients. A module keeps its own flags.
        dtype: PySyft's name for the ring. It must mean 64 bits.
        field: PySyft's size of the ring. It must be above 2^32, and the ring is always 2^64.

    Returns:
        A `SharedTensor`, a pointer to one, or the module, which is changed in place.

    Raises:
        UsageError: The holders are too few, repeat or include the dealer, or an option is wrong.
        PlacementError: The workers cannot reach each other, or it is already shared with others.
        RangeError: A value is NaN, infinite or too large.

    Examples:
        >>> x = sy.share(torch.tensor([2, 3]), alice, bob, crypto_provider=dealer)
        >>> (x * x).get()
        tensor([4, 9])
    """
    _require_64_bits(dtype, field)
    group = Group.of(holders, crypto_provider)
    backend = SharedBackend(group, protocols.comparison(protocol, len(holders)))
    public = public_parts.left_out(target, only)
    return share_all(target, backend, DEFAULT_PRECISION, requires_grad, public)


@never_compile
def encrypt(
    target: Target,
    protocol: str = "mpc",
    *,
    workers: Sequence[Party],
    crypto_provider: Party | None = None,
    only: Only = None,
    requires_grad: bool = False,
    precision_fractional: int | None = None,
    precision_bits: int | None = None,
    base: int = 10,
    dtype: str | None = "long",
    field: int | None = None,
) -> Target:
    """Does `fix_precision` and `share` in one step.

    Args:
        target: A tensor, a pointer or a module.
        protocol: As for `share`. "mpc" means its default.
        workers: The holders.
        crypto_provider: The dealer. By default this script deals.
        only: As for `share`: "trainable", or name patterns. The module's other tensors are public.
        requires_grad: Have a shared float tensor record gradients. A module keeps its own flags.
        precision_fractional: Keep at least this many digits in `base`.
        precision_bits: Keep this many fractional bits. The default is 20.
        base: The base of the digits.
        dtype: PySyft's name for the ring. It must mean 64 bits.
        field: PySyft's size of the ring. It must be above 2^32.

    Returns:
        A `SharedTensor`, a pointer to one, or the module, which is changed in place.

    Raises:
        UsageError: The workers, the protocol, the precision or the ring is not possible.
        PlacementError: The workers cannot reach each other, or it is already shared with others.
        RangeError: A value is NaN, infinite or too large.

    Examples:
        >>> x = sy.encrypt(torch.tensor([-1.5, 2.0]), workers=[alice, bob], crypto_provider=dealer)
        >>> sy.decrypt(x.relu())
        tensor([0., 2.])
    """
    _require_64_bits(dtype, field)
    comparison = protocols.comparison("tree" if protocol == "mpc" else protocol, len(workers))
    backend = SharedBackend(Group.of(workers, crypto_provider), comparison)
    precision = precision_in_bits(precision_fractional, precision_bits, base)
    record_digits(precision_fractional, precision_bits, base)
    return share_all(target, backend, precision, requires_grad, public_parts.left_out(target, only))


@never_compile
def decrypt(target: Target, *, protocol: str | None = None) -> Target:
    """Reveals to this script, and decodes. A tensor keeps its shares.

    Args:
        target: A shared tensor or module.
        protocol: Accepted for PySyft programs. All shares are revealed in the same way.

    Returns:
        A plain tensor, or the module, which is changed in place with its gradients.

    Raises:
        PlacementError: It is not shared.
        PrivacyError: An owner of the data does not approve.
        UsageError: The protocol is unknown.

    Examples:
        >>> x = sy.share(torch.tensor([0.5, -2.0]), alice, bob, crypto_provider=dealer)
        >>> sy.decrypt(x), sy.decrypt(x * x)
        (tensor([ 0.5000, -2.0000]), tensor([0.2500, 4.0000]))
    """
    require_sharing_protocol(protocol)
    tensors = tensors_of(target)
    if tensors and not any(isinstance(tensor, SharedTensor) for tensor in tensors):
        raise PlacementError(
            "decrypt() has nothing to reveal: this is not shared. If it is a pointer to something "
            "shared, call get() first."
        )
    if isinstance(target, nn.Module):
        seek_consent(with_gradients(target))
    revealed = _convert(
        target, lambda x: x.decrypt() if isinstance(x, SharedTensor) else float_precision(x)
    )
    public_parts.forget_if_revealed(target)
    return revealed


def cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Computes the cross-entropy against one-hot targets, on any kind of tensor.

    Args:
        logits: The scores before the softmax, of shape [rows, classes].
        one_hot: The targets, of the same shape and any dtype.

    Returns:
        The mean loss over the rows.
    """
    return nn.functional.cross_entropy(logits, one_hot.to(logits.dtype))


def _require_64_bits(dtype: object, field: int | None) -> None:
    """Accepts any `field` above 2^32, as PySyft too used 64 bits for those."""
    if dtype not in (None, "long", "int64", torch.int64):
        raise UsageError(f'the ring is 64 bits wide, so dtype must be "long", not {dtype!r}')
    if field is not None and not (isinstance(field, int) and field > 2**32):
        raise UsageError(f"the ring is 64 bits wide, so field cannot be {field!r}: leave it out")


def _convert(
    target: Target, convert: Callable[[Tensor], Tensor], public: Collection[int] = ()
) -> Target:
    install_step_hooks()
    if not isinstance(target, nn.Module):
        return cast(Target, convert(require_tensor(target)))

    kept = [each for each in tensors_of(target) if id(each) in public]
    skipped = {id(each) for tensor in kept for each in with_gradients(tensor)}

    def convert_all(tensors: list[Tensor]) -> list[Tensor]:
        converted = [each if id(each) in skipped else convert(each) for each in tensors]
        confirm_all([each for each in converted if isinstance(each, RemoteTensor)])
        return converted

    convert_in_place(target, convert_all)
    return target


def share_all(
    target: Target,
    backend: SharedBackend,
    precision: int,
    requires_grad: bool,
    public: Collection[int] = (),
) -> Target:
    """`public` has the ids of the module's tensors that stay as they are."""
    # How many batches BatchNorm has seen is no secret, and it needs to read that.
    state = state_of(target) if isinstance(target, nn.Module) else {}
    counters = {id(each) for name, each in state.items() if name.endswith("num_batches_tracked")}

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) not in counters or isinstance(tensor, RemoteTensor | SharedTensor):
            return _share(tensor, backend, precision)
        count = float_precision(tensor).clone()
        return SharedTensor._over(Storage(count, backend, 0), Layout.of(count), count.dtype)

    shared = _convert(target, convert, public)
    if isinstance(target, nn.Module):
        public_parts.record(target, public)
    # A module's own flags stand: its buffers and frozen parameters get no gradient.
    if requires_grad and isinstance(shared, Tensor) and shared.is_floating_point():
        shared.requires_grad_()
    return shared


def _share(tensor: Tensor, backend: SharedBackend, precision: int) -> Tensor:
    if isinstance(tensor, RemoteTensor):
        return _keep_grad_flag(at_owner.share(tensor, backend, precision), tensor)
    if isinstance(tensor, SharedTensor):
        tensor._require_backend(backend)
        return tensor
    if not isinstance(tensor, FixedTensor):
        tensor = FixedTensor._from_plain(tensor, precision)
    return SharedTensor._from_fixed(tensor, backend)


def _keep_grad_flag(converted: Tensor, original: Tensor) -> Tensor:
    return converted.requires_grad_() if original.requires_grad else converted
