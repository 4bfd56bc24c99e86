"""Fixed-point tensors in this process."""

import math
import sys
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor

from hushtorch import tensors
from hushtorch.errors import RangeWarning, UnsupportedError, UsageError
from hushtorch.ring import encoding
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values import arithmetic
from hushtorch.tensors.values.backends import CLEAR
from hushtorch.tensors.values.value import EXACT, Format, Value

_AnyTensor = TypeVar("_AnyTensor", bound=Tensor)


class FixedTensor(EncodedTensor):
    """The arithmetic of a `SharedTensor` in the clear, where an overflow raises an error."""

    @staticmethod
    def _from_plain(tensor: Tensor, precision: int) -> "FixedTensor":
        require_encodable(tensor)
        plain = tensor.detach().cpu()
        format = Format(precision, precision) if plain.is_floating_point() else EXACT
        value = arithmetic.lift(plain, format, CLEAR)
        largest = math.ldexp(encoding.magnitude(FixedTensor._ring(value)), -format.scale)
        if largest >= largest_with_a_square(format):
            warn_of_square(f"a value of size {largest:.3g}", format)
        fixed = FixedTensor._over(Storage.of(value), value.layout, tensor.dtype)
        return with_grad_flag(fixed, tensor.requires_grad)

    def float_precision(self) -> Tensor:
        """A plain tensor, of the dtype that it had."""
        return with_grad_flag(self._decode(self.dtype), self.requires_grad and self.is_leaf)

    @property
    def child(self) -> Tensor:
        """For PySyft programs, which read the integers as `x.child.child`."""
        return tensors.child.FixedChild._of(self)

    def _decode(self, dtype: torch.dtype) -> Tensor:
        content = self._read()
        if isinstance(content, Value):
            return encoding.decode(self._ring(content), content.scale, dtype)
        return content.to(dtype, copy=True)

    @staticmethod
    def _ring(value: Value) -> Tensor:
        return CLEAR.peek(value.buffer.handle, value.layout)

    def tolist(self) -> Any:
        return self._decode(self.dtype).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._decode(self.dtype).numpy()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FixedTensor({self._decode(self.dtype)}, precision_bits={self.precision_bits})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else repr(self)


def with_grad_flag(tensor: _AnyTensor, requires_grad: bool) -> _AnyTensor:
    tensor.requires_grad = requires_grad
    return tensor


def precision_in_bits(digits: int | None, bits: int | None, base: int) -> int:
    if digits is not None and bits is not None:
        raise UsageError("give precision_fractional or precision_bits, not both")
    for name, number, least in [
        ("precision_fractional", digits, 0),
        ("precision_bits", bits, 1),
        ("base", base, 2),
    ]:
        if number is not None and (not isinstance(number, int) or number < least):
            raise UsageError(f"{name} must be a whole number from {least} up, not {number!r}")
    if digits is not None:
        bits = max(1, math.ceil(digits * math.log2(base)))
    if bits is not None and bits > encoding.MAX_PRECISION:
        raise UsageError(
            f"a precision of {bits} bits is past the limit of {encoding.MAX_PRECISION} (12 decimal "
            f"digits). Ask for less: the default of {encoding.DEFAULT_PRECISION} suits most models."
        )
    return bits or encoding.DEFAULT_PRECISION


def require_encodable(tensor: Tensor) -> None:
    if tensor.is_complex() or tensor.is_quantized or tensor.layout is not torch.strided:
        raise UnsupportedError(
            "only dense real tensors can be encoded: convert this one first, with "
            "view_as_real(), dequantize() or to_dense()"
        )


def largest_with_a_square(format: Format) -> float:
    return math.sqrt(encoding.limit(2 * format.scale))


def warn_of_square(subject: str, format: Format) -> None:
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("hushtorch."):
        level, frame = level + 1, frame.f_back
    warnings.warn(
        f"{subject} fits, but its square would overflow: products must stay below "
        f"{encoding.limit(2 * format.scale):.3g}, and real workers cannot notice when one does "
        "not. Standardise the data, or pass fewer precision_bits to fix_precision.",
        RangeWarning,
        stacklevel=level,
    )
