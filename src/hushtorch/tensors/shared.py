"""Tensors that are secret-shared among workers."""

from collections.abc import Iterable
from typing import Any, NoReturn, Self, cast

from torch import Tensor

from hushtorch import protocols
from hushtorch.errors import PlacementError, PrivacyError, UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.ring.words import top_bit
from hushtorch.runtime.coordinator.directory import Party, find_worker
from hushtorch.runtime.coordinator.group import Group
from hushtorch.runtime.transport.messages import COORDINATOR, Ref, WorkerId
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import FixedTensor, with_grad_flag
from hushtorch.tensors.handlers import HANDLERS
from hushtorch.tensors.modules import convert_in_place
from hushtorch.tensors.pointer import point_to
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import encode, rescale
from hushtorch.tensors.values.backends import CLEAR, SharedBackend, WorkerBackend
from hushtorch.tensors.values.layout import contiguous
from hushtorch.tensors.values.value import Format, Value
from hushtorch.torch_internals import is_in_stock_generate

NOT_SHARED = "reveal_to() needs a shared tensor. To move a pointer, use move()."


class _NoChildError(PrivacyError, AttributeError):
    """An AttributeError too, so that `hasattr` returns False."""


class SharedTensor(EncodedTensor):
    """A tensor in additive shares mod 2^64. `share` makes one.

    The script knows its shape and dtype, and nothing of its values.
    """

    _is_secret = True

    @staticmethod
    def _from_fixed(fixed: FixedTensor, backend: SharedBackend) -> "SharedTensor":
        # Extra bits are dropped: they would tell the holders what the owner had scaled it by.
        bits = (fixed.precision_bits or DEFAULT_PRECISION) if fixed.is_floating_point() else 0
        content, format = fixed._read(), Format(bits, bits)
        if isinstance(content, Value):
            value = primitives.store(backend, fixed._ring(rescale(content, format)), format)
        else:
            value = encode(content, format, backend)
        shared = SharedTensor._over(Storage.of(value), value.layout, fixed.dtype)
        return with_grad_flag(shared, fixed.requires_grad)

    @property
    def holders(self) -> tuple[WorkerId, ...]:
        """The ids of the workers that have a share."""
        backend = self._backend
        return backend.group.roles.holders if isinstance(backend, SharedBackend) else ()

    @property
    def _backend(self) -> WorkerBackend[Any]:
        backend = self._live_storage.backend
        assert isinstance(backend, WorkerBackend)
        return backend

    def _require_backend(self, backend: SharedBackend) -> None:
        if self._backend != backend:
            raise PlacementError(
                f"this tensor is already {self._backend.describe()}. To share it with others, "
                "reveal it first with get()."
            )
        self._live_storage.share_constant()

    def get(self, *, inplace: bool = False, user: object = None, reason: str = "") -> Tensor:
        """Reveals it to this script, and frees the shares.

        Args:
            inplace: Turn this tensor itself into the result.
            user: Accepted for PySyft programs. It grants nothing.
            reason: Accepted for PySyft programs. It grants nothing.

        Returns:
            A `FixedTensor`, or for integers and booleans a plain tensor.

        Raises:
            PlacementError: The shares were already freed.
            PrivacyError: An owner of the data does not approve.
            RangeError: It came of an overflow.
        """
        if inplace:
            return HANDLERS["get_"](self)
        revealed = self._reveal()
        self._storage = None
        return revealed

    def decrypt(self, inplace: bool = False, *, protocol: str | None = None) -> Tensor:
        """Reveals it to this script, and keeps the shares.

        Args:
            inplace: Turn this tensor itself into the result, which frees the shares.
            protocol: Accepted for PySyft programs. All shares are revealed in the same way.

        Returns:
            A plain tensor.

        Raises:
            PrivacyError: An owner of the data does not approve.
            RangeError: It came of an overflow.
            UsageError: The protocol is unknown.
        """
        require_sharing_protocol(protocol)
        if inplace:
            convert_in_place(self, lambda both: [cast(Self, each).decrypt() for each in both])
            return self
        revealed = self._reveal()
        return revealed.float_precision() if isinstance(revealed, FixedTensor) else revealed

    @property
    def child(self) -> NoReturn:
        raise _NoChildError(
            "a SharedTensor has no child: that would lead to its shares, which stay with their "
            "holders. Their ids are in x.holders. To reveal the value, call get()."
        )

    def reveal_to(self, worker: Party) -> Tensor:
        """Reveals it to one worker alone, and keeps the shares.

        Args:
            worker: The worker, or its id.

        Returns:
            A pointer to the plain values on that worker.

        Raises:
            PlacementError: It is in fixed point on its owner, and not yet shared.
            PrivacyError: An owner of the data does not approve.
            RangeError: It came of an overflow.
        """
        if not isinstance(self._backend, SharedBackend):
            raise PlacementError(NOT_SHARED)
        worker = find_worker(worker)
        if worker.id == COORDINATOR:
            return point_to(*worker._proxy.store(worker, [self.decrypt()]))
        value = checks.blinded(checks.fit_to_reveal(self._read_encoded()))
        shares, group = value.buffer.handle, self._backend.group
        ref = shares.ref(value.layout)
        return point_to(group.reveal_to(worker, ref, value.scale, self.dtype, shares.causes))

    def refresh(self) -> Self:
        """Replaces the shares with fresh ones of the same value.

        Returns:
            This tensor.
        """
        storage = self._live_storage
        if isinstance(storage.content, Value):
            storage.content = primitives.refresh(storage.content.whole_buffer)
        storage.share_constant()
        return self

    def _reveal(self) -> Tensor:
        content = self._read()
        if isinstance(content, Value):
            storage = Storage.of(primitives.store(CLEAR, self._ring_of(content), content.format))
        else:
            storage = Storage(content.flatten().clone(), CLEAR, self.precision_bits)
        fixed = FixedTensor._over(storage, contiguous(tuple(self.shape)), self.dtype)
        if not self.is_floating_point():
            return fixed.float_precision()
        return with_grad_flag(fixed, self.requires_grad and self.is_leaf)

    def _ring_of(self, value: Value) -> Tensor:
        leaving = checks.blinded(_to_reveal(value))
        shown = self._backend.reveal(leaving.buffer.handle, value.layout)
        pending = value.buffer.notes.get(primitives.PendingB2A.NOTE)
        return top_bit(shown) ^ int(pending.is_flipped) if pending else shown

    def tolist(self) -> NoReturn:
        refuse_to_reveal("tolist()")

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse_to_reveal("numpy()")

    def __repr__(self) -> str:  # type: ignore[override]
        place = "freed by get()" if self._storage is None else self._backend.describe()
        return f"SharedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, {place})"

    def __format__(self, spec: str) -> str:
        if spec:
            refuse_to_reveal("formatting it as a number")
        return repr(self)


def require_sharing_protocol(protocol: str | None) -> None:
    """Checks only the name: shares are revealed in one way, whichever protocol compares them."""
    if protocol is not None and str(protocol).lower() not in ("mpc", *protocols.comparisons()):
        raise UsageError(f"decrypt() reveals shares, and knows no {protocol!r}: leave protocol out")


def seek_consent(secrets: Iterable[Tensor]) -> None:
    """Asks each owner once for all the shared tensors, which can then be revealed one by one."""
    refs: dict[Group, list[Ref]] = {}
    for tensor in secrets:
        if isinstance(tensor, SharedTensor) and isinstance(tensor._backend, SharedBackend):
            value = tensor._read()
            if isinstance(value, Value):
                ref = _to_reveal(value).buffer.handle.ref(value.layout)
                refs.setdefault(tensor._backend.group, []).append(ref)
    for group, its_refs in refs.items():
        group.seek_consent(its_refs)


def _to_reveal(value: Value) -> Value:
    pending = value.buffer.notes.get(primitives.PendingB2A.NOTE)
    return pending.value if pending else checks.fit_to_reveal(value)


def refuse_to_reveal(action: str) -> NoReturn:
    if is_in_stock_generate():
        raise PrivacyError(
            "Transformers' generate() looks at the tokens, which are secret. Call "
            "sy.generate(model, ids, max_new_tokens=...) instead."
        )
    raise PrivacyError(
        f"{action} would reveal a secret. If you mean to reveal it, call get() first, as in "
        "x.copy().get().float_precision(). To choose by a secret, use torch.where."
    )
