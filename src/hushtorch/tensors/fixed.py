"""Fixed-point tensors in this process."""

import math
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError, UsageError
from hushtorch.ring import encoding
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values import arithmetic
from hushtorch.tensors.values.backends import CLEAR
from hushtorch.tensors.values.layout import Layout
from hushtorch.tensors.values.value import EXACT, Format, Value
from hushtorch.torch_internals import OpOverload, schema_of, tree_map_only

_AnyTensor = TypeVar("_AnyTensor", bound=Tensor)


class FixedTensor(EncodedTensor):
    """A tensor in fixed point, in this process. `fix_precision` makes one.

    It has the arithmetic of a `SharedTensor`, but in the clear, so an overflow raises `RangeError`.
    """

    @staticmethod
    def _from_plain(tensor: Tensor, precision: int) -> "FixedTensor":
        require_encodable(tensor)
        plain = tensor.detach().cpu()
        format = Format(precision, precision) if plain.is_floating_point() else EXACT
        value = arithmetic.encode(plain, format, CLEAR)
        fixed = FixedTensor._over(Storage.of(value), value.layout, tensor.dtype)
        return with_grad_flag(fixed, tensor.requires_grad)

    def float_precision(self) -> Tensor:
        """Decodes it.

        Returns:
            A plain tensor, of the dtype that it had.
        """
        return with_grad_flag(self._decode(self.dtype), self.requires_grad and self.is_leaf)

    @property
    def child(self) -> Tensor:
        """For PySyft programs, which read the integers as `x.child.child`."""
        return FixedChild._of(self)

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


class Digits(NamedTuple):
    base: int
    places: int


_requested_digits: set[Digits] = set()
"""All that this program has asked for. An op's result knows only its bits, not its digits."""


def record_digits(digits: int | None, bits: int | None, base: int) -> Digits:
    """Records what a call of `fix_precision` or `encrypt` would have meant in PySyft."""
    asked = Digits(2, bits) if bits else Digits(base, 3 if digits is None else digits)
    _requested_digits.add(asked)
    return asked


class FixedChild(FixedTensor):
    """`x.child`: the same values outside the autograd graph. Its own `child` is PySyft's integers.

    PySyft scaled a value by `base ** precision_fractional`, 1000 by default, and rounded toward
    zero. We scale by a power of two, so those integers are worked out from the values.
    """

    _digits: Digits | None

    @staticmethod
    def _of(tensor: FixedTensor) -> "FixedChild":
        storage = tensor._live_storage
        child = FixedChild._over(storage, Layout.of(tensor), tensor.dtype)
        child._digits = storage.digits and Digits(*storage.digits)
        # With autograd, PySyft's chain has one more link, and `.child.child` is not the integers.
        if child._digits is None and len(_requested_digits) == 1 and not tensor.requires_grad:
            (child._digits,) = _requested_digits
        return child

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """An op on a child gives a child, so that the result's own `.child` is the integers."""
        results = super().__torch_dispatch__(op, types, args, kwargs)
        if schema_of(op).is_mutable:
            return results
        return tree_map_only(FixedTensor, FixedChild._of, results)

    @property
    def base(self) -> int:
        return self._known_digits.base

    @property
    def precision_fractional(self) -> int:
        return self._known_digits.places

    @property
    def child(self) -> Tensor:
        """A copy that cannot be written to, as a write would not reach the fixed-point tensor."""
        scale = self.base**self.precision_fractional
        values = self._decode(torch.float64)
        if (values.abs() * scale >= 2.0**63).any():
            raise UsageError(f"these values times {scale} do not fit in 64 bits")
        if self.precision_bits:
            # Encoding may have rounded 0.1 to just below it, which would give 99 for 100.
            values += values.sign() * 2.0 ** -(self.precision_bits + 1)
        with torch.inference_mode():
            if not self.is_floating_point():
                return self._decode(torch.int64) * int(scale)
            # PySyft multiplied in the tensor's own dtype.
            return (values.to(torch.promote_types(self.dtype, torch.float32)) * int(scale)).long()

    @property
    def _known_digits(self) -> Digits:
        if self._digits is None:
            raise UsageError(
                "the scale that PySyft would have given this tensor is unknown: it is the result "
                "of an op, and either needs a gradient or is in a program with no one precision. "
                "For 3 digits, use (x.float_precision() * 10**3).long()."
            )
        return self._digits


def with_grad_flag(tensor: _AnyTensor, requires_grad: bool) -> _AnyTensor:
    tensor.requires_grad = requires_grad
    return tensor


def precision_in_bits(digits: int | None, bits: int | None, base: int) -> int:
    """Checks the arguments of `fix_precision`, and returns the number of fractional bits."""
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
