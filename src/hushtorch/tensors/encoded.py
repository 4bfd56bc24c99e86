"""The base of `FixedTensor` and `SharedTensor`."""

from typing import Any, Self

import torch
from torch import Tensor

from hushtorch.errors import PlacementError
from hushtorch.tensors import early_kernels, subscripts
from hushtorch.tensors.handlers import HANDLERS
from hushtorch.tensors.samplers import DeviceOf
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values.backends import WorkerBackend
from hushtorch.tensors.values.layout import Layout
from hushtorch.tensors.values.value import Number, Value
from hushtorch.tensors.wrapper import WrapperTensor
from hushtorch.torch_internals import (
    WRAPPER_OPTIONS,
    OpOverload,
    is_called_by_sampler,
    make_wrapper_subclass,
)

_TORCH_DEVICE: Any = Tensor.device
_TORCH_GRAD: Any = Tensor.grad


class EncodedTensor(WrapperTensor):
    _storage: Storage | None
    """None once `get()` has freed its shares."""
    _is_secret = False

    __getitem__, __setitem__ = subscripts.get_item, subscripts.set_item

    @staticmethod
    def _is_hidden_index(index: Tensor) -> bool:
        return isinstance(index, EncodedTensor) and index._is_secret

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return HANDLERS["encoded_op"](op, args, kwargs or {})

    @property
    def device(self) -> Any:  # type: ignore[override]
        """As on any tensor, but see Note [Samplers]."""
        return DeviceOf(self) if is_called_by_sampler() else _TORCH_DEVICE.__get__(self)

    def new(self, *args: Any, **kwargs: Any) -> Any:
        """A plain tensor, but see Note [Samplers]."""
        return self.new_empty(*args) if is_called_by_sampler() else super().new(*args, **kwargs)

    def __rtruediv__(self, dividend: Any) -> Tensor:
        """Torch would multiply by the reciprocal, which for a large divisor has few digits."""
        return (
            torch.div(dividend, self) if isinstance(dividend, Tensor | Number) else NotImplemented
        )

    @classmethod
    def _over(cls, storage: Storage, layout: Layout, dtype: torch.dtype) -> Self:
        early_kernels.register(cls)
        tensor: Self = make_wrapper_subclass(
            cls, *layout, None, dtype, torch.strided, *WRAPPER_OPTIONS
        )
        tensor._storage = storage
        return tensor

    @property
    def _live_storage(self) -> Storage:
        if self._storage is None:
            raise PlacementError(
                "this tensor's shares were freed by get(). Use what get() returned, or "
                "copy().get() to look at a value and keep its shares."
            )
        return self._storage

    @property
    def _is_consumed(self) -> bool:
        return self._storage is None

    def _require_values(self) -> None:
        _ = self._live_storage

    def _wait_until_stored(self) -> None:
        """Raises if its workers failed to compute it."""
        storage = self._live_storage
        if isinstance(storage.backend, WorkerBackend) and isinstance(storage.content, Value):
            storage.backend.confirm(storage.content.buffer.handle)

    def _read(self) -> Value | Tensor:
        return self._live_storage.read(Layout.of(self), self.dtype)

    def _read_encoded(self) -> Value:
        """Like `_read`, but a public constant is encoded first."""
        self._live_storage.share_constant()
        value = self._read()
        assert isinstance(value, Value)
        return value

    @property
    def grad(self) -> Tensor | None:
        """As on any tensor. What is assigned here counts as a gradient: see Note [Moments]."""
        gradient: Tensor | None = _TORCH_GRAD.__get__(self)
        return gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        _TORCH_GRAD.__set__(self, gradient)
        if isinstance(gradient, EncodedTensor) and gradient._storage:
            gradient._storage.is_gradient = True

    @grad.deleter
    def grad(self) -> None:
        _TORCH_GRAD.__delete__(self)

    @property
    def precision_bits(self) -> int:
        """The fractional bits that were asked for. 0 for whole numbers, which are exact."""
        return self._live_storage.precision
