"""The base of `FixedTensor` and `SharedTensor`: real shapes, strides and dtypes, and no data."""

import copy
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch._ops import OpOverload

from hushtorch import tensors
from hushtorch.errors import PlacementError, UnsupportedError
from hushtorch.tensors import data_guard
from hushtorch.tensors.layout import Layout
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.value import Value

_CPU = torch.device("cpu")
_PLAIN_DATA: Any = vars(torch._C.TensorBase)["data"]


class EncodedTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _storage: Storage | None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return tensors.dispatch.dispatch(op, args, kwargs or {})

    @classmethod
    def _over(cls, storage: Storage, layout: Layout, dtype: torch.dtype) -> Self:
        tensor = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=dtype, device=_CPU, _extra_dispatch_keys=data_guard.keys()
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

    def _read(self) -> Value | Tensor:
        return self._live_storage.read(Layout.of(self), self.dtype)

    @property
    def precision_bits(self) -> int:
        """The fractional bits that were asked for. 0 for whole numbers, which are exact."""
        return self._live_storage.precision

    @property
    def data(self) -> Tensor:
        alias: Tensor = _PLAIN_DATA.__get__(self)
        return alias

    @data.setter
    def data(self, source: Tensor) -> None:
        # Torch's own setter copies the metadata and bypasses dispatch, so the values stay behind.
        if type(source) is not type(self):
            source = self.new_empty(source.shape, dtype=source.dtype).copy_(source.detach())
        assert isinstance(source, EncodedTensor)
        storage = source._live_storage
        _PLAIN_DATA.__set__(self, source)
        self._storage = storage

    def copy(self) -> Self:
        """The same values, outside any autograd graph. `s.copy().get()` leaves `s` shared."""
        duplicate = self.detach().clone()
        assert isinstance(duplicate, type(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("only leaves of the autograd graph can be deep-copied: use copy()")
        duplicate = self.copy().requires_grad_(self.requires_grad)
        assert isinstance(duplicate, type(self))
        duplicate.grad = copy.deepcopy(self.grad, memo)
        attributes = {name: each for name, each in vars(self).items() if name != "_storage"}
        vars(duplicate).update(copy.deepcopy(attributes, memo))
        return duplicate

    # Torch's own versions of these two trip over the dispatch key of `data_guard`.
    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return torch.empty(0, dtype=self.dtype).new_tensor(*args, **kwargs)

    def new(self, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=self.dtype).new(*args, **kwargs)

    def share_memory_(self) -> NoReturn:
        raise UnsupportedError(f"a {type(self).__name__} cannot be used from another process")

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UnsupportedError(
            f"a {type(self).__name__} cannot be pickled or saved with torch.save. "
            "Bring it back to a plain tensor first, with get() and float_precision()."
        )
