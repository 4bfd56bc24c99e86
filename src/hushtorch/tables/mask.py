"""A mask that remembers the comparisons it was made of, so that an owner can verify them."""

from typing import Any

from torch import Tensor

from hushtorch.tables.filters import Filter
from hushtorch.tensors.shared import SharedTensor


class TableTensor(SharedTensor):
    """A shared tensor that knows where in a table it is from. A copy of it is a plain one."""

    def copy(self) -> Any:
        """As on any shared tensor."""
        return self.detach().clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy()


class SharedMask(TableTensor):
    _filter: Filter
    _original: object = None
    """The content that the filter describes. A view has none."""

    @staticmethod
    def _of(bits: Tensor, own: Filter | None) -> Tensor:
        if own is None or not isinstance(bits, SharedTensor):
            return bits
        mask = SharedMask._over(bits._live_storage, bits._read_encoded().layout, bits.dtype)
        mask._filter, mask._original = own, bits._live_storage.content
        return mask

    def __invert__(self) -> Tensor:
        own = filter_of(self)
        return self._of(super().__invert__(), own and own.inverted())

    def __and__(self, other: Any) -> Tensor:
        own = filter_of(self)
        return self._of(super().__and__(other), own and own.joined("&", filter_of(other)))

    def __or__(self, other: Any) -> Tensor:
        own = filter_of(self)
        return self._of(super().__or__(other), own and own.joined("|", filter_of(other)))


def filter_of(mask: object) -> Filter | None:
    """After a write, a mask is a tensor like any other."""
    if isinstance(mask, SharedMask) and mask._live_storage.content is mask._original:
        return mask._filter
    return None
